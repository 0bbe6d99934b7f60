//! The latency of each route on a persistent connection, relative to a plain transfer of the same size.

use std::time::Duration;

use cachewarden::clock;
use serde_json::{Value, json};

use crate::fixture::{CACHE_NAME, Fixture};
use crate::http_client::{self, HttpClient};
use crate::table::{ROUNDS, Table, measure_min, measure_seconds};
use crate::{acceptance, exporter, files, state};

struct RouteTimer {
    client: HttpClient,
    table: Table,
}

impl RouteTimer {
    /// `build_request` returns each round's value for the placeholder in `route`, and its body. Returns the responses.
    fn time_route(&mut self, route: &str, mut build_request: impl FnMut(usize) -> (String, String)) -> Vec<Vec<u8>> {
        let (mut responses, mut last_body) = (Vec::new(), String::new());
        let elapsed = measure_min(ROUNDS, |number| {
            let (parameter, body) = build_request(number);
            let parts = route.split_once('{').zip(route.split_once('}'));
            let request = parts.map_or(route.to_owned(), |((start, _), (_, end))| format!("{start}{parameter}{end}"));
            last_body = body;
            measure_seconds(|| responses.push(self.client.send_request(&request, &last_body)))
        });
        self.table.add_row(
            &format!("`{route}`"),
            elapsed,
            http_client::measure_baseline(&last_body, responses[0].len()),
        );
        responses
    }

    fn time_fixed(&mut self, route: &str, parameter: &str, body: impl ToString) -> Vec<Vec<u8>> {
        self.time_route(route, |_| (parameter.to_owned(), body.to_string()))
    }

    fn time_get(&mut self, path: &str, parameter: &str) {
        self.time_fixed(&format!("GET {path}"), parameter, "");
    }

    fn time_delete(&mut self, path: &str, parameter: impl Fn(usize) -> String) {
        self.time_route(&format!("DELETE {path}"), |round| (parameter(round), String::new()));
    }
}

pub fn measure_latency(fixture: &Fixture) -> Table {
    let mut timer = RouteTimer { client: fixture.connect_client(), table: Table::new("Request") };
    for path in ["/healthz", "/", "/openapi.json", "/metrics", "/targets", "/gate", "/bans.txt", "/switches"] {
        timer.time_get(path, "");
    }
    timer.time_get("/scrape?target={node}", &fixture.node);
    assert_state_is_loaded(&mut timer.client);
    time_monitoring_routes(&mut timer, fixture);
    time_alerting_routes(&mut timer, fixture);
    time_protection_routes(&mut timer, fixture);
    time_gate_under_load(&mut timer, fixture);
    // Fetched first, because the connection may time out while `time_acceptance` waits for its incident.
    let document = timer.client.request_json("GET /openapi.json", "");
    time_acceptance(&mut timer.table);
    exporter::time_scrapes(&mut timer.table, fixture);
    for (path, item) in document["paths"].as_object().unwrap() {
        for method in item.as_object().unwrap().keys().filter(|key| *key != "parameters") {
            assert!(timer.table.has_row(&format!("{} {path}", method.to_uppercase())), "{method} {path} is not timed");
        }
    }
    timer.table
}

/// The daemon skips stored rows that it cannot decode, so an outdated fixture would time empty responses.
fn assert_state_is_loaded(client: &mut HttpClient) {
    for (path, pointer) in [
        ("incidents?state=resolved", "/incidents/499/id"),
        ("audit?search=nothing", "/audit/0"),
        ("keys/history?cache=wide", "/prefixes/0/bytes/10"),
        ("slow-log?cache=wide", "/entries/499"),
        ("sizing?cache=wide", "/nodes/0/curve/0"),
    ] {
        let response = client.request_json(&format!("GET /api/v1/{path}"), "");
        assert!(response.pointer(pointer).is_some_and(|value| !value.is_null()), "{path} lacks {pointer}: {response}");
    }
}

fn time_acceptance(table: &mut Table) {
    let mut response = Vec::new();
    let seconds = acceptance::measure_with_incident(|daemon, id| {
        let mut client = HttpClient::connect(&daemon.url);
        measure_seconds(|| response = client.send_request(&format!("POST /api/v1/incidents/{id}/accept"), "{}"))
    });
    let baseline = http_client::measure_baseline("{}", response.len());
    table.add_row("`POST /api/v1/incidents/{id}/accept`, with one cache", seconds, baseline);
}

