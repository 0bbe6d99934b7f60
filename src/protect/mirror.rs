//! Copies the bans and switches to the Redis configured in `[protect.mirror]`.
//!
//! The keys have a TTL that the daemon renews, so that they expire soon after it stops.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use redis::{Pipeline, Value};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{CacheableBody, ProtectionService, PublishedBans};
use crate::config::Mirror;
use crate::model::protection::IpNetwork;
use crate::redis_io::{Connector, WritingClient};

pub const OUTPUT_NAME: &str = "mirror";
const TTL_SECONDS: u32 = 120;
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(3);
/// The address may move while the old server remains a primary, which only a new connection reveals.
const MAX_CONNECTION_AGE: Duration = Duration::from_mins(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps each SADD or SREM well under 1 ms.
const MAX_MEMBERS_PER_COMMAND: usize = 500;

pub async fn run_mirror_loop(protector: Arc<ProtectionService>, settings: Mirror) {
    let connector = Connector::new(settings.node.clone(), Arc::default());
    loop {
        let mut has_synced = false;
        let Err(error) = sync_until_error(&protector, &connector, &settings, &mut has_synced).await;
        // After a failover, a new connection usually reaches the new primary at once.
        if has_synced {
            continue;
        }
        protector.health.record_output_result(OUTPUT_NAME, Err(error.context(connector.endpoint().to_string())));
        sleep(RETRY_DELAY).await;
    }
}

async fn sync_until_error(
    protector: &ProtectionService,
    connector: &Connector,
    settings: &Mirror,
    has_synced: &mut bool,
) -> anyhow::Result<Infallible> {
    let (mut ban_receiver, mut switch_receiver) = (protector.bans.subscribe(), protector.switches.subscribe());
    let mut writer = MirrorWriter::connect(connector, settings).await?;
    let (mut bans_changed, mut connected_at) = (true, Instant::now());
    loop {
        if connected_at.elapsed() >= MAX_CONNECTION_AGE {
            connected_at = Instant::now();
            if let Ok(replacement) = MirrorWriter::connect(connector, settings).await {
                writer.client = replacement.client;
            }
        }
        let (bans, switches) = (ban_receiver.borrow_and_update().clone(), switch_receiver.borrow_and_update().clone());
        writer.write_switches(&switches).await?;
        let is_set_intact = writer.renew_bans().await?;
        if bans_changed || !is_set_intact {
            writer.write_bans(bans, is_set_intact).await?;
        }
        protector.health.record_output_result(OUTPUT_NAME, Ok(()));
        *has_synced = true;
        bans_changed = tokio::select! {
            biased;
            _ = ban_receiver.changed() => true,
            _ = switch_receiver.changed() => false,
            () = sleep(RENEWAL_INTERVAL) => false,
        };
    }
}

struct MirrorWriter<'a> {
    client: WritingClient,
    key_prefix: &'a str,
    /// The members that this writer has written to the set.
    written_bans: Arc<BTreeSet<IpNetwork>>,
}

impl<'a> MirrorWriter<'a> {
    async fn connect(connector: &Connector, settings: &'a Mirror) -> anyhow::Result<Self> {
        let client = connector.connect_writable().await?;
        let mut writer = Self { client, key_prefix: &settings.prefix, written_bans: Arc::default() };
        if settings.database != 0 {
            writer.execute_pipeline(redis::pipe().cmd("SELECT").arg(settings.database)).await?;
        }
        Ok(writer)
    }

    /// Fails on any error reply.
    async fn execute_pipeline(&mut self, pipeline: &Pipeline) -> anyhow::Result<Vec<Value>> {
        let replies = self.client.execute_pipeline(pipeline, REPLY_TIMEOUT).await?;
        if let Some(Value::ServerError(error)) = replies.iter().find(|reply| matches!(reply, Value::ServerError(_))) {
            bail!("the server returned {} {}", error.code(), error.details().unwrap_or_default());
        }
        Ok(replies)
    }

    async fn write_switches(&mut self, document: &CacheableBody) -> anyhow::Result<()> {
        let (key, mut pipeline) = (format!("{}switches", self.key_prefix), redis::pipe());
        pipeline.cmd("MULTI").cmd("DEL").arg(&key);
        let json: serde_json::Value = serde_json::from_slice(&document.body)?;
        for (name, value) in json["switches"].as_object().into_iter().flatten() {
            pipeline.cmd("HSET").arg(&key).arg(name).arg(value.to_string());
        }
        self.execute_pipeline(pipeline.cmd("EXPIRE").arg(&key).arg(TTL_SECONDS).cmd("EXEC")).await.map(drop)
    }

    /// Returns false if the set's size differs from `written_bans`, as after a flush or an eviction.
    async fn renew_bans(&mut self) -> anyhow::Result<bool> {
        let (key, mut pipeline) = (format!("{}bans", self.key_prefix), redis::pipe());
        pipeline.cmd("SCARD").arg(&key).cmd("EXPIRE").arg(&key).arg(TTL_SECONDS);
        let replies = self.execute_pipeline(&pipeline).await?;
        Ok(replies.first() == Some(&Value::Int(self.written_bans.len() as i64)))
    }

    /// Sends only the changes if `is_set_intact`, and otherwise replaces the set.
    async fn write_bans(&mut self, bans: Arc<PublishedBans>, is_set_intact: bool) -> anyhow::Result<()> {
        let (key, written_bans) = (format!("{}bans", self.key_prefix), self.written_bans.clone());
        let (networks, pipelines) = spawn_blocking(move || {
            let networks: BTreeSet<IpNetwork> = bans.list_ranges().into_iter().collect();
            let pipelines = match is_set_intact {
                true => build_update_pipelines(&key, &written_bans, &networks),
                false => build_replacement_pipelines(&key, &networks),
            };
            (networks, pipelines)
        })
        .await?;
        for pipeline in &pipelines {
            self.execute_pipeline(pipeline).await?;
        }
        self.written_bans = Arc::new(networks);
        Ok(())
    }
}

fn build_update_pipelines(key: &str, old: &BTreeSet<IpNetwork>, new: &BTreeSet<IpNetwork>) -> Vec<Pipeline> {
    let mut pipelines = Vec::new();
    for (command, networks) in [("SADD", new.difference(old)), ("SREM", old.difference(new))] {
        for members in networks.map(IpNetwork::to_string).collect::<Vec<_>>().chunks(MAX_MEMBERS_PER_COMMAND) {
            let mut pipeline = redis::pipe();
            pipeline.cmd(command).arg(key).arg(members).cmd("EXPIRE").arg(key).arg(TTL_SECONDS);
            pipelines.push(pipeline);
        }
    }
    pipelines
}

/// Builds the set under a temporary key, then renames it to `key` atomically.
fn build_replacement_pipelines(key: &str, networks: &BTreeSet<IpNetwork>) -> Vec<Pipeline> {
    let temporary_key = format!("{key}:next");
    let mut pipelines = vec![redis::pipe().cmd("UNLINK").arg(&temporary_key).clone()];
    pipelines.extend(build_update_pipelines(&temporary_key, &BTreeSet::new(), networks));
    let mut swap = redis::pipe();
    if networks.is_empty() {
        swap.cmd("UNLINK").arg(key);
    } else {
        swap.cmd("MULTI").cmd("UNLINK").arg(key).cmd("RENAME").arg(&temporary_key).arg(key).cmd("EXEC");
    }
    pipelines.push(swap);
    pipelines
}
