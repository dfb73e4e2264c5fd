//! Where HTTP and LDAP clients come in: plainly on loopback, or with TLS.

use crate::{Context, Error, Result, settings::Tls};
use std::{io, net::SocketAddr, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// Further ones are closed at once, so that clients cannot use up the peer's descriptors.
const MAX_CONNECTIONS: usize = 1024;
/// A connection that brings no request for this long is closed.
pub const IDLE: Duration = Duration::from_secs(900);

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

pub struct Door {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    pub url: String,
}

#[expect(deprecated, reason = "the other provider needs CMake and a long build")]
fn acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .doing(format_args!("read the certificate {}", certificate.display()))?;
    let key =
        PrivateKeyDer::from_pem_file(key).doing(format_args!("read the key {}", key.display()))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions();
    let config =
        builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(config.doing("use the certificate and key of `[tls]`")?).into())
}

impl Door {
    /// What protects a door at this address.
    pub(crate) fn guard(
        scheme: &str,
        address: Option<SocketAddr>,
        tls: Option<&Tls>,
    ) -> Result<Option<TlsAcceptor>> {
        if tls.is_none() && address.is_some_and(|address| !address.ip().is_loopback()) {
            return Err(Error::bad_input(format!(
                "site.toml: `{scheme}.listen` is not on loopback, so it needs `[tls]` with a `certificate` and a `key`"
            )));
        }
        tls.map(acceptor).transpose()
    }

    pub(crate) fn open(
        site: &crate::site::Site,
        scheme: &str,
        address: Option<SocketAddr>,
        tls: Option<&Tls>,
    ) -> Result<Self> {
        let address = address.unwrap_or((std::net::Ipv4Addr::LOCALHOST, 0).into());
        let tls = Self::guard(scheme, Some(address), tls)?;
        let listener = site.listen(&format!("{scheme} port"), address, std::iter::empty())?;
        let listener = listener
            .set_nonblocking(true)
            .and_then(|()| TcpListener::from_std(listener))
            .doing("listen")?;
        let bound = listener.local_addr().doing("listen")?;
        let place = if bound.ip().is_unspecified() {
            format!("{}:{}", gridlore_formats::host::name(), bound.port())
        } else {
            bound.to_string()
        };
        let url = format!("{scheme}{}://{place}", if tls.is_some() { "s" } else { "" });
        Ok(Self { listener, tls, url })
    }

    /// Has `converse` serve each client.
    pub async fn serve<F>(self, converse: impl Fn(Stream) -> F + Clone + Send + 'static)
    where
        F: Future<Output: Send> + Send,
    {
        let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let Ok(seat) = seats.clone().try_acquire_owned() else { continue };
            let (tls, converse) = (self.tls.clone(), converse.clone());
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                let stream: Stream = match tls {
                    Some(tls) => Box::new(timeout(HANDSHAKE, tls.accept(stream)).await??),
                    None => Box::new(stream),
                };
                converse(stream).await;
                drop(seat);
                Ok::<_, io::Error>(())
            });
        }
    }
}
