//! Each provider against a token server on loopback. The providers see only the variables that a test sets.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use cachewarden_model::connection::{AwsCache, AwsService};
use parking_lot::Mutex;
use reqsign_aws_v4::Credential;
use secrecy::ExposeSecret;
use serde_json::json;
use tempfile::TempDir;

use super::*;

const AWS_ROLE_RESPONSE: &str = r#"{"Code": "Success", "AccessKeyId": "ROLEKEY", "SecretAccessKey": "hunter2",
    "Token": "session", "Expiration": "2100-01-01T00:00:00Z"}"#;

struct TokenServer {
    url: String,
    /// Each request's head and body.
    requests: Arc<Mutex<Vec<String>>>,
    home_directory: TempDir,
}

impl TokenServer {
    /// Responds with the status and body of the first route whose pattern the request line contains, or with 404.
    fn start(routes: &[(&str, u16, &str)]) -> Self {
        let routes: Vec<_> =
            routes.iter().map(|&(pattern, status, body)| (pattern.to_owned(), status, body.to_owned())).collect();
        let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (url, recorded_requests) = (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (mut reader, mut request) = (BufReader::new(&socket), String::new());
                while reader.read_line(&mut request).unwrap() > 2 {}
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                reader.take(length.unwrap_or(0)).read_to_string(&mut request).unwrap();
                let route = routes.iter().find(|(pattern, ..)| request.lines().next().unwrap().contains(pattern));
                let (status, body) = route.map_or((404, ""), |(_, status, body)| (*status, body));
                recorded_requests.lock().push(request);
                let head = format!("HTTP/1.1 {status} Status\r\ncontent-length: {}\r\n\r\n", body.len());
                let _ = (&socket).write_all((head + body).as_bytes());
            }
        });
        Self { url, requests, home_directory: TempDir::new().unwrap() }
    }

    /// Returns the file's path.
    fn write_file(&self, name: &str, contents: &str) -> String {
        let path = self.home_directory.path().join(name);
        std::fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    /// Every metadata service and token endpoint is redirected to this server.
    fn fetch_token(&self, service: &TokenService, variables: &[(&str, &str)]) -> Result<FetchedSecret, String> {
        let imds_url = format!("{}/metadata/identity/oauth2/token", self.url);
        let endpoints = [
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &*self.url),
            ("AWS_ENDPOINT_URL_STS", &self.url),
            ("AZURE_IMDS_ENDPOINT", &imds_url),
            ("AZURE_AUTHORITY_HOST", &self.url),
            ("GCE_METADATA_HOST", self.url.trim_start_matches("http://")),
        ];
        let envs = endpoints.iter().chain(variables).map(|&(name, value)| (name.into(), value.into())).collect();
        fetch_with_environment(
            service,
            Some("app"),
            StaticEnv { home_dir: Some(self.home_directory.path().into()), envs },
        )
    }

    fn get_last_request(&self) -> String {
        self.requests.lock().last().unwrap().clone()
    }
}

fn create_aws_cache(service: AwsService) -> AwsCache {
    AwsCache { service, name: "shop".into(), region: Some("eu-west-1".into()) }
}

/// Returns a new RSA key and its PEM encoding.
fn generate_rsa_key() -> (KeyPair, String) {
    let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
    let encoded_key = STANDARD.encode(key.as_der().unwrap().as_ref());
    (key, format!("-----BEGIN PRIVATE KEY-----\n{encoded_key}\n-----END PRIVATE KEY-----\n"))
}

