//! Jobs whose home is not their user's site: passing that user's requests on, and answering them.
//!
//! Each request carries the user's site's *mandate*, which the home shows wherever it acts for that user.

use crate::{
    Caller, Error, ErrorKind, Peer, Result,
    api::{self, Jobs, ListJobs, Request},
    database::{Batch, Table},
    routing::{self, PeerRequest},
    site::{Site, decode_reply, encode_reply},
};
use gridlore_model::{
    SiteName, UserName,
    job::MAX_TIME_LIMIT,
    text::{did_you_mean, some_of},
    wall_clock,
};
use gridlore_network::LONGEST_CALL;
use gridlore_trust::{Mandate, Signed};
use serde_bytes::ByteBuf;
use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

/// Those that this site holds, by user.
const MANDATES: Table<Signed<Mandate>> = Table::new("mandates");

/// The homes that each account here has used.
const HOMES: Table<BTreeSet<SiteName>> = Table::new("homes");

const DAY: u64 = 86_400;
const MANDATE_DAYS: u64 = 90;

/// So many of a user's jobs at a home fit one message.
const MAX_LISTED: usize = 2000;
const LIST_DEADLINE: Duration = Duration::from_secs(3);

pub struct Homes {
    mandates: Mutex<HashMap<UserName, Signed<Mandate>>>,
    /// On a slow line, several batches of chunks at once would each take longer than a call may.
    upload: tokio::sync::Semaphore,
}

impl Homes {
    pub fn open(site: &Site) -> Result<Self> {
        let held = site
            .database
            .all(&MANDATES)?
            .into_iter()
            .map(|(_, mandate)| (mandate.value.user.clone(), mandate));
        Ok(Self { mandates: Mutex::new(held.collect()), upload: tokio::sync::Semaphore::new(1) })
    }

    pub fn mandate(&self, user: &UserName) -> Option<Signed<Mandate>> {
        crate::lock(&self.mandates).get(user).cloned()
    }
}

/// What tells a request's home.
enum Subject<'a> {
    New(&'a mut Option<SiteName>),
    Job(&'a str),
}

fn subject(request: &mut Request) -> Option<Subject<'_>> {
    Some(match request {
        Request::Submit(api::Submit { home, .. })
        | Request::Appraise(api::Appraise(api::Submit { home, .. }))
        | Request::Missing(api::Missing(home, _))
        | Request::Deposit(api::Deposit(home, _)) => Subject::New(home),
        Request::GetJob(api::GetJob { id, .. })
        | Request::Attach(api::Attach(id))
        | Request::Cancel(api::Cancel(id))
        | Request::ReadOutput(api::ReadOutput { id, .. })
        | Request::ListOutputs(api::ListOutputs(id))
        | Request::ListFiles(api::ListFiles { id, .. })
        | Request::Exec(api::Exec { id, .. })
        | Request::Bring(api::Bring { id, .. })
        | Request::ReadChunks(api::ReadChunks { id, .. }) => Subject::Job(id),
        _ => return None,
    })
}

impl Peer {
    /// Whether `from` is the user's own site, or shows that site's mandate.
    pub(crate) fn is_vouched(
        &self,
        from: &SiteName,
        user: &UserName,
        mandates: &[Signed<Mandate>],
    ) -> bool {
        let is_good = |mandate: &Signed<Mandate>| {
            mandate.user_of(from, &self.network.roster().borrow(), wall_clock().as_secs()).is_some()
        };
        user.site == *from
            || mandates.iter().find(|mandate| mandate.value.user == *user).is_some_and(is_good)
    }

