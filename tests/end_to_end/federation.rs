//! Founding, joining and coming back.

use crate::support::{PROGRAM, Ran, Site, eventually, scratch, skip, write};
use gridlore_network::{Config, Network};
use gridlore_trust::{Certificate, Contact, Invitation, Member, Refusal, Roster, SecretKey};
use std::process::Command;

const LOOPBACK: [&str; 2] = ["--listen", "127.0.0.1:0"];

pub fn found(site: &Site, name: &str) {
    site.run(&["init", name, LOOPBACK[0], LOOPBACK[1]]).ok();
}

pub fn join(site: &Site, token: &str) -> Ran {
    site.run(&["join", token, LOOPBACK[0], LOOPBACK[1]])
}

#[test]
fn the_demo_runs() {
    let out = Ran::of(Command::new(PROGRAM).arg("demo")).ok();
    assert!(
        out.contains("6 machines at 2 sites")
            && out.contains("10 machines at 4 sites")
            && out.contains("at porto"),
        "{out}"
    );
}

#[test]
fn an_invitation_admits_one_site_until_it_expires() {
    let root = scratch();
    let [a, b, copy, late] =
        ["a", "b", "copy", "late"].map(|name| Site::at(root.path().join(name)));
    found(&a, "a");
    let _a = a.start();
    assert_eq!(a.count("Machine"), Some(1));
    let token = a.run(&["invite", "b"]).ok();
    join(&b, &token).ok();
    join(&copy, &token).fails(2, "already used");
    assert!(!copy.folder.exists());
    join(&copy, &token[..token.len() - 9]).fails(2, "cut short");
    a.run(&["invite", "B"]).fails(2, "a member already");
    a.run(&["init", "again"]).fails(2, "has a site already");
    b.run(&["invite", "c"]).fails(1, "only an admin");

    let brief = a.run(&["invite", "late", "--expires", "0s"]).ok();
    let expires = brief.parse::<Invitation>().unwrap().voucher().expires;
    eventually("the invitation expires", || {
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > expires
    });
    join(&late, &brief).fails(2, "expired");
}

#[test]
fn a_site_can_be_made_while_no_peer_runs_and_a_copy_of_it_is_then_turned_away() {
    let root = scratch();
    let [a, b, copy] = ["a", "b", "copy"].map(|name| Site::at(root.path().join(name)));
    found(&a, "a");
    let token = a.run(&["invite", "b"]).ok();
    [&b, &copy].into_iter().for_each(|site| drop(join(site, &token).ok()));
    b.run(&["load", &write(&root.path().join("more.csv"), "name\nextra")]).ok();
    b.run(&["find", "Machine"]).fails(1, "gridlore node");
    let _b = b.start();
    b.run(&["find", "Machine"]).fails(3, "has not reached any member");
    let _a = a.start();
    eventually("both see all", || [&a, &b].iter().all(|site| site.count("Machine") == Some(3)));
    copy.run(&["node"]).fails(2, "already used");
}

#[test]
fn a_restarted_site_is_counted_once_and_rejoins_through_any_peer() {
    let root = scratch();
    let [a, b, c] = ["a", "b", "c"].map(|name| Site::at(root.path().join(name)));
    found(&a, "a");
    let founder = a.start();
    join(&b, &a.run(&["invite", "b"]).ok()).ok();
    let _b = b.start();
    join(&c, &a.run(&["invite", "c"]).ok()).ok();
    c.run(&["load", &write(&root.path().join("c.csv"), "name,cores\nkept,999")]).ok();
    let node = c.start();
    b.comes_to_find("cores = 999", "c/kept");
    founder.stop();
    node.stop();
    b.comes_to_find("cores = 999", "");
    assert_eq!(b.json(&["find", "Machine"])["absent_sites"], serde_json::json!(["a", "c"]));

    drop(c.start());
    drop(c.start());
    let settings = std::fs::read_to_string(c.folder.join("site.toml")).unwrap();
    write(&c.folder.join("site.toml"), &settings.replace("127.0.0.1:0", "127.0.0.2:0"));
    let _c = c.start();
    b.comes_to_find("cores = 999", "c/kept");
    assert_eq!((b.json(&["info"])["peers"].as_u64(), c.count("Machine")), (Some(2), Some(3)));
    c.run(&["allow", "b"]).ok();
    assert_eq!(b.shell(&["--where", "site = c"], "echo $GRIDLORE_SITE").ok(), "c");
}

#[test]
fn clocks_that_are_fast_slow_or_set_back_change_nothing() {
    let library =
        format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    if !std::path::Path::new(&library).exists() {
        return skip("skewed clocks need libfaketime");
    }
    let (root, preload) = (scratch(), format!("LD_PRELOAD={library}"));
    let skewed = |name: &str, offset: &str| {
        let clock = format!("FAKETIME={offset}");
        let program = ["env", &preload, &clock, "DONT_FAKE_MONOTONIC=1", PROGRAM];
        Site { program: program.map(Into::into).into(), ..Site::at(root.path().join(name)) }
    };
    let (fast, slow) = (skewed("fast", "+10m"), skewed("slow", "-10m"));
    let describe = |site: &Site, name: &str| {
        site.run(&["load", &write(&root.path().join("m.csv"), &format!("name,cores\n{name},999"))])
            .ok();
    };
    found(&slow, "slow");
    let _slow = slow.start();
    join(&fast, &slow.run(&["invite", "fast"]).ok()).ok();
    let node = fast.start();
    describe(&fast, "older");
    slow.comes_to_find("cores = 999", "fast/older");
    slow.run(&["allow", "fast"]).ok();
    assert_eq!(fast.shell(&["--where", "site = slow", "--time", "1m"], "echo ran").ok(), "ran");

    drop(node);
    let set_back = skewed("fast", "-3d");
    let _node = set_back.start();
    describe(&set_back, "newer");
    slow.comes_to_find("cores = 999", "fast/newer");
    set_back.comes_to_find("cores = 999", "fast/newer");
}

