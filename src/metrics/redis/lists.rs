//! The INFO fields that yield labelled series: databases, commands, errors, replicas, primaries and Sentinel's masters.

use super::parse_field_value;
use crate::collect::info::{
    Replies, find_field, find_item, parse_items, parse_name_index, parse_non_negative, trim_stat_list,
};
use crate::metrics::exposition::{ExpositionWriter, Family};

const KEYS: Family = Family::gauge("redis_db_keys", "Keys in a database.");
const EXPIRING: Family = Family::gauge("redis_db_keys_expiring", "Keys with a TTL in a database.");
const AVERAGE_TTL: Family = Family::gauge("redis_db_avg_ttl_seconds", "The server's estimate of their mean TTL.");
const CACHED: Family = Family::gauge("redis_db_keys_cached", "Keys held in memory, on servers that also use a disk.");
const CALLS: Family = Family::counter("redis_commands_total", "Calls of a command.");
const CALL_TIME: Family = Family::counter("redis_commands_duration_seconds_total", "Time spent in a command.");
const REJECTED: Family = Family::counter("redis_commands_rejected_calls_total", "Calls refused before they ran.");
const FAILED: Family = Family::counter("redis_commands_failed_calls_total", "Calls that failed as they ran.");
const ERRORS: Family = Family::counter("redis_errors_total", "Error replies, by code.");
const IO_THREAD: Family =
    Family::counter("redis_active_time_io_thread_seconds_total", "Time for which an I/O thread has worked.");
const REPLICA_OFFSET: Family =
    Family::gauge("redis_connected_slave_offset_bytes", "How far a replica has acknowledged.");
const REPLICA_LAG: Family = Family::gauge("redis_connected_slave_lag_seconds", "Time since it last did.");
const LINK_UP: Family = Family::gauge("redis_master_link_up", "1 while a replica's link to its primary is up.");
const LAST_IO: Family = Family::gauge("redis_master_last_io_seconds_ago", "Time since it last heard from its primary.");
const SYNCING: Family = Family::gauge("redis_master_sync_in_progress", "1 during a full sync.");
const OFFSET: Family = Family::gauge("redis_slave_repl_offset", "How far it has replicated.");
const REPLICA: Family = Family::gauge("redis_slave_info", "A replica's primary, in labels.");
const MASTER_STATUS: Family = Family::gauge("redis_sentinel_master_status", "1 if Sentinel finds a master well.");
const MASTER_REPLICAS: Family = Family::gauge("redis_sentinel_master_slaves", "Its replicas.");
const MASTER_SENTINELS: Family = Family::gauge("redis_sentinel_master_sentinels", "Its sentinels.");

/// Dashboards expect a key count of 0 for each default database that is empty.
const DEFAULT_DATABASES: [&str; 16] = [
    "db0", "db1", "db2", "db3", "db4", "db5", "db6", "db7", "db8", "db9", "db10", "db11", "db12", "db13", "db14",
    "db15",
];
/// Scripts can create an unbounded number of error codes.
const MAX_ERROR_CODES: usize = 128;

#[derive(Default)]
pub struct LabelledFieldWriter<'a> {
    /// The host and port of the primary that the following fields describe. KeyDB reports several primaries.
    primary: [&'a [u8]; 2],
    listed_database_mask: u16,
    error_code_count: usize,
}

impl<'a> LabelledFieldWriter<'a> {
    pub fn write_field(&mut self, writer: &mut ExpositionWriter, name: &'a [u8], value: &'a [u8]) {
        let primary = [("master_host", self.primary[0]), ("master_port", self.primary[1])];
        match name {
            b"master_host" => self.primary[0] = value,
            b"master_port" => self.primary[1] = value,
            b"master_link_status" => writer.add_sample(&LINK_UP, &primary, f64::from(value == b"up")),
            b"master_last_io_seconds_ago" => writer.add_sample(&LAST_IO, &primary, parse_field_value(value)),
            b"master_sync_in_progress" => writer.add_sample(&SYNCING, &primary, parse_field_value(value)),
            b"slave_repl_offset" => writer.add_sample(&OFFSET, &primary, parse_field_value(value)),
            b"slave_read_only" => writer.add_sample(&REPLICA, &[primary[0], primary[1], ("read_only", value)], 1.0),
            _ => self.write_indexed_field(writer, name, value),
        }
    }

