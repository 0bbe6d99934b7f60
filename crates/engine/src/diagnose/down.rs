//! Down: the node returns no sample, or is still loading its data.

use super::{DiagnosisContext, DiagnosisResult};
use crate::incidents::Finding;
use cachewarden_model::{Fault, FaultCause, Kind, Role, Severity, text};

const LOADING_ADVICE: &str = "It refuses commands until it has finished. Route traffic to a replica meanwhile, and check its log for the cause of the restart.";
const BACKEND_ADVICE: &str = "It answered INFO before, so check the Redis servers behind the proxy.";
const NETWORK_ADVICE: &str = "Check the route and the firewall from cachewarden to this address. Behind a port mapping, list each node's mapped address in `urls`, or set cluster-announce-ip and cluster-announce-port.";
/// Four times the default cluster-node-timeout, after which a cluster suspects a node that has crashed.
const FAILURE_DETECTION_SECONDS: f64 = 60.0;

pub fn diagnose(context: &DiagnosisContext<'_>) -> DiagnosisResult {
    let Some(outage) = &context.node.outage else {
        let Some(progress) = context.node.loading else { return DiagnosisResult::Clear };
        let summary = format!("{} is loading its data, {} complete.", context.address, text::format_percent(progress));
        return Finding::new(Kind::Down, Severity::Warning, summary, LOADING_ADVICE).into();
    };
    if outage.fault.is_expected {
        return DiagnosisResult::Unknown;
    }
    let has_sample = context.node.last.is_some();
    // `Warning` means that the node may be serving, but cannot be monitored.
    let (severity, advice) = match outage.fault.cause {
        FaultCause::Unresponsive | FaultCause::Busy | FaultCause::MaxClients => return DiagnosisResult::Clear,
        FaultCause::Refused | FaultCause::Closed => (
            Severity::Critical,
            "Check that Redis is running, and read its log. Fail over, and limit database concurrency until it recovers.",
        ),
        FaultCause::Unreachable => {
            (Severity::Critical, "Check the host, the network and the firewall. Fail over if the host has failed.")
        }
        FaultCause::Dns => (Severity::Critical, "Check the host name and the resolver."),
        FaultCause::Loading => (Severity::Warning, LOADING_ADVICE),
        FaultCause::Tls => (
            Severity::Warning,
            "Check the certificates' dates, and `tls_ca`, `tls_server_name`, `tls_cert` and `tls_key`.",
        ),
        FaultCause::TlsExpected => (Severity::Warning, "Change the URL to rediss://."),
        FaultCause::TlsNotOffered => (Severity::Warning, "Change the URL to redis://, or use the server's TLS port."),
        FaultCause::PasswordMissing | FaultCause::WrongPassword => (
            Severity::Warning,
            "Set `user` and `password` for this cache. If the password was changed, applications may fail to authenticate too.",
        ),
        FaultCause::NoPermission => (Severity::Warning, "Grant the user +info."),
        FaultCause::Credentials => (Severity::Warning, "Make the file or variable readable to cachewarden."),
        FaultCause::AuthUnavailable => (
            Severity::Warning,
            "Check the status and the quotas of the service that verifies credentials. New connections of applications may fail too.",
        ),
        FaultCause::SecretSource => (
            Severity::Warning,
            "Check the command or the cloud identity that `password` uses. Redis itself accepts connections.",
        ),
        FaultCause::SecretPending => return DiagnosisResult::Unknown,
        FaultCause::Protocol if outage.fault.is_proxy_without_info() => {
            if has_sample {
                (Severity::Critical, BACKEND_ADVICE)
            } else {
                (Severity::Warning, Fault::PROXY_ADVICE)
            }
        }
        FaultCause::Protocol => (Severity::Warning, "Check that the address and port are a Redis server's."),
    };
    // One failed attempt may be a dropped packet or a quick restart.
    if outage.fault_count < 2 {
        return DiagnosisResult::Unknown;
    }
    let topology = context.peers.get_topology(context.now.monotonic_seconds);
    let is_network_fault = matches!(
        outage.fault.cause,
        FaultCause::Refused | FaultCause::Closed | FaultCause::Unreachable | FaultCause::Dns
    );
    // Only the topology shows whether an address that has never answered belongs to a failed node.
    if is_network_fault && !has_sample && topology.is_none() && context.peers.is_discovered() {
        return DiagnosisResult::Unknown;
    }
    let persistence = context.get_outage_persistence(outage.since);
    if is_network_fault
        && (!has_sample || context.now.monotonic_seconds - outage.since >= FAILURE_DETECTION_SECONDS)
        && topology.is_some_and(|topology| topology.healthy_nodes.iter().any(|address| **address == *context.address))
    {
        let summary = format!(
            "{} {}, but the cluster reports it healthy. The fault is in the network or in the address that cachewarden uses, not in Redis.",
            context.address, outage.fault
        );
        // A node that was being monitored has already paged, and its incident stays open.
        let severity = if has_sample { Severity::Warning } else { Severity::Watch };
        let finding = Finding::new(Kind::Down, severity, summary, NETWORK_ADVICE);
        return Finding { persistence, is_harmless: !has_sample, ..finding }.into();
    }
    // Losing a replica or a sentinel costs redundancy, not service.
    let role = context.node.last.as_ref().map(|(_, sample)| sample.role).or(context.node.signals.role);
    let is_redundant = role.is_some_and(|role| role != Role::Primary) && context.peers.primaries > 0.0;
    let severity = if is_redundant { Severity::Warning } else { severity };
    let description = match outage.fault.is_proxy_without_info() {
        true => format!("is {}", outage.fault.detail),
        false => outage.fault.to_string(),
    };
    let summary = format!(
        "{} {description}. It has returned no sample for {}.",
        context.address,
        context.format_outage_duration()
    );
    let mut finding = Finding { persistence, ..Finding::new(Kind::Down, severity, summary, advice) };
    if let Some(topology) = topology.filter(|_| is_network_fault)
        && let Some(master_name) = &topology.sentinel_master
        && topology.primaries.iter().all(|primary| **primary != *context.address)
    {
        finding.advice = format!(
            "Check that it is running, and read its log. If it has moved to another address or was removed, Sentinel still lists this one: run `SENTINEL RESET {master_name}` on each sentinel, 30 s apart."
        );
    }
    finding.into()
}
