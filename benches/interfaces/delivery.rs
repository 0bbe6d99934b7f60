//! The latency from the log line that opens an incident to the webhook request.

use std::collections::HashMap;
use std::sync::Arc;

use cachewarden::clock;
use cachewarden::model::Time;
use parking_lot::Mutex;
use serde_json::Value;

use crate::fixture::Fixture;
use crate::http_client::HttpClient;
use crate::support::wait_until;
use crate::table::{ROUNDS, Table, measure_min, measure_seconds};

/// Stops the servers in `outage_groups`, and leaves their caches down.
pub fn measure_latency(fixture: &mut Fixture) -> Table {
    let mut client = HttpClient::connect(&fixture.mock_server.url);
    let baseline = measure_min(ROUNDS, |_| measure_seconds(|| drop(client.send_request("POST /hook", "{}"))));
    let received = Arc::new(Mutex::new(Vec::new()));
    let recorder = received.clone();
    fixture.mock_server.set_responder(move |request| {
        recorder.lock().push((clock::now().time, request.body.clone()));
        (200, Vec::new(), String::new())
    });
    let mut table = Table::new("From an incident to the webhook");
    let cases = [("One cache is down", 1), ("A fifth of the caches are down: the last of them", 20 * fixture.scale)];
    for (servers, (name, cache_count)) in fixture.outage_groups.iter_mut().zip(cases) {
        received.lock().clear();
        servers.clear();
        let receipt_times = wait_until("the alerts", || {
            let received = received.lock().clone();
            Some(get_receipt_times(&received)).filter(|receipt_times| receipt_times.len() >= cache_count)
        });
        let log = fixture.daemon.read_log();
        let compute_delay = |(id, received_at): (&String, &Time)| {
            let log_line = log.lines().find(|line| line.contains(id.as_str()) && line.contains("Redis down")).unwrap();
            let timestamp =
                log_line.split(' ').next().unwrap().trim_start_matches("\x1b[2m").trim_end_matches("\x1b[0m");
            received_at.seconds_since(timestamp.parse().unwrap())
        };
        // Both times are in whole milliseconds.
        table.add_row(name, receipt_times.iter().map(compute_delay).fold(0.001, f64::max), baseline);
    }
    table
}

/// Returns the time at which each outage was first received, by incident id.
fn get_receipt_times(received: &[(Time, String)]) -> HashMap<String, Time> {
    let mut receipt_times = HashMap::new();
    for (received_at, body) in received {
        let message: Value = serde_json::from_str(body).unwrap();
        let incidents = [&message["incident"]].into_iter().chain(message["also"].as_array().into_iter().flatten());
        // An outage is an update if the cache already has an incident, such as a stall on a loaded host.
        for incident in incidents.filter(|incident| incident["kind"] == "down") {
            receipt_times.entry(incident["id"].as_str().unwrap().to_owned()).or_insert(*received_at);
        }
    }
    receipt_times
}
