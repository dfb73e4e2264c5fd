//! Sending inputs to the peer, and writing outputs here. The peer never opens a user's path.

use super::jobs::patiently;
use crate::console::{Console, Exit, Progress};
use gridlore_files::{
    CHUNK_BYTES, Kind, Manifest, Origin, batches, in_parallel, merge, pack, size, unpack,
};
use gridlore_model::{
    job::{Chunk, Tree},
    text::counted,
    units::format_size,
};
use gridlore_service::{
    Client, Context, Error, Folder, Result,
    api::{Bring, Deposit, ListOutputs, Missing, Outputs, ReadChunks},
};
use serde_json::json;
use std::{collections::HashMap, io, path::Path};

/// Only what the peer lacks is sent.
pub fn send(client: &Client, paths: &[String]) -> Result<Tree> {
    let root = Path::new(".");
    let total = size(root, paths).max(1);
    let mut progress = Progress::new(format!("reading {} of inputs", format_size(total)));
    let deposit = |client: &mut Client, batch: Vec<(Chunk, Vec<u8>)>| {
        let missing = client.call(Missing(batch.iter().map(|(chunk, _)| *chunk).collect()))?;
        let bodies = batch.into_iter().zip(missing).filter(|(_, is_missing)| *is_missing);
        client.call(Deposit(bodies.map(|((_, bytes), _)| bytes.into()).collect()))
    };
    let packed = in_parallel(
        || client.another(),
        deposit,
        |hand| {
            let (mut batch, mut held, mut done) = (Vec::new(), 0, 0);
            let (tree, _) = pack(root, paths, Origin::User, &mut |chunk, bytes| {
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

/// Returns the files that it wrote, and how to exit.
pub fn receive(console: &Console, client: &mut Client, id: &str) -> Result<(Vec<String>, Exit)> {
    let (Outputs { paths, trees, notes, mut gaps }, _) =
        patiently(console, client, || ListOutputs(id.into()))?;
    let total: u64 = trees.iter().map(|(.., tree)| tree.bytes).sum();
    let (mut progress, mut before) =
        (Progress::new(format!("fetching {} of outputs", format_size(total))), 0);
    let (mut manifests, mut read): (Vec<_>, HashMap<Tree, Manifest>) = Default::default();
    for (label, site, tree) in trees {
        let mut done = (!read.contains_key(&tree)).then_some(0);
        while let Some(from) = done {
            progress.show((before + from) as f64 / total.max(1) as f64);
            let bring =
                || Bring { id: id.into(), site: site.clone(), tree: tree.clone(), done: from };
            done = patiently(console, client, bring).doing("fetch the outputs")?.0;
        }
        before += tree.bytes;
        if !read.contains_key(&tree) {
            let mut manifest = Manifest::read(&tree, &mut reader(client, id, &tree.manifest))
                .doing("fetch the outputs")?;
            // Another site gets to write only what was asked of it.
            manifest.entries.retain(|entry| paths.iter().any(|path| entry.is_within(path)));
            read.insert(tree.clone(), manifest);
        }
        manifests.push((label, read[&tree].clone()));
    }
    let is_absent = |path: &&String| {
        !read.values().flat_map(|manifest| &manifest.entries).any(|entry| entry.is_within(path))
    };
    let absent: Vec<_> = paths
        .iter()
        .filter(|path| *path != "." && gaps.is_empty())
        .filter(is_absent)
        .map(|path| format!("the job did not make {path}"))
        .collect();
    let manifest = merge(manifests).doing("join the outputs")?;
    let chunks: Vec<Chunk> = manifest.chunks().copied().collect();
    unpack(&manifest, Path::new("."), None, &mut reader(client, id, &chunks))
        .doing("write the outputs")?;
    drop(progress);
    gaps.extend(notes.into_iter().chain(absent));
    console.warn(&gaps);
    let files = manifest.entries.into_iter().filter(|entry| entry.kind != Kind::Folder);
    Ok((
        files.map(|entry| entry.path).collect(),
        if gaps.is_empty() { Exit::SUCCESS } else { Exit::INCOMPLETE },
    ))
}

pub fn fetch(console: &Console, folder: &Folder, id: &str) -> Result<Exit> {
    let (files, exit) = receive(console, &mut Client::new(folder), id)?;
    console.result(
        || json!({ "files": files, "complete": exit == Exit::SUCCESS }),
        || format!("Fetched {}.", counted(files.len(), "file")),
    );
    Ok(exit)
}
