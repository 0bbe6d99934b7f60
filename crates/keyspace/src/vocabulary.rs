//! Learns which tokens are literals of a key's format, and which are ids.
//!
//! A position is the pattern that precedes a token, such as `user:*:`. Decisions depend on the number of distinct keys
//! and distinct tokens, never on a token's share of recent traffic, so steady traffic cannot reverse them. Only hashes
//! are stored, and every table has a limit.

use foldhash::HashMap;

const MAX_POSITIONS: usize = 8192;
const MAX_LITERALS: usize = 4096;
const MAX_CANDIDATES: usize = 16_384;
const MAX_CANDIDATES_PER_POSITION: usize = 256;
/// A position with more distinct words than this probably holds names or slugs.
const MAX_LOW_CARDINALITY: usize = 32;
/// A position with more distinct numbers than this holds ids.
const MAX_VERSIONS: usize = 12;
/// Versions appear one at a time. This many new numbers at once are ids or tenants.
const MIN_NEW_IDS: usize = 3;
/// A number or a literal may be dropped when it has not occurred in this many keys.
const MAX_IDLE_KEYS: u64 = 500_000;

// The distinct keys that a token needs to become a literal.
const MIN_KEYS_AT_LOW_CARDINALITY: u32 = 3;
const MIN_KEYS_FOR_NUMBER: u32 = 6;
const MIN_KEYS_BEFORE_ID: u32 = 10;
const MIN_KEYS_BEFORE_ID_AFTER_OVERFLOW: u32 = 16;
const MIN_KEYS_WITHOUT_ID: u32 = 24;

/// A word or a number at a position.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub position_hash: u64,
    /// The hash of the position and the token together.
    pub token_hash: u64,
    pub kind: TokenKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TokenKind {
    /// `precedes_id`: a digit occurs later in the key, which is typical of a type name and not of a user name.
    Word { is_first: bool, precedes_id: bool },
    /// A number in a version's syntax: `v2`, or Django's `:2:`.
    Version,
    /// The short number at the end of a word, as in `s3` or `shard7`.
    Suffix,
    /// A short number between separators.
    Number,
    /// A number that is too long for a version.
    Id,
}

/// An approximate set of keys: one bit for each key, by its hash. Accurate up to a few dozen keys.
#[derive(Clone, Copy, Default)]
struct KeySet(u64);

impl KeySet {
    fn count_keys(self) -> u32 {
        self.0.count_ones()
    }
}

struct TokenStats {
    kind: TokenKind,
    keys: KeySet,
    key_count: u32,
    last_key_hash: u64,
}

/// The undecided tokens of one batch of keys, by position hash and token hash. The batch's size bounds it.
#[derive(Default)]
pub struct BatchStats(HashMap<u64, HashMap<u64, TokenStats>>);

impl BatchStats {
    fn record(&mut self, Occurrence { position_hash, token_hash, kind }: Occurrence, key_hash: u64) {
        let empty = TokenStats { kind, keys: KeySet::default(), key_count: 0, last_key_hash: !key_hash };
        let stats = self.0.entry(position_hash).or_default().entry(token_hash).or_insert(empty);
        stats.keys.0 |= 1 << (key_hash % 64);
        stats.key_count += u32::from(stats.last_key_hash != key_hash);
        stats.last_key_hash = key_hash;
        if matches!(kind, TokenKind::Word { precedes_id: true, .. }) {
            stats.kind = kind;
        }
    }
}

#[derive(Default)]
struct Position {
    last_seen: u64,
    /// Words that are not in `Vocabulary::literals`.
    candidates: HashMap<u64, KeySet>,
    literal_count: usize,
    has_high_cardinality: bool,
    /// More than `MAX_CANDIDATES_PER_POSITION` candidates have occurred.
    has_overflowed: bool,
    numbers: HashMap<u64, NumberStats>,
    has_numeric_ids: bool,
}

#[derive(Default)]
struct NumberStats {
    keys: KeySet,
    last_seen: u64,
}

#[derive(Default)]
pub struct Vocabulary {
    positions: HashMap<u64, Position>,
    /// The confirmed words, each with the value of `total_keys` at its last occurrence.
    literals: HashMap<u64, u64>,
    candidate_count: usize,
    /// The logical clock: the number of keys in all batches so far.
    total_keys: u64,
}

