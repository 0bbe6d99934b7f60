//! The CPU time of INFO parsing and the engine for a large fleet, in one process and in virtual time:
//! `cargo bench --bench simulated_fleet -- [NODES]`. It excludes sockets, history, scrapes and the parsing of captures.
//!
//! The floor is splitting the same replies into lines. It fails unless exactly the flooded nodes get an alert.

#[path = "year/node.rs"]
pub mod node;

use std::collections::BTreeSet;
use std::hint::black_box;
use std::io::Write;
use std::ops::Range;
use std::time::Duration;

use cachewarden::collect::info::{self, Replies};
use cachewarden::config::SettingsSources;
use cachewarden::engine::learning::BaselineCommand;
use cachewarden::engine::{CacheSetup, Engine, Input, Probing};
use cachewarden::model::{Counter, Now, Reading, Sample, Time};
use fastrand::Rng;
use nix::time::ClockId;
use peak_alloc::PeakAlloc;

use node::{Fault, Node};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const START: Time = Time::from_millis(1_800_000_000_000);
const INFO_FIXTURE: &str = include_str!("../tests/fixtures/info/redis-7.0.15-standalone-master.info");
const WARM_UP_END: u32 = 120;
const QUIET_END: u32 = 180;
const FLOOD_END: u32 = 240;
const NODES_PER_FLOOD: usize = 100;
/// The nodes that are timed together, which amortizes the clock reads.
const BATCH_SIZE: usize = 50;

