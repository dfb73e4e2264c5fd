//! What a job finds around it: data sets, scratch space, packages and a network.

use crate::{
    namespaces::Hosts,
    support::{Ran, Site, Testnet, eventually, scratch, skip, turtle, write},
};
use std::{fs, os::unix::fs::PermissionsExt, process::Command};

const MACHINES: &str = "name,cores,memory,disk\nm[1-2],2,4GiB,1GB\n";

fn sent(net: &Testnet) -> u64 {
    ["a", "b", "c"]
        .iter()
        .map(|site| net.site(site).json(&["info"])["sent_bytes"].as_u64().unwrap())
        .sum()
}

#[test]
fn a_job_runs_where_its_data_is_and_can_only_read_it() {
    let root = scratch();
    let (data, space) = (root.path().join("birds"), root.path().join("space"));
    write(&data.join("all"), &"x".repeat(20 << 20));
    fs::create_dir(&space).unwrap();
    _ = [&data, &data.join("all")]
        .map(|path| fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap());
    let storage = format!(
        ":Images rdfs:subClassOf gl:DataSet .
        <urn:gridlore:site:b> gl:data [ a :Images ; gl:name \"Birds\" ; gl:size \"20MiB\" ; gl:path {data:?} ],
                [ gl:name \"text\" ; gl:size \"1TB\" ; gl:path \"/nowhere\" ] ;
            gl:scratch [ a gl:NVMe ; gl:size \"100GB\" ; gl:path {space:?} ] ."
    );
    let net = Testnet::up(
        &[
            ("a/m.csv", MACHINES),
            ("b/m.csv", MACHINES),
            ("b/storage.ttl", &turtle("b", &storage)),
            ("c/m.csv", MACHINES),
        ],
        &[],
    );
    let user = net.site("a");
    for (query, count) in [
        ("data = birds", 2),
        ("data != birds", 4),
        ("data is b:Images and data.size <= 1GB", 2),
        ("data is b:Images and data.size >= 1GB", 0),
        ("data = birds and data = text and data.size >= 1TB", 2),
        ("scratch is SSD and scratch.size >= 50GB", 2),
        ("scratch is HDD or data = fish", 0),
    ] {
        assert_eq!(user.count(query), Some(count), "{query}");
    }
    let before = sent(&net);
    let script = "cd /data/birds; wc -c < all; ls /data; (echo y >> all || touch new || rm all || chmod 0 all) 2> /dev/null || echo $GRIDLORE_SITE";
    assert_eq!(user.shell(&["--data", "birds"], script).ok(), format!("{}\nbirds\nb", 20 << 20));
    assert!(sent(&net) - before < 1 << 20);
    user.shell(&["--data", "fish"], "true").fails(2, "--data fish");
    user.shell(&["--data", "text"], "true").fails(125, "/nowhere");

    user.shell(&["--disk", "1TB"], "true").fails(2, "--disk");
    let big = ["--disk", "60GB", "--where", "name = m1"];
    let first = user.submit(&big, &format!("touch /tmp/mine; {}", net.gate("end")));
    eventually("it writes on the scratch space", || {
        space.join(format!("gridlore-b-{first}.1.0/mine")).exists()
    });
    let second = user.submit(&big, "true");
    eventually("the second waits", || {
        user.status(&second)["reason"].to_string().contains("disk space")
    });
    net.open("end");
    user.run(&["wait", &second]).ok();
    eventually("the space is cleared", || fs::read_dir(&space).unwrap().count() == 0);

    let sly =
        turtle("b", "<urn:gridlore:site:b> gl:data [ gl:name \"../x\" ; gl:path \"/srv\" ] .");
    net.site("b").run(&["load", &net.file("bad.ttl", &sly)]).fails(2, "needs one gl:name");
}

#[test]
fn of_two_sites_the_one_that_has_the_inputs_is_chosen_and_ignored_files_stay_behind() {
    let (net, here) = (
        Testnet::up(&[("a/site.toml", ""), ("b/m.csv", MACHINES), ("c/m.csv", MACHINES)], &[]),
        scratch(),
    );
    let user = net.site("a").within(here.path());
    for (site, bytes) in [("b", 1 << 20), ("c", 1 << 21), ("c", 17 << 20), ("b", 18 << 20)] {
        write(&here.path().join("big"), &bytes.to_string().repeat(bytes / 7));
        user.shell(&["--input", "big", "--where", &format!("site = {site}")], "true").ok();
        // Another file beside it makes other inputs of them.
        write(&here.path().join("note"), &bytes.to_string());
        assert_eq!(user.shell(&["--input", "."], "echo $GRIDLORE_SITE").ok(), site);
    }
    for (name, text) in [
        (".gitignore", "big\r\n*.log\r\n!keep.log\r\ndata/\r\n"),
        ("a.log", ""),
        ("keep.log", ""),
        ("data/b.log", ""),
        (".git/HEAD", ""),
        (".venv/.gitignore", "*"),
    ] {
        write(&here.path().join(name), text);
    }
    let ran = user.shell(&["--input", ".", "--input", "data"], "find . -type f | sort | xargs");
    assert!(ran.err.contains("left out by .gitignore: .venv/.gitignore, a.log"), "{ran:?}");
    assert_eq!(ran.ok(), "./.gitignore ./data/b.log ./keep.log ./note");
}

#[test]
fn a_python_project_installs_its_packages_once_at_a_site() {
    if gridlore_formats::host::program("uv").is_none() {
        return skip("uv is not installed");
    }
    let (net, here) = (
        Testnet::up(&[("a/site.toml", ""), ("b/m.csv", MACHINES), ("c/site.toml", "")], &[]),
        scratch(),
    );
    let about = [
        ("METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n"),
        ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("RECORD", ""),
    ];
    _ = about.map(|(name, text)| write(&net.share.join("answer-1.0.dist-info").join(name), text));
    write(&net.share.join("answer.py"), "VALUE = 42\n");
    Ran::of(
        Command::new("python3")
            .args(
                "-m zipfile -c answer-1.0-py3-none-any.whl answer.py answer-1.0.dist-info"
                    .split(' '),
            )
            .current_dir(&net.share),
    )
    .ok();
    let project = format!(
        "[project]\nname = 'p'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = ['answer']\n[tool.uv]\nno-index = true\nfind-links = [{:?}]\n",
        net.share
    );
    write(&here.path().join("pyproject.toml"), &project);
    let run = |site: &str, factor: u32| {
        write(
            &here.path().join("train.py"),
            &format!("import answer\nprint(answer.VALUE * {factor})\n"),
        );
        let ran = net
            .site(site)
            .within(here.path())
            .run(&["run", "--input", ".", "--", "uv", "run", "train.py"]);
        (ran.err.contains("Installed"), ran.ok())
    };
    assert_eq!(
        [run("a", 1), run("a", 2), run("c", 1)],
        [(true, "42".into()), (false, "84".into()), (true, "42".into())]
    );
}

/// Asks for a page from a job, or says why there is none.
fn get(site: &Site, urls: &[&str]) -> String {
    let each =
        urls.iter().map(|url| format!("curl -s -m 20 -o /dev/null -w '%{{http_code}} ' {url};"));
    site.shell(&["--where", "site = s0"], &(each.collect::<String>() + "true")).ok()
}

#[test]
fn a_guest_reaches_the_web_and_its_other_ranks_but_not_the_host_or_its_networks() {
    let Some(hosts) = Hosts::new(3) else { return };
    // One address stands for the web, and the other for a site's own network that has public addresses.
    hosts.on_router(
        "ip link set lo up; ip addr add 203.0.113.9/32 dev lo; ip addr add 198.51.100.1/24 dev to0",
    );
    hosts.on("0", "ip addr add 198.51.100.2/24 dev eth0");
    let pages = scratch();
    write(&pages.path().join("index.html"), "page");
    let _servers = [("router", "80"), ("router", "81"), ("0", "80")]
        .map(|(host, port)| hosts.serve(host, port, pages.path()));
    write(&hosts.site(0).folder.join("site.toml"), "[jobs]\nguest_reach = ['198.18.0.1:81']\n");
    let (sites, _nodes) = hosts.federate(|_| Vec::new());
    eventually("the web is reached", || {
        get(&sites[2], &["203.0.113.9", "-p 203.0.113.9", "198.18.0.1:81"]) == "200 200 200"
    });
    let closed = [
        "203.0.113.9:81",
        "198.18.0.1",
        "198.18.0.2",
        "198.51.100.1",
        "198.51.100.2",
        "--noproxy '' 127.0.0.1",
        "--noproxy '*' 203.0.113.9",
        "127.0.0.1",
    ];
    assert_eq!(get(&sites[2], &closed), "403 403 403 403 403 403 000 000");

    // One rank is at its user's own site, and the other is a guest.
    let script = "first=${GRIDLORE_ADDRESSES%,*}
        if [ $GRIDLORE_RANK = 0 ]; then head -c 30000000 /dev/zero > big; exec busybox httpd -f -p 5000; fi
        until [ $(curl -s $first:5000/big | wc -c) = 30000000 ]; do sleep 0.1; done; exit 42";
    assert_eq!(
        sites[1]
            .shell(
                &["--machines", "2", "--span-sites", "--time", "80s", "--where", "not site = s2"],
                script
            )
            .code,
        42
    );
}
