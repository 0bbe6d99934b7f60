//! The warning that a node which cannot evict will run out of memory.

use std::f64::consts::TAU;

use cachewarden_model::{CulpritType, EvictionPolicy, Incident, Kind};

use super::keyspace_server::{KeyspaceServer, Population};

const LIMIT_BYTES: f64 = 1e9;
const KEY_BYTES: f64 = 5000.0;

/// The share of the limit that `export:*` holds, and the range of its remaining TTLs in hours.
type ExportState = (f64, Option<(f64, f64)>);
type GetExportState<'a> = &'a dyn Fn(f64) -> ExportState;

/// Runs a node for `hours`, with 20% of its limit in static keys. `get_state` takes the time in hours.
fn run_node(policy: EvictionPolicy, hours: f64, get_state: impl Fn(f64) -> ExportState) -> KeyspaceServer {
    let mut populations = vec![
        Population::new("item:*", 0.2 * LIMIT_BYTES / KEY_BYTES, KEY_BYTES),
        Population::new("export:*", 0.0, KEY_BYTES),
    ];
    if policy == EvictionPolicy::ExpiringKeys {
        populations.push(Population { ttl_range: Some((1e5, 1e6)), ..Population::new("banner", 1.0, KEY_BYTES) });
    }
    let mut server = KeyspaceServer::new(1, 20.0, populations);
    (server.sample.max_memory, server.sample.eviction_policy) = (Some(LIMIT_BYTES), Some(policy));
    server.poll_interval_seconds = 10.0;
    server.run_with(3600.0 * hours, |server| {
        let (share, ttl_range) = get_state(server.now_seconds / 3600.0);
        server.populations[1].key_count = (share * LIMIT_BYTES / KEY_BYTES).round();
        server.populations[1].ttl_range = ttl_range.map(|(min, max)| (3600.0 * min, 3600.0 * max));
    });
    server
}

/// Each page about memory, with its time in hours.
fn list_pages(server: &KeyspaceServer) -> Vec<(f64, &Incident)> {
    let changes = server.changes.iter().filter(|(_, change)| change.event.is_some());
    let incidents = changes.map(|(seconds, change)| (seconds / 3600.0, &change.incident));
    incidents.filter(|(_, incident)| incident.kind == Kind::Memory && incident.severity.is_paging()).collect()
}

fn compute_daily_cycle(hours: f64, amplitude: f64) -> f64 {
    amplitude * (1.0 - (TAU * hours / 24.0).cos()) / 2.0
}

#[test]
fn leak_pages_once_hours_ahead_with_its_prefix() {
    // The leak starts at `start_hours`, and fills the memory `fill_hours` later.
    for (start_hours, fill_hours, ttl_hours, min_lead_hours) in
        [(0.0, 4.0, None, 1.9), (1.0, 12.0, None, 2.5), (30.0, 48.0, None, 10.0), (0.0, 6.0, Some(720.0), 2.5)]
    {
        let server = run_node(EvictionPolicy::Never, start_hours + 0.85 * fill_hours, |hours| {
            let age_hours = (hours - start_hours).max(0.0);
            (0.8 * age_hours / fill_hours, ttl_hours.map(|ttl_hours: f64| (ttl_hours - age_hours, ttl_hours)))
        });
        let pages = list_pages(&server);
        let (page_hours, incident) = pages.first().unwrap_or_else(|| panic!("no page for fill_hours={fill_hours}"));
        assert!(start_hours + fill_hours - page_hours >= min_lead_hours, "at {page_hours} h: {}", incident.summary);
        assert_eq!(incident.find_top_culprit(CulpritType::Prefix).unwrap().name, "export:*");
        assert!(pages.iter().all(|(_, other)| other.id == incident.id && other.resolved_at.is_none()), "{pages:?}");
        let remaining_hours = server.get_view().memory_forecast.unwrap().full_in_seconds / 3600.0;
        assert!((remaining_hours / (0.15 * fill_hours) - 1.0).abs() < 0.15, "remaining_hours={remaining_hours}");
    }
}

#[test]
fn leak_under_a_daily_cycle_pages_only_near_the_limit() {
    // The daily peak is 84% at 84 h, 93% at 108 h, and over the limit at 130 h.
    let mut server =
        run_node(EvictionPolicy::Never, 127.75, |hours| (compute_daily_cycle(hours, 0.3) + 0.004 * hours, None));
    // Below the earlier peak only the 90% threshold pages, and its duration accrues only over consecutive seconds.
    server.poll_interval_seconds = 1.0;
    let pages = list_pages(server.run(600.0));
    assert!(pages[0].0 > 96.0 && pages.last().unwrap().1.resolved_at.is_none(), "{pages:?}");
}

#[test]
fn forecast_resolves_when_the_keys_are_deleted() {
    let mut server = run_node(EvictionPolicy::Never, 3.0, |hours| (0.2 * hours, None));
    (server.populations[1].key_count, server.poll_interval_seconds) = (0.0, 1.0);
    assert!(list_pages(server.run(45.0)).last().unwrap().1.resolved_at.is_some());
}

