//! Creates automatic bans, sets their duration and removes them.
//!
//! A blocked request never causes or extends a ban, and only shows that the visitor is still active. A visitor that
//! exceeds the threshold within `REPEAT_WINDOW_SECONDS` of a ban is banned again without a new incident.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use cachewarden_model::protection::{Ban, IpNetwork, Mode, PolicyRules, Visit};
use cachewarden_model::{Incident, Kind, Now, Time, text};
use serde::{Deserialize, Serialize};

use super::attribution::Outlier;
use super::bans::BanList;
use super::journal::{Journal, RecordKey};
use super::visitors::VisitorTable;
use super::{PolicyInput, attribution};

const REPEAT_WINDOW_SECONDS: f64 = 3600.0;
const EXEMPTION_SECONDS: f64 = 3600.0;
/// How long an ended ban still lengthens the next one.
const HISTORY_RETENTION_SECONDS: f64 = 86_400.0;
/// The ratio of a ban's duration to that of the visitor's previous ban.
const DURATION_MULTIPLIER: f64 = 3.0;
/// A visitor below this many requests per second is idle.
const IDLE_RATE_THRESHOLD: f64 = 1.0;
const RATE_TIME_CONSTANT_SECONDS: f64 = 5.0;
/// Log lines received within this time of a ban may predate it.
const LOG_LAG_SECONDS: f64 = 10.0;
const MIN_UPDATE_INTERVAL_SECONDS: f64 = 0.2;
/// An incident that has not paged by this age no longer freezes the visitors' baselines.
const BASELINE_FREEZE_SECONDS: f64 = 60.0;

/// Sources are counted separately, since one request may appear in both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VisitSource {
    Log,
    Reports,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BanHistory {
    cache: String,
    incident: String,
    #[serde(rename = "strikes")]
    ban_count: u8,
    /// When the latest ban ends, or ended.
    pub(super) until: Time,
    /// Whether the latest ban was removed manually.
    #[serde(rename = "pardoned")]
    pub(super) is_exempt: bool,
    /// Nulls per second above the baseline, at the time of the ban.
    #[serde(rename = "excess")]
    pub(super) excess_rate: f32,
}

/// The requests of a visitor under an automatic ban.
struct BlockedRequestStats {
    since: f64,
    enforced: bool,
    pending_count: f64,
    rate: f64,
    last_active_seconds: f64,
    /// False until blocked requests are observed. A packet filter hides them, so their absence does not imply idleness.
    is_observable: bool,
}

#[derive(Default)]
pub struct AutomaticBans {
    pub histories: BTreeMap<IpNetwork, BanHistory>,
    /// For each open incident and reason, the first culprit that was not banned.
    skipped_culprits: BTreeMap<String, BTreeMap<&'static str, IpNetwork>>,
    active_bans: BTreeMap<IpNetwork, BlockedRequestStats>,
    visitor_tables: BTreeMap<(Arc<str>, VisitSource), VisitorTable>,
    /// The monotonic seconds of each ban created in the last minute.
    recent_ban_times: VecDeque<f64>,
    last_update_seconds: Option<f64>,
    seed: u64,
}

/// The rest of the policy's state that a ban decision reads or modifies.
pub struct BanContext<'a> {
    pub now: Now,
    pub rules: &'a PolicyRules,
    pub bans: &'a mut BanList,
    pub journal: &'a mut Journal,
}

pub fn is_suspected_attack(now: Now, incident: &Incident) -> bool {
    let is_recent = now.time.seconds_since(incident.started_at).abs() < BASELINE_FREEZE_SECONDS;
    matches!(incident.kind, Kind::Penetration | Kind::MissSurge | Kind::NullSurge)
        && (incident.severity.is_paging() || is_recent)
}

/// Whether visitors are banned for `incident`. Unlike rules and remedies, bans do not wait until it pages.
pub fn triggers_bans(incident: &Incident) -> bool {
    incident.kind == Kind::Penetration && (incident.exceeds_threshold || incident.severity.is_paging())
}

impl AutomaticBans {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn has_visitors(&self) -> bool {
        !self.visitor_tables.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.visitor_tables.is_empty() && self.active_bans.is_empty()
    }

    pub fn count_active_bans(&self) -> usize {
        self.active_bans.len()
    }

