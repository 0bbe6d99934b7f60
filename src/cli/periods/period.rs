//! `cachewarden period`.

use std::io::Write;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::Serialize;

use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::http::periods::{DeclaredPeriod, PeriodView, PeriodsResponse};
use crate::model::Zone;

const TIME_FORMAT: &str = "%a %Y-%m-%d %H:%M %Z";

#[derive(clap::Subcommand)]
pub enum PeriodCommand {
    /// Start a period that expires automatically, or update the one with this name
    Start(StartArgs),
    /// End a period early. For one from the settings, only the current occurrence ends
    End {
        /// The period's name, from `cachewarden period list`
        name: String,
        #[command(flatten)]
        daemon: DaemonFlags,
    },
    /// List the active and upcoming periods
    List {
        #[command(flatten)]
        daemon: DaemonFlags,
    },
}

#[derive(clap::Args, Serialize)]
#[command(group = clap::ArgGroup::new("length").required(true))]
pub struct StartArgs {
    /// The period's name
    name: String,
    /// The duration, such as 2h
    #[arg(long = "for", value_name = "DURATION", group = "length")]
    duration: Option<String>,
    /// The end time, such as 18:00 or "2026-11-12 00:00", in the daemon's time zone
    #[arg(long = "until", value_name = "TIME", group = "length")]
    end: Option<String>,
    /// The start time [default: now]
    #[arg(long = "from", value_name = "TIME")]
    start: Option<String>,
    /// Only for this cache; may be repeated
    #[arg(long = "cache", value_name = "NAME")]
    caches: Vec<String>,
    /// The watch threshold, as a multiple of the baseline's fluctuation [default: 10]
    #[arg(long, value_name = "MULTIPLE", value_parser = parse_finite_multiple)]
    watch: Option<f64>,
    /// The alert threshold, as a multiple of the baseline's fluctuation [default: 50]
    #[arg(long, value_name = "MULTIPLE", value_parser = parse_finite_multiple)]
    alert: Option<f64>,
    #[command(flatten)]
    #[serde(skip)]
    daemon: DaemonFlags,
}

/// JSON serializes infinity as `null`, which the API treats as absent.
fn parse_finite_multiple(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('x').parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

impl PeriodCommand {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut output = std::io::stdout();
        match self {
            Self::Start(start) => {
                let api = start.daemon.connect()?;
                let response: DeclaredPeriod =
                    api.send_request(api.build_request(Method::POST, "periods").json(&start)).await?;
                write_periods(&mut output, vec![response.period], &response.timezone)?;
            }
            Self::End { name, daemon } => {
                let (api, path) =
                    (daemon.connect()?, format!("periods/{}", utf8_percent_encode(&name, NON_ALPHANUMERIC)));
                api.send_request::<()>(api.build_request(Method::DELETE, &path)).await?;
                writeln!(output, "Ended {name}.")?;
            }
            Self::List { daemon } => {
                let api = daemon.connect()?;
                let response: PeriodsResponse = api.send_request(api.build_request(Method::GET, "periods")).await?;
                write_periods(&mut output, response.periods, &response.timezone)?;
            }
        }
        Ok(())
    }
}

fn write_periods(output: &mut impl Write, periods: Vec<PeriodView>, zone: &Zone) -> std::io::Result<()> {
    if periods.is_empty() {
        return writeln!(output, "No period is active or upcoming.");
    }
    let format_row = |period: PeriodView| {
        [
            period.name,
            if period.is_active { "active" } else { "upcoming" }.to_owned(),
            zone.format(period.start, TIME_FORMAT),
            zone.format(period.end, TIME_FORMAT),
            period.repeat.map_or("once", Into::into).to_owned(),
            if period.caches.is_empty() { "all".to_owned() } else { period.caches.join(", ") },
            format!("{}x", period.watch),
            format!("{}x", period.alert),
            period.source,
        ]
    };
    let headings = ["NAME", "STATE", "START", "END", "REPEAT", "CACHES", ">WATCH", ">ALERT", "SOURCE"];
    table::write_table(output, headings, periods.into_iter().map(format_row))
}
