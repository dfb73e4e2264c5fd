//! Sites that run the scheduler on clocks of their own, over a network that can lose, repeat and delay.
//!
//! Each has a journal and an executor that outlive its peer. After every event the cluster checks
//! that no machine is overbooked and that no attempt has started twice.

use crate::sites::{Seal, inventory, name, number};
use fastrand::Rng;
use gridlore_model::{
    Expr, UserName,
    job::{Ask, Attempt, BATCH_WINDOW, Demand, Ending, JobId, Launch, Resources},
};
use gridlore_scheduler::{
    Candidate, Candidates, Event, HEARTBEAT, Inventory, Key, Queueing, Record, Run, Scheduler,
    Spec, Step, Time, least_rate, ledger::Entry,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// Of each machine.
pub const CORES: u32 = 4;
pub const GPUS: u32 = 2;
const DELAY: Duration = Duration::from_millis(5);
const LONGEST_DELAY_MS: u64 = 8000;
/// How long a job takes to die.
const DYING: Duration = Duration::from_millis(300);

/// An attempt in a site's executor.
struct Process {
    run: Run,
    began: Time,
    /// When it ends, and how each task does.
    end: (Time, Vec<Ending>),
    has_ended: bool,
}

pub struct Site {
    /// `None` while its peer is down.
    pub scheduler: Option<Scheduler>,
    pub machines: usize,
    pub inventory: Inventory,
    pub receipts: Vec<Entry>,
    /// Its clock is so far ahead, and runs at this rate.
    pub clock: (Duration, f64),
    /// Sites hear only those on their own side.
    pub side: u8,
    pub journal: BTreeMap<Key, Record>,
    pub wake: Option<Time>,
    processes: BTreeMap<Attempt, Process>,
}

#[expect(clippy::large_enum_variant, reason = "most are events")]
enum Happening {
    Event(Event),
    /// The executor has news of an attempt.
    Report(Attempt),
}

/// One start of a task, or of its ranks at one site.
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    pub attempt: u32,
    pub site: usize,
    pub at: Time,
    pub ranks: usize,
}

pub struct Cluster {
    pub sites: Vec<Site>,
    pub now: Time,
    pub random: Rng,
    /// The share of messages that are lost, of those that are repeated, and of those that are late.
    pub faults: f64,
    /// How long the others take.
    pub delay: Duration,
    /// For each job and task.
    pub starts: BTreeMap<(JobId, u32), Vec<Start>>,
    /// The first thing that went wrong.
    pub violation: Option<String>,
    agenda: BTreeMap<(Time, u64), (usize, Happening)>,
    pub events: u64,
}

/// A job for so many machines. Each task takes `runs_for` and exits with `status`.
pub fn spec(
    machines: u32,
    (cores, gpus): (u32, u32),
    limit: u64,
    runs_for: Duration,
    status: i32,
) -> Spec {
    let resources = Resources { cores: Some(cores), gpus, ..Resources::default() };
    let ask = Ask {
        user: UserName { account: "user".into(), site: name(0) },
        demands: vec![Demand {
            group: Default::default(),
            machines,
            filter: Expr::TRUE,
            resources,
        }],
        limit: Duration::from_secs(limit),
    };
    let command = vec![runs_for.as_millis().to_string(), status.to_string()];
    Spec::plain(ask, Arc::new(Launch { command, ..Launch::default() }))
}

impl Cluster {
    /// Each site has the given number of machines. None runs until it is started.
    pub fn new(seed: u64, machines: &[usize]) -> Self {
        let site = |machines: &usize| Site {
            scheduler: None,
            machines: *machines,
            inventory: inventory(*machines, CORES, GPUS, Queueing::default()),
            receipts: Vec::new(),
            clock: (Duration::ZERO, 1.0),
            side: 0,
            journal: BTreeMap::new(),
            wake: None,
            processes: BTreeMap::new(),
        };
        let (sites, random) = (machines.iter().map(site).collect(), Rng::with_seed(seed));
        let (now, faults, starts, violation, agenda, events) = Default::default();
        Self { sites, now, random, faults, delay: DELAY, starts, violation, agenda, events }
    }

    /// What a site's own clock shows.
    pub fn clock(&self, site: usize) -> Time {
        let (ahead, rate) = self.sites[site].clock;
        ahead + self.now.mul_f64(rate)
    }

    pub fn crash(&mut self, site: usize) {
        (self.sites[site].scheduler, self.sites[site].wake) = (None, None);
    }

