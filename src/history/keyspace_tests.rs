//! Tests the history of prefixes and of the slow log, and the migration that adds their tables.

use tempfile::TempDir;

use super::database::{HistoryDatabase, MinuteEntry};
use super::keyspace::{KeyspaceGrid, KeyspaceRecord, PrefixRecord};
use super::slow_log::SlowCommandRecord;
use super::{KeyspaceHistory, SlowLogResponse, Window};
use crate::model::{Client, NodeId, SlowCommand, Time};

/// A midnight, in minutes since the epoch.
const START_MINUTE: i64 = 30_000_960;

fn create_node_id(index: usize) -> NodeId {
    NodeId { cache: "shop".into(), address: format!("node-{index}").into() }
}

fn open_database(directory: &TempDir) -> HistoryDatabase {
    HistoryDatabase::open(&directory.path().join("history.db"), 1 << 30).unwrap()
}

/// Each size has an error of 4%.
fn create_record(is_primary: bool, sizes: &[(&str, f32)]) -> KeyspaceRecord {
    let prefixes = sizes.iter().filter(|(_, bytes)| *bytes > 0.0).map(|(prefix, bytes)| PrefixRecord {
        prefix: (*prefix).into(),
        bytes: Some(*bytes),
        error_bytes: Some(0.04 * bytes),
        ..PrefixRecord::default()
    });
    KeyspaceRecord {
        sampled_at_millis: 0,
        is_primary,
        residual_bytes: Some(0.0),
        used_memory_bytes: Some(sizes.iter().map(|(_, bytes)| bytes).sum()),
        unattributed_bytes: Some(0.0),
        max_unlisted_bytes: Some(0.0),
        prefixes: prefixes.collect(),
    }
}

fn create_entry(node: NodeId, keyspace: Option<KeyspaceRecord>, slow_commands: Vec<SlowCommandRecord>) -> MinuteEntry {
    MinuteEntry { node, record: Box::default(), incident_minutes: None, keyspace, slow_commands }
}

/// `records` has each node's index and record, whose `sampled_at_millis` is relative to the minute.
fn save_records(database: &HistoryDatabase, minute_offset: i64, records: Vec<(usize, KeyspaceRecord)>) {
    let entries = records.into_iter().map(|(index, mut record)| {
        record.sampled_at_millis += 60_000 * (START_MINUTE + minute_offset);
        create_entry(create_node_id(index), Some(record), Vec::new())
    });
    database.save_minute(START_MINUTE + minute_offset, entries.collect(), &[], u64::MAX).unwrap();
}

fn read_history(database: &HistoryDatabase, minute_count: i64) -> KeyspaceHistory {
    let window = Window { from: 60 * START_MINUTE, to: 60 * (START_MINUTE + minute_count) - 1 };
    let mut grid = KeyspaceGrid::new(window, START_MINUTE + minute_count, 3, false);
    (0..3).for_each(|index| grid.add_node(Some(database), &create_node_id(index), None).unwrap());
    grid.into_response(None)
}

