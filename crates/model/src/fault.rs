//! The reasons why a node cannot be polled.

use serde::{Deserialize, Serialize};

/// The reason why a poll returned no sample.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}{}", if detail.is_empty() { String::new() } else { format!(" ({detail})") })]
pub struct Fault {
    pub cause: FaultCause,
    /// The error message from the server or the OS. Never contains a secret.
    pub detail: String,
    /// The node may be in a rolling restart while another serves in its role, so the outage is not diagnosed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_expected: bool,
}

const PROXY_DETAIL_PREFIX: &str = "a proxy without INFO";

impl Fault {
    pub const PROXY_ADVICE: &str = "Monitor the Redis servers behind the proxy, by their own addresses. If this is Redis itself, remove the `rename-command` that hides INFO.";

    /// The fault of an endpoint that answers PING but not INFO. `behavior` is a verb phrase whose object is INFO.
    pub fn from_proxy_without_info(behavior: &str) -> Self {
        Self::new(FaultCause::Protocol, format!("{PROXY_DETAIL_PREFIX}: it answers PING, but {behavior} INFO"))
    }

    pub fn is_proxy_without_info(&self) -> bool {
        self.cause == FaultCause::Protocol && self.detail.starts_with(PROXY_DETAIL_PREFIX)
    }

    pub fn new(cause: FaultCause, detail: impl ToString) -> Self {
        Self { cause, detail: super::text::sanitize_line(&detail.to_string(), 200), is_expected: false }
    }
}

/// Each message is the predicate of a sentence whose subject is the node's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum FaultCause {
    #[error("has a name that does not resolve")]
    Dns,
    #[error("refuses connections")]
    Refused,
    #[error("cannot be reached")]
    Unreachable,
    #[error("closes the connection without an answer")]
    Closed,
    #[error("takes requests but does not answer")]
    #[serde(rename = "Silent")]
    Unresponsive,
    #[error("is busy running a script")]
    Busy,
    #[error("is loading its data")]
    Loading,
    #[error("fails the TLS handshake")]
    Tls,
    #[error("expects TLS, but its URL asks for none")]
    TlsExpected,
    #[error("does not speak TLS, but its URL asks for it")]
    TlsNotOffered,
    #[error("wants a password, and none is set")]
    PasswordMissing,
    #[error("rejects the user name or password")]
    WrongPassword,
    #[error("gives this user no permission to run INFO")]
    NoPermission,
    #[error("has reached maxclients and rejects new connections")]
    MaxClients,
    #[error("cannot be connected to, because a secret or certificate is unreadable")]
    Credentials,
    #[error("does not answer as Redis does")]
    Protocol,
    #[error("cannot verify credentials at present")]
    AuthUnavailable,
    #[error("cannot be monitored, because its password or token source fails")]
    SecretSource,
    #[error("is not monitored until its password or token source responds")]
    SecretPending,
}
