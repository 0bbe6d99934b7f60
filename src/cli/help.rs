//! The top-level help, which lists the commands by task.

use clap::builder::styling::Style;

/// Each task and its commands, in display order.
const TASKS: [(&str, &[&str]); 7] = [
    ("Install", &["demo", "completions"]),
    ("Connect", &["doctor", "check", "run", "reload"]),
    ("Alerts", &["notify-test", "incidents", "ack"]),
    ("Investigate", &["status", "page", "keys", "postmortem"]),
    ("Reduce noise", &["baselines", "accept", "silence", "silences", "unsilence", "period", "learn", "replay"]),
    (
        "Protect",
        &[
            "ban", "unban", "bans", "measures", "enforce", "suspend", "resume", "ids", "switch", "switches", "audit",
            "preheat", "spread",
        ],
    ),
    ("Size", &["size", "readiness"]),
];
const COMMANDS_PER_LINE: usize = 8;

/// Adds an index of `TASKS` to the help of `command`, and sorts its subcommands in that order.
pub fn add_task_index(command: clap::Command) -> clap::Command {
    let heading_style = Style::new().bold().underline();
    let mut index = format!("{heading_style}Tasks:{heading_style:#}\n");
    for (task, names) in TASKS {
        for (line_index, names) in names.chunks(COMMANDS_PER_LINE).enumerate() {
            index += &format!("  {:14}{}\n", if line_index == 0 { task } else { "" }, names.join("  "));
        }
    }
    let template = format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{index}\n{{all-args}}{{after-help}}");
    let names = TASKS.into_iter().flat_map(|(_, names)| names).enumerate();
    names.fold(command.help_template(template), |command, (order, name)| {
        command.mut_subcommand(name, |subcommand| subcommand.display_order(order))
    })
}
