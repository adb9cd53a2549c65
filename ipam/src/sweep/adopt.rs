//! Taking charge of the sandboxes that upstream gave addresses to.
//!
//! Upstream keeps nothing on the node, but the runtime and Multus cache each ADD's config, arguments and result. From
//! those the record is rebuilt and the reservation marked, after which the address is like any other.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use braid_cni::runtime::{Cache, Cached};
use braid_host::file;
use braid_host::sandbox::SandboxIdentity;
use serde_json::json;
use tracing::Instrument;

use super::{Round, Sweep, interface};
use crate::agent::wire::span;
use crate::config::Keys;
use crate::names::PoolId;
use crate::protocol::{Claimed, Holder, Storage};
use crate::record::Record;
use crate::store::Listing;
use crate::{Allocator, Backend, Error, marks};

/// The runtime's state directory. Multus has its own inside it.
const CACHES: &str = "/var/lib/cni";
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// A live sandbox's attachment of which the node has no finished record.
struct Orphan {
    record: Record,
    /// What its ADD returned.
    addresses: Vec<IpAddr>,
}

/// The pools that one round has read. They only say where to look: each claim reads afresh.
type Pools = HashMap<PoolId, BTreeMap<IpAddr, Holder>>;

impl Sweep {
    /// Adds to the records of an earlier release what it takes to prove, later, that their sandboxes are gone.
    pub(super) async fn upgrade_records(&self) -> Result<(), Error> {
        let Allocator { records, host, .. } = &*self.allocator;
        let upgraded = |record: &Record| record.sandbox.as_ref()?.upgraded(host);
        let mut round = Round::default();
        for seen in self.allocator.own_records(|record| upgraded(record).is_some())? {
            let upgrade = async {
                let _lock = records.lock(&seen.holder.id, LOCK_PATIENCE).await?;
                if let Some(mut record) = records.find(&seen.holder, &seen.network.name)?
                    && let Some(sandbox) = upgraded(&record)
                {
                    record.sandbox = Some(sandbox);
                    records.save(&record).await?;
                }
                Ok(())
            };
            round.note(upgrade.await)?;
        }
        round.finish()
    }

    pub(super) async fn adopt(&self) -> Result<(), Error> {
        let allocator = std::sync::Arc::clone(&self.allocator);
        let orphans =
            tokio::task::spawn_blocking(move || orphans(&allocator)).await.map_err(|_| Error::Abandoned)??;
        if orphans.is_empty() {
            return Ok(());
        }
        let listing = self.allocator.store.current_listing().await?;
        let (mut pools, mut round) = (Pools::new(), Round::default());
        for orphan in orphans {
            let span = span(&orphan.record.holder, &orphan.record.network.name);
            round.note(self.adopt_one(orphan, &listing, &mut pools).instrument(span).await)?;
        }
        round.finish()
    }

    async fn adopt_one(&self, orphan: Orphan, listing: &Listing, pools: &mut Pools) -> Result<(), Error> {
        let Allocator { records, store, node, .. } = &*self.allocator;
        let _lock = records.lock(&orphan.record.holder.id, LOCK_PATIENCE).await?;
        if !is_unrecorded(&self.allocator, &orphan.record) {
            return Ok(());
        }
        let held = self.holdings(&orphan, listing, pools).await?;
        let mut record = orphan.record;
        if held.is_empty() {
            return Ok(());
        }
        if record.network.sticky {
            record.stateful_set = store.stateful_set_of(&record.holder.podref).await?;
        }
        // As in an ADD, the disk comes first. Until the record is complete, a DEL searches for what it may have.
        records.save(&record).await?;
        for (pool, address) in held {
            if !pools.get(&pool).is_some_and(|entries| entries.contains_key(&address)) {
                self.enter(&record, &pool, address).await?;
            }
            if let Claimed::Held(receipt) = store.restore(&record.marks(node, &pool), address).await? {
                tracing::info!("adopted {address}");
                self.adopted.inc();
                record.hold(&pool, address, Some(receipt));
                continue;
            }
            // The duplicate is older than Braid, and which pod matters more is for an operator to say.
            if let Some(rival) = self.rival(&record, &pool, address).await? {
                self.report(&record, address, &rival, false).await;
            }
            if store.entries(&pool).await?.get(&address).is_some_and(|entry| entry.is(&record.holder)) {
                record.hold(&pool, address, None);
            }
        }
        record.complete = true;
        records.save(&record).await
    }

