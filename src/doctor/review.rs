//! Checks a node's configuration and keys for use as a cache. A check that lacks data returns `Unknown`, never `Ok`.

use std::collections::BTreeMap;

use super::Check;
use super::Verdict::{Note, Ok, Unknown, Warning};
use super::keys::{KeyInspection, MAX_NULL_TTL_SECONDS, SampledKeyInfo};
use super::memory::{
    check_eviction_policy, check_job_queues, check_memory_limit, check_memory_use, compute_persistent_share,
};
use super::server::ServerInfo;
use crate::model::{KeyRole, Prefix, text};

pub fn review_cache(server: &ServerInfo, keys: &KeyInspection) -> Vec<Check> {
    [
        check_memory_limit,
        check_memory_use,
        check_eviction_policy,
        check_job_queues,
        check_ttl_jitter,
        check_persistent_keys,
        check_hot_keys,
        check_cached_nulls,
    ]
    .map(|check| check(server, keys))
    .into()
}

/// The check for a node of which no key was sampled.
fn build_unsampled_check(subject: &'static str, server: &ServerInfo) -> Check {
    Check::new(
        subject,
        Unknown,
        if server.sample.keys == Some(0.0) { "It holds no keys." } else { "No keys could be sampled." },
    )
}

/// In descending order of group size.
fn group_by_prefix<'a>(keys: impl Iterator<Item = &'a SampledKeyInfo>) -> Vec<(&'a Prefix, Vec<&'a SampledKeyInfo>)> {
    let mut groups: BTreeMap<&Prefix, Vec<&SampledKeyInfo>> = BTreeMap::new();
    keys.for_each(|key| groups.entry(&key.prefix).or_default().push(key));
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, keys)| std::cmp::Reverse(keys.len()));
    groups
}

fn format_top_prefixes<'a>(keys: impl Iterator<Item = &'a SampledKeyInfo>) -> String {
    text::format_list(&group_by_prefix(keys).into_iter().take(3).map(|(prefix, _)| prefix).collect::<Vec<_>>(), "and")
}

/// Extrapolates `sample_count` sampled keys of `prefix` to its estimated key count, or else to the node's.
fn format_key_estimate(prefix: &Prefix, sample_count: usize, server: &ServerInfo, keys: &KeyInspection) -> String {
    let prefix_key_count = keys.prefixes.iter().find(|info| info.prefix == *prefix).and_then(|info| info.keys);
    let weight = match prefix_key_count {
        Some(key_count) => key_count / keys.sampled.iter().filter(|key| key.prefix == *prefix).count() as f64,
        None => server.sample.keys.map_or(1.0, |key_count| key_count / keys.sampled.len() as f64),
    };
    text::format_approximate(weight * sample_count as f64)
}

fn check_ttl_jitter(server: &ServerInfo, keys: &KeyInspection) -> Check {
    const SUBJECT: &str = "TTL jitter";
    if keys.sampled.is_empty() {
        return build_unsampled_check(SUBJECT, server);
    }
    // The expiry of any other key causes no database read, and its TTL has a meaning that jitter would change.
    let cached_keys = keys.sampled.iter().filter(|key| key.role == KeyRole::CacheAside);
    let groups = group_by_prefix(cached_keys.filter(|key| key.ttl_seconds.is_some()));
    let describe_cohort = |(prefix, group): &(&Prefix, Vec<&SampledKeyInfo>)| {
        let (count, ttl_seconds) = find_expiry_cohort(group)?;
        let (count, ttl_seconds) =
            (format_key_estimate(prefix, count, server, keys), text::format_duration(ttl_seconds));
        Some(format!("About {count} keys of {prefix} will expire together in {ttl_seconds}."))
    };
    match groups.iter().filter_map(describe_cohort).take(3).collect::<Vec<_>>().join(" ") {
        finding if finding.is_empty() => Check::new(SUBJECT, Ok, "No group of cached keys is set to expire together."),
        finding => {
            Check::new(SUBJECT, Warning, finding).with_advice("Add a random 10% to their TTL where they are written.")
        }
    }
}

