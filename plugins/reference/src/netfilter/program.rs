//! Finding and running the node's firewall programs.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use braid_cni::exec::{RunError, run_program};
use braid_cni::{Code, Error, Result, json, quote};
use braid_host::file::FileError;

use crate::wait;

/// For runtimes that start plugins with no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// kube-proxy can hold the xtables lock for many seconds on a large cluster.
const TIMEOUT: Duration = Duration::from_secs(60);

fn search_path() -> std::ffi::OsString {
    std::env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or_else(|| USUAL_PATH.into())
}

pub(super) fn find(name: &str) -> Option<PathBuf> {
    let is_executable =
        |file: &PathBuf| file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    std::env::split_paths(&search_path()).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(is_executable)
}

pub(super) fn not_installed(name: &str, advice: &str) -> Error {
    let path = quote(search_path().to_string_lossy());
    Error::other(format!("{name} is not installed on this node's PATH, {path}; {advice}"))
}

pub(super) struct Output {
    name: String,
    pub(super) code: i32,
    stdout: String,
    stderr: String,
}

/// A program that hangs or is killed is an error, and never an answer about the rules.
pub(super) fn run(name: &str, arguments: &[&str], input: &str) -> Result<Output> {
    let path = find(name).ok_or_else(|| not_installed(name, "install it or choose another backend"))?;
    let ended = run_program(Command::new(&path).args(arguments), None, input.as_bytes(), Some(wait::timeout(TIMEOUT)));
    let ended = ended.map_err(|error| match error {
        RunError::TimedOut(timeout) => {
            let hint = if name == "nft" { "" } else { "; another program may hold /run/xtables.lock" };
            Error::new(Code::TRY_AGAIN, format!("{name} did not finish in {timeout:.0?}{hint}"))
        }
        RunError::Io(error) => FileError::during("run", &path)(error).into(),
    })?;
    if ended.stdout.len() > json::MAX_INPUT {
        return Err(Error::other(format!("{name} listed more than the limit of 4 MiB of rules")));
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output {
        name: name.to_owned(),
        code: ended.status.code().ok_or_else(|| Error::other(format!("{name} was ended by {}", ended.status)))?,
        stdout: text(&ended.stdout),
        stderr: text(&ended.stderr),
    })
}

impl Output {
    /// What the program printed, or its error message.
    pub(super) fn success(self) -> Result<String> {
        if self.code == 0 {
            return Ok(self.stdout);
        }
        let error_lines: Vec<_> =
            self.stderr.lines().filter(|line| !line.starts_with('#')).take(2).map(str::trim).collect();
        let cause = if error_lines.is_empty() { "failure without a message".to_owned() } else { error_lines.join(" ") };
        Err(Error::other(cause).within(format_args!("from {}", self.name)))
    }
}
