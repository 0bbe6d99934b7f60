use std::time::Duration;

use super::traffic::Traffic;
use super::{build_remedy_command, expect_exit, fill_keys, format_expiry_time, get_ttls, run_remedy, traffic};
use crate::support::{Cluster, Daemon, Redis, wait_until};

#[test]
fn spread_reduces_peak_database_reads_tenfold() {
    const KEY_COUNT: u32 = 2000;
    let (redis, expiry_time) = (Redis::start(&[]), format_expiry_time(8000));
    fill_keys(&redis, "sku:", KEY_COUNT, &["PXAT", &expiry_time]);
    fill_keys(&redis, "control:", KEY_COUNT, &["PXAT", &expiry_time]);
    run_remedy(&["spread", &redis.url(), "--match", "sku:*", "--over", "25s", "--apply"]);

    let (mut connection, mut peaks, mut loads) = (redis.connect(), [0; 2], 0);
    wait_until("every key to be loaded again", || {
        for (prefix, peak) in ["control:", "sku:"].into_iter().zip(&mut peaks) {
            let missed =
                traffic::read_keys(&mut connection, (0..KEY_COUNT).map(|id| format!("{prefix}{id}")).collect());
            (*peak, loads) = (missed.len().max(*peak), loads + missed.len());
            let rows: Vec<_> = missed.iter().map(|key| (key, traffic::ROW)).collect();
            let _ = redis::cmd("MSET").arg(&rows).exec(&mut connection);
        }
        std::thread::sleep(Duration::from_millis(150));
        (loads == 2 * KEY_COUNT as usize).then_some(())
    });
    eprintln!("Peak database reads per round: {peaks:?}");
    assert!(peaks[0] >= 10 * peaks[1], "{peaks:?}");
}

#[test]
fn only_matching_keys_with_a_ttl_are_extended_and_only_once() {
    let redis = Redis::start(&[]);
    for prefix in ["sku:", "session:"] {
        fill_keys(&redis, prefix, 300, &["EX", "3600"]);
    }
    fill_keys(&redis, "sku:endless", 1, &[]);
    redis.call::<()>("SET sku:null0 null EX 300");
    let url = redis.url();
    let run_spread = |extra_arguments: &[&str]| {
        run_remedy(&[&["spread", &url, "--match", "sku:*", "--over", "20m"], extra_arguments].concat())
    };

    let initial_writes = redis.get_stat("rdb_changes_since_last_save");
    let output = run_spread(&[]);
    assert!(
        output.contains("Would spread 300 keys") && output.contains("BEFORE") && output.contains("dry run"),
        "{output}"
    );
    assert_eq!(redis.get_stat("rdb_changes_since_last_save"), initial_writes);

    let output = run_spread(&["--apply"]);
    assert!(output.contains("Skipped: 1 with no TTL and 1 holding a cached null."), "{output}");
    let (sku_ttls, session_ttls) = (get_ttls(&redis, "sku:", 300), get_ttls(&redis, "session:", 300));
    assert!(sku_ttls.iter().zip(&session_ttls).all(|(ttl, session_ttl)| (session_ttl - 1000..4_800_000).contains(ttl)));
    assert!(sku_ttls.iter().any(|ttl| *ttl > 4_500_000) && session_ttls.iter().all(|ttl| *ttl <= 3_600_000));
    assert!(get_ttls(&redis, "sku:endless", 1) == [-1] && get_ttls(&redis, "sku:null", 1)[0] <= 300_000);

    let output = run_spread(&["--apply"]);
    assert!(output.contains("Spread 0 keys") && output.contains("300 already spread"), "{output}");
    assert!(expect_exit(2, &mut build_remedy_command(&["spread", &url, "--over", "20m"])).contains("--match"));
}

#[test]
fn locks_sessions_and_counters_are_extended_only_when_named() {
    let redis = Redis::start(&[]);
    let prefixes = ["app:block:", "app:session:", "app:lock:", "app:rate_limit:"];
    prefixes.into_iter().for_each(|prefix| fill_keys(&redis, prefix, 20, &["EX", "900"]));
    let count_extended =
        || prefixes.map(|prefix| get_ttls(&redis, prefix, 20).iter().filter(|ttl| **ttl > 900_000).count());
    let arguments = ["spread", &redis.url(), "--base", "1h", "--apply", "--match", "app:*"];

    let output = run_remedy(&arguments);
    assert!(output.contains("Spread 20 keys") && output.contains("Skipped 60 lock, session"), "{output}");
    assert_eq!(count_extended(), [20, 0, 0, 0]);

    let output = run_remedy(&[&arguments[..], &["--match", "app:session:*"]].concat());
    assert!(output.contains("Skipped 40 lock, session"), "{output}");
    assert_eq!(count_extended(), [20, 20, 0, 0]);
}

