//! Getting blobs from their holders: from as few peers as will do, and around the silent ones.

use crate::{
    Discovery, Failure, Routing, Trace,
    cache::Item,
    lock,
    query::Page,
    record::{Blob, Hash},
    view::{HEDGE, PATIENCE},
    wire::{BATCH_BYTES, Bytes, Fetched, Reply, Request},
};
use futures::{StreamExt, stream::FuturesUnordered};
use gridlore_model::{Expr, SiteName, text::counted};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::time::{self, Instant};

/// The rate, in bytes a second, below which a transfer is hedged.
const SLOW: f64 = 4e6;

pub enum Wanted<'a> {
    /// Pages, of which holders may leave out those that the filter rejects.
    Pages(Option<&'a Expr>),
    Chunks,
}

#[derive(Clone)]
pub enum Outcome {
    Got(Item),
    NoMatch,
}

/// One blob that is still to be had.
struct Want<'a> {
    /// The peers not yet asked, best last.
    untried: Vec<&'a SiteName>,
    /// How many of `untried` are nominal holders.
    nominal: usize,
    ask_again: Instant,
}

impl<R: Routing> Discovery<R> {
    /// For each blob what came of it, or `None` if nobody gave it in time.
    pub(crate) async fn fetch(
        self: &Arc<Self>,
        blobs: &[(&SiteName, &Blob)],
        wanted: Wanted<'_>,
        trace: &mut Trace,
    ) -> Vec<Option<Outcome>> {
        let is_page = matches!(wanted, Wanted::Pages(_));
        let mut outcomes: Vec<Option<Outcome>> = {
            let mut cache = lock(&self.cache);
            let of_kind = |item: &Item| matches!(item, Item::Page(_)) == is_page;
            blobs
                .iter()
                .map(|(_, blob)| cache.get(&blob.hash).filter(of_kind).map(Outcome::Got))
                .collect()
        };
        for ((site, blob), outcome) in
            blobs.iter().zip(&mut outcomes).filter(|(_, outcome)| outcome.is_none())
        {
            *outcome = self.blob(site, &blob.hash).map(|bytes| self.keep(blob, bytes, is_page));
        }
        let here = outcomes.iter().flatten().count();
        trace.note(None, || {
            format!(
                "{} needed, of which {here} here",
                counted(blobs.len(), if is_page { "page" } else { "chunk" })
            )
        });
        if here == blobs.len() {
            return outcomes;
        }

        let (ring, replicas) = (self.ring(), self.settings.replicas);
        let mut by_key: HashMap<u64, Vec<&SiteName>> = HashMap::new();
        let mut wants: BTreeMap<usize, Want> = BTreeMap::new();
        for (index, (site, blob)) in
            blobs.iter().enumerate().filter(|(index, _)| outcomes[*index].is_none())
        {
            let holders = by_key
                .entry(blob.key)
                .or_insert_with(|| ring.closest(blob.key).take(3 * replicas).collect());
            // Then the owner, which has it even while it is on its way; then whoever held it before.
            let keepers = ring.closest(ring.shard_of(site).directory_key()).take(if is_page {
                0
            } else {
                replicas
            });
            let mut untried: Vec<&SiteName> = holders.iter().copied().take(replicas).collect();
            let nominal = untried.iter().filter(|peer| ***peer != self.me).count();
            for peer in
                [*site].into_iter().chain(keepers).chain(holders.iter().copied().skip(replicas))
            {
                untried.extend((!untried.contains(&peer)).then_some(peer));
            }
            untried.retain(|peer| **peer != self.me);
            untried.reverse();
            wants.insert(index, Want { untried, nominal, ask_again: Instant::now() });
        }

        let filter = if let Wanted::Pages(filter) = wanted { filter } else { None };
        let (mut deadline, mut asking) = (Instant::now() + PATIENCE, FuturesUnordered::new());
        let mut overdue: Vec<(Instant, SiteName)> = Vec::new();
        while !wants.is_empty() {
            for (_, peer) in overdue.extract_if(.., |(due, _)| *due <= Instant::now()) {
                lock(&self.health).note(&ring, &peer, Some(Failure::Silent));
            }
            let assigned = self.assign(&mut wants, trace);
            let bytes = |indices: &[usize]| {
                indices.iter().map(|index| blobs[*index].1.length as usize).sum::<usize>()
            };
            let all_bytes: usize = assigned.iter().map(|(_, indices)| bytes(indices)).sum();
            let due = Instant::now() + HEDGE + Duration::from_secs_f64(all_bytes as f64 / SLOW);
            for (peer, indices) in assigned {
                trace.ask(&peer, || counted(indices.len(), if is_page { "page" } else { "chunk" }));
                overdue.push((due, peer.clone()));
                for batch in
                    indices.chunks(indices.len().div_ceil(1 + bytes(&indices) * 2 / BATCH_BYTES))
                {
                    batch.iter().for_each(|index| {
                        _ = wants.entry(*index).and_modify(|want| want.ask_again = due)
                    });
                    let owned =
                        batch.iter().map(|index| (blobs[*index].0.clone(), *blobs[*index].1));
                    let (this, peer, owned) = (self.clone(), peer.clone(), owned.collect());
                    let (filter, batch) = (filter.cloned(), batch.to_vec());
                    asking.push(tokio::spawn(async move {
                        (this.ask_for(&peer, owned, filter, is_page).await, peer, batch)
                    }));
                }
            }
            let next = wants
                .values()
                .filter(|want| !want.untried.is_empty())
                .map(|want| want.ask_again)
                .min();
            let (reply, peer, batch) = match time::timeout_at(
                next.map_or(deadline, |next| next.min(deadline)),
                asking.next(),
            )
            .await
            {
                Ok(Some(Ok(answer))) => answer,
                Ok(None) if next.is_none() => break,
                _ if Instant::now() >= deadline => break,
                _ => continue,
            };
            overdue.retain(|(_, waited_for)| *waited_for != peer);
            let (answered, mut fetched) = (reply.is_some(), reply.into_iter().flatten());
            let (mut sent, mut lacking) = (0, 0);
            for index in batch {
                let outcome = fetched.next().flatten();
                let Some(want) = wants.get_mut(&index) else { continue };
                match outcome {
                    Some(Outcome::Got(_)) => sent += blobs[index].1.length,
                    Some(Outcome::NoMatch) => {}
                    None => {
                        want.ask_again = Instant::now();
                        lacking += 1;
                        continue;
                    }
                }
                outcomes[index] = outcome;
                wants.remove(&index);
                deadline = Instant::now() + PATIENCE;
            }
            trace.note(Some(&peer), || {
                if answered {
                    format!("sent {sent} bytes, and lacked {lacking}")
                } else {
                    "did not answer".into()
                }
            });
        }
        outcomes
    }

