//! This site as the home of its users' jobs. Only the home grants a task, and only once at a time.

mod attempt;
mod billing;
mod filing;
mod inquiry;
mod job;
mod predict;
mod record;
mod reports;
mod search;
mod span;
mod utility;
mod waiting;
mod whole;

pub use attempt::{Leg, Try};
pub use job::{Job, Part, Span, Spec, Submission, Tasks};
pub use search::{Candidate, Candidates, Layout};
pub use span::MAX_SPANNED_SITES;
pub use utility::{Appraisal, Bid, Preference, Wishes};
pub use waiting::Waiting;

use attempt::Held;

use crate::{Record, Time, Turn, agenda::Agenda, protocol::ToSite};
use gridlore_model::{
    SiteName,
    job::{Attempt, BATCH_WINDOW, JobId, MAX_BATCH},
};
use predict::Predictor;
use search::{Search, Seeker};
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

pub const MAX_ACTIVE_JOBS: usize = 1_000_000;

/// The sites of this many jobs are enough to keep in touch with.
const WATCHED_JOBS: usize = 1000;

/// A job's number, and the place of an attempt among its attempts.
type TryKey = (u64, usize);

/// When the sites of an attempt that is not over are next prompted.
#[derive(Default)]
struct Prompts {
    due: Option<Time>,
    sent: u32,
    /// Whether a site may have lost it.
    doubts: bool,
}

pub struct Home {
    site: SiteName,
    started: Time,
    jobs: BTreeMap<u64, Job>,
    seekers: BTreeMap<u64, Box<Seeker>>,
    seeking: Agenda<u64>,
    open: BTreeMap<TryKey, Prompts>,
    prompting: Agenda<TryKey>,
    /// The legs that were given up while they may be running: until when they may, and what ends them.
    disowned: BTreeMap<(TryKey, SiteName), (Time, ToSite)>,
    ended: VecDeque<u64>,
    ended_tries: usize,
    predictor: Predictor,
    standings: record::Standings,
    /// The last that each site has told of.
    purges: BTreeMap<SiteName, crate::Serial>,
    /// The jobs that wait, by what their predictions rest on.
    alike: BTreeSet<(predict::Kind, u64)>,
}

impl Home {
    pub(crate) fn new(
        site: SiteName,
        now: Time,
        mut submissions: Vec<Submission>,
        mut tries: Vec<Try>,
    ) -> Self {
        let mut this = Self {
            site,
            started: now,
            jobs: BTreeMap::new(),
            seekers: BTreeMap::new(),
            seeking: Agenda::default(),
            open: BTreeMap::new(),
            prompting: Agenda::default(),
            disowned: BTreeMap::new(),
            ended: VecDeque::new(),
            ended_tries: 0,
            predictor: Predictor::default(),
            standings: record::Standings::default(),
            purges: BTreeMap::new(),
            alike: BTreeSet::new(),
        };
        submissions.sort_unstable_by_key(|submission| submission.number);
        tries.sort_unstable_by_key(|tried| (tried.job, tried.number));
        let mut tries = tries.into_iter().peekable();
        for submission in submissions {
            let number = submission.number;
            let own = std::iter::from_fn(|| tries.next_if(|tried| tried.job == number));
            let job = Job::new(submission, own.collect());
            for (index, tried) in job.tries.iter().enumerate() {
                if tried.ended_at().is_none() {
                    this.open
                        .insert((number, index), Prompts { doubts: true, ..Prompts::default() });
                    this.prompt_at((number, index), Some(now));
                }
                this.learn(job.spec(), tried);
                this.disown((number, index), job.spec(), tried, now);
            }
            if job.has_ended() {
                this.ended.push_back(number);
                this.ended_tries += job.tries.len();
            } else {
                this.seek(&job, Arc::default());
            }
            this.jobs.insert(number, job);
        }
        this
    }

    pub fn site(&self) -> &SiteName {
        &self.site
    }

    pub fn job(&self, number: u64) -> Option<&Job> {
        self.jobs.get(&number)
    }

    /// Newest first.
    pub fn jobs_before(&self, number: u64) -> impl Iterator<Item = &Job> {
        self.jobs.range(..number).rev().map(|(_, job)| job)
    }

