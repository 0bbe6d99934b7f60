//! Compares the estimates with simulated caches of other sizes and TTLs. `SEEDS=N` repeats each test with N seeds.

mod curve;
mod lru_cache;
mod simulation;
mod what_if;
mod workloads;

fn list_seeds() -> std::ops::Range<u64> {
    0..std::env::var_os("SEEDS").and_then(|count| count.to_str()?.parse().ok()).unwrap_or(1)
}
