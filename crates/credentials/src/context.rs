//! The I/O that the `reqsign` providers use, with timeouts and size limits.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::crypto::AwsLcProvider;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// For a response, a file or a process's output.
const MAX_INPUT_BYTES: usize = 1 << 20;

pub fn create_context(environment: StaticEnv, http_sender: HttpSender) -> Context {
    Context::new()
        .with_env(environment)
        .with_http_send(http_sender)
        .with_file_read(FileReader)
        .with_command_execute(CommandExecutor)
        .with_crypto(AwsLcProvider)
}

/// Clones share the failure of the latest request.
#[derive(Clone, Debug, Default)]
pub struct HttpSender(Arc<Mutex<Option<String>>>);

impl HttpSender {
    pub fn take_failure(&self) -> Option<String> {
        self.0.lock().take()
    }
}

impl HttpSend for HttpSender {
    async fn http_send(&self, request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        let result = send_request(request).await;
        *self.0.lock() = match &result {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("{host} returned HTTP {}", response.status().as_u16())),
            Err(error) => Some(format!("the request to {host} failed: {error}")),
        };
        result
    }
}

async fn send_request(request: http::Request<Bytes>) -> Result<http::Response<Bytes>> {
    let mut builder = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    // Metadata services use plain HTTP. A proxy would see their tokens, or return those of its own host.
    if request.uri().scheme_str() != Some("https") {
        builder = builder.no_proxy().tls_certs_only([]);
    }
    let (client, request) = (builder.build().map_err(to_root_cause)?, request.try_into().map_err(to_root_cause)?);
    let mut response = client.execute(request).await.map_err(to_root_cause)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(to_root_cause)? {
        body.extend_from_slice(&chunk);
        check_size(&body)?;
    }
    let mut output = http::Response::new(body.into());
    (*output.status_mut(), *output.headers_mut()) = (response.status(), response.headers().clone());
    Ok(output)
}

fn to_root_cause(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |&cause| cause.source());
    Error::unexpected(causes.last().map(ToString::to_string).unwrap_or_default())
}

fn check_size(bytes: &[u8]) -> Result<()> {
    match bytes.len() > MAX_INPUT_BYTES {
        true => Err(Error::unexpected(format!("the input exceeds {MAX_INPUT_BYTES} bytes"))),
        false => Ok(()),
    }
}

async fn read_with_limit(reader: impl AsyncRead + Unpin) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    check_size(&bytes).map(|()| bytes)
}

#[derive(Debug)]
struct FileReader;

impl FileRead for FileReader {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        // The providers identify a missing file by the error's source.
        let to_error = |error| Error::unexpected(format!("cannot read {path}: {error}")).with_source(error);
        read_with_limit(tokio::fs::File::open(path).await.map_err(to_error)?).await
    }
}

/// Runs an AWS profile's `credential_process`. Its stderr is discarded, since the provider would quote it.
#[derive(Debug)]
struct CommandExecutor;

impl CommandExecute for CommandExecutor {
    async fn command_execute<'a>(&'a self, program: &'a str, arguments: &'a [&'a str]) -> Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let stdout = read_with_limit(child.stdout.take().expect("stdout is piped")).await?;
        Ok(CommandOutput { status: child.wait().await?.code().unwrap_or(-1), stdout, stderr: Vec::new() })
    }
}
