//! Timelines in virtual time: a simulated application and Redis, the real capture digest, and the real engine.

mod capture_safety;
mod causes;
mod fill_failures;
mod floods;
mod health;
mod healthy_traffic;
mod keyspace;
mod keyspace_server;
mod limited_evidence;
mod memory_forecast;
mod recurrence;
mod rules;
mod server;
mod simulation;

/// The seeds for each timeline. `SEEDS=200 cargo test -p cachewarden-simulation` searches for rare failures.
fn get_seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(3, |count| count.parse().unwrap())
}
