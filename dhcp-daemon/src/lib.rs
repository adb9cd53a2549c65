//! Addresses from a DHCP server or an IPv6 router, for pods.
//!
//! A plugin lives for one call and a lease must be renewed for the life of a pod, so the plugin passes each call over
//! a Unix socket (`rpc`) to a daemon. That runs one `client` state machine for each lease, sends its messages through
//! the pod's own `interface`, and keeps a record in the `store` from which the next daemon carries on.

mod client;
mod daemon;
#[cfg(test)]
mod fuzz;
mod interface;
mod lease;
mod options;
mod packet_socket;
mod plugin;
mod result;
mod rpc;
mod store;
mod sys;

use std::process::ExitCode;

pub use daemon::run_daemon;

/// `dhcp` is the IPAM plugin, and `dhcp daemon` holds its leases. An executable that passes another `daemon` than
/// [`run_daemon`] links no API client.
pub fn run(daemon: impl FnOnce() -> ExitCode) -> ExitCode {
    if braid_host::program::arguments().nth(1).is_some_and(|first| first == "daemon") {
        daemon()
    } else {
        braid_cni::run("dhcp", &plugin::Dhcp)
    }
}

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2131);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
