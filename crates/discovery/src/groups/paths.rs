//! Whether two machines can talk within given bounds.
//!
//! A link between two sites counts if either states it, at the worse figures if both do. A path
//! goes through a third site only over links that both their ends state, so no site can alter the
//! way between two others on its own.

use super::supply::Attachment;
use gridlore_model::{
    SiteName,
    request::Bounds,
    topology::{Place, Quality, Topology},
};
use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

/// Sums of stated latencies may be off by a rounding error.
const SLACK: f64 = 1e-12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Talk {
    Yes,
    No,
    /// If the latency between the two sites, which nobody states, turns out low enough.
    IfMeasured,
}

/// Each place's neighbours.
type Graph<'a> = BTreeMap<&'a Place, Vec<(&'a Place, Quality)>>;
/// The least latency to each place that can be reached.
type Reach<'a> = Rc<BTreeMap<&'a Place, f64>>;

/// `None` where no path has the bandwidth, and `Some(None)` where none that has states its latency.
type Route = Option<Option<f64>>;

fn carries(quality: &Quality, bandwidth: Option<f64>, if_unstated: bool) -> bool {
    bandwidth.is_none_or(|asked| quality.bandwidth.map_or(if_unstated, |has| has >= asked))
}

/// Dijkstra's algorithm, over the links for which `cost` gives a latency.
fn reach<'a>(
    graph: &Graph<'a>,
    from: &'a Place,
    cost: impl Fn(&Place, &Quality) -> Option<f64>,
) -> Reach<'a> {
    let (mut done, mut frontier) =
        (BTreeMap::new(), std::collections::BTreeSet::from([(0_u64, from)]));
    // The bits of numbers from zero up sort as the numbers do.
    while let Some((bits, place)) = frontier.pop_first() {
        if done.contains_key(place) {
            continue;
        }
        let latency = f64::from_bits(bits);
        done.insert(place, latency);
        for (next, quality) in graph.get(place).into_iter().flatten() {
            frontier.extend(
                cost(next, quality).map(|step| ((latency + step.max(0.0)).to_bits(), *next)),
            );
        }
    }
    Rc::new(done)
}

pub struct Paths<'a> {
    topologies: &'a BTreeMap<SiteName, Topology>,
    places: &'a BTreeMap<SiteName, Place>,
    measured: &'a HashMap<(SiteName, SiteName), f64>,
    inside: HashMap<&'a SiteName, Graph<'a>>,
    /// The links between sites that both their ends state.
    mutual: Graph<'a>,
    reaches: HashMap<(&'a SiteName, &'a Place, Option<u64>), Reach<'a>>,
    routes: HashMap<(&'a SiteName, Option<u64>, bool), Reach<'a>>,
    between: HashMap<(&'a SiteName, &'a SiteName, Option<u64>), Route>,
}

impl<'a> Paths<'a> {
    /// `places` has each site as a [`Place`].
    pub fn new(
        topologies: &'a BTreeMap<SiteName, Topology>,
        places: &'a BTreeMap<SiteName, Place>,
        measured: &'a HashMap<(SiteName, SiteName), f64>,
    ) -> Self {
        let (inside, mutual) = (HashMap::new(), Graph::new());
        let mut this = Self {
            topologies,
            places,
            measured,
            inside,
            mutual,
            reaches: HashMap::new(),
            routes: HashMap::new(),
            between: HashMap::new(),
        };
        for (site, topology) in topologies {
            let is_inside =
                |place: &Place| matches!(place, Place::Fabric(_)) || *place == places[site];
            for link in topology.links.iter().filter(|link| is_inside(&link.from)) {
                if is_inside(&link.to) {
                    let graph = this.inside.entry(site).or_default();
                    graph.entry(&link.from).or_default().push((&link.to, link.quality));
                    graph.entry(&link.to).or_default().push((&link.from, link.quality));
                } else if let Place::Site(other) = &link.to {
                    let agreed: Vec<_> = this
                        .stated(other, &places[site])
                        .map(|theirs| (&link.to, worse(link.quality, theirs)))
                        .collect();
                    this.mutual.entry(&places[site]).or_default().extend(agreed);
                }
            }
        }
        this
    }

