//! A remedy's connection to one node, with that node's capabilities and latest INFO.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::expiry;
use super::rate_limiter::AdaptiveRateLimiter;
use super::routing_client::AccessMode;
use crate::collect::info::{self, Replies};
use crate::config::Node;
use crate::model::{Fault, Role, Sample};
use crate::redis_io::{Connector, TlsConfigCache, WritingClient, as_bytes, as_integer, classify_server_error};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 512 << 20;
/// INFO is read again after this interval, or after `INFO_REFRESH_BYTES` of writes.
const INFO_REFRESH_INTERVAL: Duration = Duration::from_millis(50);
const INFO_REFRESH_BYTES: usize = 1 << 20;
/// The number of INFO round trips that initialise `min_round_trip`.
const INITIAL_ROUND_TRIP_COUNT: usize = 3;
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// An address may move while the old server remains a primary, which only a new connection reveals.
const MAX_WRITE_SESSION_AGE: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
#[error("has become a replica")]
pub struct DemotedError;

pub struct SessionConnector {
    pub db: u32,
    pub access_mode: AccessMode,
    pub tls_configs: Arc<TlsConfigCache>,
}

impl SessionConnector {
    /// Returns `session`, after connecting if it is `None`. In write mode it is on a primary, and replaced periodically.
    pub async fn get_or_connect<'a>(
        &self,
        node: &Node,
        session: &'a mut Option<NodeSession>,
    ) -> anyhow::Result<&'a mut NodeSession> {
        let is_writing = self.access_mode == AccessMode::Write;
        let connect = || NodeSession::connect(node, self.db, &self.tls_configs);
        let session = match session {
            Some(session) => session,
            None => session.insert(connect().await?),
        };
        if is_writing {
            if session.take_replacement_due()
                && let Some(replacement) = connect().await.ok().filter(|session| session.check_primary().is_ok())
            {
                *session = replacement;
            }
            session.check_primary()?;
        }
        Ok(session)
    }
}

pub struct NodeSession {
    client: WritingClient,
    pub sample: Sample,
    pub supports_memory_usage: bool,
    pub supports_restore: bool,
    /// At least one hash field has its own TTL.
    pub has_field_ttls: bool,
    /// Pairs of database number and key count.
    pub key_counts: Vec<(u32, f64)>,
    online_replica_count: usize,
    min_round_trip: Duration,
    refresh_time: Instant,
    replace_at: Instant,
    pub bytes_since_refresh: usize,
}

impl NodeSession {
    /// Only an error of type [`Fault`] can be transient.
    pub async fn connect(node: &Node, db: u32, tls_configs: &Arc<TlsConfigCache>) -> anyhow::Result<Self> {
        let mut session = Self {
            client: Connector::new(node.clone(), tls_configs.clone())
                .connect_writable()
                .await?
                .with_max_reply_bytes(MAX_REPLY_BYTES),
            sample: Sample::default(),
            supports_memory_usage: false,
            supports_restore: false,
            has_field_ttls: false,
            key_counts: Vec::new(),
            online_replica_count: 0,
            min_round_trip: Duration::MAX,
            refresh_time: Instant::now(),
            replace_at: Instant::now() + MAX_WRITE_SESSION_AGE,
            bytes_since_refresh: 0,
        };
        let mut setup = redis::pipe();
        setup.cmd("MEMORY").arg("USAGE").arg("cachewarden:scratch");
        // RESTORE itself is not a usable probe: "unknown command" echoes the payload, which is not valid UTF-8.
        setup.cmd("COMMAND").arg("INFO").arg("RESTORE");
        // Where supported, this keeps the remedy's reads from updating LRU and LFU statistics.
        setup.cmd("CLIENT").arg("NO-TOUCH").arg("ON");
        for script in expiry::SCRIPTS {
            setup.cmd("SCRIPT").arg("LOAD").arg(script.body);
        }
        if db != 0 {
            setup.cmd("SELECT").arg(db);
        }
        let replies = session.execute_pipeline(&setup).await?;
        session.supports_memory_usage = !matches!(&replies[0], Value::ServerError(error) if error.code() != "MOVED");
        session.supports_restore = matches!(replies[1].as_sequence(), Some([Value::Array(_)]));
        if let (1.., Some(Value::ServerError(error))) = (db, replies.last()) {
            bail!("has no database {db} ({})", error.details().unwrap_or_default());
        }
        for _ in 0..INITIAL_ROUND_TRIP_COUNT {
            session.refresh_info().await?;
        }
        Ok(session)
    }

