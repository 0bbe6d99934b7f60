//! The client for polling, discovery, captures and `doctor`. Its API cannot express a command that modifies data.

use std::time::Duration;

use cachewarden_model::Fault;
use redis::{Cmd, ToRedisArgs, Value};
use strum::{IntoStaticStr, VariantArray};
use tokio::io::AsyncRead;

use crate::connection::Connection;

/// More replicas than any primary has, so that WAIT blocks for its whole timeout.
const UNATTAINABLE_REPLICA_COUNT: u32 = 9999;
/// The most by which one request can raise the typical round trip beyond doubling it.
const MAX_ROUND_TRIP_STEP: Duration = Duration::from_millis(20);

/// The commands that a [`ReadOnlyClient`] can send. Whatever its arguments, none modifies keys or server settings.
///
/// A variant's name is the command and subcommand, so that an argument cannot select another subcommand.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "SCREAMING-KEBAB-CASE")]
pub enum ReadCommand {
    ClientInfo,
    ClientList,
    ClientNoTouch,
    ClientSetname,
    ClusterInfo,
    ClusterNodes,
    CommandlogLen,
    ConfigGet,
    Getrange,
    Hello,
    Hlen,
    Info,
    LatencyHistogram,
    LatencyLatest,
    Llen,
    MemoryUsage,
    ObjectIdletime,
    Pttl,
    Readonly,
    Reset,
    Scan,
    Scard,
    Select,
    SentinelCkquorum,
    SentinelMaster,
    SentinelMasters,
    SentinelReplicas,
    SentinelSentinels,
    SlowlogGet,
    SlowlogLen,
    Strlen,
    Subscribe,
    Type,
    Wait,
    XinfoConsumers,
    XinfoGroups,
    Xlen,
    Zcard,
}

impl ReadCommand {
    /// The command name, then the subcommand name if there is one.
    fn split_name(self) -> impl Iterator<Item = &'static str> {
        <&str>::from(self).splitn(2, '-')
    }
}

/// A pipeline of [`ReadCommand`]s, encoded as they are added.
pub struct ReadPipeline {
    encoded: Vec<u8>,
    /// The last command, which is not encoded yet because it may receive more arguments.
    last_command: Cmd,
    command_count: usize,
}

/// Appends arguments to the last command of a [`ReadPipeline`].
pub struct Arguments<'a>(&'a mut Cmd);

impl Arguments<'_> {
    pub fn arg(self, argument: impl ToRedisArgs) -> Self {
        Self(self.0.arg(argument))
    }
}

impl Default for ReadPipeline {
    fn default() -> Self {
        Self { encoded: Vec::with_capacity(128), last_command: Cmd::with_capacity(4, 64), command_count: 0 }
    }
}

impl ReadPipeline {
    /// Parses one command with space-separated arguments. Returns `None` if it is not a [`ReadCommand`].
    pub fn from_command_line(line: &str) -> Option<Self> {
        ReadCommand::VARIANTS.iter().find_map(|&command| {
            let (mut tokens, mut pipeline) = (line.split(' '), Self::default());
            command.split_name().all(|name| tokens.next() == Some(name)).then(|| {
                tokens.fold(pipeline.add_command(command), Arguments::arg);
                pipeline
            })
        })
    }

    pub fn command_count(&self) -> usize {
        self.command_count
    }

    pub fn add_command(&mut self, command: ReadCommand) -> Arguments<'_> {
        self.encode_last_command();
        self.command_count += 1;
        command.split_name().fold(Arguments(&mut self.last_command), Arguments::arg)
    }

    /// Adds a CLIENT KILL that matches no client. Its reply shows whether the command is allowed.
    pub fn add_kill_permission_check(&mut self) {
        self.encode_last_command();
        self.command_count += 1;
        self.last_command.arg("CLIENT").arg("KILL").arg("ID").arg(i64::MAX);
    }

    fn encode_last_command(&mut self) {
        if self.last_command.args_iter().len() > 0 {
            self.last_command.write_packed_command(&mut self.encoded);
            self.last_command.clear();
        }
    }
}

/// Must be dropped after a fault.
pub struct ReadOnlyClient {
    connection: Connection,
    is_no_touch_sent: bool,
    typical_round_trip: Duration,
}

