//! The cost of monitoring a fleet of real nodes, compared with redis_exporter: `cargo bench --bench fleet -- [NODES]`.
//! Linux only.

#[path = "../tests/e2e/support/mod.rs"]
pub mod support;

use std::process::Command;
use std::time::{Duration, Instant};

use support::{Daemon, Process, Redis, Signal, allocate_port, fetch_url, wait_until};

const WARM_UP_SECONDS: u32 = 45;
const MEASUREMENT_SECONDS: u32 = 60;
const KEY_COUNT: u32 = 500;
const QUIET_READS_PER_SECOND: u32 = 20;
const MAX_BUSY_NODES: usize = 100;
/// A busy node gets `READS_PER_TICK` hits in each tick, and a flooded node as many misses in addition.
const TICKS_PER_SECOND: u32 = 20;
const READS_PER_TICK: u32 = 25;
/// The signals that have values on a primary without replicas, `maxmemory` or application reports.
const SEEDED_SIGNALS: &str =
    "reads miss_ratio null_ratio round_trip execution_time cpu evictions expiries clients threads errors";
const GZIP_HEADERS: [(&str, &str); 1] = [("Accept-Encoding", "gzip")];
const COMMANDS: &str = "hset h a 1|hget h a|hgetall h|lpush l 1|lrange l 0 1|rpop l|sadd s 1|smembers s|zadd z 1 a|zrange z 0 1|incr n|mget n|exists n|expire n 9000|del n";

struct Fleet {
    nodes: Vec<Redis>,
    clients: Vec<redis::Connection>,
}

impl Fleet {
    /// Each node holds 500 keys and has run 15 kinds of command.
    fn start(node_count: usize) -> Self {
        let nodes: Vec<Redis> = (0..node_count).map(|_| Redis::start(&["--hz", "1"])).collect();
        let (mut clients, mut pipeline): (Vec<_>, _) = (nodes.iter().map(Redis::connect).collect(), redis::pipe());
        for id in 0..KEY_COUNT {
            pipeline
                .cmd("SET")
                .arg(format!("item:{id}"))
                .arg(&[b'x'; 100][..])
                .arg("EX")
                .arg(fastrand::u32(7200..20_000));
        }
        for tokens in COMMANDS.split('|').map(|command| command.split(' ').collect::<Vec<_>>()) {
            pipeline.cmd(tokens[0]).arg(&tokens[1..]);
        }
        clients.iter_mut().for_each(|client| pipeline.exec(client).unwrap());
        Self { nodes, clients }
    }

    /// Sends 20 reads per second to each node from `first_index` on. Returns the servers' CPU seconds.
    fn run_traffic(&mut self, seconds: u32, first_index: usize, mut on_second: impl FnMut(u32)) -> f64 {
        let sum_cpu_seconds = |nodes: &[Redis]| nodes.iter().map(|node| node.process.get_cpu_seconds()).sum::<f64>();
        let (before, start_time) = (sum_cpu_seconds(&self.nodes), Instant::now());
        for second in 0..seconds {
            let reads = build_reads(QUIET_READS_PER_SECOND);
            self.clients[first_index..].iter_mut().for_each(|client| reads.exec(client).unwrap());
            on_second(second);
            std::thread::sleep(
                (start_time + Duration::from_secs((second + 1).into())).saturating_duration_since(Instant::now()),
            );
        }
        sum_cpu_seconds(&self.nodes) - before
    }

    /// Runs the traffic of `run_traffic`, and a higher rate on the first `busy_count` nodes. Returns the reads per
    /// second that each of those received.
    fn run_busy_traffic(&mut self, seconds: u32, busy_count: usize, is_flooded: bool) -> f64 {
        let (start_time, mut read_count) = (Instant::now(), 0);
        let (busy_clients, quiet_clients) = self.clients.split_at_mut(busy_count);
        for tick in 0..seconds * TICKS_PER_SECOND {
            let mut reads = build_reads(READS_PER_TICK);
            for _ in 0..if is_flooded { READS_PER_TICK } else { 0 } {
                reads.cmd("GET").arg(format!("item:{}", fastrand::u32(KEY_COUNT..)));
            }
            read_count += reads.len();
            busy_clients.iter_mut().for_each(|client| reads.exec(client).unwrap());
            let reads = build_reads(QUIET_READS_PER_SECOND);
            let due_clients = quiet_clients.iter_mut().skip((tick % TICKS_PER_SECOND) as usize);
            due_clients.step_by(TICKS_PER_SECOND as usize).for_each(|client| reads.exec(client).unwrap());
            let tick_end = start_time + Duration::from_secs((tick + 1).into()) / TICKS_PER_SECOND;
            std::thread::sleep(tick_end.saturating_duration_since(Instant::now()));
        }
        read_count as f64 / start_time.elapsed().as_secs_f64()
    }
}

