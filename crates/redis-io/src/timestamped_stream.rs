//! A TCP stream that records when the kernel received the data that it reads (`SO_TIMESTAMP`).

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeValLike;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

thread_local! {
    /// Thread-local, because the stream is not reachable through a TLS layer and a trait object.
    static RECEIVE_TIME: Cell<Option<SystemTime>> = const { Cell::new(None) };
}

/// Takes the kernel's timestamp of the latest read on this thread. `None` if the kernel provided none.
pub fn take_receive_time() -> Option<SystemTime> {
    RECEIVE_TIME.take()
}

/// Has the size of one `SCM_TIMESTAMP` message, and the alignment of its header.
#[repr(align(8))]
struct ControlBuffer([u8; 32]);

/// Each read first zeroes this many bytes. It covers a plain INFO reply.
const MAX_READ_BYTES: usize = 8192;

pub struct TimestampedStream(TcpStream);

impl TimestampedStream {
    pub fn new(stream: TcpStream) -> Self {
        // Without the option, reads work and have no timestamp.
        let _ = setsockopt(&stream, sockopt::ReceiveTimestamp, &true);
        Self(stream)
    }

    /// Returns the number of bytes read into `buffer`.
    fn receive_bytes(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut slices, mut control) = ([IoSliceMut::new(buffer)], ControlBuffer([0; 32]));
        let message = recvmsg::<()>(self.0.as_raw_fd(), &mut slices, Some(&mut control.0), MsgFlags::empty())?;
        RECEIVE_TIME.set(message.cmsgs().into_iter().flatten().find_map(|control_message| {
            let ControlMessageOwned::ScmTimestamp(time) = control_message else { return None };
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(time.num_microseconds().try_into().ok()?))
        }));
        Ok(message.bytes)
    }
}

impl AsyncRead for TimestampedStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(context))?;
            if buffer.remaining() == 0 {
                return Poll::Ready(Ok(()));
            }
            let mut read_count = None;
            let result = self.0.try_io(Interest::READABLE, || {
                let capacity = buffer.remaining().min(MAX_READ_BYTES);
                let count = *read_count.insert(self.receive_bytes(buffer.initialize_unfilled_to(capacity))?);
                // A short read has drained the socket. `WouldBlock` clears its readiness, which saves a system call.
                if (1..capacity).contains(&count) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            if let Some(count) = read_count {
                buffer.advance(count);
                return Poll::Ready(Ok(()));
            }
            if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                return Poll::Ready(result);
            }
        }
    }
}

impl AsyncWrite for TimestampedStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
