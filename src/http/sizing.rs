//! `GET /api/v1/sizing`.

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::get_with;
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use cachewarden_sizing::{ReportOptions, SizingReport};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::openapi::with_summary;
use super::{ApiError, ApiState};
use crate::sizing::SizingStore;

/// Nested under `/api/v1`; requires authentication.
pub fn create_routes() -> ApiRouter<ApiState> {
    let summary = with_summary("Each primary's miss ratio at other values of maxmemory");
    ApiRouter::new().api_route("/sizing", get_with(list_reports, summary))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SizingQuery {
    cache: Option<String>,
    node: Option<String>,
    /// From 0 to 1. Adds the memory that reaches it.
    target_hit_ratio: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
struct SizingResponse {
    nodes: Vec<SizingReport>,
}

async fn list_reports(
    State(store): State<Arc<SizingStore>>,
    query: Result<Query<SizingQuery>, QueryRejection>,
) -> Result<Json<SizingResponse>, ApiError> {
    let Query(SizingQuery { cache, node, target_hit_ratio }) = query?;
    if target_hit_ratio.is_some_and(|ratio| !(0.0..=1.0).contains(&ratio)) {
        return Err(ApiError::bad_request("target_hit_ratio: expected a ratio from 0 to 1, such as 0.97"));
    }
    let mut node_ids = store.list_node_ids(cache.as_deref());
    if let Some(name) = cache.filter(|_| node_ids.is_empty()) {
        return Err(ApiError::not_found(format!("no cache is named `{name}`")));
    }
    node_ids.retain(|id| node.as_deref().is_none_or(|address| *address == *id.address));
    let (options, mut nodes) = (ReportOptions { target_hit_ratio, ..ReportOptions::default() }, Vec::new());
    for id in node_ids {
        nodes.extend(store.create_report(&id, &options));
        // An estimation takes milliseconds, so other requests run between two.
        tokio::task::yield_now().await;
    }
    Ok(Json(SizingResponse { nodes }))
}
