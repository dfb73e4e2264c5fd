//! Gathers a `slurm.conf`, the files that it includes, and the `gres.conf` and `topology.conf` beside
//! it into one text, so that a site can keep and derive it again without them.

use crate::{MAX_SOURCE_BYTES, Problem, Source};
use std::{
    collections::BTreeSet,
    io::Read,
    path::{Path, PathBuf},
};

/// A line that starts so names the file and line that the next one is from.
pub const MARK: &str = "#gridlore: from line ";
const MAX_DEPTH: usize = 16;

/// Whether a text is the main file of a cluster's configuration.
pub fn is_main(text: &str) -> bool {
    let keys = ["clustername", "slurmctldhost", "controlmachine"];
    text.lines().any(|line| {
        line.split_once('=')
            .is_some_and(|(key, _)| keys.contains(&&*key.trim().to_ascii_lowercase()))
    })
}

pub fn is_configuration(text: &str) -> bool {
    let starts = |line: &str| {
        line.trim_start().get(..9).is_some_and(|key| key.eq_ignore_ascii_case("nodename="))
    };
    is_main(text)
        || (text.lines().any(starts) && !text.contains("CPUTot=") && !text.contains("File="))
}

#[derive(Default)]
pub struct Bundle {
    pub text: String,
    /// The files that are in it besides the main one.
    pub taken: BTreeSet<PathBuf>,
    cluster: String,
}

impl Bundle {
    pub fn of(path: &Path, text: &str) -> Result<Self, Problem> {
        let (mut this, folder) = (Self::default(), path.parent().unwrap_or(Path::new("")));
        this.add(&name(path), text, folder, 0)?;
        for beside in ["gres.conf", "topology.conf"]
            .map(|name| folder.join(name))
            .iter()
            .filter(|path| path.is_file())
        {
            this.include(beside, folder, 0)
                .map_err(|cause| Problem::new(beside.display(), 0, cause))??;
        }
        Ok(this)
    }

    fn include(
        &mut self,
        path: &Path,
        folder: &Path,
        depth: usize,
    ) -> std::io::Result<Result<(), Problem>> {
        let (mut bytes, room) = (Vec::new(), MAX_SOURCE_BYTES.saturating_sub(self.text.len()));
        std::fs::File::open(path)?.take(room as u64).read_to_end(&mut bytes)?;
        if bytes.len() == room || depth > MAX_DEPTH {
            return Err(std::io::Error::other(format!(
                "the includes nest more than {MAX_DEPTH} deep, or hold more than {} MiB",
                MAX_SOURCE_BYTES >> 20
            )));
        }
        self.taken.insert(path.canonicalize()?);
        let source = Source::new(&name(path), bytes);
        Ok(source.text().and_then(|text| self.add(&source.name, &text, folder, depth)))
    }

    fn add(&mut self, file: &str, text: &str, folder: &Path, depth: usize) -> Result<(), Problem> {
        self.text += &format!("{MARK}1 of {file}\n");
        for (line, number) in text.lines().zip(1..) {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            match (words.next().map(str::to_ascii_lowercase).unwrap_or_default(), words.next()) {
                (word, Some(named)) if word == "include" => {
                    let named = PathBuf::from(named.replace("%c", &self.cluster));
                    // A configuration that was copied from its cluster has its includes beside it.
                    let beside = folder.join(name(&named));
                    let path = if named.is_absolute() && beside.is_file() {
                        beside
                    } else {
                        folder.join(&named)
                    };
                    let failed = |cause| {
                        Problem::new(
                            file,
                            number,
                            format!("cannot include {}: {cause}", named.display()),
                        )
                    };
                    self.include(&path, folder, depth + 1).map_err(failed)??;
                    self.text += &format!("{MARK}{} of {file}\n", number + 1);
                }
                (word, _) => {
                    word.strip_prefix("clustername=")
                        .into_iter()
                        .for_each(|name| self.cluster = name.into());
                    self.text += line;
                    self.text.push('\n');
                }
            }
        }
        Ok(())
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
