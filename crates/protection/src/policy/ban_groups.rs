//! Groups the bans by their attributes, so that a search evaluates an imported list once and reads only one page of it.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use cachewarden_model::Time;
use cachewarden_model::protection::{Ban, IpNetwork};

type SortKey = (bool, Reverse<Time>, IpNetwork);

/// Automatic bans first, then the newest.
pub fn get_ban_sort_key(ban: &Ban) -> SortKey {
    (ban.incident.is_none(), Reverse(ban.since), ban.address)
}

/// Bans with equal `reason`, `incident` and `enforced`. A clone shares them.
#[derive(Clone)]
pub enum BanGroup {
    /// Avoids a map for each ban with a unique reason.
    Single(Arc<Ban>),
    Multiple(Arc<BTreeMap<SortKey, Arc<Ban>>>),
}

impl BanGroup {
    pub fn count_bans(&self) -> usize {
        match self {
            Self::Single(_) => 1,
            Self::Multiple(bans) => bans.len(),
        }
    }

    /// In the order of [`get_ban_sort_key`].
    pub fn list_bans(&self) -> impl Iterator<Item = &Arc<Ban>> {
        let (single, multiple) = match self {
            Self::Single(ban) => (Some(ban), None),
            Self::Multiple(bans) => (None, Some(bans.values())),
        };
        single.into_iter().chain(multiple.into_iter().flatten())
    }
}

/// Compares only the attributes that a group shares.
struct GroupKey(Arc<Ban>);

impl Ord for GroupKey {
    fn cmp(&self, other: &Self) -> Ordering {
        let [left, right] = [&self.0, &other.0].map(|ban| (ban.enforced, &ban.incident, &ban.reason));
        left.cmp(&right)
    }
}

impl PartialOrd for GroupKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for GroupKey {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for GroupKey {}

#[derive(Default)]
pub struct BanGroups(BTreeMap<GroupKey, BanGroup>);

impl BanGroups {
    pub fn insert(&mut self, ban: Arc<Ban>) {
        let to_entry = |ban: Arc<Ban>| (get_ban_sort_key(&ban), ban);
        match self.0.entry(GroupKey(ban.clone())) {
            Entry::Vacant(entry) => _ = entry.insert(BanGroup::Single(ban)),
            Entry::Occupied(mut entry) => match entry.get_mut() {
                BanGroup::Multiple(bans) => Arc::make_mut(bans).extend([to_entry(ban)]),
                BanGroup::Single(first) => {
                    let bans = BTreeMap::from([first.clone(), ban].map(to_entry));
                    entry.insert(BanGroup::Multiple(Arc::new(bans)));
                }
            },
        }
    }

    pub fn remove(&mut self, ban: &Arc<Ban>) {
        let Entry::Occupied(mut entry) = self.0.entry(GroupKey(ban.clone())) else { return };
        match entry.get_mut() {
            BanGroup::Multiple(bans) if bans.len() > 1 => _ = Arc::make_mut(bans).remove(&get_ban_sort_key(ban)),
            _ => _ = entry.remove(),
        }
    }

    pub fn list_groups(&self) -> Vec<BanGroup> {
        self.0.values().cloned().collect()
    }
}
