//! The response to a request that changes stored state.

use axum::Json;
use schemars::JsonSchema;
use serde::Serialize;

use super::ApiError;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Done{T}")]
pub struct CommandResponse<T> {
    #[serde(flatten)]
    pub body: T,
    /// The store's error, if the change is not yet persisted. The change is applied regardless.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store_error: Option<String>,
    /// For `POST /api/v1/undo/{id}`, if the change can be undone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Ended")]
pub struct EmptyResponse {}

pub type CommandResult<T> = Result<Json<CommandResponse<T>>, ApiError>;

impl<T> CommandResponse<T> {
    /// For a change that cannot be undone.
    pub fn new(body: T, store_error: Option<String>) -> Json<Self> {
        Json(Self { body, store_error, undo_id: None })
    }
}
