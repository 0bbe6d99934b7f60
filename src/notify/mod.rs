//! Stores incident changes and sends notifications. [`Dispatcher`] makes the decisions, and the tasks here do the I/O.
//!
//! A message is stored before its first attempt, and its result before that receiver's next message, so a crash can
//! repeat only the message in flight, with the same id.

mod credentials;
mod daemon_incident;
mod email;
mod formats;
mod heartbeat;
mod metrics;
mod persistence;
mod redaction;
mod rendering;
mod sample;
mod webhook;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use prometheus::Registry;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use daemon_incident::DaemonIncident;
pub use webhook::send_heartbeat;

use crate::clock;
use crate::config::{Channel, Paging, Receiver, Settings, SettingsError};
use crate::dispatch::{
    Attempt, DeliveryResult, Dispatcher, Failure, Message, PartialDelivery, PendingRecipients, PersistedState,
};
use crate::model::notification::WebhookFormat;
use crate::model::{Change, Event, Now, text};
use crate::store::{Store, incidents};
use email::TokenCache;
use metrics::DeliveryMetrics;

/// After this timeout, a message is sent even though it is not yet stored.
const SAVE_BEFORE_SEND_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a command waits for the store, and how long shutdown waits for the store and for attempts in flight.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
const PRUNE_INTERVAL_MINUTES: u64 = 60;

pub struct Notifier(Arc<NotifierState>);

struct NotifierState {
    dispatcher: Mutex<Dispatcher>,
    /// Replaced under the lock of `dispatcher`, so that both always have the same receivers.
    paging: watch::Sender<Arc<Paging>>,
    tokens: Arc<TokenCache>,
    store: Store,
    /// The open incident while writes to the store fail.
    store_incident: Mutex<Option<DaemonIncident>>,
    metrics: DeliveryMetrics,
    dispatcher_changed: Notify,
    requested_save_count: watch::Sender<u64>,
    /// The error of the latest write.
    save_error: Mutex<Option<String>>,
    /// Includes the requests whose write failed.
    completed_save_count: watch::Sender<u64>,
    /// Ends the retry delay of a failed write at shutdown.
    final_save: Notify,
    attempt_tasks: TaskTracker,
    shutdown: CancellationToken,
}

impl Notifier {
    pub fn new(settings: &Settings, store: Store, registry: &Registry) -> anyhow::Result<Self> {
        let routing = settings.paging.routing.clone();
        let dispatcher = Dispatcher::new(routing, PersistedState::default(), fastrand::u64(..), clock::now());
        Ok(Self(Arc::new(NotifierState {
            dispatcher: Mutex::new(dispatcher),
            paging: watch::Sender::new(Arc::new(settings.paging.clone())),
            tokens: Arc::new(TokenCache::new(&settings.state_dir, true)),
            store,
            store_incident: Mutex::default(),
            save_error: Mutex::default(),
            metrics: DeliveryMetrics::new(registry)?,
            dispatcher_changed: Notify::new(),
            requested_save_count: watch::Sender::new(0),
            completed_save_count: watch::Sender::new(0),
            final_save: Notify::new(),
            attempt_tasks: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        })))
    }

    pub fn restore_state(&self, state: PersistedState) {
        self.lock_dispatcher().restore_state(state, clock::now());
        self.0.dispatcher_changed.notify_one();
    }

    /// Never returns.
    pub async fn run(&self) {
        let state = &self.0;
        tokio::join!(
            persistence::run_save_loop(state),
            state.run_dispatch_loop(),
            state.run_maintenance_loop(),
            credentials::run_token_refresh_loop(state),
            credentials::run_routing_key_loop(state)
        );
    }

    /// Never returns. The heartbeat is sent only while `check_health` succeeds.
    pub async fn run_heartbeat(&self, check_health: impl Fn() -> Result<(), String>) {
        heartbeat::run_heartbeat_loop(&self.0, check_health).await;
    }

    /// Does no I/O, since it is called under the engine's lock.
    pub fn submit_changes(&self, changes: Vec<Change>) {
        self.0.submit_changes(changes);
    }

