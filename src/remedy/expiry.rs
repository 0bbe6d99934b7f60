//! Reads and updates expiry times without racing the application.
//!
//! An update is a compare-and-set on the expiry that was read, so any concurrent write of a new TTL takes precedence.

use std::sync::OnceLock;

use anyhow::Context;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use redis::Cmd;

use super::routing_client::{RequestBatch, RoutingClient, check_reply};
use crate::model::stable_hash;
use crate::redis_io::as_integer;

pub struct Script {
    pub body: &'static str,
    sha: OnceLock<String>,
}

impl Script {
    fn build_command(&self, key: &[u8]) -> Cmd {
        let sha = self.sha.get_or_init(|| hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, self.body.as_bytes())));
        let mut command = redis::cmd("EVALSHA");
        command.arg(sha).arg(1).arg(key);
        command
    }
}

/// PEXPIRETIME requires Redis 7. TIME plus PTTL is equivalent when both run within the same millisecond.
macro_rules! script {
    ($rest:literal) => {
        Script {
            body: concat!(
                "local function get_time_millis() local t = redis.call('TIME') return t[1] * 1000 + math.floor(t[2] / 1000) end
                local now, ttl_millis
                for _ = 1, 5 do
                    now, ttl_millis = get_time_millis(), redis.call('PTTL', KEYS[1])
                    if get_time_millis() == now then break end
                end ",
                $rest
            ),
            sha: OnceLock::new(),
        }
    };
}

/// Cached nulls have short TTLs, so the value is read only if the TTL is at most 10 minutes.
static READ_TTL_SCRIPT: Script = script!(
    "if ttl_millis < 0 or ttl_millis > 600000 or redis.call('TYPE', KEYS[1]).ok ~= 'string' then return {now, ttl_millis, false} end
    return {now, ttl_millis, redis.call('GETRANGE', KEYS[1], 0, 80)}"
);
/// A retry of an applied update also returns 1.
static UPDATE_EXPIRY_SCRIPT: Script = script!(
    "if ttl_millis >= 0 and now + ttl_millis == tonumber(ARGV[2]) then return 1 end
    if ttl_millis < 0 or now + ttl_millis ~= tonumber(ARGV[1]) then return 0 end
    return redis.call('PEXPIREAT', KEYS[1], ARGV[2])"
);
pub static SCRIPTS: [&Script; 2] = [&READ_TTL_SCRIPT, &UPDATE_EXPIRY_SCRIPT];

/// Times are milliseconds on the server's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TtlState {
    Absent,
    Persistent,
    /// A null placeholder, whose short TTL is intentional.
    CachedNull,
    Expiring {
        now_millis: i64,
        expiry_millis: i64,
    },
}

pub async fn read_ttl_states<'a>(
    client: &mut RoutingClient,
    keys: impl Iterator<Item = &'a [u8]>,
) -> anyhow::Result<Vec<TtlState>> {
    let mut batch = RequestBatch::default();
    keys.for_each(|key| batch.add_request(key, [READ_TTL_SCRIPT.build_command(key)]));
    let replies = client.execute_reads(batch).await?;
    let parse_ttl_state = |reply| {
        let (now_millis, ttl_millis, value_prefix): (i64, i64, Option<Vec<u8>>) =
            redis::from_redis_value(check_reply(reply, "scripts")?)
                .ok()
                .context("invalid TTL script reply: expected [time, TTL, value prefix]")?;
        Ok(match ttl_millis {
            -1 => TtlState::Persistent,
            ..0 => TtlState::Absent,
            _ if value_prefix.is_some_and(|value_prefix| client.placeholders.matches(&value_prefix)) => {
                TtlState::CachedNull
            }
            _ => TtlState::Expiring { now_millis, expiry_millis: now_millis + ttl_millis },
        })
    };
    replies.into_iter().map(parse_ttl_state).collect()
}

pub struct ExpiryUpdate<'a> {
    pub key: &'a [u8],
    pub old_expiry_millis: i64,
    pub new_expiry_millis: i64,
}

/// Returns whether each of `updates` was applied.
pub async fn update_expiries(client: &mut RoutingClient, updates: &[ExpiryUpdate<'_>]) -> anyhow::Result<Vec<bool>> {
    let mut batch = RequestBatch::default();
    for ExpiryUpdate { key, old_expiry_millis, new_expiry_millis } in updates {
        let mut command = UPDATE_EXPIRY_SCRIPT.build_command(key);
        command.arg(old_expiry_millis).arg(new_expiry_millis);
        batch.add_request(key, [command]);
    }
    client
        .execute_writes(batch)
        .await?
        .into_iter()
        .map(|reply| Ok(as_integer(&check_reply(reply, "PEXPIREAT")?) == Some(1)))
        .collect()
}

/// Returns the first time at or after `earliest_millis` that is congruent to the hash of `key` modulo `cycle_millis`.
///
/// The results are uniformly distributed over keys, and aligning an aligned expiry does not change it.
pub fn align_expiry(key: &[u8], cycle_millis: i64, earliest_millis: i64) -> i64 {
    earliest_millis + ((stable_hash(key) % cycle_millis as u64) as i64 - earliest_millis).rem_euclid(cycle_millis)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn alignment_is_idempotent_and_never_shortens_a_ttl(key: Vec<u8>, cycle in 1..1i64 << 32, earliest in 0..1i64 << 42) {
            let aligned = align_expiry(&key, cycle, earliest);
            prop_assert!((earliest..earliest + cycle).contains(&aligned));
            prop_assert_eq!(align_expiry(&key, cycle, aligned), aligned);
        }
    }
}
