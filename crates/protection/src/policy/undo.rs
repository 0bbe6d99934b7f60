//! Reverts a recent manual change to one ban, switch or override. The log is in memory only.

use std::collections::VecDeque;
use std::sync::Arc;

use cachewarden_model::Now;
use cachewarden_model::protection::{Ban, IpNetwork, ManualOverride, ManualSwitch};

use super::automatic_bans::BanHistory;
use super::{Policy, RecordKey};

const MAX_UNDO_ENTRIES: usize = 100;
const UNDO_WINDOW_SECONDS: f64 = 600.0;

/// What a manual command changes.
pub enum UndoTarget {
    Ban(IpNetwork),
    Switch(String),
    Override(String),
}

/// The state of an [`UndoTarget`].
#[derive(PartialEq)]
enum Snapshot {
    Ban(IpNetwork, Option<Arc<Ban>>, Option<BanHistory>),
    Switch(String, Option<ManualSwitch>),
    Override(String, Option<ManualOverride>),
}

struct UndoEntry {
    id: String,
    recorded_at_seconds: f64,
    target: UndoTarget,
    before: Snapshot,
    after: Snapshot,
}

#[derive(Default)]
pub struct UndoLog {
    entries: VecDeque<UndoEntry>,
    sequence: u64,
}

impl Policy {
    /// Runs `command`, which changes only `target`. Returns its value, and the id for [`Self::undo_change`].
    pub fn execute_undoable<T>(
        &mut self,
        now: Now,
        target: UndoTarget,
        command: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<(T, String), String> {
        self.apply_clock_step(now);
        let before = self.take_snapshot(&target);
        let value = command(self)?;
        let (after, log) = (self.take_snapshot(&target), &mut self.undo_log);
        log.sequence += 1;
        // The time distinguishes the id from those of an earlier run.
        let id = format!("{:x}-{}", now.time.as_millis(), log.sequence);
        if log.entries.len() == MAX_UNDO_ENTRIES {
            log.entries.pop_front();
        }
        let recorded_at_seconds = now.monotonic_seconds;
        log.entries.push_back(UndoEntry { id: id.clone(), recorded_at_seconds, target, before, after });
        Ok((value, id))
    }

    /// Restores the state before the change `id`, unless its target has changed again.
    pub fn undo_change(&mut self, now: Now, id: &str, reason: &str) -> Result<(), &'static str> {
        self.apply_clock_step(now);
        let entries = &mut self.undo_log.entries;
        entries.retain(|entry| now.monotonic_seconds - entry.recorded_at_seconds < UNDO_WINDOW_SECONDS);
        let entry = entries.iter().position(|entry| entry.id == id).and_then(|index| entries.remove(index));
        let entry = entry.ok_or("cannot undo: the change is unknown, already undone, or older than 10 minutes")?;
        if self.take_snapshot(&entry.target) != entry.after {
            return Err("cannot undo: the ban, switch or measure has changed again");
        }
        let subject = self.restore_snapshot(now, entry.before);
        self.journal.record_manual_action(now, "undo", subject, reason);
        self.remove_expired(now);
        Ok(())
    }

    fn take_snapshot(&self, target: &UndoTarget) -> Snapshot {
        match target {
            UndoTarget::Ban(address) => Snapshot::Ban(
                *address,
                self.bans.by_address.get(address).cloned(),
                self.automatic_bans.histories.get(address).cloned(),
            ),
            UndoTarget::Switch(name) => Snapshot::Switch(name.clone(), self.manual_switches.get(name).cloned()),
            UndoTarget::Override(name) => Snapshot::Override(
                name.clone(),
                self.rule_states.get(name).and_then(|state| state.persisted.manual_override),
            ),
        }
    }

    /// Returns the subject for the audit log.
    fn restore_snapshot(&mut self, now: Now, snapshot: Snapshot) -> String {
        match snapshot {
            Snapshot::Ban(address, ban, history) => {
                match ban {
                    Some(ban) => self.bans.insert(Arc::unwrap_or_clone(ban), &mut self.journal),
                    None => drop(self.bans.remove(address, &mut self.journal)),
                }
                if let Some(history) = history {
                    self.automatic_bans.histories.insert(address, history);
                    self.journal.dirty_keys.insert(RecordKey::BanHistory(address));
                    // An automatic ban is tracked again, under the current mode and exemptions.
                    self.apply_ban_rules(now);
                }
                address.to_string()
            }
            Snapshot::Switch(name, switch) => {
                self.manual_switches.remove(&name);
                self.manual_switches.extend(switch.map(|switch| (name.clone(), switch)));
                self.journal.dirty_keys.insert(RecordKey::Switch(name.clone()));
                name
            }
            Snapshot::Override(name, manual_override) => {
                self.rule_states
                    .entry(name.clone())
                    .and_modify(|state| state.persisted.manual_override = manual_override);
                self.journal.dirty_keys.insert(RecordKey::MitigationRule(name.clone()));
                name
            }
        }
    }
}
