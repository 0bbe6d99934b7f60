//! Opens the database of cachewarden 0.1.0, databases of later versions, and lost ones. Nothing here reads the clock, so
//! retention never removes a fixture's rows.

use std::path::Path;

use rusqlite::Connection;
use serde_json::{Value, json};

use super::{baselines, open_database, pins, protection};
use crate::engine::learning::LearnedState;
use crate::model::{CulpritType, Kind, NodeId, Time};
use crate::protection::policy::Record;
use crate::testing::unpack_released_state;

fn open_state_database(directory: &Path) -> Connection {
    open_database(&directory.join("cachewarden.db")).unwrap().connection
}

fn list_baseline_rows(db: &Connection) -> Vec<(NodeId, Vec<u8>)> {
    let mut statement = db.prepare("SELECT cache, node, body FROM baselines ORDER BY cache, node").unwrap();
    let rows = statement.query_map([], |row| Ok((NodeId { cache: row.get(0)?, address: row.get(1)? }, row.get(2)?)));
    rows.unwrap().map(Result::unwrap).collect()
}

/// `actual` may have fields that `expected` lacks.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| assert_contains(&actual[name], field, &format!("{path}/{name}")));
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual[index], item, &format!("{path}/{index}"));
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[test]
fn released_incidents_messages_and_silences_are_loaded() {
    let directory = unpack_released_state();
    let state = super::outbox::load_state(&open_state_database(directory.path())).unwrap();
    let mut incidents: Vec<_> = state.incidents.iter().map(|case| &case.incident).collect();
    incidents.sort_by_key(|incident| incident.started_at);
    let actual: Vec<_> = incidents.iter().map(|incident| (incident.kind, incident.culprits[0].kind)).collect();
    let penetration = (Kind::Penetration, CulpritType::Prefix);
    assert_eq!(actual, [penetration, penetration, (Kind::Breakdown, CulpritType::Key)]);
    assert_eq!(incidents[0].culprits[0].name, "product:*");
    assert_eq!(incidents[0].culprits[1].name, "crawler (127.0.0.1)");
    assert!(incidents[0].summary.contains("100% ask for product:* keys that never get filled."));
    assert_eq!(state.list_open_incidents().len(), 1);
    assert!(state.incidents.iter().all(|case| case.state.deliveries.len() == 1));
    assert_eq!((state.notifications.len(), state.record.receivers.len()), (5, 1));
    assert_eq!(state.record.silences[0].note, "maintenance");
}

#[test]
fn released_bans_switches_audit_entries_periods_and_pins_are_loaded() {
    let directory = unpack_released_state();
    let db = open_state_database(directory.path());
    let get_name = |record| match record {
        Record::Ban(ban) => ban.address.to_string(),
        Record::Switch(switch) => switch.name,
        other => panic!("unexpected record {other:?}"),
    };
    let names: Vec<_> = protection::load_records(&db).unwrap().into_iter().map(get_name).collect();
    assert_eq!(names, ["192.0.2.7", "198.51.100.0/24", "recent_orders"]);
    let actions: Vec<_> =
        protection::list_audit_entries(&db, None, 10).unwrap().0.into_iter().map(|entry| entry.action).collect();
    assert_eq!(actions, ["pin done", "set", "ban", "ban"]);
    assert_eq!(baselines::load_declared_periods(&db).unwrap().periods[0].name, "sale");
    assert_eq!(pins::load_pins(&db, "shop").unwrap().len(), 1);
}

#[test]
fn every_field_of_released_baselines_is_loaded_and_round_trips() {
    let directory = unpack_released_state();
    let mut db = open_state_database(directory.path());
    let rows = list_baseline_rows(&db);
    assert_eq!(rows.len(), 3);
    for (node, body) in &rows {
        let learned_state = baselines::load_baselines(&db, node).unwrap().unwrap();
        assert_contains(&json!(learned_state), &baselines::FORMAT.decode(body).unwrap(), &node.address);
        baselines::save_baselines(&mut db, &[(node.clone(), learned_state.clone())], Time::default()).unwrap();
        assert_eq!(baselines::load_baselines(&db, node).unwrap(), Some(learned_state));
    }
    let shop: Value = baselines::FORMAT.decode(&rows[2].1).unwrap();
    let miss_ratio = &shop["baselines"].as_array().unwrap().iter().find(|pair| pair[0] == "miss_ratio").unwrap()[1];
    assert!((0.01..0.02).contains(&miss_ratio["level"].as_f64().unwrap()), "{miss_ratio}");
    assert_eq!(miss_ratio["days"].as_array().unwrap().len(), 1);
    assert_eq!(shop["prefixes"].as_array().unwrap().len(), 4);
}

