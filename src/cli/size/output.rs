//! Prints sizing reports to a terminal.

use std::io::{self, Write};

use cachewarden_sizing::{CurvePoint, SizingReport, TtlPoint, format_ratio};

use crate::cli::table;
use crate::model::text;

const TEXT_WIDTH: usize = 118;
const BAR_WIDTH: f64 = 40.0;

pub fn print_reports(output: &mut impl Write, reports: &[SizingReport]) -> io::Result<()> {
    for cache_reports in reports.chunk_by(|left, right| left.cache == right.cache) {
        cache_reports.iter().try_for_each(|report| print_report(output, report))?;
        if let Some(total) = describe_total(cache_reports).filter(|_| cache_reports.len() > 1) {
            print_paragraph(output, &total)?;
        }
    }
    Ok(())
}

fn print_paragraph(output: &mut impl Write, paragraph: &str) -> io::Result<()> {
    writeln!(output, "{}\n", text::wrap_lines(&text::sanitize_line(paragraph, 2000), TEXT_WIDTH).join("\n"))
}

fn print_report(output: &mut impl Write, report: &SizingReport) -> io::Result<()> {
    let title =
        if report.cache == report.node { report.node.clone() } else { format!("{} ({})", report.node, report.cache) };
    let Some(read_rate) = report.reads_per_second.filter(|_| !report.curve.is_empty()) else {
        return print_paragraph(output, &format!("{title}: {}", report.summary));
    };
    let duration = text::format_duration(report.observed_seconds);
    writeln!(output, "{title}: {} reads a second, observed for {duration}\n", text::format_number(read_rate))?;
    print_curve(output, report, read_rate)?;
    report.summary.split_inclusive(". ").try_for_each(|sentence| writeln!(output, "{}", sentence.trim_end()))?;
    report.target.iter().try_for_each(|target| writeln!(output, "{}", target.summary))?;
    writeln!(output)?;
    report.cold_start.iter().try_for_each(|cold_start| print_paragraph(output, &cold_start.summary))?;
    print_ttl_effects(output, report)?;
    report.notes.iter().try_for_each(|note| print_paragraph(output, &format!("Note: {note}")))
}

fn get_present_bytes(report: &SizingReport) -> Option<f64> {
    if report.is_evicting { report.max_memory_bytes } else { report.used_memory_bytes }
}

/// Each bar is solid up to `low`, dark up to the estimate, and light up to `high`.
fn print_curve(output: &mut impl Write, report: &SizingReport, read_rate: f64) -> io::Result<()> {
    let max_ratio = report.curve.iter().map(|point| point.high).fold(1e-4, f64::max);
    let mut points = report.curve.clone();
    let is_present = |point: &CurvePoint| Some(point.memory_bytes) == get_present_bytes(report);
    points.dedup_by(|next, kept| {
        let has_same_label = text::format_bytes(next.memory_bytes) == text::format_bytes(kept.memory_bytes);
        if has_same_label && is_present(next) {
            *kept = *next;
        }
        has_same_label
    });
    let rows = points.iter().map(|point| {
        let [low, estimate, high] =
            [point.low, point.miss_ratio, point.high].map(|ratio| (BAR_WIDTH * ratio / max_ratio).round() as usize);
        let bar =
            ["█".repeat(low), "▒".repeat(estimate.saturating_sub(low)), "░".repeat(high.saturating_sub(estimate))];
        let (interval, label) = match point.is_extrapolated {
            _ if is_present(point) => (String::new(), " now"),
            false if point.low == point.high => (String::new(), ""),
            is_extrapolated => (
                format!("{} to {}", format_ratio(point.low), format_ratio(point.high)),
                if is_extrapolated { " extrapolated" } else { "" },
            ),
        };
        [
            text::format_bytes(point.memory_bytes),
            format_ratio(point.miss_ratio),
            interval,
            text::format_number(point.miss_ratio * read_rate),
            bar.concat() + label,
        ]
    });
    table::write_table(output, [">MAXMEMORY", ">MISSES", "INTERVAL", ">MISSES/S", ""], rows)?;
    writeln!(output)
}

fn print_ttl_effects(output: &mut impl Write, report: &SizingReport) -> io::Result<()> {
    if report.ttl_effects.is_empty() {
        return Ok(());
    }
    let rows = report.ttl_effects.iter().flat_map(|effect| {
        let mut points: Vec<(&TtlPoint, &str)> = effect.points.iter().map(|point| (point, "")).collect();
        points.push((&effect.present, "now"));
        points.sort_by(|left, right| left.0.ttl_seconds.total_cmp(&right.0.ttl_seconds));
        points.into_iter().map(|(point, label)| {
            [
                effect.prefix.to_string(),
                text::format_duration(point.ttl_seconds),
                text::format_approximate(point.misses_per_second),
                text::format_bytes(point.memory_bytes),
                label.to_owned(),
            ]
        })
    });
    table::write_table(output, ["PREFIX", ">TTL", ">MISSES/S", ">MEMORY", ""], rows)?;
    writeln!(output)
}

/// Sums a cache's primaries. `None` unless each has an estimate at half and at twice its present size.
fn describe_total(reports: &[SizingReport]) -> Option<String> {
    let sum_misses = |factor: f64| {
        let get_misses = |report: &SizingReport| {
            let memory_bytes = (factor * get_present_bytes(report)?).round();
            let point = report.curve.iter().find(|point| point.memory_bytes >= memory_bytes)?;
            let is_flat = factor > 1.0 && !report.is_evicting;
            (is_flat || point.memory_bytes == memory_bytes).then_some(point.miss_ratio * report.reads_per_second?)
        };
        reports.iter().map(get_misses).sum::<Option<f64>>().map(text::format_approximate)
    };
    Some(format!(
        "All {} primaries of {} together: {} misses a second now, {} with half the memory, and {} with twice.",
        reports.len(),
        reports[0].cache,
        sum_misses(1.0)?,
        sum_misses(0.5)?,
        sum_misses(2.0)?
    ))
}
