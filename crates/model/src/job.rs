//! What the scheduler, the executor and the interfaces say about jobs.

use crate::{
    Expr, Op, PartKind, SiteName, Test, UserName, Value,
    explain::Clause,
    term::gl,
    units::{Quantity, format_duration, format_size},
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{fmt, time::Duration};

pub const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(3600);
pub const MAX_TIME_LIMIT: Duration = Duration::from_secs(366 * 86_400);
/// The most that a job's command and environment may hold.
pub const MAX_LAUNCH_BYTES: usize = 1 << 20;
/// How long a job has between SIGTERM and SIGKILL. Calendars allow for it.
pub const GRACE: Duration = Duration::from_secs(3);

/// A batch of an array's tasks starts no further task after this long. Calendars allow for it.
pub const BATCH_WINDOW: Duration = Duration::from_secs(1);
pub const MAX_BATCH: u32 = 1024;
pub const MAX_ARRAY: u32 = 1_000_000;
pub const MAX_MACHINES: u32 = 4096;
pub const MAX_RETRIES: u32 = 100;
pub const MAX_DATA_SETS: usize = 32;

/// Written `lyon-12`: the twelfth job submitted at lyon.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId {
    pub home: SiteName,
    pub number: u64,
}

impl JobId {
    /// Reads an id, or a bare number as one of `home`'s.
    pub fn parse(text: &str, home: &SiteName) -> Option<Self> {
        let (site, number) = text.trim().rsplit_once('-').unwrap_or((home.as_str(), text.trim()));
        Some(Self { home: site.parse().ok()?, number: number.parse().ok()? })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.home, self.number)
    }
}

/// One grant of a job, or of a batch of an array's tasks. It is started at most once, anywhere.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobId,
    pub number: u32,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)
    }
}

/// What a job needs of one machine. What is `None` is its share of the machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Resources {
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub gpus: u32,
    /// Bytes of scratch space.
    pub disk: u64,
    /// Whether it takes all the cores, and so has the machine to itself.
    pub exclusive: bool,
}

impl Resources {
    /// The conditions that a machine must meet to have these.
    pub fn clauses(&self) -> Vec<Clause> {
        let at_least = |property, amount| Expr::compare(property, Op::Ge, Value::Number(amount));
        let gpus = (self.gpus > 0).then(|| {
            Clause::plain(
                format!("--gpus {}", self.gpus),
                Expr::Test(Test::Gpus(Op::Ge, self.gpus)),
            )
        });
        // Any machine has one core, whether or not its site says so.
        let cores = self.cores.filter(|cores| *cores > 1).map(|cores| {
            Clause::plain(format!("--cores {cores}"), at_least(gl::CORES, cores.into()))
        });
        let memory = self.memory.map(|bytes| Clause {
            quantity: Some(Quantity::Size),
            ..Clause::plain(
                format!("--memory {}", format_size(bytes)),
                at_least(gl::MEMORY, bytes as f64),
            )
        });
        let disk = (self.disk > 0).then(|| {
            let scratch = Expr::part(PartKind::Scratch, at_least(gl::SIZE, self.disk as f64));
            Clause::plain(
                format!("--disk {}", format_size(self.disk)),
                Expr::any([at_least(gl::DISK, self.disk as f64), scratch.apart()]),
            )
        });
        [gpus, cores, memory, disk].into_iter().flatten().collect()
    }
}

/// Some machines that are asked alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Demand {
    /// Empty unless the job has named groups.
    pub group: SmolStr,
    pub machines: u32,
    /// The user's condition, joined with [`Resources::clauses`].
    pub filter: Expr,
    pub resources: Resources,
}

/// What a site needs to know of a job to find it room.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub user: UserName,
    pub demands: Vec<Demand>,
    pub limit: Duration,
}

impl Ask {
    pub fn machines(&self) -> u32 {
        self.demands.iter().fold(0, |sum, demand| sum.saturating_add(demand.machines))
    }
}
/// A piece of a file, by its BLAKE3 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chunk {
    pub hash: [u8; 32],
    pub length: u32,
}

/// Names some files by their content.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tree {
    pub manifest: Vec<Chunk>,
    pub bytes: u64,
}

/// A batch script, and what its `SLURM_*` variables need.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub text: String,
    pub name: String,
    /// How many copies of a command `srun` starts, over all machines.
    pub tasks: u32,
    pub cores_per_task: Option<u32>,
    /// Its array's indexes, as ranges of a first, a last and a step.
    pub indexes: Vec<[u32; 3]>,
}

