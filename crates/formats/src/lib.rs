//! Readers of the files that describe a site. Each turns a [`Source`] into RDF, with the line that
//! every triple came from.

mod description;
mod grid5000;
pub mod host;
mod machine;
mod rdf;
mod source;
mod spreadsheet;
pub mod swf;

pub use description::{Description, Problem, site_iri, site_term};
pub use rdf::MAX_TRIPLES;
pub use source::{MAX_SOURCE_BYTES, Source, collect};

use gridlore_model::SiteName;
use oxigraph::io::RdfFormat;

#[derive(Clone, Copy)]
enum Format {
    Rdf(RdfFormat),
    Spreadsheet,
    Json,
}

impl Format {
    fn by_name(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        Some(match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
            "ttl" | "turtle" | "n3" => Self::Rdf(RdfFormat::Turtle),
            "nt" => Self::Rdf(RdfFormat::NTriples),
            "rdf" | "owl" | "xml" | "rdfs" => Self::Rdf(RdfFormat::RdfXml),
            "csv" | "tsv" | "tab" => Self::Spreadsheet,
            "json" => Self::Json,
            _ => return None,
        })
    }

    fn of(name: &str, text: &str) -> Self {
        let mut lines = text.lines().map(str::trim);
        let first =
            lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
        let starts = |openings: &[&str]| {
            let first = first.to_ascii_lowercase();
            openings.iter().any(|opening| first.starts_with(opening))
        };
        let is_xml = starts(&["<?xml", "<!", "<rdf:", "<rdf "]);
        match Self::by_name(name) {
            // Editors save Turtle as `.owl` too.
            Some(Self::Rdf(RdfFormat::RdfXml)) | None
                if !is_xml
                    && starts(&[
                        "@prefix", "@base", "prefix ", "base ", "<urn:", "<http", "_:",
                    ]) =>
            {
                Self::Rdf(RdfFormat::Turtle)
            }
            Some(format) => format,
            None if is_xml => Self::Rdf(RdfFormat::RdfXml),
            None if starts(&["{", "["]) => Self::Json,
            None => Self::Spreadsheet,
        }
    }
}

/// Reads a source as `site`'s.
pub fn read(source: &Source, site: &SiteName) -> Result<Description, Problem> {
    let text = source.text()?;
    let mut description = Description::new(&source.name, site);
    match Format::of(&source.name, &text) {
        Format::Rdf(format) => rdf::read(&text, format, &mut description)?,
        Format::Spreadsheet => spreadsheet::read(&text, &mut description)?,
        Format::Json => grid5000::read(&text, source.folder.is_some(), &mut description)?,
    }
    Ok(description)
}
