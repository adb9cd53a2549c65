//! Finding the networks and pods in a cluster, and what only a cluster can show about a network.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use braid_cluster::{
    ApiError, Container, Failure, IpamClaim, NETWORK_STATUS, NetworkStatus, Node, Object, ServiceCIDR,
};
use braid_cni::{Finding, quote};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::placement::{Controller, MACHINE, Placement};
use super::pods::{Catalog, PodSpec, limits};
use super::{LintInput, LintReport, Location, ordinals};
use crate::addresses;
use crate::error::Result;
use crate::networks::{self, Definition, Definitions};
use crate::output::counted;
use crate::pods::{Pod, UNFINISHED};
use crate::session::Session;

#[derive(Deserialize)]
struct PodObject {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<OwnerReference>,
}

/// The fields of a pod's spec that lint reads.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    host_network: bool,
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

/// What the pods' network-status shows of the networks, each of which is its `namespace/name`.
#[derive(Default)]
struct Usage {
    primaries: HashSet<String>,
    /// The pods with an address outside the network's subnets.
    outside: BTreeMap<String, BTreeSet<String>>,
}

pub(crate) async fn in_cluster(session: &Session) -> Result<LintReport> {
    let scope = session.namespace();
    // Ranges collide, and pods name networks, across namespaces.
    let (definitions, readable) = networks::load_readable(session).await?;
    let subnets = definitions.iter().map(|(name, each)| (name.as_str(), each.allocated_subnets())).collect();
    let mut usage = Usage::default();
    // The shared view of a pod would drop the misspelt annotations that are looked for here.
    let keep = |object: PodObject| {
        let status = object.metadata.annotations.get(NETWORK_STATUS).map(|text| NetworkStatus::parse(text));
        let name = format!("{}/{}", object.metadata.namespace, object.metadata.name);
        let (pod, placement) = read_pod(object);
        usage.note(&name, &pod, &status.unwrap_or_default(), &subnets);
        Some((pod, placement))
    };
    let pods = session.list_as::<braid_cluster::Pod, _, _>(scope, UNFINISHED, keep).await?;
    let all = definitions.values().map(|each| (location("network", &each.qualified_name()), each.clone()));
    let (networks, others): (Vec<_>, Vec<_>) = all.partition(|(_, each)| scope.is_none_or(|own| own == each.namespace));

    let claims = claims(session, scope, &pods).await?;
    let mut input = LintInput { pods, ..LintInput::default() };
    let (pod_ranges, service_ranges) = cluster_ranges(session).await?;
    let renamed = former_network_names(session, &networks).await?;
    for (location, definition) in &networks {
        let name = definition.qualified_name();
        let extra = definition.network.iter().filter(|_| !usage.primaries.contains(&name));
        let overlaps =
            extra.flat_map(|network| braid_netconf::lint_cluster_ranges(network, &pod_ranges, &service_ranges));
        let moved = usage.outside.get(&name).map(outside_subnets);
        let renamed = renamed.get(&name).map(|(former, pods)| under_former_name(former, pods));
        overlaps.chain(moved).chain(renamed).for_each(|finding| input.note(location, finding));
    }
    (input.networks, input.primaries) = (networks, usage.primaries);
    let catalog =
        Catalog { definitions, is_complete: &|namespace| readable.is_none_or(|own| own == namespace), claims };
    Ok(input.check(&catalog, &others))
}

/// What a pod's networks need of it, and it lacks. `definitions` need not be all that there are.
pub(crate) async fn of_pod(session: &Session, pod: &Pod, definitions: Definitions) -> Result<Vec<String>, ApiError> {
    let (namespace, fields) = (Some(pod.namespace()), format!("metadata.name={}", pod.name()));
    let pods = session.list_as::<braid_cluster::Pod, _, _>(namespace, &fields, |it| Some(read_pod(it))).await?;
    let claims = claims(session, namespace, &pods).await?;
    let Some(((spec, placement), Ok(selections))) = pods.first().zip(Some(&pod.asked)) else { return Ok(Vec::new()) };
    let of_ordinals = ordinals::find(placement.iter().map(|placement| (spec, placement)), &definitions);
    let needs = spec.check_needs(selections, &Catalog { definitions, is_complete: &|_| false, claims });
    Ok(needs.into_iter().chain(of_ordinals.into_iter().map(|(_, found)| found)).map(|found| found.message).collect())
}

/// The IPAMClaims, as `namespace/name`, if one of `pods` names any and the user may list them.
async fn claims(
    session: &Session,
    namespace: Option<&str>,
    pods: &[(PodSpec, Option<Placement>)],
) -> Result<Option<HashSet<String>>, ApiError> {
    let mut selections = pods.iter().filter_map(|(pod, _)| pod.selections()).flat_map(|(_, all)| all);
    if !selections.any(|selection| selection.ipam_claim().is_some()) {
        return Ok(None);
    }
    let name = |Object { metadata, .. }: Object<IgnoredAny>| Some(format!("{}/{}", metadata.namespace, metadata.name));
    match session.list_as::<IpamClaim, _, _>(namespace, "", name).await {
        Err(error) if error.failure == Failure::Forbidden => Ok(None),
        names => Ok(Some(names?.into_iter().collect())),
    }
}

