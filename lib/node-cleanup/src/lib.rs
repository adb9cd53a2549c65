//! `node-cleanup`: takes Braid's configuration, credentials, executables and shared links off a node.
//!
//! The records under /var/lib/cni stay. They hold no credential, and whichever stack is installed next needs them to
//! tear down the pods that are still running.

mod plan;
mod scan;

use std::path::PathBuf;
use std::process::ExitCode;

use braid_host::file::{self, FileError};
use braid_netlink::{Netlink, SHARED_LINK_GROUP};
use clap::Parser;
use nix::sys::signal::{SigSet, Signal};

use crate::plan::Step;

/// Takes Braid's configuration, credentials, executables and shared links off a node, and leaves its primary CNI working.
#[derive(Parser)]
struct Flags {
    /// A folder of CNI configurations; may be repeated
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    conf_dir: Vec<PathBuf>,
    /// A folder of CNI executables; may be repeated
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    bin_dir: Vec<PathBuf>,
    /// Print the steps and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do nothing until stopped, since a DaemonSet's container may not end
    #[arg(long)]
    idle: bool,
}

/// Runs `node-cleanup` with the process's arguments.
pub fn run() -> ExitCode {
    let flags = Flags::parse();
    let outcome = if flags.idle {
        idle().map_err(|error| format!("cannot wait for a signal: {error}"))
    } else {
        clean(&flags)
            .map_err(|error| error.to_string())
            .and_then(|()| delete_links(&flags).map_err(|error| error.to_string()))
    };
    outcome.map_or_else(
        |error| {
            eprintln!("node-cleanup: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn idle() -> nix::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    signals.wait().map(drop)
}

/// Stops at the first failure: a later step could take away an executable that a remaining configuration names.
fn clean(flags: &Flags) -> Result<(), FileError> {
    for step in plan::steps(&scan::node(&flags.conf_dir, &flags.bin_dir)?) {
        println!("{step}");
        match step {
            _ if flags.dry_run => {}
            Step::Restore { from, to } => std::fs::rename(&from, to).map_err(FileError::during("rename", &from))?,
            Step::Remove(path) => file::remove(&path)?,
            Step::RemoveCredential(path) => {
                file::remove(&path)?;
                // This fails, rightly, while the folder has other files.
                let _ = path.parent().map(std::fs::remove_dir);
            }
            Step::Keep(_) => {}
        }
    }
    for dir in flags.bin_dir.iter().filter(|_| !flags.dry_run) {
        // This fails, rightly, while a plugin that was kept runs from there.
        let _ = std::fs::remove_dir(dir.join(braid_host::install::SHARED_DIR));
    }
    Ok(())
}

/// The links of `vlanId` and `nodeAccess`, which no DEL will come for now. Their routes and children go with them.
fn delete_links(flags: &Flags) -> braid_netlink::Result<()> {
    let node = Netlink::open()?;
    for link in node.links()?.iter().filter(|link| link.group == SHARED_LINK_GROUP) {
        println!("delete link {}", link.name);
        if !flags.dry_run {
            node.delete_link(link)?;
        }
    }
    Ok(())
}
