//! The state that all caches of one Redis share: the connection, the database's load limits, and the daemon client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::aio::{ConnectionLike, ConnectionManager};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::circuit_breaker::CircuitBreaker;
use crate::connection::{SharedConnection, open_connection};
use crate::daemon::{DaemonClient, DaemonConfig};
use crate::single_flight::SingleFlight;
use crate::store::RedisStore;
use crate::{Cache, Error, SetupError};

/// A client for one Redis and its backing database. Clones share all state.
#[derive(Clone)]
pub struct Client<C = ConnectionManager>(pub(crate) Arc<ClientState<C>>);

pub(crate) struct ClientState<C> {
    pub store: RedisStore<C>,
    pub single_flight: SingleFlight,
    pub daemon: Option<DaemonClient>,
    pub load_timeout: Duration,
    queue_timeout: Duration,
    load_permits: Semaphore,
    circuit_breaker: CircuitBreaker,
}

/// The settings of a [`Client`].
#[must_use]
pub struct Builder<C = ConnectionManager> {
    connection: SharedConnection<C>,
    redis_timeout: Duration,
    load_timeout: Duration,
    max_concurrent_loads: usize,
    queue_timeout: Duration,
    failure_threshold: u32,
    retry_interval: Duration,
    daemon: Option<DaemonConfig>,
}

impl Client {
    /// Creates a builder for one server. It connects lazily, so Redis need not be available. Requires a Tokio runtime.
    ///
    /// It reconnects after a `READONLY` reply or a timeout, so it follows an address that moves to a new primary.
    pub fn open(url: &str) -> Result<Builder, SetupError> {
        let connection = open_connection(url)?;
        let (url, mut builder) = (url.to_owned(), Self::on(connection));
        builder.connection.set_factory(move || open_connection(&url).ok());
        Ok(builder)
    }
}

impl<C: ConnectionLike + Clone> Client<C> {
    /// Creates a builder for an existing `connection`, such as a `ClusterConnection`, which should reconnect
    /// automatically.
    pub fn on(connection: C) -> Builder<C> {
        Builder {
            connection: SharedConnection::new(connection),
            redis_timeout: Duration::from_millis(500),
            load_timeout: Duration::from_secs(10),
            max_concurrent_loads: 32,
            queue_timeout: Duration::from_secs(2),
            failure_threshold: 5,
            retry_interval: Duration::from_secs(5),
            daemon: None,
        }
    }

    /// Creates a cache for the keys of `pattern`. An id replaces the first `*` in `pattern`, or is appended if it has
    /// none.
    pub fn cache(&self, pattern: &str, ttl: Duration) -> Cache<C> {
        Cache::new(self.0.clone(), pattern, ttl)
    }

    /// Returns the last received value of the switch `name`, without blocking. `None` if it is unset, not a `T`, or not
    /// received yet.
    pub fn switch<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.0.daemon.as_ref()?.get_switch(name)
    }

    /// Sends the pending reports, for example before the process exits.
    pub async fn flush(&self) {
        if let Some(daemon) = &self.0.daemon {
            daemon.flush().await;
        }
    }
}

impl<C: ConnectionLike + Clone> Builder<C> {
    /// The timeout of a Redis command, after which Redis is bypassed. The default is 500 ms.
    pub fn redis_timeout(self, redis_timeout: Duration) -> Self {
        Self { redis_timeout, ..self }
    }

    /// The timeout of a load, and of the wait for another process's load. The default is 10 s.
    pub fn load_timeout(self, load_timeout: Duration) -> Self {
        Self { load_timeout, ..self }
    }

    /// Limits this process to `max_concurrent_loads` (default 32). Further loads wait up to `queue_timeout` (default 2
    /// s).
    pub fn concurrent_loads(self, max_concurrent_loads: usize, queue_timeout: Duration) -> Self {
        Self { max_concurrent_loads, queue_timeout, ..self }
    }

    /// After `failure_threshold` consecutive failed loads (default 5), allows one load per `retry_interval` (default 5
    /// s).
    pub fn circuit_breaker(self, failure_threshold: u32, retry_interval: Duration) -> Self {
        Self { failure_threshold, retry_interval, ..self }
    }

    /// Sends reports for the cache named `cache` to the daemon at `url`, and polls the daemon's switches.
    pub fn daemon(self, url: &str, report_token: &str, cache: &str) -> Self {
        let [url, token, cache] = [url.trim_end_matches('/'), report_token.trim(), cache].map(str::to_owned);
        Self { daemon: Some(DaemonConfig { url, token, cache }), ..self }
    }

    /// Requires a Tokio runtime. Background tasks stop when the last clone of the client and its caches is dropped.
    pub fn build(self) -> Result<Client<C>, SetupError> {
        if !(1..=Semaphore::MAX_PERMITS).contains(&self.max_concurrent_loads) || self.failure_threshold == 0 {
            return Err(SetupError("max_concurrent_loads and failure_threshold must each be at least 1"));
        }
        Ok(Client(Arc::new(ClientState {
            store: RedisStore::new(self.connection, self.redis_timeout),
            single_flight: SingleFlight::default(),
            daemon: self.daemon.map(DaemonClient::start).transpose()?,
            load_timeout: self.load_timeout,
            queue_timeout: self.queue_timeout,
            load_permits: Semaphore::new(self.max_concurrent_loads),
            circuit_breaker: CircuitBreaker::new(self.failure_threshold, self.retry_interval),
        })))
    }
}

impl<C> ClientState<C> {
    /// Calls `load`, subject to the circuit breaker and the concurrency limit. Sets `load_duration` if `load` was
    /// called.
    pub async fn run_loader<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        load: impl FnOnce() -> F,
        load_duration: &mut Option<Duration>,
    ) -> Result<T, Error<E>> {
        let was_open = self.circuit_breaker.is_open();
        if !self.circuit_breaker.allows_request(Instant::now) {
            return Err(Error::CircuitOpen);
        }
        let Ok(Ok(_permit)) = timeout(self.queue_timeout, self.load_permits.acquire()).await else {
            return Err(Error::Overloaded);
        };
        // Earlier loads may have opened the circuit while this one was queued.
        if !was_open && self.circuit_breaker.is_open() {
            return Err(Error::CircuitOpen);
        }
        let started_at = Instant::now();
        let result =
            timeout(self.load_timeout, load()).await.map_or(Err(Error::TimedOut), |result| result.map_err(Error::Load));
        *load_duration = Some(started_at.elapsed());
        match &result {
            Ok(_) if self.circuit_breaker.record_success() => tracing::info!("database circuit breaker closed"),
            Err(_) if self.circuit_breaker.record_failure(Instant::now()) => {
                tracing::warn!("database circuit breaker opened after consecutive load failures")
            }
            _ => {}
        }
        result
    }
}
