//! Sending inputs to the peer, and writing outputs here. The peer never opens a user's path.

use super::jobs::patiently;
use crate::console::{Console, Exit, Progress};
use gridlore_files::{
    CHUNK_BYTES, Ignored, Kind, Manifest, Origin, batches, in_parallel, merge, pack, size, unpack,
};
use gridlore_model::{
    SiteName,
    job::{Chunk, Tree},
    text::{counted, some_of},
    units::format_size,
};
use gridlore_service::{
    Client, Context, Error, Folder, Result,
    api::{Bring, Deposit, ListFiles, ListOutputs, Missing, Outputs, ReadChunks},
};
use serde_json::json;
use std::{collections::HashMap, io, path::Path};

/// Only what the peer lacks is sent.
pub fn send(
    console: &Console,
    client: &Client,
    home: &Option<SiteName>,
    paths: &[String],
) -> Result<Tree> {
    let root = Path::new(".");
    let is_whole = paths.iter().any(|path| path == ".");
    let ignored = if is_whole { Ignored::by_git(root) } else { Ignored::default() };
    let mut left_out = if is_whole { ignored.names(root) } else { Vec::new() };
    left_out.retain(|name| !paths.iter().any(|path| name.starts_with(path)));
    if !left_out.is_empty() {
        console.note(&format!(
            "left out by .gitignore: {}",
            some_of(left_out.iter().map(|name| name.display()), 6)
        ));
    }
    let total = size(root, paths, Origin::User(&ignored)).max(1);
    let mut progress = Progress::new(format!("reading {} of inputs", format_size(total)));
    let deposit = |client: &mut Client, batch: Vec<(Chunk, Vec<u8>)>| {
        let missing =
            client.call(Missing(home.clone(), batch.iter().map(|(chunk, _)| *chunk).collect()))?;
        let bodies = batch.into_iter().zip(missing).filter(|(_, is_missing)| *is_missing);
        client.call(Deposit(home.clone(), bodies.map(|((_, bytes), _)| bytes.into()).collect()))
    };
    let packed = in_parallel(
        || client.another(),
        deposit,
        |hand| {
            let (mut batch, mut held, mut done) = (Vec::new(), 0, 0);
            let (tree, _) = pack(root, paths, Origin::User(&ignored), &mut |chunk, bytes| {
                if held + bytes.len() > CHUNK_BYTES {
                    held = 0;
                    hand(std::mem::take(&mut batch))?;
                }
                batch.push((chunk, bytes.into()));
                (held, done) = (held + bytes.len() + 64, done + bytes.len());
                progress.show((done as f64 / total as f64).min(1.0));
                Ok(())
            })?;
            hand(batch).map(|()| tree)
        },
    );
    packed?.map_err(|error| Error::bad_input(format!("--input {error}")))
}
/// Gives the chunks that it was told of, which it asks for a batch at a time.
fn reader<'a>(
    client: &'a mut Client,
    id: &'a str,
    chunks: &'a [Chunk],
) -> impl FnMut(&Chunk) -> io::Result<Vec<u8>> + 'a {
    let (mut rest, mut batch) = (batches(chunks), Vec::new().into_iter());
    move |chunk| {
        if batch.len() == 0 {
            let chunks = rest.next().unwrap_or_default().into();
            batch = client
                .call(ReadChunks { id: id.into(), chunks })
                .map_err(io::Error::other)?
                .into_iter();
        }
        gridlore_files::verified(chunk, batch.next().unwrap_or_default().into_vec())
    }
}

/// Has the job's home get a tree, and returns its list.
fn bring(
    console: &Console,
    client: &mut Client,
    (id, site, tree): (&str, &SiteName, &Tree),
    progress: &mut dyn FnMut(u64),
) -> Result<Manifest> {
    let mut done = Some(0);
    while let Some(from) = done {
        progress(from);
        let bring = || Bring { id: id.into(), site: site.clone(), tree: tree.clone(), done: from };
        done = patiently(console, client, bring).doing("fetch the files")?.0;
    }
    Manifest::read(tree, &mut reader(client, id, &tree.manifest)).doing("fetch the files")
}

