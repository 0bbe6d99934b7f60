//! Replays a file of reads as cache-aside traffic, key by key.

mod parser;
mod replay;

use std::path::Path;

use cachewarden_model::Kind;

use crate::Options;
use crate::collector::Collector;
use crate::scoring::{deduplicate_pages, record_pages};
use parser::parse_trace;
use replay::{FLOOD_SECONDS, Replay};

/// Prints each page, with its time since `options.start`.
pub fn replay_file(path: &Path, options: &Options) -> Result<(), String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let trace = parse_trace(&bytes, options.rate).map_err(|error| format!("{}: {error}", path.display()))?;
    let (trace_seconds, flood_seconds) = (trace.get_seconds(), if options.has_flood { FLOOD_SECONDS } else { 0.0 });
    // The trace continues during the flood.
    let available_seconds = trace_seconds - options.start - flood_seconds;
    let seconds = options.seconds.unwrap_or(available_seconds);
    if available_seconds <= 0.0 || seconds > available_seconds {
        return Err(format!(
            "{} lasts {trace_seconds:.1} s, less than --start {} plus --seconds {} plus {flood_seconds} s of flood",
            path.display(),
            options.start,
            seconds.max(0.0)
        ));
    }
    let mut pages = Vec::new();
    let mut collector = Collector::new(Replay::new(trace, options, seconds), false);
    collector.run_engine(seconds + flood_seconds, |collector, changes| {
        record_pages(&mut pages, collector.time, changes, options.seed.is_some())
    });
    let (mut false_pages, flood_pages): (Vec<_>, Vec<_>) =
        pages.into_iter().partition(|page| page.time <= seconds || !options.has_flood);
    deduplicate_pages(&mut false_pages);
    false_pages.iter().for_each(|page| println!("false page: {page}"));
    flood_pages.iter().for_each(|page| println!("flood page: {page}"));
    let Replay { read_count, miss_count, .. } = collector.workload;
    print!("{} false pages in {seconds:.0} s ({read_count} reads, {miss_count} misses)", false_pages.len());
    match flood_pages.iter().find(|page| page.incident.kind == Kind::Penetration) {
        Some(page) => println!("; flood paged as penetration after {:.1} s", page.time - seconds),
        None if options.has_flood => println!("; flood NOT paged as penetration"),
        None => println!(),
    }
    Ok(())
}
