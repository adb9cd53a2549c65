//! Lint rules about where a network sends a pod's traffic: its subnets, gateways and default routes.

use std::net::IpAddr;

use braid_cni::runtime::{Network, PluginConfig};
use braid_cni::{Finding, Route, json};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::host_local::HostLocalConfig;
use crate::static_ipam::StaticConfig;
use crate::{cluster_routes, dhcp, flannel, whereabouts};

const MAIN_TABLE: u32 = 254;
/// Plugins that take the routes of those before them out of the main table, or rewrite them.
const ROUTE_MOVERS: [&str; 3] = ["sbr", "vrf", "route-override"];
/// The DHCP options that can carry a default route: routers, and classless static routes.
const ROUTE_OPTIONS: [u8; 2] = [3, 121];

/// What the `ipam` section of one of Braid's IPAM plugins says. Empty for any other, and for one that is broken.
#[derive(Default)]
struct Addressing {
    subnets: Vec<IpNet>,
    gateways: Vec<IpAddr>,
    routes: Vec<Route>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SharedKeys {
    gateway: String,
    routes: Vec<Route>,
}

impl Addressing {
    fn of(plugin: &PluginConfig) -> Self {
        let config = Value::from(plugin.config.clone());
        let fixed = || json::decode(&config).map(|config: StaticConfig| config.subnets()).unwrap_or_default();
        let keys: SharedKeys = json::decode(dhcp::ipam(&config)).unwrap_or_default();
        let with_gateways = match ipam_type(plugin) {
            "host-local" => json::decode(&config).map(|config: HostLocalConfig| config.subnets()).unwrap_or_default(),
            "static" => fixed(),
            "whereabouts" => {
                let networks = whereabouts::Network::all_in(&config, "lint", None).into_iter().flatten();
                let ranges = networks.flat_map(|network| network.ranges);
                ranges.map(|range| (range.subnet(), keys.gateway.parse().ok())).chain(fixed()).collect()
            }
            _ => return Self::default(),
        };
        let (subnets, gateways): (Vec<_>, Vec<_>) = with_gateways.into_iter().unzip();
        Self { subnets, gateways: gateways.into_iter().flatten().collect(), routes: keys.routes }
    }

    /// The first gateway, of the addresses or of a route, that is outside the subnets, and one of those.
    fn stray_router(&self) -> Option<(IpAddr, IpNet)> {
        let is_routed =
            |router: &IpAddr| self.routes.iter().any(|route| route.dst.prefix_len() > 0 && route.dst.contains(router));
        let of_routes = self.routes.iter().filter_map(|route| route.gw).filter(|router| !is_routed(router));
        self.gateways.iter().copied().chain(of_routes).find_map(|router| Some((router, self.subnet_without(router)?)))
    }

    /// A subnet of the router's family, if the router is in none of them and the config hardly means that.
    fn subnet_without(&self, router: IpAddr) -> Option<IpNet> {
        let is_link_local = match router {
            IpAddr::V4(router) => router.is_link_local(),
            IpAddr::V6(router) => router.is_unicast_link_local(),
        };
        let mut subnets = self.subnets.iter().filter(|subnet| subnet.addr().is_ipv4() == router.is_ipv4());
        let reaches = |subnet: &IpNet| subnet.contains(&router) || subnet.prefix_len() == subnet.max_prefix_len();
        let is_meant = is_link_local || router.is_unspecified() || subnets.clone().any(reaches);
        subnets.next().copied().filter(|_| !is_meant)
    }
}

/// A plugin's `ipam.type`, or nothing.
pub fn ipam_type(plugin: &PluginConfig) -> &str {
    let kind = json::get(&plugin.config, "ipam").and_then(|ipam| json::get(ipam.as_object()?, "type"));
    kind.and_then(Value::as_str).unwrap_or_default()
}

/// The subnets in which a network gives out addresses, as far as its config tells.
pub fn subnets(network: &Network) -> Vec<IpNet> {
    network.plugins.iter().flat_map(|plugin| Addressing::of(plugin).subnets).collect()
}

pub(crate) fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}

/// Finds a gateway that is outside the subnets of the pods that get it.
pub(crate) fn lint_gateways(plugin: &PluginConfig) -> Option<Finding> {
    let addressing = Addressing::of(plugin);
    lint_gateways_anywhere(&addressing).or_else(|| lint_gateways_by_node(plugin, &addressing))
}

