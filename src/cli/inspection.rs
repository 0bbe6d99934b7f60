//! The flags and driver of the commands that inspect Redis directly for a few seconds, without a daemon.

use std::io::{self, StdoutLock, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::task::JoinSet;

use super::TargetFlags;
use crate::collect::discovery;
use crate::config::{Address, Cache, DurationSetting, Node, Settings, SettingsError, SettingsSources};
use crate::model::{FaultCause, Rules};
use crate::redis_io::Connector;

const ANNOUNCED_ADDRESS_ADVICE: &str = ". The cluster or Sentinel announces this address. If the node is behind a port mapping, list each node's mapped address, or make the node announce it.";

#[derive(clap::Args)]
pub struct InspectionFlags {
    #[command(flatten)]
    pub targets: TargetFlags,
    #[command(flatten)]
    pub options: InspectionOptions,
}

#[derive(clap::Args)]
pub struct InspectionOptions {
    /// How long to capture the traffic, after 10 s that rule out large writes
    #[arg(long = "for", value_name = "TIME", default_value = "3s")]
    duration: DurationSetting,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl InspectionFlags {
    /// Inspects all nodes concurrently and prints the reports. Node errors are returned after the reports are printed.
    pub async fn run_inspection<
        T: Serialize + Send + 'static,
        F: Future<Output = Result<T, String>> + Send + 'static,
    >(
        self,
        command_name: &str,
        inspect_node: fn(Cache, Node, Arc<Rules>, Duration) -> F,
        print_reports: impl FnOnce(&mut StdoutLock<'static>, &[T]) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let (caches, rules) = load_selected_caches(self.targets.into_sources())?;
        let rules = Arc::new(rules);
        let usage = format!("specify a Redis URL, as in `cachewarden {command_name} redis://127.0.0.1:6379`");
        ensure!(!caches.is_empty(), SettingsError(usage));
        // Each node needs several file descriptors, and the default soft limit is 1,024.
        rlimit::increase_nofile_limit(1 << 20)?;
        let progress =
            ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{spinner} Inspecting, {elapsed}")?);
        progress.enable_steady_tick(Duration::from_millis(100));
        let tasks: JoinSet<_> = caches
            .into_iter()
            .map(|cache| inspect_cache(cache, rules.clone(), self.options.duration.0, inspect_node))
            .collect();
        let mut results: Vec<_> = tasks.join_all().await.into_iter().flatten().collect();
        progress.finish_and_clear();
        results.sort_by(|(left, _), (right, _)| left.cmp(right));
        let (mut reports, mut errors) = (Vec::new(), Vec::new());
        for (_, result) in results {
            result.map_or_else(|error| errors.push(error), |report| reports.push(report));
        }
        let mut output = io::stdout().lock();
        match self.options.json {
            true => writeln!(output, "{:#}", serde_json::json!({ "nodes": reports }))?,
            false => print_reports(&mut output, &reports)?,
        }
        ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(())
    }
}

async fn is_unreachable(connector: &Connector) -> bool {
    use FaultCause::{Dns, Refused, Unreachable};
    connector.connect_read_only().await.is_err_and(|fault| matches!(fault.cause, Dns | Refused | Unreachable))
}

/// Returns the caches that `sources.urls` name, or every configured cache if there is none. An entry selects a
/// configured cache by its name, or by a node's address without credentials.
fn load_selected_caches(sources: SettingsSources) -> Result<(Vec<Cache>, Rules), SettingsError> {
    let load_settings = |urls| crate::daemon::load_validated_settings(&SettingsSources { urls, ..sources.clone() });
    let Settings { caches: configured_caches, rules, .. } = load_settings(Vec::new())?;
    if sources.urls.is_empty() {
        return Ok((configured_caches, rules));
    }
    let (mut caches, mut urls, mut url_names) = (Vec::<Cache>::new(), Vec::new(), Vec::new());
    for target in &sources.urls {
        let address = target.parse::<Address>().ok();
        let has_node = |cache: &&Cache| {
            let address = address.as_ref().filter(|address| address.login.password.is_none());
            address.is_some_and(|address| cache.nodes.iter().any(|node| node.endpoint == address.endpoint))
        };
        let named_cache = configured_caches.iter().find(|cache| *cache.name == **target);
        match named_cache.or_else(|| configured_caches.iter().find(has_node)) {
            Some(cache) if caches.iter().any(|other| other.name == cache.name) => {}
            Some(cache) => caches.push(cache.clone()),
            None => {
                urls.push(target.clone());
                url_names.extend(address.map(|address| address.endpoint.to_string()));
            }
        }
    }
    if !urls.is_empty() {
        let is_selected = |cache: &Cache| url_names.iter().any(|name| **name == *cache.name);
        caches.extend(load_settings(urls)?.caches.into_iter().filter(is_selected));
    }
    Ok((caches, rules))
}

/// Returns each node's result, keyed by cache name and node address. If discovery fails, inspects the seed nodes.
async fn inspect_cache<T: Send + 'static, F: Future<Output = Result<T, String>> + Send + 'static>(
    cache: Cache,
    rules: Arc<Rules>,
    duration: Duration,
    inspect_node: fn(Cache, Node, Arc<Rules>, Duration) -> F,
) -> Vec<([String; 2], Result<T, String>)> {
    let members = discovery::discover_nodes(&cache).await;
    let inspect_with_key = |node: &Node| {
        let sort_key = [cache.name.to_string(), node.endpoint.to_string()];
        let result = inspect_node(cache.clone(), node.clone(), rules.clone(), duration);
        let is_announced = cache.nodes.iter().all(|seed| seed.endpoint != node.endpoint);
        let connector = is_announced.then(|| Connector::new(node.clone(), Arc::default()));
        async {
            let mut result = result.await;
            if let (Err(error), Some(connector)) = (&mut result, connector)
                && is_unreachable(&connector).await
            {
                *error += ANNOUNCED_ADDRESS_ADVICE;
            }
            (sort_key, result)
        }
    };
    let tasks: JoinSet<_> = members.as_ref().unwrap_or(&cache.nodes).iter().map(inspect_with_key).collect();
    let discovery_error = members.err().map(|error| (Default::default(), Err(error)));
    tasks.join_all().await.into_iter().chain(discovery_error).collect()
}