#[test]
fn prefix_with_a_protected_role_is_extended_only_by_its_exact_pattern() {
    let redis = Redis::start(&[]);
    let prefixes = ["app:sku:", "app:cart:"];
    prefixes.into_iter().for_each(|prefix| fill_keys(&redis, prefix, 20, &["EX", "900"]));
    let _traffic = Traffic::start(&redis, 500, || format!("app:cart:{}", fastrand::u32(..20)));
    let mut daemon = Daemon::start(&format!(
        "[[cache]]\nname = 'shop'\nurl = '{}'\n[[prefix]]\npattern = 'app:cart:*'\nrole = 'session'",
        redis.url()
    ));
    let has_role = || daemon.get_json("keys").to_string().contains(r#""role":"session""#);
    wait_until("the role in the API", || has_role().then_some(()));
    let build_spread_command = |daemon: &Daemon, pattern| {
        daemon.build_command(&["spread", &redis.url(), "--base", "1h", "--apply", "--match", pattern])
    };
    let count_extended =
        || prefixes.map(|prefix| get_ttls(&redis, prefix, 20).iter().filter(|ttl| **ttl > 900_000).count());

    let output = expect_exit(1, build_spread_command(&daemon, "app:*").env("CACHEWARDEN_TOKEN", "invalid"));
    assert!(output.contains("401") && output.contains("--no-learned-roles") && count_extended() == [0, 0], "{output}");
    for options in [&[][..], &["--config", "cachewarden.toml", "--no-learned-roles"]] {
        let output = expect_exit(0, build_spread_command(&daemon, "app:*").args(options));
        assert!(output.contains("Skipped 20 lock, session") && count_extended() == [20, 0], "{output}");
    }
    expect_exit(0, &mut build_spread_command(&daemon, "app:cart:*"));
    assert_eq!(count_extended(), [20, 20]);

    let unwatched = Redis::start(&[]);
    fill_keys(&unwatched, "app:sku:", 20, &["EX", "900"]);
    let mut command = daemon.build_command(&["spread", &unwatched.url(), "--apply", "--match", "app:*"]);
    assert!(expect_exit(0, &mut command).contains("no running daemon watches this cache"));
    daemon.stop();
    assert!(expect_exit(0, &mut build_spread_command(&daemon, "app:*")).contains("no running daemon"));
}

#[test]
fn each_pattern_uses_its_own_base_ttl() {
    let redis = Redis::start(&[]);
    ["a[1]:", "b:", "c:"].into_iter().for_each(|prefix| fill_keys(&redis, prefix, 100, &["EX", "900"]));
    let pattern_arguments = ["--match", "a[1]:*", "--base", "90m", "--match", "b:*", "--base", "70m"];
    run_remedy(&[&["spread", &redis.url(), "--over", "10m", "--apply"], &pattern_arguments[..]].concat());
    for (prefix, minutes) in [("a[1]:", 88..100), ("b:", 68..80), ("c:", 13..16)] {
        assert!(get_ttls(&redis, prefix, 100).iter().all(|ttl| minutes.contains(&(ttl / 60_000))), "{prefix}");
    }
}

#[test]
fn concurrent_application_writes_are_not_overridden() {
    let redis = Redis::start(&[]);
    fill_keys(&redis, "sku:", 50, &["EX", "3600"]);
    let mut application = redis.connect();
    let mut child = build_remedy_command(&["spread", &redis.url(), "--match", "sku:*", "--rate", "50", "--apply"]);
    let spread_thread = std::thread::spawn(move || expect_exit(0, &mut child));
    let mut rewrite = redis::pipe();
    (0..50).for_each(|id| _ = rewrite.cmd("SET").arg(format!("sku:{id}")).arg("new").ignore());
    let mut set_ttls = redis::pipe();
    (0..50).for_each(|id| _ = set_ttls.cmd("EXPIRE").arg(format!("sku:{id}")).arg(3600).ignore());
    while !spread_thread.is_finished() {
        set_ttls.exec(&mut application).unwrap();
        rewrite.exec(&mut application).unwrap();
        assert_eq!(get_ttls(&redis, "sku:", 50), [-1; 50], "a key that was written with no TTL has been given one");
    }
    spread_thread.join().unwrap();
}

#[test]
fn cluster_is_spread_from_any_of_its_nodes() {
    let cluster = Cluster::start(3, 0);
    let rows: String = (0..900).map(|id| format!("sku:{id},tea,3600\n")).collect();
    let file = cluster.nodes[0].directory.path().join("keys.csv");
    std::fs::write(&file, format!("key,value,ttl\n{rows}")).unwrap();
    run_remedy(&["preheat", &cluster.nodes[0].url(), "--file", file.to_str().unwrap(), "--stagger", "0", "--apply"]);
    let output = run_remedy(&["spread", &cluster.nodes[2].url(), "--match", "sku:*", "--base", "2h", "--apply"]);
    assert!(output.contains("Spread 900 keys"), "{output}");
    for node in &cluster.nodes {
        assert!(node.call::<i64>(&format!("TTL {}", node.call::<String>("RANDOMKEY"))) > 7000);
    }
}
