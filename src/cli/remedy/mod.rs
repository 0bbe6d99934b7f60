//! The `preheat`, `spread` and `readiness` commands.

mod preheat;
mod readiness;
mod spread;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::anyhow;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, interval};

use crate::config::{Cache, Login, Secret, SettingsError, find_cache};
use crate::model::text;
use crate::remedy::TargetDatabase;

/// Applies when stderr is not a terminal.
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Warm a cold cache from a warm one, a file or the application, hottest keys first
    Preheat(Box<preheat::Flags>),
    /// Add jitter to the TTLs of keys that expire together
    Spread(spread::Flags),
    /// Check whether the caches have the capacity for a period's traffic
    Readiness(readiness::Flags),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Preheat(command) => command.run().await,
            Self::Spread(command) => command.run().await,
            Self::Readiness(command) => command.run().await,
        }
    }
}

fn read_env_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Resolves `text` to a database. Credentials in `{variable_prefix}_USER` and `{variable_prefix}_PASSWORD` override
/// those in the settings, which may be read-only.
fn resolve_database(
    text: &str,
    argument_name: &str,
    variable_prefix: &str,
    caches: &[Cache],
) -> Result<TargetDatabase, SettingsError> {
    let password = read_env_variable(&format!("{variable_prefix}_PASSWORD"));
    let login = Login {
        user: read_env_variable(&format!("{variable_prefix}_USER")),
        password: password.as_deref().map(Secret::from),
    };
    let mut caches = caches.to_vec();
    caches.iter_mut().filter(|_| password.is_some()).for_each(|cache| cache.set_data_login(&login));
    let (cache, db) =
        find_cache(text, &caches, &login).map_err(|error| SettingsError(format!("{argument_name}: {error}")))?;
    Ok(TargetDatabase { cache, db: db.unwrap_or(0) })
}

/// Runs `task` until it completes, or SIGINT or SIGTERM arrives. `get_progress` returns the processed and the expected
/// key count.
async fn run_with_progress<T>(
    label: &'static str,
    task: impl Future<Output = anyhow::Result<T>>,
    get_progress: impl Fn() -> (u64, Option<u64>),
) -> anyhow::Result<T> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let bar = ProgressBar::no_length().with_message(label);
    let spinner_style = ProgressStyle::with_template("{spinner} {msg}: {human_pos} keys, {elapsed}")?;
    let bar_style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos} of about {human_len} keys, {eta} left")?;
    let render_progress = async {
        let (mut ticks, mut printed_at) = (interval(Duration::from_millis(100)), Instant::now());
        loop {
            ticks.tick().await;
            let (processed_count, expected_count) = get_progress();
            bar.set_style(if expected_count.is_some() { bar_style.clone() } else { spinner_style.clone() });
            bar.set_length(expected_count.unwrap_or(0).max(processed_count));
            bar.set_position(processed_count);
            if !std::io::stderr().is_terminal() && printed_at.elapsed() >= PROGRESS_LINE_INTERVAL {
                eprintln!("{label}: {} keys", text::format_number(processed_count as f64));
                printed_at = Instant::now();
            }
        }
    };
    let interrupted = || Err(anyhow!("interrupted; run the same command again to resume"));
    let result = tokio::select! {
        result = task => result,
        _ = interrupt.recv() => interrupted(),
        _ = terminate.recv() => interrupted(),
        never = render_progress => never,
    };
    bar.finish_and_clear();
    result
}

const DRY_RUN_NOTICE: &str = "This was a dry run: nothing was written. Add --apply to write the changes.";

fn format_backoff_notice(count: u64) -> Option<String> {
    (count > 0).then(|| format!("It slowed down {count} time(s), because of high latency."))
}
