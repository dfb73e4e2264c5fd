//! The global knowledge base: every site's machines and ontology, stored in the DHT.
//!
//! A site cuts its knowledge into *blobs* that are named by their hashes: pages of shapes, each of
//! one class, and chunks of RDF. Each goes to the peers closest to its key. The site's signed
//! [`SiteRecord`] lists them, and goes to the holders of the *directory* under a short lease. A query
//! reads the directory, and so knows exactly which pages it needs: every member is either counted in
//! full or named as absent, or the answer says that it is incomplete.
//!
//! Nothing here opens a socket or a file. Messages go through [`Routing`] and time is tokio's, so a
//! simulator can run the same code on a paused clock.

mod audit;
mod cache;
mod content;
mod directory;
mod fetch;
pub mod groups;
mod health;
mod pages;
mod publish;
mod query;
mod record;
mod ring;
mod serve;
mod store;
mod trace;
mod view;
mod wire;

pub use content::{Content, Prepared, TooLarge};
pub use publish::Progress;
pub use query::{Coverage, Found, Page};
pub use record::{Blob, Hash, SiteRecord, Stamp};
pub use ring::{Peer, Ring, Shard};
pub use store::Lasting;
pub use trace::{Trace, TraceStep};
pub use view::View;
pub use wire::{Reply, Request};

use gridlore_model::SiteName;
use gridlore_trust::SecretKey;
use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer is known not to be running.
    Down,
    /// It may be running, out of reach.
    Silent,
}

/// All that discovery needs of a network.
pub trait Routing: Send + Sync + 'static {
    fn ring(&self) -> &watch::Receiver<Arc<Ring>>;

    fn call(
        &self,
        to: &SiteName,
        request: Request,
        within: Duration,
    ) -> impl Future<Output = Result<Reply, Failure>> + Send;

    /// Learns of the members that `peer` knows. The ring has them when this returns.
    fn meet(&self, peer: &SiteName) -> impl Future<Output = ()> + Send;

    /// Tells every member that `peer` has long been gone. That holds until it says otherwise.
    fn declare_dormant(&self, peer: &SiteName);
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// How many peers hold each record.
    pub replicas: usize,
    /// How long a site's machines stay on offer after it was last heard from.
    pub lease: Duration,
    /// Memory for other sites' pages and RDF. With 0 every query asks the holders.
    pub cache_bytes: usize,
    /// Memory for what this peer holds for others. One site gets a quarter at most.
    pub store_bytes: usize,
    /// A class splits when its shards hold more than this, and merges again at a quarter of it.
    pub shard_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            replicas: 10,
            lease: Duration::from_secs(30),
            cache_bytes: 512 << 20,
            store_bytes: 512 << 20,
            shard_bytes: 64 << 10,
        }
    }
}

pub struct Discovery<R> {
    me: SiteName,
    key: SecretKey,
    settings: Settings,
    routing: R,
    directory: Mutex<directory::Directory>,
    /// Counts changes to the directory, for those who watch it.
    changes: watch::Sender<u64>,
    store: Mutex<store::Store>,
    cache: Mutex<cache::Cache>,
    health: Mutex<health::Health>,
    views: Mutex<view::Views>,
    latencies: Mutex<groups::Latencies>,
    content: watch::Sender<Option<Arc<Prepared>>>,
    progress: watch::Sender<Progress>,
}

/// No code panics while it holds one of these locks, and none awaits. Code that needs two at once,
/// even within one expression, takes the directory's first.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl<R: Routing> Discovery<R> {
    /// Starts the peer's background work, which ends when the returned tasks are dropped.
    /// `generation` must be higher than at any earlier start of this site.
    pub fn start(
        me: SiteName,
        key: SecretKey,
        generation: u64,
        settings: Settings,
        routing: R,
    ) -> (Arc<Self>, tokio::task::JoinSet<()>) {
        let this = Arc::new(Self {
            directory: Mutex::new(directory::Directory::new()),
            changes: watch::Sender::new(0),
            store: Mutex::new(store::Store::new(settings.store_bytes)),
            cache: Mutex::new(cache::Cache::new(settings.cache_bytes)),
            health: Mutex::default(),
            views: Mutex::default(),
            latencies: Mutex::default(),
            content: watch::Sender::new(None),
            progress: watch::Sender::default(),
            me,
            key,
            settings,
            routing,
        });
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(this.clone().keep_published(generation));
        tasks.spawn(this.clone().keep_house());
        (this, tasks)
    }

    pub fn routing(&self) -> &R {
        &self.routing
    }

    pub fn ring(&self) -> Arc<Ring> {
        self.routing.ring().borrow().clone()
    }

    /// The bytes that this peer holds for the DHT.
    pub fn stored_bytes(&self) -> usize {
        lock(&self.directory).leased_bytes() + lock(&self.store).bytes()
    }

    /// Calls a peer, which may be this one, and remembers whether it answered.
    async fn call(
        self: &Arc<Self>,
        to: &SiteName,
        request: Request,
        within: Duration,
    ) -> Result<Reply, Failure> {
        if *to == self.me {
            return Ok(self.hold(to, request));
        }
        let outcome = self.routing.call(to, request, within).await;
        lock(&self.health).note(&self.ring(), to, outcome.as_ref().err().copied());
        outcome
    }
}
