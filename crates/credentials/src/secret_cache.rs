//! Shares one renewable secret between all connections of the process.
//!
//! A fetch starts on demand and runs on its own thread, so it outlives a cancelled caller. At most one runs per source.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// With the engine's 15 s of recovery, the incident resolves within 45 s of the source's recovery.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(25);
/// Limits the effect of an implausible expiry.
const MAX_LIFETIME: Duration = Duration::from_hours(24);
/// The registry retains an unreferenced cache for this long after its last fetch.
const UNREFERENCED_RETENTION: Duration = Duration::from_hours(1);

static CACHES: Mutex<BTreeMap<String, Arc<SecretCache>>> = Mutex::new(BTreeMap::new());

pub struct FetchedSecret {
    pub value: SecretString,
    /// The user name that the secret implies.
    pub user: Option<String>,
    pub lifetime: Duration,
    /// If false, `lifetime` is only the refresh interval, and the secret stays in use while its source fails.
    pub is_expiring: bool,
}

/// A secret with its renewal schedule.
pub struct Lease {
    pub secret: FetchedSecret,
    fetched_at: Instant,
    refresh_at: Instant,
}

impl Lease {
    /// An expiring secret is refreshed after 50% to 65% of its lifetime.
    fn new(secret: FetchedSecret, now: Instant) -> Self {
        let fraction = if secret.is_expiring { 0.5 + 0.15 * fastrand::f64() } else { 1.0 };
        Self { refresh_at: now + secret.lifetime.min(MAX_LIFETIME).mul_f64(fraction), fetched_at: now, secret }
    }

    /// Returns a random time shortly after the refresh is due, so that connections do not all send AUTH at once.
    pub fn sample_renewal_time(&self) -> Instant {
        self.refresh_at + self.secret.lifetime.min(MAX_LIFETIME).mul_f64(0.1 * fastrand::f64())
    }

    pub fn has_same_value(&self, other: &Self) -> bool {
        self.secret.value.expose_secret() == other.secret.value.expose_secret()
    }

    fn is_valid(&self, now: Instant) -> bool {
        !self.secret.is_expiring || now.duration_since(self.fetched_at) < self.secret.lifetime
    }
}

#[derive(Default)]
struct CacheState {
    lease: Option<Arc<Lease>>,
    /// A server has rejected `lease`. Other servers may still accept it.
    is_rejected: bool,
    /// From the latest completed fetch.
    error: Option<String>,
    is_fetching: bool,
    /// No fetch starts before this time.
    retry_at: Option<Instant>,
    retry_delay: Duration,
}

impl CacheState {
    /// Returns true if the caller must start a fetch.
    fn begin_fetch_if_due(&mut self, now: Instant) -> bool {
        let is_stale = self.is_rejected || self.lease.as_ref().is_none_or(|lease| now >= lease.refresh_at);
        let is_due = is_stale && !self.is_fetching && self.retry_at.is_none_or(|retry_at| now >= retry_at);
        self.is_fetching |= is_due;
        is_due
    }

    /// The delay doubles with each consecutive failure or rejection.
    fn finish_fetch(&mut self, now: Instant, result: Result<FetchedSecret, String>) {
        let is_consecutive = self.retry_at.is_some_and(|retry_at| now < retry_at + 2 * MAX_RETRY_DELAY);
        self.retry_delay = match is_consecutive && (result.is_err() || self.is_rejected) {
            true => MAX_RETRY_DELAY.min(2 * self.retry_delay),
            false => MIN_RETRY_DELAY,
        };
        self.retry_at = Some(now + self.retry_delay.mul_f64(1.0 - 0.2 * fastrand::f64()));
        (self.is_fetching, self.error) = (false, result.as_ref().err().cloned());
        if let Ok(secret) = result {
            (self.lease, self.is_rejected) = (Some(Arc::new(Lease::new(secret, now))), false);
        }
    }

    fn get_valid_lease(&self, now: Instant) -> Option<Arc<Lease>> {
        self.lease.clone().filter(|lease| lease.is_valid(now))
    }
}

pub struct SecretCache {
    fetch: Box<dyn Fn() -> Result<FetchedSecret, String> + Send + Sync>,
    state: watch::Sender<CacheState>,
}

impl SecretCache {
    /// Returns the process's cache for `source_id`. `fetch` may block, and must enforce its own timeout.
    pub fn get_or_create(
        source_id: String,
        fetch: impl Fn() -> Result<FetchedSecret, String> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let mut caches = CACHES.lock();
        if !caches.contains_key(&source_id) {
            caches.retain(|_, cache| {
                Arc::strong_count(cache) > 1
                    || cache.state.borrow().retry_at.is_some_and(|time| time.elapsed() < UNREFERENCED_RETENTION)
            });
        }
        let create_cache = || Arc::new(Self { fetch: Box::new(fetch), state: watch::Sender::default() });
        caches.entry(source_id).or_insert_with(create_cache).clone()
    }

