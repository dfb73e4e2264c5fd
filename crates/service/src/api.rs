//! What can be asked of a site, and what it answers. Each request type names its reply.

mod files;
mod finding;
mod jobs;
mod money;
mod site;
mod tokens;
mod workflows;

pub use files::*;
pub use finding::*;
pub use jobs::*;
pub use money::*;
pub use site::*;
pub use tokens::*;
pub use workflows::*;

use gridlore_model::policy::Guests;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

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
