//! Diagnoses one node: the daemon's access to it, its configuration as a cache, and the minimal ACL to monitor it.
//!
//! It starts from the observations of a short polling run, sends a few more commands, and never writes.

mod access;
mod capabilities;
mod keys;
mod memory;
mod review;
mod server;

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

pub use capabilities::{ACL_USER, Grant};
pub use keys::KeyObservations;

use crate::config::Evidence;
use crate::engine::view::KeysView;
use crate::model::{Fault, Role};
use crate::redis_io::Connector;
use server::ServerInfo;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Report {
    pub cache: Arc<str>,
    pub node: Arc<str>,
    pub server: String,
    #[serde(rename = "sight")]
    pub access_checks: Vec<Check>,
    pub review: Vec<Check>,
    /// Empty for a server before Redis 6.2.
    pub acl: Vec<Grant>,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub subject: &'static str,
    pub verdict: Verdict,
    pub finding: Option<String>,
    pub advice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Informational: the condition may be intentional.
    Note,
    Warning,
    Unknown,
}

impl Check {
    fn new(subject: &'static str, verdict: Verdict, finding: impl Into<String>) -> Self {
        Self { subject, verdict, finding: Some(finding.into()), advice: None }
    }

    fn with_advice(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

/// Returns the finding and the advice if the endpoint is a proxy without INFO, which cannot be examined.
pub async fn describe_proxy(connector: &Connector) -> Option<String> {
    let fault = connector.check_info_access().await.err().filter(Fault::is_proxy_without_info)?;
    Some(format!("{} is {}. {}", connector.endpoint(), fault.detail, Fault::PROXY_ADVICE))
}

/// `observations` and `view` must come from a polling run that has just ended.
pub async fn examine_node(
    dialer: &Connector,
    evidence: &Evidence,
    observations: KeyObservations,
    view: &KeysView,
) -> Result<Report, Fault> {
    let mut connection = dialer.connect_read_only().await?;
    let server = ServerInfo::fetch(&mut connection).await?;
    let capture_status = access::CaptureStatus::from_observations(&observations, view);
    let review = match server.sample.role {
        Role::Sentinel => Vec::new(),
        _ => review::review_cache(&server, &keys::inspect_keys(&mut connection, observations, evidence, view).await?),
    };
    Ok(Report {
        cache: view.cache.clone(),
        node: view.node.clone(),
        server: server.to_string(),
        access_checks: access::check_access(connection, &server, capture_status).await?,
        review,
        acl: capabilities::build_acl(&server),
    })
}