    /// Returns true once per `MAX_WRITE_SESSION_AGE`.
    fn take_replacement_due(&mut self) -> bool {
        let is_due = Instant::now() >= self.replace_at;
        if is_due {
            self.replace_at = Instant::now() + MAX_WRITE_SESSION_AGE;
        }
        is_due
    }

    /// A writable replica would accept writes and lose them. A cluster's replica redirects them instead.
    pub fn check_primary(&self) -> Result<(), DemotedError> {
        match self.sample.role == Role::Replica && !self.sample.is_clustered {
            true => Err(DemotedError),
            false => Ok(()),
        }
    }

    pub async fn execute_pipeline(&mut self, pipeline: &Pipeline) -> Result<Vec<Value>, Fault> {
        self.client.execute_pipeline(pipeline, REPLY_TIMEOUT).await
    }

    /// Reads INFO if a refresh is due, and reports its round-trip time to `rate_limiter`.
    pub async fn refresh_if_due(&mut self, rate_limiter: &AdaptiveRateLimiter) -> anyhow::Result<()> {
        if self.refresh_time.elapsed() >= INFO_REFRESH_INTERVAL || self.bytes_since_refresh >= INFO_REFRESH_BYTES {
            rate_limiter.record_latency(self.refresh_info().await?, self.min_round_trip);
        }
        Ok(())
    }

    /// Returns the round-trip time.
    async fn refresh_info(&mut self) -> anyhow::Result<Duration> {
        let start_time = Instant::now();
        let replies = self.execute_pipeline(redis::pipe().cmd("INFO")).await?;
        let round_trip = start_time.elapsed();
        let text = as_bytes(&replies[0]).ok_or_else(|| match &replies[0] {
            Value::ServerError(error) => match classify_server_error(error) {
                Some(fault) => fault.into(),
                None => anyhow!("refuses INFO ({})", error.code()),
            },
            _ => anyhow!("returned an invalid INFO reply: expected a string"),
        })?;
        let replicas = info::parse_fields(text).filter(|(name, _)| info::parse_name_index(name, "slave").is_some());
        self.online_replica_count =
            replicas.filter(|(_, list)| info::find_item(list, "state") == Some(b"online")).count();
        let mut keyspace_items = info::parse_fields(text)
            .filter(|(name, _)| name.starts_with(b"db"))
            .flat_map(|(_, list)| info::parse_items(list));
        self.has_field_ttls = keyspace_items
            .any(|(name, count)| matches!(name, b"subexpiry" | b"keys_with_volatile_items") && count != b"0");
        self.key_counts = info::parse_key_counts(text).collect();
        self.sample = info::parse_sample(&Replies { info: text.to_vec(), ..Replies::default() });
        (self.refresh_time, self.bytes_since_refresh) = (Instant::now(), 0);
        self.min_round_trip = self.min_round_trip.min(round_trip);
        Ok(round_trip)
    }

    /// Waits until every online replica has acknowledged this connection's writes. Returns false if WAIT is refused.
    pub async fn wait_for_replicas(&mut self) -> anyhow::Result<bool> {
        let start_time = Instant::now();
        while self.online_replica_count > 0 {
            let replies =
                self.execute_pipeline(redis::pipe().cmd("WAIT").arg(self.online_replica_count).arg(1000)).await?;
            match as_integer(&replies[0]) {
                // A demotion also causes an error reply.
                None => return self.refresh_info().await.map(|_| false),
                Some(count) if count as usize >= self.online_replica_count => break,
                Some(_) if start_time.elapsed() > REPLICATION_TIMEOUT => {
                    bail!("has a replica that did not acknowledge writes within {REPLICATION_TIMEOUT:?}")
                }
                Some(_) => drop(self.refresh_info().await?),
            }
        }
        Ok(true)
    }
}
