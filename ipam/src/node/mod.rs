//! One node's side: the `whereabouts` plugin, its installer, and the agent.
//!
//! The agent, and the plugin when it acts alone, each make a `Node` and run the same code on it. The `allocator` chooses
//! addresses and the `sweep` checks the node's sandboxes against the store. Neither calls the other: `Node::add` runs
//! both.

pub mod agent;
mod allocator;
mod backend;
mod check;
mod controller;
pub mod flat_file;
pub mod install;
mod ipam_claim;
mod late_answers;
mod plugin;
pub(crate) mod record;
mod release;
mod retries;
mod sweep;

use std::net::IpAddr;
use std::process::ExitCode;

use braid_cluster::{EventKind, Events, PodRef};
use braid_host::root::HostRoot;
use ipnet::IpNet;
use prometheus_client::metrics::counter::Counter;
use tokio_util::sync::CancellationToken;

use self::backend::Backend;
pub use self::controller::mode as storage_mode;
use self::record::{Record, Records};
use self::retries::Retries;
use crate::names::pod_name;
use crate::{Error, Store};

/// Why the agent or the installer stops.
pub type Fatal = Box<dyn std::error::Error>;

/// Runs the plugin.
pub fn plugin_main() -> ExitCode {
    braid_cni::run("whereabouts", &plugin::Whereabouts)
}

/// One thread is plenty for work that waits on the API server, and keeps the process small.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

struct Node {
    /// The node's name in Kubernetes.
    name: String,
    /// Where this process sees the node's file system.
    host: HostRoot,
    records: Records,
    store: Store,
    /// What `store` leads to. Records of other backends are not this process's to touch.
    backend: Backend,
    controller: controller::Controller,
    events: Events,
    pools: allocator::Pools,
    released_copies: release::ReleasedCopies,
    sweep: sweep::State,
    /// How many probes a foreign host has answered.
    address_conflicts: Counter,
    late_answers: late_answers::LateAnswers,
}

impl Node {
    /// `is_agent` says whether the process lives long enough for watches to pay.
    fn new(client: kube::Client, backend: Backend, name: String, host: HostRoot, is_agent: bool) -> Self {
        let (store, records) = (Store::new(client.clone(), &backend.namespace), Records::on(&host));
        let controller = controller::Controller::new(store.clone(), is_agent);
        let events = Events::new(client, "pod-ip-controlloop", Some(&name));
        let (pools, released_copies, sweep, address_conflicts, late_answers) = Default::default();
        Self {
            name,
            host,
            records,
            store,
            backend,
            controller,
            events,
            pools,
            released_copies,
            sweep,
            address_conflicts,
            late_answers,
        }
    }

    /// Gives the attachment an address from each range: the one in `wanted`, if there is one. It may be repeated.
    async fn add(
        &self,
        record: Record,
        wanted: &[Option<IpAddr>],
        cancel: &CancellationToken,
    ) -> Result<Vec<IpNet>, Error> {
        let mut retries = Retries::start();
        while let Err(error) = self.wait_until_store_is_trusted().await {
            if !retries.allow(&error, &self.store).await {
                return Err(error);
            }
        }
        match self.allocate(record.clone(), wanted, cancel).await {
            Err(error) if error.is_for_want_of_an_address() && self.make_room(&record.network).await => {
                self.allocate(record, wanted, cancel).await
            }
            outcome => outcome,
        }
    }

    async fn publish(&self, podref: &str, uid: &str, kind: EventKind, reason: &str, message: &str) {
        if let Some((namespace, name)) = pod_name(podref) {
            let pod = PodRef { namespace: namespace.to_owned(), name: name.to_owned(), uid: uid.to_owned() };
            self.events.publish(&pod, kind, reason, message).await;
        }
    }

    /// Those of the readable records of its backend that are `wanted`.
    fn own_records(&self, wanted: impl Fn(&Record) -> bool) -> Result<Vec<Record>, Error> {
        let readable = self.records.all()?.into_iter().flatten();
        Ok(readable.filter(|record| wanted(record) && record.backend.is(&self.backend)).collect())
    }
}
