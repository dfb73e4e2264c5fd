//! The task that owns the swarm.

use crate::{
    Config, Failure, Inbound, LONGEST_CALL,
    admission::{Admission, MembersOnly},
    codec::{Channel, Codec, Request},
    gossip, peer_id,
    transport::{Tcp, multiaddr},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use gridlore_trust::{Member, PublicKey};
use libp2p::{
    Multiaddr, PeerId, StreamProtocol, Swarm, Transport,
    connection_limits::{self, ConnectionLimits},
    core::upgrade::Version,
    identity::Keypair,
    kad,
    request_response::{
        self as rpc, OutboundFailure, OutboundRequestId, ProtocolSupport, ResponseChannel,
    },
    swarm::{DialError, NetworkBehaviour, SwarmEvent},
    yamux,
};
use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{mpsc, oneshot};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(8);
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
/// libp2p fails requests beyond its limit on streams, so further ones to a peer wait here.
const CALLS_PER_PEER: usize = 32;
const WAITING_PER_PEER: usize = 1024;
/// A lookup dials some twenty peers, so one is made no more often than this.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);

type Reply = oneshot::Sender<Result<Vec<u8>, Failure>>;

pub struct Call {
    pub to: PublicKey,
    pub channel: Channel,
    pub body: Vec<u8>,
    pub reply: Reply,
}

pub enum Command {
    Call(Call),
    Connected(oneshot::Sender<Vec<PublicKey>>),
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    limits: connection_limits::Behaviour,
    kademlia: kad::Behaviour<kad::store::MemoryStore>,
    calls: rpc::Behaviour<Codec>,
}

#[derive(Default)]
struct Line {
    in_flight: usize,
    waiting: VecDeque<Call>,
}

pub struct Driver {
    swarm: Swarm<Behaviour>,
    admission: Arc<Admission>,
    inbound: mpsc::Sender<Inbound>,
    /// Members whose rosters differ from ours.
    news: mpsc::Sender<PublicKey>,
    members: HashMap<PeerId, Arc<Member>>,
    peer_ids: HashMap<PublicKey, PeerId>,
    lines: HashMap<PeerId, Line>,
    pending: HashMap<OutboundRequestId, Reply>,
    answering: FuturesUnordered<BoxFuture<'static, Option<Answer>>>,
    /// Peers whose last dial was refused by their host.
    down: HashSet<PeerId>,
    looked_up: HashMap<PeerId, u64>,
    last_lookup: Instant,
}

type Answer = (ResponseChannel<Vec<u8>>, Vec<u8>);

impl Driver {
    pub fn new(
        config: Config,
        admission: Arc<Admission>,
        inbound: mpsc::Sender<Inbound>,
        news: mpsc::Sender<PublicKey>,
    ) -> io::Result<Self> {
        let keypair = Keypair::ed25519_from_bytes(config.key.0).map_err(io::Error::other)?;
        let me = keypair.public().to_peer_id();
        let transport = Tcp::new(config.listener, admission.sent_bytes.clone())?
            .upgrade(Version::V1Lazy)
            .authenticate(MembersOnly::new(&keypair, admission.clone())?)
            .multiplex(yamux::Config::default())
            .timeout(HANDSHAKE_TIMEOUT)
            .boxed();

        // Kademlia only routes: its own records are neither taken nor kept.
        let mut routing = kad::Config::new(StreamProtocol::new("/gridlore/kad/1"));
        routing
            .set_record_filtering(kad::StoreInserts::FilterBoth)
            .set_kbucket_inserts(kad::BucketInserts::Manual);
        routing.set_query_timeout(LONGEST_CALL).set_periodic_bootstrap_interval(None);
        let mut kademlia =
            kad::Behaviour::with_config(me, kad::store::MemoryStore::new(me), routing);
        kademlia.set_mode(Some(kad::Mode::Server));
        let calls = rpc::Config::default()
            .with_request_timeout(LONGEST_CALL)
            .with_max_concurrent_streams(4 * CALLS_PER_PEER);
        let limits = ConnectionLimits::default()
            .with_max_pending_incoming(Some(512))
            .with_max_established_per_peer(Some(8));
        let behaviour = Behaviour {
            limits: connection_limits::Behaviour::new(limits),
            kademlia,
            calls: rpc::Behaviour::new(
                [(StreamProtocol::new("/gridlore/call/1"), ProtocolSupport::Full)],
                calls,
            ),
        };
        let settings = libp2p::swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(IDLE_TIMEOUT)
            .with_substream_upgrade_protocol_override(Version::V1Lazy);
        Ok(Self {
            swarm: Swarm::new(transport, behaviour, me, settings),
            admission,
            inbound,
            news,
            members: HashMap::new(),
            peer_ids: HashMap::new(),
            lines: HashMap::new(),
            pending: HashMap::new(),
            answering: FuturesUnordered::new(),
            down: HashSet::new(),
            looked_up: HashMap::new(),
            last_lookup: Instant::now(),
        })
    }

    pub async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        let mut roster = self.admission.roster.subscribe();
        roster.mark_changed();
        loop {
            let step = tokio::select! {
                event = self.swarm.select_next_some() => Ok(event),
                command = commands.recv() => Err(command),
                Some(answer) = self.answering.next() => {
                    if let Some((channel, body)) = answer {
                        let _ = self.swarm.behaviour_mut().calls.send_response(channel, body);
                    }
                    continue;
                }
            };
            if roster.has_changed().unwrap_or(false) {
                let members: Vec<_> = roster.borrow_and_update().members().cloned().collect();
                members.into_iter().for_each(|member| self.track(member));
            }
            match step {
                Ok(event) => self.on_event(event),
                Err(Some(Command::Call(call))) => self.call(call),
                Err(Some(Command::Connected(reply))) => {
                    let connected = self
                        .swarm
                        .connected_peers()
                        .filter_map(|peer| Some(*self.members.get(peer)?.key()));
                    let _ = reply.send(connected.collect());
                }
                Err(None) => return,
            }
        }
    }

    fn peer_id(&mut self, key: &PublicKey) -> Option<PeerId> {
        self.peer_ids
            .get(key)
            .copied()
            .or_else(|| Some(*self.peer_ids.entry(*key).or_insert(peer_id(key)?)))
    }

    /// Keeps Kademlia's table in step with the roster.
    fn track(&mut self, member: Arc<Member>) {
        let Some(peer) = self.peer_id(member.key()) else { return };
        if self.members.insert(peer, member.clone()).is_none_or(|old| !Arc::ptr_eq(&old, &member)) {
            let kademlia = &mut self.swarm.behaviour_mut().kademlia;
            kademlia.remove_peer(&peer);
            member
                .addresses()
                .iter()
                .filter_map(|address| multiaddr(address))
                .for_each(|address| _ = kademlia.add_address(&peer, address));
        }
    }

    fn addresses(&self, peer: &PeerId, key: &PublicKey) -> Vec<Multiaddr> {
        let invited = || {
            self.admission
                .contacts
                .iter()
                .find(|(contact, _)| contact == key)
                .map(|(_, addresses)| &addresses[..])
        };
        let addresses = self.members.get(peer).map(|member| member.addresses()).or_else(invited);
        addresses.unwrap_or_default().iter().filter_map(|address| multiaddr(address)).collect()
    }

    fn call(&mut self, call: Call) {
        let Some(peer) = self.peer_id(&call.to) else { return };
        let line = self.lines.entry(peer).or_default();
        if line.in_flight == CALLS_PER_PEER {
            if line.waiting.len() == WAITING_PER_PEER {
                line.waiting.pop_front();
            }
            return line.waiting.push_back(call);
        }
        line.in_flight += 1;
        let addresses = if self.swarm.is_connected(&peer) {
            Vec::new()
        } else {
            self.addresses(&peer, &call.to)
        };
        let request = Request {
            channel: call.channel,
            roster: self.admission.roster.borrow().digest(),
            body: call.body,
        };
        let id =
            self.swarm.behaviour_mut().calls.send_request_with_addresses(&peer, request, addresses);
        self.pending.insert(id, call.reply);
    }

    fn finish(&mut self, peer: PeerId, id: OutboundRequestId, outcome: Result<Vec<u8>, Failure>) {
        let (Some(reply), Some(line)) = (self.pending.remove(&id), self.lines.get_mut(&peer))
        else {
            return;
        };
        let _ = reply.send(outcome);
        line.in_flight -= 1;
        if let Some(next) =
            std::iter::from_fn(|| line.waiting.pop_front()).find(|call| !call.reply.is_closed())
        {
            self.call(next);
        }
    }

    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Calls(rpc::Event::Message {
                peer,
                message,
                ..
            })) => match message {
                rpc::Message::Request { request, channel, .. } => {
                    self.on_request(peer, request, channel)
                }
                rpc::Message::Response { request_id, response } => {
                    self.finish(peer, request_id, Ok(response))
                }
            },
            SwarmEvent::Behaviour(BehaviourEvent::Calls(rpc::Event::OutboundFailure {
                peer,
                request_id,
                error,
                connection_id,
            })) => {
                tracing::debug!(
                    "a call to {:?} failed: {error}",
                    self.members.get(&peer).map(|member| member.name())
                );
                // Its host may be gone without a word, and a new connection is the only way to tell.
                if matches!(error, OutboundFailure::Timeout) {
                    self.swarm.close_connection(connection_id);
                }
                let is_down =
                    matches!(error, OutboundFailure::DialFailure) && self.down.contains(&peer);
                self.finish(
                    peer,
                    request_id,
                    Err(if is_down { Failure::Down } else { Failure::Silent }),
                );
            }
            SwarmEvent::OutgoingConnectionError { peer_id: Some(peer), error, .. } => {
                self.on_dial_error(peer, &error)
            }
            SwarmEvent::ListenerError { error, .. } => {
                tracing::warn!("cannot accept a connection: {error}")
            }
            _ => {}
        }
    }

    fn on_dial_error(&mut self, peer: PeerId, error: &DialError) {
        let refused = |error: &libp2p::TransportError<io::Error>| {
            format!("{error:?}").contains("ConnectionRefused")
        };
        match error {
            DialError::Transport(errors) if errors.iter().all(|(_, error)| refused(error)) => {
                self.down.insert(peer)
            }
            DialError::WrongPeerId { .. } => self.down.insert(peer),
            _ => self.down.remove(&peer),
        };
        // It may have moved. If the lookup reaches it, the handshake brings its new addresses.
        let Some(generation) = self.members.get(&peer).map(|member| member.generation()) else {
            return;
        };
        if self.last_lookup.elapsed() > LOOKUP_INTERVAL
            && self.looked_up.insert(peer, generation) != Some(generation)
        {
            self.last_lookup = Instant::now();
            self.swarm.behaviour_mut().kademlia.get_closest_peers(peer);
        }
    }

    fn on_request(&mut self, peer: PeerId, request: Request, channel: ResponseChannel<Vec<u8>>) {
        let Some(member) = self.members.get(&peer) else { return };
        if request.channel == Channel::Roster {
            if let Some(reply) = gossip::answer(&self.admission, &request.body) {
                let _ = self.swarm.behaviour_mut().calls.send_response(channel, reply);
            }
            return;
        }
        if request.roster != self.admission.roster.borrow().digest() {
            let _ = self.news.try_send(*member.key());
        }
        let (reply, answer) = oneshot::channel();
        if self
            .inbound
            .try_send(Inbound { from: member.name().clone(), body: request.body, reply })
            .is_ok()
        {
            self.answering.push(answer.map(|body| Some((channel, body.ok()?))).boxed());
        }
    }
}
