//! The benchmark. `docs/performance.md` gives its method.

mod faults;
mod federation;
mod files;
mod groups;
mod htcondor;
mod hyperqueue;
mod jobs;
mod measure;
mod openldap;
mod rivals;
mod scale;
mod slurm;
mod soak;
mod tour;

const MACHINES: usize = 100_000;
const SITES: usize = 32;
const SEED: u64 = 2027;

const PARTS: [(&str, fn()); 12] = [
    ("rivals", rivals::run),
    ("ldap", rivals::directories),
    ("groups", groups::run),
    ("faults", faults::run),
    ("million", scale::million),
    ("model", scale::model),
    ("jobs", jobs::rivals),
    ("queue", jobs::queue),
    ("files", files::run),
    ("tour", tour::run),
    ("churn", scale::churn),
    ("soak", soak::run),
];

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(asked.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    for (name, run) in PARTS {
        if asked.is_empty() || asked.iter().any(|asked| asked == name) {
            run();
        }
    }
}
