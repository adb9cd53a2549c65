//! One MAC address on two pods.

use std::collections::HashMap;

use braid_cni::Finding;

use super::placement::{Placement, Replicas};
use super::pods::PodSpec;
use super::{Definitions, Location};

const REMEDY: &str = "give each pod its own, or remove \"mac\" and set \"stableMac\": true in the network";

pub(super) fn find<'a>(
    pods: impl Iterator<Item = (&'a PodSpec, &'a Placement)>,
    definitions: &Definitions,
) -> Vec<(&'a Location, Finding)> {
    let (mut first_users, mut findings) = (HashMap::new(), Vec::new());
    for (pod, Placement { replicas, node, machine, .. }) in pods {
        let Some((location, selections)) = pod.selections() else { continue };
        for selection in selections {
            let shared = machine.as_deref().or(selection.ipam_claim());
            let user = shared.map(|name| format!("{}/{name}", pod.namespace)).or(location.object.clone());
            let network = selection.qualified_name();
            let definition = definitions.get(&network);
            let Some(mac) = selection.fixed_mac(definition.and_then(|each| each.network.as_ref())) else { continue };
            let crosses_nodes = definition.is_none_or(|each| each.crosses_nodes());
            let fault = format!("MAC {mac} on network {network}");
            let key = (network, mac, (!crosses_nodes).then_some(node));
            let (first_user, first) = first_users.entry(key).or_insert((user.clone(), location));
            if *replicas == Replicas::Several || (*replicas == Replicas::OnEachNode && crosses_nodes) {
                findings.push((location, Finding::warning(format!("each of its pods has {fault}; {REMEDY}"))));
            } else if let Some(other) = first.object.as_ref().filter(|_| *first_user != user) {
                findings.push((location, Finding::warning(format!("{other} also has {fault}; {REMEDY}"))));
            }
        }
    }
    findings
}
