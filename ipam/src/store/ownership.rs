//! What Braid adds to a reservation, so that DEL, the node's sweep and the reconciler can find it and judge it.
//!
//! The CRD prunes unknown fields, so the facts go in one annotation. Labels hold 63 characters, so they carry digests.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::IpAddr;

use braid_cluster::{Reservation, ReservationSpec};
use braid_host::sandbox::SandboxIdentity;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::ipam_claim::attachment_key;
use super::sticky::StatefulSet;
use crate::names::PoolId;
use crate::protocol::{Holder, IpamClaimId, Mode, Requester, ReservationState, Version};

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
/// The label of an IPAMClaim's address, with the [`digest`] of its UID.
pub const IPAM_CLAIM: &str = "whereabouts.braid/ipam-claim";
/// The annotation with the [`Ownership`] as JSON.
pub const OWNER: &str = "whereabouts.braid/v1";
/// The annotation with the [`Ownership`] of the [successor](crate::protocol::succession).
pub(crate) const SUCCESSOR: &str = "whereabouts.braid/successor";
/// The annotation with the container ID of a sandbox that left the reservation to a pod of upstream's.
pub(crate) const LEFT_BY: &str = "whereabouts.braid/left-by";
/// The annotation with the time of the last claim. It makes each claim a new version of the object.
pub(crate) const CLAIMED: &str = "whereabouts.braid/claimed";
/// The annotation by which an operator asks that the next pod of a sticky address get another address.
pub const RENUMBER: &str = "whereabouts.braid/renumber";

pub(crate) const LABELS: [&str; 6] = [NODE, POD_UID, SANDBOX, STORAGE, STICKY, IPAM_CLAIM];

/// Who holds a reservation. It is stored: keys may be added, but never changed.
///
/// The chart's `own-addresses.yaml` reads the text, and refuses it unless the keys up to `node` come in this order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ownership {
    pub holder: Holder,
    /// Empty if the runtime gave none, or the address is parked. A static pod's is not its mirror pod's. If the holder
    /// is an IPAMClaim, it is that one's UID.
    #[serde(default)]
    pub pod_uid: String,
    /// Empty if the address is parked, or was upstream's and is being released.
    #[serde(default)]
    pub node: String,
    /// The CNI network's `name`.
    #[serde(default)]
    pub network: String,
    pub pool: PoolId,
    #[serde(flatten, with = "stored_mode")]
    pub mode: Mode,
    /// Lets the node judge a reservation of which it has no record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<SandboxIdentity>,
    /// Present if the address is sticky.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stateful_set: Option<StatefulSet>,
    /// Present if this is an attachment, and the reservation is [recorded](Self::recorded) as that IPAMClaim's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attached_to: Option<IpamClaimId>,
    /// Whether the attachment may be added unseen only beside another, as a migration's target is.
    #[serde(skip)]
    pub joins_another: bool,
    /// Present if no pod has the address, and a foreign host does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<SetAside>,
    /// Who waits for the reservation, if this was read from one.
    #[serde(skip)]
    pub successor: Option<Box<Ownership>>,
}

/// Why, and for how long, an address is kept from pods. It is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    /// The MAC address that answered a probe for it.
    pub mac: String,
    pub until: Timestamp,
}

impl Ownership {
    /// The owner of a reservation, or `None` for one of upstream's.
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        Self::in_annotations(metadata.annotations.as_ref()?)
    }

    pub fn in_annotations(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let read = |key: &str| serde_json::from_str::<Self>(annotations.get(key)?).ok();
        let owner = read(OWNER)?;
        // Release 0.1.0 leaves the annotation in place when it rewrites a reservation.
        let is_another = |other: &Self| {
            other.pool.network_name == owner.pool.network_name && !other.recorded().holder.is(&owner.holder)
        };
        Some(Self { successor: read(SUCCESSOR).filter(is_another).map(Box::new), ..owner })
    }

    /// For a holder of whom only the records in upstream's form are known.
    pub fn bare(holder: Holder, pool: PoolId) -> Self {
        let (pod_uid, node, network, sandbox, stateful_set, attached_to, joins_another, set_aside, successor) =
            Default::default();
        Self {
            holder,
            pod_uid,
            node,
            network,
            pool,
            mode: Mode::Pool,
            sandbox,
            stateful_set,
            attached_to,
            joins_another,
            set_aside,
            successor,
        }
    }

    pub fn in_mode(&self, mode: Mode) -> Self {
        Self { mode, ..self.clone() }
    }

    pub(crate) fn parked(&self) -> Self {
        let (pod_uid, node) = Default::default();
        Self { holder: self.holder.parked(), pod_uid, node, sandbox: None, ..self.clone() }
    }

    /// The owner of the address once its pod has left it to a foreign host. The sandbox stays only for release 0.1.0,
    /// which after a rollback frees the address when that sandbox is gone.
    pub(crate) fn setting_aside(&self, address: IpAddr, set_aside: SetAside) -> Self {
        let holder = Holder { id: format!("set-aside-{address}"), ..Holder::default() };
        Self {
            holder,
            pod_uid: String::new(),
            stateful_set: None,
            attached_to: None,
            set_aside: Some(set_aside),
            ..self.clone()
        }
    }

    pub(crate) fn requester(&self) -> Requester {
        let Self { holder, pod_uid, mode, .. } = self.recorded();
        Requester { holder, pod_uid, mode, attachment: self.attached_to.as_ref().map(|_| self.holder.clone()) }
    }

    pub(super) fn annotations(&self) -> BTreeMap<String, String> {
        let text = |owner: &Self| serde_json::json!(owner).to_string();
        let attachment = self.attached_to.as_ref().map(|_| (attachment_key(&self.holder), text(self)));
        let own = [(OWNER.to_owned(), text(&self.recorded())), (CLAIMED.to_owned(), Timestamp::now().to_string())];
        own.into_iter().chain(attachment).collect()
    }

    pub(crate) fn labels(&self) -> BTreeMap<&'static str, String> {
        let sandbox = if self.holder.is_parked() { "" } else { &self.holder.id };
        let known = [(NODE, self.node.as_str()), (POD_UID, &self.pod_uid), (SANDBOX, sandbox)];
        // An IPAMClaim's pods come and go. It is listed with the node of one of them, and the others read it by name.
        let known = match &self.attached_to {
            Some(id) => vec![known[0], (IPAM_CLAIM, id.uid.as_str())],
            None => known.to_vec(),
        };
        let digests = known.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key, digest(text)));
        let storage = if self.mode == Mode::PerAddress { "per-address" } else { "pool" };
        let sticky = self.stateful_set.as_ref().map(|_| (STICKY, sticky_label(&self.holder)));
        digests.chain([(STORAGE, storage.to_owned())]).chain(sticky).collect()
    }
}

