//! `cachewarden measures`, `enforce`, `suspend`, `resume` and `audit`.

use std::io::{self, Write};

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    BufferedStdout, ExpiryResponse, MutationFlags, OutputFlags, encode_url_component, format_api_duration,
    format_origin, format_remaining_time, print_line, send_command,
};
use crate::cli::table;
use crate::config::DurationSetting;
use crate::model::protection::{AuditEntry, Mode};
use crate::model::text;
use crate::protect::ProtectionStatus;

#[derive(clap::Args)]
pub struct ListCommand {
    #[command(flatten)]
    flags: OutputFlags,
}

impl ListCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        self.flags.fetch_and_print("protection", write_status).await
    }
}

fn write_status(output: &mut BufferedStdout, status: ProtectionStatus) -> io::Result<()> {
    let format_count = |count: u64| text::format_number(count as f64);
    let mode = if status.mode == Mode::Enforce { "enforced" } else { "only proposed" };
    let (manual, automatic) = (format_count(status.manual_bans as u64), format_count(status.automatic_bans as u64));
    writeln!(output, "Automatic action is {mode}. Bans: {manual} manual, {automatic} automatic.")?;
    let mitigations = status.measures.into_iter().map(|item| {
        let remaining_time =
            item.override_expires_at.map(|expiry| format!(", expires in {}", format_remaining_time(expiry)));
        [item.name, <&str>::from(item.state).to_owned(), item.effect, item.reason + &remaining_time.unwrap_or_default()]
    });
    write_section(output, ["MEASURE", "STATE", "EFFECT", "REASON"], mitigations)?;
    let logs = status.access_logs.into_iter();
    let logs = logs.map(|item| {
        [
            item.path,
            item.cache,
            format_count(item.lines),
            format_count(item.unreadable),
            item.error.unwrap_or("ok".into()),
        ]
    });
    write_section(output, ["ACCESS LOG", "CACHE", ">LINES", ">UNREADABLE", "STATE"], logs)?;
    let lists = status.id_lists.into_iter().map(|item| {
        let state = item.error.map_or("ok".to_owned(), |error| format!("admits every id: {error}"));
        let modified_at = item.modified_at.map(String::from).unwrap_or_default();
        [item.name, format_count(item.ids), text::format_bytes(item.bytes as f64), modified_at, state]
    });
    write_section(output, ["WHITELIST", ">IDS", ">MEMORY", "LISTED", "STATE"], lists)?;
    let failures = status.outputs.into_iter().filter_map(|(name, error)| Some([name, error?]));
    let refused_peers = status.refused_peers.into_iter().map(|peer| {
        [peer.address.to_string(), format_count(peer.requests), peer.last_seen_at.to_string(), peer.reason]
    });
    write_section(output, ["REFUSED PEER", ">REQUESTS", "LAST SEEN", "REASON"], refused_peers)?;
    write_section(output, ["FAILED OUTPUT", "ERROR"], failures)
}

fn write_section<const N: usize>(
    output: &mut BufferedStdout,
    headers: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    writeln!(output)?;
    table::write_table(output, headers, rows)
}

#[derive(clap::Args)]
pub struct OverrideCommand {
    /// The measure's name, from `cachewarden measures`
    measure: String,
    /// The override's duration
    #[arg(long = "for", value_name = "TIME", default_value = "1h")]
    duration: DurationSetting,
    #[command(flatten)]
    flags: MutationFlags,
}

fn build_measure_path(measure: &str) -> String {
    format!("measures/{}", encode_url_component(measure))
}

impl OverrideCommand {
    pub async fn run(self, enforced: bool) -> anyhow::Result<()> {
        let api = self.flags.daemon.connect()?;
        let body = json!({ "enforced": enforced, "duration": format_api_duration(self.duration), "reason": self.flags.reason });
        let request = api.build_request(Method::PUT, &build_measure_path(&self.measure)).json(&body);
        let ExpiryResponse { expires_at } = send_command(&api, request).await?;
        print_line(format!(
            "{} {} for {}.",
            if enforced { "Enforced" } else { "Suspended" },
            self.measure,
            format_remaining_time(expires_at)
        ))
    }
}

#[derive(clap::Args)]
pub struct ResumeCommand {
    /// The measure's name, from `cachewarden measures`
    measure: String,
    #[command(flatten)]
    flags: MutationFlags,
}

impl ResumeCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        self.flags.send_delete(&self.flags.daemon.connect()?, &build_measure_path(&self.measure)).await?;
        print_line(format!("Resumed {}.", self.measure))
    }
}

#[derive(clap::Args)]
pub struct AuditCommand {
    /// Only the entries whose action, subject or reason contains these terms
    search: Option<String>,
    /// The number of latest entries to show
    #[arg(long, value_name = "N", default_value = "50")]
    limit: u32,
    #[command(flatten)]
    flags: OutputFlags,
}

#[derive(Serialize, Deserialize)]
struct AuditResponse {
    audit: Vec<AuditEntry>,
}

impl AuditCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let to_row = |entry: AuditEntry| {
            [
                entry.time.to_string(),
                format_origin(entry.automatic),
                format!("{} {}", entry.action, entry.subject),
                entry.reason,
            ]
        };
        let write_table = |output: &mut _, AuditResponse { audit }| {
            table::write_table(output, ["TIME", "ORIGIN", "ACTION", "REASON"], audit.into_iter().rev().map(to_row))
        };
        let search = self.search.unwrap_or_default();
        let path = format!("audit?limit={}&search={}", self.limit, encode_url_component(&search));
        self.flags.fetch_and_print(&path, write_table).await
    }
}
