//! The fewest writes that take a Service's EndpointSlices to the endpoints that it should have.

use std::collections::BTreeMap;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::core::ObjectMeta;

use super::service::Service;

pub(super) const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub(super) const MANAGED_BY: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "services.braid");
/// kube-proxy does not watch the slices that have this label.
const HEADLESS: &str = "service.kubernetes.io/headless";
/// Kubernetes' own default. Each change sends a whole slice to every watcher.
const MAX_ENDPOINTS: usize = 100;

/// What the endpoints of one slice have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SliceKey {
    pub(super) address_type: String,
    /// Sorted.
    pub(super) ports: Vec<Port>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Port {
    pub(super) name: String,
    pub(super) protocol: String,
    pub(super) app_protocol: Option<String>,
    pub(super) number: i32,
}

/// An address, and its pod's UID.
pub(super) type Identity = (String, String);
pub(super) type Endpoints = BTreeMap<SliceKey, BTreeMap<Identity, Endpoint>>;

#[derive(Debug)]
pub(super) enum Write {
    Create(EndpointSlice),
    /// It has the resource version and the generation that it was read with.
    Replace(EndpointSlice),
    Delete(String),
}

pub(super) fn identity(endpoint: &Endpoint) -> Identity {
    let uid = endpoint.target_ref.as_ref().and_then(|pod| pod.uid.clone());
    (endpoint.addresses.first().cloned().unwrap_or_default(), uid.unwrap_or_default())
}

/// An endpoint stays in its slice, so one pod's change is one write. Deletions come last, so that an endpoint whose
/// slice must go is never absent.
pub(super) fn plan(service: &Service, stored: &BTreeMap<String, EndpointSlice>, mut wanted: Endpoints) -> Vec<Write> {
    let metadata = metadata(service);
    let mut drafts = Vec::new();
    for slice in stored.values().filter(|slice| slice.metadata.deletion_timestamp.is_none()) {
        let key = SliceKey::of(slice);
        // The garbage collector is about to delete those of an earlier Service of this name.
        let is_own = slice.owner_references().iter().any(|owner| Some(&owner.uid) == service.metadata.uid.as_ref());
        let mut unplaced = wanted.get_mut(&key).filter(|_| is_own);
        let kept: Vec<_> =
            slice.endpoints.iter().filter_map(|each| unplaced.as_mut()?.remove(&identity(each))).collect();
        let is_changed = kept != slice.endpoints || slice.metadata.labels != metadata.labels;
        drafts.push((slice, is_own.then_some(key), kept, is_changed));
    }
    // New endpoints go first to the slices that are written anyway, and to another only if that spares a new slice.
    drafts.sort_by_key(|(.., is_changed)| !is_changed);
    let (mut replaced, mut deleted) = (Vec::new(), Vec::new());
    for (slice, key, mut endpoints, mut is_changed) in drafts {
        let room = MAX_ENDPOINTS.saturating_sub(endpoints.len());
        if let Some(unplaced) = key.and_then(|key| wanted.get_mut(&key))
            && (is_changed || (1..=room).contains(&unplaced.len()))
        {
            endpoints.extend(take(unplaced, room));
            is_changed = true;
        }
        if endpoints.is_empty() {
            deleted.push(Write::Delete(slice.name_any()));
        } else if is_changed {
            let metadata = ObjectMeta { labels: metadata.labels.clone(), ..slice.metadata.clone() };
            replaced.push(Write::Replace(SliceKey::of(slice).slice(metadata, endpoints)));
        }
    }
    let mut writes = Vec::new();
    for (key, mut unplaced) in wanted {
        while !unplaced.is_empty() {
            writes.push(Write::Create(key.slice(metadata.clone(), take(&mut unplaced, MAX_ENDPOINTS).collect())));
        }
    }
    writes.into_iter().chain(replaced).chain(deleted).collect()
}

fn take(unplaced: &mut BTreeMap<Identity, Endpoint>, count: usize) -> impl Iterator<Item = Endpoint> {
    std::iter::from_fn(|| unplaced.pop_first()).take(count).map(|(_, endpoint)| endpoint)
}

