//! Tokens and command secrets, against servers whose ACL passwords rotate.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cachewarden::config::SettingsSources;
use cachewarden::redis_io::{Connector, ReadCommand};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use super::connections::{TLS_SETTINGS, start_tls_redis, write_certificates};
use crate::support::{Daemon, MockServer, Redis, allocate_port, create_command, run_command, wait_until};

/// Clears the inherited cloud identity, disables the AWS metadata service, and redirects the others to `server`.
fn create_cloud_variables(server: &MockServer) -> Vec<(String, String)> {
    let is_cloud_variable =
        |name: &String| ["AWS_", "AZURE_", "AZBLOB_", "GOOGLE_", "GCE_"].iter().any(|prefix| name.starts_with(prefix));
    let cleared = std::env::vars().map(|(name, _)| name).filter(is_cloud_variable).map(|name| (name, String::new()));
    let overrides = [
        ("HOME", "/nonexistent"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AZURE_IMDS_ENDPOINT", &server.url),
        ("GCE_METADATA_HOST", server.url.split('/').nth(2).unwrap()),
    ];
    cleared.chain(overrides.map(|(name, value)| (name.to_owned(), value.to_owned()))).collect()
}

fn start_daemon(directory: TempDir, settings: &str, variables: &[(String, String)]) -> Daemon {
    let variables: Vec<_> = variables.iter().map(|(name, value)| (&**name, &**value)).collect();
    Daemon::start_with(directory, settings, &[], &variables)
}

#[track_caller]
fn wait_for_summary(daemon: &Daemon, text: &str) {
    let is_expected = |incident: &serde_json::Value| incident["summary"].as_str().unwrap().contains(text);
    wait_until(text, || daemon.get_incidents().into_iter().find(is_expected));
}

fn assert_not_disclosed(daemon: &Daemon, secret: &str) {
    let output = daemon.read_log() + &daemon.get_metrics() + &json!(daemon.get_incidents()).to_string();
    assert!(!output.contains(secret), "{output}");
}

/// Makes `server` issue Entra tokens that expire within 4 s. Each replaces the second-last as a password on `nodes`.
fn serve_rotating_tokens(server: &MockServer, nodes: &[Redis], token_count: &Arc<AtomicU32>) {
    let (mut connections, token_count): (Vec<_>, _) = (nodes.iter().map(Redis::connect).collect(), token_count.clone());
    server.set_responder(move |_| {
        let serial = token_count.fetch_add(1, SeqCst) + 1;
        let claims = URL_SAFE_NO_PAD.encode(r#"{"oid": "object-id"}"#);
        let [previous, current] = [serial - 1, serial].map(|serial| format!("header.{claims}.hunter2-{serial}"));
        for connection in &mut connections {
            let rules = format!("SETUSER object-id on ~* +@all resetpass >{previous} >{current}");
            redis::cmd("ACL").arg(rules.split(' ').collect::<Vec<_>>()).exec(connection).unwrap();
        }
        let expires_on = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 4;
        (200, Vec::new(), json!({"access_token": current, "expires_on": expires_on}).to_string())
    });
}

#[test]
fn token_is_shared_and_renewed_and_its_failing_source_is_named() {
    let (directory, ports) = (TempDir::new().unwrap(), [allocate_port(), allocate_port()]);
    write_certificates(directory.path());
    let nodes = ports.map(|port| start_tls_redis(directory.path(), port, &[]));
    let (server, token_count) = (MockServer::start(), Arc::default());
    serve_rotating_tokens(&server, &nodes, &token_count);
    let (urls, variables) = (ports.map(|port| format!("rediss://127.0.0.1:{port}")), create_cloud_variables(&server));
    let settings = format!(
        "[[cache]]\nname = 'shop'\nurls = {urls:?}\ndiscover = false\npassword = {{ token = 'entra' }}\n{TLS_SETTINGS}"
    );
    let daemon = start_daemon(directory, &settings, &variables);
    for node in &nodes {
        let is_renewed = |line: &str| {
            let age = line.split(' ').find_map(|field| field.strip_prefix("age=")?.parse::<u32>().ok());
            line.contains("user=object-id") && age >= Some(6)
        };
        wait_until("a connection that outlives its first token", || {
            let has_old_connection = node.call::<String>("CLIENT LIST").lines().any(is_renewed);
            (has_old_connection && node.get_stat("cmdstat_auth") >= 3.0).then_some(())
        });
    }
    // A fetch per node would arrive within the same poll.
    let requests = server.get_requests();
    assert!(requests.windows(2).all(|pair| pair[1].received_at - pair[0].received_at > Duration::from_millis(700)));

    nodes[0].call::<()>("SET sku:1 row EX 3600");
    let mut spread = create_command();
    spread.args(["spread", "shop", "--match", "sku:*", "--config", "cachewarden.toml"]).envs(variables);
    let (status, output) = run_command(spread.current_dir(&daemon.directory));
    assert_eq!(status, 0, "{output}");

    server.set_responder(|_| (503, Vec::new(), "hunter2".into()));
    nodes.iter().for_each(|node| node.call::<()>("ACL SETUSER object-id resetpass"));
    nodes.iter().for_each(|node| node.call::<()>("CLIENT KILL USER object-id"));
    wait_for_summary(&daemon, "token source fails (Microsoft Entra: 127.0.0.1 returned HTTP 503)");
    serve_rotating_tokens(&server, &nodes, &token_count);
    for port in ports {
        daemon.wait_for_metric("redis_up", &port.to_string(), |up| up == 1.0);
    }
    assert_not_disclosed(&daemon, "hunter2");
}

#[test]
fn aws_and_google_tokens_are_sent_only_over_tls() {
    let (directory, port, server) = (TempDir::new().unwrap(), allocate_port(), MockServer::start());
    write_certificates(directory.path());
    let redis = start_tls_redis(directory.path(), port, &[]);
    redis.call::<()>("ACL SETUSER app on nopass +@all");
    let mut admin = redis.connect();
    redis::cmd("CONFIG").arg(&["SET", "requirepass", "google-token"]).exec(&mut admin).unwrap();
    server
        .set_responder(|_| (200, Vec::new(), json!({"access_token": "google-token", "expires_in": 3600}).to_string()));
    let mut variables = create_cloud_variables(&server);
    variables.extend(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name.into(), "key".into())));
    let aws_password = "password = { token = 'elasticache', cache_name = 'shop', region = 'eu-west-1' }";
    let connection_settings = format!("url = 'rediss://127.0.0.1:{port}'\n{TLS_SETTINGS}");
    let settings = format!(
        "[[cache]]\nname = 'aws'\nuser = 'app'\n{aws_password}\n{connection_settings}\n\
         [[cache]]\nname = 'google'\npassword = {{ token = 'google' }}\n{connection_settings}"
    );
    let daemon = start_daemon(directory, &settings, &variables);
    for name in ["aws", "google"] {
        daemon.wait_for_metric("redis_up", &format!("cache=\"{name}\""), |up| up == 1.0);
    }
    assert_eq!(server.get_requests().len(), 1);

    for (settings, expected) in [
        (format!("[[cache]]\nurl = '{}'\npassword = {{ token = 'google' }}", redis.url()), "a token requires TLS"),
        (format!("[[cache]]\n{aws_password}\n{connection_settings}"), "requires `user`"),
    ] {
        std::fs::write(daemon.resolve_path("invalid.toml"), settings).unwrap();
        let mut check = create_command();
        check.args(["check", "--config", "invalid.toml"]).envs(variables.clone()).current_dir(&daemon.directory);
        let (status, output) = run_command(&mut check);
        assert!(status == 2 && output.contains(expected), "{output}");
    }
}

