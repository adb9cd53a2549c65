//! A semaphore for each pool, so that waiting for one never delays another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Semaphore;

use crate::names::PoolId;

/// Each has `PERMITS`, and lasts only while it is in use.
#[derive(Default)]
pub(crate) struct PoolSemaphores<const PERMITS: usize>(Mutex<HashMap<PoolId, Weak<Semaphore>>>);

impl<const PERMITS: usize> PoolSemaphores<PERMITS> {
    pub(crate) fn of(&self, pool: &PoolId) -> Arc<Semaphore> {
        let mut all = crate::lock(&self.0);
        all.get(pool).and_then(Weak::upgrade).unwrap_or_else(|| {
            let semaphore = Arc::new(Semaphore::new(PERMITS));
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(pool.clone(), Arc::downgrade(&semaphore));
            semaphore
        })
    }
}