    /// Starts a fetch if one is due, and returns the unexpired lease without waiting.
    pub fn try_get_lease(self: &Arc<Self>) -> Option<Arc<Lease>> {
        if self.state.send_if_modified(|state| state.begin_fetch_if_due(Instant::now())) {
            let cache = self.clone();
            let spawn_result = std::thread::Builder::new().name("secret fetch".into()).spawn(move || {
                let result = catch_unwind(AssertUnwindSafe(|| (cache.fetch)()));
                cache.record_result(result.unwrap_or_else(|_| Err("the provider panicked".into())));
            });
            if let Err(error) = spawn_result {
                self.record_result(Err(format!("cannot spawn a thread: {error}")));
            }
        }
        self.state.borrow().get_valid_lease(Instant::now())
    }

    /// Waits only if there is no unexpired lease and the source is not known to fail.
    pub async fn get_lease(self: &Arc<Self>) -> Result<Arc<Lease>, String> {
        match self.try_get_lease() {
            Some(lease) => Ok(lease),
            None => self.wait_for_fetch().await,
        }
    }

    /// Requests a fetch, subject to the backoff, unless `lease` has already been replaced.
    pub fn record_rejection(&self, lease: &Arc<Lease>) {
        self.state.send_modify(|state| {
            state.is_rejected |= state.lease.as_ref().is_some_and(|current| Arc::ptr_eq(current, lease));
        });
    }

    /// Returns the latest lease, which may still be `lease`, or the source's error.
    pub async fn replace_rejected(self: &Arc<Self>, lease: &Arc<Lease>) -> Result<Arc<Lease>, String> {
        self.record_rejection(lease);
        self.try_get_lease();
        self.wait_for_fetch().await
    }

    async fn wait_for_fetch(&self) -> Result<Arc<Lease>, String> {
        let mut receiver = self.state.subscribe();
        let state = receiver.wait_for(|state| !state.is_fetching || state.error.is_some()).await;
        let state = state.map_err(|error| error.to_string())?;
        match &state.error {
            Some(error) => Err(error.clone()),
            None => state.get_valid_lease(Instant::now()).ok_or_else(|| "the token expired on arrival".into()),
        }
    }

    fn record_result(&self, result: Result<FetchedSecret, String>) {
        let was_failing = self.state.borrow().error.is_some();
        match &result {
            Err(error) if !was_failing => tracing::warn!("cannot obtain a password or token: {error}"),
            Ok(_) if was_failing => tracing::info!("a password or token source has recovered"),
            _ => {}
        }
        self.state.send_modify(|state| state.finish_fetch(Instant::now(), result));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn create_secret(is_expiring: bool) -> FetchedSecret {
        FetchedSecret { value: "secret".into(), user: None, lifetime: HOUR, is_expiring }
    }

    /// Polls once per second for 10 minutes, and returns the intervals between fetches in seconds.
    fn simulate_fetches(fetch: impl Fn() -> Result<FetchedSecret, String>, is_rejected: bool) -> Vec<u64> {
        let (mut state, start_time, mut fetch_seconds) = (CacheState::default(), Instant::now(), Vec::new());
        for second in 0..600 {
            let now = start_time + Duration::from_secs(second);
            if state.begin_fetch_if_due(now) {
                state.finish_fetch(now, fetch());
                state.is_rejected = is_rejected;
                fetch_seconds.push(second);
            }
        }
        fetch_seconds.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    #[test]
    fn failures_and_rejections_back_off() {
        let after_failures = simulate_fetches(|| Err("HTTP 500".into()), false);
        for intervals in [after_failures, simulate_fetches(|| Ok(create_secret(true)), true)] {
            assert_eq!(intervals[..3], [1, 2, 4]);
            assert!(intervals[5..].iter().all(|seconds| (20..=25).contains(seconds)), "{intervals:?}");
        }
        assert!(simulate_fetches(|| Ok(create_secret(true)), false).is_empty());
    }

    #[test]
    fn renewal_is_jittered_and_precedes_expiry() {
        let now = Instant::now();
        let sample_delay = |_| Lease::new(create_secret(true), now).sample_renewal_time() - now;
        let mut delays: Vec<_> = (0..1000).map(sample_delay).collect();
        delays.sort();
        assert!(delays[0] >= HOUR / 2 && delays[999] <= HOUR * 3 / 4 && delays[999] - delays[0] > HOUR / 10);
    }

    #[test]
    fn lease_is_used_until_expiry_while_its_source_fails() {
        for is_expiring in [true, false] {
            let (mut state, now) = (CacheState::default(), Instant::now());
            state.finish_fetch(now, Ok(create_secret(is_expiring)));
            state.finish_fetch(now + HOUR * 3 / 4, Err("HTTP 500".into()));
            assert!(state.get_valid_lease(now + HOUR * 9 / 10).is_some());
            assert_eq!(state.get_valid_lease(now + HOUR).is_none(), is_expiring);
        }
    }

    #[tokio::test]
    async fn concurrent_callers_share_one_fetch() {
        static FETCH_COUNT: AtomicU32 = AtomicU32::new(0);
        let fetch = || {
            FETCH_COUNT.fetch_add(1, Ordering::Relaxed);
            Ok(create_secret(true))
        };
        let get_lease = async move || SecretCache::get_or_create("shared".into(), fetch).get_lease().await.unwrap();
        let (first, second) = tokio::join!(get_lease(), get_lease());
        assert!(Arc::ptr_eq(&first, &second) && Arc::ptr_eq(&first, &get_lease().await));
        assert_eq!(FETCH_COUNT.load(Ordering::Relaxed), 1);
    }
}
