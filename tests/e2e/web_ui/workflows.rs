//! The web UI in a real browser.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cachewarden::demo::{Scenario, Shop};
use serde_json::json;

use super::browser::{Browser, ENTER};
use super::format_cache;
use crate::support::{Daemon, MockServer, Redis, TOKEN, fetch_url, wait_until};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const VISITOR: &str = "203.0.113.66";
const PROTECTION_SETTINGS: &str = "[[access_log]]\npath = 'access.log'\ncache = 'shop'\n\
    [[protect.limit]]\nname = 'products'\nroute = '/product/{id}'\nrate = '5/s'\nwhen = 'penetration'\n";

/// Runs `job` 50 times a second while `test` runs.
fn run_with_background_job(mut job: impl FnMut() + Send, test: impl FnOnce()) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                job();
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        is_done.store(true, Ordering::Relaxed);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

fn get_gate_status(daemon: &Daemon) -> u16 {
    fetch_url("GET", &format!("{}/gate", daemon.url), &[("X-Real-IP", VISITOR)], "").unwrap().0
}

#[test]
fn operator_signs_in_views_and_silences_an_incident_and_lifts_a_ban() {
    let (redis, mock_server, browser) = (Redis::start(&[]), MockServer::start(), Browser::start());
    let (shop, mut connection) = (Shop::start(&redis.url()).unwrap(), redis.connect());
    redis::cmd("SET").arg(MARKUP).arg(Shop::ROW).exec(&mut connection).unwrap();
    let webhook = format!("[[webhook]]\nname = 'pager'\nurl = '{}'\n", mock_server.url);
    let daemon = Daemon::start(&format!("{}{webhook}{PROTECTION_SETTINGS}", format_cache("shop", &redis)));
    let mut log = std::fs::File::create(daemon.resolve_path("access.log")).unwrap();

    let link = String::from_utf8(daemon.build_command(&["page"]).output().unwrap().stdout).unwrap();
    assert!(link.starts_with(&daemon.url) && !link.contains(TOKEN), "{link}");
    browser.open(link.trim());
    browser.click("shop");
    assert_eq!(browser.evaluate("location.hash"), "#/caches/shop");
    let read_markup = || redis::cmd("MGET").arg(&[MARKUP; 5]).exec(&mut connection).unwrap();
    run_with_background_job(read_markup, || {
        // Masking replaces the text after `=` in a key name.
        browser.wait_for_text("<img src=*");
        daemon.wait_for_baseline();
        browser.wait_for_text("usually");
    });
    assert_eq!(browser.evaluate("document.querySelectorAll('main img').length"), 0);
    wait_until("a band", || {
        (browser.evaluate("document.querySelector('.band[d]').getBBox().width") != 0).then_some(())
    });

    browser.click("Fleet");
    shop.start_scenario(Scenario::Penetration);
    let write_flood_lines = || {
        for id in std::iter::repeat_with(|| fastrand::u32(1_000_000..)).take(10) {
            let time = jiff::Timestamp::now().strftime("%d/%b/%Y:%H:%M:%S +0000");
            writeln!(log, r#"{VISITOR} - - [{time}] "GET /product/{id} HTTP/1.1" 404 9 "-" "feed""#).unwrap();
        }
    };
    run_with_background_job(write_flood_lines, || {
        browser.wait_for_text("1 cache needs attention");
        browser.click("Penetration");
        for expected_text in ["product:*", "partner-feed", "Ruled out", "pager", "Delivered", "fluctuations above"] {
            browser.wait_for_text(expected_text);
        }

        browser.click("Silence");
        browser.select_option("Prefix product:* on shop");
        browser.type_into("by", "Night shift");
        browser.type_into("note", &format!("{MARKUP}{ENTER}"));
        browser.wait_for_text(&format!("Night shift: {MARKUP}"));
        let silences = daemon.get_json("silences");
        assert_eq!(silences["silences"][0]["prefixes"], json!(["product:*"]));
        assert_eq!(daemon.wait_for_alert("penetration")["silenced_by"][0], silences["silences"][0]["id"]);
        browser.click("Acknowledge");
        browser.click("Acknowledge");
        browser.wait_for_text("Acknowledged by Night shift");

        let get_rule_state = || daemon.get_json("protection")["measures"][0]["state"].take();
        browser.click("Apply products");
        browser.click("Apply");
        wait_until("the limit", || (get_rule_state() == "enforced").then_some(()));
        browser.click("Suspend products");
        browser.click("Suspend");
        wait_until("the limit to be suspended", || (get_rule_state() == "suspended").then_some(()));

        assert_eq!(get_gate_status(&daemon), 204);
        browser.click(&format!("Apply the ban on {VISITOR}"));
        wait_until("the ban", || (get_gate_status(&daemon) == 403).then_some(()));
        browser.wait_for_text(&format!("Banned {VISITOR} for"));
        let incident = daemon.wait_for_alert("penetration");
        assert!(!incident["actions"].to_string().contains("Proposed: ban"), "{incident}");
        assert!(incident["culprits"].to_string().contains(VISITOR), "{incident}");
        browser.click("Protection");
        browser.wait_for_text("Audit log");
        browser.click(&format!("Lift the ban on {VISITOR}"));
        wait_until("the ban to end", || (get_gate_status(&daemon) == 204).then_some(()));

        browser.emulate_mobile_viewport();
        let incident = format!("incidents/{}", daemon.wait_for_alert("penetration")["id"].as_str().unwrap());
        let views =
            [("", "attention"), ("caches/shop", "Hot keys"), (&incident, "Evidence"), ("incidents", "Silences")];
        for (view, expected_text) in views.into_iter().chain([("protection", "Audit log")]) {
            browser.open(&format!("{}/#/{view}", daemon.url));
            browser.wait_for_text(expected_text);
            assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{view}");
        }

        browser.open(&format!("{}/#/{incident}", daemon.url));
        browser.click("Accept level");
        browser.click("Accept level");
        browser.wait_for_text("accepted as usual by Night shift");
        browser.wait_for_text(&format!("Ban removed manually: {VISITOR}."));
    });
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn token_signs_in_and_web_ui_reports_stale_data() {
    const NAME: &str = "<b>eu</b>/carts?#%";
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    let mut daemon = Daemon::start(&(format_cache(NAME, &redis) + &format_cache("other", &redis)));
    browser.open(&format!("{}/#/protection", daemon.url));
    browser.type_into("token", &format!("wrong{ENTER}"));
    browser.wait_for_text("not this daemon’s token");
    assert_eq!(browser.take_console_errors().len(), 1, "the rejected request");
    browser.evaluate("document.querySelector('[name=token]').value = ''");
    browser.type_into("token", &format!("{TOKEN}{ENTER}"));
    browser.wait_for_text("No bans.");
    let browser_storage = browser.evaluate("[document.cookie, JSON.stringify(localStorage)]");
    assert!(browser_storage[0] == "" && !browser_storage[1].to_string().contains(TOKEN), "{browser_storage}");

    browser.click("Set a switch");
    browser.type_into("name", &format!("reviews{ENTER}"));
    browser.wait_for_text("Set manually");
    let switch = daemon.get_json("switches")["switches"][0].take();
    assert_eq!([&switch["name"], &switch["value"]], [&json!("reviews"), &json!(true)]);

    browser.click("Fleet");
    browser.wait_for_text("other");
    browser.type_into("search", "CARTS");
    wait_until("the search", || (!browser.get_text().contains("other")).then_some(()));
    browser.click(NAME);
    browser.wait_for_text("baseline band");
    assert_eq!(browser.evaluate("document.querySelector('h1').textContent"), NAME);
    assert_eq!(browser.take_console_errors(), [""; 0]);

    daemon.process.kill();
    browser.wait_for_text("The daemon is not responding. This data is from");
    daemon.restart();
    wait_until("fresh data", || (!browser.get_text().contains("not responding")).then_some(()));
    let session = browser.evaluate("localStorage.getItem('cachewarden.session')");
    let headers = [("Authorization", &*format!("Bearer {}", session.as_str().unwrap()))];
    browser.click("Sign out");
    browser.wait_for_text("API token");
    let url = format!("{}/api/v1/caches", daemon.url);
    wait_until("the revocation", || {
        crate::support::fetch_url("GET", &url, &headers, "").filter(|response| response.0 == 401)
    });
}

#[test]
fn long_list_is_paginated() {
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    let caches: String = (1..=51).map(|number| format_cache(&format!("shop-{number:02}"), &redis)).collect();
    let daemon = Daemon::start(&format!("capture = false\nkey_sample = false\n{caches}"));
    browser.open(String::from_utf8(daemon.build_command(&["page"]).output().unwrap().stdout).unwrap().trim());
    let count_rows = || browser.evaluate("document.querySelectorAll('tbody tr').length");
    browser.wait_for_text("1 to 50 of 51");
    assert_eq!(count_rows(), 50);
    browser.click("Next caches");
    browser.wait_for_text("51 to 51 of 51");
    assert_eq!(count_rows(), 1);
    browser.click("Previous caches");
    browser.wait_for_text("1 to 50 of 51");
    assert_eq!(browser.take_console_errors(), [""; 0]);
}
