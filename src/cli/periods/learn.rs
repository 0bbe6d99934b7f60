//! `cachewarden learn`.

use std::io::Write;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::baselines;
use crate::api_client::ApiClient;
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::clock;
use crate::config::SettingsError;
use crate::engine::learning::NodeBaselines;
use crate::http::baselines::{SeedRequest, SeedResponse};
use crate::model::text;
use crate::replay::prometheus::{PrometheusClient, QUERIES};

#[derive(clap::Args)]
pub struct LearnArgs {
    /// The URL of Prometheus, such as http://prometheus:9090. PROMETHEUS_TOKEN is sent as a bearer token
    #[arg(long, value_name = "URL", env = "PROMETHEUS_URL", hide_env_values = true)]
    prometheus: String,
    /// A header for Prometheus, such as 'X-Scope-OrgID: tenant'; may be repeated
    #[arg(long, value_name = "NAME: VALUE", env = "PROMETHEUS_HEADER", hide_env_values = true)]
    header: Vec<String>,
    /// Only this cache
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
    /// Map a node to its instance, as in 10.0.0.5:6379=exporter:9121; may be repeated [default: matched by address]
    #[arg(long, value_name = "NODE=INSTANCE", value_parser = parse_instance_mapping)]
    instance: Vec<(String, String)>,
    /// The label that identifies a server
    #[arg(long, value_name = "NAME", default_value = "instance")]
    label: String,
    /// Additional label matchers, such as 'env="production"'
    #[arg(long, value_name = "MATCHERS", default_value = "", hide_default_value = true)]
    selector: String,
    #[command(flatten)]
    daemon: DaemonFlags,
}

fn parse_instance_mapping(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(node, instance)| (node.to_owned(), instance.to_owned())).ok_or("expected NODE=INSTANCE")
}

/// Not a clap value parser, whose error would quote a value that may be a secret.
fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), SettingsError> {
    let header = text.split_once(':').and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
    header.ok_or_else(|| SettingsError("--header: expected one line such as 'X-Scope-OrgID: tenant'".into()))
}

impl LearnArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let url = Url::parse(&self.prometheus).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.ok_or_else(|| SettingsError("--prometheus: expected a URL such as http://prometheus:9090".into()))?;
        let token = std::env::var("PROMETHEUS_TOKEN").ok().filter(|token| !token.is_empty()).map(Into::into);
        let headers = self.header.iter().map(|text| parse_header(text)).collect::<Result<HeaderMap, _>>()?;
        let prometheus = PrometheusClient::new(url, token, headers, &self.label, &self.selector, clock::now().time)?;
        let result = self.seed_nodes(&prometheus).await;
        for warning in prometheus.take_warnings() {
            eprintln!("warning: Prometheus reported: {warning}");
        }
        result
    }

    async fn seed_nodes(&self, prometheus: &PrometheusClient) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let (all_nodes, nodes) = (
            baselines::fetch_baselines(&api, None).await?,
            baselines::fetch_baselines(&api, self.cache.as_deref()).await?,
        );
        let addresses: Vec<&str> = all_nodes.iter().map(|node| node.node.as_str()).collect();
        let instances = prometheus.fetch_instances().await?;
        let instance_names = Vec::from_iter(instances.list_names());
        ensure!(
            !instance_names.is_empty(),
            "Prometheus has no recent redis_keyspace_hits_total with the label `{}`",
            self.label
        );
        let instance_list = text::sanitize_line(&instance_names.join(", "), 600);
        for (node, instance) in &self.instance {
            let reject_mapping = |message| Err(SettingsError(format!("--instance: {message}")).into());
            if !addresses.contains(&node.as_str()) {
                return reject_mapping(format!(
                    "the daemon watches no node `{node}`; `cachewarden baselines` lists them"
                ));
            }
            if !instance_names.contains(&instance.as_str()) {
                return reject_mapping(format!("Prometheus has no `{instance}`, only {instance_list}"));
            }
            if !instances.may_have_node(instance, node) {
                return reject_mapping(format!("`{instance}` is a cachewarden daemon with no series for `{node}`"));
            }
        }

        let style = ProgressStyle::with_template("{bar:30} {percent}%, {eta} left: {wide_msg}")?;
        let progress = ProgressBar::new((nodes.len() * QUERIES.len()) as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let (mut rows, mut failure_count) = (Vec::new(), 0);
        for node in &nodes {
            let explicit_instance =
                self.instance.iter().find(|(address, _)| *address == node.node).map(|(_, instance)| instance.as_str());
            let instance = explicit_instance.or_else(|| instances.find_instance(&node.node, &addresses));
            let result = match instance {
                Some(instance) => {
                    let node_matchers = instances.format_node_matchers(instance, &node.node);
                    seed_node(&api, prometheus, node, instance, &node_matchers, &progress).await
                }
                None => Err(anyhow::anyhow!("no instance matches")),
            };
            failure_count += usize::from(result.is_err());
            let summary = result.unwrap_or_else(|error| format!("nothing: {error:#}"));
            rows.push([node.cache.clone(), node.node.clone(), instance.unwrap_or("-").to_owned(), summary]);
            progress.set_position((rows.len() * QUERIES.len()) as u64);
        }
        drop(progress);
        let (mut output, has_unmatched_node) = (std::io::stdout(), rows.iter().any(|row| row[2] == "-"));
        table::write_table(&mut output, ["CACHE", "NODE", "INSTANCE", "LEARNED"], rows)?;
        if has_unmatched_node {
            writeln!(
                output,
                "\nName a node's instance with --instance NODE=INSTANCE. Prometheus has: {instance_list}"
            )?;
        }
        ensure!(failure_count == 0, "{failure_count} of {} node(s) were not seeded", nodes.len());
        Ok(())
    }
}

/// Seeds the baselines of `node` from the history of `instance`. Returns the text of the `LEARNED` column.
async fn seed_node(
    api: &ApiClient,
    prometheus: &PrometheusClient,
    node: &NodeBaselines,
    instance: &str,
    node_matchers: &str,
    progress: &ProgressBar,
) -> anyhow::Result<String> {
    let (mut signals, mut days) = (Vec::new(), 0);
    for (signal, query) in QUERIES {
        progress.set_message(format!("{} {}", node.node, signal.name()));
        let points = prometheus.fetch_points(query, instance, node_matchers).await?;
        if !points.is_empty() {
            let history =
                SeedRequest { cache: node.cache.as_str().into(), node: node.node.as_str().into(), signal, points };
            let seeded: SeedResponse =
                api.send_request(api.build_request(Method::POST, "baselines").json(&history)).await?;
            days = days.max(seeded.days);
            signals.push(signal.name());
        }
        progress.inc(1);
    }
    ensure!(!signals.is_empty(), "the instance has no history");
    Ok(format!("{days} whole day(s) of {}", text::format_list(&signals, "and")))
}
