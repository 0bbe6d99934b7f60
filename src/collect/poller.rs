//! Executes one [`Plan`] on one node: the capture if there is one, then all other commands in one write.

use std::sync::Arc;
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::batch::ProbeBatch;
use super::capture::{CaptureContext, CaptureState};
use super::endpoint_watcher::EndpointWatcher;
use super::extended_metrics::{ExtendedMetrics, MetricQuery};
use super::info::{self, CommandMix, Replies};
use super::key_checks::KeyCheckHandle;
use super::key_sample::{KeySampleTag, KeySampler};
use super::probe_counts::ProbeCounts;
use super::refused_sources::RefusedSources;
use super::sizing::{SizingProber, SizingTag};
use super::slow_log;
use crate::config::Evidence;
use crate::keyspace::{ClientNames, Grouper, Placeholders, summarize_client_list};
use crate::model::{CapturePlan, Counter, Fault, FaultCause, Key, Plan, Poll, Sample, Source};
use crate::redis_io::{Connector, ReadCommand, ReadOnlyClient, as_bytes, as_integer, classify_server_error};

/// The connection is dropped after this timeout. The poll loop reports an unresponsive node much earlier.
const REPLY_TIMEOUT: Duration = Duration::from_secs(6);
/// A sample of the clients covers this many ids per connected client, since some connections have closed.
const CLIENT_ID_RANGE_FACTOR: f64 = 4.0;

pub struct Poller {
    connector: Connector,
    client: Option<ReadOnlyClient>,
    endpoint_watcher: EndpointWatcher,
    refused_sources: RefusedSources,
    /// From the last successful poll.
    pub(super) replies: Arc<Replies>,
    /// From the last poll on the current connection.
    last_sample: Option<Sample>,
    command_mix: CommandMix,
    start_time: Instant,
    extended_metrics: ExtendedMetrics,
    is_config_get_enabled: bool,
    key_sampler: KeySampler,
    pub sizing_prober: SizingProber,
    pub key_check_handle: Option<KeyCheckHandle>,
    grouper: Grouper,
    placeholders: Placeholders,
    client_names: ClientNames,
    probe_counts: ProbeCounts,
    capture_state: CaptureState,
}

enum ReplyTag {
    Info,
    CommandStats,
    SlowLog,
    WatchedTtl(Key),
    RecheckedSize(Key),
    HotKeySize(Key),
    ClientList,
    KeySample(KeySampleTag),
    Sizing(SizingTag),
    /// With the index of the metric group.
    ExtendedMetric(usize, MetricQuery),
}

impl From<KeySampleTag> for ReplyTag {
    fn from(tag: KeySampleTag) -> Self {
        Self::KeySample(tag)
    }
}

impl Poller {
    pub fn new(connector: Connector, evidence: &Evidence) -> Self {
        Self {
            refused_sources: RefusedSources::new(connector.endpoint().to_string()),
            connector,
            client: None,
            endpoint_watcher: EndpointWatcher::default(),
            replies: Arc::default(),
            last_sample: None,
            command_mix: CommandMix::default(),
            start_time: Instant::now(),
            extended_metrics: ExtendedMetrics::default(),
            is_config_get_enabled: evidence.config_get,
            key_sampler: KeySampler::default(),
            sizing_prober: SizingProber::default(),
            key_check_handle: None,
            grouper: Grouper::new(&evidence.prefixes),
            placeholders: evidence.create_placeholders(),
            client_names: ClientNames::default(),
            probe_counts: ProbeCounts::default(),
            capture_state: CaptureState::default(),
        }
    }

    /// The time by which a capture may delay a poll of a responsive node.
    pub fn estimate_capture_delay(&self) -> Duration {
        CaptureState::estimate_delay(self.client.as_ref())
    }

    pub async fn poll(&mut self, plan: &Plan) -> Result<Box<Poll>, Fault> {
        if self.endpoint_watcher.take_reconnect_request() {
            self.client = None;
        }
        if let Some(client) = self.client.take() {
            match self.execute_plan(client, plan).await {
                // An idle connection may be closed for any reason. A new connection shows the node's current state.
                Err(fault) if fault.cause == FaultCause::Closed => {}
                result => return result,
            }
        }
        // Boxed, because connecting is rare and its future is large.
        Box::pin(self.connect_and_poll(plan)).await
    }

