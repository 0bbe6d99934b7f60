//! The `doctor` command. With `REDIS_SERVER`, these tests check the ACL that it prints for another build.

use cachewarden::demo::{Scenario, Shop};
use serde_json::Value;

use crate::support::{Cluster, Daemon, Redis, allocate_port, create_command, get_stdout, wait_until};

fn run_doctor(url: &str) -> Value {
    let mut reports: Value =
        serde_json::from_str(&get_stdout(create_command().args(["doctor", "--json", url]))).unwrap();
    reports["nodes"][0].take()
}

fn find_check<'a>(report: &'a Value, subject: &str) -> &'a Value {
    let mut checks = ["sight", "review"].iter().flat_map(|section| report[section].as_array().unwrap());
    checks.find(|check| check["subject"] == subject).unwrap_or_else(|| panic!("no {subject} in {report:#}"))
}

fn list_subjects(checks: &Value, predicate: impl Fn(&str) -> bool) -> Vec<&str> {
    let selected = checks.as_array().unwrap().iter().filter(|check| predicate(check["verdict"].as_str().unwrap()));
    selected.map(|check| check["subject"].as_str().unwrap()).collect()
}

/// Retries, because under load one capture may contain too few reads.
fn wait_for_report_with_reads(url: &str) -> Value {
    wait_until("a report with captured reads", || {
        Some(run_doctor(url)).filter(|report| find_check(report, "Hot keys")["verdict"] != "unknown")
    })
}

/// Runs the first `tiers` ACL commands that `doctor` prints, and returns a URL for the resulting user.
fn apply_acl(redis: &Redis, tiers: usize) -> String {
    let text = get_stdout(create_command().args(["doctor", "--for", "1s", &redis.url()]));
    let commands = text.lines().map(str::trim).filter(|line| line.starts_with("ACL SETUSER"));
    commands.take(tiers).chain(["ACL SETUSER cachewarden >sesame"]).for_each(|command| redis.call::<()>(command));
    redis.url().replace("//", "//cachewarden:sesame@")
}

fn write_keys(redis: &Redis, db: u32, prefix: &str, value: &str, ttl_seconds: Option<u32>) {
    let mut commands = redis::pipe();
    commands.cmd("SELECT").arg(db);
    for id in 0..4000 {
        commands
            .cmd("SET")
            .arg(format!("{prefix}:{id}"))
            .arg(value)
            .arg(ttl_seconds.map(|ttl_seconds| ("EX", ttl_seconds)));
    }
    commands.exec(&mut redis.connect()).unwrap();
}

#[test]
fn printed_acl_allows_all_monitoring_and_denies_writes() {
    let redis = Redis::start(&[]);
    write_keys(&redis, 3, "other", "a value", None);
    let shop = Shop::start(&redis.url()).unwrap();
    let url = apply_acl(&redis, usize::MAX);
    let daemon = Daemon::start(&format!("[[cache]]\nurl = \"{url}\""));
    daemon.wait_for_baseline();
    daemon.wait_for_metric("cachewarden_null_ratio", "", |_| true);

    // Together, these three scenarios make the daemon use every evidence source.
    shop.start_scenario(Scenario::NullSurge);
    wait_until("a placeholder probe", || (redis.get_stat("cmdstat_getrange") > 1.0).then_some(()));
    shop.start_scenario(Scenario::Penetration);
    let has_culprit =
        |name: &str| daemon.get_incidents().iter().any(|incident| incident["culprits"].to_string().contains(name));
    wait_until("the client's name", || has_culprit("partner-feed").then_some(()));
    shop.end_scenario();
    shop.start_scenario(Scenario::Stall);
    wait_until("the slow command's name", || has_culprit("EVAL").then_some(()));

    assert_eq!(redis.call::<redis::Value>("ACL LOG"), redis::Value::Array(Vec::new()));
    assert!(!daemon.get_metrics().contains("cachewarden_source_refused{"), "{}", daemon.read_log());
    let report = wait_for_report_with_reads(&url);
    assert_eq!(list_subjects(&report["sight"], |verdict| verdict != "ok"), [""; 0], "{report:#}");
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    for command in [&["SET", "a", "b"][..], &["FLUSHALL"], &["CONFIG", "SET", "hz", "20"], &["CLIENT", "PAUSE", "1"]] {
        let error = redis::cmd(command[0]).arg(&command[1..]).exec(&mut connection).unwrap_err();
        assert_eq!(error.code(), Some("NOPERM"), "{command:?}");
    }
}

