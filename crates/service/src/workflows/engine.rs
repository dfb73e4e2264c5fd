//! Runs one workflow: gives each site the steps that are planned for it, and plans again when things go otherwise.

use super::{
    Shared,
    jobs::{Harvest, allowance, job},
    planning::{Agenda, plan, remainder},
    progress::{Progress, State},
    terrain::Pattern,
};
use crate::{
    Peer, Result,
    control::Caller,
    live::Question,
    lock,
    scheduling::Origin,
    transfer::{Reply, Request},
};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending, JobId, Loan},
    money::Credits,
};
use gridlore_scheduler::{Event, Job, Part, Scheduler, Spec};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{task::JoinSet, time::Instant};

const TICK: Duration = Duration::from_secs(1);
/// Plans are no closer together than this, nor than five times what the last took, and no further apart than the second.
const REPLAN: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(60)];
/// A site that hears no other waits so many leases before it takes them for gone.
const ALONE: u32 = 20;

/// What work in the background has found.
enum News {
    Planned(Option<Agenda>, Vec<Result<Pattern>>, Duration),
    /// Of a step's round.
    Harvested(usize, u32, Result<Harvest>),
    /// The steps whose outputs their sites no longer have.
    Lost(usize, BTreeSet<usize>),
    /// Whether each site answered, and whether this one is cut off.
    Probed(Vec<(SiteName, bool)>, bool),
}

/// A job as the scheduler has it.
struct Seen {
    site: Option<SiteName>,
    times: [Option<SystemTime>; 2],
    committed: Credits,
    ending: Option<Ending>,
    ran: Option<(Attempt, Arc<Spec>, Vec<SiteName>)>,
}

fn see(scheduler: &Scheduler, number: u64, origin: Origin) -> Seen {
    let (home, job) = (scheduler.home().site().clone(), scheduler.home().job(number));
    let last = job.and_then(|job| job.tries.last()).filter(|_| !job.is_some_and(Job::is_waiting));
    let (ended, sites) = (
        job.and_then(Job::ended),
        last.into_iter().flat_map(|tried| &tried.legs).map(|leg| leg.site.clone()),
    );
    Seen {
        site: sites.clone().next(),
        times: [last.and_then(|tried| tried.started_at()), ended.as_ref().map(|(at, _)| *at)]
            .map(|time| Some(origin.instant(time?))),
        committed: job.map_or(Credits::ZERO, Job::committed),
        ran: job.zip(last).filter(|_| ended.is_some()).map(|(job, tried)| {
            (
                Attempt { job: JobId { home, number }, number: tried.number },
                job.spec().clone(),
                sites.collect(),
            )
        }),
        ending: job.map_or(Some(Ending::Lost("its job is no longer remembered".into())), |_| {
            ended.map(|(_, ending)| ending)
        }),
    }
}

pub struct Engine {
    peer: Arc<Peer>,
    number: u64,
    shared: Arc<Shared>,
    background: JoinSet<News>,
    patterns: Vec<Result<Pattern>>,
    agenda: Option<Agenda>,
    /// For each site, the steps that are ready for it, by their planned starts.
    ready: BTreeMap<SiteName, BTreeSet<(u64, usize)>>,
    /// The steps whose outputs are being collected, or whose inputs are being looked for.
    busy: BTreeSet<usize>,
    silent: BTreeMap<SiteName, Instant>,
    gone: BTreeSet<SiteName>,
    /// When it may plan next, and when it must. `None` while it is planning.
    plan_between: Option<[Instant; 2]>,
    is_stale: bool,
    probe_at: Option<Instant>,
}

