use cachewarden::demo::Shop;

use super::{get_alerted_ids, wait_for_notification, wait_for_polls};
use crate::support::{Daemon, MockServer, Redis, wait_until};

const DATA_NODE_OPTIONS: [&str; 6] =
    ["--requirepass", "data-secret", "--masterauth", "data-secret", "--repl-diskless-sync-delay", "0"];

fn call_with_password(node: &Redis, password: &str, command: &str) -> redis::Value {
    let (mut connection, tokens) = (node.connect(), command.split(' ').collect::<Vec<_>>());
    redis::cmd("AUTH").arg(password).exec(&mut connection).unwrap();
    redis::cmd(tokens[0]).arg(&tokens[1..]).query(&mut connection).unwrap()
}

/// Starts a primary, its replica, and three sentinels with a separate password.
pub fn start_sentinel_set(down_after_milliseconds: u32) -> Vec<Redis> {
    let primary = Redis::start(&DATA_NODE_OPTIONS);
    let replica =
        Redis::start(&[&DATA_NODE_OPTIONS[..], &["--replicaof", "127.0.0.1", &primary.port.to_string()]].concat());
    wait_until("the replica", || {
        format!("{:?}", call_with_password(&replica, "data-secret", "INFO"))
            .contains("master_link_status:up")
            .then_some(())
    });
    let sentinels = [(); 3].map(|()| Redis::start(&["--requirepass", "sentinel-secret", "--sentinel"]));
    for sentinel in &sentinels {
        call_with_password(sentinel, "sentinel-secret", &format!("SENTINEL MONITOR main 127.0.0.1 {} 2", primary.port));
        call_with_password(
            sentinel,
            "sentinel-secret",
            &format!(
                "SENTINEL SET main auth-pass data-secret down-after-milliseconds {down_after_milliseconds} failover-timeout 6000"
            ),
        );
    }
    for sentinel in &sentinels {
        wait_until("the sentinels to discover each other", || {
            format!("{:?}", call_with_password(sentinel, "sentinel-secret", "INFO"))
                .contains("slaves=1,sentinels=3")
                .then_some(())
        });
    }
    [primary, replica].into_iter().chain(sentinels).collect()
}

pub fn start_daemon(nodes: &[Redis], master: &str, mock_server: &MockServer) -> Daemon {
    let seeds = format!("\"localhost:{}\", \"localhost:{}\"", nodes[2].port, nodes[3].port);
    let credentials = "password = \"data-secret\"\nsentinel_password = \"sentinel-secret\"";
    Daemon::start(&format!(
        "[[cache]]\nurls = [{seeds}]\nsentinel_master = \"{master}\"\n{credentials}\n[[webhook]]\nurl = \"{}\"",
        mock_server.url
    ))
}

#[test]
fn failover_is_one_incident_and_promoted_replica_inherits_baselines() {
    // The outage pages before the sentinels act.
    let (mut nodes, mock_server) = (start_sentinel_set(10_000), MockServer::start());
    let format_url = |node: &Redis| format!("redis://:data-secret@127.0.0.1:{}", node.port);
    let (shop, daemon) = (Shop::start(&format_url(&nodes[0])).unwrap(), start_daemon(&nodes, "main", &mock_server));
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "cache=\"main\"", |up| up == 5.0);
    daemon.wait_for_baseline();

    drop(shop);
    nodes[0].process.kill();
    assert_eq!(
        wait_for_notification(&mock_server, "down")["id"],
        wait_for_notification(&mock_server, "failover")["id"]
    );
    let _shop = Shop::start(&format_url(&nodes[1])).unwrap();
    let reads_labels = format!(":{}\",signal=\"reads\"", nodes[1].port);
    assert!(daemon.wait_for_metric("cachewarden_signal_usual", &reads_labels, |_| true) > 100.0);
    nodes[0].restart();
    mock_server.wait_for_message(|message| message["event"] == "resolved");
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}

#[test]
fn reads_that_do_not_follow_a_failover_continue_its_incident() {
    let (mut nodes, mock_server) = (start_sentinel_set(1000), MockServer::start());
    let shop = Shop::start(&format!("redis://:data-secret@127.0.0.1:{}", nodes[0].port)).unwrap();
    let daemon = start_daemon(&nodes, "main", &mock_server);
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "cache=\"main\"", |up| up == 5.0);
    daemon.wait_for_baseline();

    drop(shop);
    nodes[0].process.kill();
    assert_eq!(
        wait_for_notification(&mock_server, "failover")["id"],
        wait_for_notification(&mock_server, "traffic_loss")["id"]
    );
    // The replaced primary is still down, and must not open a second incident.
    wait_for_polls(&daemon, nodes[1].port, 12.0);
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}

