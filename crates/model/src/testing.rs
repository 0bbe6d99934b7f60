//! Shared by the workspace's tests.

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test generate the same few hundred cases on every run.
pub fn create_seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
