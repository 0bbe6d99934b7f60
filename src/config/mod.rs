//! Settings: parsed from TOML, merged with the flags, then validated. No error quotes a secret.

mod address;
mod cache;
mod dns_sd;
mod error;
mod exporter;
mod key_checks;
mod mounts;
mod names;
mod paging;
mod prefix_rules;
mod protection;
mod remedy;
mod rules;
mod secret_command;
mod shard;
mod targets;
mod values;
mod web;

use std::collections::{BTreeSet, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

pub use address::{Address, Endpoint};
pub use cache::{Cache, Evidence, Login, Node, Sentinel, TlsFiles};
pub use error::{InvalidSetting, SettingsError};
pub use exporter::ExporterSettings;
pub use key_checks::{KeyChecks, KeySelector};
pub use mounts::MountWatcher;
pub use paging::*;
pub use protection::*;
pub use remedy::*;
pub use secret_command::SecretCommand;
pub use shard::Shard;
pub use targets::TargetFiles;
pub use values::{DurationSetting, FilePath, ListenAddress, Secret};
pub use web::*;

use crate::model::{Rules, Zone};
use names::CacheNames;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 19121);
/// Sufficient for 20,000 caches. Parsing can take 300 times a file's size in memory.
const MAX_FILE_BYTES: u64 = 2 << 20;

/// The current settings, which a reload replaces.
pub type SettingsReceiver = tokio::sync::watch::Receiver<std::sync::Arc<Settings>>;

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    /// The caches of this daemon's shard.
    pub caches: Vec<Cache>,
    pub target_files: TargetFiles,
    /// The error message for each invalid target in `target_files`.
    pub skipped_targets: Vec<String>,
    pub rules: Rules,
    pub paging: Paging,
    pub protection: Protection,
    pub remedy: RemedySettings,
    pub web: Web,
}

/// The settings file and the command-line flags. Flags take precedence over the file.
#[derive(Clone, Default)]
pub struct SettingsSources {
    pub file: Option<PathBuf>,
    /// The cached text of `file`. If set, `file` is not read.
    pub text: Option<Arc<str>>,
    pub shard: Option<Shard>,
    pub urls: Vec<String>,
    /// The default credentials for `urls`.
    pub login: Login,
    pub listen: Option<ListenAddress>,
    pub state_dir: Option<PathBuf>,
    pub webhooks: Vec<String>,
}

/// The deserialized file, before validation.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SettingsFile {
    listen: Option<ListenAddress>,
    state_dir: Option<FilePath>,
    timezone: Option<Zone>,
    capture: Option<bool>,
    key_sample: Option<bool>,
    prefixes: Vec<cache::PrefixPattern>,
    placeholders: Vec<cache::Placeholder>,
    placeholder_patterns: Vec<cache::PlaceholderPattern>,
    cache: Vec<Spanned<cache::CacheTable>>,
    period: Vec<Spanned<rules::PeriodTable>>,
    threshold: Vec<Spanned<rules::ThresholdTable>>,
    prefix: Vec<Spanned<prefix_rules::PrefixTable>>,
    webhook: Vec<Spanned<paging::WebhookTable>>,
    email: Vec<Spanned<paging::EmailTable>>,
    notify: paging::NotifyTable,
    access_log: Vec<Spanned<protection::AccessLogTable>>,
    protect: protection::ProtectTable,
    remedy: remedy::RemedyTable,
    web: Web,
}

impl SettingsSources {
    pub fn load(&self) -> Result<Settings, SettingsError> {
        self.resolve_file(|file| self.resolve(file))
    }

    /// For commands that only locate the daemon. Their user may lack permission to read the configured secret files.
    pub fn load_state_dir(&self) -> Result<PathBuf, SettingsError> {
        self.resolve_file(|file| self.resolve_state_dir(file.state_dir))
    }

    fn resolve_file<T>(
        &self,
        convert: impl FnOnce(SettingsFile) -> Result<T, InvalidSetting>,
    ) -> Result<T, SettingsError> {
        let Some(path) = &self.file else {
            return convert(SettingsFile::default()).map_err(|invalid| invalid.into_settings_error(Path::new(""), ""));
        };
        resolve_text(path, &self.text.clone().map_or_else(|| read_settings_text(path), Ok)?, convert)
    }

    /// Caches the current text of `file`, so that a target file change does not load a partially edited settings file.
    pub fn with_cached_text(&self) -> Result<Self, SettingsError> {
        Ok(Self { text: self.file.as_deref().map(read_settings_text).transpose()?, ..self.clone() })
    }

