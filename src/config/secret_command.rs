//! A secret that a command prints. Errors name the program, but never its arguments or its output.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use secrecy::{ExposeSecret, SecretString};

use super::values::{MAX_SECRET_BYTES, trim_secret};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub struct SecretCommand {
    pub(super) program: String,
    pub(super) arguments: Vec<String>,
    /// The directory of the settings file.
    pub(super) working_directory: PathBuf,
    pub(super) timeout: Duration,
    /// Applies only to a Redis password.
    pub refresh_interval: Duration,
    /// Shared by all clones.
    pub(super) cached_output: Arc<OnceLock<SecretString>>,
}

impl SecretCommand {
    /// Equal for commands with equal settings.
    pub fn format_source_id(&self) -> String {
        format!("{:?}", (&self.program, &self.arguments, &self.working_directory, self.timeout, self.refresh_interval))
    }

    /// Runs the command once per load of the settings.
    pub(super) fn get_cached_output(&self) -> Result<SecretString, String> {
        match self.cached_output.get() {
            Some(output) => Ok(output.clone()),
            None => self.run_command().map(|output| self.cached_output.get_or_init(|| output).clone()),
        }
    }

    /// Blocks for at most `timeout`. On a failure, kills the command's process group.
    pub fn run_command(&self) -> Result<SecretString, String> {
        // `program` may be a whole command line by mistake.
        let name = self.program.split_whitespace().next().unwrap_or_default();
        let mut child = self.spawn_child().map_err(|error| format!("cannot run the command `{name}`: {error}"))?;
        self.read_output(&mut child).map_err(|error| {
            let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
            let _ = child.kill().and_then(|()| child.wait());
            format!("the command `{name}` {error}")
        })
    }

    fn spawn_child(&self) -> std::io::Result<Child> {
        let directory = std::path::absolute(self.working_directory.join("."))?;
        let program = if self.program.contains('/') { directory.join(&self.program) } else { (&self.program).into() };
        let mut command = Command::new(program);
        command.args(&self.arguments).current_dir(directory).process_group(0);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()
    }

    fn read_output(&self, child: &mut Child) -> Result<SecretString, String> {
        let deadline = Instant::now() + self.timeout;
        let timeout_error = || format!("timed out after {}", humantime::format_duration(self.timeout));
        let to_error = |error: std::io::Error| format!("failed: {error}");
        let (stdout, (sender, receiver)) = (child.stdout.take().expect("stdout is piped"), mpsc::channel());
        let read_stdout = move || {
            let mut bytes = Vec::new();
            let _ = sender.send(stdout.take(MAX_SECRET_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes));
        };
        std::thread::Builder::new().name("secret command".into()).spawn(read_stdout).map_err(to_error)?;
        let bytes = receiver.recv_timeout(self.timeout).map_err(|_| timeout_error())?.map_err(to_error)?;
        if bytes.len() as u64 > MAX_SECRET_BYTES {
            return Err(format!("printed more than {MAX_SECRET_BYTES} bytes"));
        }
        loop {
            match child.try_wait().map_err(to_error)? {
                Some(status) if status.success() => break,
                Some(status) => return Err(format!("failed with {status}")),
                None if Instant::now() >= deadline => return Err(timeout_error()),
                None => std::thread::sleep(EXIT_POLL_INTERVAL),
            }
        }
        match trim_secret(str::from_utf8(&bytes).map_err(|_| "printed invalid UTF-8")?) {
            "" => Err("printed nothing".into()),
            secret => Ok(secret.into()),
        }
    }
}

/// Compares the cached outputs too, so that a reload applies a rotated secret.
impl PartialEq for SecretCommand {
    fn eq(&self, other: &Self) -> bool {
        let [output, other_output] =
            [self, other].map(|command| command.cached_output.get().map(ExposeSecret::expose_secret));
        self.format_source_id() == other.format_source_id() && output == other_output
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Secret;

    fn parse_secret(script: &str, timeout: &str) -> Secret {
        let table: toml::Table =
            format!("command = {:?}\ntimeout = {timeout:?}", ["sh", "-c", script]).parse().unwrap();
        toml::Value::Table(table).try_into().unwrap()
    }

    #[test]
    fn output_is_trimmed_and_cached() {
        let secret = parse_secret(r"printf '\357\273\277pid %s\r\n' $$", "1m");
        let [first, second] = [(); 2].map(|()| secret.clone().read_value().unwrap().expose_secret().to_owned());
        assert!(first.strip_prefix("pid ").unwrap().parse::<u32>().is_ok() && first == second, "{first} {second}");
    }

    #[test]
    fn errors_contain_no_argument_or_output() {
        for (script, timeout, expected) in [
            ("echo hunter2; echo hunter2 >&2; exit 3", "1m", "failed with exit status: 3"),
            ("yes hunter2", "1m", "printed more than 65536 bytes"),
            ("echo hunter2; sleep 600", "50ms", "timed out after 50ms"),
            ("echo hunter2; exec >&-; sleep 600", "50ms", "timed out after 50ms"),
            (r"printf '\377'", "1m", "printed invalid UTF-8"),
            ("echo", "1m", "printed nothing"),
        ] {
            let error = parse_secret(script, timeout).read_value().unwrap_err();
            assert_eq!(error, format!("the command `sh` {expected}"));
        }
    }
}
