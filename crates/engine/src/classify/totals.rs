//! Sums each cause over a cache's nodes, since a flood or a deploy spreads over its shards.

use std::collections::BTreeMap;
use std::sync::Arc;

use cachewarden_model::Kind;

use super::{Cause, Explanation};

/// With more affected nodes, a total is computed once per `CACHED_SECONDS`, and not for each of their readings.
const MAX_UNCACHED_NODES: usize = 16;
const CACHED_SECONDS: f64 = 0.5;

#[derive(Clone)]
pub struct TotalCause {
    pub cause: Cause,
    /// The node with the largest part, whose explanation is used for the total.
    pub dominant_node: Arc<str>,
    pub node_count: usize,
}

#[derive(Default)]
pub struct CacheCauses {
    by_node: BTreeMap<Arc<str>, Vec<Cause>>,
    totals: BTreeMap<(Kind, bool), (f64, Arc<TotalCause>)>,
}

impl CacheCauses {
    pub fn retain_nodes(&mut self, is_monitored: impl Fn(&str) -> bool) {
        self.by_node.retain(|address, _| is_monitored(address));
    }

    /// Replaces the causes of the node `address`, and returns the cache's total for each of them.
    pub fn update(&mut self, now_seconds: f64, address: &Arc<str>, causes: Vec<Cause>) -> Vec<Arc<TotalCause>> {
        if causes.is_empty() {
            self.by_node.remove(address);
            self.totals.retain(|_, (computed_at, _)| now_seconds - *computed_at < CACHED_SECONDS);
            return Vec::new();
        }
        let keys: Vec<_> = causes.iter().map(get_key).collect();
        self.by_node.insert(address.clone(), causes);
        let is_cached = self.by_node.len() > MAX_UNCACHED_NODES;
        self.totals.retain(|_, (computed_at, _)| is_cached && now_seconds - *computed_at < CACHED_SECONDS);
        let get_total = |key| {
            if !self.totals.contains_key(&key) {
                self.totals.insert(key, (now_seconds, Arc::new(sum_causes(&self.by_node, key)?)));
            }
            self.totals.get(&key).map(|(_, total)| total.clone())
        };
        keys.into_iter().filter_map(get_total).collect()
    }
}

fn get_key(cause: &Cause) -> (Kind, bool) {
    (cause.get_kind(), matches!(cause.explanation, Explanation::Harmless(_)))
}

fn sum_causes(by_node: &BTreeMap<Arc<str>, Vec<Cause>>, key: (Kind, bool)) -> Option<TotalCause> {
    let causes = by_node.iter().flat_map(|(address, causes)| causes.iter().map(move |cause| (address, cause)));
    let causes = causes.filter(|(_, cause)| get_key(cause) == key);
    let (dominant_node, dominant_cause) = causes.clone().max_by(|a, b| a.1.extra_rate.total_cmp(&b.1.extra_rate))?;
    let mut total = TotalCause { cause: dominant_cause.clone(), dominant_node: dominant_node.clone(), node_count: 1 };
    for (_, cause) in causes.filter(|(address, _)| *address != dominant_node) {
        add_cause(&mut total.cause, cause);
        total.node_count += 1;
    }
    Some(total)
}

fn add_cause(sum: &mut Cause, other: &Cause) {
    let compute_mean = |value: f64, other_value: f64, other_share: f64| value + other_share * (other_value - value);
    sum.multiple = compute_mean(sum.multiple, other.multiple, other.extra_rate / (sum.extra_rate + other.extra_rate));
    sum.extra_rate += other.extra_rate;
    sum.min_extra_rate += other.min_extra_rate.max(0.0);
    let (level, added) = (&mut sum.level, &other.level);
    let read_share = added.read_rate / (level.read_rate + added.read_rate);
    level.estimate.usual = compute_mean(level.estimate.usual, added.estimate.usual, read_share);
    level.estimate.fluctuation = compute_mean(level.estimate.fluctuation, added.estimate.fluctuation, read_share);
    level.read_rate += added.read_rate;
    level.miss_rate += added.miss_rate;
    level.extra_rate += added.extra_rate;
    sum.prefixes.extend_from_slice(&other.prefixes);
    sum.lost_prefixes.extend_from_slice(&other.lost_prefixes);
    sum.clients.extend_from_slice(&other.clients);
    sum.keys.extend_from_slice(&other.keys);
    sum.writers.extend_from_slice(&other.writers);
    sum.ruled_out.retain(|name| other.ruled_out.contains(name));
    if let (Explanation::Loss(loss), Explanation::Loss(added)) = (&mut sum.explanation, &other.explanation) {
        (loss.key_count, loss.keys_before) = (loss.key_count + added.key_count, loss.keys_before + added.keys_before);
    }
}
