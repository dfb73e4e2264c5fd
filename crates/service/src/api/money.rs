//! Requests about offers and the ledger.

use super::Submit;

use gridlore_model::{SiteName, money::Credits};
use gridlore_scheduler::{Appraisal, CreditLimits, ledger};
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

/// Asks what would become of a job, and submits nothing.
#[derive(Serialize, Deserialize)]
pub struct Appraise(pub Submit);

#[derive(Debug, Serialize, Deserialize)]
pub struct Appraisals {
    /// Best first.
    pub offers: Vec<Appraisal>,
    pub machines: u32,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GetAccounts;

#[derive(Debug, Serialize, Deserialize)]
pub struct Accounts {
    pub site: SiteName,
    /// Whether they are everyone's, and not only the caller's.
    pub is_whole: bool,
    pub accounts: Vec<(ledger::Parties, ledger::Account)>,
    /// Each bill that its home has not answered.
    pub unconfirmed: Vec<(SiteName, Credits)>,
    pub limits: CreditLimits,
}

#[derive(Serialize, Deserialize)]
pub struct ListReceipts {
    /// Empty for the first page.
    pub after: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipts {
    pub entries: Vec<(SystemTime, ledger::Entry)>,
    pub next: Option<String>,
}
