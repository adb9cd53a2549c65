//! Where the probes run, from which image, and whether the network has addresses to spare for them.

use std::collections::{BTreeMap, BTreeSet};

use braid_cluster::Node;
use braid_host::program::VERSION;
use ipnet::IpNet;

use super::Flags;
use super::plan::Family;
use super::pods::Placement;
use crate::components::{self, Component};
use crate::error::{Error, Result, permitted};
use crate::networks::Definition;
use crate::output::{Severity, abridged, counted, remark};
use crate::pods::{Pod, UNFINISHED};
use crate::session::Session;

/// More than this on one command is likelier a slip than a plan.
const MAX_NODES: usize = 100;

pub(super) async fn choose(
    session: &Session,
    namespace: &str,
    network: &Definition,
    flags: &Flags,
) -> Result<Vec<Placement>> {
    let installed = permitted(components::load(session).await)?;
    let multus = installed.iter().flatten().find(|component| component.name == components::MULTUS);
    let selector = flags.selector.as_deref().unwrap_or_default();
    let known = permitted(session.list_labelled(None, selector, |node: Node| Some(node)).await)?;
    let nodes = nodes(session, namespace, network, flags, multus, known.as_deref()).await?;
    if nodes.len() > MAX_NODES && !flags.force {
        let count = nodes.len();
        return Err(Error::Usage(format!(
            "that would start {count} pods; choose up to {MAX_NODES} nodes with --node or -l, or pass --force"
        )));
    }
    let image = match (&flags.image, multus.filter(|multus| multus.is_braid)) {
        (Some(image), _) => image.clone(),
        (None, Some(multus)) => multus.image.clone(),
        (None, None) if installed.is_some() => {
            return Err(Error::Usage(
                "the probe is in Braid's Multus image, which no DaemonSet runs; name it with --image".into(),
            ));
        }
        (None, None) => {
            let image = format!("localhost/braid/multus:{VERSION}");
            remark(
                Severity::Warning,
                format_args!("you may not see which image Braid runs; trying {image}, which --image changes"),
            );
            image
        }
    };
    // In a rollout, a node is sure to have only the image that it runs.
    let running = multus.filter(|_| flags.image.is_none()).map_or(&[][..], |multus| &multus.pods);
    let addresses = share_out(&flags.addresses, nodes.len())?;
    let place = |(node, addresses)| {
        let own = running.iter().find(|pod| pod.node == node && pod.is_braid);
        let object = known.iter().flatten().find(|each| each.name() == node).cloned();
        Placement { image: own.map_or(&image, |pod| &pod.image).clone(), node, object, addresses }
    };
    Ok(nodes.into_iter().zip(addresses).map(place).collect())
}

/// In the order of `--node`, or else of name.
async fn nodes(
    session: &Session,
    namespace: &str,
    network: &Definition,
    flags: &Flags,
    multus: Option<&Component>,
    known: Option<&[Node]>,
) -> Result<Vec<String>> {
    let mut seen = BTreeSet::new();
    let named: Vec<_> = flags.nodes.iter().filter(|node| seen.insert(*node)).cloned().collect();
    let Some(all) = known else {
        return match (named.is_empty(), &flags.selector) {
            (false, _) => Ok(named),
            (true, None) => nodes_with_pods(session, namespace).await,
            (true, Some(_)) => {
                Err(Error::Usage("you may not list nodes, which -l needs; name them with --node".into()))
            }
        };
    };
    for name in &named {
        let obstacle = all.iter().find(|node| node.name() == name).map_or(Some("does not exist"), unfit);
        if let Some(obstacle) = obstacle {
            return Err(Error::Usage(format!("node {name} {obstacle}")));
        }
    }
    if !named.is_empty() {
        return Ok(named);
    }
    // Servers and other dedicated nodes often lack the network by design.
    let set_apart = |node: &Node| {
        let is_tainted = node.taints().iter().any(|taint| taint.effect != "PreferNoSchedule");
        let lacks_multus = multus.is_some_and(|multus| multus.pods.iter().all(|pod| pod.node != node.name()));
        let obstacle = is_tainted.then_some("is tainted or cordoned").or(lacks_multus.then_some("has no Multus pod"));
        let lacks_range = network.whereabouts.iter().any(|each| {
            each.selects_nodes() && !each.ranges.iter().any(|range| range.applies_to(|key| node.label(key)))
        });
        let obstacle = obstacle.or(lacks_range.then_some("has no range of the network"));
        obstacle.filter(|_| flags.selector.is_none())
    };
    let obstacle = |node| unfit(node).or_else(|| set_apart(node));
    let skipped: Vec<_> = all.iter().filter_map(|node| Some(format!("{} {}", node.name(), obstacle(node)?))).collect();
    if !skipped.is_empty() {
        remark(Severity::Warning, format_args!("not checked: {}", abridged(skipped, "; ")));
    }
    let chosen: Vec<_> =
        all.iter().filter(|node| obstacle(node).is_none()).map(|node| node.name().to_owned()).collect();
    if chosen.is_empty() {
        return Err(Error::Usage("there is no node to check; choose some with --node or -l".into()));
    }
    Ok(chosen)
}

