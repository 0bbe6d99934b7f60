//! `cachewarden spread`.

use std::cell::RefCell;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use reqwest::{Method, StatusCode};

use super::{DRY_RUN_NOTICE, format_backoff_notice, resolve_database, run_with_progress};
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::config::{Cache, SettingsError, TtlDuration};
use crate::engine::view::KeysView;
use crate::http::keys::KeysResponse;
use crate::model::{KeyRole, Prefix, text};
use crate::remedy::spread::{ExpiryHistogram, Spread, SpreadPattern, SpreadStats};
use crate::remedy::{DEFAULT_RATE, PrefixRoles};

const EXAMPLES: &str = "Examples:
  cachewarden spread redis://127.0.0.1:6379 --match 'sku:*' --over 20m --apply
  cachewarden spread redis://127.0.0.1:6379 --match 'sku:*' --base 90m --match 'price:*' --base 80m --over 10m";
const ROLE_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HISTOGRAM_ROWS: u64 = 16;
const BAR_WIDTH: f64 = 20.0;
/// The allowed widths of a histogram row. Larger widths are whole days.
const BUCKET_WIDTHS_SECONDS: [u64; 14] = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 43_200];

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The cache: a URL, or a name in --config. REDIS_USER and REDIS_PASSWORD are its credentials
    url: String,
    /// The keys to extend; `*` is the only wildcard. Locks, sessions and rate-limit counters are skipped unless
    /// the pattern names them, as `session:*` does. May be repeated
    #[arg(long = "match", value_name = "PATTERN", required = true, allow_hyphen_values = true)]
    patterns: Vec<String>,
    /// The maximum jitter added to each TTL
    #[arg(long, value_name = "TIME", default_value = "20m")]
    over: TtlDuration,
    /// First extend each TTL to at least this: once for all, or once for each --match
    #[arg(long = "base", value_name = "TIME")]
    bases: Vec<TtlDuration>,
    /// Only keys that expire within this duration
    #[arg(long, value_name = "TIME")]
    within: Option<TtlDuration>,
    /// Keys per second; 0 for no limit
    #[arg(long, default_value_t = DEFAULT_RATE)]
    rate: u32,
    /// Write the TTLs; the default is a dry run
    #[arg(long)]
    apply: bool,
    /// Do not ask the daemon which prefixes are locks, sessions or counters
    #[arg(long)]
    no_learned_roles: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        if self.bases.len() > 1 && self.bases.len() != self.patterns.len() {
            bail!(SettingsError("expected one --base for all keys, or one for each --match".into()));
        }
        let bases = self.bases.iter().map(|base| base.0).cycle().chain(std::iter::repeat(Duration::ZERO));
        let settings = self.daemon.config.to_sources().load()?;
        let target = resolve_database(&self.url, "URL", "REDIS", &settings.caches)?;
        let learned_roles = self.load_learned_roles(&target.cache).await?;
        let job = Spread {
            roles: PrefixRoles::new(&target.cache.name, &settings.rules.prefixes, learned_roles),
            target,
            patterns: self
                .patterns
                .into_iter()
                .zip(bases)
                .map(|(pattern, min_ttl)| SpreadPattern { pattern, min_ttl })
                .collect(),
            over: self.over.0,
            within: self.within.map(|within| within.0),
            rate: self.rate,
            apply: self.apply,
        };
        let stats = RefCell::new(SpreadStats::default());
        let label = if job.apply { "Spreading" } else { "Scanning" };
        let run_result = run_with_progress(label, job.run(&stats), || (stats.borrow().matched_count, None)).await;
        let stats = stats.into_inner();
        if stats.matched_count == 0 {
            run_result?;
            bail!("no key in database {} matches; only `*` is a wildcard", job.target.db);
        }
        print_stats(&mut io::stdout().lock(), &job, &stats)?;
        run_result
    }

    /// Empty if no daemon watches `cache`. With `--apply`, a daemon that may know roles but fails is an error.
    async fn load_learned_roles(&self, cache: &Cache) -> anyhow::Result<Vec<(Prefix, KeyRole)>> {
        if self.no_learned_roles {
            return Ok(Vec::new());
        }
        let reason = match fetch_learned_roles(&self.daemon, cache).await {
            Ok(Some(roles)) => return Ok(roles),
            Ok(None) => "no running daemon watches this cache".to_owned(),
            Err(error) if self.apply => {
                return Err(error.context("cannot get the daemon's prefix roles; --no-learned-roles skips them"));
            }
            Err(error) => format!("{error:#}"),
        };
        eprintln!("Locks, sessions and counters are recognised only by their names and by --config: {reason}.");
        Ok(Vec::new())
    }
}

