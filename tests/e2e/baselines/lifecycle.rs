use std::io::Read;

use cachewarden::demo::{Scenario, Shop};
use cachewarden::model::Incident;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{expect_failure, format_settings, get_baseline, get_stdout, run_json_command};
use crate::support::{Daemon, Redis, create_command, wait_until};

fn start_recording_daemon(settings: &str) -> Daemon {
    Daemon::start_in(TempDir::new().unwrap(), settings, &["--record", "run.rec"])
}

fn run_replay(daemon: &Daemon, arguments: &[&str]) -> Vec<Value> {
    run_json_command(
        create_command().args(["replay", "--recording", "run.rec"]).args(arguments).current_dir(&daemon.directory),
    )
}

/// Returns `Some` once the store has a miss ratio baseline with at least 20 samples.
fn check_baseline_saved(daemon: &Daemon) -> Option<()> {
    let db = rusqlite::Connection::open(daemon.resolve_path("state/cachewarden.db")).ok()?;
    let nodes = daemon.get_json("baselines");
    let node = cachewarden::model::NodeId { cache: "shop".into(), address: nodes["nodes"][0]["node"].as_str()?.into() };
    let snapshot = serde_json::to_value(cachewarden::store::baselines::load_baselines(&db, &node).ok()??).ok()?;
    let is_warm = |entry: &Value| entry[0] == "miss_ratio" && entry[1]["samples"].as_u64() >= Some(20);
    snapshot["baselines"].as_array()?.iter().any(is_warm).then_some(())
}

#[test]
fn baseline_survives_sigkill_during_an_incident_and_replay_matches_both_runs() {
    let redis = Redis::start(&[]);
    let (shop, mut daemon) = (Shop::start(&redis.url()).unwrap(), start_recording_daemon(&format_settings(&redis)));
    daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Penetration);
    let incident = daemon.wait_for_alert("penetration");
    let expected_baseline = get_baseline(&daemon, "miss_ratio")["usual"].as_f64().unwrap();
    wait_until("the baseline to be saved", || check_baseline_saved(&daemon));

    daemon.restart();
    let restored =
        wait_until("a value", || Some(get_baseline(&daemon, "miss_ratio")).filter(|entry| entry["value"].is_f64()));
    assert!(
        (restored["usual"].as_f64().unwrap() - expected_baseline).abs() < 0.02,
        "{restored}, expected {expected_baseline}"
    );

    shop.end_scenario();
    let is_resolved = |candidate: &Value| candidate["id"] == incident["id"] && candidate["resolved_at"].is_string();
    let live_incidents = wait_until("the recovery", || {
        Some(daemon.get_incidents()).filter(|incidents| incidents.iter().any(is_resolved))
    });
    daemon.stop();
    // The API adds delivery state, which a replay does not have.
    let find_resolved = |incidents: Vec<Value>| {
        serde_json::from_value::<Incident>(incidents.into_iter().find(is_resolved).unwrap()).unwrap()
    };
    assert_eq!(find_resolved(run_replay(&daemon, &[])), find_resolved(live_incidents));
}

#[test]
fn removed_cache_restores_its_baselines_when_added_again() {
    let redis = Redis::start(&[]);
    let (shop, daemon) = (Shop::start(&redis.url()).unwrap(), Daemon::start(&format_settings(&redis)));
    daemon.wait_for_baseline();
    wait_until("the baseline to be saved", || check_baseline_saved(&daemon));
    daemon.reload(&format_settings(&redis).replace("shop", "other"));
    // Without reads, the miss ratio baseline cannot be relearned.
    drop(shop);
    daemon.reload(&format_settings(&redis));
    daemon.wait_for_metric("cachewarden_signal_usual", "miss_ratio", |expected_baseline| expected_baseline > 0.0);
}

