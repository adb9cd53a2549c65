//! The cluster's side of Whereabouts: [`braid-controller`](controller), `ip-reconciler` and [node slices](slices).
//!
//! `ip-reconciler` and `kubectl braid` share the [`Reclaimer`]. [`Reclaimer::inventory`] reads who holds what,
//! [`Inventory::verdict`] says why an address is kept or may go, and [`Reclaimer::release`] checks that again and removes
//! exactly the records that were examined.

pub mod controller;
mod duplicates;
mod inventory;
mod ipam_claims;
pub mod lint;
mod notes;
mod pass;
mod program;
mod release;
mod repair;
pub mod slices;

use std::time::Duration;

use braid_cluster::Pager;
pub use braid_ipam::Error;
use braid_ipam::Store;
pub use braid_ipam::protocol::IpamClaimId;
pub use braid_ipam::verdicts::{Death, Definition, Gap, Held, Verdict};
use tokio::sync::Semaphore;

pub use self::duplicates::{Duplicate, User};
pub use self::inventory::Inventory;
pub use self::program::run;
pub use self::release::{Guard, Outcome};

/// What an operator may choose.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// How long a node must have been unreachable to count as dead. `None` means that it never does.
    pub unreachable_node_timeout: Option<Duration>,
    /// How long one read may take.
    pub request_timeout: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self { unreachable_node_timeout: None, request_timeout: Duration::from_secs(30) }
    }
}

/// Examines and releases the addresses that are recorded in one namespace.
pub struct Reclaimer {
    store: Store,
    reader: Pager,
    policy: Policy,
    /// The allocator's protocol reads the whole pool, so few releases may use it at once.
    pool_readers: Semaphore,
}

impl Reclaimer {
    /// `namespace` has the pools and reservations. Makes no request.
    pub fn new(client: kube::Client, namespace: &str, policy: Policy) -> Self {
        let reader = Pager::new(client.clone(), policy.request_timeout);
        Self { store: Store::new(client, namespace), reader, policy, pool_readers: Semaphore::new(2) }
    }
}

/// The namespace of the pools and reservations, if the environment names one.
fn namespace() -> Option<String> {
    std::env::var("WHEREABOUTS_NAMESPACE").ok().filter(|name| !name.is_empty())
}

fn required_namespace() -> Result<String, &'static str> {
    namespace().ok_or("WHEREABOUTS_NAMESPACE is not set; give it the namespace of the pools")
}
