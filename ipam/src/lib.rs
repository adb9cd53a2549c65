//! Whereabouts: cluster-wide address allocation with no cluster-wide lock.
//!
//! From the inside out: [`protocol`] decides what to write for one address, [`Store`] does it against the API server,
//! and [`Allocator`] chooses addresses and keeps a node's [`record`]s. The plugin and the agent both run the allocator.

pub mod absence;
mod agent;
mod allocator;
mod backend;
mod error;
mod flat_file;
#[cfg(test)]
mod fuzz;
mod install;
pub mod marks;
mod plugin;
mod progress;
pub mod protocol;
pub mod record;
mod semaphores;
mod slices;
pub mod sticky;
mod store;
mod sweep;

use std::process::ExitCode;

pub use allocator::Allocator;
pub use backend::Backend;
use braid_netconf::whereabouts::{self as config, address_set};
pub use braid_netconf::whereabouts::{ConfigExcerpt, Network, Range, lint, names};
pub use error::Error;
pub use store::Store;

/// Runs the program that the executable was started as.
pub fn run(name: &str) -> ExitCode {
    let program = match name {
        "ip-control-loop" => agent::main,
        "node-slice-controller" => slices::main,
        "install-whereabouts" => install::main,
        _ => return braid_cni::run("whereabouts", &plugin::Whereabouts),
    };
    // To klog, whose flags node-slice-controller accepts, `-v 2` is a verbosity.
    if braid_host::program::asked_for_version() && std::env::args_os().len() == 2 {
        println!("{}", braid_host::program::version_line(name));
        return ExitCode::SUCCESS;
    }
    match program() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// Why a daemon or the installer stops.
type Fatal = Box<dyn std::error::Error>;

/// One thread is plenty for work that waits on the API server, and keeps the process small.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
