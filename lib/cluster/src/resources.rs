//! The custom resources, in upstream's schemas. The API server prunes any other field, so what Braid adds goes in
//! labels and annotations.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Meta;

/// A network that pods can ask for.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NetworkAttachmentDefinition {
    pub metadata: ObjectMeta,
    pub spec: NetworkSpec,
}

/// The spec of a [`NetworkAttachmentDefinition`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkSpec {
    /// A conf or conflist as JSON text, or empty if it is on the node's disk.
    pub config: String,
}

/// The addresses held in one range.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct IpPool {
    pub metadata: ObjectMeta,
    pub spec: PoolSpec,
}

/// The spec of an [`IpPool`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolSpec {
    pub range: String,
    /// Keyed by the decimal distance from the address in `range`.
    pub allocations: BTreeMap<String, PoolEntry>,
}

/// The holder of one address in an [`IpPool`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolEntry {
    /// The sandbox's container id.
    pub id: String,
    /// `namespace/name` of the pod.
    pub podref: String,
    /// Empty if it was written before the CRD had the field.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ifname: String,
}

/// An OverlappingRangeIPReservation: the claim on the one address that its name spells.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reservation {
    /// It is read without its labels and managed fields, which are most of it.
    #[serde(deserialize_with = "trimmed")]
    pub metadata: ObjectMeta,
    pub spec: ReservationSpec,
}

fn trimmed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let Meta { name, namespace, uid, resource_version, creation_timestamp, annotations, .. } =
        Meta::deserialize(deserializer)?;
    let [name, namespace, uid, resource_version] = [name, namespace, uid, resource_version].map(Some);
    let (creation_timestamp, annotations) = (creation_timestamp.map(Time), Some(annotations));
    Ok(ObjectMeta { name, namespace, uid, resource_version, creation_timestamp, annotations, ..ObjectMeta::default() })
}

/// The spec of a [`Reservation`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ReservationSpec {
    pub podref: String,
    /// Old CRDs prune it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ifname: String,
    /// Old CRDs require it, and recent upstream versions leave it out.
    pub containerid: String,
}

/// A range cut into one slice for each node.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSlicePool {
    pub metadata: ObjectMeta,
    pub spec: SliceSpec,
    pub status: SliceStatus,
}

/// The spec of a [`NodeSlicePool`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceSpec {
    pub range: String,
    pub slice_size: String,
}

/// The status of a [`NodeSlicePool`], which is written with the object: it has no subresource.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SliceStatus {
    pub allocations: Vec<SliceAllocation>,
}

/// One slice of a [`NodeSlicePool`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceAllocation {
    /// Empty for a free slice.
    pub node_name: String,
    pub slice_range: String,
}

/// Addresses that outlive a pod, such as those of a virtual machine. Its CRD may be absent.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct IpamClaim {
    pub metadata: ObjectMeta,
    pub spec: IpamClaimSpec,
    pub status: IpamClaimStatus,
}

/// The spec of an [`IpamClaim`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct IpamClaimSpec {
    /// The CNI network's `name`. KubeVirt leaves it empty if the config has none.
    pub network: String,
    /// KubeVirt always leaves it empty.
    pub interface: String,
}

/// The status of an [`IpamClaim`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IpamClaimStatus {
    /// Addresses with their prefix lengths. The schema checks none of them.
    pub ips: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner_pod: Option<OwnerPod>,
    pub conditions: Vec<serde_json::Value>,
}

/// The pod that last got an [`IpamClaim`]'s addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct OwnerPod {
    pub name: String,
}

impl IpamClaim {
    /// Those of `status.ips` that are addresses, with or without a prefix length.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.status.ips.iter().filter_map(|text| text.split('/').next()?.parse().ok()).collect()
    }
}

/// Makes a struct usable with `kube::Api`. kube's own derive would add a schema generator to every build.
macro_rules! resource {
    ($type:ty, $group:literal / $version:literal, $kind:literal, $plural:literal, $($field:ident),+) => {
        impl k8s_openapi::Resource for $type {
            const API_VERSION: &'static str = concat!($group, "/", $version);
            const GROUP: &'static str = $group;
            const KIND: &'static str = $kind;
            const VERSION: &'static str = $version;
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $type {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let mut object = serializer.serialize_map(None)?;
                object.serialize_entry("apiVersion", <Self as k8s_openapi::Resource>::API_VERSION)?;
                object.serialize_entry("kind", $kind)?;
                object.serialize_entry("metadata", &self.metadata)?;
                $(object.serialize_entry(stringify!($field), &self.$field)?;)+
                object.end()
            }
        }
    };
}

resource!(
    NetworkAttachmentDefinition,
    "k8s.cni.cncf.io" / "v1",
    "NetworkAttachmentDefinition",
    "network-attachment-definitions",
    spec
);
resource!(IpPool, "whereabouts.cni.cncf.io" / "v1alpha1", "IPPool", "ippools", spec);
resource!(
    Reservation,
    "whereabouts.cni.cncf.io" / "v1alpha1",
    "OverlappingRangeIPReservation",
    "overlappingrangeipreservations",
    spec
);
resource!(NodeSlicePool, "whereabouts.cni.cncf.io" / "v1alpha1", "NodeSlicePool", "nodeslicepools", spec, status);
resource!(IpamClaim, "k8s.cni.cncf.io" / "v1alpha1", "IPAMClaim", "ipamclaims", spec, status);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_with_entries_of_any_age_is_written_back_unchanged() {
        let stored = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "IPPool",
            "metadata": {"name": "10.0.0.0-24"},
            "spec": {"range": "10.0.0.0/24", "allocations": {
                "5": {"id": "a", "podref": "ns/new", "ifname": "net1"}, "6": {"id": "b", "podref": "ns/old"}}}});
        assert_eq!(json!(serde_json::from_value::<IpPool>(stored.clone()).unwrap()), stored);
    }
}
