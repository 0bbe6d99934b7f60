//! `GET /api/v1/incidents`, and one incident with its timeline or its post-mortem.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRef, Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use rusqlite::Connection;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ApiError;
use super::search::{SearchTerms, scan_table};
use crate::config::SettingsReceiver;
use crate::dispatch::{IncidentView, MIN_ID_PREFIX_LENGTH, TimelineEntry, TrackedIncident};
use crate::engine_handle::EngineHandle;
use crate::history::History;
use crate::http::ApiState;
use crate::model::{Incident, Kind, ParsedTime, Severity, Time, Zone, text};
use crate::notify::Notifier;
use crate::store::Store;
use crate::store::incidents::{self, IncidentRow};
use crate::{clock, postmortem};

const DEFAULT_RESOLVED_LIMIT: usize = 500;
pub const MAX_RESOLVED_LIMIT: usize = 10_000;
/// The number of stored ids that the error for an ambiguous prefix lists.
const MAX_PREFIX_MATCHES: u32 = 5;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    cache: Option<String>,
    state: Option<IncidentState>,
    /// Only incidents that were open at or after this time: a duration before now, such as `2h`, or a timestamp, which is
    /// in the daemon's `timezone` unless it has an offset.
    since: Option<String>,
    /// Only incidents that started before this time, in the same formats as `since`.
    until: Option<String>,
    kind: Option<Kind>,
    severity: Option<Severity>,
    /// Case-insensitive terms, each matching the id, cache, kind, summary, a node or a culprit.
    #[serde(default)]
    search: String,
    /// The number of incidents to skip, in the order in which `limit` selects them.
    #[serde(default)]
    offset: usize,
    /// The maximum number of incidents: the most severe open ones, then resolved ones from among the latest 10,000 that
    /// match. By default, every open incident and 500 resolved ones.
    limit: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Phase")]
enum IncidentState {
    Open,
    Resolved,
}

#[derive(Serialize, JsonSchema)]
pub struct Incidents {
    incidents: Vec<IncidentView>,
    /// The number of matching open incidents, including those that are not listed.
    open: usize,
    /// The store's error, if resolved incidents could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    store_error: Option<String>,
}

/// Parses a duration before `now`, or a timestamp. `zone` applies to a timestamp without an offset.
pub fn parse_since(input: &str, now: Time, zone: &Zone) -> Result<Time, String> {
    if let Ok(duration) = humantime::parse_duration(&input.to_lowercase()) {
        return Ok(now.add_seconds(-duration.as_secs_f64()).max(Time::default()));
    }
    ParsedTime::parse(input.as_bytes(), None).map(|parsed| parsed.resolve_times(zone)[0]).map_err(|_| {
        let input = text::sanitize_line(input, 40);
        format!("expected a duration such as `2h` or a time such as `2027-01-02 03:00`, not `{input}`")
    })
}

