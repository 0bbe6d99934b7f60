use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::Connection;

use super::{get_top_culprit, start_daemon};
use crate::support::{Daemon, MockServer, Redis, Signal, find_metric, wait_until};

const KEY_COUNT: u32 = 100_000;

fn format_key(id: u32) -> String {
    format!("a-rather-long-prefix-as-frameworks-make-them:and-then-some-more:{id}")
}

/// Starts a server with about 25 MB of keys and `maxmemory` at its current usage. Also returns the bytes per key.
fn start_full_cache(options: &[&str]) -> (Redis, f64) {
    let redis = Redis::start(&[&["--maxmemory-policy", "allkeys-lru"], options].concat());
    let mut pipeline = redis::pipe();
    for id in 0..KEY_COUNT {
        pipeline.cmd("SET").arg(format_key(id)).arg(&[b'v'; 100][..]).ignore();
    }
    pipeline.exec(&mut redis.connect()).unwrap();
    let used_bytes = redis.get_stat("used_memory");
    redis.call::<()>(&format!("CONFIG SET maxmemory {used_bytes}"));
    (redis, used_bytes / f64::from(KEY_COUNT))
}

fn read_while(redis: &Redis, mut should_continue: impl FnMut(usize) -> bool) {
    let (mut client, mut reads) = (redis.connect(), redis::pipe());
    for id in 0..200 {
        reads.cmd("GET").arg(format_key(id)).ignore();
    }
    (0..).take_while(|round| should_continue(round * 200)).for_each(|_| reads.exec(&mut client).unwrap());
}

/// The ids of the clients whose CLIENT LIST line contains `pattern`, in ascending order.
fn list_client_ids(client: &mut Connection, pattern: &str) -> Vec<u64> {
    let list: String = redis::cmd("CLIENT").arg("LIST").query(client).unwrap();
    let lines = list.lines().filter(|line| line.contains(pattern));
    lines.map(|line| line.split(['=', ' ']).nth(1).unwrap().parse().unwrap()).collect()
}

/// Suspends `daemon` while a client matches `pattern`, and calls `inject_fault`. Repeats until that returns true
/// during the burst.
fn suspend_during_burst(
    redis: &Redis,
    daemon: &Daemon,
    pattern: &str,
    mut inject_fault: impl FnMut(&mut Connection) -> bool,
) {
    let (mut client, mut reads) = (redis.connect(), redis::pipe());
    (0..3).for_each(|id| _ = reads.cmd("GET").arg(format_key(id)));
    wait_until("a burst", || {
        // A burst may be shorter than the interval of `wait_until`.
        (0..100).find(|_| {
            std::thread::sleep(Duration::from_millis(5));
            reads.exec(&mut client).unwrap();
            !list_client_ids(&mut client, pattern).is_empty()
        })?;
        daemon.process.send_signal(Signal::SIGSTOP);
        let is_suspended_in_burst = inject_fault(&mut client) && !list_client_ids(&mut client, pattern).is_empty();
        is_suspended_in_burst.then_some(()).or_else(|| {
            daemon.process.send_signal(Signal::SIGCONT);
            None
        })
    });
}

/// Sends 15 MB of reads of an absent key, and asserts that the burst ends and that at most 1 MB of keys is evicted.
fn assert_burst_is_bounded(redis: &Redis, bytes_per_key: f64, pattern: &str) {
    let (mut client, key) = (redis.connect(), "k".repeat(1000));
    let mut reads = redis::pipe();
    (0..20).for_each(|_| _ = reads.cmd("GET").arg(&key));
    for _ in 0..15_000_000 / (20 * key.len()) {
        reads.exec(&mut client).unwrap();
        // The planner sizes a burst for the previous traffic, and the socket buffers hold a few megabytes.
        std::thread::sleep(Duration::from_millis(2));
    }
    wait_until("the burst to end", || list_client_ids(&mut client, pattern).is_empty().then_some(()));
    let evicted_count = redis.get_stat("evicted_keys");
    assert!(evicted_count * bytes_per_key <= 1e6, "{evicted_count} keys were evicted");
}

