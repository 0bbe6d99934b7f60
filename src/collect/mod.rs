//! Polls Redis through read-only clients. `docs/evidence.md` lists every command that is sent.

mod batch;
pub mod capture;
mod credentials;
pub mod discovery;
mod endpoint_watcher;
mod extended_metrics;
pub mod info;
mod info_access;
pub mod key_checks;
mod key_sample;
mod poll_loop;
mod poller;
mod probe_counts;
mod refused_sources;
mod scan_cursors;
mod settings;
mod sizing;
mod slow_log;

pub use poll_loop::{Observer, Tick, run_poll_loop};
pub use poller::Poller;
pub use sizing::SizingProber;
