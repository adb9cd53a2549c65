//! Addresses that two pods have, that no record protects, or that nobody uses.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use braid_cluster::{NodeState, OUT_OF_SERVICE};
use braid_reconciler::{Duplicate, Held, Inventory, Verdict};

use super::view::View;
use super::{Check, Fault};
use crate::addresses::{self, NamespaceRecords, may_be_live, scoped};
use crate::networks::{Definition, Definitions};
use crate::output::{Severity, age, counted, listed};
use crate::pods::Pod;

/// Starting a pod again cures nothing while it asks for the address.
const RESERVE_REMEDY: &str = "A pod asks for it in \"ips\", which the network does not reserve. Set \"reserve_requested_ips\": true, \
                       or list the address in \"exclude\", before you delete a pod:";

const UNRECORDED_REMEDY: &str = "Braid's Whereabouts daemon claims it again by itself, so check that the node's is ready. \
                                 Only if this stays, start the pod again before another is given that address:";

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let mut duplicates: Vec<_> = view.namespaces.iter().flat_map(|records| records.inventory.duplicates()).collect();
    duplicates.retain(|duplicate| !is_one_workload(view, duplicate));
    let mut duplicated = HashSet::new();
    duplicates.retain(|duplicate| duplicated.insert((duplicate.network_name.clone(), duplicate.address)));
    let mut faults: Vec<_> = duplicates.iter().filter_map(|duplicate| issued_twice(view, duplicate)).collect();
    faults.extend(reported_twice(view));
    faults.extend(unrecorded(view, &duplicated));

    let mut by_unreachable_node = BTreeMap::<_, Vec<_>>::new();
    for (NamespaceRecords { inventory, .. }, held) in addresses::all(&view.namespaces) {
        if !addresses::is_covered(view.session, inventory, held) {
            continue;
        }
        let unreachable_since = held.users().filter(|user| may_be_live(&inventory.verdict(user))).find_map(|user| {
            let (name, node) = view.nodes.get_key_value(inventory.node(user)?)?;
            Some((name, node.unreachable_since().filter(|_| node.state() != NodeState::OutOfService)?))
        });
        match (inventory.verdict(held), unreachable_since) {
            (_, Some(since)) => by_unreachable_node.entry(since).or_default().push(held.address),
            (Verdict::SetAside { mac, .. }, _) => faults.extend(foreign_host(view, inventory, held, &mac)),
            // Whatever became of its pods, the address is for the next one.
            _ if inventory.is_listed(held) => {}
            (verdict, _) => faults.extend(leak(view, held, &verdict)),
        }
    }
    faults.extend(
        by_unreachable_node.into_iter().map(|((node, since), held)| unreachable(view, node, &age(since), &held)),
    );
    faults
}

/// The pods of an IPAMClaim share its address even while its record is missing.
fn is_one_workload(view: &View<'_>, Duplicate { users, .. }: &Duplicate) -> bool {
    let workload = |uid: &str| view.pods.iter().find(|pod| pod.uid() == uid).map(Pod::workload);
    let mut workloads = users.iter().map(|user| workload(&user.pod.uid));
    workloads.next().flatten().is_some_and(|first| workloads.all(|other| other == Some(first)))
}

fn issued_twice(view: &View<'_>, Duplicate { address, network_name, users }: &Duplicate) -> Option<Fault> {
    // A pod that got the address before `network_name` was edited had it first.
    let mut users = Vec::from_iter(users);
    users.sort_by_key(|user| {
        let podref = format!("{}/{}", user.pod.namespace, user.pod.name);
        !is_recorded_under_former_name(view, &podref, &user.interface, network_name, *address)
    });
    let (keeps_it, subject) = (&users.first()?.pod, scoped(*address, network_name));
    let pods = users.iter().map(|user| format!("{}/{} on {}", user.pod.namespace, user.pod.name, user.node));
    let others = users.iter().map(|user| &user.pod).filter(|pod| *pod != keeps_it);
    let is_user =
        |pod: &&Pod| users.iter().any(|user| user.pod.namespace == pod.namespace() && user.pod.name == pod.name());
    let requested_from = view
        .pods
        .iter()
        .filter(is_user)
        .find_map(|pod| network_of_unreserved_request(&view.definitions, pod, *address));
    let edit = requested_from.map(|network| view.edit_network(&network));
    let remedy = if edit.is_some() {
        RESERVE_REMEDY.to_owned()
    } else {
        format!("Leave it to {}/{}; a pod that starts again gets another address:", keeps_it.namespace, keeps_it.name)
    };
    users.iter().any(|user| view.covers(&user.pod.namespace)).then(|| Fault {
        check: Check::Duplicate,
        severity: Severity::Error,
        message: format!("{subject} is in use by pods {}", listed(pods, " and ")),
        subject,
        remedy,
        commands: edit.into_iter().chain(others.map(|pod| view.delete_pod(&pod.namespace, &pod.name))).collect(),
    })
}

