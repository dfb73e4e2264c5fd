//! The list of a tree's files, and the rules that keep it inside its folder.

use crate::{CHUNK_BYTES, invalid};
use gridlore_model::{
    codec,
    job::{Chunk, Tree},
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::{Component, Path},
};

pub(crate) const FORMAT: u8 = 1;
/// Enough for some 500,000 files, or 3 TB.
pub(crate) const MAX_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    File(Vec<Chunk>),
    Folder,
    Link(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Names joined by `/`.
    pub path: String,
    pub mode: u32,
    pub kind: Kind,
    /// Since 1970. Only checkpoints keep it, because jobs look for their newest.
    pub modified: Option<std::time::Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub entries: Vec<Entry>,
}

/// A path that a user names, as a manifest has it. The folder itself is `.`.
pub fn relative(path: &Path) -> Option<String> {
    let names =
        path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
            Component::Normal(name) => name.to_str(),
            _ => None,
        });
    let joined = names.collect::<Option<Vec<_>>>()?.join("/");
    (!path.as_os_str().is_empty()).then(|| if joined.is_empty() { ".".into() } else { joined })
}

/// Whether a link stays in the tree. It may go up only at its start, where no other link is in the way.
pub(crate) fn stays_inside(path: &str, target: &str) -> bool {
    let mut parts =
        Path::new(target).components().filter(|part| *part != Component::CurDir).peekable();
    let up = std::iter::from_fn(|| parts.next_if_eq(&Component::ParentDir)).count();
    !target.is_empty()
        && up <= path.matches('/').count()
        && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// Whether a path is that folder, or below it.
pub fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Entry {
    pub fn is_within(&self, path: &str) -> bool {
        path == "." || is_within(&self.path, path)
    }
}

impl Manifest {
    /// `source` must verify its chunks.
    pub fn read(
        tree: &Tree,
        source: &mut dyn FnMut(&Chunk) -> io::Result<Vec<u8>>,
    ) -> io::Result<Self> {
        if tree.manifest.len() > MAX_BYTES / CHUNK_BYTES {
            return Err(invalid("the list of files is too long"));
        }
        let mut bytes = Vec::new();
        for chunk in &tree.manifest {
            bytes.extend(source(chunk)?);
        }
        let this: Self = codec::decode(FORMAT, &bytes)?;
        let is_as_stated =
            this.chunks().map(|chunk| u64::from(chunk.length)).sum::<u64>() == tree.bytes;
        this.check().and(
            is_as_stated
                .then_some(this)
                .ok_or_else(|| invalid("the files are not of the stated size")),
        )
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.entries
            .iter()
            .flat_map(|entry| if let Kind::File(chunks) = &entry.kind { &chunks[..] } else { &[] })
    }

    /// What is at or below these paths.
    pub fn only(mut self, paths: &std::collections::HashSet<&str>) -> Self {
        let is_named = |path: &str| {
            path.match_indices('/')
                .map(|(at, _)| &path[..at])
                .chain([path, "."])
                .any(|above| paths.contains(above))
        };
        self.entries.retain(|entry| is_named(&entry.path));
        self
    }

    /// Puts what `other` has at `path` in the place of what this has there, and makes sure that the folder is there.
    pub fn restore(&mut self, path: &str, other: Option<Self>) -> io::Result<()> {
        if let Some(other) = other {
            self.entries.retain(|entry| !entry.is_within(path));
            self.entries.extend(other.entries.into_iter().filter(|entry| entry.is_within(path)));
        }
        if path != "." && self.entries.iter().all(|entry| entry.path != path) {
            self.entries.push(Entry {
                path: path.into(),
                mode: 0o755,
                kind: Kind::Folder,
                modified: None,
            });
        }
        self.check()
    }

    /// Only what is at `path`, under `name`. Links that would then lead out are left out.
    pub fn moved(self, path: &str, name: &str) -> io::Result<Self> {
        let moved =
            self.entries.into_iter().filter(|entry| entry.is_within(path)).filter_map(|entry| {
                let below =
                    Path::new(&entry.path).strip_prefix(path).unwrap_or(Path::new(&entry.path));
                let path = relative(&Path::new(name).join(below)).filter(|path| path != ".")?;
                (!matches!(&entry.kind, Kind::Link(target) if !stays_inside(&path, target)))
                    .then_some(Entry { path, ..entry })
            });
        let this = Self { entries: moved.collect() };
        this.check().map(|()| this)
    }

    pub fn check(&self) -> io::Result<()> {
        let kinds: HashMap<&str, &Kind> =
            self.entries.iter().map(|entry| (&*entry.path, &entry.kind)).collect();
        let is_sound = |Entry { path, kind, .. }: &&Entry| {
            let mut above = path.match_indices('/').filter_map(|(at, _)| kinds.get(&path[..at]));
            path.split('/').all(|name| !["", ".", ".."].contains(&name))
                && above.all(|kind| **kind == Kind::Folder)
                && !matches!(kind, Kind::Link(target) if !stays_inside(path, target))
        };
        match self.entries.iter().find(|entry| !is_sound(entry)) {
            Some(entry) => Err(invalid(format!("{:?} would lead out of the folder", entry.path))),
            None if kinds.len() < self.entries.len() => Err(invalid("a file is listed twice")),
            None if self.chunks().any(|chunk| chunk.length as usize > CHUNK_BYTES) => {
                Err(invalid("a chunk is too large"))
            }
            None => Ok(()),
        }
    }
}

/// Joins the trees of several ranks or tasks. Where they differ on a path, each gets its label after a dot.
pub fn merge(labelled: Vec<(String, Manifest)>) -> io::Result<Manifest> {
    let mut by_path: BTreeMap<String, Vec<(&str, Entry)>> = BTreeMap::new();
    for (label, manifest) in &labelled {
        for entry in &manifest.entries {
            by_path.entry(entry.path.clone()).or_default().push((label, entry.clone()));
        }
    }
    let mut merged = Manifest::default();
    for (path, mut versions) in by_path {
        let agree = versions.iter().all(|(_, entry)| entry.kind == versions[0].1.kind);
        versions.truncate(if agree { 1 } else { usize::MAX });
        merged.entries.extend(versions.into_iter().map(|(label, entry)| match entry.kind {
            _ if agree => entry,
            Kind::Folder => entry,
            _ => Entry { path: format!("{path}.{label}"), ..entry },
        }));
    }
    let mut folders = std::collections::HashSet::new();
    merged.entries.retain(|entry| entry.kind != Kind::Folder || folders.insert(entry.path.clone()));
    merged.check().map(|()| merged)
}