#[test]
fn guarded_capture_is_bounded_if_either_guard_closes_while_the_daemon_is_suspended() {
    let (redis, bytes_per_key) = start_full_cache(&[]);
    redis.call::<()>("ACL SETUSER default -wait");
    for guard_index in 0..2 {
        // A resumed daemon would take the load for a large write, and stop capturing.
        let daemon = start_daemon(&redis, "");
        suspend_during_burst(&redis, &daemon, "flags=O", |client| {
            let guard_ids = list_client_ids(client, "flags=b");
            guard_ids.len() == 2
                && redis::cmd("CLIENT").arg("KILL").arg("ID").arg(guard_ids[guard_index]).query(client) == Ok(1)
        });
        assert_burst_is_bounded(&redis, bytes_per_key, "flags=O");
    }
}

#[test]
fn miss_event_burst_is_bounded_while_the_daemon_is_suspended() {
    let (redis, bytes_per_key) = start_full_cache(&["--notify-keyspace-events", "Em"]);
    redis.call::<()>("ACL SETUSER default -monitor resetchannels &__keyevent@*__:keymiss");
    let daemon = start_daemon(&redis, "");
    suspend_during_burst(&redis, &daemon, "flags=Pb", |_| true);
    assert_burst_is_bounded(&redis, bytes_per_key, "flags=P");
}

#[test]
fn daemon_suspended_during_capture_evicts_at_most_one_megabyte() {
    let (redis, bytes_per_key) = start_full_cache(&[]);
    let (daemon, is_suspended) = (start_daemon(&redis, ""), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            read_while(&redis, |_| {
                std::thread::sleep(Duration::from_millis(5));
                !is_suspended.load(Ordering::Relaxed)
            });
        });
        let mut client = redis.connect();
        let mut is_capturing =
            || redis::cmd("CLIENT").arg("LIST").query::<String>(&mut client).unwrap().contains("flags=O");
        wait_until("a capture", || {
            (0..200).find(|_| is_capturing())?;
            daemon.process.send_signal(Signal::SIGSTOP);
            is_capturing().then_some(()).or_else(|| {
                daemon.process.send_signal(Signal::SIGCONT);
                None
            })
        });
        is_suspended.store(true, Ordering::Relaxed);
    });
    read_while(&redis, |read_count| read_count < 400_000);
    assert!(
        redis.get_stat("evicted_keys") * bytes_per_key <= 1e6,
        "{} keys were evicted",
        redis.get_stat("evicted_keys")
    );

    // Control: the same load with an unguarded MONITOR evicts most keys.
    let mut unguarded_monitor = TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    unguarded_monitor.write_all(b"MONITOR\r\n").unwrap();
    read_while(&redis, |read_count| read_count < 400_000);
    assert!(redis.get_stat("evicted_keys") > 0.9 * f64::from(KEY_COUNT));
}

#[test]
fn probes_do_not_affect_the_hit_ratio_or_write() {
    let redis = Redis::start(&[]);
    (0..50).for_each(|id| redis.call::<()>(&format!("SET item:{id} row EX 9000")));
    let daemon = start_daemon(&redis, "");
    wait_until("the key sample", || {
        let exposition = daemon.get_metrics();
        assert_eq!(find_metric(&exposition, "cachewarden_hit_ratio", ""), None);
        assert_eq!(find_metric(&exposition, "cachewarden_reads_per_second", "").unwrap_or(0.0), 0.0);
        find_metric(&exposition, "redis_keyspace_hits_total", "").filter(|hits| *hits > 0.0)
    });
    let (mut client, initial_hits) =
        (redis.connect(), find_metric(&daemon.get_metrics(), "redis_keyspace_hits_total", ""));
    wait_until("further key samples", || {
        redis::cmd("GET").arg("absent").exec(&mut client).unwrap();
        let exposition = daemon.get_metrics();
        assert_eq!(find_metric(&exposition, "cachewarden_hit_ratio", "").unwrap_or(0.0), 0.0);
        (find_metric(&exposition, "redis_keyspace_hits_total", "") > initial_hits).then_some(())
    });
    assert_eq!(redis.get_stat("rdb_changes_since_last_save"), 50.0);
}

