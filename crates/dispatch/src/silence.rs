//! Silences and acknowledgements.

use std::collections::BTreeMap;
use std::time::Duration;

use cachewarden_model::notification::{CacheLabels, Selector};
use cachewarden_model::{CulpritType, Incident, Kind, Now, Time, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Dispatcher;
use super::incident::{Acknowledgement, TrackedIncident};
use super::timeline::TimelineEvent;

const MAX_SILENCES: usize = 1000;
const MAX_SILENCE_DAYS: u64 = 30;
const MAX_PREFIXES: usize = 100;
/// A prefix with this share of an incident is a cause of its own, which a silence of other prefixes must not hide.
const SIGNIFICANT_SHARE: f64 = 0.2;
pub const MAX_TEXT_LENGTH: usize = 500;
/// A shorter prefix of an incident id could match by accident.
pub const MIN_ID_PREFIX_LENGTH: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Silence {
    pub id: String,
    pub incident: Option<String>,
    #[serde(flatten)]
    pub selector: Selector,
    #[serde(default)]
    pub prefixes: Vec<String>,
    pub starts_at: Time,
    /// `None` is until recovery.
    pub ends_at: Option<Time>,
    pub by: String,
    pub note: String,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SilenceRequest {
    pub incident: Option<String>,
    pub caches: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub kinds: Vec<Kind>,
    /// Matches an incident if this has its top `prefix` culprit, and every other one with a share of 20% or more.
    pub prefixes: Vec<String>,
    /// Must be set explicitly, so that an empty request does not silence every incident.
    pub all: bool,
    /// Until recovery if absent.
    pub duration: Option<String>,
    pub by: String,
    pub note: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CommandError {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    InvalidRequest(String),
}

impl Silence {
    pub(super) fn matches(&self, tracked: &TrackedIncident, cache_labels: &CacheLabels) -> bool {
        self.incident.as_ref().is_none_or(|id| tracked.has_id(id))
            && self.selector.matches(&tracked.incident, cache_labels)
            && (self.prefixes.is_empty() || self.covers_prefixes(&tracked.incident))
    }

    fn covers_prefixes(&self, incident: &Incident) -> bool {
        let mut culprits = incident.culprits.iter().filter(|culprit| culprit.kind == CulpritType::Prefix);
        culprits.next().is_some_and(|top| self.prefixes.contains(&top.name))
            && culprits.all(|culprit| culprit.share < SIGNIFICANT_SHARE || self.prefixes.contains(&culprit.name))
    }
}

impl Dispatcher {
    /// `None` removes the acknowledgement. Returns the current id of the incident, which differs from `id` if it has
    /// recurred.
    pub fn set_acknowledgement(
        &mut self,
        now: Now,
        id: &str,
        by_and_note: Option<(&str, &str)>,
    ) -> Result<String, CommandError> {
        self.update_acknowledgement(now, id, by_and_note.is_some(), by_and_note.unwrap_or_default())
    }

    /// Removes the acknowledgement, and records who did so and why. Returns the current id of the incident.
    pub fn remove_acknowledgement(&mut self, now: Now, id: &str, by: &str, note: &str) -> Result<String, CommandError> {
        self.update_acknowledgement(now, id, false, (by, note))
    }

    fn update_acknowledgement(
        &mut self,
        now: Now,
        id: &str,
        is_acknowledged: bool,
        (by, note): (&str, &str),
    ) -> Result<String, CommandError> {
        self.apply_clock_step(now);
        let id = self.find_active_incident(id)?.incident.id.clone();
        let [by, note] = [by, note].map(|text| text::sanitize_line(text, MAX_TEXT_LENGTH));
        if let Some(TrackedIncident { state, .. }) = self.incidents.get_mut(&id) {
            if is_acknowledged {
                let at = now.time.truncate_to_seconds();
                state.acknowledged = Some(Acknowledgement { at, by: by.clone(), note: note.clone() });
                state.get_timeline_mut().push(at, TimelineEvent::Acknowledged { by, note });
            } else if state.acknowledged.take().is_some() {
                state.get_timeline_mut().push(now.time, TimelineEvent::Unacknowledged { by, note });
            }
        }
        self.dirty.incidents.insert(id.clone());
        self.evaluate_incident(&id, None, now);
        Ok(id)
    }

    /// Finds an incident by its id, by the id that receivers were sent while it is flapping, or by a unique prefix of
    /// its id.
    pub fn find_active_incident(&self, id: &str) -> Result<&TrackedIncident, CommandError> {
        let mut candidates = self.get_incident(id).into_iter().chain(self.list_incidents());
        if let Some(tracked) = candidates.find(|tracked| tracked.is_active() && tracked.has_id(id)) {
            return Ok(tracked);
        }
        let mut matches = self.list_incidents().filter(|tracked| {
            id.len() >= MIN_ID_PREFIX_LENGTH && tracked.is_active() && tracked.incident.id.starts_with(id)
        });
        let id = text::sanitize_line(id, 40);
        match (matches.next(), matches.next()) {
            (Some(tracked), None) => Ok(tracked),
            (Some(_), Some(_)) => {
                Err(CommandError::InvalidRequest(format!("the id prefix `{id}` matches several open incidents")))
            }
            (None, _) => Err(CommandError::NotFound(format!("no open incident has the id `{id}`"))),
        }
    }

    /// Returns whether a silence matches the incident `id`. Its timeline records each change of that while it is open.
    pub(super) fn update_silence_state(&mut self, id: &str, now: Now) -> bool {
        let Some(tracked) = self.incidents.get_mut(id) else { return false };
        let silence = self.record.silences.iter().find(|silence| silence.matches(tracked, &self.routing.labels));
        if tracked.incident.resolved_at.is_none() && silence.is_some() != tracked.state.timeline.is_silenced() {
            let event = silence.map_or(TimelineEvent::Unsilenced, |silence| TimelineEvent::Silenced {
                by: silence.by.clone(),
                note: silence.note.clone(),
            });
            tracked.state.get_timeline_mut().push(now.time, event);
            self.dirty.incidents.insert(id.to_owned());
        }
        silence.is_some()
    }

    pub fn add_silence(&mut self, now: Now, request: SilenceRequest) -> Result<Silence, CommandError> {
        self.apply_clock_step(now);
        let reject = |error: &str| Err(CommandError::InvalidRequest(error.to_owned()));
        let selector = Selector { caches: request.caches, labels: request.labels, kinds: request.kinds };
        // A misspelled name would match nothing.
        if let Some(cache) = selector.caches.iter().find(|cache| !self.routing.labels.contains_key(*cache)) {
            return reject(&format!("no cache is named `{cache}`"));
        }
        if !selector.matches_any_cache(&self.routing.labels) {
            return reject("no cache has all of these labels");
        }
        let prefixes = request.prefixes;
        if prefixes.len() > MAX_PREFIXES || prefixes.iter().any(|prefix| !(1..=MAX_TEXT_LENGTH).contains(&prefix.len()))
        {
            return reject(&format!(
                "expected at most {MAX_PREFIXES} `prefixes`, of 1 to {MAX_TEXT_LENGTH} bytes each"
            ));
        }
        if request.all == (request.incident.is_some() || selector != Selector::default() || !prefixes.is_empty()) {
            return reject("expected either `all`, or any of `incident`, `caches`, `labels`, `kinds` and `prefixes`");
        }
        let duration = request.duration.as_deref().map(parse_duration).transpose()?;
        if duration.is_some_and(|duration| !(1..=MAX_SILENCE_DAYS * 86_400).contains(&duration.as_secs())) {
            return reject(&format!("expected a `duration` from 1 s to {MAX_SILENCE_DAYS} days"));
        }
        if self.record.silences.len() >= MAX_SILENCES {
            return reject(&format!("the limit of {MAX_SILENCES} silences is reached"));
        }
        let target = request.incident.map(|id| self.find_active_incident(&id)).transpose()?;
        let flapping = target.and_then(|tracked| tracked.state.flapping.as_ref());
        let incident_id =
            flapping.map(|flapping| &flapping.first_incident_id).or(target.map(|tracked| &tracked.incident.id));
        let silence = Silence {
            incident: incident_id.cloned(),
            id: self.generate_id()[..8].to_owned(),
            selector,
            prefixes,
            starts_at: now.time,
            ends_at: duration.map(|duration| now.time.add_duration(duration)),
            by: text::sanitize_line(&request.by, MAX_TEXT_LENGTH),
            note: text::sanitize_line(&request.note, MAX_TEXT_LENGTH),
        };
        if !self.is_silence_active(&silence, now) {
            return reject(
                "no matching incident is open, so a silence until recovery would end immediately; set a duration",
            );
        }
        self.record.silences.push(silence.clone());
        (self.dirty.record, self.evaluate_at) = (true, 0.0);
        Ok(silence)
    }

    pub fn remove_silence(&mut self, id: &str) -> Result<(), CommandError> {
        let index = self.record.silences.iter().position(|silence| silence.id == id);
        let not_found = || CommandError::NotFound(format!("no silence has the id `{}`", text::sanitize_line(id, 40)));
        self.record.silences.remove(index.ok_or_else(not_found)?);
        (self.dirty.record, self.evaluate_at) = (true, 0.0);
        Ok(())
    }

    pub fn list_silences(&self) -> &[Silence] {
        &self.record.silences
    }

    fn is_silence_active(&self, silence: &Silence, now: Now) -> bool {
        let is_unresolved_match = |tracked: &TrackedIncident| {
            let is_relevant = silence.incident.is_some() || tracked.incident.severity.is_paging();
            tracked.is_active() && is_relevant && silence.matches(tracked, &self.routing.labels)
        };
        silence.ends_at.map_or_else(|| self.incidents.values().any(is_unresolved_match), |ends_at| now.time < ends_at)
    }

    pub(super) fn expire_silences(&mut self, now: Now) {
        for silence in std::mem::take(&mut self.record.silences) {
            if self.is_silence_active(&silence, now) {
                silence.ends_at.into_iter().for_each(|ends_at| self.schedule_evaluation(ends_at, now));
                self.record.silences.push(silence);
            } else {
                self.dirty.record = true;
            }
        }
    }
}

fn parse_duration(text: &str) -> Result<Duration, CommandError> {
    humantime::parse_duration(&text.to_lowercase()).map_err(|_| {
        CommandError::InvalidRequest(format!("expected a duration such as `30s`, `10m` or `2h`, not `{text}`"))
    })
}
