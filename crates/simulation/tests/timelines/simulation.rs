//! A cache-aside application, its Redis and the engine, stepped together.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::server::Server;
use cachewarden_engine::learning::BaselineCommand;
use cachewarden_engine::{CacheSetup, Engine, Input, Probing};
use cachewarden_keyspace::{AccessCounts, MissCounts};
use cachewarden_model::{
    Capture, Change, CulpritType, Event, Fault, FaultCause, Incident, Kind, NodeId, Now, Plan, Poll, Reading, Rules,
    Severity, Source, Time,
};

const TICK_SECONDS: f64 = 0.01;
pub const ROW_VALUE: &str =
    "a row of a hundred bytes or so, which is far too long to be mistaken for any of the null placeholders";
pub const HOT_KEY: &str = "item:777777";

/// Reads at a Poisson rate. After a miss, `refill` is stored `rebuild_seconds` later.
pub struct Stream {
    pub rate: f64,
    pub key: Box<dyn FnMut(&mut Rng) -> String>,
    pub refill: Option<&'static str>,
    pub rebuild_seconds: f64,
    pub ttl: (f64, f64),
    pub client: &'static str,
}

impl Stream {
    pub fn new(rate: f64, key: impl FnMut(&mut Rng) -> String + 'static) -> Self {
        Self {
            rate,
            key: Box::new(key),
            refill: Some(ROW_VALUE),
            rebuild_seconds: 0.01,
            ttl: (4000.0, 14_000.0),
            client: "web",
        }
    }

    /// Reads unique, nonexistent ids under `key_prefix`.
    pub fn from_absent_ids(rate: f64, key_prefix: &'static str) -> Self {
        Self { refill: None, ..Self::new(rate, move |random| format!("{key_prefix}{}", random.u32(10_000_000..))) }
    }
}

type Job = Box<dyn FnMut(&mut Simulation)>;

pub struct Simulation {
    pub server: Server,
    pub streams: BTreeMap<&'static str, Stream>,
    /// Run every 10 ms.
    pub jobs: Vec<Job>,
    pub random: Rng,
    pub fault: Option<FaultCause>,
    pub refuses_captures: bool,
    pub has_miss_events: bool,
    /// Modifies each poll before the engine receives it.
    pub poll_hook: fn(&mut Poll),
    pub engine: Engine,
    pub plan: Plan,
    /// Each change with its time since [`Simulation::warm_up`] ended.
    pub changes: Vec<(f64, Change)>,
    seed: u64,
    started_at: f64,
    refills: Vec<(f64, String, &'static str)>,
    polled_at: f64,
    capture: Option<Capture>,
}

impl Simulation {
    /// 3% of reads miss: 2% are rare rows, and 1% mistyped ids.
    pub fn new(seed: u64, reads: f64) -> Self {
        let create_skewed_generator = |key_prefix: &'static str, count: f64| {
            move |random: &mut Rng| format!("{key_prefix}{}", (count * random.f64().powi(3)) as u32)
        };
        let streams = [
            ("items", Stream::new(0.55 * reads, create_skewed_generator("item:", 3000.0))),
            ("users", Stream::new(0.27 * reads, create_skewed_generator("user:", 2000.0))),
            ("hot", Stream::new(0.15 * reads, |_| HOT_KEY.into())),
            (
                "rare",
                Stream {
                    refill: Some(ROW_VALUE),
                    ttl: (10.0, 30.0),
                    ..Stream::from_absent_ids(0.02 * reads, "review:")
                },
            ),
            ("unknown_ids", Stream::from_absent_ids(0.01 * reads, "item:")),
        ];
        let mut simulation = Self {
            server: Server::new(),
            streams: streams.into(),
            jobs: Vec::new(),
            random: Rng::with_seed(seed),
            fault: None,
            refuses_captures: false,
            has_miss_events: false,
            poll_hook: |_| {},
            engine: Engine::new(Rules::default()),
            plan: Plan::default(),
            changes: Vec::new(),
            seed,
            started_at: 0.0,
            refills: Vec::new(),
            polled_at: -1.0,
            capture: None,
        };
        simulation.load_keys();
        simulation.restart_engine();
        simulation
    }

