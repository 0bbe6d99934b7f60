//! `cachewarden size`.

mod output;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use cachewarden_sizing::{ReportOptions, ScheduleLimits, SkipReason, Status};
use futures_util::future::join_all;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior};
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use super::TargetFlags;
use crate::collect::{Poller, SizingProber, discovery};
use crate::config::{Cache, DurationSetting, Node, SettingsError};
use crate::model::{Fault, NodeId, Plan, text};
use crate::redis_io::Connector;
use crate::sizing::SharedSizing;

const EXAMPLES: &str = "Examples:
  cachewarden size redis://127.0.0.1:6379
  cachewarden size redis://127.0.0.1:6379 --for 30m --target-hit-ratio 97% --ttl 'product:*=10m'
  cachewarden size --config cachewarden.toml --cache shop --json";

/// Per node. With INFO and the variation between seconds, the total stays under 1,000.
const COMMAND_RATE: f64 = 850.0;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Each tracked key is probed at least this often, and four times in the run.
const MAX_PROBE_DELAY_SECONDS: f64 = 120.0;
/// A tracked key takes about 200 bytes.
const MAX_TRACKED_KEYS: usize = 400_000;
/// A node whose polls have failed for this long is abandoned.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Size {
    #[command(flatten)]
    targets: TargetFlags,
    /// Only this cache of the settings file
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
    /// The sampling duration. Ctrl-C ends earlier, and prints the result so far
    #[arg(long = "for", value_name = "TIME", default_value = "2m")]
    duration: DurationSetting,
    /// Also estimate the memory that reaches this hit ratio, such as 0.97 or 97%
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio)]
    target_hit_ratio: Option<f64>,
    /// Also estimate the effect of this TTL for a prefix, such as 'product:*=10m'; may be repeated
    #[arg(long, value_name = "PREFIX=TIME", value_parser = parse_prefix_ttl)]
    ttl: Vec<(String, f64)>,
    /// Print JSON, as the API does
    #[arg(long)]
    json: bool,
}

fn parse_ratio(text: &str) -> Result<f64, String> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let ratio = number.trim().parse::<f64>().ok().map(|number| number / scale);
    ratio.filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or_else(|| "expected a ratio such as `0.97` or `97%`".into())
}

fn parse_prefix_ttl(text: &str) -> Result<(String, f64), String> {
    let (prefix, ttl) = text.rsplit_once('=').ok_or("expected a prefix and a TTL, such as `product:*=10m`")?;
    Ok((prefix.to_owned(), ttl.parse::<DurationSetting>()?.0.as_secs_f64()))
}

struct ObservedNode {
    id: NodeId,
    poller: Poller,
    sizing: SharedSizing,
    /// Set while the node's polls fail.
    fault: Option<Fault>,
}

impl Size {
    pub async fn run(self) -> anyhow::Result<()> {
        let caches = select_caches(self.targets, self.cache.as_deref())?;
        rlimit::increase_nofile_limit(1 << 20)?;
        let (mut members, mut errors) = (Vec::new(), Vec::new());
        for (cache, result) in caches.iter().zip(join_all(caches.iter().map(discovery::discover_nodes)).await) {
            let nodes = result.unwrap_or_else(|error| {
                errors.push(error);
                Vec::new()
            });
            members.extend(nodes.into_iter().map(|node| (cache, node)));
        }
        let limits = ScheduleLimits {
            poll_interval_seconds: POLL_INTERVAL.as_secs_f64(),
            max_delay_seconds: (self.duration.0.as_secs_f64() / 4.0).min(MAX_PROBE_DELAY_SECONDS),
            max_tracked_keys: MAX_TRACKED_KEYS / members.len().max(1),
        };
        let mut nodes: Vec<_> =
            members.into_iter().map(|(cache, node)| ObservedNode::new(cache, node, limits)).collect();
        observe_nodes(&mut nodes, self.duration.0).await?;

        nodes.sort_by(|left, right| left.id.cmp(&right.id));
        errors.extend(nodes.iter().filter_map(|node| Some(format!("{} {}", node.id.address, node.fault.as_ref()?))));
        nodes.retain(|node| node.fault.is_none() || node.sizing.lock().observations.is_some());
        let is_primary = |node: &ObservedNode| node.sizing.lock().skip_reason != Some(SkipReason::NotPrimary);
        if nodes.iter().any(is_primary) {
            nodes.retain(is_primary);
        }
        let options = ReportOptions { target_hit_ratio: self.target_hit_ratio, ttls: self.ttl };
        let reports: Vec<_> = nodes.iter().map(|node| node.sizing.lock().create_report(&node.id, &options)).collect();
        let mut output = io::stdout().lock();
        match self.json {
            true => writeln!(output, "{:#}", serde_json::json!({ "nodes": reports }))?,
            false => output::print_reports(&mut output, &reports)?,
        }
        errors.extend(reports.iter().filter_map(|report| match report.status {
            Status::Ready => None,
            Status::Collecting => Some(format!("{} has no curve yet; use a longer --for", report.node)),
            Status::Unavailable => Some(format!("{} has no curve", report.node)),
        }));
        ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(())
    }
}

