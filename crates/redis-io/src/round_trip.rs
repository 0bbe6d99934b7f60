//! Measures a round trip without counting this process's scheduling delay.
//!
//! A reply stays unread in the socket buffer while other nodes are polled, or the host is overloaded. That time is
//! subtracted if the kernel has timestamped the reply. In any case the wait is divided into steps, and the round trip is
//! capped at one step past the last check at which the reply was pending.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::timestamped_stream::take_receive_time;

const MIN_STEP: Duration = Duration::from_millis(10);

fn compute_next_check(elapsed: Duration) -> Duration {
    elapsed + MIN_STEP.max(elapsed / 8)
}

/// Returns the reply and its round-trip time, or `None` if it is still pending after `timeout`.
pub async fn measure_round_trip<T>(reply: impl Future<Output = T>, timeout: Duration) -> Option<(T, Duration)> {
    let (start_time, mut reply) = (Instant::now(), pin!(reply));
    let mut reply = poll_fn(|context| {
        // Discards the timestamp of another connection's read.
        take_receive_time();
        reply.as_mut().poll(context)
    });
    let (mut last_check, mut next_check) = (Duration::ZERO, MIN_STEP);
    while last_check < timeout {
        if let Ok(reply) = timeout_at(start_time + next_check, &mut reply).await {
            let unread_duration = take_receive_time().and_then(|time| time.elapsed().ok());
            let elapsed = start_time.elapsed();
            // The timestamp is on the wall clock, so one from before the request means that the clock has stepped.
            let round_trip = unread_duration.and_then(|unread| elapsed.checked_sub(unread)).unwrap_or(elapsed);
            return Some((reply, round_trip.min(compute_next_check(last_check))));
        }
        (last_check, next_check) = (next_check, compute_next_check(start_time.elapsed()));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_millis(600);

    #[tokio::test]
    async fn round_trip_excludes_scheduling_delay() {
        let (sender, reply) = tokio::sync::oneshot::channel();
        let block_thread = async {
            sender.send(()).unwrap();
            std::thread::sleep(DELAY);
        };
        let (measurement, ()) = tokio::join!(biased; measure_round_trip(reply, 2 * DELAY), block_thread);
        assert!(measurement.unwrap().1 <= MIN_STEP);

        let ((), round_trip) = measure_round_trip(tokio::time::sleep(DELAY), 100 * DELAY).await.unwrap();
        assert!(round_trip > 2 * MIN_STEP);
        assert_eq!(measure_round_trip(std::future::pending::<()>(), 3 * MIN_STEP).await, None);
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn round_trip_excludes_a_delay_below_one_step_on_tcp() {
        use std::io::Write;

        use tokio::io::AsyncReadExt;

        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut client, mut server) =
            (crate::timestamped_stream::TimestampedStream::new(socket), listener.accept().unwrap().0);
        server.set_nodelay(true).unwrap();
        // The kernel enables timestamps asynchronously, and the test may be descheduled, so one exchange suffices.
        for _ in 0..1000 {
            let read_late = async {
                server.write_all(b"+").unwrap();
                std::thread::sleep(MIN_STEP / 2);
                client.read_u8().await.unwrap()
            };
            let (reply, round_trip) = measure_round_trip(read_late, 100 * DELAY).await.unwrap();
            assert_eq!(reply, b'+');
            if round_trip < MIN_STEP / 2 {
                drop(server);
                return assert_eq!(client.read(&mut [0]).await.unwrap(), 0, "the end of the stream");
            }
        }
        panic!("every round trip included the time for which the reply was unread");
    }
}
