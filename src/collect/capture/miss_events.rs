//! A burst of `keymiss` events. A queued XREAD and QUIT end it, even if this process is suspended.
//!
//! The XREAD's own misses cause events, so a burst without any shows that they are disabled, without CONFIG GET.

use std::time::Duration;

use super::CaptureContext;
use super::burst::{BurstError, GUARD_NAME, MISSES_PER_BLOCKING_READ, check_reply};
use super::stream::{BurstStream, Frame, StreamEnd};
use crate::collect::info;
use crate::keyspace::MissCounts;
use crate::model::{MissSample, Source};
use crate::redis_io::{ReadCommand, ReadPipeline};

/// Database 0, which holds the guard key, and the first non-empty others.
const MAX_DATABASES: usize = 16;
/// Short enough for the socket buffers to hold a surge of misses that starts while this process is suspended.
const MAX_WINDOW: Duration = Duration::from_millis(50);

impl CaptureContext<'_> {
    pub(super) async fn run_miss_event_burst(&mut self, window: Duration) -> Result<MissSample, BurstError> {
        let (source, window) = (Source::MissEvents, window.min(MAX_WINDOW));
        let guard_key = self.get_guard_key(source).await?;
        let mut pipeline = ReadPipeline::default();
        pipeline.add_command(ReadCommand::Hello).arg(3);
        let (client, replies) = self.open_connection(pipeline).await?;
        for (command, reply) in ["HELLO 3", "READONLY"].into_iter().zip(&replies) {
            check_reply(source, command, reply)?;
        }
        let other_databases = info::parse_key_counts(self.info).map(|(db, _)| db).filter(|db| *db != 0);
        let databases = [0].into_iter().chain(other_databases).take(MAX_DATABASES);
        let channels: Vec<String> = databases.map(|db| format!("__keyevent@{db}__:keymiss")).collect();

        // No reply is awaited before the window starts, so it is extended by the round trip.
        let mut schedule = self.create_schedule(window);
        schedule.reply_delay = self.client.get_typical_round_trip();
        let reader = client.start_subscription(&channels, &guard_key, window).await.map_err(BurstError::Connection)?;
        let (mut miss_counts, mut has_event) = (MissCounts::default(), false);
        let handle_frame = |frame: Frame<'_>| {
            let Frame::Message(key) = frame else { return };
            has_event = true;
            if !key.starts_with(GUARD_NAME.as_bytes()) {
                miss_counts.add_key(key);
            }
        };
        let check = &mut self.state.miss_event_check;
        let end = check.read_burst(&mut BurstStream::new(reader), source, schedule, handle_frame).await?;
        // Without an event, the next burst is read to its end.
        check.is_verified &= has_event;
        if let StreamEnd::Error(error) = &end {
            return Err(BurstError::from_error_reply(source, "SUBSCRIBE or XREAD", error));
        }
        self.probe_counts.misses += MISSES_PER_BLOCKING_READ;
        match (has_event, end) {
            (true, _) => Ok(miss_counts.into_sample(self.grouper)),
            (false, StreamEnd::Server) => Err(BurstError::Refused(source, "keymiss events are disabled".into())),
            (false, _) => Err(BurstError::Failed("sent no keymiss event in time".into())),
        }
    }
}