fn time_monitoring_routes(timer: &mut RouteTimer, fixture: &Fixture) {
    for path in ["caches", "caches?brief=true&limit=50", "caches?cache=wide", "keys", "baselines", "periods"] {
        timer.time_get(&format!("/api/v1/{path}"), "");
    }
    timer.time_get("/api/v1/caches?search=cache-1&brief=true&limit=50", "");
    for path in ["caches", "keys", "reads", "history", "sizing"] {
        timer.time_get(&format!("/api/v1/{path}?cache={{one}}"), CACHE_NAME);
    }
    let from = clock::now().time.add_seconds(-3.0 * 86_400.0 * fixture.scale as f64);
    timer.time_get("/api/v1/history?cache={one, over all its days}", &format!("{CACHE_NAME}&from={from}"));
    for path in ["sizing", "sizing?cache=wide&target_hit_ratio=0.99", "keys/history?cache=wide", "slow-log?cache=wide"]
    {
        timer.time_get(&format!("/api/v1/{path}"), "");
    }
    for path in ["keys/history", "slow-log"] {
        timer.time_get(&format!("/api/v1/{path}?cache={{one}}"), CACHE_NAME);
        timer.time_get(
            &format!("/api/v1/{path}?cache={{one, over all its days}}"),
            &format!("{CACHE_NAME}&from={from}"),
        );
    }
    timer.time_get("/api/v1/slow-log?cache={one without entries, over all days}", &format!("cache-1&from={from}"));
    timer.time_get("/api/v1/readiness?period=sale", "");
    let points = files::generate_points(2000 * fixture.scale);
    let history = json!({ "cache": CACHE_NAME, "node": fixture.node, "signal": "expiries", "points": points });
    timer.time_fixed("POST /api/v1/baselines", "", history);
    let format_period = |round| json!({ "name": format!("launch-{round}"), "duration": "1h" }).to_string();
    timer.time_route("POST /api/v1/periods", |round| (String::new(), format_period(round)));
    timer.time_delete("/api/v1/periods/{name}", |round| format!("launch-{round}"));
    let build_report = |number| {
        let cache = format!("cache-{}", fastrand::usize(1..70 * fixture.scale));
        json!({ "cache": cache, "prefix": format!("table{}:*", number % 20), "hits": 9, "misses": 1 })
    };
    timer.time_fixed("POST /api/v1/reports", "", (0..1000 * fixture.scale).map(build_report).collect::<Value>());
}

fn time_alerting_routes(timer: &mut RouteTimer, fixture: &Fixture) {
    for path in ["incidents", "incidents?limit=50", "incidents?limit=10000", "silences", "receivers"] {
        timer.time_get(&format!("/api/v1/{path}"), "");
    }
    timer.time_get("/api/v1/incidents?cache={one}", CACHE_NAME);
    let outages = fixture.get_outage_ids();
    for path in ["incidents?search=nobody", "incidents?state=resolved&kind=penetration&since=30d&limit=50"] {
        timer.time_get(&format!("/api/v1/{path}"), "");
    }
    for suffix in ["", "/timeline", "/postmortem"] {
        timer.time_get(&format!("/api/v1/incidents/{{id}}{suffix}"), &outages[0]);
    }
    timer.time_get("/api/v1/incidents/{a prefix of a stored id}", &state::LONG_INCIDENT_ID[..4]);
    timer.time_get("/api/v1/incidents/{a long one}/timeline", state::LONG_INCIDENT_ID);
    timer.time_get("/api/v1/incidents/{a long one}/postmortem", state::LONG_INCIDENT_ID);
    timer.time_get("/api/v1/incidents/{one of many nodes}/postmortem", state::WIDE_INCIDENT_ID);
    timer.time_route("POST /api/v1/incidents/{id}/ack", |round| (outages[round].clone(), String::new()));
    timer.time_delete("/api/v1/incidents/{id}/ack", |round| outages[round].clone());
    let created = timer.time_route("POST /api/v1/silences", |_| (String::new(), state::format_silence(fixture)));
    let get_silence_id =
        |round: usize| serde_json::from_slice::<Value>(&created[round]).unwrap()["id"].as_str().unwrap().to_owned();
    timer.time_delete("/api/v1/silences/{id}", get_silence_id);
    timer.time_fixed("POST /api/v1/sign-in-links", "", "");
    let sessions = timer.time_fixed("POST /api/v1/sessions", "", "");
    let route = "DELETE /api/v1/sessions/current";
    let duration = measure_min(ROUNDS, |round| {
        let session: Value = serde_json::from_slice(&sessions[round]).unwrap();
        measure_seconds(|| drop(timer.client.send_with_credential(route, "", session["pass"].as_str().unwrap())))
    });
    timer.table.add_row(&format!("`{route}`"), duration, http_client::measure_baseline("", 0));
}

