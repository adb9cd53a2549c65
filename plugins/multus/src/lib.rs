//! Multus gives a pod several networks by calling other CNI plugins for it.
//!
//! One blocking engine does the work. The daemon runs it for the shim, thin mode runs it in the plugin's own process,
//! and the shim runs it when the daemon is away and no API server is needed.

mod api;
mod autoconfig;
mod catalog;
mod chained;
mod cluster_routes;
mod daemon;
mod deadline;
mod definitions;
mod delegate;
mod device;
mod engine;
mod entrypoint;
mod fallback;
#[cfg(test)]
mod fuzz;
mod gateway;
mod install;
mod ipam_claim;
mod kubelet;
mod limits;
mod lint;
mod logging;
mod node_label;
mod parent;
mod plan;
mod plugin;
mod pod;
mod protocol;
mod record;
mod replay;
mod search_paths;
mod selection;
mod settings;
mod shim;
mod stable_mac;
mod status;
mod store;
mod thin_sweep;
mod watch;

use std::process::ExitCode;

use braid_host::program;

pub use catalog::{RESOURCE_NAME, parse_definition};
pub use engine::repair::INTERFACE_BROKEN;
pub use lint::{lint_definition, lint_selection};
pub use node_label::READY_LABEL;
pub use selection::{DEFAULT_NETWORK, NETWORKS, Selection, parse_default_network, parse_networks};

/// Runs the program called `name`. Any name that it does not know is the thin plugin.
pub fn run(name: &str) -> ExitCode {
    if program::asked_for_version() {
        println!("{}", program::version_line(name));
        return ExitCode::SUCCESS;
    }
    match name {
        "multus-daemon" => daemon::main(),
        "thin_entrypoint" => entrypoint::main(),
        "install_multus" => install::main(),
        braid_network_probe::NAME => braid_network_probe::run(),
        "node-cleanup" => braid_node_cleanup::run(),
        "passthru" => braid_cni::run(name, &plugin::PASSTHRU),
        thin_sweep::NAME => thin_sweep::main(),
        settings::SHIM => braid_cni::run(name, &plugin::SHIM),
        _ => braid_cni::run(name, &plugin::THIN),
    }
}
