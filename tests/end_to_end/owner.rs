//! A workstation whose owner uses it too, with a stand-in for its GPUs' driver.

use crate::{
    federation::{found, join},
    support::{Node, Site, eventually, scratch, write},
};
use std::{fs, path::Path, process::Command};

pub fn with_driver(site: &Site, folder: &Path) -> Site {
    let _ = std::os::unix::fs::symlink(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/end_to_end/nvidia-smi"),
        folder.join("nvidia-smi"),
    );
    let path = format!("PATH={}:{}", folder.display(), std::env::var("PATH").unwrap());
    Site { program: [vec!["env".into(), path], site.program.clone()].concat(), ..site.clone() }
}

/// An owner with these settings under `[owner]`, and a guest who is a client.
fn pair(root: &Path, settings: &str) -> (Site, Site, [Node; 2]) {
    let (owner, guest) =
        (with_driver(&Site::at(root.join("owner")), root), Site::at(root.join("guest")));
    write(
        &owner.folder.join("site.toml"),
        &format!("[jobs]\nguests = ['*']\n[owner]\n{settings}\n"),
    );
    write(&guest.folder.join("site.toml"), "[network]\nclient = true\n");
    found(&owner, "owner");
    let first = owner.start();
    join(&guest, &owner.run(&["invite", "guest"]).ok()).ok();
    let nodes = [first, guest.start()];
    eventually("the guest sees the GPUs", || guest.count("gpus = 2 and cuda >= 12.4") == Some(1));
    (owner, guest, nodes)
}

fn comes_to_wait(site: &Site, id: &str, because: &str) {
    eventually(because, || site.status(id)["reason"].to_string().contains(because));
    assert_eq!(site.status(id)["state"], "queued");
}

const WHICH: &str = "echo $CUDA_VISIBLE_DEVICES";

#[test]
fn no_job_starts_on_a_gpu_that_another_process_uses() {
    let root = scratch();
    let (owner, guest, _nodes) = pair(root.path(), "watch = ['gpus']");
    guest.shell(&["--where", "cuda >= 13"], "true").fails(2, "the best on offer is 12.4");
    // Each time, the job comes before the site has looked again.
    for (busy, free) in [("GPU-0", "GPU-1"), ("GPU-1", "GPU-0")] {
        write(&root.path().join("busy"), busy);
        assert_eq!(guest.shell(&["--gpus", "1"], WHICH).ok(), free);
    }
    write(&root.path().join("busy"), "GPU-0 GPU-1");
    let id = guest.submit(&["--gpus", "1"], WHICH);
    comes_to_wait(&guest, &id, "GPUs that it needs are in use outside gridlore");
    assert_eq!(owner.json(&["info"])["outside_use"][0], "2 GPUs");
    assert_eq!(guest.json(&["find", "--free", "gpus >= 1"])["total"], 0);
    assert_eq!(guest.shell(&[], "echo no GPU").ok(), "no GPU");
    write(&root.path().join("busy"), "GPU-0");
    assert_eq!(guest.run(&["logs", "-f", &id]).ok(), "GPU-1");
}

#[test]
fn kept_gpus_are_for_the_sites_own_users() {
    let root = scratch();
    let (owner, guest, _nodes) = pair(root.path(), "watch = []\nkeep_gpus = [0]");
    assert_eq!(
        [&guest, &owner].map(|site| site.shell(&["--gpus", "1"], WHICH).ok()),
        ["GPU-1", "GPU-0"]
    );
    guest.shell(&["--gpus", "2"], "true").fails(2, "1 GPU");
}

#[test]
fn guests_wait_for_the_idle_time_and_for_cores_that_others_use() {
    let root = scratch();
    let (owner, guest, _nodes) = pair(root.path(), "watch = ['cores']\nidle = '1h'");
    comes_to_wait(&guest, &guest.submit(&[], "true"), "idle for 1h");
    let cores = std::thread::available_parallelism().unwrap().get();
    let spin = || {
        Command::new("timeout").args(["100", "sh", "-c", "while :; do :; done"]).spawn().unwrap()
    };
    let spinners: Vec<_> = (0..cores).map(|_| spin()).collect();
    eventually("the load is seen", || {
        owner.json(&["info"])["outside_use"].to_string().contains("core")
    });
    let id = owner.submit(&["--cores", &cores.to_string()], "true");
    comes_to_wait(&owner, &id, "cores that it needs are in use outside gridlore");
    for mut spinner in spinners {
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&spinner),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        spinner.wait().unwrap();
    }
    assert!(!fs::read_to_string(owner.folder.join("audit.log")).unwrap().contains("started"));
}
