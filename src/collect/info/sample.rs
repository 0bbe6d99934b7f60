//! Parses the INFO fields that every poll needs into a `Sample`.

use std::sync::Arc;

use super::{
    Replies, find_field, find_item, parse_fields, parse_items, parse_name_index, parse_non_negative, sanitize_text,
    trim_stat_list,
};
use crate::model::masking::mask;
use crate::model::{CommandTotal, Counter, EvictionPolicy, Role, Sample, fingerprint};

/// The maximum number of commands, and of error codes, with a total.
const MAX_TOTALS: usize = 512;

pub fn parse_sample(replies: &Replies) -> Sample {
    let mut sample = Sample::default();
    let mut derived_fields = DerivedFields::default();
    for (name, value) in parse_fields(&replies.info) {
        match (find_counter(name), find_gauge(&mut sample, name)) {
            (Some(counter), _) => sample.counters[counter] = parse_non_negative(value),
            (_, Some(gauge)) => *gauge = parse_non_negative(value),
            _ => derived_fields.parse_field(&mut sample, name, value),
        }
    }
    derived_fields.apply_to_sample(&mut sample, &replies.info);
    add_command_counters(&mut sample, replies);
    sample
}

/// Adds the counters that are derived from `INFO commandstats`, if `replies` has that section.
pub fn add_command_counters(sample: &mut Sample, replies: &Replies) {
    for (command, calls, seconds) in
        parse_command_stats(replies, |name| is_workload_command(name) || get_probe_counter(name).is_some())
    {
        let probe_counter = get_probe_counter(command);
        for counter in [Counter::SizeProbeCalls, Counter::LookupProbeCalls] {
            // Only monitors send OBJECT IDLETIME, so it is a probe without a paired MEMORY USAGE.
            let is_counted = probe_counter == Some(counter) || matches!(command, b"object" | b"object|idletime");
            sample.counters.add(counter, if is_counted { calls } else { 0.0 });
        }
        if probe_counter.is_some() && !is_workload_command(command) {
            continue;
        }
        sample.counters.add(Counter::ExistenceCheckCalls, if is_queue_poll(command) { calls } else { 0.0 });
        sample.counters.add(Counter::Calls, calls);
        sample.counters.add(Counter::CallSeconds, seconds);
        let is_expire = matches!(command, b"expire" | b"pexpire" | b"expireat" | b"pexpireat");
        let is_delete = matches!(command, b"del" | b"unlink" | b"flushdb" | b"flushall");
        sample.counters.add(Counter::MigrateCalls, if command == b"migrate" { calls } else { 0.0 });
        sample.counters.add(Counter::ExpireCalls, if is_expire { calls } else { 0.0 });
        sample.counters.add(Counter::DeleteCalls, if is_delete { calls } else { 0.0 });
        let (has_value, is_variadic) = (!has_small_arguments(command), !has_one_value(command));
        sample.counters.add(Counter::ValueCalls, if has_value { calls } else { 0.0 });
        sample.counters.add(Counter::VariadicCalls, if has_value && is_variadic { calls } else { 0.0 });
    }
}

fn get_probe_counter(command: &[u8]) -> Option<Counter> {
    match command {
        b"memory" | b"memory|usage" => Some(Counter::SizeProbeCalls),
        b"pttl" | b"type" | b"getrange" | b"object" | b"object|idletime" => Some(Counter::LookupProbeCalls),
        _ => None,
    }
}

/// Lookups that poll a queue or a flag, and so fetch no cached value.
#[rustfmt::skip]
fn is_queue_poll(command: &[u8]) -> bool {
    matches!(command,
        b"llen" | b"lindex" | b"zrange" | b"zrangebyscore" | b"zcard" | b"zcount" | b"xlen" | b"scard" | b"exists")
}

