//! Status, reload, doctor and completions.

mod completions;
mod doctor;
mod reload;
mod status;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the open incidents and the caches, sorted by severity
    Status(status::Status),
    /// Reload the daemon's settings, and report the result
    Reload(reload::Reload),
    /// Check a Redis's permissions and configuration, and print the ACL for the daemon
    Doctor(doctor::Doctor),
    /// Print a shell completion script
    Completions(completions::Completions),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Status(command) => command.run().await,
            Self::Reload(command) => command.run().await,
            Self::Doctor(command) => command.run().await,
            Self::Completions(command) => command.run(),
        }
    }
}
