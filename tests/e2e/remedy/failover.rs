//! Remedies, the ban mirror and the client crate behind an address that moves.

use std::time::Duration;

use cachewarden_client::Client;

use super::{expect_exit, fill_keys, get_ttls, run_remedy};
use crate::monitoring::moving_endpoint::{MovingEndpoint, run_failover, start_replicated_pair};
use crate::support::{Daemon, Redis, Signal, wait_until};

#[test]
fn spread_completes_on_the_new_primary_after_a_failover() {
    const KEY_COUNT: u32 = 3000;
    let (primary, replica) = start_replicated_pair();
    fill_keys(&primary, "sku:", KEY_COUNT, &["EX", "1800"]);
    let endpoint = MovingEndpoint::start(&primary);
    let arguments = ["spread", &endpoint.url, "--match", "sku:*", "--base", "2h", "--rate", "2000", "--apply"];
    std::thread::scope(|scope| {
        let spread = scope.spawn(|| run_remedy(&arguments));
        wait_until("the first write", || (primary.get_stat("cmdstat_pexpireat") > 0.0).then_some(()));
        let connection_count = endpoint.get_connection_count();
        run_failover(&primary, &replica);
        // The address moves later than the role.
        let has_reconnected = || endpoint.get_connection_count() > connection_count || spread.is_finished();
        wait_until("a reconnection", || has_reconnected().then_some(()));
        endpoint.set_target(&replica);
    });
    assert!(get_ttls(&replica, "sku:", KEY_COUNT).iter().all(|ttl| *ttl > 3_600_000));
}

#[test]
fn ban_mirror_follows_a_failover() {
    let (primary, replica) = start_replicated_pair();
    let endpoint = MovingEndpoint::start(&primary);
    let daemon = Daemon::start(&format!("[[cache]]\nurl = '{0}'\n[protect.mirror]\nurl = '{0}'", endpoint.url));
    let ban_address = |address, expected_count| {
        expect_exit(0, &mut daemon.build_command(&["ban", address]));
        wait_until("the mirror", || (replica.call::<u32>("SCARD cachewarden:bans") == expected_count).then_some(()));
    };
    ban_address("192.0.2.1", 1);
    run_failover(&primary, &replica);
    endpoint.set_target(&replica);
    ban_address("192.0.2.9", 2);
    assert!(!daemon.read_log().contains("`mirror` failed"));
}

/// Returns the value of `id`, which is "tea" if it has to be loaded.
async fn read_product(client: &Client, id: u32) -> Option<String> {
    let load_row = || async { Ok::<_, &str>(Some("tea".to_owned())) };
    client.cache("product:*", Duration::from_secs(3600)).get_or_load(id, load_row).await.unwrap()
}

#[tokio::test]
async fn client_reconnects_after_a_read_only_reply() {
    let (primary, replica) = start_replicated_pair();
    let endpoint = MovingEndpoint::start(&primary);
    let client = Client::open(&endpoint.url).unwrap().redis_timeout(Duration::from_secs(30)).build().unwrap();
    read_product(&client, 1).await;
    run_failover(&primary, &replica);
    endpoint.set_target(&replica);
    read_product(&client, 2).await;
    assert_eq!((replica.call::<u32>("EXISTS product:1 product:2"), endpoint.get_connection_count()), (2, 2));
}

#[tokio::test]
async fn client_reconnects_after_a_timeout() {
    let (old_primary, new_primary) = (Redis::start(&[]), Redis::start(&[]));
    let endpoint = MovingEndpoint::start(&old_primary);
    let client = Client::open(&endpoint.url).unwrap().build().unwrap();
    let read_until_cached = async |redis: &Redis| {
        for id in 0.. {
            read_product(&client, id).await;
            if redis.call::<bool>(&format!("EXISTS product:{id}")) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), read_until_cached(&old_primary)).await.unwrap();
    old_primary.process.send_signal(Signal::SIGSTOP);
    endpoint.set_target(&new_primary);
    tokio::time::timeout(Duration::from_secs(90), read_until_cached(&new_primary)).await.unwrap();
}