/// The expected signatures are those of botocore 1.45's `SigV4QueryAuth`.
#[tokio::test]
async fn aws_token_matches_the_reference_signer() {
    use AwsService::{ElastiCache, ElastiCacheServerless, MemoryDb};
    let context = create_context(StaticEnv::default(), HttpSender::default());
    let now: Timestamp = "2027-01-02T03:04:05Z".parse().unwrap();
    for (service, session_token, signature) in [
        (ElastiCache, None, "a2411b5f806545e92a1fd55ba7af483e3243551f4f7fea282638ac93c1ee9e3d"),
        (
            ElastiCacheServerless,
            Some("session/token+1="),
            "dd4a38cc9742ceb2ff57e709b4d12bab72618abf000142a0b64a4bfec07aa60c",
        ),
        (MemoryDb, None, "5b9c7b3f8cee02b954c3d624032018137d09075449844940c87eb6c72bb6e7ec"),
    ] {
        let credential = Credential {
            access_key_id: "AKIDEXAMPLE".into(),
            secret_access_key: "secret-key".into(),
            session_token: session_token.map(Into::into),
            expires_in: session_token.map(|_| now + Duration::from_mins(5)),
        };
        let cache = create_aws_cache(service);
        let token = aws::sign_token(&context, &cache, "app.user@1", "eu-west-1", &credential, now).await.unwrap();
        assert!(token.value.starts_with("shop/?Action=connect&User=app.user%401&"), "{}", token.value);
        assert!(token.value.contains(&format!("X-Amz-Signature={signature}")), "{}", token.value);
        assert_eq!(token.value.contains("X-Amz-Security-Token=session%2Ftoken%2B1%3D"), session_token.is_some());
        assert_eq!(token.expires_at, credential.expires_in.or(Some(now + Duration::from_mins(15))));
    }
}