    /// Starts a site's peer from its journal, as the service does.
    pub fn start(&mut self, index: usize) {
        self.events += 1;
        let (now, site) = (self.clock(index), &mut self.sites[index]);
        let journal = site.journal.values().cloned();
        let scheduler = Scheduler::new(
            name(index),
            self.events,
            Some(HEARTBEAT),
            now,
            journal,
            Box::new(Seal(name(index))),
        );
        let runs: Vec<Run> =
            scheduler.provider().running().filter(|run| run.hosts.is_some()).cloned().collect();
        let active: Vec<_> =
            scheduler.home().active().map(|(number, spec)| (number, spec.clone())).collect();
        let inventory = site.inventory.clone();
        site.scheduler = Some(scheduler);
        self.tell(index, Event::Inventory(inventory));
        for run in runs {
            self.later(Duration::ZERO, index, Happening::Report(run.attempt.clone()));
            match run.is_stopping {
                true => self.stop(index, &run.attempt),
                false if !self.sites[index].processes.contains_key(&run.attempt) => {
                    self.launch(index, run)
                }
                false => {}
            }
        }
        for (number, spec) in active {
            let candidates = self.candidates(&spec);
            self.later(DELAY, index, Happening::Event(Event::Candidates(number, candidates)));
        }
        for other in (0..self.sites.len()).filter(|other| *other != index) {
            if self.random.f64() >= self.faults {
                self.later(DELAY * 20, other, Happening::Event(Event::Restarted(name(index))));
            }
        }
    }

    fn candidates(&self, spec: &Spec) -> Arc<Candidates> {
        let sites = self.sites.iter().enumerate().filter(|(_, site)| site.machines > 0);
        let candidate = |(index, site): (usize, &Site)| {
            let units = site.machines as u32;
            let (Inventory { shapes, policy, .. }, demand) =
                (&site.inventory, &spec.ask.demands[0]);
            let rate = least_rate(
                demand,
                [(
                    &name(index),
                    &policy.prices,
                    &[(&shapes[0], shapes[0].names.iter().collect())][..],
                )]
                .into_iter(),
            );
            Candidate { rate, ..Candidate::new(name(index), units, (units * CORES).into()) }
        };
        Arc::new(Candidates { sites: sites.map(candidate).collect(), layouts: Vec::new() })
    }

    /// `None` if the site is down.
    pub fn submit(&mut self, home: usize, mut spec: Spec) -> Option<JobId> {
        Arc::make_mut(&mut spec.ask).user.site = name(home);
        let candidates = self.candidates(&spec);
        spec.least_rate = candidates.sites.iter().map(|site| site.rate).min().unwrap_or_default();
        self.submit_among(home, spec, candidates)
    }

    pub fn submit_among(
        &mut self,
        home: usize,
        spec: Spec,
        sites: Arc<Candidates>,
    ) -> Option<JobId> {
        self.act(home, |scheduler, now, step| scheduler.submit(now, spec, sites, step))?
    }

    /// Says whether the site was up to hear it.
    pub fn tell(&mut self, site: usize, event: Event) -> bool {
        self.act(site, |scheduler, now, step| scheduler.handle(now, event, step)).is_some()
    }

    fn later(&mut self, delay: Duration, site: usize, happening: Happening) {
        self.events += 1;
        self.agenda.insert((self.now + delay, self.events), (site, happening));
    }

    fn violate(&mut self, what: String) {
        self.violation.get_or_insert(format!("at {:.3} s, {what}", self.now.as_secs_f64()));
    }

    fn launch(&mut self, site: usize, run: Run) {
        let attempt = run.attempt.clone();
        let word = |index: usize| run.launch.command[index].parse::<u32>().unwrap_or_default();
        let (each, status) = (Duration::from_millis(word(0).into()), word(1) as i32);
        let ending = if each > run.ask.limit {
            Ending::TimeLimit(run.ask.limit)
        } else {
            Ending::Exited(status)
        };
        let (each, tasks) = (each.min(run.ask.limit), run.tasks.clone().unwrap_or(0..1));
        let count =
            (0..tasks.len() as u32).take_while(|before| each * *before < BATCH_WINDOW).count();
        for (task, before) in tasks.zip(0..count as u32) {
            let (at, ranks) = (self.now + each * before, run.placements.len());
            let start = Start { attempt: attempt.number, site, at, ranks };
            self.starts.entry((attempt.job.clone(), task)).or_default().push(start);
        }
        let length = each * count as u32;
        self.later(length, site, Happening::Report(attempt.clone()));
        self.later(BATCH_WINDOW.min(length), site, Happening::Report(attempt.clone()));
        let process = Process {
            run,
            began: self.now,
            end: (self.now + length, vec![ending; count]),
            has_ended: false,
        };
        if self.sites[site].processes.insert(attempt.clone(), process).is_some() {
            self.violate(format!("{attempt} started twice at site {site}"));
        }
        self.check_room(site);
    }

