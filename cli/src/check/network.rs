//! What a network's config says about how to test it, and about whether a probe could harm the pods that use it.

use std::net::IpAddr;

use braid_cni::json::{self, Object};
use braid_netconf::dhcp::{self, ClientIdSource};
use braid_netconf::pod_identity::IdentityKeys;
use ipnet::IpNet;
use serde_json::Value;

use crate::networks::Definition;

/// The keys of `CNI_ARGS` whose values no other pod has.
const OWN_ARGUMENTS: [&str; 3] = ["K8S_POD_NAME", "K8S_POD_UID", "K8S_POD_INFRA_CONTAINER_ID"];

#[derive(Debug, Clone, Default)]
pub(super) struct Network {
    /// The `type` of the plugin that makes the interface.
    pub(super) plugin: String,
    /// What the pods are attached to, in words, such as `VLAN 100 of eth1`.
    pub(super) segment: String,
    pub(super) has_ipam: bool,
    /// Those that the config names. Routes name the rest.
    pub(super) gateways: Vec<IpAddr>,
    pub(super) node_path: NodePath,
    /// Each node has a network of its own, with the same addresses.
    pub(super) is_node_local: bool,
    /// What else cuts pods off with this plugin, as a sentence.
    pub(super) pitfall: &'static str,
}

/// How a node reaches its own pods.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum NodePath {
    /// Like any other host, if it has an address in their subnet.
    #[default]
    Ordinary,
    /// The kernel keeps a parent link from its children.
    Isolated,
    NodeAccess,
    Gateway,
}

impl Network {
    pub(super) fn of(definition: &Definition) -> Self {
        let Some(main) = definition.plugins().first() else { return Self::default() };
        let (config, plugin) = (&main.config, main.kind.as_str());
        let is_set = |key| json::get(config, key) == Some(&Value::Bool(true));
        let node_path = match plugin {
            "macvlan" | "ipvlan" if is_set("nodeAccess") => NodePath::NodeAccess,
            "macvlan" | "ipvlan" => NodePath::Isolated,
            "bridge" if is_set("isGateway") || is_set("isDefaultGateway") => NodePath::Gateway,
            "ptp" => NodePath::Gateway,
            _ => NodePath::Ordinary,
        };
        let pitfall = match plugin {
            "macvlan" => " Port security, or a hypervisor that drops unknown MAC addresses, has the same effect.",
            "ipvlan" if text(config, "mode").starts_with("l3") => {
                " In this ipvlan mode, each node also needs routes to the others' pods."
            }
            "bridge" => " The bridge must also have the node's uplink as a port.",
            _ => "",
        };
        let mut gateways = Vec::new();
        definition.ipam_sections().for_each(|ipam| find_gateways(ipam, &mut gateways));
        Self {
            plugin: plugin.to_owned(),
            segment: segment(plugin, config),
            has_ipam: plugin == "flannel" || definition.ipam_sections().any(|ipam| !text(ipam, "type").is_empty()),
            is_node_local: node_path == NodePath::Gateway && definition.uses_ipam("host-local"),
            gateways,
            node_path,
            pitfall,
        }
    }

