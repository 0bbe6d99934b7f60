//! A simulated Redis: sampled LRU with an eviction pool, TTLs, and an LRU clock with a resolution of 1 s.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::fast::FixedState;

use super::workloads::Request;
use crate::Traffic;

const EVICTION_SAMPLES: usize = 5;
const POOL_SIZE: usize = 16;

#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u64,
    pub bytes: f64,
    pub accessed_at: f64,
    pub expires_at: f64,
}

#[derive(Clone)]
pub struct LruCache {
    pub max_bytes: f64,
    pub used_bytes: f64,
    /// Evicts only keys with a TTL.
    pub is_volatile: bool,
    pub entries: Vec<Entry>,
    pub traffic: Traffic,
    indexes: std::collections::HashMap<u64, usize, FixedState>,
    /// By expiry time in milliseconds.
    expiries: BinaryHeap<Reverse<(u64, u64)>>,
    /// Access time and id, the oldest last.
    pool: Vec<(i64, u64)>,
    random: fastrand::Rng,
}

impl LruCache {
    pub fn new(max_bytes: f64) -> Self {
        Self {
            max_bytes,
            used_bytes: 0.0,
            is_volatile: false,
            entries: Vec::new(),
            traffic: Traffic::default(),
            indexes: Default::default(),
            expiries: BinaryHeap::new(),
            pool: Vec::new(),
            random: fastrand::Rng::with_seed(1),
        }
    }

    pub fn get_entry(&self, id: u64) -> Option<&Entry> {
        Some(&self.entries[*self.indexes.get(&id)?])
    }

    /// Reads the key and fills it on a miss, or overwrites it.
    pub fn execute_request(&mut self, now: f64, request: Request) {
        self.expire_keys(now);
        let index = self.indexes.get(&request.id).copied();
        if !request.is_write {
            self.traffic.reads += 1.0;
            if let Some(index) = index {
                self.entries[index].accessed_at = now;
                return;
            }
            self.traffic.misses += 1.0;
        }
        self.traffic.writes += 1.0;
        self.remove_key(request.id);
        while self.used_bytes + request.bytes > self.max_bytes {
            self.evict_key();
        }
        let expires_at = now + request.ttl_seconds;
        if expires_at.is_finite() {
            self.expiries.push(Reverse(((expires_at * 1000.0) as u64 + 1, request.id)));
        }
        self.indexes.insert(request.id, self.entries.len());
        self.entries.push(Entry { id: request.id, bytes: request.bytes, accessed_at: now, expires_at });
        self.used_bytes += request.bytes;
    }

    pub fn expire_keys(&mut self, now: f64) {
        while let Some(&Reverse((_, id))) = self.expiries.peek().filter(|expiry| expiry.0.0 as f64 <= now * 1000.0) {
            self.expiries.pop();
            if self.get_entry(id).is_some_and(|entry| entry.expires_at <= now) {
                self.remove_key(id);
            }
        }
    }

    fn evict_key(&mut self) {
        let mut sample_count = 0;
        while sample_count < EVICTION_SAMPLES {
            let entry = self.entries[self.random.usize(..self.entries.len())];
            if !self.is_volatile || entry.expires_at.is_finite() {
                self.pool.push((entry.accessed_at as i64, entry.id));
                sample_count += 1;
            }
        }
        self.pool.sort_by_key(|(accessed_at, _)| Reverse(*accessed_at));
        self.pool.drain(..self.pool.len().saturating_sub(POOL_SIZE));
        while let Some((_, id)) = self.pool.pop() {
            if self.remove_key(id) {
                self.traffic.evictions += 1.0;
                return;
            }
        }
    }

    fn remove_key(&mut self, id: u64) -> bool {
        let Some(index) = self.indexes.remove(&id) else { return false };
        self.used_bytes -= self.entries.swap_remove(index).bytes;
        if let Some(moved_entry) = self.entries.get(index) {
            self.indexes.insert(moved_entry.id, index);
        }
        true
    }
}
