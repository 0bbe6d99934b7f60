//! Each remediation against its incident, on real servers.

mod automatic;
mod client;
mod failover;
mod preheat;
mod spread;
mod tls;
pub mod traffic;

use std::process::Command;

use crate::support::{Redis, create_command, run_command};

/// Returns a remediation command that cannot discover a daemon.
fn build_remedy_command(arguments: &[&str]) -> Command {
    let mut command = create_command();
    command.args(arguments);
    if matches!(arguments[0], "preheat" | "spread") {
        command.args(["--state-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/no-daemon")]);
    }
    command
}

/// Asserts that `command` exits with `status`, and returns its stdout followed by its stderr.
#[track_caller]
fn expect_exit(status: i32, command: &mut Command) -> String {
    let (actual_status, output) = run_command(command);
    assert_eq!(actual_status, status, "{output}");
    output
}

#[track_caller]
fn run_remedy(arguments: &[&str]) -> String {
    expect_exit(0, &mut build_remedy_command(arguments))
}

/// Writes `prefix` followed by each number below `count`, with SET's `options`.
fn fill_keys(redis: &Redis, prefix: &str, count: u32, options: &[&str]) {
    let mut commands = redis::pipe();
    for id in 0..count {
        commands.cmd("SET").arg(format!("{prefix}{id}")).arg(traffic::ROW).arg(options);
    }
    commands.exec(&mut redis.connect()).unwrap();
}

/// Returns the TTLs, in milliseconds, of the keys that [`fill_keys`] writes.
fn get_ttls(redis: &Redis, prefix: &str, count: u32) -> Vec<i64> {
    let mut commands = redis::pipe();
    (0..count).for_each(|id| _ = commands.cmd("PTTL").arg(format!("{prefix}{id}")));
    commands.query(&mut redis.connect()).unwrap()
}

/// Returns the Unix time `millis` from now, as an argument for PXAT.
fn format_expiry_time(millis: u64) -> String {
    (std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + millis).to_string()
}
