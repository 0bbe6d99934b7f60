//! The wall time of each command, relative to `cachewarden --version`.

use std::io::Write;
use std::process::{Command, ExitStatus, Stdio};

use serde_json::json;

use crate::fixture::Fixture;
use crate::support::{MockServer, Process, Redis, TOKEN, create_command, wait_until};
use crate::table::{ROUNDS, Table, measure_min, measure_seconds};
use crate::{acceptance, files, state};

/// `demo` runs for a scripted duration.
const UNTIMED_COMMANDS: [&str; 2] = ["demo", "help"];

struct CommandTimer<'a> {
    fixture: &'a Fixture,
    table: Table,
    baseline: f64,
}

impl CommandTimer<'_> {
    fn build_command(&self, line: &str) -> Command {
        let (mut command, daemon) = (create_command(), &self.fixture.daemon);
        command
            .args(line.split_whitespace())
            .current_dir(&daemon.directory)
            .env("XDG_STATE_HOME", daemon.directory.path());
        command.env("CACHEWARDEN_URL", &daemon.url).env("CACHEWARDEN_TOKEN", TOKEN);
        command
    }

    /// `get_arguments` returns the command line for each round.
    fn time_command(&mut self, name: &str, rounds: usize, mut get_arguments: impl FnMut(usize) -> String) {
        let elapsed = measure_min(rounds, |round| time_process(self.build_command(&get_arguments(round))));
        self.table.add_row(&format!("`{name}`"), elapsed, self.baseline);
    }

    fn time_fixed(&mut self, line: &str) {
        self.time_command(line, ROUNDS, |_| line.to_owned());
    }

    fn write_file(&self, name: &str, text: String) {
        std::fs::write(self.fixture.daemon.resolve_path(name), text).unwrap();
    }
}

fn time_process(mut command: Command) -> f64 {
    measure_seconds(|| {
        let output = command.output().unwrap();
        assert_completed(&command, output.status, &String::from_utf8_lossy(&output.stderr));
    })
}

