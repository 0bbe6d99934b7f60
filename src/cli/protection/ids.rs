//! `cachewarden ids`.

use std::io::Read;
use std::path::PathBuf;

use anyhow::Context;
use reqwest::Method;

use super::{encode_url_component, print_line};
use crate::cli::client::DaemonFlags;
use crate::model::text;
use crate::protect::IdListStatus;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replace the list of a whitelist that has `ids = "api"`
    Load {
        /// The whitelist's name
        whitelist: String,
        /// One id per line; `-` for standard input
        file: PathBuf,
        #[command(flatten)]
        daemon: DaemonFlags,
    },
    /// Add ids to a whitelist
    Add(IdArguments),
    /// Print ids with today's signature
    Sign(IdArguments),
}

#[derive(clap::Args)]
pub struct IdArguments {
    /// The whitelist's name
    whitelist: String,
    /// The ids, as they appear in requests
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Load { whitelist, file, daemon } => {
                let mut list = Vec::new();
                let read_result = match file.to_str() {
                    Some("-") => std::io::stdin().read_to_end(&mut list),
                    _ => std::fs::File::open(&file).and_then(|mut file| file.read_to_end(&mut list)),
                };
                read_result.with_context(|| format!("cannot read {}", file.display()))?;
                let api = daemon.connect()?;
                let request =
                    api.build_request(Method::PUT, &format!("ids/{}", encode_url_component(&whitelist))).body(list);
                let IdListStatus { ids, bytes, .. } = api.send_request(request).await?;
                print_line(format!(
                    "Loaded {} ids into {}.",
                    text::format_number(ids as f64),
                    text::format_bytes(bytes as f64)
                ))
            }
            Self::Add(IdArguments { whitelist, ids, daemon }) => {
                let api = daemon.connect()?;
                api.send_request::<()>(
                    api.build_request(Method::POST, &format!("reports/ids/{}", encode_url_component(&whitelist)))
                        .json(&ids),
                )
                .await?;
                print_line(format!("Added {} id(s).", text::format_number(ids.len() as f64)))
            }
            Self::Sign(IdArguments { whitelist, ids, daemon }) => {
                let api = daemon.connect()?;
                let request = api
                    .build_request(Method::POST, &format!("ids/{}/sign", encode_url_component(&whitelist)))
                    .json(&ids);
                api.send_request::<Vec<String>>(request).await?.into_iter().try_for_each(print_line)
            }
        }
    }
}
