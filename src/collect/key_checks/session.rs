//! The connection of the key checks. It counts their lookups, and does not repeat a refused request.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use redis::{ServerError, Value};
use tokio::time::Instant;

use crate::collect::probe_counts::CallCounts;
use crate::config::Endpoint;
use crate::model::{Fault, FaultCause, Key};
use crate::redis_io::{Connector, REFUSAL_RETRY_DELAY, ReadCommand, ReadOnlyClient, ReadPipeline, as_bytes};

const REPLY_TIMEOUT: Duration = Duration::from_secs(6);
const MAX_REFUSALS: usize = 2000;

/// A command and its arguments. Except for SCAN, the first argument is the key.
pub type Request<'a> = (ReadCommand, Vec<&'a [u8]>);

#[derive(PartialEq, Eq, Hash)]
enum Refusal {
    Command(&'static str),
    Database(u32),
    Key(Key),
}

pub struct Session {
    connector: Connector,
    client: Option<ReadOnlyClient>,
    selected_db: u32,
    retry_times: HashMap<Refusal, Instant>,
    call_counts: Arc<Mutex<CallCounts>>,
}

impl Session {
    pub fn new(connector: Connector, call_counts: Arc<Mutex<CallCounts>>) -> Self {
        Self { connector, client: None, selected_db: 0, retry_times: HashMap::default(), call_counts }
    }

    pub fn get_endpoint(&self) -> &Endpoint {
        self.connector.endpoint()
    }

    /// Does nothing if it is connected. With `use_no_touch`, lookups do not change the eviction order.
    pub async fn connect(&mut self, use_no_touch: bool) -> Result<(), Fault> {
        if self.client.is_none() {
            let mut client = self.connector.connect_read_only().await?;
            if use_no_touch {
                client.execute_command(ReadCommand::ClientNoTouch, &["ON"], REPLY_TIMEOUT).await?;
            }
            (self.client, self.selected_db) = (Some(client), 0);
        }
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.client = None;
    }

    /// Returns one reply per request, which is `None` if the request was refused or failed.
    pub async fn execute_requests(&mut self, db: u32, requests: &[Request<'_>]) -> Result<Vec<Option<Value>>, Fault> {
        self.retry_times.retain(|_, retry_time| Instant::now() < *retry_time);
        let mut replies = vec![None; requests.len()];
        let is_allowed = |&index: &usize| {
            let (command, arguments) = &requests[index];
            let refusals =
                [Refusal::Command(command.into()), Refusal::Database(db), Refusal::Key(Key::new(db, arguments[0]))];
            !refusals.iter().any(|refusal| self.retry_times.contains_key(refusal))
        };
        let indices: Vec<usize> = (0..requests.len()).filter(is_allowed).collect();
        if indices.is_empty() || !self.select_database(db).await? {
            return Ok(replies);
        }
        let mut pipeline = ReadPipeline::default();
        for (command, arguments) in indices.iter().map(|&index| &requests[index]) {
            pipeline.add_command(*command).arg(arguments);
        }
        for (index, reply) in indices.into_iter().zip(self.execute_pipeline(pipeline).await?) {
            self.record_call(requests[index].0, &reply);
            match reply {
                Value::ServerError(error) => self.record_error(db, &requests[index], &error),
                reply => replies[index] = Some(reply),
            }
        }
        Ok(replies)
    }

    fn record_call(&self, command: ReadCommand, reply: &Value) {
        let (mut counts, is_miss) = (self.call_counts.lock(), classify_lookup(command, reply));
        if let Some(is_miss) = is_miss {
            counts.lookups.record_lookup(is_miss);
        }
        // The server does not count a call that it rejects.
        if is_miss.is_some() || !matches!(reply, Value::ServerError(_)) {
            counts.record_call(command);
        }
    }

    async fn execute_pipeline(&mut self, mut pipeline: ReadPipeline) -> Result<Vec<Value>, Fault> {
        let client = self.client.as_mut().ok_or_else(|| Fault::new(FaultCause::Closed, ""))?;
        client.execute_pipeline(&mut pipeline, REPLY_TIMEOUT).await
    }

    /// Returns whether `db` is selected.
    async fn select_database(&mut self, db: u32) -> Result<bool, Fault> {
        if self.selected_db != db {
            let mut pipeline = ReadPipeline::default();
            pipeline.add_command(ReadCommand::Select).arg(db);
            match &self.execute_pipeline(pipeline).await?[0] {
                Value::ServerError(error) if is_refusal(error) => self.record_refusal(Refusal::Database(db), error),
                Value::ServerError(_) => {}
                _ => self.selected_db = db,
            }
        }
        Ok(self.selected_db == db)
    }

    fn record_error(&mut self, db: u32, (command, arguments): &Request<'_>, error: &ServerError) {
        let details = error.details().unwrap_or_default();
        if error.code() == "NOPERM" && details.contains("access") && details.contains(" key") {
            self.record_refusal(Refusal::Key(Key::new(db, arguments[0])), error);
        } else if is_refusal(error) {
            self.record_refusal(Refusal::Command(command.into()), error);
        }
    }

    /// The error's details may contain a key, so they are never logged.
    fn record_refusal(&mut self, refusal: Refusal, error: &ServerError) {
        let is_logged =
            |other: &Refusal| *other == refusal || matches!((other, &refusal), (Refusal::Key(_), Refusal::Key(_)));
        if !self.retry_times.keys().any(is_logged) {
            let subject = match &refusal {
                Refusal::Command(name) => name.replace('-', " "),
                Refusal::Database(db) => format!("SELECT {db}"),
                Refusal::Key(_) => "a checked key".to_owned(),
            };
            tracing::warn!(
                "{}: some key metrics are missing, since the server returned {} for {subject}; retrying in {REFUSAL_RETRY_DELAY:?}",
                self.get_endpoint(),
                error.code()
            );
        }
        if self.retry_times.len() < MAX_REFUSALS {
            self.retry_times.insert(refusal, Instant::now() + REFUSAL_RETRY_DELAY);
        }
    }
}

fn is_refusal(error: &ServerError) -> bool {
    matches!(error.code(), "NOPERM" | "ERR") && !is_missing_key(error)
}

fn is_missing_key(error: &ServerError) -> bool {
    error.details() == Some("no such key")
}

/// Returns whether the server counted a miss for `reply`, or `None` if it counted no lookup.
fn classify_lookup(command: ReadCommand, reply: &Value) -> Option<bool> {
    use ReadCommand::{Hlen, Llen, Scan, Scard, Type, Zcard};
    match (command, reply) {
        (Scan, _) => None,
        (_, Value::ServerError(error)) if is_missing_key(error) => Some(true),
        (_, Value::ServerError(error)) => matches!(error.code(), "WRONGTYPE" | "NOGROUP").then_some(false),
        (Type, _) => Some(as_bytes(reply) == Some(b"none")),
        // These types are deleted with their last element.
        (Hlen | Llen | Scard | Zcard, Value::Int(0)) => Some(true),
        _ => Some(false),
    }
}
