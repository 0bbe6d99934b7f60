//! Series files, their timestamps, and `sizing.bin`.

use std::path::Path;
use std::sync::LazyLock;

use cachewarden::model::{DateOrder, ParsedTime, Time, Zone};
use cachewarden::replay::table::{self, TableFormat};
use cachewarden::sizing::{FORMAT, StoredNode};
use cachewarden_sizing::{NodeSizing, ReportOptions, Status};

static BERLIN: LazyLock<Zone> = LazyLock::new(|| "Europe/Berlin".to_owned().try_into().unwrap());

/// A file is rejected with a one-line error, or yields sorted points that survive a round trip through plain CSV.
pub fn check_series(input: &[u8]) {
    let format = TableFormat { zone: BERLIN.clone(), ..TableFormat::default() };
    let parse_input = |bytes: &[u8]| table::parse_table(Path::new("a.csv"), bytes, &format).map(|table| table.points);
    match parse_input(input) {
        Err(error) => crate::assert_short_line(&error.0, 5000),
        Ok(points) => {
            assert!(!points.is_empty() && points.is_sorted_by(|a, b| a.0 < b.0));
            assert!(points.iter().all(|(_, value)| value.abs() <= 1e30));
            let plain_csv: String = points.iter().map(|(time, value)| format!("{time},{value:e}\n")).collect();
            assert_eq!(parse_input(plain_csv.as_bytes()).unwrap(), points);
        }
    }
}

/// A timestamp that `chrono` parses gets the same value, and every parsed timestamp survives a round trip.
pub fn check_time(input: &[u8]) {
    let parse_input = |text: &[u8], order| ParsedTime::parse(text, order).map(|parsed| parsed.resolve_times(&BERLIN));
    for order in [None, Some(DateOrder::DayFirst), Some(DateOrder::MonthFirst)] {
        let Ok([first, last]) = parse_input(input, order) else { continue };
        assert!(first <= last);
        assert_eq!(first.to_string().parse(), Ok(first));
        if let Ok(expected) = String::from_utf8_lossy(input).parse::<Time>()
            && !input.starts_with(b"9999")
        {
            assert_eq!([first, last], [expected; 2]);
        }
    }
}

/// A file that decodes survives a round trip, and each node has a curve, in ascending memory, only if it is ready.
pub fn check_sizing(input: &[u8]) {
    let decode_nodes = |bytes: &[u8]| FORMAT.decode::<Vec<StoredNode>>(bytes);
    let Ok(nodes) = decode_nodes(input) else { return };
    // Bytes are compared, because NaN is not equal to itself.
    let encoded = FORMAT.encode(&nodes).unwrap();
    assert_eq!(FORMAT.encode(&decode_nodes(&encoded).unwrap()).unwrap(), encoded);
    let options = ReportOptions { target_hit_ratio: Some(0.97), ttls: vec![("item:*".into(), 60.0)] };
    for node in nodes {
        let sizing = NodeSizing { skip_reason: None, observations: Some(node.observations) };
        let report = sizing.create_report(&node.id, &options);
        assert!(!report.summary.is_empty() && (report.status == Status::Ready || report.curve.is_empty()));
        assert!(report.curve.is_sorted_by(|left, right| left.memory_bytes.total_cmp(&right.memory_bytes).is_le()));
    }
}
