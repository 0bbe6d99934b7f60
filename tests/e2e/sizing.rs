//! `cachewarden size` and the daemon's miss-ratio curve.

use std::sync::mpsc;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Cluster, Daemon, Process, Redis, Signal, create_command, find_metric, run_command, wait_until};

/// Sends about 2,500 reads a second until it is dropped: uniform over `key_count` keys, with a fill after each miss.
fn start_traffic(redis: &Redis, key_count: u32) -> mpsc::Sender<()> {
    let (mut connection, (stop_sender, stop_receiver)) = (redis.connect(), mpsc::channel());
    std::thread::spawn(move || {
        while stop_receiver.recv_timeout(Duration::from_millis(40)) == Err(mpsc::RecvTimeoutError::Timeout) {
            let keys: Vec<_> = (0..100).map(|_| format!("item:{}", fastrand::u32(..key_count))).collect();
            let (mut reads, mut fills) = (redis::pipe(), redis::pipe());
            keys.iter().for_each(|key| _ = reads.get(key));
            let values: Vec<Option<Vec<u8>>> = reads.query(&mut connection).unwrap_or_default();
            for (key, _) in keys.iter().zip(values).filter(|(_, value)| value.is_none()) {
                fills.set(key, &[b'v'; 100][..]);
            }
            let _ = fills.exec(&mut connection);
        }
    });
    stop_sender
}

/// Starts a full LRU cache that holds about half of the keys that the traffic reads.
fn start_evicting_cache() -> (Redis, mpsc::Sender<()>) {
    const KEY_COUNT: u32 = 40_000;
    let redis = Redis::start(&["--maxmemory-policy", "allkeys-lru"]);
    let items: Vec<_> = (0..KEY_COUNT / 2).map(|number| (format!("item:{number}"), "v".repeat(100))).collect();
    items.chunks(200).for_each(|items| redis::cmd("MSET").arg(items).exec(&mut redis.connect()).unwrap());
    redis.call::<()>(&format!("CONFIG SET maxmemory {}", redis.get_stat("used_memory")));
    let traffic = start_traffic(&redis, KEY_COUNT);
    wait_until("every key to be replaced", || (redis.get_stat("evicted_keys") > 15_000.0).then_some(()));
    (redis, traffic)
}

fn get_miss_ratio_at(report: &Value, factor: f64) -> f64 {
    let memory_bytes = (factor * report["max_memory_bytes"].as_f64().unwrap()).round();
    let point = report["curve"].as_array().unwrap().iter().find(|point| point["memory_bytes"] == memory_bytes);
    point.unwrap_or_else(|| panic!("no point at {factor}x: {report:#}"))["miss_ratio"].as_f64().unwrap()
}

/// Under uniform reads, the hit ratio is proportional to the memory that holds keys.
#[track_caller]
fn assert_uniform_curve(report: &Value) {
    let [smaller, present, larger] = [0.75, 1.0, 1.25].map(|factor| get_miss_ratio_at(report, factor));
    let changes = [smaller - present, present - larger];
    assert!(
        // Client buffers and latency histograms take up to a quarter of this small cache.
        (0.42..0.65).contains(&present) && changes.iter().all(|change| (0.08..0.26).contains(change)),
        "{report:#}"
    );
}

#[test]
fn command_and_daemon_estimate_the_same_curve_without_disturbing_each_other() {
    let (redis, traffic) = start_evicting_cache();
    let mut daemon = Daemon::start(&format!("[[cache]]\nname = 'shop'\nurl = '{}'", redis.url()));
    daemon.wait_for_baseline();
    let log_path = daemon.resolve_path("size.json");
    let arguments = ["size", "--config", "cachewarden.toml", "--cache", "shop", "--for", "1h", "--json"];
    let mut command = Process::spawn(create_command().args(arguments).current_dir(&daemon.directory), &log_path);
    let mut hit_ratios = Vec::new();
    let initial_calls = redis.get_stat("cmdstat_object|idletime") + redis.get_stat("cmdstat_object");
    wait_until("5,000 idle times", || {
        hit_ratios.extend(find_metric(&daemon.get_metrics(), "cachewarden_hit_ratio", ""));
        std::thread::sleep(Duration::from_millis(500));
        let calls = redis.get_stat("cmdstat_object|idletime") + redis.get_stat("cmdstat_object");
        (calls > initial_calls + 5000.0).then_some(())
    });
    command.send_signal(Signal::SIGINT);
    assert!(command.0.wait().unwrap().success(), "{}", std::fs::read_to_string(&log_path).unwrap());
    let output: Value = serde_json::from_slice(&std::fs::read(&log_path).unwrap()).unwrap();
    let report = &output["nodes"][0];
    assert_uniform_curve(report);
    // The command's lookups would add 0.07 or more.
    let mean_hit_ratio = hit_ratios.iter().sum::<f64>() / hit_ratios.len() as f64;
    assert!((mean_hit_ratio + get_miss_ratio_at(report, 1.0) - 1.0).abs() < 0.03, "{hit_ratios:?}");

    let get_report = |daemon: &Daemon| daemon.get_json("sizing?cache=shop&target_hit_ratio=0.4")["nodes"][0].take();
    let report = wait_until("the daemon's curve", || {
        std::thread::sleep(Duration::from_millis(500));
        Some(get_report(&daemon)).filter(|report| report["status"] == "ready")
    });
    assert!(get_miss_ratio_at(&report, 0.75) > get_miss_ratio_at(&report, 1.25) + 0.1, "{report:#}");
    assert!(report["target"]["memory_bytes"].as_f64().unwrap() < report["max_memory_bytes"].as_f64().unwrap());
    assert_eq!(daemon.call_api("GET", "sizing?target_hit_ratio=97", Value::Null).0, 400);
    assert_eq!(daemon.call_api("GET", "sizing?cache=other", Value::Null).0, 404);

    daemon.stop();
    drop(traffic);
    daemon.restart();
    let restored_report = get_report(&daemon);
    assert_eq!(restored_report["status"], "ready");
    assert!(restored_report["observed_seconds"].as_f64() >= report["observed_seconds"].as_f64());
    let stored = std::fs::read(daemon.resolve_path("state/sizing.bin")).unwrap();
    assert!(memchr::memmem::find(&stored, b"item:").is_none());

    daemon.call_api("POST", "periods", serde_json::json!({"name": "sale", "duration": "1h"}));
    let (_, output) = run_command(&mut daemon.build_command(&["readiness", "sale"]));
    assert!(output.contains("After a cold start the database gets up to"), "{output}");
}

