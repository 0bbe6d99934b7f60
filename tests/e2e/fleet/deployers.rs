//! The binary under the name `redis_exporter`, with the variables and probes of the common charts and operators.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::pod::{Container, NetworkNamespace, create_exporter_command, get_binary_path, write_volume};
use crate::support::{Redis, allocate_port, find_metric, get_stdout, run_command, wait_until};

/// Bitnami's charts start the exporter with a script like this one.
const LAUNCH_SCRIPT: &str = r#"[[ $REDIS_PASSWORD_FILE == *.txt ]] && export REDIS_PASSWORD=$(<"$REDIS_PASSWORD_FILE")
PATH=$PWD exec redis_exporter"#;

/// The deployer, its variables with `~` for `REDIS_EXPORTER_`, and the URL of its probe.
type Deployment = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const WITHOUT_AUTHENTICATION: [Deployment; 6] = [
    ("Bitnami", "REDIS_ALIAS=shop ~WEB_LISTEN_ADDRESS=:9121", "http://127.0.0.1:9121/"),
    ("prometheus-community", "REDIS_ADDR=redis://localhost:6379", "http://127.0.0.1:9121/"),
    ("valkey-helm", "REDIS_ALIAS=shop", "http://127.0.0.1:9121/"),
    ("valkey-operator", "REDIS_ADDR=redis://localhost:6379", "http://127.0.0.1:9121/health"),
    ("OT redis-operator", "REDIS_ADDR=redis://localhost:6379 ~WEB_LISTEN_ADDRESS=:9122", "http://127.0.0.1:9122/metrics"),
    ("Spotahome's sentinel", "REDIS_PORT=26379 REDIS_ADDR=redis://127.0.0.1:26379 ~WEB_LISTEN_ADDRESS=0.0.0.0:9355", "http://127.0.0.1:9355/metrics"),
];

#[rustfmt::skip]
const WITH_AUTHENTICATION: [Deployment; 7] = [
    ("Bitnami", "~WEB_LISTEN_ADDRESS=:9121 REDIS_USER=default REDIS_PASSWORD_FILE=password.txt", "http://127.0.0.1:9121/"),
    ("prometheus-community", "REDIS_ADDR=redis://localhost:6379 REDIS_USER=_exporter REDIS_PASSWORD=own", "http://127.0.0.1:9121/"),
    ("prometheus-community's file", "REDIS_ADDR=redis://localhost:6379 REDIS_PASSWORD_FILE=passwords.json", "http://127.0.0.1:9121/"),
    ("valkey-helm", "REDIS_PASSWORD=shared", "http://127.0.0.1:9121/"),
    ("valkey-operator", "REDIS_ADDR=redis://localhost:6379 REDIS_USER=_exporter REDIS_PASSWORD=own", "http://127.0.0.1:9121/health"),
    ("OT redis-operator", "REDIS_ADDR=redis://localhost:6379 ~WEB_LISTEN_ADDRESS=:9121 REDIS_PASSWORD=shared", "http://127.0.0.1:9121/metrics"),
    ("Spotahome", "REDIS_ALIAS=shop REDIS_PORT=6379 REDIS_ADDR=redis://127.0.0.1:6379 REDIS_PASSWORD=shared", "http://127.0.0.1:9121/metrics"),
];

/// The certificate names only `localhost`, so `127.0.0.1` works only without verification.
#[rustfmt::skip]
const WITH_TLS: [Deployment; 4] = [
    ("Bitnami", "REDIS_ADDR=rediss://localhost:6380 ~TLS_CA_CERT_FILE=tls.crt ~TLS_CLIENT_CERT_FILE=tls.crt ~TLS_CLIENT_KEY_FILE=tls.key", "http://127.0.0.1:9121/"),
    ("prometheus-community", "REDIS_ADDR=rediss://127.0.0.1:6380 ~TLS_CA_CERT_FILE=tls.crt ~TLS_CLIENT_CERT_FILE=tls.crt ~TLS_CLIENT_KEY_FILE=tls.key ~SKIP_TLS_VERIFICATION=true ~TLS_SERVER_CERT_FILE=tls.crt ~TLS_SERVER_KEY_FILE=tls.key", "https://localhost:9121/"),
    ("OT redis-operator", "REDIS_ADDR=rediss://127.0.0.1:6380 ~TLS_CLIENT_CERT_FILE=tls.crt ~TLS_CLIENT_KEY_FILE=tls.key ~SKIP_TLS_VERIFICATION=true", "http://127.0.0.1:9121/metrics"),
    ("valkey-operator", "REDIS_ADDR=rediss://localhost:6380 ~TLS_CA_CERT_FILE=tls.crt", "http://127.0.0.1:9121/health"),
];

