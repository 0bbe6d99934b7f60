//! Runs as a replacement for redis_exporter: polling, diagnosis and metrics for one node. No file is written.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::fleet::Fleet;
use super::members::MemberStore;
use super::validate::validate_connections;
use super::{FILE_POLL_INTERVAL, register_reload_gauge};
use crate::config::{ExporterSettings, TlsFiles};
use crate::engine::{Engine, Input};
use crate::engine_handle::{EngineHandle, EngineObserver};
use crate::http::exporter::serve_exporter;
use crate::metrics::{MetricSources, ScrapeCache};
use crate::model::{Change, Now};
use crate::supervisor::SUPERVISOR;

/// Incidents appear only in the log and in the metrics.
struct NullObserver;

impl EngineObserver for NullObserver {
    fn record_input(&self, _: Now, _: &Input) {}

    fn submit_changes(&self, _: Vec<Change>) {}
}

/// Runs until SIGTERM or SIGINT.
pub async fn run_exporter(exporter: ExporterSettings) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let settings = exporter.load_settings()?;
    validate_connections(&settings.caches)?;
    settings.web.load_tls_config()?;
    let mut cache = settings.caches[0].clone();
    if exporter.tls != TlsFiles::default() && cache.nodes[0].tls == TlsFiles::default() {
        tracing::warn!("the TLS client flags have no effect, since redis.addr is not a rediss:// or valkeys:// URL");
    }
    super::release_freed_memory_promptly();
    let listener = bind_dual_stack(settings.listen).await.with_context(|| {
        format!("cannot listen on {}; choose another address with --web.listen-address", settings.listen)
    })?;
    tracing::info!("watching {}; metrics at {}{}", cache.name, listener.local_addr()?, exporter.metrics_path);

    let (registry, engine) = (Registry::new(), EngineHandle::new(Engine::new(settings.rules.clone()), NullObserver));
    let (scrape_cache, reload_failed) = (Arc::new(ScrapeCache::new(&registry)?), register_reload_gauge(&registry)?);
    let mut fleet = Fleet::new(engine.clone(), scrape_cache.clone(), None, None, MemberStore::default())?;
    fleet.register_caches(settings.caches.clone());
    fleet.reconcile_tasks();
    let sources = MetricSources { engine, settings: watch::channel(Arc::new(settings)).1, scrape_cache, registry };
    let shared_exporter = Arc::new(exporter.clone());
    let check_password_file = move || shared_exporter.load_cache().map(drop).map_err(|error| error.0);
    let server = serve_exporter(listener, sources, exporter.metrics_path.clone(), check_password_file);
    let _listener_task = SUPERVISOR.spawn_task("listener", server);

    // A partially written password file is not valid JSON, so it is safe to read at any time.
    let mut password_file_timer = tokio::time::interval(FILE_POLL_INTERVAL);
    loop {
        tokio::select! {
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            () = fleet.handle_next_event() => continue,
            _ = hangup.recv() => {}
            _ = password_file_timer.tick(), if exporter.password_file.is_some() => {}
        }
        let result = exporter.load_cache();
        match &result {
            Ok(next_cache) if *next_cache != cache => {
                cache = next_cache.clone();
                fleet.register_caches(vec![cache.clone()]);
                fleet.reconcile_tasks();
                tracing::info!("password reloaded");
            }
            Err(error) if reload_failed.get() == 0 => tracing::error!("the previous password stays active: {error}"),
            _ => {}
        }
        reload_failed.set(result.is_err().into());
    }
}

/// As in Go, the unspecified address accepts both IPv4 and IPv6, unless the host has no dual-stack sockets.
async fn bind_dual_stack(address: SocketAddr) -> io::Result<TcpListener> {
    let is_dual_stack = || std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|value| value.starts_with(b"0"));
    if address.ip().is_unspecified()
        && is_dual_stack()
        && let Ok(listener) = TcpListener::bind((Ipv6Addr::UNSPECIFIED, address.port())).await
    {
        return Ok(listener);
    }
    TcpListener::bind(address).await
}
