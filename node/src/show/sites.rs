//! Each site's use and queue.

use super::table::Table;
use gridlore_service::api::SiteState;

pub fn table(sites: &[SiteState]) -> String {
    let mut table = Table::new(&[
        "SITE",
        "STATE",
        ">DESCRIBED",
        ">MACHINES",
        ">CORES",
        ">GPUS",
        ">RUNNING",
        ">QUEUED",
        "POLICY",
        "YOUR JOBS",
    ]);
    let of = |[used, all]: [u64; 2]| if all == 0 { String::new() } else { format!("{used}/{all}") };
    for site in sites {
        let load = site.load.as_ref().filter(|load| load.machines[1] > 0);
        let figures = load.map(|load| {
            let (running, queued) = (load.running.to_string(), load.queued.to_string());
            [
                of(load.machines),
                of(load.cores),
                of(load.gpus),
                running,
                queued,
                load.policy_name().into(),
            ]
        });
        // Only where more machines are described than run jobs.
        let described = site
            .offer
            .map(|(machines, _)| machines)
            .filter(|all| *all > load.map_or(0, |load| load.machines[1]));
        let takes = site.offer.filter(|_| load.is_some()).map_or("", |(_, admits)| {
            if !admits {
                "no"
            } else if load.is_some_and(|load| load.pause.is_some()) {
                "paused"
            } else {
                "yes"
            }
        });
        let first = [
            site.name.to_string(),
            site.state().into(),
            described.map_or(String::new(), |all| all.to_string()),
        ];
        table.row(
            first.into_iter().chain(figures.unwrap_or_default()).chain([takes.into()]).collect(),
        );
    }
    table.render()
        + "Machines, cores and GPUs are those in use, of all that run jobs. A job may be queued at several sites."
}