/// Returns the size and TTL of the largest subset of `group` whose TTLs are within 1% of each other, if it has at least
/// 15 keys and 30% of `group`. A jitter of 10% leaves a tenth of the keys in such a window, and writes spread over time
/// leave fewer.
fn find_expiry_cohort(group: &[&SampledKeyInfo]) -> Option<(usize, f64)> {
    let renewals: Vec<bool> = group.iter().filter_map(|key| key.is_renewed).collect();
    // Sessions with a sliding expiry all have nearly their full TTL remaining, but never expire together.
    if 20 * renewals.iter().filter(|is_renewed| **is_renewed).count() > renewals.len() {
        return None;
    }
    let mut ttls: Vec<f64> =
        group.iter().filter_map(|key| key.ttl_seconds).filter(|ttl_seconds| *ttl_seconds >= 30.0).collect();
    ttls.sort_by(f64::total_cmp);
    let count_window = |(index, ttl_seconds): (usize, &f64)| {
        (ttls.partition_point(|other| *other <= ttl_seconds + (0.01 * ttl_seconds).max(2.0)) - index, *ttl_seconds)
    };
    let (count, ttl_seconds) = ttls.iter().enumerate().map(count_window).max_by_key(|(count, _)| *count)?;
    (count >= 15 && 10 * count >= 3 * group.len()).then_some((count, ttl_seconds))
}

fn check_persistent_keys(server: &ServerInfo, keys: &KeyInspection) -> Check {
    const SUBJECT: &str = "Keys with no TTL";
    const MIN_SHARE: f64 = 0.1;
    let Some(share) = compute_persistent_share(server) else { return build_unsampled_check(SUBJECT, server) };
    let mut finding = format!("{} of the keys have no TTL", text::format_percent(share));
    if share < MIN_SHARE {
        return Check::new(SUBJECT, Ok, finding + ".");
    }
    let (job_keys, other_keys): (Vec<_>, Vec<_>) =
        keys.sampled.iter().filter(|key| key.ttl_seconds.is_none()).partition(|key| key.role == KeyRole::Queue);
    if share * (other_keys.len() as f64) < MIN_SHARE * (job_keys.len() + other_keys.len()) as f64 {
        return Check::new(SUBJECT, Ok, finding + ", mostly those of job queues, which need none.");
    }
    let prefixes = format_top_prefixes(other_keys.into_iter());
    finding += &if prefixes.is_empty() { ".".to_owned() } else { format!(", mostly {prefixes}.") };
    let is_evictable = server.sample.max_memory.is_some()
        && server.sample.eviction_policy == Some(crate::model::EvictionPolicy::AnyKey);
    match is_evictable {
        true => Check::new(SUBJECT, Note, finding)
            .with_advice("One missed invalidation leaves such a key stale indefinitely."),
        false => Check::new(SUBJECT, Warning, finding)
            .with_advice("Nothing ever removes them. Give a TTL to those that are cached data."),
    }
}

fn check_hot_keys(_: &ServerInfo, keys: &KeyInspection) -> Check {
    const SUBJECT: &str = "Hot keys";
    const MIN_SAFE_TTL_SECONDS: f64 = 300.0;
    const MIN_READS_PER_SECOND: f64 = 10.0;
    let Some(hot_keys) = &keys.hot_keys else {
        return Check::new(SUBJECT, Unknown, "Too few reads were seen, or their TTLs may not be read.");
    };
    let at_risk = hot_keys.iter().filter(|key| key.reads_per_second >= MIN_READS_PER_SECOND).filter_map(|key| {
        let (ttl_seconds, reads) = (
            key.ttl_seconds.filter(|ttl_seconds| *ttl_seconds < MIN_SAFE_TTL_SECONDS)?,
            text::format_approximate(key.reads_per_second),
        );
        Some(format!(
            "{}, read about {reads} times a second, expires in {}.",
            key.label,
            text::format_duration(ttl_seconds)
        ))
    });
    match at_risk.take(3).collect::<Vec<_>>().join(" ") {
        finding if finding.is_empty() => Check::new(SUBJECT, Ok, "None expires within 5 minutes."),
        keys => Check::new(SUBJECT, Warning, keys).with_advice(
            "Let one caller rebuild it while the others wait or get the stale value, or refresh it early.",
        ),
    }
}

