//! `cachewarden incidents`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{encode_path_segment, format_local_time};
use crate::api_client::ApiClient;
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::dispatch::{DeliveryState, DeliveryView, IncidentView};
use crate::http::incidents::{MAX_RESOLVED_LIMIT, parse_since};
use crate::model::{Time, Zone, text};
use crate::{clock, postmortem};

const DEFAULT_RESOLVED_LIMIT: usize = 50;
const LINE_WIDTH: usize = 100;
const MAX_PARAGRAPH_LENGTH: usize = 4000;

#[derive(clap::Args)]
pub struct Incidents {
    /// Show this incident's details and timeline. A unique prefix of at least 4 characters is enough
    #[arg(value_name = "ID", conflicts_with_all = ["all", "since", "cache"], value_parser = super::parse_id)]
    id: Option<String>,
    /// Include the latest 50 resolved incidents
    #[arg(long)]
    all: bool,
    /// Include the incidents resolved since this time: a duration such as 2h, or a local time such as "2027-01-02 03:00"
    #[arg(long, value_name = "WHEN", value_parser = |input: &str| parse_since(input, clock::now().time, &Zone::from_system()))]
    since: Option<Time>,
    /// Only this cache's incidents
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
    /// Print JSON, as the API does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

pub async fn fetch_incidents(api: &ApiClient, query: &[(&str, &str)]) -> anyhow::Result<Vec<IncidentView>> {
    #[derive(Deserialize)]
    struct IncidentsResponse {
        incidents: Vec<IncidentView>,
        store_error: Option<String>,
    }
    let response: IncidentsResponse =
        api.send_request(api.build_request(Method::GET, "incidents").query(query)).await?;
    if let Some(error) = response.store_error {
        eprintln!("warning: stored incidents are not listed: {}", text::sanitize_line(&error, 500));
    }
    Ok(response.incidents)
}

pub async fn fetch_incident(api: &ApiClient, id: &str) -> anyhow::Result<IncidentView> {
    api.send_request(api.build_request(Method::GET, &format!("incidents/{}", encode_path_segment(id)))).await
}

/// Fails unless `cache` is monitored or has an incident, so that a misspelled name is not reported as healthy.
async fn validate_cache_name(api: &ApiClient, cache: &str) -> anyhow::Result<()> {
    if fetch_incidents(api, &[("cache", cache), ("limit", "1")]).await?.is_empty() {
        api.send_request::<IgnoredAny>(api.build_request(Method::GET, "caches").query(&[("cache", cache)])).await?;
    }
    Ok(())
}

impl Incidents {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let Some(id) = &self.id else { return self.print_list(&api).await };
        let (view, mut stdout) = (fetch_incident(&api, id).await?, io::stdout().lock());
        if self.json {
            return Ok(writeln!(stdout, "{}", serde_json::to_string_pretty(&view)?)?);
        }
        Ok(write_details(&mut stdout, &view)?)
    }

    async fn print_list(&self, api: &ApiClient) -> anyhow::Result<()> {
        let since = self.since.map(|since| since.to_string());
        let filters = [("cache", &self.cache), ("since", &since)].into_iter();
        let filters: Vec<_> = filters.filter_map(|(name, value)| Some((name, value.as_deref()?))).collect();
        let mut incidents = fetch_incidents(api, &[&filters[..], &[("state", "open")]].concat()).await?;
        let includes_resolved = self.all || since.is_some();
        if includes_resolved {
            let limit = if since.is_some() { MAX_RESOLVED_LIMIT } else { DEFAULT_RESOLVED_LIMIT };
            let limit_text = limit.to_string();
            let query = [&filters[..], &[("state", "resolved"), ("limit", limit_text.as_str())]].concat();
            let resolved = fetch_incidents(api, &query).await?;
            if resolved.len() == MAX_RESOLVED_LIMIT {
                eprintln!("warning: only the latest {MAX_RESOLVED_LIMIT} resolved incidents are listed");
            }
            incidents.retain(|open| resolved.iter().all(|view| view.incident.id != open.incident.id));
            incidents.extend(resolved);
            incidents.sort_by_key(|view| std::cmp::Reverse(view.incident.started_at));
        }
        if let Some(cache) = self.cache.as_ref().filter(|_| incidents.is_empty()) {
            validate_cache_name(api, cache).await?;
        }
        let mut stdout = io::stdout().lock();
        if self.json {
            return Ok(writeln!(
                stdout,
                "{}",
                serde_json::to_string_pretty(&BTreeMap::from([("incidents", incidents)]))?
            )?);
        }
        if incidents.is_empty() {
            return Ok(writeln!(stdout, "No {}incidents.", if includes_resolved { "" } else { "open " })?);
        }
        table::write_table(
            &mut stdout,
            ["ID", "STARTED", "SEVERITY", "INCIDENT", "STATE", "RECEIVERS"],
            incidents.iter().map(format_row),
        )?;
        let deliveries = incidents.iter().flat_map(|view| &view.deliveries);
        let errors: BTreeSet<_> =
            deliveries.filter_map(|delivery| Some((&delivery.receiver, delivery.error.as_ref()?))).collect();
        for (receiver, error) in errors {
            writeln!(stdout, "\n{receiver}: {}", text::sanitize_line(error, 500))?;
        }
        Ok(())
    }
}

