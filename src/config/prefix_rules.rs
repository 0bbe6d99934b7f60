//! `[[prefix]]`: a role, thresholds or a silence for the keys that match a pattern.

use serde::Deserialize;
use toml::Spanned;

use super::cache::PrefixPattern;
use super::rules::{AlertDuration, resolve_cache_names, validate_harm};
use super::{Cache, CacheNames, InvalidSetting};
use crate::model::masking::mask_pattern;
use crate::model::{KeyRole, Multiples, PrefixRule, Signal};

/// Every captured or sampled key is compared with each pattern.
const MAX_PREFIX_RULES: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PrefixTable {
    pattern: PrefixPattern,
    caches: Option<Spanned<Vec<String>>>,
    role: Option<KeyRole>,
    #[serde(default)]
    silence: bool,
    watch: Option<f64>,
    alert: Option<f64>,
    harm: Option<Spanned<f64>>,
    duration: Option<AlertDuration>,
}

pub(super) fn resolve_rules(
    tables: &[Spanned<PrefixTable>],
    caches: CacheNames<'_>,
) -> Result<Vec<PrefixRule>, InvalidSetting> {
    if let Some(table) = tables.get(MAX_PREFIX_RULES) {
        return Err(InvalidSetting::from_spanned(
            table,
            "prefix",
            format!("expected at most {MAX_PREFIX_RULES} tables"),
        ));
    }
    tables.iter().map(|table| resolve_rule(table, caches)).collect()
}

fn resolve_rule(spanned_table: &Spanned<PrefixTable>, caches: CacheNames<'_>) -> Result<PrefixRule, InvalidSetting> {
    let table = spanned_table.get_ref();
    if let Some(harm) = &table.harm {
        validate_harm(*harm.get_ref(), &[Signal::MissRatio])
            .map_err(|error| InvalidSetting::from_spanned(harm, "prefix.harm", error))?;
    }
    let harm = table.harm.as_ref().map(|harm| *harm.get_ref());
    let duration_seconds = table.duration.map(|duration| duration.seconds);
    if table.role.is_none() && !table.silence && table.watch.or(table.alert).or(harm).or(duration_seconds).is_none() {
        let error = "expected `role`, `silence = true`, `watch`, `alert`, `harm` or `duration`";
        return Err(InvalidSetting::from_spanned(spanned_table, "prefix", error));
    }
    // The engine sees only masked prefixes, so it cannot tell the pattern's keys from the others under its masked form.
    let pattern = mask_pattern(&table.pattern.0);
    if pattern != table.pattern.0 {
        let error = format!("its keys are masked as `{pattern}`; expected that pattern, which covers more keys");
        return Err(InvalidSetting::from_spanned(spanned_table, "prefix.pattern", error));
    }
    Ok(PrefixRule {
        pattern,
        caches: resolve_cache_names(&table.caches, "prefix.caches", caches)?,
        role: table.role,
        is_silenced: table.silence,
        multiples: Multiples::new(table.watch, table.alert)
            .map_err(|error| InvalidSetting::from_spanned(spanned_table, "prefix", error))?,
        harm,
        duration_seconds,
    })
}

/// Appends the patterns of the `tables` that apply to `cache` to its `prefixes`, so that keys group by them.
pub(super) fn append_patterns(tables: &[Spanned<PrefixTable>], cache: &mut Cache) {
    for table in tables.iter().map(Spanned::get_ref) {
        let pattern = &table.pattern.0;
        let applies =
            table.caches.as_ref().is_none_or(|names| names.get_ref().iter().any(|name| **name == *cache.name));
        // `*` already matches every prefix, and grouping by it would merge them all.
        if applies && !pattern.trim_matches('*').is_empty() && !cache.evidence.prefixes.contains(pattern) {
            cache.evidence.prefixes.push(pattern.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::load_from_text;

    #[test]
    fn tables_become_rules_in_order_and_group_their_caches_keys() {
        let settings = load_from_text(
            "prefixes = ['own:*']\n\
             [[cache]]\nname = 'shop'\nurl = 'a'\n[[cache]]\nname = 'blog'\nurl = 'b'\n\
             [[prefix]]\npattern = 'seen:*'\ncaches = ['shop']\nrole = 'existence_check'\n\
             [[prefix]]\npattern = 'search:*'\nwatch = 6\nalert = 9\nharm = 200\nduration = '2m'\n\
             [[prefix]]\npattern = '*'\nsilence = true",
        )
        .unwrap();
        let create_rule = |pattern: &str| PrefixRule { pattern: pattern.into(), ..PrefixRule::default() };
        let expected = [
            PrefixRule { caches: vec!["shop".into()], role: Some(KeyRole::ExistenceCheck), ..create_rule("seen:*") },
            PrefixRule {
                multiples: Multiples::new(Some(6.0), Some(9.0)).unwrap(),
                harm: Some(200.0),
                duration_seconds: Some(120.0),
                ..create_rule("search:*")
            },
            PrefixRule { is_silenced: true, ..create_rule("*") },
        ];
        assert_eq!(settings.rules.prefixes, expected);
        assert_eq!(settings.caches[0].evidence.prefixes, ["own:*", "seen:*", "search:*"]);
        assert_eq!(settings.caches[1].evidence.prefixes, ["own:*", "search:*"]);
    }

    #[test]
    fn pattern_that_masking_would_widen_is_rejected() {
        let load_rule = |pattern| load_from_text(&format!("[[prefix]]\npattern = '{pattern}'\nsilence = true"));
        for (pattern, masked) in [("session:web:*", "session:*"), ("feed:ann@example.com:*", "feed:*")] {
            let error = load_rule(pattern).unwrap_err();
            assert!(error.contains(&format!(":1: prefix.pattern: its keys are masked as `{masked}`")), "{error}");
            assert!(!error.contains("ann"), "{error}");
        }
        for pattern in ["session:*", "user:*:profile", "a:*:*", "productCache::*", ":1:item_*", "*:lock", "商品:*"] {
            assert_eq!(load_rule(pattern).unwrap().rules.prefixes[0].pattern, pattern);
        }
    }

    #[test]
    fn errors_contain_the_line_and_the_key() {
        let header = "[[prefix]]\npattern = 'a:*'\n";
        for (text, expected) in [
            ("[[prefix]]\nrole = 'lock'".to_owned(), ":1: prefix: missing field `pattern`"),
            ("[[prefix]]\npattern = 'a:'\nrole = 'lock'".into(), ":2: prefix.pattern: expected a pattern with `*`"),
            (format!("{header}silence = false"), ":1: prefix: expected `role`, `silence = true`"),
            (format!("{header}role = 'mutex'"), ":3: prefix.role: unknown variant `mutex`, expected one of"),
            (format!("{header}harm = 0"), ":3: prefix.harm: expected a number above 0"),
            (format!("{header}watch = 9\nalert = 8"), ":1: prefix: `watch` must not be above `alert`"),
            (format!("{header}duration = '2h'"), ":3: prefix.duration: expected a duration from 0s to 1h"),
            (format!("{header}caches = ['b']\nalert = 8\n[[cache]]\nurl = 'a'"), ":3: prefix.caches: no cache"),
            (format!("{header}alert = 8\n").repeat(MAX_PREFIX_RULES + 1), ":601: prefix: expected at most 200"),
        ] {
            let error = load_from_text(&text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
