//! What is wrong or suspect in a config, by its plugins' own parsers.

use braid_cni::json::{self, Object};
use braid_cni::runtime::{Network, PluginConfig};
use braid_cni::{Finding, closest, quote};
use serde_json::Value;

use crate::ipam_claim::ALLOW_KEY;
use crate::master::{self, SharedLinks};
use crate::reference::{self, reference_plugin_names};
use crate::{dhcp, flannel, routing, whereabouts};

const WHEREABOUTS: &str = "whereabouts";
const DHCP: &str = "dhcp";
/// Other people's plugins whose names are one letter away from ours.
const LOOKALIKES: [&str; 1] = ["vxlan"];
/// Keys that the runtime reads, so that no plugin's parser misses them.
const RUNTIME_KEYS: [&str; 6] = ["capabilities", "cniVersion", "cniVersions", "ipam", "plugins", "type"];
/// host-local's keys, and what Whereabouts has in their place.
const HOST_LOCAL_KEYS: [(&str, &str); 5] = [
    ("subnet", "did you mean \"range\"?"),
    ("ranges", "did you mean \"ipRanges\"?"),
    ("rangeStart", "did you mean \"range_start\"?"),
    ("rangeEnd", "did you mean \"range_end\"?"),
    ("resolvConf", "did you mean \"dns\"?"),
];

/// Checks a network that pods get beside their primary one.
pub fn lint_network(network: &Network) -> Vec<Finding> {
    let mut findings = lint_primary_network(network);
    findings.extend(routing::lint_default_route(network));
    findings
}

/// Checks a list's own keys, and each of its plugins. A primary network is meant to have the default route.
pub fn lint_primary_network(network: &Network) -> Vec<Finding> {
    let list = network.config.as_object().filter(|_| network.is_list);
    let mut findings = list.map(lint_runtime_keys).unwrap_or_default();
    if list.is_some_and(|list| json::get(list, "ipam").is_some()) {
        findings.push(Finding::warning("key \"ipam\" is ignored beside \"plugins\"; move it into the first plugin"));
    }
    findings.extend(crate::cluster_routes::lint(network));
    findings.extend(lint_obstacle_to_claims(network));
    findings.extend(crate::pod_identity::lint(network));
    for (index, plugin) in network.plugins.iter().enumerate() {
        let place = if network.is_list { format!(" (plugins[{index}])") } else { String::new() };
        let placed = |finding: Finding| Finding { message: finding.message + &place, ..finding };
        findings.extend(
            lint_plugin(plugin)
                .into_iter()
                .chain(master::lint_unset(&flannel::or_delegate(plugin), index > 0))
                .map(placed),
        );
    }
    findings
}

/// Checks one plugin's config and its `ipam` section, each by the parser of its `type`, as far as that is possible
/// away from a node. Plugins that are not Braid's draw no findings.
pub fn lint_plugin(plugin: &PluginConfig) -> Vec<Finding> {
    if plugin.kind == flannel::TYPE {
        return lint_flannel(plugin);
    }
    let mut config = plugin.config.clone();
    let ipam = json::get(&config, "ipam").and_then(Value::as_object).cloned().unwrap_or_default();
    let ipam_kind = json::get(&ipam, "type").and_then(Value::as_str).unwrap_or_default().to_owned();
    let mut findings: Vec<_> =
        [misspelt_type("type", &plugin.kind), misspelt_type("ipam.type", &ipam_kind)].into_iter().flatten().collect();
    if reference_plugin_names().any(|name| name == plugin.kind) {
        findings.extend(lint_runtime_keys(&config));
        if ipam_kind.is_empty() && ipam.keys().any(|key| !key.eq_ignore_ascii_case("type")) {
            findings.push(Finding::warning("\"ipam\" has no \"type\", so the interface gets no address"));
        }
    }
    // An ipvlan may take its addresses from the plugin before it.
    if plugin.kind == "macvlan" && ipam_kind.is_empty() && json::get(&config, "nodeAccess") == Some(&true.into()) {
        findings.push(SharedLinks::no_address().into());
    }
    if ipam_kind == WHEREABOUTS {
        json::set(&mut config, "ipam", without_host_local_keys(ipam, &mut findings));
    }
    let config = Value::from(config);
    findings.extend(reference::lint(&config));
    match ipam_kind.as_str() {
        WHEREABOUTS => findings.extend(whereabouts::lint(&config)),
        DHCP => findings.extend(dhcp::lint(&config)),
        _ => {}
    }
    findings.extend(routing::lint_gateways(plugin));
    findings
}