#[test]
fn every_key_lookup_of_doctor_is_paired_with_a_memory_usage_call() {
    let redis = Redis::start(&[]);
    write_keys(&redis, 0, "item", "null", Some(3600));
    get_stdout(create_command().args(["doctor", &redis.url()]));
    let count_calls = |command: &str| redis.get_stat(&format!("cmdstat_{command}"));
    let [pttl_calls, getrange_calls] = ["pttl", "getrange"].map(count_calls);
    assert!(pttl_calls >= 200.0 && getrange_calls >= 100.0, "pttl={pttl_calls} getrange={getrange_calls}");
    // The access check sends each of the three commands once.
    assert!(count_calls("memory|usage") + count_calls("memory") + 1.0 >= pttl_calls + getrange_calls);
}

/// Asserts that no daemon command is denied, and that `doctor` discovers every server with no access warning.
fn assert_full_access(settings: &str, servers: &[&Redis], slow_metric: &str) {
    let daemon = Daemon::start(settings);
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == servers.len() as f64);
    daemon.wait_for_metric(slow_metric, "", |_| true);
    daemon.wait_for_metric("redis_config_maxclients", "", |_| true);
    let text = get_stdout(
        create_command().args(["doctor", "--json", "--config"]).arg(daemon.resolve_path("cachewarden.toml")),
    );
    let reports = text.parse::<Value>().unwrap()["nodes"].take();
    assert_eq!(reports.as_array().unwrap().len(), servers.len());
    for (server, report) in servers.iter().zip(reports.as_array().unwrap()) {
        assert_eq!(list_subjects(&report["sight"], |verdict| verdict == "warning"), [""; 0], "{report:#}");
        assert_eq!(server.call::<redis::Value>("ACL LOG"), redis::Value::Array(Vec::new()));
    }
}

#[test]
fn printed_acl_works_on_a_cluster() {
    let cluster = Cluster::start(3, 0);
    let urls: Vec<String> = cluster.nodes.iter().map(|node| apply_acl(node, usize::MAX)).collect();
    let servers: Vec<&Redis> = cluster.nodes.iter().collect();
    assert_full_access(&format!("[[cache]]\nurl = {:?}", urls[0]), &servers, "redis_cluster_slots_ok");
}

#[test]
fn printed_acl_works_on_a_sentinel() {
    let (primary, sentinel) = (Redis::start(&[]), Redis::start(&["--sentinel"]));
    sentinel.call::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", primary.port));
    apply_acl(&primary, usize::MAX);
    apply_acl(&sentinel, usize::MAX);
    let credentials =
        ["", "sentinel_"].map(|prefix| format!("{prefix}user = \"cachewarden\"\n{prefix}password = \"sesame\"\n"));
    let settings =
        format!("[[cache]]\nurl = {:?}\nsentinel_master = \"main\"\n{}", sentinel.url(), credentials.concat());
    assert_full_access(&settings, &[&primary, &sentinel], "redis_sentinel_master_ok_sentinels");
}

#[test]
fn denied_commands_are_reported_with_the_reason() {
    let redis = Redis::start(&["--rename-command", "CLIENT", "HIDDEN"]);
    write_keys(&redis, 0, "sku", "null", None);
    redis.call::<()>("ACL SETUSER watcher on >sesame ~* &* +@all -monitor -slowlog -getrange");
    let report = run_doctor(&redis.url().replace("//", "//watcher:sesame@"));
    let get_reason = |subject| find_check(&report, subject)["finding"].as_str().unwrap().split(", so").next().unwrap();
    assert_eq!(get_reason("Client names"), "The server does not offer CLIENT LIST");
    assert_eq!(get_reason("Slow log"), "This user may not run SLOWLOG GET");
    assert_eq!(get_reason("Reads"), "The server refuses MONITOR");
    assert_eq!(find_check(&report, "Key sample")["verdict"], "ok");
    assert_eq!(find_check(&report, "Null placeholders")["verdict"], "unknown");
}

