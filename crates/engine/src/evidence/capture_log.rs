//! The history of taken and skipped captures, and the inputs for estimating the next capture's size.

use std::sync::Arc;

use strum::IntoStaticStr;

use cachewarden_model::{Capture, Client, Poll, PolledLock};

use crate::measure::Interval;

/// Estimates from a capture are valid for this long, which exceeds the capture interval of a low-traffic node.
const MAX_AGE_SECONDS: f64 = 660.0;

/// The reason for skipping a due capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum SkipReason {
    Off,
    Refused,
    Replica,
    NoWait,
    Failed,
    Cpu,
    Memory,
    LargeWrites,
    Observing,
    Traffic,
    Budget,
}

impl SkipReason {
    /// Whether `keymiss` events may be used instead.
    pub fn is_specific_to_monitor(self) -> bool {
        matches!(self, Self::Refused | Self::Replica | Self::NoWait | Self::LargeWrites)
    }

    pub fn describe_reason(self) -> &'static str {
        match self {
            Self::Off => "captures are turned off",
            Self::Refused => "the server refuses a command that a capture needs",
            Self::Replica => "this replica refuses a command that ends a capture",
            Self::NoWait => "the server refuses both ways of ending a capture, WAIT and CLIENT KILL",
            Self::Failed => "the last capture failed",
            Self::Cpu => "the node is too near CPU saturation for a capture",
            Self::Memory => "a capture's buffer could make writes fail",
            Self::LargeWrites => "the node receives writes so large that a capture could block it for over 10 ms",
            Self::Observing => "the node has not yet been observed for long enough to rule out large writes",
            Self::Traffic => "the traffic is too heavy, or too little known, for a capture of bounded size",
            Self::Budget => "this minute's budget for captures is spent",
        }
    }
}

#[derive(Default)]
pub struct CaptureLog {
    pub capture_count: u64,
    pub bytes: f64,
    pub skipped: u64,
    /// The reason why the last attempt was skipped, if it was.
    pub skip: Option<SkipReason>,
    pub last_attempt_at: Option<f64>,
    pub attempts: u32,
    pub last_capture_at: Option<f64>,
    last_miss_sample_at: Option<f64>,
    /// Whether the last burst that was planned has failed.
    pub has_failed: bool,
    /// The reads per second at the last capture, and the total number of captured reads.
    pub read_rate: Option<f64>,
    pub captured_read_count: f64,
    pub commands: Vec<(Arc<str>, Client, f64)>,
    pub polled_lock: Option<PolledLock>,
    /// The writes per second that followed no miss, at the last capture.
    pub overwrite_rate: Option<f64>,
}

impl CaptureLog {
    /// The timestamp, the address and the quotes.
    pub const LINE_BYTES: f64 = 50.0;
    const MAX_ESCAPE_EXPANSION: f64 = 4.0;

    pub fn add(&mut self, now_seconds: f64, capture: &Capture, interval: Option<&Interval>) {
        self.capture_count += 1;
        self.bytes += capture.bytes;
        (self.last_capture_at, self.read_rate) = (Some(now_seconds), interval.and_then(Interval::get_read_rate));
        self.overwrite_rate = interval.and_then(Interval::get_overwrite_rate);
        self.polled_lock.clone_from(&capture.polled_lock);
        self.captured_read_count += capture.flows.iter().map(|flow| flow.outcomes.reads).sum::<f64>();
        self.commands.clone_from(&capture.commands);
    }

    pub fn record_outcome(&mut self, now_seconds: f64, poll: &Poll) {
        let is_failure = |skip| skip == SkipReason::Failed;
        if poll.has_capture_failed {
            (self.has_failed, self.skipped) = (true, self.skipped + u64::from(self.skip.is_none_or(is_failure)));
            self.skip = self.skip.or(Some(SkipReason::Failed));
        } else if poll.capture.is_some() || poll.miss_sample.is_some() {
            self.has_failed = false;
            self.skip.take_if(|skip| is_failure(*skip));
        }
        if poll.miss_sample.is_some() {
            self.last_miss_sample_at = Some(now_seconds);
        }
    }

    pub fn has_fresh_miss_sample(&self, now_seconds: f64) -> bool {
        self.last_miss_sample_at.is_some_and(|sampled_at| now_seconds - sampled_at < MAX_AGE_SECONDS)
    }

    /// Binary values may start at any moment, so a capture is sized as if every byte needed escaping.
    pub fn estimate_stream_bytes(lines: f64, argument_bytes: f64) -> f64 {
        lines * Self::LINE_BYTES + argument_bytes * Self::MAX_ESCAPE_EXPANSION
    }

    pub fn is_fresh(&self, now_seconds: f64) -> bool {
        self.last_capture_at.is_some_and(|captured_at| now_seconds - captured_at < MAX_AGE_SECONDS)
    }
}
