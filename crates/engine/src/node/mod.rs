//! The state of one node, and its update from a reading.

mod captures;
mod key_sample;
mod read_loss;

use std::sync::Arc;

use cachewarden_model::{Counter, Fault, FaultCause, Kind, Limits, Now, Poll, Reading, Role, Sample, Signal, Source};

use crate::Probing;
use crate::baseline::ObservationClass;
use crate::calendar::EvaluationContext;
use crate::detect::{LossTrigger, MissDetector, ReadLossDetector};
use crate::diagnose::Assessment;
use crate::evidence::{
    ApplicationReports, Budget, CaptureLog, CaptureStore, ClientList, Cohorts, CommandStats, KeyCount, KeySample,
    LargeWrites, Losses, MemoryTrend, ReadTotals, ServerEvents, TrafficProfile,
};
use crate::measure::{Discontinuity, Interval, ReadCounts, SignalInputs, Signals};
use crate::parameters::detection::MAX_FROZEN_SECONDS;
use crate::peers::Peers;
use crate::render::MISS_SIGNALS;

/// In a period, captures are learned only while the baseline holds fewer reads than this.
const MIN_BASELINE_READS_IN_PERIOD: f64 = 1000.0;
/// Early polls are aggregated to about one second before they become a signal value.
const MIN_AGGREGATION_SECONDS: f64 = 0.85;
/// A longer interval averages out any event within it.
const MAX_INTERVAL_SECONDS: f64 = 30.0;

/// An interval without samples.
pub struct Outage {
    pub fault: Fault,
    pub since: f64,
    pub fault_count: u32,
}

/// An ended interval in which the node did not respond.
#[derive(Clone, Copy)]
pub struct CompletedStall {
    pub seconds: f64,
    pub ended_at: f64,
}

pub struct Promotion {
    pub promoted_at: f64,
    pub replaced: Option<Arc<str>>,
}

/// A primary's baselines, which are transferred with the role.
#[derive(Default)]
pub struct RoleBaselines(Signals, MissDetector, CaptureStore, ReadLossDetector);

#[derive(Default)]
pub struct Node {
    pub probing: Probing,
    /// Whether its saved state has been restored.
    pub is_restored: bool,
    /// The kinds of the paged incidents that affect it.
    pub paged_kinds: Vec<Kind>,
    pub stored_key_count: KeyCount,
    pub outage: Option<Outage>,
    pub last_stall: Option<CompletedStall>,
    pub promotion: Option<Promotion>,
    pub primary_replication_id: Option<u64>,
    /// Its baselines as a primary, kept until its successor is detected.
    former_baselines: Option<Box<RoleBaselines>>,
    /// Its usual miss ratio before it was demoted.
    miss_ratio_as_primary: Option<f64>,
    /// Whether this process has ever had a link to a primary, in its current role.
    pub was_linked: bool,
    /// The loading progress from 0 to 1, while the server loads its data.
    pub loading: Option<f64>,
    /// The latest sample and its monotonic time. Kept during an outage, to detect key loss afterwards.
    pub last: Option<(f64, Sample)>,
    /// The interval up to the latest sample, if that is comparable with the previous one.
    pub interval: Option<Interval>,
    /// The interval that spans a stall or a long gap. It gives no signals, but may hold a large write.
    discarded_interval: Option<Interval>,
    /// The number of consecutive samples that were not comparable. Behind a load balancer, none is comparable.
    pub consecutive_discontinuities: u32,
    /// The last whole second, and whether the latest reading completed it.
    pub second: Option<Interval>,
    pub has_new_second: bool,
    partial_second: Option<Interval>,
    pub signals: Signals,
    pub refused: Vec<Source>,
    /// The reads that applications reported for the latest interval, if they replace those of INFO.
    pub reported_reads: Option<ReadTotals>,
    pub detector: MissDetector,
    pub read_loss: ReadLossDetector,
    pub events: ServerEvents,
    pub client_list: ClientList,
    pub losses: Losses,
    pub store: CaptureStore,
    pub captures: CaptureLog,
    pub key_sample: KeySample,
    pub memory_trend: MemoryTrend,
    pub cohorts: Cohorts,
    pub command_stats: CommandStats,
    pub budget: Budget,
    pub large_writes: LargeWrites,
}

impl Node {
    /// The latest sample, while the node is serving.
    pub fn get_serving_sample(&self) -> Option<&Sample> {
        self.last.as_ref().filter(|_| self.outage.is_none() && self.loading.is_none()).map(|(_, sample)| sample)
    }

