//! Half an hour of queries, jobs and churn. Half of the peers are never restarted, and those are measured.
use crate::{
    SEED, SITES,
    federation::{Federation, shares},
    measure::{mean, output, resident_mib, row},
    openldap,
};
use fastrand::Rng;
use gridlore_executor::{LOCK, disk_use, pid_lock};
use gridlore_formats::Source;
use gridlore_model::SiteName;
use gridlore_service::api::{GetJob, GetWorkflow, Load, workflow_id};
use gridlore_sim::fleet::{Kind, Machine, Query, fleet};
use gridlore_testnet::Testnet;
use std::{
    collections::HashMap,
    fs,
    path::Path,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

const MINUTES: u64 = 30;
const MACHINES: usize = 10_000;
/// What ended jobs leave behind is kept for a month by default, which no soak would outlast.
const SETTINGS: &str = "files.keep = '2m'";
/// From the third five minutes to the last: MiB of memory, MiB of disk, and descriptors.
const MOST_GROWTH: [f64; 3] = [1.5, 0.5, 3.0];
const WORKFLOW: &str = "[lists]\nn = 3\n\
    [tasks.part]\neach = 'n'\noutputs = 'p/{n}'\ncommand = 'echo {n} > {outputs}'\n\
    [tasks.join]\ninputs = 'p/{n}'\noutputs = 'all'\ncommand = 'cat {inputs} > all'\n";

struct Soak {
    federation: Federation,
    fleet: Vec<Machine>,
    began: Instant,
}

/// A job or a workflow whose id was printed, and how many lines it must write under its tag.
struct Accepted {
    home: SiteName,
    id: String,
    tag: usize,
    lines: usize,
}

impl Soak {
    fn goes_on(&self) -> bool {
        self.began.elapsed() < Duration::from_secs(MINUTES * 60)
    }

    fn steady(&self) -> &[SiteName] {
        &self.federation.net.sites()[..SITES / 2]
    }

    /// The queries, and those whose answers said that they were incomplete.
    fn ask(&self, random: &mut Rng) -> [usize; 2] {
        let (mut asked, mut incomplete) = (0, 0);
        let doors = self.federation.net.status().unwrap();
        while self.goes_on() {
            let (door, is_selective) = (&doors[random.usize(..SITES / 2)], random.bool());
            let query = Query::for_gpus(random, is_selective);
            let answer = self.federation.find(&door.name, &query.expression(), None);
            let owned = self.federation.net.sites().iter().zip(shares(&self.fleet, SITES));
            let present = owned.filter(|(site, _)| !answer.coverage.absent.contains(site));
            let hits = present.flat_map(|(_, own)| own).filter(|one| query.matches(one)).count();
            assert!(!answer.coverage.is_complete() || answer.total == hits as u64, "{query:?}");
            incomplete += usize::from(!answer.coverage.is_complete());
            self.federation.http(&door.name).get("/api/v1/machines?where=gpus%3E4&limit=50");
            let mut directory = openldap::Client::of(door);
            directory.ask(&directory.query(&query));
            if random.u8(..50) == 0 {
                self.federation.http(&door.name).get("/metrics");
                let count = "SELECT (COUNT(*) AS ?n) { ?m gl:gpus 8 }";
                self.federation.command(&door.name).args(["sparql", count]).output().unwrap();
            }
            asked += 3;
            sleep(Duration::from_millis(100));
        }
        [asked, incomplete]
    }

    fn submit(&self, random: &mut Rng, share: &Path) -> Vec<Accepted> {
        let (folder, mut accepted) = (tempfile::tempdir().unwrap(), Vec::new());
        fs::write(folder.path().join("w.toml"), WORKFLOW).unwrap();
        for tag in (0..).take_while(|_| self.goes_on()) {
            let sites = self.federation.net.sites();
            let [home, runner] = [(); 2].map(|()| &sites[random.usize(..SITES)]);
            fs::write(folder.path().join("in"), tag.to_string()).unwrap();
            let at_one = format!("site = {runner}");
            let (options, lines): (&[&str], _) = match random.u8(..10) {
                0 => (&["--array", "8"], 8),
                1 => (&["--machines", "3"], 3),
                2 | 3 => (&["--input", "in", "--output", "in"], 1),
                4 | 5 => (&["--where", &at_one], 1),
                6 => (&["--gpus", "4", "--where", "gpu is Ampere+"], 1),
                7 if random.u8(..4) == 0 => (&[], 0),
                _ => (&[], 1),
            };
            let script = format!("sleep {}; echo {tag} >> {}/log", random.u8(..8), share.display());
            let mut command = self.federation.command(home);
            match lines {
                0 => command.args(["workflow", "run", "--detach", "w.toml"]),
                _ => command.arg("submit").args(options).args(["--", "sh", "-c", &script]),
            };
            let ran = command.current_dir(folder.path()).output().unwrap();
            let id = String::from_utf8(ran.stdout).unwrap().trim().into();
            accepted.extend(ran.status.success().then(|| Accepted {
                home: home.clone(),
                id,
                tag,
                lines,
            }));
            sleep(Duration::from_millis(250));
        }
        accepted
    }

    /// Kills, freezes or cuts off three sites at a time, often for longer than a lease.
    fn churn(&self, random: &mut Rng, mut net: Testnet) -> usize {
        let mut faults = 0;
        while self.goes_on() {
            let mut victims = net.sites()[SITES / 2..].to_vec();
            random.shuffle(&mut victims);
            let (killed, frozen, cut) = (&victims[..1], &victims[1..2], &victims[2..3]);
            net.partition(cut.to_vec()).and_then(|()| net.kill(killed)).unwrap();
            net.pause(frozen, true).unwrap();
            let spare = format!("name,cores,rack\nspare{faults},1,r{faults}");
            let edit = Load(vec![Source::new("spare.csv", spare)]);
            net.client(&self.steady()[random.usize(..SITES / 2)]).call(edit).unwrap();
            sleep(Duration::from_secs(random.u64(2..45)));
            net.pause(frozen, false).and_then(|()| net.start(killed)).unwrap();
            net.partition(Vec::new()).unwrap();
            faults += 3;
        }
        faults
    }

    /// The means of a steady site's memory and disk in MiB, and of its descriptors, with its supervisor's.
    fn sample(&self) -> [f64; 3] {
        let of_site = |site| {
            let folder = self.federation.net.folder(site);
            let holders = [folder.lock_file(), folder.path().join(LOCK)]
                .map(|lock| pid_lock::holder(&lock).unwrap().as_raw_nonzero().get() as u32);
            let open = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64;
            let disk = disk_use(folder.path()) as f64 / f64::from(1 << 20);
            [holders.map(resident_mib).iter().sum(), disk, holders.map(open).iter().sum()]
        };
        let all: Vec<[f64; 3]> = self.steady().iter().map(of_site).collect();
        [0, 1, 2].map(|figure| mean(&Vec::from_iter(all.iter().map(|site| site[figure]))))
    }

    /// The means of each five minutes.
    fn watch(&self) -> [[f64; 3]; MINUTES as usize / 5] {
        std::array::from_fn(|window| {
            let samples = [(); 30].map(|()| (sleep(Duration::from_secs(10)), self.sample()).1);
            let means @ [memory, disk, open] =
                [0, 1, 2].map(|figure| mean(&samples.map(|all| all[figure])));
            row(
                &format!("a site, in the five minutes up to minute {}", 5 * (window + 1)),
                format!("{memory:.1} MiB, {open:.0} descriptors, {disk:.2} MiB on disk"),
            );
            means
        })
    }
    fn final_state(&self, Accepted { home, id, .. }: &Accepted) -> String {
        let mut client = self.federation.net.client(home);
        let mut state = || match workflow_id(id) {
            Some(_) => {
                client
                    .call(GetWorkflow { id: id.clone(), with_tasks: false, wait: true })
                    .unwrap()
                    .state
            }
            None => client.call(GetJob { id: id.clone(), wait: true }).unwrap().state().into(),
        };
        let states = std::iter::repeat_with(&mut state).take(30);
        states.into_iter().find(|state| state != "queued" && state != "running").unwrap_or_default()
    }
}

pub fn run() {
    println!("{MINUTES} minutes of {SITES} peers with queries, jobs and churn");
    let (fleet, share) = (fleet(MACHINES, Kind::Distinct, SEED), tempfile::tempdir().unwrap());
    let federation = Federation::sharing(shares(&fleet, SITES), share.path(), SETTINGS);
    let (net, random) = (federation.reopen(), |offset| Rng::with_seed(SEED + offset));
    let soak = Soak { federation, fleet, began: Instant::now() };
    let (windows, [asked, incomplete], accepted, faults) = scope(|scope| {
        let asked = scope.spawn(|| soak.ask(&mut random(1)));
        let accepted = scope.spawn(|| soak.submit(&mut random(2), share.path()));
        let faults = scope.spawn(|| soak.churn(&mut random(3), net));
        (soak.watch(), asked.join().unwrap(), accepted.join().unwrap(), faults.join().unwrap())
    });
    row("peers killed, frozen or cut off", faults.to_string());
    row("queries; answers that said they were incomplete", format!("{asked}; {incomplete}"));

    let states: Vec<String> = accepted.iter().map(|job| soak.final_state(job)).collect();
    let mut written: HashMap<usize, usize> = HashMap::new();
    for tag in fs::read_to_string(share.path().join("log")).unwrap().lines() {
        *written.entry(tag.parse().unwrap()).or_default() += 1;
    }
    let is_sound = |(job, state): &(&Accepted, &String)| {
        *state == "succeeded" && *written.get(&job.tag).unwrap_or(&0) == job.lines
    };
    let unsound: Vec<_> = accepted.iter().zip(&states).filter(|one| !is_sound(one)).collect();
    row(
        "jobs and workflows; those that did not succeed exactly once",
        format!("{}; {}", accepted.len(), unsound.len()),
    );
    for (job, _) in unsound.iter().take(20) {
        let status = output(soak.federation.command(&job.home).args(["status", &job.id]));
        println!("{status}wrote {:?} of {} lines", written.get(&job.tag), job.lines);
    }
    assert!(unsound.is_empty());
    let [_, _, warm, .., last] = windows;
    assert!(
        (0..3).all(|figure| last[figure] - warm[figure] <= MOST_GROWTH[figure]),
        "{warm:?} {last:?}"
    );
}