#[test]
fn growth_names_the_prefix_and_its_onset_and_ignores_sampling_noise() {
    for (minute_count, onset_minute, expected_step_seconds) in [(1440, 600, 300), (4320, 3000, 3600)] {
        let (directory, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
        let database = open_database(&directory);
        for minute in (0..minute_count).step_by(5) {
            let export_bytes = 1e5 * (minute - onset_minute).max(0) as f32;
            let sizes = [("item:*", 1e9 * (0.97 + 0.06 * random.f32())), ("export:*", export_bytes)];
            save_records(&database, minute, vec![(0, create_record(true, &sizes))]);
        }
        let history = read_history(&database, minute_count);
        assert_eq!(history.step_seconds, expected_step_seconds);
        let [growth] = &history.growth[..] else { panic!("{:?}", history.growth) };
        assert_eq!((&*growth.prefix, growth.from_bytes), ("export:*", 0.0));
        assert!((growth.since.as_millis() / 60_000 - START_MINUTE - onset_minute).abs() <= 60, "{growth:?}");
        assert!((1500.0..1850.0).contains(&growth.bytes_per_second), "{growth:?}");
        assert_eq!((&*history.prefixes[1].prefix, history.prefixes[1].bytes[0]), ("export:*", Some(0.0)));
    }
}

#[test]
fn cache_history_sums_primaries_and_is_unknown_while_one_is_down() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    let create = |index, is_primary| (index, create_record(is_primary, &[("item:*", 1e8)]));
    save_records(&database, 0, vec![create(0, true), create(1, true), create(2, false)]);
    save_records(&database, 5, vec![create(0, true), create(2, false)]);
    save_records(&database, 10, vec![create(0, true), create(1, true), create(2, false)]);
    // Node 2 replaces node 1.
    save_records(&database, 15, vec![create(0, true), create(2, true)]);
    let history = read_history(&database, 25);
    assert_eq!(history.prefixes[0].bytes, [Some(2e8), None, Some(2e8), Some(2e8), None]);
    assert!(history.growth.is_empty());
}

#[test]
fn prefix_that_was_unattributed_is_not_growth() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    let first_record = KeyspaceRecord { residual_bytes: Some(5e8), ..create_record(true, &[("item:*", 1e8)]) };
    save_records(&database, 0, vec![(0, first_record)]);
    save_records(&database, 5, vec![(0, create_record(true, &[("item:*", 1e8), ("video:*", 5e8)]))]);
    assert!(read_history(&database, 10).growth.is_empty());
}

#[test]
fn growth_uses_the_times_of_the_samples() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    // The sizes are sampled at 226 s, 360 s and 660 s, and grow by 100,000 bytes a second.
    for (minute, seconds, bytes) in [(3, 46, 1e6), (5, 60, 1.44e7), (10, 60, 4.44e7)] {
        let record =
            KeyspaceRecord { sampled_at_millis: 1000 * seconds, ..create_record(true, &[("export:*", bytes)]) };
        save_records(&database, minute, vec![(0, record)]);
    }
    let (history, expected_time) = (read_history(&database, 15), Time::from_millis(60_000 * START_MINUTE + 226_000));
    assert_eq!((history.growth[0].since, history.growth[0].bytes_per_second), (expected_time, 1e5));
    assert_eq!(history.first_sampled_at, Some(expected_time));
}

#[test]
fn step_grows_with_the_node_count() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    for minute in (0..1440).step_by(5) {
        save_records(&database, minute, vec![(0, create_record(true, &[("item:*", 1000.0 + minute as f32)]))]);
    }
    let window = Window { from: 60 * START_MINUTE, to: 60 * (START_MINUTE + 1440) - 1 };
    for (node_count, step_minutes) in [(1, 5), (27, 5), (100, 20), (1000, 180)] {
        let mut grid = KeyspaceGrid::new(window, START_MINUTE + 1440, node_count, false);
        grid.add_node(Some(&database), &create_node_id(0), None).unwrap();
        let history = grid.into_response(None);
        let expected: Vec<_> = (0..1440).step_by(step_minutes).map(|minute| Some(1000.0 + minute as f32)).collect();
        assert_eq!((history.step_seconds, &history.prefixes[0].bytes), (60 * step_minutes as i64, &expected));
    }
}

fn create_slow_command(id: i64, epoch_second: i64) -> SlowCommandRecord {
    let client = Some(Client { name: Some("batch".into()), host: "10.0.0.9".into() });
    let entry = SlowCommand { id, logged_at: epoch_second as f64, seconds: 0.5, command: "KEYS".into(), client };
    SlowCommandRecord::new(Time::from_millis(1000 * epoch_second), entry)
}

fn read_slow_log(database: &HistoryDatabase, node: NodeId, window: Window) -> SlowLogResponse {
    SlowLogResponse::new(database.read_slow_commands(&[node], window).unwrap(), window, None)
}

