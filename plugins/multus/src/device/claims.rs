//! The devices that Dynamic Resource Allocation has given a pod, from its ResourceClaims.
//!
//! A claim that cannot be read is no error here. It may hold only a GPU, and matters once a network is short of a device.

use std::collections::{BTreeMap, BTreeSet};

use braid_cluster::{Container, Object};
use braid_cni::{Code, Error, Result, quote};
use serde::Deserialize;

use super::slices::{Attributes, DEVICE_ID, Pools, RESOURCE_NAME};
use super::{Device, DeviceAddress};

/// Reads the objects of `resource.k8s.io/v1`.
pub(crate) trait ResourceApi {
    /// `None` also if the cluster does not serve the API.
    fn claim(&self, namespace: &str, name: &str) -> Result<Option<Claim>>;

    /// Shows `pools` each of the driver's slices that is for `node`, or for no single node.
    fn read_slices(&self, driver: &str, node: &str, pools: &mut Pools) -> Result<()>;
}

/// What a pod asks for, and what its claims hold.
#[derive(Debug, Default)]
pub(crate) struct Claims {
    /// The resources in its containers' limits that no claim stands behind.
    pub(super) limits: BTreeSet<String>,
    /// In the order of the pod's claims, and of each claim's results.
    pub(super) allocations: Vec<Allocation>,
}

/// One device of a claim, or a whole claim that could not be read.
#[derive(Debug, Clone)]
pub(super) struct Allocation {
    pub(super) claim: String,
    /// The claim's names in the pod's `resourceClaims`.
    pub(super) entries: Vec<String>,
    /// `REQUEST` or `REQUEST/SUBREQUEST`.
    pub(super) request: String,
    pub(super) address: DeviceAddress,
    /// The extended resource that the scheduler made the request for.
    pub(super) extended_resource: Option<String>,
    pub(super) state: State,
}

#[derive(Debug, Clone)]
pub(super) enum State {
    Usable(Device),
    /// The pod may watch the device, while another pod uses it.
    AdminAccess,
    /// Its attributes do not make it a network's device, for this reason.
    Unusable(String),
    Unknown(Error),
}

