//! A server with millions of keys that are computed and not stored, polled by the engine in virtual time.

use cachewarden_engine::learning::BaselineCommand;
use cachewarden_engine::view::{KeysView, PrefixView};
use cachewarden_engine::{CacheSetup, Engine, Input, Probing};
use cachewarden_model::{
    Capture, Change, Counter, Fault, FaultCause, Flow, Key, KeyScan, KeyTtl, Now, Outcomes, Plan, Poll, Prefix,
    Reading, Rules, Sample, ScanBatch, Source, Time,
};
use fastrand::Rng;

use super::server::Server;
use super::simulation::create_node_id;

const STARTUP_BYTES: f64 = 1e6;

/// The keys of one prefix in one database.
#[derive(Clone)]
pub struct Population {
    pub prefix: Prefix,
    pub db: u32,
    pub key_count: f64,
    pub mean_bytes: f64,
    /// The standard deviation of the logarithm of a size.
    pub log_deviation: f64,
    /// The remaining TTL is uniform in this range.
    pub ttl_range: Option<(f64, f64)>,
}

impl Population {
    pub fn new(prefix: &str, key_count: f64, mean_bytes: f64) -> Self {
        Self { prefix: prefix.into(), db: 0, key_count, mean_bytes, log_deviation: 0.0, ttl_range: None }
    }

    pub fn get_bytes(&self) -> f64 {
        self.key_count * self.mean_bytes
    }

    fn draw_size(&self, random: &mut Rng) -> f64 {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        self.mean_bytes * (self.log_deviation * normal - 0.5 * self.log_deviation.powi(2)).exp()
    }
}

pub struct KeyspaceServer {
    pub populations: Vec<Population>,
    pub sample: Sample,
    pub read_rate: f64,
    pub is_down: bool,
    /// If not empty, no capture succeeds.
    pub refused_sources: Vec<Source>,
    /// The result of each capture, to which reads of `item:*` are added.
    pub capture: Capture,
    pub now_seconds: f64,
    pub poll_interval_seconds: f64,
    pub changes: Vec<(f64, Change)>,
    /// The numbers of commands on keys, and of the PTTL calls among them.
    pub key_command_count: usize,
    pub ttl_probe_count: usize,
    pub engine: Engine,
    plan: Plan,
    /// The previous poll's SCAN, with the population of each key.
    pending_batch: Option<(ScanBatch, Vec<Population>)>,
    next_key_id: u64,
    random: Rng,
}

impl KeyspaceServer {
    pub fn new(seed: u64, read_rate: f64, populations: Vec<Population>) -> Self {
        let mut server = Self {
            populations,
            sample: Server::new().sample,
            read_rate,
            is_down: false,
            refused_sources: Vec::new(),
            capture: Capture::default(),
            now_seconds: 0.0,
            poll_interval_seconds: 1.0,
            changes: Vec::new(),
            key_command_count: 0,
            ttl_probe_count: 0,
            engine: Engine::new(Rules::default()),
            plan: Plan::default(),
            pending_batch: None,
            next_key_id: 0,
            random: Rng::with_seed(seed),
        };
        server.restart_daemon();
        server
    }

    /// Replaces the engine, keeping only its learned state.
    pub fn restart_daemon(&mut self) {
        let learned_state = self.engine.export_learned_state(&create_node_id());
        let (node, probing) = (create_node_id(), Probing { capture: true, key_sample: true, survey: false });
        let setup = CacheSetup { name: node.cache, nodes: vec![node.address], probing };
        self.engine = Engine::new(Rules::default());
        self.engine.step(self.get_now(), Input::Watch(vec![setup]));
        self.engine.step(self.get_now(), Input::Learn(BaselineCommand::Restore(create_node_id(), learned_state)));
    }

    pub fn get_now(&self) -> Now {
        Time::from_millis(1_800_000_000_000).add_seconds(self.now_seconds).into()
    }

    pub fn get_view(&self) -> KeysView {
        self.engine.get_keys_view(self.get_now(), create_node_id()).unwrap()
    }

    pub fn find_prefix(&self, prefix: &str) -> Option<PrefixView> {
        self.get_view().prefixes.into_iter().find(|view| *view.prefix == *prefix)
    }

    pub fn run(&mut self, seconds: f64) -> &mut Self {
        self.run_with(seconds, |_| {})
    }

