//! The ledger's accounts, summed by site.

use crate::api::Accounts;
use gridlore_model::{SiteName, money::Credits};
use gridlore_scheduler::ledger::Account;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Default)]
pub struct Balance {
    pub earned: Account,
    pub spent: Account,
    /// What the other site has been billed, and has not answered.
    pub unconfirmed: Credits,
}

impl Accounts {
    /// With each other site. What a site's jobs use at that site itself is in none.
    pub fn balances(&self) -> BTreeMap<SiteName, Balance> {
        let mut all: BTreeMap<SiteName, Balance> = BTreeMap::new();
        for (parties, account) in
            self.accounts.iter().filter(|(parties, _)| parties.home != parties.provider)
        {
            let side = match parties.provider == self.site {
                true => &mut all.entry(parties.home.clone()).or_default().earned,
                false => &mut all.entry(parties.provider.clone()).or_default().spent,
            };
            *side = side.plus(*account);
        }
        for (home, cost) in &self.unconfirmed {
            let balance = all.entry(home.clone()).or_default();
            balance.unconfirmed = balance.unconfirmed + *cost;
        }
        all
    }
}
