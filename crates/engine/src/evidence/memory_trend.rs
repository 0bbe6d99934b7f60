//! Forecasts when a node that cannot evict will reach its memory limit.
//!
//! The growth must be present in every quarter of a window, which excludes a step, and is extrapolated for at most
//! three times that window. It is then limited by its own deceleration, by the TTLs of the growing prefixes, and by
//! what followed the same growth a day or a week earlier. There is no forecast below a peak from which the memory has
//! since fallen, since a recurring job looks like a leak until it ends.

use std::collections::VecDeque;

use cachewarden_model::{EvictionPolicy, Now, Prefix, Sample, Time};
use serde::{Deserialize, Serialize};

use super::{Estimate, KeySample, KeyspaceEstimate};

/// Each is a multiple of 4.
const WINDOW_MINUTES: [usize; 6] = [240, 120, 60, 32, 12, 4];
/// A shorter window cannot tell a leak from an import. The second applies from `HIGH_USAGE_SHARE` of the limit.
const MIN_PAGING_WINDOW_MINUTES: usize = 120;
const MIN_HIGH_USAGE_PAGING_WINDOW_MINUTES: usize = 32;
const HIGH_USAGE_SHARE: f64 = 0.75;
const MAX_EXTRAPOLATION_FACTOR: usize = 3;
/// The horizon while the growth may be part of a cycle: in the first day, or below an earlier peak.
const SHORT_HORIZON_MINUTES: usize = 180;
/// Each quarter of the window must have this share of the mean growth.
const MIN_QUARTER_SHARE: f64 = 0.5;
/// A smaller growth in a window, as a share of the limit, is noise.
const MIN_GROWTH_SHARE: f64 = 0.002;
/// An earlier day had the same growth if it had this share of it.
const MIN_SEASONAL_SHARE: f64 = 0.5;
/// A forecast outlasts slower growth for this long, unless the growth stops or memory is freed.
const HOLD_SECONDS: f64 = 900.0;
const FREED_SHARE: f64 = 0.02;
/// The growth has stopped after a pause of this length, and of twice the longest earlier pause in its window.
const MIN_STOPPED_MINUTES: usize = 5;
/// An earlier peak must be exceeded by this share of the headroom above it, since the runs of a job vary in size.
const PEAK_MARGIN_SHARE: f64 = 0.1;
const PEAK_RETENTION_DAYS: usize = 8;
/// A `volatile-*` node cannot evict from the first evictable share of its memory, until that exceeds the second.
const NEGLIGIBLE_EVICTABLE_SHARES: (f64, f64) = (0.05, 0.1);
/// Memory that the key sample does not explain is evictable if more than this share of the keys has a TTL.
const NEGLIGIBLE_EXPIRING_KEY_SHARE: f64 = 0.001;

const SLOT_MINUTES: usize = 30;
const MINUTES_PER_DAY: usize = 24 * 60;
const SLOTS_PER_DAY: usize = MINUTES_PER_DAY / SLOT_MINUTES;
const MAX_MINUTES: usize = WINDOW_MINUTES[0] + 1;
const MAX_SLOTS: usize = 8 * SLOTS_PER_DAY;
const MAX_SNAPSHOTS: usize = WINDOW_MINUTES[0] / SLOT_MINUTES + 2;
const MAX_SNAPSHOT_PREFIXES: usize = 8;

#[derive(Clone, Debug)]
pub struct MemoryForecast {
    pub full_at: f64,
    pub bytes_per_second: f64,
    pub window_seconds: f64,
    pub should_page: bool,
    /// Each prefix that grew beyond its sampling error, with its share of the growth, the largest first.
    pub prefixes: Vec<(Prefix, f64)>,
    pub limit_bytes: f64,
    used_bytes: f64,
    expires_at: f64,
}

/// The largest prefixes and INFO's key counts in one minute.
struct Snapshot {
    minute: usize,
    prefixes: Vec<(Prefix, Estimate)>,
    /// No other prefix was larger.
    max_unlisted_bytes: f64,
    persistent_count: f64,
    expiring_count: f64,
}

/// A part of the growth, and the time for which it can continue before its keys expire.
struct GrowthComponent {
    share: f64,
    remaining_minutes: f64,
}

/// By day modulo the length: a day since the epoch, and the highest peak in bytes from which the memory fell on it.
/// Stored across daemon restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryPeaks([(u32, f32); PEAK_RETENTION_DAYS]);

