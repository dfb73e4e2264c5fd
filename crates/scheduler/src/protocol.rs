//! What a job's home and its candidate sites say to each other. Every message can be repeated safely.

use crate::ledger::{Bill, Verdict};
use gridlore_model::{
    SiteName, UserName,
    job::{Ask, Attempt, Ending, JobId, Launch},
    money::Rate,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{ops::Range, sync::Arc, time::Duration};

/// How long room is held for an offer.
pub const HOLD: Duration = Duration::from_secs(3);
/// A site drops a ticket that has not been renewed three times running.
pub const LEASE_RENEWALS: u32 = 3;
/// An ending that its home never collects is dropped after this long.
pub const KEEP_ENDING: Duration = Duration::from_secs(30 * 86_400);

/// A site's generation, and a count within it. It names a hold, a question or a ticket's revision.
pub type Serial = (u64, u64);

/// What an attempt has of one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub machine: SmolStr,
    pub group: SmolStr,
    pub cores: u32,
    /// `None` on a machine that states no memory.
    pub memory: Option<u64>,
    /// In MiB.
    pub disk: u32,
    /// Whether it may use the host's own network.
    pub is_open: bool,
    /// A bit for each of the machine's GPUs.
    pub gpus: u128,
}

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub site: SiteName,
    pub machine: SmolStr,
    pub group: SmolStr,
    pub is_open: bool,
}

impl Placement {
    pub fn host(&self, site: &SiteName) -> Host {
        Host {
            site: site.clone(),
            machine: self.machine.clone(),
            group: self.group.clone(),
            is_open: self.is_open,
        }
    }
}

/// A site can have a ticket for a whole job, and another for its share of the job if that spans.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TicketId {
    pub job: JobId,
    pub is_share: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub id: TicketId,
    pub revision: Serial,
    pub ask: Arc<Ask>,
    /// How much work it is predicted to be. Less goes first.
    pub weight: u64,
    /// Whether it has waited long enough for a firm reservation, and is to have that here.
    pub is_aged: bool,
    /// Whether it has time to spare, and so leaves the site's last idle cores to others.
    pub is_patient: bool,
    pub terms: Terms,
    /// The highest rate that it pays.
    pub most: Rate,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Terms {
    /// A grant uses it up.
    Once,
    /// For an array: it stands until it is withdrawn, and has up to this many offers out.
    Standing(u32),
    Share {
        /// Its place among other tickets, which is the same at each of its sites.
        stamp: u64,
        /// The wait until the other sites can start, if they all know.
        from: Option<Duration>,
    },
}

impl Terms {
    /// A share may hold others back, so it must not outlast its home for long. The other tickets
    /// are renewed only in case a journal was lost.
    pub fn renewal(self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Share { .. }) { 60 } else { 12 * 3600 })
    }
}

/// What a job that spans sites is divided into.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    Machines,
    /// The cores of one machine, which stands for a site whose cores are interchangeable.
    Cores,
}

/// How many units a site could give, going by time limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outlook {
    pub now: u32,
    /// Rising: from each wait on, that many stay free.
    pub later: Vec<(Duration, u32)>,
    /// The work of the aged jobs that have no reservation yet.
    pub backlog: Duration,
    /// The highest stamp that the site has seen.
    pub stamp: u64,
    /// The job's own firm share there, with its stamp. From these a home that has restarted resumes.
    pub share: Option<(u64, Arc<Ask>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToSite {
    Ticket(Ticket),
    /// Of this revision and all before it.
    Withdraw(TicketId, Serial),
    /// Asks for an [`Outlook`] of up to `most` units, as a ticket of this weight would find them.
    Inquire {
        job: JobId,
        question: Serial,
        ask: Arc<Ask>,
        weight: u64,
        unit: Unit,
        most: u32,
    },
    /// A share is only made ready, and starts on `Go`.
    Grant {
        attempt: Attempt,
        hold: Serial,
        launch: Arc<Launch>,
        tasks: Option<Range<u32>>,
    },
    Go(Attempt, Arc<[Host]>),
    /// Asks after an attempt. That keeps it from starting, and with `stop` also ends it.
    Poll {
        attempt: Attempt,
        hold: Serial,
        stop: bool,
        /// Set if that is because another site has taken its machine back.
        preemption: Option<Ending>,
    },
    /// The home has saved the attempt's ending, and judged its bill.
    Collected(Attempt, Option<Verdict>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Queued {
        /// Known if it has a reservation, or is a share that could have one.
        starts_in: Option<Duration>,
        /// How long it must wait here to age. `None` if its place is firm already.
        ages_after: Option<Duration>,
        /// On the cheapest machines that would do. Prices do not rise for a job while it waits.
        rate: Rate,
    },
    Refused(String),
    /// A refusal, with the rate that the site would ask.
    TooDear(Rate),
    Offer {
        /// For all its machines there. It binds.
        rate: Rate,
        hold: Serial,
        /// The cores that would stay free on its machines.
        spare: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// The attempt has not started and never will.
    Declined,
    Ready,
    /// Once a batch is running its last task, `early` has the endings of those before it.
    Running {
        ago: Duration,
        early: Option<Vec<Ending>>,
        /// How it will end, if its site is stopping it.
        eviction: Option<Ending>,
    },
    /// There is an ending for each task that began. The others never will.
    Ended {
        ran: Duration,
        ago: Duration,
        endings: Vec<Ending>,
        bill: Option<Arc<Bill>>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHome {
    Answer(TicketId, Serial, Answer),
    Outlook(JobId, Serial, Outlook),
    Report(Attempt, Arc<[Placement]>, Progress),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    ToSite(ToSite),
    ToHome(ToHome),
    Ping,
    /// With when the site last dropped tickets unasked, since those refusals may have been lost.
    Pong(Option<Serial>),
}

impl Message {
    /// The user for whom it asks something of a site.
    pub fn user(&self) -> Option<&UserName> {
        match self {
            Self::ToSite(ToSite::Ticket(Ticket { ask, .. }) | ToSite::Inquire { ask, .. }) => {
                Some(&ask.user)
            }
            _ => None,
        }
    }
}

impl From<ToSite> for Message {
    fn from(message: ToSite) -> Self {
        Self::ToSite(message)
    }
}

impl From<ToHome> for Message {
    fn from(message: ToHome) -> Self {
        Self::ToHome(message)
    }
}

impl ToSite {
    pub fn job(&self) -> &JobId {
        match self {
            Self::Ticket(Ticket { id, .. }) | Self::Withdraw(id, _) => &id.job,
            Self::Inquire { job, .. } => job,
            Self::Grant { attempt, .. }
            | Self::Go(attempt, _)
            | Self::Poll { attempt, .. }
            | Self::Collected(attempt, _) => &attempt.job,
        }
    }
}

impl ToHome {
    pub fn job(&self) -> &JobId {
        match self {
            Self::Answer(TicketId { job, .. }, ..)
            | Self::Outlook(job, ..)
            | Self::Report(Attempt { job, .. }, ..) => job,
        }
    }
}

/// A wait that another site names, kept within what can be added to a clock.
pub fn sane(wait: Duration) -> Duration {
    wait.min(Duration::from_secs(1 << 36))
}
