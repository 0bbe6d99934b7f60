//! `cachewarden keys`: asks the running daemon for a cache that it watches. For any other, runs the daemon's evidence
//! collection for a few seconds, within the probe budget of an incident.

mod report;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use reqwest::Method;
use tokio::time::Instant;

use super::TargetFlags;
use super::client::DaemonFlags;
use super::inspection::{InspectionFlags, InspectionOptions};
use crate::api_client::ApiClient;
use crate::clock;
use crate::collect::Poller;
use crate::config::{Cache, DurationSetting, Node};
use crate::engine::view::KeysView;
use crate::engine::{CacheSetup, Engine, Input, Probing};
use crate::history::KeyspaceHistory;
use crate::http::keys::KeysResponse;
use crate::model::{NodeId, Plan, Poll, Reading, Rules};
use crate::redis_io::Connector;

/// Behind a load balancer no two samples can be compared, so observation would never end.
const OBSERVATION_TIMEOUT: Duration = Duration::from_secs(12);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cachewarden keys redis://127.0.0.1:6379
  cachewarden keys shop --since 7d
  cachewarden keys --config cachewarden.toml --for 10s --json")]
pub struct Keys {
    /// A cache of the running daemon or of the settings file, or a Redis such as redis://127.0.0.1:6379
    #[arg(value_name = "NAME|URL")]
    targets: Vec<String>,
    /// For a cache of the running daemon: how far back to look for growth
    #[arg(long, value_name = "TIME", default_value = "24h")]
    since: DurationSetting,
    #[command(flatten)]
    options: InspectionOptions,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Keys {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut daemon_error = None;
        if !self.targets.is_empty() && self.targets.iter().all(|target| !target.contains(['/', '@'])) {
            daemon_error = Some(match self.daemon.connect() {
                Ok(api) => match self.fetch_views(&api).await {
                    Ok(responses) => return self.print_daemon_report(&api, responses).await,
                    // After the daemon has rejected it, only a target with a port is tried as a host.
                    Err(error)
                        if !error.is::<reqwest::Error>() && !self.targets.iter().all(|target| target.contains(':')) =>
                    {
                        return Err(error);
                    }
                    Err(error) => error,
                },
                Err(error) => error,
            });
        }
        let targets = TargetFlags { urls: self.targets, config: self.daemon.config };
        let inspect_node = |cache, node, rules, duration| collect_keys_view(cache, node, rules, duration, |_| {});
        let inspection =
            InspectionFlags { targets, options: self.options }.run_inspection("keys", inspect_node, |output, views| {
                views.iter().try_for_each(|view| report::print_keys_view(output, view))
            });
        match (inspection.await, daemon_error) {
            (Err(error), Some(daemon_error)) => {
                Err(error.context(format!("not a cache of a running daemon ({daemon_error}), and as a Redis")))
            }
            (result, _) => result,
        }
    }

    /// Returns the daemon's response for each of `self.targets`.
    async fn fetch_views(&self, api: &ApiClient) -> anyhow::Result<Vec<KeysResponse>> {
        let mut responses = Vec::new();
        for name in &self.targets {
            responses.push(api.send_request(api.build_request(Method::GET, "keys").query(&[("cache", name)])).await?);
        }
        Ok(responses)
    }

    async fn print_daemon_report(&self, api: &ApiClient, responses: Vec<KeysResponse>) -> anyhow::Result<()> {
        let (now, mut histories) = (clock::now().time, Vec::<KeyspaceHistory>::new());
        let [from, to] = [now.add_seconds(-self.since.0.as_secs_f64()), now].map(|time| time.to_string());
        for name in &self.targets {
            let query = [("cache", name), ("from", &from), ("to", &to)];
            let request = api.build_request(Method::GET, "keys/history").query(&query);
            histories.push(api.send_request(request).await.context("cannot read the history for --since")?);
        }
        let mut output = io::stdout().lock();
        if self.options.json {
            let nodes: Vec<_> = responses.iter().flat_map(|response| &response.nodes).collect();
            let growth: std::collections::BTreeMap<_, _> =
                self.targets.iter().zip(histories.iter().map(|history| &history.growth)).collect();
            return Ok(writeln!(output, "{:#}", serde_json::json!({ "nodes": nodes, "growth": growth }))?);
        }
        for ((name, response), history) in self.targets.iter().zip(&responses).zip(&histories) {
            response.nodes.iter().try_for_each(|view| report::print_keys_view(&mut output, view))?;
            report::print_growth(&mut output, name, history, now)?;
        }
        Ok(())
    }
}

/// Calls `on_poll` with each poll before the engine receives it.
pub(super) async fn collect_keys_view(
    cache: Cache,
    node: Node,
    rules: Arc<Rules>,
    duration: Duration,
    mut on_poll: impl FnMut(&Poll),
) -> Result<KeysView, String> {
    let id = NodeId { cache: cache.name.clone(), address: node.endpoint.to_string().into() };
    let probing = Probing { capture: cache.evidence.capture, key_sample: true, survey: true };
    let mut engine = Engine::new(Rules { prefixes: rules.prefixes.clone(), ..Rules::default() });
    engine.step(
        clock::now(),
        Input::Watch(vec![CacheSetup { name: cache.name, nodes: vec![id.address.clone()], probing }]),
    );
    let mut poller = Poller::new(Connector::new(node, Arc::default()), &cache.evidence);
    let (mut plan, start_time) = (Plan::default(), Instant::now());
    let mut capture_start = start_time;
    while capture_start.elapsed() < duration.max(Duration::from_millis(1500)) {
        let poll = poller.poll(&plan).await.map_err(|fault| format!("{} {fault}", id.address))?;
        on_poll(&poll);
        plan = engine.step(clock::now(), Input::Reading(id.clone(), Reading::Poll(poll))).plan;
        if engine.is_observing(&id) && start_time.elapsed() < OBSERVATION_TIMEOUT {
            capture_start = Instant::now();
        }
        if plan.capture.is_none() {
            tokio::time::sleep(Plan::EARLY_POLL_DELAY).await;
        }
    }
    engine.get_keys_view(clock::now(), id).ok_or_else(String::new)
}
