//! The one executable of the Whereabouts image. Its programs share an API client, which is most of each.

use std::process::ExitCode;

use braid_host::program;
use braid_ipam::node;

fn main() -> ExitCode {
    let name = program::start();
    let main = match name.as_str() {
        "braid-controller" => braid_reconciler::controller::main,
        "install-whereabouts" => node::install::main,
        "ip-control-loop" => node::agent::main,
        "ip-reconciler" => return braid_reconciler::run(),
        "node-slice-controller" => braid_reconciler::slices::main,
        _ => return node::plugin_main(),
    };
    // To klog, whose flags node-slice-controller accepts, `-v 2` is a verbosity.
    if program::asked_for_version() && std::env::args_os().len() == 2 {
        println!("{}", program::version_line(&name));
        return ExitCode::SUCCESS;
    }
    main().inspect_err(|error| tracing::error!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
