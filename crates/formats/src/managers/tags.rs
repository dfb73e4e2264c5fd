//! Feature tags, as terms of the site's ontology.
//!
//! A tag that the common ontology knows becomes a class of parts under that term. It must then fit
//! every machine that has it: `k10` on a machine without GPUs names a rack, and `turing` on a V100
//! is a mistake. Every other tag becomes a class of machines.

use super::node::{Devices, Hardware};
use gridlore_model::{PartKind, Term, term::gl};
use std::collections::{BTreeMap, HashSet};

/// What readers need to know of the common ontology.
pub trait Lexicon {
    /// The narrowest class of such parts that a text names.
    fn class(&self, kind: PartKind, text: &str) -> Option<Term>;
    /// Whether one part can be of both classes.
    fn agree(&self, a: &Term, b: &Term) -> bool;
    fn feature(&self, name: &str) -> Option<Term>;
}

/// It knows no term.
impl Lexicon for () {
    fn class(&self, _: PartKind, _: &str) -> Option<Term> {
        None
    }

    fn agree(&self, _: &Term, _: &Term) -> bool {
        true
    }

    fn feature(&self, _: &str) -> Option<Term> {
        None
    }
}

pub struct Tags<'a> {
    /// For each tag, what it could stand for, the likeliest first.
    meanings: BTreeMap<&'a str, Vec<(PartKind, Term)>>,
}

/// A machine's parts with their tags, and the tags of the machine itself.
pub struct Placed<'a> {
    pub parts: Vec<(PartKind, Devices, Vec<&'a str>)>,
    pub machine: Vec<&'a str>,
    /// The tags that could not have their likeliest meaning.
    misfits: Vec<&'a str>,
}

impl<'a> Tags<'a> {
    /// A tag that is also the name of a machine is left out, because one IRI cannot be both.
    pub fn new(
        all: impl Iterator<Item = &'a Hardware> + Clone,
        names: &HashSet<String>,
        lexicon: &dyn Lexicon,
    ) -> Self {
        let mut this = Self { meanings: BTreeMap::new() };
        for tag in
            all.clone().flat_map(|hardware| &hardware.tags).filter(|tag| !names.contains(*tag))
        {
            let kinds = [PartKind::Network, PartKind::Cpu, PartKind::Gpu].into_iter();
            let meanings = kinds.filter_map(|kind| Some((kind, lexicon.class(kind, tag)?)));
            this.meanings.entry(tag).or_insert_with(|| meanings.collect());
        }
        loop {
            let misfits: HashSet<&str> =
                all.clone().flat_map(|hardware| this.place(hardware, lexicon).misfits).collect();
            if misfits.is_empty() {
                return this;
            }
            misfits
                .into_iter()
                .filter_map(|tag| this.meanings.get_mut(tag).map(|meanings| meanings.remove(0)))
                .for_each(drop);
        }
    }

    pub fn place(&self, hardware: &'a Hardware, lexicon: &dyn Lexicon) -> Placed<'a> {
        let of = |kind: PartKind, all: &'a [Devices]| {
            all.iter().map(move |devices| (kind, devices.clone(), Vec::new()))
        };
        let cpu = of(PartKind::Cpu, std::slice::from_ref(&hardware.cpu));
        let parts = cpu
            .chain(of(PartKind::Gpu, &hardware.gpus))
            .chain(of(PartKind::Network, &hardware.adapters));
        let mut placed =
            Placed { parts: parts.collect(), machine: Vec::new(), misfits: Vec::new() };
        for (tag, meanings) in
            hardware.tags.iter().filter_map(|tag| Some((&**tag, self.meanings.get(&**tag)?)))
        {
            let Some((kind, class)) = meanings.first() else {
                placed.machine.push(tag);
                continue;
            };
            let mut fits = false;
            for (_, devices, tags) in placed.parts.iter_mut().filter(|(of, ..)| of == kind) {
                let stated = devices
                    .model
                    .iter()
                    .chain(&devices.hints)
                    .filter_map(|text| lexicon.class(*kind, text));
                let mut known =
                    stated.chain(tags.iter().map(|tag| self.meanings[tag][0].1.clone()));
                if known.all(|known| lexicon.agree(&known, class)) {
                    tags.push(tag);
                    fits = true;
                }
            }
            match kind {
                _ if fits => {}
                PartKind::Network => placed.parts.push((*kind, Devices::default(), vec![tag])),
                _ => placed.misfits.push(tag),
            }
        }
        // A switch is taken to be that of the first adapter, and Ethernet is the least likely.
        let is_ethernet = |tags: &[&str]| {
            tags.iter().any(|tag| lexicon.agree(&self.meanings[tag][0].1, &gl::ETHERNET))
        };
        placed.parts.sort_by_key(|(kind, _, tags)| {
            (*kind, *kind == PartKind::Network && is_ethernet(tags))
        });
        placed
    }

    /// Each tag, and the common class that it falls under.
    pub fn definitions(&self) -> impl Iterator<Item = (&'a str, Term)> {
        self.meanings.iter().map(|(tag, meanings)| {
            (*tag, meanings.first().map_or(gl::MACHINE, |(_, class)| class.clone()))
        })
    }
}
