//! Redis connections, pipelines, topology discovery and routing for cachewarden.
//!
//! A `Connector` opens a [`ReadOnlyClient`], which can send only a [`ReadCommand`], or a [`WritingClient`]. Every
//! request has a timeout and a limit on the size of its replies.

mod authentication;
mod certificate_verifier;
pub mod cluster;
mod cluster_discovery;
mod connection;
mod connector;
pub mod discovery;
mod discovery_target;
mod dns;
pub mod dns_discovery;
mod read_only_client;
mod replica_tracker;
mod reply;
mod round_trip;
pub mod routing;
pub mod sentinel;
mod sentinel_discovery;
mod settings;
mod timestamped_stream;
mod tls;
mod writing_client;

pub use connector::{Connector, REFUSAL_RETRY_DELAY};
pub use read_only_client::{Arguments, ReadCommand, ReadOnlyClient, ReadPipeline};
pub use reply::{as_bytes, as_integer, classify_server_error};
pub use settings::{CacheSettings, Credentials, NodeSettings, Password, TlsSettings};
pub use tls::TlsConfigCache;
pub use writing_client::WritingClient;
