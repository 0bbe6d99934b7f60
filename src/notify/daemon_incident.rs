//! Incidents about the daemon itself. They bypass the engine, which tracks only the incidents of caches.

use crate::model::{Change, Event, Incident, Kind, Now, Severity, fingerprint};

/// An open `anomaly` warning on the cache named `cachewarden`.
pub struct DaemonIncident(Incident);

impl DaemonIncident {
    pub fn new(now: Now, summary: String, advice: &str) -> Self {
        Self(Incident {
            id: format!("{:012x}", fingerprint((now.time, now.monotonic_seconds.to_bits(), &summary)) >> 16),
            cache: Incident::DAEMON_CACHE.to_owned(),
            nodes: Vec::new(),
            kind: Kind::Anomaly,
            severity: Severity::Warning,
            exceeds_threshold: true,
            started_at: now.time.truncate_to_seconds(),
            resolved_at: None,
            summary,
            advice: advice.to_owned(),
            signals: Vec::new(),
            culprits: Vec::new(),
            ruled_out: Vec::new(),
            extra_reads: None,
            actions: Vec::new(),
        })
    }

    pub fn create_opened_change(&self) -> Change {
        Change { incident: self.0.clone(), event: Some(Event::Opened), previous_severity: None, trace: None }
    }

    /// `message` precedes the summary.
    pub fn create_updated_change(&self, message: &str) -> Change {
        let incident = Incident { summary: format!("{message} Earlier: {}", self.0.summary), ..self.0.clone() };
        Change { incident, event: Some(Event::Updated), previous_severity: Some(self.0.severity), trace: None }
    }

    /// `message` precedes the summary.
    pub fn into_resolved_change(self, now: Now, message: &str) -> Change {
        let mut change = Change { event: Some(Event::Resolved), ..self.create_updated_change(message) };
        change.incident.resolved_at = Some(now.time.truncate_to_seconds().max(self.0.started_at));
        change
    }
}
