//! Builds AUTH, classifies its errors, and repeats it on an open connection when a renewable secret changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cachewarden_credentials::{Lease, SecretCache};
use cachewarden_model::connection::Endpoint;
use cachewarden_model::{Fault, FaultCause};
use redis::{Cmd, ServerError, Value};
use secrecy::{ExposeSecret, SecretString};

use crate::classify_server_error;

/// How often a connection checks whether an overdue refresh has completed.
const REFRESH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
/// With the engine's 15 s of recovery, the incident resolves within 45 s of the fix.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(20);
const MAX_ERROR_CODE_BYTES: usize = 32;

pub(crate) fn build_auth_command(user: Option<&str>, password: Option<&SecretString>) -> Option<Cmd> {
    // Servers before version 6 accept no user name, and `default` is implied.
    let user = user.filter(|user| *user != "default");
    (user.is_some() || password.is_some()).then(|| {
        let mut command = redis::cmd("AUTH");
        command.arg(user).arg(password.map_or("", ExposeSecret::expose_secret));
        command
    })
}

/// `user` overrides the user name that `lease` implies.
pub(crate) fn build_lease_command(user: Option<&str>, lease: &Lease) -> Option<Cmd> {
    build_auth_command(user.or(lease.secret.user.as_deref()), Some(&lease.secret.value))
}

/// The fault never includes the message of `error`, which may echo the password.
pub(crate) fn classify_auth_error(error: &ServerError) -> Fault {
    let message = format!("{} {}", error.code(), error.details().unwrap_or_default()).to_lowercase();
    let contains_any = |fragments: &[&str]| fragments.iter().any(|fragment| message.contains(fragment));
    let detail = match classify_server_error(error) {
        Some(fault) => return fault,
        None if contains_any(&["unknown command"]) => "the server does not support AUTH",
        None if contains_any(&["wrong number of arguments"]) => "servers before version 6 accept no user name",
        None if contains_any(&["without any password", "no password is set"]) => "the server has no password set",
        None if contains_any(&["invalid password", "invalid username", "wrong password", "wrongpass"]) => "",
        None => {
            let is_code = error.code().len() <= MAX_ERROR_CODE_BYTES
                && error.code().bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
            let code = if is_code { error.code() } else { "an error" };
            return Fault::new(FaultCause::AuthUnavailable, format!("AUTH returned {code}"));
        }
    };
    Fault::new(FaultCause::WrongPassword, detail)
}

/// The delay after `failure_count` consecutive AUTH errors, with jitter.
pub(crate) fn compute_retry_delay(failure_count: u32) -> Duration {
    let delay = MIN_RETRY_DELAY.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1)));
    delay.min(MAX_RETRY_DELAY).mul_f64(1.0 - 0.2 * fastrand::f64())
}

/// The renewal state of one connection. It never waits for a fetch.
pub struct AuthRenewal {
    cache: Arc<SecretCache>,
    endpoint: Endpoint,
    user: Option<String>,
    /// The latest lease whose value the server has accepted.
    lease: Arc<Lease>,
    next_check_at: Instant,
    failure_count: u32,
}

impl AuthRenewal {
    pub(crate) fn new(cache: Arc<SecretCache>, endpoint: Endpoint, user: Option<String>, lease: Arc<Lease>) -> Self {
        Self { cache, endpoint, user, next_check_at: lease.sample_renewal_time(), lease, failure_count: 0 }
    }

    /// Returns the encoded AUTH that must precede the next request, and the lease to pass to `record_reply`.
    pub(crate) fn get_due_request(&mut self) -> Option<(Vec<u8>, Arc<Lease>)> {
        let now = Instant::now();
        if now < self.next_check_at {
            return None;
        }
        self.next_check_at = now + REFRESH_CHECK_INTERVAL;
        let lease = self.cache.try_get_lease().filter(|lease| !Arc::ptr_eq(lease, &self.lease))?;
        if lease.has_same_value(&self.lease) {
            self.accept_lease(lease);
            return None;
        }
        Some((build_lease_command(self.user.as_deref(), &lease)?.get_packed_command(), lease))
    }

    /// After an error the connection keeps its previous authentication, so it stays in use.
    pub(crate) fn record_reply(&mut self, lease: Arc<Lease>, reply: &Value) {
        let Value::ServerError(error) = reply else { return self.accept_lease(lease) };
        let fault = classify_auth_error(error);
        if fault.cause == FaultCause::WrongPassword {
            self.cache.record_rejection(&lease);
        }
        if self.failure_count == 0 {
            tracing::warn!("AUTH with a renewed secret failed and will be retried: {} {fault}", self.endpoint);
        }
        self.failure_count = self.failure_count.saturating_add(1);
        self.next_check_at = Instant::now() + compute_retry_delay(self.failure_count);
    }

    fn accept_lease(&mut self, lease: Arc<Lease>) {
        (self.next_check_at, self.failure_count) = (lease.sample_renewal_time(), 0);
        self.lease = lease;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_rejection_is_a_wrong_password() {
        use FaultCause::{AuthUnavailable, Loading, WrongPassword};
        for (line, cause, detail) in [
            ("WRONGPASS invalid username-password pair or user is disabled.", WrongPassword, ""),
            ("ERR invalid password", WrongPassword, ""),
            ("ERR unknown command 'AUTH', with args: 'hunter2'", WrongPassword, "the server does not support AUTH"),
            ("LOADING Redis is loading the dataset in memory", Loading, ""),
            ("ERR_IAM_EXHAUSTED quota exceeded", AuthUnavailable, "AUTH returned ERR_IAM_EXHAUSTED"),
            ("ERR cannot verify hunter2", AuthUnavailable, "AUTH returned ERR"),
            ("hunter2 cannot be verified", AuthUnavailable, "AUTH returned an error"),
        ] {
            let reply = redis::parse_redis_value(format!("-{line}\r\n").as_bytes());
            let Ok(Value::ServerError(error)) = reply else { panic!("expected an error reply for {line}") };
            assert_eq!(classify_auth_error(&error), Fault::new(cause, detail), "{line}");
        }
    }
}
