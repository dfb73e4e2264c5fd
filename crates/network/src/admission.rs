//! The handshake that keeps strangers out: Noise, then each side's certificate and verdict.

use crate::{Config, codec::read_frame, peer_id};
use futures::{AsyncRead, AsyncWrite, AsyncWriteExt, FutureExt, future::BoxFuture};
use gridlore_model::codec;
use gridlore_trust::{Member, PublicKey, Refusal, Roster};
use libp2p::{
    PeerId,
    core::{
        UpgradeInfo,
        upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade},
    },
    identity::Keypair,
    noise,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    collections::HashMap,
    io,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};
use tokio::sync::watch;

/// Its last number is the version of everything that members say to each other.
const PROTOCOL: &str = "/gridlore/noise/1";
const HANDSHAKE_FORMAT: u8 = 1;
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

/// What the swarm, its handshakes and its handles share.
pub struct Admission {
    pub me: watch::Sender<Member>,
    pub contacts: Vec<(PublicKey, Vec<String>)>,
    pub roster: watch::Sender<Arc<Roster>>,
    pub standing: watch::Sender<Option<Result<(), Refusal>>>,
    pub sent_bytes: Arc<AtomicU64>,
    pub impairments: watch::Sender<HashMap<PublicKey, Option<Duration>>>,
}

impl Admission {
    pub fn new(config: &Config) -> Self {
        Self {
            me: watch::Sender::new(config.me.clone()),
            contacts: config.contacts.clone(),
            roster: watch::Sender::new(Arc::new(config.roster.clone())),
            standing: watch::Sender::new(None),
            sent_bytes: Arc::default(),
            impairments: watch::Sender::default(),
        }
    }

    /// Applies a change that says whether it was news, and tells the roster's watchers if so.
    pub fn update(
        &self,
        change: impl FnOnce(&mut Roster) -> Result<bool, Refusal>,
    ) -> Result<(), Refusal> {
        let mut outcome = Ok(false);
        self.roster.send_if_modified(|roster| {
            outcome = change(Arc::make_mut(roster));
            outcome == Ok(true)
        });
        outcome.map(drop)
    }

    fn judge(&self, peer: PeerId, member: Member) -> Result<(), Refusal> {
        if peer_id(member.key()) != Some(peer) {
            return Err(Refusal::NotCertified);
        }
        if self.roster.borrow().get(member.name()).is_some_and(|known| **known == member) {
            return Ok(());
        }
        // The invitation vouches for its contacts, however long ago they joined.
        if self.contacts.iter().any(|(key, _)| key == member.key()) {
            return self.update(|roster| roster.learn(member));
        }
        let now = gridlore_model::wall_clock().as_secs();
        self.update(|roster| roster.admit(member, now))
    }

    /// The dialler shows its certificate first, so a stranger learns no member's name or address.
    async fn introduce<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        peer: PeerId,
        stream: &mut S,
    ) -> io::Result<()> {
        let me = self.me.borrow().clone();
        write(stream, &me).await?;
        let verdict: Result<Member, Refusal> = read(stream).await?;
        self.standing.send_if_modified(|standing| {
            // Once one member has let it in, another's refusal only shows that that one lacks news.
            let heard = Some(verdict.as_ref().map(drop).map_err(|refusal| *refusal));
            let is_news = *standing != heard
                && (*standing != Some(Ok(())) || heard == Some(Err(Refusal::Revoked)));
            *standing = if is_news { heard } else { *standing };
            is_news
        });
        verdict.and_then(|member| self.judge(peer, member)).map_err(io::Error::other)
    }

    async fn receive<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        peer: PeerId,
        stream: &mut S,
    ) -> io::Result<()> {
        let member: Member = read(stream).await?;
        let name = member.name().clone();
        let verdict = self.judge(peer, member);
        let reply = verdict.map(|()| self.me.borrow().clone());
        write(stream, &reply).await?;
        verdict
            .inspect_err(|refusal| {
                tracing::warn!("refused a peer that calls itself {name}: {refusal}")
            })
            .map_err(io::Error::other)
    }
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), value: &impl Serialize) -> io::Result<()> {
    stream.write_all(&codec::frame(HANDSHAKE_FORMAT, value)).await?;
    stream.flush().await
}

async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    Ok(codec::decode(HANDSHAKE_FORMAT, &read_frame(stream, MAX_HANDSHAKE_BYTES).await?)?)
}

/// Takes the place of plain Noise in libp2p's upgrade of a connection.
#[derive(Clone)]
pub struct MembersOnly {
    noise: noise::Config,
    admission: Arc<Admission>,
}

impl MembersOnly {
    pub fn new(keypair: &Keypair, admission: Arc<Admission>) -> io::Result<Self> {
        let federation = admission.roster.borrow().federation().0.to_vec();
        Ok(Self {
            noise: noise::Config::new(keypair).map_err(io::Error::other)?.with_prologue(federation),
            admission,
        })
    }
}

impl UpgradeInfo for MembersOnly {
    type Info = &'static str;
    type InfoIter = [&'static str; 1];

    fn protocol_info(&self) -> Self::InfoIter {
        [PROTOCOL]
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> InboundConnectionUpgrade<S>
    for MembersOnly
{
    type Output = (PeerId, noise::Output<S>);
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Output>>;

    fn upgrade_inbound(self, socket: S, info: Self::Info) -> Self::Future {
        async move {
            let (peer, mut stream) =
                self.noise.upgrade_inbound(socket, info).await.map_err(io::Error::other)?;
            self.admission.receive(peer, &mut stream).await.map(|()| (peer, stream))
        }
        .boxed()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> OutboundConnectionUpgrade<S>
    for MembersOnly
{
    type Output = (PeerId, noise::Output<S>);
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Output>>;

    fn upgrade_outbound(self, socket: S, info: Self::Info) -> Self::Future {
        async move {
            let (peer, mut stream) =
                self.noise.upgrade_outbound(socket, info).await.map_err(io::Error::other)?;
            self.admission.introduce(peer, &mut stream).await.map(|()| (peer, stream))
        }
        .boxed()
    }
}
