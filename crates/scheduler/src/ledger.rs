//! Receipts and balances. A balance changes only with a receipt that both sides have signed.
//!
//! The site that ran an attempt sends a *bill* with its ending, until the home answers with a
//! verdict. Each side files the receipt in the step that closes its part of the attempt, and so only once.

use crate::{Change, Record, Step, Time};
use gridlore_model::{
    SiteName, UserName,
    job::Attempt,
    money::{Credits, Rate},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};

pub type Signature = [[u8; 32]; 2];

/// Signs for this site, and checks others' signatures.
pub trait Notary: Send {
    fn sign(&self, receipt: &Receipt) -> Signature;
    fn is_signed_by(&self, site: &SiteName, receipt: &Receipt, signature: &Signature) -> bool;
}

/// For one attempt at one site. The attempt's home pays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub attempt: Attempt,
    pub user: UserName,
    pub provider: SiteName,
    /// It is no more than the limit of the tasks that began.
    pub time: Duration,
    /// Over all its machines there.
    pub cores: u64,
    pub gpus: u64,
    pub memory: u64,
    pub rate: Rate,
    pub cost: Credits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bill {
    pub receipt: Receipt,
    pub signature: Signature,
}

/// The home's signature, or why it does not pay.
pub type Verdict = Result<Signature, String>;

/// A receipt as it is kept for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub bill: Bill,
    pub verdict: Verdict,
    pub at: Time,
}

/// Whose use an [`Account`] sums.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Parties {
    pub home: SiteName,
    pub provider: SiteName,
    pub user: UserName,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub receipts: u64,
    pub core_time: Duration,
    pub gpu_time: Duration,
    pub credits: Credits,
    /// These receipts count in none of the others.
    pub disputed: u64,
    pub disputed_credits: Credits,
}

impl Account {
    pub fn plus(self, other: Self) -> Self {
        Self {
            receipts: self.receipts + other.receipts,
            core_time: self.core_time.saturating_add(other.core_time),
            gpu_time: self.gpu_time.saturating_add(other.gpu_time),
            credits: self.credits + other.credits,
            disputed: self.disputed + other.disputed,
            disputed_credits: self.disputed_credits + other.disputed_credits,
        }
    }
}

pub struct Ledger {
    pub(crate) notary: Box<dyn Notary>,
    accounts: BTreeMap<Parties, Account>,
}

impl Ledger {
    pub(crate) fn new(notary: Box<dyn Notary>, accounts: Vec<(Parties, Account)>) -> Self {
        Self { notary, accounts: accounts.into_iter().collect() }
    }

    pub fn accounts(&self) -> impl Iterator<Item = (&Parties, &Account)> {
        self.accounts.iter()
    }

    /// All that `provider` has run for `home`.
    pub fn between(&self, home: &SiteName, provider: &SiteName) -> Account {
        let between = self
            .accounts()
            .filter(|(parties, _)| parties.home == *home && parties.provider == *provider);
        between.fold(Account::default(), |sum, (_, account)| sum.plus(*account))
    }

    pub(crate) fn file(&mut self, entry: Entry, step: &mut Step) {
        let Receipt { attempt, user, provider, time, cores, gpus, cost, .. } = &entry.bill.receipt;
        let parties = Parties {
            home: attempt.job.home.clone(),
            provider: provider.clone(),
            user: user.clone(),
        };
        let of = |count: &u64| time.saturating_mul((*count).try_into().unwrap_or(u32::MAX));
        let more = match entry.verdict {
            Ok(_) => Account {
                receipts: 1,
                core_time: of(cores),
                gpu_time: of(gpus),
                credits: *cost,
                ..Account::default()
            },
            Err(_) => Account { disputed: 1, disputed_credits: *cost, ..Account::default() },
        };
        let account = self.accounts.entry(parties.clone()).or_default();
        *account = account.plus(more);
        step.changes.push(Change::Save(Record::Account(parties, *account)));
        step.receipts.push(entry);
    }
}