    /// The links that `site` states to another site or to a backbone.
    fn stated(&self, site: &SiteName, to: &'a Place) -> impl Iterator<Item = Quality> + use<'a> {
        let links = self.topologies.get(site).into_iter().flat_map(|topology| &topology.links);
        links.filter(move |link| link.to == *to).map(|link| link.quality)
    }

    fn quality(&self, site: &SiteName, place: &Place) -> Quality {
        let mut places =
            self.topologies.get(site).into_iter().flat_map(|topology| &topology.places);
        places
            .find(|(stated, _)| stated == place)
            .map_or(Quality::default(), |(_, quality)| *quality)
    }

    /// The least latency from one of a site's fabrics to another, with the fabrics' own included.
    fn within(
        &mut self,
        site: &'a SiteName,
        from: &'a Place,
        to: &Place,
        bandwidth: Option<f64>,
    ) -> Option<f64> {
        let start = self.quality(site, from);
        if !carries(&start, bandwidth, true) {
            return None;
        } else if from == to {
            return Some(start.latency.unwrap_or(0.0));
        }
        let key = (site, from, bandwidth.map(f64::to_bits));
        if !self.reaches.contains_key(&key) {
            let cost = |place: &Place, link: &Quality| {
                let own = self.quality(site, place);
                (carries(link, bandwidth, true) && carries(&own, bandwidth, true))
                    .then(|| link.latency.unwrap_or(0.0) + own.latency.unwrap_or(0.0))
            };
            self.reaches.insert(key, reach(self.inside.get(site)?, from, cost));
        }
        self.reaches[&key].get(to).map(|latency| latency + start.latency.unwrap_or(0.0))
    }

    /// The least latency from a machine to the edge of its site.
    fn egress(
        &mut self,
        site: &'a SiteName,
        attachments: &'a [Attachment],
        bandwidth: Option<f64>,
    ) -> Option<f64> {
        let edge = &self.places[site];
        let usable = attachments.iter().filter(|adapter| {
            adapter.is_ethernet && bandwidth.is_none_or(|asked| adapter.rate as f64 >= asked)
        });
        let latencies = usable.filter_map(|adapter| {
            // A fabric that no link ties to the site is taken to be at its edge.
            let is_tied = self.within(site, &adapter.place, edge, None).is_some();
            self.within(
                site,
                &adapter.place,
                if is_tied { edge } else { &adapter.place },
                bandwidth,
            )
        });
        latencies.reduce(f64::min).or(bandwidth.is_none().then_some(0.0))
    }

    fn route(&mut self, a: &'a SiteName, b: &'a SiteName, bandwidth: Option<f64>) -> Route {
        let key = (a, b, bandwidth.map(f64::to_bits));
        if let Some(known) = self.between.get(&key) {
            return *known;
        }
        let (here, there) = (&self.places[a], &self.places[b]);
        let mut ways: Vec<Quality> = Vec::new();
        if self.stated(a, there).next().is_none() || self.stated(b, here).next().is_none() {
            ways.extend(self.stated(a, there).chain(self.stated(b, here)));
        }
        for link in
            self.topologies[a].links.iter().filter(|link| matches!(link.to, Place::Backbone(_)))
        {
            ways.extend(self.stated(b, &link.to).map(|theirs| Quality {
                bandwidth: link.quality.bandwidth.zip(theirs.bandwidth).map(|(x, y)| x.min(y)),
                latency: link.quality.latency.zip(theirs.latency).map(|(x, y)| x + y),
            }));
        }
        ways.retain(|way| carries(way, bandwidth, false));
        let mut relayed = |with_latency: bool| {
            let cost = |_: &Place, link: &Quality| {
                link.latency
                    .or((!with_latency).then_some(0.0))
                    .filter(|_| carries(link, bandwidth, false))
            };
            self.routes
                .entry((a, key.2, with_latency))
                .or_insert_with(|| reach(&self.mutual, here, cost))
                .get(there)
                .copied()
        };
        let stated =
            ways.iter().filter_map(|way| way.latency).chain(relayed(true)).reduce(f64::min);
        let route =
            (bandwidth.is_none() || !ways.is_empty() || relayed(false).is_some()).then_some(stated);
        self.between.insert(key, route);
        route
    }

    pub fn talk(
        &mut self,
        a: (&'a SiteName, &'a [Attachment]),
        b: (&'a SiteName, &'a [Attachment]),
        bounds: Bounds,
    ) -> Talk {
        let Bounds { bandwidth, latency: most } = bounds;
        let is_quick = |latency: f64| {
            if most.is_none_or(|most| latency <= most + SLACK) { Talk::Yes } else { Talk::No }
        };
        if bounds == Bounds::default() {
            return Talk::Yes;
        } else if a.0 == b.0 {
            let fast =
                |adapter: &&Attachment| bandwidth.is_none_or(|asked| adapter.rate as f64 >= asked);
            let pairs =
                a.1.iter().filter(fast).flat_map(|x| b.1.iter().filter(fast).map(move |y| (x, y)));
            let pairs = pairs.filter(|(x, y)| x.is_ethernet == y.is_ethernet || x.place == y.place);
            let best = pairs
                .filter_map(|(x, y)| self.within(a.0, &x.place, &y.place, bandwidth))
                .reduce(f64::min);
            let anyhow = || {
                bandwidth
                    .is_none()
                    .then(|| self.quality(a.0, &self.places[a.0]).latency.unwrap_or(0.0))
            };
            return best.or_else(anyhow).map_or(Talk::No, is_quick);
        }
        let Some(route) = self.route(a.0, b.0, bandwidth) else { return Talk::No };
        let Some((out, into)) =
            self.egress(a.0, a.1, bandwidth).zip(self.egress(b.0, b.1, bandwidth))
        else {
            return Talk::No;
        };
        let measured = || self.measured.get(&(a.0.min(b.0).clone(), a.0.max(b.0).clone())).copied();
        match route.or_else(measured) {
            Some(latency) => is_quick(out + latency + into),
            None if most.is_some() && is_quick(out + into) == Talk::Yes => Talk::IfMeasured,
            None => is_quick(out + into),
        }
    }
}

fn worse(a: Quality, b: Quality) -> Quality {
    Quality {
        bandwidth: a.bandwidth.into_iter().chain(b.bandwidth).reduce(f64::min),
        latency: a.latency.into_iter().chain(b.latency).reduce(f64::max),
    }
}