impl MemoryPeaks {
    fn get_day(time: Time) -> u32 {
        (time.as_seconds() / (60 * MINUTES_PER_DAY) as f64) as u32
    }

    fn add_peak(&mut self, time: Time, bytes: f32) {
        let day = Self::get_day(time);
        let peak = &mut self.0[day as usize % PEAK_RETENTION_DAYS];
        *peak = (day, if peak.0 == day { peak.1.max(bytes) } else { bytes });
    }

    fn get_max_bytes(&self, time: Time) -> f64 {
        let recent_peaks =
            self.0.iter().filter(|(day, _)| day.abs_diff(Self::get_day(time)) < PEAK_RETENTION_DAYS as u32);
        recent_peaks.map(|(_, bytes)| f64::from(*bytes)).fold(0.0, f64::max)
    }
}

#[derive(Default)]
pub struct MemoryTrend {
    pub forecast: Option<Box<MemoryForecast>>,
    /// Whether a `volatile-*` policy can evict almost none of the memory, and the minute in which that was estimated.
    evictability: Option<(bool, u32)>,
    /// The highest value since the memory last fell by `FREED_SHARE` of the limit.
    current_peak_bytes: f32,
    pub earlier_peaks: MemoryPeaks,
    /// The current minute of the monotonic clock, and its lowest used memory.
    current: Option<(usize, f32)>,
    /// The values of past minutes, and of each `SLOT_MINUTES`th of them, oldest first. NaN where there was none.
    minutes: VecDeque<f32>,
    slots: VecDeque<f32>,
    snapshots: VecDeque<Snapshot>,
}

impl MemoryTrend {
    pub fn add_sample(&mut self, now: Now, sample: &Sample, key_sample: &KeySample) {
        let now_seconds = now.monotonic_seconds;
        self.update_evictability(now_seconds, sample, key_sample);
        let limit_bytes = match sample.max_memory {
            Some(limit_bytes) => self.cannot_evict(sample).then_some(limit_bytes),
            None => sample.system_memory.filter(|bytes| *bytes > 0.0),
        };
        let Some(used_bytes) = sample.used_memory else { return };
        let used_bytes = used_bytes - sample.client_buffer_bytes.unwrap_or(0.0);
        self.forecast.take_if(|forecast| {
            limit_bytes != Some(forecast.limit_bytes)
                || used_bytes < forecast.used_bytes - FREED_SHARE * forecast.limit_bytes
                || now_seconds > forecast.expires_at
        });
        let Some(limit_bytes) = limit_bytes else { return };
        let minute = (now_seconds / 60.0) as usize;
        let (previous_minute, min_bytes) = *self.current.get_or_insert((minute, used_bytes as f32));
        if minute <= previous_minute {
            self.current = Some((previous_minute, min_bytes.min(used_bytes as f32)));
            return;
        }
        self.current = Some((minute, used_bytes as f32));
        for past_minute in previous_minute.max(minute.saturating_sub(MAX_SLOTS * SLOT_MINUTES))..minute {
            let value = if past_minute == previous_minute { min_bytes } else { f32::NAN };
            push_bounded(&mut self.minutes, value, MAX_MINUTES);
            if past_minute.is_multiple_of(SLOT_MINUTES) {
                push_bounded(&mut self.slots, value, MAX_SLOTS);
            }
        }
        self.update_peaks(now.time, min_bytes, limit_bytes);
        if self.snapshots.back().is_none_or(|snapshot| minute - snapshot.minute >= SLOT_MINUTES) {
            let snapshot = create_snapshot(minute, sample, key_sample.estimate_keyspace(now_seconds).as_ref());
            push_bounded(&mut self.snapshots, snapshot, MAX_SNAPSHOTS);
        }
        let previous_forecast = self.forecast.take();
        self.forecast = previous_forecast.filter(|forecast| {
            self.find_longest_pause((forecast.window_seconds / 60.0) as usize, 60.0 * forecast.bytes_per_second)
                .is_some()
        });
        let earlier_peak_bytes = self.earlier_peaks.get_max_bytes(now.time);
        if f64::from(min_bytes) < earlier_peak_bytes + PEAK_MARGIN_SHARE * (limit_bytes - earlier_peak_bytes) {
            return;
        }
        let forecast = WINDOW_MINUTES.into_iter().find_map(|window_minutes| {
            self.forecast_window(now_seconds, window_minutes, limit_bytes, sample, key_sample)
        });
        let is_paging = self.forecast.as_ref().is_some_and(|forecast| forecast.should_page);
        if let Some(forecast) = forecast.filter(|forecast| forecast.should_page || !is_paging) {
            self.forecast = Some(Box::new(forecast));
        }
    }

