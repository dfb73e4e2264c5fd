//! Peers in one process, on tokio's paused clock.
//!
//! The model of routing is the real one's: peers have places in Kademlia's key space, find the closest
//! holders in the roster, and call them directly. A call takes the delay between its two ends, plus
//! the round trips of a handshake if they have not spoken lately.

use fastrand::Rng;
use gridlore_discovery::{
    Content, Discovery, Failure, Peer, Reply, Request, Ring, Routing, Settings,
};
use gridlore_formats::Source;
use gridlore_knowledge::{KnowledgeBase, Ontologies, sparql::Fingerprints};
use gridlore_model::{SiteName, codec, text::stable_hash};
use gridlore_trust::SecretKey;
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::Duration,
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{self, Instant},
};

/// TCP, Noise, the certificates and the multiplexer.
const HANDSHAKE_ROUND_TRIPS: u32 = 4;
const IDLE_CONNECTION: Duration = Duration::from_secs(45);
/// How long it takes everyone to hear that a site is dormant.
const GOSSIP: Duration = Duration::from_secs(10);
/// What framing and encryption add to each message.
const OVERHEAD_BYTES: usize = 110;

pub type Node = Arc<Discovery<Link>>;

pub struct Link {
    world: Weak<World>,
    index: usize,
    ring: watch::Receiver<Arc<Ring>>,
}

pub struct Site {
    pub peer: Peer,
    pub key: SecretKey,
    /// `None` once it has crashed.
    running: Option<(Node, JoinSet<()>)>,
    /// Each has its own, because a shared channel wakes its readers in random order.
    ring: watch::Sender<Arc<Ring>>,
    pub started: Instant,
    /// A site that is cut off hears nothing from the other side.
    pub is_cut_off: bool,
    pub sent_bytes: u64,
    /// When it last spoke to each other site.
    connections: HashMap<usize, Instant>,
}

impl Site {
    pub fn node(&self) -> Option<&Node> {
        self.running.as_ref().map(|(node, _)| node)
    }
}

pub struct State {
    pub sites: Vec<Site>,
    pub random: Rng,
    /// The share of calls that are lost.
    pub loss: f64,
    pub handshake_round_trips: u32,
    /// A site that cannot reach another.
    pub broken_link: Option<(usize, usize)>,
    by_name: HashMap<SiteName, usize>,
    /// Whether the roster has changes that the peers have not seen.
    has_news: bool,
}

impl State {
    fn spread_roster(&mut self) {
        let ring = Arc::new(Ring::new(self.sites.iter().map(|site| site.peer.clone())));
        self.sites.iter().for_each(|site| _ = site.ring.send_replace(ring.clone()));
        self.has_news = false;
    }
}

pub struct World {
    state: Mutex<State>,
    seed: u64,
    born: Instant,
    settings: Settings,
    /// The mean one-way delay.
    delay: Duration,
}

