//! What a node keeps on disk about each of its attachments, and the lock that guards it.

mod stored;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_host::file::{self, FileError};
use braid_host::lock::Lock;
use braid_host::root::HostRoot;
use braid_host::sandbox::SandboxIdentity;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Backend;
use super::ipam_claim::NamedIpamClaim;
use crate::names::PoolId;
use crate::protocol::{Holder, IpamClaimId, Mode, Receipt, Version};
use crate::store::ownership::{Ownership, digest};
use crate::store::sticky::StatefulSet;
use crate::{Error, Network, Range, Storage};

/// On the host. It also holds the agent's socket, so that the agent needs one mount.
const STATE_DIR: &str = "/var/lib/cni/whereabouts";
/// Longer than any operation that could hold a sandbox's lock.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(110);
const FORMAT: u32 = 1;
const MAX_RECORD: usize = 16 << 20;

/// One interface of one sandbox on one network. It is stored: keys may be added, but never changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    format: u32,
    pub(crate) holder: Holder,
    pub(crate) pod_uid: String,
    /// `None` if the runtime named no namespace that could be inspected. Such a sandbox counts as alive.
    pub(crate) sandbox: Option<SandboxIdentity>,
    #[serde(with = "stored")]
    pub(crate) network: Network,
    pub(crate) backend: Backend,
    pub(crate) stateful_set: Option<StatefulSet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ipam_claim: Option<NamedIpamClaim>,
    pub(crate) holdings: Vec<Holding>,
    /// Where the disk has the `holdings` of a record with an IPAMClaim. Release 0.1.0 must not see them: its audit would
    /// take the IPAMClaim for another holder, and the interface down.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shared_holdings: Vec<Holding>,
    /// Whether `holdings` is all that the API server can have for it. If not, a release searches for the rest.
    pub(crate) complete: bool,
    /// Whether its DEL has been answered and the release is still to be done.
    pub(crate) queued: bool,
}

/// An address that a [`Record`] has, or may have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub(crate) pool: PoolId,
    pub(crate) address: IpAddr,
    /// When this node last claimed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) claimed: Option<Timestamp>,
    receipt: Option<StoredReceipt>,
    /// The receipt of a mirrored claim. Release 0.1.0 must not see it, or its DEL would leave the copy behind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mirrored: Option<Version>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct StoredReceipt {
    reservation: Option<Version>,
    entry: bool,
}

impl Holding {
    /// What was last written for it, if that is known.
    pub(crate) fn receipt(&self) -> Option<Receipt> {
        let mirrored = |version| Receipt { reservation: Some(version), entry: false, mode: Mode::Mirrored };
        let written = |StoredReceipt { reservation, entry }| {
            let mode = match (&reservation, entry) {
                (None, _) => Mode::PoolOnly,
                (_, true) => Mode::Pool,
                (_, false) => Mode::PerAddress,
            };
            Receipt { reservation, entry, mode }
        };
        self.mirrored.clone().map(mirrored).or(self.receipt.clone().map(written))
    }
}

impl Record {
    /// A record with nothing known to be held.
    pub(crate) fn new(
        holder: Holder,
        pod_uid: String,
        sandbox: Option<SandboxIdentity>,
        network: Network,
        backend: Backend,
    ) -> Self {
        let (stateful_set, ipam_claim, holdings, shared_holdings, complete, queued) = Default::default();
        Self {
            format: FORMAT,
            holder,
            pod_uid,
            sandbox,
            network,
            backend,
            stateful_set,
            ipam_claim,
            holdings,
            shared_holdings,
            complete,
            queued,
        }
    }

    /// The owner of its reservation in `pool`.
    pub(crate) fn ownership(&self, node: &str, pool: &PoolId, mode: Mode) -> Ownership {
        Ownership {
            holder: self.holder.clone(),
            pod_uid: self.pod_uid.clone(),
            node: node.to_owned(),
            network: self.network.name.clone(),
            pool: pool.clone(),
            mode,
            sandbox: self.sandbox.clone(),
            stateful_set: self.stateful_set.clone(),
            attached_to: self.attached_to().cloned(),
            joins_another: self.is_migration_target(),
            successor: None,
            set_aside: None,
        }
    }

    /// The IPAMClaim that holds its addresses.
    pub(crate) fn attached_to(&self) -> Option<&IpamClaimId> {
        self.ipam_claim.as_ref().map(|named| &named.id)
    }

