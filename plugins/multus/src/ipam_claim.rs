//! `ipam-claim-reference`: handing the IPAMClaim that a pod names down to the plugins.
//!
//! The reference is written into each plugin's config, so the record, the cached result, DEL and repair all have it.

use braid_cni::runtime::Network;
use braid_cni::{Error, Finding, Result, json, quote};
use braid_netconf::ipam_claim::{ALLOW_KEY, ClaimReference, KEY};
use braid_netconf::pod_identity::{IdentityKeys, honours_claims, reads_claims_from_pod};
use serde_json::json;

use crate::delegate::{Delegate, edit_plugins};
use crate::selection::{Request, Selection};

pub(crate) const ITEM_KEY: &str = "ipam-claim-reference";

/// Gives the plugins of a network that `allows_claims` the pod's reference. No other network's plugins get one.
pub(crate) fn apply(
    delegate: &mut Delegate,
    allows_claims: bool,
    request: &Request,
    is_migration_target: bool,
    attached: &[Delegate],
) -> Result<()> {
    check_request(request, &delegate.network)?;
    let name = &request.ipam_claim;
    let has_claim = |other: &&Delegate| reference_of(&other.network).claim() == Some(name);
    if let Some(other) = attached.iter().find(has_claim).filter(|_| !reads_claims_from_pod(&delegate.network)) {
        let (name, first, second) = (quote(name), other.ifname(), delegate.ifname());
        return Err(Error::config(format!(
            "{ITEM_KEY} {name} is on both {first} and {second}; give each interface a claim of its own"
        )));
    }
    let reference = ClaimReference { name: name.clone(), migration_target: is_migration_target };
    if allows_claims || delegate.network.plugins.iter().any(|plugin| json::get(&plugin.config, KEY).is_some()) {
        delegate.network = with_reference(&delegate.network, allows_claims.then_some(&reference))?;
    }
    Ok(())
}

/// The reference that [`apply`] gave the network's plugins. It is empty if there is none.
pub(crate) fn reference_of(network: &Network) -> ClaimReference {
    let given = network.plugins.first().and_then(|plugin| json::get(&plugin.config, KEY));
    given.and_then(|value| json::decode(value).ok()).unwrap_or_default()
}

pub(crate) fn with_reference(network: &Network, reference: Option<&ClaimReference>) -> Result<Network> {
    edit_plugins(network, |plugin| {
        match reference {
            Some(reference) => json::set(plugin, KEY, json!(reference)),
            None => drop(json::take(plugin, KEY)),
        }
        Ok(())
    })
}

/// OVN-Kubernetes takes `ips` beside a claim, and KubeVirt's ipam-extensions sends it both.
fn check_request(request: &Request, network: &Network) -> Result<()> {
    if request.ipam_claim.is_empty() || reads_claims_from_pod(network) {
        return Ok(());
    }
    let in_cni_args = json::get(&request.cni_args, "ips").is_some_and(|ips| !crate::settings::is_blank(ips));
    let other = match (request.ips.is_empty(), in_cni_args) {
        (false, _) => "ips",
        (true, true) => "cni-args.ips",
        (true, false) => return Ok(()),
    };
    let name = quote(&request.ipam_claim);
    Err(Error::config(format!("{ITEM_KEY} {name} and {other} both choose the addresses; remove one")))
}

/// Why the claim that `request` names would not keep the pod's addresses on `network`, which the pod knows as `name`.
pub(crate) fn lint(request: &Request, name: &str, network: &Network) -> Option<Finding> {
    if request.ipam_claim.is_empty() || reads_claims_from_pod(network) {
        return None;
    }
    if let Err(error) = check_request(request, network) {
        return Some(error.into());
    }
    let remedy = if !IdentityKeys::of(network).ok()?.allow_persistent_ips {
        format!("set \"{ALLOW_KEY}\": true at the top level of {name}")
    } else if !honours_claims(network) {
        format!("use the whereabouts IPAM in {name}")
    } else {
        return None;
    };
    Some(Finding::warning(format!("{ITEM_KEY} {} keeps no address; {remedy}", quote(&request.ipam_claim))))
}

/// Finds a claim that two items name. Whether that fails the ADD depends on their networks.
pub(crate) fn lint_repeats(selections: &[Selection]) -> Option<Finding> {
    let mut seen = std::collections::HashSet::new();
    let mut named = selections.iter().map(|item| &item.request.ipam_claim).filter(|name| !name.is_empty());
    let repeated = quote(named.find(|name| !seen.insert(*name))?);
    Some(Finding::warning(format!("{ITEM_KEY} {repeated} is in two items; give each interface a claim of its own")))
}
