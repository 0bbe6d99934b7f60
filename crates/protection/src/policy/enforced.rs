//! The enforced bans, indexed for the gate's address lookups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use cachewarden_model::Time;
use cachewarden_model::protection::{Access, IpNetwork};
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::expiry_map::ExpiryMap;

/// The shortest prefix that can be banned, for IPv4 and for IPv6.
const MIN_PREFIX_LENGTHS: (u8, u8) = (12, 29);
const SHARD_COUNT: usize = 256;
/// The prefix lengths that large lists consist of, for IPv4 and for IPv6.
const HASHED_PREFIX_LENGTHS: [[u8; 2]; 2] = [[24, 32], [48, 64]];

/// Maps networks to expiry times. The gate shares a snapshot, so a change copies only the affected leaf or shard.
#[derive(Clone)]
pub struct EnforcedBans {
    /// One map for each of `HASHED_PREFIX_LENGTHS`.
    hashed: [[ExpiryMap; 2]; 2],
    /// The networks with any other prefix length.
    shards: [Arc<JointPrefixMap<IpNet, Time>>; SHARD_COUNT],
}

impl Default for EnforcedBans {
    fn default() -> Self {
        let empty = Arc::default();
        Self { hashed: Default::default(), shards: std::array::from_fn(|_| Arc::clone(&empty)) }
    }
}

/// The first `prefix_length` bits of `address`.
fn get_prefix_bits(address: IpAddr, prefix_length: u8) -> u64 {
    match address {
        IpAddr::V4(address) => (address.to_bits() >> (32 - prefix_length)).into(),
        IpAddr::V6(address) => (address.to_bits() >> (128 - prefix_length)) as u64,
    }
}

/// The inverse of [`get_prefix_bits`].
fn create_network(is_ipv6: bool, prefix_bits: u64, prefix_length: u8) -> IpNet {
    let address = match is_ipv6 {
        false => Ipv4Addr::from_bits((prefix_bits as u32) << (32 - prefix_length)).into(),
        true => Ipv6Addr::from_bits(u128::from(prefix_bits) << (128 - prefix_length)).into(),
    };
    IpNet::new_assert(address, prefix_length)
}

pub fn get_min_prefix_length(address: IpNetwork) -> u8 {
    if address.0.addr().is_ipv4() { MIN_PREFIX_LENGTHS.0 } else { MIN_PREFIX_LENGTHS.1 }
}

/// Hashes the prefix bits that all addresses of any one ban share.
fn get_shard_index(address: IpAddr) -> usize {
    let prefix_length = if address.is_ipv4() { MIN_PREFIX_LENGTHS.0 } else { MIN_PREFIX_LENGTHS.1 };
    ((get_prefix_bits(address, prefix_length) as u32).wrapping_mul(0x9e37_79b1) >> 24) as usize % SHARD_COUNT
}

impl EnforcedBans {
    pub fn is_banned(&self, address: IpAddr, time: Time) -> bool {
        self.list_hashed_matches(address).any(|(_, expiry)| expiry > time)
            || self.shards[get_shard_index(address)].cover_values(&address.into()).any(|expiry| *expiry > time)
    }

    /// The widest ban that covers `network`.
    pub fn find_covering_ban(&self, IpNetwork(network): IpNetwork) -> Option<IpNetwork> {
        let address = network.addr();
        let hashed_matches = self.list_hashed_matches(address).map(|(length, _)| IpNet::new_assert(address, length));
        let matches = hashed_matches.chain(self.shards[get_shard_index(address)].get_spm_prefix(&network));
        let widest = matches.filter(|ban| ban.prefix_len() <= network.prefix_len()).min_by_key(IpNet::prefix_len)?;
        Some(IpNetwork(widest.trunc()))
    }

    /// The prefix length and expiry of each ban in `hashed` that covers `address`.
    fn list_hashed_matches(&self, address: IpAddr) -> impl Iterator<Item = (u8, Time)> {
        let family_index = usize::from(address.is_ipv6());
        let maps = HASHED_PREFIX_LENGTHS[family_index].into_iter().zip(&self.hashed[family_index]);
        maps.filter_map(move |(length, map)| Some((length, map.get(get_prefix_bits(address, length))?)))
    }

    /// The sorted ranges minus `access.exempt`, for a gateway that has no exemption list.
    pub fn list_ranges(&self, access: &Access) -> Vec<IpNetwork> {
        let mut ranges = Vec::new();
        let mut add_network = |network: IpNet| access.exempt.subtract_from(IpNetwork(network), &mut ranges);
        self.shards.iter().flat_map(|shard| shard.iter()).for_each(|(network, _)| add_network(network));
        for (family_index, maps) in self.hashed.iter().enumerate() {
            for (length, map) in HASHED_PREFIX_LENGTHS[family_index].into_iter().zip(maps) {
                map.visit_keys(&mut |bits| add_network(create_network(family_index == 1, bits, length)));
            }
        }
        ranges.sort_unstable();
        ranges.dedup();
        ranges
    }

    /// With an `expiry` of `None`, removes the ban on `network`.
    pub(super) fn set_expiry(&mut self, IpNetwork(network): IpNetwork, expiry: Option<Time>) {
        let (address, length) = (network.addr(), network.prefix_len());
        let family_index = usize::from(address.is_ipv6());
        if let Some(index) = HASHED_PREFIX_LENGTHS[family_index].iter().position(|hashed| *hashed == length) {
            return self.hashed[family_index][index].set_expiry(get_prefix_bits(address, length), expiry);
        }
        let shard = Arc::make_mut(&mut self.shards[get_shard_index(address)]);
        match expiry {
            Some(expiry) => shard.insert(network, expiry),
            None => shard.remove(&network),
        };
        // A trie does not release its capacity on removal.
        if shard.is_empty() {
            *shard = JointPrefixMap::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ban_of_any_width_covers_exactly_its_range_and_remains_in_a_snapshot() {
        let ipv4_ranges = (12..=32).map(|length| format!("198.51.100.77/{length}"));
        for text in ipv4_ranges.chain((29..=128).map(|length| format!("2001:db8:1:2:3::9/{length}"))) {
            let (range, mut bans) = (text.parse::<IpNetwork>().unwrap(), EnforcedBans::default());
            bans.set_expiry(range, Some(Time::from_millis(1)));
            let snapshot = bans.clone();
            bans.set_expiry(range, None);
            for address in [range.0.network(), range.0.broadcast()] {
                assert!(snapshot.is_banned(address, Time::default()) && !bans.is_banned(address, Time::default()));
                assert!(!snapshot.is_banned(address, Time::from_millis(1)));
                assert_eq!(snapshot.find_covering_ban(address.into()), Some(range));
            }
            let supernet = range.0.supernet().unwrap();
            assert_ne!(
                snapshot.is_banned(supernet.network(), Time::default()),
                snapshot.is_banned(supernet.broadcast(), Time::default())
            );
            assert_eq!(snapshot.find_covering_ban(IpNetwork(supernet)), None);
            assert_eq!(snapshot.list_ranges(&Access::default()), [range]);
        }
    }

    #[test]
    fn covering_ban_is_the_widest_match() {
        let mut bans = EnforcedBans::default();
        let [address, ranges @ ..] =
            [32, 32, 28, 24, 16].map(|length| format!("198.51.100.77/{length}").parse().unwrap());
        for range in ranges {
            bans.set_expiry(range, Some(Time::from_millis(1)));
            assert_eq!(bans.find_covering_ban(address), Some(range));
        }
    }
}
