//! `[remedy.CACHE]`: the automatic remedies of one cache.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::header::HeaderValue;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::{Address, Cache, CacheNames, DurationSetting, FilePath, InvalidSetting, Login, Node, Secret};

/// A longer TTL is assumed to be an input error.
pub const MAX_TTL: Duration = Duration::from_secs(3650 * 86_400);

/// Keyed by cache name.
pub type RemedySettings = BTreeMap<String, CacheRemedy>;
pub(super) type RemedyTable = BTreeMap<String, Spanned<CacheRemedy>>;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CacheRemedy {
    user: Option<String>,
    password: Option<Secret>,
    #[serde(default)]
    pub db: u32,
    pub preheat: Option<PreheatRule>,
    pub spread: Option<SpreadRule>,
    #[serde(default)]
    pub keep_alive: Vec<KeepAliveRule>,
}

impl CacheRemedy {
    /// The monitoring user should be read-only, so remedies may have separate credentials.
    pub fn get_login(&self) -> Option<Login> {
        self.password.as_ref().map(|password| Login { user: self.user.clone(), password: Some(password.clone()) })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PreheatRule {
    /// A cache's name, or a URL.
    from: Option<Secret>,
    pub file: Option<FilePath>,
    pub call: Option<Secret>,
    pub authorization: Option<Secret>,
    #[serde(default, rename = "match")]
    pub patterns: Vec<String>,
    pub ttl: Option<TtlDuration>,
    pub rate: Option<u32>,
    pub limit: Option<u64>,
    #[serde(default)]
    pub on_cold_start: bool,
    /// The names of periods.
    #[serde(default)]
    pub before: Vec<String>,
    #[serde(default = "create_default_minutes::<10>", rename = "lead")]
    pub lead_time: TtlDuration,
}

impl PreheatRule {
    /// Returns the source cache, and its database if the URL specifies one.
    pub fn resolve_source(&self, caches: &[Cache]) -> Result<Option<(Cache, Option<u32>)>, String> {
        let Some(from) = self.reveal_source()? else { return Ok(None) };
        let text = from.expose_secret();
        if is_cache_name(&from) && caches.iter().all(|cache| *cache.name != *text) {
            return Err("expected the name of a [[cache]], or a URL".into());
        }
        find_cache(text, caches, &Login::default()).map(Some)
    }

    pub fn resolve_call(&self) -> Result<Option<CallSettings>, String> {
        let authorization = self.authorization.as_ref().map(Secret::read_value).transpose()?;
        let template = self.call.as_ref().map(Secret::read_value).transpose()?;
        template.map(|template| CallSettings::new(template.expose_secret(), &self.patterns, authorization)).transpose()
    }

    fn reveal_source(&self) -> Result<Option<SecretString>, String> {
        self.from.as_ref().map(Secret::read_value).transpose()
    }
}

/// The validated HTTP request that makes the application fill a key.
pub struct CallSettings {
    /// Contains `{key}` or `{id}` outside its authority.
    pub url_template: String,
    pub authorization: Option<HeaderValue>,
}

impl CallSettings {
    /// Errors never include `url_template`, which may contain a secret.
    pub fn new(url_template: &str, patterns: &[String], authorization: Option<SecretString>) -> Result<Self, String> {
        let expand_url = |key: &str| Url::parse(&url_template.replace("{key}", key).replace("{id}", key)).ok();
        let urls = expand_url("a").zip(expand_url("b")).filter(|(url, _)| url.scheme().starts_with("http"));
        let (first_url, second_url) = urls.ok_or("expected an http:// or https:// URL")?;
        if first_url == second_url || first_url.authority() != second_url.authority() {
            return Err("expected {key} or {id} in the path or the query".into());
        }
        let has_one_wildcard = |pattern: &String| pattern.matches('*').count() == 1;
        if url_template.contains("{id}") && (patterns.is_empty() || !patterns.iter().all(has_one_wildcard)) {
            return Err("{id} is the text that `*` matches, so it requires match patterns with one `*` each".into());
        }
        let header = authorization.map(|secret| HeaderValue::from_str(secret.expose_secret())).transpose();
        let mut authorization = header.or(Err("the authorization is not a valid HTTP header value"))?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self { url_template: url_template.to_owned(), authorization })
    }
}

fn is_cache_name(source: &SecretString) -> bool {
    !source.expose_secret().contains([':', '/'])
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpreadRule {
    #[serde(rename = "match")]
    pub patterns: Vec<String>,
    #[serde(default = "create_default_minutes::<20>")]
    pub over: TtlDuration,
    pub rate: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeepAliveRule {
    #[serde(rename = "match")]
    pub patterns: Vec<String>,
    /// The maximum time by which a hot key's expiry is extended.
    pub staleness: Option<TtlDuration>,
    /// The periods during which a hot key does not expire at all.
    #[serde(default)]
    pub pin: Vec<String>,
}

/// A duration from 1 s to [`MAX_TTL`].
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TtlDuration(pub Duration);

impl std::str::FromStr for TtlDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let DurationSetting(duration) = text.parse()?;
        let is_in_range = (Duration::from_secs(1)..=MAX_TTL).contains(&duration);
        is_in_range.then_some(Self(duration)).ok_or_else(|| format!("expected from 1 s to 10 years, not `{text}`"))
    }
}

impl TryFrom<String> for TtlDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn create_default_minutes<const MINUTES: u64>() -> TtlDuration {
    TtlDuration(Duration::from_mins(MINUTES))
}

impl Cache {
    /// Sets `login` for the data nodes. Sentinels keep their own login.
    pub fn set_data_login(&mut self, login: &Login) {
        match &mut self.sentinel {
            Some(sentinel) => sentinel.data_login = login.clone(),
            None => self.nodes.iter_mut().for_each(|node| node.login = login.clone()),
        }
    }
}

/// Resolves `text`, which is a cache name, a node address or a URL, to a cache and an optional database.
///
/// A configured node keeps its login and TLS files. Any other node uses `login`.
pub fn find_cache(text: &str, caches: &[Cache], login: &Login) -> Result<(Cache, Option<u32>), String> {
    if let Some(cache) = caches.iter().find(|cache| *cache.name == *text) {
        return Ok((cache.clone(), None));
    }
    let Address { endpoint, login: url_login, db } = text.parse()?;
    let has_same_endpoint = |node: &&Node| node.endpoint.to_string() == endpoint.to_string();
    let configured_node = caches.iter().find_map(|cache| Some((cache, cache.nodes.iter().find(has_same_endpoint)?)));
    let mut cache = match configured_node {
        Some((cache, node)) => {
            let endpoint = if text.contains("://") { endpoint } else { node.endpoint.clone() };
            Cache { nodes: vec![Node { endpoint, ..node.clone() }], ..cache.clone() }
        }
        None => {
            let address = Address { endpoint, login: Login::default(), db };
            super::cache::create_cache_from_address(address, login, &super::Evidence::default())
        }
    };
    if url_login.password.is_some() {
        cache.nodes[0].login = url_login;
    } else {
        cache.nodes[0].login = url_login.with_fallback(&cache.nodes[0].login);
    }
    Ok((cache, db))
}

pub(super) fn resolve_remedies(tables: RemedyTable, caches: CacheNames<'_>) -> Result<RemedySettings, InvalidSetting> {
    let validate_table =
        |(name, table): (String, Spanned<CacheRemedy>)| match validate_remedy(&name, table.get_ref(), caches) {
            Ok(()) => Ok((name, table.into_inner())),
            Err((key, error)) => Err(InvalidSetting::from_spanned(&table, &format!("remedy.{name}{key}"), error)),
        };
    tables.into_iter().map(validate_table).collect()
}

fn validate_remedy(name: &str, remedy: &CacheRemedy, caches: CacheNames<'_>) -> Result<(), (&'static str, String)> {
    const EMPTY_PATTERNS_ERROR: &str = "expected at least one pattern, as in [\"sku:*\"]";
    caches.validate_name(name).map_err(|error| ("", error))?;
    let (preheat, keep_alive) = (remedy.preheat.as_ref(), &remedy.keep_alive);
    let violations = [
        (remedy.user.is_some() && remedy.password.is_none(), ".user", "expected `password` too"),
        (
            preheat.is_some_and(|rule| rule.from.is_some() == rule.file.is_some()),
            ".preheat",
            "expected `from` or `file`",
        ),
        (
            preheat.is_some_and(|rule| !rule.on_cold_start && rule.before.is_empty()),
            ".preheat",
            "it would never run: expected `on_cold_start = true`, or periods in `before`",
        ),
        (remedy.spread.as_ref().is_some_and(|rule| rule.patterns.is_empty()), ".spread.match", EMPTY_PATTERNS_ERROR),
        (keep_alive.iter().any(|rule| rule.patterns.is_empty()), ".keep_alive.match", EMPTY_PATTERNS_ERROR),
        (
            keep_alive.iter().any(|rule| rule.staleness.is_none() && rule.pin.is_empty()),
            ".keep_alive",
            "expected `staleness`, or periods in `pin`",
        ),
    ];
    if let Some((_, key, error)) = violations.into_iter().find(|(is_violated, ..)| *is_violated) {
        return Err((key, error.to_owned()));
    }
    remedy.password.iter().try_for_each(Secret::validate_as_redis_password).map_err(|error| (".password", error))?;
    let Some(rule) = preheat else { return Ok(()) };
    let may_be_added_later =
        caches.has_target_files && rule.reveal_source().is_ok_and(|from| from.is_some_and(|from| is_cache_name(&from)));
    if !may_be_added_later {
        rule.resolve_source(caches.caches).map_err(|error| (".preheat.from", error))?;
    }
    rule.resolve_call().map(drop).map_err(|error| (".preheat.call", error))
}

#[cfg(test)]
mod tests {
    use super::super::load_from_text;
    use super::*;

