//! Decides when a node's `INFO commandstats` must be read, and estimates its counters in between.
//!
//! That section costs the server about as much as the rest of INFO. While plain INFO shows steady traffic, it is read
//! every `MAX_READ_INTERVAL_SECONDS`. The first interval that deviates is read in the same poll, so no diagnosis waits.

use crate::model::{Counter, Counters, Sample};

const MAX_READ_INTERVAL_SECONDS: f64 = 5.0;
/// Keeps timer jitter from postponing a read by a whole poll interval.
const READ_TOLERANCE_SECONDS: f64 = 0.5;
/// Traffic with bursts more frequent than this is read at every poll.
const MIN_STEADY_SECONDS: f64 = 20.0;
/// The mean rates follow the traffic with about this time constant.
const MAX_STEADY_SECONDS: f64 = 60.0;
/// A count is steady within this many Poisson standard deviations, plus `RELATIVE_TOLERANCE` of its mean.
const MAX_STANDARD_DEVIATIONS: f64 = 3.0;
const RELATIVE_TOLERANCE: f64 = 0.1;
/// Covers the daemon's commands that are not key probes.
const COMMAND_TOLERANCE: f64 = 20.0;
/// Half the size of a write that is too large to capture.
const MAX_EXCESS_INPUT_BYTES: f64 = 65_536.0;
const MAX_EXCESS_CPU_SHARE: f64 = 0.02;

/// The counters that are derived from `INFO commandstats`.
const COMMAND_COUNTERS: [Counter; 10] = [
    Counter::Calls,
    Counter::CallSeconds,
    Counter::ExpireCalls,
    Counter::DeleteCalls,
    Counter::MigrateCalls,
    Counter::ValueCalls,
    Counter::VariadicCalls,
    Counter::ExistenceCheckCalls,
    Counter::SizeProbeCalls,
    Counter::LookupProbeCalls,
];

type CommandCounts = [f64; COMMAND_COUNTERS.len()];

/// A quantity that plain INFO gives for each interval.
#[derive(Clone, Copy, strum::EnumCount, strum::VariantArray)]
enum Activity {
    Commands,
    Hits,
    Misses,
    Keys,
    Expired,
    Evicted,
    Errors,
    InputBytes,
    CpuSeconds,
}

type ActivityCounts = [f64; <Activity as strum::EnumCount>::COUNT];

impl Activity {
    const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// A field that the server lacks is constant.
    fn get_total(self, sample: &Sample) -> f64 {
        match self {
            Self::Commands => sample.counters[Counter::Commands],
            Self::Hits => sample.counters[Counter::Hits],
            Self::Misses => sample.counters[Counter::Misses],
            Self::Keys => sample.keys,
            Self::Expired => sample.counters[Counter::Expired],
            Self::Evicted => sample.counters[Counter::Evicted],
            Self::Errors => sample.counters[Counter::Errors],
            Self::InputBytes => sample.counters[Counter::InputBytes],
            Self::CpuSeconds => sample.counters[Counter::CpuSeconds],
        }
        .unwrap_or(0.0)
    }

    fn get_own_count(self, sample: &Sample) -> f64 {
        match self {
            Self::Commands => sample.own_hits + sample.own_misses + sample.own_size_probes,
            Self::Hits => sample.own_hits,
            Self::Misses => sample.own_misses,
            _ => 0.0,
        }
    }

    fn compute_tolerance(self, expected: f64, seconds: f64) -> f64 {
        let count_tolerance =
            MAX_STANDARD_DEVIATIONS * (expected.abs() + 1.0).sqrt() + RELATIVE_TOLERANCE * expected.abs();
        match self {
            Self::Commands => count_tolerance + COMMAND_TOLERANCE,
            Self::InputBytes => MAX_EXCESS_INPUT_BYTES,
            Self::CpuSeconds => MAX_EXCESS_CPU_SHARE * seconds,
            _ => count_tolerance,
        }
    }
}

/// The latest read of the command counters.
struct CounterSnapshot {
    /// The server's totals, plus the daemon's own probes since.
    totals: CommandCounts,
    age_seconds: f64,
    /// Per second, up to this read. `None` unless that span was steady.
    rates: Option<CommandCounts>,
}

