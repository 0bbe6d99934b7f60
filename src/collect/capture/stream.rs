//! Reads the RESP frames of a burst, within its size limit and deadline.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader, Take};
use tokio::time::{Instant, timeout_at};

use crate::model::CapturePlan;

#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    /// A simple or bulk string: the reply to MONITOR, or one of its lines.
    Text(&'a [u8]),
    /// The payload of a pub/sub message.
    Message(&'a [u8]),
}

#[derive(Debug, PartialEq)]
pub enum StreamEnd {
    /// The blocking command returned, or the server closed the connection.
    Server,
    /// The text of an error reply, which may contain a key.
    Error(String),
    /// The deadline or the size limit was reached.
    Client,
}

pub struct BurstStream<R> {
    reader: Take<BufReader<R>>,
    buffer: Vec<u8>,
}

impl<R: AsyncRead + Unpin> BurstStream<R> {
    pub fn new(reader: R) -> Self {
        let reader = BufReader::with_capacity(16 << 10, reader).take(CapturePlan::MAX_BYTES as u64);
        Self { reader, buffer: Vec::new() }
    }

    /// An `Err` ends the stream: no further frame may be read.
    pub async fn read_frame(&mut self, deadline: Instant) -> Result<Frame<'_>, StreamEnd> {
        timeout_at(deadline, self.parse_frame()).await.unwrap_or(Err(StreamEnd::Client))
    }

    async fn parse_frame(&mut self) -> Result<Frame<'_>, StreamEnd> {
        loop {
            match self.read_element().await? {
                b'+' | b'$' => return Ok(Frame::Text(&self.buffer)),
                b'-' => return Err(StreamEnd::Error(String::from_utf8_lossy(&self.buffer).into_owned())),
                // A push holds a kind, a channel, and a payload or a subscription count.
                b'>' => {
                    self.read_element().await?;
                    let is_message = self.buffer == b"message";
                    self.read_element().await?;
                    self.read_element().await?;
                    if is_message {
                        return Ok(Frame::Message(&self.buffer));
                    }
                }
                _ => return Err(StreamEnd::Server),
            }
        }
    }

    /// Returns the type byte, and leaves the content in `buffer`.
    async fn read_element(&mut self) -> Result<u8, StreamEnd> {
        let type_byte = self.reader.read_u8().await.map_err(|_| self.classify_truncation())?;
        self.buffer.clear();
        let result = self.reader.read_until(b'\n', &mut self.buffer).await;
        self.strip_line_ending(result.is_ok())?;
        if type_byte == b'$' {
            let length = str::from_utf8(&self.buffer).ok().and_then(|digits| digits.parse::<u32>().ok());
            let byte_count = u64::from(length.ok_or(StreamEnd::Server)?) + 2;
            self.buffer.clear();
            let result = (&mut self.reader).take(byte_count).read_to_end(&mut self.buffer).await;
            self.strip_line_ending(result.is_ok_and(|read_count| read_count as u64 == byte_count))?;
        }
        Ok(type_byte)
    }

    fn strip_line_ending(&mut self, is_complete: bool) -> Result<(), StreamEnd> {
        let content = self.buffer.strip_suffix(b"\r\n").filter(|_| is_complete);
        let length = content.ok_or_else(|| self.classify_truncation())?.len();
        self.buffer.truncate(length);
        Ok(())
    }

    fn classify_truncation(&self) -> StreamEnd {
        if self.reader.limit() == 0 { StreamEnd::Client } else { StreamEnd::Server }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    fn read_frames(bytes: &[u8]) -> (Vec<Vec<u8>>, StreamEnd) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let (mut stream, mut frames) = (BurstStream::new(bytes), Vec::new());
            loop {
                match stream.read_frame(Instant::now() + Duration::from_secs(90)).await {
                    Ok(Frame::Text(content) | Frame::Message(content)) => frames.push(content.to_vec()),
                    Err(end) => return (frames, end),
                }
            }
        })
    }

    #[test]
    fn simple_and_bulk_lines_are_read_until_the_first_other_reply() {
        let lines = vec![b"OK".to_vec(), b"a".to_vec(), b"b".to_vec()];
        assert_eq!(read_frames(b"+OK\r\n+a\r\n$1\r\nb\r\n:0\r\n+RESET\r\n"), (lines, StreamEnd::Server));
        assert_eq!(read_frames(b"-ERR no\r\n+OK\r\n"), (vec![], StreamEnd::Error("ERR no".into())));
    }

    #[test]
    fn oversized_frame_ends_at_the_size_limit() {
        for header in [&b"+"[..], b"$4000000000\r\n"] {
            let bytes = [header, &vec![b'x'; 2 * CapturePlan::MAX_BYTES]].concat();
            assert_eq!(read_frames(&bytes), (vec![], StreamEnd::Client));
        }
    }

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn only_a_complete_message_is_returned(key in proptest::collection::vec(any::<u8>(), 0..40), cut_count in 0..50_usize) {
            let header = format!(">3\r\n$9\r\nsubscribe\r\n$1\r\nc\r\n:1\r\n>3\r\n$7\r\nmessage\r\n$1\r\nc\r\n${}\r\n", key.len());
            let bytes = [header.as_bytes(), &key, b"\r\n"].concat();
            prop_assert_eq!(read_frames(&bytes[..bytes.len() - cut_count - 1]).0.len(), 0);
            prop_assert_eq!(read_frames(&bytes), (vec![key], StreamEnd::Server));
        }
    }
}