/// Frequent commands that take only keys and numbers. Any command not listed may carry values.
#[rustfmt::skip]
fn has_small_arguments(command: &[u8]) -> bool {
    matches!(command,
        b"get" | b"mget" | b"getex" | b"getdel" | b"getrange" | b"strlen" | b"exists" | b"ttl" | b"type" | b"multi"
        | b"expire" | b"pexpire" | b"expireat" | b"pexpireat" | b"incr" | b"incrby" | b"decr" | b"decrby" | b"del"
        | b"unlink" | b"hget" | b"hmget" | b"hgetall" | b"hexists" | b"hincrby" | b"llen" | b"lrange" | b"lpop"
        | b"rpop" | b"rpoplpush" | b"lmove" | b"smembers" | b"sismember" | b"scard" | b"zrange" | b"zrevrange"
        | b"zrangebyscore" | b"zscore" | b"zcard" | b"zpopmin" | b"getbit" | b"xlen" | b"flushall" | b"flushdb")
}

fn has_one_value(command: &[u8]) -> bool {
    matches!(command, b"set" | b"setex" | b"psetex" | b"setnx" | b"getset" | b"append" | b"setrange" | b"publish")
}

fn find_counter(name: &[u8]) -> Option<Counter> {
    Some(match name {
        b"keyspace_hits" => Counter::Hits,
        b"keyspace_misses" => Counter::Misses,
        b"total_commands_processed" => Counter::Commands,
        b"total_connections_received" => Counter::Connections,
        b"rejected_connections" => Counter::RejectedConnections,
        b"total_net_input_bytes" => Counter::InputBytes,
        b"total_net_output_bytes" => Counter::OutputBytes,
        b"sync_full" => Counter::FullSyncs,
        b"expired_keys" => Counter::Expired,
        b"evicted_keys" => Counter::Evicted,
        b"total_error_replies" => Counter::Errors,
        _ => return None,
    })
}

fn find_gauge<'a>(sample: &'a mut Sample, name: &[u8]) -> Option<&'a mut Option<f64>> {
    Some(match name {
        b"uptime_in_seconds" => &mut sample.uptime,
        b"used_memory" => &mut sample.used_memory,
        b"used_memory_rss" => &mut sample.resident_memory,
        b"total_system_memory" => &mut sample.system_memory,
        b"connected_clients" => &mut sample.clients,
        b"maxclients" | b"max_clients" => &mut sample.max_clients,
        b"client_recent_max_input_buffer" => &mut sample.max_input_buffer,
        b"client_recent_max_output_buffer" => &mut sample.max_output_buffer,
        b"mem_clients_normal" => &mut sample.client_buffer_bytes,
        b"connected_slaves" => &mut sample.replicas,
        b"thread_count" | b"server_threads" => &mut sample.threads,
        _ => return None,
    })
}

/// Fields that are combined after all lines have been parsed.
#[derive(Default)]
struct DerivedFields {
    process_cpu: Option<f64>,
    main_thread_cpu: Option<f64>,
    io_thread_count: u32,
    io_threads_active: Option<bool>,
    benign_error_count: f64,
    loaded_fraction: f64,
    is_dragonfly: bool,
}

impl DerivedFields {
    fn parse_field(&mut self, sample: &mut Sample, name: &[u8], value: &[u8]) {
        match name {
            b"run_id" => sample.run_id_hash = Some(fingerprint(value)),
            b"master_replid" => sample.replication_id = Some(fingerprint(value)),
            b"master_replid2" if value.iter().any(|digit| *digit != b'0') => {
                sample.previous_replication_id = Some(fingerprint(value))
            }
            b"server_time_usec" => {
                sample.server_clock = parse_non_negative(value).map(|microseconds| microseconds / 1e6)
            }
            b"latest_fork_usec" => {
                sample.fork_seconds = parse_non_negative(value).map(|microseconds| microseconds / 1e6)
            }
            b"maxmemory" => sample.max_memory = parse_non_negative(value).filter(|limit| *limit > 0.0),
            b"maxmemory_policy" => sample.eviction_policy = parse_eviction_policy(value),
            b"loading" if value == b"1" => sample.loading_progress = Some(0.0),
            b"loading_loaded_perc" => {
                self.loaded_fraction = parse_non_negative(value).unwrap_or(0.0).min(100.0) / 100.0
            }
            b"cluster_enabled" => sample.is_clustered = value == b"1",
            b"redis_mode" | b"server_mode" if value == b"sentinel" => sample.role = Role::Sentinel,
            b"role" if matches!(value, b"slave" | b"replica") => sample.role = Role::Replica,
            // KeyDB repeats this for each of its primaries.
            b"master_link_status" => sample.link_up = Some(sample.link_up != Some(false) && value == b"up"),
            b"used_cpu_sys" | b"used_cpu_user" => add_optional(&mut self.process_cpu, parse_non_negative(value)),
            b"used_cpu_sys_main_thread" | b"used_cpu_user_main_thread" => {
                add_optional(&mut self.main_thread_cpu, parse_non_negative(value))
            }
            b"dragonfly_version" => self.is_dragonfly = true,
            b"io_threads_active" => self.io_threads_active = Some(value != b"0"),
            // This guard skips the prefix comparisons for most lines.
            _ if name.starts_with(b"errorstat_") || name.last().is_some_and(u8::is_ascii_digit) => {
                self.parse_prefixed_field(sample, name, value)
            }
            _ => {}
        }
    }