    /// Whether its ADD was for a guest that still ran elsewhere.
    pub(crate) fn is_migration_target(&self) -> bool {
        self.ipam_claim.as_ref().is_some_and(|named| named.migration_target)
    }

    /// The holder that its reservations and entries name.
    pub(crate) fn recorded_holder(&self) -> Holder {
        self.attached_to().map_or_else(|| self.holder.clone(), IpamClaimId::holder)
    }

    /// Notes an address, in place of what was noted for it before.
    pub(crate) fn hold(&mut self, pool: &PoolId, address: IpAddr, receipt: Option<Receipt>) {
        self.forget(pool, address);
        let claimed = receipt.as_ref().map(|_| Timestamp::now());
        let (receipt, mirrored) = match receipt {
            Some(Receipt { reservation, mode: Mode::Mirrored, .. }) => (None, reservation),
            other => (other.map(|Receipt { reservation, entry, .. }| StoredReceipt { reservation, entry }), None),
        };
        self.holdings.push(Holding { pool: pool.clone(), address, claimed, receipt, mirrored });
    }

    /// The mode in which the holding was claimed.
    pub(crate) fn mode_of(&self, holding: &Holding) -> Mode {
        match holding.mirrored {
            Some(_) => Mode::Mirrored,
            None => super::controller::mode(self.network.storage, &Default::default(), None),
        }
    }

    /// For each range, whether it has or should have an address of it. One with a `nodeSelector` may not have applied.
    ///
    /// Each address counts for one range, even if several issue it, or none does any more.
    pub(crate) fn draws_from(&self, ranges: &[Range]) -> Vec<bool> {
        let (mut has_given, is_selective) =
            (vec![false; ranges.len()], |at: usize| !ranges[at].node_selector().is_empty());
        for Holding { address, .. } in &self.holdings {
            let covering = (0..ranges.len()).filter(|&at| !has_given[at] && ranges[at].subnet().contains(address));
            if let Some(at) = covering.min_by_key(|&at| (!ranges[at].issues(*address), is_selective(at))) {
                has_given[at] = true;
            }
        }
        (0..ranges.len()).map(|at| has_given[at] || !is_selective(at)).collect()
    }

    /// Whether its addresses have entries and no reservations.
    pub(crate) fn is_pool_only(&self) -> bool {
        self.network.storage == Storage::PoolOnly
    }

    /// Whether its ADD has finished and no DEL has come.
    pub(crate) fn is_settled(&self) -> bool {
        self.complete && !self.queued
    }

    pub(crate) fn forget(&mut self, pool: &PoolId, address: IpAddr) {
        self.holdings.retain(|holding| (&holding.pool, holding.address) != (pool, address));
    }
}

/// A node's records. Change one only while holding its sandbox's [`Records::lock`], and read it again after locking.
#[derive(Clone, Debug)]
pub(crate) struct Records {
    dir: PathBuf,
}

impl Records {
    /// The records of the host that is seen at `host`.
    pub(crate) fn on(host: &HostRoot) -> Self {
        Self { dir: host.locate(Path::new(STATE_DIR)) }
    }

    pub(crate) fn agent_socket(&self) -> PathBuf {
        self.dir.join("agent.sock")
    }

    /// Takes the lock that ADD, DEL and the sweep share for a sandbox. With no timeout, it tries once.
    pub(crate) async fn lock(&self, container_id: &str, timeout: Duration) -> Result<Lock, Error> {
        let path = self.dir.join("locks").join(digest(container_id));
        let take = move |timeout| Lock::temporary(&path, timeout);
        match take(Duration::ZERO) {
            Err(_) if !timeout.is_zero() => {
                crate::progress::waiting_for(format_args!("another operation on {container_id} to end"));
                off_thread(move || take(timeout)).await
            }
            taken => Ok(taken?),
        }
    }

    pub(crate) fn remove_abandoned_locks(&self) {
        Lock::remove_abandoned(&self.dir.join("locks"));
    }

    /// Every record. One that cannot be read is an error in its place.
    pub(crate) fn all(&self) -> Result<Vec<Result<Record, Error>>, Error> {
        Ok(self.paths(|_| true)?.iter().filter_map(|path| read(path).transpose()).collect())
    }

    pub(crate) fn count(&self) -> usize {
        self.paths(|_| true).map_or(0, |paths| paths.len())
    }

