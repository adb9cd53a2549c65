//! MAC addresses that two running pods have on one link.

use std::collections::BTreeMap;

use super::view::View;
use super::{Check, Fault};
use crate::output::{Severity, listed};
use crate::pods::{Pod, keep_one_of_each_workload};

/// Plugins whose interfaces each need a MAC of their own. Those of `ipvlan` and `vlan` have their parent's.
const OWN_MAC_PLUGINS: [&str; 3] = ["macvlan", "bridge", "sriov"];
const REMEDY: &str = "Give each pod its own \"mac\", or remove that key from the pods and the network and set \"stableMac\": \
                      true. Then start the newer pods again:";

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let mut users = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in view.pods.iter().filter(|pod| pod.is_settled()) {
        // A device that a user-space driver has may report zeros.
        for entry in pod.interfaces().iter().filter(|entry| entry.mac.contains(|c| c != '0' && c != ':')) {
            let Some(definition) = view.definitions.get(&entry.name) else { continue };
            if definition.plugins().first().is_some_and(|plugin| OWN_MAC_PLUGINS.contains(&plugin.kind.as_str())) {
                let node = (!definition.crosses_nodes()).then_some(pod.node());
                users.entry((&entry.name, entry.mac.to_ascii_lowercase(), node)).or_default().push(pod);
            }
        }
    }
    let fault = |((network, mac, _), mut pods): ((&String, String, _), Vec<&Pod>)| {
        keep_one_of_each_workload(&mut pods);
        let names = || listed(pods.iter().map(|pod| format!("{} on {}", pod.qualified_name(), pod.node())), " and ");
        (pods.len() > 1 && pods.iter().any(|pod| view.covers(pod.namespace()))).then(|| Fault {
            check: Check::Duplicate,
            severity: Severity::Error,
            subject: format!("{mac} of {network}"),
            message: format!("MAC {mac} of network {network} is in use by pods {}", names()),
            remedy: REMEDY.to_owned(),
            commands: pods[1..].iter().map(|pod| view.delete_pod(pod.namespace(), pod.name())).collect(),
        })
    };
    users.into_iter().filter_map(fault).collect()
}
