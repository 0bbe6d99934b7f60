//! The flags that locate the running daemon's API.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::ConfigFlag;
use crate::api_client::ApiClient;
use crate::config::{SettingsError, SettingsSources};
use crate::store::state_directory::StateDirectory;

#[derive(clap::Args)]
#[command(next_help_heading = "Daemon connection")]
pub struct DaemonFlags {
    #[command(flatten)]
    pub config: ConfigFlag,
    /// The daemon's state directory, which contains its address and API token
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The URL of a remote daemon; set its API token in CACHEWARDEN_TOKEN
    #[arg(long, value_name = "URL", env = "CACHEWARDEN_URL")]
    daemon: Option<String>,
}

impl DaemonFlags {
    pub fn connect(&self) -> anyhow::Result<ApiClient> {
        let path = self.load_state_dir()?;
        let format_error = || format!("no daemon has run in {}: specify the daemon's --state-dir", path.display());
        self.connect_in(&path)?.with_context(format_error)
    }

    /// `None` if there is no `--daemon`, and no daemon has run in the state directory.
    pub fn connect_if_located(&self) -> anyhow::Result<Option<ApiClient>> {
        self.connect_in(&self.load_state_dir()?)
    }

    fn load_state_dir(&self) -> Result<PathBuf, SettingsError> {
        SettingsSources { state_dir: self.state_dir.clone(), ..self.config.to_sources() }.load_state_dir()
    }

    fn connect_in(&self, state_dir: &Path) -> anyhow::Result<Option<ApiClient>> {
        let state_directory = StateDirectory::new(state_dir);
        let url = match &self.daemon {
            Some(url) => Some(url.trim_end_matches('/').to_owned()),
            None => state_directory.read_daemon_url()?,
        };
        url.map(|url| ApiClient::new(url, &state_directory)).transpose()
    }
}
