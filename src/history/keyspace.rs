//! The history of each node's prefixes, and its sum over a cache.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::database::{HistoryDatabase, Table};
use super::growth::{PrefixGrowth, SizePoint, find_growth};
use super::query::{Window, round_to_four_digits};
use crate::engine::view::{KeyspaceUsage, PrefixView};
use crate::model::{KeyRole, NodeId, Prefix, Time};

/// Each node is recorded once per this many minutes.
pub const RECORD_INTERVAL_MINUTES: i64 = 5;
const MAX_LISTED_PREFIXES: usize = 20;
/// The step grows so that a query reads about this many rows at most, since it delays the saves and has a timeout.
const MAX_ROWS_PER_QUERY: i64 = 8000;

/// One node at one time. Stored as a MessagePack array, so a field is added only at the end, with a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyspaceRecord {
    /// Milliseconds since the epoch.
    pub sampled_at_millis: i64,
    pub is_primary: bool,
    pub used_memory_bytes: Option<f32>,
    pub unattributed_bytes: Option<f32>,
    /// The dataset minus the prefixes, even if that is within the error.
    pub residual_bytes: Option<f32>,
    /// `None` without a key sample.
    pub max_unlisted_bytes: Option<f32>,
    pub prefixes: Vec<PrefixRecord>,
}

/// Stored as [`KeyspaceRecord`] is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PrefixRecord {
    pub prefix: Prefix,
    pub role: Option<KeyRole>,
    pub bytes: Option<f32>,
    pub error_bytes: Option<f32>,
    pub keys: Option<f32>,
    pub reads_per_second: Option<f32>,
    pub hit_ratio: Option<f32>,
    pub persistent_ratio: Option<f32>,
    pub mean_ttl_seconds: Option<f32>,
}

impl KeyspaceRecord {
    pub fn new(sampled_at: Time, usage: KeyspaceUsage) -> Self {
        let narrow = |value: Option<f64>| value.map(|value| value as f32);
        let create_record = |view: PrefixView| PrefixRecord {
            role: view.role,
            bytes: narrow(view.bytes),
            error_bytes: narrow(view.get_bytes_error()),
            keys: narrow(view.keys),
            reads_per_second: narrow(view.reads_per_second),
            hit_ratio: narrow(view.hit_ratio),
            persistent_ratio: narrow(view.persistent_ratio),
            mean_ttl_seconds: narrow(view.mean_ttl_seconds),
            prefix: view.prefix,
        };
        Self {
            sampled_at_millis: sampled_at.as_millis(),
            is_primary: usage.is_primary,
            residual_bytes: narrow(usage.residual_bytes),
            used_memory_bytes: narrow(usage.used_memory_bytes),
            unattributed_bytes: narrow(usage.unattributed_bytes),
            max_unlisted_bytes: narrow(usage.max_unlisted_bytes),
            prefixes: usage.prefixes.into_iter().map(create_record).collect(),
        }
    }
}

/// Every array has an entry for each step, null where there was no value.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeyspaceHistory {
    /// The start of the first step.
    pub from: Time,
    pub step_seconds: i64,
    /// The time of the first sample with sizes.
    pub first_sampled_at: Option<Time>,
    pub used_memory_bytes: Vec<Option<f32>>,
    pub unattributed_bytes: Vec<Option<f32>>,
    /// The largest first.
    pub prefixes: Vec<PrefixSeries>,
    /// The prefixes that grew beyond their sampling error, the largest growth first.
    pub growth: Vec<PrefixGrowth>,
    /// The error, if part of the history is unavailable.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PrefixSeries {
    pub prefix: Prefix,
    pub role: Option<KeyRole>,
    pub bytes: Vec<Option<f32>>,
    pub keys: Vec<Option<f32>>,
    pub reads_per_second: Vec<Option<f32>>,
    pub hit_ratio: Vec<Option<f32>>,
    pub persistent_ratio: Vec<Option<f32>>,
    pub mean_ttl_seconds: Vec<Option<f32>>,
}

#[derive(Clone, Copy, Default)]
struct WeightedMean {
    sum: f32,
    weight: f32,
}

impl WeightedMean {
    fn add_value(&mut self, value: Option<f32>, weight: Option<f32>) {
        if let Some((value, weight)) = value.zip(weight) {
            (self.sum, self.weight) = (self.sum + value * weight, self.weight + weight);
        }
    }

