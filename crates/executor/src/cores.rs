//! Holds a job to its cores with a cgroup's CPU quota, where the supervisor may make cgroups.

use crate::processes::Processes;
use std::{fs, io, path::PathBuf};

/// In microseconds. It is the kernel's default.
const PERIOD: u64 = 100_000;
const PREFIX: &str = "gridlore-job-";

/// The supervisor's own cgroup in the hierarchy that has the CPU controller.
pub struct Cgroups {
    own: PathBuf,
    is_unified: bool,
}

pub struct Quota(PathBuf);

impl Cgroups {
    pub fn of_this_process() -> Option<Self> {
        let listed = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path_of = |controller: &str| {
            let mut lines =
                listed.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            lines
                .find(|(names, _)| names.split(',').any(|name| name == controller))
                .map(|(_, path)| path)
        };
        let (root, path, is_unified) = match path_of("cpu") {
            Some(path) => ("/sys/fs/cgroup/cpu", path, false),
            None => ("/sys/fs/cgroup", path_of("")?, true),
        };
        // A container may be shown only its own part of the hierarchy.
        let own = [format!("{root}{path}"), root.into()]
            .into_iter()
            .map(PathBuf::from)
            .find(|own| own.is_dir())?;
        // Only those that are empty can be removed, as a supervisor that was killed leaves them.
        let left = fs::read_dir(&own)
            .ok()?
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
        left.for_each(|entry| _ = fs::remove_dir(entry.path()));
        if is_unified {
            fs::write(own.join("cgroup.subtree_control"), "+cpu").ok()?;
        }
        Some(Self { own, is_unified })
    }

    pub fn limit(&self, init: i32, processes: &Processes, cores: u32) -> io::Result<Quota> {
        let (quota, time) =
            (Quota(self.own.join(format!("{PREFIX}{init}"))), u64::from(cores) * PERIOD);
        fs::create_dir_all(&quota.0)?;
        if self.is_unified {
            // Otherwise it could have no processes while its parent has any.
            fs::write(quota.0.join("cgroup.type"), "threaded")?;
        }
        fs::write(
            quota.0.join(if self.is_unified { "cpu.max" } else { "cpu.cfs_quota_us" }),
            time.to_string(),
        )?;
        let take = |pid: i32| _ = fs::write(quota.0.join("cgroup.procs"), pid.to_string());
        take(init);
        processes.descendants(init).into_iter().for_each(take);
        // Those that were started meanwhile.
        Processes::read().descendants(init).into_iter().for_each(take);
        Ok(quota)
    }
}

impl Quota {
    /// Says whether it is gone, which it cannot be while it has processes.
    pub fn remove(&self) -> bool {
        fs::remove_dir(&self.0).is_ok() || !self.0.exists()
    }
}
