//! The schedule of faults and measurements.

use cachewarden::dispatch::FLAPPING_HOLD_SECONDS;

use crate::fleet::{Fault, Fleet};
use crate::host::HostFault;

const WARM_UP_SECONDS: u32 = 40;
/// Time for the last incident to resolve, and for the failing receiver to be notified.
const COOL_DOWN_SECONDS: u32 = 100;
/// In faults. A cache that repeats a fault much more often is flapping, and correctly alerts only once.
const FAILOVER_INTERVAL: usize = 15;
/// A page takes up to 15 s, and a restart of the daemon delays it further.
const MIN_FAULT_SECONDS: f64 = 20.0;
pub const MEASUREMENT_INTERVAL_SECONDS: u32 = 10;

pub enum Step {
    Inject(usize, Fault),
    Repair(usize, Fault),
    Preheat(usize),
    Begin(HostFault),
    End(HostFault),
    Query(usize),
    Measure,
}

/// Returns steps sorted by time: a cache fault every 10 s, and a host fault every 30 s, which begins while an incident
/// is open.
pub fn build_schedule(fleet: &Fleet, seconds: u32) -> Vec<(f64, Step)> {
    // Reloads remove and add the last cache.
    let get_standalone_range = || Fleet::GROUP_COUNT..fleet.caches.len() - 1;
    let (mut steps, mut groups, mut targets) =
        (Vec::new(), (0..Fleet::GROUP_COUNT).cycle(), get_standalone_range().cycle());
    for (index, second) in (WARM_UP_SECONDS..seconds - COOL_DOWN_SECONDS).step_by(10).enumerate() {
        let second = f64::from(second) + fastrand::f64();
        let (cache, fault) = match index % FAILOVER_INTERVAL {
            1 => (groups.next().unwrap(), Fault::Failover),
            _ => (targets.next().unwrap(), [Fault::Kill, Fault::Freeze, Fault::Flood, Fault::Flush][index % 4]),
        };
        // A replaced primary that stays down for 23 s or more may turn its `failover` into a `down`.
        let repair_time = second + MIN_FAULT_SECONDS + 2.0 * fastrand::f64();
        steps.extend([(second, Step::Inject(cache, fault)), (repair_time, Step::Repair(cache, fault))]);
        steps.extend((fault == Fault::Kill).then_some((repair_time + 5.0, Step::Preheat(cache))));
    }
    use HostFault::*;
    let host_faults = [ReceiverFails, DaemonKilled, ClockSteps, DiskFills, SettingsReload].into_iter().cycle();
    for (second, host_fault) in (WARM_UP_SECONDS + 4..seconds - COOL_DOWN_SECONDS - 40).step_by(30).zip(host_faults) {
        let latest_start = match host_fault {
            // A restart would hide a leak, so the daemon runs uninterrupted for the last two thirds.
            DaemonKilled => seconds / 3,
            // A disk that fills repeatedly is flapping, so its resolution is delayed.
            DiskFills => seconds.saturating_sub(FLAPPING_HOLD_SECONDS as u32 + COOL_DOWN_SECONDS),
            _ => seconds,
        };
        if second < latest_start {
            steps.extend([
                (f64::from(second), Step::Begin(host_fault)),
                (f64::from(second + 65), Step::End(host_fault)),
            ]);
        }
    }
    steps.extend(
        (7..seconds)
            .step_by(15)
            .map(|second| (f64::from(second), Step::Query(fastrand::usize(get_standalone_range())))),
    );
    steps.extend(
        (1..=seconds / MEASUREMENT_INTERVAL_SECONDS)
            .map(|index| (f64::from(index * MEASUREMENT_INTERVAL_SECONDS), Step::Measure)),
    );
    steps.sort_by(|left, right| left.0.total_cmp(&right.0));
    steps
}
