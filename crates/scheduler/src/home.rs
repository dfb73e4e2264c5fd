//! This site as the home of its users' jobs. Only the home grants a job, and only once at a time.

use crate::{
    Record, Step, Time,
    protocol::{HoldId, Message, Placement, RENEWAL},
};
use gridlore_model::{
    SiteName,
    job::{Ask, Attempt, Ending, GRACE, JobId, Launch},
    text::some_of,
    units::format_duration,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

/// A job starts with a ticket at its best candidate. It gets three times as many whenever all have
/// said that it must wait, or this long has passed.
const WIDEN: Duration = Duration::from_millis(250);
const MAX_TICKETS: usize = 27;
const RETRY: Duration = Duration::from_secs(1);
const REDISCOVER: Duration = Duration::from_secs(15);
/// A site that has been silent for this long after a job must have ended has lost it.
const LOST_AFTER: Duration = Duration::from_secs(120);
const MAX_ACTIVE_JOBS: usize = 200_000;
const MAX_ENDED_JOBS: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub ask: Ask,
    /// The user's own words for the machines that it needs.
    pub condition: String,
    pub launch: Launch,
    pub submitted: Time,
    /// How many times it has been granted.
    pub attempts: u32,
    pub cancelling: bool,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Queued,
    /// `started` stays `None` until the site has answered.
    Granted {
        site: SiteName,
        hold: HoldId,
        at: Time,
        started: Option<(Time, Placement)>,
    },
    Ended {
        site: Option<SiteName>,
        started: Option<(Time, Placement)>,
        at: Time,
        ending: Ending,
    },
}

