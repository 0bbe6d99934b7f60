//! `cachewarden accept`.

use std::io::{self, Write};

use reqwest::Method;

use super::{Attribution, encode_path_segment};
use crate::cli::client::DaemonFlags;
use crate::cli::protection::send_command;
use crate::dispatch::IncidentView;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cachewarden accept 8d41c07be2aa --note \"search now bypasses the cache\"")]
pub struct Accept {
    /// The incident's id, from the alert or from `cachewarden incidents`
    #[arg(value_name = "INCIDENT")]
    incident_id: String,
    #[command(flatten)]
    attribution: Attribution,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Accept {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let path = format!("incidents/{}/accept", encode_path_segment(&self.incident_id));
        let IncidentView { incident, .. } =
            send_command(&api, api.build_request(Method::POST, &path).json(&self.attribution)).await?;
        let (headline, id) = (incident.format_headline(), &incident.id);
        Ok(writeln!(io::stdout(), "Accepted: {headline} ({id}). Its current level is now the baseline.")?)
    }
}
