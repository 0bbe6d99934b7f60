//! The routes of the binary under the name `redis_exporter`. There is no API, gate or web UI.

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::{Query, Request};
use axum::middleware::{Next, from_fn};
use axum::response::{Html, Response};
use axum::routing::{any, get};
use tokio::net::TcpListener;

use super::{ApiError, server, status};
use crate::metrics::MetricSources;

const RESERVED_PATHS: [&str; 4] = ["/health", "/healthz", "/scrape", "/-/reload"];
/// The exporter's per-scrape options. A scrape never sends a command to Redis, so it cannot apply them.
const KEY_PARAMETERS: [&str; 5] =
    ["check-keys", "check-single-keys", "check-streams", "check-single-streams", "count-keys"];

pub fn validate_metrics_path(path: &str) -> Result<(), String> {
    let is_literal = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte));
    (path.starts_with('/') && is_literal && !RESERVED_PATHS.contains(&path))
        .then_some(())
        .ok_or_else(|| format!("expected a path such as /metrics, other than {}", RESERVED_PATHS.join(", ")))
}

/// `metrics_path` must pass [`validate_metrics_path`]. `/-/reload` responds with the result of `check_password_file`.
pub async fn serve_exporter(
    listener: TcpListener,
    sources: MetricSources,
    metrics_path: String,
    check_password_file: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
) {
    let reload = move || std::future::ready(check_password_file().map(|()| "ok").map_err(ApiError::bad_request));
    let mut router = Router::new()
        .route(&metrics_path, get(status::get_metrics))
        .route("/scrape", get(status::scrape_node).layer(from_fn(reject_key_parameters)))
        .route("/health", get(status::get_health))
        .route("/healthz", get(status::get_health))
        .route("/-/reload", any(reload));
    if metrics_path != "/" {
        let index = format!("<!doctype html><title>cachewarden</title><a href=\"{metrics_path}\">Metrics</a>\n");
        router = router.route("/", get(Html(index)));
    }
    let settings = sources.settings.clone();
    server::accept_connections(listener, router.with_state(sources), settings, None).await;
}

async fn reject_key_parameters(
    Query(parameters): Query<BTreeMap<String, String>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    match KEY_PARAMETERS.iter().find(|name| parameters.get(**name).is_some_and(|value| !value.is_empty())) {
        Some(name) => {
            Err(ApiError::bad_request(format!("the parameter {name} is not supported; use the flag --{name}")))
        }
        None => Ok(next.run(request).await),
    }
}
