//! Counts the operations in a MONITOR burst, by key and connection.

use std::collections::BTreeMap;

use cachewarden_model::{Capture, Key, OperationCounts, Outcomes};
use foldhash::HashMap;

use super::command::{Operation, ReadKind, Ttl, WriteKind, visit_operations};
use super::line::{Argument, parse_monitor_line};
use crate::Placeholders;

/// A burst is at most a megabyte, but one MGET line can name many keys.
pub(super) const MAX_KEYS: usize = 20_000;
/// Twice the longest URI that nginx accepts, since a flood's keys are often derived from request URIs.
pub(super) const MAX_KEY_BYTES: usize = 16 << 10;
const MAX_COMMAND_NAME_BYTES: usize = 40;
/// A key read this often is always probed, and is not part of the sample that represents the others.
pub(super) const MIN_HOT_READS: f64 = 3.0;

#[derive(Clone, Copy, PartialEq)]
pub enum KeyState {
    Absent,
    Value,
    Placeholder,
}

pub(super) struct KeyAccessStats {
    pub key: Key,
    /// Sorted by connection index.
    pub by_connection: Vec<(usize, ConnectionAccessStats)>,
    pub reads: f64,
    pub writes: f64,
    is_string: bool,
    /// What the first write stored, and the number of reads before it.
    pub first_write: Option<(KeyState, f64)>,
    /// The number of reads before the first delete.
    reads_before_delete: Option<f64>,
    /// The connection of the latest delete, whether no write has followed it, and the reads while that was so.
    pub deleted_by: Option<usize>,
    is_deleted: bool,
    reads_while_deleted: f64,
    pub probed_state: Option<KeyState>,
    /// The number of keys that this one represents; zero if it was not probed.
    weight: f64,
}

#[derive(Default)]
pub(super) struct ConnectionAccessStats {
    pub reads: f64,
    /// Lookups that repeat a counted read with another command, such as GET after PTTL.
    pub repeated_reads: f64,
    pub writes: f64,
    pub written_bytes: f64,
    pub operations: OperationCounts,
}

/// The latest operation of one connection.
#[derive(Clone, Copy, Default, PartialEq)]
enum PreviousOperation {
    #[default]
    None,
    Read(usize, ReadKind),
    Write(usize),
}

#[derive(Default)]
pub(super) struct ConnectionStats {
    pub address: Vec<u8>,
    previous: PreviousOperation,
    /// It has sent a command that only monitoring tools send, and a command that they never send.
    has_monitoring_command: bool,
    has_application_command: bool,
}

impl ConnectionStats {
    /// The probes of another monitor are not traffic.
    pub fn is_monitor(&self) -> bool {
        self.has_monitoring_command && !self.has_application_command
    }
}

#[derive(Default)]
pub struct AccessCounts {
    pub(super) keys: Vec<KeyAccessStats>,
    key_indexes: HashMap<Key, usize>,
    pub(super) connections: Vec<ConnectionStats>,
    connection_indexes: HashMap<Vec<u8>, usize>,
    current_connection: usize,
    pub(super) command_counts: BTreeMap<(Vec<u8>, usize), f64>,
    pub(super) totals: Capture,
}

impl AccessCounts {
    /// `text` is one MONITOR line without its leading `+` and its line ending.
    pub fn add_line(&mut self, text: &[u8], placeholders: &Placeholders) {
        self.totals.bytes += text.len() as f64;
        let Some(mut line) = parse_monitor_line(text) else { return };
        self.totals.line_count += 1.0;
        let command_bytes = line.arguments.clone().map(|argument| argument.length).sum::<usize>() as f64;
        self.totals.argument_bytes += command_bytes;
        self.totals.max_command_bytes = self.totals.max_command_bytes.max(command_bytes);
        let Some(name) = line.arguments.next().filter(|name| name.length <= MAX_COMMAND_NAME_BYTES) else { return };
        let name = name.bytes().to_ascii_lowercase();
        // A script's commands follow the line of the client that called it.
        if line.address != b"lua" || self.connections.is_empty() {
            self.current_connection = self.get_connection_index(line.address);
        }
        let connection = &mut self.connections[self.current_connection];
        match &name[..] {
            b"memory" | b"object" | b"info" => connection.has_monitoring_command = true,
            b"pttl" | b"type" | b"getrange" | b"scan" | b"select" | b"client" | b"hello" | b"auth" | b"ping" => {}
            _ => connection.has_application_command = true,
        }
        visit_operations(&name, line.arguments, |key, operation| {
            if !matches!(operation, Operation::Expire(_)) {
                self.add_operation(line.db, key, operation, placeholders);
            }
            if let Operation::Expire(ttl) | Operation::Write { ttl: Some(ttl), .. } = operation {
                self.add_ttl(line.db, key, ttl, line.unix_time);
            }
        });
        *self.command_counts.entry((name, self.current_connection)).or_default() += 1.0;
    }

