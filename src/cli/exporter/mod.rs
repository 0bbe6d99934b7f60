//! The command line of the binary under the name `redis_exporter`.

pub mod flags;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use tracing::level_filters::LevelFilter;

use super::logging::LogFormat;
use crate::config::{
    Address, Evidence, ExporterSettings, FilePath, KeyChecks, KeySelector, ListenAddress, Login, Secret, SettingsError,
    TlsFiles, Web,
};
use crate::http::exporter::validate_metrics_path;
use flags::{FlagValues, Invocation};

const PROGRAM_NAME: &str = "redis_exporter";

pub fn is_invoked_as_exporter() -> bool {
    std::env::args_os().next().is_some_and(|path| Path::new(&path).file_name().is_some_and(|name| name == PROGRAM_NAME))
}

pub fn main() -> ExitCode {
    let to_text = |text: OsString| text.to_string_lossy().into_owned();
    let arguments: Vec<String> = std::env::args_os().skip(1).map(to_text).collect();
    let variables: BTreeMap<_, _> = std::env::vars_os().map(|(name, value)| (to_text(name), to_text(value))).collect();
    let invocation = flags::parse_invocation(&arguments, &variables);
    let log_options = match &invocation {
        Ok(Invocation::Run(values)) => parse_log_options(values).ok(),
        _ => None,
    };
    let (log_format, max_level) = log_options.unwrap_or((LogFormat::Text, LevelFilter::INFO));
    super::run_to_completion(log_format, max_level, async {
        let version = env!("CARGO_PKG_VERSION");
        match invocation.map_err(SettingsError)? {
            Invocation::Help => Ok(write!(std::io::stdout(), "{}", flags::format_help())?),
            Invocation::Version => Ok(writeln!(std::io::stdout(), "{PROGRAM_NAME} (cachewarden {version})")?),
            Invocation::Run(values) => {
                crate::daemon::run_exporter(create_settings(&values).map_err(SettingsError)?).await
            }
        }
    })
}

fn parse_log_options(values: &FlagValues) -> Result<(LogFormat, LevelFilter), String> {
    let max_level = match &*values.get_text("log-level").to_lowercase() {
        "" | "trace" | "debug" | "info" => LevelFilter::INFO,
        "warn" | "warning" => LevelFilter::WARN,
        "error" | "fatal" | "panic" => LevelFilter::ERROR,
        _ => return Err("log-level: expected DEBUG, INFO, WARN or ERROR".into()),
    };
    // The exporter treats every other format as text.
    Ok((if values.get_text("log-format") == "json" { LogFormat::Json } else { LogFormat::Text }, max_level))
}

pub fn create_settings(values: &FlagValues) -> Result<ExporterSettings, String> {
    parse_log_options(values)?;
    let get_path = |name| values.get_nonempty(name).map(|path| FilePath::from(PathBuf::from(path)));
    let get_identity = |cert_flag, key_flag| match (get_path(cert_flag), get_path(key_flag)) {
        (cert, key) if cert.is_some() == key.is_some() => Ok(cert.zip(key)),
        _ => Err(format!("expected {cert_flag} and {key_flag} together")),
    };
    let web = Web {
        identity: get_identity("tls-server-cert-file", "tls-server-key-file")?.map(Into::into),
        client_ca: get_path("tls-server-ca-cert-file"),
        is_tls13_required: match values.get_text("tls-server-min-version") {
            "TLS1.0" | "TLS1.1" | "TLS1.2" => false,
            "TLS1.3" => true,
            _ => return Err("tls-server-min-version: expected TLS1.2 or TLS1.3".into()),
        },
    };
    if web.client_ca.is_some() && web.identity.is_none() {
        return Err("tls-server-ca-cert-file requires tls-server-cert-file and tls-server-key-file".into());
    }
    let metrics_path = values.get_nonempty("web.telemetry-path").unwrap_or("/metrics");
    validate_metrics_path(metrics_path).map_err(|error| format!("web.telemetry-path: {error}"))?;
    let listen = values.get_text("web.listen-address").parse::<ListenAddress>();
    Ok(ExporterSettings {
        address: parse_address(values.get_text("redis.addr")).map_err(|error| format!("redis.addr: {error}"))?,
        login: Login {
            user: values.get_nonempty("redis.user").map(Into::into),
            password: values.get_nonempty("redis.password").map(Secret::from),
        },
        password_file: values.get_nonempty("redis.password-file").map(Into::into),
        tls: TlsFiles {
            ca: get_path("tls-ca-cert-file"),
            identity: get_identity("tls-client-cert-file", "tls-client-key-file")?,
            skip_verification: values.is_enabled("skip-tls-verification"),
            ..TlsFiles::default()
        },
        listen: listen.map_err(|error| format!("web.listen-address: {error}"))?.0,
        metrics_path: metrics_path.to_owned(),
        web,
        evidence: Evidence {
            capture: values.is_enabled("cachewarden.capture"),
            key_sample: values.is_enabled("cachewarden.key-sample"),
            config_get: match &*values.get_text("config-command").to_uppercase() {
                "" | "CONFIG" => true,
                "-" => false,
                _ => return Err("config-command: a renamed command is not supported; expected CONFIG or -".into()),
            },
            ..Evidence::default()
        },
        key_checks: Arc::new(create_key_checks(values)?),
    })
}