impl Vocabulary {
    /// Advances the clock by `key_count`, and frees capacity for the batch.
    pub fn start_batch(&mut self, key_count: usize) {
        self.total_keys += key_count as u64;
        if self.literals.len() >= MAX_LITERALS / 2 {
            self.literals.retain(|_, last_seen| self.total_keys - *last_seen < MAX_IDLE_KEYS);
        }
        evict_least_recent(&mut self.literals, MAX_LITERALS, |last_seen| *last_seen);
        evict_least_recent(&mut self.positions, MAX_POSITIONS, |position| position.last_seen);
        if self.candidate_count >= MAX_CANDIDATES {
            let positions = self.positions.values_mut().filter(|position| position.has_high_cardinality);
            positions.for_each(|position| position.candidates = HashMap::default());
        }
        self.candidate_count = self.positions.values().map(|position| position.candidates.len()).sum();
    }

    /// Returns whether the token is a literal at present, and records it in `batch` if that may change.
    pub fn observe_token(&mut self, occurrence: Occurrence, key_hash: u64, batch: &mut BatchStats) -> bool {
        if let Some(last_seen) = self.literals.get_mut(&occurrence.token_hash) {
            *last_seen = self.total_keys;
            return true;
        }
        let Some(position) = self.positions.get_mut(&occurrence.position_hash) else {
            batch.record(occurrence, key_hash);
            return Position::default().is_literal(occurrence.token_hash, occurrence.kind);
        };
        position.last_seen = self.total_keys;
        if matches!(occurrence.kind, TokenKind::Word { .. }) || !position.has_numeric_ids {
            batch.record(occurrence, key_hash);
        }
        position.is_literal(occurrence.token_hash, occurrence.kind)
    }

    /// Returns whether the decision on any token of `batch` changed. Learning a batch twice adds no evidence.
    pub fn learn_batch(&mut self, batch: BatchStats) -> bool {
        let mut has_changed = false;
        for (position_hash, tokens) in batch.0 {
            if self.positions.len() >= MAX_POSITIONS && !self.positions.contains_key(&position_hash) {
                continue;
            }
            let mut position = self.positions.remove(&position_hash).unwrap_or_default();
            position.last_seen = self.total_keys;
            let tokens: Vec<_> = tokens.iter().map(|(hash, stats)| (*hash, stats)).collect();
            let decisions: Vec<_> = tokens.iter().map(|(hash, stats)| position.is_literal(*hash, stats.kind)).collect();
            let (words, numbers): (Vec<_>, Vec<_>) =
                tokens.iter().partition(|(_, stats)| matches!(stats.kind, TokenKind::Word { .. }));
            position.learn_numbers(&numbers);
            self.learn_words(&mut position, &words);
            has_changed |= tokens.iter().zip(decisions).any(|((hash, stats), was_literal)| {
                was_literal != (self.literals.contains_key(hash) || position.is_literal(*hash, stats.kind))
            });
            self.positions.insert(position_hash, position);
        }
        has_changed
    }

    fn learn_words(&mut self, position: &mut Position, words: &[(u64, &TokenStats)]) {
        let new_count = words.iter().filter(|(hash, _)| !position.candidates.contains_key(hash)).count();
        let candidate_count = position.candidates.len() + new_count;
        position.has_high_cardinality |= candidate_count + position.literal_count > MAX_LOW_CARDINALITY;
        if candidate_count > MAX_CANDIDATES_PER_POSITION {
            // Restarting the counts means that only a frequent word reaches its threshold.
            position.has_overflowed = true;
            self.candidate_count -= position.candidates.len();
            position.candidates.clear();
        }
        let fits_table = words.len() <= MAX_CANDIDATES_PER_POSITION;
        let batch_key_count: u32 = words.iter().map(|(_, stats)| stats.key_count).sum();
        for &(hash, stats) in words {
            let TokenKind::Word { is_first, precedes_id } = stats.kind else { continue };
            let previous_keys = position.candidates.remove(&hash);
            self.candidate_count -= usize::from(previous_keys.is_some());
            let keys = KeySet(previous_keys.unwrap_or_default().0 | stats.keys.0);

            let other_words_mean = f64::from(batch_key_count - stats.key_count) / (words.len() - 1).max(1) as f64;
            let is_outlier = f64::from(stats.key_count) >= 4.0 * other_words_mean + 3.0
                || f64::from(stats.key_count) >= 0.02 * f64::from(batch_key_count);
            let min_burst_keys = if precedes_id { MIN_KEYS_BEFORE_ID } else { MIN_KEYS_WITHOUT_ID };
            let is_burst = is_outlier && stats.key_count >= min_burst_keys;
            let is_frequent = fits_table && keys.count_keys() >= position.get_min_keys(is_first, precedes_id);
            // Part of the table is reserved for bursts, so that a full table never hides the prefix of a flood.
            let max_literals = if is_burst { MAX_LITERALS } else { MAX_LITERALS / 2 };
            if (is_burst || is_frequent) && self.literals.len() < max_literals {
                self.literals.insert(hash, self.total_keys);
                position.literal_count += 1;
            } else if fits_table && self.candidate_count < MAX_CANDIDATES {
                position.candidates.insert(hash, keys);
                self.candidate_count += 1;
            }
        }
    }

