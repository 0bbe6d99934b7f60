//! The schema and queries of `history.db`.
//!
//! A row's id is its first minute followed by its node id, so that one minute of all nodes is written to adjacent
//! pages, and the oldest rows are deleted as one range.

use std::ops::RangeInclusive;
use std::path::Path;

use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use strum::{Display, VariantArray};

use super::keyspace::KeyspaceRecord;
use super::query::{PeriodSpan, PointGrid, Window};
use super::record::{MinuteRecord, PackedRecord, SummaryRecord};
use super::slow_log::SlowCommandRecord;
use crate::model::NodeId;
use crate::store::format::check_version;

/// The version of the schema and of every row's encoding, stored as `user_version`.
const VERSION: u32 = 2;
const PAGE_BYTES: i64 = 8192;
const MINUTES_PER_DAY: i64 = 24 * 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Table {
    Seconds,
    /// Copies of the `Seconds` rows around incidents of severity `watch`.
    WatchedSeconds,
    /// Copies of the `Seconds` rows around incidents that paged.
    PagedSeconds,
    Minutes,
    /// 15 minutes per row.
    Quarters,
    /// 5 minutes per row. This table and the following ones hold MessagePack, and exist from version 2.
    Prefixes,
    HourlyPrefixes,
    SlowCommands,
}

impl Table {
    pub fn get_retention_minutes(self) -> i64 {
        match self {
            Self::Seconds => 30,
            Self::Minutes | Self::Prefixes => MINUTES_PER_DAY + 60,
            Self::WatchedSeconds | Self::PagedSeconds | Self::Quarters | Self::HourlyPrefixes | Self::SlowCommands => {
                30 * MINUTES_PER_DAY
            }
        }
    }
}

/// One node's record of a completed minute.
pub struct MinuteEntry {
    pub node: NodeId,
    pub record: Box<MinuteRecord>,
    /// The minutes to retain for an incident, and the table to copy them to.
    pub incident_minutes: Option<(Table, RangeInclusive<i64>)>,
    pub keyspace: Option<KeyspaceRecord>,
    /// The latest slow log entries, newest first, if any of them has not been saved.
    pub slow_commands: Vec<SlowCommandRecord>,
}

pub struct HistoryDatabase {
    db: Connection,
    max_bytes: i64,
}

