//! Detects that a node's address connects to a new primary, while the open connection stays on the old server.
//!
//! A second connection checks the address periodically, and at growing intervals after a demotion or a loss of reads.
//! The polling connection is replaced only if that reaches another primary, so the address of a real replica keeps its
//! connection. A primary with traffic is not checked, since the address may be a load balancer for several primaries.

use std::time::Duration;

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use super::info::{self, Replies};
use crate::config::Endpoint;
use crate::model::{Counter, Counters, Role, Sample};
use crate::redis_io::{Connector, ReadCommand, as_bytes};

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A replica or an idle primary is checked at this interval indefinitely.
const MAX_CHECK_INTERVAL: Duration = Duration::from_mins(5);
/// A loss of reads is a fall below this fraction of a mean of at least `MIN_READ_RATE` per second.
const READ_LOSS_FRACTION: f64 = 0.1;
const MIN_READ_RATE: f64 = 20.0;
/// A primary is idle below this mean of reads and writes per second, which allows for health checks.
const MAX_IDLE_RATE: f64 = 1.0;
/// This many consecutive connections must reach the same new primary, which is unlikely through a load balancer.
const CONFIRMATION_COUNT: usize = 4;
const MEAN_WINDOW_SECONDS: f64 = 30.0;
/// Limits the checks of a server with bursty traffic.
const MIN_READ_LOSS_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct EndpointWatcher {
    schedule: CheckSchedule,
    /// Receives true if the address has moved.
    pending_check: Option<oneshot::Receiver<bool>>,
}

impl EndpointWatcher {
    /// Starts a check if one is due. It runs as a task, since a slow connection attempt must not delay a poll.
    pub fn record_sample(&mut self, connector: &Connector, sample: &Sample) {
        self.schedule.is_unix_socket = matches!(connector.endpoint(), Endpoint::Unix(_));
        if !self.schedule.record_sample(Instant::now(), sample) || self.pending_check.is_some() {
            return;
        }
        let (connector, role, run_id_hash) = (connector.clone(), sample.role, sample.run_id_hash);
        let (sender, receiver) = oneshot::channel();
        self.pending_check = Some(receiver);
        tokio::spawn(async move {
            let has_moved = detect_new_primary(role, run_id_hash, || fetch_sample(&connector)).await;
            if has_moved {
                tracing::info!("{} now connects to a new primary; reconnecting", connector.endpoint());
            }
            let _ = sender.send(has_moved);
        });
    }

    /// Returns true once for each check that has reached a new primary.
    pub fn take_reconnect_request(&mut self) -> bool {
        let result = self.pending_check.as_mut().map(oneshot::Receiver::try_recv);
        self.pending_check.take_if(|_| result != Some(Err(TryRecvError::Empty)));
        result == Some(Ok(true))
    }
}

/// `role` and `run_id_hash` are those of the polled server. Each call of `fetch_sample` uses a new connection.
async fn detect_new_primary<F: Future<Output = Option<Sample>>>(
    role: Role,
    run_id_hash: Option<u64>,
    mut fetch_sample: impl FnMut() -> F,
) -> bool {
    let Some(first) = fetch_sample().await.filter(|sample| sample.role == Role::Primary) else { return false };
    if role != Role::Primary {
        return true;
    }
    if first.run_id_hash == run_id_hash {
        return false;
    }
    for _ in 1..CONFIRMATION_COUNT {
        if fetch_sample().await.is_none_or(|sample| sample.run_id_hash != first.run_id_hash) {
            return false;
        }
    }
    true
}

async fn fetch_sample(connector: &Connector) -> Option<Sample> {
    let mut client = connector.connect_read_only().await.ok()?;
    let reply = client.execute_command(ReadCommand::Info, &[], REPLY_TIMEOUT).await.ok()?;
    Some(info::parse_sample(&Replies { info: as_bytes(&reply)?.to_vec(), ..Replies::default() }))
}

#[derive(Default)]
struct CheckSchedule {
    is_unix_socket: bool,
    role: Option<Role>,
    run_id_hash: Option<u64>,
    /// The time and the counters of the previous sample.
    previous: Option<(Instant, Counters)>,
    mean_read_rate: f64,
    mean_write_rate: f64,
    /// The read rate below which the latest loss of reads continues. Zero once it has ended.
    read_loss_threshold: f64,
    /// The time of the latest demotion or loss of reads.
    triggered_at: Option<Instant>,
    next_check_at: Option<Instant>,
}

