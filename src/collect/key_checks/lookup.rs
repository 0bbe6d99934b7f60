//! Reads a batch of keys in three round trips: their types, their sizes, and the consumers of the streams.
//!
//! Only a string's first bytes are read. PFCOUNT is not used since it writes, nor XINFO STREAM since it returns entries.

use std::sync::Arc;

use redis::Value;

use super::session::{Request, Session};
use super::{CheckedKey, KeyMetric, KeyMetricSample};
use crate::collect::info::{parse_non_negative, parse_number};
use crate::config::KeyChecks;
use crate::model::Fault;
use crate::model::masking::mask;
use crate::redis_io::{ReadCommand, as_bytes, as_integer};

/// The inclusive range of a string that is read, and its length.
const HEAD_RANGE: [&[u8]; 2] = [b"0", b"63"];
const HEAD_BYTES: usize = 64;
const MAX_GROUPS_PER_STREAM: usize = 20;
const MAX_CONSUMERS_PER_STREAM: f64 = 100.0;

/// The samples of one key.
struct KeyResult {
    db: u32,
    label: Arc<str>,
    samples: Vec<KeyMetricSample>,
}

impl KeyResult {
    /// `names` are the unmasked names of the consumer group and the consumer, as far as `metric` has them.
    fn add_sample(&mut self, metric: KeyMetric, names: &[&[u8]], value: Option<f64>) {
        let Some(value) = value else { return };
        let names = [self.label.clone()].into_iter().chain(names.iter().map(|name| mask(name).into())).collect();
        self.samples.push(KeyMetricSample { metric, db: self.db, names, value });
    }

    /// `head` is the start of the key's string value. Call it after adding the string's length.
    fn add_string_samples(&mut self, head: &[u8], is_value_exported: bool) {
        if let Some(cardinality) = parse_hyperloglog_header(head) {
            self.samples.clear();
            self.add_sample(KeyMetric::KeySize, &[], cardinality);
        } else if is_value_exported && head.len() < HEAD_BYTES && !head.ends_with(b"%") {
            self.add_sample(KeyMetric::KeyValue, &[], parse_number(head));
        }
    }

    /// Returns the names of the groups whose consumers are within the limit.
    fn add_group_samples<'a>(&mut self, groups: &'a [Value]) -> Vec<&'a [u8]> {
        use KeyMetric::{GroupConsumers, GroupEntriesRead, GroupLag, GroupLastDeliveredId, GroupPending};
        self.add_sample(KeyMetric::StreamGroups, &[], Some(groups.len() as f64));
        let (mut consumer_total, mut group_names) = (0.0, Vec::new());
        for group in groups.iter().take(MAX_GROUPS_PER_STREAM) {
            let Some(name) = find_field(group, "name").and_then(as_bytes) else { continue };
            for (metric, field) in [
                (GroupConsumers, "consumers"),
                (GroupPending, "pending"),
                (GroupEntriesRead, "entries-read"),
                (GroupLag, "lag"),
            ] {
                self.add_sample(metric, &[name], find_count(group, field));
            }
            let last_id = find_field(group, "last-delivered-id").and_then(as_bytes);
            let milliseconds = last_id.and_then(|id| parse_non_negative(id.split(|&byte| byte == b'-').next()?));
            self.add_sample(GroupLastDeliveredId, &[name], milliseconds);
            let consumer_count = find_count(group, "consumers").unwrap_or(0.0);
            if consumer_count > 0.0 && consumer_total + consumer_count <= MAX_CONSUMERS_PER_STREAM {
                consumer_total += consumer_count;
                group_names.push(name);
            }
        }
        group_names
    }

    fn add_consumer_samples(&mut self, group_name: &[u8], consumers: &[Value]) {
        for consumer in consumers.iter().take(MAX_CONSUMERS_PER_STREAM as usize) {
            let Some(name) = find_field(consumer, "name").and_then(as_bytes) else { continue };
            self.add_sample(KeyMetric::ConsumerPending, &[group_name, name], find_count(consumer, "pending"));
            let idle_seconds = find_count(consumer, "idle").map(|milliseconds| milliseconds / 1000.0);
            self.add_sample(KeyMetric::ConsumerIdle, &[group_name, name], idle_seconds);
        }
    }
}