fn lint_flannel(plugin: &PluginConfig) -> Vec<Finding> {
    let mut findings = lint_runtime_keys(&plugin.config);
    findings.extend(reference::lint(&plugin.config.clone().into()));
    findings.extend(flannel::lint_ignored_keys(&plugin.config));
    let placed = |finding: Finding| Finding { message: finding.message + " (flannel's delegate)", ..finding };
    findings.extend(flannel::delegate_of(plugin).iter().flat_map(lint_plugin).map(placed));
    findings
}

/// Warns if `network`, which a pod knows as `name`, may give one of the pod's requested `ips` to another pod.
pub fn lint_requested_ips(network: &Network, name: &str, ips: &[String]) -> Option<Finding> {
    let mut plugins = network.plugins.iter().filter(|_| !ips.is_empty());
    let address =
        plugins.find_map(|plugin| whereabouts::unreserved_request(&Value::from(plugin.config.clone()), ips))?;
    Some(Finding::warning(format!(
        "{name} does not reserve requested address {address}, and may give it to another pod; set \
         \"reserve_requested_ips\": true, or list it in \"exclude\""
    )))
}

/// Pods that name no IPAMClaim still start.
fn lint_obstacle_to_claims(network: &Network) -> Option<Finding> {
    json::get(network.config.as_object()?, ALLOW_KEY).filter(|allowed| **allowed == true)?;
    let mut configs = whereabouts::Network::all_in(&network.config, &network.name, None).into_iter().flatten();
    let key = configs.find_map(|config| config.obstacle_to_ipam_claims())?;
    Some(Finding::warning(format!(
        "a pod that names an IPAMClaim cannot start with {key}; remove that, or {ALLOW_KEY}"
    )))
}

/// Only a warning, since a node may have a plugin of just that name.
fn misspelt_type(key: &str, kind: &str) -> Option<Finding> {
    let known = reference_plugin_names().chain([WHEREABOUTS, DHCP]);
    let meant = closest(kind, known).filter(|meant| *meant != kind && !LOOKALIKES.contains(&kind))?;
    Some(Finding::warning(format!("{key} {} is not a known plugin; did you mean {meant:?}?", quote(kind))))
}

/// Finds misspellings of the keys that the runtime reads. It works on a config that is too broken to parse.
pub fn lint_runtime_keys(config: &Object) -> Vec<Finding> {
    let misspelt = |key: &String| {
        let meant = closest(key, RUNTIME_KEYS).filter(|meant| !meant.eq_ignore_ascii_case(key))?;
        Some(Finding::warning(format!("key {} is ignored; did you mean {meant:?}?", quote(key))))
    };
    config.keys().filter_map(misspelt).collect()
}

