//! The history of the slow log: each entry's command name, duration and client, never its arguments.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::database::{HistoryDatabase, Table};
use super::query::Window;
use crate::model::{NodeId, SlowCommand, Time};

/// The slowest entries of each node and minute are kept.
const MAX_ENTRIES_PER_MINUTE: usize = 16;
const MAX_LISTED_ENTRIES: usize = 500;

/// Stored as a MessagePack array, so a field is added only at the end, with a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowCommandRecord {
    /// The entry's id and its time on the server's clock, which identify it across restarts of the daemon.
    identity: (i64, i64),
    epoch_second: i64,
    seconds: f64,
    command: Arc<str>,
    client: Option<String>,
}

impl SlowCommandRecord {
    pub fn new(time: Time, entry: SlowCommand) -> Self {
        let client = entry.client.map(|client| match client.name {
            Some(name) => format!("{name} ({})", client.host),
            None => client.host.to_string(),
        });
        let (identity, epoch_second) = ((entry.id, entry.logged_at as i64), time.as_millis() / 1000);
        Self { identity, epoch_second, seconds: entry.seconds, command: entry.command, client }
    }

    pub fn get_identity(&self) -> (i64, i64) {
        self.identity
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct SlowLogResponse {
    /// Newest first.
    pub entries: Vec<SlowLogEntry>,
    /// The error, if part of the history is unavailable.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct SlowLogEntry {
    pub node: Arc<str>,
    pub time: Time,
    pub seconds: f64,
    /// The name only.
    pub command: Arc<str>,
    pub client: Option<String>,
}

impl SlowLogResponse {
    /// `records` has each record's node address, and may hold an entry twice.
    pub fn new(records: Vec<(Arc<str>, SlowCommandRecord)>, window: Window, error: Option<String>) -> Self {
        let records =
            records.into_iter().filter(|(_, record)| (window.from..=window.to).contains(&record.epoch_second));
        let distinct: BTreeMap<_, _> = records.map(|(node, record)| ((node, record.identity), record)).collect();
        let mut records: Vec<_> = distinct.into_iter().collect();
        records.sort_by_key(|(_, record)| Reverse((record.epoch_second, record.identity)));
        let entries = records.into_iter().take(MAX_LISTED_ENTRIES).map(|((node, _), record)| SlowLogEntry {
            node,
            time: Time::from_millis(1000 * record.epoch_second),
            seconds: record.seconds,
            command: record.command,
            client: record.client,
        });
        Self { entries: entries.collect(), error }
    }
}

impl HistoryDatabase {
    pub(super) fn save_slow_commands(&self, node_id: i64, records: &[SlowCommandRecord]) -> anyhow::Result<()> {
        for records in records.chunk_by(|left, right| left.epoch_second / 60 == right.epoch_second / 60) {
            let minute = records[0].epoch_second / 60;
            let mut row: Vec<SlowCommandRecord> =
                self.read_message(Table::SlowCommands, minute, node_id)?.unwrap_or_default();
            row.retain(|stored| records.iter().all(|record| record.identity != stored.identity));
            row.extend_from_slice(records);
            row.sort_by(|left, right| right.seconds.total_cmp(&left.seconds));
            row.truncate(MAX_ENTRIES_PER_MINUTE);
            self.write_message(Table::SlowCommands, minute, node_id, &row)?;
        }
        Ok(())
    }

    /// Returns the newest records of `nodes` in `window`, each with its node's address.
    pub(super) fn read_slow_commands(
        &self,
        nodes: &[NodeId],
        window: Window,
    ) -> anyhow::Result<Vec<(Arc<str>, SlowCommandRecord)>> {
        let (mut records, mut first_second) = (Vec::new(), window.from);
        for node in nodes {
            let Some(node_id) = self.find_node_id(node)? else { continue };
            let max_count = records.len() + MAX_LISTED_ENTRIES;
            self.scan_slow_command_rows(node_id, first_second / 60..=window.to / 60, |body| {
                let mut row: Vec<SlowCommandRecord> = rmp_serde::from_slice(body).unwrap_or_default();
                row.retain(|record| (first_second..=window.to).contains(&record.epoch_second));
                records.extend(row.into_iter().map(|record| (node.address.clone(), record)));
                records.len() < max_count
            })?;
            // Once the list is full, the remaining nodes are read only from its oldest entry on.
            records.sort_by_key(|(_, record)| Reverse((record.epoch_second, record.identity)));
            records.truncate(MAX_LISTED_ENTRIES);
            first_second = records.get(MAX_LISTED_ENTRIES - 1).map_or(window.from, |(_, record)| record.epoch_second);
        }
        Ok(records)
    }
}
