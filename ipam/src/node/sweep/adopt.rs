//! Taking charge of the sandboxes that upstream gave addresses to.
//!
//! Upstream keeps nothing on the node, but the runtime and Multus cache each ADD's config, arguments and result. From
//! those the record is rebuilt and the reservation given an owner, after which the address is like any other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;

use braid_cni::runtime::{Cache, Cached};
use braid_host::file;
use braid_host::root::HostRoot;
use braid_host::sandbox::SandboxIdentity;
use braid_netconf::whereabouts::Keys;
use serde_json::json;
use tracing::Instrument;

use super::{LOCK_TIMEOUT, Round, interface};
use crate::Error;
use crate::names::PoolId;
use crate::node::agent::wire::span;
use crate::node::record::{Record, Records};
use crate::node::{Backend, Node, controller, flat_file};
use crate::protocol::{Claim, Claimed, Holder};
use crate::store::PoolNames;
use crate::store::pools::Entries;

/// The runtime's state directory. Multus has its own inside it.
const CACHES: &str = "/var/lib/cni";

/// A live sandbox's attachment of which the node has no finished record.
struct Unadopted {
    record: Record,
    /// What its ADD returned.
    addresses: Vec<IpAddr>,
}

/// The pools that one round has read. They only say where to look: each claim reads afresh.
type Pools = HashMap<PoolId, Entries>;

