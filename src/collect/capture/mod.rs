//! The capture: a short burst from the best source that the server allows, then probes of the keys that were read in
//! it. Values are never stored.

mod burst;
mod miss_events;
pub mod monitor;
pub mod stream;

use std::time::Duration;

use redis::Value;
use tokio::time::{Instant, sleep_until};

use super::batch::ProbeBatch;
use super::info;
use super::probe_counts::ProbeCounts;
use super::refused_sources::RefusedSources;
use crate::keyspace::{AccessCounts, ClientNames, Grouper, KeyState, Placeholders};
use crate::model::{Capture, CapturePlan, Fault, FaultCause, Key, Plan, Poll, Role, Sample, Source, text};
use crate::redis_io::{Connector, ReadCommand, ReadOnlyClient, as_bytes, as_integer};
use burst::{BurstError, TerminationCheck};

const MIN_PROBE_TIMEOUT: Duration = Duration::from_millis(700);
/// Covers three TLS connections, the burst and the probes.
const MAX_ROUND_TRIPS_PER_CAPTURE: u32 = 20;
/// Rejected credentials raise the server's error counters and fill its ACL LOG, so they are not sent for this long.
const AUTH_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The state that persists between one node's captures.
#[derive(Default)]
pub struct CaptureState {
    wait_check: TerminationCheck,
    guard_check: TerminationCheck,
    miss_event_check: TerminationCheck,
    cluster_guard_key: Option<String>,
    auth_retry_time: Option<Instant>,
    /// The source that was last logged as being in use. `None` stands for the default, which is not logged.
    logged_source: Option<Source>,
    is_failure_logged: bool,
}

impl CaptureState {
    /// A new polling connection may lead to another server, so its capabilities are detected again.
    pub fn reset_capabilities(&mut self, refused_sources: &mut RefusedSources) {
        use Source::{Capture, CaptureGuard, CaptureWait, MissEvents};
        *self =
            Self { logged_source: self.logged_source, is_failure_logged: self.is_failure_logged, ..Self::default() };
        refused_sources.clear_refusals(&[Capture, CaptureWait, CaptureGuard, MissEvents]);
    }

    /// The time by which a capture may delay a poll on `client`, if the node is responsive.
    pub fn estimate_delay(client: Option<&ReadOnlyClient>) -> Duration {
        let round_trip = client.map_or(Duration::ZERO, ReadOnlyClient::get_typical_round_trip);
        Plan::EARLY_POLL_DELAY + MAX_ROUND_TRIPS_PER_CAPTURE * round_trip
    }
}

/// The poller state that one capture borrows.
pub struct CaptureContext<'a> {
    pub connector: &'a Connector,
    /// The polling connection.
    pub client: &'a mut ReadOnlyClient,
    pub state: &'a mut CaptureState,
    /// From the last poll on `client`.
    pub sample: &'a Sample,
    pub info: &'a [u8],
    pub refused_sources: &'a mut RefusedSources,
    pub grouper: &'a mut Grouper,
    pub placeholders: &'a Placeholders,
    pub client_names: &'a mut ClientNames,
    pub probe_counts: &'a mut ProbeCounts,
}

/// A `usize` is a key's index in the `AccessCounts`.
enum ReplyTag {
    KeySize(usize),
    ValuePrefix(usize),
    ClientList,
    NoTouch,
}

