//! Google IAM: the token is an OAuth access token from the application default credentials.

use reqsign_core::{Context, Error, ProvideCredential, Result};
use reqsign_google::{
    Credential, EnvCredentialProvider, ServiceAccountTokenCredentialProvider, VmMetadataCredentialProvider,
    WellKnownCredentialProvider,
};

use crate::token::Token;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

/// Unlike the crate's default chain, stops at the first error, which could otherwise result in another identity.
pub async fn fetch_token(context: &Context) -> Result<Token> {
    let mut credential = EnvCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?;
    if credential.is_none() {
        credential = WellKnownCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?;
    }
    if credential.is_none() {
        credential = VmMetadataCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?;
    }
    if let Some(account) = credential.as_ref().and_then(Credential::service_account).cloned() {
        let mut provider = ServiceAccountTokenCredentialProvider::new(account.clone()).with_scope(SCOPE);
        if let Some(token_uri) = account.token_uri() {
            provider = provider.with_token_uri(token_uri)?;
        }
        credential = provider.provide_credential(context).await?;
    }
    let token = credential.as_ref().and_then(Credential::token);
    let token = token.ok_or_else(|| Error::config_invalid("no application default credentials"))?;
    Ok(Token { value: token.access_token().to_owned(), user: None, expires_at: token.expires_at() })
}
