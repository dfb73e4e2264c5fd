//! A ticket at one site, as its home sees it: repeating it until it is answered, and renewing it.

use crate::{
    TicketId, Time, Turn,
    links::SILENT,
    protocol::{Answer, Serial, Terms, Ticket, ToSite, sane},
};
use gridlore_model::{SiteName, job::Ask};
use std::{sync::Arc, time::Duration};

const ASK_AGAIN_AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// How long to wait for an answer after so many tries.
pub fn backoff(tries: u32) -> Duration {
    Duration::from_millis(500 << tries.min(7))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Unknown,
    Queued { start: Option<Time>, is_ready: bool, ages_after: Option<Duration> },
    Refused(String),
}

#[derive(Clone, Copy)]
pub struct Offer {
    pub hold: Serial,
    pub spare: u32,
    pub at: Time,
}

pub struct Filing {
    pub site: SiteName,
    pub ask: Arc<Ask>,
    pub standing: Standing,
    pub offer: Option<Offer>,
    /// Answers to earlier revisions were about another ask.
    first: Serial,
    revision: Serial,
    /// How often it has been sent since it was last answered.
    unanswered: u32,
    sent_at: Time,
    is_due: bool,
}

impl Filing {
    pub fn new(site: SiteName, ask: Arc<Ask>, turn: &mut Turn) -> Self {
        let (revision, standing) = (turn.serial(), Standing::Unknown);
        let (offer, unanswered, sent_at) = Default::default();
        Self {
            site,
            ask,
            standing,
            offer,
            first: revision,
            revision,
            unanswered,
            sent_at,
            is_due: true,
        }
    }

    /// Its terms have changed, or its site may have lost it.
    pub fn revise(&mut self, turn: &mut Turn) {
        (self.revision, self.unanswered, self.is_due) = (turn.serial(), 0, true);
    }

    pub fn is_confirmed(&self) -> bool {
        self.unanswered == 0 && !self.is_due
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.standing, Standing::Refused(_))
    }

    /// Says whether the answer was about this ask.
    pub fn hear(&mut self, now: Time, revision: Serial, answer: Answer) -> bool {
        let is_current = revision == self.revision;
        match answer {
            _ if revision < self.first => return false,
            Answer::Offer { hold, spare } => self.offer = Some(Offer { hold, spare, at: now }),
            _ if !is_current => {}
            Answer::Refused(reason) => {
                (self.standing, self.offer) = (Standing::Refused(reason), None)
            }
            Answer::Queued { starts_in, ages_after } => {
                let (start, ages_after) =
                    (starts_in.map(|wait| now + sane(wait)), ages_after.map(sane));
                let is_ready = starts_in == Some(Duration::ZERO);
                (self.standing, self.offer) =
                    (Standing::Queued { start, is_ready, ages_after }, None);
            }
        }
        // An offer does not say that the site has journalled the ticket.
        if is_current && (self.standing != Standing::Unknown) {
            self.unanswered = 0;
        }
        true
    }

    /// Sends it if that is due, and returns when it next is.
    pub fn send(
        &mut self,
        id: TicketId,
        (weight, is_aged, terms): (u64, bool, Terms),
        turn: &mut Turn,
    ) -> Time {
        let next = |this: &Self| {
            this.sent_at
                + match this.unanswered {
                    0 if this.is_refused() => ASK_AGAIN_AFTER_REFUSAL,
                    0 => terms.renewal(),
                    tries => backoff(tries).min(terms.renewal()),
                }
        };
        if std::mem::take(&mut self.is_due) || next(self) <= turn.now {
            // A site that is silent is being pinged, and is sent the ticket when it answers.
            if turn.silence(&self.site) <= SILENT {
                let (revision, ask) = (self.revision, self.ask.clone());
                let ticket = Ticket { id, revision, ask, weight, is_aged, terms };
                turn.send(&self.site, ToSite::Ticket(ticket));
            }
            (self.unanswered, self.sent_at) = (self.unanswered + 1, turn.now);
        }
        next(self)
    }

    pub fn withdraw(&self, id: TicketId, turn: &mut Turn) {
        turn.send(&self.site, ToSite::Withdraw(id, self.revision));
    }
}
