//! Buffers the current minute of every node, and tracks which minutes to retain for incidents.

use foldhash::fast::RandomState;
use strum::VariantArray;

use super::database::{MinuteEntry, Table};
use super::keyspace::{KeyspaceRecord, RECORD_INTERVAL_MINUTES};
use super::record::MinuteRecord;
use super::slow_log::SlowCommandRecord;
use crate::engine::Engine;
use crate::engine::view::NodeSummary;
use crate::model::{Incident, NodeId, Now, Signal};

/// Per-second values are retained for this many minutes before and after each event of an incident.
const INCIDENT_MARGIN_MINUTES: i64 = 10;

type NodeMap<T> = std::collections::HashMap<NodeId, T, RandomState>;

#[derive(Default)]
pub struct Recorder {
    /// The current minute, counted from the epoch.
    pub minute: i64,
    pub records: NodeMap<Box<MinuteRecord>>,
    retentions: NodeMap<IncidentRetention>,
    /// The nodes of the previous minute, each with the identity of its newest saved slow log entry.
    saved_nodes: NodeMap<Option<(i64, i64)>>,
}

/// The minutes of a node that are still to be copied to `table`.
struct IncidentRetention {
    table: Table,
    first_minute: i64,
    last_minute: i64,
}

impl Recorder {
    pub fn record_node(&mut self, node: NodeId, second: usize, summary: &NodeSummary<'_>) {
        let record = self.records.entry(node).or_default();
        for &signal in Signal::VARIANTS {
            if let Some(value) = summary.get_value(signal) {
                record.set_value(signal, second, value, || summary.get_estimate(signal));
            }
        }
    }

    pub fn retain_incident_minutes(&mut self, incident: &Incident) {
        let table = if incident.severity.is_paging() { Table::PagedSeconds } else { Table::WatchedSeconds };
        for address in &incident.nodes {
            let node = NodeId { cache: incident.cache.as_str().into(), address: address.as_str().into() };
            let mut retention = IncidentRetention {
                table,
                first_minute: self.minute - INCIDENT_MARGIN_MINUTES,
                last_minute: self.minute + INCIDENT_MARGIN_MINUTES,
            };
            if let Some(existing) = self.retentions.get(&node).filter(|existing| existing.table >= table) {
                (retention.table, retention.first_minute) = (existing.table, existing.first_minute);
            }
            self.retentions.insert(node, retention);
        }
    }

    /// Starts `next_minute`. Returns the previous minute and its entries.
    pub fn rotate_minute(&mut self, next_minute: i64) -> (i64, Vec<MinuteEntry>) {
        let minute = std::mem::replace(&mut self.minute, next_minute);
        let entries = self.records.drain().map(|(node, record)| {
            let incident_minutes = self.retentions.get_mut(&node).map(|retention| {
                let first_minute = std::mem::replace(&mut retention.first_minute, minute + 1);
                (retention.table, first_minute.max(minute - INCIDENT_MARGIN_MINUTES)..=minute)
            });
            MinuteEntry { node, record, incident_minutes, keyspace: None, slow_commands: Vec::new() }
        });
        let mut entries: Vec<MinuteEntry> = entries.collect();
        // Node ids are assigned in this order, so rows are written in id order.
        entries.sort_by(|left, right| left.node.cmp(&right.node));
        self.retentions.retain(|_, retention| retention.last_minute >= next_minute);
        (minute, entries)
    }

    /// Adds to `entries`, which are those of `minute`, the prefixes and slow log entries that are due to be saved.
    pub fn add_evidence(&mut self, engine: &Engine, now: Now, minute: i64, entries: &mut [MinuteEntry]) {
        let saved_nodes = std::mem::take(&mut self.saved_nodes);
        for entry in entries {
            let saved_identity = saved_nodes.get(&entry.node);
            if minute % RECORD_INTERVAL_MINUTES == 0 || saved_identity.is_none() {
                entry.keyspace =
                    engine.get_keyspace_usage(now, &entry.node).map(|usage| KeyspaceRecord::new(now.time, usage));
            }
            let records = list_slow_commands(engine, now, &entry.node);
            let newest_identity =
                records.iter().map(SlowCommandRecord::get_identity).max_by_key(|(id, time)| (*time, *id));
            if saved_identity != Some(&newest_identity) {
                entry.slow_commands = records;
            }
            self.saved_nodes.insert(entry.node.clone(), newest_identity);
        }
    }
}

pub fn list_slow_commands(engine: &Engine, now: Now, node: &NodeId) -> Vec<SlowCommandRecord> {
    engine.list_slow_commands(now, node).into_iter().map(|(time, entry)| SlowCommandRecord::new(time, entry)).collect()
}
