//! `cachewarden ack`.

use std::io::{self, Write};

use reqwest::Method;

use super::{Attribution, encode_path_segment, incidents};
use crate::cli::client::DaemonFlags;
use crate::cli::protection::send_command;
use crate::dispatch::IncidentView;

#[derive(clap::Args)]
pub struct Ack {
    /// The incident's id, from the alert or from `cachewarden incidents`
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// Every open incident that has paged
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// Remove the acknowledgement
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    attribution: Attribution,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Ack {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        if self.all {
            let is_selected =
                |view: &IncidentView| view.incident.severity.is_paging() && view.acknowledged.is_some() == self.undo;
            self.ids = incidents::fetch_incidents(&api, &[("state", "open")])
                .await?
                .into_iter()
                .filter(is_selected)
                .map(|view| view.incident.id.clone())
                .collect();
        }
        if self.ids.is_empty() {
            writeln!(io::stdout(), "No open incident matches.")?;
        }
        let (method, status) =
            if self.undo { (Method::DELETE, "No longer acknowledged") } else { (Method::POST, "Acknowledged") };
        let mut failures = Vec::new();
        for id in &self.ids {
            let request = api
                .build_request(method.clone(), &format!("incidents/{}/ack", encode_path_segment(id)))
                .json(&self.attribution);
            match send_command::<IncidentView>(&api, request).await {
                Ok(view) => writeln!(io::stdout(), "{status}: {} ({id}).", view.incident.format_headline())?,
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        failures.dedup();
        anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    }
}
