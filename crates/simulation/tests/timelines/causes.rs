//! Each cause of misses is identified in time, with its culprit, and as one incident.

use super::get_seeds;
use super::server::NULL;
use super::simulation::{Expected, HOT_KEY, ROW_VALUE, Simulation, Stream, create_node_id};
use cachewarden_engine::Input;
use cachewarden_model::CulpritType::{Client, Key, Prefix};
use cachewarden_model::{Counter, FaultCause, Kind, Report, Signal};

pub const PENETRATION: Expected = (Kind::Penetration, 2.0, &[(Prefix, "item:*"), (Client, "partner")]);
const AVALANCHE: Expected = (Kind::Avalanche, 2.0, &[(Prefix, "item:*")]);
pub const BREAKDOWN: Expected = (Kind::Breakdown, 2.0, &[(Key, HOT_KEY)]);
const COLD_START: Expected = (Kind::ColdStart, 2.0, &[]);

/// For each seed, applies `change` after a 30 s warm-up and asserts the `expected` incidents.
pub fn run_scenario(
    reads: f64,
    prepare: impl Fn(&mut Simulation),
    change: impl Fn(&mut Simulation),
    expected: &[Expected],
) -> Vec<Simulation> {
    let run_scenario = |seed| {
        let mut simulation = Simulation::new(seed, reads);
        prepare(&mut simulation);
        change(simulation.warm_up());
        simulation.run(30.0).assert_notifications(expected);
        simulation
    };
    get_seeds().map(run_scenario).collect()
}

pub fn start_flood(simulation: &mut Simulation, rate: f64) {
    simulation.streams.insert("flood", Stream { client: "partner", ..Stream::from_absent_ids(rate, "item:") });
}

pub fn expire_hot_key(simulation: &mut Simulation, rebuild_seconds: f64) {
    simulation.get_stream("hot").rebuild_seconds = rebuild_seconds;
    simulation.server.expire(HOT_KEY, || 0.0);
}

fn set_database_latency(simulation: &mut Simulation, seconds: f64) {
    simulation.streams.values_mut().for_each(|stream| stream.rebuild_seconds = seconds);
}

fn get_null_ratio(simulation: &Simulation) -> f64 {
    simulation.engine.list_signal_values("shop", Signal::NullRatio).next().unwrap()
}

#[test]
fn penetration_lasts_as_long_as_the_flood_and_then_resolves() {
    for mut simulation in run_scenario(1000.0, |_| {}, |simulation| start_flood(simulation, 500.0), &[PENETRATION]) {
        simulation.assert((get_null_ratio(&simulation) - 0.34).abs() < 0.08);
        simulation.assert(
            simulation.list_notifications()[0].2.extra_reads.is_some_and(|extra| (400.0..600.0).contains(&extra)),
        );
        simulation.run(100.0);
        simulation.assert(simulation.find_resolved_incident().is_none());
        simulation.streams.remove("flood");
        simulation.run(25.0);
        simulation.assert(simulation.find_resolved_incident().is_some() && get_null_ratio(&simulation) < 0.08);
    }
}

#[test]
fn penetration_at_other_rates() {
    run_scenario(200.0, |_| {}, |simulation| start_flood(simulation, 100.0), &[PENETRATION]);
    run_scenario(
        1000.0,
        |_| {},
        |simulation| start_flood(simulation, 80.0),
        &[(Kind::Penetration, 4.0, PENETRATION.2)],
    );
    run_scenario(1000.0, |_| {}, |simulation| start_flood(simulation, 5000.0), &[PENETRATION]);
}

#[test]
fn penetration_with_cached_nulls_causes_no_expiry_forecast() {
    let cache_nulls = |simulation: &mut Simulation| {
        start_flood(simulation, 500.0);
        (simulation.get_stream("flood").refill, simulation.get_stream("flood").ttl) = (Some(NULL), (300.0, 300.0));
    };
    for mut simulation in run_scenario(1000.0, |_| {}, cache_nulls, &[PENETRATION]) {
        simulation.streams.remove("flood");
        simulation.run(60.0).assert_notifications(&[PENETRATION]);
    }
}

