//! The accept loop, with a connection limit and a timeout for request headers.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use futures_util::future::{Either, ready};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tower_service::Service;

use super::connections::{ConnectionSet, WriteTimeoutStream};
use super::protection::{GateProtocol, PeerAddress, build_peer_routes, handle_gate_request};
use super::tls::Acceptor;
use crate::config::SettingsReceiver;
use crate::http::ApiState;
use crate::protect::ProtectionService;

const MAX_CONNECTIONS: u64 = 4096;
/// Also the idle timeout of a keep-alive connection.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(75);

pub async fn run_listener(listener: TcpListener, router: Router, state: ApiState) {
    let router = router.merge(build_peer_routes(state.clone()));
    accept_connections(listener, router, state.settings, Some(state.protector)).await;
}

/// Without `protector`, the gate's paths are not served.
pub async fn accept_connections(
    listener: TcpListener,
    router: Router,
    settings: SettingsReceiver,
    protector: Option<Arc<ProtectionService>>,
) {
    let acceptor = Arc::new(Acceptor::new(settings));
    // Reserves half of the file descriptors for Redis, the store and the receivers.
    let descriptor_limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    let mut connections = ConnectionSet::new(MAX_CONNECTIONS.min(descriptor_limit / 2) as usize);
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            // Most likely the file descriptor limit; an immediate retry would busy-loop.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (router, protector, peer) = (router.clone(), protector.clone(), PeerAddress(peer.ip().to_canonical()));
        let acceptor = acceptor.clone();
        connections.spawn_connection(|activity| async move {
            // A gateway calls the gate for every request, so its paths bypass the router and its allocations.
            let service = service_fn(|mut request: Request<Incoming>| {
                activity.record_activity();
                if let Some(protector) = &protector
                    && let Some(protocol) = GateProtocol::from_path(request.uri().path())
                {
                    return Either::Left(ready(Ok(handle_gate_request(protector, protocol, peer, &request))));
                }
                request.extensions_mut().insert(peer);
                Either::Right(Box::pin(router.clone().call(request)))
            });
            let _ = socket.set_nodelay(true);
            let Some(socket) = acceptor.accept(socket).await else { return };
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT).max_buf_size(64 << 10);
            // A gateway fails open on a 400, so a visitor's malformed header must not cause that status.
            server.ignore_invalid_headers(true).writev(false);
            let _ = server.serve_connection(TokioIo::new(WriteTimeoutStream::new(socket)), service).await;
        });
    }
}
