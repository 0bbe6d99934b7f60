//! Writes node series directly in the Prometheus text format. At 1,000 nodes, this is many times faster than a
//! registry.

use std::io::Write;
use std::sync::Arc;

use foldhash::HashMap;

use crate::model::text;

/// Servers control label values such as error codes, so the series count per node and family is limited.
const MAX_SERIES_PER_SCOPE: u32 = 2000;
const MAX_LABEL_LENGTH: usize = 250;
const CHUNK_BYTES: usize = 64 << 10;
const TYPICAL_ROW_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricType {
    Counter,
    Gauge,
    Summary,
    Histogram,
}

#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub name: &'static str,
    pub kind: MetricType,
    pub help: &'static str,
}

impl Family {
    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self { name, kind: MetricType::Gauge, help }
    }

    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        Self { name, kind: MetricType::Counter, help }
    }
}

pub type Labels<'a> = &'a [(&'a str, &'a [u8])];

/// One family's series, which must be contiguous in the output although they are added node by node.
struct FamilyBuffer {
    family: Family,
    /// The distinct suffixes and labels of the rows, most of which recur on every node.
    series: Vec<Series>,
    /// By the series' suffix and rendered labels.
    series_indexes: HashMap<Box<[u8]>, u32>,
    /// The series index and the value of each row.
    rows: (Vec<u32>, Vec<f64>),
    /// The index and row count of each scope that has rows in this family.
    scope_row_counts: Vec<(u32, u32)>,
}

struct Series {
    /// `name_suffix{`, which precedes the scope's labels, and `,labels} `, which follows them.
    text: Box<[u8]>,
    scope_offset: usize,
    /// Two distinct label values from a server can be equal after sanitizing, and a series must not repeat in a scope.
    last_scope: Option<u32>,
}

#[derive(Default)]
pub struct ExpositionWriter {
    buffers: Vec<FamilyBuffer>,
    buffer_indexes: HashMap<&'static str, usize>,
    /// Each scope's labels, rendered.
    scopes: Vec<Vec<u8>>,
    /// Reused for the key of `FamilyBuffer::series_indexes`.
    series_key: Vec<u8>,
}

impl ExpositionWriter {
    /// Applies `labels`, which must not be empty, to all series until the next call.
    pub fn start_scope(&mut self, labels: Labels<'_>) {
        let mut rendered = Vec::new();
        write_labels(&mut rendered, labels);
        self.scopes.push(rendered.split_off(1));
    }

    pub fn add_sample(&mut self, family: &Family, labels: Labels<'_>, value: impl Into<Option<f64>>) {
        self.add_row(family, "", labels, value.into());
    }

    /// `suffix` selects a series of a summary or histogram, such as `_count`.
    pub fn add_suffixed_sample(
        &mut self,
        family: &Family,
        suffix: &str,
        labels: Labels<'_>,
        value: impl Into<Option<f64>>,
    ) {
        self.add_row(family, suffix, labels, value.into());
    }

    /// A missing or non-finite `value` is skipped.
    fn add_row(&mut self, family: &Family, suffix: &str, labels: Labels<'_>, value: Option<f64>) {
        let Some(value) = value.filter(|value| value.is_finite()) else { return };
        let buffer_index = *self.buffer_indexes.entry(family.name).or_insert_with(|| {
            self.buffers.push(FamilyBuffer::new(*family));
            self.buffers.len() - 1
        });
        let (buffer, scope) = (&mut self.buffers[buffer_index], self.scopes.len() as u32 - 1);
        if buffer.scope_row_counts.last().is_none_or(|(last_scope, _)| *last_scope != scope) {
            buffer.scope_row_counts.push((scope, 0));
        }
        let scope_index = buffer.scope_row_counts.len() - 1;
        if buffer.scope_row_counts[scope_index].1 >= MAX_SERIES_PER_SCOPE {
            return;
        }
        self.series_key.clear();
        self.series_key.extend_from_slice(suffix.as_bytes());
        write_labels(&mut self.series_key, labels);
        let series_index = buffer.get_or_insert_series(&self.series_key, suffix.len());
        if buffer.series[series_index as usize].last_scope.replace(scope) != Some(scope) {
            buffer.scope_row_counts[scope_index].1 += 1;
            buffer.rows.extend([(series_index, value)]);
        }
    }

    /// Renders the text lazily in chunks, since a large fleet's output is tens of megabytes.
    pub fn into_chunks(self) -> impl Iterator<Item = Vec<u8>> + Send {
        let scopes = Arc::new(self.scopes);
        self.buffers.into_iter().flat_map(move |buffer| buffer.into_chunks(scopes.clone()))
    }
}

