//! Checks a node's memory limit and eviction policy against the roles and sizes of its prefixes.

use super::Check;
use super::Verdict::{Note, Ok, Unknown, Warning};
use super::keys::{KeyInspection, PrefixInfo};
use super::server::ServerInfo;
use crate::model::{Counter, EvictionPolicy, KeyRole, text};

/// A node is full from this share of its limit.
const FULL_RATIO: f64 = 0.9;
const MAX_LISTED_PREFIXES: usize = 3;

fn format_prefixes<'a>(prefixes: impl Iterator<Item = &'a PrefixInfo>) -> String {
    text::format_list(&prefixes.take(MAX_LISTED_PREFIXES).map(|info| &info.prefix).collect::<Vec<_>>(), "and")
}

/// Whether the keys of `info` cannot be rebuilt from a database.
fn is_state(info: &&PrefixInfo) -> bool {
    !matches!(info.role, KeyRole::CacheAside | KeyRole::ExistenceCheck)
}

/// Whether the policy can evict keys of `info`, once the limit is reached.
fn is_evictable(server: &ServerInfo, info: &PrefixInfo) -> bool {
    match server.sample.eviction_policy {
        Some(EvictionPolicy::AnyKey) => true,
        Some(EvictionPolicy::ExpiringKeys) => info.has_ttl,
        Some(EvictionPolicy::Never) | None => false,
    }
}

/// Names the node's job queues by their prefixes, or else by their workers' commands. `None` if it has none.
fn describe_queues(server: &ServerInfo, keys: &KeyInspection) -> Option<String> {
    let prefixes = format_prefixes(keys.prefixes.iter().filter(|info| info.role == KeyRole::Queue));
    let commands = server.list_queue_commands();
    match (prefixes.is_empty(), commands.is_empty()) {
        (false, _) => Some(format!("the job queues under {prefixes}")),
        (true, false) => Some(format!("the job queues that workers read with {}", text::format_list(&commands, "and"))),
        (true, true) => None,
    }
}

pub fn check_memory_limit(server: &ServerInfo, keys: &KeyInspection) -> Check {
    let build_check = |verdict, finding: String| Check::new("Memory limit", verdict, finding);
    let Some((limit, ratio)) = server.sample.max_memory.zip(server.sample.get_memory_ratio()) else {
        return match server.get_field("maxmemory").as_deref() {
            Some("0") => {
                build_check(Warning, "There is no maxmemory, so it grows until the system kills the process.".into())
                    .with_advice("Set maxmemory to about three quarters of the memory that Redis may have.")
            }
            _ => build_check(Unknown, "INFO gives no maxmemory.".into()),
        };
    };
    let usage = format!("{} of {} is in use", text::format_percent(ratio), text::format_bytes(limit));
    if ratio < FULL_RATIO {
        return build_check(Ok, usage + ".");
    }
    if server.sample.cannot_evict() {
        return build_check(Warning, format!("{usage}, and nothing can be evicted: at the limit, writes fail."))
            .with_advice("Raise maxmemory, or delete what is not needed.");
    }
    let Some(evicted_count) = server.sample.counters[Counter::Evicted].filter(|count| *count > 0.0) else {
        return build_check(Note, format!("{usage}: at the limit, keys are evicted."));
    };
    let finding = format!("{usage}, and {} keys have been evicted.", text::format_approximate(evicted_count));
    match format_prefixes(keys.prefixes.iter().filter(is_state).filter(|info| is_evictable(server, info))) {
        prefixes if prefixes.is_empty() => build_check(Note, finding + " That is normal for a cache."),
        prefixes => build_check(Warning, format!("{finding} Keys of {prefixes} cannot be rebuilt from a database."))
            .with_advice("An evicted job, session, lock or counter is lost. Raise maxmemory, or move them to a server with noeviction."),
    }
}

pub fn check_job_queues(server: &ServerInfo, keys: &KeyInspection) -> Check {
    let build_check = |verdict, finding: String| Check::new("Job queues", verdict, finding);
    let Some(queues) = describe_queues(server, keys) else {
        let is_known = !keys.prefixes.is_empty() || server.sample.keys == Some(0.0);
        return if is_known {
            build_check(Ok, "None was seen.".into())
        } else {
            build_check(Unknown, "No keys could be sampled.".into())
        };
    };
    let Some(policy) = server.get_field("maxmemory_policy") else {
        return build_check(Unknown, format!("INFO names no eviction policy for {queues}."));
    };
    let is_at_risk = server.sample.eviction_policy == Some(EvictionPolicy::AnyKey)
        || keys.prefixes.iter().any(|info| info.role == KeyRole::Queue && is_evictable(server, info));
    let finding = format!("{policy} can evict {queues}, which loses jobs without an error.");
    let check = match (is_at_risk, server.sample.max_memory) {
        (false, _) => return build_check(Ok, format!("{policy} does not evict {queues}.")),
        (true, Some(_)) => build_check(Warning, finding),
        (true, None) => build_check(Note, format!("Once maxmemory is set, {finding}")),
    };
    check.with_advice(
        "Move the queues to a server with noeviction. Or use volatile-lru, with a TTL on every cached key and none on the queues.",
    )
}

