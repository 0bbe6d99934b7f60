//! Recent application reports for a cache: the exact null share, the database's latency, and the read counts.

use super::reported_reads::ReportedReads;
use super::{ReadTotals, Traffic, TrafficProfile};
use cachewarden_model::{Flow, Outcomes, Report, Signal};

/// After this long without a report, captures are used instead.
const MAX_AGE_SECONDS: f64 = 30.0;
const LATENCY_SECONDS: f64 = 4.0;

#[derive(Default)]
pub struct ApplicationReports {
    profile: TrafficProfile,
    /// Reports are buffered for two assessments, since the first may precede their effect on the signal.
    pending_traffic: [Traffic; 2],
    learned_at: f64,
    latest: Option<f64>,
    backend_seconds: f64,
    backend_reads: f64,
    reads: ReportedReads,
}

impl ApplicationReports {
    pub fn add(&mut self, now_seconds: f64, reports: &[Report]) {
        let decay_factor = self.latest.map_or(0.0, |latest| (-(now_seconds - latest) / LATENCY_SECONDS).exp());
        (self.backend_seconds, self.backend_reads) =
            (decay_factor * self.backend_seconds, decay_factor * self.backend_reads);
        for (seconds, misses) in reports.iter().filter_map(|report| Some((report.backend_seconds?, report.misses))) {
            self.backend_seconds += seconds;
            self.backend_reads += f64::from(misses);
        }
        let traffic = Traffic::from_flows(reports.iter().map(convert_to_flow).collect());
        self.profile.add(now_seconds, &traffic);
        self.pending_traffic[0].blend(1.0, &traffic, 1.0);
        self.reads.add_reports(now_seconds, reports, MAX_AGE_SECONDS);
        self.latest = Some(now_seconds);
    }

    /// The reads since the previous call. `None` without a recent report.
    pub fn take_read_totals(&mut self, now_seconds: f64) -> Option<ReadTotals> {
        self.get_profile(now_seconds).is_some().then(|| self.reads.take_totals(now_seconds))
    }

    pub fn learn(&mut self, now_seconds: f64, is_frozen: bool) {
        if self.latest.is_none() {
            return;
        }
        if is_frozen {
            self.pending_traffic = Default::default();
        } else if now_seconds - self.learned_at >= 1.0 {
            self.pending_traffic.swap(0, 1);
            self.profile.learn(now_seconds, std::mem::take(&mut self.pending_traffic[0]));
            self.learned_at = now_seconds;
        }
    }

    pub fn accept_levels(&mut self, signals: &[Signal]) {
        if signals.contains(&Signal::NullRatio) {
            self.profile.accept_current_traffic();
        }
    }

    pub fn get_profile(&self, now_seconds: f64) -> Option<&TrafficProfile> {
        self.latest.filter(|latest| now_seconds - latest < MAX_AGE_SECONDS).map(|_| &self.profile)
    }

    pub fn get_backend_latency(&self, now_seconds: f64) -> Option<f64> {
        self.get_profile(now_seconds)
            .filter(|_| self.backend_reads >= 0.5)
            .map(|_| self.backend_seconds / self.backend_reads)
    }
}

/// A report does not specify which of its nulls were misses, so the maximum possible number is assumed.
fn convert_to_flow(report: &Report) -> Flow {
    let (misses, nulls) = (f64::from(report.misses), f64::from(report.nulls));
    let absent = misses.min(nulls);
    let outcomes = Outcomes {
        reads: report.count_reads(),
        absent,
        refilled: misses - absent,
        null_filled: 0.0,
        null_hits: nulls - absent,
    };
    Flow { prefix: report.prefix.as_str().into(), outcomes, ..Flow::default() }
}