impl Job {
    pub fn attempt(&self) -> Attempt {
        Attempt { job: self.id.clone(), number: self.attempts }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waiting {
    pub expected_start: Option<Time>,
    pub reason: Option<String>,
}

enum Answer {
    None,
    Queued { start: Option<Time>, reason: String },
    Refused(String),
}

struct Ticket {
    answer: Answer,
    renew_at: Time,
    /// Renewals since the last answer.
    unanswered: u32,
}

/// What a job that has not ended needs besides its record. A restart rebuilds it.
struct Active {
    candidates: Vec<SiteName>,
    tickets: BTreeMap<SiteName, Ticket>,
    width: usize,
    widen_at: Time,
    discover_at: Time,
    heard: Time,
    due: Time,
}

pub struct Home {
    site: SiteName,
    pub jobs: BTreeMap<u64, Job>,
    active: BTreeMap<u64, Active>,
    agenda: BTreeSet<(Time, u64)>,
    ended: VecDeque<u64>,
}

impl Home {
    pub fn new(site: SiteName, now: Time, jobs: Vec<Job>) -> Self {
        let mut this = Self {
            site,
            jobs: BTreeMap::new(),
            active: BTreeMap::new(),
            agenda: BTreeSet::new(),
            ended: VecDeque::new(),
        };
        for job in jobs {
            match job.phase {
                Phase::Ended { .. } => this.ended.push_back(job.id.number),
                _ => this.activate(now, job.id.number, Vec::new(), now),
            }
            this.jobs.insert(job.id.number, job);
        }
        this
    }

    fn activate(&mut self, now: Time, number: u64, candidates: Vec<SiteName>, discover_at: Time) {
        let active = Active {
            candidates,
            tickets: BTreeMap::new(),
            width: 1,
            widen_at: now + WIDEN,
            discover_at,
            heard: now,
            due: now,
        };
        self.active.insert(number, active);
        self.agenda.insert((now, number));
    }

    fn wake(&mut self, number: u64, at: Time) {
        if let Some(active) = self.active.get_mut(&number) {
            self.agenda.remove(&(std::mem::replace(&mut active.due, at), number));
            self.agenda.insert((at, number));
        }
    }

    /// `None` if too many jobs are waiting.
    pub fn submit(
        &mut self,
        now: Time,
        ask: Ask,
        condition: String,
        launch: Launch,
        candidates: Vec<SiteName>,
        step: &mut Step,
    ) -> Option<JobId> {
        if self.active.len() >= MAX_ACTIVE_JOBS {
            return None;
        }
        let id = JobId {
            home: self.site.clone(),
            number: self.jobs.last_key_value().map_or(1, |(last, _)| last + 1),
        };
        let job = Job {
            id: id.clone(),
            ask,
            condition,
            launch,
            submitted: now,
            attempts: 0,
            cancelling: false,
            phase: Phase::Queued,
        };
        step.records.push(Record::Job(Box::new(job.clone())));
        self.jobs.insert(id.number, job);
        self.activate(now, id.number, candidates, now + REDISCOVER);
        Some(id)
    }

    pub fn set_candidates(&mut self, now: Time, number: u64, sites: Vec<SiteName>) {
        let Some(active) = self.active.get_mut(&number) else { return };
        // A site that refused is asked again, and one that is gone gives up its place.
        active.tickets.retain(|site, ticket| match ticket.answer {
            Answer::Refused(_) => false,
            _ => sites.contains(site) || ticket.unanswered < 2,
        });
        if sites.is_empty() {
            active.discover_at = now + 2 * RETRY;
        }
        active.candidates = sites;
        if self.jobs[&number].phase == Phase::Queued {
            self.wake(number, now);
        }
    }

    pub fn refile(&mut self, now: Time, site: &SiteName) {
        let mut affected = Vec::new();
        for (number, active) in &mut self.active {
            let ticket = active.tickets.get_mut(site).map(|ticket| ticket.renew_at = now);
            if ticket.is_some()
                || matches!(&self.jobs[number].phase, Phase::Granted { site: at, .. } if at == site)
            {
                affected.push(*number);
            }
        }
        affected.into_iter().for_each(|number| self.wake(number, now));
    }

    pub fn cancel(&mut self, now: Time, number: u64, step: &mut Step) {
        match self.jobs.get_mut(&number) {
            Some(Job { phase: Phase::Queued, .. }) => self.end(
                number,
                Phase::Ended { site: None, started: None, at: now, ending: Ending::Cancelled },
                step,
            ),
            Some(job @ Job { phase: Phase::Granted { .. }, cancelling: false, .. }) => {
                job.cancelling = true;
                step.records.push(Record::Job(Box::new(job.clone())));
                self.wake(number, now);
            }
            _ => {}
        }
    }

    fn set_phase(&mut self, number: u64, phase: Phase, step: &mut Step) {
        if let Some(job) = self.jobs.get_mut(&number) {
            job.phase = phase;
            step.records.push(Record::Job(Box::new(job.clone())));
        }
    }

    fn withdraw(&mut self, number: u64, except: Option<&SiteName>, step: &mut Step) {
        let Some(active) = self.active.get_mut(&number) else { return };
        let filed =
            std::mem::take(&mut active.tickets).into_keys().filter(|site| Some(site) != except);
        step.messages.extend(
            filed.map(|site| (site, Message::Withdraw(JobId { home: self.site.clone(), number }))),
        );
    }

    fn end(&mut self, number: u64, phase: Phase, step: &mut Step) {
        self.withdraw(number, None, step);
        self.set_phase(number, phase, step);
        if let Some(active) = self.active.remove(&number) {
            self.agenda.remove(&(active.due, number));
            self.ended.push_back(number);
        }
        // The newest job always stays, because the next number follows from it.
        let newest = self.jobs.last_key_value().map(|(newest, _)| *newest);
        if self.ended.len() > MAX_ENDED_JOBS
            && let Some(oldest) = self.ended.pop_front().filter(|oldest| Some(*oldest) != newest)
        {
            self.jobs.remove(&oldest);
            step.records.push(Record::ForgetJob(oldest));
        }
    }

    pub fn receive(&mut self, now: Time, from: &SiteName, message: Message, step: &mut Step) {
        let JobId { home, number } = message.job().clone();
        if home != self.site {
            return;
        }
        let job = self.jobs.get(&number);
        let is_current = |attempt: &Attempt| job.is_some_and(|job| job.attempts == attempt.number);
        let phase = job.map(|job| job.phase.clone());
        let ticket = self.active.get_mut(&number).and_then(|active| active.tickets.get_mut(from));
        match (message, phase, ticket) {
            (Message::Queued { starts_in, reason, .. }, Some(Phase::Queued), Some(ticket)) => {
                ticket.answer = Answer::Queued {
                    start: starts_in.and_then(|wait| now.checked_add(wait)),
                    reason,
                };
                if std::mem::take(&mut ticket.unanswered) > 0 {
                    ticket.renew_at = now + RENEWAL;
                    self.wake(number, now);
                }
            }
            (Message::Refused { reason, .. }, Some(Phase::Queued), Some(ticket)) => {
                (ticket.answer, ticket.unanswered) = (Answer::Refused(reason), 0);
                self.wake(number, now);
            }
            // The first offer is the one that starts soonest.
            (Message::Offer { hold, .. }, Some(Phase::Queued), Some(_)) => {
                self.jobs.entry(number).and_modify(|job| job.attempts += 1);
                self.set_phase(
                    number,
                    Phase::Granted { site: from.clone(), hold, at: now, started: None },
                    step,
                );
                self.withdraw(number, Some(from), step);
                self.hear(now, number, Duration::ZERO);
            }
            // A late word from the site that was granted the job must not have its hold withdrawn.
            (
                Message::Offer { .. } | Message::Queued { .. },
                Some(Phase::Granted { site, started: None, .. }),
                _,
            ) if site == *from => {}
            (Message::Offer { job, .. } | Message::Queued { job, .. }, ..) => {
                step.messages.push((from.clone(), Message::Withdraw(job)))
            }
            (
                Message::Started { attempt, placement, ago },
                Some(Phase::Granted { site, hold, at, started }),
                _,
            ) if site == *from && is_current(&attempt) => {
                if started.is_none() {
                    self.set_phase(
                        number,
                        Phase::Granted {
                            site,
                            hold,
                            at,
                            started: Some((now.saturating_sub(ago).max(at), placement)),
                        },
                        step,
                    );
                }
                self.hear(now, number, if self.jobs[&number].cancelling { RETRY } else { RENEWAL });
            }
            (Message::Declined(attempt), Some(Phase::Granted { site, started, .. }), _)
                if site == *from && is_current(&attempt) =>
            {
                if started.is_some() {
                    let ending = Ending::Lost(format!("{site} no longer knows of it"));
                    self.end(
                        number,
                        Phase::Ended { site: Some(site), started, at: now, ending },
                        step,
                    );
                } else if self.jobs[&number].cancelling {
                    self.end(
                        number,
                        Phase::Ended {
                            site: None,
                            started: None,
                            at: now,
                            ending: Ending::Cancelled,
                        },
                        step,
                    );
                } else {
                    self.set_phase(number, Phase::Queued, step);
                    self.hear(now, number, Duration::ZERO);
                }
            }
            (Message::Ended { attempt, placement, ran, ago, ending }, phase, _) => {
                // A site that comes back with the real ending corrects a job that was given up as lost.
                if let Some(
                    Phase::Granted { site, .. }
                    | Phase::Ended { site: Some(site), ending: Ending::Lost(_), .. },
                ) = phase
                    && site == *from
                    && is_current(&attempt)
                {
                    let submitted = self.jobs[&number].submitted;
                    let at = now.saturating_sub(ago).max(submitted);
                    let started = Some((at.saturating_sub(ran).max(submitted), placement));
                    self.end(number, Phase::Ended { site: Some(site), started, at, ending }, step);
                }
                step.messages.push((from.clone(), Message::Collected(attempt)));
            }
            _ => {}
        }
    }

    fn hear(&mut self, now: Time, number: u64, next_in: Duration) {
        self.active.entry(number).and_modify(|active| active.heard = now);
        self.wake(number, now + next_in);
    }

    pub fn advance(&mut self, now: Time, step: &mut Step) -> Option<Time> {
        while let Some(&(_, number)) = self.agenda.first().filter(|(due, _)| *due <= now) {
            let (job, active) = (
                &self.jobs[&number],
                self.active.get_mut(&number).expect("the agenda lists active jobs"),
            );
            let next = match &job.phase {
                Phase::Granted { site, hold, at, started } => {
                    let silence = now - active.heard;
                    if silence > LOST_AFTER
                        && (job.cancelling || now > *at + job.ask.limit + GRACE + LOST_AFTER)
                    {
                        let ending = Ending::Lost(format!(
                            "{site} has not answered for {}",
                            format_duration(silence)
                        ));
                        self.end(
                            number,
                            Phase::Ended {
                                site: Some(site.clone()),
                                started: started.clone(),
                                at: now,
                                ending,
                            },
                            step,
                        );
                        continue;
                    }
                    step.messages.push((
                        site.clone(),
                        match started.is_some() || job.cancelling {
                            true => Message::Poll {
                                attempt: job.attempt(),
                                hold: *hold,
                                stop: job.cancelling,
                            },
                            false => Message::Grant {
                                attempt: job.attempt(),
                                hold: *hold,
                                launch: job.launch.clone(),
                            },
                        },
                    ));
                    now + silence.clamp(RETRY / 2, RENEWAL)
                }
                _ => active.file(now, job, step),
            };
            self.wake(number, next);
        }
        self.agenda.first().map(|(due, _)| *due)
    }

    pub fn waiting(&self, now: Time, number: u64) -> Option<Waiting> {
        let (job, active) = (self.jobs.get(&number)?, self.active.get(&number)?);
        let because = |reason: String| Some(Waiting { expected_start: None, reason: Some(reason) });
        if let Phase::Granted { site, started, .. } = &job.phase {
            let silence = now.saturating_sub(active.heard);
            return match (job.cancelling, started) {
                _ if silence > RENEWAL + 5 * RETRY => {
                    let cancel =
                        if job.cancelling { ", and will be told to cancel it" } else { "" };
                    because(format!(
                        "{site} has been unreachable for {}{cancel}; the job may be running or have ended",
                        format_duration(silence)
                    ))
                }
                (true, _) => because("it is being cancelled".into()),
                (false, None) => because(format!("it is starting at {site}")),
                (false, Some(_)) => None,
            };
        }
        let answers = || active.tickets.iter().filter(|(_, ticket)| ticket.unanswered < 3);
        let queued = answers().filter_map(|(site, ticket)| match &ticket.answer {
            Answer::Queued { start, reason } => Some((*start, site, reason)),
            _ => None,
        });
        if let Some((start, site, reason)) =
            queued.min_by_key(|(start, ..)| start.unwrap_or(Time::MAX))
        {
            return Some(Waiting {
                expected_start: start.map(|start| start.max(now)),
                reason: Some(format!("at {site}, {reason}")),
            });
        }
        let each = active.tickets.iter().map(|(site, ticket)| match &ticket.answer {
            Answer::Refused(reason) => format!("{site} refused: {reason}"),
            _ => format!("{site} has not answered yet"),
        });
        because(if active.tickets.is_empty() {
            "no site that could run it is on offer now".into()
        } else {
            some_of(each, 3)
        })
    }
}

impl Active {
    /// Files and renews the tickets that are due, and returns when more will be.
    fn file(&mut self, now: Time, job: &Job, step: &mut Step) -> Time {
        if self.discover_at <= now {
            self.discover_at = now + REDISCOVER;
            step.discover.push((job.id.number, job.ask.clone()));
        }
        let all_answered = !self.tickets.is_empty()
            && self.tickets.values().all(|ticket| !matches!(ticket.answer, Answer::None));
        if self.widen_at <= now || all_answered {
            (self.width, self.widen_at) = ((3 * self.width).min(MAX_TICKETS), now + WIDEN);
        }
        let is_open = |ticket: &&Ticket| !matches!(ticket.answer, Answer::Refused(_));
        let room = self.width.saturating_sub(
            self.tickets.values().filter(is_open).filter(|ticket| ticket.unanswered < 3).count(),
        );
        let new: Vec<SiteName> = self
            .candidates
            .iter()
            .filter(|site| !self.tickets.contains_key(site))
            .take(room)
            .cloned()
            .collect();
        self.tickets.extend(
            new.into_iter()
                .map(|site| (site, Ticket { answer: Answer::None, renew_at: now, unanswered: 0 })),
        );
        for (site, ticket) in self
            .tickets
            .iter_mut()
            .filter(|(_, ticket)| ticket.renew_at <= now && is_open(&&**ticket))
        {
            ticket.renew_at = now + (RETRY * (1 << ticket.unanswered.min(4))).min(RENEWAL);
            ticket.unanswered += 1;
            step.messages.push((
                site.clone(),
                Message::Ticket {
                    job: job.id.clone(),
                    ask: job.ask.clone(),
                    waited: now.saturating_sub(job.submitted),
                },
            ));
        }
        let can_widen = self.width < MAX_TICKETS
            && self.candidates.iter().any(|site| !self.tickets.contains_key(site));
        let renewals = self.tickets.values().filter(is_open).map(|ticket| ticket.renew_at);
        renewals.chain(can_widen.then_some(self.widen_at)).fold(self.discover_at, Time::min)
    }
}
