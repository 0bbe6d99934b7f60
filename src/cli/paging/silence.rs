//! `cachewarden silence`, `silences` and `unsilence`.

use std::io::{self, Write};

use clap::ArgGroup;
use reqwest::Method;
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};

use super::{Attribution, encode_path_segment, format_local_time};
use crate::cli::client::DaemonFlags;
use crate::cli::protection::send_command;
use crate::cli::table;
use crate::dispatch::{Silence, SilenceRequest};
use crate::model::Kind;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("scope").required(true).multiple(true).args(["incident", "cache", "label", "kind", "prefix", "all"])))]
pub struct AddSilence {
    /// Only the incident with this id
    #[arg(value_name = "ID")]
    incident: Option<String>,
    /// Incidents on this cache; may be repeated
    #[arg(long, value_name = "NAME")]
    cache: Vec<String>,
    /// Incidents on caches with this label; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// Incidents of this kind; may be repeated
    #[arg(long, value_parser = parse_kind)]
    kind: Vec<Kind>,
    /// Incidents attributed to this key prefix, such as 'product:*'; may be repeated
    #[arg(long)]
    prefix: Vec<String>,
    /// Every incident
    #[arg(long)]
    all: bool,
    /// The duration, such as 2h [default: until recovery]
    #[arg(long = "for", value_name = "TIME")]
    duration: Option<String>,
    #[command(flatten)]
    attribution: Attribution,
    #[command(flatten)]
    daemon: DaemonFlags,
}

#[derive(clap::Args)]
pub struct ListSilences {
    #[command(flatten)]
    daemon: DaemonFlags,
}

#[derive(clap::Args)]
pub struct RemoveSilence {
    /// The silence's id, from `cachewarden silences`
    id: String,
    #[command(flatten)]
    daemon: DaemonFlags,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("expected NAME=VALUE")
}

/// Uses serde, whose error lists the valid kinds.
fn parse_kind(text: &str) -> Result<Kind, serde::de::value::Error> {
    Kind::deserialize(text.into_deserializer())
}

impl AddSilence {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { incident, cache: caches, label, kind: kinds, prefix: prefixes, all, duration, attribution, daemon } =
            self;
        let (labels, Attribution { by, note }) = (label.into_iter().collect(), attribution);
        let (api, request) =
            (daemon.connect()?, SilenceRequest { incident, caches, labels, kinds, prefixes, all, duration, by, note });
        let silence: Silence = send_command(&api, api.build_request(Method::POST, "silences").json(&request)).await?;
        let (scope, until) = (format_scope(&silence), format_end_time(&silence));
        Ok(writeln!(io::stdout(), "Silenced {scope} until {until}. To end it: cachewarden unsilence {}", silence.id)?)
    }
}

impl ListSilences {
    pub async fn run(self) -> anyhow::Result<()> {
        #[derive(Deserialize)]
        struct SilencesResponse {
            silences: Vec<Silence>,
        }
        let api = self.daemon.connect()?;
        let SilencesResponse { silences } = api.send_request(api.build_request(Method::GET, "silences")).await?;
        if silences.is_empty() {
            return Ok(writeln!(io::stdout(), "No silences.")?);
        }
        let rows = silences.into_iter().map(|silence| {
            [silence.id.clone(), format_scope(&silence), format_end_time(&silence), silence.by, silence.note]
        });
        Ok(table::write_table(&mut io::stdout(), ["ID", "SCOPE", "UNTIL", "BY", "NOTE"], rows)?)
    }
}

impl RemoveSilence {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        send_command::<IgnoredAny>(
            &api,
            api.build_request(Method::DELETE, &format!("silences/{}", encode_path_segment(&self.id))),
        )
        .await?;
        Ok(writeln!(io::stdout(), "Ended silence {}.", self.id)?)
    }
}

fn format_scope(silence: &Silence) -> String {
    let selector = &silence.selector;
    let parts: Vec<String> = (silence.incident.iter().map(|id| format!("incident {id}")))
        .chain(selector.caches.iter().map(|cache| format!("cache {cache}")))
        .chain(selector.labels.iter().map(|(name, value)| format!("{name}={value}")))
        .chain(selector.kinds.iter().map(|kind| format!("kind {}", kind.name())))
        .chain(silence.prefixes.iter().map(|prefix| format!("prefix {prefix}")))
        .collect();
    if parts.is_empty() { "everything".to_owned() } else { parts.join(", ") }
}

fn format_end_time(silence: &Silence) -> String {
    silence.ends_at.map_or("recovery".to_owned(), format_local_time)
}