    /// Parses fields whose names are a prefix plus an error code or an index.
    fn parse_prefixed_field(&mut self, sample: &mut Sample, name: &[u8], value: &[u8]) {
        if let Some(code) = name.strip_prefix(b"errorstat_") {
            let count = parse_error_count(value);
            match code {
                _ if is_benign_error(code) => self.benign_error_count += count,
                b"READONLY" => sample.counters.add(Counter::ReadOnly, count),
                b"WRONGPASS" | b"NOAUTH" => sample.counters.add(Counter::AuthFailures, count),
                b"OOM" => sample.counters.add(Counter::OutOfMemory, count),
                b"MISCONF" => sample.counters.add(Counter::SaveFailed, count),
                b"NOREPLICAS" => sample.counters.add(Counter::TooFewReplicas, count),
                _ => {}
            }
        } else if parse_name_index(name, "db").is_some() {
            add_optional(&mut sample.keys, find_item(value, "keys").and_then(parse_non_negative));
            add_optional(&mut sample.expiring_keys, find_item(value, "expires").and_then(parse_non_negative));
        } else if parse_name_index(name, "slave").is_some() && find_item(value, "state") == Some(b"online") {
            let lag = find_item(value, "lag").and_then(parse_non_negative);
            sample.replication_lag = lag.into_iter().chain(sample.replication_lag).reduce(f64::max);
        } else if let Some(thread) =
            parse_name_index(name, "io_thread_").or(parse_name_index(name, "used_active_time_io_thread_"))
        {
            self.io_thread_count = self.io_thread_count.max(thread.saturating_add(1));
        }
    }

    fn apply_to_sample(self, sample: &mut Sample, info: &[u8]) {
        let cpu_seconds = self.main_thread_cpu.or_else(|| {
            // The total CPU time of a multi-threaded process does not indicate main-thread saturation.
            self.process_cpu.filter(|_| sample.threads.is_none() && self.io_threads_active != Some(true))
        });
        // Redis Cloud reports a constant 0. Dragonfly reports one of its threads, and prints 1.09 s as 1.9 s.
        sample.counters[Counter::CpuSeconds] = cpu_seconds.filter(|seconds| *seconds > 0.0 && !self.is_dragonfly);
        let listed_threads = (self.io_thread_count > 0).then_some(f64::from(self.io_thread_count));
        sample.threads = sample.threads.or(listed_threads).or((self.io_threads_active == Some(false)).then_some(1.0));
        sample.loading_progress = sample.loading_progress.map(|_| self.loaded_fraction);
        if let Some(errors) = &mut sample.counters[Counter::Errors] {
            *errors = (*errors - self.benign_error_count).max(0.0);
            // A server with error statistics omits the codes that it has never returned.
            for counter in [
                Counter::OutOfMemory,
                Counter::SaveFailed,
                Counter::TooFewReplicas,
                Counter::ReadOnly,
                Counter::AuthFailures,
            ] {
                sample.counters.add(counter, 0.0);
            }
        }
        // Empty databases have no line, so only the section header distinguishes zero keys from an unknown count.
        if sample.keys.is_none() && has_empty_keyspace(info) {
            (sample.keys, sample.expiring_keys) = (Some(0.0), Some(0.0));
        }
    }
}

fn has_empty_keyspace(info: &[u8]) -> bool {
    memchr::memmem::rfind(info, b"# Keyspace")
        .is_some_and(|start| parse_fields(&info[start..]).all(|(name, _)| parse_name_index(name, "db").is_none()))
}

