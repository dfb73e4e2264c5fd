//! The exact search: branch and bound over pools.
//!
//! An *item* is a pool serving a group. Ignoring the network, a flow decides whether the allowed
//! items can fill the groups. If two items of that flow cannot talk, then either the first is used,
//! which rules out all that it cannot talk to, or it is not. Both cases are searched.

use super::{
    paths::{Paths, Talk},
    supply::{Attachment, Needs, Supply},
};
use gridlore_model::{
    Shape, SiteName,
    fit::Ranker,
    request::Bounds,
    topology::{Place, Topology},
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    time::Instant,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Solution {
    /// For each group, its machines.
    Found(Vec<Vec<(SiteName, Shape)>>),
    NotFound(Obstacle),
    OutOfTime,
    /// There is an answer if these pairs of sites are close enough.
    IfMeasured(BTreeSet<(SiteName, SiteName)>),
}

/// Why a request cannot be met.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Obstacle {
    /// Only so many machines meet the group's filter.
    TooFew { group: usize, have: u64 },
    /// These groups need the same machines.
    Competing(Vec<usize>),
    /// These groups have machines enough, but not so connected.
    Network(Vec<usize>),
}

pub struct Problem {
    needs: Needs,
    supplies: Vec<(SiteName, Supply)>,
    topologies: BTreeMap<SiteName, Topology>,
    places: BTreeMap<SiteName, Place>,
    measured: HashMap<(SiteName, SiteName), f64>,
}

struct Pool<'a> {
    site: &'a SiteName,
    shapes: &'a [Shape],
    size: u32,
    /// Its place in [`Search::wirings`].
    wiring: usize,
}

#[derive(Clone, Copy)]
struct Item {
    pool: usize,
    group: usize,
    /// 1 where two of the pool's machines cannot be in the group together.
    most: u32,
}

struct Search<'a> {
    needs: &'a Needs,
    paths: Paths<'a>,
    pools: Vec<Pool<'a>>,
    /// The distinct ways in which pools are connected.
    wirings: Vec<(&'a SiteName, &'a [Attachment])>,
    /// Sorted by group, and in each by preference.
    items: Vec<Item>,
    /// For a wiring and bounds, how it talks to every wiring.
    rows: HashMap<(usize, BoundsKey), Rc<[Talk]>>,
    deadline: Instant,
}

/// How many machines each used item gives.
type Flow = BTreeMap<usize, u32>;

type BoundsKey = [Option<u64>; 2];

struct OutOfTime;

impl Problem {
    pub fn new(
        needs: Needs,
        supplies: Vec<(SiteName, Supply)>,
        mut topologies: BTreeMap<SiteName, Topology>,
    ) -> Self {
        supplies.iter().for_each(|(site, _)| _ = topologies.entry(site.clone()).or_default());
        let places =
            topologies.keys().map(|site| (site.clone(), Place::Site(site.clone()))).collect();
        Self { needs, supplies, topologies, places, measured: HashMap::new() }
    }

    pub fn measured(&mut self, a: &SiteName, b: &SiteName, latency: f64) {
        self.measured.insert((a.min(b).clone(), a.max(b).clone()), latency);
    }

    pub fn solve(&self, deadline: Instant) -> Solution {
        Search::new(self, deadline).solve().unwrap_or(Solution::OutOfTime)
    }
}

impl<'a> Search<'a> {
    fn new(problem: &'a Problem, deadline: Instant) -> Self {
        let (needs, paths) =
            (&problem.needs, Paths::new(&problem.topologies, &problem.places, &problem.measured));
        let mut this = Self {
            needs,
            paths,
            pools: Vec::new(),
            wirings: Vec::new(),
            items: Vec::new(),
            rows: HashMap::new(),
            deadline,
        };
        let rankers: Vec<Ranker> =
            needs.groups.iter().map(|(filter, _)| Ranker::new(filter)).collect();
        let (mut wirings, mut ranked) = (HashMap::new(), Vec::new());
        for (site, supply) in &problem.supplies {
            for pool in &supply.pools {
                let shapes = supply.shapes.0.get(pool.best.clone()).unwrap_or_default();
                let (Some(best), way) = (shapes.first(), (site, &pool.attachments[..])) else {
                    continue;
                };
                let wiring = *wirings.entry(way).or_insert_with(|| {
                    this.wirings.push(way);
                    this.wirings.len() - 1
                });
                for group in (0..needs.groups.len()).filter(|group| pool.groups >> group & 1 == 1) {
                    let most = if this.paths.talk(way, way, needs.bounds[group][group]) == Talk::No
                    {
                        1
                    } else {
                        u32::MAX
                    };
                    ranked.push((
                        group,
                        rankers[group].fit(best),
                        site,
                        Item { pool: this.pools.len(), group, most },
                    ));
                }
                let size = shapes.iter().map(|shape| shape.names.len() as u32).sum();
                this.pools.push(Pool { site, shapes, size, wiring });
            }
        }
        // A group fills up from one site where it can: first a site that has enough, and there the best fit.
        let mut sites = HashMap::new();
        for (group, fit, site, item) in &ranked {
            let (have, best) = sites.entry((*group, *site)).or_insert((0, *fit));
            (*have, *best) = (*have + u64::from(this.pools[item.pool].size), (*fit).min(*best));
        }
        ranked.sort_by_key(|(group, fit, site, _)| {
            let (have, best) = sites[&(*group, *site)];
            (*group, have < needs.groups[*group].1.into(), best, *site, *fit)
        });
        this.items = ranked.into_iter().map(|(.., item)| item).collect();
        this
    }

