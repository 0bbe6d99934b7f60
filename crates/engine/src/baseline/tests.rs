use std::f64::consts::TAU;
use std::ops::Range;

use super::*;
use crate::calendar::Calendar;
use cachewarden_model::{Period, Rules, Signal, Time, Zone};

/// A miss ratio in virtual time, diagnosed by its multiple alone. Times are days since a Monday's local midnight.
struct Fixture {
    baseline: Baseline,
    calendar: Calendar,
    origin: LocalTime,
    noise: fastrand::Rng,
    step_seconds: f64,
    adoption_count: u32,
}

const NOISE: f64 = 0.005;
const MINUTE: f64 = 60.0 / DAY;

fn get_min_fluctuation(usual: f64) -> f64 {
    Signal::MissRatio.get_min_fluctuation(usual)
}

impl Fixture {
    /// `period_bounds` is the start and the end of a declared period.
    fn new(step_seconds: f64, period_bounds: Option<[&str; 2]>) -> Self {
        let zone: Zone = Zone::try_from("Europe/Berlin".to_owned()).unwrap();
        let periods = period_bounds.map(|dates| {
            let [start, end] = dates.map(|date| Period::parse_time(date, &zone).unwrap());
            Period {
                name: "sale".into(),
                first_occurrence: start..end,
                repeat: None,
                caches: Vec::new(),
                multiples: Default::default(),
            }
        });
        let rules = Rules { periods: periods.into_iter().collect(), zone, ..Rules::default() };
        // Daylight-saving time ends on day 20.
        let origin = rules.zone.to_local_time(Period::parse_time("2026-10-05", &rules.zone).unwrap());
        let (baseline, noise) = (Baseline::default(), fastrand::Rng::with_seed(1));
        Self { baseline, calendar: Calendar::new(rules), origin, noise, step_seconds, adoption_count: 0 }
    }

    fn get_time(&self, day: f64) -> Time {
        self.calendar
            .zone()
            .resolve_times(LocalTime::from_millis(self.origin.as_millis() + (day * DAY * 1000.0) as i64))[0]
    }

    /// The days on which `get_value`, with noise, pages.
    fn run(&mut self, days: Range<f64>, get_value: impl Fn(f64) -> f64) -> Vec<u32> {
        let (mut time, end, mut paged_days) = (self.get_time(days.start), self.get_time(days.end), Vec::new());
        while time < end {
            let evaluation = self.calendar.get_context("shop", time);
            let day = (evaluation.local.as_millis() - self.origin.as_millis()) as f64 / LocalTime::DAY_MILLIS as f64;
            let value = get_value(day) + NOISE * 2.0 * ((0..3).map(|_| self.noise.f64()).sum::<f64>() - 1.5);
            let estimate = self.baseline.compute_estimate(&evaluation, Some(value), get_min_fluctuation);
            let is_paging = estimate.is_some_and(|estimate| {
                estimate.compute_multiple(value) > evaluation.get_limits(Signal::MissRatio).alert
            });
            let class = if is_paging { ObservationClass::Harmful } else { ObservationClass::Harmless };
            self.adoption_count +=
                u32::from(self.baseline.learn(&evaluation, Observation::exact(value, class), get_min_fluctuation));
            paged_days.extend(is_paging.then_some(day as u32));
            time = time.add_seconds(self.step_seconds);
        }
        paged_days.dedup();
        paged_days
    }

    fn get_estimate(&mut self, day: f64) -> Option<BaselineEstimate> {
        let evaluation = self.calendar.get_context("shop", self.get_time(day));
        self.baseline.clone().compute_estimate(&evaluation, None, get_min_fluctuation)
    }
}

fn get_constant_ratio(_: f64) -> f64 {
    0.03
}

fn get_daily_cycle(day: f64) -> f64 {
    0.12 + 0.08 * (TAU * day).sin()
}

/// Adds 0.3 from 03:00 to 03:45 on the days that `is_job_day` selects.
fn add_job(is_job_day: impl Fn(u32) -> bool) -> impl Fn(f64) -> f64 {
    move |day| {
        get_constant_ratio(day)
            + if is_job_day(day as u32) && (3.0..3.75).contains(&(24.0 * day.fract())) { 0.3 } else { 0.0 }
    }
}

#[test]
fn mean_and_deviation_are_learned_in_30_seconds() {
    let mut fixture = Fixture::new(1.0, None);
    fixture.run(0.0..19.0 / DAY, get_constant_ratio);
    assert_eq!(fixture.get_estimate(19.0 / DAY), None);
    fixture.run(19.0 / DAY..30.0 / DAY, get_constant_ratio);
    let estimate = fixture.get_estimate(30.0 / DAY).unwrap();
    assert!((estimate.usual - 0.03).abs() < 0.003 && (estimate.fluctuation / NOISE - 1.0).abs() < 0.3, "{estimate:?}");
}

