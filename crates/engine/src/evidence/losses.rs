//! The losses of keys that a node has had, each with its own time and size. Misses can follow a loss by minutes.

use cachewarden_model::{Counter, Role, Sample, Signal};
use serde::{Deserialize, Serialize};

use crate::measure::{Interval, Signals};
use crate::parameters::losses::*;

const MAX_LOSSES: usize = 16;
/// A node that has been up for less than this many seconds at the first poll has restarted together with the daemon.
const MAX_RESTART_UPTIME_SECONDS: f64 = 120.0;
/// The count is stored at least hourly. A fall from an older count says nothing about the present.
const MAX_STORED_COUNT_AGE_SECONDS: f64 = 4500.0;
/// A replica's keys expire by DEL from its primary, so only a loss of this share can be distinguished from expiry.
const WIPED_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossKind {
    Restart,
    Deletion,
    Eviction,
    Expiry,
}

#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub kind: LossKind,
    pub started_at: f64,
    pub ended_at: f64,
    pub key_count: f64,
    pub keys_before: f64,
    /// The extra misses a second before it began.
    prior_extra_rate: f64,
}

impl Loss {
    pub fn is_removal(&self) -> bool {
        matches!(self.kind, LossKind::Restart | LossKind::Deletion)
    }

    pub fn is_majority(&self) -> bool {
        self.is_removal() && self.key_count >= 0.5 * self.keys_before
    }

    pub fn is_wipe(&self) -> bool {
        self.is_removal() && self.key_count >= WIPED_SHARE * self.keys_before
    }

    /// Whether it happened when, or after, the misses changed at `now_seconds`.
    pub fn coincides_with(&self, now_seconds: f64) -> bool {
        self.started_at >= now_seconds - COINCIDENCE_SECONDS
    }
}

/// How many keys one run of a server held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyCount {
    run: Option<u64>,
    keys: Option<f64>,
    #[serde(default)]
    uptime: Option<f64>,
    /// The total of expired and evicted keys.
    #[serde(default)]
    reclaimed_count: Option<f64>,
}

impl KeyCount {
    /// A lower bound on the keys that were deleted between this count and a `later` one of the same run.
    fn count_deleted_keys(self, later: Self) -> Option<f64> {
        let reclaimed_count = later.reclaimed_count? - self.reclaimed_count?;
        let is_comparable = self.run == later.run
            && reclaimed_count >= 0.0
            && (0.0..=MAX_STORED_COUNT_AGE_SECONDS).contains(&(later.uptime? - self.uptime?));
        is_comparable.then_some(self.keys? - later.keys? - reclaimed_count)
    }
}

impl From<&Sample> for KeyCount {
    fn from(sample: &Sample) -> Self {
        let reclaimed_count =
            [Counter::Expired, Counter::Evicted].map(|counter| sample.counters[counter]).into_iter().sum();
        Self { run: sample.run_id_hash, keys: sample.keys, uptime: sample.uptime, reclaimed_count }
    }
}

#[derive(Default)]
pub struct Losses {
    /// Oldest first.
    losses: Vec<Loss>,
    pub restarted_at: Option<f64>,
    /// The sustained extra misses a second, as of the previous poll.
    pub extra_rate: f64,
    slot_count: Option<u32>,
    /// When slots last moved away, and the share of the node's slots that has left in that migration.
    migration: Option<(f64, f64)>,
}

impl Losses {
    /// For the first sample of a node whose `earlier` key count was stored.
    pub fn resume(&mut self, now_seconds: f64, earlier: KeyCount, later: &Sample) {
        if earlier.run != later.run_id_hash && later.uptime.is_some_and(|uptime| uptime < MAX_RESTART_UPTIME_SECONDS) {
            self.add_restart(now_seconds, earlier, later);
        } else if let Some((deleted_count, keys_before)) = earlier.count_deleted_keys(later.into()).zip(earlier.keys)
            && later.role == Role::Primary
            && deleted_count >= 0.5 * keys_before
        {
            // A smaller difference may have built up gradually.
            self.add_loss(now_seconds, LossKind::Deletion, deleted_count, keys_before);
        }
    }

    pub fn add_restart(&mut self, now_seconds: f64, earlier: KeyCount, later: &Sample) {
        self.restarted_at = Some(now_seconds);
        if let Some((before, after)) = earlier.keys.zip(later.keys) {
            self.add_loss(now_seconds, LossKind::Restart, before - after, before);
        }
    }