fn metadata(service: &Service) -> ObjectMeta {
    let (name, mut labels) = (service.name_any(), service.labels().clone());
    labels.insert(SERVICE_NAME.to_owned(), name.clone());
    labels.insert(MANAGED_BY.0.to_owned(), MANAGED_BY.1.to_owned());
    labels.remove(HEADLESS);
    labels.extend(service.is_headless().then(|| (HEADLESS.to_owned(), String::new())));
    ObjectMeta {
        generate_name: Some(format!("{name}-braid-")),
        labels: Some(labels),
        owner_references: Some(vec![OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Service".to_owned(),
            name,
            uid: service.uid().unwrap_or_default(),
            controller: Some(true),
            // It would need the right to update the Service's finalizers.
            block_owner_deletion: None,
        }]),
        ..ObjectMeta::default()
    }
}

impl SliceKey {
    fn of(slice: &EndpointSlice) -> Self {
        let ports = slice.ports.iter().flatten().map(|port| Port {
            name: port.name.clone().unwrap_or_default(),
            protocol: port.protocol.clone().unwrap_or_default(),
            app_protocol: port.app_protocol.clone(),
            number: port.port.unwrap_or_default(),
        });
        Self { address_type: slice.address_type.clone(), ports: ports.collect() }
    }

    fn slice(&self, metadata: ObjectMeta, endpoints: Vec<Endpoint>) -> EndpointSlice {
        let ports = self.ports.iter().cloned().map(|Port { name, protocol, app_protocol, number }| EndpointPort {
            name: Some(name),
            protocol: Some(protocol),
            app_protocol,
            port: Some(number),
        });
        EndpointSlice { metadata, address_type: self.address_type.clone(), endpoints, ports: Some(ports.collect()) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;

    fn service(uid: &str) -> Service {
        serde_json::from_value(json!({"metadata": {"name": "db", "uid": uid}})).unwrap()
    }

    /// Plans for these pods, and applies the plan to `stored`. Gives the number of writes.
    fn converge(service: &Service, stored: &mut BTreeMap<String, EndpointSlice>, pods: &BTreeSet<u16>) -> usize {
        let endpoints = pods.iter().map(|pod| Endpoint { addresses: vec![pod.to_string()], ..Endpoint::default() });
        let endpoints: BTreeMap<_, _> = endpoints.map(|endpoint| (identity(&endpoint), endpoint)).collect();
        let expected: Vec<_> = endpoints.keys().cloned().collect();
        let key = SliceKey { address_type: "IPv4".to_owned(), ports: Vec::new() };
        let writes = plan(service, stored, [(key, endpoints)].into());
        let count = writes.len();
        for write in writes {
            match write {
                Write::Create(mut slice) => {
                    slice.metadata.name = (0..).map(|number| format!("s{number}")).find(|it| !stored.contains_key(it));
                    stored.insert(slice.name_any(), slice)
                }
                Write::Replace(slice) => stored.insert(slice.name_any(), slice),
                Write::Delete(name) => stored.remove(&name),
            };
        }
        let mut held: Vec<_> = stored.values().flat_map(|slice| &slice.endpoints).map(identity).collect();
        held.sort();
        assert_eq!(held, expected);
        assert!(stored.values().all(|slice| (1..=MAX_ENDPOINTS).contains(&slice.endpoints.len())));
        count
    }

    #[test]
    fn each_pod_that_comes_or_goes_is_one_write_and_no_change_is_none() {
        let (service, mut stored, mut random) = (service("1"), BTreeMap::new(), fastrand::Rng::with_seed(1));
        let mut pods: BTreeSet<_> = (0..300).collect();
        assert_eq!(converge(&service, &mut stored, &pods), 3);
        for pod in [300, 300].into_iter().chain((0..300).map(|_| random.u16(..600))) {
            if !pods.remove(&pod) {
                pods.insert(pod);
            }
            assert_eq!(converge(&service, &mut stored, &pods), 1);
        }
        assert_eq!(converge(&service, &mut stored, &pods), 0);
        assert!(stored.len() <= 4, "{}", stored.len());
    }

    #[test]
    fn a_second_leaders_copy_and_an_earlier_services_slices_are_deleted() {
        let (mut stored, pods) = (BTreeMap::new(), (0..5).collect());
        converge(&service("1"), &mut stored, &pods);
        let mut copy = stored["s0"].clone();
        copy.metadata.name = Some("t".to_owned());
        stored.insert(copy.name_any(), copy);
        assert_eq!(converge(&service("1"), &mut stored, &pods), 1);
        assert_eq!(converge(&service("2"), &mut stored, &pods), 2);
        assert!(stored.values().all(|slice| slice.owner_references()[0].uid == "2"));
    }
}
