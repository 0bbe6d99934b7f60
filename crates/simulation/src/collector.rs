//! Executes the engine's plans on a simulated server, in the order and with the timing of the daemon's collector.

use cachewarden_engine::{CacheSetup, Engine, Input, Probing};
use cachewarden_keyspace::{AccessCounts, ClientNames, Grouper, KeyState, Placeholders};
use cachewarden_model::{
    Capture, CapturePlan, Change, Counter, Key, KeyScan, KeyTtl, NodeId, Now, Plan, Poll, Reading, Rules, ScanBatch,
    Source, Time,
};

use crate::server::{EMPTY_SERVER_BYTES, KEY_OVERHEAD_BYTES, Server, StoredKey, Workload};

/// A tick that is closer than this to the previous poll is skipped.
const MIN_POLL_INTERVAL: f64 = 0.1;

pub struct Collector<W> {
    pub workload: W,
    pub server: Server,
    /// Seconds since the start of the simulation.
    pub time: f64,
    refuses_captures: bool,
    refused_sources: Vec<Source>,
    grouper: Grouper,
    placeholders: Placeholders,
    names: ClientNames,
    /// The result of the previous poll's SCAN.
    scan_batch: Option<ScanBatch>,
}

impl<W: Workload> Collector<W> {
    pub fn new(workload: W, refuses_captures: bool) -> Self {
        let (server, grouper, placeholders, names, scan_batch) = Default::default();
        let (time, refused_sources) = (0.0, Vec::new());
        Self { workload, server, time, refuses_captures, refused_sources, grouper, placeholders, names, scan_batch }
    }

    /// Polls for a new engine until `end_time`, and calls `observe` after each poll with the engine's changes.
    pub fn run_engine(&mut self, end_time: f64, mut observe: impl FnMut(&Self, Vec<Change>)) {
        let node = NodeId { cache: "cache".into(), address: "redis:6379".into() };
        let probing = Probing { capture: true, key_sample: true, survey: false };
        let setup = CacheSetup { name: node.cache.clone(), nodes: vec![node.address.clone()], probing };
        let (mut engine, mut plan) = (Engine::new(Rules::default()), Plan::default());
        engine.step(self.get_now(), Input::Watch(vec![setup]));
        while self.time < end_time {
            let reading = Reading::Poll(Box::new(self.execute_plan(&plan)));
            let output = engine.step(self.get_now(), Input::Reading(node.clone(), reading));
            plan = output.plan;
            observe(self, output.changes);
        }
    }

    /// Advances the time to the next poll, and returns that poll.
    pub fn execute_plan(&mut self, plan: &Plan) -> Poll {
        let poll_time = if plan.poll_early || plan.capture.is_some() {
            self.time + Plan::EARLY_POLL_DELAY.as_secs_f64()
        } else {
            (self.time + MIN_POLL_INTERVAL).floor() + 1.0
        };
        // The simulated server sends no keymiss events.
        let is_refused = |capture: &CapturePlan| self.refuses_captures || capture.source != Source::Capture;
        let (refused, accepted) = (plan.capture.filter(is_refused), plan.capture.filter(|plan| !is_refused(plan)));
        self.refused_sources.extend(refused.map(|capture| capture.source));
        let capture = accepted.map(|capture| self.run_capture(capture));
        self.advance_to(poll_time);

        // INFO is sent first, so this poll's probes belong to the next interval.
        let mut poll = Poll { sample: self.server.sample.clone(), capture, ..Poll::default() };
        poll.sample.uptime = Some((1e6 + self.time).floor());
        poll.sample.server_clock = Some(self.get_now().time.as_seconds());
        poll.refused_sources.clone_from(&self.refused_sources);
        let sample = &mut self.server.sample;
        (sample.own_hits, sample.own_misses, sample.own_size_probes) = (0.0, 0.0, 0.0);
        self.server.count_calls("INFO", 2.0, 18.0);
        poll.filled_keys = plan.recheck_keys.iter().filter(|key| self.probe_size(key).is_some()).cloned().collect();
        poll.key_ttls = plan.ttl_probe_keys.iter().map(|key| (key.clone(), self.probe_ttl(key))).collect();
        self.probe_scanned_keys(&mut poll);
        if plan.key_scan.key_count > 0 {
            self.scan_keys(plan);
        }
        poll
    }

    fn get_now(&self) -> Now {
        Time::from_millis(1_800_000_000_000).add_seconds(self.time).into()
    }

