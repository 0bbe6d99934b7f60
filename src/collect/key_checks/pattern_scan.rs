//! Finds or counts the keys that match one pattern, with an incremental SCAN.

use std::collections::BTreeSet;
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::session::Session;
use super::{CheckedKey, KeyMetric, KeyMetricSample};
use crate::config::{KeyChecks, KeySelector};
use crate::model::Fault;
use crate::model::masking::mask_glob;
use crate::redis_io::{ReadCommand, as_bytes};

const SCAN_COUNT: &[u8] = b"1000";
const INITIAL_CURSOR: &[u8] = b"0";
const MAX_NAME_BYTES: usize = 1024;
/// The delay after a pass, as a multiple of its duration. It limits the mean load on a large keyspace.
const DELAY_FACTOR: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum ScanPurpose {
    Lookup { is_stream_check: bool },
    Count,
}

/// The state of one iteration over the keyspace.
#[derive(Default)]
struct Pass {
    /// The smallest names, so that the selection is the same in every pass. One more than can be checked.
    keys: BTreeSet<CheckedKey>,
    match_count: usize,
}

pub struct PatternScan {
    pattern: KeySelector,
    purpose: ScanPurpose,
    /// The start time, the next cursor and the matches of the pass in progress.
    current: Option<(Instant, Vec<u8>, Pass)>,
    completed: Option<Pass>,
    next_pass_time: Instant,
}

impl PatternScan {
    pub fn new(pattern: KeySelector, purpose: ScanPurpose) -> Self {
        Self { pattern, purpose, current: None, completed: None, next_pass_time: Instant::now() }
    }

    pub fn reset_progress(&mut self) {
        (self.current, self.completed, self.next_pass_time) = (None, None, Instant::now());
    }

    pub fn is_due(&self) -> bool {
        self.next_pass_time <= Instant::now()
    }

    pub async fn scan_next_batch(&mut self, session: &mut Session, min_delay: Duration) -> Result<(), Fault> {
        let (start_time, cursor, mut pass) =
            self.current.take().unwrap_or_else(|| (Instant::now(), INITIAL_CURSOR.to_vec(), Pass::default()));
        let KeySelector { db, name: pattern } = &self.pattern;
        let request = (ReadCommand::Scan, vec![&cursor[..], b"MATCH", pattern, b"COUNT", SCAN_COUNT]);
        let reply = session.execute_requests(*db, &[request]).await?.remove(0);
        let Some([Value::BulkString(cursor), Value::Array(names)]) = reply.as_ref().and_then(Value::as_sequence) else {
            (self.completed, self.next_pass_time) = (None, Instant::now() + min_delay);
            return Ok(());
        };
        pass.match_count += names.len();
        if let ScanPurpose::Lookup { is_stream_check } = self.purpose {
            for name in names.iter().filter_map(as_bytes).filter(|name| name.len() <= MAX_NAME_BYTES) {
                pass.keys.insert(CheckedKey { db: *db, name: name.into(), is_stream_check });
                if pass.keys.len() > KeyChecks::MAX_KEYS + 1 {
                    pass.keys.pop_last();
                }
            }
        }
        if cursor == INITIAL_CURSOR {
            self.completed = Some(pass);
            self.next_pass_time = Instant::now() + min_delay.max(DELAY_FACTOR * start_time.elapsed());
        } else {
            self.current = Some((start_time, cursor.clone(), pass));
        }
        Ok(())
    }

    /// The keys of the last completed pass and of the current one. May contain duplicates.
    pub fn list_keys(&self) -> impl Iterator<Item = &CheckedKey> {
        self.completed.iter().chain(self.current.iter().map(|(.., pass)| pass)).flat_map(|pass| &pass.keys)
    }

    pub fn get_count_sample(&self) -> Option<KeyMetricSample> {
        let value = self.completed.as_ref().filter(|_| self.purpose == ScanPurpose::Count)?.match_count as f64;
        let names = vec![mask_glob(&self.pattern.name).into()];
        Some(KeyMetricSample { metric: KeyMetric::KeyCount, db: self.pattern.db, names, value })
    }
}