fn write_certificate(directory: &Path) {
    let certified_key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(directory.join("tls.crt"), certified_key.cert.pem()).unwrap();
    std::fs::write(directory.join("tls.key"), certified_key.signing_key.serialize_pem()).unwrap();
}

/// Returns the body of a 2xx response.
fn run_curl(command: &mut Command, url: &str) -> Option<String> {
    let (status, body) =
        run_command(command.args(["-fsS", "--noproxy", "*", "--max-time", "60", "--cacert", "tls.crt", url]));
    (status == 0).then_some(body)
}

/// A Redis on the default port and a sentinel, in their own network.
struct Pod {
    _servers: [Container; 2],
    network: NetworkNamespace,
    directory: TempDir,
    /// Separate, since a sentinel rewrites its configuration through a temporary file.
    _sentinel_directory: TempDir,
}

impl Pod {
    fn start() -> Self {
        let (network, directory) = (NetworkNamespace::create(), TempDir::new().unwrap());
        write_certificate(directory.path());
        std::os::unix::fs::symlink(get_binary_path(), directory.path().join("redis_exporter")).unwrap();
        let passwords = r#"{"redis://other:6379": "wrong", "redis://localhost:6379": "shared"}"#;
        for (name, text) in [("password.txt", "shared\n"), ("passwords.json", passwords)] {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let sentinel_directory = TempDir::new().unwrap();
        std::fs::write(sentinel_directory.path().join("sentinel.conf"), "").unwrap();
        let tls_arguments = "--tls-port 6380 --tls-cert-file tls.crt --tls-key-file tls.key --tls-ca-cert-file tls.crt";
        let _servers = [(tls_arguments, &directory), ("sentinel.conf --sentinel", &sentinel_directory)].map(
            |(arguments, directory)| {
                let mut command = network.create_command("redis-server");
                Container::start(command.args(arguments.split(' ')).current_dir(directory), 0)
            },
        );
        let pod = Self { _servers, network, directory, _sentinel_directory: sentinel_directory };
        wait_until("Redis", || (run_command(&mut pod.create_command("redis-cli", "PING")).1 == "PONG\n").then_some(()));
        pod
    }

    fn create_command(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.network.create_command(program);
        command.args(arguments.split_whitespace()).current_dir(&self.directory);
        command
    }

    fn configure_redis(&self, arguments: &str) {
        assert_eq!(get_stdout(&mut self.create_command("redis-cli", arguments)), "OK\n");
    }

    /// Also asserts that the exporter creates no file in its home, temporary or working directory.
    fn assert_redis_up(&self, (deployer, variables, probe_url): Deployment, expected: f64) {
        let (mut command, file_count) =
            (self.create_command("bash", "-c"), self.directory.path().read_dir().unwrap().count());
        command.arg(LAUNCH_SCRIPT).env("HOME", self.directory.path()).env("TMPDIR", self.directory.path());
        command.envs(variables.replace('~', "REDIS_EXPORTER_").split(' ').filter_map(|pair| pair.split_once('=')));
        let _exporter = Container::start(&mut command, 0);
        let fetch_body = |url: &str| run_curl(&mut self.create_command("curl", ""), url);
        let metrics_url = format!("{}/metrics", probe_url.rsplit_once('/').unwrap().0);
        wait_until(deployer, || (find_metric(&fetch_body(&metrics_url)?, "redis_up", "")? == expected).then_some(()));
        assert!(fetch_body(probe_url).is_some(), "{deployer}");
        assert_eq!(self.directory.path().read_dir().unwrap().count(), file_count, "{deployer}");
    }
}

#[test]
fn each_deployer_works_with_and_without_authentication() {
    let pod = Pod::start();
    WITHOUT_AUTHENTICATION.into_iter().for_each(|deployment| pod.assert_redis_up(deployment, 1.0));
    pod.configure_redis("ACL SETUSER _exporter on >own ~* -@all +@connection +info +config|get +scan +type +slowlog");
    pod.configure_redis("CONFIG SET requirepass shared");
    WITH_AUTHENTICATION.into_iter().for_each(|deployment| pod.assert_redis_up(deployment, 1.0));
    // A probe must succeed while Redis fails, or the whole pod would become unready.
    pod.assert_redis_up(("a wrong password", "REDIS_PASSWORD=wrong", "http://127.0.0.1:9121/health"), 0.0);
}

#[test]
fn each_deployer_works_with_tls() {
    let (pod, [with_client_certificate @ .., without_client_certificate]) = (Pod::start(), WITH_TLS);
    with_client_certificate.into_iter().for_each(|deployment| pod.assert_redis_up(deployment, 1.0));
    pod.configure_redis("CONFIG SET tls-auth-clients no");
    pod.assert_redis_up(without_client_certificate, 1.0);
    let variables = "REDIS_ADDR=rediss://127.0.0.1:6380 ~TLS_CA_CERT_FILE=tls.crt";
    pod.assert_redis_up(("a wrong server name", variables, "http://127.0.0.1:9121/"), 0.0);
}

#[test]
fn server_ca_requires_a_client_certificate_even_on_loopback() {
    let (directory, redis) = (TempDir::new().unwrap(), Redis::start(&[]));
    write_certificate(directory.path());
    let arguments = "-tls-server-cert-file tls.crt -tls-server-key-file tls.key -tls-server-ca-cert-file tls.crt \
                     -tls-server-min-version TLS1.3";
    let exporter = Container::start_exporter(
        create_exporter_command().args(arguments.split(' ')).current_dir(&directory),
        &redis.url(),
    );
    let url = exporter.url.replace("http://127.0.0.1", "https://localhost");
    let fetch_body =
        |arguments: &str| run_curl(Command::new("curl").args(arguments.split(' ')).current_dir(&directory), &url);
    wait_until("the exporter", || fetch_body("-4 --cert tls.crt --key tls.key"));
    assert_eq!(["-4", "-4 --cert tls.crt --key tls.key --tls-max 1.2"].map(fetch_body), [None, None]);
    assert_eq!(exporter.fetch_path("/metrics").unwrap().0, 400);
}

#[test]
fn only_the_exporters_routes_are_served_and_the_password_file_is_reloaded() {
    let (volume, redis) = (TempDir::new().unwrap(), Redis::start(&["--requirepass", "new"]));
    let write_password =
        |password| write_volume(volume.path(), &[("a.json", &format!("{{\"{}\": {password}}}", redis.url()))]);
    write_password("\"old\"");
    let mut command = create_exporter_command();
    command
        .args(["--log-format=json", "--config-command=-", "--redis.password-file"])
        .arg(volume.path().join("a.json"));
    let exporter = Container::start_exporter(&mut command, &redis.url());
    exporter.wait_for_value("redis_up", "", Some(0.0));
    write_password("\"new\"");
    exporter.wait_for_value("redis_up", "", Some(1.0));
    exporter.wait_for_value("redis_slowlog_length", "", Some(0.0));
    assert_eq!(exporter.find_metric("redis_config_maxclients", ""), None);

    let get_status = |path: &str| exporter.fetch_path(path).unwrap().0;
    let scrape_path = format!("/scrape?target={}", redis.url());
    assert_eq!(["/", "/health", "/-/reload", &scrape_path].map(get_status), [200; 4]);
    assert_eq!(
        ["/gate", "/api/v1/incidents", &format!("/scrape?target=127.0.0.1:{}", allocate_port())].map(get_status),
        [404; 3]
    );
    let (status, body) = exporter.fetch_path(&format!("{scrape_path}&check-keys=a")).unwrap();
    assert!(status == 400 && body.contains("check-keys is not supported"), "{body}");

    write_password("");
    exporter.wait_for_value("cachewarden_reload_failed", "", Some(1.0));
    assert_eq!((get_status("/-/reload"), exporter.find_metric("redis_up", "")), (400, Some(1.0)));
    let entries: Vec<Value> = exporter.read_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().any(|entry| entry["level"] == "INFO" && entry["message"] == "password reloaded"));
}

