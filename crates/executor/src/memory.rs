//! The host's process tree, and the memory that a job's part of it uses.
//!
//! Resident memory is watched because a limit on address space would break CUDA and the JVM.

use std::{collections::HashMap, fs};

pub struct Processes {
    children: HashMap<i32, Vec<i32>>,
}

impl Processes {
    pub fn read() -> Self {
        let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            // A process chooses its own name, which stands in parentheses before these fields.
            let stat =
                String::from_utf8_lossy(&fs::read(entry.path().join("stat")).unwrap_or_default())
                    .into_owned();
            let parent = stat
                .rsplit_once(')')
                .and_then(|(_, fields)| fields.split_whitespace().nth(1)?.parse().ok());
            children.entry(parent.unwrap_or(0)).or_default().push(pid);
        }
        Self { children }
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
        let processes = self.descendants(root);
        let resident = |pid: &i32| bytes(*pid, "status", ["RssAnon:", "RssShmem:"]).unwrap_or(0);
        // Forked workers share pages, which only the slower proportional count gets right.
        let proportional = |pid: &i32| {
            bytes(*pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"])
                .unwrap_or_else(|| resident(pid))
        };
        processes.iter().map(resident).sum::<u64>() > limit
            && processes.iter().map(proportional).sum::<u64>() > limit
    }
}

fn bytes(pid: i32, file: &str, fields: [&str; 2]) -> Option<u64> {
    let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let kib = |field| {
        text.lines().find_map(|line| {
            line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok()
        })
    };
    fields.into_iter().map(kib).sum::<Option<u64>>().map(|kib| kib << 10)
}
