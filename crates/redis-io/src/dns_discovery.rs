//! Discovers nodes through the A and AAAA records of a host name, such as a headless Kubernetes service's.
//!
//! The records lag behind the pods, and omit a crashed pod as they do a deleted one. So an address's absence alone
//! neither ends nor hides an outage: both require another node that serves in its role.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cachewarden_model::connection::Endpoint;
use cachewarden_model::{Fault, FaultCause, Role, Sample};
use tokio::time::Instant;

use crate::discovery::{DiscoveryResult, Member, format_invalid_list_error};
use crate::dns::resolve_host;
use crate::{CacheSettings, NodeSettings};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// Replicas of a caching resolver disagree for a few seconds after a change.
const REMOVAL_DELAY: Duration = Duration::from_secs(10);
/// Covers the 30 s for which CoreDNS caches a record by default, or the restart of a pod.
const RESTART_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Returns a member for each address of the seeds' host names, sorted. Fails unless every name has an address.
pub async fn resolve_members(cache: &impl CacheSettings) -> Result<Vec<Member>, String> {
    let mut members = Vec::new();
    for endpoint in cache.get_seeds().iter().map(NodeSettings::get_endpoint) {
        let Endpoint::Tcp { host, port, .. } = endpoint else { continue };
        let addresses = resolve_host(host, *port, LOOKUP_TIMEOUT).await.map_err(|fault| format!("{host} {fault}"))?;
        // A dual-stack service lists each pod under both address families.
        let has_ipv4 = addresses.iter().any(|address| address.is_ipv4());
        let addresses = addresses.iter().filter(|address| address.is_ipv4() == has_ipv4);
        members.extend(addresses.map(|address| Member {
            host: address.ip().to_string(),
            port: *port,
            is_sentinel: false,
        }));
    }
    let result = DiscoveryResult::new(members, Default::default());
    result.map(|result| result.members).ok_or_else(|| format_invalid_list_error(cache.get_seeds()[0].get_endpoint()))
}

struct MemberStatus {
    member: Member,
    absent_since: Option<Instant>,
    /// From the last successful poll.
    role: Option<Role>,
    /// Restored from the state directory and not polled since, so it may be a failed primary.
    is_restored: bool,
    is_serving: bool,
    is_link_up: bool,
    /// The time of the first connection fault since the last successful poll.
    disconnected_since: Option<Instant>,
}

/// Decides which addresses are watched, and which faults are expected during a rolling restart.
#[derive(Default)]
pub struct DnsMemberTracker(BTreeMap<Arc<str>, MemberStatus>);

impl DnsMemberTracker {
    /// Adds the `members` that were stored before a restart, whose roles are unknown.
    pub fn restore_members(&mut self, members: &[Member]) {
        self.add_members(members, true);
    }

    fn add_members(&mut self, members: &[Member], is_restored: bool) {
        for member in members {
            self.0.entry(member.format_address()).or_insert_with(|| MemberStatus {
                member: member.clone(),
                absent_since: None,
                role: None,
                is_restored,
                is_serving: false,
                is_link_up: false,
                disconnected_since: None,
            });
        }
    }

    /// `listed_members` are the current DNS records. Returns the members to watch.
    pub fn update_members(&mut self, now: Instant, listed_members: &[Member]) -> Vec<Member> {
        self.add_members(listed_members, false);
        let listed_addresses: BTreeSet<Arc<str>> = listed_members.iter().map(Member::format_address).collect();
        for (address, status) in &mut self.0 {
            status.absent_since = (!listed_addresses.contains(address)).then(|| status.absent_since.unwrap_or(now));
        }
        let has_listed_primary =
            self.0.values().any(|status| status.absent_since.is_none() && status.is_serving_primary());
        // The most recently listed primary represents the outage. Keeping every one would be unbounded.
        let primaries = self.0.iter().filter(|(_, status)| status.role == Some(Role::Primary) && !has_listed_primary);
        let last_primary = primaries.max_by_key(|(_, status)| status.absent_since.unwrap_or(now));
        let retained_address = last_primary.map(|(address, _)| address.clone());
        let is_primary_available =
            self.0.values().any(|status| status.absent_since.is_none() && status.confirms_primary());
        self.0.retain(|address, status| {
            status.absent_since.is_none_or(|since| now - since < REMOVAL_DELAY)
                || Some(address) == retained_address.as_ref()
                || (status.is_restored && !is_primary_available)
        });
        self.0.values().map(|status| status.member.clone()).collect()
    }

