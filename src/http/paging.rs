//! Acknowledgements, acceptance of a new level, silences and deliveries.

use std::sync::Arc;

use aide::OperationInput;
use aide::axum::ApiRouter;
use aide::axum::routing::{delete_with, get_with, post_with};
use aide::generate::GenContext;
use aide::openapi::{Operation, ReferenceOr};
use axum::Json;
use axum::body::HttpBody;
use axum::extract::{FromRequest, Path, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::command::{CommandResponse, CommandResult, EmptyResponse};
use super::incidents::{IncidentReader, get_incident, get_postmortem, get_timeline};
use super::openapi::{with_json_response, with_markdown_response, with_no_content, with_summary};
use super::{ApiError, JsonBody};
use crate::dispatch::{CommandError, IncidentView, MAX_TEXT_LENGTH, ReceiverView, Silence, SilenceRequest};
use crate::engine::Input;
use crate::http::ApiState;
use crate::model::text;
use crate::notify::Notifier;

/// Relative to `/api/v1`. Every route requires the token.
pub fn build_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route(
            "/incidents/{id}",
            get_with(get_incident, with_summary("One incident, with its deliveries and timeline")),
        )
        .api_route(
            "/incidents/{id}/timeline",
            get_with(get_timeline, with_summary("An incident's timeline, with a sentence for each entry")),
        )
        .api_route(
            "/incidents/{id}/postmortem",
            get_with(get_postmortem, with_markdown_response("An incident's post-mortem, as Markdown")),
        )
        .api_route(
            "/incidents/{id}/ack",
            post_with(acknowledge_incident, with_summary("Acknowledge an incident, with an optional `by` and `note`"))
                .delete_with(delete_acknowledgement, with_summary("Withdraw an acknowledgement")),
        )
        .api_route(
            "/incidents/{id}/accept",
            post_with(
                accept_incident,
                with_summary("Resolve an incident by accepting its current level as the baseline"),
            ),
        )
        .api_route(
            "/silences",
            get_with(list_silences, with_summary("Active silences")).post_with(
                create_silence,
                with_json_response::<201, CommandResponse<Silence>>("Silence an incident, or all that match"),
            ),
        )
        .api_route("/silences/{id}", delete_with(delete_silence, with_no_content("End a silence")))
        .api_route("/receivers", get_with(list_receivers, with_summary("Receivers and their queues")))
}

impl From<CommandError> for ApiError {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::NotFound(reason) => Self::not_found(reason),
            CommandError::InvalidRequest(reason) => Self::bad_request(reason),
        }
    }
}

/// The author and reason of an action on an incident. The body and both fields are optional.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Attribution {
    by: String,
    note: String,
}

impl<S: Sync> FromRequest<S> for Attribution {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        if request.body().is_end_stream() {
            return Ok(Self::default());
        }
        Ok(JsonBody::<Self>::from_request(request, state).await?.0)
    }
}

impl OperationInput for Attribution {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        JsonBody::<Self>::operation_input(context, operation);
        if let Some(ReferenceOr::Item(body)) = &mut operation.request_body {
            body.required = false;
        }
    }
}

async fn accept_incident(
    State(reader): State<IncidentReader>,
    Path(id): Path<String>,
    attribution: Attribution,
) -> CommandResult<IncidentView> {
    let incident = reader.notifier.lock_dispatcher().find_active_incident(&id)?.incident.clone();
    let (cache, id) = (&incident.cache, &incident.id);
    let create_conflict =
        |reason: &str| ApiError::new(StatusCode::CONFLICT, format!("cannot accept incident {id}: {reason}"));
    reader.engine.read_view(|engine| engine.check_acceptable(cache, id)).map_err(|reason| create_conflict(&reason))?;
    let [by, note] = [attribution.by, attribution.note].map(|text| text::sanitize_line(&text, MAX_TEXT_LENGTH));
    reader.engine.submit_input(Input::Accept { cache: cache.clone(), incident: id.clone(), by, note });
    // An empty command waits until the resolution is stored.
    let ((), store_error) = reader.notifier.execute_command(|_, _| ()).await;
    let view = reader.read_incident(id.clone()).await?;
    // A reading may have reached the engine between the check and the input.
    if view.incident.resolved_at.is_some() {
        Ok(CommandResponse::new(view, store_error))
    } else {
        Err(create_conflict("its state changed during the request"))
    }
}

async fn acknowledge_incident(
    State(reader): State<IncidentReader>,
    Path(id): Path<String>,
    attribution: Attribution,
) -> CommandResult<IncidentView> {
    let (id, store_error) = reader
        .notifier
        .execute_command(|dispatcher, now| {
            dispatcher.set_acknowledgement(now, &id, Some((&attribution.by, &attribution.note)))
        })
        .await;
    Ok(CommandResponse::new(reader.read_incident(id?).await?, store_error))
}

async fn delete_acknowledgement(
    State(reader): State<IncidentReader>,
    Path(id): Path<String>,
    Attribution { by, note }: Attribution,
) -> CommandResult<IncidentView> {
    let (id, store_error) = reader
        .notifier
        .execute_command(|dispatcher, now| dispatcher.remove_acknowledgement(now, &id, &by, &note))
        .await;
    Ok(CommandResponse::new(reader.read_incident(id?).await?, store_error))
}

#[derive(Serialize, JsonSchema)]
struct Silences {
    silences: Vec<Silence>,
}

async fn list_silences(State(notifier): State<Arc<Notifier>>) -> Json<Silences> {
    Json(Silences { silences: notifier.lock_dispatcher().list_silences().to_vec() })
}

async fn create_silence(
    State(notifier): State<Arc<Notifier>>,
    JsonBody(request): JsonBody<SilenceRequest>,
) -> Result<(StatusCode, Json<CommandResponse<Silence>>), ApiError> {
    let (silence, store_error) = notifier.execute_command(|dispatcher, now| dispatcher.add_silence(now, request)).await;
    Ok((StatusCode::CREATED, CommandResponse::new(silence?, store_error)))
}

/// Responds with 204, or with 200 and a body if there is a `store_error`.
async fn delete_silence(State(notifier): State<Arc<Notifier>>, Path(id): Path<String>) -> Result<Response, ApiError> {
    let (result, store_error) = notifier.execute_command(|dispatcher, _| dispatcher.remove_silence(&id)).await;
    result?;
    Ok(match store_error {
        Some(_) => CommandResponse::new(EmptyResponse {}, store_error).into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    })
}

#[derive(Serialize, JsonSchema)]
struct Receivers {
    receivers: Vec<ReceiverView>,
}

async fn list_receivers(State(notifier): State<Arc<Notifier>>) -> Json<Receivers> {
    Json(Receivers { receivers: notifier.lock_dispatcher().list_receivers() })
}
