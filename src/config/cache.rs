//! `[[cache]]`: the servers to monitor, their connection settings, and the evidence to collect.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::targets::TargetGroup;
use super::{Address, Endpoint, FilePath, InvalidSetting, KeyChecks, Secret};
use crate::model::{Placeholders, text};

#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub name: Arc<str>,
    /// The configured nodes: either all nodes, or the seed nodes for discovery.
    pub nodes: Vec<Node>,
    /// Whether to discover the other nodes through Cluster or Sentinel.
    pub discover: bool,
    /// Whether each address of the seeds' host names is a node.
    pub dns_sd: bool,
    pub key_checks: Arc<KeyChecks>,
    pub sentinel: Option<Sentinel>,
    pub labels: BTreeMap<String, String>,
    pub evidence: Evidence,
}

/// For a cache whose `nodes` are sentinels, which monitor its data nodes under the name `master`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sentinel {
    pub master: String,
    pub data_login: Login,
}

/// The connection settings of one server.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub endpoint: Endpoint,
    pub login: Login,
    pub tls: TlsFiles,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<Secret>,
}

impl Login {
    pub fn with_fallback(self, fallback: &Self) -> Self {
        Self { user: self.user.or(fallback.user.clone()), password: self.password.or(fallback.password.clone()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TlsFiles {
    /// Replaces the system's root certificates.
    pub ca: Option<FilePath>,
    /// A client certificate and its key.
    pub identity: Option<(FilePath, FilePath)>,
    pub server_name: Option<String>,
    /// Set only by redis_exporter's `--skip-tls-verification`.
    pub skip_verification: bool,
}

/// A settings key and its error message.
type KeyError = (&'static str, &'static str);

impl TlsFiles {
    pub(super) fn new(
        ca: &Option<FilePath>,
        cert: &Option<FilePath>,
        key: &Option<FilePath>,
        server_name: &Option<String>,
    ) -> Result<Self, KeyError> {
        if cert.is_some() != key.is_some() {
            return Err(("tls_cert", "expected `tls_cert` and `tls_key` together"));
        }
        let identity = cert.clone().zip(key.clone());
        Ok(Self { ca: ca.clone(), identity, server_name: server_name.clone(), skip_verification: false })
    }

    /// Rejects TLS settings on a non-TLS `endpoint`, which would send the password in plaintext.
    pub(super) fn validate_endpoint(&self, endpoint: &Endpoint) -> Result<(), KeyError> {
        let is_compatible = *self == Self::default() || matches!(endpoint, Endpoint::Tcp { tls: true, .. });
        is_compatible.then_some(()).ok_or(("url", "the `tls_` settings need a rediss:// or valkeys:// URL"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub capture: bool,
    pub key_sample: bool,
    /// Cleared only by redis_exporter's `--config-command=-`.
    pub config_get: bool,
    /// Patterns that take precedence over the learned prefixes. The first match applies.
    pub prefixes: Vec<String>,
    /// Null placeholder values, in addition to the built-in ones.
    pub placeholders: Vec<String>,
    /// Like `placeholders`, with `*` matching any bytes.
    pub placeholder_patterns: Vec<String>,
}

impl Default for Evidence {
    fn default() -> Self {
        Self {
            capture: true,
            key_sample: true,
            config_get: true,
            prefixes: Vec::new(),
            placeholders: Vec::new(),
            placeholder_patterns: Vec::new(),
        }
    }
}

impl Evidence {
    pub fn create_placeholders(&self) -> Placeholders {
        Placeholders::new(self.placeholders.clone(), self.placeholder_patterns.clone())
    }

    pub(super) fn with_overrides(
        &self,
        capture: Option<bool>,
        key_sample: Option<bool>,
        prefixes: &[PrefixPattern],
        placeholders: &[Placeholder],
        placeholder_patterns: &[PlaceholderPattern],
    ) -> Self {
        Self {
            capture: capture.unwrap_or(self.capture),
            key_sample: key_sample.unwrap_or(self.key_sample),
            config_get: self.config_get,
            prefixes: prefixes.iter().map(|pattern| &pattern.0).chain(&self.prefixes).cloned().collect(),
            placeholders: placeholders.iter().map(|value| &value.0).chain(&self.placeholders).cloned().collect(),
            placeholder_patterns: placeholder_patterns
                .iter()
                .map(|pattern| &pattern.0)
                .chain(&self.placeholder_patterns)
                .cloned()
                .collect(),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct PrefixPattern(pub String);

impl TryFrom<String> for PrefixPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.contains('*').then_some(Self(text)).ok_or("expected a pattern with `*` as a wildcard, as in `order:*`")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Placeholder(String);

impl TryFrom<String> for Placeholder {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let max_bytes = Placeholders::MAX_BYTES;
        (text.len() <= max_bytes).then_some(Self(text)).ok_or_else(|| format!("expected at most {max_bytes} bytes"))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct PlaceholderPattern(String);

impl TryFrom<String> for PlaceholderPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim_matches('*').is_empty() {
            return Err("expected literal text besides `*`, as in `MISS@*`".into());
        }
        Placeholder::try_from(text).map(|placeholder| Self(placeholder.0))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct CacheTable {
    name: Option<String>,
    url: Option<Address>,
    urls: Vec<Address>,
    pub file_sd: Option<FilePath>,
    discover: Option<bool>,
    dns_sd: bool,
    key_checks: Arc<KeyChecks>,
    sentinel_master: Option<String>,
    sentinel_user: Option<String>,
    sentinel_password: Option<Secret>,
    user: Option<String>,
    password: Option<Secret>,
    tls_ca: Option<FilePath>,
    tls_cert: Option<FilePath>,
    tls_key: Option<FilePath>,
    tls_server_name: Option<String>,
    labels: BTreeMap<String, String>,
    capture: Option<bool>,
    key_sample: Option<bool>,
    prefixes: Vec<PrefixPattern>,
    placeholders: Vec<Placeholder>,
    placeholder_patterns: Vec<PlaceholderPattern>,
}

pub(super) fn create_cache_from_address(address: Address, login: &Login, evidence: &Evidence) -> Cache {
    let node = Node { endpoint: address.endpoint, login: address.login.with_fallback(login), tls: TlsFiles::default() };
    Cache {
        name: node.endpoint.to_string().into(),
        nodes: vec![node],
        discover: true,
        dns_sd: false,
        key_checks: Arc::default(),
        sentinel: None,
        labels: BTreeMap::new(),
        evidence: evidence.clone(),
    }
}

pub(super) fn create_cache_from_table(
    spanned_table: &Spanned<CacheTable>,
    evidence: &Evidence,
) -> Result<Cache, InvalidSetting> {
    let table = spanned_table.get_ref();
    if let Some(name) = table.labels.keys().find(|name| !is_available_label(name)) {
        let error = format!("`{name}` is not a Prometheus label name, or is one that the metrics already use");
        return Err(InvalidSetting::from_spanned(spanned_table, "cache.labels", error));
    }
    create_cache(
        spanned_table,
        table.name.clone(),
        table.url.iter().chain(&table.urls).cloned(),
        table.labels.clone(),
        evidence,
    )
}

/// Creates one cache per target, or per `cache` label value, with `spanned_table` as the template.
pub(super) fn create_caches_from_targets(
    spanned_table: &Spanned<CacheTable>,
    groups: Vec<(PathBuf, TargetGroup)>,
    evidence: &Evidence,
    skipped_targets: &mut Vec<String>,
) -> Result<Vec<Cache>, InvalidSetting> {
    let table = spanned_table.get_ref();
    if table.name.is_some() || table.url.is_some() || !table.urls.is_empty() {
        return Err(InvalidSetting::from_spanned(
            spanned_table,
            "cache.file_sd",
            "cannot be combined with `name`, `url` or `urls`: the target file provides the names and addresses",
        ));
    }
    let mut targets_by_cache: BTreeMap<String, (Vec<Address>, BTreeMap<String, String>)> = BTreeMap::new();
    let mut seen_endpoints = HashSet::new();
    for (path, group) in groups {
        let mut labels = table.labels.clone();
        labels.extend(group.labels.clone());
        labels.retain(|name, _| is_available_label(name));
        for (index, target) in group.targets.iter().enumerate() {
            let address = match target.parse::<Address>() {
                Ok(address) => address,
                Err(error) => {
                    skipped_targets.push(format!("{}: target {} of a group: {error}", path.display(), index + 1));
                    continue;
                }
            };
            let name = group.labels.get("cache").cloned().unwrap_or_else(|| address.endpoint.to_string());
            let is_new = seen_endpoints.insert((name.clone(), address.endpoint.to_string()));
            let cache = targets_by_cache.entry(name).or_default();
            cache.0.extend(is_new.then_some(address));
            cache.1.extend(labels.clone());
        }
    }
    let create_target_cache = |(name, (addresses, labels)): (String, (Vec<_>, _))| {
        let result = create_cache(spanned_table, Some(name.clone()), addresses.into_iter(), labels, evidence);
        result
            .map_err(|invalid| {
                skipped_targets.push(format!("the target `{}`: {}", text::sanitize_line(&name, 80), invalid.message))
            })
            .ok()
    };
    Ok(targets_by_cache.into_iter().filter_map(create_target_cache).collect())
}

fn create_cache(
    spanned_table: &Spanned<CacheTable>,
    name: Option<String>,
    addresses: impl Iterator<Item = Address>,
    labels: BTreeMap<String, String>,
    evidence: &Evidence,
) -> Result<Cache, InvalidSetting> {
    let table = spanned_table.get_ref();
    let data_login = Login { user: table.user.clone(), password: table.password.clone() };
    let sentinel_login = Login { user: table.sentinel_user.clone(), password: table.sentinel_password.clone() };
    let (login, sentinel) = match table.sentinel_master.clone() {
        Some(master) if table.discover != Some(false) => (sentinel_login, Some(Sentinel { master, data_login })),
        None if sentinel_login == Login::default() => (data_login, None),
        _ => {
            return Err(InvalidSetting::from_spanned(
                spanned_table,
                "cache.sentinel_master",
                "is required by the other `sentinel_` settings, and requires `discover = true`",
            ));
        }
    };
    let locate_error =
        |(key, error): KeyError| InvalidSetting::from_spanned(spanned_table, &format!("cache.{key}"), error);
    let tls =
        TlsFiles::new(&table.tls_ca, &table.tls_cert, &table.tls_key, &table.tls_server_name).map_err(locate_error)?;
    let (mut nodes, mut seen_endpoints) = (Vec::new(), HashSet::new());
    for Address { endpoint, login: url_login, .. } in addresses {
        tls.validate_endpoint(&endpoint).map_err(locate_error)?;
        if !seen_endpoints.insert(endpoint.to_string()) {
            return Err(InvalidSetting::from_spanned(
                spanned_table,
                "cache.urls",
                format!("{endpoint} is listed twice"),
            ));
        }
        nodes.push(Node { endpoint, login: login.clone().with_fallback(&url_login), tls: tls.clone() });
    }
    let first_node = nodes.first().ok_or_else(|| {
        InvalidSetting::from_spanned(spanned_table, "cache.url", "missing; expected `url`, `urls` or `file_sd`")
    })?;
    let name = name.or(table.sentinel_master.clone()).unwrap_or_else(|| first_node.endpoint.to_string());
    if name.trim().is_empty() || name.len() > 200 || name.contains(char::is_control) {
        return Err(InvalidSetting::from_spanned(spanned_table, "cache.name", "expected one line of 1 to 200 bytes"));
    }
    let evidence = evidence.with_overrides(
        table.capture,
        table.key_sample,
        &table.prefixes,
        &table.placeholders,
        &table.placeholder_patterns,
    );
    let (discover, dns_sd, key_checks) = (table.discover.unwrap_or(true), table.dns_sd, table.key_checks.clone());
    let cache = Cache { name: name.into(), nodes, discover, dns_sd, key_checks, sentinel, labels, evidence };
    super::dns_sd::validate_cache(&cache).map_err(locate_error)?;
    super::key_checks::validate_cache(&cache).map_err(locate_error)?;
    Ok(cache)
}

/// Whether `name` is a valid Prometheus label name that no exported metric uses.
fn is_available_label(name: &str) -> bool {
    const RESERVED_LABELS: &str = "cache node cmd db err le quantile signal source prefix reason class limit thread event_name role os \
        redis_version redis_build_id redis_mode maxmemory_policy tcp_port run_id process_id valkey_version \
        valkey_release_stage read_only slave_ip slave_port slave_state master_replid master_host master_port master_name \
        master_address master_status";
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_valid && !RESERVED_LABELS.split(' ').any(|reserved_label| reserved_label == name)
}

#[cfg(test)]
mod tests {
    use crate::config::load_from_text;

    #[test]
    fn cache_placeholder_patterns_extend_the_global_ones() {
        let text = "placeholder_patterns = ['MISS@*']\n\
                    [[cache]]\nurl = 'a'\nplaceholder_patterns = ['gone:*:v2']\n[[cache]]\nurl = 'b'";
        let caches = load_from_text(text).unwrap().caches;
        let match_values = |index: usize| {
            let placeholders = caches[index].evidence.create_placeholders();
            ["MISS@17", "gone:5:v2", "HIT@17"].map(|value| placeholders.matches(value.as_bytes()))
        };
        assert_eq!([0, 1].map(match_values), [[true, true, false], [true, false, false]]);
    }

    #[test]
    fn placeholder_pattern_requires_literal_text_of_at_most_80_bytes() {
        for (pattern, expected) in [("**".to_owned(), "literal text"), ("a*".repeat(41), "at most 80 bytes")] {
            let error =
                load_from_text(&format!("[[cache]]\nurl = 'a'\nplaceholder_patterns = ['{pattern}']")).unwrap_err();
            assert!(error.contains(&format!(":3: cache.placeholder_patterns: expected {expected}")), "{error}");
        }
    }
}
