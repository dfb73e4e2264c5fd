//! Judging the bills for a home's jobs. Each leg is settled once, and a repeat gets the same verdict.

use super::{Home, Leg, Spec, Try, TryKey};
use crate::{
    Record, Turn,
    ledger::{Bill, Entry, Receipt, Verdict},
};
use gridlore_model::{SiteName, codec, money::Credits, text::stable_hash};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A site's clock may run so much faster than the home's, and have been set by this much.
const CLOCK_DOUBT: (f64, Duration) = (1.1, Duration::from_secs(60));

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settlement {
    pub cost: Credits,
    /// A hash of the receipt.
    receipt: u64,
    dispute: Option<String>,
    /// Whether a second, different receipt has been filed as disputed.
    has_rival: bool,
}

fn fingerprint(receipt: &Receipt) -> u64 {
    stable_hash(codec::encode(0, receipt))
}

fn objection(
    receipt: &Receipt,
    (spec, tried, leg): (&Spec, &Try, &Leg),
    turn: &Turn,
) -> Option<String> {
    let passed = turn.now.saturating_sub(tried.at).mul_f64(CLOCK_DOUBT.0) + CLOCK_DOUBT.1;
    let faults = [
        (receipt.user != spec.ask.user, "it names another user"),
        (receipt.rate != leg.rate, "its rate is not the one that was quoted"),
        (
            receipt.cost != receipt.rate.over(receipt.time),
            "its cost is not its rate times its time",
        ),
        (
            receipt.time > tried.most_time(spec) || receipt.cost > tried.commitment_to(leg, spec),
            "it is for more than the job was allowed",
        ),
        (receipt.time > passed, "it is for more time than has passed"),
    ];
    faults.into_iter().find_map(|(applies, fault)| applies.then(|| fault.into()))
}

impl Home {
    /// Settles a leg that its site says is over. Without a bill, nothing ran.
    pub(super) fn settle(
        &mut self,
        key: TryKey,
        from: &SiteName,
        bill: Option<&Bill>,
        turn: &mut Turn,
    ) -> Option<Verdict> {
        let attempt =
            self.jobs.get(&key.0).filter(|job| key.1 < job.tries.len()).map(|_| self.attempt(key));
        let place = attempt.as_ref().and_then(|_| {
            self.jobs[&key.0].tries[key.1].legs.iter().position(|leg| leg.site == *from)
        });
        let is_genuine = |Bill { receipt, signature }: &Bill| {
            Some(&receipt.attempt) == attempt.as_ref()
                && receipt.provider == *from
                && turn.ledger.notary.is_signed_by(from, receipt, signature)
        };
        // What no attempt stands behind is not filed, or a member could fill the disk.
        let (Some(place), true) = (place, bill.is_none_or(is_genuine)) else {
            return bill.map(|_| {
                Err(format!(
                    "{} knows of no such attempt there, or the signature is not valid",
                    self.site
                ))
            });
        };
        let job = self.jobs.get_mut(&key.0)?;
        let (spec, tried) = (&job.submission.spec, &mut job.tries[key.1]);
        let (before, receipt) =
            (tried.commitment(spec), bill.map_or(0, |bill| fingerprint(&bill.receipt)));
        let (dispute, is_news) = match &mut tried.legs[place].settlement {
            Some(known) if known.receipt == receipt || bill.is_none() => {
                (known.dispute.clone(), false)
            }
            Some(known) => (
                Some("the attempt has been settled already".into()),
                !std::mem::replace(&mut known.has_rival, true),
            ),
            None => {
                let dispute = bill.and_then(|bill| {
                    objection(&bill.receipt, (spec, tried, &tried.legs[place]), turn)
                });
                let cost = bill
                    .filter(|_| dispute.is_none())
                    .map_or(Credits::ZERO, |bill| bill.receipt.cost);
                tried.legs[place].settlement =
                    Some(Settlement { cost, receipt, dispute: dispute.clone(), has_rival: false });
                (dispute, true)
            }
        };
        let verdict = bill
            .map(|bill| dispute.map_or_else(|| Ok(turn.ledger.notary.sign(&bill.receipt)), Err));
        if is_news {
            job.committed = job.committed - before + tried.commitment(spec);
            turn.save(Record::Try(tried.clone()));
            if let Some((bill, verdict)) = bill.cloned().zip(verdict.clone()) {
                turn.ledger.file(Entry { bill, verdict, at: turn.now }, turn.step);
            }
        }
        verdict
    }
}