fn unfit(node: &Node) -> Option<&'static str> {
    let is_linux = node.label("kubernetes.io/os").is_none_or(|system| system == "linux");
    (!is_linux).then_some("does not run Linux").or((!node.is_ready()).then_some("is not ready"))
}

async fn nodes_with_pods(session: &Session, namespace: &str) -> Result<Vec<String>> {
    let node = |pod: braid_cluster::Pod| Some(pod.node().to_owned()).filter(|node| !node.is_empty());
    let nodes = BTreeSet::from_iter(session.list(Some(namespace), UNFINISHED, node).await?);
    if nodes.is_empty() {
        return Err(Error::Usage(format!(
            "you may not list nodes, and namespace {namespace} has no pod on any; name them with --node"
        )));
    }
    remark(
        Severity::Warning,
        format_args!("you may not list nodes; checking those that run pods of namespace {namespace}"),
    );
    Ok(nodes.into_iter().collect())
}

/// Each node gets the next address of each family.
fn share_out(addresses: &[IpNet], nodes: usize) -> Result<Vec<Vec<IpNet>>> {
    let mut shares = vec![Vec::new(); nodes];
    for family in [Family::V4, Family::V6] {
        let own: Vec<_> = addresses.iter().filter(|net| Family::of(net.addr()) == family).collect();
        let distinct = own.iter().map(|net| net.addr()).collect::<BTreeSet<_>>().len();
        if !own.is_empty() && (own.len(), distinct) != (nodes, nodes) {
            let nodes = counted(nodes, "node");
            return Err(Error::Usage(format!("--address needs one {family} address of its own for each of {nodes}")));
        }
        shares.iter_mut().zip(own).for_each(|(share, net)| share.push(*net));
    }
    Ok(shares)
}

/// A probe announces its address, and would draw the traffic of a pod that has it.
pub(super) async fn check_unused(session: &Session, namespace: &str, addresses: &[IpNet]) -> Result<()> {
    if addresses.is_empty() {
        return Ok(());
    }
    let holder = |pod: braid_cluster::Pod| {
        let pod = Pod::from(pod);
        let mut held = pod.interfaces().iter().flat_map(|entry| &entry.ips);
        let address = held.find(|address| addresses.iter().any(|net| net.addr() == **address))?;
        Some(format!("pod {} has {address}", pod.qualified_name()))
    };
    let holders = match permitted(session.list(None, UNFINISHED, holder).await)? {
        Some(holders) => holders,
        None => session.list(Some(namespace), UNFINISHED, holder).await?,
    };
    if holders.is_empty() {
        return Ok(());
    }
    Err(Error::Usage(format!("{}; give --address free ones, or pass --force", abridged(holders, ", "))))
}

/// Probes take at most half of what is free, so that pods can still start meanwhile.
pub(super) async fn check_room(
    session: &Session,
    namespace: &str,
    network: &Definition,
    placements: &[Placement],
) -> Result<()> {
    if network.whereabouts.is_empty() {
        return Ok(());
    }
    let name = network.qualified_name();
    // A node whose labels are unknown may take from any range.
    let takers = |slice: Option<&str>, labels: &BTreeMap<String, String>| {
        let has_labels = |node: &Node| labels.iter().all(|(key, value)| node.label(key) == Some(value));
        let on_slice = placements.iter().filter(|each| slice.is_none_or(|node| node == each.node));
        on_slice.filter(|each| each.object.as_ref().is_none_or(has_labels)).count()
    };
    let needs: Vec<_> = match permitted(crate::addresses::namespaces(session).await)? {
        Some(records) => {
            let own = crate::pools::usage(&records).into_iter().filter(|usage| usage.networks.contains(&name));
            own.map(|usage| (takers(usage.node.as_deref(), &usage.node_selector), usage.free, usage.label)).collect()
        }
        None => {
            remark(Severity::Warning, "you may not see how full the range is; counting only this namespace's pods");
            let pods =
                session.list(Some(namespace), UNFINISHED, |pod: braid_cluster::Pod| Some(Pod::from(pod))).await?;
            let held: BTreeSet<_> = pods.iter().flat_map(Pod::interfaces).flat_map(|entry| &entry.ips).collect();
            let ranges = network.whereabouts.iter().flat_map(|each| &each.ranges);
            let free = |range: &braid_netconf::whereabouts::Range| {
                range.capacity() - held.iter().filter(|address| range.issues(***address)).count() as u128
            };
            ranges.map(|range| (takers(None, range.node_selector()), free(range), range.subnet().to_string())).collect()
        }
    };
    match needs.into_iter().find(|(takers, free, _)| *takers as u128 > free / 2) {
        Some((takers, free, range)) => Err(Error::Usage(format!(
            "range {range} has {free} free, and {} would take more than half; choose fewer nodes with --node, or pass --force",
            counted(takers, "probe")
        ))),
        None => Ok(()),
    }
}
