//! Whereabouts: cluster-wide address allocation with no cluster-wide lock.
//!
//! | Part | Job |
//! |---|---|
//! | [`protocol`] | What to write for one address, as pure steps that are model-checked |
//! | [`store`] | The objects' formats, and the API calls that carry those steps out |
//! | [`node`] | The plugin, the agent and the sweep, with the node's records |
//! | [`verdicts`] | Whether an address is still in use, judged from the cluster's objects alone |

mod error;
#[cfg(test)]
mod fuzz;
pub mod node;
mod progress;
pub mod protocol;
mod semaphores;
pub mod store;
pub mod verdicts;

use std::sync::{Mutex, MutexGuard, PoisonError};

use braid_netconf::whereabouts::{Network, Range, Storage, address_set, names};
pub use error::Error;
pub use store::Store;

/// Each critical section leaves its data whole at every step, so a panic in another task is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
