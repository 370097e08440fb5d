//! Runs the `replicate` binary.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use tempfile::TempDir;

use super::{
    POLL_INTERVAL, TEST_TIMEOUT, parse_env_var,
    servers::process::{Process, create_temp_dir},
    wait_until,
};

/// Approximate upper bound on the resident code of a release build, in bytes.
const RELEASE_CODE_BYTES: u64 = 20 << 20;
/// Number of trailing log lines that a failing test prints.
const LOG_TAIL_LINE_COUNT: usize = 60;

/// Builds a `replicate` command with no arguments and without the caller's `REPLICATE_*` environment variables.
/// `REPLICATE_TEST_BINARY` selects another binary than the one that Cargo has built.
pub fn build_command() -> Command {
    // Cargo sets `CARGO_BIN_EXE_replicate` for tests and benchmarks. An example finds it in the parent directory.
    let find_binary_from_example = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("replicate");
    let find_built_binary =
        || option_env!("CARGO_BIN_EXE_replicate").map_or_else(find_binary_from_example, PathBuf::from);
    let mut command = Command::new(parse_env_var("REPLICATE_TEST_BINARY").unwrap_or_else(find_built_binary));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("REPLICATE_")) {
        command.env_remove(name);
    }
    command.env("NO_COLOR", "1");
    command
}

/// A running `replicate` process. Dropping it sends SIGKILL, and prints the end of its log if the test is panicking.
pub struct Service {
    process: Process,
    output_directory: TempDir,
    command_line: String,
}

/// The exit code and the output of a finished `replicate` process.
#[derive(Debug)]
pub struct CommandOutput {
    /// `None` if a signal terminated the process.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command_line: String,
}

impl Service {
    pub fn spawn(command: &mut Command) -> Self {
        let output_directory = create_temp_dir();
        let create_file = |name| File::create(output_directory.path().join(name)).unwrap();
        let process = Process::spawn(command.stdout(create_file("stdout")).stderr(create_file("stderr"))).unwrap();
        let args: Vec<_> = command.get_args().map(|arg| arg.to_string_lossy()).collect();
        Self { process, output_directory, command_line: format!("replicate {}", args.join(" ")) }
    }

    pub fn read_log(&self) -> String {
        read_file_lossy(&self.output_directory.path().join("stderr"))
    }

    /// Waits until the log contains `text`, ignoring case.
    pub async fn wait_for_log(&self, text: &str) {
        let description = format!("the service logs `{text}`");
        wait_until(&description, async || self.read_log().to_lowercase().contains(&text.to_lowercase())).await;
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.exit_status().is_none()
    }

    /// Returns the peak RSS in bytes, adjusted to a release build: that has under 20 MB of resident code, whereas a
    /// debug build has over 50 MB.
    pub fn read_peak_rss(&self) -> u64 {
        let sizes = self.process.read_peak_rss().zip(self.process.read_file_rss());
        let (peak_bytes, code_bytes) = sizes.expect("reading the RSS requires a running service on Linux");
        peak_bytes - code_bytes + RELEASE_CODE_BYTES
    }

    pub fn send_signal(&mut self, signal: i32) {
        self.process.send_signal(signal);
    }

    /// Sends SIGKILL. Panics if the service has already exited.
    #[track_caller]
    pub fn kill(&mut self) {
        assert_eq!(self.process.exit_status(), None, "the service exited before it was killed");
        self.process.kill();
    }

    /// Sends SIGTERM, and asserts that the service exits with code 0.
    pub async fn stop(mut self) -> CommandOutput {
        self.send_signal(libc::SIGTERM);
        self.wait_for_output().await.assert_success()
    }

    /// Waits for the process to exit, for at most twice `TEST_TIMEOUT`.
    pub async fn wait_for_exit(&mut self) {
        let started_at = Instant::now();
        while self.is_running() {
            assert!(
                started_at.elapsed() < 2 * TEST_TIMEOUT,
                "`{}` did not exit within {:?}",
                self.command_line,
                2 * TEST_TIMEOUT
            );
            tokio::time::sleep(POLL_INTERVAL / 4).await;
        }
    }

    /// Waits for the process to exit, and returns its exit code and output.
    pub async fn wait_for_output(mut self) -> CommandOutput {
        self.wait_for_exit().await;
        let status = self.process.exit_status().and_then(|status| status.code());
        let stdout = read_file_lossy(&self.output_directory.path().join("stdout"));
        CommandOutput { exit_code: status, stdout, stderr: self.read_log(), command_line: self.command_line.clone() }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
            let state = self.process.exit_status().map_or("running".to_owned(), |status| status.to_string());
            eprintln!("--- last log lines of `{}` ({state}):\n{tail}", self.command_line);
        }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert!(self.exit_code == Some(expected_code), "expected exit code {expected_code}: {self}");
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_code(0)
    }

    /// Returns whether stdout or stderr contains `text`, ignoring case.
    pub fn contains(&self, text: &str) -> bool {
        [&self.stdout, &self.stderr].iter().any(|output| output.to_lowercase().contains(&text.to_lowercase()))
    }

    #[track_caller]
    pub fn assert_output_contains(self, text: &str) -> Self {
        assert!(self.contains(text), "expected `{text}`: {self}");
        self
    }

    #[track_caller]
    pub fn assert_output_excludes(self, text: &str) -> Self {
        assert!(!self.contains(text), "did not expect `{text}`: {self}");
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(json) => json,
            Err(error) => panic!("stdout is not JSON ({error}): {self}"),
        }
    }
}

impl std::fmt::Display for CommandOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` exited with code {:?}\n{}{}", self.command_line, self.exit_code, self.stdout, self.stderr)
    }
}

fn read_file_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
}
