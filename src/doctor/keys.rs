//! Collects the keys that a polling run observed, and queries the TTLs and values of a subset.

use std::time::Instant;

use foldhash::{HashMap, HashSet};
use redis::Value;

use super::COMMAND_TIMEOUT;
use crate::config::Evidence;
use crate::engine::view::KeysView;
use crate::keyspace::Placeholders;
use crate::model::{Fault, HotKey, Key, KeyRole, KeyTtl, Poll, Prefix, SampledKey, Source};
use crate::redis_io::{ReadCommand, ReadOnlyClient, ReadPipeline};

const MAX_SAMPLED_KEYS: usize = 2000;
const MAX_HOT_KEYS: usize = 1000;
const MAX_TTL_RECHECKS: usize = 300;
/// Before Redis 7.2, reading a value changes its key's position in the eviction order.
const MAX_VALUE_READS: usize = 100;
/// The maximum acceptable TTL of a cached null, which hides a row that is created in the meantime.
pub const MAX_NULL_TTL_SECONDS: f64 = 300.0;

#[derive(Default)]
pub struct KeyObservations {
    /// The first observation of each key, in SCAN order, which is effectively random.
    sampled: Vec<(SampledKey, Instant)>,
    distinct_keys: HashSet<Key>,
    hot_keys: HashMap<Key, HotKey>,
    read_count: f64,
    pub(super) has_capture: bool,
    pub(super) has_miss_sample: bool,
    pub(super) refused_sources: Vec<Source>,
}

impl KeyObservations {
    pub fn record_poll(&mut self, poll: &Poll) {
        for key in poll.sampled_keys.iter().filter(|key| matches!(key.ttl, KeyTtl::Persistent | KeyTtl::Expires(_))) {
            if self.sampled.len() < MAX_SAMPLED_KEYS && self.distinct_keys.insert(key.key.clone()) {
                self.sampled.push((key.clone(), Instant::now()));
            }
        }
        self.refused_sources.clone_from(&poll.refused_sources);
        self.has_miss_sample |= poll.miss_sample.is_some();
        let Some(capture) = &poll.capture else { return };
        self.has_capture = true;
        self.read_count += capture.flows.iter().map(|flow| flow.outcomes.reads).sum::<f64>();
        for hot_key in &capture.hot_keys {
            if let Some(existing) = self.hot_keys.get_mut(&hot_key.key) {
                existing.outcomes.add(&hot_key.outcomes, 1.0);
                existing.writes += hot_key.writes;
            } else if self.hot_keys.len() < MAX_HOT_KEYS {
                self.hot_keys.insert(hot_key.key.clone(), hot_key.clone());
            }
        }
    }
}

#[derive(Default)]
pub struct KeyInspection {
    pub sampled: Vec<SampledKeyInfo>,
    /// In descending order of reads. `None` if too few reads were captured.
    pub hot_keys: Option<Vec<HotKeyInfo>>,
    /// Whether values could be compared with the null placeholders.
    pub are_values_readable: bool,
    /// The prefixes with a known role or size, the largest first.
    pub prefixes: Vec<PrefixInfo>,
    /// The memory that no prefix accounts for, if it exceeds the estimates' error.
    pub unattributed_bytes: Option<f64>,
}

pub struct PrefixInfo {
    pub prefix: Prefix,
    pub role: KeyRole,
    pub keys: Option<f64>,
    pub bytes: Option<f64>,
    /// Whether any of its sampled keys has a TTL.
    pub has_ttl: bool,
}

/// The role that a rule or a capture gives `prefix`, or else the one that `key`'s name indicates.
fn find_role(view: &KeysView, prefix: &Prefix, key: &Key) -> KeyRole {
    let role = view.prefixes.iter().find(|row| row.prefix == *prefix).and_then(|row| row.role);
    role.or_else(|| KeyRole::from_key_name(key.name())).unwrap_or(KeyRole::CacheAside)
}