    pub fn observe(
        &mut self,
        now: Now,
        evaluation: &EvaluationContext,
        reading: Reading,
        application_reports: &ApplicationReports,
        peers: &Peers,
    ) {
        (self.interval, self.discarded_interval, self.has_new_second) = (None, None, false);
        match reading {
            Reading::Fault(fault) => self.record_fault(now, fault),
            Reading::Poll(poll) => {
                self.end_outage(now);
                self.loading = poll.sample.loading_progress;
                if self.loading.is_none() {
                    self.process_poll(now, evaluation, *poll, application_reports, peers);
                } else {
                    self.consecutive_discontinuities = 0;
                    self.clear_current_values();
                }
            }
        }
    }

    fn record_fault(&mut self, now: Now, fault: Fault) {
        // `FaultCause::Unresponsive` is first reported one second after the node stops responding.
        let started_at = now.monotonic_seconds - f64::from(fault.cause == FaultCause::Unresponsive);
        let (since, fault_count) =
            self.outage.as_ref().map_or((started_at, 0), |outage| (outage.since, outage.fault_count));
        self.outage = Some(Outage { fault, since, fault_count: fault_count.saturating_add(1) });
        self.clear_current_values();
    }

    fn end_outage(&mut self, now: Now) {
        if self.outage.is_some() {
            self.read_loss.record_trigger(now.monotonic_seconds, LossTrigger::Outage);
        }
        if let Some(outage) = self
            .outage
            .take()
            .filter(|outage| matches!(outage.fault.cause, FaultCause::Unresponsive | FaultCause::Busy))
        {
            self.events.add_stall(now.monotonic_seconds, now.monotonic_seconds - outage.since);
            self.last_stall =
                Some(CompletedStall { seconds: now.monotonic_seconds - outage.since, ended_at: now.monotonic_seconds });
        }
    }

    fn clear_current_values(&mut self) {
        self.signals.clear_values();
        (self.second, self.partial_second) = (None, None);
    }

    fn process_poll(
        &mut self,
        now: Now,
        evaluation: &EvaluationContext,
        mut poll: Poll,
        application_reports: &ApplicationReports,
        peers: &Peers,
    ) {
        self.compute_interval(now, &poll.sample);
        self.large_writes.update(now.time, &poll, self.interval.as_ref().or(self.discarded_interval.as_ref()));
        self.budget.record_poll_cost(now.monotonic_seconds, &poll, self.large_writes.interval_bytes);
        self.consecutive_discontinuities =
            if self.interval.is_some() { 0 } else { self.consecutive_discontinuities.saturating_add(1) };
        if let Some((interval, reads)) = self.interval.as_mut().zip(self.reported_reads) {
            (interval.counts[Counter::Hits], interval.counts[Counter::Misses]) = (Some(reads.hits), Some(reads.misses));
        }
        let counts = self.interval.as_ref().and_then(ReadCounts::from_interval);
        // Once reports have stopped, no later count can end the episode.
        self.detector.episode.take_if(|_| self.interval.is_some() && counts.is_none());
        counts.into_iter().for_each(|counts| self.detector.add_counts(counts));
        self.store.fills.apply_rechecks(now.monotonic_seconds, &poll.filled_keys);
        self.aggregate_second(now, evaluation, &poll.sample, application_reports);
        self.record_events(now, &mut poll);

        let limits = evaluation.get_min_miss_limits();
        let limits = Limits { harm: peers.get_harm_floor_share() * limits.harm, ..limits };
        let was_over_threshold = self.detector.episode.as_ref().is_some_and(|episode| episode.has_exceeded_threshold);
        let level = counts.and_then(|counts| {
            self.detector.detect_excess_misses(now.monotonic_seconds, counts, &self.signals, limits)
        });
        let in_episode = self.detector.episode.is_some();
        if let Some(counts) = &counts {
            self.store.fill_deficits.add_counts(
                now.monotonic_seconds,
                counts,
                self.detector.get_dispersion_factor(),
                in_episode,
            );
        }
        if was_over_threshold && !in_episode {
            // The captures of an ended episode are stale.
            self.store.profile.clear_recent();
            self.captures.last_attempt_at = None;
        }
        if let Some(interval) = &self.interval {
            let extra_miss_count = level.filter(|_| in_episode).map_or(0.0, |level| level.get_extra_count());
            self.losses.add_interval(now.monotonic_seconds, interval, &poll.sample, &self.signals, extra_miss_count);
        }
        self.losses.extra_rate = self.detector.episode.as_ref().map_or(0.0, |episode| episode.sustained.extra_rate);
        self.store.hot_keys.apply_ttl_readings(now.monotonic_seconds, &poll.key_ttls, level);
        let is_hot_key_lost =
            self.store.hot_keys.iter().any(|(key, _)| key.stampede.is_some() || key.absent_since.is_some());
        if let Some(level) = level.filter(|level| is_hot_key_lost && level.is_elevated()) {
            self.events.add_stampede(now.monotonic_seconds, level.get_extra_count());
        }
        self.process_captures(now.monotonic_seconds, evaluation, &mut poll);
        self.detect_read_loss(now.monotonic_seconds, peers);
        self.process_key_sample(now, evaluation, &mut poll);
        self.refused = poll.refused_sources;
        self.was_linked |= poll.sample.link_up == Some(true);
        if poll.sample.role == Role::Primary {
            self.primary_replication_id = poll.sample.replication_id;
        }
        self.last = Some((now.monotonic_seconds, poll.sample));
    }

