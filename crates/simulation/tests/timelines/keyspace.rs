//! The accuracy, freshness and cost of the keyspace estimates.

use cachewarden_model::{Counter, Flow, HotKey, Key, OperationCounts, Outcomes, Role};

use super::get_seeds;
use super::keyspace_server::{KeyspaceServer, Population};
use super::simulation::create_node_id;

#[track_caller]
fn assert_close(actual: Option<f64>, expected: f64, relative_tolerance: f64) {
    let is_close = actual.is_some_and(|actual| (actual / expected - 1.0).abs() <= relative_tolerance);
    assert!(is_close, "actual={actual:?} expected={expected} relative_tolerance={relative_tolerance}");
}

fn get_prefix_bytes(server: &KeyspaceServer, prefix: &str) -> Option<f64> {
    server.find_prefix(prefix)?.bytes
}

/// 5 million keys, of which `report:*` has 5% of the memory, with `size_ratio` times the others' mean size.
fn create_large_keyspace(size_ratio: f64, log_deviation: f64) -> Vec<Population> {
    let report_count = 5e6 / (1.0 + 19.0 * size_ratio);
    let other_count = 5e6 - report_count;
    [
        ("item:*", 0.7 * other_count, 500.0),
        ("user:*", 0.3 * other_count, 500.0),
        ("report:*", report_count, 500.0 * size_ratio),
    ]
    .map(|(prefix, key_count, bytes)| Population { log_deviation, ..Population::new(prefix, key_count, bytes) })
    .into()
}

/// `-- --nocapture` prints the figures of `docs/keyspace.md`.
#[test]
fn prefix_with_5_percent_of_5_million_keys_is_estimated_in_five_minutes_within_the_budget() {
    const RUN_COUNT: usize = 32;
    // Each row ends with the minimum share of runs that are within 20%.
    for (size_ratio, log_deviation, min_accurate_share) in [
        (1.0, 0.0, 1.0),
        (0.2, 0.5, 1.0),
        (1.0, 1.0, 0.9),
        (1.0, 1.5, 0.8),
        (5.0, 0.5, 0.9),
        (10.0, 0.0, 0.75),
        (100.0, 0.0, 0.25),
    ] {
        let (mut accurate_count, mut covered_count, mut sampled_count) = (0, 0, 0);
        for seed in 0..RUN_COUNT {
            let populations = create_large_keyspace(size_ratio, log_deviation);
            let expected_bytes = populations[2].get_bytes();
            let mut server = KeyspaceServer::new(seed as u64, [0.0, 300.0, 1500.0, 20_000.0][seed % 4], populations);
            server.run_with(300.0, |server| {
                let probes = server.engine.get_node_view(server.get_now(), &create_node_id()).unwrap().probes;
                assert!(probes.used_cpu_share <= probes.allowed_cpu_share, "at {} s", server.now_seconds);
            });
            assert!(server.ttl_probe_count as f64 <= 250.0 + 0.02 * 300.0 * server.read_rate);
            let view = server.find_prefix("report:*").unwrap_or_default();
            accurate_count += usize::from(view.bytes.is_some_and(|bytes| (bytes / expected_bytes - 1.0).abs() <= 0.2));
            covered_count +=
                usize::from(view.bytes_interval.is_some_and(|[low, high]| (low..=high).contains(&expected_bytes)));
            sampled_count += server.get_view().sampled_keys;
        }
        let summary = format!(
            "size_ratio={size_ratio} log_deviation={log_deviation} runs={RUN_COUNT} accurate={accurate_count} \
             covered={covered_count} mean_sampled_keys={}",
            sampled_count / RUN_COUNT
        );
        println!("{summary}");
        assert!(accurate_count as f64 >= min_accurate_share * RUN_COUNT as f64, "{summary}");
        assert!(covered_count as f64 >= 0.75 * RUN_COUNT as f64, "{summary}");
    }
}