    /// Applies the mode, exemptions and access logs of `context.rules` to the existing state.
    pub fn apply_rules(&mut self, context: &mut BanContext<'_>) {
        let enforced = context.rules.mode == Mode::Enforce;
        self.visitor_tables.retain(|(cache, source), _| {
            *source == VisitSource::Reports || context.rules.logged_caches.contains(cache)
        });
        for cache in &context.rules.logged_caches {
            self.visitor_tables
                .entry((cache.clone(), VisitSource::Log))
                .or_insert_with(|| VisitorTable::new(self.seed));
        }
        let existing_bans: Vec<Ban> =
            self.histories.keys().filter_map(|address| context.bans.get_automatic_ban(*address)).cloned().collect();
        for ban in existing_bans {
            if context.rules.access.exempt.overlaps(ban.address) {
                self.remove_ban(context, ban.address, "it is a trusted proxy or on the never-ban list");
                continue;
            }
            if ban.enforced != enforced || !self.active_bans.contains_key(&ban.address) {
                self.active_bans.insert(ban.address, BlockedRequestStats::new(context.now, enforced));
            }
            if ban.enforced != enforced {
                context.journal.record_automatic_action(
                    context.now,
                    get_ban_action_name(enforced),
                    ban.address,
                    "the mode was changed",
                );
                context.bans.insert(Ban { enforced, ..ban }, context.journal);
            }
        }
    }

    pub fn record_visits(&mut self, now: Now, cache: &Arc<str>, source: VisitSource, visits: &[Visit]) {
        let table = self.visitor_tables.entry((cache.clone(), source)).or_insert_with(|| VisitorTable::new(self.seed));
        for visit in visits {
            match self.active_bans.get_mut(&visit.visitor) {
                None => table.record_visit(visit),
                Some(stats) => {
                    stats.pending_count += f64::from(if stats.enforced { visit.requests } else { visit.nulls });
                    stats.is_observable |= now.monotonic_seconds - stats.since > LOG_LAG_SECONDS;
                }
            }
        }
    }

    /// Exempts `address` from automatic bans for `EXEMPTION_SECONDS` after a manual unban.
    pub fn exempt_address(&mut self, now: Now, address: IpNetwork, journal: &mut Journal) {
        self.active_bans.remove(&address);
        if let Some(history) = self.histories.get_mut(&address) {
            (history.is_exempt, history.until, history.ban_count) = (true, now.time, 0);
            journal.dirty_keys.insert(RecordKey::BanHistory(address));
        }
    }

    pub fn step(&mut self, context: &mut BanContext<'_>, input: &PolicyInput) {
        for (address, count) in &input.blocked_counts {
            if let Some(stats) = self.active_bans.get_mut(address) {
                (stats.pending_count, stats.is_observable) = (stats.pending_count + f64::from(*count), true);
            }
        }
        self.active_bans.retain(|address, _| context.bans.get_automatic_ban(*address).is_some());
        let seconds =
            context.now.monotonic_seconds - *self.last_update_seconds.get_or_insert(context.now.monotonic_seconds);
        if seconds < MIN_UPDATE_INTERVAL_SECONDS {
            return;
        }
        self.last_update_seconds = Some(context.now.monotonic_seconds);
        self.skipped_culprits.retain(|id, _| input.incidents.iter().any(|incident| incident.id == *id));
        self.recent_ban_times.retain(|ban_time| context.now.monotonic_seconds - ban_time < 60.0);
        self.remove_idle_bans(context, input, seconds);
        self.visitor_tables.retain(|(_, source), table| *source == VisitSource::Log || !table.is_expired());
        let mut candidates = Vec::new();
        for ((cache, _), table) in &mut self.visitor_tables {
            let mut cache_incidents = input.incidents.iter().filter(|incident| incident.cache == **cache);
            let should_learn = !cache_incidents.clone().any(|incident| is_suspected_attack(context.now, incident));
            let penetration = cache_incidents.find(|incident| triggers_bans(incident));
            table.update_rates(seconds as f32, should_learn, penetration);
            candidates.extend(select_ban_candidates(context, &self.histories, cache, table, penetration));
        }
        candidates.into_iter().for_each(|candidate| self.apply_ban(context, candidate));
    }

