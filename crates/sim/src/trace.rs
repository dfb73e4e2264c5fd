//! `sim trace`: job logs, one for each site, replayed under the scheduler or under a baseline.

mod baselines;
mod html;
mod replay;
mod report;

pub use html::html;
pub use report::{Figures, Report};

use gridlore_formats::swf;
use gridlore_scheduler::Queueing;

const DAY: f64 = 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// The peers' own scheduler, with this setting at every site.
    Own(Queueing),
    /// No sharing: each site runs EASY backfilling.
    Local,
    /// A job goes to the site that promises the earliest start, and EASY there.
    Earliest,
    /// A job queues at every site that fits it, and the first to start it wins.
    Siblings,
}

impl Policy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Own(queueing) => queueing.policy.name(),
            Self::Local => "local",
            Self::Earliest => "earliest",
            Self::Siblings => "siblings",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Site {
    pub name: String,
    pub cores: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub sites: Vec<Site>,
    /// Each job and its home, in order of submission.
    pub jobs: Vec<(usize, swf::Job)>,
}

/// What one job had of one site. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stint {
    /// Its place in [`Workload::jobs`].
    pub job: usize,
    pub site: usize,
    pub cores: u32,
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    /// Sorted by job. One that no site could run has none.
    pub stints: Vec<Stint>,
    /// For each site, the messages between sites about its users' jobs.
    pub messages: Vec<u64>,
}

impl Workload {
    /// Each log starts at 0 and loses the jobs that are wider than its site, or later than `days`.
    /// Then its submit times are divided by `load`.
    pub fn new(logs: Vec<(Site, Vec<swf::Job>)>, days: Option<f64>, load: f64) -> Self {
        let mut this = Self::default();
        for (home, (site, jobs)) in logs.into_iter().enumerate() {
            let first = jobs.iter().map(|job| job.submit).fold(f64::INFINITY, f64::min);
            let end = days.map_or(f64::INFINITY, |days| days * DAY);
            let kept =
                jobs.into_iter().filter(|job| job.width <= site.cores && job.submit - first < end);
            let shifted =
                |job: swf::Job| swf::Job { submit: ((job.submit - first) / load).floor(), ..job };
            this.jobs.extend(kept.map(|job| (home, shifted(job))));
            this.sites.push(site);
        }
        this.jobs.sort_by(|a, b| a.1.submit.total_cmp(&b.1.submit));
        this
    }

    /// Makes each partition a site, with the cores that its jobs keep busy for this share of the time.
    pub fn by_partition(mut self, share: f64) -> Self {
        let length = self.jobs.last().map_or(0.0, |(_, job)| job.submit).max(1.0);
        let (mut homes, mut work) = (std::collections::HashMap::new(), Vec::new());
        for (home, job) in &mut self.jobs {
            *home = *homes.entry(job.partition).or_insert(work.len());
            work.resize(homes.len(), (0.0, 0, job.partition));
            work[*home].0 += job.run * f64::from(job.width);
            work[*home].1 = job.width.max(work[*home].1);
        }
        let site = |(work, widest, partition): (f64, u32, i64)| Site {
            name: format!("partition {partition}"),
            cores: widest.max((work / length / share).round() as u32),
        };
        Self { sites: work.into_iter().map(site).collect(), ..self }
    }
    /// With `split`, the scheduler may divide a job between sites, where it takes that many times as
    /// long. `progress` is told the share of the jobs that has been submitted.
    pub fn replay(
        &self,
        policy: Policy,
        split: Option<f64>,
        progress: &mut dyn FnMut(f64),
    ) -> Schedule {
        let mut progress = |job: usize| {
            if job.is_multiple_of(4096) {
                progress(job as f64 / self.jobs.len() as f64);
            }
        };
        let mut schedule = match policy {
            Policy::Own(queueing) => replay::run(self, queueing, split, &mut progress),
            baseline => baselines::run(self, baseline, &mut progress),
        };
        schedule.stints.sort_by_key(|stint| (stint.job, stint.site));
        schedule
    }
}
