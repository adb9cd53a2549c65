//! The record of each lease, in a directory beside the daemon's socket.
//!
//! That is under /run, on purpose: a record must outlive the daemon but means nothing once the node has rebooted.
//! The plugin can find it there too, and so ends a lease by itself when the daemon is down.

mod format;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::{Args, AttachmentId, Call};
use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use braid_netconf::dhcp::Family;
use braid_netlink::Route;
use sha2::{Digest, Sha256};

use crate::client::{ClientProfile, Mac};
use crate::interface::Interface;
use crate::lease::{IpSettings, LeaseState};

const MAX_RECORD: usize = 4 << 20;

/// What the CNI specification identifies an attachment by.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct AttachmentKey {
    pub(crate) container_id: String,
    pub(crate) network: String,
    pub(crate) ifname: String,
}

impl AttachmentKey {
    pub(crate) fn of(call: &Call) -> Self {
        Self { container_id: call.container_id.clone(), network: call.network.clone(), ifname: call.ifname.clone() }
    }

    /// Whether a GC of `network` that keeps `valid` ends this attachment.
    pub(crate) fn is_garbage(&self, network: &str, valid: &[AttachmentId]) -> bool {
        self.network == network
            && !valid.iter().any(|id| id.container_id == self.container_id && id.ifname == self.ifname)
    }

    pub(crate) fn lease(&self, family: Family) -> LeaseKey {
        LeaseKey { attachment: self.clone(), family }
    }

    pub(crate) fn digest(&self) -> String {
        Sha256::digest(self.to_string()).iter().take(16).map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Display for AttachmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.container_id, self.network, self.ifname)
    }
}

/// An attachment has at most one lease of each family.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct LeaseKey {
    pub(crate) attachment: AttachmentKey,
    pub(crate) family: Family,
}

/// Who holds a lease.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) key: AttachmentKey,
    /// `NAMESPACE/NAME`, for logs and events; empty outside Kubernetes.
    pub(crate) pod: String,
    pub(crate) pod_uid: String,
    pub(crate) interface: Interface,
    pub(crate) profile: ClientProfile,
    /// The interface's MAC at ADD, which a guest takes along with the address. Older records lack it.
    pub(crate) mac: Option<Mac>,
    /// The index of the node's link that the interface was on at ADD. Older and adopted records lack it.
    pub(crate) parent: Option<u32>,
    /// Whether an address is probed before it goes on the interface.
    pub(crate) detect_conflicts: bool,
}

impl Owner {
    pub(crate) fn new(
        key: AttachmentKey,
        args: &Args,
        interface: Interface,
        profile: ClientProfile,
        mac: Option<Mac>,
    ) -> Self {
        let pod_uid = args.get("K8S_POD_UID").unwrap_or_default().to_owned();
        Self { key, pod: pod_name(args), pod_uid, interface, profile, mac, parent: None, detect_conflicts: false }
    }
}

/// A lease. [`mod@format`] says how it is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) owner: Owner,
    pub(crate) ip_settings: IpSettings,
    pub(crate) state: LeaseState,
    /// While the daemon keeps the address off the interface: the routes that went with it.
    pub(crate) removed_routes: Option<Vec<Route>>,
}

impl Record {
    pub(crate) fn new(owner: Owner, ip_settings: IpSettings, state: LeaseState) -> Self {
        Self { owner, ip_settings, state, removed_routes: None }
    }

    pub(crate) fn key(&self) -> LeaseKey {
        self.owner.key.lease(Family::of(self.ip_settings.address.addr()))
    }
}

pub(crate) fn pod_name(args: &Args) -> String {
    let names = args.get("K8S_POD_NAMESPACE").zip(args.get("K8S_POD_NAME"));
    names.map(|(namespace, name)| format!("{namespace}/{name}")).unwrap_or_default()
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("lease record {} is damaged: {source}", path.display())]
    Damaged { path: PathBuf, source: serde_json::Error },
    #[error("lease record {} has version {version}, which a later release wrote", path.display())]
    Newer { path: PathBuf, version: u32 },
}

