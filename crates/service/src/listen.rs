//! The port that a site listens on, and the addresses that it tells others.

use crate::{Context, Result, settings, site::Site};
use gridlore_trust::MAX_ADDRESSES;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

pub const USUAL_PORT: u16 = 7468;

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(socket.into())
}

impl Site {
    /// Binds `address`. For port 0 it takes the port that it last had under this `name`, or else the
    /// first of `usual` that is free, or else any.
    pub fn listen(
        &self,
        name: &str,
        address: SocketAddr,
        usual: impl Iterator<Item = u16>,
    ) -> Result<TcpListener> {
        if address.port() != 0 {
            return bind(address).doing(format_args!("listen on {address}"));
        }
        let last = self.number(name)?.map(|port| port as u16);
        let free = last
            .into_iter()
            .chain(usual)
            .find_map(|port| bind(SocketAddr::new(address.ip(), port)).ok());
        let listener = free
            .map_or_else(|| bind(address), Ok)
            .doing(format_args!("listen on {}", address.ip()))?;
        let port = listener.local_addr().doing("listen")?.port();
        if last != Some(port) {
            last.inspect(|last| {
                tracing::warn!("port {last} is taken, so this site moves to port {port}")
            });
            self.set_number(name, port.into())?;
        }
        Ok(listener)
    }

    /// Listens for other sites, and returns the addresses at which they can reach this one.
    pub fn listen_for_peers(
        &self,
        network: &settings::Network,
    ) -> Result<(TcpListener, Vec<String>)> {
        let has_ipv6 = || bind((Ipv6Addr::UNSPECIFIED, 0).into()).is_ok();
        let everywhere = || {
            SocketAddr::new(
                if has_ipv6() {
                    Ipv6Addr::UNSPECIFIED.into()
                } else {
                    Ipv4Addr::UNSPECIFIED.into()
                },
                0,
            )
        };
        let address = network.listen.unwrap_or_else(everywhere);
        // Another site on this host keeps its port even while it is not running.
        let own = addresses_of(address.ip());
        let roster = self.roster()?;
        let others = roster
            .members()
            .filter(|member| member.name() != self.name())
            .flat_map(|member| member.addresses());
        let others: Vec<SocketAddr> = others
            .chain(self.identity.contacts.iter().flat_map(|(_, all)| all))
            .filter_map(|other| other.parse().ok())
            .collect();
        let is_free = |port: &u16| {
            network.listen.is_none()
                && !others.iter().any(|other| other.port() == *port && own.contains(&other.ip()))
        };
        let listener =
            self.listen("port", address, (USUAL_PORT..USUAL_PORT + 32).filter(is_free))?;
        let addresses = advertised(network, listener.local_addr().doing("listen")?);
        Ok((listener, addresses))
    }
}

/// This host's addresses that a socket bound to `ip` answers on.
fn addresses_of(ip: IpAddr) -> Vec<IpAddr> {
    if !ip.is_unspecified() {
        return vec![ip];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // A container bridge has the same address on every host.
    let reachable = interfaces.filter(|link| {
        !link.is_loopback()
            && !link.is_link_local()
            && !["docker0", "virbr0"].contains(&link.name.as_str())
    });
    let mut addresses: Vec<IpAddr> =
        reachable.map(|link| link.ip()).filter(|own| own.is_ipv4() || ip.is_ipv6()).collect();
    addresses.sort();
    addresses.dedup();
    addresses.truncate(MAX_ADDRESSES);
    if addresses.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { addresses }
}

pub fn advertised(network: &settings::Network, bound: SocketAddr) -> Vec<String> {
    if !network.advertise.is_empty() {
        return network.advertise.clone();
    }
    addresses_of(bound.ip())
        .into_iter()
        .map(|ip| SocketAddr::new(ip, bound.port()).to_string())
        .collect()
}
