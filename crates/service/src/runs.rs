//! What the supervisor is told of an attempt: each rank's variables, devices and limits.

use crate::{ErrorKind, Peer, script};
use gridlore_executor::{Extras, Rank, Work};
use gridlore_formats::host::Gpu;
use gridlore_model::SiteName;
use gridlore_scheduler::{Host, Placement, Run};
use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
};

/// So that the job is not offered the same room again at once.
const BEFORE_GIVING_BACK: std::time::Duration = std::time::Duration::from_secs(10);

fn listed<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn variables<const N: usize>(pairs: [(&str, String); N]) -> impl Iterator<Item = (String, String)> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value))
}

/// How CUDA is to name a job's GPUs. In its sandbox it sees only these, so they count from 0.
pub fn visible(gpus: &[&Gpu]) -> String {
    let uuids: Option<Vec<&str>> = gpus.iter().map(|gpu| gpu.uuid.as_deref()).collect();
    uuids.map_or_else(|| listed(0..gpus.len()), listed)
}

impl Peer {
    /// It can be repeated: nothing starts twice.
    pub(crate) fn start_run(self: &Arc<Self>, run: &Run) {
        let Some(work) = self.work(run) else { return };
        if run.launch.inputs.is_none() && run.pilot.is_none() {
            return self.executor.begin(work);
        }
        let (peer, run) = (self.clone(), run.clone());
        tokio::spawn(async move {
            let _turn = peer.files.turn(&run.attempt).await;
            match peer.cluster.as_ref().zip(run.pilot) {
                Some((cluster, pilot)) => peer.order_pilot(cluster.spool(pilot), &run, work).await,
                None if peer.executor.attempts.folder(&run.attempt).exists() => {
                    peer.executor.begin(work)
                }
                None => {
                    let folder = peer.executor.attempts.inputs(&run.attempt);
                    peer.executor.begin(peer.with_placed_inputs(&run, work, folder).await);
                }
            }
        });
    }
    /// A failure that may pass gives the attempt back, at no cost to the job.
    pub(crate) async fn with_placed_inputs(
        self: &Arc<Self>,
        run: &Run,
        mut work: Work,
        folder: PathBuf,
    ) -> Work {
        match self.place_inputs(run, folder).await {
            Ok(()) => work.extras.has_inputs = run.launch.inputs.is_some(),
            Err(error) if error.kind == ErrorKind::Incomplete => {
                tracing::warn!("{} is given back: {error}", run.attempt);
                tokio::time::sleep(BEFORE_GIVING_BACK).await;
                work.is_late = true;
            }
            Err(error) => {
                work.extras.failure = Some(format!("its inputs could not be put in place: {error}"))
            }
        }
        work
    }

    pub(crate) fn stop_run(&self, run: &Run) {
        match self.cluster.as_ref().zip(run.pilot) {
            Some((cluster, pilot)) => _ = cluster.spool(pilot).stop(),
            None => self.executor.stop(run),
        }
    }

    /// The words that run a command in `image`, with the sandbox's folders and GPUs.
    fn container(&self, image: &str, shares: &[PathBuf]) -> Vec<String> {
        let program = self
            .executor
            .apptainer
            .as_ref()
            .map_or("apptainer".into(), |path| path.to_string_lossy());
        let mut words = Vec::from([
            &*program,
            "--quiet",
            "exec",
            "--userns",
            "--no-mount",
            "bind-paths,home,cwd,tmp",
            "--no-eval",
        ]);
        words.extend(["--home", "/job"]);
        words.extend(
            ["/job", "/tmp"]
                .into_iter()
                .chain(shares.iter().filter_map(|share| share.to_str()))
                .flat_map(|folder| ["--bind", folder]),
        );
        words.into_iter().chain(["--pwd", "/job", "--", image]).map(Into::into).collect()
    }

