//! Cause and culprit attribution on real servers, and the safety limits of evidence collection.

mod causes;
mod command_table;
mod hosted;
mod keyspace;
mod proxy;
mod reports;
mod safety;
mod server_culprits;

use serde_json::Value;

use crate::support::{Daemon, Redis};

fn start_daemon(redis: &Redis, extra_settings: &str) -> Daemon {
    Daemon::start(&format!("[[cache]]\nname = \"shop\"\nurl = \"{}\"\n{extra_settings}", redis.url()))
}

fn get_top_culprit<'a>(incident: &'a Value, kind: &str) -> Option<&'a str> {
    incident["culprits"].as_array()?.iter().find(|culprit| culprit["type"] == kind)?["name"].as_str()
}
