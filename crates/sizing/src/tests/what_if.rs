//! The estimates for another TTL and for a cold start.

use super::list_seeds;
use super::lru_cache::LruCache;
use super::simulation::{COMMAND_LIMITS, Simulation};
use super::workloads::*;
use crate::ReportOptions;

fn simulate_ttl(exponent: f64, ttl_seconds: f64, seed: u64) -> Simulation {
    let workload = add_ttl(create_zipf(0, exponent, 20_000, 1000.0), ttl_seconds);
    let mut simulation = Simulation::new(workload, 300.0, &[f64::INFINITY], COMMAND_LIMITS, seed);
    simulation.warm_up(5.0 * ttl_seconds);
    simulation
}

#[test]
fn misses_at_another_ttl_are_accurate() {
    for (seed, exponent) in list_seeds().flat_map(|seed| [(seed, 0.0), (seed, 0.8), (seed, 1.2)]) {
        let mut simulation = simulate_ttl(exponent, 60.0, seed);
        simulation.observe_node(100.0);
        let ttls = vec![("prefix0:*".into(), 15.0), ("prefix0:*".into(), 3600.0), ("other:*".into(), 5.0)];
        let report = simulation.create_report(&ReportOptions { ttls, ..Default::default() });
        let effect = &report.ttl_effects[0];
        assert!((effect.present.ttl_seconds / 60.0 - 1.0).abs() < 0.05 && effect.points.len() == 3, "{effect:?}");
        for point in &effect.points {
            let mut other = simulate_ttl(exponent, point.ttl_seconds, seed);
            other.send_requests(200.0);
            let miss_error = point.misses_per_second / (other.caches[0].traffic.misses / 200.0) - 1.0;
            let memory_error = point.memory_bytes / other.caches[0].used_bytes - 1.0;
            println!("TTL {:.0} s, exponent {exponent}: {:+.1}%", point.ttl_seconds, 100.0 * miss_error);
            assert!(miss_error.abs() < 0.1 && memory_error.abs() < 0.15, "{point:?}: {miss_error}, {memory_error}");
        }
        assert!(
            report.notes[0].contains("0.1 to 4 times") && report.notes[1].contains("are prefix0:*"),
            "{:?}",
            report.notes
        );
    }
}

#[test]
fn mixed_ttls_and_overwritten_keys_have_no_ttl_estimate() {
    let create_prefix = |ttl_seconds| add_ttl(create_zipf(0, 0.8, 20_000, 1000.0), ttl_seconds);
    for workload in
        [mix_workloads(0.8, create_prefix(10.0), create_prefix(100.0)), add_overwrites(create_prefix(60.0), 0.6)]
    {
        let mut simulation = Simulation::new(workload, 300.0, &[f64::INFINITY], COMMAND_LIMITS, 0);
        simulation.warm_up(300.0);
        simulation.observe_node(60.0);
        let report = simulation.create_report(&ReportOptions::default());
        assert!(!report.curve.is_empty() && report.ttl_effects.is_empty(), "{report:#?}");
    }
}

#[test]
fn cold_start_recovers_in_the_estimated_time() {
    for seed in list_seeds() {
        let mut simulation = Simulation::new(create_zipf(0, 1.0, 60_000, 1000.0), 2000.0, &[2e7], COMMAND_LIMITS, seed);
        simulation.warm_up(150.0);
        simulation.observe_node(60.0);
        let estimate = simulation.create_report(&ReportOptions::default()).cold_start.unwrap();
        simulation.caches[0] = LruCache::new(2e7);
        simulation.warm_up(0.9 * estimate.recovery_seconds);
        simulation.send_requests(0.2 * estimate.recovery_seconds);
        let error = 2000.0 * simulation.get_miss_ratio(0) / estimate.recovered_reads_per_second - 1.0;
        println!("cold start: {:+.1}% after {:.0} s", 100.0 * error, estimate.recovery_seconds);
        assert!(error.abs() < 0.08, "{estimate:?}: {error}");
    }
}