#[test]
fn penetration_of_a_full_cache_is_not_eviction() {
    let cache_nulls = |simulation: &mut Simulation| {
        start_flood(simulation, 100.0);
        simulation.get_stream("flood").refill = Some(NULL);
    };
    for seed in get_seeds() {
        let mut simulation = Simulation::new(seed, 1000.0);
        (0..20_000).for_each(|id| simulation.server.set("loader", &format!("old:{id}"), ROW_VALUE, 1e5));
        simulation.server.keys.retain(|_, (name, ..)| name.starts_with("old:"));
        simulation.load_keys();
        simulation.server.capacity = simulation.server.keys.len();
        cache_nulls(simulation.warm_up());
        simulation.run(14.0);
        simulation.assert(
            simulation.list_notifications().iter().all(|(.., incident)| incident.kind == Kind::Penetration)
                && !simulation.list_notifications().is_empty(),
        );
    }
}

#[test]
fn penetration_is_inferred_where_captures_are_refused() {
    let simulations = run_scenario(
        1000.0,
        |simulation| simulation.refuses_captures = true,
        |simulation| start_flood(simulation, 500.0),
        &[(Kind::Penetration, 3.0, &[])],
    );
    assert!(simulations[0].find_incident(Kind::Penetration).unwrap().summary.contains("probably"));
}

#[test]
fn reports_name_the_prefix_where_captures_cannot() {
    let prepare = |simulation: &mut Simulation| {
        simulation.refuses_captures = true;
        simulation.jobs.push(Box::new(|simulation| {
            let nulls = u32::from(simulation.streams.contains_key("flood")) * 5;
            let report = |prefix: &str, nulls| Report {
                cache: "shop".into(),
                prefix: prefix.into(),
                hits: 5,
                misses: nulls,
                nulls,
                ..Report::default()
            };
            simulation
                .engine
                .step(simulation.get_now(), Input::Reports(vec![report("item:*", nulls), report("user:*", 0)]));
        }));
    };
    for simulation in run_scenario(
        1000.0,
        prepare,
        |simulation| start_flood(simulation, 500.0),
        &[(Kind::Penetration, 3.0, &[(Prefix, "item:*")])],
    ) {
        simulation.assert((get_null_ratio(&simulation) - 1.0 / 3.0).abs() < 0.01);
        assert_eq!(
            simulation.engine.get_node_view(simulation.get_now(), &create_node_id()).unwrap().null_source,
            Some("reports")
        );
    }
}

#[test]
fn repeated_reads_of_one_absent_id_are_not_a_breakdown() {
    let repeat_absent_key = |simulation: &mut Simulation| {
        simulation
            .streams
            .insert("flood", Stream { client: "partner", refill: None, ..Stream::new(400.0, |_| "item:99999".into()) });
    };
    run_scenario(
        1000.0,
        |_| {},
        repeat_absent_key,
        &[(Kind::Penetration, 9.0, &[(Key, "item:99999"), (Client, "partner")])],
    );
}

#[test]
fn null_surge_is_recorded_without_notification() {
    let repeat = |simulation: &mut Simulation| {
        let key = |random: &mut fastrand::Rng| format!("item:{}", random.u32(90_000..90_020));
        simulation.streams.insert("flood", Stream { refill: Some(NULL), client: "partner", ..Stream::new(500.0, key) });
    };
    for simulation in run_scenario(1000.0, |_| {}, repeat, &[]) {
        simulation.assert(
            simulation.find_incident(Kind::NullSurge).is_some_and(|incident| incident.culprits[0].name == "item:*"),
        );
        simulation.assert((get_null_ratio(&simulation) - 0.34).abs() < 0.08);
    }
}

#[test]
fn mass_expiry_is_an_avalanche() {
    run_scenario(1000.0, |_| {}, |simulation| simulation.server.expire("item:", || 0.0), &[AVALANCHE]);
    run_scenario(200.0, |_| {}, |simulation| simulation.server.expire("item:", || 0.0), &[AVALANCHE]);
}

#[test]
fn avalanche_by_an_expiry_time_in_the_past() {
    let expire_now = |simulation: &mut Simulation| {
        simulation.server.keys.retain(|_, (name, ..)| !name.starts_with("item:"));
        simulation.server.add_to_counter(Counter::ExpireCalls, 3001.0);
    };
    run_scenario(1000.0, |_| {}, expire_now, &[AVALANCHE]);
}

#[test]
fn avalanche_with_lazy_expiry_only() {
    run_scenario(
        1000.0,
        |simulation| simulation.server.has_active_expiry = false,
        |simulation| simulation.server.expire("item:", || 0.0),
        &[AVALANCHE],
    );
}

