//! Synthetic daemon state, as after months of use.

use std::net::Ipv4Addr;
use std::path::Path;

use cachewarden::clock;
use cachewarden::dispatch::{Timeline, TimelineEntry, TimelineEvent};
use cachewarden::model::protection::AuditEntry;
use cachewarden::model::{Incident, NodeId};
use cachewarden::store::incidents;
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::fixture::{CACHE_NAME, Fixture};
use crate::sizing;

/// A resolved incident of [`CACHE_NAME`] that lasted two hours per scale, and one of all the nodes of `wide`.
pub const LONG_INCIDENT_ID: &str = "a10000000000";
pub const WIDE_INCIDENT_ID: &str = "a20000000000";
/// The caches that have stored history.
const HISTORY_CONDITION: &str = "cache IN ('wide', 'cache-0')";

/// Builds the body of the row for a minute since the epoch.
type RowBuilder = fn(i64) -> Value;

/// Adds resolved incidents, audit entries and history to the state `directory` of a stopped daemon.
pub fn add_history(directory: &Path, scale: usize) {
    let history = Connection::open(directory.join("history.db")).unwrap();
    let node_ids = list_node_ids(&history);
    sizing::add_observations(directory, &node_ids);
    let mut store = Connection::open(directory.join("cachewarden.db")).unwrap();
    let (transaction, now) = (store.transaction().unwrap(), clock::now().time.truncate_to_seconds());
    let mut incident: Incident = serde_json::from_value(json!({
        "id": "", "cache": "", "nodes": ["127.0.0.1:6379"], "kind": "penetration", "severity": "warning",
        "started_at": now, "summary": "Many reads miss. ".repeat(12), "advice": "Cache empty results. ".repeat(6),
        "signals": vec![json!({ "name": "miss_ratio", "value": 0.35, "usual": 0.03, "multiple": 12.1 }); 3],
        "culprits": vec![json!({ "type": "prefix", "name": "product:*", "share": 0.94 }); 4],
        "ruled_out": [], "actions": ["Proposed: ban 203.0.113.66 for 10 minutes."],
    }))
    .unwrap();
    for number in 0..2000 * scale {
        (incident.id, incident.cache) = (format!("{number:012x}"), format!("cache-{}", fastrand::usize(..70 * scale)));
        incident.started_at = now.add_seconds(-f64::from(fastrand::u32(3600..80 * 86_400)));
        incident.resolved_at = Some(incident.started_at.add_seconds(300.0));
        incidents::save_incident(&transaction, &incident, &build_notification_state(&incident, 10), true).unwrap();
    }
    for (id, cache, hours) in [(LONG_INCIDENT_ID, CACHE_NAME, 2 * scale), (WIDE_INCIDENT_ID, "wide", 1)] {
        let nodes = node_ids.iter().filter(|node| *node.cache == *cache).map(|node| node.address.to_string());
        (incident.id, incident.cache, incident.nodes) = (id.into(), cache.into(), nodes.collect());
        (incident.started_at, incident.resolved_at) = (now.add_seconds(-3600.0 * hours as f64), Some(now));
        incidents::save_incident(&transaction, &incident, &build_notification_state(&incident, 10 * scale), true)
            .unwrap();
    }
    let (action, subject, reason) = ("ban".into(), "203.0.113.66".into(), "94% of its requests find nothing".into());
    let entry = serde_json::to_string(&AuditEntry { time: now, action, subject, reason, automatic: true }).unwrap();
    let sql = format!("{} INSERT INTO audit (body) SELECT ? FROM series", format_series_cte(10_000 * scale));
    transaction.execute(&sql, [entry]).unwrap();
    transaction.commit().unwrap();

    // Copies the first run's rows to earlier timestamps.
    for (table, minutes, count) in [("seconds", 1, 29), ("minutes", 1, 1440), ("quarters", 15, 287 * scale)] {
        let sql = format!(
            "{} INSERT OR IGNORE INTO {table} SELECT id - (n * {minutes} << 32), body FROM series, {table}
             WHERE id & 0xffffffff IN (SELECT id FROM nodes WHERE {HISTORY_CONDITION}) ORDER BY 1",
            format_series_cte(count)
        );
        assert!(history.execute(&sql, []).unwrap() >= count);
    }
    add_keyspace_history(&history, now.as_millis() / 60_000, scale as i64);
}

