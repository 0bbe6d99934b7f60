//! The Redis connection, which is replaced when its address may have moved to another server.

use std::time::{Duration, Instant};

use parking_lot::RwLock;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{IntoConnectionInfo, RedisResult, Value};

use crate::SetupError;

const MIN_REPLACEMENT_DELAY: Duration = Duration::from_millis(250);
/// Limits reconnections to an address that remains a replica's.
const MAX_REPLACEMENT_DELAY: Duration = Duration::from_secs(15);

/// The connection is lazy: it is established by its first command.
pub fn open_connection(url: &str) -> Result<ConnectionManager, SetupError> {
    const URL_ERROR: SetupError = SetupError("expected a URL such as redis://127.0.0.1:6379");
    let info = url.into_connection_info().or(Err(URL_ERROR))?;
    // Without this, the kernel retransmits to a failed host for about 15 minutes.
    #[cfg(target_os = "linux")]
    let info = info.set_tcp_settings(redis::io::tcp::TcpSettings::default().set_user_timeout(Duration::from_secs(10)));
    // Retries are disabled, so that the client's own circuit breaker schedules them.
    let config = ConnectionManagerConfig::new().set_number_of_retries(0).set_response_timeout(None);
    ConnectionManager::new_lazy_with_config(redis::Client::open(info).or(Err(URL_ERROR))?, config)
        .or(Err(SetupError("failed to create the Redis connection manager")))
}

/// Redis 6.2 reports a script's READONLY with the code ERR.
pub fn is_read_only_error(reply: &RedisResult<Value>) -> bool {
    let (code, details) = match reply {
        Ok(Value::ServerError(error)) => (Some(error.code()), error.details()),
        Err(error) => (error.code(), error.detail()),
        Ok(_) => return false,
    };
    code == Some("READONLY") || details.is_some_and(|details| details.contains("READONLY You can't write"))
}

pub struct SharedConnection<C> {
    state: RwLock<ConnectionState<C>>,
    /// `None` for a connection that the application has supplied.
    factory: Option<Box<dyn Fn() -> Option<C> + Send + Sync>>,
}

struct ConnectionState<C> {
    connection: C,
    generation: u64,
    replaced_at: Option<Instant>,
    replacement_delay: Duration,
}

impl<C: Clone> SharedConnection<C> {
    pub fn new(connection: C) -> Self {
        let state = ConnectionState { connection, generation: 0, replaced_at: None, replacement_delay: Duration::ZERO };
        Self { state: RwLock::new(state), factory: None }
    }

    pub fn set_factory(&mut self, factory: impl Fn() -> Option<C> + Send + Sync + 'static) {
        self.factory = Some(Box::new(factory));
    }

    /// Returns the connection and its generation.
    pub fn get_current(&self) -> (C, u64) {
        let state = self.state.read();
        (state.connection.clone(), state.generation)
    }

    /// Replaces the connection of `generation`, with exponential backoff. Returns whether the current one is newer.
    pub fn replace_stale(&self, generation: u64, now: Instant) -> bool {
        let Some(factory) = &self.factory else { return false };
        let mut state = self.state.write();
        let age = state.replaced_at.map_or(Duration::MAX, |replaced_at| now.duration_since(replaced_at));
        if state.generation == generation
            && age >= state.replacement_delay
            && let Some(connection) = factory()
        {
            let replacement_delay = match age > 2 * MAX_REPLACEMENT_DELAY {
                true => MIN_REPLACEMENT_DELAY,
                false => MAX_REPLACEMENT_DELAY.min(2 * state.replacement_delay),
            };
            *state =
                ConnectionState { connection, generation: generation + 1, replaced_at: Some(now), replacement_delay };
        }
        state.generation != generation
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacements_back_off_and_concurrent_failures_share_one() {
        let (mut connection, start_time) = (SharedConnection::new(()), Instant::now());
        assert!(!connection.replace_stale(0, start_time));
        connection.set_factory(|| Some(()));
        let replace_at = |second: &u64| {
            connection.replace_stale(connection.get_current().1, start_time + Duration::from_secs(*second))
        };
        let seconds: Vec<_> = (0..60).chain(100..103).filter(replace_at).collect();
        assert_eq!(seconds, [0, 1, 2, 3, 5, 9, 17, 32, 47, 100, 101, 102]);
        assert!(connection.replace_stale(0, start_time + Duration::from_secs(200)));
        assert_eq!(connection.get_current().1, 12);
    }
}
