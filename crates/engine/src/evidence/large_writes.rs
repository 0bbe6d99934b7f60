//! Estimates whether a node receives commands that are too large to capture.
//!
//! MONITOR makes the server escape every argument byte on its main thread, so one large write inside a capture blocks
//! all clients, whatever the mean input rate is.

use serde::{Deserialize, Serialize};

use super::Budget;
use crate::measure::Interval;
use cachewarden_model::{Counter, Poll, Time};

/// A node is observed for this long before its first capture. The input buffer gauge covers 8 s before that.
const MIN_OBSERVED_SECONDS: f64 = 10.0;
/// After a daemon restart, enough for the gauge and one interval of input.
const MIN_OBSERVED_SECONDS_AFTER_RESTART: f64 = 1.5;
/// Captures resume this long after the latest large write, or after `RECURRENCE_FACTOR` times the longest gap between
/// two.
const MIN_RETENTION_SECONDS: f64 = 3600.0;
const RECURRENCE_FACTOR: f64 = 3.0;
/// Writes that are further apart count as unrelated.
const MAX_GAP_SECONDS: f64 = 6.0 * 3600.0;
/// Protocol framing and the command name.
const COMMAND_OVERHEAD_BYTES: f64 = 48.0;
/// The key length assumed until keys have been sampled.
const DEFAULT_KEY_BYTES: f64 = 100.0;
/// The value size assumed for a write when nothing larger is known.
const MIN_VALUE_BYTES: f64 = 512.0;
/// From this size the server gives an argument its own input buffer, which the gauge then shows.
const MAX_VALUE_BYTES: f64 = 32_768.0;
/// In the first interval, input is divided evenly over the writes only at this rate and up to this size.
const MIN_INITIAL_WRITE_RATE: f64 = 50.0;
const MAX_INITIAL_VALUE_BYTES: f64 = 8192.0;
/// Fewer additional writes than this do not explain additional input.
const MIN_ADDITIONAL_WRITES: f64 = 8.0;
/// Margin on mean key and value sizes, which vary between intervals.
const SIZE_MARGIN: f64 = 1.5;
/// Seconds for which unexplained input may still be explained by the sizes that follow it.
const PENDING_INPUT_SECONDS: f64 = 1.5;
/// The weight of one interval in the running means.
const SMOOTHING: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct LargeWrite {
    last_seen: Time,
    max_gap_seconds: f64,
}

/// The input of one interval that neither keys nor additional writes account for.
#[derive(Clone, Copy)]
struct WriteInput {
    value_bytes: f64,
    write_count: f64,
    read_count: f64,
}

/// The part that is stored across daemon restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LargeWriteHistory {
    observed_seconds: f64,
    latest: Option<LargeWrite>,
}

#[derive(Default)]
pub struct LargeWrites {
    pub history: LargeWriteHistory,
    /// Set when `history` has changed enough to be stored at once.
    pub needs_saving: bool,
    /// The estimated size of a large write in the latest interval, or 0.
    pub interval_bytes: f64,
    /// Whether a large write is recent enough to disable captures.
    pub is_active: bool,
    mean_key_bytes: Option<f64>,
    /// The largest sampled or captured value under the limit, decaying over minutes.
    known_value_bytes: f64,
    mean_value_bytes: f64,
    /// Unexplained input per read in the latest interval that certainly had no large write: long keys that are not
    /// stored.
    extra_read_bytes: f64,
    write_rate: Option<f64>,
    /// Unexplained input and its time, until the next seconds show whether it was the start of many smaller writes.
    pending_input: Option<(Time, WriteInput)>,
    /// A capture's connection may close in the interval after it.
    had_capture: bool,
}

impl LargeWrites {
    pub fn restore(&mut self, history: LargeWriteHistory) {
        let observed_seconds = history.observed_seconds.min(MIN_OBSERVED_SECONDS - MIN_OBSERVED_SECONDS_AFTER_RESTART);
        self.history.observed_seconds = self.history.observed_seconds.max(observed_seconds);
        self.history.latest = self.history.latest.or(history.latest);
    }