    fn apply_ban(
        &mut self,
        context: &mut BanContext<'_>,
        BanCandidate { visitor, cache, incident, trigger }: BanCandidate,
    ) {
        let (now, rules, address) = (context.now, &context.rules.bans, visitor.address);
        let previous_history = self.histories.get(&address);
        let is_exempt = previous_history
            .is_some_and(|history| history.is_exempt && history.get_age_seconds(now) < EXEMPTION_SECONDS);
        if is_exempt
            || self.active_bans.contains_key(&address)
            || context.bans.enforced.find_covering_ban(address).is_some()
        {
            return;
        }
        // An application's reports do not show forwarding, so the logs of every cache are consulted.
        let is_proxy = self.visitor_tables.values().any(|table| table.is_proxy(address));
        let skip_conditions = [
            (context.rules.access.never_ban.overlaps(address), "is on the never-ban list"),
            (context.rules.access.proxies.overlaps(address), "is a trusted proxy that does not name its visitors"),
            (is_proxy, "forwards requests for many visitors; if it is your proxy or CDN, add it to trusted_proxies"),
            (
                !visitor.fits_routes,
                "gets nulls on paths that are not known to read this cache; if they do, list them in `routes`",
            ),
            (address.is_private(), "is a private address; if it is a proxy, add it to trusted_proxies"),
            (self.active_bans.len() >= rules.max_count, "is past the cap on automatic bans; use a whitelist"),
            (self.recent_ban_times.len() >= rules.per_minute, "is past the cap on bans a minute"),
        ];
        if let Some((_, skip_reason)) = skip_conditions.into_iter().find(|(is_met, _)| *is_met) {
            self.skipped_culprits.entry(incident).or_default().entry(skip_reason).or_insert(address);
            return;
        }
        let ban_count = previous_history.map_or(0, |history| history.ban_count);
        let seconds = (rules.duration.as_secs_f64() * DURATION_MULTIPLIER.powi(ban_count.into()))
            .min(rules.max_duration.as_secs_f64());
        let (since, enforced) = (now.time.truncate_to_seconds(), context.rules.mode == Mode::Enforce);
        let (until, reason) = (since.add_seconds(seconds), format!("{trigger}: {}", visitor.format_evidence()));
        let subject = format!("{address} for {}", text::format_duration(seconds));
        context.journal.record_automatic_action(now, get_ban_action_name(enforced), subject, &reason);
        let ban = Ban { address, since, expires_at: until, reason, enforced, incident: Some(incident.clone()) };
        context.bans.insert(ban, context.journal);
        // A ban that is only proposed does not lengthen the next one.
        let (ban_count, excess_rate) = (ban_count.saturating_add(enforced.into()), visitor.estimate_excess_rate());
        self.histories.insert(address, BanHistory { cache, incident, ban_count, until, is_exempt: false, excess_rate });
        context.journal.dirty_keys.insert(RecordKey::BanHistory(address));
        self.active_bans.insert(address, BlockedRequestStats::new(now, enforced));
        self.recent_ban_times.push_back(now.monotonic_seconds);
        self.visitor_tables.values_mut().for_each(|table| table.reset_visitor(address));
    }

    fn remove_idle_bans(&mut self, context: &mut BanContext<'_>, input: &PolicyInput, seconds: f64) {
        let (now, decay) = (context.now, (-seconds / RATE_TIME_CONSTANT_SECONDS).exp());
        let mut idle_addresses = Vec::new();
        for (address, stats) in &mut self.active_bans {
            let pending_count = std::mem::take(&mut stats.pending_count);
            stats.rate = decay * stats.rate + (1.0 - decay) * pending_count / seconds;
            if pending_count > 0.0 && stats.rate >= IDLE_RATE_THRESHOLD {
                stats.last_active_seconds = now.monotonic_seconds;
            }
            let Some(history) = self.histories.get(address) else { continue };
            let idle_timeout_seconds = context.rules.bans.idle_timeout.as_secs_f64()
                * DURATION_MULTIPLIER.powi(i32::from(history.ban_count.max(1)) - 1);
            let is_open = |incident: &Incident| incident.kind == Kind::Penetration && incident.cache == history.cache;
            if stats.is_observable
                && now.monotonic_seconds - stats.last_active_seconds >= idle_timeout_seconds
                && !input.incidents.iter().any(is_open)
            {
                idle_addresses.push(*address);
            }
        }
        for address in idle_addresses {
            self.remove_ban(context, address, "the incident is over and the visitor has stopped");
        }
        // Over capacity, a history is retained only for the repeat window.
        let is_over_capacity = self.histories.len() > 20 * context.rules.bans.max_count;
        let retention_seconds = if is_over_capacity { REPEAT_WINDOW_SECONDS } else { HISTORY_RETENTION_SECONDS };
        let expired_histories =
            self.histories.extract_if(.., |_, history| history.get_age_seconds(now) > retention_seconds);
        context.journal.dirty_keys.extend(expired_histories.map(|(address, _)| RecordKey::BanHistory(address)));
    }

