//! A job's inputs, from the user's command to the job's working folders.
//!
//! Small ones are pulled once the job has its machines. Large ones go first, and the job queues
//! only at the sites that have them: at first as few as can run it, and then one more each minute.

use crate::{
    Context, Peer, Result,
    api::{Deposit, Missing},
    control::Caller,
    transfer::{Files, Reply, Request, unexpected},
};
use gridlore_executor::{NOBODY, remove, working_folder};
use gridlore_model::{SiteName, UserName, job::Tree};
use gridlore_scheduler::{Candidates, Run, Spec};
use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::{Arc, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

const LARGE: u64 = 16 << 20;
const WIDEN_AFTER: Duration = Duration::from_secs(50);
/// Inputs go to more sites than this only if the job needs more.
const MAX_SITES: usize = 8;
const SLICE_DEADLINE: Duration = Duration::from_secs(300);

/// Where one user's large inputs are.
#[derive(Default)]
pub struct Spreading {
    have: BTreeSet<SiteName>,
    failed: BTreeSet<SiteName>,
    /// Where they are going, and how many bytes are there.
    moving: Option<(SiteName, u64)>,
    pub since: Option<Instant>,
}

impl Files {
    pub fn spreading(&self) -> MutexGuard<'_, HashMap<(UserName, Tree), Spreading>> {
        self.spreading.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn news_of(&self, spec: &Spec) -> Option<String> {
        let tree = spec.launch.inputs.clone()?;
        let (bytes, key) = (tree.bytes, (spec.ask.user.clone(), tree));
        let (site, done) = self.spreading().get(&key)?.moving.clone()?;
        Some(format!(
            "its inputs are being copied to {site}, and {}% are there",
            done.min(bytes) / (bytes / 100).max(1)
        ))
    }
}

impl Peer {
    pub(crate) async fn missing(
        self: &Arc<Self>,
        caller: &Caller,
        Missing(chunks): Missing,
    ) -> Result<Vec<bool>> {
        let user = caller.at(self.name());
        self.blocking(move |peer| {
            Ok(chunks.iter().map(|chunk| !peer.files.store.has(&user, chunk)).collect())
        })
        .await
    }

    pub(crate) async fn deposit(
        self: &Arc<Self>,
        caller: &Caller,
        Deposit(bodies): Deposit,
    ) -> Result<()> {
        let chunks = bodies.into_iter().map(|body| (gridlore_files::chunk(&body), body.into_vec()));
        self.store(&caller.at(self.name()), chunks.collect()).await
    }

    pub(crate) async fn require_stored(self: &Arc<Self>, user: UserName, tree: Tree) -> Result<()> {
        self.pull(self.name(), &user, None, &tree).await.doing("take the job's inputs")
    }

    pub(crate) async fn may_have_inputs(
        &self,
        site: &SiteName,
        user: &UserName,
        job: Option<u64>,
    ) -> bool {
        let Some(number) = job else {
            let is_on_way =
                |spreading: &Spreading| spreading.moving.as_ref().is_some_and(|(to, _)| to == site);
            return self
                .files
                .spreading()
                .iter()
                .any(|((owner, _), spreading)| owner == user && is_on_way(spreading));
        };
        let (site, user) = (site.clone(), user.clone());
        let runs_it = move |job: &gridlore_scheduler::Job| {
            let open = job.tries.iter().rev().filter(|tried| tried.ended_at().is_none());
            job.spec().ask.user == user
                && open.flat_map(|tried| &tried.legs).any(|leg| leg.site == site)
        };
        self.scheduling
            .read(move |scheduler, _| scheduler.home().job(number).is_some_and(runs_it))
            .await
    }

    /// Those of a job's candidates that have its inputs. If it `waits`, they may be sent to another.
    pub(crate) fn with_inputs(
        self: &Arc<Self>,
        spec: &Spec,
        all: Candidates,
        waits: bool,
    ) -> Candidates {
        let Some(tree) = spec.launch.inputs.as_ref().filter(|tree| tree.bytes > LARGE) else {
            return all;
        };
        let (key, mut known) = ((spec.ask.user.clone(), tree.clone()), self.files.spreading());
        let spreading = known.entry(key.clone()).or_default();
        let has = |site: &SiteName| site == self.name() || spreading.have.contains(site);
        let ready = Candidates {
            sites: all.sites.iter().filter(|candidate| has(&candidate.site)).cloned().collect(),
            layouts: all
                .layouts
                .iter()
                .filter(|layout| layout.iter().all(|(site, _)| has(site)))
                .cloned()
                .collect(),
        };
        let is_enough = !ready.layouts.is_empty()
            || (!ready.sites.is_empty() && crate::submit::shortfall(spec, &ready).is_none());
        let mut ranked: Vec<_> = all
            .sites
            .iter()
            .filter(|candidate| spec.span.is_some() || candidate.units >= spec.units())
            .collect();
        ranked.sort_by_key(|candidate| (candidate.tier, std::cmp::Reverse(candidate.cores)));
        let sites = ranked
            .into_iter()
            .map(|candidate| &candidate.site)
            .chain(all.layouts.iter().flatten().map(|(site, _)| site));
        let next =
            sites.into_iter().find(|site| !has(site) && !spreading.failed.contains(site)).cloned();
        let has_waited = spreading.since.get_or_insert_with(Instant::now).elapsed() > WIDEN_AFTER;
        let is_due = !is_enough || (has_waited && spreading.have.len() < MAX_SITES);
        match next {
            // Where the copy failed it is tried once more, and then the job ends with the cause.
            None if !is_enough => return all,
            Some(site) if waits && is_due && spreading.moving.is_none() => {
                spreading.moving = Some((site.clone(), 0));
                tokio::spawn(self.clone().stage(site, key));
            }
            _ => {}
        }
        ready
    }

    async fn stage(self: Arc<Self>, site: SiteName, key: (UserName, Tree)) {
        let mut done = 0;
        let outcome = loop {
            let request = Request::Stage { user: key.0.clone(), tree: key.1.clone(), done };
            match self.ask_files(&site, request, SLICE_DEADLINE).await {
                Ok(Reply::Staged(Some(more))) if more > done => done = more,
                Ok(Reply::Staged(None)) => break Ok(()),
                other => break other.and(Err(unexpected())),
            }
            // No job needs them any more.
            let Some(()) = self
                .files
                .spreading()
                .get_mut(&key)
                .map(|spreading| spreading.moving = Some((site.clone(), done)))
            else {
                return;
            };
        };
        let mut known = self.files.spreading();
        let spreading = known.entry(key).or_default();
        (spreading.moving, spreading.since) = (None, Some(Instant::now()));
        outcome
            .as_ref()
            .inspect_err(|error| tracing::warn!("inputs did not reach {site}: {error}"))
            .ok();
        if outcome.is_ok() { &mut spreading.have } else { &mut spreading.failed }.insert(site);
        self.files.staged.notify_one();
    }

    /// Gives each rank its own copy of the inputs, below what will be the attempt's folder.
    pub(crate) async fn place_inputs(self: &Arc<Self>, run: &Run, folder: PathBuf) -> Result<()> {
        let Some(tree) = run.launch.inputs.clone() else { return Ok(()) };
        let (user, job, ranks) = (run.ask.user.clone(), &run.attempt.job, run.placements.len());
        self.pull(&job.home, &user, Some(job.number), &tree).await?;
        let is_confined = run.pilot.is_some() || self.executor.confinement().is_ok();
        let owner = (rustix::process::geteuid().is_root() && is_confined).then_some(NOBODY);
        let unpack = move |peer: &Self| {
            peer.executor.attempts.make_root()?;
            let manifest = peer.files.manifest(&user, &tree)?;
            (0..ranks).map(|position| working_folder(&folder, position)).try_for_each(|work| {
                remove(&work).and_then(|()| std::fs::create_dir_all(&work))?;
                gridlore_files::unpack(&manifest, &work, owner, &mut |chunk| {
                    peer.files.store.get(&user, chunk)
                })
            })
        };
        self.blocking(move |peer| unpack(peer).map_err(crate::transfer::of_disk)).await
    }
}
