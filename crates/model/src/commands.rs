//! Builds the shell commands suggested in advice. Each is a dry run as printed, and its arguments are shell-quoted.

use super::is_ttl_protected;

/// Namespace words that applications and frameworks prepend to all of their keys.
const NAMESPACE_WORDS: [&str; 13] = [
    "v",
    "app",
    "cache",
    "caches",
    "redis",
    "db",
    "database",
    "prod",
    "production",
    "staging",
    "dev",
    "keyv",
    "laravel",
];

/// Adds jitter to the TTLs under `prefixes`, except those that are protected or name no key type. `None` if none remain.
pub fn format_spread_command(node: &str, prefixes: &[&str]) -> Option<String> {
    let prefixes = prefixes.iter().filter(|prefix| has_key_type(prefix) && is_safe_match_argument(prefix));
    let matches: String = prefixes.map(|prefix| format!(" --match {}", quote_argument(prefix))).collect();
    (!matches.is_empty()).then(|| format!("cachewarden spread {}{matches} --over 20m", quote_argument(node)))
}

/// Gives `key` a TTL of at least `minutes`. `None` if it is protected, or if its name is masked or holds `*`, since
/// `--match` would then cover other keys. No other character is special in `--match`.
pub fn format_extend_ttl_command(node: &str, key: &str, minutes: f64) -> Option<String> {
    (!key.contains('*') && is_safe_match_argument(key)).then(|| {
        format!(
            "cachewarden spread {} --match {} --base {minutes:.0}m --over 5m",
            quote_argument(node),
            quote_argument(key)
        )
    })
}

/// Whether `name` is complete and unprotected. A command that named a protected key would lift its protection.
fn is_safe_match_argument(name: &str) -> bool {
    let is_complete = !name.is_empty() && !name.ends_with('…') && !name.contains(char::is_control);
    is_complete && !is_ttl_protected(name.as_bytes(), None)
}

/// Whether `prefix` has a word besides versions and namespaces. `:1:*` and `app:v2:*` may cover a whole cache.
fn has_key_type(prefix: &str) -> bool {
    let mut words = prefix.split(|character: char| !character.is_alphabetic()).filter(|word| !word.is_empty());
    words.any(|word| !NAMESPACE_WORDS.iter().any(|namespace| word.eq_ignore_ascii_case(namespace)))
}

pub fn format_preheat_command(node: &str) -> String {
    format!("cachewarden preheat {} --from WARM_URL", quote_argument(node))
}

pub fn quote_argument(text: &str) -> String {
    shlex::try_quote(&super::text::sanitize_line(text, 1024)).unwrap_or_default().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefix_is_quoted_as_one_argument() {
        for pattern in ["sku:*", "a[1]?\\:*", "a'; rm -rf $HOME; '*", "$(id)`id`\"!*", "商品:*"] {
            assert_eq!(
                shlex::split(&format_spread_command("[::1]:6379", &[pattern]).unwrap()).unwrap()[2..5],
                ["[::1]:6379", "--match", pattern]
            );
        }
    }

    #[test]
    fn wide_and_protected_prefixes_get_no_command() {
        for prefix in ["*", ":*", "*:*", ":1:*", "{*}:*", "v2/*", "app:v1:*", "keyv::keyv:*", "session:*", ":1:rl:*"] {
            assert_eq!(format_spread_command("shop", &[prefix]), None, "{prefix}");
            let command = format_spread_command("shop", &[prefix, ":1:sku:*"]);
            assert_eq!(command.as_deref(), Some("cachewarden spread shop --match ':1:sku:*' --over 20m"));
        }
    }

    #[test]
    fn masked_truncated_and_protected_keys_get_no_command() {
        for key in ["cart:*:items", "page:/a…", "lock:5", ""] {
            assert_eq!(format_extend_ttl_command("shop", key, 60.0), None, "{key}");
        }
        let command = format_extend_ttl_command("shop", "page[1]?", 60.0);
        assert_eq!(command.as_deref(), Some("cachewarden spread shop --match 'page[1]?' --base 60m --over 5m"));
    }
}
