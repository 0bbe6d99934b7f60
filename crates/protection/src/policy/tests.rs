//! The policy on timelines in virtual time.

mod manual_actions;

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use cachewarden_model::protection::{BanRules, RateLimit};
use cachewarden_model::{Kind, Severity, Time};
use serde_json::json;

use super::*;

const ATTACKER: &str = "203.0.113.66";
const OFFICE_ADDRESS: &str = "198.51.100.250";
const STEP_SECONDS: f64 = 0.25;

/// A visitor's address, requests per second and nulls per second.
type Traffic<'a> = (&'a str, u32, u32);

const NORMAL_TRAFFIC: Traffic<'_> = (OFFICE_ADDRESS, 200, 4);
const ATTACK_TRAFFIC: Traffic<'_> = (ATTACKER, 400, 400);

struct Timeline {
    policy: Policy,
    now: Now,
    input: PolicyInput,
    /// Requests per second that match the rule.
    match_rate: u64,
    /// Whether blocked requests are observable: true at the gate, false behind a packet filter.
    has_gate: bool,
    notifications: Vec<Vec<String>>,
    stored_records: BTreeMap<RecordKey, String>,
}

fn parse_network(text: &str) -> IpNetwork {
    IpNetwork::parse_ban_target(text).unwrap()
}

fn create_enforcing_rules() -> PolicyRules {
    PolicyRules { mode: Mode::Enforce, logged_caches: vec!["shop".into()], ..PolicyRules::default() }
}

fn create_limit() -> MitigationKind {
    let rate = "1/s".to_owned().try_into().unwrap();
    MitigationKind::Limit(RateLimit { route: None, methods: Vec::new(), rate, burst: 1, per_visitor: true })
}

fn create_rules_with_mitigation(kind: MitigationKind, condition: &str, hold_seconds: u64) -> PolicyRules {
    let (conditions, hold_duration) = (vec![condition.parse().unwrap()], Duration::from_secs(hold_seconds));
    let rule = MitigationRule {
        name: "rule".into(),
        kind,
        effect: "apply the rule".into(),
        cache: "shop".into(),
        conditions,
        hold_duration,
    };
    PolicyRules { mitigations: vec![rule], ..create_enforcing_rules() }
}

impl Timeline {
    fn new(rules: PolicyRules) -> Self {
        let now = Time::from_millis(1_800_000_000_000).into();
        let (policy, input) = (Policy::new(now, rules, Vec::new(), 1), PolicyInput::default());
        Self {
            policy,
            now,
            input,
            match_rate: 0,
            has_gate: true,
            notifications: Vec::new(),
            stored_records: BTreeMap::new(),
        }
    }

    /// Runs `baseline_traffic` for 30 s, then `attack_traffic` for 4 s, with an incident that pages after the first.
    fn simulate_attack(rules: PolicyRules, baseline_traffic: &[Traffic<'_>], attack_traffic: &[Traffic<'_>]) -> Self {
        let mut timeline = Self::new(rules);
        timeline.advance(30.0, baseline_traffic);
        timeline.advance(1.0, attack_traffic);
        timeline.open_paging_incident(Kind::Penetration);
        timeline.advance(3.0, attack_traffic);
        timeline
    }

    fn open_paging_incident(&mut self, kind: Kind) {
        let incident = json!({
            "id": self.now.time, "cache": "shop", "nodes": [], "kind": kind, "severity": Severity::Critical,
            "started_at": self.now.time, "summary": "", "advice": "", "signals": [], "culprits": [], "ruled_out": [],
            "extra_reads": 400, "actions": [],
        });
        self.input.incidents = vec![serde_json::from_value(incident).unwrap()];
    }

