//! `dhcp`, the IPAM plugin, and `dhcp daemon`, which holds its leases.

use std::process::ExitCode;

fn main() -> ExitCode {
    braid_host::program::start();
    if std::env::args_os().nth(1).is_some_and(|first| first == "daemon") {
        braid_dhcp::run_daemon()
    } else {
        braid_cni::run("dhcp", &braid_dhcp::Dhcp)
    }
}