#[test]
fn command_prints_the_working_set_and_leaves_idle_times_unchanged() {
    let redis = Redis::start(&[]);
    let items: Vec<_> = (0..5000).map(|number| (format!("unread:{number}"), "v".repeat(1000))).collect();
    redis::cmd("MSET").arg(items).exec(&mut redis.connect()).unwrap();
    let _traffic = start_traffic(&redis, 300);
    let get_idle_seconds = |number| redis.call::<u64>(&format!("OBJECT IDLETIME unread:{number}"));
    wait_until("the keys to age", || (get_idle_seconds(0) >= 4).then_some(()));
    let (status, output) = run_command(create_command().args(["size", &redis.url(), "--for", "13s"]));
    assert!(status == 0 && output.contains("does not evict") && output.contains("would keep misses near"), "{output}");
    assert!(output.contains("MAXMEMORY") && output.contains(" now"), "{output}");
    assert!((0..100).all(|number| get_idle_seconds(number) >= 15));
    assert_eq!(redis.get_stat("db0"), 5300.0);
}

#[test]
fn command_says_why_it_has_no_curve() {
    let run_size = |url: &str, duration| run_command(create_command().args(["size", url, "--for", duration]));
    let redis = Redis::start(&["--maxmemory-policy", "allkeys-lfu"]);
    let _traffic = start_traffic(&redis, 1000);
    let assert_no_curve = |(status, output): (i32, String), expected: &str| {
        assert!(status == 1 && output.contains(expected), "{status}: {output}");
    };
    assert_no_curve(run_size(&redis.url(), "1h"), "under allkeys-lfu");
    redis.call::<()>("CONFIG SET maxmemory-policy allkeys-lru");
    assert_no_curve(run_size(&redis.url(), "1s"), "use a longer --for");
    redis.call::<()>("ACL SETUSER default -object");
    assert_no_curve(run_size(&redis.url(), "1h"), "refuses OBJECT IDLETIME");
    let url = redis.url();
    drop(redis);
    assert_no_curve(run_size(&url, "1h"), "refuses connections");
    assert_eq!(run_command(create_command().args(["size", &url, "--target-hit-ratio", "97"])).0, 2);
}

#[test]
fn command_reports_each_primary_of_a_cluster() {
    let cluster = Cluster::start(3, 0);
    cluster.nodes.iter().for_each(|node| node.call::<()>("CONFIG SET maxmemory-policy allkeys-lfu"));
    let output = create_command().args(["size", &cluster.nodes[0].url(), "--json"]).output().unwrap();
    let output: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output["nodes"].as_array().unwrap().len(), 3, "{output:#}");
}

#[test]
fn daemon_does_not_probe_a_small_node_without_maxmemory() {
    let redis = Redis::start(&[]);
    let _traffic = start_traffic(&redis, 1000);
    let daemon = Daemon::start(&format!("[[cache]]\nurl = '{}'", redis.url()));
    wait_until("the key sample", || (redis.get_stat("cmdstat_pttl") > 50.0).then_some(()));
    let report = daemon.get_json("sizing")["nodes"][0].take();
    assert!(
        report["status"] == "unavailable" && report["summary"].as_str().unwrap().contains("no maxmemory"),
        "{report}"
    );
    assert_eq!(redis.get_stat("cmdstat_object|idletime") + redis.get_stat("cmdstat_object"), 0.0);
}
