//! Sites that run the scheduler on a virtual clock, over a network that can lose, repeat and delay.

use fastrand::Rng;
use gridlore_model::{
    Expr, Part, PartKind, Shape, SiteName, UserName,
    job::{Ask, Attempt, Ending, JobId, Launch, Resources},
    policy::{Guests, JobPolicy, Runners},
};
use gridlore_scheduler::{
    Event, Inventory, Job, Journal, Phase, Record, Reserved, Run, Scheduler, Step, Time,
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

const CORES: u32 = 4;
const GPUS: u32 = 2;

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn name(site: usize) -> SiteName {
    format!("s{site}").parse().unwrap()
}

struct Site {
    scheduler: Scheduler,
    machines: usize,
    jobs: BTreeMap<u64, Job>,
    runs: BTreeMap<Attempt, Run>,
    reserved: BTreeMap<JobId, Reserved>,
    wake: Option<Time>,
}

#[derive(Default)]
struct World {
    sites: Vec<Site>,
    now: Time,
    /// What happens when, and at which site.
    agenda: BTreeMap<(Time, u64), (usize, Event)>,
    events: u64,
    /// The share of messages that are lost, and of those that are repeated.
    faults: f64,
    random: Option<Rng>,
    starts: BTreeMap<JobId, Vec<Time>>,
}

impl World {
    /// Each site has the given number of machines.
    fn new(machines: &[usize]) -> Self {
        let site = |(index, machines): (usize, &usize)| Site {
            scheduler: Scheduler::new(name(index), 0, Time::ZERO, Journal::default()),
            machines: *machines,
            jobs: BTreeMap::new(),
            runs: BTreeMap::new(),
            reserved: BTreeMap::new(),
            wake: None,
        };
        let mut this =
            Self { sites: machines.iter().enumerate().map(site).collect(), ..Self::default() };
        (0..machines.len()).for_each(|site| this.restart(site));
        this
    }

    /// The site loses all but its journal. Its jobs go on running.
    fn restart(&mut self, index: usize) {
        self.events += 1;
        let site = &mut self.sites[index];
        site.scheduler = Scheduler::new(
            name(index),
            self.events,
            self.now,
            Journal {
                jobs: site.jobs.values().cloned().collect(),
                runs: site.runs.values().cloned().collect(),
                reserved: site.reserved.values().cloned().collect(),
            },
        );
        let gpus = Part { kind: PartKind::Gpu, count: GPUS, thing: Arc::default() };
        let shape = Shape {
            cores: Some(CORES),
            parts: vec![gpus],
            names: (0..site.machines).map(|n| format!("m{n}").into()).collect(),
            ..Shape::default()
        };
        let inventory = Inventory {
            shapes: Arc::new(vec![shape]),
            policy: JobPolicy { guests: vec![Guests::Everyone], runners: Runners::All },
        };
        self.act(index, |scheduler, now, step| {
            scheduler.handle(now, Event::Inventory(inventory), step)
        });
    }

    fn candidates(&self) -> Vec<SiteName> {
        (0..self.sites.len()).filter(|site| self.sites[*site].machines > 0).map(name).collect()
    }

    fn submit(
        &mut self,
        home: usize,
        (cores, gpus): (u32, u32),
        limit: u64,
        runs_for: u64,
    ) -> JobId {
        let user = UserName { account: "u".into(), site: name(home) };
        let ask = Ask {
            user,
            filter: Expr::TRUE,
            resources: Resources { cores: Some(cores), memory: None, gpus },
            limit: seconds(limit),
        };
        let (launch, candidates) = (
            Launch { command: vec![runs_for.to_string()], environment: vec![] },
            self.candidates(),
        );
        let id = self.act(home, |scheduler, now, step| {
            scheduler.submit(now, ask, String::new(), launch, candidates, step)
        });
        self.run_for(Duration::from_millis(100));
        id.unwrap()
    }

    fn later(&mut self, delay: Duration, site: usize, event: Event) {
        self.events += 1;
        self.agenda.insert((self.now + delay, self.events), (site, event));
    }

    fn act<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Scheduler, Time, &mut Step) -> T,
    ) -> T {
        let (site, mut step) = (&mut self.sites[index], Step::default());
        let outcome = action(&mut site.scheduler, self.now, &mut step);
        site.wake = site.scheduler.advance(self.now, &mut step);
        for record in step.records {
            match record {
                Record::Job(job) => drop(site.jobs.insert(job.id.number, *job)),
                Record::ForgetJob(number) => drop(site.jobs.remove(&number)),
                Record::Run(run) => drop(site.runs.insert(run.attempt.clone(), *run)),
                Record::Reserved(ticket) => drop(site.reserved.insert(ticket.job.clone(), *ticket)),
                Record::ForgetReserved(job) => drop(site.reserved.remove(&job)),
                Record::ForgetRun(attempt) => drop(site.runs.remove(&attempt)),
            }
        }
        let mut used = BTreeMap::new();
        for placement in site.scheduler.running().map(|run| &run.placement) {
            let (cores, gpus) = used.entry(&placement.machine).or_insert((0, 0));
            assert!(
                *cores + placement.cores <= CORES && *gpus & placement.gpus == 0,
                "{} is overbooked",
                placement.machine
            );
            (*cores, *gpus) = (*cores + placement.cores, *gpus | placement.gpus);
        }
        for run in step.start {
            self.starts.entry(run.attempt.job.clone()).or_default().push(self.now);
            self.later(
                seconds(run.launch.command[0].parse().unwrap()),
                index,
                Event::Ended(run.attempt, Ending::Exited(0), Duration::ZERO),
            );
        }
        step.stop.into_iter().for_each(|attempt| {
            self.later(seconds(1), index, Event::Ended(attempt, Ending::Cancelled, Duration::ZERO))
        });
        step.discover.into_iter().for_each(|(job, _)| {
            self.later(Duration::ZERO, index, Event::Candidates(job, self.candidates()))
        });
        for (to, message) in step.messages {
            let mut random = self.random.as_mut().map_or(Rng::with_seed(0), Rng::fork);
            let copies =
                usize::from(random.f64() >= self.faults) + usize::from(random.f64() < self.faults);
            for _ in 0..copies {
                let delay = Duration::from_millis(if random.f64() < self.faults {
                    random.u64(..8000)
                } else {
                    5
                });
                self.later(
                    delay,
                    to.as_str()[1..].parse().unwrap(),
                    Event::Message(name(index), message.clone()),
                );
            }
        }
        outcome
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            let wake = self
                .sites
                .iter()
                .enumerate()
                .filter_map(|(index, site)| Some((site.wake?, index)))
                .min();
            match (self.agenda.first_key_value().map(|((at, _), _)| *at), wake) {
                (Some(at), _) if at <= end && wake.is_none_or(|(wake, _)| at <= wake) => {
                    let (_, (site, event)) = self.agenda.pop_first().unwrap();
                    self.now = at;
                    self.act(site, |scheduler, now, step| scheduler.handle(now, event, step));
                }
                (_, Some((at, site))) if at <= end => {
                    self.now = at.max(self.now);
                    self.act(site, |_, _, _| ());
                }
                _ => return self.now = end,
            }
        }
    }

    fn started(&self, job: &JobId) -> Option<u64> {
        self.starts.get(job).map(|starts| starts[0].as_secs())
    }

    fn home(&self, job: &JobId) -> &Scheduler {
        &self.sites[job.home.as_str()[1..].parse::<usize>().unwrap()].scheduler
    }
}

