//! Manual actions: how an incident records them, and how they are undone.

use super::*;

fn simulate_proposal() -> Timeline {
    let rules = PolicyRules { mode: Mode::Propose, ..create_rules_with_mitigation(create_limit(), "incident", 60) };
    Timeline::simulate_attack(rules, &[NORMAL_TRAFFIC], &[NORMAL_TRAFFIC, ATTACK_TRAFFIC])
}

impl Timeline {
    /// Returns the undo id.
    fn ban_manually(&mut self, address: &str) -> String {
        let (now, address) = (self.now, parse_network(address));
        let (since, expires_at) = (now.time, now.time.add_seconds(300.0));
        let ban = Ban { address, since, expires_at, reason: String::new(), enforced: true, incident: None };
        self.policy.execute_undoable(now, UndoTarget::Ban(address), |policy| policy.add_bans(now, vec![ban])).unwrap().1
    }

    fn collect_actions(&mut self) -> Vec<String> {
        self.advance(3.0, &[NORMAL_TRAFFIC, ATTACK_TRAFFIC]);
        let incident = &self.input.incidents[0];
        assert_eq!(incident.culprits[0].name, ATTACKER);
        incident.actions.clone()
    }
}

#[test]
fn incident_records_manual_bans_and_undo_restores_the_proposal() {
    let mut timeline = simulate_proposal();
    let proposed_actions = timeline.collect_actions();
    assert!(proposed_actions[0].starts_with("Proposed: ban 203.0.113.66 for"), "{proposed_actions:?}");
    for address in [ATTACKER, "203.0.113.0/24"] {
        let undo_id = timeline.ban_manually(address);
        assert_eq!(timeline.collect_actions()[0], format!("Banned {address} for 5 min."));
        timeline.policy.undo_change(timeline.now, &undo_id, "").unwrap();
        assert_eq!(timeline.collect_actions(), proposed_actions);
        assert!(!timeline.is_blocked(ATTACKER) && timeline.policy.count_automatic_bans() == 1);
    }

    let (now, address) = (timeline.now, parse_network(ATTACKER));
    let remove_ban = |policy: &mut Policy| policy.remove_ban(now, address, "");
    let (_, undo_id) = timeline.policy.execute_undoable(now, UndoTarget::Ban(address), remove_ban).unwrap();
    assert_eq!(timeline.collect_actions()[0], "Ban removed manually: 203.0.113.66.");
    timeline.restart();
    assert!(timeline.policy.undo_change(timeline.now, &undo_id, "").unwrap_err().contains("unknown"));
}

#[test]
fn incident_records_each_state_of_an_overridden_rule() {
    let mut timeline = simulate_proposal();
    for (enforced, expected) in [(true, "Enforced: apply the rule."), (false, "Suspended: apply the rule.")] {
        let now = timeline.now;
        let manual_override = Some(ManualOverride { enforced, until: now.time.add_seconds(600.0) });
        let set_override = |policy: &mut Policy| policy.set_manual_override(now, "rule", manual_override, "");
        let target = UndoTarget::Override("rule".into());
        let ((), undo_id) = timeline.policy.execute_undoable(now, target, set_override).unwrap();
        assert_eq!(timeline.collect_actions()[1], expected);
        timeline.policy.undo_change(timeline.now, &undo_id, "").unwrap();
        assert_eq!(timeline.collect_actions()[1], "Proposed: apply the rule.");
    }
}

#[test]
fn undo_is_refused_after_another_change_a_first_undo_or_ten_minutes() {
    let mut timeline = Timeline::new(create_enforcing_rules());
    let superseded_id = timeline.ban_manually(ATTACKER);
    timeline.advance(1.0, &[]);
    let (latest_id, old_id) = (timeline.ban_manually(ATTACKER), timeline.ban_manually(OFFICE_ADDRESS));
    let results = [&superseded_id, &latest_id, &latest_id].map(|id| timeline.policy.undo_change(timeline.now, id, ""));
    assert_eq!(results.map(|result| result.is_ok()), [false, true, false]);
    assert!(timeline.is_blocked(ATTACKER), "the first ban is restored");
    timeline.advance(601.0, &[]);
    assert!(timeline.policy.undo_change(timeline.now, &old_id, "").unwrap_err().contains("older than 10 minutes"));
}

#[test]
fn range_is_described_with_its_size() {
    let descriptions =
        ["192.0.2.1", "198.16.0.0/12", "2001:db8::1", "2001:db8::/48"].map(parse_network).map(describe_network);
    let expected =
        ["192.0.2.1", "198.16.0.0/12 (1,048,576 addresses)", "2001:db8::/64", "2001:db8::/48 (65,536 /64 networks)"];
    assert_eq!(descriptions, expected);
}
