//! The host that this peer runs on, as Linux describes it.

mod gpus;

pub use gpus::{Gpu, GpuState, gpu_states, gpus};

use crate::{
    Description, Source,
    machine::{Facts, Machine, Writer},
};
use gridlore_model::{PartKind, SiteName, term::gl};
use std::{
    fs,
    path::{Path, PathBuf},
};

/// The name of the source that describes the host.
pub const SOURCE_NAME: &str = "host";

const HEADING: &str = "# Probed each time that the peer starts.\n";

/// Stands for the host, which the site then probes.
pub fn placeholder() -> Source {
    Source::new(SOURCE_NAME, HEADING)
}

/// Whether a source was made here, and is not a user's file of the same name.
pub fn is_probed(source: &Source) -> bool {
    source.name == SOURCE_NAME && source.bytes.starts_with(HEADING.as_bytes())
}

pub fn name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.split(['.', '[', ']', ','])
        .next()
        .filter(|name| !name.is_empty())
        .unwrap_or("localhost")
        .into()
}

/// The programs that the probe looks for.
pub const PROGRAMS: &str = "apptainer cargo clang cmake conda g++ gcc gfortran git go hipcc java julia make matlab mpirun nvcc octave python3 Rscript uv";

/// A job's `PATH`: the usual folders, and those of this process's that the sandbox shows.
pub fn job_path() -> Vec<PathBuf> {
    let mut folders: Vec<PathBuf> =
        std::env::split_paths("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .collect();
    let own = std::env::var_os("PATH").unwrap_or_default();
    for real in std::env::split_paths(&own).filter_map(|folder| folder.canonicalize().ok()) {
        let is_shown =
            ["/usr", "/opt", "/nix", "/gnu", "/cvmfs"].iter().any(|top| real.starts_with(top));
        folders.extend((is_shown && !folders.contains(&real)).then_some(real));
    }
    folders
}

/// `uv` is one file that is usually in a home folder, which jobs do not see. So they are shown the file.
pub fn lent_programs() -> Vec<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    let find = |name: &str| {
        std::env::split_paths(&own)
            .map(|folder| folder.join(name))
            .find(|path| path.is_absolute() && path.is_file())
    };
    ["uv", "uvx"].into_iter().filter(|name| program(name).is_none()).filter_map(find).collect()
}

/// Where a job finds this program.
pub fn program(name: &str) -> Option<PathBuf> {
    job_path().into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}
/// The limits of this process's cgroup and of those above it, in either version of the hierarchy.
fn memory_limits(root: &Path) -> impl Iterator<Item = f64> {
    let (listed, mut files) = (text(root.join("proc/self/cgroup")), Vec::new());
    for (controllers, path) in
        listed.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"))
    {
        let file = if controllers.is_empty() { "memory.max" } else { "memory.limit_in_bytes" };
        files.extend(
            Path::new(path)
                .ancestors()
                .map(|above| root.join("sys/fs/cgroup").join(controllers).join(above).join(file)),
        );
    }
    files.into_iter().filter_map(|file| leading_number(&text(file)))
}

/// What programs could have without swapping.
pub fn available_memory() -> Option<u64> {
    field(&text("/proc/meminfo".into()), "MemAvailable")
        .and_then(leading_number)
        .map(|kib| (kib as u64) << 10)
}

/// Describes the host. Its disk is the file system of `scratch`, where jobs run.
pub fn describe(site: &SiteName, scratch: &Path, gpus: &[Gpu]) -> Source {
    let root = Path::new("/");
    let disk =
        rustix::fs::statvfs(scratch).ok().map(|disk| disk.f_blocks as f64 * disk.f_frsize as f64);
    let kib = field(&text(root.join("proc/meminfo")), "MemTotal").and_then(leading_number);
    let facts = Facts::default()
        .number(
            gl::CORES,
            std::thread::available_parallelism().ok().map(|cores| cores.get() as f64),
        )
        .number(gl::MEMORY, kib.map(|kib| memory_limits(root).fold(kib * 1024.0, f64::min)))
        .number(gl::DISK, disk)
        .number(gl::CUDA, gpus::cuda_version(gpus));
    let lent = lent_programs();
    let installed = PROGRAMS
        .split(' ')
        .filter(|name| program(name).is_some() || lent.iter().any(|path| path.ends_with(name)));
    let mut machine =
        Machine::new(&name(), installed.fold(facts, |facts, name| facts.text(gl::SOFTWARE, name)));
    let architecture = rustix::system::uname().machine().to_string_lossy().into_owned();
    machine.add(PartKind::Cpu, cpu(&text(root.join("proc/cpuinfo")), &architecture), 1);
    for gpu in gpus {
        let facts = Facts::default().text(gl::MODEL, &*gpu.model).text(gl::HINT, gpu.vendor);
        machine.add(
            PartKind::Gpu,
            facts.number(gl::MEMORY, gpu.memory.map(|bytes| bytes as f64)),
            1,
        );
    }
    adapters(root).into_iter().for_each(|adapter| machine.add(PartKind::Network, adapter, 1));
    source(site, machine)
}

