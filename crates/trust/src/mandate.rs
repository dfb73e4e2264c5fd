//! A site's word that another may act for one of its users.

use crate::{Roster, Signable, Signed};
use gridlore_model::{SiteName, UserName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mandate {
    pub user: UserName,
    pub home: SiteName,
    /// In seconds since 1970.
    pub expires: u64,
}

impl Signable for Mandate {
    const PURPOSE: &'static str = "gridlore mandate";
}

impl Signed<Mandate> {
    /// The user for whom `home` may act at `now`.
    pub fn user_of(&self, home: &SiteName, roster: &Roster, now: u64) -> Option<&UserName> {
        let Mandate { user, home: named, expires } = &self.value;
        (named == home && now < *expires && self.is_by(roster.get(&user.site)?.key()))
            .then_some(user)
    }
}
