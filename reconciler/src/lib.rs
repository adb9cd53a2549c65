//! The cluster's side of reclaiming addresses, for `ip-reconciler` and `kubectl braid`.
//!
//! [`Reclaimer::survey`] reads who holds what, [`Survey::verdict`] says why an address is kept or may go, and
//! [`Reclaimer::release`] checks that again and removes exactly the records that were examined.

mod duplicates;
mod evidence;
mod held;
mod networks;
mod notes;
mod pass;
mod program;
mod release;
mod repair;
mod survey;
mod verdict;

use std::time::Duration;

pub use braid_ipam::Error;
use braid_ipam::Store;
use tokio::sync::Semaphore;

pub use self::duplicates::{Duplicate, User};
pub use self::evidence::{Phase, Pod};
pub use self::held::{Gap, Held, Owner, Reserved};
pub use self::networks::Definition;
pub use self::program::run;
pub use self::release::{Guard, Outcome};
pub use self::survey::Survey;
pub use self::verdict::{Death, Verdict};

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
    reader: braid_cluster::Pager,
    policy: Policy,
    /// The allocator's protocol reads the whole pool, so few releases may use it at once.
    pool_readers: Semaphore,
}

impl Reclaimer {
    /// `namespace` has the pools and reservations. Makes no request.
    pub fn new(client: kube::Client, namespace: &str, policy: Policy) -> Self {
        let reader = braid_cluster::Pager::new(client.clone(), policy.request_timeout);
        Self { store: Store::new(client, namespace), reader, policy, pool_readers: Semaphore::new(2) }
    }
}
