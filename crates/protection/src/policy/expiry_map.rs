//! A persistent hash trie from 64-bit keys to expiry times. A clone shares all nodes, and a change copies one path.

use std::sync::Arc;

use cachewarden_model::Time;

const BITS_PER_LEVEL: u32 = 4;
const BRANCH_WIDTH: usize = 1 << BITS_PER_LEVEL;
const MAX_LEAF_LENGTH: usize = 32;

#[derive(Clone)]
pub enum ExpiryMap {
    /// Sorted by key.
    Leaf(Arc<Vec<(u64, Time)>>),
    Branch(Arc<[ExpiryMap; BRANCH_WIDTH]>),
}

impl Default for ExpiryMap {
    fn default() -> Self {
        Self::Leaf(Arc::default())
    }
}

/// The hash is a bijection, so any set of keys reaches a depth of at most 15.
fn get_child_index(key: u64, depth: u32) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) << (depth * BITS_PER_LEVEL) >> (u64::BITS - BITS_PER_LEVEL)) as usize
}

fn search_leaf(entries: &[(u64, Time)], key: u64) -> Result<usize, usize> {
    entries.binary_search_by_key(&key, |(key, _)| *key)
}

impl ExpiryMap {
    pub fn get(&self, key: u64) -> Option<Time> {
        let (mut node, mut depth) = (self, 0);
        loop {
            match node {
                Self::Leaf(entries) => return search_leaf(entries, key).ok().map(|index| entries[index].1),
                Self::Branch(children) => (node, depth) = (&children[get_child_index(key, depth)], depth + 1),
            }
        }
    }

    pub fn visit_keys(&self, visit_key: &mut impl FnMut(u64)) {
        match self {
            Self::Leaf(entries) => entries.iter().for_each(|(key, _)| visit_key(*key)),
            Self::Branch(children) => children.iter().for_each(|child| child.visit_keys(visit_key)),
        }
    }

    /// With an `expiry` of `None`, removes `key`.
    pub fn set_expiry(&mut self, key: u64, expiry: Option<Time>) {
        self.set_at_depth(key, expiry, 0);
    }

    fn set_at_depth(&mut self, key: u64, expiry: Option<Time>, depth: u32) {
        match self {
            Self::Branch(children) => {
                Arc::make_mut(children)[get_child_index(key, depth)].set_at_depth(key, expiry, depth + 1);
                if expiry.is_none() && children.iter().all(Self::is_empty) {
                    *self = Self::default();
                }
            }
            Self::Leaf(entries) => {
                let entries = Arc::make_mut(entries);
                match (search_leaf(entries, key), expiry) {
                    (Ok(index), Some(expiry)) => entries[index].1 = expiry,
                    (Ok(index), None) => _ = entries.remove(index),
                    (Err(index), Some(expiry)) => entries.insert(index, (key, expiry)),
                    (Err(_), None) => {}
                }
                if entries.len() > MAX_LEAF_LENGTH {
                    let entries = std::mem::take(entries);
                    *self = Self::Branch(Arc::default());
                    entries.into_iter().for_each(|(key, expiry)| self.set_at_depth(key, Some(expiry), depth));
                }
            }
        }
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::Leaf(entries) if entries.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn count_unshared_entries(map: &ExpiryMap) -> usize {
        match map {
            ExpiryMap::Leaf(entries) if Arc::strong_count(entries) == 1 => entries.len(),
            ExpiryMap::Branch(children) if Arc::strong_count(children) == 1 => {
                children.iter().map(count_unshared_entries).sum()
            }
            _ => 0,
        }
    }

    #[test]
    fn every_snapshot_matches_a_btree_map() {
        let (mut random, mut snapshots) = (fastrand::Rng::with_seed(1), Vec::new());
        let (mut map, mut expected) = (ExpiryMap::default(), BTreeMap::new());
        for step in 1..=20_000 {
            let (key, expiry) = (random.u64(..3000), (random.u8(..3) > 0).then_some(Time::from_millis(step)));
            map.set_expiry(key, expiry);
            expected.insert(key, expiry);
            if step % 2000 == 0 {
                snapshots.push((map.clone(), expected.clone()));
            }
        }
        expected.keys().for_each(|key| map.set_expiry(*key, None));
        assert!(map.is_empty());
        for (map, expected) in snapshots {
            assert!(expected.iter().all(|(key, expiry)| map.get(*key) == *expiry));
            let mut key_count = 0;
            map.visit_keys(&mut |_| key_count += 1);
            assert_eq!(key_count, expected.values().flatten().count());
        }
    }

    #[test]
    fn insertion_copies_one_leaf_of_a_shared_map() {
        let mut map = ExpiryMap::default();
        (0..50_000).for_each(|key| map.set_expiry(key, Some(Time::default())));
        let _snapshot = map.clone();
        map.set_expiry(50_000, Some(Time::default()));
        assert!((1..=MAX_LEAF_LENGTH + 1).contains(&count_unshared_entries(&map)));
    }
}
