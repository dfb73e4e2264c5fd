//! What a site keeps on disk: its own jobs and their attempts, others' tickets and runs, and accounts.

use crate::{
    Run, TicketId, Time, Try,
    home::Submission,
    ledger::{Account, Parties},
    provider::Filed,
};
use gridlore_model::job::Attempt;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Submission(Submission),
    Try(Try),
    Ticket(Filed),
    Run(Run),
    Account(Parties, Account),
}

/// A record replaces the one of the same key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Submission(u64),
    Try(u64, u32),
    Ticket(TicketId),
    Run(Attempt),
    Account(Parties),
}

#[derive(Debug)]

pub enum Change {
    Save(Record),
    Forget(Key),
}

impl Change {
    pub fn into_entry(self) -> (Key, Option<Record>) {
        let record = match self {
            Self::Forget(key) => return (key, None),
            Self::Save(record) => record,
        };
        let key = match &record {
            Record::Submission(submission) => Key::Submission(submission.number),
            Record::Try(tried) => Key::Try(tried.job, tried.number),
            Record::Ticket(filed) => Key::Ticket(filed.ticket.id.clone()),
            Record::Run(run) => Key::Run(run.attempt.clone()),
            Record::Account(parties, _) => Key::Account(parties.clone()),
        };
        (key, Some(record))
    }

    pub fn is_of_own_job(&self) -> bool {
        matches!(self, Self::Save(Record::Submission(_) | Record::Try(_)))
    }
}

impl Record {
    /// A moment that had passed when it was written.
    pub fn time(&self) -> Time {
        match self {
            Self::Submission(submission) => submission.at,
            Self::Try(tried) => tried.ended_at().unwrap_or(tried.at),
            Self::Ticket(_) | Self::Account(..) => Time::ZERO,
            Self::Run(run) => run.since,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Submission(job) => write!(f, "job {job:012}"),
            Self::Try(job, number) => write!(f, "job {job:012}.{number:08}"),
            Self::Ticket(TicketId { job, is_share }) => {
                write!(f, "{} {job}", if *is_share { "share" } else { "ticket" })
            }
            Self::Run(attempt) => write!(f, "run {attempt}"),
            Self::Account(Parties { home, provider, user }) => {
                write!(f, "account {home} {provider} {user}")
            }
        }
    }
}
