//! A MONITOR burst that the server terminates.
//!
//! A plain MONITOR has no output buffer limit, so a stalled reader can make Redis evict a whole cache. SUBSCRIBE
//! applies the pub/sub limits, and commands that are already queued on the server close the connection even if the
//! reader is suspended: WAIT and QUIT on the same connection, or else XREAD and CLIENT KILL on two others.

use std::time::Duration;

use redis::Value;
use tokio::io::AsyncRead;
use tokio::time::Instant;

use super::CaptureContext;
use super::burst::{
    BurstError, GUARD_NAME, MISSES_PER_BLOCKING_READ, POLLING_TIMEOUT, Schedule, TerminationCheck, check_reply,
};
use super::stream::{BurstStream, Frame, StreamEnd};
use crate::collect::info;
use crate::keyspace::{AccessCounts, Placeholders};
use crate::model::{Role, Source};
use crate::redis_io::{ReadCommand, ReadOnlyClient, ReadPipeline, as_bytes};

/// A primary evicts keys if the socket buffers cannot hold a surge within the window. This limit applies to guarded
/// bursts, and to Valkey, which writes MONITOR lines several times as fast as Redis.
const MAX_SHORT_WINDOW: Duration = Duration::from_millis(100);

impl CaptureContext<'_> {
    pub(super) async fn run_wait_burst(&mut self, window: Duration) -> Result<AccessCounts, BurstError> {
        let is_valkey = info::parse_version(self.info, "valkey").is_some();
        let window = if is_valkey { window.min(MAX_SHORT_WINDOW) } else { window };
        let (client, reply) = self.open_monitor_connection(ReadCommand::Wait, &["0", "1"]).await?;
        if let Value::ServerError(error) = &reply {
            return Err(classify_wait_error(&format!("{} {}", error.code(), error.details().unwrap_or_default())));
        }
        let schedule = self.create_schedule(window);
        let stream = client.start_monitor(Some(window)).await.map_err(BurstError::Connection)?;
        let check = &mut self.state.wait_check;
        match read_lines(stream, check, Source::CaptureWait, schedule, self.placeholders).await? {
            (_, StreamEnd::Error(error)) => Err(classify_wait_error(&error)),
            (access_counts, _) => Ok(access_counts),
        }
    }

    /// The server discards the queued commands of a closed connection, so the kill is scheduled on two connections.
    pub(super) async fn run_guarded_burst(&mut self, window: Duration) -> Result<AccessCounts, BurstError> {
        let window = if self.sample.role == Role::Primary { window.min(MAX_SHORT_WINDOW) } else { window };
        let guard_key = self.get_guard_key(Source::CaptureGuard).await?;
        let (client, reply) = self.open_monitor_connection(ReadCommand::ClientInfo, &[]).await?;
        check_reply(Source::CaptureGuard, "CLIENT INFO", &reply)?;
        let Some((client_id, address)) = parse_identity(&reply) else {
            return Err(BurstError::Refused(Source::CaptureGuard, "CLIENT INFO has no id or addr".into()));
        };
        let mut pipeline = build_guard_checks(client_id);
        if self.is_cluster_replica() {
            pipeline.add_command(ReadCommand::Readonly);
        }
        let replies =
            self.client.execute_pipeline(&mut pipeline, POLLING_TIMEOUT).await.map_err(BurstError::Polling)?;
        verify_guard(&replies, client_id, address)?;
        let (mut guard, replies) = self.open_connection(build_guard_checks(client_id)).await?;
        verify_guard(&replies, client_id, address)?;

        // If this process is suspended before it sends MONITOR, the kill closes the connection first.
        let schedule = self.create_schedule(window);
        guard.schedule_kill(client_id, address, &guard_key, window).await.map_err(BurstError::Connection)?;
        self.client.schedule_kill(client_id, address, &guard_key, window).await.map_err(BurstError::Polling)?;
        let burst = async {
            let stream = client.start_monitor(None).await.map_err(BurstError::Connection)?;
            read_lines(stream, &mut self.state.guard_check, Source::CaptureGuard, schedule, self.placeholders).await
        };
        let result = burst.await;
        let replies = self.client.receive_kill_replies(POLLING_TIMEOUT).await.map_err(BurstError::Polling)?;
        check_reply(Source::CaptureGuard, "XREAD", &replies[0])?;
        self.probe_counts.misses += 2.0 * MISSES_PER_BLOCKING_READ;
        check_reply(Source::CaptureGuard, "CLIENT KILL", &replies[1])?;
        result.map(|(access_counts, _)| access_counts)
    }

    /// Returns a client on which HELLO 3 and SUBSCRIBE have succeeded, and the reply to `command`.
    async fn open_monitor_connection(
        &mut self,
        command: ReadCommand,
        arguments: &[&str],
    ) -> Result<(ReadOnlyClient, Value), BurstError> {
        let mut pipeline = ReadPipeline::default();
        pipeline.add_command(ReadCommand::Hello).arg(3);
        pipeline.add_command(ReadCommand::Subscribe).arg(GUARD_NAME);
        pipeline.add_command(command).arg(arguments);
        let (client, mut replies) = self.open_connection(pipeline).await?;
        check_reply(Source::Capture, "HELLO 3", &replies[0])?;
        check_reply(Source::Capture, "SUBSCRIBE", &replies[1])?;
        Ok((client, replies.swap_remove(2)))
    }
}

