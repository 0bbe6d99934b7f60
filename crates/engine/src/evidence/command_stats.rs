//! Recent execution time and failures by command, from the slow log and the per-command totals.

use std::sync::Arc;

use cachewarden_model::{CommandTotal, Counter, Now, Poll, SlowCommand, Time};

use super::total_rates::TotalRates;
use crate::measure::Interval;

const MAX_ENTRIES: usize = 64;
/// The default of `slowlog-log-slower-than`. An interval with less execution time has no new entry at that setting.
const SLOW_COMMAND_SECONDS: f64 = 0.01;
/// The slow log is read at the first interval after possibly slow commands, and at the second after any command.
const SLOW_LOG_INTERVAL_SECONDS: (f64, f64) = (10.0, 300.0);

#[derive(Default)]
pub struct CommandStats {
    /// Each entry with the local monotonic time at which it was logged.
    slow_commands: Vec<(f64, SlowCommand)>,
    slow_log_read_at: Option<f64>,
    /// The largest execution time of an interval since then.
    max_busy_seconds: f64,
    /// Seconds of execution and failed calls by command, and error replies by error code.
    pub times: TotalRates,
    pub failures: TotalRates,
    pub error_codes: TotalRates,
}

impl CommandStats {
    /// Returns the time and duration of each slow log entry that is new.
    pub fn add_poll(&mut self, now: Now, poll: &Poll) -> Vec<(f64, f64)> {
        let (server_now, mut new_entries) = (poll.sample.server_clock.unwrap_or(now.time.as_seconds()), Vec::new());
        for entry in &poll.slow_commands {
            if self.slow_commands.iter().all(|(_, existing)| existing != entry) {
                // The log keeps whole seconds, so the command may have ended up to a second later.
                let logged_at = now.monotonic_seconds - (server_now - entry.logged_at - 1.0).max(0.0);
                self.slow_commands.push((logged_at, entry.clone()));
                new_entries.push((logged_at, entry.seconds));
            }
        }
        self.slow_commands.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.slow_commands.truncate(MAX_ENTRIES);
        if !poll.command_totals.is_empty() {
            let format_name = |total: &CommandTotal| total.command.to_uppercase().replace('|', " ").into();
            let names: Vec<Arc<str>> = poll.command_totals.iter().map(format_name).collect();
            let totals = names.iter().zip(&poll.command_totals);
            self.times.update(now.monotonic_seconds, totals.clone().map(|(name, total)| (name, total.seconds)));
            self.failures.update(now.monotonic_seconds, totals.map(|(name, total)| (name, total.failed_calls)));
        }
        if !poll.error_totals.is_empty() {
            self.error_codes
                .update(now.monotonic_seconds, poll.error_totals.iter().map(|(code, count)| (code, *count)));
        }
        new_entries
    }

    /// Whether the next poll reads the slow log for its history.
    pub fn plan_slow_log_read(&mut self, now_seconds: f64, interval: Option<&Interval>) -> bool {
        // A stall leaves no interval. CPU time covers the administrative commands, which the call time excludes.
        let busy_seconds = interval.map_or(f64::INFINITY, |interval| {
            let cpu_seconds = interval.counts[Counter::CpuSeconds].filter(|seconds| *seconds >= SLOW_COMMAND_SECONDS);
            interval.counts[Counter::CallSeconds].unwrap_or(0.0).max(cpu_seconds.unwrap_or(0.0))
        });
        self.max_busy_seconds = self.max_busy_seconds.max(busy_seconds);
        let elapsed_seconds = self.slow_log_read_at.map_or(f64::INFINITY, |read_at| now_seconds - read_at);
        let (min_seconds, max_seconds) = SLOW_LOG_INTERVAL_SECONDS;
        let is_due = (elapsed_seconds >= min_seconds && self.max_busy_seconds >= SLOW_COMMAND_SECONDS)
            || (elapsed_seconds >= max_seconds && self.max_busy_seconds > 0.0);
        if is_due {
            (self.slow_log_read_at, self.max_busy_seconds) = (Some(now_seconds), 0.0);
        }
        is_due
    }

    /// Newest first, each with the time at which it was logged.
    pub fn list_slow_commands(&self, now: Now) -> impl Iterator<Item = (Time, &SlowCommand)> {
        let convert_time = move |logged_at: f64| now.time.add_seconds(logged_at - now.monotonic_seconds);
        self.slow_commands.iter().map(move |(logged_at, entry)| (convert_time(*logged_at), entry))
    }

    pub fn list_slow_commands_since(&self, since_seconds: f64) -> impl Iterator<Item = &SlowCommand> + Clone {
        self.slow_commands.iter().filter(move |(logged_at, _)| *logged_at >= since_seconds).map(|(_, entry)| entry)
    }
}