    /// Calls `update` before each poll.
    pub fn run_with(&mut self, seconds: f64, mut update: impl FnMut(&mut Self)) -> &mut Self {
        for _ in 0..(seconds / self.poll_interval_seconds) as usize {
            self.now_seconds += self.poll_interval_seconds;
            update(self);
            let reading = match self.is_down {
                true => Reading::Fault(Fault::new(FaultCause::Closed, "")),
                false => Reading::Poll(Box::new(self.create_poll())),
            };
            let output = self.engine.step(self.get_now(), Input::Reading(create_node_id(), reading));
            self.changes.extend(output.changes.into_iter().map(|change| (self.now_seconds, change)));
            self.plan = output.plan;
        }
        self
    }

    fn sum_populations(&self, get_amount: impl Fn(&Population) -> f64) -> f64 {
        self.populations.iter().map(get_amount).sum::<f64>().round()
    }

    fn create_poll(&mut self) -> Poll {
        let read_count = self.read_rate * self.poll_interval_seconds;
        for (counter, amount) in [(Counter::Hits, 1.0), (Counter::Commands, 1.0), (Counter::InputBytes, 30.0)] {
            self.sample.counters.add(counter, amount * read_count);
        }
        let key_count = self.sum_populations(|population| population.key_count);
        let expiring_count =
            self.sum_populations(|population| population.ttl_range.map_or(0.0, |_| population.key_count));
        (self.sample.keys, self.sample.expiring_keys) = (Some(key_count), Some(expiring_count));
        let table_bytes = 13.0 * key_count + 37.0 * expiring_count;
        self.sample.used_memory = Some(STARTUP_BYTES + table_bytes + self.sum_populations(Population::get_bytes));
        let mut poll =
            Poll { sample: self.sample.clone(), refused_sources: self.refused_sources.clone(), ..Poll::default() };
        poll.capture = self.plan.capture.filter(|_| self.refused_sources.is_empty()).map(|plan| {
            let reads = self.read_rate * plan.window.as_secs_f64();
            let mut capture = Capture { line_count: reads, probe_count: reads.min(400.0), ..self.capture.clone() };
            let outcomes = Outcomes { reads, ..Outcomes::default() };
            capture.flows.push(Flow { prefix: "item:*".into(), outcomes, ..Flow::default() });
            capture
        });
        for key in &self.plan.key_scan.big_keys {
            let population =
                self.populations.iter().find(|population| key.name().starts_with(population.prefix.as_bytes()));
            poll.big_key_sizes.push((key.clone(), population.map(|population| population.mean_bytes)));
        }
        self.key_command_count += poll.big_key_sizes.len();
        self.probe_pending_batch(&mut poll);
        if self.plan.key_scan.key_count > 0 {
            self.scan_keys();
        }
        poll
    }

    fn probe_pending_batch(&mut self, poll: &mut Poll) {
        let Some((mut batch, populations)) = self.pending_batch.take() else { return };
        for (scanned, population) in batch.keys.iter_mut().zip(populations) {
            let draw_ttl = |(min, max): (f64, f64)| KeyTtl::Expires(min + (max - min) * self.random.f64());
            scanned.ttl = scanned.should_probe_ttl.then(|| population.ttl_range.map_or(KeyTtl::Persistent, draw_ttl));
            scanned.bytes = scanned.should_probe_size.then(|| population.draw_size(&mut self.random));
            self.ttl_probe_count += usize::from(scanned.should_probe_ttl);
            self.key_command_count += usize::from(scanned.should_probe_size);
        }
        batch.add_to_poll(poll);
    }

    /// Draws keys with replacement, which is what SCAN amounts to in a large database.
    fn scan_keys(&mut self) {
        self.key_command_count += 1;
        let count_keys = |db| self.sum_populations(|population| f64::from(population.db == db) * population.key_count);
        let databases: Vec<_> = (0..16).map(|db| (db, count_keys(db))).filter(|(_, count)| *count > 0.0).collect();
        let planned = databases.iter().find(|(db, _)| Some(*db) == self.plan.key_scan.db);
        let Some(&(db, key_count)) = planned.or(databases.first()) else { return };
        let (mut keys, mut populations) = (Vec::new(), Vec::new());
        for _ in 0..self.plan.key_scan.key_count.min(key_count as usize) {
            let mut remaining_count = key_count * self.random.f64();
            let Some(population) =
                self.populations.iter().filter(|population| population.db == db).find(|population| {
                    remaining_count -= population.key_count;
                    remaining_count < 0.0
                })
            else {
                continue;
            };
            self.next_key_id += 1;
            let key = Key::new(db, format!("{}{}", population.prefix, self.next_key_id).as_bytes());
            keys.push((key, population.prefix.clone()));
            populations.push(population.clone());
        }
        let scan = KeyScan { db, databases, overhead_bytes: Some(STARTUP_BYTES), ..KeyScan::default() };
        self.pending_batch = Some((ScanBatch::new(scan, keys.into_iter(), (&self.plan).into()), populations));
    }
}