#[test]
fn replay_reproduces_live_incidents_and_recording_contains_no_secrets() {
    let redis = Redis::start(&["--user", "warden", "on", ">hunter90210", "~*", "&*", "+@all"]);
    let shop = Shop::start(&redis.url()).unwrap();
    let mut daemon =
        start_recording_daemon(&format!("{}user = \"warden\"\npassword = \"hunter90210\"", format_settings(&redis)));
    daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Breakdown);
    daemon.wait_for_alert("breakdown");
    daemon.stop();

    let db = rusqlite::Connection::open(daemon.resolve_path("state/cachewarden.db")).unwrap();
    let mut statement = db.prepare("SELECT body FROM incidents").unwrap();
    let live_incidents =
        statement.query_map([], |row| row.get(0)).unwrap().map(|body: Result<String, _>| body.unwrap());
    let summarize_incidents = |incidents: Vec<Value>| {
        let fields = ["id", "kind", "severity", "started_at", "resolved_at"];
        let mut summaries: Vec<_> =
            incidents.iter().map(|incident| fields.map(|field| incident[field].to_string())).collect();
        summaries.sort();
        summaries
    };
    assert_eq!(
        summarize_incidents(run_replay(&daemon, &[])),
        summarize_incidents(live_incidents.map(|body| serde_json::from_str(&body).unwrap()).collect())
    );

    let mut text = String::new();
    let file = std::fs::read(daemon.resolve_path("run.rec")).unwrap();
    flate2::read::MultiGzDecoder::new(&file[..]).read_to_string(&mut text).unwrap();
    assert!(text.contains("product:*") && !text.contains("hunter90210") && !text.contains("page:home"));

    let lenient_settings = "[[threshold]]\nsignals = ['miss_ratio', 'null_ratio']\nharm = 1e9";
    std::fs::write(daemon.resolve_path("lenient.toml"), lenient_settings).unwrap();
    assert!(run_replay(&daemon, &["--config", "lenient.toml"]).iter().all(|incident| incident["kind"] != "breakdown"));

    std::fs::write(daemon.resolve_path("run.rec"), &file[..file.len() - 30]).unwrap();
    assert!(!run_replay(&daemon, &[]).is_empty());
}

#[test]
fn recording_does_not_overwrite_an_unrelated_file() {
    let (redis, directory) = (Redis::start(&[]), TempDir::new().unwrap());
    std::fs::write(directory.path().join("notes"), "mine").unwrap();
    let arguments = ["run", &redis.url(), "--listen", "127.0.0.1:0", "--state-dir", "state", "--record", "notes"];
    assert!(expect_failure(create_command().args(arguments).current_dir(&directory), 1).contains("was not written by"));
    assert_eq!(std::fs::read_to_string(directory.path().join("notes")).unwrap(), "mine");
}

#[test]
fn period_starts_persists_ends_and_does_not_suppress_outages() {
    let mut redis = Redis::start(&[]);
    let mut daemon = Daemon::start(&format_settings(&redis));
    let get_alert_multiple =
        |daemon: &Daemon| wait_until("a baseline", || get_baseline(daemon, "cpu")["alert"].as_f64());
    assert_eq!(get_alert_multiple(&daemon), 5.0);

    let name = "flash sale/2";
    get_stdout(
        &mut daemon.build_command(&["period", "start", name, "--for", "2h", "--cache", "shop", "--alert", "40"]),
    );
    daemon.restart();
    assert_eq!(get_alert_multiple(&daemon), 40.0);
    assert!(get_stdout(&mut daemon.build_command(&["period", "list"])).contains("flash sale/2  active"));
    assert!(get_stdout(&mut daemon.build_command(&["baselines"])).contains("during flash sale/2"));
    redis.process.kill();
    daemon.wait_for_alert("down");

    get_stdout(&mut daemon.build_command(&["period", "end", name]));
    assert_eq!(get_alert_multiple(&daemon), 5.0);
    assert!(expect_failure(&mut daemon.build_command(&["period", "end", name]), 1).contains("no period named"));
    let misspelled_arguments = ["period", "start", "a", "--for", "1h", "--cache", "shpo"];
    assert!(expect_failure(&mut daemon.build_command(&misspelled_arguments), 2).contains("no cache is named `shpo`"));
    assert_eq!(daemon.call_api("POST", "periods", json!({"name": "endless"})).0, 400);

    assert_eq!(daemon.call_api("POST", "periods", json!({"name": "brief", "duration": "2s"})).0, 201);
    wait_until("the period to expire", || (get_alert_multiple(&daemon) == 5.0).then_some(()));
}

#[test]
fn configured_period_loads_on_reload_and_stays_ended_after_restart() {
    let redis = Redis::start(&[]);
    let mut daemon = Daemon::start(&format_settings(&redis));
    let get_periods = |daemon: &Daemon| daemon.get_json("periods")["periods"].clone();
    daemon.reload(&(format_settings(&redis) + "[[period]]\nname = 'long'\nstart = 2020-01-01\nend = 2120-01-01"));
    assert_eq!(get_periods(&daemon)[0]["in_force"], true);
    assert_eq!(daemon.call_api("DELETE", "periods/long", Value::Null).0, 204);
    daemon.restart();
    assert_eq!(get_periods(&daemon), json!([]));
}
