//! `sim trace`.

use crate::{
    arguments::SimTrace,
    console::{Console, Exit, Progress},
    show::table::Table,
};
use gridlore_formats::{Problem, swf};
use gridlore_model::{job::MAX_TIME_LIMIT, text::counted};
use gridlore_scheduler::Queueing;
use gridlore_service::{Context, Error, Result};
use gridlore_sim::trace::{self, Policy, Report, Schedule, Site, Workload};
use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::PathBuf,
};

/// `cores` are the sizes of the sites whose logs state none.
pub fn read_logs(
    console: &Console,
    logs: &[PathBuf],
    cores: &[u32],
    is_sized_later: bool,
    outputs: &[Option<&PathBuf>],
) -> Result<Vec<(Site, Vec<swf::Job>)>> {
    let mut sites = Vec::new();
    for (index, path) in logs.iter().enumerate() {
        if outputs.iter().flatten().any(|output| {
            output.canonicalize().is_ok_and(|real| Some(real) == path.canonicalize().ok())
        }) {
            return Err(Error::bad_input(format!(
                "{} is a log, and would be overwritten",
                path.display()
            )));
        }
        let source = super::one_file(path, "a log")?;
        let log = swf::read(&source)?;
        let size = log.cores.or(cores.get(index).copied()).or(is_sized_later.then_some(u32::MAX));
        let cause = "it has no `; MaxProcs:` or `; MaxNodes:` line; --cores gives the sites' sizes";
        let size = size.ok_or_else(|| Problem::new(&source.name, 0, cause))?;
        let too_wide = log.jobs.iter().filter(|job| job.width > size).count();
        for (count, why) in [
            (log.dropped, "with no submit time, run time or width"),
            (too_wide, "wider than its site"),
        ] {
            if count > 0 {
                console.note(&format!("{}: left out {} {why}", source.name, counted(count, "job")));
            }
        }
        let name = source.name.trim_end_matches(".gz").trim_end_matches(".swf").into();
        sites.push((Site { name, cores: size }, log.jobs));
    }
    Ok(sites)
}

fn workload(console: &Console, options: &SimTrace) -> Result<Workload> {
    let SimTrace { logs, cores, days, load, partitions, .. } = options;
    if !cores.is_empty() && cores.len() != logs.len() {
        let (numbers, logs) = (counted(cores.len(), "number"), counted(logs.len(), "log"));
        return Err(Error::bad_input(format!("--cores has {numbers} for {logs}")));
    } else if partitions.is_some() && logs.len() > 1 {
        return Err(Error::bad_input("--partitions divides one log"));
    }
    let sites = read_logs(
        console,
        logs,
        cores,
        partitions.is_some(),
        &[options.schedule.as_ref(), options.html.as_ref()],
    )?;
    let mut workload = Workload::new(sites, *days, *load);
    workload.sites.iter_mut().zip(cores).for_each(|(site, cores)| site.cores = *cores);
    Ok(partitions.iter().fold(workload, |workload, share| workload.by_partition(*share)))
}

fn write_schedule(file: File, workload: &Workload, schedule: &Schedule) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    writeln!(out, "home,job,site,cores,start,end")?;
    for stint in &schedule.stints {
        let (home, job) = &workload.jobs[stint.job];
        let [start, end] = [stint.start, stint.end].map(|seconds| (seconds * 1e3).round() / 1e3);
        writeln!(out, "{home},{},{},{},{start},{end}", job.number, stint.site, stint.cores)?;
    }
    out.flush()
}

pub fn run(console: &Console, options: SimTrace) -> Result<Exit> {
    let age = options.age.unwrap_or(Queueing::default().age).min(MAX_TIME_LIMIT);
    let own = gridlore_scheduler::Policy::named(&options.policy)
        .map(|policy| Policy::Own(Queueing { policy, age }));
    let mut baselines = [Policy::Local, Policy::Earliest, Policy::Siblings].into_iter();
    let baseline = baselines.find(|baseline| baseline.name().eq_ignore_ascii_case(&options.policy));
    let policy = own.or(baseline).ok_or(Error::bad_input("there is no such policy"))?;
    if baseline.is_some() && options.split.is_some() {
        console.warn(&[format!(
            "no job spans sites under {}, so --split changes nothing",
            policy.name()
        )]);
    }
    let workload = workload(console, &options)?;
    let (csv, html) =
        (super::create(options.schedule.as_deref())?, super::create(options.html.as_deref())?);
    let mut progress = Progress::new(counted(workload.jobs.len(), "job"));
    let schedule = workload.replay(policy, options.split, &mut |done| progress.show(done));
    drop(progress);

    let report = Report::new(&workload, policy, &schedule);
    csv.map(|file| write_schedule(file, &workload, &schedule))
        .transpose()
        .doing("write the schedule")?;
    let page =
        |mut file: File| file.write_all(trace::html(&workload, &schedule, &report).as_bytes());
    html.map(page).transpose().doing("write the report")?;
    if report.overall.not_run > 0 {
        let hint = if own.is_some() && options.split.is_none() {
            "; --split lets a job span sites"
        } else {
            ""
        };
        console.warn(&[format!(
            "the figures leave out {} too wide to run{hint}",
            counted(report.overall.not_run, "job")
        )]);
    }
    let text = || {
        Table::of(report.table()).render()
            + &format!(
                "Policy {}. Use is of each site's cores. All else is about its users' jobs.",
                policy.name()
            )
    };
    console.result(|| &report, text);
    Ok(Exit::SUCCESS)
}
