//! The endpoints that a Service should have.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointSlice};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::SelectorExt;

use super::nodes::Nodes;
use super::pod::{Address, Backend};
use super::ranges::{Ranges, is_endpoint_address};
use super::service::{Request, Service};
use super::slices::{Endpoints, Port, SliceKey, identity};

/// Eight interfaces in both families. A pod's author can write hundreds into network-status, and every Service that
/// selects the pod would copy them to etcd, the cluster's DNS and each node's proxy.
const MAX_ADDRESSES_PER_POD: usize = 16;

/// What is wrong with a Service or its pods, for an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Warning {
    pub(super) reason: &'static str,
    pub(super) message: String,
}

/// Why an address is left out.
#[derive(Clone, Copy)]
enum Objection {
    OutOfRange,
    Primary,
    TooMany,
}

/// All that a Service's endpoints follow from.
pub(super) struct Inputs<'a> {
    pub(super) service: &'a Service,
    pub(super) request: &'a Request,
    /// `None` if the network does not exist.
    pub(super) ranges: Option<Ranges>,
    /// Those of its namespace, by name.
    pub(super) pods: &'a BTreeMap<String, Backend>,
    pub(super) nodes: &'a Nodes,
    pub(super) slices: &'a BTreeMap<String, EndpointSlice>,
}

impl Inputs<'_> {
    pub(super) fn endpoints(&self) -> (Endpoints, Option<Warning>) {
        let network = format!("{}/{}", self.request.network.0, self.request.network.1);
        let published: HashSet<_> = self.slices.values().flat_map(|slice| &slice.endpoints).map(identity).collect();
        let (mut endpoints, mut left_out, mut other_family) = (Endpoints::new(), None, None);
        for (name, pod) in self.pods.iter().filter(|(_, pod)| self.request.selector.matches(&pod.labels)) {
            let ports = self.ports(pod);
            let mut addresses = pod.addresses.iter().filter(|address| address.network == network);
            for address in addresses.by_ref().take(MAX_ADDRESSES_PER_POD) {
                let family = if address.ip.is_ipv4() { "IPv4" } else { "IPv6" };
                if !self.service.spec.ip_families.iter().any(|wanted| wanted == family) {
                    other_family = Some(family);
                    continue;
                }
                let endpoint = self.endpoint(name, pod, address);
                let identity = identity(&endpoint);
                if let Some(cause) = self.objection(address.ip, published.contains(&identity)) {
                    left_out.get_or_insert((name, address.ip, cause));
                } else {
                    let key = SliceKey { address_type: family.to_owned(), ports: ports.clone() };
                    endpoints.entry(key).or_default().insert(identity, endpoint);
                }
            }
            left_out = left_out.or_else(|| Some((name, addresses.next()?.ip, Objection::TooMany)));
        }
        let warning = if self.ranges.is_none() {
            let message = format!("network {network} does not exist; create it, or correct the annotation");
            Some(Warning { reason: "NoNetworkFound", message })
        } else if let Some((pod, address, objection)) = left_out {
            let cause = match objection {
                Objection::OutOfRange => format!(
                    "it is not a unicast address within the ranges of network {network}; delete the pod, so that it \
                     starts again with one that is"
                ),
                Objection::Primary => {
                    format!("it is in a node's range for primary addresses; keep network {network} clear of those")
                }
                Objection::TooMany => {
                    format!("a Service takes only a pod's first {MAX_ADDRESSES_PER_POD} addresses on network {network}")
                }
            };
            let message = format!("address {address} of pod {pod} is left out: {cause}");
            Some(Warning { reason: "AddressLeftOut", message })
        } else {
            other_family.filter(|_| endpoints.is_empty()).map(|family| Warning {
                reason: "AddressLeftOut",
                message: format!(
                    "the pods have only {family} addresses on network {network}; add it to spec.ipFamilies"
                ),
            })
        };
        (endpoints, warning)
    }

    fn objection(&self, address: IpAddr, is_published: bool) -> Option<Objection> {
        match &self.ranges {
            // An ingress controller would carry the Service's traffic to any tenant's pod, past its network policy.
            Some(Ranges::Unknown) if self.nodes.is_primary_address(address) => Some(Objection::Primary),
            // A running pod keeps its address when its network is edited or deleted.
            _ if is_published => None,
            Some(ranges) if ranges.contains(address) && is_endpoint_address(address) => None,
            _ => Some(Objection::OutOfRange),
        }
    }

    fn endpoint(&self, name: &str, pod: &Backend, address: &Address) -> Endpoint {
        // The kubelet's probes go to the primary address, and so cannot tell that this interface is broken.
        let serving = pod.is_ready && !address.is_broken;
        let ready = self.service.spec.publish_not_ready_addresses || (serving && !pod.is_terminating);
        let [ready, serving, terminating] = [ready, serving, pod.is_terminating].map(Some);
        Endpoint {
            addresses: vec![address.ip.to_string()],
            conditions: Some(EndpointConditions { ready, serving, terminating }),
            hostname: pod.hostname.clone(),
            node_name: pod.node.clone(),
            zone: pod.node.as_ref().and_then(|node| self.nodes.zone(node).cloned()),
            target_ref: Some(ObjectReference {
                kind: Some("Pod".to_owned()),
                namespace: self.service.metadata.namespace.clone(),
                name: Some(name.to_owned()),
                uid: Some(pod.uid.clone()),
                ..ObjectReference::default()
            }),
            ..Endpoint::default()
        }
    }

    /// A port whose target names none of the pod's is left out for that pod.
    fn ports(&self, pod: &Backend) -> Vec<Port> {
        let ports = self.service.spec.ports.iter().filter_map(|port| {
            let number = match &port.target_port {
                Some(IntOrString::String(name)) => {
                    let mut named = pod.named_ports.iter();
                    named.find(|each| each.name == *name && each.protocol == port.protocol)?.container_port
                }
                Some(IntOrString::Int(number)) => *number,
                None => port.port,
            };
            let (name, protocol, app_protocol) = (port.name.clone(), port.protocol.clone(), port.app_protocol.clone());
            Some(Port { name, protocol, app_protocol, number })
        });
        let mut ports: Vec<_> = ports.collect();
        ports.sort_unstable();
        ports
    }
}
