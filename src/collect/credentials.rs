//! Resolves a node's login to the credentials that a connector sends.

use cachewarden_credentials::{FetchedSecret, SecretCache, fetch_token};

use crate::config::{Login, Secret};
use crate::model::connection::TokenService;
use crate::redis_io::{Credentials, Password};

pub fn resolve_credentials(login: &Login) -> Result<Credentials, String> {
    let password = login.password.as_ref().map(|secret| resolve_password(secret, &login.user)).transpose()?;
    Ok(Credentials { user: login.user.clone(), password })
}

/// Equal commands and token settings share one cache, across all nodes and caches.
fn resolve_password(secret: &Secret, user: &Option<String>) -> Result<Password, String> {
    Ok(match secret.clone() {
        Secret::Command(command) => {
            Password::Renewable(SecretCache::get_or_create(command.format_source_id(), move || {
                let value = command.run_command()?;
                Ok(FetchedSecret { value, user: None, lifetime: command.refresh_interval, is_expiring: false })
            }))
        }
        Secret::Token(service) => {
            let signed_user = match *service {
                TokenService::Aws(_) => Some(user.clone().ok_or("an AWS IAM token requires `user`")?),
                TokenService::Entra | TokenService::Google => None,
            };
            let source_id = format!("{service:?} {signed_user:?}");
            Password::Token(SecretCache::get_or_create(source_id, move || {
                fetch_token(&service, signed_user.as_deref())
            }))
        }
        _ => Password::Static(secret.read_value()?),
    })
}