impl FamilyBuffer {
    fn new(family: Family) -> Self {
        let (series, series_indexes, rows, scope_row_counts) = Default::default();
        Self { family, series, series_indexes, rows, scope_row_counts }
    }

    fn get_or_insert_series(&mut self, key: &[u8], suffix_length: usize) -> u32 {
        if let Some(index) = self.series_indexes.get(key) {
            return *index;
        }
        let (name, (suffix, labels)) = (self.family.name.as_bytes(), key.split_at(suffix_length));
        let text = [name, suffix, b"{", labels, b"} "].concat().into();
        let index = self.series.len() as u32;
        self.series.push(Series { text, scope_offset: name.len() + suffix_length + 1, last_scope: None });
        self.series_indexes.insert(key.into(), index);
        index
    }

    fn into_chunks(self, scopes: Arc<Vec<Vec<u8>>>) -> impl Iterator<Item = Vec<u8>> {
        let Self { family: Family { name, kind, help }, series, rows: (indexes, values), scope_row_counts, .. } = self;
        let mut header =
            format!("# HELP {name} {help}\n# TYPE {name} {}\n", format!("{kind:?}").to_lowercase()).into_bytes();
        let mut row_scopes =
            scope_row_counts.into_iter().flat_map(|(scope, count)| std::iter::repeat_n(scope as usize, count as usize));
        let mut rows = indexes.into_iter().zip(values);
        std::iter::from_fn(move || {
            let mut text = std::mem::take(&mut header);
            text.reserve((TYPICAL_ROW_BYTES * rows.len()).min(CHUNK_BYTES + 1024));
            while text.len() < CHUNK_BYTES
                && let Some((scope, (index, value))) = row_scopes.next().zip(rows.next())
            {
                let Series { text: series_text, scope_offset, .. } = &series[index as usize];
                for part in [&series_text[..*scope_offset], &scopes[scope], &series_text[*scope_offset..]] {
                    text.extend_from_slice(part);
                }
                if value == value as i64 as f64 && value.abs() < 1e18 {
                    text.extend_from_slice(itoa::Buffer::new().format(value as i64).as_bytes());
                } else {
                    let _ = write!(text, "{value}");
                }
                text.push(b'\n');
            }
            (!text.is_empty()).then_some(text)
        })
    }
}

/// Writes a comma before every label, including the first.
fn write_labels(output: &mut Vec<u8>, labels: Labels<'_>) {
    for (name, value) in labels {
        output.push(b',');
        output.extend_from_slice(name.as_bytes());
        output.extend_from_slice(b"=\"");
        if value.len() <= MAX_LABEL_LENGTH
            && value.iter().all(|byte| matches!(byte, b' ' | b'!' | b'#'..=b'[' | b']'..=b'~'))
        {
            output.extend_from_slice(value);
        } else {
            let text = text::sanitize_line(&String::from_utf8_lossy(value), MAX_LABEL_LENGTH);
            output.extend_from_slice(text.replace('\\', "\\\\").replace('"', "\\\"").as_bytes());
        }
        output.push(b'"');
    }
}

#[cfg(test)]
mod tests {
    use prometheus::core::Collector;
    use prometheus::{GaugeVec, Opts, TextEncoder};
    use proptest::prelude::*;

    use super::*;

    const FAMILY: Family = Family::gauge("family", "Help.");

    fn render_text(writer: ExpositionWriter) -> String {
        String::from_utf8(writer.into_chunks().flatten().collect()).unwrap()
    }

    #[test]
    fn duplicate_series_is_dropped() {
        let mut writer = ExpositionWriter::default();
        writer.start_scope(&[("node", b"a")]);
        writer.add_sample(&FAMILY, &[("err", b"\xe9chec")], 1.0);
        writer.add_sample(&FAMILY, &[("err", b"\xc9chec")], 6.0);
        assert_eq!(
            render_text(writer).lines().skip(2).collect::<Vec<_>>(),
            ["family{node=\"a\",err=\"\u{fffd}chec\"} 1"]
        );
    }

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn output_matches_the_prometheus_crate(label in r#"[\PC"\\]{0,20}"#, value in prop_oneof![-1e12..1e12, (0..u32::MAX).prop_map(f64::from)]) {
            let gauge = GaugeVec::new(Opts::new(FAMILY.name, FAMILY.help), &["a", "b"]).unwrap();
            gauge.with_label_values(&["node", label.as_str()]).set(value);
            let mut writer = ExpositionWriter::default();
            writer.start_scope(&[("a", b"node")]);
            writer.add_sample(&FAMILY, &[("b", label.as_bytes())], value);
            prop_assert_eq!(render_text(writer), TextEncoder::new().encode_to_string(&gauge.collect()).unwrap());
        }
    }
}
