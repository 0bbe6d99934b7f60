//! Sends the probes of a `ProbeSchedule` in each poll, and records their replies and the node's traffic.

use cachewarden_sizing::{MemoryState, Policy, ProbeSchedule, ScheduleLimits, SkipReason, Traffic};
use redis::Value;

use super::batch::ProbeBatch;
use super::info;
use super::probe_counts::ProbeCounts;
use super::refused_sources::RefusedSources;
use super::scan_cursors::ScanCursors;
use crate::clock;
use crate::engine::Interval;
use crate::keyspace::Grouper;
use crate::model::{Counter, Key, KeyTtl, Plan, Poll, Role, Sample, Source};
use crate::redis_io::{ReadCommand, as_integer};
use crate::sizing::SharedSizing;

const DAEMON_LIMITS: ScheduleLimits =
    ScheduleLimits { poll_interval_seconds: 1.0, max_delay_seconds: 600.0, max_tracked_keys: 512 };
/// The daemon does not probe a smaller node that has no `maxmemory`.
const MIN_UNLIMITED_BYTES: f64 = 64.0 * 1024.0 * 1024.0;
/// After a longer pause, the tracked keys are freed.
const MAX_PAUSE_SECONDS: f64 = 600.0;
/// A node that has evicted keys still evicts from this share of `maxmemory`.
const FULL_MEMORY_RATIO: f64 = 0.95;
const REQUIRED_SOURCES: [(Source, &str); 3] =
    [(Source::IdleTimes, "OBJECT IDLETIME"), (Source::KeySizes, "MEMORY USAGE"), (Source::KeySample, "SCAN or PTTL")];
/// The memory that counts towards `maxmemory` and does not depend on the keys.
const OVERHEAD_FIELDS: [&str; 4] =
    ["used_memory_startup", "used_memory_scripts", "mem_clients_normal", "mem_replication_backlog"];

/// `Scan` has the database, and the others have the index of their probe.
pub enum SizingTag {
    Scan(u32),
    Size(usize),
    IdleTime(usize),
    Ttl(usize),
}

/// The default value does nothing.
#[derive(Default)]
pub struct SizingProber {
    output: Option<SharedSizing>,
    /// `None` in the daemon.
    command_limits: Option<ScheduleLimits>,
    is_paused: bool,
    polled_at: f64,
    /// Boxed, since most nodes of a large fleet are never probed.
    run: Option<Box<ProbeRun>>,
}

/// The state that is valid while the server keeps its keys.
struct ProbeRun {
    schedule: ProbeSchedule,
    run_id_hash: Option<u64>,
    key_count: f64,
    /// The time of the last poll that was not paused.
    active_at: f64,
    cursors: ScanCursors,
    scanned_keys: Vec<Key>,
    command_count: usize,
}

impl SizingProber {
    /// Older observations decay, and small nodes are not probed.
    pub fn for_daemon(output: SharedSizing) -> Self {
        Self { output: Some(output), ..Self::default() }
    }

    pub fn for_command(output: SharedSizing, limits: ScheduleLimits) -> Self {
        Self { output: Some(output), command_limits: Some(limits), ..Self::default() }
    }

