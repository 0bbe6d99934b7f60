//! The transport under both client types. Every pipeline has a timeout and a limit on the size of its replies.
//!
//! The `redis` crate encodes and decodes RESP. Its connection types have no size limit, so this module owns the stream.

mod error_filter;

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use cachewarden_model::{Fault, FaultCause};
use combine::parser::combinator::AnySendSyncPartialState;
use combine::stream::PointerOffset;
use redis::{Pipeline, RedisError, Value};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use crate::Connector;
use crate::authentication::AuthRenewal;
use crate::reply::{classify_server_error, is_connection_rejected};
use crate::round_trip::measure_round_trip;
use error_filter::ErrorFilter;

/// For all replies to one pipeline. INFO is about 10 KiB; CLIENT LIST is 2 MiB for 5,000 clients.
const DEFAULT_MAX_REPLY_BYTES: u64 = 4 << 20;
/// A decoder is in use from the first byte of a pipeline's replies to the last.
const MAX_POOLED_DECODERS: usize = 4;
/// Covers the replies to one poll. A decoder that has read more is dropped.
const MAX_POOLED_DECODER_BYTES: u64 = 24 << 10;
/// A request that is pending for this long, or for `STALE_CHECK_ROUND_TRIPS`, starts the check for a stale connection.
const MIN_STALE_CHECK_DELAY: Duration = Duration::from_millis(400);
const STALE_CHECK_ROUND_TRIPS: u32 = 3;
/// When a stall ends, the server may answer the new connection slightly before the old one.
const STALE_GRACE_PERIOD: Duration = Duration::from_millis(100);

type Decoder = combine::stream::Decoder<AnySendSyncPartialState, PointerOffset<[u8]>>;