    pub fn is_observing(&self) -> bool {
        self.history.observed_seconds < MIN_OBSERVED_SECONDS
    }

    pub fn update(&mut self, time: Time, poll: &Poll, interval: Option<&Interval>) {
        self.learn_sizes(poll);
        let buffer_bytes = poll.sample.max_input_buffer.unwrap_or(0.0);
        let is_large = |bytes: f64| bytes > Budget::MAX_COMMAND_BYTES;
        let input = interval.and_then(|interval| self.measure_input(interval));
        let has_capture = poll.capture.is_some() || poll.miss_sample.is_some();
        let own_connections = f64::from(has_capture) + f64::from(std::mem::replace(&mut self.had_capture, has_capture));
        let is_hidden = interval.is_some_and(|interval| can_hide_large_write(poll, interval, own_connections));
        let may_have_large_write = is_hidden || is_large(buffer_bytes);
        if let Some(input) = input.filter(|_| !may_have_large_write) {
            let bytes = self.get_unexplained_bytes(&WriteInput { read_count: 0.0, ..input });
            self.extra_read_bytes = (bytes / input.read_count.max(1.0)).clamp(0.0, MAX_VALUE_BYTES);
        }
        let input = input.filter(|input| may_have_large_write && is_large(self.get_unexplained_bytes(input)));
        self.interval_bytes = input.map_or(0.0, |input| self.get_unexplained_bytes(&input));
        let pending_input = self
            .pending_input
            .take_if(|(observed_at, _)| time.seconds_since(*observed_at).abs() >= PENDING_INPUT_SECONDS);
        let pending_bytes = pending_input.map_or(0.0, |(_, input)| self.get_unexplained_bytes(&input));
        if let Some(input) = input.filter(|_| {
            self.pending_input.is_none_or(|(_, other)| self.get_unexplained_bytes(&other) < self.interval_bytes)
        }) {
            self.pending_input = Some((self.pending_input.map_or(time, |(observed_at, _)| observed_at), input));
        }
        let captured_bytes = poll.capture.as_ref().map_or(0.0, |capture| capture.max_command_bytes);
        if [buffer_bytes, pending_bytes, captured_bytes, poll.max_string_bytes].into_iter().any(is_large) {
            self.record_write(time);
        }
        let seconds = interval.map_or(0.0, |interval| interval.seconds);
        self.history.observed_seconds = (self.history.observed_seconds + seconds).min(MIN_OBSERVED_SECONDS);
        self.is_active = self.pending_input.is_some()
            || self.history.latest.is_some_and(|write| {
                time.seconds_since(write.last_seen)
                    < MIN_RETENTION_SECONDS.max(RECURRENCE_FACTOR * write.max_gap_seconds)
            });
    }

    fn record_write(&mut self, time: Time) {
        let get_gap_seconds = |write: &LargeWrite| time.seconds_since(write.last_seen);
        let previous = self.history.latest.filter(|write| get_gap_seconds(write) < MAX_GAP_SECONDS);
        self.needs_saving |= previous.is_none_or(|write| get_gap_seconds(&write) > 60.0);
        self.history.latest = Some(LargeWrite {
            last_seen: time,
            max_gap_seconds: previous.map_or(0.0, |write| write.max_gap_seconds.max(get_gap_seconds(&write))),
        });
    }