impl CaptureContext<'_> {
    /// Adds the result to `poll`, or records a refusal. A fault refers to the polling connection.
    pub async fn run_capture(mut self, plan: CapturePlan, poll: &mut Poll) -> Result<(), Fault> {
        let start_time = Instant::now();
        poll.has_capture_failed = self.state.auth_retry_time.is_some_and(|time| start_time < time);
        while let Some(source) = self.select_source(plan).filter(|_| !poll.has_capture_failed) {
            match self.run_burst(source, plan, poll).await {
                Ok(()) => {
                    self.log_source(source);
                    break;
                }
                Err(BurstError::Refused(source, reason)) => self.refused_sources.record_refusal(source, &reason),
                Err(BurstError::Polling(fault)) => return Err(fault),
                Err(BurstError::Failed(reason)) => self.record_failure(&reason, poll),
                Err(BurstError::Connection(fault)) => {
                    if matches!(fault.cause, FaultCause::WrongPassword | FaultCause::PasswordMissing) {
                        self.state.auth_retry_time = Some(start_time + AUTH_RETRY_DELAY);
                    }
                    self.record_failure(&format!("{fault} on a new connection"), poll);
                }
            }
            // A further burst would delay the poll enough to be mistaken for a stall.
            if start_time.elapsed() > CaptureState::estimate_delay(Some(self.client)) {
                break;
            }
        }
        sleep_until(start_time + Plan::EARLY_POLL_DELAY).await;
        Ok(())
    }

    /// The preferred kind of burst for `plan` that has not been refused.
    fn select_source(&mut self, plan: CapturePlan) -> Option<Source> {
        // Upstash accepts no command after MONITOR, so even a trial of WAIT would be unbounded.
        if info::find_field(self.info, "upstash_version").is_some() {
            self.refused_sources.record_refusal(Source::CaptureWait, "Upstash accepts no command after MONITOR");
        }
        let is_allowed = |source| self.refused_sources.is_allowed(source);
        let source = match plan.source {
            Source::Capture if self.sample.role == Role::Primary && is_allowed(Source::CaptureWait) => {
                Source::CaptureWait
            }
            Source::Capture => Source::CaptureGuard,
            source => source,
        };
        (is_allowed(plan.source) && is_allowed(source)).then_some(source)
    }

    async fn run_burst(&mut self, source: Source, plan: CapturePlan, poll: &mut Poll) -> Result<(), BurstError> {
        let access_counts = match source {
            Source::CaptureWait => self.run_wait_burst(plan.window).await?,
            Source::CaptureGuard => self.run_guarded_burst(plan.window).await?,
            _ => return self.run_miss_event_burst(plan.window).await.map(|sample| poll.miss_sample = Some(sample)),
        };
        // Keys are probed immediately, because a key that is filled before its probe counts as a hit.
        poll.capture = Some(self.probe_keys(access_counts, plan).await?);
        Ok(())
    }

    fn log_source(&mut self, source: Source) {
        let has_changed = self.state.logged_source.replace(source).unwrap_or(Source::CaptureWait) != source;
        if std::mem::take(&mut self.state.is_failure_logged) || has_changed {
            let description = match source {
                Source::CaptureWait => "MONITOR bursts that WAIT ends",
                Source::CaptureGuard => "MONITOR bursts that CLIENT KILL ends",
                _ => "keymiss events, which show no hits or clients",
            };
            tracing::info!("{}: captures use {description}", self.connector.endpoint());
        }
    }

    /// `reason` follows "the server" in a sentence.
    fn record_failure(&mut self, reason: &str, poll: &mut Poll) {
        poll.has_capture_failed = true;
        // The key's slot may have moved.
        self.state.cluster_guard_key = None;
        if !std::mem::replace(&mut self.state.is_failure_logged, true) {
            let reason = text::sanitize_line(reason, 300);
            tracing::warn!("{}: a capture failed, because the server {reason}", self.connector.endpoint());
        }
    }

    async fn probe_keys(&mut self, mut access_counts: AccessCounts, plan: CapturePlan) -> Result<Capture, BurstError> {
        let should_list_clients = plan.should_list_clients
            && self.refused_sources.is_allowed(Source::ClientNames)
            && access_counts.get_addresses().any(|address| !self.client_names.contains(address));
        let key_indices = access_counts.select_probes(plan.max_probes);
        let placeholder_candidates = self.probe_sizes(&mut access_counts, &key_indices, should_list_clients).await?;
        self.probe_placeholders(&mut access_counts, &placeholder_candidates).await?;
        if !self.refused_sources.is_allowed(Source::KeySizes) {
            return Err(BurstError::Refused(Source::Capture, "MEMORY USAGE is required".into()));
        }
        let probes = (key_indices.len() + placeholder_candidates.len()) as f64;
        Ok(Capture {
            probe_count: probes,
            has_listed_clients: should_list_clients,
            ..access_counts.into_capture(self.grouper, self.client_names)
        })
    }

    /// MEMORY USAGE shows whether a key exists without counting as a read. Returns the keys that may be placeholders.
    async fn probe_sizes(
        &mut self,
        access_counts: &mut AccessCounts,
        key_indices: &[usize],
        list_clients: bool,
    ) -> Result<Vec<usize>, BurstError> {
        let mut batch = ProbeBatch::new();
        if list_clients {
            batch
                .add_probe(Source::ClientNames, 0, ReplyTag::ClientList, ReadCommand::ClientList)
                .arg(&["TYPE", "normal"]);
        }
        for (index, key) in self.list_accessible_keys(access_counts, key_indices) {
            self.probe_counts.size_probes += 1.0;
            batch
                .add_probe(Source::KeySizes, key.db, ReplyTag::KeySize(index), ReadCommand::MemoryUsage)
                .arg(key.name());
        }
        let mut placeholder_candidates = Vec::new();
        for (tag, reply) in self.execute_batch(batch).await? {
            match (tag, as_integer(&reply)) {
                (ReplyTag::KeySize(index), None) => access_counts.set_key_state(index, KeyState::Absent),
                (ReplyTag::KeySize(index), Some(size)) => {
                    access_counts.set_key_state(index, KeyState::Value);
                    if access_counts.is_string(index)
                        && Placeholders::may_be_placeholder(access_counts.get_key(index).name(), size as f64)
                    {
                        placeholder_candidates.push(index);
                    }
                }
                _ => self
                    .client_names
                    .update_from_client_list(access_counts.get_addresses(), as_bytes(&reply).unwrap_or_default()),
            }
        }
        Ok(placeholder_candidates)
    }

    /// These keys were read during the burst, so another read barely changes the eviction order.
    async fn probe_placeholders(
        &mut self,
        access_counts: &mut AccessCounts,
        key_indices: &[usize],
    ) -> Result<(), BurstError> {
        if key_indices.is_empty() || !self.refused_sources.is_allowed(Source::Placeholders) {
            return Ok(());
        }
        let mut batch = ProbeBatch::new();
        if self.client.mark_no_touch_sent() {
            batch.add_unchecked(ReplyTag::NoTouch, ReadCommand::ClientNoTouch).arg("ON");
        }
        for (index, key) in self.list_accessible_keys(access_counts, key_indices) {
            let probe =
                batch.add_probe(Source::Placeholders, key.db, ReplyTag::ValuePrefix(index), ReadCommand::Getrange);
            probe.arg(key.name()).arg(0).arg(Placeholders::MAX_BYTES);
        }
        for (tag, reply) in self.execute_batch(batch).await? {
            if let (ReplyTag::ValuePrefix(index), Some(value_prefix)) = (tag, as_bytes(&reply)) {
                self.probe_counts.hits += 1.0;
                if self.placeholders.matches(value_prefix) {
                    access_counts.set_key_state(index, KeyState::Placeholder);
                }
            }
        }
        Ok(())
    }

    /// Sorted by database. Omits keys outside database 0 if SELECT is refused.
    fn list_accessible_keys(&self, access_counts: &AccessCounts, key_indices: &[usize]) -> Vec<(usize, Key)> {
        let can_select = self.refused_sources.is_allowed(Source::OtherDatabases);
        let keys = key_indices.iter().map(|&index| (index, access_counts.get_key(index).clone()));
        let mut keys: Vec<_> = keys.filter(|(_, key)| key.db == 0 || can_select).collect();
        keys.sort_by_key(|(_, key)| key.db);
        keys
    }

    async fn execute_batch(&mut self, mut batch: ProbeBatch<ReplyTag>) -> Result<Vec<(ReplyTag, Value)>, BurstError> {
        let timeout = MIN_PROBE_TIMEOUT + 2 * self.client.get_typical_round_trip();
        let replies = batch.execute_probes(self.client, timeout).await.map_err(BurstError::Polling)?;
        Ok(batch.into_tagged_replies(replies, self.refused_sources))
    }
}