impl Launch {
    /// What its user calls a task, which in a script's array is Slurm's index.
    pub fn index_of(&self, task: u32) -> u32 {
        self.script.as_ref().and_then(|script| script.indexes().nth(task as usize)).unwrap_or(task)
    }
}

impl Script {
    /// Whether any line but a comment has the word `srun`.
    pub fn calls_srun(&self) -> bool {
        let mut code = self.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        code.any(|line| line.split(|c: char| !c.is_alphanumeric()).any(|word| word == "srun"))
    }

    /// How many indexes it has.
    pub fn count(&self) -> u32 {
        let each = self
            .indexes
            .iter()
            .map(|[first, last, step]| last.saturating_sub(*first) / step.max(&1));
        each.fold(0, |sum: u32, more| sum.saturating_add(more).saturating_add(1))
    }

    pub fn indexes(&self) -> impl Iterator<Item = u32> {
        self.indexes
            .iter()
            .flat_map(|[first, last, step]| (*first..=*last).step_by((*step).max(1) as usize))
    }
}

/// What to run. Only the site that is granted the job sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// With a script, its name and arguments.
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub script: Option<Script>,
    pub inputs: Option<Tree>,
    /// The paths to bring back from its working folder.
    pub outputs: Vec<String>,
    /// The container to run it in, as the job would name it to the runtime. With an empty name it starts its own.
    pub image: Option<String>,
    /// The folder that is kept at its home, and restored for its next attempt.
    pub checkpoint: Option<String>,
    /// The names of the data sets that it reads.
    pub data: Vec<String>,
    /// Further inputs, and folders that are made for it.
    pub loans: Vec<Loan>,
    pub folders: Vec<String>,
    /// Names at the top of its sandbox that lead to those folders of `fs` in its working folder.
    pub volumes: Vec<String>,
}

/// Some files of a tree that a site has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loan {
    pub site: SiteName,
    pub tree: Tree,
    pub paths: Vec<String>,
    /// About how large they are.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signalled(i32),
    TimeLimit(Duration),
    OutOfMemory(u64),
    Cancelled,
    /// The command could not be run. `code` is what a shell would give.
    NotStarted {
        code: i32,
        cause: String,
    },
    /// Its site stopped it, for this reason.
    Evicted(String),
    /// Its site has taken the machine back, which is no fault of the job's.
    Preempted(String),
    /// What became of it is not known.
    Lost(String),
}

impl Ending {
    pub const SUCCESS: Self = Self::Exited(0);

    /// Whether `--retries` applies. A command that cannot be found fails once.
    pub fn may_be_retried(&self) -> bool {
        !matches!(
            self,
            Self::Exited(0) | Self::Cancelled | Self::NotStarted { code: 126 | 127, .. }
        )
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self::Exited(0) => "succeeded",
            Self::Cancelled => "cancelled",
            Self::Lost(_) => "lost",
            _ => "failed",
        }
    }

    /// The status that a shell would report, with `timeout`'s for the time limit.
    pub fn exit_code(&self) -> Option<i32> {
        match self {
            Self::Exited(code) | Self::NotStarted { code, .. } => Some(*code),
            Self::Signalled(signal) => Some(signal.saturating_add(128)),
            Self::TimeLimit(_) => Some(124),
            Self::OutOfMemory(_) => Some(137),
            Self::Cancelled | Self::Evicted(_) | Self::Preempted(_) | Self::Lost(_) => None,
        }
    }

    pub fn reason(&self) -> Option<String> {
        Some(match self {
            Self::Exited(0) => return None,
            Self::Exited(code) => format!("it exited with status {code}"),
            Self::Signalled(signal) => format!("it was killed by signal {signal}"),
            Self::TimeLimit(limit) => format!(
                "it was stopped at its time limit of {}; --time sets that",
                format_duration(*limit)
            ),
            Self::OutOfMemory(limit) => format!(
                "it was stopped at its memory limit of {}; --memory sets that",
                format_size(*limit)
            ),
            Self::Cancelled => "it was cancelled".into(),
            Self::NotStarted { cause, .. }
            | Self::Evicted(cause)
            | Self::Preempted(cause)
            | Self::Lost(cause) => cause.clone(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What one rank of a job is using.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_time: Duration,
    /// Over the last few seconds.
    pub cores: f32,
    pub memory: u64,
    pub peak_memory: u64,
    pub gpus: Vec<GpuUse>,
}

/// `None` is what the driver does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUse {
    pub percent: Option<u8>,
    pub memory: Option<u64>,
}