/// A primary that was demoted since the last poll rejects WAIT only while it is a replica.
fn classify_wait_error(error: &str) -> BurstError {
    match error.contains("replica instances") {
        true => BurstError::Failed("has become a replica".into()),
        false => BurstError::from_error_reply(Source::CaptureWait, "WAIT", error),
    }
}

fn build_guard_checks(client_id: u64) -> ReadPipeline {
    let mut pipeline = ReadPipeline::default();
    pipeline.add_command(ReadCommand::ClientList).arg("ID").arg(client_id);
    pipeline.add_kill_permission_check();
    pipeline
}

/// Behind a load balancer or a moved DNS name, a guard may have reached another server, which has other clients.
fn verify_guard(replies: &[Value], client_id: u64, address: &str) -> Result<(), BurstError> {
    for (command, reply) in ["CLIENT LIST", "CLIENT KILL", "READONLY"].into_iter().zip(replies) {
        check_reply(Source::CaptureGuard, command, reply)?;
    }
    match parse_identity(&replies[0]) == Some((client_id, address)) {
        true => Ok(()),
        false => Err(BurstError::Failed("does not list the capture's connection to the other connections".into())),
    }
}

/// The `id` and `addr` fields of a CLIENT INFO or CLIENT LIST reply.
pub fn parse_identity(reply: &Value) -> Option<(u64, &str)> {
    let fields = as_bytes(reply)?.split(u8::is_ascii_whitespace).filter_map(|field| str::from_utf8(field).ok());
    let find_field = |prefix| fields.clone().find_map(|field| field.strip_prefix(prefix));
    Some((find_field("id=")?.parse().ok()?, find_field("addr=")?))
}

/// `source` provides the command that ends the burst.
async fn read_lines(
    reader: impl AsyncRead + Unpin,
    check: &mut TerminationCheck,
    source: Source,
    schedule: Schedule,
    placeholders: &Placeholders,
) -> Result<(AccessCounts, StreamEnd), BurstError> {
    let mut stream = BurstStream::new(reader);
    match stream.read_frame(Instant::now() + schedule.step_timeout).await {
        Ok(Frame::Text(b"OK")) => {}
        Err(StreamEnd::Error(error)) => return Err(BurstError::from_error_reply(Source::Capture, "MONITOR", &error)),
        _ => return Err(BurstError::Failed("does not acknowledge MONITOR".into())),
    }
    let (mut access_counts, guard_finder) = (AccessCounts::default(), memchr::memmem::Finder::new(GUARD_NAME));
    let handle_frame = |frame: Frame<'_>| match frame {
        // A guard's XREAD, of this daemon or another, is not traffic.
        Frame::Text(line) if guard_finder.find(line).is_none() => access_counts.add_line(line, placeholders),
        _ => {}
    };
    let end = check.read_burst(&mut stream, source, schedule, handle_frame).await?;
    Ok((access_counts, end))
}
