//! `cachewarden status`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use reqwest::Method;

use crate::access_log::LogStatus;
use crate::api_client::ApiClient;
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::engine::view::EvidenceView;
use crate::http::fleet::{CacheView, Overview};
use crate::model::{Signal, text};
use crate::protect::{ProtectionStatus, RefusedPeer};

const EXAMPLES: &str = "Examples:
  cachewarden status
  cachewarden status --watch team=checkout
  cachewarden status --json | jq '.caches[].incidents[]'";

const DEFAULT_ROW_LIMIT: usize = 25;
const MAX_NAMES_PER_GROUP: usize = 3;
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// Only caches that match every term, by name, label=value, address, health or incident kind
    #[arg(value_name = "WORD")]
    search: Vec<String>,
    /// Only the first N caches by severity [default: 25, or all with --json]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print JSON, as the API does; with --watch, one line per refresh
    #[arg(long)]
    json: bool,
    /// Refresh every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

#[derive(serde::Serialize)]
struct Frame {
    #[serde(flatten)]
    overview: Overview,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unreadable_logs: Vec<LogStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    refused_peers: Vec<RefusedPeer>,
}

impl Status {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let first_frame = self.fetch_frame(&api).await?;
        if !self.watch {
            return Ok(io::stdout().write_all(first_frame.as_bytes())?);
        }
        // The progress bar redraws in place. If the terminal is too short, it keeps the first rows, the most severe.
        let screen = (io::stdout().is_terminal() && !self.json)
            .then(|| ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout()));
        let style = ProgressStyle::with_template("{msg}")?;
        screen.iter().for_each(|screen| screen.set_style(style.clone()));
        let mut frame = Ok(first_frame);
        loop {
            // On an error, such as a daemon restart, replaces the stale output with the error and keeps polling.
            match (&screen, frame) {
                (Some(screen), frame) => screen.set_message(frame.unwrap_or_else(|error| format!("error: {error}"))),
                (None, Ok(frame)) => writeln!(io::stdout(), "{}", if self.json { frame.trim_end() } else { &frame })?,
                (None, Err::<_, anyhow::Error>(error)) => eprintln!("error: {error}"),
            }
            tokio::time::sleep(REFRESH_INTERVAL).await;
            frame = self.fetch_frame(&api).await;
        }
    }

    async fn fetch_frame(&self, api: &ApiClient) -> anyhow::Result<String> {
        let request = api
            .build_request(Method::GET, "caches")
            .query(&[("search", self.search.join(" "))])
            .query(&[("limit", self.limit.or((!self.json).then_some(DEFAULT_ROW_LIMIT)))])
            .timeout(REQUEST_TIMEOUT);
        let overview: Overview = api.send_request(request).await?;
        let protection: ProtectionStatus =
            api.send_request(api.build_request(Method::GET, "protection").timeout(REQUEST_TIMEOUT)).await?;
        let mut unreadable_logs = protection.access_logs;
        unreadable_logs.retain(|log| log.error.is_some());
        let (frame, mut text) =
            (Frame { overview, unreadable_logs, refused_peers: protection.refused_peers }, Vec::new());
        match (self.json, self.watch) {
            (true, true) => serde_json::to_writer(&mut text, &frame)?,
            (true, false) => writeln!(text, "{}", serde_json::to_string_pretty(&frame)?)?,
            (false, _) => {
                print_overview(&mut text, &frame.overview)?;
                print_evidence(&mut text, &frame.overview.caches)?;
                print_unreadable_logs(&mut text, &frame.unreadable_logs)?;
                frame.refused_peers.iter().try_for_each(|peer| writeln!(text, "\n{peer}"))?;
            }
        }
        Ok(String::from_utf8(text)?)
    }
}