    fn advance_to(&mut self, time: f64) {
        if time > self.time {
            self.workload.advance_time(&mut self.server, self.time..time);
            self.time = time;
        }
    }

    fn run_capture(&mut self, plan: CapturePlan) -> Capture {
        let end_time = self.time + plan.window.as_secs_f64();
        self.server.add_count(Counter::Connections, 1.0);
        // HELLO, SUBSCRIBE, two WAITs, RESET and QUIT are counted as MONITOR is.
        self.server.count_calls("MONITOR", 7.0, 60.0);
        self.server.start_monitor(end_time);
        self.advance_to(end_time);
        let (mut access_counts, mut stream_bytes) = (AccessCounts::default(), 0);
        for line in self.server.stop_monitor() {
            stream_bytes += line.len() + "+\r\n".len();
            if stream_bytes > CapturePlan::MAX_BYTES {
                break;
            }
            access_counts.add_line(line, &self.placeholders);
        }
        let listed_clients =
            plan.should_list_clients && access_counts.get_addresses().any(|address| !self.names.contains(address));
        if listed_clients {
            self.names.update_from_client_list(access_counts.get_addresses(), b"");
        }
        let mut probes = 0.0;
        for index in access_counts.select_probes(plan.max_probes) {
            let key = access_counts.get_key(index);
            let stored = self.probe_size(key);
            let mut state = if stored.is_some() { KeyState::Value } else { KeyState::Absent };
            probes += 1.0;
            if let Some(stored) = stored
                && access_counts.is_string(index)
                && Placeholders::may_be_placeholder(key.name(), get_memory_usage(key, &stored))
            {
                self.count_own_lookup("GETRANGE", key, true);
                probes += 1.0;
                state = if stored.is_null { KeyState::Placeholder } else { state };
            }
            access_counts.set_key_state(index, state);
        }
        Capture {
            probe_count: probes,
            has_listed_clients: listed_clients,
            ..access_counts.into_capture(&mut self.grouper, &self.names)
        }
    }

    fn probe_size(&mut self, key: &Key) -> Option<StoredKey> {
        self.server.count_calls("MEMORY", 1.0, key.name().len() as f64 + 18.0);
        self.server.sample.own_size_probes += 1.0;
        self.workload.find_key(key, self.time)
    }

    fn probe_ttl(&mut self, key: &Key) -> KeyTtl {
        let stored = self.workload.find_key(key, self.time);
        self.count_own_lookup("PTTL", key, stored.is_some());
        stored.map_or(KeyTtl::Absent, |stored| KeyTtl::Expires(stored.ttl))
    }

    fn count_own_lookup(&mut self, command: &str, key: &Key, is_hit: bool) {
        self.server.count_calls(command, 1.0, key.name().len() as f64 + 7.0);
        self.server.count_lookups(f64::from(is_hit), f64::from(!is_hit));
        self.server.sample.own_hits += f64::from(is_hit);
        self.server.sample.own_misses += f64::from(!is_hit);
    }

    fn scan_keys(&mut self, plan: &Plan) {
        self.server.count_calls("SCAN", 1.0, 30.0);
        let keys = self.workload.scan_keys(plan.key_scan.key_count, self.time);
        let prefixes = self.grouper.group(keys.iter().map(Key::name));
        let databases = vec![(0, self.server.sample.keys.unwrap_or(0.0))];
        let scan = KeyScan { databases, overhead_bytes: Some(EMPTY_SERVER_BYTES), ..KeyScan::default() };
        self.scan_batch = Some(ScanBatch::new(scan, keys.into_iter().zip(prefixes), plan.into()));
    }

    fn probe_scanned_keys(&mut self, poll: &mut Poll) {
        let Some(mut batch) = self.scan_batch.take() else { return };
        for scanned in &mut batch.keys {
            scanned.ttl = scanned.should_probe_ttl.then(|| self.probe_ttl(&scanned.key));
            let stored = scanned.should_probe_size.then(|| self.probe_size(&scanned.key)).flatten();
            scanned.bytes = stored.map(|stored| get_memory_usage(&scanned.key, &stored));
        }
        batch.add_to_poll(poll);
    }
}

fn get_memory_usage(key: &Key, stored: &StoredKey) -> f64 {
    key.name().len() as f64 + KEY_OVERHEAD_BYTES + stored.value_bytes
}
