//! Opens and authenticates connections, and classifies connection failures.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use cachewarden_model::connection::Endpoint;
use cachewarden_model::{Fault, FaultCause};
use parking_lot::Mutex;
use redis::{Cmd, Value};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use crate::authentication::{
    AuthRenewal, build_auth_command, build_lease_command, classify_auth_error, compute_retry_delay,
};
use crate::connection::{Connection, Stream};
use crate::dns::resolve_host;
use crate::timestamped_stream::TimestampedStream;
use crate::tls::create_config_builder;
use crate::{
    Credentials, NodeSettings, Password, ReadOnlyClient, TlsConfigCache, WritingClient, as_bytes, classify_server_error,
};

/// Applies separately to the DNS lookup, each connection attempt, the TLS handshake and authentication.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
/// For the extra connection that detects a TLS mismatch after a failure.
const PROTOCOL_PROBE_TIMEOUT: Duration = Duration::from_millis(300);
const MAX_ADDRESSES_PER_HOST: usize = 4;
/// A refused command raises the server's error counters and fills its ACL LOG, so it is not sent for this long.
pub const REFUSAL_RETRY_DELAY: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Connector {
    node: Arc<dyn NodeSettings>,
    tls_configs: Arc<TlsConfigCache>,
    /// Shared by all clones.
    state: Arc<Mutex<ConnectorState>>,
}

#[derive(Default)]
struct ConnectorState {
    /// When the node last refused CLIENT SETNAME.
    name_refused_at: Option<Instant>,
    auth_failure: Option<Box<AuthFailure>>,
    secret_wait_count: u32,
    /// The end of the latest wait for a secret, plus a grace period for the request that it delayed.
    secret_pending_until: Option<Instant>,
}

/// No connection is attempted before `retry_at`.
struct AuthFailure {
    fault: Fault,
    count: u32,
    retry_at: Instant,
}

/// Marks a wait for a secret in the connector's state, until it is dropped.
struct SecretWaitGuard<'a> {
    state: &'a Mutex<ConnectorState>,
    start_time: Instant,
}

impl Drop for SecretWaitGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.secret_wait_count -= 1;
        let pending_until = Instant::now() + self.start_time.elapsed().min(STEP_TIMEOUT);
        state.secret_pending_until = state.secret_pending_until.max(Some(pending_until));
    }
}

impl Connector {
    pub fn new(node: impl NodeSettings, tls_configs: Arc<TlsConfigCache>) -> Self {
        Self { node: Arc::new(node), tls_configs, state: Arc::default() }
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.node.get_endpoint()
    }

    /// Reads the secrets and certificates, without network access.
    pub fn validate_settings(&self) -> Result<(), String> {
        if let Endpoint::Tcp { tls: true, .. } = self.endpoint() {
            self.tls_configs.load_config(&self.node.get_tls_settings())?;
        }
        self.read_credentials().map(drop)
    }

    /// The fault to report for a request that is still pending. A slow secret source is not an unresponsive node.
    pub fn get_pending_fault(&self) -> Fault {
        let state = self.state.lock();
        let is_secret_pending = state.secret_wait_count > 0 || state.secret_pending_until > Some(Instant::now());
        Fault::new(if is_secret_pending { FaultCause::SecretPending } else { FaultCause::Unresponsive }, "")
    }

    pub async fn connect_read_only(&self) -> Result<ReadOnlyClient, Fault> {
        let mut connection = self.open_connection().await?;
        connection.stale_check_connector = Some(self.clone());
        Ok(ReadOnlyClient::new(connection))
    }

    pub async fn connect_writable(&self) -> Result<WritingClient, Fault> {
        self.open_connection().await.map(WritingClient)
    }

    /// Sends INFO on a new connection. If it is refused although PING is answered, the fault names a proxy.
    pub async fn check_info_access(&self) -> Result<(), Fault> {
        let (fault, behavior) = match execute_command(&mut self.open_connection().await?, "INFO").await {
            Ok(Value::ServerError(error)) => match classify_server_error(&error) {
                Some(fault) => return Err(fault),
                None => (Fault::new(FaultCause::NoPermission, error.code()), "refuses"),
            },
            Err(fault) if fault.cause == FaultCause::Closed => (fault, "closes the connection on"),
            result => return result.map(drop),
        };
        Err(if self.open_with_ping().await.is_some() { Fault::from_proxy_without_info(behavior) } else { fault })
    }

    /// A rejection counts as an answer. Sends INFO, since a proxy answers AUTH and PING even if its server is blocked.
    pub(crate) async fn is_new_connection_answered(&self) -> bool {
        use FaultCause::{Closed, Credentials, Dns, SecretSource, Unreachable, Unresponsive};
        let query = async {
            let mut connection = Connection::new(self.open_stream().await?);
            self.authenticate(&mut connection, false).await?;
            execute_command(&mut connection, "INFO").await
        };
        !query.await.is_err_and(|fault| {
            matches!(fault.cause, Closed | Credentials | Dns | SecretSource | Unreachable | Unresponsive)
        })
    }

