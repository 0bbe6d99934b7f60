//! The summary, advice and culprits of each cause of misses.

use cachewarden_model::{Culprit, CulpritType, KeyRole, Kind, Severity, Signal, SignalSnapshot, commands, text};

use super::culprits::{self, format_sentence};
use crate::calendar::EvaluationContext;
use crate::classify::{Cause, Explanation, FillFault, TotalCause};
use crate::detect::MissLevel;
use crate::evidence::{Loss, LossKind};
use crate::incidents::Finding;
use crate::measure::Signals;
use crate::parameters::fills::MIN_GRADUAL_EXPIRY_SECONDS;

/// The signals that extra misses affect.
pub const MISS_SIGNALS: [Signal; 6] =
    [Signal::MissRatio, Signal::NullRatio, Signal::Reads, Signal::Expiries, Signal::Evictions, Signal::BackendLatency];
/// An older loss is given with its age, in seconds.
const MIN_STATED_AGE_SECONDS: f64 = 30.0;

const CACHE_NULLS_ADVICE: &str =
    "Stop or limit the caller. Cache empty results for 30 to 60 s, or admit only known ids.";
const KNOWN_IDS_ADVICE: &str = "Stop or limit the caller, or admit only known ids. Caching nulls does not help here, since each id is new, and the placeholders take memory.";
const JITTER_ADVICE: &str = "Limit the database's concurrency until the cache has refilled. Then add random jitter to these keys' TTLs, so that they do not expire together again.";
const EVICTION_ADVICE: &str = "Stop or slow the writer, or give its keys a short TTL or an instance of their own. If the data are needed, raise maxmemory.";
const COLD_START_ADVICE: &str =
    "Limit the database's concurrency until the cache has warmed, and load the hottest keys first.";
const BREAKDOWN_ADVICE: &str = "Write the key now. Then let only one caller rebuild it while the others wait or get the stale value, or refresh it before it expires.";
const KEY_CHANGE_ADVICE: &str = "A deploy has probably changed the key names. Limit the database's concurrency until the new keys are filled, or roll back. Next time, fill the new keys first or move traffic gradually.";
const DELETED_KEY_ADVICE: &str =
    "Stop the code that deletes it. Overwrite the key when its data change, and let only one caller rebuild it.";
const STOPPED_FILLS_ADVICE: &str = "Check that the database answers, and look in the application's log for failed cache writes. Roll back any deploy that changed serialization or the cache library.";
const SHORT_TTL_ADVICE: &str = "Restore the TTL. Look for a deploy or a library upgrade that confuses seconds with milliseconds, or a duration with a timestamp.";
const MISS_SURGE_ADVICE: &str = "Check the database's load. Look for a crawler or a job that reads rows which are not cached, or a deploy that changed key names.";

struct Description {
    text: String,
    advice: String,
    culprits: Vec<Culprit>,
}

/// `signals` are those of a node that the cause affects.
pub fn render_cause(
    now_seconds: f64,
    total: &TotalCause,
    severity: Severity,
    signals: &Signals,
    evaluation: &EvaluationContext,
) -> Finding {
    let (cause, level) = (&total.cause, &total.cause.level);
    let is_harmless = matches!(cause.explanation, Explanation::Harmless(_));
    let harm = format!(": about {} extra database reads a second", text::format_approximate(cause.extra_rate));
    let Description { text, advice, culprits } = describe_cause(now_seconds, total);
    let summary = format!(
        "{} of reads miss{}, usually {}{}{}.{text}{}",
        text::format_percent(level.get_ratio()),
        if total.node_count > 1 { format!(" on {} nodes", total.node_count) } else { String::new() },
        text::format_percent(level.estimate.usual),
        evaluation.get_period_name().map_or_else(String::new, |name| format!(" (during {name})")),
        if is_harmless { "" } else { &harm },
        cause.capture_skip.map_or_else(String::new, |skip| {
            let subject = if culprits.is_empty() { "Keys and clients" } else { "Clients" };
            format!(" {subject} cannot be seen: {}.", skip.describe_reason())
        }),
    );
    let is_unusual = |signal: &&Signal| signals[**signal].get_multiple() >= Some(evaluation.get_limits(**signal).watch);
    let unusual = MISS_SIGNALS[1..].iter().filter(is_unusual).filter_map(|signal| signals.create_snapshot(*signal));
    Finding {
        signals: [create_snapshot(level)].into_iter().chain(unusual).collect(),
        culprits,
        ruled_out: cause.ruled_out.iter().filter(|_| !is_harmless).map(ToString::to_string).collect(),
        extra_reads: (!is_harmless).then_some(cause.extra_rate),
        primary_signal: Some(Signal::MissRatio),
        frozen_signals: if severity.is_paging() { MISS_SIGNALS.to_vec() } else { Vec::new() },
        is_harmless,
        ..Finding::new(cause.get_kind(), severity, summary, &advice)
    }
}