    fn solve(&mut self) -> Result<Solution, OutOfTime> {
        let all: Vec<usize> = (0..self.needs.groups.len()).collect();
        let everything: Vec<usize> = (0..self.items.len()).collect();
        for &group in &all {
            let have = self
                .items
                .iter()
                .filter(|item| item.group == group)
                .map(|item| u64::from(self.pools[item.pool].size))
                .sum();
            if have < self.needs.groups[group].1.into() {
                return Ok(Solution::NotFound(Obstacle::TooFew { group, have }));
            }
        }
        if let Err(groups) = self.flow(&everything, &all, false) {
            return Ok(Solution::NotFound(Obstacle::Competing(groups)));
        }
        // A part that cannot be met is found far sooner alone than under every choice for the rest.
        let linked = all
            .iter()
            .flat_map(|a| (0..*a).map(move |b| vec![b, *a]))
            .filter(|pair| self.needs.bounds[pair[0]][pair[1]] != Bounds::default());
        let parts: Vec<Vec<usize>> = all
            .iter()
            .map(|group| vec![*group])
            .chain(linked)
            .filter(|part| *part != all)
            .collect();
        let mut last = Flow::new();
        for groups in parts.into_iter().chain([all]) {
            let allowed = everything
                .iter()
                .copied()
                .filter(|item| groups.contains(&self.items[*item].group))
                .collect();
            match self.search(allowed, &groups)? {
                Some(flow) => last = flow,
                None => return Ok(Solution::NotFound(Obstacle::Network(groups))),
            }
        }
        let mut unmeasured = BTreeSet::new();
        for (&a, &b) in last.keys().flat_map(|a| last.range(..a).map(move |(b, _)| (a, b))) {
            if self.talk(a, b) == Talk::IfMeasured {
                let [a, b] = [a, b].map(|item| self.pools[self.items[item].pool].site);
                unmeasured.insert((a.min(b).clone(), a.max(b).clone()));
            }
        }
        Ok(if unmeasured.is_empty() {
            Solution::Found(self.machines(&last))
        } else {
            Solution::IfMeasured(unmeasured)
        })
    }

    fn row(&mut self, item: usize, group: usize) -> Rc<[Talk]> {
        let Item { pool, group: own, .. } = self.items[item];
        let (wiring, bounds) = (self.pools[pool].wiring, self.needs.bounds[own][group]);
        let key = (wiring, [bounds.bandwidth, bounds.latency].map(|bound| bound.map(f64::to_bits)));
        let talk = |other: &(&'a SiteName, &'a [Attachment])| {
            self.paths.talk(self.wirings[wiring], *other, bounds)
        };
        self.rows.entry(key).or_insert_with(|| self.wirings.iter().map(talk).collect()).clone()
    }

    fn talk(&mut self, a: usize, b: usize) -> Talk {
        let Item { pool, group, .. } = self.items[b];
        self.row(a, group)[self.pools[pool].wiring]
    }

