//! Slurm's commands. No user's text goes into them, or into the batch script.

use super::{Cluster, PILOT};
use gridlore_executor::pilot::DONE;
use gridlore_model::{hostlist, job::GRACE, policy::Guests};
use gridlore_scheduler::{PilotJob, Serial};
use std::{collections::BTreeSet, fs, os::unix::fs::DirBuilderExt, process::Stdio, time::Duration};

const DEADLINE: Duration = Duration::from_secs(60);
/// How much longer than the peer a pilot waits for its grant.
const MARGIN: Duration = Duration::from_secs(60);

pub enum Failure {
    Refused(String),
    Unreachable(String),
}

pub struct Queued {
    pub id: String,
    pub name: String,
    pub is_pending: bool,
    pub starts_in: Option<Duration>,
    pub reason: String,
}

/// It gets none of the peer's environment but what finds Slurm, because jobs inherit that.
pub async fn run(
    program: &str,
    arguments: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>,
) -> Result<String, Failure> {
    let kept = std::env::vars_os().filter(|(name, _)| {
        ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"]
            .iter()
            .any(|kept| name == kept)
    });
    let mut command = tokio::process::Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(kept)
        .env("SLURM_TIME_FORMAT", "%s")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(DEADLINE, command.output())
        .await
        .unwrap_or_else(|late| Err(late.into()));
    let output = output.map_err(|error| Failure::Unreachable(format!("{program}: {error}")))?;
    let said = String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ");
    let is_passing =
        ["unable to contact", "timed out", "temporarily", "zero bytes", "munge", "submit limit"]
            .iter()
            .any(|sign| said.to_lowercase().contains(sign));
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false if is_passing => Err(Failure::Unreachable(said)),
        false => Err(Failure::Refused(said)),
    }
}

/// The jobs of the peer's account that are not over.
pub async fn queue() -> Result<Vec<Queued>, Failure> {
    let listing = run("squeue", ["--me", "--all", "--noheader", "--format=%i|%j|%T|%S|%r"]).await?;
    let job = |line: &str| {
        let [id, name, state, start, reason] = line.splitn(5, '|').collect::<Vec<_>>()[..] else {
            return None;
        };
        let starts_in = start
            .parse()
            .ok()
            .map(|at| Duration::from_secs(at).saturating_sub(gridlore_model::wall_clock()));
        // A job on a node that has failed may be completing for a long time.
        (state != "COMPLETING").then(|| Queued {
            id: id.into(),
            name: name.into(),
            is_pending: state == "PENDING",
            starts_in,
            reason: reason.into(),
        })
    };
    Ok(listing.lines().filter_map(job).collect())
}

pub async fn cancel(ids: &[String]) -> Result<(), Failure> {
    if ids.is_empty() {
        Ok(())
    } else {
        run("scancel", ["--quiet"].into_iter().chain(ids.iter().map(String::as_str)))
            .await
            .map(drop)
    }
}

fn is_exclusive(job: &PilotJob) -> bool {
    job.ask.demands.iter().any(|demand| demand.resources.exclusive)
}

fn options(cluster: &Cluster, job: &PilotJob) -> Result<Vec<String>, String> {
    // The entry that names the user most closely.
    let users = cluster.settings.users.iter().filter(|entry| entry.who.covers(&job.ask.user));
    let user = users
        .min_by_key(|entry| (entry.who == Guests::Everyone, !matches!(entry.who, Guests::User(_))))
        .ok_or("the user is not mapped")?;
    let partitions =
        user.partition.clone().map_or(cluster.settings.partitions.clone(), |own| vec![own]);
    let nodes = cluster.nodes().unwrap_or_default();
    let within = nodes
        .iter()
        .filter(|(_, node)| node.partitions.iter().any(|name| partitions.contains(name)));
    // Slurm picks the GPUs, so all of a node's must match.
    let fits = |(name, among): &&(_, u128)| {
        job.gpus == 0 || nodes.get(name).is_some_and(|node| among.count_ones() >= node.gpus)
    };
    let fitting: BTreeSet<&str> =
        job.nodes.iter().filter(fits).map(|(name, _)| name.as_str()).collect();
    let (usable, others): (Vec<_>, Vec<_>) =
        within.partition(|(name, _)| fitting.contains(name.as_str()));
    if usable.len() < job.ask.machines() as usize {
        return Err(format!("too few nodes of {} fit it", partitions.join(", ")));
    }
    let useful = partitions
        .iter()
        .filter(|name| usable.iter().any(|(_, node)| node.partitions.contains(name)));
    let time = job.ask.limit + job.patience + GRACE + MARGIN;
    let all = [
        ("nodes", Some(job.ask.machines().to_string())),
        ("ntasks-per-node", Some("1".into())),
        ("cpus-per-task", Some(job.cores.to_string())),
        ("mem", (job.memory > 0).then(|| format!("{}M", job.memory.div_ceil(1 << 20)))),
        ("gres", (job.gpus > 0).then(|| format!("gpu:{}", job.gpus))),
        ("time", Some(time.as_secs().div_ceil(60).to_string())),
        ("partition", Some(useful.cloned().collect::<Vec<_>>().join(","))),
        (
            "exclude",
            Some(hostlist::fold(others.iter().map(|(name, _)| name.as_str())).join(","))
                .filter(|list| !list.is_empty()),
        ),
        ("account", user.account.clone()),
        ("qos", user.qos.clone()),
        ("comment", Some(job.job.to_string())),
    ];
    Ok(all
        .into_iter()
        .filter_map(|(name, value)| Some(format!("--{name}={}", value?)))
        .chain(is_exclusive(job).then(|| "--exclusive".into()))
        .collect())
}

pub async fn submit(cluster: &Cluster, pilot: Serial, job: &PilotJob) -> Result<(), Failure> {
    let (mut arguments, folder) =
        (options(cluster, job).map_err(Failure::Refused)?, cluster.spool(pilot).0);
    let program = cluster.settings.program.clone().unwrap_or_else(crate::own_program);
    let [quoted, program] = [&folder, &program]
        .map(|path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned());
    // Making `claim` keeps a job that Slurm runs again from running its attempt again.
    let script = format!(
        "#!/bin/sh\ncd {quoted} && mkdir claim || exit\n\
         srun --quiet --kill-on-bad-exit {} {program} {PILOT} {quoted} {}s >> stdout 2>> stderr\n: > {DONE}\n",
        if is_exclusive(job) { "--whole".into() } else { format!("--cpus-per-task={}", job.cores) },
        (job.patience + MARGIN).as_secs()
    );
    let made = fs::DirBuilder::new()
        .mode(0o700)
        .create(&folder)
        .and_then(|()| fs::write(folder.join("script"), script));
    made.map_err(|error| Failure::Unreachable(format!("{}: {error}", folder.display())))?;
    arguments.extend(["--no-requeue", "--output=/dev/null", "--chdir=/"].map(String::from));
    arguments.extend([
        format!("--job-name={}", cluster.name(pilot)),
        folder.join("script").display().to_string(),
    ]);
    run("sbatch", arguments).await.map(drop)
}
