//! Which attachment owns the firewall rules and links that a plugin made on the node.
//!
//! Those objects carry upstream's names and comments, so that upstream can delete them after a rollback. Its names
//! omit the interface, and sometimes the network, so the rest is recorded here. A record is written before its objects
//! and removed after them. It lives under `/run` and so ends, as they do, with a reboot.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use braid_cni::{AttachmentId, Call, Result};
use braid_host::file;
use braid_host::lock::Lock;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

const DIRECTORY: &str = "/run/cni/braid";
const FORMAT: u32 = 1;
const LARGEST_RECORD: usize = 1 << 20;

/// The records of one kind of object.
#[derive(Clone, Copy)]
pub(crate) struct OwnerStore(pub(crate) &'static str);

/// One record. This is a stored format: keys may be added, but any other change needs a new `FORMAT`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Owner {
    version: u32,
    pub(crate) network: String,
    #[serde(rename = "containerID")]
    pub(crate) container_id: String,
    pub(crate) ifname: String,
    /// Another interface of the container on the same network had upstream's names first.
    secondary: bool,
    pub(crate) addresses: Vec<IpAddr>,
    /// The firewalld zone that holds the addresses, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) zone: Option<String>,
    /// The names of the node's links that the attachment shares with others, parents first.
    #[serde(rename = "sharedLinks", skip_serializing_if = "Vec::is_empty")]
    pub(crate) shared_links: Vec<String>,
    #[serde(rename = "nodeAccess", skip_serializing_if = "Option::is_none")]
    pub(crate) node_access: Option<NodeAccess>,
    #[serde(rename = "changedMac", skip_serializing_if = "Option::is_none")]
    pub(crate) changed_mac: Option<ChangedMac>,
}

/// The MAC addresses of a link of the node's that `stableMac` has changed. Part of the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ChangedMac {
    pub(crate) original: String,
    pub(crate) assigned: String,
}

/// How the node and a pod with `nodeAccess` reach each other. Part of the stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeAccess {
    /// The name of the pod's parent link.
    pub(crate) parent: String,
    /// The name of the node's own child of that parent.
    pub(crate) link: String,
    /// The node's address for each of the pod's, in the same order.
    #[serde(rename = "nodeAddresses")]
    pub(crate) node_addresses: Vec<IpAddr>,
}

impl Owner {
    /// The owner of objects that upstream made, of which only the network and the container are known.
    pub(crate) fn unrecorded(network: &str, container_id: &str) -> Self {
        Self { version: FORMAT, network: network.to_owned(), container_id: container_id.to_owned(), ..Self::default() }
    }

    /// The name of an object: `prefix`, filled up to `length` with a hash of the owner.
    pub(crate) fn name(&self, prefix: &str, length: usize) -> String {
        let suffix = if self.secondary { format!("/{}", self.ifname) } else { String::new() };
        format!("{prefix}{}", hash(&format!("{}{}{suffix}", self.network, self.container_id), length - prefix.len()))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.network, &self.container_id, &self.ifname) == (&other.network, &other.container_id, &other.ifname)
    }
}

impl OwnerStore {
    /// The call's record, or a new one that is not yet written.
    pub(crate) fn owner(self, call: &Call) -> Result<Owner> {
        let new = Owner { ifname: call.ifname.clone(), ..Owner::unrecorded(&call.network, &call.container_id) };
        let records = self.of_container(&call.container_id)?;
        let secondary = records.iter().any(|record| record.network == call.network && !record.secondary);
        Ok(records.into_iter().find(|record| record.is(&new)).unwrap_or(Owner { secondary, ..new }))
    }

    pub(crate) fn write(self, owner: &Owner) -> Result<()> {
        Ok(file::write_atomic(&self.path(owner), serde_json::json!(owner).to_string().as_bytes(), 0o600)?)
    }

    pub(crate) fn remove(self, owner: &Owner) -> Result<()> {
        Ok(file::remove(&self.path(owner))?)
    }

    pub(crate) fn of_container(self, container_id: &str) -> Result<Vec<Owner>> {
        self.read(&hash(container_id, 32))
    }

    pub(crate) fn all(self) -> Result<Vec<Owner>> {
        self.read("")
    }

    /// The records of a GC call's network whose attachments are no longer valid.
    pub(crate) fn stale(self, call: &Call) -> Result<Vec<Owner>> {
        let valid = call.valid_attachments()?;
        let is_valid = |record: &Owner| {
            valid.contains(&AttachmentId { container_id: record.container_id.clone(), ifname: record.ifname.clone() })
        };
        Ok(self.all()?.into_iter().filter(|record| record.network == call.network && !is_valid(record)).collect())
    }

    /// Whether each attachment that a GC call lists as valid has a record. One that upstream added has none.
    pub(crate) fn has_all_valid(self, call: &Call) -> Result<bool> {
        let records = self.all()?;
        let is_recorded = |valid: &AttachmentId| {
            records.iter().any(|record| {
                record.network == call.network
                    && record.container_id == valid.container_id
                    && record.ifname == valid.ifname
            })
        };
        Ok(call.valid_attachments()?.iter().all(is_recorded))
    }

    /// A record that cannot be understood counts as absent, which leaves upstream's names to go by.
    fn read(self, prefix: &str) -> Result<Vec<Owner>> {
        let mut records = Vec::new();
        for path in file::list(&Path::new(DIRECTORY).join(self.0))? {
            if path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
                let record =
                    file::read(&path, LARGEST_RECORD)?.and_then(|text| serde_json::from_slice::<Owner>(&text).ok());
                records.extend(record.filter(|record| record.version == FORMAT));
            }
        }
        Ok(records)
    }

    fn path(self, owner: &Owner) -> PathBuf {
        let attachment = hash(&format!("{}/{}", owner.network, owner.ifname), 16);
        Path::new(DIRECTORY).join(self.0).join(format!("{}-{attachment}.json", hash(&owner.container_id, 32)))
    }
}

/// Keeps other calls away from something that pods share.
pub(crate) fn lock(name: &str) -> Result<Lock> {
    let path = Path::new(DIRECTORY).join(format!("{name}.lock"));
    Ok(Lock::temporary(&path, crate::wait::lock_timeout())?)
}

/// The first `digits` hexadecimal digits of a text's SHA-512, from which upstream makes its names.
pub(crate) fn hash(text: &str, digits: usize) -> String {
    let mut hex: String = Sha512::digest(text).iter().take(digits.div_ceil(2)).map(|b| format!("{b:02x}")).collect();
    hex.truncate(digits);
    hex
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_attachment_gets_upstreams_names_and_a_second_gets_others() {
        let first = Owner { ifname: "eth0".into(), ..Owner::unrecorded("mynet", "0123abcd") };
        assert_eq!(first.name("CNI-", 28), "CNI-9bddf107c74ea74cb8146697");
        assert_eq!(first.name("CNI-DN-", 28), "CNI-DN-9bddf107c74ea74cb8146");
        assert_eq!(first.name("bwp", 15), "bwp9bddf107c74e");
        assert_ne!(Owner { secondary: true, ..first.clone() }.name("bwp", 15), first.name("bwp", 15));
    }
}
