//! AWS IAM: the token is a SigV4-presigned `connect` request, without its scheme.

use std::time::Duration;

use cachewarden_model::connection::{AwsCache, AwsService};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqsign_aws_v4::{
    Credential, DefaultCredentialProvider, EMPTY_STRING_SHA256, PayloadHash, RequestSigner, SharedConfig,
};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, Error, ProvideCredential, Result, SignRequest, StaticEnv};

use crate::token::Token;

/// The maximum that the services accept.
const TOKEN_LIFETIME: Duration = Duration::from_mins(15);
const QUERY_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Each selects a workload's own role. If that fails, the host's role must not replace it.
const WORKLOAD_ROLE_VARIABLES: [&str; 3] =
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

pub async fn fetch_token(context: &Context, cache: &AwsCache, user: &str) -> Result<Token> {
    let region = match &cache.region {
        Some(region) => Some(region.clone()),
        None => SharedConfig::new().resolve_region(context).await?,
    };
    let region = region.ok_or_else(|| Error::config_invalid("no region: set `region` or AWS_REGION"))?;
    // The providers read the region of their STS endpoint from the environment.
    let mut environment = StaticEnv { home_dir: context.home_dir(), envs: context.env_vars() };
    environment.envs.entry("AWS_REGION".into()).or_insert_with(|| region.clone());
    let context = context.clone().with_env(environment);
    let mut builder = DefaultCredentialProvider::builder();
    if WORKLOAD_ROLE_VARIABLES.iter().any(|name| context.env_var(name).is_some()) {
        builder = builder.no_imds();
    }
    let credential = builder.build().provide_credential(&context).await?.ok_or_else(|| {
        Error::config_invalid("no credentials from the environment, a profile, a web identity or a role")
    })?;
    sign_token(&context, cache, user, &region, &credential, Timestamp::now()).await
}

pub async fn sign_token(
    context: &Context,
    cache: &AwsCache,
    user: &str,
    region: &str,
    credential: &Credential,
    now: Timestamp,
) -> Result<Token> {
    let (signing_name, resource_parameter) = match cache.service {
        AwsService::ElastiCache => ("elasticache", ""),
        AwsService::ElastiCacheServerless => ("elasticache", "&ResourceType=ServerlessCache"),
        AwsService::MemoryDb => ("memorydb", ""),
    };
    let user = utf8_percent_encode(user, QUERY_ENCODE_SET);
    let url = format!("http://{}/?Action=connect&User={user}{resource_parameter}", cache.name);
    // The signer's default, UNSIGNED-PAYLOAD, is valid only for S3.
    let request = http::Request::get(url).extension(PayloadHash::new(EMPTY_STRING_SHA256)?);
    let (mut request, ()) = request.body(())?.into_parts();
    let signer = RequestSigner::new(signing_name, region).with_time(now);
    // The signer refuses a credential that expires within `TOKEN_LIFETIME`, as a role's does before each rotation.
    let signing_credential = Credential { expires_in: None, ..credential.clone() };
    signer.sign_request(context, &mut request, Some(&signing_credential), Some(TOKEN_LIFETIME)).await?;
    Ok(Token {
        value: request.uri.to_string().trim_start_matches("http://").to_owned(),
        user: None,
        expires_at: credential.expires_in.into_iter().chain([now + TOKEN_LIFETIME]).min(),
    })
}