#[test]
fn first_acl_tier_exposes_no_values() {
    let redis = Redis::start(&[]);
    let report = run_doctor(&apply_acl(&redis, 1));
    assert_eq!(list_subjects(&report["sight"], |verdict| verdict == "warning"), ["Cached nulls", "Reads"]);
    assert_eq!(find_check(&report, "Settings")["verdict"], "note");
}

#[test]
fn well_configured_cache_passes_the_review() {
    let redis = Redis::start(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lfu"]);
    let _shop = Shop::start(&redis.url()).unwrap();
    let report = wait_for_report_with_reads(&redis.url());
    assert_eq!(list_subjects(&report["review"], |verdict| verdict != "ok"), [""; 0], "{report:#}");
}

#[test]
fn each_misconfiguration_is_reported() {
    let redis = Redis::start(&[]);
    let _shop = Shop::start(&redis.url()).unwrap();
    write_keys(&redis, 0, "sku", Shop::ROW, Some(3600));
    write_keys(&redis, 0, "legacy", Shop::ROW, None);
    write_keys(&redis, 0, "missing", "null", Some(86_400));
    redis.call::<()>("EXPIRE page:home 280");
    let report = wait_for_report_with_reads(&redis.url());
    for (subject, expected_text) in [
        ("Memory limit", "no maxmemory"),
        ("Eviction policy", "noeviction"),
        ("TTL jitter", "keys of sku:* will expire together in"),
        ("Keys with no TTL", "mostly legacy:*"),
        ("Hot keys", "page:home, read about"),
        ("Null placeholders", "under missing:* are kept for up to 24 h"),
    ] {
        let check = find_check(&report, subject);
        assert!(
            check["verdict"] == "warning" && check["finding"].as_str().unwrap().contains(expected_text),
            "{check:#}"
        );
    }
    assert!(!find_check(&report, "TTL jitter")["finding"].as_str().unwrap().contains("product"));
}

#[test]
fn url_selects_one_configured_cache_whose_advice_fits_the_roles() {
    let redis = Redis::start(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"]);
    write_keys(&redis, 0, "rate_limit", "1", Some(3600));
    write_keys(&redis, 0, "session", Shop::ROW, Some(14 * 86_400));
    redis.call::<()>("LPUSH queue:default job");
    let directory = tempfile::TempDir::new().unwrap();
    let (settings_path, unreachable_port) = (directory.path().join("cachewarden.toml"), allocate_port());
    let settings =
        format!("[[cache]]\nname = 'jobs'\nurl = '{}'\n[[cache]]\nurl = '127.0.0.1:{unreachable_port}'", redis.url());
    std::fs::write(&settings_path, settings).unwrap();
    let mut command = create_command();
    command.args(["doctor", "--json", "--for", "1s", &redis.url(), "jobs"]).env("CACHEWARDEN_CONFIG", settings_path);
    let reports = get_stdout(&mut command).parse::<Value>().unwrap()["nodes"].take();
    let [report] = &reports.as_array().unwrap()[..] else { panic!("{reports:#}") };
    assert_eq!(report["cache"], "jobs");
    assert_eq!(list_subjects(&report["review"], |verdict| verdict == "warning"), ["Job queues"], "{report:#}");
}

#[test]
fn keys_in_other_databases_are_reviewed() {
    let redis = Redis::start(&[]);
    write_keys(&redis, 2, "missing", "null", None);
    assert_eq!(
        find_check(&run_doctor(&redis.url()), "Null placeholders")["finding"],
        "Nulls under missing:* are kept indefinitely."
    );
}

#[test]
fn unreachable_node_fails_the_command_and_other_nodes_are_still_checked() {
    let (redis, unreachable_address) = (Redis::start(&[]), format!("127.0.0.1:{}", allocate_port()));
    let output = create_command().args(["doctor", "--for", "1s", &unreachable_address, &redis.url()]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(String::from_utf8_lossy(&output.stderr), format!("error: {unreachable_address} refuses connections\n"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("It holds no keys."));
}
