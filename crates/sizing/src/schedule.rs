//! Decides which keys to probe and when, within a command rate, and turns the replies into [`Observations`].
//!
//! Whether a key is tracked further never depends on its future, so dropping one does not bias the estimates. Every
//! interval uses the actual times of its probes, so a late poll costs only precision.

use std::collections::{BTreeMap, VecDeque};

use cachewarden_model::{Key, KeyRole, KeyTtl, Prefix, fingerprint};
use foldhash::fast::FixedState;

use crate::observations::{GROUP_COUNT, KeyWeight, Observations};

/// Below this idle time, the LRU clock's resolution of 1 s hides a reuse.
const MIN_TRACKED_AGE_SECONDS: f64 = 2.0;
const MIN_DELAY_SECONDS: f64 = 1.0;
const INITIAL_DELAY_SECONDS: f64 = 4.0;
/// The execution time of a slower poll is too uncertain to compare with idle times, so its probes are repeated.
const MAX_LATENCY_SECONDS: f64 = 0.8;
/// A key is probed again after this share of its age, so that two reuses in one interval are rare.
const DELAY_PER_AGE: f64 = 0.25;
/// Keys are tracked up to this multiple of the eviction age.
const MAX_AGE_MULTIPLE: f64 = 8.0;
/// An absent key under this multiple of the eviction age was deleted, not evicted.
const MIN_EVICTED_AGE_MULTIPLE: f64 = 0.6;
/// The eviction age is this quantile of the last `RECENT_AGE_COUNT` sampled ages.
const EVICTION_AGE_QUANTILE: f64 = 0.75;
const RECENT_AGE_COUNT: usize = 256;
/// The share of the command rate that is reserved for sampling.
const MIN_SAMPLING_SHARE: f64 = 0.15;
/// On a small keyspace, a full SCAN takes at least this long.
const MIN_SCAN_CYCLE_SECONDS: f64 = 5.0;
const MIN_SCAN_COUNT: f64 = 10.0;
/// Commands per sampled key, and per probe of a tracked key.
const SAMPLE_COST: f64 = 3.0;
const REPROBE_COST: f64 = 2.0;
/// A command with a longer key name costs proportionally more, which bounds the input rate too.
const UNIT_COST_NAME_BYTES: f64 = 64.0;
/// When the tracked keys are near their limit, each probe drops its key with this probability, so that keys that are
/// never reused do not displace all others.
const DROP_PROBABILITY: f64 = 0.15;

#[derive(Clone, Copy, Debug)]
pub struct ScheduleLimits {
    /// The usual time between two calls of `plan_probes`.
    pub poll_interval_seconds: f64,
    /// The longest time between two probes of a tracked key.
    pub max_delay_seconds: f64,
    pub max_tracked_keys: usize,
}

/// The commands to send for one key. The caller fills in `reply`.
pub struct Probe {
    pub key: Key,
    pub reply: ProbeReply,
    stage: Stage,
}

#[derive(Default)]
pub struct ProbeReply {
    pub is_absent: bool,
    pub bytes: Option<f64>,
    pub idle_seconds: Option<f64>,
    pub ttl: Option<KeyTtl>,
}

enum Stage {
    Sample(Prefix),
    /// MEMORY USAGE counts no miss, so it precedes the lookup of a key that may be absent.
    CheckPresence(TrackedKey),
    ReadIdleTime(TrackedKey),
}

impl Probe {
    fn new(key: Key, stage: Stage) -> Self {
        Self { key, reply: ProbeReply::default(), stage }
    }

    pub fn needs_idle_time(&self) -> bool {
        !matches!(self.stage, Stage::CheckPresence(_))
    }

    pub fn needs_ttl(&self) -> bool {
        match &self.stage {
            Stage::Sample(_) => true,
            Stage::CheckPresence(_) => false,
            Stage::ReadIdleTime(tracked) => tracked.is_evicted && tracked.expires_at.is_finite(),
        }
    }

    /// A daemon recognises another process's PTTL as a probe by the MEMORY USAGE that accompanies it.
    pub fn needs_size(&self) -> bool {
        !self.needs_idle_time() || self.needs_ttl()
    }
}

/// Times are in the caller's monotonic seconds.
#[derive(Clone, Copy)]
struct TrackedKey {
    weight: KeyWeight,
    accessed_at: f64,
    probed_at: f64,
    /// Infinite without a TTL.
    expires_at: f64,
    is_evicted: bool,
    is_last_probe: bool,
}