    pub fn record_poll(&mut self, address: &str, sample: &Sample) {
        if let Some(status) = self.0.get_mut(address) {
            (status.role, status.is_serving, status.disconnected_since) = (Some(sample.role), true, None);
            (status.is_restored, status.is_link_up) = (false, sample.link_up == Some(true));
        }
    }

    /// Sets `fault.is_expected` if the pod at `address` may be in a rolling restart.
    pub fn classify_fault(&mut self, now: Instant, address: &str, fault: &mut Fault) {
        fault.is_expected = self.record_fault(now, address, fault.cause);
        // The pending request is a connection attempt, so its duration must not be recorded as a stall.
        if fault.is_expected && fault.cause == FaultCause::Unresponsive {
            fault.cause = FaultCause::Unreachable;
        }
    }

    /// Returns whether the fault is expected.
    fn record_fault(&mut self, now: Instant, address: &str, cause: FaultCause) -> bool {
        use FaultCause::{Closed, Loading, Refused, Unreachable, Unresponsive};
        let Some(status) = self.0.get_mut(address) else { return false };
        status.is_serving = false;
        // A deleted pod's address drops packets, so connection attempts to it are also reported as unresponsive.
        let is_disconnected = matches!(cause, Closed | Loading | Refused | Unreachable)
            || (cause == Unresponsive
                && (status.disconnected_since.or(status.absent_since).is_some() || status.role.is_none()));
        if !is_disconnected || now - *status.disconnected_since.get_or_insert(now) >= RESTART_GRACE_PERIOD {
            return false;
        }
        let is_substitute: fn(&MemberStatus) -> bool = match status.role {
            Some(Role::Primary) => MemberStatus::is_serving_primary,
            None if status.is_restored => MemberStatus::confirms_primary,
            _ => |other| other.is_serving,
        };
        self.0.values().any(is_substitute)
    }
}

impl MemberStatus {
    /// A host name may list only replicas, whose links then show that their primary serves.
    fn confirms_primary(&self) -> bool {
        self.is_serving_primary() || (self.is_serving && self.is_link_up)
    }

