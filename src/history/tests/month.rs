//! 33 days in virtual time: polls pass through the engine and the recorder, and queries are compared with a reference.

use std::ops::Range;

use super::{Fixture, MINUTES_PER_DAY, START_MINUTE, create_node_id};
use crate::engine::learning::BaselineCommand;
use crate::engine::{CacheSetup, Engine, Input, Probing};
use crate::model::{Fault, FaultCause, Poll, Reading, Rules, Sample, Signal, Time};

const DAY_COUNT: i64 = 33;
const RETENTION_DAYS: i64 = 30;
/// `node-0` refuses connections in these minutes.
const OUTAGE_MINUTES: Range<i64> = 600..602;
/// `node-1` is removed from the cache at this minute.
const REMOVAL_MINUTE: i64 = MINUTES_PER_DAY;

/// Minutes and seconds are counted from `START_MINUTE`.
struct Simulation {
    fixture: Fixture,
    engine: Engine,
    node_count: usize,
    /// The second and client count of every value that the engine computed for `node-0`.
    reference_samples: Vec<(i64, f64)>,
}

impl Simulation {
    fn submit_input(&mut self, second: i64, input: Input) {
        let output = self.engine.step(Time::from_millis((START_MINUTE * 60 + second) * 1000).into(), input);
        for change in output.changes.iter().filter(|change| change.event.is_some()) {
            self.fixture.recorder.retain_incident_minutes(&change.incident);
        }
    }

    fn set_node_count(&mut self, minute: i64, node_count: usize) {
        self.node_count = node_count;
        let nodes = (0..node_count).map(|node_index| create_node_id(node_index).address).collect();
        let setup = CacheSetup { name: "shop".into(), nodes, probing: Probing::default() };
        self.submit_input(minute * 60, Input::Watch(vec![setup]));
        for node in self.engine.list_nodes_to_restore() {
            self.submit_input(minute * 60, Input::Learn(BaselineCommand::Restore(node, None)));
        }
    }

    fn poll_node(&mut self, node_index: usize, second: i64) {
        // Varies within each minute and drifts over days, so that a sample in the wrong step changes its mean or peak.
        let clients = (100 + second * 7919 % 41 + second / 900 % 7 * 5 + second / 86_400 * 3) as f64;
        let reading = if node_index == 0 && OUTAGE_MINUTES.contains(&(second / 60)) {
            Reading::Fault(Fault::new(FaultCause::Refused, ""))
        } else {
            let sample = Sample { run_id_hash: Some(1), clients: Some(clients), ..Sample::default() };
            Reading::Poll(Box::new(Poll { sample, ..Poll::default() }))
        };
        self.submit_input(second, Input::Reading(create_node_id(node_index), reading));
    }

    /// A save takes 0.5 ms in a debug build, so most hours have polls only in every fifth minute.
    fn run_day(&mut self, day: i64) {
        let mut minute = day * MINUTES_PER_DAY;
        while minute < (day + 1) * MINUTES_PER_DAY {
            if minute == REMOVAL_MINUTE {
                self.set_node_count(minute, 1);
            }
            let is_near_outage = (OUTAGE_MINUTES.start - 20..OUTAGE_MINUTES.start + 20).contains(&minute);
            for second in (60 * minute..60 * minute + 60).step_by(if is_near_outage { 1 } else { 20 }) {
                (0..self.node_count).for_each(|node_index| self.poll_node(node_index, second));
                for (node_index, summary) in self.engine.get_node_summaries("shop").enumerate() {
                    self.fixture.recorder.record_node(create_node_id(node_index), (second % 60) as usize, &summary);
                    let clients = summary.get_value(Signal::Clients).filter(|_| node_index == 0);
                    self.reference_samples.extend(clients.map(|clients| (second, clients)));
                }
            }
            let minute_step = if is_near_outage || day == DAY_COUNT - 1 { 1 } else { 5 };
            self.fixture.advance_minutes(minute_step);
            minute += minute_step;
        }
    }

    /// Compares the mean and peak of every step of `node-0` in `minutes` with those of `reference_samples`.
    #[track_caller]
    fn assert_window(&self, minutes: Range<i64>, expected_step_seconds: i64) {
        let response = self.fixture.read_window(0, minutes.start, minutes.end);
        assert_eq!(response.step_seconds, expected_step_seconds, "minutes={minutes:?}");
        let (series, from) = (&response.signals[&Signal::Clients], response.from.as_millis() / 1000);
        let find_index = |second| self.reference_samples.partition_point(|sample| sample.0 < second);
        for (index, mean) in series.mean.iter().enumerate() {
            let start = from - START_MINUTE * 60 + index as i64 * expected_step_seconds;
            let samples = &self.reference_samples[find_index(start)..find_index(start + expected_step_seconds)];
            let expected_peak = samples.iter().map(|sample| sample.1 as f32).reduce(f32::max);
            let peak = series.peak.as_ref().map_or(*mean, |peaks| peaks[index]);
            assert_eq!(peak, expected_peak, "peak: minutes={minutes:?} start={start}");
            let expected_mean = samples.iter().map(|sample| sample.1).sum::<f64>() / samples.len() as f64;
            let relative_error = mean.map_or(0.0, |mean| (f64::from(mean) / expected_mean - 1.0).abs());
            assert!(relative_error < 0.002, "mean={mean:?} expected={expected_mean} start={start}");
        }
    }

    fn count_rows(&self, table: &str) -> i64 {
        self.fixture.reader.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    }
}

#[test]
fn recorded_month_is_rolled_up_accurately_and_pruned() {
    let (fixture, engine) = (Fixture::new(1 << 30), Engine::new(Rules::default()));
    let mut simulation = Simulation { fixture, engine, node_count: 0, reference_samples: Vec::new() };
    simulation.set_node_count(0, 2);
    let outage_window = OUTAGE_MINUTES.start - 5..OUTAGE_MINUTES.start + 10;
    for day in 0..DAY_COUNT {
        simulation.run_day(day);
        let end = (day + 1) * MINUTES_PER_DAY;
        let windows = [(15, 1), (360, 60), (MINUTES_PER_DAY, 120), (7 * MINUTES_PER_DAY, 900)];
        for (minute_count, step_seconds) in windows.into_iter().chain([(RETENTION_DAYS * MINUTES_PER_DAY, 2700)]) {
            simulation.assert_window(end - minute_count..end, step_seconds);
        }
        if day < RETENTION_DAYS {
            simulation.assert_window(outage_window.clone(), 1);
        } else {
            assert!(simulation.fixture.read_window(0, outage_window.start, outage_window.end).signals.is_empty());
            assert_eq!(simulation.count_rows("paged_seconds") + simulation.count_rows("watched_seconds"), 0);
        }
        let has_removed_node_history = !simulation.fixture.read_window(1, 0, REMOVAL_MINUTE).signals.is_empty();
        assert_eq!(has_removed_node_history, day < RETENTION_DAYS, "day={day}");
    }
    assert!(simulation.reference_samples.len() > 20_000, "sample_count={}", simulation.reference_samples.len());
    // The last save was of the final minute. Each table has the rows that start within its retention before that minute.
    let row_counts = ["seconds", "quarters", "nodes"].map(|table| simulation.count_rows(table));
    assert_eq!(row_counts, [31, RETENTION_DAYS * 96, 1]);
    assert_eq!(simulation.count_rows("minutes"), MINUTES_PER_DAY + 60 / 5);
}
