//! The parts of a pod that the tests reproduce: a container's process, a mounted volume, and a network namespace.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Process, allocate_port, create_command, fetch_url, find_metric, wait_until};

/// A process with its own log, which serves HTTP at `url`.
pub struct Container {
    pub process: Process,
    pub url: String,
    log_directory: TempDir,
}

impl Container {
    pub fn start(command: &mut Command, port: u16) -> Self {
        let log_directory = TempDir::new().unwrap();
        let process = Process::spawn(command, &log_directory.path().join("log"));
        Self { process, url: format!("http://127.0.0.1:{port}"), log_directory }
    }

    /// Starts `command`, which is either exporter, for the server at `redis_url`.
    pub fn start_exporter(command: &mut Command, redis_url: &str) -> Self {
        let port = allocate_port();
        Self::start(command.args(["-redis.addr", redis_url, "-web.listen-address", &format!("127.0.0.1:{port}")]), port)
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.log_directory.path().join("log")).unwrap()
    }

    pub fn fetch_path(&self, path: &str) -> Option<(u16, String)> {
        fetch_url("GET", &format!("{}{path}", self.url), &[], "")
    }

    pub fn find_metric(&self, name: &str, labels: &str) -> Option<f64> {
        find_metric(&self.fetch_path("/metrics")?.1, name, labels)
    }

    #[track_caller]
    pub fn wait_for_value(&self, name: &str, labels: &str, expected: Option<f64>) {
        let description = format!("{name} with {labels:?} to be {expected:?}");
        wait_until(&description, || {
            (find_metric(&self.fetch_path("/metrics")?.1, name, labels) == expected).then_some(())
        });
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The container's log:\n{}", self.read_log());
        }
    }
}

pub fn get_binary_path() -> PathBuf {
    std::path::absolute(create_command().get_program()).unwrap()
}

pub fn create_exporter_command() -> Command {
    let mut command = create_command();
    std::os::unix::process::CommandExt::arg0(&mut command, "/redis_exporter");
    command
}

/// Creates or updates the volume at `directory` as the kubelet does: by replacing the `..data` symlink.
pub fn write_volume(directory: &Path, files: &[(&str, &str)]) {
    let version = format!("..{}", fastrand::u64(..));
    std::fs::create_dir_all(directory.join(&version)).unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(directory.join(&version).join(name), text).unwrap());
    symlink(&version, directory.join("..data_tmp")).unwrap();
    std::fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
    for (name, _) in files.iter().filter(|(name, _)| !directory.join(name).is_symlink()) {
        symlink(Path::new("..data").join(name), directory.join(name)).unwrap();
    }
}

/// A network with only a loopback interface, in which default ports are free and reach nothing else.
pub struct NetworkNamespace(Container);

impl NetworkNamespace {
    pub fn create() -> Self {
        let script = "ip link set lo up && echo ready && exec sleep 900";
        let mut holder =
            Container::start(Command::new("unshare").args(["--map-root-user", "--net", "sh", "-c", script]), 0);
        wait_until("the network namespace", || {
            assert!(holder.process.0.try_wait().unwrap().is_none(), "this test requires user and network namespaces");
            holder.read_log().contains("ready").then_some(())
        });
        Self(holder)
    }

    /// The command's only environment variable is `PATH`.
    pub fn create_command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--user",
            "--net",
            "--preserve-credentials",
            "--target",
            &self.0.process.0.id().to_string(),
            program,
        ]);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command
    }
}
