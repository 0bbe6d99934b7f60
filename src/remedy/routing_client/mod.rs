//! Sends each key's commands to the node that owns it, and retries after redirections, failovers and brief outages.
//!
//! A request may be sent twice, so each must be idempotent.

mod scan;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use redis::{Cmd, Pipeline, ServerError, Value};
use tokio::time::{Instant, sleep};

pub use self::scan::ScanCursor;
use super::node_session::{DemotedError, NodeSession, SessionConnector};
use super::rate_limiter::AdaptiveRateLimiter;
use super::target_database::TargetDatabase;
use crate::config::Node;
use crate::keyspace::Placeholders;
use crate::model::connection::Endpoint;
use crate::model::{Fault, FaultCause, Role, Sample, text};
use crate::redis_io::as_bytes;
use crate::redis_io::discovery::find_data_seeds;
use crate::redis_io::routing::RoutingTable;

/// Long enough for a cluster to fail over.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_REPORTED_SEED_ERRORS: usize = 3;
const RETRY_ERROR_CODES: [&str; 6] = ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "LOADING", "BUSY"];
/// A new session resolves the address, authenticates and loads the scripts again.
const RECONNECT_ERROR_CODES: [&str; 3] = ["READONLY", "NOAUTH", "NOSCRIPT"];

#[derive(Clone, Copy, PartialEq)]
pub enum AccessMode {
    /// Also accepts a replica outside a cluster.
    Read,
    Write,
}

/// A list of requests. Each request is the commands for one key.
#[derive(Default)]
pub struct RequestBatch<'a> {
    pipeline: Pipeline,
    /// Each request's key, and the range of its commands in `pipeline`.
    requests: Vec<(&'a [u8], Range<usize>)>,
    /// The total size of the values to write.
    pub value_bytes: usize,
}

impl<'a> RequestBatch<'a> {
    pub fn add_request(&mut self, key: &'a [u8], commands: impl IntoIterator<Item = Cmd>) {
        let start_index = self.pipeline.len();
        for command in commands {
            self.pipeline.add_command(command);
        }
        self.requests.push((key, start_index..self.pipeline.len()));
    }
}

/// A request that has no final reply yet.
#[derive(Clone, Copy, PartialEq)]
struct PendingRequest {
    index: usize,
    /// The index of the node that an ASK reply redirected the request to.
    ask_target: Option<usize>,
}

impl PendingRequest {
    fn new(index: usize) -> Self {
        Self { index, ask_target: None }
    }
}

pub struct RoutingClient {
    pub database: TargetDatabase,
    connector: SessionConnector,
    routing_table: RoutingTable<Node>,
    /// Indexed like `routing_table.nodes()`.
    sessions: Vec<Option<NodeSession>>,
    pub rate_limiter: Rc<AdaptiveRateLimiter>,
    pub placeholders: Placeholders,
    /// A node with replicas has refused WAIT.
    pub is_replication_unconfirmed: bool,
}

impl RoutingClient {
    pub async fn connect(
        database: &TargetDatabase,
        access_mode: AccessMode,
        rate_limiter: Rc<AdaptiveRateLimiter>,
    ) -> anyhow::Result<Self> {
        let connector = SessionConnector { db: database.db, access_mode, tls_configs: Arc::default() };
        let (routing_table, mut sessions) = load_routing_table(database, &[], &connector).await?;
        for (node, session) in routing_table.nodes().iter().zip(&mut sessions) {
            connector.get_or_connect(node, session).await.map_err(|error| add_endpoint(node, error))?;
        }
        Ok(Self {
            database: database.clone(),
            connector,
            routing_table,
            sessions,
            rate_limiter,
            placeholders: database.cache.evidence.create_placeholders(),
            is_replication_unconfirmed: false,
        })
    }

    fn iter_sessions(&self) -> impl Iterator<Item = (&Endpoint, &NodeSession)> {
        let sessions = self.routing_table.nodes().iter().zip(&self.sessions);
        sessions.filter_map(|(node, session)| Some((&node.endpoint, session.as_ref()?)))
    }

