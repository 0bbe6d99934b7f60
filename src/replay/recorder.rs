//! Writes a recording on a dedicated thread. A recording contains no values, passwords or key names.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::format::Entry;
use super::recording::RecordingReader;
use crate::config::Settings;
use crate::engine::Input;
use crate::model::{CulpritType, Key, Now, Reading, fingerprint};

/// Each flush writes one complete gzip member, which stays readable if the daemon is killed afterwards.
const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
const QUEUE_CAPACITY: usize = 20_000;
const MAX_FILE_BYTES: u64 = 8 << 30;
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Queue {
    entries: Vec<Entry>,
    dropped_count: u64,
    is_stop_requested: bool,
    has_stopped: bool,
}

#[derive(Default)]
struct SharedQueue {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl SharedQueue {
    /// Locks the queue once `condition` holds, or after `timeout`.
    fn wait_until(&self, timeout: Duration, condition: impl Fn(&Queue) -> bool) -> MutexGuard<'_, Queue> {
        let mut queue = self.queue.lock();
        self.changed.wait_while_for(&mut queue, |queue| !condition(queue), timeout);
        queue
    }
}

pub struct Recorder(Arc<SharedQueue>);

impl Recorder {
    /// Appends to the recording at `path` if it exists, so that a restart loses nothing. Any other file is rejected.
    pub fn create(path: &Path, settings: &Settings) -> anyhow::Result<Self> {
        let describe_error = || format!("cannot record to {}", path.display());
        let mut file = File::options().create(true).append(true).mode(0o600).open(path).with_context(describe_error)?;
        if file.metadata()?.len() > 0 {
            RecordingReader::open(path).with_context(describe_error)?;
        }
        append_entries(&mut file, vec![Entry::new_start(settings.rules.clone())]).with_context(describe_error)?;
        let shared = Arc::new(SharedQueue::default());
        let recorder = Self(shared.clone());
        crate::supervisor::SUPERVISOR.spawn_thread("record", move || {
            if let Err(error) = run_flush_loop(&shared, &mut file) {
                tracing::error!("the recording has stopped: {error:#}");
            }
            *shared.queue.lock() = Queue { has_stopped: true, ..Queue::default() };
            shared.changed.notify_all();
        })?;
        Ok(recorder)
    }

    /// Never blocks on I/O, since it is called under the engine's lock.
    pub fn record_input(&self, now: Now, input: &Input) {
        let mut queue = self.0.queue.lock();
        match input {
            // Actions do not affect a diagnosis, and their text may contain key names.
            Input::Actions { .. } => {}
            _ if queue.has_stopped => {}
            _ if queue.entries.len() >= QUEUE_CAPACITY => queue.dropped_count += 1,
            _ => queue.entries.push(Entry::Step(now, input.clone())),
        }
    }

    pub fn flush_and_stop(&self) {
        self.0.queue.lock().is_stop_requested = true;
        self.0.changed.notify_all();
        drop(self.0.wait_until(FINAL_FLUSH_TIMEOUT, |queue| queue.has_stopped));
    }
}

fn run_flush_loop(shared: &SharedQueue, file: &mut File) -> anyhow::Result<()> {
    loop {
        let mut queue = shared.wait_until(FLUSH_INTERVAL, |queue| queue.is_stop_requested);
        let (mut entries, is_final_flush) = (std::mem::take(&mut queue.entries), queue.is_stop_requested);
        entries.extend(Some(std::mem::take(&mut queue.dropped_count)).filter(|count| *count > 0).map(Entry::Lost));
        drop(queue);
        append_entries(file, entries)?;
        if is_final_flush {
            return Ok(());
        }
    }
}

fn append_entries(file: &mut File, entries: Vec<Entry>) -> anyhow::Result<()> {
    let file_bytes = file.metadata()?.len();
    ensure!(file_bytes < MAX_FILE_BYTES, "the file has reached the size limit of {} GiB", MAX_FILE_BYTES >> 30);
    let mut lines = Vec::new();
    for mut entry in entries {
        if let Entry::Step(_, input) = &mut entry {
            redact_key_names(input);
        }
        serde_json::to_writer(&mut lines, &entry)?;
        lines.push(b'\n');
    }
    let mut gzip_member = GzEncoder::new(Vec::new(), Compression::new(2));
    gzip_member.write_all(&lines)?;
    // A partial gzip member would make every later member unreadable, so a failed write is truncated.
    Ok(file.write_all(&gzip_member.finish()?).inspect_err(|_| drop(file.set_len(file_bytes)))?)
}

/// A [`Key`] is serialized without its name, but its display label may contain the full name.
fn redact_key_names(input: &mut Input) {
    let format_redacted_label = |prefix: &str, key: &Key| format!("{prefix}#{:08x}", fingerprint(key) >> 32).into();
    match input {
        Input::Reading(_, Reading::Poll(poll)) => {
            for hot_key in poll.capture.iter_mut().flat_map(|capture| &mut capture.hot_keys) {
                hot_key.label = format_redacted_label(&hot_key.prefix, &hot_key.key);
            }
            if let Some(lock) = poll.capture.as_mut().and_then(|capture| capture.polled_lock.as_mut()) {
                lock.label = format_redacted_label(&lock.prefix, &lock.key);
            }
            for big_key in poll.key_scan.iter_mut().flat_map(|scan| &mut scan.big_keys) {
                big_key.label = format_redacted_label(&big_key.prefix, &big_key.key);
            }
            for sampled in poll.sampled_keys.iter_mut().filter(|sampled| sampled.label.is_some()) {
                sampled.label = Some(format_redacted_label(&sampled.prefix, &sampled.key));
            }
        }
        Input::Restore(incidents) => {
            for incident in incidents {
                incident.actions.clear();
                for key in incident.culprits.iter_mut().filter(|culprit| culprit.kind == CulpritType::Key) {
                    let name = std::mem::replace(&mut key.name, "a key".into());
                    for text in [&mut incident.summary, &mut incident.advice] {
                        *text = text.replace(&name, &key.name);
                    }
                }
            }
        }
        _ => {}
    }
}
