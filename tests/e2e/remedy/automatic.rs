use std::time::Duration;

use serde_json::{Value, json};

use super::traffic::{self, Traffic};
use super::{expect_exit, fill_keys, format_expiry_time, get_ttls};
use crate::monitoring::moving_endpoint::start_replicated_pair;
use crate::support::{Daemon, Redis, Signal, TOKEN, wait_until};

fn format_settings(redis: &Redis, mode: &str, remedies: &str) -> String {
    format!("[[cache]]\nname = 'shop'\nurl = '{}'\n[protect]\nmode = '{mode}'\n{remedies}", redis.url())
}

#[track_caller]
fn wait_for_remedy(daemon: &Daemon, remedy: &str, outcome: &str) {
    daemon.wait_for_metric(
        "cachewarden_remedies_total",
        &format!("outcome=\"{outcome}\",remedy=\"{remedy}\""),
        |count| count >= 1.0,
    );
}

fn declare_sale(daemon: &Daemon, start_delay_seconds: f64, duration: &str) {
    let start = cachewarden::clock::now().time.add_seconds(start_delay_seconds);
    let (status, body) =
        daemon.call_api("POST", "periods", json!({"name": "sale", "start": start, "duration": duration}));
    assert!(status < 300, "{body}");
}

#[test]
fn cold_start_is_preheated_only_in_enforce_mode() {
    let (shop, standby) = (Redis::start(&[]), Redis::start(&[]));
    [&shop, &standby].into_iter().for_each(|redis| fill_keys(redis, "sku:", 2000, &["EX", "86400"]));
    let _traffic = Traffic::start(&shop, 1000, || traffic::draw_skewed_key(2000));
    let rule = format!("[remedy.shop.preheat]\nfrom = '{}'\non_cold_start = true", standby.url());
    let daemon = Daemon::start(&format_settings(&shop, "propose", &rule));
    daemon.wait_for_baseline();
    shop.call::<()>("FLUSHALL");
    let find_action = |text: &str| {
        daemon.get_incidents().iter().any(|incident| incident["actions"].to_string().contains(text)).then_some(())
    };
    wait_until("the proposal", || find_action("Proposed: preheat"));
    assert_eq!(shop.call::<u32>("DBSIZE"), 0);
    daemon.reload(&format_settings(&shop, "enforce", &rule));
    wait_until("the preheat", || find_action("Preheated 2,000 keys. The target now covers 100%"));
    assert_eq!(
        traffic::read_keys(&mut shop.connect(), (0..1000).map(|_| traffic::draw_skewed_key(2000)).collect()).len(),
        0
    );
}

#[test]
fn upcoming_period_is_preheated_with_write_credentials_once_the_file_exists() {
    let shop = Redis::start(&[]);
    shop.call::<()>("ACL SETUSER writer on >hunter ~* +@all");
    shop.call::<()>("ACL SETUSER default -@write");
    let file = shop.directory.path().join("sale.csv");
    let rule = format!(
        "[remedy.shop]\nuser = 'writer'\npassword = 'hunter'\npreheat = {{ file = {file:?}, ttl = '2h', before = ['sale'] }}"
    );
    let daemon = Daemon::start(&format_settings(&shop, "enforce", &rule));
    declare_sale(&daemon, 300.0, "1h");
    wait_for_remedy(&daemon, "preheat", "failed");
    std::fs::write(&file, "key,value\nsku:0,tea\n").unwrap();
    wait_for_remedy(&daemon, "preheat", "done");
    assert!((5_000_000..=7_200_000).contains(&get_ttls(&shop, "sku:", 1)[0]));
}

#[test]
fn forecast_cohort_is_spread_for_the_listed_prefix_only() {
    let (shop, expiry_time) = (Redis::start(&[]), format_expiry_time(600_000));
    fill_keys(&shop, "sku:", 5000, &["PXAT", &expiry_time]);
    fill_keys(&shop, "session:", 100, &["PXAT", &expiry_time]);
    fill_keys(&shop, "sku:lock:", 20, &["PXAT", &expiry_time]);
    fill_keys(&shop, "sku:views:", 20, &["PXAT", &expiry_time]);
    let _traffic = Traffic::start(&shop, 3000, || format!("sku:{}", fastrand::u32(..5000)));
    let rules = "[remedy.shop.spread]\nmatch = ['sku:*']\n[[prefix]]\npattern = 'sku:views:*'\nrole = 'counter'";
    let daemon = Daemon::start(&format_settings(&shop, "enforce", rules));
    wait_for_remedy(&daemon, "spread", "done");
    assert!(get_ttls(&shop, "sku:", 5000).iter().filter(|ttl| **ttl > 660_000).count() > 4000);
    assert!(get_ttls(&shop, "session:", 100).iter().all(|ttl| *ttl <= 600_000));
    assert!(get_ttls(&shop, "sku:lock:", 20).iter().all(|ttl| *ttl <= 600_000));
    assert!(get_ttls(&shop, "sku:views:", 20).iter().all(|ttl| *ttl <= 600_000));
    let is_alerting = |incident: &Value| incident["severity"] != "watch" && incident["kind"] != "expiry_forecast";
    assert!(
        !daemon.get_incidents().iter().any(|incident| is_alerting(incident) && incident["extra_reads"].is_number())
    );
}

