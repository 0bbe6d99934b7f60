//! `/api/v1/bans` and `/api/v1/unbans`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CommandResult, ReasonQuery, compute_expiry, execute_command, run_blocking, sanitize_reason, select_reason,
    validate_batch_size,
};
use crate::clock;
use crate::config::DurationSetting;
use crate::http::search::SearchTerms;
use crate::http::{ApiError, JsonBody};
use crate::model::Time;
use crate::model::protection::{Ban, IpNetwork};
use crate::protect::ProtectionService;
use crate::protection::policy::{BanGroup, UndoTarget, get_ban_sort_key};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewBan {
    address: String,
    duration: DurationSetting,
    /// Keeps the expiry of an existing ban on `address`, if that is later.
    #[serde(default)]
    extend_only: bool,
    /// By default, that of an existing ban on `address`.
    reason: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Filter")]
pub struct BanFilter {
    /// An address that the ban covers, or case-insensitive terms, each matching its address, reason or incident.
    #[serde(default)]
    search: String,
    /// Only the bans on this incident's culprits, including manual ones.
    incident: Option<String>,
    enforced: Option<bool>,
    automatic: Option<bool>,
    /// The number of bans to skip.
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Banned")]
pub struct BanResponse {
    banned: usize,
    /// The earliest expiry in the batch.
    expires_at: Option<Time>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Unbanned")]
pub struct UnbanResponse {
    address: IpNetwork,
    /// A wider ban that still covers the address.
    still_banned_by: Option<IpNetwork>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnbanBatch {
    addresses: Vec<String>,
    reason: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct UnbanBatchResponse {
    unbanned: Vec<UnbanResponse>,
    /// One for each address that has no ban of its own. The other bans are removed regardless.
    errors: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BanList")]
pub struct BanListResponse {
    bans: Vec<Arc<Ban>>,
    /// The number of matches before `offset` and `limit` apply.
    total: usize,
}

/// Automatic bans first, then the newest.
pub async fn list_bans(
    State(protector): State<Arc<ProtectionService>>,
    filter: Result<Query<BanFilter>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(BanFilter { search, incident, enforced, automatic, offset, limit }) = filter?;
    let network = search.parse::<IpNetwork>().ok();
    let groups = match (incident, network) {
        (None, None) => protector.lock_policy().list_ban_groups(),
        (None, Some(network)) => {
            protector.lock_policy().list_overlapping_bans(network).into_iter().map(BanGroup::Single).collect()
        }
        (Some(incident), _) => {
            let bans = protector.lock_policy().list_incident_bans(&incident).into_iter();
            let overlaps = |ban: &Arc<Ban>| {
                network.is_none_or(|network| ban.address.0.contains(&network.0) || network.0.contains(&ban.address.0))
            };
            bans.filter(overlaps).map(BanGroup::Single).collect()
        }
    };
    run_blocking(move || {
        let matches_filter = |group: &&BanGroup| {
            group.list_bans().next().is_some_and(|ban| {
                enforced.is_none_or(|enforced| enforced == ban.enforced)
                    && automatic.is_none_or(|automatic| automatic == ban.incident.is_some())
            })
        };
        let terms = SearchTerms::parse(if network.is_some() { "" } else { &search });
        let end_index = offset.saturating_add(limit.unwrap_or(usize::MAX));
        let mut response = search_groups(groups.iter().filter(matches_filter), &terms, end_index);
        response.bans.drain(..offset.min(response.bans.len()));
        Json(response).into_response()
    })
    .await
}

/// Returns the first `max_count` matches. Reads a whole group only for a term that may be part of an address.
fn search_groups<'a>(
    groups: impl Iterator<Item = &'a BanGroup>,
    terms: &SearchTerms,
    max_count: usize,
) -> BanListResponse {
    let is_address_character = |character: char| character.is_ascii_hexdigit() || ".:/".contains(character);
    let (mut bans, mut total): (Vec<&Arc<Ban>>, usize) = (Vec::new(), 0);
    for group in groups {
        let Some(first_ban) = group.list_bans().next() else { continue };
        let fields = first_ban.incident.iter().chain([&first_ban.reason]).map(String::as_str);
        let address_terms: Vec<&str> = terms.list_unmatched(fields).collect();
        if address_terms.is_empty() {
            total += group.count_bans();
            bans.extend(group.list_bans().take(max_count));
        } else if address_terms.iter().all(|term| term.chars().all(is_address_character)) {
            let previous_count = bans.len();
            bans.extend(group.list_bans().filter(|ban| {
                let address = ban.address.to_string();
                address_terms.iter().all(|term| address.contains(term))
            }));
            total += bans.len() - previous_count;
        }
    }
    if max_count < bans.len() {
        bans.select_nth_unstable_by_key(max_count, |ban| get_ban_sort_key(ban));
        bans.truncate(max_count);
    }
    // The stable sort merges the groups' sorted runs.
    bans.sort_by_key(|ban| get_ban_sort_key(ban));
    BanListResponse { bans: bans.into_iter().cloned().collect(), total }
}

pub async fn add_bans(
    State(protector): State<Arc<ProtectionService>>,
    JsonBody(batch): JsonBody<Vec<NewBan>, 4>,
) -> CommandResult<BanResponse> {
    validate_batch_size(&batch, "bans")?;
    let since = clock::now().time;
    let parse_request = |request: &NewBan| {
        Ok::<_, String>((IpNetwork::parse_ban_target(&request.address)?, compute_expiry(since, request.duration)?))
    };
    let create_error = |index: usize, error: String| match batch.len() {
        1 => ApiError::bad_request(error),
        count => ApiError::bad_request(format!("ban {} of {count}: {error}", index + 1)),
    };
    let results = batch.iter().map(parse_request).enumerate();
    let parsed: Vec<(IpNetwork, Time)> =
        results.map(|(index, result)| result.map_err(|error| create_error(index, error))).collect::<Result<_, _>>()?;
    let target = if let [(address, _)] = parsed[..] { Some(UndoTarget::Ban(address)) } else { None };
    execute_command(&protector, target, StatusCode::BAD_REQUEST, |policy, now| {
        let create_ban = |(request, (address, expires_at)): (&NewBan, (IpNetwork, Time))| {
            let current = policy.get_ban(address);
            let reason = select_reason(request.reason.as_deref(), current.map(|ban| &*ban.reason));
            let kept_expiry = current.filter(|_| request.extend_only).map(|ban| ban.expires_at);
            let expires_at = kept_expiry.map_or(expires_at, |kept_expiry| kept_expiry.max(expires_at));
            Ban { address, since, expires_at, reason, enforced: true, incident: None }
        };
        let bans: Vec<Ban> = batch.iter().zip(parsed).map(create_ban).collect();
        let response = BanResponse { banned: bans.len(), expires_at: bans.iter().map(|ban| ban.expires_at).min() };
        policy.add_bans(now, bans).map(|()| response)
    })
    .await
}

pub async fn remove_ban(
    State(protector): State<Arc<ProtectionService>>,
    Path(address): Path<String>,
    query: ReasonQuery,
) -> CommandResult<UnbanResponse> {
    let (address, reason) = (
        IpNetwork::parse_ban_target(&address).map_err(ApiError::bad_request)?,
        sanitize_reason(query?.reason.as_deref()),
    );
    execute_command(&protector, Some(UndoTarget::Ban(address)), StatusCode::NOT_FOUND, |policy, now| {
        Ok(UnbanResponse { address, still_banned_by: policy.remove_ban(now, address, &reason)? })
    })
    .await
}

/// Publishes and stores all removals at once. An invalid address rejects the whole batch.
pub async fn remove_bans(
    State(protector): State<Arc<ProtectionService>>,
    JsonBody(batch): JsonBody<UnbanBatch, 4>,
) -> CommandResult<UnbanBatchResponse> {
    validate_batch_size(&batch.addresses, "addresses")?;
    let addresses = batch.addresses.iter().map(|address| IpNetwork::parse_ban_target(address));
    let addresses: Vec<IpNetwork> = addresses.collect::<Result<_, _>>().map_err(ApiError::bad_request)?;
    let reason = sanitize_reason(batch.reason.as_deref());
    execute_command(&protector, None, StatusCode::BAD_REQUEST, |policy, now| {
        let mut response = UnbanBatchResponse::default();
        for (&address, result) in addresses.iter().zip(policy.remove_bans(now, &addresses, &reason)) {
            match result {
                Ok(still_banned_by) => response.unbanned.push(UnbanResponse { address, still_banned_by }),
                Err(error) => response.errors.push(error),
            }
        }
        Ok(response)
    })
    .await
}