#[test]
fn every_database_is_sampled_in_proportion() {
    for seed in get_seeds() {
        let populations = [
            ("item:*", 0, 2e6, 200.0),
            ("user:*", 1, 7e5, 200.0),
            ("cart:*", 2, 3e5, 200.0),
            ("video:*", 9, 30.0, 1e7),
        ]
        .map(|(prefix, db, key_count, bytes)| Population { db, ..Population::new(prefix, key_count, bytes) });
        let mut server = KeyspaceServer::new(seed, 300.0, populations.to_vec());
        server.run(90.0);
        for population in populations {
            assert_close(server.find_prefix(&population.prefix).unwrap().keys, population.key_count, 0.001);
            assert_close(get_prefix_bytes(&server, &population.prefix), population.get_bytes(), 0.05);
        }
    }
}

#[test]
fn rare_large_keys_are_reconciled_with_used_memory() {
    for seed in get_seeds() {
        let populations = vec![Population::new("item:*", 3e6, 200.0), Population::new("video:*", 3000.0, 1.1e5)];
        let mut server = KeyspaceServer::new(seed, 300.0, populations);
        assert_close(get_prefix_bytes(server.run(300.0), "video:*"), 3.3e8, 0.2);
    }
}

fn create_hot_key(name: &str, reads: f64, absent: f64) -> HotKey {
    let (key, outcomes) = (Key::new(0, name.as_bytes()), Outcomes { reads, absent, ..Outcomes::default() });
    HotKey { key, label: name.into(), prefix: name.into(), outcomes, writes: 0.0, deleted_by: None }
}

#[test]
fn huge_key_is_unattributed_until_a_capture_shows_it() {
    let populations = vec![Population::new("item:*", 5e6, 100.0), Population::new("leaderboard", 1.0, 5e8)];
    let mut server = KeyspaceServer::new(1, 300.0, populations);
    let view = server.run(900.0).get_view();
    assert!(view.has_unattributed_memory);
    assert_close(view.unattributed_bytes, 5e8, 0.05);
    assert_close(get_prefix_bytes(&server, "item:*"), 5e8, 0.05);

    server.capture.hot_keys = vec![create_hot_key("leaderboard", 5.0, 0.0)];
    let view = server.run(400.0).get_view();
    assert!(!view.has_unattributed_memory && &*view.big_keys[0].key == "leaderboard", "{view:?}");
    assert_close(get_prefix_bytes(&server, "leaderboard"), 5e8, 0.01);
}

#[test]
fn idle_node_gets_no_key_commands_until_info_changes() {
    for key_count in [100.0, 1e4, 5e6] {
        let mut server = KeyspaceServer::new(1, 0.0, vec![Population::new("item:*", key_count, 20_000.0)]);
        let command_count = server.run(900.0).key_command_count;
        assert_eq!(server.run(7200.0).key_command_count, command_count, "key_count={key_count}");
        assert!(server.get_view().sample_age_seconds > Some(7200.0));

        server.populations.push(Population::new("export:*", key_count, 20_000.0));
        assert_close(server.run(60.0).find_prefix("export:*").unwrap().keys, key_count, 0.5);
        assert!(server.get_view().sample_age_seconds < Some(60.0));
    }
}

#[test]
fn deleted_prefix_and_its_big_keys_disappear() {
    for read_rate in [0.0, 300.0] {
        let populations = vec![Population::new("item:*", 1e5, 200.0), Population::new("video:*", 2000.0, 5e4)];
        let mut server = KeyspaceServer::new(1, read_rate, populations);
        assert_eq!(server.run(120.0).get_view().big_keys.len(), 10);
        server.populations.pop();
        assert!(server.run(30.0).get_view().big_keys.is_empty() && server.find_prefix("video:*").is_none());

        server.populations.clear();
        let view = server.run(1.0).get_view();
        assert!(view.expiry.is_empty() && view.prefixes.iter().all(|prefix| prefix.bytes.is_none()), "{view:?}");
    }
}

