use std::collections::hash_map::{Entry, HashMap};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cachewarden::demo::Shop;

use super::{get_alerted_ids, wait_for_notification, wait_for_polls};
use crate::support::{Cluster, Daemon, MockServer, allocate_port, find_metric, wait_until};

const KEY_COUNT: u32 = 1500;

/// A cache-aside application that follows redirections. Each round also reads `absent_reads` absent keys, and one key
/// `hot_key_reads` times.
#[derive(Default)]
struct Application {
    absent_reads: AtomicUsize,
    hot_key_reads: AtomicUsize,
}

struct Router {
    seed_port: u16,
    connections: HashMap<u16, redis::Connection>,
}

impl Router {
    fn send_command(&mut self, command: &redis::Cmd) -> Option<redis::Value> {
        let (mut port, mut asking) = (self.seed_port, false);
        for _ in 0..3 {
            let connection = match self.connections.entry(port) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(redis::Client::open(("127.0.0.1", port)).ok()?.get_connection().ok()?)
                }
            };
            let result = if asking { redis::cmd("ASKING").exec(connection) } else { Ok(()) }
                .and_then(|()| command.query(connection));
            let Err(error) = result else { return result.ok() };
            let Some((address, _)) = error.redirect_node() else {
                self.connections.remove(&port);
                return None;
            };
            (port, asking) = (address.rsplit(':').next()?.parse().ok()?, error.code() == Some("ASK"));
        }
        None
    }

    fn store_item(&mut self, id: u32) {
        self.send_command(
            redis::cmd("SET").arg(format!("item:{id}")).arg(Shop::ROW).arg("EX").arg(fastrand::u32(7200..20_000)),
        );
    }
}

