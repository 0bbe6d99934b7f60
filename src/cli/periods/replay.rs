//! `cachewarden replay`.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantArray;

use crate::cli::ConfigFlag;
use crate::config::{Settings, SettingsError, SettingsSources};
use crate::engine::series::SeriesIdentity;
use crate::model::{DateOrder, Incident, Signal, Zone, text};
use crate::replay::chart::Chart;
use crate::replay::table::{DecimalSeparator, TableFormat};
use crate::replay::{self, recording};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct ReplayArgs {
    /// A CSV file of times and values
    #[arg(long, value_name = "FILE", group = "input")]
    series: Option<PathBuf>,
    /// A file written by `run --record`. With --config, those periods and thresholds replace the recorded ones
    #[arg(long, value_name = "FILE", group = "input", conflicts_with = "SeriesFlags")]
    recording: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFlag,
    /// Include the incidents of severity `watch`
    #[arg(long)]
    all: bool,
    /// Print every incident as a line of JSON, including those of severity `watch`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    series_flags: SeriesFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Series options")]
struct SeriesFlags {
    /// The column of the values, by name or number
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Write a chart of the series, its baseline bounds and its incidents to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Apply this cache's periods and thresholds [default: the only cache, if the settings have one]
    #[arg(long, value_name = "NAME")]
    cache: Option<String>,
    /// Apply this signal's thresholds [default: reads]
    #[arg(long, value_name = "NAME", value_parser = create_signal_parser())]
    signal: Option<Signal>,
    /// How to parse 01/02/2026, when the file is ambiguous
    #[arg(long, value_name = "ORDER", value_parser = create_choice_parser(["day-first", "month-first"], [DateOrder::DayFirst, DateOrder::MonthFirst]))]
    dates: Option<DateOrder>,
    /// How to parse 1.234 and 1,234, when the file is ambiguous
    #[arg(long, value_name = "MARK", value_parser = create_choice_parser(["point", "comma"], [DecimalSeparator::Point, DecimalSeparator::Comma]))]
    decimal: Option<DecimalSeparator>,
}

fn create_signal_parser() -> impl TypedValueParser<Value = Signal> {
    PossibleValuesParser::new(Signal::VARIANTS.iter().map(|signal| signal.name()))
        .try_map(|name| name.parse::<Signal>())
}

fn create_choice_parser<T: Copy + Send + Sync + 'static>(
    names: [&'static str; 2],
    values: [T; 2],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names).map(move |name| values[usize::from(name == names[1])])
}

/// The incidents, the time zone in which to display them, and a summary of the input.
type ReplayReport = (Vec<Incident>, Zone, String);

impl ReplayArgs {
    pub fn run(self) -> anyhow::Result<()> {
        // A replay stores no state, so it must not require a home directory.
        let settings = SettingsSources { state_dir: Some(PathBuf::new()), ..self.config.to_sources() }.load()?;
        let (incidents, zone, input_summary) = match (&self.series, &self.recording) {
            (Some(path), _) => self.series_flags.replay_series(path, settings)?,
            (None, path) => {
                self.replay_recording(path.as_ref().context("expected --series or --recording")?, settings)?
            }
        };
        let mut output = BufWriter::new(std::io::stdout().lock());
        if self.json {
            incidents.iter().try_for_each(|incident| writeln!(output, "{}", serde_json::json!(incident)))?;
        } else {
            self.write_report(&mut output, &incidents, &zone, &input_summary)?;
        }
        Ok(output.flush()?)
    }

    fn replay_recording(&self, path: &Path, settings: Settings) -> anyhow::Result<ReplayReport> {
        let result = recording::replay_recording(path, self.config.config.is_some().then_some(settings.rules))?;
        if result.dropped_count > 0 {
            eprintln!(
                "warning: {} inputs were dropped while recording, so the live run may have differed",
                result.dropped_count
            );
        }
        if result.is_truncated {
            eprintln!("warning: the recording is truncated, and was replayed up to its last complete entry");
        }
        Ok((result.incidents, result.zone, format!("{} inputs", text::format_number(result.input_count as f64))))
    }

