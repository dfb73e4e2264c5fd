//! Measures what others than gridlore are using of the host.

use crate::{Peer, executor::Executor, settings::Watched};
use gridlore_executor::Processes;
use gridlore_formats::host::{self, Gpu, GpuState};
use gridlore_model::{Shape, term::gl};
use gridlore_scheduler::{Scheduler, Withheld};
use std::{
    collections::VecDeque,
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

/// A driver that takes longer is taken to have no GPU free.
const DRIVER_PATIENCE: Duration = Duration::from_secs(10);

/// How often the driver is asked while no job waits.
const AT_LEISURE: Duration = Duration::from_secs(5);

/// A desktop takes less than this of a GPU's memory, or less than a tenth.
const DESKTOP_BYTES: u64 = 3 << 29;

/// Memory and disk space are withheld in so many steps, so that small changes disturb no queue.
const STEPS: u64 = 16;

#[derive(Default)]
pub struct Sampler {
    /// When, the CPU time of the whole host, and that of gridlore's processes.
    last: Option<(Instant, Duration, Duration)>,
    /// The cores in use and the memory left. The middle of three counts, so that one spike changes nothing.
    recent: VecDeque<(f64, u64)>,
    asked_driver: Option<Instant>,
}

pub struct Sample {
    pub withheld: Withheld,
    /// The GPUs of which it says nothing.
    pub unseen_gpus: u128,
    /// When the host was last in use.
    pub used: Option<Instant>,
}

fn is_busy(gpu: &Gpu, state: GpuState) -> bool {
    state.has_process || state.usage.memory > Some(DESKTOP_BYTES.max(gpu.memory.unwrap_or(0) / 10))
}

/// The time that the host's CPUs have worked, and how many there are.
fn cpu_time(stat: &str) -> (Duration, usize) {
    let ticks = stat
        .lines()
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .skip(1)
        .map(|ticks| ticks.parse().unwrap_or(0));
    // User, nice and system. Interrupts may be a job's.
    (
        Processes::time_of(ticks.take(3).sum()),
        stat.lines().filter(|line| line.starts_with("cpu")).count().saturating_sub(1),
    )
}

/// A terminal's file is read when someone types, which is also how `w` tells.
fn last_typed() -> Option<Instant> {
    let terminals =
        fs::read_dir("/dev/pts").into_iter().flatten().flatten().map(|terminal| terminal.path());
    let consoles = (1..=6).map(|number| format!("/dev/tty{number}").into());
    let typed = terminals
        .filter(|path| !path.ends_with("ptmx"))
        .chain(consoles)
        .filter_map(|path| fs::metadata(path).ok()?.accessed().ok());
    Instant::now().checked_sub(typed.max()?.elapsed().ok()?)
}

fn in_steps(whole: u64, left: u64) -> u64 {
    let step = (whole / STEPS).max(1);
    whole.saturating_sub(left) / step * step
}

impl Sampler {
    /// The cores that others use and that they leave, and the memory that they leave.
    fn measure(&mut self, supervisor: Option<i32>) -> (f64, f64, u64) {
        let (processes, peer, now) = (Processes::read(), std::process::id() as i32, Instant::now());
        let (host, cpus) = cpu_time(&fs::read_to_string("/proc/stat").unwrap_or_default());
        let apart = supervisor.filter(|pid| !processes.descendants(peer).contains(pid));
        let own: Duration =
            apart.into_iter().chain([peer]).map(|root| processes.cpu_time(root)).sum();
        let load =
            self.last.replace((now, host, own)).map_or(0.0, |(then, host_then, own_then)| {
                host.saturating_sub(host_then)
                    .saturating_sub(own.saturating_sub(own_then))
                    .div_duration_f64(now - then)
            });
        let jobs = supervisor.map_or(0, |pid| processes.memory(pid, u64::MAX));
        self.recent
            .push_back((load, host::available_memory().map_or(u64::MAX, |free| free + jobs)));
        self.recent.drain(..self.recent.len().saturating_sub(3));
        let (mut loads, mut left): (Vec<f64>, Vec<u64>) = self.recent.iter().copied().unzip();
        loads.sort_by(f64::total_cmp);
        left.sort_unstable();
        let load = loads[(loads.len() - 1) / 2];
        (load, cpus as f64 - load, left[left.len() / 2])
    }
}

impl Peer {
    /// For each of the host's GPUs. `None` if the driver does not answer.
    pub(crate) async fn gpu_states(self: &Arc<Self>) -> Option<Vec<GpuState>> {
        let ask = async {
            // A driver that hangs is not asked again meanwhile.
            let turn = self.files.turn("driver").await;
            self.blocking(move |peer| Ok((host::gpu_states(&peer.executor.gpus), turn).0)).await
        };
        tokio::time::timeout(DRIVER_PATIENCE, ask).await.ok()?.ok()?
    }

    /// The GPUs that anyone uses, as bits of the host's description.
    pub(crate) async fn busy_gpus(self: &Arc<Self>, shape: &Shape) -> u128 {
        if self.executor.gpus.is_empty() || !self.settings.borrow().owner.watches(Watched::Gpus) {
            return 0;
        }
        let states = self.gpu_states().await;
        if states.is_none()
            && !self.owner.has_warned.swap(true, std::sync::atomic::Ordering::Relaxed)
        {
            tracing::warn!(
                "nvidia-smi is not in the PATH or does not answer, so no GPU counts as free"
            );
        }
        let is_taken = |place: usize| {
            states.as_ref().is_none_or(|all| is_busy(&self.executor.gpus[place], all[place]))
        };
        self.host_gpus(shape)
            .into_iter()
            .zip(0..)
            .fold(0, |bits, (place, bit)| bits | u128::from(is_taken(place)) << bit)
    }

    pub(crate) async fn sample(self: &Arc<Self>, sampler: &mut Sampler, shape: &Shape) -> Sample {
        let look = |scheduler: &Scheduler, now| {
            let placements = scheduler.provider().running().flat_map(|run| run.placements.iter());
            (
                placements.fold(0, |bits, placement| bits | placement.gpus),
                scheduler.provider().load(now).queued,
            )
        };
        let (held, queued) = self.scheduling.read(look).await;
        let (mut gpus, mut unseen_gpus) = (0, u128::MAX);
        if queued > 0 || sampler.asked_driver.is_none_or(|at| at.elapsed() > AT_LEISURE) {
            gpus = self.busy_gpus(shape).await;
            unseen_gpus = held | self.scheduling.read(look).await.0;
            sampler.asked_driver = Some(Instant::now());
        }
        let space = shape.scratch().and_then(|space| {
            Some((Path::new(space.text(&gl::PATH)?), space.number(&gl::SIZE)? as u64))
        });
        let (place, size) = space.unwrap_or((self.site.folder.path(), shape.disk.unwrap_or(0)));
        let ((load, cores_left, memory_left), disk_left, typed) =
            tokio::task::block_in_place(|| {
                (
                    sampler.measure(Executor::supervisor(&self.site.folder)),
                    gridlore_files::free_bytes(place),
                    last_typed(),
                )
            });
        let owner = self.settings.borrow().owner.clone();
        let watched = |what, amount: u64| if owner.watches(what) { amount } else { 0 };
        // A core counts as taken when three quarters of it are.
        let cores = watched(
            Watched::Cores,
            (f64::from(shape.cores.unwrap_or(0)) - cores_left + 0.25) as u64,
        ) as u32;
        let is_in_use =
            gpus & !unseen_gpus != 0 || watched(Watched::Cores, (load + 0.25) as u64) > 0;
        let memory = watched(Watched::Memory, in_steps(shape.memory.unwrap_or(0), memory_left));
        let withheld = Withheld {
            cores,
            memory,
            disk: watched(Watched::Disk, in_steps(size, disk_left)),
            gpus,
        };
        Sample { withheld, unseen_gpus, used: if is_in_use { Some(Instant::now()) } else { typed } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_is_not_work_and_a_little_use_withholds_nothing() {
        let stat = "cpu  100 20 30 9000 70 1 2 0 0 0\ncpu0 1 1\ncpu1 1 1\nintr 5\n";
        assert_eq!(cpu_time(stat), (Duration::from_millis(1500), 2));
        assert_eq!(
            [1600, 1501, 1500, 0, 9999].map(|left| in_steps(1600, left)),
            [0, 0, 100, 1600, 0]
        );
    }
}