/// A loss of nearly all keys that has caused no extra misses so far.
pub fn render_wipe(now_seconds: f64, address: &str, loss: &Loss) -> Finding {
    let summary =
        format!("{} It has caused no extra database reads so far.", describe_removal(now_seconds, address, loss));
    Finding {
        is_harmless: true,
        ..Finding::new(Kind::ColdStart, Severity::Watch, summary, &get_removal_advice(address, loss))
    }
}

/// A hot key that was lost and is already rebuilt.
pub fn render_stampede(address: &str, label: &str, level: &MissLevel) -> Finding {
    let reader_count = text::format_approximate(level.get_extra_count());
    let summary = format!(
        "The hot key {label} was briefly missing: about {reader_count} readers went to the database before it was rebuilt."
    );
    Finding {
        signals: vec![create_snapshot(level)],
        primary_signal: Some(Signal::MissRatio),
        extra_reads: Some(level.extra_rate),
        culprits: vec![Culprit::new(CulpritType::Key, label, 1.0)],
        ..Finding::new(Kind::Breakdown, Severity::Watch, summary, &get_breakdown_advice(address, label))
    }
}

fn create_snapshot(level: &MissLevel) -> SignalSnapshot {
    SignalSnapshot::new(Signal::MissRatio.name(), level.get_ratio(), Some(level.estimate))
}

