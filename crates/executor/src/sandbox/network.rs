//! The inside of a job's own network.

use crate::{
    Isolation,
    gateway::{self, LINK, PROXY, PROXY_PORT, address_of},
};
use rustix::net::{AddressFamily, SocketType, socket};
use std::{
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

const LINK_NAME: &str = "ranks";

/// Packets travel in batches over the peers' connection, so large ones cost least.
const MTU: libc::c_int = 65_000;

/// Makes a request about an interface, whose argument `fill` writes.
fn configure(
    through: impl AsFd,
    name: &str,
    request: u64,
    fill: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: all zeroes is a valid `ifreq`, and these requests touch nothing but it.
    let outcome = unsafe {
        let mut interface: libc::ifreq = std::mem::zeroed();
        interface
            .ifr_name
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(place, byte)| *place = byte as libc::c_char);
        fill(&mut interface);
        libc::ioctl(through.as_fd().as_raw_fd(), request as _, &mut interface)
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn raise(control: &OwnedFd, name: &str) -> io::Result<()> {
    configure(control, name, libc::SIOCSIFFLAGS, |interface| {
        interface.ifr_ifru.ifru_flags = libc::IFF_UP as _
    })
}

fn link(control: &OwnedFd, rank: u32) -> io::Result<File> {
    let link = File::options().read(true).write(true).open("/dev/net/tun")?;
    configure(&link, LINK_NAME, libc::TUNSETIFF, |interface| {
        interface.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _
    })?;
    for (request, address) in [
        (libc::SIOCSIFADDR, address_of(rank)),
        (libc::SIOCSIFNETMASK, Ipv4Addr::new(255, 255, 0, 0)),
    ] {
        // As in a `sockaddr_in`, after its port.
        let sa_data = std::array::from_fn(|at| {
            address.octets().get(at.wrapping_sub(2)).map_or(0, |byte| *byte as _)
        });
        configure(control, LINK_NAME, request, |interface| {
            interface.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
        })?;
    }
    configure(control, LINK_NAME, libc::SIOCSIFMTU, |interface| interface.ifr_ifru.ifru_mtu = MTU)?;
    raise(control, LINK_NAME).map(|()| link)
}

pub fn set_up(isolation: &Isolation, rank: u32, hatch: &OwnedFd) -> io::Result<()> {
    let control = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    raise(&control, "lo")?;
    if !isolation.ranks.is_empty() {
        match link(&control, rank) {
            Ok(link) => gateway::hand(hatch, LINK, link.as_fd())?,
            Err(error) => {
                eprintln!("gridlore: rank {rank} cannot reach the others: /dev/net/tun: {error}")
            }
        }
    }
    gateway::hand(hatch, PROXY, TcpListener::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?.as_fd())
}

/// What sends programs to the proxy, except for the job's own addresses.
pub fn variables(isolation: &Isolation) -> Vec<(String, String)> {
    let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
    let ranks = named_ranks(isolation)
        .take(256)
        .flat_map(|(address, name)| [address.to_string(), name.into()]);
    let direct: Vec<String> =
        ["localhost", "127.0.0.1", "::1"].map(Into::into).into_iter().chain(ranks).collect();
    let pairs =
        [("http_proxy", proxy.clone()), ("https_proxy", proxy), ("no_proxy", direct.join(","))];
    pairs
        .into_iter()
        .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.into(), value)])
        .collect()
}

/// A name that no host could have is left out.
fn named_ranks(isolation: &Isolation) -> impl Iterator<Item = (Ipv4Addr, &str)> {
    let is_plain =
        |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (0..).zip(&isolation.ranks).map(move |(rank, name)| {
        (address_of(rank), Some(name.as_str()).filter(is_plain).unwrap_or("rank"))
    })
}

/// The job's `/etc/hosts`, by which programs find their own address and those of the other ranks.
pub fn hosts(isolation: &Isolation, rank: u32) -> String {
    let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let others = named_ranks(isolation).filter(|(_, name)| *name != own);
    let lines: String = others.map(|(address, name)| format!("{address} {name}\n")).collect();
    format!("127.0.0.1 localhost\n::1 localhost\n{} {own}\n{lines}", address_of(rank))
}
