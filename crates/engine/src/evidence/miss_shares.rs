//! The distribution of a node's misses over prefixes, from `keymiss` events.

use std::sync::Arc;

use cachewarden_model::{Flow, MissSample, Outcomes, Prefix};

use super::Traffic;
use crate::parameters::classification::PRIOR_MISS_COUNT;
use crate::parameters::evidence::{BASELINE_CAPTURE_COUNT, CAPTURE_WEIGHT_SECONDS, MIN_RETAINED_MISSES};

#[derive(Default)]
pub struct MissShares {
    /// Every read in it is a miss.
    traffic: Traffic,
    /// The label, prefix and weighted miss count of the most missed key.
    top_key: Option<(Arc<str>, Prefix, f64)>,
    pub sampled_at: f64,
}

impl MissShares {
    /// For the shares of an episode, in which newer samples have a higher weight.
    pub fn add_recent_sample(&mut self, now_seconds: f64, sample: MissSample) {
        let retained_by_age = (-(now_seconds - self.sampled_at) / CAPTURE_WEIGHT_SECONDS).exp();
        let retained_by_size = (MIN_RETAINED_MISSES - sample.count_misses()) / self.count_misses().max(1.0);
        self.add_sample(now_seconds, sample, retained_by_age.max(retained_by_size).min(1.0));
    }

    pub fn add_baseline_sample(&mut self, now_seconds: f64, sample: MissSample) {
        self.add_sample(now_seconds, sample, 1.0 - 1.0 / BASELINE_CAPTURE_COUNT);
    }

    fn add_sample(&mut self, now_seconds: f64, sample: MissSample, retained_share: f64) {
        let to_flow =
            |(prefix, reads)| Flow { prefix, outcomes: Outcomes { reads, ..Outcomes::default() }, ..Flow::default() };
        let traffic = Traffic::from_flows(sample.prefixes.into_iter().map(to_flow).collect());
        self.traffic.blend(retained_share, &traffic, 1.0);
        let previous_key = self.top_key.take().map(|(label, prefix, count)| (label, prefix, retained_share * count));
        self.top_key = match (previous_key, sample.top_key) {
            (Some(previous), Some(new)) if previous.0 == new.0 => Some((new.0, new.1, previous.2 + new.2)),
            (previous, new) => previous.into_iter().chain(new).max_by(|a, b| a.2.total_cmp(&b.2)),
        };
        self.sampled_at = now_seconds;
    }

    pub fn count_misses(&self) -> f64 {
        self.traffic.count_reads()
    }

    /// The label and prefix of the most missed key, and its share of the misses.
    pub fn get_top_key(&self) -> Option<(&Arc<str>, &Prefix, f64)> {
        self.top_key.as_ref().map(|(label, prefix, count)| (label, prefix, count / self.count_misses()))
    }

    /// Each prefix's share of the extra misses, given the current and the usual misses per second.
    pub fn divide_excess(&self, usual: &Self, miss_rate: f64, usual_miss_rate: f64) -> Vec<(Prefix, f64)> {
        let (miss_count, usual_miss_count) = (self.count_misses(), usual.count_misses());
        let compute_excess = |prefix: &Prefix| {
            let share = self.traffic.get_usage(prefix).outcomes.reads / miss_count;
            // Without a baseline, the usual misses are assumed to be distributed as the current ones are.
            let usual_share = (usual.traffic.get_usage(prefix).outcomes.reads + PRIOR_MISS_COUNT * share)
                / (usual_miss_count + PRIOR_MISS_COUNT);
            (prefix.clone(), share * miss_rate - usual_share * usual_miss_rate)
        };
        let excesses: Vec<_> =
            self.traffic.prefixes.keys().map(compute_excess).filter(|(_, rate)| *rate > 0.0).collect();
        let total_rate: f64 = excesses.iter().map(|(_, rate)| rate).sum();
        excesses.into_iter().map(|(prefix, rate)| (prefix, rate / total_rate)).collect()
    }
}
