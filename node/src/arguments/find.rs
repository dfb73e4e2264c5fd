//! The options of `find` and `sparql`.

use super::Needs;
use clap::Args;
use gridlore_model::units::parse_duration;
use std::{path::PathBuf, time::Duration};

#[derive(Args)]
pub struct Find {
    /// What the machines must meet. `Machine` finds them all
    #[arg(required_unless_present = "request", conflicts_with = "request", value_name = "EXPR")]
    pub condition: Vec<String>,
    /// Find disjoint groups of machines, as a TOML or RDF file asks
    #[arg(long, value_name = "FILE", conflicts_with_all = ["limit", "why"])]
    pub request: Option<PathBuf>,
    /// List only the best N
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Show the chain by which each machine matches, and whose axiom each step is
    #[arg(long)]
    pub why: bool,
    /// Show the query's way through the DHT
    #[arg(long)]
    pub trace: bool,
    /// Ask the owners when each machine could start a job of yours, and list the soonest first
    #[arg(long, conflicts_with_all = ["request", "why", "trace"])]
    pub free: bool,
    /// How long to search for groups
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    pub timeout: Duration,
    #[command(
        flatten,
        next_help_heading = "The job that --free asks about (by default, the least that EXPR asks for)"
    )]
    pub needs: Needs,
}

#[derive(Args)]
pub struct Sparql {
    /// The query, or `-` to read it from standard input
    pub query: String,
    /// Query this site's own knowledge base
    #[arg(long)]
    pub local: bool,
    /// How long the query may take
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "TIME")]
    pub timeout: Duration,
}