/// Outlives connections, since the engine subtracts the reported totals across a reconnection.
#[derive(Default)]
pub struct CommandMix {
    /// The time and the totals of the previous poll.
    previous: Option<(f64, ActivityCounts)>,
    interval_seconds: f64,
    is_interval_steady: bool,
    /// The duration and the counts of the consecutive intervals that agree with each other.
    steady_seconds: f64,
    steady_counts: ActivityCounts,
    snapshot: Option<CounterSnapshot>,
    /// The totals that samples carry. Their deltas are exact while every poll reads the counters.
    reported_totals: CommandCounts,
}

impl CommandMix {
    /// Whether the next poll should read the command counters together with INFO.
    pub fn is_read_due(&self, now_seconds: f64) -> bool {
        let elapsed_seconds = self.previous.map_or(0.0, |(previous_seconds, _)| now_seconds - previous_seconds);
        self.needs_read()
            || self.snapshot.as_ref().is_some_and(|snapshot| {
                snapshot.age_seconds + elapsed_seconds >= MAX_READ_INTERVAL_SECONDS - READ_TOLERANCE_SECONDS
            })
    }

    /// Whether the command counters of the latest interval cannot be estimated.
    pub fn needs_read(&self) -> bool {
        self.steady_seconds < MIN_STEADY_SECONDS
            || self.snapshot.as_ref().is_none_or(|snapshot| snapshot.rates.is_none())
    }

    /// Excludes the key checks' `calls` from the latest interval. Call it before [`Self::complete_sample`].
    ///
    /// `lookup_count` of the sample's own hits and misses are theirs. All of those are reported in `LookupProbeCalls`,
    /// as the engine requires, although the server counts only some there. `Calls` keeps them, as `CallSeconds` must.
    pub fn exclude_calls(&mut self, calls: &Counters, lookup_count: f64) {
        let Some(snapshot) = &mut self.snapshot else { return };
        for (total, counter) in snapshot.totals.iter_mut().zip(COMMAND_COUNTERS) {
            *total += match counter {
                Counter::Calls | Counter::CallSeconds => 0.0,
                Counter::LookupProbeCalls => calls[counter].unwrap_or(0.0) - lookup_count,
                _ => calls[counter].unwrap_or(0.0),
            };
        }
    }

    /// Compares the interval that ends with `sample` with the steady traffic before it.
    pub fn add_interval(&mut self, now_seconds: f64, sample: &Sample) {
        let totals: ActivityCounts = std::array::from_fn(|index| Activity::ALL[index].get_total(sample));
        let Some((previous_seconds, previous_totals)) = self.previous.replace((now_seconds, totals)) else { return };
        let seconds = (now_seconds - previous_seconds).max(0.001);
        let counts: ActivityCounts = std::array::from_fn(|index| {
            totals[index] - previous_totals[index] - Activity::ALL[index].get_own_count(sample)
        });
        self.interval_seconds = seconds;
        self.is_interval_steady = self.steady_seconds > 0.0
            && Activity::ALL.iter().zip(counts).zip(self.steady_counts).all(|((activity, count), steady_count)| {
                let expected = steady_count * seconds / self.steady_seconds;
                (count - expected).abs() <= activity.compute_tolerance(expected, seconds)
            });
        let weight = if self.is_interval_steady { (MAX_STEADY_SECONDS / self.steady_seconds).min(1.0) } else { 0.0 };
        self.steady_seconds = weight * self.steady_seconds + seconds;
        self.steady_counts = std::array::from_fn(|index| weight * self.steady_counts[index] + counts[index]);
    }