    #[cfg(test)]
    pub fn is_within_limits(&self) -> bool {
        self.positions.len() <= MAX_POSITIONS
            && self.literals.len() <= MAX_LITERALS
            && self.positions.values().map(|position| position.candidates.len()).sum::<usize>() <= MAX_CANDIDATES
            && self.positions.values().all(|position| position.numbers.len() <= MAX_VERSIONS)
    }
}

impl Position {
    /// The decision on a token that is not a confirmed word. It is revoked if the position proves to hold ids.
    fn is_literal(&self, token_hash: u64, kind: TokenKind) -> bool {
        let has_min_keys =
            || self.candidates.get(&token_hash).is_some_and(|keys| keys.count_keys() >= MIN_KEYS_AT_LOW_CARDINALITY);
        match kind {
            TokenKind::Word { is_first: true, precedes_id } => {
                !self.has_overflowed && (precedes_id || !self.has_high_cardinality || has_min_keys())
            }
            TokenKind::Word { .. } => !self.has_high_cardinality && has_min_keys(),
            TokenKind::Version | TokenKind::Suffix => !self.has_numeric_ids,
            TokenKind::Number => self.numbers.get(&token_hash).is_some_and(NumberStats::is_established),
            TokenKind::Id => false,
        }
    }

    /// The distinct keys that confirm a word here.
    fn get_min_keys(&self, is_first: bool, precedes_id: bool) -> u32 {
        match precedes_id {
            false => MIN_KEYS_WITHOUT_ID,
            true if self.has_overflowed => MIN_KEYS_BEFORE_ID_AFTER_OVERFLOW,
            true if self.has_high_cardinality && !is_first => MIN_KEYS_BEFORE_ID,
            true => MIN_KEYS_AT_LOW_CARDINALITY,
        }
    }

    fn learn_numbers(&mut self, numbers: &[(u64, &TokenStats)]) {
        if numbers.is_empty() {
            return;
        }
        for (hash, _) in numbers {
            self.numbers.entry(*hash).or_default().last_seen = self.last_seen;
        }
        self.numbers.retain(|_, number| self.last_seen - number.last_seen < MAX_IDLE_KEYS);
        let new_count = self.numbers.values().filter(|number| !number.is_established()).count();
        let implies_ids = |(_, stats): &(u64, &TokenStats)| {
            stats.kind == TokenKind::Id || (stats.kind != TokenKind::Version && new_count >= MIN_NEW_IDS)
        };
        if self.numbers.len() > MAX_VERSIONS || numbers.iter().any(implies_ids) {
            self.has_numeric_ids = true;
            self.numbers = HashMap::default();
            return;
        }
        for (hash, stats) in numbers {
            self.numbers.entry(*hash).or_default().keys.0 |= stats.keys.0;
        }
    }
}

impl NumberStats {
    fn is_established(&self) -> bool {
        self.keys.count_keys() >= MIN_KEYS_FOR_NUMBER
    }
}

/// When `table` is 7/8 full, removes its least recently seen entries until it is at most 3/4 full.
fn evict_least_recent<T>(table: &mut HashMap<u64, T>, capacity: usize, get_last_seen: impl Fn(&T) -> u64) {
    if table.len() < capacity / 8 * 7 {
        return;
    }
    let mut entries: Vec<_> = table.iter().map(|(hash, entry)| (get_last_seen(entry), *hash)).collect();
    entries.sort_unstable();
    for (_, hash) in &entries[..entries.len() - capacity / 4 * 3] {
        table.remove(hash);
    }
}