impl CheckSchedule {
    /// Returns true if a check is due. Discovery follows the failovers of a cluster.
    fn record_sample(&mut self, now: Instant, sample: &Sample) -> bool {
        if sample.is_clustered || sample.role == Role::Sentinel {
            return false;
        }
        let is_replica = sample.role == Role::Replica;
        let is_demoted = is_replica && self.role == Some(Role::Primary);
        if (self.role, self.run_id_hash) != (Some(sample.role), sample.run_id_hash) {
            (self.role, self.run_id_hash, self.previous) = (Some(sample.role), sample.run_id_hash, None);
            if !is_replica {
                (self.triggered_at, self.next_check_at, self.read_loss_threshold) = (None, None, 0.0);
            }
        }
        let may_trigger = self.triggered_at.is_none_or(|time| now - time >= MIN_READ_LOSS_INTERVAL);
        if (self.detect_read_loss(now, sample) && may_trigger) || is_demoted {
            (self.triggered_at, self.next_check_at) = (Some(now), Some(now));
        }
        let is_due = self.next_check_at.take_if(|time| now >= *time).is_some();
        if self.next_check_at.is_none() {
            let interval = self.triggered_at.map_or(MAX_CHECK_INTERVAL, |time| (now - time) / 2);
            self.next_check_at = (is_replica || !self.is_unix_socket || interval < MAX_CHECK_INTERVAL)
                .then(|| now + interval.clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL));
        }
        let is_idle = self.mean_read_rate + self.mean_write_rate < MAX_IDLE_RATE;
        is_due && (is_replica || is_idle || self.read_loss_threshold > 0.0)
    }

    /// Updates the mean rates, and returns true if the reads of the latest interval are lost.
    fn detect_read_loss(&mut self, now: Instant, sample: &Sample) -> bool {
        let Some((previous_time, previous)) = self.previous.replace((now, sample.counters.clone())) else {
            return false;
        };
        let counts = sample.counters.zip(&previous, |after, before| (after - before).max(0.0));
        let seconds = (now - previous_time).as_secs_f64().max(0.001);
        let weight = (seconds / MEAN_WINDOW_SECONDS).min(1.0);
        self.mean_write_rate += (counts[Counter::ValueCalls].unwrap_or(0.0) / seconds - self.mean_write_rate) * weight;
        let Some((hits, misses)) = counts[Counter::Hits].zip(counts[Counter::Misses]) else { return false };
        let rate = (hits + misses - sample.own_hits - sample.own_misses).max(0.0) / seconds;
        let is_lost = self.mean_read_rate >= MIN_READ_RATE && rate < READ_LOSS_FRACTION * self.mean_read_rate;
        if rate >= self.read_loss_threshold {
            self.read_loss_threshold = if is_lost { READ_LOSS_FRACTION * self.mean_read_rate } else { 0.0 };
        }
        self.mean_read_rate += (rate - self.mean_read_rate) * weight;
        is_lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the seconds of an hour at which a check is due. `get_state` returns a second's role and read count.
    fn simulate_checks(get_state: impl Fn(u64) -> (Role, f64)) -> Vec<u64> {
        simulate_schedule(CheckSchedule::default(), Counter::Hits, get_state)
    }

    /// `get_state` returns a second's role and its increase of `counter`.
    fn simulate_schedule(
        mut schedule: CheckSchedule,
        counter: Counter,
        get_state: impl Fn(u64) -> (Role, f64),
    ) -> Vec<u64> {
        let (start_time, mut sample) = (Instant::now(), Sample::default());
        (sample.counters[Counter::Hits], sample.counters[Counter::Misses]) = (Some(0.0), Some(0.0));
        let is_check_due = |second: &u64| {
            let (role, count) = get_state(*second);
            sample.role = role;
            sample.counters.add(counter, count);
            schedule.record_sample(start_time + Duration::from_secs(*second), &sample)
        };
        (0..3600).filter(is_check_due).collect()
    }

    #[test]
    fn replica_and_idle_primary_are_checked_periodically() {
        for state in [(Role::Primary, 0.0), (Role::Replica, 0.0), (Role::Replica, 500.0)] {
            assert_eq!(simulate_checks(|_| state), Vec::from_iter((300..3600).step_by(300)), "{state:?}");
        }
        let schedule = CheckSchedule { is_unix_socket: true, ..CheckSchedule::default() };
        assert!(simulate_schedule(schedule, Counter::Hits, |_| (Role::Primary, 0.0)).is_empty());
    }

    #[test]
    fn primary_is_checked_only_while_it_has_no_traffic() {
        for counter in [Counter::Hits, Counter::ValueCalls] {
            let get_state = |second| (Role::Primary, if second < 3000 { 5.0 } else { 0.0 });
            assert_eq!(simulate_schedule(CheckSchedule::default(), counter, get_state), [3300], "{counter:?}");
        }
        let get_state = |second| (Role::Primary, if (100..103).contains(&second) { 0.0 } else { 500.0 });
        assert_eq!(simulate_checks(get_state), [100, 101, 102]);
    }

    #[tokio::test]
    async fn new_primary_must_answer_consecutive_connections() {
        for (run_ids, expected) in [(&[1][..], false), (&[2, 2, 1], false), (&[2, 3], false), (&[2], true)] {
            let mut samples = run_ids.iter().cycle().map(|&id| Sample { run_id_hash: Some(id), ..Sample::default() });
            let has_moved = detect_new_primary(Role::Primary, Some(1), || std::future::ready(samples.next())).await;
            assert_eq!(has_moved, expected, "{run_ids:?}");
        }
    }

    #[test]
    fn demotion_and_read_loss_start_checks_that_back_off() {
        let after_demotion = simulate_checks(|second| (if second < 100 { Role::Primary } else { Role::Replica }, 0.0));
        let after_read_loss = simulate_checks(|second| (Role::Primary, if second < 100 { 500.0 } else { 0.0 }));
        for seconds in [&after_demotion, &after_read_loss] {
            assert!(seconds[..6] == [100, 101, 102, 103, 105, 108] && seconds.len() < 30, "{seconds:?}");
        }
        assert!(after_demotion.last() > Some(&3300) && after_read_loss.last() > Some(&3300));
    }
}