    /// Whether the policy can evict none, or almost none, of the memory in `sample`.
    pub fn cannot_evict(&self, sample: &Sample) -> bool {
        sample.cannot_evict() || self.evictability.is_some_and(|(is_negligible, _)| is_negligible)
    }

    fn update_evictability(&mut self, now_seconds: f64, sample: &Sample, key_sample: &KeySample) {
        let minute = (now_seconds / 60.0) as u32;
        if sample.eviction_policy != Some(EvictionPolicy::ExpiringKeys) || sample.max_memory.is_none() {
            self.evictability = None;
        } else if self.evictability.is_none_or(|(_, estimated_minute)| estimated_minute != minute) {
            let (entry_share, exit_share) = NEGLIGIBLE_EVICTABLE_SHARES;
            let max_share = if self.cannot_evict(sample) { exit_share } else { entry_share };
            let share = estimate_evictable_share(sample, key_sample.estimate_keyspace(now_seconds).as_ref());
            self.evictability = Some((share.is_some_and(|share| share <= max_share), minute));
        }
    }

    fn update_peaks(&mut self, time: Time, used_bytes: f32, limit_bytes: f64) {
        if f64::from(self.current_peak_bytes - used_bytes) > FREED_SHARE * limit_bytes {
            self.earlier_peaks.add_peak(time, std::mem::take(&mut self.current_peak_bytes));
        }
        self.current_peak_bytes = self.current_peak_bytes.max(used_bytes);
    }

    /// The most minutes between two increases by `rate` bytes in the last `window_minutes`. `None` if the growth has
    /// stopped.
    fn find_longest_pause(&self, window_minutes: usize, rate: f64) -> Option<usize> {
        let (mut level, mut pause_minutes, mut longest_minutes) = (f64::NEG_INFINITY, 0, 0);
        let mut increase_count = 0;
        for bytes in self.minutes.iter().skip(self.minutes.len().saturating_sub(window_minutes + 1)) {
            pause_minutes += 1;
            if f64::from(*bytes) >= level + rate {
                // The first value only sets `level`, and the pause after it may precede the growth.
                if increase_count >= 2 {
                    longest_minutes = longest_minutes.max(pause_minutes);
                }
                (level, pause_minutes, increase_count) = (f64::from(*bytes), 0, increase_count + 1);
            }
        }
        (pause_minutes < MIN_STOPPED_MINUTES.max(2 * longest_minutes)).then_some(longest_minutes)
    }

