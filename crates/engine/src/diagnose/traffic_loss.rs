//! Traffic loss: steady reads have stopped, so the application may be sending every request to its database.

use cachewarden_model::{Counter, Culprit, CulpritType, Kind, Severity, Signal, text};

use super::failover::RECONFIGURATION_SECONDS;
use super::{DiagnosisContext, DiagnosisResult, errors};
use crate::detect::LossTrigger;
use crate::incidents::Finding;
use crate::paging_policy::Persistence;
use crate::render::culprits::rank_clients;

const RECONNECT_ADVICE: &str = "Check the database's load. Restart the application if its client has stopped reconnecting, and remove its limit on retries.";
const FAILOVER_ADVICE: &str =
    "Check the database's load, and point the application at the new primary. Look for a cached address or DNS record.";
const PASSWORD_ADVICE: &str = "Give the application the current password, or add the old one back with ACL SETUSER until it has it. ACL LOG shows the user and the client.";
const LOCK_ADVICE: &str = "Find the holder of the lock. If that process has terminated, delete the key. Give the lock a TTL, and its waiters a timeout.";
const UNKNOWN_CAUSE_ADVICE: &str = "Nothing, if a job has ended or the traffic was moved. Otherwise check the application's connection to Redis, and the database's load.";

pub fn diagnose(context: &DiagnosisContext<'_>) -> DiagnosisResult {
    let node = context.node;
    let Some(loss) = node.read_loss.get_loss().filter(|_| node.get_serving_sample().is_some()) else {
        return DiagnosisResult::clear_if_known(node.interval.is_some());
    };
    let mut culprits = Vec::new();
    let (cause, advice) = match loss.trigger {
        None => ("The cause is unknown.".to_owned(), UNKNOWN_CAUSE_ADVICE),
        Some(LossTrigger::PagedIncident) => ("They stopped during another incident.".into(), RECONNECT_ADVICE),
        Some(LossTrigger::Outage) => ("They have not returned since its outage.".into(), RECONNECT_ADVICE),
        Some(LossTrigger::Restart) => ("They have not returned since it restarted.".into(), RECONNECT_ADVICE),
        Some(LossTrigger::Failover) => ("They have not followed its promotion to primary.".into(), FAILOVER_ADVICE),
        Some(LossTrigger::LockPolling) => {
            let lock = node.captures.polled_lock.as_ref();
            culprits.extend(lock.map(|lock| Culprit::new(CulpritType::Key, &*lock.label, lock.share)));
            culprits.extend(rank_clients(
                lock.iter().flat_map(|lock| &lock.clients).map(|(client, count)| (client, *count)),
            ));
            let label = lock.map_or("", |lock| &lock.label);
            (format!("Its clients poll the lock {label} instead."), LOCK_ADVICE)
        }
        Some(LossTrigger::AuthFailures) => {
            let rate = node
                .second
                .as_ref()
                .and_then(|second| second.get_rate(Counter::AuthFailures))
                .filter(|rate| *rate >= 1.0);
            let code = errors::find_top_code(context).map(|(code, _)| code).filter(|code| &**code == "NOAUTH");
            let rate =
                rate.map_or_else(String::new, |rate| format!(", {} times a second", text::format_approximate(rate)));
            (
                format!("Its clients fail to authenticate with {}{rate}.", code.as_deref().unwrap_or("WRONGPASS")),
                PASSWORD_ADVICE,
            )
        }
    };
    let summary = format!(
        "Reads on {} have fallen from about {} a second to {}, so the database may be serving them. {cause}",
        context.address,
        text::format_approximate(loss.previous_rate),
        text::format_approximate(node.read_loss.rate.round()),
    );
    let severity = if loss.trigger.is_some() { Severity::Critical } else { Severity::Watch };
    // The failover's own finding must have ended, so that this one continues its incident and opens no second one.
    let min_seconds = if node
        .promotion
        .as_ref()
        .is_some_and(|promotion| loss.started_at < promotion.promoted_at + RECONFIGURATION_SECONDS)
    {
        RECONFIGURATION_SECONDS + 1.0
    } else {
        0.0
    };
    let persistence = Persistence::Duration { min_seconds };
    let finding = Finding { culprits, persistence, ..Finding::new(Kind::TrafficLoss, severity, summary, advice) };
    context.attach_signals(finding, &[Signal::Reads]).into()
}