/// Whereabouts gives every node the same gateways, whichever of its ranges apply there.
fn lint_gateways_by_node(plugin: &PluginConfig, addressing: &Addressing) -> Option<Finding> {
    let ranges = whereabouts::Network::all_in(&plugin.config.clone().into(), "lint", None).pop()?.ok()?.ranges;
    ranges.iter().filter(|range| !range.node_selector().is_empty()).find_map(|range| {
        let beside =
            ranges.iter().filter(|other| other.applies_to(|key| range.node_selector().get(key).map(String::as_str)));
        let (gateways, routes) = (addressing.gateways.clone(), addressing.routes.clone());
        let there = Addressing { subnets: beside.map(whereabouts::Range::subnet).collect(), gateways, routes };
        let (router, subnet) = there.stray_router()?;
        Some(Finding::warning(format!(
            "gateway {router} is outside subnet {subnet}, and applies on every node; remove it, or give that range a \
             network of its own"
        )))
    })
}

fn lint_gateways_anywhere(addressing: &Addressing) -> Option<Finding> {
    let (router, subnet) = addressing.stray_router()?;
    Some(Finding::warning(format!(
        "gateway {router} is outside subnet {subnet}; correct it, or give the subnet the link's whole prefix length"
    )))
}

/// Finds a default route that would compete with that of the pod's primary network.
pub(crate) fn lint_default_route(network: &Network) -> Option<Finding> {
    let is_handled = cluster_routes::is_requested(network) != Ok(false)
        || network.plugins.iter().any(|plugin| ROUTE_MOVERS.contains(&plugin.kind.as_str()));
    let (source, remedy) = network.plugins.iter().filter(|_| !is_handled).find_map(default_route_source)?;
    Some(Finding::warning(format!(
        "{source} a second default route, which can take cluster traffic; {remedy}, or set \"{}\": true if it is meant",
        cluster_routes::KEY
    )))
}

/// What gives the plugin's interface a default route, and how to do without it.
fn default_route_source(plugin: &PluginConfig) -> Option<(&'static str, &'static str)> {
    let plugin = &*flannel::or_delegate(plugin);
    // A route with a higher metric than the primary's takes nothing from it.
    let competes = |route: &Route| {
        route.dst.prefix_len() == 0 && route.priority == 0 && route.table.is_none_or(|table| table == MAIN_TABLE)
    };
    if Addressing::of(plugin).routes.iter().any(competes) {
        return Some(("ipam.routes gives pods", "remove that route"));
    }
    if plugin.kind == "bridge" && json::get(&plugin.config, "isDefaultGateway") == Some(&true.into()) {
        return Some(("isDefaultGateway gives pods", "use \"isGateway\""));
    }
    let config = (ipam_type(plugin) == "dhcp").then(|| Value::from(plugin.config.clone()))?;
    // Only DHCP for IPv4 names routers.
    let families = dhcp::ipam(&config).get("families").and_then(Value::as_array);
    if families.is_some_and(|families| !families.contains(&"ipv4".into())) {
        return None;
    }
    let config = dhcp::Config::parse(&config, &mut Vec::new()).ok()?;
    let asks_for_routes = ROUTE_OPTIONS.iter().any(|option| config.requested.contains(option));
    (asks_for_routes && !config.suppress_gateway && config.priority == 0)
        .then_some(("a DHCP server's router gives pods", "set ipam.suppress to [\"gateway\"]"))
}