/// Returns `count` reads of random existing keys.
fn build_reads(count: u32) -> redis::Pipeline {
    let mut reads = redis::pipe();
    (0..count).for_each(|_| _ = reads.cmd("GET").arg(format!("item:{}", fastrand::u32(..KEY_COUNT))));
    reads
}

/// Prints the daemon's CPU with busy nodes, then with flooded ones. `quiet_cpu` is its µs per quiet node and second.
fn measure_busy_nodes(fleet: &mut Fleet, daemon: &Daemon, quiet_cpu: f64) {
    let node_count = fleet.nodes.len();
    let busy_count = node_count.min(MAX_BUSY_NODES);
    // A flood has no warm-up, because its diagnosis is part of the cost.
    fleet.run_busy_traffic(WARM_UP_SECONDS, busy_count, false);
    for (label, is_flooded) in [("busy", false), ("flooded", true)] {
        let (mut core_share, mut read_rate) = (0.0, 0.0);
        let (polls, seconds) = measure_min_polls(daemon, 0, || {
            let (before, start_time) = (daemon.process.get_cpu_seconds(), Instant::now());
            read_rate = fleet.run_busy_traffic(MEASUREMENT_SECONDS, busy_count, is_flooded);
            core_share = (daemon.process.get_cpu_seconds() - before) / start_time.elapsed().as_secs_f64();
        });
        let cpu = (1e6 * core_share - quiet_cpu * (node_count - busy_count) as f64) / busy_count as f64;
        let open_incidents = daemon.get_json("incidents?state=open&kind=penetration&limit=1");
        println!(
            "with {busy_count} {label} at {read_rate:.0} reads a second: {:.1}% of a core without scrapes, {cpu:.0} µs per \
             {label} node and second ({:.1}x a quiet one), at least {polls} polls in {seconds:.1} s, {} open penetrations, \
             peak memory {:.0} MiB",
            100.0 * core_share,
            cpu / quiet_cpu,
            open_incidents["open"],
            daemon.process.get_peak_mebibytes()
        );
    }
}

/// Returns the exporter's and the servers' CPU microseconds for one scrape of one node.
fn measure_exporter(fleet: &Fleet) -> (f64, f64) {
    let (listen, mut command) = (format!("127.0.0.1:{}", allocate_port()), Command::new("prometheus-redis-exporter"));
    let exporter = Process::spawn(
        command.args(["--redis.addr=", "--web.listen-address", &listen]),
        &fleet.nodes[0].directory.path().join("exporter.log"),
    );
    let scrape_metrics =
        |node: &Redis| fetch_url("GET", &format!("http://{listen}/scrape?target={}", node.url()), &GZIP_HEADERS, "");
    wait_until("the exporter", || scrape_metrics(&fleet.nodes[0]));
    let get_cpu_times =
        || (exporter.get_cpu_seconds(), fleet.nodes.iter().map(|node| node.process.get_cpu_seconds()).sum::<f64>());
    let before = get_cpu_times();
    let scrapes = fleet.nodes.iter().cycle().take(2000).filter_map(scrape_metrics).count() as f64;
    let after = get_cpu_times();
    (1e6 * (after.0 - before.0) / scrapes, 1e6 * (after.1 - before.1) / scrapes)
}

/// Returns each node's value of the family `name`, in settings order.
fn get_metric_values(daemon: &Daemon, name: &str) -> Vec<f64> {
    let exposition = daemon.get_metrics();
    exposition
        .lines()
        .filter(|line| line.starts_with(&format!("{name}{{")))
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect()
}

/// Returns the minimum poll count among the nodes from `first_index` on during `operation`, and the elapsed seconds.
fn measure_min_polls(daemon: &Daemon, first_index: usize, operation: impl FnOnce()) -> (f64, f64) {
    let (before, start_time) = (get_metric_values(daemon, "cachewarden_polls_total"), Instant::now());
    operation();
    let (seconds, after) = (start_time.elapsed().as_secs_f64(), get_metric_values(daemon, "cachewarden_polls_total"));
    (
        after.iter().zip(before).skip(first_index).map(|(after, before)| after - before).fold(f64::INFINITY, f64::min),
        seconds,
    )
}

