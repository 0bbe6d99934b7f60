//! Access tokens for hosted Redis, and the cache through which all connections share a renewable secret.
//!
//! No error or log line contains a secret, a URL's path or query, or a response body.

mod aws;
mod context;
mod crypto;
mod entra;
mod google;
mod secret_cache;
mod token;

pub use secret_cache::{FetchedSecret, Lease, SecretCache};
pub use token::fetch_token;
