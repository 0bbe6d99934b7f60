//! Reloads after an update of a mounted ConfigMap or Secret.

use serde_json::Value;
use tempfile::TempDir;

use super::pod::write_volume;
use super::wait_for_polls;
use crate::support::{Daemon, MockServer, Redis, create_command, find_metric, run_command, wait_until};

#[test]
fn secret_update_is_applied_without_reading_a_partially_saved_settings_file() {
    let (directory, mut redis) = (TempDir::new().unwrap(), Redis::start(&[]));
    let [old_webhook, new_webhook] = [(); 2].map(|()| MockServer::start());
    let volume = directory.path().join("secret");
    write_volume(&volume, &[("url", &old_webhook.url)]);
    let webhook_table = "[[webhook]]\nurl = { file = 'secret/url' }\n";
    let daemon =
        Daemon::start_in(directory, &format!("{webhook_table}[[cache]]\nname = 'shop'\nurl = '{}'", redis.url()), &[]);

    std::fs::write(daemon.resolve_path("cachewarden.toml"), webhook_table).unwrap();
    wait_for_polls(&daemon, redis.port, 3.0);
    assert!(!daemon.read_log().contains("reloaded"));
    write_volume(&volume, &[("url", &new_webhook.url)]);
    wait_until("the reload", || daemon.read_log().contains("settings reloaded").then_some(()));
    assert_eq!(find_metric(&daemon.get_metrics(), "redis_up", "shop"), Some(1.0));

    redis.process.kill();
    new_webhook.wait_for_message(|message| message["incident"]["kind"] == "down");
    assert!(old_webhook.get_requests().is_empty());
}

#[test]
fn fatal_error_is_logged_as_json() {
    let (status, output) =
        run_command(create_command().args(["run", "--log-format=json", "--config", "missing \"file\""]));
    let entry: Value = serde_json::from_str(&output).unwrap();
    assert!(status == 2 && entry["level"] == "ERROR" && entry["timestamp"].is_string(), "{output}");
    assert!(entry["message"].as_str().unwrap().starts_with("cannot read missing \"file\""), "{output}");
}