/// Takes them out, so that the parser does not report them again as misspellings.
fn without_host_local_keys(mut ipam: Object, findings: &mut Vec<Finding>) -> Object {
    for (key, advice) in HOST_LOCAL_KEYS {
        if json::take(&mut ipam, key).is_some() {
            let message = format!("key \"ipam.{key}\" is host-local's, and whereabouts ignores it; {advice}");
            findings.push(Finding::warning(message));
        }
    }
    ipam
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn messages(config: &Value) -> Vec<String> {
        let mut config = config.clone();
        config["name"] = "n".into();
        let first = if config["plugins"].is_array() { &mut config["plugins"][0] } else { &mut config };
        first.as_object_mut().unwrap().entry("master").or_insert("eth1".into());
        lint_network(&Network::new(config).unwrap()).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn each_mistake_draws_one_finding() {
        let with_ipam = |ipam| json!({"type": "macvlan", "ipam": ipam});
        for (config, expected) in [
            (json!({"type": "macvlan", "master": null, "mastr": "eth1"}), "did you mean \"master\"?"),
            (json!({"type": "macvlan", "master": null}), "name the link, or its subnet"),
            (json!({"type": "ipvlan", "master": ""}), "name the link, or its subnet"),
            (json!({"type": "ipvlan", "node_access": true}), "did you mean \"nodeAccess\"?"),
            (json!({"type": "macvlan", "nodeAccess": true}), "set ipam.type, or remove nodeAccess"),
            (
                json!({"type": "macvlan", "nodeAccess": true, "mode": "vepa", "ipam": {"type": "static"}}),
                "nodeAccess needs mode \"bridge\", not \"vepa\"; change either key",
            ),
            (json!({"type": "ipvlan", "nodeAccess": true, "linkInContainer": true}), "either it or linkInContainer"),
            (json!({"type": "macvlan", "vlanId": 7, "linkInContainer": true}), "either it or linkInContainer"),
            (json!({"type": "macvlan", "vlanId": 5000}), "vlanId 5000 is outside 1 to 4094"),
            (json!({"type": "ipvlan", "vlanId": 4095}), "vlanId 4095 is outside 1 to 4094"),
            (json!({"type": "mcvlan"}), "type \"mcvlan\" is not a known plugin; did you mean \"macvlan\"?"),
            (
                json!({"type": "bridge", ALLOW_KEY: true,
                    "ipam": {"type": "whereabouts", "range": "10.0.0.0/16", "node_slice_size": "/24"}}),
                "cannot start with ipam.node_slice_size; remove that, or allowPersistentIPs",
            ),
            (json!({"type": "Bridge"}), "did you mean \"bridge\"?"),
            (json!({"type": "macvlan", "ipma": {}}), "did you mean \"ipam\"?"),
            (json!({"cni_version": "1.0.0", "plugins": [{"type": "sbr"}]}), "did you mean \"cniVersion\"?"),
            (json!({"plugins": [{"type": "macvlan"}], "ipam": {}}), "move it into the first plugin"),
            (json!({"plugins": [{"type": "sriov"}, {"type": "tunning"}]}), "did you mean \"tuning\"? (plugins[1])"),
            (with_ipam(json!({"type": "wherabouts"})), "did you mean \"whereabouts\"?"),
            (with_ipam(json!({"range": "10.0.0.0/24"})), "so the interface gets no address"),
            (with_ipam(json!({"type": "dhcp", "priority": 9, "sendHostnam": true})), "did you mean \"sendHostname\"?"),
            (
                with_ipam(json!({"type": "whereabouts", "range": "10.0.0.0/24", "rangeStart": "10.0.0.9"})),
                "is host-local's, and whereabouts ignores it; did you mean \"range_start\"?",
            ),
        ] {
            let found = messages(&config);
            assert!(matches!(&found[..], [only] if only.ends_with(expected)), "{config}: {found:?}");
        }
    }

    #[test]
    fn an_ipvlan_may_take_its_master_from_the_plugin_before_it() {
        assert_eq!(messages(&json!({"plugins": [{"type": "eni"}, {"type": "ipvlan"}]})), [""; 0]);
    }

    #[test]
    fn other_peoples_plugins_pass_and_their_ipam_is_still_read() {
        for kind in ["sriov", "ovs", "macvtap", "vxlan", "ipoib", "calico", "cilium-cni", "route-override"] {
            let config = json!({"type": kind, "mastr": 1, "ipams": [], "ipam": {"type": "nv-ipam", "subnet": 1}});
            assert_eq!(messages(&config), [""; 0], "{kind}");
        }
        assert_eq!(messages(&json!({"type": "sriov", "ipam": {"type": "whereabouts", "range": "x"}})).len(), 1);
    }
}
