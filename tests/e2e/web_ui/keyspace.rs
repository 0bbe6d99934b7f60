//! The cache view's keyspace section in a real browser.

use cachewarden::demo::Shop;
use serde_json::{Value, json};

use super::browser::{Browser, ENTER};
use super::format_cache;
use crate::support::{Daemon, Redis, get_stdout, wait_until};

const PREFIX_TABLE: &str = ".prefixes";
const MEMORY_COLUMN: usize = 2;
const ARROW_LEFT: &str = "\u{e012}";
const HOME: &str = "\u{e011}";

/// Signs in, and opens `#/{path}`.
pub fn open_view(browser: &Browser, daemon: &Daemon, path: &str) {
    browser.open(get_stdout(&mut daemon.build_command(&["page"])).trim());
    browser.wait_for_text("Sign out");
    browser.open(&format!("{}/#/{path}", daemon.url));
}

/// The first line of each cell of the table at or below `selector`. A hidden cell is empty.
pub fn read_rows(browser: &Browser, selector: &str) -> Vec<Vec<String>> {
    let read_cell = "cell => cell.checkVisibility() ? cell.innerText.trim().split('\\n')[0] : ''";
    let rows = format!("[...document.querySelectorAll('{selector} tbody tr')]");
    serde_json::from_value(browser.evaluate(&format!("{rows}.map(row => [...row.cells].map({read_cell}))"))).unwrap()
}

#[track_caller]
pub fn wait_for_rows(browser: &Browser, selector: &str, predicate: impl Fn(&[Vec<String>]) -> bool) {
    wait_until(&format!("the expected rows in {selector}"), || predicate(&read_rows(browser, selector)).then_some(()));
}

/// Sets the viewport's width, and asserts that neither the document nor a table cell extends beyond it.
#[track_caller]
pub fn assert_fits_viewport(browser: &Browser, width: u32) {
    let size = json!({ "width": width, "height": 740, "deviceScaleFactor": 1, "mobile": false });
    let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
    browser.send_command("goog/cdp/execute", command).unwrap();
    wait_until("the resize", || (browser.evaluate("innerWidth") == width).then_some(()));
    let cell_edges = "[...document.querySelectorAll('td')].map(cell => cell.getBoundingClientRect().right)";
    let right_edge = browser.evaluate(&format!("Math.max(document.documentElement.scrollWidth, ...{cell_edges})"));
    assert!(right_edge.as_f64().unwrap() <= f64::from(width), "right_edge={right_edge} width={width}");
}

/// Sends each character of `keys` to the focused element.
fn press_keys(browser: &Browser, keys: &str) {
    let events = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
    let keyboard = json!({ "type": "key", "id": "keyboard", "actions": events.collect::<Value>() });
    browser.send_command("actions", json!({ "actions": [keyboard] })).unwrap();
}

fn focus_element(browser: &Browser, selector: &str) {
    wait_until(selector, || {
        (browser.evaluate(&format!(
            "(document.querySelector('{selector}')?.focus(), document.activeElement.matches('{selector}'))"
        )) == true)
            .then_some(())
    });
}

/// Waits until the view has fetched `api_path` again, and has started the refresh after the one that rendered it.
fn wait_for_refresh(browser: &Browser, api_path: &str) {
    for path in [api_path, "caches"] {
        browser.evaluate("performance.clearResourceTimings()");
        let expression =
            format!("performance.getEntriesByType('resource').some(entry => entry.name.includes('/v1/{path}?'))");
        wait_until(path, || (browser.evaluate(&expression) == true).then_some(()));
    }
}

fn write_keys(redis: &Redis, prefix: &str, key_count: usize, value_bytes: usize) {
    let mut pipeline = redis::pipe();
    for id in 0..key_count {
        pipeline.set(prefix.replace('*', &id.to_string()), vec![b'x'; value_bytes]);
    }
    pipeline.exec(&mut redis.connect()).unwrap();
}

