//! Connections between the sites of a federation: libp2p over TCP, encrypted with Noise, on one port.
//!
//! Only members get a connection: certificates are exchanged before libp2p sees it. One task owns
//! the swarm and only moves messages. Kademlia gives every site its place in the key space, and finds
//! a site whose recorded addresses no longer answer. A site that cannot be dialled is reached through
//! other members, which relay its encrypted connections.

mod admission;
mod codec;
mod driver;
mod gossip;
mod reach;
mod transport;

pub use codec::MAX_MESSAGE_BYTES;

use admission::Admission;
use driver::{Command, Driver};
use gridlore_model::SiteName;
use gridlore_trust::{Decree, Member, PublicKey, Refusal, Roster, SecretKey};
use libp2p::{PeerId, identity, kad};
use std::{sync::Arc, time::Duration};
use tokio::sync::{mpsc, oneshot, watch};

/// Requests that may wait for the peer, or for the swarm. Further ones from other sites are dropped.
const QUEUE: usize = 4096;
/// No request takes longer, whatever its own deadline.
pub const LONGEST_CALL: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// Its host answered, so the peer is known not to be running.
    #[error("its peer is not running")]
    Down,
    #[error("it does not answer")]
    Silent,
}

/// A request from a member.
pub struct Inbound {
    pub from: SiteName,
    pub body: Vec<u8>,
    pub reply: oneshot::Sender<Vec<u8>>,
}

pub struct Config {
    pub key: SecretKey,
    /// This site, as `roster` also has it.
    pub me: Member,
    pub roster: Roster,
    /// The members that this site's invitation named.
    pub contacts: Vec<(PublicKey, Vec<String>)>,
    pub listener: Option<std::net::TcpListener>,
}

/// A handle on the swarm, which stops when the runtime does.
#[derive(Clone)]
pub struct Network {
    commands: mpsc::Sender<Command>,
    admission: Arc<Admission>,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub connected: usize,
    pub sent_bytes: u64,
}

fn peer_id(key: &PublicKey) -> Option<PeerId> {
    let key = identity::ed25519::PublicKey::try_from_bytes(&key.0).ok()?;
    Some(identity::PublicKey::from(key).to_peer_id())
}

/// The first 64 bits of a site's place in Kademlia's key space.
pub fn position(key: &PublicKey) -> u64 {
    let place = peer_id(key).map(kad::KBucketKey::from);
    place.map_or(0, |place| gridlore_model::codec::leading_bits(place.hashed_bytes()))
}

impl Network {
    pub fn start(config: Config) -> std::io::Result<(Self, mpsc::Receiver<Inbound>)> {
        let admission = Arc::new(Admission::new(&config));
        let (commands, command_queue) = mpsc::channel(QUEUE);
        let (inbound, inbound_queue) = mpsc::channel(QUEUE);
        let (news, news_queue) = mpsc::channel(16);
        let network = Self { commands, admission };
        tokio::spawn(
            Driver::new(config, network.admission.clone(), inbound, news)?.run(command_queue),
        );
        tokio::spawn(gossip::run(network.clone(), news_queue));
        Ok((network, inbound_queue))
    }

    pub fn roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.admission.roster.subscribe()
    }

    /// Whether a member has let this site in since it started, or why the last one did not.
    pub fn standing(&self) -> watch::Receiver<Option<Result<(), Refusal>>> {
        self.admission.standing.subscribe()
    }

    pub async fn call(
        &self,
        site: &SiteName,
        body: Vec<u8>,
        within: Duration,
    ) -> Result<Vec<u8>, Failure> {
        self.send(self.key_of(site)?, codec::Channel::Service, body, within).await
    }

    /// For testnets: delays each message to these sites and its reply, or with `None` loses it.
    pub fn impair(&self, impairments: &[(SiteName, Option<Duration>)]) {
        let by_key =
            impairments.iter().filter_map(|(site, delay)| Some((self.key_of(site).ok()?, *delay)));
        self.admission.impairments.send_replace(by_key.collect());
    }

    /// Keeps this site reachable, and its contact true, as `addresses` and the network change.
    pub async fn stay_reachable(
        &self,
        key: SecretKey,
        addresses: impl Fn() -> Vec<String>,
    ) -> std::convert::Infallible {
        reach::run(self, key, addresses).await
    }

    /// Asks a member to dial this site. `None` if it does not answer.
    pub async fn is_dialable_from(&self, site: &SiteName) -> Option<bool> {
        reach::dial_back(self, self.key_of(site).ok()?).await
    }

    /// Takes a decree of this site's own, which then spreads like any news.
    pub fn enact(&self, decree: Decree) -> Result<(), Refusal> {
        self.admission.update(|roster| roster.enact(Arc::new(decree)))
    }

    /// Spreads that a member has long been gone.
    pub fn declare_dormant(&self, site: &SiteName) {
        let _ = self.admission.update(|roster| match roster.get(site) {
            Some(member) => roster.learn(Member { dormant: true, ..Member::clone(member) }),
            None => Ok(false),
        });
    }

    /// Exchanges rosters with a member.
    pub async fn meet(&self, site: &SiteName) -> Result<(), Failure> {
        gossip::exchange(self, self.key_of(site)?).await
    }

    /// Exchanges rosters with whichever member answers first: one from the invitation, or any known.
    pub async fn rejoin(&self) -> Result<(), Failure> {
        gossip::rejoin(self).await
    }

    pub async fn traffic(&self) -> Traffic {
        let sent_bytes = self.admission.sent_bytes.load(std::sync::atomic::Ordering::Relaxed);
        Traffic { connected: self.connected().await.len(), sent_bytes }
    }

    fn key_of(&self, site: &SiteName) -> Result<PublicKey, Failure> {
        self.admission.roster.borrow().get(site).map(|member| *member.key()).ok_or(Failure::Silent)
    }

    async fn connected(&self) -> Vec<PublicKey> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(Command::Connected(reply)).await;
        answer.await.unwrap_or_default()
    }

    async fn send(
        &self,
        to: PublicKey,
        channel: codec::Channel,
        body: Vec<u8>,
        within: Duration,
    ) -> Result<Vec<u8>, Failure> {
        let (reply, answer) = oneshot::channel();
        let travel = async || {
            let impairment = self.admission.impairments.borrow().get(&to).copied();
            match impairment {
                Some(Some(delay)) => tokio::time::sleep(delay).await,
                Some(None) => std::future::pending().await,
                None => {}
            }
        };
        let call = async {
            travel().await;
            self.commands
                .send(Command::Call(driver::Call { to, channel, body, reply }))
                .await
                .ok()?;
            let answer = answer.await.ok();
            travel().await;
            answer
        };
        tokio::time::timeout(within, call).await.ok().flatten().unwrap_or(Err(Failure::Silent))
    }
}