impl HistoryDatabase {
    pub fn open(path: &Path, max_bytes: i64) -> anyhow::Result<Self> {
        let mut db = Connection::open(path)?;
        let version: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        check_version(version, VERSION)?;
        db.execute_batch(&format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = wal; PRAGMA synchronous = normal;
             PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = 250;"
        ))?;
        // Each version so far has only added tables.
        if version < VERSION {
            let transaction = db.transaction()?;
            transaction.execute_batch(&format!(
                "CREATE TABLE IF NOT EXISTS nodes (id INTEGER PRIMARY KEY, cache TEXT, address TEXT, seen INTEGER,
                     UNIQUE (cache, address));
                 CREATE TABLE IF NOT EXISTS spells (name TEXT, began INTEGER, ended INTEGER, body TEXT,
                     PRIMARY KEY (name, began));
                 PRAGMA user_version = {VERSION};"
            ))?;
            for table in Table::VARIANTS {
                transaction.execute(
                    &format!("CREATE TABLE IF NOT EXISTS {table} (id INTEGER PRIMARY KEY, body BLOB NOT NULL)"),
                    [],
                )?;
            }
            transaction
                .execute_batch("CREATE INDEX IF NOT EXISTS slow_commands_by_node ON slow_commands (id & 0xffffffff)")?;
            transaction.commit()?;
        }
        db.set_prepared_statement_cache_capacity(48);
        Ok(Self { db, max_bytes })
    }

    /// `free_bytes` is the free space on the database's filesystem.
    pub fn save_minute(
        &self,
        minute: i64,
        entries: Vec<MinuteEntry>,
        periods: &[PeriodSpan],
        free_bytes: u64,
    ) -> anyhow::Result<()> {
        self.prune_rows(minute, self.update_page_limit(free_bytes)?)?;
        let transaction = self.db.unchecked_transaction()?;
        for period in periods {
            let [start_second, end_second] = [period.start, period.end].map(|time| time.as_millis() / 1000);
            let values = params![period.name, start_second, end_second, serde_json::to_string(period)?];
            self.db.execute("INSERT OR REPLACE INTO spells VALUES (?, ?, ?, ?)", values)?;
        }
        let sql = "INSERT INTO nodes (cache, address, seen) VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET seen = ?3 RETURNING id";
        for MinuteEntry { node, mut record, incident_minutes, keyspace, slow_commands } in entries {
            let node_id: i64 =
                self.db.prepare_cached(sql)?.query_row(params![node.cache, node.address, minute], |row| row.get(0))?;
            keyspace.iter().try_for_each(|keyspace| self.save_keyspace(minute, node_id, keyspace))?;
            self.save_slow_commands(node_id, &slow_commands)?;
            let summary = record.summarize();
            for (table, first_minute) in [(Table::Minutes, minute), (Table::Quarters, minute - minute % 15)] {
                let stored: SummaryRecord = self.read_record(table, first_minute, node_id)?.unwrap_or_default();
                self.write_record(table, first_minute, node_id, &stored.merge(&summary))?;
            }
            if let Some(stored) = self.read_record(Table::Seconds, minute, node_id)? {
                record.fill_gaps_from(&stored);
            }
            self.write_record(Table::Seconds, minute, node_id, &record)?;
            if let Some((table, minutes)) = incident_minutes {
                let sql = format!("INSERT OR REPLACE INTO {table} SELECT * FROM seconds WHERE id = ?");
                for minute in minutes {
                    self.db.prepare_cached(&sql)?.execute([compute_row_id(minute, node_id)])?;
                }
            }
        }
        Ok(transaction.commit()?)
    }

    /// Uses the smallest step that is still retained for the start of `window`.
    pub fn read_points(&self, node: &NodeId, window: Window, current_minute: i64) -> anyhow::Result<PointGrid> {
        let Some(node_id) = self.find_node_id(node)? else { return Ok(PointGrid::new(window, window.select_step(1))) };
        let covers_window_start = |table: Table| window.from / 60 >= current_minute - table.get_retention_minutes();
        if window.select_step(1) < 60 {
            let (mut grid, mut is_complete) = (PointGrid::new(window, window.select_step(1)), true);
            let mut has_seconds = covers_window_start(Table::Seconds);
            for minute in grid.list_row_minutes(1) {
                match self.read_seconds(minute, node_id)? {
                    Some(record) => {
                        grid.add_minute(minute, &record);
                        has_seconds = true;
                    }
                    None => is_complete &= self.read_record::<5>(Table::Minutes, minute, node_id)?.is_none(),
                }
            }
            if has_seconds && is_complete {
                return Ok(grid);
            }
        }
        let use_minutes = covers_window_start(Table::Minutes) && window.select_step(60) < 900;
        let (table, minutes_per_row) = if use_minutes { (Table::Minutes, 1) } else { (Table::Quarters, 15) };
        let mut grid = PointGrid::new(window, window.select_step(60 * minutes_per_row));
        for minute in grid.list_row_minutes(minutes_per_row) {
            self.read_record(table, minute, node_id)?.iter().for_each(|summary| grid.add_summary(minute, summary));
        }
        Ok(grid)
    }

    pub fn read_periods(&self, window: Window) -> anyhow::Result<Vec<PeriodSpan>> {
        let mut statement = self.db.prepare_cached("SELECT body FROM spells WHERE ended >= ? AND began <= ?")?;
        let bodies = statement.query_map([window.from, window.to], |row| row.get::<_, String>(0))?;
        bodies.map(|body| Ok(serde_json::from_str(&body?)?)).collect()
    }

    pub(super) fn find_node_id(&self, node: &NodeId) -> rusqlite::Result<Option<i64>> {
        let sql = "SELECT id FROM nodes WHERE cache = ? AND address = ?";
        self.db.query_row(sql, params![node.cache, node.address], |row| row.get(0)).optional()
    }

    pub(super) fn read_seconds(&self, minute: i64, node_id: i64) -> rusqlite::Result<Option<MinuteRecord>> {
        let tables = [Table::Seconds, Table::PagedSeconds, Table::WatchedSeconds];
        tables.into_iter().find_map(|table| self.read_record(table, minute, node_id).transpose()).transpose()
    }

    pub(super) fn read_record<const N: usize>(
        &self,
        table: Table,
        minute: i64,
        node_id: i64,
    ) -> rusqlite::Result<Option<PackedRecord<N>>> {
        self.read_row(table, minute, node_id, PackedRecord::from_bytes)
    }

    /// A row that cannot be decoded counts as absent.
    pub(super) fn read_message<T: DeserializeOwned>(
        &self,
        table: Table,
        minute: i64,
        node_id: i64,
    ) -> rusqlite::Result<Option<T>> {
        Ok(self.read_row(table, minute, node_id, |body| rmp_serde::from_slice(body).ok())?.flatten())
    }

    fn read_row<T>(
        &self,
        table: Table,
        minute: i64,
        node_id: i64,
        decode: impl FnOnce(&[u8]) -> T,
    ) -> rusqlite::Result<Option<T>> {
        let mut statement = self.db.prepare_cached(&format!("SELECT body FROM {table} WHERE id = ?"))?;
        statement.query_row([compute_row_id(minute, node_id)], |row| Ok(decode(row.get_ref(0)?.as_blob()?))).optional()
    }

    /// Calls `visit` with the body of each `SlowCommands` row of `node_id` in `minutes`, newest first, until it returns
    /// false. The index `slow_commands_by_node` skips the rows of other nodes.
    pub(super) fn scan_slow_command_rows(
        &self,
        node_id: i64,
        minutes: RangeInclusive<i64>,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> anyhow::Result<()> {
        let sql = "SELECT body FROM slow_commands WHERE id & 0xffffffff = ? AND id BETWEEN ? AND ? ORDER BY id DESC";
        let [first_id, last_id] = [minutes.start(), minutes.end()].map(|minute| compute_row_id(*minute, node_id));
        let mut statement = self.db.prepare_cached(sql)?;
        let mut rows = statement.query([node_id, first_id, last_id])?;
        while let Some(row) = rows.next()?
            && visit(row.get_ref(0)?.as_blob()?)
        {}
        Ok(())
    }

    pub(super) fn write_message(
        &self,
        table: Table,
        minute: i64,
        node_id: i64,
        message: &impl Serialize,
    ) -> anyhow::Result<()> {
        Ok(self.write_row(table, minute, node_id, &rmp_serde::to_vec(message)?)?)
    }

    fn write_record<const N: usize>(
        &self,
        table: Table,
        minute: i64,
        node_id: i64,
        record: &PackedRecord<N>,
    ) -> rusqlite::Result<()> {
        self.write_row(table, minute, node_id, &record.to_bytes())
    }

    fn write_row(&self, table: Table, minute: i64, node_id: i64, body: &[u8]) -> rusqlite::Result<()> {
        let mut statement = self.db.prepare_cached(&format!("INSERT OR REPLACE INTO {table} VALUES (?, ?)"))?;
        statement.execute(params![compute_row_id(minute, node_id), body]).map(drop)
    }

    /// Sets and returns `max_page_count`. The file grows only while the free space is at least its size, since
    /// `cachewarden.db` shares the disk. The limit never falls below the current size for lack of space, so that a
    /// temporarily full disk does not delete a month of history.
    fn update_page_limit(&self, free_bytes: u64) -> rusqlite::Result<i64> {
        let page_count: i64 = self.db.pragma_query_value(None, "page_count", |row| row.get(0))?;
        let free_pages = (free_bytes / PAGE_BYTES as u64) as i64;
        let max_pages = page_count.midpoint(free_pages).max(page_count).min(self.max_bytes / PAGE_BYTES);
        self.db.pragma_update(None, "max_page_count", max_pages).map(|()| max_pages)
    }

    /// Deletes expired rows. Then, until 10% of `max_pages` is free, deletes `WatchedSeconds` rows followed by the
    /// oldest rows of any table.
    fn prune_rows(&self, minute: i64, max_pages: i64) -> rusqlite::Result<()> {
        for &table in Table::VARIANTS {
            self.delete_rows_before(table, minute - table.get_retention_minutes())?;
        }
        let cutoff_minute = minute - Table::Quarters.get_retention_minutes();
        self.db.execute("DELETE FROM nodes WHERE seen < ?", [cutoff_minute])?;
        self.db.execute("DELETE FROM spells WHERE ended < ?", [cutoff_minute * 60])?;
        let sql = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count";
        while self.db.query_row(sql, [], |row| row.get::<_, i64>(0))? > max_pages * 9 / 10 {
            let mut oldest_rows = Vec::new();
            for &table in Table::VARIANTS {
                let sql = format!("SELECT min(id) >> 32 FROM {table}");
                let first_minute: Option<i64> = self.db.query_row(&sql, [], |row| row.get(0))?;
                oldest_rows
                    .extend(first_minute.map(|first_minute| (table != Table::WatchedSeconds, first_minute, table)));
            }
            let Some((_, first_minute, table)) = oldest_rows.into_iter().min() else { break };
            self.delete_rows_before(table, first_minute + 1)?;
        }
        Ok(())
    }

    fn delete_rows_before(&self, table: Table, minute: i64) -> rusqlite::Result<()> {
        self.db
            .prepare_cached(&format!("DELETE FROM {table} WHERE id < ?"))?
            .execute([compute_row_id(minute, 0)])
            .map(drop)
    }
}

fn compute_row_id(minute: i64, node_id: i64) -> i64 {
    minute << 32 | node_id
}