#[test]
fn avalanche_with_a_slow_database_is_not_penetration() {
    for seconds in [0.15, 0.5, 2.0] {
        run_scenario(
            1000.0,
            |simulation| set_database_latency(simulation, seconds),
            |simulation| simulation.server.expire("item:", || 0.0),
            &[AVALANCHE],
        );
    }
}

#[test]
fn avalanche_where_captures_are_refused() {
    run_scenario(
        1000.0,
        |simulation| simulation.refuses_captures = true,
        |simulation| simulation.server.expire("item:", || 0.0),
        &[(Kind::Avalanche, 2.0, &[])],
    );
}

#[test]
fn expiry_forecast_opens_and_resolves_when_ttls_are_jittered() {
    for lead in [90.0, 300.0, 2400.0] {
        let forecast: Expected = (Kind::ExpiryForecast, 30.0, &[(Prefix, "item:*")]);
        for mut simulation in
            run_scenario(1000.0, |_| {}, |simulation| simulation.server.expire("item:", || lead), &[forecast])
        {
            let keys = simulation.find_incident(Kind::ExpiryForecast).unwrap().signals[0].value;
            simulation.assert((2000.0..4000.0).contains(&keys) && simulation.find_resolved_incident().is_none());
            simulation.load_keys();
            simulation.run(45.0);
            simulation.assert(simulation.find_resolved_incident().is_some());
        }
    }
}

#[test]
fn expiry_forecast_is_reclassified_as_avalanche_at_expiry() {
    let forecast: Expected = (Kind::ExpiryForecast, 30.0, &[]);
    for mut simulation in
        run_scenario(1000.0, |_| {}, |simulation| simulation.server.expire("item:", || 60.0), &[forecast])
    {
        simulation.run(33.0);
        simulation.assert(
            simulation
                .find_incident(Kind::Avalanche)
                .is_some_and(|avalanche| avalanche.id == simulation.list_notifications()[0].2.id),
        );
    }
}

#[test]
fn hot_key_expiry_is_a_breakdown() {
    run_scenario(1000.0, |_| {}, |simulation| expire_hot_key(simulation, 25.0), &[BREAKDOWN]);
    run_scenario(1000.0, |_| {}, |simulation| expire_hot_key(simulation, 12.0), &[BREAKDOWN]);
    run_scenario(400.0, |_| {}, |simulation| expire_hot_key(simulation, 15.0), &[BREAKDOWN]);
}

#[test]
fn brief_breakdown_is_recorded_with_its_key() {
    for seed in get_seeds() {
        let mut simulation = Simulation::new(seed, 1000.0);
        expire_hot_key(simulation.warm_up(), 0.3);
        simulation.run(20.0);
        simulation.assert(
            simulation.find_incident(Kind::Breakdown).is_some_and(|incident| incident.culprits[0].name == HOT_KEY),
        );
        simulation.assert_no_notifications();
    }
}

#[test]
fn eviction_names_the_writer() {
    let fill_cache = |simulation: &mut Simulation| {
        simulation.jobs.push(Box::new(|simulation| {
            for _ in 0..20 {
                simulation.server.set("exporter", &format!("dump:{}", simulation.random.u32(..)), ROW_VALUE, 1e5);
            }
        }));
    };
    let expected: Expected = (Kind::Eviction, 4.0, &[(Prefix, "dump:*"), (Client, "exporter")]);
    run_scenario(1000.0, |simulation| simulation.server.capacity = 6500, fill_cache, &[expected]);
}

#[test]
fn cold_start_after_a_flush() {
    run_scenario(1000.0, |_| {}, |simulation| simulation.server.keys.clear(), &[COLD_START]);
    run_scenario(
        1000.0,
        |simulation| set_database_latency(simulation, 1.0),
        |simulation| simulation.server.keys.clear(),
        &[COLD_START],
    );
    run_scenario(40.0, |_| {}, |simulation| simulation.server.keys.clear(), &[(Kind::ColdStart, 4.0, &[])]);
}

#[test]
fn cold_start_of_one_prefix() {
    let delete =
        |simulation: &mut Simulation| simulation.server.keys.retain(|_, (name, ..)| !name.starts_with("user:"));
    run_scenario(1000.0, |_| {}, delete, &[(Kind::ColdStart, 2.0, &[(Prefix, "user:*")])]);
}

