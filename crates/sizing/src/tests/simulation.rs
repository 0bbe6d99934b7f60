//! Sends one request stream to simulated caches of several sizes, and probes the first one in virtual time.

use cachewarden_model::{Key, KeyTtl, NodeId};
use fastrand::Rng;

use super::lru_cache::LruCache;
use super::workloads::{Workload, get_prefix_name};
use crate::{
    MemoryState, NodeSizing, Observations, Policy, ProbeSchedule, ReportOptions, ScheduleLimits, SizingReport, Traffic,
};

pub const COMMAND_LIMITS: ScheduleLimits =
    ScheduleLimits { poll_interval_seconds: 0.25, max_delay_seconds: 60.0, max_tracked_keys: 50_000 };
pub const DAEMON_LIMITS: ScheduleLimits =
    ScheduleLimits { poll_interval_seconds: 1.0, max_delay_seconds: 600.0, max_tracked_keys: 512 };

pub struct Simulation {
    /// The first is probed.
    pub caches: Vec<LruCache>,
    pub workload: Workload,
    pub observations: Observations,
    pub schedule: ProbeSchedule,
    pub command_rate: f64,
    /// The probability that a poll is up to 4 s late.
    pub stall_probability: f64,
    pub command_count: f64,
    /// Lookups of absent keys, which a server counts as misses.
    pub probe_miss_count: f64,
    /// The reads and misses of the probed cache since the last `warm_up`.
    pub probed_traffic: Traffic,
    limits: ScheduleLimits,
    request_rate: f64,
    request_count: u64,
    now: f64,
    random: Rng,
}

impl Simulation {
    pub fn new(workload: Workload, request_rate: f64, sizes: &[f64], limits: ScheduleLimits, seed: u64) -> Self {
        Self {
            caches: sizes.iter().copied().map(LruCache::new).collect(),
            workload,
            observations: Observations::default(),
            schedule: ProbeSchedule::new(limits, seed),
            command_rate: if limits.poll_interval_seconds < 1.0 { 850.0 } else { 20.0 },
            stall_probability: 0.0,
            command_count: 0.0,
            probe_miss_count: 0.0,
            probed_traffic: Traffic::default(),
            limits,
            request_rate,
            request_count: 0,
            now: 0.0,
            random: Rng::with_seed(seed),
        }
    }

    /// Sends requests without probing.
    pub fn send_requests(&mut self, seconds: f64) {
        self.now += seconds;
        while self.request_count as f64 / self.request_rate < self.now {
            let (time, request) = (self.request_count as f64 / self.request_rate, (self.workload)(&mut self.random));
            self.caches.iter_mut().for_each(|cache| cache.execute_request(time, request));
            self.request_count += 1;
        }
    }

    /// Sends requests, then resets the caches' counters.
    pub fn warm_up(&mut self, seconds: f64) {
        self.send_requests(seconds);
        self.caches.iter_mut().for_each(|cache| cache.traffic = Traffic::default());
        self.probed_traffic = Traffic::default();
    }

    pub fn observe_node(&mut self, seconds: f64) {
        let end_time = self.now + seconds;
        let is_daemon = self.limits.poll_interval_seconds >= 1.0;
        while self.now < end_time {
            let stall_seconds = if self.random.f64() < self.stall_probability { 4.0 * self.random.f64() } else { 0.0 };
            let jitter = 0.98 + 0.04 * self.random.f64();
            self.poll_node(jitter * self.limits.poll_interval_seconds + stall_seconds);
            if is_daemon {
                self.observations.apply_decay();
            } else if self.schedule.has_follow_ups() {
                self.poll_node(0.002);
            }
        }
    }

    fn poll_node(&mut self, delay_seconds: f64) {
        self.send_requests(delay_seconds);
        let (now, cache) = (self.now, &mut self.caches[0]);
        cache.expire_keys(now);
        let key_count = cache.entries.len();
        let scan_count = self.schedule.plan_probes(now, self.command_rate, key_count as f64);
        for probe in self.schedule.get_probes_mut() {
            let [needs_size, needs_idle_time, needs_ttl] =
                [probe.needs_size(), probe.needs_idle_time(), probe.needs_ttl()];
            let lookup_count = f64::from(u8::from(needs_idle_time) + u8::from(needs_ttl));
            self.command_count += lookup_count + f64::from(u8::from(needs_size));
            let Some(entry) = cache.get_entry(u64::from_le_bytes(probe.key.name().try_into().unwrap())) else {
                probe.reply.is_absent = true;
                self.probe_miss_count += lookup_count;
                continue;
            };
            let ttl = if entry.expires_at.is_finite() {
                KeyTtl::Expires((entry.expires_at - now).max(0.0))
            } else {
                KeyTtl::Persistent
            };
            probe.reply.bytes = needs_size.then_some(entry.bytes);
            probe.reply.idle_seconds = needs_idle_time.then_some(now.floor() - entry.accessed_at.floor());
            probe.reply.ttl = needs_ttl.then_some(ttl);
        }
        let memory = MemoryState {
            policy: if cache.is_volatile { Policy::VolatileLru } else { Policy::AllKeysLru },
            max_bytes: Some(cache.max_bytes).filter(|bytes| bytes.is_finite()),
            used_bytes: cache.used_bytes,
            overhead_bytes: 0.0,
            key_count: key_count as f64,
        };
        let traffic = Traffic { seconds: delay_seconds, ..std::mem::take(&mut cache.traffic) };
        self.probed_traffic.reads += traffic.reads;
        self.probed_traffic.misses += traffic.misses;
        self.observations.record_traffic(traffic, memory);
        self.schedule.finish_probes(now, &mut self.observations);
        for _ in 0..scan_count {
            let id = cache.entries[self.random.usize(..key_count)].id;
            self.schedule.add_scanned_key(Key::new(0, &id.to_le_bytes()), get_prefix_name(id).into());
        }
    }

    pub fn create_report(&self, options: &ReportOptions) -> SizingReport {
        let sizing = NodeSizing { skip_reason: None, observations: Some(Box::new(self.observations.clone())) };
        sizing.create_report(&NodeId { cache: "shop".into(), address: "node".into() }, options)
    }

    /// The miss ratio of a cache that is not probed, since the last `warm_up`.
    pub fn get_miss_ratio(&self, cache_index: usize) -> f64 {
        let traffic = &self.caches[cache_index].traffic;
        traffic.misses / traffic.reads
    }
}