/// A pod, trimmed to what it asks of devices.
pub(crate) type PodRequests = Object<PodSpec, PodStatus>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<ClaimReference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    resource_claim_statuses: Vec<ClaimReference>,
    extended_resource_claim_status: Option<ExtendedClaim>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimReference {
    name: String,
    resource_claim_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExtendedClaim {
    resource_claim_name: String,
    request_mappings: Vec<RequestMapping>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RequestMapping {
    request_name: String,
    resource_name: String,
}

/// A ResourceClaim, trimmed to its allocation.
#[derive(Deserialize)]
pub(crate) struct Claim {
    #[serde(default)]
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimStatus {
    allocation: Option<AllocationResult>,
    reserved_for: Vec<Consumer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Consumer {
    resource: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllocationResult {
    devices: DeviceResults,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceResults {
    results: Vec<DeviceResult>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceResult {
    request: String,
    driver: String,
    pool: String,
    device: String,
    admin_access: Option<bool>,
}

/// A claim that the pod uses.
struct UsedClaim<'a> {
    name: &'a str,
    entries: Vec<String>,
    mappings: &'a [RequestMapping],
    results: Result<Vec<DeviceResult>>,
}

impl Claims {
    /// Reads each claim once, and each driver's slices once.
    pub(crate) fn read(pod: &PodRequests, api: &dyn ResourceApi) -> Self {
        let used = used_claims(pod, api);
        let mut wanted = BTreeMap::<&str, Pools>::new();
        for result in used.iter().flat_map(|claim| claim.results.iter().flatten()).filter(|each| !each.is_admin()) {
            wanted.entry(&result.driver).or_default().look_for(&result.address());
        }
        let read = |(driver, mut pools): (&str, Pools)| {
            (driver.to_owned(), api.read_slices(driver, &pod.spec.node_name, &mut pools).map(|()| pools))
        };
        let drivers = wanted.into_iter().map(read).collect();

        let is_extended =
            |resource: &str| used.iter().flat_map(|claim| claim.mappings).any(|each| each.resource_name == resource);
        let limits = pod.spec.containers.iter().chain(&pod.spec.init_containers).flat_map(Container::limits);
        let limits = limits.filter(|(resource, count)| *count != "0" && !is_extended(resource));
        Self {
            limits: limits.map(|(resource, _)| resource.to_owned()).collect(),
            allocations: used.iter().flat_map(|claim| claim.allocations(&drivers)).collect(),
        }
    }
}

fn used_claims<'a>(pod: &'a PodRequests, api: &dyn ResourceApi) -> Vec<UsedClaim<'a>> {
    let mut used: Vec<UsedClaim<'a>> = Vec::new();
    for entry in &pod.spec.resource_claims {
        let entries = vec![entry.name.clone()];
        // Only a claim that is made from a template is in the status.
        let generated = || pod.status.resource_claim_statuses.iter().find(|status| status.name == entry.name);
        let Some(reference) = entry.resource_claim_name.as_ref().map(|_| entry).or_else(generated) else {
            let message = format!("the ResourceClaim for the pod's claim {} is not made yet", quote(&entry.name));
            used.push(UsedClaim { name: "", entries, mappings: &[], results: Err(try_again(message)) });
            continue;
        };
        // A status without a name says that no claim was needed.
        let Some(name) = &reference.resource_claim_name else { continue };
        match used.iter_mut().find(|earlier| earlier.name == name) {
            Some(earlier) => earlier.entries.extend(entries),
            None => used.push(UsedClaim { name, entries, mappings: &[], results: results_of(name, pod, api) }),
        }
    }
    if let Some(ExtendedClaim { resource_claim_name: name, request_mappings: mappings }) =
        &pod.status.extended_resource_claim_status
    {
        used.push(UsedClaim { name, entries: Vec::new(), mappings, results: results_of(name, pod, api) });
    }
    used
}

fn results_of(name: &str, pod: &PodRequests, api: &dyn ResourceApi) -> Result<Vec<DeviceResult>> {
    let namespace = &pod.metadata.namespace;
    let claim = format!("ResourceClaim {namespace}/{name}");
    let Claim { status } = api.claim(namespace, name)?.ok_or_else(|| {
        Error::other(format!("{claim} does not exist, or the cluster has no resource.k8s.io/v1 (Kubernetes 1.34)"))
    })?;
    let allocation = status.allocation.ok_or_else(|| try_again(format!("{claim} is not allocated yet")))?;
    // A consumer of another kind may stand for this pod.
    let is_another_pod = |consumer: &Consumer| consumer.resource == "pods" && consumer.uid != pod.metadata.uid;
    if !status.reserved_for.is_empty() && status.reserved_for.iter().all(is_another_pod) {
        return Err(try_again(format!("{claim} is reserved only for other pods")));
    }
    Ok(allocation.devices.results)
}

impl UsedClaim<'_> {
    fn allocations(&self, drivers: &BTreeMap<String, Result<Pools>>) -> Vec<Allocation> {
        let whole = |state| Allocation {
            claim: self.name.to_owned(),
            entries: self.entries.clone(),
            request: String::new(),
            address: DeviceAddress::default(),
            extended_resource: None,
            state,
        };
        let of_result = |result: &DeviceResult| {
            let (address, request) = (result.address(), result.request.clone());
            let mapping = self.mappings.iter().find(|each| request.split('/').next() == Some(&each.request_name));
            let extended_resource = mapping.map(|mapping| mapping.resource_name.clone());
            let state = match drivers.get(&result.driver).filter(|_| !result.is_admin()) {
                None => State::AdminAccess,
                Some(pools) => match pools.as_ref().map_err(Error::clone).and_then(|pools| pools.find(&address)) {
                    Ok(attributes) => identify(attributes, extended_resource.as_deref()),
                    Err(error) => State::Unknown(error),
                },
            };
            Allocation { request, address, extended_resource, ..whole(state) }
        };
        match &self.results {
            Ok(results) => results.iter().map(of_result).collect(),
            Err(error) => vec![whole(State::Unknown(error.clone()))],
        }
    }
}

fn identify(attributes: &Attributes, extended_resource: Option<&str>) -> State {
    let lacks = |attribute| State::Unusable(format!("has no attribute {attribute}"));
    let Some(id) = attributes.device_id.clone() else { return lacks(DEVICE_ID) };
    match (attributes.resource_name.as_deref(), extended_resource) {
        (Some(own), Some(requested)) if own != requested => {
            State::Unusable(format!("has {} in its attribute {RESOURCE_NAME}", quote(own)))
        }
        (Some(resource), _) | (None, Some(resource)) => State::Usable(Device { resource: resource.to_owned(), id }),
        (None, None) => lacks(RESOURCE_NAME),
    }
}

impl DeviceResult {
    fn is_admin(&self) -> bool {
        self.admin_access == Some(true)
    }

    fn address(&self) -> DeviceAddress {
        DeviceAddress { driver: self.driver.clone(), pool: self.pool.clone(), device: self.device.clone() }
    }
}

fn try_again(message: String) -> Error {
    Error::new(Code::TRY_AGAIN, message)
}