#[test]
fn aws_token_is_signed_by_each_kind_of_identity() {
    let sts_response = "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
        <AccessKeyId>WEBKEY</AccessKeyId><SecretAccessKey>hunter2</SecretAccessKey><SessionToken>session</SessionToken>\
        <Expiration>2100-01-01T00:00:00Z</Expiration>\
        </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>";
    let server = TokenServer::start(&[
        ("/latest/api/token", 200, "imds-session"),
        ("/security-credentials/role", 200, AWS_ROLE_RESPONSE),
        ("/security-credentials/", 200, "role"),
        ("/container", 200, &AWS_ROLE_RESPONSE.replace("ROLEKEY", "TASKKEY")),
        (" /", 200, sts_response),
    ]);
    let profile =
        server.write_file("keys", "[default]\naws_access_key_id = FILEKEY\naws_secret_access_key = hunter2\n");
    let process_output =
        server.write_file("output", r#"{"Version": 1, "AccessKeyId": "PROCESSKEY", "SecretAccessKey": "a"}"#);
    let config = server.write_file("config", &format!("[default]\ncredential_process = cat {process_output}\n"));
    let (token_file, container_url) = (server.write_file("token", "jwt"), format!("{}/container", server.url));
    let cases: [(&str, &[(&str, &str)]); 6] = [
        ("ENVKEY", &[("AWS_ACCESS_KEY_ID", "ENVKEY"), ("AWS_SECRET_ACCESS_KEY", "hunter2")]),
        ("FILEKEY", &[("AWS_SHARED_CREDENTIALS_FILE", &profile)]),
        ("PROCESSKEY", &[("AWS_CONFIG_FILE", &config)]),
        (
            "WEBKEY",
            &[("AWS_WEB_IDENTITY_TOKEN_FILE", &token_file), ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/a")],
        ),
        ("TASKKEY", &[("AWS_CONTAINER_CREDENTIALS_FULL_URI", &container_url)]),
        ("ROLEKEY", &[]),
    ];
    for (access_key, variables) in cases {
        let token = server.fetch_token(&TokenService::Aws(create_aws_cache(AwsService::MemoryDb)), variables).unwrap();
        assert!(token.value.expose_secret().contains(&format!("X-Amz-Credential={access_key}%2F")), "{access_key}");
        assert!(token.lifetime <= Duration::from_mins(15));
    }
}

#[test]
fn entra_token_has_the_redis_scope_and_names_its_object_id() {
    let jwt = format!("header.{}.signature", URL_SAFE_NO_PAD.encode(r#"{"oid": "object-id"}"#));
    let response = json!({"access_token": jwt, "expires_in": 3600, "expires_on": "4102444800"}).to_string();
    let server = TokenServer::start(&[("/token", 200, &response)]);
    let token_file = server.write_file("token", "federated-jwt\n");
    let certificate_pem = generate_rsa_key().1 + "-----BEGIN CERTIFICATE-----\nMAA=\n-----END CERTIFICATE-----\n";
    let certificate_file = server.write_file("certificate.pem", &certificate_pem);
    for (variable, expected_parameter) in [
        (Some(("AZURE_CLIENT_CERTIFICATE_PATH", &*certificate_file)), "client_assertion=ey"),
        (None, "resource=https%3A%2F%2Fredis.azure.com&client_id=client"),
        (Some(("AZURE_CLIENT_SECRET", "hunter2")), "client_secret=hunter2"),
        (Some(("AZURE_FEDERATED_TOKEN_FILE", &*token_file)), "client_assertion=federated-jwt"),
    ] {
        let variables: Vec<_> =
            [("AZURE_TENANT_ID", "tenant"), ("AZURE_CLIENT_ID", "client")].into_iter().chain(variable).collect();
        let token = server.fetch_token(&TokenService::Entra, &variables).unwrap();
        assert_eq!((token.value.expose_secret(), token.user.as_deref()), (&*jwt, Some("object-id")));
        let request = server.get_last_request();
        assert!(request.contains(expected_parameter) && request.contains("redis.azure.com"), "{request}");
    }
}

#[test]
fn google_token_comes_from_the_metadata_server_or_a_service_account_key() {
    let server = TokenServer::start(&[
        ("/service-accounts/default/token", 200, r#"{"access_token": "from-metadata", "expires_in": 3600}"#),
        ("POST /token", 200, r#"{"access_token": "from-key", "expires_in": 3600}"#),
    ]);
    assert_eq!(server.fetch_token(&TokenService::Google, &[]).unwrap().value.expose_secret(), "from-metadata");

    let (key, key_pem) = generate_rsa_key();
    let account = json!({
        "type": "service_account",
        "client_email": "monitor@example.iam.gserviceaccount.com",
        "private_key": key_pem,
        "token_uri": format!("{}/token", server.url),
    });
    let path = server.write_file("account.json", &account.to_string());
    let token = server.fetch_token(&TokenService::Google, &[("GOOGLE_APPLICATION_CREDENTIALS", &path)]).unwrap();
    assert_eq!(token.value.expose_secret(), "from-key");
    let request = server.get_last_request();
    let (message, signature) = request.split_once("assertion=").unwrap().1.rsplit_once('.').unwrap();
    let public_key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key.public_key().as_ref());
    public_key.verify(message.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).unwrap()).unwrap();
}

#[test]
fn failure_is_named_without_the_response_body_or_a_fallback_identity() {
    let server = TokenServer::start(&[("/", 503, "hunter2")]);
    let aws = TokenService::Aws(create_aws_cache(AwsService::ElastiCache));
    let container_url = format!("{}/container", server.url);
    for service in [&aws, &TokenService::Entra, &TokenService::Google] {
        let error = server.fetch_token(service, &[("AWS_CONTAINER_CREDENTIALS_FULL_URI", &container_url)]).err();
        assert_eq!(error, Some(format!("{service}: 127.0.0.1 returned HTTP 503")));
    }
    let error = server.fetch_token(&TokenService::Google, &[("GOOGLE_APPLICATION_CREDENTIALS", "absent.json")]).err();
    assert!(error.unwrap().starts_with("Google IAM: cannot read absent.json"));
    assert_eq!(server.requests.lock().len(), 3);

    let server = TokenServer::start(&[("/", 200, &" ".repeat(2 << 20))]);
    assert!(server.fetch_token(&TokenService::Google, &[]).err().unwrap().contains("exceeds 1048576 bytes"));
}