/// Whether the interface got its address before its network's `network_name` became `current`. Nodes leave such an
/// address alone, since the pod's network-status ties it to the network.
fn is_recorded_under_former_name(
    view: &View<'_>,
    podref: &str,
    interface: &str,
    current: &str,
    address: IpAddr,
) -> bool {
    view.namespaces.iter().any(|NamespaceRecords { inventory, .. }| {
        let other_names = view.scopes.iter().filter(|name| *name != current);
        other_names.flat_map(|name| inventory.holders(name, address)).flat_map(Held::users).any(|held| {
            // Upstream's older records name no interface.
            let is_its_interface = held.holder.ifname.is_empty() || held.holder.ifname == interface;
            held.holder.podref == podref && is_its_interface && inventory.pod(held).is_some()
        })
    })
}

/// The network that the pod asks for `address`, and that does not reserve it.
fn network_of_unreserved_request(definitions: &Definitions, pod: &Pod, address: IpAddr) -> Option<String> {
    pod.asked.iter().flatten().find_map(|selection| {
        let name = selection.qualified_name();
        let mut configs = definitions.get(&name)?.plugins().iter().map(|plugin| plugin.config.clone().into());
        let is_unreserved = configs.any(|config| {
            selection
                .ips()
                .chunks(1)
                .any(|ip| braid_netconf::whereabouts::unreserved_request(&config, ip) == Some(address))
        });
        is_unreserved.then_some(name)
    })
}

/// Each address that a running pod reports on a network that is defined.
fn reported<'a>(view: &'a View<'_>) -> impl Iterator<Item = (&'a Pod, &'a Definition, IpAddr)> {
    let interfaces = view.pods.iter().filter(|pod| pod.is_settled());
    let interfaces = interfaces.flat_map(|pod| pod.interfaces().iter().map(move |entry| (pod, entry)));
    let defined = interfaces.filter_map(|(pod, entry)| Some((pod, view.definitions.get(&entry.name)?, &entry.ips)));
    defined.flat_map(|(pod, definition, ips)| ips.iter().map(move |address| (pod, definition, *address)))
}

/// Duplicates on networks that keep no records in the cluster.
fn reported_twice(view: &View<'_>) -> Vec<Fault> {
    let mut users = BTreeMap::<_, Vec<&Pod>>::new();
    for (pod, definition, address) in reported(view).filter(|(_, each, _)| !each.uses_ipam("whereabouts")) {
        let crosses_nodes = definition.crosses_nodes();
        users
            .entry((definition.qualified_name(), address, (!crosses_nodes).then_some(pod.node())))
            .or_default()
            .push(pod);
    }
    let fault = |((network, address, _), mut pods): ((String, IpAddr, _), Vec<&Pod>)| {
        crate::pods::keep_one_of_each_workload(&mut pods);
        if pods.len() < 2 || !pods.iter().any(|pod| view.covers(pod.namespace())) {
            return None;
        }
        let mut commands: Vec<_> = pods[1..].iter().map(|pod| view.delete_pod(pod.namespace(), pod.name())).collect();
        let remedy = if view.definitions.get(&network)?.uses_ipam("host-local") {
            commands.insert(0, view.edit_network(&network));
            "host-local gives out the same range on every node. Change to whereabouts, with a part of the subnet that no \
             pod uses yet, and start the newer pods again:"
        } else {
            "Correct what gave it out twice, be it the pods' \"ips\" or a DHCP server, and start the newer pods again:"
        };
        let names = listed(pods.iter().map(|pod| format!("{} on {}", pod.qualified_name(), pod.node())), " and ");
        Some(Fault {
            check: Check::Duplicate,
            severity: Severity::Error,
            subject: format!("{address} of {network}"),
            message: format!("{address} of network {network} is in use by pods {names}"),
            remedy: remedy.to_owned(),
            commands,
        })
    };
    users.into_iter().filter_map(fault).collect()
}

/// Addresses in use that the next pod could be given.
fn unrecorded(view: &View<'_>, duplicated: &HashSet<(String, IpAddr)>) -> Vec<Fault> {
    let fault = |(pod, definition, address): (&Pod, &Definition, IpAddr)| {
        let network =
            definition.whereabouts.iter().find(|each| each.ranges.iter().any(|range| range.issues(address)))?;
        let (name, scope) = (pod.qualified_name(), &network.network_name);
        let mut holders =
            view.namespaces.iter().flat_map(|records| records.inventory.holders(scope, address)).flat_map(Held::users);
        let is_known = holders.any(|held| held.holder.podref == name) || duplicated.contains(&(scope.clone(), address));
        let mut interfaces = pod.interfaces().iter().filter(|entry| entry.name == definition.qualified_name());
        if is_known
            || interfaces.any(|entry| is_recorded_under_former_name(view, &name, &entry.interface, scope, address))
        {
            return None;
        }
        let edit =
            network_of_unreserved_request(&view.definitions, pod, address).map(|network| view.edit_network(&network));
        let remedy = if edit.is_some() { RESERVE_REMEDY } else { UNRECORDED_REMEDY };
        Some(Fault {
            check: Check::Unrecorded,
            severity: Severity::Error,
            subject: scoped(address, scope),
            message: format!("pod {name} uses {}, which is not recorded as its own", scoped(address, scope)),
            remedy: remedy.to_owned(),
            commands: edit.into_iter().chain([view.delete_pod(pod.namespace(), pod.name())]).collect(),
        })
    };
    reported(view).filter(|(pod, ..)| view.covers(pod.namespace())).filter_map(fault).collect()
}

