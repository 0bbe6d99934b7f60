//! Gives a node's read loss detector its reads and its triggers.

use cachewarden_model::{Counter, Kind, Signal};

use super::Node;
use crate::detect::{LossTrigger, ReadLossDetector};
use crate::parameters::read_loss::*;
use crate::peers::Peers;

impl Node {
    pub(super) fn detect_read_loss(&mut self, now_seconds: f64, peers: &Peers) {
        use Kind::*;
        let Some((interval, reads)) =
            self.interval.as_ref().and_then(|interval| Some((interval, interval.count_reads()?)))
        else {
            return;
        };
        // Missing reports do not imply missing reads.
        if self.is_read_loss_undetectable() || self.reported_reads.is_some() {
            return;
        }
        let polled_lock = self.captures.polled_lock.as_ref().filter(|lock| {
            let (usual, count) =
                (self.store.profile.usual.get_usage(&lock.prefix), lock.clients.iter().map(|(_, count)| count));
            self.captures.last_capture_at >= Some(now_seconds - POLLED_LOCK_TTL_SECONDS)
                && interval.get_rate(Counter::Commands) >= Some(MIN_STEADY_RATE)
                && count.sum::<f64>() * self.store.profile.capture_count
                    >= MIN_LOCK_GROWTH * (usual.outcomes.reads + usual.operations.writes)
        });
        let usual_error_rate = self.signals[Signal::Errors].get_usual().unwrap_or(f64::INFINITY);
        // These kinds say nothing about whether applications can use the cache.
        let is_paged = self
            .paged_kinds
            .iter()
            .any(|kind| !matches!(kind, TrafficLoss | ExpiryForecast | HotShard | Memory | Replication | Anomaly));
        let triggers = [
            (is_paged, LossTrigger::PagedIncident),
            (polled_lock.is_some(), LossTrigger::LockPolling),
            (interval.get_rate(Counter::AuthFailures) > Some(2.0 * usual_error_rate), LossTrigger::AuthFailures),
        ];
        for (_, trigger) in triggers.into_iter().filter(|(applies, _)| *applies) {
            self.read_loss.record_trigger(now_seconds, trigger);
        }
        let reads = reads * (1.0 - polled_lock.map_or(0.0, |lock| lock.read_share));
        self.read_loss.add_interval(now_seconds, interval.seconds, reads, is_paged || self.detector.episode.is_some());
        let have_reads_moved = (peers.lost_read_rate.zip(self.read_loss.steady_rate))
            .is_some_and(|(lost_rate, steady_rate)| lost_rate < MIN_CACHE_LOSS_SHARE * steady_rate);
        if have_reads_moved && self.read_loss.get_loss().is_some() {
            self.read_loss = ReadLossDetector::default();
        }
    }

    /// After a daemon restart the steady rate is unknown, and only the stored baseline shows that the reads of a node
    /// with a paged incident are missing.
    pub fn is_read_loss_undetectable(&self) -> bool {
        let reads = &self.signals[Signal::Reads];
        !self.paged_kinds.is_empty()
            && self.read_loss.steady_rate.is_none()
            && reads
                .get_usual()
                .is_some_and(|usual| usual >= MIN_STEADY_RATE && reads.value < Some(RESUMED_SHARE * usual))
    }
}
