//! A job's inputs and outputs.
//!
//! Files are cut into chunks that are named by their hashes, and a *manifest*, itself in chunks,
//! lists them. So a transfer is verified, resumes where it stopped, moves nothing that is there
//! already, and needs memory only for a few chunks and the manifest.

mod direct;
mod manifest;
mod pack;
mod snapshot;
mod store;
mod unpack;

pub use manifest::{Entry, Kind, Manifest, is_within, merge, relative};
pub use pack::{Ignored, Origin, pack, seal, size, text_file};
pub use snapshot::{Copied, Survey};
pub use store::{RESERVE_BYTES, Store, free_bytes, is_full};
pub use unpack::unpack;

use gridlore_model::job::Chunk;
use std::{fmt::Display, io, path::Path};

pub const CHUNK_BYTES: usize = 2 << 20;

pub fn chunk(bytes: &[u8]) -> Chunk {
    Chunk { hash: blake3::hash(bytes).into(), length: bytes.len() as u32 }
}

/// Splits chunks into runs that each fit one message.
pub fn batches(chunks: &[Chunk]) -> impl Iterator<Item = &[Chunk]> {
    let mut rest = chunks;
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = rest.iter().take_while(|chunk| {
            bytes += chunk.length as usize + 64;
            bytes <= CHUNK_BYTES + CHUNK_BYTES / 2
        });
        let batch;
        (batch, rest) = rest.split_at_checked(fitting.count().max(1))?;
        Some(batch)
    })
}

