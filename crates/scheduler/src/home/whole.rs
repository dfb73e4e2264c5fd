//! Looking for one site to run a job: its tickets, the choice among offers, and its reservation.

use super::{
    Candidate, Search,
    attempt::Held,
    filing::{Filing, Offer, Standing},
    inquiry::Inquiry,
};
use crate::{Time, Turn, Unit, links::SILENT, protocol::Terms, provider::MAX_OFFERS};
use gridlore_model::{SiteName, money::Rate, text::stable_hash};
use std::time::Duration;

/// How many tickets a job has, and how long it waits before it has the next number. The first wait
/// ends early if every site has said that the job must queue.
const WAVES: [(usize, Duration); 4] = [
    (4, Duration::from_millis(250)),
    (16, Duration::from_secs(2)),
    (32, Duration::from_secs(3600)),
    (MAX_TICKETS, Duration::MAX),
];
const MAX_TICKETS: usize = 64;
/// How long an offer waits for a better one from a site that has not answered yet.
const COMPARE: Duration = Duration::from_millis(250);
/// A reservation at a site that has been silent for this long is moved.
const PATIENCE: Duration = Duration::from_secs(30);
const INQUIRE_AGAIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Whole {
    pub filings: Vec<Filing>,
    wave: usize,
    widen_at: Option<Time>,
    /// The one site that is asked for a firm reservation.
    firm: Option<SiteName>,
    pub inquiry: Option<Inquiry>,
    inquire_at: Time,
    /// How many offers an array has asked each site for.
    copies: u32,
    /// What its tickets' weight was last multiplied by, and whether they were patient.
    manner: Option<(f64, bool)>,
    /// Until when it waits for the first quotes.
    quotes_due: Option<Time>,
}

impl Whole {
    pub fn withdraw(&mut self, search: &Search, unless: impl Fn(&Filing) -> bool, turn: &mut Turn) {
        let gone = self.filings.extract_if(.., |filing| !unless(filing));
        gone.for_each(|filing| filing.withdraw(search.ticket(false), turn));
    }

    /// A grant to `site` has used up a plain job's ticket there, and an array's reservation.
    pub fn granted(&mut self, search: &Search, site: &SiteName) {
        self.filings.retain(|filing| search.spec.array.is_some() || filing.site != *site);
        self.firm.take_if(|firm| firm == site);
        self.filings.iter_mut().for_each(|filing| filing.offer = None);
    }

    pub fn is_firm(&self, turn: &Turn) -> bool {
        let has_firm_place = |filing: &Filing| {
            matches!(filing.standing, Standing::Queued { ages_after: None, .. })
                && turn.silence(&filing.site) < PATIENCE
        };
        self.firm.is_some() || self.filings.iter().any(has_firm_place)
    }

    /// The starts and rates that sites have promised.
    fn promises(&self, turn: &Turn) -> impl Iterator<Item = (&SiteName, Rate, Time)> {
        self.filings.iter().filter_map(|filing| match filing.standing {
            Standing::Queued { start, .. } if turn.silence(&filing.site) <= SILENT => {
                Some((&filing.site, filing.quote?, start?))
            }
            _ => None,
        })
    }

