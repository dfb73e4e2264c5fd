//! What a job cannot reach, whether the peer is root or an ordinary account.

use crate::{
    federation::{found, join},
    support::{PROGRAM, Site, eventually, scratch, skip},
};
use std::{fs, net::TcpListener, path::Path};

/// A site that is run by another account, from a copy of the program that it can reach.
pub fn as_account(uid: u32, root: &Path, folder: &Path) -> Site {
    let program = root.join("gridlore");
    if !program.exists() && fs::hard_link(PROGRAM, &program).is_err() {
        assert!(
            std::process::Command::new("cp").arg(PROGRAM).arg(&program).status().unwrap().success()
        );
    }
    let prefix = [
        "setpriv".into(),
        format!("--reuid={uid}"),
        format!("--regid={uid}"),
        "--clear-groups".into(),
        program.display().to_string(),
    ];
    Site { program: prefix.into(), ..Site::at(folder.into()) }
}

fn assert_confined(owner: &Site, root: &Path) {
    let guest = Site::at(root.join("guest"));
    found(owner, "owner");
    let _owner = owner.start();
    if owner.json(&["info"])["confined"] != true {
        return skip("this host cannot confine jobs");
    }
    join(&guest, &owner.run(&["invite", "guest"]).ok()).ok();
    let _guest = guest.start();
    owner.run(&["allow", "guest"]).ok();
    eventually("the guest sees the owner", || guest.count("Machine") == Some(2));

    let (service, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), owner.folder.display());
    let peer = fs::read_to_string(owner.folder.join("peer.lock")).unwrap();
    let forbidden = [
        format!("ls {folder}"),
        format!("cat /proc/1/root{folder}/site.key /proc/1/cwd/../site.key"),
        format!("kill -0 {peer}"),
        "cat /proc/1/environ".into(),
        "ls /root || ls /home || ls /run".into(),
        "touch /usr/x || touch /etc/x || touch /x".into(),
        "ls /job/../jobs".into(),
        "mount -t tmpfs x /tmp".into(),
        format!("bash -c 'exec 3<>/dev/tcp/127.0.0.1/{}'", service.local_addr().unwrap().port()),
        "test $(id -u) = 0".into(),
        "env | grep CARGO".into(),
    ];
    let attempts: String = forbidden
        .iter()
        .enumerate()
        .map(|(index, attempt)| format!("({attempt}) >/dev/null 2>&1 && echo {index};"))
        .collect();
    let allowed = "echo x > file && echo x > /tmp/file && echo x > /dev/shm/file && mkdir d && chmod 0 d && echo works > /dev/stdout";
    assert_eq!(
        guest.shell(&["--where", "site = owner"], &(attempts + allowed)).ok(),
        "works",
        "{forbidden:?}"
    );
    let here = scratch();
    if let Some(image) = crate::files::image(here.path()) {
        let ran = guest.within(here.path()).shell(
            &["--where", "site = owner", "--image", image],
            &format!("ls {folder} 2> /dev/null; cat /marker"),
        );
        assert_eq!(ran.ok(), "inside");
    }
    eventually("the job's files are removed", || {
        !owner.folder.join("jobs/guest-1.1/scratch").exists()
    });
}

#[test]
fn a_guest_is_confined() {
    let root = scratch();
    assert_confined(&Site::at(root.path().join("owner")), root.path());
}

#[test]
fn a_guest_is_confined_under_an_ordinary_account() {
    if !rustix::process::geteuid().is_root() {
        return skip("changing accounts needs root");
    }
    let root = scratch();
    let folder = root.path().join("owner");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::chown(&folder, Some(54321), Some(54321)).unwrap();
    assert_confined(&as_account(54321, root.path(), &folder), root.path());
}

#[test]
fn other_accounts_on_the_host_see_only_their_own_jobs_and_administer_nothing() {
    if !rustix::process::geteuid().is_root() {
        return skip("changing accounts needs root");
    }
    let root = scratch();
    let admin = Site::at(root.path().join("site"));
    found(&admin, "a");
    let _peer = admin.start();
    let user = as_account(54322, root.path(), &admin.folder);
    let private = admin.submit(&[], "true");
    assert_eq!(user.shell(&[], "echo $USER").ok(), "uid54322");
    ["status", "logs", "cancel"]
        .into_iter()
        .for_each(|verb| user.run(&[verb, &private]).fails(2, "no job"));
    [["invite", "b"], ["allow", "b"], ["unload", "host"]]
        .into_iter()
        .for_each(|command| user.run(&command).fails(1, "only the account"));
    assert_eq!(
        [&user, &admin].map(|site| site.json(&["jobs"])["jobs"].as_array().unwrap().len()),
        [1, 2]
    );
}
