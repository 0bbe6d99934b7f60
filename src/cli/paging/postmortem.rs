//! `cachewarden postmortem`.

use std::io::{self, Write};

use reqwest::Method;

use super::{encode_path_segment, incidents};
use crate::cli::client::DaemonFlags;

#[derive(clap::Args)]
pub struct Postmortem {
    /// The incident's id, from the alert or from `cachewarden incidents --all`. A unique prefix of at least 4 characters is enough
    #[arg(value_name = "ID", value_parser = super::parse_id)]
    id: String,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Postmortem {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        // This JSON request reports an unknown or ambiguous id with the daemon's error message.
        let id = incidents::fetch_incident(&api, &self.id).await?.incident.id.clone();
        let request = api.build_request(Method::GET, &format!("incidents/{}/postmortem", encode_path_segment(&id)));
        let report = request.send().await?.error_for_status()?.bytes().await?;
        Ok(io::stdout().write_all(&report)?)
    }
}
