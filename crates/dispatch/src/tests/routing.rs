//! Routing, grouping, reminders, silences, flapping and digests.

use serde_json::json;

use super::*;

#[test]
fn notifications_of_a_single_cache_are_never_delayed() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    simulation.open_incident("a", "shop");
    simulation.change_incident("a", Event::Updated, |_| {});
    simulation.change_incident("a", Event::Updated, |_| {});
    simulation.resolve_incident("a");
    let expected = ["Opened", "Updated", "Updated", "Resolved"].map(|event| format!("0 webhook {event} a"));
    assert_eq!(simulation.take_attempt_log(), expected);
    assert_eq!(simulation.dispatcher.list_incidents().count(), 0);
}

#[test]
fn daemon_incident_goes_to_all_receivers_only_if_none_selects_it() {
    let filtered =
        [("one", "shop"), ("two", "feed")].map(|(name, cache)| restrict_to_cache(create_webhook(name), cache));
    for (receivers, expected) in [
        (filtered.to_vec(), &["0 one Opened a", "0 two Opened a"][..]),
        (vec![filtered[0].clone(), create_webhook("all")], &["0 all Opened a"]),
    ] {
        let mut simulation = Simulation::new(&receivers);
        simulation.open_incident("a", Incident::DAEMON_CACHE);
        assert_eq!(simulation.take_attempt_log(), expected);
    }
}

#[test]
fn receivers_get_matching_incidents_at_or_above_min_severity() {
    let labels = [("team".into(), "web".into())].into();
    let mut simulation = Simulation::new(&[
        restrict_to_cache(create_webhook("webhook"), "feed"),
        ReceiverRoute { selector: Selector { labels, ..Selector::default() }, ..create_webhook("webhook-2") },
        ReceiverRoute {
            selector: Selector { kinds: vec![Kind::Down], ..Selector::default() },
            ..create_webhook("webhook-3")
        },
        ReceiverRoute { min_severity: Severity::Critical, ..create_webhook("webhook-4") },
    ]);
    simulation.apply_change(simulation.create_incident("a", "shop", Severity::Watch), Event::Opened);
    simulation.advance_time(10.0);
    simulation.change_incident("a", Event::Updated, |incident| incident.severity = Severity::Warning);
    assert_eq!(simulation.take_attempt_log(), ["10 webhook-2 Opened a"]);
    simulation.change_incident("a", Event::Updated, |incident| {
        (incident.severity, incident.kind) = (Severity::Critical, Kind::Down)
    });
    assert_eq!(
        simulation.take_attempt_log(),
        ["10 webhook-2 Updated a", "10 webhook-3 Opened a", "10 webhook-4 Opened a"]
    );
    simulation.change_incident("a", Event::Resolved, |incident| {
        (incident.kind, incident.resolved_at) = (Kind::Stall, Some(START))
    });
    assert_eq!(simulation.take_attempt_log(), [2, 3, 4].map(|index| format!("10 webhook-{index} Resolved a")));
}

#[test]
fn notifications_of_many_caches_are_grouped_without_delaying_other_kinds() {
    let mut simulation = Simulation::new(&[create_route(Some(WebhookFormat::Pagerduty))]);
    for index in 0..1000 {
        simulation.open_incident(&index.to_string(), &format!("cache {index}"));
        simulation.advance_time(0.01);
    }
    simulation.apply_change(
        Incident { kind: Kind::Memory, ..simulation.create_incident("other", "shop", Severity::Warning) },
        Event::Opened,
    );
    simulation.advance_time(0.0);
    assert_eq!(simulation.attempts.last().unwrap().message.get_primary().incident.id, "other");
    simulation.advance_time(60.0);
    assert_eq!((simulation.attempts[0].elapsed_seconds, simulation.attempts.len()), (0.0, 7));
    assert_eq!(simulation.attempts.drain(..).map(|attempt| attempt.message.notifications.len()).sum::<usize>(), 1001);
}