fn describe_cause(now_seconds: f64, total: &TotalCause) -> Description {
    let (cause, address) = (&total.cause, &*total.dominant_node);
    let is_from_key_sample = cause.prefixes.is_empty();
    let amounts = if is_from_key_sample { &cause.lost_prefixes } else { &cause.prefixes };
    let mut prefixes = culprits::rank(CulpritType::Prefix, amounts.iter().cloned());
    // The largest of many small shares is sampling noise. For the other explanations, it is an example of the cause.
    let is_spread = matches!(cause.explanation, Explanation::Unexplained | Explanation::FillFailure(_))
        && prefixes.first().is_some_and(|prefix| prefix.share < culprits::MIN_SHARE);
    if is_spread {
        prefixes.clear();
    }
    let format_prefix = |format: &dyn Fn(&str, &str) -> String| format_sentence(&prefixes, CulpritType::Prefix, format);
    let prefix_share = if is_spread {
        format!(" No prefix has {} of the extra misses.", text::format_percent(culprits::MIN_SHARE))
    } else if is_from_key_sample {
        format_prefix(&|share, name| format!("In the key sample, {share} of the lost keys match {name}."))
    } else {
        format_prefix(&|share, name| format!("{share} of the extra misses are for {name}."))
    };
    let (text, advice) = match &cause.explanation {
        Explanation::Penetration { caches_nulls } => {
            let (fill_description, advice) = match caches_nulls {
                true => ("are filled with a null placeholder", KNOWN_IDS_ADVICE),
                false => ("never get filled", CACHE_NULLS_ADVICE),
            };
            let text = format_prefix(&|share, name| format!("{share} ask for {name} keys that {fill_description}."));
            return add_client_culprits(cause, Description { text, advice: advice.into(), culprits: prefixes });
        }
        Explanation::Unexplained => {
            let text = format!(" The cause is unknown.{prefix_share}");
            return add_client_culprits(
                cause,
                Description { text, advice: MISS_SURGE_ADVICE.into(), culprits: prefixes },
            );
        }
        Explanation::FillFailure(fault) => {
            let (text, advice) = describe_fill_fault(*fault);
            return add_client_culprits(
                cause,
                Description { text: text + &prefix_share, advice: advice.into(), culprits: prefixes },
            );
        }
        Explanation::Breakdown => {
            let mut culprits = culprits::rank(CulpritType::Key, cause.keys.iter().cloned());
            let label = culprits.first().map_or("", |key| &key.name);
            let deleters = culprits::rank_clients(cause.clients.iter().map(|(client, rate)| (client, *rate)));
            if let Some(deleter) = deleters.first() {
                let text = format!(
                    " Client {} keeps deleting the hot key {label}, and each of its readers rebuilds it.",
                    deleter.name
                );
                culprits.extend(deleters);
                return Description { text, advice: DELETED_KEY_ADVICE.into(), culprits };
            }
            let text = format!(" The hot key {label} is missing, and each of its readers rebuilds it.");
            return Description { text, advice: get_breakdown_advice(address, label), culprits };
        }
        Explanation::Loss(loss @ Loss { kind: LossKind::Eviction, .. }) => return describe_eviction(cause, loss),
        Explanation::Loss(loss @ Loss { kind: LossKind::Expiry, .. }) => (
            describe_expiry(now_seconds, cause, loss) + &prefix_share,
            JITTER_ADVICE.to_owned() + &culprits::format_spread_advice(address, &prefixes, "Once they are back"),
        ),
        Explanation::Loss(loss) => {
            let subject = if total.node_count > 1 { format!("{} nodes", total.node_count) } else { address.to_owned() };
            (
                format!(" {}{prefix_share}", describe_removal(now_seconds, &subject, loss)),
                get_removal_advice(address, loss),
            )
        }
        Explanation::InferredPenetration { is_reported: false } => {
            let text = format!(" The missed keys are not being filled, so they probably do not exist.{prefix_share}");
            let advice = CACHE_NULLS_ADVICE.into();
            return add_client_culprits(cause, Description { text, advice, culprits: prefixes });
        }
        Explanation::InferredPenetration { is_reported: true } => (
            format_prefix(&|share, name| {
                format!("Applications report more empty answers, {share} of them for {name}.")
            }),
            CACHE_NULLS_ADVICE.into(),
        ),
        Explanation::KeyChange { old_prefix } => (
            format_prefix(&|_, name| {
                format!("Reads have moved from {old_prefix} to the new key names {name}, which are not cached yet.")
            }),
            KEY_CHANGE_ADVICE.into(),
        ),
        Explanation::Harmless(role) => (
            format_prefix(&|_, name| format!("The rise is in {name}: {}, not database reads.", describe_role(*role))),
            "Nothing. If these lookups do reach a database, set `role = \"cache_aside\"` in a [[prefix]].".into(),
        ),
    };
    Description { text, advice, culprits: prefixes }
}

fn describe_fill_fault(fault: FillFault) -> (String, &'static str) {
    let FillFault::ShortTtl { ttl, usual_ttl } = fault else {
        return (" Missed keys are no longer being stored.".into(), STOPPED_FILLS_ADVICE);
    };
    let usual_ttl =
        usual_ttl.map_or_else(String::new, |seconds| format!(", usually about {}", text::format_duration(seconds)));
    (format!(" Fills expire at once: their TTL is about {}{usual_ttl}.", text::format_duration(ttl)), SHORT_TTL_ADVICE)
}

fn describe_role(role: KeyRole) -> &'static str {
    match role {
        KeyRole::CacheAside => "cached rows",
        KeyRole::ExistenceCheck => "existence checks",
        KeyRole::Counter => "counters",
        KeyRole::Lock => "locks",
        KeyRole::Queue => "queue polls",
        KeyRole::Session => "sessions",
    }
}