#[test]
fn daily_cycle_is_learned_at_any_sample_interval() {
    for step_seconds in [10.0, 300.0, HOUR] {
        let mut fixture = Fixture::new(step_seconds, None);
        assert_eq!(fixture.run(0.0..22.75, get_daily_cycle), [0u32; 0], "every {step_seconds} s");
        let estimate = fixture.get_estimate(22.75).unwrap();
        assert!((estimate.usual - get_daily_cycle(22.75)).abs() < 0.015, "every {step_seconds} s: {estimate:?}");
        // In the quiet hours, a value below the daily peak pages.
        assert!(estimate.compute_multiple(0.19) > 5.0, "every {step_seconds} s: {estimate:?}");
    }
}

#[test]
fn baseline_is_continuous_while_seasonality_is_learned() {
    let mut fixture = Fixture::new(60.0, None);
    fixture.run(0.0..0.5, get_daily_cycle);
    for hour in 13..8 * 24 {
        let day = f64::from(hour) / 24.0;
        fixture.run(day - 60.0 * MINUTE..day, get_daily_cycle);
        let [before, after] =
            [day - MINUTE / 2.0, day + MINUTE / 2.0].map(|day| fixture.get_estimate(day).unwrap().usual);
        assert!((before - after).abs() < 0.002, "at hour {hour}: {before} to {after}");
    }
}

#[test]
fn weekend_has_a_separate_baseline() {
    let get_weekly_cycle = |day: f64| if day as u32 % 7 >= 5 { 0.04 } else { 0.04 + 0.06 * (1.0 - (TAU * day).cos()) };
    let mut fixture = Fixture::new(300.0, None);
    fixture.run(0.0..25.5, get_weekly_cycle);
    assert!((fixture.get_estimate(25.5).unwrap().usual - 0.16).abs() < 0.015);
    fixture.run(25.5..26.5, get_weekly_cycle);
    assert!((fixture.get_estimate(26.5).unwrap().usual - 0.04).abs() < 0.015);
}

#[test]
fn a_nightly_job_pages_three_times_and_keeps_its_local_hour() {
    let mut fixture = Fixture::new(60.0, None);
    assert_eq!(fixture.run(0.0..24.0, add_job(|_| true)), [0, 1, 2]);
    assert!(fixture.get_estimate(24.0 + 3.5 / 24.0).unwrap().compute_multiple(0.7) > 5.0);
    assert!(fixture.get_estimate(24.5).unwrap().compute_multiple(0.08) > 5.0);
}

#[test]
fn start_during_a_job_does_not_reduce_sensitivity_in_other_hours() {
    for hour in 0..24 {
        let start = (f64::from(hour) + 0.4) / 24.0;
        let is_in_job = |day: f64| (day - start + 30.0 * MINUTE).rem_euclid(1.0) < 120.0 * MINUTE;
        let mut fixture = Fixture::new(60.0, None);
        let paged_days =
            fixture.run(start..start + 9.5, |day| get_constant_ratio(day) + if is_in_job(day) { 0.37 } else { 0.0 });
        assert!(paged_days.iter().all(|day| *day < 6), "from hour {hour}: {paged_days:?}");
        assert!(fixture.get_estimate(start + 9.5).unwrap().compute_multiple(0.08) > 5.0, "from hour {hour}");
    }
}

#[test]
fn a_weekly_job_pages_twice() {
    assert_eq!(Fixture::new(60.0, None).run(0.0..36.0, add_job(|day| day % 7 == 6)), [6, 13]);
}

#[test]
fn irregular_incident_pages_on_every_recurrence() {
    let mut fixture = Fixture::new(60.0, None);
    let get_irregular_incident =
        |day: f64| get_constant_ratio(day) + if (day * 24.0) as u32 % 29 == 28 { 0.08 } else { 0.0 };
    assert_eq!(fixture.run(0.0..29.0 * 12.0 / 24.0, get_irregular_incident).len(), 12);
    assert!(fixture.get_estimate(14.6).unwrap().fluctuation < 1.3 * NOISE);
}

#[test]
fn one_outlier_raises_the_fluctuation_by_at_most_25_percent() {
    let mut fixture = Fixture::new(1.0, None);
    fixture.run(0.0..0.1, get_constant_ratio);
    let (before, evaluation) =
        (fixture.get_estimate(0.1).unwrap(), fixture.calendar.get_context("shop", fixture.get_time(0.1)));
    fixture.baseline.learn(&evaluation, Observation::exact(1e9, ObservationClass::Harmless), get_min_fluctuation);
    fixture.run(0.1..0.2, get_constant_ratio);
    assert!(fixture.get_estimate(0.2).unwrap().fluctuation <= 1.26 * before.fluctuation);
}

