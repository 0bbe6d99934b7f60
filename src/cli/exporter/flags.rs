//! redis_exporter's flags and variables, parsed with the rules of Go's `flag` package. No error quotes a value.

use std::collections::BTreeMap;

use Support::{Ignored, Only, Supported};

const VARIABLE_PREFIX: &str = "REDIS_EXPORTER_";

#[derive(Clone, Copy, PartialEq)]
enum Support {
    Supported,
    /// Accepted with any value, since it only tunes the exporter's implementation or enables what is always on.
    Ignored,
    /// Accepted only with its default value.
    Only,
}

/// The name, the variable and the default. A variable that starts with `_` follows `REDIS_EXPORTER`, and an empty one
/// is derived from the name. A flag is boolean if its default is.
type Flag = (&'static str, &'static str, &'static str, Support);

const FLAGS: &[Flag] = &[
    ("redis.addr", "REDIS_ADDR", "redis://localhost:6379", Supported),
    ("redis.user", "REDIS_USER", "", Supported),
    ("redis.password", "REDIS_PASSWORD", "", Supported),
    ("redis.password-file", "REDIS_PASSWORD_FILE", "", Supported),
    ("web.listen-address", "", ":9121", Supported),
    ("web.telemetry-path", "", "/metrics", Supported),
    ("check-keys", "", "", Supported),
    ("check-single-keys", "", "", Supported),
    ("check-streams", "", "", Supported),
    ("check-single-streams", "", "", Supported),
    ("count-keys", "", "", Supported),
    ("disable-exporting-key-values", "", "false", Supported),
    ("streams-exclude-consumer-metrics", "", "false", Supported),
    ("config-command", "", "CONFIG", Supported),
    ("tls-ca-cert-file", "", "", Supported),
    ("tls-client-cert-file", "", "", Supported),
    ("tls-client-key-file", "", "", Supported),
    ("skip-tls-verification", "", "false", Supported),
    ("tls-server-cert-file", "", "", Supported),
    ("tls-server-key-file", "", "", Supported),
    ("tls-server-ca-cert-file", "", "", Supported),
    ("tls-server-min-version", "", "TLS1.2", Supported),
    ("log-format", "", "txt", Supported),
    ("log-level", "", "INFO", Supported),
    ("cachewarden.capture", "", "false", Supported),
    ("cachewarden.key-sample", "", "true", Supported),
    ("check-keys-batch-size", "", "1000", Ignored),
    ("connection-timeout", "", "15s", Ignored),
    ("debug", "", "false", Ignored),
    ("include-system-metrics", "_INCL_SYSTEM_METRICS", "false", Ignored),
    ("is-cluster", "", "false", Ignored),
    ("max-distinct-key-groups", "", "100", Ignored),
    ("ping-on-connect", "", "false", Ignored),
    ("redact-config-metrics", "", "true", Ignored),
    ("redis-only-metrics", "", "false", Ignored),
    ("append-instance-role-label", "", "false", Only),
    ("basic-auth-password", "", "", Only),
    ("basic-auth-username", "", "", Only),
    ("check-key-groups", "", "", Only),
    ("exclude-latency-histogram-metrics", "", "false", Only),
    ("export-client-list", "", "false", Only),
    ("export-client-port", "", "false", Only),
    ("include-config-metrics", "_INCL_CONFIG_METRICS", "false", Only),
    ("include-metrics-for-empty-databases", "_INCL_METRICS_FOR_EMPTY_DATABASES", "true", Only),
    ("include-modules-metrics", "_INCL_MODULES_METRICS", "false", Only),
    ("is-tile38", "", "false", Only),
    ("namespace", "", "redis", Only),
    ("script", "", "", Only),
    ("set-client-name", "", "true", Only),
    ("skip-checkkeys-for-role-master", "", "false", Only),
];

fn format_variable_name(&(name, variable, ..): &Flag) -> String {
    match variable.strip_prefix('_') {
        Some(suffix) => format!("{VARIABLE_PREFIX}{suffix}"),
        None if variable.is_empty() => format!("{VARIABLE_PREFIX}{}", name.to_uppercase().replace(['-', '.'], "_")),
        None => variable.to_owned(),
    }
}

fn is_boolean(&(_, _, default, _): &Flag) -> bool {
    matches!(default, "true" | "false")
}

pub enum Invocation {
    Help,
    Version,
    Run(FlagValues),
}

/// The value of every flag. A boolean is `true` or `false`.
pub struct FlagValues(BTreeMap<&'static str, String>);

impl FlagValues {
    pub fn get_text(&self, name: &str) -> &str {
        &self.0[name]
    }

    pub fn get_nonempty(&self, name: &str) -> Option<&str> {
        Some(self.get_text(name)).filter(|value| !value.is_empty())
    }

    pub fn is_enabled(&self, name: &str) -> bool {
        self.get_text(name) == "true"
    }
}

/// `arguments` exclude the program name, and take precedence over `variables`.
pub fn parse_invocation(arguments: &[String], variables: &BTreeMap<String, String>) -> Result<Invocation, String> {
    let (mut flag_values, mut remaining) = (BTreeMap::new(), arguments.iter().enumerate());
    while let Some((index, argument)) = remaining.next() {
        if argument == "--" && index + 1 == arguments.len() {
            break;
        }
        // Go ignores everything from the first positional argument on, which would hide the flags that follow it.
        let Some(text) = argument.strip_prefix("--").or(argument.strip_prefix('-')).filter(|text| !text.is_empty())
        else {
            return Err(format!("argument {} is not a flag; write a boolean flag's value as --name=false", index + 1));
        };
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let flag = match (name, FLAGS.iter().find(|flag| flag.0 == name)) {
            ("h" | "help", _) => return Ok(Invocation::Help),
            ("version", _) => return Ok(Invocation::Version),
            (_, flag) => flag.ok_or_else(|| format_unsupported_error(&format!("--{name}")))?,
        };
        let value = value.or(is_boolean(flag).then_some("true")).or_else(|| Some(remaining.next()?.1.as_str()));
        flag_values.insert(flag.0, value.ok_or_else(|| format!("--{name} requires a value"))?);
    }
    let variable_names: Vec<String> = FLAGS.iter().map(format_variable_name).collect();
    let is_unknown = |(name, value): &(&String, &String)| {
        name.starts_with(VARIABLE_PREFIX) && !variable_names.contains(name) && !is_service_link(name, value)
    };
    if let Some((name, _)) = variables.iter().find(is_unknown) {
        return Err(format_unsupported_error(name));
    }
    let values = FLAGS.iter().zip(variable_names).map(|(flag @ &(name, _, default, _), variable)| {
        // As in the exporter, an empty variable leaves a boolean at its default.
        let variable_value = variables.get(&variable).filter(|value| !(value.is_empty() && is_boolean(flag)));
        let value = match flag_values.get(name) {
            Some(value) => validate_value(flag, value, &format!("--{name}")),
            None => validate_value(flag, variable_value.map_or(default, String::as_str), &variable),
        };
        Ok((name, value?))
    });
    Ok(Invocation::Run(FlagValues(values.collect::<Result<_, String>>()?)))
}

/// `source` is the flag or variable that set `value`.
fn validate_value(flag @ &(_, _, default, support): &Flag, value: &str, source: &str) -> Result<String, String> {
    let value = match value {
        _ if !is_boolean(flag) => value,
        "1" | "t" | "T" | "true" | "True" | "TRUE" => "true",
        "0" | "f" | "F" | "false" | "False" | "FALSE" => "false",
        _ => return Err(format!("{source}: expected true or false")),
    };
    (support != Only || value == default).then(|| value.to_owned()).ok_or_else(|| format_unsupported_error(source))
}

fn format_unsupported_error(source: &str) -> String {
    format!("{source} is not supported by cachewarden's redis_exporter; --help lists what is")
}

/// Kubernetes sets these variables in every pod of a namespace that has a Service named `redis-exporter*`.
fn is_service_link(name: &str, value: &str) -> bool {
    let has_port_number = name.split("_PORT_").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    has_port_number
        || name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.ends_with("_PORT") && value.contains("://"))
}

pub fn format_help() -> String {
    let mut help = "cachewarden, as a replacement for redis_exporter. A flag overrides its variable.\n".to_owned();
    for (heading, support) in [("Flags", Supported), ("Accepted, without effect", Ignored)] {
        help += &format!("\n{heading}:\n");
        for flag @ (name, _, default, _) in FLAGS.iter().filter(|flag| flag.3 == support) {
            help += format!("  --{name:<33} {:<48} {default}", format_variable_name(flag)).trim_end();
            help.push('\n');
        }
    }
    help
}
