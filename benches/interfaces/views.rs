//! The CPU time per second that each view uses on Chromium's main thread while it refreshes.

use std::time::Duration;

use serde_json::json;

use crate::browser::Browser;
use crate::fixture::{CACHE_NAME, Fixture};
use crate::state::LONG_INCIDENT_ID;
use crate::table::Table;

const MEASUREMENT_DURATION: Duration = Duration::from_secs(4);
/// The baseline: a script that fetches and displays one word per second.
const BASELINE_SCRIPT: &str =
    "setInterval(async () => document.body.textContent = Date.now() + await (await fetch('')).text(), 1000)";

pub fn measure_cpu(fixture: &Fixture) -> Table {
    let (browser, url, mut table) = (Browser::start(), &fixture.daemon.url, Table::new("View, CPU time a second"));
    browser.open(&format!("{url}/healthz"));
    browser.evaluate(BASELINE_SCRIPT);
    let baseline = measure_cpu_share(&browser);
    browser.open(String::from_utf8(fixture.daemon.build_command(&["page"]).output().unwrap().stdout).unwrap().trim());
    for (name, path, expected_text) in [
        ("The fleet", String::new(), "attention"),
        ("A search of the fleet", "?search=cache-1".to_owned(), "cache-1"),
        ("A cache", format!("caches/{CACHE_NAME}"), "Incidents"),
        ("A cache over 30 days", format!("caches/{CACHE_NAME}?range=30d"), "Incidents"),
        ("A cache's keyspace over 30 days", format!("caches/{CACHE_NAME}?keyspace_range=30d"), "Slow log"),
        ("The cache `wide`", "caches/wide".to_owned(), "select one to chart"),
        ("Incidents", "incidents".to_owned(), "Silences"),
        ("A search of the incidents", "incidents?search=cache-1".to_owned(), "Silences"),
        ("An incident, with its timeline", format!("incidents/{}", fixture.get_outage_ids()[0]), "Acknowledge"),
        ("A long incident", format!("incidents/{LONG_INCIDENT_ID}"), "203.0.113.9"),
        ("Protection", "protection".to_owned(), "Audit log"),
        ("A search of the bans", "protection?search=fraud".to_owned(), "Audit log"),
    ] {
        if !path.is_empty() {
            browser.open(&format!("{url}/#/{path}"));
        }
        browser.wait_for_text(expected_text);
        table.add_row(name, measure_cpu_share(&browser), baseline);
    }
    table
}

fn measure_cpu_share(browser: &Browser) -> f64 {
    let send_cdp_command =
        |name| browser.send_command("goog/cdp/execute", json!({ "cmd": name, "params": {} })).unwrap();
    let get_thread_seconds = || {
        let response = send_cdp_command("Performance.getMetrics");
        let metrics = response["metrics"].as_array().unwrap();
        metrics.iter().find(|metric| metric["name"] == "ThreadTime").unwrap()["value"].as_f64().unwrap()
    };
    send_cdp_command("Performance.enable");
    // Wait for the initial render.
    std::thread::sleep(Duration::from_millis(500));
    let before = get_thread_seconds();
    std::thread::sleep(MEASUREMENT_DURATION);
    (get_thread_seconds() - before) / MEASUREMENT_DURATION.as_secs_f64()
}