    const CACHE_SETTINGS: &str = "[[cache]]\nname = 'shop'\nurl = 'rediss://a:7000'\npassword = 'hunter'\n";

    #[test]
    fn invalid_rule_error_names_the_setting() {
        for (text, expected) in [
            ("[remedy.blog]", "remedy.blog: no cache is named `blog`"),
            ("[remedy.shop.spread]\nover = '5m'", "remedy.shop.spread: missing field `match`"),
            ("[remedy.shop.spread]\nmatch = ['a*']\nover = '0s'", "remedy.shop.spread.over: expected from 1 s"),
            ("[[remedy.shop.keep_alive]]\nmatch = ['a*']", "expected `staleness`, or periods in `pin`"),
            ("[remedy.shop.preheat]\nfrom = 'b:1'", "it would never run"),
            ("[remedy.shop.preheat]\nfrom = 'standy'\nbefore = ['sale']", "expected the name of a [[cache]]"),
            ("[remedy.shop.preheat]\nfile = 'k'\ncall = 'http://hunter@app/'\nbefore = ['sale']", "expected {key}"),
        ] {
            let error = load_from_text(&format!("{CACHE_SETTINGS}{text}")).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter"), "{error}");
        }
    }

    #[test]
    fn call_template_requires_a_placeholder_outside_the_host() {
        for template in ["http://{key}.example.com/", "http://app{key}", "http://app/warm", "ftp://app/{key}"] {
            assert!(CallSettings::new(template, &[], None).is_err(), "{template}");
        }
    }

    #[test]
    fn configured_login_applies_only_to_its_own_node() {
        let caches = load_from_text(CACHE_SETTINGS).unwrap().caches;
        let find_node =
            |text| find_cache(text, &caches, &Login::default()).map(|(cache, db)| (cache.nodes[0].clone(), db));
        assert_eq!(find_node("shop"), Ok((caches[0].nodes[0].clone(), None)));
        assert_eq!(find_node("a:7000/3"), Ok((caches[0].nodes[0].clone(), Some(3))));
        assert_eq!(find_node("a:7001").unwrap().0.login, Login::default());
    }
}
