//! The key sample's SCAN of the current poll.

use redis::Value;

use crate::collect::info;
use crate::collect::scan_cursors::ScanCursors;
use crate::keyspace::Grouper;
use crate::model::{Key, KeyScan, Plan, ProbeLimits, ScanBatch};

/// Only the largest databases are scanned.
const MAX_DATABASES: usize = 64;
/// The part of `used_memory` that holds neither keys nor the buffers of normal clients.
const OVERHEAD_FIELDS: [&str; 6] = [
    "used_memory_startup",
    "used_memory_scripts",
    "mem_replication_backlog",
    "mem_clients_slaves",
    "mem_cluster_links",
    "mem_aof_buffer",
];

#[derive(Default)]
pub struct KeyScanner {
    pub cursors: ScanCursors,
    /// The SCAN of the current poll, and the keys of its reply.
    request: Option<(KeyScan, ProbeLimits)>,
    keys: Option<Vec<Key>>,
}

impl KeyScanner {
    /// Returns the database to scan and its cursor: the planned database, or the largest if that is empty.
    pub fn start_scan(&mut self, plan: &Plan, info: &[u8], only_db_zero: bool) -> Option<(u32, &[u8])> {
        let mut databases: Vec<_> = info::parse_key_counts(info)
            .filter(|(db, key_count)| *key_count > 0.0 && (*db == 0 || !only_db_zero))
            .collect();
        databases.sort_by(|left, right| right.1.total_cmp(&left.1));
        databases.truncate(MAX_DATABASES);
        let has_database = |db: &u32| databases.iter().any(|(other, _)| other == db);
        let db = plan.key_scan.db.filter(has_database).unwrap_or(databases.first()?.0);
        let (is_first_batch, overhead_bytes) = (self.cursors.is_at_start(db), info::sum_fields(info, &OVERHEAD_FIELDS));
        let cursor = self.cursors.start_scan(db, &databases);
        self.request =
            Some((KeyScan { db, databases, is_first_batch, overhead_bytes, ..KeyScan::default() }, plan.into()));
        Some((db, cursor))
    }

    pub fn record_scan_reply(&mut self, reply: &Value) {
        let Some((scan, _)) = &mut self.request else { return };
        self.keys = self.cursors.record_reply(scan.db, reply);
        scan.is_last_batch = self.cursors.is_at_start(scan.db);
    }

    /// The result of the current poll's SCAN, if it had one.
    pub fn take_batch(&mut self, grouper: &mut Grouper) -> Option<ScanBatch> {
        let ((scan, limits), keys) = self.request.take().zip(self.keys.take())?;
        let prefixes = grouper.group(keys.iter().map(Key::name));
        Some(ScanBatch::new(scan, keys.into_iter().zip(prefixes), limits))
    }
}