    fn record_events(&mut self, now: Now, poll: &mut Poll) {
        let now_seconds = now.monotonic_seconds;
        if let Some(((_, previous), interval)) =
            self.last.as_ref().zip(self.interval.as_ref().or(self.discarded_interval.as_ref()))
        {
            self.events.add_sample(now_seconds, previous, &poll.sample, interval, &self.signals);
        }
        self.events.add_slow_commands(now_seconds, &self.command_stats.add_poll(now, poll), &self.signals);
        self.client_list.add_poll(now_seconds, poll);
        self.store.hot_keys.apply_sizes(&poll.key_sizes);
    }

    /// The usual miss ratio of its traffic, which a demoted primary may still receive.
    pub fn get_usual_miss_ratio(&self) -> Option<f64> {
        self.miss_ratio_as_primary.or(self.signals[Signal::MissRatio].get_usual())
    }

    fn compute_interval(&mut self, now: Now, sample: &Sample) {
        let Some((earlier_seconds, earlier)) = &self.last else {
            return self.losses.resume(now.monotonic_seconds, self.stored_key_count, sample);
        };
        let has_stalled = self.last_stall.is_some_and(|stall| stall.ended_at == now.monotonic_seconds);
        match Interval::from_samples(earlier, sample, now.monotonic_seconds - earlier_seconds) {
            // The stall is the incident. The CPU and latency of that interval would only repeat it.
            Ok(interval) if has_stalled || interval.seconds > MAX_INTERVAL_SECONDS => {
                self.discarded_interval = Some(interval);
                self.clear_current_values();
            }
            Ok(interval) => self.interval = Some(interval),
            Err(reason) => {
                let is_demoted = earlier.role == Role::Primary && sample.role == Role::Replica;
                if reason == Discontinuity::Restart {
                    self.losses.add_restart(now.monotonic_seconds, earlier.into(), sample);
                    self.read_loss.record_trigger(now.monotonic_seconds, LossTrigger::Restart);
                }
                self.was_linked &= reason == Discontinuity::StatsReset;
                if is_demoted {
                    self.former_baselines = Some(Box::new(self.take_baselines()));
                } else if sample.role == Role::Primary
                    && let Some(baselines) = self.former_baselines.take()
                {
                    // The address has moved from the demoted server to its successor.
                    RoleBaselines(self.signals, self.detector, self.store, self.read_loss) = *baselines;
                    self.read_loss.record_trigger(now.monotonic_seconds, LossTrigger::Failover);
                    self.miss_ratio_as_primary = None;
                }
                self.clear_current_values();
            }
        }
    }

    fn take_baselines(&mut self) -> RoleBaselines {
        self.detector.episode = None;
        self.miss_ratio_as_primary =
            self.signals[Signal::MissRatio].get_usual().filter(|_| self.signals.role == Some(Role::Primary));
        RoleBaselines(
            std::mem::take(&mut self.signals),
            std::mem::take(&mut self.detector),
            std::mem::take(&mut self.store),
            std::mem::take(&mut self.read_loss),
        )
    }

    /// Removes and returns its baselines as a primary, for its successor.
    pub fn transfer_baselines(&mut self) -> RoleBaselines {
        self.primary_replication_id = None;
        self.former_baselines.take().map_or_else(|| self.take_baselines(), |baselines| *baselines)
    }

    pub fn promote(&mut self, promotion: Promotion, baselines: RoleBaselines) {
        RoleBaselines(self.signals, self.detector, self.store, self.read_loss) = baselines;
        self.read_loss.record_trigger(promotion.promoted_at, LossTrigger::Failover);
        self.miss_ratio_as_primary = None;
        (self.promotion, self.former_baselines, self.losses) = (Some(promotion), None, Losses::default());
    }

