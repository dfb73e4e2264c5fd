//! A site's chunks. Each user has their own, so nobody can learn or spoil what another has sent.

use crate::{CHUNK_BYTES, direct};
use gridlore_model::{UserName, job::Chunk};
use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

/// So much of the disk is left for the journal.
pub const RESERVE_BYTES: u64 = 64 << 20;
/// A chunk that was used this lately may be part of a transfer that is under way.
const IN_USE: Duration = Duration::from_secs(600);

pub fn free_bytes(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Whether an error says that a disk, a quota or the store is full.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// What a file takes of the disk.
fn cost(length: u64) -> u64 {
    length.next_multiple_of(4096)
}

pub struct Store {
    root: PathBuf,
    pub limit: u64,
    used: AtomicU64,
}

impl Store {
    /// It knows how full it is only once it has been trimmed.
    pub fn new(root: PathBuf, limit: u64) -> Self {
        Self { root, limit, used: AtomicU64::new(0) }
    }

    fn folder(&self, user: &UserName) -> PathBuf {
        self.root.join(&blake3::hash(user.to_string().as_bytes()).to_hex()[..32])
    }

    pub fn path(&self, user: &UserName, chunk: &Chunk) -> PathBuf {
        self.folder(user).join(blake3::Hash::from(chunk.hash).to_hex().as_str())
    }

    /// Asking counts as use.
    pub fn has(&self, user: &UserName, chunk: &Chunk) -> bool {
        File::open(self.path(user, chunk)).is_ok_and(|file| {
            file.metadata().is_ok_and(|about| about.len() == chunk.length.into())
                && file.set_modified(SystemTime::now()).is_ok()
        })
    }

    /// A chunk that is damaged is removed, so that it is sent again.
    pub fn get(&self, user: &UserName, chunk: &Chunk) -> io::Result<Vec<u8>> {
        if !self.has(user, chunk) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "a part of the files is no longer kept",
            ));
        }
        let path = self.path(user, chunk);
        let bytes = if chunk.length as usize == CHUNK_BYTES {
            direct::read(&File::open(&path).inspect(|file| direct::set(file, true))?)
        } else {
            fs::read(&path)
        };
        crate::verified(chunk, bytes?).inspect_err(|_| _ = fs::remove_file(path))
    }
    /// Nothing is synced: whoever reads a chunk verifies it. A full store gives `StorageFull`.
    pub fn put(&self, user: &UserName, chunk: &Chunk, bytes: &[u8]) -> io::Result<()> {
        if self.used.load(Ordering::Relaxed) + cost(bytes.len() as u64) > self.limit {
            return Err(io::Error::new(
                io::ErrorKind::StorageFull,
                "the site's store of files is full; `files.cache` sets its size",
            ));
        }
        self.adopt(user, chunk, bytes)
    }

    /// For what is on the site's disk already, and so may pass the limit until the store is trimmed.
    pub fn adopt(&self, user: &UserName, chunk: &Chunk, bytes: &[u8]) -> io::Result<()> {
        let (folder, cost) = (self.folder(user), cost(bytes.len() as u64));
        DirBuilder::new().mode(0o700).recursive(true).create(&folder)?;
        if free_bytes(&folder) < RESERVE_BYTES + cost {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "the site's disk is full"));
        }
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        if bytes.len() == CHUNK_BYTES {
            direct::set(file.as_file(), true);
            direct::write(file.as_file(), 0, bytes)?;
        } else {
            file.write_all(bytes)?;
        }
        file.persist(self.path(user, chunk))?;
        self.used.fetch_add(cost, Ordering::Relaxed);
        Ok(())
    }

    /// Has a chunk go before others when room is needed, unless it is used again.
    pub fn demote(&self, user: &UserName, chunk: &Chunk, keep: Duration) {
        let long_ago = SystemTime::now() - keep.mul_f64(0.9);
        let _ = File::open(self.path(user, chunk)).and_then(|file| file.set_modified(long_ago));
    }

    /// Returns once all chunks are on disk.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.root)?)?)
    }

    /// Removes what has not been used for `keep`, and then what was used longest ago until a fifth
    /// of the store is free, and some of the disk. What is `pinned` stays.
    pub fn trim(&self, keep: Duration, pinned: &HashSet<PathBuf>) {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let about = |file: fs::DirEntry| {
            let about = file.metadata().ok()?;
            Some((
                about.modified().ok()?.elapsed().unwrap_or_default(),
                cost(about.len()),
                file.path(),
            ))
        };
        let mut files: Vec<_> =
            list(&self.root).flat_map(|user| list(&user.path())).filter_map(about).collect();
        files.sort_unstable();
        let mut used: u64 = files.iter().map(|(_, cost, _)| cost).sum();
        let wanted = (self.limit / 5 * 4)
            .min(used.saturating_sub((16 * RESERVE_BYTES).saturating_sub(free_bytes(&self.root))));
        for (age, cost, path) in files.into_iter().rev().filter(|(.., path)| !pinned.contains(path))
        {
            if (age > keep || (used > wanted && age > IN_USE)) && fs::remove_file(path).is_ok() {
                used -= cost;
            }
        }
        self.used.store(used, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_chunk_is_dropped_and_a_false_length_reads_nothing() {
        let (root, chunk) = (tempfile::tempdir().unwrap(), crate::chunk(b"good"));
        let (store, user) = (
            Store::new(root.path().into(), u64::MAX),
            UserName { account: "ada".into(), site: "s".parse().unwrap() },
        );
        store.put(&user, &chunk, b"good").unwrap();
        store.get(&user, &Chunk { length: 0, ..chunk }).unwrap_err();
        assert_eq!(store.get(&user, &chunk).unwrap(), b"good");
        fs::write(store.path(&user, &chunk), "evil").unwrap();
        assert!(store.get(&user, &chunk).is_err() && !store.has(&user, &chunk));
    }

    #[test]
    fn a_full_store_drops_what_was_used_longest_ago_and_is_not_pinned() {
        let root = tempfile::tempdir().unwrap();
        let (store, [ada, bob]) = (
            Store::new(root.path().into(), 3 * 4096),
            ["ada", "bob"]
                .map(|name| UserName { account: name.into(), site: "s".parse().unwrap() }),
        );
        let chunks = [b"1", b"2", b"3"].map(|bytes| crate::chunk(bytes));
        for (chunk, hours) in chunks.iter().zip([9, 8, 7]) {
            store.put(&ada, chunk, b"x").unwrap();
            File::open(store.path(&ada, chunk))
                .unwrap()
                .set_modified(SystemTime::now() - Duration::from_secs(hours * 3600))
                .unwrap();
        }
        assert_eq!(
            store.put(&bob, &chunks[0], b"x").unwrap_err().kind(),
            io::ErrorKind::StorageFull
        );
        store.trim(Duration::MAX, &[store.path(&ada, &chunks[0])].into());
        assert_eq!(
            (chunks.map(|chunk| store.has(&ada, &chunk)), store.has(&bob, &chunks[0])),
            ([true, false, true], false)
        );
    }
}
