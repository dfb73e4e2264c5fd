//! The options of `testnet`.

use clap::{Args, Subcommand};
use gridlore_model::{SiteName, units::parse_duration};
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum Testnet {
    /// Start a peer for each sub-folder of --sites, and return when all is published
    #[command(after_help = "Examples:
  gridlore testnet up net --sites testnet/example
  gridlore testnet up net --peers 32")]
    Up {
        #[arg(value_name = "DIR")]
        root: PathBuf,
        /// A folder with a sub-folder of descriptions for each site
        #[arg(long, value_name = "FOLDER")]
        sites: Option<PathBuf>,
        /// Add empty sites, up to N in all
        #[arg(long, default_value_t = 0, value_name = "N", hide_default_value = true)]
        peers: usize,
        /// A folder that all jobs may read and write
        #[arg(long, value_name = "PATH")]
        share: Option<PathBuf>,
        /// A setting for every site, such as 'discovery.replicas = 3'
        #[arg(long, value_name = "TOML")]
        set: Vec<String>,
    },
    /// List the sites, with their folders and processes
    Status {
        #[arg(value_name = "DIR")]
        root: PathBuf,
    },
    /// Add a site
    Add {
        #[arg(value_name = "DIR")]
        root: PathBuf,
        name: SiteName,
        /// The folder of its descriptions
        #[arg(long, value_name = "FOLDER")]
        from: Option<PathBuf>,
    },
    /// Restart dead sites; with no name, all of them
    Start(Sites),
    /// Kill sites' peers with SIGKILL
    Kill(Sites),
    /// Freeze sites' peers with SIGSTOP
    Pause(Sites),
    /// Wake frozen peers; with no name, all of them
    Resume(Sites),
    /// Lose all messages between these sites and the others; with no name, heal that
    Partition(Sites),
    /// Delay messages among these sites, between one and all others, or with no name everywhere
    #[command(after_help = "Example:
  gridlore testnet delay net 20ms lyon nancy")]
    Delay {
        #[arg(value_name = "DIR")]
        root: PathBuf,
        /// One way, such as 20ms
        #[arg(value_parser = parse_duration)]
        time: Duration,
        names: Vec<String>,
    },
    /// Stop every peer and job. The sites' folders stay
    Down {
        #[arg(value_name = "DIR")]
        root: PathBuf,
    },
}

#[derive(Args)]
pub struct Sites {
    #[arg(value_name = "DIR")]
    pub root: PathBuf,
    pub names: Vec<String>,
}
