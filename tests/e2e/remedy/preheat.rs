use std::process::Stdio;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use redis::Value;

use super::traffic::{self, Traffic};
use super::{build_remedy_command, expect_exit, fill_keys, get_ttls, run_remedy};
use crate::support::{Cluster, Daemon, MockServer, Redis, Signal, wait_until};

const WRITE_COMMANDS: [&str; 10] = [
    "SET text tea",
    "RPUSH list b a b",
    "SADD set 3 1 2",
    "HSET hash name pot",
    "ZADD zset 0.1 a -inf b",
    "XADD stream 1-1 a b",
    "XADD stream 2-1 c d",
    "XGROUP CREATE stream packers 0",
    "XREADGROUP GROUP packers ann COUNT 1 STREAMS stream >",
    "XADD empty}stream MAXLEN 0 7-1 a b",
];
const READ_COMMANDS: [&str; 10] = [
    "GET text",
    "LRANGE list 0 -1",
    "SMEMBERS set",
    "HGETALL hash",
    "ZRANGE zset 0 -1 WITHSCORES",
    "XRANGE stream - +",
    "XPENDING stream packers",
    "XREADGROUP GROUP packers bob STREAMS stream >",
    "TYPE empty}stream",
    "PTTL hash",
];

#[test]
fn every_type_is_copied_and_nothing_is_overwritten_with_or_without_restore() {
    for options in [&[][..], &["--rename-command", "RESTORE", ""]] {
        let (source, target) = (Redis::start(&[]), Redis::start(options));
        WRITE_COMMANDS.iter().for_each(|write| drop(source.call::<Value>(write)));
        fill_keys(&source, "sku:", 400, &["EX", "1000"]);
        source.call::<()>("EXPIRE list 1000");
        source.call::<()>("SADD newer a");
        target.call::<()>("SET newer mine");

        let output = run_remedy(&["preheat", &target.url(), "--from", &source.url()]);
        assert!(output.contains("Would preheat 407 keys; 1 were already there."), "{output}");
        assert_eq!(target.call::<u32>("DBSIZE"), 1);

        let output = run_remedy(&["preheat", &target.url(), "--from", &source.url(), "--apply"]);
        assert!(output.contains("Preheated 407 keys; 1 were already there."), "{output}");
        assert_eq!(target.get_stat("keyspace_misses"), 0.0);
        READ_COMMANDS.iter().for_each(|read| assert_eq!(target.call::<Value>(read), source.call(read), "{read}"));
        assert_eq!((target.call::<u32>("DBSIZE"), target.call::<String>("GET newer")), (408, "mine".into()));
        assert!((1..=1000).contains(&target.call::<i64>("TTL list")));
        let (originals, copies) = (get_ttls(&source, "sku:", 400), get_ttls(&target, "sku:", 400));
        assert!(copies.iter().zip(originals).all(|(copy, original)| (700_000..original + 1000).contains(copy)));
        assert!(copies.iter().max().unwrap() - copies.iter().min().unwrap() > 150_000);
    }
}

#[test]
fn hottest_tenth_outperforms_a_random_tenth_and_reported_coverage_is_accurate() {
    const KEY_COUNT: u32 = 10_000;
    let (source, hottest, random) = (Redis::start(&[]), Redis::start(&[]), Redis::start(&[]));
    fill_keys(&source, "sku:", KEY_COUNT, &["EX", "3600"]);
    let traffic = Traffic::start(&source, 30_000, || traffic::draw_skewed_key(KEY_COUNT));
    let mut daemon = Daemon::start(&format!("[[cache]]\nname = 'shop'\nurl = '{}'", source.url()));
    // Captures are frequent only just after a start, and the statistics persist across restarts.
    let get_recent_reads = |daemon: &Daemon| daemon.get_json("reads?cache=shop")["recent_reads"].as_u64().unwrap();
    wait_until("enough captures", || {
        let before = get_recent_reads(&daemon);
        wait_until("a capture", || (get_recent_reads(&daemon) > before).then_some(()));
        daemon.stop();
        daemon.restart();
        (get_recent_reads(&daemon) >= 2000).then_some(())
    });
    drop(traffic);
    assert!(
        !String::from_utf8_lossy(&std::fs::read(daemon.resolve_path("state/reads-1.bin")).unwrap()).contains("sku:")
    );

    let limit_arguments = ["--from", &source.url(), "--limit", "1000", "--apply"];
    let output =
        expect_exit(0, &mut daemon.build_command(&[&["preheat", &hottest.url()], &limit_arguments[..]].concat()));
    assert!(run_remedy(&[&["preheat", &random.url()], &limit_arguments[..]].concat()).contains("no particular order"));

    let measure_hit_ratio = |redis: &Redis| {
        assert_eq!(redis.call::<u32>("DBSIZE"), 1000);
        let reads = (0..50_000).map(|_| traffic::draw_skewed_key(KEY_COUNT)).collect();
        1.0 - traffic::read_keys(&mut redis.connect(), reads).len() as f64 / 50_000.0
    };
    let (hottest_ratio, random_ratio) = (measure_hit_ratio(&hottest), measure_hit_ratio(&random));
    let reported_percent: f64 = output.split_once("now covers ").unwrap().1.split('%').next().unwrap().parse().unwrap();
    eprintln!("{output}Hit ratios: {hottest_ratio:.3} hottest first, {random_ratio:.3} at random");
    assert!(
        hottest_ratio >= 3.0 * random_ratio && (reported_percent - 100.0 * hottest_ratio).abs() <= 5.0,
        "{hottest_ratio} {random_ratio} {output}"
    );
}

