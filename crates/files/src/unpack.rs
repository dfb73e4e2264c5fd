//! Writes a tree into a folder, all or nothing.

use crate::{
    CHUNK_BYTES, at, direct, in_parallel,
    manifest::{Entry, Kind, Manifest},
};
use gridlore_model::job::Chunk;
use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::{PermissionsExt, lchown, symlink},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

/// A file of fewer whole chunks stays in the page cache, for the job to read.
const LARGE: usize = 8;

fn fill(
    mut file: &File,
    chunks: &[Chunk],
    source: &mut dyn FnMut(&Chunk) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let whole = chunks.iter().take_while(|chunk| chunk.length as usize == CHUNK_BYTES).count();
    let (whole, rest) = chunks.split_at(if whole < LARGE { 0 } else { whole });
    if !whole.is_empty() {
        let length = (whole.len() * CHUNK_BYTES) as u64;
        // Writes that make a file longer take turns.
        let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, length);
        direct::set(file, true);
        in_parallel(
            || (),
            |(), (position, bytes): (usize, Vec<u8>)| direct::write(file, position, &bytes),
            |hand| {
                whole
                    .iter()
                    .enumerate()
                    .try_for_each(|(position, chunk)| hand((position, source(chunk)?)))
            },
        )??;
        direct::set(file, false);
        file.seek(SeekFrom::Start(length))?;
    }
    rest.iter().try_for_each(|chunk| file.write_all(&source(chunk)?))
}

fn date(file: &File, modified: Option<Duration>) -> io::Result<()> {
    modified
        .and_then(|since| UNIX_EPOCH.checked_add(since))
        .map_or(Ok(()), |at| file.set_modified(at))
}

/// `source` must verify its chunks. Every file is written beside the folder's own before any takes its place. Nothing is
/// written through a link. With `owner`, all that is made belongs to that account.
pub fn unpack(
    manifest: &Manifest,
    root: &Path,
    owner: Option<u32>,
    source: &mut dyn FnMut(&Chunk) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let is_folder = |entry: &&Entry| entry.kind == Kind::Folder;
    let above = manifest
        .entries
        .iter()
        .flat_map(|entry| entry.path.match_indices('/').map(|(at, _)| &entry.path[..at]));
    let folders: BTreeSet<&str> =
        above.chain(manifest.entries.iter().filter(is_folder).map(|entry| &*entry.path)).collect();
    let files = || manifest.entries.iter().filter(|entry| !is_folder(entry));
    let wanted =
        folders.iter().map(|path| (*path, true)).chain(files().map(|entry| (&*entry.path, false)));
    for (path, is_folder) in wanted {
        if let Some(there) =
            fs::symlink_metadata(root.join(path)).ok().filter(|there| there.is_dir() != is_folder)
        {
            let what = if there.is_symlink() {
                "a link"
            } else if is_folder {
                "a file"
            } else {
                "a folder"
            };
            return Err(io::Error::other(format!("{path}: {what} of that name is in the way")));
        }
    }

    let staging =
        tempfile::Builder::new().prefix(".gridlore-").tempdir_in(root).map_err(at(root))?;
    let staged = |index: usize| staging.path().join(index.to_string());
    let own = |path: &Path| owner.map_or(Ok(()), |owner| lchown(path, Some(owner), Some(owner)));
    for (index, Entry { path, mode, kind, modified }) in files().enumerate() {
        let mut write = || match kind {
            Kind::File(chunks) => {
                let file = File::create_new(staged(index))?;
                fill(&file, chunks, source)?;
                date(&file, *modified)?;
                file.set_permissions(Permissions::from_mode(mode & 0o777))
            }
            Kind::Link(target) => symlink(target, staged(index)),
            Kind::Folder => Ok(()),
        };
        write().and_then(|()| own(&staged(index))).map_err(at(Path::new(path)))?;
    }
    let mut made = BTreeSet::new();
    for folder in folders.iter().filter(|folder| !root.join(folder).exists()) {
        let path = root.join(folder);
        fs::create_dir(&path).and_then(|()| own(&path)).map_err(at(Path::new(folder)))?;
        made.insert(*folder);
    }
    for (index, entry) in files().enumerate() {
        fs::rename(staged(index), root.join(&entry.path)).map_err(at(Path::new(&entry.path)))?;
    }
    let mut modes = manifest.entries.iter().rev().filter(|entry| made.contains(&*entry.path));
    modes.try_for_each(|entry| {
        date(&File::open(root.join(&entry.path))?, entry.modified)?;
        fs::set_permissions(root.join(&entry.path), Permissions::from_mode(entry.mode & 0o777))
    })
}