#[test]
fn low_read_counts_do_not_raise_the_fluctuation() {
    let mut fixture = Fixture::new(1.0, None);
    fixture.run(0.0..0.1, get_constant_ratio);
    for second in 0..20_000 {
        let evaluation = fixture.calendar.get_context("shop", fixture.get_time(0.1).add_seconds(second.into()));
        let value = f64::from(u8::from(fixture.noise.f64() < 0.03));
        fixture.baseline.compute_estimate(&evaluation, Some(value), get_min_fluctuation);
        fixture.baseline.learn(
            &evaluation,
            Observation { value, standard_error: 0.5, class: ObservationClass::Harmless },
            get_min_fluctuation,
        );
    }
    assert!(fixture.get_estimate(0.34).unwrap().fluctuation < 1.3 * NOISE);
}

#[test]
fn a_lasting_shift_is_adopted_once_and_pages_again_after_a_recovery() {
    let mut fixture = Fixture::new(10.0, None);
    fixture.run(0.0..2.0, get_constant_ratio);
    fixture.run(2.0..2.12, |_| 0.3);
    assert_eq!(fixture.adoption_count, 0);
    fixture.run(2.12..2.13, |_| 0.3);
    assert_eq!((fixture.run(2.13..3.0, |_| 0.3), fixture.adoption_count), (vec![], 1));
    assert_eq!((fixture.run(3.0..3.02, get_constant_ratio), fixture.adoption_count), (vec![], 1));
    assert_eq!(fixture.run(3.02..3.03, |_| 0.3), [3]);
}

#[test]
fn gradual_degradation_is_not_learned() {
    let mut fixture = Fixture::new(10.0, None);
    fixture.run(0.0..7.0, get_constant_ratio);
    assert_eq!(fixture.run(7.0..7.25, |day| 0.03 + 0.4 * (day - 7.0)), [7]);
}

#[test]
fn period_does_not_change_the_baseline() {
    let mut fixture = Fixture::new(60.0, Some(["2026-10-08", "2026-10-12"]));
    fixture.run(0.0..3.0, get_constant_ratio);
    assert_eq!(fixture.run(3.0..7.0, |_| 0.15), [0u32; 0]);
    assert_eq!(fixture.run(7.0..7.01, |_| 0.08), [7]);
}

#[test]
fn a_baseline_that_begins_in_a_period_still_warms_up() {
    let mut fixture = Fixture::new(1.0, Some(["2026-10-01", "2026-10-12"]));
    fixture.run(0.0..MINUTE, get_constant_ratio);
    assert_eq!(fixture.run(MINUTE..2.0 * MINUTE, |_| 0.6), [0]);
}

#[test]
fn seasonality_survives_a_gap_and_a_clock_step() {
    let mut fixture = Fixture::new(300.0, None);
    fixture.run(0.0..10.0, get_daily_cycle);
    fixture.run(3000.0..3000.0 + 10.0 * MINUTE, |_| get_daily_cycle(0.0));
    fixture.run(9.9..9.91, |_| get_daily_cycle(9.9));
    assert_eq!(fixture.run(11.25..12.25, get_daily_cycle), [0u32; 0]);
    assert!((fixture.get_estimate(12.25).unwrap().usual - get_daily_cycle(12.25)).abs() < 0.01);
}

#[test]
fn seeding_suppresses_a_known_job_and_keeps_the_current_level() {
    let get_value = |day| add_job(|_| true)(day) + get_daily_cycle(day);
    let (mut historical, mut live) = (Fixture::new(60.0, None), Fixture::new(1.0, None));
    historical.run(0.0..14.75, get_value);
    live.run(14.75..14.76, get_value);
    let before = live.get_estimate(14.76).unwrap();
    live.baseline.seed(historical.baseline);
    assert!((live.get_estimate(14.76).unwrap().usual - before.usual).abs() < 1e-4);
    assert_eq!(live.run(14.76..15.76, get_value), [0u32; 0]);
}

#[test]
fn a_month_takes_about_six_kilobytes() {
    let mut fixture = Fixture::new(300.0, None);
    fixture.run(0.0..30.0, get_daily_cycle);
    let saved = rmp_serde::to_vec_named(&fixture.baseline).unwrap();
    assert!(saved.len() < 6500, "{}", saved.len());
    assert_eq!(rmp_serde::from_slice::<Baseline>(&saved).unwrap(), fixture.baseline);
}

#[test]
fn clock_step_does_not_adopt_a_new_excursion() {
    for class in [ObservationClass::InEpisode, ObservationClass::Harmless] {
        let mut fixture = Fixture::new(1.0, None);
        fixture.run(0.0..5.0 * MINUTE, |_| 0.03);
        let start_time = fixture.get_time(5.0 * MINUTE);
        for seconds in [0.0, 1.0, 2.0, 7203.0, 7204.0, 7205.0] {
            let evaluation = fixture.calendar.get_context("shop", start_time.add_seconds(seconds));
            let estimate = fixture.baseline.compute_estimate(&evaluation, Some(0.7), get_min_fluctuation).unwrap();
            assert!(estimate.usual < 0.05, "{class:?} at {seconds} s: {estimate:?}");
            assert!(!fixture.baseline.learn(&evaluation, Observation::exact(0.7, class), get_min_fluctuation));
        }
    }
}
