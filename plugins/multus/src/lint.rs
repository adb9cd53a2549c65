//! What is wrong or suspect in a network's config, by its plugins' own parsers. A pod's event at ADD and
//! `kubectl braid lint` both come from here.

use braid_cni::json::{self, Object};
use braid_cni::runtime::{Network, PluginConfig};
use braid_cni::{Finding, closest, quote};
use serde_json::Value;

use crate::catalog::parse_definition;
use crate::delegate::requested_capabilities;
use crate::selection::Selection;

const WHEREABOUTS: &str = "whereabouts";
const DHCP: &str = "dhcp";
/// Other people's plugins whose names are one slip away from ours.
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

/// Checks the `spec.config` of the NetworkAttachmentDefinition `name`. Plugins that are not Braid's draw no findings.
pub fn lint_definition(name: &str, config: &str) -> Vec<Finding> {
    match parse_definition(name, config) {
        Ok(network) => lint_network(&network),
        Err(error) => {
            let parsed = crate::limits::parse(config, "").unwrap_or_default();
            let slips = parsed.as_object().map(runtime_key_slips).unwrap_or_default();
            slips.into_iter().chain([error.into()]).collect()
        }
    }
}

/// What a pod asks for in `selection` that `network` will not give it, or not keep from other pods.
pub fn lint_selection(selection: &Selection, network: &Network) -> Vec<Finding> {
    // These two also travel in CNI_ARGS.
    let has_other_route = |key: &str| key == "ips" || key == "mac";
    let declared = |key: &String| network.plugins.iter().any(|plugin| plugin.capabilities.contains(key));
    let name = selection.qualified_name();
    let unreserved = network.plugins.iter().filter(|_| !selection.ips().is_empty()).find_map(|plugin| {
        braid_netconf::whereabouts::unreserved_request(&Value::from(plugin.config.clone()), selection.ips())
    });
    let unreserved = unreserved.map(|address| {
        Finding::warning(format!(
            "{name} does not reserve requested address {address}, and may give it to another pod; set \
             \"reserve_requested_ips\": true, or list it in \"exclude\""
        ))
    });
    (requested_capabilities(&selection.request).into_iter())
        .filter(|(key, _)| !has_other_route(key) && !declared(key))
        .map(|(key, _)| Finding::warning(format!("{key} is ignored: no plugin of {name} has that capability")))
        .chain(unreserved)
        .collect()
}

pub(crate) fn lint_network(network: &Network) -> Vec<Finding> {
    let list = network.config.as_object().filter(|_| network.is_list);
    let mut findings = list.map(runtime_key_slips).unwrap_or_default();
    if list.is_some_and(|list| json::get(list, "ipam").is_some()) {
        findings.push(Finding::warning("key \"ipam\" is ignored beside \"plugins\"; move it into the first plugin"));
    }
    for (index, plugin) in network.plugins.iter().enumerate() {
        let place = if network.is_list { format!(" (plugins[{index}])") } else { String::new() };
        let placed = |finding: Finding| Finding { message: finding.message + &place, ..finding };
        findings.extend(lint_plugin(plugin).into_iter().map(placed));
    }
    findings
}

fn lint_plugin(plugin: &PluginConfig) -> Vec<Finding> {
    let mut config = plugin.config.clone();
    let ipam = json::get(&config, "ipam").and_then(Value::as_object).cloned().unwrap_or_default();
    let ipam_kind = json::get(&ipam, "type").and_then(Value::as_str).unwrap_or_default().to_owned();
    let mut findings: Vec<_> =
        [type_slip("type", &plugin.kind), type_slip("ipam.type", &ipam_kind)].into_iter().flatten().collect();
    if braid_plugins::names().any(|name| name == plugin.kind) {
        findings.extend(runtime_key_slips(&config));
        if ipam_kind.is_empty() && ipam.keys().any(|key| !key.eq_ignore_ascii_case("type")) {
            findings.push(Finding::warning("\"ipam\" has no \"type\", so the interface gets no address"));
        }
    }
    if ipam_kind == WHEREABOUTS {
        json::set(&mut config, "ipam", without_host_local_keys(ipam, &mut findings));
    }
    let config = Value::from(config);
    findings.extend(braid_plugins::lint(&config));
    match ipam_kind.as_str() {
        WHEREABOUTS => findings.extend(braid_netconf::whereabouts::lint(&config)),
        DHCP => findings.extend(braid_dhcp::lint(&config)),
        _ => {}
    }
    findings
}

