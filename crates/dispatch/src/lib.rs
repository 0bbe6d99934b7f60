//! Routing, grouping, silences and retries: decides which receiver gets which notification, and when.
//!
//! The crate reads no clock, socket or file, and every call takes the current time. The state in memory is
//! authoritative and the store holds a copy, so a store failure does not stop deliveries.

mod alertmanager;
mod clock_step;
mod digest;
mod flapping;
mod incident;
mod message;
mod persistence;
mod queue;
mod receiver_registry;
mod recipient_retry;
mod resolution;
mod silence;
#[cfg(test)]
mod tests;
mod timeline;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cachewarden_model::notification::{ReceiverRoute, RoutingSettings};
use cachewarden_model::{Change, ClockStepDetector, Event, Incident, Kind, Now, Time, Trace, fingerprint};

pub use flapping::FLAPPING_HOLD_SECONDS;
pub use incident::{DeliveryState, TrackedIncident};
pub use message::{
    AlertTags, DeliveryResult, Envelope, Failure, Message, Notification, PartialDelivery, PendingRecipients, Reason,
};
pub use persistence::{PersistedState, WriteBatch};
pub use silence::{CommandError, MAX_TEXT_LENGTH, MIN_ID_PREFIX_LENGTH, Silence, SilenceRequest};
pub use timeline::{DeliveryOutcome, DeliveryRecord, Repeats, Timeline, TimelineEntry, TimelineEvent, split_summary};
pub use view::{DeliveryView, IncidentView, ReceiverView};

use incident::{Delivery, NextAction, NotificationState};
use persistence::{DirtySet, PagingRecord};
use queue::{InFlight, Queue};

/// Every incident is re-evaluated at least this often, in case the wall clock has stepped.
const MAX_EVALUATION_INTERVAL_SECONDS: f64 = 60.0;

#[derive(Default)]
pub struct Dispatcher {
    routing: Arc<RoutingSettings>,
    incidents: BTreeMap<String, TrackedIncident>,
    /// By receiver id.
    queues: BTreeMap<u32, Queue>,
    record: PagingRecord,
    /// The monotonic times of recent pages, by cache and kind.
    page_times: BTreeMap<(String, Kind), Vec<f64>>,
    evaluate_at: f64,
    clock_steps: ClockStepDetector,
    /// The wall-clock time of the call in progress.
    current_time: Time,
    /// Makes the ids of this process differ from those of other processes.
    seed: u64,
    last_sequence: i64,
    /// No stored notification has a higher sequence number.
    max_stored_sequence: i64,
    dirty: DirtySet,
    pending_write: Option<DirtySet>,
    /// Notifications dropped because their queue was full, they expired, or their receiver was removed.
    pub dropped_count: u64,
}

/// A delivery attempt for the caller to execute. Its result goes to [`Dispatcher::finish_attempt`].
pub struct Attempt {
    pub receiver_id: u32,
    pub receiver: Arc<ReceiverRoute>,
    pub message: Message,
    /// The number of previous attempts to send `message`.
    pub failure_count: u32,
    /// Set if an email is retried for only some of its recipients.
    pub recipients: Option<PendingRecipients>,
}

impl Dispatcher {
    pub fn new(routing: Arc<RoutingSettings>, state: PersistedState, seed: u64, now: Now) -> Self {
        // Sequence numbers start from the time, so that they do not collide with stored ones that are loaded later.
        let mut dispatcher = Self { seed, last_sequence: now.time.as_millis() * 1000, ..Self::default() };
        dispatcher.configure(routing, now);
        dispatcher.restore_state(state, now);
        dispatcher
    }