/// Seeds every signal of every node with two weeks of history, and restarts the daemon, which then loads it.
fn restart_with_baselines(fleet: &Fleet, daemon: &mut Daemon) {
    let now_seconds = cachewarden::clock::now().time.as_seconds();
    let points: Vec<_> = (0..15 * 48).map(|index| (now_seconds - 1800.0 * f64::from(index), 0.01)).collect();
    for (index, node) in fleet.nodes.iter().enumerate() {
        for signal in SEEDED_SIGNALS.split(' ') {
            let (cache, node) = (format!("cache-{index:05}"), node.url().replace("redis://", ""));
            let history = serde_json::json!({ "cache": cache, "node": node, "signal": signal, "points": points });
            let (status, response) = daemon.call_api("POST", "baselines", history);
            assert!(status == 200 && response["days"].as_u64() >= Some(14), "{response}");
        }
    }
    daemon.stop();
    daemon.restart();
}

fn main() {
    let node_count: usize = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1000);
    rlimit::increase_nofile_limit(1 << 20).unwrap();
    let mut fleet = Fleet::start(node_count);
    let to_micros_per_poll =
        |cpu_seconds: f64, seconds: u32| 1e6 * cpu_seconds / f64::from(seconds) / node_count as f64;
    let idle_load = to_micros_per_poll(fleet.run_traffic(15, 0, |_| {}), 15);
    let (exporter_cpu, exporter_load) = measure_exporter(&fleet);
    println!(
        "redis_exporter, per node and scrape: {exporter_cpu:.0} µs of its own CPU, {exporter_load:.0} µs of Redis's"
    );

    let settings = fleet
        .nodes
        .iter()
        .enumerate()
        .map(|(index, node)| format!("[[cache]]\nname = \"cache-{index:05}\"\nurl = \"{}\"\n", node.url()));
    let mut daemon = Daemon::start(&settings.collect::<String>());
    restart_with_baselines(&fleet, &mut daemon);
    let scrape_metrics =
        || assert_eq!(fetch_url("GET", &format!("{}/metrics", daemon.url), &GZIP_HEADERS, "").unwrap().0, 200);
    fleet.run_traffic(WARM_UP_SECONDS, 0, |_| {});
    let (mut cpu, mut load, mut scrape_seconds) = (0.0, 0.0, 0.0);
    let (polls, seconds) = measure_min_polls(&daemon, 0, || {
        let before = daemon.process.get_cpu_seconds();
        let server_seconds = fleet.run_traffic(MEASUREMENT_SECONDS, 0, |second| {
            if second % 15 == 0 {
                let before = daemon.process.get_cpu_seconds();
                scrape_metrics();
                scrape_seconds += (daemon.process.get_cpu_seconds() - before) / f64::from(MEASUREMENT_SECONDS / 15);
            }
        });
        (cpu, load) = (
            to_micros_per_poll(daemon.process.get_cpu_seconds() - before, MEASUREMENT_SECONDS),
            to_micros_per_poll(server_seconds, MEASUREMENT_SECONDS) - idle_load,
        );
    });
    println!("cachewarden, per node and second:    {cpu:.0} µs of its own CPU, {load:.0} µs of Redis's");
    println!("that is {:.1}x less CPU, and {:.2}x the load on Redis", exporter_cpu / cpu, load / exporter_load);
    println!(
        "{node_count} nodes: {:.1}% of a core, and at least {polls} polls each in {seconds:.1} s",
        cpu * node_count as f64 / 1e4
    );
    println!("a gzipped scrape of all: {:.0} ms of CPU, with the polls that ran meanwhile", 1e3 * scrape_seconds);

    let suspended_count = node_count / 10;
    fleet.nodes[..suspended_count].iter().for_each(|node| node.process.send_signal(Signal::SIGSTOP));
    let (polls, seconds) =
        measure_min_polls(&daemon, suspended_count, || _ = fleet.run_traffic(20, suspended_count, |_| {}));
    let up = get_metric_values(&daemon, "redis_up");
    let count_equal = |nodes: &[f64], value: f64| nodes.iter().filter(|up| **up == value).count();
    let (down, up) = (count_equal(&up[..suspended_count], 0.0), count_equal(&up[suspended_count..], 1.0));
    println!(
        "with {suspended_count} suspended: {down} report redis_up 0, and {up} others got at least {polls} polls in {seconds:.1} s"
    );
    println!("peak memory: {:.0} MiB", daemon.process.get_peak_mebibytes());

    fleet.nodes[..suspended_count].iter().for_each(|node| node.process.send_signal(Signal::SIGCONT));
    fleet.run_traffic(20, 0, |_| {});
    let (before, start_time) = (daemon.process.get_cpu_seconds(), Instant::now());
    fleet.run_traffic(20, 0, |_| {});
    let core_share = (daemon.process.get_cpu_seconds() - before) / start_time.elapsed().as_secs_f64();
    println!("with all quiet: {:.1}% of a core without scrapes", 100.0 * core_share);
    measure_busy_nodes(&mut fleet, &daemon, 1e6 * core_share / node_count as f64);
}
