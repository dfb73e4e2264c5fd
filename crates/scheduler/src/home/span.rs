//! Looking for several sites to run a job together.
//!
//! The home asks for outlooks, divides the job, and files a ticket for each *share*. Each site says
//! when it could start its share, the home tells all the latest of those times, and they reserve for
//! it. When all can start at once they offer. A job that fits one site spans only if it can start
//! at once and so finish sooner.

use super::{
    Layout, Search,
    attempt::Held,
    filing::{Filing, Standing},
    inquiry::Inquiry,
};
use crate::{
    Time, Turn, Unit,
    protocol::{HOLD, Terms},
};
use gridlore_model::{SiteName, job::Ask, money::Rate};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

pub const MAX_SPANNED_SITES: usize = 64;
/// A job that fits one site first gives its tickets this long.
const HEAD_START: Duration = Duration::from_secs(1);
/// Plans are made no closer together than this, and no closer than half the time waited.
const PLAN_AGAIN: Duration = Duration::from_secs(2);
const WITHOUT_PLAN: Duration = Duration::from_secs(60);
/// The time that spanning adds to a job also takes room from others. So it counts this many times,
/// and only a job that is predicted to be short may lose any. In replays, spanning more freely raised the mean slowdown.
const COST: f64 = 4.0;
const SHORT_SECONDS: f64 = 600.0;
/// A plan is dropped when one of its sites has been silent for this long.
const PATIENCE: Duration = Duration::from_secs(30);
/// Sites are told of no smaller change in the common time, and no more often than `PACE`.
const PACE: Duration = Duration::from_millis(100);
const NEWS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spanning {
    pub filings: Vec<Filing>,
    pub inquiry: Option<Inquiry>,
    stamp: u64,
    /// The common time that the sites were last told. Zero is at once.
    pub start: Option<Time>,
    is_firm: bool,
    ages_after: Option<Duration>,
    plan_at: Option<Time>,
    planned: Time,
    retold: Time,
    /// The dearest site of each plan that was over budget. They are left out until no plan can be made.
    pub too_dear: Vec<SiteName>,
    /// What the last such plan would have cost.
    pub unaffordable: Option<Rate>,
}

/// The ask for so many units of a job that spans.
fn share(search: &Search, units: u32) -> Arc<Ask> {
    let mut ask = Ask::clone(&search.spec.ask);
    if let Some(span) = search.spec.span {
        ask.limit = ask.limit.mul_f64(span.stretch);
        match span.unit {
            Unit::Machines => ask.demands[0].machines = units,
            Unit::Cores => ask.demands[0].resources.cores = Some(units),
        }
    }
    Arc::new(ask)
}

/// The soonest division of a job among the sites that answered, and the wait for it. It takes the
/// fewest sites, and for the last share the tightest.
fn divide(search: &Search, inquiry: &Inquiry) -> Option<(Duration, Layout)> {
    let (needed, answers) = (search.spec.units(), inquiry.answers());
    let steps =
        answers.clone().flat_map(|(_, outlook)| outlook.steps().map(|(wait, _)| Some(wait)));
    let mut waits: Vec<Option<Duration>> = steps.chain([None]).collect();
    waits.sort_unstable();
    let free_after = |wait: Option<Duration>| {
        answers.clone().map(move |(question, outlook)| {
            let passed = outlook.steps().take_while(|(from, _)| Some(*from) <= wait);
            let later = passed.last().map_or(0, |(_, units)| units);
            (if wait.is_none() { outlook.now } else { later }, &question.site)
        })
    };
    let is_short = |wait: &Option<Duration>| {
        free_after(*wait).map(|(units, _)| u64::from(units)).sum::<u64>() < needed.into()
    };
    let first = if is_short(&None) { 1 + waits[1..].partition_point(is_short) } else { 0 };
    let wait = *waits.get(first)?;
    let (mut free, mut lacking, mut layout) =
        (free_after(wait).collect::<Vec<_>>(), needed, Vec::new());
    free.sort_by_key(|(units, _)| Reverse(*units));
    while lacking > 0 {
        let (units, site) =
            free.remove(free.iter().rposition(|(units, _)| *units >= lacking).unwrap_or(0));
        layout.push((site.clone(), share(search, units.min(lacking))));
        lacking -= units.min(lacking);
    }
    Some((wait.unwrap_or_default(), layout))
}