fn location(kind: &str, qualified_name: &str) -> Location {
    Location { object: Some(format!("{kind} {qualified_name}")), ..Location::default() }
}

/// A pod that is being deleted has no placement: its successor may already have its MAC.
fn read_pod(PodObject { metadata, spec }: PodObject) -> (PodSpec, Option<Placement>) {
    let location = location("pod", &format!("{}/{}", metadata.namespace, metadata.name));
    let mut pod = PodSpec {
        namespace: metadata.namespace,
        host_network: spec.host_network,
        limits: Some(limits(spec.containers.iter().chain(&spec.init_containers))),
        has_resource_claims: !spec.resource_claims.is_empty(),
        annotations: Vec::new(),
    };
    metadata.annotations.iter().for_each(|(key, value)| pod.add(location.clone(), key, value));
    let machine = metadata.annotations.get(MACHINE).cloned();
    let set = metadata.owner_references.iter().find(|owner| owner.kind == "StatefulSet");
    let controller = Controller::of_pod(&metadata.name, set.map(|set| set.name.as_str()));
    let placement = Placement { node: spec.node_name, machine, controller, ..Placement::default() };
    (pod, metadata.deletion_timestamp.is_none().then_some(placement))
}

impl Usage {
    fn note(&mut self, name: &str, pod: &PodSpec, status: &[NetworkStatus], subnets: &BTreeMap<&str, Vec<IpNet>>) {
        for entry in status {
            let Some(subnets) = subnets.get(entry.name.as_str()) else { continue };
            if entry.default {
                self.primaries.insert(entry.name.clone());
                continue;
            }
            // An address of another family may be from SLAAC, and a requested one may lie anywhere.
            let is_outside = |address: &std::net::IpAddr| {
                subnets.iter().any(|subnet| subnet.addr().is_ipv4() == address.is_ipv4())
                    && !subnets.iter().any(|subnet| subnet.contains(address))
            };
            let requests = || pod.selections().is_some_and(|(_, all)| all.iter().any(|each| !each.ips().is_empty()));
            if entry.ips.iter().any(is_outside) && !requests() {
                self.outside.entry(entry.name.clone()).or_default().insert(name.to_owned());
            }
        }
    }
}

/// `2 pods, such as ns/a,`.
fn some_of(pods: &BTreeSet<String>) -> String {
    match pods.first() {
        Some(only) if pods.len() == 1 => format!("pod {only}"),
        first => format!("{}, such as {},", counted(pods.len(), "pod"), first.map_or("", String::as_str)),
    }
}

fn outside_subnets(pods: &BTreeSet<String>) -> Finding {
    Finding::warning(format!(
        "{} started in a subnet that the network no longer has, where new pods cannot reach; undo that edit, or start \
         the older pods again",
        some_of(pods)
    ))
}

fn under_former_name(former: &str, pods: &BTreeSet<String>) -> Finding {
    Finding::warning(format!(
        "{} started when ipam.network_name was {}, so upstream's Whereabouts can give those addresses to others; start \
         the older pods again before it runs on any node",
        some_of(pods),
        quote(former)
    ))
}

/// The ranges of the nodes' pods, and of Services. A tenant may read neither, and an old cluster has no ServiceCIDR.
async fn cluster_ranges(session: &Session) -> Result<(Vec<IpNet>, Vec<IpNet>), ApiError> {
    let (pods, services) = tokio::join!(
        session.list_as::<Node, _, _>(None, "", |node: Object<NodeSpec>| Some(node.spec.pod_cidrs)),
        session.list(None, "", |object: ServiceCIDR| object.spec?.cidrs),
    );
    let parsed = |listing: Result<Vec<Vec<String>>, ApiError>| match listing {
        Err(error) if error.failure == Failure::Forbidden => Ok(Vec::new()),
        listing => listing.map(|all| all.iter().flatten().filter_map(|text| text.parse().ok()).collect()),
    };
    Ok((parsed(pods)?, parsed(services)?))
}

/// For each network whose running pods have records under another `network_name`: such a name, and the pods.
async fn former_network_names(
    session: &Session,
    networks: &[(Location, Definition)],
) -> Result<BTreeMap<String, (String, BTreeSet<String>)>> {
    let mut renamed = BTreeMap::<_, (_, BTreeSet<_>)>::new();
    // Reading the records costs a listing of the whole cluster.
    if !networks.iter().any(|(_, each)| each.is_edited && !each.whereabouts.is_empty()) {
        return Ok(renamed);
    }
    for records in addresses::namespaces_if_permitted(session).await?.iter().flatten() {
        let inventory = &records.inventory;
        for (held, names) in records
            .leftovers()
            .flat_map(|(held, names)| held.users().map(move |user| (user, names)))
            .filter(|(held, _)| inventory.pod(held).is_some())
        {
            let its_own = inventory.definitions.iter().filter(|each| names.contains(&each.name));
            for definition in its_own.filter(|each| each.network.network_name != held.network_name) {
                let (_, pods) =
                    renamed.entry(definition.name.clone()).or_insert((held.network_name.clone(), [].into()));
                pods.insert(held.holder.podref.clone());
            }
        }
    }
    Ok(renamed)
}