    pub fn apply_change(&mut self, change: Change, now: Now) {
        self.apply_clock_step(now);
        let (id, incident) = (change.incident.id.clone(), Arc::new(change.incident));
        let (previous, mut state) = match self.incidents.remove(&id) {
            Some(tracked) => (Some(tracked.incident), tracked.state),
            None => (None, NotificationState::default()),
        };
        state.get_timeline_mut().record_change(previous.as_deref(), &incident, now.time);
        if let Some(previous) = previous {
            // An acknowledgement is cleared when the severity rises.
            if state.acknowledged.take_if(|_| incident.severity > previous.severity).is_some() {
                state.get_timeline_mut().push(now.time, TimelineEvent::AcknowledgementCleared);
            }
            if incident.started_at != previous.started_at {
                state.clock_step_seconds = 0.0;
            }
        }
        state.event_count += u32::from(change.event.is_some());
        let mut tracked = TrackedIncident { incident, state };
        if tracked.incident.resolved_at.is_some() {
            if let Some(flapping) = &mut tracked.state.flapping {
                flapping.held_until = Some(now.time.add_seconds(FLAPPING_HOLD_SECONDS));
            }
            if self.record.silences.iter().any(|silence| silence.ends_at.is_none()) {
                self.evaluate_at = 0.0;
            }
        } else if tracked.incident.severity.is_paging() && tracked.state.first_paged_kind.is_none() {
            self.detect_flapping(&mut tracked, now);
        }
        self.incidents.insert(id.clone(), tracked);
        self.evaluate_incident(&id, change.trace.map(Arc::new), now);
        self.dirty.incidents.insert(id);
    }

    /// Queues the notifications that are due, and starts at most one attempt per receiver.
    pub fn start_due_attempts(&mut self, now: Now) -> Vec<Attempt> {
        self.apply_clock_step(now);
        let receiver_ids: Vec<u32> = self.queues.keys().copied().collect();
        if now.monotonic_seconds >= self.evaluate_at {
            self.evaluate_at = now.monotonic_seconds + MAX_EVALUATION_INTERVAL_SECONDS;
            self.expire_holds(now);
            self.expire_silences(now);
            let mut ids_by_start: Vec<_> =
                self.incidents.iter().map(|(id, tracked)| (tracked.incident.started_at, id.clone())).collect();
            ids_by_start.sort_unstable();
            ids_by_start.iter().for_each(|(_, id)| self.evaluate_incident(id, None, now));
            receiver_ids.iter().for_each(|receiver_id| self.expire_notifications(*receiver_id, now));
        }
        receiver_ids
            .into_iter()
            .filter_map(|receiver_id| {
                self.start_attempt(receiver_id, now).or_else(|| self.start_recipient_retry(receiver_id, now))
            })
            .collect()
    }

    /// When `start_due_attempts` must next be called, in monotonic seconds.
    pub fn get_next_wake_time(&self) -> f64 {
        self.queues
            .values()
            .map(|queue| queue.next_check_at)
            .chain(self.list_recipient_retry_times())
            .fold(self.evaluate_at, f64::min)
    }

