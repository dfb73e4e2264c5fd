//! Sites on hosts of their own: network namespaces, joined by a router's.

use crate::support::{Node, PROGRAM, Ran, Site, eventually, scratch, skip, write};
use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

/// Host `n` is 198.18.n.2 and fd00:n::2, and reaches the others through the router.
pub struct Hosts {
    prefix: String,
    count: usize,
    /// What stands in for `/etc/hosts`.
    names: String,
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
            names: "/etc/hosts".into(),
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

    /// A web server, for as long as the result is kept.
    pub fn serve(&self, host: &str, port: &str, pages: &std::path::Path) -> Server {
        let host = format!("{}-{host}", self.prefix);
        Server(
            Command::new("ip")
                .args(["netns", "exec", &host, "busybox", "httpd", "-f", "-p", port, "-h"])
                .arg(pages)
                .spawn()
                .unwrap(),
        )
    }

    fn resolve(&mut self, names: &str) {
        self.names = write(&self.root.path().join("hosts"), &format!("{names}\n"));
    }

    /// The words that run a program on a host.
    pub fn enter(&self, host: usize) -> Vec<String> {
        // `ip netns exec` gives the command mounts of its own.
        let with_names = format!("mount --bind {} /etc/hosts && exec \"$@\"", self.names);
        ["ip", "netns", "exec", &format!("{}-{host}", self.prefix), "sh", "-c", &with_names, "sh"]
            .map(String::from)
            .into()
    }

    pub fn site(&self, host: usize) -> Site {
        let program = [self.enter(host), vec![PROGRAM.into()]].concat();
        Site { program, ..Site::at(self.root.path().join(host.to_string())) }
    }
}
pub struct Server(std::process::Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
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

impl Hosts {
    /// A site on each host, with a short lease. Host 0 founds, and the sites are `s0`, `s1` and so on.
    pub fn federate(&self, options: impl Fn(usize) -> Vec<&'static str>) -> (Vec<Site>, Vec<Node>) {
        let sites: Vec<Site> = (0..self.count).map(|host| self.site(host)).collect();
        let start = |(host, site): (usize, &Site)| {
            let file = site.folder.join("site.toml");
            let (own, usual) = (
                std::fs::read_to_string(&file).unwrap_or_default(),
                "jobs.guests = ['*']\ndiscovery.lease = '4s'",
            );
            write(&file, &gridlore_service::settings::merged(&own, usual).unwrap());
            let made = if host == 0 {
                ["init".into(), "s0".into()]
            } else {
                ["join".into(), sites[0].run(&["invite", &format!("s{host}")]).ok()]
            };
            site.run(&[&[&*made[0], &made[1]][..], &options(host)].concat()).ok();
            site.start()
        };
        let nodes = sites.iter().enumerate().map(start).collect();
        eventually("all see all", || {
            sites.iter().all(|site| site.count("Machine") == Some(self.count))
        });
        (sites, nodes)
    }
}

#[track_caller]
fn assert_runs_at(from: &Site, site: &str) {
    eventually("the job is taken", || from.count(&format!("site = {site}")) == Some(1));
    let id = from.submit(&["--where", &format!("site = {site}")], "echo $GRIDLORE_SITE");
    from.comes_to_be(&id, "succeeded");
    eventually("its output is read", || from.run(&["logs", &id]).out.trim() == site);
}

#[test]
fn sites_behind_nat_publish_find_and_take_jobs_also_from_each_other() {
    let Some(hosts) = Hosts::new(5) else { return };
    hosts.on_router(
        "nft add table inet edge
         nft add chain inet edge out '{ type nat hook postrouting priority srcnat; }'
         nft add rule inet edge out iifname '{ to3, to4 }' masquerade
         nft add chain inet edge in '{ type filter hook forward priority filter; }'
         nft add rule inet edge in oifname '{ to3, to4 }' ct state new drop",
    );
    let (sites, mut nodes) = hosts.federate(|_| Vec::new());
    eventually("s3 has relays", || {
        sites[3].run(&["doctor"]).out.contains("so it is reached through")
    });
    assert_runs_at(&sites[1], "s3");
    assert_runs_at(&sites[4], "s3");
    assert_runs_at(&sites[3], "s4");
    // Whichever relays they had, one public site is enough.
    nodes.drain(..2).for_each(Node::stop);
    assert_runs_at(&sites[3], "s4");
    assert_eq!(sites[4].count("Machine"), Some(3));
}

#[test]
fn dropped_packets_part_the_sites_until_they_flow_again() {
    let Some(hosts) = Hosts::new(3) else { return };
    let (sites, _nodes) = hosts.federate(|_| Vec::new());
    hosts.on_router(
        "nft add table inet cut
         nft add chain inet cut silence '{ type filter hook forward priority filter; }'
         nft add rule inet cut silence iifname to2 drop
         nft add rule inet cut silence oifname to2 drop",
    );
    eventually("the larger side goes on", || sites[0].count("Machine") == Some(2));
    eventually("the smaller side says so", || {
        sites[2].run(&["find", "Machine"]).err.contains("cut off")
    });
    assert!(sites[2].run(&["doctor"]).out.contains("no answer from s0 (198.18.0.2:7468"));
    hosts.on_router("nft delete table inet cut");
    eventually("all see all", || sites.iter().all(|site| site.count("Machine") == Some(3)));
    assert_runs_at(&sites[0], "s2");
}

#[test]
fn sites_are_reached_by_name_over_ipv6_and_after_their_address_changes() {
    let Some(mut hosts) = Hosts::new(3) else { return };
    hosts.resolve("fd00:0::2 founder.example");
    let options = [
        vec!["--listen", "[fd00:0::2]:7468", "--advertise", "founder.example:7468"],
        vec!["--listen", "[fd00:1::2]:0"],
        vec![],
    ];
    let (sites, _nodes) = hosts.federate(|host| options[host].clone());
    assert_runs_at(&sites[1], "s0");
    hosts.on("2", "ip addr del fd00:2::2/64 dev eth0; ip addr add fd00:2::9/64 dev eth0 nodad; ip route replace default via fd00:2::1");
    eventually("s2 knows its new address", || {
        sites[2].run(&["info"]).out.contains("[fd00:2::9]:7468")
    });
    assert_runs_at(&sites[1], "s2");
}
