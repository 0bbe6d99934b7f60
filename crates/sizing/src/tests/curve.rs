//! The miss-ratio curve and the probe schedule.

use super::list_seeds;
use super::simulation::{COMMAND_LIMITS, DAEMON_LIMITS, Simulation};
use super::workloads::*;
use crate::{CurvePoint, ReportOptions, ScheduleLimits, SizingReport, Status};

const MEMORY_BYTES: f64 = 5e6;
const FACTORS: [f64; 5] = [1.0, 0.5, 0.75, 1.5, 2.0];

fn create_simulation(workload: Workload, request_rate: f64, limits: ScheduleLimits, seed: u64) -> Simulation {
    Simulation::new(workload, request_rate, &FACTORS.map(|factor| factor * MEMORY_BYTES), limits, seed)
}

fn create_default_zipf() -> Workload {
    create_zipf(0, 0.9, 60_000, 1000.0)
}

#[track_caller]
fn get_point(report: &SizingReport, memory_bytes: f64) -> CurvePoint {
    let point = report.curve.iter().find(|point| (point.memory_bytes - memory_bytes).abs() <= 1.0);
    *point.unwrap_or_else(|| panic!("no point at {memory_bytes} bytes: {report:#?}"))
}

/// The error at each size may be 3% of the present miss ratio, plus `change_tolerance` times the true change.
#[track_caller]
fn assert_accurate(name: &str, simulation: &Simulation, change_tolerance: f64) {
    let report = simulation.create_report(&ReportOptions::default());
    let present_ratio = simulation.probed_traffic.misses / simulation.probed_traffic.reads;
    let check_cache = |index: usize| {
        let (point, expected) =
            (get_point(&report, simulation.caches[index].max_bytes), simulation.get_miss_ratio(index));
        let margin = 0.03 * present_ratio;
        let is_accurate =
            (point.miss_ratio - expected).abs() <= margin + change_tolerance * (expected - present_ratio).abs();
        let CurvePoint { memory_bytes, miss_ratio, low, high, .. } = point;
        let error_percent = 100.0 * (miss_ratio / expected - 1.0);
        println!(
            "{name} {memory_bytes}: {miss_ratio:.4} [{low:.4}, {high:.4}], expected {expected:.4} ({error_percent:+.1}%), present {present_ratio:.4}"
        );
        is_accurate && (low - margin..=high + margin).contains(&expected)
    };
    let results: Vec<bool> = (1..simulation.caches.len()).map(check_cache).collect();
    assert!(!results.contains(&false), "{name}: {results:?}");
    assert!(report.curve.is_sorted_by(|left, right| left.miss_ratio >= right.miss_ratio - 1e-9), "{report:#?}");
}

fn check_command(name: &str, create_workload: fn() -> Workload, request_rate: f64, change_tolerance: f64) {
    for seed in list_seeds() {
        let mut simulation = create_simulation(create_workload(), request_rate, COMMAND_LIMITS, seed);
        simulation.warm_up(200.0);
        simulation.observe_node(200.0);
        assert_accurate(name, &simulation, change_tolerance);
        assert!(simulation.command_count / 200.0 <= 1.01 * simulation.command_rate, "{}", simulation.command_count);
        assert!(
            simulation.probe_miss_count <= 0.005 * simulation.probed_traffic.misses,
            "{}",
            simulation.probe_miss_count
        );
    }
}

#[test]
fn zipf_curve_is_accurate() {
    check_command("zipf 0.7", || create_zipf(0, 0.7, 40_000, 1000.0), 250.0, 0.15);
    check_command("zipf 1.1", || create_zipf(0, 1.1, 200_000, 1000.0), 700.0, 0.15);
}

#[test]
fn ttls_limit_the_gain_of_more_memory() {
    let create_workload = || {
        let small_values = add_ttl(create_zipf(0, 0.8, 40_000, 300.0), 80.0);
        mix_workloads(0.7, small_values, add_ttl(create_zipf(1, 0.9, 20_000, 2500.0), 50.0))
    };
    check_command("two TTLs", create_workload, 400.0, 0.3);
    check_command("one TTL", || add_ttl(create_default_zipf(), 60.0), 500.0, 0.3);
}

#[test]
fn curve_is_flat_once_the_working_set_fits() {
    check_command(
        "fits",
        || mix_workloads(0.8, create_zipf(0, 0.0, 2500, 1000.0), create_unique_keys(1, 1000.0)),
        500.0,
        0.2,
    );
}

#[test]
fn cyclic_scan_is_found_in_a_run_that_covers_its_period() {
    check_command(
        "scan",
        || mix_workloads(0.5, create_scan(0, 6000, 1000.0), create_zipf(1, 1.0, 1000, 1000.0)),
        300.0,
        0.25,
    );
}

#[test]
fn overwrites_are_not_counted_as_hits() {
    check_command("overwrites", || add_overwrites(create_default_zipf(), 0.3), 400.0, 0.2);
}

#[test]
fn persistent_keys_are_fixed_memory_under_volatile_lru() {
    for seed in list_seeds() {
        let workload = mix_workloads(0.2, create_zipf(1, 0.0, 1000, 1000.0), add_ttl(create_default_zipf(), 3600.0));
        let mut simulation = create_simulation(workload, 400.0, COMMAND_LIMITS, seed);
        simulation.caches.iter_mut().for_each(|cache| cache.is_volatile = true);
        simulation.warm_up(200.0);
        simulation.observe_node(120.0);
        assert_accurate("volatile", &simulation, 0.15);
    }
}

