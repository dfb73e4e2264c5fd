//! Copies a folder that a job may be writing to, as it was at one moment or not at all.
//!
//! A survey opens the files, so the job may delete or replace them while they are read.

use crate::{
    Origin, at, invalid,
    manifest::{Entry, Kind, relative, stays_inside},
    pack::{Sink, cut, open, seal},
};
use gridlore_model::job::Tree;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};
use walkdir::WalkDir;

const MAX_FILES: usize = 50_000;

/// Further files are opened when they are read, which fails the copy if they have changed.
const MAX_HELD: usize = 256;

/// A file that was changed less long before it was surveyed could change again and keep its stamp.
const SETTLED: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: u64,
    length: u64,
    modified: Duration,
}

impl Stamp {
    fn of(about: &Metadata) -> Self {
        let modified = about.modified().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Self { inode: about.ino(), length: about.len(), modified: modified.unwrap_or_default() }
    }
}

/// What the last copy had, so that only what has changed is read again.
#[derive(Default)]
pub struct Copied(BTreeMap<String, (Option<Stamp>, Entry)>);

pub struct Survey {
    found: BTreeMap<String, (Stamp, Entry, Option<File>)>,
    at: Duration,
    root: PathBuf,
}

impl Survey {
    /// `seen_as` is what the job calls `root`, which its links may begin with.
    pub fn take(root: &Path, folder: &str, seen_as: &str) -> io::Result<Self> {
        let (mut found, at_start) = (BTreeMap::new(), gridlore_model::wall_clock());
        let above = Path::new(folder).ancestors().take_while(|above| *above != Path::new(""));
        if above.map(|above| root.join(above)).any(|path| path.is_symlink()) {
            return Err(invalid(format!("{folder} is behind a link")));
        }
        for item in WalkDir::new(root.join(folder)).follow_root_links(false) {
            let item = item?;
            let below = item.path().strip_prefix(root).unwrap_or(item.path());
            let path = relative(&Path::new(".").join(below))
                .ok_or_else(|| invalid(format!("the name of {below:?} is not UTF-8")))?;
            let file = item
                .file_type()
                .is_file()
                .then(|| open(root, &path, Origin::Job))
                .transpose()
                .map_err(at(below))?;
            let about =
                file.as_ref().map_or_else(|| fs::symlink_metadata(item.path()), File::metadata)?;
            let kind = if about.is_symlink() {
                let target = fs::read_link(item.path())?;
                let up = "../".repeat(path.matches('/').count());
                let target = target
                    .strip_prefix(seen_as)
                    .map_or(target.clone(), |inside| Path::new(&up).join(inside));
                target
                    .to_str()
                    .filter(|target| stays_inside(&path, target))
                    .map(|target| Kind::Link(target.into()))
            } else if about.is_file() {
                file.is_some().then(|| Kind::File(Vec::new()))
            } else {
                (about.is_dir() && path != ".").then_some(Kind::Folder)
            };
            let file = file.filter(|_| found.len() < MAX_HELD);
            let (stamp, mode) = (Stamp::of(&about), about.mode() & 0o777);
            let entry = kind.map(|kind| Entry {
                path: path.clone(),
                mode,
                kind,
                modified: Some(stamp.modified),
            });
            found.extend(entry.map(|entry| (path, (stamp, entry, file))));
            if found.len() > MAX_FILES {
                return Err(invalid(format!("{folder} has more than {MAX_FILES} files")));
            }
        }
        Ok(Self { found, at: at_start, root: root.into() })
    }

    fn stamps(&self, except: &BTreeSet<String>) -> impl Iterator<Item = (&String, Stamp)> {
        self.found
            .iter()
            .filter(|(path, _)| !except.contains(*path))
            .map(|(path, (stamp, ..))| (path, *stamp))
    }

    pub fn is_like(&self, other: &Self, except: &BTreeSet<String>) -> bool {
        self.stamps(except).eq(other.stamps(except))
    }

    pub fn is_copied(&self, copied: &Copied) -> bool {
        let known = copied.0.iter().map(|(path, (stamp, _))| (path, *stamp));
        known.eq(self.found.iter().map(|(path, (stamp, ..))| (path, Some(*stamp))))
    }

    pub fn inode_of(&self, path: &str) -> Option<u64> {
        self.found.get(path).map(|(stamp, ..)| stamp.inode)
    }