fn list_node_ids(history: &Connection) -> Vec<NodeId> {
    let mut statement = history.prepare("SELECT cache, address FROM nodes").unwrap();
    let node_ids = statement.query_map([], |row| Ok(NodeId { cache: row.get(0)?, address: row.get(1)? }));
    node_ids.unwrap().map(Result::unwrap).collect()
}

fn build_notification_state(incident: &Incident, entry_count: usize) -> Value {
    let build_entry = |index| TimelineEntry {
        at: incident.started_at.add_seconds(index as f64),
        event: TimelineEvent::Action { description: format!("Banned 203.0.113.{index} for 10 minutes.") },
        repeats: None,
    };
    let timeline = Timeline { entries: (0..entry_count).map(build_entry).collect(), ..Timeline::default() };
    json!({ "news": 2, "stepped": 0.0, "deliveries": {}, "timeline": timeline })
}

/// Adds prefixes and slow commands, in the MessagePack arrays of their tables.
fn add_keyspace_history(history: &Connection, current_minute: i64, scale: i64) {
    let transaction = history.unchecked_transaction().unwrap();
    let build_prefixes = |minute: i64| {
        let build_prefix = |number| {
            let bytes = 1e6 + 1e5 * fastrand::f64();
            json!([format!("table{number}:*"), null, bytes, 1e4, 5e3, 40.0, 0.98, 0.0, 3600.0])
        };
        json!([60_000 * minute, true, 3e7, 1e6, 1e6, 1e4, (0..20).map(build_prefix).collect::<Value>()])
    };
    let build_slow_commands = |minute: i64| {
        let build_entry = |id| json!([[id, 60 * minute], 60 * minute + id, 0.02, "HGETALL cart:*", "web (10.0.0.7)"]);
        (0..4).map(build_entry).collect::<Value>()
    };
    let tables: [(&str, i64, i64, RowBuilder); 3] = [
        ("prefixes", 5, 288, build_prefixes),
        ("hourly_prefixes", 60, 72 * scale, build_prefixes),
        ("slow_commands", 15, 288 * scale, build_slow_commands),
    ];
    for (table, minutes_per_row, row_count, build_row) in tables {
        let sql =
            format!("INSERT OR IGNORE INTO {table} SELECT (? << 32) | id, ? FROM nodes WHERE {HISTORY_CONDITION}");
        for minute in (1..row_count).rev().map(|index| (current_minute / minutes_per_row - index) * minutes_per_row) {
            transaction.execute(&sql, (minute, rmp_serde::to_vec(&build_row(minute)).unwrap())).unwrap();
        }
    }
    transaction.commit().unwrap();
}

fn format_series_cte(count: usize) -> String {
    format!("WITH RECURSIVE series (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < {count})")
}

/// Returns random addresses, in a range that excludes the visitor of the `/gate` requests.
pub fn generate_addresses(count: usize) -> Vec<String> {
    let random_addresses =
        std::iter::repeat_with(|| Ipv4Addr::from(fastrand::u32(0x0b00_0000..0x6400_0000)).to_string());
    random_addresses.take(count).collect()
}

pub fn format_bans(addresses: &[String]) -> String {
    let build_ban = |address| json!({ "address": address, "duration": "1h", "reason": "from the fraud team's list" });
    addresses.iter().map(build_ban).collect::<Value>().to_string()
}

pub fn format_silence(fixture: &Fixture) -> String {
    let cache = format!("cache-{}", fastrand::usize(..70 * fixture.scale));
    json!({ "caches": [cache], "kinds": ["latency"], "duration": "2h", "by": "ops", "note": "A move" }).to_string()
}

/// Creates bans, silences, switches and a period.
pub fn create_runtime_state(fixture: &Fixture) {
    let mut client = fixture.connect_client();
    for _ in 0..fixture.scale {
        client.send_request("POST /api/v1/bans", &format_bans(&generate_addresses(10_000)));
    }
    for number in 0..90 * fixture.scale {
        client.send_request("POST /api/v1/silences", &format_silence(fixture));
        client.send_request(&format!("PUT /api/v1/switches/feature_{number}"), r#"{"value": false, "duration": "2h"}"#);
    }
    let caches: Vec<_> = (0..7 * fixture.scale).map(|number| format!("cache-{}", 10 * number)).collect();
    client.send_request(
        "POST /api/v1/periods",
        &json!({ "name": "sale", "duration": "2h", "caches": caches }).to_string(),
    );
}
