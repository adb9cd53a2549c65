//! `braid`: every program that talks to the API server. They share a TLS stack and an API client, which are most of each.

use std::process::ExitCode;

use braid_host::program;
use braid_ipam::node;

fn main() -> ExitCode {
    let name = program::start();
    if let Err(error) = braid_cluster::cryptography::start() {
        eprintln!("{name}: {error}");
        return ExitCode::FAILURE;
    }
    let main = match name.as_str() {
        "braid-controller" => braid_reconciler::controller::main,
        "install-whereabouts" => node::install::main,
        "ip-control-loop" => node::agent::main,
        "ip-reconciler" => return braid_reconciler::run(),
        "node-slice-controller" => braid_reconciler::slices::main,
        // A renamed copy, such as `whereabouts-v2`, is known by the word in its name.
        _ if name.contains("whereabouts") => return node::plugin_main(),
        _ if name.contains("dhcp") => return braid_dhcp::run(braid_dhcp::run_daemon),
        _ => return braid_multus::run(&name),
    };
    // To klog, whose flags node-slice-controller accepts, `-v 2` is a verbosity.
    if program::asked_for_version() && std::env::args_os().len() == 2 {
        println!("{}", program::version_line(&name));
        return ExitCode::SUCCESS;
    }
    main().inspect_err(|error| tracing::error!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
