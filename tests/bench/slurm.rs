//! A Slurm cluster of one node, on this host, with no accounting and no confinement.

use crate::measure::{Server, free_port, output, until};
use std::{fs, os::unix::fs::PermissionsExt, process::Command};
use tempfile::TempDir;

pub struct Slurm {
    _daemons: Vec<Server>,
    folder: TempDir,
}

impl Slurm {
    pub fn start() -> Self {
        let folder = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let (at, [controller, node]) =
            (folder.path().display().to_string(), [free_port(), free_port()]);
        let host = output(Command::new("hostname").arg("-s")).trim().to_owned();
        let settings = format!(
            "ClusterName=rival SlurmUser=root SlurmctldHost={host}(127.0.0.1) SlurmctldPort={controller} SlurmdPort={node} \
             AuthInfo=socket={at}/munge StateSaveLocation={at} SlurmdSpoolDir={at}/spool \
             SlurmctldPidFile={at}/controller.pid SlurmdPidFile={at}/node.pid \
             SlurmctldLogFile={at}/controller.log SlurmdLogFile={at}/node.log \
             ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none MailProg=/bin/true \
             SelectType=select/cons_tres SlurmdParameters=config_overrides"
        );
        let nodes = format!(
            "NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=32\nPartitionName=all Nodes=n1 Default=YES"
        );
        fs::write(
            folder.path().join("slurm.conf"),
            format!("{}\n{nodes}\n", settings.replace(' ', "\n")),
        )
        .unwrap();
        fs::write(folder.path().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        output(Command::new("mungekey").args(["--create", "--keyfile", &format!("{at}/key")]));

        let mut this = Self { _daemons: Vec::new(), folder };
        let mut munge = Command::new("munged");
        munge.args(["--foreground", "--force", &format!("--socket={at}/munge")]);
        munge.args(["key", "pid", "seed"].map(|file| format!("--{file}-file={at}/{file}")));
        this._daemons.push(Server::quiet(&mut munge));
        until("munge", || this.folder.path().join("munge").exists());
        this._daemons.push(Server::quiet(this.command("slurmctld").args(["-D", "-c", "-i"])));
        this._daemons.push(Server::quiet(this.command("slurmd").args(["-D", "-N", "n1"])));
        this.settle();
        this
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("SLURM_CONF", self.folder.path().join("slurm.conf"));
        command
    }

    /// Waits until the node is idle.
    pub fn settle(&self) {
        let state =
            || self.command("sinfo").args(["--noheader", "--format=%t"]).output().unwrap().stdout;
        until("Slurm's node", || state().trim_ascii() == b"idle");
    }
}
