//! `cachewarden notify-test`. It needs no daemon.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{bail, ensure};
use tokio::task::JoinSet;

use crate::cli::ConfigFlag;
use crate::config::{SettingsError, SettingsSources};
use crate::model::text;
use crate::notify;

#[derive(clap::Args)]
pub struct NotifyTest {
    /// Only these receivers
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    config: ConfigFlag,
    /// Post JSON to this URL, in addition to the file's receivers; may be repeated
    #[arg(long, value_name = "URL")]
    webhook: Vec<String>,
}

impl NotifyTest {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = SettingsSources { webhooks: self.webhook, ..self.config.to_sources() }.load()?;
        notify::validate_settings(&settings)?;
        let paging = Arc::new(settings.paging);
        let receiver_names: Vec<&String> = paging.receivers.iter().map(|receiver| &receiver.route.name).collect();
        if receiver_names.is_empty() {
            bail!(SettingsError(
                "no receiver: specify --webhook, or a --config with a [[webhook]] or [[email]]".into()
            ));
        }
        if let Some(unknown) = self.names.iter().find(|name| !receiver_names.contains(name)) {
            bail!(SettingsError(format!(
                "no receiver is named `{unknown}`; expected {}",
                text::format_list(&receiver_names, "or")
            )));
        }
        let mut tasks = JoinSet::new();
        for receiver in paging
            .receivers
            .iter()
            .filter(|receiver| self.names.is_empty() || self.names.contains(&receiver.route.name))
        {
            let (receiver, paging, state_directory) = (receiver.clone(), paging.clone(), settings.state_dir.clone());
            tasks.spawn(async move {
                (receiver.route.name.clone(), notify::send_test_message(&receiver, &paging, &state_directory).await)
            });
        }
        if let Some(heartbeat) = paging.heartbeat.clone().filter(|_| self.names.is_empty()) {
            tasks.spawn(async move {
                ("heartbeat".to_owned(), notify::send_heartbeat(&heartbeat.url).await.map(|()| None))
            });
        }
        let (total_count, mut failed_count) = (tasks.len(), 0);
        while let Some(joined) = tasks.join_next().await {
            let (name, result) = joined?;
            failed_count += usize::from(result != Ok(None));
            match result {
                Ok(None) => writeln!(io::stdout(), "ok      {name}"),
                Ok(Some(partial)) => writeln!(io::stdout(), "PARTIAL {name}: {}", partial.description),
                Err(failure) => writeln!(io::stdout(), "FAILED  {name}: {}", failure.description),
            }?;
        }
        ensure!(failed_count == 0, "{failed_count} of {total_count} failed");
        Ok(())
    }
}
