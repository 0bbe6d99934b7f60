//! Scans the keys of a [`RoutingClient`]'s nodes. A node's scan restarts if its address moves to another server.

use anyhow::Context;
use tokio::time::Instant;

use super::{RoutingClient, check_reply};
use crate::model::connection::Endpoint;

const SCAN_COUNT: usize = 500;
/// Scanning a key costs the server about a tenth of copying it.
const SCANNED_KEYS_PER_PERMIT: usize = 10;

/// The position of a SCAN over all nodes.
#[derive(Default)]
pub struct ScanCursor {
    /// `None` before the first SCAN.
    remaining_nodes: Option<Vec<Endpoint>>,
    node_cursor: Vec<u8>,
}

impl RoutingClient {
    /// Returns the next keys, or `None` at the end. Only `*` is special in `pattern`. A key may be returned twice.
    pub async fn scan_keys(&mut self, cursor: &mut ScanCursor, pattern: &str) -> anyhow::Result<Option<Vec<Vec<u8>>>> {
        let list_endpoints = || self.routing_table.nodes().iter().rev().map(|node| node.endpoint.clone()).collect();
        let remaining_nodes = cursor.remaining_nodes.get_or_insert_with(list_endpoints);
        let Some(endpoint) = remaining_nodes.last() else { return Ok(None) };
        let (node_cursor, keys) = self.scan_node(endpoint, &cursor.node_cursor, pattern).await?;
        cursor.node_cursor = node_cursor;
        if cursor.node_cursor.is_empty() {
            remaining_nodes.pop();
        }
        Ok(Some(keys))
    }

    /// Sends one SCAN to `endpoint`, and returns the next cursor and the keys. Cursors are opaque, and the first and
    /// last are empty.
    pub async fn scan_node(
        &mut self,
        endpoint: &Endpoint,
        cursor: &[u8],
        pattern: &str,
    ) -> anyhow::Result<(Vec<u8>, Vec<Vec<u8>>)> {
        self.rate_limiter.acquire_permits(SCAN_COUNT / SCANNED_KEYS_PER_PERMIT).await;
        let start_time = Instant::now();
        loop {
            // Outside a cluster, the only node is the successor of `endpoint`.
            let index =
                self.routing_table.find_node_index(endpoint).or((!self.routing_table.is_cluster()).then_some(0));
            let index = index.with_context(|| format!("{endpoint} no longer owns any keys; run the command again"))?;
            let error = match self.send_scan(index, cursor, pattern).await {
                Ok(page) => return Ok(page),
                Err(error) => self.drop_failed_session(index, error)?,
            };
            self.prepare_retry(start_time, error).await?;
        }
    }

    /// A SCAN cursor depends on the server's hash seed, so the returned cursor is prefixed with the server's id.
    async fn send_scan(
        &mut self,
        node_index: usize,
        cursor: &[u8],
        pattern: &str,
    ) -> anyhow::Result<(Vec<u8>, Vec<Vec<u8>>)> {
        let node = &self.routing_table.nodes()[node_index];
        let session = self.connector.get_or_connect(node, &mut self.sessions[node_index]).await?;
        session.refresh_if_due(&self.rate_limiter).await?;
        let server_id = session.sample.run_id_hash.unwrap_or_default().to_le_bytes();
        let mut pipeline = redis::pipe();
        pipeline.cmd("SCAN").arg(cursor.strip_prefix(&server_id).unwrap_or(b"0"));
        pipeline.arg("MATCH").arg(escape_glob(pattern)).arg("COUNT").arg(SCAN_COUNT);
        let reply = check_reply(session.execute_pipeline(&pipeline).await?.remove(0), "SCAN")?;
        let (next_cursor, keys): (Vec<u8>, _) =
            redis::from_redis_value(reply).ok().context("returned an invalid SCAN reply: expected [cursor, keys]")?;
        Ok((if next_cursor == b"0" { Vec::new() } else { [&server_id[..], &next_cursor].concat() }, keys))
    }
}

/// Escapes every glob metacharacter except `*`.
fn escape_glob(pattern: &str) -> String {
    ['\\', '?', '['].iter().fold(pattern.to_owned(), |glob, special| glob.replace(*special, &format!("\\{special}")))
}