/// Of the layouts that meet a request for groups, the one that could start first.
fn pick(search: &Search, inquiry: &Inquiry) -> Option<(Duration, Layout)> {
    let wait = |(site, ask): &(SiteName, Arc<Ask>)| {
        let mut answers = inquiry.answers();
        let (_, outlook) = answers.find(|(asked, _)| asked.site == *site && asked.ask == *ask)?;
        outlook.wait_for(ask.machines())
    };
    let waits = search.candidates.layouts.iter().filter_map(|layout| {
        Some((
            layout.iter().try_fold(Duration::ZERO, |last, leg| Some(last.max(wait(leg)?)))?,
            layout,
        ))
    });
    waits.min_by_key(|(wait, _)| *wait).map(|(wait, layout)| (wait, layout.clone()))
}

impl Spanning {
    pub fn withdraw(&mut self, search: &Search, turn: &mut Turn) {
        self.filings.drain(..).for_each(|filing| filing.withdraw(search.ticket(true), turn));
        (self.start, self.is_firm) = (None, false);
    }

    /// The holds to grant, once every site has made an offer.
    pub fn choose(&mut self, search: &Search, now: Time) -> Option<Vec<Held>> {
        let hold = |filing: &Filing| {
            let offer = filing.offer.filter(|offer| now < offer.at + HOLD)?;
            Some((filing.site.clone(), offer.hold, offer.rate))
        };
        let holds: Vec<_> = self.filings.iter().map(hold).collect::<Option<_>>()?;
        let rate: Rate = holds.iter().map(|(.., rate)| *rate).sum();
        (!holds.is_empty() && rate <= search.funds.spread_over(self.filings[0].ask.limit)).then(
            || {
                *self = Self { plan_at: Some(now + HEAD_START), ..Self::default() };
                holds
            },
        )
    }

    fn inquire(&mut self, search: &Search, weight: u64, turn: &mut Turn) {
        let (unit, units) = (share(search, 1), search.spec.units());
        self.inquiry = Some(match search.spec.span {
            Some(span) => {
                let mut sites: Vec<_> = search
                    .candidates
                    .sites
                    .iter()
                    .filter(|site| !self.too_dear.contains(&site.site))
                    .collect();
                sites.sort_by_key(|candidate| Reverse(candidate.units));
                let asks =
                    sites.iter().take(MAX_SPANNED_SITES).map(|candidate| (&candidate.site, &unit));
                Inquiry::send(&search.id, asks, (weight, span.unit, units), turn)
            }
            None => {
                let asks = search
                    .candidates
                    .layouts
                    .iter()
                    .filter(|layout| layout.iter().all(|(site, _)| !self.too_dear.contains(site)))
                    .flatten()
                    .map(|(site, ask)| (site, ask));
                Inquiry::send(&search.id, asks, (weight, Unit::Machines, units), turn)
            }
        });
    }