#[test]
fn outputs_contain_no_values_or_tokens() {
    const TOKEN: &str = "Zq8xK2mV9pLw4RtY7nBc";
    const VALUE: &str = "the-secret-value";
    let (redis, mock_server) = (Redis::start(&[]), MockServer::start());
    let (hot_key, mut client) = (format!("cart:{TOKEN}:items"), redis.connect());
    let mut daemon = start_daemon(&redis, &format!("[[webhook]]\nurl = \"{}\"", mock_server.url));
    let mut send_traffic = |with_hot_key: bool| {
        let mut commands = redis::pipe();
        for _ in 0..20 {
            let email_key = format!("feed:person{}@example.com", fastrand::u8(..));
            commands.cmd("GET").arg(&hot_key).cmd("SET").arg(&email_key).arg(VALUE).cmd("GET").arg(&email_key);
        }
        if with_hot_key {
            commands.cmd("SET").arg(&hot_key).arg(VALUE.repeat(1000))
        } else {
            commands.cmd("DEL").arg(&hot_key)
        }
        .exec(&mut client)
        .unwrap();
    };
    wait_until("the baseline", || {
        send_traffic(true);
        find_metric(&daemon.get_metrics(), "cachewarden_signal_usual", "miss_ratio")
    });
    let keys = daemon.get_json("keys").to_string();
    let alert = wait_until("the breakdown", || {
        send_traffic(false);
        mock_server.get_messages().into_iter().find(|message| message["incident"]["kind"] == "breakdown")
    });
    assert_eq!(get_top_culprit(&alert["incident"], "key"), Some("cart:*:items"));

    let mut all_output = keys + &daemon.get_metrics() + &serde_json::to_string(&mock_server.get_messages()).unwrap();
    daemon.stop();
    for file in daemon
        .resolve_path("state")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([daemon.resolve_path("daemon.log")])
    {
        all_output += &String::from_utf8_lossy(&std::fs::read(file).unwrap());
    }
    assert!(all_output.contains("feed:*"));
    for secret in [TOKEN, VALUE, "@example.com"] {
        assert!(!all_output.contains(secret), "{secret}");
    }
}

#[test]
fn capture_can_be_disabled() {
    let redis = Redis::start(&[]);
    let (_shop, daemon) =
        (cachewarden::demo::Shop::start(&redis.url()).unwrap(), start_daemon(&redis, "capture = false"));
    daemon.wait_for_metric("cachewarden_capture_skipped_info", "reason=\"off\"", |_| true);
    assert_eq!(redis.get_stat("cmdstat_monitor"), 0.0);
}

#[test]
fn oversized_key_name_disables_only_the_key_sample() {
    let redis = Redis::start(&[]);
    redis.call::<()>(&format!("SET {} value", "k".repeat(5 << 20)));
    let daemon = start_daemon(&redis, "");
    daemon.wait_for_metric("cachewarden_source_refused", "key_sample", |refused| refused == 1.0);
    let initial_polls = daemon.wait_for_metric("cachewarden_polls_total", "", |_| true);
    daemon.wait_for_metric("cachewarden_polls_total", "", |count| count >= initial_polls + 12.0);
    assert_eq!(daemon.wait_for_metric("cachewarden_poll_failures_total", "", |_| true), 1.0);
    assert!(daemon.read_log().contains("SCAN returned a reply of over 4 MiB"));
}
