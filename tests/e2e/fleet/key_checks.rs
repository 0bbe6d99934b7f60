//! The key and stream metrics, their effect on the derived signals, and their limits.

use std::process::Command;

use super::exporter::scrape_node;
use super::pod::{Container, create_exporter_command};
use super::wait_for_polls;
use crate::support::{Daemon, Redis, find_metric, wait_until};

fn run_commands(redis: &Redis, commands: &str) {
    let mut pipeline = redis::pipe();
    for command in commands.split("; ") {
        pipeline.add_command(redis::Cmd::new().arg(command.split_whitespace().collect::<Vec<_>>()).clone());
    }
    pipeline.exec(&mut redis.connect()).unwrap();
}

/// `settings` are the lines of `[cache.key_checks]`.
fn start_daemon(url: &str, settings: &str) -> Daemon {
    Daemon::start(&format!(
        "key_sample = false\n[[cache]]\nurl = '{url}'\n[cache.key_checks]\ninterval = '1s'\n{settings}"
    ))
}

#[test]
fn key_and_stream_series_match_redis_exporter() {
    let redis = Redis::start(&[]);
    run_commands(
        &redis,
        "RPUSH queue:mail a b c; SADD queue:set a b; ZADD queue:retry 1 a; HSET totals a 1 b 2; SET rate -1.5; \
         SET text hello; SET literal* 12; PFADD visitors a b c d; PFCOUNT visitors; XADD events 5-1 a 1; \
         XADD events 6-1 a 2; XADD events 7-1 a 3; XGROUP CREATE events mailers 0; \
         XREADGROUP GROUP mailers alice COUNT 2 STREAMS events >; SELECT 3; RPUSH a,b x; XADD log:web 1-1 a 1",
    );
    let arguments = "--check-keys=queue:*,totals,absent --check-single-keys=rate,text,literal*,visitors,events,db3=a%2Cb \
                     --check-streams=db3=log:* --check-single-streams=events,absent --count-keys=queue:*";
    let [peer, replacement] = [Command::new("prometheus-redis-exporter"), create_exporter_command()]
        .map(|mut command| Container::start_exporter(command.args(arguments.split(' ')), &redis.url()));
    let scrape_key_series = |exporter: &Container| {
        let mut series = scrape_node(&exporter.url, &redis)?.0;
        series.retain(|(name, _), _| {
            ["redis_key_", "redis_keys_", "redis_stream_"].iter().any(|prefix| name.starts_with(prefix))
        });
        Some(series)
    };
    let mut expected = wait_until("redis_exporter", || scrape_key_series(&peer));
    // These need XINFO STREAM or a value in a label.
    let omitted_names = ["radix_tree", "_entry_id", "last_generated_id", "value_as_string"];
    expected.retain(|(name, _), _| !omitted_names.iter().any(|part| name.contains(part)));
    assert!(expected.len() >= 23, "{expected:#?}");
    replacement.wait_for_value("redis_key_size", "queue:mail", Some(3.0));
    replacement.wait_for_value("redis_stream_length", "log:web", Some(1.0));
    let actual = scrape_key_series(&replacement).unwrap();
    for (series, value) in expected {
        assert!(
            actual.get(&series).is_some_and(|actual| *actual == value || series.0.contains("idle")),
            "{series:?}: {actual:#?}"
        );
    }
    assert_eq!(replacement.find_metric("redis_stream_group_lag", "group=\"mailers\""), Some(1.0));
    assert_eq!(replacement.find_metric("redis_stream_length", "absent"), None);

    redis.call::<()>("DEL queue:mail totals");
    replacement.wait_for_value("redis_key_size", "totals", Some(0.0));
    replacement.wait_for_value("redis_key_size", "queue:mail", None);
    drop(redis);
    replacement.wait_for_value("redis_key_size", "", None);
}

