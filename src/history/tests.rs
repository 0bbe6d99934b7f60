//! Tests the recorder together with the database, in virtual time.

mod month;

use std::path::PathBuf;

use prometheus::IntGauge;
use tempfile::TempDir;

use super::database::HistoryDatabase;
use super::persistence::HistoryPersistence;
use super::recorder::Recorder;
use super::{HistoryResponse, HistorySample, PeriodSpan, SampleSink, Window};
use crate::model::{BaselineEstimate, NodeId, Signal, Time};

/// A midnight, in minutes since the epoch.
const START_MINUTE: i64 = 30_000_960;
const MINUTES_PER_DAY: i64 = 1440;

struct Fixture {
    recorder: Recorder,
    database: HistoryDatabase,
    reader: rusqlite::Connection,
    path: PathBuf,
    /// The capacity of a simulated disk that holds only the database.
    disk_bytes: u64,
    _directory: TempDir,
}

fn create_node_id(node_index: usize) -> NodeId {
    NodeId { cache: "shop".into(), address: format!("node-{node_index}").into() }
}

impl Fixture {
    fn new(max_bytes: i64) -> Self {
        let directory = TempDir::new().unwrap();
        let (path, mut recorder) = (directory.path().join("history.db"), Recorder::default());
        recorder.rotate_minute(START_MINUTE);
        let (database, reader) =
            (HistoryDatabase::open(&path, max_bytes).unwrap(), rusqlite::Connection::open(&path).unwrap());
        Self { recorder, database, reader, path, disk_bytes: u64::MAX, _directory: directory }
    }

    /// Each value equals the index of its second.
    fn record_seconds(&mut self, node: NodeId, seconds: std::ops::Range<usize>) {
        let record = self.recorder.records.entry(node).or_default();
        for second in seconds {
            record.set_value(Signal::Reads, second, second as f64, || {
                Some(BaselineEstimate { usual: 30.0, fluctuation: 2.0 })
            });
        }
    }

    fn advance_minutes(&mut self, minutes: i64) {
        let (minute, entries) = self.recorder.rotate_minute(self.recorder.minute + minutes);
        self.database.save_minute(minute, entries, &[], self.disk_bytes.saturating_sub(self.get_file_bytes())).unwrap();
    }

    /// The file's size after a WAL checkpoint.
    fn get_file_bytes(&self) -> u64 {
        let pages: u32 = self.reader.pragma_query_value(None, "page_count", |row| row.get(0)).unwrap();
        8192 * u64::from(pages)
    }

    fn record_minutes(&mut self, minutes: i64) {
        for _ in 0..minutes {
            (0..2).for_each(|node_index| self.record_seconds(create_node_id(node_index), 0..60));
            self.advance_minutes(1);
        }
    }

    fn report_incident(&mut self, severity: &str) {
        let incident = serde_json::json!({
            "id": "1", "cache": "shop", "nodes": ["node-0"], "kind": "stall", "severity": severity,
            "started_at": "2027-01-01T00:00:00Z", "summary": "", "advice": "",
            "signals": [], "culprits": [], "ruled_out": [], "actions": [],
        });
        self.recorder.retain_incident_minutes(&serde_json::from_value(incident).unwrap());
    }

    /// `from` and `to` are in minutes after `START_MINUTE`.
    fn read_window(&self, node_index: usize, from: i64, to: i64) -> HistoryResponse {
        let window = Window { from: (START_MINUTE + from) * 60, to: (START_MINUTE + to) * 60 - 1 };
        self.database
            .read_points(&create_node_id(node_index), window, self.recorder.minute)
            .unwrap()
            .into_response(Vec::new(), None)
    }
}

fn count_values(response: &HistoryResponse) -> usize {
    response.signals.get(&Signal::Reads).map_or(0, |series| series.mean.iter().flatten().count())
}

/// The duration of each sample, in seconds.
impl SampleSink for Vec<i64> {
    fn add_sample(&mut self, sample: &HistorySample) {
        self.extend(sample.get_point(Signal::Reads).map(|_| sample.duration_seconds));
    }
}

