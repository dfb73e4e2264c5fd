//! What peers say to each other, and discovery's view of the network.

use crate::{Peer, executor::LogRequest, live::Question};
use gridlore_discovery::{Failure, Ring, Routing};
use gridlore_model::{SiteName, UserName, codec, job::Attempt};
use gridlore_network::{Inbound, Network};
use gridlore_scheduler::{Event, Message};
use gridlore_trust::{Mandate, Roster, Signed};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use std::{sync::Arc, time::Duration};
use tokio::sync::{mpsc, watch};

const WIRE_FORMAT: u8 = 1;

#[derive(Serialize, Deserialize)]
pub enum PeerRequest {
    Discovery(gridlore_discovery::Request),
    /// With the mandates of the other sites' users that they name.
    Scheduling(Vec<Message>, Vec<Signed<Mandate>>),
    /// Only the job's home may ask. The reply is a `Result<Chunk, String>`.
    Output(LogRequest),
    /// The reply is a `live::Reply`.
    Live(Question),
    /// The reply is an `Option<Result<transfer::Reply>>`, where `None` means "ask again".
    Files(crate::transfer::Request, Option<Signed<Mandate>>),
    /// From a user's site to their job's home. The reply is an `Option` of what a caller would get.
    OnBehalf(Signed<Mandate>, Box<crate::api::Request>),
    /// Only the job's home may ask. The reply is a `Result<looking::Reply>`.
    Look(crate::looking::Request),
    /// From a site that has some of the attempt's ranks, for the others.
    Packets(Attempt, Vec<ByteBuf>),
    /// From a site that leaves.
    Decree(gridlore_trust::Decree),
}

pub async fn call<T: DeserializeOwned>(
    network: &Network,
    to: &SiteName,
    request: &PeerRequest,
    within: Duration,
) -> Result<T, gridlore_network::Failure> {
    let reply = network.call(to, codec::encode(WIRE_FORMAT, request), within).await?;
    codec::decode(WIRE_FORMAT, &reply).map_err(|_| gridlore_network::Failure::Silent)
}

/// Gives `None` before the caller would give up. The work goes on, for the next call to find done.
pub async fn within_a_call<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    Some(
        tokio::time::timeout(gridlore_network::LONGEST_CALL * 4 / 5, tokio::spawn(work))
            .await
            .ok()?
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())),
    )
}

pub struct Router {
    network: Network,
    ring: watch::Receiver<Arc<Ring>>,
    /// The digest of the roster that `ring` was made from.
    current: watch::Receiver<u64>,
}

fn ring_of(roster: &Roster, old: &Ring) -> Arc<Ring> {
    Arc::new(Ring::new(roster.members().map(|member| {
        gridlore_discovery::Peer {
            name: member.name().clone(),
            key: *member.key(),
            position: old
                .get(member.name())
                .filter(|known| known.key == *member.key())
                .map_or_else(|| gridlore_network::position(member.key()), |known| known.position),
            generation: member.generation(),
            dialable: member.contact.value.dialable,
            dormant: member.dormant || member.contact.value.is_client,
            is_client: member.contact.value.is_client,
        }
    })))
}

impl Router {
    pub fn new(network: Network) -> Self {
        let mut rosters = network.roster();
        let first = rosters.borrow_and_update().clone();
        let ((rings, ring), (digests, current)) =
            (watch::channel(ring_of(&first, &Ring::default())), watch::channel(first.digest()));
        tokio::spawn(async move {
            while rosters.changed().await.is_ok() {
                let (roster, old) = (rosters.borrow_and_update().clone(), rings.borrow().clone());
                rings.send_replace(ring_of(&roster, &old));
                digests.send_replace(roster.digest());
            }
        });
        Self { network, ring, current }
    }

    /// Waits until the ring has all that the roster has.
    pub async fn catch_up(&self) {
        let _ = self
            .current
            .clone()
            .wait_for(|digest| *digest == self.network.roster().borrow().digest())
            .await;
    }
}