fn print_overview(output: &mut impl Write, overview: &Overview) -> io::Result<()> {
    let totals = &overview.totals;
    let format_count = |count: usize, noun| {
        format!("{} {noun}{}", text::format_number(count as f64), if count == 1 { "" } else { "s" })
    };
    let format_count_or_none =
        |count: usize| if count == 0 { "none".to_owned() } else { text::format_number(count as f64) };
    writeln!(
        output,
        "{}, {} unhealthy{}. {}, {} down.\n",
        format_count(totals.caches, "cache"),
        format_count_or_none(totals.unhealthy_caches),
        match totals.unknown_caches {
            0 => String::new(),
            count => format!(", {} unknown", text::format_number(count as f64)),
        },
        format_count(totals.nodes, "node"),
        format_count_or_none(totals.nodes_down)
    )?;
    for incident in overview.caches.iter().flat_map(|cache| &cache.incidents) {
        let age = text::format_duration(overview.time.seconds_since(incident.started_at).round().max(1.0));
        let headline = text::sanitize_line(&incident.format_headline(), 300);
        writeln!(output, "{} {headline}, for {age} ({})", incident.severity.name().to_uppercase(), incident.id)?;
        let advice = incident.severity.is_paging().then(|| format!("Advice: {}", incident.advice));
        for paragraph in [&incident.summary].into_iter().chain(&incident.actions).chain(&advice) {
            text::wrap_lines(&text::sanitize_line(paragraph, 2000), 78)
                .iter()
                .try_for_each(|line| writeln!(output, "  {line}"))?;
        }
        writeln!(output)?;
    }
    if overview.matching == 0 {
        return writeln!(output, "No cache matches.");
    }
    let headings = ["CACHE", "HEALTH", ">UP", ">READS", ">MISSES", ">NULLS", ">ROUND TRIP", ">CPU", ">MEMORY"];
    table::write_table(output, headings, overview.caches.iter().map(format_row))?;
    match overview.matching - overview.caches.len() {
        0 => Ok(()),
        omitted_count => {
            writeln!(
                output,
                "And {} of equal or lower severity. Increase --limit to list them.",
                format_count(omitted_count, "more cache")
            )
        }
    }
}

/// Prints each distinct evidence once. A cache is listed by its name if all its nodes agree, and otherwise by node.
fn print_evidence(output: &mut impl Write, caches: &[CacheView]) -> io::Result<()> {
    let mut groups: Vec<(&EvidenceView, Vec<&str>)> = Vec::new();
    for cache in caches {
        let mut entries: Vec<_> =
            cache.nodes.iter().filter_map(|node| Some((node.evidence.as_ref()?, &*node.address))).collect();
        if let [(first, _), ..] = entries[..]
            && entries.iter().all(|(evidence, _)| *evidence == first)
        {
            entries = vec![(first, &cache.name)];
        }
        for (evidence, name) in entries {
            match groups.iter_mut().find(|(other, _)| *other == evidence) {
                Some((_, names)) => names.push(name),
                None => groups.push((evidence, vec![name])),
            }
        }
    }
    for (evidence, names) in groups {
        let mut listed_names: Vec<String> = names.iter().take(MAX_NAMES_PER_GROUP).map(ToString::to_string).collect();
        listed_names
            .extend((names.len() > listed_names.len()).then(|| format!("{} more", names.len() - MAX_NAMES_PER_GROUP)));
        let heading = format!("Evidence for {}: {}.", text::format_list(&listed_names, "and"), evidence.description);
        writeln!(output, "\n{}", text::sanitize_line(&heading, 500))?;
        for blind_spot in &evidence.blind_spots {
            let lines = text::wrap_lines(&text::sanitize_line(&blind_spot.to_string(), 2000), 78);
            lines.iter().try_for_each(|line| writeln!(output, "  {line}"))?;
        }
    }
    Ok(())
}

fn print_unreadable_logs(output: &mut impl Write, logs: &[LogStatus]) -> io::Result<()> {
    for log in logs {
        let heading = format!("Access log {} of {} is unreadable, so bans may be missed:", log.path, log.cache);
        writeln!(output, "\n{}", text::sanitize_line(&heading, 500))?;
        for line in text::wrap_lines(&text::sanitize_line(log.error.as_deref().unwrap_or_default(), 500), 78) {
            writeln!(output, "  {line}")?;
        }
    }
    Ok(())
}

fn format_row(cache: &CacheView) -> [String; 9] {
    let format_signal = |signal: Signal| {
        cache.signals.get(&signal).map_or("-".into(), |value| signal.get_unit().format((*value).into()))
    };
    [
        cache.name.to_string(),
        <&str>::from(cache.health).to_owned(),
        format!("{}/{}", cache.nodes.len() - cache.count_down_nodes(), cache.nodes.len()),
        format_signal(Signal::Reads),
        format_signal(Signal::MissRatio),
        format_signal(Signal::NullRatio),
        format_signal(Signal::RoundTrip),
        format_signal(Signal::Cpu),
        format_signal(Signal::Memory),
    ]
}
