//! Fills that stop, are refused or expire at once, and reads that stop.

use cachewarden_model::CulpritType::{Command, Key, Prefix};
use cachewarden_model::{CommandTotal, Counter, FaultCause, Kind, Poll, Role, Severity};

use super::causes::{PENETRATION, start_flood};
use super::get_seeds;
use super::simulation::{HOT_KEY, ROW_VALUE, Simulation};

/// Every key but the hot one has a TTL of 30 s, so a change in the fills shows within seconds.
fn create_short_ttl_simulation(seed: u64) -> Simulation {
    let mut simulation = Simulation::new(seed, 1000.0);
    for name in ["items", "users"] {
        simulation.get_stream(name).ttl = (30.0, 30.0);
    }
    let mut random = simulation.random.fork();
    simulation.server.expire("", || 30.0 * random.f64());
    simulation.server.expire(HOT_KEY, || 1e4);
    simulation.run(15.0).restart_engine();
    simulation.warm_up();
    simulation
}

fn stop_fills(simulation: &mut Simulation) {
    simulation.streams.values_mut().for_each(|stream| stream.refill = None);
}

#[track_caller]
pub fn assert_summary_contains(simulation: &Simulation, kind: Kind, text: &str) {
    simulation.assert(simulation.find_incident(kind).is_some_and(|incident| incident.summary.contains(text)));
}

#[test]
fn stopped_fills_are_no_penetration_with_or_without_captures() {
    for (seed, refuses_captures) in get_seeds().flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut simulation = create_short_ttl_simulation(seed);
        simulation.refuses_captures = refuses_captures;
        stop_fills(&mut simulation);
        simulation.run(40.0).assert_notifications(&[(Kind::FillFailure, 10.0, &[])]);
        assert_summary_contains(&simulation, Kind::FillFailure, "no longer being stored");
    }
}

#[test]
fn fills_that_stop_under_one_prefix_name_it() {
    for seed in get_seeds() {
        let mut simulation = create_short_ttl_simulation(seed);
        simulation.get_stream("items").refill = None;
        simulation.run(40.0).assert_notifications(&[(Kind::FillFailure, 15.0, &[(Prefix, "item:*")])]);
    }
}

#[test]
fn fills_that_fall_between_captures_have_not_stopped() {
    for seed in get_seeds() {
        let mut simulation = create_short_ttl_simulation(seed);
        let mut pending_keys = Vec::new();
        simulation.get_stream("items").refill = None;
        simulation.jobs.push(Box::new(move |simulation| {
            // A fifth of these uncached rows do not exist.
            for _ in 0..5 {
                let id = simulation.random.u32(10_000_000..);
                simulation.server.get("report", &format!("item:{id}"));
                pending_keys.extend((id % 5 != 0).then(|| format!("item:{id}")));
            }
            if simulation.server.monitor.is_none() {
                pending_keys.drain(..).for_each(|key| simulation.server.set("report", &key, ROW_VALUE, 1e4));
            }
        }));
        simulation.server.expire("item:", || 1e4);
        let notifications = simulation.run(40.0).list_notifications();
        let kinds: Vec<_> = notifications.iter().map(|(.., incident)| incident.kind).collect();
        simulation.assert(kinds.contains(&Kind::MissSurge) || kinds.contains(&Kind::Penetration));
        simulation.assert(!kinds.contains(&Kind::FillFailure));
    }
}

#[test]
fn short_ttl_without_captures_is_an_avalanche_that_mentions_it() {
    let mut simulation = create_short_ttl_simulation(0);
    simulation.refuses_captures = true;
    simulation.streams.values_mut().for_each(|stream| stream.ttl = (0.03, 0.03));
    simulation.run(40.0);
    assert_summary_contains(&simulation, Kind::Avalanche, "keys expired within");
    assert_summary_contains(&simulation, Kind::Avalanche, "too short a TTL");
}

#[test]
fn short_ttl_is_reported_with_the_usual_one() {
    for seed in get_seeds() {
        let mut simulation = create_short_ttl_simulation(seed);
        simulation.streams.values_mut().for_each(|stream| stream.ttl = (0.03, 0.03));
        simulation.run(40.0).assert_notifications(&[(Kind::FillFailure, 10.0, &[(Prefix, "item:*")])]);
        assert_summary_contains(&simulation, Kind::FillFailure, "TTL is about 30 ms, usually about 30 s");
    }
}

#[test]
fn flood_that_stops_the_fills_stays_a_penetration() {
    for seed in get_seeds() {
        let mut simulation = Simulation::new(seed, 1000.0);
        start_flood(simulation.warm_up(), 500.0);
        stop_fills(&mut simulation);
        simulation.run(30.0).assert_notifications(&[PENETRATION]);
    }
}

fn add_counter_rates(simulation: &mut Simulation, counters: &'static [Counter], rate: f64) {
    simulation.jobs.push(Box::new(move |simulation| {
        counters.iter().for_each(|counter| simulation.server.add_to_counter(*counter, rate / 100.0));
    }));
}

