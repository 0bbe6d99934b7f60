//! A TCP proxy that gives a real Redis the behaviour of a hosted service.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use crate::support::Redis;

#[derive(Clone, Copy, Default)]
pub struct Behavior {
    /// Replaces everything that a client has pipelined after MONITOR.
    pub commands_after_monitor: Option<&'static str>,
    pub has_bulk_monitor_lines: bool,
    pub hides_read_counts: bool,
    /// Added to each request.
    pub delay: Duration,
}

/// Returns the proxy's URL.
pub fn start_proxy(redis: &Redis, behavior: Behavior) -> String {
    let (listener, server_port) = (TcpListener::bind("127.0.0.1:0").unwrap(), redis.port);
    let url = format!("redis://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { return };
            let streams = [&client, &server].map(|stream| stream.try_clone().unwrap());
            streams.iter().for_each(|stream| stream.set_nodelay(true).unwrap());
            std::thread::spawn(move || {
                let _ = forward_requests(&client, &server, behavior);
                server.shutdown(Shutdown::Both)
            });
            std::thread::spawn(move || {
                let _ = forward_replies(&streams[1], &streams[0], behavior);
                streams[0].shutdown(Shutdown::Both)
            });
        }
    });
    url
}

fn forward_requests(mut client: &TcpStream, mut server: &TcpStream, behavior: Behavior) -> std::io::Result<()> {
    const MONITOR: &[u8] = b"*1\r\n$7\r\nMONITOR\r\n";
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = client.read(&mut buffer)? {
        std::thread::sleep(behavior.delay);
        let request = &buffer[..length];
        match behavior.commands_after_monitor.filter(|_| request.starts_with(MONITOR) && request != MONITOR) {
            Some(commands) => server.write_all(&[MONITOR, commands.as_bytes()].concat())?,
            None => server.write_all(request)?,
        }
    }
    Ok(())
}

fn forward_replies(server: &TcpStream, mut client: &TcpStream, behavior: Behavior) -> std::io::Result<()> {
    let (mut reader, mut output) = (BufReader::new(server), Vec::new());
    loop {
        let mut line = Vec::new();
        if reader.read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        match &line[..] {
            [b'+', b'0'..=b'9', ..] if behavior.has_bulk_monitor_lines => {
                line = [format!("${}\r\n", line.len() - 3).as_bytes(), &line[1..]].concat();
            }
            _ if behavior.hides_read_counts && line.starts_with(b"keyspace_") => line[0] = b'_',
            _ => {}
        }
        output.append(&mut line);
        if !reader.buffer().contains(&b'\n') {
            client.write_all(&std::mem::take(&mut output))?;
        }
    }
}
