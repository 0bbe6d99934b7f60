//! Floods against the demo shop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cachewarden::demo::{Scenario, Shop, Storefront};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::nginx::{Nginx, get_status};
use super::{format_settings, is_admitted, run_cli};
use crate::support::{Daemon, MockServer, Redis, create_command, wait_until};

#[derive(Default)]
struct Traffic {
    is_stopped: AtomicBool,
    is_flooding: AtomicBool,
    flood_requests: AtomicU64,
    legitimate_statuses: Mutex<Vec<u16>>,
}

fn start_storefront(redis: &Redis) -> Storefront {
    let runtime: Runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let storefront = runtime.block_on(Storefront::start(&redis.url())).unwrap();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    storefront
}

/// Floods the shop through nginx from the addresses that `generate_address` returns, and asserts that a notification
/// reports `action`, that the mitigation blocks the flood, and that it ends afterwards.
fn assert_flood_mitigated(
    settings: &str,
    generate_address: fn() -> String,
    action: &str,
    has_ended: fn(&Daemon) -> bool,
) {
    let (redis, mock_server, directory) = (Redis::start(&[]), MockServer::start(), TempDir::new().unwrap());
    let (_shop, storefront) = (Shop::start(&redis.url()).unwrap(), start_storefront(&redis));
    std::fs::write(directory.path().join("ids.txt"), (0..6000).map(|id| format!("{id}\n")).collect::<String>())
        .unwrap();
    let settings = format!("[[access_log]]\npath = \"access.log\"\n[protect]\nmode = \"enforce\"\n{settings}");
    let mut daemon = Daemon::start_in(directory, &format_settings(&redis, &settings), &["--webhook", &mock_server.url]);
    let nginx =
        Nginx::start(&daemon, "", &format!("location / {{ proxy_pass http://127.0.0.1:{}; }}", storefront.port));

    let (traffic, port) = (Arc::new(Traffic::default()), nginx.port);
    let client_threads = [false, true, true].map(|is_attacker| {
        let traffic = traffic.clone();
        std::thread::spawn(move || {
            while !traffic.is_stopped.load(Relaxed) {
                std::thread::sleep(Duration::from_millis(if is_attacker { 5 } else { 20 }));
                if !is_attacker {
                    let (visitor, id) = (format!("198.51.100.{}", fastrand::u8(1..4)), fastrand::u32(..6000));
                    let status = get_status(port, &visitor, &format!("/product/{id}"));
                    traffic.legitimate_statuses.lock().push(status);
                } else if traffic.is_flooding.load(Relaxed) {
                    get_status(
                        port,
                        &generate_address(),
                        &format!("/product/{}", fastrand::u32(1_000_000..1_000_000_000)),
                    );
                    traffic.flood_requests.fetch_add(1, Relaxed);
                }
            }
        })
    });
    daemon.wait_for_baseline();
    std::thread::sleep(Duration::from_secs(15));

    traffic.is_flooding.store(true, Relaxed);
    let notification = mock_server.wait_for_message(|message| message["incident"]["actions"] == json!([action]));
    let visitor_culprit =
        notification["incident"]["culprits"].as_array().unwrap().iter().find(|culprit| culprit["type"] == "visitor");
    assert_eq!(
        visitor_culprit.is_some_and(|visitor| visitor["name"] == generate_address()),
        action.starts_with("Banned"),
        "{notification}"
    );
    let get_counts = || (traffic.flood_requests.load(Relaxed), storefront.get_database_read_count());
    let before = get_counts();
    assert!(before.1 > 50, "the flood reached the database at first");
    mock_server
        .wait_for_message(|message| message["event"] == "resolved" && message["incident"]["kind"] == "penetration");
    std::thread::sleep(Duration::from_secs(6));
    assert!(!has_ended(&daemon), "the mitigation stays active while the flood continues");
    let (request_count, read_count) = (get_counts().0 - before.0, get_counts().1 - before.1);
    println!("of {request_count} requests, {read_count} reached the database");
    assert!(request_count > 1000 && read_count * 10 <= request_count);

    traffic.is_flooding.store(false, Relaxed);
    wait_until("the mitigation to end", || has_ended(&daemon).then_some(()));
    assert!(is_admitted(&daemon, &generate_address(), "/product/99999999"));
    daemon.process.kill();
    let served_count = traffic.legitimate_statuses.lock().len();
    wait_until("more requests", || (traffic.legitimate_statuses.lock().len() > served_count + 50).then_some(()));
    traffic.is_stopped.store(true, Relaxed);
    client_threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert!(traffic.legitimate_statuses.lock().iter().all(|status| *status == 200));
}