impl Engine {
    pub async fn run(peer: Arc<Peer>, number: u64, shared: Arc<Shared>) {
        let (background, patterns, agenda, ready, busy, silent, gone) = Default::default();
        let (plan_between, probe_at, mut changes) =
            (Some([Instant::now(); 2]), Some(Instant::now()), peer.scheduling.changes.clone());
        let mut this = Self {
            peer,
            number,
            shared,
            background,
            patterns,
            agenda,
            ready,
            busy,
            silent,
            gone,
            plan_between,
            is_stale: true,
            probe_at,
        };
        this.adopt().await;
        loop {
            changes.mark_unchanged();
            while let Some(Ok(news)) = this.background.try_join_next() {
                this.take(news);
            }
            this.observe().await;
            this.submit().await;
            if this.peer.save_workflow(number, &this.shared).await {
                return;
            }
            this.look_around();
            let until = this
                .plan_between
                .filter(|_| this.is_stale)
                .map_or(Instant::now() + TICK, |[from, _]| from.min(Instant::now() + TICK));
            tokio::select! {
                Some(Ok(news)) = this.background.join_next() => this.take(news),
                _ = changes.changed() => {}
                () = this.shared.wake.notified() => {}
                () = tokio::time::sleep_until(until) => {}
            }
        }
    }

    /// The journal knows of jobs that were submitted after the records were last saved.
    async fn adopt(&mut self) {
        let workflow = self.number;
        let own = move |scheduler: &Scheduler, _| {
            let jobs = scheduler.home().jobs_before(u64::MAX);
            let tagged = jobs.filter_map(|job| {
                Some((job.spec().part.filter(|part| part.workflow == workflow)?, job))
            });
            tagged
                .map(|(part, job)| {
                    (
                        part,
                        job.submission.number,
                        job.has_ended(),
                        job.spec().wishes.budget,
                        job.committed(),
                    )
                })
                .collect::<Vec<_>>()
        };
        let (jobs, mut progress) =
            (self.peer.scheduling.read(own).await, lock(&self.shared.progress));
        for (Part { step, round, .. }, job, has_ended, budget, committed) in jobs.into_iter().rev()
        {
            let step = step as usize;
            if round < progress.records[step].round {
                progress.abandoned.extend((!has_ended).then_some(job));
                continue;
            } else if round > progress.records[step].round {
                progress.set(step, State::Waiting);
            }
            progress.set(step, State::Open);
            progress.hold(step, budget.filter(|_| !has_ended).unwrap_or(committed));
            let record = progress.change(step);
            (record.round, record.job) = (round, Some(job));
        }
        for step in progress.open.clone() {
            if progress.records[step].job.is_none() {
                progress.hold(step, Credits::ZERO);
                progress.set(step, State::Waiting);
            }
        }
        if progress.is_cancelled {
            progress.cancel(None);
        }
    }

    async fn observe(&mut self) {
        let open: Vec<(usize, u64)> = {
            let progress = lock(&self.shared.progress);
            progress
                .open
                .difference(&self.busy)
                .filter_map(|step| Some((*step, progress.records[*step].job?)))
                .collect()
        };
        if open.is_empty() {
            return;
        }
        let look = move |scheduler: &Scheduler, now| {
            open.into_iter()
                .map(|(step, job)| (step, see(scheduler, job, Origin::at(now))))
                .collect::<Vec<_>>()
        };
        let (seen, shared) = (self.peer.scheduling.read(look).await, self.shared.clone());
        let progress = &mut *lock(&shared.progress);
        for (step, Seen { site, times, committed, ending, ran }) in seen {
            let record = &mut progress.records[step];
            if record.state != State::Open {
                continue;
            }
            self.is_stale |= site.is_some() && site != record.site;
            (record.site, record.times) = (site.or(record.site.take()), times);
            let (peer, charter, round) =
                (self.peer.clone(), progress.charter.clone(), record.round);
            match (ending, ran) {
                (None, _) => {}
                (Some(Ending::Exited(0)), Some(ran)) => {
                    progress.hold(step, committed);
                    self.busy.insert(step);
                    self.background.spawn(async move {
                        News::Harvested(step, round, peer.harvest(charter, step, ran).await)
                    });
                }
                (Some(ending), _) => {
                    progress.hold(step, committed);
                    progress.take_ending(step, &ending);
                    self.is_stale = true;
                    if matches!(ending, Ending::NotStarted { code: 125, .. }) {
                        self.look_for_inputs(progress, step);
                    }
                }
            }
        }
    }

