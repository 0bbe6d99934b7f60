//! Updates a node's key sample, and the forecasts that use it.

use cachewarden_model::{BigKey, Key, Now, Poll, Signal};

use super::Node;
use crate::calendar::{DEFAULT_LIMITS, EvaluationContext};
use crate::evidence::ForecastParameters;

impl Node {
    pub(super) fn process_key_sample(&mut self, now: Now, evaluation: &EvaluationContext, poll: &mut Poll) {
        let in_episode = self.detector.episode.is_some();
        self.cohorts.recheck(now.monotonic_seconds, &poll.key_ttls);
        let has_new_entries = !poll.sampled_keys.is_empty();
        self.update_key_sample(now.monotonic_seconds, poll, in_episode);
        self.memory_trend.add_sample(now, &poll.sample, &self.key_sample);
        if has_new_entries {
            let reads = self.signals[Signal::Reads].get_usual().filter(|_| !in_episode);
            if let Some((reads, keys)) = reads.zip(poll.sample.keys) {
                let limits = evaluation.get_limits(Signal::MissRatio);
                let alert_share = self.signals[Signal::MissRatio]
                    .estimate
                    .map_or(0.0, |estimate| (DEFAULT_LIMITS.alert * estimate.fluctuation).max(estimate.usual));
                let harm = limits.harm.max(alert_share * reads);
                let period_remaining_seconds =
                    evaluation.find_upcoming_period_end().map_or(0.0, |end| end.seconds_since(now.time));
                let parameters = ForecastParameters { reads, keys, harm, period_remaining_seconds };
                self.cohorts.search(
                    now.monotonic_seconds,
                    &self.key_sample,
                    &self.store.profile,
                    evaluation,
                    parameters,
                );
            }
        }
    }

    fn update_key_sample(&mut self, now_seconds: f64, poll: &mut Poll, in_episode: bool) {
        let (created_count, read_count) = self.interval.as_ref().map_or((0.0, 0.0), |interval| {
            (interval.count_created_keys().unwrap_or(0.0), interval.count_reads().unwrap_or(1.0))
        });
        self.key_sample.update_totals(now_seconds, &poll.sample, created_count, read_count);
        if !poll.sampled_keys.is_empty() {
            self.key_sample.add_entries(now_seconds, std::mem::take(&mut poll.sampled_keys), in_episode);
        }
        if let Some(scan) = poll.key_scan.take() {
            self.key_sample.add_scan(now_seconds, *scan);
        }
        for (key, bytes) in &poll.big_key_sizes {
            let candidate = self.key_sample.remove_big_key(key).or_else(|| self.describe_hot_key(key));
            if let Some((big_key, bytes)) = candidate.zip(*bytes) {
                self.key_sample.add_big_key(now_seconds, BigKey { bytes, ..big_key });
            }
        }
    }

    fn describe_hot_key(&self, key: &Key) -> Option<BigKey> {
        let (tracked, _) = self.store.hot_keys.iter().find(|(tracked, _)| tracked.key == *key)?;
        Some(BigKey { key: key.clone(), prefix: tracked.prefix.clone(), label: tracked.label.clone(), bytes: 0.0 })
    }
}