    /// The addresses that the pools give to the orphan, and those that its sandbox has although they do not.
    async fn holdings(
        &self,
        orphan: &Orphan,
        listing: &Listing,
        pools: &mut Pools,
    ) -> Result<Vec<(PoolId, IpAddr)>, Error> {
        let (Allocator { store, node, host, .. }, Orphan { record, addresses }) = (&*self.allocator, orphan);
        let mut held = Vec::new();
        for (whole, range) in record.network.pools(node).into_iter().zip(&record.network.ranges) {
            let candidates = if whole.slice_of.is_some() { listing.of_range(&whole).collect() } else { vec![whole] };
            for pool in candidates {
                if !pools.contains_key(&pool) {
                    pools.insert(pool.clone(), store.entries(&pool).await?);
                }
                let entries = pools.get(&pool).into_iter().flatten();
                let mut own: Vec<_> =
                    entries.filter(|(_, entry)| entry.is(&record.holder)).map(|(at, _)| *at).collect();
                if own.is_empty() {
                    let in_use = |address: &&IpAddr| {
                        let has = |sandbox| interface::has(host, sandbox, **address).unwrap_or(false);
                        range.issues(**address) && pool.subnet.contains(*address) && record.sandbox.iter().any(has)
                    };
                    own.extend(addresses.iter().find(in_use));
                }
                own.retain(|address| held.iter().all(|(_, earlier)| earlier != address));
                held.extend(own.into_iter().map(|address| (pool.clone(), address)));
            }
        }
        Ok(held)
    }

    /// Upstream's reservation names only a pod, and is known to be a sandbox's by the entry. So that goes back first.
    async fn enter(&self, record: &Record, pool: &PoolId, address: IpAddr) -> Result<(), Error> {
        let store = &self.allocator.store;
        if record.network.storage != Storage::PoolOnly
            && let Some(seen) = store.reservation(&pool.network_name, address).await?.map(marks::seen)
            && seen.pod_uid.is_none()
            && seen.holder.is_namesake(&record.holder)
        {
            store.swap_entry(pool, address, None, Some(record.holder.clone())).await?;
        }
        Ok(())
    }
}

/// A cached result means that the ADD finished, so an unfinished record is that of an adoption that was cut short.
fn is_unrecorded(allocator: &Allocator, like: &Record) -> bool {
    match allocator.records.find(&like.holder, &like.network.name) {
        Ok(found) => found.is_none_or(|record| !record.complete && !record.queued),
        Err(error) => matches!(error, Error::Record(_)),
    }
}

fn orphans(allocator: &Allocator) -> Result<Vec<Orphan>, Error> {
    let top = allocator.host.locate(Path::new(CACHES));
    let mut orphans = Vec::new();
    for dir in file::list(&top)?.into_iter().filter(|dir| dir.is_dir()).chain([top]) {
        let cached = Cache::under(&dir).entries().inspect_err(|error| tracing::warn!("{error}"));
        orphans.extend(cached.into_iter().flatten().filter_map(|entry| orphan(allocator, &entry)));
    }
    Ok(orphans)
}

/// A sandbox whose namespace is not seen is not adopted: that proves nothing, and the reconciler can judge its pod.
fn orphan(allocator: &Allocator, Cached { network, attachment, result }: &Cached) -> Option<Orphan> {
    let Allocator { host, backend, .. } = allocator;
    // The rest of a config can hold a pod's `cni-args`, which may be large.
    let only_ipam = |config| Some(json!({"ipam": braid_cni::json::get(config, "ipam")?}));
    let mut configs = network.plugins.iter().filter_map(|plugin| only_ipam(&plugin.config));
    let keys = configs.find_map(|config| Keys::of(&config, &mut Vec::new()).ok())?;
    let keys = crate::flat_file::fill_in(keys, |path| host.locate(path)).ok()?;
    let kubeconfig = Path::new(&keys.kubernetes.kubeconfig);
    let theirs = Backend { kubeconfig: kubeconfig.to_owned(), ..Backend::of(&host.locate(kubeconfig))? };

    let arg = |key| attachment.args.get(key).unwrap_or_default();
    let podref = format!("{}/{}", arg("K8S_POD_NAMESPACE"), attachment.args.get("K8S_POD_NAME")?);
    let holder = Holder { id: attachment.container_id.clone(), podref, ifname: attachment.ifname.clone() };
    let mut record =
        Record::new(holder, arg("K8S_POD_UID").to_owned(), None, keys.network(&network.name).ok()?, theirs);
    if !record.backend.is(backend) || !is_unrecorded(allocator, &record) {
        return None;
    }
    // Older runtimes do not cache the namespace, but the result names it.
    let in_result = result.interfaces.iter().map(|interface| &interface.sandbox);
    let netns = std::iter::once(&attachment.netns).chain(in_result).find(|path| !path.is_empty())?;
    record.sandbox = Some(SandboxIdentity::capture(host, Path::new(netns)).ok()?);
    Some(Orphan { record, addresses: result.ips.iter().map(|ip| ip.address.addr()).collect() })
}