#[test]
fn prefix_that_displaces_others_at_constant_totals_is_noticed() {
    for seed in get_seeds() {
        let populations = vec![Population::new("item:*", 2e5, 500.0), Population::new("export:*", 0.0, 500.0)];
        let mut server = KeyspaceServer::new(seed, 100.0, populations);
        server.run(400.0).run_with(20.0, |server| {
            server.populations[0].key_count -= 4500.0;
            server.populations[1].key_count += 4500.0;
            server.sample.counters.add(Counter::Evicted, 4500.0);
        });
        assert_close(get_prefix_bytes(server.run(60.0), "export:*"), 4.5e7, 0.2);
    }
}

#[test]
fn expiry_timeline_is_right_for_steady_writes_renewed_keys_and_a_cohort() {
    let create_server = |ttl_range| {
        KeyspaceServer::new(1, 300.0, vec![Population { ttl_range, ..Population::new("quote:*", 3000.0, 200.0) }])
    };
    let list_counts = |server: &KeyspaceServer| [0, 1, 2].map(|index| server.get_view().expiry[index].keys);
    let [within_10_seconds, within_a_minute, later] = list_counts(create_server(Some((0.0, 60.0))).run(180.0));
    assert_close(Some(within_10_seconds), 500.0, 0.2);
    assert_eq!((within_10_seconds + within_a_minute, later), (3000.0, 0.0));
    assert_eq!(list_counts(create_server(Some((55.0, 60.0))).run(180.0)), [0.0, 3000.0, 0.0]);

    let mut server = create_server(None);
    server.run_with(195.0, |server| {
        server.populations[0].ttl_range = Some((200.0 - server.now_seconds, 201.0 - server.now_seconds));
    });
    assert_eq!(list_counts(&server), [3000.0, 0.0, 0.0]);
}

#[test]
fn down_node_has_unknown_sizes() {
    let mut server = KeyspaceServer::new(1, 300.0, vec![Population::new("item:*", 1000.0, 20_000.0)]);
    server.run(60.0).is_down = true;
    let view = server.run(5.0).get_view();
    assert!(view.prefixes.iter().all(|prefix| prefix.keys.is_none() && prefix.bytes.is_none()), "{view:?}");
    assert!(view.expiry.is_empty() && view.big_keys.is_empty() && view.sample_age_seconds.is_none(), "{view:?}");
    assert!(server.engine.get_keyspace_usage(server.get_now(), &create_node_id()).is_none());
}

#[test]
fn hot_keys_follow_the_traffic_include_absent_keys_and_are_unknown_without_captures() {
    let mut server = KeyspaceServer::new(1, 100.0, vec![Population::new("item:*", 1000.0, 200.0)]);
    server.capture.hot_keys = vec![create_hot_key("item:1", 10.0, 0.0)];
    server.run(600.0).capture.hot_keys = vec![create_hot_key("item:2", 10.0, 0.0), create_hot_key("item:3", 8.0, 8.0)];
    let view = server.run(61.0).get_view();
    let hot_keys: Vec<_> = view.hot_keys.iter().map(|row| (&*row.key, row.read_share, row.absent)).collect();
    assert_eq!((&hot_keys[..], view.hot_keys_unknown), (&[("item:2", 0.5, false), ("item:3", 0.4, true)][..], None));

    (server.sample.role, server.refused_sources) = (Role::Replica, vec![cachewarden_model::Source::CaptureGuard]);
    assert!(server.run(5.0).get_view().hot_keys_unknown.unwrap().contains("replica"));
}

#[test]
fn return_on_memory_separates_read_and_unread_prefixes() {
    let populations = vec![Population::new("item:*", 1e5, 1000.0), Population::new("export:*", 1e5, 1000.0)];
    let mut server = KeyspaceServer::new(1, 300.0, populations);
    let operations = OperationCounts { writes: 10.0, ..OperationCounts::default() };
    server.capture.flows = vec![Flow { prefix: "export:*".into(), other_writes: 10.0, operations, ..Flow::default() }];
    let [item, export] = ["item:*", "export:*"].map(|prefix| server.run(120.0).find_prefix(prefix).unwrap());
    assert_close(item.saved_reads_per_gb, 3000.0, 0.1);
    assert_eq!(
        (item.unread_bytes, export.unread_bytes, export.saved_reads_per_gb),
        (Some(0.0), export.bytes, Some(0.0))
    );

    server.sample.replicas = Some(1.0);
    assert_eq!(server.run(1.0).find_prefix("export:*").unwrap().unread_bytes, None);
}