    fn get_connection_index(&mut self, address: &[u8]) -> usize {
        self.connection_indexes.get(address).copied().unwrap_or_else(|| {
            self.connection_indexes.insert(address.to_vec(), self.connections.len());
            self.connections.push(ConnectionStats { address: address.to_vec(), ..ConnectionStats::default() });
            self.connections.len() - 1
        })
    }

    fn get_key_index(&mut self, db: u32, name: Argument<'_>) -> Option<usize> {
        let key = Key::new(db, &Some(name).filter(|name| name.length <= MAX_KEY_BYTES)?.bytes());
        if let Some(index) = self.key_indexes.get(&key) {
            return Some(*index);
        }
        if self.keys.len() == MAX_KEYS {
            return None;
        }
        self.key_indexes.insert(key.clone(), self.keys.len());
        self.keys.push(KeyAccessStats::new(key));
        Some(self.keys.len() - 1)
    }

    /// Counts `ttl` only for a value that this connection has just written, and so not for a renewal or a placeholder.
    fn add_ttl(&mut self, db: u32, name: Argument<'_>, ttl: Ttl, unix_time: &[u8]) -> Option<()> {
        let PreviousOperation::Write(key_index) = self.connections[self.current_connection].previous else {
            return None;
        };
        let stats = &mut self.keys[key_index];
        if stats.key.db != db || stats.key.name() != &*name.bytes() || stats.first_write?.0 != KeyState::Value {
            return None;
        }
        let seconds = match ttl {
            Ttl::Relative(seconds) => seconds,
            Ttl::UnixTime(expiry) => {
                expiry - str::from_utf8(unix_time).ok()?.parse::<f64>().ok().filter(|time| time.is_finite())?
            }
        };
        let (_, access) = stats.by_connection.iter_mut().find(|(index, _)| *index == self.current_connection)?;
        access.operations.add_ttl(seconds);
        Some(())
    }

    fn add_operation(&mut self, db: u32, name: Argument<'_>, operation: Operation<'_>, placeholders: &Placeholders) {
        let Some(key_index) = self.get_key_index(db, name) else { return };
        let (stats, connection) = (&mut self.keys[key_index], self.current_connection);
        let position =
            stats.by_connection.binary_search_by_key(&connection, |(index, _)| *index).unwrap_or_else(|position| {
                stats.by_connection.insert(position, (connection, ConnectionAccessStats::default()));
                position
            });
        let access = &mut stats.by_connection[position].1;
        let previous = std::mem::take(&mut self.connections[connection].previous);
        match operation {
            Operation::Read(kind) => {
                stats.is_string |= kind == ReadKind::String;
                match previous {
                    PreviousOperation::Write(index) if index == key_index => {
                        access.operations.repeated_hits += 1.0;
                        access.operations.reads_after_fill += 1.0;
                    }
                    PreviousOperation::Read(index, previous_kind) if index == key_index && previous_kind != kind => {
                        access.repeated_reads += 1.0;
                        let is_existence_read = previous_kind == ReadKind::Existence;
                        access.operations.existence_reads -= f64::from(is_existence_read);
                    }
                    _ => {
                        (stats.reads, access.reads) = (stats.reads + 1.0, access.reads + 1.0);
                        stats.reads_while_deleted += f64::from(stats.is_deleted);
                        access.operations.existence_reads += f64::from(kind == ReadKind::Existence);
                        self.connections[connection].previous = PreviousOperation::Read(key_index, kind);
                    }
                }
            }
            Operation::Write { kind, value, bytes, .. } => {
                stats.is_deleted = false;
                (stats.writes, access.writes) = (stats.writes + 1.0, access.writes + 1.0);
                access.written_bytes += (name.length + bytes) as f64;
                access.operations.writes += 1.0;
                access.operations.conditional_writes += f64::from(kind == WriteKind::Conditional);
                access.operations.increments += f64::from(kind == WriteKind::Increment);
                let is_null = value.is_some_and(|value| {
                    value.length <= Placeholders::MAX_BYTES && placeholders.matches(&value.bytes())
                });
                stats
                    .first_write
                    .get_or_insert((if is_null { KeyState::Placeholder } else { KeyState::Value }, stats.reads));
                self.connections[connection].previous = PreviousOperation::Write(key_index);
            }
            Operation::Expire(_) => {}
            Operation::Pop => access.operations.pops += 1.0,
            Operation::Delete => {
                access.operations.deletes += 1.0;
                (stats.deleted_by, stats.is_deleted) = (Some(connection), true);
                stats.reads_before_delete.get_or_insert(stats.reads);
            }
        }
    }