    fn forecast_window(
        &self,
        now_seconds: f64,
        window_minutes: usize,
        limit_bytes: f64,
        sample: &Sample,
        key_sample: &KeySample,
    ) -> Option<MemoryForecast> {
        let (first_index, quarter_minutes) = (self.minutes.len().checked_sub(window_minutes + 1)?, window_minutes / 4);
        let levels: [f64; 5] = std::array::from_fn(|index| self.minutes[first_index + index * quarter_minutes].into());
        let increments: [f64; 4] = std::array::from_fn(|index| levels[index + 1] - levels[index]);
        let (used_bytes, growth) = (levels[4], levels[4] - levels[0]);
        let is_sustained = growth >= MIN_GROWTH_SHARE * limit_bytes
            && increments.iter().all(|increment| *increment >= MIN_QUARTER_SHARE * growth / 4.0);
        if !is_sustained {
            return None;
        }
        let rate = increments[3].min(growth / 4.0) / quarter_minutes as f64;
        let pause_seconds = 60.0 * self.find_longest_pause(window_minutes, rate)? as f64;
        let deceleration = ((increments[0] + increments[1] - increments[2] - increments[3]) / 4.0).max(0.0)
            / (quarter_minutes * quarter_minutes) as f64;
        let headroom = limit_bytes - used_bytes - sample.client_buffer_bytes.unwrap_or(0.0);
        // A peak may lie between two slots, so it must be exceeded by the growth of two slots.
        let max_peak_bytes = used_bytes - rate * (2 * SLOT_MINUTES) as f64;
        let mut earlier_slots = self.slots.iter().rev().skip(window_minutes / SLOT_MINUTES);
        let is_new_peak =
            self.slots.len() > SLOTS_PER_DAY && !earlier_slots.any(|bytes| f64::from(*bytes) > max_peak_bytes);
        let max_minutes = if is_new_peak { usize::MAX } else { SHORT_HORIZON_MINUTES };
        let horizon_minutes = (MAX_EXTRAPOLATION_FACTOR * window_minutes).min(max_minutes);
        if rate * (horizon_minutes as f64) < headroom {
            return None;
        }
        let keyspace = key_sample.estimate_keyspace(now_seconds);
        let first_minute = ((now_seconds / 60.0) as usize).saturating_sub(window_minutes);
        let earlier =
            self.snapshots.iter().rfind(|snapshot| snapshot.minute <= first_minute).or(self.snapshots.front())?;
        let (prefixes, components) = attribute_growth(earlier, sample, keyspace.as_ref(), rate);
        let project_growth = |minutes: usize| {
            let extrapolate = |component: &GrowthComponent| {
                let minutes = (minutes as f64).min(component.remaining_minutes).min(rate / deceleration);
                component.share * minutes * (rate - 0.5 * deceleration * minutes)
            };
            let seasonal_limits = [1, 7].map(|days| self.get_seasonal_growth(days, window_minutes, growth, minutes));
            seasonal_limits.into_iter().flatten().fold(components.iter().map(extrapolate).sum(), f64::min)
        };
        let remaining_minutes = (0..=horizon_minutes).find(|minutes| project_growth(*minutes) >= headroom)?;
        let is_usage_high = used_bytes >= HIGH_USAGE_SHARE * limit_bytes;
        let window_seconds = 60.0 * window_minutes as f64;
        Some(MemoryForecast {
            full_at: now_seconds + 60.0 * remaining_minutes as f64,
            bytes_per_second: rate / 60.0,
            window_seconds,
            should_page: window_minutes >= MIN_PAGING_WINDOW_MINUTES
                || (is_usage_high && window_minutes >= MIN_HIGH_USAGE_PAGING_WINDOW_MINUTES),
            prefixes,
            limit_bytes,
            used_bytes,
            expires_at: now_seconds + HOLD_SECONDS.min(window_seconds / 2.0).max(pause_seconds),
        })
    }

