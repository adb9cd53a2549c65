//! `stableMac`: a MAC address that follows a pod's name.

use braid_cni::json::{self, Object};
use braid_cni::{CniResult, Code, Error, Finding, Mac, Result};
use braid_netconf::dhcp;
use braid_netconf::pod_identity::{INTERFACE_MAC_KEY, IdentityKeys, STABLE_MAC_KEY};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::delegate::{Delegate, edit_plugins};
use crate::selection::Request;

/// Users write these addresses into DHCP reservations and licences, so the derivation must never change.
fn derive(namespace: &str, pod: &str, network: &str, ifname: &str) -> Mac {
    let mut bytes = Sha256::digest(format!("{namespace}/{pod}/{network}/{ifname}"))[..6].to_vec();
    // Unicast and locally administered. The top bit is clear, because libvirt refuses a guest's address that starts with fe.
    bytes[0] = bytes[0] & 0x7c | 0x02;
    bytes.into()
}

/// Gives the attachment the MAC address that the pod requests, or else the derived one, in each way that a plugin may
/// look for it.
pub(crate) fn apply(delegate: &mut Delegate, request: &Request) -> Result<()> {
    let in_cni_args = json::get(&request.cni_args, "mac").and_then(Value::as_str).unwrap_or_default();
    let requested = [request.mac.as_str(), in_cni_args].into_iter().find(|text| !text.is_empty());
    let mac = match (requested, delegate.pod()) {
        (Some(text), _) => text.parse()?,
        (None, Some(pod)) => derive(&pod.namespace, &pod.name, &delegate.network.name, delegate.ifname()),
        (None, None) => {
            let message = format!("{STABLE_MAC_KEY} needs K8S_POD_NAMESPACE and K8S_POD_NAME in CNI_ARGS");
            return Err(Error::new(Code::INVALID_ENVIRONMENT, message));
        }
    };
    delegate.mac = mac.to_string();
    delegate.attachment.capability_args.insert("mac".into(), delegate.mac.as_str().into());
    delegate.network = edit_plugins(&delegate.network, |plugin| {
        json::set(plugin, INTERFACE_MAC_KEY, delegate.mac.as_str());
        // A capability's value would replace the whole of a `runtimeConfig` that the network's author wrote.
        if json::get(plugin, "runtimeConfig").is_none() {
            set_within(plugin, "capabilities", "mac", true.into());
        }
        if requested.is_none() && has_default_client_id(plugin) {
            set_within(plugin, "ipam", "clientID", "pod-name".into());
        }
        Ok(())
    })?;
    Ok(())
}

/// The default client id changes with each sandbox. A server that goes by it, as Kea does, would see a second client
/// ask for the reserved address while the first one's lease still runs.
fn has_default_client_id(plugin: &Object) -> bool {
    let ipam = json::get(plugin, "ipam").and_then(Value::as_object);
    let provides_none = |config: dhcp::Config| config.provided.iter().all(|option| option.code != dhcp::CLIENT_ID);
    ipam.is_some_and(|ipam| {
        json::get(ipam, "type").is_some_and(|kind| kind == "dhcp") && json::get(ipam, "clientID").is_none()
    }) && dhcp::Config::parse(&plugin.clone().into(), &mut Vec::new()).is_ok_and(provides_none)
}

fn set_within(plugin: &mut Object, section: &str, key: &str, value: Value) {
    let mut inner = json::take(plugin, section).and_then(|inner| inner.as_object().cloned()).unwrap_or_default();
    json::set(&mut inner, key, value);
    json::set(plugin, section, inner);
}

/// Notices a plugin that took no notice.
pub(crate) fn lint_result(delegate: &Delegate, result: &CniResult) -> Option<Finding> {
    IdentityKeys::of(&delegate.network).ok().filter(|keys| keys.stable_mac)?;
    let link = result.interfaces.iter().find(|link| link.name == delegate.ifname() && !link.sandbox.is_empty())?;
    (!link.mac.is_empty() && !link.mac.eq_ignore_ascii_case(&delegate.mac)).then(|| {
        Finding::warning(format!(
            "{STABLE_MAC_KEY} had no effect: the plugins of {} gave {} another address than {}; list tuning after them",
            delegate.name, link.name, delegate.mac
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value is also in docs/multus.md, with the command that gives it.
    #[test]
    fn the_derivation_stays_as_it_is() {
        assert_eq!(derive("default", "licence-0", "licensed", "net1").to_string(), "52:6f:72:e6:61:54");
    }

    #[test]
    fn derived_addresses_are_unicast_local_distinct_and_fit_for_libvirt() {
        let all: std::collections::HashSet<_> =
            (0..2000).map(|n| derive("ns", &format!("db-{n}"), "lan", "net1")).collect();
        assert_eq!(all.len(), 2000);
        assert!(all.iter().all(|mac| mac.as_bytes()[0] & 0x83 == 0x02));
    }
}
