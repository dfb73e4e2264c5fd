//! Real Slurm clusters as sites.

use crate::{
    namespaces::Hosts,
    support::{Node, PROGRAM, Ran, Site, eventually, scratch, skip, write},
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

const DAEMON: u32 = 1;

/// Two nodes of two cores in the partition `open`, and one in `private`.
struct Cluster {
    folder: PathBuf,
    /// The words that run a program on its host, with its configuration.
    enter: Vec<String>,
    daemons: Vec<(&'static str, Child)>,
}

impl Cluster {
    fn start(hosts: &Hosts, host: usize, name: &str, folder: PathBuf) -> Self {
        let (at, own) = (folder.display(), gridlore_formats::host::name());
        let settings = format!(
            "ClusterName={name} SlurmUser=root SlurmctldHost={own}(198.18.{host}.2) AuthInfo=socket={at}/munge StateSaveLocation={at} \
             SlurmdSpoolDir={at}/spool-%n SlurmctldPidFile={at}/controller.pid SlurmdPidFile={at}/%n.pid \
             SlurmctldLogFile={at}/controller.log SlurmdLogFile={at}/%n.log ProctrackType=proctrack/linuxproc TaskPlugin=task/none \
             MpiDefault=none MailProg=/bin/true SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory DefMemPerCPU=100 \
             SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2"
        );
        let node = |n| {
            format!(
                "NodeName={name}{n} NodeHostname={own} NodeAddr=198.18.{host}.2 Port=700{n} CPUs=2 RealMemory=4000 Features=fast\n"
            )
        };
        let partitions = format!(
            "PartitionName=open Nodes={name}[1-2] Default=YES MaxTime=600\nPartitionName=private Nodes={name}3\n"
        );
        write(
            &folder.join("slurm.conf"),
            &[settings.replace(' ', "\n") + "\n", node(1), node(2), node(3), partitions].concat(),
        );
        write(&folder.join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n");
        Ran::of(Command::new("mungekey").args(["--create", "--keyfile", &format!("{at}/key")]))
            .ok();
        let enter =
            [hosts.enter(host), vec!["env".into(), format!("SLURM_CONF={at}/slurm.conf")]].concat();
        let files = ["key", "pid", "seed", "log"]
            .map(|file| format!("--{file}-file={at}/{file}"))
            .join(" ");
        let munge = format!("--foreground --force --socket={at}/munge {files}");
        let mut this = Self { folder, enter, daemons: Vec::new() };
        this.launch("munged", &munge);
        eventually("munge listens", || this.folder.join("munge").exists());
        this.launch("slurmctld", "-D -c -i");
        (1..=3).for_each(|n| this.launch("slurmd", &format!("-D -N {name}{n}")));
        eventually("the nodes are idle", || {
            this.run("sinfo --noheader --format=%t").out.trim() == "idle"
        });
        this
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.enter[0]);
        command.args(&self.enter[1..]).args(shlex::split(line).unwrap()).current_dir(&self.folder);
        command
    }

    fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    fn launch(&mut self, program: &'static str, arguments: &str) {
        let mut command = self.command(&format!("{program} {arguments}"));
        self.daemons
            .push((program, command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()));
    }

    fn stop(&mut self, program: &str) {
        for (_, mut child) in self.daemons.extract_if(.., |(own, _)| *own == program) {
            let _ = kill_process(Pid::from_child(&child), Signal::TERM);
            let _ = child.wait();
        }
    }

    fn queue(&self) -> String {
        self.run("squeue --noheader --format=%j:%t").out
    }

    /// Fills the published nodes with a local user's job.
    fn fill(&self) {
        self.run("sbatch --job-name=local --nodes=2 --exclusive --time=60 --wrap 'sleep 600'").ok();
        eventually("the local job runs", || self.queue().contains("local:R"));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.run("scancel --partition=open --full --signal=KILL");
        self.run("scancel --partition=open");
        (0..100)
            .take_while(|_| !self.queue().is_empty())
            .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(100)));
        ["slurmd", "slurmctld", "munged"].iter().for_each(|program| self.stop(program));
    }
}

/// The workstation `desk`, and the clusters `east`, whose peer is root, and `west`, whose peer is not.
struct Federation {
    nodes: Vec<Node>,
    sites: [Site; 3],
    clusters: [Cluster; 2],
    root: tempfile::TempDir,
    _hosts: Hosts,
}

