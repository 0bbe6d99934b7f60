//! The connection of a capture burst: its RESP frames, `keymiss` events and CLIENT INFO.

use std::sync::LazyLock;
use std::time::Duration;

use cachewarden::collect::capture::monitor::parse_identity;
use cachewarden::collect::capture::stream::{BurstStream, Frame, StreamEnd};
use cachewarden::keyspace::{Grouper, MissCounts};
use redis::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

use crate::{assert_short_line, split_lines};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

#[derive(Debug, PartialEq)]
enum OwnedFrame {
    Text(Vec<u8>),
    Message(Vec<u8>),
}

fn read_frames(reader: impl AsyncRead + Unpin) -> (Vec<OwnedFrame>, StreamEnd) {
    RUNTIME.block_on(async {
        let (mut stream, mut frames) = (BurstStream::new(reader), Vec::new());
        loop {
            match stream.read_frame(Instant::now() + Duration::from_secs(60)).await {
                Ok(Frame::Text(text)) => frames.push(OwnedFrame::Text(text.to_vec())),
                Ok(Frame::Message(payload)) => frames.push(OwnedFrame::Message(payload.to_vec())),
                Err(end) => return (frames, end),
            }
        }
    })
}

fn encode_bulk_string(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn encode_miss_event(key: &[u8]) -> Vec<u8> {
    let elements = [&b"message"[..], b"__keyevent@0__:keymiss", key].map(encode_bulk_string);
    [b">3\r\n".to_vec(), elements.concat()].concat()
}

/// Read boundaries do not matter, truncation yields no partial frame, and any payload survives a round trip.
pub fn check_frames(input: &[u8]) {
    let expected = read_frames(input);
    for split_index in [1, input.len() / 2, input.len().saturating_sub(1)] {
        let (head, tail) = input.split_at(split_index.min(input.len()));
        assert_eq!(read_frames(head.chain(tail)), expected);
        assert!(expected.0.starts_with(&read_frames(head).0));
    }
    let frames = vec![OwnedFrame::Text(input.to_vec()), OwnedFrame::Message(input.to_vec())];
    let encoded = [encode_bulk_string(input), encode_miss_event(input)].concat();
    assert_eq!(read_frames(&encoded[..]), (frames, StreamEnd::Server));
}

/// Each line is a missed key. Every event is counted once, under a label that is one short line.
pub fn check_miss_events(input: &[u8]) {
    let encoded: Vec<u8> = split_lines(input).flat_map(encode_miss_event).collect();
    let mut miss_counts = MissCounts::default();
    for frame in read_frames(&encoded[..]).0 {
        let OwnedFrame::Message(key) = frame else { panic!("{frame:?} is not a message") };
        miss_counts.add_key(&key);
    }
    let sample = miss_counts.into_sample(&mut Grouper::default());
    assert_eq!(sample.count_misses(), split_lines(input).count() as f64);
    sample.prefixes.iter().for_each(|(prefix, _)| assert_short_line(prefix, 201));
    if let Some((label, top_prefix, top_count)) = &sample.top_key {
        assert_short_line(label, 201);
        assert!(sample.prefixes.iter().any(|(prefix, count)| prefix == top_prefix && count >= top_count));
    }
}

/// CLIENT KILL targets the identity, so no later field, and no client name, may change it.
pub fn check_client_info(input: &[u8]) {
    let parse_reply = |parts: &[&[u8]]| {
        parse_identity(&Value::BulkString(parts.concat())).map(|(id, address)| (id, address.to_owned()))
    };
    if let Some((id, address)) = parse_reply(&[input]) {
        assert_eq!(parse_reply(&[format!("addr={address} id={id}\n").as_bytes()]), Some((id, address)));
    }
    let (identity, expected) = (b" id=7 addr=10.0.0.1:5 ", Some((7, "10.0.0.1:5".to_owned())));
    assert_eq!(parse_reply(&[identity, input]), expected);
    let name: Vec<u8> = input.iter().copied().filter(u8::is_ascii_graphic).collect();
    assert_eq!(parse_reply(&[b"laddr=10.0.0.2:6379 name=", &name, identity]), expected);
}
