//! What a site says about whose jobs it runs, and where.

use crate::{
    SiteName, UserName,
    job::{Ask, Resources},
    text::counted,
    units::format_duration,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{fmt, str::FromStr, time::Duration};

/// Users of other sites whom an admin allows: `*`, `SITE` or `USER@SITE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Guests {
    Everyone,
    Site(SiteName),
    User(UserName),
}

impl Guests {
    pub fn covers(&self, user: &UserName) -> bool {
        match self {
            Self::Everyone => true,
            Self::Site(site) => *site == user.site,
            Self::User(named) => named == user,
        }
    }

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
    /// All of them, through a batch system, or in a testnet with the peer's host standing in for each.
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

/// The most that one job may have at a site, over all its machines there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub time: Option<Duration>,
    pub machines: Option<u32>,
    pub cores: Option<u32>,
    pub gpus: Option<u32>,
}

impl Limits {
    /// On how many machines a job may have these resources.
    pub fn machines_with(&self, each: Resources) -> u32 {
        let cores = self.cores.map(|most| most / each.cores.unwrap_or(1).max(1));
        let gpus = self.gpus.and_then(|most| most.checked_div(each.gpus));
        [self.machines, cores, gpus].into_iter().flatten().min().unwrap_or(u32::MAX)
    }

    /// The first limit that an ask passes: the option that does, and the limit.
    pub fn excess(&self, ask: &Ask) -> Option<(&'static str, String)> {
        let total = |of: fn(&Resources) -> u32| {
            ask.demands
                .iter()
                .map(|demand| u64::from(demand.machines) * u64::from(of(&demand.resources)))
                .sum::<u64>()
        };
        let counts = [
            ("--machines", "machine", self.machines, total(|_| 1)),
            ("--gpus", "GPU", self.gpus, total(|each| each.gpus)),
            ("--cores", "core", self.cores, total(|each| each.cores.unwrap_or(1))),
        ];
        let time = self
            .time
            .filter(|most| *most < ask.limit)
            .map(|most| ("--time", format_duration(most)));
        time.or(counts.into_iter().find_map(|(option, what, most, asked)| {
            most.filter(|most| u64::from(*most) < asked).map(|most| (option, counted(most, what)))
        }))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPolicy {
    pub guests: Vec<Guests>,
    /// Whether the site's own users must be among `guests` too.
    pub lists_own_users: bool,
    pub banned: Vec<Guests>,
    pub runners: Runners,
    pub limits: Limits,
    pub runs_images: bool,
    /// Why it starts no guest's job for the time being.
    pub pause: Option<String>,
    /// How many GPUs of each machine guests never get.
    pub kept_gpus: u32,
    pub prices: crate::money::PriceList,
}

impl JobPolicy {
    /// Whether `site`, whose policy this is, runs the jobs of `user`.
    pub fn admits(&self, site: &SiteName, user: &UserName) -> bool {
        let is_listed = self.guests.iter().any(|guests| guests.covers(user));
        ((user.site == *site && !self.lists_own_users) || is_listed) && self.ban_on(user).is_none()
    }

    pub fn ban_on(&self, user: &UserName) -> Option<&Guests> {
        self.banned.iter().find(|banned| banned.covers(user))
    }
    pub fn pause_for(&self, site: &SiteName, user: &UserName) -> Option<&String> {
        self.pause.as_ref().filter(|_| user.site != *site)
    }

    /// Why `site` does not take an ask, whatever its machines are.
    pub fn refusal(&self, site: &SiteName, ask: &Ask) -> Option<String> {
        let excess =
            || self.limits.excess(ask).map(|(_, most)| format!("it allows a job at most {most}"));
        (!self.admits(site, &ask.user))
            .then(|| format!("it does not take jobs from {}", ask.user))
            .or_else(excess)
            .or_else(|| self.pause_for(site, &ask.user).cloned())
    }
}