impl ReadOnlyClient {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection, is_no_touch_sent: false, typical_round_trip: Duration::ZERO }
    }

    pub fn get_last_round_trip(&self) -> Duration {
        self.connection.last_round_trip
    }

    /// The latest round trip, except that it rises gradually, so that one stall barely affects it.
    pub fn get_typical_round_trip(&self) -> Duration {
        self.typical_round_trip
    }

    /// Returns true on the first call only. The caller then sends CLIENT NO-TOUCH, which applies per connection.
    pub fn mark_no_touch_sent(&mut self) -> bool {
        !std::mem::replace(&mut self.is_no_touch_sent, true)
    }

    /// Sends `pipeline` in one write and returns one reply per command. An error reply is a reply, not a fault.
    pub async fn execute_pipeline(
        &mut self,
        pipeline: &mut ReadPipeline,
        timeout: Duration,
    ) -> Result<Vec<Value>, Fault> {
        pipeline.encode_last_command();
        let replies = self.connection.execute_encoded(&pipeline.encoded, pipeline.command_count, timeout).await?;
        self.typical_round_trip = self.get_last_round_trip().min(2 * self.typical_round_trip + MAX_ROUND_TRIP_STEP);
        Ok(replies)
    }

    pub async fn execute_command(
        &mut self,
        command: ReadCommand,
        arguments: &[&str],
        timeout: Duration,
    ) -> Result<Value, Fault> {
        let mut pipeline = ReadPipeline::default();
        pipeline.add_command(command).arg(arguments);
        Ok(self.execute_pipeline(&mut pipeline, timeout).await?.remove(0))
    }

    /// Sends MONITOR, and returns the raw replies. The caller applies the timeout and the size limit.
    ///
    /// With `wait_duration`, it queues WAIT, RESET and QUIT, so that the server closes the connection even if this
    /// process is suspended. Without it, the caller must have used [`Self::schedule_kill`].
    pub async fn start_monitor(
        mut self,
        wait_duration: Option<Duration>,
    ) -> Result<impl AsyncRead + Send + Unpin, Fault> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("MONITOR");
        if let Some(duration) = wait_duration {
            pipeline.cmd("WAIT").arg(UNATTAINABLE_REPLICA_COUNT).arg(convert_to_timeout(duration));
            pipeline.cmd("RESET").cmd("QUIT");
        }
        self.connection.send_request(&pipeline.get_packed_pipeline()).await?;
        Ok(self.connection.stream)
    }

    /// Subscribes to `channels`, blocks on the absent `guard_key` for `duration`, and quits. Requires RESP3. Returns
    /// the raw replies.
    pub async fn start_subscription(
        mut self,
        channels: &[String],
        guard_key: &str,
        duration: Duration,
    ) -> Result<impl AsyncRead + Send + Unpin + use<>, Fault> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("SUBSCRIBE").arg(channels).add_command(build_blocking_read(guard_key, duration)).cmd("QUIT");
        self.connection.send_request(&pipeline.get_packed_pipeline()).await?;
        Ok(self.connection.stream)
    }

    /// Blocks on the absent `guard_key` for `delay`, after which the server closes the client that has both
    /// `client_id` and `address`. The next call must be [`Self::receive_kill_replies`].
    pub async fn schedule_kill(
        &mut self,
        client_id: u64,
        address: &str,
        guard_key: &str,
        delay: Duration,
    ) -> Result<(), Fault> {
        let mut pipeline = redis::pipe();
        pipeline.add_command(build_blocking_read(guard_key, delay));
        pipeline.cmd("CLIENT").arg("KILL").arg("ID").arg(client_id).arg("ADDR").arg(address);
        self.connection.send_request(&pipeline.get_packed_pipeline()).await
    }

    /// Returns the replies to XREAD and CLIENT KILL.
    pub async fn receive_kill_replies(&mut self, timeout: Duration) -> Result<Vec<Value>, Fault> {
        self.connection.receive_replies(2, timeout).await
    }
}

/// XREAD is the only blocking command that a replica accepts.
fn build_blocking_read(key: &str, duration: Duration) -> Cmd {
    let mut command = redis::cmd("XREAD");
    command.arg("BLOCK").arg(convert_to_timeout(duration)).arg("STREAMS").arg(key).arg("$");
    command
}

/// In milliseconds. A timeout of 0 would block indefinitely.
fn convert_to_timeout(duration: Duration) -> u64 {
    duration.as_millis().max(1) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_line_is_encoded_as_resp() {
        for line in ["INFO", "CLIENT NO-TOUCH ON", "SENTINEL MASTERS", "SENTINEL MASTER shop", "SCAN 0 COUNT 1"] {
            let mut pipeline = ReadPipeline::from_command_line(line).unwrap();
            pipeline.encode_last_command();
            let expected = Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).get_packed_command();
            assert_eq!((pipeline.encoded, pipeline.command_count), (expected, 1), "{line}");
        }
    }

    #[test]
    fn write_commands_are_rejected() {
        for line in [
            "SET a 1",
            "CONFIG SET maxmemory 1",
            "CONFIG",
            "SLOWLOG RESET",
            "MONITOR",
            "CLIENT KILL ID 1",
            "INFO\r\nDEL a",
            "",
        ] {
            assert!(ReadPipeline::from_command_line(line).is_none(), "{line}");
        }
    }
}