fn list_prefixes(view: &KeysView) -> Vec<PrefixInfo> {
    let mut prefixes: Vec<_> = (view.prefixes.iter())
        .map(|row| PrefixInfo {
            prefix: row.prefix.clone(),
            role: row.role.unwrap_or(KeyRole::CacheAside),
            keys: row.keys,
            bytes: row.bytes,
            has_ttl: row.mean_ttl_seconds.is_some(),
        })
        .collect();
    prefixes.sort_by(|left, right| right.bytes.unwrap_or(0.0).total_cmp(&left.bytes.unwrap_or(0.0)));
    prefixes
}

pub struct SampledKeyInfo {
    pub prefix: Prefix,
    pub role: KeyRole,
    /// `None` for a persistent key.
    pub ttl_seconds: Option<f64>,
    /// Whether the expiry was extended during the polling run. `None` if the TTL was read only once.
    pub is_renewed: Option<bool>,
    /// Checked only for keys whose TTL exceeds [`MAX_NULL_TTL_SECONDS`].
    pub is_null: bool,
}

pub struct HotKeyInfo {
    pub label: std::sync::Arc<str>,
    pub share: f64,
    pub reads_per_second: f64,
    /// `None` if the key is persistent or not cached data, or the application rewrites it repeatedly.
    pub ttl_seconds: Option<f64>,
}

pub async fn inspect_keys(
    connection: &mut ReadOnlyClient,
    observations: KeyObservations,
    evidence: &Evidence,
    view: &KeysView,
) -> Result<KeyInspection, Fault> {
    let build_info = |(key, sampled_at): &(SampledKey, Instant)| SampledKeyInfo {
        prefix: key.prefix.clone(),
        role: find_role(view, &key.prefix, &key.key),
        ttl_seconds: if let KeyTtl::Expires(ttl_seconds) = key.ttl {
            Some(ttl_seconds - sampled_at.elapsed().as_secs_f64())
        } else {
            None
        },
        is_renewed: None,
        is_null: false,
    };
    let mut sampled: Vec<SampledKeyInfo> = observations.sampled.iter().map(build_info).collect();
    let get_key = |index: &usize| &observations.sampled[*index].0.key;

    let expiring_indices: Vec<usize> =
        (0..sampled.len()).filter(|index| sampled[*index].ttl_seconds.is_some()).take(MAX_TTL_RECHECKS).collect();
    for (index, reply) in expiring_indices
        .iter()
        .zip(query_keys(connection, &observations, ReadCommand::Pttl, &[], expiring_indices.iter().map(get_key)).await?)
    {
        sampled[*index].is_renewed = parse_ttl_seconds(&reply)
            .zip(sampled[*index].ttl_seconds)
            .map(|(current_ttl, previous_ttl)| current_ttl > previous_ttl + 0.5);
    }

    let may_be_null = |index: &usize| {
        let may_be_placeholder = |bytes| Placeholders::may_be_placeholder(get_key(index).name(), bytes);
        sampled[*index].role == KeyRole::CacheAside
            && sampled[*index].ttl_seconds.is_none_or(|ttl_seconds| ttl_seconds > MAX_NULL_TTL_SECONDS)
            && observations.sampled[*index].0.bytes.is_some_and(may_be_placeholder)
    };
    let candidate_indices: Vec<usize> = (0..sampled.len()).filter(may_be_null).take(MAX_VALUE_READS).collect();
    let mut are_values_readable = evidence.capture && observations.sampled.iter().any(|(key, _)| key.bytes.is_some());
    if are_values_readable && !candidate_indices.is_empty() {
        connection.execute_command(ReadCommand::ClientNoTouch, &["ON"], COMMAND_TIMEOUT).await?;
        let placeholders = evidence.create_placeholders();
        let value_prefixes = query_keys(
            connection,
            &observations,
            ReadCommand::Getrange,
            &[0, Placeholders::MAX_BYTES],
            candidate_indices.iter().map(get_key),
        )
        .await?;
        for (index, value_prefix) in candidate_indices.iter().zip(value_prefixes) {
            match value_prefix {
                Value::BulkString(value_prefix) => sampled[*index].is_null = placeholders.matches(&value_prefix),
                Value::ServerError(error) if matches!(error.code(), "ERR" | "NOPERM") => are_values_readable = false,
                _ => {}
            }
        }
    }
    Ok(KeyInspection {
        sampled,
        hot_keys: inspect_hot_keys(connection, &observations, view).await?,
        are_values_readable,
        prefixes: list_prefixes(view),
        unattributed_bytes: view.unattributed_bytes.filter(|_| view.has_unattributed_memory),
    })
}