/// The INFO fields that change between polls.
fn list_variable_fields(sample: &Sample) -> [(&'static str, Option<f64>); 8] {
    [
        ("keyspace_hits", sample.counters[Counter::Hits].map(f64::floor)),
        ("keyspace_misses", sample.counters[Counter::Misses].map(f64::floor)),
        ("total_commands_processed", sample.counters[Counter::Commands].map(f64::floor)),
        ("total_net_input_bytes", sample.counters[Counter::InputBytes].map(f64::floor)),
        ("expired_keys", sample.counters[Counter::Expired].map(f64::floor)),
        ("used_cpu_user_main_thread", sample.counters[Counter::CpuSeconds]),
        ("connected_clients", sample.clients.map(f64::floor)),
        ("used_memory", sample.used_memory.map(f64::floor)),
    ]
}

/// The lines of `INFO_FIXTURE` that `format_replies` does not write.
fn format_constant_fields() -> String {
    let variable_names = list_variable_fields(&Sample::default()).map(|(name, _)| name);
    let is_constant = |line: &&str| {
        let name = line.split(':').next().unwrap_or_default();
        !variable_names.contains(&name)
            && !["cmdstat_", "db", "maxmemory", "uptime_in_seconds"].iter().any(|prefix| name.starts_with(prefix))
    };
    let lines =
        INFO_FIXTURE.lines().filter(is_constant).chain(["maxmemory:1000000000", "maxmemory_policy:allkeys-lru"]);
    lines.flat_map(|line| [line, "\r\n"]).collect()
}

fn format_replies(constant_fields: &str, sample: &Sample, second: u32) -> Replies {
    let mut info = constant_fields.as_bytes().to_vec();
    for (name, value) in list_variable_fields(sample) {
        write!(info, "{name}:{}\r\n", value.unwrap()).unwrap();
    }
    write!(info, "uptime_in_seconds:{}\r\ndb0:keys=100000,expires=100000,avg_ttl=10000000\r\n", 86_400 + second)
        .unwrap();
    let [calls, seconds] = [Counter::Calls, Counter::CallSeconds].map(|counter| sample.counters[counter].unwrap());
    let command_stats = format!("cmdstat_get:calls={calls:.0},usec={:.0},usec_per_call=2.00\r\n", 1e6 * seconds);
    Replies { info, command_stats: command_stats.into_bytes(), ..Replies::default() }
}

fn get_now(second: u32) -> Now {
    Now { time: START.add_seconds(second.into()), monotonic_seconds: second.into() }
}

/// Each is a sum of CPU seconds.
#[derive(Default)]
struct Timings {
    floor: f64,
    parsing: f64,
    engine: f64,
}

fn add_cpu_seconds(total: &mut f64, operation: impl FnOnce()) {
    let get_cpu_time = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
    let start_time = get_cpu_time();
    operation();
    *total += (get_cpu_time() - start_time).as_secs_f64();
}

struct Simulation {
    engine: Engine,
    nodes: Vec<Node>,
    constant_fields: String,
}

impl Simulation {
    fn start(node_count: u32) -> Self {
        let mut engine = Engine::new(SettingsSources::default().load().unwrap().rules);
        let nodes: Vec<_> = (0..node_count).map(|number| Node::new(number, Rng::with_seed(number.into()))).collect();
        let probing = Probing { capture: true, key_sample: true, survey: false };
        let build_setup =
            |Node { id, .. }: &Node| CacheSetup { name: id.cache.clone(), nodes: vec![id.address.clone()], probing };
        engine.step(get_now(0), Input::Watch(nodes.iter().map(build_setup).collect()));
        for node in engine.list_nodes_to_restore() {
            engine.step(get_now(0), Input::Learn(BaselineCommand::Restore(node, None)));
        }
        Self { engine, nodes, constant_fields: format_constant_fields() }
    }

    fn poll_nodes(&mut self, second: u32, timings: &mut Timings) {
        for nodes in self.nodes.chunks_mut(BATCH_SIZE) {
            let poll_node = |node: &mut Node| {
                let Reading::Poll(poll) = node.poll(second.into()) else { unreachable!("no outage is injected") };
                (format_replies(&self.constant_fields, &poll.sample, second), poll)
            };
            let (replies, mut polls): (Vec<_>, Vec<_>) = nodes.iter_mut().map(poll_node).unzip();
            add_cpu_seconds(&mut timings.floor, || {
                for text in replies.iter().flat_map(|replies| [&replies.info, &replies.command_stats]) {
                    memchr::memchr_iter(b'\n', text).for_each(|index| _ = black_box(index));
                }
            });
            add_cpu_seconds(&mut timings.parsing, || {
                for (poll, replies) in polls.iter_mut().zip(&replies) {
                    let round_trip = poll.sample.round_trip;
                    poll.sample = info::parse_sample(replies);
                    poll.sample.round_trip = round_trip;
                }
            });
            add_cpu_seconds(&mut timings.engine, || {
                for (node, poll) in nodes.iter_mut().zip(polls) {
                    node.plan =
                        self.engine.step(get_now(second), Input::Reading(node.id.clone(), Reading::Poll(poll))).plan;
                }
            });
        }
    }

    /// Prints a table row, and returns the caches that have an alert at the end.
    fn run_phase(&mut self, name: &str, seconds: Range<u32>) -> BTreeSet<String> {
        let (mut timings, duration, node_count) = (Timings::default(), seconds.len() as f64, self.nodes.len());
        seconds.for_each(|second| self.poll_nodes(second, &mut timings));
        let total = timings.parsing + timings.engine;
        let [floor, parsing, engine] = [timings.floor, timings.parsing, timings.engine]
            .map(|seconds| 1e6 * seconds / duration / node_count as f64);
        println!(
            "| {node_count} | {name} | {floor:.2} | {parsing:.2} | {engine:.2} | {:.1}x | {:.1}% | {:.0} |",
            total / timings.floor,
            100.0 * total / duration,
            HEAP.current_usage_as_mb()
        );
        let alerts = self.engine.list_open_incidents().filter(|incident| incident.severity.is_paging());
        alerts.map(|incident| incident.cache.clone()).collect()
    }
}

fn main() {
    let node_count: u32 = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(10_000);
    println!("| Nodes | Phase | Floor, µs a poll | INFO, µs | Engine, µs | Over the floor | Of a core | Heap, MiB |");
    println!("|---|---|---|---|---|---|---|---|");
    for node_count in [node_count.div_ceil(10), node_count] {
        let mut simulation = Simulation::start(node_count);
        simulation.run_phase("Warm-up", 0..WARM_UP_END);
        assert_eq!(simulation.run_phase("Quiet", WARM_UP_END..QUIET_END), BTreeSet::new());
        let mut flooded_caches = BTreeSet::new();
        for node in simulation.nodes.iter_mut().step_by(NODES_PER_FLOOD) {
            node.inject_fault(Fault::Flood, FLOOD_END.into());
            flooded_caches.insert(node.id.cache.to_string());
        }
        assert_eq!(simulation.run_phase("1% flooded", QUIET_END..FLOOD_END), flooded_caches);
    }
}
