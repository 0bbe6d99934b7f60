//! The sources of evidence beyond INFO.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// A source of evidence beyond INFO. A server may refuse any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    CommandStats,
    KeySample,
    KeySizes,
    OtherDatabases,
    Capture,
    Placeholders,
    SlowLog,
    ClientNames,
    Topology,
    Settings,
    LatencyMonitor,
    LatencyHistograms,
    CommandLog,
    KeyTypes,
    /// WAIT on the monitoring connection, which ends a capture on a primary.
    CaptureWait,
    /// CLIENT KILL from other connections, which ends a capture where WAIT cannot.
    CaptureGuard,
    /// `keymiss` events, which replace MONITOR. The operator must have enabled them.
    MissEvents,
    IdleTimes,
}

/// The best evidence of a node's traffic that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrafficSource {
    Monitor,
    Keymiss,
    KeySample,
    Reports,
    Info,
    None,
}

impl TrafficSource {
    pub fn describe_source(self) -> &'static str {
        match self {
            Self::Monitor => "MONITOR bursts",
            Self::Keymiss => "keymiss events",
            Self::KeySample => "INFO and the key sample",
            Self::Reports => "application reports",
            Self::Info => "INFO alone",
            Self::None => "nothing",
        }
    }
}

impl Source {
    /// Describes the functionality that is lost without this source.
    pub fn describe_impact(self) -> &'static str {
        match self {
            Self::CommandStats => "execution time is unknown",
            Self::KeySample => "mass expiry cannot be forecast, and hot keys cannot be watched",
            Self::KeySizes => "key sizes are unknown",
            Self::KeyTypes => "large collections count as large writes, which disables captures",
            Self::IdleTimes => "the miss ratio at another maxmemory cannot be estimated",
            Self::OtherDatabases => "only the keys of database 0 are seen",
            Self::Capture => "hits, clients and the null share cannot be seen",
            Self::Placeholders => "reads of cached nulls look like ordinary hits",
            Self::SlowLog => "the command behind a stall cannot be named",
            Self::Topology => "the metrics of Cluster or Sentinel are missing",
            Self::Settings => "the redis_config_ metrics are missing",
            Self::LatencyMonitor => "the redis_latency_spike_ metrics are missing",
            Self::LatencyHistograms => "the latency histograms are missing",
            Self::CommandLog => "the redis_commandlog_ metrics are missing",
            Self::ClientNames => "clients are shown by address only",
            Self::CaptureWait => "a capture needs other connections to end it",
            Self::CaptureGuard => "MONITOR cannot be used without WAIT, as on a replica",
            Self::MissEvents => "missed keys cannot be seen without MONITOR",
        }
    }

    /// The ACL rules that allow every command of this source.
    pub fn get_acl_rules(self) -> &'static str {
        match self {
            Self::CommandStats => "+info",
            Self::KeySample => "+scan +pttl %R~*",
            Self::KeySizes => "+memory|usage %R~*",
            Self::KeyTypes => "+type %R~*",
            Self::IdleTimes => "+object|idletime %R~*",
            Self::OtherDatabases => "+select",
            Self::Capture => "+hello +subscribe &cachewarden:guard +wait +reset +monitor +memory|usage %R~*",
            Self::CaptureWait => "+wait",
            Self::CaptureGuard => "+xread +readonly +client|info +client|list +client|kill",
            Self::MissEvents => "+hello +subscribe &__keyevent@*__:keymiss +xread +readonly %R~*",
            Self::Placeholders => "+getrange %R~*",
            Self::SlowLog => "+slowlog|get +slowlog|len",
            Self::ClientNames => "+client|list",
            Self::Topology => {
                "+cluster|info` or, on a sentinel, `+sentinel|masters +sentinel|replicas +sentinel|sentinels +sentinel|ckquorum"
            }
            Self::Settings => "+config|get",
            Self::LatencyMonitor => "+latency|latest",
            Self::LatencyHistograms => "+latency|histogram",
            Self::CommandLog => "+commandlog|len",
        }
    }

    /// A sentence with the smallest ACL or setting that enables this source.
    pub fn format_advice(self) -> String {
        let rules = self.get_acl_rules();
        match self {
            Self::MissEvents => {
                format!("For keymiss events, add `Em` to `notify-keyspace-events`; under an ACL, also grant `{rules}`.")
            }
            _ => format!("Under an ACL, grant `{rules}`."),
        }
    }
}
