//! The reference CNI plugins.
//!
//! `interface` has those that give a pod a link, `chained` those that adjust it afterwards, and `ipam` those that
//! choose addresses. The first two folders each hold one skeleton, so a plugin's file says only what is its own.
//! `flannel` only configures and calls another. Their configs are parsed and checked in `braid_netconf`.

mod altname;
mod announce;
mod chained;
mod dhcp;
mod flannel;
mod install;
mod interface;
mod ipam;
mod kubevirt;
mod netfilter;
mod owners;
mod pod;
mod sysctl;
mod wait;

use std::io::Write;
use std::process::ExitCode;

use braid_cni::Plugin;
use braid_host::program;
use braid_netconf::{
    bandwidth, bond, bridge, dummy, firewall, host_device, ipvlan, macvlan, portmap, ptp, sbr, tap, tuning, vlan, vrf,
};

const PLUGINS: [(&str, &dyn Plugin); 19] = [
    ("bandwidth", &chained::Skeleton::<bandwidth::Bandwidth>::NEW),
    ("bond", &interface::Skeleton::<bond::Bond>::NEW),
    ("bridge", &interface::Skeleton::<bridge::Bridge>::NEW),
    ("dummy", &interface::Skeleton::<dummy::Dummy>::NEW),
    ("firewall", &chained::Skeleton::<firewall::Firewall>::NEW),
    ("flannel", &flannel::Flannel),
    ("host-device", &interface::Skeleton::<host_device::HostDevice>::NEW),
    ("host-local", &ipam::HostLocal),
    ("ipvlan", &interface::Skeleton::<ipvlan::Ipvlan>::NEW),
    ("loopback", &interface::Loopback),
    ("macvlan", &interface::Skeleton::<macvlan::Macvlan>::NEW),
    ("portmap", &chained::Skeleton::<portmap::Portmap>::NEW),
    ("ptp", &interface::Skeleton::<ptp::Ptp>::NEW),
    ("sbr", &chained::Skeleton::<sbr::Sbr>::NEW),
    ("static", &ipam::Static),
    ("tap", &interface::Skeleton::<tap::Tap>::NEW),
    ("tuning", &chained::Skeleton::<tuning::Tuning>::NEW),
    ("vlan", &interface::Skeleton::<vlan::Vlan>::NEW),
    ("vrf", &chained::Skeleton::<vrf::Vrf>::NEW),
];

/// Acts as the program called `name`.
pub fn run(name: &str) -> ExitCode {
    if let Some((_, plugin)) = PLUGINS.iter().find(|(known, _)| *known == name) {
        return braid_cni::run(name, *plugin);
    }
    if name == dhcp::NAME {
        return dhcp::run();
    }
    if program::asked_for_version() {
        return writeln!(std::io::stdout(), "{}", program::version_line(name))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let outcome = match name {
        "install-cnis" => install::run(),
        interface::TAP_HELPER => interface::run_tap_helper(),
        _ => Err(braid_cni::Error::other(format!(
            "{name:?} is not a plugin's name; copy or link this program as install-cnis or one of: {}",
            PLUGINS.map(|(name, _)| name).join(", ")
        ))),
    };
    outcome.map_or_else(
        |error| {
            print_to_stderr(error);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Writes a line to stderr, where nobody may be listening.
fn print_to_stderr(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

#[cfg(test)]
mod tests {
    #[test]
    fn lint_knows_exactly_the_plugins_that_are_built() {
        assert_eq!(Vec::from_iter(braid_netconf::reference_plugin_names()), super::PLUGINS.map(|(name, _)| name));
    }

    #[test]
    fn every_plugin_may_be_started_early() {
        for (name, _) in super::PLUGINS {
            assert!(braid_cni::exec::waits_for_config(name), "{name}");
        }
    }
}