    pub fn load_keys(&mut self) {
        let keys = (0..3000)
            .map(|id| format!("item:{id}"))
            .chain((0..2000).map(|id| format!("user:{id}")))
            .chain([HOT_KEY.into()]);
        let mut keys: Vec<String> = keys.collect();
        self.random.shuffle(&mut keys);
        keys.iter().for_each(|key| self.server.set("loader", key, ROW_VALUE, 4000.0 + 10_000.0 * self.random.f64()));
    }

    /// Simulates a daemon restart that restores the saved state.
    pub fn restart_daemon(&mut self) {
        self.engine.step(self.get_now(), Input::Learn(BaselineCommand::Restore(create_node_id(), None)));
        let learned = self.engine.export_learned_state(&create_node_id());
        self.restart_engine();
        self.engine.step(self.get_now(), Input::Learn(BaselineCommand::Restore(create_node_id(), learned)));
    }

    /// Replaces the engine, keeping only the open incidents.
    pub fn restart_engine(&mut self) {
        let open = self.engine.list_open_incidents().cloned().collect();
        let probing = Probing { capture: true, key_sample: true, survey: false };
        self.engine = Engine::new(Rules::default());
        self.engine.step(
            self.get_now(),
            Input::Watch(vec![CacheSetup {
                name: create_node_id().cache,
                nodes: vec![create_node_id().address],
                probing,
            }]),
        );
        self.engine.step(self.get_now(), Input::Restore(open));
    }

    pub fn get_now(&self) -> Now {
        Time::from_millis(1_800_000_000_000).add_seconds(self.server.now_seconds).into()
    }

    pub fn get_stream(&mut self, name: &str) -> &mut Stream {
        self.streams.get_mut(name).unwrap()
    }

    pub fn scale_traffic(&mut self, factor: f64) {
        self.streams.values_mut().for_each(|stream| stream.rate *= factor);
    }

    /// Runs for 30 s and asserts no notifications. Ends at a random time between two polls.
    pub fn warm_up(&mut self) -> &mut Self {
        let seconds = 30.0 + self.random.f64();
        self.run(seconds).assert_no_notifications();
        self.started_at = self.server.now_seconds;
        self.changes.clear();
        self
    }

    pub fn run(&mut self, seconds: f64) -> &mut Self {
        for _ in 0..(seconds / TICK_SECONDS).round() as u32 {
            self.server.now_seconds += TICK_SECONDS;
            if self.fault.is_none() {
                self.generate_traffic();
            }
            self.run_collector();
        }
        self
    }

    fn generate_traffic(&mut self) {
        let (server, random) = (&mut self.server, &mut self.random);
        for (_, key, name) in self.refills.extract_if(.., |(due, ..)| *due <= server.now_seconds).collect::<Vec<_>>() {
            if let Some(Stream { refill: Some(value), ttl: (min_ttl, max_ttl), client, .. }) = self.streams.get(name) {
                server.set(client, &key, value, min_ttl + (max_ttl - min_ttl) * random.f64());
            }
        }
        for (name, stream) in &mut self.streams {
            let mut time = 0.0;
            while {
                time -= (1.0 - random.f64()).ln() / stream.rate;
                time < TICK_SECONDS
            } {
                let key = (stream.key)(random);
                if !server.get(stream.client, &key) && stream.refill.is_some() {
                    self.refills.push((server.now_seconds + stream.rebuild_seconds, key, name));
                }
            }
        }
        let mut jobs = std::mem::take(&mut self.jobs);
        jobs.iter_mut().for_each(|job| job(self));
        self.jobs = jobs;
    }

