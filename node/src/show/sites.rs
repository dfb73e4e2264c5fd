//! Each site's use and queue.

use super::table::Table;
use gridlore_model::{
    money::{PriceList, Rates},
    text::some_of,
};
use gridlore_service::api::SiteState;

fn prices(list: &PriceList, level: f64) -> String {
    let of = |Rates { core, memory, gpu }: &Rates| {
        let each = [(core, "core"), (memory, "GiB"), (gpu, "GPU")]
            .into_iter()
            .filter_map(|(rate, what)| Some(format!("{} a {what}", (*rate)?.scaled(level))));
        some_of(each, 3)
    };
    let classes =
        list.classes.iter().map(|(condition, _, rates)| format!("{} where {condition}", of(rates)));
    let all = [of(&list.usual)].into_iter().filter(|usual| !usual.is_empty()).chain(classes);
    all.chain(list.range.map(|_| "dynamic".into()))
        .filter(|_| !list.is_free())
        .collect::<Vec<_>>()
        .join("; ")
}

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
        "CREDITS AN HOUR",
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
        let takes = site.takes_callers_jobs().filter(|_| load.is_some()).map_or("", |admits| {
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
            first
                .into_iter()
                .chain(figures.unwrap_or_default())
                .chain([
                    takes.into(),
                    load.map(|load| prices(&site.prices, load.price_level)).unwrap_or_default(),
                ])
                .collect(),
        );
    }
    table.render()
        + "Machines, cores and GPUs are those in use, by jobs or outside gridlore, of all that run jobs. A job may be queued at several sites."
}