/// Describes a machine of which only `/proc/cpuinfo` is known.
pub fn describe_cpu(site: &SiteName, cpuinfo: &str, architecture: &str) -> Source {
    let mut machine = Machine::new(SOURCE_NAME, Facts::default());
    machine.add(PartKind::Cpu, cpu(cpuinfo, architecture), 1);
    source(site, machine)
}

fn source(site: &SiteName, machine: Machine) -> Source {
    let mut description = Description::new(SOURCE_NAME, site);
    Writer::default().write(machine, &mut description);
    let lines = description.triples.iter().map(|(triple, _)| format!("{triple} .\n"));
    Source::new(SOURCE_NAME, [HEADING.to_owned()].into_iter().chain(lines).collect::<String>())
}

fn text(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn entries(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The value on the first line that reads `name: value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn leading_number(text: &str) -> Option<f64> {
    text.split_whitespace().next()?.parse().ok().filter(|number| *number > 0.0)
}

fn cpu(cpuinfo: &str, architecture: &str) -> Facts {
    let first = |names: &[&str]| names.iter().find_map(|name| field(cpuinfo, name));
    let arm_part = first(&["CPU implementer"])
        .zip(first(&["CPU part"]))
        .map(|(by, part)| format!("{by} {part}"));
    Facts::default()
        .text(gl::MODEL, first(&["model name", "cpu", "uarch"]))
        .text(gl::HINT, arm_part.as_deref())
        .text(gl::HINT, first(&["vendor_id"]))
        .text(gl::HINT, architecture)
        .text(gl::FLAGS, first(&["flags", "Features"]))
}

fn adapters(root: &Path) -> Vec<Facts> {
    let adapter = |kind: &str, rate: Option<f64>| {
        Facts::default()
            .text(gl::MODEL, kind)
            .number(gl::BANDWIDTH, rate)
            .term(gl::FABRIC, gl::SITE_FABRIC)
    };
    let wired = entries(root.join("sys/class/net")).into_iter().filter(|link| {
        link.join("device").exists()
            && !link.join("wireless").exists()
            && text(link.join("type")) == "1"
            && text(link.join("operstate")) == "up"
    });
    let ethernet = wired.map(|link| {
        adapter("Ethernet", leading_number(&text(link.join("speed"))).map(|mbps| mbps * 1e6))
    });
    let ports = entries(root.join("sys/class/infiniband"))
        .into_iter()
        .flat_map(|card| entries(card.join("ports")));
    let active = ports.filter(|port| {
        text(port.join("state")).contains("ACTIVE") && text(port.join("link_layer")) == "InfiniBand"
    });
    let fabrics = active.map(|port| {
        let kind =
            if port.to_string_lossy().contains("/hfi1") { "Omni-Path" } else { "InfiniBand" };
        adapter(kind, leading_number(&text(port.join("rate"))).map(|gbps| gbps * 1e9))
    });
    ethernet.chain(fabrics).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    #[test]
    fn only_real_adapters_that_are_up_are_listed() {
        let root = tree(&[
            ("sys/class/net/eth0/device/x", ""),
            ("sys/class/net/eth0/type", "1"),
            ("sys/class/net/eth0/operstate", "up"),
            ("sys/class/net/eth0/speed", "25000"),
            ("sys/class/net/docker0/type", "1"),
            ("sys/class/net/docker0/operstate", "up"),
            ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
            ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
            ("sys/class/infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)"),
            ("sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN"),
        ]);
        let shown = |facts: Facts| format!("{} {}", facts.0[0].1, facts.0[1].1);
        let found: Vec<_> = adapters(root.path()).into_iter().map(shown).collect();
        assert_eq!(found, ["Ethernet 25000000000", "InfiniBand 200000000000"]);
    }
}
