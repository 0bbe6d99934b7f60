//! The loop that polls one node and passes each reading to an observer, which returns the plan for the next poll.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use super::Poller;
use super::info::Replies;
use super::info_access::InfoAccess;
use crate::model::{Plan, Reading};
use crate::redis_io::Connector;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A poll that is pending for this long is reported as `FaultCause::Unresponsive`, but is not cancelled. The
/// client has detected a stale connection before then, and the poller has replaced it.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(1);
/// Time to read a reply that arrived while this process was descheduled.
const GRACE_PERIOD: Duration = Duration::from_millis(100);
/// Rates over a shorter interval are too noisy, so a tick within this delay is skipped.
const MIN_TICK_DELAY: Duration = Duration::from_millis(100);

pub trait Observer {
    /// `replies` is `Some` for a poll and `None` for a fault.
    fn handle_reading(&mut self, reading: Reading, replies: Option<&Arc<Replies>>) -> Plan;
}

/// A phase within `POLL_INTERVAL`. Nodes that share a tick are polled in one wake-up, at a third of the CPU cost.
#[derive(Clone, Copy)]
pub struct Tick(Instant);

impl Tick {
    /// The replies of one tick are read in sequence. This count limits the added delay to a few milliseconds.
    const NODES_PER_TICK: usize = 128;
    const SPACING: Duration = Duration::from_millis(20);

    pub fn from_node_index(node_index: usize, start_time: Instant) -> Self {
        let tick_count = (POLL_INTERVAL.as_millis() / Self::SPACING.as_millis()) as usize;
        Self(start_time + Self::SPACING * (node_index / Self::NODES_PER_TICK % tick_count) as u32)
    }

    fn compute_next_after(self, instant: Instant) -> Instant {
        if instant < self.0 { self.0 } else { self.0 + POLL_INTERVAL * ((instant - self.0).as_secs() as u32 + 1) }
    }
}

/// `connector` is a clone of the one in `poller`.
pub async fn run_poll_loop(
    mut poller: Box<Poller>,
    connector: Connector,
    tick: Tick,
    mut observer: impl Observer,
) -> std::convert::Infallible {
    let (mut plan, mut info_access) = (Plan::default(), InfoAccess::new(connector.clone()));
    loop {
        let result = {
            let capture_delay = if plan.capture.is_some() { poller.estimate_capture_delay() } else { Duration::ZERO };
            let mut poll = pin!(info_access.poll_node(&mut poller, &plan));
            loop {
                if let Ok(result) = timeout(SILENCE_TIMEOUT + capture_delay, &mut poll).await {
                    break result;
                }
                if let Ok(result) = timeout(GRACE_PERIOD, &mut poll).await {
                    break result;
                }
                observer.handle_reading(Reading::Fault(connector.get_pending_fault()), None);
            }
        };
        plan = match result {
            Ok(poll) => observer.handle_reading(Reading::Poll(poll), Some(&poller.replies)),
            Err(fault) => observer.handle_reading(Reading::Fault(fault), None),
        };
        let now = Instant::now();
        if plan.capture.is_none() {
            let next_poll_time = if plan.poll_early {
                now + Plan::EARLY_POLL_DELAY
            } else {
                tick.compute_next_after(now + MIN_TICK_DELAY)
            };
            sleep_until(next_poll_time).await;
        }
    }
}
