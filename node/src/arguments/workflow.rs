//! The options of `workflow`.

use super::job::{begin, credits};
use clap::{Args, Subcommand};
use gridlore_model::money::Credits;
use gridlore_workflow::{Algorithm, file::parse_bandwidth};
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum Workflow {
    /// Run a workflow file across sites, and write its results beside it
    #[command(after_help = "Examples:
  gridlore workflow run pipeline.toml --deadline 8h
  gridlore workflow run pipeline.toml --resume lyon-w3

`status`, `logs`, `wait`, `fetch` and `cancel` take its id, or ID/TASK.")]
    Run {
        file: PathBuf,
        /// Print its id, and do not wait
        #[arg(long)]
        detach: bool,
        /// Take over the finished tasks of an earlier run, where they are unchanged
        #[arg(long, value_name = "ID")]
        resume: Option<String>,
        #[command(flatten)]
        goals: Goals,
    },
    /// Plan a workflow for the federation, or for stated processors
    #[command(after_help = "Examples:
  gridlore workflow plan pipeline.toml --gantt plan.svg
  gridlore workflow plan montage.json --speeds 1,1,2,4 --bandwidth 100Mbps --algorithm heft
  gridlore workflow plan --etc u_c_hihi.0")]
    Plan(Plan),
    /// List the workflows that were started here
    List,
    /// Report on a workflow, or with ID/TASK on one task
    Status { id: String },
    /// Print its tasks' output
    Logs {
        id: String,
        /// Go on until it ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Stop a workflow, or with ID/TASK one task and all that needs it
    Cancel { id: String },
}

#[derive(Args, Clone, Copy)]
pub struct Goals {
    /// When it should have finished. Of the plans that do, the cheapest is taken
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| begin(text, &jiff::ZonedDateTime::now()))]
    pub deadline: Option<Duration>,
    /// The most that all its tasks may cost
    #[arg(long, value_name = "CREDITS", value_parser = credits, allow_negative_numbers = true)]
    pub budget: Option<Credits>,
}

#[derive(Args)]
pub struct Plan {
    /// A workflow file, WfFormat or Pegasus DAX
    #[arg(required_unless_present = "etc")]
    pub file: Option<PathBuf>,
    /// Plan the independent tasks of a Braun matrix instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "speeds", "bandwidth"])]
    pub etc: Option<PathBuf>,
    /// One processor of each speed [default: the federation's sites]
    #[arg(long, value_name = "A,B…", value_delimiter = ',', value_parser = speed)]
    pub speeds: Vec<f64>,
    /// Between processors or sites [default: the file's, or 100Mbps]
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth)]
    pub bandwidth: Option<f64>,
    #[arg(long, default_value = "grasp", value_name = "grasp|heft|min-min", value_parser = algorithm)]
    pub algorithm: Algorithm,
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub seed: u64,
    /// How many times as long as usual GRASP searches
    #[arg(long, default_value = "1", value_name = "X", value_parser = speed)]
    pub effort: f64,
    /// Draw a Gantt chart
    #[arg(long, value_name = "OUT.svg")]
    pub gantt: Option<PathBuf>,
    #[command(flatten)]
    pub goals: Goals,
}

fn speed(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|speed| (1e-6..=1e6).contains(speed))
        .ok_or("it is a number from 0.000001 to 1000000".into())
}

fn algorithm(text: &str) -> Result<Algorithm, String> {
    match &*gridlore_model::text::fold(text) {
        "grasp" => Ok(Algorithm::Grasp),
        "heft" => Ok(Algorithm::Heft),
        "minmin" => Ok(Algorithm::MinMin),
        _ => Err("it is `grasp`, `heft` or `min-min`".into()),
    }
}
