//! The host's process tree, and the memory and CPU time that a job's part of it uses.
//!
//! Resident memory is watched because a limit on address space would break CUDA and the JVM.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt, time::Duration};

pub struct Processes {
    children: HashMap<i32, Vec<i32>>,
    /// With those of the children that each has reaped.
    ticks: HashMap<i32, u64>,
}

impl Processes {
    pub fn read() -> Self {
        let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
        let mut ticks = HashMap::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            // A process chooses its own name, which stands in parentheses before these fields.
            let stat =
                String::from_utf8_lossy(&fs::read(entry.path().join("stat")).unwrap_or_default())
                    .into_owned();
            let fields = stat.rsplit_once(')').map_or("", |(_, fields)| fields).split_whitespace();
            let mut numbers = fields.map(|field| field.parse::<u64>().unwrap_or(0));
            children.entry(numbers.nth(1).unwrap_or(0) as i32).or_default().push(pid);
            ticks.insert(pid, numbers.skip(9).take(4).sum());
        }
        Self { children, ticks }
    }

    /// Of `root` and all that it has started.
    pub fn cpu_time(&self, root: i32) -> Duration {
        let all = self.descendants(root).into_iter().chain([root]);
        Self::time_of(all.filter_map(|pid| self.ticks.get(&pid)).sum())
    }

    /// `/proc` counts in hundredths of a second.
    pub fn time_of(ticks: u64) -> Duration {
        Duration::from_millis(ticks.saturating_mul(10))
    }
    pub fn descendants(&self, root: i32) -> Vec<i32> {
        let (mut found, mut pending) = (Vec::new(), vec![root]);
        while let Some(pid) = pending.pop() {
            let children =
                self.children.get(&pid).into_iter().flatten().filter(|child| **child != root);
            pending.extend(children.clone());
            found.extend(children);
        }
        found
    }

    /// Whether the descendants of `root` use more than `limit` bytes that the kernel cannot drop.
    pub fn use_more_than(&self, root: i32, limit: u64) -> bool {
        self.memory(root, limit) > limit
    }

    /// The bytes that the descendants of `root` use. Up to `roughly`, the count is quick and may be too high.
    pub fn memory(&self, root: i32, roughly: u64) -> u64 {
        let processes = self.descendants(root);
        // Files in memory count whether or not they are mapped, and once either way.
        let files = memory_files(&processes);
        let total = |each: &dyn Fn(&i32) -> [u64; 2]| {
            let [private, shared] = processes
                .iter()
                .map(each)
                .fold([0, 0], |sum, next| [sum[0] + next[0], sum[1] + next[1]]);
            private + shared.max(files)
        };
        let resident =
            |pid: &i32| bytes(*pid, "status", ["RssAnon:", "RssShmem:"]).unwrap_or_default();
        // Forked workers share pages, which only the slower proportional count gets right.
        let proportional = |pid: &i32| {
            bytes(*pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"])
                .unwrap_or_else(|| resident(pid))
        };
        let quick = total(&resident);
        if quick > roughly { quick.min(total(&proportional)) } else { quick }
    }
}

/// The bytes in the processes' open `memfd`s and in their `/dev/shm`, if that is their own.
fn memory_files(processes: &[i32]) -> u64 {
    let descriptors = processes
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten());
    let in_memory = descriptors.filter(|entry| {
        fs::read_link(entry.path())
            .is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"/memfd:"))
    });
    let sizes: HashMap<u64, u64> = in_memory
        .filter_map(|entry| fs::metadata(entry.path()).ok())
        .map(|file| (file.ino(), file.blocks() * 512))
        .collect();
    let device = |path: &str| fs::metadata(path).ok().map(|folder| folder.dev());
    let own = processes
        .first()
        .map(|pid| format!("/proc/{pid}/root/dev/shm"))
        .filter(|shm| device(shm) != device("/dev/shm"));
    let shm = own
        .and_then(|shm| rustix::fs::statvfs(shm).ok())
        .map_or(0, |shm| (shm.f_blocks - shm.f_bfree) * shm.f_frsize);
    sizes.values().sum::<u64>() + shm
}
fn bytes(pid: i32, file: &str, fields: [&str; 2]) -> Option<[u64; 2]> {
    let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let kib = |field| {
        text.lines().find_map(|line| {
            line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok()
        })
    };
    Some([kib(fields[0])? << 10, kib(fields[1])? << 10])
}