#[test]
fn baselines_in_a_newer_format_are_never_replaced_or_pruned() {
    let directory = unpack_released_state();
    let mut db = open_state_database(directory.path());
    let mut newer_body = baselines::FORMAT.get_header();
    *newer_body.last_mut().unwrap() += 1;
    db.execute("UPDATE baselines SET body = ? WHERE cache = 'shop'", [&newer_body]).unwrap();
    let (node, _) = list_baseline_rows(&db).pop().unwrap();
    assert_eq!(baselines::load_baselines(&db, &node).unwrap(), None);
    baselines::save_baselines(&mut db, &[(node.clone(), LearnedState::default())], Time::default()).unwrap();
    baselines::prune_baselines(&db, Time::from_millis(4_000_000_000_000)).unwrap();
    assert_eq!(list_baseline_rows(&db), [(node, newer_body)]);
}

#[test]
fn corrupt_rows_do_not_stop_the_migration() {
    let directory = unpack_released_state();
    let sql = "UPDATE baselines SET body = 'x' WHERE cache = 'orders'; UPDATE incidents SET body = x'ff' WHERE rowid =
        (SELECT min(rowid) FROM incidents); UPDATE audit SET body = '[]' WHERE number = 1";
    Connection::open(directory.path().join("cachewarden.db")).unwrap().execute_batch(sql).unwrap();
    let db = open_state_database(directory.path());
    assert_eq!(list_baseline_rows(&db).len(), 1);
    assert_eq!(super::outbox::load_state(&db).unwrap().incidents.len(), 2);
}

#[test]
fn a_database_of_a_newer_version_is_refused_and_unchanged() {
    let directory = tempfile::TempDir::new().unwrap();
    let path = directory.path().join("cachewarden.db");
    Connection::open(&path).unwrap().pragma_update(None, "user_version", 1000).unwrap();
    let expected = std::fs::read(&path).unwrap();
    let error = open_database(&path).err().unwrap();
    assert!(error.contains("later version of cachewarden (format 1000"), "{error}");
    assert_eq!(std::fs::read(&path).unwrap(), expected);
}

#[test]
fn an_emptied_or_missing_database_is_refused_until_it_is_deleted() {
    let corruptions: [fn(&Path); 5] = [
        |path| std::fs::write(path, "").unwrap(),
        |path| std::fs::write(path, "S").unwrap(),
        |path| std::fs::remove_file(path).unwrap(),
        // The fixture's schema and rows are all in its WAL.
        |path| std::fs::remove_file(path.with_extension("db-wal")).unwrap(),
        |path| Connection::open(path).unwrap().pragma_update(None, "user_version", 0).unwrap(),
    ];
    for (index, corrupt_file) in corruptions.into_iter().enumerate() {
        let directory = unpack_released_state();
        let path = directory.path().join("cachewarden.db");
        corrupt_file(&path);
        let read_wal = || std::fs::read(path.with_extension("db-wal")).unwrap_or_default();
        let expected_wal = read_wal();
        for _ in 0..2 {
            super::database_file::initialize_directory(directory.path()).unwrap();
            let error = open_database(&path).err().unwrap_or_default();
            assert!(error.contains("is empty or was missing"), "corruption {index}: {error}");
        }
        assert!(read_wal() == expected_wal, "corruption {index}");
        std::fs::remove_file(&path).unwrap();
        assert!(protection::load_records(&open_state_database(directory.path())).unwrap().is_empty());
        std::fs::remove_file(&path).unwrap();
        assert!(open_database(&path).is_err(), "corruption {index}: a second loss must be reported too");
    }
}

#[test]
fn an_interrupted_first_start_is_not_a_loss() {
    let directory = tempfile::TempDir::new().unwrap();
    super::database_file::initialize_directory(directory.path()).unwrap();
    for name in ["lock", "cachewarden.db"] {
        std::fs::write(directory.path().join(name), "").unwrap();
    }
    assert!(protection::load_records(&open_state_database(directory.path())).unwrap().is_empty());
}

#[test]
fn a_database_that_is_lost_while_open_fails_the_next_job() {
    let corruptions: [fn(&Path); 2] =
        [|path| std::fs::write(path, "").unwrap(), |path| std::fs::remove_file(path).unwrap()];
    for corrupt_file in corruptions {
        let directory = tempfile::TempDir::new().unwrap();
        let path = directory.path().join("cachewarden.db");
        let mut db = open_database(&path);
        assert!(super::get_connection(&mut db).is_ok());
        corrupt_file(&path);
        assert!(super::get_connection(&mut db).unwrap_err().to_string().contains("while in use"));
    }
}