    async fn open_connection(&self) -> Result<Connection, Fault> {
        if let Some(failure) = self.state.lock().auth_failure.as_ref().filter(|last| Instant::now() < last.retry_at) {
            return Err(failure.fault.clone());
        }
        let mut connection = Connection::new(self.open_stream().await?);
        let should_set_name =
            self.state.lock().name_refused_at.is_none_or(|time| time.elapsed() >= REFUSAL_RETRY_DELAY);
        match (self.authenticate(&mut connection, should_set_name).await, self.endpoint()) {
            (Ok(()), _) => Ok(connection),
            (Err(fault), Endpoint::Tcp { host, port, tls: false })
                if matches!(fault.cause, FaultCause::Closed | FaultCause::Protocol)
                    && is_tls_server(host, *port).await =>
            {
                Err(Fault::new(FaultCause::TlsExpected, ""))
            }
            // Some proxies close the connection on a command that they do not support.
            (Err(fault), _) if fault.cause == FaultCause::Closed && should_set_name => {
                let connection = Box::pin(self.open_with_ping()).await.ok_or(fault)?;
                self.state.lock().name_refused_at = Some(Instant::now());
                Ok(connection)
            }
            (Err(fault), _) => Err(fault),
        }
    }

    /// Returns an unnamed connection on which PING has succeeded.
    async fn open_with_ping(&self) -> Option<Connection> {
        let mut connection = Connection::new(self.open_stream().await.ok()?);
        self.authenticate(&mut connection, false).await.ok()?;
        let reply = execute_command(&mut connection, "PING").await.ok()?;
        (as_bytes(&reply) == Some(b"PONG")).then_some(connection)
    }

    async fn open_stream(&self) -> Result<Stream, Fault> {
        match self.endpoint() {
            Endpoint::Unix(path) => Ok(Box::new(connect_with_timeout(UnixStream::connect(path)).await?)),
            Endpoint::Tcp { host, port, tls: false } => Ok(Box::new(connect_tcp(host, *port).await?)),
            Endpoint::Tcp { host, port, tls: true } => {
                let settings = self.node.get_tls_settings();
                let config = self.tls_configs.load_config(&settings);
                let config = config.map_err(|error| Fault::new(FaultCause::Credentials, error))?;
                let server_name = settings.server_name.as_ref().unwrap_or(host);
                match start_tls(config, server_name, connect_tcp(host, *port).await?).await {
                    // Given a ClientHello, a plaintext server waits for a line terminator or replies with text.
                    Err(_) if is_plaintext_server(host, *port).await => Err(Fault::new(FaultCause::TlsNotOffered, "")),
                    result => result,
                }
            }
        }
    }

    fn read_credentials(&self) -> Result<Credentials, String> {
        let credentials = self.node.read_credentials()?;
        match (&credentials.password, self.endpoint()) {
            (Some(Password::Token(_)), Endpoint::Tcp { tls: false, .. } | Endpoint::Unix(_)) => {
                Err("a token requires TLS: expected a rediss:// or valkeys:// URL".into())
            }
            _ => Ok(credentials),
        }
    }

    async fn authenticate(&self, connection: &mut Connection, should_set_name: bool) -> Result<(), Fault> {
        let Credentials { user, password } =
            self.read_credentials().map_err(|error| Fault::new(FaultCause::Credentials, error))?;
        let cache = match password {
            Some(Password::Renewable(cache) | Password::Token(cache)) => cache,
            _ => {
                let password = if let Some(Password::Static(password)) = &password { Some(password) } else { None };
                let auth = build_auth_command(user.as_deref(), password);
                let result = self.send_handshake(connection, auth, should_set_name).await;
                return self.record_auth_result(result, &[FaultCause::AuthUnavailable]);
            }
        };
        let mut lease = self.wait_for_secret(cache.get_lease()).await?;
        let auth = build_lease_command(user.as_deref(), &lease);
        let mut result = self.send_handshake(connection, auth, should_set_name).await;
        // The secret may have been rotated or revoked since it was cached.
        if result.as_ref().is_err_and(|fault| fault.cause == FaultCause::WrongPassword) {
            let replacement = self.wait_for_secret(cache.replace_rejected(&lease)).await;
            result = match replacement {
                Ok(replacement) if replacement.has_same_value(&lease) => result,
                Ok(replacement) => {
                    lease = replacement;
                    self.send_handshake(connection, build_lease_command(user.as_deref(), &lease), should_set_name).await
                }
                Err(fault) => Err(fault),
            };
        }
        // Services limit the rate at which they verify tokens.
        let backoff_causes = [FaultCause::AuthUnavailable, FaultCause::SecretSource, FaultCause::WrongPassword];
        self.record_auth_result(result, &backoff_causes)?;
        connection.auth_renewal = Some(Box::new(AuthRenewal::new(cache, self.endpoint().clone(), user, lease)));
        Ok(())
    }