    /// The jobs that have not ended, and so may need candidates.
    pub fn active(&self) -> impl ExactSizeIterator<Item = (u64, &Arc<Spec>)> {
        self.seekers.iter().map(|(number, seeker)| (*number, &seeker.search.spec))
    }

    /// How a job that was submitted now would judge these bids.
    pub fn appraise(
        &self,
        spec: Spec,
        candidates: Arc<Candidates>,
        bids: Vec<(SiteName, Result<Bid, String>)>,
        now: Time,
    ) -> Vec<Appraisal> {
        let (run_time, records) =
            (self.predictor.run_time(&spec.ask), self.standings.of(&spec.ask.user, now));
        let mut search = Search {
            records,
            ..Search::new(
                JobId { home: self.site.clone(), number: 0 },
                spec.into(),
                now,
                now,
                run_time,
            )
        };
        search.set_candidates(candidates);
        search.appraise(bids, now)
    }

    /// Gives a job's search what has changed since it last acted.
    fn refresh(&mut self, number: u64, now: Time) {
        if let (Some(job), Some(seeker)) = (self.jobs.get(&number), self.seekers.get_mut(&number)) {
            let (search, spec) = (&mut seeker.search, job.spec());
            (search.granted, search.funds) =
                (spec.array.unwrap_or(1) - job.tasks.waiting, job.funds());
            (search.task_time, search.records) =
                (job.tasks.mean_time(), self.standings.of(&spec.ask.user, now));
        }
    }

    pub(crate) fn hear_of_purge(
        &mut self,
        site: &SiteName,
        purged: Option<crate::Serial>,
        turn: &mut Turn,
    ) {
        if let Some(purged) = purged.filter(|purged| self.purges.get(site) < Some(purged)) {
            self.purges.insert(site.clone(), purged);
            self.hurry(site, true, turn);
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.seekers.is_empty() || !self.disowned.is_empty()
    }

    pub(crate) fn partners(&self) -> impl Iterator<Item = &SiteName> {
        let tries = self.open.keys().map(|(job, index)| &self.jobs[job].tries[*index]);
        let legs = tries.flat_map(|tried| &tried.legs).map(|leg| &leg.site);
        let newest = self.seekers.values().rev().take(WATCHED_JOBS);
        let filed = self
            .seekers
            .values()
            .take(WATCHED_JOBS)
            .chain(newest)
            .flat_map(|seeker| seeker.sites());
        legs.chain(filed).filter(|site| **site != self.site)
    }

    fn open_tries(&self, number: u64) -> impl Iterator<Item = usize> + Clone {
        self.open.range((number, 0)..(number, usize::MAX)).map(|((_, index), _)| *index)
    }

    fn attempt(&self, (number, index): TryKey) -> Attempt {
        Attempt { job: JobId { home: self.site.clone(), number }, number: index as u32 + 1 }
    }

    fn seek(&mut self, job: &Job, candidates: Arc<Candidates>) {
        let Submission { number, spec, at, .. } = &job.submission;
        let id = JobId { home: self.site.clone(), number: *number };
        let last_grant = job.tries.last().filter(|_| spec.array.is_some()).map(|tried| tried.at);
        let since = last_grant.unwrap_or(*at + spec.begin);
        let mut search =
            Search::new(id, spec.clone(), *at, since, self.predictor.run_time(&spec.ask));
        search.set_candidates(candidates);
        search.weight = self.predictor.weight(&spec.ask, search.whole_sites().count());
        self.alike.insert((predict::kind(&spec.ask), *number));
        let (whole, spanning, due, reweighed) = Default::default();
        self.seekers.insert(*number, Box::new(Seeker { search, whole, spanning, due, reweighed }));
        self.seek_at(*number, Some(since));
    }

    fn seek_at(&mut self, number: u64, at: Option<Time>) {
        if let Some(seeker) = self.seekers.get_mut(&number) {
            self.seeking.set(&number, &mut seeker.due, at.map(|at| at.max(seeker.search.since)));
        }
    }

    fn prompt_at(&mut self, key: TryKey, at: Option<Time>) {
        if let Some(prompts) = self.open.get_mut(&key) {
            self.prompting.set(&key, &mut prompts.due, at);
        }
    }

    pub(crate) fn submit(
        &mut self,
        spec: Spec,
        candidates: Arc<Candidates>,
        turn: &mut Turn,
    ) -> Option<JobId> {
        if self.seekers.len() >= MAX_ACTIVE_JOBS {
            return None;
        }
        let number = self.jobs.last_key_value().map_or(1, |(last, _)| last + 1);
        let submission = Submission {
            number,
            spec: Arc::new(spec),
            at: turn.now,
            cancelled: None,
            is_broke: false,
        };
        turn.save(Record::Submission(submission.clone()));
        let job = Job::new(submission, Vec::new());
        self.seek(&job, candidates);
        self.jobs.insert(number, job);
        Some(JobId { home: self.site.clone(), number })
    }

    pub(crate) fn set_candidates(
        &mut self,
        number: u64,
        candidates: Arc<Candidates>,
        turn: &mut Turn,
    ) {
        let seeker = self.seekers.get_mut(&number);
        if let Some(seeker) = seeker.filter(|seeker| seeker.search.candidates != candidates) {
            seeker.set_candidates(candidates, turn);
            let search = &mut seeker.search;
            search.weight = self.predictor.weight(&search.spec.ask, search.whole_sites().count());
            self.seek_at(number, Some(turn.now));
        }
    }

    pub(crate) fn cancel(&mut self, number: u64, turn: &mut Turn) {
        let job = self.jobs.get_mut(&number);
        let Some(job) = job.filter(|job| !job.has_ended() && job.submission.cancelled.is_none())
        else {
            return;
        };
        job.submission.cancelled = Some(turn.now);
        turn.save(Record::Submission(job.submission.clone()));
        for index in self.open_tries(number).collect::<Vec<_>>() {
            self.change_try((number, index), turn, |tried, _, _| {
                !std::mem::replace(&mut tried.is_stopping, true)
            });
        }
        self.review(number, turn);
    }

    /// Says again to a site what it has not confirmed, or after its restart everything.
    pub(crate) fn hurry(&mut self, site: &SiteName, has_restarted: bool, turn: &mut Turn) {
        let seekers = self.seekers.iter_mut();
        let refiled = seekers.filter_map(|(number, seeker)| {
            seeker.refile(site, has_restarted, turn).then_some(*number)
        });
        refiled
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|number| self.seek_at(number, Some(turn.now)));
        for key in self.tries_at(site) {
            self.open.entry(key).and_modify(|prompts| (prompts.sent, prompts.doubts) = (0, true));
            self.prompt_at(key, Some(turn.now));
        }
    }