    /// Records the `result` of the attempt in flight for `receiver_id`. Returns whether its message will be retried.
    pub fn finish_attempt(&mut self, receiver_id: u32, result: &DeliveryResult, now: Now) -> bool {
        self.apply_clock_step(now);
        if let Some(InFlight::Queued(id) | InFlight::RecipientRetry(id)) =
            self.queues.get(&receiver_id).and_then(|queue| queue.in_flight.as_ref())
        {
            self.record_attempt(receiver_id, &id.clone(), result, now.time);
        }
        let Some(queue) = self.queues.get_mut(&receiver_id) else { return false };
        queue.next_check_at = 0.0;
        let id = match queue.in_flight.take() {
            Some(InFlight::Queued(id)) => id,
            Some(InFlight::RecipientRetry(id)) => return self.finish_recipient_retry(&id, result, now),
            None => return false,
        };
        if !queue.finish_attempt(&id, result.as_ref().err(), now) {
            let newly_rejected =
                queue.notifications.iter().filter(|(_, notification)| notification.rejected_at == Some(now.time));
            self.dirty.mark_notifications(receiver_id, newly_rejected.map(|(sequence, _)| *sequence));
            return true;
        }
        let receiver = queue.receiver.clone();
        let completed: Vec<_> =
            queue.notifications.extract_if(.., |_, notification| notification.get_message_id() == Some(&id)).collect();
        for (sequence, notification) in &completed {
            self.dirty.notifications.insert((receiver_id, *sequence));
            let Some(delivery) = self.get_delivery_mut(notification) else { continue };
            (delivery.state, delivery.error) = match result {
                Ok(partial) => (DeliveryState::Delivered, partial.as_ref().map(|partial| partial.description.clone())),
                Err(failure) => (DeliveryState::Refused, Some(failure.description.clone())),
            };
            if result.is_ok() {
                (delivery.delivered_count, delivery.delivered_at) = (delivery.delivered_count + 1, Some(now.time));
                delivery.repeat_at =
                    alertmanager::schedule_repeat(&receiver, notification, &mut delivery.repeat_until, now.time);
                if let Some(repeat_at) = delivery.repeat_at {
                    self.schedule_evaluation(repeat_at, now);
                }
            }
        }
        if let Ok(Some(partial)) = result
            && !partial.deferred_recipients.is_empty()
            && let Some(message) =
                Message::from_notifications(completed.into_iter().map(|(_, notification)| notification).collect())
        {
            self.schedule_recipient_retry(receiver_id, message, partial.deferred_recipients.clone(), now);
        }
        false
    }

    /// Queues every notification that is due for the incident `id`, and schedules its next evaluation.
    fn evaluate_incident(&mut self, id: &str, trace: Option<Arc<Trace>>, now: Now) {
        let is_silenced = self.update_silence_state(id, now);
        let Some(tracked) = self.incidents.get(id) else { return };
        let is_selected = |receiver: &ReceiverRoute| receiver.selector.matches(&tracked.incident, &self.routing.labels);
        // Filters that divide the caches among the receivers must not hide a fault of the daemon.
        let is_for_all = tracked.incident.cache == Incident::DAEMON_CACHE
            && !self.routing.labels.contains_key(Incident::DAEMON_CACHE)
            && !self.routing.receivers.iter().any(|receiver| is_selected(receiver));
        let actions = self.queues.iter().map(|(receiver_id, Queue { receiver, .. })| {
            let is_routed = is_for_all || is_selected(receiver);
            let action = tracked.get_next_action(*receiver_id, receiver, is_routed, is_silenced, now.time);
            (*receiver_id, action, receiver.remind_interval)
        });
        let (actions, held_until): (Vec<_>, _) = (actions.collect(), tracked.get_hold_end());
        held_until.into_iter().for_each(|until| self.schedule_evaluation(until, now));
        for (receiver_id, action, remind_interval) in actions {
            match action {
                NextAction::Notify(event, reason) => {
                    self.notify_receiver(id, receiver_id, (event, reason), trace.clone(), now);
                    remind_interval
                        .into_iter()
                        .for_each(|interval| self.schedule_evaluation(now.time.add_duration(interval), now));
                }
                NextAction::Wait(due) => self.schedule_evaluation(due, now),
                NextAction::Nothing => {}
            }
        }
    }

    /// `due` is rounded up to a whole second, so that the reminders of many caches share one evaluation.
    fn schedule_evaluation(&mut self, due: Time, now: Now) {
        let due = due.add_seconds(0.999).truncate_to_seconds();
        self.evaluate_at = self.evaluate_at.min(now.monotonic_seconds + due.seconds_since(now.time));
    }

