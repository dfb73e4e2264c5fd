//! What the supervisor is told of an attempt: each rank's variables, devices and limits.

use crate::{
    ErrorKind, Peer,
    environment::{CACHE, DATA},
    script,
};
use gridlore_executor::{Extras, Rank, Work, gateway};
use gridlore_formats::host::Gpu;
use gridlore_model::{
    Shape, SiteName,
    job::{Ending, GRACE},
};
use gridlore_scheduler::{Host, Placement, Run};
use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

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

fn has_files(run: &Run) -> bool {
    let launch = &run.launch;
    launch.inputs.is_some()
        || launch.checkpoint.is_some()
        || !launch.loans.is_empty()
        || !launch.folders.is_empty()
}

impl Peer {
    /// It can be repeated: nothing starts twice.
    pub(crate) fn start_run(self: &Arc<Self>, run: &Run) {
        let Some(work) = self.work(run) else { return };
        self.watch_checkpoints(run);
        let has_gpus = work.ranks.iter().any(|rank| !rank.devices.is_empty());
        if !has_files(run) && !has_gpus && run.pilot.is_none() {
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
                    let mut work = peer.with_placed_inputs(&run, work, folder).await;
                    work.is_given_back |= has_gpus && peer.are_gpus_taken(&run).await;
                    peer.executor.begin(work);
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
        if !has_files(run) {
            return work;
        }
        match self.place_inputs(run, folder).await {
            Ok(inputs) => {
                work.extras.has_inputs = true;
                work.environment.splice(..0, self.python_environment(run, &inputs));
            }
            Err(error) if error.kind == ErrorKind::Incomplete => {
                tracing::warn!("{} is given back: {error}", run.attempt);
                tokio::time::sleep(BEFORE_GIVING_BACK).await;
                work.is_given_back = true;
            }
            Err(error) => {
                work.extras.failure = Some(format!("its inputs could not be put in place: {error}"))
            }
        }
        work
    }

    pub(crate) fn stop_run(self: &Arc<Self>, run: &Run) {
        self.watch_checkpoints(run);
        let is_preempted = matches!(run.eviction, Some(Ending::Preempted(_)));
        let grace = if is_preempted {
            self.owner.grace().unwrap_or(self.settings.borrow().owner.grace())
        } else {
            GRACE
        };
        match self.cluster.as_ref().zip(run.pilot) {
            Some((cluster, pilot)) => _ = cluster.spool(pilot).stop(grace),
            None => self.executor.stop(run, grace),
        }
    }
    /// The words that run a command in `image`, with the sandbox's folders and GPUs.
    fn container(&self, image: &str, shares: &[PathBuf]) -> Vec<String> {
        let program = self
            .executor
            .apptainer
            .as_ref()
            .map_or("apptainer".into(), |path| path.to_string_lossy());
        if image.is_empty() {
            return vec!["env".into(), format!("GRIDLORE_APPTAINER={program}")];
        }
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
            ["/job", "/tmp", CACHE]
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
        let (isolation, surroundings) = (self.isolation(run, hosts), self.surroundings(run));
        let is_linked = isolation.as_ref().is_some_and(|isolation| !isolation.ranks.is_empty());
        let surroundings =
            surroundings.map_err(|error| format!("its package cache could not be made: {error}"));
        let (failure, surroundings) =
            (surroundings.as_ref().err().cloned(), surroundings.unwrap_or_default());
        let sets_threads = launch.environment.iter().any(|(name, _)| name == "OMP_NUM_THREADS");
        let runs_on_first = launch.script.as_ref().is_some_and(|script| !script.calls_srun());
        let machines =
            hosts.iter().filter(|_| launch.script.is_some()).map(|host| host.machine.as_str());
        let node_list = gridlore_model::hostlist::fold(machines).join(",");
        let rank = |(placement, number): (&Placement, u32)| {
            let (gpus, visible) = self.gpus_of(placement, jobs.stand_in || run.pilot.is_some());
            let (data, scratch) = self.storage(run, placement, number);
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
                script::variables(script, run, hosts, &node_list, number as usize, placement)
            });
            let devices: BTreeSet<_> = gpus.iter().flat_map(|gpu| gpu.devices.clone()).collect();
            Rank {
                environment: variables(own)
                    .chain(threads.filter(|_| !sets_threads))
                    .chain(slurm)
                    .collect(),
                name: (hosts.len() > 1)
                    .then(|| format!("rank {number} on {} at {}", placement.machine, self.name())),
                number,
                scratch,
                mounts: [surroundings.mounts.clone(), data].concat(),
                is_idle: number > 0 && runs_on_first,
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
            (
                "GRIDLORE_ADDRESSES",
                if is_linked {
                    listed((0..hosts.len() as u32).map(gateway::address_of))
                } else {
                    each(&|host| self.address_of(&host.site))
                },
            ),
        ];
        // A task's index is set where it is started.
        let asked = launch
            .environment
            .iter()
            .filter(|(name, _)| run.tasks.is_none() || name != "GRIDLORE_INDEX");
        let user = variables([("USER", ask.user.account.to_string())]);
        let is_own_account = || ask.user.account == self.own_caller().user.account;
        let tasks = run.tasks.clone().unwrap_or(0..0);
        let indexes = launch
            .script
            .iter()
            .flat_map(|script| script.indexes().skip(tasks.start as usize).take(tasks.len()));
        Some(Work {
            extras: Extras {
                path: surroundings.path.clone(),
                failure,
                checkpoint: launch.checkpoint.clone(),
                script: launch.script.as_ref().map(|script| script.text.clone()),
                indexes: indexes.collect(),
                container: launch
                    .image
                    .iter()
                    .flat_map(|image| {
                        self.container(
                            image,
                            &[
                                &jobs.shares[..],
                                &Vec::from_iter((!launch.data.is_empty()).then(|| DATA.into())),
                            ]
                            .concat(),
                        )
                    })
                    .collect(),
                outputs: launch.outputs.clone(),
                volumes: launch.volumes.clone(),
                ..Extras::default()
            },
            attempt: attempt.clone(),
            command: launch.command.clone(),
            environment: user
                .chain(surroundings.variables.clone())
                .chain(asked.cloned())
                .chain(variables(common))
                .collect(),
            ranks: placements.iter().zip(run.ranks(self.name())).map(rank).collect(),
            tasks: run.tasks.clone(),
            limit: ask.limit,
            is_given_back: self.scheduling.now() > run.booked_until,
            trusted: jobs.stand_in
                || (is_local
                    && attempt.job.home == *self.name()
                    && self.executor.confinement().is_err()
                    && is_own_account()),
            isolation,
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
        let shape = (!stands_in && !numbers.is_empty())
            .then(|| self.shape_of(&placement.machine))
            .flatten();
        let places = shape.map(|shape| self.host_gpus(&shape)).unwrap_or_default();
        let gpus: Vec<&Gpu> = numbers
            .iter()
            .filter_map(|number| Some(&self.executor.gpus[*places.get(*number)?]))
            .collect();
        let visible = if gpus.is_empty() { listed(numbers) } else { visible(&gpus) };
        (gpus, visible)
    }

    /// For each GPU of the host's description, its place in the driver's list. Shapes sort GPUs by kind, and the driver does not.
    pub(crate) fn host_gpus(&self, shape: &Shape) -> Vec<usize> {
        let mut free: Vec<usize> = (0..self.executor.gpus.len()).collect();
        let described = shape.gpu_devices().map(|part| &shape.parts[part].thing);
        let places = described.map_while(|thing| {
            let is_alike = |place: &usize| {
                let gpu = &self.executor.gpus[*place];
                Some(&*gpu.model) == thing.model()
                    && gpu.memory.map(|bytes| bytes as f64)
                        == thing.number(&gridlore_model::term::gl::MEMORY)
            };
            (!free.is_empty()).then(|| free.remove(free.iter().position(is_alike).unwrap_or(0)))
        });
        places.collect()
    }

    /// Without its names.
    pub(crate) fn shape_of(&self, machine: &str) -> Option<Shape> {
        let shapes = self.outline.borrow().inventory.shapes.clone();
        shapes
            .iter()
            .find(|shape| shape.names.iter().any(|name| name == machine))
            .map(|shape| shape.renamed(Vec::new()))
    }
}
