//! The metrics that redis_exporter reads with commands other than INFO. Only scrapes use them, so they are refreshed
//! infrequently and stored as lines in INFO's format.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::info::{self, GROUP_COUNT, Replies};
use crate::model::{Role, Sample, Source};
use crate::redis_io::sentinel::SentinelRecord;
use crate::redis_io::{ReadCommand, as_bytes, as_integer};

const STATUS_GROUP: usize = 0;
const HISTOGRAM_GROUP: usize = 1;
const PERCENTILE_GROUP: usize = 3;
/// For the status, histogram, settings and percentile groups. The percentiles cover the server's whole uptime, so they
/// change slowly, and computing them costs the server more than a second of other polling.
const REFRESH_INTERVAL_SECONDS: [u64; GROUP_COUNT] = [15, 30, 60, 300];
/// Keeps timer jitter from postponing a refresh by a whole poll interval.
const REFRESH_TOLERANCE: Duration = Duration::from_millis(500);
/// Requested by name, since `CONFIG GET *` returns passwords.
const SETTING_NAMES: [&str; 6] =
    ["maxclients", "maxmemory", "io-threads", "repl-backlog-size", "client-output-buffer-limit", "databases"];
const COMMAND_LOG_TYPES: [&str; 3] = ["slow", "large-request", "large-reply"];
const MAX_MASTERS: usize = 100;
/// A renamed command's histogram cannot be requested by the name in the statistics, so some refreshes read all.
const REFRESHES_PER_FULL_REFRESH: u64 = 10;
/// Above this count of changed commands, all histograms are requested.
const MAX_NAMED_HISTOGRAMS: usize = 200;

