//! The `incidents` table. A row has the incident as the API's JSON, and its notification state and timeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::{Connection, params};
use serde::de::value::MapDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::dispatch::TrackedIncident;
use crate::model::{Incident, Time};

/// The retention of settled incidents, as `(paged, days, max_count)`.
const RETENTION: [(bool, f64, u32); 2] = [(true, 90.0, 20_000), (false, 14.0, 20_000)];

/// The sort key of a row: `started_at` in milliseconds, and the id.
pub type IncidentCursor = (i64, String);

/// An unparsed row. The caller parses it, since parsing many rows on the store's thread would delay messages.
pub struct IncidentRow {
    body: Vec<u8>,
    state: Vec<u8>,
    cursor: IncidentCursor,
}

impl IncidentRow {
    fn decode(self) -> Option<TrackedIncident> {
        let incident = skip_invalid(serde_json::from_slice(&self.body))?;
        Some(TrackedIncident::from_stored(incident, skip_invalid(serde_json::from_slice(&self.state))?))
    }

    /// Parses the state only if the incident satisfies `predicate`. Omits the stored timeline, which is most of a row.
    pub fn decode_if(self, predicate: impl FnOnce(&Incident) -> bool) -> Option<TrackedIncident> {
        let incident: Arc<Incident> = skip_invalid(serde_json::from_slice(&self.body))?;
        if !predicate(&incident) {
            return None;
        }
        let fields: BTreeMap<&str, &RawValue> = skip_invalid(serde_json::from_slice(&self.state))?;
        let fields = MapDeserializer::new(fields.into_iter().filter(|(name, _)| *name != "timeline"));
        Some(TrackedIncident::from_stored(incident, skip_invalid(Deserialize::deserialize(fields))?))
    }
}

/// An invalid row is logged and skipped, so that the other rows can still be read.
fn skip_invalid<T>(result: serde_json::Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("skipped an invalid stored incident: {error}")).ok()
}

pub fn save_incident(
    db: &Connection,
    incident: &Incident,
    state: &impl Serialize,
    settled: bool,
) -> anyhow::Result<()> {
    db.prepare_cached("INSERT OR REPLACE INTO incidents VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        incident.id,
        incident.cache,
        incident.started_at.as_millis(),
        incident.resolved_at.map(Time::as_millis),
        incident.severity.is_paging(),
        settled,
        serde_json::to_string(incident)?,
        serde_json::to_string(state)?
    ])?;
    Ok(())
}

/// At most `limit` incidents after `cursor` that were resolved at or after `since`, newest first, and the cursor of the
/// last one.
pub fn list_resolved_rows(
    db: &Connection,
    cache: Option<&str>,
    since: Option<Time>,
    cursor: Option<IncidentCursor>,
    limit: u32,
) -> anyhow::Result<(Vec<IncidentRow>, Option<IncidentCursor>)> {
    let (since, (started_at, id)) =
        (since.map_or(i64::MIN, Time::as_millis), cursor.unwrap_or((i64::MAX, String::new())));
    let cache_condition = if cache.is_some() { "cache = ?1" } else { "?1 IS NULL" };
    let condition = format!(
        "{cache_condition} AND resolved_at >= ?2 AND started_at <= ?3 AND (started_at < ?3 OR id < ?4)
        ORDER BY started_at DESC, id DESC LIMIT ?5"
    );
    let rows = query_rows(db, &condition, params![cache, since, started_at, id, limit])?;
    let next_cursor = rows.last().map(|row| row.cursor.clone());
    Ok((rows, next_cursor))
}

/// At most `limit` ids that start with `prefix`, in ascending order.
pub fn list_ids_with_prefix(db: &Connection, prefix: &str, limit: u32) -> anyhow::Result<Vec<String>> {
    let mut statement = db.prepare_cached("SELECT id FROM incidents WHERE id >= ? ORDER BY id LIMIT ?")?;
    let mut ids: Vec<String> =
        statement.query_map(params![prefix, limit], |row| row.get(0))?.collect::<Result<_, _>>()?;
    ids.retain(|id| id.starts_with(prefix));
    Ok(ids)
}

pub fn find_by_id(db: &Connection, id: &str) -> anyhow::Result<Option<TrackedIncident>> {
    Ok(query_incidents(db, "id = ?", [id])?.pop())
}

pub fn list_unsettled(db: &Connection) -> anyhow::Result<Vec<TrackedIncident>> {
    query_incidents(db, "settled = 0", [])
}

/// The incidents that never paged and were open at or after `since`, newest first.
pub fn list_watch_level_since(db: &Connection, since: Time) -> anyhow::Result<Vec<Incident>> {
    let condition = "paged = 0 AND (resolved_at IS NULL OR resolved_at >= ?) ORDER BY started_at DESC";
    Ok(query_incidents(db, condition, [since.as_millis()])?
        .into_iter()
        .map(|tracked| Arc::unwrap_or_clone(tracked.incident))
        .collect())
}

/// Deletes the settled incidents that exceed `RETENTION`.
pub fn prune_incidents(db: &Connection, now: Time) -> anyhow::Result<()> {
    let sql = "DELETE FROM incidents WHERE settled = 1 AND paged = ?1 AND (resolved_at < ?2 OR rowid IN (
        SELECT rowid FROM incidents WHERE settled = 1 AND paged = ?1 ORDER BY resolved_at DESC LIMIT -1 OFFSET ?3))";
    for (paged, days, max_count) in RETENTION {
        db.execute(sql, params![paged, now.add_seconds(-days * 86_400.0).as_millis(), max_count])?;
    }
    Ok(())
}

