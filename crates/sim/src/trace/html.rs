//! A replay as a web page.

use super::{
    DAY, Report, Schedule, Workload,
    report::{Outcome, outcomes, window},
};

use crate::page::{self, COLOURS, Lines, over_time, plot};

/// At each of some points, the mean of a value over the jobs that have one there.
fn means(
    sites: usize,
    points: usize,
    outcomes: &[Outcome],
    value: impl Fn(&Outcome, usize) -> Option<f64>,
) -> Lines {
    let mut sums = vec![vec![(0.0, 0.0); points]; sites + 1];
    for (outcome, point) in
        outcomes.iter().flat_map(|outcome| (0..points).map(move |point| (outcome, point)))
    {
        for (line, value) in [outcome.home, sites]
            .into_iter()
            .filter_map(|line| Some((line, value(outcome, point)?)))
        {
            sums[line][point] = (sums[line][point].0 + value, sums[line][point].1 + 1.0);
        }
    }
    sums.into_iter()
        .map(|line| line.into_iter().map(|(sum, count)| sum / count).collect())
        .collect()
}

pub fn html(workload: &Workload, schedule: &Schedule, report: &Report) -> String {
    let (sites, window) = (workload.sites.len(), window(workload, schedule));
    let outcomes: Vec<Outcome> = outcomes(workload, schedule).collect();
    let days = page::days(window);
    let busy = schedule
        .stints
        .iter()
        .map(|stint| (stint.site, stint.start, stint.end, stint.cores.into()));
    let mut busy = over_time(sites, window, busy);
    for (line, figures) in busy.iter_mut().zip(report.sites.iter().chain([&report.overall])) {
        line.iter_mut().for_each(|cores| *cores *= 100.0 / figures.cores as f64);
    }
    let waiting =
        outcomes.iter().map(|ran| (ran.home, ran.job.submit, ran.job.submit + ran.wait, 1.0));
    let bounds = [10.0, 60.0, 600.0, 3600.0, 6.0 * 3600.0, DAY];
    let names = ["10 s", "1 min", "10 min", "1 h", "6 h", "1 day", "longer"].map(String::from);
    let slowdown = |ran: &Outcome, point| {
        (bounds.partition_point(|bound| *bound < ran.job.run) == point).then_some(ran.slowdown)
    };
    let has_waited =
        |ran: &Outcome, point: usize| Some(if ran.wait > bounds[point] { 100.0 } else { 0.0 });
    let plots = [
        plot("Cores in use (%)", &days, &busy),
        plot("Jobs waiting", &days, &over_time(sites, window, waiting)),
        plot(
            "Mean bounded slowdown, by run time up to",
            &names,
            &means(sites, names.len(), &outcomes, slowdown),
        ),
        plot(
            "Jobs that waited longer than (%)",
            &names[..bounds.len()],
            &means(sites, bounds.len(), &outcomes, has_waited),
        ),
    ];

    let names = workload
        .sites
        .iter()
        .map(|site| &*site.name)
        .filter(|_| (2..=COLOURS.len()).contains(&sites));
    let note =
        "Use is that of each site's cores. All else is about the jobs that were submitted there.";
    page::page(
        &format!("Replay under {}", report.policy),
        &names.chain(["all"]).collect::<Vec<_>>(),
        &plots,
        report.table(),
        note,
    )
}
