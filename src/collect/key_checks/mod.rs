//! Reads the sizes of the keys and streams that the user lists.
//!
//! The checks have their own connection, so that their replies cannot delay or fail a poll. They run directly after a
//! poll, so that the next poll's INFO includes all of their lookups.

mod labels;
mod lookup;
mod pattern_scan;
mod session;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::info::{self, Replies};
use super::probe_counts::CallCounts;
use crate::config::{KeyChecks, KeySelector};
use crate::model::{Fault, FaultCause, Role, Sample};
use crate::redis_io::{Connector, REFUSAL_RETRY_DELAY};
use labels::{assign_labels, get_label, remove_colliding_keys, remove_colliding_samples};
use pattern_scan::{PatternScan, ScanPurpose};
use session::Session;

const MAX_KEYS_PER_STEP: usize = 100;
const MAX_SCANS_PER_STEP: usize = 8;
const SCAN_DELAY: Duration = Duration::from_millis(40);
/// Keeps timer jitter from postponing a lookup by a whole poll interval.
const INTERVAL_TOLERANCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeyMetric {
    KeySize,
    KeyValue,
    KeyCount,
    StreamLength,
    StreamGroups,
    GroupConsumers,
    GroupPending,
    GroupLastDeliveredId,
    GroupEntriesRead,
    GroupLag,
    ConsumerPending,
    ConsumerIdle,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeyMetricSample {
    pub metric: KeyMetric,
    pub db: u32,
    /// The masked names of the key, the consumer group and the consumer, as far as `metric` has them.
    pub names: Vec<Arc<str>>,
    pub value: f64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CheckedKey {
    db: u32,
    name: Arc<[u8]>,
    /// Selects the stream metrics instead of the key metrics.
    is_stream_check: bool,
}

/// The run id hash and the role of the polled server.
type ServerIdentity = (Option<u64>, Role);

/// The poll loop's interface to one node's [`KeyChecker`].
#[derive(Clone, Default)]
pub struct KeyCheckHandle {
    /// The last poll's server and replies, or `None` if the node serves no keys.
    last_poll: watch::Sender<Option<(ServerIdentity, Arc<Replies>)>>,
    call_counts: Arc<Mutex<CallCounts>>,
}

impl KeyCheckHandle {
    /// Returns the calls of the checks since the previous call of this method.
    pub(super) fn take_call_counts(&self) -> CallCounts {
        std::mem::take(&mut *self.call_counts.lock())
    }

    pub(super) fn record_poll(&self, sample: &Sample, replies: &Arc<Replies>) {
        // A cluster replica redirects every lookup to its primary.
        let serves_keys = sample.role == Role::Primary || (sample.role == Role::Replica && !sample.is_clustered);
        self.last_poll.send_if_modified(|last_poll| {
            *last_poll = serves_keys.then(|| ((sample.run_id_hash, sample.role), replies.clone()));
            false
        });
    }

    /// Starts the checks that are due. Call it directly after a poll.
    pub fn start_step(&self) {
        self.last_poll.send_modify(|_| {});
    }
}

pub struct KeyChecker {
    checks: Arc<KeyChecks>,
    session: Session,
    server: Option<ServerIdentity>,
    /// The keys that the settings name, with their labels.
    listed_keys: BTreeMap<CheckedKey, Arc<str>>,
    scans: Vec<PatternScan>,
    /// The time of each key's last lookup, and its samples.
    results: BTreeMap<CheckedKey, (Instant, Vec<KeyMetricSample>)>,
    is_limit_logged: bool,
    is_collision_logged: bool,
}

impl KeyChecker {
    pub fn new(connector: Connector, checks: Arc<KeyChecks>, handle: &KeyCheckHandle) -> Self {
        let (mut listed_keys, mut scans) = (Vec::new(), Vec::new());
        for (selectors, single_selectors, is_stream_check) in
            [(&checks.keys, &checks.single_keys, false), (&checks.streams, &checks.single_streams, true)]
        {
            let (patterns, names): (Vec<_>, Vec<_>) = selectors.iter().partition(|selector| selector.is_pattern());
            let to_key = |selector: &KeySelector| CheckedKey {
                db: selector.db,
                name: selector.name[..].into(),
                is_stream_check,
            };
            listed_keys.extend(names.into_iter().chain(single_selectors).map(to_key));
            let purpose = ScanPurpose::Lookup { is_stream_check };
            scans.extend(patterns.into_iter().map(|pattern| PatternScan::new(pattern.clone(), purpose)));
        }
        for (index, pattern) in checks.count_keys.iter().enumerate() {
            if !checks.count_keys[..index].contains(pattern) {
                scans.push(PatternScan::new(pattern.clone(), ScanPurpose::Count));
            }
        }
        let listed_keys = assign_labels(listed_keys);
        if let Some((_, label)) = listed_keys.iter().find(|(key, label)| label.as_bytes() != &key.name[..]) {
            tracing::warn!("{}: the labels of some checked keys are masked, such as `{label}`", connector.endpoint());
        }
        let session = Session::new(connector, handle.call_counts.clone());
        Self {
            checks,
            session,
            server: None,
            listed_keys,
            scans,
            results: BTreeMap::new(),
            is_limit_logged: false,
            is_collision_logged: false,
        }
    }

    /// Passes the current samples to `publish` after each step, or `None` while they are unknown. Never returns.
    pub async fn run_checks(mut self, handle: KeyCheckHandle, publish: impl Fn(Option<Arc<[KeyMetricSample]>>)) {
        let (mut polls, mut is_failure_logged) = (handle.last_poll.subscribe(), false);
        while polls.changed().await.is_ok() {
            let last_poll = polls.borrow().clone();
            let result = match &last_poll {
                Some((server, replies)) => {
                    // After a failover, the open connection may be to the previous server.
                    if self.server.replace(*server).is_some_and(|previous| previous != *server) {
                        self.reset_state();
                        publish(None);
                    }
                    Some(self.run_step_with_retry(replies).await)
                }
                None => None,
            };
            if result == Some(Ok(())) {
                publish(Some(self.collect_samples()));
                is_failure_logged = false;
            } else {
                self.reset_state();
                publish(None);
            }
            if let Some(Err(fault)) = result {
                // An oversized reply would recur, and is expensive for the server.
                let delay =
                    if fault.cause == FaultCause::Protocol { REFUSAL_RETRY_DELAY } else { self.checks.interval.0 };
                if !std::mem::replace(&mut is_failure_logged, true) {
                    tracing::warn!("key checks failed; retrying in {delay:?}: {} {fault}", self.session.get_endpoint());
                }
                sleep(delay).await;
            }
            polls.mark_unchanged();
        }
    }

    fn reset_state(&mut self) {
        self.session.disconnect();
        self.results.clear();
        self.scans.iter_mut().for_each(PatternScan::reset_progress);
    }

    /// The server's `timeout` closes a connection that is idle between two lookups.
    async fn run_step_with_retry(&mut self, replies: &Replies) -> Result<(), Fault> {
        match self.run_step(replies).await {
            Err(fault) if fault.cause == FaultCause::Closed => {
                self.session.disconnect();
                self.run_step(replies).await
            }
            result => result,
        }
    }

    async fn run_step(&mut self, replies: &Replies) -> Result<(), Fault> {
        self.session.connect(supports_no_touch(&replies.info)).await?;
        let (now, (due_keys, colliding_label)) = (Instant::now(), self.select_due_keys());
        self.log_collision(colliding_label);
        for keys in due_keys.chunk_by(|left, right| left.db == right.db) {
            let labels = keys.iter().map(|key| get_label(key, &self.listed_keys)).collect();
            let samples = lookup::look_up_keys(&mut self.session, &self.checks, keys, labels).await?;
            self.results.extend(keys.iter().cloned().zip(samples.into_iter().map(|samples| (now, samples))));
        }
        for _ in 0..MAX_SCANS_PER_STEP {
            let Some(index) = self.scans.iter().position(PatternScan::is_due) else { break };
            sleep(SCAN_DELAY).await;
            self.scans[index].scan_next_batch(&mut self.session, self.checks.interval.0).await?;
            self.scans.rotate_left(index + 1);
        }
        Ok(())
    }

    /// Removes the results of keys that are no longer checked. Returns the keys with the oldest results, sorted,
    /// and a label whose keys are omitted because they share it.
    fn select_due_keys(&mut self) -> (Vec<CheckedKey>, Option<Arc<str>>) {
        let matched_keys: BTreeSet<&CheckedKey> = self.scans.iter().flat_map(PatternScan::list_keys).collect();
        let unlisted_keys = matched_keys.into_iter().filter(|key| !self.listed_keys.contains_key(key));
        let mut all_keys = self.listed_keys.keys().chain(unlisted_keys);
        let mut keys: BTreeSet<&CheckedKey> = all_keys.by_ref().take(KeyChecks::MAX_KEYS).collect();
        if all_keys.next().is_some() && !std::mem::replace(&mut self.is_limit_logged, true) {
            let (endpoint, limit) = (self.session.get_endpoint(), KeyChecks::MAX_KEYS);
            tracing::warn!(
                "{endpoint}: the key patterns match over {limit} keys, and only the first {limit} are checked"
            );
        }
        let colliding_label = remove_colliding_keys(&mut keys, &self.listed_keys);
        self.results.retain(|key, _| keys.contains(key));
        let get_lookup_time = |key: &CheckedKey| self.results.get(key).map(|(time, _)| *time);
        let is_due = |key: &&CheckedKey| {
            get_lookup_time(key).is_none_or(|time| time.elapsed() + INTERVAL_TOLERANCE >= self.checks.interval.0)
        };
        let mut due_keys: Vec<CheckedKey> = keys.into_iter().filter(is_due).cloned().collect();
        due_keys.sort_by_cached_key(get_lookup_time);
        due_keys.truncate(MAX_KEYS_PER_STEP);
        due_keys.sort();
        (due_keys, colliding_label)
    }

    fn collect_samples(&mut self) -> Arc<[KeyMetricSample]> {
        let counts = self.scans.iter().filter_map(PatternScan::get_count_sample);
        let mut samples = self.results.values().flat_map(|(_, samples)| samples).cloned().chain(counts).collect();
        let colliding_label = remove_colliding_samples(&mut samples);
        self.log_collision(colliding_label);
        samples.into()
    }

    fn log_collision(&mut self, label: Option<Arc<str>>) {
        if let Some(label) = label.filter(|_| !self.is_collision_logged) {
            self.is_collision_logged = true;
            tracing::warn!(
                "{}: some key metrics are omitted, since several names are masked as `{label}`; keys that are listed \
                 in `single_keys` or `single_streams` are numbered instead",
                self.session.get_endpoint()
            );
        }
    }
}

/// CLIENT NO-TOUCH was added in Redis 7.2, which is also the `redis_version` that Valkey reports.
fn supports_no_touch(info: &[u8]) -> bool {
    info::parse_version(info, "redis") >= Some((7, 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_touch_requires_version_7_2() {
        for (version, expected) in
            [("6.2.14", false), ("7.0.15", false), ("7.2.4", true), ("10.0.0", true), ("", false)]
        {
            assert_eq!(supports_no_touch(format!("redis_version:{version}\r\n").as_bytes()), expected, "{version}");
        }
    }
}