#[test]
fn refresh_reads_ttls_on_a_rarely_read_node() {
    let old_keys = Population { ttl_range: Some((5000.0, 6000.0)), ..Population::new("item:*", 1000.0, 200.0) };
    let mut server = KeyspaceServer::new(1, 0.0, vec![old_keys]);
    server.run(120.0).sample.counters.add(Counter::Hits, 1.0);
    let new_keys = Population { ttl_range: Some((270.0, 280.0)), ..Population::new("quote:*", 6000.0, 200.0) };
    server.run(2.0).populations.push(new_keys);
    assert_close(Some(server.run(40.0).get_view().expiry[2].keys), 6000.0, 0.15);
}

#[test]
fn prefixes_of_every_database_stay_listed_during_a_refresh() {
    let populations = [("item:*", 0), ("user:*", 1), ("cart:*", 2)]
        .map(|(prefix, db)| Population { db, ..Population::new(prefix, 1e4, 200.0) });
    let mut server = KeyspaceServer::new(1, 0.0, populations.to_vec());
    server.run(120.0).populations[0].key_count = 1e5;
    server.run_with(60.0, |server| assert_eq!(server.get_view().prefixes.len(), 3, "at {} s", server.now_seconds));
    assert_close(server.find_prefix("item:*").unwrap().keys, 1e5, 0.01);
}

#[test]
fn server_overhead_is_not_unattributed_memory() {
    // The scan never finds a fraction of a key, so its 0.7 MB act as the server's own statistics.
    let populations = vec![Population::new("item:*", 1000.0, 200.0), Population::new("statistics", 1e-9, 7e14)];
    let mut server = KeyspaceServer::new(1, 300.0, populations);
    assert_eq!(server.run(120.0).get_view().unattributed_bytes, Some(0.0));
    let usage = server.engine.get_keyspace_usage(server.get_now(), &create_node_id()).unwrap();
    assert_eq!(usage.unattributed_bytes, Some(0.0));
    assert_close(usage.residual_bytes, 7e5, 0.1);
}

#[test]
fn hit_ratio_needs_30_reads_averages_captures_and_follows_a_change() {
    let create_flows = |reads: f64, refilled: f64| {
        vec![Flow {
            prefix: "user:*".into(),
            outcomes: Outcomes { reads, refilled, ..Outcomes::default() },
            ..Flow::default()
        }]
    };
    let (mut server, mut random) = (KeyspaceServer::new(1, 1000.0, Vec::new()), fastrand::Rng::with_seed(1));
    server.capture.flows = create_flows(1.0, 0.0);
    // INFO's misses bound those of a capture.
    let add_misses = |server: &mut KeyspaceServer| server.sample.counters.add(Counter::Misses, 50.0);
    assert_eq!(server.run_with(30.0, add_misses).find_prefix("user:*").unwrap().hit_ratio, None);

    server.run_with(3600.0, |server| {
        add_misses(server);
        server.capture.flows = create_flows(20.0, (0..20).filter(|_| random.f64() > 0.62).count() as f64);
        if server.now_seconds > 1800.0 {
            let view = server.find_prefix("user:*").unwrap();
            assert_close(view.hit_ratio, 0.62, 0.08);
            assert!(
                view.hit_ratio_interval.is_some_and(|[low, high]| (0.02..0.08).contains(&(high - low))),
                "{view:?}"
            );
        }
    });
    server.capture.flows = create_flows(40.0, 40.0);
    assert!(server.run_with(180.0, add_misses).find_prefix("user:*").unwrap().hit_ratio.unwrap() < 0.1);
}
