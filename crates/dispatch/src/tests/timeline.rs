use cachewarden_model::{Culprit, CulpritType};

use super::*;
use crate::timeline::MAX_TIMELINE_ENTRIES;

/// Each entry as `SECONDS TYPE DETAILS`, after a round trip through the stored JSON.
fn list_entries(simulation: &Simulation, id: &str) -> Vec<String> {
    let json = serde_json::to_string(&simulation.dispatcher.incidents[id].state).unwrap();
    let state: NotificationState = serde_json::from_str(&json).unwrap();
    let format_entry = |entry: &TimelineEntry| {
        let value = serde_json::json!(entry);
        let pointers =
            ["/type", "/kind", "/severity", "/culprit/name", "/description", "/event", "/result", "/by", "/note"];
        let fields: Vec<_> = pointers.iter().filter_map(|pointer| value.pointer(pointer)?.as_str()).collect();
        let repeats = entry.repeats.map_or_else(String::new, |repeats| {
            format!(" x{} until {}", repeats.count, repeats.last_at.seconds_since(START))
        });
        format!("{} {}{repeats}", entry.at.seconds_since(START), fields.join(" "))
    };
    state.timeline.entries.iter().map(format_entry).collect()
}

fn open_plain_incident(simulation: &mut Simulation, id: &str, severity: Severity) {
    let incident = simulation.create_incident(id, "shop", severity);
    let incident = Incident { kind: Kind::MissSurge, culprits: Vec::new(), actions: Vec::new(), ..incident };
    simulation.apply_change(incident, Event::Opened);
}

#[test]
fn timeline_records_each_step_once_across_a_restart() {
    let receivers = [create_webhook("hook")];
    let mut simulation = Simulation::new(&receivers);
    open_plain_incident(&mut simulation, "a", Severity::Watch);
    simulation.advance_time(8.0);
    simulation.response = Err(Failure::transient("503"));
    simulation.change_incident("a", Event::Updated, |incident| {
        (incident.kind, incident.severity) = (Kind::Penetration, Severity::Warning);
        incident.culprits =
            [("a:*", 0.6), ("b:*", 0.4)].map(|(name, share)| Culprit::new(CulpritType::Prefix, name, share)).into();
    });
    simulation.advance_time(5.0);
    simulation.response = Ok(None);
    simulation.advance_time(7.0);
    simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("Sam", "looking"))).unwrap();
    simulation.dispatcher.remove_acknowledgement(simulation.get_now(), "a", "Kim", "handover").unwrap();
    simulation.dispatcher.remove_acknowledgement(simulation.get_now(), "a", "Kim", "again").unwrap();
    simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("Kim", "mine"))).unwrap();
    simulation.advance_time(10.0);
    simulation.restart_dispatcher(&receivers);
    simulation.change_incident("a", Event::Updated, |incident| {
        (incident.severity, incident.actions) = (Severity::Critical, vec!["Banned.".into()]);
        incident.culprits.reverse();
    });
    simulation.advance_time(10.0);
    simulation.add_silence(serde_json::json!({ "all": true, "duration": "5s", "by": "Lee", "note": "noise" })).unwrap();
    simulation.advance_time(10.0);
    let incident = Incident {
        resolved_at: Some(simulation.get_now().time),
        summary: "Recovered after 35 s. Earlier: reads miss.".into(),
        ..(*simulation.dispatcher.incidents["a"].incident).clone()
    };
    simulation.apply_change(incident, Event::Resolved);
    let expected = [
        "0 opened miss_surge watch",
        "8 reclassified penetration warning",
        "8 culprit a:*",
        "8 delivery opened failed x3 until 11",
        "15 delivery opened delivered",
        "20 acknowledged Sam looking",
        "20 unacknowledged Kim handover",
        "20 acknowledged Kim mine",
        "30 reclassified penetration critical",
        "30 culprit b:*",
        "30 action Banned.",
        "30 acknowledgement_cleared",
        "30 delivery updated delivered",
        "40 silenced Lee noise",
        "45 unsilenced",
        "50 resolved Recovered after 35 s.",
    ];
    assert_eq!(list_entries(&simulation, "a"), expected);
}

#[test]
fn reminders_are_merged_into_one_entry() {
    let mut simulation = Simulation::new(&[create_webhook("hook")]);
    open_plain_incident(&mut simulation, "a", Severity::Critical);
    simulation.advance_time(86_400.0);
    let expected = ["0 delivery opened delivered", "1800 delivery updated delivered x48 until 86400"];
    assert_eq!(list_entries(&simulation, "a")[1..], expected);
}

#[test]
fn full_timeline_retains_rare_entries_and_both_ends_of_frequent_ones() {
    let mut simulation = Simulation::new(&[]);
    open_plain_incident(&mut simulation, "a", Severity::Critical);
    for index in 0..1000 {
        simulation.change_incident("a", Event::Updated, |incident| incident.actions = vec![format!("Ban {index}")]);
        if index == 500 {
            simulation.dispatcher.set_acknowledgement(simulation.get_now(), "a", Some(("Sam", "mine"))).unwrap();
        }
    }
    let entries = list_entries(&simulation, "a");
    assert_eq!(entries.len(), MAX_TIMELINE_ENTRIES);
    assert_eq!(simulation.dispatcher.incidents["a"].state.timeline.omitted_count, 902);
    for expected in ["0 opened miss_surge critical", "0 action Ban 0", "0 acknowledged Sam mine", "0 action Ban 999"] {
        assert!(entries.iter().any(|entry| entry == expected), "{expected}");
    }
}

#[test]
fn id_prefix_must_be_unique_and_long_enough() {
    let mut simulation = Simulation::new(&[]);
    for id in ["abcd01", "abcd12", "ffff00"] {
        open_plain_incident(&mut simulation, id, Severity::Watch);
    }
    let find_id = |prefix| simulation.dispatcher.find_active_incident(prefix).map(|tracked| &*tracked.incident.id);
    assert_eq!(find_id("abcd1"), Ok("abcd12"));
    assert!(matches!(find_id("abcd"), Err(CommandError::InvalidRequest(_))));
    assert!(matches!(find_id("fff"), Err(CommandError::NotFound(_))));
}

#[test]
fn prefix_silence_ends_for_an_incident_when_another_prefix_becomes_a_cause() {
    let mut simulation = Simulation::new(&[create_webhook("hook")]);
    simulation.add_silence(serde_json::json!({ "prefixes": ["a:*"], "duration": "1h" })).unwrap();
    open_plain_incident(&mut simulation, "a", Severity::Warning);
    let cases: [(&[(&str, f64)], bool); 4] = [
        (&[("a:*", 0.85), ("b:*", 0.15)], true),
        (&[("a:*", 0.7), ("b:*", 0.3)], false),
        (&[("b:*", 0.15), ("a:*", 0.1)], false),
        (&[], false),
    ];
    for (shares, expected) in cases {
        simulation.change_incident("a", Event::Updated, |incident| {
            incident.culprits =
                shares.iter().map(|&(name, share)| Culprit::new(CulpritType::Prefix, name, share)).collect();
        });
        assert_eq!(simulation.dispatcher.incidents["a"].state.timeline.is_silenced(), expected, "{shares:?}");
    }
    assert!(simulation.add_silence(serde_json::json!({ "prefixes": [""], "duration": "1h" })).is_err());
}