/// A [`Mode`] as two keys. Release 0.1.0 knows only `storage`, and does the right thing if it takes a mirrored
/// reservation for one with an entry.
mod stored_mode {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Mode;

    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "kebab-case")]
    enum Storage {
        Pool,
        PerAddress,
        PoolOnly,
    }

    #[derive(Serialize, Deserialize)]
    struct Keys {
        storage: Storage,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        mirrored: bool,
    }

    pub(super) fn serialize<S: Serializer>(mode: &Mode, serializer: S) -> Result<S::Ok, S::Error> {
        let storage = match mode {
            Mode::Mirrored | Mode::Pool => Storage::Pool,
            Mode::PerAddress => Storage::PerAddress,
            Mode::PoolOnly => Storage::PoolOnly,
        };
        Keys { storage, mirrored: *mode == Mode::Mirrored }.serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Mode, D::Error> {
        Ok(match Keys::deserialize(deserializer)? {
            Keys { storage: Storage::Pool, mirrored: true } => Mode::Mirrored,
            Keys { storage: Storage::Pool, .. } => Mode::Pool,
            Keys { storage: Storage::PerAddress, .. } => Mode::PerAddress,
            Keys { storage: Storage::PoolOnly, .. } => Mode::PoolOnly,
        })
    }
}

pub(crate) fn sticky_label(holder: &Holder) -> String {
    digest(&format!("{} {}", holder.podref, holder.ifname))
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

pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    metadata.annotations.as_ref()?.get(key)
}

/// The holder in a reservation's spec. Upstream writes no container ID there.
pub fn holder_in(spec: ReservationSpec) -> Holder {
    Holder { id: spec.containerid, podref: spec.podref, ifname: spec.ifname }
}

pub(crate) fn state_of(Reservation { metadata, spec }: Reservation) -> ReservationState {
    let (version, left_by) = (version_of(&metadata), annotation(&metadata, LEFT_BY).cloned());
    let owner = Ownership::of(&metadata);
    let attachments = owner.iter().zip(&metadata.annotations).flat_map(|(owner, stored)| owner.attachments(stored));
    let attachments = attachments.map(|attachment| attachment.holder).collect();
    let successor = owner.as_ref().and_then(|owner| Some(Box::new(owner.successor.as_ref()?.recorded().holder)));
    let (holder, pod_uid, mode) = match owner {
        Some(owner) => (owner.holder, Some(owner.pod_uid), owner.mode),
        // An owner that cannot be read still says that the reservation is not for inheriting by name.
        None => (holder_in(spec), annotation(&metadata, OWNER).map(|_| "unreadable".to_owned()), Mode::Pool),
    };
    ReservationState { version, holder, pod_uid, mode, left_by, attachments, successor }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_stored_format_stays_readable_and_its_labels_stay_the_same() {
        let stored = r#"{"holder":{"id":"abc","podref":"ns/db-0","ifname":"net1"},"podUid":"u","node":"n","network":"wb",
            "pool":{"networkName":"","subnet":"10.0.0.0/24"},"storage":"per-address","statefulSet":{"name":"db","uid":"s"}}"#;
        let metadata =
            ObjectMeta { annotations: Some([(OWNER.into(), stored.into())].into()), ..ObjectMeta::default() };
        let owner = Ownership::of(&metadata).unwrap();
        assert_eq!(owner.labels()[SANDBOX], "ba7816bf8f01cfea414140de5dae2223");
        assert_eq!(owner.labels().into_keys().collect::<Vec<_>>(), [NODE, POD_UID, SANDBOX, STICKY, STORAGE]);
        assert_eq!(owner.parked().labels().into_keys().collect::<Vec<_>>(), [STICKY, STORAGE]);
        assert_eq!(owner.mode, Mode::PerAddress);
        let mirrored = serde_json::json!(owner.in_mode(Mode::Mirrored));
        assert_eq!((&mirrored["storage"], &mirrored["mirrored"]), (&"pool".into(), &true.into()));
    }
}
