//! nginx with the shipped snippets.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use super::{RULE_SETTINGS, format_settings, run_cli};
use crate::support::{Daemon, Process, Redis, allocate_port, run_command, wait_until};

pub const TEMP_PATHS: &str = "client_body_temp_path client_body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; \
                              uwsgi_temp_path uwsgi; scgi_temp_path scgi;";

pub struct Nginx {
    _process: Process,
    pub port: u16,
}

impl Nginx {
    /// Runs in the daemon's directory and writes `access.log` there. `X-Test-Peer` overrides the peer address.
    pub fn start(daemon: &Daemon, http: &str, locations: &str) -> Self {
        let upstream = include_str!("../../../deploy/nginx/cachewarden-http.conf");
        let upstream = upstream.replace("127.0.0.1:19121", daemon.url.trim_start_matches("http://"));
        let (server, port) = (include_str!("../../../deploy/nginx/cachewarden-server.conf"), allocate_port());
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{ access_log access.log; {TEMP_PATHS} {upstream} {http}
                 server {{ listen 127.0.0.1:{port}; set_real_ip_from 127.0.0.1; real_ip_header X-Test-Peer;
                     {server} {locations} }} }}"
        );
        std::fs::write(daemon.resolve_path("nginx.conf"), settings).unwrap();
        let mut command = Command::new("nginx");
        command.arg("-p").arg(daemon.directory.path()).args(["-e", "stderr", "-c", "nginx.conf"]);
        let mut process = Process::spawn(&mut command, &daemon.resolve_path("nginx.log"));
        wait_until("nginx to listen", || {
            let log = std::fs::read_to_string(daemon.resolve_path("nginx.log")).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "{log}");
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        Self { _process: process, port }
    }
}

/// Sends a `request` such as `GET /`, and returns the raw response. `suffix` is further header lines, an empty line and
/// a body.
pub fn send_raw_request(port: u16, peer: &str, request: &str, suffix: &str) -> String {
    let (mut socket, mut response) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), Vec::new());
    socket.write_all(format!("{request} HTTP/1.0\r\nX-Test-Peer: {peer}\r\n{suffix}").as_bytes()).unwrap();
    socket.read_to_end(&mut response).unwrap();
    String::from_utf8_lossy(&response).into_owned()
}

pub fn parse_status(response: &str) -> u16 {
    response[9..12].parse().unwrap()
}

pub fn get_status(port: u16, peer: &str, path: &str) -> u16 {
    parse_status(&send_raw_request(port, peer, &format!("GET {path}"), "\r\n"))
}

/// Repeats the request until it returns `expected_status`, because under load the gate subrequest may time out.
#[track_caller]
fn wait_for_status(nginx: &Nginx, (peer, request, suffix): (&str, &str, &str), expected_status: u16) -> String {
    let description = format!("{expected_status} for {request} from {peer} with {suffix:?}");
    wait_until(&description, || {
        Some(send_raw_request(nginx.port, peer, request, suffix))
            .filter(|response| parse_status(response) == expected_status)
    })
}

/// Every request passes through an internal redirect, as with a front controller.
const SITE_LOCATIONS: &str =
    "location / { try_files /absent /page; } location = /page { internal; empty_gif; error_page 405 =200 /page; }";

