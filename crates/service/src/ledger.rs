//! Signing receipts, and reading the ledger.

use crate::{
    Caller, Peer, Result,
    api::{Accounts, ListReceipts, Receipts},
    database::{Batch, Table},
    scheduling::Origin,
};
use gridlore_model::SiteName;
use gridlore_scheduler::{
    Scheduler,
    ledger::{Entry, Notary, Receipt, Signature},
};
use gridlore_trust::{Roster, SecretKey, Signable, Signed};
use serde::Serialize;
use std::sync::Arc;
use tokio::sync::watch;

/// In order of time.
const RECEIPTS: Table<Entry> = Table::new("receipts");
const PAGE: usize = 4096;

#[derive(Serialize)]
struct Statement<'a>(&'a Receipt);

impl Signable for Statement<'_> {
    const PURPOSE: &'static str = "gridlore receipt";
}

pub struct Keys(pub SecretKey, pub watch::Receiver<Arc<Roster>>);

impl Notary for Keys {
    fn sign(&self, receipt: &Receipt) -> Signature {
        self.0.sign(Statement(receipt)).halves()
    }

    fn is_signed_by(&self, site: &SiteName, receipt: &Receipt, signature: &Signature) -> bool {
        let key = self.1.borrow().get(site).map(|member| *member.key());
        key.is_some_and(|key| Signed::of_halves(Statement(receipt), signature).is_by(&key))
    }
}

pub fn file(entries: Vec<Entry>, batch: &mut Batch) {
    for entry in entries {
        let Receipt { attempt, provider, .. } = &entry.bill.receipt;
        if let Err(cause) = &entry.verdict {
            tracing::warn!(
                "the receipt of {attempt} at {provider} is disputed, and changes no balance: {}",
                gridlore_model::text::printable(cause)
            );
        }
        batch.set(
            &RECEIPTS,
            format!("{:016} {attempt} {provider} {}", entry.at.as_millis(), entry.verdict.is_ok()),
            Some(&entry),
        );
    }
}

impl Peer {
    pub(crate) async fn accounts(&self, caller: &Caller) -> Accounts {
        let (caller, site, limits) =
            (caller.clone(), self.name().clone(), self.settings.borrow().credit.resolved());
        let look = move |scheduler: &Scheduler, _| {
            let accounts =
                scheduler.ledger().accounts().filter(|(parties, _)| caller.may_see(&parties.user));
            let unconfirmed = scheduler.provider().unconfirmed().filter(|receipt| {
                caller.may_see(&receipt.user) && receipt.attempt.job.home != site
            });
            Accounts {
                accounts: accounts.map(|(parties, account)| (parties.clone(), *account)).collect(),
                unconfirmed: unconfirmed
                    .map(|receipt| (receipt.attempt.job.home.clone(), receipt.cost))
                    .collect(),
                limits,
                is_whole: caller.is_admin,
                site,
            }
        };
        self.scheduling.read(look).await
    }

    pub(crate) async fn receipts(
        self: &Arc<Self>,
        caller: &Caller,
        ListReceipts { after }: ListReceipts,
    ) -> Result<Receipts> {
        let page = self
            .blocking(move |peer| peer.scheduling.journal.page(&RECEIPTS, &after, PAGE))
            .await?;
        let (origin, next) =
            (Origin::at(self.scheduling.now()), page.get(PAGE - 1).map(|(key, _)| key.clone()));
        let visible =
            page.into_iter().filter(|(_, entry)| caller.may_see(&entry.bill.receipt.user));
        Ok(Receipts {
            entries: visible.map(|(_, entry)| (origin.instant(entry.at), entry)).collect(),
            next,
        })
    }
}
