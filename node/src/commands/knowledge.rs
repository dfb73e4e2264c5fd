//! `load`, `unload` and `inspect`.

use crate::{
    console::{Console, Exit},
    show::machines,
};
use gridlore_formats::Source;
use gridlore_knowledge::KnowledgeBase;
use gridlore_model::text::{counted, some_of};
use gridlore_service::{
    Client, Error, Folder, Result,
    api::{Load, Loaded, Match, Matches, Unload},
    json,
};
use serde_json::json;
use std::path::PathBuf;

fn collect(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let sources = gridlore_formats::collect(paths)?;
    if sources.is_empty() {
        let paths = some_of(paths.iter().map(|path| path.display()), 3);
        return Err(Error::bad_input(format!(
            "{paths}: no file there is from a cluster manager, or ends in .ttl, .nt, .rdf, .owl, .xml, .csv, .tsv or .json"
        )));
    }
    Ok(sources)
}

fn report(console: &Console, loaded: &Loaded, headline: String) -> Exit {
    console.warn(&loaded.warnings);
    let warnings: Vec<String> = loaded.warnings.iter().map(ToString::to_string).collect();
    let json = || json!({ "loaded": loaded.added, "removed": loaded.dropped, "total": loaded.machines, "published": loaded.published, "warnings": warnings });
    let unpublished =
        if loaded.published { "" } else { " Its peer will publish them when it starts." };
    console.result(json, || {
        format!("{headline} The site has {}.{unpublished}", counted(loaded.machines, "machine"))
    });
    Exit::SUCCESS
}

pub fn load(console: &Console, folder: &Folder, paths: &[PathBuf], host: bool) -> Result<Exit> {
    let mut sources = if paths.is_empty() { Vec::new() } else { collect(paths)? };
    sources.extend(host.then(gridlore_formats::host::placeholder));
    let loaded = Client::new(folder).call(Load(sources))?;
    let replaced = if loaded.dropped.is_empty() {
        String::new()
    } else {
        format!(", in place of {}", some_of(&loaded.dropped, 3))
    };
    Ok(report(console, &loaded, format!("Loaded {}{replaced}.", counted(loaded.added, "file"))))
}

pub fn unload(console: &Console, folder: &Folder, name: String) -> Result<Exit> {
    let loaded = Client::new(folder).call(Unload(name))?;
    Ok(report(console, &loaded, format!("Removed {}.", some_of(&loaded.dropped, 3))))
}

pub fn inspect(console: &Console, paths: &[PathBuf]) -> Result<Exit> {
    let sources = collect(paths)?;
    if let [script] = &sources[..]
        && gridlore_formats::sbatch::is_script(&script.bytes)
    {
        return super::submission::inspect(console, script);
    }
    let (site, base) = KnowledgeBase::inspect(&sources, &"local".parse().map_err(Error::failed)?)?;
    let (total, mut matches) = (base.machines(), Matches::default());
    base.shapes.into_iter().for_each(|shape| matches.push(Match::at(site.clone()), shape));
    let mut warnings: Vec<String> = base.warnings.iter().map(ToString::to_string).collect();
    if !base.uses.is_empty() {
        warnings.push(format!(
            "terms of {} are used, whose meaning only a running peer can look up",
            some_of(&base.uses, 5)
        ));
    }
    console.warn(&warnings);

    #[derive(serde::Serialize)]
    struct Inspected<'a> {
        total: u64,
        machines: json::Machines<'a>,
        warnings: &'a [String],
    }
    let json = || Inspected { total, machines: json::Machines(&matches), warnings: &warnings };
    console
        .result(json, || machines::table(&matches, false, usize::MAX) + &counted(total, "machine"));
    Ok(Exit::SUCCESS)
}
