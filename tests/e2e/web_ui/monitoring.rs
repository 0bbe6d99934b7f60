//! The fleet, cache and incident views in a real browser, while nodes, receivers and the daemon fail.

use serde_json::{Value, json};

use super::browser::{ARROW_LEFT, Browser, ENTER, TAB};
use super::{format_cache, read_settings, run_scenarios};
use crate::support::{Daemon, MockServer, Redis, Signal, allocate_port, wait_until};

#[test]
fn views_recover_from_errors_and_never_show_stale_data_as_live() {
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    let daemon = Daemon::start(&format_cache("shop", &redis));
    run_scenarios(
        &browser,
        &daemon,
        &[
            ("", refresh_continues_after_leaving_a_focused_chart),
            ("", refresh_continues_after_a_render_error),
            ("", old_data_is_not_live),
            ("", keyboard_reaches_a_cache_and_reads_its_chart),
            ("caches/shop", renamed_cache_recovers),
            ("caches/shop?node=192.0.2.1:6379", unknown_node_is_an_error),
            ("", memory_is_shown_without_a_limit),
            ("", unknown_health_and_evidence_source_are_shown),
            ("", unreadable_access_log_is_shown),
            ("", hung_node_is_found_and_has_no_current_values),
            ("incidents", timeline_lists_each_delivery_and_acknowledgement),
            ("incidents", old_incidents_are_searchable_and_paginated),
        ],
    );
}

/// Makes the page apply the JavaScript `statement` to each `body` of `GET /api/v1/caches`.
fn patch_cache_responses(browser: &Browser, statement: &str) {
    browser.evaluate(&format!(
        "void (window.originalFetch ??= fetch, window.fetch = async (url, options) => {{
            const response = await originalFetch(url, options);
            if (!url.includes('/caches')) return response;
            const body = await response.json();
            {statement};
            return Response.json(body);
        }})"
    ));
}

