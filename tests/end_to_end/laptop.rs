//! A job whose user is away: its home, its checkpoints, and the tutorial.

use crate::{
    namespaces::Hosts,
    owner::with_driver,
    sandbox::as_account,
    support::{Site, Testnet, eventually, scratch, skip, write},
};
use std::{fs, io::Read, process::Stdio};

const MACHINE: &str = "name,cores,memory\npc,1,4GiB\n";

fn federation() -> Testnet {
    let laptop = "[network]\nclient = true\n[jobs]\nhome = 'lab'\n";
    let sites = [
        ("laptop/site.toml", laptop),
        ("lab/site.toml", ""),
        ("ws1/pc.csv", MACHINE),
        ("ws2/pc.csv", MACHINE),
    ];
    Testnet::up(&sites, &["--set", "discovery.lease = '3s'"])
}

/// Sums the numbers up to 6, and stops after step 3 and after step 5 until the test lets it go on.
/// At the second stop it is in the middle of writing its checkpoint.
fn training(net: &Testnet) -> String {
    format!(
        "read step sum < c/state || read step sum < start; {}
        while [ $step -lt 6 ]; do
            step=$((step + 1)); sum=$((sum + step))
            {{ printf '%s ' $step; if [ $step = 5 ]; then {}; {}; fi; echo $sum; }} > c/state
            if [ $step = 3 ]; then {}; fi
        done; echo $sum > result",
        net.mark("$GRIDLORE_SITE:$step"),
        net.mark("writing"),
        net.gate("finish"),
        net.gate("go-on"),
    )
}

/// Submits with ws2 paused and ws1 busy, freezes the laptop, and waits until step 3 is at home.
fn begin(net: &Testnet, laptop: &Site, options: &[&str]) -> String {
    net.site("ws2").run(&["pause"]).ok();
    let blocker = net.site("ws1").submit(&["--where", "site = ws1"], &net.gate("start"));
    net.site("ws1").comes_to_be(&blocker, "running");
    write(&laptop.here.join("start"), "0 0\n");
    let options =
        [&["--input", "start", "--checkpoint", "c", "--output", "result"], options].concat();
    let id = laptop.submit(&options, &training(net));
    net.control("pause", &["laptop"]).ok();
    assert_eq!((&*id, &net.site("lab").status(&id)["state"]), ("lab-1", &"queued".into()));
    net.open("start");
    eventually("step 3 is at home", || net.site("lab").status(&id)["checkpoint"]["bytes"] == 4);
    net.site("ws2").run(&["resume"]).ok();
    id
}

fn finish(net: &Testnet, laptop: &Site, id: &str) -> serde_json::Value {
    eventually("it runs at ws2", || net.log().contains("ws2"));
    _ = ["go-on", "finish"].map(|gate| net.open(gate));
    net.site("lab").comes_to_be(id, "succeeded");
    net.control("resume", &[]).ok();
    eventually("the laptop has woken", || laptop.run(&["fetch", id]).code == 0);
    assert_eq!(fs::read_to_string(laptop.here.join("result")).unwrap(), "21\n");
    laptop.status(id)
}

#[test]
fn an_evicted_job_resumes_elsewhere_from_a_checkpoint_that_is_whole_while_the_laptop_is_frozen() {
    let (net, here) = (federation(), scratch());
    let laptop = net.site("laptop").within(here.path());
    let id = begin(&net, &laptop, &[]);
    net.open("go-on");
    eventually("the job's site says what it waits for", || {
        net.site("lab").status(&id)["checkpoint"]["trouble"].to_string().contains("c/state open")
    });
    net.site("ws1").run(&["pause", "--now"]).ok();
    let status = finish(&net, &laptop, &id);
    assert!(net.log().starts_with("ws1:0 writing ws2:3"), "{}", net.log());
    assert_eq!((&status["evictions"], &status["retries_used"]), (&1.into(), &0.into()));
    assert_eq!(laptop.json(&["jobs"])["jobs"][0]["id"], "lab-1");
    laptop.comes_to_find("Machine", "ws1/pc ws2/pc");
    assert_eq!(laptop.json(&["info"])["stored_bytes"], 0);
}