/// A `Vec<u8>` is the name of a master that a sentinel monitors.
pub enum MetricQuery {
    ClusterInfo,
    LatencyStats,
    SlowLogLength,
    LastSlowCommand,
    CommandLogLength(&'static str),
    LatencySpikes,
    LatencyHistograms,
    Settings,
    Masters,
    /// With `"slaves"` or `"sentinels"`.
    UsableInstances(&'static str, Vec<u8>),
    Quorum(Vec<u8>),
}

impl MetricQuery {
    pub fn get_source(&self) -> Source {
        match self {
            Self::ClusterInfo | Self::Masters | Self::UsableInstances(..) | Self::Quorum(_) => Source::Topology,
            Self::LatencyStats => Source::CommandStats,
            Self::SlowLogLength | Self::LastSlowCommand => Source::SlowLog,
            Self::CommandLogLength(_) => Source::CommandLog,
            Self::LatencySpikes => Source::LatencyMonitor,
            Self::LatencyHistograms => Source::LatencyHistograms,
            Self::Settings => Source::Settings,
        }
    }
}

/// Each array has one element per group.
#[derive(Default)]
pub struct ExtendedMetrics {
    refresh_times: [Option<Instant>; GROUP_COUNT],
    published_lines: Arc<[Arc<[u8]>; GROUP_COUNT]>,
    pending_lines: [Option<Vec<u8>>; GROUP_COUNT],
    /// The number of commands in the statistics at the latest refresh of the histograms.
    command_count: usize,
    histogram_refresh_count: u64,
}

impl ExtendedMetrics {
    /// Calls `add_query(group, query, command, arguments)` for each query that is due. `replies` and `sample` are from
    /// the previous poll.
    pub fn add_due_queries(
        &mut self,
        replies: &Replies,
        sample: &Sample,
        now: Instant,
        mut add_query: impl FnMut(usize, MetricQuery, ReadCommand, &[&[u8]]),
    ) {
        let info = &replies.info;
        for group in 0..GROUP_COUNT {
            if !self.is_refresh_due(group, now) {
                continue;
            }
            (self.refresh_times[group], self.pending_lines[group]) = (Some(now), Some(Vec::new()));
            let mut add_query = |query, command, arguments: &[&[u8]]| add_query(group, query, command, arguments);
            let has_command_log = || info::parse_version(info, "valkey") >= Some((8, 1));
            match (group, sample.role) {
                (STATUS_GROUP, Role::Sentinel) => {
                    add_query(MetricQuery::Masters, ReadCommand::SentinelMasters, &[]);
                    let masters =
                        info::parse_fields(info).filter(|(name, _)| info::parse_name_index(name, "master").is_some());
                    for name in masters.filter_map(|(_, list)| info::find_item(list, "name")).take(MAX_MASTERS) {
                        let create_query = |kind| MetricQuery::UsableInstances(kind, name.to_vec());
                        add_query(create_query("slaves"), ReadCommand::SentinelReplicas, &[name]);
                        add_query(create_query("sentinels"), ReadCommand::SentinelSentinels, &[name]);
                        add_query(MetricQuery::Quorum(name.to_vec()), ReadCommand::SentinelCkquorum, &[name]);
                    }
                }
                (_, Role::Sentinel) => {}
                (STATUS_GROUP, _) => {
                    add_query(MetricQuery::SlowLogLength, ReadCommand::SlowlogLen, &[]);
                    add_query(MetricQuery::LastSlowCommand, ReadCommand::SlowlogGet, &[b"1"]);
                    add_query(MetricQuery::LatencySpikes, ReadCommand::LatencyLatest, &[]);
                    if sample.is_clustered {
                        add_query(MetricQuery::ClusterInfo, ReadCommand::ClusterInfo, &[]);
                    }
                    for log_type in COMMAND_LOG_TYPES.into_iter().filter(|_| has_command_log()) {
                        let query = MetricQuery::CommandLogLength(log_type);
                        add_query(query, ReadCommand::CommandlogLen, &[log_type.as_bytes()]);
                    }
                }
                (HISTOGRAM_GROUP, _) => {
                    if let Some(commands) = self.plan_histogram_refresh(replies) {
                        add_query(MetricQuery::LatencyHistograms, ReadCommand::LatencyHistogram, &commands);
                    }
                }
                (PERCENTILE_GROUP, _) => add_query(MetricQuery::LatencyStats, ReadCommand::Info, &[b"latencystats"]),
                _ => {
                    for name in SETTING_NAMES.into_iter().chain(has_command_log().then_some("commandlog-*")) {
                        add_query(MetricQuery::Settings, ReadCommand::ConfigGet, &[name.as_bytes()]);
                    }
                }
            }
        }
    }

    fn is_refresh_due(&self, group: usize, now: Instant) -> bool {
        let interval = Duration::from_secs(REFRESH_INTERVAL_SECONDS[group]) - REFRESH_TOLERANCE;
        self.refresh_times[group].is_none_or(|time| now - time >= interval)
    }

    fn has_percentiles(&self) -> bool {
        memchr::memmem::find(&self.published_lines[PERCENTILE_GROUP], b"latency_percentiles").is_some()
    }

    /// Returns the commands that have been called since their histograms were read. An empty list requests all
    /// histograms, and `None` none.
    fn plan_histogram_refresh<'a>(&mut self, replies: &'a Replies) -> Option<Vec<&'a [u8]>> {
        let command_count = replies.parse_command_lines().count();
        if std::mem::replace(&mut self.command_count, command_count) != command_count {
            self.refresh_times[PERCENTILE_GROUP] = None;
        }
        // A server without percentiles has no histograms, and would count the request as an error.
        if !self.has_percentiles() {
            return None;
        }
        let is_full_refresh = self.histogram_refresh_count.is_multiple_of(REFRESHES_PER_FULL_REFRESH);
        self.histogram_refresh_count += 1;
        let histograms: foldhash::HashMap<_, _> = parse_histograms(&self.published_lines[HISTOGRAM_GROUP]).collect();
        let changed_commands = replies.parse_command_lines().filter(|(command, stats)| {
            histograms.get(command).and_then(|buckets| info::find_item(buckets, "+Inf"))
                != info::find_item(stats, "calls")
        });
        let commands: Vec<_> = changed_commands.map(|(command, _)| command).collect();
        Some(if is_full_refresh || commands.len() > MAX_NAMED_HISTOGRAMS { Vec::new() } else { commands })
    }