/// Runs in its own network, where a flag that was wrongly accepted would start an exporter on the default addresses.
#[test]
fn every_flag_of_debians_exporter_is_known_with_its_default() {
    let pod = Pod::start();
    let usage = run_command(Command::new("prometheus-redis-exporter").arg("-h")).1;
    let (status, output) = run_command(&mut pod.create_command("timeout", "60 ./redis_exporter -script a.lua"));
    assert!(status == 2 && output.starts_with("error: --script is not supported"), "{output}");

    let flags: Vec<&str> = usage.split("\n  -").skip(1).filter(|flag| !flag.starts_with("version")).collect();
    assert!(flags.len() > 30, "{usage}");
    let mut command = pod.create_command("./redis_exporter", "");
    for flag in flags {
        let (declaration, description) = flag.split_once('\n').unwrap();
        let (name, zero_value) = declaration.split_once(' ').map_or((declaration, "false"), |(name, _)| (name, ""));
        let default = description.rsplit_once("(default ").map(|(_, value)| value.trim().trim_matches([')', '"']));
        command.arg(format!("-{name}={}", default.unwrap_or(zero_value)));
    }
    let _exporter = Container::start(&mut command, 0);
    let fetch_metrics = || run_curl(&mut pod.create_command("curl", ""), "http://127.0.0.1:9121/metrics");
    wait_until("the exporter", || (find_metric(&fetch_metrics()?, "redis_up", "")? == 1.0).then_some(()));
}
