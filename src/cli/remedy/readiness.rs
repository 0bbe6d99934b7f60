//! `cachewarden readiness`.

use std::io::{self, Write};

use anyhow::ensure;
use reqwest::Method;

use crate::cli::client::DaemonFlags;
use crate::http::remedy::PeriodReadiness;
use crate::model::text;
use crate::remedy::readiness::{Readiness, Verdict};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cachewarden readiness sale --traffic 5")]
pub struct Flags {
    /// The name of an active or upcoming period
    period: String,
    /// Only this cache
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
    /// The expected traffic, as a multiple of the current traffic [default: 3]
    #[arg(long, value_name = "MULTIPLE")]
    traffic: Option<f64>,
    /// Print JSON, as the API does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let api = self.daemon.connect()?;
        let query = (("period", &self.period), ("cache", &self.cache), ("traffic", self.traffic));
        let response: PeriodReadiness =
            api.send_request(api.build_request(Method::GET, "readiness").query(&query)).await?;
        let mut output = io::stdout().lock();
        if self.json {
            writeln!(output, "{}", serde_json::to_string_pretty(&response)?)?
        } else {
            print_readiness(&mut output, &response)?
        }
        let list_checks = || response.caches.iter().flat_map(|cache| &cache.checks);
        ensure!(list_checks().all(|check| check.verdict != Verdict::AtRisk), "not ready for {}", self.period);
        ensure!(
            list_checks().all(|check| check.verdict == Verdict::Ready),
            "not known to be ready for {}",
            self.period
        );
        Ok(())
    }
}

fn print_readiness(output: &mut impl Write, response: &PeriodReadiness) -> io::Result<()> {
    writeln!(
        output,
        "{} runs from {} to {}.",
        response.period,
        response.start.truncate_to_seconds(),
        response.end.truncate_to_seconds()
    )?;
    for Readiness { cache, checks } in &response.caches {
        writeln!(output, "\n{cache}")?;
        for check in checks {
            let verdict = match check.verdict {
                Verdict::Ready => "ready",
                Verdict::AtRisk => "AT RISK",
                Verdict::Unknown => "unknown",
            };
            writeln!(output, "  {verdict:7}  {:8}  {}", check.topic, text::sanitize_line(&check.finding, 1000))?;
            check.command.iter().try_for_each(|command| writeln!(output, "{:21}$ {command}", ""))?;
        }
    }
    Ok(())
}
