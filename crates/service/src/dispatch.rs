//! Which part of the peer answers each request.

use crate::{
    Caller, Error, Peer,
    api::{self, Request},
    site::encode_reply,
};
use std::sync::Arc;

/// A `match` that encodes each arm as the reply to its request.
macro_rules! replies {
    ($request:expr, $($name:ident($pattern:pat) => $reply:expr,)*) => {
        match $request {
            $(Request::$name($pattern) => encode_reply::<api::$name>($reply),)*
        }
    };
}

impl Peer {
    pub(crate) async fn answer(self: &Arc<Self>, caller: &Caller, request: Request) -> Vec<u8> {
        if request.is_for_admins() && !caller.is_admin {
            return encode_reply::<api::Attach>(Err(Error::failed(
                "only the account that runs this site, or root, may do that",
            )));
        }
        replies! {
            request,
            GetInfo(_) => Ok(self.info().await),
            Settle(_) => Ok(self.settle().await),
            Impair(impair) => self.impair(&impair),
            Invite(invite) => self.invite(&invite).await,
            Promote(promote) => self.promote(promote).await,
            Revoke(revoke) => self.revoke(revoke).await,
            Examine(_) => Ok(self.examine().await),
            SetGuests(change) => self.set_guests(caller, change).await,
            Load(load) => self.change_knowledge(load.into()).await,
            Unload(unload) => self.change_knowledge(unload.into()).await,
            Find(find) => self.find(find).await,
            FindFree(find) => self.find_free(caller, find).await,
            ListSites(_) => Ok(self.list_sites(caller).await),
            FindGroups(find) => self.find_groups(find).await,
            Terms(terms) => self.terms(terms).await,
            Sparql(query) => self.sparql(query).await,
            Submit(submit) => self.submit(caller, submit).await,
            Attach(api::Attach(id)) => self.job_number(caller, &id).await.map(drop),
            Appraise(job) => self.appraise(caller, job).await,
            GetAccounts(_) => Ok(self.accounts(caller).await),
            ListReceipts(page) => self.receipts(caller, page).await,
            Exec(exec) => self.exec(caller, exec).await,
            ListFiles(list) => self.list_files(caller, list).await,
            Pause(pause) => self.pause(caller, pause).await,
            ListJobs(list) => Ok(self.list_jobs_everywhere(caller, list).await),
            GetJob(get) => self.get_job(caller, get).await,
            Cancel(cancel) => self.cancel(caller, cancel).await,
            Missing(chunks) => self.missing(caller, chunks).await,
            Deposit(chunks) => self.deposit(caller, chunks).await,
            ListOutputs(job) => self.list_outputs(caller, job).await,
            Bring(tree) => self.bring(caller, tree).await,
            ReadChunks(read) => self.read_chunks(caller, read).await,
            SetBanned(change) => self.set_banned(caller, change).await,
            SetDrained(change) => self.set_drained(caller, change).await,
            Survey(kinds) => self.survey(caller, kinds).await,
            StartWorkflow(start) => self.start_workflow(caller, start).await,
            GetWorkflow(get) => self.get_workflow(caller, get).await,
            CancelWorkflow(cancel) => self.cancel_workflow(caller, cancel).await,
            ListWorkflows(_) => self.list_workflows(caller).await,
            CreateToken(new) => self.create_token(caller, new).await,
            ListTokens(_) => self.list_tokens(caller),
            RevokeToken(id) => self.revoke_token(caller, id).await,
            Leave(_) => self.leave(caller).await,
            ReadOutput(read) => self.read_output(caller, read).await,
        }
    }
}
