//! Finding and running the node's firewall programs.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use braid_cni::{Error, Result};
use braid_host::file::FileError;

/// For runtimes that start plugins with no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or_else(|| USUAL_PATH.into());
    std::env::split_paths(&path).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| file.is_file())
}

pub(super) struct Output {
    name: String,
    pub(super) code: Option<i32>,
    stdout: String,
    stderr: String,
}

pub(super) fn run(name: &str, arguments: &[&str], input: &str) -> Result<Output> {
    let absent = || Error::other(format!("{name} is not installed on this node; install it or choose another backend"));
    let path = find(name).ok_or_else(absent)?;
    let mut command = Command::new(&path);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = braid_cni::exec::confine(&mut command, None)
        .and_then(|()| command.spawn())
        .map_err(FileError::during("run", &path))?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A program that stops reading says why on stderr, which it may fill before we have finished writing.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    });
    let output = output.map_err(FileError::during("run", &path))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output {
        name: name.to_owned(),
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    })
}

impl Output {
    /// What the program printed, or its complaint.
    pub(super) fn success(self) -> Result<String> {
        if self.code == Some(0) {
            return Ok(self.stdout);
        }
        let complaint: Vec<_> =
            self.stderr.lines().filter(|line| !line.starts_with('#')).take(2).map(str::trim).collect();
        let cause = if complaint.is_empty() { "failure without a message".to_owned() } else { complaint.join(" ") };
        Err(Error::other(cause).within(format_args!("from {}", self.name)))
    }
}
