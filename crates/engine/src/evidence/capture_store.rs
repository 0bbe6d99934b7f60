//! Processes a node's captures: corrects them against INFO, tracks their absent keys, and learns the usual traffic.

use std::collections::VecDeque;

use cachewarden_model::{Capture, Counter, KeyRole, Prefix};

use super::{
    CapturedMisses, FillDeficits, FillTracker, HotKeys, MissShares, Traffic, TrafficProfile, Usage, infer_role,
};
use crate::calendar::EvaluationContext;
use crate::detect::Episode;
use crate::measure::Interval;
use crate::parameters::evidence::{CONFIRMATION_SECONDS, INITIAL_READ_AGE_SECONDS};
use crate::parameters::roles::{MIN_REWRITTEN_READS, MIN_REWRITTEN_SHARE};

const MAX_UNLEARNED_CAPTURES: usize = 16;
/// Seconds before the start of an episode in which a capture may already hold its misses.
const ONSET_MARGIN_SECONDS: f64 = 2.0;
/// The null share counts an absent key as filled at the rate seen over this many seconds before.
const RECENT_FILL_SECONDS: f64 = 400.0;

/// The cache-aside prefixes whose hits were mostly followed by a write of the same key in the latest capture.
#[derive(Default)]
pub struct Rewrites {
    /// Each prefix with its rewritten hits, as a share of all reads.
    pub shares: Vec<(Prefix, f64)>,
    /// The number of consecutive captures that had such a prefix.
    pub capture_count: u32,
}

#[derive(Default)]
pub struct CaptureStore {
    pub rewrites: Rewrites,
    pub profile: TrafficProfile,
    pub fills: FillTracker,
    pub fill_deficits: FillDeficits,
    pub hot_keys: HotKeys,
    /// From the `keymiss` events outside episodes.
    pub usual_misses: MissShares,
    /// Captures, with their times, that wait until their absent keys have been probed for the last time.
    unlearned: VecDeque<(f64, Traffic)>,
}

impl CaptureStore {
    /// `interval` contains the capture.
    pub fn add(
        &mut self,
        now_seconds: f64,
        capture: Capture,
        interval: Option<&Interval>,
        episode: Option<&mut Episode>,
        evaluation: &EvaluationContext,
    ) {
        let mut traffic = Traffic::from_flows(capture.flows);
        if let Some(interval) = interval {
            self.remove_false_misses(&mut traffic, interval, evaluation);
        }
        self.update_rewrites(&traffic, evaluation);
        let cache_aside = (traffic.prefixes.iter())
            .filter(|(prefix, usage)| infer_role(prefix, usage, &self.profile, evaluation) == KeyRole::CacheAside);
        self.fill_deficits.add_capture(now_seconds, cache_aside, &self.profile.usual);
        let absent_keys = capture.absent_keys.into_iter().filter(|(key, _)| !self.hot_keys.contains(key));
        self.fills.add_capture(now_seconds, &traffic, absent_keys);
        let fills_start = episode.as_ref().map_or(now_seconds - RECENT_FILL_SECONDS, |episode| episode.started_at);
        if let Some(episode) = episode {
            let captured = episode.captured.get_or_insert_with(CapturedMisses::default);
            captured.add(now_seconds, &traffic, &capture.hot_keys, capture.probe_weight.max(1.0), &self.hot_keys);
        }
        // The readers of a lost hot key wait for its refill, and get no null result.
        for hot_key in capture
            .hot_keys
            .iter()
            .filter(|hot_key| hot_key.deleted_by.is_some() || self.hot_keys.contains(&hot_key.key))
        {
            if let Some(Usage { outcomes, .. }) = traffic.prefixes.get_mut(&hot_key.prefix) {
                let count = hot_key.outcomes.absent.min(outcomes.absent);
                (outcomes.absent, outcomes.refilled) = (outcomes.absent - count, outcomes.refilled + count);
            }
        }
        self.hot_keys.add(now_seconds, &capture.hot_keys, traffic.count_reads());
        self.unlearned.drain(..(self.unlearned.len() + 1).saturating_sub(MAX_UNLEARNED_CAPTURES));
        self.unlearned.push_back((now_seconds, Traffic { prefixes: traffic.prefixes.clone(), ..Traffic::default() }));
        self.fills.resolve_absent_reads(&mut traffic, fills_start);
        self.profile.add(now_seconds, &traffic);
    }

    fn update_rewrites(&mut self, traffic: &Traffic, evaluation: &EvaluationContext) {
        let is_rewritten = |prefix: &Prefix, usage: &Usage| {
            usage.overwrites >= MIN_REWRITTEN_SHARE * usage.outcomes.reads.max(MIN_REWRITTEN_READS)
                && self.profile.usual.get_usage(prefix).outcomes.reads >= MIN_REWRITTEN_READS
                && infer_role(prefix, &Usage::default(), &self.profile, evaluation) == KeyRole::CacheAside
        };
        let rewritten = traffic.prefixes.iter().filter(|(prefix, usage)| is_rewritten(prefix, usage));
        let shares: Vec<_> =
            rewritten.map(|(prefix, usage)| (prefix.clone(), usage.overwrites / traffic.count_reads())).collect();
        let capture_count = if shares.is_empty() { 0 } else { self.rewrites.capture_count.saturating_add(1) };
        self.rewrites = Rewrites { shares, capture_count };
    }

    /// A read that is followed by a write looks like a refilled miss, but sessions and counters are written after
    /// hits too. INFO's count of misses bounds how many were real.
    fn remove_false_misses(&self, traffic: &mut Traffic, interval: &Interval, evaluation: &EvaluationContext) {
        let Some((miss_count, miss_ratio)) = interval.counts[Counter::Misses].zip(interval.get_miss_ratio()) else {
            return;
        };
        let mut ambiguous = Vec::new();
        let expected_misses = miss_ratio * traffic.sum(|usage| usage.get_miss_lookups() + usage.get_hit_lookups());
        for (prefix, usage) in traffic.prefixes.iter_mut().filter(|(_, usage)| usage.outcomes.refilled > 0.0) {
            usage.overwrites = (usage.outcomes.refilled - miss_count).max(0.0);
            usage.outcomes.refilled -= usage.overwrites;
            if infer_role(prefix, usage, &self.profile, evaluation) != KeyRole::CacheAside {
                ambiguous.push((prefix.clone(), usage.outcomes.refilled));
            }
        }
        let ambiguous_count: f64 = ambiguous.iter().map(|(_, count)| count).sum();
        let false_count = (traffic.sum(Usage::get_miss_lookups) - expected_misses).clamp(0.0, ambiguous_count);
        for (prefix, count) in ambiguous.into_iter().filter(|_| false_count > 0.0) {
            traffic
                .prefixes
                .entry(prefix)
                .and_modify(|usage| usage.outcomes.refilled -= count * false_count / ambiguous_count);
        }
    }

    /// Learns the captures that are complete. With `is_frozen`, those of the last `ONSET_MARGIN_SECONDS` are dropped.
    pub fn learn(&mut self, now_seconds: f64, is_frozen: bool) {
        if is_frozen {
            self.unlearned.retain(|(captured_at, _)| now_seconds - captured_at > ONSET_MARGIN_SECONDS);
        }
        while let Some((captured_at, mut traffic)) =
            self.unlearned.pop_front_if(|(captured_at, _)| now_seconds - *captured_at > CONFIRMATION_SECONDS + 1.0)
        {
            self.fills.resolve_absent_reads(&mut traffic, captured_at - 2.0 * INITIAL_READ_AGE_SECONDS);
            self.profile.learn(captured_at, traffic);
        }
    }
}
