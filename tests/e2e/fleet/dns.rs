//! `dns_sd`, with a hosts file that only the daemon sees in place of a headless service.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::get_alerted_ids;
use super::pod::{Container, get_binary_path};
use crate::support::{MockServer, allocate_port, fetch_url, wait_until};

/// Runs its arguments with the working directory's `hosts` as the only source of host names.
const LAUNCH_SCRIPT: &str = "echo 'hosts: files' > nsswitch.conf && mount --bind nsswitch.conf /etc/nsswitch.conf \
                             && mount --bind hosts /etc/hosts && RESOLV_MULTI=on exec \"$@\"";

#[test]
fn replaced_pod_is_followed_without_a_page_and_a_lost_primary_pages() {
    let (directory, webhook, port) = (TempDir::new().unwrap(), MockServer::start(), allocate_port());
    let start_pod = |host: u8, options: &str| {
        let arguments = format!(
            "--bind 127.0.0.{host} --port {port} --dbfilename {host}.rdb --repl-diskless-sync-delay 0 {options}"
        );
        Container::start(Command::new("redis-server").args(arguments.split_whitespace()).current_dir(&directory), port)
    };
    let write_records = |hosts: &[u8]| {
        let records: String = hosts.iter().map(|host| format!("127.0.0.{host} redis.test\n")).collect();
        std::fs::write(directory.path().join("hosts"), records).unwrap();
    };
    let replica_options = format!("--replicaof 127.0.0.11 {port}");
    let (primary, replica) = (start_pod(11, ""), start_pod(12, &replica_options));
    for pod in [&primary, &replica] {
        wait_until("Redis", || pod.read_log().contains("Ready to accept").then_some(()));
    }
    write_records(&[11, 12]);
    let settings = format!("[[cache]]\nname = 'shop'\nurl = 'redis.test:{port}'\ndns_sd = true");
    std::fs::write(directory.path().join("settings.toml"), settings).unwrap();
    let (http_port, mut command) = (allocate_port(), Command::new("unshare"));
    command.args(["--map-root-user", "--mount", "sh", "-c", LAUNCH_SCRIPT, "sh"]).arg(get_binary_path());
    command.args(["run", "--config=settings.toml", "--state-dir=state", "--webhook", &webhook.url]);
    let daemon =
        Container::start(command.arg(format!("--listen=127.0.0.1:{http_port}")).current_dir(&directory), http_port);
    let wait_for_up =
        |host: u8, expected| daemon.wait_for_value("redis_up", &format!("node=\"127.0.0.{host}:"), expected);
    wait_for_up(11, Some(1.0));
    wait_for_up(12, Some(1.0));

    // With the removal delay, the old address is down for longer than a `down` incident takes to page.
    drop(replica);
    let count_failures = || daemon.find_metric("cachewarden_poll_failures_total", "node=\"127.0.0.12:");
    wait_until("failed polls", || count_failures().filter(|count| *count >= 5.0));
    write_records(&[11, 13]);
    // A pod that is listed before its process starts is reported with its fault, but has no incident.
    let token = std::fs::read_to_string(directory.path().join("state/token")).unwrap();
    let (overview_url, authorization) = (format!("{}/api/v1/caches", daemon.url), format!("Bearer {}", token.trim()));
    wait_until("the pending pod's fault", || {
        let overview: Value =
            serde_json::from_str(&fetch_url("GET", &overview_url, &[("Authorization", &authorization)], "")?.1)
                .unwrap();
        let nodes = overview["caches"][0]["nodes"].as_array().unwrap();
        let pending_pod = nodes.iter().find(|node| node["address"] == format!("127.0.0.13:{port}"))?;
        (pending_pod["state"] == "down").then_some(())
    });
    let _new_replica = start_pod(13, &replica_options);
    wait_for_up(13, Some(1.0));
    wait_for_up(12, None);
    assert_eq!(get_alerted_ids(&webhook).len(), 0, "{:?}", webhook.get_messages());
    assert_eq!(daemon.find_metric("cachewarden_cache_nodes", ""), Some(2.0));

    write_records(&[]);
    wait_until("the failed lookup", || daemon.read_log().contains("DNS discovery failed").then_some(()));
    drop(primary);
    write_records(&[13]);
    let message = webhook.wait_for_message(|message| message["incident"]["kind"] == "down");
    assert_eq!(message["incident"]["nodes"][0], format!("127.0.0.11:{port}"));
}
