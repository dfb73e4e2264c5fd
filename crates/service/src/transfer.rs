//! Moving chunks between sites' stores. The site that needs them pulls them, and verifies each.

use crate::{
    Context, Error, ErrorKind, Folder, Peer, Result,
    inputs::Spreading,
    outputs::Left,
    routing::{self, PeerRequest},
    settings,
};
use futures::{StreamExt, future::BoxFuture, stream};
use gridlore_files::{Manifest, Store, batches, is_full, verified};
use gridlore_model::{
    SiteName, UserName,
    job::{Attempt, Chunk, Tree},
};
use gridlore_network::LONGEST_CALL;
use gridlore_trust::{Mandate, Signed};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::sync::{Notify, OwnedMutexGuard};

/// How long one request goes on pulling before it reports.
const SLICE: Duration = Duration::from_secs(1);

const IN_FLIGHT: usize = 4;
/// How long a transfer goes on trying a site that does not answer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// From a user's home, or from a site that is to run one of the user's jobs.
    Chunks { user: UserName, job: Option<u64>, chunks: Vec<Chunk> },
    /// From a home: pull these inputs for a moment, past the first `done` bytes.
    Stage { user: UserName, tree: Tree, done: u64 },
    /// From a home: what the ranks of an attempt left at these paths.
    Outputs { attempt: Attempt, user: UserName, paths: Vec<String> },
    /// From a site that is asked to lend files: whether `site` runs this job of the user's.
    Runs { site: SiteName, user: UserName, job: u64 },
    /// From a home: which of these the site has.
    Holds { user: UserName, chunks: Vec<Chunk> },
    /// From a site that runs an attempt: pull this checkpoint for a moment, past the first `done` bytes.
    Keep { offer: crate::checkpoints::Offer, done: u64 },
    /// From a site that is to run an attempt: each rank's last checkpoint.
    Restore { attempt: Attempt, task: u32 },
    /// From a home: what a running rank has at a path.
    Snapshot { attempt: Attempt, position: usize, path: String, number: u64 },
}

impl Request {
    fn user(&self) -> Option<&UserName> {
        match self {
            Self::Chunks { user, .. }
            | Self::Stage { user, .. }
            | Self::Outputs { user, .. }
            | Self::Holds { user, .. } => Some(user),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Chunks(Vec<ByteBuf>),
    Staged(Option<u64>),
    Outputs(Left),
    Holds(Vec<bool>),
    Checkpoints(Vec<(u32, Tree)>),
}

pub struct Files {
    pub store: Store,
    pub spreading: Mutex<HashMap<(UserName, Tree), Spreading>>,
    /// Says that some inputs have reached another site.
    pub staged: Notify,
    turns: Mutex<HashMap<u64, std::sync::Weak<tokio::sync::Mutex<()>>>>,
    hasher: RandomState,
}

impl Files {
    pub fn new(folder: &Folder, settings: &settings::Files) -> Self {
        let (spreading, staged, turns, hasher) = Default::default();
        Self {
            store: Store::new(folder.path().join("files"), settings.cache()),
            spreading,
            staged,
            turns,
            hasher,
        }
    }

    /// Takes a chunk that is on the site's disk already.
    pub fn adopter<'a>(
        &'a self,
        user: &'a UserName,
    ) -> impl FnMut(Chunk, &[u8]) -> io::Result<()> + 'a {
        move |chunk, bytes| {
            if self.store.has(user, &chunk) {
                Ok(())
            } else {
                self.store.adopt(user, &chunk, bytes)
            }
        }
    }

    /// Keeps two tasks from doing the same work at once.
    pub async fn turn(&self, subject: impl Hash) -> OwnedMutexGuard<()> {
        let lock = {
            let mut turns = crate::lock(&self.turns);
            turns.retain(|_, lock| lock.strong_count() > 0);
            let known = turns.entry(self.hasher.hash_one(subject)).or_default();
            let lock = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&lock);
            lock
        };
        lock.lock_owned().await
    }

    pub fn manifest(&self, user: &UserName, tree: &Tree) -> io::Result<Manifest> {
        Manifest::read(tree, &mut |chunk| self.store.get(user, chunk))
    }
}

/// A full disk or store may pass, which [`ErrorKind::Incomplete`] says here.
pub fn of_disk(error: io::Error) -> Error {
    Error::new(if is_full(&error) { ErrorKind::Incomplete } else { ErrorKind::Failed }, error)
}

pub fn unexpected() -> Error {
    Error::failed("the other site's answer was not to the question")
}

