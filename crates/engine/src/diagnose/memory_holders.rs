//! Names what fills a node's memory or its network link: a client's output buffer, a big key or a prefix.

use cachewarden_model::{Counter, Culprit, CulpritType, Signal, text};

use super::DiagnosisContext;
use crate::incidents::Finding;
use crate::render::culprits::{format_sentence, rank_clients, rank_within};

const BUFFER_ADVICE: &str = "End that connection with CLIENT KILL, and make the client read its replies. Set client-output-buffer-limit for normal clients, or maxmemory-clients.";
const LARGE_VALUE_ADVICE: &str =
    "Shrink or split that value, or cache it in the application. Find the write that made it grow.";
/// A key is named from this share of the used memory.
const MIN_KEY_MEMORY_SHARE: f64 = 0.1;
/// Fewer sampled keys do not show which prefix holds the memory.
const MIN_SAMPLED_KEYS: f64 = 20.0;
/// A key is named from this size, and from this share of the server's output.
const MIN_LARGE_VALUE_BYTES: f64 = 32_768.0;
const MIN_OUTPUT_SHARE: f64 = 0.3;

/// Makes `finding` about the clients' buffers, if they hold a significant part of the memory. Returns whether it did.
pub fn attribute_to_buffers(context: &DiagnosisContext<'_>, finding: &mut Finding) -> bool {
    let Some(buffers) = context.node.client_list.get_large_buffers() else { return false };
    finding.culprits = rank_clients(buffers.clients.iter().map(|(client, bytes)| (client, *bytes)));
    finding.summary += &format!(" Clients' output buffers have taken up to {}.", text::format_bytes(buffers.bytes));
    finding.summary += &format_sentence(&finding.culprits, CulpritType::Client, |share, name| {
        format!("{share} of that is for client {name}, which does not read its replies.")
    });
    finding.advice = BUFFER_ADVICE.into();
    true
}

/// Adds what holds most of the memory: the clients' buffers, or else a key or a prefix of the key sample.
pub fn attribute_memory(context: &DiagnosisContext<'_>, finding: &mut Finding) {
    let used_bytes = context.node.get_serving_sample().and_then(|sample| sample.used_memory).unwrap_or(f64::INFINITY);
    if attribute_to_buffers(context, finding) {
        return;
    }
    let sample = &context.node.key_sample;
    if let Some((key, _)) = sample.big_keys.first().filter(|(key, _)| key.bytes >= MIN_KEY_MEMORY_SHARE * used_bytes) {
        finding.culprits.push(Culprit::new(CulpritType::Key, &*key.label, key.bytes / used_bytes));
        finding.summary += &format!(" The key {} holds {}.", key.label, text::format_bytes(key.bytes));
    } else if let Some(keyspace) = sample.estimate_keyspace(context.now.monotonic_seconds)
        && keyspace.sampled_count >= MIN_SAMPLED_KEYS
    {
        let sizes =
            keyspace.prefixes.iter().filter_map(|estimate| Some((estimate.prefix.clone(), estimate.bytes?.value)));
        let total_bytes = keyspace.dataset_bytes.filter(|_| keyspace.has_unattributed_memory).unwrap_or(0.0);
        finding.culprits.extend(rank_within(CulpritType::Prefix, sizes, total_bytes));
        finding.summary += &format_sentence(&finding.culprits, CulpritType::Prefix, |share, name| {
            format!("About {share} of the data is under {name}.")
        });
    }
}

/// Adds the hot key whose value makes up much of the server's output.
pub fn attribute_to_large_value(context: &DiagnosisContext<'_>, finding: &mut Finding) {
    let node = context.node;
    let output_rate = node.second.as_ref().and_then(|second| second.get_rate(Counter::OutputBytes));
    let Some((output_rate, read_rate)) = output_rate.zip(node.signals[Signal::Reads].value) else { return };
    let keys = node.store.hot_keys.iter().filter_map(|(key, share)| Some((key, key.bytes?, share)));
    let Some((key, bytes, read_share)) = keys.clone().max_by(|a, b| (a.1 * a.2).total_cmp(&(b.1 * b.2))) else {
        return;
    };
    // A saturated link slows the readers of the large value most, so its earlier share of the reads is an upper bound.
    let other_rate =
        keys.filter(|(other, ..)| other.key != key.key).map(|(_, bytes, share)| bytes * share * read_rate).sum::<f64>();
    let share = (bytes * read_share * read_rate).min(output_rate - other_rate) / output_rate;
    if bytes < MIN_LARGE_VALUE_BYTES || share < MIN_OUTPUT_SHARE || output_rate < MIN_LARGE_VALUE_BYTES * 10.0 {
        return;
    }
    finding.culprits.push(Culprit::new(CulpritType::Key, &*key.label, share));
    finding.summary += &format!(
        " The server sends {} a second, and the hot key {} holds {}.",
        text::format_bytes(output_rate),
        key.label,
        text::format_bytes(bytes)
    );
    finding.advice = LARGE_VALUE_ADVICE.into();
}
