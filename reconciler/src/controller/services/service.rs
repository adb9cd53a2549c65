//! A Service, and what its annotations ask for.

use braid_cni::quote;
use braid_netconf::whereabouts::names::is_object_name;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::core::{ObjectMeta, Selector};
use serde::Deserialize;

use super::Flags;
use crate::controller::key::Key;

/// The annotation that names the network. It is multus-service's.
pub(super) const NETWORK: &str = "k8s.v1.cni.cncf.io/service-network";
/// The annotation that selects the pods.
pub(super) const SELECTOR: &str = "services.braid/selector";

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Service {
    pub(super) metadata: ObjectMeta,
    #[serde(default)]
    pub(super) spec: Spec,
}

braid_cluster::view_of!(Service, k8s_openapi::api::core::v1::Service);

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    r#type: String,
    selector: std::collections::BTreeMap<String, String>,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    pub(super) ip_families: Vec<String>,
    pub(super) ports: Vec<ServicePort>,
    pub(super) publish_not_ready_addresses: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ServicePort {
    pub(super) name: String,
    pub(super) protocol: String,
    pub(super) app_protocol: Option<String>,
    pub(super) port: i32,
    pub(super) target_port: Option<IntOrString>,
}

/// Whose addresses a Service wants, on which network.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) network: Key,
    pub(super) selector: Selector,
}

impl Service {
    pub(super) fn is_annotated(&self) -> bool {
        [NETWORK, SELECTOR].iter().any(|key| self.annotations().contains_key(*key))
    }

    pub(super) fn is_headless(&self) -> bool {
        self.spec.cluster_ip == "None"
    }

    /// The error says what is wrong and how to correct it.
    pub(super) fn request(&self, flags: &Flags) -> Result<Request, String> {
        if self.spec.r#type == "ExternalName" {
            return Err("a Service of type ExternalName has no endpoints; set clusterIP: None in its place".to_owned());
        }
        if !self.spec.selector.is_empty() {
            return Err(format!(
                "spec.selector makes Kubernetes publish the pods' primary addresses; create the Service again without \
                 it, and select the pods in annotation {SELECTOR}"
            ));
        }
        let annotation = |key: &str, example: &str| {
            let text = self.annotations().get(key).map(|text| text.trim());
            text.ok_or_else(|| format!("annotation {key} is missing; set it to {example}"))
        };
        let network = annotation(NETWORK, "the network's name")?;
        let own_namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        let (namespace, name) = network.split_once('/').unwrap_or((own_namespace, network));
        if !is_object_name(namespace) || !is_object_name(name) {
            return Err(format!("annotation {NETWORK}: {} is not one network's [namespace/]name", quote(network)));
        }
        // Its events would tell of that network, and a forged network-status could borrow that network's ranges.
        if namespace != own_namespace && !flags.is_open_to_all(namespace) {
            return Err(format!(
                "namespaceIsolation keeps a Service in {own_namespace} from network {network}; copy it there, or add \
                 {namespace} to globalNamespaces"
            ));
        }
        let selector = super::selector::parse(annotation(SELECTOR, "the pods' labels, such as app=db")?);
        let selector = selector.map_err(|cause| format!("annotation {SELECTOR}: {cause}"))?;
        Ok(Request { network: (namespace.to_owned(), name.to_owned()), selector })
    }
}