#[test]
fn single_address_flood_is_banned() {
    let has_ended = |daemon: &Daemon| daemon.get_json("bans")["total"] == 0;
    // With the default duration, the ban ends the flood before it alerts.
    let settings = "[protect.bans]\nquiet = \"4s\"\n[[threshold]]\nduration = \"0s\"";
    assert_flood_mitigated(settings, || "203.0.113.66".into(), "Banned 203.0.113.66 for 10 min.", has_ended);
}

#[test]
fn distributed_flood_activates_the_whitelist() {
    let settings = "[[protect.whitelist]]\nname = \"products\"\nroute = \"/product/{id}\"\nids = \"ids.txt\"\n\
                    when = \"penetration\"\nhold = \"4s\"";
    let generate_address = || format!("198.18.{}.{}", fastrand::u8(..), fastrand::u8(..));
    let has_ended = |daemon: &Daemon| daemon.get_json("protection")["measures"][0]["state"] == "ready";
    assert_flood_mitigated(settings, generate_address, "Enforced: admit only known ids on /product/{id}.", has_ended);
}

#[test]
fn application_reports_identify_the_visitor_and_bans_are_proposed_by_default() {
    let redis = Redis::start(&[]);
    let mock_server = MockServer::start();
    let settings = format_settings(&redis, &format!("[[webhook]]\nurl = {:?}", mock_server.url));
    let (shop, daemon) = (Shop::start(&redis.url()).unwrap(), Daemon::start(&settings));
    daemon.wait_for_baseline();
    shop.start_scenario(Scenario::Penetration);
    let mut reported_at = Instant::now();
    let bans = wait_until("a proposal", || {
        // The reported rate matches the flood's, however slowly this loop runs.
        let count = 1 + std::mem::replace(&mut reported_at, Instant::now()).elapsed().as_millis() as u64 * 3 / 10;
        let reports = json!([
            {"cache": "shop", "prefix": "product:*", "misses": count, "nulls": count, "visitor": "2001:db8:bad::7"},
            {"cache": "shop", "prefix": "product:*", "hits": 2 * count, "misses": 1, "nulls": 1, "visitor": "198.51.100.1"},
        ]);
        assert_eq!(daemon.call_api("POST", "reports", reports).0, 204);
        Some(run_cli(&daemon, "bans")).filter(|bans| bans.contains("proposed"))
    });
    assert!(bans.contains("2001:db8:bad::/64") && bans.lines().count() == 2, "{bans}");
    assert!(is_admitted(&daemon, "2001:db8:bad::7", "/"));
    // On a loaded host the reports are slow, so the proposal may follow the first message.
    let alert = mock_server.wait_for_message(|message| message["incident"]["actions"][0].is_string());
    assert_eq!(alert["incident"]["actions"], json!(["Proposed: ban 2001:db8:bad::/64 for 10 min."]));
}

#[test]
fn flood_demo_prints_each_stage_in_order() {
    let output = create_command().args(["demo", "flood"]).output().unwrap();
    let transcript = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let offsets = ["Penetration on shop", "Banned 203.0.113.66", "Resolved", "The ban has ended"]
        .map(|stage| transcript.find(stage));
    assert!(output.status.success() && offsets[0].is_some() && offsets.is_sorted(), "{transcript}");
    let share = transcript.split_once("203.0.113.66 caused ").and_then(|(_, suffix)| suffix.split_once('%'));
    assert!(share.is_some_and(|(percent, _)| percent.parse::<f64>().unwrap() >= 70.0), "{transcript}");
}