    async fn connect_and_poll(&mut self, plan: &Plan) -> Result<Box<Poll>, Fault> {
        self.last_sample = None;
        self.extended_metrics = ExtendedMetrics::default();
        self.capture_state.reset_capabilities(&mut self.refused_sources);
        let client = self.connector.connect_read_only().await?;
        self.execute_plan(client, &Plan { capture: None, ..plan.clone() }).await
    }

    async fn execute_plan(&mut self, mut client: ReadOnlyClient, plan: &Plan) -> Result<Box<Poll>, Fault> {
        let mut captured_poll = None;
        if let Some(capture_plan) = plan.capture {
            let poll = captured_poll.insert(Box::<Poll>::default());
            Box::pin(self.run_capture(&mut client, capture_plan, poll)).await?;
        }
        let request_time = Instant::now();
        let mut batch = self.build_batch(plan, request_time);
        let replies = batch.execute_probes(&mut client, REPLY_TIMEOUT).await.inspect_err(|fault| {
            // A key name can exceed the reply size limit, and must not fail every later poll.
            let is_scan = |tag: &ReplyTag| {
                matches!(tag, ReplyTag::KeySample(KeySampleTag::Scan) | ReplyTag::Sizing(SizingTag::Scan(_)))
            };
            if fault.cause == FaultCause::Protocol && batch.contains_probe(is_scan) {
                self.refused_sources.record_refusal(Source::KeySample, &format!("SCAN returned {}", fault.detail));
                self.key_sampler.randomize_cursors();
                self.sizing_prober.randomize_cursors();
            }
        })?;
        let reply_time = Instant::now();
        // If INFO failed, errors from the other commands must not be recorded as refusals.
        if let Some(Value::ServerError(error)) = replies.first() {
            let fault =
                classify_server_error(error).unwrap_or_else(|| Fault::new(FaultCause::NoPermission, error.code()));
            self.client = matches!(fault.cause, FaultCause::Busy | FaultCause::Loading).then_some(client);
            return Err(fault);
        }
        let has_command_stats = batch.contains_probe(|tag| matches!(tag, ReplyTag::CommandStats));
        let mut poll = captured_poll.unwrap_or_default();
        let mut replies = self.process_replies(batch, replies, &mut poll)?;
        poll.sample.round_trip = client.get_last_round_trip().as_secs_f64();
        poll.sample.total_latency_seconds = (reply_time - request_time).as_secs_f64();
        self.record_key_check_calls(&mut poll.sample);
        self.command_mix.add_interval((request_time - self.start_time).as_secs_f64(), &poll.sample);
        // Some proxies include the command statistics in every INFO reply.
        let has_command_stats = has_command_stats || poll.sample.counters[Counter::SizeProbeCalls].is_some();
        if !has_command_stats && self.refused_sources.is_allowed(Source::CommandStats) {
            if self.command_mix.needs_read() {
                Box::pin(self.read_command_stats(&mut client, &mut replies, &mut poll.sample)).await?;
            } else {
                replies.command_stats = self.replies.command_stats.clone();
            }
        }
        self.command_mix.complete_sample(&mut poll.sample);
        self.finish_poll(&mut poll, replies);
        if let Some(handle) = &self.key_check_handle {
            handle.record_poll(&poll.sample, &self.replies);
        }
        self.client = Some(client);
        self.endpoint_watcher.record_sample(&self.connector, &poll.sample);
        poll.refused_sources = self.refused_sources.expire_and_list(reply_time);
        if plan.should_read_slow_log {
            poll.command_totals = info::parse_command_totals(&self.replies);
            poll.error_totals = info::parse_error_totals(&self.replies);
        }
        Ok(poll)
    }

    /// Counts the calls of the key checks as the daemon's own, so that they are not mistaken for traffic.
    fn record_key_check_calls(&mut self, sample: &mut Sample) {
        let Some(counts) = self.key_check_handle.as_ref().map(KeyCheckHandle::take_call_counts) else { return };
        let ProbeCounts { hits, misses, .. } = counts.lookups;
        sample.own_hits += hits;
        sample.own_misses += misses;
        self.command_mix.exclude_calls(&counts.compute_counters(), hits + misses);
    }

