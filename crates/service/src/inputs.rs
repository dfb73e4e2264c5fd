//! A job's inputs, from the user's command to the job's working folders.
//!
//! Small ones are pulled once the job has its machines. Large ones go first, and the job queues
//! only at the sites that have them: at first as few as can run it, and then one more each minute.

use crate::{
    Caller, Context, Error, ErrorKind, Peer, Result,
    api::{Deposit, Missing},
    transfer::{Files, Reply, Request},
};
use gridlore_executor::{remove, working_folder};
use gridlore_files::Manifest;
use gridlore_model::{SiteName, UserName, job::Tree, money::Credits};
use gridlore_scheduler::{Candidate, Candidates, Preference, Run, Spec};
use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::{Arc, MutexGuard},
    time::{Duration, Instant},
};

const LARGE: u64 = 16 << 20;
const WIDEN_AFTER: Duration = Duration::from_secs(50);
/// Inputs go to more sites than this only if the job needs more.
const MAX_SITES: usize = 8;
/// So many sites are asked about so many of the chunks, and have so long to answer.
const SURVEY: (usize, usize, Duration) = (16, 256, Duration::from_millis(500));

/// Where one user's inputs are.
#[derive(Default)]
pub struct Spreading {
    have: BTreeSet<SiteName>,
    failed: BTreeSet<SiteName>,
    /// About how many bytes some sites lacked when a job was submitted.
    lacks: HashMap<SiteName, u64>,
    /// Where they are going, and how many bytes are there.
    moving: Option<(SiteName, u64)>,
    pub since: Option<Instant>,
}

pub fn note_loans(launch: &gridlore_model::job::Launch, all: &mut Candidates) {
    for Candidate { site, lacks, .. } in all.sites.iter_mut().filter(|_| !launch.loans.is_empty()) {
        *lacks = launch.loans.iter().filter(|loan| loan.site != *site).map(|loan| loan.bytes).sum();
    }
}