thread_local! {
    /// A new decoder's buffer starts at 64 bytes and doubles, so it needs eight reads for an INFO reply.
    static DECODER_POOL: RefCell<Vec<Decoder>> = const { RefCell::new(Vec::new()) };
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Stream = Box<dyn Duplex>;

/// After a fault, replies no longer match requests, so the connection must be dropped.
pub struct Connection {
    pub stream: Stream,
    pub max_reply_bytes: u64,
    pub last_round_trip: Duration,
    /// Opens the connection for the stale check. `None` disables the check.
    pub stale_check_connector: Option<Connector>,
    pub is_reused: bool,
    /// `None` for a static password.
    pub auth_renewal: Option<Box<AuthRenewal>>,
}

impl Connection {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            max_reply_bytes: DEFAULT_MAX_REPLY_BYTES,
            last_round_trip: Duration::ZERO,
            stale_check_connector: None,
            is_reused: false,
            auth_renewal: None,
        }
    }

    /// Has no stale check, since a server that pauses writes still answers a new connection.
    pub async fn execute_pipeline(&mut self, pipeline: &Pipeline, timeout: Duration) -> Result<Vec<Value>, Fault> {
        self.execute_with_timeout(&pipeline.get_packed_pipeline(), pipeline.len(), timeout).await
    }

    /// Sends `request` in one write and returns `reply_count` replies. An error reply is a reply, not a fault.
    ///
    /// A NAT or firewall may drop a connection silently. If the server answers a new connection while `request` is
    /// pending, the fault is `Closed`. A first request is not checked, so a stall costs one extra connection in total.
    pub async fn execute_encoded(
        &mut self,
        request: &[u8],
        reply_count: usize,
        timeout: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let is_reused = std::mem::replace(&mut self.is_reused, true);
        let connector = self.stale_check_connector.clone().filter(|_| is_reused);
        let delay = MIN_STALE_CHECK_DELAY.max(STALE_CHECK_ROUND_TRIPS * self.last_round_trip);
        tokio::select! {
            biased;
            replies = self.execute_with_timeout(request, reply_count, timeout) => replies,
            true = is_stale(connector, delay) => Err(Fault::new(FaultCause::Closed, "a new connection is answered")),
        }
    }

    /// Returns the replies to the `reply_count` commands that `send_request` has sent. It does not renew the
    /// authentication, since the reply to AUTH would follow the pending replies.
    pub async fn receive_replies(&mut self, reply_count: usize, timeout: Duration) -> Result<Vec<Value>, Fault> {
        self.exchange_with_timeout(&[], reply_count, timeout).await
    }

    /// Sends a due AUTH before `request`, so no reply may be pending.
    async fn execute_with_timeout(
        &mut self,
        request: &[u8],
        reply_count: usize,
        timeout: Duration,
    ) -> Result<Vec<Value>, Fault> {
        // A separate request, since a service may verify a token slowly and that is not the server's latency.
        if let Some((auth, lease)) = self.auth_renewal.as_mut().and_then(|renewal| renewal.get_due_request()) {
            let measurement = Box::pin(measure_round_trip(self.send_and_receive(&auth, 1), timeout)).await;
            let replies = measurement.ok_or_else(|| Fault::new(FaultCause::Unresponsive, ""))?.0?;
            if let Some(renewal) = &mut self.auth_renewal {
                renewal.record_reply(lease, &replies[0]);
            }
        }
        self.exchange_with_timeout(request, reply_count, timeout).await
    }

    async fn exchange_with_timeout(
        &mut self,
        request: &[u8],
        reply_count: usize,
        timeout: Duration,
    ) -> Result<Vec<Value>, Fault> {
        let measurement = measure_round_trip(self.send_and_receive(request, reply_count), timeout).await;
        let (replies, round_trip) = measurement.ok_or_else(|| Fault::new(FaultCause::Unresponsive, ""))?;
        self.last_round_trip = round_trip;
        replies
    }

    pub async fn send_request(&mut self, request: &[u8]) -> Result<(), Fault> {
        let to_fault = |error| Fault::new(FaultCause::Closed, error);
        self.stream.write_all(request).await.map_err(to_fault)?;
        self.stream.flush().await.map_err(to_fault)
    }

    async fn send_and_receive(&mut self, request: &[u8], reply_count: usize) -> Result<Vec<Value>, Fault> {
        self.send_request(request).await?;
        if reply_count == 0 {
            return Ok(Vec::new());
        }
        // An empty read waits for data. Replies that arrive whole then share one decoder, which stays in the CPU cache.
        let _ = self.stream.read(&mut []).await.map_err(|error| classify_read_error(&error.into()))?;
        let mut reader = ErrorFilter::new(&mut self.stream).take(self.max_reply_bytes);
        let mut decoder = DECODER_POOL.with_borrow_mut(Vec::pop).unwrap_or_default();
        let mut replies = Vec::with_capacity(reply_count);
        while replies.len() < reply_count {
            match redis::parse_redis_value_async(&mut decoder, &mut reader).await {
                Ok(Value::ServerError(error)) if is_connection_rejected(&error) => {
                    let fault = classify_server_error(&error);
                    return Err(fault.unwrap_or_else(|| Fault::new(FaultCause::Refused, "protected mode")));
                }
                Ok(reply) => replies.push(reply),
                Err(_) if reader.limit() == 0 => {
                    let detail = format!("a reply of over {} MiB", self.max_reply_bytes >> 20);
                    return Err(Fault::new(FaultCause::Protocol, detail));
                }
                Err(error) => return Err(classify_read_error(&error)),
            }
        }
        if decoder.buffer().is_empty() && self.max_reply_bytes - reader.limit() <= MAX_POOLED_DECODER_BYTES {
            DECODER_POOL.with_borrow_mut(|pool| pool.extend((pool.len() < MAX_POOLED_DECODERS).then_some(decoder)));
        }
        Ok(replies)
    }
}

/// Runs only while a request is pending.
async fn is_stale(connector: Option<Connector>, delay: Duration) -> bool {
    let Some(connector) = connector else { return false };
    let deadline = Instant::now() + delay;
    // The round trip's own timer wakes this task before `deadline`, so a prompt reply needs no second timer.
    let mut was_polled = false;
    poll_fn(|_| if std::mem::replace(&mut was_polled, true) { Poll::Ready(()) } else { Poll::Pending }).await;
    tokio::time::sleep_until(deadline).await;
    // Boxed, because the check is rare and its future is large.
    let is_answered = Box::pin(connector.is_new_connection_answered()).await;
    tokio::time::sleep(STALE_GRACE_PERIOD).await;
    is_answered
}

fn classify_read_error(error: &RedisError) -> Fault {
    match error.to_string().split_once("received fatal alert") {
        // In TLS 1.3 the server verifies the client certificate after the client has completed the handshake.
        Some((_, alert)) => Fault::new(FaultCause::Tls, format!("the server's alert{alert}")),
        None if error.is_io_error() => Fault::new(FaultCause::Closed, ""),
        // A parse error quotes its input, which may be sensitive.
        None => Fault::new(FaultCause::Protocol, ""),
    }
}
