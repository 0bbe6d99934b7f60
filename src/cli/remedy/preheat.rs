//! `cachewarden preheat`.

use std::cell::RefCell;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use reqwest::Method;

use super::{DRY_RUN_NOTICE, format_backoff_notice, read_env_variable, resolve_database, run_with_progress};
use crate::cli::client::DaemonFlags;
use crate::cli::table;
use crate::config::{Cache, CallSettings, SettingsError, TtlDuration};
use crate::model::text;
use crate::remedy::ReadDistribution;
use crate::remedy::preheat::{ApplicationClient, Preheat, PreheatStats, Source, TIER_NAMES};

const EXAMPLES: &str = "Examples:
  cachewarden preheat redis://new:6379 --from redis://old:6379 --apply
  cachewarden preheat redis://new:6379 --file products.csv --ttl 2h
  cachewarden preheat redis://new:6379 --file keys.csv --match 'sku:*' --call 'http://shop/items/{id}'";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("source").required(true))]
pub struct Flags {
    /// The cold cache: a URL, or a name in --config. REDIS_USER and REDIS_PASSWORD are its credentials
    target: String,
    /// The warm cache. SOURCE_REDIS_USER and SOURCE_REDIS_PASSWORD are its credentials
    #[arg(long, value_name = "URL", group = "source")]
    from: Option<String>,
    /// JSON Lines or CSV, with `key`, `value`, and optionally `ttl` and `type`
    #[arg(long, group = "source")]
    file: Option<PathBuf>,
    /// Fill each key through the application, by a GET of this URL template with {key} or {id}
    #[arg(long, value_name = "URL")]
    call: Option<String>,
    /// Only these keys; `*` is the only wildcard. May be repeated
    #[arg(long = "match", value_name = "PATTERN", allow_hyphen_values = true)]
    patterns: Vec<String>,
    /// The TTL of a file's keys that specify none
    #[arg(long, value_name = "TIME", conflicts_with_all = ["from", "call"])]
    ttl: Option<TtlDuration>,
    /// Stop after this many keys
    #[arg(long, value_name = "KEYS")]
    limit: Option<u64>,
    /// Keys per second; 0 for no limit [default: 5000, or 50 with --call]
    #[arg(long)]
    rate: Option<u32>,
    /// Concurrent batches or calls
    #[arg(long, default_value_t = Preheat::DEFAULT_PARALLELISM, value_parser = clap::value_parser!(u8).range(1..=64))]
    parallel: u8,
    /// Shorten each TTL by a random percentage, up to this
    #[arg(long, value_name = "PERCENT", default_value_t = Preheat::DEFAULT_JITTER_PERCENT, value_parser = parse_percent)]
    stagger: u8,
    /// Rank keys by the reads of this monitored cache [default: the target, or else the source]
    #[arg(long, value_name = "CACHE")]
    reads_of: Option<String>,
    /// Continue when the target is nearly full, although keys will be evicted
    #[arg(long)]
    evict: bool,
    /// Write the keys; the default is a dry run
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
}

fn parse_percent(text: &str) -> Result<u8, &'static str> {
    text.trim_end_matches('%').parse().ok().filter(|percent| *percent <= 90).ok_or("expected 0 to 90")
}