#[test]
fn late_polls_do_not_bias_the_curve() {
    for seed in list_seeds() {
        let mut simulation = create_simulation(add_ttl(create_default_zipf(), 120.0), 400.0, COMMAND_LIMITS, seed);
        simulation.stall_probability = 0.1;
        simulation.warm_up(200.0);
        simulation.observe_node(200.0);
        assert_accurate("late polls", &simulation, 0.25);
    }
}

#[test]
fn short_run_on_a_large_cache_marks_larger_sizes_as_extrapolated() {
    for seed in list_seeds() {
        let sizes = FACTORS.map(|factor| factor * 1e8);
        let mut simulation =
            Simulation::new(create_zipf(0, 0.9, 1_500_000, 1000.0), 100.0, &sizes, COMMAND_LIMITS, seed);
        simulation.warm_up(9000.0);
        simulation.observe_node(5.0);
        let report = simulation.create_report(&ReportOptions::default());
        assert!(report.status == Status::Collecting && report.curve.is_empty(), "{report:#?}");
        assert!(report.summary.contains("too short"), "{}", report.summary);
        simulation.observe_node(295.0);
        assert_accurate("large", &simulation, 0.3);
        let report = simulation.create_report(&ReportOptions::default());
        assert!(!get_point(&report, 0.5e8).is_extrapolated && get_point(&report, 3e8).is_extrapolated, "{report:#?}");
        assert!(report.notes[0].contains("are extrapolated"), "{:?}", report.notes);
    }
}

#[test]
fn daemon_follows_a_changed_workload_and_maxmemory_with_bounded_state() {
    for seed in list_seeds() {
        let mut simulation = create_simulation(create_zipf(1, 0.5, 20_000, 1000.0), 30.0, DAEMON_LIMITS, seed);
        simulation.warm_up(1000.0);
        simulation.observe_node(1200.0);
        simulation.workload = create_default_zipf();
        simulation.observe_node(1000.0);
        simulation.warm_up(0.0);
        simulation.observe_node(9000.0);
        assert_accurate("daemon", &simulation, 0.25);
        assert!(simulation.schedule.count_tracked_keys() <= DAEMON_LIMITS.max_tracked_keys);
        assert!(simulation.command_count <= 11_210.0 * simulation.command_rate, "{}", simulation.command_count);

        simulation.caches[0].max_bytes /= 2.0;
        simulation.caches.truncate(3);
        simulation.caches[1].max_bytes /= 2.0;
        simulation.warm_up(1.0);
        simulation.observe_node(1500.0);
        assert_accurate("daemon, resized", &simulation, 0.25);
    }
}

#[test]
fn cache_without_evictions_reports_its_working_set() {
    for seed in list_seeds() {
        let create_workload = || mix_workloads(0.95, create_zipf(0, 0.0, 2000, 1000.0), create_unique_keys(1, 1000.0));
        let mut simulation = Simulation::new(create_workload(), 300.0, &[f64::INFINITY], COMMAND_LIMITS, seed);
        simulation.warm_up(1500.0);
        simulation.observe_node(60.0);
        let report = simulation.create_report(&ReportOptions::default());
        let (working_set, min_bytes) = (report.working_set.unwrap(), report.min_memory_bytes.unwrap());
        assert!((2e6..4e6).contains(&working_set.bytes) && min_bytes < 5e6, "{report:#?}");
        assert_eq!(report.curve.last().unwrap().miss_ratio, report.miss_ratio.unwrap());

        let mut shrunk = Simulation::new(create_workload(), 300.0, &[f64::INFINITY, min_bytes], COMMAND_LIMITS, seed);
        shrunk.warm_up(300.0);
        shrunk.send_requests(300.0);
        assert!(shrunk.get_miss_ratio(1) <= 1.06 * shrunk.get_miss_ratio(0), "{}", shrunk.get_miss_ratio(1));
    }
}

#[test]
fn target_hit_ratio_gives_the_memory_that_reaches_it() {
    let mut simulation = create_simulation(create_default_zipf(), 400.0, COMMAND_LIMITS, 0);
    simulation.warm_up(100.0);
    simulation.observe_node(120.0);
    let find_target = |hit_ratio| {
        let options = ReportOptions { target_hit_ratio: Some(hit_ratio), ..Default::default() };
        simulation.create_report(&options).target.unwrap()
    };
    let target = find_target(1.0 - simulation.get_miss_ratio(3));
    assert!((target.memory_bytes.unwrap() / simulation.caches[3].max_bytes - 1.0).abs() < 0.1, "{target:?}");
    let target = find_target(0.999);
    assert!(target.memory_bytes.is_none() && target.summary.contains("99.9% is not reached"), "{target:?}");
}

#[test]
fn lower_limit_is_advised_only_for_keys_that_can_be_rebuilt_and_names_the_policy_change() {
    let create_report = |idle_prefix| {
        let workload = mix_workloads(0.95, create_zipf(0, 0.0, 2000, 1000.0), create_unique_keys(idle_prefix, 1000.0));
        let mut simulation = Simulation::new(workload, 300.0, &[f64::INFINITY], COMMAND_LIMITS, 0);
        simulation.warm_up(1500.0);
        simulation.observe_node(60.0);
        simulation.observations.memory.policy = crate::Policy::Other("noeviction".to_owned());
        simulation.create_report(&ReportOptions { target_hit_ratio: Some(0.9), ..Default::default() })
    };
    let report = create_report(1);
    assert!(report.working_set.is_some() && report.min_memory_bytes.unwrap() < 5e6, "{report:#?}");
    assert!(report.summary.contains("under noeviction, that limit can refuse writes"), "{}", report.summary);

    let report = create_report(super::workloads::SESSION_PREFIX);
    assert!(report.min_memory_bytes.is_none() && report.summary.contains("cannot be rebuilt"), "{report:#?}");
    assert_eq!(report.target.unwrap().memory_bytes, report.used_memory_bytes);
}
