//! The list of bans, manual and automatic.

use std::collections::BTreeMap;
use std::sync::Arc;

use cachewarden_model::protection::{Ban, IpNetwork};
use cachewarden_model::{Now, Time, text};
use ipnet::IpNet;

use super::EnforcedBans;
use super::ban_groups::BanGroups;
use super::journal::{Journal, RecordKey};

/// A larger batch gets one audit entry, so that an imported list does not evict the older entries.
const MAX_AUDIT_ENTRIES_PER_BATCH: usize = 100;

#[derive(Default)]
pub struct BanList {
    pub by_address: BTreeMap<IpNetwork, Arc<Ban>>,
    pub groups: BanGroups,
    /// Shared with the gate's snapshot, and copied on write.
    pub enforced: Arc<EnforcedBans>,
    /// No ban expires before this.
    pub next_expiry: Option<Time>,
}

impl BanList {
    pub fn restore(&mut self, ban: Arc<Ban>) {
        self.remove_from_indexes(ban.address);
        self.groups.insert(ban.clone());
        if ban.enforced {
            Arc::make_mut(&mut self.enforced).set_expiry(ban.address, Some(ban.expires_at));
        }
        self.next_expiry = Some(self.next_expiry.map_or(ban.expires_at, |next| next.min(ban.expires_at)));
        self.by_address.insert(ban.address, ban);
    }

    pub fn insert(&mut self, ban: Ban, journal: &mut Journal) {
        journal.dirty_keys.insert(RecordKey::Ban(ban.address));
        self.restore(Arc::new(ban));
    }

    pub fn remove(&mut self, address: IpNetwork, journal: &mut Journal) -> Option<Arc<Ban>> {
        let ban = self.remove_from_indexes(address)?;
        journal.dirty_keys.insert(RecordKey::Ban(address));
        Some(ban)
    }

    fn remove_from_indexes(&mut self, address: IpNetwork) -> Option<Arc<Ban>> {
        let ban = self.by_address.remove(&address)?;
        self.groups.remove(&ban);
        if ban.enforced {
            Arc::make_mut(&mut self.enforced).set_expiry(address, None);
        }
        Some(ban)
    }

    /// The bans that contain `network` or lie in it.
    pub fn list_overlapping_bans(&self, network: IpNetwork) -> impl Iterator<Item = &Arc<Ban>> {
        let supernets = std::iter::successors(network.0.supernet(), IpNet::supernet);
        let subnet_bans = self.by_address.range(network..=IpNetwork(network.0.broadcast().into())).map(|(_, ban)| ban);
        supernets.filter_map(|supernet| self.by_address.get(&IpNetwork(supernet))).chain(subnet_bans)
    }

    pub fn get_automatic_ban(&self, address: IpNetwork) -> Option<&Ban> {
        self.by_address.get(&address).map(|ban| &**ban).filter(|ban| ban.incident.is_some())
    }

    /// The enforced ban that covers `address`, or else its proposed ban.
    pub fn find_effective_ban(&self, address: IpNetwork) -> Option<&Ban> {
        self.by_address.get(&self.enforced.find_covering_ban(address).unwrap_or(address)).map(|ban| &**ban)
    }

    pub fn add_manual_bans(&mut self, now: Now, bans: Vec<Ban>, journal: &mut Journal) {
        for (subject, ban) in list_audit_subjects(&bans) {
            let duration = text::format_duration(ban.expires_at.seconds_since(now.time).round());
            journal.record_manual_action(now, "ban", format!("{subject} for {duration}"), &ban.reason);
        }
        bans.into_iter().for_each(|ban| self.insert(ban, journal));
    }

    pub fn remove_expired(&mut self, now: Now, journal: &mut Journal) {
        if self.next_expiry.is_none_or(|next| next > now.time) {
            return;
        }
        let expired_bans: Vec<Arc<Ban>> =
            self.by_address.values().filter(|ban| ban.expires_at <= now.time).cloned().collect();
        for (subject, _) in list_audit_subjects(&expired_bans) {
            journal.record_automatic_action(now, "unban", subject, "expired");
        }
        for ban in expired_bans {
            self.remove(ban.address, journal);
        }
        self.next_expiry = self.by_address.values().map(|ban| ban.expires_at).min();
    }
}

/// `network`, with its size if it is wider than one visitor, which is an IPv4 address or an IPv6 /64.
pub fn describe_network(network: IpNetwork) -> String {
    let (visitor_length, unit) = if network.0.addr().is_ipv4() { (32u8, "addresses") } else { (64, "/64 networks") };
    match visitor_length.saturating_sub(network.0.prefix_len()) {
        0 => network.to_string(),
        bit_count => format!("{network} ({} {unit})", text::format_number(2f64.powi(bit_count.into()))),
    }
}

pub fn list_audit_subjects<B: std::borrow::Borrow<Ban>>(bans: &[B]) -> Vec<(String, &Ban)> {
    let ban_refs = bans.iter().map(B::borrow);
    if bans.len() <= MAX_AUDIT_ENTRIES_PER_BATCH {
        return ban_refs.map(|ban| (describe_network(ban.address), ban)).collect();
    }
    let other_count = text::format_number((bans.len() - 1) as f64);
    ban_refs.take(1).map(|first| (format!("{} and {other_count} more", first.address), first)).collect()
}