async fn inspect_hot_keys(
    connection: &mut ReadOnlyClient,
    observations: &KeyObservations,
    view: &KeysView,
) -> Result<Option<Vec<HotKeyInfo>>, Fault> {
    /// Below these counts, a key's read share is mostly sampling noise.
    const MIN_TOTAL_READS: f64 = 50.0;
    const MIN_KEY_READS: f64 = 5.0;
    let Some(read_rate) = view.reads_per_second.filter(|_| observations.read_count >= MIN_TOTAL_READS) else {
        return Ok(None);
    };
    let mut hottest_keys: Vec<&HotKey> =
        observations.hot_keys.values().filter(|hot_key| hot_key.outcomes.reads >= MIN_KEY_READS).collect();
    hottest_keys.sort_by(|a, b| b.outcomes.reads.total_cmp(&a.outcomes.reads));
    hottest_keys.truncate(10);
    let ttl_replies =
        query_keys(connection, observations, ReadCommand::Pttl, &[], hottest_keys.iter().map(|hot_key| &hot_key.key))
            .await?;
    let build_info = |(hot_key, ttl_reply): (&&HotKey, &Value)| HotKeyInfo {
        label: hot_key.label.clone(),
        share: hot_key.outcomes.reads / observations.read_count,
        reads_per_second: read_rate * hot_key.outcomes.reads / observations.read_count,
        ttl_seconds: parse_ttl_seconds(ttl_reply)
            .filter(|_| hot_key.writes < 2.0 && hot_key.outcomes.count_nulls() == 0.0)
            .filter(|_| find_role(view, &hot_key.prefix, &hot_key.key) == KeyRole::CacheAside),
    };
    let is_rejected = ttl_replies.iter().any(|ttl_reply| matches!(ttl_reply, Value::ServerError(_)));
    Ok((!is_rejected).then(|| hottest_keys.iter().zip(&ttl_replies).map(build_info).collect()))
}

fn parse_ttl_seconds(reply: &Value) -> Option<f64> {
    if let Value::Int(millis @ 0..) = reply { Some(*millis as f64 / 1000.0) } else { None }
}

/// Returns the reply to `command KEY arguments` for each of `keys`. The polling run reached these keys, so SELECT is
/// allowed for their databases.
///
/// Each command is paired with a MEMORY USAGE call, by which a daemon on the same node excludes it from the node's
/// reads.
async fn query_keys(
    connection: &mut ReadOnlyClient,
    observations: &KeyObservations,
    command: ReadCommand,
    arguments: &[usize],
    keys: impl Iterator<Item = &Key>,
) -> Result<Vec<Value>, Fault> {
    let (mut pipeline, mut db, mut reply_indices) = (ReadPipeline::default(), 0, Vec::new());
    for key in keys {
        if std::mem::replace(&mut db, key.db) != key.db {
            pipeline.add_command(ReadCommand::Select).arg(db);
        }
        reply_indices.push(pipeline.command_count());
        pipeline.add_command(command).arg(key.name()).arg(arguments);
        if !observations.refused_sources.contains(&Source::KeySizes) {
            pipeline.add_command(ReadCommand::MemoryUsage).arg(key.name());
        }
    }
    if db != 0 {
        pipeline.add_command(ReadCommand::Select).arg(0);
    }
    let replies = connection.execute_pipeline(&mut pipeline, COMMAND_TIMEOUT).await?;
    Ok(reply_indices.into_iter().map(|index| replies[index].clone()).collect())
}
