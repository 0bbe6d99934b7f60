//! Monitoring many nodes from one process: Cluster, Sentinel, target files, sharding, Kubernetes and redis_exporter.

mod cluster;
mod deployers;
mod dns;
mod exporter;
mod helm;
mod key_checks;
mod mounts;
mod pod;
pub mod sentinel;
mod targets;

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Daemon, MockServer};

/// Returns the ids of the incidents that `mock_server` has received.
fn get_alerted_ids(mock_server: &MockServer) -> BTreeSet<String> {
    mock_server.get_messages().iter().map(|message| message["incident"]["id"].to_string()).collect()
}

fn wait_for_notification(mock_server: &MockServer, kind: &str) -> Value {
    mock_server.wait_for_message(|message| message["incident"]["kind"] == kind)["incident"].clone()
}

/// Waits at least `seconds`, and until the node on `port` has been polled that many more times.
fn wait_for_polls(daemon: &Daemon, port: u16, seconds: f64) {
    let labels = format!(":{port}\"");
    let initial_polls = daemon.wait_for_metric("cachewarden_polls_total", &labels, |_| true);
    std::thread::sleep(Duration::from_secs_f64(seconds));
    daemon.wait_for_metric("cachewarden_polls_total", &labels, |count| count >= initial_polls + seconds);
}
