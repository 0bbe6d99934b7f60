//! Tracks the sources that a node has refused. Each is logged once, and retried after `REFUSAL_RETRY_DELAY`.

use redis::Value;
use tokio::time::Instant;

use crate::model::{Source, text};
use crate::redis_io::REFUSAL_RETRY_DELAY;

/// An ACL may deny only some keys. A source is refused after this many denials within `REFUSAL_RETRY_DELAY`.
const MAX_KEY_DENIALS: usize = 20;

pub struct RefusedSources {
    node_address: String,
    retry_times: Vec<(Source, Instant)>,
    logged_sources: Vec<Source>,
    /// The expiry time of each recent denial of a key.
    key_denials: Vec<(Source, Instant)>,
}

impl RefusedSources {
    pub fn new(node_address: String) -> Self {
        Self { node_address, retry_times: Vec::new(), logged_sources: Vec::new(), key_denials: Vec::new() }
    }

    pub fn is_allowed(&self, source: Source) -> bool {
        self.retry_times.iter().all(|(refused_source, _)| *refused_source != source)
    }

    /// Removes the sources whose retry time has passed, and returns the others.
    pub fn expire_and_list(&mut self, now: Instant) -> Vec<Source> {
        self.retry_times.retain(|(_, retry_time)| now < *retry_time);
        self.key_denials.retain(|(_, expiry_time)| now < *expiry_time);
        self.retry_times.iter().map(|(source, _)| *source).collect()
    }

    pub fn record_refusal(&mut self, source: Source, reason: &str) {
        if self.is_allowed(source) {
            self.retry_times.push((source, Instant::now() + REFUSAL_RETRY_DELAY));
        }
        if !self.logged_sources.contains(&source) {
            self.logged_sources.push(source);
            let name: &str = source.into();
            tracing::warn!(
                "{}: no {} ({}), so {}; under an ACL it needs `{}`",
                self.node_address,
                name.replace('_', " "),
                text::sanitize_line(reason, 80),
                source.describe_impact(),
                get_acl_rules(source)
            );
        }
    }

    /// Returns false for an error reply. A permanent error is recorded as a refusal of `source`.
    pub fn check_reply(&mut self, source: Source, reply: &Value) -> bool {
        let Value::ServerError(error) = reply else { return true };
        let is_key_denied =
            error.details().is_some_and(|details| details.contains("access") && details.contains(" key"));
        // The details may contain a key, so they are never logged.
        if is_key_denied {
            self.record_key_denial(source);
        } else if matches!(error.code(), "ERR" | "NOPERM" | "NOPROTO") {
            self.record_refusal(source, &format!("the server returned {}", error.code()));
        }
        false
    }

    fn record_key_denial(&mut self, source: Source) {
        if !self.is_allowed(source) {
            return;
        }
        self.key_denials.push((source, Instant::now() + REFUSAL_RETRY_DELAY));
        if self.key_denials.iter().filter(|(denied_source, _)| *denied_source == source).count() >= MAX_KEY_DENIALS {
            self.record_refusal(source, "the ACL denies some keys");
        }
    }
}

/// The ACL rules that allow every command of `source`.
fn get_acl_rules(source: Source) -> &'static str {
    match source {
        Source::CommandStats => "+info",
        Source::KeySample => "+scan +pttl %R~*",
        Source::KeySizes => "+memory|usage %R~*",
        Source::KeyTypes => "+type %R~*",
        Source::IdleTimes => "+object|idletime %R~*",
        Source::OtherDatabases => "+select",
        Source::Capture => "+hello +subscribe &cachewarden:guard +wait +reset +monitor +memory|usage %R~*",
        Source::Placeholders => "+getrange %R~*",
        Source::SlowLog => "+slowlog|get +slowlog|len",
        Source::ClientNames => "+client|list",
        Source::Topology => {
            "+cluster|info` or, on a sentinel, `+sentinel|masters +sentinel|replicas +sentinel|sentinels +sentinel|ckquorum"
        }
        Source::Settings => "+config|get",
        Source::LatencyMonitor => "+latency|latest",
        Source::LatencyHistograms => "+latency|histogram",
        Source::CommandLog => "+commandlog|len",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_key_denials_refuse_the_source_until_the_retry() {
        let denial = redis::parse_redis_value(b"-NOPERM No permissions to access a key\r\n").unwrap();
        let mut sources = RefusedSources::new("node".into());
        for _ in 0..MAX_KEY_DENIALS {
            assert!(sources.is_allowed(Source::KeySample));
            assert!(!sources.check_reply(Source::KeySample, &denial));
        }
        assert_eq!(sources.expire_and_list(Instant::now()), [Source::KeySample]);
        assert_eq!(sources.expire_and_list(Instant::now() + REFUSAL_RETRY_DELAY), []);
        sources.check_reply(Source::KeySample, &denial);
        assert!(sources.is_allowed(Source::KeySample));
    }
}
