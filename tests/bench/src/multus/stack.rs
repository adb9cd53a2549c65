//! The executables and configs that both sides run with.

use serde_json::{Value, json};

/// What a node needs in its folder of plugins.
pub(super) const PLUGINS: [&str; 6] = ["bridge", "dhcp", "host-local", "macvlan", "multus-shim", "whereabouts"];
pub(super) const CONF: &str = "/etc/cni/net.d/00-multus.conf";
pub(super) const DAEMON_CONFIG: &str = "/run/daemon-config.json";
pub(super) const FLAT_FILE: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.conf";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ipam {
    Dhcp,
    HostLocal,
    /// Gives every pod the same address.
    Static,
    Whereabouts,
}

/// As the chart has it, less the paths of a container.
pub(super) fn daemon_config() -> Value {
    json!({"cniVersion": "0.3.1", "logLevel": "verbose", "logToStderr": true, "multusAutoconfigDir": "/etc/cni/net.d"})
}

pub(super) fn flat_file(kubeconfig: &str) -> Value {
    json!({"kubernetes": {"kubeconfig": kubeconfig}, "log_level": "error"})
}

/// A network on the range 10.`range`.0.0/20.
pub(super) fn macvlan(name: &str, parent: &str, ipam: Ipam, range: usize) -> Value {
    let (range, first) = (format!("10.{range}.0.0/20"), format!("10.{range}.0.1/20"));
    let ipam = match ipam {
        Ipam::Dhcp => json!({"type": "dhcp"}),
        Ipam::HostLocal => json!({"type": "host-local", "subnet": range}),
        Ipam::Static => json!({"type": "static", "addresses": [{"address": first}]}),
        Ipam::Whereabouts => json!({"type": "whereabouts", "range": range}),
    };
    json!({"cniVersion": "1.0.0", "name": name, "type": "macvlan", "master": parent, "ipam": ipam})
}
