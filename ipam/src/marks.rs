//! What Braid adds to a reservation, so that DEL, the node's sweep and the reconciler can find it and judge it.
//!
//! The CRD prunes unknown fields, so the facts go in one annotation. Labels hold 63 characters, so they carry digests.

use std::collections::BTreeMap;
use std::fmt::Write;

use braid_cluster::Reservation;
use braid_host::sandbox::SandboxIdentity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::names::PoolId;
use crate::protocol::{Holder, PARKED, Party, Seen, Storage, Version};
use crate::sticky::StatefulSet;

/// The label with the [`digest`] of the node's name.
pub const NODE: &str = "whereabouts.braid/node";
/// The label with the [`digest`] of the pod's UID.
pub const POD_UID: &str = "whereabouts.braid/pod-uid";
/// The label with the [`digest`] of the container ID.
pub const SANDBOX: &str = "whereabouts.braid/sandbox";
/// The label that is `per-address` on a reservation that has no pool entry by design, and otherwise `pool`.
pub const STORAGE: &str = "whereabouts.braid/storage";
/// The label of a sticky address, with a digest of the pod's name and the interface.
pub const STICKY: &str = "whereabouts.braid/sticky";
/// The annotation with the [`Marks`] as JSON.
pub const MARKS: &str = "whereabouts.braid/v1";
/// The annotation with the container ID of a sandbox that left the reservation to a pod of upstream's.
pub(crate) const LEFT_BY: &str = "whereabouts.braid/left-by";
/// The annotation with the time of the last claim. It makes each claim a new version of the object.
pub(crate) const CLAIMED: &str = "whereabouts.braid/claimed";
/// The annotation that says that the pool entry is about to be released. It only gives the node a place in line.
pub(crate) const RELEASING: &str = "whereabouts.braid/releasing";
/// The annotation on a pool that says whose turn has ended: a node, a space, and a reservation's resource version.
pub(crate) const TURN: &str = "whereabouts.braid/turn";

pub(crate) const LABELS: [&str; 5] = [NODE, POD_UID, SANDBOX, STORAGE, STICKY];

/// Who holds a reservation. It is stored: keys may be added, but never changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marks {
    pub holder: Holder,
    /// Empty if the runtime gave none, or the address is parked. A static pod's is not its mirror pod's.
    #[serde(default)]
    pub pod_uid: String,
    /// Empty if the address is parked, or was upstream's and is being released.
    #[serde(default)]
    pub node: String,
    /// The CNI network's `name`.
    #[serde(default)]
    pub network: String,
    pub pool: PoolId,
    pub storage: Storage,
    /// Lets the node judge a reservation of which it has no record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<SandboxIdentity>,
    /// Present if the address is sticky.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stateful_set: Option<StatefulSet>,
}

impl Marks {
    /// The marks of a reservation, or `None` for one of upstream's.
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(metadata.annotations.as_ref()?.get(MARKS)?).ok()
    }

    /// Whether the address waits for the next pod of its StatefulSet.
    pub fn is_parked(&self) -> bool {
        self.holder.id == PARKED
    }

    pub(crate) fn parked(&self) -> Self {
        let (pod_uid, node) = Default::default();
        Self { holder: self.holder.parked(), pod_uid, node, sandbox: None, ..self.clone() }
    }

    pub(crate) fn party(&self) -> Party {
        Party { holder: self.holder.clone(), pod_uid: self.pod_uid.clone(), storage: self.storage }
    }

    pub(crate) fn sticky_label(&self) -> String {
        digest(&format!("{} {}", self.holder.podref, self.holder.ifname))
    }

    pub(crate) fn labels(&self) -> BTreeMap<&'static str, String> {
        let sandbox = if self.is_parked() { "" } else { &self.holder.id };
        let known = [(NODE, self.node.as_str()), (POD_UID, &self.pod_uid), (SANDBOX, sandbox)];
        let digests = known.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key, digest(text)));
        let storage = if self.storage == Storage::PerAddress { "per-address" } else { "pool" };
        let sticky = self.stateful_set.as_ref().map(|_| (STICKY, self.sticky_label()));
        digests.chain([(STORAGE, storage.to_owned())]).chain(sticky).collect()
    }
}

/// The first 128 bits of the text's SHA-256, in hex: safe as a label's value or in a file's name.
pub fn digest(text: &str) -> String {
    Sha256::digest(text)[..16].iter().fold(String::new(), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}"); // writing to a string cannot fail
        hex
    })
}

/// The precondition for a write to the object in the state in which it was read.
pub fn version_of(metadata: &ObjectMeta) -> Version {
    let (uid, resource_version) = (metadata.uid.clone(), metadata.resource_version.clone());
    Version { uid: uid.unwrap_or_default(), resource_version: resource_version.unwrap_or_default() }
}

pub(crate) fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    metadata.annotations.as_ref()?.get(key)
}

pub(crate) fn seen(Reservation { metadata, spec }: Reservation) -> Seen {
    let (version, left_by) = (version_of(&metadata), annotation(&metadata, LEFT_BY).cloned());
    let written = Holder { id: spec.containerid, podref: spec.podref, ifname: spec.ifname };
    let (holder, pod_uid) = match Marks::of(&metadata) {
        Some(marks) => (marks.holder, Some(marks.pod_uid)),
        // Marks that cannot be read still say that the reservation is not for inheriting by name.
        None => (written, annotation(&metadata, MARKS).map(|_| "unreadable".to_owned())),
    };
    Seen { version, holder, pod_uid, left_by }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stored_format_stays_readable_and_its_labels_stay_the_same() {
        let stored = r#"{"holder":{"id":"abc","podref":"ns/db-0","ifname":"net1"},"podUid":"u","node":"n","network":"wb",
            "pool":{"networkName":"","subnet":"10.0.0.0/24"},"storage":"per-address","statefulSet":{"name":"db","uid":"s"}}"#;
        let metadata =
            ObjectMeta { annotations: Some([(MARKS.into(), stored.into())].into()), ..ObjectMeta::default() };
        let marks = Marks::of(&metadata).unwrap();
        assert_eq!(marks.labels()[SANDBOX], "ba7816bf8f01cfea414140de5dae2223");
        assert_eq!(marks.labels().len(), LABELS.len());
        assert_eq!(marks.parked().labels().into_keys().collect::<Vec<_>>(), [STICKY, STORAGE]);
    }
}
