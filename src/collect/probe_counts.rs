//! Counts the lookups of the daemon's own probes.

use std::collections::BTreeMap;

use redis::Value;

use super::info::{self, Replies};
use crate::model::{Counters, KeyTtl};
use crate::redis_io::routing::is_redirection;
use crate::redis_io::{ReadCommand, as_integer};

/// What the poller's own probes have added to the server's counters since the last INFO. The engine subtracts them.
#[derive(Default)]
pub struct ProbeCounts {
    pub hits: f64,
    pub misses: f64,
    pub size_probes: f64,
}

impl ProbeCounts {
    pub fn record_lookup(&mut self, is_miss: bool) {
        *(if is_miss { &mut self.misses } else { &mut self.hits }) += 1.0;
    }

    /// Parses a PTTL reply, and records the hit or miss that the server counted for it.
    pub fn process_ttl_reply(&mut self, reply: &Value) -> Option<KeyTtl> {
        if is_redirection(reply) {
            return Some(KeyTtl::Moved);
        }
        let ttl = match as_integer(reply)? {
            -1 => KeyTtl::Persistent,
            ..0 => KeyTtl::Absent,
            milliseconds => KeyTtl::Expires(milliseconds as f64 / 1000.0),
        };
        self.record_lookup(ttl == KeyTtl::Absent);
        Some(ttl)
    }
}

/// The calls of the key checks since the last INFO. Unlike the poller's probes, most are commands that applications use.
#[derive(Default)]
pub struct CallCounts {
    pub lookups: ProbeCounts,
    by_command: BTreeMap<&'static str, u64>,
}

impl CallCounts {
    pub fn record_call(&mut self, command: ReadCommand) {
        *self.by_command.entry(command.into()).or_default() += 1;
    }

    /// Returns the amounts that the calls have added to the counters that are derived from `INFO commandstats`.
    pub fn compute_counters(&self) -> Counters {
        let format_line = |(name, count): (&&str, &u64)| {
            format!("cmdstat_{}:calls={count},usec=0,usec_per_call=0\r\n", name.to_lowercase().replace('-', "|"))
        };
        let command_stats = self.by_command.iter().flat_map(|entry| format_line(entry).into_bytes()).collect();
        info::parse_sample(&Replies { command_stats, ..Replies::default() }).counters
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Counter;

    #[test]
    fn calls_are_classified_as_in_command_statistics() {
        use ReadCommand::{Getrange, Llen, Scard, Type, Xlen, Zcard};
        let mut counts = CallCounts::default();
        for command in [Type, Type, Getrange, Llen, Llen, Scard, Xlen, Zcard] {
            counts.record_call(command);
        }
        let counters = counts.compute_counters();
        assert_eq!(
            (counters[Counter::LookupProbeCalls], counters[Counter::ExistenceCheckCalls]),
            (Some(3.0), Some(5.0))
        );
    }
}