    fn notify_receiver(
        &mut self,
        id: &str,
        receiver_id: u32,
        (event, reason): (Event, Reason),
        trace: Option<Arc<Trace>>,
        now: Now,
    ) {
        let (Some(tracked), Some(queue)) = (self.incidents.get_mut(id), self.queues.get_mut(&receiver_id)) else {
            return;
        };
        let last_queued = tracked.to_snapshot(now.time);
        let delivery = tracked.state.deliveries.entry(receiver_id);
        let delivery = delivery.or_insert_with(|| Delivery::new(&queue.receiver.name, id, last_queued));
        (delivery.last_queued, delivery.repeat_at) = (last_queued, None);
        if delivery.has_only_rejections() {
            delivery.state = DeliveryState::Pending;
        }
        delivery.kinds.insert(tracked.incident.kind);
        let (external_id, last_sequence) = (delivery.external_id.clone(), delivery.last_sequence);
        let notification =
            Notification::new(receiver_id, event, reason, tracked.to_receiver_view(&external_id, event), now.time);
        let mut notification = Notification {
            incident_id: id.to_owned(),
            trace,
            flapping: tracked.state.flapping.is_some(),
            ..notification
        };
        self.dirty.incidents.insert(id.to_owned());
        // A notification that is not yet assigned to a message is updated in place, instead of queuing another.
        match queue
            .notifications
            .get_mut(&last_sequence)
            .filter(|pending| pending.envelope.is_none() && pending.incident_id == id)
        {
            Some(pending) if event == Event::Updated => {
                pending.incident = notification.incident;
                pending.trace = notification.trace.or(pending.trace.take());
                if pending.reason == Reason::Reminder {
                    pending.reason = reason;
                }
                self.dirty.notifications.insert((receiver_id, last_sequence));
                return;
            }
            Some(pending) if pending.event == Event::Updated => {
                notification.omitted_count = pending.omitted_count;
                queue.notifications.remove(&last_sequence);
                self.dirty.notifications.insert((receiver_id, last_sequence));
            }
            _ => {}
        }
        self.enqueue_notification(notification, now);
    }

    fn enqueue_notification(&mut self, mut notification: Notification, now: Now) {
        let receiver_id = notification.receiver_id;
        if let Some(queue) = self.queues.get_mut(&receiver_id).filter(|queue| queue.is_full()) {
            self.dirty.mark_notifications(receiver_id, queue.collapse_backlog(now));
            for (sequence, evicted) in queue.evict_notifications() {
                notification.omitted_count += 1 + evicted.omitted_count;
                self.discard_notification(sequence, &evicted, "the queue was full");
            }
        }
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        self.get_delivery_mut(&notification).into_iter().for_each(|delivery| delivery.last_sequence = sequence);
        self.queues.entry(receiver_id).and_modify(|queue| queue.push(sequence, notification));
        self.dirty.notifications.insert((receiver_id, sequence));
    }

    fn expire_notifications(&mut self, receiver_id: u32, now: Now) {
        let Some(queue) = self.queues.get_mut(&receiver_id).filter(|queue| queue.list_expired(now).next().is_some())
        else {
            return;
        };
        self.dirty.mark_notifications(receiver_id, queue.collapse_backlog(now));
        let Some((retained_sequence, expired)) = queue.remove_expired(now) else { return };
        self.dirty.notifications.insert((receiver_id, retained_sequence));
        expired.iter().for_each(|(sequence, notification)| {
            self.discard_notification(*sequence, notification, "notification expired after 90 days in the queue")
        });
    }

    fn discard_notification(&mut self, sequence: i64, notification: &Notification, error: &str) {
        self.dropped_count += 1;
        self.dirty.notifications.insert((notification.receiver_id, sequence));
        self.record_delivery(notification, DeliveryOutcome::Dropped, Some(error), self.current_time);
        if let Some(delivery) = self.get_delivery_mut(notification) {
            (delivery.state, delivery.error) = (DeliveryState::Dropped, Some(error.to_owned()));
            delivery.ended |= notification.event == Event::Resolved;
        }
    }

    fn start_attempt(&mut self, receiver_id: u32, now: Now) -> Option<Attempt> {
        let queue = self.queues.get_mut(&receiver_id)?;
        if !queue.is_ready(now) {
            return None;
        }
        let next_sequences = self.prepare_next_message(receiver_id, now).unwrap_or_default();
        let mut sequences = self.queues.get_mut(&receiver_id)?.select_retry_or(next_sequences, now);
        self.remove_superseded(receiver_id, &mut sequences, now);
        let queue = self.queues.get_mut(&receiver_id)?;
        let message = queue.start_attempt(&sequences, now)?;
        let (receiver, failure_count) = (queue.receiver.clone(), queue.get_failure_count(&message.id));
        Some(Attempt { receiver_id, receiver, message, failure_count, recipients: None })
    }