fn check_cached_nulls(server: &ServerInfo, keys: &KeyInspection) -> Check {
    const SUBJECT: &str = "Null placeholders";
    let list_nulls = || keys.sampled.iter().filter(|key| key.is_null);
    let limit = text::format_duration(MAX_NULL_TTL_SECONDS);
    let Some(max_ttl_seconds) = list_nulls().map(|key| key.ttl_seconds.unwrap_or(f64::INFINITY)).reduce(f64::max)
    else {
        return match keys.are_values_readable {
            true => Check::new(SUBJECT, Ok, format!("None in the sample is kept over {limit}.")),
            false if keys.sampled.is_empty() => build_unsampled_check(SUBJECT, server),
            false => Check::new(SUBJECT, Unknown, "Values may not be read."),
        };
    };
    let retention = if max_ttl_seconds.is_finite() {
        format!("for up to {}", text::format_duration(max_ttl_seconds))
    } else {
        "indefinitely".into()
    };
    Check::new(SUBJECT, Warning, format!("Nulls under {} are kept {retention}.", format_top_prefixes(list_nulls())))
        .with_advice(format!("A row created meanwhile stays hidden. Keep nulls for 30 to 60 s, and at most {limit}."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_expiring_keys(count: u32, is_renewed: bool, mut generate_ttl: impl FnMut() -> f64) -> KeyInspection {
        let build_info = |_| SampledKeyInfo {
            prefix: "sku:*".into(),
            role: KeyRole::CacheAside,
            ttl_seconds: Some(generate_ttl()),
            is_renewed: Some(is_renewed),
            is_null: false,
        };
        KeyInspection { sampled: (0..count).map(build_info).collect(), ..KeyInspection::default() }
    }

    #[test]
    fn cohort_requires_simultaneous_writes_without_jitter() {
        let (server, mut random) =
            (ServerInfo::from_fields("db0:keys=50000,expires=50000"), fastrand::Rng::with_seed(1));
        let check = check_ttl_jitter(&server, &create_expiring_keys(500, false, || 3600.0 - 10.0 * random.f64()));
        assert_eq!(check.finding.unwrap(), "About 50,000 keys of sku:* will expire together in 60 min.");
        for count in [10, 30, 100, 2000] {
            for (min_ttl, max_ttl) in [(3600.0, 3960.0), (0.0, 3600.0), (0.0, 5.0), (0.0, 40.0)] {
                let keys = create_expiring_keys(count, false, || min_ttl + (max_ttl - min_ttl) * random.f64());
                assert_eq!(check_ttl_jitter(&server, &keys).verdict, Ok, "{count} keys from {min_ttl} to {max_ttl}");
            }
        }
        assert_eq!(check_ttl_jitter(&server, &create_expiring_keys(500, true, || 1800.0)).verdict, Ok);
    }

    #[test]
    fn jitter_is_advised_only_for_cached_data() {
        let server = ServerInfo::from_fields("db0:keys=500,expires=500");
        for (role, expected) in
            [(KeyRole::CacheAside, Warning), (KeyRole::Counter, Ok), (KeyRole::Session, Ok), (KeyRole::Lock, Ok)]
        {
            let mut keys = create_expiring_keys(500, false, || 3600.0);
            keys.sampled.iter_mut().for_each(|key| key.role = role);
            assert_eq!(check_ttl_jitter(&server, &keys).verdict, expected, "{role}");
        }
    }

    #[test]
    fn every_verdict_is_unknown_without_data() {
        let checks = review_cache(&ServerInfo::from_fields("connected_clients:1"), &KeyInspection::default());
        assert!(checks.iter().all(|check| check.verdict == Unknown), "{checks:?}");
    }
}