impl Peer {
    /// Asks once. `None` if the site is still working on it.
    pub(crate) async fn call_files(
        &self,
        site: &SiteName,
        request: Request,
        within: Duration,
    ) -> Result<Option<Reply>> {
        let mandate = request.user().and_then(|user| self.homes.mandate(user));
        let reply = routing::call::<Option<Result<Reply>>>(
            &self.network,
            site,
            &PeerRequest::Files(request, mandate),
            within,
        )
        .await;
        reply
            .map_err(|cause| {
                Error::new(ErrorKind::Incomplete, format!("cannot reach {site}: {cause}"))
            })?
            .transpose()
            .map_err(|error| Error::new(error.kind, format!("at {site}, {error}")))
    }

    /// Goes on asking for as long as the site is working on it, or has been silent for less than [`PATIENCE`].
    pub(crate) fn ask_files<'a>(
        self: &'a Arc<Self>,
        site: &'a SiteName,
        request: Request,
    ) -> BoxFuture<'a, Result<Reply>> {
        Box::pin(async move {
            if site == self.name() {
                return self.serve_files(site, request, None).await;
            }
            let mut heard = Instant::now();
            loop {
                match self.call_files(site, request.clone(), LONGEST_CALL).await {
                    Ok(Some(reply)) => return Ok(reply),
                    Ok(None) => heard = Instant::now(),
                    Err(error)
                        if error.kind == ErrorKind::Incomplete && heard.elapsed() < PATIENCE =>
                    {
                        tokio::time::sleep(SLICE).await
                    }
                    Err(error) => return Err(error),
                }
            }
        })
    }

    pub(crate) async fn serve_files(
        self: &Arc<Self>,
        from: &SiteName,
        request: Request,
        mandate: Option<Signed<Mandate>>,
    ) -> Result<Reply> {
        let is_vouched = from == self.name()
            || request.user().is_some_and(|user| self.is_vouched(from, user, mandate.as_slice()));
        match request {
            Request::Chunks { user, job, chunks }
                if is_vouched
                    || self.may_have_inputs(from, &user, job).await
                    || self.may_borrow(from, &user, job).await =>
            {
                self.read_stored(user, chunks).await.map(Reply::Chunks)
            }
            Request::Stage { user, tree, done }
                if is_vouched && self.policy().admits(self.name(), &user) =>
            {
                self.pull_some(from, &user, None, &tree, done).await.map(Reply::Staged)
            }
            Request::Outputs { attempt, user, paths }
                if is_vouched && attempt.job.home == *from =>
            {
                self.pack_outputs(attempt, user, paths).await.map(Reply::Outputs)
            }
            Request::Holds { user, chunks } if is_vouched => {
                self.holds(user, chunks).await.map(Reply::Holds)
            }
            Request::Runs { site, user, job } => {
                Ok(Reply::Holds(vec![self.may_have_inputs(&site, &user, Some(job)).await]))
            }
            Request::Keep { offer, done } => {
                self.keep_checkpoint(from, offer, done).await.map(Reply::Staged)
            }
            Request::Restore { attempt, task } => {
                self.checkpoints_for(from, attempt, task).await.map(Reply::Checkpoints)
            }
            Request::Snapshot { attempt, position, path, number } if attempt.job.home == *from => {
                self.pack_running(attempt, position, path, number).await.map(Reply::Outputs)
            }
            _ => Err(Error::failed("those files are not for the site that asked")),
        }
    }

    pub(crate) async fn holds(
        self: &Arc<Self>,
        user: UserName,
        chunks: Vec<Chunk>,
    ) -> Result<Vec<bool>> {
        self.blocking(move |peer| {
            Ok(chunks.iter().map(|chunk| peer.files.store.has(&user, chunk)).collect())
        })
        .await
    }

    /// Has `site` pull a tree from this one. `request` is given how many bytes it has, and may give up.
    pub(crate) async fn push(
        self: &Arc<Self>,
        site: &SiteName,
        request: impl Fn(u64) -> Option<Request>,
    ) -> Result<()> {
        let mut done = 0;
        while let Some(request) = request(done) {
            match self.ask_files(site, request).await? {
                Reply::Staged(Some(more)) if more > done => done = more,
                Reply::Staged(None) => return Ok(()),
                _ => return Err(unexpected()),
            }
        }
        Err(Error::failed("no job needs the files any more"))
    }
    pub(crate) async fn read_stored(
        self: &Arc<Self>,
        user: UserName,
        chunks: Vec<Chunk>,
    ) -> Result<Vec<ByteBuf>> {
        if batches(&chunks).nth(1).is_some() {
            return Err(Error::bad_input("too many chunks were asked for at once"));
        }
        let read = move |peer: &Self| {
            let each =
                chunks.iter().map(|chunk| peer.files.store.get(&user, chunk).map(ByteBuf::from));
            each.collect::<io::Result<_>>().map_err(Error::failed)
        };
        self.blocking(read).await
    }

    /// Makes room once if the store is full.
    pub(crate) async fn store(
        self: &Arc<Self>,
        user: &UserName,
        chunks: Vec<(Chunk, Vec<u8>)>,
    ) -> Result<()> {
        let chunks = Arc::new(chunks);
        let put = async || {
            let (user, chunks) = (user.clone(), chunks.clone());
            let put = move |peer: &Self| {
                chunks
                    .iter()
                    .try_for_each(|(chunk, bytes)| peer.files.store.put(&user, chunk, bytes))
                    .map_err(of_disk)
            };
            self.blocking(put).await
        };
        if put().await.is_err() {
            self.trim_store().await?;
            put().await?;
        }
        Ok(())
    }

    pub(crate) async fn pull_batch(
        self: Arc<Self>,
        site: SiteName,
        user: UserName,
        job: Option<u64>,
        batch: Vec<Chunk>,
    ) -> Result<u64> {
        let bytes = batch.iter().map(|chunk| u64::from(chunk.length)).sum();
        let chunks: Vec<Chunk> = tokio::task::block_in_place(|| {
            batch.into_iter().filter(|chunk| !self.files.store.has(&user, chunk)).collect()
        });
        if chunks.is_empty() {
            return Ok(bytes);
        } else if site == *self.name() {
            return Err(Error::failed("a part of the files is no longer kept"));
        }
        let request = Request::Chunks { user: user.clone(), job, chunks: chunks.clone() };
        let Reply::Chunks(bodies) = self.ask_files(&site, request).await? else {
            return Err(unexpected());
        };
        let bodies = bodies.into_iter().map(ByteBuf::into_vec).chain(std::iter::repeat(Vec::new()));
        let sound = chunks
            .into_iter()
            .zip(bodies)
            .map(|(chunk, body)| Ok((chunk, verified(&chunk, body)?)));
        self.store(&user, sound.collect::<io::Result<_>>().map_err(Error::failed)?)
            .await
            .map(|()| bytes)
    }

    /// The list of a tree that `site` has, without its files.
    pub(crate) async fn manifest_at(
        self: &Arc<Self>,
        site: &SiteName,
        user: &UserName,
        job: Option<u64>,
        tree: &Tree,
    ) -> Result<Manifest> {
        for chunk in &tree.manifest {
            self.clone().pull_batch(site.clone(), user.clone(), job, vec![*chunk]).await?;
        }
        tokio::task::block_in_place(|| self.files.manifest(user, tree)).map_err(Error::failed)
    }

    /// Pulls what is missing of a tree for a moment. Returns how many of its bytes are here, or `None` if all are.
    pub(crate) async fn pull_some(
        self: &Arc<Self>,
        site: &SiteName,
        user: &UserName,
        job: Option<u64>,
        tree: &Tree,
        mut done: u64,
    ) -> Result<Option<u64>> {
        if tree.bytes > self.files.store.limit && site != self.name() {
            return Err(Error::failed(
                "the files are larger than the site's store; `files.cache` sets its size",
            ));
        }
        let (_turn, began) = (self.files.turn((user, tree)).await, Instant::now());
        let pull =
            |batch: Vec<Chunk>| self.clone().pull_batch(site.clone(), user.clone(), job, batch);
        let (manifest, mut before) = (self.manifest_at(site, user, job, tree).await?, 0);
        let is_done = |chunk: &&Chunk| {
            before += u64::from(chunk.length);
            before <= done
        };
        let rest: Vec<Chunk> = manifest.chunks().skip_while(is_done).copied().collect();
        let rest: Vec<Vec<Chunk>> = batches(&rest).map(Into::into).collect();
        // A slice lasts long enough to be worth reading the manifest for.
        let (until, mut sent) = (Instant::now() + SLICE.max(began.elapsed().min(SLICE * 5) * 5), 0);
        let timely = rest.into_iter().take_while(move |_| {
            sent += 1;
            sent == 1 || Instant::now() < until
        });
        let mut pulls =
            stream::iter(timely).map(|batch| tokio::spawn(pull(batch))).buffered(IN_FLIGHT);
        while let Some(pulled) = pulls.next().await {
            done += pulled.doing("finish")??;
        }
        Ok((done < tree.bytes).then_some(done))
    }

    pub(crate) async fn pull(
        self: &Arc<Self>,
        site: &SiteName,
        user: &UserName,
        job: Option<u64>,
        tree: &Tree,
    ) -> Result<()> {
        let mut done = 0;
        while let Some(more) = self.pull_some(site, user, job, tree, done).await? {
            done = more;
        }
        Ok(())
    }
}
