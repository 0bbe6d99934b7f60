//! The protection status, manual overrides, the audit log and host load reports.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CommandResult, EmptyResponse, ExpiryResponse, ReasonQuery, compute_expiry, execute_command, sanitize_reason,
};
use crate::config::DurationSetting;
use crate::http::search::{SearchTerms, scan_table};
use crate::http::{ApiError, JsonBody};
use crate::model::protection::{AuditEntry, ManualOverride};
use crate::protect::{ProtectionService, ProtectionStatus};
use crate::protection::policy::UndoTarget;
use crate::store::Store;
use crate::{clock, store};

const DEFAULT_AUDIT_LIMIT: usize = 200;
const MAX_AUDIT_LIMIT: usize = 10_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Order")]
pub struct OverrideRequest {
    enforced: bool,
    duration: DurationSetting,
    reason: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Page")]
pub struct AuditParameters {
    /// Case-insensitive terms, each matching the action, subject or reason.
    #[serde(default)]
    search: String,
    automatic: Option<bool>,
    /// The number of matching entries to skip.
    #[serde(default)]
    offset: usize,
    /// 200 by default, and at most 10,000.
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Load")]
pub struct LoadReport {
    host: String,
    load: f64,
    cores: f64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Audit")]
pub struct AuditResponse {
    /// Newest first.
    audit: Vec<AuditEntry>,
}

pub async fn get_status(State(protector): State<Arc<ProtectionService>>) -> Json<ProtectionStatus> {
    Json(protector.get_status())
}

pub async fn set_override(
    State(protector): State<Arc<ProtectionService>>,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<OverrideRequest>,
) -> CommandResult<ExpiryResponse> {
    let (until, reason) = (
        compute_expiry(clock::now().time, request.duration).map_err(ApiError::bad_request)?,
        sanitize_reason(request.reason.as_deref()),
    );
    let manual_override = ManualOverride { enforced: request.enforced, until };
    execute_command(&protector, Some(UndoTarget::Override(name.clone())), StatusCode::NOT_FOUND, |policy, now| {
        policy.set_manual_override(now, &name, Some(manual_override), &reason)?;
        Ok(ExpiryResponse { expires_at: until })
    })
    .await
}

pub async fn clear_override(
    State(protector): State<Arc<ProtectionService>>,
    Path(name): Path<String>,
    query: ReasonQuery,
) -> CommandResult<EmptyResponse> {
    let reason = sanitize_reason(query?.reason.as_deref());
    execute_command(&protector, Some(UndoTarget::Override(name.clone())), StatusCode::NOT_FOUND, |policy, now| {
        policy.set_manual_override(now, &name, None, &reason).map(|()| EmptyResponse {})
    })
    .await
}

pub async fn list_audit_entries(
    State(store): State<Store>,
    parameters: Result<Query<AuditParameters>, QueryRejection>,
) -> Result<Json<AuditResponse>, ApiError> {
    let Query(AuditParameters { search, automatic, mut offset, limit }) = parameters?;
    let terms = SearchTerms::parse(&search);
    let select_entry = |entry: AuditEntry| {
        let is_match = automatic.is_none_or(|automatic| automatic == entry.automatic)
            && terms.matches([&*entry.action, &*entry.subject, &*entry.reason]);
        if is_match && offset > 0 {
            offset -= 1;
            return None;
        }
        is_match.then_some(entry)
    };
    let limit = limit.unwrap_or(DEFAULT_AUDIT_LIMIT).min(MAX_AUDIT_LIMIT);
    let audit = scan_table(&store, store::protection::list_audit_entries, select_entry, limit).await?;
    Ok(Json(AuditResponse { audit }))
}

pub async fn report_load(
    State(protector): State<Arc<ProtectionService>>,
    JsonBody(report): JsonBody<LoadReport>,
) -> Result<StatusCode, ApiError> {
    if !(1..=255).contains(&report.host.len()) || report.load < 0.0 || report.cores <= 0.0 {
        return Err(ApiError::bad_request(
            "expected a `host` of 1 to 255 bytes, a `load` of 0 or more, and `cores` above 0",
        ));
    }
    protector.lock_policy().host_loads.record_load(
        clock::now().monotonic_seconds,
        report.host,
        report.load,
        report.cores,
    );
    Ok(StatusCode::NO_CONTENT)
}
