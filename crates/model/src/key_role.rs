//! What an application uses a key for, and whether a remedy may extend its TTL.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum KeyRole {
    CacheAside,
    ExistenceCheck,
    Counter,
    Lock,
    Queue,
    Session,
}

/// The words that name each role, in order of precedence: `session:5:lock` is a lock.
///
/// `a+b` is two consecutive words or their concatenation. `^a` is a whole segment before any other word, so that
/// `rate:5` is a counter and `exchange_rate:usd` is not.
const ROLE_NAMES: [(KeyRole, &str); 4] = [
    (KeyRole::Lock, "lock locks locked mutex redlock shedlock semaphore ^lease ^leases"),
    (
        KeyRole::Counter,
        "rate+limit rate+limits rate+limiter rate+limiting limiter throttle throttler throttled throttling rl rlflx \
         rack+attack token+bucket quota attempts cooldown lockout counter counters ^rate ^limit ^limits",
    ),
    (
        KeyRole::Session,
        "session sessions sess sessionid sessid phpsessid jsessionid ^sid otp csrf access+token refresh+token \
         auth+token reset+token",
    ),
    (KeyRole::Queue, "queue queues bull bullmq rq celery kombu sidekiq resque"),
];
const MAX_ANALYSED_LENGTH: usize = 400;

impl KeyRole {
    /// The role that whole words in `name`, a key or a pattern, indicate. A URL's query string is ignored.
    pub fn from_key_name(name: &[u8]) -> Option<KeyRole> {
        let name = &name[..name.len().min(MAX_ANALYSED_LENGTH)];
        let query_start = name.iter().position(|&byte| byte == b'?').filter(|&index| name[index..].contains(&b'='));
        let name = &name[..query_start.unwrap_or(name.len())];
        let words = split_words(name);
        let first_segment = name.split(|byte| b":/|{}*".contains(byte)).find(|segment| !is_version(segment));
        let matches_name = |role_name: &str| {
            let is_equal = |word: &[u8], expected: &str| word.eq_ignore_ascii_case(expected.as_bytes());
            if let Some(expected) = role_name.strip_prefix('^') {
                return first_segment.is_some_and(|segment| is_equal(segment, expected));
            }
            let (first, second) = role_name.split_once('+').unwrap_or((role_name, ""));
            words.iter().enumerate().any(|(index, word)| {
                word.split_at_checked(first.len()).is_some_and(|(head, tail)| {
                    let precedes_second = || words.get(index + 1).is_some_and(|next| is_equal(next, second));
                    is_equal(head, first) && (is_equal(tail, second) || (tail.is_empty() && precedes_second()))
                })
            })
        };
        ROLE_NAMES.iter().find(|(_, names)| names.split(' ').any(matches_name)).map(|(role, _)| *role)
    }
}

/// Whether remedies must not extend the TTL of `name`, because it is a lock, a session or a rate-limit counter.
///
/// `pattern` is the user's pattern that matched `name`, if any. It lifts the protection if it names the same role.
pub fn is_ttl_protected(name: &[u8], pattern: Option<&str>) -> bool {
    let role = KeyRole::from_key_name(name);
    matches!(role, Some(KeyRole::Lock | KeyRole::Session | KeyRole::Counter))
        && pattern.is_none_or(|pattern| KeyRole::from_key_name(pattern.as_bytes()) != role)
}

/// Whether `segment` is empty, a number, or `v` and a number.
fn is_version(segment: &[u8]) -> bool {
    segment.strip_prefix(b"v").unwrap_or(segment).iter().all(u8::is_ascii_digit)
}

/// Splits `name` at punctuation and at camel case transitions, and drops each word's trailing digits.
fn split_words(name: &[u8]) -> Vec<&[u8]> {
    let mut words = Vec::new();
    for token in name.split(|byte| !byte.is_ascii_alphanumeric()) {
        let token = &token[..token.iter().rposition(u8::is_ascii_alphabetic).map_or(0, |index| index + 1)];
        let parts = token.chunk_by(|left, right| !(left.is_ascii_lowercase() && right.is_ascii_uppercase()));
        // A random id contains two-letter parts such as `Rl` by chance.
        words.extend(parts.filter(|part| part.len() > 2 || part.len() == token.len()));
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roles_are_recognised_by_whole_words() {
        for (expected, names) in [
            (
                Some(KeyRole::Lock),
                "lock:{product:1} order:5:LOCK orderLock::5 job-lock lock7 bull:mail:5:lock session:a:lock",
            ),
            (
                Some(KeyRole::Counter),
                "rate_limit:5 RateLimit:5 api:ratelimit:5 :1:rl:ab rate:5 v2:limit:5 rack::attack:5",
            ),
            (
                Some(KeyRole::Session),
                "sess:ab PHPREDIS_SESSION:ab :1:django.contrib.sessions.cached_dbab refreshToken:5",
            ),
            (Some(KeyRole::Queue), "bull:mail:wait rq:worker:5 celery celery-task-meta-5 resque:failed queue:mail"),
            (None, "block:1 clock:1 exchange_rate:usd hotel:rate:5 rating:5 url:5 possession:5 bulletin:5 *"),
            (None, "page:/list?limit=5&session=1 item:aB3xRlQ9z locksmith:5 encounter:5 release:5"),
        ] {
            for name in names.split(' ') {
                assert_eq!(KeyRole::from_key_name(name.as_bytes()), expected, "{name}");
            }
        }
    }

    #[test]
    fn only_a_pattern_that_names_the_role_lifts_protection() {
        for (name, pattern, expected) in [
            ("app:session:5", None, true),
            ("app:session:5", Some("app:*"), true),
            ("app:session:5", Some("*:session:*"), false),
            ("session:5:lock", Some("session:*"), true),
            ("rate:5", Some("rate:*"), false),
            ("lock:5", Some("lock:5"), false),
            ("product:5", None, false),
        ] {
            assert_eq!(is_ttl_protected(name.as_bytes(), pattern), expected, "{name} {pattern:?}");
        }
    }
}
