//! What a call is waiting for, so that its timeout can name the cause.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::{Error, lock};

tokio::task_local! {
    static WAITING_FOR: Arc<Mutex<String>>;
}

/// Notes what the current call is about to wait for. `what` reads like "IPPool 10.0.0.0-24 to be written".
pub(crate) fn waiting_for(what: impl Display) {
    // The sweep and the pools' writers belong to no call.
    let _ = WAITING_FOR.try_with(|slot| *lock(slot) = what.to_string());
}

/// Runs `work` until `deadline`. Pass it by reference to be able to finish it afterwards.
pub(crate) async fn until<T>(deadline: Instant, work: impl Future<Output = T>) -> Result<T, Error> {
    let (started, slot) = (Instant::now(), Arc::new(Mutex::new("its start".to_owned())));
    tokio::time::timeout_at(deadline.into(), WAITING_FOR.scope(Arc::clone(&slot), work)).await.map_err(|_| {
        let waiting_for = lock(&slot).clone();
        Error::TimedOut { waiting_for, after: started.elapsed() }
    })
}
