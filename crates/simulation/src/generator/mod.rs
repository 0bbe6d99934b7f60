//! Applications and incidents that are generated from a seed.

mod application;
mod background;
mod feature;
mod injection;
mod key_shape;
mod stream;
#[cfg(test)]
mod tests;
mod traffic;
mod working_set;

pub use application::{Application, DAY_SECONDS};
pub use injection::{IncidentKind, Injection, generate_incident};
pub use traffic::Traffic;