fn time_protection_routes(timer: &mut RouteTimer, fixture: &Fixture) {
    let lists = ["protection", "bans", "bans?limit=50", "bans?search=nobody", "switches", "audit", "reports/switches"];
    let searches = ["bans?search=fraud&limit=50", "bans?search=20.1.2.3", "bans?search=20.1.", "audit?search=nobody"];
    for path in lists.into_iter().chain(searches) {
        timer.time_get(&format!("/api/v1/{path}"), "");
    }
    timer.time_get("/api/v1/bans?incident={id}&limit=50", state::LONG_INCIDENT_ID);
    let batches: Vec<_> = (0..ROUNDS).map(|_| state::generate_addresses(1000 * fixture.scale)).collect();
    timer.time_route("POST /api/v1/bans", |round| (String::new(), state::format_bans(&batches[round])));
    timer.time_delete("/api/v1/bans/{address}", |round| batches[round][0].clone());
    let format_unbans = |round: usize| json!({ "addresses": batches[round][1..] }).to_string();
    timer.time_route("POST /api/v1/unbans", |round| (String::new(), format_unbans(round)));
    timer.time_route("POST /api/v1/undo/{id}", |round| {
        let body = state::format_bans(&batches[round][..1]);
        let response = fixture.connect_client().request_json("POST /api/v1/bans", &body);
        (response["undo_id"].as_str().unwrap().to_owned(), String::new())
    });
    timer.time_fixed("PUT /api/v1/measures/{name}", "products", json!({ "enforced": false, "duration": "1h" }));
    timer.time_delete("/api/v1/measures/{name}", |_| {
        fixture
            .connect_client()
            .send_request("PUT /api/v1/measures/products", r#"{"enforced": false, "duration": "1h"}"#);
        "products".to_owned()
    });
    let value = json!({ "value": 5, "duration": "1h" }).to_string();
    timer.time_route("PUT /api/v1/switches/{name}", |round| (format!("trial_{round}"), value.clone()));
    timer.time_delete("/api/v1/switches/{name}", |round| format!("trial_{round}"));
    timer.time_fixed("PUT /api/v1/ids/{name}", "products", files::generate_ids(100_000 * fixture.scale));
    let format_ids = || files::generate_ids(1000 * fixture.scale).lines().collect::<Value>().to_string();
    timer.time_route("POST /api/v1/reports/ids/{name}", |_| ("products".to_owned(), format_ids()));
    timer.time_fixed("POST /api/v1/ids/{name}/sign", "orders", format_ids());
    timer.time_fixed("POST /api/v1/reports/load", "", json!({ "host": "web-1", "load": 0.5, "cores": 8 }));
}

/// Times a `/gate` request every millisecond, while another client continuously requests the largest lists.
fn time_gate_under_load(timer: &mut RouteTimer, fixture: &Fixture) {
    let mut other_client = fixture.connect_client();
    let list_thread = std::thread::spawn(move || {
        for path in ["caches", "baselines", "keys", "incidents?limit=10000", "audit?limit=10000"].repeat(ROUNDS) {
            other_client.send_request(&format!("GET /api/v1/{path}"), "");
        }
    });
    let mut latencies = Vec::new();
    while !list_thread.is_finished() {
        latencies.push(measure_seconds(|| drop(timer.client.send_request("GET /gate", ""))));
        std::thread::sleep(Duration::from_millis(1));
    }
    list_thread.join().unwrap();
    latencies.sort_by(f64::total_cmp);
    let name = "`GET /gate` while the API is busy, 95th percentile";
    timer.table.add_row(name, latencies[latencies.len() * 95 / 100], http_client::measure_baseline("", 0));
}
