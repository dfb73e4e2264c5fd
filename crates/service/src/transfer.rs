//! Moving chunks between sites' stores. The site that needs them pulls them, and verifies each.

use crate::{
    Context, Error, ErrorKind, Folder, Peer, Result,
    inputs::Spreading,
    outputs::Left,
    routing::{self, PeerRequest},
    settings,
};
use futures::{StreamExt, stream};
use gridlore_files::{Manifest, Store, batches, is_full, verified};
use gridlore_model::{
    SiteName, UserName,
    job::{Attempt, Chunk, Tree},
};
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
const BATCH_DEADLINE: Duration = Duration::from_secs(120);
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
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Chunks(Vec<ByteBuf>),
    Staged(Option<u64>),
    Outputs(Left),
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

    /// Keeps two tasks from doing the same work at once.
    pub async fn turn(&self, subject: impl Hash) -> OwnedMutexGuard<()> {
        let lock = {
            let mut turns = self.turns.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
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
    pub(crate) async fn ask_files(
        &self,
        site: &SiteName,
        request: Request,
        within: Duration,
    ) -> Result<Reply> {
        let (request, began) = (PeerRequest::Files(request), Instant::now());
        loop {
            match routing::call::<Result<Reply>>(&self.network, site, &request, within).await {
                Err(_) if began.elapsed() < PATIENCE => tokio::time::sleep(SLICE).await,
                reply => {
                    return reply
                        .map_err(|cause| {
                            Error::new(
                                ErrorKind::Incomplete,
                                format!("cannot reach {site}: {cause}"),
                            )
                        })?
                        .map_err(|error| Error::failed(format!("at {site}, {error}")));
                }
            }
        }
    }

    pub(crate) async fn serve_files(
        self: &Arc<Self>,
        from: &SiteName,
        request: Request,
    ) -> Result<Reply> {
        match request {
            Request::Chunks { user, job, chunks }
                if user.site == *from || self.may_have_inputs(from, &user, job).await =>
            {
                self.read_stored(user, chunks).await.map(Reply::Chunks)
            }
            Request::Stage { user, tree, done }
                if user.site == *from && self.policy().admits(self.name(), &user) =>
            {
                self.pull_some(from, &user, None, &tree, done).await.map(Reply::Staged)
            }
            Request::Outputs { attempt, user, paths }
                if attempt.job.home == *from && user.site == *from =>
            {
                self.pack_outputs(attempt, user, paths).await.map(Reply::Outputs)
            }
            _ => Err(Error::failed("those files are not for the site that asked")),
        }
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

    async fn pull_batch(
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
        let Reply::Chunks(bodies) = self.ask_files(&site, request, BATCH_DEADLINE).await? else {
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
        for chunk in &tree.manifest {
            pull(vec![*chunk]).await?;
        }
        let (manifest, mut before) = (
            tokio::task::block_in_place(|| self.files.manifest(user, tree))
                .map_err(Error::failed)?,
            0,
        );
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
