//! Going back from per-address storage: each node gives its own reservations their pool entries.
//!
//! Only the node can do that without racing the address's DEL. It learns of the switch from the networks'
//! definitions, or for a network that has none, from the next ADD. A node that has had no such reservation reads no
//! definition.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use braid_cluster::NetworkAttachmentDefinition;
use futures::StreamExt;
use kube::runtime::watcher::Event;
use kube::{Api, ResourceExt};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::Notify;

use crate::names::PoolId;
use crate::protocol::{Claimed, Storage};
use crate::record::Record;
use crate::{Allocator, ConfigExcerpt, Error, Network};

/// About 11,000 entries fit in an object that etcd accepts, and fewer if the pods' names are long.
const CEILING: u128 = 10_000;
const PERIOD: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 32;

pub(super) struct Fill {
    allocator: Arc<Allocator>,
    flat_file: PathBuf,
    wishes: Mutex<Wishes>,
    changed: Notify,
    unfilled: Gauge,
}

#[derive(Default)]
struct Wishes {
    /// The configs that use Whereabouts, by the definition's namespace and name.
    definitions: HashMap<(String, String), ConfigExcerpt>,
    last_add: HashMap<PoolId, Storage>,
}

impl Fill {
    pub(super) fn new(allocator: Arc<Allocator>, flat_file: PathBuf, registry: &mut Registry) -> Arc<Self> {
        let unfilled = Gauge::default();
        let help = "Attachments that lack the pool entries which their network now wants";
        registry.register("braid_whereabouts_unfilled_attachments", help, unfilled.clone());
        Arc::new(Self { allocator, flat_file, wishes: Mutex::default(), changed: Notify::new(), unfilled })
    }

    pub(super) fn note_add(&self, network: &Network) {
        for pool in network.pools(&self.allocator.node) {
            if self.wishes().last_add.insert(pool, network.storage) != Some(network.storage) {
                self.changed.notify_one();
            }
        }
    }

    pub(super) async fn run(&self) {
        while !self.has_per_address_attachments() {
            let _ = tokio::time::timeout(PERIOD, self.changed.notified()).await; // the plugin may have added one alone
        }
        let passes = async {
            loop {
                let _ = tokio::time::timeout(PERIOD, self.changed.notified()).await; // either is a reason to look
                if let Err(error) = self.pass().await {
                    tracing::error!("{error}; pool entries cannot be filled in");
                }
            }
        };
        let definitions = Api::<NetworkAttachmentDefinition>::all(self.allocator.store.client());
        tokio::join!(passes, crate::store::follow(definitions, |event| self.note_definition(event)));
    }

    fn has_per_address_attachments(&self) -> bool {
        self.wishes().last_add.values().any(|storage| *storage == Storage::PerAddress)
            || self.allocator.own_records(lacks_entries).is_ok_and(|records| !records.is_empty())
    }

    fn note_definition(&self, event: Event<NetworkAttachmentDefinition>) {
        let key = |nad: &NetworkAttachmentDefinition| (nad.namespace().unwrap_or_default(), nad.name_any());
        let (definitions, listing) =
            (&mut self.wishes().definitions, matches!(event, Event::Init | Event::InitApply(_)));
        match event {
            Event::Init => definitions.clear(),
            Event::InitDone => {}
            Event::Delete(nad) => drop(definitions.remove(&key(&nad))),
            Event::InitApply(nad) | Event::Apply(nad) => {
                let key = key(&nad);
                match ConfigExcerpt::of(&nad.spec.config, format_args!("{}/{}", key.0, key.1)) {
                    Some(excerpt) => definitions.insert(key, excerpt),
                    None => definitions.remove(&key),
                };
            }
        }
        if !listing {
            self.changed.notify_one();
        }
    }

    async fn pass(&self) -> Result<(), Error> {
        let Allocator { node, store, .. } = &*self.allocator;
        let mut due = self.allocator.own_records(lacks_entries)?;
        if !due.is_empty() {
            let wanted = self.wanted_storage();
            due.retain(|record| record.network.pools(node).iter().any(|pool| wanted.get(pool) == Some(&Storage::Pool)));
        }
        self.unfilled.set(due.len().try_into().unwrap_or(i64::MAX));
        let fill = async |record: Record| {
            for pool in record.holdings.iter().map(|holding| &holding.pool) {
                let held = store.index().reserved_in(&pool.network_name, pool.subnet);
                if held > CEILING {
                    return Err(Error::TooManyToFill { pool: pool.name(), held, limit: CEILING });
                }
            }
            self.fill(&record).await.inspect(|()| _ = self.unfilled.dec())
        };
        let outcomes: Vec<_> = futures::stream::iter(due).map(fill).buffer_unordered(AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }

    /// Of two definitions that share a pool and disagree, the one that wants entries wins.
    fn wanted_storage(&self) -> HashMap<PoolId, Storage> {
        let wishes = self.wishes();
        let mut defined: Vec<_> = (wishes.definitions.iter())
            .flat_map(|((_, name), config)| {
                config.networks(name, crate::flat_file::read(&self.flat_file).ok().flatten().as_ref())
            })
            .collect();
        defined.sort_by_key(|network| network.storage == Storage::Pool);
        let mut wanted = wishes.last_add.clone();
        for network in defined {
            wanted.extend(network.pools(&self.allocator.node).into_iter().map(|pool| (pool, network.storage)));
        }
        wanted
    }

    async fn fill(&self, seen: &Record) -> Result<(), Error> {
        let Allocator { records, node, store, .. } = &*self.allocator;
        let _lock = records.lock(&seen.holder.id, PERIOD).await?;
        let Some(mut record) = records.find(&seen.holder, &seen.network.name)?.filter(lacks_entries) else {
            return Ok(());
        };
        // A receipt would tell DEL that there is no entry to remove.
        record.holdings.iter_mut().for_each(|holding| holding.receipt = None);
        records.save(&record).await?;
        for holding in record.holdings.clone() {
            match store.fill_in(&record.marks(node, &holding.pool), holding.address).await? {
                Claimed::Held(receipt) => record.hold(&holding.pool, holding.address, Some(receipt)),
                _ => tracing::error!(
                    pod = record.holder.podref,
                    "{} has another holder and gets no entry",
                    holding.address
                ),
            }
        }
        record.network.storage = Storage::Pool;
        records.update(&record)
    }

    fn wishes(&self) -> MutexGuard<'_, Wishes> {
        self.wishes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn lacks_entries(record: &Record) -> bool {
    record.network.storage == Storage::PerAddress && record.is_settled()
}