#[test]
fn largest_of_many_prefixes_is_listed_first_with_its_size_at_every_width() {
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    // The last prefix has the fewest keys, and 99% of the memory.
    let prefixes: Vec<String> = ('a'..='q').map(|letter| format!("table_{letter}:*")).collect();
    prefixes[..16].iter().for_each(|prefix| write_keys(&redis, prefix, 4, 100));
    write_keys(&redis, &prefixes[16], 3, 1_000_000);
    let daemon = Daemon::start(&format!("{}prefixes = {prefixes:?}", format_cache("shop", &redis)));
    open_view(&browser, &daemon, "caches/shop");
    browser.wait_for_text("1 to 10 of 17");
    for width in [360, 900, 1010, 1280] {
        assert_fits_viewport(&browser, width);
        wait_for_rows(&browser, PREFIX_TABLE, |rows| {
            rows[0][0] == "table_q:*"
                && rows[0][MEMORY_COLUMN].contains("MiB")
                && rows.iter().all(|row| row[MEMORY_COLUMN].contains('B') && !row.contains(&String::new()))
        });
    }

    let wait_for_prefixes = |expected: Vec<&String>| {
        wait_for_rows(&browser, PREFIX_TABLE, |rows| rows.iter().map(|row| &row[0]).eq(expected.iter().copied()));
    };
    focus_element(&browser, ".prefixes th button");
    press_keys(&browser, ENTER);
    wait_for_prefixes(prefixes[..10].iter().collect());
    browser.click("Next prefixes");
    wait_for_prefixes(prefixes[10..].iter().collect());
    // A new sort order returns to the first page. A refresh preserves the order and the focus.
    focus_element(&browser, ".prefixes th button");
    press_keys(&browser, ENTER);
    wait_for_refresh(&browser, "keys");
    wait_for_prefixes(prefixes.iter().rev().take(10).collect());
    assert_eq!(browser.evaluate("document.activeElement.parentElement.ariaSort"), "descending");

    focus_element(&browser, ".keyspace .search");
    press_keys(&browser, "TABLE_B");
    wait_for_prefixes(vec![&prefixes[1]]);
    press_keys(&browser, "x");
    browser.wait_for_text("No row matches the search");
    assert_eq!(browser.evaluate("document.activeElement.value"), "TABLE_Bx");
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

/// Requires an open cache view whose node has a curve.
pub fn assert_slider_selects_a_size_and_survives_a_refresh(browser: &Browser) {
    let get_estimate = || browser.evaluate("document.querySelector('.estimate').innerText").to_string();
    focus_element(browser, ".size-control input");
    assert!(!get_estimate().contains('×'), "the current size is the default");
    press_keys(browser, &ARROW_LEFT.repeat(2));
    browser.wait_for_text("× the current size");
    wait_for_refresh(browser, "sizing");
    assert_eq!(browser.evaluate("document.activeElement.value"), "-2");
    assert!(get_estimate().contains("0.84× the current size"), "{}", get_estimate());
    press_keys(browser, HOME);
    browser.wait_for_text("/s more than at the current size");
    assert_ne!(browser.evaluate("document.querySelector('.sizing path.fill').getBBox().height"), 0, "the interval");
}

#[test]
fn busy_node_shows_return_on_memory_and_the_slow_log() {
    let (redis, browser) =
        (Redis::start(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"]), Browser::start());
    redis.call::<()>("CONFIG SET slowlog-log-slower-than 0");
    redis.call::<()>("LOLWUT");
    redis.call::<()>("CONFIG SET slowlog-log-slower-than 10000000");
    let _shop = Shop::start(&redis.url()).unwrap();
    let daemon = Daemon::start(&format_cache("shop", &redis));
    open_view(&browser, &daemon, "caches/shop?keyspace_range=1h&commands_search=lolwut");
    wait_for_rows(&browser, ".commands", |rows| rows.len() == 1 && rows[0][..2] == ["LOLWUT", "127.0.0.1"]);
    wait_for_rows(&browser, PREFIX_TABLE, |rows| {
        let is_known = |cell: &String| cell != "–";
        rows.iter().any(|row| row[..2] == ["product:*", "cache aside"] && row.iter().all(is_known))
    });
    let memory_cell = browser.evaluate("document.querySelector('[data-label=Memory]').innerText").to_string();
    assert!(memory_cell.contains("B to ") && memory_cell.contains("s old"), "{memory_cell}");
    wait_until("product:* in the memory chart", || {
        let legend = browser.evaluate("document.querySelector('.series-legend')?.innerText");
        legend.to_string().contains("product:*").then_some(())
    });
    browser.wait_for_text("No curve yet");
    assert_fits_viewport(&browser, 360);
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn restricted_node_shows_what_cannot_be_seen_and_why_there_is_no_curve() {
    let (redis, browser) =
        (Redis::start(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lfu"]), Browser::start());
    redis.call::<()>("ACL SETUSER default -monitor");
    let _shop = Shop::start(&redis.url()).unwrap();
    let daemon = Daemon::start(&format_cache("shop", &redis));
    open_view(&browser, &daemon, "caches/shop");
    browser.wait_for_text("What cannot be seen");
    wait_until("the ACL rule", || {
        let rules = browser.evaluate("[...document.querySelectorAll('.blind-spots code')].map(code => code.innerText)");
        rules.to_string().contains("+monitor").then_some(())
    });
    browser.wait_for_text("allkeys-lfu");
    assert_eq!(browser.evaluate("document.querySelector('.size-control')"), Value::Null);
    assert!(!browser.get_text().contains("No key is read far more"), "hot keys are unknown, not absent");
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

/// Replaces the responses of `/api/v1/{api_path}` in the current document.
fn stub_response(browser: &Browser, api_path: &str, status: u16, body: Value) {
    // The real request is still sent, so that `wait_for_refresh` sees it.
    let stub = format!(
        "next(url, options).then(real => real.text()).then(() => Response.json({body}, {{ status: {status} }}))"
    );
    let wrapper = format!("(url, options) => url.startsWith('api/v1/{api_path}?') ? {stub} : next(url, options)");
    browser.evaluate(&format!("void (window.fetch = (next => {wrapper})(window.fetch.bind(window)))"));
}

/// The history's step is 5 minutes, so this test stubs its response.
#[test]
fn memory_chart_shows_growth_and_gaps_and_a_failed_request_affects_only_its_card() {
    let (redis, browser) = (Redis::start(&[]), Browser::start());
    let daemon = Daemon::start(&format_cache("shop", &redis));
    open_view(&browser, &daemon, "");
    let from = "2027-01-08T00:00:00Z";
    let growth = json!({ "prefix": "<b>:*", "since": from, "from_bytes": 1 << 20, "to_bytes": 61 << 20, "bytes_per_second": 69_905 });
    let prefix = json!({ "prefix": "<b>:*", "bytes": [1 << 20, null, 41 << 20, 61 << 20] });
    let history = json!({ "from": from, "step_seconds": 300, "unattributed_bytes": [0, null, 0, 0], "prefixes": [prefix], "growth": [growth] });
    stub_response(&browser, "keys/history", 200, history);
    stub_response(&browser, "slow-log", 503, json!({ "error": "the query queue is full" }));
    browser.click("shop");
    for expected_text in
        ["1 MiB to 61 MiB since", "+60 MiB", "240 MiB/h", "The query queue is full.", "The node has no keys"]
    {
        browser.wait_for_text(expected_text);
    }
    focus_element(&browser, ".prefix-memory .plot");
    for expected_value in ["61 MiB", "41 MiB", "–", "1 MiB"] {
        let get_legend = || browser.evaluate("document.querySelector('.series-legend').textContent");
        wait_until(expected_value, || (get_legend() == format!("<b>:*{expected_value}")).then_some(()));
        press_keys(&browser, ARROW_LEFT);
    }
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

/// The daemon observes the shop for minutes before it has a curve, so this test adds one to its real response.
#[test]
fn size_slider_keeps_its_selection_when_the_curve_changes() {
    let (redis, browser) = (Redis::start(&["--maxmemory", "100mb"]), Browser::start());
    let daemon = Daemon::start(&format_cache("shop", &redis));
    let mut response = wait_until("a sizing report", || {
        Some(daemon.get_json("sizing")).filter(|response| response["nodes"][0].is_object())
    });
    let mut stub_curve = |factors: &[f64]| {
        let create_point = |factor: &f64| {
            let [low, miss_ratio, high] = [0.09, 0.1, 0.11].map(|ratio| ratio / factor);
            json!({ "memory_bytes": factor * f64::from(100 << 20), "miss_ratio": miss_ratio, "low": low, "high": high, "is_extrapolated": *factor > 2.0 })
        };
        let report = &mut response["nodes"][0];
        report["curve"] = factors.iter().map(create_point).collect();
        (report["is_evicting"], report["max_memory_bytes"], report["reads_per_second"]) =
            (json!(true), json!(100 << 20), json!(1000));
        stub_response(&browser, "sizing", 200, response.clone());
    };
    open_view(&browser, &daemon, "");
    stub_curve(&[0.5, 0.84, 0.92, 1.0, 2.0]);
    browser.click("shop");
    assert_slider_selects_a_size_and_survives_a_refresh(&browser);

    stub_curve(&[0.25, 0.5, 0.84, 0.92, 1.0, 2.0, 4.0]);
    browser.wait_for_text("extrapolated");
    assert_eq!(browser.evaluate("document.activeElement.ariaValueText"), "50 MiB: miss ratio 20%");
    browser.wait_for_text("18% to 22%");
    browser.wait_for_text("100/s more than at the current size");
    press_keys(&browser, ARROW_LEFT);
    browser.wait_for_text("0.25× the current size");
    assert_fits_viewport(&browser, 360);
    assert_eq!(browser.take_console_errors(), [""; 0]);
}