#[test]
fn scan_uses_the_finest_retained_resolution_without_overlap() {
    let mut fixture = Fixture::new(1 << 30);
    fixture.record_minutes(5);
    fixture.report_incident("warning");
    fixture.record_minutes(55);
    // Returns runs of `(sample_count, duration_seconds)`, from 00:05:30 to 00:50:29.
    let scan_runs = |fixture: &Fixture| {
        let (window, mut durations) =
            (Window { from: START_MINUTE * 60 + 330, to: START_MINUTE * 60 + 3029 }, Vec::new());
        fixture.database.scan_samples(&create_node_id(0), window, None, &mut durations).unwrap();
        durations.chunk_by(i64::eq).map(|run| (run.len(), run[0])).collect::<Vec<_>>()
    };
    assert_eq!(scan_runs(&fixture), [(630, 1), (13, 60), (1290, 1)]);
    fixture.advance_minutes(2 * MINUTES_PER_DAY);
    fixture.record_minutes(1);
    // The last quarter extends beyond the window, so it is omitted.
    assert_eq!(scan_runs(&fixture), [(570, 1), (2, 900)]);
}

#[test]
fn history_is_downsampled_with_its_peaks_and_expires_after_thirty_days() {
    let mut fixture = Fixture::new(1 << 30);
    fixture.record_minutes(15);
    let recent = fixture.read_window(0, 0, 15);
    assert_eq!((recent.step_seconds, count_values(&recent), recent.signals.len()), (1, 900, 1));
    assert_eq!(recent.signals[&Signal::Reads].mean[67], Some(7.0));
    for (elapsed_minutes, expected_step, expected_count) in [(60, 60, 15), (2 * MINUTES_PER_DAY, 900, 1)] {
        fixture.advance_minutes(elapsed_minutes);
        fixture.record_minutes(1);
        let response = fixture.read_window(0, 0, 15);
        assert_eq!((response.step_seconds, count_values(&response)), (expected_step, expected_count));
        let series = &response.signals[&Signal::Reads];
        let first_point =
            [&series.mean, series.peak.as_ref().unwrap(), &series.usual, &series.fluctuation].map(|column| column[0]);
        assert_eq!(first_point, [29.5, 59.0, 30.0, 2.0].map(Some));
    }
    fixture.advance_minutes(28 * MINUTES_PER_DAY);
    fixture.record_minutes(1);
    assert_eq!(count_values(&fixture.read_window(0, 0, 15)), 0);
    let month = fixture.read_window(0, 60, 30 * MINUTES_PER_DAY + 60);
    assert_eq!((month.step_seconds, count_values(&month)), (2700, 2));
}

#[test]
fn seconds_are_retained_around_an_incident_only_for_its_nodes() {
    let mut fixture = Fixture::new(1 << 30);
    fixture.record_minutes(40);
    fixture.report_incident("warning");
    fixture.record_minutes(60);
    assert_eq!(
        fixture.read_window(0, 25, 40).step_seconds,
        60,
        "a window with partial per-second data must use minutes"
    );
    fixture.advance_minutes(29 * MINUTES_PER_DAY);
    fixture.record_minutes(1);
    for (from, to) in [(30, 45), (36, 51)] {
        let response = fixture.read_window(0, from, to);
        assert_eq!((response.step_seconds, count_values(&response)), (1, 900));
    }
    assert_eq!(fixture.read_window(0, 51, 60).step_seconds, 900);
    assert_eq!(fixture.read_window(1, 30, 45).step_seconds, 900);
}

#[test]
fn a_restart_within_a_minute_keeps_both_parts_and_the_gap() {
    let mut fixture = Fixture::new(1 << 30);
    for seconds in [0..10, 50..60] {
        fixture.record_seconds(create_node_id(0), seconds);
        fixture.advance_minutes(0);
    }
    assert_eq!(count_values(&fixture.read_window(0, 0, 1)), 20);
    assert_eq!(fixture.read_window(0, 0, 600).signals[&Signal::Reads].mean[0], Some(29.5));
}

