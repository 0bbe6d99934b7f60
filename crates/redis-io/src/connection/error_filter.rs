//! Makes error replies decodable. An unknown-command error echoes its arguments, which may be a binary key, and the
//! `redis` crate rejects a line that is not UTF-8.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

/// Replaces each non-ASCII byte of a RESP error line with `?`. `reader` must start at the first byte of a reply.
pub struct ErrorFilter<R> {
    reader: R,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    LineStart,
    ErrorLine,
    OtherLine,
    /// With the digits read so far.
    BulkLength(usize),
    /// With the remaining bytes, including the line ending.
    BulkData(usize),
}

impl<R> ErrorFilter<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, state: State::LineStart }
    }

    fn filter_bytes(&mut self, bytes: &mut [u8]) {
        let mut index = 0;
        while let Some(byte) = bytes.get_mut(index) {
            let mut step = 1;
            self.state = match (self.state, *byte) {
                (State::BulkData(remaining), _) => {
                    step = remaining.min(bytes.len() - index);
                    if step == remaining { State::LineStart } else { State::BulkData(remaining - step) }
                }
                (State::BulkLength(length), b'\n') => State::BulkData(length.saturating_add(2)),
                (State::BulkLength(length), digit @ b'0'..=b'9') => {
                    State::BulkLength(length.saturating_mul(10).saturating_add(usize::from(digit - b'0')))
                }
                // A negative length denotes a null, which has no data.
                (State::BulkLength(_), b'-') => State::OtherLine,
                (_, b'\n') => State::LineStart,
                (State::LineStart, b'-') => State::ErrorLine,
                (State::LineStart, b'$' | b'=' | b'!') => State::BulkLength(0),
                (State::LineStart, _) => State::OtherLine,
                (State::ErrorLine, 0x80..) => {
                    *byte = b'?';
                    State::ErrorLine
                }
                (state, _) => state,
            };
            index += step;
        }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for ErrorFilter<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        self.filter_bytes(&mut buffer.filled_mut()[start..]);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn only_error_lines_change(value in proptest::collection::vec(any::<u8>(), 0..60), chunk_size in 1..40_usize) {
            let value = [&value[..], b"\r\n-\xff"].concat();
            let encode_replies = |error: &[u8]| {
                let header = format!("*3\r\n$-1\r\n:-2\r\n${}\r\n", value.len());
                [error, header.as_bytes(), &value, b"\r\n$0\r\n\r\n+\xc3\xa9\r\n", error].concat()
            };
            let (mut bytes, mut filter) = (encode_replies(b"-ERR unknown command '\xff\x80k'\r\n"), ErrorFilter::new(()));
            bytes.chunks_mut(chunk_size).for_each(|chunk| filter.filter_bytes(chunk));
            prop_assert_eq!(bytes, encode_replies(b"-ERR unknown command '??k'\r\n"));
        }
    }
}
