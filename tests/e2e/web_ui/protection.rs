//! The protection view in a real browser.

use serde_json::{Value, json};

use super::browser::{Browser, ENTER};
use super::{format_cache, run_scenarios};
use crate::support::{Daemon, Redis, fetch_url, wait_until};

const LIMIT_SETTINGS: &str = "[[protect.limit]]\nname = 'products'\nrate = '5/s'\nwhen = 'penetration'\n";

#[test]
fn protection_actions_are_exact_and_reversible_and_lists_are_searchable() {
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    let daemon = Daemon::start(&(format_cache("shop", &redis) + LIMIT_SETTINGS));
    run_scenarios(
        &browser,
        &daemon,
        &[
            ("protection", double_click_acts_once_and_can_be_undone),
            ("protection", undoing_an_applied_measure_restores_its_state),
            ("protection", replaced_switch_and_ban_keep_their_expiry_and_reason),
            ("protection", switch_value_is_exact),
            ("protection", ban_dialog_shows_the_range_size_and_plain_errors),
            ("protection", bans_and_audit_log_are_searchable_and_paginated),
            ("protection", unstored_change_is_reported),
            ("protection", ended_session_closes_the_dialog_with_an_explanation),
        ],
    );
}

fn add_bans(daemon: &Daemon, addresses: impl IntoIterator<Item = impl AsRef<str>>, reason: &str) {
    let bans =
        addresses.into_iter().map(|address| json!({ "address": address.as_ref(), "duration": "7d", "reason": reason }));
    assert_eq!(daemon.call_api("POST", "bans", bans.collect()).0, 200);
}

fn set_switch(daemon: &Daemon, name: &str) {
    let body = json!({ "value": 1, "duration": "7d", "reason": "sale week" });
    assert_eq!(daemon.call_api("PUT", &format!("switches/{name}"), body).0, 200);
}

fn find_switch(daemon: &Daemon, name: &str) -> Value {
    let switches = daemon.get_json("switches")["switches"].take();
    switches.as_array().unwrap().iter().find(|switch| switch["name"] == name).cloned().unwrap_or_default()
}

fn double_click_acts_once_and_can_be_undone(browser: &Browser, daemon: &Daemon) {
    add_bans(daemon, ["192.0.2.1", "192.0.2.2", "192.0.2.3"], "scraping");
    ["first", "second"].into_iter().for_each(|name| set_switch(daemon, name));
    for (path, button) in [("bans", "Lift the ban on 192.0.2.1"), ("switches", "Clear first")] {
        let initial_items = daemon.get_json(path)[path].take();
        browser.double_click(button);
        // This round trip orders the check after any request from the second click.
        browser.type_into("search", "192.0.2.3");
        browser.wait_for_items("Bans", &["192.0.2.3"]);
        assert_eq!(daemon.get_json(path)[path].as_array().unwrap()[..], initial_items.as_array().unwrap()[1..]);
        browser.click("Undo");
        wait_until("the undo", || (daemon.get_json(path)[path] == initial_items).then_some(()));
        browser.wait_for_text("Undone.");
        browser.click("Protection");
        browser.wait_for_items("Bans", &["192.0.2.1", "192.0.2.2", "192.0.2.3"]);
    }
}

fn undoing_an_applied_measure_restores_its_state(browser: &Browser, daemon: &Daemon) {
    let get_state = || daemon.get_json("protection")["measures"][0]["state"].take();
    browser.click("Apply products");
    browser.click("Apply");
    let item = wait_until("the override", || browser.list_items("Measures").pop().filter(|item| item.contains("Undo")));
    assert_eq!(get_state(), "enforced");
    browser.click("Undo products");
    assert_eq!(wait_until("the undo", || Some(get_state()).filter(|state| state != "enforced")), "ready");
    assert!(item.contains("manual override · expires in"), "{item}");
}

