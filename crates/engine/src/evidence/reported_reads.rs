//! Converts application reports into hit and miss counts per poll, for a server whose INFO has none.
//!
//! Reports arrive in batches, so each is released evenly over the period that it covers. Otherwise a poll would see
//! either no reads or those of several seconds.

use std::collections::VecDeque;

use cachewarden_model::Report;

const MIN_PERIOD_SECONDS: f64 = 1.0;
/// Reports that arrive within this share of a batch's period join it. This also bounds the number of batches.
const MERGED_PERIOD_SHARE: f64 = 0.25;
/// A batch that no poll has taken by this many seconds after its period is dropped.
const MAX_UNREAD_SECONDS: f64 = 5.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReadTotals {
    pub hits: f64,
    pub misses: f64,
}

struct Batch {
    remaining: ReadTotals,
    released_at: f64,
    ends_at: f64,
}

#[derive(Default)]
pub struct ReportedReads {
    batches: VecDeque<Batch>,
    /// The arrival time and the period of the latest batch.
    latest: Option<(f64, f64)>,
}

impl ReportedReads {
    /// Drops the first batch, and the first after `max_period_seconds`, since the time that they cover is unknown.
    pub fn add_reports(&mut self, now_seconds: f64, reports: &[Report], max_period_seconds: f64) {
        self.batches.retain(|batch| now_seconds < batch.ends_at + MAX_UNREAD_SECONDS);
        match self.latest.map(|(arrived_at, period)| (now_seconds - arrived_at, period)) {
            Some((gap, period)) if gap < MERGED_PERIOD_SHARE * period => {}
            Some((gap, _)) if gap < max_period_seconds => {
                let period = gap.max(MIN_PERIOD_SECONDS);
                let (remaining, ends_at) = (ReadTotals::default(), now_seconds + period);
                self.batches.push_back(Batch { remaining, released_at: now_seconds, ends_at });
                self.latest = Some((now_seconds, period));
            }
            _ => *self = Self { batches: VecDeque::new(), latest: Some((now_seconds, MIN_PERIOD_SECONDS)) },
        }
        let Some(Batch { remaining, .. }) = self.batches.back_mut() else { return };
        for report in reports {
            remaining.hits += f64::from(report.hits);
            remaining.misses += f64::from(report.misses);
        }
    }

    /// The reads since the previous call.
    pub fn take_totals(&mut self, now_seconds: f64) -> ReadTotals {
        let mut totals = ReadTotals::default();
        self.batches.retain_mut(|Batch { remaining, released_at, ends_at }| {
            let share = ((now_seconds - *released_at) / (*ends_at - *released_at)).clamp(0.0, 1.0);
            for (total, count) in [(&mut totals.hits, &mut remaining.hits), (&mut totals.misses, &mut remaining.misses)]
            {
                *total += share * *count;
                *count *= 1.0 - share;
            }
            *released_at = now_seconds;
            now_seconds < *ends_at
        });
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periodic_reports_give_a_constant_rate() {
        for period_ticks in [2, 4, 40] {
            let mut reads = ReportedReads::default();
            for tick in 0..200_u32 {
                let now_seconds = 0.25 * f64::from(tick);
                let hits = reads.take_totals(now_seconds).hits;
                assert!(tick <= 2 * period_ticks + 4 || (hits - 200.0).abs() < 1e-6, "{period_ticks} {tick} {hits}");
                // Two instances report at the same time.
                for _ in (0..2).filter(|_| tick % period_ticks == 0) {
                    reads.add_reports(now_seconds, &[Report { hits: 100 * period_ticks, ..Report::default() }], 30.0);
                }
            }
        }
    }
}
