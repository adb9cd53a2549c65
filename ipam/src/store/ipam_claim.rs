//! Requests on IPAMClaims, and the attachments that their reservations carry.

use std::collections::BTreeMap;
use std::net::IpAddr;

use braid_cluster::{Failure, IpamClaim};
use ipnet::IpNet;
use jiff::Timestamp;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::Store;
use super::ownership::{IPAM_CLAIM, Ownership, digest};
use crate::Error;
use crate::names::is_object_name;
use crate::protocol::{Holder, IpamClaimId};

/// How the annotation of an attachment begins. Each has its own, so that one can be added without reading the others.
const ATTACHMENT: &str = "attachment.whereabouts.braid/";
/// The condition that OVN-Kubernetes writes too.
const CONDITION: &str = "IPsAllocated";

/// What a read of an IPAMClaim found.
pub(crate) enum Lookup {
    Found(Box<IpamClaim>),
    Missing,
    NoCrd,
}

/// One of an IPAMClaim's reservations.
pub(crate) struct Reserved {
    pub(crate) address: IpAddr,
    pub(crate) owner: Ownership,
    pub(crate) attachments: Vec<Ownership>,
}

impl Reserved {
    pub(crate) fn is_shared_with_other_than(&self, interface: &Holder) -> bool {
        self.attachments.iter().any(|other| !other.holder.is(interface))
    }
}

/// What to say in an IPAMClaim's status.
pub(crate) enum Report<'a> {
    Allocated { addresses: &'a [IpNet], pod: &'a str },
    Failed { reason: &'static str, message: String },
}

pub(super) fn attachment_key(holder: &Holder) -> String {
    format!("{ATTACHMENT}{}", digest(&format!("{} {}", holder.id, holder.ifname)))
}

impl Ownership {
    /// The owner that the reservation names: for an attachment its IPAMClaim, and otherwise the same.
    pub fn recorded(&self) -> Self {
        let Some(id) = &self.attached_to else { return self.clone() };
        let (pod_uid, network) = (id.uid.clone(), self.network.clone());
        Self { pod_uid, network, mode: self.mode, ..Self::bare(id.holder(), self.pool.clone()) }
    }

    /// The IPAMClaim that it is, or is attached to.
    pub fn ipam_claim(&self) -> Option<IpamClaimId> {
        self.attached_to.clone().or_else(|| self.holder.ipam_claim())
    }

    /// The attachments of the reservation that it owns. Any that an earlier owner has left there do not count.
    pub fn attachments(&self, annotations: &BTreeMap<String, String>) -> Vec<Self> {
        let Some(id) = self.holder.ipam_claim() else { return Vec::new() };
        let stored = annotations.iter().filter(|(key, _)| key.starts_with(ATTACHMENT));
        let all = stored.filter_map(|(_, text)| serde_json::from_str::<Self>(text).ok());
        let own = all.filter(|each| each.attached_to.as_ref() == Some(&id));
        own.map(|each| Self { pool: self.pool.clone(), mode: self.mode, successor: self.successor.clone(), ..each })
            .collect()
    }

    /// The sandboxes that have the address of the reservation that it owns: an IPAMClaim's attachments, or else itself.
    pub(crate) fn users(self, annotations: &BTreeMap<String, String>) -> Vec<Self> {
        if self.holder.is_ipam_claim() { self.attachments(annotations) } else { vec![self] }
    }
}

