//! Turns the lines of a MONITOR burst into counts by prefix and client. Values are dropped as they pass.
//! A burst of `keymiss` events gives counts by prefix only.

mod access_counts;
mod command;
mod digest;
mod line;
mod miss_counts;
#[cfg(test)]
mod tests;

pub use access_counts::{AccessCounts, KeyState};
pub use miss_counts::MissCounts;