    /// Whether starting across sites now beats waiting for one. Both go by time limits.
    fn pays(search: &Search, inquiry: &Inquiry) -> bool {
        let Some(span) = search.spec.span else { return true };
        let waits =
            inquiry.answers().filter_map(|(_, outlook)| outlook.wait_for(search.spec.units()));
        let loss = search.spec.ask.limit.mul_f64((span.stretch - 1.0).max(0.0) * COST);
        let may_lose = loss.is_zero() || search.run_time <= SHORT_SECONDS;
        waits.min().is_none_or(|wait| may_lose && loss + HEAD_START < wait)
    }
    /// Takes up the firm shares that the sites have from before this home restarted, if they are whole.
    fn resume(&mut self, search: &Search, inquiry: &Inquiry, turn: &mut Turn) -> bool {
        let shares = inquiry
            .answers()
            .filter_map(|(question, outlook)| Some((&question.site, outlook.share.as_ref()?)));
        let shares: BTreeMap<&SiteName, &(u64, Arc<Ask>)> = shares.collect();
        let units = shares.values().map(|(_, ask)| u64::from(search.spec.units_of(ask)));
        let stamp = shares.values().next().map_or(0, |(stamp, _)| *stamp);
        let is_own =
            |(own, ask): &&(u64, Arc<Ask>)| *own == stamp && ask.user == search.spec.ask.user;
        let is_whole =
            units.sum::<u64>() == search.spec.units().into() && shares.values().all(is_own);
        if is_whole {
            self.filings = shares
                .into_iter()
                .map(|(site, (_, ask))| {
                    Filing::new(site.clone(), ask.clone(), Rate::UNLIMITED, turn)
                })
                .collect();
            (self.stamp, self.start, self.is_firm) = (stamp, Some(Time::ZERO), true);
        }
        is_whole
    }

    fn plan(&mut self, search: &Search, inquiry: &Inquiry, is_aged: bool, turn: &mut Turn) {
        if search.must_span() && self.filings.is_empty() && self.resume(search, inquiry, turn) {
            return;
        }
        let found = if search.spec.span.is_some() {
            divide(search, inquiry)
        } else {
            pick(search, inquiry)
        };
        let is_wanted = |(wait, layout): &(Duration, Layout)| {
            layout.len() > 1
                && (search.must_span() || (wait.is_zero() && Self::pays(search, inquiry)))
        };
        if found.is_none() {
            self.too_dear.clear();
        }
        let Some((wait, layout)) = found.filter(is_wanted) else { return };
        let filed = self.filings.iter().map(|filing| (&filing.site, &filing.ask));
        if !is_aged && filed.eq(layout.iter().map(|(site, ask)| (site, ask))) {
            return;
        }
        self.withdraw(search, turn);
        self.filings = layout
            .into_iter()
            .map(|(site, ask)| Filing::new(site, ask, Rate::UNLIMITED, turn))
            .collect();
        // As at a bakery: it comes after all that any of its sites has seen.
        let stamps = inquiry.answers().map(|(_, outlook)| outlook.stamp);
        self.stamp = stamps.max().unwrap_or(0).saturating_add(1);
        self.start = wait.is_zero().then_some(Time::ZERO);
        (self.is_firm, self.planned) = (is_aged, turn.now);
    }

    /// The latest of the sites' own times, once all have answered. Zero if all could start now.
    fn common_start(&self) -> Option<Option<Time>> {
        let own = |filing: &Filing| match filing.standing {
            _ if filing.offer.is_some() => Some(Some(Time::ZERO)),
            Standing::Queued { is_ready: true, .. } => Some(Some(Time::ZERO)),
            Standing::Queued { start, .. } => Some(start),
            _ => None,
        };
        let starts: Vec<Option<Time>> = self.filings.iter().map(own).collect::<Option<_>>()?;
        Some(starts.into_iter().try_fold(Time::ZERO, |last, start| Some(last.max(start?))))
    }

