//! The web UI, its API data, sign-in, and TLS on the listener.

mod access;
mod browser;
mod data;
mod keyspace;
mod monitoring;
mod protection;
mod topologies;
mod workflows;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::browser::Browser;
use crate::support::{Daemon, Redis, get_stdout};

/// The view to open, and the steps to run in it.
type Scenario = (&'static str, fn(&Browser, &Daemon));

fn format_cache(name: &str, redis: &Redis) -> String {
    format!("[[cache]]\nname = '{name}'\nurl = '{}'\n", redis.url())
}

fn read_settings(daemon: &Daemon) -> String {
    std::fs::read_to_string(daemon.resolve_path("cachewarden.toml")).unwrap()
}

/// Runs `scenarios` in order, each in a newly loaded document. They share `browser`, which is costly to start, and a
/// failure does not skip the later ones.
fn run_scenarios(browser: &Browser, daemon: &Daemon, scenarios: &[Scenario]) {
    browser.open(get_stdout(&mut daemon.build_command(&["page"])).trim());
    browser.wait_for_text("Sign out");
    let (settings, mut failed_indexes) = (read_settings(daemon), Vec::new());
    for (index, (view, scenario)) in scenarios.iter().enumerate() {
        browser.open(&format!("{}/?scenario={index}#/{view}", daemon.url));
        browser.wait_for_text("Sign out");
        if catch_unwind(AssertUnwindSafe(|| scenario(browser, daemon))).is_err() {
            eprintln!("Scenario {index} failed. Document text: {:?}", browser.get_text());
            failed_indexes.push(index);
            daemon.reload(&settings);
        }
    }
    assert_eq!(failed_indexes, [0; 0], "failed scenarios");
}