/// Returns the names of the files.
fn write(client: &mut Client, id: &str, manifest: Manifest, root: &Path) -> Result<Vec<String>> {
    let chunks: Vec<Chunk> = manifest.chunks().copied().collect();
    unpack(&manifest, root, None, &mut reader(client, id, &chunks)).doing("write the files")?;
    Ok(manifest
        .entries
        .into_iter()
        .filter(|entry| entry.kind != Kind::Folder)
        .map(|entry| entry.path)
        .collect())
}

/// Returns the files that it wrote, and how to exit.
pub fn receive(console: &Console, client: &mut Client, id: &str) -> Result<(Vec<String>, Exit)> {
    let (Outputs { paths, trees, notes, mut gaps }, _) =
        patiently(console, client, || ListOutputs(id.into()))?;
    let total: u64 = trees.iter().map(|(.., tree)| tree.bytes).sum();
    let (mut progress, mut before) =
        (Progress::new(format!("fetching {} of outputs", format_size(total))), 0);
    let (mut manifests, mut read): (Vec<_>, HashMap<Tree, Manifest>) = Default::default();
    let wanted = paths.iter().map(String::as_str).collect();
    for (label, site, tree) in trees {
        let (from, show) = (before, &mut progress);
        before += tree.bytes;
        if !read.contains_key(&tree) {
            let manifest = bring(console, client, (id, &site, &tree), &mut |done| {
                show.show((from + done) as f64 / total.max(1) as f64)
            })?;
            // Another site gets to write only what was asked of it.
            read.insert(tree.clone(), manifest.only(&wanted));
        }
        manifests.push((label, read[&tree].clone()));
    }
    let entries = read.values().flat_map(|manifest| &manifest.entries);
    let present: std::collections::HashSet<&str> = entries.map(|entry| &*entry.path).collect();
    let is_absent = |path: &&String| !present.contains(path.as_str());
    let absent: Vec<_> = paths
        .iter()
        .filter(|path| *path != "." && gaps.is_empty())
        .filter(is_absent)
        .map(|path| format!("the job did not make {path}"))
        .collect();
    let files = write(client, id, merge(manifests).doing("join the outputs")?, Path::new("."))?;
    drop(progress);
    gaps.extend(notes.into_iter().chain(absent));
    console.warn(&gaps);
    Ok((files, if gaps.is_empty() { Exit::SUCCESS } else { Exit::INCOMPLETE }))
}
pub fn fetch(console: &Console, folder: &Folder, id: &str) -> Result<Exit> {
    let (files, exit) = receive(console, &mut Client::new(folder), id)?;
    console.result(
        || json!({ "files": files, "complete": exit == Exit::SUCCESS }),
        || format!("Fetched {}.", counted(files.len(), "file")),
    );
    Ok(exit)
}

pub fn copy(
    console: &Console,
    folder: &Folder,
    (id, rank): (&str, u32),
    path: &str,
    target: &Path,
) -> Result<Exit> {
    let (mut client, number) = (Client::new(folder), fastrand::u64(..));
    let (root, name) = match target.parent().zip(target.file_name()).filter(|_| !target.is_dir()) {
        Some((above, name)) if !target.to_string_lossy().ends_with('/') => {
            (Path::new(".").join(above), name.to_string_lossy())
        }
        _ => (target.into(), path.rsplit('/').next().unwrap_or(path).into()),
    };
    if !root.is_dir() {
        return Err(Error::bad_input(format!("there is no folder {}", root.display())));
    }
    let Outputs { trees, notes, gaps, .. } =
        client.call(ListFiles { id: id.into(), rank, path: path.into(), number })?;
    for (_, site, tree) in trees {
        let mut progress = Progress::new(format!("fetching {}", format_size(tree.bytes)));
        let listed = bring(console, &mut client, (id, &site, &tree), &mut |done| {
            progress.show(done as f64 / tree.bytes.max(1) as f64)
        })?;
        let manifest = listed.moved(path, &name).doing("fetch the files")?;
        drop(progress);
        if !manifest.entries.is_empty() {
            let files = write(&mut client, id, manifest, &root)?;
            console.result(
                || json!({ "files": files, "complete": notes.is_empty() }),
                || format!("Copied {}.", counted(files.len(), "file")),
            );
            return Ok(console.gaps(&notes));
        }
    }
    let cause =
        notes.iter().chain(&gaps).next().map(|cause| format!("; {cause}")).unwrap_or_default();
    Err(Error::failed(format!("job {id} has no {path}{cause}")))
}
