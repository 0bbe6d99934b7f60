//! The steps that all kinds of burst share: the connection, the guard key, and the check that the server ends it.

use std::time::Duration;

use redis::Value;
use tokio::io::AsyncRead;
use tokio::time::{Instant, timeout};

use super::CaptureContext;
use super::stream::{BurstStream, Frame, StreamEnd};
use crate::collect::refused_sources::is_permanent_error;
use crate::model::{Fault, FaultCause, Role, Source};
use crate::redis_io::cluster::parse_cluster_nodes;
use crate::redis_io::routing::compute_slot;
use crate::redis_io::{ReadCommand, ReadOnlyClient, ReadPipeline, as_bytes};

/// The name of an idle channel, and the name or prefix of an absent key.
pub const GUARD_NAME: &str = "cachewarden:guard";
/// XREAD looks up an absent key twice when its id is `$`.
pub const MISSES_PER_BLOCKING_READ: f64 = 2.0;
/// For a burst's commands on the polling connection, which a short stall must not close.
pub const POLLING_TIMEOUT: Duration = Duration::from_secs(6);
const MIN_STEP_TIMEOUT: Duration = Duration::from_millis(400);
const MAX_ROUND_TRIPS_PER_STEP: u32 = 6;
/// One burst that ends early or late may be due to load, or to an operator's CLIENT KILL.
const MAX_MISTIMED_BURSTS: u32 = 2;
/// Finds a name for any one slot, except with a probability of about 1 in 200,000.
const MAX_GUARD_KEY_CANDIDATES: u32 = 200_000;

pub enum BurstError {
    /// The server lacks or denies the source, for the given reason.
    Refused(Source, String),
    /// A failure of the burst's own connections, or a temporary one. Worded to follow "the server".
    Failed(String),
    /// A new connection was rejected or timed out.
    Connection(Fault),
    /// The polling connection must be dropped.
    Polling(Fault),
}

impl BurstError {
    /// `error` starts with the error code. The rest may contain a key, so it is dropped.
    pub fn from_error_reply(source: Source, command: &str, error: &str) -> Self {
        match error.split(' ').next().unwrap_or_default() {
            code if is_permanent_error(code) => Self::Refused(source, format!("the server refuses {command}")),
            code => Self::Failed(format!("answers {command} with {code}")),
        }
    }
}

pub fn check_reply(source: Source, command: &str, reply: &Value) -> Result<(), BurstError> {
    match reply {
        Value::ServerError(error) => Err(BurstError::from_error_reply(source, command, error.code())),
        _ => Ok(()),
    }
}

/// Whether the server ends one kind of burst on time, as observed since the polling connection was opened.
#[derive(Default)]
pub struct TerminationCheck {
    pub is_verified: bool,
    mistimed_count: u32,
}

/// The timing of one burst.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// Before the blocking command was sent.
    pub start_time: Instant,
    pub window: Duration,
    /// The time until the first frame can arrive.
    pub reply_delay: Duration,
    pub step_timeout: Duration,
}