    fn is_serving_primary(&self) -> bool {
        self.is_serving && self.role == Some(Role::Primary)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_members(ports: &[u16]) -> Vec<Member> {
        ports.iter().map(|&port| Member { host: "pod".into(), port, is_sentinel: false }).collect()
    }

    /// A tracker in virtual time, whose members are identified by their ports.
    struct Timeline {
        tracker: DnsMemberTracker,
        now: Instant,
    }

    impl Timeline {
        /// The members have ports from 1, and are serving in `roles`.
        fn new(roles: &[Role]) -> Self {
            let mut timeline = Self { tracker: DnsMemberTracker::default(), now: Instant::now() };
            timeline.update_ports(0, &(1..=roles.len() as u16).collect::<Vec<_>>());
            (1..).zip(roles).for_each(|(port, role)| timeline.record_poll(port, *role));
            timeline
        }

        fn update_ports(&mut self, elapsed_seconds: u64, ports: &[u16]) -> Vec<u16> {
            self.now += Duration::from_secs(elapsed_seconds);
            let members = self.tracker.update_members(self.now, &create_members(ports));
            members.iter().map(|member| member.port).collect()
        }

        fn record_poll(&mut self, port: u16, role: Role) {
            self.tracker.record_poll(&format!("pod:{port}"), &Sample { role, ..Sample::default() });
        }

        /// Records one fault per second, and returns how many are not expected.
        fn count_diagnosed_faults(&mut self, port: u16, cause: FaultCause, fault_count: usize) -> usize {
            let is_diagnosed = |_: &usize| {
                self.now += Duration::from_secs(1);
                let mut fault = Fault::new(cause, "");
                self.tracker.classify_fault(self.now, &format!("pod:{port}"), &mut fault);
                assert!(!fault.is_expected || fault.cause != FaultCause::Unresponsive);
                !fault.is_expected
            };
            (0..fault_count).filter(is_diagnosed).count()
        }
    }

    #[test]
    fn replaced_replica_is_removed_without_a_diagnosis_although_the_records_lag() {
        let mut timeline = Timeline::new(&[Role::Primary, Role::Replica]);
        assert_eq!(timeline.count_diagnosed_faults(2, FaultCause::Refused, 5), 0);
        assert_eq!(timeline.count_diagnosed_faults(2, FaultCause::Unresponsive, 30), 0);
        assert_eq!(timeline.update_ports(0, &[1, 3]), [1, 2, 3]);
        assert_eq!(timeline.count_diagnosed_faults(3, FaultCause::Refused, 10), 0);
        assert_eq!(timeline.update_ports(0, &[1, 3]), [1, 3]);
    }

    #[test]
    fn listed_node_that_stays_down_is_diagnosed_after_the_grace_period() {
        let mut timeline = Timeline::new(&[Role::Primary, Role::Primary]);
        assert_eq!(timeline.count_diagnosed_faults(2, FaultCause::Refused, 60), 0);
        assert_eq!(timeline.count_diagnosed_faults(2, FaultCause::Refused, 5), 5);
    }

    #[test]
    fn stalls_and_authentication_faults_are_always_diagnosed() {
        for cause in [FaultCause::Unresponsive, FaultCause::WrongPassword] {
            assert_eq!(Timeline::new(&[Role::Primary, Role::Replica]).count_diagnosed_faults(2, cause, 5), 5);
        }
    }

    #[test]
    fn lost_primary_is_diagnosed_and_kept_until_another_serves() {
        let mut timeline = Timeline::new(&[Role::Primary, Role::Replica]);
        assert_eq!(timeline.count_diagnosed_faults(1, FaultCause::Refused, 5), 5);
        timeline.update_ports(0, &[2]);
        assert_eq!(timeline.update_ports(900, &[2]), [1, 2]);
        timeline.record_poll(2, Role::Primary);
        assert_eq!(timeline.update_ports(2, &[2]), [2]);
    }

    #[test]
    fn restored_member_is_diagnosed_and_kept_until_a_primary_serves() {
        for recovered in [Sample::default(), Sample { role: Role::Replica, link_up: Some(true), ..Sample::default() }] {
            let mut timeline = Timeline::new(&[]);
            timeline.tracker.restore_members(&create_members(&[1, 2]));
            timeline.update_ports(0, &[2]);
            timeline.record_poll(2, Role::Replica);
            assert_eq!(timeline.count_diagnosed_faults(1, FaultCause::Refused, 5), 5);
            assert_eq!(timeline.update_ports(900, &[2]), [1, 2]);
            timeline.tracker.record_poll("pod:2", &recovered);
            assert_eq!(timeline.update_ports(2, &[2]), [2]);
        }
    }

    #[test]
    fn crash_loop_with_new_addresses_keeps_the_member_count_bounded() {
        let mut timeline = Timeline::new(&[Role::Primary]);
        for port in 1..200 {
            timeline.record_poll(port, Role::Primary);
            timeline.count_diagnosed_faults(port, FaultCause::Refused, 1);
            assert!(timeline.update_ports(20, &[port + 1]).len() <= 2);
        }
    }

    #[test]
    fn briefly_absent_record_is_not_removed() {
        let mut timeline = Timeline::new(&[Role::Primary, Role::Replica]);
        for ports in [&[1][..], &[1], &[1, 2], &[1], &[1]] {
            assert_eq!(timeline.update_ports(6, ports), [1, 2]);
        }
    }
}
