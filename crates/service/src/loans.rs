//! Inputs that come straight from the sites whose jobs made them.

use crate::{
    Error, Peer, Result,
    transfer::{Reply, Request},
};
use futures::{StreamExt, TryStreamExt, stream};
use gridlore_files::{Entry, Kind, Manifest, batches};
use gridlore_model::{
    SiteName, UserName,
    job::{Chunk, Launch, Loan},
};
use std::{collections::BTreeMap, sync::Arc};

const AT_ONCE: usize = 8;

impl Peer {
    /// A lender asks the user's own site, which is the only home that a job with loans can have.
    pub(crate) async fn may_borrow(
        self: &Arc<Self>,
        site: &SiteName,
        user: &UserName,
        job: Option<u64>,
    ) -> bool {
        let Some(job) = job.filter(|_| user.site != *self.name()) else { return false };
        let request = Request::Runs { site: site.clone(), user: user.clone(), job };
        matches!(self.ask_files(&user.site, request).await, Ok(Reply::Holds(answer)) if answer == [true])
    }

    /// Pulls the files of one loan, and no others of its tree.
    pub(crate) async fn borrow(
        self: Arc<Self>,
        Loan { site, tree, paths, .. }: Loan,
        user: UserName,
        job: Option<u64>,
    ) -> Result<Manifest> {
        let manifest = self
            .manifest_at(&site, &user, job, &tree)
            .await?
            .only(&paths.iter().map(String::as_str).collect());
        let there: std::collections::HashSet<&String> =
            manifest.entries.iter().map(|entry| &entry.path).collect();
        if let Some(path) = paths.iter().find(|path| !there.contains(path)) {
            return Err(Error::failed(format!(
                "{path} is not among the files that were made for it"
            )));
        }
        let (chunks, _turn): (Vec<Chunk>, _) =
            (manifest.chunks().copied().collect(), self.files.turn((&user, &tree, &paths)).await);
        let pulls: Vec<_> = batches(&chunks)
            .map(|batch| self.clone().pull_batch(site.clone(), user.clone(), job, batch.into()))
            .collect();
        stream::iter(pulls)
            .buffered(AT_ONCE / 2)
            .try_for_each(async |_| Ok(()))
            .await
            .map(|()| manifest)
    }

    /// All that a job borrows, and the folders for its outputs. A failure is the attempt's, so that its home hears of it.
    pub(crate) async fn borrow_all(
        self: &Arc<Self>,
        launch: &Launch,
        user: &UserName,
        job: u64,
    ) -> Result<Vec<Entry>> {
        let pulls: Vec<_> = launch
            .loans
            .iter()
            .map(|loan| self.clone().borrow(loan.clone(), user.clone(), Some(job)))
            .collect();
        let manifests: Vec<Manifest> =
            stream::iter(pulls).buffered(AT_ONCE).try_collect().await.map_err(Error::failed)?;
        let folders = launch.folders.iter().map(|path| Entry {
            path: path.clone(),
            mode: 0o755,
            kind: Kind::Folder,
            modified: None,
        });
        let entries = folders.chain(manifests.into_iter().flat_map(|manifest| manifest.entries));
        Ok(entries
            .map(|entry| (entry.path.clone(), entry))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect())
    }
}