#[test]
fn a_job_whose_site_dies_resumes_elsewhere_with_a_retry() {
    let (net, here) = (federation(), scratch());
    let laptop = net.site("laptop").within(here.path());
    let id = begin(&net, &laptop, &["--retries", "1"]);
    net.control("kill", &["ws1"]).ok();
    net.site("ws1").signal(gridlore_executor::LOCK, rustix::process::Signal::KILL);
    net.control("kill", &["lab"]).ok();
    net.control("start", &["lab"]).ok();
    // The home gives a silent site a minute.
    std::thread::sleep(std::time::Duration::from_secs(45));
    assert_eq!(
        net.site("lab").json(&["find", "Machine"])["absent_sites"],
        serde_json::json!(["ws1"])
    );
    assert_eq!(finish(&net, &laptop, &id)["retries_used"], 1);
    assert_eq!(net.log(), "ws1:0 ws2:3 writing");
}

#[test]
fn what_a_job_saves_on_sigterm_is_restored_unless_it_must_not_restart() {
    let (net, here) = (federation(), scratch());
    let (laptop, owner) = (net.site("laptop").within(here.path()), net.site("ws1"));
    let script = format!(
        "if [ -e c/last ]; then ls c; stat -c %Y c/last; exit; fi
        trap 'sleep 4; rm c/given; touch -d @7 c/last; exit 0' TERM; {}; sleep 600 & wait",
        net.mark("up")
    );
    write(&here.path().join("c/given"), "x");
    let id =
        laptop.submit(&["--where", "site = ws1", "--input", "c", "--checkpoint", "c"], &script);
    eventually("it runs", || net.log() == "up");
    assert_eq!(owner.json(&["pause", "--now", "--for", "1h"])["guest_jobs"], 1);
    eventually("it says why it waits", || {
        laptop.status(&id)["reason"].to_string().contains("owner has paused")
    });
    assert_eq!(owner.shell(&["--where", "site = ws1"], "echo own").ok(), "own");
    net.control("kill", &["ws1"]).ok();
    net.control("start", &["ws1"]).ok();
    assert!(owner.json(&["info"])["paused"].is_string());
    owner.run(&["resume"]).ok();
    assert_eq!(laptop.run(&["logs", "-f", &id]).ok(), "last\n7");
    laptop.run(&["cp", &format!("{id}:c"), "kept"]).ok();
    assert!(here.path().join("kept/last").exists());

    let once = laptop.submit(&["--where", "site = ws1", "--no-restart"], "sleep 600");
    eventually("it runs", || laptop.status(&once)["usage"][0].is_object());
    owner.run(&["pause", "--now"]).ok();
    laptop.run(&["wait", &once]).fails(1, "");
    assert_eq!(laptop.status(&once)["reason"], "the owner of ws1 took the machine back");
}

#[test]
fn a_home_keeps_jobs_only_for_those_it_allows_and_shows_them_only_to_their_user() {
    let net = federation();
    let (laptop, lab) = (net.site("laptop"), net.site("lab"));
    let id = laptop.submit(&["--where", "site = ws1"], "echo $USER");
    laptop.run(&["wait", "1"]).ok();
    _ = ["status", "logs", "cancel", "fetch"]
        .map(|verb| net.site("ws2").run(&[verb, &id]).fails(2, "no job"));
    if rustix::process::geteuid().is_root() {
        let root = scratch();
        as_account(54323, root.path(), &laptop.folder).run(&["logs", &id]).fails(2, "no job");
    }
    net.site("ws1").run(&["ban", "laptop"]).ok();
    eventually("a ban holds through the home", || {
        laptop.shell(&["--where", "site = ws1"], "true").err.contains("not allowed")
    });
    laptop.shell(&["--home", "lba"], "true").fails(2, "did you mean `lab`");
    lab.run(&["deny", "*"]).ok();
    laptop.shell(&[], "true").fails(1, "gridlore allow laptop");
    assert_eq!(laptop.status(&id)["state"], "succeeded");
    net.control("kill", &["lab"]).ok();
    laptop.run(&["status", &id]).fails(1, "cannot reach the job's home");
    laptop.run(&["jobs"]).fails(3, "cannot reach");
}

