//! What one site can give to a request.

use gridlore_model::{
    Expr, Matcher, PartKind, Shape, SiteName, Term, Truth, Value,
    fit::Ranker,
    request::{Bounds, MAX_GROUPS, Request},
    shape::Shapes,
    term::gl,
    topology::Place,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::collections::{BTreeMap, HashMap};

/// A request with its terms resolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Needs {
    /// Each group's filter and size.
    pub groups: Vec<(Expr, u32)>,
    /// What must hold between a machine of one group and another machine of the same or another.
    pub bounds: Vec<Vec<Bounds>>,
}

/// One adapter, as far as the request can tell adapters apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attachment {
    pub place: Place,
    pub is_ethernet: bool,
    /// The highest of the request's bandwidths that it reaches.
    pub rate: u64,
}

/// Machines that are interchangeable for the request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    /// A bit for each group whose filter they meet.
    pub groups: u16,
    pub attachments: Vec<Attachment>,
    /// How many there are.
    pub size: u32,
    /// As many of them as the request could use, best fit first: places in [`Supply::shapes`].
    pub best: std::ops::Range<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Supply {
    pub pools: Vec<Pool>,
    pub shapes: Shapes,
}

impl Needs {
    /// `filters` has one for each of the request's groups.
    pub fn new(request: &Request, filters: Vec<Expr>) -> Self {
        let mut bounds = vec![vec![Bounds::default(); request.groups.len()]; request.groups.len()];
        let within =
            request.groups.iter().enumerate().map(|(index, group)| ([index, index], group.bounds));
        for ([a, b], asked) in
            within.chain(request.connections.iter().map(|link| (link.between, link.bounds)))
        {
            bounds[a][b] = bounds[a][b].and(asked);
            bounds[b][a] = bounds[a][b];
        }
        Self {
            groups: filters
                .into_iter()
                .zip(request.groups.iter().map(|group| group.machines))
                .collect(),
            bounds,
        }
    }

    /// `None` if the request is past a limit.
    pub fn supply<'a>(
        &self,
        site: &SiteName,
        shapes: impl IntoIterator<Item = &'a Shape>,
    ) -> Option<Supply> {
        if self.groups.len() > MAX_GROUPS
            || self.bounds.iter().flatten().count() > MAX_GROUPS * MAX_GROUPS
        {
            return None;
        }
        let matchers: Vec<Matcher> = self
            .groups
            .iter()
            .map(|(filter, _)| Matcher::new(filter).ok())
            .collect::<Option<_>>()?;
        let rankers: Vec<Ranker> =
            self.groups.iter().map(|(filter, _)| Ranker::new(filter)).collect();
        let by_name = matchers.iter().max_by_key(|matcher| matcher.reads_name())?;
        let is_bound = self.is_bound();
        let mut wiring: HashMap<Vec<*const gridlore_model::Thing>, Vec<Attachment>> =
            HashMap::new();
        let mut members: HashMap<_, Vec<(_, &Shape, &[SmolStr])>> = HashMap::new();
        for (names, machine) in shapes.into_iter().flat_map(|shape| {
            by_name.runs(site, shape).map(move |(names, machine)| (names, (machine, shape)))
        }) {
            let (machine, shape) = machine;
            let meets = matchers
                .iter()
                .enumerate()
                .filter(|(_, matcher)| matcher.truth(machine) == Truth::True);
            let groups = meets.fold(0_u16, |bits, (group, _)| bits | 1 << group);
            if groups != 0 {
                let adapters = shape
                    .parts_of(PartKind::Network)
                    .filter(|_| is_bound)
                    .map(|part| std::sync::Arc::as_ptr(&part.thing));
                let adapters: Vec<_> = adapters.collect();
                if !wiring.contains_key(&adapters) {
                    wiring.insert(adapters.clone(), self.attachments(site, shape));
                }
                let fit = rankers[groups.trailing_zeros() as usize].fit(shape);
                members.entry((groups, adapters)).or_default().push((fit, shape, names));
            }
        }
        let mut merged: BTreeMap<(u16, &Vec<Attachment>), Vec<_>> = BTreeMap::new();
        for ((groups, adapters), machines) in members {
            merged.entry((groups, &wiring[&adapters])).or_default().extend(machines);
        }

        let mut supply = Supply::default();
        for ((groups, attachments), mut machines) in merged {
            let sizes =
                self.groups.iter().enumerate().filter(|(group, _)| groups >> group & 1 == 1);
            let mut room: usize = sizes.map(|(_, (_, size))| *size as usize).sum();
            let size = machines.iter().map(|(.., names)| names.len() as u32).sum();
            let order = |a: &(_, &Shape, &[SmolStr]), b: &(_, &Shape, &[SmolStr])| {
                Ord::cmp(&a.0, &b.0).then_with(|| a.2[0].cmp(&b.2[0]))
            };
            if room < machines.len() {
                machines.select_nth_unstable_by(room, order);
                machines.truncate(room);
            }
            machines.sort_unstable_by(order);
            let start = supply.shapes.0.len();
            for (_, shape, names) in machines {
                let taken = &names[..names.len().min(room)];
                room -= taken.len();
                supply.shapes.0.extend((!taken.is_empty()).then(|| shape.renamed(taken.to_vec())));
            }
            supply.pools.push(Pool {
                groups,
                attachments: attachments.clone(),
                size,
                best: start..supply.shapes.0.len(),
            });
        }
        Some(supply)
    }

    fn is_bound(&self) -> bool {
        self.bounds.iter().flatten().any(|bounds| *bounds != Bounds::default())
    }

    /// Machines of a site that have the same are connected alike, as far as the request can tell.
    pub fn attachments(&self, site: &SiteName, shape: &Shape) -> Vec<Attachment> {
        let mut attachments = Vec::new();
        for adapter in shape.parts_of(PartKind::Network).filter(|_| self.is_bound()) {
            let thing = &adapter.thing;
            let is_ethernet = thing.is(&gl::ETHERNET) || !adapter.is_identified();
            let rate = thing.number(&gl::BANDWIDTH).unwrap_or(0.0);
            let reached = self
                .bounds
                .iter()
                .flatten()
                .filter_map(|bounds| bounds.bandwidth)
                .filter(|asked| *asked <= rate);
            let rate = reached.fold(0.0, f64::max) as u64;
            let kind = || {
                let is_kind = |class: &&Term| {
                    ["InfiniBand", "OmniPath", "Slingshot"].contains(&class.as_str())
                };
                thing
                    .classes
                    .iter()
                    .find(is_kind)
                    .or(thing.exact.first())
                    .cloned()
                    .unwrap_or(gl::SITE_FABRIC)
            };
            let mut places: Vec<Place> = thing
                .values_of(&gl::FABRIC)
                .map(|fabric| match fabric {
                    Value::Term(term) if *term != gl::SITE_FABRIC => Place::Fabric(term.clone()),
                    Value::Term(_) if is_ethernet => Place::Site(site.clone()),
                    Value::Term(_) => Place::Fabric(kind()),
                    name => Place::Fabric(Term::of_site(site, &name.to_string())),
                })
                .collect();
            if places.is_empty() && is_ethernet {
                places.push(Place::Site(site.clone()));
            }
            attachments.extend(places.into_iter().map(|place| Attachment {
                place,
                is_ethernet,
                rate,
            }));
        }
        attachments.sort();
        attachments.dedup();
        attachments
    }
}
