//! Finishing the DELs that the runtime will not repeat.
//!
//! When the DEL after a failed ADD fails too, or takes over a minute, containerd removes the sandbox's namespace and
//! forgets it. It never calls GC. So the node itself runs DEL for each record whose namespace is provably gone.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use braid_cni::{Code, Error, Result};
use braid_host::sandbox::Liveness;

use super::Engine;
use crate::device::Device;

/// The pause between sweeps. It is also the time that the runtime gets to send its own DEL.
pub(crate) const INTERVAL: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// The sandboxes that are gone and still have a record, by container id.
#[derive(Default)]
pub(crate) struct Sweeper(HashMap<String, Retry>);

#[derive(Clone, Copy)]
struct Retry {
    due: Instant,
    pause: Duration,
}

impl Sweeper {
    /// Runs the DELs that are due, each on a new engine with its own deadline, and gives the number of sandboxes left.
    pub(crate) fn sweep<'a>(&mut self, engine: impl Fn() -> Engine<'a>) -> Result<usize> {
        let first = Retry { due: Instant::now() + INTERVAL, pause: INTERVAL };
        let with_retry = |id: String| (self.0.get(&id).copied().unwrap_or(first), id);
        let mut gone: Vec<_> = engine().gone_sandboxes()?.into_iter().map(with_retry).collect();
        // Those that keep failing may also hang, so they go last.
        gone.sort_by_key(|(retry, _)| retry.pause);
        self.0.clear();
        for (mut retry, container_id) in gone {
            if retry.due <= Instant::now() {
                let _span = tracing::error_span!("sweep", sandbox = container_id).entered();
                let Err(error) = engine().del_gone_sandbox(&container_id) else { continue };
                tracing::warn!("DEL will be tried again in {:?}: {error}", retry.pause);
                retry = Retry { due: Instant::now() + retry.pause, pause: MAX_BACKOFF.min(retry.pause * 2) };
            }
            self.0.insert(container_id, retry);
        }
        Ok(self.0.len())
    }
}

impl Engine<'_> {
    /// The sandboxes that have a record and no namespace.
    pub(crate) fn gone_sandboxes(&self) -> Result<Vec<String>> {
        let mut recorded = self.store.sandboxes()?;
        recorded.retain(|container_id| self.is_gone(container_id));
        Ok(recorded)
    }

    fn is_gone(&self, container_id: &str) -> bool {
        self.store.identity(container_id).is_some_and(|sandbox| sandbox.liveness(self.host) == Liveness::Gone)
    }

    fn del_gone_sandbox(&self, container_id: &str) -> Result<()> {
        let _lock = self.store.lock(container_id, Duration::ZERO)?;
        if !self.is_gone(container_id) {
            return Ok(());
        }
        let mut record = self.store.load_by_id(container_id)?;
        record.delegates.iter_mut().for_each(|delegate| delegate.attachment.netns.clear());
        let has_device = record.delegates.iter().any(|delegate| delegate.device.is_some());
        let in_use = if has_device { self.devices_in_use()? } else { Vec::new() };
        // The kubelet may have given the device to another pod by now, whose settings a late DEL would reset.
        let removed = self.detach_all(&mut record, |each| each.device.as_ref().is_none_or(|own| !in_use.contains(own)));
        self.store.save(container_id, &record).and(removed)?;
        if record.is_empty() {
            return Ok(());
        }
        Err(Error::new(Code::TRY_AGAIN, "a network is left, whose device another pod has or whose config is damaged"))
    }

    fn devices_in_use(&self) -> Result<Vec<Device>> {
        let mut devices = Vec::new();
        for container_id in self.store.sandboxes()?.iter().filter(|container_id| !self.is_gone(container_id)) {
            devices.extend(self.store.load_by_id(container_id)?.delegates.into_iter().filter_map(|each| each.device));
        }
        Ok(devices)
    }
}
