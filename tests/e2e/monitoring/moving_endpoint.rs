//! An address that moves to another server, as a DNS name or a Kubernetes Service does in a failover.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};

use crate::remedy::traffic::Traffic;
use crate::support::{Daemon, Redis, find_metric, wait_until};

/// A TCP relay. Open connections stay on their server when the target changes.
pub struct MovingEndpoint {
    pub url: String,
    target_port: Arc<AtomicU16>,
    connection_count: Arc<AtomicUsize>,
}

impl MovingEndpoint {
    pub fn start(target: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Self {
            url: format!("redis://{}", listener.local_addr().unwrap()),
            target_port: Arc::new(target.port.into()),
            connection_count: Arc::default(),
        };
        let (target_port, connection_count) = (endpoint.target_port.clone(), endpoint.connection_count.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target_port.load(SeqCst))) else { continue };
                connection_count.fetch_add(1, SeqCst);
                for (mut source, mut sink) in
                    [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
                {
                    std::thread::spawn(move || {
                        let _ = sink.set_nodelay(true).and_then(|()| std::io::copy(&mut source, &mut sink));
                        let _ = sink.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        endpoint
    }

    pub fn set_target(&self, target: &Redis) {
        self.target_port.store(target.port, SeqCst);
    }

    pub fn get_connection_count(&self) -> usize {
        self.connection_count.load(SeqCst)
    }
}

/// Returns a primary and its synchronized replica.
pub fn start_replicated_pair() -> (Redis, Redis) {
    let primary = Redis::start(&["--repl-diskless-sync-delay", "0"]);
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    wait_for_replication_field(&replica, "master_link_status:up");
    wait_for_replication_field(&primary, "state=online");
    (primary, replica)
}

/// Swaps the roles, and closes no client connection.
pub fn run_failover(primary: &Redis, replica: &Redis) {
    primary.call::<()>("FAILOVER");
    wait_for_replication_field(replica, "role:master");
    wait_for_replication_field(primary, "master_failover_state:no-failover");
}

fn wait_for_replication_field(redis: &Redis, field: &str) {
    wait_until(field, || redis.call::<String>("INFO replication").contains(field).then_some(()));
}

/// Returns the first exposition in which the node is `redis`.
fn wait_for_server(daemon: &Daemon, redis: &Redis) -> String {
    let label = format!("tcp_port=\"{}\"", redis.port);
    wait_until("the new primary", || Some(daemon.get_metrics()).filter(|metrics| metrics.contains(&label)))
}

fn start_reads(redis: &Redis) -> Traffic {
    Traffic::start(redis, 200, || "page:0".into())
}

#[test]
fn polling_follows_a_failover_and_keeps_its_baselines() {
    let (primary, replica) = start_replicated_pair();
    primary.call::<()>("SET page:0 html");
    let (endpoint, _traffic) = (MovingEndpoint::start(&primary), [&primary, &replica].map(start_reads));
    let daemon = Daemon::start(&format!("[[cache]]\nurl = '{}'", endpoint.url));
    daemon.wait_for_baseline();
    run_failover(&primary, &replica);
    // The address moves later than the role.
    daemon.wait_for_metric("redis_instance_info", "role=\"slave\"", |_| true);
    endpoint.set_target(&replica);
    let metrics = wait_for_server(&daemon, &replica);
    assert!(find_metric(&metrics, "cachewarden_signal_usual", "miss_ratio").is_some());
    daemon.wait_for_metric("cachewarden_hit_ratio", "", |ratio| ratio > 0.99);
    let incidents = daemon.get_incidents();
    assert!(incidents.iter().all(|incident| incident["severity"] == "watch"), "{incidents:?}");
}

#[test]
fn polling_follows_the_reads_when_the_old_server_remains_a_primary() {
    let (old_primary, new_primary) = (Redis::start(&[]), Redis::start(&[]));
    old_primary.call::<()>("SET page:0 html");
    let (endpoint, traffic) = (MovingEndpoint::start(&old_primary), start_reads(&old_primary));
    new_primary.call::<()>("RPUSH jobs a b");
    let key_checks = "[cache.key_checks]\nsingle_keys = ['jobs']\ninterval = '1h'";
    let daemon = Daemon::start(&format!("[[cache]]\nurl = '{}'\n{key_checks}", endpoint.url));
    daemon.wait_for_metric("redis_key_size", "jobs", |size| size == 0.0);
    let initial_hits = daemon.wait_for_metric("redis_keyspace_hits_total", "", |_| true);
    daemon.wait_for_metric("redis_keyspace_hits_total", "", |hits| hits > initial_hits + 1000.0);
    endpoint.set_target(&new_primary);
    drop(traffic);
    wait_for_server(&daemon, &new_primary);
    daemon.wait_for_metric("redis_key_size", "jobs", |size| size == 2.0);
}

#[test]
fn address_of_a_replica_keeps_its_connection() {
    let (_primary, replica) = start_replicated_pair();
    let endpoint = MovingEndpoint::start(&replica);
    let daemon = Daemon::start(&format!("capture = false\n[[cache]]\ndiscover = false\nurl = '{}'", endpoint.url));
    let uptime = daemon.wait_for_metric("redis_uptime_in_seconds", "", |_| true);
    daemon.wait_for_metric("redis_uptime_in_seconds", "", |seconds| seconds >= uptime + 5.0);
    // A loaded machine may cause a stale check.
    assert!(endpoint.get_connection_count() <= 2, "{}", endpoint.get_connection_count());
}
