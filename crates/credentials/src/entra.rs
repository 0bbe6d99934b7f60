//! Microsoft Entra: the token is a JWT, and the user name is its `oid` claim.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use reqsign_azure_storage::{
    ClientCertificateCredentialProvider, ClientSecretCredentialProvider, Credential, ImdsCredentialProvider,
    WorkloadIdentityCredentialProvider,
};
use reqsign_core::{Context, Error, ProvideCredential, Result};

use crate::token::Token;

const RESOURCE: &str = "https://redis.azure.com";
const SCOPE: &str = "https://redis.azure.com/.default";

/// The environment selects one provider, so that its failure cannot result in the token of another identity.
pub async fn fetch_token(context: &Context) -> Result<Token> {
    let is_set = |name| context.env_var(name).is_some();
    let credential = if is_set("AZURE_CLIENT_SECRET") {
        ClientSecretCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?
    } else if is_set("AZURE_CLIENT_CERTIFICATE_PATH") {
        ClientCertificateCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?
    } else if is_set("AZURE_FEDERATED_TOKEN_FILE") {
        WorkloadIdentityCredentialProvider::new().with_scope(SCOPE).provide_credential(context).await?
    } else {
        ImdsCredentialProvider::new().with_resource(RESOURCE).provide_credential(context).await?
    };
    let Some(Credential::BearerToken { token, expires_in }) = credential else {
        return Err(Error::config_invalid(
            "expected AZURE_TENANT_ID and AZURE_CLIENT_ID, with a secret or a readable certificate or token file",
        ));
    };
    Ok(Token { user: parse_object_id(&token), value: token, expires_at: expires_in })
}

fn parse_object_id(token: &str) -> Option<String> {
    let payload = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&payload).ok()?;
    claims["oid"].as_str().map(str::to_owned)
}
