//! The state directory, and `cachewarden.db` in it. Jobs run in submission order, on a dedicated thread.

pub mod baselines;
mod baselines_v1;
pub mod database_file;
pub mod file;
pub mod format;
pub mod incidents;
pub mod masking;
mod migrations;
pub mod outbox;
pub mod pins;
pub mod protection;
pub mod state_directory;
#[cfg(test)]
mod tests;
pub(crate) mod worker;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use rusqlite::{Connection, Row};
use serde::de::DeserializeOwned;

use database_file::{DatabaseFile, STATE_DATABASE};
use worker::{ResultSender, SqliteWorker};

const QUEUE_CAPACITY: usize = 1024;
/// A restore checks the integrity of the whole file, and may read 500,000 bans.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);
/// The WAL is truncated to this size after a large transaction.
const MAX_WAL_BYTES: u32 = 8 << 20;

const LOST_DATABASE_ERROR: &str = "it is empty or was missing, although the state directory has been used, so its \
    incidents, bans and baselines are lost. Replace it with a backup, or delete it to start with a new database";

struct OpenDatabase {
    connection: Connection,
    file: DatabaseFile,
    inode: Option<u64>,
}

/// The open database, or the error message with which every job fails.
type DatabaseState = Result<OpenDatabase, String>;

#[derive(Clone)]
pub struct Store(Arc<SqliteWorker<DatabaseState>>);

impl Store {
    /// A file that cannot be opened is not modified, and every job fails until `load_initial_state` succeeds.
    pub fn open(state_directory: &Path) -> anyhow::Result<Self> {
        let path = state_directory.join(STATE_DATABASE);
        let worker = SqliteWorker::spawn("store", &path, QUEUE_CAPACITY, open_database(&path));
        ensure!(worker.is_running(), "SQLite worker is not running: path={}", path.display());
        Ok(Self(Arc::new(worker)))
    }

    /// Retries a failed open, and runs `load_state` on the previous run's data. Unless the caller receives that state,
    /// the database is closed again, so that no unread row is overwritten.
    pub async fn load_initial_state<T: Send + 'static>(
        &self,
        load_state: impl FnOnce(&Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let path = self.0.path.clone();
        let job = move |state: &mut DatabaseState, sender: ResultSender<T>| {
            if state.is_err() {
                *state = open_database(&path);
            }
            let result = get_connection(state).and_then(|db| load_state(db));
            let error = result.as_ref().err().map(ToString::to_string);
            let is_delivered = sender.send(result).is_ok();
            if state.is_ok() && (error.is_some() || !is_delivered) {
                let error = error.unwrap_or_else(|| format!("timed out after {RESTORE_TIMEOUT:?}"));
                DatabaseFile(path.to_path_buf()).mark_damaged();
                *state = Err(format!("{} cannot be read: {error}", path.display()));
            }
        };
        self.0.run_job_with_sender(RESTORE_TIMEOUT, job).await
    }

    pub async fn run_job<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Connection) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        self.0.run_job(|state| get_connection(state).and_then(job)).await
    }

    /// Moves the commits in the WAL into the database file, which is then self-contained.
    pub async fn checkpoint_wal(&self) -> anyhow::Result<()> {
        self.run_job(|db| Ok(db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)).await
    }
}

fn get_connection(state: &mut DatabaseState) -> anyhow::Result<&mut Connection> {
    let OpenDatabase { connection, file, inode } = state.as_mut().map_err(|error| anyhow!("{error}"))?;
    ensure!(
        file.read_inode() == *inode,
        "{} was deleted, emptied or replaced while in use; restore a backup if there is one, and restart the daemon",
        file.0.display()
    );
    Ok(connection)
}

fn open_database(path: &Path) -> DatabaseState {
    let file = DatabaseFile(path.to_owned());
    let connection = if file.is_lost() {
        // A missing file is replaced with an empty one, so that deletion acknowledges the loss in both cases.
        let _ = std::fs::File::create_new(path);
        Err(anyhow!(LOST_DATABASE_ERROR))
    } else {
        // The `normal` locking mode needs a shared-memory index file, which cannot be created on a full disk.
        file.open_with(|path| open_connection(path, "normal").or_else(|_| open_connection(path, "exclusive")))
    };
    match connection {
        Ok(connection) => Ok(OpenDatabase { connection, inode: file.read_inode(), file }),
        Err(error) => {
            // A marker without a database file would acknowledge the loss before it has been reported.
            if path.exists() {
                file.mark_damaged();
            }
            Err(format!("{} cannot be opened: {error}", path.display()))
        }
    }
}

fn open_connection(path: &Path, locking_mode: &str) -> anyhow::Result<Connection> {
    let mut db = Connection::open(path)?;
    db.pragma_update(None, "locking_mode", locking_mode)?;
    migrations::read_version(&db)?;
    // In KiB. The operating system caches the file too.
    db.pragma_update(None, "cache_size", -256)?;
    db.pragma_update(None, "journal_mode", "wal")?;
    db.pragma_update(None, "synchronous", "normal")?;
    db.pragma_update(None, "journal_size_limit", MAX_WAL_BYTES)?;
    let check_result: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(check_result == "ok", "the file is corrupt: PRAGMA quick_check failed");
    migrations::apply_migrations(&mut db)?;
    Ok(db)
}

/// Decodes the JSON at `column_index`. An invalid row is logged and skipped, so that the other rows still load.
fn decode_json_column<T: DeserializeOwned>(row: &Row, column_index: usize) -> Option<T> {
    let decode = || anyhow::Ok(serde_json::from_slice(row.get_ref(column_index)?.as_bytes()?)?);
    decode().inspect_err(|error| tracing::warn!("skipped a stored row with invalid JSON: {error}")).ok()
}