pub async fn list_incidents(
    State(reader): State<IncidentReader>,
    State(settings): State<SettingsReceiver>,
    filter: Result<Query<Filter>, QueryRejection>,
) -> Result<Json<Incidents>, ApiError> {
    let Query(Filter { cache, state, since, until, kind, severity, search, offset, limit }) = filter?;
    let parse_time = |name: &str, input: Option<String>| {
        let time = input.map(|input| parse_since(&input, clock::now().time, &settings.borrow().rules.zone));
        time.transpose().map_err(|error| ApiError::bad_request(format!("{name}: {error}")))
    };
    let (since, until) = (parse_time("since", since)?, parse_time("until", until)?);
    let terms = SearchTerms::parse(&search);
    let matches_filter = |incident: &Incident| {
        incident.resolved_at.zip(since).is_none_or(|(resolved_at, since)| resolved_at >= since)
            && until.is_none_or(|until| incident.started_at < until)
            && kind.is_none_or(|kind| kind == incident.kind)
            && severity.is_none_or(|severity| severity == incident.severity)
            && terms.matches(list_searchable_fields(incident))
    };
    // Memory is read first, since an incident is removed from it only after it is stored.
    let matches_cache = |tracked: &&TrackedIncident| cache.as_ref().is_none_or(|name| *name == tracked.incident.cache);
    let in_memory: Vec<TrackedIncident> =
        reader.notifier.lock_dispatcher().list_incidents().filter(matches_cache).cloned().collect();
    let (mut incidents, mut resolved): (Vec<_>, Vec<_>) = in_memory
        .into_iter()
        .filter(|tracked| matches_filter(&tracked.incident))
        .partition(|tracked| tracked.incident.resolved_at.is_none());
    let open = incidents.len();
    incidents.sort_by_key(|tracked| Reverse((tracked.incident.severity, tracked.incident.started_at)));
    incidents.truncate(if state == Some(IncidentState::Resolved) { 0 } else { open });

    let end_index = offset.saturating_add(limit.unwrap_or(incidents.len() + DEFAULT_RESOLVED_LIMIT));
    let resolved_limit = end_index.saturating_sub(incidents.len()).min(MAX_RESOLVED_LIMIT);
    let mut store_error = None;
    if resolved_limit > 0 && state != Some(IncidentState::Open) {
        let read_rows = move |db: &Connection, cursor, row_count| {
            incidents::list_resolved_rows(db, cache.as_deref(), since, cursor, row_count)
        };
        let select_incident = |row: IncidentRow| row.decode_if(matches_filter);
        match scan_table(&reader.store, read_rows, select_incident, resolved_limit).await {
            Ok(stored) => resolved.extend(stored),
            Err(error) => store_error = Some(format!("{error:#}")),
        }
        // Keeps the first entry for each id, which is the copy in memory.
        let mut ids: HashSet<String> = incidents.iter().map(|tracked| tracked.incident.id.clone()).collect();
        resolved.retain(|tracked| ids.insert(tracked.incident.id.clone()));
        resolved.sort_by_cached_key(|tracked| Reverse((tracked.incident.started_at, tracked.incident.id.clone())));
        incidents.extend(resolved.into_iter().take(resolved_limit));
    }
    let mut incidents: Vec<_> = incidents.into_iter().take(end_index).skip(offset).collect();
    incidents.sort_by_key(|tracked| Reverse(tracked.incident.started_at));
    Ok(Json(Incidents {
        incidents: incidents.iter().map(|tracked| reader.build_view(tracked)).collect(),
        open,
        store_error,
    }))
}

fn list_searchable_fields(incident: &Incident) -> impl Iterator<Item = &str> {
    let Incident { id, cache, kind, summary, nodes, culprits, .. } = incident;
    let names = nodes.iter().chain(culprits.iter().map(|culprit| &culprit.name));
    [id, cache, summary].into_iter().chain(names).map(String::as_str).chain([kind.name(), kind.get_title()])
}

#[derive(Serialize, JsonSchema)]
pub struct IncidentResponse {
    #[serde(flatten)]
    view: IncidentView,
    /// Whether its current level can be accepted as the baseline.
    can_accept: bool,
}

pub async fn get_incident(
    State(reader): State<IncidentReader>,
    Path(id): Path<String>,
) -> Result<Json<IncidentResponse>, ApiError> {
    let view = reader.read_incident(id).await?;
    let Incident { cache, id, .. } = &*view.incident;
    let can_accept = reader.engine.read_view(|engine| engine.check_acceptable(cache, id)).is_ok();
    Ok(Json(IncidentResponse { view, can_accept }))
}

#[derive(Serialize, JsonSchema)]
pub struct TimelineResponse {
    /// Oldest first.
    entries: Vec<DescribedEntry>,
    /// What the timeline lacks, a sentence each.
    caveats: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct DescribedEntry {
    #[serde(flatten)]
    entry: TimelineEntry,
    /// The event as a sentence.
    text: String,
}

pub async fn get_timeline(
    State(reader): State<IncidentReader>,
    Path(id): Path<String>,
) -> Result<Json<TimelineResponse>, ApiError> {
    let timeline = reader.find_incident(id).await?.state.timeline;
    let describe_entry =
        |entry: &TimelineEntry| DescribedEntry { text: postmortem::describe_event(&entry.event), entry: entry.clone() };
    let entries = timeline.entries.iter().map(describe_entry).collect();
    Ok(Json(TimelineResponse { entries, caveats: postmortem::list_timeline_caveats(&timeline) }))
}

pub async fn get_postmortem(
    State(reader): State<IncidentReader>,
    State(history): State<Arc<History>>,
    State(settings): State<SettingsReceiver>,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    let mut tracked = reader.find_incident(id).await?;
    tracked.incident = reader.build_view(&tracked).incident;
    let zone = settings.borrow().rules.zone.clone();
    let report = postmortem::generate_report(&tracked, &history, &zone, clock::now().time).await;
    Ok(([(header::CONTENT_TYPE, "text/markdown; charset=utf-8")], report).into_response())
}

/// The services that an [`IncidentView`] is built from.
pub struct IncidentReader {
    pub engine: EngineHandle,
    pub notifier: Arc<Notifier>,
    store: Store,
}

impl FromRef<ApiState> for IncidentReader {
    fn from_ref(state: &ApiState) -> Self {
        Self { engine: state.engine.clone(), notifier: state.notifier.clone(), store: state.store.clone() }
    }
}

impl IncidentReader {
    pub async fn read_incident(&self, id: String) -> Result<IncidentView, ApiError> {
        let tracked = self.find_incident(id).await?;
        Ok(IncidentView { timeline: Some(tracked.state.timeline.clone()), ..self.build_view(&tracked) })
    }

