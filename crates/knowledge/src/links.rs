//! The links and fabrics that a site states.

use crate::{
    graph::{Graph, Node},
    reason::Individual,
};
use gridlore_formats::Problem;
use gridlore_model::{
    SiteName, Term,
    term::{SITE_NAMESPACE, gl},
    topology::{Link, MAX_LINKS, Place, Quality, Topology},
};
use std::collections::HashSet;

pub fn site_of(term: &Term) -> Option<SiteName> {
    term.as_str().strip_prefix('<')?.strip_prefix(SITE_NAMESPACE)?.strip_suffix('>')?.parse().ok()
}

pub fn topology(
    site: &SiteName,
    graph: &Graph,
    individuals: &[Individual],
    warnings: &mut Vec<Problem>,
) -> Result<Topology, Problem> {
    let fabric = Term::common("Fabric");
    let starts_link = |node: Node| individuals[node].linked(gl::LINK).next().is_some();
    let place = |node: Node| {
        let term = graph.name(node)?.clone();
        Some(match site_of(&term) {
            Some(site) => Place::Site(site),
            None if individuals[node].is(&fabric) || term.owner().as_ref() == Some(site) => {
                Place::Fabric(term)
            }
            None => Place::Backbone(term),
        })
    };
    let (mut topology, mut seen) = (Topology::default(), HashSet::new());
    for node in graph.nodes() {
        let quality = |node: Node| {
            let number = |property: Term| match individuals[node].number(property.clone()) {
                Some(number) if number < 0.0 => {
                    Err(graph.problem(graph.origin(node), format!("`{property}` is below 0")))
                }
                number => Ok(number),
            };
            Ok::<_, Problem>(Quality {
                bandwidth: number(gl::BANDWIDTH)?,
                latency: number(gl::LATENCY)?,
            })
        };
        let is_site = graph.name(node).and_then(site_of).is_some();
        if !(starts_link(node) || is_site || individuals[node].is(&fabric)) {
            continue;
        }
        let from = match place(node) {
            Some(from @ Place::Fabric(_)) => from,
            Some(Place::Site(own)) if own == *site => Place::Site(own),
            _ if starts_link(node) => {
                let cause = "a link is not used: a site states only links from itself and from its named fabrics";
                warnings.push(graph.problem(graph.origin(node), cause));
                continue;
            }
            _ => continue,
        };
        if quality(node)? != Quality::default() {
            topology.places.push((from.clone(), quality(node)?));
        }
        for link in individuals[node].linked(gl::LINK) {
            let Some(to) = individuals[link].linked(gl::TO).find_map(place) else {
                warnings.push(graph.problem(
                    graph.origin(link),
                    "a link is not used: its gl:to must name a site, a fabric or a backbone",
                ));
                continue;
            };
            let quality = quality(link)?;
            if seen.insert((
                from.clone(),
                to.clone(),
                quality.bandwidth.map(f64::to_bits),
                quality.latency.map(f64::to_bits),
            )) {
                topology.links.push(Link { from: from.clone(), to, quality });
            }
        }
        if topology.links.len() + topology.places.len() > MAX_LINKS {
            return Err(graph.problem(
                graph.origin(node),
                format!("a site may state at most {MAX_LINKS} links and fabrics"),
            ));
        }
    }
    Ok(topology)
}
