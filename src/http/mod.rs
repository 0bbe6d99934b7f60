//! The HTTP interface: routes and their authentication.

mod auth;
pub mod baselines;
mod command;
mod connections;
mod dedicated_runtime;
mod error;
pub mod exporter;
pub mod fleet;
pub mod incidents;
pub mod keys;
pub mod openapi;
mod paging;
pub mod periods;
mod protection;
pub mod remedy;
mod reports;
mod revocations;
mod search;
mod server;
mod sizing;
mod state;
mod status;
pub mod tls;
mod web_ui;

use aide::axum::ApiRouter;
use aide::axum::routing::{get_with, post_with};
use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use tokio::net::TcpListener;

pub use auth::Tokens;
pub use error::{ApiError, JsonBody};
pub use state::ApiState;

use dedicated_runtime::{run_handler, spawn_runtime};
use openapi::{with_no_content, with_summary};

pub fn serve(listener: TcpListener, state: ApiState, tokens: Tokens) -> std::io::Result<impl Future<Output = ()>> {
    Ok(server::run_listener(listener, create_router(state.clone(), tokens)?, state))
}

fn create_router(state: ApiState, tokens: Tokens) -> std::io::Result<Router> {
    // Only the OpenAPI document needs the responses' schemas. Generating them would map code from all over the binary.
    aide::generate::infer_responses(false);
    let (operator_authenticator, application_authenticator) =
        auth::create_authenticators(tokens, &state.settings.borrow().state_dir);
    let operator_router = Router::from(create_operator_routes())
        .fallback(async || ApiError::not_found("no such path"))
        .layer(from_fn_with_state(operator_authenticator, auth::require_authentication));
    let application_router = Router::from(create_application_routes())
        .route_layer(from_fn_with_state(application_authenticator, auth::require_authentication));
    // Frees the schemas collected from the routes; only the OpenAPI document needs them.
    aide::generate::reset_context();
    // Rendering needs memory proportional to the fleet size. One thread serializes scrapes, so they reuse that memory.
    let scrape_router = Router::new()
        .route("/metrics", get(status::get_metrics))
        .route("/scrape", get(status::scrape_node))
        .route_layer(from_fn_with_state(spawn_runtime("scrapes")?, run_handler));
    Ok(Router::new()
        .route("/targets", get(status::list_targets))
        .route("/openapi.json", get(async || axum::Json(&*openapi::DOCUMENT)))
        .merge(application_router)
        .nest("/api", operator_router)
        .route_layer(from_fn_with_state(spawn_runtime("api")?, run_handler))
        .route("/healthz", get(status::get_health))
        .route("/health", get(status::get_health))
        .merge(scrape_router)
        .merge(web_ui::create_routes())
        .with_state(state))
}

/// Nested under `/api`.
fn create_operator_routes() -> ApiRouter<ApiState> {
    let routes = ApiRouter::new()
        .api_route("/incidents", get_with(incidents::list_incidents, with_summary("Incidents, newest first")))
        .merge(keys::create_routes())
        .merge(paging::build_routes())
        .merge(periods::create_routes())
        .merge(baselines::create_routes())
        .merge(protection::build_routes())
        .merge(auth::create_routes())
        .merge(fleet::create_routes())
        .merge(sizing::create_routes())
        .merge(remedy::create_routes());
    ApiRouter::new().nest("/v1", routes)
}

fn create_application_routes() -> ApiRouter<ApiState> {
    protection::build_application_routes().api_route(
        "/api/v1/reports",
        post_with(reports::submit_reports, with_no_content("Report an application's hits, misses and nulls")),
    )
}