    /// Whether `file` is in a mounted ConfigMap or Secret, where it is replaced atomically.
    pub fn is_file_mounted(&self) -> bool {
        self.file.as_deref().and_then(mounts::find_data_link).is_some()
    }

    /// The paths in the cached text, whether or not their files exist.
    pub fn list_referenced_paths(&self) -> BTreeSet<PathBuf> {
        let (Some(path), Some(text)) = (&self.file, &self.text) else { return BTreeSet::new() };
        values::collect_paths(|| drop(values::with_base_directory(path, || parse_file(text)))).into_iter().collect()
    }

    fn resolve_state_dir(&self, configured_directory: Option<FilePath>) -> Result<PathBuf, InvalidSetting> {
        let get_default_directory =
            || dirs::state_dir().or_else(dirs::data_local_dir).map(|directory| directory.join("cachewarden"));
        let directory =
            self.state_dir.clone().or(configured_directory.map(PathBuf::from)).or_else(get_default_directory);
        directory.ok_or_else(|| {
            InvalidSetting::from_flag("--state-dir", "is required, since the user has no home directory")
        })
    }

    fn resolve(&self, file: SettingsFile) -> Result<Settings, InvalidSetting> {
        let evidence = Evidence::default().with_overrides(
            file.capture,
            file.key_sample,
            &file.prefixes,
            &file.placeholders,
            &file.placeholder_patterns,
        );
        let mut caches = self.resolve_caches(&file.cache, &evidence)?;
        let (mut target_files, mut skipped_targets) = (TargetFiles::default(), Vec::new());
        let mut names: HashSet<_> = caches.iter().map(|cache| cache.name.clone()).collect();
        for (table, pattern) in file.cache.iter().filter_map(|table| Some((table, table.get_ref().file_sd.as_ref()?))) {
            let groups = target_files
                .read_groups(pattern)
                .map_err(|error| InvalidSetting::from_spanned(table, "cache.file_sd", error))?;
            let target_caches = cache::create_caches_from_targets(table, groups, &evidence, &mut skipped_targets)?;
            caches.extend(target_caches.into_iter().filter(|cache| names.insert(cache.name.clone())));
        }
        caches.iter_mut().for_each(|cache| prefix_rules::append_patterns(&file.prefix, cache));
        let zone = file.timezone.unwrap_or_else(Zone::from_system);
        let names = CacheNames { caches: &caches, has_target_files: !target_files.is_empty() };
        Ok(Settings {
            listen: self.listen.or(file.listen).map_or(DEFAULT_LISTEN, |listen| listen.0),
            state_dir: self.resolve_state_dir(file.state_dir)?,
            paging: paging::resolve_paging(file.webhook, file.email, file.notify, &self.webhooks, names, &zone)?,
            protection: protection::resolve_protection(file.access_log, file.protect, names)?,
            remedy: remedy::resolve_remedies(file.remedy, names)?,
            web: file.web,
            rules: Rules {
                prefixes: prefix_rules::resolve_rules(&file.prefix, names)?,
                ..rules::resolve_rules(file.period, file.threshold, names, zone)?
            },
            caches: caches
                .into_iter()
                .filter(|cache| self.shard.is_none_or(|shard| shard.owns_cache(&cache.name)))
                .collect(),
            target_files,
            skipped_targets,
        })
    }

    fn resolve_caches(
        &self,
        tables: &[Spanned<cache::CacheTable>],
        evidence: &Evidence,
    ) -> Result<Vec<Cache>, InvalidSetting> {
        let mut caches = Vec::new();
        let mut names = HashSet::new();
        for table in tables.iter().filter(|table| table.get_ref().file_sd.is_none()) {
            let cache = cache::create_cache_from_table(table, evidence)?;
            if !names.insert(cache.name.clone()) {
                return Err(InvalidSetting::from_spanned(
                    table,
                    "cache.name",
                    format!("two caches are named `{}`", cache.name),
                ));
            }
            caches.push(cache);
        }
        for (index, url) in self.urls.iter().enumerate() {
            let address =
                url.parse().map_err(|error| InvalidSetting::from_flag(&format!("URL {}", index + 1), error))?;
            let cache = cache::create_cache_from_address(address, &self.login, evidence);
            if !names.insert(cache.name.clone()) {
                caches.retain(|other| other.name != cache.name);
            }
            caches.push(cache);
        }
        Ok(caches)
    }
}

