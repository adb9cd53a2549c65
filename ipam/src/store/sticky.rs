//! Addresses that stay with a StatefulSet's pod.

use braid_cluster::{Failure, Node, Pod};
use k8s_openapi::api::apps::v1 as apps;
use kube::Api;
use serde::{Deserialize, Serialize};

use super::Store;
use super::ownership::Ownership;
use crate::Error;
use crate::names::pod_name;
use crate::protocol::Disposal;

/// The set that a pod belongs to. Its namespace is the pod's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatefulSet {
    pub name: String,
    pub uid: String,
}

impl StatefulSet {
    /// Whether the set, as it is now, would make the pod again. `current` is the object of that name, if there is one.
    pub fn still_wants(&self, podref: &str, current: Option<&apps::StatefulSet>) -> bool {
        let Some(set) = current.filter(|set| set.metadata.uid.as_ref() == Some(&self.uid)) else { return false };
        let spec = set.spec.as_ref();
        let first = i64::from(spec.and_then(|spec| spec.ordinals.as_ref()?.start).unwrap_or(0));
        let replicas = i64::from(spec.and_then(|spec| spec.replicas).unwrap_or(1));
        let ordinal = ordinal_of(podref).map(i64::from);
        set.metadata.deletion_timestamp.is_none() && ordinal.is_some_and(|n| (first..first + replicas).contains(&n))
    }
}

/// The number that ends the name of a StatefulSet's pod.
pub fn ordinal_of(pod_name: &str) -> Option<u32> {
    pod_name.rsplit_once('-')?.1.parse().ok()
}

impl Store {
    /// What should become of an address once its holder is gone: parked while a StatefulSet or an IPAMClaim wants it, or
    /// else free. The release itself reads the IPAMClaim.
    pub async fn disposal(&self, owner: &Ownership) -> Result<Disposal, Error> {
        let (Some(set), Some((namespace, _))) = (&owner.stateful_set, owner.holder.podref.split_once('/')) else {
            return Ok(if owner.ipam_claim().is_some() { Disposal::Park } else { Disposal::Free });
        };
        let sets = Api::<apps::StatefulSet>::namespaced(self.api.client.clone(), namespace);
        match self.api.send(format!("read StatefulSet {namespace}/{}", set.name), sets.get_opt(&set.name)).await {
            Ok(current) if !set.still_wants(&owner.holder.podref, current.as_ref()) => Ok(Disposal::Free),
            // Without the right to look, keeping the address is the choice that can be undone.
            Err(error) if error.failure != Failure::Forbidden => Err(error.into()),
            _ => Ok(Disposal::Park),
        }
    }

    pub(crate) async fn stateful_set_of(&self, podref: &str) -> Result<Option<StatefulSet>, Error> {
        let set = |(name, uid): (&str, &str)| StatefulSet { name: name.to_owned(), uid: uid.to_owned() };
        Ok(self.pod(podref).await?.and_then(|pod| pod.stateful_set().map(set)))
    }

    pub(crate) async fn node(&self, name: &str) -> Result<Node, Error> {
        Ok(self.api.send(format!("read node {name}"), Api::<Node>::all(self.api.client.clone()).get(name)).await?)
    }

    /// The pod with this `namespace/name`.
    pub(crate) async fn pod(&self, podref: &str) -> Result<Option<Pod>, Error> {
        let Some((namespace, name)) = pod_name(podref) else { return Ok(None) };
        let pods = Api::<Pod>::namespaced(self.api.client.clone(), namespace);
        Ok(self.api.send(format!("read pod {podref}"), pods.get_opt(name)).await?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_set_wants_the_ordinals_from_its_start_up_to_its_replicas() {
        let set = |uid: &str| -> apps::StatefulSet {
            let spec = json!({"replicas": 2, "ordinals": {"start": 5}, "selector": {}, "template": {}});
            from_value(json!({"metadata": {"uid": uid}, "spec": spec})).unwrap()
        };
        let ours = StatefulSet { name: "db".into(), uid: "one".into() };
        let wanted = [4, 5, 6, 7].map(|n| ours.still_wants(&format!("ns/db-{n}"), Some(&set("one"))));
        assert_eq!(wanted, [false, true, true, false]);
        assert!(!ours.still_wants("ns/db-5", Some(&set("recreated"))));
        assert!(!ours.still_wants("ns/db-5", None));
    }
}