#[test]
fn a_short_job_backfills_and_a_long_one_does_not_delay_the_wide_one() {
    let mut world = World::new(&[1, 0, 0]);
    world.submit(0, (2, 0), 100, 100);
    let wide = world.submit(1, (4, 0), 3600, 10);
    let long = world.submit(2, (1, 0), 200, 200);
    let short = world.submit(2, (2, 0), 50, 50);
    let waiting = world.home(&wide).waiting(world.now, wide.number).unwrap();
    assert_eq!(
        waiting.reason.unwrap(),
        "at s0, m0 is reserved for it; it needs 4 cores, and 2 are free"
    );
    assert_eq!(waiting.expected_start.unwrap().as_secs(), 103);
    world.run_for(seconds(1000));
    assert_eq!(
        [&short, &wide, &long].map(|job| world.started(job)),
        [Some(0), Some(100), Some(110)]
    );
}

#[test]
fn a_reservation_outlives_a_restart_of_its_site() {
    let mut world = World::new(&[1, 0, 0]);
    world.submit(0, (2, 0), 100, 100);
    let wide = world.submit(1, (4, 0), 10, 10);
    let long = world.submit(2, (2, 0), 600, 600);
    world.restart(0);
    world.act(2, |scheduler, now, step| scheduler.handle(now, Event::Restarted(name(0)), step));
    world.run_for(seconds(200));
    assert_eq!([world.started(&wide), world.started(&long)], [Some(100), Some(110)]);
}

