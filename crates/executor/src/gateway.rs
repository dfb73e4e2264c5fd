//! The ways out of a job's own network: a proxy for the web, and a link to its other ranks.
//!
//! The init makes their ends inside the job's network, and hands them over. A *gateway* process
//! serves them from the host's network, and is started only when it is needed.

mod proxy;

pub use proxy::Reach;

use crate::{FORMAT, sandbox, with_socket_path};
use gridlore_model::{codec, job::Attempt};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    process::{self, Pid, Signal, WaitOptions},
};
use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::{UnixDatagram, UnixStream},
    },
    path::PathBuf,
    time::Duration,
};

/// On the job's own loopback.
pub const PROXY_PORT: u16 = 7467;

/// Where the peer takes the ranks' links.
pub const SOCKET: &str = "ranks.sock";

/// The first address of the ranks' network, which has 16 bits for them.
const NETWORK: u32 = Ipv4Addr::new(10, 77, 0, 0).to_bits();

pub fn address_of(rank: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(NETWORK + 1 + rank)
}

/// The rank that an IPv4 packet is for.
pub fn destination(packet: &[u8]) -> Option<u32> {
    let address = packet.get(16..20).filter(|_| packet[0] >> 4 == 4)?;
    u32::from_be_bytes(address.try_into().ok()?).checked_sub(NETWORK + 1)
}

/// Sends a descriptor, with a byte that says what it is.
pub(crate) fn hand(socket: impl AsFd, kind: u8, descriptor: BorrowedFd) -> io::Result<()> {
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(socket, &[IoSlice::new(&[kind])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}

/// Takes what [`hand`] has sent, without waiting.
pub fn take(socket: impl AsFd) -> io::Result<(u8, OwnedFd)> {
    let (mut space, mut kind) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut kind)],
        &mut control,
        RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
    )?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut all) => all.next(),
        _ => None,
    });
    Ok((kind[0], descriptor.ok_or(io::ErrorKind::UnexpectedEof)?))
}

pub(crate) const PROXY: u8 = 0;
pub(crate) const LINK: u8 = 1;

pub(crate) struct Gateway {
    /// Where the init hands over its ends.
    hatch: UnixDatagram,
    ends: [Option<OwnedFd>; 2],
    reach: Reach,
    /// The site's folder, and the rank as the peer knows it.
    link: (PathBuf, (Attempt, u32)),
    has_link: bool,
    process: Option<Pid>,
}

impl Gateway {
    pub fn new(hatch: UnixDatagram, setting: &sandbox::Setting) -> Self {
        let isolation = setting.work.isolation.clone().unwrap_or_default();
        let link = (
            setting.hidden.first().cloned().unwrap_or_default(),
            (setting.work.attempt.clone(), setting.rank.number),
        );
        Self {
            hatch,
            ends: [None, None],
            has_link: !isolation.ranks.is_empty(),
            reach: isolation.reach,
            link,
            process: None,
        }
    }

    /// Starts the process if it is needed by now.
    pub fn look(&mut self) {
        if self.process.is_some() {
            return;
        }
        // The init hands over the link first.
        while let Ok((kind, end)) = take(&self.hatch) {
            self.ends[usize::from(kind == LINK)] = Some(end);
        }
        let Some(listener) = &self.ends[0] else { return };
        if self.has_link
            || poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))
                == Ok(1)
        {
            let kept: Vec<_> = self.ends.iter().flatten().map(AsRawFd::as_raw_fd).collect();
            self.process = sandbox::fork_helper(&kept, || self.serve()).ok();
        }
    }

    fn serve(&mut self) {
        let [listener, link] = std::mem::take(&mut self.ends);
        std::thread::scope(|scope| {
            link.map(|link| scope.spawn(|| self.lend(link)));
            listener
                .into_iter()
                .for_each(|listener| proxy::serve(&TcpListener::from(listener), &self.reach));
        });
    }

    /// Gives the peer the link, and again whenever the peer has restarted.
    fn lend(&self, link: OwnedFd) {
        loop {
            let _ =
                with_socket_path(&self.link.0, SOCKET, UnixStream::connect).and_then(|mut peer| {
                    hand(&peer, LINK, link.as_fd())?;
                    peer.write_all(&codec::frame(FORMAT, &self.link.1))?;
                    peer.read(&mut [0])
                });
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Some(pid) = self.process {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}
