//! Starts the subsystems in order, reloads their settings, and stops them. No decisions are made here.

mod baseline_persistence;
mod discovery;
mod exporter;
mod fleet;
mod members;
mod polling;
mod reload_socket;
mod restore;
mod services;
mod validate;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use prometheus::{IntGauge, Registry};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

pub use exporter::run_exporter;
pub use reload_socket::request_reload;
pub use validate::load_validated_settings;

use crate::config::{MountWatcher, Settings, SettingsError, SettingsSources};
use crate::engine::Input;
use crate::engine::learning::BaselineCommand;
use crate::store::state_directory::{StateDirectory, TokenKind};
use crate::supervisor::SUPERVISOR;
use crate::{http, metrics};
use fleet::Fleet;
use members::MemberStore;
use reload_socket::{ReloadOutcome, ReloadSocket};
use restore::StateRestorer;
use services::Services;
use validate::load_daemon_settings;

/// For target files, mounted volumes and redis_exporter's password file.
const FILE_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Runs until SIGTERM or SIGINT. Serves [`request_reload`] on `reload_socket_path`.
pub async fn run(
    sources: &SettingsSources,
    recording_path: Option<&Path>,
    reload_socket_path: Option<&Path>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let mut mounts = MountWatcher::default();
    mounts.watch_paths(&sources.file);
    let mut active_sources = sources.with_cached_text()?;
    mounts.watch_paths(active_sources.list_referenced_paths());
    let settings = load_daemon_settings(&active_sources)?;
    release_freed_memory_promptly();
    // Each node takes a file descriptor, and the usual soft limit is 1,024.
    rlimit::increase_nofile_limit(1 << 20).context("cannot raise the limit on open files")?;
    let mut directory_lock = StateDirectory::new(&settings.state_dir).lock()?;
    let listener = TcpListener::bind(settings.listen)
        .await
        .with_context(|| format!("cannot listen on {}; choose another address with --listen", settings.listen))?;
    let address = listener.local_addr()?;
    let (reload_sender, mut reload_requests) = mpsc::channel(1);
    let _reload_task = match reload_socket_path {
        Some(path) => {
            Some(SUPERVISOR.spawn_task("reload socket", ReloadSocket::bind(path).await?.serve_requests(reload_sender)))
        }
        None => None,
    };
    let tokens = http::Tokens {
        api: directory_lock.read_or_create_token(TokenKind::Api)?,
        reports: directory_lock.read_or_create_token(TokenKind::Reports)?,
    };
    directory_lock.publish_address(address);
    let _directory_task = SUPERVISOR.spawn_task("state directory", async {
        let _lock = directory_lock.retry_pending_writes().await;
        std::future::pending().await
    });

    let services = Services::new(&settings, recording_path)?;
    let state = &services.state;
    let reload_failed = register_reload_gauge(&state.metrics.registry)?;
    let members = MemberStore::load(StateDirectory::new(&settings.state_dir));
    let scrape_cache = state.metrics.scrape_cache.clone();
    let mut fleet = Fleet::new(
        state.engine.clone(),
        scrape_cache,
        Some(state.remedies.clone()),
        Some(state.sizing.clone()),
        members,
    )?;
    fleet.register_caches(settings.caches.clone());
    let restorer = StateRestorer::new(state);
    restorer.try_restore().await;
    fleet.reconcile_tasks();
    let _baseline_task = SUPERVISOR.spawn_task("baselines", restorer.clone().restore_then_persist());
    let _subsystem_tasks = services.spawn_tasks();
    let _listener_task = SUPERVISOR.spawn_task("listener", http::serve(listener, state.clone(), tokens)?);
    // Returns the pages that loading the settings and building the routes have freed.
    mimalloc::collect(true);
    let node_count: usize = settings.caches.iter().map(|cache| cache.nodes.len()).sum();
    tracing::info!(
        "watching {node_count} node(s); metrics at http://{address}/metrics; state in {}",
        settings.state_dir.display()
    );

    let mut target_files = settings.target_files.clone();
    let mut file_timer = tokio::time::interval(FILE_POLL_INTERVAL);
    loop {
        let (next_sources, outcome_sender) = tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = fleet.handle_next_event() => continue,
            _ = hangup.recv() => (sources.with_cached_text(), None),
            Some(sender) = reload_requests.recv() => (sources.with_cached_text(), Some(sender)),
            _ = file_timer.tick(), if !(target_files.is_empty() && mounts.is_empty()) => {
                match (mounts.detect_change(), target_files.detect_change()) {
                    (false, false) => continue,
                    // A settings file that is not mounted may be partially saved, so only an explicit reload reads it.
                    _ if sources.is_file_mounted() => (sources.with_cached_text(), None),
                    _ => (Ok(active_sources.clone()), None),
                }
            }
        };
        // Rejected settings may refer to a Secret whose update has not arrived yet.
        if let Some(next_sources) = next_sources.as_ref().ok().filter(|next| next.text != active_sources.text) {
            mounts.watch_paths(next_sources.list_referenced_paths());
        }
        let result = async { reload_settings(next_sources?, &settings, &services, &mut fleet).await }.await;
        reload_failed.set(result.is_err().into());
        if let Some(sender) = outcome_sender {
            let _ = sender.send(result.as_ref().map_or_else(ReloadOutcome::from_error, |_| ReloadOutcome::Applied));
        }
        match result {
            Ok(applied_sources) => {
                (active_sources, target_files) = (applied_sources, state.settings.borrow().target_files.clone());
                tracing::info!("settings reloaded");
            }
            Err(error) => tracing::error!("settings not reloaded, and the previous settings stay active: {error:#}"),
        }
    }
    drop(fleet);
    let is_restored = restorer.try_restore().await;
    services.stop_subsystems().await;
    if is_restored {
        restorer.baselines.save_all_nodes().await;
    }
    services.recorder.iter().for_each(|recorder| recorder.flush_and_stop());
    tracing::info!("stopped");
    Ok(())
}

/// Otherwise memory that a scrape has freed stays resident while its thread is idle, which is nearly always.
fn release_freed_memory_promptly() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
}

fn register_reload_gauge(registry: &Registry) -> prometheus::Result<IntGauge> {
    metrics::register_metric(registry, IntGauge::new("cachewarden_reload_failed", "1 if the last reload was refused."))
}

/// Returns `sources` once their settings are active.
async fn reload_settings(
    sources: SettingsSources,
    initial_settings: &Settings,
    services: &Services,
    fleet: &mut Fleet,
) -> anyhow::Result<SettingsSources> {
    // Loading may run secret commands, which must not block polling.
    let task_sources = sources.clone();
    let settings = tokio::task::spawn_blocking(move || load_daemon_settings(&task_sources)).await??;
    anyhow::ensure!(
        (settings.listen, &settings.state_dir) == (initial_settings.listen, &initial_settings.state_dir),
        SettingsError("`listen` and `state_dir` change only with a restart".into())
    );
    services.state.protector.apply_settings(&settings)?;
    services.state.notifier.reconfigure(&settings).await;
    services.state.engine.submit_input(Input::Learn(BaselineCommand::Rules(settings.rules.clone())));
    fleet.register_caches(settings.caches.clone());
    fleet.reconcile_tasks();
    services.settings_sender.send_replace(Arc::new(settings));
    Ok(sources)
}