    /// Returns the sequence numbers of the message that is due, retried resolutions excluded. Assigns one if needed.
    fn prepare_next_message(&mut self, receiver_id: u32, now: Now) -> Option<Vec<i64>> {
        let queue =
            self.queues.get_mut(&receiver_id).filter(|queue| queue.get_backoff_end() <= now.monotonic_seconds)?;
        let mut sequences = queue.select_assigned_message(now);
        if sequences.is_empty() {
            self.dirty.mark_notifications(receiver_id, queue.collapse_backlog(now));
            sequences = Some(queue.select_next_group(now)).filter(|selected| !selected.is_empty())?;
            self.assign_message(receiver_id, &sequences);
        }
        Some(sequences)
    }

    fn assign_message(&mut self, receiver_id: u32, sequences: &[i64]) {
        let message_id = self.generate_id();
        let Some(queue) = self.queues.get_mut(&receiver_id) else { return };
        let mut envelopes = Vec::new();
        for (sequence, notification) in sequences.iter().map(|sequence| (*sequence, &queue.notifications[sequence])) {
            let mut envelope =
                Envelope { message_id: message_id.clone(), thread_id: message_id.clone(), ..Envelope::default() };
            let (incident, labels) = (&notification.incident, self.routing.labels.get(&notification.incident.cache));
            let mut tags = AlertTags {
                kind: incident.kind,
                severity: incident.severity,
                labels: labels.cloned().unwrap_or_default(),
            };
            if let Some(delivery) = self
                .incidents
                .get_mut(&notification.incident_id)
                .and_then(|tracked| tracked.state.deliveries.get_mut(&receiver_id))
            {
                envelope.thread_id.clone_from(delivery.thread_id.get_or_insert_with(|| message_id.clone()));
                if let (None, Some(previous_tags)) = (labels, &delivery.last_tags) {
                    tags.labels.clone_from(&previous_tags.labels);
                }
                envelope.previous_tags = delivery.last_tags.replace(tags.clone());
                delivery.ended |= notification.event == Event::Resolved;
                self.dirty.incidents.insert(notification.incident_id.clone());
            }
            envelopes.push((sequence, Envelope { tags: Some(tags), ..envelope }));
        }
        let deliveries = self.incidents.values().filter_map(|tracked| tracked.state.deliveries.get(&receiver_id));
        let open_thread_ids: BTreeSet<_> =
            deliveries.filter(|delivery| !delivery.ended).filter_map(|delivery| delivery.thread_id.as_ref()).collect();
        for (sequence, envelope) in envelopes {
            let envelope = Envelope { ends_thread: !open_thread_ids.contains(&envelope.thread_id), ..envelope };
            queue.notifications.entry(sequence).and_modify(|notification| notification.envelope = Some(envelope));
            self.dirty.notifications.insert((receiver_id, sequence));
        }
    }

    /// Returns the delivery that `notification` belongs to, and marks its incident as dirty.
    fn get_delivery_mut(&mut self, notification: &Notification) -> Option<&mut Delivery> {
        let tracked = self.incidents.get_mut(&notification.incident_id)?;
        let delivery = tracked.state.deliveries.get_mut(&notification.receiver_id)?;
        self.dirty.incidents.insert(notification.incident_id.clone());
        Some(delivery)
    }

    fn get_notification(&self, receiver_id: u32, sequence: i64) -> Option<&Notification> {
        self.queues.get(&receiver_id)?.notifications.get(&sequence)
    }

    fn generate_id(&mut self) -> String {
        self.last_sequence += 1;
        format!("{:016x}{:08x}", fingerprint((self.seed, self.last_sequence)), self.last_sequence as u32)
    }
}
