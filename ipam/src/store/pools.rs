//! The contents of an IPPool, and the controller's write of its copies.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use braid_cluster::{Failure, IpPool, PoolEntry, PoolSpec};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Map, Value, json};

use super::Store;
use super::client::REQUEST_TIMEOUT;
use super::digests::DigestSet;
use super::ownership::annotation;
pub use super::pool_names::Generation;
use crate::Error;
use crate::names::{PoolId, entry_address, entry_key};
use crate::protocol::{Entry, Holder};

/// The annotation with the [`DigestSet`] of the entries that are copies.
///
/// A digest covers the key and the holder. So an entry that anybody else writes is no copy, though they know nothing of
/// the annotation.
const COPIES: &str = "whereabouts.braid/copies";
/// The annotation that tells an operator that the controller has stopped writing the pool.
pub const INCOMPLETE: &str = "whereabouts.braid/incomplete";
/// About 11,000 entries fit in an object that etcd accepts, and fewer if the pods' names are long.
pub const MAX_ENTRIES: usize = 10_000;
/// etcd takes requests of up to 1.5 MiB.
pub const MAX_BYTES: usize = 1_480_000;

pub type Entries = BTreeMap<IpAddr, Entry>;

/// An IPPool as it was read.
pub struct Pool {
    pub metadata: ObjectMeta,
    /// `spec.range`, from whose address the keys count.
    pub range: String,
    pub entries: Entries,
}

/// Entries whose key is not an offset stand for no address, here as for upstream.
pub fn entries_of(spec: PoolSpec, annotations: &BTreeMap<String, String>) -> Entries {
    let Ok(stored) = spec.range.parse::<IpNet>() else { return Entries::new() };
    let copies = annotations.get(COPIES).cloned().map(DigestSet::from).unwrap_or_default();
    let entries = spec.allocations.into_iter().filter_map(|(key, PoolEntry { id, podref, ifname })| {
        let (address, holder) = (entry_address(stored, &key)?, Holder { id, podref, ifname });
        Some((address, Entry { is_copy: !copies.is_empty() && copies.contains(&copy_text(&key, &holder)), holder }))
    });
    entries.collect()
}

/// About how much of a stored pool these holders take.
pub fn stored_bytes<'a>(holders: impl IntoIterator<Item = &'a Holder>) -> usize {
    const OVERHEAD: usize = r#""10000":{"id":"","ifname":"","podref":""},"#.len() + "digest".len();
    holders.into_iter().map(|holder| OVERHEAD + holder.id.len() + holder.podref.len() + holder.ifname.len()).sum()
}

/// The server's work on a write grows with the pool, and it repeats that work whenever another writer gets in first.
pub(super) fn write_timeout(entries: usize) -> Duration {
    REQUEST_TIMEOUT + Duration::from_millis(4 * entries as u64)
}

pub fn generation_of(metadata: &ObjectMeta) -> Generation {
    (metadata.uid.clone().unwrap_or_default(), metadata.generation.unwrap_or_default())
}

fn copy_text(key: &str, Holder { id, podref, ifname }: &Holder) -> String {
    format!("{key} {id} {podref} {ifname}")
}

impl Store {
    /// Reads a pool, if it exists.
    pub async fn read_pool(&self, pool: &PoolId) -> Result<Option<Pool>, Error> {
        let name = pool.name();
        let found = self.api.send(format!("read IPPool {name}"), self.api.of::<IpPool>().get_opt(&name)).await?;
        Ok(found.map(|IpPool { metadata, spec }| {
            let range = spec.range.clone();
            Pool {
                entries: entries_of(spec, metadata.annotations.as_ref().unwrap_or(&BTreeMap::new())),
                range,
                metadata,
            }
        }))
    }

    /// Makes `wanted` the entries of a pool that is still as it was read, and returns its new generation. `None` if
    /// it has changed. The pool's `spec.range` must be its subnet.
    pub async fn write_copies(
        &self,
        pool: &PoolId,
        read: Option<&Pool>,
        wanted: &Entries,
        incomplete: Option<&str>,
    ) -> Result<Option<Generation>, Error> {
        let (name, empty, pools) = (pool.name(), Entries::new(), self.api.of::<IpPool>());
        let key = |address: &IpAddr| entry_key(pool.subnet, *address).unwrap_or_default();
        let before = read.map_or(&empty, |read| &read.entries);
        let removed =
            before.keys().filter(|address| !wanted.contains_key(address)).map(|address| (key(address), Value::Null));
        let changed = wanted.iter().filter(|(address, entry)| before.get(address) != Some(entry));
        let changes: Map<_, _> =
            changed.map(|(address, entry)| (key(address), json!(entry.holder))).chain(removed).collect();
        let copies = wanted.iter().filter(|(_, entry)| entry.is_copy);
        let copies: DigestSet = copies.map(|(address, entry)| copy_text(&key(address), &entry.holder)).collect();

        let (timeout, action) = (write_timeout(wanted.len()), format!("write IPPool {name}"));
        let mut object = json!({"metadata": {"name": name, "annotations": {COPIES: copies}},
            "spec": {"range": pool.subnet, "allocations": changes}});
        if incomplete.is_some() || read.is_some_and(|read| annotation(&read.metadata, INCOMPLETE).is_some()) {
            object["metadata"]["annotations"][INCOMPLETE] = json!(incomplete);
        }
        // Tracking the manager of every entry doubles the server's work, and the pool's size with it.
        object["metadata"]["managedFields"] = json!([{}]);
        let write = async {
            let Some(read) = read else {
                let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
                return Ok(pools.create(&PostParams::default(), &object).await?.metadata);
            };
            object["metadata"]["resourceVersion"] = json!(read.metadata.resource_version);
            Ok(pools.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(object)).await?.metadata)
        };
        match self.api.send_within(timeout, action, write).await {
            Err(error) if matches!(error.failure, Failure::Conflict | Failure::AlreadyExists) => Ok(None),
            written => Ok(Some(generation_of(&written?))),
        }
    }

    /// Sets annotations of a pool, or with `null` removes them. A pool that does not exist needs none.
    pub async fn annotate_pool(&self, name: &str, changes: Value) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": changes, "managedFields": [{}]}}));
        let (pools, options) = (self.api.of::<IpPool>(), PatchParams::default());
        let call = pools.patch_metadata(name, &options, &patch);
        match self.api.send_within(write_timeout(MAX_ENTRIES), format!("update IPPool {name}"), call).await {
            Err(error) if error.failure != Failure::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