fn leak(view: &View<'_>, held: &Held, verdict: &Verdict) -> Option<Fault> {
    let remedy = match verdict {
        Verdict::InUse | Verdict::Terminating | Verdict::Parked | Verdict::SetAsideOver => return None,
        Verdict::AwaitingNode { node } | Verdict::NodeUnreachable { node, .. } => format!(
            "Braid's Whereabouts daemon on {node} frees it once the sandbox is gone. If `crictl pods` there shows no \
             such pod, you can free it now:"
        ),
        Verdict::MaybeOnUnreachableNode { .. } => {
            "Its record names no node. Free it only if `crictl pods` shows no such pod on every unreachable node:"
                .to_owned()
        }
        Verdict::Anonymous => "If nothing uses it, free it:".to_owned(),
        _ => "Free it now, or leave it to the reconciler:".to_owned(),
    };
    let address = held.address.to_string();
    let scope = format!("--network-name={}", held.network_name);
    let is_ambiguous = view.scopes.iter().any(|name| {
        *name != held.network_name
            && view.namespaces.iter().any(|each| !each.inventory.holders(name, held.address).is_empty())
    });
    let flags = [is_ambiguous.then_some(scope.as_str()), may_be_live(verdict).then_some("--force")];
    let words: Vec<_> = ["braid", "release", &address].into_iter().chain(flags.into_iter().flatten()).collect();
    let subject = scoped(held.address, &held.network_name);
    Some(Fault {
        check: Check::Leak,
        severity: Severity::Warning,
        message: format!("{subject} is still held for {}: {verdict}", addresses::owner_of(held)),
        subject,
        remedy,
        commands: vec![view.session.kubectl(&words)],
    })
}

/// `None` once no network gives the address out.
fn foreign_host(view: &View<'_>, inventory: &Inventory, held: &Held, mac: &str) -> Option<Fault> {
    let issuing = inventory
        .definitions
        .iter()
        .filter(|each| each.network.network_name == held.network_name && addresses::issues(each, held.address));
    let commands: Vec<_> = issuing.map(|each| view.edit_network(&each.name)).collect();
    let subject = scoped(held.address, &held.network_name);
    (!commands.is_empty()).then(|| Fault {
        check: Check::ForeignHost,
        severity: Severity::Warning,
        message: format!("host {mac} answers for {subject} on the link, so it is set aside for a while"),
        subject,
        remedy:
            "Give that host another address, or add this one to \"exclude\". With by_ordinal, that renumbers the later \
                 replicas:"
                .to_owned(),
        commands,
    })
}

fn unreachable(view: &View<'_>, node: &str, duration: &str, held: &[IpAddr]) -> Fault {
    let named = addresses::first_few(held.iter());
    let count = counted(held.len(), "address");
    Fault {
        check: Check::UnreachableNode,
        severity: Severity::Warning,
        subject: node.to_owned(),
        message: format!("node {node} has been unreachable for {duration}, and its pods hold {count}: {named}"),
        remedy: "They may still be in use, so bring the node back if you can. Only if it is powered off, declare it \
                 dead; the reconciler's next pass then frees them:"
            .to_owned(),
        commands: vec![view.session.kubectl(&[
            "taint",
            "node",
            node,
            &format!("{OUT_OF_SERVICE}=nodeshutdown:NoExecute"),
        ])],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_network_is_blamed_only_for_a_requested_address_that_it_does_not_reserve() {
        let networks = json!([{"name": "n", "ips": ["10.0.0.6/24", "10.0.0.7/24"]}]).to_string();
        let pod =
            json!({"metadata": {"namespace": "ns", "name": "p", "annotations": {braid_multus::NETWORKS: networks}}});
        let pod = Pod::from(serde_json::from_value::<braid_cluster::Pod>(pod).unwrap());
        let blamed = |address: &str, reserve: bool| {
            let ipam = json!({"type": "whereabouts", "range": "10.0.0.0/24", "reserve_requested_ips": reserve});
            let definition =
                Definition::new("ns".into(), "n".into(), json!({"type": "macvlan", "ipam": ipam}).to_string());
            network_of_unreserved_request(&[("ns/n".to_owned(), definition)].into(), &pod, address.parse().unwrap())
        };
        assert_eq!(blamed("10.0.0.7", false).as_deref(), Some("ns/n"));
        assert_eq!(blamed("10.0.0.7", true), None);
        assert_eq!(blamed("10.0.0.1", false), None);
    }
}
