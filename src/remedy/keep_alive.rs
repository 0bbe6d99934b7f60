//! Extends the TTLs of the configured hot keys: once by `staleness`, or for the duration of a period.
//!
//! Correctness needs no persisted state. An extended expiry is aligned to a millisecond offset derived from the key's
//! hash, so no daemon extends it again, and a pinned key still has a TTL. Pins are persisted only so that they can be
//! reverted early, and by hash, since a key's name may contain a token.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::expiry::{self, ExpiryUpdate, TtlState, align_expiry};
use super::roles::PrefixRoles;
use super::routing_client::{RoutingClient, ScanCursor};
use super::spread::to_millis;
use crate::config::KeepAliveRule;
use crate::keyspace::matches_pattern;
use crate::model::{Key, Now, Time, stable_hash};
use crate::store::pins::{Pin, Pins};

/// A key is extended once its TTL is at most this.
const EXTENSION_LEAD_MILLIS: i64 = 5000;
/// Bounded because the application may set a shorter TTL at any time.
const MAX_CHECK_INTERVAL_MILLIS: i64 = 10_000;
/// The expiries of pinned keys with equal TTLs are spread over this interval.
const PIN_JITTER_MILLIS: i64 = 60_000;
const MAX_TRACKED_KEYS: usize = 10_000;
/// About 250 ms of scanning, after which the hot keys are checked again.
const MAX_SCAN_STEPS: usize = 25;

/// The current effect of the rules on one key.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KeepAlivePolicy {
    pub staleness: Option<Duration>,
    /// The time until the end of the period that pins the key.
    pub pin_duration_millis: Option<i64>,
}

fn find_rule<'a>(key: &[u8], rules: &'a [KeepAliveRule], roles: &PrefixRoles) -> Option<&'a KeepAliveRule> {
    let allows_extension =
        |pattern: &String| matches_pattern(pattern.as_bytes(), key) && !roles.is_ttl_protected(key, Some(pattern));
    rules.iter().find(|rule| rule.patterns.iter().any(allows_extension))
}