    fn get_mean(self) -> Option<f32> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

fn add_optional(total: &mut Option<f32>, value: Option<f32>) {
    *total = total.iter().copied().chain(value).reduce(|sum, value| sum + value);
}

/// One prefix in one step, over the nodes.
#[derive(Clone, Default)]
struct PrefixPoint {
    role: Option<KeyRole>,
    bytes: Option<f32>,
    squared_error: f32,
    /// The sum of `max_unlisted_bytes` over the nodes that list the prefix's size.
    covered_unlisted_bytes: f32,
    keys: Option<f32>,
    reads_per_second: Option<f32>,
    hit_ratio: WeightedMean,
    persistent_ratio: WeightedMean,
    mean_ttl_seconds: WeightedMean,
}

/// One step, over the nodes.
#[derive(Clone, Default)]
struct Step {
    /// Whether a node has no record here, although it has one before and after.
    is_partial: bool,
    /// That of the latest record.
    sampled_at_millis: i64,
    residual_bytes: Option<f32>,
    used_memory_bytes: Option<f32>,
    unattributed_bytes: Option<f32>,
    max_unlisted_bytes: Option<f32>,
    prefixes: BTreeMap<Prefix, PrefixPoint>,
}

impl Step {
    fn add_record(&mut self, record: KeyspaceRecord) {
        self.sampled_at_millis = self.sampled_at_millis.max(record.sampled_at_millis);
        add_optional(&mut self.residual_bytes, record.residual_bytes);
        add_optional(&mut self.used_memory_bytes, record.used_memory_bytes);
        add_optional(&mut self.unattributed_bytes, record.unattributed_bytes);
        add_optional(&mut self.max_unlisted_bytes, record.max_unlisted_bytes);
        for row in record.prefixes {
            let point = self.prefixes.entry(row.prefix).or_default();
            point.role = point.role.or(row.role);
            add_optional(&mut point.bytes, row.bytes);
            point.squared_error += row.error_bytes.unwrap_or(0.0).powi(2);
            point.covered_unlisted_bytes += row.bytes.and(record.max_unlisted_bytes).unwrap_or(0.0);
            add_optional(&mut point.keys, row.keys);
            add_optional(&mut point.reads_per_second, row.reads_per_second);
            point.hit_ratio.add_value(row.hit_ratio, row.reads_per_second);
            point.persistent_ratio.add_value(row.persistent_ratio, row.keys);
            let expiring_count = row.keys.zip(row.persistent_ratio).map(|(keys, ratio)| keys * (1.0 - ratio));
            point.mean_ttl_seconds.add_value(row.mean_ttl_seconds, expiring_count);
        }
    }

    /// 0 if every sampled prefix is listed, since a prefix without a size then had no key.
    fn get_unlisted_value(&self) -> Option<f32> {
        self.max_unlisted_bytes.filter(|bytes| *bytes == 0.0 && self.unattributed_bytes.is_some())
    }

    fn get_size(&self, prefix: &str) -> Option<SizePoint> {
        let residual_bytes = self.residual_bytes.filter(|_| !self.is_partial)?;
        let unlisted_bytes = self.max_unlisted_bytes?;
        Some(match self.prefixes.get(prefix).and_then(|point| Some((point, point.bytes?))) {
            Some((point, bytes)) => {
                let error_bytes = point.squared_error.sqrt() + (unlisted_bytes - point.covered_unlisted_bytes).max(0.0);
                SizePoint { bytes: bytes.into(), error_bytes: error_bytes.into() }
            }
            // The prefix may have existed without being sampled.
            None => SizePoint { bytes: 0.0, error_bytes: (unlisted_bytes + residual_bytes).into() },
        })
    }
}

/// Sums the records of nodes at a fixed step.
pub struct KeyspaceGrid {
    table: Table,
    first_minute: i64,
    step_minutes: i64,
    steps: Vec<Step>,
    includes_replicas: bool,
}

impl KeyspaceGrid {
    pub fn new(window: Window, current_minute: i64, node_count: usize, includes_replicas: bool) -> Self {
        let is_recent = window.from / 60 >= current_minute - Table::Prefixes.get_retention_minutes();
        let (table, row_minutes) =
            if is_recent { (Table::Prefixes, RECORD_INTERVAL_MINUTES) } else { (Table::HourlyPrefixes, 60) };
        let row_count = node_count as i64 * (window.to - window.from) / (60 * row_minutes);
        let step_minutes = row_minutes * (1 + row_count / MAX_ROWS_PER_QUERY);
        let first_minute = window.from / 60 / step_minutes * step_minutes;
        let steps = vec![Step::default(); ((window.to / 60 - first_minute) / step_minutes + 1) as usize];
        Self { table, first_minute, step_minutes, steps, includes_replicas }
    }