    /// Tells the sites of a new common time, or returns when it may.
    fn agree(&mut self, search: &Search, turn: &mut Turn) -> Option<Time> {
        // The budget is for all shares together, so it is judged here.
        let rates = self.filings.iter().filter_map(|filing| filing.quote);
        let rate: Rate = rates.sum();
        let is_too_dear = rate > search.funds.spread_over(self.filings[0].ask.limit);
        self.unaffordable = is_too_dear.then_some(rate);
        if is_too_dear {
            self.too_dear.extend(
                self.filings
                    .iter()
                    .max_by_key(|filing| {
                        filing.quote.map(|rate| {
                            rate.0 / u64::from(search.spec.units_of(&filing.ask)).max(1)
                        })
                    })
                    .map(|filing| filing.site.clone()),
            );
        }
        let is_gone = |filing: &Filing| {
            is_too_dear || filing.is_refused() || turn.silence(&filing.site) >= PATIENCE
        };
        let common = self.common_start();
        let has_missed = common.is_some_and(|start| start != Some(Time::ZERO))
            || self.planned + HOLD <= turn.now;
        if self.filings.iter().any(is_gone) || (has_missed && !search.must_span()) {
            self.plan_at = search.must_span().then(|| turn.now + PLAN_AGAIN).or(self.plan_at);
            self.withdraw(search, turn);
            return None;
        }
        for filing in &self.filings {
            if let Standing::Queued { ages_after, .. } = filing.standing {
                let own = ages_after.unwrap_or_default();
                self.ages_after = Some(self.ages_after.map_or(own, |known| known.min(own)));
            }
        }
        let differs = |start: &Option<Time>| {
            start
                .zip(self.start)
                .map_or(*start != self.start, |(new, old)| new.abs_diff(old) > NEWS)
        };
        let start = common.filter(differs)?;
        if turn.now < self.retold + PACE && start != Some(Time::ZERO) {
            return Some(self.retold + PACE);
        }
        (self.start, self.retold) = (start, turn.now);
        for filing in &mut self.filings {
            filing.revise(turn);
            filing.offer.take_if(|_| start != Some(Time::ZERO));
        }
        None
    }
    /// Does what is due, and returns when more will be.
    pub fn advance(
        &mut self,
        search: &Search,
        has_reservation: bool,
        turn: &mut Turn,
    ) -> Option<Time> {
        let (now, must_span) = (turn.now, search.must_span());
        let can_span = search
            .spec
            .span
            .is_some_and(|_| search.spec.units() > 1 && search.candidates.sites.len() > 1);
        let is_idle = !can_span && search.candidates.layouts.is_empty() && !self.is_firm;
        // A job that holds out for a low price does not spread to dearer sites by choice.
        if is_idle
            || (!must_span && search.strategy(now).thrift.is_some())
            || (has_reservation && search.since + WITHOUT_PLAN < now)
        {
            self.withdraw(search, turn);
            return None;
        }
        let retell_at = (!self.filings.is_empty()).then(|| self.agree(search, turn)).flatten();
        let ages_at = self.ages_after.filter(|_| must_span).map(|after| search.since + after);
        let is_aged = ages_at.is_some_and(|at| at <= now);
        let mut plan_at =
            *self.plan_at.get_or_insert(if must_span { now } else { now + HEAD_START });
        if let Some(at) = ages_at.filter(|at| self.planned < *at || is_aged) {
            plan_at = plan_at.min(at.max(self.planned + PLAN_AGAIN));
        }
        if !self.is_firm && self.inquiry.is_none() && plan_at <= now {
            self.inquire(search, if is_aged { 0 } else { search.weight }, turn);
            self.planned = now;
        }
        if let Some(inquiry) = self.inquiry.take_if(|inquiry| inquiry.is_over(now)) {
            self.plan(search, &inquiry, is_aged, turn);
            let pause = (now.saturating_sub(search.since) / 2).max(PLAN_AGAIN);
            let is_stuck = must_span && self.filings.is_empty();
            self.plan_at = Some(now + if is_stuck { pause.min(WITHOUT_PLAN) } else { pause });
            plan_at = now + PLAN_AGAIN;
        }
        let terms = Terms::Share {
            stamp: self.stamp,
            from: self.start.map(|start| start.saturating_sub(now)),
        };
        // A share goes just before the job's own ticket.
        let terms = (search.weight.saturating_sub(1), [self.is_firm, false], terms);
        let renewals =
            self.filings.iter_mut().map(|filing| filing.send(search.ticket(true), terms, turn));
        let renewal = renewals.min();
        let next_plan = self
            .inquiry
            .as_ref()
            .map(|inquiry| inquiry.until)
            .or((!self.is_firm).then_some(plan_at));
        let chance = (!must_span && !self.filings.is_empty()).then_some(self.planned + HOLD);
        [renewal, next_plan, chance, retell_at].into_iter().flatten().min()
    }
}