pub struct ProbeSchedule {
    limits: ScheduleLimits,
    random: fastrand::Rng,
    /// By due time in milliseconds, then by the key's hash.
    queue: BTreeMap<(i64, u64), (Key, TrackedKey)>,
    tracked_hashes: std::collections::HashSet<u64, FixedState>,
    /// The probes of the current poll, and those of the next, whose tokens are already deducted.
    probes: Vec<Probe>,
    follow_ups: Vec<Probe>,
    recent_ages: VecDeque<f32>,
    /// Infinite while the node does not evict.
    eviction_age: f64,
    reprobe_tokens: f64,
    sample_tokens: f64,
    planned_at: Option<f64>,
}

impl ProbeSchedule {
    pub fn new(limits: ScheduleLimits, seed: u64) -> Self {
        Self {
            limits,
            random: fastrand::Rng::with_seed(seed),
            queue: BTreeMap::new(),
            tracked_hashes: Default::default(),
            probes: Vec::new(),
            follow_ups: Vec::new(),
            recent_ages: VecDeque::new(),
            eviction_age: f64::INFINITY,
            reprobe_tokens: 0.0,
            sample_tokens: 0.0,
            planned_at: None,
        }
    }

    /// Whether probes are waiting that a delay could turn into misses.
    pub fn has_follow_ups(&self) -> bool {
        !self.follow_ups.is_empty()
    }

    pub fn get_probes_mut(&mut self) -> &mut [Probe] {
        &mut self.probes
    }

    /// Selects the next probes, and returns the COUNT for a SCAN, or 0. Probes that were not finished are rescheduled.
    pub fn plan_probes(&mut self, now: f64, command_rate: f64, key_count: f64) -> usize {
        let poll_interval = self.limits.poll_interval_seconds;
        let elapsed = self.planned_at.replace(now).map_or(poll_interval, |planned_at| now - planned_at);
        let mut stale_probes = std::mem::take(&mut self.probes);
        if elapsed > 2.0 * poll_interval {
            stale_probes.append(&mut self.follow_ups);
        }
        for probe in stale_probes {
            if let Stage::CheckPresence(tracked) | Stage::ReadIdleTime(tracked) = probe.stage {
                self.enqueue_key(now, probe.key, tracked);
            }
        }
        self.probes = std::mem::take(&mut self.follow_ups);

        // A late poll gets no larger batch.
        let seconds = elapsed.min(1.1 * poll_interval);
        self.reprobe_tokens += (1.0 - MIN_SAMPLING_SHARE) * command_rate * seconds;
        while self.reprobe_tokens > 0.0
            && let Some(entry) = self.queue.first_entry().filter(|entry| entry.key().0 <= to_millis(now))
        {
            let (key, tracked) = entry.remove();
            self.reprobe_tokens -= REPROBE_COST * get_cost_factor(&key);
            self.probes.push(Probe::new(key, Stage::CheckPresence(tracked)));
        }
        let unused_tokens = self.reprobe_tokens.max(0.0);
        self.reprobe_tokens -= unused_tokens;
        let new_sample_tokens = (MIN_SAMPLING_SHARE * command_rate * seconds + unused_tokens)
            .min(SAMPLE_COST * key_count * seconds / MIN_SCAN_CYCLE_SECONDS);
        let max_sample_tokens = (command_rate * poll_interval).max(SAMPLE_COST * MIN_SCAN_COUNT);
        self.sample_tokens = (self.sample_tokens + new_sample_tokens).min(max_sample_tokens);
        let scan_count = self.sample_tokens / SAMPLE_COST;
        if scan_count >= MIN_SCAN_COUNT { scan_count as usize } else { 0 }
    }

    /// Adds a key that SCAN returned to the next poll.
    pub fn add_scanned_key(&mut self, key: Key, prefix: Prefix) {
        self.sample_tokens -= SAMPLE_COST * get_cost_factor(&key);
        self.follow_ups.push(Probe::new(key, Stage::Sample(prefix)));
    }