    fn remove_ban(&mut self, context: &mut BanContext<'_>, address: IpNetwork, reason: &str) {
        self.active_bans.remove(&address);
        context.bans.remove(address, context.journal);
        context.journal.record_automatic_action(context.now, "unban", address, reason);
        self.histories.entry(address).and_modify(|history| history.until = context.now.time);
        context.journal.dirty_keys.insert(RecordKey::BanHistory(address));
    }

    /// One sentence for each reason why a culprit of `incident` is not banned.
    pub fn describe_skipped_culprits(&self, incident: &str, bans: &BanList) -> Vec<String> {
        let culprits = self.skipped_culprits.get(incident).into_iter().flatten();
        culprits
            .filter(|(_, address)| bans.find_effective_ban(**address).is_none())
            .map(|(reason, address)| format!("Not banned: {address}, which {reason}."))
            .collect()
    }

    /// The visitors whose latest automatic ban was created for `incident`, by descending excess rate.
    pub fn list_culprits(&self, incident: &str) -> Vec<(IpNetwork, &BanHistory)> {
        let histories = self.histories.iter().filter(|(_, history)| history.incident == incident);
        let mut culprits: Vec<_> = histories.map(|(address, history)| (*address, history)).collect();
        culprits.sort_by(|(_, a), (_, b)| b.excess_rate.total_cmp(&a.excess_rate));
        culprits
    }
}

impl BanHistory {
    /// Seconds since the latest ban ended.
    fn get_age_seconds(&self, now: Now) -> f64 {
        now.time.seconds_since(self.until)
    }
}

impl BlockedRequestStats {
    fn new(now: Now, enforced: bool) -> Self {
        Self {
            since: now.monotonic_seconds,
            enforced,
            pending_count: 0.0,
            rate: 0.0,
            last_active_seconds: now.monotonic_seconds,
            is_observable: !enforced,
        }
    }
}

struct BanCandidate {
    visitor: Outlier,
    cache: String,
    incident: String,
    trigger: String,
}

fn select_ban_candidates(
    context: &BanContext<'_>,
    histories: &BTreeMap<IpNetwork, BanHistory>,
    cache: &str,
    table: &VisitorTable,
    penetration: Option<&Incident>,
) -> Vec<BanCandidate> {
    if penetration.is_none() && histories.is_empty() {
        return Vec::new();
    }
    let outliers = attribution::find_outliers(table, context.rules.bans.min_rate as f32);
    let create_candidate = |visitor: Outlier, incident: &str, trigger: String| {
        visitor.stats.is_active.then(|| BanCandidate {
            visitor,
            cache: cache.to_owned(),
            incident: incident.to_owned(),
            trigger,
        })
    };
    let Some(penetration) = penetration else {
        let to_repeat_candidate = |visitor: Outlier| {
            let history = histories.get(&visitor.address).filter(|history| history.cache == cache)?;
            let is_repeat = history.ban_count > 0 && history.get_age_seconds(context.now) < REPEAT_WINDOW_SECONDS;
            create_candidate(visitor, &history.incident, format!("Flooding {cache} again after a ban"))
                .filter(|_| is_repeat && visitor.fits_routes)
        };
        return outliers.into_iter().filter_map(to_repeat_candidate).collect();
    };
    let banned_rates =
        histories.values().filter(|history| history.incident == penetration.id).map(|history| history.excess_rate);
    let extra_reads = penetration.extra_reads.unwrap_or(0.0) as f32;
    attribution::select_culprits(table, &outliers, extra_reads, banned_rates)
        .into_iter()
        .chain(attribution::find_unattributed_outlier(table, &outliers, extra_reads))
        .filter_map(|visitor| create_candidate(visitor, &penetration.id, penetration.format_headline()))
        .collect()
}

fn get_ban_action_name(enforced: bool) -> &'static str {
    if enforced { "ban" } else { "propose ban" }
}
