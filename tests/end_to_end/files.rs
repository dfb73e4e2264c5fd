//! Inputs, outputs and containers.

use crate::support::{Ran, Testnet, eventually, scratch, skip, write};
use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

fn two_sites() -> Testnet {
    Testnet::up(&[("a/m.csv", "name,cores\na1,2\n"), ("b/m.csv", "name,cores\nb[1-2],2\n")], &[])
}

fn text(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap().trim().into()
}

#[test]
fn files_reach_another_site_as_they_were_and_come_back_however_the_job_ends() {
    let (net, here) = (two_sites(), scratch());
    let site = net.site("a").within(here.path());
    for (name, text) in
        [("in/.dot", "x"), ("in/a b/empty", ""), ("run.sh", "#!/bin/sh\necho ran\n")]
    {
        write(&here.path().join(name), text);
    }
    fs::set_permissions(here.path().join("run.sh"), fs::Permissions::from_mode(0o750)).unwrap();
    let options =
        ["--where", "site = b", "--input", "in", "--input", "./run.sh", "--output", "out"];
    let script =
        "mkdir out; ./run.sh > out/said; cp -a in run.sh out; ln -s /etc/passwd out/leak; exit 3";
    site.shell(&options, script).fails(3, "out/leak: it is a link that leads out");
    assert_eq!(
        [
            text(here.path(), "out/said"),
            text(here.path(), "out/in/.dot"),
            text(here.path(), "out/in/a b/empty")
        ],
        ["ran", "x", ""]
    );
    assert_eq!(
        fs::metadata(here.path().join("out/run.sh")).unwrap().permissions().mode() & 0o777,
        0o750
    );
    assert!(!here.path().join("out/leak").is_symlink());

    site.shell(&["--time", "1s", "--output", "partial"], "echo half > partial; sleep 60")
        .fails(124, "time limit");
    assert_eq!(text(here.path(), "partial"), "half");
    site.shell(&["--output", "never"], "true").fails(3, "the job did not make never");
    site.shell(&["--input", "../x"], "true").fails(2, "inside this folder");
    site.shell(&["--input", "absent"], "true").fails(2, "absent: No such file");
    symlink("/etc", here.path().join("in/door")).unwrap();
    site.shell(&["--input", "in"], "true").fails(2, "in/door");
}

#[test]
fn tasks_and_ranks_that_differ_on_a_file_each_keep_theirs() {
    let (net, here) = (two_sites(), scratch());
    let site = net.site("a").within(here.path());
    let id = site.submit(
        &["--array", "12", "--output", "out"],
        "mkdir out; echo $GRIDLORE_INDEX > out/n; echo same > out/same; touch out/t$GRIDLORE_INDEX",
    );
    site.comes_to_be(&id, "succeeded");
    assert_eq!(site.json(&["fetch", &id])["files"].as_array().unwrap().len(), 25);
    assert_eq!([text(here.path(), "out/n.11"), text(here.path(), "out/same")], ["11", "same"]);
    site.shell(
        &["--machines", "3", "--span-sites", "--input", "out/same", "--output", "r"],
        "echo $GRIDLORE_RANK $(cat out/same) > r",
    )
    .ok();
    assert_eq!([text(here.path(), "r.0"), text(here.path(), "r.2")], ["0 same", "2 same"]);
}

#[test]
fn large_inputs_go_before_the_job_and_only_once() {
    let (net, here) = (two_sites(), scratch());
    let (site, mut random) = (net.site("a").within(here.path()), fastrand::Rng::with_seed(6));
    fs::write(
        here.path().join("data"),
        (0..40 << 17).flat_map(|_| random.u64(..).to_le_bytes()).collect::<Vec<_>>(),
    )
    .unwrap();
    let sum = Ran::of(Command::new("cksum").arg("data").current_dir(&here)).ok();
    // The job waits for machines that are busy, and its inputs do not.
    let busy =
        site.submit(&["--where", "site = b", "--machines", "2", "--cores", "2"], &net.gate("go"));
    site.comes_to_be(&busy, "running");
    let (options, sent) = (["--where", "site = b", "--input", "data"], || {
        site.json(&["info"])["sent_bytes"].as_u64().unwrap()
    });
    let id = site.submit(&options, "cksum data");
    eventually("the inputs are sent", || sent() > 40 << 20);
    assert_eq!(site.status(&id)["state"], "queued");
    for name in ["a", "b"] {
        net.control("kill", &[name]).ok();
        net.control("start", &[name]).ok();
    }
    net.open("go");
    assert_eq!(site.run(&["logs", "-f", &id]).ok(), sum);
    assert_eq!(site.shell(&options, "cksum data").ok(), sum);
    assert!(sent() < 10 << 20);
}

/// Builds an image with a shell and the file `/marker` in this folder.
pub fn image(folder: &Path) -> Option<&'static str> {
    if gridlore_formats::host::program("apptainer").is_none() || !Path::new("/bin/busybox").exists()
    {
        skip("containers need apptainer and busybox-static");
        return None;
    }
    let tree = folder.join("tree");
    write(&tree.join("marker"), "inside");
    fs::create_dir(tree.join("bin")).unwrap();
    fs::copy("/bin/busybox", tree.join("bin/busybox")).unwrap();
    ["sh", "cat", "ls"]
        .iter()
        .for_each(|name| symlink("busybox", tree.join("bin").join(name)).unwrap());
    Ran::of(Command::new("apptainer").args(["build", "tiny.sif", "tree"]).current_dir(folder)).ok();
    Some("tiny.sif")
}

#[test]
fn a_job_runs_in_its_container_and_is_still_confined() {
    let here = scratch();
    let Some(image) = image(here.path()) else { return };
    let net = two_sites();
    let site = net.site("a").within(here.path());
    let key = net.site("b").folder.join("site.key");
    let script = format!(
        "cat /marker > $HOME/out; ls {} 2> /dev/null; echo $GRIDLORE_SITE $A; exit 5",
        key.display()
    );
    let ran = site.shell(
        &["--where", "site = b", "--image", image, "--output", "out", "--env", "A=$(id)"],
        &script,
    );
    assert_eq!((ran.code, ran.out.trim()), (5, "b $(id)"), "{ran:?}");
    assert_eq!(text(here.path(), "out"), "inside");
    write(&here.path().join("job.sh"), "#!/bin/sh\nsrun cat /marker\n");
    assert_eq!(site.run(&["run", "--image", image, "job.sh"]).ok(), "inside");
}
