//! The figures of a replay.

use super::{Policy, Schedule, Stint, Workload};
use gridlore_formats::swf::Job;
use serde::Serialize;

/// Waits are in seconds. All but `utilization` are about the jobs that were submitted there.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    pub name: String,
    pub cores: u64,
    /// The jobs that ran.
    pub jobs: usize,
    /// Those that were too wide to run.
    pub not_run: usize,
    pub spanned: usize,
    pub mean_bounded_slowdown: f64,
    pub mean_wait: f64,
    pub median_wait: f64,
    pub p95_wait: f64,
    pub max_wait: f64,
    /// The share of its cores in use, up to the last submission.
    pub utilization: f64,
    pub messages_per_job: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub policy: &'static str,
    #[serde(flatten)]
    pub overall: Figures,
    pub sites: Vec<Figures>,
}

/// A job that ran.
pub(super) struct Outcome {
    pub home: usize,
    pub job: Job,
    pub wait: f64,
    pub slowdown: f64,
    pub spans: bool,
}

pub(super) fn outcomes<'a>(
    workload: &'a Workload,
    schedule: &'a Schedule,
) -> impl Iterator<Item = Outcome> {
    schedule.stints.chunk_by(|a, b| a.job == b.job).map(|stints| {
        let (home, job) = workload.jobs[stints[0].job];
        let last = |of: fn(&Stint) -> f64| stints.iter().map(of).fold(0.0, f64::max) - job.submit;
        let slowdown = (last(|stint| stint.end) / job.run.max(10.0)).max(1.0);
        Outcome { home, job, wait: last(|stint| stint.start), slowdown, spans: stints.len() > 1 }
    })
}

/// The time over which utilization is measured.
pub(super) fn window(workload: &Workload, schedule: &Schedule) -> f64 {
    let last_end = || schedule.stints.iter().map(|stint| stint.end).fold(1.0, f64::max);
    workload
        .jobs
        .last()
        .map(|(_, job)| job.submit)
        .filter(|last| *last > 0.0)
        .unwrap_or_else(last_end)
}

#[derive(Clone, Default)]
struct Sums {
    submitted: usize,
    spanned: usize,
    slowdown: f64,
    waits: Vec<f64>,
    busy: f64,
}

impl Report {
    pub fn new(workload: &Workload, policy: Policy, schedule: &Schedule) -> Self {
        let (all, window) = (workload.sites.len(), window(workload, schedule));
        let mut sums = vec![Sums::default(); all + 1];
        let mut add = |site: usize, change: &dyn Fn(&mut Sums)| {
            [site, all].into_iter().for_each(|site| change(&mut sums[site]))
        };
        workload.jobs.iter().for_each(|(home, _)| add(*home, &|sums| sums.submitted += 1));
        for Outcome { home, wait, slowdown, spans, .. } in outcomes(workload, schedule) {
            add(home, &|sums| {
                (sums.spanned, sums.slowdown) =
                    (sums.spanned + usize::from(spans), sums.slowdown + slowdown);
                sums.waits.push(wait);
            });
        }
        for Stint { site, cores, start, end, .. } in &schedule.stints {
            add(*site, &|sums| sums.busy += (end.min(window) - start).max(0.0) * f64::from(*cores));
        }
        let each = workload.sites.iter().map(|site| (site.name.clone(), u64::from(site.cores)));
        let cores = each.clone().map(|(_, cores)| cores).sum();
        let messages = schedule.messages.iter().copied().chain([schedule.messages.iter().sum()]);
        let figures = |(((name, cores), mut sums), messages): (((String, u64), Sums), u64)| {
            sums.waits.sort_by(f64::total_cmp);
            let (jobs, count) = (sums.waits.len(), sums.waits.len().max(1) as f64);
            let wait = |share: f64| {
                sums.waits.get(((count - 1.0) * share).round() as usize).copied().unwrap_or(0.0)
            };
            Figures {
                name,
                cores,
                jobs,
                not_run: sums.submitted - jobs,
                spanned: sums.spanned,
                mean_bounded_slowdown: sums.slowdown / count,
                mean_wait: sums.waits.iter().fold(0.0, |sum, wait| sum + wait) / count,
                median_wait: wait(0.5),
                p95_wait: wait(0.95),
                max_wait: wait(1.0),
                utilization: sums.busy / window / cores as f64,
                messages_per_job: messages as f64 / count,
            }
        };
        let mut sites: Vec<Figures> =
            each.chain([("all".into(), cores)]).zip(sums).zip(messages).map(figures).collect();
        Self { policy: policy.name(), overall: sites.pop().unwrap_or_default(), sites }
    }

    /// A heading, and a row for each site and for all. Headings of numbers start with `>`.
    pub fn table(&self) -> ([&'static str; 12], Vec<Vec<String>>) {
        let wait = |seconds: f64| {
            gridlore_model::units::format_duration(std::time::Duration::from_secs_f64(
                seconds.round(),
            ))
        };
        let count = |count: usize| if count == 0 { String::new() } else { count.to_string() };
        let row = |(site, figures): (String, &Figures)| {
            vec![
                site,
                figures.name.clone(),
                figures.cores.to_string(),
                figures.jobs.to_string(),
                count(figures.not_run),
                count(figures.spanned),
                format!("{:.2}", figures.mean_bounded_slowdown),
                wait(figures.mean_wait),
                wait(figures.p95_wait),
                wait(figures.max_wait),
                format!("{:.1}%", figures.utilization * 100.0),
                if self.overall.messages_per_job > 0.0 {
                    format!("{:.1}", figures.messages_per_job)
                } else {
                    String::new()
                },
            ]
        };
        let sites =
            self.sites.iter().enumerate().map(|(site, figures)| (site.to_string(), figures));
        let headings = [
            ">SITE",
            "LOG",
            ">CORES",
            ">JOBS",
            ">TOO WIDE",
            ">SPANNED",
            ">SLOWDOWN",
            ">MEAN WAIT",
            ">95% WAIT",
            ">LONGEST",
            ">USE",
            ">MESSAGES/JOB",
        ];
        (headings, sites.chain([(String::new(), &self.overall)]).map(row).collect())
    }
}
