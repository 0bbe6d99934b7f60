use cachewarden::demo::{Scenario, Shop};
use serde_json::Value;

use super::{get_top_culprit, start_daemon};
use crate::support::{Redis, create_command, find_metric, wait_until};

fn assert_diagnosis(scenario: Scenario, kind: &str, culprits: &[(&str, &str)]) {
    let redis = Redis::start(&[]);
    let (shop, daemon) = (Shop::start(&redis.url()).unwrap(), start_daemon(&redis, ""));
    daemon.wait_for_baseline();
    shop.start_scenario(scenario);
    let is_expected = |incident: &Value| {
        incident["kind"] == kind
            && culprits.iter().all(|(culprit_type, name)| get_top_culprit(incident, culprit_type) == Some(name))
    };
    wait_until(kind, || daemon.get_incidents().into_iter().find(is_expected));
}

#[test]
fn penetration_is_diagnosed() {
    assert_diagnosis(
        Scenario::Penetration,
        "penetration",
        &[("prefix", "product:*"), ("client", "partner-feed (127.0.0.1)")],
    );
}

#[test]
fn null_surge_is_diagnosed() {
    assert_diagnosis(Scenario::NullSurge, "null_surge", &[("prefix", "product:*")]);
}

#[test]
fn expiry_forecast_is_diagnosed() {
    assert_diagnosis(Scenario::ExpiryForecast, "expiry_forecast", &[("prefix", "product:*")]);
}

#[test]
fn breakdown_is_diagnosed() {
    assert_diagnosis(Scenario::Breakdown, "breakdown", &[("key", "page:home")]);
}

#[test]
fn key_change_is_diagnosed() {
    assert_diagnosis(Scenario::KeyChange, "key_change", &[("prefix", "product:v2:*")]);
}

#[test]
fn eviction_is_diagnosed() {
    assert_diagnosis(
        Scenario::Eviction,
        "eviction",
        &[("prefix", "export:*"), ("client", "nightly-export (127.0.0.1)")],
    );
}

#[test]
fn avalanche_demo_completes_and_removes_its_temporary_files() {
    let temp_directory = tempfile::TempDir::new().unwrap();
    let output = create_command().args(["demo", "avalanche"]).env("TMPDIR", temp_directory.path()).output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(
        stdout.contains("Avalanche on shop") && stdout.contains("product:*") && stdout.contains("Recovered after"),
        "{stdout}"
    );
    assert_eq!(temp_directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn denied_source_is_logged_once_and_unguarded_capture_is_skipped() {
    let redis = Redis::start(&[]);
    redis.call::<()>("ACL SETUSER default -wait -client|kill");
    let (shop, daemon) = (Shop::start(&redis.url()).unwrap(), start_daemon(&redis, ""));
    daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Penetration);
    let summary = daemon.wait_for_alert("penetration")["summary"].to_string();
    assert!(summary.contains("probably") && summary.contains("the server refuses"), "{summary}");
    assert_eq!(daemon.read_log().matches("no capture guard").count(), 1);
    assert_eq!(find_metric(&daemon.get_metrics(), "cachewarden_null_ratio", ""), None);
    assert_eq!(redis.get_stat("cmdstat_monitor"), 0.0);
}

#[test]
fn keys_command_lists_prefixes_hot_keys_and_big_keys_of_any_database() {
    let redis = Redis::start(&[]);
    let mut client = redis.connect();
    let mut pipeline = redis::pipe();
    pipeline
        .cmd("SELECT")
        .arg(5)
        .cmd("SET")
        .arg("report:big")
        .arg(vec![b'x'; 100_000])
        .cmd("SET")
        .arg("item:0")
        .arg("NULL");
    for id in 1..100 {
        pipeline.cmd("HSET").arg([b"row:\xff\x00", format!("{id}").as_bytes()].concat()).arg("a").arg("b");
    }
    pipeline.exec(&mut client).unwrap();
    let mut keys_process =
        create_command().args(["keys", "--json", &redis.url()]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    while keys_process.try_wait().unwrap().is_none() {
        let mut reads = redis::pipe();
        reads
            .cmd("GETEX")
            .arg("item:0")
            .cmd("HGETALL")
            .arg(b"row:\xff\x007")
            .cmd("EVAL")
            .arg("return redis.call('strlen', KEYS[1])")
            .arg(1)
            .arg("report:big");
        reads.exec(&mut client).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    let view = &serde_json::from_slice::<Value>(&keys_process.wait_with_output().unwrap().stdout).unwrap()["nodes"][0];
    let find_prefix = |name: &str| {
        view["prefixes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["prefix"] == name)
            .unwrap_or_else(|| panic!("{view:#}"))
    };
    assert_eq!(
        (&find_prefix("item:*")["null_ratio"], &find_prefix("row:*")["hit_ratio"], &find_prefix("row:*")["keys"]),
        (&1.0.into(), &1.0.into(), &99.0.into())
    );
    assert_eq!(view["big_keys"][0]["key"], "report:big");
    assert!(
        view["hot_keys"].as_array().unwrap().iter().any(|hot_key| hot_key["key"] == "report:big" && hot_key["db"] == 5),
        "{view:#}"
    );
}