    /// The latest INFO sample of each connected node.
    pub fn iter_samples(&self) -> impl Iterator<Item = (&Endpoint, &Sample)> {
        self.iter_sessions().map(|(endpoint, session)| (endpoint, &session.sample))
    }

    pub fn supports_memory_usage(&self) -> bool {
        self.sessions.iter().flatten().all(|session| session.supports_memory_usage)
    }

    pub fn supports_restore(&self) -> bool {
        self.sessions.iter().flatten().all(|session| session.supports_restore)
    }

    pub fn has_field_ttls(&self) -> bool {
        self.sessions.iter().flatten().any(|session| session.has_field_ttls)
    }

    /// The key count of the target database on the node at `endpoint`.
    pub fn count_node_keys(&self, endpoint: &Endpoint) -> f64 {
        let sessions = self.iter_sessions().filter(|(session_endpoint, _)| *session_endpoint == endpoint);
        let key_counts = sessions.flat_map(|(_, session)| &session.key_counts);
        key_counts.filter(|(db, _)| *db == self.database.db).map(|(_, key_count)| key_count).sum()
    }

    /// The key count of the target database, and that of all other databases.
    pub fn count_keys(&self) -> (u64, u64) {
        let sum_counts = |is_target| {
            let key_counts = self.sessions.iter().flatten().flat_map(|session| &session.key_counts);
            key_counts.filter(|(db, _)| (*db == self.database.db) == is_target).map(|(_, count)| *count as u64).sum()
        };
        (sum_counts(true), sum_counts(false))
    }

    /// Returns one reply per request: its first error reply, or else the reply to its last command.
    pub async fn execute_reads(&mut self, batch: RequestBatch<'_>) -> anyhow::Result<Vec<Value>> {
        self.execute_with_retries(&batch, AccessMode::Read).await
    }

    /// Returns one reply per request, after the replicas have acknowledged the writes.
    pub async fn execute_writes(&mut self, batch: RequestBatch<'_>) -> anyhow::Result<Vec<Value>> {
        self.execute_with_retries(&batch, AccessMode::Write).await
    }

    async fn execute_with_retries(
        &mut self,
        batch: &RequestBatch<'_>,
        access_mode: AccessMode,
    ) -> anyhow::Result<Vec<Value>> {
        let mut replies = vec![Value::Nil; batch.requests.len()];
        let mut pending: Vec<_> = (0..replies.len()).map(PendingRequest::new).collect();
        let start_time = Instant::now();
        while !pending.is_empty() {
            let Some(error) = self.send_pending(batch, access_mode, &mut pending, &mut replies).await? else {
                continue;
            };
            self.prepare_retry(start_time, error).await?;
            pending.iter_mut().for_each(|request| request.ask_target = None);
        }
        Ok(replies)
    }