#[test]
fn infrequent_notifications_do_not_extend_the_grouping_window() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    for (index, delay_seconds) in [40.0; 10].into_iter().chain([5.0, 0.0]).enumerate() {
        simulation.open_incident(&index.to_string(), &format!("cache {index}"));
        simulation.advance_time(delay_seconds);
    }
    assert_eq!(simulation.take_attempt_log().last().unwrap(), "405 webhook Opened 11");
}

#[test]
fn thread_ends_when_its_last_incident_resolves() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    simulation.apply_change(simulation.create_incident("a", "shop", Severity::Warning), Event::Opened);
    simulation.open_incident("b", "feed");
    simulation.resolve_incident("a");
    simulation.advance_time(5.0);
    simulation.resolve_incident("b");
    let envelopes: Vec<&Envelope> =
        simulation.attempts.iter().flat_map(|attempt| &attempt.message.get_primary().envelope).collect();
    assert!(envelopes.iter().all(|envelope| envelope.thread_id == simulation.attempts[0].message.id));
    assert_eq!(envelopes.iter().map(|envelope| envelope.ends_thread).collect::<Vec<_>>(), [false, false, true]);
    assert_eq!(simulation.take_attempt_log()[0], "0 webhook Opened b,a");
}

#[test]
fn chat_rate_limit_is_not_exceeded() {
    let mut simulation = Simulation::new(&[create_route(Some(WebhookFormat::Dingtalk))]);
    simulation.open_incident("a", "shop");
    for _ in 0..300 {
        simulation.change_incident("a", Event::Updated, |_| {});
        simulation.advance_time(1.0);
    }
    assert!(
        simulation.attempts.len() > 60
            && simulation
                .attempts
                .windows(21)
                .all(|window| window[20].elapsed_seconds - window[0].elapsed_seconds > 60.0)
    );
}

#[test]
fn reminders_and_escalation_continue_until_acknowledgement() {
    let mut simulation =
        Simulation::new(&[create_webhook("webhook"), add_escalation(create_webhook_without_reminders("manager"), 45)]);
    simulation.apply_change(simulation.create_incident("warning", "feed", Severity::Warning), Event::Opened);
    simulation.open_incident("a", "shop");
    simulation.advance_time(4000.0);
    let expected = ["1800 webhook Reminder a", "2700 manager Escalation a", "3600 webhook Reminder a"];
    assert_eq!(simulation.take_attempt_log()[1..], expected);
    simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("Sam", ""))).unwrap();
    simulation.advance_time(10_000.0);
    simulation.resolve_incident("a");
    assert_eq!(simulation.take_attempt_log(), ["14000 webhook Resolved a", "14000 manager Resolved a"]);
}

#[test]
fn acknowledgement_is_cleared_when_severity_rises() {
    let mut simulation = Simulation::new(&[add_escalation(create_webhook("webhook"), 1)]);
    simulation.apply_change(simulation.create_incident("a", "shop", Severity::Warning), Event::Opened);
    simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("", ""))).unwrap();
    simulation.advance_time(100.0);
    simulation.change_incident("a", Event::Updated, |incident| incident.severity = Severity::Critical);
    assert_eq!(simulation.take_attempt_log(), ["100 webhook Escalation a"]);
}

#[test]
fn alertmanager_gets_reminders_for_acknowledged_and_silenced_incidents() {
    let mut simulation = Simulation::new(&[create_route(Some(WebhookFormat::Alertmanager))]);
    simulation.open_incident("a", "shop");
    simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("", ""))).unwrap();
    simulation.add_silence(json!({ "incident": "a" })).unwrap();
    simulation.advance_time(130.0);
    assert_eq!(simulation.take_attempt_log()[1..], ["60 alertmanager Reminder a", "120 alertmanager Reminder a"]);
}

