//! `GET /api/v1/keys`, `GET /api/v1/keys/history` and `GET /api/v1/slow-log`.

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::get_with;
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::openapi::with_summary;
use super::{ApiError, ApiState};
use crate::clock;
use crate::engine::view::KeysView;
use crate::engine_handle::EngineHandle;
use crate::history::{History, KeyspaceHistory, SlowLogResponse, Window};
use crate::metrics::MetricSources;
use crate::model::{NodeId, Time};

const DEFAULT_WINDOW_SECONDS: f64 = 86_400.0;

pub(super) fn create_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route(
            "/keys",
            get_with(list_keys, with_summary("Each node's prefixes, hot and big keys, and expiry timeline")),
        )
        .api_route(
            "/keys/history",
            get_with(
                get_keyspace_history,
                with_summary("A cache's prefixes over a span of time, and which of them grew"),
            ),
        )
        .api_route("/slow-log", get_with(list_slow_commands, with_summary("A cache's slow commands, newest first")))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Filter")]
struct KeysQuery {
    cache: Option<String>,
    node: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "List")]
pub struct KeysResponse {
    pub nodes: Vec<KeysView>,
}

async fn list_keys(
    State(engine): State<EngineHandle>,
    State(metric_sources): State<MetricSources>,
    query: Result<Query<KeysQuery>, QueryRejection>,
) -> Result<Json<KeysResponse>, ApiError> {
    let Query(KeysQuery { cache, node }) = query?;
    let node_ids: Vec<_> = metric_sources
        .scrape_cache
        .list_node_ids()
        .into_iter()
        .filter(|id| cache.as_ref().is_none_or(|name| **name == *id.cache))
        .collect();
    if let Some(name) = cache.filter(|_| node_ids.is_empty()) {
        return Err(ApiError::not_found(format!("no cache is named `{name}`")));
    }
    let mut nodes = Vec::new();
    // Locks the engine once per node, so that polls and other requests are not blocked for the whole fleet.
    for id in node_ids.into_iter().filter(|id| node.as_ref().is_none_or(|node| **node == *id.address)) {
        nodes.extend(engine.read_view(|engine| engine.get_keys_view(clock::now(), id)));
        tokio::task::coop::consume_budget().await;
    }
    Ok(Json(KeysResponse { nodes }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CacheWindowQuery {
    cache: String,
    /// All of the cache's nodes by default.
    node: Option<String>,
    /// 24 hours before `to` by default.
    from: Option<Time>,
    /// Now by default, and at most 31 days after `from`.
    to: Option<Time>,
}

impl CacheWindowQuery {
    fn resolve_nodes_and_window(&self, engine: &EngineHandle) -> Result<(Vec<NodeId>, Window), ApiError> {
        let to = self.to.unwrap_or(clock::now().time);
        let from = self.from.unwrap_or(to.add_seconds(-DEFAULT_WINDOW_SECONDS));
        let window = Window::new(from, to).map_err(ApiError::bad_request)?;
        let mut addresses: Vec<Arc<str>> = engine
            .read_view(|engine| engine.get_node_summaries(&self.cache).map(|node| node.address.clone()).collect());
        if addresses.is_empty() {
            return Err(ApiError::not_found(format!("no cache is named `{}`", self.cache)));
        }
        // An explicit `node` may no longer be monitored.
        if let Some(node) = &self.node {
            addresses = vec![node.as_str().into()];
        }
        let cache: Arc<str> = self.cache.as_str().into();
        Ok((addresses.into_iter().map(|address| NodeId { cache: cache.clone(), address }).collect(), window))
    }
}

async fn get_keyspace_history(
    State(engine): State<EngineHandle>,
    State(history): State<Arc<History>>,
    query: Result<Query<CacheWindowQuery>, QueryRejection>,
) -> Result<Json<KeyspaceHistory>, ApiError> {
    let Query(query) = query?;
    let (nodes, window) = query.resolve_nodes_and_window(&engine)?;
    Ok(Json(history.read_keyspace(nodes, query.node.is_some(), window).await))
}

async fn list_slow_commands(
    State(engine): State<EngineHandle>,
    State(history): State<Arc<History>>,
    query: Result<Query<CacheWindowQuery>, QueryRejection>,
) -> Result<Json<SlowLogResponse>, ApiError> {
    let (nodes, window) = query?.resolve_nodes_and_window(&engine)?;
    Ok(Json(history.read_slow_log(nodes, window).await))
}
