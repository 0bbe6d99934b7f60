//! `cachewarden ban`, `unban` and `bans`.

use std::io::Write;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    ExpiryResponse, MutationFlags, OutputFlags, encode_url_component, format_api_duration, format_origin,
    format_remaining_time, print_line, send_command,
};
use crate::cli::table;
use crate::config::DurationSetting;
use crate::model::protection::{self, IpNetwork};
use crate::model::text;
use crate::protection::policy::describe_network;

const BATCH_SIZE: usize = 10_000;
const DEFAULT_DURATION: &str = "1h";
const MAX_LISTED_ADDRESSES: usize = 10;

#[derive(clap::Args)]
pub struct BanCommand {
    /// An address or a CIDR range. An IPv6 address is widened to its /64
    #[arg(value_name = "ADDRESS", required = true, value_parser = IpNetwork::parse_ban_target)]
    addresses: Vec<IpNetwork>,
    /// The ban's duration [default: 1h, or until an existing ban expires if that is later]
    #[arg(long = "for", value_name = "TIME")]
    duration: Option<DurationSetting>,
    #[command(flatten)]
    flags: MutationFlags,
}

impl BanCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.flags.daemon.connect()?;
        let duration = self.duration.map_or_else(|| DEFAULT_DURATION.to_owned(), format_api_duration);
        let (extend_only, reason) = (self.duration.is_none(), &self.flags.reason);
        for batch in self.addresses.chunks(BATCH_SIZE) {
            let to_json = |address| json!({ "address": address, "duration": duration, "extend_only": extend_only, "reason": reason });
            let request = api.build_request(Method::POST, "bans").json(&batch.iter().map(to_json).collect::<Vec<_>>());
            let ExpiryResponse { expires_at } = send_command(&api, request).await?;
            let subject = match batch {
                [address] => describe_network(*address),
                _ if batch.len() > MAX_LISTED_ADDRESSES => {
                    format!("{} addresses or ranges", text::format_number(batch.len() as f64))
                }
                _ => text::format_list(&batch.iter().copied().map(describe_network).collect::<Vec<_>>(), "and"),
            };
            let at_least = if extend_only && batch.len() > 1 { "at least " } else { "" };
            print_line(format!("Banned {subject} for {at_least}{}.", format_remaining_time(expires_at)))?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct UnbanCommand {
    /// An address or a range, as `cachewarden bans` shows it
    #[arg(value_name = "ADDRESS", required = true, value_parser = IpNetwork::parse_ban_target)]
    addresses: Vec<IpNetwork>,
    #[command(flatten)]
    flags: MutationFlags,
}

#[derive(Deserialize)]
struct UnbanBatchResponse {
    unbanned: Vec<RemovedBan>,
    errors: Vec<String>,
}

#[derive(Deserialize)]
struct RemovedBan {
    address: IpNetwork,
    still_banned_by: Option<IpNetwork>,
}

impl UnbanCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let (api, mut lines, mut errors) = (self.flags.daemon.connect()?, Vec::new(), Vec::new());
        for batch in self.addresses.chunks(BATCH_SIZE) {
            let body = json!({ "addresses": batch, "reason": self.flags.reason });
            let response: UnbanBatchResponse =
                send_command(&api, api.build_request(Method::POST, "unbans").json(&body)).await?;
            for RemovedBan { address, still_banned_by } in response.unbanned {
                let suffix = still_banned_by.map(|range| format!(", but the ban on {range} still covers it"));
                writeln!(lines, "Unbanned {address}{}.", suffix.unwrap_or_default())?;
            }
            errors.extend(response.errors);
        }
        // Printed last, so that a closed pipe cannot skip a batch.
        let write_result = std::io::stdout().write_all(&lines);
        anyhow::ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(write_result?)
    }
}

#[derive(clap::Args)]
pub struct ListCommand {
    /// Only the bans that cover this address, or whose reason contains these terms
    search: Option<String>,
    #[command(flatten)]
    flags: OutputFlags,
}

#[derive(Serialize, Deserialize)]
struct BanListResponse {
    bans: Vec<protection::Ban>,
}

impl ListCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let to_row = |ban: protection::Ban| {
            let state = if ban.enforced { "enforced" } else { "proposed" };
            [
                ban.address.to_string(),
                state.to_owned(),
                format_origin(ban.incident.is_some()),
                format_remaining_time(ban.expires_at),
                ban.reason,
            ]
        };
        let write_table = |output: &mut _, BanListResponse { bans }| match bans.is_empty() {
            true => Write::write_all(output, b"No bans.\n"),
            false => table::write_table(
                output,
                ["ADDRESS", "STATE", "ORIGIN", ">EXPIRES IN", "REASON"],
                bans.into_iter().map(to_row),
            ),
        };
        self.flags
            .fetch_and_print(
                &format!("bans?search={}", encode_url_component(&self.search.unwrap_or_default())),
                write_table,
            )
            .await
    }
}