    fn write_report(
        &self,
        output: &mut impl Write,
        incidents: &[Incident],
        zone: &Zone,
        input_summary: &str,
    ) -> std::io::Result<()> {
        let listed_incidents: Vec<_> =
            incidents.iter().filter(|incident| self.all || incident.severity.is_paging()).collect();
        for incident in &listed_incidents {
            let start_time = zone.format(incident.started_at, "%a %Y-%m-%d %H:%M:%S %Z");
            let duration =
                incident.resolved_at.map(|end| text::format_duration(end.seconds_since(incident.started_at)));
            let duration =
                duration.map_or_else(|| "open at the end".to_owned(), |duration| format!("open for {duration}"));
            let headline =
                if self.series.is_some() { String::new() } else { format!("{}, ", incident.format_headline()) };
            // The first output line already includes the resolution and the duration.
            let recovered = incident.summary.split_once(" Earlier: ").filter(|(end, _)| end.starts_with("Recovered"));
            let summary = text::sanitize_line(recovered.map_or(&incident.summary, |(_, earlier)| earlier), 2000);
            writeln!(output, "{start_time}  {headline}{}, {duration}\n  {summary}", incident.severity.name())?;
        }
        if !listed_incidents.is_empty() {
            writeln!(output)?;
        }
        let paged_count = incidents.iter().filter(|incident| incident.severity.is_paging()).count();
        writeln!(
            output,
            "{paged_count} would have paged ({} more at severity watch), in {input_summary}.",
            incidents.len() - paged_count
        )
    }
}

impl SeriesFlags {
    fn replay_series(&self, path: &Path, settings: Settings) -> anyhow::Result<ReplayReport> {
        let (zone, cache) = (settings.rules.zone.clone(), self.resolve_cache_name(&settings)?);
        let format = TableFormat {
            column: self.column.clone(),
            date_order: self.dates,
            decimal: self.decimal,
            zone: zone.clone(),
        };
        let table = replay::table::read_table(path, &format)?;
        if table.conflict_count > 0 {
            eprintln!(
                "warning: {} row(s) repeat a time with another value; the last row is used",
                table.conflict_count
            );
        }
        let span = table.points[0].0..table.points[table.points.len() - 1].0;
        let subject = SeriesIdentity { name: table.name.clone(), cache, signal: self.signal.unwrap_or(Signal::Reads) };
        let (mut chart, mut is_evaluated) = (self.svg.as_ref().map(|_| Chart::new(span.clone())), false);
        let incidents = replay::replay_series(&table.points, subject, settings.rules, |time, value, bounds| {
            is_evaluated |= bounds.is_some();
            chart.iter_mut().for_each(|chart| chart.add_point(time, value, bounds));
        });
        if !is_evaluated {
            eprintln!("warning: the series ends before its baseline has warmed up, so no value was evaluated");
        }
        if let Some((chart, path)) = chart.zip(self.svg.as_ref()) {
            let svg = chart.render_svg(&table.name, &incidents, &zone)?;
            std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let [first, last] = [span.start, span.end].map(|time| zone.format(time, "%Y-%m-%d %H:%M %Z"));
        let mut input_summary = format!(
            "{} values of `{}` from {first} to {last}",
            text::format_number(table.points.len() as f64),
            table.name
        );
        if table.missing_value_count > 0 {
            input_summary +=
                &format!("; {} row(s) had no value", text::format_number(table.missing_value_count as f64));
        }
        Ok((incidents, zone, input_summary))
    }

    fn resolve_cache_name(&self, settings: &Settings) -> Result<String, SettingsError> {
        match (&self.cache, &settings.caches[..]) {
            (Some(name), caches @ [_, ..]) if caches.iter().all(|cache| *cache.name != **name) => {
                Err(SettingsError(format!("--cache: the settings have no cache named `{name}`")))
            }
            (Some(name), _) => Ok(name.clone()),
            (None, [only]) => Ok(only.name.to_string()),
            (None, _) => Ok("series".to_owned()),
        }
    }
}