impl Files {
    pub fn spreading(&self) -> MutexGuard<'_, HashMap<(UserName, Tree), Spreading>> {
        crate::lock(&self.spreading)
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
        Missing(_, chunks): Missing,
    ) -> Result<Vec<bool>> {
        Ok(self.holds(caller.user.clone(), chunks).await?.into_iter().map(|has| !has).collect())
    }
    pub(crate) async fn deposit(
        self: &Arc<Self>,
        caller: &Caller,
        Deposit(_, bodies): Deposit,
    ) -> Result<()> {
        let chunks = bodies.into_iter().map(|body| (gridlore_files::chunk(&body), body.into_vec()));
        self.store(&caller.user, chunks.collect()).await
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

    /// Asks the likeliest sites how much of a job's inputs they have from earlier jobs.
    pub(crate) async fn survey_inputs(&self, spec: &Spec, candidates: &Candidates) {
        let (Some(tree), user) =
            (spec.launch.inputs.clone().filter(|_| candidates.sites.len() > 1), &spec.ask.user)
        else {
            return;
        };
        let manifest =
            tokio::task::block_in_place(|| self.files.manifest(user, &tree)).unwrap_or_default();
        // Each stands for an equal share of the bytes.
        let (stride, mut before, mut sample) =
            (tree.bytes.div_ceil(SURVEY.1 as u64).max(1), 0, Vec::new());
        for chunk in manifest.chunks() {
            before += u64::from(chunk.length);
            sample.resize(before.div_ceil(stride) as usize, *chunk);
        }
        let mut sites: Vec<_> =
            candidates.sites.iter().filter(|site| site.site != *self.name()).collect();
        sites.sort_by_key(|site| (site.rank(), std::cmp::Reverse(site.cores)));
        let ask = async |site: &SiteName| {
            let request = Request::Holds { user: user.clone(), chunks: sample.clone() };
            let Ok(Some(Reply::Holds(held))) = self.call_files(site, request, SURVEY.2).await
            else {
                return (site.clone(), tree.bytes);
            };
            (
                site.clone(),
                (held.into_iter().filter(|has| !has).count() as u64 * stride).min(tree.bytes),
            )
        };
        let lacks =
            futures::future::join_all(sites.into_iter().take(SURVEY.0).map(|site| ask(&site.site)))
                .await;
        let mut known = self.files.spreading();
        let spreading = known.entry((user.clone(), tree)).or_default();
        spreading
            .have
            .extend(lacks.iter().filter(|(_, bytes)| *bytes == 0).map(|(site, _)| site.clone()));
        spreading.lacks.extend(lacks);
        spreading.since.get_or_insert_with(Instant::now);
    }

    pub(crate) fn note_lacks(&self, spec: &Spec, all: &mut Candidates) {
        note_loans(&spec.launch, all);
        let Some(tree) = &spec.launch.inputs else { return };
        let mut known = self.files.spreading();
        let spreading = known.entry((spec.ask.user.clone(), tree.clone())).or_default();
        for Candidate { site, lacks, .. } in all.sites.iter_mut().filter(|candidate| {
            candidate.site != *self.name() && !spreading.have.contains(&candidate.site)
        }) {
            *lacks = *spreading.lacks.get(site).unwrap_or(&tree.bytes);
        }
    }

    /// A job's candidates, with what each lacks. Of large inputs, only those that have them, and if the job `waits`, they may be sent to another.
    pub(crate) fn with_inputs(
        self: &Arc<Self>,
        spec: &Spec,
        mut all: Candidates,
        waits: bool,
    ) -> Candidates {
        self.note_lacks(spec, &mut all);
        let Some(tree) = spec.launch.inputs.as_ref().filter(|tree| tree.bytes > LARGE) else {
            return all;
        };
        // A job that counts its credits queues nowhere until its inputs are at a site that it would choose.
        let is_thrifty = spec.wishes.prefer == Some(Preference::Cheap);
        let most = spec.wishes.budget.unwrap_or(Credits::UNLIMITED).spread_over(spec.ask.limit);
        let price =
            |candidate: &Candidate| (candidate.rate > most, is_thrifty.then_some(candidate.rate));
        let best = all.sites.iter().filter(|site| !site.is_paused).map(price).min();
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
            || (ready.sites.iter().any(|site| !site.is_paused && Some(price(site)) == best)
                && crate::submit::shortfall(spec, &ready).is_none());
        let mut ranked: Vec<_> = all
            .sites
            .iter()
            .filter(|candidate| spec.span.is_some() || candidate.units >= spec.units())
            .collect();
        ranked.sort_by_key(|candidate| {
            (
                candidate.is_paused,
                price(candidate),
                candidate.rank(),
                std::cmp::Reverse(candidate.cores),
            )
        });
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
        if is_thrifty && !is_enough { Candidates::default() } else { ready }
    }

    async fn stage(self: Arc<Self>, site: SiteName, key: (UserName, Tree)) {
        let request = |done| {
            self.files.spreading().get_mut(&key)?.moving = Some((site.clone(), done));
            Some(Request::Stage { user: key.0.clone(), tree: key.1.clone(), done })
        };
        let outcome = self.push(&site, request).await;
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

    /// Gives each rank its own copy of the inputs and its last checkpoint, below what will be the attempt's folder.
    pub(crate) async fn place_inputs(
        self: &Arc<Self>,
        run: &Run,
        folder: PathBuf,
    ) -> Result<Manifest> {
        let (user, job, launch) = (run.ask.user.clone(), &run.attempt.job, run.launch.clone());
        let checkpoints = self.last_checkpoints(run).await?;
        if checkpoints.iter().flatten().any(|tree| tree.bytes > self.files.store.limit) {
            return Err(Error::new(
                ErrorKind::Incomplete,
                "its checkpoint is larger than `files.cache`",
            ));
        }
        for tree in launch.inputs.iter().chain(checkpoints.iter().flatten()) {
            self.pull(&job.home, &user, Some(job.number), tree).await?;
        }
        let borrowed = self.borrow_all(&launch, &user, job.number).await?;
        let owner = self.job_account(run);
        let unpack = move |peer: &Self| {
            peer.executor.attempts.make_root()?;
            let read =
                |tree: Option<&Tree>| tree.map(|tree| peer.files.manifest(&user, tree)).transpose();
            let mut inputs = read(launch.inputs.as_ref())?.unwrap_or_default();
            inputs.entries.extend(borrowed);
            inputs.check()?;
            for (position, checkpoint) in checkpoints.iter().enumerate() {
                let (work, mut manifest) = (working_folder(&folder, position), inputs.clone());
                if let Some(path) = &launch.checkpoint {
                    manifest.restore(path, read(checkpoint.as_ref())?)?;
                }
                remove(&work).and_then(|()| std::fs::create_dir_all(&work))?;
                gridlore_files::unpack(&manifest, &work, owner, &mut |chunk| {
                    peer.files.store.get(&user, chunk)
                })?;
            }
            Ok(inputs)
        };
        self.blocking(move |peer| unpack(peer).map_err(crate::transfer::of_disk)).await
    }
}