/// Returns the samples of each of `keys`, which must be in one database and not be empty. `labels` has one label
/// per key.
pub async fn look_up_keys(
    session: &mut Session,
    checks: &KeyChecks,
    keys: &[CheckedKey],
    labels: Vec<Arc<str>>,
) -> Result<Vec<Vec<KeyMetricSample>>, Fault> {
    use ReadCommand::{Getrange, Type, XinfoConsumers, XinfoGroups};
    let db = keys[0].db;
    let mut results: Vec<_> = labels.into_iter().map(|label| KeyResult { db, label, samples: Vec::new() }).collect();

    let type_requests: Vec<Request> = keys.iter().map(|key| (Type, vec![&key.name[..]])).collect();
    let (mut key_indices, mut size_requests) = (Vec::new(), Vec::<Request>::new());
    for (index, reply) in session.execute_requests(db, &type_requests).await?.iter().enumerate() {
        let (key, key_type) = (&keys[index], reply.as_ref().and_then(as_bytes).unwrap_or_default());
        if key_type == b"none" && !key.is_stream_check {
            results[index].add_sample(KeyMetric::KeySize, &[], Some(0.0));
        }
        for &command in list_size_commands(key_type, key.is_stream_check) {
            let range = HEAD_RANGE.into_iter().filter(|_| command == Getrange);
            size_requests.push((command, [&key.name[..]].into_iter().chain(range).collect()));
            key_indices.push(index);
        }
    }

    let size_replies = session.execute_requests(db, &size_requests).await?;
    let (mut stream_indices, mut consumer_requests) = (Vec::new(), Vec::<Request>::new());
    for ((index, (command, _)), reply) in key_indices.into_iter().zip(&size_requests).zip(&size_replies) {
        let (key, result, Some(reply)) = (&keys[index], &mut results[index], reply) else { continue };
        match command {
            Getrange => result.add_string_samples(as_bytes(reply).unwrap_or_default(), checks.values),
            XinfoGroups => {
                let group_names = result.add_group_samples(reply.as_sequence().unwrap_or_default());
                for group_name in group_names.into_iter().filter(|_| checks.consumers) {
                    consumer_requests.push((XinfoConsumers, vec![&key.name[..], group_name]));
                    stream_indices.push(index);
                }
            }
            _ if key.is_stream_check => result.add_sample(KeyMetric::StreamLength, &[], parse_count(reply)),
            _ => result.add_sample(KeyMetric::KeySize, &[], parse_count(reply)),
        }
    }

    let consumer_replies = session.execute_requests(db, &consumer_requests).await?;
    for ((index, (_, arguments)), reply) in stream_indices.into_iter().zip(&consumer_requests).zip(&consumer_replies) {
        results[index]
            .add_consumer_samples(arguments[1], reply.as_ref().and_then(Value::as_sequence).unwrap_or_default());
    }
    Ok(results.into_iter().map(|result| result.samples).collect())
}

fn list_size_commands(key_type: &[u8], is_stream_check: bool) -> &'static [ReadCommand] {
    use ReadCommand::{Getrange, Hlen, Llen, Scard, Strlen, XinfoGroups, Xlen, Zcard};
    match (key_type, is_stream_check) {
        (b"stream", true) => &[Xlen, XinfoGroups],
        (b"stream", false) => &[Xlen],
        (b"string", false) => &[Strlen, Getrange],
        (b"list", false) => &[Llen],
        (b"set", false) => &[Scard],
        (b"zset", false) => &[Zcard],
        (b"hash", false) => &[Hlen],
        _ => &[],
    }
}

/// Returns `None` unless `head` starts a HyperLogLog. The inner value is its cached cardinality, if that is current.
fn parse_hyperloglog_header(head: &[u8]) -> Option<Option<f64>> {
    let [b'H', b'Y', b'L', b'L', 0 | 1, 0, 0, 0, rest @ ..] = head else { return None };
    // The sign bit marks the cached value as stale.
    let cardinality = i64::from_le_bytes(*rest.first_chunk()?);
    Some((cardinality >= 0).then_some(cardinality as f64))
}

/// `record` is a list of alternating field names and values.
fn find_field<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    let mut pairs = record.as_sequence()?.chunks_exact(2);
    pairs.find(|pair| as_bytes(&pair[0]) == Some(name.as_bytes())).map(|pair| &pair[1])
}

fn find_count(record: &Value, name: &str) -> Option<f64> {
    find_field(record, name).and_then(parse_count)
}

fn parse_count(reply: &Value) -> Option<f64> {
    as_integer(reply).filter(|count| *count >= 0).map(|count| count as f64)
}
