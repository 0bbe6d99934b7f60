//! Starts every long-lived task and thread as a named service, and reports the services that have failed.
//!
//! A failure is reported until the service's owner drops it. Health reports are served without authentication, so they
//! never include a panic's payload.

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

/// An unreachable node still yields a reading every 1 to 2 s, so a gap this long is a failure of the daemon.
const PROGRESS_TIMEOUT_SECONDS: f64 = 15.0;
const MAX_LISTED_FAILURES: usize = 20;

/// A process runs one daemon, so it has one supervisor.
pub static SUPERVISOR: Supervisor = Supervisor::new();

pub struct Supervisor {
    /// By registration id. An entry lives as long as its [`Service`].
    services: Mutex<BTreeMap<u64, ServiceState>>,
    next_id: AtomicU64,
}

struct ServiceState {
    name: String,
    failure: Option<&'static str>,
    /// Monotonic seconds. `None` for a service that may be idle indefinitely.
    last_progress: Option<f64>,
}

/// A registered service. Dropping the last clone unregisters it.
#[derive(Clone)]
pub struct Service(Arc<Registration>);

struct Registration {
    supervisor: &'static Supervisor,
    id: u64,
}

/// Dropping it cancels the task, which is not a failure.
#[must_use = "dropping a ServiceTask cancels the task"]
pub struct ServiceTask {
    _task: AbortOnDropHandle<()>,
}

impl Supervisor {
    pub(crate) const fn new() -> Self {
        Self { services: Mutex::new(BTreeMap::new()), next_id: AtomicU64::new(0) }
    }

    pub fn register(&'static self, name: impl Into<String>) -> Service {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.services.lock().insert(id, ServiceState { name: name.into(), failure: None, last_progress: None });
        Service(Arc::new(Registration { supervisor: self, id }))
    }

    /// Runs `task` on the current runtime as the service `name`. See [`Service::supervise`].
    pub fn spawn_task(
        &'static self,
        name: impl Into<String>,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> ServiceTask {
        self.register(name).spawn_task_on(&Handle::current(), task)
    }

    /// Runs `body` as the service `name`, which is never unregistered. See [`Service::spawn_thread`].
    pub fn spawn_thread(&'static self, name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
        std::mem::ManuallyDrop::new(self.register(name)).spawn_thread(name, body)
    }

    /// The error has one `service: reason` line for each service that has failed by `monotonic_seconds`.
    pub fn check_health(&self, monotonic_seconds: f64) -> Result<(), String> {
        let services = self.services.lock();
        let mut failures = services.values().filter_map(|state| state.describe_failure(monotonic_seconds));
        let mut lines: Vec<String> = failures.by_ref().take(MAX_LISTED_FAILURES).collect();
        match failures.count() {
            0 => {}
            unlisted_count => lines.push(format!("and {unlisted_count} more")),
        }
        if lines.is_empty() { Ok(()) } else { Err(lines.join("\n")) }
    }
}

impl ServiceState {
    fn describe_failure(&self, monotonic_seconds: f64) -> Option<String> {
        if let Some(reason) = self.failure {
            return Some(format!("{}: {reason}", self.name));
        }
        let idle_seconds = monotonic_seconds - self.last_progress?;
        (idle_seconds > PROGRESS_TIMEOUT_SECONDS)
            .then(|| format!("{}: no progress for over {PROGRESS_TIMEOUT_SECONDS} s", self.name))
    }
}

impl Service {
    /// From the first call on, the service is unhealthy whenever the last call is over `PROGRESS_TIMEOUT_SECONDS` old.
    pub fn report_progress(&self, monotonic_seconds: f64) {
        let mut services = self.0.supervisor.services.lock();
        services.entry(self.0.id).and_modify(|state| state.last_progress = Some(monotonic_seconds));
    }

    /// Runs `task`, which fails by panicking or returning. Never completes, so a failure lasts until this is dropped.
    pub async fn supervise(self, task: impl Future<Output = ()>) {
        let result = AssertUnwindSafe(task).catch_unwind().await;
        self.record_failure(if result.is_ok() { "exited" } else { "panicked" });
        std::future::pending().await
    }