/// Only a warning, since a node may have a plugin of just that name.
fn type_slip(key: &str, kind: &str) -> Option<Finding> {
    let known = braid_plugins::names().chain([WHEREABOUTS, DHCP]);
    let meant = closest(kind, known).filter(|meant| *meant != kind && !LOOKALIKES.contains(&kind))?;
    Some(Finding::warning(format!("{key} {} is not a known plugin; did you mean {meant:?}?", quote(kind))))
}

fn runtime_key_slips(config: &Object) -> Vec<Finding> {
    let slip = |key: &String| {
        let meant = closest(key, RUNTIME_KEYS).filter(|meant| !meant.eq_ignore_ascii_case(key))?;
        Some(Finding::warning(format!("key {} is ignored; did you mean {meant:?}?", quote(key))))
    };
    config.keys().filter_map(slip).collect()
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
        lint_definition("n", &config.to_string()).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn each_slip_draws_one_finding() {
        let with_ipam = |ipam| json!({"type": "macvlan", "ipam": ipam});
        for (config, expected) in [
            (json!({"type": "macvlan", "mastr": "eth1"}), "key \"mastr\" is ignored; did you mean \"master\"?"),
            (json!({"type": "mcvlan"}), "type \"mcvlan\" is not a known plugin; did you mean \"macvlan\"?"),
            (json!({"type": "Bridge"}), "did you mean \"bridge\"?"),
            (json!({"type": "macvlan", "ipma": {}}), "did you mean \"ipam\"?"),
            (json!({"cni_version": "1.0.0", "plugins": [{"type": "sbr"}]}), "did you mean \"cniVersion\"?"),
            (json!({"plugins": [{"type": "macvlan"}], "ipam": {}}), "move it into the first plugin"),
            (json!({"plugins": [{"type": "sriov"}, {"type": "tunning"}]}), "did you mean \"tuning\"? (plugins[1])"),
            (with_ipam(json!({"type": "wherabouts"})), "did you mean \"whereabouts\"?"),
            (with_ipam(json!({"range": "10.0.0.0/24"})), "so the interface gets no address"),
            (with_ipam(json!({"type": "dhcp", "sendHostnam": true})), "did you mean \"sendHostname\"?"),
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
    fn a_requested_address_that_the_range_may_issue_again_draws_a_warning() {
        let found = |address: &str, reserve: bool| {
            let config = json!({"type": "macvlan", "ipam": {"type": "whereabouts", "range": "10.0.0.0/24",
                "exclude": ["10.0.0.8/32"], "reserve_requested_ips": reserve}});
            let mut selection = Selection::default();
            selection.request.ips = vec![address.to_owned()];
            lint_selection(&selection, &parse_definition("n", &config.to_string()).unwrap())
        };
        let warned = found("10.0.0.7/24", false);
        assert!(matches!(&warned[..], [only] if only.message.contains("requested address 10.0.0.7,")), "{warned:?}");
        for (address, reserve) in [("10.0.0.7/24", true), ("10.0.0.8/24", false), ("10.0.1.7/24", false)] {
            assert!(found(address, reserve).is_empty(), "{address}");
        }
    }

    #[test]
    fn a_config_that_cannot_run_still_has_its_slip_named() {
        let found = messages(&json!({"tpye": "macvlan"}));
        assert!(found[0].ends_with("did you mean \"type\"?") && found[1].contains("needs a \"type\""), "{found:?}");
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