#[test]
fn following_logs_outlasts_the_home_and_a_running_job_can_be_looked_into() {
    let (net, here) = (federation(), scratch());
    let laptop = net.site("laptop").within(here.path());
    let script = format!("mkdir d; echo inside > d/f; echo one; {}; echo two", net.gate("end"));
    let id = laptop.submit(&["--env", "X=set", "--where", "site = ws1"], &script);
    let mut follower = laptop
        .command(&["logs", "-f", &id])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    follower.stdout.as_mut().unwrap().read_exact(&mut [0; 4]).unwrap();

    let folder = net.site("ws1").folder.display().to_string();
    let ran = laptop.run(&[
        "exec",
        &id,
        "--",
        "sh",
        "-c",
        &format!("cat d/f; echo $X; ls {folder} /proc/1/fd/ || touch /usr/x || exit 7"),
    ]);
    assert_eq!((ran.code, &*ran.out), (7, "inside\nset\n"));
    laptop.run(&["exec", &id, "--", "nosuch"]).fails(127, "not found");
    laptop.run(&["exec", &id, "--rank", "1", "--", "true"]).fails(2, "ranks 0 to 0");
    laptop.run(&["cp", &format!("{id}:/job/d/f"), "."]).ok();
    assert_eq!(fs::read_to_string(here.path().join("f")).unwrap(), "inside\n");
    laptop.run(&["exec", &id, "--", "ln", "-s", "/etc", "out"]).ok();
    laptop.run(&["cp", &format!("{id}:out/passwd")]).fails(1, "behind a link");
    eventually("its use is known", || laptop.status(&id)["usage"][0]["memory"].as_u64() > Some(0));

    let settings = net.site("ws1").folder.join("site.toml");
    write(
        &settings,
        &fs::read_to_string(&settings).unwrap().replace("[jobs]", "[jobs]\nexec = false"),
    );
    net.control("kill", &["lab", "ws1"]).ok();
    follower.stderr.as_mut().unwrap().read_exact(&mut [0; 12]).unwrap();
    net.control("start", &[]).ok();
    eventually("exec is refused", || {
        laptop.run(&["exec", &id, "--", "true"]).err.contains("does not allow")
    });
    net.open("end");
    let rest = follower.wait_with_output().unwrap();
    assert_eq!((rest.status.code(), &*rest.stdout), (Some(0), &b"two\n"[..]));
}

#[test]
fn the_tutorial_works_as_written() {
    let (Some(hosts), here) = (Hosts::new(4), scratch()) else { return };
    if gridlore_formats::host::program("uv").is_none() {
        return skip("uv is not installed");
    }
    write(&here.path().join("train.py"), include_str!("../../docs/training/train.py"));
    write(&here.path().join("pyproject.toml"), include_str!("../../docs/training/pyproject.toml"));
    let driver = scratch();
    let site = |name: &str| {
        let site = hosts
            .site(["lab", "ws1", "ws2", "laptop"].iter().position(|known| *known == name).unwrap());
        if name.starts_with("ws") {
            with_driver(&site, driver.path())
        } else {
            site.within(here.path())
        }
    };
    let blocks = include_str!("../../docs/training.md").split("```console\n").skip(1);
    let lines: Vec<&str> =
        blocks.flat_map(|block| block.lines().take_while(|line| *line != "```")).collect();
    let (mut nodes, mut token) = (Vec::new(), String::new());
    for step in lines.chunk_by(|_, next| !next.contains("$ gridlore ")) {
        let (prompt, line) = step[0].split_once("$ gridlore ").unwrap();
        let (site, words) = (site(prompt), shlex::split(&line.replace("TOKEN", &token)).unwrap());
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let is_as_shown = |out: String| {
            let out = out.split_whitespace().collect::<Vec<_>>().join(" ");
            step[1..]
                .iter()
                .flat_map(|line| line.split('…'))
                .all(|piece| out.contains(piece.trim()))
        };
        match words[0] {
            "node" => nodes.push(site.start()),
            "invite" => token = site.run(&words).ok(),
            "status" | "find" | "logs" => eventually(step[0], || is_as_shown(site.run(&words).out)),
            _ => assert!(is_as_shown(site.run(&words).ok()), "{step:?}"),
        }
    }
    let step = |file: &str| {
        serde_json::from_slice::<serde_json::Value>(&fs::read(here.path().join(file)).unwrap())
            .unwrap()["step"]
            .as_u64()
            .unwrap()
    };
    let logs = site("laptop").run(&["logs", "lab-1"]).ok();
    let resumed: u64 = logs.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(
        step("state.json") <= resumed && resumed <= step("model.json") && resumed > 0,
        "{logs}"
    );
}
