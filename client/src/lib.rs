//! Cache-aside on Redis that limits database load, and keeps working when Redis or the cachewarden daemon is
//! unavailable.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use cachewarden_client::{Client, Json};
//!
//! # async fn find_price(_: u64) -> std::io::Result<Option<u32>> { Ok(None) }
//! # async fn shop() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::open("redis://127.0.0.1:6379")?.build()?;
//! let prices = client.cache("price:*", Duration::from_secs(3600)).stale_for(Duration::from_secs(60));
//!
//! let price = prices.get_or_load(42, || async { find_price(42).await.map(|row| row.map(Json)) }).await?;
//! # Ok(())
//! # }
//! ```

mod cache;
mod circuit_breaker;
mod client;
mod connection;
mod daemon;
mod entry;
mod error;
mod local_cache;
mod single_flight;
mod store;

pub use cache::{Cache, Visit};
pub use client::{Builder, Client};
pub use entry::{Cacheable, Json};
pub use error::{Error, SetupError};
