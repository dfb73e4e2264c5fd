//! Short names for the classes, properties and individuals of ontologies.

use crate::SiteName;
use serde::{Deserialize, Serialize};
use smol_str::{SmolStr, format_smolstr};
use std::fmt;

pub const COMMON_NAMESPACE: &str = "urn:gridlore:core#";
pub const SITE_NAMESPACE: &str = "urn:gridlore:site:";

/// An IRI as queries write it: `A100` is common, `lyon:BigMemory` is a site's, and
/// `<http://…>` belongs to a foreign vocabulary.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term(SmolStr);

impl Term {
    pub const fn common(name: &'static str) -> Self {
        Self(SmolStr::new_static(name))
    }

    /// A foreign term, given with its angle brackets.
    pub const fn foreign(bracketed_iri: &'static str) -> Self {
        Self(SmolStr::new_static(bracketed_iri))
    }

    pub fn of_site(site: &SiteName, name: &str) -> Self {
        Self(format_smolstr!("{site}:{name}"))
    }

    pub fn from_iri(iri: &str) -> Self {
        if let Some(name) = iri.strip_prefix(COMMON_NAMESPACE).filter(|name| !name.contains(':')) {
            return Self(name.into());
        }
        let of_site = iri.strip_prefix(SITE_NAMESPACE).and_then(|rest| rest.split_once('#'));
        match of_site.and_then(|(site, name)| Some((site.parse().ok()?, name))) {
            Some((site, name)) => Self::of_site(&site, name),
            None => Self(format_smolstr!("<{iri}>")),
        }
    }

    pub fn iri(&self) -> String {
        if self.is_foreign() {
            return self.0.trim_start_matches('<').trim_end_matches('>').to_owned();
        }
        match self.0.split_once(':') {
            Some((site, name)) => format!("{SITE_NAMESPACE}{site}#{name}"),
            None => format!("{COMMON_NAMESPACE}{}", self.0),
        }
    }

    pub fn is_common(&self) -> bool {
        !self.0.contains(':')
    }

    pub fn is_foreign(&self) -> bool {
        self.0.starts_with('<')
    }

    /// The site whose ontology the term belongs to.
    pub fn owner(&self) -> Option<SiteName> {
        self.0.split_once(':')?.0.parse().ok()
    }

    /// The term without its namespace.
    pub fn name(&self) -> &str {
        if self.is_foreign() {
            return self.0.trim_end_matches('>').rsplit(['#', '/', ':']).next().unwrap_or_default();
        }
        self.0.split_once(':').map_or(&self.0, |(_, name)| name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The common terms that code relies on.
pub mod gl {
    use super::Term;

    pub const MACHINE: Term = Term::common("Machine");
    pub const NAME: Term = Term::common("name");
    pub const HOSTS: Term = Term::common("hosts");
    pub const CORES: Term = Term::common("cores");
    pub const MEMORY: Term = Term::common("memory");
    pub const DISK: Term = Term::common("disk");
    pub const GPUS: Term = Term::common("gpus");
    pub const COUNT: Term = Term::common("count");
    pub const MODEL: Term = Term::common("model");
    pub const HINT: Term = Term::common("hint");
    pub const CAPABILITY: Term = Term::common("capability");
    pub const FEATURE: Term = Term::common("feature");
    pub const BANDWIDTH: Term = Term::common("bandwidth");
    pub const LATENCY: Term = Term::common("latency");
    pub const FABRIC: Term = Term::common("fabric");
    pub const UNIT: Term = Term::common("unit");
    pub const SOFTWARE: Term = Term::common("software");
    pub const CUDA: Term = Term::common("cuda");
    pub const SIZE: Term = Term::common("size");
    pub const PATH: Term = Term::common("path");
    pub const FLAGS: Term = Term::common("flags");
    pub const SITE: Term = Term::common("site");
    pub const LINK: Term = Term::common("link");
    pub const TO: Term = Term::common("to");
    pub const SITE_FABRIC: Term = Term::common("siteFabric");
    pub const ETHERNET: Term = Term::common("Ethernet");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_iri_survives_its_short_form() {
        for (iri, short, name) in [
            ("urn:gridlore:core#A100", "A100", "A100"),
            ("urn:gridlore:site:lyon#Big", "lyon:Big", "Big"),
            ("http://example.org/ns#Node", "<http://example.org/ns#Node>", "Node"),
            ("urn:gridlore:core#lyon:Big", "<urn:gridlore:core#lyon:Big>", "Big"),
        ] {
            let term = Term::from_iri(iri);
            assert_eq!((term.as_str(), term.name(), term.iri().as_str()), (short, name, iri));
        }
        assert_eq!(Term::from_iri("http://example.org/a").owner(), None);
    }
}