    /// Whether an immediate poll would find keys that a later one might count as misses.
    pub fn has_follow_ups(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.schedule.has_follow_ups())
    }

    pub(super) fn randomize_cursors(&mut self) {
        self.run.iter_mut().for_each(|run| run.cursors.randomize());
    }

    pub(super) fn add_probes<T>(
        &mut self,
        batch: &mut ProbeBatch<T>,
        wrap_tag: fn(SizingTag) -> T,
        plan: &Plan,
        info: &[u8],
        refused_sources: &RefusedSources,
    ) {
        use ReadCommand::{MemoryUsage, ObjectIdletime, Pttl, Scan};
        self.is_paused = plan.sizing_command_rate.is_none();
        let (Some(run), Some(command_rate)) = (&mut self.run, plan.sizing_command_rate) else { return };
        if find_refusal(refused_sources).is_some() {
            return;
        }
        let scan_count = run.schedule.plan_probes(clock::now().monotonic_seconds, command_rate, run.key_count);
        for (index, probe) in run.schedule.get_probes_mut().iter().enumerate() {
            let commands = [
                (probe.needs_size(), Source::KeySizes, SizingTag::Size(index), MemoryUsage),
                (probe.needs_idle_time(), Source::IdleTimes, SizingTag::IdleTime(index), ObjectIdletime),
                (probe.needs_ttl(), Source::KeySample, SizingTag::Ttl(index), Pttl),
            ];
            for (_, source, tag, command) in commands.into_iter().filter(|(is_needed, ..)| *is_needed) {
                batch.add_probe(source, probe.key.db, wrap_tag(tag), command).arg(probe.key.name());
                run.command_count += 1;
            }
        }
        let can_select = refused_sources.is_allowed(Source::OtherDatabases);
        if let Some((db, cursor)) = (scan_count > 0).then(|| run.start_scan(info, can_select)).flatten() {
            let probe = batch.add_probe(Source::KeySample, db, wrap_tag(SizingTag::Scan(db)), Scan);
            probe.arg(cursor).arg("COUNT").arg(scan_count);
            run.command_count += 1;
        }
    }

    pub(super) fn process_reply(&mut self, tag: SizingTag, reply: &Value, probe_counts: &mut ProbeCounts) {
        let Some(run) = &mut self.run else { return };
        let (probes, is_nil) = (run.schedule.get_probes_mut(), matches!(reply, Value::Nil));
        let number = as_integer(reply).map(|number| number.max(0) as f64);
        match tag {
            SizingTag::Scan(db) => run.scanned_keys = run.cursors.record_reply(db, reply).unwrap_or_default(),
            SizingTag::Size(index) => {
                probe_counts.size_probes += 1.0;
                (probes[index].reply.bytes, probes[index].reply.is_absent) = (number, is_nil);
            }
            SizingTag::IdleTime(index) => {
                // `parse_sample` counts this command as both kinds of probe.
                probe_counts.size_probes += 1.0;
                probe_counts.record_lookup(is_nil);
                (probes[index].reply.idle_seconds, probes[index].reply.is_absent) = (number, is_nil);
            }
            SizingTag::Ttl(index) => {
                probes[index].reply.ttl = probe_counts.process_ttl_reply(reply).filter(|ttl| *ttl != KeyTtl::Moved);
            }
        }
    }

    /// Call after the last reply, once `poll.sample` is set.
    pub(super) fn finish_poll(
        &mut self,
        poll: &mut Poll,
        previous_sample: Option<&Sample>,
        info: &[u8],
        grouper: &mut Grouper,
        refused_sources: &RefusedSources,
    ) {
        let Some(output) = &self.output else { return };
        let (sample, mut sizing, now) = (&poll.sample, output.lock(), clock::now().monotonic_seconds);
        let elapsed_seconds = now - std::mem::replace(&mut self.polled_at, now);
        sizing.skip_reason = self.find_skip_reason(sample, info, refused_sources);
        if let Some(run) = &mut self.run {
            poll.sizing_probe_count = std::mem::take(&mut run.command_count) + run.scanned_keys.len();
        }
        if let Some(skip_reason) = &sizing.skip_reason {
            self.run.take_if(|run| *skip_reason != SkipReason::Paused || now - run.active_at > MAX_PAUSE_SECONDS);
            return;
        }
        let memory = read_memory_state(sample, info);
        // After a restart or a flush, absent keys would be taken for evicted ones.
        self.run.take_if(|run| run.run_id_hash != sample.run_id_hash || memory.key_count < run.key_count / 2.0);
        let limits = self.command_limits.unwrap_or(DAEMON_LIMITS);
        let run = self.run.get_or_insert_with(|| Box::new(ProbeRun::new(limits, sample, now)));
        (run.key_count, run.active_at) = (memory.key_count, now);

        let observations = sizing.observations.get_or_insert_default();
        let interval =
            previous_sample.and_then(|previous| Interval::from_samples(previous, sample, elapsed_seconds).ok());
        let traffic = interval.filter(|_| elapsed_seconds > 0.0).map(|interval| count_traffic(&interval));
        observations.record_traffic(traffic.unwrap_or_default(), memory);
        if self.command_limits.is_none() {
            observations.apply_decay();
        }
        run.schedule.finish_probes(now, observations);
        let keys = std::mem::take(&mut run.scanned_keys);
        if !keys.is_empty() {
            let prefixes = grouper.group(keys.iter().map(Key::name));
            keys.into_iter().zip(prefixes).for_each(|(key, prefix)| run.schedule.add_scanned_key(key, prefix));
        }
    }

    fn find_skip_reason(&self, sample: &Sample, info: &[u8], refused_sources: &RefusedSources) -> Option<SkipReason> {
        if sample.role != Role::Primary {
            return Some(SkipReason::NotPrimary);
        }
        let required_fields = [sample.counters[Counter::Hits], sample.counters[Counter::Misses], sample.keys];
        let Some(used_bytes) = sample.used_memory.filter(|_| !required_fields.contains(&None)) else {
            return Some(SkipReason::IncompleteInfo);
        };
        if self.command_limits.is_none() && sample.max_memory.is_none() && used_bytes < MIN_UNLIMITED_BYTES {
            return Some(SkipReason::Small(MIN_UNLIMITED_BYTES));
        }
        let is_evicting =
            sample.counters[Counter::Evicted] > Some(0.0) && sample.get_memory_ratio() >= Some(FULL_MEMORY_RATIO);
        match read_policy(info) {
            Policy::Other(name) if name.ends_with("-lfu") || name.ends_with("-lrm") => {
                Some(SkipReason::NoIdleTimes(name))
            }
            Policy::Other(name) if is_evicting && !sample.cannot_evict() => Some(SkipReason::OtherPolicy(name)),
            _ => find_refusal(refused_sources)
                .or((self.is_paused || sample.loading_progress.is_some()).then_some(SkipReason::Paused)),
        }
    }
}

