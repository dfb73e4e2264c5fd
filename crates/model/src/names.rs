//! Names of sites and users.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{fmt, str::FromStr};

const MAX_SITE_NAME: usize = 48;

/// A site's name, in lower case. It is safe in an IRI, a query, a path and a terminal.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "SmolStr")]
pub struct SiteName(SmolStr);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} cannot name a site: use up to {MAX_SITE_NAME} letters, digits, `-`, `_` and `.`, \
     and start with a letter or a digit"
)]
pub struct BadSiteName(String);

impl SiteName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for SiteName {
    type Err = BadSiteName;

    fn from_str(text: &str) -> Result<Self, BadSiteName> {
        let valid = text.len() <= MAX_SITE_NAME
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if valid {
            Ok(Self(text.to_ascii_lowercase().into()))
        } else {
            Err(BadSiteName(text.into()))
        }
    }
}

impl TryFrom<SmolStr> for SiteName {
    type Error = BadSiteName;

    fn try_from(text: SmolStr) -> Result<Self, BadSiteName> {
        text.parse()
    }
}

impl fmt::Display for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An account at one site, written `user@site`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UserName {
    pub account: SmolStr,
    pub site: SiteName,
}

impl fmt::Display for UserName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.account, self.site)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec;

    #[test]
    fn site_names_ignore_case_and_refuse_what_would_escape() {
        assert_eq!("Lyon".parse::<SiteName>().unwrap().as_str(), "lyon");
        for bad in ["", "..", "a/b", "a b", "a#b", "-a", "a:b", "é", &"a".repeat(49)] {
            assert!(bad.parse::<SiteName>().is_err(), "{bad}");
            assert!(codec::decode::<SiteName>(1, &codec::encode(1, bad)).is_err(), "{bad}");
        }
    }
}