    /// For reads; `execute_command` makes changes. The engine takes this lock too, so never hold it across an `await`.
    pub fn lock_dispatcher(&self) -> MutexGuard<'_, Dispatcher> {
        self.0.dispatcher.lock()
    }

    /// Applies `command`, and waits up to `FLUSH_TIMEOUT` for its changes to be stored. Returns its value, and the
    /// store's error if they were not.
    pub async fn execute_command<T>(&self, command: impl FnOnce(&mut Dispatcher, Now) -> T) -> (T, Option<String>) {
        let result = command(&mut self.lock_dispatcher(), clock::now());
        self.0.dispatcher_changed.notify_one();
        let has_completed = self.0.request_save_with_timeout(FLUSH_TIMEOUT).await;
        let timeout_error = (!has_completed).then(|| format!("SQLite write timed out after {FLUSH_TIMEOUT:?}"));
        (result, self.0.save_error.lock().clone().or(timeout_error))
    }

    pub async fn reconfigure(&self, settings: &Settings) {
        let paging = &settings.paging;
        let replace_settings = |dispatcher: &mut Dispatcher, now| {
            dispatcher.configure(paging.routing.clone(), now);
            self.0.paging.send_replace(Arc::new(paging.clone()))
        };
        for receiver in &self.execute_command(replace_settings).await.0.receivers {
            if paging.find_receiver(&receiver.route.name).is_none() {
                self.0.metrics.remove_receiver(&receiver.route.name);
            }
        }
    }

    /// Waits for the attempts in flight, so that the next run does not repeat them, and stores all changes.
    pub async fn stop(&self) {
        self.0.shutdown.cancel();
        if persistence::report_unresolved_at_shutdown(&self.0) {
            self.0.start_attempts();
        }
        self.0.attempt_tasks.close();
        let _ = timeout(FLUSH_TIMEOUT, self.0.attempt_tasks.wait()).await;
        self.0.final_save.notify_one();
        let _ = timeout(FLUSH_TIMEOUT, self.0.request_save()).await;
    }
}

impl NotifierState {
    fn submit_changes(&self, changes: impl IntoIterator<Item = Change>) {
        let (mut dispatcher, now) = (self.dispatcher.lock(), clock::now());
        changes.into_iter().for_each(|change| dispatcher.apply_change(change, now));
        self.dispatcher_changed.notify_one();
    }

    /// Requests a write of all changes, even if the future is dropped. It completes when the write succeeds or fails.
    fn request_save(&self) -> impl Future<Output = ()> + use<> {
        self.requested_save_count.send_modify(|count| *count += 1);
        let (request_count, mut completed) =
            (*self.requested_save_count.borrow(), self.completed_save_count.subscribe());
        async move { drop(completed.wait_for(|count| *count >= request_count).await) }
    }

    /// Returns whether the write completed in time. Does not wait if the previous write failed.
    fn request_save_with_timeout(&self, save_timeout: Duration) -> impl Future<Output = bool> + use<> {
        let (saved, is_failing) = (self.request_save(), self.metrics.store_failed.get() == 1);
        async move { timeout(if is_failing { Duration::ZERO } else { save_timeout }, saved).await.is_ok() }
    }

    async fn run_dispatch_loop(self: &Arc<Self>) {
        while !self.shutdown.is_cancelled() {
            let wake_at = self.start_attempts();
            let delay = Duration::from_secs_f64((wake_at - clock::now().monotonic_seconds).max(0.001));
            let _ = timeout(delay, self.dispatcher_changed.notified()).await;
        }
    }

    /// Returns when it must next be called, in monotonic seconds.
    fn start_attempts(self: &Arc<Self>) -> f64 {
        let mut dispatcher = self.dispatcher.lock();
        for attempt in dispatcher.start_due_attempts(clock::now()) {
            let (state, paging) = (self.clone(), self.paging.borrow().clone());
            let saved = self.request_save_with_timeout(SAVE_BEFORE_SEND_TIMEOUT);
            self.attempt_tasks.spawn(async move {
                saved.await;
                state.execute_attempt(attempt, paging).await;
            });
        }
        drop(self.request_save());
        self.metrics.update_from_dispatcher(&dispatcher);
        dispatcher.get_next_wake_time()
    }