fn refresh_continues_after_leaving_a_focused_chart(browser: &Browser, daemon: &Daemon) {
    browser.click("shop");
    browser.click_element("//div[@class = 'plot']");
    browser.send_command("back", json!({})).unwrap();
    browser.wait_for_text("of all reads");
    daemon.reload(&(read_settings(daemon) + "labels = { team = 'web' }\n"));
    browser.wait_for_text("team=web");
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

fn refresh_continues_after_a_render_error(browser: &Browser, _: &Daemon) {
    patch_cache_responses(browser, "body.caches[0].nodes = null");
    browser.wait_for_text("The web UI failed");
    browser.wait_for_text("Not live");
    patch_cache_responses(browser, "");
    browser.wait_for_text("of all reads");
}

fn old_data_is_not_live(browser: &Browser, _: &Daemon) {
    browser.wait_for_text("of all reads");
    // No request completes or fails.
    browser.evaluate("void (window.fetch = () => new Promise(() => {}))");
    browser.wait_for_text("Not live");
    browser.wait_for_text("This data is from");
}

fn keyboard_reaches_a_cache_and_reads_its_chart(browser: &Browser, _: &Daemon) {
    let focus_with_tab = |selector: &str| {
        wait_until(selector, || {
            browser.press_key(TAB);
            (browser.evaluate(&format!("document.activeElement.matches('{selector}')")) == true).then_some(())
        })
    };
    browser.wait_for_text("of all reads");
    browser.press_key("/");
    assert_eq!(browser.evaluate("document.activeElement.type"), "search");
    focus_with_tab("tbody a");
    browser.press_key(ENTER);
    focus_with_tab(".charts .plot");
    browser.press_key(ARROW_LEFT);
    wait_until("the cursor", || (browser.evaluate("document.querySelector('.cursor') != null") == true).then_some(()));
}

fn renamed_cache_recovers(browser: &Browser, daemon: &Daemon) {
    let settings = read_settings(daemon);
    daemon.reload(&settings.replace("'shop'", "'store'"));
    browser.wait_for_text("No cache is named `shop`");
    daemon.reload(&settings);
    wait_until("the recovery", || (!browser.get_text().contains("No cache is named")).then_some(()));
}

fn unknown_node_is_an_error(browser: &Browser, _: &Daemon) {
    browser.wait_for_text("shop has no node 192.0.2.1:6379.");
    assert_eq!(browser.evaluate("document.querySelectorAll('.chart').length"), 0);
}

fn memory_is_shown_without_a_limit(browser: &Browser, _: &Daemon) {
    browser.wait_for_text("iB");
    browser.click("shop");
    browser.wait_for_text("iB used");
}

fn unknown_health_and_evidence_source_are_shown(browser: &Browser, _: &Daemon) {
    patch_cache_responses(
        browser,
        "body.totals.unknown = 1;
        Object.assign(body.caches[0], { health: 'unknown', health_reason: 'INFO has no hits.' });
        body.caches[0].nodes[0].evidence = { description: 'keymiss events' }",
    );
    for text in ["The health of 1 cache is unknown", "1 unknown", "INFO has no hits."] {
        browser.wait_for_text(text);
    }
    browser.click("shop");
    browser.wait_for_text("Evidence: keymiss events");
}

fn unreadable_access_log_is_shown(browser: &Browser, daemon: &Daemon) {
    let settings = read_settings(daemon);
    daemon.reload(&format!("{settings}[[access_log]]\npath = 'access.log'\n"));
    browser.wait_for_text("access.log of shop is unreadable");
    std::fs::write(daemon.resolve_path("access.log"), "").unwrap();
    wait_until("the log to be read", || (!browser.get_text().contains("unreadable")).then_some(()));
    daemon.reload(&settings);
}

fn hung_node_is_found_and_has_no_current_values(browser: &Browser, daemon: &Daemon) {
    let (settings, redis) = (read_settings(daemon), Redis::start(&[]));
    daemon.reload(&(settings.clone() + &format_cache("carts", &redis)));
    wait_until("history", || daemon.get_json("history?cache=carts")["signals"].get("clients").map(drop));
    redis.process.send_signal(Signal::SIGSTOP);
    browser.wait_for_text("1 down");
    browser.type_into("search", "down");
    wait_until("the search", || (!browser.get_text().contains("shop")).then_some(()));
    assert!(browser.get_text().contains("carts"));

    browser.open(&format!("{}/#/caches/carts?range=24h", daemon.url));
    browser.wait_for_text("Clients");
    let values = browser
        .evaluate("[...new Set([...document.querySelectorAll('.charts .value-label b')].map(b => b.textContent))]");
    daemon.reload(&settings);
    assert_eq!(values, json!(["–"]));
}

fn timeline_lists_each_delivery_and_acknowledgement(browser: &Browser, daemon: &Daemon) {
    let (settings, mock_server, mut statuses) = (read_settings(daemon), MockServer::start(), [200, 200].into_iter());
    mock_server.set_responder(move |_| (statuses.next().unwrap_or(400), Vec::new(), String::new()));
    let webhook = format!("[[webhook]]\nname = 'pager'\nurl = '{}'\n", mock_server.url);
    let mut redis = Redis::start(&[]);
    daemon.reload(&format!("{settings}{}{webhook}remind = '1s'\n", format_cache("orders", &redis)));
    redis.process.kill();
    browser.click("Redis down on orders");
    wait_until("three messages", || (mock_server.get_requests().len() >= 3).then_some(()));
    let incident = daemon.get_json("incidents?cache=orders")["incidents"][0].take();
    let id = incident["id"].as_str().unwrap();
    daemon.call_api("POST", &format!("incidents/{id}/ack"), json!({ "by": "Sam", "note": "restarting it" }));
    daemon.call_api("POST", &format!("incidents/{id}/ack"), json!({ "by": "Kim", "note": "handover" }));
    let expected_texts = [
        "Acknowledged by Sam: \"restarting it\"",
        "Acknowledged by Kim: \"handover\"",
        "Alert delivered to pager",
        "Reminder delivered to pager",
        "Reminder refused by pager",
        "2 messages delivered",
    ];
    expected_texts.into_iter().for_each(|text| browser.wait_for_text(text));
    assert!(!browser.get_text().contains("Accept level"), "an outage has no level");
    browser.click("Download post-mortem");
    assert!(browser.wait_for_download(&format!("postmortem-{id}.md")).contains("restarting it"));

    browser.click("Silence");
    browser.type_into("by", &format!("Kim{ENTER}"));
    browser.click("End the silence");
    browser.wait_for_text("No longer silenced");
    browser.click("Undo");
    browser.wait_for_text("is silenced");

    browser.click("Fleet");
    browser.wait_for_text("Receiver pager is failing");
    daemon.reload(&settings);
    browser.open(&format!("{}/#/incidents/{id}", daemon.url));
    browser.wait_for_text("highest severity critical");
    let subtitle = browser.evaluate("document.querySelector('.subtitle').textContent").to_string();
    assert!(!subtitle.contains(" s,") && !subtitle.contains(" s "), "only the summary has a duration: {subtitle}");
}

fn old_incidents_are_searchable_and_paginated(browser: &Browser, daemon: &Daemon) {
    let format_down_cache =
        |index| format!("[[cache]]\nname = 'Old-{index:02}'\nurl = '127.0.0.1:{}'\n", allocate_port());
    let settings = read_settings(daemon);
    daemon.reload(&(settings.clone() + &(0..52).map(format_down_cache).collect::<String>()));
    wait_until("52 incidents", || (daemon.get_json("incidents?limit=0")["open"].as_u64() >= Some(52)).then_some(()));
    daemon.reload(&settings);

    browser.type_into("search", "old-");
    browser.wait_for_items("Resolved", &["on Old-"; 50]);
    let mut titles = browser.list_items("Resolved");
    browser.click("Next resolved");
    browser.wait_for_items("Resolved", &["on Old-"; 2]);
    titles.extend(browser.list_items("Resolved"));
    assert!((0..52).all(|index| titles.iter().any(|title| title.contains(&format!("on Old-{index:02}")))));
    browser.type_into("search", "07 DOWN");
    browser.wait_for_items("Resolved", &["Redis down on Old-07"]);
    browser.select_option("Avalanche");
    browser.wait_for_text("No resolved incidents match.");
    browser.click("Incidents");
    browser.wait_for_items("Resolved", &["on "; 50]);
    let filter_values =
        browser.evaluate("[...document.querySelectorAll('.filters :is(input, select)')].map(field => field.value)");
    assert_eq!(filter_values, Value::from([""; 5]));
    browser.evaluate("location.hash = '#/incidents?until=2020-01-01'");
    browser.wait_for_text("No resolved incidents match.");
}