#[test]
fn lookups_are_excluded_from_the_signals_and_names_are_masked() {
    let redis = Redis::start(&[]);
    run_commands(
        &redis,
        "RPUSH inbox:ann@example.com a; RPUSH inbox:bob@example.com b c; SET rate 1; XADD events 1-1 a 1; \
         XGROUP CREATE events mailers 0; XREADGROUP GROUP mailers alice STREAMS events >",
    );
    let empty_queues: Vec<String> = (0..90).map(|index| format!("queue:{index}")).collect();
    let daemon = start_daemon(
        &redis.url(),
        &format!("single_keys = {empty_queues:?}\nkeys = ['inbox:*', 'rate']\nstreams = ['events']"),
    );
    daemon.wait_for_metric("redis_stream_length", "events", |length| length == 1.0);
    let (initial_misses, mut read_rates) = (redis.get_stat("keyspace_misses"), Vec::new());
    while redis.get_stat("keyspace_misses") < initial_misses + 500.0 {
        wait_for_polls(&daemon, redis.port, 1.0);
        read_rates.extend(find_metric(&daemon.get_metrics(), "cachewarden_cache_reads_per_second", ""));
    }
    assert_eq!(read_rates.last(), Some(&0.0), "{read_rates:?}");
    assert_eq!(find_metric(&daemon.get_metrics(), "cachewarden_hit_ratio", ""), None);
    assert!(daemon.get_incidents().iter().all(|incident| incident["severity"] == "watch"));
    assert!(!daemon.get_metrics().contains("example.com"));
    assert_eq!(find_metric(&daemon.get_metrics(), "redis_key_size", "inbox"), None);
    assert_eq!(daemon.read_log().matches("several names are masked as `inbox:*`").count(), 1);
}

#[test]
fn closed_connection_is_replaced_without_a_failure() {
    let redis = Redis::start(&[]);
    let daemon = start_daemon(&redis.url(), "single_keys = ['jobs']");
    daemon.wait_for_metric("redis_key_size", "jobs", |size| size == 0.0);
    run_commands(&redis, "CLIENT KILL TYPE normal; RPUSH jobs a");
    daemon.wait_for_metric("redis_key_size", "jobs", |size| size == 1.0);
    assert!(!daemon.read_log().contains("key checks failed"), "{}", daemon.read_log());
}

#[test]
fn matches_are_limited_and_refused_requests_are_not_repeated() {
    let redis = Redis::start(&[]);
    let mut fill = redis::cmd("EVAL");
    fill.arg("for i = 1, 3000 do redis.call('SET', 'job:' .. i, 'x') end").arg(0).exec(&mut redis.connect()).unwrap();
    run_commands(&redis, "RPUSH job:0 a; SET private 1; ACL SETUSER checker on >secret ~job:* +@all -llen -monitor");
    let url = redis.url().replace("//", "//checker:secret@");
    let daemon = start_daemon(&url, "keys = ['job:*', 'private', 'db99=job:1']\ncount_keys = ['job:*']");
    daemon.wait_for_metric("redis_keys_count", "", |count| count == 3001.0);
    wait_until("the limit's warning", || daemon.read_log().contains("only the first 1000 are checked").then_some(()));
    wait_until("the refusal of LLEN", || daemon.read_log().contains("returned NOPERM for LLEN").then_some(()));
    wait_for_polls(&daemon, redis.port, 2.0);
    let denial_count = redis.get_stat("errorstat_NOPERM");
    daemon.wait_for_metric("redis_key_size", "\"job:1\"", |size| size == 1.0);
    wait_for_polls(&daemon, redis.port, 3.0);
    assert_eq!(["errorstat_NOPERM", "cmdstat_select"].map(|field| redis.get_stat(field)), [denial_count, 1.0]);
    let exposition = daemon.get_metrics();
    assert!(
        ["\"job:0\"", "private", "db99"]
            .iter()
            .all(|labels| find_metric(&exposition, "redis_key_size", labels).is_none())
    );
    assert!(!daemon.read_log().contains("private"));
}