    fn write_indexed_field(&mut self, writer: &mut ExpositionWriter, name: &[u8], list: &[u8]) {
        let (get_text, get_count) =
            (|key| find_item(list, key).unwrap_or_default(), |key| find_item(list, key).and_then(parse_non_negative));
        if let Some(code) = name.strip_prefix(b"errorstat_").filter(|_| self.error_code_count < MAX_ERROR_CODES) {
            self.error_code_count += 1;
            writer.add_sample(
                &ERRORS,
                &[("err", code)],
                find_item(trim_stat_list(list), "count").and_then(parse_non_negative),
            );
        } else if let Some(db) = parse_name_index(name, "db") {
            self.listed_database_mask |= 1u16.checked_shl(db).unwrap_or(0);
            writer.add_sample(&KEYS, &[("db", name)], get_count("keys"));
            writer.add_sample(&EXPIRING, &[("db", name)], get_count("expires"));
            writer.add_sample(&AVERAGE_TTL, &[("db", name)], get_count("avg_ttl").map(|millis| millis / 1000.0));
            writer.add_sample(&CACHED, &[("db", name)], get_count("cached_keys"));
        } else if parse_name_index(name, "slave").is_some() {
            let labels =
                [("slave_ip", get_text("ip")), ("slave_port", get_text("port")), ("slave_state", get_text("state"))];
            writer.add_sample(&REPLICA_OFFSET, &labels, get_count("offset"));
            writer.add_sample(&REPLICA_LAG, &labels, get_count("lag"));
        } else if parse_name_index(name, "master").is_some() && !get_text("status").is_empty() {
            let labels = [
                ("master_name", get_text("name")),
                ("master_address", get_text("address")),
                ("master_status", get_text("status")),
            ];
            writer.add_sample(&MASTER_STATUS, &labels, f64::from(get_text("status") == b"ok"));
            writer.add_sample(&MASTER_REPLICAS, &labels[..2], get_count("slaves"));
            writer.add_sample(&MASTER_SENTINELS, &labels[..2], get_count("sentinels"));
        } else if let Some(thread) = name.strip_prefix(b"used_active_time_io_thread_") {
            writer.add_sample(&IO_THREAD, &[("thread", thread)], parse_non_negative(list));
        }
    }

    pub fn finish(self, writer: &mut ExpositionWriter, replies: &Replies) {
        for (command, list) in replies.parse_command_lines() {
            for (key, value) in parse_items(list) {
                let (family, scale) = match key {
                    b"calls" => (&CALLS, 1.0),
                    b"usec" => (&CALL_TIME, 1e6),
                    b"rejected_calls" => (&REJECTED, 1.0),
                    b"failed_calls" => (&FAILED, 1.0),
                    _ => continue,
                };
                writer.add_sample(family, &[("cmd", command)], parse_non_negative(value).map(|value| value / scale));
            }
        }
        let info_contains = |needle: &str| memchr::memmem::rfind(&replies.info, needle.as_bytes()).is_some();
        if self.listed_database_mask != 0 || info_contains("# Keyspace") {
            let configured_count =
                find_field(&replies.extended_metrics[2], "config_databases").and_then(parse_non_negative);
            let database_count = if info_contains("cluster_enabled:1") {
                1
            } else {
                configured_count.map_or(DEFAULT_DATABASES.len(), |count| count as usize)
            };
            for (_, name) in DEFAULT_DATABASES
                .iter()
                .enumerate()
                .take(database_count)
                .filter(|(db, _)| self.listed_database_mask & (1 << db) == 0)
            {
                writer.add_sample(&KEYS, &[("db", name.as_bytes())], 0.0);
                writer.add_sample(&EXPIRING, &[("db", name.as_bytes())], 0.0);
            }
        }
    }
}
