//! Blobs that queries have used. A blob never changes, so the only question is what to drop.

use crate::{query::Page, record::Hash};
use gridlore_model::shape::Thing;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

#[derive(Clone)]
pub enum Item {
    Page(Arc<Page>),
    Bytes(Arc<[u8]>),
}

impl Item {
    fn size(&self) -> usize {
        match self {
            Self::Page(page) => page.size(),
            Self::Bytes(bytes) => bytes.len(),
        }
    }
}

pub struct Cache {
    limit: usize,
    bytes: usize,
    /// Each item with its size and the tick of its last use.
    items: HashMap<Hash, (Item, usize, u64)>,
    tick: u64,
    /// Most pages describe the same few models, which take more memory than their machines do.
    things: HashSet<Arc<Thing>>,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        Self { limit, bytes: 0, items: HashMap::new(), tick: 0, things: HashSet::new() }
    }

    pub fn share(&mut self, things: &mut [Arc<Thing>]) {
        for thing in things {
            match self.things.get(thing) {
                Some(known) => *thing = known.clone(),
                None => _ = self.things.insert(thing.clone()),
            }
        }
    }

    fn drop_unused_things(&mut self) {
        self.things.retain(|thing| Arc::strong_count(thing) > 1);
    }

    pub fn get(&mut self, hash: &Hash) -> Option<Item> {
        self.tick += 1;
        let (item, _, used) = self.items.get_mut(hash)?;
        *used = self.tick;
        Some(item.clone())
    }

    pub fn insert(&mut self, hash: Hash, item: Item) {
        let size = item.size();
        self.bytes += size;
        self.bytes -= self.items.insert(hash, (item, size, self.tick)).map_or(0, |(_, old, _)| old);
        if self.bytes > self.limit {
            // Dropping a quarter at a time keeps the sort rare.
            let mut ages: Vec<(u64, Hash)> =
                self.items.iter().map(|(hash, (_, _, used))| (*used, *hash)).collect();
            ages.sort_unstable();
            for (_, oldest) in ages {
                if self.bytes <= self.limit / 4 * 3 {
                    break;
                }
                self.bytes -= self.items.remove(&oldest).map_or(0, |(_, size, _)| size);
            }
            self.drop_unused_things();
        }
    }

    /// Drops what no record lists any more.
    pub fn retain(&mut self, is_listed: impl Fn(&Hash) -> bool) {
        self.items.retain(|hash, _| is_listed(hash));
        self.bytes = self.items.values().map(|(_, size, _)| size).sum();
        self.drop_unused_things();
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.things.is_empty()
    }
}
