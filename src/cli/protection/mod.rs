//! Bans, known ids, measures and switches.

mod bans;
mod ids;
mod mitigations;
mod switches;

use std::io::{self, Write};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::DaemonFlags;
use crate::api_client::ApiClient;
use crate::clock;
use crate::config::DurationSetting;
use crate::model::{Time, text};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Ban addresses or ranges at the gate
    Ban(bans::BanCommand),
    /// Remove bans
    Unban(bans::UnbanCommand),
    /// List or search the enforced and proposed bans
    Bans(bans::ListCommand),
    /// Load, add or sign a whitelist's ids
    #[command(subcommand)]
    Ids(ids::Command),
    /// Set a switch that applications read, or unset it
    Switch(switches::SwitchCommand),
    /// List the switches
    Switches(switches::ListCommand),
    /// List the measures (whitelists, limits and rules) and the state of the access logs
    Measures(mitigations::ListCommand),
    /// Enforce a whitelist, limit or rule temporarily, in any mode
    Enforce(mitigations::OverrideCommand),
    /// Suspend a whitelist, limit or rule temporarily
    Suspend(mitigations::OverrideCommand),
    /// Clear a measure's manual override, set by `enforce` or `suspend`
    Resume(mitigations::ResumeCommand),
    /// Show the audit log of automatic and manual actions
    Audit(mitigations::AuditCommand),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Ban(command) => command.run().await,
            Self::Unban(command) => command.run().await,
            Self::Bans(command) => command.run().await,
            Self::Ids(command) => command.run().await,
            Self::Switch(command) => command.run().await,
            Self::Switches(command) => command.run().await,
            Self::Measures(command) => command.run().await,
            Self::Enforce(command) => command.run(true).await,
            Self::Suspend(command) => command.run(false).await,
            Self::Resume(command) => command.run().await,
            Self::Audit(command) => command.run().await,
        }
    }
}

/// The flags of a command that modifies state.
#[derive(clap::Args)]
struct MutationFlags {
    /// The reason, for the audit log
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl MutationFlags {
    async fn send_delete(&self, api: &ApiClient, path: &str) -> anyhow::Result<Value> {
        send_command(api, api.build_request(Method::DELETE, path).query(&[("reason", &self.reason)])).await
    }
}

/// The flags of a read-only command.
#[derive(clap::Args)]
struct OutputFlags {
    /// Print JSON, as the API does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl OutputFlags {
    async fn fetch_and_print<T: Serialize + DeserializeOwned>(
        &self,
        path: &str,
        write_table: impl FnOnce(&mut BufferedStdout, T) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let response: T = api.send_request(api.build_request(Method::GET, path)).await?;
        let mut output = io::BufWriter::new(io::stdout().lock());
        if self.json {
            writeln!(output, "{}", serde_json::to_string_pretty(&response)?)?;
        } else {
            write_table(&mut output, response)?;
        }
        Ok(output.flush()?)
    }
}

type BufferedStdout = io::BufWriter<io::StdoutLock<'static>>;

/// Sends a request that changes state, and warns if the daemon could not store the change.
pub async fn send_command<T: DeserializeOwned>(api: &ApiClient, request: RequestBuilder) -> anyhow::Result<T> {
    let response: Value = api.send_request(request).await?;
    if let Some(error) = response["store_error"].as_str() {
        eprintln!("warning: the change is applied, but will not survive a restart because it was not stored: {error}");
    }
    Ok(serde_json::from_value(response)?)
}

/// The part of a response that has the resulting expiry.
#[derive(Deserialize)]
struct ExpiryResponse {
    expires_at: Time,
}

fn format_origin(is_automatic: bool) -> String {
    if is_automatic { "automatic" } else { "manual" }.to_owned()
}

fn print_line(line: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn encode_url_component(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

fn format_api_duration(span: DurationSetting) -> String {
    humantime::format_duration(span.0).to_string()
}

fn format_remaining_time(expiry: Time) -> String {
    text::format_duration(expiry.seconds_since(clock::now().time).max(0.0).round())
}
