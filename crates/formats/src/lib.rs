//! Readers of the files that describe a site. Each turns a [`Source`] into RDF, with the line that
//! every triple came from.

mod description;
mod grid5000;
pub mod host;
mod machine;
mod managers;
mod rdf;
pub mod sbatch;
mod source;
mod spreadsheet;
pub mod swf;

pub use description::{Description, Problem, site_iri, site_term};
pub use managers::{Lexicon, scontrol};
pub use rdf::MAX_TRIPLES;
pub use source::{MAX_SOURCE_BYTES, Source, collect};

use gridlore_model::SiteName;
use oxigraph::io::RdfFormat;

#[derive(Clone, Copy)]
enum Format {
    Rdf(RdfFormat),
    Spreadsheet,
    Json,
    Manager(managers::Reader),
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
        let is_xml = starts(&["<?xml", "<!", "<rdf:", "<rdf ", "<topology", "<classads"]);
        let named = Self::by_name(name);
        let may_be_any = is_xml || (named.is_none() && !starts(&["@prefix", "{", "["]));
        if let Some(reader) = may_be_any.then(|| managers::recognise(text)).flatten() {
            return Self::Manager(reader);
        }
        match named {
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

/// Reads a source as `site`'s, knowing no term of the common ontology.
pub fn read(source: &Source, site: &SiteName) -> Result<Description, Problem> {
    read_knowing(source, site, &())
}

pub fn read_knowing(
    source: &Source,
    site: &SiteName,
    lexicon: &dyn Lexicon,
) -> Result<Description, Problem> {
    let text = source.text()?;
    let mut description = Description::new(&source.name, site);
    match Format::of(&source.name, &text) {
        Format::Rdf(format) => rdf::read(&text, format, &mut description)?,
        Format::Spreadsheet => spreadsheet::read(&text, &mut description)?,
        Format::Manager(reader) => {
            managers::write(reader(&text, &mut description)?, lexicon, &mut description)?
        }
        Format::Json => match managers::read_json(
            &grid5000::parse(&text, &description)?,
            source.folder.is_some(),
            &mut description,
        ) {
            Some(nodes) => managers::write(nodes?, lexicon, &mut description)?,
            None => grid5000::read(&text, source.folder.is_some(), &mut description)?,
        },
    }
    Ok(description)
}