    fn advance(&mut self, seconds: f64, traffic: &[Traffic<'_>]) {
        for _ in 0..(seconds / STEP_SECONDS) as u32 {
            self.now = Now {
                time: self.now.time.add_seconds(STEP_SECONDS),
                monotonic_seconds: self.now.monotonic_seconds + STEP_SECONDS,
            };
            for &(address, requests, nulls) in traffic {
                let visit = Visit {
                    visitor: parse_network(address),
                    requests: requests / 4,
                    nulls: nulls / 4,
                    ..Visit::default()
                };
                if !self.is_blocked(address) {
                    self.record_visits(visit);
                } else if self.has_gate {
                    self.input.blocked_counts.insert(visit.visitor, visit.requests);
                }
            }
            self.input.match_counts.insert("rule".into(), self.match_rate / 4);
            for IncidentActions { actions, visitors, should_notify, .. } in self.policy.step(self.now, &self.input) {
                let incident = &mut self.input.incidents[0];
                self.notifications.extend((should_notify && incident.severity.is_paging()).then(|| actions.clone()));
                (incident.actions, incident.culprits) = (actions, visitors);
            }
            self.input.blocked_counts.clear();
        }
    }

    fn record_visits(&mut self, visit: Visit) {
        self.policy.record_visits(self.now, &"shop".into(), VisitSource::Log, &[visit]);
    }

    fn restart(&mut self) {
        for (key, record) in self.policy.take_unsaved_batch().records {
            self.stored_records.remove(&key);
            self.stored_records.extend(record.map(|record| (key, serde_json::to_string(&record).unwrap())));
        }
        let records = self.stored_records.values().map(|json| serde_json::from_str(json).unwrap()).collect();
        self.policy = Policy::new(self.now, self.policy.rules.clone(), records, 2);
    }

    fn is_blocked(&self, address: &str) -> bool {
        self.policy.enforced_bans().is_banned(address.parse().unwrap(), self.now.time)
    }

    fn list_banned_addresses(&self) -> Vec<String> {
        self.policy.list_bans().map(|ban| ban.address.to_string()).collect()
    }

    fn sum_ban_seconds(&self) -> f64 {
        self.policy.list_bans().map(|ban| ban.expires_at.seconds_since(ban.since)).sum()
    }

    fn get_reject_ratio(&self) -> f64 {
        self.policy.get_reject_ratio(&self.policy.rules.mitigations[0])
    }

    fn set_cpu(&mut self, share: f64) {
        self.input.signal_maxima.insert(("shop".into(), Signal::Cpu), share);
    }
}

#[test]
fn attackers_are_banned_with_one_notification() {
    let crawler = ("192.0.2.7", 60, 60);
    let attack_traffic =
        [NORMAL_TRAFFIC, crawler, ATTACK_TRAFFIC, ("2001:db8:0:1::1", 40, 40), ("2001:db8:0:1::2", 40, 40)];
    let mut timeline = Timeline::simulate_attack(create_enforcing_rules(), &[NORMAL_TRAFFIC, crawler], &attack_traffic);
    assert_eq!(timeline.list_banned_addresses(), [ATTACKER, "2001:db8:0:1::/64"]);
    timeline.advance(6.0, &[NORMAL_TRAFFIC, crawler, ATTACK_TRAFFIC, ("203.0.113.67", 100, 100)]);
    assert_eq!(timeline.notifications, [["Banned 203.0.113.66 and 2001:db8:0:1::/64 for 10 min."]]);
    assert!(timeline.input.incidents[0].actions[0].contains("203.0.113.67"));
}

#[test]
fn ban_precedes_paging_and_a_rule_waits_for_paging() {
    let mut timeline = Timeline::new(create_rules_with_mitigation(create_limit(), "penetration", 60));
    timeline.advance(30.0, &[NORMAL_TRAFFIC]);
    timeline.open_paging_incident(Kind::Penetration);
    timeline.input.incidents[0].severity = Severity::Watch;
    timeline.advance(3.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert!(timeline.list_banned_addresses().is_empty());

    timeline.input.incidents[0].exceeds_threshold = true;
    timeline.advance(STEP_SECONDS, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    let ban_action = "Banned 203.0.113.66 for 10 min.";
    assert_eq!(timeline.input.incidents[0].actions, [ban_action]);
    timeline.advance(5.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert!(timeline.is_blocked(ATTACKER) && timeline.get_reject_ratio() == 0.0 && timeline.notifications.is_empty());

    timeline.input.incidents[0].severity = Severity::Warning;
    timeline.advance(3.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert_eq!(timeline.notifications, [[ban_action, "Enforced: apply the rule."]]);
}

#[test]
fn visitor_share_is_relative_to_the_extra_reads_before_the_ban() {
    for (null_rate, expected_share) in [(400, 1.0), (100, 0.25)] {
        let mut timeline = Timeline::simulate_attack(
            create_enforcing_rules(),
            &[NORMAL_TRAFFIC],
            &[NORMAL_TRAFFIC, (ATTACKER, null_rate, null_rate)],
        );
        timeline.input.incidents[0].extra_reads = Some(f64::from(400 - null_rate));
        timeline.advance(3.0, &[NORMAL_TRAFFIC]);
        assert_eq!(timeline.input.incidents[0].culprits[0].share, expected_share);
    }
}

#[test]
fn a_ban_is_only_proposed_until_the_mode_is_changed() {
    let mut timeline = Timeline::simulate_attack(
        PolicyRules { mode: Mode::Propose, ..create_enforcing_rules() },
        &[NORMAL_TRAFFIC],
        &[NORMAL_TRAFFIC, ATTACK_TRAFFIC],
    );
    assert_eq!(timeline.notifications, [["Proposed: ban 203.0.113.66 for 10 min."]]);
    assert!(!timeline.is_blocked(ATTACKER));
    timeline.policy.set_rules(timeline.now, create_enforcing_rules());
    assert!(timeline.is_blocked(ATTACKER));
}

#[test]
fn no_ban_is_created_without_a_penetration_incident() {
    let mut timeline = Timeline::new(create_enforcing_rules());
    timeline.advance(30.0, &[NORMAL_TRAFFIC]);
    timeline.open_paging_incident(Kind::Avalanche);
    timeline.advance(10.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert!(timeline.list_banned_addresses().is_empty());
}

#[test]
fn busiest_visitor_is_not_banned_when_all_visitors_get_nulls() {
    let addresses: Vec<String> = (1..50).map(|host| format!("192.0.2.{host}")).collect();
    let create_traffic = |share: u32| {
        addresses
            .iter()
            .map(|address| (&**address, 8, 8 * share))
            .chain([(OFFICE_ADDRESS, 200, 200 * share)])
            .collect::<Vec<_>>()
    };
    let mut timeline = Timeline::simulate_attack(create_enforcing_rules(), &create_traffic(0), &create_traffic(1));
    timeline.advance(30.0, &create_traffic(1));
    assert!(timeline.list_banned_addresses().is_empty());
}

#[test]
fn visitor_below_the_minimum_share_of_extra_reads_is_not_banned() {
    let mut timeline = Timeline::simulate_attack(
        create_enforcing_rules(),
        &[NORMAL_TRAFFIC],
        &[NORMAL_TRAFFIC, ("192.0.2.7", 16, 16)],
    );
    timeline.advance(30.0, &[NORMAL_TRAFFIC, ("192.0.2.7", 16, 16)]);
    assert!(timeline.list_banned_addresses().is_empty());
}

#[test]
fn million_addresses_evict_neither_the_attacker_nor_a_crawler_baseline() {
    let crawler = ("192.0.2.7", 100, 100);
    let mut timeline = Timeline::new(create_enforcing_rules());
    timeline.advance(30.0, &[NORMAL_TRAFFIC, crawler]);
    timeline.open_paging_incident(Kind::Penetration);
    for first_index in (0..1_000_000).step_by(25_000) {
        for number in first_index..first_index + 25_000 {
            timeline.record_visits(Visit {
                visitor: IpAddr::from(Ipv4Addr::from(0xc600_0000 + number)).into(),
                requests: 1,
                nulls: 1,
                ..Visit::default()
            });
        }
        timeline.advance(STEP_SECONDS, &[NORMAL_TRAFFIC, crawler, ATTACK_TRAFFIC]);
    }
    assert_eq!(timeline.list_banned_addresses(), [ATTACKER]);
}

#[test]
fn exempt_and_private_addresses_are_never_banned() {
    let access = Arc::new(Access::new(&[parse_network("192.0.2.0/24")], &[], &[parse_network("2001:db8::1/128")]));
    for (address, expected_reason) in
        [("192.0.2.9", "trusted proxy"), ("2001:db8::2", "never-ban"), ("10.0.4.17", "private")]
    {
        let rules = PolicyRules { access: access.clone(), ..create_enforcing_rules() };
        let timeline = Timeline::simulate_attack(rules, &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, (address, 400, 400)]);
        assert!(
            timeline.list_banned_addresses().is_empty() && timeline.notifications[0][0].contains(expected_reason),
            "{:?}",
            timeline.notifications
        );
    }
}

#[test]
fn bans_are_capped_in_rate_and_number() {
    let botnet: Vec<String> = (1..20).map(|host| format!("192.0.2.{host}")).collect();
    let attack_traffic: Vec<_> =
        botnet.iter().map(|address| (&**address, 40, 40)).chain([(OFFICE_ADDRESS, 2000, 0)]).collect();
    let rules = PolicyRules {
        bans: BanRules { max_count: 8, per_minute: 5, ..BanRules::default() },
        ..create_enforcing_rules()
    };
    let mut timeline = Timeline::simulate_attack(rules, &[(OFFICE_ADDRESS, 2000, 0)], &attack_traffic);
    assert_eq!(timeline.list_banned_addresses().len(), 5);
    timeline.advance(130.0, &attack_traffic);
    assert_eq!(timeline.list_banned_addresses().len(), 8);
}

#[test]
fn ban_persists_after_the_incident_and_a_restart_until_the_visitor_is_idle() {
    let mut timeline =
        Timeline::simulate_attack(create_enforcing_rules(), &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    timeline.input.incidents.clear();
    timeline.restart();
    timeline.advance(300.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    timeline.advance(55.0, &[NORMAL_TRAFFIC]);
    assert_eq!(timeline.sum_ban_seconds(), 600.0);
    timeline.advance(10.0, &[NORMAL_TRAFFIC]);
    timeline.restart();
    assert!(timeline.list_banned_addresses().is_empty());
}

#[test]
fn unobservable_visitor_is_not_treated_as_idle() {
    let mut timeline = Timeline { has_gate: false, ..Timeline::new(create_enforcing_rules()) };
    timeline.open_paging_incident(Kind::Penetration);
    timeline.advance(3.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    timeline.input.incidents.clear();
    timeline.advance(590.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert!(timeline.is_blocked(ATTACKER));
}

#[test]
fn repeated_attack_gets_a_longer_ban_without_a_new_incident() {
    let mut timeline =
        Timeline::simulate_attack(create_enforcing_rules(), &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    timeline.input.incidents.clear();
    timeline.advance(599.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert_eq!(timeline.sum_ban_seconds(), 1800.0);
}

#[test]
fn manual_unban_exempts_the_address_from_automatic_bans() {
    let mut timeline =
        Timeline::simulate_attack(create_enforcing_rules(), &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert_eq!(timeline.policy.remove_ban(timeline.now, parse_network(ATTACKER), "a partner"), Ok(None));
    timeline.restart();
    timeline.advance(60.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
    assert!(timeline.list_banned_addresses().is_empty());
}

#[test]
fn rule_stays_active_until_the_incident_ends_and_the_match_rate_drops() {
    let mut timeline =
        Timeline { match_rate: 100, ..Timeline::new(create_rules_with_mitigation(create_limit(), "penetration", 60)) };
    timeline.advance(30.0, &[]);
    assert_eq!(timeline.get_reject_ratio(), 0.0);
    timeline.open_paging_incident(Kind::Penetration);
    timeline.match_rate = 600;
    timeline.advance(15.0, &[]);
    assert_eq!(timeline.notifications, [["Enforced: apply the rule."]]);
    timeline.input.incidents.clear();
    timeline.restart();
    timeline.advance(600.0, &[]);
    timeline.match_rate = 100;
    timeline.advance(55.0, &[]);
    assert_eq!(timeline.get_reject_ratio(), 1.0);
    timeline.advance(15.0, &[]);
    assert_eq!(timeline.get_reject_ratio(), 0.0);
}

#[test]
fn proposed_rule_rejects_nothing_until_manually_enforced() {
    let mut timeline = Timeline::new(PolicyRules {
        mode: Mode::Propose,
        ..create_rules_with_mitigation(create_limit(), "incident", 60)
    });
    timeline.open_paging_incident(Kind::Avalanche);
    timeline.advance(3.0, &[]);
    assert_eq!((timeline.get_reject_ratio(), &*timeline.notifications[0][0]), (0.0, "Proposed: apply the rule."));
    let manual_override = ManualOverride { enforced: true, until: timeline.now.time.add_seconds(10.0) };
    timeline.policy.set_manual_override(timeline.now, "rule", Some(manual_override), "").unwrap();
    assert_eq!(timeline.get_reject_ratio(), 1.0);
    timeline.advance(11.0, &[]);
    assert_eq!(timeline.get_reject_ratio(), 0.0);
}

#[test]
fn shedding_ignores_a_spike_rises_quickly_and_falls_slowly() {
    let mut timeline = Timeline::new(create_rules_with_mitigation(
        MitigationKind::Shed { essential_routes: Vec::new() },
        "cpu > 90%",
        5,
    ));
    let mut measure_reject_ratio = |cpu, seconds| {
        timeline.set_cpu(cpu);
        timeline.advance(seconds, &[]);
        (timeline.get_reject_ratio() * 10.0).round() / 10.0
    };
    let phases = [(1.0, 2.0), (0.5, 1.0), (0.95, 5.0), (0.95, 20.0), (0.5, 25.0), (0.5, 30.0)];
    assert_eq!(phases.map(|(cpu, seconds)| measure_reject_ratio(cpu, seconds)), [0.0, 0.0, 0.3, 0.9, 0.5, 0.0]);
}

#[test]
fn host_load_is_the_median_of_recent_reports() {
    let mut host_loads = load::HostLoads::default();
    [("a", 40.0), ("b", 4.0), ("c", 2.0)]
        .into_iter()
        .for_each(|(host, load)| host_loads.record_load(0.0, host.into(), load, 4.0));
    assert_eq!((host_loads.get_median_per_core(1.0), host_loads.get_median_per_core(31.0)), (Some(1.0), None));
}

#[test]
fn switch_precedence_is_manual_rule_default_and_reactivation_doubles_the_hold() {
    let rules = create_rules_with_mitigation(MitigationKind::Switch(json!(5)), "cpu > 80%", 20);
    let mut timeline = Timeline::new(PolicyRules { switch_defaults: [("rule".into(), json!(20))].into(), ..rules });
    let expires_at = timeline.now.time.add_seconds(10.0);
    timeline
        .policy
        .set_switch(
            timeline.now,
            ManualSwitch { name: "rule".into(), value: json!(1), expires_at, reason: String::new() },
        )
        .unwrap();
    timeline.restart();
    let phases = [(0.9, 5.0), (0.9, 10.0), (0.1, 25.0), (0.9, 5.0), (0.1, 25.0), (0.1, 20.0)];
    let values = phases.map(|(cpu, seconds)| {
        timeline.set_cpu(cpu);
        timeline.advance(seconds, &[]);
        timeline.policy.list_switches()[0].value.clone()
    });
    assert_eq!(values, [1, 5, 20, 5, 5, 20]);
}

#[test]
fn no_step_is_due_without_rules() {
    let timeline = Timeline::new(PolicyRules::default());
    assert_eq!(timeline.policy.get_step_interval(timeline.now), None);
}

#[test]
fn clock_step_preserves_the_ban_duration() {
    for hours in [-3.0, 3.0] {
        let mut timeline =
            Timeline::simulate_attack(create_enforcing_rules(), &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
        timeline.now.time = timeline.now.time.add_seconds(hours * 3600.0);
        timeline.advance(STEP_SECONDS, &[NORMAL_TRAFFIC]);
        timeline.restart();
        timeline.advance(590.0, &[]);
        assert!(timeline.is_blocked(ATTACKER), "{hours}");
        timeline.advance(10.0, &[]);
        assert!(timeline.list_banned_addresses().is_empty(), "{hours}");
    }
}

#[test]
fn late_restore_does_not_overwrite_a_newer_ban() {
    let mut timeline = Timeline::new(create_enforcing_rules());
    let (now, reason) = (timeline.now, String::new());
    let create_ban = |address, seconds| {
        let (address, expires_at) = (parse_network(address), now.time.add_seconds(seconds));
        Ban { address, since: now.time, expires_at, reason: reason.clone(), enforced: true, incident: None }
    };
    timeline.policy.add_bans(now, vec![create_ban(ATTACKER, 10.0)]).unwrap();
    timeline.policy.restore_state(
        now,
        [create_ban(ATTACKER, 500.0), create_ban(OFFICE_ADDRESS, 20.0)].map(Arc::new).map(Record::Ban).into(),
    );
    assert!(timeline.is_blocked(OFFICE_ADDRESS) && timeline.sum_ban_seconds() == 30.0);
}

#[test]
fn visitor_table_expires_when_its_cache_stops_reporting() {
    let Timeline { mut policy, now, input, .. } = Timeline::new(PolicyRules::default());
    policy.record_visits(
        now,
        &"gone".into(),
        VisitSource::Reports,
        &[Visit { visitor: parse_network(OFFICE_ADDRESS), requests: 1, nulls: 0, ..Visit::default() }],
    );
    let mut get_interval_after = |hours: u8| {
        let now = now.time.add_seconds(f64::from(hours) * 3600.0).into();
        policy.step(now, &input);
        policy.get_step_interval(now)
    };
    assert_eq!([0, 1, 5, 8, 9].map(&mut get_interval_after), [Some(1.0), Some(1.0), Some(1.0), Some(1.0), None]);
}

#[test]
fn incident_actions_include_both_the_remedy_and_the_rule() {
    let mut timeline = Timeline::new(create_rules_with_mitigation(create_limit(), "incident", 60));
    timeline.open_paging_incident(Kind::ColdStart);
    timeline.advance(3.0, &[]);
    timeline.policy.record_remedy(&timeline.input.incidents[0], "Preheated.".into(), true);
    timeline.advance(3.0, &[]);
    assert_eq!(timeline.input.incidents[0].actions, ["Enforced: apply the rule.", "Preheated."]);
}