    /// Finds an incident by its id, or by a unique `prefix` of it.
    async fn find_incident(&self, prefix: String) -> Result<TrackedIncident, ApiError> {
        if let Some(tracked) = self.find_by_id(prefix.clone()).await? {
            return Ok(tracked);
        }
        let mut ids = BTreeSet::new();
        if prefix.len() >= MIN_ID_PREFIX_LENGTH {
            let has_prefix = |id: &&String| id.starts_with(&prefix);
            ids.extend(
                self.notifier
                    .lock_dispatcher()
                    .list_incidents()
                    .map(|tracked| &tracked.incident.id)
                    .filter(has_prefix)
                    .cloned(),
            );
            let prefix = prefix.clone();
            ids.extend(
                self.store.run_job(move |db| incidents::list_ids_with_prefix(db, &prefix, MAX_PREFIX_MATCHES)).await?,
            );
        }
        let prefix = text::sanitize_line(&prefix, 40);
        if ids.len() > 1 {
            let ids = Vec::from_iter(ids).join(", ");
            return Err(ApiError::bad_request(format!("the id prefix `{prefix}` matches several incidents: {ids}")));
        }
        let tracked = match ids.pop_first() {
            Some(id) => self.find_by_id(id).await?,
            None => None,
        };
        tracked.ok_or_else(|| {
            ApiError::not_found(format!(
                "no incident has the id `{prefix}`; an id prefix needs at least {MIN_ID_PREFIX_LENGTH} characters"
            ))
        })
    }

    async fn find_by_id(&self, id: String) -> anyhow::Result<Option<TrackedIncident>> {
        let in_memory = self.notifier.lock_dispatcher().get_incident(&id).cloned();
        match in_memory {
            Some(tracked) => Ok(Some(tracked)),
            None => self.store.run_job(move |db| incidents::find_by_id(db, &id)).await,
        }
    }

    /// Polling needs both the dispatcher's and the engine's lock, so each is held separately and for one incident.
    fn build_view(&self, tracked: &TrackedIncident) -> IncidentView {
        let mut view = self.notifier.lock_dispatcher().build_view(tracked);
        if tracked.incident.resolved_at.is_none() {
            // The engine publishes an open incident's signal values only periodically, so its copy is more recent.
            let latest = self.engine.read_view(|engine| {
                engine
                    .list_cache_incidents(&tracked.incident.cache)
                    .find(|incident| incident.id == tracked.incident.id)
                    .cloned()
            });
            view.incident = latest.map_or(view.incident, Arc::new);
        }
        view
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn since_is_a_duration_or_a_timestamp_in_the_given_zone() {
        let (now, zone) =
            ("2027-01-02T12:00:00Z".parse().unwrap(), Zone::try_from("Asia/Shanghai".to_owned()).unwrap());
        for (input, expected) in [
            ("1h 30m", "2027-01-02T10:30:00Z"),
            ("7D", "2026-12-26T12:00:00Z"),
            ("100000y", "1970-01-01T00:00:00Z"),
            ("2027-01-02", "2027-01-01T16:00:00Z"),
            ("2027-01-02 09:00", "2027-01-02T01:00:00Z"),
            ("2027-01-02T09:00:00Z", "2027-01-02T09:00:00Z"),
        ] {
            assert_eq!(parse_since(input, now, &zone).unwrap().to_string(), expected, "{input}");
        }
        for input in ["", "5", "yesterday", "01/02/2027"] {
            assert!(parse_since(input, now, &zone).is_err(), "{input}");
        }
    }
}
