//! Turns a request for groups into things to ask of sites.
//!
//! The search for groups names machines. A job may as well have any others that are connected alike,
//! so each site is asked for a number out of a list. The lists of one layout share no machine.

use crate::{Peer, candidates::Prospects, usable::Usable};
use gridlore_discovery::{
    Trace,
    groups::{Attachment, Needs, Solution},
};
use gridlore_model::{
    Expr, Shape, SiteName, Test,
    job::{Ask, Demand},
    request::Bounds,
};
use gridlore_scheduler::{Candidate, Layout, MAX_SPANNED_SITES};
use smol_str::SmolStr;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

/// How many sites are tried alone, and how many searches are made across sites.
const SITES_ALONE: usize = 16;
const SEARCHES_ACROSS: usize = 12;
const SEARCH_TIME: Duration = Duration::from_secs(2);
/// The most machines that are listed for a group besides those that it needs.
const MAX_SPARES: usize = 1024;

fn named<'a>(names: impl IntoIterator<Item = &'a SmolStr>) -> Expr {
    let names: BTreeSet<SmolStr> =
        names.into_iter().map(|name| name.to_lowercase().into()).collect();
    Expr::Test(Test::Name(names.into_iter().collect()))
}

/// `within` gives a further condition for each group.
pub fn needs(ask: &Ask, bounds: &[Vec<Bounds>], within: impl Fn(usize) -> Expr) -> Needs {
    let group = |(group, demand): (usize, &Demand)| {
        (Expr::all([demand.filter.clone(), within(group)]), demand.machines)
    };
    Needs { groups: ask.demands.iter().enumerate().map(group).collect(), bounds: bounds.to_vec() }
}
/// Machines of one site, for one group, that are connected alike.
struct Pool<'a> {
    group: usize,
    wiring: Vec<Attachment>,
    needed: u32,
    names: Vec<&'a SmolStr>,
}

fn layout(ask: &Ask, needs: &Needs, usable: &[Usable], found: &[Vec<(SiteName, Shape)>]) -> Layout {
    let mut sites: BTreeMap<&SiteName, Vec<Pool>> = BTreeMap::new();
    for (group, (site, shape)) in
        found.iter().enumerate().flat_map(|(group, all)| all.iter().map(move |one| (group, one)))
    {
        let (pools, wiring) = (sites.entry(site).or_default(), needs.attachments(site, shape));
        let known = pools.iter().position(|pool| pool.group == group && pool.wiring == wiring);
        let index = known.unwrap_or(pools.len());
        pools.extend(known.is_none().then(|| Pool { group, wiring, needed: 0, names: Vec::new() }));
        pools[index].needed += shape.names.len() as u32;
        pools[index].names.extend(&shape.names);
    }
    let leg = |(site, mut pools): (&SiteName, Vec<Pool>)| {
        let mut taken: HashSet<&SmolStr> =
            pools.iter().flat_map(|pool| pool.names.iter().copied()).collect();
        let alike = |pool: &Pool| {
            let shapes = usable[pool.group].willing.get(site).into_iter().flatten();
            let shapes = shapes.filter(|(shape, _)| needs.attachments(site, shape) == pool.wiring);
            shapes.flat_map(|(_, names)| names).copied().collect::<Vec<_>>().into_iter()
        };
        // Pools take turns at the machines that would suit several.
        let mut spares: Vec<_> = pools.iter().map(alike).collect();
        for _ in 0..MAX_SPARES {
            for (pool, spares) in pools.iter_mut().zip(&mut spares) {
                pool.names.extend(spares.find(|name| taken.insert(name)));
            }
        }
        let demand = |pool: Pool| {
            let whole = &ask.demands[pool.group];
            Demand {
                machines: pool.needed,
                filter: Expr::all([whole.filter.clone(), named(pool.names)]),
                ..whole.clone()
            }
        };
        (
            site.clone(),
            Arc::new(Ask { demands: pools.into_iter().map(demand).collect(), ..ask.clone() }),
        )
    };
    sites.into_iter().map(leg).collect()
}