    /// Replaces the command counters of `sample`, which has them if they were read, with totals whose delta covers
    /// the latest interval. They stay unknown if they were neither read nor can be estimated.
    pub fn complete_sample(&mut self, sample: &mut Sample) {
        let totals = sample.counters[Counter::SizeProbeCalls]
            .map(|_| COMMAND_COUNTERS.map(|counter| sample.counters[counter].unwrap_or(0.0)));
        let own_counts = COMMAND_COUNTERS.map(|counter| match counter {
            Counter::SizeProbeCalls => sample.own_size_probes,
            Counter::LookupProbeCalls => sample.own_hits + sample.own_misses,
            _ => 0.0,
        });
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.age_seconds += self.interval_seconds;
            snapshot.totals = std::array::from_fn(|index| snapshot.totals[index] + own_counts[index]);
        }
        let counts = match totals {
            Some(totals) => Some(self.record_read(totals)),
            None => self.estimate_counts(),
        };
        let Some(counts) = counts else { return self.snapshot = None };
        for (index, counter) in COMMAND_COUNTERS.into_iter().enumerate() {
            self.reported_totals[index] += counts[index] + own_counts[index];
            sample.counters[counter] = Some(self.reported_totals[index]);
        }
    }

    fn estimate_counts(&self) -> Option<CommandCounts> {
        let rates = self.snapshot.as_ref()?.rates.filter(|_| !self.needs_read())?;
        Some(rates.map(|rate| rate * self.interval_seconds))
    }

    /// Returns the counts of the latest interval, without the daemon's own probes.
    fn record_read(&mut self, totals: CommandCounts) -> CommandCounts {
        let Some(previous) = self.snapshot.replace(CounterSnapshot { totals, age_seconds: 0.0, rates: None }) else {
            self.reported_totals = totals;
            return CommandCounts::default();
        };
        let span_counts: CommandCounts = std::array::from_fn(|index| (totals[index] - previous.totals[index]).max(0.0));
        let rates = span_counts.map(|count| count / previous.age_seconds);
        self.snapshot =
            Some(CounterSnapshot { totals, age_seconds: 0.0, rates: self.is_interval_steady.then_some(rates) });
        let earlier_seconds = previous.age_seconds - self.interval_seconds;
        std::array::from_fn(|index| {
            let mean_count = rates[index] * self.interval_seconds;
            match previous.rates.filter(|_| !self.is_interval_steady) {
                // The earlier intervals of the span were steady, so its whole excess belongs to the latest one.
                Some(steady_rates) => (span_counts[index] - steady_rates[index] * earlier_seconds)
                    .max(f64::from(span_counts[index] > 0.0).min(mean_count)),
                None => mean_count,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A server and its poller, one second per poll.
    #[derive(Default)]
    struct Simulation {
        mix: CommandMix,
        server: Sample,
        previous: Sample,
        seconds: f64,
        read_count: usize,
    }

    impl Simulation {
        /// Runs 100 reads with 5 misses and 5 fills, and `extra_counts`. Returns the deltas that the engine would see.
        fn simulate_poll(&mut self, extra_counts: &[(Counter, f64)]) -> Counters {
            use Counter::*;
            let counts = [(Commands, 105.0), (Hits, 95.0), (Misses, 5.0), (Calls, 105.0), (ValueCalls, 5.0)];
            let zeros = COMMAND_COUNTERS.map(|counter| (counter, 0.0));
            for (counter, count) in counts.iter().chain(&zeros).chain(extra_counts) {
                self.server.counters.add(*counter, *count);
            }
            self.seconds += 1.0;
            let (is_due, mut sample) = (self.mix.is_read_due(self.seconds), self.server.clone());
            self.mix.add_interval(self.seconds, &sample);
            if is_due || self.mix.needs_read() {
                self.read_count += 1;
            } else {
                COMMAND_COUNTERS.into_iter().for_each(|counter| sample.counters[counter] = None);
            }
            self.mix.complete_sample(&mut sample);
            let deltas = sample.counters.zip(&self.previous.counters, |after, before| after - before);
            self.previous = sample;
            deltas
        }

        fn create_steady(poll_count: usize) -> Self {
            let mut simulation = Self::default();
            for _ in 0..poll_count {
                simulation.simulate_poll(&[]);
            }
            simulation.read_count = 0;
            simulation
        }
    }

    #[test]
    fn steady_traffic_is_read_every_five_seconds_and_has_the_same_deltas() {
        let mut simulation = Simulation::create_steady(30);
        for _ in 0..100 {
            let deltas = simulation.simulate_poll(&[]);
            assert_eq!((deltas[Counter::Calls], deltas[Counter::ValueCalls]), (Some(105.0), Some(5.0)));
        }
        assert_eq!(simulation.read_count, 20);
    }

    #[test]
    fn a_deviation_is_counted_in_its_own_interval_at_every_phase() {
        use Counter::*;
        let deviations: [&[(Counter, f64)]; 4] = [
            &[(ValueCalls, 200.0), (Commands, 200.0)],
            &[(ExistenceCheckCalls, 30.0), (Misses, 30.0), (Commands, 30.0)],
            &[(VariadicCalls, 1.0), (InputBytes, 200_000.0), (Commands, 1.0)],
            &[(CallSeconds, 0.25), (CpuSeconds, 0.25), (Commands, 1.0)],
        ];
        for (poll_count, counts) in (30..35).flat_map(|poll_count| deviations.map(|counts| (poll_count, counts))) {
            let mut simulation = Simulation::create_steady(poll_count);
            let ((counter, count), baseline) = (counts[0], simulation.simulate_poll(&[]));
            assert_eq!(
                simulation.simulate_poll(counts)[counter],
                Some(baseline[counter].unwrap() + count),
                "{counter:?}"
            );
            assert_eq!(simulation.simulate_poll(&[])[counter], baseline[counter], "{counter:?}");
        }
    }

    #[test]
    fn periodic_bursts_are_read_at_every_poll() {
        let mut simulation = Simulation::create_steady(30);
        let burst = [(Counter::ExistenceCheckCalls, 40.0), (Counter::Misses, 40.0)];
        for second in 0..100 {
            let is_burst = second % 10 == 0;
            let deltas = simulation.simulate_poll(if is_burst { &burst } else { &[] });
            assert_eq!(deltas[Counter::ExistenceCheckCalls], Some(if is_burst { 40.0 } else { 0.0 }));
        }
        assert_eq!(simulation.read_count, 100);
    }

    #[test]
    fn own_probes_are_counted_in_their_interval_and_cause_no_read() {
        use Counter::*;
        let mut simulation = Simulation::create_steady(30);
        for second in 0..50 {
            let count = if second % 7 == 0 { 100.0 } else { 0.0 };
            (simulation.server.own_hits, simulation.server.own_size_probes) = (count, count);
            let probes = [(Hits, count), (LookupProbeCalls, count), (SizeProbeCalls, count), (Commands, 2.0 * count)];
            assert_eq!(simulation.simulate_poll(&probes)[SizeProbeCalls], Some(count));
        }
        assert_eq!(simulation.read_count, 10);
    }

    #[test]
    fn key_checks_are_excluded_and_cause_no_read() {
        use Counter::*;
        let mut simulation = Simulation::create_steady(30);
        for second in 0..50 {
            // One TYPE and one LLEN per key.
            let key_count = if second % 7 == 0 { 100.0 } else { 0.0 };
            let (lookup_count, mut calls) = (2.0 * key_count, Counters::default());
            (calls[LookupProbeCalls], calls[ExistenceCheckCalls]) = (Some(key_count), Some(key_count));
            simulation.server.own_hits = lookup_count;
            simulation.mix.exclude_calls(&calls, lookup_count);
            let deltas = simulation.simulate_poll(&[
                (Hits, lookup_count),
                (Commands, lookup_count),
                (LookupProbeCalls, key_count),
                (ExistenceCheckCalls, key_count),
            ]);
            assert_eq!((deltas[ExistenceCheckCalls], deltas[LookupProbeCalls]), (Some(0.0), Some(lookup_count)));
        }
        assert_eq!(simulation.read_count, 10);
    }

    #[test]
    fn refused_counters_stay_unknown() {
        let mut mix = CommandMix::default();
        for second in 0..60 {
            let mut sample = Sample::default();
            mix.add_interval(f64::from(second), &sample);
            mix.complete_sample(&mut sample);
            assert_eq!(sample.counters[Counter::Calls], None);
        }
    }
}
