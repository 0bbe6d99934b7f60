//! A mock of Redis and its collector, limited to the behaviour that the engine observes.

use std::collections::{BTreeMap, VecDeque};

use cachewarden_keyspace::{AccessCounts, ClientNames, KeyState, MissCounts};
use cachewarden_keyspace::{Grouper, Placeholders};
use cachewarden_model::{
    Capture, Counter, EvictionPolicy, Key, KeyScan, KeyTtl, Plan, Poll, Sample, ScanBatch, fingerprint,
};

pub const NULL: &str = "null";

pub struct Server {
    pub now_seconds: f64,
    /// The current INFO fields, except the key count.
    pub sample: Sample,
    /// By hash, which is the order of a scan: each key's name, expiry time, and whether it holds a null.
    pub keys: BTreeMap<u64, (String, f64, bool)>,
    /// Beyond this many, the oldest written are evicted.
    pub capacity: usize,
    /// False simulates a large keyspace, where Redis removes an expired key only on access.
    pub has_active_expiry: bool,
    pub monitor: Option<AccessCounts>,
    pub miss_events: Option<MissCounts>,
    written: VecDeque<u64>,
    cursor: u64,
    grouper: Grouper,
}

impl Server {
    pub fn new() -> Self {
        let mut sample = Sample {
            run_id_hash: Some(1),
            round_trip: 0.000_2,
            clients: Some(10.0),
            max_clients: Some(1000.0),
            max_input_buffer: Some(20_480.0),
            ..Sample::default()
        };
        (sample.used_memory, sample.eviction_policy) = (Some(1e8), Some(EvictionPolicy::Never));
        <Counter as strum::VariantArray>::VARIANTS.iter().for_each(|counter| sample.counters.add(*counter, 0.0));
        let (keys, written, grouper) = Default::default();
        Self {
            now_seconds: 0.0,
            sample,
            keys,
            capacity: usize::MAX,
            has_active_expiry: true,
            monitor: None,
            miss_events: None,
            written,
            cursor: 0,
            grouper,
        }
    }

    pub fn add_to_counter(&mut self, counter: Counter, amount: f64) {
        self.sample.counters.add(counter, amount);
    }

    pub fn run_command(&mut self, client: &str, arguments: &[&str]) {
        let bytes: usize = arguments.iter().map(|word| word.len() + 7).sum();
        let costs = [
            (Counter::Commands, 1.0),
            (Counter::Calls, 1.0),
            (Counter::CallSeconds, 1e-6),
            (Counter::CpuSeconds, 4e-6),
        ];
        costs
            .into_iter()
            .chain([(Counter::InputBytes, bytes as f64)])
            .for_each(|(counter, amount)| self.add_to_counter(counter, amount));
        if let Some(access_counts) = &mut self.monitor {
            access_counts.add_line(
                format!("1.0 [0 {client}:1] \"{}\"", arguments.join("\" \"")).as_bytes(),
                &Placeholders::default(),
            );
        }
    }

    fn look_up_key(&mut self, key: &str) -> KeyTtl {
        let key_ttl = match self.keys.get(&fingerprint(key)) {
            Some((_, expires, _)) if *expires > self.now_seconds => KeyTtl::Expires(expires - self.now_seconds),
            Some(_) => {
                self.keys.remove(&fingerprint(key));
                self.add_to_counter(Counter::Expired, 1.0);
                KeyTtl::Absent
            }
            None => KeyTtl::Absent,
        };
        self.add_to_counter(if key_ttl == KeyTtl::Absent { Counter::Misses } else { Counter::Hits }, 1.0);
        key_ttl
    }

    pub fn get(&mut self, client: &str, key: &str) -> bool {
        self.run_command(client, &["GET", key]);
        let is_hit = self.look_up_key(key) != KeyTtl::Absent;
        if let Some(miss_counts) = self.miss_events.as_mut().filter(|_| !is_hit) {
            miss_counts.add_key(key.as_bytes());
        }
        is_hit
    }

    pub fn run_lookup_command(&mut self, client: &str, command: &str, key: &str) {
        self.run_command(client, &[command, key]);
        self.look_up_key(key);
    }