impl Routing for Router {
    fn ring(&self) -> &watch::Receiver<Arc<Ring>> {
        &self.ring
    }

    async fn call(
        &self,
        to: &SiteName,
        request: gridlore_discovery::Request,
        within: Duration,
    ) -> Result<gridlore_discovery::Reply, Failure> {
        call(&self.network, to, &PeerRequest::Discovery(request), within).await.map_err(|failure| {
            match failure {
                gridlore_network::Failure::Down => Failure::Down,
                gridlore_network::Failure::Silent => Failure::Silent,
            }
        })
    }

    async fn meet(&self, peer: &SiteName) {
        let _ = self.network.meet(peer).await;
        self.catch_up().await;
    }

    fn declare_dormant(&self, peer: &SiteName) {
        self.network.declare_dormant(peer);
    }
}

impl Peer {
    pub(crate) async fn serve_peers(self: Arc<Self>, mut requests: mpsc::Receiver<Inbound>) {
        while let Some(Inbound { from, body, reply }) = requests.recv().await {
            let peer = self.clone();
            tokio::spawn(async move {
                let answer = match codec::decode(WIRE_FORMAT, &body) {
                    Ok(PeerRequest::Discovery(request)) => {
                        peer.discovery.routing().catch_up().await;
                        codec::encode(WIRE_FORMAT, &peer.discovery.serve(&from, request).await)
                    }
                    Ok(PeerRequest::Scheduling(messages, mandates)) => {
                        let mut judged = std::collections::HashMap::new();
                        let event = |message: Message| {
                            let mut judge = |user: &UserName| {
                                *judged
                                    .entry(user.clone())
                                    .or_insert_with(|| peer.is_vouched(&from, user, &mandates))
                            };
                            match message.user().is_none_or(|user| user.site == from || judge(user))
                            {
                                true => Event::Message(from.clone(), message),
                                false => Event::Unvouched(from.clone(), message),
                            }
                        };
                        let events: Vec<Event> = messages.into_iter().map(event).collect();
                        peer.scheduling.handle_all(events).await;
                        codec::encode(WIRE_FORMAT, &())
                    }
                    Ok(PeerRequest::Output(request)) if request.attempt.job.home == from => {
                        codec::encode(WIRE_FORMAT, &peer.executor.read(&request).await)
                    }
                    Ok(PeerRequest::Live(question)) => {
                        codec::encode(WIRE_FORMAT, &peer.answer_live(&from, question).await)
                    }
                    Ok(PeerRequest::Files(request, mandate)) => {
                        let serve = async move { peer.serve_files(&from, request, mandate).await };
                        codec::encode(WIRE_FORMAT, &within_a_call(serve).await)
                    }
                    Ok(PeerRequest::OnBehalf(mandate, request)) => codec::encode(
                        WIRE_FORMAT,
                        &peer.answer_on_behalf(from, mandate, *request).await,
                    ),
                    Ok(PeerRequest::Look(request)) if request.attempt.job.home == from => {
                        codec::encode(WIRE_FORMAT, &peer.show(request).await)
                    }
                    Ok(PeerRequest::Packets(attempt, packets)) => {
                        peer.ranks.deliver(&from, &attempt, &packets);
                        codec::encode(WIRE_FORMAT, &())
                    }
                    Ok(PeerRequest::Decree(decree)) => {
                        let _ = reply.send(codec::encode(WIRE_FORMAT, &()));
                        // The decree cuts the connection, which must carry the reply first.
                        tokio::time::sleep(Duration::from_millis(500)).await;
                        let _ = peer.network.enact(decree);
                        return;
                    }
                    Ok(_) => return,
                    Err(error) => {
                        return tracing::warn!("a request from {from} is ignored: {error}");
                    }
                };
                let _ = reply.send(answer);
            });
        }
    }
}
