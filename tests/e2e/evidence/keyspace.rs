//! The keyspace estimates, their history and the slow log's, on real servers.

use serde_json::Value;

use super::start_daemon;
use crate::support::{Daemon, Redis, get_stdout, run_command, wait_until};

fn write_keys(redis: &Redis, db: u32, prefix: &str, key_count: usize, value_bytes: usize) {
    let (mut commands, value) = (redis::pipe(), "v".repeat(value_bytes));
    commands.cmd("SELECT").arg(db);
    (0..key_count).for_each(|id| _ = commands.set(format!("{prefix}:{id}"), &value).ignore());
    commands.exec(&mut redis.connect()).unwrap();
}

fn get_view(daemon: &Daemon) -> Value {
    daemon.get_json("keys?cache=shop")["nodes"][0].take()
}

fn find_prefix(view: &Value, prefix: &str) -> Option<Value> {
    view["prefixes"].as_array()?.iter().find(|row| row["prefix"] == prefix).cloned()
}

#[test]
fn estimates_cover_every_database_follow_deletions_and_stop_on_an_idle_node() {
    let mut redis = Redis::start(&[]);
    write_keys(&redis, 0, "item", 300, 100);
    write_keys(&redis, 7, "video", 20, 90_000);
    let daemon = start_daemon(&redis, "");
    daemon.wait_for_metric("cachewarden_prefix_keys", "prefix=\"item:*\"", |key_count| key_count == 300.0);
    let video_bytes = daemon.wait_for_metric("cachewarden_prefix_memory_bytes", "prefix=\"video:*\"", |_| true);
    assert!((1.8e6..2.1e6).contains(&video_bytes), "{video_bytes}");
    assert_eq!(get_view(&daemon)["big_keys"].as_array().unwrap().len(), 10);

    let output = get_stdout(&mut daemon.build_command(&["keys", "shop"]));
    assert!(
        output.contains("320 keys") && output.contains("video:*") && output.contains("too little history"),
        "{output}"
    );
    // The name is not a valid host, so it can cause no DNS lookup.
    let (status, output) = run_command(&mut daemon.build_command(&["keys", "absent cache"]));
    assert!(status == 1 && output.trim_end().ends_with("no cache is named `absent cache`"), "{output}");
    let history = daemon.get_json("keys/history?cache=shop");
    assert_eq!(history["prefixes"][0]["keys"].as_array().unwrap().last().unwrap(), 20.0, "{history}");
    assert_eq!(daemon.call_api("GET", "keys/history?cache=absent", Value::Null).0, 404);

    redis::pipe().cmd("SELECT").arg(7).cmd("FLUSHDB").exec(&mut redis.connect()).unwrap();
    wait_until("the deleted keys to disappear", || {
        let view = get_view(&daemon);
        (find_prefix(&view, "video:*").is_none() && view["big_keys"] == Value::Array(Vec::new())).then_some(())
    });
    wait_until("five polls without a command on keys", || {
        let count_commands = || ["scan", "pttl", "memory|usage"].map(|name| redis.get_stat(&format!("cmdstat_{name}")));
        let (command_counts, poll_count) =
            (count_commands(), daemon.wait_for_metric("cachewarden_polls_total", "", |_| true));
        daemon.wait_for_metric("cachewarden_polls_total", "", |count| count >= poll_count + 5.0);
        (count_commands() == command_counts).then_some(())
    });

    redis.process.kill();
    daemon.wait_for_metric("redis_up", "", |up| up == 0.0);
    wait_until("the sizes to be unknown", || find_prefix(&get_view(&daemon), "item:*").is_none().then_some(()));
    assert!(!daemon.get_metrics().contains("cachewarden_prefix_memory_bytes{"));
}

#[test]
fn slow_log_history_has_no_arguments_and_survives_restarts() {
    let redis = Redis::start(&[]);
    let script = "local count = 0 for index = 1, 3e7 do count = count + 1 end return ARGV[1]";
    redis::cmd("EVAL").arg(script).arg(0).arg("secret-argument").exec(&mut redis.connect()).unwrap();
    let mut daemon = start_daemon(&redis, "");
    let count_entries = |daemon: &Daemon| {
        let response = daemon.get_json("slow-log?cache=shop");
        assert!(!response.to_string().contains("secret-argument"));
        response["entries"]
            .as_array()
            .map_or(0, |entries| entries.iter().filter(|entry| entry["command"] == "EVAL").count())
    };
    wait_until("the slow command", || (count_entries(&daemon) == 1).then_some(()));
    wait_until("the node's history", || daemon.get_json("history?cache=shop")["signals"].get("reads").map(drop));
    daemon.stop();
    redis.call::<()>("SLOWLOG RESET");
    daemon.restart();
    wait_until("the stored slow command", || (count_entries(&daemon) == 1).then_some(()));
}