pub fn check_memory_use(server: &ServerInfo, keys: &KeyInspection) -> Check {
    const SUBJECT: &str = "Memory use";
    let sizes =
        keys.prefixes.iter().filter_map(|info| Some(format!("{} {}", info.prefix, text::format_bytes(info.bytes?))));
    let sizes: Vec<String> = sizes.take(MAX_LISTED_PREFIXES).collect();
    if sizes.is_empty() {
        let is_empty = server.sample.keys == Some(0.0);
        return Check::new(
            SUBJECT,
            Unknown,
            if is_empty { "It holds no keys." } else { "No key sizes could be read." },
        );
    }
    let finding = format!("The largest prefixes: {}.", sizes.join(", "));
    match keys.unattributed_bytes {
        None => Check::new(SUBJECT, Ok, finding),
        Some(bytes) => {
            Check::new(SUBJECT, Note, format!("{finding} {} are in no sampled key.", text::format_bytes(bytes)))
                .with_advice("A few huge keys may hold them. Look for longer with --for, or run redis-cli --memkeys.")
        }
    }
}

pub fn check_eviction_policy(server: &ServerInfo, keys: &KeyInspection) -> Check {
    /// Thresholds on the share of all reads that the ten hottest keys receive.
    const MIN_SKEWED_SHARE: f64 = 0.2;
    const MAX_UNIFORM_SHARE: f64 = 0.02;
    let build_check = |verdict, finding: String| Check::new("Eviction policy", verdict, finding);
    let Some(policy) = server.get_field("maxmemory_policy") else {
        return build_check(Unknown, "INFO names none.".into());
    };
    let is_evicting = server.sample.counters[Counter::Evicted] > Some(0.0);
    let top_share = keys
        .hot_keys
        .as_ref()
        .filter(|_| is_evicting)
        .map(|hot_keys| hot_keys.iter().map(|key| key.share).sum::<f64>());
    let (scope, algorithm) = policy.split_once('-').unwrap_or((&policy, ""));
    let state_prefixes = format_prefixes(keys.prefixes.iter().filter(is_state));
    let state = describe_queues(server, keys)
        .or_else(|| (!state_prefixes.is_empty()).then(|| format!("the keys of {state_prefixes}")));
    match (scope, algorithm, top_share, compute_persistent_share(server)) {
        ("noeviction", ..) if state.is_some() => {
            build_check(Ok, format!("noeviction, which {} need.", state.unwrap_or_default()))
        }
        ("noeviction", ..) => build_check(Warning, "With noeviction, writes fail once the memory is full.".into())
            .with_advice("If all the keys can be rebuilt, set maxmemory-policy to allkeys-lru or allkeys-lfu."),
        ("volatile", _, _, Some(share @ 0.5..)) => build_check(
            Warning,
            format!("{policy} cannot evict the {} of keys that have no TTL.", text::format_percent(share)),
        )
        .with_advice(match state {
            Some(state) => format!("Give a TTL to those that are cached data. An allkeys- policy would evict {state}."),
            None => "Give them a TTL, or, if they can be rebuilt, use an allkeys- policy.".to_owned(),
        }),
        (_, "random", Some(top_share @ MIN_SKEWED_SHARE..), _) => build_check(
            Warning,
            format!("{policy} evicts hot keys too, and ten keys take {} of reads.", text::format_percent(top_share)),
        )
        .with_advice(format!("Use {scope}-lfu.")),
        (_, "lru", Some(top_share @ MIN_SKEWED_SHARE..), _) => build_check(
            Note,
            format!("{policy} is evicting, and ten keys take {} of reads.", text::format_percent(top_share)),
        )
        .with_advice(format!("With reads this skewed, {scope}-lfu keeps popular keys through a crawl or a batch job.")),
        (_, "lfu", Some(..MAX_UNIFORM_SHARE), _) => {
            build_check(Note, format!("{policy} is evicting, and no key is read much more than others."))
                .with_advice(format!("If it is the newest keys that are read, {scope}-lru keeps them better."))
        }
        _ => build_check(Ok, format!("{policy}.")),
    }
}

