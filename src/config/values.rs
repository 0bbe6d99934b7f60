//! Value types that several settings share.

use std::cell::RefCell;
use std::io::{self, Read};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::SecretCommand;
use crate::model::connection::{AwsCache, AwsService, TokenService};
use crate::model::text;

pub(super) const MAX_SECRET_BYTES: u64 = 64 << 10;
const SECRET_HINT: &str = r#"expected "text", { file = "path" }, { env = "NAME" }, { command = ["program", "argument"] } or { token = "service" }"#;

thread_local! {
    /// The directory of the file being parsed. Derived `Deserialize` implementations cannot receive context otherwise.
    static BASE_DIRECTORY: RefCell<PathBuf> = RefCell::default();
    /// `Some` during `collect_paths`.
    static PARSED_PATHS: RefCell<Option<Vec<PathBuf>>> = const { RefCell::new(None) };
}

/// Returns every [`FilePath`] that `parse` creates.
pub(super) fn collect_paths(parse: impl FnOnce()) -> Vec<PathBuf> {
    PARSED_PATHS.set(Some(Vec::new()));
    parse();
    PARSED_PATHS.take().unwrap_or_default()
}

/// Runs `parse` so that relative paths are resolved against the directory of `file`.
pub(super) fn with_base_directory<T>(file: &Path, parse: impl FnOnce() -> T) -> T {
    BASE_DIRECTORY.set(file.parent().unwrap_or(Path::new("")).to_owned());
    let parsed = parse();
    BASE_DIRECTORY.take();
    parsed
}

pub(super) fn read_text(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        return Err(io::Error::other(format!("the file is larger than {}", text::format_bytes(max_bytes as f64))));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("the file is not UTF-8 text; save it as UTF-8"))
}

/// A path. A relative path is resolved against the directory of the settings file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "PathBuf")]
pub struct FilePath(PathBuf);

impl From<PathBuf> for FilePath {
    fn from(path: PathBuf) -> Self {
        let path = BASE_DIRECTORY.with_borrow(|directory| directory.join(path));
        PARSED_PATHS.with_borrow_mut(|paths| paths.iter_mut().for_each(|paths| paths.push(path.clone())));
        Self(path)
    }
}

impl From<FilePath> for PathBuf {
    fn from(path: FilePath) -> Self {
        path.0
    }
}

impl std::ops::Deref for FilePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// A duration, written as `90s` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct DurationSetting(pub Duration);

impl FromStr for DurationSetting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_duration(&text.to_lowercase())
            .map(Self)
            .map_err(|_| format!("expected a duration such as `30s`, `10m` or `2h`, not `{text}`"))
    }
}

impl TryFrom<String> for DurationSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// An address to listen on. `:9121` means every interface.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let default_host = if text.starts_with(':') { "0.0.0.0" } else { "" };
        let address = format!("{default_host}{text}").to_socket_addrs().ok().and_then(Iterator::min);
        address.map(Self).ok_or_else(|| format!("expected an address and port such as `127.0.0.1:19121`, not `{text}`"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Written as `"text"`, or as a table with the key `file`, `env`, `command` or `token`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Secret {
    Text(SecretString),
    File(FilePath),
    EnvironmentVariable(String),
    Command(Box<SecretCommand>),
    /// Valid only as a Redis password.
    Token(Box<TokenService>),
}

impl Secret {
    /// A file is read on every call, so that a rotated secret takes effect without a restart.
    pub fn read_value(&self) -> Result<SecretString, String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => read_text(path, MAX_SECRET_BYTES)
                .map(|text| trim_secret(&text).into())
                .map_err(|error| format!("cannot read {}: {error}", path.display())),
            Self::EnvironmentVariable(name) => {
                std::env::var(name).map(Into::into).map_err(|_| format!("the variable {name} is not set"))
            }
            Self::Command(command) => command.get_cached_output(),
            Self::Token(_) => Err("`token` is valid only for a Redis password".into()),
        }
    }

    /// A command or a token is not fetched, since an outage of its source must not prevent a start or a reload.
    pub fn validate_as_redis_password(&self) -> Result<(), String> {
        match self {
            Self::Command(_) | Self::Token(_) => Ok(()),
            _ => self.read_value().map(drop),
        }
    }
}

pub(super) fn trim_secret(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(left), Self::Text(right)) => left.expose_secret() == right.expose_secret(),
            (Self::File(left), Self::File(right)) => left == right,
            (Self::EnvironmentVariable(left), Self::EnvironmentVariable(right)) => left == right,
            (Self::Command(left), Self::Command(right)) => left == right,
            (Self::Token(left), Self::Token(right)) => left == right,
            _ => false,
        }
    }
}

