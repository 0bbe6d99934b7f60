//! Keeps one node's poll loop running, and reports each diagnosed reading to the supervisor as progress.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use crate::clock;
use crate::collect::info::Replies;
use crate::collect::key_checks::KeyCheckHandle;
use crate::collect::{self, Observer, Poller, SizingProber, Tick};
use crate::config::Evidence;
use crate::metrics::ScrapeCacheEntry;
use crate::model::{Plan, Reading};
use crate::redis_io::Connector;
use crate::sizing::SharedSizing;
use crate::supervisor::Service;

const RESTART_DELAY: Duration = Duration::from_secs(5);

pub struct PollLoop<O> {
    pub connector: Connector,
    pub evidence: Evidence,
    pub tick: Tick,
    pub scrape_entry: Arc<ScrapeCacheEntry>,
    pub sizing: Option<SharedSizing>,
    pub key_check_handle: Option<KeyCheckHandle>,
    pub observer: O,
    pub service: Service,
}

impl<O: Observer + Clone> PollLoop<O> {
    /// Restarts after a panic, which therefore affects no other node. A restart does not count as progress.
    pub async fn run(self) {
        loop {
            let observer = ProgressObserver { inner: self.observer.clone(), service: self.service.clone() };
            let mut poller = Box::new(Poller::new(self.connector.clone(), &self.evidence));
            poller.sizing_prober = self.sizing.clone().map(SizingProber::for_daemon).unwrap_or_default();
            poller.key_check_handle.clone_from(&self.key_check_handle);
            let polling = collect::run_poll_loop(poller, self.connector.clone(), self.tick, observer);
            let Err(_payload) = AssertUnwindSafe(polling).catch_unwind().await;
            self.scrape_entry.record_poll(None);
            tracing::error!("{}: polling panicked; restarting in {RESTART_DELAY:?}", self.connector.endpoint());
            tokio::time::sleep(RESTART_DELAY).await;
        }
    }
}

struct ProgressObserver<O> {
    inner: O,
    service: Service,
}

impl<O: Observer> Observer for ProgressObserver<O> {
    fn handle_reading(&mut self, reading: Reading, replies: Option<&Arc<Replies>>) -> Plan {
        let plan = self.inner.handle_reading(reading, replies);
        self.service.report_progress(clock::now().monotonic_seconds);
        plan
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::supervisor::Supervisor;

    #[derive(Clone)]
    struct MockObserver {
        should_panic: bool,
        readings: mpsc::Sender<()>,
    }

    impl Observer for MockObserver {
        fn handle_reading(&mut self, _: Reading, _: Option<&Arc<Replies>>) -> Plan {
            let _ = self.readings.try_send(());
            assert!(!self.should_panic, "simulated engine panic");
            Plan::default()
        }
    }

    #[tokio::test]
    async fn only_a_diagnosed_reading_counts_as_progress() {
        static SUPERVISOR: Supervisor = Supervisor::new();
        let silent_server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let settings = format!("[[cache]]\nurl = '{}'", silent_server.local_addr().unwrap());
        let cache = crate::config::load_from_text(&settings).unwrap().caches.remove(0);
        let start_loop = |name: &str, should_panic| {
            let (service, (readings, receiver)) = (SUPERVISOR.register(name), mpsc::channel(8));
            service.report_progress(-100.0);
            let poll_loop = PollLoop {
                connector: Connector::new(cache.nodes[0].clone(), Arc::default()),
                evidence: cache.evidence.clone(),
                tick: Tick::from_node_index(0, Instant::now()),
                scrape_entry: Arc::default(),
                sizing: None,
                key_check_handle: None,
                observer: MockObserver { should_panic, readings },
                service: service.clone(),
            };
            (service.spawn_task_on(&tokio::runtime::Handle::current(), poll_loop.run()), receiver)
        };
        let mut loops = [start_loop("panicking", true), start_loop("working", false)];
        for (_, readings) in &mut loops {
            // For the panicking loop, the second reading follows a restart.
            for _ in 0..2 {
                timeout(Duration::from_secs(60), readings.recv()).await.unwrap().unwrap();
            }
        }
        assert_eq!(SUPERVISOR.check_health(0.0), Err("panicking: no progress for over 15 s".into()));
    }
}
