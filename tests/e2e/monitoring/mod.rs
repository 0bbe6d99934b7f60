//! Start-up, connections, and server health.

mod authentication;
pub mod connections;
mod health;
mod lifecycle;
pub mod moving_endpoint;
mod state;
mod supervision;
