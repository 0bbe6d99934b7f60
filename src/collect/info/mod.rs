//! Parses INFO replies from any server: arbitrary bytes, line endings and field order, with every field optional.

mod command_mix;
mod sample;

use std::sync::Arc;

pub use command_mix::CommandMix;
pub use sample::{
    add_command_counters, parse_command_totals, parse_error_totals, parse_key_counts, parse_sample, parse_version,
};

/// The number of groups in [`Replies::extended_metrics`].
pub const GROUP_COUNT: usize = 4;

/// A node's latest replies, stored unparsed so that only a scrape parses every field.
#[derive(Debug, Default)]
pub struct Replies {
    pub info: Vec<u8>,
    pub command_stats: Vec<u8>,
    /// The status, histogram, settings and percentile groups of the extended metrics, in INFO's format.
    pub extended_metrics: Arc<[Arc<[u8]>; GROUP_COUNT]>,
}

impl Replies {
    pub fn parse_extended_fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.extended_metrics.iter().flat_map(|lines| parse_fields(lines))
    }

    /// The `cmdstat_` lines, as each command's name and its `key=value` list.
    pub fn parse_command_lines(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // A proxy may ignore the requested section, so the two replies can overlap.
        let text = match self.command_stats.is_empty() {
            true => memchr::memmem::find(&self.info, b"cmdstat_").map_or(&[][..], |_| &self.info),
            false => &self.command_stats,
        };
        parse_fields(text).filter_map(|(name, value)| Some((name.strip_prefix(b"cmdstat_")?, trim_stat_list(value))))
    }
}

/// Each `name:value` line. Section headers vary between servers, so they are skipped.
pub fn parse_fields(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text).chain([text.len()]).filter_map(move |end| {
        let line = &text[start.min(end)..end];
        start = end + 1;
        let colon_index = memchr::memchr(b':', line).filter(|_| line[0] != b'#')?;
        Some((&line[..colon_index], line[colon_index + 1..].trim_ascii()))
    })
}

/// The value of the field `name`. Searching for it is several times faster than parsing every line.
pub fn find_field<'a>(text: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let is_field =
        |&start: &usize| (start == 0 || text[start - 1] == b'\n') && text[start + name.len()..].starts_with(b":");
    let start = memchr::memmem::find_iter(text, name).find(is_field)?;
    parse_fields(&text[start..]).next().map(|(_, value)| value)
}

/// The sum of the sizes or counts in the fields `names`, or `None` if `text` has none of them.
pub fn sum_fields(text: &[u8], names: &[&str]) -> Option<f64> {
    names.iter().filter_map(|name| parse_non_negative(find_field(text, name)?)).reduce(|sum, value| sum + value)
}

/// The `key=value` list of a per-command or per-error line. Strips the colons left by a name that ends in one.
pub fn trim_stat_list(value: &[u8]) -> &[u8] {
    &value[value.iter().take_while(|&&byte| byte == b':').count()..]
}

/// The pairs of a `key=value,key=value` list.
pub fn parse_items(list: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    list.split(|&byte| byte == b',').filter_map(|pair| {
        let separator_index = pair.iter().position(|&byte| byte == b'=')?;
        Some((&pair[..separator_index], &pair[separator_index + 1..]))
    })
}

pub fn find_item<'a>(list: &'a [u8], key: &str) -> Option<&'a [u8]> {
    parse_items(list).find_map(|(name, value)| (name == key.as_bytes()).then_some(value))
}

/// Parses a finite number with an optional `%` suffix. Returns `None` for a size that underflowed to near 2^64.
pub fn parse_number(value: &[u8]) -> Option<f64> {
    // Fast path: nearly all values are short integers.
    if (1..16).contains(&value.len()) && value.iter().all(u8::is_ascii_digit) {
        return Some(value.iter().fold(0, |number, digit| 10 * number + u64::from(digit - b'0')) as f64);
    }
    let text = str::from_utf8(value.strip_suffix(b"%").unwrap_or(value)).ok()?;
    text.parse().ok().filter(|number: &f64| number.abs() < i64::MAX as f64)
}

/// Parses a count or a size, where -1 means "unknown".
pub fn parse_non_negative(value: &[u8]) -> Option<f64> {
    parse_number(value).filter(|number| *number >= 0.0)
}

/// The number in a name such as `db3` or `slave0`.
pub fn parse_name_index(name: &[u8], prefix: &str) -> Option<u32> {
    let digits =
        name.strip_prefix(prefix.as_bytes()).filter(|digits| digits.first().is_some_and(u8::is_ascii_digit))?;
    str::from_utf8(digits).ok()?.parse().ok()
}

pub fn sanitize_text(bytes: &[u8]) -> Arc<str> {
    crate::model::text::sanitize_line(&String::from_utf8_lossy(bytes), 80).into()
}