    /// Adds the command counters to `sample` in a second round trip, after INFO has shown a deviation.
    async fn read_command_stats(
        &mut self,
        client: &mut ReadOnlyClient,
        replies: &mut Replies,
        sample: &mut Sample,
    ) -> Result<(), Fault> {
        let reply = client.execute_command(ReadCommand::Info, &["commandstats"], REPLY_TIMEOUT).await?;
        if self.refused_sources.check_reply(Source::CommandStats, &reply) {
            replies.command_stats = into_bytes(reply);
            info::add_command_counters(sample, replies);
            // This poll's probes precede the reply, but belong to the next interval.
            let ProbeCounts { hits, misses, size_probes } = self.probe_counts;
            for (counter, count) in [(Counter::LookupProbeCalls, hits + misses), (Counter::SizeProbeCalls, size_probes)]
            {
                sample.counters[counter] = sample.counters[counter].map(|total| total - count);
            }
        }
        Ok(())
    }

    async fn run_capture(
        &mut self,
        client: &mut ReadOnlyClient,
        plan: CapturePlan,
        poll: &mut Poll,
    ) -> Result<(), Fault> {
        let Some(sample) = &self.last_sample else { return Ok(()) };
        let context = CaptureContext {
            connector: &self.connector,
            client,
            state: &mut self.capture_state,
            sample,
            info: &self.replies.info,
            refused_sources: &mut self.refused_sources,
            grouper: &mut self.grouper,
            placeholders: &self.placeholders,
            client_names: &mut self.client_names,
            probe_counts: &mut self.probe_counts,
        };
        context.run_capture(plan, poll).await
    }

    /// INFO is first, so that all probes of this poll count towards the next interval.
    fn build_batch(&mut self, plan: &Plan, now: Instant) -> ProbeBatch<ReplyTag> {
        use ReadCommand::{ClientList, Info, MemoryUsage, Pttl, SlowlogGet};
        let mut batch = ProbeBatch::new();
        let is_allowed = |source| self.refused_sources.is_allowed(source);
        batch.add_unchecked(ReplyTag::Info, Info);
        let needs_command_stats =
            plan.should_read_slow_log || self.command_mix.is_read_due((now - self.start_time).as_secs_f64());
        if needs_command_stats && is_allowed(Source::CommandStats) {
            batch.add_probe(Source::CommandStats, 0, ReplyTag::CommandStats, Info).arg("commandstats");
        }
        if (plan.should_read_slow_log || plan.should_record_slow_log) && is_allowed(Source::SlowLog) {
            batch.add_probe(Source::SlowLog, 0, ReplyTag::SlowLog, SlowlogGet).arg(slow_log::MAX_ENTRIES);
        }
        // The latency histograms take their sums from the same poll's command statistics.
        if let Some(sample) =
            self.last_sample.as_ref().filter(|_| needs_command_stats && !plan.should_skip_extended_metrics)
        {
            self.extended_metrics.add_due_queries(&self.replies, sample, now, |group, query, command, arguments| {
                let source = query.get_source();
                if is_allowed(source) && (source != Source::Settings || self.is_config_get_enabled) {
                    batch.add_probe(source, 0, ReplyTag::ExtendedMetric(group, query), command).arg(arguments);
                }
            });
        }
        for key in plan.recheck_keys.iter().filter(|_| is_allowed(Source::KeySizes)) {
            batch
                .add_probe(Source::KeySizes, key.db, ReplyTag::RecheckedSize(key.clone()), MemoryUsage)
                .arg(key.name());
        }
        for key in plan.size_probe_keys.iter().filter(|_| is_allowed(Source::KeySizes)) {
            batch.add_probe(Source::KeySizes, key.db, ReplyTag::HotKeySize(key.clone()), MemoryUsage).arg(key.name());
        }
        if let Some(sample) =
            self.last_sample.as_ref().filter(|_| plan.should_list_clients && is_allowed(Source::ClientNames))
        {
            let probe = batch.add_probe(Source::ClientNames, 0, ReplyTag::ClientList, ClientList);
            match sample_client_ids(sample) {
                Some(ids) => probe.arg("ID").arg(ids),
                None => probe.arg(&["TYPE", "normal"]),
            };
        }
        self.sizing_prober.add_probes(&mut batch, ReplyTag::Sizing, plan, &self.replies.info, &self.refused_sources);
        if !is_allowed(Source::KeySample) {
            return batch;
        }
        for key in plan.ttl_probe_keys.iter().filter(|key| key.db == 0 || is_allowed(Source::OtherDatabases)) {
            batch.add_probe(Source::KeySample, key.db, ReplyTag::WatchedTtl(key.clone()), Pttl).arg(key.name());
        }
        self.key_sampler.add_probes(&mut batch, plan, &self.replies.info, &self.refused_sources);
        batch
    }