    fn disown(&mut self, key: TryKey, spec: &Spec, tried: &Try, now: Time) {
        let (attempt, until) = (self.attempt(key), tried.deadline(spec));
        let lost = tried.lost(&attempt).filter(|_| now < until);
        self.disowned.extend(lost.map(|(site, stop)| ((key, site), (until, stop))));
    }

    /// Tells the sites of the legs that were given up to end them.
    pub(crate) fn beat(&mut self, turn: &mut Turn) {
        self.disowned.retain(|_, (until, _)| turn.now < *until);
        self.disowned.iter().for_each(|((_, site), (_, stop))| turn.send(site, stop.clone()));
    }

    /// Has everything looked at that depends on a site which is silent.
    /// The jobs that wait are many, so they are looked at only when the silence reaches a new stage.
    pub(crate) fn doubt(&mut self, site: &SiteName, is_new_stage: bool, turn: &mut Turn) {
        let seekers = self
            .seekers
            .iter()
            .take_while(|_| is_new_stage)
            .filter(|(_, seeker)| seeker.sites().any(|filed| filed == site));
        let numbers: Vec<u64> = seekers.map(|(number, _)| *number).collect();
        numbers.into_iter().for_each(|number| self.seek_at(number, Some(turn.now)));
        self.tries_at(site).into_iter().for_each(|key| self.prompt_at(key, Some(turn.now)));
    }

    fn tries_at(&self, site: &SiteName) -> Vec<TryKey> {
        let is_there = |(job, index): &TryKey| {
            self.jobs[job].tries[*index].legs.iter().any(|leg| leg.site == *site)
        };
        self.open.keys().copied().filter(is_there).collect()
    }