/// Runs until the last handle is dropped. Its seed is the last node, which no test stops.
fn start_application(cluster: &Cluster) -> Arc<Application> {
    let mut router = Router { seed_port: cluster.nodes.last().unwrap().port, connections: HashMap::new() };
    (0..KEY_COUNT).for_each(|id| router.store_item(id));
    let application = Arc::new(Application::default());
    let handle = Arc::downgrade(&application);
    std::thread::spawn(move || {
        while let Some(application) = handle.upgrade() {
            for id in std::iter::repeat_with(|| fastrand::u32(..KEY_COUNT)).take(9) {
                if router.send_command(redis::cmd("GET").arg(format!("item:{id}"))) == Some(redis::Value::Nil) {
                    router.store_item(id);
                }
            }
            for _ in 0..application.absent_reads.load(Ordering::Relaxed) {
                router.send_command(redis::cmd("GET").arg(format!("item:{}", fastrand::u32(KEY_COUNT..))));
            }
            if let hot_key_reads @ 1.. = application.hot_key_reads.load(Ordering::Relaxed) {
                router.send_command(redis::cmd("MGET").arg(vec!["item:7"; hot_key_reads]));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
    application
}

/// The first seed is unreachable, and the second is a single node of the cluster.
fn start_daemon(cluster: &Cluster, mock_server: &MockServer) -> Daemon {
    let seeds = format!("\"127.0.0.1:{}\", \"localhost:{}\"", allocate_port(), cluster.nodes[1].port);
    let daemon = Daemon::start(&format!(
        "[[cache]]\nname = \"shop\"\nurls = [{seeds}]\n[[webhook]]\nurl = \"{}\"",
        mock_server.url
    ));
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == cluster.nodes.len() as f64);
    daemon
}

fn run_cluster_command(arguments: &str) {
    let output =
        Command::new("redis-cli").arg("--cluster").args(arguments.split(' ')).arg("--cluster-yes").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
fn killed_primary_is_one_incident_across_failover_and_daemon_restart() {
    let (mut cluster, mock_server) = (Cluster::start(3, 1), MockServer::start());
    let (_application, mut daemon) = (start_application(&cluster), start_daemon(&cluster, &mock_server));
    daemon.wait_for_baseline();
    daemon.wait_for_metric("cachewarden_cache_keys", "", |keys| keys == f64::from(KEY_COUNT));

    cluster.nodes[0].process.kill();
    // A `down` that has not been sent by the time of the promotion is replaced by the `failover`.
    let failover = wait_for_notification(&mock_server, "failover");
    assert!(
        failover["summary"].as_str().unwrap().contains(&format!("in place of 127.0.0.1:{}", cluster.nodes[0].port)),
        "{failover}"
    );
    wait_for_polls(&daemon, cluster.nodes[1].port, 12.0);
    daemon.restart();
    wait_for_polls(&daemon, cluster.nodes[1].port, 3.0);

    cluster.nodes[0].restart();
    mock_server.wait_for_message(|message| message["event"] == "resolved");
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}

#[test]
fn resharding_does_not_alert_and_cross_shard_flood_alerts_once() {
    let (cluster, mock_server) = (Cluster::start(3, 1), MockServer::start());
    let (application, daemon) = (start_application(&cluster), start_daemon(&cluster, &mock_server));
    daemon.wait_for_baseline();

    let (new_node, first_port) = (Cluster::start_node(), cluster.nodes[0].port);
    run_cluster_command(&format!("add-node 127.0.0.1:{} 127.0.0.1:{first_port}", new_node.port));
    daemon.wait_for_metric("cachewarden_cache_nodes_up", "", |up| up == 7.0);
    let [source_id, target_id] = [0, 1].map(|node| cluster.nodes[node].call::<String>("CLUSTER MYID"));
    wait_until("the new node to report cluster_state:ok", || {
        new_node.call::<String>("CLUSTER INFO").contains("cluster_state:ok").then_some(())
    });
    run_cluster_command(&format!(
        "reshard 127.0.0.1:{first_port} --cluster-from {source_id} --cluster-to {target_id} --cluster-slots 1500"
    ));
    run_cluster_command(&format!("del-node 127.0.0.1:{first_port} {}", new_node.call::<String>("CLUSTER MYID")));
    daemon.wait_for_metric("cachewarden_cache_nodes", "", |nodes| nodes == 6.0);
    wait_for_polls(&daemon, first_port, 3.0);
    assert_eq!(mock_server.get_messages(), [] as [serde_json::Value; 0]);

    application.absent_reads.store(9, Ordering::Relaxed);
    assert_eq!(wait_for_notification(&mock_server, "penetration")["culprits"][0]["name"], "item:*");
    wait_until("all three shards", || {
        (daemon.wait_for_alert("penetration")["nodes"].as_array()?.len() == 3).then_some(())
    });
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());

    application.absent_reads.store(0, Ordering::Relaxed);
    application.hot_key_reads.store(200, Ordering::Relaxed);
    let is_hot =
        |incident: &serde_json::Value| incident["kind"] == "hot_shard" && incident["culprits"][0]["name"] == "item:7";
    wait_until("the hot shard", || daemon.get_incidents().into_iter().find(is_hot));
}

#[test]
fn losing_one_primary_unserves_slots_and_losing_two_loses_quorum() {
    let (mut cluster, mock_server) = (Cluster::start(3, 0), MockServer::start());
    let daemon = start_daemon(&cluster, &mock_server);
    cluster.nodes[0].process.kill();
    assert!(
        wait_for_notification(&mock_server, "slots_down")["summary"]
            .as_str()
            .unwrap()
            .starts_with("5,461 of the 16,384 slots")
    );
    daemon.wait_for_metric("redis_cluster_state", "", |state| state == 0.0);
    assert_eq!(find_metric(&daemon.get_metrics(), "redis_cluster_slots_fail", ""), Some(5461.0));
    cluster.nodes[1].process.kill();
    wait_for_notification(&mock_server, "quorum_lost");
    assert_eq!(get_alerted_ids(&mock_server).len(), 1, "{:#?}", mock_server.get_messages());
}

#[test]
fn port_mapped_cluster_is_monitored_through_its_seeds_without_a_page() {
    let (mut cluster, mock_server) = (Cluster::start(3, 0), MockServer::start());
    let announced_ports = [(); 3].map(|()| allocate_port());
    for (node, port) in cluster.nodes.iter().zip(announced_ports) {
        node.call::<()>(&format!("CONFIG SET cluster-announce-port {port}"));
    }
    wait_until("the announced ports to propagate", || {
        let has_all_ports = |reply: String| announced_ports.iter().all(|port| reply.contains(&format!(":{port}@")));
        cluster.nodes.iter().all(|node| has_all_ports(node.call("CLUSTER NODES"))).then_some(())
    });
    let seeds = [cluster.nodes[0].url(), cluster.nodes[1].url()];
    let daemon = Daemon::start(&format!("[[cache]]\nurls = {seeds:?}\n[[webhook]]\nurl = \"{}\"", mock_server.url));
    let incident = wait_until("an incident", || daemon.get_incidents().pop());
    assert_eq!(incident["nodes"], serde_json::json!([format!("127.0.0.1:{}", announced_ports[2])]));
    assert!(incident["summary"].as_str().unwrap().contains("the cluster reports it healthy"), "{incident}");
    wait_for_polls(&daemon, cluster.nodes[1].port, 6.0);
    assert_eq!(find_metric(&daemon.get_metrics(), "cachewarden_cache_nodes_up", ""), Some(2.0));
    assert_eq!(mock_server.get_messages(), [] as [serde_json::Value; 0]);

    cluster.nodes[2].process.kill();
    mock_server.wait_for_message(|message| message["incident"]["severity"] == "critical");
}

#[test]
fn refused_cluster_nodes_is_sent_once_and_logged_with_its_grant() {
    let node = Cluster::start_node();
    node.call::<()>("ACL SETUSER metrics on >sesame allkeys allchannels -@all +info +cluster|info");
    let daemon = Daemon::start(&format!("[[cache]]\nurl = \"{}\"", node.url().replace("//", "//metrics:sesame@")));
    wait_until("the log message", || daemon.read_log().contains("grant `+cluster|nodes`").then_some(()));
    wait_for_polls(&daemon, node.port, 2.0);
    let denial_count = node.get_stat("errorstat_NOPERM");
    wait_for_polls(&daemon, node.port, 4.0);
    assert_eq!(node.get_stat("errorstat_NOPERM"), denial_count);
    assert_eq!(daemon.read_log().matches("node discovery failed").count(), 1);
    assert_eq!(daemon.get_incidents(), [] as [serde_json::Value; 0]);
}