    fn keep(&self, blob: &Blob, bytes: Arc<[u8]>, is_page: bool) -> Outcome {
        // What is not as its site listed it describes nothing. Another site may list the same
        // bytes rightly, so that verdict is not cached.
        let is_as_listed = |page: &Page| page.machines() == Some(blob.machines as usize);
        let item = match (bytes.len() == blob.length as usize, is_page) {
            (false, _) => None,
            (true, true) => Page::decode(&bytes, |things| lock(&self.cache).share(things))
                .filter(is_as_listed)
                .map(|page| Item::Page(Arc::new(page))),
            (true, false) => Some(Item::Bytes(bytes)),
        };
        item.inspect(|item| lock(&self.cache).insert(blob.hash, item.clone()))
            .map_or(Outcome::NoMatch, Outcome::Got)
    }

    /// What came of each blob, in order, or `None` if the peer did not answer. What arrives too late
    /// for its query is still kept, so on a slow link each try gets further.
    async fn ask_for(
        self: Arc<Self>,
        peer: &SiteName,
        blobs: Vec<(SiteName, Blob)>,
        filter: Option<Expr>,
        is_page: bool,
    ) -> Option<Vec<Option<Outcome>>> {
        let (names, is_filtered) =
            (blobs.iter().map(|(site, blob)| (site.clone(), blob.hash)), filter.is_some());
        let reply =
            self.call(peer, Request::Fetch { blobs: names.collect(), filter }, PATIENCE * 3).await;
        let Ok(Reply::Fetched(fetched)) = reply else { return None };
        let outcomes = blobs.iter().zip(fetched).map(|((_, blob), fetched)| match fetched {
            Fetched::Bytes(Bytes(bytes)) if Hash::of(&bytes) == blob.hash => {
                Some(self.keep(blob, bytes, is_page))
            }
            Fetched::NoMatch if is_filtered => Some(Outcome::NoMatch),
            _ => None,
        });
        Some(outcomes.collect())
    }

