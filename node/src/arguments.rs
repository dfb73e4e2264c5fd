//! The command line.

mod find;
mod job;
mod sim;
mod testnet;
mod workflow;

pub use find::{Find, Sparql};
pub use job::{Job, Needs, begin};
pub use sim::{Sim, SimFaults, SimMarket, SimNetwork, SimTrace};
pub use testnet::{Sites, Testnet};
pub use workflow::{Goals, Plan as WorkflowPlan, Workflow};

use clap::{Args, Parser, Subcommand};
use gridlore_model::{SiteName, policy::Guests, units::parse_duration};
use gridlore_service::settings::check_address;
use std::{net::SocketAddr, path::PathBuf, time::Duration};

/// Pool machines across sites with no central server, and find them by meaning.
#[derive(Parser)]
#[command(
    name = "gridlore",
    version,
    after_help = "Examples:
  gridlore demo
  gridlore init lyon && gridlore node
  gridlore find 'gpus >= 4 and gpu is Ampere+'
  gridlore run --gpus 1 --input . -- python3 train.py"
)]
pub struct Arguments {
    /// The site's folder [default: $XDG_DATA_HOME/gridlore]
    #[arg(long, global = true, env = "GRIDLORE_DIR", display_order = 100)]
    pub dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true, display_order = 101)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a small example federation, query it, run a job on it, and stop it
    Demo,
    /// Found a federation, with this host as its first site
    #[command(after_help = "Examples:
  gridlore init lyon
  gridlore --dir /var/lib/gridlore init lyon --advertise peer.example.org:7468")]
    Init {
        /// Letters, digits, `-`, `_` and `.`. It cannot be changed later
        name: SiteName,
        #[command(flatten)]
        options: NewSite,
    },
    /// Print a token with which one new site can join
    #[command(after_help = "Example:
  gridlore invite nancy --expires 2d")]
    Invite {
        /// The name that the new site will have
        name: SiteName,
        /// How long the token is good for
        #[arg(long, default_value = "7d", value_parser = parse_duration, value_name = "TIME")]
        expires: Duration,
    },
    /// Make a site on this host from an invitation
    #[command(after_help = "Examples:
  gridlore join TOKEN
  gridlore join - --client --home lyon < token.txt")]
    Join {
        /// What `gridlore invite` printed, or `-` to read it from standard input
        token: String,
        /// Join as a laptop does: offer no machine, and hold nothing for others
        #[arg(long)]
        client: bool,
        /// The member that keeps the jobs that are submitted here
        #[arg(long, value_name = "SITE")]
        home: Option<SiteName>,
        #[command(flatten)]
        options: NewSite,
    },
    /// Run the site's peer, until it is interrupted
    Node,
    /// Report on the site's peer
    Info,
    /// Check the site's set-up and connections, and say how to fix what is wrong
    Doctor,
    /// Make another site an admin, who can invite, promote and revoke
    Promote { name: SiteName },
    /// Put a site out of the federation, for good
    Revoke {
        name: SiteName,
        /// Cancel the invitation of a site that has not joined
        #[arg(long)]
        invitation: bool,
    },
    /// Let other sites' users run jobs here
    #[command(after_help = "Example:
  gridlore allow nancy ada@oslo")]
    Allow {
        /// SITE, USER@SITE, or '*' for every member
        #[arg(required = true)]
        guests: Vec<Guests>,
    },
    /// Take back what `allow` gave
    Deny {
        #[arg(required = true)]
        guests: Vec<Guests>,
    },
    /// Stop the jobs of some users or sites now, and take no more of them
    #[command(after_help = "Example:
  gridlore ban ada@oslo")]
    Ban {
        /// SITE, USER@SITE, or '*' for everyone
        #[arg(required = true)]
        who: Vec<Guests>,
    },
    /// Lift a ban
    Unban {
        #[arg(required = true)]
        who: Vec<Guests>,
    },
    /// Start no more jobs on some machines, such as gpu[01-04]
    #[command(after_help = "Example:
  gridlore drain 'gpu[01-04]'")]
    Drain {
        #[arg(required = true)]
        machines: Vec<String>,
    },
    /// Put drained machines back to use
    Undrain {
        #[arg(required = true)]
        machines: Vec<String>,
    },
    /// Start no more guests' jobs here, or with --now take the machine back from them
    #[command(after_help = "Example:
  gridlore pause --now --for 4h")]
    Pause {
        /// Also stop those that are running. They queue again elsewhere
        #[arg(long)]
        now: bool,
        /// End the pause by itself after this long [default: at `resume`]
        #[arg(long = "for", value_parser = parse_duration, value_name = "TIME")]
        lasting: Option<Duration>,
        /// How long they have between SIGTERM and SIGKILL [default: 30s]
        #[arg(long, requires = "now", value_parser = parse_duration, value_name = "TIME")]
        grace: Option<Duration>,
    },
    /// End a pause
    Resume,
    /// Leave the federation, for good
    Leave {
        /// This site's name, to confirm
        name: SiteName,
    },
    /// Add descriptions, or replace those of the same file names
    #[command(after_help = "Examples:
  gridlore load inventory.csv terms.ttl
  gridlore load /etc/slurm/slurm.conf")]
    Load {
        /// RDF, spreadsheets, slurm.conf, or listings from Slurm, HTCondor, Kubernetes, PBS, GLUE2, hwloc or Grid'5000; or folders of them
        #[arg(required_unless_present = "host")]
        paths: Vec<PathBuf>,
        /// Describe this host again, after `unload host`
        #[arg(long)]
        host: bool,
    },
    /// Remove a description, by its file's or folder's name
    Unload { name: String },
    /// Print the machines that `load` would read, or what a batch script asks for
    #[command(after_help = "Examples:
  gridlore inspect inventory.csv
  gridlore inspect job.sbatch")]
    Inspect {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Find machines by meaning, or groups of them by how they are connected
    #[command(after_help = "Examples:
  gridlore find 'gpus >= 4 and gpu is Ampere+ and network is InfiniBand'
  gridlore find '(cpu is zen3+ or cpu has avx512f) and memory >= 256GiB'
  gridlore find --free 'gpu is Ampere+' --gpus 2 --time 4h
  gridlore find --why lyon:BigMemory
  gridlore find --request training.toml")]
    Find(Find),
    /// Browse and search the terms that queries can use
    #[command(after_help = "Examples:
  gridlore terms Ampere
  gridlore terms lyon:")]
    Terms {
        /// A term, a word to search for, or `SITE:` for that site's terms
        text: Option<String>,
    },
    /// Query the global knowledge base with SPARQL 1.1
    #[command(after_help = "Example:
  gridlore sparql 'SELECT ?name { ?m gl:name ?name ; gl:gpu [ a gl:Ampere ] }'")]
    Sparql(Sparql),
    /// Run a job, show its output, and exit with its status
    #[command(after_help = "Examples:
  gridlore run --where 'gpu is Ampere+' --gpus 1 --time 10m -- nvidia-smi
  gridlore run --machines 6 --span-sites -- sh -c 'echo $GRIDLORE_RANK of $GRIDLORE_HOSTS'
  gridlore run --array 100 --retries 2 -- sh -c 'echo $GRIDLORE_INDEX'")]
    Run(Job),
    /// Queue a command or a batch script, and print its id
    #[command(after_help = "Examples:
  gridlore submit --gpus 1 --time 20h --input . --checkpoint runs -- uv run train.py
  gridlore submit job.sbatch")]
    Submit(Job),
    /// Show each site's use, queue and prices
    Sites,
    /// Show use and balances, by site and by user
    #[command(after_help = "Example:
  gridlore ledger --csv receipts.csv")]
    Ledger {
        /// Write every receipt as CSV, to this file or to standard output
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
        csv: Option<PathBuf>,
    },
    /// List the jobs that were submitted here, wherever their homes are
    Jobs {
        /// List all that have ended, and not only the last 20
        #[arg(long)]
        all: bool,
    },
    /// Report on a job, or on a task of an array such as lyon-12_7
    Status {
        /// A job, such as lyon-12, or a workflow, such as lyon-w3
        id: String,
    },
    /// Wait for a job to end, and exit with 0 if it succeeded
    Wait {
        /// A job, such as lyon-12, or a workflow, such as lyon-w3
        id: String,
    },
    /// Print a job's output
    #[command(after_help = "Examples:
  gridlore logs -f lyon-12
  gridlore logs lyon-w3/align")]
    Logs {
        /// A job, such as lyon-12, or a workflow, such as lyon-w3
        id: String,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Bring the outputs of a job that has ended into this folder
    Fetch {
        /// A job, such as lyon-12, or a workflow, such as lyon-w3
        id: String,
    },
    /// Copy a file or a folder out of a job: as it is now, or else from its outputs or its checkpoint
    #[command(after_help = "Example:\n  gridlore cp lyon-12:runs/loss.csv .")]
    Cp {
        #[arg(value_name = "ID:PATH", value_parser = job::source)]
        source: (String, String),
        /// A folder to put it in, or a new name
        #[arg(default_value = ".")]
        target: PathBuf,
        /// Of a job on several machines
        #[arg(long, default_value_t = 0, value_name = "N")]
        rank: u32,
    },
    /// Run a command in the sandbox of a running job, and exit with its status
    #[command(after_help = "Example:\n  gridlore exec lyon-12 -- nvidia-smi")]
    Exec {
        id: String,
        /// Of a job on several machines
        #[arg(long, default_value_t = 0, value_name = "N")]
        rank: u32,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Stop a job, or take it out of the queue
    Cancel {
        /// A job, such as lyon-12, or a workflow, such as lyon-w3
        id: String,
    },
    /// Open the site's web page, signed in as you
    Web {
        /// Only print its address
        #[arg(long)]
        no_open: bool,
    },
    /// Make and revoke your tokens for HTTP and LDAP
    #[command(subcommand)]
    Token(Token),
    /// Print completions for a shell
    #[command(
        after_help = "Example:\n  gridlore completions bash > ~/.local/share/bash-completion/completions/gridlore"
    )]
    Completions { shell: clap_complete::Shell },
    /// Print a manual page
    #[command(
        after_help = "Examples:\n  gridlore man run | man -l -\n  gridlore man --into ~/.local/share/man/man1"
    )]
    Man {
        /// Such as `run`, or `workflow plan`
        command: Vec<String>,
        /// Write a page for each command into this folder
        #[arg(long, value_name = "FOLDER")]
        into: Option<PathBuf>,
    },
    /// Plan and run graphs of tasks
    #[command(subcommand)]
    Workflow(Workflow),
    /// Run a federation on this host
    #[command(subcommand)]
    Testnet(Testnet),
    /// Simulate a federation
    #[command(subcommand)]
    Sim(Sim),
    #[command(hide = true, name = gridlore_service::SUPERVISOR)]
    Supervise,
    #[command(hide = true, name = gridlore_service::sparql::WORKER)]
    SparqlWorker,
    #[command(hide = true, name = gridlore_service::slurm::PILOT)]
    Pilot {
        folder: PathBuf,
        #[arg(value_parser = parse_duration)]
        patience: Duration,
    },
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token, which acts as you
    #[command(after_help = "Example:
  token=$(gridlore token create grafana --read-only)")]
    Create {
        /// To know it by
        name: Option<String>,
        /// It can change nothing
        #[arg(long)]
        read_only: bool,
        /// How long it is good for [default: until it is revoked]
        #[arg(long, value_parser = parse_duration, value_name = "TIME")]
        expires: Option<Duration>,
    },
    /// List your tokens, or as the admin everyone's
    List,
    /// End a token, by its name or by the id that `list` shows
    Revoke { id: String },
}

#[derive(Args)]
pub struct NewSite {
    /// Where to listen for other sites [default: port 7468 on every address]
    #[arg(long, value_name = "IP:PORT")]
    pub listen: Option<SocketAddr>,
    /// What other sites should dial [default: this host's addresses]
    #[arg(long, value_name = "HOST:PORT", value_parser = check_address)]
    pub advertise: Vec<String>,
}