    pub fn spawn_task_on(self, runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) -> ServiceTask {
        // Boxed, since an async function holds two copies of a future that it receives and awaits.
        ServiceTask { _task: AbortOnDropHandle::new(runtime.spawn(self.supervise(Box::pin(task)))) }
    }

    /// Runs `body` on a new thread. A thread cannot be cancelled, so it stops by returning, and fails by panicking.
    pub fn spawn_thread(&self, thread_name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let service = self.clone();
        let spawned = std::thread::Builder::new().name(thread_name.to_owned()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(body)).is_err() {
                service.record_failure("panicked");
            }
        });
        spawned.map(drop).inspect_err(|_| self.record_failure("failed to start"))
    }

    fn record_failure(&self, reason: &'static str) {
        let name = self.0.supervisor.services.lock().get_mut(&self.0.id).map(|state| {
            state.failure = Some(reason);
            state.name.clone()
        });
        tracing::error!(
            "service `{}` {reason}; /healthz fails until the daemon is restarted",
            name.unwrap_or_default()
        );
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.supervisor.services.lock().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn wait_until(condition: impl Fn() -> bool) {
        let poll_condition = async {
            while !condition() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), poll_condition).await.expect("condition not met within 60 s");
    }

    #[tokio::test]
    async fn task_that_panics_or_returns_is_reported_until_dropped() {
        static SUPERVISOR: Supervisor = Supervisor::new();
        let running = SUPERVISOR.spawn_task("running", std::future::pending());
        let panicking = SUPERVISOR.spawn_task("notifier", async { panic!("session:secret") });
        let returning = SUPERVISOR.spawn_task("history", async {});
        wait_until(|| SUPERVISOR.check_health(0.0) == Err("notifier: panicked\nhistory: exited".into())).await;

        drop((running, panicking, returning));
        wait_until(|| SUPERVISOR.services.lock().is_empty()).await;
        assert_eq!(SUPERVISOR.check_health(0.0), Ok(()));
    }

    #[tokio::test]
    async fn thread_fails_by_panicking_and_not_by_returning() {
        static SUPERVISOR: Supervisor = Supervisor::new();
        let returning = SUPERVISOR.register("access log");
        returning.spawn_thread("access-log", || {}).unwrap();
        wait_until(|| Arc::strong_count(&returning.0) == 1).await;
        assert_eq!(SUPERVISOR.check_health(0.0), Ok(()));

        SUPERVISOR.spawn_thread("store", || panic!("invalid row")).unwrap();
        wait_until(|| SUPERVISOR.check_health(0.0).is_err()).await;
        assert_eq!(SUPERVISOR.check_health(1e6), Err("store: panicked".into()));
    }

    #[test]
    fn stalled_service_is_reported_while_others_progress() {
        static SUPERVISOR: Supervisor = Supervisor::new();
        let [stalled, active, _idle] = ["stalled", "active", "idle"].map(|name| SUPERVISOR.register(name));
        stalled.report_progress(100.0);
        active.report_progress(110.0);
        assert_eq!(SUPERVISOR.check_health(115.0), Ok(()));
        assert_eq!(SUPERVISOR.check_health(116.0), Err("stalled: no progress for over 15 s".into()));
        stalled.report_progress(117.0);
        assert_eq!(SUPERVISOR.check_health(118.0), Ok(()));
    }

    #[test]
    fn report_length_is_bounded() {
        static SUPERVISOR: Supervisor = Supervisor::new();
        let services: Vec<_> = (0..1000).map(|index| SUPERVISOR.register(format!("node {index}"))).collect();
        services.iter().for_each(|service| service.report_progress(0.0));
        let report = SUPERVISOR.check_health(60.0).unwrap_err();
        assert_eq!((report.lines().count(), report.lines().last()), (21, Some("and 980 more")));
    }
}
