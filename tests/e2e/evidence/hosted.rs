//! The evidence on replicas, and on servers that restrict commands as hosted services do.

use std::time::Duration;

use redis::Connection;
use serde_json::{Value, json};

use super::proxy::{Behavior, start_proxy};
use super::start_daemon;
use crate::support::{Cluster, Daemon, Redis, create_command, find_metric, get_stdout, wait_until};

/// Calls `poll` until it returns a value, while each of `clients` reads absent keys under `item:*`.
#[track_caller]
fn read_until<T>(clients: &mut [Connection], description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    wait_until(description, || {
        for client in clients.iter_mut() {
            let mut reads = redis::pipe();
            (0..10).for_each(|_| _ = reads.cmd("GET").arg(format!("item:{}", fastrand::u32(100_000..))));
            reads.exec(client).unwrap();
        }
        poll()
    })
}

fn get_evidence(daemon: &Daemon, cache: &str) -> Value {
    daemon.get_json(&format!("caches?cache={cache}"))["caches"][0]["nodes"][0]["evidence"].take()
}

fn has_captured_prefix(daemon: &Daemon, query: &str) -> bool {
    let view = daemon.get_json(&format!("keys?{query}"));
    let mut prefixes = view["nodes"][0]["prefixes"].as_array().into_iter().flatten();
    prefixes.any(|row| row["prefix"] == "item:*" && row["read_share"] == 1.0)
}

fn start_daemon_with_caches(caches: &[(&str, String)]) -> Daemon {
    Daemon::start(
        &caches.iter().map(|(name, url)| format!("[[cache]]\nname = {name:?}\nurl = {url:?}\n")).collect::<String>(),
    )
}

#[test]
fn cluster_replica_is_captured_under_the_printed_acl() {
    let (primary, replica) = (Cluster::start_node(), Cluster::start_node());
    let slots: Vec<u16> = (0..16_384).collect();
    redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut primary.connect()).unwrap();
    replica.call::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", primary.port));
    let primary_id: String = primary.call("CLUSTER MYID");
    let replicate = || redis::cmd("CLUSTER").arg("REPLICATE").arg(&primary_id).exec(&mut replica.connect()).ok();
    wait_until("the replica to join", replicate);
    wait_until("the cluster state", || replica.call::<String>("CLUSTER INFO").contains("state:ok").then_some(()));
    wait_until("the replication link", || replica.call::<String>("INFO").contains("link_status:up").then_some(()));
    let report = get_stdout(create_command().args(["doctor", "--for", "1s", &primary.url()]));
    let grants = report.lines().map(str::trim).filter(|line| line.starts_with("ACL SETUSER"));
    for grant in grants.chain(["ACL SETUSER cachewarden >sesame"]) {
        [&primary, &replica].iter().for_each(|node| node.call::<()>(grant));
    }

    let daemon = start_daemon_with_caches(&[("shop", primary.url().replace("//", "//cachewarden:sesame@"))]);
    let mut client = replica.connect();
    redis::cmd("READONLY").exec(&mut client).unwrap();
    let query = format!("cache=shop&node=127.0.0.1:{}", replica.port);
    read_until(&mut [client], "a capture", || has_captured_prefix(&daemon, &query).then_some(()));
    assert_eq!(replica.call::<redis::Value>("ACL LOG"), redis::Value::Array(Vec::new()));
}

#[test]
fn servers_that_reject_or_ignore_wait_after_monitor_get_guarded_captures() {
    let servers = [Redis::start(&[]), Redis::start(&[])];
    let rejecting = Behavior { commands_after_monitor: Some("NO-WAIT\r\nQUIT\r\n"), ..Behavior::default() };
    let ignoring = Behavior { commands_after_monitor: Some(""), has_bulk_monitor_lines: true, ..Behavior::default() };
    let caches = [("rejecting", start_proxy(&servers[0], rejecting)), ("ignoring", start_proxy(&servers[1], ignoring))];
    let daemon = start_daemon_with_caches(&caches);
    read_until(&mut servers.each_ref().map(Redis::connect), "guarded captures", || {
        let is_captured = caches.iter().all(|(name, _)| has_captured_prefix(&daemon, &format!("cache={name}")));
        (is_captured && daemon.read_log().matches("bursts that CLIENT KILL ends").count() == 2).then_some(())
    });
    let log = daemon.read_log();
    assert!(log.contains("the server refuses WAIT") && log.contains("the server does not end a burst"), "{log}");
}

