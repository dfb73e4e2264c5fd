//! Reads files into chunks.

use crate::{
    CHUNK_BYTES, at, chunk, invalid,
    manifest::{Entry, FORMAT, Kind, MAX_BYTES, Manifest, stays_inside},
};
use gridlore_model::{
    codec,
    job::{Chunk, Tree},
};
use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

const MAX_NOTES: usize = 20;

/// What `.gitignore` files leave out of a whole folder, and git's own files.
#[derive(Default, PartialEq)]
pub struct Ignored {
    /// `None` if nothing is left out.
    kept: Option<HashSet<PathBuf>>,
}

impl Ignored {
    pub fn by_git(root: &Path) -> Self {
        // The files of the folders above count only within a repository.
        let is_tracked = root
            .canonicalize()
            .is_ok_and(|real| real.ancestors().any(|above| above.join(".git").exists()));
        let mut walk = ignore::WalkBuilder::new(root);
        walk.standard_filters(false)
            .git_ignore(true)
            .git_exclude(true)
            .parents(is_tracked)
            .require_git(is_tracked);
        let found = walk.filter_entry(|entry| entry.file_name() != ".git").build().flatten();
        Self { kept: Some(found.map(ignore::DirEntry::into_path).collect()) }
    }

    /// What the user has named besides the whole folder is never left out.
    fn keeps(&self, named: &str, path: &Path) -> bool {
        named != "." || self.kept.as_ref().is_none_or(|kept| kept.contains(path))
    }

    /// The uppermost of what is left out.
    pub fn names(&self, root: &Path) -> Vec<PathBuf> {
        let mut names = Vec::new();
        let walk = WalkDir::new(root).sort_by_file_name().into_iter().filter_entry(|entry| {
            let is_kept = self.keeps(".", entry.path());
            names.extend(
                entry
                    .path()
                    .strip_prefix(root)
                    .ok()
                    .filter(|_| !is_kept && entry.file_name() != ".git")
                    .map(Into::into),
            );
            is_kept
        });
        walk.for_each(drop);
        names
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin<'a> {
    /// The user names the paths, so those may be links. Anything that cannot be sent is an error.
    User(&'a Ignored),
    /// A job has left them. No link is followed, and what cannot be
    /// sent is left out with a note.
    Job,
}

impl Origin<'_> {
    fn walk(
        self,
        root: &Path,
        named: &str,
    ) -> impl Iterator<Item = walkdir::Result<walkdir::DirEntry>> {
        let walk = WalkDir::new(root.join(named))
            .follow_root_links(!matches!(self, Self::Job))
            .into_iter();
        walk.filter_entry(move |entry| !matches!(self, Self::User(ignored) if !ignored.keeps(named, entry.path())))
    }
}

pub type Sink<'a> = &'a mut dyn FnMut(Chunk, &[u8]) -> io::Result<()>;

/// About how many bytes [`pack`] will read.
pub fn size(root: &Path, paths: &[String], origin: Origin) -> u64 {
    let found = paths.iter().flat_map(|path| origin.walk(root, path)).flatten();
    found
        .filter_map(|entry| fs::metadata(entry.path()).ok())
        .filter(fs::Metadata::is_file)
        .map(|file| file.len())
        .sum()
}

pub fn cut(mut reader: impl Read, buffer: &mut Vec<u8>, sink: Sink) -> io::Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    loop {
        buffer.clear();
        if reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(buffer)? == 0 {
            return Ok(chunks);
        }
        chunks.push(chunk(buffer));
        sink(chunks[chunks.len() - 1], buffer)?;
    }
}

/// A job on a node that is cut off may still be running, and swap a link in.
pub(crate) fn open(root: &Path, path: &str, origin: Origin) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
    let (flags, rules) =
        (OFlags::NONBLOCK | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    match origin {
        Origin::User(_) => File::open(root.join(path)),
        Origin::Job => Ok(openat2(File::open(root)?, path, flags, Mode::empty(), rules)?.into()),
    }
}