    async fn wait_for_secret<T>(&self, secret: impl Future<Output = Result<T, String>>) -> Result<T, Fault> {
        self.state.lock().secret_wait_count += 1;
        let _guard = SecretWaitGuard { state: &self.state, start_time: Instant::now() };
        secret.await.map_err(|error| Fault::new(FaultCause::SecretSource, error))
    }

    /// Starts or extends the backoff if `result` has one of `backoff_causes`, and ends it otherwise.
    fn record_auth_result(&self, result: Result<(), Fault>, backoff_causes: &[FaultCause]) -> Result<(), Fault> {
        let mut state = self.state.lock();
        let count = state.auth_failure.as_ref().map_or(1, |failure| failure.count.saturating_add(1));
        let fault = result.clone().err().filter(|fault| backoff_causes.contains(&fault.cause));
        state.auth_failure = fault
            .map(|fault| Box::new(AuthFailure { fault, count, retry_at: Instant::now() + compute_retry_delay(count) }));
        result
    }

    async fn send_handshake(
        &self,
        connection: &mut Connection,
        auth: Option<Cmd>,
        should_set_name: bool,
    ) -> Result<(), Fault> {
        let (mut pipeline, auth_count) = (redis::pipe(), usize::from(auth.is_some()));
        if let Some(auth) = auth {
            pipeline.add_command(auth);
        }
        if should_set_name {
            pipeline.cmd("CLIENT").arg("SETNAME").arg("cachewarden");
        }
        match connection.execute_pipeline(&pipeline, STEP_TIMEOUT).await?.split_at(auth_count) {
            ([Value::ServerError(error)], _) => return Err(classify_auth_error(error)),
            (_, [Value::ServerError(error)]) if matches!(error.code(), "NOPERM" | "ERR") => {
                self.state.lock().name_refused_at = Some(Instant::now());
            }
            _ => {}
        }
        Ok(())
    }
}

async fn execute_command(connection: &mut Connection, command: &str) -> Result<Value, Fault> {
    Ok(connection.execute_pipeline(redis::pipe().cmd(command), STEP_TIMEOUT).await?.remove(0))
}

/// The root store is empty, so a TLS server causes a certificate error and no application data is sent.
async fn is_tls_server(host: &str, port: u16) -> bool {
    let Ok(builder) = create_config_builder() else { return false };
    let config = Arc::new(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth());
    let probe = async { start_tls(config, host, connect_tcp(host, port).await?).await };
    matches!(timeout(PROTOCOL_PROBE_TIMEOUT, probe).await, Ok(Err(Fault { cause: FaultCause::Tls, .. })))
}

async fn is_plaintext_server(host: &str, port: u16) -> bool {
    let probe = async {
        let mut connection = Connection::new(Box::new(connect_tcp(host, port).await?));
        connection.execute_pipeline(redis::pipe().cmd("PING"), PROTOCOL_PROBE_TIMEOUT).await
    };
    matches!(timeout(PROTOCOL_PROBE_TIMEOUT, probe).await, Ok(Ok(_)))
}

async fn start_tls(config: Arc<ClientConfig>, server_name: &str, socket: TimestampedStream) -> Result<Stream, Fault> {
    let server_name =
        ServerName::try_from(server_name.to_owned()).map_err(|error| Fault::new(FaultCause::Tls, error))?;
    match timeout(STEP_TIMEOUT, TlsConnector::from(config).connect(server_name, socket)).await {
        Ok(Ok(stream)) => Ok(Box::new(stream)),
        Ok(Err(error)) => Err(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            None | Some(rustls::Error::InvalidMessage(_)) => Fault::new(FaultCause::Closed, "during the TLS handshake"),
            Some(error) => Fault::new(FaultCause::Tls, error),
        }),
        Err(_) => Err(Fault::new(FaultCause::Unresponsive, "")),
    }
}

async fn connect_tcp(host: &str, port: u16) -> Result<TimestampedStream, Fault> {
    let mut last_fault = Fault::new(FaultCause::Dns, "DNS lookup returned no address");
    for address in resolve_host(host, port, STEP_TIMEOUT).await?.into_iter().take(MAX_ADDRESSES_PER_HOST) {
        match connect_with_timeout(TcpStream::connect(address)).await {
            Ok(socket) => {
                socket.set_nodelay(true).map_err(|error| Fault::new(FaultCause::Closed, error))?;
                return Ok(TimestampedStream::new(socket));
            }
            Err(fault) => last_fault = fault,
        }
    }
    Err(last_fault)
}

async fn connect_with_timeout<S>(attempt: impl Future<Output = std::io::Result<S>>) -> Result<S, Fault> {
    match timeout(STEP_TIMEOUT, attempt).await {
        Ok(Ok(socket)) => Ok(socket),
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Err(Fault::new(FaultCause::Refused, "")),
        Ok(Err(error)) => Err(Fault::new(FaultCause::Unreachable, error)),
        Err(_) => Err(Fault::new(FaultCause::Unreachable, format!("connect timed out after {STEP_TIMEOUT:?}"))),
    }
}