#[test]
fn a_stream_of_small_jobs_does_not_starve_one_that_needs_all_gpus() {
    let mut world = World::new(&[1, 0]);
    world.submit(1, (1, 1), 30, 30);
    let wide = world.submit(0, (1, 2), 10, 10);
    for _ in 0..20 {
        world.submit(1, (1, 1), 30, 30);
        world.run_for(seconds(5));
    }
    assert_eq!(world.started(&wide), Some(30));
}

#[test]
fn gpus_that_are_free_but_not_together_are_explained() {
    let mut world = World::new(&[4]);
    (0..4).for_each(|_| drop(world.submit(0, (3, 1), 100, 100)));
    let job = world.submit(0, (1, 2), 10, 10);
    assert!(
        world
            .home(&job)
            .waiting(world.now, job.number)
            .unwrap()
            .reason
            .unwrap()
            .ends_with("4 are free, at most 1 together")
    );
}

#[test]
fn two_jobs_that_can_run_start_behind_many_that_cannot() {
    let mut world = World::new(&[1]);
    world.submit(0, (2, 0), 10_000, 10_000);
    (0..300).for_each(|_| drop(world.submit(0, (4, 0), 10, 10)));
    let small = [world.submit(0, (1, 0), 10, 10), world.submit(0, (1, 0), 10, 10)];
    assert_eq!(
        (small.map(|job| world.started(&job)), world.starts.len()),
        ([Some(30), Some(30)], 3)
    );
}

#[test]
fn a_job_goes_to_the_site_that_is_free_first() {
    let mut world = World::new(&[1, 1, 1, 1, 1]);
    (0..5).for_each(|index| drop(world.submit(0, (4, 0), 500, if index == 4 { 20 } else { 500 })));
    let job = world.submit(0, (4, 0), 10, 10);
    world.run_for(seconds(60));
    assert_eq!(world.started(&job), Some(20));
}

#[test]
fn under_loss_repeats_delays_and_crashes_every_job_runs_exactly_once() {
    for seed in 0..150 {
        let (mut random, mut world) = (Rng::with_seed(seed), World::new(&[2, 1, 1, 0]));
        (world.faults, world.random) = (0.25, Some(random.fork()));
        let (mut jobs, mut cancelled) = (Vec::new(), Vec::new());
        for _ in 0..25 {
            let limit = random.u64(1..20);
            jobs.push(world.submit(
                random.usize(..4),
                (random.u32(1..=CORES), random.u32(..=GPUS)),
                limit,
                random.u64(..=limit),
            ));
            world.run_for(Duration::from_millis(random.u64(..4000)));
            match (random.u8(..6), jobs[random.usize(..jobs.len())].clone()) {
                (0 | 1, _) => world.restart(random.usize(..4)),
                (2, job) => {
                    world.act(job.home.as_str()[1..].parse().unwrap(), |scheduler, now, step| {
                        scheduler.handle(now, Event::Cancel(job.number), step)
                    });
                    cancelled.push(job);
                }
                _ => {}
            }
        }
        world.faults = 0.0;
        world.run_for(seconds(900));
        for id in &jobs {
            let (phase, starts) = (
                &world.home(id).job(id.number).unwrap().phase,
                world.starts.get(id).map_or(0, Vec::len),
            );
            match phase {
                Phase::Ended { ending: Ending::Exited(0), .. } if starts == 1 => {}
                Phase::Ended { ending: Ending::Cancelled, .. }
                    if starts <= 1 && cancelled.contains(id) => {}
                _ => panic!("seed {seed}: {id} started {starts} times and is {phase:?}"),
            }
        }
        assert!(
            world.sites.iter().all(|site| site.runs.is_empty()
                && site.reserved.is_empty()
                && site.wake.is_none()),
            "seed {seed}: something is left"
        );
    }
}