/// Errors never quote a value, which may be a secret.
impl TryFrom<toml::Value> for Secret {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value.as_table() {
            Some(table) if table.contains_key("command") => return Ok(Self::Command(parse_command(table)?.into())),
            Some(table) if table.contains_key("token") => return Ok(Self::Token(parse_token_service(table)?.into())),
            _ => {}
        }
        let get_single_entry = |key: &str| value.as_table().filter(|table| table.len() == 1)?.get(key)?.as_str();
        (value.as_str().map(Self::from))
            .or_else(|| get_single_entry("file").map(|path| Self::File(PathBuf::from(path).into())))
            .or_else(|| get_single_entry("env").map(|name| Self::EnvironmentVariable(name.to_owned())))
            .ok_or(SECRET_HINT)
    }
}

fn has_only_keys(table: &toml::Table, keys: &[&str]) -> bool {
    table.keys().all(|key| keys.contains(&key.as_str()))
}

fn parse_command(table: &toml::Table) -> Result<SecretCommand, &'static str> {
    if !has_only_keys(table, &["command", "timeout", "refresh"]) {
        return Err("expected only `timeout` and `refresh` beside `command`");
    }
    let words: Vec<String> = table["command"].clone().try_into().unwrap_or_default();
    let (program, arguments) = words.split_first().ok_or(r#"expected `command` as ["program", "argument"]"#)?;
    let parse_duration = |key, default_duration, range: RangeInclusive<Duration>| match table.get(key) {
        None => Some(default_duration),
        Some(value) => Some(value.as_str()?.parse::<DurationSetting>().ok()?.0).filter(|value| range.contains(value)),
    };
    let timeout = parse_duration("timeout", Duration::from_secs(10), Duration::from_millis(1)..=Duration::from_mins(1));
    let refresh = parse_duration("refresh", Duration::from_mins(5), Duration::from_secs(1)..=Duration::from_hours(24));
    Ok(SecretCommand {
        program: program.clone(),
        arguments: arguments.to_vec(),
        working_directory: BASE_DIRECTORY.with_borrow(Clone::clone),
        timeout: timeout.ok_or(r#"expected a `timeout` from "1ms" to "1m""#)?,
        refresh_interval: refresh.ok_or(r#"expected a `refresh` from "1s" to "24h""#)?,
        cached_output: Default::default(),
    })
}

fn parse_token_service(table: &toml::Table) -> Result<TokenService, &'static str> {
    let service = match table["token"].as_str() {
        Some("entra" | "google") if table.len() > 1 => return Err("`entra` and `google` tokens take no other key"),
        Some("entra") => return Ok(TokenService::Entra),
        Some("google") => return Ok(TokenService::Google),
        Some("elasticache") => AwsService::ElastiCache,
        Some("elasticache-serverless") => AwsService::ElastiCacheServerless,
        Some("memorydb") => AwsService::MemoryDb,
        _ => {
            return Err("expected `elasticache`, `elasticache-serverless`, `memorydb`, `entra` or `google` as `token`");
        }
    };
    if !has_only_keys(table, &["token", "cache_name", "region"]) {
        return Err("expected only `cache_name` and `region` beside `token`");
    }
    // AWS stores these names in lowercase, and verifies the signature against that form.
    let parse_name = |value: &toml::Value| {
        let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        value.as_str().filter(is_name).map(str::to_ascii_lowercase)
    };
    let name = table.get("cache_name").and_then(parse_name);
    let name = name.ok_or("expected `cache_name`: the cache's name in AWS, not its host name")?;
    let region = table.get("region").map(|value| parse_name(value).ok_or("expected a `region` such as `eu-west-1`"));
    Ok(TokenService::Aws(AwsCache { service, name, region: region.transpose()? }))
}

#[cfg(test)]
mod tests {
    use crate::config::load_from_text;

    #[test]
    fn invalid_secret_is_located_and_not_quoted() {
        for (secret, expected) in [
            ("{ command = 'vault hunter2' }", "expected `command` as"),
            ("{ command = [] }", "expected `command` as"),
            ("{ command = ['a', 'hunter2'], timeout = '2h' }", "expected a `timeout`"),
            ("{ command = ['a'], refresh = 5 }", "expected a `refresh`"),
            ("{ command = ['a'], file = 'hunter2' }", "expected only `timeout`"),
            ("{ token = 'hunter2' }", "expected `elasticache`"),
            ("{ token = 'memorydb' }", "expected `cache_name`"),
            ("{ token = 'elasticache', cache_name = 'shop.cache.amazonaws.com' }", "expected `cache_name`"),
            ("{ token = 'elasticache', cache_name = 'shop', region = 'eu west' }", "expected a `region`"),
            ("{ token = 'entra', region = 'a' }", "`entra` and `google`"),
        ] {
            let error = load_from_text(&format!("[[cache]]\nurl = 'rediss://a'\npassword = {secret}")).unwrap_err();
            assert!(
                error.contains(&format!(":3: cache.password: {expected}")) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