pub fn compute_persistent_share(server: &ServerInfo) -> Option<f64> {
    let keys = server.sample.keys.filter(|keys| *keys > 0.0)?;
    Some(1.0 - server.sample.expiring_keys? / keys)
}

#[cfg(test)]
mod tests {
    use super::super::keys::HotKeyInfo;
    use super::*;

    fn inspect_prefix(prefix: &str, role: KeyRole, has_ttl: bool) -> KeyInspection {
        let info = PrefixInfo { prefix: prefix.into(), role, keys: Some(10.0), bytes: Some(1e6), has_ttl };
        KeyInspection { prefixes: vec![info], ..KeyInspection::default() }
    }

    #[test]
    fn eviction_policy_verdict_depends_on_ttls_and_read_skew() {
        for (info, top_share, verdict) in [
            ("noeviction", 0.0, Warning),
            ("volatile-lru db0:keys=10,expires=1", 0.0, Warning),
            ("volatile-lru db0:keys=10,expires=9", 0.0, Ok),
            ("allkeys-lru evicted_keys:0", 0.5, Ok),
            ("allkeys-lru evicted_keys:9", 0.5, Note),
            ("allkeys-lru evicted_keys:9", 0.01, Ok),
            ("allkeys-lfu evicted_keys:9", 0.5, Ok),
            ("allkeys-lfu evicted_keys:9", 0.01, Note),
            ("allkeys-random evicted_keys:9", 0.5, Warning),
        ] {
            let hot_key =
                HotKeyInfo { label: "home".into(), share: top_share, reads_per_second: 100.0, ttl_seconds: None };
            let keys = KeyInspection { hot_keys: Some(vec![hot_key]), ..KeyInspection::default() };
            assert_eq!(
                check_eviction_policy(&ServerInfo::from_fields(&format!("maxmemory_policy:{info}")), &keys).verdict,
                verdict,
                "{info} {top_share}"
            );
        }
    }

    #[test]
    fn job_queue_verdict_depends_on_whether_the_policy_can_evict_them() {
        for (info, has_ttl, expected) in [
            ("allkeys-lru maxmemory:100", false, Warning),
            ("allkeys-lru maxmemory:0", false, Note),
            ("volatile-lru maxmemory:100", false, Ok),
            ("volatile-lru maxmemory:100", true, Warning),
            ("noeviction maxmemory:100", true, Ok),
        ] {
            let server = ServerInfo::from_fields(&format!("maxmemory_policy:{info}"));
            let keys = inspect_prefix("queue:*", KeyRole::Queue, has_ttl);
            assert_eq!(check_job_queues(&server, &keys).verdict, expected, "{info} {has_ttl}");
            assert_eq!(check_eviction_policy(&server, &keys).verdict, Ok, "{info}");
        }
    }

    #[test]
    fn noeviction_is_a_warning_only_if_every_key_can_be_rebuilt() {
        let server = ServerInfo::from_fields("maxmemory_policy:noeviction");
        for (role, expected) in
            [(KeyRole::Session, Ok), (KeyRole::Lock, Ok), (KeyRole::Counter, Ok), (KeyRole::CacheAside, Warning)]
        {
            assert_eq!(check_eviction_policy(&server, &inspect_prefix("a:*", role, true)).verdict, expected, "{role}");
        }
    }

    #[test]
    fn empty_job_queue_is_recognised_by_its_workers_command() {
        let server = ServerInfo::from_fields("maxmemory:100 maxmemory_policy:allkeys-lfu cmdstat_brpop:calls=4,usec=9");
        let check = check_job_queues(&server, &inspect_prefix("item:*", KeyRole::CacheAside, true));
        assert!(check.verdict == Warning && check.finding.as_ref().unwrap().contains("BRPOP"), "{check:?}");
    }

    #[test]
    fn full_memory_is_a_warning_unless_only_cached_data_is_evicted() {
        for (info, role, expected) in [
            ("50 maxmemory_policy:allkeys-lru evicted_keys:9", KeyRole::Counter, Ok),
            ("100 maxmemory_policy:allkeys-lru evicted_keys:9", KeyRole::CacheAside, Note),
            ("100 maxmemory_policy:allkeys-lru evicted_keys:9", KeyRole::Counter, Warning),
            ("95 maxmemory_policy:noeviction", KeyRole::CacheAside, Warning),
        ] {
            let server = ServerInfo::from_fields(&format!("maxmemory:100 used_memory:{info}"));
            assert_eq!(check_memory_limit(&server, &inspect_prefix("a:*", role, true)).verdict, expected, "{info}");
        }
    }
}
