use std::time::Duration;

use cachewarden_model::{CapturePlan, Counter, Kind, Outcomes, Plan};
use strum::VariantArray;

use super::*;
use crate::collector::Collector;
use crate::random::Random;

fn create_capture_plan() -> Plan {
    let source = cachewarden_model::Source::Capture;
    let capture =
        CapturePlan { source, window: Duration::from_millis(200), max_probes: 400, should_list_clients: false };
    Plan { capture: Some(capture), ..Plan::default() }
}

/// The first `count` applications with 1,000 to 5,000 reads a second, for which a capture is not truncated.
fn create_collectors(count: usize) -> impl Iterator<Item = Collector<Traffic>> {
    let create_collector = |seed| {
        let mut random = Random::from_seed(seed);
        let mut application = Application::generate(&mut random, None);
        application.backgrounds.clear();
        application.streams.retain(|stream| stream.schedule.is_none());
        let is_in_range = (1000.0..5000.0).contains(&application.get_usual_rates(0.0).0);
        is_in_range.then(|| Collector::new(Traffic::new(application, random), false))
    };
    (0..).filter_map(create_collector).take(count)
}

#[test]
fn aggregate_counters_and_captured_commands_have_the_same_miss_ratio() {
    for (mut aggregate, mut captured) in create_collectors(3).zip(create_collectors(3)) {
        let polls = std::iter::repeat_with(|| aggregate.execute_plan(&Plan::default()));
        let counters = polls.take(600).last().unwrap().sample.counters;
        let [hits, misses] = [Counter::Hits, Counter::Misses].map(|counter| counters[counter].unwrap());

        let (mut outcomes, mut repeated_hits, mut repeated_misses) = (Outcomes::default(), 0.0, 0.0);
        while captured.time < 600.0 {
            for flow in captured.execute_plan(&create_capture_plan()).capture.unwrap().flows {
                outcomes.add(&flow.outcomes, 1.0);
                repeated_hits += flow.operations.repeated_hits;
                repeated_misses += flow.operations.repeated_misses;
            }
            captured.execute_plan(&Plan::default());
        }
        let captured_ratio =
            (outcomes.count_misses() + repeated_misses) / (outcomes.reads + repeated_hits + repeated_misses);
        let aggregate_ratio = misses / (hits + misses);
        assert!(
            (captured_ratio / aggregate_ratio - 1.0).abs() < 0.15,
            "captured={captured_ratio} aggregate={aggregate_ratio}"
        );
    }
}

#[test]
fn recheck_finds_a_key_only_after_its_fill_time() {
    let mut collector = create_collectors(1).next().unwrap();
    for feature in &mut collector.workload.application.features {
        feature.parameters.median_fill_seconds = 10.0;
        feature.parameters.null_format = None;
    }
    let absent_keys = collector.execute_plan(&create_capture_plan()).capture.unwrap().absent_keys;
    let plan = Plan { recheck_keys: absent_keys.into_iter().map(|(key, _)| key).collect(), ..Plan::default() };
    let counts: Vec<usize> = (0..60).map(|_| collector.execute_plan(&plan).filled_keys.len()).collect();
    assert!(counts[0] == 0 && counts[59] > 0 && counts.is_sorted(), "{counts:?}");
}

#[test]
fn injected_incidents_cause_enough_database_reads() {
    // The other kinds reduce reads, and add no misses.
    let adds_misses = |kind: &&IncidentKind| kind.get_expected_cause().is_some_and(|cause| cause != Kind::TrafficLoss);
    for (seed, kind) in (0..56).zip(IncidentKind::VARIANTS.iter().filter(adds_misses).cycle()) {
        let mut random = Random::from_seed(seed);
        let (mut application, injection) = generate_incident(&mut random, *kind, 10.0);
        application.load_noise_sigma = 0.0;
        let read_rate = application.get_usual_rates(10.0).0;
        let mut collector = Collector::new(Traffic::new(application, random), false);
        let [start_count, end_count] = [0.0, 30.0].map(|seconds| {
            while collector.time + 1.0 <= injection.harm_time + seconds {
                collector.execute_plan(&Plan::default());
            }
            collector.workload.extra_database_reads
        });
        let extra_rate = (end_count - start_count) / 30.0;
        assert!(
            extra_rate >= 0.9 * f64::max(60.0, 0.15 * read_rate),
            "seed={seed} kind={kind} extra_rate={extra_rate}"
        );
    }
}
