//! Which tickets a site takes.

use super::{
    machines::{Kind, Machines, Wants, least},
    pricing::Quote,
};
use crate::{
    Note, Time, Turn,
    protocol::{Answer, Message, Ticket, ToHome, ToSite},
};
use gridlore_model::{
    SiteName, codec,
    job::{Ask, MAX_MACHINES, MAX_TIME_LIMIT},
    money::Credits,
    policy::Guests,
};
use std::collections::BTreeMap;

/// The memory for one other site's tickets, which is enough for some 200,000 usual ones.
const BYTES_PER_SITE: usize = 256 << 20;

pub fn reply(ticket: &Ticket, answer: Answer, turn: &mut Turn) {
    turn.send(&ticket.id.job.home, ToHome::Answer(ticket.id.clone(), ticket.revision, answer));
}

pub fn refuse(ticket: &Ticket, reason: String, turn: &mut Turn) {
    turn.step.notes.push(Note::Refused(
        ticket.id.job.clone(),
        ticket.ask.user.clone(),
        reason.clone(),
    ));
    reply(ticket, Answer::Refused(reason), turn);
}

pub fn turn_away(from: &SiteName, message: Message, turn: &mut Turn) {
    if let Message::ToSite(ToSite::Ticket(ticket)) = message
        && ticket.id.job.home == *from
    {
        refuse(&ticket, format!("it has no proof that {from} acts for {}", ticket.ask.user), turn);
    }
}

pub struct Admitted {
    pub wants: Vec<(Kind, u32)>,
    pub bytes: usize,
    pub quote: Quote,
}

impl Machines {
    /// Refuses an ask whose whole time limit costs more than a home's credit.
    pub fn check_credit(
        &self,
        wants: &Wants,
        ask: &Ask,
        (home, credit): (&SiteName, Credits),
        now: Time,
    ) -> Result<(), String> {
        let cost = self.quote(wants, self.level.at(now)).rate.over(ask.limit);
        (cost <= credit).then_some(()).ok_or_else(|| {
            format!(
                "its time limit costs {cost}, and {home} has only {credit} of credit left there"
            )
        })
    }
}
/// About how much memory each home's tickets take.
#[derive(Default)]
pub struct Intake(BTreeMap<SiteName, usize>);

impl Intake {
    pub fn homes(&self) -> impl Iterator<Item = &SiteName> {
        self.0.iter().filter(|(_, bytes)| **bytes > 0).map(|(home, _)| home)
    }

    pub fn add(&mut self, ticket: &Ticket, bytes: usize) {
        *self.0.entry(ticket.id.job.home.clone()).or_default() += bytes;
    }

    pub fn remove(&mut self, ticket: &Ticket, bytes: usize) {
        self.0.get_mut(&ticket.id.job.home).into_iter().for_each(|used| *used -= bytes);
    }

    /// What a ticket wants of the machines, the memory that it takes, and its quote, which is no higher
    /// than it was `promised`. It refuses what the site cannot take.
    pub fn admit(
        &self,
        site: &SiteName,
        ticket: &Ticket,
        promised: Option<Quote>,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> Option<Admitted> {
        let (ask, home) = (&ticket.ask, &ticket.id.job.home);
        let bytes = 768 + 8 * codec::encode(0, ask).len();
        let mut judge = || {
            if ask.limit > MAX_TIME_LIMIT || ask.machines() > MAX_MACHINES {
                return Err("the ticket is not valid".into());
            } else if home != site && self.0.get(home).unwrap_or(&0) + bytes > BYTES_PER_SITE {
                return Err("its queue is full".into());
            }
            let policy = &machines.inventory.policy;
            policy.refusal(site, ask).map_or(Ok(()), Err)?;
            if policy.banned.contains(&Guests::Site(home.clone())) {
                return Err(format!("it does not take jobs from {home}"));
            }
            let wants = machines
                .wants(site, ask)
                .ok_or("too few of the machines that it runs jobs on fit")?;
            match (least(&wants), machines.inventory.policy.limits.cores) {
                ([cores, _], Some(most)) if cores > most.into() => {
                    Err(format!("it allows a job at most {most} cores"))
                }
                (least, _) if ask.user.site != *site && !machines.is_within_share(least, true) => {
                    Err("it is more than guests may have there".into())
                }
                _ => Ok(wants),
            }
        };
        let wants = judge().map_err(|reason: String| refuse(ticket, reason, turn)).ok()?;
        let quote = machines.quote_again(&wants, promised, turn.now);
        if quote.rate > ticket.most {
            reply(ticket, Answer::TooDear(quote.rate), turn);
            return None;
        }
        Some(Admitted { wants: machines.narrowed(wants, quote, ticket.most), bytes, quote })
    }
}