impl Node {
    /// Adds to the records of an earlier release what it takes to prove, later, that their sandboxes are gone.
    pub(super) async fn upgrade_records(&self) -> Result<(), Error> {
        let Node { records, host, .. } = self;
        let upgraded = |record: &Record| record.sandbox.as_ref()?.upgraded(host);
        let mut round = Round::default();
        for listed in self.own_records(|record| upgraded(record).is_some())? {
            let upgrade = async {
                let _lock = records.lock(&listed.holder.id, LOCK_TIMEOUT).await?;
                if let Some(mut record) = records.find(&listed.holder, &listed.network.name)?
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
        let (host, backend) = (self.host.clone(), self.backend.clone());
        let unadopted =
            tokio::task::spawn_blocking(move || unadopted(&host, &backend)).await.map_err(|_| Error::Abandoned)??;
        if unadopted.is_empty() {
            return Ok(());
        }
        let names = self.store.list_pools().await?;
        let (mut pools, mut round) = (Pools::new(), Round::default());
        for found in unadopted {
            let span = span(&found.record.holder, &found.record.network.name);
            round.note(self.adopt_one(found, &names, &mut pools).instrument(span).await)?;
        }
        round.finish()
    }

    async fn adopt_one(&self, found: Unadopted, names: &PoolNames, pools: &mut Pools) -> Result<(), Error> {
        let Node { records, store, name: node, .. } = self;
        let _lock = records.lock(&found.record.holder.id, LOCK_TIMEOUT).await?;
        if !is_unrecorded(records, &found.record) {
            return Ok(());
        }
        let held = self.holdings(&found, names, pools).await?;
        let mut record = found.record;
        let Some((pool, address)) = held.first() else { return Ok(()) };
        record.ipam_claim = self.ipam_claim_of(&record, pool, *address).await?;
        if record.network.sticky && record.ipam_claim.is_none() {
            record.stateful_set = store.stateful_set_of(&record.holder.podref).await?;
        }
        // As in an ADD, the disk comes first. Until the record is complete, a DEL searches for what it may have.
        records.save(&record).await?;
        for (pool, address) in held {
            let owner =
                record.ownership(node, &pool, controller::mode(record.network.storage, &Default::default(), None));
            if let Claimed::Held(receipt) = store.claim(Claim::adopting(), &owner, address).await? {
                tracing::info!("adopted {address}");
                self.sweep.metrics.adopted.inc();
                record.hold(&pool, address, Some(receipt));
                continue;
            }
            // The duplicate is older than Braid, and which pod matters more is for an operator to say.
            if let Some(other) = self.other_holder(&record, &pool, address).await? {
                self.report_duplicate(&record, address, &other, false).await;
            }
            if store.entries(&pool).await?.get(&address).is_some_and(|entry| entry.holder.is(&record.holder)) {
                record.hold(&pool, address, None);
            }
        }
        record.complete = true;
        records.save(&record).await
    }

    /// The addresses that the pools give to the attachment, and those that its sandbox has although they do not.
    async fn holdings(
        &self,
        found: &Unadopted,
        names: &PoolNames,
        pools: &mut Pools,
    ) -> Result<Vec<(PoolId, IpAddr)>, Error> {
        let (Node { store, name: node, host, .. }, Unadopted { record, addresses }) = (self, found);
        let mut held = Vec::new();
        for (whole, range) in record.network.pools(node).into_iter().zip(&record.network.ranges) {
            let candidates = if whole.slice_of.is_some() { names.of_range(&whole).collect() } else { vec![whole] };
            for pool in candidates {
                if !pools.contains_key(&pool) {
                    pools.insert(pool.clone(), store.entries(&pool).await?);
                }
                let entries = pools.get(&pool).into_iter().flatten();
                let mut own: Vec<_> =
                    entries.filter(|(_, entry)| entry.holder.is(&record.holder)).map(|(at, _)| *at).collect();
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
}

/// A cached result means that the ADD finished, so an unfinished record is that of an adoption that was cut short.
fn is_unrecorded(records: &Records, like: &Record) -> bool {
    match records.find(&like.holder, &like.network.name) {
        Ok(found) => found.is_none_or(|record| !record.complete && !record.queued),
        Err(error) => matches!(error, Error::Record(_)),
    }
}

fn unadopted(host: &HostRoot, backend: &Backend) -> Result<Vec<Unadopted>, Error> {
    let top = host.locate(Path::new(CACHES));
    let mut unadopted = Vec::new();
    for dir in file::list(&top)?.into_iter().filter(|dir| dir.is_dir()).chain([top]) {
        let cached = Cache::under(&dir).entries().inspect_err(|error| tracing::warn!("{error}"));
        unadopted.extend(cached.into_iter().flatten().filter_map(|entry| unadopted_attachment(host, backend, &entry)));
    }
    Ok(unadopted)
}

/// A sandbox whose namespace is not seen is not adopted: that proves nothing, and the reconciler can judge its pod.
fn unadopted_attachment(
    host: &HostRoot,
    backend: &Backend,
    Cached { network, attachment, result }: &Cached,
) -> Option<Unadopted> {
    // The rest of a config can hold a pod's `cni-args`, which may be large.
    let only_ipam = |config| Some(json!({"ipam": braid_cni::json::get(config, "ipam")?}));
    let mut configs = network.plugins.iter().filter_map(|plugin| only_ipam(&plugin.config));
    let keys = configs.find_map(|config| Keys::of(&config, &mut Vec::new()).ok())?;
    let keys = flat_file::fill_in(keys, |path| host.locate(path)).ok()?;
    let kubeconfig = Path::new(&keys.kubernetes.kubeconfig);
    let theirs = Backend { kubeconfig: kubeconfig.to_owned(), ..Backend::of(&host.locate(kubeconfig))? };

    let arg = |key| attachment.args.get(key).unwrap_or_default();
    let podref = format!("{}/{}", arg("K8S_POD_NAMESPACE"), attachment.args.get("K8S_POD_NAME")?);
    let holder = Holder { id: attachment.container_id.clone(), podref, ifname: attachment.ifname.clone() };
    let mut record =
        Record::new(holder, arg("K8S_POD_UID").to_owned(), None, keys.network(&network.name).ok()?, theirs);
    if !record.backend.is(backend) || !is_unrecorded(&Records::on(host), &record) {
        return None;
    }
    // Older runtimes do not cache the namespace, but the result names it.
    let in_result = result.interfaces.iter().map(|interface| &interface.sandbox);
    let netns = std::iter::once(&attachment.netns).chain(in_result).find(|path| !path.is_empty())?;
    record.sandbox = Some(SandboxIdentity::capture(host, Path::new(netns)).ok()?);
    Some(Unadopted { record, addresses: result.ips.iter().map(|ip| ip.address.addr()).collect() })
}