    /// Backs off and refreshes the routing table. Returns `error` once `RETRY_TIMEOUT` has passed since `start_time`.
    async fn prepare_retry(&mut self, start_time: Instant, error: anyhow::Error) -> anyhow::Result<()> {
        if start_time.elapsed() > RETRY_TIMEOUT {
            return Err(error);
        }
        sleep(start_time.elapsed().clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY)).await;
        self.refresh_routing_table().await;
        Ok(())
    }

    /// Sends each pending request once. Returns a retryable error if the remaining requests need a delay.
    async fn send_pending(
        &mut self,
        batch: &RequestBatch<'_>,
        access_mode: AccessMode,
        pending: &mut Vec<PendingRequest>,
        replies: &mut [Value],
    ) -> anyhow::Result<Option<anyhow::Error>> {
        let mut requests_by_node = vec![Vec::new(); self.sessions.len()];
        for request in pending.drain(..) {
            let get_owner_index = || self.routing_table.get_owner_index(batch.requests[request.index].0);
            requests_by_node[request.ask_target.unwrap_or_else(get_owner_index)].push(request);
        }
        let (connector, rate_limiter) = (&self.connector, &*self.rate_limiter);
        let partitions = self.routing_table.nodes().iter().zip(&mut self.sessions).zip(&requests_by_node);
        let results = join_all(partitions.map(|((node, session), requests)| async move {
            if requests.is_empty() {
                return Ok((Vec::new(), true));
            }
            let session = connector.get_or_connect(node, session).await?;
            execute_on_node(session, rate_limiter, batch, requests, access_mode).await
        }));
        let mut retryable_error = None;
        for (node_index, (result, requests)) in results.await.into_iter().zip(requests_by_node).enumerate() {
            let (node_replies, is_replicated) = match result {
                Ok(result) => result,
                Err(error) => {
                    retryable_error = Some(self.drop_failed_session(node_index, error)?);
                    pending.extend(requests.iter().map(|request| PendingRequest::new(request.index)));
                    continue;
                }
            };
            self.is_replication_unconfirmed |= !is_replicated;
            for (PendingRequest { index, ask_target }, reply) in requests.into_iter().zip(node_replies) {
                match &reply {
                    Value::ServerError(error) if error.code() == "ASK" && ask_target.is_none() => {
                        let details = error.details().unwrap_or_default();
                        let target = self.routing_table.resolve_redirection(&self.database.cache, node_index, details);
                        let target = target.context("invalid ASK reply: expected a slot and host:port")?;
                        pending.push(PendingRequest { index, ask_target: Some(target) });
                        self.sessions.resize_with(self.routing_table.nodes().len(), || None);
                    }
                    Value::ServerError(error) if is_retryable(error) => {
                        let endpoint = &self.routing_table.nodes()[node_index].endpoint;
                        let code = get_error_code(error);
                        retryable_error = Some(anyhow!("{endpoint} still returns {code} after retries"));
                        if RECONNECT_ERROR_CODES.contains(&code) {
                            self.sessions[node_index] = None;
                        }
                        pending.push(PendingRequest::new(index));
                    }
                    _ => replies[index] = reply,
                }
            }
        }
        Ok(retryable_error)
    }

    /// Returns `error` as `Ok` if it is retryable, and as `Err` otherwise.
    fn drop_failed_session(&mut self, node_index: usize, error: anyhow::Error) -> anyhow::Result<anyhow::Error> {
        self.sessions[node_index] = None;
        let is_transient = error.is::<DemotedError>()
            || error.downcast_ref::<Fault>().is_some_and(|fault| fault.cause != FaultCause::Protocol);
        let error = add_endpoint(&self.routing_table.nodes()[node_index], error);
        if is_transient { Ok(error) } else { Err(error) }
    }

    /// Keeps the current table if discovery fails. Reuses the sessions of nodes that are in both tables.
    async fn refresh_routing_table(&mut self) {
        let fallback_nodes = if self.routing_table.is_cluster() { self.routing_table.nodes() } else { &[] };
        let result = load_routing_table(&self.database, fallback_nodes, &self.connector).await;
        let Ok((routing_table, mut sessions)) = result else { return };
        for (old_node, session) in self.routing_table.nodes().iter().zip(&mut self.sessions) {
            if session.is_some()
                && let Some(index) = routing_table.nodes().iter().position(|node| node == old_node)
            {
                sessions[index] = session.take();
            }
        }
        (self.routing_table, self.sessions) = (routing_table, sessions);
    }
}

/// Converts an error reply to `Err`. The server's message is omitted where it may contain a key or a value.
pub fn check_reply(reply: Value, command: &str) -> anyhow::Result<Value> {
    let Value::ServerError(error) = reply else { return Ok(reply) };
    let details = error.details().unwrap_or_default();
    match error.code() {
        "NOPERM" => bail!("this user has no permission to run {command} on these keys"),
        "OOM" => bail!("the server is out of memory"),
        _ if details.starts_with("unknown command") => bail!("the server does not support {command}"),
        code => bail!("the server refuses {command}: {code} {}", text::sanitize_line(details, 120)),
    }
}

/// Redis 6.2 reports a script's READONLY as ERR, and every version reports that of a transaction as EXECABORT.
fn get_error_code(error: &ServerError) -> &str {
    let is_read_only = error.details().is_some_and(|details| details.contains("READONLY You can't write"));
    if is_read_only { "READONLY" } else { error.code() }
}

