//! Visitors, bans, measures and switches.

mod ip_network;
mod log_format;
mod mitigation;
mod path_signature;
mod route;
mod rules;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::{IntoStaticStr, VariantArray};

pub use ip_network::{Access, IpNetwork, IpNetworkSet};
pub use log_format::{ContainerDecoder, ContainerRecord, JsonFields, LineError, LogFormat, LogLine};
pub use mitigation::*;
pub use path_signature::{MAX_PATH_TOKENS, PathSignature, PathToken};
pub use route::{RequestTarget, Route};
pub use rules::*;

use super::Time;

/// One visitor's request counts, from an access log line or a report row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Visit {
    pub visitor: IpNetwork,
    pub requests: u32,
    /// The number of `requests` with a null (not found) result.
    pub nulls: u32,
    /// Whether a log line has a 2xx or 3xx status that is not a null.
    pub is_success: bool,
    /// `None` if the requests are declared to read the cache, or if the log has no URIs.
    pub path: Option<PathSignature>,
    /// The address for which `visitor` claims to forward the request. It is unverified, and never the target of a ban.
    pub forwarded_for: Option<IpNetwork>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ban {
    pub address: IpNetwork,
    pub since: Time,
    pub expires_at: Time,
    pub reason: String,
    /// False if the ban is only proposed.
    pub enforced: bool,
    /// The incident that caused an automatic ban. Null for a manual ban.
    pub incident: Option<String>,
}

/// The reason for rejecting a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum RejectionReason {
    Banned,
    UnknownId,
    Limited,
    Shed,
}

/// A manually set switch value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManualSwitch {
    pub name: String,
    pub value: Value,
    pub expires_at: Time,
    pub reason: String,
}

/// A switch's current value and its origin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Switch {
    pub name: String,
    pub value: Value,
    /// `hand`, `rule` or `default`.
    pub set_by: String,
    pub expires_at: Option<Time>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantArray, JsonSchema)]
#[schemars(rename = "Standing")]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MitigationState {
    /// Its conditions are false.
    Ready,
    Proposed,
    Enforced,
    /// Manually and temporarily disabled.
    Suspended,
}

/// Manually enforces or suspends a measure, regardless of its conditions and the mode.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManualOverride {
    pub enforced: bool,
    pub until: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MeasureStatus {
    pub name: String,
    pub kind: String,
    pub cache: Option<String>,
    pub state: MitigationState,
    pub effect: String,
    pub reason: String,
    /// The end of the manual override, if there is one.
    pub override_expires_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub time: Time,
    pub action: String,
    pub subject: String,
    pub reason: String,
    pub automatic: bool,
}

/// Validates `name` as a measure or switch name, which must be safe in a URL, a label and a file name.
pub fn validate_name(name: &str) -> Result<(), &'static str> {
    let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let is_valid = has_valid_characters && (1..=64).contains(&name.len()) && !name.starts_with('.');
    is_valid.then_some(()).ok_or("expected a name of up to 64 letters, digits, `_`, `-` and `.`")
}
