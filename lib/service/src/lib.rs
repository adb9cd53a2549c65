//! What the daemons share: flags, logs, sockets, probes and metrics.

pub mod flags;
pub mod log;
mod log_file;
pub mod metrics;
pub mod monitor;
pub mod socket;

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Starts listening for SIGTERM and SIGINT at once, and returns a future that ends at the first of them.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
