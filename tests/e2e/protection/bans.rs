//! Manual bans, and the outputs of the ban list.

use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use super::nginx::{Nginx, get_status, parse_status, send_raw_request};
use super::{format_settings, is_admitted, run_cli, try_cli};
use crate::support::{Daemon, Process, Redis, allocate_port, fetch_url, wait_until};

#[test]
fn manual_bans_apply_immediately_survive_sigkill_expire_and_are_audited() {
    let redis = Redis::start(&[]);
    let mut daemon = Daemon::start(&format_settings(&redis, "[protect]\nnever_ban = [\"203.0.113.9\"]"));
    run_cli(&daemon, "ban 203.0.113.0/24 2001:db8::1 192.0.2.1 --reason scraping");
    run_cli(&daemon, "ban 192.0.2.2 --for 1s");
    run_cli(&daemon, "unban 192.0.2.1");
    daemon.restart();
    wait_until("the short ban to expire", || is_admitted(&daemon, "192.0.2.2", "/").then_some(()));
    let visitors = ["::ffff:203.0.113.8", "2001:db8::ffff", "203.0.113.9", "192.0.2.1"];
    assert_eq!(visitors.map(|visitor| is_admitted(&daemon, visitor, "/")), [false, false, true, true]);
    assert!(run_cli(&daemon, "bans 203.0.113.8").contains("scraping"));
    wait_until("the audit entry", || run_cli(&daemon, "audit").contains("expired").then_some(()));

    for (command, status, expected_text) in [
        ("ban 203.0.113.9", 2, "never_ban"),
        ("ban 0.0.0.0/0", 2, "too wide"),
        ("ban example.com", 2, "not an address"),
        ("unban 203.0.113.8", 1, "lies in the banned range 203.0.113.0/24"),
    ] {
        let result = try_cli(&daemon, command);
        assert!(result.0 == status && result.1.contains(expected_text), "{result:?}");
    }
    let batch = json!([{"address": "192.0.2.5", "duration": "1h"}, {"address": "192.0.2", "duration": "1h"}]);
    assert_eq!(daemon.call_api("POST", "bans", batch).0, 400);
    assert_eq!(daemon.get_json("bans")["total"], 2);
}

