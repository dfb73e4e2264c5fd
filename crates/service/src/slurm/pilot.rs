//! What runs on a compute node.

use gridlore_executor::{Rank, pilot::Spool};
use gridlore_formats::host::{self, Gpu};
use std::{env, io, path::PathBuf, time::Duration};

/// The hidden command that runs it.
pub const PILOT: &str = "pilot";

/// Gives a rank the GPUs that Slurm has assigned, which it numbers as their device files are.
fn equip(rank: &mut Rank) {
    let assigned =
        env::var("SLURM_STEP_GPUS").or_else(|_| env::var("SLURM_JOB_GPUS")).unwrap_or_default();
    let numbers: Vec<usize> =
        assigned.split(',').filter_map(|number| number.parse().ok()).collect();
    let all = if numbers.is_empty() { Vec::new() } else { host::gpus() };
    let gpu = |number: &usize| {
        let file = PathBuf::from(format!("/dev/nvidia{number}"));
        all.iter().find(|gpu| gpu.devices.contains(&file)).or(all.get(*number))
    };
    let own: Vec<&Gpu> = numbers.iter().filter_map(gpu).collect();
    rank.devices = own.iter().flat_map(|gpu| gpu.devices.clone()).collect();
    rank.devices.sort();
    rank.devices.dedup();
    if !own.is_empty() {
        rank.environment.push(("CUDA_VISIBLE_DEVICES".into(), crate::runs::visible(&own)));
    }
}

pub fn serve(folder: PathBuf, patience: Duration) -> io::Result<()> {
    let node = env::var("SLURMD_NODENAME")
        .map_err(|_| io::Error::other("this is not a job of Slurm's"))?;
    Spool(folder).serve(&node, patience, &equip)
}
