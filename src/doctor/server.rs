//! A server's product, version and role, parsed from INFO.

use std::fmt;

use super::COMMAND_TIMEOUT;
use crate::collect::info::{self, Replies};
use crate::model::{Fault, Role, Sample};
use crate::redis_io::{ReadCommand, ReadOnlyClient, as_bytes};

pub struct ServerInfo {
    pub sample: Sample,
    replies: Replies,
}

pub type Version = (u32, u32);

impl ServerInfo {
    pub async fn fetch(connection: &mut ReadOnlyClient) -> Result<Self, Fault> {
        let reply = connection.execute_command(ReadCommand::Info, &[], COMMAND_TIMEOUT).await?;
        let mut server = Self::new(redis::from_redis_value(reply).unwrap_or_default());
        let reply = connection.execute_command(ReadCommand::Info, &["commandstats"], COMMAND_TIMEOUT).await?;
        server.replies.command_stats = as_bytes(&reply).unwrap_or_default().to_vec();
        Ok(server)
    }

    /// The commands with which workers wait for jobs, of those that the server has run.
    pub fn list_queue_commands(&self) -> Vec<String> {
        const QUEUE_COMMANDS: [&str; 9] =
            ["blpop", "brpop", "brpoplpush", "blmove", "blmpop", "bzpopmin", "bzpopmax", "bzmpop", "xreadgroup"];
        let has_calls = |command: &&str| {
            let mut lines = self.replies.parse_command_lines().filter(|(name, _)| *name == command.as_bytes());
            lines.any(|(_, list)| info::find_item(list, "calls").and_then(info::parse_number) > Some(0.0))
        };
        QUEUE_COMMANDS.into_iter().filter(has_calls).map(str::to_uppercase).collect()
    }

    pub fn new(info: Vec<u8>) -> Self {
        let replies = Replies { info, ..Replies::default() };
        Self { sample: info::parse_sample(&replies), replies }
    }

    /// `fields` holds `name:value` items between spaces.
    #[cfg(test)]
    pub fn from_fields(fields: &str) -> Self {
        Self::new(fields.replace(' ', "\n").into_bytes())
    }

    pub fn get_field(&self, name: &str) -> Option<std::sync::Arc<str>> {
        info::parse_fields(&self.replies.info)
            .find(|(field, _)| *field == name.as_bytes())
            .map(|(_, value)| info::sanitize_text(value))
    }

    /// `product` is `redis` or `valkey`. Valkey reports both: its own version, and the Redis version that it is
    /// compatible with.
    pub fn get_version(&self, product: &str) -> Option<Version> {
        info::parse_version(&self.replies.info, product)
    }
}

impl fmt::Display for ServerInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.get_field("valkey_version"), self.get_field("redis_version")) {
            (Some(version), _) => write!(formatter, "Valkey {version}"),
            (None, Some(version)) => write!(formatter, "Redis {version}"),
            (None, None) => write!(formatter, "a server that gives no version"),
        }?;
        let role = match self.sample.role {
            Role::Primary => "primary",
            Role::Replica => "replica",
            Role::Sentinel => "Sentinel",
        };
        write!(formatter, ", a {role}{}", if self.sample.is_clustered { " in a cluster" } else { "" })
    }
}
