//! Ranges by node: nodes that have none, and pods whose node has left theirs.

use braid_cluster::Node;
use braid_netconf::whereabouts::Range;

use super::daemons::is_schedulable;
use super::view::View;
use super::{Check, Fault};
use crate::output::{Severity, listed};
use crate::pods::Pod;

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (name, definition) in &view.definitions {
        for network in definition.whereabouts.iter().filter(|network| network.selects_nodes()) {
            let pods = view.pods.iter().filter(|pod| view.covers(pod.namespace()) && pod.is_settled());
            faults.extend(pods.filter_map(|pod| left_its_range(view, name, &network.ranges, pod)));
            if view.covers(&definition.namespace) {
                faults.extend(nodes_without_range(view, name, &network.ranges));
            }
        }
    }
    faults
}

fn applies(range: &Range, node: &Node) -> bool {
    range.applies_to(|key| node.label(key))
}

fn nodes_without_range(view: &View<'_>, network: &str, ranges: &[Range]) -> Option<Fault> {
    // With one selector the network is for some nodes only. With several it is meant to cover them all.
    let is_for_all = ranges.iter().any(|range| range.node_selector() != ranges[0].node_selector());
    let waiting = view.pods.iter().filter(|pod| !pod.has_sandbox() && !pod.is_terminating());
    let asking = waiting.filter(|pod| pod.asked.iter().flatten().any(|asked| asked.qualified_name() == network));
    let needed_on: Vec<_> = asking.map(|pod| pod.node()).collect();
    let mut nodes: Vec<_> =
        view.nodes.values().filter(|node| !ranges.iter().any(|range| applies(range, node))).collect();
    nodes.retain(|node| (is_for_all && is_schedulable(node)) || needed_on.contains(&node.name()));
    let is_needed = nodes.iter().any(|node| needed_on.contains(&node.name()));
    (!nodes.is_empty()).then(|| Fault {
        check: Check::NodeRange,
        severity: if is_needed { Severity::Error } else { Severity::Warning },
        subject: network.to_owned(),
        message: format!(
            "no range of network {network} applies on {}, so its pods cannot start there",
            listed(nodes.iter().map(|node| node.name()), ", ")
        ),
        remedy: format!(
            "Give each node the labels of the range that its link has, such as {}. Or keep the pods off it, or add a \
             range for it:",
            ranges[0].node_selector_text()
        ),
        commands: vec![view.edit_network(network)],
    })
}

fn left_its_range(view: &View<'_>, network: &str, ranges: &[Range], pod: &Pod) -> Option<Fault> {
    let node = view.nodes.get(pod.node())?;
    let mut addresses = pod.interfaces().iter().filter(|entry| entry.name == network).flat_map(|entry| &entry.ips);
    let (address, range) = addresses.find_map(|address| {
        let mut issuing = ranges.iter().filter(|range| range.issues(*address));
        Some((address, issuing.clone().next()?)).filter(|_| !issuing.any(|range| applies(range, node)))
    })?;
    let (name, labels) = (pod.qualified_name(), range.node_selector_text());
    Some(Fault {
        check: Check::NodeRange,
        severity: Severity::Warning,
        subject: format!("{name} on {network}"),
        message: format!(
            "pod {name} has {address} of network {network}, but {} no longer has the labels {labels}",
            pod.node()
        ),
        remedy: "If the node is on the same link as before, put the labels back. Only if it has moved, and another \
                 range applies there, start the pod again:"
            .to_owned(),
        commands: vec![view.delete_pod(pod.namespace(), pod.name())],
    })
}
