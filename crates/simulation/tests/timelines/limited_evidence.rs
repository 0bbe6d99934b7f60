//! Diagnosis without MONITOR: from `keymiss` events, from the key sample, and from application reports alone.

use super::causes::{BREAKDOWN, expire_hot_key, run_scenario, start_flood};
use super::get_seeds;
use super::simulation::{Simulation, Stream, create_node_id};
use cachewarden_engine::Input;
use cachewarden_model::CulpritType::Prefix;
use cachewarden_model::{Counter, Counters, Kind, Report, TrafficSource};

fn enable_only_miss_events(simulation: &mut Simulation) {
    (simulation.refuses_captures, simulation.has_miss_events) = (true, true);
}

fn get_traffic_source(simulation: &Simulation) -> TrafficSource {
    simulation.engine.get_node_summaries("shop").next().unwrap().get_evidence_view().unwrap().source
}

/// Removes every counter from INFO, and reports the reads every `period_seconds` while the `users` stream exists.
fn use_only_reports(simulation: &mut Simulation, period_seconds: f64) {
    simulation.poll_hook = |poll| (poll.sample.counters, poll.sample.keys) = (Counters::default(), None);
    let (mut due_at, mut previous_counts) = (0.0, [0.0; 2]);
    simulation.jobs.push(Box::new(move |simulation| {
        if simulation.server.now_seconds < due_at || !simulation.streams.contains_key("users") {
            return;
        }
        let counts =
            [Counter::Hits, Counter::Misses].map(|counter| simulation.server.sample.counters[counter].unwrap());
        let [hits, misses] = [0, 1].map(|index| (counts[index] - previous_counts[index]) as u32);
        (due_at, previous_counts) = (simulation.server.now_seconds + period_seconds, counts);
        let nulls = if simulation.streams.contains_key("flood") { misses * 9 / 10 } else { misses / 3 };
        let report = Report { cache: "shop".into(), prefix: "item:*".into(), hits, misses, nulls, ..Report::default() };
        simulation.engine.step(simulation.get_now(), Input::Reports(vec![report]));
    }));
}

#[test]
fn miss_events_name_the_prefix_of_a_flood() {
    let expected = [(Kind::Penetration, 3.0, &[(Prefix, "item:*")][..])];
    let simulations =
        run_scenario(1000.0, enable_only_miss_events, |simulation| start_flood(simulation, 500.0), &expected);
    assert_eq!(get_traffic_source(&simulations[0]), TrafficSource::Keymiss);
    let summary = &simulations[0].find_incident(Kind::Penetration).unwrap().summary;
    assert!(summary.contains(" Clients cannot be seen"), "{summary}");
}

#[test]
fn miss_events_replace_monitor_on_a_node_with_large_writes() {
    let prepare = |simulation: &mut Simulation| {
        (simulation.server.sample.max_input_buffer, simulation.has_miss_events) = (Some(1e6), true);
    };
    let expected = [(Kind::Penetration, 3.0, &[(Prefix, "item:*")][..])];
    for simulation in run_scenario(1000.0, prepare, |simulation| start_flood(simulation, 500.0), &expected) {
        assert_eq!(
            simulation.engine.get_node_view(simulation.get_now(), &create_node_id()).unwrap().probes.captures,
            0
        );
    }
}

#[test]
fn miss_events_name_a_lost_hot_key() {
    run_scenario(1000.0, enable_only_miss_events, |simulation| expire_hot_key(simulation, 40.0), &[BREAKDOWN]);
}

#[test]
fn miss_events_on_locks_do_not_page() {
    let poll_locks = |simulation: &mut Simulation| {
        simulation.streams.insert("locks", Stream::from_absent_ids(500.0, "lock:"));
    };
    run_scenario(1000.0, enable_only_miss_events, poll_locks, &[]);
}

#[test]
fn key_sample_names_the_prefix_of_an_avalanche() {
    for (key_prefix, expected) in [("item:", &[(Prefix, "item:*")]), ("user:", &[(Prefix, "user:*")])] {
        let simulations = run_scenario(
            1000.0,
            |simulation| simulation.refuses_captures = true,
            |simulation| simulation.server.expire(key_prefix, || 0.1),
            &[(Kind::Avalanche, 3.0, expected)],
        );
        assert_eq!(get_traffic_source(&simulations[0]), TrafficSource::KeySample);
    }
}

#[test]
fn reports_alone_detect_a_flood_and_its_end() {
    for (period_seconds, max_seconds) in [(0.5, 4.0), (5.0, 10.0)] {
        let prepare = |simulation: &mut Simulation| {
            use_only_reports(simulation, period_seconds);
            simulation.run(20.0);
        };
        let expected = [(Kind::Penetration, max_seconds, &[(Prefix, "item:*")][..])];
        for mut simulation in run_scenario(1000.0, prepare, |simulation| start_flood(simulation, 500.0), &expected) {
            assert_eq!(get_traffic_source(&simulation), TrafficSource::Reports);
            simulation.streams.remove("flood");
            simulation.run(45.0);
            simulation.assert(simulation.find_resolved_incident().is_some());
        }
    }
}

#[test]
fn healthy_reports_do_not_page_and_their_end_makes_the_traffic_unknown() {
    for (seed, period_seconds) in get_seeds().flat_map(|seed| [(seed, 0.3), (seed, 1.0), (seed, 10.0)]) {
        let mut simulation = Simulation::new(seed, 400.0);
        use_only_reports(&mut simulation, period_seconds);
        simulation.run(120.0).streams.remove("users");
        simulation.run(60.0).assert_no_notifications();
        assert_eq!(get_traffic_source(&simulation), TrafficSource::None);
    }
}

#[test]
fn idle_node_with_a_finding_is_not_captured() {
    let mut simulation = Simulation::new(0, 0.0);
    simulation.run(30.0).server.sample.clients = Some(990.0);
    simulation.run(60.0);
    simulation.assert(simulation.find_incident(Kind::Connections).is_some());
    assert_eq!(simulation.engine.get_node_view(simulation.get_now(), &create_node_id()).unwrap().probes.captures, 0);
}
