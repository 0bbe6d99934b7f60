//! The settings of the binary under the name `redis_exporter`, and that exporter's JSON password file.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use url::Url;

use super::{
    Address, Cache, Endpoint, Evidence, KeyChecks, Login, Secret, Settings, SettingsError, SettingsSources, TlsFiles,
    Web, cache, values,
};

const MAX_PASSWORD_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct ExporterSettings {
    pub address: Address,
    /// The credentials in `address` take precedence.
    pub login: Login,
    /// Read only if there is no other password.
    pub password_file: Option<PathBuf>,
    /// Ignored unless `address` uses TLS.
    pub tls: TlsFiles,
    pub listen: SocketAddr,
    pub metrics_path: String,
    pub web: Web,
    pub evidence: Evidence,
    pub key_checks: Arc<KeyChecks>,
}

impl ExporterSettings {
    /// Reads the password file on each call.
    pub fn load_cache(&self) -> Result<Cache, SettingsError> {
        let mut cache = cache::create_cache_from_address(self.address.clone(), &self.login, &self.evidence);
        (cache.discover, cache.key_checks) = (false, self.key_checks.clone());
        let node = &mut cache.nodes[0];
        if let Some(path) = self.password_file.as_ref().filter(|_| node.login.password.is_none()) {
            node.login.password = read_password(path, &node.endpoint, node.login.user.as_deref())
                .map_err(|error| SettingsError(format!("redis.password-file: {}: {error}", path.display())))?;
        }
        // Like the exporter, never send AUTH without a password.
        if node.login.password.is_none() {
            node.login.user = None;
        }
        if matches!(node.endpoint, Endpoint::Tcp { tls: true, .. }) {
            node.tls = self.tls.clone();
        }
        Ok(cache)
    }

    /// The result's `state_dir` is empty, since nothing is stored.
    pub fn load_settings(&self) -> Result<Settings, SettingsError> {
        let defaults = SettingsSources { state_dir: Some(PathBuf::new()), ..SettingsSources::default() }.load()?;
        Ok(Settings { listen: self.listen, caches: vec![self.load_cache()?], web: self.web.clone(), ..defaults })
    }
}

/// Returns the entry for `user` at `endpoint`, or else the entry for `endpoint` that names no user.
fn read_password(path: &Path, endpoint: &Endpoint, user: Option<&str>) -> Result<Option<Secret>, String> {
    let text = values::read_text(path, MAX_PASSWORD_FILE_BYTES).map_err(|error| error.to_string())?;
    // A parser error may quote a password.
    let passwords: BTreeMap<String, String> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("line {}: expected a JSON object that maps each URL to a password", error.line()))?;
    let find_entry = |user: &str| {
        passwords.iter().find(|(url, password)| {
            let url_user = Url::parse(url).map(|url| url.username().to_owned()).unwrap_or_default();
            !password.is_empty()
                && percent_encoding::percent_decode_str(&url_user).decode_utf8_lossy() == user
                && url.parse::<Address>().is_ok_and(|address| address.endpoint == *endpoint)
        })
    };
    Ok(user.into_iter().chain([""]).find_map(find_entry).map(|(_, password)| password.as_str().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_from_text(text: &str, url: &str, user: Option<&str>) -> Result<Option<Secret>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read_password(file.path(), &url.parse::<Address>().unwrap().endpoint, user)
    }

    #[test]
    fn password_is_selected_by_endpoint_and_user() {
        let text =
            "\u{feff}{\r\n\"redis://a:6379\": \"shared\",\r\n\"redis://app@a:6379\": \"own\", \"redis://b\": \"\"}\r\n";
        for (url, user, expected) in [
            ("a", None, Some("shared")),
            ("redis://a:6379", Some("app"), Some("own")),
            ("redis://a:6379", Some("other"), Some("shared")),
            ("a:6380", None, None),
            ("b", None, None),
        ] {
            assert_eq!(read_from_text(text, url, user).unwrap(), expected.map(Secret::from), "{url} {user:?}");
        }
    }

    #[test]
    fn invalid_file_is_not_quoted() {
        for text in ["hunter", "\"hunter\"", "{\"redis://a\": [\"hunter\"]}", ""] {
            let error = read_from_text(text, "a", None).unwrap_err();
            assert_eq!(error, "line 1: expected a JSON object that maps each URL to a password");
        }
    }
}