impl KeepAlivePolicy {
    /// Uses the first rule that matches `key` and may extend it. `get_period_end` returns `None` for an inactive
    /// period.
    pub fn from_rules(
        key: &[u8],
        rules: &[KeepAliveRule],
        roles: &PrefixRoles,
        time: Time,
        get_period_end: impl Fn(&str) -> Option<Time>,
    ) -> Self {
        find_rule(key, rules, roles).map_or_else(Self::default, |rule| Self {
            staleness: rule.staleness.map(|staleness| staleness.0),
            pin_duration_millis: rule
                .pin
                .iter()
                .filter_map(|name| get_period_end(name))
                .max()
                .map(|end| end.as_millis() - time.as_millis()),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum TtlAction {
    Extend,
    Pin,
    Restore,
}

#[derive(Default)]
struct TrackedKey {
    /// In monotonic seconds.
    next_check_at: f64,
    /// The pins that may be in effect, oldest first. A pin is added before it is written, so an error leaves two.
    pins: Vec<Pin>,
    /// The expiry for which an action was last proposed but not applied.
    proposed_expiry_millis: Option<i64>,
}

#[derive(Default)]
pub struct KeepAlive {
    keys: HashMap<Key, TrackedKey>,
    /// The pins of a previous process, by hash, whose key names are not known yet.
    unresolved_pins: HashMap<u64, Vec<Pin>>,
    scan_cursor: ScanCursor,
    /// The protected hot keys that have been reported as skipped, up to `MAX_TRACKED_KEYS`.
    skipped_keys: HashSet<Key>,
}

fn is_aligned(key: &[u8], expiry_millis: i64) -> bool {
    align_expiry(key, 1000, expiry_millis) == expiry_millis
}

/// Returns the action for a key that expires at `expiry_millis`, and its new expiry.
fn select_action(
    key: &[u8],
    policy: KeepAlivePolicy,
    pin: Option<Pin>,
    now_millis: i64,
    expiry_millis: i64,
) -> Option<(TtlAction, i64)> {
    let pin = pin.filter(|pin| pin.expiry_millis == expiry_millis);
    match (policy.pin_duration_millis, pin) {
        (Some(pin_duration_millis), _) if expiry_millis < now_millis + pin_duration_millis => {
            let ttl_millis = pin.map_or(expiry_millis - now_millis, |pin| pin.original_ttl_millis);
            Some((TtlAction::Pin, align_expiry(key, PIN_JITTER_MILLIS, now_millis + pin_duration_millis + ttl_millis)))
        }
        (Some(_), _) => None,
        (None, Some(pin)) => {
            let restored_millis = align_expiry(key, PIN_JITTER_MILLIS, now_millis + pin.original_ttl_millis);
            (restored_millis < expiry_millis).then_some((TtlAction::Restore, restored_millis))
        }
        (None, None) => {
            let staleness = policy
                .staleness
                .filter(|_| expiry_millis - now_millis <= EXTENSION_LEAD_MILLIS && !is_aligned(key, expiry_millis))?;
            Some((TtlAction::Extend, align_expiry(key, 1000, expiry_millis + to_millis(staleness) - 999)))
        }
    }
}

impl KeepAlive {
    pub fn has_pins(&self) -> bool {
        !self.unresolved_pins.is_empty() || self.keys.values().any(|tracked| !tracked.pins.is_empty())
    }

    pub fn export_pins(&self) -> Pins {
        let pinned_keys = self.keys.iter().filter(|(_, tracked)| !tracked.pins.is_empty());
        let groups = (pinned_keys.map(|(key, tracked)| (stable_hash(key.name()), &tracked.pins)))
            .chain(self.unresolved_pins.iter().map(|(hash, pins)| (*hash, pins)));
        let mut pins: Pins = groups.flat_map(|(hash, pins)| pins.iter().map(move |pin| (hash, *pin))).collect();
        pins.sort_by_key(|(hash, _)| *hash);
        pins
    }

    pub fn restore_pins(&mut self, pins: Pins) {
        pins.into_iter().for_each(|(hash, pin)| self.unresolved_pins.entry(hash).or_default().push(pin));
    }

    fn resolve_pin(&mut self, db: u32, name: &[u8]) {
        if let Some(pins) = self.unresolved_pins.remove(&stable_hash(name)) {
            self.keys.entry(Key::new(db, name)).or_default().pins.extend(pins);
        }
    }

    fn retain_unresolved_pins(&mut self, predicate: impl Fn(&Pin) -> bool) {
        self.unresolved_pins.retain(|_, pins| {
            pins.retain(&predicate);
            !pins.is_empty()
        });
    }

    /// Whether an unresolved pin outlasts the active periods, which end at `pinned_until`.
    pub fn needs_scan(&self, pinned_until: Time) -> bool {
        self.unresolved_pins.values().flatten().any(|pin| pin.period_end > pinned_until)
    }

    /// Continues the scan for the keys of the unresolved pins.
    pub async fn scan_for_pinned_keys(&mut self, client: &mut RoutingClient, pinned_until: Time) -> anyhow::Result<()> {
        for _ in 0..MAX_SCAN_STEPS {
            match client.scan_keys(&mut self.scan_cursor, "*").await? {
                Some(names) => names.iter().for_each(|name| self.resolve_pin(client.database.db, name)),
                None => self.retain_unresolved_pins(|pin| pin.period_end <= pinned_until),
            }
            if !self.needs_scan(pinned_until) {
                self.reset_scan();
                break;
            }
        }
        Ok(())
    }

    pub fn reset_scan(&mut self) {
        self.scan_cursor = ScanCursor::default();
    }

    /// Returns the `hot_keys` that match `rules` but are protected, each once for as long as it stays hot.
    pub fn collect_skipped_keys(&mut self, hot_keys: &[Key], rules: &[KeepAliveRule], roles: &PrefixRoles) -> Vec<Key> {
        let is_skipped = |key: &&Key| {
            let mut patterns = rules.iter().flat_map(|rule| &rule.patterns);
            patterns.any(|pattern| matches_pattern(pattern.as_bytes(), key.name()))
                && find_rule(key.name(), rules, roles).is_none()
        };
        let skipped_keys = hot_keys.iter().filter(is_skipped).take(MAX_TRACKED_KEYS).cloned().collect();
        let reported_keys = std::mem::replace(&mut self.skipped_keys, skipped_keys);
        self.skipped_keys.difference(&reported_keys).cloned().collect()
    }

    /// Returns the keys whose TTL is due for a check. A pinned key stays tracked even when it is no longer hot.
    pub fn collect_due_keys(
        &mut self,
        now: Now,
        hot_keys: &[Key],
        get_policy: impl Fn(&[u8]) -> KeepAlivePolicy,
    ) -> Vec<(Key, KeepAlivePolicy)> {
        self.retain_unresolved_pins(|pin| pin.period_end > now.time);
        hot_keys.iter().for_each(|key| self.resolve_pin(key.db, key.name()));
        self.keys.retain(|key, tracked| !tracked.pins.is_empty() || hot_keys.contains(key));
        for key in hot_keys.iter().filter(|key| get_policy(key.name()) != KeepAlivePolicy::default()) {
            if self.keys.len() < MAX_TRACKED_KEYS {
                self.keys.entry(key.clone()).or_default();
            }
        }
        let keys = self.keys.iter().map(|(key, tracked)| (key, tracked, get_policy(key.name())));
        let due_keys = keys.filter(|(_, tracked, policy)| {
            tracked.next_check_at <= now.monotonic_seconds
                || (!tracked.pins.is_empty() && policy.pin_duration_millis.is_none())
        });
        due_keys.map(|(key, _, policy)| (key.clone(), policy)).collect()
    }

    /// Returns the applied actions, or the proposed ones if `apply` is false. Pins are reverted in either case.
    /// `save_pins` receives new pins before they are written, since a write that fails may still have been applied.
    pub async fn update_ttls(
        &mut self,
        client: &mut RoutingClient,
        Now { time, monotonic_seconds }: Now,
        due_keys: &[(Key, KeepAlivePolicy)],
        apply: bool,
        save_pins: impl FnOnce(Pins),
    ) -> anyhow::Result<Vec<(Key, TtlAction)>> {
        let ttl_states = expiry::read_ttl_states(client, due_keys.iter().map(|(key, _)| key.name())).await?;
        let compute_check_time = |delay_millis: i64| monotonic_seconds + delay_millis as f64 / 1000.0;
        let (mut updates, mut planned_actions, mut actions) = (Vec::new(), Vec::new(), Vec::new());
        for ((key, policy), ttl_state) in due_keys.iter().zip(ttl_states) {
            let tracked = self.keys.entry(key.clone()).or_default();
            let TtlState::Expiring { now_millis, expiry_millis } = ttl_state else {
                let delay_millis = if ttl_state == TtlState::Absent { 0 } else { MAX_CHECK_INTERVAL_MILLIS };
                *tracked = TrackedKey { next_check_at: compute_check_time(delay_millis), ..TrackedKey::default() };
                continue;
            };
            tracked.next_check_at =
                compute_check_time((expiry_millis - now_millis - EXTENSION_LEAD_MILLIS).min(MAX_CHECK_INTERVAL_MILLIS));
            let policy = if apply || tracked.pins.is_empty() { *policy } else { KeepAlivePolicy::default() };
            let current_pin = tracked.pins.iter().rfind(|pin| pin.expiry_millis == expiry_millis).copied();
            tracked.pins = Vec::from_iter(current_pin);
            match select_action(key.name(), policy, current_pin, now_millis, expiry_millis) {
                Some((action, new_expiry_millis)) if apply || action == TtlAction::Restore => {
                    let original_ttl_millis =
                        current_pin.map_or(expiry_millis - now_millis, |pin| pin.original_ttl_millis);
                    updates.push(ExpiryUpdate { key: key.name(), old_expiry_millis: expiry_millis, new_expiry_millis });
                    let period_end = Time::from_millis(time.as_millis() + policy.pin_duration_millis.unwrap_or(0));
                    let pin = Pin { expiry_millis: new_expiry_millis, original_ttl_millis, period_end };
                    tracked.pins.extend((action == TtlAction::Pin).then_some(pin));
                    // The key stays due until the result is known.
                    let next_check_at = std::mem::take(&mut tracked.next_check_at);
                    planned_actions.push((key, action, pin, next_check_at));
                }
                Some((action, _)) if tracked.proposed_expiry_millis.replace(expiry_millis) != Some(expiry_millis) => {
                    actions.push((key.clone(), action))
                }
                _ => tracked.pins.retain(|_| policy.pin_duration_millis.is_some()),
            }
        }
        if planned_actions.iter().any(|(_, action, ..)| *action == TtlAction::Pin) {
            save_pins(self.export_pins());
        }
        for ((key, action, pin, next_check_at), is_applied) in
            planned_actions.into_iter().zip(expiry::update_expiries(client, &updates).await?)
        {
            let tracked = self.keys.entry(key.clone()).or_default();
            tracked.pins = Vec::from_iter((is_applied && action == TtlAction::Pin).then_some(pin));
            tracked.next_check_at = next_check_at;
            actions.extend(is_applied.then(|| (key.clone(), action)));
        }
        Ok(actions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &[u8] = b"page:home";
    const MINUTE: i64 = 60_000;

    #[test]
    fn key_is_extended_once_by_at_most_its_staleness() {
        let policy = KeepAlivePolicy { staleness: Some(Duration::from_mins(10)), pin_duration_millis: None };
        assert_eq!(select_action(KEY, policy, None, 0, MINUTE), None);
        let (action, new_expiry_millis) = select_action(KEY, policy, None, MINUTE - 4000, MINUTE).unwrap();
        assert!(
            action == TtlAction::Extend && (11 * MINUTE - 999..=11 * MINUTE).contains(&new_expiry_millis),
            "{new_expiry_millis}"
        );
        assert_eq!(select_action(KEY, policy, None, new_expiry_millis - 4000, new_expiry_millis), None);
    }

    #[test]
    fn pin_suspends_the_ttl_and_an_early_period_end_restores_it() {
        let create_period_policy = |pin_duration_millis| KeepAlivePolicy {
            staleness: Some(Duration::from_mins(10)),
            pin_duration_millis: Some(pin_duration_millis),
        };
        let (action, expiry_millis) =
            select_action(KEY, create_period_policy(60 * MINUTE), None, 0, 5 * MINUTE).unwrap();
        assert!(action == TtlAction::Pin && (65 * MINUTE..66 * MINUTE).contains(&expiry_millis), "{expiry_millis}");
        let (pin, post_period_policy) = (
            Some(Pin { expiry_millis, original_ttl_millis: 5 * MINUTE, period_end: Time::default() }),
            KeepAlivePolicy { pin_duration_millis: None, ..create_period_policy(0) },
        );
        assert_eq!(select_action(KEY, create_period_policy(30 * MINUTE), pin, 30 * MINUTE, expiry_millis), None);
        let (action, new_expiry_millis) =
            select_action(KEY, post_period_policy, pin, 30 * MINUTE, expiry_millis).unwrap();
        assert!(
            action == TtlAction::Restore && (35 * MINUTE..36 * MINUTE).contains(&new_expiry_millis),
            "{new_expiry_millis}"
        );
        // A key that the application has rewritten is not updated, nor is a key whose pin record was lost.
        assert_eq!(select_action(KEY, post_period_policy, pin, 30 * MINUTE, 200 * MINUTE), None);
        assert_eq!(select_action(KEY, post_period_policy, None, expiry_millis - 1000, expiry_millis), None);
    }
}