#[test]
fn gate_decisions_map_to_statuses_and_ignore_spoofed_headers() {
    let redis = Redis::start(&[]);
    let daemon = Daemon::start(&format_settings(&redis, RULE_SETTINGS));
    let nginx = Nginx::start(&daemon, "", SITE_LOCATIONS);
    let (banned, legitimate, proxy) = ("203.0.113.66", "198.51.100.1", "192.0.2.1");
    run_cli(&daemon, "ban 203.0.113.66");

    for header in [
        "X-Real-IP: 198.51.100.1",
        "X-Forwarded-For: 198.51.100.1",
        "X-Forwarded-For: \x01",
        "X-Cachewarden-Verdict: shed",
    ] {
        wait_for_status(&nginx, (banned, "GET /", &format!("{header}\r\n\r\n")), 403);
    }
    wait_for_status(
        &nginx,
        (proxy, "GET /", "X-Forwarded-For: \x01\x7f, 198.51.100.1\r\nX-Forwarded-For: 203.0.113.66\r\n\r\n"),
        403,
    );
    assert_eq!(
        parse_status(&send_raw_request(nginx.port, legitimate, "GET /", "X-Forwarded-For: 203.0.113.66\r\n\r\n")),
        200
    );
    wait_for_status(&nginx, (legitimate, "GET /a/../product/x", "X-Original-URI: /\r\n\r\n"), 404);
    assert_eq!(["/product/7", "/product/new"].map(|path| get_status(nginx.port, legitimate, path)), [200, 200]);

    let order = (legitimate, "POST /orders", "X-Original-Method: GET\r\nContent-Length: 2\r\n\r\n{}");
    assert_eq!([(); 2].map(|()| parse_status(&send_raw_request(nginx.port, order.0, order.1, order.2))), [200, 200]);
    assert!(wait_for_status(&nginx, order, 429).contains("Retry-After: 1"));
    assert_eq!(get_status(nginx.port, legitimate, "/orders"), 200);

    wait_until("shedding", || {
        assert_eq!(daemon.call_api("POST", "reports/load", json!({"host": "web-1", "load": 9.5, "cores": 4})).0, 204);
        (get_status(nginx.port, legitimate, "/search") == 503).then_some(())
    });
    assert!((0..30).all(|_| get_status(nginx.port, legitimate, "/checkout/pay") == 200));
}

#[test]
fn server_level_rewrites_neither_bypass_nor_break_the_gate() {
    let redis = Redis::start(&[]);
    let daemon = Daemon::start(&format_settings(&redis, RULE_SETTINGS));
    run_cli(&daemon, "ban 203.0.113.66");
    for rewrite in [
        "if (!-e $request_filename) { rewrite ^/(.*)$ /index.php?q=$1 last; }",
        "rewrite ^/(.*)$ /app/$1 last;",
        "rewrite ^/(.*)$ /app/$1 break;",
        r"if ($uri ~ /\.) { return 403; }",
        "if ($uri !~ ^/product/) { return 301 /product/1; }",
    ] {
        let nginx = Nginx::start(&daemon, "", &format!("{rewrite} location / {{ empty_gif; }}"));
        assert_eq!(get_status(nginx.port, "198.51.100.1", "/product/1"), 200, "{rewrite}");
        wait_for_status(&nginx, ("203.0.113.66", "GET /product/1", "\r\n"), 403);
        wait_for_status(&nginx, ("198.51.100.1", "GET /product/x", "\r\n"), 404);
    }
}

#[test]
fn inherited_satisfy_any_does_not_let_the_gate_override_deny() {
    let redis = Redis::start(&[]);
    let daemon = Daemon::start(&format_settings(&redis, ""));
    let nginx = Nginx::start(&daemon, "satisfy any; allow 198.51.100.1; deny all;", "location / { empty_gif; }");
    assert_eq!(["198.51.100.1", "198.51.100.2"].map(|peer| get_status(nginx.port, peer, "/")), [200, 403]);
}

#[test]
fn nginx_rejects_access_rules_that_the_gate_would_override() {
    let (directory, snippets) = (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/nginx"));
    for (http, server, directive) in [("auth_request /sso;", "", "auth_request"), ("", "satisfy any;", "satisfy")] {
        let settings = format!(
            "events {{}} http {{ {http} include {snippets}/cachewarden-http.conf;
                 server {{ {server} include {snippets}/cachewarden-server.conf; }} }}"
        );
        std::fs::write(directory.path().join("nginx.conf"), settings).unwrap();
        let mut command = Command::new("nginx");
        let (status, output) =
            run_command(command.arg("-p").arg(directory.path()).args(["-t", "-e", "stderr", "-c", "nginx.conf"]));
        assert!(status == 1 && output.contains(&format!("\"{directive}\" directive is duplicate")), "{output}");
    }
}
