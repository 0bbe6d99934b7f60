//! TLS on the listener. Loopback peers, such as the CLI and a local gateway, may still use plain HTTP,
//! unless client certificates are required.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::config::{SettingsReceiver, Web};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first byte of every TLS connection.
const HANDSHAKE_RECORD_TYPE: u8 = 0x16;
const HTTPS_REQUIRED_RESPONSE: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis address accepts only https://\n";

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub struct Acceptor {
    settings: SettingsReceiver,
    cached: Mutex<CachedConfig>,
}

#[derive(Default)]
struct CachedConfig {
    /// The settings and file modification times of the last load attempt.
    source: (Web, Vec<Option<SystemTime>>),
    config: Option<Arc<ServerConfig>>,
}

impl Acceptor {
    pub fn new(settings: SettingsReceiver) -> Self {
        let acceptor = Self { settings, cached: Mutex::default() };
        acceptor.load_config();
        acceptor
    }

    /// Returns `None` if the handshake fails or times out, or if a remote peer sends plain HTTP.
    pub async fn accept(&self, socket: TcpStream) -> Option<Box<dyn Stream>> {
        if self.settings.borrow().web.identity.is_none() {
            return Some(Box::new(socket));
        }
        let is_loopback = socket.peer_addr().ok()?.ip().to_canonical().is_loopback();
        let is_plain_allowed = is_loopback && self.settings.borrow().web.client_ca.is_none();
        tokio::time::timeout(HANDSHAKE_TIMEOUT, self.negotiate_protocol(socket, is_plain_allowed)).await.ok()?
    }

    async fn negotiate_protocol(&self, mut socket: TcpStream, is_plain_allowed: bool) -> Option<Box<dyn Stream>> {
        let mut first_byte = [0];
        socket.peek(&mut first_byte).await.ok()?;
        if first_byte == [HANDSHAKE_RECORD_TYPE] {
            return Some(Box::new(TlsAcceptor::from(self.load_config()?).accept(socket).await.ok()?));
        }
        if is_plain_allowed {
            return Some(Box::new(socket));
        }
        socket.write_all(HTTPS_REQUIRED_RESPONSE).await.ok()?;
        socket.shutdown().await.ok()?;
        // Drains the request: closing with unread data would reset the connection and discard the response.
        let _ = tokio::io::copy(&mut socket.take(64 << 10), &mut tokio::io::sink()).await;
        None
    }

    /// Reloads the certificate and key when they change. If they are invalid, as during a partial renewal, the previous
    /// pair remains in use.
    fn load_config(&self) -> Option<Arc<ServerConfig>> {
        let web = self.settings.borrow().web.clone();
        let modification_times = web
            .identity
            .iter()
            .flatten()
            .chain(&web.client_ca)
            .map(|path| path.metadata().ok()?.modified().ok())
            .collect();
        let (source, mut cached) = ((web, modification_times), self.cached.lock());
        if cached.source != source {
            match source.0.load_tls_config() {
                Ok(config) => cached.config = config,
                Err(error) => tracing::warn!(
                    "cannot reload the TLS certificate; the previous certificate remains in use: {error}"
                ),
            }
            cached.source = source;
        }
        cached.config.clone()
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tokio::sync::watch;

    use super::*;

    #[tokio::test]
    async fn plain_http_from_a_remote_peer_is_rejected() {
        let acceptor = Acceptor::new(watch::channel(Arc::new(crate::config::load_from_text("").unwrap())).1);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").await.unwrap();
        client.shutdown().await.unwrap();
        assert!(acceptor.negotiate_protocol(listener.accept().await.unwrap().0, false).await.is_none());
        let mut response = Vec::new();
        client.read_to_end(&mut response).await.unwrap();
        assert_eq!(response, HTTPS_REQUIRED_RESPONSE);
    }
}
