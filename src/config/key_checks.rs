//! `[cache.key_checks]`: the keys and streams whose sizes are exported.

use std::time::Duration;

use serde::Deserialize;

use super::{Cache, DurationSetting};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(5);
const MAX_PATTERNS: usize = 50;
/// The labels that the key and stream families add to a cache's own.
const METRIC_LABELS: [&str; 4] = ["key", "stream", "group", "consumer"];

/// A key name or a glob pattern, in one database.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct KeySelector {
    pub db: u32,
    pub name: Vec<u8>,
}

impl KeySelector {
    pub fn is_pattern(&self) -> bool {
        self.name.iter().any(|byte| b"*?[".contains(byte))
    }

    /// Parses redis_exporter's format: comma-separated, query-escaped names, each with an optional `dbN=` or `N=`.
    pub fn parse_exporter_list(list: &str) -> Result<Vec<Self>, String> {
        let parse_item = |(index, item): (usize, &str)| {
            let (db, name) = item.split_once('=').unwrap_or(("0", item));
            let db = db.trim().trim_start_matches("db").parse().ok().filter(|_| !name.contains('='));
            let db = db.ok_or(format!("item {}: expected KEY or dbN=KEY; in a key, write = as %3D", index + 1))?;
            Ok(Self { db, name: percent_encoding::percent_decode_str(&name.trim().replace('+', " ")).collect() })
        };
        let mut selectors: Vec<Self> = list.split(',').enumerate().map(parse_item).collect::<Result<_, String>>()?;
        selectors.retain(|selector| !selector.name.is_empty());
        Ok(selectors)
    }
}

impl TryFrom<String> for KeySelector {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let prefixed = text.split_once('=').and_then(|(db, name)| Some((db.strip_prefix("db")?.parse().ok()?, name)));
        let (db, name) = prefixed.unwrap_or((0, &text));
        (!name.is_empty()).then(|| Self { db, name: name.into() }).ok_or("expected KEY or dbN=KEY")
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KeyChecks {
    pub keys: Vec<KeySelector>,
    /// Never treated as patterns.
    pub single_keys: Vec<KeySelector>,
    pub streams: Vec<KeySelector>,
    pub single_streams: Vec<KeySelector>,
    pub count_keys: Vec<KeySelector>,
    /// Whether numeric string values are exported.
    pub values: bool,
    /// Whether each consumer of a stream is exported.
    pub consumers: bool,
    pub interval: DurationSetting,
}

impl Default for KeyChecks {
    fn default() -> Self {
        let [keys, single_keys, streams, single_streams, count_keys] = Default::default();
        let interval = DurationSetting(DEFAULT_INTERVAL);
        Self { keys, single_keys, streams, single_streams, count_keys, values: true, consumers: true, interval }
    }
}

impl KeyChecks {
    /// The maximum number of keys and streams that are checked on one node.
    pub const MAX_KEYS: usize = 1000;

    pub fn is_empty(&self) -> bool {
        self.count_selectors() == 0
    }

    fn count_selectors(&self) -> usize {
        [&self.keys, &self.single_keys, &self.streams, &self.single_streams, &self.count_keys]
            .map(Vec::len)
            .iter()
            .sum()
    }

    pub fn validate_limits(&self) -> Result<(), &'static str> {
        let patterns = self.keys.iter().chain(&self.streams).filter(|selector| selector.is_pattern());
        if self.count_selectors() > Self::MAX_KEYS || patterns.count() + self.count_keys.len() > MAX_PATTERNS {
            return Err("expected at most 1000 keys and streams, of which at most 50 are patterns");
        }
        (self.interval.0 >= Duration::from_secs(1)).then_some(()).ok_or("expected an `interval` of at least 1s")
    }
}

/// `Err` is the settings key and its error message.
pub(super) fn validate_cache(cache: &Cache) -> Result<(), (&'static str, &'static str)> {
    if !cache.key_checks.is_empty() && METRIC_LABELS.iter().any(|name| cache.labels.contains_key(*name)) {
        return Err(("labels", "with `key_checks`, the labels `key`, `stream`, `group` and `consumer` are reserved"));
    }
    cache.key_checks.validate_limits().map_err(|error| ("key_checks", error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::load_from_text;

    fn create_selector(db: u32, name: &str) -> KeySelector {
        KeySelector { db, name: name.into() }
    }

    #[test]
    fn exporter_list_is_split_and_unescaped() {
        let selectors = KeySelector::parse_exporter_list("jobs, db3 = a%2Cb%3Dc ,,2=x+y*").unwrap();
        assert_eq!(selectors, [create_selector(0, "jobs"), create_selector(3, "a,b=c"), create_selector(2, "x y*")]);
        for list in ["a,db=b", "a,db1=b=c", "a,db-1=b", "a,token=b"] {
            assert!(KeySelector::parse_exporter_list(list).unwrap_err().starts_with("item 2:"), "{list}");
        }
    }

    #[test]
    fn settings_keep_a_name_literal_except_for_its_database() {
        let settings = load_from_text("[[cache]]\nurl = 'a'\nkey_checks.keys = ['db2=a+b', 'page=1%20']").unwrap();
        assert_eq!(settings.caches[0].key_checks.keys, [create_selector(2, "a+b"), create_selector(0, "page=1%20")]);
    }

    #[test]
    fn invalid_checks_are_rejected_with_their_key() {
        for (lines, expected) in [
            ("key_checks.keys = ['db1=']".to_owned(), "cache.key_checks.keys: expected KEY"),
            ("key_checks.interval = '10ms'".to_owned(), "cache.key_checks: expected an `interval`"),
            (format!("key_checks.streams = {:?}", ["a*"; 51]), "at most 50 are patterns"),
            ("key_checks.keys = ['a']\nlabels = { group = 'web' }".to_owned(), "cache.labels: with `key_checks`"),
        ] {
            let error = load_from_text(&format!("[[cache]]\nurl = 'a'\n{lines}")).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        load_from_text("[[cache]]\nurl = 'a'\nlabels = { group = 'web' }").unwrap();
    }
}
