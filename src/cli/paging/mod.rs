//! Acknowledgements, silences and deliveries.

mod accept;
mod ack;
mod incidents;
mod notify_test;
mod postmortem;
mod silence;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::model::{Time, Zone};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send a test notification to each receiver
    NotifyTest(notify_test::NotifyTest),
    /// List incidents and their deliveries, or show one with its timeline
    Incidents(incidents::Incidents),
    /// Print an incident's post-mortem, as Markdown
    Postmortem(postmortem::Postmortem),
    /// Acknowledge an incident, which ends its reminders and escalation
    Ack(ack::Ack),
    /// Resolve an incident by accepting its current level as the baseline
    Accept(accept::Accept),
    /// Suppress notifications for a duration, or until recovery
    Silence(silence::AddSilence),
    /// List the active silences
    Silences(silence::ListSilences),
    /// End a silence
    Unsilence(silence::RemoveSilence),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::NotifyTest(command) => command.run().await,
            Self::Incidents(command) => command.run().await,
            Self::Postmortem(command) => command.run().await,
            Self::Ack(command) => command.run().await,
            Self::Accept(command) => command.run().await,
            Self::Silence(command) => command.run().await,
            Self::Silences(command) => command.run().await,
            Self::Unsilence(command) => command.run().await,
        }
    }
}

/// The author and reason of an acknowledgement, acceptance or silence.
#[derive(clap::Args, serde::Serialize)]
struct Attribution {
    /// The author, shown to the other responders
    #[arg(
        long,
        value_name = "NAME",
        env = "USER",
        hide_env_values = true,
        default_value = "",
        hide_default_value = true
    )]
    by: String,
    /// The reason, or the action taken
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    note: String,
}

fn parse_id(input: &str) -> Result<String, &'static str> {
    Some(input.trim().to_owned()).filter(|id| !id.is_empty()).ok_or("expected an incident id")
}

fn encode_path_segment(id: &str) -> String {
    utf8_percent_encode(id.trim(), NON_ALPHANUMERIC).to_string()
}

fn format_local_time(time: Time) -> String {
    Zone::from_system().format(time, "%F %T %Z")
}