    /// The growth over the next `minutes` as it was `days` earlier, scaled to today's `growth` in the last
    /// `window_minutes`. `None` if that day did not have a similar growth.
    fn get_seasonal_growth(&self, days: usize, window_minutes: usize, growth: f64, minutes: usize) -> Option<f64> {
        let latest_minute = self.current?.0.checked_sub(1)?;
        let last_slot_minute = (self.slots.len().checked_sub(1 + days * SLOTS_PER_DAY)? * SLOT_MINUTES) as f64;
        let interpolate = |offset_minutes: f64| {
            let minute = last_slot_minute + (latest_minute % SLOT_MINUTES) as f64 + offset_minutes;
            let position = Some(minute / SLOT_MINUTES as f64).filter(|position| *position >= 0.0)?;
            let (before, after) = (self.slots.get(position as usize)?, self.slots.get(position as usize + 1)?);
            Some(f64::from(*before) + f64::from(after - before) * position.fract())
        };
        let level = interpolate(0.0)?;
        let earlier_growth = level - interpolate(-(window_minutes as f64))?;
        let later_growth = interpolate(minutes as f64)? - level;
        (earlier_growth >= MIN_SEASONAL_SHARE * growth).then(|| later_growth * (growth / earlier_growth).max(1.0))
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, value: T, max_length: usize) {
    if queue.len() == max_length {
        queue.pop_front();
    }
    queue.push_back(value);
}

fn count_keys_by_ttl(sample: &Sample) -> (f64, f64) {
    let expiring_count = sample.expiring_keys.unwrap_or(0.0);
    (sample.keys.unwrap_or(0.0) - expiring_count, expiring_count)
}

/// The share of the used memory in keys with a TTL. Memory whose TTLs are unknown counts as evictable.
fn estimate_evictable_share(sample: &Sample, keyspace: Option<&KeyspaceEstimate>) -> Option<f64> {
    let (key_count, expiring_count, used_bytes) = (sample.keys?, sample.expiring_keys?, sample.used_memory?);
    let estimates = keyspace.iter().flat_map(|keyspace| &keyspace.prefixes);
    let sampled_bytes = estimates.filter_map(|estimate| {
        let max_share = expiring_count / estimate.keys.value.max(1.0);
        Some(estimate.bytes?.value * (1.0 - estimate.persistent_ratio.unwrap_or(0.0)).min(max_share))
    });
    let unknown_bytes = match expiring_count > NEGLIGIBLE_EXPIRING_KEY_SHARE * key_count {
        true => keyspace.and_then(KeyspaceEstimate::get_significant_unattributed_bytes).unwrap_or(used_bytes),
        false => 0.0,
    };
    Some((sampled_bytes.sum::<f64>() + unknown_bytes) / used_bytes)
}

fn create_snapshot(minute: usize, sample: &Sample, keyspace: Option<&KeyspaceEstimate>) -> Snapshot {
    let estimates = keyspace.iter().flat_map(|keyspace| &keyspace.prefixes);
    let mut sizes = estimates.filter_map(|estimate| Some((estimate.prefix.clone(), estimate.bytes?)));
    let (persistent_count, expiring_count) = count_keys_by_ttl(sample);
    Snapshot {
        minute,
        prefixes: sizes.by_ref().take(MAX_SNAPSHOT_PREFIXES).collect(),
        max_unlisted_bytes: sizes
            .next()
            .map_or(if keyspace.is_some() { 0.0 } else { f64::INFINITY }, |(_, bytes)| bytes.high),
        persistent_count,
        expiring_count,
    }
}

/// Returns the prefixes that grew since `earlier`, and the components of a growth of `rate` bytes per minute.
fn attribute_growth(
    earlier: &Snapshot,
    sample: &Sample,
    keyspace: Option<&KeyspaceEstimate>,
    rate: f64,
) -> (Vec<(Prefix, f64)>, Vec<GrowthComponent>) {
    let (persistent_count, expiring_count) = count_keys_by_ttl(sample);
    let is_growth_expiring =
        expiring_count - earlier.expiring_count > (persistent_count - earlier.persistent_count).max(0.0);
    let estimates = keyspace.iter().flat_map(|keyspace| &keyspace.prefixes);
    let sizes: Vec<_> = estimates.filter_map(|estimate| Some((estimate, estimate.bytes?))).collect();
    let get_increase = |prefix: &Prefix, bytes: Estimate| {
        let listed = earlier.prefixes.iter().find(|(other, _)| other == prefix).map(|(_, bytes)| *bytes);
        let before = listed.unwrap_or(Estimate { high: earlier.max_unlisted_bytes, ..Estimate::default() });
        if bytes.low > before.high { bytes.value - before.value } else { 0.0 }
    };
    let mut weights: Vec<f64> = sizes.iter().map(|(estimate, bytes)| get_increase(&estimate.prefix, *bytes)).collect();
    let total_increase: f64 = weights.iter().sum();
    let mut prefixes: Vec<_> = (sizes.iter().zip(&weights).filter(|(_, increase)| **increase > 0.0))
        .map(|((estimate, _), increase)| (estimate.prefix.clone(), increase / total_increase))
        .collect();
    prefixes.sort_by(|left, right| right.1.total_cmp(&left.1));
    let is_expiring = |persistent_ratio: Option<f64>| persistent_ratio.map_or(is_growth_expiring, |ratio| ratio < 0.5);
    if prefixes.is_empty() {
        // INFO shows only whether the new keys have a TTL.
        for (weight, (estimate, bytes)) in weights.iter_mut().zip(&sizes) {
            *weight = bytes.value * f64::from(is_expiring(estimate.persistent_ratio) == is_growth_expiring);
        }
    }
    let total_weight: f64 = weights.iter().sum();
    let mut components = Vec::new();
    for ((estimate, bytes), weight) in sizes.iter().zip(weights).filter(|(_, weight)| *weight > 0.0) {
        let share = weight / total_weight;
        // A prefix that has filled for `age` minutes with a fixed TTL has a mean remaining TTL of `TTL - age / 2`, and
        // stops growing after another `TTL - age`.
        let age_minutes = bytes.value / (share * rate);
        let remaining_minutes = match is_expiring(estimate.persistent_ratio) {
            true => (estimate.mean_ttl_seconds.unwrap_or(0.0) / 60.0 - age_minutes / 2.0).max(0.0),
            false => f64::INFINITY,
        };
        components.push(GrowthComponent { share, remaining_minutes });
    }
    if components.is_empty() && !is_growth_expiring {
        components.push(GrowthComponent { share: 1.0, remaining_minutes: f64::INFINITY });
    }
    (prefixes, components)
}
