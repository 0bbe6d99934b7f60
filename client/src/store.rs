//! Redis access: cache entries, and the lock that lets one process at a time rebuild a key.
//!
//! The lock is a short lease that its holder renews, so it expires soon after a crash. Renewing it, releasing it and
//! storing the rebuilt value all require the holder's token.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use redis::aio::ConnectionLike;
use redis::{Cmd, ErrorKind, RedisResult, Value};

use crate::circuit_breaker::CircuitBreaker;
use crate::connection::{SharedConnection, is_read_only_error};

const LEASE_DURATION: Duration = Duration::from_secs(3);
const FAILURE_THRESHOLD: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

// The scripts avoid read commands, which Redis would count among the application's hits and misses. The lock is
// therefore a hash whose owner is tested with HDEL, and RENAMENX tests whether the key exists.

/// Acquires the lock, unless the key has changed since the caller read it, which means that a rebuild has just
/// completed.
const ACQUIRE_SCRIPT: &str = "if redis.call('HSETNX', KEYS[2], 'held', 1) == 0 then return 0 end
redis.call('PEXPIRE', KEYS[2], ARGV[2])
redis.call('HSET', KEYS[2], ARGV[1], 1)
if redis.call('RENAMENX', KEYS[2], KEYS[1]) == 1 then redis.call('RENAME', KEYS[1], KEYS[2]) return 1 end
local entry = redis.pcall('GET', KEYS[1])
if type(entry) ~= 'string' or entry == ARGV[3] then return 1 end
redis.call('DEL', KEYS[2])
return entry";
const RENEW_SCRIPT: &str = "if redis.call('HDEL', KEYS[2], ARGV[1]) == 0 then return end
redis.call('HSET', KEYS[2], ARGV[1], 1)
redis.call('PEXPIRE', KEYS[2], ARGV[2])";
const RELEASE_SCRIPT: &str = "if redis.call('HDEL', KEYS[2], ARGV[1]) == 0 then return end
redis.call('DEL', KEYS[2])
if ARGV[2] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end";

pub struct RedisStore<C> {
    connection: SharedConnection<C>,
    timeout: Duration,
    circuit_breaker: CircuitBreaker,
    created_at: Instant,
    /// Redis is considered healthy until this many milliseconds after `created_at`.
    healthy_until_millis: AtomicU64,
}

pub enum LockAttempt {
    Acquired(RebuildLock),
    Contended,
    /// Holds the entry that another process has just stored.
    AlreadyRebuilt(Vec<u8>),
    /// Redis failed, is bypassed, or rejected the script.
    Unavailable,
}

pub struct RebuildLock {
    token: u128,
}

/// The lock key is in the same Cluster slot as `key`.
fn format_lock_key(key: &str) -> String {
    let has_tag = key.split_once('{').and_then(|(_, rest)| rest.find('}')).is_some_and(|length| length > 0);
    if has_tag { format!("lock:{key}") } else { format!("lock:{{{key}}}") }
}

fn build_script_command(body: &str, key: &str, token: u128) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(body).arg(2).arg(key).arg(format_lock_key(key)).arg(format!("{token:032x}"));
    command
}

impl<C: ConnectionLike + Clone> RedisStore<C> {
    pub fn new(connection: SharedConnection<C>, timeout: Duration) -> Self {
        let circuit_breaker = CircuitBreaker::new(FAILURE_THRESHOLD, PROBE_INTERVAL);
        Self { connection, timeout, circuit_breaker, created_at: Instant::now(), healthy_until_millis: 0.into() }
    }

    /// A command that a replica has refused is sent once more, if there is a newer connection.
    async fn send_command(&self, command: &Cmd) -> RedisResult<Value> {
        let (mut connection, mut generation) = self.connection.get_current();
        let request = async {
            let reply = connection.req_packed_command(command).await;
            if !is_read_only_error(&reply) || !self.connection.replace_stale(generation, Instant::now()) {
                return reply;
            }
            (connection, generation) = self.connection.get_current();
            connection.req_packed_command(command).await
        };
        let reply = tokio::time::timeout(self.timeout, request).await;
        reply.unwrap_or_else(|_| {
            self.connection.replace_stale(generation, Instant::now());
            Err((ErrorKind::Io, "Redis command timed out").into())
        })
    }

    /// Returns `None` if the command fails or the circuit is open. An error reply does not count as a failure.
    async fn send_guarded_command(&self, command: &Cmd) -> Option<Value> {
        if !self.circuit_breaker.allows_request(Instant::now) {
            return None;
        }
        let reply = self.send_command(command).await;
        let now_millis = self.created_at.elapsed().as_millis() as u64;
        let until_millis = now_millis + self.timeout.min(PROBE_INTERVAL).as_millis() as u64;
        if reply.is_ok() && self.healthy_until_millis.load(Relaxed) < until_millis {
            self.healthy_until_millis.store(until_millis, Relaxed);
        }
        match &reply {
            // One failing node of a cluster must not divert the other nodes' reads to the database.
            Err(_) if now_millis < self.healthy_until_millis.load(Relaxed) => {}
            Ok(_) if self.circuit_breaker.record_success() => tracing::info!("Redis has recovered"),
            Err(error) if self.circuit_breaker.record_failure(Instant::now()) => {
                tracing::warn!("Redis is being bypassed: {error}")
            }
            _ => {}
        }
        reply.ok()
    }