    fn check_room(&mut self, site: usize) {
        let (mut used, mut overbooked) = (BTreeMap::new(), BTreeSet::new());
        let alive = self.sites[site].processes.values().filter(|process| !process.has_ended);
        for placement in alive.flat_map(|process| process.run.placements.iter()) {
            let (cores, gpus) = used.entry(&placement.machine).or_insert((0, 0));
            if *cores + placement.cores > CORES || *gpus & placement.gpus != 0 {
                overbooked.insert(placement.machine.clone());
            }
            (*cores, *gpus) = (*cores + placement.cores, *gpus | placement.gpus);
        }
        overbooked
            .into_iter()
            .for_each(|machine| self.violate(format!("{machine} of site {site} is overbooked")));
    }

    fn stop(&mut self, site: usize, attempt: &Attempt) {
        let at = self.now + DYING;
        if let Some(Process { end, .. }) =
            self.sites[site].processes.get_mut(attempt).filter(|process| at < process.end.0)
        {
            end.0 = at;
            end.1.pop();
            end.1.push(Ending::Cancelled);
            self.later(DYING, site, Happening::Report(attempt.clone()));
        }
    }

    fn report(&mut self, site: usize, attempt: Attempt) {
        let Some(process) = self.sites[site].processes.get_mut(&attempt) else { return };
        let (at, endings) = process.end.clone();
        process.has_ended = at <= self.now;
        if process.has_ended {
            self.tell(site, Event::Ended(attempt, endings, self.now - at));
        } else if process.began + BATCH_WINDOW <= self.now {
            self.tell(site, Event::Closed(attempt, endings[..endings.len() - 1].to_vec()));
        }
    }

    fn act<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Scheduler, Time, &mut Step) -> T,
    ) -> Option<T> {
        let (now, site, mut step) = (self.clock(index), &mut self.sites[index], Step::default());
        let scheduler = site.scheduler.as_mut()?;
        let outcome = action(scheduler, now, &mut step);
        let wait = scheduler
            .advance(now, &mut step)
            .map(|wake| wake.saturating_sub(now).div_f64(site.clock.1));
        site.wake = wait.map(|wait| self.now + wait + Duration::from_micros(1));
        for (key, record) in step.changes.into_iter().map(|change| change.into_entry()) {
            match record {
                Some(record) => site.journal.insert(key, record),
                None => site.journal.remove(&key),
            };
        }
        site.receipts.append(&mut step.receipts);
        step.start.into_iter().for_each(|run| self.launch(index, run));
        step.stop.iter().for_each(|run| self.stop(index, &run.attempt));
        for (to, message) in step.messages {
            let (to, [lost, repeated]) =
                (number(&to), [(); 2].map(|()| self.random.f64() < self.faults));
            let is_cut_off = self.sites[to].side != self.sites[index].side;
            for _ in 0..usize::from(!is_cut_off) * (usize::from(!lost) + usize::from(repeated)) {
                let is_late = self.random.f64() < self.faults;
                let delay = if is_late {
                    Duration::from_millis(self.random.u64(..LONGEST_DELAY_MS))
                } else {
                    self.delay
                };
                self.later(
                    delay,
                    to,
                    Happening::Event(Event::Message(name(index), message.clone())),
                );
            }
        }
        Some(outcome)
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.violation.is_none() {
            let wakes =
                self.sites.iter().enumerate().filter_map(|(index, site)| Some((site.wake?, index)));
            let (wake, next) = (wakes.min(), self.agenda.first_entry());
            match (
                next.filter(|next| {
                    next.key().0 <= end && wake.is_none_or(|(wake, _)| next.key().0 <= wake)
                }),
                wake,
            ) {
                (Some(next), _) => {
                    self.now = next.key().0;
                    match next.remove() {
                        (site, Happening::Event(event)) => _ = self.tell(site, event),
                        (site, Happening::Report(attempt)) => self.report(site, attempt),
                    }
                }
                (None, Some((at, site))) if at <= end => {
                    self.now = at;
                    self.act(site, |_, _, _| ());
                }
                _ => break,
            }
        }
        self.now = end;
    }

    /// The scheduler of a job's home, which must be up.
    pub fn home(&self, job: &JobId) -> &Scheduler {
        self.sites[number(&job.home)].scheduler.as_ref().expect("the home is up")
    }
}
