//! The files behind a TES task's URLs, which lie only where the admin allows.

use super::{
    model::{File, OutputLog, Task},
    script::{fixed_part, inside},
};
use crate::{Peer, settings::Settings};
use gridlore_files::{Entry, Kind, Manifest, Origin, pack, unpack};
use gridlore_model::{UserName, job::Tree};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::path::{Path, PathBuf};
use url::Url;

const NOT_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

pub enum Place {
    /// An allowed folder, and a path below it.
    Local(PathBuf, String),
    Web(Url),
}

pub fn folders(settings: &Settings) -> impl Iterator<Item = &PathBuf> {
    settings.tes.folders.iter().chain(&settings.jobs.shares)
}

pub fn place(settings: &Settings, text: &str) -> Result<Place, String> {
    let url = Url::parse(text).ok();
    let path = url.as_ref().map_or(Some(text.into()), |url| {
        url.to_file_path().ok().filter(|_| url.scheme() == "file")
    });
    let below = |folder: &PathBuf| {
        Some(Place::Local(
            folder.clone(),
            gridlore_files::relative(
                &Path::new(".").join(path.as_ref()?.strip_prefix(folder).ok()?),
            )?,
        ))
    };
    let is_allowed = |url: &Url| {
        let covers = |allowed: Url| {
            allowed.origin() == url.origin()
                && gridlore_files::is_within(url.path(), allowed.path().trim_end_matches('/'))
        };
        // A server may read these as a way up.
        !["%2f", "%5c", "..;", "%2e;", "%25"]
            .iter()
            .any(|trick| url.path().to_lowercase().contains(trick))
            && ["http", "https"].contains(&url.scheme())
            && settings.tes.urls.iter().filter_map(|allowed| Url::parse(allowed).ok()).any(covers)
    };
    let found = folders(settings).find_map(below).or(url.filter(is_allowed).map(Place::Web));
    found.ok_or(format!("{text:?} is in no place that this site allows; its admin lists those in `tes.folders` and `tes.urls`"))
}

pub fn output_place(settings: &Settings, output: &File) -> Result<(PathBuf, String), String> {
    if fixed_part(&output.path) != output.path
        && !output.path_prefix.as_ref().is_some_and(|prefix| output.path.starts_with(prefix))
    {
        return Err(format!(
            "{:?} has a wildcard, so it needs a `path_prefix` that it starts with",
            output.path
        ));
    }
    match place(settings, output.url.as_deref().unwrap_or_default())? {
        Place::Local(folder, below) => Ok((folder, below)),
        Place::Web(url) => Err(format!("{url} cannot be written to; an output is a file URL")),
    }
}

impl Peer {
    /// Reads the inputs into the store, with a script under its name. No link is followed.
    pub(super) fn gather(
        &self,
        user: &UserName,
        task: &Task,
        script: (&str, &str),
    ) -> Result<Tree, String> {
        let (settings, mut all) = (self.settings.borrow().clone(), Manifest::default());
        let mut keep = |chunk, bytes: &[u8]| {
            if self.files.store.has(user, &chunk) {
                Ok(())
            } else {
                self.files.store.put(user, &chunk, bytes)
            }
        };
        let mut texts = vec![(script.0.to_owned(), script.1)];
        for input in task.inputs.iter().flatten() {
            let (path, url) = (inside(&input.path)?, input.url.as_deref().unwrap_or_default());
            if let Some(content) =
                input.content.as_deref().filter(|content| !content.is_empty() || url.is_empty())
            {
                texts.push((path, content));
            } else if let Place::Local(folder, below) = place(&settings, url)? {
                let read = pack(&folder, std::slice::from_ref(&below), Origin::Job, &mut keep)
                    .and_then(|(tree, notes)| Ok((self.files.manifest(user, &tree)?, notes)));
                let (manifest, notes) = read.map_err(|error| format!("{url}: {error}"))?;
                let is_link = manifest
                    .entries
                    .iter()
                    .any(|entry| entry.path == below && matches!(entry.kind, Kind::Link(_)));
                if manifest.entries.is_empty() || is_link || !notes.is_empty() {
                    return Err(format!(
                        "{url} cannot be read: {}",
                        notes.first().map_or("it does not exist, or is a link", String::as_str)
                    ));
                }
                all.entries.extend(
                    manifest.moved(&below, &path).map_err(|error| error.to_string())?.entries,
                );
            }
        }
        for (path, text) in texts {
            let file = gridlore_files::text_file(path, text, &mut keep);
            all.entries.push(file.map_err(|error| error.to_string())?);
        }
        all.entries.sort_by(|a, b| a.path.cmp(&b.path));
        all.entries.dedup();
        gridlore_files::seal(all.entries, &mut keep).map_err(|error| format!("the inputs: {error}"))
    }

    /// Writes one output of what a job has `left`.
    pub(super) fn deliver(
        &self,
        user: &UserName,
        output: &File,
        left: &Manifest,
    ) -> Result<Vec<OutputLog>, String> {
        let ((folder, below), fixed) =
            (output_place(&self.settings.borrow().clone(), output)?, fixed_part(&output.path));
        let mut from = inside(fixed)?;
        let mut own = Manifest {
            entries: left.entries.iter().filter(|entry| entry.is_within(&from)).cloned().collect(),
        };
        if let Some(prefix) = output.path_prefix.as_deref().filter(|_| fixed != output.path) {
            let glob =
                globset::GlobBuilder::new(&output.path.replace('{', "[{]").replace('}', "[}]"))
                    .literal_separator(true)
                    .build()
                    .map_err(|error| error.to_string())?
                    .compile_matcher();
            own.entries.retain(|entry| {
                Path::new(&entry.path["fs".len()..]).ancestors().any(|path| glob.is_match(path))
            });
            own.entries.iter_mut().for_each(|entry| {
                entry.path = format!(
                    "./{}",
                    entry.path["fs".len()..]
                        .strip_prefix(prefix)
                        .unwrap_or_default()
                        .trim_start_matches('/')
                )
            });
            from = ".".into();
        } else if own.entries.is_empty() {
            return Err(format!("the task did not make {}", output.path));
        }
        let moved = own.moved(&from, &below).map_err(|error| error.to_string())?;
        unpack(&moved, &folder, None, &mut |chunk| self.files.store.get(user, chunk))
            .map_err(|error| format!("{} could not be written: {error}", output.path))?;
        let (url, base) = (
            output.url.as_deref().unwrap_or_default(),
            if from == "." { output.path_prefix.as_deref().unwrap_or_default() } else { fixed },
        );
        let log = |entry: &Entry| {
            let Kind::File(chunks) = &entry.kind else { return None };
            let rest = &if below == "." {
                format!("/{}", entry.path)
            } else {
                entry.path[below.len()..].to_owned()
            };
            let join = |start: &str, rest: &str| {
                format!(
                    "{}{rest}",
                    if rest.is_empty() { start } else { start.trim_end_matches('/') }
                )
            };
            let escaped =
                Url::parse(url).map(|_| utf8_percent_encode(rest, NOT_IN_PATHS).to_string());
            let (url, path) = (join(url, escaped.as_ref().unwrap_or(rest)), join(base, rest));
            Some(OutputLog {
                url,
                path,
                size_bytes: chunks
                    .iter()
                    .map(|chunk| u64::from(chunk.length))
                    .sum::<u64>()
                    .to_string(),
            })
        };
        Ok(moved.entries.iter().filter_map(log).collect())
    }
}