    /// Why a probe could take something from a running pod, and the way out. `given` is from `--address`.
    pub(super) fn hazard(&self, definition: &Definition, given: &[IpNet]) -> Option<&'static str> {
        let is_given = |subnet: &IpNet| given.iter().any(|net| net.addr().is_ipv4() == subnet.addr().is_ipv4());
        let has_addresses = !given.is_empty() && definition.allocated_subnets().iter().all(is_given);
        let (shares_lease, keeps_lease) = dhcp_hazards(definition);
        let configs = || definition.plugins().iter().map(|plugin| &plugin.config);
        let in_args = |config: &Object, key| {
            let args = json::get(config, "args").and_then(|args| json::get(args.as_object()?, "cni")?.as_object());
            args.is_some_and(|args| json::get(args, key).is_some())
        };
        let lists_addresses = |ipam: &Object| {
            text(ipam, "type") != "static"
                && json::get(ipam, "addresses").and_then(Value::as_array).is_some_and(|list| !list.is_empty())
        };
        let takes_device = |config: &Object| match text(config, "type") {
            "host-device" => {
                ["device", "hwaddr", "kernelpath", "pciBusID"].iter().any(|key| !text(config, key).is_empty())
            }
            "macvlan" => text(config, "mode") == "passthru",
            _ => false,
        };
        [
            (definition.network.is_none(), "its config is on the nodes' disks, so what a probe would take is unknown"),
            (
                definition.uses_ipam("static") && !has_addresses,
                "its addresses are static; give each node's probe a free one with --address",
            ),
            (
                definition.uses_ipam("host-local") && !self.is_node_local && !has_addresses,
                "host-local could give a probe the address of another node's pod; give each a free one of each family with --address",
            ),
            (
                definition.ipam_sections().any(lists_addresses) || configs().any(|config| in_args(config, "ips")),
                "its config gives every pod the same address",
            ),
            (
                configs().any(|config| !text(config, "mac").is_empty() || in_args(config, "mac")),
                "its config gives every pod the same MAC address",
            ),
            (configs().any(takes_device), "a probe would take the node's device for itself"),
            (given.iter().any(|net| self.gateways.contains(&net.addr())), "--address names its gateway"),
            (shares_lease, "its config gives every pod the same DHCP client id or host name, and so the same lease"),
            (keeps_lease, "with its clientID or stableMac no lease is released, so the probes' would stay taken until they end"),
        ]
        .into_iter()
        .find_map(|(applies, hazard)| applies.then_some(hazard))
    }
}

/// Whether a probe would pass for another pod with the DHCP server, and whether its lease would outlast it.
fn dhcp_hazards(definition: &Definition) -> (bool, bool) {
    let keys = definition.network.as_ref().and_then(|network| IdentityKeys::of(network).ok()).unwrap_or_default();
    let (mut shares, mut keeps) = (false, false);
    for plugin in definition.plugins().iter().filter(|plugin| braid_netconf::ipam_type(plugin) == "dhcp") {
        let Ok(config) = dhcp::Config::parse(&plugin.config.clone().into(), &mut Vec::new()) else { continue };
        let mut names =
            config.provided.iter().filter(|option| [dhcp::CLIENT_ID, dhcp::HOST_NAME].contains(&option.code));
        shares |= names.any(|option| {
            let is_fixed = !option.value.is_empty() && !OWN_ARGUMENTS.contains(&option.from_arg.as_str());
            is_fixed || option.from_arg == "K8S_POD_NAMESPACE"
        });
        // Multus makes the pod's name the client id where the config names none.
        let names_source = json::get(&plugin.config, "ipam").is_some_and(|ipam| ipam.get("clientID").is_some());
        let provides_id = config.provided.iter().any(|option| option.code == dhcp::CLIENT_ID);
        keeps |= config.client_id != ClientIdSource::Sandbox || (keys.stable_mac && !names_source && !provides_id);
    }
    (shares, keeps)
}

fn text<'a>(object: &'a Object, key: &str) -> &'a str {
    json::get(object, key).and_then(Value::as_str).unwrap_or_default()
}

fn segment(plugin: &str, config: &Object) -> String {
    let link = match (plugin, json::get(config, if plugin == "bridge" { "bridge" } else { "master" })) {
        (_, Some(Value::String(name))) if !name.is_empty() => name.clone(),
        (_, Some(list @ Value::Array(_))) => format!("one of {list}"),
        ("bridge", _) => "cni0".to_owned(),
        ("macvlan" | "ipvlan" | "vlan", _) => "the default route's link".to_owned(),
        _ => "the node's link".to_owned(),
    };
    match ["vlanId", "vlan"].iter().find_map(|key| json::get(config, key)?.as_u64().filter(|id| *id != 0)) {
        Some(id) => format!("VLAN {id} of {link}"),
        None => link,
    }
}

