//! A fleet under light traffic, and a daemon with existing state. Every count is a multiple of the scale.

use std::fmt::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tempfile::TempDir;

use crate::http_client::HttpClient;
use crate::support::{Daemon, MockServer, Redis, wait_until};
use crate::{files, state};

/// Each server simulates this many nodes, one per loopback address.
const NODES_PER_SERVER: usize = 10;
/// The daemon has no miss-ratio curve for a small node without a limit, and discards one if the limit changes.
pub const MAX_MEMORY_BYTES: u32 = 1 << 30;
const KEY_COUNT: u32 = 500;
/// A one-node cache that stays up.
pub const CACHE_NAME: &str = "cache-0";
const PROTECTION_SETTINGS: &str = "[[access_log]]\npath = 'access.log'\ncache = 'cache-0'\n\
    [[protect.whitelist]]\nname = 'products'\nroute = '/product/{id}'\nids = 'api'\ncache = 'cache-0'\n\
    [[protect.whitelist]]\nname = 'orders'\nroute = '/order/{id}'\nsecret = 'only-for-the-benchmark'\ncache = 'cache-0'\n";

pub struct Fixture {
    pub scale: usize,
    pub daemon: Daemon,
    pub settings: String,
    pub mock_server: MockServer,
    /// The address of [`CACHE_NAME`]'s node.
    pub node: String,
    pub wide_nodes: Vec<String>,
    /// Servers that the delivery benchmark stops: that of one cache, and those of a fifth of all caches.
    pub outage_groups: [Vec<Redis>; 2],
    _other_servers: Vec<Redis>,
    _stop_traffic: mpsc::Sender<()>,
}

impl Fixture {
    /// A tenth of the nodes form the cache `wide`, and each of the others is a cache.
    pub fn start(scale: usize) -> Self {
        let hosts: Vec<String> = (1..=NODES_PER_SERVER).map(|number| format!("127.0.0.{number}")).collect();
        let max_memory = MAX_MEMORY_BYTES.to_string();
        let options: Vec<&str> =
            ["--hz", "1", "--maxmemory", &max_memory, "--maxmemory-policy", "allkeys-lru", "--bind"]
                .into_iter()
                .chain(hosts.iter().map(String::as_str))
                .collect();
        let mut servers: Vec<Redis> = (0..10 * scale).map(|_| Redis::start(&options)).collect();
        let nodes: Vec<String> =
            servers.iter().flat_map(|server| hosts.iter().map(|host| format!("{host}:{}", server.port))).collect();
        let (wide, single) = nodes.split_at(NODES_PER_SERVER * scale);
        let (standalone, mock_server) = (Redis::start(&[]), MockServer::start());
        let mut settings = format!(
            "timezone = 'Europe/Berlin'\n[[webhook]]\nurl = '{}'\n{PROTECTION_SETTINGS}\
             [[cache]]\nname = 'wide'\nurls = {wide:?}\n[[cache]]\nname = 'lone'\nurl = '{}'\n",
            mock_server.url,
            standalone.url()
        );
        settings += &files::format_caches(single.iter().cloned());
        for number in 0..2 * scale {
            let day = format!("2026-{:02}-{:02}", 1 + number % 12, 1 + number);
            let times = format!("start = '{day} 03:00'\nend = '{day} 03:10'\nrepeat = 'yearly'");
            writeln!(settings, "[[period]]\nname = 'yearly-{number}'\n{times}").unwrap();
        }
        let _stop_traffic = start_traffic(&servers);
        let daemon = Daemon::start_in(
            create_populated_directory(&settings, scale),
            &settings,
            &["--reload-socket", "reload.sock"],
        );
        let outage_groups = [vec![standalone], servers.split_off(8 * scale)];
        Self {
            scale,
            daemon,
            settings,
            mock_server,
            node: single[0].clone(),
            wide_nodes: wide.to_vec(),
            outage_groups,
            _other_servers: servers,
            _stop_traffic,
        }
    }

    pub fn connect_client(&self) -> HttpClient {
        HttpClient::connect(&self.daemon.url)
    }

    /// The ids of the open incidents of caches that are down.
    pub fn get_outage_ids(&self) -> Vec<String> {
        let incidents = self.daemon.get_incidents();
        let open = incidents.iter().filter(|incident| incident["resolved_at"].is_null() && incident["kind"] == "down");
        open.map(|incident| incident["id"].as_str().unwrap().to_owned()).collect()
    }
}

/// Fills each server, then reads 40 keys per second from it until the sender is dropped. About 2% of reads miss.
fn start_traffic(servers: &[Redis]) -> mpsc::Sender<()> {
    let mut clients: Vec<_> = servers.iter().map(Redis::connect).collect();
    let mut pipeline = redis::pipe();
    for id in 0..KEY_COUNT {
        pipeline.set_ex(files::format_key(id), "x".repeat(fastrand::usize(50..400)), fastrand::u64(7200..20_000));
    }
    clients.iter_mut().for_each(|client| pipeline.exec(client).unwrap());
    let (stop_sender, stop_receiver) = mpsc::channel();
    std::thread::spawn(move || {
        while stop_receiver.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
            let mut reads = redis::pipe();
            (0..20).for_each(|_| _ = reads.get(files::format_key(fastrand::u32(..KEY_COUNT + 10))));
            clients.retain_mut(|client| reads.exec(client).is_ok());
        }
    });
    stop_sender
}

/// Returns a directory with the recording of a first run, and that run's state plus synthetic history.
fn create_populated_directory(settings: &str, scale: usize) -> TempDir {
    let mut first_daemon = Daemon::start_in(TempDir::new().unwrap(), settings, &["--record", "recording"]);
    wait_until("baselines", || {
        std::thread::sleep(Duration::from_secs(1));
        let (_, overview) = first_daemon.call_api("GET", &format!("caches?cache={CACHE_NAME}"), ().into());
        overview["caches"][0]["nodes"][0]["signals"]["miss_ratio"]["usual"].as_f64()
    });
    first_daemon.stop();
    let directory = TempDir::new().unwrap();
    for name in ["state", "recording"] {
        std::fs::rename(first_daemon.resolve_path(name), directory.path().join(name)).unwrap();
    }
    std::fs::write(directory.path().join("access.log"), "").unwrap();
    state::add_history(&directory.path().join("state"), scale);
    directory
}