    fn search(&mut self, allowed: Vec<usize>, groups: &[usize]) -> Result<Option<Flow>, OutOfTime> {
        let mut pending = vec![allowed];
        while let Some(mut allowed) = pending.pop() {
            if Instant::now() > self.deadline {
                return Err(OutOfTime);
            }
            let Ok(flow) = self.flow(&allowed, groups, true) else { continue };
            let used: Vec<usize> = flow.keys().copied().collect();
            let clashing = used
                .iter()
                .copied()
                .find(|a| used.iter().any(|b| a != b && self.talk(*a, *b) == Talk::No));
            let Some(chosen) = clashing else { return Ok(Some(flow)) };
            let rows: Vec<_> =
                (0..self.needs.groups.len()).map(|group| self.row(chosen, group)).collect();
            let wiring =
                |item: usize| (self.items[item].group, self.pools[self.items[item].pool].wiring);
            let with = allowed
                .iter()
                .copied()
                .filter(|item| {
                    *item == chosen || rows[wiring(*item).0][wiring(*item).1] != Talk::No
                })
                .collect();
            // Using an item that is wired alike rules out the same, so the first case covers that too.
            let covers_twins = self.items[chosen].most > 1;
            allowed.retain(|item| {
                *item != chosen && !(covers_twins && wiring(*item) == wiring(chosen))
            });
            pending.extend([allowed, with]);
        }
        Ok(None)
    }

    /// Fills `groups` from the allowed items, or names groups that together lack machines.
    fn flow(
        &self,
        allowed: &[usize],
        groups: &[usize],
        with_limits: bool,
    ) -> Result<Flow, Vec<usize>> {
        let (mut flow, mut taken) = (Flow::new(), HashMap::<usize, u32>::new());
        let of_group = |group| {
            let start = allowed.partition_point(|item| self.items[*item].group < group);
            allowed[start..]
                .iter()
                .copied()
                .take_while(move |item| self.items[*item].group == group)
        };
        for &first in groups {
            let mut lacking = self.needs.groups[first].1;
            while lacking > 0 {
                // Breadth first over groups: each takes a machine from the next, and the last a free one.
                let room = |item: usize| if with_limits { self.items[item].most } else { u32::MAX } - flow.get(&item).unwrap_or(&0);
                let free = |item: usize| {
                    self.pools[self.items[item].pool].size
                        - taken.get(&self.items[item].pool).unwrap_or(&0)
                };
                let mut reached: Vec<(usize, Vec<(usize, usize)>)> = vec![(first, Vec::new())];
                let mut next = 0;
                let (last, swaps) = loop {
                    let Some((group, swaps)) = reached.get(next).cloned() else {
                        return Err(reached
                            .into_iter()
                            .map(|(group, _)| group)
                            .collect::<BTreeSet<_>>()
                            .into_iter()
                            .collect());
                    };
                    if let Some(item) =
                        of_group(group).find(|item| room(*item) > 0 && free(*item) > 0)
                    {
                        break (item, swaps);
                    }
                    for item in of_group(group).filter(|item| room(*item) > 0) {
                        for &rival in flow
                            .keys()
                            .filter(|rival| self.items[**rival].pool == self.items[item].pool)
                        {
                            if reached.iter().all(|(known, _)| *known != self.items[rival].group) {
                                reached.push((
                                    self.items[rival].group,
                                    [&swaps[..], &[(item, rival)]].concat(),
                                ));
                            }
                        }
                    }
                    next += 1;
                };
                let limits = swaps.iter().map(|(item, rival)| room(*item).min(flow[rival]));
                let amount = limits.fold(lacking.min(room(last)).min(free(last)), u32::min);
                for (item, rival) in swaps {
                    *flow.entry(item).or_default() += amount;
                    *flow.entry(rival).or_default() -= amount;
                }
                *flow.entry(last).or_default() += amount;
                *taken.entry(self.items[last].pool).or_default() += amount;
                flow.retain(|_, given| *given > 0);
                lacking -= amount;
            }
        }
        Ok(flow)
    }

    fn machines(&self, flow: &Flow) -> Vec<Vec<(SiteName, Shape)>> {
        let (mut groups, mut taken) =
            (vec![Vec::new(); self.needs.groups.len()], HashMap::<usize, usize>::new());
        for (item, given) in flow {
            let Item { pool, group, .. } = self.items[*item];
            let taken = taken.entry(pool).or_default();
            let (mut skip, mut wanted) = (*taken, *given as usize);
            *taken += wanted;
            for shape in self.pools[pool].shapes {
                let names: Vec<_> = shape.names.iter().skip(skip).take(wanted).cloned().collect();
                (skip, wanted) = (skip.saturating_sub(shape.names.len()), wanted - names.len());
                groups[group].extend(
                    (!names.is_empty())
                        .then(|| (self.pools[pool].site.clone(), shape.renamed(names))),
                );
            }
        }
        groups
    }
}
