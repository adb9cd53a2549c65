//! Which addresses a network can have given. Whoever may edit a pod may edit its network-status, and must not be able
//! to aim a Service at any address that they like.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use braid_cni::json;
use braid_cni::runtime::PluginConfig;
use braid_netconf::whereabouts::Network;
use ipnet::IpNet;
use serde_json::Value;

#[derive(Debug)]
pub(super) enum Ranges {
    Known(Vec<RangeInclusive<IpAddr>>),
    /// The addresses come from a DHCP server, the pod's own request, a file on the node or another's plugin.
    Unknown,
}

impl Ranges {
    /// From the `spec.config` of the NetworkAttachmentDefinition `name`.
    pub(super) fn of(name: &str, config: &str) -> Self {
        let Ok(network) = braid_multus::parse_definition(name, config) else { return Self::Unknown };
        let each = network.plugins.iter().filter_map(|plugin| {
            let ipam = json::get(&plugin.config, "ipam")?.as_object().filter(|ipam| !ipam.is_empty())?;
            Some(of_plugin(name, plugin, ipam))
        });
        let all = each.collect::<Option<Vec<_>>>().map(|each| each.concat());
        all.filter(|all| !all.is_empty()).map_or(Self::Unknown, Self::Known)
    }

    pub(super) fn contains(&self, address: IpAddr) -> bool {
        match self {
            Self::Known(ranges) => ranges.iter().any(|range| range.contains(&address)),
            Self::Unknown => true,
        }
    }
}

/// Whether an EndpointSlice can hold the address. The API server refuses the whole slice for one that it cannot.
pub(super) fn is_endpoint_address(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(is_link_local || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

fn of_plugin(name: &str, plugin: &PluginConfig, ipam: &json::Object) -> Option<Vec<RangeInclusive<IpAddr>>> {
    let config = Value::from(plugin.config.clone());
    match json::get(ipam, "type")?.as_str()? {
        "whereabouts" => {
            let network = Network::all_in(&config, name, None).pop()?.ok().filter(|it| !it.ranges.is_empty())?;
            // The whole subnet, since a pod may ask for an address that the range does not issue.
            let subnets = network.ranges.iter().map(|range| range.subnet().network()..=range.subnet().broadcast());
            let fixed = json::get(ipam, "addresses").and_then(Value::as_array).into_iter().flatten();
            let fixed =
                fixed.filter_map(|item| json::get(item.as_object()?, "address")?.as_str()?.parse::<IpNet>().ok());
            Some(subnets.chain(fixed.map(|net| net.addr()..=net.addr())).collect())
        }
        "host-local" if !plugin.capabilities.iter().any(|capability| capability == "ipRanges") => {
            Some(braid_netconf::issued_addresses(&config)).filter(|ranges| !ranges.is_empty())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_address_is_doubted_only_where_the_config_says_which_there_are() {
        let with = |ipam: Value| json!({"type": "macvlan", "ipam": ipam});
        let narrow = with(json!({"type": "whereabouts", "range": "10.0.0.0/24", "range_start": "10.0.0.100"}));
        let fixed = json!({"type": "whereabouts", "range": "10.1.0.0/24", "addresses": [{"address": "10.0.0.9/8"}]});
        let local = json!({"type": "host-local", "subnet": "10.0.0.0/24"});
        for (config, accepts_another) in [
            (narrow.clone(), false),
            (json!({"plugins": [narrow, {"type": "tuning"}]}), false),
            (with(fixed), false),
            (with(local.clone()), false),
            (json!({"type": "ptp", "capabilities": {"ipRanges": true}, "ipam": local}), true),
            (json!({"plugins": [narrow, with(json!({"type": "dhcp"}))]}), true),
            (with(json!({"type": "whereabouts", "configuration_path": "/etc/flat"})), true),
            (with(json!({"type": "static", "addresses": [{"address": "10.0.0.9/24"}]})), true),
            (json!({"type": "ovn-k8s-cni-overlay"}), true),
        ] {
            let ranges = Ranges::of("lan", &config.to_string());
            assert!(ranges.contains([10, 0, 0, 9].into()), "{config}");
            assert_eq!(ranges.contains([10, 9, 9, 9].into()), accepts_another, "{config}");
        }
    }
}
