//! Seeded request streams.

use fastrand::Rng;

/// The number of ids per prefix.
const PREFIX_ID_RANGE: u64 = 1 << 40;
pub const SESSION_PREFIX: u64 = 1000;

#[derive(Clone, Copy)]
pub struct Request {
    pub id: u64,
    pub bytes: f64,
    /// Infinite without a TTL.
    pub ttl_seconds: f64,
    pub is_write: bool,
}

pub type Workload = Box<dyn FnMut(&mut Rng) -> Request>;

pub fn get_prefix_name(id: u64) -> String {
    match id / PREFIX_ID_RANGE {
        SESSION_PREFIX => "session:*".to_owned(),
        prefix => format!("prefix{prefix}:*"),
    }
}

fn create_read(prefix: u64, number: u64, bytes: f64) -> Request {
    Request { id: prefix * PREFIX_ID_RANGE + number, bytes, ttl_seconds: f64::INFINITY, is_write: false }
}

pub fn create_zipf(prefix: u64, exponent: f64, key_count: u32, bytes: f64) -> Workload {
    let mut total_weight = 0.0;
    let accumulate_weight = |rank| {
        total_weight += f64::from(rank).powf(-exponent);
        total_weight
    };
    let cumulative_weights: Vec<f64> = (1..=key_count).map(accumulate_weight).collect();
    Box::new(move |random| {
        let weight = random.f64() * total_weight;
        create_read(prefix, cumulative_weights.partition_point(|sum| *sum < weight) as u64, bytes)
    })
}

/// Reads `key_count` keys in order, repeatedly.
pub fn create_scan(prefix: u64, key_count: u64, bytes: f64) -> Workload {
    let mut number = 0;
    Box::new(move |_| {
        number = (number + 1) % key_count;
        create_read(prefix, number, bytes)
    })
}

/// Reads each key once.
pub fn create_unique_keys(prefix: u64, bytes: f64) -> Workload {
    create_scan(prefix, PREFIX_ID_RANGE, bytes)
}

/// Adds a TTL with a jitter of ±10%.
pub fn add_ttl(mut workload: Workload, ttl_seconds: f64) -> Workload {
    Box::new(move |random| Request { ttl_seconds: ttl_seconds * (0.9 + 0.2 * random.f64()), ..workload(random) })
}

pub fn add_overwrites(mut workload: Workload, write_share: f64) -> Workload {
    Box::new(move |random| Request { is_write: random.f64() < write_share, ..workload(random) })
}

pub fn mix_workloads(first_share: f64, mut first: Workload, mut second: Workload) -> Workload {
    Box::new(move |random| if random.f64() < first_share { first(random) } else { second(random) })
}