/// Starts traffic on `page:0` and `lock:0` and a daemon, and waits until the daemon ranks both as hot.
fn start_with_hot_keys(shop: &Redis, rule: &str) -> (Daemon, Traffic) {
    ["page:", "lock:"].into_iter().for_each(|prefix| fill_keys(shop, prefix, 2, &["EX", "600"]));
    let traffic = Traffic::start(shop, 500, || fastrand::choice(["page:0", "lock:0"]).unwrap().to_owned());
    let daemon = Daemon::start(&format_settings(shop, "enforce", rule));
    wait_until("a capture", || daemon.get_json("reads?cache=shop")["ranked"].get(1).map(drop));
    (daemon, traffic)
}

#[test]
fn listed_hot_key_is_extended_once_even_across_a_restart() {
    let shop = Redis::start(&[]);
    let (mut daemon, _traffic) =
        start_with_hot_keys(&shop, "[[remedy.shop.keep_alive]]\nmatch = ['page:*']\nstaleness = '12s'");
    // One expiry in a thousand falls on the key's marker millisecond by chance. Offset by 500 ms to avoid it.
    let marker_millis = cachewarden::model::stable_hash(b"page:0") % 1000;
    let expiry_millis = format_expiry_time(15_000).parse::<u64>().unwrap() / 1000 * 1000 + marker_millis + 500;
    ["page:0", "page:1", "lock:0"].into_iter().for_each(|key| shop.call(&format!("PEXPIREAT {key} {expiry_millis}")));
    wait_for_remedy(&daemon, "extend", "done");
    daemon.restart();
    // KEYS is not a key lookup, so it makes no key hot.
    let list_keys = || shop.call::<Vec<String>>("KEYS *");
    wait_until("the other keys to expire", || {
        list_keys().iter().all(|key| key != "page:1" && key != "lock:0").then_some(())
    });
    assert!(list_keys().contains(&"page:0".to_owned()));
    let remaining_millis = expiry_millis + 12_000 - format_expiry_time(0).parse::<u64>().unwrap();
    std::thread::sleep(Duration::from_millis(remaining_millis + 10));
    assert_eq!(list_keys(), ["lock:1"]);
}

#[test]
fn listed_hot_key_is_pinned_for_a_period_and_restored_after_it() {
    let shop = Redis::start(&[]);
    let (daemon, _traffic) =
        start_with_hot_keys(&shop, "[[remedy.shop.keep_alive]]\nmatch = ['page:*']\npin = ['sale']");
    declare_sale(&daemon, 0.0, "2h");
    wait_for_remedy(&daemon, "pin", "done");
    let (page_ttls, lock_ttl) = (get_ttls(&shop, "page:", 2), get_ttls(&shop, "lock:", 1)[0]);
    assert!(page_ttls[0] > 7_200_000 && page_ttls[1] <= 600_000 && lock_ttl <= 600_000, "{page_ttls:?} {lock_ttl}");
    daemon.call_api("DELETE", "periods/sale", Value::Null);
    wait_for_remedy(&daemon, "restore", "done");
    assert!((400_000..=660_000).contains(&get_ttls(&shop, "page:", 1)[0]));
}

#[test]
fn keep_alive_pins_a_hot_lock_only_when_named() {
    let shop = Redis::start(&[]);
    let format_rule = |pattern| format!("[[remedy.shop.keep_alive]]\nmatch = ['{pattern}']\npin = ['sale']");
    let (daemon, _traffic) = start_with_hot_keys(&shop, &format_rule("*"));
    declare_sale(&daemon, 0.0, "2h");
    wait_for_remedy(&daemon, "pin", "done");
    wait_for_remedy(&daemon, "extend", "skipped");
    assert!(get_ttls(&shop, "page:", 1)[0] > 7_200_000 && get_ttls(&shop, "lock:", 1)[0] <= 600_000);
    daemon.reload(&format_settings(&shop, "enforce", &format_rule("lock:*")));
    wait_until("the lock to be pinned", || (get_ttls(&shop, "lock:", 1)[0] > 7_200_000).then_some(()));
}