fn measure_process_cpu(mut command: Command) -> f64 {
    let mut process = Process(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    // The pipe closes at exit, and the CPU clock is readable until the process is reaped.
    let stderr = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
    let seconds = process.get_cpu_seconds();
    assert_completed(&command, process.0.wait().unwrap(), &stderr);
    seconds
}

fn assert_completed(command: &Command, status: ExitStatus, stderr: &str) {
    // `readiness` exits with an error for a cache that is not ready, and `size` for one without a curve.
    let has_negative_result = [" ready for ", " has no curve"].iter().any(|text| stderr.contains(text));
    assert!(status.success() || has_negative_result, "{command:?}: {stderr}");
}

pub fn measure_latency(fixture: &mut Fixture) -> Table {
    let mut timer = CommandTimer { fixture, table: Table::new("Command"), baseline: 0.0 };
    timer.baseline = measure_min(ROUNDS, |_| time_process(timer.build_command("--version")));
    time_daemon_commands(&mut timer);
    time_file_commands(&mut timer);
    time_redis_commands(&mut timer);
    let CommandTimer { mut table, baseline, .. } = timer;
    let seconds = acceptance::measure_with_incident(|daemon, id| time_process(daemon.build_command(&["accept", id])));
    table.add_row("`accept ID`, with one cache", seconds, baseline);
    table.add_row("`run`: reading an access log", time_log_ingestion(fixture), baseline);
    table.add_row("`run`: a reload", measure_seconds(|| fixture.daemon.reload(&fixture.settings)), baseline);
    table.add_row("`run`: from a kill to serving again", measure_seconds(|| fixture.daemon.restart()), baseline);

    let help = String::from_utf8(create_command().arg("--help").output().unwrap().stdout).unwrap();
    let command_lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    for name in command_lines.map_while(|line| line.split_whitespace().next()) {
        assert!(table.has_row(name) || UNTIMED_COMMANDS.contains(&name), "{name} is not timed");
    }
    table
}

fn time_daemon_commands(timer: &mut CommandTimer<'_>) {
    let fixture = timer.fixture;
    let lists = ["status", "status --json", "incidents --all", "silences", "baselines", "period list", "bans"];
    for line in lists.into_iter().chain(["switches", "measures", "audit", "readiness sale", "page"]) {
        timer.time_fixed(line);
    }
    for line in ["status cache-1", "bans --json", "keys wide --json", "baselines wide"] {
        timer.time_fixed(line);
    }
    for line in ["bans nobody", "audit nobody", "incidents --since 90d", "reload --socket reload.sock"] {
        timer.time_fixed(line);
    }
    for options in ["wide", "cache-0", "cache-0 --since 30d"] {
        timer.time_fixed(&format!("keys {options}"));
    }
    for command in ["incidents", "postmortem"] {
        timer.time_command(&format!("{command} ID"), ROUNDS, |_| format!("{command} {}", state::LONG_INCIDENT_ID));
    }
    timer.time_command("ack --all", 1, |_| "ack --all".to_owned());
    timer.time_fixed("silence --cache wide --for 1h");
    let silences = fixture.connect_client().request_json("GET /api/v1/silences", "");
    timer.time_command("unsilence ID", ROUNDS, |round| {
        format!("unsilence {}", silences["silences"][round]["id"].as_str().unwrap())
    });
    timer.time_command("period start", ROUNDS, |round| format!("period start launch-{round} --for 1h"));
    timer.time_command("period end", ROUNDS, |round| format!("period end launch-{round}"));
    let batches: Vec<_> = (0..ROUNDS).map(|_| state::generate_addresses(200 * fixture.scale).join(" ")).collect();
    for command in ["ban", "unban"] {
        timer.time_command(&format!("{command} ADDRESS…"), ROUNDS, |round| format!("{command} {}", batches[round]));
    }
    for line in ["switch trial 5", "enforce products", "suspend products"] {
        timer.time_fixed(line);
    }
    timer.time_command("resume products", 1, |_| "resume products".to_owned());
    timer.write_file("ids.txt", files::generate_ids(100_000 * fixture.scale));
    timer.time_fixed("ids load products ids.txt");
    timer
        .time_command("ids add", ROUNDS, |_| format!("ids add products {}", files::generate_ids(1000 * fixture.scale)));
    timer
        .time_command("ids sign", ROUNDS, |_| format!("ids sign orders {}", files::generate_ids(1000 * fixture.scale)));
    let prometheus = start_mock_prometheus(fixture);
    timer.time_command("learn --cache wide", 1, |_| format!("learn --cache wide --prometheus {}", prometheus.url));
}

/// Mocks Prometheus, so that only cachewarden is timed. Serves two weeks of each node's client count.
fn start_mock_prometheus(fixture: &Fixture) -> MockServer {
    let label_sets: Vec<_> = fixture.wide_nodes.iter().map(|node| json!({ "instance": node })).collect();
    let instances = json!({ "data": label_sets }).to_string();
    let points: Vec<_> =
        files::generate_points(20_000).into_iter().map(|(time, value)| (time, value.to_string())).collect();
    let format_week = |values| json!({ "data": { "result": [{ "values": values }] } }).to_string();
    let (mut weeks, mock_server) =
        (points.chunks(10_000).map(format_week).collect::<Vec<_>>().into_iter().cycle(), MockServer::start());
    mock_server.set_responder(move |request| {
        let body = match request.uri.to_string() {
            uri if uri.contains("/series") => instances.clone(),
            uri if uri.contains("connected_clients") => weeks.next().unwrap(),
            _ => json!({ "data": { "result": [] } }).to_string(),
        };
        (200, Vec::new(), body)
    });
    mock_server
}

fn time_file_commands(timer: &mut CommandTimer<'_>) {
    let (scale, mock_server) = (timer.fixture.scale, MockServer::start());
    timer.write_file("fleet.toml", files::format_caches((1..=1000 * scale).map(|port| format!("127.0.0.1:{port}"))));
    timer.write_file("series.csv", files::generate_series(100_000 * scale));
    let format_receiver =
        |number| format!("[[webhook]]\nname = 'team-{number}'\nurl = '{}/{number}'\n", mock_server.url);
    timer.write_file("receivers.toml", (0..2 * scale).map(format_receiver).collect());
    let replays = ["replay --series series.csv", "replay --series series.csv --svg series.svg"];
    for line in ["check --config fleet.toml"].into_iter().chain(replays) {
        timer.time_fixed(line);
    }
    for line in ["replay --recording recording", "notify-test --config receivers.toml", "completions bash"] {
        timer.time_fixed(line);
    }
}

fn time_redis_commands(timer: &mut CommandTimer<'_>) {
    let (source, target) = (Redis::start(&[]), Redis::start(&[]));
    let (source, target, unlimited_flags) = (source.url(), target.url(), "--rate 0 --apply");
    timer.write_file("keys.csv", files::generate_preheat_csv(10_000 * timer.fixture.scale));
    timer.time_command("preheat --file", 1, |_| format!("preheat {source} --file keys.csv {unlimited_flags}"));
    timer.time_command("preheat --from", 1, |_| format!("preheat {target} --from {source} {unlimited_flags}"));
    timer.time_command("spread", 1, |_| format!("spread {source} --match * {unlimited_flags}"));
    // These commands sample for a given duration, so their wall time says nothing.
    let urls = timer.fixture.wide_nodes.iter().map(|node| format!("redis://{node} ")).collect::<String>();
    for command in ["keys", "size", "doctor"] {
        for (label, targets) in [("one node", &source), ("many nodes", &urls)] {
            let seconds = measure_process_cpu(timer.build_command(&format!("{command} {targets} --for 2s")));
            timer.table.add_row(&format!("`{command} --for 2s`, {label}: CPU time"), seconds, timer.baseline);
        }
    }
}

/// Returns the seconds until the last appended line is counted.
fn time_log_ingestion(fixture: &Fixture) -> f64 {
    let (count, mut client) = (100_000 * fixture.scale, fixture.connect_client());
    let text = files::generate_access_log(count);
    let mut log = std::fs::File::options().append(true).open(fixture.daemon.resolve_path("access.log")).unwrap();
    measure_seconds(|| {
        log.write_all(text.as_bytes()).unwrap();
        wait_until("the log", || {
            (client.request_json("GET /api/v1/protection", "")["access_logs"][0]["lines"] == count).then_some(())
        });
    })
}
