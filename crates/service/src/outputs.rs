//! A job's outputs, from its working folders to its home's store, and from there to the user.

use crate::{
    Caller, Context, Error, Peer, Result,
    api::{Bring, ListOutputs, Outputs, ReadChunks},
    status::has_ended,
    transfer::{Reply, Request, unexpected},
};
use futures::{StreamExt, stream};
use gridlore_executor::working_folders;
use gridlore_files::{Origin, pack};
use gridlore_model::{
    SiteName, UserName, codec,
    job::{Attempt, JobId, Tree},
};
use gridlore_scheduler::{Scheduler, Spec, Try};
use serde_bytes::ByteBuf;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

/// For each rank at a site, its files and what was left out.
pub type Left = Vec<(Tree, Vec<String>)>;

pub const FORMAT: u8 = 1;
/// The folder in which a home keeps what each site said was left.
pub const LISTS: &str = "outputs";

const AT_ONCE: usize = 16;

pub fn saved(path: &Path) -> Option<Left> {
    codec::decode(FORMAT, &fs::read(path).ok()?).ok()
}

impl Peer {
    /// Moves the outputs of an attempt that has ended here into the store.
    pub(crate) async fn pack_outputs(
        self: &Arc<Self>,
        attempt: Attempt,
        user: UserName,
        paths: Vec<String>,
    ) -> Result<Left> {
        let _turn = self.files.turn(&attempt).await;
        let work = move |peer: &Self| {
            let attempts = &peer.executor.attempts;
            let folder = attempts.folder(&attempt);
            if let Some(left) = saved(&folder.join("outputs")) {
                return Ok(left);
            } else if !attempts.has_ended(&attempt) {
                return Err(Error::failed("its files are no longer kept"));
            }

            let mut keep = peer.files.adopter(&user);
            let left = working_folders(&folder)
                .map(|work| pack(&work, &paths, Origin::Job, &mut keep))
                .collect::<Result<Left, _>>()
                .doing("read its outputs")?;
            peer.site.folder.write(&folder.join("outputs"), &codec::encode(FORMAT, &left))?;
            attempts.release(&attempt).doing("remove its files").map(|()| left)
        };
        self.blocking(work).await
    }

    pub(crate) async fn left_at(
        self: Arc<Self>,
        site: SiteName,
        attempt: Attempt,
        spec: Arc<Spec>,
    ) -> Result<Left> {
        let (user, paths) = (spec.ask.user.clone(), spec.launch.outputs.clone());
        if site == *self.name() {
            return self.pack_outputs(attempt, user, paths).await;
        }
        let lists: PathBuf = self.site.folder.path().join(LISTS);
        let (list, _turn) =
            (lists.join(format!("{attempt}.{site}")), self.files.turn((&attempt, &site)).await);
        if let Some(left) = saved(&list) {
            return Ok(left);
        }
        let Reply::Outputs(left) =
            self.ask_files(&site, Request::Outputs { attempt, user, paths }).await?
        else {
            return Err(unexpected());
        };
        let _ = fs::create_dir_all(lists)
            .map(|()| self.site.folder.write(&list, &codec::encode(FORMAT, &left)));
        Ok(left)
    }

    /// Fetches an attempt's outputs as soon as it ends, so that they are here if its sites go away.
    pub(crate) async fn bring_home(self: Arc<Self>, attempt: Attempt) {
        let (number, index) = (attempt.job.number, attempt.number as usize - 1);
        let look = move |scheduler: &Scheduler, _| {
            let job = scheduler.home().job(number)?;
            Some((job.spec().clone(), job.tries.get(index)?.legs.clone()))
        };
        let Some((spec, legs)) = self.scheduling.read(look).await else { return };
        for site in legs.into_iter().filter(|leg| leg.started.is_some()).map(|leg| leg.site) {
            for (tree, _) in self
                .clone()
                .left_at(site.clone(), attempt.clone(), spec.clone())
                .await
                .unwrap_or_default()
            {
                let _ = self.pull(&site, &spec.ask.user, None, &tree).await;
            }
        }
    }

