//! What can be asked of a site, and what it answers. Each request type names its reply.

mod tokens;
mod workflows;

pub use tokens::*;
pub use workflows::*;

use gridlore_discovery::{Coverage, Stamp, TraceStep};
use gridlore_formats::{Problem, Source};
use gridlore_knowledge::{sparql::Form, terms::Entry};
use gridlore_model::{
    SiteName, UserName,
    explain::Explanation,
    fit::Degree,
    job::{Chunk, Ending, JobId, Launch, Resources, Tree, Usage},
    money::{Credits, PriceList, Rate},
    policy::Guests,
    shape::Shapes,
    why::Chain,
};
use gridlore_scheduler::{Appraisal, CreditLimits, Load as Use, Placement, Wishes, ledger};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use smol_str::SmolStr;
use std::time::{Duration, SystemTime};

/// The version of what is said over the site's socket.
pub const FORMAT: u8 = 1;

pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! calls {
    ($($request:ident => $reply:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum Request { $($request($request),)* }

        $(impl Call for $request { type Reply = $reply; }
        impl From<$request> for Request {
            fn from(request: $request) -> Self { Self::$request(request) }
        })*
    };
}

calls! {
    GetInfo => Info,
    Settle => Info,
    Impair => (),
    Invite => String,
    Promote => (),
    Revoke => (),
    Examine => Vec<Finding>,
    SetGuests => Vec<Guests>,
    Load => Loaded,
    Unload => Loaded,
    Find => Answer,
    FindFree => Answer,
    FindGroups => GroupsAnswer,
    ListSites => Sites,
    Terms => TermsAnswer,
    Sparql => SparqlAnswer,
    Submit => Submitted,
    ListJobs => Jobs,
    Exec => ExecOutput,
    ListFiles => Outputs,
    Pause => Paused,
    Appraise => Appraisals,
    GetAccounts => Accounts,
    ListReceipts => Receipts,
    GetJob => JobStatus,
    Attach => (),
    Cancel => JobStatus,
    ReadOutput => Output,
    Missing => Vec<bool>,
    Deposit => (),
    ListOutputs => Outputs,
    Bring => Option<u64>,
    ReadChunks => Vec<ByteBuf>,
    SetBanned => Vec<Guests>,
    SetDrained => Vec<String>,
Leave => (),
CreateToken => (Token, String),
    ListTokens => Vec<Token>,
    RevokeToken => (),
    Survey => Surveyed,
    StartWorkflow => WorkflowStatus,
    GetWorkflow => WorkflowStatus,
    CancelWorkflow => WorkflowStatus,
    ListWorkflows => Vec<WorkflowStatus>,
}

impl Request {
    /// Whether only the account that owns the site, or root, may ask it.
    pub fn is_for_admins(&self) -> bool {
        matches!(
            self,
            Self::Settle(_)
                | Self::Impair(_)
                | Self::Invite(_)
                | Self::Promote(_)
                | Self::Revoke(_)
                | Self::Examine(_)
                | Self::SetGuests(_)
                | Self::SetBanned(_)
                | Self::SetDrained(_)
                | Self::Leave(_)
                | Self::Load(_)
                | Self::Unload(_)
        )
    }
}

#[derive(Serialize, Deserialize)]
pub struct GetInfo;

/// Waits a moment for the site to derive and publish all that is outstanding.
#[derive(Serialize, Deserialize)]
pub struct Settle;

/// In a testnet, delays this site's messages to some others, or with `None` loses them.
#[derive(Serialize, Deserialize)]
pub struct Impair(pub Vec<(SiteName, Option<Duration>)>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    pub name: SiteName,
    pub federation: String,
    pub addresses: Vec<String>,
    pub http: Option<String>,
    pub ldap: String,
    pub members: Vec<SiteName>,
    pub admins: Vec<SiteName>,
    /// It has this site too, once a member has turned it away.
    pub revoked: Vec<SiteName>,
    pub connected: usize,
    pub machines: u64,
    /// Each source, or folder of sources, and how many files it has.
    pub sources: Vec<(String, usize)>,
    pub guests: Vec<Guests>,
    pub banned: Vec<Guests>,
    /// As host lists, with those that Slurm has out of use.
    pub drained: Vec<String>,
    /// Why no guest starts.
    pub pause: Option<String>,
    /// What others are using of the host.
    pub outside: Vec<String>,
    pub is_client: bool,
    pub confinement: Result<(), String>,
    pub running_jobs: usize,
    /// Whose those are.
    pub users: std::collections::BTreeSet<UserName>,
    pub stored_bytes: u64,
    pub sent_bytes: u64,
    pub stamp: Stamp,
    pub published: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Invite {
    pub name: SiteName,
    pub valid_for: Duration,
}

/// Makes a member an admin.
#[derive(Serialize, Deserialize)]
pub struct Promote(pub SiteName);

#[derive(Serialize, Deserialize)]
pub struct Revoke {
    pub name: SiteName,
    /// Whether the name may be one that has not joined.
    pub invitation: bool,
}

/// Checks a running peer's set-up and connections.
#[derive(Serialize, Deserialize)]
pub struct Examine;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub says: String,
    pub fix: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SetGuests {
    pub allow: Vec<Guests>,
    pub deny: Vec<Guests>,
}

#[derive(Serialize, Deserialize)]
pub struct Load(pub Vec<Source>);

/// Names a source, or a folder that sources were found in.
#[derive(Serialize, Deserialize)]
pub struct Unload(pub String);

#[derive(Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub added: usize,
    /// The sources that were replaced or removed.
    pub dropped: Vec<String>,
    /// The site's machines now.
    pub machines: u64,
    pub warnings: Vec<Problem>,
    /// False if the peer is not running.
    pub published: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Find {
    pub condition: String,
    pub limit: Option<u64>,
    pub why: bool,
    pub trace: bool,
}

/// Asks the owners when each matching machine could start a job of the caller's.
#[derive(Serialize, Deserialize)]
pub struct FindFree {
    pub condition: String,
    pub limit: Option<u64>,
    /// What is not given is the least that the condition asks for.
    pub resources: Resources,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Free {
    pub starts_in: Duration,
    pub cores: u32,
    pub gpus: u32,
}

#[derive(Serialize, Deserialize)]
pub struct ListSites;

#[derive(Debug, Serialize, Deserialize)]
pub struct Sites {
    pub coverage: Coverage,
    pub sites: Vec<SiteState>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SiteState {
    pub name: SiteName,
    /// How many machines it describes, and whether it takes the caller's jobs. `None` if it is absent.
    pub offer: Option<(u64, bool)>,
    /// `None` if it did not answer.
    pub load: Option<Use>,
    pub prices: PriceList,
}

impl SiteState {
    pub fn state(&self) -> &'static str {
        match (&self.offer, &self.load) {
            (_, Some(_)) => "up",
            (Some(_), None) => "unreachable",
            (None, None) => "absent",
        }
    }
}

/// Shapes, with what is said of each.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Matches {
    pub shapes: Shapes,
    pub about: Vec<Match>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub site: SiteName,
    pub degree: Option<Degree>,
    pub why: Vec<Chain>,
    pub free: Option<Free>,
}

impl Match {
    pub fn at(site: SiteName) -> Self {
        Self { site, degree: None, why: Vec::new(), free: None }
    }
}

impl Matches {
    pub fn iter(&self) -> impl Iterator<Item = (&Match, &gridlore_model::Shape)> {
        self.about.iter().zip(&self.shapes.0)
    }

    pub fn push(&mut self, about: Match, shape: gridlore_model::Shape) {
        self.about.push(about);
        self.shapes.0.push(shape);
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub coverage: Coverage,
    pub total: u64,
    pub peers_asked: usize,
    /// Best fit first.
    pub matches: Matches,
    pub unknown: Vec<Unknown>,
    /// Of a search for free machines: those that match, but could not run the caller's job.
    pub unusable: u64,
    /// Given when nothing matches.
    pub explanation: Option<Explanation>,
    pub trace: Option<Vec<TraceStep>>,
}

/// Machines that are left out only because their sites do not state what a clause asks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unknown {
    pub clause: String,
    pub machines: u64,
    pub examples: Vec<(SiteName, SmolStr)>,
}

#[derive(Serialize, Deserialize)]
pub struct FindGroups {
    pub request: Source,
    pub within: Duration,
    pub trace: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupsAnswer {
    pub coverage: Coverage,
    pub peers_asked: usize,
    /// Empty unless all were found.
    pub groups: Vec<(String, Matches)>,
    pub reason: Option<String>,
    pub explanation: Option<Explanation>,
    pub trace: Option<Vec<TraceStep>>,
}

#[derive(Serialize, Deserialize)]
pub struct Terms(pub String);

#[derive(Debug, Serialize, Deserialize)]
pub struct TermsAnswer {
    pub coverage: Coverage,
    pub entries: Vec<Entry>,
    /// Whether the text named these terms, rather than being found in them.
    pub named: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sparql {
    pub query: String,
    pub local: bool,
    pub within: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SparqlAnswer {
    pub coverage: Coverage,
    /// The sites whose descriptions were fetched.
    pub read: Vec<SiteName>,
    pub form: Form,
    #[serde(with = "serde_bytes")]
    pub body: Vec<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Machines {
    Alike {
        condition: Option<String>,
        count: u32,
        may_span: bool,
        /// A script's `--constraint`: all of these, each of which is any of some features.
        features: Vec<Vec<String>>,
    },
    /// A request for groups.
    Groups(Source),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submit {
    /// The member that is to keep the job, if not the usual one.
    pub home: Option<SiteName>,
    pub no_restart: bool,
    pub wishes: Wishes,
    pub machines: Machines,
    /// Of each machine.
    pub resources: Resources,
    pub limit: Duration,
    pub launch: Launch,
    pub array: Option<u32>,
    /// The most tasks that may run at once.
    pub throttle: Option<u32>,
    pub retries: u32,
    pub begin: Duration,
    /// Whether the job is cancelled when this connection closes.
    pub attached: bool,
}

impl Submit {
    pub fn plain(
        machines: Machines,
        resources: Resources,
        limit: Duration,
        launch: Launch,
    ) -> Self {
        let (home, no_restart, wishes, array, throttle, retries, begin, attached) =
            Default::default();
        Self {
            home,
            no_restart,
            wishes,
            machines,
            resources,
            limit,
            launch,
            array,
            throttle,
            retries,
            begin,
            attached,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Submitted {
    pub id: JobId,
    pub machines: u32,
    pub notes: Vec<String>,
}

/// The caller's newest jobs, and all of them that have not ended. An admin sees everyone's.
#[derive(Serialize, Deserialize)]
pub struct ListJobs {
    pub most_ended: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Jobs {
    pub jobs: Vec<JobStatus>,
    pub gaps: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GetJob {
    pub id: String,
    /// Waits a few seconds for the job to end.
    pub wait: bool,
}

/// Has the job cancelled when this connection closes.
#[derive(Serialize, Deserialize)]
pub struct Attach(pub String);

#[derive(Serialize, Deserialize)]
pub struct Cancel(pub String);

/// How many of an array's tasks are in each state.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tasks {
    pub total: u32,
    pub queued: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub lost: u32,
    pub cancelled: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    /// Of the job, or of one task of an array.
    pub id: String,
    pub user: UserName,
    pub command: Vec<String>,
    pub condition: String,
    pub machines: u32,
    pub resources: Resources,
    pub limit: Duration,
    /// The retries that it has used, and those that each task may.
    pub retries: [u32; 2],
    pub tasks: Option<Tasks>,
    /// Of an array, the first and last of each range of tasks that failed or were lost.
    pub failures: Vec<(u32, u32)>,
    /// Of a task, how many shared its batch, whose times it has.
    pub batch: u32,
    /// Where its last attempt is, or for an array its latest tasks.
    pub sites: Vec<SiteName>,
    /// Of its last attempt, in order. An array has none.
    pub ranks: Vec<(SiteName, Placement)>,
    pub submitted: SystemTime,
    pub expected_start: Option<SystemTime>,
    pub started: Option<SystemTime>,
    pub ended: Option<(SystemTime, Ending)>,
    pub reason: Option<String>,
    /// So far, over all its attempts.
    pub cost: Credits,
    /// Of its last attempt.
    pub rate: Option<Rate>,
    pub budget: Option<Credits>,
    pub deadline: Option<SystemTime>,
    /// How often a site has taken its machine back.
    pub preemptions: u32,
    pub checkpoint: Option<Checkpoint>,
    /// Of the ranks whose sites have said, by their numbers.
    pub usage: Vec<(u32, Usage)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub folder: String,
    /// When its home last got it, and its size.
    pub saved: Option<(SystemTime, u64)>,
    /// Why it is not being saved.
    pub trouble: Option<String>,
}

impl JobStatus {
    pub fn ending(&self) -> Option<&Ending> {
        self.ended.as_ref().map(|(_, ending)| ending)
    }

    /// Whether it has missed its deadline, if it has one.
    pub fn is_late(&self) -> Option<bool> {
        Some(self.deadline? < self.ended.as_ref().map_or(SystemTime::now(), |(at, _)| *at))
    }

    pub fn state(&self) -> &'static str {
        self.ending()
            .map_or(if self.started.is_some() { "running" } else { "queued" }, Ending::state)
    }
}

/// How far a job's output has been read. Attempts are read one after another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cursor {
    pub attempts: usize,
    /// For each site of the next attempt, in standard output and standard error.
    pub offsets: Vec<[u64; 2]>,
}

#[derive(Serialize, Deserialize)]
pub struct ReadOutput {
    pub id: String,
    pub cursor: Cursor,
    /// Waits a moment for more, if there is none yet.
    pub follow: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Output {
    pub streams: [ByteBuf; 2],
    pub cursor: Cursor,
    /// What was passed over because a site cannot give it.
    pub gaps: Vec<String>,
    /// Whether there is nothing more. To a reader that follows, that the job has ended.
    pub is_done: bool,
}

/// Asks which of these the store of a job's home lacks for the caller.
#[derive(Serialize, Deserialize)]
pub struct Missing(pub Option<SiteName>, pub Vec<Chunk>);

/// Puts chunks of the caller's inputs into the store of a job's home.
#[derive(Serialize, Deserialize)]
pub struct Deposit(pub Option<SiteName>, pub Vec<ByteBuf>);

#[derive(Serialize, Deserialize)]
pub struct ListOutputs(pub String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outputs {
    /// The paths that the job asked for.
    pub paths: Vec<String>,
    /// What each task or rank left: a label for it, the site that has it, and the files.
    pub trees: Vec<(String, SiteName, Tree)>,
    pub notes: Vec<String>,
    pub gaps: Vec<String>,
}

/// Copies a job's outputs from `site` to this one for a moment, past the first `done` bytes.
/// The reply is how many are done then, or `None` once all are.
#[derive(Serialize, Deserialize)]
pub struct Bring {
    pub id: String,
    pub site: SiteName,
    pub tree: Tree,
    pub done: u64,
}

/// Reads chunks of a job's outputs from the site's store.
#[derive(Serialize, Deserialize)]
pub struct ReadChunks {
    pub id: String,
    pub chunks: Vec<Chunk>,
}

/// Adds these to the banned, or with `false` takes them off.
#[derive(Serialize, Deserialize)]
pub struct SetBanned(pub Vec<Guests>, pub bool);

/// Drains the machines of some host lists, or with `false` puts them back to use.
#[derive(Serialize, Deserialize)]
pub struct SetDrained(pub Vec<String>, pub bool);

#[derive(Serialize, Deserialize)]
pub struct Leave;

/// Runs a command in a running job's sandbox, or goes on reading its output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exec {
    pub id: String,
    pub rank: u32,
    /// Chosen by the caller, so that asking again runs nothing again.
    pub number: u64,
    pub command: Vec<String>,
    /// Once it has begun, in which attempt.
    pub attempt: Option<u32>,
    pub offsets: [u64; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecOutput {
    pub attempt: u32,
    pub streams: [ByteBuf; 2],
    pub ending: Option<Ending>,
}

/// Asks where a path of a job may be: in its working folder while it runs, and else in its outputs or its checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListFiles {
    pub id: String,
    pub rank: u32,
    pub path: String,
    /// Chosen by the caller, so that asking again reads nothing again.
    pub number: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Pause {
    Begin {
        lasting: Option<Duration>,
        /// Whether the guests that are running must go.
        is_now: bool,
        grace: Option<Duration>,
    },
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Paused {
    pub reason: Option<String>,
    pub until: Option<SystemTime>,
    /// How many guests' jobs are running, and how long they have if they must go.
    pub guests: usize,
    pub grace: Option<Duration>,
}

/// Asks what would become of a job, and submits nothing.
#[derive(Serialize, Deserialize)]
pub struct Appraise(pub Submit);

#[derive(Debug, Serialize, Deserialize)]
pub struct Appraisals {
    /// Best first.
    pub offers: Vec<Appraisal>,
    pub machines: u32,
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GetAccounts;

#[derive(Debug, Serialize, Deserialize)]
pub struct Accounts {
    pub site: SiteName,
    /// Whether they are everyone's, and not only the caller's.
    pub is_whole: bool,
    pub accounts: Vec<(ledger::Parties, ledger::Account)>,
    /// Each bill that its home has not answered.
    pub unconfirmed: Vec<(SiteName, Credits)>,
    pub limits: CreditLimits,
}

#[derive(Serialize, Deserialize)]
pub struct ListReceipts {
    /// Empty for the first page.
    pub after: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Receipts {
    pub entries: Vec<(SystemTime, ledger::Entry)>,
    pub next: Option<String>,
}
