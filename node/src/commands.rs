//! One module for each family of commands. Each turns arguments into a request, and shows the answer.

pub mod access;
pub mod autonomy;
pub mod demo;
pub mod files;
pub mod find;
pub mod jobs;
pub mod knowledge;
pub mod ledger;
pub mod manual;
pub mod market;
pub mod peer;
pub mod sim;
pub mod site;
pub mod sparql;
pub mod submission;
pub mod terms;
pub mod testnet;
pub mod trace;
pub mod workflow;

use gridlore_formats::Source;
use gridlore_service::{Context, Error, Result};
use std::{fs::File, io::Read, path::Path};

/// Reads one file, which may be gzipped. `what` it should be is for the message.
fn one_file(path: &Path, what: &str) -> Result<Source> {
    let source = gridlore_formats::collect(&[path])?.pop().filter(|source| source.folder.is_none());
    source.ok_or(Error::bad_input(format!("{}: {what} is one file", path.display())))
}

/// Opens an output before the work that fills it, so that a bad path fails at once.
fn create(path: Option<&Path>) -> Result<Option<File>> {
    let open = |path: &Path| {
        File::create(path)
            .map_err(|error| Error::bad_input(format!("cannot write {}: {error}", path.display())))
    };
    path.map(open).transpose()
}

/// An argument, or for `-` what is on standard input.
fn argument_or_input(argument: &str) -> Result<String> {
    if argument != "-" {
        return Ok(argument.into());
    }
    let mut text = String::new();
    std::io::stdin().take(4 << 20).read_to_string(&mut text).doing("read standard input")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
