//! End-to-end tests of the built binary against real servers, which each test starts on loopback.

mod baselines;
mod evidence;
mod fleet;
mod limits;
mod monitoring;
mod operations;
mod paging;
mod postmortem;
mod protection;
mod reference;
mod remedy;
mod sizing;
pub mod support;
mod web_ui;
