//! What each rank is using, noted in its folder for the peer to read.

use crate::{FORMAT, Processes};
use gridlore_model::{codec, job::Usage};
use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

const FILE: &str = "usage";

/// The time between two notes grows from the first to the second.
const PACE: [Duration; 2] = [Duration::from_millis(700), Duration::from_secs(10)];

pub struct Meter {
    began: Instant,
    noted: Instant,
    usage: Usage,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { began: now, noted: now, usage: Usage::default() }
    }

    pub fn note(&mut self, now: Instant, processes: &Processes, init: i32, rank_folder: &Path) {
        let passed = now - self.noted;
        if passed < ((now - self.began) / 10).clamp(PACE[0], PACE[1]) {
            return;
        }
        let (usage, cpu_time) = (&mut self.usage, processes.cpu_time(init));
        usage.cores = cpu_time.saturating_sub(usage.cpu_time).div_duration_f32(passed);
        (usage.cpu_time, usage.memory) = (cpu_time, processes.memory(init, 0));
        (usage.peak_memory, self.noted) = (usage.peak_memory.max(usage.memory), now);
        let _ = crate::put(&rank_folder.join(FILE), usage);
    }
}
/// `None` in the first second of a rank.
pub fn usage(rank_folder: &Path) -> Option<Usage> {
    codec::decode(FORMAT, &fs::read(rank_folder.join(FILE)).ok()?).ok()
}
