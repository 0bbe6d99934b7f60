//! Fetches a token from the provider of a [`TokenService`].

use std::time::{Duration, SystemTime};

use cachewarden_model::connection::TokenService;
use reqsign_core::time::Timestamp;
use reqsign_core::{Error, StaticEnv};

use crate::context::{HttpSender, create_context};
use crate::{FetchedSecret, aws, entra, google};

/// Covers all requests of one fetch.
const FETCH_TIMEOUT: Duration = Duration::from_secs(20);
/// For a provider that reports no expiry.
const DEFAULT_LIFETIME: Duration = Duration::from_mins(15);

pub(crate) struct Token {
    pub value: String,
    pub user: Option<String>,
    pub expires_at: Option<Timestamp>,
}

/// Blocks, and must not be called on a Tokio runtime. An AWS token is signed for `user`.
pub fn fetch_token(service: &TokenService, user: Option<&str>) -> Result<FetchedSecret, String> {
    // A provider treats some empty variables as set.
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(_, value)| !value.is_empty());
    fetch_with_environment(service, user, StaticEnv { home_dir: std::env::home_dir(), envs: variables.collect() })
}

fn fetch_with_environment(
    service: &TokenService,
    user: Option<&str>,
    environment: StaticEnv,
) -> Result<FetchedSecret, String> {
    let http_sender = HttpSender::default();
    let context = create_context(environment, http_sender.clone());
    let fetch = async {
        match service {
            TokenService::Aws(cache) => aws::fetch_token(&context, cache, user.unwrap_or_default()).await,
            TokenService::Entra => entra::fetch_token(&context).await,
            TokenService::Google => google::fetch_token(&context).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| format!("{service}: {error}"))?;
    let result = runtime.block_on(async { tokio::time::timeout(FETCH_TIMEOUT, fetch).await });
    // Dropping the runtime would wait for a pending DNS lookup.
    runtime.shutdown_background();
    let token = result
        .unwrap_or_else(|_| Err(Error::unexpected(format!("timed out after {FETCH_TIMEOUT:?}"))))
        // A provider chain discards its errors, and a provider's own error may quote the response body.
        .map_err(|error| format!("{service}: {}", http_sender.take_failure().unwrap_or_else(|| error.to_string())))?;
    let lifetime = token.expires_at.map_or(Ok(DEFAULT_LIFETIME), |expires_at| {
        let lifetime = expires_at.as_system_time().duration_since(SystemTime::now());
        lifetime.map_err(|_| format!("{service}: the token expired at {expires_at}; check this host's clock"))
    })?;
    Ok(FetchedSecret { value: token.value.into(), user: token.user, lifetime, is_expiring: true })
}

#[cfg(test)]
mod tests;