#[test]
fn interrupted_run_reports_progress_and_a_second_run_completes() {
    let (source, target) = (Redis::start(&[]), Redis::start(&[]));
    fill_keys(&source, "sku:", 5000, &[]);
    let mut slow_preheat =
        build_remedy_command(&["preheat", &target.url(), "--from", &source.url(), "--rate", "100", "--apply"]);
    let child = slow_preheat.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the first keys", || (target.call::<u32>("DBSIZE") >= 20).then_some(()));
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    let result = child.wait_with_output().unwrap();
    let output = String::from_utf8([result.stdout, result.stderr].concat()).unwrap();
    assert_eq!(result.status.code(), Some(1), "{output}");
    assert!(
        output.contains("Preheated ") && output.contains("interrupted") && target.call::<u32>("DBSIZE") < 5000,
        "{output}"
    );
    assert!(
        run_remedy(&["preheat", &target.url(), "--from", &source.url(), "--rate", "0", "--apply"])
            .contains("already there")
    );
    assert_eq!(get_ttls(&target, "sku:", 5000), [-1; 5000]);
}

#[test]
fn preheat_waits_for_replicas_and_backs_off_from_a_slow_server() {
    let (source, target) = (Redis::start(&[]), Redis::start(&["--repl-diskless-sync-delay", "0"]));
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &target.port.to_string()]);
    wait_until("the replica", || target.call::<String>("INFO").contains("state=online").then_some(()));
    fill_keys(&source, "sku:", 3000, &[]);
    let error =
        expect_exit(1, &mut build_remedy_command(&["preheat", &replica.url(), "--from", &source.url(), "--apply"]));
    assert!(error.contains("is a replica: name its primary"), "{error}");

    replica.process.send_signal(Signal::SIGSTOP);
    let mut preheat =
        build_remedy_command(&["preheat", &target.url(), "--from", &source.url(), "--rate", "2000", "--apply"]);
    let preheat = std::thread::spawn(move || expect_exit(0, &mut preheat));
    wait_until("a wait to time out", || (target.get_stat("cmdstat_wait") > 4.0).then_some(()));
    assert!(target.call::<u32>("DBSIZE") <= 160, "four workers with one batch each");
    replica.process.send_signal(Signal::SIGCONT);
    let busy_script = "local function now() local t = redis.call('TIME') return t[1] + t[2] / 1e6 end
        local began = now() while now() < began + 0.05 do end";
    let mut busy_client = target.connect();
    while redis::cmd("DBSIZE").query::<u32>(&mut busy_client).unwrap() < 600 {
        redis::cmd("EVAL").arg(busy_script).arg(0).exec(&mut busy_client).unwrap();
    }
    let output = preheat.join().unwrap();
    assert!(output.contains("It slowed down"), "{output}");
    assert_eq!(replica.call::<u32>("DBSIZE"), 3000);
}

#[test]
fn preheat_stops_before_causing_evictions() {
    let (source, target) =
        (Redis::start(&[]), Redis::start(&["--maxmemory", "30mb", "--maxmemory-policy", "allkeys-lru"]));
    let mut commands = redis::pipe();
    (0..4000).for_each(|id| _ = commands.cmd("SETRANGE").arg(id).arg(10_000).arg("x"));
    commands.exec(&mut source.connect()).unwrap();
    let output =
        expect_exit(1, &mut build_remedy_command(&["preheat", &target.url(), "--from", &source.url(), "--apply"]));
    assert!(output.contains("90% of its maxmemory") && target.call::<u32>("DBSIZE") > 1000, "{output}");
    assert_eq!(target.get_stat("evicted_keys"), 0.0);
}

