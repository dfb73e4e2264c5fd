//! The options of `sim`.

use clap::{Args, Subcommand};
use gridlore_model::units::parse_duration;
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum Sim {
    /// Run the real discovery logic on many simulated peers, and report on its queries
    #[command(after_help = "Example:
  gridlore sim network --peers 100,1000 --churn 0.1 --csv runs.csv")]
    Network(SimNetwork),
    /// Replay job logs, one for each site, under the real scheduler or under a baseline
    #[command(
        after_help = "Example:\n  gridlore sim trace KTH.swf.gz CTC.swf.gz --days 300 --load 1.15 --html report.html"
    )]
    Trace(SimTrace),
    /// Compare the real scheduler with GRACE's brokers, in a market whose sites come, go and swap roles
    #[command(
        after_help = "Examples:\n  gridlore sim market --load 0.9 --html market.html\n  gridlore sim market KTH.swf.gz CTC.swf.gz"
    )]
    Market(SimMarket),
    /// Run the real scheduler under seeded loss, delay, partitions, crashes and skew, and check it
    Faults(SimFaults),
}

#[derive(Args)]
pub struct SimNetwork {
    /// How many peers. Several sizes, joined by commas, give a row each
    #[arg(long, default_value = "128", value_delimiter = ',', value_name = "N", value_parser = clap::value_parser!(u32).range(1..=20_000))]
    pub peers: Vec<u32>,
    /// Machines at each site
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub machines: u32,
    /// How long to simulate
    #[arg(long, default_value = "10m", value_parser = parse_duration)]
    pub time: Duration,
    /// The share of peers that crash silently, and are replaced, every 10 minutes
    #[arg(long, default_value_t = 0.1, value_name = "SHARE", value_parser = share)]
    pub churn: f64,
    /// The share of calls that are lost
    #[arg(long, default_value_t = 0.01, value_name = "SHARE", value_parser = share)]
    pub loss: f64,
    /// The mean one-way delay between two peers
    #[arg(long, default_value = "20ms", value_parser = parse_duration, value_name = "TIME")]
    pub delay: Duration,
    /// How many queries, each from a random peer
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub queries: u32,
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub seed: u64,
    /// A setting for every peer, such as 'discovery.replicas = 3'
    #[arg(long, value_name = "TOML")]
    pub set: Vec<String>,
    /// Also write the rows to this file
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, String> {
    between(text, 0.0, 1.0)
}
#[derive(Args)]
pub struct SimTrace {
    /// In the Standard Workload Format, plain or gzipped
    #[arg(required = true, value_name = "LOG")]
    pub logs: Vec<PathBuf>,
    /// gridlore's own are the first three. The others stand for no sharing, `sbatch -M` and Slurm federation
    #[arg(long, default_value = "adaptive", ignore_case = true, value_parser = ["adaptive", "easy", "conservative", "local", "earliest", "siblings"])]
    pub policy: String,
    /// Divide the submit times by X
    #[arg(long, default_value_t = 1.0, value_name = "X", value_parser = |text: &str| between(text, 0.01, 1e6))]
    pub load: f64,
    /// Keep only the first N days of each log
    #[arg(long, value_name = "N", value_parser = |text: &str| between(text, 1e-5, 1e6))]
    pub days: Option<f64>,
    /// Resize the sites, one number for each log
    #[arg(long, value_delimiter = ',', value_name = "A,B…", value_parser = clap::value_parser!(u32).range(1..))]
    pub cores: Vec<u32>,
    /// Let a job span sites, where it takes F times as long
    #[arg(long, value_name = "F", value_parser = |text: &str| between(text, 1.0, 4.0))]
    pub split: Option<f64>,
    /// Make each partition (field 16) of one log a site, with cores for this share of use
    #[arg(long, value_name = "SHARE", conflicts_with = "cores", value_parser = |text: &str| between(text, 0.01, 10.0))]
    pub partitions: Option<f64>,
    /// The sites' `scheduler.age` [default: 48h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub age: Option<Duration>,
    /// Write where and when each job ran
    #[arg(long, value_name = "OUT.csv")]
    pub schedule: Option<PathBuf>,
    /// Write a report with plots
    #[arg(long, visible_alias = "report", value_name = "OUT.html")]
    pub html: Option<PathBuf>,
}

fn between(text: &str, least: f64, most: f64) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or(format!("it must be a number from {least} to {most}"))
}

#[derive(Args)]
pub struct SimFaults {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub seeds: u32,
    /// The first of them
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub seed: u32,
}

#[derive(Args)]
pub struct SimMarket {
    /// Job logs, one for each site [default: a synthetic market]
    #[arg(value_name = "LOG")]
    pub logs: Vec<PathBuf>,
    /// How many sites a synthetic market has
    #[arg(long, default_value_t = 12, value_name = "N", conflicts_with = "logs", value_parser = clap::value_parser!(u8).range(1..=200))]
    pub sites: u8,
    /// [default: 3, or 21 with logs]
    #[arg(long, value_name = "N", value_parser = |text: &str| between(text, 0.1, 365.0))]
    pub days: Option<f64>,
    /// The work that is asked for, as a share of the capacity on offer
    #[arg(long, default_value_t = 0.9, value_name = "X", value_parser = |text: &str| between(text, 0.01, 10.0))]
    pub load: f64,
    /// How many seeds to run
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub seeds: u32,
    /// The first of them
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub seed: u32,
    /// Write a report with plots
    #[arg(long, visible_alias = "report", value_name = "OUT.html")]
    pub html: Option<PathBuf>,
}