/// The roles in the daemon's `/api/v1/keys`, for the cache that has the first node of `cache`, or else its name.
/// `None` if no daemon is running, or if it does not watch `cache`.
async fn fetch_learned_roles(daemon: &DaemonFlags, cache: &Cache) -> anyhow::Result<Option<Vec<(Prefix, KeyRole)>>> {
    let Some(api) = daemon.connect_if_located()? else { return Ok(None) };
    let fetch_views = async |filter: (&str, &str)| -> anyhow::Result<Vec<KeysView>> {
        let request = api.build_request(Method::GET, "keys").query(&[filter]).timeout(ROLE_REQUEST_TIMEOUT);
        match request.send().await {
            Err(error) if is_connection_refused(&error) => Ok(Vec::new()),
            Ok(response) if response.status() == StatusCode::NOT_FOUND => Ok(Vec::new()),
            response => Ok(response?.error_for_status()?.json::<KeysResponse>().await?.nodes),
        }
    };
    let node_views = fetch_views(("node", &cache.nodes[0].endpoint.to_string())).await?;
    let views = fetch_views(("cache", node_views.first().map_or(&cache.name, |view| &view.cache))).await?;
    let is_watched = !views.is_empty();
    let roles = views.into_iter().flat_map(|view| view.prefixes).filter_map(|row| Some((row.prefix, row.role?)));
    Ok(is_watched.then(|| roles.collect()))
}

fn is_connection_refused(error: &reqwest::Error) -> bool {
    let mut io_errors = anyhow::Chain::new(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    io_errors.any(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn print_stats(output: &mut impl Write, job: &Spread, stats: &SpreadStats) -> io::Result<()> {
    print_histogram(output, &stats.before, &stats.after)?;
    writeln!(output, "{}", job.format_summary(stats))?;
    let reasons = [
        (stats.already_spread_count, "already spread"),
        (stats.persistent_count, "with no TTL"),
        (stats.null_count, "holding a cached null"),
        (stats.beyond_window_count, "expiring after --within"),
        (stats.conflict_count, "modified or deleted concurrently"),
    ];
    let reasons = reasons.into_iter().filter(|(keys, _)| *keys > 0);
    let reasons: Vec<_> =
        reasons.map(|(keys, reason)| format!("{} {reason}", text::format_number(keys as f64))).collect();
    let skipped_notice = (!reasons.is_empty()).then(|| format!("Skipped: {}.", text::format_list(&reasons, "and")));
    let lines =
        [skipped_notice, format_backoff_notice(stats.backoff_count), (!job.apply).then(|| DRY_RUN_NOTICE.to_owned())];
    lines.into_iter().flatten().try_for_each(|line| writeln!(output, "{line}"))
}

fn print_histogram(output: &mut impl Write, before: &ExpiryHistogram, after: &ExpiryHistogram) -> io::Result<()> {
    let Some(((first, _), (last, _))) = before.iter().next().zip(after.iter().next_back()) else { return Ok(()) };
    let min_width = (last - first) / (MAX_HISTOGRAM_ROWS - 1) + 1;
    let bucket_seconds = BUCKET_WIDTHS_SECONDS
        .into_iter()
        .find(|bucket_seconds| *bucket_seconds >= min_width)
        .unwrap_or(min_width.next_multiple_of(86_400));
    let mut rows = vec![[0; 2]; (last / bucket_seconds - first / bucket_seconds + 1) as usize];
    for (column, histogram) in [before, after].into_iter().enumerate() {
        for (second, key_count) in histogram.iter() {
            let row_index =
                ((second / bucket_seconds).saturating_sub(first / bucket_seconds) as usize).min(rows.len() - 1);
            rows[row_index][column] += key_count;
        }
    }
    let max_count = rows.iter().flatten().max().map_or(1.0, |max_count| *max_count as f64);
    let rows = rows.iter().zip(first / bucket_seconds..).map(|(counts, index)| {
        let [before, after] = counts.map(|key_count| text::format_number(key_count as f64));
        let [before_bar, after_bar] =
            counts.map(|key_count| "█".repeat((BAR_WIDTH * key_count as f64 / max_count).ceil() as usize));
        [
            humantime::format_duration(Duration::from_secs(index * bucket_seconds)).to_string(),
            before,
            before_bar,
            after,
            after_bar,
        ]
    });
    table::write_table(output, [">EXPIRING IN", ">BEFORE", "", ">AFTER", ""], rows)?;
    writeln!(output)
}