fn parse_file(text: &str) -> Result<SettingsFile, InvalidSetting> {
    let document =
        toml::Deserializer::parse(text).map_err(|error| InvalidSetting::from_toml_error(String::new(), &error))?;
    serde_path_to_error::deserialize(document).map_err(|error| {
        let names = error.path().iter().filter_map(|segment| match segment {
            // `Spanned` adds a path segment, whose name starts with `$`.
            serde_path_to_error::Segment::Map { key } if !key.starts_with('$') => Some(key.as_str()),
            _ => None,
        });
        InvalidSetting::from_toml_error(names.collect::<Vec<_>>().join("."), error.inner())
    })
}

fn read_settings_text(path: &Path) -> Result<Arc<str>, SettingsError> {
    values::read_text(path, MAX_FILE_BYTES)
        .map(Into::into)
        .map_err(|error| SettingsError::from_read_error(path, &error))
}

fn resolve_text<T>(
    path: &Path,
    text: &str,
    convert: impl FnOnce(SettingsFile) -> Result<T, InvalidSetting>,
) -> Result<T, SettingsError> {
    values::with_base_directory(path, || parse_file(text))
        .and_then(convert)
        .map_err(|invalid| invalid.into_settings_error(path, text))
}

/// Loads `text` as `cachewarden.toml`. `Err` is the user-facing message.
#[cfg(test)]
pub fn load_from_text(text: &str) -> Result<Settings, String> {
    resolve_text(Path::new("cachewarden.toml"), text, |file| SettingsSources::default().resolve(file))
        .map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_file_uses_defaults() {
        let settings = load_from_text("").unwrap();
        assert_eq!(settings.listen.to_string(), "127.0.0.1:19121");
        assert!(settings.caches.is_empty());
    }

    #[test]
    fn unknown_key_error_has_the_line_and_the_valid_keys() {
        let error = load_from_text("[[cache]]\nname = \"shop\"\nulr = \"redis://a\"\n").unwrap_err();
        assert!(error.starts_with("cachewarden.toml:3: cache.ulr: unknown field `ulr`, expected one of"), "{error}");
        assert!(error.contains("`url`"), "{error}");
    }

    #[test]
    fn type_error_has_the_expected_type() {
        let error = load_from_text("\ncapture = \"no\"\n").unwrap_err();
        assert_eq!(error, "cachewarden.toml:2: capture: invalid type: string \"no\", expected a boolean");
    }

    #[test]
    fn errors_never_quote_a_secret() {
        for text in [
            "[[cache]]\nurl = \"redis://:90210hunter@host:port\"",
            "[[cache]]\nurl = \"redis://user:90210#hunter@host\"",
            "[[cache]]\nurl = \"redis://host\"\npassword = 90210",
            "[[cache]]\nurl = \"redis://host\"\npassword = \"90210hunter",
            "[[cache]]\nurls = \"redis://:90210hunter@host\"",
            "cache = \"redis://:90210hunter@host\"",
            "webhook = [\"https://hooks.example.com/90210hunter\"]",
            "[[webhook]]\nurl = \"htp://hooks.example.com/90210hunter\"",
        ] {
            let error = load_from_text(text).unwrap_err();
            assert!(!error.contains("90210") && !error.contains("hunter"), "{error}");
        }
    }

    #[test]
    fn bom_and_crlf_are_accepted() {
        let settings = load_from_text("\u{feff}[[cache]]\r\nname = \"shop\"\r\nurl = \"redis://a\"\r\n").unwrap();
        assert_eq!(&*settings.caches[0].name, "shop");
    }

    #[test]
    fn flags_override_the_file() {
        let sources = SettingsSources {
            listen: Some(":9121".parse().unwrap()),
            urls: vec!["b".into()],
            ..SettingsSources::default()
        };
        let settings =
            sources.resolve(parse_file("listen = \"127.0.0.1:1\"\n[[cache]]\nurl = \"a\"").unwrap()).unwrap();
        assert_eq!(settings.listen.port(), 9121);
        assert_eq!(settings.caches.iter().map(|cache| &*cache.name).collect::<Vec<_>>(), ["a:6379", "b:6379"]);
    }

    #[test]
    fn duplicate_cache_name_is_rejected() {
        let error = load_from_text("[[cache]]\nurl = \"a\"\n[[cache]]\nurl = \"redis://a:6379/2\"").unwrap_err();
        assert_eq!(error, "cachewarden.toml:3: cache.name: two caches are named `a:6379`");
    }
}
