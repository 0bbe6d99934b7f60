//! Incidents, as the API and the webhook show them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantArray};

use super::{SignalSnapshot, Time, Trace, text};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantArray,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    QuorumLost,
    SlotsDown,
    SplitBrain,
    Down,
    Stall,
    Failover,
    TrafficLoss,
    FillFailure,
    ColdStart,
    Eviction,
    Avalanche,
    Breakdown,
    KeyChange,
    Penetration,
    MissSurge,
    NullSurge,
    ExpiryForecast,
    HotShard,
    Cpu,
    Latency,
    Memory,
    Connections,
    Replication,
    Anomaly,
}

impl Kind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// How a headline starts, as in "Penetration on shop".
    pub fn get_title(self) -> &'static str {
        match self {
            Self::QuorumLost => "Quorum lost",
            Self::SlotsDown => "Slots not served",
            Self::SplitBrain => "Two primaries",
            Self::HotShard => "Hot shard",
            Self::Down => "Redis down",
            Self::Stall => "Stall",
            Self::Failover => "Failover",
            Self::TrafficLoss => "Traffic loss",
            Self::FillFailure => "Fill failure",
            Self::ColdStart => "Cold start",
            Self::Eviction => "Eviction",
            Self::Avalanche => "Avalanche",
            Self::Breakdown => "Hot-key breakdown",
            Self::KeyChange => "Key change",
            Self::Penetration => "Penetration",
            Self::MissSurge => "Miss surge",
            Self::NullSurge => "Null surge",
            Self::ExpiryForecast => "Mass expiry ahead",
            Self::Cpu => "High CPU",
            Self::Latency => "High latency",
            Self::Memory => "Memory pressure",
            Self::Connections => "Connection pressure",
            Self::Replication => "Replication trouble",
            Self::Anomaly => "Anomaly",
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantArray,
    JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Watch,
    Warning,
    Critical,
}

impl Severity {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_paging(self) -> bool {
        self >= Self::Warning
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, IntoStaticStr, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CulpritType {
    Prefix,
    Key,
    Command,
    Client,
    Visitor,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Culprit {
    #[serde(rename = "type")]
    pub kind: CulpritType,
    pub name: String,
    pub share: f64,
}

impl Culprit {
    pub fn new(kind: CulpritType, name: impl Into<String>, share: f64) -> Self {
        Self { kind, name: name.into(), share: text::round_significant(share.clamp(0.0, 1.0), 2) }
    }
}

/// One cause on one cache, from its first sign to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub id: String,
    pub cache: String,
    pub nodes: Vec<String>,
    pub kind: Kind,
    /// The highest that it has reached.
    pub severity: Severity,
    /// Whether it is over the alert multiple and the harm floor, so that it pages if it lasts.
    #[serde(default)]
    pub exceeds_threshold: bool,
    /// When it first reached `warning`; until then, when it was first seen.
    pub started_at: Time,
    pub resolved_at: Option<Time>,
    pub summary: String,
    pub advice: String,
    pub signals: Vec<SignalSnapshot>,
    /// Within a type, the largest share comes first.
    pub culprits: Vec<Culprit>,
    /// Causes that the evidence excludes.
    pub ruled_out: Vec<String>,
    /// Database reads a second above the usual, where the cause has any.
    pub extra_reads: Option<f64>,
    /// What was done or is proposed, a sentence each.
    pub actions: Vec<String>,
}

impl Incident {
    /// The `cache` of an incident about the daemon itself.
    pub const DAEMON_CACHE: &str = "cachewarden";

    pub fn format_headline(&self) -> String {
        format!("{} on {}", self.kind.get_title(), self.cache)
    }

    pub fn find_top_culprit(&self, kind: CulpritType) -> Option<&Culprit> {
        self.culprits.iter().find(|culprit| culprit.kind == kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    Opened,
    Updated,
    Resolved,
}

/// An incident's new state, to be stored and possibly notified.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub incident: Incident,
    /// `Opened` is emitted at any severity. `None` if only numeric values changed, which needs no notification.
    pub event: Option<Event>,
    /// The severity before this change, which determines whether a receiver has been notified of the incident.
    pub previous_severity: Option<Severity>,
    pub trace: Option<Trace>,
}

impl Change {
    /// The event for a receiver whose minimum severity is `threshold`.
    pub fn get_event_at_threshold(&self, threshold: Severity) -> Option<Event> {
        let event = self.event.filter(|_| self.incident.severity >= threshold)?;
        Some(if self.previous_severity >= Some(threshold) { event } else { Event::Opened })
    }
}
