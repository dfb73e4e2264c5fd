//! TCP for libp2p, on a listener that is already bound.
//!
//! libp2p's own TCP transport sets `SO_REUSEPORT`, so two peers could share a port unawares, and
//! dials from the listening port, so two peers that dial each other at once both fail.

use futures::{AsyncRead, AsyncWrite, FutureExt, future::BoxFuture};
use libp2p::{
    Multiaddr, Transport, TransportError,
    core::transport::{DialOpts, ListenerId, TransportEvent},
    multiaddr::Protocol,
    tcp,
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::net::{TcpListener, TcpStream};

/// `host:port` as libp2p writes it.
pub fn multiaddr(address: &str) -> Option<Multiaddr> {
    let (host, port) = address.rsplit_once(':')?;
    let host = host.trim_matches(['[', ']']);
    let host = host
        .parse::<IpAddr>()
        .map_or_else(|_| Protocol::Dns(host.to_owned().into()), Protocol::from);
    Some(Multiaddr::empty().with(host).with(Protocol::Tcp(port.parse().ok()?)))
}

fn host_and_port(address: &Multiaddr) -> Option<(String, u16)> {
    let mut parts = address.iter();
    let host = match parts.next()? {
        Protocol::Ip4(ip) => ip.to_string(),
        Protocol::Ip6(ip) => ip.to_string(),
        Protocol::Dns(name) => name.into_owned(),
        _ => return None,
    };
    // A relayed address is for the relay transport.
    match (parts.next()?, parts.all(|part| matches!(part, Protocol::P2p(_)))) {
        (Protocol::Tcp(port), true) => Some((host, port)),
        _ => None,
    }
}

fn of_socket(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip().to_canonical()).with(Protocol::Tcp(address.port()))
}

pub struct Tcp {
    listener: Option<(ListenerId, TcpListener)>,
    /// Set after a failed accept, which would otherwise spin while descriptors are short.
    pause: Option<Pin<Box<tokio::time::Sleep>>>,
    sent_bytes: Arc<AtomicU64>,
}

impl Tcp {
    pub fn new(
        listener: Option<std::net::TcpListener>,
        sent_bytes: Arc<AtomicU64>,
    ) -> io::Result<Self> {
        let adopt = |listener: std::net::TcpListener| {
            listener.set_nonblocking(true)?;
            Ok::<_, io::Error>((ListenerId::next(), TcpListener::from_std(listener)?))
        };
        Ok(Self { listener: listener.map(adopt).transpose()?, pause: None, sent_bytes })
    }
}

impl Transport for Tcp {
    type Output = Stream;
    type Error = io::Error;
    type ListenerUpgrade = std::future::Ready<io::Result<Stream>>;
    type Dial = BoxFuture<'static, io::Result<Stream>>;

    fn listen_on(
        &mut self,
        _: ListenerId,
        address: Multiaddr,
    ) -> Result<(), TransportError<io::Error>> {
        Err(TransportError::MultiaddrNotSupported(address))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(
        &mut self,
        address: Multiaddr,
        _: DialOpts,
    ) -> Result<Self::Dial, TransportError<io::Error>> {
        let target =
            host_and_port(&address).ok_or(TransportError::MultiaddrNotSupported(address))?;
        let sent_bytes = self.sent_bytes.clone();
        Ok(async move { Stream::new(TcpStream::connect(target).await?, sent_bytes) }.boxed())
    }

    fn poll(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        let this = self.get_mut();
        let Some((listener_id, listener)) = &this.listener else { return Poll::Pending };
        if let Some(pause) = &mut this.pause {
            ready!(pause.poll_unpin(context));
            this.pause = None;
        }
        let accepted = ready!(listener.poll_accept(context))
            .and_then(|(stream, remote)| Ok((stream.local_addr()?, remote, stream)));
        Poll::Ready(match accepted {
            Ok((local, remote, stream)) => TransportEvent::Incoming {
                listener_id: *listener_id,
                upgrade: std::future::ready(Stream::new(stream, this.sent_bytes.clone())),
                local_addr: of_socket(local),
                send_back_addr: of_socket(remote),
            },
            Err(error) => {
                this.pause = Some(Box::pin(tokio::time::sleep(Duration::from_millis(100))));
                TransportEvent::ListenerError { listener_id: *listener_id, error }
            }
        })
    }
}

/// A connection that counts what it sends.
pub struct Stream {
    inner: tcp::tokio::TcpStream,
    sent_bytes: Arc<AtomicU64>,
}

impl Stream {
    fn new(stream: TcpStream, sent_bytes: Arc<AtomicU64>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { inner: tcp::tokio::TcpStream(stream), sent_bytes })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.inner).poll_write(context, buffer))?;
        self.sent_bytes.fetch_add(written as u64, Ordering::Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(context)
    }
}
