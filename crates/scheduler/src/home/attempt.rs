//! One attempt as its home sees it, with a *leg* at each of its sites.
//!
//! An attempt at several sites starts in two phases. Each site journals its share and says that it
//! is ready, and only when all have does the home say go. Until then it can be called off for free.

use super::{billing::Settlement, job::Spec};
use crate::{
    Host, Placement, Time, Turn,
    links::SILENT,
    protocol::{KEEP_ENDING, Progress, Serial, ToSite, sane},
};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending, GRACE},
    money::{Credits, Rate},
    units::format_duration,
};
use serde::{Deserialize, Serialize};
use std::{ops::Range, sync::Arc, time::Duration};

/// A silent site is given up after this long, once nothing is gained by waiting for it.
const LOST_AFTER: Duration = Duration::from_secs(60);
/// A site that has not said by then that its share is ready has the attempt called off.
const READY_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum State {
    Granted,
    Ready,
    Running,
    Ended(Time, Vec<Ending>),
    /// The home has given it up, and its site may still be running it.
    Lost(Time, String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leg {
    pub site: SiteName,
    hold: Serial,
    pub placements: Arc<[Placement]>,
    pub started: Option<Time>,
    state: State,
    pub rate: Rate,
    /// Set once its site has said that it takes the machine back.
    pub(super) preemption: Option<Ending>,
    pub(super) settlement: Option<Settlement>,
}

/// An offer that is granted: its site, its hold and its rate.
pub type Held = (SiteName, Serial, Rate);

impl Leg {
    /// `None` until its site has said.
    pub fn cost(&self) -> Option<Credits> {
        self.settlement.as_ref().map(|settlement| settlement.cost)
    }

    pub(super) fn endings(&self) -> Vec<Ending> {
        match &self.state {
            State::Ended(_, endings) => endings.clone(),
            State::Lost(_, why) => vec![Ending::Lost(why.clone())],
            _ => Vec::new(),
        }
    }
    pub fn ended_at(&self) -> Option<Time> {
        match self.state {
            State::Ended(at, _) | State::Lost(at, _) => Some(at),
            _ => None,
        }
    }

    fn is_lost(&self) -> bool {
        matches!(self.state, State::Lost(..))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Try {
    pub job: u64,
    pub number: u32,
    pub tasks: Range<u32>,
    pub at: Time,
    pub legs: Vec<Leg>,
    /// Whether its site has said how many of `tasks` it runs.
    is_closed: bool,
    /// The endings of a batch's first tasks, which came while its last was running.
    pub(super) early: Vec<Ending>,
    /// Whether any site may have started it.
    is_released: bool,
    pub is_stopping: bool,
    /// Of an attempt at several sites, the first failure.
    cause: Option<Ending>,
}

impl Try {
    pub(super) fn new(attempt: &Attempt, tasks: Range<u32>, at: Time, holds: Vec<Held>) -> Self {
        let leg = |(site, hold, rate)| Leg {
            site,
            hold,
            rate,
            settlement: None,
            preemption: None,
            placements: Arc::default(),
            started: None,
            state: State::Granted,
        };
        Self {
            job: attempt.job.number,
            number: attempt.number,
            is_closed: tasks.len() == 1,
            early: Vec::new(),
            tasks,
            at,
            is_released: holds.len() == 1,
            legs: holds.into_iter().map(leg).collect(),
            is_stopping: false,
            cause: None,
        }
    }

    pub(super) fn most_time(&self, spec: &Spec) -> Duration {
        let stretch = spec.span.filter(|_| self.legs.len() > 1).map_or(1.0, |span| span.stretch);
        (if stretch == 1.0 { spec.ask.limit } else { spec.ask.limit.mul_f64(stretch) })
            * self.tasks.len() as u32
    }

    /// What a leg has cost, or the most that it may have. One that was given up may be running to its limit.
    pub(super) fn commitment_to(&self, leg: &Leg, spec: &Spec) -> Credits {
        let never_starts = !self.is_released && self.is_stopping;
        leg.cost().unwrap_or_else(|| {
            if never_starts { Credits::ZERO } else { leg.rate.over(self.most_time(spec)) }
        })
    }

    pub(super) fn commitment(&self, spec: &Spec) -> Credits {
        self.legs.iter().map(|leg| self.commitment_to(leg, spec)).sum()
    }

    /// With what its running legs have come to so far.
    pub fn cost(&self, spec: &Spec, now: Time) -> Credits {
        let so_far = |leg: &Leg| {
            Some(
                leg.rate.over(
                    now.saturating_sub(leg.started.filter(|_| leg.ended_at().is_none())?)
                        .min(self.most_time(spec)),
                ),
            )
        };
        self.legs.iter().filter_map(|leg| leg.cost().or_else(|| so_far(leg))).sum()
    }

    pub fn started_at(&self) -> Option<Time> {
        self.legs.iter().filter_map(|leg| leg.started).min()
    }

    pub fn ended_at(&self) -> Option<Time> {
        self.legs.iter().try_fold(self.at, |last, leg| Some(last.max(leg.ended_at()?)))
    }

    pub(super) fn ran(&self) -> Duration {
        let span = self.started_at().zip(self.ended_at());
        span.map_or(Duration::ZERO, |(start, end)| end.saturating_sub(start))
    }

    /// An ending for each task that is known to have ended. Once it is over, the others never began.
    pub fn endings(&self) -> Vec<Ending> {
        let never_began = |leg: &Leg| matches!(&leg.state, State::Ended(_, all) if all.is_empty());
        let all = match &self.legs[..] {
            _ if self.ended_at().is_none()
                || !self.is_released
                || self.legs.iter().all(never_began) =>
            {
                Vec::new()
            }
            [Leg { state: State::Ended(_, endings), .. }] => endings.clone(),
            [Leg { state: State::Lost(_, why), .. }] => {
                vec![Ending::Lost(why.clone()); self.tasks.len()]
            }
            _ => vec![self.cause.clone().unwrap_or(Ending::SUCCESS)],
        };
        self.early.iter().cloned().chain(all.into_iter().skip(self.early.len())).collect()
    }

    pub fn ending_of(&self, task: u32) -> Option<Ending> {
        self.endings().into_iter().nth(task.checked_sub(self.tasks.start)? as usize)
    }
    /// In order: group by group, and within a group site by site.
    pub fn ranks(&self, spec: &Spec) -> Vec<(SiteName, Placement)> {
        let at = |leg: &Leg| {
            leg.placements.iter().map(|place| (leg.site.clone(), place.clone())).collect::<Vec<_>>()
        };
        let (mut ranks, demands) =
            (self.legs.iter().flat_map(at).collect::<Vec<_>>(), &spec.ask.demands);
        ranks.sort_by_key(|(_, place)| {
            demands.iter().position(|demand| demand.group == place.group)
        });
        ranks
    }
    pub(super) fn holds(&self, site: &SiteName, hold: Option<Serial>) -> bool {
        self.legs.iter().any(|leg| leg.site == *site && Some(leg.hold) == hold)
    }

    /// When this changes, there is something new to tell its sites.
    pub(super) fn phase(&self) -> (bool, bool) {
        (self.is_released, self.is_stopping)
    }

    /// The failure of one leg ends all.
    fn end_leg(&mut self, index: usize, state: State) {
        let site = &self.legs[index].site;
        let failure = match &state {
            _ if self.legs.len() == 1 => None,
            State::Ended(_, endings) if !endings.is_empty() => {
                Some(endings[0].clone()).filter(|ending| *ending != Ending::SUCCESS)
            }
            State::Lost(_, why) => Some(Ending::Lost(why.clone())),
            _ => Some(Ending::Lost(format!("{site} did not start its share"))),
        };
        self.is_stopping |= failure.is_some();
        // The other ranks may fail for want of an evicted one, before that has ended.
        let preemption = failure.clone().filter(|failure| matches!(failure, Ending::Preempted(_)));
        self.cause = preemption.or(self.cause.take()).or(failure);
        self.legs[index].state = state;
    }

    /// Takes a site's report, and says whether it was news.
    pub(super) fn hear(
        &mut self,
        now: Time,
        from: &SiteName,
        placements: Arc<[Placement]>,
        progress: Progress,
        spec: &Spec,
    ) -> bool {
        let Some(index) = self.legs.iter().position(|leg| leg.site == *from) else { return false };
        let (is_alone, leg) = (self.legs.len() == 1, &mut self.legs[index]);
        let since = |ago: Duration| now.saturating_sub(ago).max(self.at);
        if leg.placements.is_empty() && !leg.is_lost() {
            leg.placements = placements.clone();
        }
        match (progress, &leg.state) {
            (_, State::Ended(..)) => return false,
            // The real ending corrects one that was given up, unless the task may have run again.
            (Progress::Ended { ran, ago, mut endings, .. }, State::Lost(_, why))
                if is_alone && spec.retries == 0 && !endings.is_empty() =>
            {
                endings.resize(self.tasks.len(), Ending::Lost(why.clone()));
                for ending in &mut endings {
                    // Its user has been told that it is over, so it does not queue again.
                    if let Ending::Preempted(why) = ending {
                        *ending = Ending::Evicted(std::mem::take(why));
                    }
                }
                (leg.started, leg.placements) = (Some(since(sane(ago) + sane(ran))), placements);
                leg.state = State::Ended(since(ago), endings);
            }
            (_, State::Lost(..)) => return false,
            (Progress::Ended { ran, ago, mut endings, .. }, _) => {
                endings.truncate(self.tasks.len());
                leg.started = (!endings.is_empty()).then(|| since(sane(ago) + sane(ran)));
                self.end_leg(index, State::Ended(since(ago), endings));
            }
            (Progress::Declined, State::Granted) if now - self.at < KEEP_ENDING / 2 => {
                self.end_leg(index, State::Ended(now, Vec::new()));
            }
            (Progress::Declined, _) => {
                self.end_leg(index, State::Lost(now, format!("{from} no longer knows of it")));
            }
            (Progress::Ready, State::Granted) => {
                leg.state = State::Ready;
                self.is_released |=
                    !self.is_stopping && self.legs.iter().all(|leg| leg.state == State::Ready);
            }
            (Progress::Ready, _) => return false,
            (Progress::Running { ago, early, eviction }, state) => {
                let preemption = eviction.filter(|ending| {
                    matches!(ending, Ending::Preempted(_)) && leg.preemption.is_none()
                });
                let early = early.filter(|early| !self.is_closed && early.len() < self.tasks.len());
                let is_news = *state != State::Running || early.is_some() || preemption.is_some();
                if preemption.is_some() && !is_alone {
                    (self.is_stopping, self.cause) = (true, preemption.clone());
                }
                leg.preemption = leg.preemption.take().or(preemption);
                leg.started.get_or_insert(since(ago));
                leg.state = State::Running;
                if let Some(early) = early {
                    self.tasks.end = self.tasks.start + early.len() as u32 + 1;
                    (self.early, self.is_closed) = (early, true);
                }
                return is_news;
            }
        }
        true
    }

    /// Gives up the legs whose sites have been silent for too long, and says whether there were any.
    /// Without a retry to use, a job is waited for until it must have ended.
    pub(super) fn give_up(&mut self, spec: &Spec, may_retry: bool, turn: &Turn) -> bool {
        let is_moot = may_retry || self.is_stopping || turn.now > self.deadline(spec);
        let is_late = !self.is_released && turn.now > self.at + READY_WITHIN;
        let mut has_changed = false;
        for index in 0..self.legs.len() {
            let (leg, silence) = (&self.legs[index], turn.silence(&self.legs[index].site));
            // An owner may switch the machine off while its last checkpoint is still on its way.
            let preemption = leg.preemption.clone().filter(|_| self.tasks.len() == 1);
            let is_given_up =
                is_late || ((is_moot || preemption.is_some()) && silence > LOST_AFTER);
            if is_given_up && leg.ended_at().is_none() {
                let why = format!("{} has not answered for {}", leg.site, format_duration(silence));
                self.end_leg(
                    index,
                    preemption.map_or(State::Lost(turn.now, why), |ending| {
                        State::Ended(turn.now, vec![ending])
                    }),
                );
                has_changed = true;
            }
        }
        has_changed
    }

    /// Tells each site what it has not confirmed, and says whether anything is unconfirmed.
    /// With `doubts`, it also asks after the legs that are only running.
    pub(super) fn prompt(
        &self,
        attempt: &Attempt,
        spec: &Spec,
        doubts: bool,
        turn: &mut Turn,
    ) -> bool {
        let (mut is_unsettled, mut hosts) = (false, None);
        for leg in self.legs.iter().filter(|leg| leg.ended_at().is_none()) {
            let (attempt, hold) = (attempt.clone(), leg.hold);
            let message = match leg.state {
                _ if self.is_stopping => ToSite::Poll {
                    attempt,
                    hold,
                    stop: true,
                    preemption: self
                        .cause
                        .clone()
                        .filter(|cause| matches!(cause, Ending::Preempted(_))),
                },
                State::Granted => {
                    let tasks = spec.array.map(|_| self.tasks.clone());
                    ToSite::Grant { attempt, hold, launch: spec.launch.clone(), tasks }
                }
                State::Ready if self.is_released => {
                    let hosts: &Arc<[Host]> = hosts.get_or_insert_with(|| {
                        self.ranks(spec).iter().map(|(site, place)| place.host(site)).collect()
                    });
                    ToSite::Go(attempt, hosts.clone())
                }
                _ if doubts || !self.is_closed => {
                    ToSite::Poll { attempt, hold, stop: false, preemption: None }
                }
                _ => continue,
            };
            is_unsettled = true;
            // A site that is silent is being pinged, and hears all this again when it answers.
            if turn.silence(&leg.site) <= SILENT {
                turn.send(&leg.site, message);
            }
        }
        is_unsettled
    }

    /// The legs that were given up, and the word that ends each.
    pub(super) fn lost(&self, attempt: &Attempt) -> impl Iterator<Item = (SiteName, ToSite)> {
        let stop = |leg: &Leg| ToSite::Poll {
            attempt: attempt.clone(),
            hold: leg.hold,
            stop: true,
            preemption: None,
        };
        self.legs.iter().filter(|leg| leg.is_lost()).map(move |leg| (leg.site.clone(), stop(leg)))
    }

    /// By then it has ended, whatever its sites have heard.
    pub(super) fn deadline(&self, spec: &Spec) -> Time {
        let limit = spec.ask.limit.mul_f64(spec.span.map_or(1.0, |span| span.stretch));
        self.at + limit + GRACE + LOST_AFTER
    }
}