#[test]
fn miss_events_are_used_only_where_they_are_enabled() {
    let options = ["--rename-command", "MONITOR", "HIDDEN1", "--rename-command", "CONFIG", "HIDDEN2"];
    let servers = [Redis::start(&[&options[..], &["--notify-keyspace-events", "Em"]].concat()), Redis::start(&options)];
    let daemon = start_daemon_with_caches(&[("enabled", servers[0].url()), ("disabled", servers[1].url())]);
    let [enabled, disabled] = read_until(&mut servers.each_ref().map(Redis::connect), "both results", || {
        let evidence = ["enabled", "disabled"].map(|cache| get_evidence(&daemon, cache));
        (evidence[0]["source"] == "keymiss" && daemon.read_log().contains("events are disabled")).then_some(evidence)
    });
    let get_advice = |evidence: &Value| evidence["blind_spots"][0]["advice"].as_str().unwrap().to_owned();
    assert!(get_advice(&enabled).contains("+monitor") && !get_advice(&enabled).contains("`Em`"), "{enabled}");
    assert!(disabled["source"] == "info" && get_advice(&disabled).contains("`Em`"), "{disabled}");
    let status = get_stdout(&mut daemon.build_command(&["status"]));
    assert!(status.contains("Evidence for enabled: keymiss events."), "{status}");
}

#[test]
fn capture_succeeds_with_a_long_round_trip() {
    let redis = Redis::start(&[]);
    redis.call::<()>("ACL SETUSER default -wait");
    let url = start_proxy(&redis, Behavior { delay: Duration::from_millis(250), ..Behavior::default() });
    let daemon = start_daemon_with_caches(&[("shop", url)]);
    read_until(&mut [redis.connect()], "a capture", || has_captured_prefix(&daemon, "cache=shop").then_some(()));
}

#[test]
fn capture_failure_after_a_password_change_is_reported() {
    let redis = Redis::start(&[]);
    redis.call::<()>("ACL SETUSER watcher on >old ~* &* +@all");
    let daemon = start_daemon_with_caches(&[("shop", redis.url().replace("//", "//watcher:old@"))]);
    daemon.wait_for_metric("redis_up", "", |up| up == 1.0);
    redis.call::<()>("ACL SETUSER watcher resetpass >new");
    read_until(&mut [redis.connect()], "two failures", || {
        let exposition = daemon.get_metrics();
        find_metric(&exposition, "cachewarden_capture_skipped_info", "reason=\"failed\"")?;
        find_metric(&exposition, "cachewarden_captures_skipped_total", "").filter(|count| *count >= 2.0)
    });
    assert_eq!(daemon.read_log().matches("a capture failed, because the server rejects the user").count(), 1);
}

#[test]
fn error_that_echoes_a_binary_key_is_a_refusal() {
    let redis = Redis::start(&["--rename-command", "MEMORY", "HIDDEN"]);
    let mut client = redis.connect();
    redis::cmd("SET").arg(b"row:\xff\xfe access key").arg("value").exec(&mut client).unwrap();
    let daemon = start_daemon(&redis, "");
    read_until(&mut [client], "the refusal", || {
        find_metric(&daemon.get_metrics(), "cachewarden_source_refused", "key_sizes")
    });
    assert_eq!(daemon.wait_for_metric("cachewarden_poll_failures_total", "", |_| true), 0.0);
}

#[test]
fn health_is_unknown_until_reports_replace_the_missing_read_counts() {
    let redis = Redis::start(&[]);
    let url = start_proxy(&redis, Behavior { hides_read_counts: true, ..Behavior::default() });
    let daemon = start_daemon_with_caches(&[("shop", url)]);
    let overview = wait_until("unknown health", || {
        Some(daemon.get_json("caches?brief=true")).filter(|overview| overview["caches"][0]["health"] == "unknown")
    });
    assert_eq!((&overview["totals"]["unknown"], &overview["totals"]["in_trouble"]), (&json!(1), &json!(0)));
    assert!(overview["caches"][0]["health_reason"].as_str().unwrap().contains("INFO has no hits"), "{overview}");

    let cache = wait_until("the reported miss ratio", || {
        daemon.call_api("POST", "reports", json!([{"cache": "shop", "prefix": "item:*", "hits": 30, "misses": 10}]));
        Some(daemon.get_json("caches")["caches"][0].take()).filter(|cache| cache["signals"]["miss_ratio"] == 0.25)
    });
    assert!(cache["health"] != "unknown" && cache["health_reason"].is_null(), "{cache}");
    assert_eq!(cache["nodes"][0]["evidence"]["source"], "reports");
}
