//! Finding the pages that can hold a match.

use crate::{
    Discovery, Routing, Trace, View,
    cache::Item,
    fetch::{Outcome, Wanted},
    lock,
    pages::MAX_NAMES,
};
use gridlore_model::{
    Expr, Shape, SiteName, codec,
    hostlist::natural_order,
    shape::{Packed, Shapes, Thing},
    summary::{Limits, Numbers, Probe},
    text::{some_of, stable_hash},
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

const PAGE_FORMAT: u8 = 1;

#[derive(Debug, Default)]
pub struct Page {
    pub shapes: Vec<Shape>,
    /// For each shape. A scan of these is far quicker than one that follows the shapes' pointers.
    numbers: Vec<Numbers>,
    /// For each shape, a short hash of its first name.
    leads: Vec<u16>,
}

fn lead(name: &str) -> u16 {
    (stable_hash(name.trim_ascii().bytes()) >> 48) as u16
}

impl Page {
    pub(crate) fn encode(shapes: &Shapes) -> Vec<u8> {
        codec::encode(PAGE_FORMAT, shapes)
    }

    /// `share` may put an equal thing, which is in memory already, in the place of each.
    pub(crate) fn decode(bytes: &[u8], share: impl FnOnce(&mut [Arc<Thing>])) -> Option<Self> {
        let mut packed: Packed = codec::decode(PAGE_FORMAT, bytes).ok()?;
        share(&mut packed.things);
        let Shapes(shapes) = packed.try_into().ok()?;
        Some(Self::of(shapes))
    }

    fn of(shapes: Vec<Shape>) -> Self {
        let leads =
            shapes.iter().map(|shape| shape.names.first().map_or(0, |name| lead(name))).collect();
        Self { numbers: shapes.iter().map(Numbers::of).collect(), leads, shapes }
    }

    /// The shapes whose first name may be this one, with their places.
    pub fn led_by(&self, name: &str) -> impl Iterator<Item = (usize, &Shape)> + use<'_> {
        let wanted = lead(name);
        let places = self.leads.iter().enumerate().filter(move |(_, lead)| **lead == wanted);
        places.map(|(place, _)| (place, &self.shapes[place]))
    }

    /// `None` if a shape stands for no machine.
    pub(crate) fn machines(&self) -> Option<usize> {
        self.shapes.iter().map(|shape| Some(shape.names.len()).filter(|count| *count > 0)).sum()
    }

    /// About how much memory it takes.
    pub(crate) fn size(&self) -> usize {
        let size = |shape: &Shape| {
            size_of::<(Shape, Numbers, u16)>()
                + size_of_val(&shape.parts[..])
                + size_of_val(&shape.names[..])
                + 32
        };
        let things = self
            .shapes
            .iter()
            .flat_map(|shape| shape.parts.iter().map(|part| &part.thing).chain([&shape.thing]));
        let things: std::collections::HashMap<_, _> =
            things.map(|thing| (Arc::as_ptr(thing), thing)).collect();
        let entries = things
            .values()
            .map(|thing| 2 + thing.classes.len() + thing.values.len() + 2 * thing.reasons.len());
        self.shapes.iter().map(size).sum::<usize>() + entries.sum::<usize>() * 56
    }
}

/// How much of the federation an answer covers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The members that have no machines on offer: they are down, or out of everyone's reach.
    pub absent: Vec<SiteName>,
    /// Why the answer may lack machines that are on offer. With none, it is complete.
    pub gaps: Vec<String>,
}

impl Coverage {
    pub fn of(view: &View) -> Self {
        Self { absent: view.absent.clone(), gaps: Vec::from_iter(view.doubt.clone()) }
    }

    pub fn is_complete(&self) -> bool {
        self.gaps.is_empty()
    }

    pub fn miss<'a>(&mut self, what: &str, sites: impl IntoIterator<Item = &'a SiteName>) {
        let sites: BTreeSet<&SiteName> = sites.into_iter().collect();
        if !sites.is_empty() {
            self.gaps.push(format!("no holder of {what} of {} answered", some_of(sites, 8)));
        }
    }
}

pub struct Found {
    pub view: Arc<View>,
    /// Every page with a machine for which the filter is true or unknown, and maybe others.
    pub pages: Vec<(SiteName, Arc<Page>)>,
    pub coverage: Coverage,
    limits: Limits,
}

