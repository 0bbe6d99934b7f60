//! The types and pure text functions that all other crates share. It has no internal dependency.

pub mod commands;
pub mod connection;
mod evidence;
mod fault;
mod incident;
mod key;
mod key_role;
mod key_sample;
pub mod masking;
pub mod notification;
mod pattern;
mod placeholder;
pub mod protection;
mod reading;
mod report;
mod rules;
mod sample;
mod schema;
mod signal;
mod source;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
mod time;
mod topology;

pub use evidence::*;
pub use fault::*;
pub use incident::*;
pub use key::*;
pub use key_role::*;
pub use key_sample::*;
pub use pattern::*;
pub use placeholder::Placeholders;
pub use reading::*;
pub use report::*;
pub use rules::*;
pub use sample::*;
pub use signal::*;
pub use source::*;
pub use time::*;
pub use topology::*;
