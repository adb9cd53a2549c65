//! `allowPersistentIPs` and `stableMac`: the keys at a network's top level that tie addresses to a workload and not to a
//! sandbox. Multus reads them, and hands what follows from them down to each plugin.

use braid_cni::runtime::Network;
use braid_cni::{Call, Error, Finding, Mac, Result, json};
use serde::Deserialize;
use serde_json::Value;

use crate::ipam_claim::ALLOW_KEY;

pub const STABLE_MAC_KEY: &str = "stableMac";
/// The key that Multus sets at the top level of each plugin's config on a network with [`STABLE_MAC_KEY`]: the MAC
/// address that the interface must have before IPAM runs.
pub const INTERFACE_MAC_KEY: &str = "interfaceMac";
const OVN_KUBERNETES: &str = "ovn-k8s-cni-overlay";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IdentityKeys {
    #[serde(rename = "allowPersistentIPs")]
    pub allow_persistent_ips: bool,
    pub stable_mac: bool,
}

impl IdentityKeys {
    pub fn of(network: &Network) -> Result<Self> {
        json::decode::<Self>(&network.config)?.checked_against(network)
    }

    fn checked_against(self, network: &Network) -> Result<Self> {
        for plugin in network.plugins.iter().filter(|_| self.stable_mac).map(crate::flannel::or_delegate) {
            if plugin.kind == "ipvlan" {
                return Err(Error::config(
                    "stableMac cannot be used with ipvlan, which has its parent's MAC address; use macvlan, or remove \
                     stableMac",
                ));
            }
            if json::get(&plugin.config, "mac").is_some_and(|mac| mac != "") {
                return Err(Error::config("stableMac and mac are both set; remove one"));
            }
        }
        Ok(self)
    }
}

/// The value of [`INTERFACE_MAC_KEY`].
pub fn interface_mac(call: &Call) -> Result<Option<Mac>> {
    let text = call.member(INTERFACE_MAC_KEY).map(|value| json::decode_at::<String>(value, INTERFACE_MAC_KEY));
    text.transpose()?.map(|text| text.parse::<Mac>().map_err(|error| error.within(INTERFACE_MAC_KEY))).transpose()
}

/// OVN-Kubernetes finds a pod's claim in the pod's own annotations, and has its own rules for it.
pub fn reads_claims_from_pod(network: &Network) -> bool {
    network.plugins.iter().any(|plugin| plugin.kind == OVN_KUBERNETES)
}

/// Whether one of the network's plugins is known to give a pod its claim's addresses.
pub fn honours_claims(network: &Network) -> bool {
    reads_claims_from_pod(network) || network.plugins.iter().any(|plugin| crate::ipam_type(plugin) == "whereabouts")
}

/// Finds the keys misspelt, of the wrong type, contradicted, or in a place where nothing reads them.
pub fn lint(network: &Network) -> Vec<Finding> {
    let mut findings = Vec::new();
    let decoded = json::decode_noting::<IdentityKeys>(&network.config, "", &mut findings);
    match decoded.and_then(|keys| keys.checked_against(network)) {
        Ok(keys) if keys.allow_persistent_ips && !honours_claims(network) => {
            findings
                .push(Finding::warning(format!("{ALLOW_KEY} keeps no address unless ipam.type is \"whereabouts\"")));
        }
        checked => findings.extend(checked.err().map(Finding::from)),
    }
    for (index, plugin) in network.plugins.iter().enumerate().filter(|_| !reads_claims_from_pod(network)) {
        let place = if network.is_list { format!("plugins[{index}].") } else { String::new() };
        let ipam = json::get(&plugin.config, "ipam").and_then(Value::as_object);
        for (object, within) in [(network.is_list.then_some(&plugin.config), ""), (ipam, "ipam.")] {
            for key in [ALLOW_KEY, STABLE_MAC_KEY] {
                if object.is_some_and(|object| json::get(object, key).is_some()) {
                    let message = format!("key \"{place}{within}{key}\" is ignored; move it to the config's top level");
                    findings.push(Finding::warning(message));
                }
            }
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use braid_cni::Severity::{Error, Warning};
    use serde_json::json;

    use super::*;

    fn findings(mut config: Value) -> Vec<Finding> {
        config["name"] = "n".into();
        crate::lint_network(&Network::new(config).unwrap())
    }

    #[test]
    fn the_keys_in_their_place_draw_no_finding() {
        let bridge = json!({"type": "bridge", "ipam": {"type": "whereabouts", "range": "10.0.0.0/24"}});
        assert_eq!(findings(json!({"plugins": [bridge], ALLOW_KEY: true, STABLE_MAC_KEY: true})), []);
        assert_eq!(findings(json!({"type": OVN_KUBERNETES, ALLOW_KEY: true})), []);
    }

    #[test]
    fn each_mistake_with_a_key_draws_one_finding_that_names_it() {
        for (config, severity, expected) in [
            (json!({"type": "bridge", STABLE_MAC_KEY: "yes"}), Error, "stableMac"),
            (json!({"type": "bridge", "stable_mac": true}), Warning, "did you mean \"stableMac\"?"),
            (json!({"type": "sriov", "allowPersistentIP": true}), Warning, "did you mean \"allowPersistentIPs\"?"),
            (json!({"type": "bridge", ALLOW_KEY: true}), Warning, "unless ipam.type is \"whereabouts\""),
            (json!({"plugins": [{"type": "bridge", ALLOW_KEY: true}]}), Warning, "\"plugins[0].allowPersistentIPs\""),
            (json!({"type": "sriov", "ipam": {STABLE_MAC_KEY: true}}), Warning, "\"ipam.stableMac\" is ignored"),
            (json!({"type": "ipvlan", "master": "eth1", STABLE_MAC_KEY: true}), Error, "cannot be used with ipvlan"),
            (json!({"type": "tap", "mac": "02:00:00:00:00:01", STABLE_MAC_KEY: true}), Error, "stableMac and mac"),
        ] {
            let found = findings(config);
            let is_expected = |only: &Finding| only.severity == severity && only.message.contains(expected);
            assert!(matches!(&found[..], [only] if is_expected(only)), "{expected}: {found:?}");
        }
    }
}
