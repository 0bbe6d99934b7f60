//! Copies keys from another Redis with DUMP and RESTORE, or with type-specific commands if the target cannot restore
//! the payload.

use std::cell::Cell;
use std::time::Duration;

use redis::{Cmd, Value, from_redis_value};
use tokio::time::Instant;

use super::cache_value::{CacheValue, KeyCommand, MAX_ARGUMENTS_PER_COMMAND, RESTORE_UNSUPPORTED};
use super::{LoadResult, Preheat, PreheatEntry};
use crate::redis_io::{as_bytes, as_integer};
use crate::remedy::routing_client::{RequestBatch, RoutingClient, check_reply};

/// Reading a larger key would block the source for about a second.
const MAX_KEY_BYTES: i64 = 64 << 20;
const MAX_CHUNK_BYTES: i64 = 1 << 20;

type FetchResult = Result<(CacheValue, Option<Duration>), LoadResult>;

/// Sets `copy_by_type` once DUMP or RESTORE has failed between `source` and `target`.
pub async fn copy_entries(
    job: &Preheat,
    source: &mut RoutingClient,
    target: &mut RoutingClient,
    entries: Vec<PreheatEntry>,
    copy_by_type: &Cell<bool>,
    record_result: impl Fn(&PreheatEntry, LoadResult),
) -> anyhow::Result<()> {
    for (mut entries, memory_bytes) in split_by_size(source, entries, &record_result).await? {
        let mut is_by_type = copy_by_type.get() || !target.supports_restore();
        while !entries.is_empty() {
            let started_at = Instant::now();
            let fetched =
                if is_by_type { fetch_by_type(source, &entries).await? } else { fetch_dumps(source, &entries).await? };
            let (mut pending_writes, mut load_results) = (Vec::new(), Vec::new());
            for (entry, fetched) in entries.drain(..).zip(fetched) {
                match fetched {
                    Ok((_, Some(ttl))) if ttl <= started_at.elapsed() => {
                        load_results.push((entry, LoadResult::Missing))
                    }
                    Ok((value, ttl)) => {
                        let ttl = ttl.map(|ttl| ttl.saturating_sub(started_at.elapsed()));
                        pending_writes.push(PreheatEntry { value: Some(value), ttl, ..entry });
                    }
                    Err(load_result) => load_results.push((entry, load_result)),
                }
            }
            let write_results = job.write_entries(target, &pending_writes, memory_bytes as usize).await?;
            for (entry, load_result) in load_results.into_iter().chain(pending_writes.into_iter().zip(write_results)) {
                if load_result == LoadResult::Failed(RESTORE_UNSUPPORTED) && !is_by_type {
                    entries.push(entry)
                } else {
                    record_result(&entry, load_result)
                }
            }
            copy_by_type.set(copy_by_type.get() || !entries.is_empty());
            is_by_type = true;
        }
    }
    Ok(())
}

fn build_command(name: &[&str], key: &[u8], arguments: &[&str]) -> Cmd {
    let mut command = Cmd::new();
    command.arg(name).arg(key).arg(arguments);
    command
}

async fn query_keys(
    source: &mut RoutingClient,
    entries: &[PreheatEntry],
    command_name: &[&str],
) -> anyhow::Result<Vec<Value>> {
    let mut batch = RequestBatch::default();
    entries.iter().for_each(|entry| batch.add_request(&entry.key, [build_command(command_name, &entry.key, &[])]));
    source.execute_reads(batch).await
}

/// Splits `entries` into chunks of about `MAX_CHUNK_BYTES`, to bound the reply size. Returns each chunk with its memory
/// usage.
async fn split_by_size(
    source: &mut RoutingClient,
    entries: Vec<PreheatEntry>,
    record_result: impl Fn(&PreheatEntry, LoadResult),
) -> anyhow::Result<Vec<(Vec<PreheatEntry>, i64)>> {
    let sizes = if source.supports_memory_usage() {
        query_keys(source, &entries, &["MEMORY", "USAGE"]).await?
    } else {
        Vec::new()
    };
    let mut chunks = vec![(Vec::new(), 0)];
    for (index, entry) in entries.into_iter().enumerate() {
        let size = sizes.get(index).and_then(as_integer).unwrap_or(MAX_CHUNK_BYTES / 32);
        match chunks.last_mut() {
            _ if size > MAX_KEY_BYTES => {
                record_result(&entry, LoadResult::Failed("it is over 64 MiB, and would stall both servers"))
            }
            Some((chunk, chunk_bytes)) if *chunk_bytes + size <= MAX_CHUNK_BYTES => {
                *chunk_bytes += size;
                chunk.push(entry);
            }
            _ => chunks.push((vec![entry], size)),
        }
    }
    Ok(chunks)
}