impl Store {
    pub(crate) async fn ipam_claim(&self, namespace: &str, name: &str) -> Result<Lookup, Error> {
        // The names come from a pod's author or from a record, and become part of a URL.
        if !is_object_name(namespace) || !is_object_name(name) {
            return Ok(Lookup::Missing);
        }
        let claims = Api::<IpamClaim>::namespaced(self.api.client.clone(), namespace);
        let read = async {
            match claims.get(name).await {
                // The server names the missing object only if it knows the resource.
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    let is_known = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
                    Ok(if is_known { Lookup::Missing } else { Lookup::NoCrd })
                }
                read => read.map(|found| Lookup::Found(Box::new(found))),
            }
        };
        Ok(self.api.send(format!("read IPAMClaim {namespace}/{name}"), read).await?)
    }

    /// That very IPAMClaim, if it still exists.
    pub(crate) async fn same_ipam_claim(&self, id: &IpamClaimId) -> Result<Option<Box<IpamClaim>>, Error> {
        Ok(match self.ipam_claim(&id.namespace, &id.name).await? {
            Lookup::Found(found) if found.metadata.uid.as_ref() == Some(&id.uid) => Some(found),
            _ => None,
        })
    }

    /// Whether the IPAMClaim exists and has the address in its status.
    pub async fn is_listed(&self, id: &IpamClaimId, address: IpAddr) -> Result<bool, Error> {
        match self.same_ipam_claim(id).await {
            // Without the right to look, keeping the address is the choice that can be undone.
            Err(Error::Api(error)) if error.failure == Failure::Forbidden => Ok(true),
            found => Ok(found?.is_some_and(|found| found.addresses().contains(&address))),
        }
    }

    /// The IPAMClaim's reservations, under any `network_name`.
    pub(crate) async fn reserved_for(&self, id: &IpamClaimId) -> Result<Vec<Reserved>, Error> {
        let owned = self.owned(IPAM_CLAIM, &digest(&id.uid), false).await?.into_iter();
        let own = owned.filter(|(_, owner, _)| owner.holder == id.holder());
        let reserved = own.map(|(address, owner, metadata)| Reserved {
            address,
            attachments: owner.attachments(&metadata.annotations),
            owner,
        });
        Ok(reserved.collect())
    }

    /// Writes the status, and says whether the IPAMClaim was still as it was read.
    pub(crate) async fn report(&self, read: &IpamClaim, report: Report<'_>) -> Result<bool, Error> {
        let metadata = &read.metadata;
        let [namespace, name] = [&metadata.namespace, &metadata.name].map(|text| text.as_deref().unwrap_or_default());
        let guard = json!({"uid": metadata.uid, "resourceVersion": metadata.resource_version});
        let patch = Patch::Merge(json!({"metadata": guard, "status": status(read, report, Timestamp::now())}));
        let (claims, options) =
            (Api::<IpamClaim>::namespaced(self.api.client.clone(), namespace), PatchParams::default());
        let action = format!("write the status of IPAMClaim {namespace}/{name}");
        match self.api.send(action, claims.patch_status(name, &options, &patch)).await {
            Err(error) if matches!(error.failure, Failure::Conflict | Failure::NotFound) => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }
}

/// Other writers' conditions stay, and so does the time of one whose status is unchanged.
fn status(read: &IpamClaim, report: Report<'_>, now: Timestamp) -> Value {
    let (mut status, value, reason, message) = match report {
        Report::Allocated { addresses, pod } => {
            let message = "Whereabouts holds the addresses for this claim".to_owned();
            (json!({"ips": addresses, "ownerPod": {"name": pod}}), "True", "SuccessfulAllocation", message)
        }
        // The schema requires the list.
        Report::Failed { reason, message } => (json!({"ips": read.status.ips}), "False", reason, message),
    };
    let (ours, mut conditions): (Vec<_>, Vec<_>) =
        read.status.conditions.iter().cloned().partition(|condition| condition["type"] == CONDITION);
    let unchanged = ours.iter().find(|condition| condition["status"] == value);
    let since =
        unchanged.map_or_else(|| format!("{now:.0}").into(), |condition| condition["lastTransitionTime"].clone());
    conditions.push(json!({"type": CONDITION, "status": value, "reason": reason, "message": message,
        "lastTransitionTime": since, "observedGeneration": read.metadata.generation.unwrap_or_default()}));
    status["conditions"] = conditions.into();
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_keeps_other_conditions_and_moves_the_time_only_when_its_status_changes() {
        let ours = json!({"type": CONDITION, "status": "True", "lastTransitionTime": "1970-01-01T00:00:01Z"});
        let read = json!({"status": {"ips": ["10.0.0.1/24"], "conditions": [ours, {"type": "Other"}]}});
        let (read, now) = (serde_json::from_value(read).unwrap(), Timestamp::constant(2, 5));
        let again = status(&read, Report::Allocated { addresses: &[], pod: "p" }, now);
        assert_eq!(again["conditions"][0], json!({"type": "Other"}));
        assert_eq!(again["conditions"][1]["lastTransitionTime"], "1970-01-01T00:00:01Z");
        let failed = status(&read, Report::Failed { reason: "SubnetExhausted", message: String::new() }, now);
        assert_eq!(failed["conditions"][1]["lastTransitionTime"], "1970-01-01T00:00:02Z");
        assert_eq!(failed["ips"], json!(["10.0.0.1/24"]));
    }
}