    fn look_for_inputs(&mut self, progress: &Progress, step: usize) {
        let makers: BTreeSet<usize> = progress.charter.workflow.steps[step].makers().collect();
        let loans: Vec<(usize, Loan)> = makers
            .into_iter()
            .flat_map(|maker| {
                progress.records[maker].made().iter().map(move |loan| (maker, loan.clone()))
            })
            .collect();
        let (peer, user) = (self.peer.clone(), progress.charter.user.clone());
        self.busy.insert(step);
        self.background.spawn(async move {
            let (mut lost, mut silent) = (BTreeSet::new(), BTreeSet::new());
            for (maker, Loan { site, tree, .. }) in loans {
                let manifest = tokio::task::block_in_place(|| peer.files.manifest(&user, &tree))
                    .unwrap_or_default();
                let chunks: Vec<_> = manifest.chunks().chain(&tree.manifest).copied().collect();
                for some in
                    chunks.chunks(1 << 16).filter(|_| !silent.contains(&site)).collect::<Vec<_>>()
                {
                    match peer
                        .ask_files(
                            &site,
                            Request::Holds { user: user.clone(), chunks: some.into() },
                        )
                        .await
                    {
                        Ok(Reply::Holds(held)) => {
                            lost.extend(held.contains(&false).then_some(maker))
                        }
                        _ => _ = silent.insert(site.clone()),
                    }
                }
            }
            News::Lost(step, lost)
        });
    }

    fn take(&mut self, news: News) {
        let shared = self.shared.clone();
        let progress = &mut *lock(&shared.progress);
        match news {
            News::Planned(agenda, patterns, took) => {
                let now = Instant::now();
                progress.summary.plans += u32::from(agenda.is_some());
                progress.summary.expected_end =
                    agenda.as_ref().map(|agenda| agenda.end).or(progress.summary.expected_end);
                progress.summary.reason = patterns.iter().find_map(|pattern| {
                    Some(format!("it waits for a site: {}", pattern.as_ref().err()?))
                });
                let latest = if progress.summary.reason.is_some() { TICK * 5 } else { REPLAN[1] };
                self.plan_between =
                    Some([now + REPLAN[0].max(took * 5), now + latest.max(took * 20)]);
                (self.agenda, self.patterns, self.ready) =
                    (agenda.or(self.agenda.take()), patterns, BTreeMap::new());
                progress.recount();
            }
            News::Harvested(step, round, harvest) if progress.records[step].round == round => {
                self.busy.remove(&step);
                match harvest {
                    Ok(Harvest::Made(made)) => progress.set(step, State::Done(made)),
                    Ok(Harvest::Lacks(why)) => progress.fail(step, why),
                    Err(error) => progress.try_again(
                        step,
                        format!("its outputs could not be collected: {error}"),
                        progress.records[step].site.clone(),
                    ),
                }
            }
            News::Harvested(step, ..) => _ = self.busy.remove(&step),
            News::Lost(step, lost) => {
                self.busy.remove(&step);
                progress.fresh.push(step);
                self.is_stale |= progress
                    .remake(|maker, loan| lost.contains(&maker) || self.gone.contains(&loan.site));
            }
            News::Probed(answers, is_alone) => {
                let lease = self.peer.settings.borrow().discovery.resolved().lease
                    * if is_alone { ALONE } else { 1 };
                let since =
                    |site: &SiteName| self.silent.get(site).copied().unwrap_or_else(Instant::now);
                let silent: BTreeMap<_, _> = answers
                    .into_iter()
                    .filter(|(_, answered)| !answered)
                    .map(|(site, _)| (site.clone(), since(&site)))
                    .collect();
                self.is_stale |= !silent.keys().eq(self.silent.keys());
                self.gone = silent
                    .iter()
                    .filter(|(_, since)| since.elapsed() >= lease)
                    .map(|(site, _)| site.clone())
                    .collect();
                (self.silent, self.probe_at) = (silent, Some(Instant::now() + TICK));
                self.abandon_gone(progress);
            }
        }
    }