fn select_caches(targets: TargetFlags, name: Option<&str>) -> anyhow::Result<Vec<Cache>> {
    let mut caches = crate::daemon::load_validated_settings(&targets.into_sources())?.caches;
    let usage = "specify a Redis URL, as in `cachewarden size redis://127.0.0.1:6379`";
    ensure!(!caches.is_empty(), SettingsError(usage.into()));
    if let Some(name) = name {
        let names = text::format_list(&caches.iter().take(10).map(|cache| &cache.name).collect::<Vec<_>>(), "or");
        caches.retain(|cache| *cache.name == *name);
        ensure!(!caches.is_empty(), SettingsError(format!("no cache is named `{name}`: expected {names}")));
    }
    Ok(caches)
}

/// Returns after `duration`, on SIGINT or SIGTERM, or when no node can give a curve.
async fn observe_nodes(nodes: &mut [ObservedNode], duration: Duration) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let template = "Observing {bar:30} {elapsed} of {msg}. Ctrl-C prints the result so far.";
    let progress = ProgressBar::new(duration.as_secs().max(1))
        .with_style(ProgressStyle::with_template(template)?)
        .with_message(humantime::format_duration(duration).to_string());
    let show_progress = async {
        while progress.elapsed() < duration {
            progress.set_position(progress.elapsed().as_secs());
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    // The report names each refused command that matters, so logging is disabled.
    let polling = join_all(nodes.iter_mut().map(ObservedNode::run_polls)).with_subscriber(NoSubscriber::new());
    tokio::select! {
        _ = polling => {}
        () = show_progress => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    progress.finish_and_clear();
    Ok(())
}

impl ObservedNode {
    fn new(cache: &Cache, node: Node, limits: ScheduleLimits) -> Self {
        let id = NodeId { cache: cache.name.clone(), address: node.endpoint.to_string().into() };
        let (mut poller, sizing) =
            (Poller::new(Connector::new(node, Arc::default()), &cache.evidence), SharedSizing::default());
        poller.sizing_prober = SizingProber::for_command(sizing.clone(), limits);
        Self { id, poller, sizing, fault: None }
    }

    /// Returns if the node can give no curve, if its first poll fails, or after `OUTAGE_TIMEOUT`.
    async fn run_polls(&mut self) {
        // Each additional kind of command takes memory from a full cache.
        let plan =
            Plan { sizing_command_rate: Some(COMMAND_RATE), should_skip_extended_metrics: true, ..Plan::default() };
        let mut timer = tokio::time::interval(POLL_INTERVAL);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut answered_at: Option<Instant> = None;
        while self.sizing.lock().skip_reason.as_ref().is_none_or(|skip_reason| *skip_reason == SkipReason::Paused) {
            timer.tick().await;
            self.fault = self.poller.poll(&plan).await.err();
            if self.fault.is_none() && self.poller.sizing_prober.has_follow_ups() {
                self.fault = self.poller.poll(&plan).await.err();
            }
            if self.fault.is_none() {
                answered_at = Some(Instant::now());
            } else if answered_at.is_none_or(|time| time.elapsed() > OUTAGE_TIMEOUT) {
                return;
            }
        }
    }
}