#[test]
fn an_outage_and_the_cold_start_after_it_are_one_incident() {
    let restart = |simulation: &mut Simulation| {
        simulation.fault = Some(FaultCause::Refused);
        simulation.run(10.0).fault = None;
        simulation.server.keys.clear();
        simulation.server.sample.run_id_hash = Some(2);
        simulation.server.sample.counters[Counter::Hits] = Some(0.0);
    };
    for simulation in run_scenario(1000.0, |_| {}, restart, &[(Kind::ColdStart, 13.0, &[])]) {
        simulation.assert(
            simulation.list_notifications()[0].2.kind == Kind::Down && simulation.list_notifications()[0].0 < 10.0,
        );
    }
}

#[test]
fn a_node_that_restarts_while_the_daemon_does_is_a_cold_start() {
    let restart_node_and_daemon = |simulation: &mut Simulation| {
        simulation.restart_daemon();
        simulation.server.keys.clear();
        (simulation.server.sample.run_id_hash, simulation.server.sample.uptime) = (Some(2), Some(3.0));
    };
    for simulation in run_scenario(1000.0, |_| {}, restart_node_and_daemon, &[(Kind::ColdStart, 3.0, &[])]) {
        simulation.assert(simulation.list_notifications()[0].2.summary.contains("restarted and lost"));
    }
}

#[test]
fn a_flush_while_the_daemon_restarts_is_a_cold_start() {
    let flush_during_restart = |simulation: &mut Simulation| {
        simulation.restart_daemon();
        simulation.server.keys.clear();
    };
    let prepare = |simulation: &mut Simulation| simulation.server.sample.uptime = Some(1e5);
    for simulation in run_scenario(1000.0, prepare, flush_during_restart, &[(Kind::ColdStart, 3.0, &[])]) {
        simulation.assert(simulation.list_notifications()[0].2.summary.contains("flushed or deleted"));
    }
}

fn start_crawler(simulation: &mut Simulation, rate: f64, rebuild_seconds: f64) {
    simulation.streams.insert(
        "crawl",
        Stream {
            refill: Some(ROW_VALUE),
            rebuild_seconds,
            client: "crawler",
            ..Stream::from_absent_ids(rate, "item:")
        },
    );
}

#[test]
fn a_crawler_of_real_rows_is_a_miss_surge_however_slow_the_database() {
    for (seed, rebuild_seconds) in
        get_seeds().flat_map(|seed| [0.01, 0.4, 1.5, 4.0].map(|rebuild_seconds| (seed, rebuild_seconds)))
    {
        for refuses_captures in [false, true] {
            let mut simulation = Simulation::new(seed, 1000.0);
            simulation.refuses_captures = refuses_captures;
            start_crawler(simulation.warm_up(), 500.0, rebuild_seconds);
            let culprits: &[_] = if refuses_captures { &[] } else { &[(Prefix, "item:*"), (Client, "crawler")] };
            simulation.run(40.0).assert_notifications(&[(Kind::MissSurge, 4.0 + 1.5 * rebuild_seconds, culprits)]);
            simulation.assert(simulation.list_notifications()[0].2.summary.contains("The cause is unknown"));
        }
    }
}

#[test]
fn refilled_misses_page_sooner_the_larger_they_are() {
    for (rate, min_seconds, max_seconds) in [(100.0, 45.0, 80.0), (200.0, 25.0, 40.0), (2000.0, 12.0, 16.0)] {
        let mut simulation = Simulation::new(0, 500.0);
        start_crawler(simulation.warm_up(), rate, 0.01);
        simulation.run(max_seconds);
        simulation.assert(simulation.list_notifications().first().is_some_and(|(at, ..)| *at >= min_seconds));
    }
}

#[test]
fn a_key_version_change_names_both_prefixes() {
    for rebuild_seconds in [0.01, 1.0] {
        let rename = |simulation: &mut Simulation| {
            let key = |random: &mut fastrand::Rng| format!("v2:item:{}", random.u32(..30_000));
            simulation.streams.insert("items", Stream { rebuild_seconds, ..Stream::new(700.0, key) });
            simulation.streams.remove("hot");
        };
        for simulation in run_scenario(1000.0, |_| {}, rename, &[(Kind::KeyChange, 2.0, &[(Prefix, "v2:item:*")])]) {
            simulation.assert(
                simulation.list_notifications()[0].2.summary.contains("from item:* to the new key names v2:item:*"),
            );
        }
    }
}
