//! `--help`, `status` and `completions`.

use std::process::Command;

use crate::support::{Daemon, Process, Redis, allocate_port, create_command, get_stdout, wait_until};

#[test]
fn status_sorts_by_severity_and_shows_the_incident() {
    let (redis, unreachable_address) = (Redis::start(&[]), format!("127.0.0.1:{}", allocate_port()));
    let daemon = Daemon::start(&format!(
        "[[cache]]\nname = \"alive\"\nurl = {:?}\n[[cache]]\nname = \"dead\"\nurl = {unreachable_address:?}",
        redis.url()
    ));
    let incident = daemon.wait_for_alert("down");
    let text = get_stdout(&mut daemon.build_command(&["status"]));
    assert!(text.starts_with("2 caches, 1 unhealthy. 2 nodes, 1 down.\n\nCRITICAL Redis down on dead, for "), "{text}");
    assert!(text.contains(&format!("{unreachable_address} refuses connections")), "{text}");
    let (overview, _) = text.split_once("\nEvidence for alive: ").expect(&text);
    let rows: Vec<Vec<&str>> = overview.lines().rev().take(2).map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[1], ["dead", "critical", "0/1", "-", "-", "-", "-", "-", "-"]);
    assert_eq!([rows[0][0], rows[0][2]], ["alive", "1/1"]);

    assert!(get_stdout(&mut daemon.build_command(&["status", "--limit", "1"])).contains("And 1 more cache"));
    assert!(!get_stdout(&mut daemon.build_command(&["status", "alive"])).contains("dead"));
    let json: serde_json::Value = get_stdout(&mut daemon.build_command(&["status", "--json"])).parse().unwrap();
    assert_eq!(json["caches"][0]["incidents"][0]["id"], incident["id"]);
}

#[test]
fn status_watch_continues_across_a_daemon_restart() {
    let redis = Redis::start(&[]);
    let mut daemon = Daemon::start(&format!("[[cache]]\nurl = {:?}", redis.url()));
    let log = daemon.resolve_path("watch.log");
    let _watch = Process::spawn(&mut daemon.build_command(&["status", "--watch", "--json"]), &log);
    let wait_for_last_line = |prefix: &str| {
        wait_until(prefix, || std::fs::read_to_string(&log).unwrap().lines().last()?.starts_with(prefix).then_some(()));
    };
    wait_for_last_line("{\"time\"");
    daemon.process.kill();
    wait_for_last_line("error: no response from the daemon");
    daemon.restart();
    wait_for_last_line("{\"time\"");
}

#[test]
fn bash_completes_a_command_and_its_flags() {
    let script = get_stdout(create_command().args(["completions", "bash"]));
    let directory = tempfile::TempDir::new().unwrap();
    std::fs::write(directory.path().join("completions"), script).unwrap();
    let get_completions = |preceding_words: &str, word: &str| {
        let line = format!(
            "source ./completions; COMP_WORDS=({preceding_words} {word}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _cachewarden cachewarden {word} x; echo \"${{COMPREPLY[@]}}\""
        );
        get_stdout(Command::new("bash").args(["-c", &line]).current_dir(&directory))
    };
    assert_eq!(get_completions("cachewarden", "doc"), "doctor\n");
    assert_eq!(get_completions("cachewarden doctor", "--j"), "--json\n");
}

#[test]
fn help_lists_every_command_under_one_task_and_in_that_order() {
    let help = get_stdout(create_command().arg("--help"));
    let list_lines = |heading: &'static str| {
        help.lines().skip_while(move |line| *line != heading).skip(1).take_while(|line| !line.is_empty())
    };
    let task_commands = list_lines("Tasks:").flat_map(|line| line[16..].split_whitespace()).chain(["help"]);
    let commands: Vec<_> = list_lines("Commands:").filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(task_commands.collect::<Vec<_>>(), commands, "{help}");
}
