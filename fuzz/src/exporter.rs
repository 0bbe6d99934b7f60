//! redis_exporter's flags, variables, password file and key selectors.

use std::collections::BTreeMap;

use cachewarden::cli::exporter::create_settings;
use cachewarden::cli::exporter::flags::{Invocation, parse_invocation};
use cachewarden::config::{ExporterSettings, KeySelector};
use secrecy::ExposeSecret;

use crate::assert_short_line;

const PASSWORD: &str = "f3a9c1d07be2";

/// Returns `None` for `--help` and `--version`.
fn parse_settings(arguments: &[String], variables: &[(&str, &str)]) -> Result<Option<ExporterSettings>, String> {
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    match parse_invocation(arguments, &variables)? {
        Invocation::Run(values) => create_settings(&values).map(Some),
        Invocation::Help | Invocation::Version => Ok(None),
    }
}

/// `result` is from `input` and a password flag or variable with the value `PASSWORD`.
fn assert_valid_result(input: &str, result: Result<Option<ExporterSettings>, String>) {
    match result {
        Err(error) => assert!(!error.is_empty() && (!error.contains(PASSWORD) || input.contains(PASSWORD)), "{error}"),
        Ok(Some(settings)) => {
            assert!(settings.metrics_path.starts_with('/') && settings.key_checks.validate_limits().is_ok());
            assert!(settings.web.client_ca.is_none() || settings.web.identity.is_some());
        }
        Ok(None) => {}
    }
}

/// Each line is an argument. No error quotes the password, and a value is the same in each syntax.
pub fn check_flags(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let arguments: Vec<String> =
        ["--redis.password", PASSWORD].into_iter().chain(text.lines()).map(Into::into).collect();
    assert_valid_result(&text, parse_settings(&arguments, &[]));
    for arguments in [vec![format!("--redis.user={text}")], vec!["-redis.user".into(), text.to_string()]] {
        let settings = parse_settings(&arguments, &[("REDIS_USER", "overridden")]).unwrap().unwrap();
        assert_eq!(settings.login.user.as_deref().unwrap_or_default(), text);
    }
}

/// Each line is `NAME=value`. No error quotes the password, and a flag overrides any variable.
pub fn check_variables(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let variables: Vec<_> =
        text.lines().filter_map(|line| line.split_once('=')).chain([("REDIS_PASSWORD", PASSWORD)]).collect();
    let result = parse_settings(&[], &variables);
    if result.is_ok() {
        let settings = parse_settings(&["--redis.addr=cache:7000".into()], &variables).unwrap().unwrap();
        assert_eq!(settings.address.endpoint.to_string(), "cache:7000");
        assert!(settings.login.password == Some(PASSWORD.into()));
    }
    assert_valid_result(&text, result);
}

/// A password comes only from an entry of the file, an error quotes no content, and any password survives a round trip.
pub fn check_password_file(input: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let variables = [("REDIS_ADDR", "redis://cache:6379"), ("REDIS_USER", "app"), ("REDIS_PASSWORD_FILE", path)];
    let settings = parse_settings(&[], &variables).unwrap().unwrap();
    let load_password = |content: &[u8]| {
        std::fs::write(path, content).unwrap();
        let cache = settings.load_cache().map_err(|error| error.0.replace(path, ""))?;
        let password = cache.nodes[0].login.password.as_ref();
        Ok::<_, String>(password.map(|password| password.read_value().unwrap().expose_secret().to_owned()))
    };
    let text = String::from_utf8_lossy(input);
    match (load_password(input), serde_json::from_slice::<BTreeMap<String, String>>(input)) {
        (Ok(Some(password)), Ok(entries)) => assert!(entries.values().any(|value| *value == password)),
        (Err(error), entries) => {
            assert!(entries.is_err() && !error.contains('"'), "{error}");
            assert_short_line(&error, 200);
        }
        (Ok(_), _) => {}
    }
    let entries = serde_json::json!({
        "redis://app@cache:6379": text, "redis://admin@cache:6379": PASSWORD, "redis://app@cache:6380": PASSWORD,
    });
    let expected = (!text.is_empty()).then(|| text.to_string());
    assert_eq!(load_password(format!("\u{feff}{entries}\r\n").as_bytes()), Ok(expected));
}

/// A list of selectors survives a round trip, and a selector in the settings keeps its name literal.
pub fn check_key_selectors(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let format_selector = |selector: &KeySelector| {
        selector.name.iter().fold(format!("db{}=", selector.db), |item, byte| item + &format!("%{byte:02x}"))
    };
    match KeySelector::parse_exporter_list(&text) {
        Err(error) => assert_short_line(&error, 100),
        Ok(selectors) => {
            assert!(selectors.iter().all(|selector| !selector.name.is_empty()));
            let list = Vec::from_iter(selectors.iter().map(format_selector)).join(",");
            assert_eq!(KeySelector::parse_exporter_list(&list), Ok(selectors));
        }
    }
    let expected = (!text.is_empty()).then(|| KeySelector { db: 3, name: text.as_bytes().to_vec() });
    assert_eq!(KeySelector::try_from(format!("db3={text}")).ok(), expected);
    if let Ok(selector) = KeySelector::try_from(text.to_string()) {
        assert!(text.as_bytes().ends_with(&selector.name));
        assert_eq!(selector.is_pattern(), text.contains(['*', '?', '[']));
    }
}