    /// The record of the sandbox's interface on the CNI network of that name. The holder's `podref` plays no part.
    pub(crate) fn find(&self, holder: &Holder, network: &str) -> Result<Option<Record>, Error> {
        let suffix = attachment_part(holder, network);
        self.paths(|name| name.ends_with(&suffix))?.first().map_or(Ok(None), |path| read(path))
    }

    /// The readable records of the same interface of pods with the same name.
    pub(crate) fn namesakes(&self, holder: &Holder) -> Result<Vec<Record>, Error> {
        let prefix = pod_part(holder);
        Ok(self.paths(|name| name.starts_with(&prefix))?.iter().filter_map(|path| read(path).ok()?).collect())
    }

    /// Writes a record so that it survives a power cut.
    pub(crate) async fn save(&self, record: &Record) -> Result<(), Error> {
        let (path, content) = self.encode(record)?;
        crate::progress::waiting_for(format_args!("the disk to store {}", braid_host::root::display(&path)));
        off_thread(move || file::write_durable(&path, &content, 0o600)).await
    }

    /// Stores that the record's release is still to be done. On a full disk it changes the stored record in place.
    pub(crate) async fn queue(&self, mut record: Record) -> Result<(), Error> {
        record.queued = true;
        let (path, content) = self.encode(&record)?;
        let save = move || match file::write_durable(&path, &content, 0o600) {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                queue_in_place(&path).map_err(|_| error)
            }
            saved => saved,
        };
        off_thread(save).await
    }

    /// Writes what a search could find again, and so need not wait for the disk.
    pub(crate) fn update(&self, record: &Record) -> Result<(), Error> {
        let (path, content) = self.encode(record)?;
        Ok(file::write_atomic(&path, &content, 0o600)?)
    }

    /// Removes the record, readable or not.
    pub(crate) fn remove(&self, holder: &Holder, network: &str) -> Result<(), Error> {
        let suffix = attachment_part(holder, network);
        let listed = self.paths(|name| name.ends_with(&suffix))?;
        // A first write that was killed is not listed.
        let unlisted = listed.is_empty().then(|| self.dir.join("records").join(pod_part(holder) + &suffix));
        Ok(listed.iter().chain(&unlisted).try_for_each(|path| file::remove(path))?)
    }

    fn encode(&self, record: &Record) -> Result<(PathBuf, Vec<u8>), Error> {
        let name = pod_part(&record.holder) + &attachment_part(&record.holder, &record.network.name);
        let path = self.dir.join("records").join(name);
        let mut stored = record.clone();
        if stored.ipam_claim.is_some() {
            stored.shared_holdings = std::mem::take(&mut stored.holdings);
        }
        let content = serde_json::to_vec(&stored).map_err(|_| Error::Record(path.clone()))?;
        Ok((path, content))
    }

    fn paths(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>, Error> {
        Ok(file::list_matching(&self.dir.join("records"), |name| name.to_str().is_some_and(&wanted))?)
    }
}

/// A file's name is this and then [`attachment_part`], so that either finds it without opening the others.
fn pod_part(holder: &Holder) -> String {
    digest(&format!("{} {}", holder.podref, holder.ifname))
}

fn attachment_part(holder: &Holder, network: &str) -> String {
    format!("-{}.json", digest(&format!("{} {} {network}", holder.id, holder.ifname)))
}

fn read(path: &Path) -> Result<Option<Record>, Error> {
    let Some(content) = file::read(path, MAX_RECORD)? else { return Ok(None) };
    let record = serde_json::from_slice::<Record>(&content).ok().filter(|record| record.format == FORMAT);
    let mut record = record.ok_or_else(|| Error::Record(path.to_owned()))?;
    record.holdings.append(&mut record.shared_holdings);
    Ok(Some(record))
}

/// One write of the same length needs no new inode or block, and a kill cannot cut it in two.
fn queue_in_place(path: &Path) -> io::Result<()> {
    const BEFORE: &str = r#""queued":false"#;
    const AFTER: &str = r#""queued":true "#;
    let mut file = File::options().read(true).write(true).open(path)?;
    let content = io::read_to_string(&mut file)?;
    match content.rfind(BEFORE) {
        Some(offset) => file.write_all_at(AFTER.as_bytes(), offset as u64).and_then(|()| file.sync_data()),
        None if content.contains(AFTER.trim_end()) => Ok(()),
        None => Err(ErrorKind::InvalidData.into()),
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, FileError> + Send + 'static,
) -> Result<T, Error> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(|_| Error::Abandoned)??)
}
