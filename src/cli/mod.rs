//! The command line: one module per subcommand or group of subcommands.

mod check;
mod client;
pub mod exporter;
mod help;
mod inspection;
mod keys;
mod logging;
mod operations;
mod paging;
mod periods;
mod protection;
mod remedy;
mod run;
mod size;
mod table;
mod web_ui;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::config::{Login, Secret, SettingsError, SettingsSources};
use logging::LogFormat;

#[derive(Parser)]
#[command(
    version,
    about = "Monitors Redis caches, diagnoses their incidents, and can mitigate them",
    after_help = "Examples:
  cachewarden demo
  cachewarden doctor redis://127.0.0.1:6379
  cachewarden run redis://127.0.0.1:6379 --webhook URL
  cachewarden status --watch"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the daemon: monitor caches, serve metrics and send alerts
    Run(run::Run),
    /// Simulate an incident on a temporary Redis, and show the resulting alert
    Demo(crate::demo::Demo),
    /// Validate a settings file, without network access
    Check(check::Check),
    /// Show a cache's memory usage by prefix, hot keys, big keys and expiry timeline
    Keys(keys::Keys),
    /// Estimate the miss ratio at another maxmemory or TTL, and the cost of a cold start
    Size(size::Size),
    #[command(flatten)]
    Operations(operations::Command),
    #[command(flatten)]
    WebUi(web_ui::Command),
    #[command(flatten)]
    Periods(periods::Command),
    #[command(flatten)]
    Paging(paging::Command),
    #[command(flatten)]
    Protection(protection::Command),
    #[command(flatten)]
    Remedy(remedy::Command),
}

/// The flag that names the settings file.
#[derive(Args, Clone, Default)]
pub struct ConfigFlag {
    /// The settings file
    #[arg(long, value_name = "FILE", env = "CACHEWARDEN_CONFIG")]
    pub config: Option<PathBuf>,
}

impl ConfigFlag {
    pub fn to_sources(&self) -> SettingsSources {
        SettingsSources { file: self.config.clone(), ..SettingsSources::default() }
    }
}

/// The caches that a command operates on.
#[derive(Args)]
pub struct TargetFlags {
    /// A Redis URL, such as redis://127.0.0.1:6379. REDIS_USER and REDIS_PASSWORD keep credentials off the command line
    #[arg(value_name = "URL")]
    urls: Vec<String>,
    #[command(flatten)]
    config: ConfigFlag,
}

impl TargetFlags {
    pub fn into_sources(self) -> SettingsSources {
        let get_env_var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let login = Login {
            user: get_env_var("REDIS_USER"),
            password: get_env_var("REDIS_PASSWORD").as_deref().map(Secret::from),
        };
        let has_no_target = self.urls.is_empty() && self.config.config.is_none();
        let urls = if has_no_target { get_env_var("REDIS_ADDR").into_iter().collect() } else { self.urls };
        SettingsSources { urls, login, ..self.config.to_sources() }
    }
}

pub fn main() -> ExitCode {
    if exporter::is_invoked_as_exporter() {
        return exporter::main();
    }
    let matches = help::add_task_index(Cli::command()).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let log_format = if let Command::Run(run) = &command { run.log_format } else { LogFormat::Text };
    run_to_completion(log_format, LevelFilter::INFO, command.run())
}

fn run_to_completion(
    log_format: LogFormat,
    max_log_level: LevelFilter,
    command: impl Future<Output = anyhow::Result<()>>,
) -> ExitCode {
    log_format.install_subscriber(max_log_level);
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let result =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let result = runtime.block_on(command);
            // A blocked DNS lookup must not prevent the process from exiting.
            runtime.shutdown_background();
            result
        });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            log_format.print_error(&error);
            ExitCode::from(if error.is::<SettingsError>() { 2 } else { 1 })
        }
    }
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(command) => command.run().await,
            Self::Demo(command) => command.run().await,
            Self::Check(command) => command.run(),
            Self::Keys(command) => command.run().await,
            Self::Size(command) => command.run().await,
            Self::Operations(command) => command.run().await,
            Self::WebUi(command) => command.run().await,
            Self::Remedy(command) => command.run().await,
            Self::Periods(command) => command.run().await,
            Self::Paging(command) => command.run().await,
            Self::Protection(command) => command.run().await,
        }
    }
}
