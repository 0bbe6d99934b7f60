//! Simulated applications and servers that drive the engine in virtual time. See `docs/detection-benchmark.md`.

mod collector;
mod generator;
mod options;
mod random;
mod report;
mod scoring;
mod server;
mod trace;

pub use generator::IncidentKind;
pub use options::{Options, USAGE};
pub use report::run_benchmark;
pub use scoring::{HealthyResult, IncidentResult, Page, Verdict, run_healthy, run_incident};
