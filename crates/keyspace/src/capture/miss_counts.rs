//! Counts the `keymiss` events of a burst, by key.

use std::collections::BTreeMap;

use cachewarden_model::{MissSample, Prefix};
use foldhash::HashMap;

use super::access_counts::{MAX_KEY_BYTES, MAX_KEYS, MIN_HOT_READS};
use crate::{Grouper, mask};

#[derive(Default)]
pub struct MissCounts {
    /// In order of first occurrence, so that the grouping is deterministic.
    keys: Vec<(Vec<u8>, f64)>,
    key_indexes: HashMap<Vec<u8>, usize>,
}

impl MissCounts {
    pub fn add_key(&mut self, name: &[u8]) {
        if let Some(&index) = self.key_indexes.get(name) {
            self.keys[index].1 += 1.0;
        } else if name.len() <= MAX_KEY_BYTES && self.keys.len() < MAX_KEYS {
            self.key_indexes.insert(name.to_vec(), self.keys.len());
            self.keys.push((name.to_vec(), 1.0));
        }
    }

    pub fn into_sample(self, grouper: &mut Grouper) -> MissSample {
        let prefixes = grouper.group(self.keys.iter().map(|(name, _)| name.as_slice()));
        let mut counts: BTreeMap<&Prefix, f64> = BTreeMap::new();
        for ((_, count), prefix) in self.keys.iter().zip(&prefixes) {
            *counts.entry(prefix).or_default() += count;
        }
        let hot_keys = self.keys.iter().zip(&prefixes).filter(|((_, count), _)| *count >= MIN_HOT_READS);
        let top_key = hot_keys.max_by(|((_, left), _), ((_, right), _)| left.total_cmp(right));
        MissSample {
            prefixes: counts.into_iter().map(|(prefix, count)| (prefix.clone(), count)).collect(),
            top_key: top_key.map(|((name, count), prefix)| (mask(name).into(), prefix.clone(), *count)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misses_are_grouped_by_prefix_and_the_top_key_is_masked() {
        let mut miss_counts = MissCounts::default();
        (0..40).for_each(|id| miss_counts.add_key(format!("item:{}", 100_000 + id).as_bytes()));
        (0..5).for_each(|_| miss_counts.add_key(b"session:Zq8xK2mV9pLw4RtY7nBc"));
        miss_counts.add_key(&[b'k'; MAX_KEY_BYTES + 1]);
        let sample = miss_counts.into_sample(&mut Grouper::default());
        assert_eq!(sample.prefixes, [("item:*".into(), 40.0), ("session:*".into(), 5.0)]);
        assert_eq!(sample.top_key, Some(("session:*".into(), "session:*".into(), 5.0)));
    }
}