impl ProbeRun {
    fn new(limits: ScheduleLimits, sample: &Sample, now: f64) -> Self {
        Self {
            schedule: ProbeSchedule::new(limits, fastrand::u64(..)),
            run_id_hash: sample.run_id_hash,
            key_count: 0.0,
            active_at: now,
            cursors: ScanCursors::default(),
            scanned_keys: Vec::new(),
            command_count: 0,
        }
    }

    /// Returns a database and its cursor. Weighting by key count makes the sample uniform over the node's keys.
    fn start_scan(&mut self, info: &[u8], can_select: bool) -> Option<(u32, &[u8])> {
        let databases: Vec<_> = info::parse_key_counts(info).filter(|(db, _)| can_select || *db == 0).collect();
        // The least of exponential variates, each with its key count as the rate.
        let draws = databases.iter().map(|(db, key_count)| (*db, -fastrand::f64().ln() / key_count));
        let (db, _) = draws.min_by(|left, right| left.1.total_cmp(&right.1))?;
        Some((db, self.cursors.start_scan(db, &databases)))
    }
}

fn find_refusal(refused_sources: &RefusedSources) -> Option<SkipReason> {
    let (_, commands) = REQUIRED_SOURCES.iter().find(|(source, _)| !refused_sources.is_allowed(*source))?;
    Some(SkipReason::Refused(commands))
}

fn read_policy(info: &[u8]) -> Policy {
    match info::find_field(info, "maxmemory_policy").unwrap_or(b"an unknown policy") {
        b"allkeys-lru" => Policy::AllKeysLru,
        b"volatile-lru" => Policy::VolatileLru,
        name => Policy::Other(info::sanitize_text(name).to_string()),
    }
}

fn read_memory_state(sample: &Sample, info: &[u8]) -> MemoryState {
    // INFO also counts the keys that have expired and are not yet removed. SCAN omits them.
    let stale_share = info::sum_fields(info, &["expired_stale_perc"]).unwrap_or(0.0).min(100.0) / 100.0;
    MemoryState {
        policy: read_policy(info),
        max_bytes: sample.max_memory,
        used_bytes: sample.used_memory.unwrap_or(0.0),
        overhead_bytes: info::sum_fields(info, &OVERHEAD_FIELDS).unwrap_or(0.0),
        key_count: (sample.keys.unwrap_or(0.0) - stale_share * sample.expiring_keys.unwrap_or(0.0)).max(0.0),
    }
}

fn count_traffic(interval: &Interval) -> Traffic {
    let get_count = |counter| interval.counts[counter].unwrap_or(0.0);
    Traffic {
        seconds: interval.seconds,
        reads: interval.count_reads().unwrap_or(0.0),
        misses: get_count(Counter::Misses),
        writes: get_count(Counter::ValueCalls),
        deletes: get_count(Counter::DeleteCalls),
        evictions: get_count(Counter::Evicted),
        rejected_writes: get_count(Counter::OutOfMemory),
    }
}