fn add_optional(total: &mut Option<f64>, value: Option<f64>) {
    if let Some(value) = value {
        *total.get_or_insert(0.0) += value;
    }
}

fn parse_eviction_policy(name: &[u8]) -> Option<EvictionPolicy> {
    match name {
        b"noeviction" => Some(EvictionPolicy::Never),
        _ if name.starts_with(b"volatile") => Some(EvictionPolicy::ExpiringKeys),
        _ if name.starts_with(b"allkeys") => Some(EvictionPolicy::AnyKey),
        _ => None,
    }
}

/// The major and minor version in the field `{product}_version`.
pub fn parse_version(info: &[u8], product: &str) -> Option<(u32, u32)> {
    let text = find_field(info, &format!("{product}_version"))?;
    let mut numbers = text.split(|byte| !byte.is_ascii_digit()).map(|digits| str::from_utf8(digits).ok()?.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// The number and key count of each non-empty database.
pub fn parse_key_counts(info: &[u8]) -> impl Iterator<Item = (u32, f64)> {
    let first_line_index = memchr::memmem::find(info, b"\ndb").filter(|_| !info.starts_with(b"db")).unwrap_or(0);
    parse_fields(&info[first_line_index..]).filter_map(|(name, value)| {
        Some((parse_name_index(name, "db")?, find_item(value, "keys").and_then(parse_non_negative)?))
    })
}

/// The name, calls and seconds of each command whose name passes `filter`.
fn parse_command_stats(replies: &Replies, filter: fn(&[u8]) -> bool) -> impl Iterator<Item = (&[u8], f64, f64)> {
    replies.parse_command_lines().filter(move |(name, _)| filter(name)).filter_map(|(name, list)| {
        let (mut calls, mut microseconds) = (None, None);
        for (key, value) in parse_items(list) {
            match key {
                b"calls" => calls = parse_non_negative(value),
                b"usec" => microseconds = parse_non_negative(value),
                _ => continue,
            }
            if let Some((calls, microseconds)) = calls.zip(microseconds) {
                return Some((name, calls, microseconds / 1e6));
            }
        }
        None
    })
}

/// Only SCAN and the workload's commands have an execution time.
pub fn parse_command_totals(replies: &Replies) -> Vec<CommandTotal> {
    let parse_total = |(name, list): (&[u8], &[u8])| {
        let parse_item = |key| find_item(list, key).and_then(parse_non_negative).unwrap_or(0.0);
        CommandTotal {
            command: sanitize_text(name),
            seconds: if is_workload_command(name) || name == b"scan" { parse_item("usec") / 1e6 } else { 0.0 },
            failed_calls: parse_item("rejected_calls") + parse_item("failed_calls"),
        }
    };
    replies.parse_command_lines().take(MAX_TOTALS).map(parse_total).collect()
}

pub fn parse_error_totals(replies: &Replies) -> Vec<(Arc<str>, f64)> {
    let totals = parse_fields(&replies.info).filter_map(|(name, value)| {
        let code = name.strip_prefix(b"errorstat_").filter(|code| !is_benign_error(code))?;
        // A script chooses its own error codes, which may contain data.
        Some((mask(code).into(), parse_error_count(value)))
    });
    totals.take(MAX_TOTALS).collect()
}

fn parse_error_count(value: &[u8]) -> f64 {
    find_item(trim_stat_list(value), "count").and_then(parse_non_negative).unwrap_or(0.0)
}

/// Redirections and the errors that another incident reports.
fn is_benign_error(code: &[u8]) -> bool {
    matches!(code, b"MOVED" | b"ASK" | b"NOSCRIPT" | b"LOADING" | b"BUSY")
}

/// Excludes blocking commands, monitoring and replication commands, and EXEC, whose commands are counted separately.
fn is_workload_command(command: &[u8]) -> bool {
    let parent = command.split(|&byte| byte == b'|').next().unwrap_or(command);
    #[rustfmt::skip]
    let is_excluded = matches!(parent,
        b"blpop" | b"brpop" | b"brpoplpush" | b"blmove" | b"blmpop" | b"bzpopmin" | b"bzpopmax" | b"bzmpop"
        | b"xread" | b"xreadgroup" | b"wait" | b"waitaof" | b"exec"
        | b"info" | b"ping" | b"scan" | b"pttl" | b"memory" | b"slowlog" | b"latency" | b"client" | b"config"
        | b"cluster" | b"hello" | b"auth" | b"select" | b"subscribe" | b"monitor" | b"reset" | b"quit"
        | b"readonly" | b"psync" | b"sync" | b"replconf" | b"xinfo" | b"object");
    !is_excluded
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_info(info: &str) -> Sample {
        parse_sample(&Replies { info: info.into(), ..Replies::default() })
    }

    #[test]
    fn every_fixture_provides_the_signal_inputs() {
        let fixture_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/info");
        for path in std::fs::read_dir(fixture_directory).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap().to_owned();
            let sample = parse_info(&std::fs::read_to_string(&path).unwrap());
            assert!(sample.run_id_hash.is_some() && sample.counters[Counter::CpuSeconds].is_some(), "{name}");
            assert_eq!(sample.role == Role::Sentinel, name.contains("sentinel"), "{name}");
            assert_eq!(sample.loading_progress.is_some(), name.contains("loading"), "{name}");
            assert_eq!(sample.link_up == Some(false), name.contains("link-down"), "{name}");
            assert_eq!(sample.keys.is_some() && sample.used_memory.is_some(), !name.contains("sentinel"), "{name}");
        }
    }

    #[test]
    fn unknown_is_not_zero() {
        let sample = parse_info(
            "used_memory:N/A\nmaxmemory:0\nkeyspace_hits:-1\nused_memory_rss:18446744073623551616\nuptime_in_seconds:inf",
        );
        assert_eq!(sample, Sample::default());
        assert_eq!(parse_info("# Keyspace\r\n").keys, Some(0.0));
        assert_eq!(parse_info("# Keyspace\r\ndb0:keys=many").keys, None);
    }

    #[test]
    fn unreliable_cpu_times_are_unknown() {
        let parse_cpu = |info: &str| parse_info(info).counters[Counter::CpuSeconds];
        let times = "used_cpu_sys_main_thread:1.5\nused_cpu_user_main_thread:2.0";
        assert_eq!(parse_cpu(times), Some(3.5));
        assert_eq!(parse_cpu(&format!("dragonfly_version:df-v1.35.0\n{times}")), None);
        assert_eq!(parse_cpu("used_cpu_sys:0.00\nused_cpu_user:0.00"), None);
        assert_eq!(parse_cpu("used_cpu_sys_main_thread:0.00\nused_cpu_user_main_thread:0.00"), None);
    }

    #[test]
    fn execution_time_excludes_blocking_commands() {
        let sample = parse_info(
            "cmdstat_get:calls=10,usec=20\ncmdstat_blpop:calls=1,usec=500000\ncmdstat_client|list:calls=1,usec=900",
        );
        assert_eq!((sample.counters[Counter::Calls], sample.counters[Counter::CallSeconds]), (Some(10.0), Some(20e-6)));
    }

    #[test]
    fn redirections_are_not_errors() {
        let sample = parse_info("total_error_replies:12\nerrorstat_MOVED:count=9\nerrorstat_OOM:count=3");
        assert_eq!((sample.counters[Counter::Errors], sample.counters[Counter::OutOfMemory]), (Some(3.0), Some(3.0)));
    }

    #[test]
    fn inconsistent_values_are_clamped() {
        let sample = parse_info("total_error_replies:2\nerrorstat_MOVED:count=9\nloading:1\nloading_loaded_perc:250%");
        assert_eq!((sample.counters[Counter::Errors], sample.loading_progress), (Some(0.0), Some(1.0)));
    }

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn malformed_line_does_not_affect_other_lines(random_bytes in proptest::collection::vec(any::<u8>(), 0..200)) {
            let info = [b"keyspace_hits:7\r\n#", &random_bytes[..], b"\nkeyspace_misses:2"].concat();
            let sample = parse_sample(&Replies { info, command_stats: random_bytes, ..Replies::default() });
            prop_assert_eq!((sample.counters[Counter::Hits], sample.counters[Counter::Misses]), (Some(7.0), Some(2.0)));
        }
    }
}
