//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::connection::Connection;

/// Shows and repairs pods' extra networks, on Braid or on upstream's Multus and Whereabouts.
#[derive(Debug, Parser)]
#[command(
    name = "kubectl-braid",
    bin_name = "kubectl braid",
    version = crate::version::after_name(),
    after_help = "Exit status: 0 if all is well, 1 after a finding, a refusal or no match, 2 if the command could not run."
)]
pub(crate) struct Options {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) target: Target,
    /// How to print the answer
    #[arg(short, long, global = true, value_name = "FORMAT", help_heading = "Global options")]
    pub(crate) output: Option<Format>,
}

/// Which cluster, and which part of it.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Target {
    /// The namespace to look in; by default the context's for lint, pod and check, and all of them for the rest
    #[arg(short, long, global = true, value_name = "NAME", value_parser = object_name)]
    pub(crate) namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Json,
    Yaml,
    Wide,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show the components' health, the storage mode, the fullest ranges, and whether a rollback is safe
    Status,
    /// Test a network from a short-lived pod on each node, and name the likely cause of each failure
    Check(crate::check::Flags),
    /// Check networks and pods' annotations, in files or in the cluster
    Lint {
        /// A file or folder to check instead of the cluster, or - for standard input; may be repeated
        #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
        files: Vec<PathBuf>,
        /// Look in the subfolders of a folder too
        #[arg(short = 'R', long, requires = "files")]
        recursive: bool,
    },
    /// Show how full each Whereabouts range is
    Pools,
    /// Show who holds an address, or those of a range or a network, and why
    Who(crate::who::Query),
    /// Show each network that a pod asked for beside what it got, and its last failure
    Pod {
        /// The pod's name
        #[arg(value_parser = pod_name)]
        name: String,
    },
    /// Find what is wrong with the cluster's extra networks, and say how to cure it
    Doctor,
    /// Free a Whereabouts address
    Release {
        #[command(flatten)]
        address: Address,
        /// Say what would happen, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Free it even though its holder may be alive; two pods can then get the same address
        #[arg(long)]
        force: bool,
        /// Leave a sticky address to its pod, and have the next pod of that name get another one and free it
        #[arg(long, conflicts_with = "force")]
        renumber: bool,
    },
    /// Show the versions of this command, of the cluster's components and of Kubernetes
    Version {
        /// Only this command's, without asking the cluster
        #[arg(long)]
        client: bool,
    },
    /// Print a shell's completion script for the command kubectl-braid
    Completion { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub(crate) struct Address {
    /// An IPv4 or IPv6 address; a prefix length is ignored
    #[arg(value_parser = address)]
    pub(crate) address: IpAddr,
    /// Only in networks with this ipam.network_name; "" means those with none
    #[arg(long, value_name = "NAME")]
    pub(crate) network_name: Option<String>,
}

impl Target {
    /// The namespace that the user named, unless -A outranks it.
    pub(crate) fn chosen_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    /// Whether a command about the whole cluster should speak of `namespace`.
    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.chosen_namespace().is_none_or(|chosen| chosen == namespace)
    }
}

/// Addresses are pasted from `ip address` and from events, which give a prefix length.
fn address(text: &str) -> Result<IpAddr, &'static str> {
    let text = text.trim();
    let parsed = text.parse().or_else(|_| text.parse().map(|net: ipnet::IpNet| net.addr()));
    parsed
        .map(|address: IpAddr| address.to_canonical())
        .map_err(|_| "expected an address such as 192.0.2.7 or 2001:db8::7")
}

/// `kubectl get -o name` prints `pod/NAME`.
fn pod_name(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => object_name(name),
        Some(_) => Err("give the pod's name alone, and its namespace with -n"),
        None => object_name(text),
    }
}

/// Names go into a URL's path and into selectors.
pub(crate) fn object_name(text: &str) -> Result<String, &'static str> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_name = text.starts_with(plain) && text.chars().all(|c| plain(c) || c == '-' || c == '.');
    is_name.then(|| text.to_owned()).ok_or("a name has only lower-case letters, digits, \"-\" and \".\"")
}

/// As kubectl reads it: a bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let parsed = text.parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into())).or_else(with_unit);
    parsed.filter(|time| time.as_secs() <= u32::MAX.into()).ok_or("expected a duration such as 500ms, 5s or 1m30s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_kubectls() {
        let milliseconds = |text| duration(text).ok().map(|time| time.as_millis());
        assert_eq!(["0", "5", "500ms", "1m30s", "1.5s"].map(milliseconds), [0, 5000, 500, 90_000, 1500].map(Some));
        assert_eq!(["", "-5s", "soon", "99999999999999h"].map(milliseconds), [None; 4]);
    }
}
