//! `cachewarden doctor`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use crate::cli::inspection::InspectionFlags;
use crate::cli::keys;
use crate::config::{Cache, Node};
use crate::doctor::{self, Check, Grant, KeyObservations, Report, Verdict};
use crate::model::{Rules, text};
use crate::redis_io::Connector;

const EXAMPLES: &str = "Examples:
  cachewarden doctor redis://127.0.0.1:6379
  cachewarden doctor shop --config cachewarden.toml
  REDIS_USER=cachewarden REDIS_PASSWORD=... cachewarden doctor rediss://cache.example.com
  cachewarden doctor --config /etc/cachewarden/cachewarden.toml --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Doctor {
    #[command(flatten)]
    inspection: InspectionFlags,
}

impl Doctor {
    pub async fn run(self) -> anyhow::Result<()> {
        // The report lists each rejected command, so logging is disabled.
        let inspect_without_logging = |cache, node, rules, duration| {
            inspect_node(cache, node, rules, duration).with_subscriber(NoSubscriber::new())
        };
        self.inspection.run_inspection("doctor", inspect_without_logging, print_reports).await
    }
}

async fn inspect_node(cache: Cache, node: Node, rules: Arc<Rules>, duration: Duration) -> Result<Report, String> {
    let mut observations = KeyObservations::default();
    let dialer = Connector::new(node.clone(), Arc::default());
    let keys = keys::collect_keys_view(cache.clone(), node, rules, duration, |poll| observations.record_poll(poll));
    let keys = match keys.await {
        Ok(keys) => keys,
        Err(error) => return Err(doctor::describe_proxy(&dialer).await.unwrap_or(error)),
    };
    doctor::examine_node(&dialer, &cache.evidence, observations, &keys)
        .await
        .map_err(|error| format!("{} {error}", keys.node))
}

fn print_reports(output: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    let mut nodes_by_acl: BTreeMap<&[Grant], Vec<&str>> = BTreeMap::new();
    for report in reports {
        writeln!(output, "{}: {}\n", report.node, report.server)?;
        print_checks(output, "What cachewarden can see", &report.access_checks)?;
        print_checks(output, "The cache", &report.review)?;
        nodes_by_acl.entry(&report.acl).or_default().push(&report.node);
    }
    for (acl, nodes) in nodes_by_acl.into_iter().filter(|(acl, _)| !acl.is_empty()) {
        writeln!(output, "The least access that cachewarden needs on {}", text::format_list(&nodes, "and"))?;
        // Each command stays on one line, to be pasted into redis-cli.
        acl.iter().try_for_each(|grant| writeln!(output, "\n  {}\n  {}", grant.purpose, grant.command))?;
        writeln!(
            output,
            "\n  Then add a password with `ACL SETUSER {} >...`. `ACL GENPASS` makes one.\n",
            doctor::ACL_USER
        )?;
    }
    Ok(())
}

fn print_checks(output: &mut impl Write, title: &str, checks: &[Check]) -> io::Result<()> {
    if checks.is_empty() {
        return Ok(());
    }
    writeln!(output, "{title}")?;
    for check in checks {
        let verdict = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Warning => "WARNING",
            Verdict::Unknown => "unknown",
        };
        let mut line_prefix = format!("  {verdict:7}  {:18}", check.subject);
        let paragraphs = check.finding.iter().chain(&check.advice);
        let mut lines = paragraphs.flat_map(|paragraph| text::wrap_lines(paragraph, 50)).peekable();
        if lines.peek().is_none() {
            writeln!(output, "{}", line_prefix.trim_end())?;
        }
        for line in lines {
            writeln!(output, "{line_prefix} {line}")?;
            line_prefix = " ".repeat(line_prefix.len());
        }
    }
    writeln!(output)
}