#[test]
fn losing_two_of_three_sentinels_loses_quorum() {
    let (mut nodes, mock_server) = (start_sentinel_set(3000), MockServer::start());
    let (daemon, misconfigured_daemon) =
        (start_daemon(&nodes, "main", &mock_server), start_daemon(&nodes, "mian", &MockServer::start()));
    assert!(misconfigured_daemon.wait_for_alert("quorum_lost")["summary"].as_str().unwrap().contains("know no master"));
    daemon.wait_for_metric("redis_sentinel_master_ok_sentinels", "", |usable| usable == 3.0);

    nodes[2].process.kill();
    assert_eq!(wait_for_notification(&mock_server, "down")["severity"], "warning");
    nodes[3].process.kill();
    assert_eq!(
        wait_for_notification(&mock_server, "quorum_lost")["summary"],
        "A failover needs 2 votes, and only 1 can be had."
    );
    wait_for_polls(&daemon, nodes[0].port, 2.0);
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}

#[test]
fn promoting_a_replica_while_its_primary_is_up_reports_split_brain() {
    let (primary, mock_server) = (Redis::start(&["--repl-diskless-sync-delay", "0"]), MockServer::start());
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    let daemon = Daemon::start(&format!(
        "[[cache]]\nurls = [\"{}\", \"{}\"]\n[[webhook]]\nurl = \"{}\"",
        primary.url(),
        replica.url(),
        mock_server.url
    ));
    daemon.wait_for_metric("cachewarden_replication_link_up", "", |up| up == 1.0);
    replica.call::<()>("REPLICAOF NO ONE");
    assert_eq!(
        wait_for_notification(&mock_server, "failover")["id"],
        wait_for_notification(&mock_server, "split_brain")["id"]
    );
}

fn start_sentinel(primary: &Redis, quorum: u32) -> Redis {
    let sentinel = Redis::start(&["--sentinel"]);
    sentinel.call::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} {quorum}", primary.port));
    sentinel
}

#[test]
fn disagreeing_sentinels_are_one_split_brain_with_stable_members() {
    let primaries = [(); 3].map(|()| Redis::start(&[]));
    let sentinels = primaries.each_ref().map(|primary| start_sentinel(primary, 2));
    let seeds = sentinels.each_ref().map(Redis::url);
    let daemon = Daemon::start(&format!("[[cache]]\nurls = {seeds:?}\nsentinel_master = \"main\""));
    let incidents =
        wait_until("an incident", || Some(daemon.get_incidents()).filter(|incidents| !incidents.is_empty()));
    assert_eq!((incidents.len(), incidents[0]["kind"].as_str()), (1, Some("split_brain")), "{incidents:#?}");
    for (primary, sentinel) in primaries.iter().zip(&sentinels) {
        let claim = format!("127.0.0.1:{} (according to 127.0.0.1:{})", primary.port, sentinel.port);
        assert!(incidents[0]["summary"].as_str().unwrap().contains(&claim), "{incidents:#?}");
    }
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == 6.0);
    assert_eq!(daemon.read_log().matches("main: now ").count(), 1);
}

#[test]
fn moved_replica_advises_sentinel_reset_and_resolves_once_replaced() {
    let (primary, mock_server) = (Redis::start(&["--repl-diskless-sync-delay", "0"]), MockServer::start());
    let start_replica = || Redis::start(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    let old_replica = start_replica();
    wait_until("the replica", || (primary.get_stat("connected_slaves") == 1.0).then_some(()));
    let sentinel = start_sentinel(&primary, 1);
    sentinel.call::<()>("SENTINEL SET main down-after-milliseconds 3000");
    let daemon = Daemon::start(&format!(
        "[[cache]]\nurl = {:?}\nsentinel_master = \"main\"\n[[webhook]]\nurl = {:?}",
        sentinel.url(),
        mock_server.url
    ));
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == 3.0);

    drop(old_replica);
    let incident = wait_for_notification(&mock_server, "down");
    assert!(incident["advice"].as_str().unwrap().contains("SENTINEL RESET main"), "{incident}");
    let _new_replica = start_replica();
    mock_server.wait_for_message(|message| message["event"] == "resolved");
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == 3.0);
    wait_until("the log message", || daemon.read_log().contains("has been replaced").then_some(()));
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}
