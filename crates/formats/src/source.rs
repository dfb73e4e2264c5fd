//! Files as they were loaded, and finding them under the paths that a user names.

use crate::{
    Format, Problem,
    managers::{
        self,
        slurm_files::{self, Bundle},
    },
};
use flate2::read::MultiGzDecoder;
use serde::{Deserialize, Serialize};
use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

/// The most that all of a site's sources may hold together, uncompressed.
pub const MAX_SOURCE_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// The file's name, with its path below `folder` if another file there has that name too.
    pub name: String,
    /// The folder or archive that it was found in, if the user named that and not the file.
    pub folder: Option<String>,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Source {
    pub fn new(name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), folder: None, bytes: bytes.into() }
    }

    pub fn text(&self) -> Result<Cow<'_, str>, Problem> {
        if self.bytes.starts_with(b"PK\x03\x04") || self.bytes.starts_with(b"\xd0\xcf\x11\xe0") {
            let cause = "this is a workbook or a zip file; save the sheet as CSV and load that";
            return Err(Problem::new(&self.name, 0, cause));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&self.bytes);
        match text
            .find(['\0', char::REPLACEMENT_CHARACTER])
            .filter(|at| malformed || text[*at..].starts_with('\0'))
        {
            Some(at) => {
                let line = text[..at].matches('\n').count() as u32 + 1;
                Err(Problem::new(
                    &self.name,
                    line,
                    "this is not UTF-8 text; save the file as UTF-8",
                ))
            }
            None if text.contains('\n') => Ok(text),
            None => Ok(text.replace('\r', "\n").into()),
        }
    }
}

/// Reads the files at `paths`. Of a folder or a tar archive it takes the files whose endings name a
/// known format, and of a folder those that a cluster manager wrote. Hidden ones are left out.
pub fn collect(paths: &[impl AsRef<Path>]) -> Result<Vec<Source>, Problem> {
    let mut collector = Collector { room: MAX_SOURCE_BYTES, found: Vec::new(), files: Vec::new() };
    for path in paths.iter().map(AsRef::as_ref) {
        collector.take(path).map_err(|error| Problem::new(path.display(), 0, error))?;
    }
    collector.bundle()?;
    let mut uses: HashMap<String, usize> = HashMap::new();
    for (source, _) in &collector.found {
        *uses.entry(source.name.clone()).or_default() += 1;
    }
    let named = collector.found.into_iter().map(|(source, path)| match uses[&source.name] {
        1 => source,
        _ => Source { name: path, ..source },
    });
    let mut sources: Vec<Source> = named.collect();
    sources.sort_by(|a, b| a.name.cmp(&b.name));
    sources.dedup_by(|a, b| a.name == b.name && a.bytes == b.bytes);
    match sources.windows(2).find(|pair| pair[0].name == pair[1].name) {
        Some(pair) => {
            Err(Problem::new(&pair[0].name, 0, "two of the files have this name; rename one"))
        }
        None => Ok(sources),
    }
}

struct Collector {
    room: usize,
    /// Each source, and the longer name that tells it from others of its name.
    found: Vec<(Source, String)>,
    /// For each, its own file if it has one.
    files: Vec<Option<PathBuf>>,
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn is_hidden(path: &Path) -> bool {
    path.components().any(|part| matches!(part, std::path::Component::Normal(name) if name.as_encoded_bytes().starts_with(b".")))
}

fn unzipped<'a>(name: &str, reader: impl Read + 'a) -> Box<dyn Read + 'a> {
    let zipped = [".gz", ".tgz"].iter().any(|ending| name.to_ascii_lowercase().ends_with(ending));
    if zipped { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) }
}

/// Of Slurm's configuration only the main file counts, which brings the others.
fn is_from_manager(path: &Path) -> bool {
    let (name, mut head) = (file_name(path).to_ascii_lowercase(), Vec::new());
    let ending = name.trim_end_matches(".gz").rsplit_once('.').map_or("", |(_, ending)| ending);
    let read = |file| unzipped(&name, file).take(256 << 10).read_to_end(&mut head);
    ["", "conf", "txt", "out", "ads", "ldif"].contains(&ending)
        && File::open(path).and_then(read).is_ok()
        && {
            let text = String::from_utf8_lossy(&head);
            slurm_files::is_main(&text)
                || (ending != "conf" && managers::recognise(&text).is_some())
        }
}

