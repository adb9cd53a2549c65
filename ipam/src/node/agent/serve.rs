//! Serving the plugin's calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_service::metrics::Calls;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::wire::{self, Add, Del, Greeting, Operation};
use crate::names::PoolId;
use crate::node::Node;
use crate::node::record::Record;
use crate::node::release::Deleted;
use crate::semaphores::PoolSemaphores;
use crate::{Error, progress};

/// Further calls on the same pool wait, which bounds the threads and lock files of a burst.
const MAX_CALLS: usize = 128;
const MAX_OPERATION: u64 = 16 << 20;
const OPERATION_TIME: Duration = Duration::from_secs(60);

pub(super) struct Server {
    node: Arc<Node>,
    slots: PoolSemaphores<MAX_CALLS>,
    /// Each call that has begun holds it for reading.
    running: RwLock<()>,
    calls: Calls,
    pending: Gauge,
    exhausted: Counter,
    queued: Counter,
}

impl Server {
    pub(super) fn new(node: Arc<Node>, registry: &mut Registry) -> Arc<Self> {
        let calls = Calls::register(registry, "braid_whereabouts");
        let registry = registry.sub_registry_with_prefix("braid_whereabouts");
        let (pending, exhausted, queued) = (Gauge::default(), Counter::default(), Counter::default());
        registry.register("pending_calls", "Calls that are being served or are waiting", pending.clone());
        registry.register("exhausted", "ADDs that found a range full", exhausted.clone());
        registry.register("queued_releases", "DELs whose release had to be queued on disk", queued.clone());
        let store = node.store.api.counters.clone();
        registry.register("api_requests", "Requests to the API server, apart from watches", store.requests);
        registry.register("conflicts", "Guarded writes that another writer got ahead of", store.conflicts);
        registry.register("pool_writes", "Writes to an IPPool", store.pool_writes);
        registry.register("pool_edits", "Entries added, changed or removed by those writes", store.pool_edits);
        let answered = node.address_conflicts.clone();
        registry.register("address_conflicts", "Addresses that a foreign host answered a probe for", answered);
        let (slots, running) = Default::default();
        Arc::new(Self { node, slots, running, calls, pending, exhausted, queued })
    }

    pub(super) async fn accept_for_ever(self: &Arc<Self>, listener: UnixListener) {
        loop {
            tokio::spawn(Arc::clone(self).converse(braid_service::socket::accept(&listener).await));
        }
    }

    /// Ends once the calls that have begun are answered.
    pub(super) async fn drain(&self) {
        let _all = self.running.write().await;
    }

    /// A peer that goes away or speaks nonsense gets no answer, and so acts alone if it still can.
    async fn converse(self: Arc<Self>, mut stream: UnixStream) -> Option<()> {
        let (reader, mut writer) = stream.split();
        let greeting =
            Greeting { protocol: wire::PROTOCOL, revision: wire::REVISION, backend: self.node.backend.clone() };
        writer.write_all(&wire::line(&greeting)).await.ok()?;
        let (mut reader, mut line) = (BufReader::new(reader.take(MAX_OPERATION)), String::new());
        tokio::time::timeout(OPERATION_TIME, reader.read_line(&mut line)).await.ok()?.ok()?;
        let operation: Operation = serde_json::from_str(&line).ok()?;

        let cancel = CancellationToken::new();
        let hang_up = async {
            let _ = reader.read_u8().await; // nothing more is due, so whatever comes is the end
            cancel.cancel();
            std::future::pending().await
        };
        let (record, deadline) = match &operation {
            Operation::Add(Add { record, timeout, .. }) | Operation::Del(Del { record, timeout }) => {
                (record, timeout.deadline())
            }
        };
        let span = wire::span(&record.holder, &record.network.name);
        let pool = record.network.pools(&self.node.name).into_iter().next()?;
        let work = async {
            tokio::select! {
                biased;
                never = hang_up => never,
                answer = self.perform(&pool, operation, &cancel) => answer,
            }
        };
        let mut work = std::pin::pin!(work.instrument(span.clone()));
        match progress::until(deadline, &mut work).await {
            Ok(answer) => writer.write_all(&answer).await.ok(),
            Err(error) => {
                span.in_scope(|| tracing::error!("{error}"));
                let _ = writer.write_all(&wire::line(&Err::<(), _>(braid_cni::Error::from(error)))).await;
                // A write in flight is waited for, so that an ADD knows what to undo. A DEL goes on to its end.
                cancel.cancel();
                work.await;
                None
            }
        }
    }

    async fn perform(&self, pool: &PoolId, operation: Operation, cancel: &CancellationToken) -> Vec<u8> {
        self.pending.inc();
        progress::waiting_for(format_args!("{MAX_CALLS} earlier calls on IPPool {}", pool.name()));
        let slots = self.slots.of(pool);
        let (_slot, _running) = (slots.acquire().await, self.running.read().await);
        let work = async {
            match operation {
                Operation::Add(add) => self.answer("ADD", self.add(add, cancel)).await,
                Operation::Del(del) => self.answer("DEL", self.del(del.record)).await,
            }
        };
        let answer = self.node.store.api.on_behalf_of(pool, work).await;
        self.pending.dec();
        answer
    }

    async fn answer<T: serde::Serialize>(
        &self,
        verb: &'static str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Vec<u8> {
        let started = Instant::now();
        let outcome = work.await.inspect_err(|error| tracing::error!("{verb} failed: {error}"));
        self.calls.observe(verb, outcome.is_ok(), started.elapsed());
        wire::line(&outcome.map_err(braid_cni::Error::from))
    }

    async fn add(
        &self,
        Add { record, wanted, .. }: Add,
        cancel: &CancellationToken,
    ) -> Result<Vec<ipnet::IpNet>, Error> {
        let added = self.node.add(record, &wanted, cancel).await;
        match &added {
            Ok(addresses) => tracing::info!("allocated {addresses:?}"),
            Err(Error::Full { .. } | Error::FullOf { .. }) => _ = self.exhausted.inc(),
            Err(_) => {}
        }
        added
    }

    async fn del(&self, record: Record) -> Result<Deleted, Error> {
        let deleted = self.node.del(record).await?;
        match &deleted {
            Deleted::Released(addresses) => tracing::info!("released {addresses:?}"),
            Deleted::Queued(reason) => {
                tracing::warn!("{reason}; the release is queued on this node");
                self.queued.inc();
            }
        }
        Ok(deleted)
    }
}