    /// `replies` are from the current poll.
    pub fn record_reply(&mut self, group: usize, query: MetricQuery, reply: &Value, replies: &Replies) {
        let Some(output) = &mut self.pending_lines[group] else { return };
        let rows = reply.as_sequence().unwrap_or_default();
        let sanitize_name = |value: &Value| info::sanitize_text(as_bytes(value).unwrap_or_default());
        let _ = match query {
            MetricQuery::ClusterInfo | MetricQuery::LatencyStats => {
                output.write_all(as_bytes(reply).unwrap_or_default()).and_then(|()| writeln!(output))
            }
            MetricQuery::SlowLogLength => {
                as_integer(reply).map_or(Ok(()), |count| writeln!(output, "slowlog_length:{count}"))
            }
            MetricQuery::CommandLogLength(log_type) => {
                as_integer(reply).map_or(Ok(()), |count| writeln!(output, "commandlog-{log_type}-length:{count}"))
            }
            MetricQuery::LastSlowCommand => {
                let entry = rows.first().and_then(Value::as_sequence).unwrap_or_default();
                let [id, microseconds] = [0, 2].map(|index| entry.get(index).and_then(as_integer).unwrap_or(0));
                let seconds = microseconds as f64 / 1e6;
                writeln!(output, "slowlog_last_id:{id}\nlast_slow_execution_duration_seconds:{seconds}")
            }
            MetricQuery::LatencySpikes => rows.iter().filter_map(Value::as_sequence).try_for_each(|row| match row {
                [event, Value::Int(time), Value::Int(milliseconds), ..] => {
                    writeln!(output, "spike_{}:time={time},millis={milliseconds}", sanitize_name(event))
                }
                _ => Ok(()),
            }),
            MetricQuery::LatencyHistograms => {
                write_histograms(output, rows, replies, &self.published_lines[HISTOGRAM_GROUP])
            }
            MetricQuery::Settings => rows.chunks_exact(2).try_for_each(|pair| {
                let value = String::from_utf8_lossy(as_bytes(&pair[1]).unwrap_or_default());
                writeln!(output, "config_{}:{value}", sanitize_name(&pair[0]))
            }),
            MetricQuery::Masters => rows.iter().take(MAX_MASTERS).try_for_each(|row| write_master(output, row)),
            MetricQuery::UsableInstances(kind, master_name) => {
                let listed_count = rows.iter().filter(|row| !SentinelRecord::from_reply(row).is_down()).count();
                // A sentinel omits itself from SENTINEL SENTINELS.
                let count = listed_count + usize::from(kind == "sentinels");
                writeln!(output, "usable_{kind}:name={},count={count}", info::sanitize_text(&master_name))
            }
            MetricQuery::Quorum(master_name) => {
                writeln!(output, "quorum_reached:name={}", info::sanitize_text(&master_name))
            }
        };
    }

    /// Returns the lines of all groups. Call it after the current poll's replies have been recorded.
    pub fn publish_lines(&mut self) -> Arc<[Arc<[u8]>; GROUP_COUNT]> {
        for group in 0..GROUP_COUNT {
            let Some(lines) = self.pending_lines[group].take() else { continue };
            let had_percentiles = self.has_percentiles();
            Arc::make_mut(&mut self.published_lines)[group] = lines.into();
            if !had_percentiles && self.has_percentiles() {
                self.refresh_times[HISTOGRAM_GROUP] = None;
            }
        }
        self.published_lines.clone()
    }
}

/// Each command's name and its `upper_bound=count` list.
fn parse_histograms(lines: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    info::parse_fields(lines).filter_map(|(name, buckets)| Some((name.strip_prefix(b"histogram_")?, buckets)))
}

fn write_master(output: &mut Vec<u8>, row: &Value) -> std::io::Result<()> {
    let master = SentinelRecord::from_reply(row);
    let [name, ip, port] = ["name", "ip", "port"].map(|field| master.get_field(field));
    write!(output, "monitored:name={name},address={ip}:{port}")?;
    for field in ["quorum", "failover-timeout", "parallel-syncs", "down-after-milliseconds", "config-epoch"] {
        write!(output, ",{field}={}", master.get_field(field))?;
    }
    writeln!(output)
}

