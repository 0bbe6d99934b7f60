//! A flood is identified under conditions that could hide it or suggest another cause.

use super::causes::{BREAKDOWN, PENETRATION, expire_hot_key, run_scenario, start_flood};
use super::get_seeds;
use super::simulation::{ROW_VALUE, Simulation, Stream, create_node_id};
use cachewarden_engine::Input;
use cachewarden_model::CulpritType::{Client, Prefix};
use cachewarden_model::{Counter, Kind, Topology};

#[test]
fn a_flood_that_ramps_up_is_not_learned() {
    for (seed, ramp_seconds) in get_seeds().flat_map(|seed| [120.0, 480.0].map(|seconds| (seed, seconds))) {
        let mut simulation = Simulation::new(seed, 300.0);
        start_flood(simulation.warm_up(), 0.0);
        simulation
            .jobs
            .push(Box::new(move |simulation| simulation.get_stream("flood").rate += 150.0 * 0.01 / ramp_seconds));
        simulation.run(ramp_seconds).assert_notifications(&[(Kind::Penetration, 0.5 * ramp_seconds, PENETRATION.2)]);
    }
}

#[test]
fn a_flood_on_an_idle_node_pages() {
    run_scenario(0.0, |_| {}, |simulation| start_flood(simulation, 500.0), &[PENETRATION]);
}

#[test]
fn previously_probed_key_format_is_not_an_existence_check() {
    let probe_then_flood = |simulation: &mut Simulation| {
        simulation.streams.insert("flood", Stream::from_absent_ids(5.0, "voucher:"));
        simulation.run(15.0).get_stream("flood").rate = 0.0;
        simulation.run(60.0).get_stream("flood").rate = 900.0;
    };
    run_scenario(300.0, |_| {}, probe_then_flood, &[(Kind::Penetration, 77.0, &[(Prefix, "voucher:*")])]);
}

#[test]
fn flood_from_300_hosts_has_no_client_culprit() {
    let spread_flood = |simulation: &mut Simulation| {
        simulation.jobs.push(Box::new(|simulation| {
            for _ in 0..6 {
                let (host, id) = (simulation.random.u32(..300), simulation.random.u32(10_000_000..));
                simulation.server.get(&format!("host{host}"), &format!("item:{id}"));
            }
        }));
    };
    for simulation in run_scenario(600.0, |_| {}, spread_flood, &[(Kind::Penetration, 2.0, &[(Prefix, "item:*")])]) {
        let incident = simulation.list_notifications()[0].2;
        simulation.assert(incident.find_top_culprit(Client).is_none() && incident.summary.contains("spread over"));
    }
}

#[test]
fn crawl_over_400_prefixes_has_no_prefix_culprit() {
    let mut simulation = Simulation::new(0, 1000.0);
    let crawl = Stream::new(900.0, |random| {
        const NOUNS: &str = "brand cart city coupon device flight folder group hotel invoice label ledger lesson order \
            parcel policy recipe region ticket topic";
        let [first, second] = [(); 2].map(|()| NOUNS.split(' ').nth(random.usize(..20)).unwrap());
        format!("{first}:{second}:{}", random.u32(..))
    });
    simulation.warm_up().streams.insert("crawl", crawl);
    simulation.run(30.0).assert_notifications(&[(Kind::MissSurge, 5.0, &[])]);
    let incident = simulation.list_notifications()[0].2;
    simulation.assert(incident.find_top_culprit(Prefix).is_none() && incident.summary.contains("No prefix has 5%"));
}

#[test]
fn a_flood_on_a_cache_that_usually_misses_60_percent_pages() {
    let prepare = |simulation: &mut Simulation| simulation.get_stream("rare").rate = 450.0;
    run_scenario(
        300.0,
        prepare,
        |simulation| start_flood(simulation, 300.0),
        &[(Kind::Penetration, 3.0, PENETRATION.2)],
    );
}

#[test]
fn flood_is_not_attributed_to_an_earlier_flush_or_restart() {
    let mut simulation = Simulation::new(0, 100.0);
    simulation.warm_up().server.keys.clear();
    simulation.run(90.0).server.sample.run_id_hash = Some(2);
    simulation.run(110.0).changes.clear();
    start_flood(&mut simulation, 60.0);
    simulation.run(30.0);
    let mut open =
        simulation.list_notifications().into_iter().filter(|(.., incident)| incident.resolved_at.is_none()).peekable();
    simulation.assert(open.peek().is_some());
    simulation.assert(
        open.all(|(.., incident)| {
            incident.kind == Kind::Penetration && !incident.ruled_out.contains(&"a restart".into())
        }),
    );
}