/// Reads the value and its TTL in one transaction, so that they are consistent.
fn add_read_with_ttl<'a>(batch: &mut RequestBatch<'a>, key: &'a [u8], read: Cmd) {
    batch.add_request(key, [redis::cmd("MULTI"), build_command(&["PTTL"], key, &[]), read, redis::cmd("EXEC")]);
}

fn parse_value_and_ttl(reply: Value) -> Result<(Value, Option<Duration>), LoadResult> {
    let Value::Array(mut replies) = reply else { return Err(LoadResult::Missing) };
    match (replies.pop(), replies.first().and_then(as_integer)) {
        // The key was concurrently rewritten as another type.
        (Some(Value::ServerError(_) | Value::Nil), _) => Err(LoadResult::Missing),
        (Some(value), Some(ttl @ -1..)) => Ok((value, u64::try_from(ttl).ok().map(Duration::from_millis))),
        _ => Err(LoadResult::Missing),
    }
}

async fn fetch_dumps(source: &mut RoutingClient, entries: &[PreheatEntry]) -> anyhow::Result<Vec<FetchResult>> {
    let mut batch = RequestBatch::default();
    entries
        .iter()
        .for_each(|entry| add_read_with_ttl(&mut batch, &entry.key, build_command(&["DUMP"], &entry.key, &[])));
    let parse_payload = |reply| match reply {
        Value::ServerError(_) => Err(LoadResult::Failed(RESTORE_UNSUPPORTED)),
        reply => match parse_value_and_ttl(reply)? {
            (Value::BulkString(payload), ttl) => Ok((CacheValue::Dump(payload), ttl)),
            _ => Err(LoadResult::Missing),
        },
    };
    Ok(source.execute_reads(batch).await?.into_iter().map(parse_payload).collect())
}

/// The command that reads one Redis type, and the parser of its reply.
struct TypeCodec {
    name: &'static str,
    read: (&'static [&'static str], &'static [&'static str]),
    parse: fn(Value) -> Option<CacheValue>,
}

const TYPE_CODECS: [TypeCodec; 6] = [
    TypeCodec {
        name: "string",
        read: (&["GET"], &[]),
        parse: |value| from_redis_value(value).ok().map(CacheValue::Text),
    },
    TypeCodec { name: "list", read: (&["LRANGE"], &["0", "-1"]), parse: |value| parse_collection(&["RPUSH"], value) },
    TypeCodec { name: "set", read: (&["SMEMBERS"], &[]), parse: |value| parse_collection(&["SADD"], value) },
    TypeCodec { name: "hash", read: (&["HGETALL"], &[]), parse: |value| parse_collection(&["HSET"], value) },
    TypeCodec { name: "zset", read: (&["ZRANGE"], &["0", "-1", "WITHSCORES"]), parse: parse_sorted_set },
    TypeCodec { name: "stream", read: (&["XINFO", "STREAM"], &["FULL", "COUNT", "0"]), parse: parse_stream },
];

async fn fetch_by_type(source: &mut RoutingClient, entries: &[PreheatEntry]) -> anyhow::Result<Vec<FetchResult>> {
    let (mut batch, mut codecs) = (RequestBatch::default(), Vec::new());
    for (entry, reply) in entries.iter().zip(query_keys(source, entries, &["TYPE"]).await?) {
        let name = check_reply(reply, "TYPE")?;
        let codec = TYPE_CODECS.iter().find(|codec| as_bytes(&name) == Some(codec.name.as_bytes()));
        codec.inspect(|TypeCodec { read, .. }| {
            add_read_with_ttl(&mut batch, &entry.key, build_command(read.0, &entry.key, read.1))
        });
        codecs.push(codec.ok_or(match as_bytes(&name) {
            Some(b"none") => LoadResult::Missing,
            _ => LoadResult::Failed("its type is a module's, and the target cannot read the source's format"),
        }));
    }
    let replies = source.execute_reads(batch).await?.into_iter().map(|reply| check_reply(reply, "a read"));
    let mut replies = replies.collect::<anyhow::Result<Vec<_>>>()?.into_iter();
    let parse_reply = |codec: Result<&TypeCodec, LoadResult>| {
        let codec = codec?;
        let (value, ttl) = parse_value_and_ttl(replies.next().unwrap_or_default())?;
        Ok(((codec.parse)(value).ok_or(LoadResult::Failed("invalid reply from the source"))?, ttl))
    };
    let mut fetched: Vec<FetchResult> = codecs.into_iter().map(parse_reply).collect();
    add_field_ttls(source, entries, &mut fetched).await?;
    Ok(fetched)
}

