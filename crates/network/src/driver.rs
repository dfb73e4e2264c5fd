//! The task that owns the swarm.

use crate::{
    Config, Failure, Inbound, LONGEST_CALL,
    admission::{Admission, MembersOnly},
    codec::{Channel, Codec, Request},
    gossip, peer_id,
    transport::{Tcp, multiaddr},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use gridlore_trust::{Member, PublicKey, Roster};
use libp2p::{
    Multiaddr, PeerId, StreamProtocol, Swarm, Transport,
    connection_limits::{self, ConnectionLimits},
    core::transport::ListenerId,
    core::upgrade::Version,
    identity::Keypair,
    kad,
    multiaddr::Protocol,
    relay,
    request_response::{
        self as rpc, InboundRequestId, OutboundFailure, OutboundRequestId, ProtocolSupport,
        ResponseChannel,
    },
    swarm::{
        ConnectionId,
        dial_opts::{DialOpts, PeerCondition},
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
/// A peer that leaves more than this of our replies unread gets no more.
const MAX_UNREAD_BYTES: usize = 64 << 20;
const CONNECTIONS_PER_PEER: u32 = 6;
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
    /// Listens through these members, and answers with those that it still does.
    Relays(Vec<PublicKey>, oneshot::Sender<Vec<PublicKey>>),
    /// Closes every connection, because this host's address has changed under them.
    Reconnect,
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    limits: connection_limits::Behaviour,
    kademlia: kad::Behaviour<kad::store::MemoryStore>,
    calls: rpc::Behaviour<Codec>,
    relay: relay::Behaviour,
    relayed: relay::client::Behaviour,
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
    /// Each connection's peer, as it was known when the connection was made.
    connections: HashMap<ConnectionId, (PeerId, Arc<Member>)>,
    /// The bytes of each reply that its asker has not taken yet.
    unread: HashMap<PeerId, HashMap<InboundRequestId, usize>>,
    dialling_back: HashMap<ConnectionId, (PeerId, ResponseChannel<Vec<u8>>)>,
    relays: HashMap<PublicKey, ListenerId>,
    looked_up: HashMap<PeerId, u64>,
    last_lookup: Instant,
}

type Answer = (PeerId, InboundRequestId, ResponseChannel<Vec<u8>>, Vec<u8>);

fn direct(addresses: &[String]) -> impl Iterator<Item = Multiaddr> {
    addresses.iter().filter_map(|address| multiaddr(address))
}

impl Driver {
    pub fn new(
        config: Config,
        admission: Arc<Admission>,
        inbound: mpsc::Sender<Inbound>,
        news: mpsc::Sender<PublicKey>,
    ) -> io::Result<Self> {
        let keypair = Keypair::ed25519_from_bytes(config.key.0).map_err(io::Error::other)?;
        let me = keypair.public().to_peer_id();
        let (circuits, relayed) = relay::client::new(me);
        let mut multiplexing = yamux::Config::default();
        multiplexing.set_max_num_streams(8 * CALLS_PER_PEER);
        let transport = circuits
            .or_transport(Tcp::new(config.listener, admission.sent_bytes.clone())?)
            .upgrade(Version::V1Lazy)
            .authenticate(MembersOnly::new(&keypair, admission.clone())?)
            .multiplex(multiplexing)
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
            .with_max_concurrent_streams(3 * CALLS_PER_PEER);
        let limits = ConnectionLimits::default()
            .with_max_pending_incoming(Some(512))
            .with_max_established_per_peer(Some(CONNECTIONS_PER_PEER));
        // Only members connect, so a circuit is limited in neither time nor bytes.
        let mut relay = relay::Behaviour::new(
            me,
            relay::Config {
                max_reservations: 256,
                reservation_rate_limiters: Vec::new(),
                max_circuits: 4096,
                max_circuits_per_peer: 128,
                max_circuit_duration: Duration::from_secs(u32::MAX.into()),
                max_circuit_bytes: 0,
                circuit_src_rate_limiters: Vec::new(),
                ..Default::default()
            },
        );
        relay.set_status(Some(relay::Status::Enable));
        let behaviour = Behaviour {
            relay,
            relayed,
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
        let mut swarm = Swarm::new(transport, behaviour, me, settings);
        // A relay must name some address in a reservation. Diallers use the roster's instead.
        swarm.add_external_address(
            Multiaddr::from(std::net::Ipv4Addr::UNSPECIFIED).with(Protocol::Tcp(0)),
        );
        Ok(Self {
            swarm,
            admission,
            inbound,
            news,
            members: HashMap::new(),
            peer_ids: HashMap::new(),
            lines: HashMap::new(),
            pending: HashMap::new(),
            answering: FuturesUnordered::new(),
            down: HashSet::new(),
            connections: HashMap::new(),
            unread: HashMap::new(),
            dialling_back: HashMap::new(),
            relays: HashMap::new(),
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
                                answer.into_iter().for_each(|answer| self.reply(answer));
            continue;
                            }
                        };
            if roster.has_changed().unwrap_or(false) {
                let roster = roster.borrow_and_update().clone();
                self.follow(&roster);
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
                Err(Some(Command::Relays(wanted, reply))) => {
                    self.listen_through(&wanted);
                    let _ = reply.send(self.relays.keys().copied().collect());
                }
                Err(Some(Command::Reconnect)) => {
                    self.connections.keys().for_each(|id| _ = self.swarm.close_connection(*id))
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

    /// Keeps Kademlia's table and the connections in step with the roster.
    fn follow(&mut self, roster: &Roster) {
        for (peer, _) in self.members.extract_if(|_, member| roster.get(member.name()).is_none()) {
            self.swarm.behaviour_mut().kademlia.remove_peer(&peer);
            let _ = self.swarm.disconnect_peer_id(peer);
        }
        for member in roster.members() {
            let Some(peer) = self.peer_id(member.key()) else { continue };
            if self
                .members
                .insert(peer, member.clone())
                .is_none_or(|old| old.addresses() != member.addresses())
            {
                let kademlia = &mut self.swarm.behaviour_mut().kademlia;
                kademlia.remove_peer(&peer);
                direct(member.addresses())
                    .for_each(|address| _ = kademlia.add_address(&peer, address));
            }
        }
        // A connection from before a site restarted or moved is dead, even if nothing has said so.
        for (id, (peer, then)) in &self.connections {
            if self.members.get(peer).is_some_and(|now| {
                now.generation() != then.generation() || now.addresses() != then.addresses()
            }) {
                self.swarm.close_connection(*id);
            }
        }
    }

    /// The addresses of a relay, each ready for the id of the peer behind it.
    fn circuits(&self, relay: &PublicKey) -> impl Iterator<Item = Multiaddr> {
        let relay = self.peer_ids.get(relay).and_then(|peer| self.members.get_key_value(peer));
        relay.into_iter().flat_map(|(peer, member)| {
            direct(member.addresses())
                .map(|address| address.with(Protocol::P2p(*peer)).with(Protocol::P2pCircuit))
        })
    }

    fn addresses(&self, peer: &PeerId, key: &PublicKey) -> Vec<Multiaddr> {
        let Some(member) = self.members.get(peer) else {
            let invited = self.admission.contacts.iter().filter(|(contact, _)| contact == key);
            return invited.flat_map(|(_, addresses)| direct(addresses)).collect();
        };
        let me = *self.admission.me.borrow().key();
        let relays = member.contact.value.relays.iter().filter(|relay| **relay != me);
        relays
            .flat_map(|relay| self.circuits(relay).take(2))
            .chain(direct(member.addresses()))
            .collect()
    }

    fn listen_through(&mut self, wanted: &[PublicKey]) {
        for (_, listener) in self.relays.extract_if(|relay, _| !wanted.contains(relay)) {
            self.swarm.remove_listener(listener);
        }
        for relay in wanted {
            let circuit = self.circuits(relay).next().filter(|_| !self.relays.contains_key(relay));
            self.relays.extend(
                circuit
                    .and_then(|circuit| self.swarm.listen_on(circuit).ok())
                    .map(|listener| (*relay, listener)),
            );
        }
    }

    fn reply(&mut self, (peer, id, channel, body): Answer) {
        let (unread, length) = (self.unread.entry(peer).or_default(), body.len());
        if unread.values().sum::<usize>() < MAX_UNREAD_BYTES
            && self.swarm.behaviour_mut().calls.send_response(channel, body).is_ok()
        {
            unread.insert(id, length);
        }
    }

    /// Dials a member at its own addresses, although it is connected, and tells it how that went.
    fn dial_back(&mut self, peer: PeerId, member: &Member, channel: ResponseChannel<Vec<u8>>) {
        let dial = DialOpts::peer_id(peer)
            .condition(PeerCondition::Always)
            .addresses(direct(member.addresses()).collect())
            .build();
        let id = dial.connection_id();
        if self.dialling_back.values().all(|(asker, _)| *asker != peer)
            && self.swarm.dial(dial).is_ok()
        {
            self.dialling_back.insert(id, (peer, channel));
        }
    }

    /// Says whether the connection was one to dial back.
    fn dialled_back(&mut self, id: ConnectionId, worked: bool) -> bool {
        let waiting = self.dialling_back.remove(&id);
        waiting
            .map(|(_, channel)| {
                self.swarm.behaviour_mut().calls.send_response(channel, vec![worked.into()])
            })
            .is_some()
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
            share: None,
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
                rpc::Message::Request { request_id, request, channel } => {
                    self.on_request(peer, request_id, request, channel)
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
            SwarmEvent::Behaviour(BehaviourEvent::Calls(
                rpc::Event::ResponseSent { peer, request_id, .. }
                | rpc::Event::InboundFailure { peer, request_id, .. },
            )) => {
                self.unread.entry(peer).or_default().remove(&request_id);
            }
            SwarmEvent::ConnectionEstablished { peer_id: peer, connection_id: id, .. } => {
                // Connections that only proved a point must not use up the pair's allowance.
                let others = self.connections.values().filter(|(other, _)| *other == peer).count();
                let is_spare = self.dialled_back(id, true) && others >= 2;
                match self.members.get(&peer).filter(|_| !is_spare) {
                    Some(member) => _ = self.connections.insert(id, (peer, member.clone())),
                    // Or it was revoked between its handshake and now.
                    None => _ = self.swarm.close_connection(id),
                }
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => {
                _ = self.connections.remove(&connection_id)
            }
            SwarmEvent::OutgoingConnectionError { peer_id: Some(peer), connection_id, error }
                if !self.dialled_back(connection_id, false) =>
            {
                self.on_dial_error(peer, &error);
            }
            SwarmEvent::ListenerClosed { listener_id, .. } => {
                self.relays.retain(|_, listener| *listener != listener_id)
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

    fn on_request(
        &mut self,
        peer: PeerId,
        id: InboundRequestId,
        request: Request,
        channel: ResponseChannel<Vec<u8>>,
    ) {
        let Some(member) = self.members.get(&peer).cloned() else { return };
        match request.channel {
            Channel::Roster => {
                return self.reply((
                    peer,
                    id,
                    channel,
                    gossip::answer(&self.admission, &request.body).unwrap_or_default(),
                ));
            }
            Channel::DialBack => return self.dial_back(peer, &member, channel),
            Channel::Service => {}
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
            self.answering.push(
                answer
                    .map(move |body| {
                        drop(request.share);
                        Some((peer, id, channel, body.ok()?))
                    })
                    .boxed(),
            );
        }
    }
}