    /// A batch should take half its window, and no more than its share of the array. A task
    /// may change its inputs, so one with inputs or a checkpoint runs alone.
    fn batch_size(job: &Job) -> u32 {
        let tasks = job
            .spec()
            .array
            .filter(|_| {
                job.spec().ask.machines() == 1
                    && job.spec().launch.inputs.is_none()
                    && job.spec().launch.checkpoint.is_none()
            })
            .unwrap_or(1);
        let quick =
            job.tasks.mean_time().map_or(1.0, |mean| BATCH_WINDOW.div_duration_f64(mean) / 2.0);
        (quick as u32).min(tasks.div_ceil(job.open + 1)).clamp(1, MAX_BATCH)
    }

    fn grant(&mut self, number: u64, holds: Vec<Held>, turn: &mut Turn) {
        let (Some(job), Some(seeker)) = (self.jobs.get_mut(&number), self.seekers.get_mut(&number))
        else {
            return;
        };
        let most = if let [(.., rate)] = &holds[..] {
            Self::batch_size(job).min(job.affordable(*rate))
        } else {
            1
        };
        let Some(tasks) = (most > 0).then(|| job.tasks.take(most)).flatten() else {
            return;
        };
        if let [(site, ..)] = &holds[..] {
            seeker.whole.granted(&seeker.search, site);
        }
        if job.spec().array.is_some() {
            seeker.search.since = turn.now;
        }
        let key = (number, job.tries.len());
        let attempt = Attempt { job: seeker.search.id.clone(), number: key.1 as u32 + 1 };
        let tried = Try::new(&attempt, tasks, turn.now, holds);
        turn.save(Record::Try(tried.clone()));
        tried.prompt(&attempt, job.spec(), false, turn);
        job.committed = job.committed + tried.commitment(job.spec());
        job.tries.push(tried);
        job.open += 1;
        self.open.insert(key, Prompts { sent: 1, ..Prompts::default() });
        self.prompt_at(key, Some(turn.now + filing::backoff(1)));
        self.review(number, turn);
    }

    fn advance_search(&mut self, number: u64, turn: &mut Turn) {
        self.refresh(number, turn.now);
        let (job, Some(seeker)) = (&self.jobs[&number], self.seekers.get_mut(&number)) else {
            return;
        };
        let Seeker { search, whole, spanning, due, .. } = &mut **seeker;
        *due = None;
        let wanted = job.wanted(search.least_rate);
        if wanted == 0 {
            return self.review(number, turn);
        }
        let compare_until = match whole.choose(search, turn) {
            Some(Ok(hold)) => return self.grant(number, vec![hold], turn),
            other => other.and_then(Result::err),
        };
        if compare_until.is_none()
            && let Some(holds) = spanning.choose(search, turn.now)
        {
            return self.grant(number, holds, turn);
        }
        let next = [
            compare_until,
            whole.advance(search, wanted, turn),
            spanning.advance(search, whole.is_firm(turn), turn),
        ];
        self.seek_at(number, next.into_iter().flatten().min());
    }

    fn advance_try(&mut self, key: TryKey, turn: &mut Turn) {
        let job = &self.jobs[&key.0];
        let may_retry = job.tries[key.1]
            .tasks
            .clone()
            .all(|task| job.tasks.retries_of(task) < job.spec().retries);
        self.change_try(key, turn, |tried, spec, turn| tried.give_up(spec, may_retry, turn));
        let (attempt, Some(prompts)) = (self.attempt(key), self.open.get_mut(&key)) else { return };
        let job = &self.jobs[&key.0];
        let is_unsettled = job.tries[key.1].prompt(&attempt, job.spec(), prompts.doubts, turn);
        prompts.sent += 1;
        let next = turn.now + filing::backoff(prompts.sent.min(4));
        self.prompt_at(key, is_unsettled.then_some(next));
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn) -> Option<Time> {
        while let Some(key) = self.prompting.pop(turn.now) {
            self.advance_try(key, turn);
        }
        while let Some(number) = self.seeking.pop(turn.now) {
            self.advance_search(number, turn);
        }
        self.seeking.next().into_iter().chain(self.prompting.next()).min()
    }
}
