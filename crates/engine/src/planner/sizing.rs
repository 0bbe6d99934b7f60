//! Plans the command rate of the probes behind the miss-ratio curve.

use cachewarden_model::Signal;

use crate::evidence::Tier;
use crate::node::Node;

/// Other monitors count these probes as hits, so they are limited to this share of the node's own reads.
const MAX_READ_SHARE: f64 = 0.05;
const MIN_READ_RATE: f64 = 5.0;
const MAX_QUIET_COMMAND_RATE: f64 = 20.0;
const MAX_BUSY_COMMAND_RATE: f64 = 100.0;
/// The share of the budget that is left for a capture. The key sample leaves more, and so cannot starve these probes.
const RESERVED_BUDGET_SHARE: f64 = 0.06;

/// `None` for an idle node, and during an episode, whose misses do not describe the usual traffic.
pub fn compute_command_rate(node: &Node) -> Option<f64> {
    let reads = node.signals[Signal::Reads].value.filter(|reads| *reads >= MIN_READ_RATE)?;
    let budget = &node.budget;
    let max_rate = match budget.tier {
        _ if budget.get_remaining_seconds() < RESERVED_BUDGET_SHARE * budget.get_limit_seconds() => 0.0,
        Tier::Busy => MAX_BUSY_COMMAND_RATE,
        Tier::Quiet | Tier::Incident => MAX_QUIET_COMMAND_RATE,
    };
    (node.probing.key_sample && node.detector.episode.is_none()).then_some(max_rate.min(MAX_READ_SHARE * reads))
}
