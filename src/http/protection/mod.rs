//! Bans, known ids, measures and switches.

mod bans;
mod gate;
mod ids;
mod mitigations;
mod peers;
mod switches;

use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::{delete_with, get_with, post_with, put_with};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use gate::{GateProtocol, handle_gate_request};
pub use ids::Id;
pub use peers::{PeerAddress, build_peer_routes};

use super::ApiError;
use super::command::{CommandResponse, CommandResult, EmptyResponse};
use super::openapi::{with_json_response, with_no_content, with_summary};
use crate::config::DurationSetting;
use crate::http::ApiState;
use crate::model::{Now, Time, text};
use crate::protect::ProtectionService;
use crate::protection::policy::{Policy, UndoTarget};

const MAX_BATCH_SIZE: usize = 10_000;
const MAX_REASON_LENGTH: usize = 200;
const MAX_DURATION_SECONDS: u64 = 3660 * 86_400;

/// The routes under `/api/v1`, which require the API token.
pub fn build_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route(
            "/bans",
            get_with(bans::list_bans, with_json_response::<200, bans::BanListResponse>("Bans, proposed ones included"))
                .post_with(bans::add_bans, with_summary("Ban addresses or ranges")),
        )
        .api_route("/bans/{*address}", delete_with(bans::remove_ban, with_summary("Lift a ban")))
        .api_route("/unbans", post_with(bans::remove_bans, with_summary("Remove the bans on many addresses or ranges")))
        .api_route("/ids/{name}", put_with(ids::replace_ids, with_summary("Replace a whitelist's ids, one a line")))
        .api_route("/ids/{name}/sign", post_with(ids::sign_ids, with_summary("Sign ids")))
        .api_route("/switches", get_with(switches::list_switches, with_summary("Switches and what set them")))
        .api_route(
            "/switches/{name}",
            put_with(switches::set_switch, with_summary("Set a switch for a time"))
                .delete_with(switches::unset_switch, with_summary("Unset a switch")),
        )
        .api_route(
            "/protection",
            get_with(mitigations::get_status, with_summary("The mode, measures, access logs and id lists")),
        )
        .api_route(
            "/measures/{name}",
            put_with(mitigations::set_override, with_summary("Enforce or suspend a measure for a time"))
                .delete_with(mitigations::clear_override, with_summary("Clear a measure's manual override")),
        )
        .api_route("/undo/{id}", post_with(undo_change, with_summary("Undo a change to a ban, switch or measure")))
        .api_route("/audit", get_with(mitigations::list_audit_entries, with_summary("The audit log")))
}

/// Under `/api/v1/reports/`, which the report token may use.
pub fn build_application_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route("/api/v1/reports/load", post_with(mitigations::report_load, with_no_content("Report a host's load")))
        .api_route(
            "/api/v1/reports/switches",
            get_with(
                peers::poll_switches,
                with_json_response::<200, Value>("Long-poll the switches, with If-None-Match"),
            ),
        )
        .api_route(
            "/api/v1/reports/ids/{name}",
            post_with(ids::add_ids, with_no_content("Report ids that have just been created")),
        )
}

/// The query parameters of a DELETE request.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Why")]
struct ReasonParameters {
    reason: Option<String>,
}

type ReasonQuery = Result<Query<ReasonParameters>, QueryRejection>;

fn sanitize_reason(reason: Option<&str>) -> String {
    select_reason(reason, None)
}

/// A missing or blank `reason` keeps the `current_reason` of the ban or switch that is replaced.
fn select_reason(reason: Option<&str>, current_reason: Option<&str>) -> String {
    match reason.filter(|reason| !reason.trim().is_empty()) {
        Some(reason) => text::sanitize_line(reason, MAX_REASON_LENGTH),
        None => current_reason.unwrap_or("no reason given").to_owned(),
    }
}

fn compute_expiry(now: Time, DurationSetting(duration): DurationSetting) -> Result<Time, &'static str> {
    let is_valid = (1..=MAX_DURATION_SECONDS).contains(&duration.as_secs());
    is_valid.then(|| now.add_duration(duration)).ok_or("duration: expected 1 s to 10 years")
}

fn validate_batch_size<T>(batch: &[T], item_name: &str) -> Result<(), ApiError> {
    let create_error =
        || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a batch is limited to {MAX_BATCH_SIZE} {item_name}"));
    (batch.len() <= MAX_BATCH_SIZE).then_some(()).ok_or_else(create_error)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Begun")]
pub struct ExpiryResponse {
    expires_at: Time,
}

/// Runs `command`, whose value is the response body and whose error gets `error_status`. It can be undone if it changes
/// a single `target`.
async fn execute_command<T>(
    protector: &ProtectionService,
    target: Option<UndoTarget>,
    error_status: StatusCode,
    command: impl FnOnce(&mut Policy, Now) -> Result<T, String>,
) -> CommandResult<T> {
    let result = protector.execute_command(|policy, now| match target {
        Some(target) => {
            policy.execute_undoable(now, target, |policy| command(policy, now)).map(|(body, id)| (body, Some(id)))
        }
        None => Ok((command(policy, now)?, None)),
    });
    let ((body, undo_id), store_error) = result.await.map_err(|error| ApiError::new(error_status, error))?;
    Ok(Json(CommandResponse { body, store_error, undo_id }))
}

async fn undo_change(
    State(protector): State<Arc<ProtectionService>>,
    Path(id): Path<String>,
    query: ReasonQuery,
) -> CommandResult<EmptyResponse> {
    let reason = sanitize_reason(query?.reason.as_deref());
    execute_command(&protector, None, StatusCode::CONFLICT, |policy, now| {
        policy.undo_change(now, &id, &reason)?;
        Ok(EmptyResponse {})
    })
    .await
}

async fn run_blocking<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    Ok(tokio::task::spawn_blocking(task).await.map_err(anyhow::Error::from)?)
}