#[test]
fn period_is_stored_up_to_its_last_active_minute() {
    let fixture = Fixture::new(1 << 30);
    let get_time = |minute| Time::from_millis((START_MINUTE + minute) * 60_000);
    let create_period =
        |end| PeriodSpan { name: "sale".into(), start: get_time(0), end: get_time(end), caches: vec!["shop".into()] };
    (1..=3).for_each(|minute| {
        fixture.database.save_minute(START_MINUTE + minute, Vec::new(), &[create_period(minute)], u64::MAX).unwrap()
    });
    let read_from = |minute| {
        fixture
            .database
            .read_periods(Window { from: (START_MINUTE + minute) * 60, to: (START_MINUTE + 9) * 60 })
            .unwrap()
    };
    assert_eq!((read_from(2), read_from(4)), (vec![create_period(3)], vec![]));
}

#[test]
fn file_size_is_limited_and_watched_seconds_are_deleted_first() {
    const MAX_BYTES: i64 = 400 << 10;
    let mut fixture = Fixture::new(MAX_BYTES);
    fixture.report_incident("critical");
    fixture.record_minutes(20);
    for _ in 0..140 {
        fixture.report_incident("watch");
        fixture.record_minutes(10);
    }
    assert_eq!(count_values(&fixture.read_window(0, 0, 10)), 600);
    assert_eq!(fixture.read_window(0, 30, 40).step_seconds, 60);
    assert_eq!(count_values(&fixture.read_window(0, 1410, 1420)), 600);
    drop((fixture.reader, fixture.database));
    assert!(std::fs::metadata(fixture.path).unwrap().len() <= MAX_BYTES as u64);
}

#[test]
fn file_uses_half_of_a_small_disk_and_a_full_disk_deletes_only_the_oldest_rows() {
    let mut fixture = Fixture { disk_bytes: 600 << 10, ..Fixture::new(1 << 30) };
    for _ in 0..100 {
        fixture.report_incident("critical");
        fixture.record_minutes(10);
    }
    let bytes = fixture.get_file_bytes();
    assert!((250 << 10..=300 << 10).contains(&bytes), "{bytes}");
    fixture.disk_bytes = 0;
    fixture.record_minutes(60);
    assert_eq!(
        (
            fixture.get_file_bytes(),
            count_values(&fixture.read_window(0, 900, 910)),
            count_values(&fixture.read_window(0, 1050, 1060))
        ),
        (bytes, 600, 600)
    );
}

#[test]
fn corrupt_file_is_replaced_and_newer_version_is_unchanged() {
    let directory = TempDir::new().unwrap();
    let (path, save_failed) = (directory.path().join("history.db"), IntGauge::new("failed", "failed").unwrap());
    let save_two_minutes = || {
        let mut persistence = HistoryPersistence::new(path.clone(), save_failed.clone());
        [START_MINUTE, START_MINUTE + 1].map(|minute| {
            persistence.save_minute(minute, Vec::new(), &[]);
            save_failed.get()
        })
    };
    std::fs::write(&path, [7; 20_000]).unwrap();
    assert_eq!(save_two_minutes(), [1, 0]);
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 1000).unwrap();
    let expected_bytes = std::fs::read(&path).unwrap();
    assert_eq!(save_two_minutes(), [1, 1]);
    assert_eq!(std::fs::read(&path).unwrap(), expected_bytes);
}

#[test]
fn released_history_is_read_at_every_step() {
    const FIRST_MINUTE: i64 = 29_990_038;
    let directory = crate::testing::unpack_released_state();
    let database = HistoryDatabase::open(&directory.path().join("history.db"), 1 << 30).unwrap();
    let node = NodeId { cache: "shop".into(), address: "127.0.0.1:54735".into() };
    // The window and the current minute select the table: `Seconds`, `Minutes` or `Quarters`.
    for (minutes_before, minutes_after, expected_step) in [(0, 5, 1), (120, 5, 60), (7200, 7200, 900)] {
        let window = Window { from: (FIRST_MINUTE - minutes_before) * 60, to: (FIRST_MINUTE + 5) * 60 };
        let grid = database.read_points(&node, window, FIRST_MINUTE + minutes_after).unwrap();
        let response = grid.into_response(database.read_periods(window).unwrap(), None);
        assert_eq!((response.step_seconds, &*response.periods[0].name), (expected_step, "sale"));
        let get_max_mean = |signal| response.signals[&signal].mean.iter().flatten().copied().fold(0.0, f32::max);
        assert!((400.0..1200.0).contains(&get_max_mean(Signal::Reads)));
        assert!((0.05..0.7).contains(&get_max_mean(Signal::MissRatio)));
    }
}