#[test]
fn open_incident_is_sent_when_its_silence_expires() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    simulation.add_silence(json!({ "labels": { "team": "web" }, "duration": "10m" })).unwrap();
    simulation.open_incident("brief", "shop");
    simulation.resolve_incident("brief");
    simulation.open_incident("persistent", "shop");
    simulation.open_incident("unsilenced", "feed");
    simulation.restart_dispatcher(&[create_webhook("webhook")]);
    simulation.advance_time(700.0);
    assert_eq!(simulation.take_attempt_log(), ["0 webhook Opened unsilenced", "600 webhook Opened persistent"]);
    assert!(simulation.dispatcher.list_silences().is_empty());
}

#[test]
fn silence_until_recovery_allows_the_resolution_and_then_expires() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    assert!(matches!(simulation.add_silence(json!({ "caches": ["shop"] })), Err(CommandError::InvalidRequest(_))));
    simulation.open_incident("a", "shop");
    simulation.add_silence(json!({ "caches": ["shop"] })).unwrap();
    simulation.change_incident("a", Event::Updated, |_| {});
    simulation.advance_time(5000.0);
    simulation.resolve_incident("a");
    simulation.open_incident("b", "shop");
    assert_eq!(
        simulation.take_attempt_log(),
        ["0 webhook Opened a", "5000 webhook Resolved a", "5000 webhook Opened b"]
    );
}

#[test]
fn invalid_silence_requests_are_rejected() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    for (request, expected) in [
        (json!({ "duration": "1h" }), "expected either"),
        (json!({ "caches": ["shpo"], "duration": "1h" }), "no cache is named `shpo`"),
        (json!({ "all": true, "duration": "90d" }), "30 days"),
        (json!({ "all": true, "duration": "soon" }), "expected a duration"),
        (json!({ "incident": "unknown" }), "no open incident"),
    ] {
        assert!(simulation.add_silence(request).unwrap_err().to_string().contains(expected), "{expected}");
    }
}

#[test]
fn twenty_flaps_are_sent_as_three_incidents() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    for index in 1..=20 {
        simulation.open_incident(&index.to_string(), "shop");
        simulation.advance_time(20.0);
        simulation.resolve_incident(&index.to_string());
        simulation.advance_time(20.0);
        if index == 10 {
            simulation.restart_dispatcher(&[create_webhook("webhook")]);
        }
    }
    simulation.advance_time(1000.0);
    assert_eq!(
        simulation.take_attempt_log()[3..],
        ["60 webhook Resolved 2", "80 webhook Opened 3", "1080 webhook Resolved 3"]
    );
    assert_eq!(simulation.dispatcher.list_incidents().count(), 0);
}

#[test]
fn recurrence_with_a_new_kind_sends_an_update() {
    let mut simulation = Simulation::new(&[create_webhook("webhook")]);
    for id in ["1", "2", "3"] {
        simulation.open_incident(id, "shop");
        simulation.resolve_incident(id);
    }
    simulation.open_incident("4", "shop");
    simulation.change_incident("4", Event::Updated, |_| {});
    simulation.change_incident("4", Event::Updated, |incident| incident.kind = Kind::Eviction);
    assert_eq!(simulation.take_attempt_log()[4..], ["0 webhook Opened 3", "0 webhook Updated 3"]);
}

#[test]
fn digest_is_sent_once_a_day_at_the_configured_time() {
    let route = ReceiverRoute { digest_time: Some("09:00".into()), ..create_webhook("webhook") };
    let mut simulation = Simulation::new(&[restrict_to_cache(route, "shop")]);
    let mut hours = Vec::new();
    for hour in 0..48 {
        for (receiver_id, _) in simulation.dispatcher.list_due_digests(simulation.get_now()) {
            let incidents = ["shop", "feed"].map(|cache| simulation.create_incident(cache, cache, Severity::Watch));
            simulation.dispatcher.enqueue_digest(receiver_id, incidents.to_vec(), simulation.get_now());
            hours.push(hour);
        }
        simulation.advance_time(3600.0);
    }
    assert_eq!(hours, [1, 25]);
    assert_eq!(simulation.take_attempt_log(), ["3600 webhook Digest shop", "90000 webhook Digest shop"]);
}