    /// `extra_miss_count` is that of `interval`, during an episode.
    pub fn add_interval(
        &mut self,
        now_seconds: f64,
        interval: &Interval,
        sample: &Sample,
        signals: &Signals,
        extra_miss_count: f64,
    ) {
        let count_beyond_usual = |counter, signal: Signal| {
            let estimate = signals[signal].estimate?;
            Some(interval.counts[counter]? - (estimate.usual + MIN_MULTIPLE * estimate.fluctuation) * interval.seconds)
        };
        let keys_after = sample.keys.unwrap_or(0.0);
        let keys_before = keys_after - interval.key_count_delta.unwrap_or(0.0);
        let expired = count_beyond_usual(Counter::Expired, Signal::Expiries).unwrap_or(0.0);
        self.add_loss(now_seconds, LossKind::Expiry, expired, keys_before);
        let evicted = count_beyond_usual(Counter::Evicted, Signal::Evictions).unwrap_or(0.0);
        self.add_loss(
            now_seconds,
            LossKind::Eviction,
            evicted - EVICTIONS_PER_MISS * extra_miss_count.max(0.0),
            keys_before,
        );

        let removed = -interval.count_created_keys().unwrap_or(0.0);
        let [delete_calls, expire_calls, migrate_calls] =
            [Counter::DeleteCalls, Counter::ExpireCalls, Counter::MigrateCalls].map(|counter| interval.counts[counter]);
        // Keys that move to another shard are still in the cache. Newer servers move slots with no command at all.
        let has_no_removal_commands = sample.is_clustered && delete_calls == Some(0.0) && expire_calls == Some(0.0);
        if removed <= 0.0 || has_no_removal_commands || migrate_calls > Some(0.0) {
            return;
        }
        // An expiry time in the past removes a key at once, and most versions do not count that as expiry.
        let is_by_expire_call = delete_calls < Some(0.5 * removed) && expire_calls >= Some(removed);
        if is_by_expire_call || (sample.role == Role::Replica && removed < WIPED_SHARE * keys_before) {
            let usual_count = (MIN_KEYS + 0.1 * MIN_DELETED_SHARE * keys_before) * interval.seconds;
            self.add_loss(now_seconds, LossKind::Expiry, removed - usual_count, keys_before);
        } else {
            self.add_loss(now_seconds, LossKind::Deletion, removed, keys_before);
            // Deletions that alternate with creations are key churn, not a loss.
            if let Some(loss) = self.losses.iter_mut().rfind(|loss| loss.kind == LossKind::Deletion) {
                loss.key_count = loss.key_count.min((loss.keys_before - keys_after).max(removed));
            }
        }
    }

    fn add_loss(&mut self, now_seconds: f64, kind: LossKind, key_count: f64, keys_before: f64) {
        if key_count <= 0.0 {
            return;
        }
        let is_continued = |loss: &&mut Loss| loss.kind == kind && now_seconds - loss.ended_at <= MAX_GAP_SECONDS;
        match self.losses.iter_mut().rev().find(is_continued) {
            // A much larger loss does not inherit the start of the noise before it.
            Some(loss) if key_count < 10.0 * loss.key_count => {
                loss.key_count = loss.key_count * (-(now_seconds - loss.ended_at) / DECAY_SECONDS).exp() + key_count;
                loss.ended_at = now_seconds;
            }
            _ => {
                self.losses.retain(|loss| loss.key_count >= MIN_KEYS || now_seconds - loss.ended_at <= MAX_GAP_SECONDS);
                if self.losses.len() == MAX_LOSSES {
                    let get_rank = |loss: &Loss| (now_seconds - loss.ended_at < MAX_AGE_SECONDS, loss.key_count as u64);
                    let smallest = (0..MAX_LOSSES).min_by_key(|index| get_rank(&self.losses[*index]));
                    self.losses.remove(smallest.unwrap_or(0));
                }
                self.losses.push(Loss {
                    kind,
                    started_at: now_seconds,
                    ended_at: now_seconds,
                    key_count,
                    keys_before,
                    prior_extra_rate: self.extra_rate,
                });
            }
        }
    }

    /// The number of cluster slots that the node owns currently.
    pub fn set_slot_count(&mut self, now_seconds: f64, slot_count: u32) {
        if let Some(previous) = self.slot_count.replace(slot_count).filter(|previous| *previous > slot_count) {
            let ongoing = self.migration.filter(|(moved_at, _)| now_seconds - moved_at <= COINCIDENCE_SECONDS);
            let share = ongoing.map_or(0.0, |(_, share)| share) + 1.0 - f64::from(slot_count) / f64::from(previous);
            self.migration = Some((now_seconds, share));
        }
    }

    fn is_significant(&self, loss: &Loss) -> bool {
        let migration = self.migration.filter(|(moved_at, _)| (moved_at - loss.ended_at).abs() <= COINCIDENCE_SECONDS);
        let moved_share = migration.map_or(0.0, |(_, share)| MIGRATION_MARGIN * share);
        let min_share = if loss.is_removal() { MIN_DELETED_SHARE.max(moved_share) } else { 0.0 };
        loss.key_count >= MIN_KEYS.max(min_share * loss.keys_before)
    }

    /// The losses that can explain misses that started at `now_seconds`.
    pub fn list_since(&self, now_seconds: f64) -> impl Iterator<Item = &Loss> {
        self.losses
            .iter()
            .filter(move |loss| loss.ended_at >= now_seconds - MAX_AGE_SECONDS && self.is_significant(loss))
    }

    /// The loss that best explains `miss_count` extra misses from `start` on: one that coincides, and then the largest.
    /// A later loss is a cause only if the extra misses a second were at most `max_prior_rate` before it.
    pub fn find_cause(&self, start: f64, miss_count: f64, max_prior_rate: f64) -> Option<Loss> {
        let sufficient = self
            .list_since(start)
            .filter(|loss| loss.started_at <= start + COINCIDENCE_SECONDS || loss.prior_extra_rate <= max_prior_rate)
            .filter(|loss| loss.is_majority() || loss.key_count >= MIN_KEYS_PER_MISS * miss_count);
        sufficient.max_by_key(|loss| (loss.coincides_with(start), loss.key_count as u64)).copied()
    }

    /// A recent loss of nearly all keys, which is listed even before it causes misses.
    pub fn find_recent_wipe(&self, now_seconds: f64) -> Option<&Loss> {
        self.list_since(now_seconds).find(|loss| loss.is_wipe() && loss.coincides_with(now_seconds))
    }
}