/// Writes the histograms in `rows`, and those in `previous_lines` of the server's other commands.
fn write_histograms(
    output: &mut Vec<u8>,
    rows: &[Value],
    replies: &Replies,
    previous_lines: &[u8],
) -> std::io::Result<()> {
    let mut command_stats: foldhash::HashMap<&[u8], &[u8]> = replies.parse_command_lines().collect();
    for pair in rows.chunks_exact(2) {
        let (Some(command), Some([_, Value::Int(calls), _, Value::Array(buckets)])) =
            (as_bytes(&pair[0]), pair[1].as_sequence())
        else {
            continue;
        };
        let microseconds =
            command_stats.remove(command).and_then(|list| info::find_item(list, "usec")).unwrap_or_default();
        write!(output, "histogram_{}:", info::sanitize_text(command))?;
        for bucket in buckets.chunks_exact(2) {
            if let [Value::Int(upper_bound), Value::Int(count)] = bucket {
                write!(output, "{upper_bound}={count},")?;
            }
        }
        writeln!(output, "+Inf={calls},sum={}", String::from_utf8_lossy(microseconds))?;
    }
    parse_histograms(previous_lines)
        .filter(|(command, _)| command_stats.contains_key(command))
        .try_for_each(|(command, buckets)| output.write_all(&[b"histogram_", command, b":", buckets, b"\n"].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_log_is_queried_from_valkey_8_1() {
        for (info, expected) in [
            ("redis_version:8.8.0", false),
            ("redis_version:7.2.4\nvalkey_version:8.0.3", false),
            ("redis_version:7.2.4\nvalkey_version:8.1.0", true),
            ("valkey_version:10.0.0", true),
        ] {
            let mut is_queried = false;
            let add_query = |_, _, command, _: &[&[u8]]| is_queried |= command == ReadCommand::CommandlogLen;
            let replies = Replies { info: info.into(), ..Replies::default() };
            ExtendedMetrics::default().add_due_queries(&replies, &Sample::default(), Instant::now(), add_query);
            assert_eq!(is_queried, expected, "{info}");
        }
    }

    /// Runs one poll against a server that has executed each command the given number of times. Returns the latency
    /// requests and the published histograms.
    fn poll_latencies(metrics: &mut ExtendedMetrics, now: Instant, calls: &[(&str, i64)]) -> (Vec<String>, String) {
        let lines = calls.iter().map(|(command, count)| format!("cmdstat_{command}:calls={count},usec={count}\r\n"));
        let replies = Replies { command_stats: lines.collect::<String>().into(), ..Replies::default() };
        let mut queries = Vec::new();
        metrics.add_due_queries(&replies, &Sample::default(), now, |group, query, _, arguments| {
            queries.push((group, query, String::from_utf8(arguments.join(&b' ')).unwrap()))
        });
        let (mut requests, bulk) = (Vec::new(), |text: &str| Value::BulkString(text.into()));
        for (group, query, arguments) in queries {
            let reply = match query {
                MetricQuery::LatencyStats => bulk("latency_percentiles_usec_get:p50=1.003"),
                MetricQuery::LatencyHistograms => {
                    let selected =
                        calls.iter().filter(|(command, _)| arguments.is_empty() || arguments.contains(command));
                    let rows = selected.flat_map(|&(command, count)| {
                        let buckets = Value::Array(vec![Value::Int(1), Value::Int(count)]);
                        [
                            bulk(command),
                            Value::Array(vec![bulk("calls"), Value::Int(count), bulk("histogram_usec"), buckets]),
                        ]
                    });
                    Value::Array(rows.collect())
                }
                _ => continue,
            };
            metrics.record_reply(group, query, &reply, &replies);
            requests.push(arguments);
        }
        (requests, String::from_utf8(metrics.publish_lines()[HISTOGRAM_GROUP].to_vec()).unwrap())
    }

    #[test]
    fn only_changed_histograms_are_read_again() {
        let (mut metrics, start_time) = (ExtendedMetrics::default(), Instant::now());
        let mut poll = |seconds, calls: &[(&str, i64)]| {
            poll_latencies(&mut metrics, start_time + Duration::from_secs(seconds), calls)
        };
        assert_eq!(poll(0, &[("get", 1), ("set", 5)]).0, ["latencystats"]);
        assert_eq!(poll(1, &[("get", 2), ("set", 5)]).0, [""]);
        assert!(poll(20, &[("get", 3), ("set", 5)]).0.is_empty());
        let (requests, histograms) = poll(31, &[("get", 4), ("set", 5)]);
        assert_eq!(requests, ["get"]);
        assert_eq!(histograms, "histogram_get:1=4,+Inf=4,sum=4\nhistogram_set:1=5,+Inf=5,sum=5\n");
        assert_eq!(
            poll(61, &[("get", 4), ("set", 5), ("del", 1)]).0,
            ["del", "latencystats"],
            "a new command gets its percentiles"
        );
        for step in 3..=12 {
            let calls = [("get", 4 + step as i64), ("set", 5), ("del", 1)];
            let expected = match step {
                10 => &[""][..],
                12 => &["get", "latencystats"],
                _ => &["get"],
            };
            assert_eq!(poll(1 + 30 * step, &calls).0, expected, "step {step}");
        }
    }
}