/// Attributes all errors to SET and to `code`.
fn add_error_totals(poll: &mut Poll, code: &str) {
    let error_count = poll.sample.counters[Counter::Errors].unwrap();
    poll.error_totals = vec![(code.into(), error_count)];
    poll.command_totals = vec![CommandTotal { command: "set".into(), seconds: 0.0, failed_calls: error_count }];
}

#[test]
fn writes_to_a_demoted_primary_page_unless_the_application_follows() {
    for refused_seconds in [4.0, 40.0] {
        let mut simulation = create_short_ttl_simulation(0);
        simulation.server.sample.role = Role::Replica;
        simulation.poll_hook = |poll| add_error_totals(poll, "READONLY");
        stop_fills(&mut simulation);
        add_counter_rates(&mut simulation, &[Counter::Errors, Counter::ReadOnly], 400.0);
        simulation.run(refused_seconds).jobs.clear();
        if refused_seconds < 8.0 {
            simulation.streams.clear();
            simulation.run(60.0).assert_no_notifications();
        } else {
            simulation.assert_notifications(&[(Kind::FillFailure, 3.0, &[(Command, "SET")])]);
            assert_summary_contains(&simulation, Kind::FillFailure, "READONLY");
        }
    }
}

#[test]
fn invalid_ttl_is_named() {
    let mut simulation = Simulation::new(0, 1000.0);
    stop_fills(simulation.warm_up());
    simulation.poll_hook = |poll| add_error_totals(poll, "ERR");
    add_counter_rates(&mut simulation, &[Counter::Errors], 100.0);
    simulation.jobs.push(Box::new(|simulation| {
        let key = format!("review:{}", simulation.random.u32(..));
        simulation.server.run_command("web", &["SET", &key, ROW_VALUE, "EX", "0"]);
    }));
    simulation.run(20.0).assert_notifications(&[(Kind::FillFailure, 3.0, &[(Command, "SET")])]);
    assert_summary_contains(&simulation, Kind::FillFailure, "TTL is invalid");
}

#[test]
fn hits_that_are_rewritten_are_recorded() {
    for seed in get_seeds() {
        let mut simulation = Simulation::new(seed, 1000.0);
        simulation.warm_up().streams.remove("users");
        simulation.jobs.push(Box::new(|simulation| {
            for _ in 0..4 {
                let key = format!("user:{}", simulation.random.u32(..2000));
                simulation.server.get("web", &key);
                simulation.server.set("web", &key, ROW_VALUE, 5000.0);
            }
        }));
        simulation.run(10.0).assert_no_notifications();
        assert_summary_contains(&simulation, Kind::Anomaly, "100% are for user:*");
    }
}

#[test]
fn reads_that_do_not_return_keep_the_incident_open_across_a_daemon_restart() {
    let mut simulation = Simulation::new(0, 500.0);
    simulation.warm_up().fault = Some(FaultCause::Refused);
    simulation.run(20.0).fault = None;
    simulation.server.sample.run_id_hash = Some(2);
    let streams = std::mem::take(&mut simulation.streams);
    simulation.run(60.0).assert_notifications(&[(Kind::TrafficLoss, 35.0, &[])]);
    assert_summary_contains(&simulation, Kind::TrafficLoss, "since it restarted");
    simulation.restart_daemon();
    simulation.run(120.0);
    simulation.assert(simulation.find_resolved_incident().is_none());
    simulation.streams = streams;
    simulation.run(30.0);
    simulation.assert(simulation.find_resolved_incident().is_some());
}

#[test]
fn rejected_password_is_named() {
    let mut simulation = Simulation::new(0, 500.0);
    simulation.warm_up().streams.clear();
    add_counter_rates(&mut simulation, &[Counter::Errors, Counter::AuthFailures], 100.0);
    simulation.run(30.0).assert_notifications(&[(Kind::TrafficLoss, 4.0, &[])]);
    assert_summary_contains(&simulation, Kind::TrafficLoss, "WRONGPASS");
}

#[test]
fn reads_replaced_by_lock_polling_name_the_lock() {
    for uses_get in [false, true] {
        let mut simulation = Simulation::new(0, 500.0);
        simulation.warm_up().streams.clear();
        simulation.server.set("web", "rebuild:lock", "1", 1e4);
        simulation.jobs.push(Box::new(move |simulation| {
            for _ in 0..3 {
                match uses_get {
                    true => drop(simulation.server.get("web", "rebuild:lock")),
                    false => simulation.server.run_command("web", &["SET", "rebuild:lock", "1", "NX"]),
                }
            }
        }));
        simulation.run(60.0).assert_notifications(&[(Kind::TrafficLoss, 35.0, &[(Key, "rebuild:lock")])]);
    }
}

#[test]
fn reads_that_end_without_a_trigger_page_nobody() {
    let mut simulation = Simulation::new(0, 500.0);
    simulation.warm_up().streams.clear();
    simulation.run(40.0).fault = Some(FaultCause::Refused);
    simulation.run(3.0).fault = None;
    simulation.run(120.0).assert_no_notifications();
    let incident = simulation.find_incident(Kind::TrafficLoss).unwrap();
    assert_eq!(incident.severity, Severity::Watch);
}