impl TerminationCheck {
    /// Passes each frame to `handle_frame`, and returns how the stream ended. `source` provides the blocking command.
    ///
    /// An idle server detects a timeout late, so a verified burst is read for `schedule.window` only. An unverified one
    /// is read until the server ends it.
    pub async fn read_burst(
        &mut self,
        stream: &mut BurstStream<impl AsyncRead + Unpin>,
        source: Source,
        Schedule { start_time, window, reply_delay, step_timeout }: Schedule,
        mut handle_frame: impl FnMut(Frame<'_>),
    ) -> Result<StreamEnd, BurstError> {
        let end_time = Instant::now() + reply_delay + window;
        let deadline = if self.is_verified { end_time } else { end_time + step_timeout };
        let mut last_frame_time = start_time;
        let end = loop {
            match stream.read_frame(deadline).await {
                Ok(frame) => handle_frame(frame),
                Err(end) => break end,
            }
            last_frame_time = Instant::now();
        };
        // Without a late frame, the server may be stalled.
        let is_late = last_frame_time > end_time + (step_timeout / 2).min(window);
        match end {
            StreamEnd::Server if start_time.elapsed() < window / 2 => {
                self.record_mistimed_burst(source, "the server ends a burst at once")?;
                return Err(BurstError::Failed("ended the burst early".into()));
            }
            StreamEnd::Server => *self = Self { is_verified: true, mistimed_count: 0 },
            StreamEnd::Client if self.is_verified => self.mistimed_count = 0,
            StreamEnd::Client if is_late => self.record_mistimed_burst(source, "the server does not end a burst")?,
            _ => {}
        }
        Ok(end)
    }

    fn record_mistimed_burst(&mut self, source: Source, reason: &str) -> Result<(), BurstError> {
        self.mistimed_count += 1;
        match self.mistimed_count < MAX_MISTIMED_BURSTS {
            true => Ok(()),
            false => Err(BurstError::Refused(source, reason.into())),
        }
    }
}

impl CaptureContext<'_> {
    /// Opens a connection and runs `pipeline` on it, with a trailing READONLY on a cluster's replica.
    pub(super) async fn open_connection(
        &mut self,
        mut pipeline: ReadPipeline,
    ) -> Result<(ReadOnlyClient, Vec<Value>), BurstError> {
        if self.is_cluster_replica() {
            pipeline.add_command(ReadCommand::Readonly);
        }
        let step_timeout = self.get_step_timeout();
        let setup = async {
            let mut client = self.connector.connect_read_only().await?;
            client.execute_pipeline(&mut pipeline, step_timeout).await.map(|replies| (client, replies))
        };
        let result = timeout(step_timeout, setup).await;
        result.unwrap_or_else(|_| Err(Fault::new(FaultCause::Unresponsive, ""))).map_err(BurstError::Connection)
    }

    pub(super) fn create_schedule(&self, window: Duration) -> Schedule {
        let step_timeout = self.get_step_timeout();
        Schedule { start_time: Instant::now(), window, reply_delay: Duration::ZERO, step_timeout }
    }

    /// The timeout of one step, the longest of which opens a TLS connection.
    pub(super) fn get_step_timeout(&self) -> Duration {
        MIN_STEP_TIMEOUT + MAX_ROUND_TRIPS_PER_STEP * self.client.get_typical_round_trip()
    }

    pub(super) fn is_cluster_replica(&self) -> bool {
        self.sample.is_clustered && self.sample.role == Role::Replica
    }

    /// An absent key that this node serves. `source` is refused if CLUSTER NODES is.
    pub(super) async fn get_guard_key(&mut self, source: Source) -> Result<String, BurstError> {
        if !self.sample.is_clustered {
            return Ok(GUARD_NAME.into());
        }
        if let Some(key) = &self.state.cluster_guard_key {
            return Ok(key.clone());
        }
        let reply = self.client.execute_command(ReadCommand::ClusterNodes, &[], POLLING_TIMEOUT).await;
        let reply = reply.map_err(BurstError::Polling)?;
        check_reply(source, "CLUSTER NODES", &reply)?;
        let key = find_cluster_guard_key(as_bytes(&reply).unwrap_or_default());
        self.state.cluster_guard_key.clone_from(&key);
        key.ok_or_else(|| BurstError::Failed("serves no slot".into()))
    }
}

fn find_cluster_guard_key(cluster_nodes_reply: &[u8]) -> Option<String> {
    let nodes = parse_cluster_nodes(cluster_nodes_reply);
    let myself = nodes.iter().find(|node| node.is_myself)?;
    let primary = nodes.iter().find(|node| node.id == *myself.primary_id.as_ref().unwrap_or(&myself.id))?;
    let slots = primary.slots.iter().max_by_key(|range| range.len())?;
    let mut candidates = (0..MAX_GUARD_KEY_CANDIDATES).map(|number| format!("{GUARD_NAME}:{number}"));
    candidates.find(|key| slots.contains(&(compute_slot(key.as_bytes()) as u16)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guard_key_is_in_a_slot_of_the_node_or_its_primary() {
        let find_slot = |own_fields: &str| {
            let reply = format!("a 10.0.0.1:1@2 master - 0 0 1 connected 7\nb 10.0.0.2:1@2 myself,{own_fields}\n");
            find_cluster_guard_key(reply.as_bytes()).map(|key| compute_slot(key.as_bytes()))
        };
        assert_eq!(find_slot("slave a 0 0 1 connected"), Some(7));
        assert_eq!(find_slot("master - 0 0 2 connected 9000"), Some(9000));
        assert_eq!(find_slot("master - 0 0 2 connected"), None);
    }
}
