//! `cachewarden baselines`.

use std::io::{BufWriter, Write};

use reqwest::Method;

use crate::api_client::ApiClient;
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::engine::learning::{NodeBaselines, SignalBaseline};
use crate::http;
use crate::model::{Signal, text};

#[derive(clap::Args)]
pub struct BaselinesArgs {
    /// Only this cache
    cache: Option<String>,
    #[command(flatten)]
    daemon: DaemonFlags,
}

pub async fn fetch_baselines(api: &ApiClient, cache: Option<&str>) -> anyhow::Result<Vec<NodeBaselines>> {
    let response: http::baselines::BaselinesResponse =
        api.send_request(api.build_request(Method::GET, "baselines").query(&[("cache", cache)])).await?;
    Ok(response.nodes)
}

impl BaselinesArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let nodes = fetch_baselines(&self.daemon.connect()?, self.cache.as_deref()).await?;
        let mut output = BufWriter::new(std::io::stdout().lock());
        for (index, node) in nodes.iter().enumerate() {
            let period = node.period.as_ref().map(|name| format!(", during {name}")).unwrap_or_default();
            writeln!(output, "{}{}, node {}{period}", if index > 0 { "\n" } else { "" }, node.cache, node.node)?;
            let headings = [
                "SIGNAL",
                ">CURRENT",
                ">BASELINE",
                ">FLUCTUATION",
                "SET BY",
                ">WATCH FROM",
                ">ALERT OVER",
                "MIN HARM",
                ">DAYS",
            ];
            table::write_table(&mut output, headings, node.signals.iter().map(format_row))?;
        }
        Ok(output.flush()?)
    }
}

fn format_row(signal: &SignalBaseline) -> [String; 9] {
    let format_value =
        |value: Option<f64>| value.map_or_else(|| "-".to_owned(), |value| signal.name.get_unit().format(value));
    let compute_threshold = |multiple: f64| {
        signal.harm.and(signal.usual).zip(signal.fluctuation).map(|(usual, fluctuation)| usual + multiple * fluctuation)
    };
    [
        signal.name.name().to_owned(),
        format_value(signal.value),
        format_value(signal.usual),
        format_value(signal.fluctuation),
        signal.components.map_or("warming up", |grounds| grounds.get_largest_name()).to_owned(),
        format_value(compute_threshold(signal.watch)),
        format_value(compute_threshold(signal.alert)),
        signal.harm.map_or_else(|| "-".to_owned(), |min_harm| format_harm(signal.name, min_harm)),
        signal.days.to_string(),
    ]
}

fn format_harm(signal: Signal, min_harm: f64) -> String {
    match signal {
        Signal::MissRatio | Signal::NullRatio | Signal::Errors => format!("{}/s extra", text::format_number(min_harm)),
        Signal::ExecutionTime => format!("{} extra execution time", text::format_percent(min_harm)),
        Signal::Clients => format!("{} of the limit", text::format_percent(min_harm)),
        _ => signal.get_unit().format(min_harm),
    }
}
