//! Validates the settings that need a subsystem, a file or an environment variable. `config` validates the rest.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::{Cache, Secret, Settings, SettingsError, SettingsSources};
use crate::redis_io::Connector;
use crate::{notify, protect};

/// Loads the settings, and fails unless every file and variable that they name is readable.
pub fn load_validated_settings(sources: &SettingsSources) -> Result<Settings, SettingsError> {
    let settings = sources.load()?;
    validate_connections(&settings.caches)?;
    notify::validate_settings(&settings)?;
    protect::validate_settings(&settings)?;
    settings.web.load_tls_config()?;
    // Not an error, since `period start` can declare any name later.
    for name in list_unconfigured_periods(&settings) {
        tracing::warn!("no [[period]] is named `{name}`, so its rules apply only after `cachewarden period start`");
    }
    Ok(settings)
}

/// The period names in `threshold.period`, `preheat.before` and `keep_alive.pin` that no `[[period]]` has.
fn list_unconfigured_periods(settings: &Settings) -> BTreeSet<&String> {
    let remedy_periods = settings.remedy.values().flat_map(|remedy| {
        let preheat_periods = remedy.preheat.iter().flat_map(|rule| &rule.before);
        preheat_periods.chain(remedy.keep_alive.iter().flat_map(|rule| &rule.pin))
    });
    let names = settings.rules.thresholds.iter().filter_map(|rule| rule.period.as_ref()).chain(remedy_periods);
    names.filter(|name| settings.rules.periods.iter().all(|period| period.name != **name)).collect()
}

/// Also requires a cache, unless a shard or a target file may legitimately have none.
pub fn load_daemon_settings(sources: &SettingsSources) -> Result<Settings, SettingsError> {
    let settings = load_validated_settings(sources)?;
    settings.skipped_targets.iter().for_each(|reason| tracing::warn!("a target is skipped: {reason}"));
    if settings.caches.is_empty() && sources.shard.is_none() && settings.target_files.is_empty() {
        let message = "no cache to watch: give a URL such as redis://127.0.0.1:6379, or a [[cache]] in --config";
        return Err(SettingsError(message.into()));
    }
    Ok(settings)
}

pub fn validate_connections(caches: &[Cache]) -> Result<(), SettingsError> {
    let tls_configs = Arc::default();
    for cache in caches {
        let add_cache_name = |error| SettingsError(format!("cache `{}`: {error}", cache.name));
        let data_password = cache.sentinel.as_ref().and_then(|sentinel| sentinel.data_login.password.as_ref());
        data_password.map(Secret::validate_as_redis_password).transpose().map_err(add_cache_name)?;
        for node in &cache.nodes {
            let dialer = Connector::new(node.clone(), Arc::clone(&tls_configs));
            dialer.validate_settings().map_err(|error| add_cache_name(error.to_string()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reference_to_an_unconfigured_period_is_listed() {
        let settings = crate::config::load_from_text(
            "[[period]]\nname = 'sale'\nstart = 2026-11-11\nend = 2026-11-12\n\
             [[threshold]]\nperiod = 'Sale'\nalert = 8\n\
             [remedy.shop.preheat]\nfile = 'keys.csv'\nbefore = ['sale', 'sail']\n\
             [[remedy.shop.keep_alive]]\nmatch = ['home:*']\npin = ['sale', 'slae']",
        )
        .unwrap();
        assert_eq!(Vec::from_iter(list_unconfigured_periods(&settings)), ["Sale", "sail", "slae"]);
    }
}
