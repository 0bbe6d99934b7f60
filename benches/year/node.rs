//! A synthetic node whose prefixes, clients, keys and visitors keep changing.

use std::f64::consts::TAU;
use std::net::Ipv4Addr;

use cachewarden::model::protection::{IpNetwork, Visit};
use cachewarden::model::{
    Capture, Client, Counter, FaultCause, Flow, HotKey, Key, KeyScan, KeyTtl, NodeId, Outcomes, Plan, Poll, Prefix,
    Reading, Sample, ScanBatch,
};
use fastrand::Rng;

const ATTACKER_COUNT: u32 = 150;
const NULLS_PER_ATTACKER: u32 = 20;
const KEY_COUNT: f64 = 1e5;
const MISS_RATIO: f64 = 0.03;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Outage,
    Flood,
}

pub struct Node {
    pub id: NodeId,
    pub plan: Plan,
    sample: Sample,
    last_poll_seconds: Option<f64>,
    fault: Option<(Fault, f64)>,
    first_attacker: u32,
    random: Rng,
}

impl Node {
    pub fn new(number: u32, random: Rng) -> Self {
        let id = NodeId { cache: format!("cache-{number}").into(), address: format!("node-{number}:6379").into() };
        let mut sample =
            Sample { run_id_hash: Some(1), keys: Some(KEY_COUNT), max_memory: Some(1e9), ..Sample::default() };
        <Counter as strum::VariantArray>::VARIANTS.iter().for_each(|counter| sample.counters.add(*counter, 0.0));
        Self { id, plan: Plan::default(), sample, last_poll_seconds: None, fault: None, first_attacker: 0, random }
    }

    pub fn inject_fault(&mut self, fault: Fault, end_seconds: f64) {
        (self.fault, self.first_attacker) = (Some((fault, end_seconds)), self.random.u32(11 << 24..99 << 24));
    }

    pub fn get_active_fault(&self, now_seconds: f64) -> Option<Fault> {
        self.fault.filter(|(_, end_seconds)| now_seconds < *end_seconds).map(|(fault, _)| fault)
    }

    pub fn poll(&mut self, now_seconds: f64) -> Reading {
        let seconds = now_seconds - self.last_poll_seconds.replace(now_seconds).unwrap_or(now_seconds);
        let flood = match self.get_active_fault(now_seconds) {
            Some(Fault::Outage) => return Reading::Fault(cachewarden::model::Fault::new(FaultCause::Refused, "")),
            Some(Fault::Flood) => f64::from(ATTACKER_COUNT * NULLS_PER_ATTACKER),
            None => 0.0,
        };
        let mut add_noise = |mean: f64| mean * (0.9 + 0.2 * self.random.f64());
        let reads = add_noise(120.0 + 50.0 * (TAU * now_seconds / 86_400.0).sin());
        let (misses, total_reads) = (add_noise(MISS_RATIO * reads), reads + flood);
        let rates = [
            (Counter::Hits, reads - misses),
            (Counter::Misses, misses + flood),
            (Counter::Commands, total_reads),
            (Counter::Calls, total_reads),
            (Counter::InputBytes, 40.0 * total_reads),
            (Counter::CallSeconds, add_noise(2e-6 * total_reads)),
            (Counter::CpuSeconds, add_noise(0.002 + 1e-5 * total_reads)),
            (Counter::Expired, add_noise(2.0)),
        ];
        rates.into_iter().for_each(|(counter, rate)| self.sample.counters.add(counter, rate * seconds));
        self.sample.round_trip = add_noise(0.000_3);
        (self.sample.clients, self.sample.used_memory) = (Some(add_noise(40.0)), Some(add_noise(4e8)));
        let day = (now_seconds / 86_400.0) as u32;
        let capture = self.plan.capture.map(|plan| self.build_capture(day, plan.window.as_secs_f64(), reads, flood));
        let mut poll = Poll { sample: self.sample.clone(), capture, ..Poll::default() };
        if self.plan.key_scan.key_count > 0 {
            self.scan_keys(day).add_to_poll(&mut poll);
        }
        Reading::Poll(Box::new(poll))
    }

    /// Returns the planned number of random keys, with the results of their probes. A tenth are of the day's release.
    fn scan_keys(&mut self, day: u32) -> ScanBatch {
        let prefixes: [Prefix; 2] = ["item:*".into(), format!("page:v{day}:*").into()];
        let draw_key = |_| {
            let id = self.random.u64(..);
            (Key::new(0, &id.to_le_bytes()), prefixes[usize::from(id.is_multiple_of(10))].clone())
        };
        let scan = KeyScan { databases: vec![(0, KEY_COUNT)], ..KeyScan::default() };
        let mut batch = ScanBatch::new(scan, (0..self.plan.key_scan.key_count).map(draw_key), (&self.plan).into());
        for scanned in &mut batch.keys {
            scanned.ttl = scanned.should_probe_ttl.then(|| KeyTtl::Expires(20_000.0 * self.random.f64()));
            scanned.bytes = scanned.should_probe_size.then(|| 2000.0 + 4000.0 * self.random.f64());
        }
        batch
    }

    /// Each day simulates a new release, with a new prefix, hot key and client hosts.
    fn build_capture(&mut self, day: u32, seconds: f64, reads: f64, flood: f64) -> Capture {
        let mut build_flow = |prefix: &str, reads: f64, absent: f64| Flow {
            prefix: prefix.into(),
            client: Client { name: None, host: format!("web-{day}-{}", self.random.u8(..20)).into() },
            outcomes: Outcomes { reads, absent, ..Outcomes::default() }.scale_by(seconds),
            ..Flow::default()
        };
        let (release, half_reads) = (format!("page:v{day}:*"), reads / 2.0);
        let flows = vec![
            build_flow("item:*", half_reads + flood, MISS_RATIO * reads + flood),
            build_flow(&release, half_reads, 0.0),
        ];
        let label = format!("page:v{day}:home");
        let (key, outcomes) = (Key::new(0, label.as_bytes()), flows[1].outcomes.scale_by(0.1));
        let hot_keys =
            vec![HotKey { deleted_by: None, key, label: label.into(), prefix: release.into(), outcomes, writes: 0.0 }];
        Capture { flows, hot_keys, line_count: (reads + flood) * seconds, ..Capture::default() }
    }

    /// Returns the last second of the node's access log.
    pub fn generate_visits(&mut self, now_seconds: f64) -> Vec<Visit> {
        let build_visit = |address: u32, requests, nulls| Visit {
            visitor: IpNetwork::from_visitor(Ipv4Addr::from(address).into()),
            requests,
            nulls,
            ..Visit::default()
        };
        let attacker_count = if self.get_active_fault(now_seconds) == Some(Fault::Flood) { ATTACKER_COUNT } else { 0 };
        let flood = (0..attacker_count)
            .map(|index| build_visit(self.first_attacker + index, NULLS_PER_ATTACKER, NULLS_PER_ATTACKER));
        flood.chain([build_visit(self.random.u32(11 << 24..99 << 24), 100, 1)]).collect()
    }
}