    async fn execute_attempt(&self, attempt: Attempt, paging: Arc<Paging>) {
        let Attempt { receiver_id, receiver: route, message, failure_count, recipients } = attempt;
        let (name, id) = (route.name.clone(), message.id.clone());
        let is_last_attempt = recipients.as_ref().is_some_and(PendingRecipients::is_last_attempt);
        let tokens = self.tokens.clone();
        // A separate task, so that a panic while sending one message does not block the queue.
        let send_task = tokio::spawn(async move {
            let receiver = paging.find_receiver(&route.name).expect("every route belongs to a receiver");
            send_message(receiver, &message, recipients.as_ref(), &paging, &tokens).await
        });
        let result = send_task.await.unwrap_or_else(|_| Err(Failure::permanent("the send task panicked")));
        let is_retried = self.dispatcher.lock().finish_attempt(receiver_id, &result, clock::now());
        self.dispatcher_changed.notify_one();
        // The log and the metrics report the dispatcher's decision, which retries even a rejected resolution.
        let result = result.map_err(|failure| Failure { retry_after: is_retried.then_some(Duration::ZERO), ..failure });
        match &result {
            Ok(Some(PartialDelivery { description, .. })) | Err(Failure { description, .. }) if is_last_attempt => {
                tracing::error!("{name}: retries of message {id} are exhausted for some recipients: {description}");
            }
            Ok(Some(PartialDelivery { description, .. })) => {
                tracing::warn!("{name} accepted message {id} for only some recipients: {description}");
            }
            Ok(None) if failure_count > 0 => tracing::info!("{name} recovered after {failure_count} failed attempt(s)"),
            Err(Failure { description, retry_after: None }) => {
                tracing::error!("{name} refused message {id}: {description}");
            }
            Err(Failure { description, .. }) if failure_count == 0 => {
                tracing::warn!("delivery to {name} failed and will be retried: {description}");
            }
            _ => {}
        }
        self.metrics.count_attempt(&name, &result);
    }

    /// Queues digests and prunes incidents, at the start of a minute. After a store error, a later iteration retries.
    async fn run_maintenance_loop(&self) {
        for minute in 0.. {
            let now = clock::now();
            let due_digests = self.dispatcher.lock().list_due_digests(now);
            for (receiver_id, since) in due_digests {
                if let Ok(incidents) = self.store.run_job(move |db| incidents::list_watch_level_since(db, since)).await
                {
                    self.dispatcher.lock().enqueue_digest(receiver_id, incidents, now);
                    self.dispatcher_changed.notify_one();
                }
            }
            if minute % PRUNE_INTERVAL_MINUTES == 0 {
                let _ = self.store.run_job(move |db| incidents::prune_incidents(db, now.time)).await;
            }
            sleep(Duration::from_secs_f64(60.0 - clock::now().time.as_seconds().rem_euclid(60.0))).await;
        }
    }
}

async fn send_message(
    receiver: &Receiver,
    message: &Message,
    recipients: Option<&PendingRecipients>,
    paging: &Paging,
    tokens: &TokenCache,
) -> DeliveryResult {
    match &receiver.channel {
        Channel::Webhook(webhook) => webhook::send_message(webhook, &receiver.route, message, paging).await,
        Channel::Email(settings) => email::send_message(settings, message, recipients, paging, tokens).await,
    }
}

/// Sends the sample message. A PagerDuty alert is then resolved, while an Alertmanager alert expires.
pub async fn send_test_message(receiver: &Receiver, paging: &Paging, state_directory: &Path) -> DeliveryResult {
    let (now, tokens) = (clock::now().time, TokenCache::new(state_directory, false));
    let partial = send_message(receiver, &sample::create_message(Event::Opened, now), None, paging, &tokens).await?;
    if receiver.route.format == Some(WebhookFormat::Pagerduty) {
        let resolution = sample::create_message(Event::Resolved, now);
        send_message(receiver, &resolution, None, paging, &tokens).await.map_err(|failure| Failure {
            description: format!("the test alert is still open, so resolve it manually: {}", failure.description),
            ..failure
        })?;
    }
    Ok(partial)
}

/// Fails if a webhook's template cannot render the sample messages. `config` checks only its syntax.
pub fn validate_settings(settings: &Settings) -> Result<(), SettingsError> {
    for receiver in &settings.paging.receivers {
        if let Channel::Webhook(webhook) = &receiver.channel
            && let Some(template) = &webhook.template
            && let Err(error) = formats::validate_template(template)
        {
            let (name, key, error) = (&receiver.route.name, template.setting_key, text::sanitize_line(&error, 1000));
            return Err(SettingsError(format!("receiver `{name}`: webhook.{key}: {error}")));
        }
    }
    Ok(())
}
