//! The host's NVIDIA and AMD GPUs, and what their drivers say of their use.

use super::{entries, field, text};
use gridlore_model::job::GpuUse;
use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub model: String,
    pub vendor: &'static str,
    pub memory: Option<u64>,
    /// NVIDIA's name for the device, which stays the same whatever else a job can see.
    pub uuid: Option<String>,
    /// The files under `/dev` that a job needs to use it, its own first.
    pub devices: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuState {
    pub usage: GpuUse,
    /// Whether any process computes on it, or its driver leaves that open.
    pub has_process: bool,
}

/// Answers as `nvidia-smi` does to these arguments. `None` if it fails.
type Driver<'a> = &'a dyn Fn(&[&str]) -> Option<String>;

const AS_CSV: &str = "--format=csv,noheader,nounits";

fn nvidia_smi(arguments: &[&str]) -> Option<String> {
    let output = Command::new("nvidia-smi").args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}
/// The last cell takes the rest of its line.
fn rows<const N: usize>(listing: &str) -> impl Iterator<Item = [&str; N]> {
    listing
        .lines()
        .filter_map(|line| line.splitn(N, ',').map(str::trim).collect::<Vec<_>>().try_into().ok())
}

/// What the driver does not know, it writes as `[N/A]`.
fn mebibytes(cell: &str) -> Option<u64> {
    cell.parse::<u64>().ok()?.checked_mul(1 << 20)
}

/// NVIDIA's come first, in the order of `nvidia-smi`.
pub fn gpus() -> Vec<Gpu> {
    gpus_under(Path::new("/"), &nvidia_smi)
}

fn gpus_under(root: &Path, driver: Driver) -> Vec<Gpu> {
    let cards: Vec<String> = entries(root.join("proc/driver/nvidia/gpus"))
        .into_iter()
        .map(|card| text(card.join("information")))
        .collect();
    let device = |minor: &str| format!("dev/nvidia{minor}");
    let card = |uuid: &str, model: &str, memory, minor: &str| Gpu {
        model: model.into(),
        vendor: "NVIDIA",
        memory,
        uuid: Some(uuid.into()),
        devices: [&device(minor), "dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia-uvm-tools"]
            .map(|name| Path::new("/").join(name))
            .into(),
    };
    let listing = driver(&["--query-gpu=uuid,memory.total,name", AS_CSV]).unwrap_or_default();
    let listed = rows(&listing).enumerate().map(|(index, [uuid, memory, name])| {
        let own = cards.iter().find(|information| field(information, "GPU UUID") == Some(uuid));
        let minor = own.and_then(|information| field(information, "Device Minor"));
        card(uuid, name, mebibytes(memory), minor.unwrap_or(&index.to_string()))
    });
    // The driver's own files have no memory size, and in a container they list the host's other cards too.
    let unlisted = cards.iter().filter(|_| listing.is_empty()).filter_map(|information| {
        let minor =
            field(information, "Device Minor").filter(|minor| root.join(device(minor)).exists())?;
        Some(card(field(information, "GPU UUID")?, field(information, "Model")?, None, minor))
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
    listed.chain(unlisted).chain(amd).collect()
}

/// One for each GPU. `None` if NVIDIA's driver does not answer.
pub fn gpu_states(gpus: &[Gpu]) -> Option<Vec<GpuState>> {
    states_under(Path::new("/"), gpus, &nvidia_smi)
}

fn states_under(root: &Path, gpus: &[Gpu], driver: Driver) -> Option<Vec<GpuState>> {
    let has_nvidia = gpus.iter().any(|gpu| gpu.uuid.is_some());
    let ask = |query| if has_nvidia { driver(&[query, AS_CSV]) } else { Some(String::new()) };
    let (uses, processes) = (
        ask("--query-gpu=uuid,memory.used,utilization.gpu")?,
        ask("--query-compute-apps=gpu_uuid,pid")?,
    );
    let state = |gpu: &Gpu| match gpu.uuid.as_deref() {
        Some(own) => GpuState {
            usage: rows(&uses).find(|[uuid, _, _]| *uuid == own).map_or_else(
                GpuUse::default,
                |[_, memory, percent]| GpuUse {
                    percent: percent.parse().ok(),
                    memory: mebibytes(memory),
                },
            ),
            has_process: rows(&processes).any(|[uuid, _]| uuid == own)
                || !rows(&uses).any(|[uuid, _, _]| uuid == own),
        },
        None => {
            let node =
                root.join("sys/class/drm").join(gpu.devices[0].file_name().unwrap_or_default());
            let [percent, memory] = ["gpu_busy_percent", "mem_info_vram_used"]
                .map(|name| text(node.join("device").join(name)));
            GpuState {
                usage: GpuUse { percent: percent.parse().ok(), memory: memory.parse().ok() },
                has_process: false,
            }
        }
    };
    Some(gpus.iter().map(state).collect())
}

pub(super) fn cuda_version(gpus: &[Gpu]) -> Option<f64> {
    gpus.iter().find(|gpu| gpu.uuid.is_some())?;
    cuda_version_in(&nvidia_smi(&["-q"])?)
}

fn cuda_version_in(report: &str) -> Option<f64> {
    let mut pairs = report.lines().filter_map(|line| line.split_once(':'));
    pairs.find_map(|(name, value)| {
        let is_meant = name.starts_with("CUDA") && name.trim_end().ends_with("Version");
        value.split_whitespace().next().filter(|_| is_meant)?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::{super::tests::tree, *};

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
            ("sys/class/drm/renderD128/device/mem_info_vram_used", "77\n"),
            ("sys/class/drm/renderD128/device/vendor", "0x1002\n"),
            ("sys/class/drm/renderD128/device/product_name", "AMD Instinct MI210\n"),
            ("sys/class/drm/renderD128/device/mem_info_vram_total", "68702699520\n"),
            ("sys/class/drm/renderD129/device/vendor", "0x1a03\n"),
        ]);
        let gpus =
            gpus_under(root.path(), &|_| Some("GPU-a, 40536, NVIDIA A100-SXM4-40GB\n".into()));
        let found: Vec<_> = gpus
            .iter()
            .map(|gpu| (&*gpu.model, gpu.memory, gpu.devices[0].to_str().unwrap()))
            .collect();
        let expected = [
            ("NVIDIA A100-SXM4-40GB", Some(40536 << 20), "/dev/nvidia3"),
            ("AMD Instinct MI210", Some(68_702_699_520), "/dev/dri/renderD128"),
        ];
        assert_eq!(found, expected);
        assert_eq!(gpus_under(root.path(), &|_| None)[0].model, "Unknown");
        let driver = |arguments: &[&str]| {
            Some(
                if arguments[0].contains("apps") { "GPU-a, 4711\n" } else { "GPU-a, 512, [N/A]\n" }
                    .into(),
            )
        };
        let states = states_under(root.path(), &gpus, &driver).unwrap();
        let states: Vec<_> = states
            .iter()
            .map(|state| (state.has_process, state.usage.memory, state.usage.percent))
            .collect();
        assert_eq!(states, [(true, Some(512 << 20), None), (false, Some(77), None)]);
        assert_eq!(states_under(root.path(), &gpus, &|_| None), None);
    }

    #[test]
    fn the_cuda_version_is_read_from_the_drivers_report() {
        let report =
            "Timestamp : Sat 10:00:00\nDriver Version   : 550.90.07\nCUDA Version   : 12.4\n";
        assert_eq!([report, "CUDA Version : N/A"].map(cuda_version_in), [Some(12.4), None]);
    }
}