#[test]
fn bounded_growth_does_not_page() {
    let compute_warm_up = |hours: f64, ttl_hours: f64| {
        (0.65 * hours.min(ttl_hours) / ttl_hours, Some(((ttl_hours - hours).max(0.0), ttl_hours)))
    };
    let compute_weekly_cycle = |hours: f64| compute_daily_cycle(hours, if hours % 168.0 < 120.0 { 0.6 } else { 0.05 });
    let compute_nightly_import = |hours: f64| {
        let age_hours = hours % 24.0 - 2.0 - 0.5 * ((hours / 24.0).floor() % 2.0);
        if age_hours < 4.0 { 0.4 * (age_hours / 0.75).clamp(0.0, 1.0) } else { 0.0 }
    };
    let cases: [(&str, f64, GetExportState<'_>); 14] = [
        ("hourly job", 48.0, &|hours| (0.1 + 0.4 * hours.fract(), None)),
        ("nightly import with a varying start", 96.0, &|hours| (compute_nightly_import(hours), None)),
        ("import for 45 min", 34.0, &|hours| (0.3 * ((hours - 30.0) / 0.75).clamp(0.0, 1.0), None)),
        ("import for 45 min after a restart", 4.0, &|hours| (0.3 * (hours / 0.75).min(1.0), None)),
        ("daily cycle", 72.0, &|hours| (compute_daily_cycle(hours, 0.65), None)),
        ("daily cycle with TTLs", 72.0, &|hours| (compute_daily_cycle(hours, 0.65), Some((0.0, 2.0)))),
        ("daily sawtooth", 72.0, &|hours| (0.65 * (hours % 24.0) / 24.0, None)),
        ("daily cycle with quiet weekends", 220.0, &|hours| (compute_weekly_cycle(hours), None)),
        ("warm-up for 1 h", 4.0, &|hours| compute_warm_up(hours, 1.0)),
        ("warm-up for 6 h", 12.0, &|hours| compute_warm_up(hours, 6.0)),
        ("warm-up for 2 days", 60.0, &|hours| compute_warm_up(hours, 48.0)),
        ("saturating warm-up", 12.0, &|hours| (0.65 * (1.0 - (-hours / 1.5).exp()), None)),
        ("step", 36.0, &|hours| (if hours < 30.0 { 0.0 } else { 0.65 }, None)),
        ("import for 20 min", 8.0, &|hours| (0.65 * (3.0 * (hours - 5.0)).clamp(0.0, 1.0), None)),
    ];
    let paged_cases = cases.into_iter().filter_map(|(name, hours, get_state)| {
        let server = run_node(EvictionPolicy::Never, hours, get_state);
        list_pages(&server).first().map(|(hours, incident)| format!("{name} at {hours:.1} h: {}", incident.summary))
    });
    assert_eq!(paged_cases.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn growth_under_an_evicting_policy_does_not_page() {
    assert!(list_pages(&run_node(EvictionPolicy::AnyKey, 3.9, |hours| (0.2 * hours, None))).is_empty());
}

#[test]
fn recurring_job_pages_only_in_its_first_run_and_beyond_its_earlier_peak() {
    // Each run takes 5 h and reaches 80%. The one that starts at 25 h does not end.
    let server =
        run_node(EvictionPolicy::Never, 30.7, |hours| (0.12 * (hours - 5.0 * (hours / 5.0).floor().min(5.0)), None));
    let pages = list_pages(&server);
    assert!(pages.iter().all(|(hours, _)| !(5.5..30.0).contains(hours)), "{pages:?}");
    assert!(pages.last().is_some_and(|(hours, incident)| *hours > 30.0 && incident.resolved_at.is_none()), "{pages:?}");
}

#[test]
fn recurring_job_does_not_page_again_after_a_daemon_restart() {
    let mut server = run_node(EvictionPolicy::Never, 5.5, |hours| (0.12 * (hours % 5.0), None));
    server.restart_daemon();
    server.changes.clear();
    server.run_with(3600.0 * 9.0, |server| {
        server.populations[1].key_count =
            (0.12 * (server.now_seconds / 3600.0 % 5.0) * LIMIT_BYTES / KEY_BYTES).round();
    });
    assert_eq!(list_pages(&server), []);
}

#[test]
fn forecast_ends_minutes_after_the_growth() {
    let mut server = run_node(EvictionPolicy::Never, 2.5, |hours| (0.2 * hours, None));
    assert!(server.get_view().memory_forecast.is_some());
    assert!(server.run(480.0).get_view().memory_forecast.is_none());
}

#[test]
fn leak_in_steps_pages_once_hours_ahead() {
    for step_hours in [0.5, 1.0, 1.1] {
        let server =
            run_node(EvictionPolicy::Never, 8.5, |hours| (0.08 * step_hours * (hours / step_hours).floor(), None));
        let pages = list_pages(&server);
        assert!(pages.first().is_some_and(|(hours, _)| *hours < 8.0), "step_hours={step_hours}: {pages:?}");
        assert!(pages.iter().all(|(_, incident)| incident.resolved_at.is_none()), "step_hours={step_hours}: {pages:?}");
    }
}

#[test]
fn volatile_policy_pages_only_if_almost_no_memory_is_evictable() {
    let server = run_node(EvictionPolicy::ExpiringKeys, 3.9, |hours| (0.2 * hours, None));
    let pages = list_pages(&server);
    assert!(pages[0].0 < 2.1 && pages[0].1.summary.contains("almost no keys with a TTL"), "{pages:?}");
    assert!(pages.iter().all(|(_, incident)| incident.resolved_at.is_none()), "{pages:?}");

    let server = run_node(EvictionPolicy::ExpiringKeys, 3.9, |hours| (0.2 * hours, Some((700.0, 720.0))));
    assert!(list_pages(&server).is_empty());

    // Under 0.1% of the keys have a TTL, and they hold half of the memory.
    let mut server = run_node(EvictionPolicy::ExpiringKeys, 0.1, |_| (0.25, None));
    server.populations.push(Population { db: 1, ttl_range: Some((1e5, 1e6)), ..Population::new("video:*", 50.0, 1e6) });
    server.run(600.0).populations[3].mean_bytes = 1e7;
    assert!(list_pages(server.run(1800.0)).is_empty());
}
