//! Carries packets between the ranks of a job that has a network of its own.
//!
//! They travel over the peers' connections, so they are encrypted and pass NAT. What is dropped, TCP sends again.

use crate::{
    Peer, Result,
    control::read_frame,
    routing::{self, PeerRequest},
};
use gridlore_executor::{FORMAT, gateway};
use gridlore_model::{SiteName, job::Attempt};
use gridlore_scheduler::{Host, Scheduler};
use serde_bytes::ByteBuf;
use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::{UnixStream, unix::pipe},
    sync::mpsc,
};

/// So many wait for each other site, and go in one message.
const BATCH: usize = 64;
const DEADLINE: Duration = Duration::from_secs(5);

struct Link {
    /// It reads as a pipe does, a packet at a time.
    device: pipe::Receiver,
    hosts: Arc<[Host]>,
}

#[derive(Default)]
pub struct Ranks(Mutex<HashMap<(Attempt, u32), Arc<Link>>>);

impl Ranks {
    pub fn deliver(&self, from: &SiteName, attempt: &Attempt, packets: &[ByteBuf]) {
        for packet in packets {
            let link = gateway::destination(packet)
                .and_then(|rank| crate::lock(&self.0).get(&(attempt.clone(), rank)).cloned());
            if let Some(link) = link.filter(|link| link.hosts.iter().any(|host| host.site == *from))
            {
                let _ = rustix::io::write(&link.device, packet);
            }
        }
    }
}

impl Peer {
    fn packets_to(self: &Arc<Self>, site: SiteName, attempt: Attempt) -> mpsc::Sender<ByteBuf> {
        let (peer, (sender, mut queue)) = (self.clone(), mpsc::channel(BATCH));
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while queue.recv_many(&mut batch, BATCH).await > 0 {
                let request = PeerRequest::Packets(attempt.clone(), std::mem::take(&mut batch));
                let _ = routing::call::<()>(&peer.network, &site, &request, DEADLINE).await;
            }
        });
        sender
    }

    async fn carry(self: &Arc<Self>, attempt: &Attempt, link: &Link) -> io::Result<()> {
        let (mut buffer, mut queues) = (vec![0; 1 << 16], HashMap::new());
        loop {
            link.device.readable().await?;
            let length =
                match link.device.try_io(|| Ok(rustix::io::read(&link.device, &mut buffer[..])?)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    length => length?,
                };
            let packet = ByteBuf::from(&buffer[..length]);
            match gateway::destination(&packet).and_then(|rank| link.hosts.get(rank as usize)) {
                Some(host) if host.site == *self.name() => {
                    self.ranks.deliver(self.name(), attempt, &[packet])
                }
                Some(Host { site, .. }) => {
                    _ = queues
                        .entry(site)
                        .or_insert_with(|| self.packets_to(site.clone(), attempt.clone()))
                        .try_send(packet)
                }
                None => {}
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Serves a rank's link until its gateway is gone.
    async fn link(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let (_, device) = stream.async_io(Interest::READABLE, || gateway::take(&stream)).await?;
        let rank: (Attempt, u32) = read_frame(&mut stream, FORMAT, 1024).await?;
        let attempt = rank.0.clone();
        let hosts = self
            .scheduling
            .read(move |scheduler: &Scheduler, _| scheduler.provider().run(&attempt)?.hosts.clone())
            .await;
        rustix::io::ioctl_fionbio(&device, true)?;
        let link = Arc::new(Link {
            device: pipe::Receiver::from_owned_fd_unchecked(device)?,
            hosts: hosts.ok_or(io::ErrorKind::NotFound)?,
        });
        crate::lock(&self.ranks.0).insert(rank.clone(), link.clone());
        tokio::select! { _ = self.carry(&rank.0, &link) => {}, _ = stream.read_u8() => {} }
        crate::lock(&self.ranks.0).remove(&rank);
        Ok(())
    }

    pub(crate) async fn link_ranks(self: Arc<Self>) -> Result<()> {
        let listener = crate::control::listen(&self.site.folder, gateway::SOCKET, 0o600)?;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().link(stream))),
                Err(_) => tokio::time::sleep(DEADLINE / 100).await,
            }
        }
    }
}
