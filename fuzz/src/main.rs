//! One binary for all parsers, to avoid a link step for each. The `PARSER` variable selects the target.

#![no_main]

mod bursts;
mod exporter;
mod files;
mod keys;
mod replies;
mod requests;

use std::sync::LazyLock;

static FUZZ_TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match &*std::env::var("PARSER").unwrap_or_default() {
    "access_log" => requests::check_access_log,
    "capture" => keys::check_capture,
    "client_info" => bursts::check_client_info,
    "cluster" => replies::check_cluster,
    "exporter_flags" => exporter::check_flags,
    "exporter_passwords" => exporter::check_password_file,
    "exporter_variables" => exporter::check_variables,
    "frames" => bursts::check_frames,
    "info" => replies::check_info,
    "key_checks" => exporter::check_key_selectors,
    "keymiss" => bursts::check_miss_events,
    "keys" => keys::check_keys,
    "log_format" => requests::check_log_format,
    "range" => requests::check_range,
    "route" => requests::check_route,
    "sentinel" => replies::check_sentinel,
    "series" => files::check_series,
    "sizing" => files::check_sizing,
    "time" => files::check_time,
    "version" => replies::check_version,
    _ => panic!("set PARSER to a name in fuzz/seeds"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| FUZZ_TARGET(input));

fn split_lines(input: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    input.split(|byte| *byte == b'\n')
}

#[track_caller]
fn assert_short_line(text: &str, max_chars: usize) {
    assert!(!text.contains(char::is_control) && text.chars().count() <= max_chars, "{text:?}");
}

#[track_caller]
fn assert_non_negative(values: impl IntoIterator<Item = f64>) {
    values.into_iter().for_each(|value| assert!(value.is_finite() && value >= 0.0, "{value}"));
}