#[test]
fn slow_command_is_not_a_stall_and_runs_again_after_a_rotation() {
    let (directory, redis) = (TempDir::new().unwrap(), Redis::start(&[]));
    let password_path = directory.path().join("password");
    let set_password = |password| {
        std::fs::write(&password_path, format!("{password}\n")).unwrap();
        redis.call::<()>(&format!("ACL SETUSER app on +@all resetpass >{password}"));
        redis.call::<()>("CLIENT KILL USER app");
    };
    set_password("hunter2-old");
    let password = "{ command = ['sh', '-c', 'echo >> runs; sleep 3; cat password'], timeout = '1m' }";
    let settings = format!("[[cache]]\nurl = '{}'\nuser = 'app'\npassword = {password}", redis.url());
    let daemon = Daemon::start_in(directory, &settings, &[]);
    let count_runs = || std::fs::read(daemon.resolve_path("runs")).unwrap().len();
    daemon.wait_for_metric("cachewarden_cpu_ratio", "", |_| true);
    assert_eq!(count_runs(), 1);

    set_password("hunter2-new");
    let uptime = redis.get_stat("uptime_in_seconds");
    daemon.wait_for_metric("redis_uptime_in_seconds", "", |seconds| seconds > uptime + 1.0);
    assert_eq!(count_runs(), 2);
    let incidents = daemon.get_incidents();
    assert!(
        incidents.iter().all(|incident| incident["kind"] != "down" && incident["kind"] != "stall"),
        "{incidents:?}"
    );
    assert_not_disclosed(&daemon, "hunter2");
}

