//! Running the plugin, and reading what it says.

use std::io::Write;
use std::process::{Command, Stdio};

use braid_testkit::{ApiServer, braid};
use serde_json::Value;

#[derive(Debug)]
pub struct Output {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Output {
    /// Runs a command without the settings of whoever runs the tests.
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        for name in ["HTTPS_PROXY", "https_proxy", "NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "KUBERNETES_SERVICE_HOST"]
        {
            command.env_remove(name);
        }
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap_or_else(|| panic!("it was killed: {err}")), out, err }
    }

    /// The plugin's answer to `arguments`, as the API server's administrator.
    pub fn from_server(api: &ApiServer, arguments: &str) -> Self {
        let mut command = api.host().command(braid("kubectl-braid"));
        Self::of(command.env("KUBECONFIG", api.kubeconfig()).args(arguments.split_whitespace()), b"")
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "\n{}{}", self.out, self.err);
        self
    }

    /// Some line of either stream has the text, however its words are spaced.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let said = self.out.lines().chain(self.err.lines()).any(|line| squeezed(line).contains(text));
        assert!(said, "no {text:?} in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("not JSON:\n{}{}", self.out, self.err))
    }
}
