//! The benchmark's command line.

use std::path::PathBuf;
use std::str::FromStr;

use strum::VariantArray;

use crate::IncidentKind;

pub const USAGE: &str = "usage: detection [--first-seed N] [--caches N] [--days DAYS] [--incidents N] [--kind KIND] [--threads N]
       detection --seed N [--days DAYS | --kind KIND]
       detection --trace PATH [--rate READS_PER_SECOND] [--ttl SECONDS] [--start SECONDS] [--seconds SECONDS] [--flood] [--seed N]";

/// `docs/detection-benchmark.md` describes each option.
#[derive(Debug, Default)]
pub struct Options {
    pub first_seed: u64,
    pub seed: Option<u64>,
    pub cache_count: Option<u64>,
    pub days: f64,
    pub incident_count: u64,
    pub kind: Option<IncidentKind>,
    pub thread_count: usize,
    pub trace: Option<PathBuf>,
    pub rate: Option<f64>,
    pub ttl: f64,
    pub start: f64,
    pub seconds: Option<f64>,
    pub has_flood: bool,
}

impl Options {
    /// `arguments` excludes the program's name.
    pub fn from_arguments(arguments: impl IntoIterator<Item = String>) -> Result<Self, String> {
        let mut options = Self {
            first_seed: 4_000_000,
            days: 8.0,
            incident_count: 50 * IncidentKind::VARIANTS.len() as u64,
            thread_count: 1,
            ..Self::default()
        };
        // Cargo appends `--bench`.
        let mut arguments = arguments.into_iter().filter(|argument| argument != "--bench");
        while let Some(name) = arguments.next() {
            let mut take_value = || arguments.next().ok_or(format!("{name} requires a value"));
            let parse_count = |value: String| parse_value(&name, &value, "an integer of 0 or more", |_: &u64| true);
            let parse_positive = |value: String| {
                parse_value(&name, &value, "a number above 0", |number: &f64| number.is_finite() && *number > 0.0)
            };
            let parse_seconds = |value: String| {
                parse_value(&name, &value, "0 or more seconds", |number: &f64| number.is_finite() && *number >= 0.0)
            };
            match name.as_str() {
                "--first-seed" => options.first_seed = parse_count(take_value()?)?,
                "--seed" => options.seed = Some(parse_count(take_value()?)?),
                "--caches" => options.cache_count = Some(parse_count(take_value()?)?),
                "--incidents" => options.incident_count = parse_count(take_value()?)?,
                "--days" => options.days = parse_positive(take_value()?)?,
                "--threads" => {
                    let is_valid = |count: &usize| (1..=1024).contains(count);
                    options.thread_count = parse_value(&name, &take_value()?, "an integer from 1 to 1024", is_valid)?;
                }
                "--kind" => {
                    let kinds: Vec<String> = IncidentKind::VARIANTS.iter().map(ToString::to_string).collect();
                    options.kind =
                        Some(parse_value(&name, &take_value()?, &format!("one of {}", kinds.join(", ")), |_| true)?);
                }
                "--trace" => options.trace = Some(take_value()?.into()),
                "--rate" => options.rate = Some(parse_positive(take_value()?)?),
                "--seconds" => options.seconds = Some(parse_positive(take_value()?)?),
                "--ttl" => options.ttl = parse_seconds(take_value()?)?,
                "--start" => options.start = parse_seconds(take_value()?)?,
                "--flood" => options.has_flood = true,
                _ => return Err(format!("unknown option {name}")),
            }
        }
        Ok(options)
    }
}

fn parse_value<T: FromStr>(
    name: &str,
    value: &str,
    expected: &str,
    is_valid: impl Fn(&T) -> bool,
) -> Result<T, String> {
    value.parse().ok().filter(is_valid).ok_or(format!("invalid {name}: expected {expected}, received {value:?}"))
}
