//! `GET /api/v1/reads` and `GET /api/v1/readiness`.

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::get_with;
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ApiError;
use super::openapi::with_summary;
use crate::clock;
use crate::engine_handle::EngineHandle;
use crate::http::ApiState;
use crate::metrics::MetricSources;
use crate::model::{Time, text};
use crate::remedy::readiness::{self, Readiness, ReadinessRequest};
use crate::remedy::{ReadDistribution, Remedies, applies_to_cache};
use crate::sizing::SizingStore;

/// Each assessment is rate-limited and mostly idle. With less concurrency, a large fleet exceeds the CLI's timeout.
const MAX_CONCURRENT_ASSESSMENTS: usize = 32;

/// Nested under `/api/v1`; requires authentication.
pub fn create_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route("/reads", get_with(get_reads, with_summary("How often keys are read, by their hashes")))
        .api_route("/readiness", get_with(get_readiness, with_summary("Whether caches are ready for a period")))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Which")]
struct ReadsQuery {
    /// A cache's name, or the address of one of its nodes.
    cache: String,
}

async fn get_reads(
    State(metric_sources): State<MetricSources>,
    State(remedies): State<Arc<Remedies>>,
    query: Result<Query<ReadsQuery>, QueryRejection>,
) -> Result<Json<ReadDistribution>, ApiError> {
    let (name, node_ids) = (query?.0.cache, metric_sources.scrape_cache.list_node_ids());
    let id = node_ids.iter().find(|id| *id.cache == name).or_else(|| node_ids.iter().find(|id| *id.address == name));
    let id = id.ok_or_else(|| ApiError::not_found(format!("the daemon does not watch {name}")))?;
    Ok(Json(remedies.get_read_distribution(&id.cache)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Asked")]
struct ReadinessQuery {
    period: String,
    cache: Option<String>,
    /// The expected traffic as a multiple of the current traffic; 3 by default.
    traffic: Option<f64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PeriodReadiness {
    pub period: String,
    pub start: Time,
    pub end: Time,
    pub caches: Vec<Readiness>,
}

async fn get_readiness(
    State(engine): State<EngineHandle>,
    State(metric_sources): State<MetricSources>,
    State(remedies): State<Arc<Remedies>>,
    State(sizing): State<Arc<SizingStore>>,
    query: Result<Query<ReadinessQuery>, QueryRejection>,
) -> Result<Json<PeriodReadiness>, ApiError> {
    let Query(ReadinessQuery { period, cache, traffic }) = query?;
    let traffic = traffic.unwrap_or(3.0);
    if !(1.0..=1e4).contains(&traffic) {
        return Err(ApiError::bad_request("traffic: expected a multiple from 1 to 10,000"));
    }
    let mut caches: Vec<String> =
        metric_sources.scrape_cache.list_node_ids().iter().map(|id| id.cache.to_string()).collect();
    caches.dedup();
    let span = engine.read_view(|engine| {
        let occurrences: Vec<_> = engine.calendar().list_occurrences(clock::now().time).collect();
        let Some(occurrence) = occurrences
            .iter()
            .filter(|occurrence| occurrence.period.name == period)
            .min_by_key(|occurrence| occurrence.span.start)
        else {
            let names: Vec<_> = occurrences.iter().take(10).map(|occurrence| &occurrence.period.name).collect();
            let hint = match names.is_empty() {
                true => "declare it as a [[period]]".to_owned(),
                false => format!("expected {}", text::format_list(&names, "or")),
            };
            return Err(ApiError::bad_request(format!("no period named `{period}` is active or scheduled: {hint}")));
        };
        caches.retain(|name| {
            applies_to_cache(occurrence.period, name)
                && cache.as_ref().is_none_or(|requested_name| requested_name == name)
        });
        Ok(occurrence.span.clone())
    })?;
    if caches.is_empty() {
        return Err(ApiError::bad_request(format!("period `{period}` applies to no matching cache")));
    }
    let parameters = ReadinessRequest { period, span, traffic_multiplier: traffic };
    let reports = stream::iter(caches)
        .map(|cache| readiness::assess_readiness(remedies.clone(), sizing.clone(), cache, parameters.clone()));
    let reports: Vec<_> = reports.buffered(MAX_CONCURRENT_ASSESSMENTS).collect().await;
    let ReadinessRequest { period, span, .. } = parameters;
    Ok(Json(PeriodReadiness { period, start: span.start, end: span.end, caches: reports }))
}