impl Collector {
    /// Gives each `slurm.conf` the files that belong to it, which are then no sources of their own.
    fn bundle(&mut self) -> Result<(), Problem> {
        let mut taken = BTreeSet::new();
        for ((source, _), file) in self.found.iter_mut().zip(&self.files) {
            if let (Some(file), None, Ok(text)) =
                (file, Format::by_name(&source.name), source.text())
                && slurm_files::is_configuration(&text)
            {
                let bundle = Bundle::of(file, &text)?;
                taken.extend(bundle.taken);
                source.bytes = bundle.text.into();
            }
        }
        let mut is_taken = self.files.iter().map(|file| {
            !taken.is_empty()
                && file
                    .as_ref()
                    .and_then(|file| file.canonicalize().ok())
                    .is_some_and(|file| taken.contains(&file))
        });
        self.found.retain(|_| is_taken.next() != Some(true));
        Ok(())
    }

    fn take(&mut self, path: &Path) -> io::Result<()> {
        let name = file_name(path);
        if path.is_dir() {
            let folder = file_name(&path.canonicalize()?);
            let walk = walkdir::WalkDir::new(path).follow_links(true).min_depth(1).into_iter();
            for entry in walk.filter_entry(|entry| !is_hidden(entry.file_name().as_ref())) {
                let entry = entry?;
                let below = entry.path().strip_prefix(path).unwrap_or(entry.path());
                if entry.file_type().is_file()
                    && (Format::by_name(&file_name(below)).is_some()
                        || is_from_manager(entry.path()))
                {
                    File::open(entry.path())
                        .and_then(|file| self.add(Some(&folder), below, file, Some(entry.path())))
                        .map_err(|error| {
                            io::Error::other(format!("{}: {error}", below.display()))
                        })?;
                }
            }
        } else if [".tar", ".tar.gz", ".tgz"].iter().any(|ending| name.ends_with(ending)) {
            for entry in tar::Archive::new(unzipped(&name, File::open(path)?)).entries()? {
                let entry = entry?;
                let below = entry.path()?.into_owned();
                let known = Format::by_name(&file_name(&below)).is_some();
                if entry.header().entry_type().is_file() && known && !is_hidden(&below) {
                    self.add(Some(&name), &below, entry, None)?;
                }
            }
        } else {
            self.add(None, name.as_ref(), File::open(path)?, Some(path))?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        folder: Option<&str>,
        path: &Path,
        reader: impl Read,
        file: Option<&Path>,
    ) -> io::Result<()> {
        let (name, mut bytes) = (file_name(path), Vec::new());
        unzipped(&name, reader).take(self.room as u64 + 1).read_to_end(&mut bytes)?;
        self.room = self.room.checked_sub(bytes.len()).ok_or_else(|| {
            io::Error::other(format!("the files hold more than {} MiB", MAX_SOURCE_BYTES >> 20))
        })?;
        let long_name = Path::new(folder.unwrap_or_default()).join(path).to_string_lossy().into();
        self.files.push(file.map(Into::into));
        self.found.push((Source { name, folder: folder.map(Into::into), bytes }, long_name));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_gives_its_descriptions_under_their_shortest_names() {
        let root = tempfile::tempdir().unwrap();
        for file in [
            "lab/a/nodes.csv",
            "lab/b/nodes.csv",
            "lab/a/terms.TTL",
            "lab/README.md",
            "lab/.git/x.json",
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, file).unwrap();
        }
        let sources = collect(&[root.path().join("lab")]).unwrap();
        let names: Vec<_> = sources.iter().map(|source| source.name.as_str()).collect();
        assert_eq!(names, ["lab/a/nodes.csv", "lab/b/nodes.csv", "terms.TTL"]);

        let twins = ["lab/a/nodes.csv", "lab/b/nodes.csv"].map(|file| root.path().join(file));
        assert!(collect(&twins).unwrap_err().cause.contains("rename"));
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(collect(&["/dev/zero"]).unwrap_err().cause.contains("256 MiB"));
    }

    #[test]
    fn text_in_another_encoding_names_its_line() {
        let problem = Source::new("a.csv", b"name\ncaf\xe9\n".to_vec()).text().unwrap_err();
        assert_eq!(problem.to_string(), "a.csv:2: this is not UTF-8 text; save the file as UTF-8");
    }
}