fn federation() -> Option<Federation> {
    if ["slurmctld", "slurmd", "munged"]
        .iter()
        .any(|tool| Command::new(tool).arg("-V").output().is_err())
    {
        skip("Slurm's tests need slurmctld, slurmd and munge");
        return None;
    }
    let (hosts, root) = (Hosts::new(3)?, scratch());
    let clusters = [(1, "east"), (2, "west")].map(|(host, name)| {
        Cluster::start(&hosts, host, name, root.path().join(format!("slurm-{name}")))
    });
    let site = |name: &str, enter: &[String]| Site {
        program: [enter, &[PROGRAM.into()]].concat(),
        ..Site::at(root.path().join(name))
    };
    // Slurm runs jobs only for an account that the host knows, as every host does this one.
    let own = |folder: &Path| {
        fs::create_dir(folder).and_then(|()| chown(folder, Some(DAEMON), Some(DAEMON))).unwrap()
    };
    let mut west = crate::sandbox::as_account(DAEMON, root.path(), &root.path().join("west"));
    west.program.splice(..0, clusters[1].enter.clone());
    own(&west.folder);
    let sites = [site("desk", &hosts.enter(0)), site("east", &clusters[0].enter), west];
    sites[0].run(&["init", "desk"]).ok();
    let mut nodes = vec![sites[0].start()];
    for (site, name) in sites[1..].iter().zip(["east", "west"]) {
        site.run(&["join", &sites[0].run(&["invite", name]).ok()]).ok();
        let spool = root.path().join(format!("spool-{name}"));
        own(&spool);
        let settings = format!(
            "[slurm]\nspool = {spool:?}\npartitions = ['open']\n[[slurm.users]]\nwho = 'desk'\naccount = 'guests'\n"
        );
        write(&site.folder.join("site.toml"), &settings);
        nodes.push(site.start());
    }
    sites[0].comes_to_find("site != desk", "east/east1 east/east2 west/west1 west/west2");
    Some(Federation { nodes, sites, clusters, root, _hosts: hosts })
}

fn runs_at(site: &Site) -> usize {
    fs::read_to_string(site.folder.join("audit.log"))
        .unwrap_or_default()
        .matches("\"event\":\"started\"")
        .count()
}

#[test]
fn a_job_runs_once_at_the_cluster_that_starts_it_first_and_one_spans_both() {
    let Some(Federation { sites: [desk, east, west], clusters, root, .. }) = &federation() else {
        return;
    };
    east.shell(&["--where", "site = east"], "true").fails(1, "map the user");
    clusters.iter().for_each(Cluster::fill);
    let id =
        desk.submit(&["--where", "site != desk", "--memory", "2GB"], "echo $GRIDLORE_SITE; exit 3");
    eventually("it is queued at both", || {
        clusters.iter().all(|cluster| cluster.queue().contains(":PD"))
    });
    assert_eq!(
        clusters[0].run("squeue --noheader --states=PD --format='%m %a %P'").ok(),
        "1908M guests open"
    );
    eventually("it says why", || {
        desk.status(&id)["reason"].as_str().is_some_and(|why| why.contains("waits in Slurm"))
    });
    clusters[1].run("scancel --name=local").ok();
    desk.comes_to_be(&id, "failed");
    assert_eq!(
        (desk.run(&["logs", &id]).ok(), &desk.status(&id)["exit_code"]),
        ("west".into(), &3.into())
    );
    eventually("nothing is left", || {
        clusters[0].queue().trim() == "local:R" && clusters[1].queue().is_empty()
    });
    assert_eq!([runs_at(east), runs_at(west)], [0, 1]);

    clusters[0].run("scancel --name=local").ok();
    let here = scratch();
    write(&here.path().join("in"), "data");
    let hidden =
        [east, west].map(|site| site.folder.join("site.key").display().to_string()).join(" ");
    let script = format!(
        "ls -d {hidden} {}/spool-* 2> /dev/null; echo $GRIDLORE_MACHINE $(cat in) | tee out",
        root.path().display()
    );
    let options = [
        "--where",
        "site != desk",
        "--machines",
        "4",
        "--span-sites",
        "--input",
        "in",
        "--output",
        "out",
    ];
    let said = desk.within(here.path()).shell(&options, &script).ok();
    let mut lines: Vec<&str> = said.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["east1 data", "east2 data", "west1 data", "west2 data"]);
    assert!(Path::new(&here.path().join("out.3")).exists());
    assert_eq!(desk.shell(&["--where", "site = east", "--array", "6"], "echo x").ok().len(), 11);
}

#[test]
fn a_job_under_slurm_outlives_restarts_and_is_lost_with_its_node() {
    let Some(mut all) = federation() else { return };
    let ([desk, east, _], cluster) = (&all.sites, &mut all.clusters[0]);
    let running = |options: &[&str]| {
        let id =
            desk.submit(&[&["--where", "name = east1"], options].concat(), "echo began; sleep 600");
        eventually("it begins", || desk.run(&["logs", &id]).out.contains("began"));
        id
    };
    let id = running(&[]);
    drop(all.nodes.remove(1));
    cluster.stop("slurmctld");
    all.nodes.push(east.start());
    cluster.launch("slurmctld", "-D -i");
    eventually("Slurm is back", || cluster.queue().contains(":R"));
    assert_eq!(desk.status(&id)["state"], "running");
    desk.run(&["cancel", &id]).ok();
    desk.comes_to_be(&id, "cancelled");
    assert_eq!((desk.run(&["logs", &id]).ok(), runs_at(east)), ("began".into(), 1));

    let id = running(&[]);
    cluster.run("scontrol update NodeName=east1 State=DOWN Reason=test").ok();
    desk.comes_to_be(&id, "lost");
    eventually("nothing is left", || cluster.queue().is_empty());
}
