//! Stores a poll's capture, or the evidence that replaces it.

use cachewarden_model::{Client, Poll, Role};

use super::Node;
use crate::calendar::EvaluationContext;

impl Node {
    pub(super) fn process_captures(&mut self, now_seconds: f64, evaluation: &EvaluationContext, poll: &mut Poll) {
        self.captures.record_outcome(now_seconds, poll);
        let mut episode = self.detector.episode.as_mut();
        if let Some(lost_keys) = episode.as_mut().and_then(|episode| episode.lost_keys.as_mut()) {
            lost_keys.apply_ttl_readings(now_seconds, &poll.key_ttls);
        }
        match (poll.miss_sample.take(), &mut episode) {
            (Some(sample), Some(episode)) => {
                episode.miss_shares.get_or_insert_default().add_recent_sample(now_seconds, sample)
            }
            (Some(sample), None) => self.store.usual_misses.add_baseline_sample(now_seconds, sample),
            (None, _) => {}
        }
        let Some(mut capture) = poll.capture.take() else { return };
        // On a replica every delete comes from the primary, which also sends one for each expired key.
        if poll.sample.role == Role::Replica {
            let deleters = capture.hot_keys.iter_mut().filter_map(|hot_key| hot_key.deleted_by.as_mut());
            deleters.for_each(|client| *client = Client::default());
        }
        self.captures.add(now_seconds, &capture, self.interval.as_ref());
        self.store.add(now_seconds, capture, self.interval.as_ref(), episode, evaluation);
    }
}
