//! Pods that a network with `by_ordinal` has no address for.

use std::collections::HashMap;
use std::ops::Range;

use braid_cni::Finding;

use super::placement::{Controller, Placement};
use super::pods::PodSpec;
use super::{Definitions, Location, error};

pub fn find<'a>(
    pods: impl Iterator<Item = (&'a PodSpec, &'a Placement)>,
    definitions: &Definitions,
) -> Vec<(&'a Location, Finding)> {
    let (mut sets, mut findings) = (HashMap::<String, Vec<(String, &Range<u64>)>>::new(), Vec::new());
    for (pod, Placement { controller, .. }) in pods {
        let Some((location, selections)) = pod.selections() else { continue };
        for selection in selections {
            let name = selection.qualified_name();
            let mut networks = definitions.get(&name).into_iter().flat_map(|definition| &definition.whereabouts);
            let Some(network) = networks.find(|network| network.by_ordinal) else { continue };
            let fault = match controller {
                _ if !selection.ips().is_empty() => {
                    Some("chooses the pod's address, as \"ips\" does; remove one".to_owned())
                }
                Controller::Unknown => None,
                Controller::Other => Some("needs a StatefulSet's replica; use another network".to_owned()),
                Controller::StatefulSet { name: set, ordinals } => {
                    let (set, earlier) = (format!("{}/{set}", pod.namespace), sets.entry(name.clone()).or_default());
                    let short = network.ranges.iter().find(|range| range.capacity() < ordinals.end.into());
                    let short = short.map(|range| {
                        format!("has no address for ordinal {} in range {range}; widen it", ordinals.end - 1)
                    });
                    let other = earlier
                        .iter()
                        .find(|(other, its)| *other != set && its.start < ordinals.end && ordinals.start < its.end);
                    let shared = other.map(|(other, _)| {
                        format!("gives StatefulSet {other} the same addresses; give each set a network and a range of its own")
                    });
                    earlier.push((set, ordinals));
                    short.or(shared)
                }
            };
            findings.extend(fault.map(|fault| (location, error(format!("by_ordinal in network {name} {fault}")))));
        }
    }
    findings
}