    /// Whether a file is shorter than when it was last copied.
    pub fn has_shrunk(&self, path: &str, last: &Copied) -> bool {
        let Some((_, Entry { kind: Kind::File(chunks), .. })) = last.0.get(path) else {
            return false;
        };
        self.found.get(path).is_some_and(|(stamp, ..)| {
            stamp.length < chunks.iter().map(|chunk| u64::from(chunk.length)).sum()
        })
    }

    pub fn has_files(&self) -> bool {
        self.found.values().any(|(_, entry, _)| matches!(entry.kind, Kind::File(_)))
    }

    /// The file that was changed last, and when.
    pub fn newest(&self, except: &BTreeSet<String>) -> Option<(String, Duration)> {
        let files = self
            .stamps(except)
            .filter(|(path, _)| matches!(self.found[*path].1.kind, Kind::File(_)));
        files
            .max_by_key(|(_, stamp)| stamp.modified)
            .map(|(path, stamp)| (path.clone(), stamp.modified))
    }

    /// For how long nothing had changed.
    pub fn quiet(&self, except: &BTreeSet<String>) -> Duration {
        self.stamps(except)
            .map(|(_, stamp)| self.at.abs_diff(stamp.modified))
            .min()
            .unwrap_or(Duration::MAX)
    }

    /// `None` if a file was rewritten meanwhile. Those that are `unfinished` stay as they were last
    /// copied, and `logs`, which only grow, are cut where the survey found them.
    pub fn copy(
        self,
        last: &Copied,
        [unfinished, logs]: [&BTreeSet<String>; 2],
        sink: Sink,
    ) -> io::Result<Option<(Tree, Copied)>> {
        let (mut copied, mut buffer) = (Copied::default(), Vec::new());
        for (path, (stamp, mut entry, file)) in self.found {
            let known = last.0.get(&path);
            if unfinished.contains(&path) {
                copied.0.extend(known.map(|known| (path, known.clone())));
                continue;
            } else if let Kind::File(_) = entry.kind {
                entry.kind = match known {
                    Some((old, same)) if *old == Some(stamp) => same.kind.clone(),
                    _ => {
                        let file = file.map_or_else(|| open(&self.root, &path, Origin::Job), Ok)?;
                        let chunks = cut((&file).take(stamp.length), &mut buffer, sink)?;
                        let read: u64 = chunks.iter().map(|chunk| u64::from(chunk.length)).sum();
                        if read != stamp.length
                            || (Stamp::of(&file.metadata()?) != stamp && !logs.contains(&path))
                        {
                            return Ok(None);
                        }
                        Kind::File(chunks)
                    }
                };
            }
            copied.0.insert(
                path,
                ((self.at.abs_diff(stamp.modified) > SETTLED).then_some(stamp), entry),
            );
        }
        let entries = copied.0.values().map(|(_, entry)| entry.clone()).collect();
        Ok(Some((seal(entries, sink)?, copied)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_reads_what_has_changed_and_gives_up_on_a_file_that_is_rewritten() {
        let (root, none) = (tempfile::tempdir().unwrap(), BTreeSet::new());
        let write = |name: &str, text: &str, second: u64| {
            let path = root.path().join("c").join(name);
            fs::write(&path, text).unwrap();
            File::open(path)
                .unwrap()
                .set_modified(UNIX_EPOCH + Duration::from_secs(second))
                .unwrap();
        };
        let survey = || Survey::take(root.path(), "c", "/job").unwrap();
        let copy = |survey: Survey, last: &Copied| {
            let mut read = Vec::new();
            let copied = survey.copy(last, [&none; 2], &mut |_, bytes| {
                read.push(String::from_utf8_lossy(bytes).into_owned());
                Ok(())
            });
            read.pop();
            copied.unwrap().map(|(_, copied)| (read.join(" "), copied))
        };
        fs::create_dir(root.path().join("c")).unwrap();
        std::os::unix::fs::symlink("/job/c/a", root.path().join("c/latest")).unwrap();
        write("a", "one", 1);
        write("b", "two", 1);
        let (read, first) = copy(survey(), &Copied::default()).unwrap();
        assert_eq!(
            (&*read, &first.0["c/latest"].1.kind),
            ("one two", &Kind::Link("../c/a".into()))
        );

        write("b", "new", 2);
        let before_deletion = survey();
        fs::remove_file(root.path().join("c/b")).unwrap();
        assert_eq!(copy(before_deletion, &first).unwrap().0, "new");

        write("a", "old", 3);
        let before_rewrite = survey();
        write("a", "odd", 4);
        assert!(copy(before_rewrite, &first).is_none());
    }
}