#[test]
fn file_loads_into_a_migrating_cluster_and_copies_to_another_database() {
    let (cluster, target) = (Cluster::start(3, 0), Redis::start(&["--requirepass", "hunter"]));
    let slot: u32 = cluster.nodes[0].call("CLUSTER KEYSLOT b");
    let [source_id, target_id] = [0, 1].map(|index| cluster.nodes[index].call::<String>("CLUSTER MYID"));
    cluster.nodes[1].call::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    cluster.nodes[0].call::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    let rows = (0..600).map(|id| format!("{{\"key\":\"a}}{id}x\",\"type\":\"hash\",\"value\":{{\"id\":{id}}}}}\n"));
    let rows = rows.filter(|row| {
        cluster.nodes[0].call::<u32>(&format!("CLUSTER KEYSLOT {}", &row[8..row.find("\",").unwrap()])) != slot
    });
    let rows: Vec<String> = rows.take(300).chain([r#"{"key":"b","value":"moving","ttl":"1h"}"#.into()]).collect();
    let file = target.directory.path().join("keys.jsonl");
    std::fs::write(&file, rows.concat()).unwrap();

    let load_arguments = ["preheat", &cluster.nodes[2].url(), "--file", file.to_str().unwrap(), "--apply"];
    assert!(run_remedy(&load_arguments).contains("Preheated 301 keys."));
    assert!(run_remedy(&load_arguments).contains("Preheated 0 keys; 301 were already there."));
    assert_eq!(cluster.nodes[1].call::<u32>(&format!("CLUSTER COUNTKEYSINSLOT {slot}")), 1);
    cluster.nodes.iter().rev().for_each(|node| node.call::<()>(&format!("CLUSTER SETSLOT {slot} NODE {target_id}")));

    let mut copy = build_remedy_command(&[
        "preheat",
        &format!("{}/3", target.url()),
        "--from",
        &cluster.nodes[0].url(),
        "--apply",
    ]);
    assert!(expect_exit(0, copy.env("REDIS_PASSWORD", "hunter")).contains("Preheated 301 keys."));
    let mut database_3 = redis::Client::open(format!("redis://:hunter@127.0.0.1:{}/3", target.port)).unwrap();
    assert_eq!(redis::cmd("HGET").arg("a}7x").arg("id").query(&mut database_3), Ok(7));
}

#[test]
fn call_option_requests_only_missing_keys() {
    let target = Redis::start(&[]);
    target.call::<()>("SET sku:0 mine");
    let (mut connection, application) = (target.connect(), MockServer::start());
    application.set_responder(move |request| {
        let key = format!("sku:{}", request.uri.path().trim_start_matches("/hook/items/"));
        redis::cmd("SET").arg(key).arg("tea").arg("EX").arg(1000).exec(&mut connection).unwrap();
        (200, Vec::new(), String::new())
    });
    let file = target.directory.path().join("keys.csv");
    std::fs::write(&file, format!("key\nsession:1\n{}", (0..40).map(|id| format!("sku:{id}\n")).collect::<String>()))
        .unwrap();
    let call_url = format!("{}/items/{{id}}", application.url);
    let preheat = ["preheat", &target.url(), "--file", file.to_str().unwrap(), "--match", "sku:*", "--call", &call_url];
    run_remedy(&preheat);
    assert!(application.get_requests().is_empty());
    assert!(run_remedy(&[&preheat[..], &["--apply"]].concat()).contains("Preheated 39 keys; 1 were already there."));
    assert_eq!(application.get_requests().len(), 39);
    let ttl_millis = &get_ttls(&target, "sku:", 40)[1..];
    assert!(ttl_millis.iter().max().unwrap() - ttl_millis.iter().min().unwrap() > 100_000, "{ttl_millis:?}");
}

#[test]
fn large_collections_are_written_in_chunks() {
    let redis = Redis::start(&[]);
    let members: Vec<_> = (0..4500).map(|id| format!("member-{id}")).collect();
    let fields: std::collections::BTreeMap<_, _> = members.iter().zip(0u32..).collect();
    let rows = [
        serde_json::json!({"key": "list", "type": "list", "value": members}),
        serde_json::json!({"key": "set", "type": "set", "value": members}),
        serde_json::json!({"key": "hash", "type": "hash", "value": fields}),
        serde_json::json!({"key": "zset", "type": "zset", "value": fields}),
    ];
    let path = redis.directory.path().join("rows.jsonl");
    std::fs::write(&path, rows.map(|row| row.to_string()).join("\n")).unwrap();
    run_remedy(&["preheat", &redis.url(), "--file", path.to_str().unwrap(), "--apply"]);
    let call_counts = ["rpush", "sadd", "hset", "zadd"].map(|name| redis.get_stat(&format!("cmdstat_{name}")));
    assert_eq!(call_counts, [5.0, 5.0, 9.0, 9.0]);
    assert_eq!(
        ["LRANGE list 0 -1", "ZRANGE zset 0 -1"].map(|read| redis.call::<Vec<String>>(read) == members),
        [true; 2]
    );
    assert_eq!(
        ["SCARD set", "HLEN hash", "HGET hash member-4499"].map(|read| redis.call::<u32>(read)),
        [4500, 4500, 4499]
    );
}
