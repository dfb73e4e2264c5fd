//! A ticket at one site, as its home sees it: repeating it until it is answered, and renewing it.

use crate::{
    TicketId, Time, Turn,
    links::SILENT,
    protocol::{Answer, Serial, Terms, Ticket, ToSite, sane},
};
use gridlore_model::{SiteName, job::Ask, money::Rate};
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
    TooDear,
}

#[derive(Clone, Copy)]
pub struct Offer {
    pub hold: Serial,
    pub spare: u32,
    pub rate: Rate,
    pub at: Time,
}

pub struct Filing {
    pub site: SiteName,
    pub ask: Arc<Ask>,
    pub standing: Standing,
    pub offer: Option<Offer>,
    /// The last rate that the site has named, and the highest that it was told.
    pub quote: Option<Rate>,
    most: Rate,
    /// Answers to earlier revisions were about another ask.
    first: Serial,
    revision: Serial,
    /// How often it has been sent since it was last answered.
    unanswered: u32,
    sent_at: Time,
    is_due: bool,
}

impl Filing {
    pub fn new(site: SiteName, ask: Arc<Ask>, most: Rate, turn: &mut Turn) -> Self {
        let (revision, standing) = (turn.serial(), Standing::Unknown);
        let (offer, unanswered, sent_at) = Default::default();
        Self {
            site,
            ask,
            standing,
            offer,
            quote: None,
            most,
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
        matches!(self.standing, Standing::Refused(_) | Standing::TooDear)
    }

    /// Tells the site of a new highest rate, if that would change its answer.
    pub fn pay_at_most(&mut self, most: Rate, turn: &mut Turn) {
        let is_over =
            self.offer.take_if(|offer| offer.rate > most).is_some() || self.quote > Some(most);
        let is_due = match self.standing {
            Standing::TooDear => !is_over && most > self.most,
            Standing::Refused(_) => false,
            // With much more to spend, dearer machines there may do.
            _ => (is_over && most < self.most) || most.scaled(0.5) > self.most,
        };
        if is_due || self.is_refused() {
            self.most = most;
        }
        if is_due {
            self.standing = Standing::Unknown;
            self.revise(turn);
        }
    }

    /// Says whether the answer was about this ask.
    pub fn hear(&mut self, now: Time, revision: Serial, answer: Answer) -> bool {
        let is_current = revision == self.revision;
        match answer {
            _ if revision < self.first => return false,
            // The site has dropped the ticket, and this is an earlier answer that was overtaken.
            Answer::Queued { .. } if self.is_refused() && self.unanswered == 0 => {}
            Answer::Offer { hold, spare, rate } => {
                (self.offer, self.quote) = (Some(Offer { hold, spare, rate, at: now }), Some(rate))
            }
            _ if !is_current => {}
            Answer::Refused(reason) => {
                (self.standing, self.offer, self.quote) = (Standing::Refused(reason), None, None)
            }
            Answer::TooDear(rate) => {
                (self.standing, self.offer, self.quote) = (Standing::TooDear, None, Some(rate))
            }
            Answer::Queued { starts_in, ages_after, rate } => {
                self.quote = Some(rate);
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
        (weight, [is_aged, is_patient], terms): (u64, [bool; 2], Terms),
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
            if self.is_refused() && self.unanswered == 0 {
                self.revision = turn.serial();
            }
            // A site that is silent is being pinged, and is sent the ticket when it answers.
            if turn.silence(&self.site) <= SILENT {
                let (revision, ask) = (self.revision, self.ask.clone());
                let ticket = Ticket {
                    id,
                    revision,
                    ask,
                    weight,
                    is_aged,
                    is_patient,
                    terms,
                    most: self.most,
                };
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
