//! What a job's home and its candidate sites say to each other. Every message can be repeated safely.

use gridlore_model::job::{Ask, Attempt, Ending, JobId, Launch};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::time::Duration;

/// A home renews its tickets this often.
pub const RENEWAL: Duration = Duration::from_secs(10);
/// A site drops a ticket that has not been renewed for this long, so tickets need no journal.
pub const TICKET_LEASE: Duration = Duration::from_secs(35);

/// Names one hold for ever: the site's generation, and a count within it.
pub type HoldId = (u64, u64);

/// Where an attempt runs, and what it has there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub machine: SmolStr,
    pub cores: u32,
    /// `None` on a machine that states no memory.
    pub memory: Option<u64>,
    /// A bit for each of the machine's GPUs.
    pub gpus: u128,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Ticket {
        job: JobId,
        ask: Ask,
        waited: Duration,
    },
    Withdraw(JobId),
    Grant {
        attempt: Attempt,
        hold: HoldId,
        launch: Launch,
    },
    /// Asks after an attempt, and with `stop` ends it or keeps it from starting.
    Poll {
        attempt: Attempt,
        hold: HoldId,
        stop: bool,
    },
    /// The home has saved the attempt's ending.
    Collected(Attempt),

    Queued {
        job: JobId,
        starts_in: Option<Duration>,
        reason: String,
    },
    Refused {
        job: JobId,
        reason: String,
    },
    Offer {
        job: JobId,
        hold: HoldId,
    },
    /// The attempt has not started and never will.
    Declined(Attempt),
    Started {
        attempt: Attempt,
        placement: Placement,
        ago: Duration,
    },
    Ended {
        attempt: Attempt,
        placement: Placement,
        ran: Duration,
        ago: Duration,
        ending: Ending,
    },
}

impl Message {
    pub fn is_for_home(&self) -> bool {
        !matches!(
            self,
            Self::Ticket { .. }
                | Self::Withdraw(_)
                | Self::Grant { .. }
                | Self::Poll { .. }
                | Self::Collected(_)
        )
    }

    pub fn job(&self) -> &JobId {
        match self {
            Self::Ticket { job, .. }
            | Self::Withdraw(job)
            | Self::Queued { job, .. }
            | Self::Refused { job, .. }
            | Self::Offer { job, .. } => job,
            Self::Grant { attempt, .. }
            | Self::Poll { attempt, .. }
            | Self::Collected(attempt)
            | Self::Declined(attempt)
            | Self::Started { attempt, .. }
            | Self::Ended { attempt, .. } => &attempt.job,
        }
    }
}