    /// Records the replies of the planned probes, which were read at `reply_time`.
    pub fn finish_probes(&mut self, reply_time: f64, observations: &mut Observations) {
        let latency_seconds = reply_time - self.planned_at.unwrap_or(reply_time);
        if self.probes.is_empty() || latency_seconds > MAX_LATENCY_SECONDS {
            return;
        }
        let (now, probes) = (reply_time - latency_seconds / 2.0, std::mem::take(&mut self.probes));
        self.update_eviction_age(&probes, observations);
        for Probe { key, reply, stage } in probes {
            match stage {
                Stage::Sample(prefix) => self.finish_sample(now, key, prefix, &reply, observations),
                Stage::CheckPresence(tracked) => {
                    if !self.is_reuse_observable(now + self.limits.poll_interval_seconds, &tracked) {
                        self.tracked_hashes.remove(&fingerprint(&key));
                    } else if reply.bytes.is_some() {
                        let probe = Probe::new(key, Stage::ReadIdleTime(tracked));
                        self.reprobe_tokens -= if probe.needs_ttl() { 2.0 * get_cost_factor(&probe.key) } else { 0.0 };
                        self.follow_ups.push(probe);
                    } else {
                        self.reprobe_tokens += get_cost_factor(&key);
                        self.finish_interval(now, key, tracked, &reply, observations);
                    }
                }
                Stage::ReadIdleTime(tracked) => self.finish_interval(now, key, tracked, &reply, observations),
            }
        }
    }

    fn update_eviction_age(&mut self, probes: &[Probe], observations: &Observations) {
        let is_evictable = |probe: &&Probe| {
            matches!(probe.stage, Stage::Sample(_))
                && !(observations.pins_persistent_keys() && probe.reply.ttl == Some(KeyTtl::Persistent))
        };
        for age in probes.iter().filter(is_evictable).filter_map(|probe| probe.reply.idle_seconds) {
            if self.recent_ages.len() == RECENT_AGE_COUNT {
                self.recent_ages.pop_front();
            }
            self.recent_ages.push_back(age as f32);
        }
        self.eviction_age = f64::INFINITY;
        if observations.traffic.evictions >= 1.0 && !self.recent_ages.is_empty() {
            let mut ages = Vec::from(self.recent_ages.clone());
            let index = (EVICTION_AGE_QUANTILE * ages.len() as f64) as usize;
            let quantile = f64::from(*ages.select_nth_unstable_by(index, f32::total_cmp).1);
            self.eviction_age = quantile.max(MIN_TRACKED_AGE_SECONDS);
        }
    }

    /// A reuse leaves no trace once the key has expired, or may have been evicted again.
    fn is_reuse_observable(&self, time: f64, tracked: &TrackedKey) -> bool {
        time < tracked.expires_at
            && time - tracked.probed_at <= self.eviction_age + 2.0 * self.limits.poll_interval_seconds
    }

    /// Spreads a whole number of seconds over the range that it represents, so that it does not alias with the bins.
    fn dither_seconds(&mut self, seconds: f64) -> f64 {
        (seconds + self.random.f64() - 0.5).abs()
    }

    fn finish_sample(&mut self, now: f64, key: Key, prefix: Prefix, reply: &ProbeReply, into: &mut Observations) {
        let (Some(bytes), Some(idle_seconds)) = (reply.bytes, reply.idle_seconds) else { return };
        let hash = fingerprint(&key);
        let weight = KeyWeight { group: hash as usize % GROUP_COUNT, bytes };
        let age = self.dither_seconds(idle_seconds);
        let is_state = KeyRole::from_key_name(prefix.as_bytes()).is_some();
        let expires_at = match reply.ttl {
            Some(KeyTtl::Expires(remaining_seconds)) => {
                into.record_ttl_sample(prefix, bytes, age, remaining_seconds);
                now + remaining_seconds
            }
            Some(KeyTtl::Persistent) if into.pins_persistent_keys() => return into.record_pinned_sample(weight),
            Some(KeyTtl::Persistent) => f64::INFINITY,
            _ => return,
        };
        into.record_sample(weight, age);
        into.state_bytes += f64::from(is_state) * bytes;
        let overdue_millis = to_millis(now - self.limits.poll_interval_seconds);
        let has_backlog = self.queue.first_key_value().is_some_and(|((due_millis, _), _)| *due_millis < overdue_millis);
        if idle_seconds >= MIN_TRACKED_AGE_SECONDS
            && !has_backlog
            && self.tracked_hashes.len() < self.limits.max_tracked_keys
            && !self.tracked_hashes.contains(&hash)
        {
            let accessed_at = now - idle_seconds;
            let tracked =
                TrackedKey { weight, accessed_at, probed_at: now, expires_at, is_evicted: false, is_last_probe: false };
            self.schedule_reprobe(key, tracked, into);
        }
    }