fn write_details(output: &mut impl Write, view: &IncidentView) -> io::Result<()> {
    let incident = &view.incident;
    let mut fields = vec![
        ("Incident", format!("{} ({})", incident.format_headline(), incident.id)),
        ("State", format!("{}, {}", incident.severity.name(), format_state(view))),
        ("Started", format_local_time(incident.started_at)),
    ];
    fields.extend(incident.resolved_at.map(|time| ("Resolved", format_local_time(time))));
    fields.extend([("Nodes", incident.nodes.join(", ")), ("Summary", incident.summary.clone())]);
    fields.extend(incident.culprits.iter().map(|culprit| ("Culprit", postmortem::describe_culprit(culprit))));
    fields.extend(incident.actions.iter().map(|action| ("Action", action.clone())));
    fields.push(("Advice", incident.advice.clone()));
    fields.push(("Receivers", view.deliveries.iter().map(format_delivery).collect::<Vec<_>>().join(", ")));
    for (label, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        write_paragraph(output, &format!("{label:9}"), value)?;
    }
    let Some(timeline) = &view.timeline else { return Ok(()) };
    writeln!(output, "\nTimeline")?;
    let zone = Zone::from_system();
    for entry in &timeline.entries {
        write_paragraph(output, &format_local_time(entry.at), &postmortem::describe_entry(entry, &zone))?;
    }
    postmortem::list_timeline_caveats(timeline).iter().try_for_each(|caveat| writeln!(output, "{caveat}"))
}

/// Wraps `paragraph` in a column to the right of `label`.
fn write_paragraph(output: &mut impl Write, label: &str, paragraph: &str) -> io::Result<()> {
    let label_width = label.chars().count();
    let paragraph = text::sanitize_line(paragraph, MAX_PARAGRAPH_LENGTH);
    for (index, line) in text::wrap_lines(&paragraph, LINE_WIDTH.saturating_sub(label_width)).iter().enumerate() {
        writeln!(output, "{:label_width$}  {line}", if index == 0 { label } else { "" })?;
    }
    Ok(())
}

fn format_state(view: &IncidentView) -> String {
    match &view.acknowledged {
        _ if view.incident.resolved_at.is_some() => "resolved".to_owned(),
        _ if !view.silenced_by.is_empty() => "silenced".to_owned(),
        Some(acknowledgement) if acknowledgement.by.is_empty() => "acknowledged".to_owned(),
        Some(acknowledgement) => format!("acknowledged by {}", acknowledgement.by),
        None if view.flapping_as.is_some() => "flapping".to_owned(),
        None => "open".to_owned(),
    }
}

fn format_row(view: &IncidentView) -> [String; 6] {
    let incident = &view.incident;
    let deliveries = view.deliveries.iter().map(format_delivery).collect::<Vec<_>>().join(", ");
    [
        incident.id.clone(),
        format_local_time(incident.started_at),
        incident.severity.name().into(),
        incident.format_headline(),
        format_state(view),
        deliveries,
    ]
}

fn format_delivery(delivery: &DeliveryView) -> String {
    let state = match delivery.state {
        DeliveryState::Delivered => "",
        DeliveryState::Pending => " (pending)",
        DeliveryState::Refused => " (refused)",
        DeliveryState::Dropped => " (dropped)",
    };
    format!("{}{state}", delivery.receiver)
}
