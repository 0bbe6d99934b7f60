//! `cachewarden switch` and `switches`.

use std::io::Write;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{
    ExpiryResponse, MutationFlags, OutputFlags, encode_url_component, format_api_duration, format_remaining_time,
    print_line, send_command,
};
use crate::cli::table;
use crate::config::DurationSetting;
use crate::model::protection;

const DEFAULT_DURATION: &str = "24h";

#[derive(Serialize)]
struct SwitchRequest {
    /// Unparsed, so that no number is rounded.
    value: Box<RawValue>,
    duration: String,
    extend_only: bool,
    reason: Option<String>,
}

#[derive(clap::Args)]
pub struct SwitchCommand {
    /// The switch's name
    name: String,
    /// JSON, such as 5 or false; any other value is a string
    #[arg(required_unless_present = "unset", allow_negative_numbers = true)]
    value: Option<String>,
    /// Revert the switch to its rule's value or its default
    #[arg(long, conflicts_with_all = ["value", "duration"])]
    unset: bool,
    /// The value's duration [default: 24h, or until the current manual value expires if that is later]
    #[arg(long = "for", value_name = "TIME")]
    duration: Option<DurationSetting>,
    #[command(flatten)]
    flags: MutationFlags,
}

impl SwitchCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let (api, path) = (self.flags.daemon.connect()?, format!("switches/{}", encode_url_component(&self.name)));
        let Some(text) = self.value else {
            self.flags.send_delete(&api, &path).await?;
            return print_line(format!("Unset {}.", self.name));
        };
        let value = RawValue::from_string(text.clone()).or_else(|_| to_raw_value(&text))?;
        let duration = self.duration.map_or_else(|| DEFAULT_DURATION.to_owned(), format_api_duration);
        let body = SwitchRequest { value, duration, extend_only: self.duration.is_none(), reason: self.flags.reason };
        let ExpiryResponse { expires_at } =
            send_command(&api, api.build_request(Method::PUT, &path).json(&body)).await?;
        print_line(format!("Set {} to {} for {}.", self.name, body.value, format_remaining_time(expires_at)))
    }
}

#[derive(clap::Args)]
pub struct ListCommand {
    #[command(flatten)]
    flags: OutputFlags,
}

#[derive(Serialize, Deserialize)]
struct SwitchListResponse {
    switches: Vec<protection::Switch>,
}

impl ListCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let to_row = |switch: protection::Switch| {
            let remaining_time = switch.expires_at.map(format_remaining_time).unwrap_or_default();
            let origin = if switch.set_by == "hand" { "manual".to_owned() } else { switch.set_by };
            [switch.name, switch.value.to_string(), origin, remaining_time, switch.reason]
        };
        let write_table = |output: &mut _, SwitchListResponse { switches }| match switches.is_empty() {
            true => Write::write_all(output, b"No switch has a value.\n"),
            false => table::write_table(
                output,
                ["NAME", "VALUE", "ORIGIN", ">EXPIRES IN", "REASON"],
                switches.into_iter().map(to_row),
            ),
        };
        self.flags.fetch_and_print("switches", write_table).await
    }
}
