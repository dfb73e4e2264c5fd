//! `sim faults`: random jobs under loss, repeats, delays, partitions, crashes and skew. A seed fixes all.
//!
//! When the faults have stopped, every job must settle, with an ending that fits what really ran.

mod money;

use crate::{
    cluster::{CORES, Cluster, GPUS, Start, spec},
    sites::number,
};
use fastrand::Rng;
use gridlore_model::job::{Ending, JobId};
use gridlore_scheduler::{Event, Job, Policy, Queueing, Record, Span, Spec, Unit};
use money::Economy;
use std::{collections::BTreeSet, time::Duration};

const MACHINES: [usize; 4] = [2, 2, 1, 0];
const JOBS: usize = 16;
/// Long enough for all the jobs, one after another, and for every lease of a share to end.
const SETTLE: Duration = Duration::from_secs(3600);

fn random_spec(random: &mut Rng) -> Spec {
    let (limit, kind) = (random.u64(1..20), random.u8(..8));
    let machines = match kind {
        0 => 2,
        1 | 2 => random.u32(2..=5),
        _ => 1,
    };
    let array = (kind == 3 || random.u8(..12) == 0)
        .then(|| random.u32(1..if machines == 1 { 40 } else { 4 }));
    let longest = if array.is_some() && random.bool() { 300 } else { limit * 1100 };
    let (runs_for, status) =
        (Duration::from_millis(random.u64(..longest)), i32::from(random.u8(..8) == 0));
    let each = (random.u32(1..=CORES), random.u32(..=GPUS));
    Spec {
        array,
        retries: if random.u8(..4) == 0 { 2 } else { 0 },
        begin: Duration::from_secs(if random.u8(..8) == 0 { 15 } else { 0 }),
        span: matches!(kind, 1 | 2).then_some(Span { unit: Unit::Machines, stretch: 1.0 }),
        ..spec(machines, each, limit, runs_for, status)
    }
}

/// Whether a job's ending fits the starts of its tasks. `is_brief` if no site was away for long.
fn check(cluster: &Cluster, id: &JobId, job: &Job, is_brief: bool) -> Result<(), String> {
    let (spec, Some((_, ending))) = (job.spec(), job.ended()) else {
        return Err(format!(
            "has not ended: {:?}",
            cluster.home(id).waiting(cluster.clock(number(&id.home)), id.number)
        ));
    };
    let runs_for = Duration::from_millis(spec.launch.command[0].parse().unwrap_or_default());
    let is_sound = spec.launch.command[1] == "0" && runs_for <= spec.ask.limit;
    let is_plain = job.submission.cancelled.is_none() && is_brief;
    if is_plain && (is_sound != (ending == Ending::SUCCESS) || matches!(ending, Ending::Lost(_))) {
        return Err(format!("ended as {ending:?}"));
    }
    for task in 0..spec.array.unwrap_or(1) {
        let starts: &[Start] = cluster.starts.get(&(id.clone(), task)).map_or(&[], Vec::as_slice);
        let attempts: BTreeSet<u32> = starts.iter().map(|start| start.attempt).collect();
        let ranks = |attempt: &u32| {
            starts
                .iter()
                .filter(|start| start.attempt == *attempt)
                .map(|start| start.ranks)
                .sum::<usize>()
        };
        let is_whole = |attempt: &u32| ranks(attempt) == spec.ask.machines() as usize;
        let most = 1
            + job.tasks.preemptions as usize
            + if is_plain && is_sound { 0 } else { spec.retries as usize };
        if attempts.len() > most {
            return Err(format!("ran task {task} more often than it may: {starts:?}"));
        } else if ending == Ending::SUCCESS && !attempts.iter().any(is_whole) {
            return Err(format!("succeeded without running task {task} whole: {starts:?}"));
        } else if is_plain
            && is_sound
            && job.tasks.preemptions == 0
            && !attempts.iter().all(is_whole)
        {
            return Err(format!("started only some ranks of task {task}: {starts:?}"));
        } else if starts.iter().any(|start| start.at < spec.begin.mul_f64(0.98)) {
            return Err("started before its time".into());
        }
    }
    Ok(())
}

/// Returns the number of events, or what went wrong.
pub fn run(seed: u64) -> Result<u64, String> {
    let (mut cluster, mut random) = (Cluster::new(seed, &MACHINES), Rng::with_seed(!seed));
    let mut economy = Economy::new(seed);
    // In half the seeds sites stay away long enough to be given up.
    let is_brief = random.bool();
    cluster.faults = [0.0, 0.02, 0.1, if is_brief { 0.1 } else { 0.3 }][random.usize(..4)];
    for index in 0..MACHINES.len() {
        let policy = [Policy::Easy, Policy::Conservative].get(random.usize(..6)).copied();
        let site = &mut cluster.sites[index];
        economy.set_up(&mut site.inventory);
        site.inventory.queueing = Queueing {
            policy: policy.unwrap_or_default(),
            age: Duration::from_secs(random.u64(1..120)),
        };
        site.clock = (Duration::from_secs(random.u64(..1200)), 0.98 + random.f64() * 0.04);
        cluster.start(index);
    }
    let heal = |cluster: &mut Cluster| {
        for index in 0..MACHINES.len() {
            cluster.sites[index].side = 0;
            if cluster.sites[index].scheduler.is_none() {
                cluster.start(index);
            }
        }
    };
    let mut jobs = Vec::new();
    for round in 0..JOBS {
        let site = random.usize(..MACHINES.len());
        jobs.extend(
            cluster.submit(
                random.usize(..MACHINES.len()),
                economy.with_wishes(random_spec(&mut random)),
            ),
        );
        economy.stir(&mut cluster);
        // Often within the few messages that it takes to start a job.
        let pause = if random.bool() { 40 } else { 3000 };
        cluster.run_for(Duration::from_millis(random.u64(..pause)));
        match random.u8(..10) {
            0 | 1 => cluster.start(site),
            2 => cluster.crash(site),
            3 => cluster.sites[site].side = 1,
            4 if !is_brief => cluster.run_for(Duration::from_secs(random.u64(..200))),
            5 => {
                let job = random.choice(&jobs).map(|job: &JobId| (number(&job.home), job.number));
                job.into_iter().for_each(|(home, job)| _ = cluster.tell(home, Event::Cancel(job)));
            }
            _ => {}
        }
        if round % if is_brief { 3 } else { 6 } == 2 {
            heal(&mut cluster);
            cluster.run_for(Duration::from_secs(5));
        }
    }
    cluster.faults = 0.0;
    heal(&mut cluster);
    economy.relent(&mut cluster);
    cluster.run_for(SETTLE);
    cluster.violation.take().map_or(Ok(()), Err)?;
    for id in &jobs {
        let job = cluster.home(id).home().job(id.number).ok_or(format!("job {id} is forgotten"))?;
        check(&cluster, id, job, is_brief).map_err(|what| format!("job {id} {what}"))?;
    }
    money::check(&cluster, &jobs)?;
    let is_busy = |site: &crate::cluster::Site| {
        site.wake.is_some()
            || site
                .journal
                .values()
                .any(|record| matches!(record, Record::Run(_) | Record::Ticket(_)))
    };
    cluster
        .sites
        .iter()
        .position(is_busy)
        .map_or(Ok(cluster.events), |site| Err(format!("site {site} never comes to rest")))
}
