//! Counts the peers whose gate requests cannot be evaluated. Their gateways fail open, so nothing else shows the error.

use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::model::protection::Access;
use crate::model::{Time, text};
use crate::protect::ProtectionService;

const MAX_PEERS: usize = 32;
const RETENTION_SECONDS: f64 = 600.0;
/// A gateway sends a request per visit, so a peer with fewer requests or a longer pause is a scan or a manual test.
const MIN_GATEWAY_REQUESTS: u64 = 100;
const MAX_GATEWAY_IDLE_SECONDS: f64 = 120.0;
pub(super) const UNTRUSTED_REASON: &str = "it is not in `trusted_proxies`";

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RefusedPeer {
    pub address: IpAddr,
    pub requests: u64,
    pub last_seen_at: Time,
    /// Why the last request was refused.
    pub reason: String,
}

impl RefusedPeer {
    /// Whether the peer keeps sending well-formed requests, which are refused only because of its address.
    pub(super) fn is_untrusted_gateway(&self, now: Time) -> bool {
        self.reason == UNTRUSTED_REASON
            && self.requests >= MIN_GATEWAY_REQUESTS
            && now.seconds_since(self.last_seen_at) < MAX_GATEWAY_IDLE_SECONDS
    }
}

impl fmt::Display for RefusedPeer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, suffix) = (text::format_number(self.requests as f64), if self.requests == 1 { "" } else { "s" });
        write!(formatter, "The gate did not evaluate {count} request{suffix} from {}: {}.", self.address, self.reason)
    }
}

/// At `MAX_PEERS`, a new peer evicts the one with the fewest requests, so that a port scan cannot hide a gateway.
#[derive(Default)]
pub struct RefusedPeers(Vec<RefusedPeer>);

impl RefusedPeers {
    fn record_request(&mut self, now: Time, address: IpAddr, reason: &str) {
        self.remove_expired_peers(now);
        if let Some(peer) = self.0.iter_mut().find(|peer| peer.address == address) {
            (peer.requests, peer.last_seen_at) = (peer.requests + 1, now);
            reason.clone_into(&mut peer.reason);
            return;
        }
        if self.0.len() == MAX_PEERS {
            self.sort_by_requests();
            self.0.pop();
        }
        self.0.push(RefusedPeer { address, requests: 1, last_seen_at: now, reason: reason.to_owned() });
    }

    /// The most requests first. Omits a peer that was refused as untrusted and that `access` now trusts.
    pub fn list_peers(&mut self, now: Time, access: &Access) -> Vec<RefusedPeer> {
        self.remove_expired_peers(now);
        self.0.retain(|peer| peer.reason != UNTRUSTED_REASON || !access.proxies.covers(peer.address));
        self.sort_by_requests();
        self.0.clone()
    }

    fn remove_expired_peers(&mut self, now: Time) {
        self.0.retain(|peer| now.seconds_since(peer.last_seen_at).abs() < RETENTION_SECONDS);
    }

    fn sort_by_requests(&mut self) {
        self.0.sort_by_key(|peer| std::cmp::Reverse(peer.requests));
    }
}

impl ProtectionService {
    /// `header_error` is `None` if the request is well-formed, but `address` is not a trusted proxy.
    pub fn record_refused_peer(&self, address: IpAddr, header_error: Option<&str>) {
        let reason = header_error.unwrap_or(UNTRUSTED_REASON);
        self.health.refused_peers.lock().record_request(clock::now().time, address, reason);
        self.verdict_counters.invalid.inc();
        if self.verdict_counters.invalid.get().is_power_of_two() {
            tracing::warn!("the gate cannot evaluate a request from {address}: {reason}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn list_is_bounded_and_keeps_the_busiest_peer_until_it_is_trusted_or_idle() {
        let (mut peers, start, gateway) = (RefusedPeers::default(), Time::default(), IpAddr::from([172, 17, 0, 1]));
        (0..5).for_each(|_| peers.record_request(start, gateway, UNTRUSTED_REASON));
        for index in 0..1000 {
            peers.record_request(start, Ipv4Addr::from(0xc612_0000_u32 + index).into(), UNTRUSTED_REASON);
        }
        let listed_peers = peers.list_peers(start, &Access::default());
        assert_eq!((listed_peers.len(), listed_peers[0].address, listed_peers[0].requests), (MAX_PEERS, gateway, 5));

        let access = Access::new(&[gateway.into()], &[], &[]);
        assert_eq!(peers.list_peers(Time::from_millis(599_000), &access).len(), MAX_PEERS - 1);
        assert!(peers.list_peers(Time::from_millis(600_000), &access).is_empty());
    }
}