    /// Gives up the jobs that are at sites which are gone, or are still waiting for files from there.
    fn abandon_gone(&mut self, progress: &mut Progress) {
        for step in
            progress.open.clone().into_iter().filter(|_| !self.gone.is_empty()).collect::<Vec<_>>()
        {
            let (record, loans) = (&progress.records[step], progress.loans(step, self.peer.name()));
            let lenders = loans.iter().map(|loan| &loan.site).filter(|_| record.times[0].is_none());
            if let Some(site) =
                record.site.iter().chain(lenders).find(|site| self.gone.contains(*site)).cloned()
            {
                progress.abandoned.extend(record.job);
                self.busy.remove(&step);
                progress.try_again(step, format!("{site} is gone"), None);
                self.is_stale = true;
            }
        }
        self.is_stale |=
            !self.gone.is_empty() && progress.remake(|_, loan| self.gone.contains(&loan.site));
    }

    fn choose(
        &mut self,
        progress: &mut Progress,
    ) -> Vec<(usize, Spec, Arc<gridlore_scheduler::Candidates>)> {
        let (Some(agenda), home, mut chosen) = (&self.agenda, self.peer.name(), Vec::new()) else {
            return Vec::new();
        };
        for step in
            std::mem::take(&mut progress.fresh).into_iter().filter(|step| progress.is_ready(*step))
        {
            match agenda.places.get(&step).filter(|(site, ..)| {
                progress.records[step].shunned.last() != Some(site) || !self.is_stale
            }) {
                Some((site, start, _)) => {
                    _ = self.ready.entry(site.clone()).or_default().insert((*start, step))
                }
                None => self.is_stale = true,
            }
        }
        let mut room = agenda.slots.clone();
        for site in progress
            .open
            .difference(&self.busy)
            .filter_map(|step| progress.records[*step].site.as_ref())
        {
            room.entry(site.clone()).and_modify(|room| *room = room.saturating_sub(1));
        }

        for (site, ready) in &mut self.ready {
            let (room, mut held) = (room.entry(site.clone()).or_default(), Vec::new());
            while *room > 0
                && let Some((start, step)) = ready.pop_first()
            {
                let Ok(pattern) = &self.patterns[progress.charter.workflow.steps[step].kind] else {
                    continue;
                };
                let funds = progress.charter.workflow.budget.map(|budget| budget - progress.spent);
                let rate = agenda.places.get(&step).map_or(0.0, |place| place.2);
                let budget = funds.map(|funds| allowance(funds, progress.waiting, pattern, rate));
                let awaits_files = !self.silent.is_empty()
                    && progress
                        .loans(step, home)
                        .iter()
                        .any(|loan| self.silent.contains_key(&loan.site));
                if !progress.is_ready(step) {
                    continue;
                } else if self.busy.contains(&step) || awaits_files {
                    held.push((start, step));
                    continue;
                } else if budget == Some(None) && !progress.open.is_empty() {
                    held.push((start, step));
                    break;
                }
                let part = Part {
                    workflow: self.number,
                    step: step as u32,
                    round: progress.records[step].round,
                };
                let broke = || {
                    format!(
                        "the budget has {} credits left, too few for a run to its time limit",
                        funds.unwrap_or_default()
                    )
                };
                match budget
                    .map(|budget| budget.ok_or_else(broke))
                    .transpose()
                    .and_then(|budget| job(progress, part, pattern, [home, site], budget))
                {
                    Ok((spec, candidates)) => {
                        *room -= 1;
                        progress.hold(step, spec.wishes.budget.unwrap_or_default());
                        progress.set(step, State::Open);
                        let record = progress.change(step);
                        (record.site, record.times, record.job) =
                            (Some(site.clone()), [None; 2], None);
                        chosen.push((step, spec, candidates));
                    }
                    Err(why) => progress.give_up(step, State::Failed(why)),
                }
            }
            ready.extend(held);
        }
        // One site has a backlog while another has nothing to do.
        let is_idle = |(site, slots): (&SiteName, &usize)| {
            room.get(site) == Some(slots) && !self.silent.contains_key(site)
        };
        self.is_stale |= agenda.slots.iter().any(is_idle)
            && self
                .ready
                .iter()
                .any(|(site, ready)| !ready.is_empty() && room.get(site) == Some(&0));
        chosen
    }

