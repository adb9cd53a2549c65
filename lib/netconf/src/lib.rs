//! Every plugin's config: its types, its parser and its lint rules.
//!
//! Nothing here touches the kernel, a file or the API server, so checking a config does not link the plugin.
//! Each plugin has a module, and [`lint_plugin`] picks among them by `type`.

pub mod bandwidth;
pub mod bond;
pub mod bridge;
pub mod cluster_routes;
pub mod config;
pub mod dhcp;
pub mod dummy;
mod edit;
pub mod firewall;
pub mod flannel;
#[cfg(test)]
mod fuzz;
pub mod host_device;
pub mod host_local;
pub mod ipam_claim;
pub mod ipvlan;
mod lint;
pub mod loopback;
pub mod macvlan;
pub mod master;
pub mod netfilter;
pub mod pod_identity;
pub mod portmap;
pub mod ptp;
mod reference;
mod routing;
pub mod sbr;
pub mod static_ipam;
pub mod tap;
pub mod tuning;
pub mod vlan;
pub mod vrf;
pub mod whereabouts;

pub use edit::lint_edit;
pub use lint::{lint_network, lint_plugin, lint_primary_network, lint_requested_ips, lint_runtime_keys};
pub use reference::{issued_addresses, reference_plugin_names};
pub use routing::{ipam_type, lint_cluster_ranges, subnets};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