#[test]
fn flood_is_not_attributed_to_slot_migration_with_deletes() {
    let mut simulation = Simulation::new(0, 1000.0);
    let set_slot_count = |simulation: &mut Simulation, count| {
        let topology = Topology { slot_counts: vec![(create_node_id().address, count)], ..Topology::default() };
        simulation.engine.step(simulation.get_now(), Input::Topology("shop".into(), topology));
    };
    set_slot_count(simulation.warm_up(), 8000);
    simulation.streams.remove("users");
    simulation.server.keys.retain(|_, (name, ..)| !name.starts_with("user:"));
    simulation.server.add_to_counter(Counter::DeleteCalls, 1.0);
    set_slot_count(simulation.run(2.0), 4800);
    start_flood(&mut simulation, 300.0);
    simulation.run(20.0).assert_notifications(&[(Kind::Penetration, 5.0, PENETRATION.2)]);
    simulation.assert(simulation.list_notifications()[0].2.ruled_out.contains(&"a flush".into()));
}

#[test]
fn a_flood_and_a_lost_hot_key_are_two_incidents() {
    let inject_both = |simulation: &mut Simulation| {
        start_flood(simulation, 400.0);
        expire_hot_key(simulation, 15.0);
    };
    run_scenario(1000.0, |_| {}, inject_both, &[PENETRATION, BREAKDOWN]);
    let inject_sequentially = |simulation: &mut Simulation| {
        start_flood(simulation, 400.0);
        expire_hot_key(simulation.run(10.0), 15.0);
    };
    run_scenario(1000.0, |_| {}, inject_sequentially, &[PENETRATION, (Kind::Breakdown, 12.0, BREAKDOWN.2)]);
}

#[test]
fn a_flood_and_an_avalanche_are_two_incidents() {
    let inject_both = |simulation: &mut Simulation| {
        start_flood(simulation, 400.0);
        simulation.server.expire("user:", || 0.0);
    };
    run_scenario(1000.0, |_| {}, inject_both, &[PENETRATION, (Kind::Avalanche, 2.0, &[(Prefix, "user:*")])]);
}

#[test]
fn flood_is_not_attributed_to_expiry_of_unread_keys() {
    let prepare = |simulation: &mut Simulation| {
        (0..3000).for_each(|id| simulation.server.set("loader", &format!("log:{id}"), ROW_VALUE, 1e5))
    };
    let inject_both = |simulation: &mut Simulation| {
        start_flood(simulation, 400.0);
        simulation.server.expire("log:", || 0.0);
    };
    run_scenario(1000.0, prepare, inject_both, &[PENETRATION]);
}

#[test]
fn flood_that_slows_the_application_is_not_attributed_to_a_small_expiry() {
    for (traffic_factor, expired_count) in [(0.4, 0), (0.4, 150), (0.7, 150)] {
        let prepare = |simulation: &mut Simulation| {
            (0..expired_count).for_each(|id| simulation.server.set("loader", &format!("log:{id}"), ROW_VALUE, 1e5))
        };
        let inject_all = |simulation: &mut Simulation| {
            simulation.scale_traffic(traffic_factor);
            start_flood(simulation, 300.0);
            simulation.server.expire("log:", || 3.0);
        };
        run_scenario(1000.0, prepare, inject_all, &[(Kind::Penetration, 3.0, PENETRATION.2)]);
    }
}

#[test]
fn flood_is_not_attributed_to_migrated_keys() {
    let inject_both = |simulation: &mut Simulation| {
        simulation.streams.remove("users");
        simulation.server.keys.retain(|_, (name, ..)| !name.starts_with("user:"));
        simulation.server.add_to_counter(Counter::MigrateCalls, 200.0);
        start_flood(simulation.run(3.0), 300.0);
    };
    run_scenario(1000.0, |_| {}, inject_both, &[(Kind::Penetration, 5.0, PENETRATION.2)]);
}

#[test]
fn flood_is_detected_during_an_increase_in_existence_checks() {
    let inject_both = |simulation: &mut Simulation| {
        simulation.get_stream("checks").rate = 600.0;
        start_flood(simulation.run(10.0), 300.0);
    };
    let prepare = |simulation: &mut Simulation| {
        drop(simulation.streams.insert("checks", Stream::from_absent_ids(100.0, "banned:")))
    };
    run_scenario(1000.0, prepare, inject_both, &[(Kind::Penetration, 12.0, PENETRATION.2)]);
}
