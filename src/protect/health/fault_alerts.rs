//! Pages when a lasting fault prevents enforcement. Protection fails open, so the traffic shows no symptom.

use std::sync::Arc;
use std::time::Duration;

use strum::{EnumCount, VariantArray};

use super::ProtectionStatus;
use crate::clock;
use crate::model::protection::{MitigationState, Mode};
use crate::model::{Change, Now, Time, text};
use crate::notify::{DaemonIncident, Notifier};
use crate::protect::{ProtectionService, export, mirror};

const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// Longer than a log rotation, a gateway's restart or the load of a large id list.
const MIN_FAULT_SECONDS: f64 = 300.0;
/// A reload clears the status of logs and outputs until their next attempt.
const MIN_RECOVERY_SECONDS: f64 = 30.0;
const MAX_SUMMARY_DETAILS: usize = 3;
const MAX_DETAIL_LENGTH: usize = 300;

#[derive(Clone, Copy, EnumCount, VariantArray)]
enum FaultKind {
    UntrustedGateway,
    IdList,
    AccessLog,
    BanOutput,
}

impl FaultKind {
    /// Returns a sentence for each instance of the fault that affects enforcement. Proposals enforce nothing.
    fn list_details(self, status: &ProtectionStatus, time: Time) -> Vec<String> {
        let is_automatic = status.mode == Mode::Enforce;
        let has_bans = is_automatic || status.manual_bans > 0;
        let mut enforceable_measures = status.measures.iter().filter(|measure| match measure.state {
            MitigationState::Enforced => true,
            MitigationState::Suspended => false,
            MitigationState::Ready | MitigationState::Proposed => is_automatic,
        });
        match self {
            Self::UntrustedGateway if has_bans || enforceable_measures.next().is_some() => {
                let gateways = status.refused_peers.iter().filter(|peer| peer.is_untrusted_gateway(time));
                gateways.map(ToString::to_string).collect()
            }
            Self::IdList => enforceable_measures
                .filter_map(|measure| {
                    let list = status.id_lists.iter().find(|list| list.name == measure.name)?;
                    Some(format!("Whitelist `{}` admits every id: {}.", list.name, list.error.as_ref()?))
                })
                .collect(),
            Self::AccessLog if is_automatic => (status.access_logs.iter())
                .filter_map(|log| Some(format!("Access log {} is unreadable: {}.", log.path, log.error.as_ref()?)))
                .collect(),
            Self::BanOutput if has_bans => [export::OUTPUT, mirror::OUTPUT_NAME]
                .into_iter()
                .filter_map(|name| Some(format!("The ban {name} fails: {}.", status.outputs.get(name)?.as_ref()?)))
                .collect(),
            Self::UntrustedGateway | Self::AccessLog | Self::BanOutput => Vec::new(),
        }
    }

    fn get_impact_and_advice(self) -> (&'static str, &'static str) {
        match self {
            Self::UntrustedGateway => (
                "A gateway enforces no ban or measure.",
                "If the address is your gateway's, add it to `trusted_proxies`, and reload. Otherwise block it.",
            ),
            Self::IdList => (
                "A whitelist cannot reject unknown ids.",
                "Fix the job that exports the id list, or raise `max_age`. `cachewarden measures` shows its status.",
            ),
            Self::AccessLog => (
                "A flood's visitors cannot be identified or banned.",
                "Fix the log's `path`, `format` or permissions. `cachewarden measures` shows its status.",
            ),
            Self::BanOutput => (
                "A gateway may have outdated bans.",
                "Fix the export directory's permissions, the `reload` command or the mirror's login.",
            ),
        }
    }

    fn create_incident(self, now: Now, details: &[String]) -> DaemonIncident {
        let (impact, advice) = self.get_impact_and_advice();
        let mut sentences = vec![impact.to_owned()];
        let listed_details = details.iter().take(MAX_SUMMARY_DETAILS);
        sentences.extend(listed_details.map(|detail| text::sanitize_line(detail, MAX_DETAIL_LENGTH)));
        if details.len() > MAX_SUMMARY_DETAILS {
            sentences.push(format!("{} more have this fault.", details.len() - MAX_SUMMARY_DETAILS));
        }
        DaemonIncident::new(now, sentences.join(" "), advice)
    }
}

#[derive(Default)]
struct FaultAlert {
    incident: Option<DaemonIncident>,
    /// Since when the fault has been present without an incident, or absent with one, in monotonic seconds.
    pending_since: Option<f64>,
}

impl FaultAlert {
    fn update_state(&mut self, now: Now, kind: FaultKind, status: &ProtectionStatus) -> Option<Change> {
        let details = kind.list_details(status, now.time);
        if details.is_empty() == self.incident.is_none() {
            self.pending_since = None;
            return None;
        }
        let min_seconds = if self.incident.is_some() { MIN_RECOVERY_SECONDS } else { MIN_FAULT_SECONDS };
        if now.monotonic_seconds - *self.pending_since.get_or_insert(now.monotonic_seconds) < min_seconds {
            return None;
        }
        self.pending_since = None;
        Some(match self.incident.take() {
            Some(incident) => incident.into_resolved_change(now, "The fault no longer affects enforcement."),
            None => self.incident.insert(kind.create_incident(now, &details)).create_opened_change(),
        })
    }
}

/// At most one open incident per [`FaultKind`].
#[derive(Default)]
struct FaultAlerts([FaultAlert; FaultKind::COUNT]);