    /// Answers a caller on this host, here or at the job's home.
    pub(crate) async fn route(self: &Arc<Self>, caller: &Caller, mut request: Request) -> Vec<u8> {
        let usual = self.settings.borrow().jobs.home.clone();
        let home = match subject(&mut request) {
            Some(Subject::New(home)) => home.take().or(usual),
            Some(Subject::Job(id)) if api::workflow_id(id).is_some() => None,
            Some(Subject::Job(id)) => {
                id.trim().rsplit_once('-').map_or(usual, |(site, _)| site.parse().ok())
            }
            None => None,
        };
        match home.filter(|home| home != self.name()) {
            Some(home) => self
                .forward(caller, &home, request, LONGEST_CALL)
                .await
                .unwrap_or_else(|error| encode_reply::<api::Attach>(Err(error))),
            None => self.answer(caller, request).await,
        }
    }

    async fn forward(
        self: &Arc<Self>,
        caller: &Caller,
        home: &SiteName,
        mut request: Request,
        within: Duration,
    ) -> Result<Vec<u8>> {
        let roster = self.network.roster().borrow().clone();
        if roster.get(home).is_none() {
            let members = || roster.members().map(|member| member.name().as_str());
            let hint = did_you_mean(home.as_str(), members())
                .unwrap_or_else(|| format!("the members are {}", some_of(members(), 12)));
            return Err(Error::bad_input(format!(
                "no member is called {home}, so it is no job's home; {hint}"
            )));
        }
        // Only a site that the user has chosen gets a mandate, and not one that a mistyped id names.
        if let Some(Subject::Job(id)) = subject(&mut request)
            && !self.homes_of(&caller.user)?.contains(home)
        {
            return Err(Error::bad_input(format!(
                "there is no job {id:?} of yours; `gridlore jobs` lists them"
            )));
        }
        let lasting = match &request {
            Request::Submit(job) => job
                .limit
                .saturating_mul(job.retries.saturating_add(1))
                .saturating_add(job.begin)
                .min(MAX_TIME_LIMIT * 2)
                .as_secs(),
            _ => 0,
        };
        let is_new = matches!(request, Request::Submit(_));
        if is_new {
            self.note_home(&caller.user, home).await?;
        }
        let _turn = if let Request::Deposit(_) = request {
            self.homes.upload.acquire().await.ok()
        } else {
            None
        };
        let mandate = Mandate {
            user: caller.user.clone(),
            home: home.clone(),
            expires: wall_clock().as_secs() + lasting + MANDATE_DAYS * DAY,
        };
        let request =
            PeerRequest::OnBehalf(self.site.identity.key.sign(mandate), Box::new(request));
        loop {
            match routing::call::<Option<ByteBuf>>(&self.network, home, &request, within).await {
                Ok(Some(reply)) => return Ok(reply.into_vec()),
                Ok(None) => {}
                Err(cause) => {
                    let doubt = is_new && cause == gridlore_network::Failure::Silent;
                    let doubt = if doubt {
                        "; `gridlore jobs` will show whether it has the job"
                    } else {
                        ""
                    };
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        format!("cannot reach the job's home, {home}: {cause}{doubt}"),
                    ));
                }
            }
        }
    }

    fn homes_of(&self, user: &UserName) -> Result<BTreeSet<SiteName>> {
        Ok(self.site.database.get(&HOMES, &user.account)?.unwrap_or_default())
    }

    async fn note_home(self: &Arc<Self>, user: &UserName, home: &SiteName) -> Result<()> {
        let (_turn, account) = (self.files.turn(user).await, user.account.clone());
        let mut homes = self.homes_of(user)?;
        if !homes.insert(home.clone()) {
            return Ok(());
        }
        self.blocking(move |peer| {
            peer.site.database.commit(Batch::default().set(&HOMES, account, Some(&homes)))
        })
        .await
    }

    /// With those at the homes that the caller has used.
    pub(crate) async fn list_jobs_everywhere(
        self: &Arc<Self>,
        caller: &Caller,
        ListJobs { most_ended }: ListJobs,
    ) -> Jobs {
        let (mut all, roster) = (
            Jobs { jobs: self.list_jobs(caller, most_ended).await, gaps: Vec::new() },
            self.network.roster().borrow().clone(),
        );
        let homes = self.homes_of(&caller.user).unwrap_or_default();
        let ask = async |home: &SiteName| {
            let reply =
                self.forward(caller, home, ListJobs { most_ended }.into(), LIST_DEADLINE).await?;
            decode_reply::<ListJobs>(&reply)
        };
        for listed in futures::future::join_all(
            homes.iter().filter(|home| roster.get(home).is_some()).map(ask),
        )
        .await
        {
            let Jobs { jobs, gaps } =
                listed.unwrap_or_else(|error| Jobs { jobs: Vec::new(), gaps: vec![error.message] });
            all.jobs.extend(jobs);
            all.gaps.extend(gaps);
        }
        all
    }

    async fn accept_mandate(
        self: &Arc<Self>,
        mandate: Signed<Mandate>,
        is_new: bool,
    ) -> Result<()> {
        let (user, policy, held) =
            (mandate.value.user.clone(), self.policy(), self.homes.mandate(&mandate.value.user));
        let is_listed =
            self.settings.borrow().jobs.home_for.iter().any(|listed| listed.covers(&user));
        if is_new
            && !(policy.admits(self.name(), &user) || (is_listed && policy.ban_on(&user).is_none()))
        {
            return Err(Error::failed(format!(
                "{} does not keep the jobs of {user}; an admin there can run `gridlore allow {}`",
                self.name(),
                user.site
            )));
        }
        if held
            .map_or(is_new, |held| held.value.expires.saturating_add(DAY) < mandate.value.expires)
        {
            let saved = mandate.clone();
            self.blocking(move |peer| {
                peer.site.database.commit(Batch::default().set(
                    &MANDATES,
                    &saved.value.user,
                    Some(&saved),
                ))
            })
            .await?;
            crate::lock(&self.homes.mandates).insert(user, mandate);
        }
        Ok(())
    }

    /// `None` if it takes longer, and is to be asked again.
    pub(crate) async fn answer_on_behalf(
        self: Arc<Self>,
        from: SiteName,
        mandate: Signed<Mandate>,
        mut request: Request,
    ) -> Option<ByteBuf> {
        let caller = Caller { user: mandate.value.user.clone(), is_admin: false };
        let is_submission = matches!(request, Request::Submit(_));
        let answer = async move {
            let is_list = matches!(request, Request::ListJobs(_));
            let is_new = subject(&mut request)
                .map(|subject| matches!(subject, Subject::New(_)))
                .or(is_list.then_some(false));
            let is_job = !matches!(subject(&mut request), Some(Subject::Job(id)) if api::workflow_id(id).is_some());
            let is_valid = is_job
                && caller.user.site == from
                && self.is_vouched(self.name(), &caller.user, std::slice::from_ref(&mandate));
            let accepted = match is_new.filter(|_| is_valid) {
                Some(is_new) => self.accept_mandate(mandate, is_new).await,
                None => Err(Error::failed("that cannot be asked of another site")),
            };
            match (accepted, request) {
                (Err(error), _) => encode_reply::<api::Attach>(Err(error)),
                (_, Request::ListJobs(ListJobs { most_ended })) => {
                    let mut jobs = self.list_jobs(&caller, most_ended.min(MAX_LISTED + 1)).await;
                    let is_cut = jobs.drain(..jobs.len().saturating_sub(MAX_LISTED)).count() > 0;
                    let gaps = Vec::from_iter(is_cut.then(|| {
                        format!("only the last {MAX_LISTED} jobs at {} are listed", self.name())
                    }));
                    encode_reply::<ListJobs>(Ok(Jobs { jobs, gaps }))
                }
                (_, request) => self.answer(&caller, request).await,
            }
        };
        if is_submission { Some(answer.await) } else { routing::within_a_call(answer).await }
            .map(ByteBuf::from)
    }
}
