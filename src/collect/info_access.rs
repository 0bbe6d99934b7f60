//! Identifies an endpoint that refuses INFO, and limits how often it is asked again. Logs an INFO without reads.

use std::time::Duration;

use tokio::time::Instant;

use super::Poller;
use crate::model::{Fault, FaultCause, Plan, Poll, Role};
use crate::redis_io::Connector;

const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// With the engine's 15 s of recovery, the incident resolves within 45 s of the grant.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(25);
/// Limits the extra connections to an endpoint that closes every connection.
const PROXY_CHECK_INTERVAL: Duration = Duration::from_secs(10);

struct Refusal {
    fault: Fault,
    refused_at: Instant,
    retry_delay: Duration,
}

pub struct InfoAccess {
    connector: Connector,
    refusal: Option<Refusal>,
    proxy_checked_at: Option<Instant>,
    has_logged_missing_reads: bool,
}

impl InfoAccess {
    pub fn new(connector: Connector) -> Self {
        Self { connector, refusal: None, proxy_checked_at: None, has_logged_missing_reads: false }
    }

    /// After a refusal, returns the same fault without a request until the retry delay has elapsed.
    pub async fn poll_node(&mut self, poller: &mut Poller, plan: &Plan) -> Result<Box<Poll>, Fault> {
        let mut retry_delay = MIN_RETRY_DELAY;
        if let Some(refusal) = &self.refusal {
            if refusal.refused_at.elapsed() < refusal.retry_delay {
                return Err(refusal.fault.clone());
            }
            retry_delay = MAX_RETRY_DELAY.min(2 * refusal.retry_delay);
        }
        let result = self.attempt_poll(poller, plan).await;
        let is_refusal = |fault: &&Fault| fault.cause == FaultCause::NoPermission || fault.is_proxy_without_info();
        let refused_fault = result.as_ref().err().filter(is_refusal).cloned();
        self.refusal = refused_fault.map(|fault| Refusal { fault, refused_at: Instant::now(), retry_delay });
        if let Ok(Poll { sample, .. }) = result.as_deref()
            && sample.role != Role::Sentinel
            && !sample.has_read_counts()
            && !std::mem::replace(&mut self.has_logged_missing_reads, true)
        {
            tracing::warn!(
                "{}: INFO has no keyspace_hits or keyspace_misses, so only application reports can measure the traffic",
                self.connector.endpoint()
            );
        }
        result
    }

    async fn attempt_poll(&mut self, poller: &mut Poller, plan: &Plan) -> Result<Box<Poll>, Fault> {
        if self.refusal.is_some() {
            Box::pin(self.connector.check_info_access()).await?;
        }
        let fault = match poller.poll(plan).await {
            Err(fault) if matches!(fault.cause, FaultCause::Closed | FaultCause::NoPermission) => fault,
            result => return result,
        };
        if self.proxy_checked_at.is_some_and(|time| time.elapsed() < PROXY_CHECK_INTERVAL) {
            return Err(fault);
        }
        let proxy_fault = Box::pin(self.connector.check_info_access()).await.err().filter(Fault::is_proxy_without_info);
        self.proxy_checked_at = proxy_fault.is_none().then(Instant::now);
        Err(proxy_fault.unwrap_or(fault))
    }
}
