//! The host that this peer runs on, as Linux describes it.

use crate::{
    Description, Source,
    machine::{Facts, Machine, Writer},
};
use gridlore_model::{PartKind, SiteName, term::gl};
use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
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

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub model: String,
    pub vendor: &'static str,
    pub memory: Option<u64>,
    /// NVIDIA's name for the device, which stays the same whatever else a job can see.
    pub uuid: Option<String>,
    /// The files under `/dev` that a job needs to use it.
    pub devices: Vec<PathBuf>,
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
const PROGRAMS: &str = "apptainer cargo clang cmake conda g++ gcc gfortran git go hipcc java julia make matlab mpirun nvcc octave python3 Rscript uv";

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
        .number(gl::DISK, disk);
    let installed = PROGRAMS.split(' ').filter(|name| program(name).is_some());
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

/// The host's NVIDIA and AMD GPUs.
pub fn gpus() -> Vec<Gpu> {
    gpus_under(Path::new("/"), || {
        let query = ["--query-gpu=uuid,memory.total,name", "--format=csv,noheader,nounits"];
        let output = Command::new("nvidia-smi").args(query).stdin(Stdio::null()).output();
        output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
    })
}

fn gpus_under(root: &Path, nvidia_smi: impl FnOnce() -> String) -> Vec<Gpu> {
    let cards = entries(root.join("proc/driver/nvidia/gpus"));
    // The driver's own files have no memory size, and name the card only once it has been used.
    let listing = if cards.is_empty() { String::new() } else { nvidia_smi() };
    let nvidia = cards.into_iter().filter_map(|card| {
        let information = text(card.join("information"));
        let uuid = field(&information, "GPU UUID")?;
        let row = listing
            .lines()
            .find_map(|line| line.strip_prefix(uuid)?.strip_prefix(", ")?.split_once(", "));
        let own = format!("nvidia{}", field(&information, "Device Minor")?);
        let devices = [&own, "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
            .map(|name| Path::new("/dev").join(name));
        // A container's /proc lists the host's other cards too.
        root.join("dev").join(&own).exists().then_some(Gpu {
            model: row.map(|(_, name)| name).or(field(&information, "Model"))?.into(),
            vendor: "NVIDIA",
            memory: row.and_then(|(mib, _)| mib.parse::<u64>().ok()).map(|mib| mib << 20),
            uuid: Some(uuid.into()),
            devices: devices.into(),
        })
    });
    let amd = entries(root.join("sys/class/drm")).into_iter().filter_map(|node| {
        let name = node.file_name()?.to_str().filter(|name| name.starts_with("renderD"))?;
        let device = node.join("device");
        let product = text(device.join("product_name"));
        (text(device.join("vendor")) == "0x1002" && root.join("dev/kfd").exists()).then(|| Gpu {
            model: if product.is_empty() {
                format!("AMD {}", text(device.join("device")))
            } else {
                product
            },
            vendor: "AMD",
            memory: text(device.join("mem_info_vram_total")).parse().ok(),
            uuid: None,
            devices: vec![Path::new("/dev/dri").join(name), "/dev/kfd".into()],
        })
    });
    nvidia.chain(amd).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    #[test]
    fn only_gpus_with_a_device_file_are_listed() {
        let root = tree(&[
            (
                "proc/driver/nvidia/gpus/0000:01:00.0/information",
                "Model: \t Unknown\nGPU UUID: \t GPU-a\nDevice Minor: \t 3\n",
            ),
            (
                "proc/driver/nvidia/gpus/0000:02:00.0/information",
                "Model: \t Tesla T4\nGPU UUID: \t GPU-b\nDevice Minor: \t 4\n",
            ),
            ("dev/nvidia3", ""),
            ("dev/kfd", ""),
            ("sys/class/drm/renderD128/device/vendor", "0x1002\n"),
            ("sys/class/drm/renderD128/device/product_name", "AMD Instinct MI210\n"),
            ("sys/class/drm/renderD128/device/mem_info_vram_total", "68702699520\n"),
            ("sys/class/drm/renderD129/device/vendor", "0x1a03\n"),
        ]);
        let gpus = gpus_under(root.path(), || "GPU-a, 40536, NVIDIA A100-SXM4-40GB\n".into());
        let found: Vec<_> = gpus
            .iter()
            .map(|gpu| (&*gpu.model, gpu.memory, gpu.devices[0].to_str().unwrap()))
            .collect();
        let expected = [
            ("NVIDIA A100-SXM4-40GB", Some(40536 << 20), "/dev/nvidia3"),
            ("AMD Instinct MI210", Some(68_702_699_520), "/dev/dri/renderD128"),
        ];
        assert_eq!(found, expected);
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