    async fn submit(&mut self) {
        let shared = self.shared.clone();
        let chosen = self.choose(&mut lock(&shared.progress));
        if chosen.is_empty() {
            return;
        }
        let submit = move |scheduler: &mut Scheduler, now, journal: &mut _| {
            chosen
                .into_iter()
                .map(|(step, spec, sites)| (step, scheduler.submit(now, spec, sites, journal)))
                .collect::<Vec<_>>()
        };
        let (submitted, mut progress) =
            (self.peer.scheduling.with(submit).await, lock(&shared.progress));
        for (step, id) in submitted {
            progress.change(step).job = id.as_ref().map(|id| id.number);
            match id {
                Some(id) if !progress.open.contains(&step) => progress.abandoned.push(id.number),
                Some(_) => {}
                None => progress.try_again(step, "its home had too many jobs waiting".into(), None),
            }
        }
    }

    fn look_around(&mut self) {
        let (now, peer, shared) = (Instant::now(), self.peer.clone(), self.shared.clone());
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            let progress = lock(&shared.progress);
            let holders = progress
                .records
                .iter()
                .flat_map(|record| record.made().iter().map(|loan| &loan.site));
            let runners =
                progress.open.iter().filter_map(|step| progress.records[*step].site.as_ref());
            let sites: BTreeSet<&SiteName> = holders
                .chain(runners)
                .chain(self.agenda.iter().flat_map(|agenda| agenda.slots.keys()))
                .collect();
            let (questions, peer) = (
                sites.into_iter().map(|site| (site.clone(), Question::Load)).collect(),
                peer.clone(),
            );
            self.background.spawn(async move {
                let answers = peer.ask_owners(questions, crate::live::DEADLINE).await;
                let is_alone = peer.network.traffic().await.connected == 0
                    && peer.network.roster().borrow().members().len() > 2;
                News::Probed(
                    answers.into_iter().map(|(site, reply)| (site, reply.is_some())).collect(),
                    is_alone,
                )
            });
        }
        if self
            .plan_between
            .take_if(|[from, until]| *until <= now || (self.is_stale && *from <= now))
            .is_some()
        {
            self.is_stale = false;
            self.background.spawn(async move {
                let charter = lock(&shared.progress).charter.clone();
                let (caller, kinds) = (
                    Caller { user: charter.user.clone(), is_admin: true },
                    charter.workflow.kinds(),
                );
                let patterns = peer.patterns(&caller, &kinds).await;
                let (terrain, began) = (peer.terrain(&patterns, &kinds).await, Instant::now());
                let agenda = peer.blocking(move |peer| {
                    let (left, seed) = {
                        let progress = lock(&shared.progress);
                        (remainder(&progress, terrain, peer.name()), progress.summary.plans)
                    };
                    Ok(left.map(|left| plan(left, seed.into())))
                });
                News::Planned(agenda.await.ok().flatten(), patterns, began.elapsed())
            });
        }
    }
}

impl Peer {
    pub(super) async fn cancel_jobs(&self, jobs: Vec<u64>) {
        if !jobs.is_empty() {
            self.scheduling.handle_all(jobs.into_iter().map(Event::Cancel)).await;
        }
    }
}
