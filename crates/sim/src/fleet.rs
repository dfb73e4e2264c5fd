//! Seeded fleets of machines, and queries on them whose answers are known.

use fastrand::Rng;
use std::{fmt::Write, ops::RangeInclusive};

/// Model, compute capability in tenths, and memory in MiB.
pub type GpuModel = (&'static str, u32, u64);

const LARGE_GPUS: [GpuModel; 4] = [
    ("A100-SXM4-40GB", 80, 40_960),
    ("A100-SXM4-80GB", 80, 81_920),
    ("L40S", 89, 49_152),
    ("H100", 90, 81_920),
];
const SMALL_GPUS: [GpuModel; 4] =
    [("V100", 70, 32_768), ("T4", 75, 16_384), ("L4", 89, 24_576), ("A10", 86, 24_576)];
const CPUS: [&str; 5] = ["zen3", "zen4", "icelake", "broadwell", "neoverse_v2"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A few sizes of everything, so many machines are alike.
    Alike,
    /// No two machines have the same memory or disk.
    Distinct,
    /// The same, with four in five machines of one class.
    Crowded,
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub number: usize,
    pub cores: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
    pub cpu: &'static str,
    pub gpus: Option<(u32, GpuModel)>,
    pub infiniband: bool,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Of every 100,000 machines, 1,000 have four or more large GPUs, and 10 of those have eight and
/// InfiniBand. The rest come close in every way, so no single condition picks those out.
pub fn fleet(size: usize, kind: Kind, seed: u64) -> Vec<Machine> {
    let random = &mut Rng::with_seed(seed);
    let mut ranks: Vec<usize> = (0..size).collect();
    random.shuffle(&mut ranks);
    let plain = if kind == Kind::Crowded { 0.81 } else { 0.7 };
    let machine = |(number, rank): (usize, usize)| {
        let (mut infiniband, large) = (random.u8(..3) == 0, pick(random, &LARGE_GPUS));
        let gpus = match rank {
            _ if rank < (size / 10_000).max(1) => {
                infiniband = true;
                Some((8, large))
            }
            _ if rank < size / 100 => {
                Some((if infiniband { 4 } else { pick(random, &[4, 8]) }, large))
            }
            _ if random.f64() < plain => None,
            _ if random.bool() => Some((pick(random, &[1, 2]), large)),
            _ => Some((pick(random, &[1, 2, 4, 8]), pick(random, &SMALL_GPUS))),
        };
        let (cores, cpu) = (pick(random, &[16, 32, 64, 128, 192]), pick(random, &CPUS));
        let (memory_mib, disk_mib) = match kind {
            Kind::Alike => {
                (cores * pick(random, &[2048, 4096, 8192]), pick(random, &[1, 2, 4]) << 20)
            }
            _ => (32_768 + (rank as u64 * 7919 % size as u64) * 8, random.u64(1 << 19..1 << 23)),
        };
        Machine {
            number,
            cores,
            memory_mib,
            disk_mib,
            cpu: if kind == Kind::Crowded { CPUS[0] } else { cpu },
            gpus,
            infiniband,
        }
    };
    ranks.into_iter().enumerate().map(machine).collect()
}

impl Machine {
    pub fn name(&self) -> String {
        format!("n{:07}", self.number)
    }

    pub fn network(&self) -> &'static str {
        if self.infiniband { "InfiniBand" } else { "Ethernet" }
    }
}

pub fn spreadsheet(machines: &[Machine]) -> String {
    let mut text = String::from(
        "name,cores,memory (MiB),disk (MiB),cpu,gpus,gpu,gpu_memory (MiB),network,bandwidth\n",
    );
    for machine @ Machine { cores, memory_mib, disk_mib, cpu, gpus, infiniband, .. } in machines {
        let gpus =
            gpus.map_or(",,".into(), |(count, (model, _, mib))| format!("{count},{model},{mib}"));
        let network =
            if *infiniband { "InfiniBand + Ethernet,200Gbps + 25Gbps" } else { "Ethernet,25Gbps" };
        let _ = writeln!(
            text,
            "{},{cores},{memory_mib},{disk_mib},{cpu},{gpus},{network}",
            machine.name()
        );
    }
    text
}

/// A query that every system can put in its own language.
#[derive(Clone, Debug)]
pub struct Query {
    /// At least so many GPUs, of at least this capability in tenths and this memory in MiB.
    pub gpus: Option<(u32, u32, u64)>,
    pub infiniband: bool,
    pub memory_mib: Option<RangeInclusive<u64>>,
}

impl Query {
    /// Finds the machines with four large GPUs or, if `selective`, with eight and InfiniBand. Its
    /// bounds vary, so that no two are the same text.
    pub fn for_gpus(random: &mut Rng, selective: bool) -> Self {
        let count = if selective { random.u32(5..=8) } else { random.u32(3..=4) };
        Self {
            gpus: Some((count, random.u32(76..=80), random.u64(32_769..=40_960))),
            infiniband: selective,
            memory_mib: None,
        }
    }

    /// Finds `hits` machines of a fleet of distinct ones, anywhere in it, by their memory.
    pub fn for_memory(random: &mut Rng, size: usize, hits: usize) -> Self {
        let first = 32_768 + random.u64(..=size.saturating_sub(hits) as u64) * 8;
        Self {
            gpus: None,
            infiniband: false,
            memory_mib: Some(first..=first + hits as u64 * 8 - 1),
        }
    }

    pub fn matches(&self, machine: &Machine) -> bool {
        let has_gpus = |(count, capability, mib)| {
            machine
                .gpus
                .is_some_and(|(has, model)| has >= count && model.1 >= capability && model.2 >= mib)
        };
        self.gpus.is_none_or(has_gpus)
            && (machine.infiniband || !self.infiniband)
            && self.memory_mib.as_ref().is_none_or(|range| range.contains(&machine.memory_mib))
    }

    pub fn expression(&self) -> String {
        let gpus = self.gpus.map(|(count, capability, mib)| {
            format!(
                "gpus >= {count} and gpu.capability >= {} and gpu.memory >= {mib}MiB",
                f64::from(capability) / 10.0
            )
        });
        let memory = self.memory_mib.as_ref().map(|range| {
            format!("memory >= {}MiB and memory <= {}MiB", range.start(), range.end())
        });
        [gpus, self.infiniband.then(|| "network is InfiniBand".into()), memory]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" and ")
    }
}