    fn aggregate_second(
        &mut self,
        now: Now,
        evaluation: &EvaluationContext,
        sample: &Sample,
        application_reports: &ApplicationReports,
    ) {
        let Some(interval) = &self.interval else { return };
        let second = self.partial_second.take().map_or_else(|| interval.clone(), |partial| partial.merge(interval));
        if second.seconds < MIN_AGGREGATION_SECONDS {
            self.partial_second = Some(second);
            return;
        }
        let is_idle = second.count_reads() == Some(0.0);
        let nulls = self
            .get_null_source(now.monotonic_seconds, application_reports)
            .and_then(|(_, profile)| profile.get_null_share())
            .filter(|_| !is_idle);
        let backend_latency = application_reports.get_backend_latency(now.monotonic_seconds);
        // The role may have changed while the daemon was not running.
        if self.signals.role.is_some_and(|role| role != sample.role) {
            self.take_baselines();
        }
        let (window, dispersion_factor) = (self.detector.sum_window(), self.detector.get_dispersion_factor());
        self.signals.measure(
            evaluation,
            &SignalInputs { interval: &second, sample, nulls, backend_latency, window, dispersion_factor },
        );
        (self.second, self.has_new_second) = (Some(second), true);
    }

    /// The source of the null share: exact from application reports, or else estimated from captures.
    pub fn get_null_source<'a>(
        &'a self,
        now_seconds: f64,
        application_reports: &'a ApplicationReports,
    ) -> Option<(&'static str, &'a TrafficProfile)> {
        let captured = self.captures.is_fresh(now_seconds).then_some(("capture", &self.store.profile));
        application_reports.get_profile(now_seconds).map(|profile| ("reports", profile)).or(captured)
    }

    /// Whether an episode suspends learning of the signals that misses affect.
    pub fn is_frozen(&self, now_seconds: f64, assessment: &Assessment) -> bool {
        self.detector.episode.as_ref().is_some_and(|episode| match episode.sustained.baseline.is_assumed {
            true => episode.is_new(now_seconds) || assessment.has_finding(Kind::Penetration),
            false => {
                now_seconds - episode.started_at < MAX_FROZEN_SECONDS || assessment.is_signal_frozen(Signal::MissRatio)
            }
        })
    }

    /// Learns the latest reading, except for the values that belong to an incident. Returns the signals whose shift was
    /// adopted.
    pub fn learn(
        &mut self,
        now: Now,
        evaluation: &EvaluationContext,
        assessment: &Assessment,
        paging_signals: &[Signal],
    ) -> Vec<Signal> {
        let is_frozen = self.is_frozen(now.monotonic_seconds, assessment);
        // An incident that was restored without its baselines must not prevent their warm-up.
        let is_warm = self.signals[Signal::Reads].estimate.is_some();
        let get_class = |signal| match signal {
            _ if is_warm && paging_signals.contains(&signal) => ObservationClass::Paging,
            _ if is_frozen && MISS_SIGNALS.contains(&signal) => ObservationClass::InEpisode,
            _ if assessment.is_signal_frozen(signal) => ObservationClass::Harmful,
            _ => ObservationClass::Harmless,
        };
        let skips_learning = evaluation.get_period_name().is_some()
            && self.store.profile.usual.count_reads() >= MIN_BASELINE_READS_IN_PERIOD;
        self.store
            .learn(now.monotonic_seconds, skips_learning || get_class(Signal::NullRatio) != ObservationClass::Harmless);
        if !self.has_new_second {
            return Vec::new();
        }
        let window = self.detector.sum_window().filter(|_| self.signals[Signal::MissRatio].value.is_some());
        self.detector.learn_baseline(evaluation, window, get_class(Signal::MissRatio));
        let adopted = self.signals.learn(evaluation, get_class);
        if adopted.contains(&Signal::MissRatio) || adopted.contains(&Signal::NullRatio) {
            self.store.profile.accept_current_traffic();
        }
        adopted
    }

    /// Makes the current values of `signals` their baselines.
    pub fn accept_levels(&mut self, signals: &[Signal]) {
        if signals.contains(&Signal::Reads) && self.read_loss.get_loss().is_some() {
            self.read_loss = ReadLossDetector::default();
        }
        for &signal in signals {
            let level = if signal == Signal::MissRatio { self.detector.accept_level() } else { None };
            self.signals.accept_level(signal, level);
        }
        if signals.contains(&Signal::MissRatio) || signals.contains(&Signal::NullRatio) {
            self.store.profile.accept_current_traffic();
        }
    }

    pub fn is_primary(&self) -> bool {
        self.get_serving_sample().is_some_and(|sample| sample.role == Role::Primary)
    }
}