#[test]
fn keep_alive_skips_a_hot_key_whose_prefix_has_a_protected_role() {
    let shop = Redis::start(&[]);
    let rules = "[[remedy.shop.keep_alive]]\nmatch = ['p*', 'lock:*']\npin = ['sale']\n\
                 [[prefix]]\npattern = 'page:*'\nrole = 'session'";
    let (daemon, _traffic) = start_with_hot_keys(&shop, rules);
    declare_sale(&daemon, 0.0, "2h");
    wait_for_remedy(&daemon, "pin", "done");
    wait_for_remedy(&daemon, "extend", "skipped");
    assert!(get_ttls(&shop, "page:", 1)[0] <= 600_000 && get_ttls(&shop, "lock:", 1)[0] > 7_200_000);
}

#[test]
fn restarted_daemon_restores_the_ttl_of_a_pinned_key_that_is_no_longer_hot() {
    let shop = Redis::start(&[]);
    fill_keys(&shop, "other:", 20_000, &[]);
    let (mut daemon, traffic) =
        start_with_hot_keys(&shop, "[[remedy.shop.keep_alive]]\nmatch = ['page:*']\npin = ['sale']");
    declare_sale(&daemon, 0.0, "2h");
    let db = rusqlite::Connection::open(daemon.resolve_path("state/cachewarden.db")).unwrap();
    let read_stored_pin = || db.query_row("SELECT body FROM pins", [], |row| row.get::<_, String>(0)).ok();
    assert!(!wait_until("the pin to be stored", read_stored_pin).contains("page"));
    drop(traffic);
    daemon.restart();
    assert!(get_ttls(&shop, "page:", 1)[0] > 7_200_000);
    daemon.call_api("DELETE", "periods/sale", Value::Null);
    wait_for_remedy(&daemon, "restore", "done");
    assert!((400_000..=660_000).contains(&get_ttls(&shop, "page:", 1)[0]));
    wait_until("the pin to be deleted", || read_stored_pin().is_none().then_some(()));
}

#[test]
fn pin_is_reverted_although_its_write_was_never_confirmed() {
    let (shop, replica) = start_replicated_pair();
    let (mut daemon, traffic) =
        start_with_hot_keys(&shop, "[[remedy.shop.keep_alive]]\nmatch = ['page:*']\npin = ['sale']");
    replica.process.send_signal(Signal::SIGSTOP);
    declare_sale(&daemon, 0.0, "2h");
    let db = rusqlite::Connection::open(daemon.resolve_path("state/cachewarden.db")).unwrap();
    wait_until("the pin to be stored", || db.query_row("SELECT 1 FROM pins", [], |_| Ok(())).ok());
    wait_until("the pin to be written", || (get_ttls(&shop, "page:", 1)[0] > 7_200_000).then_some(()));
    assert!(!daemon.get_metrics().contains("outcome=\"done\",remedy=\"pin\""));
    drop(traffic);
    daemon.restart();
    replica.process.send_signal(Signal::SIGCONT);
    daemon.call_api("DELETE", "periods/sale", Value::Null);
    wait_for_remedy(&daemon, "restore", "done");
    assert!((400_000..=660_000).contains(&get_ttls(&shop, "page:", 1)[0]));
}

#[test]
fn readiness_reports_risks_and_its_commands_fix_them() {
    let shop = Redis::start(&["--maxmemory", "100mb"]);
    fill_keys(&shop, "it's;sku:", 3000, &["PXAT", &format_expiry_time(3_000_000)]);
    let (daemon, _traffic) = start_with_hot_keys(&shop, "");
    shop.call::<()>("PERSIST lock:0");
    shop.call::<()>(&format!("CONFIG SET maxmemory {:.0}", shop.get_stat("used_memory") / 0.85));
    declare_sale(&daemon, 1800.0, "2h");
    daemon.wait_for_metric("cachewarden_cpu_ratio", "", |_| true);
    assert!(expect_exit(2, &mut daemon.build_command(&["readiness", "sail"])).contains("expected sale"));

    let report = expect_exit(1, &mut daemon.build_command(&["readiness", "sale"]));
    eprintln!("{report}");
    assert!(report.contains("* expire within a minute") && report.contains("page:0 takes"), "{report}");
    let commands: Vec<_> = report.lines().filter_map(|line| line.trim().strip_prefix("$ ")).collect();
    assert_eq!(commands.len(), 3, "{report}");
    for command in commands {
        let binary = env!("CARGO_BIN_EXE_cachewarden");
        let command = command
            .strip_prefix("cachewarden")
            .map_or(command.to_owned(), |suffix| format!("'{binary}'{suffix} --apply --state-dir state"));
        let mut shell = std::process::Command::new("sh");
        expect_exit(0, shell.args(["-c", &command]).env("CACHEWARDEN_TOKEN", TOKEN).current_dir(&daemon.directory));
    }
    expect_exit(0, &mut daemon.build_command(&["readiness", "sale"]));
}