/// Adds the clients responsible for `cause`, and any single key with a large share of its reads.
fn add_client_culprits(cause: &Cause, mut description: Description) -> Description {
    let clients = cause.clients.iter().map(|(client, rate)| (client, *rate));
    let (culprits, host_count) = culprits::rank_clients_within(clients, cause.extra_rate);
    description.text += &match culprits.is_empty() {
        true if host_count > 1 => format!(" They are spread over {host_count} clients or more."),
        _ => format_sentence(&culprits, CulpritType::Client, |share, name| format!("{share} come from client {name}.")),
    };
    let keys = culprits::rank_within(CulpritType::Key, cause.keys.iter().cloned(), cause.extra_rate);
    description.text +=
        &format_sentence(&keys, CulpritType::Key, |share, name| format!("{share} ask for the one key {name}."));
    description.culprits.extend(culprits.into_iter().chain(keys));
    description
}

fn describe_expiry(now_seconds: f64, cause: &Cause, loss: &Loss) -> String {
    // The server counts an expired key only when it accesses that key, so the count is a lower bound.
    let (count, age) = (text::format_approximate(loss.key_count), format_age(now_seconds, loss));
    let seconds = loss.ended_at - loss.started_at;
    if seconds < MIN_GRADUAL_EXPIRY_SECONDS || !age.is_empty() {
        return format!(" At least {count} keys expired together{age}.");
    }
    let alternative = cause.capture_skip.map_or("", |_| " Fills with too short a TTL would have the same effect.");
    format!(" At least {count} keys expired within {}.{alternative}", text::format_duration(seconds))
}

fn describe_eviction(cause: &Cause, loss: &Loss) -> Description {
    let mut culprits =
        culprits::rank(CulpritType::Prefix, cause.writers.iter().map(|(prefix, _, bytes)| (prefix.clone(), *bytes)));
    culprits.extend(culprits::rank_clients(cause.writers.iter().map(|(_, client, bytes)| (client, *bytes))));
    let text = format!(
        " About {} keys have been evicted beyond the usual.{}{}",
        text::format_approximate(loss.key_count),
        format_sentence(&culprits, CulpritType::Prefix, |share, name| format!(
            "{share} of the new bytes go to {name}."
        )),
        format_sentence(&culprits, CulpritType::Client, |share, name| format!("{share} are written by client {name}.")),
    );
    Description { text, advice: EVICTION_ADVICE.into(), culprits }
}

fn format_age(now_seconds: f64, loss: &Loss) -> String {
    let age = now_seconds - loss.ended_at;
    if age < MIN_STATED_AGE_SECONDS { String::new() } else { format!(" {} earlier", text::format_duration(age)) }
}

fn describe_removal(now_seconds: f64, subject: &str, loss: &Loss) -> String {
    let (lost, before, age) = (
        text::format_approximate(loss.key_count),
        text::format_approximate(loss.keys_before),
        format_age(now_seconds, loss),
    );
    match loss.kind {
        LossKind::Restart => format!("{subject} restarted and lost about {lost} of {before} keys{age}."),
        _ => format!("About {lost} of the {before} keys on {subject} were flushed or deleted{age}."),
    }
}

fn get_removal_advice(address: &str, loss: &Loss) -> String {
    let prevention = match loss.kind {
        LossKind::Restart => "A replica or a snapshot would let the node come back warm.",
        _ => "Find the deploy or job that removed the keys, and deny it FLUSHALL and FLUSHDB.",
    };
    format!(
        "{COLD_START_ADVICE} {prevention} To copy from a warm cache, try this and then add --apply: {}",
        commands::format_preheat_command(address)
    )
}

fn get_breakdown_advice(address: &str, label: &str) -> String {
    let Some(command) = commands::format_extend_ttl_command(address, label, 60.0) else {
        return BREAKDOWN_ADVICE.to_owned();
    };
    format!("{BREAKDOWN_ADVICE} To keep it for an hour once it is back, try this and then add --apply: {command}")
}