impl Flags {
    pub async fn run(self) -> anyhow::Result<()> {
        let caches = self.daemon.config.to_sources().load()?.caches;
        let target = resolve_database(&self.target, "TARGET", "REDIS", &caches)?;
        let source_database =
            self.from.as_ref().map(|from| resolve_database(from, "--from", "SOURCE_REDIS", &caches)).transpose()?;
        let authorization = read_env_variable("CACHEWARDEN_CALL_AUTHORIZATION").map(Into::into);
        let call = self.call.as_ref().map(|url| CallSettings::new(url, &self.patterns, authorization));
        let call = call.transpose().map_err(|error| SettingsError(format!("--call: {error}")))?;
        let application = call.map(ApplicationClient::new).transpose()?;
        let reads = match self
            .fetch_read_distribution([Some(&target.cache), source_database.as_ref().map(|database| &database.cache)])
            .await
        {
            Err(error) if self.reads_of.is_some() => return Err(error),
            reads => reads.inspect_err(|error| eprintln!("Keys are loaded in no particular order: {error}.")).ok(),
        };
        let source = source_database
            .map_or_else(|| Source::File(self.file.unwrap_or_default()), |source| Source::Redis(Box::new(source)));
        let job = Preheat {
            patterns: self.patterns,
            ttl: self.ttl.map(|ttl| ttl.0),
            reads,
            limit: self.limit,
            parallelism: self.parallel,
            jitter_percent: self.stagger,
            allow_eviction: self.evict,
            apply: self.apply,
            ..Preheat::new(target, source, application, self.rate)
        };
        let (stats, started_at) = (RefCell::new(PreheatStats::default()), Instant::now());
        let get_progress = || (stats.borrow().sum_tiers(|tier| tier.key_count), stats.borrow().expected_key_count);
        let run_result =
            run_with_progress(if job.apply { "Loading" } else { "Scanning" }, job.run(&stats), get_progress).await;
        let stats = stats.into_inner();
        if run_result.is_err() && stats.sum_tiers(|tier| tier.key_count) == 0 {
            return run_result;
        }
        print_stats(&mut io::stdout().lock(), &job, &stats, started_at.elapsed())?;
        let coverage = run_with_progress("Measuring the coverage", job.measure_coverage(&stats), || {
            (job.scanned_key_count.get(), None)
        })
        .await;
        let closing_lines = [coverage.as_ref().ok().and_then(Option::as_deref), (!job.apply).then_some(DRY_RUN_NOTICE)];
        closing_lines.into_iter().flatten().try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
        run_result?;
        ensure!(stats.failure_counts.is_empty(), "some keys could not be loaded");
        coverage.map(drop)
    }

    /// Returns the distribution of the first of `caches` for which the daemon has read counts.
    async fn fetch_read_distribution(&self, caches: [Option<&Cache>; 2]) -> anyhow::Result<ReadDistribution> {
        let api = self.daemon.connect().context("no daemon was found to rank the keys")?;
        let cache_names = caches.into_iter().flatten().map(|cache| cache.name.to_string());
        let mut result = Err(anyhow::anyhow!("no cache was named"));
        for name in self.reads_of.clone().map_or_else(|| cache_names.collect(), |name| vec![name]) {
            let request =
                api.build_request(Method::GET, "reads").query(&[("cache", &name)]).timeout(Duration::from_secs(10));
            result = match api.send_request::<ReadDistribution>(request).await {
                Ok(reads) if !reads.ranked.is_empty() => return Ok(reads),
                Ok(_) => Err(anyhow::anyhow!("the daemon has captured no reads of {name}")),
                error => error,
            };
        }
        result
    }
}

fn print_stats(output: &mut impl Write, job: &Preheat, stats: &PreheatStats, elapsed: Duration) -> io::Result<()> {
    let format_count = |count: u64| text::format_number(count as f64);
    if job.reads.is_some() {
        let tiers = TIER_NAMES.iter().zip(&stats.tiers).filter(|(_, tier)| tier.key_count > 0);
        let rows = tiers.map(|(name, tier)| {
            [
                name.to_string(),
                format_count(tier.key_count),
                format_count(tier.loaded_count),
                format_count(tier.present_count),
                text::format_percent(tier.read_share),
            ]
        });
        table::write_table(
            output,
            ["TIER", ">KEYS", if job.apply { ">LOADED" } else { ">TO LOAD" }, ">PRESENT", ">READS"],
            rows,
        )?;
        writeln!(output)?;
    }
    let duration_notice = match (job.apply, job.rate) {
        (true, _) => format!(" It took {}.", text::format_duration(elapsed.as_secs_f64())),
        (false, 0) => String::new(),
        (false, rate) => {
            let seconds = stats.sum_tiers(|tier| tier.key_count) as f64 / f64::from(rate);
            format!(" It would take about {}.", text::format_duration(seconds.ceil()))
        }
    };
    writeln!(output, "{}{duration_notice}", stats.format_summary(job.apply))?;
    let replica_notice =
        stats.is_replication_unconfirmed.then(|| "The server refuses WAIT, so replication is unconfirmed.".to_owned());
    let database_notice = stats
        .has_other_databases
        .then(|| "The source has keys in other databases: select one with a URL such as redis://HOST/1.".to_owned());
    [format_backoff_notice(stats.backoff_count), replica_notice, database_notice]
        .into_iter()
        .flatten()
        .try_for_each(|line| writeln!(output, "{line}"))
}
