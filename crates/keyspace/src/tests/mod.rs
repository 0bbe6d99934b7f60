//! Tests of masking and grouping, with seeded generators.

mod grouping;
mod masking;

use fastrand::Rng;

use super::{Grouper, matches_pattern};

const LOWERCASE: &str = "abcdefghijklmnopqrstuvwxyz";

fn generate_string(random: &mut Rng, alphabet: &str, length: usize) -> String {
    (0..length).map(|_| char::from(alphabet.as_bytes()[random.usize(..alphabet.len())])).collect()
}

/// Returns the prefix of each key, and asserts that it matches that key.
fn group_keys(grouper: &mut Grouper, keys: &[impl AsRef<[u8]>]) -> Vec<String> {
    let prefixes = grouper.group(keys.iter().map(AsRef::as_ref));
    for (key, prefix) in keys.iter().zip(&prefixes) {
        assert!(matches_pattern(prefix.as_bytes(), key.as_ref()), "{prefix} for {}", key.as_ref().escape_ascii());
    }
    prefixes.iter().map(ToString::to_string).collect()
}

fn expand_pattern(pattern: &str, ids: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    ids.into_iter().map(|id| pattern.replace('*', &id.to_string())).collect()
}
