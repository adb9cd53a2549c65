//! What a network's result adds to the network-status annotation.

use braid_cluster::NetworkStatus;
use braid_cni::{CniResult, Interface};
use serde_json::Value;

/// The entries for one attachment's result.
pub(crate) fn entries(name: &str, primary: bool, result: &CniResult, device_info: Option<Value>) -> Vec<NetworkStatus> {
    let defaults = result.routes.iter().filter(|route| route.dst.prefix_len() == 0);
    let gateway = defaults.filter_map(|route| Some(route.gw?.to_string())).collect();
    let shared = NetworkStatus {
        name: name.to_owned(),
        dns: result.dns.clone(),
        device_info,
        gateway,
        ..NetworkStatus::default()
    };
    let describe = |link: &Interface| NetworkStatus {
        interface: link.name.clone(),
        mac: link.mac.clone(),
        mtu: (link.mtu != 0).then_some(link.mtu),
        ..shared.clone()
    };
    // A lone interface owns every address, even when it is the host's end of a veth, as with Calico.
    if let [only] = result.interfaces.as_slice() {
        let entry = if only.sandbox.is_empty() { shared.clone() } else { describe(only) };
        return vec![NetworkStatus {
            ips: result.ips.iter().map(|ip| ip.address.addr()).collect(),
            default: primary,
            ..entry
        }];
    }
    let inside: Vec<_> = result.interfaces.iter().enumerate().filter(|(_, link)| !link.sandbox.is_empty()).collect();
    let (first, last) = (inside.first().map(|(index, _)| *index), inside.last().map(|(index, _)| *index));
    let routed = result.ips.iter().filter(|ip| ip.gateway.is_some()).filter_map(|ip| ip.interface);
    let default = routed.into_iter().find(|index| inside.iter().any(|(at, _)| at == index)).or(first);
    let entry = |(index, link): (usize, &Interface)| {
        let own = result.ips.iter().filter(|ip| ip.interface.or(last) == Some(index));
        let ips = own.map(|ip| ip.address.addr()).collect();
        NetworkStatus { ips, default: primary && default == Some(index), ..describe(link) }
    };
    inside.into_iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use braid_cni::Version;
    use serde_json::json;

    use super::*;

    fn status(result: Value) -> Value {
        json!(entries("n", true, &CniResult::from_json(&result, Version::LATEST, "").unwrap(), None))
    }

    #[test]
    fn a_lone_host_side_interface_gives_addresses_and_no_name() {
        let result = json!({"interfaces": [{"name": "cali1", "mac": "ee:ee:ee:ee:ee:ee"}],
            "ips": [{"address": "10.42.0.5/32"}], "routes": [{"dst": "0.0.0.0/0"}]});
        assert_eq!(status(result), json!([{"name": "n", "ips": ["10.42.0.5"], "default": true, "dns": {}}]));
    }

    #[test]
    fn addresses_follow_their_index_and_the_one_with_a_gateway_is_the_default() {
        let result = json!({
            "interfaces": [{"name": "host"}, {"name": "a", "sandbox": "/n"}, {"name": "b", "sandbox": "/n", "mtu": 9000}],
            "ips": [{"address": "10.0.0.1/24", "interface": 1}, {"address": "10.0.9.1/24", "interface": 7},
                {"address": "fd00::2/64", "interface": 2, "gateway": "fd00::1"}, {"address": "10.0.1.1/24"}]});
        let second = json!({"name": "n", "interface": "b", "ips": ["fd00::2", "10.0.1.1"], "mtu": 9000, "default": true, "dns": {}});
        assert_eq!(status(result), json!([{"name": "n", "interface": "a", "ips": ["10.0.0.1"], "dns": {}}, second]));
    }

    #[test]
    fn a_result_without_interfaces_gives_no_entry() {
        assert_eq!(status(json!({"cniVersion": "0.2.0", "ip4": {"ip": "10.0.0.1/24"}})), json!([]));
    }
}