    /// Captures and polls on the real collector's schedule.
    fn run_collector(&mut self) {
        let (now_seconds, elapsed_seconds) =
            (self.server.now_seconds, self.server.now_seconds - self.polled_at + TICK_SECONDS / 2.0);
        if let Some(plan) = self.plan.capture.filter(|capture| elapsed_seconds >= capture.window.as_secs_f64())
            && let Some(access_counts) = self.server.monitor.take()
        {
            self.capture = Some(self.server.digest_capture(access_counts, plan.max_probes));
        }
        let is_early_poll = self.plan.poll_early || self.plan.capture.is_some();
        if if is_early_poll { elapsed_seconds < 0.26 } else { now_seconds.floor() <= (self.polled_at + 0.1).floor() } {
            return;
        }
        self.server.remove_expired_keys();
        let mut poll = self.server.poll(&self.plan, self.capture.take());
        poll.refused_sources.extend(self.refuses_captures.then_some(Source::Capture));
        poll.refused_sources.extend((!self.has_miss_events).then_some(Source::MissEvents));
        (self.poll_hook)(&mut poll);
        let reading = self.fault.map_or(Reading::Poll(Box::new(poll)), |cause| Reading::Fault(Fault::new(cause, "")));
        let output = self.engine.step(self.get_now(), Input::Reading(create_node_id(), reading));
        self.changes.extend(output.changes.into_iter().map(|change| (now_seconds - self.started_at, change)));
        let source = output.plan.capture.map(|capture| capture.source);
        self.server.monitor = (source == Some(Source::Capture)).then(AccessCounts::default);
        self.server.miss_events = (source == Some(Source::MissEvents)).then(MissCounts::default);
        (self.plan, self.polled_at) = (output.plan, now_seconds);
    }

    /// The notifications for a receiver with the default settings.
    pub fn list_notifications(&self) -> Vec<(f64, Event, &Incident)> {
        self.changes
            .iter()
            .filter_map(|(at, change)| Some((*at, change.get_event_at_threshold(Severity::Warning)?, &change.incident)))
            .collect()
    }

    fn format_changes(&self) -> String {
        let notified = self.changes.iter().filter(|(_, change)| change.event.is_some());
        let format_change = |(at, Change { incident, .. }): &(f64, Change)| {
            format!("\n{at:.2} s {} {:?} {:?}: {}", incident.id, incident.kind, incident.severity, incident.summary)
        };
        format!("seed {}:{}", self.seed, notified.map(format_change).collect::<String>())
    }

    #[track_caller]
    pub fn assert(&self, condition: bool) {
        assert!(condition, "{}", self.format_changes());
    }

    #[track_caller]
    pub fn assert_no_notifications(&self) {
        self.assert(self.list_notifications().is_empty());
    }

    /// Asserts that each kind is listed in time and then pages as one incident with the given top culprits, and that no
    /// other cause pages.
    #[track_caller]
    pub fn assert_notifications(&self, expected: &[Expected]) {
        let notifications = self.list_notifications();
        for (kind, max_seconds, culprits) in expected {
            let has_culprits = |incident: &Incident| {
                culprits.iter().all(|(culprit_type, name)| {
                    incident.find_top_culprit(*culprit_type).is_some_and(|top_culprit| top_culprit.name == *name)
                })
            };
            self.assert(self.changes.iter().any(|(at, change)| change.incident.kind == *kind && at <= max_seconds));
            let max_delay = max_seconds + if *kind == Kind::MissSurge { 135.0 } else { 13.0 };
            self.assert(
                notifications
                    .iter()
                    .any(|(at, _, incident)| incident.kind == *kind && *at <= max_delay && has_culprits(incident)),
            );
        }
        let is_expected =
            |kind| expected.iter().any(|(other, ..)| *other == kind) || matches!(kind, Kind::MissSurge | Kind::Down);
        self.assert(notifications.iter().all(|(.., incident)| is_expected(incident.kind)));
        self.assert(notifications.iter().filter(|(_, event, _)| *event == Event::Opened).count() == expected.len());
        self.assert(notifications.len() <= 4 * expected.len());
    }

    pub fn find_resolved_incident(&self) -> Option<&Incident> {
        self.list_notifications()
            .into_iter()
            .find(|(_, event, _)| *event == Event::Resolved)
            .map(|(.., incident)| incident)
    }

    pub fn find_incident(&self, kind: Kind) -> Option<&Incident> {
        self.changes.iter().rev().map(|(_, change)| &change.incident).find(|incident| incident.kind == kind)
    }
}

/// A kind, the seconds within which it is listed, and its top culprits.
pub type Expected = (Kind, f64, &'static [(CulpritType, &'static str)]);

pub fn create_node_id() -> NodeId {
    NodeId { cache: "shop".into(), address: "redis:6379".into() }
}