    fn learn_sizes(&mut self, poll: &Poll) {
        if !poll.sampled_keys.is_empty() {
            let key_bytes: usize = poll.sampled_keys.iter().map(|sampled| sampled.key.name().len()).sum();
            let decayed_bytes = (1.0 - SMOOTHING) * self.mean_key_bytes.unwrap_or(0.0);
            self.mean_key_bytes = Some((key_bytes as f64 / poll.sampled_keys.len() as f64).max(decayed_bytes));
        }
        let captured = poll.capture.iter().map(|capture| capture.max_command_bytes);
        let sizes = poll.sampled_keys.iter().filter_map(|sampled| sampled.bytes).chain(captured);
        let sizes = sizes.filter(|bytes| *bytes <= Budget::MAX_COMMAND_BYTES);
        self.known_value_bytes = sizes.fold(0.999 * self.known_value_bytes, f64::max).min(MAX_VALUE_BYTES);
    }

    /// The bytes of `input` beyond what its reads and writes account for at their usual sizes.
    fn get_unexplained_bytes(&self, input: &WriteInput) -> f64 {
        input.value_bytes
            - input.read_count * SIZE_MARGIN * self.extra_read_bytes
            - input.write_count * MIN_VALUE_BYTES.max(self.known_value_bytes).max(SIZE_MARGIN * self.mean_value_bytes)
    }

    fn measure_input(&mut self, interval: &Interval) -> Option<WriteInput> {
        let (input_bytes, command_count) =
            interval.counts[Counter::InputBytes].zip(interval.counts[Counter::Commands])?;
        let read_count = interval.count_reads().unwrap_or(0.0);
        let write_count = interval.counts[Counter::ValueCalls].unwrap_or((command_count - read_count).max(0.0));
        let mean_key_bytes = self.mean_key_bytes.unwrap_or(DEFAULT_KEY_BYTES);
        let bytes_per_key = COMMAND_OVERHEAD_BYTES + SIZE_MARGIN * mean_key_bytes;
        // Deleted keys are arguments too, unless each call has so many that the call itself is large.
        let delete_calls = interval.counts[Counter::DeleteCalls].unwrap_or(0.0);
        let deleted_count = (-interval.count_created_keys().unwrap_or(0.0))
            .clamp(0.0, delete_calls * Budget::MAX_COMMAND_BYTES / bytes_per_key);
        let key_bytes = (command_count.max(read_count) + deleted_count) * bytes_per_key;
        let value_bytes = (input_bytes - key_bytes).max(0.0);
        let (mean_bytes, write_rate) = (value_bytes / write_count.max(1.0), write_count / interval.seconds);
        let usual_write_rate = *self.write_rate.get_or_insert_with(|| {
            let is_frequent = write_rate >= MIN_INITIAL_WRITE_RATE;
            self.mean_value_bytes = if is_frequent { mean_bytes.min(MAX_INITIAL_VALUE_BYTES) } else { 0.0 };
            write_rate
        });
        let usual_write_count = usual_write_rate * interval.seconds;
        let additional_count = write_count - usual_write_count - 3.0 * usual_write_count.sqrt();
        let additional_count = if additional_count >= MIN_ADDITIONAL_WRITES { additional_count } else { 0.0 };
        let input =
            WriteInput { value_bytes: value_bytes - additional_count * MAX_VALUE_BYTES, write_count, read_count };
        self.write_rate = Some(usual_write_rate + SMOOTHING * (write_rate - usual_write_rate));
        if self.get_unexplained_bytes(&input) <= Budget::MAX_COMMAND_BYTES && write_count > 0.0 {
            let mean_bytes = mean_bytes.min(MAX_VALUE_BYTES);
            let weight = if additional_count > 0.0 && mean_bytes > self.mean_value_bytes { 1.0 } else { SMOOTHING };
            self.mean_value_bytes += weight * (mean_bytes - self.mean_value_bytes);
        }
        Some(input)
    }
}

/// The input buffer gauge misses a command with many small arguments, and a client that disconnects within a second.
fn can_hide_large_write(poll: &Poll, interval: &Interval, own_connections: f64) -> bool {
    poll.sample.max_input_buffer.is_none()
        || interval.counts[Counter::VariadicCalls].is_none_or(|calls| calls > 0.0)
        || interval.closed_connections.is_none_or(|count| count > own_connections)
}