    pub fn set(&mut self, client: &str, key: &str, value: &str, ttl: f64) {
        self.run_command(client, &["SET", key, value, "PX", &format!("{:.0}", 1000.0 * ttl)]);
        self.add_to_counter(Counter::ValueCalls, 1.0);
        self.keys.insert(fingerprint(key), (key.to_owned(), self.now_seconds + ttl, value == NULL));
        self.written.push_back(fingerprint(key));
        while self.keys.len() > self.capacity {
            let evicted = self.keys.remove(&self.written.pop_front().unwrap());
            self.add_to_counter(Counter::Evicted, f64::from(evicted.is_some()));
        }
    }

    pub fn delete(&mut self, client: &str, key: &str) {
        self.run_command(client, &["DEL", key]);
        self.add_to_counter(Counter::DeleteCalls, 1.0);
        self.keys.remove(&fingerprint(key));
    }

    pub fn expire(&mut self, key_prefix: &str, mut ttl: impl FnMut() -> f64) {
        self.keys
            .values_mut()
            .filter(|(name, ..)| name.starts_with(key_prefix))
            .for_each(|(_, expires, _)| *expires = self.now_seconds + ttl());
    }

    pub fn remove_expired_keys(&mut self) {
        let before = self.keys.len();
        self.keys.retain(|_, (_, expires, _)| !self.has_active_expiry || *expires > self.now_seconds);
        self.add_to_counter(Counter::Expired, (before - self.keys.len()) as f64);
    }

    pub fn digest_capture(&mut self, mut access_counts: AccessCounts, max_probes: usize) -> Capture {
        let probes = access_counts.select_probes(max_probes);
        for &index in &probes {
            let stored = self.keys.get(&fingerprint(str::from_utf8(access_counts.get_key(index).name()).unwrap()));
            access_counts.set_key_state(
                index,
                stored.map_or(
                    KeyState::Absent,
                    |(_, _, is_null)| if *is_null { KeyState::Placeholder } else { KeyState::Value },
                ),
            );
        }
        Capture {
            probe_count: probes.len() as f64,
            ..access_counts.into_capture(&mut self.grouper, &ClientNames::default())
        }
    }

    pub fn poll(&mut self, plan: &Plan, capture: Option<Capture>) -> Poll {
        let sample = Sample { keys: Some(self.keys.len() as f64), ..self.sample.clone() };
        let watched = plan
            .ttl_probe_keys
            .iter()
            .map(|key| (key.clone(), self.look_up_key(str::from_utf8(key.name()).unwrap())))
            .collect();
        let mut poll = Poll { sample: sample.clone(), capture, key_ttls: watched, ..Poll::default() };
        if plan.key_scan.key_count > 0 {
            self.scan_keys(plan).add_to_poll(&mut poll);
        }
        let get_counter_delta = |counter| self.sample.counters[counter].unwrap() - sample.counters[counter].unwrap();
        (self.sample.own_hits, self.sample.own_misses) =
            (get_counter_delta(Counter::Hits), get_counter_delta(Counter::Misses));
        let exists = |key: &&Key| self.keys.contains_key(&fingerprint(str::from_utf8(key.name()).unwrap()));
        let filled_keys = plan.recheck_keys.iter().filter(exists).cloned().collect();
        let miss_sample = self.miss_events.take().map(|miss_counts| miss_counts.into_sample(&mut self.grouper));
        Poll { filled_keys, miss_sample, ..poll }
    }

    /// Returns the next keys in hash order, with the results of their probes.
    fn scan_keys(&mut self, plan: &Plan) -> ScanBatch {
        let entries =
            self.keys.range(self.cursor..).chain(&self.keys).take(plan.key_scan.key_count.min(self.keys.len()));
        let entries: Vec<_> = entries.map(|(hash, (name, _, is_null))| (*hash, name.clone(), *is_null)).collect();
        let prefixes = self.grouper.group(entries.iter().map(|(_, name, _)| name.as_bytes()));
        let keys = entries.iter().map(|(_, name, _)| Key::new(0, name.as_bytes()));
        let scan = KeyScan { databases: vec![(0, self.keys.len() as f64)], ..KeyScan::default() };
        let mut batch = ScanBatch::new(scan, keys.zip(prefixes), plan.into());
        for (scanned, (hash, name, is_null)) in batch.keys.iter_mut().zip(entries) {
            self.cursor = hash + 1;
            scanned.ttl = scanned.should_probe_ttl.then(|| self.look_up_key(&name));
            scanned.bytes = scanned.should_probe_size.then_some(if is_null { 60.0 } else { 200.0 });
        }
        batch
    }
}