/// Each IPAM plugin calls it `gateway`, at a depth of its own.
fn find_gateways(object: &Object, found: &mut Vec<IpAddr>) {
    fn within(value: &Value, found: &mut Vec<IpAddr>) {
        match value {
            Value::Object(object) => find_gateways(object, found),
            Value::Array(items) => items.iter().for_each(|item| within(item, found)),
            _ => {}
        }
    }
    found.extend(text(object, "gateway").parse::<IpAddr>());
    object.values().for_each(|value| within(value, found));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn definition(mut config: Value) -> Definition {
        config["cniVersion"] = "1.0.0".into();
        Definition::new("ns".into(), "lan".into(), config.to_string())
    }

    #[test]
    fn a_network_where_a_probe_could_take_what_a_pod_has_is_a_hazard() {
        let local = json!({"type": "host-local", "subnet": "10.0.0.0/24"});
        let shared = json!({"type": "whereabouts", "range": "10.0.0.0/24"});
        let fixed = json!({"type": "whereabouts", "range": "10.0.0.0/24", "addresses": [{"address": "10.1.0.1/24"}]});
        let dual = json!({"type": "host-local", "ranges": [[{"subnet": "10.0.0.0/24"}], [{"subnet": "fd00::/64"}]]});
        let dhcp = |provided: Value| json!({"type": "macvlan", "ipam": {"type": "dhcp", "provide": [provided]}});
        let routed = json!({"type": "static", "addresses": [{"address": "10.0.0.2/24", "gateway": "10.0.0.7"}]});
        for (config, has_addresses, expected) in [
            (json!({"type": "macvlan", "ipam": local}), true, None),
            (json!({"type": "macvlan", "ipam": dual}), true, Some("each family")),
            (json!({"type": "macvlan", "ipam": routed}), true, Some("gateway")),
            (json!({"type": "macvlan", "ipam": {"type": "dhcp"}}), false, None),
            (dhcp(json!({"option": "dhcp-client-identifier", "value": "nas"})), false, Some("same lease")),
            (dhcp(json!({"option": "host-name", "fromArg": "K8S_POD_NAMESPACE"})), false, Some("same lease")),
            (dhcp(json!({"option": "host-name", "value": "x", "fromArg": "K8S_POD_NAME"})), false, None),
            (dhcp(json!({"option": "user-class", "value": "pods"})), false, None),
            (json!({"type": "macvlan", "ipam": {"type": "dhcp", "clientID": "pod-uid"}}), false, Some("released")),
            (json!({"type": "macvlan", "stableMac": true, "ipam": {"type": "dhcp"}}), false, Some("released")),
            (json!({"type": "macvlan", "stableMac": true, "allowPersistentIPs": true, "ipam": shared}), false, None),
            (json!({"type": "macvlan", "ipam": shared}), false, None),
            (json!({"type": "bridge"}), false, None),
            (json!({"type": "bridge", "isGateway": true, "ipam": local}), false, None),
            (json!({"type": "macvlan", "ipam": local}), false, Some("host-local")),
            (json!({"type": "macvlan", "ipam": {"type": "static"}}), false, Some("static")),
            (json!({"type": "macvlan", "ipam": {"type": "static"}}), true, None),
            (json!({"type": "macvlan", "ipam": fixed}), true, Some("same address")),
            (
                json!({"plugins": [{"type": "macvlan"}, {"type": "tuning", "mac": "02:00:00:00:00:01"}]}),
                false,
                Some("MAC"),
            ),
            (json!({"type": "macvlan", "mode": "passthru"}), false, Some("device")),
            (json!({"type": "host-device", "device": "eth1"}), false, Some("device")),
            (json!({"type": "host-device"}), false, None),
        ] {
            let definition = definition(config);
            let given = Vec::from_iter(has_addresses.then(|| "10.0.0.7/24".parse().unwrap()));
            let hazard = Network::of(&definition).hazard(&definition, &given);
            let agrees = hazard.zip(expected).map_or(hazard == expected, |(text, part)| text.contains(part));
            assert!(agrees, "{}: {hazard:?}", definition.config);
        }
    }

    #[test]
    fn gateways_are_found_at_any_depth_and_the_segment_names_its_vlan() {
        let ranges = json!([[{"subnet": "10.0.0.0/24", "gateway": "10.0.0.9"}], [{"subnet": "fd00::/64", "gateway": "fd00::9"}]]);
        let config =
            json!({"type": "macvlan", "master": "eth1", "vlanId": 7, "ipam": {"type": "host-local", "ranges": ranges}});
        let network = Network::of(&definition(config));
        assert_eq!(json!(network.gateways), json!(["10.0.0.9", "fd00::9"]));
        assert_eq!((network.segment.as_str(), network.node_path), ("VLAN 7 of eth1", NodePath::Isolated));
    }
}
