//! Keeps the logs of ended jobs, and the store of files, within their limits.

use crate::{Peer, Result, outputs::LISTS};
use gridlore_scheduler::Scheduler;
use std::{collections::HashSet, fs, sync::Arc, time::Duration};

const EVERY: Duration = Duration::from_secs(600);

impl Peer {
    /// The inputs and checkpoints of this site's jobs that have not ended stay.
    pub(crate) async fn trim_store(self: &Arc<Self>) -> Result<()> {
        let _turn = self.files.turn("trim").await;
        let inputs = |scheduler: &Scheduler, _| {
            let active = scheduler.home().active();
            active
                .filter_map(|(_, spec)| Some((spec.ask.user.clone(), spec.launch.inputs.clone()?)))
                .collect::<HashSet<_>>()
        };
        let mut needed = self.scheduling.read(inputs).await;
        needed.extend(self.prune_checkpoints().await?);
        needed.extend(self.workflow_files());
        let keep = self.settings.borrow().files.keep();
        self.files.spreading().retain(|key, spreading| {
            needed.contains(key) || spreading.since.is_some_and(|since| since.elapsed() < EVERY)
        });
        let trim = move |Self { files, .. }: &Self| {
            let mut pinned = HashSet::new();
            for (user, tree) in &needed {
                let manifest = files.manifest(user, tree).unwrap_or_default();
                pinned.extend(
                    manifest
                        .chunks()
                        .chain(&tree.manifest)
                        .map(|chunk| files.store.path(user, chunk)),
                );
            }
            files.store.trim(keep, &pinned);
            Ok(())
        };
        self.blocking(trim).await
    }

    pub(crate) async fn keep_tidy(self: Arc<Self>) -> Result<()> {
        loop {
            let running = |scheduler: &Scheduler, _| {
                scheduler
                    .provider()
                    .running()
                    .map(|run| (run.attempt.clone(), run.ask.user.clone()))
                    .collect::<Vec<_>>()
            };
            let (running, limits) =
                (self.scheduling.read(running).await, self.settings.borrow().files.clone());
            let prune = move |peer: &Self| {
                let attempts = &peer.executor.attempts;
                attempts.prune(
                    limits.keep(),
                    limits.logs(),
                    &running.iter().map(|(attempt, _)| attempts.folder(attempt)).collect(),
                );
                peer.trim_caches(running.iter().map(|(_, user)| user));
                for list in fs::read_dir(peer.site.folder.path().join(LISTS))
                    .into_iter()
                    .flatten()
                    .flatten()
                {
                    let age = list
                        .metadata()
                        .ok()
                        .and_then(|about| about.modified().ok()?.elapsed().ok());
                    let _ = age
                        .filter(|age| *age > limits.keep())
                        .map(|_| fs::remove_file(list.path()));
                }
                Ok(())
            };
            self.blocking(prune).await?;
            self.trim_store().await?;
            self.blocking(Self::prune_tasks)
                .await
                .unwrap_or_else(|error| tracing::warn!("{error}"));
            let keep = self.settings.borrow().files.keep();
            tokio::time::sleep(EVERY.min(keep / 4).max(Duration::from_secs(1))).await;
        }
    }
}
