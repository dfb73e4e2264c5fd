//! Turtle, N-Triples and RDF/XML. Nothing that a file imports is fetched.

use crate::{Description, Problem};
use gridlore_model::term::SITE_NAMESPACE;
use oxigraph::{
    io::{RdfFormat, RdfParseError, RdfParser},
    model::{BlankNode, NamedOrBlankNode, Term},
};
use std::{cell::Cell, collections::HashMap, io::Read};

pub const MAX_TRIPLES: usize = 10_000_000;
/// The most text that prefixes and XML entities may expand to.
const MAX_EXPANDED_BYTES: usize = 1 << 30;
const MAX_XML_DEPTH: usize = 256;

/// Hands out one line at a time, so that each triple can be told the line that completed it.
struct LineFeed<'a> {
    rest: &'a [u8],
    line: &'a Cell<u32>,
    at_start: bool,
}

impl Read for LineFeed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let window = &self.rest[..self.rest.len().min(buffer.len())];
        let length =
            window.iter().position(|byte| *byte == b'\n').map_or(window.len(), |end| end + 1);
        if length > 0 {
            self.line.set(self.line.get() + u32::from(self.at_start));
            self.at_start = window[length - 1] == b'\n';
        }
        self.rest.read(&mut buffer[..length])
    }
}

pub fn read(text: &str, format: RdfFormat, out: &mut Description) -> Result<(), Problem> {
    if format == RdfFormat::RdfXml {
        check_xml(text, out)?;
    }
    let line = Cell::new(0);
    let parser = RdfParser::from_format(format)
        .with_base_iri(format!("{SITE_NAMESPACE}{}", out.site))
        .map_err(|error| out.problem(error))?;
    let mut blanks: HashMap<BlankNode, BlankNode> = HashMap::new();
    let mut expanded = 0;
    for quad in parser.for_reader(LineFeed { rest: text.as_bytes(), line: &line, at_start: true }) {
        out.line = line.get();
        let mut quad = quad.map_err(|error| syntax_problem(&error, out))?;
        let mut size = |term: &mut Term| match term {
            Term::BlankNode(node) => {
                *node = blanks.entry(node.clone()).or_insert_with(|| out.blank()).clone();
                0
            }
            Term::NamedNode(node) => node.as_str().len(),
            Term::Literal(literal) => literal.value().len() + literal.datatype().as_str().len(),
        };
        let mut subject = Term::from(quad.subject);
        expanded += size(&mut subject) + size(&mut quad.object) + quad.predicate.as_str().len();
        if expanded > MAX_EXPANDED_BYTES || out.triples.len() == MAX_TRIPLES {
            return Err(out.problem(format!(
                "the file holds more than {MAX_TRIPLES} triples or 1 GiB of terms"
            )));
        }
        let subject = NamedOrBlankNode::try_from(subject).map_err(|error| out.problem(error))?;
        out.add(subject, quad.predicate, quad.object);
    }
    Ok(())
}

fn syntax_problem(error: &RdfParseError, out: &Description) -> Problem {
    let RdfParseError::Syntax(syntax) = error else { return out.problem(error) };
    let Some(place) = syntax.location() else { return out.problem(error) };
    let message = syntax.to_string();
    let cause = message.split_once(": ").filter(|(start, _)| start.starts_with("Parser error"));
    let cause = format!(
        "{} (column {})",
        cause.map_or(&*message, |(_, cause)| cause),
        place.start.column + 1
    );
    Problem::new(&out.file, place.start.line as u32 + 1, cause)
}

/// The XML parser expands entities and nests elements without limit, so both are bounded first.
fn check_xml(text: &str, out: &Description) -> Result<(), Problem> {
    let at = |offset: usize, cause: &str| {
        Err(Problem::new(&out.file, text[..offset].matches('\n').count() as u32 + 1, cause))
    };
    let (mut entity_bytes, mut depth) = (0, 0_usize);
    let references = text.matches('&').count();
    for (offset, _) in text.match_indices('<') {
        let tag = text[offset + 1..].split('<').next().unwrap_or_default();
        if tag.starts_with("!ENTITY") {
            // With one reference each, no entity is longer than all of them together.
            let value = text[offset..].split('"').nth(1).unwrap_or_default();
            entity_bytes += value.len();
            if value.matches('&').count() > 1 || entity_bytes * references > MAX_EXPANDED_BYTES {
                return at(offset, "its XML entities expand too far");
            }
        } else if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.starts_with(['!', '?']) && !tag.contains("/>") {
            depth += 1;
            if depth > MAX_XML_DEPTH {
                return at(offset, &format!("its elements nest more than {MAX_XML_DEPTH} deep"));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::{Description, Problem, Source};

    fn read(name: &str, text: &str) -> Result<Description, Problem> {
        crate::read(&Source::new(name, text), &"lab".parse().unwrap())
    }

    const RDF: &str =
        r#"<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:g="urn:g#">"#;

    #[test]
    fn every_syntax_gives_triples_with_their_lines() {
        let xml = format!(
            "{RDF}\n<rdf:Description rdf:about=\"urn:a\">\n<g:p>1</g:p>\n</rdf:Description></rdf:RDF>"
        );
        for (name, text) in [
            ("a.ttl", "@prefix g: <urn:g#> .\n<urn:a>\n g:p \"1\" .\n\n"),
            ("a.owl", "\u{feff}PREFIX g: <urn:g#>\r\n\r\n<urn:a> g:p \"1\" ."),
            ("a.nt", "# one\n\n<urn:a> <urn:g#p> \"1\" .\n"),
            ("a", &xml),
        ] {
            let triples = read(name, text).unwrap().triples;
            let shown: Vec<_> =
                triples.iter().map(|(triple, line)| format!("{line} {triple}")).collect();
            assert_eq!(shown, ["3 <urn:a> <urn:g#p> \"1\""], "{name}");
        }
    }

    #[test]
    fn a_syntax_error_names_file_line_and_cause() {
        let problem =
            read("a.ttl", "<urn:a> <urn:p> 1 .\n<urn:a> df:type 2 .\n").unwrap_err().to_string();
        assert!(problem.starts_with("a.ttl:2: ") && problem.contains("df:"), "{problem}");
        assert_eq!(
            read("a.rdf", &format!("{RDF}\n<g:A>\n</g:B>\n</rdf:RDF>")).unwrap_err().line,
            3
        );
    }

    #[test]
    fn small_files_that_would_expand_or_nest_without_end_are_refused() {
        let entities: String = (1..12)
            .map(|n| format!("<!ENTITY e{n} \"{}\">", format!("&e{};", n - 1).repeat(10)))
            .collect();
        let laughs = format!("<!DOCTYPE r [<!ENTITY e0 \"ha\">{entities}]>{RDF}</rdf:RDF>");
        assert!(read("a.rdf", &laughs).unwrap_err().cause.contains("entities"));
        let deep = format!("{RDF}{}", "<g:A><g:p>".repeat(50_000));
        assert!(read("a.rdf", &deep).unwrap_err().cause.contains("nest"));
    }
}