    fn process_replies(
        &mut self,
        batch: ProbeBatch<ReplyTag>,
        values: Vec<Value>,
        poll: &mut Poll,
    ) -> Result<Replies, Fault> {
        let previous_counts = std::mem::take(&mut self.probe_counts);
        let mut replies = Replies::default();
        for (tag, reply) in batch.into_tagged_replies(values, &mut self.refused_sources) {
            match tag {
                ReplyTag::Info => replies.info = into_bytes(reply),
                ReplyTag::CommandStats => replies.command_stats = into_bytes(reply),
                ReplyTag::ExtendedMetric(group, query) => {
                    self.extended_metrics.record_reply(group, query, &reply, &replies)
                }
                ReplyTag::SlowLog => poll.slow_commands = slow_log::parse_entries(&reply),
                ReplyTag::KeySample(tag) => self.key_sampler.process_reply(tag, &reply, &mut self.probe_counts, poll),
                ReplyTag::Sizing(tag) => self.sizing_prober.process_reply(tag, &reply, &mut self.probe_counts),
                ReplyTag::WatchedTtl(key) => {
                    poll.key_ttls.extend(self.probe_counts.process_ttl_reply(&reply).map(|ttl| (key, ttl)))
                }
                ReplyTag::RecheckedSize(key) => {
                    self.probe_counts.size_probes += 1.0;
                    poll.filled_keys.extend(as_integer(&reply).map(|_| key));
                }
                ReplyTag::HotKeySize(key) => {
                    self.probe_counts.size_probes += 1.0;
                    poll.key_sizes.extend(as_integer(&reply).map(|size| (key, size as f64)));
                }
                ReplyTag::ClientList => {
                    poll.client_totals = summarize_client_list(as_bytes(&reply).unwrap_or_default())
                }
            }
        }
        if info::parse_fields(&replies.info).next().is_none() {
            return Err(Fault::new(FaultCause::Protocol, "INFO is empty"));
        }
        poll.sample = info::parse_sample(&replies);
        poll.sample.own_hits = previous_counts.hits;
        poll.sample.own_misses = previous_counts.misses;
        poll.sample.own_size_probes = previous_counts.size_probes;
        Ok(replies)
    }

    /// Call once `poll.sample` is complete.
    fn finish_poll(&mut self, poll: &mut Poll, mut replies: Replies) {
        self.key_sampler.finish_poll(poll, &mut self.grouper, &self.refused_sources);
        let previous_sample = self.last_sample.as_ref();
        self.sizing_prober.finish_poll(poll, previous_sample, &replies.info, &mut self.grouper, &self.refused_sources);
        // A lower command count means a restart or CONFIG RESETSTAT, so the extended metrics are stale.
        let get_command_count = |sample: &Sample| sample.counters[Counter::Commands];
        let previous_sample = self.last_sample.replace(poll.sample.clone());
        if previous_sample.is_some_and(|previous| get_command_count(&previous) > get_command_count(&poll.sample)) {
            self.extended_metrics = ExtendedMetrics::default();
        }
        replies.extended_metrics = self.extended_metrics.publish_lines();
        self.replies = Arc::new(replies);
    }
}

/// Evenly spaced ids of recent connections, or `None` if the node has few enough clients to list them all.
fn sample_client_ids(sample: &Sample) -> Option<Vec<u64>> {
    let client_count = sample.clients.unwrap_or(f64::INFINITY);
    // Each accepted or rejected connection takes the next id.
    let [accepted, rejected] =
        [Counter::Connections, Counter::RejectedConnections].map(|counter| sample.counters[counter].unwrap_or(0.0));
    let latest_id = (accepted + rejected) as u64;
    let step = ((CLIENT_ID_RANGE_FACTOR * client_count).min(latest_id as f64) / Plan::MAX_LISTED_CLIENTS).max(1.0);
    let ids = (1..=latest_id.max(1)).rev().step_by(step as usize).take(Plan::MAX_LISTED_CLIENTS as usize);
    (client_count > Plan::MAX_LISTED_CLIENTS).then(|| ids.collect())
}

fn into_bytes(reply: Value) -> Vec<u8> {
    match reply {
        Value::BulkString(bytes) => bytes,
        other => as_bytes(&other).unwrap_or_default().to_vec(),
    }
}
