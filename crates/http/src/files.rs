//! Jobs' and workflows' files, in and out.

use crate::reply::{Asker, Failure, Outcome};
use axum::{
    body::Body,
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
};
use futures::{StreamExt, stream};
use gridlore_files::{Entry, Kind, Manifest};
use gridlore_model::{
    SiteName,
    job::{Chunk, Tree},
};
use gridlore_service::{
    Error,
    api::{self, Bring, Deposit, ListFiles, ListOutputs, ReadChunks},
};
use serde::Deserialize;
use std::collections::BTreeMap;

/// Puts text files into the store of a home.
pub async fn deposit(
    asker: &Asker,
    home: &Option<SiteName>,
    files: BTreeMap<String, String>,
) -> Result<Option<Tree>, Error> {
    let (mut bodies, mut entries) = (Vec::new(), Vec::new());
    let mut keep = |_, bytes: &[u8]| {
        bodies.push(bytes.to_vec());
        Ok(())
    };
    for (path, text) in files {
        entries.push(gridlore_files::text_file(path, &text, &mut keep).map_err(Error::failed)?);
    }
    let tree = (!entries.is_empty())
        .then(|| gridlore_files::seal(entries, &mut keep))
        .transpose()
        .map_err(Error::bad_input)?;
    for bytes in bodies {
        asker.call(Deposit(home.clone(), vec![bytes.into()])).await?;
    }
    Ok(tree)
}

async fn read(asker: Asker, id: String, chunk: Chunk) -> Result<Vec<u8>, Error> {
    Ok(asker
        .call(ReadChunks { id, chunks: vec![chunk] })
        .await?
        .pop()
        .unwrap_or_default()
        .into_vec())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
    path: String,
}

pub async fn file(
    asker: Asker,
    Path(id): Path<String>,
    Query(Wanted { path }): Query<Wanted>,
) -> Outcome {
    let path = gridlore_files::relative(path.as_ref())
        .ok_or(Error::bad_input("`path` must be inside the working folder"))?;
    let listed = match api::workflow_id(&id) {
        Some(_) => asker.call(ListOutputs(id.clone())).await,
        None => {
            asker
                .call(ListFiles {
                    id: id.clone(),
                    rank: 0,
                    path: path.clone(),
                    number: fastrand::u64(..),
                })
                .await
        }
    };
    for (_, site, tree) in listed.map_err(Failure::of_lookup)?.trees {
        let (mut done, mut parts) = (Some(0), Vec::new());
        while let Some(from) = done {
            done = asker
                .call(Bring { id: id.clone(), site: site.clone(), tree: tree.clone(), done: from })
                .await?;
        }
        for chunk in &tree.manifest {
            parts.push(read(asker.clone(), id.clone(), *chunk).await?);
        }
        let manifest =
            Manifest::read(&tree, &mut |_| Ok(parts.remove(0))).map_err(Error::failed)?;
        if let Some(Entry { kind: Kind::File(chunks), .. }) =
            manifest.entries.into_iter().find(|entry| entry.path == path)
        {
            let bytes =
                stream::iter(chunks).then(move |chunk| read(asker.clone(), id.clone(), chunk));
            return Ok((
                [(header::CONTENT_TYPE, "application/octet-stream")],
                Body::from_stream(bytes),
            )
                .into_response());
        }
    }
    Err(Failure::missing("it has no such file"))
}
