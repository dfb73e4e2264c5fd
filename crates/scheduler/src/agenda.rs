//! Things to do, in the order in which they are due.

use crate::Time;
use std::collections::BTreeSet;

pub struct Agenda<K>(BTreeSet<(Time, K)>);

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone> Agenda<K> {
    /// Moves an entry. Its owner keeps `due`, which says where it stands.
    pub fn set(&mut self, key: &K, due: &mut Option<Time>, new: Option<Time>) {
        if let Some(old) = std::mem::replace(due, new) {
            self.0.remove(&(old, key.clone()));
        }
        self.0.extend(new.map(|at| (at, key.clone())));
    }

    pub fn pop(&mut self, now: Time) -> Option<K> {
        self.next().filter(|due| *due <= now)?;
        self.0.pop_first().map(|(_, key)| key)
    }

    pub fn next(&self) -> Option<Time> {
        self.0.first().map(|(due, _)| *due)
    }
}
