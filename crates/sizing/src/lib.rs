//! Estimates a Redis node's miss ratio at other values of `maxmemory`, from the idle times of sampled keys.
//!
//! A key's **age** is the time since its last access, and a **reuse** is its next access. [`ProbeSchedule`] samples
//! keys and probes them again, also after their eviction. [`Observations`] accumulates the results by age, and
//! [`SizingReport`] holds the estimates. The crate uses no clock, I/O or unseeded random source.

mod age_bins;
mod age_model;
mod estimator;
mod observations;
mod report;
mod schedule;
mod summary;
#[cfg(test)]
mod tests;
mod ttl_model;

pub use observations::{MemoryState, Observations, Policy, Traffic};
pub use report::{
    ColdStart, CurvePoint, NodeSizing, ReportOptions, SizingReport, SkipReason, Status, Target, TtlEffect, TtlPoint,
    WorkingSet,
};
pub use schedule::{Probe, ProbeReply, ProbeSchedule, ScheduleLimits};
pub use summary::format_ratio;
