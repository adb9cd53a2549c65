//! Sending requests: how many at once, and how long to wait for each.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use braid_cluster::{ApiError, Failure, Pager, Query};
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource};
use prometheus_client::metrics::counter::Counter;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::names::PoolId;
use crate::semaphores::PoolSemaphores;
use crate::{lock, progress};

/// How long the API server may be silent during an ordinary request before it counts as away.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// How much longer a request may take while other replies show that the server is only slow.
const SLOW_SERVER: Duration = Duration::from_secs(30);
/// For the calls on one pool, and again for all other work. Each request in flight is a connection, and a burst is no
/// quicker for having more.
const MAX_REQUESTS: usize = 16;

tokio::task_local! {
    /// The permits for the requests of the current call.
    static REQUESTS: Arc<Semaphore>;
}

/// The API client of one namespace's store.
pub struct ApiClient {
    pub client: Client,
    pub namespace: String,
    pager: Pager,
    requests: Arc<Semaphore>,
    requests_by_pool: PoolSemaphores<MAX_REQUESTS>,
    last_reply: Mutex<Instant>,
    interruptions: AtomicU64,
    pub(crate) counters: Counters,
}

#[derive(Clone, Default)]
pub(crate) struct Counters {
    pub(crate) requests: Counter,
    pub(crate) conflicts: Counter,
    pub(crate) pool_writes: Counter,
    pub(crate) pool_edits: Counter,
}

impl ApiClient {
    pub(super) fn new(client: Client, namespace: &str) -> Self {
        Self {
            pager: Pager::new(client.clone(), SLOW_SERVER),
            client,
            namespace: namespace.to_owned(),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            requests_by_pool: PoolSemaphores::default(),
            last_reply: Mutex::new(Instant::now()),
            interruptions: AtomicU64::new(0),
            counters: Counters::default(),
        }
    }

    /// The objects of one kind in the store's namespace.
    pub fn of<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Runs `work` with the pool's own share of requests, so that if they hang, no other pool's calls wait.
    pub(crate) async fn on_behalf_of<T>(&self, pool: &PoolId, work: impl Future<Output = T>) -> T {
        REQUESTS.scope(self.requests_by_pool.of(pool), work).await
    }

    /// Awaits one of kube's calls. `action` reads like "read IPPool 10.0.0.0-24".
    pub async fn send<T>(
        &self,
        action: impl Display,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        self.send_within(REQUEST_TIMEOUT, action, call).await
    }

    /// Like [`Self::send`], for a request that the server may take longer over.
    pub async fn send_within<T>(
        &self,
        timeout: Duration,
        action: impl Display,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        self.counters.requests.inc();
        let action = action.to_string();
        progress::waiting_for(format_args!("the API server (trying to {action})"));
        let limited = async {
            let requests = REQUESTS.try_with(Arc::clone).unwrap_or_else(|_| Arc::clone(&self.requests));
            let _slot = requests.acquire().await;
            call.await
        };
        let deadline = Instant::now() + SLOW_SERVER + timeout;
        let give_up_at = |sent: Instant| {
            // A server that asks for a wait is there, and the requests in line behind this one should wait too.
            if sent > Instant::now() {
                *lock(&self.last_reply) = Instant::now();
                progress::waiting_for(format_args!("the API server, which is overloaded (trying to {action})"));
            }
            self.last_reply().max(sent) + timeout
        };
        self.note(braid_cluster::request_until(&action, deadline, give_up_at, limited).await)
    }

    /// Hands over each `K` of one consistent listing, as a `T`.
    pub async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        query: Query<'_>,
        visit: impl FnMut(T),
    ) -> Result<(), ApiError> {
        progress::waiting_for(format_args!("the API server (trying to list {})", K::plural(&())));
        let listed = self.note(self.pager.each::<K, T>(query, visit).await);
        self.counters.requests.inc_by(*listed.as_ref().unwrap_or(&1));
        listed.map(drop)
    }

    pub(crate) fn last_reply(&self) -> Instant {
        *lock(&self.last_reply)
    }

    /// How often the server has gone away. It may have come back with an older copy of the objects.
    pub(crate) fn interruptions(&self) -> u64 {
        self.interruptions.load(Ordering::Relaxed)
    }

    pub(crate) fn note_interruption(&self) {
        self.interruptions.fetch_add(1, Ordering::Relaxed);
    }

    fn note<T>(&self, answer: Result<T, ApiError>) -> Result<T, ApiError> {
        match &answer {
            Err(error) if error.failure == Failure::Unavailable => self.note_interruption(),
            Err(error) if error.is_transient() => {}
            _ => *lock(&self.last_reply) = Instant::now(),
        }
        answer
    }
}