impl Found {
    /// The shapes that their numbers alone do not rule out.
    pub fn candidates(&self) -> impl Iterator<Item = (&SiteName, &Shape)> {
        self.pages
            .iter()
            .flat_map(|(site, page)| self.candidates_on(page).map(move |(_, shape)| (site, shape)))
    }

    /// The candidates of one page, with their places on it.
    pub fn candidates_on<'a>(
        &self,
        page: &'a Page,
    ) -> impl Iterator<Item = (usize, &'a Shape)> + use<'a> {
        let (limits, all) = (self.limits, page.numbers.iter().zip(page.shapes.iter().enumerate()));
        all.filter(move |(numbers, _)| limits.admit(numbers)).map(|(_, shape)| shape)
    }

    /// Makes one shape again of each that was too large for one page.
    pub fn rejoin(&mut self) {
        let is_alike = |a: &Shape, b: &Shape| {
            (a.cores, a.memory, a.disk, &a.parts, &a.thing)
                == (b.cores, b.memory, b.disk, &b.parts, &b.thing)
        };
        let mut large: BTreeMap<SiteName, Vec<Shape>> = BTreeMap::new();
        for (site, page) in &self.pages {
            if let [piece] = &page.shapes[..]
                && piece.names.len() == MAX_NAMES
            {
                let wholes = large.entry(site.clone()).or_default();
                if !wholes.iter().any(|whole| is_alike(whole, piece)) {
                    wholes.push(piece.renamed(Vec::new()));
                }
            }
        }
        for (site, page) in &mut self.pages {
            let Some(wholes) = large.get_mut(site) else { continue };
            let mut others = page.shapes.iter().collect::<Vec<_>>();
            for whole in wholes {
                let pieces = Vec::from_iter(others.extract_if(.., |shape| is_alike(shape, whole)));
                whole
                    .names
                    .extend(pieces.into_iter().flat_map(|piece| piece.names.iter().cloned()));
            }
            if others.len() < page.shapes.len() {
                *page = Page::of(others.into_iter().cloned().collect()).into();
            }
        }
        for (site, mut wholes) in large {
            for whole in &mut wholes {
                let first = (0..whole.names.len())
                    .min_by(|a, b| natural_order(&whole.names[*a], &whole.names[*b]));
                whole.names.swap(0, first.unwrap_or(0));
            }
            self.pages.push((site, Page::of(wholes).into()));
        }
    }
    pub fn shapes(&self) -> impl Iterator<Item = (&SiteName, &Shape)> {
        self.pages
            .iter()
            .flat_map(|(site, page)| page.shapes.iter().map(move |shape| (site, shape)))
    }
}

impl<R: Routing> Discovery<R> {
    pub async fn find(self: &Arc<Self>, filter: &Expr, trace: &mut Trace) -> Found {
        // A peer's first query has the holders filter. One that is asked again keeps whole pages.
        let keeps_pages =
            self.settings.cache_bytes > 0 && (lock(&self.views).is_warm() || *filter == Expr::TRUE);
        let probe = Probe::new(filter);
        let mut view = self.view(trace).await;
        let mut retries = 2;
        loop {
            let listed = view
                .sites()
                .flat_map(|record| record.pages.iter().map(move |page| (&record.site, page)));
            let needed: Vec<_> = listed
                .filter(|(site, page)| page.summary.may_match(site, &probe))
                .map(|(site, page)| (site, &page.blob))
                .collect();
            let outcomes = self
                .fetch(&needed, Wanted::Pages(Some(filter).filter(|_| !keeps_pages)), trace)
                .await;
            let (mut pages, mut missed) = (Vec::with_capacity(needed.len()), Vec::new());
            for ((site, _), outcome) in needed.iter().zip(outcomes) {
                match outcome {
                    Some(Outcome::Got(Item::Page(page))) => pages.push(((*site).clone(), page)),
                    Some(_) => {}
                    None => missed.push(*site),
                }
            }
            // Pages also go missing when their site has just replaced them.
            if !missed.is_empty() && retries > 0 {
                let newer = self.view(trace).await;
                let stamp = |view: &View, site| view.site(site).map(|record| record.stamp);
                if missed.iter().any(|site| stamp(&newer, site) != stamp(&view, site)) {
                    (view, retries) = (newer, retries - 1);
                    continue;
                }
            }
            let mut coverage = Coverage::of(&view);
            coverage.miss("some machines", missed);
            return Found { view, pages, coverage, limits: probe.limits() };
        }
    }
}
