//! What a site says about whose jobs it runs, and where.

use crate::{SiteName, UserName};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{fmt, str::FromStr};

/// Users of other sites whom an admin allows: `*`, `SITE` or `USER@SITE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Guests {
    Everyone,
    Site(SiteName),
    User(UserName),
}

impl Guests {
    pub fn site(&self) -> Option<&SiteName> {
        match self {
            Self::Everyone => None,
            Self::Site(site) | Self::User(UserName { site, .. }) => Some(site),
        }
    }
}

impl FromStr for Guests {
    type Err = crate::names::BadSiteName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.rsplit_once('@') {
            None if text == "*" => Self::Everyone,
            None => Self::Site(text.parse()?),
            Some(("*", site)) => Self::Site(site.parse()?),
            Some((account, site)) => {
                Self::User(UserName { account: account.into(), site: site.parse()? })
            }
        })
    }
}

impl TryFrom<String> for Guests {
    type Error = crate::names::BadSiteName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Guests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everyone => f.write_str("*"),
            Self::Site(site) => site.fmt(f),
            Self::User(user) => user.fmt(f),
        }
    }
}

impl From<Guests> for String {
    fn from(guests: Guests) -> Self {
        guests.to_string()
    }
}

/// Which of a site's described machines can run jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Runners {
    #[default]
    None,
    /// The one of this name, which is the peer's own host.
    Host(SmolStr),
    /// All of them, with the peer's host standing in for each. This is for testnets.
    All,
}

impl Runners {
    /// The one machine that runs jobs, if only one does.
    pub fn only(&self) -> Option<&SmolStr> {
        if let Self::Host(host) = self { Some(host) } else { None }
    }

    pub fn include(&self, machine: &str) -> bool {
        match self {
            Self::None => false,
            Self::Host(host) => host == machine,
            Self::All => true,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPolicy {
    pub guests: Vec<Guests>,
    pub runners: Runners,
}

impl JobPolicy {
    /// Whether `site`, whose policy this is, runs the jobs of `user`.
    pub fn admits(&self, site: &SiteName, user: &UserName) -> bool {
        let covers = |guests: &Guests| match guests {
            Guests::Everyone => true,
            Guests::Site(allowed) => *allowed == user.site,
            Guests::User(allowed) => allowed == user,
        };
        user.site == *site || self.guests.iter().any(covers)
    }
}