/// Since Redis 7.4, hash fields may have their own TTLs. Without copying them, the fields would expire only with their
/// key.
async fn add_field_ttls(
    source: &mut RoutingClient,
    entries: &[PreheatEntry],
    fetched: &mut [FetchResult],
) -> anyhow::Result<()> {
    let (mut batch, mut hashes) = (RequestBatch::default(), Vec::new());
    for (entry, fetched) in entries.iter().zip(fetched).filter(|_| source.has_field_ttls()) {
        let Ok((CacheValue::Commands(commands), _)) = fetched else { continue };
        let [KeyCommand(["HSET"], pairs)] = &commands[..] else { continue };
        let fields: Vec<_> = pairs.iter().step_by(2).cloned().collect();
        for chunk in fields.chunks(MAX_ARGUMENTS_PER_COMMAND) {
            let mut ttl_command = build_command(&["HPTTL"], &entry.key, &["FIELDS"]);
            ttl_command.arg(chunk.len()).arg(chunk);
            batch.add_request(&entry.key, [ttl_command]);
        }
        hashes.push((commands, fields));
    }
    let mut replies = source.execute_reads(batch).await?.into_iter();
    for (commands, fields) in hashes {
        let mut ttls: Vec<i64> = Vec::new();
        for (chunk, reply) in fields.chunks(MAX_ARGUMENTS_PER_COMMAND).zip(&mut replies) {
            let chunk_ttls: Vec<i64> = from_redis_value(check_reply(reply, "HPTTL")?).unwrap_or_default();
            ttls.extend(chunk_ttls.into_iter().chain(std::iter::repeat(-1)).take(chunk.len()));
        }
        for (field, ttl) in fields.into_iter().zip(ttls).filter(|(_, ttl)| *ttl != -1) {
            commands.push(KeyCommand(
                &["HPEXPIRE"],
                vec![ttl.max(0).to_string().into(), "FIELDS".into(), "1".into(), field],
            ));
        }
    }
    Ok(())
}

fn parse_collection(name: &'static [&'static str], arguments: Value) -> Option<CacheValue> {
    Some(CacheValue::Commands(vec![KeyCommand(name, from_redis_value(arguments).ok()?)]))
}

fn parse_sorted_set(reply: Value) -> Option<CacheValue> {
    let mut arguments: Vec<Vec<u8>> = from_redis_value(reply).ok()?;
    arguments.chunks_exact_mut(2).for_each(|member_and_score| member_and_score.swap(0, 1));
    Some(CacheValue::Commands(vec![KeyCommand(&["ZADD"], arguments)]))
}

fn get_field<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    record.as_map_iter()?.find_map(|(key, value)| (as_bytes(key) == Some(name.as_bytes())).then_some(value))
}

fn to_argument(value: &Value) -> Option<Vec<u8>> {
    as_bytes(value).map(<[u8]>::to_vec).or_else(|| Some(as_integer(value)?.to_string().into()))
}

/// Rebuilds the entries, the last id, and each group with its consumers and pending entries.
fn parse_stream(info: Value) -> Option<CacheValue> {
    // Only XGROUP CREATE with MKSTREAM creates an empty stream.
    let mut commands = vec![
        KeyCommand(&["XGROUP", "CREATE"], vec!["g".into(), "0".into(), "MKSTREAM".into()]),
        KeyCommand(&["XGROUP", "DESTROY"], vec!["g".into()]),
    ];
    for entry in get_field(&info, "entries")?.as_sequence()? {
        let [id, fields] = entry.as_sequence()? else { return None };
        commands.push(KeyCommand(
            &["XADD"],
            [id].into_iter().chain(fields.as_sequence()?).map(to_argument).collect::<Option<_>>()?,
        ));
    }
    commands.push(KeyCommand(&["XSETID"], vec![to_argument(get_field(&info, "last-generated-id")?)?]));
    for group in get_field(&info, "groups")?.as_sequence()? {
        let name = to_argument(get_field(group, "name")?)?;
        commands.push(KeyCommand(
            &["XGROUP", "CREATE"],
            vec![name.clone(), to_argument(get_field(group, "last-delivered-id")?)?],
        ));
        for consumer in get_field(group, "consumers")?.as_sequence()? {
            commands.push(KeyCommand(
                &["XGROUP", "CREATECONSUMER"],
                vec![name.clone(), to_argument(get_field(consumer, "name")?)?],
            ));
        }
        for pending in get_field(group, "pending")?.as_sequence()? {
            let [id, consumer, time, count, ..] = pending.as_sequence()? else { return None };
            let mut claim = vec![name.clone(), to_argument(consumer)?, "0".into(), to_argument(id)?];
            claim.extend(["TIME".into(), to_argument(time)?, "RETRYCOUNT".into(), to_argument(count)?]);
            claim.extend(["FORCE".into(), "JUSTID".into()]);
            commands.push(KeyCommand(&["XCLAIM"], claim));
        }
    }
    Some(CacheValue::Commands(commands))
}
