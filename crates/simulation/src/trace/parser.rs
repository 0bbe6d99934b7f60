//! Parses a trace: lines of `seconds,key`, or of `key` alone.

use foldhash::HashMap;

use crate::random::Random;

/// A first line of a trace without times is a header if it is one of these.
const KEY_HEADERS: [&str; 4] = ["key", "keys", "id", "name"];

#[derive(Debug, Default)]
pub struct Trace<'a> {
    /// Distinct keys, in the order of their first line.
    pub keys: Vec<&'a str>,
    pub key_indexes: HashMap<&'a str, usize>,
    /// Seconds since the first read and an index into `keys`, in time order.
    pub reads: Vec<(f64, usize)>,
}

impl Trace<'_> {
    pub fn get_seconds(&self) -> f64 {
        self.reads.last().map_or(0.0, |read| read.0)
    }
}

/// With `rate`, each line is a key, and the reads arrive as a Poisson process.
pub fn parse_trace(bytes: &[u8], rate: Option<f64>) -> Result<Trace<'_>, String> {
    let (mut trace, mut random, mut is_first_line) = (Trace::default(), Random::from_seed(1), true);
    let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).split(|byte| *byte == b'\n');
    for (line, number) in lines.map(<[u8]>::trim_ascii).zip(1..).filter(|(line, _)| !line.is_empty()) {
        let line = str::from_utf8(line).map_err(|error| format!("line {number}: {error}"))?;
        let fields = line.split_once(',').map(|(seconds, key)| (seconds.trim().parse::<f64>(), key.trim()));
        let is_header = match (rate, &fields) {
            (Some(_), _) => KEY_HEADERS.iter().any(|header| line.eq_ignore_ascii_case(header)),
            (None, fields) => {
                matches!(fields, Some((Err(_), _))) && !line.starts_with(|first: char| first.is_ascii_digit())
            }
        };
        if std::mem::take(&mut is_first_line) && is_header {
            continue;
        }
        let (time, key) = match (rate, fields) {
            (Some(_), Some((Ok(_), _))) => {
                return Err(format!("line {number}: expected a key without a time, since --rate is set"));
            }
            (Some(rate), _) => (trace.get_seconds() + random.draw_exponential(rate.recip()), line),
            (None, Some((Ok(time), key))) if time.is_finite() && !key.is_empty() => (time, key),
            (None, _) => {
                return Err(format!(
                    "line {number}: expected `seconds,key`, or a key with --rate; received `{line:.80}`"
                ));
            }
        };
        let index = *trace.key_indexes.entry(key).or_insert_with(|| {
            trace.keys.push(key);
            trace.keys.len() - 1
        });
        trace.reads.push((time, index));
    }
    trace.reads.sort_by(|a, b| a.0.total_cmp(&b.0));
    let first_time = trace.reads.first().ok_or("the trace has no reads")?.0;
    trace.reads.iter_mut().for_each(|read| read.0 -= first_time);
    Ok(trace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bom_crlf_header_and_blank_lines_are_accepted() {
        let trace = parse_trace("\u{feff}seconds,key\r\n\r\n12.5,a,b\r\n10,c\r\n13,c".as_bytes(), None).unwrap();
        assert_eq!((trace.keys, trace.reads), (vec!["a,b", "c"], vec![(0.0, 1), (2.5, 0), (3.0, 1)]));
    }

    #[test]
    fn bare_keys_arrive_at_the_given_rate() {
        let text = format!("Key\n{}", "item:1\n".repeat(10_000));
        let trace = parse_trace(text.as_bytes(), Some(100.0)).unwrap();
        assert_eq!((&trace.keys[..], trace.reads.len()), (&["item:1"][..], 10_000));
        assert!((95.0..105.0).contains(&trace.get_seconds()));
    }

    #[test]
    fn invalid_line_is_reported_with_its_number() {
        for line in [&b"item:1"[..], b"soon,item:1", b"NaN,item:1", b"2,", b"2,\xff"] {
            let error = parse_trace(&[b"1,item:0\n\n", line].concat(), None).unwrap_err();
            assert!(error.starts_with("line 3: "), "{error}");
        }
        assert!(parse_trace(b"1,item:0", Some(1.0)).unwrap_err().starts_with("line 1: "));
        assert_eq!(parse_trace(b"seconds,key\n", None).unwrap_err(), "the trace has no reads");
    }
}