/// Finds an extra network whose subnet overlaps the addresses of the cluster's pods or Services.
pub fn lint_cluster_ranges(network: &Network, pod_ranges: &[IpNet], service_ranges: &[IpNet]) -> Vec<Finding> {
    let subnets = subnets(network);
    let check = |(what, ranges): (&str, &[IpNet])| {
        let overlapping = |subnet| Some((subnet, ranges.iter().find(|range| overlap(range, subnet))?));
        let (subnet, range) = subnets.iter().find_map(overlapping)?;
        Some(Finding::warning(format!(
            "subnet {subnet} overlaps the cluster's {what} range {range}, so pods on this network cannot reach the \
             {what}s there; choose another subnet"
        )))
    };
    [("pod", pod_ranges), ("Service", service_ranges)].into_iter().filter_map(check).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{lint_network, lint_primary_network};

    fn network(mut config: Value) -> Network {
        config["name"] = "n".into();
        Network::new(config).unwrap()
    }

    fn macvlan(ipam: Value) -> Value {
        json!({"type": "macvlan", "master": "eth1", "ipam": ipam})
    }

    #[track_caller]
    fn assert_finds(config: &Value, expected: Option<&str>) {
        let found = lint_network(&network(config.clone()));
        assert_eq!(found.len(), usize::from(expected.is_some()), "{config}: {found:?}");
        assert!(found.iter().zip(expected).all(|(found, words)| found.message.contains(words)), "{config}: {found:?}");
    }

    #[test]
    fn a_gateway_outside_the_subnet_is_found_whichever_plugin_or_key_has_it() {
        let outside = Some("gateway 10.0.1.1 is outside subnet 10.0.0.0/24");
        let fixed =
            |address, gateway| json!({"type": "static", "addresses": [{"address": address, "gateway": gateway}]});
        let routed = |routes| json!({"type": "whereabouts", "range": "10.0.0.0/24", "routes": routes});
        let through = json!({"dst": "10.9.0.0/16", "gw": "10.0.1.1"});
        let two_ranges = json!([{"range": "fd00::/64"}, {"range": "10.0.1.0/24"}]);
        let racks = json!([{"range": "10.0.0.0/24", "nodeSelector": {"rack": "a"}},
            {"range": "10.0.1.0/24", "nodeSelector": {"rack": "b"}}]);
        for (ipam, expected) in [
            (json!({"type": "whereabouts", "ipRanges": racks, "gateway": "10.0.1.1"}), outside),
            (json!({"type": "whereabouts", "ipRanges": racks}), None),
            (json!({"type": "whereabouts", "range": "10.0.0.0/24", "gateway": "10.0.1.1"}), outside),
            (json!({"type": "whereabouts", "range": "10.0.0.1-10.0.0.9/23", "gateway": "10.0.1.1"}), None),
            (json!({"type": "whereabouts", "ipRanges": two_ranges, "gateway": "10.0.1.1"}), None),
            (json!({"type": "whereabouts", "range": "fd00::/64", "gateway": "fe80::1"}), None),
            (json!({"type": "host-local", "subnet": "10.0.0.0/24", "gateway": "10.0.1.1"}), outside),
            (json!({"type": "host-local", "subnet": "10.0.0.0/24"}), None),
            (fixed("10.0.0.5/24", "10.0.1.1"), outside),
            (fixed("10.0.0.5/32", "10.0.1.1"), None),
            (routed(json!([through])), outside),
            (routed(json!([through, {"dst": "10.0.1.1/32"}])), None),
            (json!({"type": "static", "routes": [through]}), None),
        ] {
            assert_finds(&macvlan(ipam), expected);
        }
    }

    #[test]
    fn a_default_route_is_found_unless_it_is_kept_from_the_clusters_traffic_or_is_the_primarys() {
        let routed = |route| macvlan(json!({"type": "host-local", "subnet": "10.0.0.0/24", "routes": [route]}));
        let default = routed(json!({"dst": "0.0.0.0/0"}));
        for (config, expected) in [
            (default.clone(), Some("ipam.routes gives pods a second default route")),
            (routed(json!({"dst": "0.0.0.0/0", "priority": 200})), None),
            (routed(json!({"dst": "0.0.0.0/0", "table": 100})), None),
            (json!({"plugins": [default, {"type": "sbr"}]}), None),
            (json!({"plugins": [default], "keepClusterRoutes": true}), None),
            (json!({"type": "bridge", "isDefaultGateway": true}), Some("use \"isGateway\"")),
            (macvlan(json!({"type": "dhcp"})), Some("set ipam.suppress to [\"gateway\"]")),
            (macvlan(json!({"type": "dhcp", "suppress": ["gateway"]})), None),
            (macvlan(json!({"type": "dhcp", "request": [{"option": "subnet-mask", "skipDefault": true}]})), None),
        ] {
            assert_finds(&config, expected);
            assert_eq!(lint_primary_network(&network(config)), []);
        }
    }

    #[test]
    fn a_subnet_inside_or_around_one_of_the_clusters_ranges_is_found() {
        let [pods, services] = ["10.42.1.0/24", "10.43.0.0/16"].map(|range| [range.parse().unwrap()]);
        for (range, expected) in [("10.42.0.0/16", 1), ("10.43.7.0/24", 1), ("10.0.0.0/8", 2), ("10.44.0.0/16", 0)] {
            let network = network(macvlan(json!({"type": "whereabouts", "range": range})));
            assert_eq!(lint_cluster_ranges(&network, &pods, &services).len(), expected, "{range}");
        }
    }
}