    /// Adds the stored records of `node`, if there is a `database`. `current` replaces the record of its minute's step.
    pub fn add_node(
        &mut self,
        database: Option<&HistoryDatabase>,
        node: &NodeId,
        current: Option<&(i64, KeyspaceRecord)>,
    ) -> anyhow::Result<()> {
        let node_id = database.map(|database| database.find_node_id(node)).transpose()?.flatten();
        let (mut gap_indices, mut is_counted) = (Vec::new(), false);
        for index in 0..self.steps.len() {
            let minute = self.first_minute + index as i64 * self.step_minutes;
            let current = current.filter(|(other, _)| (minute..minute + self.step_minutes).contains(other));
            let record = match (current, database.zip(node_id)) {
                (Some((_, record)), _) => Some(record.clone()),
                (None, Some((database, node_id))) => database.read_message(self.table, minute, node_id)?,
                (None, None) => None,
            };
            let Some(record) = record else {
                gap_indices.extend(is_counted.then_some(index));
                continue;
            };
            is_counted = record.is_primary || self.includes_replicas;
            let gap_indices = std::mem::take(&mut gap_indices);
            if is_counted {
                gap_indices.into_iter().for_each(|index| self.steps[index].is_partial = true);
                self.steps[index].add_record(record);
            }
        }
        Ok(())
    }

    fn collect_column(&self, get_value: impl Fn(&Step) -> Option<f32>) -> Vec<Option<f32>> {
        self.steps.iter().map(|step| get_value(step).filter(|_| !step.is_partial).map(round_to_four_digits)).collect()
    }

    fn create_series(&self, prefix: &Prefix) -> PrefixSeries {
        let collect_values = |get_value: fn(&PrefixPoint) -> Option<f32>| {
            self.collect_column(|step| step.prefixes.get(prefix).and_then(get_value))
        };
        let collect_amounts = |get_value: fn(&PrefixPoint) -> Option<f32>| {
            self.collect_column(|step| step.prefixes.get(prefix).and_then(get_value).or(step.get_unlisted_value()))
        };
        PrefixSeries {
            prefix: prefix.clone(),
            role: self.steps.iter().rev().find_map(|step| step.prefixes.get(prefix)?.role),
            bytes: collect_amounts(|point| point.bytes),
            keys: collect_amounts(|point| point.keys),
            reads_per_second: collect_values(|point| point.reads_per_second),
            hit_ratio: collect_values(|point| point.hit_ratio.get_mean()),
            persistent_ratio: collect_values(|point| point.persistent_ratio.get_mean()),
            mean_ttl_seconds: collect_values(|point| point.mean_ttl_seconds.get_mean()),
        }
    }

    pub fn into_response(self, error: Option<String>) -> KeyspaceHistory {
        let mut peak_bytes: BTreeMap<&Prefix, f32> = BTreeMap::new();
        for (prefix, point) in self.steps.iter().flat_map(|step| &step.prefixes) {
            let peak = peak_bytes.entry(prefix).or_default();
            *peak = peak.max(point.bytes.unwrap_or(0.0));
        }
        let mut prefixes: Vec<_> = peak_bytes.into_iter().collect();
        prefixes.sort_by(|left, right| right.1.total_cmp(&left.1));
        let (from, step_seconds) = (Time::from_millis(60_000 * self.first_minute), 60 * self.step_minutes);
        let has_sizes = |step: &&Step| !step.is_partial && step.unattributed_bytes.is_some();
        let latest_step = self.steps.iter().rfind(has_sizes);
        let mut growth: Vec<_> = (latest_step.iter().flat_map(|step| step.prefixes.keys()))
            .filter_map(|prefix| {
                let sizes: Vec<_> = self
                    .steps
                    .iter()
                    .filter_map(|step| Some((Time::from_millis(step.sampled_at_millis), step.get_size(prefix)?)))
                    .collect();
                find_growth(prefix, &sizes)
            })
            .collect();
        growth.sort_by(|left, right| (right.to_bytes - right.from_bytes).total_cmp(&(left.to_bytes - left.from_bytes)));
        growth.truncate(MAX_LISTED_PREFIXES);
        KeyspaceHistory {
            from,
            step_seconds,
            first_sampled_at: self.steps.iter().find(has_sizes).map(|step| Time::from_millis(step.sampled_at_millis)),
            used_memory_bytes: self.collect_column(|step| step.used_memory_bytes),
            unattributed_bytes: self.collect_column(|step| step.unattributed_bytes),
            prefixes: prefixes.iter().take(MAX_LISTED_PREFIXES).map(|(prefix, _)| self.create_series(prefix)).collect(),
            growth,
            error,
        }
    }
}

impl HistoryDatabase {
    pub(super) fn save_keyspace(&self, minute: i64, node_id: i64, record: &KeyspaceRecord) -> anyhow::Result<()> {
        self.write_message(Table::Prefixes, minute - minute % RECORD_INTERVAL_MINUTES, node_id, record)?;
        self.write_message(Table::HourlyPrefixes, minute - minute % 60, node_id, record)
    }
}