fn parse_address(text: &str) -> Result<Address, String> {
    if text.trim().is_empty() {
        return Err(
            "an empty address, for scraping any target, is not supported; list the targets in the settings of \
                    `cachewarden run`"
                .into(),
        );
    }
    // Go dials localhost for an empty host.
    let text = text.strip_prefix("tcp://").unwrap_or(text);
    match text.strip_prefix(':').filter(|port| port.parse::<u16>().is_ok()) {
        Some(port) => format!("localhost:{port}").parse(),
        None => text.parse(),
    }
}

fn create_key_checks(values: &FlagValues) -> Result<KeyChecks, String> {
    let parse_list =
        |name| KeySelector::parse_exporter_list(values.get_text(name)).map_err(|error| format!("{name}: {error}"));
    let checks = KeyChecks {
        keys: parse_list("check-keys")?,
        single_keys: parse_list("check-single-keys")?,
        streams: parse_list("check-streams")?,
        single_streams: parse_list("check-single-streams")?,
        count_keys: parse_list("count-keys")?,
        values: !values.is_enabled("disable-exporting-key-values"),
        consumers: !values.is_enabled("streams-exclude-consumer-metrics"),
        ..KeyChecks::default()
    };
    checks.validate_limits().map_err(|error| format!("check-keys and the related flags: {error}"))?;
    Ok(checks)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `arguments` and the `NAME=value` pairs of `variables` are separated by spaces.
    fn parse_settings(arguments: &str, variables: &str) -> Result<ExporterSettings, String> {
        let arguments: Vec<String> = arguments.split_whitespace().map(Into::into).collect();
        let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
        match flags::parse_invocation(
            &arguments,
            &variables.map(|(name, value)| (name.into(), value.into())).collect(),
        )? {
            Invocation::Run(values) => create_settings(&values),
            _ => Err("help or version".into()),
        }
    }

    #[test]
    fn defaults_are_the_exporters() {
        let settings = parse_settings("", "REDIS_ALIAS=a REDIS_PORT=7000 REDIS_EXPORTER_DEBUG=").unwrap();
        assert_eq!(settings.address.endpoint.to_string(), "localhost:6379");
        assert_eq!((&*settings.listen.to_string(), &*settings.metrics_path), ("0.0.0.0:9121", "/metrics"));
        assert!(
            settings.key_checks.is_empty() && settings.tls == TlsFiles::default() && settings.web == Web::default()
        );
    }

    #[test]
    fn captures_are_opt_in() {
        let sources = [("", ""), ("--cachewarden.capture", ""), ("", "REDIS_EXPORTER_CACHEWARDEN_CAPTURE=true")];
        let settings = sources.map(|(arguments, variables)| parse_settings(arguments, variables).unwrap());
        assert_eq!(settings.map(|settings| settings.evidence.capture), [false, true, true]);
    }

    #[test]
    fn each_go_syntax_overrides_the_variable() {
        for arguments in
            ["-redis.addr b", "--redis.addr b", "-redis.addr=b --", "--redis.addr=a -debug --redis.addr=tcp://b"]
        {
            let settings = parse_settings(arguments, "REDIS_ADDR=a").unwrap();
            assert_eq!(settings.address.endpoint.to_string(), "b:6379", "{arguments}");
        }
        for (arguments, expected) in
            [("", true), ("-skip-tls-verification=0", false), ("--skip-tls-verification", true)]
        {
            let settings = parse_settings(arguments, "REDIS_EXPORTER_SKIP_TLS_VERIFICATION=T").unwrap();
            assert_eq!(settings.tls.skip_verification, expected, "{arguments}");
        }
        assert!(!parse_settings("-config-command -", "").unwrap().evidence.config_get);
    }

    #[test]
    fn unsupported_or_invalid_input_is_rejected_by_name() {
        for (arguments, variables, expected) in [
            ("--script=hunter.lua", "", "--script is not supported"),
            ("-redis.pasword=hunter", "", "--redis.pasword is not supported"),
            ("--export-client-list", "", "--export-client-list is not supported"),
            ("", "REDIS_EXPORTER_INCL_CONFIG_METRICS=true", "REDIS_EXPORTER_INCL_CONFIG_METRICS is not supported"),
            ("", "REDIS_EXPORTER_UNKNOWN=hunter", "REDIS_EXPORTER_UNKNOWN is not supported"),
            ("", "REDIS_EXPORTER_DEBUG=hunter", "REDIS_EXPORTER_DEBUG: expected true or false"),
            ("--debug hunter", "", "argument 2 is not a flag"),
            ("--redis.addr", "", "--redis.addr requires a value"),
            ("", "REDIS_ADDR=", "redis.addr: an empty address"),
            ("--config-command=hunter", "", "config-command: "),
            ("--tls-client-key-file=a", "", "expected tls-client-cert-file and tls-client-key-file"),
            ("--tls-server-ca-cert-file=a", "", "tls-server-ca-cert-file requires"),
            ("--web.telemetry-path=/health", "", "web.telemetry-path: "),
            ("--check-keys=hunter=a", "", "check-keys: item 1"),
        ] {
            let error = parse_settings(arguments, variables).unwrap_err();
            assert!(error.starts_with(expected) && !error.contains("hunter"), "{error}");
        }
    }

    #[test]
    fn default_values_and_service_links_are_accepted() {
        let variables = "REDIS_EXPORTER_SCRIPT= REDIS_EXPORTER_SERVICE_HOST=10.0.0.1 REDIS_EXPORTER_SERVICE_PORT_HTTP=9121 \
                         REDIS_EXPORTER_PORT=tcp://10.0.0.1:9121 REDIS_EXPORTER_SHOP_PORT_9121_TCP_PROTO=tcp";
        parse_settings("--namespace=redis --is-tile38=false --include-system-metrics", variables).unwrap();
    }

    #[test]
    fn user_is_not_sent_without_a_password_and_tls_flags_require_a_tls_url() {
        let cache = parse_settings("--skip-tls-verification", "REDIS_USER=app").unwrap().load_cache().unwrap();
        assert_eq!((&cache.nodes[0].login, &cache.nodes[0].tls), (&Login::default(), &TlsFiles::default()));
    }

    proptest! {
        #![proptest_config(cachewarden_model::testing::create_seeded_config())]

        #[test]
        fn any_password_is_parsed_unchanged(password in r"[^\s]{1,20}", separator in "[ =]") {
            let settings = parse_settings(&format!("--redis.password{separator}{password} -debug"), "").unwrap();
            prop_assert_eq!(settings.login.password, Some(password.as_str().into()));
        }
    }
}
