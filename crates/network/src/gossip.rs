//! Keeps the members' rosters alike.
//!
//! A peer that learns of a new or restarted site tells a few others. Whatever that misses shows in
//! the digest that every request carries.

use crate::{Failure, Network, admission::Admission, codec::Channel};
use futures::{StreamExt, stream::FuturesUnordered};
use gridlore_model::{SiteName, codec};
use gridlore_trust::{Decree, Member, PublicKey, Refusal, Roster};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::{sync::mpsc, time};

const GOSSIP_FORMAT: u8 = 1;
const DEADLINE: Duration = Duration::from_secs(10);
/// News that arrives within this time is passed on together.
const PAUSE: Duration = Duration::from_millis(50);
const ALONE_RETRY: Duration = Duration::from_secs(2);
const MAX_MEMBERS_PER_MESSAGE: usize = 1024;
const MAX_DECREES: usize = 16_384;

#[derive(Serialize, Deserialize)]
enum Message {
    /// The edition of each member's contact, and the digest of the decrees, as the sender has them.
    Have(Vec<(SiteName, (u64, u64))>, u64),
    Take {
        decrees: Vec<Arc<Decree>>,
        members: Vec<Arc<Member>>,
        wanted: Vec<SiteName>,
    },
}

/// Decrees come first, so that no revoked site is taken in.
fn learn(admission: &Admission, decrees: Vec<Arc<Decree>>, members: Vec<Arc<Member>>) {
    let _ = admission.update(|roster| {
        let mut is_news = false;
        for decree in decrees.into_iter().take(MAX_DECREES) {
            is_news |= roster.enact(decree) == Ok(true);
        }
        for member in members.into_iter().take(MAX_MEMBERS_PER_MESSAGE) {
            let name = member.name().clone();
            match roster.learn(Arc::unwrap_or_clone(member)) {
                Err(Refusal::Taken) => tracing::warn!(
                    "another member knows a different site called {name}; revoke that name"
                ),
                learnt => is_news |= learnt == Ok(true),
            }
        }
        Ok(is_news)
    });
}

pub fn answer(admission: &Admission, body: &[u8]) -> Option<Vec<u8>> {
    let reply = match codec::decode(GOSSIP_FORMAT, body).ok()? {
        Message::Have(theirs, their_decrees) => {
            let roster = admission.roster.borrow().clone();
            let theirs: HashMap<SiteName, (u64, u64)> = theirs.into_iter().collect();
            let newer = roster.members().filter(|member| {
                theirs.get(member.name()).is_none_or(|known| *known < member.edition())
            });
            let members = newer.take(MAX_MEMBERS_PER_MESSAGE).cloned().collect();
            let wanted = theirs.into_iter().filter(|(name, known)| {
                roster.get(name).is_none_or(|member| member.edition() < *known)
            });
            let decrees = if their_decrees == roster.decrees_digest() {
                Vec::new()
            } else {
                roster.decrees().to_vec()
            };
            (
                Message::Take {
                    decrees,
                    members,
                    wanted: wanted.map(|(name, _)| name).take(MAX_MEMBERS_PER_MESSAGE).collect(),
                },
                roster.decrees_digest(),
            )
        }
        Message::Take { decrees, members, .. } => {
            learn(admission, decrees, members);
            return Some(Vec::new());
        }
    };
    Some(codec::encode(GOSSIP_FORMAT, &reply))
}

pub async fn exchange(network: &Network, with: PublicKey) -> Result<(), Failure> {
    let send = |message: Message| {
        network.send(with, Channel::Roster, codec::encode(GOSSIP_FORMAT, &message), DEADLINE)
    };
    let roster: Arc<Roster> = network.admission.roster.borrow().clone();
    let editions =
        roster.members().map(|member| (member.name().clone(), member.edition())).collect();
    let reply = send(Message::Have(editions, roster.decrees_digest())).await?;
    let Ok((Message::Take { decrees, members, wanted }, their_decrees)) =
        codec::decode::<(Message, u64)>(GOSSIP_FORMAT, &reply)
    else {
        return Err(Failure::Silent);
    };
    learn(&network.admission, decrees, members);
    let roster: Arc<Roster> = network.admission.roster.borrow().clone();
    let members: Vec<_> = wanted
        .iter()
        .take(MAX_MEMBERS_PER_MESSAGE)
        .filter_map(|name| roster.get(name).cloned())
        .collect();
    let decrees = if their_decrees == roster.decrees_digest() {
        Vec::new()
    } else {
        roster.decrees().to_vec()
    };
    if !(members.is_empty() && decrees.is_empty()) {
        send(Message::Take { decrees, members, wanted: Vec::new() }).await?;
    }
    Ok(())
}
/// Tries every site that this one knows of, a few more at each step, until one answers.
pub async fn rejoin(network: &Network) -> Result<(), Failure> {
    let admission = &network.admission;
    let mut known: Vec<PublicKey> =
        admission.roster.borrow().members().map(|member| *member.key()).collect();
    known.retain(|key| {
        key != admission.me.borrow().key()
            && admission.contacts.iter().all(|(contact, _)| contact != key)
    });
    fastrand::shuffle(&mut known);
    // The first contact issued the invitation, so it is the best judge of whether that was used.
    let contacts: Vec<PublicKey> = admission.contacts.iter().map(|(key, _)| *key).collect();
    let mut untried = contacts.into_iter().chain(known).peekable();
    let (mut tries, mut failure, mut batch) = (FuturesUnordered::new(), Failure::Down, 1);
    loop {
        tries.extend(untried.by_ref().take(batch).map(|key| exchange(network, key)));
        tokio::select! {
            outcome = tries.next() => match outcome {
                Some(Ok(())) => return Ok(()),
                Some(Err(cause)) => failure = if cause == Failure::Silent { cause } else { failure },
                None => return Err(failure),
            },
            () = time::sleep(Duration::from_millis(300)), if untried.peek().is_some() => batch = (batch * 2).min(32),
        }
    }
}

pub async fn run(network: Network, mut differing: mpsc::Receiver<PublicKey>) {
    let mut roster = network.roster();
    let mut running = tokio::task::JoinSet::new();
    let mut alone = time::interval(ALONE_RETRY);
    alone.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    let mut rejoining = tokio::task::JoinSet::new();
    loop {
        let partners = tokio::select! {
            _ = roster.changed() => {
                time::sleep(PAUSE).await;
                // News then fails to reach a given peer about once in twenty times the member count.
                let fanout = (roster.borrow_and_update().members().len() as f64).ln() as usize + 3;
                fastrand::choose_multiple(network.connected().await, fanout)
            }
            Some(member) = differing.recv() => {
                time::sleep(PAUSE).await;
                while differing.try_recv().is_ok() {}
                vec![member]
            }
            _ = alone.tick() => {
                while rejoining.try_join_next().is_some() {}
                if rejoining.is_empty() && network.connected().await.is_empty() {
                    let network = network.clone();
                    rejoining.spawn(async move { rejoin(&network).await });
                }
                continue;
            }
        };
        while running.try_join_next().is_some() {}
        for partner in partners.into_iter().take(64_usize.saturating_sub(running.len())) {
            let network = network.clone();
            running.spawn(async move { exchange(&network, partner).await });
        }
    }
}
