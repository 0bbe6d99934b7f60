//! Prints a node's keys view, and a cache's growth, for a terminal.

use std::io::{self, Write};

use crate::cli::table;
use crate::engine::view::{KeysView, PrefixView};
use crate::history::KeyspaceHistory;
use crate::model::{Time, Zone, text};

fn format_optional(value: Option<f64>, format_value: fn(f64) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), format_value)
}

pub fn print_keys_view(output: &mut impl Write, view: &KeysView) -> io::Result<()> {
    print_summary(output, view)?;
    if view.keys.is_none() && view.prefixes.is_empty() {
        return writeln!(output);
    }
    print_prefixes(output, view)?;
    if !view.hot_keys.is_empty() {
        writeln!(output)?;
        let rows = view.hot_keys.iter().map(|row| {
            let note = if row.absent { "does not exist" } else { "" };
            [row.key.to_string(), row.db.to_string(), text::format_percent(row.read_share), note.to_owned()]
        });
        table::write_table(output, ["HOT KEY", ">DB", ">READS", ""], rows)?;
    } else if let Some(reason) = &view.hot_keys_unknown {
        writeln!(output, "\nThe hot keys are unknown: {reason}.")?;
    }
    writeln!(output)?;
    match view.big_keys.is_empty() {
        true => writeln!(output, "No sampled key is of 10 KiB or more.")?,
        false => table::write_table(
            output,
            ["BIG KEY", ">MEMORY"],
            view.big_keys.iter().map(|row| [row.key.to_string(), text::format_bytes(row.bytes)]),
        )?,
    }
    print_expiry(output, view)?;
    writeln!(output)
}

fn print_summary(output: &mut impl Write, view: &KeysView) -> io::Result<()> {
    if view.keys.is_none() && view.used_memory_bytes.is_none() {
        writeln!(output, "{}: its keys and memory are unknown", view.node)?;
    } else {
        writeln!(
            output,
            "{}: {} keys, {} in use, {} reads a second",
            view.node,
            format_optional(view.keys, text::format_number),
            format_optional(view.used_memory_bytes, text::format_bytes),
            format_optional(view.reads_per_second, text::format_number)
        )?;
        let age =
            view.sample_age_seconds.map(|seconds| format!(", {} old on average,", text::format_duration(seconds)));
        writeln!(
            output,
            "Estimated from {} sampled keys{} and {} captured reads.",
            text::format_number(view.sampled_keys as f64),
            age.unwrap_or_default(),
            text::format_number(view.captured_reads)
        )?;
    }
    if let Some(bytes) = view.unattributed_bytes.filter(|_| view.has_unattributed_memory) {
        writeln!(
            output,
            "{} are unattributed: probably a few huge keys that were not sampled.",
            text::format_bytes(bytes)
        )?;
    }
    if let Some(forecast) = &view.memory_forecast {
        let culprit =
            forecast.prefix.as_ref().map(|prefix| format!(", mostly under {}", text::sanitize_line(prefix, 200)));
        writeln!(
            output,
            "Memory will be full in about {}: it grows by {} an hour{}.",
            text::format_duration(forecast.full_in_seconds),
            text::format_bytes(3600.0 * forecast.bytes_per_second),
            culprit.unwrap_or_default()
        )?;
    }
    view.limitations.iter().try_for_each(|line| writeln!(output, "{line}"))
}

fn print_prefixes(output: &mut impl Write, view: &KeysView) -> io::Result<()> {
    if view.prefixes.is_empty() {
        return Ok(());
    }
    let mut prefixes: Vec<&PrefixView> = view.prefixes.iter().collect();
    prefixes.sort_by(|left, right| right.bytes.unwrap_or(0.0).total_cmp(&left.bytes.unwrap_or(0.0)));
    let rows = prefixes.into_iter().map(|row| {
        let relative_error = row.get_bytes_error().zip(row.bytes).map(|(error, bytes)| error / bytes.max(1.0));
        let [reads, hits, nulls] =
            [row.read_share, row.hit_ratio, row.null_ratio].map(|share| format_optional(share, text::format_percent));
        let hit_error = row.hit_ratio_interval.map(|[low, high]| 0.5 * (high - low));
        let ttl = match row.persistent_ratio {
            Some(0.5..) => "none".to_owned(),
            _ => format_optional(row.mean_ttl_seconds, text::format_duration),
        };
        let saved_reads = match row.unread_bytes > Some(0.0) {
            true => "unread".to_owned(),
            false => format_optional(row.saved_reads_per_gb, text::format_approximate),
        };
        [
            row.prefix.to_string(),
            row.role.map_or_else(|| "-".to_owned(), |role| role.to_string()),
            format_optional(row.bytes, text::format_bytes),
            format_optional(relative_error, |error| format!("{:.0}%", 100.0 * error)),
            format_optional(row.keys, text::format_approximate),
            ttl,
            reads,
            hits,
            format_optional(hit_error, text::format_percent),
            nulls,
            saved_reads,
        ]
    });
    writeln!(output)?;
    let headings =
        ["PREFIX", "ROLE", ">MEMORY", ">±", ">KEYS", ">TTL", ">READS", ">HITS", ">±", ">NULLS", ">HITS/S/GB"];
    table::write_table(output, headings, rows)
}

fn print_expiry(output: &mut impl Write, view: &KeysView) -> io::Result<()> {
    if !view.expiry.is_empty() {
        writeln!(output)?;
        let max_key_count = view.expiry.iter().map(|bucket| bucket.keys).fold(1.0, f64::max);
        let rows = view.expiry.iter().map(|bucket| {
            let unbounded_label = if bucket.never { "never" } else { "later" };
            let label = bucket.within_seconds.map_or_else(
                || unbounded_label.to_owned(),
                |seconds| format!("within {}", text::format_duration(seconds)),
            );
            [
                label,
                text::format_approximate(bucket.keys),
                "█".repeat((30.0 * bucket.keys / max_key_count).ceil() as usize),
            ]
        });
        table::write_table(output, ["EXPIRING", ">KEYS", ""], rows)?;
    }
    Ok(())
}

pub fn print_growth(output: &mut impl Write, cache: &str, history: &KeyspaceHistory, now: Time) -> io::Result<()> {
    history.error.iter().try_for_each(|error| writeln!(output, "The history is incomplete: {error}"))?;
    let zone = Zone::from_system();
    let format_time = |time: Time| zone.format(time, "%Y-%m-%d %H:%M %Z");
    let sample_count = history.unattributed_bytes.iter().flatten().count();
    let Some(start_time) = history.first_sampled_at.filter(|_| sample_count >= 2) else {
        return writeln!(output, "{cache} has too little history to show growth: sizes are recorded every 5 min.");
    };
    let span = text::format_duration(now.seconds_since(start_time));
    if history.growth.is_empty() {
        return writeln!(output, "No prefix of {cache} grew in the last {span}.");
    }
    writeln!(output, "What grew in {cache} in the last {span}:\n")?;
    let rows = history.growth.iter().map(|row| {
        let [from, to, rate] = [row.from_bytes, row.to_bytes, 3600.0 * row.bytes_per_second].map(text::format_bytes);
        [row.prefix.to_string(), from, to, rate, format_time(row.since)]
    });
    table::write_table(output, ["PREFIX", ">FROM", ">TO", ">PER HOUR", "SINCE"], rows)
}
