//! The web UI with real multi-node caches: a Cluster, a Sentinel set, and more nodes than fit on one page.

use serde_json::Value;

use super::browser::Browser;
use super::keyspace::{assert_fits_viewport, open_view, read_rows, wait_for_rows};
use crate::fleet::sentinel::{start_daemon, start_sentinel_set};
use crate::support::{Cluster, Daemon, MockServer, Redis, wait_until};

const NODE_TABLE: &str = ".nodes";

fn format_address(redis: &Redis) -> String {
    format!("127.0.0.1:{}", redis.port)
}

/// Waits until the node table's row of `redis` contains each of `expected_cells`.
#[track_caller]
fn wait_for_node_row(browser: &Browser, redis: &Redis, expected_cells: &[&str]) {
    let address = format_address(redis);
    wait_for_rows(browser, NODE_TABLE, |rows| {
        let row = rows.iter().find(|row| row.contains(&address));
        row.is_some_and(|row| expected_cells.iter().all(|expected| row.iter().any(|cell| cell == expected)))
    });
}

fn get_selected_node(browser: &Browser) -> Value {
    browser.evaluate("document.querySelector('.nodes [aria-pressed=true]')?.textContent")
}

fn select_node(browser: &Browser, redis: &Redis) {
    let address = format_address(redis);
    browser.click(&address);
    wait_until("the node selection", || (get_selected_node(browser) == address).then_some(()));
}

#[test]
fn cluster_view_shows_each_shards_keys_and_a_failed_shard() {
    let (mut cluster, browser) = (Cluster::start(3, 0), Browser::start());
    // The hash tags map to slots 3300, 7365 and 15495: one on each shard.
    let prefixes = ["cart:*", "order:*", "invoice:*"];
    for ((node, prefix), tag) in cluster.nodes.iter().zip(prefixes).zip(["b", "c", "a"]) {
        (0..20)
            .for_each(|id| node.call::<()>(&format!("SET {} value", prefix.replace('*', &format!("{{{tag}}}{id}")))));
    }
    let seed_url = cluster.nodes[0].url();
    let daemon = Daemon::start(&format!("[[cache]]\nname = 'shop'\nurl = '{seed_url}'\nprefixes = {prefixes:?}"));
    open_view(&browser, &daemon, "");
    browser.wait_for_text("3 nodes");
    browser.click("shop");
    for (node, prefix) in cluster.nodes.iter().zip(prefixes) {
        wait_for_node_row(&browser, node, &["Up", "primary"]);
        select_node(&browser, node);
        wait_for_rows(&browser, ".prefixes", |rows| rows.len() == 1 && rows[0][0] == prefix);
    }

    cluster.nodes[1].process.kill();
    wait_for_node_row(&browser, &cluster.nodes[1], &["Down"]);
    assert_eq!(get_selected_node(&browser), format_address(&cluster.nodes[2]));
    let incident = daemon.wait_for_alert("slots_down");
    browser.wait_for_text("Slots not served");
    select_node(&browser, &cluster.nodes[1]);
    assert_fits_viewport(&browser, 360);
    open_view(&browser, &daemon, &format!("incidents/{}", incident["id"].as_str().unwrap()));
    browser.wait_for_text("Slots not served on shop");
    browser.wait_for_text(&format_address(&cluster.nodes[1]));
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn sentinel_view_shows_roles_and_follows_a_failover() {
    let (mut nodes, mock_server, browser) = (start_sentinel_set(1000), MockServer::start(), Browser::start());
    let daemon = start_daemon(&nodes, "main", &mock_server);
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "cache=\"main\"", |up| up == 5.0);
    open_view(&browser, &daemon, "caches/main");
    for (node, role) in nodes.iter().zip(["primary", "replica", "sentinel", "sentinel", "sentinel"]) {
        wait_for_node_row(&browser, node, &["Up", role]);
    }
    assert_eq!(read_rows(&browser, NODE_TABLE).len(), 5);
    assert_eq!(get_selected_node(&browser), format_address(&nodes[0]), "the primary is the default selection");
    select_node(&browser, &nodes[4]);
    browser.wait_for_text("A sentinel stores no keys");
    select_node(&browser, &nodes[1]);
    browser.wait_for_text("The curve is estimated only for a primary");

    nodes[0].process.kill();
    wait_for_node_row(&browser, &nodes[0], &["Down"]);
    wait_for_node_row(&browser, &nodes[1], &["Up", "primary"]);
    browser.wait_for_text("Failover");
    assert_eq!(get_selected_node(&browser), format_address(&nodes[1]));
    assert_fits_viewport(&browser, 360);
    assert_eq!(browser.take_console_errors(), [""; 0]);
}

#[test]
fn every_node_of_a_cache_with_over_fifty_nodes_is_reachable() {
    let (primary, browser) = (Redis::start(&["--repl-diskless-sync-delay", "1"]), Browser::start());
    let replica_options = ["--replicaof", "127.0.0.1", &primary.port.to_string(), "--hz", "2"];
    let mut replicas: Vec<Redis> = (0..51).map(|_| Redis::start(&replica_options)).collect();
    let urls: Vec<String> = replicas.iter().chain([&primary]).map(Redis::url).collect();
    let daemon =
        Daemon::start(&format!("capture = false\nkey_sample = false\n[[cache]]\nname = 'shop'\nurls = {urls:?}"));
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "cache=\"shop\"", |up| up == 52.0);
    open_view(&browser, &daemon, "");
    browser.wait_for_text("52 nodes");
    browser.click("shop");
    browser.wait_for_text("1 to 50 of 52");
    assert_eq!(get_selected_node(&browser), format_address(&primary), "the primary is the default selection");
    let first_page = read_rows(&browser, NODE_TABLE);
    browser.click("Next nodes");
    browser.wait_for_text("51 to 52 of 52");
    let second_page = read_rows(&browser, NODE_TABLE);
    let mut listed_urls: Vec<String> =
        first_page.iter().chain(&second_page).map(|row| format!("redis://{}", row[1])).collect();
    listed_urls.retain(|url| urls.contains(url));
    listed_urls.sort();
    listed_urls.dedup();
    assert_eq!((first_page.len(), second_page.len(), listed_urls.len()), (50, 2, 52));

    // A failed node moves from the second page to the first, and stays selected.
    let last_node = replicas.iter_mut().find(|replica| second_page[1].contains(&format_address(replica))).unwrap();
    select_node(&browser, last_node);
    browser.click("Previous nodes");
    last_node.process.kill();
    wait_for_node_row(&browser, last_node, &["Down"]);
    assert_eq!(get_selected_node(&browser), format_address(last_node));
    assert_fits_viewport(&browser, 360);
    assert_eq!(browser.take_console_errors(), [""; 0]);
}
