//! `cachewarden run`.

use std::path::PathBuf;

use super::TargetFlags;
use super::logging::LogFormat;
use crate::config::{ListenAddress, SettingsSources, Shard};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cachewarden run redis://127.0.0.1:6379 --webhook https://example.com/hook
  cachewarden run --config cachewarden.toml --shard 2/4")]
pub struct Run {
    #[command(flatten)]
    targets: TargetFlags,
    /// The listen address for metrics, the API and the web UI [default: 127.0.0.1:19121]
    #[arg(long, value_name = "ADDR")]
    listen: Option<ListenAddress>,
    /// The directory for incidents, baselines and unsent notifications [default: the per-user state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Post incidents to this URL as JSON, in addition to the file's receivers; may be repeated
    #[arg(long, value_name = "URL")]
    webhook: Vec<String>,
    /// Monitor only this shard of the caches, such as 2/4. N may be the name of a
    /// StatefulSet's pod
    #[arg(long, value_name = "N/COUNT")]
    shard: Option<Shard>,
    /// Record every engine input to this file, for `replay`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Listen on this Unix socket for `cachewarden reload`
    #[arg(long, value_name = "PATH", env = "CACHEWARDEN_RELOAD_SOCKET")]
    reload_socket: Option<PathBuf>,
    /// The format of the log on standard error
    #[arg(long, value_name = "FORMAT", env = "CACHEWARDEN_LOG_FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
}

impl Run {
    pub async fn run(self) -> anyhow::Result<()> {
        let sources = SettingsSources {
            listen: self.listen,
            state_dir: self.state_dir,
            webhooks: self.webhook,
            shard: self.shard,
            ..self.targets.into_sources()
        };
        crate::daemon::run(&sources, self.record.as_deref(), self.reload_socket.as_deref()).await
    }
}
