//! `/healthz` and the Prometheus endpoints. None requires authentication.

use std::collections::BTreeMap;
use std::convert::Infallible;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;

use super::ApiError;
use crate::config::{Address, SettingsReceiver};
use crate::metrics::MetricSources;
use crate::model::NodeId;
use crate::supervisor::SUPERVISOR;
use crate::{clock, metrics};

pub async fn get_health() -> (StatusCode, String) {
    match SUPERVISOR.check_health(clock::now().monotonic_seconds) {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(failures) => (StatusCode::SERVICE_UNAVAILABLE, failures + "\n"),
    }
}

pub async fn get_metrics(State(sources): State<MetricSources>, headers: HeaderMap) -> Result<Response, ApiError> {
    Ok(render_metrics_response(&sources, None, &headers)?)
}

#[derive(Deserialize)]
pub struct ScrapeQuery {
    target: String,
}

/// Serves only monitored nodes, so that credentials are never sent to an address supplied by a request.
pub async fn scrape_node(
    State(sources): State<MetricSources>,
    query: Result<Query<ScrapeQuery>, QueryRejection>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let address: Address = query?.target.parse().map_err(|error| ApiError::bad_request(format!("target: {error}")))?;
    let node = sources.scrape_cache.find_node(&address.endpoint.to_string());
    let node =
        node.ok_or_else(|| ApiError::not_found(format!("{} is not a monitored node; see /targets", address.endpoint)))?;
    Ok(render_metrics_response(&sources, Some(&node), &headers)?)
}

/// Prometheus' HTTP service discovery: a target for each node, scraped through this daemon.
pub async fn list_targets(
    State(settings): State<SettingsReceiver>,
    State(sources): State<MetricSources>,
    headers: HeaderMap,
) -> Json<Vec<serde_json::Value>> {
    let settings = settings.borrow().clone();
    let daemon_address = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok())
        .map_or_else(|| settings.listen.to_string(), str::to_owned);
    let labels_by_cache: BTreeMap<_, _> = settings.caches.iter().map(|cache| (&cache.name, &cache.labels)).collect();
    let create_target_group = |id: NodeId| {
        let mut labels = labels_by_cache.get(&id.cache).copied().cloned().unwrap_or_default();
        labels.entry("instance".to_owned()).or_insert_with(|| id.address.to_string());
        labels.extend([
            ("__metrics_path__".to_owned(), "/scrape".to_owned()),
            ("__param_target".to_owned(), id.address.to_string()),
        ]);
        serde_json::json!({ "targets": [daemon_address], "labels": labels })
    };
    Json(sources.scrape_cache.list_node_ids().into_iter().map(create_target_group).collect())
}

fn render_metrics_response(
    sources: &MetricSources,
    node_filter: Option<&NodeId>,
    headers: &HeaderMap,
) -> anyhow::Result<Response> {
    let (use_gzip, chunks) = (accepts_gzip(headers), sources.render_exposition(node_filter)?);
    let body = match use_gzip {
        true => {
            let compressed = metrics::compress_chunks(chunks)?;
            // This thread is idle until the next scrape, so it would keep the freed pages.
            mimalloc::collect(true);
            Body::from(compressed)
        }
        false => Body::from_stream(stream::iter(chunks.map(Ok::<_, Infallible>))),
    };
    let encoding = use_gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], encoding, body).into_response())
}

fn accepts_gzip(headers: &HeaderMap) -> bool {
    let mut encodings = headers
        .get_all(header::ACCEPT_ENCODING)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','));
    encodings.any(|encoding| {
        let (name, quality) = encoding.split_once(';').unwrap_or((encoding, ""));
        name.trim().eq_ignore_ascii_case("gzip") && quality.trim().trim_start_matches("q=").parse() != Ok(0.0)
    })
}
