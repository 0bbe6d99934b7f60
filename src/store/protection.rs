//! Stores bans, ban histories, switches and rule states as JSON records, and the audit log.

use rusqlite::{Connection, params};

use super::decode_json_column;
use crate::model::protection::AuditEntry;
use crate::protection::policy::{Record, RecordKey, UnsavedBatch};

const MAX_AUDIT_ENTRIES: u32 = 100_000;

pub fn load_records(db: &Connection) -> anyhow::Result<Vec<Record>> {
    let mut statement = db.prepare("SELECT body FROM protection")?;
    Ok(statement
        .query_map([], |row| Ok(decode_json_column(row, 0)))?
        .filter_map(Result::transpose)
        .collect::<Result<_, _>>()?)
}

pub fn save_batch(db: &mut Connection, batch: &UnsavedBatch) -> anyhow::Result<()> {
    let db = db.transaction()?;
    for (key, record) in &batch.records {
        let (kind, name) = match key {
            RecordKey::Ban(address) => ("ban", address.to_string()),
            RecordKey::BanHistory(address) => ("offender", address.to_string()),
            RecordKey::Switch(name) => ("switch", name.clone()),
            RecordKey::MitigationRule(name) => ("measure", name.clone()),
        };
        match record.as_ref().map(serde_json::to_string).transpose()? {
            Some(body) => db
                .prepare_cached("INSERT OR REPLACE INTO protection VALUES (?, ?, ?)")?
                .execute([kind, &name, &body])?,
            None => db.prepare_cached("DELETE FROM protection WHERE kind = ? AND name = ?")?.execute([kind, &name])?,
        };
    }
    for entry in &batch.audit_entries {
        db.prepare_cached("INSERT INTO audit (body) VALUES (?)")?.execute([serde_json::to_string(entry)?])?;
    }
    db.execute("DELETE FROM audit WHERE number <= (SELECT max(number) FROM audit) - ?", params![MAX_AUDIT_ENTRIES])?;
    Ok(db.commit()?)
}

/// At most `limit` entries before the row number `cursor`, newest first, and the number of the last row read.
pub fn list_audit_entries(
    db: &Connection,
    cursor: Option<i64>,
    limit: u32,
) -> anyhow::Result<(Vec<AuditEntry>, Option<i64>)> {
    let mut statement =
        db.prepare_cached("SELECT body, number FROM audit WHERE number < ? ORDER BY number DESC LIMIT ?")?;
    let rows = statement
        .query_map(params![cursor.unwrap_or(i64::MAX), limit], |row| Ok((decode_json_column(row, 0), row.get(1)?)))?;
    let rows: Vec<(Option<AuditEntry>, i64)> = rows.collect::<Result<_, _>>()?;
    let next_cursor = rows.last().map(|(_, number)| *number);
    Ok((rows.into_iter().filter_map(|(entry, _)| entry).collect(), next_cursor))
}
