//! `cachewarden page`: prints a sign-in link for the web UI.

use std::io::Write;

use super::client::DaemonFlags;
use crate::api_client::create_sign_in_link;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a sign-in link for the web UI
    #[command(after_help = "The link is a single-use credential, and expires after 15 minutes.\n\n\
        Example:\n  xdg-open \"$(cachewarden page)\"")]
    Page(DaemonFlags),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self::Page(daemon) = self;
        let link = create_sign_in_link(&daemon.connect()?).await?;
        Ok(writeln!(std::io::stdout(), "{link}")?)
    }
}