#[tokio::test]
async fn gate_requires_an_address_and_lists_support_etags() {
    let (redis, http) = (Redis::start(&[]), reqwest::Client::builder().no_proxy().build().unwrap());
    let settings = format_settings(&redis, "");
    let daemon = tokio::task::spawn_blocking(move || Daemon::start(&settings)).await.unwrap();
    let send_get = async |path: &str, etag: &str| {
        http.get(format!("{}{path}", daemon.url)).header("If-None-Match", etag).send().await.unwrap()
    };
    assert_eq!(send_get("/gate", "").await.status(), 400);
    for (path, change, body) in [
        ("/bans.txt", "ban 192.0.2.1", "192.0.2.1\n"),
        ("/switches", "switch orders 5", r#"{"switches":{"orders":5}}"#),
    ] {
        let etag = send_get(path, "").await.headers()["etag"].to_str().unwrap().to_owned();
        assert_eq!(send_get(path, &etag).await.status(), 304);
        let long_poll = http.get(format!("{}/switches?wait=60s", daemon.url)).header("If-None-Match", &etag).send();
        let long_poll = tokio::spawn(long_poll);
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        run_cli(&daemon, change);
        assert_eq!(long_poll.await.unwrap().unwrap().status(), 200);
        assert_eq!(send_get(path, &etag).await.text().await.unwrap(), body);
    }
}

#[test]
fn nginx_and_haproxy_read_the_exported_files() {
    let redis = Redis::start(&[]);
    let settings = "[protect]\nnever_ban = [\"203.0.113.9\"]\n\
                    [protect.export]\nnginx_geo = \"bans.geo\"\nhaproxy_map = \"bans.map\"\nreload = [\"cp\", \"bans.map\", \"reloaded\"]";
    let daemon = Daemon::start(&format_settings(&redis, settings));
    run_cli(&daemon, "ban 203.0.113.0/24 2001:db8::1");
    wait_until("the reload", || {
        std::fs::read_to_string(daemon.resolve_path("reloaded")).ok().filter(|map| map.contains("2001:db8::/64"))
    });

    let nginx = Nginx::start(
        &daemon,
        "geo $banned { include bans.geo; }",
        "location / { if ($banned) { return 410; } return 200; }",
    );
    let port = allocate_port();
    let haproxy = format!(
        "defaults\n mode http\n timeout client 9s\nfrontend site\n bind 127.0.0.1:{port}\n \
         http-request return status 410 if {{ req.hdr_ip(X-Test-Peer),map_ip(bans.map) -m found }}\n http-request return status 200\n"
    );
    std::fs::write(daemon.resolve_path("haproxy.cfg"), haproxy).unwrap();
    let mut command = Command::new("haproxy");
    let _haproxy = Process::spawn(
        command.args(["-db", "-f", "haproxy.cfg"]).current_dir(&daemon.directory),
        &daemon.resolve_path("haproxy.log"),
    );
    wait_until("HAProxy to listen", || TcpStream::connect(("127.0.0.1", port)).ok());
    for (visitor, expected_status) in
        [("203.0.113.8", 410), ("2001:db8::2", 410), ("203.0.113.9", 200), ("192.0.2.1", 200)]
    {
        assert_eq!(
            [get_status(nginx.port, visitor, "/"), parse_status(&send_raw_request(port, visitor, "GET /", "\r\n"))],
            [expected_status; 2],
            "{visitor}"
        );
    }
}

#[test]
fn mirror_tracks_changes_and_is_rebuilt_after_its_redis_restarts() {
    let (redis, mut mirror) = (Redis::start(&[]), Redis::start(&[]));
    let daemon = Daemon::start(&format_settings(&redis, &format!("[protect.mirror]\nurl = \"{}\"", mirror.url())));
    let wait_for_mirror = |mirror: &Redis, address: &str| {
        let get_switch = || mirror.call::<Option<String>>("HGET cachewarden:switches banner");
        let is_current = || {
            mirror.call::<Vec<String>>("SMEMBERS cachewarden:bans") == [address]
                && get_switch().as_deref() == Some("\"sale\"")
        };
        wait_until("the mirror", || is_current().then_some(()));
    };
    for command in ["ban 192.0.2.1", "switch banner sale"] {
        run_cli(&daemon, command);
    }
    wait_for_mirror(&mirror, "192.0.2.1");
    for command in ["unban 192.0.2.1", "ban 192.0.2.2"] {
        run_cli(&daemon, command);
    }
    wait_for_mirror(&mirror, "192.0.2.2");
    mirror.restart();
    wait_for_mirror(&mirror, "192.0.2.2");
    assert!(mirror.call::<i64>("TTL cachewarden:bans") > 0);
    assert_eq!(redis.call::<u64>("DBSIZE"), 0);
    assert_eq!(fetch_url("GET", &format!("{}/bans.txt", daemon.url), &[], "").unwrap().1, "192.0.2.2\n");
}

#[test]
fn unban_removes_a_batch_and_reports_each_address_without_a_ban() {
    let redis = Redis::start(&[]);
    let mut daemon = Daemon::start(&format_settings(&redis, ""));
    let addresses = Vec::from_iter((0..200).map(|index| format!("192.0.2.{index}"))).join(" ");
    run_cli(&daemon, &format!("ban {addresses} 203.0.113.0/24 203.0.113.8 198.51.100.0/24 198.51.100.1"));
    let invalid_batch = json!({ "addresses": ["192.0.2.1", "192.0.2"] });
    assert_eq!(daemon.call_api("POST", "unbans", invalid_batch).0, 400);
    assert!(!is_admitted(&daemon, "192.0.2.1", "/"));

    let (status, output) = try_cli(&daemon, &format!("unban 192.0.2.250 {addresses} 203.0.113.9 --reason appeal"));
    assert!(status == 1 && output.contains("192.0.2.250 is not banned"), "{output}");
    assert!(output.contains("203.0.113.9 has no ban of its own"), "{output}");
    assert!(is_admitted(&daemon, "192.0.2.199", "/"));
    assert!(run_cli(&daemon, "audit appeal").contains("192.0.2.0 and 199 more"));
    assert_eq!(
        run_cli(&daemon, "unban 198.51.100.1 198.51.100.0/24 203.0.113.8"),
        "Unbanned 198.51.100.1.\nUnbanned 198.51.100.0/24.\n\
         Unbanned 203.0.113.8, but the ban on 203.0.113.0/24 still covers it.\n"
    );
    daemon.restart();
    assert_eq!(daemon.get_json("bans")["total"], 1);
}

#[test]
fn ban_search_counts_and_pages_across_reasons_and_ranges() {
    let redis = Redis::start(&[]);
    let daemon = Daemon::start(&format_settings(&redis, ""));
    let bans = [
        ("192.0.0.0/16", "Fraud list"),
        ("192.0.2.0/24", "scraping"),
        ("192.0.2.1", "Fraud list"),
        ("192.0.2.255", "scraping"),
        ("192.0.3.0", "Fraud list"),
        ("2001:db8::/64", "feed"),
    ];
    // The second batch replaces the first, and its bans have the same `since`, so they are sorted by address.
    for batch in [bans.map(|(address, _)| (address, "replaced")), bans] {
        let body = batch.map(|(address, reason)| json!({ "address": address, "reason": reason, "duration": "1h" }));
        assert_eq!(daemon.call_api("POST", "bans", json!(body)).0, 200);
    }
    for (query, expected_total, expected_indexes) in [
        ("offset=1&limit=3", 6, vec![1, 2, 3]),
        ("limit=0", 6, vec![]),
        ("search=LIST+fraud&offset=1&limit=1", 3, vec![2]),
        ("search=replaced", 0, vec![]),
        ("search=fraud+0.2.", 1, vec![2]),
        ("search=192.0.2&offset=2", 3, vec![3]),
        ("search=feed+DB8", 1, vec![5]),
        ("search=192.0.2.1", 3, vec![0, 1, 2]),
        ("search=192.0.2.0/24", 4, vec![0, 1, 2, 3]),
        ("search=2001:db8::7", 1, vec![5]),
        ("search=scraping&automatic=true", 0, vec![]),
        ("search=scraping&enforced=true", 2, vec![1, 3]),
    ] {
        let response = daemon.get_json(&format!("bans?{query}"));
        let find_index = |ban: &serde_json::Value| bans.iter().position(|(address, _)| ban["address"] == *address);
        let indexes: Vec<_> = response["bans"].as_array().unwrap().iter().map(|ban| find_index(ban).unwrap()).collect();
        assert_eq!((response["total"].as_u64().unwrap(), indexes), (expected_total, expected_indexes), "{query}");
    }
}