#[derive(Debug, Clone)]
pub(crate) struct Store {
    dir: PathBuf,
}

impl Store {
    pub(crate) fn beside(socket: &Path) -> Self {
        Self { dir: socket.with_extension("leases") }
    }

    /// Shuts out a second daemon, after a moment's grace for one that is dying.
    pub(crate) fn lock(&self) -> Result<Lock, FileError> {
        Lock::acquire_within(&self.dir.join(".lock"), Duration::from_secs(2))
    }

    pub(crate) fn put(&self, record: &Record) -> Result<(), FileError> {
        let path = self.path(&record.key());
        let text = serde_json::to_vec(&format::Record::from(record.clone()))
            .map_err(|error| FileError::during("write", &path)(error.into()))?;
        file::write_atomic(&path, &text, 0o600)
    }

    pub(crate) fn get(&self, key: &LeaseKey) -> Result<Option<Record>, ReadError> {
        read(&self.path(key))
    }

    pub(crate) fn all(&self) -> Result<impl Iterator<Item = Result<Record, ReadError>> + use<>, FileError> {
        Ok(file::list(&self.dir)?.into_iter().filter_map(|path| read(&path).transpose()))
    }

    pub(crate) fn remove(&self, key: &LeaseKey) -> Result<(), FileError> {
        file::remove(&self.path(key))
    }

    /// The names together may be longer than a file's can be.
    fn path(&self, key: &LeaseKey) -> PathBuf {
        let family = if key.family == Family::Ipv6 { ".ipv6" } else { "" };
        self.dir.join(format!("{}{family}.json", key.attachment.digest()))
    }
}

fn read(path: &Path) -> Result<Option<Record>, ReadError> {
    let Some(text) = file::read(path, MAX_RECORD)? else { return Ok(None) };
    let damaged = |source| ReadError::Damaged { path: path.to_owned(), source };
    match serde_json::from_slice(&text).map_err(damaged)? {
        format::Header { version } if version > format::VERSION => {
            Err(ReadError::Newer { path: path.to_owned(), version })
        }
        _ => serde_json::from_slice::<format::Record>(&text).map(|stored| Some(stored.into())).map_err(damaged),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    const VERSION_1: &str = include_str!("lease-v1.json");

    #[test]
    fn a_record_of_version_1_keeps_its_name_and_its_content() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::beside(&dir.path().join("dhcp.sock"));
        let record = Record::from(serde_json::from_str::<format::Record>(VERSION_1).unwrap());
        store.put(&record).unwrap();
        let written = std::fs::read(dir.path().join("dhcp.leases/5d0836a090ba195eebedbb22867b18dc.json")).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&written).unwrap(),
            serde_json::from_str::<Value>(VERSION_1).unwrap()
        );
        assert_eq!(store.get(&record.key()).unwrap(), Some(record));
    }

    #[test]
    fn an_ipv6_record_lies_beside_the_ipv4_one_in_a_version_that_the_first_release_leaves_alone() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::beside(&dir.path().join("dhcp.sock"));
        let text = include_str!("lease-v2.json");
        store.put(&serde_json::from_str::<format::Record>(text).unwrap().into()).unwrap();
        let written = std::fs::read(dir.path().join("dhcp.leases/5d0836a090ba195eebedbb22867b18dc.ipv6.json")).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap(), serde_json::from_str::<Value>(text).unwrap());
    }

    #[test]
    fn damaged_and_newer_records_are_told_apart_and_hide_no_others() {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in [("a", &VERSION_1[..40]), ("b", r#"{"version": 3}"#), ("c", VERSION_1)] {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        let read: Vec<_> = Store { dir: dir.path().into() }.all().unwrap().collect();
        assert!(matches!(read[..], [Err(ReadError::Damaged { .. }), Err(ReadError::Newer { version: 3, .. }), Ok(_)]));
    }
}