/// Has a few threads `work` on what `feed` hands them, each with a `state` of its own. Their first error stops it.
pub fn in_parallel<T: Send, S, R, E: Send>(
    state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, T) -> Result<(), E> + Sync,
    feed: impl FnOnce(&mut dyn FnMut(T) -> io::Result<()>) -> R,
) -> Result<R, E> {
    const THREADS: usize = 3;
    std::thread::scope(|scope| {
        let worker = |_| {
            let ((sender, items), state, work) = (std::sync::mpsc::sync_channel(1), &state, &work);
            (
                sender,
                scope.spawn(move || {
                    let mut state = state();
                    items.into_iter().try_for_each(|item| work(&mut state, item))
                }),
            )
        };
        let (senders, threads): (Vec<_>, Vec<_>) = (0..THREADS).map(worker).unzip();
        let mut turn = 0;
        let fed = feed(&mut |item| {
            turn += 1;
            senders[turn % THREADS].send(item).map_err(|_| io::ErrorKind::BrokenPipe.into())
        });
        drop(senders);
        threads
            .into_iter()
            .try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .map(|()| fed)
    })
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn invalid(cause: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// Gives back the bytes if they are the chunk's.
pub fn verified(expected: &Chunk, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    (chunk(&bytes) == *expected)
        .then_some(bytes)
        .ok_or_else(|| invalid("a part of the files is damaged"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use gridlore_model::job::Tree;
    use std::{
        collections::HashMap,
        fs,
        os::unix::fs::{PermissionsExt, symlink},
    };

    type Chunks = HashMap<Chunk, Vec<u8>>;

    fn packed(
        root: &Path,
        paths: &[&str],
        origin: Origin,
    ) -> io::Result<(Tree, Vec<String>, Chunks)> {
        let (paths, mut chunks): (Vec<String>, _) =
            (paths.iter().map(|path| (*path).into()).collect(), Chunks::new());
        let (tree, notes) = pack(root, &paths, origin, &mut |chunk, bytes| {
            Ok(_ = chunks.insert(chunk, bytes.into()))
        })?;
        Ok((tree, notes, chunks))
    }

    fn unpacked(tree: &Tree, chunks: &Chunks, to: &Path) -> io::Result<()> {
        let mut source = |chunk: &Chunk| verified(chunk, chunks[chunk].clone());
        unpack(&Manifest::read(tree, &mut source)?, to, None, &mut source)
    }

    #[test]
    fn kinds_modes_and_bytes_arrive_as_they_were() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let large: Vec<u8> = (0..CHUNK_BYTES * 9 + 5).map(|index| (index % 251) as u8).collect();
        fs::create_dir_all(from.path().join("a b/empty")).unwrap();
        for (name, bytes, mode) in
            [(".dot", &b"x"[..], 0o600), ("a b/none", b"", 0o644), ("a b/run", &large, 0o4755)]
        {
            fs::write(from.path().join(name), bytes).unwrap();
            fs::set_permissions(from.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
        symlink("../.dot", from.path().join("a b/link")).unwrap();
        let (tree, _, chunks) =
            packed(from.path(), &["."], Origin::User(&Ignored::default())).unwrap();
        unpacked(&tree, &chunks, to.path()).unwrap();
        let mode = |name| fs::metadata(to.path().join(name)).unwrap().permissions().mode() & 0o7777;
        assert_eq!([mode(".dot"), mode("a b/none"), mode("a b/run")], [0o600, 0o644, 0o755]);
        assert!(
            fs::read(to.path().join("a b/run")).unwrap() == large
                && to.path().join("a b/empty").is_dir()
        );
        assert_eq!(fs::read_link(to.path().join("a b/link")).unwrap(), Path::new("../.dot"));
    }

    #[test]
    fn no_link_leads_out_of_the_folder() {
        let [from, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(outside.path().join("secret"), "key").unwrap();
        fs::create_dir(from.path().join("out")).unwrap();
        symlink(outside.path(), from.path().join("door")).unwrap();
        symlink("../../x", from.path().join("out/up")).unwrap();
        let (tree, notes, _) =
            packed(from.path(), &["out", "door/secret", "door"], Origin::Job).unwrap();
        assert_eq!((tree.bytes, notes.len()), (0, 3), "{notes:?}");
        assert!(
            packed(from.path(), &["out"], Origin::User(&Ignored::default()))
                .unwrap_err()
                .to_string()
                .contains("out/up")
        );
        // A user may name a link, and then means what it leads to.
        assert_eq!(
            packed(from.path(), &["door"], Origin::User(&Ignored::default())).unwrap().0.bytes,
            3
        );
    }

    #[test]
    fn a_manifest_that_would_escape_is_refused() {
        let entry =
            |path: &str, kind| Entry { path: path.into(), mode: 0o644, kind, modified: None };
        let (file, link) = (
            |path| entry(path, Kind::File(Vec::new())),
            |path, to: &str| entry(path, Kind::Link(to.into())),
        );
        for entries in [
            vec![file("../x")],
            vec![file("/x")],
            vec![file("a//x")],
            vec![link("a", "/etc")],
            vec![link("a/b", "../..")],
            vec![link("a", "."), link("b", "a/..")],
            vec![link("a", "."), file("a/x")],
            vec![link("a", "."), file("a")],
        ] {
            assert!(Manifest { entries: entries.clone() }.check().is_err(), "{entries:?}");
        }
    }

    #[test]
    fn a_transfer_that_fails_overwrites_nothing() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for name in ["a", "b"] {
            fs::write(from.path().join(name), format!("new {name}")).unwrap();
            fs::write(to.path().join(name), "old").unwrap();
        }
        let (tree, _, mut chunks) =
            packed(from.path(), &["a", "b"], Origin::User(&Ignored::default())).unwrap();
        chunks.insert(chunk(b"new b"), b"bad b".into());
        assert!(unpacked(&tree, &chunks, to.path()).unwrap_err().to_string().contains("damaged"));
        assert_eq!(
            (fs::read(to.path().join("a")).unwrap(), fs::read_dir(&to).unwrap().count()),
            (b"old".into(), 2)
        );
    }

    #[test]
    fn a_list_of_files_or_a_checkpoint_past_its_limit_is_refused() {
        let long = Entry {
            path: "x".repeat(manifest::MAX_BYTES),
            mode: 0,
            kind: Kind::Folder,
            modified: None,
        };
        assert!(seal(vec![long], &mut |_, _| Ok(())).unwrap_err().to_string().contains("64 MiB"));
        let tree = Tree { manifest: vec![chunk(b""); 33], bytes: 0 };
        assert!(Manifest::read(&tree, &mut |_| unreachable!()).is_err());

        let root = tempfile::tempdir().unwrap();
        (0..=50_000).for_each(|name| fs::write(root.path().join(name.to_string()), "").unwrap());
        let refusal = Survey::take(root.path(), ".", "/job").err().unwrap();
        assert!(refusal.to_string().contains("50000 files"));
    }
}