#[tokio::test]
async fn authentication_is_not_renewed_while_replies_are_pending() {
    let (redis, timeout) = (Redis::start(&[]), Duration::from_secs(60));
    redis.call::<()>("ACL SETUSER app on nopass ~* +@all");
    let password = "{ command = ['date', '+%s%N'], refresh = '1s' }";
    let settings = format!("[[cache]]\nurl = '{}'\nuser = 'app'\npassword = {password}", redis.url());
    let sources =
        SettingsSources { file: Some("cachewarden.toml".into()), text: Some(settings.into()), ..Default::default() };
    let node = sources.load().unwrap().caches.remove(0).nodes.remove(0);
    let connector = Connector::new(node, Arc::default());
    let mut guard = connector.connect_read_only().await.unwrap();
    guard.schedule_kill(1 << 40, "127.0.0.1:1", "absent", Duration::from_millis(1)).await.unwrap();

    // After two renewals on another connection, that of `guard` is due.
    let (mut other_client, deadline) = (connector.connect_read_only().await.unwrap(), Instant::now() + timeout);
    while redis.get_stat("cmdstat_auth") < 4.0 {
        assert!(Instant::now() < deadline, "the secret was not renewed within {timeout:?}");
        other_client.execute_command(ReadCommand::SlowlogLen, &[], timeout).await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let auth_count = redis.get_stat("cmdstat_auth");
    assert_eq!(guard.receive_kill_replies(timeout).await.unwrap(), [redis::Value::Nil, redis::Value::Int(0)]);
    assert_eq!(redis.get_stat("cmdstat_auth"), auth_count);
    guard.execute_command(ReadCommand::SlowlogLen, &[], timeout).await.unwrap();
    assert_eq!(redis.get_stat("cmdstat_auth"), auth_count + 1.0);
}

#[test]
fn transient_auth_error_is_named_and_retried_with_backoff() {
    let (listener, attempt_times) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (address, recorded_times) = (listener.local_addr().unwrap(), attempt_times.clone());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            recorded_times.lock().push(Instant::now());
            let replies = b"-ERR_IAM_EXHAUSTED cannot verify hunter2\r\n-NOAUTH Authentication required.\r\n";
            let _ = socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(replies));
        }
    });
    let daemon = Daemon::start(&format!("[[cache]]\nurl = '{address}'\ndiscover = false\npassword = 'hunter2'"));
    wait_for_summary(&daemon, "cannot verify credentials at present (AUTH returned ERR_IAM_EXHAUSTED)");
    let interval = wait_until("the fourth attempt", || attempt_times.lock().get(2..4).map(|pair| pair[1] - pair[0]));
    assert!(interval > Duration::from_secs(3), "{interval:?}");
    assert_not_disclosed(&daemon, "hunter2");
}
