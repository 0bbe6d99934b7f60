//! The SCAN cursor of each database, for a scan that continues over many polls.

use foldhash::HashMap;
use redis::Value;

use crate::model::Key;
use crate::redis_io::as_bytes;

/// SCAN may return more keys than its COUNT.
const MAX_KEYS_PER_REPLY: usize = 1000;
const MAX_KEY_BYTES: usize = 1024;
const FIRST_CURSOR: &[u8] = b"0";

#[derive(Default)]
pub struct ScanCursors(HashMap<u32, Vec<u8>>);

impl ScanCursors {
    /// Returns the cursor of `db`, and drops those of the databases that are not in `databases`.
    pub fn start_scan(&mut self, db: u32, databases: &[(u32, f64)]) -> &[u8] {
        self.0.retain(|db, _| databases.iter().any(|(other_db, _)| other_db == db));
        self.0.entry(db).or_insert_with(|| FIRST_CURSOR.to_vec())
    }

    /// Whether the next SCAN of `db` starts a pass.
    pub fn is_at_start(&self, db: u32) -> bool {
        self.0.get(&db).is_none_or(|cursor| cursor == FIRST_CURSOR)
    }

    /// An oversized reply would recur at the same cursor. Redis accepts any number as one.
    pub fn randomize(&mut self) {
        self.0.values_mut().for_each(|cursor| *cursor = fastrand::u32(..).to_string().into_bytes());
    }

    /// Advances the cursor of `db`, and returns the keys that can be probed. `None` for a malformed reply.
    pub fn record_reply(&mut self, db: u32, reply: &Value) -> Option<Vec<Key>> {
        let [cursor, Value::Array(names)] = reply.as_sequence()? else { return None };
        self.0.insert(db, as_bytes(cursor)?.to_vec());
        let names = names.iter().filter_map(as_bytes).filter(|name| name.len() <= MAX_KEY_BYTES);
        Some(names.take(MAX_KEYS_PER_REPLY).map(|name| Key::new(db, name)).collect())
    }
}