impl FaultAlerts {
    fn apply_status(&mut self, now: Now, status: &ProtectionStatus) -> Vec<Change> {
        let alerts = self.0.iter_mut().zip(FaultKind::VARIANTS);
        alerts.filter_map(|(alert, kind)| alert.update_state(now, *kind, status)).collect()
    }
}

/// Runs until cancelled.
pub async fn run_fault_alerts(protector: Arc<ProtectionService>, notifier: Arc<Notifier>) {
    let mut alerts = FaultAlerts::default();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let changes = alerts.apply_status(clock::now(), &protector.get_status());
        if !changes.is_empty() {
            notifier.submit_changes(changes);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::access_log::LogStatus;
    use crate::model::Event;
    use crate::model::protection::MeasureStatus;
    use crate::protect::health::refused_peers::UNTRUSTED_REASON;
    use crate::protect::{IdListStatus, RefusedPeer};

    /// A status with one whitelist in `state`, and every kind of fault if `is_faulty`.
    fn create_status(time: Time, mode: Mode, state: MitigationState, is_faulty: bool) -> ProtectionStatus {
        let (name, error) = ("products".to_owned(), is_faulty.then(|| "permission denied".to_owned()));
        let (address, reason) = ([172, 17, 0, 1].into(), UNTRUSTED_REASON.to_owned());
        let peer = RefusedPeer { address, requests: 5000, last_seen_at: time, reason };
        let [kind, effect, reason] = <[String; 3]>::default();
        ProtectionStatus {
            mode,
            manual_bans: 0,
            automatic_bans: 0,
            id_lists: vec![IdListStatus { name: name.clone(), error: error.clone(), ..IdListStatus::default() }],
            measures: vec![MeasureStatus { name, kind, cache: None, state, effect, reason, override_expires_at: None }],
            access_logs: vec![LogStatus { path: "access.log".into(), error: error.clone(), ..LogStatus::default() }],
            outputs: ["export", "store"].map(|output| (output.to_owned(), error.clone())).into(),
            refused_peers: is_faulty.then_some(peer).into_iter().collect(),
        }
    }

    /// Returns the changes of one hour in virtual time, each with its second.
    fn collect_changes(get_status: impl Fn(Time) -> ProtectionStatus) -> Vec<(i64, Change)> {
        let (mut alerts, mut changes) = (FaultAlerts::default(), Vec::new());
        for second in (0..3600).step_by(CHECK_INTERVAL.as_secs() as usize) {
            let time = Time::from_millis(second * 1000);
            changes.extend(alerts.apply_status(time.into(), &get_status(time)).into_iter().map(|c| (second, c)));
        }
        changes
    }

    #[test]
    fn each_lasting_fault_pages_once_and_resolves_after_recovery() {
        let changes = collect_changes(|time| {
            let is_faulty = time.as_seconds() < 1800.0 && time.as_seconds() != 900.0;
            create_status(time, Mode::Enforce, MitigationState::Ready, is_faulty)
        });
        let events: Vec<_> = changes.iter().map(|(second, change)| (*second, change.event.unwrap())).collect();
        assert_eq!(events, [[(300, Event::Opened); 4], [(1830, Event::Resolved); 4]].concat());
        let expected_details = ["from 172.17.0.1", "`products` admits every id", "access.log is", "export fails"];
        for (index, expected) in expected_details.into_iter().enumerate() {
            let (opened, resolved) = (&changes[index].1.incident, &changes[index + 4].1.incident);
            assert!(opened.severity.is_paging() && opened.summary.contains(expected), "{}", opened.summary);
            assert!(resolved.id == opened.id && resolved.resolved_at.is_some());
        }
        assert_eq!(changes.iter().map(|(_, change)| &change.incident.id).collect::<BTreeSet<_>>().len(), 4);
    }

    #[test]
    fn fault_shorter_than_5_minutes_never_pages() {
        let is_faulty = |time: Time| time.as_seconds() % 600.0 < 290.0;
        let changes =
            collect_changes(|time| create_status(time, Mode::Enforce, MitigationState::Ready, is_faulty(time)));
        assert_eq!(changes, []);
    }

    #[test]
    fn only_faults_that_affect_enforcement_page() {
        for (mode, state, manual_bans, expected_count) in [
            (Mode::Propose, MitigationState::Proposed, 0, 0),
            // The gateway and the export.
            (Mode::Propose, MitigationState::Ready, 1, 2),
            // The gateway and the id list.
            (Mode::Propose, MitigationState::Enforced, 0, 2),
            // All but the id list.
            (Mode::Enforce, MitigationState::Suspended, 0, 3),
        ] {
            let changes =
                collect_changes(|time| ProtectionStatus { manual_bans, ..create_status(time, mode, state, true) });
            assert_eq!(changes.len(), expected_count, "{mode:?} {state:?}");
        }
    }

    #[test]
    fn scan_or_health_check_of_the_gate_never_pages() {
        let modifiers: [fn(&mut RefusedPeer); 3] = [
            |peer| peer.requests = 10,
            |peer| peer.last_seen_at = Time::from_millis(0),
            |peer| peer.reason = "X-Real-IP is missing or not an address".into(),
        ];
        for modify_peer in modifiers {
            let changes = collect_changes(|time| {
                let mut refused_peers = create_status(time, Mode::Enforce, MitigationState::Ready, true).refused_peers;
                modify_peer(&mut refused_peers[0]);
                ProtectionStatus { refused_peers, ..create_status(time, Mode::Enforce, MitigationState::Ready, false) }
            });
            assert_eq!(changes, []);
        }
    }
}
