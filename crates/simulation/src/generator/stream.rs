//! A compound Poisson stream of page views on one feature, drawn in aggregate or key by key.

use std::ops::Range;

use super::feature::{ABSENT_ROWS, Feature, MissKind, NULL_ROWS, UNCACHED_ROWS};
use crate::random::Random;
use crate::server::{Origin, Server};

/// When a stream or a job runs.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub start_time: f64,
    pub seconds: f64,
    pub period: f64,
    /// The rate grows linearly for this long.
    pub ramp_seconds: f64,
}

impl Schedule {
    pub fn new(start_time: f64, seconds: f64, period: f64) -> Self {
        Self { start_time, seconds, period, ramp_seconds: 0.0 }
    }

    /// The mean share of the full rate over `interval`, which is shorter than the pause between two runs.
    pub fn get_intensity(&self, interval: &Range<f64>) -> f64 {
        if interval.end <= self.start_time {
            return 0.0;
        }
        let (end, length) = ((interval.end - self.start_time) % self.period, interval.end - interval.start);
        let overlap = (end.min(self.seconds) - (end - length).max(0.0)).max(0.0);
        overlap / length * if end < self.ramp_seconds { end / self.ramp_seconds } else { 1.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Stream {
    pub feature_index: usize,
    pub read_rate: f64,
    /// The number of keys in a page view is uniform over this range.
    pub page_sizes: Range<u64>,
    pub miss_ratio: f64,
    /// A page view is cold with probability `miss_ratio`, and misses this much more often than the others.
    pub correlation: f64,
    pub absent_share: f64,
    pub hosts: Range<u64>,
    /// `None` for user traffic, which follows the application's load.
    pub schedule: Option<Schedule>,
    pub is_injected: bool,
}

/// A stream's parameters during one interval.
pub struct StreamStep<'a> {
    pub stream: &'a Stream,
    pub feature: &'a mut Feature,
    pub server: &'a mut Server,
    pub random: &'a mut Random,
    pub read_rate: f64,
    pub miss_ratio: f64,
}

impl StreamStep<'_> {
    /// Returns the database reads of `interval`, indexed by [`MissKind`].
    pub fn run_interval(&mut self, interval: &Range<f64>) -> [f64; 3] {
        let sizes = &self.stream.page_sizes;
        let expected_pages =
            self.read_rate * (interval.end - interval.start) * 2.0 / (sizes.start + sizes.end - 1) as f64;
        let warm_ratio = self.miss_ratio * (1.0 - self.stream.correlation);
        let classes = [(self.miss_ratio, warm_ratio + self.stream.correlation), (1.0 - self.miss_ratio, warm_ratio)];
        let (mut total_pages, mut total_reads, mut misses) = (0.0, 0.0, [0.0; 3]);
        for (share, miss_ratio) in classes {
            let page_count = self.random.draw_poisson(share * expected_pages);
            total_pages += page_count;
            if self.server.is_monitored() {
                for _ in 0..page_count as u64 {
                    total_reads += self.log_page_view(interval, miss_ratio, &mut misses);
                }
                for _ in 0..self.random.draw_poisson(share * expected_pages) as u64 {
                    self.log_earlier_fills(interval, miss_ratio);
                }
            } else if page_count > 0.0 {
                let read_count = self.draw_read_count(page_count);
                let drawn = self.draw_misses(read_count, miss_ratio);
                misses = std::array::from_fn(|index| misses[index] + drawn[index]);
                total_reads += read_count;
            }
        }
        if total_pages > 0.0 {
            self.feature.count_reads(self.server, total_pages, total_reads, misses);
        }
        misses
    }

    fn draw_read_count(&mut self, page_count: f64) -> f64 {
        let sizes = &self.stream.page_sizes;
        if page_count < 8.0 {
            return (0..page_count as u32).map(|_| self.random.draw_integer(sizes.clone()) as f64).sum();
        }
        let (mean, width) = ((sizes.start + sizes.end - 1) as f64 / 2.0, (sizes.end - sizes.start) as f64);
        self.random.draw_normal_count(page_count * mean, page_count * (width * width - 1.0) / 12.0)
    }

    fn draw_misses(&mut self, read_count: f64, miss_ratio: f64) -> [f64; 3] {
        let miss_count = self.random.draw_binomial(read_count, miss_ratio);
        let absent_count = self.random.draw_binomial(miss_count, self.stream.absent_share);
        let lost_share = self.feature.working_set.lost_read_share * (1.0 - self.feature.parameters.null_hit_share);
        [miss_count - absent_count, absent_count, self.random.draw_binomial(read_count - miss_count, lost_share)]
    }

    fn draw_origin(&mut self, interval: &Range<f64>) -> Origin {
        Origin {
            time: self.random.draw_uniform(interval.start, interval.end),
            db: self.feature.parameters.db,
            host_index: self.random.draw_integer(self.stream.hosts.clone()),
            port: self.random.draw_integer(40_000..40_004),
        }
    }

    /// The row of one read at `time`, and why it misses if it does.
    fn draw_read(&mut self, miss_ratio: f64, time: f64) -> (u64, Option<MissKind>) {
        if self.random.draw_bool(miss_ratio) {
            let is_absent = self.random.draw_bool(self.stream.absent_share);
            let (rows, kind) =
                if is_absent { (ABSENT_ROWS, MissKind::Absent) } else { (UNCACHED_ROWS, MissKind::Uncached) };
            (self.random.draw_integer(rows), Some(kind))
        } else if self.random.draw_bool(self.feature.parameters.null_hit_share) {
            (self.random.draw_integer(NULL_ROWS), None)
        } else {
            let row = self.feature.working_set.draw_row(self.random);
            let is_lost = self.feature.working_set.loss.is_some() && !self.feature.is_present(row, time);
            (row, is_lost.then_some(MissKind::Lost))
        }
    }

    /// Returns the number of keys read, and adds to `misses`.
    fn log_page_view(&mut self, interval: &Range<f64>, miss_ratio: f64, misses: &mut [f64; 3]) -> f64 {
        let origin = self.draw_origin(interval);
        let fill_origin = Origin { time: origin.time + self.feature.draw_fill_seconds(self.random), ..origin };
        let mut rows = Vec::new();
        for _ in 0..self.random.draw_integer(self.stream.page_sizes.clone()) {
            let (row, miss) = self.draw_read(miss_ratio, origin.time);
            rows.push(row);
            let Some(kind) = miss else { continue };
            misses[kind as usize] += 1.0;
            if self.feature.is_filled_after(kind) {
                self.feature.record_fill_time(row, fill_origin.time);
                if fill_origin.time <= interval.end {
                    self.feature.log_write(self.server, fill_origin, row, true);
                }
            }
        }
        self.feature.log_reads(self.server, origin, &rows);
        rows.len() as f64
    }

    /// Logs the fills of one page view that complete in `interval`, if its reads came before `interval`.
    fn log_earlier_fills(&mut self, interval: &Range<f64>, miss_ratio: f64) {
        let origin = self.draw_origin(interval);
        let read_time = origin.time - self.feature.draw_fill_seconds(self.random);
        let is_running = |schedule: Schedule| schedule.get_intensity(&(read_time - 0.001..read_time)) > 0.0;
        if read_time >= interval.start || !self.stream.schedule.is_none_or(is_running) {
            return;
        }
        let is_after_loss = self.feature.working_set.loss.is_some_and(|loss| read_time > loss.start_time);
        for _ in 0..self.random.draw_integer(self.stream.page_sizes.clone()) {
            if let (row, Some(kind)) = self.draw_read(miss_ratio, origin.time)
                && self.feature.is_filled_after(kind)
                && (kind != MissKind::Lost || is_after_loss)
            {
                self.feature.log_write(self.server, origin, row, true);
            }
        }
    }
}