    /// Chooses whom to ask next for the blobs that are due, covering them with few peers.
    fn assign(
        &self,
        wants: &mut BTreeMap<usize, Want>,
        trace: &Trace,
    ) -> Vec<(SiteName, Vec<usize>)> {
        let (ring, now) = (self.ring(), Instant::now());
        let mut offers: BTreeMap<&SiteName, Vec<usize>> = BTreeMap::new();
        {
            let health = lock(&self.health);
            for (index, want) in wants.iter().filter(|(_, want)| want.ask_again <= now) {
                // Of the nominal holders that are left; after them, one peer at a time.
                let best = want.untried.iter().rev().copied();
                let mut candidates: Vec<_> = best
                    .clone()
                    .take(want.nominal)
                    .filter(|peer| health.failure(&ring, peer).is_none())
                    .collect();
                if candidates.is_empty() {
                    candidates.extend(
                        best.clone()
                            .find(|peer| health.failure(&ring, peer).is_none())
                            .or(best.clone().next()),
                    );
                }
                candidates
                    .into_iter()
                    .for_each(|peer| offers.entry(peer).or_default().push(*index));
            }
        }
        let (mut assigned, mut covered) =
            (Vec::new(), vec![false; wants.keys().last().map_or(0, |last| last + 1)]);
        // A peer that was asked before is connected, so it wins a tie.
        while let Some((peer, _)) = offers
            .iter()
            .max_by_key(|(peer, indices)| (indices.len(), trace.asked.contains(**peer)))
        {
            let Some((peer, indices)) = offers.remove_entry(*peer) else { break };
            for index in &indices {
                covered[*index] = true;
                wants.entry(*index).and_modify(|want| {
                    let rank = want.untried.iter().rev().position(|other| *other == peer);
                    want.nominal -= usize::from(rank.is_some_and(|rank| rank < want.nominal));
                    want.untried.retain(|other| *other != peer);
                });
            }
            assigned.push((peer.clone(), indices));
            offers.retain(|_, indices| {
                indices.retain(|index| !covered[*index]);
                !indices.is_empty()
            });
        }
        assigned
    }

    /// All the chunks of an ontology or a description.
    pub(crate) async fn chunks(
        self: &Arc<Self>,
        site: &SiteName,
        blobs: &[Blob],
        trace: &mut Trace,
    ) -> Option<Vec<Arc<[u8]>>> {
        let blobs: Vec<_> = blobs.iter().map(|blob| (site, blob)).collect();
        self.fetch(&blobs, Wanted::Chunks, trace)
            .await
            .into_iter()
            .map(Outcome::into_bytes)
            .collect()
    }

    /// The texts that these lists of chunks make up, each `None` if a chunk could not be had.
    pub async fn texts(
        self: &Arc<Self>,
        texts: &[(&SiteName, &[Blob])],
        trace: &mut Trace,
    ) -> Vec<Option<Vec<u8>>> {
        let blobs: Vec<_> = texts
            .iter()
            .flat_map(|(site, blobs)| blobs.iter().map(move |blob| (*site, blob)))
            .collect();
        let chunks: Vec<_> = self
            .fetch(&blobs, Wanted::Chunks, trace)
            .await
            .into_iter()
            .map(Outcome::into_bytes)
            .collect();
        let mut rest = &chunks[..];
        let whole = |(_, blobs): &(&SiteName, &[Blob])| {
            let own = rest.split_off(..blobs.len())?;
            Some(own.iter().cloned().collect::<Option<Vec<_>>>()?.concat())
        };
        texts.iter().map(whole).collect()
    }
}

impl Outcome {
    fn into_bytes(outcome: Option<Self>) -> Option<Arc<[u8]>> {
        if let Self::Got(Item::Bytes(bytes)) = outcome? { Some(bytes) } else { None }
    }
}
