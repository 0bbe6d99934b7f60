//! `/api/v1/switches`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{
    CommandResult, EmptyResponse, ExpiryResponse, ReasonQuery, compute_expiry, execute_command, sanitize_reason,
    select_reason,
};
use crate::clock;
use crate::config::DurationSetting;
use crate::http::{ApiError, JsonBody};
use crate::model::protection::{ManualSwitch, Switch, validate_name};
use crate::protect::ProtectionService;
use crate::protection::policy::UndoTarget;

const MAX_VALUE_BYTES: usize = 4096;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "NewValue")]
pub struct SwitchRequest {
    #[schemars(with = "Value")]
    value: Box<RawValue>,
    duration: DurationSetting,
    /// Keeps the expiry of the current manual value, if that is later.
    #[serde(default)]
    extend_only: bool,
    /// By default, that of the current manual value.
    reason: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Switches")]
pub struct SwitchListResponse {
    switches: Vec<SwitchView>,
}

#[derive(Serialize, JsonSchema)]
struct SwitchView {
    #[serde(flatten)]
    switch: Switch,
    /// `value` as JSON text, for clients whose parser rounds large integers.
    value_json: String,
}

pub async fn list_switches(State(protector): State<Arc<ProtectionService>>) -> Json<SwitchListResponse> {
    let switches = protector.lock_policy().list_switches().into_iter();
    let switches = switches.map(|switch| SwitchView { value_json: switch.value.to_string(), switch }).collect();
    Json(SwitchListResponse { switches })
}

pub async fn set_switch(
    State(protector): State<Arc<ProtectionService>>,
    Path(name): Path<String>,
    JsonBody(request): JsonBody<SwitchRequest>,
) -> CommandResult<ExpiryResponse> {
    validate_name(&name).map_err(ApiError::bad_request)?;
    if request.value.get().len() > MAX_VALUE_BYTES {
        return Err(ApiError::bad_request(format!("value: longer than {MAX_VALUE_BYTES} bytes")));
    }
    let value: Value = serde_json::from_str(request.value.get()).map_err(ApiError::bad_request)?;
    if let Some(integer) = find_oversized_integer(&request.value) {
        return Err(ApiError::bad_request(format!("value: {integer} does not fit in 64 bits; send it as a string")));
    }
    let expires_at = compute_expiry(clock::now().time, request.duration).map_err(ApiError::bad_request)?;
    execute_command(&protector, Some(UndoTarget::Switch(name.clone())), StatusCode::BAD_REQUEST, |policy, now| {
        let current = policy.get_manual_switch(&name);
        let reason = select_reason(request.reason.as_deref(), current.map(|switch| &*switch.reason));
        let kept_expiry = current.filter(|_| request.extend_only).map(|switch| switch.expires_at);
        let expires_at = kept_expiry.map_or(expires_at, |kept_expiry| kept_expiry.max(expires_at));
        policy.set_switch(now, ManualSwitch { name, value, expires_at, reason })?;
        Ok(ExpiryResponse { expires_at })
    })
    .await
}

/// An integer literal in `json` that parsing would round to a float.
fn find_oversized_integer(json: &RawValue) -> Option<&str> {
    let text = json.get();
    let children: Vec<&RawValue> = match text.as_bytes().first()? {
        b'[' => serde_json::from_str(text).ok()?,
        b'{' => serde_json::from_str::<BTreeMap<String, &RawValue>>(text).ok()?.into_values().collect(),
        _ => {
            let is_integer = text.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
            return (is_integer && text.parse::<i64>().is_err() && text.parse::<u64>().is_err()).then_some(text);
        }
    };
    children.into_iter().find_map(find_oversized_integer)
}

pub async fn unset_switch(
    State(protector): State<Arc<ProtectionService>>,
    Path(name): Path<String>,
    query: ReasonQuery,
) -> CommandResult<EmptyResponse> {
    let reason = sanitize_reason(query?.reason.as_deref());
    execute_command(&protector, Some(UndoTarget::Switch(name.clone())), StatusCode::NOT_FOUND, |policy, now| {
        policy.unset_switch(now, &name, &reason).map(|()| EmptyResponse {})
    })
    .await
}
