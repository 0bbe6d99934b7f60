//! The server CPU time used by the daemon's commands, estimated from measured unit costs and capped per minute.

use cachewarden_model::{Plan, Poll, Sample};

/// Unit costs in server CPU seconds, on the slowest supported version. `benches/` measures the total.
mod cpu_cost {
    /// Includes the amortised cost of the commands that are sent less often.
    pub const POLL: f64 = 140e-6;
    pub const PROBE: f64 = 2e-6;
    pub const SCANNED_KEY: f64 = 2e-6;
    pub const SLOW_LOG: f64 = 40e-6;
    pub const CAPTURE: f64 = 500e-6;
    pub const CAPTURED_LINE: f64 = 3e-6;
    pub const CAPTURED_BYTE: f64 = 75e-9;
    pub const LISTED_CLIENT: f64 = 1.7e-6;
}

const SLOT_COUNT: usize = 12;
const SLOT_SECONDS: f64 = 5.0;
const WINDOW_SECONDS: f64 = SLOT_COUNT as f64 * SLOT_SECONDS;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tier {
    #[default]
    Quiet,
    Busy,
    Incident,
}

impl Tier {
    /// The share of one core that may be used, averaged over a minute.
    pub fn get_cpu_share(self) -> f64 {
        match self {
            Self::Quiet => 0.0004,
            Self::Busy => 0.001,
            Self::Incident => 0.02,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    number: i64,
    normal: f64,
    incident: f64,
}

#[derive(Default)]
pub struct Budget {
    /// The tier of the plan being executed.
    pub tier: Tier,
    /// The number of absent keys that this plan probes again.
    pub recheck_count: usize,
    slots: [Slot; SLOT_COUNT + 1],
    latest_slot_number: i64,
    pub total: f64,
}

impl Budget {
    /// No probe, and no command under MONITOR, may block the server for longer.
    const MAX_BLOCKING_SECONDS: f64 = 0.01;
    pub const MAX_COMMAND_BYTES: f64 = Self::MAX_BLOCKING_SECONDS / cpu_cost::CAPTURED_BYTE;

    /// `large_write_bytes` is input that the server may have escaped for a capture without the line being received.
    pub fn record_poll_cost(&mut self, now_seconds: f64, poll: &Poll, large_write_bytes: f64) {
        let mut cost = cpu_cost::POLL
            + (poll.key_ttls.len() + poll.key_sizes.len() + std::mem::take(&mut self.recheck_count)) as f64
                * cpu_cost::PROBE
            + poll.big_key_sizes.len() as f64 * cpu_cost::PROBE
            + poll.key_scan.as_ref().map_or(0.0, |scan| Self::estimate_scan_cost(scan.key_count, scan.probe_count));
        cost += poll.sizing_probe_count as f64 * cpu_cost::PROBE;
        if !poll.command_totals.is_empty() || !poll.slow_commands.is_empty() {
            cost += cpu_cost::SLOW_LOG;
        }
        if !poll.client_totals.is_empty() {
            cost += poll.sample.clients.unwrap_or(0.0).min(Plan::MAX_LISTED_CLIENTS) * cpu_cost::LISTED_CLIENT;
        }
        if let Some(capture) = &poll.capture {
            let is_received = capture.max_command_bytes > Self::MAX_COMMAND_BYTES;
            let large_write_bytes = if is_received { 0.0 } else { large_write_bytes };
            cost += Self::estimate_capture_overhead(
                capture.probe_count,
                capture.has_listed_clients.then_some(&poll.sample),
            ) + Self::estimate_stream_cost(capture.line_count, capture.argument_bytes + large_write_bytes);
        }
        if let Some(sample) = &poll.miss_sample {
            cost += cpu_cost::CAPTURE + sample.count_misses() * cpu_cost::CAPTURED_LINE;
        }
        self.latest_slot_number = (now_seconds / SLOT_SECONDS) as i64;
        let slot = &mut self.slots[self.latest_slot_number.rem_euclid(SLOT_COUNT as i64 + 1) as usize];
        if slot.number != self.latest_slot_number {
            *slot = Slot { number: self.latest_slot_number, ..Slot::default() };
        }
        *(if self.tier == Tier::Incident { &mut slot.incident } else { &mut slot.normal }) += cost;
        self.total += cost;
    }

    /// The part of a capture's cost that does not grow with its length.
    pub fn estimate_capture_overhead(probes: f64, client_list_sample: Option<&Sample>) -> f64 {
        let clients = client_list_sample.and_then(|sample| sample.clients).unwrap_or(0.0);
        cpu_cost::CAPTURE + probes * cpu_cost::PROBE + clients * cpu_cost::LISTED_CLIENT
    }

    pub fn estimate_scan_cost(key_count: f64, probe_count: f64) -> f64 {
        key_count * cpu_cost::SCANNED_KEY + probe_count * cpu_cost::PROBE
    }

    pub fn estimate_stream_cost(lines: f64, argument_bytes: f64) -> f64 {
        lines * cpu_cost::CAPTURED_LINE + argument_bytes * cpu_cost::CAPTURED_BYTE
    }

    /// The usage that counts against the current tier, as a share of one core over the last minute.
    pub fn get_used_share(&self) -> f64 {
        let recent_slots = self.slots.iter().filter(|slot| self.latest_slot_number - slot.number <= SLOT_COUNT as i64);
        // Usage in the incident tier must not exhaust the lower budget of the following minute.
        recent_slots
            .map(|slot| slot.normal + if self.tier == Tier::Incident { slot.incident } else { 0.0 })
            .sum::<f64>()
            / WINDOW_SECONDS
    }

    /// The remaining budget in server CPU seconds, after reserving the cost of upcoming polls.
    pub fn get_remaining_seconds(&self) -> f64 {
        let used_slot_count = self
            .slots
            .iter()
            .filter(|slot| self.latest_slot_number - slot.number <= SLOT_COUNT as i64 && slot.normal > 0.0)
            .count();
        let remaining_poll_count = (SLOT_COUNT + 2 - used_slot_count) as f64 * SLOT_SECONDS;
        (self.get_limit_seconds() - self.get_used_share() * WINDOW_SECONDS - remaining_poll_count * cpu_cost::POLL)
            .max(0.0)
    }

    pub fn get_limit_seconds(&self) -> f64 {
        self.tier.get_cpu_share() * WINDOW_SECONDS
    }
}