fn is_retryable(error: &ServerError) -> bool {
    let code = get_error_code(error);
    RETRY_ERROR_CODES.contains(&code) || RECONNECT_ERROR_CODES.contains(&code)
}

fn add_endpoint(node: &Node, error: anyhow::Error) -> anyhow::Error {
    anyhow!("{} {error}", node.endpoint)
}

/// Returns one reply for each of `requests`, and false if the node refused WAIT.
async fn execute_on_node(
    session: &mut NodeSession,
    rate_limiter: &AdaptiveRateLimiter,
    batch: &RequestBatch<'_>,
    requests: &[PendingRequest],
    access_mode: AccessMode,
) -> anyhow::Result<(Vec<Value>, bool)> {
    let is_whole_batch = requests.iter().copied().eq((0..batch.requests.len()).map(PendingRequest::new));
    let mut partial_pipeline = redis::pipe();
    if !is_whole_batch {
        let commands: Vec<&Cmd> = batch.pipeline.cmd_iter().collect();
        for request in requests {
            if request.ask_target.is_some() {
                partial_pipeline.cmd("ASKING");
            }
            for command in &commands[batch.requests[request.index].1.clone()] {
                partial_pipeline.add_command((*command).clone());
            }
        }
    }
    let pipeline = if is_whole_batch { &batch.pipeline } else { &partial_pipeline };
    let mut command_replies = session.execute_pipeline(pipeline).await?.into_iter();
    let keep_first_error = |previous, next| if matches!(previous, Value::ServerError(_)) { previous } else { next };
    let replies = requests.iter().map(|request| {
        let command_count = usize::from(request.ask_target.is_some()) + batch.requests[request.index].1.len();
        command_replies.by_ref().take(command_count).fold(Value::Nil, keep_first_error)
    });
    let replies = replies.collect();
    let is_replicated = access_mode == AccessMode::Read || session.wait_for_replicas().await?;
    session.bytes_since_refresh += batch.value_bytes;
    session.refresh_if_due(rate_limiter).await?;
    if access_mode == AccessMode::Write {
        session.check_primary()?;
    }
    Ok((replies, is_replicated))
}

/// Returns the table and one session entry per node. `fallback_nodes` are queried if every seed fails.
async fn load_routing_table(
    database: &TargetDatabase,
    fallback_nodes: &[Node],
    connector: &SessionConnector,
) -> anyhow::Result<(RoutingTable<Node>, Vec<Option<NodeSession>>)> {
    let seeds = find_data_seeds(&database.cache, &connector.tls_configs).await.map_err(anyhow::Error::msg)?;
    let mut errors = Vec::new();
    for seed in seeds.iter().chain(fallback_nodes) {
        match query_seed(seed, database, connector).await {
            Ok((routing_table, session)) => {
                let mut session = Some(session);
                let sessions = routing_table.nodes().iter().map(|node| session.take_if(|_| node == seed)).collect();
                return Ok((routing_table, sessions));
            }
            Err(error) => errors.push(add_endpoint(seed, error).to_string()),
        }
    }
    errors.truncate(MAX_REPORTED_SEED_ERRORS);
    bail!("{}", errors.join("; "))
}

async fn query_seed(
    seed: &Node,
    database: &TargetDatabase,
    connector: &SessionConnector,
) -> anyhow::Result<(RoutingTable<Node>, NodeSession)> {
    let mut session = NodeSession::connect(seed, connector.db, &connector.tls_configs).await?;
    let routing_table = match session.sample.role {
        _ if session.sample.is_clustered => {
            let replies = session.execute_pipeline(redis::pipe().cmd("CLUSTER").arg("NODES")).await?;
            let reply = as_bytes(&replies[0]).context("refuses CLUSTER NODES")?;
            RoutingTable::from_cluster_nodes(&database.cache, seed, reply)
                .context("reports slots that no node serves")?
        }
        Role::Sentinel => bail!("is a Sentinel and stores no keys: name the primary"),
        Role::Replica if connector.access_mode == AccessMode::Write => bail!("is a replica: name its primary"),
        _ => RoutingTable::from_single_node(seed.clone()),
    };
    Ok((routing_table, session))
}
