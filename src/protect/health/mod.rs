//! The status of the policy, access logs, id lists and outputs.

mod fault_alerts;
mod refused_peers;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::export::ExportState;
use super::{Gate, IdListStatus};
use crate::access_log::{LogFollower, LogStatus};
use crate::clock;
use crate::model::protection::{MeasureStatus, Mode};
use crate::protection::policy::Policy;
pub use fault_alerts::run_fault_alerts;
pub use refused_peers::RefusedPeer;
use refused_peers::RefusedPeers;

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Overview")]
pub struct ProtectionStatus {
    pub mode: Mode,
    pub manual_bans: usize,
    pub automatic_bans: usize,
    pub measures: Vec<MeasureStatus>,
    pub access_logs: Vec<LogStatus>,
    pub id_lists: Vec<IdListStatus>,
    /// The last error of `store`, `export` and `mirror`, once each has been used.
    pub outputs: BTreeMap<String, Option<String>>,
    /// The peers whose gate requests could not be evaluated in the last 10 minutes. Their gateways fail open.
    #[serde(default)]
    pub refused_peers: Vec<RefusedPeer>,
}

pub struct Health {
    pub followers: Mutex<Vec<LogFollower>>,
    /// Held during an export. It outlives the export task, which every change of the settings restarts.
    pub export: tokio::sync::Mutex<ExportState>,
    refused_peers: Mutex<RefusedPeers>,
    outputs: Mutex<BTreeMap<String, Option<String>>>,
    policy: Arc<Mutex<Policy>>,
    gate: Arc<Gate>,
}

impl Health {
    pub fn new(policy: Arc<Mutex<Policy>>, gate: Arc<Gate>) -> Self {
        Self {
            followers: Mutex::default(),
            export: tokio::sync::Mutex::default(),
            refused_peers: Mutex::default(),
            outputs: Mutex::default(),
            policy,
            gate,
        }
    }

    /// Records the `result` of a write to `output`, logs a change of state, and returns the error message.
    pub fn record_output_result(&self, output: &str, result: anyhow::Result<()>) -> Option<String> {
        let error = result.err().map(|error| format!("{error:#}"));
        if self.outputs.lock().insert(output.to_owned(), error.clone()).flatten() != error {
            match &error {
                Some(error) => tracing::error!("protection output `{output}` failed and will be retried: {error}"),
                None => tracing::info!("protection output `{output}` recovered"),
            }
        }
        error
    }

    pub fn remove_outputs(&self, outputs: &[&str]) {
        self.outputs.lock().retain(|output, _| !outputs.contains(&output.as_str()));
    }

    pub fn get_status(&self) -> ProtectionStatus {
        let policy = self.policy.lock();
        ProtectionStatus {
            mode: policy.mode(),
            manual_bans: policy.list_bans().len().saturating_sub(policy.count_automatic_bans()),
            automatic_bans: policy.count_automatic_bans(),
            measures: policy.list_rule_statuses(),
            access_logs: self
                .followers
                .lock()
                .iter()
                .map(|follower| LogStatus::clone(&follower.status.load()))
                .collect(),
            id_lists: self.gate.load_snapshot().list_id_lists().map(|list| list.get_status()).collect(),
            outputs: self.outputs.lock().clone(),
            refused_peers: self.refused_peers.lock().list_peers(clock::now().time, policy.access()),
        }
    }
}
