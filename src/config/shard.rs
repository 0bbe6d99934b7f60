//! `--shard 2/4`: assigns each cache to one of several daemons.

use std::str::FromStr;

use crate::model::stable_hash;

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    number: u32,
    count: u32,
}

impl Shard {
    /// Rendezvous hashing: `cache` belongs to the shard with the highest score, so adding a shard moves caches only to
    /// the new shard.
    pub fn owns_cache(self, cache: &str) -> bool {
        let compute_score = |number: &u32| stable_hash(format!("{cache}/{number}").as_bytes());
        (1..=self.count).max_by_key(compute_score) == Some(self.number)
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(number, count)| Some((parse_number(number)?, count.parse().ok()?)));
        let valid_numbers = numbers.filter(|(number, count)| (1..=*count).contains(number) && *count <= 1000);
        valid_numbers
            .map(|(number, count)| Self { number, count })
            .ok_or("expected N/COUNT such as 2/4, with N from 1 to COUNT, and at most 1000 shards")
    }
}

/// `text` is a number, or the name of a StatefulSet's pod, which ends in a zero-based ordinal.
fn parse_number(text: &str) -> Option<u32> {
    match text.rsplit_once('-') {
        Some((name, ordinal)) if !name.is_empty() => ordinal.parse::<u32>().ok()?.checked_add(1),
        _ => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_owner(cache: &str, count: u32) -> u32 {
        let owners: Vec<u32> = (1..=count).filter(|&number| Shard { number, count }.owns_cache(cache)).collect();
        assert_eq!(owners.len(), 1);
        owners[0]
    }

    #[test]
    fn pod_name_selects_the_shard_after_its_ordinal() {
        let parse_shard = |text: &str| text.parse::<Shard>().ok().map(|shard| shard.number);
        assert_eq!(["2/4", "cache-warden-0/4", "a-3/4"].map(parse_shard), [2, 1, 4].map(Some));
        assert_eq!(["a-4/4", "-1/4", "a-b/4", "0/4"].map(parse_shard), [None; 4]);
    }

    #[test]
    fn caches_are_balanced_and_move_only_to_an_added_shard() {
        let caches: Vec<String> = (0..2000).map(|index| format!("10.0.{}.{}:6379", index / 250, index % 250)).collect();
        for number in 1..=4 {
            assert!((430..570).contains(&caches.iter().filter(|cache| find_owner(cache, 4) == number).count()));
        }
        assert!(caches.iter().all(|cache| [find_owner(cache, 4), 5].contains(&find_owner(cache, 5))));
    }
}
