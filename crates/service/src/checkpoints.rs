//! Checkpoints at a job's home: it keeps the last of each rank, and gives it to the next attempt.

mod sending;

use crate::{
    Context, Error, Peer, Result,
    database::{Batch, Table},
    site::Site,
};
use gridlore_model::{
    SiteName, UserName,
    job::{Attempt, Chunk, Tree},
};
use gridlore_scheduler::{Scheduler, Spec, Time};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::SystemTime,
};

const KEPT: Table<Kept> = Table::new("checkpoints");

/// A job's number, a task and a rank.
type Key = (u64, u32, u32);

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    attempt: Attempt,
    task: u32,
    rank: u32,
    /// By its site's clock. It only orders those of one attempt.
    taken: Time,
    tree: Tree,
}

impl Offer {
    fn key(&self) -> Key {
        (self.attempt.job.number, self.task, self.rank)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Kept {
    offer: Offer,
    user: UserName,
    at: SystemTime,
}

pub struct Checkpoints {
    kept: Mutex<BTreeMap<Key, Kept>>,
    /// Of the attempts that run here.
    senders: Mutex<HashMap<Attempt, Arc<sending::Sender>>>,
}

fn name((job, task, rank): Key) -> String {
    format!("{job}.{task}.{rank}")
}

impl Checkpoints {
    pub fn open(site: &Site) -> Result<Self> {
        let kept = site.database.all(&KEPT)?.into_iter().map(|(_, kept)| (kept.offer.key(), kept));
        Ok(Self { kept: Mutex::new(kept.collect()), senders: Mutex::default() })
    }

    /// By rank.
    pub fn trees(&self, job: u64, task: u32) -> Vec<(u32, Tree)> {
        let kept = crate::lock(&self.kept);
        kept.range((job, task, 0)..=(job, task, u32::MAX))
            .map(|((.., rank), kept)| (*rank, kept.offer.tree.clone()))
            .collect()
    }

    /// When the last came of a job or a task, and the size of all.
    pub fn summary(&self, job: u64, task: Option<u32>) -> Option<(SystemTime, u64)> {
        let kept = crate::lock(&self.kept);
        let all =
            kept.range((job, task.unwrap_or(0), 0)..=(job, task.unwrap_or(u32::MAX), u32::MAX));
        all.map(|(_, kept)| (kept.at, kept.offer.tree.bytes))
            .reduce(|a, b| (a.0.max(b.0), a.1.saturating_add(b.1)))
    }
}

impl Peer {
    /// The job, if `site` is running that task of it. One that the home has given up is not.
    async fn job_running_at(
        &self,
        site: &SiteName,
        attempt: Attempt,
        task: u32,
    ) -> Result<Arc<Spec>> {
        let site = site.clone();
        let look = move |scheduler: &Scheduler, _| {
            let job = scheduler
                .home()
                .job(attempt.job.number)
                .filter(|_| attempt.job.home == *scheduler.home().site())?;
            let tried = job.tries.get((attempt.number as usize).checked_sub(1)?)?;
            let is_there =
                tried.legs.iter().any(|leg| leg.site == site && leg.ended_at().is_none());
            (is_there && tried.tasks.contains(&task) && job.spec().launch.checkpoint.is_some())
                .then(|| job.spec().clone())
        };
        self.scheduling.read(look).await.ok_or(Error::failed("that attempt is over"))
    }

    pub(crate) async fn checkpoints_for(
        &self,
        site: &SiteName,
        attempt: Attempt,
        task: u32,
    ) -> Result<Vec<(u32, Tree)>> {
        let job = attempt.job.number;
        self.job_running_at(site, attempt, task).await.map(|_| self.checkpoints.trees(job, task))
    }

    /// Pulls for a moment. Returns how many bytes are here, or `None` once the checkpoint has replaced the last.
    pub(crate) async fn keep_checkpoint(
        self: &Arc<Self>,
        from: &SiteName,
        offer: Offer,
        done: u64,
    ) -> Result<Option<u64>> {
        let spec = self.job_running_at(from, offer.attempt.clone(), offer.task).await?;
        let (user, key) = (spec.ask.user.clone(), offer.key());
        if offer.rank >= spec.ask.machines() {
            return Err(Error::failed("the job has no such rank"));
        } else if let Some(done) = self.pull_some(from, &user, None, &offer.tree, done).await? {
            return Ok(Some(done));
        }
        // The other site has said how far the transfer was, and the store may have been trimmed since.
        self.pull(from, &user, None, &offer.tree).await?;
        let (_turn, old) =
            (self.files.turn(key).await, crate::lock(&self.checkpoints.kept).get(&key).cloned());
        let order = |offer: &Offer| (offer.attempt.number, offer.taken);
        let save = move |peer: &Self| {
            if old.as_ref().is_none_or(|old| order(&old.offer) < order(&offer)) {
                peer.files.store.sync().doing("save the checkpoint")?;
                let kept = Kept { offer, user, at: SystemTime::now() };
                peer.site.database.commit(Batch::default().set(&KEPT, name(key), Some(&kept)))?;
                old.inspect(|old| {
                    peer.supersede(
                        &spec.ask.user,
                        &old.offer.tree,
                        [Some(&kept.offer.tree), spec.launch.inputs.as_ref()],
                    )
                });
                crate::lock(&peer.checkpoints.kept).insert(key, kept);
            }
            Ok(None)
        };
        self.blocking(save).await
    }

    /// Has what only an old checkpoint needed leave the store before other files do.
    fn supersede(&self, user: &UserName, old: &Tree, needed: [Option<&Tree>; 2]) {
        let chunks = |tree: &Tree| -> Vec<Chunk> {
            self.files
                .manifest(user, tree)
                .unwrap_or_default()
                .chunks()
                .chain(&tree.manifest)
                .copied()
                .collect()
        };
        let (needed, keep) = (
            needed.into_iter().flatten().flat_map(chunks).collect::<HashSet<_>>(),
            self.settings.borrow().files.keep(),
        );
        chunks(old)
            .iter()
            .filter(|chunk| !needed.contains(chunk))
            .for_each(|chunk| self.files.store.demote(user, chunk, keep));
    }

    /// Forgets the old ones of jobs that have ended, and returns those of the other jobs.
    pub(crate) async fn prune_checkpoints(self: &Arc<Self>) -> Result<Vec<(UserName, Tree)>> {
        let jobs: HashSet<u64> =
            crate::lock(&self.checkpoints.kept).keys().map(|(job, ..)| *job).collect();
        let look = move |scheduler: &Scheduler, _| {
            jobs.into_iter()
                .filter(|job| scheduler.home().job(*job).is_none_or(|job| job.has_ended()))
                .collect::<HashSet<_>>()
        };
        let (ended, keep) = (self.scheduling.read(look).await, self.settings.borrow().files.keep());
        let prune = move |peer: &Self| {
            let (mut kept, mut batch) = (crate::lock(&peer.checkpoints.kept), Batch::default());
            let is_old = |key: &Key, kept: &mut Kept| {
                ended.contains(&key.0) && kept.at.elapsed().is_ok_and(|age| age > keep)
            };
            kept.extract_if(.., is_old).for_each(|(key, _)| _ = batch.set(&KEPT, name(key), None));
            let needed = kept.iter().filter(|(key, _)| !ended.contains(&key.0));
            let needed =
                needed.map(|(_, kept)| (kept.user.clone(), kept.offer.tree.clone())).collect();
            drop(kept);
            // With a full disk they are forgotten again at the next start.
            let _ = peer.site.database.commit(&batch);
            Ok(needed)
        };
        self.blocking(prune).await
    }
}
