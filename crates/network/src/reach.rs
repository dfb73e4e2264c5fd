//! Keeps this site reachable: it notices new addresses, asks other members whether they can dial it,
//! and if some cannot, listens through relays.

use crate::{Network, codec::Channel, driver::Command, gossip};
use futures::future::join_all;
use gridlore_trust::{Contact, MAX_RELAYS, Member, PublicKey, SecretKey};
use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};
use tokio::{
    sync::oneshot,
    time::{self, Instant},
};

const TICK: Duration = Duration::from_secs(1);
/// How often others are asked to dial back, and how many.
const CHECK: Duration = Duration::from_secs(600);
const WITNESSES: usize = 3;
/// Up to this many members, each one that joins is a reason to ask again.
const SMALL_FEDERATION: usize = 16;
/// A dial that has not worked by then is taken to be dropped by a firewall.
const DIAL_BACK: Duration = Duration::from_secs(3);
/// How often a relay is spoken to, which also keeps a NAT's mapping alive.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub async fn dial_back(network: &Network, witness: PublicKey) -> Option<bool> {
    // This also tells the witness our current addresses.
    time::timeout(DIAL_BACK, gossip::exchange(network, witness)).await.ok()?.ok()?;
    match network.send(witness, Channel::DialBack, Vec::new(), DIAL_BACK).await {
        Ok(verdict) => Some(verdict == [1]),
        // Silence counts against this site only if the witness is still there.
        Err(_) => time::timeout(DIAL_BACK, gossip::exchange(network, witness))
            .await
            .ok()?
            .ok()
            .map(|()| false),
    }
}

/// How many leading bytes an address of one member has in common with one of the other.
fn nearness(a: &Member, b: &Member) -> usize {
    let bytes = |member: &Member| -> Vec<Vec<u8>> {
        let sockets = member.addresses().iter().filter_map(|address| address.parse().ok());
        let bytes = sockets.map(|socket: SocketAddr| match socket.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        });
        bytes.collect()
    };
    let (ours, theirs) = (bytes(a), bytes(b));
    let pairs = ours.iter().flat_map(|a| theirs.iter().map(move |b| a.iter().zip(b)));
    pairs.map(|pair| pair.take_while(|(a, b)| a == b).count()).max().unwrap_or(0)
}

/// The other members that can be dialled. Those that may be behind a NAT, and above all behind this
/// site's, come last.
async fn candidates(network: &Network) -> Vec<PublicKey> {
    let (connected, me) = (network.connected().await, network.admission.me.borrow().clone());
    let roster = network.admission.roster.borrow().clone();
    let mut others: Vec<_> = roster
        .members()
        .filter(|member| {
            member.contact.value.dialable
                && !member.contact.value.is_client
                && !member.dormant
                && member.key() != me.key()
        })
        .collect();
    fastrand::shuffle(&mut others);
    others.sort_by_cached_key(|member| {
        (
            !connected.contains(member.key()),
            member.contact.value.relays.len(),
            nearness(member, &me),
        )
    });
    others.into_iter().map(|member| *member.key()).collect()
}
async fn listen_through(network: &Network, relays: Vec<PublicKey>) -> Vec<PublicKey> {
    let (reply, answer) = oneshot::channel();
    let _ = network.commands.send(Command::Relays(relays, reply)).await;
    let mut relays = answer.await.unwrap_or_default();
    relays.sort();
    relays
}

fn announce(network: &Network, key: &SecretKey, contact: &mut Contact) {
    let me = network.admission.me.borrow().clone();
    if me.contact.value != *contact {
        contact.revision += 1;
        let me = Member { contact: key.sign(contact.clone()), ..me };
        network.admission.me.send_replace(me.clone());
        let _ = network.admission.update(|roster| roster.learn(me));
    }
}

pub async fn run(
    network: &Network,
    key: SecretKey,
    addresses: impl Fn() -> Vec<String>,
) -> Infallible {
    let mut contact = network.admission.me.borrow().contact.value.clone();
    let (mut next_check, mut next_keep_alive, mut needs_relays) =
        (Instant::now(), Instant::now(), false);
    let (mut witnessed, mut has_slept) = (0, false);
    loop {
        let current = addresses();
        // Whatever the host was connected to before it slept has long given it up.
        if current != contact.addresses || has_slept {
            tracing::info!("this site is now at {}", current.join(", "));
            (contact.addresses, next_check) = (current, Instant::now());
            announce(network, &key, &mut contact);
            let _ = network.commands.send(Command::Reconnect).await;
            let _ = time::timeout(DIAL_BACK, network.rejoin()).await;
        }

        let roster = network.admission.roster.borrow().clone();
        // A newer contact is how a site says that it is not dormant.
        let name = network.admission.me.borrow().name().clone();
        contact.revision += u64::from(roster.get(&name).is_some_and(|me| me.dormant));
        // The last verdict may have come from this site's own LAN alone.
        let is_due = Instant::now() >= next_check
            || witnessed < SMALL_FEDERATION.min(roster.members().len() - 1);
        if is_due && !roster.members().all(|member| member.contact.value.is_on_loopback()) {
            let witnesses = candidates(network).await.into_iter().take(WITNESSES);
            let verdicts: Vec<bool> =
                join_all(witnesses.map(|witness| dial_back(network, witness)))
                    .await
                    .into_iter()
                    .flatten()
                    .collect();
            witnessed = roster.members().len() - 1;
            next_check = Instant::now() + if verdicts.is_empty() { 5 * TICK } else { CHECK };
            if !verdicts.is_empty() {
                needs_relays = verdicts.contains(&false);
                contact.dialable =
                    verdicts.iter().filter(|worked| **worked).count() * 2 >= verdicts.len();
                next_keep_alive = Instant::now();
            }
        }
        if Instant::now() >= next_keep_alive {
            let mut relays = if needs_relays { contact.relays.clone() } else { Vec::new() };
            if needs_relays {
                let spare = candidates(network)
                    .await
                    .into_iter()
                    .filter(|other| !relays.contains(other))
                    .collect::<Vec<_>>();
                relays.extend(spare.into_iter().take(if relays.len() < MAX_RELAYS {
                    MAX_RELAYS + 1
                } else {
                    0
                }));
            }
            let answers = join_all(
                relays
                    .iter()
                    .map(|relay| time::timeout(DIAL_BACK, gossip::exchange(network, *relay))),
            )
            .await;
            let working: Vec<_> = relays
                .into_iter()
                .zip(answers)
                .filter(|(_, answer)| matches!(answer, Ok(Ok(()))))
                .map(|(relay, _)| relay)
                .take(MAX_RELAYS)
                .collect();
            let has_lost_one = contact.relays.iter().any(|relay| !working.contains(relay));
            contact.relays = listen_through(network, working).await;
            next_keep_alive = Instant::now() + if has_lost_one { TICK } else { KEEP_ALIVE };
        }
        announce(network, &key, &mut contact);
        // Only the wall clock goes on while a host sleeps.
        let before = SystemTime::now();
        time::sleep(TICK).await;
        has_slept = before.elapsed().is_ok_and(|gone| gone > KEEP_ALIVE);
    }
}
