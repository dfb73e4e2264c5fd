//! An HTCondor collector. Debian 12 has no HTCondor, so it runs in a tree of Debian 13.

use crate::{
    SITES,
    federation::shares,
    measure::{Server, free_port, output, timed, until},
};
use gridlore_sim::fleet::{Machine, Query};
use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

pub struct HtCondor {
    pub server: Server,
    tree: Tree,
}

struct Tree {
    root: PathBuf,
    /// The collector's files, as `/tmp/NAME` inside the tree.
    folder: TempDir,
}

impl Tree {
    fn install() -> Self {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("htcondor");
        if !root.join("usr/sbin/condor_collector").exists() {
            eprintln!("installing HTCondor in {}", root.display());
            output(Command::new("debootstrap").args(["--variant=minbase", "trixie"]).arg(&root));
            // The package must start no service.
            let install = "printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
                && apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends condor";
            output(Command::new("chroot").arg(&root).args(["sh", "-c", install]));
        }
        let folder = tempfile::tempdir_in(root.join("tmp")).unwrap();
        std::os::unix::fs::chown(folder.path(), Some(65534), Some(65534)).unwrap();
        Self { root, folder }
    }

    fn inside(&self) -> String {
        format!("/tmp/{}", self.folder.path().file_name().unwrap().display())
    }

    fn command(&self, words: &[&str]) -> Command {
        let enter = r#"mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", enter]).arg(&self.root).args(words);
        command.env("CONDOR_CONFIG", self.inside() + "/config");
        command
    }
}

fn configuration(folder: &str, port: u16) -> String {
    let folders =
        ["LOCAL_DIR", "LOG", "LOCK", "RUN", "SPOOL"].map(|name| format!("{name} = {folder}\n"));
    let open = ["READ", "WRITE", "DAEMON"].map(|level| format!("ALLOW_{level} = 127.0.0.1\n"));
    let security = ["AUTHENTICATION", "ENCRYPTION", "INTEGRITY"]
        .map(|step| format!("SEC_DEFAULT_{step} = OPTIONAL\n"));
    format!(
        "{}{}{}SEC_DEFAULT_AUTHENTICATION_METHODS = CLAIMTOBE\nRELEASE_DIR = /usr\nCONDOR_IDS = 65534.65534\n\
         LOCAL_CONFIG_FILE =\nLOCAL_CONFIG_DIR =\nCONDOR_HOST = 127.0.0.1\nCOLLECTOR_HOST = 127.0.0.1:{port}\n\
         NETWORK_INTERFACE = 127.0.0.1\nNETWORK_HOSTNAME = localhost\nBIND_ALL_INTERFACES = false\nENABLE_IPV6 = false\n\
         USE_SHARED_PORT = false\nCONDOR_DEVELOPERS = NONE\nCONDOR_DEVELOPERS_COLLECTOR = NONE\nCLASSAD_LIFETIME = 3600\n",
        folders.concat(),
        open.concat(),
        security.concat()
    )
}

fn advertisements(fleet: &[Machine]) -> String {
    let mut text = String::new();
    for (site, machines) in shares(fleet, SITES).enumerate() {
        for machine @ Machine { cores, memory_mib, disk_mib, cpu, gpus, .. } in machines {
            let (name, network) = (machine.name(), machine.network());
            writeln!(
                text,
                "MyType = \"Machine\"\nName = \"slot1@{name}\"\nMachine = \"{name}\"\nMyAddress = \"<127.0.0.1:9>\"\n\
                 Site = \"s{site}\"\nCpus = {cores}\nMemory = {memory_mib}\nDisk = {disk_mib}\nMicroarch = \"{cpu}\"\n\
                 Interconnect = \"{network}\"\nGPUs = {}",
                gpus.map_or(0, |(count, _)| count)
            )
            .unwrap();
            if let Some((_, (model, capability, mib))) = gpus {
                writeln!(text, "GPUs_DeviceName = \"{model}\"\nGPUs_Capability = {capability}\nGPUs_GlobalMemoryMb = {mib}").unwrap();
            }
            text.push('\n');
        }
    }
    text
}

fn constraint(query: &Query) -> String {
    let gpus = query.gpus.map(|(count, capability, mib)| {
        format!(
            "GPUs >= {count} && GPUs_Capability >= {capability} && GPUs_GlobalMemoryMb >= {mib}"
        )
    });
    let memory = query
        .memory_mib
        .as_ref()
        .map(|mib| format!("Memory >= {} && Memory <= {}", mib.start(), mib.end()));
    let network = query.infiniband.then(|| r#"Interconnect == "InfiniBand""#.into());
    Vec::from_iter([gpus, network, memory].into_iter().flatten()).join(" && ")
}

impl HtCondor {
    pub fn start(fleet: &[Machine]) -> Self {
        let (tree, port) = (Tree::install(), free_port());
        fs::write(tree.folder.path().join("config"), configuration(&tree.inside(), port)).unwrap();
        fs::write(tree.folder.path().join("ads"), advertisements(fleet)).unwrap();
        let collector = ["condor_collector", "-f", "-p", &port.to_string()];
        let this = Self { server: Server::start(&mut tree.command(&collector), port), tree };
        let ads = this.tree.inside() + "/ads";
        output(&mut this.tree.command(&[
            "condor_advertise",
            "-tcp",
            "-multiple",
            "UPDATE_STARTD_AD",
            &ads,
        ]));
        until("the collector to have the fleet", || this.status(&[]).0 == fleet.len());
        this
    }

    fn status(&self, selection: &[&str]) -> (usize, f64) {
        let mut command =
            self.tree.command(&[&["condor_status"], selection, &["-af", "Name"]].concat());
        let (names, ms) = timed(|| output(&mut command));
        (names.lines().count(), ms)
    }

    /// The hits, and how much longer `condor_status` takes than it does for an empty table.
    pub fn ask(&self, query: &Query) -> (usize, f64) {
        let (hits, ms) = self.status(&["-constraint", &constraint(query)]);
        (hits, ms - self.status(&["-schedd"]).1)
    }
}
