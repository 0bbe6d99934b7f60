//! Writes the dispatcher's state to the store, and opens an incident while those writes fail.

use std::time::Duration;

use super::{DaemonIncident, NotifierState};
use crate::clock;
use crate::store::outbox;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const ADVICE: &str = "Free space on the state directory's disk, or move a damaged file away. Writing resumes by itself, with no restart.";

/// Writes a batch for each save request, and retries a failed one. Never returns.
pub async fn run_save_loop(state: &NotifierState) {
    let mut requests = state.requested_save_count.subscribe();
    loop {
        let request_count = *requests.borrow_and_update();
        let batch = state.dispatcher.lock().take_batch();
        let result = match batch {
            Some(batch) => state.store.run_job(move |db| outbox::save_batch(db, &batch)).await,
            None => Ok(()),
        };
        state.dispatcher.lock().finish_batch(result.is_ok());
        *state.save_error.lock() = result.as_ref().err().map(|error| format!("{error:#}"));
        state.completed_save_count.send_replace(request_count);
        if let Err(error) = result {
            state.store_incident.lock().get_or_insert_with(|| open_store_incident(state, &error));
            let _ = tokio::time::timeout(RETRY_INTERVAL, state.final_save.notified()).await;
            continue;
        }
        resolve_store_incident(state);
        // `state` owns the sender, so this cannot fail.
        let _ = requests.changed().await;
    }
}

fn open_store_incident(state: &NotifierState, error: &anyhow::Error) -> DaemonIncident {
    let summary = format!(
        "The daemon itself cannot write to its store: {error}. Watching and paging go on from memory, but a restart \
         would lose what has happened since."
    );
    tracing::error!("{summary} {ADVICE}");
    state.metrics.store_failed.set(1);
    let incident = DaemonIncident::new(clock::now(), summary, ADVICE);
    state.submit_changes([incident.create_opened_change()]);
    incident
}

/// Sends an update if the store is still failing, and returns whether it is. The incident has not recovered, so it is
/// not resolved, and the next run cannot resolve an incident that was never stored.
pub fn report_unresolved_at_shutdown(state: &NotifierState) -> bool {
    let message = "The daemon is stopping while its store still fails. The next run cannot resolve this incident: close \
                   it manually once the store is writable.";
    let change = state.store_incident.lock().as_ref().map(|incident| incident.create_updated_change(message));
    let Some(change) = change else { return false };
    state.submit_changes([change]);
    true
}

fn resolve_store_incident(state: &NotifierState) {
    let recovery_message = "The store works again, and has caught up.";
    let Some(incident) = state.store_incident.lock().take() else { return };
    tracing::info!("{recovery_message}");
    state.metrics.store_failed.set(0);
    state.submit_changes([incident.into_resolved_change(clock::now(), recovery_message)]);
}
