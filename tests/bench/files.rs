//! Staging a large input against `scp`, and loading a large `slurm.conf`.

use crate::{
    federation::Federation,
    measure::{Server, free_port, largest, median, output, row, timed, until},
};
use gridlore_formats::Source;
use gridlore_testnet::Plan;
use std::{fs, io::Write, path::Path, process::Command};

const BYTES: usize = 2_000_000_000;

fn fill(path: &Path, seed: u64) {
    let (mut file, mut random) = (fs::File::create(path).unwrap(), fastrand::Rng::with_seed(seed));
    let mut block = vec![0; 1_000_000];
    for _ in 0..BYTES / block.len() {
        random.fill(&mut block);
        file.write_all(&block).unwrap();
    }
    rustix::fs::sync();
}

fn staging(folder: &Path) {
    let (at, port) = (folder.display(), free_port());
    output(Command::new("ssh-keygen").args([
        "-q",
        "-t",
        "ed25519",
        "-N",
        "",
        "-f",
        &format!("{at}/key"),
    ]));
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {at}/key\nAuthorizedKeysFile {at}/key.pub\nStrictModes no\nPidFile none\nSubsystem sftp internal-sftp\n"
    );
    fs::write(folder.join("sshd"), settings)
        .and_then(|()| fs::create_dir_all("/run/sshd"))
        .unwrap();
    let _sshd = Server::start(
        Command::new("/usr/sbin/sshd").args(["-D", "-f", &format!("{at}/sshd")]),
        port,
    );
    let trial = |seed| {
        fill(&folder.join("data"), seed);
        let mut scp = Command::new("scp");
        scp.args([
            "-q",
            "-P",
            &port.to_string(),
            "-i",
            "key",
            "-oStrictHostKeyChecking=no",
            "-oUserKnownHostsFile=/dev/null",
        ]);
        let rival = timed(|| {
            output(scp.args(["data", &format!("127.0.0.1:{at}/copy")]).current_dir(folder))
        })
        .1;
        fs::remove_file(folder.join("copy")).unwrap();

        let runner = Plan {
            sources: vec![Source::new("m.csv", "name\nn1")],
            ..Plan::empty("runner".parse().unwrap())
        };
        let federation =
            Federation::of_plans(&[runner.clone(), Plan::empty("visitor".parse().unwrap())]);
        let memory =
            || [&runner.name, federation.asker()].map(|site| federation.resident_mib(site));
        let sent = || federation.figures(|info| info.sent_bytes).iter().sum::<f64>();
        let stage = || {
            let (mut command, idle, mut most) =
                (federation.command(federation.asker()), memory(), 0.0);
            command
                .args(["run", "--input", "data", "--", "test", "-s", "data"])
                .current_dir(folder);
            let mut child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
            let time = until("the job", || {
                most =
                    largest(memory().iter().zip(idle).map(|(now, idle)| now - idle).chain([most]));
                std::thread::sleep(std::time::Duration::from_millis(20));
                child.try_wait().unwrap().is_some()
            });
            assert!(child.wait().unwrap().success());
            (time, most)
        };
        let ((own, added), before) = (stage(), sent());
        [own, rival, added, stage().0, sent() - before]
    };
    let trials: Vec<[f64; 5]> = (0..3).map(trial).collect();
    let [own, rival, added, again, resent] =
        [0, 1, 2, 3, 4].map(|at| median(trials.iter().map(|trial| trial[at])));
    row(
        "from the command to the end of a job with 2 GB (ms)",
        format!("{own:.0}, scp {rival:.0} ({:.0}% of its speed)", 100.0 * rival / own),
    );
    row("memory that a peer adds (MiB)", format!("{added:.0}"));
    row("the same again (ms)", format!("{again:.0}, sending {resent:.0} bytes"));
}

fn slurm_conf(folder: &Path) {
    for nodes in [10_000, 100_000] {
        let node = |n| {
            format!(
                "NodeName=n{n} CPUs=64 RealMemory={} Gres=gpu:a100:4 Feature=zen3,rack{}\n",
                250_000 + n,
                n / 40
            )
        };
        fs::write(
            folder.join("slurm.conf"),
            (0..nodes).map(node).collect::<String>() + "PartitionName=all Nodes=ALL\n",
        )
        .unwrap();
        let federation = Federation::of_plans(&[Plan::empty("site".parse().unwrap())]);
        let load = |_| {
            timed(|| {
                output(
                    federation
                        .command(federation.asker())
                        .arg("load")
                        .arg(folder.join("slurm.conf")),
                )
            })
            .1
        };
        row(
            &format!("loading a slurm.conf of {nodes} different nodes (ms)"),
            format!("{:.0}", median((0..3).map(load))),
        );
    }
}

pub fn run() {
    let folder = tempfile::tempdir().unwrap();
    slurm_conf(folder.path());
    staging(folder.path());
}
