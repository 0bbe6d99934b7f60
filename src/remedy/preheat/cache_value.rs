//! A key's value, and the commands that write it atomically, only if the key does not exist.

use redis::{Cmd, Value};

use super::LoadResult;
use crate::remedy::routing_client::{RequestBatch, check_reply};
use crate::remedy::target_database::create_temporary_key;

pub const RESTORE_UNSUPPORTED: &str = "the target cannot read the source's format";
/// ElastiCache Serverless accepts 3,999 arguments per command. Even, so that no pair is split.
pub const MAX_ARGUMENTS_PER_COMMAND: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum CacheValue {
    Text(Vec<u8>),
    /// A DUMP payload.
    Dump(Vec<u8>),
    /// The commands that build a collection.
    Commands(Vec<KeyCommand>),
}

/// A command's name, which precedes the key, and its arguments, which follow it.
#[derive(Debug, PartialEq)]
pub struct KeyCommand(pub &'static [&'static str], pub Vec<Vec<u8>>);

impl KeyCommand {
    /// Splits the arguments of a variadic command over several commands.
    fn split_arguments(&self) -> impl Iterator<Item = &[Vec<u8>]> {
        let is_variadic = matches!(self.0, ["RPUSH" | "SADD" | "HSET" | "ZADD"]);
        self.1.chunks(if is_variadic { MAX_ARGUMENTS_PER_COMMAND } else { usize::MAX })
    }
}

impl CacheValue {
    pub fn estimate_size(&self) -> usize {
        match self {
            Self::Text(bytes) | Self::Dump(bytes) => bytes.len(),
            Self::Commands(commands) => {
                commands.iter().flat_map(|command| &command.1).map(|argument| argument.len() + 16).sum()
            }
        }
    }

    pub fn add_write_commands<'a>(&self, batch: &mut RequestBatch<'a>, key: &'a [u8], ttl_millis: Option<i64>) {
        let allocate_command = |value: &[u8]| Cmd::with_capacity(6, key.len() + value.len() + 32);
        match self {
            Self::Text(value) => {
                let mut set = allocate_command(value);
                set.arg("SET").arg(key).arg(value).arg("NX").arg(ttl_millis.map(|ttl_millis| ("PX", ttl_millis)));
                batch.add_request(key, [set]);
            }
            Self::Dump(payload) => {
                let mut restore = allocate_command(payload);
                restore.arg("RESTORE").arg(key).arg(ttl_millis.unwrap_or(0)).arg(payload);
                batch.add_request(key, [restore]);
            }
            Self::Commands(commands) => {
                let scratch = create_temporary_key(key);
                let build_scratch_command = |name: &[&str], arguments: &[Vec<u8>]| {
                    let mut command = Cmd::new();
                    command.arg(name).arg(&scratch).arg(arguments);
                    command
                };
                let build_commands = commands.iter().flat_map(|command| {
                    command.split_arguments().map(|arguments| build_scratch_command(command.0, arguments))
                });
                let expire =
                    ttl_millis.map(|ttl_millis| build_scratch_command(&["PEXPIRE"], &[ttl_millis.to_string().into()]));
                let rename_commands =
                    [build_scratch_command(&["RENAMENX"], &[key.to_vec()]), build_scratch_command(&["UNLINK"], &[])];
                let commands =
                    [redis::cmd("MULTI")].into_iter().chain(build_commands).chain(expire).chain(rename_commands);
                batch.add_request(key, commands.chain([redis::cmd("EXEC")]));
            }
        }
    }
}

/// Parses the reply to [`CacheValue::add_write_commands`]. A failure that would affect every key is returned as `Err`.
pub fn parse_write_reply(reply: Value) -> anyhow::Result<LoadResult> {
    if let Value::ServerError(error) = &reply {
        let details = error.details().unwrap_or_default().to_ascii_lowercase();
        match error.code() {
            "BUSYKEY" => return Ok(LoadResult::Present),
            _ if ["payload version", "bad data format", "'restore'"]
                .iter()
                .any(|fragment| details.contains(fragment)) =>
            {
                return Ok(LoadResult::Failed(RESTORE_UNSUPPORTED));
            }
            _ if details.contains("hpexpire") => {
                return Ok(LoadResult::Failed("the target has no TTLs on hash fields"));
            }
            _ => {}
        }
    }
    Ok(match check_reply(reply, "a write")? {
        Value::Nil => LoadResult::Present,
        Value::Array(replies) => match replies[..] {
            [.., Value::Int(0), _] => LoadResult::Present,
            _ if replies.iter().any(|reply| matches!(reply, Value::ServerError(_))) => {
                LoadResult::Failed("the target rejected a part of the value")
            }
            _ => LoadResult::Loaded,
        },
        _ => LoadResult::Loaded,
    })
}
