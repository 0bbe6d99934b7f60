//! Ranks and formats culprits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cachewarden_model::{Client, Culprit, CulpritType, commands, text};

const MAX_CULPRITS: usize = 3;
/// A smaller share is listed only if it is the largest, and a client never is.
pub const MIN_SHARE: f64 = 0.05;
const MIN_CLIENT_SHARE: f64 = 0.1;

/// The `MAX_CULPRITS` largest, each with its share of the sum. Amounts with equal names are summed.
pub fn rank(kind: CulpritType, amounts: impl IntoIterator<Item = (impl Into<Arc<str>>, f64)>) -> Vec<Culprit> {
    rank_within(kind, amounts, 0.0)
}

/// As [`rank`], where `amounts` are parts of a `total` that may be larger than their sum.
pub fn rank_within(
    kind: CulpritType,
    amounts: impl IntoIterator<Item = (impl Into<Arc<str>>, f64)>,
    total: f64,
) -> Vec<Culprit> {
    let mut sums: BTreeMap<Arc<str>, f64> = BTreeMap::new();
    for (name, amount) in amounts.into_iter().filter(|(_, amount)| *amount > 0.0) {
        *sums.entry(name.into()).or_default() += amount;
    }
    let total = total.max(sums.values().sum());
    let mut ranked: Vec<_> = sums.into_iter().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let listed = ranked
        .into_iter()
        .take(MAX_CULPRITS)
        .enumerate()
        .filter(|(index, (_, amount))| *index == 0 || *amount >= MIN_SHARE * total);
    listed.map(|(_, (name, amount))| Culprit::new(kind, &*name, amount / total)).collect()
}

pub fn rank_clients<'a>(amounts: impl IntoIterator<Item = (&'a Client, f64)>) -> Vec<Culprit> {
    rank_clients_within(amounts, 0.0).0
}

/// The hosts of one named application count as one client. Also returns the number of clients.
pub fn rank_clients_within<'a>(
    amounts: impl IntoIterator<Item = (&'a Client, f64)>,
    total: f64,
) -> (Vec<Culprit>, usize) {
    let mut groups: BTreeMap<Result<&str, &str>, (BTreeSet<&str>, f64)> = BTreeMap::new();
    for (client, amount) in amounts.into_iter().filter(|(client, amount)| *amount > 0.0 && !client.host.is_empty()) {
        let (hosts, sum) = groups.entry(client.name.as_deref().ok_or(&client.host)).or_default();
        hosts.insert(&client.host);
        *sum += amount;
    }
    let client_count = groups.len();
    let named_amounts = groups.into_iter().map(|(name, (hosts, sum))| {
        let first = hosts.first().copied().unwrap_or_default();
        match (name, hosts.len()) {
            (Err(host), _) => (host.to_owned(), sum),
            (Ok(name), 1) => (format!("{name} ({first})"), sum),
            (Ok(name), count) => (format!("{name} ({first} and {} more)", count - 1), sum),
        }
    });
    let mut culprits = rank_within(CulpritType::Client, named_amounts, total);
    culprits.retain(|culprit| culprit.share >= MIN_CLIENT_SHARE);
    (culprits, client_count)
}

/// A sentence on the first culprit of type `kind`, from its share and name, after a space. Empty if there is none.
pub fn format_sentence(culprits: &[Culprit], kind: CulpritType, format: impl FnOnce(&str, &str) -> String) -> String {
    let first = culprits.iter().find(|culprit| culprit.kind == kind);
    first
        .map_or_else(String::new, |culprit| format!(" {}", format(&text::format_percent(culprit.share), &culprit.name)))
}

/// The advice that ends in the command to spread the TTLs of the prefixes in `culprits`. Empty if there are none.
pub fn format_spread_advice(address: &str, culprits: &[Culprit], condition: &str) -> String {
    let prefixes = culprits.iter().filter(|culprit| culprit.kind == CulpritType::Prefix);
    let prefixes: Vec<_> = prefixes.map(|culprit| culprit.name.as_str()).collect();
    commands::format_spread_command(address, &prefixes).map_or_else(String::new, |command| {
        format!(" {condition}, if their TTLs may be extended, try this and then add --apply: {command}")
    })
}