    pub(crate) async fn list_outputs(
        self: &Arc<Self>,
        caller: &Caller,
        ListOutputs(id): ListOutputs,
    ) -> Result<Outputs> {
        if crate::api::workflow_id(&id).is_some() {
            return self.workflow_outputs(caller, &id).await;
        }
        let (number, only) = self.job_number(caller, &id).await?;
        let look = move |scheduler: &Scheduler, _| {
            let job = scheduler.home().job(number).filter(|job| has_ended(job, only))?;
            // A task that leaves a file is the last of its batch, and its last attempt counts.
            let mut last: BTreeMap<u32, Try> = BTreeMap::new();
            for tried in job.tries.iter().filter(|tried| tried.started_at().is_some()) {
                let begun = tried.tasks.start..tried.tasks.start + tried.endings().len() as u32;
                last.extract_if(begun.clone(), |_, _| true).for_each(drop);
                last.extend(begun.last().map(|task| (task, tried.clone())));
            }
            last.retain(|task, _| only.is_none_or(|only| only == *task));
            Some((job.spec().clone(), last))
        };
        let (spec, last) = self.scheduling.read(look).await.ok_or(Error::failed(format!(
            "job {id} has not ended; `gridlore wait` waits for it"
        )))?;
        if spec.launch.outputs.is_empty() {
            return Err(Error::bad_input(format!("job {id} was given no --output")));
        }
        let mut asks = Vec::new();
        for (task, tried) in last {
            let (ranks, job) = (tried.ranks(&spec), JobId { home: self.name().clone(), number });
            for leg in tried.legs.iter().filter(|leg| leg.started.is_some()) {
                let task = spec.launch.index_of(task);
                let label = |rank: usize| match (spec.array, ranks.len()) {
                    (None, _) => rank.to_string(),
                    (Some(_), ..=1) => task.to_string(),
                    _ => format!("{task}.{rank}"),
                };
                let labels: Vec<String> =
                    (0..ranks.len()).filter(|rank| ranks[*rank].0 == leg.site).map(label).collect();
                let (site, attempt) =
                    (leg.site.clone(), Attempt { job: job.clone(), number: tried.number });
                let left = self.clone().left_at(site.clone(), attempt, spec.clone());
                asks.push(async move { (site, labels, left.await) });
            }
        }
        let mut outputs = Outputs { paths: spec.launch.outputs.clone(), ..Outputs::default() };
        let mut answers = stream::iter(asks).buffered(AT_ONCE);
        while let Some((site, labels, left)) = answers.next().await {
            for (label, (tree, notes)) in
                labels.into_iter().zip(left.as_ref().cloned().unwrap_or_default())
            {
                outputs.trees.push((label, site.clone(), tree));
                outputs
                    .notes
                    .extend(notes.into_iter().map(|note| format!("an output is left out: {note}")));
            }
            outputs.gaps.extend(left.err().map(|error| format!("outputs are missing: {error}")));
        }
        outputs.gaps.dedup();
        Ok(outputs)
    }

    async fn owner(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<UserName> {
        if crate::api::workflow_id(id).is_some() {
            return self.workflow_owner(caller, id).await;
        }
        let (number, _) = self.job_number(caller, id).await?;
        let owner = self
            .scheduling
            .read(move |scheduler, _| Some(scheduler.home().job(number)?.spec().ask.user.clone()));
        owner.await.ok_or(Error::bad_input("the job is no longer remembered"))
    }

    pub(crate) async fn bring(
        self: &Arc<Self>,
        caller: &Caller,
        Bring { id, site, tree, done }: Bring,
    ) -> Result<Option<u64>> {
        self.pull_some(&site, &self.owner(caller, &id).await?, None, &tree, done).await
    }

    pub(crate) async fn read_chunks(
        self: &Arc<Self>,
        caller: &Caller,
        ReadChunks { id, chunks }: ReadChunks,
    ) -> Result<Vec<ByteBuf>> {
        self.read_stored(self.owner(caller, &id).await?, chunks).await
    }
}
