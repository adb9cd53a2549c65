//! `status`: the components, the storage mode, the fullest ranges and the way back to upstream, on one screen.

mod pods;
mod rollback;
mod screen;
mod storage;
mod tenant;

use std::cmp::Reverse;

use braid_cluster::Node;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use serde::Serialize;

use self::pods::Pods;
use self::rollback::Rollback;
use self::storage::{InForce, Published};
use crate::components::{self, CONTROLLER, Component, MULTUS, WHEREABOUTS, release};
use crate::error::{Result, permitted};
use crate::networks::{self, Definitions};
use crate::output::{abridged, counted};
use crate::pools::{self, Usage};
use crate::session::Session;

/// The annotation of a Service whose EndpointSlices the controller writes.
const SERVICE_SELECTOR: &str = "services.braid/selector";

/// A part is `None` if the user may not read what it is made from.
#[derive(Serialize)]
pub(crate) struct StatusReport {
    healthy: bool,
    problems: Vec<String>,
    components: Option<Vec<Component>>,
    nodes: Option<Vec<NodeRow>>,
    storage: Option<Vec<InForce>>,
    /// The fullest first.
    ranges: Option<Vec<Usage>>,
    /// Also `None` where Braid is not installed.
    rollback: Option<Rollback>,
    /// Stands in for the ranges.
    namespace: Option<tenant::Namespace>,
    /// The parts that the user may not see.
    hidden: Vec<&'static str>,
}

#[derive(Serialize)]
struct NodeRow {
    name: String,
    ready: bool,
}

pub(crate) async fn run(session: &Session) -> Result<StatusReport> {
    let node = |node: Node| {
        let is_linux = node.label("kubernetes.io/os").is_none_or(|system| system == "linux");
        is_linux.then(|| NodeRow { name: node.name().to_owned(), ready: node.is_ready() })
    };
    let service = |service: PartialObjectMeta<Service>| {
        service.annotations().get(SERVICE_SELECTOR)?;
        Some(format!("{}/{}", service.namespace()?, service.name_any()))
    };
    let (components, nodes, definitions, records, published, services) = tokio::join!(
        components::load(session),
        session.list(None, "", node),
        networks::load(session, None),
        crate::addresses::namespaces(session),
        Published::load(session),
        session.list(None, "", service),
    );
    let (components, nodes, definitions) = (permitted(components)?, permitted(nodes)?, permitted(definitions)?);
    let (records, published) = (permitted(records)?.filter(|_| definitions.is_some()), permitted(published)?);
    let services = permitted(services)?;
    let mut ranges = records.as_deref().map(pools::usage);

    let (mut storage, mut rollback) = (None, None);
    if let (Some(components), Some(definitions), Some(records), Some(published)) =
        (&components, &definitions, &records, &published)
    {
        let agent = components.iter().find(|component| component.name == WHEREABOUTS);
        let ranges = ranges.as_deref().unwrap_or_default();
        storage = Some(agent.map(|agent| storage::in_force(agent, ranges, definitions, published)).unwrap_or_default());
        let has_braid = components.iter().any(|each| each.is_braid || each.pods.iter().any(|pod| pod.is_braid));
        let services = services.as_deref().filter(|_| has_braid);
        rollback = services.map(|services| rollback::assess(components, definitions, records, published, services));
    }
    if let Some(ranges) = &mut ranges {
        ranges.retain(|range| range.is_in_chosen_namespace(session));
        ranges.sort_by_key(|range| (range.is_meant_to_be_full(), Reverse(range.percent()), Reverse(range.used)));
    }
    let namespace = match &ranges {
        Some(_) => None,
        None => Some(
            tenant::Namespace::load(session, session.namespace().unwrap_or(session.client.default_namespace())).await?,
        ),
    };

    let mut problems = Vec::new();
    if let Some(components) = &components {
        problems.extend(missing(components, definitions.as_ref(), services.as_deref().unwrap_or_default()));
        problems.extend(components.iter().flat_map(|component| faults(component, published.as_ref())));
    }
    let full: Vec<_> = ranges
        .iter()
        .flatten()
        .filter(|range| range.free == 0 && !range.is_meant_to_be_full() && !range.networks.is_empty())
        .collect();
    if !full.is_empty() {
        problems.push(format!("no address is free in {}", abridged(full.iter().map(|range| &range.label), ", ")));
    }
    if let Some(definitions) = definitions.as_ref().filter(|_| namespace.is_none()) {
        problems.extend(Pods::load(session, session.target.chosen_namespace()).await?.problems(definitions));
    }
    problems.extend(namespace.iter().flat_map(tenant::Namespace::problems));
    let parts = [
        ("components", components.is_none()),
        ("storage", storage.is_none()),
        ("ranges", ranges.is_none()),
        ("rollback", storage.is_none() || services.is_none()),
    ];
    let hidden = parts.into_iter().filter(|(_, is_hidden)| *is_hidden).map(|(part, _)| part).collect();
    Ok(StatusReport {
        healthy: problems.is_empty(),
        problems,
        components,
        nodes,
        storage,
        ranges,
        rollback,
        namespace,
        hidden,
    })
}

/// The DHCP daemon is not missed, since it may run outside the cluster.
fn missing(components: &[Component], definitions: Option<&Definitions>, services: &[String]) -> Vec<String> {
    let is_missing = |name| components.iter().all(|component| component.name != name);
    let user = definitions.into_iter().flatten().find(|(_, each)| each.uses_ipam("whereabouts"));
    let multus = is_missing(MULTUS).then(|| "Multus is not installed".to_owned());
    let whereabouts = user
        .filter(|_| is_missing(WHEREABOUTS))
        .map(|(name, _)| format!("Whereabouts is not installed, and network {name} needs it"));
    let is_serving = components.iter().any(|component| component.name == CONTROLLER && component.desired > 0);
    let controller =
        services.first().filter(|_| !is_serving).map(|name| format!("no controller runs, and Service {name} needs it"));
    multus.into_iter().chain(whereabouts).chain(controller).collect()
}

fn faults(component: &Component, published: Option<&Published>) -> Vec<String> {
    let Component { name, pods, desired, .. } = component;
    let mut faults = Vec::new();
    let place = |pod: &components::ComponentPod| if pod.node.is_empty() { pod.name.clone() } else { pod.node.clone() };
    let unready: Vec<_> =
        pods.iter().filter(|pod| !pod.ready).map(|pod| format!("{} ({})", place(pod), pod.state)).collect();
    // A controller's pod stays on a dead node after it has been replaced.
    if !unready.is_empty() && (*name != CONTROLLER || component.ready() < *desired) {
        faults.push(format!("{name} is not ready on {}", abridged(unready, ", ")));
    }
    if pods.len() < *desired {
        faults.push(format!("{name} lacks {}", counted(desired - pods.len(), "pod")));
    } else if *desired == 0 && *name != CONTROLLER {
        faults.push(format!("{name} runs on no node"));
    }
    let wanted = release(&component.version, component.is_braid);
    let behind: Vec<_> = pods.iter().filter(|pod| release(&pod.version, pod.is_braid) != wanted).map(place).collect();
    if !behind.is_empty() {
        faults.push(format!("{name} is not yet at {wanted} on {}", abridged(behind, ", ")));
    }
    let leads =
        |published: &Published| published.controllers.get(&component.namespace).is_some_and(|status| status.is_alive());
    if *name == CONTROLLER && component.ready() > 0 && published.is_some_and(|published| !leads(published)) {
        faults.push("no controller has renewed its Lease lately, by this machine's clock".to_owned());
    }
    faults
}