    fn work(&self, run: &Run) -> Option<Work> {
        let Run { attempt, ask, launch, placements, hosts: Some(hosts), .. } = run else {
            return None;
        };
        let (jobs, is_local) = (self.settings.borrow().jobs.clone(), ask.user.site == *self.name());
        let own = hosts.iter().enumerate().filter(|(_, host)| host.site == *self.name());
        let numbers: HashMap<&str, usize> =
            own.map(|(rank, host)| (host.machine.as_str(), rank)).collect();
        let sets_threads = launch.environment.iter().any(|(name, _)| name == "OMP_NUM_THREADS");
        let runs_on_first = launch.script.as_ref().is_some_and(|script| !script.calls_srun());
        let machines =
            hosts.iter().filter(|_| launch.script.is_some()).map(|host| host.machine.as_str());
        let node_list = gridlore_model::hostlist::fold(machines).join(",");
        let rank = |placement: &Placement| {
            let (gpus, visible) = self.gpus_of(placement, jobs.stand_in || run.pilot.is_some());
            let number = numbers.get(placement.machine.as_str()).unwrap_or(&0);
            let own = [
                ("GRIDLORE_MACHINE", placement.machine.to_string()),
                ("GRIDLORE_RANK", number.to_string()),
                ("GRIDLORE_GROUP", placement.group.to_string()),
                ("GRIDLORE_CORES", placement.cores.to_string()),
                ("CUDA_VISIBLE_DEVICES", visible),
            ];
            // Libraries would otherwise start a thread for every core of the host.
            let threads = variables([("OMP_NUM_THREADS", placement.cores.to_string())]);
            let slurm = launch.script.iter().flat_map(|script| {
                script::variables(script, run, hosts, &node_list, *number, placement)
            });
            let devices: BTreeSet<_> = gpus.iter().flat_map(|gpu| gpu.devices.clone()).collect();
            Rank {
                environment: variables(own)
                    .chain(threads.filter(|_| !sets_threads))
                    .chain(slurm)
                    .collect(),
                name: (hosts.len() > 1)
                    .then(|| format!("rank {number} on {} at {}", placement.machine, self.name())),
                is_idle: *number > 0 && runs_on_first,
                // In a testnet one host stands in for many machines, and under Slurm that sees to cores.
                cores: if jobs.stand_in || run.pilot.is_some() { 0 } else { placement.cores },
                memory: placement.memory,
                devices: devices.into_iter().collect(),
            }
        };
        let each = |of: &dyn Fn(&Host) -> String| listed(hosts.iter().map(of));
        let common = [
            ("GRIDLORE_JOB", attempt.job.to_string()),
            ("GRIDLORE_SITE", self.name().to_string()),
            ("GRIDLORE_SIZE", hosts.len().to_string()),
            ("GRIDLORE_HOSTS", each(&|host| host.machine.to_string())),
            ("GRIDLORE_SITES", each(&|host| host.site.to_string())),
            ("GRIDLORE_ADDRESSES", each(&|host| self.address_of(&host.site))),
        ];
        // A task's index is set where it is started.
        let asked = launch
            .environment
            .iter()
            .filter(|(name, _)| run.tasks.is_none() || name != "GRIDLORE_INDEX");
        let user = variables([("USER", ask.user.account.to_string())]);
        let is_own_account = || {
            ask.user.account == crate::control::account_name(rustix::process::geteuid().as_raw())
        };
        let tasks = run.tasks.clone().unwrap_or(0..0);
        let indexes = launch
            .script
            .iter()
            .flat_map(|script| script.indexes().skip(tasks.start as usize).take(tasks.len()));
        Some(Work {
            extras: Extras {
                path: self.executor.path.clone(),
                script: launch.script.as_ref().map(|script| script.text.clone()),
                indexes: indexes.collect(),
                container: launch
                    .image
                    .iter()
                    .flat_map(|image| self.container(image, &jobs.shares))
                    .collect(),
                outputs: launch.outputs.clone(),
                ..Extras::default()
            },
            attempt: attempt.clone(),
            command: launch.command.clone(),
            environment: user.chain(asked.cloned()).chain(variables(common)).collect(),
            ranks: placements.iter().map(rank).collect(),
            tasks: run.tasks.clone(),
            limit: ask.limit,
            is_late: self.scheduling.now() > run.booked_until,
            trusted: jobs.stand_in
                || (is_local && self.executor.confinement().is_err() && is_own_account()),
            network: is_local || jobs.guest_network || (jobs.stand_in && hosts.len() > 1),
            shares: jobs.shares.clone(),
        })
    }

    /// The host of a site's peer, which is where that site runs jobs.
    fn address_of(&self, site: &SiteName) -> String {
        let roster = self.network.roster().borrow().clone();
        let first =
            roster.get(site).and_then(|member| member.addresses().first()?.rsplit_once(':'));
        first.map_or("", |(host, _)| host.trim_matches(['[', ']'])).into()
    }

    /// A placement's devices, and how CUDA is to name them.
    fn gpus_of(&self, placement: &Placement, stands_in: bool) -> (Vec<&Gpu>, String) {
        let numbers: Vec<usize> =
            (0..128).filter(|device| placement.gpus >> device & 1 == 1).collect();
        let gpus = if stands_in || numbers.is_empty() {
            Vec::new()
        } else {
            self.host_gpus(&placement.machine, &numbers)
        };
        let visible = if gpus.is_empty() { listed(numbers) } else { visible(&gpus) };
        (gpus, visible)
    }

    /// The host's devices for some GPUs of its description. Shapes sort GPUs by kind, and the driver does not.
    fn host_gpus(&self, machine: &str, numbers: &[usize]) -> Vec<&Gpu> {
        let shapes = self.outline.borrow().inventory.shapes.clone();
        let Some(shape) =
            shapes.iter().find(|shape| shape.names.iter().any(|name| name == machine))
        else {
            return Vec::new();
        };
        let mut free: Vec<&Gpu> = self.executor.gpus.iter().collect();
        let described = shape.gpu_devices().map(|part| &shape.parts[part].thing);
        let devices: Vec<Option<&Gpu>> = described
            .map(|thing| {
                let is_alike = |gpu: &&Gpu| {
                    Some(&*gpu.model) == thing.model()
                        && gpu.memory.map(|bytes| bytes as f64)
                            == thing.number(&gridlore_model::term::gl::MEMORY)
                };
                (!free.is_empty()).then(|| free.remove(free.iter().position(is_alike).unwrap_or(0)))
            })
            .collect();
        numbers.iter().filter_map(|number| *devices.get(*number)?).collect()
    }
}