fn count(usable: &Usable, site: &SiteName) -> usize {
    usable.willing.get(site).into_iter().flatten().map(|(_, names)| names.len()).sum()
}

impl Peer {
    pub(crate) async fn lay_out(
        &self,
        ask: &Ask,
        bounds: &[Vec<Bounds>],
        usable: &[Usable<'_>],
        prospects: &mut Prospects,
    ) {
        let view = self.discovery.view(&mut Trace::default()).await;

        let all: BTreeSet<&SiteName> =
            usable.iter().flat_map(|usable| usable.willing.keys().copied()).collect();
        let mut sites = Vec::from_iter(all);
        sites.sort_by_cached_key(|site| {
            Reverse(usable.iter().map(|usable| count(usable, site)).sum::<usize>())
        });
        sites.truncate(4 * MAX_SPANNED_SITES);
        let runners = |site: &&SiteName| {
            let host = view
                .site(site)
                .and_then(|record| record.policy.runners.only())
                .map(|host| named([host]));
            Expr::all([Expr::Test(Test::Site((*site).clone()))].into_iter().chain(host))
        };
        // It keeps some groups, given by their names, out of some sites.
        let search = async |sites: &[&SiteName],
                            barred: &BTreeSet<(SmolStr, SiteName)>,
                            prospects: &mut Prospects| {
            let needs = needs(ask, bounds, |group| {
                let is_open = |site: &&&SiteName| {
                    !barred.contains(&(ask.demands[group].group.clone(), (**site).clone()))
                };
                Expr::any(sites.iter().filter(is_open).map(runners))
            });
            let groups =
                self.discovery.find_groups(&needs, SEARCH_TIME, &mut Trace::default()).await;
            prospects.coverage.gaps.extend(groups.coverage.gaps);
            match groups.solution {
                Solution::Found(found) => return Some(layout(ask, &needs, usable, &found)),
                Solution::NotFound(obstacle) => _ = prospects.obstacle.get_or_insert(obstacle),
                _ => {}
            }
            None
        };
        // Each answer leads to others, in which one of its groups has to leave one of its sites.
        let (mut variants, mut layouts) = (vec![BTreeSet::new()], Vec::new());
        for index in 0..SEARCHES_ACROSS {
            let Some(barred) = variants.get(index).cloned() else { break };
            let Some(layout) = search(&sites, &barred, prospects).await else { continue };
            for (site, demand) in layout
                .iter()
                .flat_map(|(site, ask)| ask.demands.iter().map(move |demand| (site, demand)))
            {
                let variant =
                    barred.iter().cloned().chain([(demand.group.clone(), site.clone())]).collect();
                variants.extend((!variants.contains(&variant)).then_some(variant));
            }
            let is_known = |known: &Layout| {
                *known == layout || (known.len() + layout.len() == 2 && known[0].0 == layout[0].0)
            };
            layouts.extend((!layouts.iter().any(is_known)).then_some(layout));
        }
        let has_enough = |site: &&SiteName| {
            usable
                .iter()
                .zip(&ask.demands)
                .all(|(usable, demand)| count(usable, site) >= demand.machines as usize)
        };
        for site in sites.iter().copied().filter(has_enough).take(if layouts.is_empty() {
            0
        } else {
            SITES_ALONE
        }) {
            if !layouts.iter().any(|layout| layout.len() == 1 && layout[0].0 == *site) {
                layouts.extend(search(&[site], &BTreeSet::new(), prospects).await);
            }
        }
        for layout in layouts {
            match <[_; 1]>::try_from(layout) {
                Ok([(site, own)]) => {
                    let (units, cores) = (ask.machines(), count(&usable[0], &site) as u64);
                    prospects
                        .candidates
                        .sites
                        .push(Candidate { ask: Some(own), ..Candidate::new(site, units, cores) });
                }
                Err(layout) => prospects.candidates.layouts.push(layout),
            }
        }
    }
}