#[test]
fn slow_log_lists_each_entry_once_newest_first_and_bounded() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    for minute in START_MINUTE..START_MINUTE + 700 {
        // Each entry is saved twice, as after a restart of the daemon.
        let records: Vec<_> = [minute, minute - 1].map(|minute| create_slow_command(minute, 60 * minute)).into();
        let entries = (0..2).map(|index| create_entry(create_node_id(index), None, records.clone()));
        database.save_minute(minute, entries.collect(), &[], u64::MAX).unwrap();
    }
    let read_entries = |minute_count: i64| {
        let window = Window { from: 60 * START_MINUTE, to: 60 * (START_MINUTE + minute_count) - 1 };
        read_slow_log(&database, create_node_id(1), window).entries
    };
    let minutes: Vec<_> = read_entries(3).iter().map(|entry| entry.time.as_millis() / 60_000 - START_MINUTE).collect();
    assert_eq!(minutes, [2, 1, 0]);
    let entries = read_entries(700);
    assert_eq!((entries.len(), entries[0].time.as_millis() / 60_000), (500, START_MINUTE + 699));
    assert_eq!((&*entries[0].node, entries[0].client.as_deref()), ("node-1", Some("batch (10.0.0.9)")));
}

#[test]
fn slow_log_of_several_nodes_has_the_newest_entries_of_all() {
    let directory = TempDir::new().unwrap();
    let database = open_database(&directory);
    let get_node_id = |offset: i64| create_node_id([0, 0, 0, 1, 2][offset as usize % 5]);
    for offset in 0..1000 {
        let records = vec![create_slow_command(offset, 60 * (START_MINUTE + offset))];
        let entry = create_entry(get_node_id(offset), None, records);
        database.save_minute(START_MINUTE + offset, vec![entry], &[], u64::MAX).unwrap();
    }
    let window = Window { from: 60 * START_MINUTE, to: 60 * (START_MINUTE + 950) - 1 };
    let records = database.read_slow_commands(&[0, 2].map(create_node_id), window).unwrap();
    let entries = SlowLogResponse::new(records, window, None).entries;
    let offsets: Vec<_> = entries.iter().map(|entry| entry.time.as_millis() / 60_000 - START_MINUTE).collect();
    let expected = (0..950).rev().filter(|offset| get_node_id(*offset) != create_node_id(1)).take(500);
    assert_eq!(offsets, Vec::from_iter(expected));
}

#[test]
fn released_version_1_is_migrated_without_losing_rows() {
    const MINUTE: i64 = 29_990_045;
    let directory = crate::testing::unpack_released_state();
    let query_number = |sql: &str| {
        let reader = rusqlite::Connection::open(directory.path().join("history.db")).unwrap();
        reader.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap()
    };
    let count_rows = || {
        ["nodes", "spells", "seconds", "minutes"].map(|table| query_number(&format!("SELECT count(*) FROM {table}")))
    };
    let expected_counts = count_rows();
    assert!(query_number("PRAGMA user_version") == 1 && !expected_counts.contains(&0));
    drop(open_database(&directory));
    assert_eq!((query_number("PRAGMA user_version"), count_rows()), (2, expected_counts));

    let (database, node) =
        (open_database(&directory), NodeId { cache: "shop".into(), address: "127.0.0.1:54735".into() });
    let record = create_record(true, &[("item:*", 1e6)]);
    let entry = create_entry(node.clone(), Some(record), vec![create_slow_command(1, 60 * MINUTE)]);
    database.save_minute(MINUTE, vec![entry], &[], u64::MAX).unwrap();
    let window = Window { from: 60 * MINUTE, to: 60 * MINUTE + 59 };
    let mut grid = KeyspaceGrid::new(window, MINUTE, 1, false);
    grid.add_node(Some(&database), &node, None).unwrap();
    assert_eq!(grid.into_response(None).prefixes[0].bytes, [Some(1e6)]);
    assert_eq!(read_slow_log(&database, node, window).entries.len(), 1);
}
