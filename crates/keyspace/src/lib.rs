//! Groups keys into prefixes and aggregates MONITOR bursts. It uses no clock, I/O or random source.

mod capture;
mod clients;
mod prefix;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use cachewarden_model::masking::{mask, mask_pattern};
pub use cachewarden_model::{Placeholders, matches_pattern};
pub use capture::{AccessCounts, KeyState, MissCounts};
pub use clients::{ClientNames, parse_client, summarize_client_list};
pub use prefix::Grouper;