fn query_incidents(
    db: &Connection,
    condition: &str,
    values: impl rusqlite::Params,
) -> anyhow::Result<Vec<TrackedIncident>> {
    Ok(query_rows(db, condition, values)?.into_iter().filter_map(IncidentRow::decode).collect())
}

fn query_rows(db: &Connection, condition: &str, values: impl rusqlite::Params) -> anyhow::Result<Vec<IncidentRow>> {
    let mut statement =
        db.prepare_cached(&format!("SELECT body, handling, started_at, id FROM incidents WHERE {condition}"))?;
    let rows = statement.query_map(values, |row| {
        let read_bytes = |column| row.get_ref(column).map(|value| value.as_bytes().unwrap_or_default().to_vec());
        Ok(IncidentRow { body: read_bytes(0)?, state: read_bytes(1)?, cursor: (row.get(2)?, row.get(3)?) })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dispatch::TimelineEvent;
    use crate::model::Severity;
    use crate::model::notification::create_sample_incident;

    #[test]
    fn released_incidents_get_a_partial_timeline() {
        let directory = crate::testing::unpack_released_state();
        let mut db = Connection::open(directory.path().join("cachewarden.db")).unwrap();
        crate::store::migrations::apply_migrations(&mut db).unwrap();
        let incidents = list_unsettled(&db).unwrap();
        assert_eq!(incidents.len(), 3);
        for TrackedIncident { incident, state } in incidents {
            let find_time = |predicate: fn(&TimelineEvent) -> bool| {
                state.timeline.entries.iter().find(|entry| predicate(&entry.event)).map(|entry| entry.at)
            };
            assert!(state.timeline.is_partial);
            assert_eq!(find_time(|event| *event == TimelineEvent::Started), Some(incident.started_at));
            assert_eq!(find_time(|event| matches!(event, TimelineEvent::Resolved { .. })), incident.resolved_at);
            assert_eq!(list_ids_with_prefix(&db, &incident.id[..8], 5).unwrap(), [incident.id.as_str()]);
        }
    }

    #[test]
    fn listed_row_has_its_state_without_the_stored_timeline_and_an_invalid_row_is_skipped() {
        let mut db = Connection::open_in_memory().unwrap();
        crate::store::migrations::apply_migrations(&mut db).unwrap();
        let time = Time::from_millis(1_800_000_000_000);
        let state = serde_json::json!({
            "news": 2, "stepped": 0.0, "acknowledged": { "at": time, "by": "ops", "note": "" },
            "deliveries": {}, "timeline": "not parsed",
        });
        for (id, state) in [("valid", &state), ("filtered", &state), ("invalid", &serde_json::json!({ "news": "2" }))] {
            let incident = Incident { id: id.into(), resolved_at: Some(time), ..create_sample_incident(time) };
            save_incident(&db, &incident, state, true).unwrap();
        }
        let rows = list_resolved_rows(&db, None, None, None, 10).unwrap().0.into_iter();
        let listed: Vec<_> = rows.filter_map(|row| row.decode_if(|incident| incident.id != "filtered")).collect();
        let [TrackedIncident { incident, state }] = &listed[..] else { panic!("{} rows are listed", listed.len()) };
        assert_eq!((&*incident.id, state.event_count, &*state.acknowledged.as_ref().unwrap().by), ("valid", 2, "ops"));
    }

    #[test]
    fn pruning_limits_settled_incidents_by_age_and_count_and_keeps_unsettled_ones() {
        let mut db = Connection::open_in_memory().unwrap();
        crate::store::migrations::apply_migrations(&mut db).unwrap();
        let now = Time::from_millis(1_800_000_000_000);
        let insert_incident = |id: &str, severity, days_ago: f64, settled| {
            let time = now.add_seconds(-days_ago * 86_400.0);
            let incident =
                Incident { id: id.into(), severity, resolved_at: Some(time), ..create_sample_incident(time) };
            save_incident(&db, &incident, &serde_json::json!({ "news": 0, "stepped": 0.0, "deliveries": {} }), settled)
                .unwrap();
        };
        insert_incident("old page", Severity::Warning, 91.0, true);
        insert_incident("page", Severity::Warning, 89.0, true);
        insert_incident("undelivered", Severity::Warning, 200.0, false);
        insert_incident("old watch", Severity::Watch, 15.0, true);
        insert_incident("watch", Severity::Watch, 13.0, true);
        let is_stored = |id: &&str| find_by_id(&db, id).unwrap().is_some();
        let ids = ["old page", "page", "undelivered", "old watch", "watch"];
        prune_incidents(&db, now).unwrap();
        assert_eq!(ids.into_iter().filter(is_stored).collect::<Vec<_>>(), ["page", "undelivered", "watch"]);
        (0..20_000).for_each(|index| insert_incident(&index.to_string(), Severity::Watch, 1.0, true));
        prune_incidents(&db, now).unwrap();
        assert_eq!(ids.into_iter().filter(is_stored).collect::<Vec<_>>(), ["page", "undelivered"]);
    }
}