    pub fn get_addresses(&self) -> impl Iterator<Item = &[u8]> {
        self.connections.iter().map(|connection| connection.address.as_slice())
    }

    pub fn get_key(&self, index: usize) -> &Key {
        &self.keys[index].key
    }

    pub fn is_string(&self, index: usize) -> bool {
        self.keys[index].is_string
    }

    pub fn set_key_state(&mut self, index: usize, state: KeyState) {
        self.keys[index].probed_state = Some(state);
    }

    /// The indexes of the hottest keys, and of a uniform sample of the others that were read and not written.
    pub fn select_probes(&mut self, max_count: usize) -> Vec<usize> {
        self.remove_monitor_reads();
        let is_unknown = |stats: &KeyAccessStats| {
            stats.reads > 0.0 && stats.first_write.is_none() && stats.reads_before_delete.is_none()
        };
        let mut candidates: Vec<usize> = (0..self.keys.len()).filter(|&index| is_unknown(&self.keys[index])).collect();
        candidates.sort_by(|&a, &b| self.keys[b].reads.total_cmp(&self.keys[a].reads));
        let hot_count =
            candidates.iter().take(max_count / 2).take_while(|&&index| self.keys[index].reads >= MIN_HOT_READS).count();
        let mut selected: Vec<usize> = candidates.drain(..hot_count).collect();
        selected.iter().for_each(|&index| self.keys[index].weight = 1.0);
        let sample_size = candidates.len().min(max_count - hot_count);
        self.totals.probe_weight = (candidates.len() as f64 / sample_size.max(1) as f64).max(1.0);
        // Traffic repeats in patterns, so every nth key would be a biased sample.
        fastrand::Rng::with_seed(candidates.len() as u64).shuffle(&mut candidates);
        candidates[..sample_size].iter().for_each(|&index| self.keys[index].weight = self.totals.probe_weight);
        selected.extend(&candidates[..sample_size]);
        selected
    }

    fn remove_monitor_reads(&mut self) {
        if !self.connections.iter().any(ConnectionStats::is_monitor) {
            return;
        }
        for stats in &mut self.keys {
            let removed = stats.by_connection.extract_if(.., |(index, _)| self.connections[*index].is_monitor());
            stats.reads -= removed.map(|(_, access)| access.reads).sum::<f64>();
        }
    }
}

impl KeyAccessStats {
    fn new(key: Key) -> Self {
        Self {
            key,
            by_connection: Vec::new(),
            reads: 0.0,
            writes: 0.0,
            is_string: false,
            first_write: None,
            reads_before_delete: None,
            deleted_by: None,
            is_deleted: false,
            reads_while_deleted: 0.0,
            probed_state: None,
            weight: 0.0,
        }
    }

    /// Whether several reads of this hot key missed because of a delete, although it is also being written.
    pub fn is_invalidated(&self) -> bool {
        self.reads >= MIN_HOT_READS && self.reads_while_deleted >= 2.0 && self.writes > 0.0
    }

    pub fn get_outcomes(&self) -> Outcomes {
        let mut outcomes = Outcomes { reads: self.reads, ..Outcomes::default() };
        match (self.first_write, self.probed_state) {
            _ if self.is_invalidated() => outcomes.absent = self.reads_while_deleted,
            // Of many reads before a write, only the last has certainly missed: the write may be an update.
            (Some((KeyState::Value, reads_before)), _) => {
                outcomes.refilled = reads_before.min(self.writes).min(self.reads)
            }
            (Some((_, reads_before)), _) => {
                outcomes.null_filled = reads_before.min(self.writes).min(self.reads);
                outcomes.null_hits = self.reads - outcomes.null_filled;
            }
            (None, Some(KeyState::Absent)) => outcomes.absent = self.reads * self.weight,
            (None, Some(KeyState::Placeholder)) => outcomes.null_hits = self.reads * self.weight,
            (None, _) => {
                outcomes.absent = self.reads_before_delete.map_or(0.0, |before| (self.reads - before).max(0.0))
            }
        }
        outcomes
    }
}