fn replaced_switch_and_ban_keep_their_expiry_and_reason(browser: &Browser, daemon: &Daemon) {
    let get_expiry_and_reason = |item: &Value| [item["expires_at"].clone(), item["reason"].clone()];
    set_switch(daemon, "orders");
    let initial_switch = find_switch(daemon, "orders");
    browser.click("Change orders");
    browser.replace_input("value", &format!("5{ENTER}"));
    let switch = wait_until("the value", || Some(find_switch(daemon, "orders")).filter(|switch| switch["value"] == 5));
    assert_eq!(get_expiry_and_reason(&switch), get_expiry_and_reason(&initial_switch));

    add_bans(daemon, ["198.51.100.0/24"], "botnet");
    let get_ban = || daemon.get_json("bans?search=198.51.100.1")["bans"][0].take();
    let initial_ban = get_ban();
    browser.click("Ban an address");
    browser.type_into("address", &format!("198.51.100.0/24{ENTER}"));
    let ban = wait_until("the new ban", || Some(get_ban()).filter(|ban| *ban != initial_ban));
    assert_eq!(get_expiry_and_reason(&ban), get_expiry_and_reason(&initial_ban));
    browser.wait_for_text("is banned for 7 days");
}

fn switch_value_is_exact(browser: &Browser, daemon: &Daemon) {
    const VALUE: &str = "1234567890123456789";
    browser.click("Set a switch");
    browser.type_into("name", "tenant");
    browser.replace_input("value", &format!("{VALUE}{ENTER}"));
    let switch = wait_until("the switch", || Some(find_switch(daemon, "tenant")).filter(Value::is_object));
    assert_eq!(switch["value"].to_string(), VALUE);
    browser.wait_for_text(VALUE);
    browser.click("Change tenant");
    assert_eq!(browser.evaluate("document.querySelector('[name=value]').value"), VALUE);
    browser.replace_input("value", &format!("{{\"ids\": [1, {VALUE}00]}}{ENTER}"));
    browser.wait_for_text("does not fit in 64 bits");
}

fn ban_dialog_shows_the_range_size_and_plain_errors(browser: &Browser, _: &Daemon) {
    browser.click("Ban an address");
    browser.type_into("address", &format!("shop.example{ENTER}"));
    browser.wait_for_text("is not an address");
    let message = browser.evaluate("document.querySelector('dialog [role=alert]').textContent");
    assert_eq!(message, "`shop.example` is not an address or a CIDR range.");
    browser.replace_input("address", "198.16.0.0/12");
    browser.wait_for_text("This range covers 1,048,576 addresses.");
}

fn bans_and_audit_log_are_searchable_and_paginated(browser: &Browser, daemon: &Daemon) {
    add_bans(daemon, ["2001:db8:abcd::1"], "Credential Stuffing");
    // More audit entries than one store job reads.
    for block in 0..6 {
        add_bans(daemon, (0..100).map(|host| format!("198.18.{block}.{host}")), "imported");
    }
    browser.type_into("search", "stuffing ABCD");
    browser.wait_for_items("Bans", &["2001:db8:abcd::/64"]);
    browser.replace_input("search", "IMPORTED");
    browser.wait_for_text("1 to 50 of 600");
    browser.click("Next bans");
    browser.wait_for_text("51 to 100 of 600");
    browser.select_option("Proposed");
    browser.wait_for_text("No bans match.");

    browser.click("Next audit");
    let page: Vec<String> = (0..50).rev().map(|host| format!("198.18.5.{host} for 7 days")).collect();
    browser.wait_for_items("Audit log", &page.iter().map(String::as_str).collect::<Vec<_>>());
    browser.type_into("Search the audit log", "stuffing");
    browser.wait_for_items("Audit log", &["Credential Stuffing"]);
}

fn unstored_change_is_reported(browser: &Browser, daemon: &Daemon) {
    let db = rusqlite::Connection::open(daemon.resolve_path("state/cachewarden.db")).unwrap();
    db.execute_batch("BEGIN EXCLUSIVE").unwrap();
    browser.click("Ban an address");
    browser.type_into("address", &format!("192.0.2.99{ENTER}"));
    browser.wait_for_text("The change is not stored yet, and a restart would lose it");
    browser.wait_for_text("Changes to bans, measures and switches are not stored");
    let (status, silence) = daemon.call_api("POST", "silences", json!({ "all": true, "duration": "1m" }));
    assert!(status == 201 && silence["store_error"].is_string(), "{silence}");
}

fn ended_session_closes_the_dialog_with_an_explanation(browser: &Browser, daemon: &Daemon) {
    browser.click("Ban an address");
    let session = browser.evaluate("localStorage.getItem('cachewarden.session')");
    let headers = [("Authorization", &*format!("Bearer {}", session.as_str().unwrap()))];
    fetch_url("DELETE", &format!("{}/api/v1/sessions/current", daemon.url), &headers, "");
    browser.wait_for_text("Your session has ended");
    assert_eq!(browser.evaluate("document.querySelector('dialog').open"), false);
}