    pub async fn get(&self, key: &str) -> Option<Vec<u8>> {
        let mut get = Cmd::with_capacity(2, key.len() + 3);
        match self.send_guarded_command(get.arg("GET").arg(key)).await? {
            Value::BulkString(entry) => Some(entry),
            _ => None,
        }
    }

    /// `observed_entry` is the stale or undecodable entry that the caller has read, if any.
    pub async fn acquire_lock(&self, key: &str, observed_entry: Option<&[u8]>) -> LockAttempt {
        // `RandomState` is seeded from the system's random source, so tokens differ between processes.
        let token =
            [0, 1].into_iter().fold(0, |token, half| token << 64 | u128::from(RandomState::new().hash_one(half)));
        match self
            .send_guarded_command(
                build_script_command(ACQUIRE_SCRIPT, key, token)
                    .arg(LEASE_DURATION.as_millis() as u64)
                    .arg(observed_entry),
            )
            .await
        {
            Some(Value::Int(1)) => LockAttempt::Acquired(RebuildLock { token }),
            Some(Value::Int(_)) => LockAttempt::Contended,
            Some(Value::BulkString(entry)) => LockAttempt::AlreadyRebuilt(entry),
            Some(Value::ServerError(error)) => {
                tracing::debug!("Redis rejected the lock script, so the value will not be cached: {}", error.code());
                LockAttempt::Unavailable
            }
            _ => LockAttempt::Unavailable,
        }
    }

    /// Runs `work`, and renews the lease of `lock` until it completes.
    pub async fn run_with_lock<T>(&self, key: &str, lock: Option<&RebuildLock>, work: impl Future<Output = T>) -> T {
        let Some(lock) = lock else { return work.await };
        let renew = async {
            loop {
                tokio::time::sleep(LEASE_DURATION / 4).await;
                self.send_guarded_command(
                    build_script_command(RENEW_SCRIPT, key, lock.token).arg(LEASE_DURATION.as_millis() as u64),
                )
                .await;
            }
        };
        tokio::select! {
            output = work => output,
            never = renew => never,
        }
    }

    /// Stores `entry`, unless the lock has been lost or the key invalidated meanwhile.
    pub async fn release_lock(&self, key: &str, lock: RebuildLock, entry: Option<(&[u8], Duration)>) {
        let entry = entry.map(|(bytes, ttl)| (bytes, (ttl.as_millis() as u64).max(1)));
        self.send_guarded_command(build_script_command(RELEASE_SCRIPT, key, lock.token).arg(entry)).await;
    }

    /// Ignores the circuit breaker, since a skipped deletion leaves a stale value.
    pub async fn remove(&self, key: &str) -> RedisResult<()> {
        self.send_command(redis::cmd("DEL").arg(key).arg(format_lock_key(key))).await?.extract_error().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cluster in which the node of the key `unreachable` is down.
    #[derive(Clone)]
    struct DegradedCluster;

    impl ConnectionLike for DegradedCluster {
        fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> redis::RedisFuture<'a, Value> {
            let is_unreachable = command.get_packed_command().ends_with(b"unreachable\r\n");
            Box::pin(async move {
                if is_unreachable { Err((ErrorKind::Io, "refused").into()) } else { Ok(Value::BulkString(vec![1])) }
            })
        }

        fn req_packed_commands<'a>(
            &'a mut self,
            _: &'a redis::Pipeline,
            _: usize,
            _: usize,
        ) -> redis::RedisFuture<'a, Vec<Value>> {
            unreachable!("the client sends no pipelines")
        }

        fn get_db(&self) -> i64 {
            0
        }
    }

    #[tokio::test]
    async fn redis_is_bypassed_only_when_no_node_responds() {
        for (first_key, is_bypassed) in [("healthy", false), ("unreachable", true)] {
            let store = RedisStore::new(SharedConnection::new(DegradedCluster), Duration::from_secs(1));
            for key in [first_key, "unreachable", "unreachable", "unreachable"] {
                store.get(key).await;
            }
            assert_eq!(store.get("healthy").await.is_none(), is_bypassed);
        }
    }

    #[test]
    fn lock_key_shares_the_hash_tag_of_its_key() {
        assert_eq!(["sku:1", "{shop}:sku:1"].map(format_lock_key), ["lock:{sku:1}", "lock:{shop}:sku:1"]);
    }
}
