//! The web UI's static assets. They contain no data, so they need no authentication; all data comes from the API.

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use strum::VariantArray;

use crate::http::ApiState;
use crate::model::{Kind, stable_hash};

macro_rules! embed_assets {
    ($($name:literal),* $(,)?) => { [$(($name, include_bytes!(concat!("assets/", $name)).as_slice())),*] };
}

const ASSETS: &[(&str, &[u8])] = &embed_assets![
    "index.html",
    "icon.svg",
    "base.css",
    "chart.css",
    "views.css",
    "api.js",
    "app.js",
    "chart.js",
    "dialog.js",
    "dom.js",
    "components.js",
    "format.js",
    "filters.js",
    "status.js",
    "toast.js",
    "views/cache.js",
    "views/fleet.js",
    "views/incident.js",
    "views/incident-dialogs.js",
    "views/incidents.js",
    "views/keys.js",
    "keyspace.css",
    "data-table.js",
    "views/prefixes.js",
    "views/prefix-memory.js",
    "views/sizing.js",
    "views/slow-log.js",
    "views/measures.js",
    "views/protection.js",
    "views/sign-in.js",
    "views/timeline.js",
];

/// Trusted Types make the browser reject any conversion of a string to markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    // Revalidated on each load, so that assets of the previous version are not used after an upgrade.
    (header::CACHE_CONTROL, "no-cache"),
];

/// Mounted at the root, without authentication.
pub fn create_routes() -> Router<ApiState> {
    let titles = Kind::VARIANTS.iter().map(|kind| (kind.name(), kind.get_title())).collect::<serde_json::Value>();
    let assets = ASSETS.iter().map(|&(name, body)| (name, Bytes::from_static(body)));
    assets.chain([("kinds.json", titles.to_string().into())]).fold(Router::new(), |router, (name, body)| {
        let path = if name == "index.html" { "/".to_owned() } else { format!("/page/{name}") };
        router.route(&path, get(async move |request_headers: HeaderMap| serve_asset(name, body, &request_headers)))
    })
}

fn serve_asset(name: &str, body: Bytes, request_headers: &HeaderMap) -> impl IntoResponse + use<> {
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "application/json",
    };
    let etag = format!("\"{:x}\"", stable_hash(&body));
    let is_cached = request_headers.get(header::IF_NONE_MATCH).is_some_and(|cached_etag| *cached_etag == etag);
    let (status, body) = if is_cached { (StatusCode::NOT_MODIFIED, Bytes::new()) } else { (StatusCode::OK, body) };
    (status, HEADERS, [(header::CONTENT_TYPE, content_type.to_owned()), (header::ETAG, etag)], body)
}