impl World {
    /// Runs `scenario` in a new world.
    pub fn run<T>(
        seed: u64,
        settings: Settings,
        delay: Duration,
        scenario: impl AsyncFnOnce(Arc<Self>) -> T,
    ) -> T {
        let state = State {
            sites: Vec::new(),
            random: Rng::with_seed(seed),
            loss: 0.0,
            handshake_round_trips: HANDSHAKE_ROUND_TRIPS,
            broken_link: None,
            by_name: HashMap::new(),
            has_news: false,
        };
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime without I/O always starts").block_on(async {
            let (state, born) = (Mutex::new(state), Instant::now());
            scenario(Arc::new(Self { state, seed, born, settings, delay })).await
        })
    }
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the simulation has one thread")
    }

    /// The running peer of a site.
    pub fn node(&self, index: usize) -> Option<Node> {
        self.state().sites[index].node().cloned()
    }

    /// Adds a site for each inventory, which is a spreadsheet, and returns their numbers.
    pub async fn join(self: &Arc<Self>, inventories: &[String]) -> std::ops::Range<usize> {
        let joined = {
            let mut state = self.state();
            let joined = state.sites.len()..state.sites.len() + inventories.len();
            for index in joined.clone() {
                let (name, key): (SiteName, _) = (
                    format!("s{index:05}").parse().expect("a valid name"),
                    SecretKey(std::array::from_fn(|_| state.random.u8(..))),
                );
                let peer = Peer {
                    name: name.clone(),
                    key: key.public(),
                    position: state.random.u64(..),
                    generation: 0,
                    dialable: true,
                    is_client: false,
                    dormant: false,
                };
                state.by_name.insert(name, index);
                state.sites.push(Site {
                    peer,
                    key,
                    running: None,
                    ring: watch::Sender::default(),
                    started: Instant::now(),
                    is_cut_off: false,
                    sent_bytes: 0,
                    connections: HashMap::new(),
                });
            }
            joined
        };
        self.start(joined.clone().zip(inventories)).await;
        joined
    }

    /// Starts sites, or restarts them with nothing of what they held.
    pub async fn start(self: &Arc<Self>, sites: impl Iterator<Item = (usize, &String)> + Clone) {
        {
            let mut state = self.state();
            for (index, _) in sites.clone() {
                let peer = &mut state.sites[index].peer;
                (peer.generation, peer.dormant) = (peer.generation + 1, false);
            }
            state.spread_roster();
            for (index, _) in sites.clone() {
                let site = &mut state.sites[index];
                let link = Link { world: Arc::downgrade(self), index, ring: site.ring.subscribe() };
                site.running = Some(Discovery::start(
                    site.peer.name.clone(),
                    site.key.clone(),
                    site.peer.generation,
                    self.settings.clone(),
                    link,
                ));
                site.started = Instant::now();
            }
        }
        for (index, inventory) in sites {
            self.publish(index, inventory).await;
        }
    }

    pub async fn publish(&self, index: usize, inventory: &str) {
        let name = self.state().sites[index].peer.name.clone();
        let node = self.node(index).expect("the site runs");
        let base =
            KnowledgeBase::build(&name, &[Source::new("fleet.csv", inventory)], &Ontologies::new())
                .expect("a valid inventory");
        let (shapes, ontology, description) =
            (base.shapes.into(), base.ontology.into(), base.description.into());
        let content = Content {
            shapes,
            ontology,
            description,
            vocabulary: Fingerprints::of(&base.vocabulary).0,
            ..Content::default()
        };
        node.publish(content.prepare(&name).expect("a site within the limits")).await;
    }

    /// The site loses power: nothing answers at its address.
    pub fn crash(&self, index: usize) {
        let running = self.state().sites[index].running.take();
        drop(running);
    }

    /// From half the mean to one and a half times it, and fixed for each pair.
    fn delay(&self, a: usize, b: usize) -> Duration {
        let hash = stable_hash([a.min(b), a.max(b)].into_iter().flat_map(usize::to_le_bytes));
        self.delay.mul_f64(0.5 + (hash >> 54) as f64 / 1024.0)
    }

    async fn carry(&self, from: usize, to: &SiteName, request: Request) -> Option<Reply> {
        let (to, delay, caller) = {
            let mut state = self.state();
            let (to, now, loss) = (*state.by_name.get(to)?, Instant::now(), state.loss);
            // By a hash, so that the order of simultaneous calls does not matter.
            let call = [self.seed, from as u64, to as u64, (now - self.born).as_millis() as u64];
            let luck =
                Rng::with_seed(stable_hash(call.into_iter().flat_map(u64::to_le_bytes))).f64();
            let is_lost = luck < loss
                || state.broken_link == Some((from, to))
                || state.sites[from].is_cut_off != state.sites[to].is_cut_off;
            let handshake = 2 * state.handshake_round_trips;
            let sender = &mut state.sites[from];
            sender.node()?;
            sender.sent_bytes += (codec::encode(0, &request).len() + OVERHEAD_BYTES) as u64;
            let is_connected =
                sender.connections.insert(to, now).is_some_and(|last| now - last < IDLE_CONNECTION);
            let delay = self.delay(from, to);
            (!is_lost).then(|| {
                (to, delay * if is_connected { 1 } else { 1 + handshake }, sender.peer.name.clone())
            })?
        };
        time::sleep(delay).await;
        let reply = self.node(to)?.serve(&caller, request).await;
        self.node(to)?;
        self.state().sites[to].sent_bytes +=
            (codec::encode(0, &reply).len() + OVERHEAD_BYTES) as u64;
        time::sleep(self.delay(from, to)).await;
        Some(reply)
    }
}

impl Routing for Link {
    fn ring(&self) -> &watch::Receiver<Arc<Ring>> {
        &self.ring
    }

    // Boxed, because serving a call can make calls.
    #[expect(refining_impl_trait, reason = "an opaque future cannot contain itself")]
    fn call(
        &self,
        to: &SiteName,
        request: Request,
        within: Duration,
    ) -> std::pin::Pin<Box<dyn Future<Output = Result<Reply, Failure>> + Send>> {
        let (world, from, to) = (self.world.upgrade(), self.index, to.clone());
        Box::pin(async move {
            let (world, began) = (world.ok_or(Failure::Down)?, Instant::now());
            let reply = time::timeout(within, world.carry(from, &to, request)).await.ok().flatten();
            if reply.is_none() {
                time::sleep_until(began + within).await;
            }
            reply.ok_or(Failure::Silent)
        })
    }

    fn declare_dormant(&self, peer: &SiteName) {
        let Some(world) = self.world.upgrade() else { return };
        let mut state = world.state();
        // One that still runs would deny it as soon as it heard.
        let index = state.by_name[peer];
        if state.sites[index].node().is_none() {
            state.sites[index].peer.dormant = true;
            if !std::mem::replace(&mut state.has_news, true) {
                let world = world.clone();
                tokio::spawn(async move {
                    time::sleep(GOSSIP).await;
                    let mut state = world.state();
                    if state.has_news {
                        state.spread_roster();
                    }
                });
            }
        }
    }
    /// All peers share one roster.
    async fn meet(&self, _: &SiteName) {}
}
