//! Sites on hosts of their own: network namespaces, joined by a router's.

use crate::support::{PROGRAM, Ran, Site, eventually, scratch, skip};
use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

/// Host `n` is 198.18.n.2 and fd00:n::2, and reaches the others through the router.
pub struct Hosts {
    prefix: String,
    count: usize,
    root: tempfile::TempDir,
}

fn shell(script: &str) {
    Ran::of(Command::new("sh").args(["-ec", script])).ok();
}

impl Hosts {
    pub fn new(count: usize) -> Option<Self> {
        if !rustix::process::geteuid().is_root()
            || ["ip", "nft"].iter().any(|tool| Command::new(tool).arg("-V").output().is_err())
        {
            skip("network namespaces need root, iproute2 and nftables");
            return None;
        }
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let this = Self {
            prefix: format!(
                "gridlore-{}-{}",
                std::process::id(),
                NEXT.fetch_add(1, Ordering::Relaxed)
            ),
            count,
            root: scratch(),
        };
        let router = format!("{}-router", this.prefix);
        shell(&format!("ip netns add {router}"));
        this.on_router("echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad");
        for n in 0..count {
            let host = format!("{}-{n}", this.prefix);
            shell(&format!(
                "ip netns add {host}; ip -n {router} link add to{n} type veth peer name eth0 netns {host}"
            ));
            this.on_router(&format!("ip addr add 198.18.{n}.1/24 dev to{n}; ip addr add fd00:{n}::1/64 dev to{n} nodad; ip link set to{n} up"));
            this.on(&n.to_string(), &format!(
                "ip link set lo up; ip addr add 198.18.{n}.2/24 dev eth0; ip addr add fd00:{n}::2/64 dev eth0 nodad; ip link set eth0 up
                 ip route add default via 198.18.{n}.1; ip route add default via fd00:{n}::1"
            ));
        }
        Some(this)
    }

    pub fn on(&self, host: &str, script: &str) {
        Ran::of(Command::new("ip").args([
            "netns",
            "exec",
            &format!("{}-{host}", self.prefix),
            "sh",
            "-ec",
            script,
        ]))
        .ok();
    }

    pub fn on_router(&self, script: &str) {
        self.on("router", script);
    }

    pub fn site(&self, host: usize) -> Site {
        let program = ["ip", "netns", "exec", &format!("{}-{host}", self.prefix), PROGRAM]
            .map(String::from)
            .into();
        Site { folder: self.root.path().join(host.to_string()), program }
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in (0..self.count).map(|host| host.to_string()).chain(["router".into()]) {
            let _ = Command::new("ip")
                .args(["netns", "delete", &format!("{}-{host}", self.prefix)])
                .status();
        }
    }
}

#[test]
fn two_sites_set_up_as_the_readme_says_find_each_other_and_run_a_job() {
    let Some(hosts) = Hosts::new(2) else { return };
    let readme = include_str!("../../README.md");
    let (mut nodes, mut token, mut last) = (Vec::new(), String::new(), String::new());
    for (prompt, line) in readme.lines().filter_map(|line| line.split_once("$ gridlore ")) {
        let site = hosts.site(["lyon", "nancy"].iter().position(|name| *name == prompt).unwrap());
        let words = shlex::split(&line.replace("TOKEN", &token)).unwrap();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        match words[..] {
            ["node", "&"] => nodes.push(site.start()),
            ["invite", ..] => token = site.run(&words).ok(),
            ["find", ..] => eventually("both hosts are found", || {
                site.run(&words).ok().contains("2 machines at 2 sites")
            }),
            _ => last = site.run(&words).ok(),
        }
    }
    assert_eq!(
        (nodes.len(), last.as_str(), hosts.site(0).count("Machine")),
        (2, "Hello from lyon", Some(2))
    );
}