/// `Ok(Err(_))` is something that cannot be sent.
fn entry(
    found: &walkdir::DirEntry,
    (root, path): (&Path, &str),
    origin: Origin,
    buffer: &mut Vec<u8>,
    sink: Sink,
) -> io::Result<Result<Entry, String>> {
    let is_named = origin != Origin::Job && found.depth() == 0;
    let about =
        if is_named { fs::metadata(found.path()) } else { fs::symlink_metadata(found.path()) }?;
    let kind = if about.is_dir() {
        Kind::Folder
    } else if about.is_file() {
        match open(root, path, origin) {
            Ok(file) => Kind::File(cut(file, buffer, sink)?),
            Err(error) => return Ok(Err(error.to_string())),
        }
    } else if about.is_symlink() {
        match fs::read_link(found.path())?.to_str().filter(|target| stays_inside(path, target)) {
            Some(target) => Kind::Link(target.into()),
            None => return Ok(Err("it is a link that leads out of the working folder".into())),
        }
    } else {
        return Ok(Err("it is not a file, a folder or a link".into()));
    };
    Ok(Ok(Entry {
        path: path.into(),
        mode: about.permissions().mode() & 0o777,
        kind,
        modified: None,
    }))
}

/// Gives `sink` every chunk of the files at `paths`, which are as [`crate::relative`] makes them.
pub fn pack(
    root: &Path,
    paths: &[String],
    origin: Origin,
    sink: Sink,
) -> io::Result<(Tree, Vec<String>)> {
    let (mut entries, mut notes, mut buffer) =
        (BTreeMap::new(), Vec::new(), Vec::with_capacity(CHUNK_BYTES));
    let mut leave_out = |path: &Path, cause: String| {
        let said = format!("{}: {cause}", path.strip_prefix(root).unwrap_or(path).display());
        notes.extend((notes.len() < MAX_NOTES).then(|| said.clone()));
        if origin != Origin::Job { Err(invalid(said)) } else { Ok(()) }
    };
    for named in paths {
        let is_behind_link = Path::new(named)
            .ancestors()
            .skip(1)
            .any(|above| above != Path::new("") && root.join(above).is_symlink());
        if origin == Origin::Job && (is_behind_link || crate::relative(Path::new(named)).is_none())
        {
            leave_out(Path::new(named), "it is behind a link".into())?;
            continue;
        }
        for found in origin.walk(root, named) {
            let found = match found {
                Ok(found) => found,
                // The caller knows whether another rank or task made it.
                Err(error) if origin == Origin::Job && error.depth() == 0 => continue,
                Err(error) => {
                    leave_out(
                        error.path().unwrap_or(root),
                        error.io_error().map_or(error.to_string(), ToString::to_string),
                    )?;
                    continue;
                }
            };
            match found
                .path()
                .strip_prefix(root)
                .ok()
                .map(|below| crate::relative(&Path::new(".").join(below)))
            {
                Some(Some(path)) if path == "." || entries.contains_key(&path) => {}
                Some(Some(path)) => match entry(&found, (root, &path), origin, &mut buffer, sink)
                    .map_err(at(Path::new(&path)))?
                {
                    Ok(entry) => _ = entries.insert(path, entry),
                    Err(cause) => leave_out(found.path(), cause)?,
                },
                _ => leave_out(found.path(), "its name is not UTF-8".into())?,
            }
        }
    }
    Ok((seal(entries.into_values().collect(), sink)?, notes))
}

/// A file that holds this text, and may be run.
pub fn text_file(path: String, text: &str, sink: Sink) -> io::Result<Entry> {
    let chunks = cut(text.as_bytes(), &mut Vec::new(), sink)?;
    Ok(Entry { path, mode: 0o755, kind: Kind::File(chunks), modified: None })
}

/// Gives `sink` the chunks of the manifest.
pub fn seal(entries: Vec<Entry>, sink: Sink) -> io::Result<Tree> {
    let manifest = Manifest { entries };
    let (listed, bytes) = (
        codec::encode(FORMAT, &manifest),
        manifest.chunks().map(|chunk| u64::from(chunk.length)).sum(),
    );
    if listed.len() > MAX_BYTES {
        return Err(invalid(format!(
            "the list of the files is larger than {} MiB; send an archive of them",
            MAX_BYTES >> 20
        )));
    }
    manifest.check()?;
    Ok(Tree { manifest: cut(&listed[..], &mut Vec::new(), sink)?, bytes })
}