#[test]
fn guests_run_only_once_the_admin_allows_them_and_only_on_the_host() {
    let root = scratch();
    let [a, b] = ["a", "b"].map(|name| Site::at(root.path().join(name)));
    found(&a, "a");
    let _a = a.start();
    join(&b, &a.run(&["invite", "b"]).ok()).ok();
    let _b = b.start();
    eventually("b sees a", || b.count("Machine") == Some(2));
    let at_a = || b.shell(&["--where", "site = a"], "echo $GRIDLORE_SITE");
    at_a().fails(1, "gridlore allow b");
    a.run(&["allow", "someone-else@b"]).ok();
    at_a().fails(1, "is not allowed");
    a.run(&["allow", "b"]).ok();
    assert_eq!(at_a().ok(), "a");
    a.run(&["deny", "x@b"]).fails(2, "would still be allowed");
    a.run(&["load", &write(&root.path().join("far.csv"), "name,gpu\nfar,H100")]).ok();
    b.shell(&["--where", "name = far"], "true").fails(2, "only described");
    a.run(&["deny", "b"]).ok();
    at_a().fails(1, "is not allowed");
}

#[test]
fn a_second_admin_invites_and_revokes_and_a_revoked_site_is_out() {
    let root = scratch();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| Site::at(root.path().join(name)));
    found(&a, "a");
    let _a = a.start();
    join(&b, &a.run(&["invite", "b"]).ok()).ok();
    let second = b.start();
    b.run(&["revoke", "a"]).fails(1, "only an admin");
    a.run(&["promote", "b"]).ok();
    eventually("b is an admin", || b.json(&["info"])["admins"] == serde_json::json!(["a", "b"]));
    join(&c, &b.run(&["invite", "c"]).ok()).ok();
    let _c = c.start();
    let unused = a.run(&["invite", "d"]).ok();

    let mislaid = b.run(&["invite", "e"]).ok();
    b.run(&["revoke", "e"]).fails(2, "--invitation");
    b.run(&["revoke", "e", "--invitation"]).ok();
    join(&Site::at(root.path().join("e")), &mislaid).fails(2, "revoked");

    b.run(&["revoke", "a"]).ok();
    eventually("a is gone", || c.count("Machine") == Some(2) && c.json(&["info"])["peers"] == 1);
    eventually("a is told", || a.run(&["doctor"]).out.contains("has been revoked"));
    a.run(&["find", "Machine"]).fails(3, "revoked");
    a.run(&["invite", "f"]).fails(1, "revoked");
    drop((_a, second));
    let _b = b.start();
    b.run(&["invite", "a"]).fails(2, "was revoked");
    join(&d, &unused).fails(2, "revoked");
    eventually("b and c go on", || b.count("Machine") == Some(2));
}

#[test]
fn the_doctor_says_what_is_wrong_and_how_to_fix_it() {
    let root = scratch();
    let [a, b] = ["a", "b"].map(|name| Site::at(root.path().join(name)));
    let says = |site: &Site, code: i32, words: &[&str]| {
        let ran = site.run(&["doctor"]);
        assert!(ran.code == code && words.iter().all(|word| ran.out.contains(word)), "{ran:?}");
    };
    says(&a, 1, &["gridlore init"]);
    found(&a, "a");
    says(&a, 1, &["not running", "gridlore node"]);
    let founder = a.start();
    join(&b, &a.run(&["invite", "b"]).ok()).ok();
    let _b = b.start();
    eventually("all is well", || b.run(&["doctor"]).out.contains("others can dial it"));
    (0..8).for_each(|_| says(&b, 0, &["others can dial it"]));
    founder.stop();
    write(&b.folder.join("site.toml"), "[jobs]\nguest = []");
    std::fs::set_permissions(
        b.folder.join("site.key"),
        std::os::unix::fs::PermissionsExt::from_mode(0o644),
    )
    .unwrap();
    says(&b, 1, &["no peer is running at a", "site.toml:2: unknown field", "chmod 600"]);
}

#[test]
fn a_stranger_cannot_connect_even_if_it_knows_the_federation() {
    let root = scratch();
    let a = Site::at(root.path().join("a"));
    found(&a, "a");
    let _a = a.start();
    let invitation: Invitation = a.run(&["invite", "b"]).ok().parse().unwrap();
    let (key, other) = (SecretKey::generate(), SecretKey::generate());
    let self_made = Certificate::of_founder(&key, "b".parse().unwrap());
    // The second is a real certificate, shown by someone who lacks its key.
    for (certificate, signer) in [(self_made, &key), (invitation.certify(other.public()), &other)] {
        let me = Member::new(certificate, signer.sign(Contact::new(1, Vec::new())));
        let config = Config {
            key: key.clone(),
            me,
            roster: Roster::new(invitation.federation),
            contacts: invitation.contacts.clone(),
            listener: None,
        };
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let (network, _) = Network::start(config).unwrap();
            assert!(network.rejoin().await.is_err());
            assert_eq!(
                (*network.standing().borrow(), network.roster().borrow().members().len()),
                (Some(Err(Refusal::NotCertified)), 0)
            );
        });
    }
    assert_eq!(a.json(&["info"])["peers"], 0);
}
