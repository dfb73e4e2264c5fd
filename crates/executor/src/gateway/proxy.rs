//! An HTTP proxy that lets a job reach the public web, and neither the host nor the networks around it.

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};
use std::{
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

/// Further ones wait.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(20);
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reach {
    pub web: bool,
    /// For a job that is isolated only for the sake of its other ranks.
    pub everything: bool,
    /// Each is `host:port`.
    pub also: Vec<String>,
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(ip) => {
            let is_reserved = matches!(
                ip.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
            );
            !(is_reserved || ip.is_private() || ip.is_loopback() || ip.is_link_local())
        }
        // Global unicast, less 6to4 and Teredo, which hold an IPv4 address.
        IpAddr::V6(ip) => {
            matches!(ip.segments(), [0x2000..0x4000, ..])
                && !matches!(ip.segments(), [0x2002, ..] | [0x2001, 0, ..])
        }
    }
}

/// A site's own network may have public addresses.
fn is_on_link(address: IpAddr) -> bool {
    let shares = |link: &if_addrs::Interface| match (&link.addr, address.to_canonical()) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => own.ip & own.netmask == ip & own.netmask,
        (IfAddr::V6(own), IpAddr::V6(ip)) => own.ip & own.netmask == ip & own.netmask,
        _ => false,
    };
    if_addrs::get_if_addrs().map_or(true, |links| links.iter().any(shares))
}

impl Reach {
    /// The addresses are judged after the name is resolved, and then used as they are.
    fn addresses(&self, target: &str) -> Result<Vec<SocketAddr>, (&'static str, String)> {
        let is_listed =
            self.everything || self.also.iter().any(|also| also.eq_ignore_ascii_case(target));
        let refusal = || ("403 Forbidden", format!("this site does not let guests reach {target}"));
        if !is_listed && !self.web {
            return Err(refusal());
        }
        let all = target
            .to_socket_addrs()
            .map_err(|error| ("502 Bad Gateway", format!("{target}: {error}")))?;
        let is_web = |to: &SocketAddr| {
            WEB_PORTS.contains(&to.port()) && is_public(to.ip()) && !is_on_link(to.ip())
        };
        let allowed: Vec<_> = all.filter(|to| is_listed || is_web(to)).collect();
        if allowed.is_empty() { Err(refusal()) } else { Ok(allowed) }
    }
}

/// The `host:port` that a request is for, what to send there first, and whether it is for a tunnel.
fn read_request(mut job: &TcpStream) -> io::Result<(String, Vec<u8>, bool)> {
    let (mut bytes, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
    while length < MAX_HEAD_BYTES {
        length += Some(job.read(&mut bytes[length..])?)
            .filter(|read| *read > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(end) =
            request.parse(&bytes[..length]).map_err(io::Error::other)?
        else {
            continue;
        };
        let (method, url) = request.method.zip(request.path).unwrap_or_default();
        if method == "CONNECT" {
            return Ok((url.into(), bytes[end..length].into(), true));
        }
        let url = url.strip_prefix("http://").ok_or(io::ErrorKind::InvalidData)?;
        let (host, path) = url.split_once('/').unwrap_or((url, ""));
        // A connection goes to one host, so it must not be used for a request to another.
        let mut head = format!(
            "{method} /{path} HTTP/1.{}\r\nConnection: close\r\n",
            request.version.unwrap_or(1)
        )
        .into_bytes();
        for header in request.headers {
            let name = header.name.to_ascii_lowercase();
            if name != "connection" && !name.starts_with("proxy-") {
                head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
        }
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
        let target = if has_port { host.into() } else { format!("{host}:80") };
        return Ok((target, [&head, &b"\r\n"[..], &bytes[end..length]].concat(), false));
    }
    Err(io::ErrorKind::FileTooLarge.into())
}

fn relay(mut job: &TcpStream, reach: &Reach) -> io::Result<()> {
    job.set_read_timeout(Some(PATIENCE))?;
    let (target, first, is_tunnel) = read_request(job)?;
    let connected = reach.addresses(&target).and_then(|all| {
        let server = all.iter().find_map(|to| TcpStream::connect_timeout(to, PATIENCE).ok());
        server.ok_or(("502 Bad Gateway", format!("{target} does not answer")))
    });
    let mut server = match &connected {
        Ok(server) => server,
        Err((status, cause)) => {
            return write!(
                job,
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\ngridlore: {cause}\n"
            );
        }
    };
    job.set_read_timeout(None).and(job.set_nodelay(true)).and(server.set_nodelay(true))?;
    job.write_all(if is_tunnel { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"" })?;
    server.write_all(&first)?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let has_failed = io::copy(&mut from, &mut to).is_err();
        to.shutdown(if has_failed { Shutdown::Both } else { Shutdown::Write })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pass(job, server));
        pass(server, job)
    })
}

pub fn serve(listener: &TcpListener, reach: &Reach) {
    let open = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for job in listener.incoming().flatten() {
            while open.load(Ordering::Relaxed) >= MAX_CONNECTIONS {
                std::thread::sleep(Duration::from_millis(20));
            }
            open.fetch_add(1, Ordering::Relaxed);
            scope.spawn(move || {
                let _ = relay(&job, reach);
                open.fetch_sub(1, Ordering::Relaxed);
            });
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_addresses_count_as_the_web() {
        let inside = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.7 100.64.0.1 224.0.0.1 \
                      255.255.255.255 ::1 :: ::ffff:10.0.0.1 fd00::1 fe80::1 64:ff9b::a00:1 2002:a00:1::1";
        for address in inside.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in ["203.0.113.9", "172.32.0.1", "2001:db8::1", "::ffff:203.0.113.9"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn a_long_head_is_cut_off_and_connections_past_the_limit_wait() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || serve(&listener, &Reach::default()));
        let send = |text: &str| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all(text.as_bytes()).map(|()| stream).unwrap()
        };
        let endless = format!("GET /{}", "x".repeat(MAX_HEAD_BYTES - 5));
        assert_eq!(io::read_to_string(send(&endless)).unwrap(), "");

        let mut open = Vec::from_iter((0..MAX_CONNECTIONS).map(|_| send("")));
        let mut last = send("CONNECT example.org:443 HTTP/1.1\r\n\r\n");
        last.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        assert!(last.read(&mut [0]).is_err());
        open.pop();
        last.set_read_timeout(None).unwrap();
        assert!(io::read_to_string(last).unwrap().starts_with("HTTP/1.1 403"));
    }
}
