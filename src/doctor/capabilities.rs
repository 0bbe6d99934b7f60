//! Every command that the daemon sends, its purpose, and the ACL that allows only those commands.

use serde::Serialize;

use super::server::{ServerInfo, Version};
use crate::model::{Role, Source};

pub const ACL_USER: &str = "cachewarden";

/// An optional capability of the daemon.
pub struct Capability {
    pub subject: &'static str,
    pub impact: Impact,
    tier: AccessTier,
    server_filter: ServerFilter,
    /// For each command, a cheap probe without side effects, and the ACL rule that allows it.
    pub commands: &'static [(&'static str, &'static str)],
}

pub enum Impact {
    Evidence(Source),
    Discovery,
    /// Affects only some of redis_exporter's metrics.
    Metrics(Source),
    Minor(&'static str),
    /// One of the alternative ways to capture. Its probe is empty: only the polling run tests it.
    Fallback(Source),
}

/// Each tier exposes more data than the previous one, so each is granted separately.
#[derive(Clone, Copy, PartialEq)]
enum AccessTier {
    Names,
    Values,
    Settings,
    ClientKill,
}

#[derive(Clone, Copy)]
enum ServerFilter {
    All,
    Data,
    Clustered,
    Sentinel,
    Since(&'static str, Version),
}

const fn define_capability(
    subject: &'static str,
    impact: Impact,
    tier: AccessTier,
    server_filter: ServerFilter,
    commands: &'static [(&'static str, &'static str)],
) -> Capability {
    Capability { subject, impact, tier, server_filter, commands }
}

/// A capture's guard commands change the connection's state, so they come last. MONITOR has no side-effect-free probe,
/// so the polling run tests it.
#[rustfmt::skip]
const CAPABILITIES: &[Capability] = {
    use {Impact::*, ServerFilter::*, Source::*, AccessTier::*};
    &[
        define_capability("Its own name", Minor("its connections have no name in CLIENT LIST"), Names, All,
            &[("CLIENT SETNAME cachewarden", "+client|setname")]),
        define_capability("Command times", Evidence(CommandStats), Names, Data, &[("INFO commandstats", "+info")]),
        define_capability("Key sample", Evidence(KeySample), Names, Data,
            &[("SCAN 0 COUNT 1", "+scan"), ("PTTL cachewarden:doctor", "+pttl")]),
        define_capability("Key sizes", Evidence(KeySizes), Names, Data, &[("MEMORY USAGE cachewarden:doctor", "+memory|usage")]),
        define_capability("Key types", Evidence(KeyTypes), Names, Data, &[("TYPE cachewarden:doctor", "+type")]),
        define_capability("Idle times", Metrics(IdleTimes), Names, Data,
            &[("OBJECT IDLETIME cachewarden:doctor", "+object|idletime")]),
        define_capability("All databases", Evidence(OtherDatabases), Names, Data, &[("SELECT 0", "+select")]),
        define_capability("Slow log", Evidence(SlowLog), Names, Data,
            &[("SLOWLOG GET 1", "+slowlog|get"), ("SLOWLOG LEN", "+slowlog|len")]),
        define_capability("Client names", Evidence(ClientNames), Names, Data, &[("CLIENT LIST TYPE master", "+client|list")]),
        define_capability("Cluster", Discovery, Names, Clustered,
            &[("CLUSTER INFO", "+cluster|info"), ("CLUSTER NODES", "+cluster|nodes")]),
        define_capability("Sentinel", Discovery, Names, Sentinel, &[
            ("SENTINEL MASTERS", "+sentinel|masters"),
            ("SENTINEL MASTER cachewarden:doctor", "+sentinel|master"),
            ("SENTINEL REPLICAS cachewarden:doctor", "+sentinel|replicas"),
            ("SENTINEL SENTINELS cachewarden:doctor", "+sentinel|sentinels"),
            ("SENTINEL CKQUORUM cachewarden:doctor", "+sentinel|ckquorum"),
        ]),
        define_capability("Latency events", Metrics(LatencyMonitor), Names, Data,
            &[("LATENCY LATEST", "+latency|latest")]),
        define_capability("Latency histogram", Metrics(LatencyHistograms), Names, Since("redis", (7, 0)),
            &[("LATENCY HISTOGRAM get", "+latency|histogram")]),
        define_capability("Command log", Metrics(CommandLog), Names, Since("valkey", (8, 1)),
            &[("COMMANDLOG LEN slow", "+commandlog|len")]),
        define_capability("Settings", Metrics(Source::Settings), AccessTier::Settings, Data,
            &[("CONFIG GET maxclients", "+config|get")]),
        define_capability("Cached nulls", Evidence(Placeholders), Values, Data,
            &[("GETRANGE cachewarden:doctor 0 0", "+getrange")]),
        define_capability("Untouched keys", Minor("checking for a cached null counts as a use of the key"), Values,
            Since("redis", (7, 2)), &[("CLIENT NO-TOUCH ON", "+client|no-touch")]),
        define_capability("Reads", Evidence(Capture), Values, Data, &[
            ("HELLO 3", "+hello"),
            ("SUBSCRIBE cachewarden:guard", "+subscribe &cachewarden:guard"),
            ("RESET", "+reset +monitor"),
        ]),
        define_capability("Reads", Fallback(CaptureWait), Values, Data, &[("", "+wait")]),
        define_capability("Reads", Fallback(MissEvents), Values, Data, &[("", "&__keyevent@*__:keymiss +xread +readonly")]),
        define_capability("Reads", Fallback(CaptureGuard), ClientKill, Data, &[("", "+client|info +client|kill")]),
    ]
};

impl Impact {
    pub fn describe(&self) -> &'static str {
        match self {
            Self::Evidence(source) | Self::Metrics(source) | Self::Fallback(source) => source.describe_impact(),
            Self::Discovery => "the other nodes and the quorum are unknown",
            Self::Minor(description) => description,
        }
    }
}

impl ServerFilter {
    fn matches(self, server: &ServerInfo) -> bool {
        let holds_data = server.sample.role != Role::Sentinel;
        match self {
            Self::All => true,
            Self::Data => holds_data,
            Self::Sentinel => !holds_data,
            Self::Clustered => server.sample.is_clustered,
            Self::Since(product, version) => holds_data && server.get_version(product) >= Some(version),
        }
    }
}

/// The capabilities that have a probe, except those that `server` lacks.
pub fn list_supported(server: &ServerInfo) -> impl Iterator<Item = &'static Capability> {
    let has_probe = |capability: &&Capability| !matches!(capability.impact, Impact::Fallback(_));
    CAPABILITIES.iter().filter(has_probe).filter(|capability| capability.server_filter.matches(server))
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Grant {
    pub purpose: &'static str,
    pub command: String,
}

/// Omits the capabilities that `server` lacks, since one unknown command fails a whole ACL SETUSER.
pub fn build_acl(server: &ServerInfo) -> Vec<Grant> {
    let key_rule = match server.get_version("redis") {
        version if version < Some((6, 2)) => return Vec::new(),
        _ if server.sample.role == Role::Sentinel => "",
        version if version >= Some((7, 0)) => " %R~*",
        _ => " ~*",
    };
    let base_rules = format!(" on resetkeys resetchannels{key_rule} -@all +info");
    let tiers = [
        (
            AccessTier::Names,
            base_rules.as_str(),
            "To watch. This reveals key names, and the arguments of slow commands.",
        ),
        (AccessTier::Values, "", "To name the keys and clients behind an incident. This reveals values."),
        (AccessTier::Settings, "", "Only for the redis_config_ metrics. This reveals masterauth."),
        (
            AccessTier::ClientKill,
            "",
            "Only to capture on a replica, or where WAIT is refused. This allows closing any client's connection.",
        ),
    ];
    // Redis 6 accepts any subcommand in a rule, and logs a denial when the daemon attempts NO-TOUCH, which it lacks.
    let is_attempted = |capability: &Capability| key_rule == " ~*" && capability.tier == AccessTier::Values;
    let build_grant = |(tier, initial_rules, purpose): (AccessTier, &str, &'static str)| {
        let capabilities = CAPABILITIES.iter().filter(|capability| {
            capability.tier == tier && (capability.server_filter.matches(server) || is_attempted(capability))
        });
        let commands = capabilities.flat_map(|capability| capability.commands);
        let rules: Vec<&str> = commands.map(|(_, rule)| *rule).filter(|rule| !initial_rules.ends_with(rule)).collect();
        (!rules.is_empty())
            .then(|| Grant { purpose, command: format!("ACL SETUSER {ACL_USER}{initial_rules} {}", rules.join(" ")) })
    };
    tiers.into_iter().filter_map(build_grant).collect()
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_evidence_source_has_a_capability() {
        for &source in Source::VARIANTS {
            let provides_source = |capability: &Capability| match capability.impact {
                Impact::Evidence(provided) | Impact::Metrics(provided) | Impact::Fallback(provided) => {
                    provided == source
                }
                Impact::Discovery => source == Source::Topology,
                Impact::Minor(_) => false,
            };
            assert!(CAPABILITIES.iter().any(provides_source), "{source:?}");
        }
    }

    #[test]
    fn acl_is_empty_before_redis_6_2() {
        assert!(build_acl(&ServerInfo::new(b"redis_version:6.0.20".into())).is_empty());
        assert!(build_acl(&ServerInfo::new(b"redis_version:6.2-vendor".into()))[0].command.contains(" ~* "));
    }
}