    fn finish_interval(
        &mut self,
        now: f64,
        key: Key,
        tracked: TrackedKey,
        reply: &ProbeReply,
        into: &mut Observations,
    ) {
        self.tracked_hashes.remove(&fingerprint(&key));
        let (start_age, end_age) = (tracked.probed_at - tracked.accessed_at, now - tracked.accessed_at);
        // Without a reuse the idle time is `end_age` ± 1.1 s, and with one it is at most the interval + 1.1 s.
        let reuse_threshold = end_age - (start_age / 2.0).max(1.1);
        match reply.idle_seconds {
            Some(idle_seconds) if idle_seconds < reuse_threshold => {
                let reuse_age = (end_age - self.dither_seconds(idle_seconds)).max(start_age);
                into.record_reuse_interval(tracked.weight, start_age..reuse_age, true);
                if tracked.is_evicted {
                    let ttl = match reply.ttl {
                        Some(KeyTtl::Expires(remaining_seconds)) => Some(remaining_seconds + idle_seconds),
                        _ => None,
                    };
                    let unused_seconds = tracked.expires_at - (tracked.accessed_at + reuse_age);
                    into.record_refill(
                        tracked.weight,
                        reuse_age,
                        ttl.map(|ttl| (ttl, reuse_age.max(ttl - unused_seconds))),
                    );
                }
                return;
            }
            // The server rejected the probe, or the key has moved to another node.
            None if !reply.is_absent => return,
            _ => into.record_reuse_interval(tracked.weight, start_age..end_age, false),
        }
        let is_deleted = reply.is_absent && end_age < MIN_EVICTED_AGE_MULTIPLE * self.eviction_age;
        let is_near_limit = self.tracked_hashes.len() >= self.limits.max_tracked_keys * 9 / 10;
        let should_drop = is_deleted
            || tracked.is_last_probe
            || end_age > MAX_AGE_MULTIPLE * self.eviction_age
            || (is_near_limit && self.random.f64() < DROP_PROBABILITY);
        if !should_drop {
            self.schedule_reprobe(key, TrackedKey { probed_at: now, is_evicted: reply.is_absent, ..tracked }, into);
        }
    }

    fn schedule_reprobe(&mut self, key: Key, tracked: TrackedKey, into: &mut Observations) {
        let (age, remaining_seconds) =
            (tracked.probed_at - tracked.accessed_at, tracked.expires_at - tracked.probed_at);
        // Short delays at the start give an interrupted run results for every age.
        let run_seconds = into.observed_seconds.max(INITIAL_DELAY_SECONDS);
        let max_delay = self.limits.max_delay_seconds.min(self.eviction_age / 2.0).min(run_seconds);
        let delay = (DELAY_PER_AGE * age).min(max_delay).max(MIN_DELAY_SECONDS);
        // Both stages of the last probe must precede the expiry.
        let observable_seconds = remaining_seconds - 2.5 * self.limits.poll_interval_seconds;
        let is_last_probe = observable_seconds < delay;
        let expiry_interval_end = age + if is_last_probe { remaining_seconds } else { delay };
        into.record_expiry_interval(tracked.weight, age..expiry_interval_end, is_last_probe);
        if observable_seconds >= MIN_DELAY_SECONDS {
            let due_time = tracked.probed_at + delay.min(observable_seconds);
            self.enqueue_key(due_time, key, TrackedKey { is_last_probe, ..tracked });
        }
    }

    fn enqueue_key(&mut self, due_time: f64, key: Key, tracked: TrackedKey) {
        let hash = fingerprint(&key);
        self.tracked_hashes.insert(hash);
        self.queue.insert((to_millis(due_time), hash), (key, tracked));
    }

    #[cfg(test)]
    pub(crate) fn count_tracked_keys(&self) -> usize {
        self.tracked_hashes.len()
    }
}

fn to_millis(seconds: f64) -> i64 {
    (seconds * 1000.0) as i64
}

fn get_cost_factor(key: &Key) -> f64 {
    (key.name().len() as f64 / UNIT_COST_NAME_BYTES).max(1.0)
}