    /// The highest rate that it pays now. A job that cannot pay every price first asks for quotes.
    pub fn most(&self, search: &Search, turn: &Turn) -> Rate {
        if search.dearest == Rate::ZERO {
            return search.most();
        }
        let is_asking = self.quotes_due.is_none_or(|due| {
            turn.now < due && self.unanswered().any(|filing| filing.quote.is_none())
        });
        let heard =
            self.filings.iter().filter(|filing| !is_asking && turn.silence(&filing.site) <= SILENT);
        let lowest = heard.filter_map(|filing| filing.quote).min().unwrap_or_default();
        let most = match search.strategy(turn.now).thrift {
            Some((tolerance, _)) => lowest.scaled(tolerance).min(search.fair_share().max(lowest)),
            None => search.fair_share().max(lowest),
        };
        let rivals = self
            .promises(turn)
            .filter_map(|(site, rate, start)| search.rival_rate(site, rate, start, turn.now));
        rivals.fold(most.min(search.most()), Rate::min)
    }
    /// The one site that it queues at for now, and until when.
    fn favourite<'a>(&self, search: &'a Search, turn: &Turn) -> Option<(&'a SiteName, Time)> {
        let (site, lasting) = search.spec.favourite.as_ref()?;
        let is_usable = search.whole_sites().any(|other| other.site == *site && !other.is_paused)
            && !self.filings.iter().any(|filing| filing.site == *site && filing.is_refused())
            && !search.avoids(site, turn.now)
            && turn.silence(site) < SILENT;
        Some((site, search.submitted + *lasting))
            .filter(|(_, until)| is_usable && turn.now < *until)
    }

    /// Adds tickets: at the sites that should be of most use, and among those at home and at others drawn by size.
    fn widen(&mut self, search: &Search, turn: &mut Turn) {
        let is_open =
            |filing: &&Filing| !filing.is_refused() && turn.silence(&filing.site) <= SILENT;
        let room = WAVES[self.wave].0.saturating_sub(self.filings.iter().filter(is_open).count());
        if room == 0 || self.filings.len() >= 2 * MAX_TICKETS {
            return;
        }
        let favourite = self.favourite(search, turn);
        let is_new = |site: &&Candidate| {
            favourite.is_none_or(|(only, _)| *only == site.site)
                && self.filings.iter().all(|filing| filing.site != site.site)
                && !search.avoids(&site.site, turn.now)
        };
        let mut new: Vec<&Candidate> = search.whole_sites().filter(is_new).collect();
        if new.len() > room {
            let seed =
                stable_hash(search.id.home.as_str().bytes().chain(search.id.number.to_le_bytes()));
            new.sort_by_cached_key(|candidate| {
                let luck = stable_hash(candidate.site.as_str().bytes().chain(seed.to_le_bytes()));
                let draw = -(luck as f64 / u64::MAX as f64).ln() / candidate.cores.max(1) as f64;
                let is_silent = turn.silence(&candidate.site) >= SILENT;
                (
                    is_silent,
                    candidate.is_paused,
                    search.promise(candidate),
                    candidate.rank(),
                    candidate.site != search.id.home,
                    draw.abs().to_bits(),
                )
            });
        }
        let most = self.most(search, turn);
        for candidate in new.into_iter().take(room) {
            let ask = candidate.ask.as_ref().unwrap_or(&search.spec.ask).clone();
            self.filings.push(Filing::new(candidate.site.clone(), ask, most, turn));
        }
    }

    fn unanswered(&self) -> impl Iterator<Item = &Filing> {
        let filings = self.filings.iter();
        filings.filter(|filing| filing.standing == Standing::Unknown && filing.offer.is_none())
    }

    /// The offer to grant, or until when to wait for a better one.
    pub fn choose(&self, search: &Search, turn: &mut Turn) -> Option<Result<Held, Time>> {
        let (now, most) = (turn.now, self.most(search, turn));
        let offers = self.filings.iter().filter_map(|filing| Some((&filing.site, filing.offer?)));
        let offers = offers.filter(|(site, offer)| offer.rate <= most && !search.avoids(site, now));
        let ranked = offers.clone().map(|(site, offer)| {
            (search.rank(site, Some(offer.rate), offer.spare, now), site, offer)
        });
        let (best, site, Offer { hold, rate, .. }) = ranked.min_by_key(|(rank, ..)| *rank)?;
        let until = offers.map(|(_, offer)| offer.at).min()? + COMPARE;
        for filing in
            self.unanswered().filter(|filing| search.rank(&filing.site, None, 0, now) < best)
        {
            if until <= turn.now {
                turn.links.suspect(turn.now, &filing.site);
            } else if turn.silence(&filing.site) < SILENT {
                return Some(Err(until));
            }
        }
        Some(Ok((site.clone(), hold, rate)))
    }

    /// Once the job has aged, asks for a firm reservation where that would be soonest.
    fn age(&mut self, search: &Search, turn: &mut Turn) -> Option<Time> {
        if let Some(firm) = self.firm.clone() {
            let is_filed =
                self.filings.iter().any(|filing| filing.site == firm && !filing.is_refused());
            if !is_filed || turn.silence(&firm) >= PATIENCE {
                self.withdraw(search, |filing| filing.site != firm, turn);
                self.firm = None;
            }
        } else if let Some(inquiry) = self.inquiry.take_if(|inquiry| inquiry.is_over(turn.now)) {
            let waits = inquiry.answers().filter_map(|(question, outlook)| {
                Some((outlook.wait_for(question.ask.machines())?, &question.site))
            });
            self.firm = waits.min().map(|(_, site)| site.clone());
            let chosen =
                self.filings.iter_mut().find(|filing| Some(&filing.site) == self.firm.as_ref());
            chosen.into_iter().for_each(|filing| filing.revise(turn));
        }
        let ages_at = |filing: &Filing| match filing.standing {
            Standing::Queued { ages_after, .. } => Some(search.since + ages_after?),
            _ => None,
        };
        if self.inquiry.is_none() && !self.is_firm(turn) {
            let due = self.filings.iter().filter_map(ages_at).min()?.max(self.inquire_at);
            if turn.now < due {
                return Some(due);
            }
            let now = turn.now;
            let aged =
                self.filings.iter().filter(|filing| ages_at(filing).is_some_and(|at| at <= now));
            let (asks, units) =
                (aged.map(|filing| (&filing.site, &filing.ask)), search.spec.ask.machines());
            self.inquiry = Some(Inquiry::send(&search.id, asks, (0, Unit::Machines, units), turn));
            self.inquire_at = turn.now + INQUIRE_AGAIN;
        }
        self.inquiry.as_ref().map(|inquiry| inquiry.until)
    }

    /// Files and renews what is due for `waiting` tasks, and returns when more will be.
    pub fn advance(&mut self, search: &Search, waiting: u32, turn: &mut Turn) -> Option<Time> {
        let (now, last) = (turn.now, WAVES.len() - 1);
        if !search.records.is_clean() {
            self.withdraw(search, |filing| !search.avoids(&filing.site, now), turn);
        }
        let (strategy, most) = (search.strategy(now), self.most(search, turn));
        self.filings.iter_mut().for_each(|filing| filing.pay_at_most(most, turn));
        let manner = (strategy.weight, strategy.is_patient);
        if self.manner.replace(manner).is_some_and(|old| old != manner) {
            self.filings
                .iter_mut()
                .filter(|filing| !filing.is_refused())
                .for_each(|filing| filing.revise(turn));
        }
        let is_queued = !self.filings.is_empty() && self.unanswered().next().is_none();
        let is_offered = self.filings.iter().any(|filing| filing.offer.is_some());
        if self.filings.is_empty() {
            // After a restart, a job has tickets where it had them before.
            let waves =
                WAVES.iter().take_while(|(_, wait)| *wait < now.saturating_sub(search.since));
            self.wave = if search.spec.array.is_some() { last } else { waves.count() };
        } else if self.widen_at.is_some_and(|due| due <= now) || (self.wave == 0 && is_queued) {
            (self.wave, self.widen_at) = (last.min(self.wave + usize::from(!is_offered)), None);
        }
        self.wave =
            self.wave.max(if strategy.is_urgent { last } else { strategy.thrift.is_some().into() });
        if !is_offered {
            self.widen(search, turn);
        }
        let is_choosy = most < search.most() && !self.filings.is_empty();
        let quotes_due = is_choosy.then(|| *self.quotes_due.get_or_insert(now + COMPARE * 4));
        let promised = self
            .promises(turn)
            .map(|(.., start)| start)
            .filter(|start| is_choosy && now < *start)
            .min();
        if self.wave == last || search.whole_sites().count() <= self.filings.len() {
            self.widen_at = None;
        } else if self.widen_at.is_none() {
            self.widen_at = Some(now + WAVES[self.wave].1);
        }
        let copies = waiting.min(MAX_OFFERS);
        if search.spec.array.is_some() && (copies >= 2 * self.copies || 4 * copies <= self.copies) {
            self.copies = copies;
            self.filings.iter_mut().for_each(|filing| filing.revise(turn));
        }
        let loyal_until = self.favourite(search, turn).map(|(_, until)| until);
        let ages = self.age(search, turn);
        let terms = search.spec.array.map_or(Terms::Once, |_| Terms::Standing(self.copies));
        let renewals = self.filings.iter_mut().map(|filing| {
            let is_aged = self.firm.as_ref() == Some(&filing.site);
            filing.send(
                search.ticket(false),
                (
                    if strategy.weight == 1.0 {
                        search.weight
                    } else {
                        (search.weight as f64 * strategy.weight) as u64
                    },
                    [is_aged, strategy.is_patient && !is_aged],
                    terms,
                ),
                turn,
            )
        });
        let changes = [
            strategy.until,
            promised,
            loyal_until,
            quotes_due.filter(|due| now < *due),
            search.records.next_pardon(now),
        ];
        renewals.chain(ages).chain(self.widen_at).chain(changes.into_iter().flatten()).min()
    }
}
