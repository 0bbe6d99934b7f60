use tempfile::TempDir;

use super::{format_down_cache, format_webhook, run_notify_test};
use crate::support::{Daemon, MockServer};

#[test]
fn open_alert_is_triggered_again_when_the_routing_key_file_changes() {
    let (pagerduty, directory) = (MockServer::start(), TempDir::new().unwrap());
    std::fs::write(directory.path().join("routing-key"), "old-key\n").unwrap();
    let receiver = format_webhook(&pagerduty) + "format = 'pagerduty'\nrouting_key = { file = 'routing-key' }\n";
    let daemon = Daemon::start_in(directory, &(format_down_cache("shop") + &receiver), &[]);
    let wait_for_event = |key: &str, action: &str| {
        pagerduty.wait_for_message(|event| event["routing_key"] == key && event["event_action"] == action)["dedup_key"]
            .clone()
    };
    let dedup_key = wait_for_event("old-key", "trigger");
    std::fs::write(daemon.resolve_path("routing-key"), "new-key\n").unwrap();
    assert_eq!(wait_for_event("new-key", "trigger"), dedup_key);
    daemon.reload(&(format_down_cache("another") + &receiver + "kinds = ['cpu']"));
    assert_eq!(wait_for_event("new-key", "resolve"), dedup_key);
}

#[test]
fn notify_test_reports_an_alert_that_it_could_not_resolve() {
    let (pagerduty, directory) = (MockServer::start(), TempDir::new().unwrap());
    pagerduty.set_responder(|request| {
        (if request.body.contains(r#""event_action":"resolve""#) { 500 } else { 202 }, Vec::new(), String::new())
    });
    let settings = format_webhook(&pagerduty) + "format = 'pagerduty'\nrouting_key = 'R1'\n";
    let (status, output) = run_notify_test(directory.path(), &settings);
    assert!(status == 1 && output.contains("the test alert is still open"), "{output}");
}
