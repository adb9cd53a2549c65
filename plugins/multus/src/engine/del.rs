//! DEL, from nothing but what is on the node's disk.

use braid_cni::runtime::{Attachment, Network, Runtime};
use braid_cni::{Call, Code, Error, Failures, Result};

use super::Engine;
use crate::deadline::Deadline;
use crate::delegate::{self, Delegate, Origin};
use crate::device;
use crate::fallback::FallbackConfig;
use crate::parent;
use crate::pod::PodId;
use crate::record::Record;
use crate::selection::Request;

/// The reason of the Warning event for a network that could not be removed.
pub(super) const FAILED: &str = "FailedRemovingInterface";

impl Engine<'_> {
    pub(super) fn del(&self, call: &Call) -> Result<()> {
        let _lock = self.lock(&call.container_id)?;
        let sandbox = delegate::sandbox_of(call)?;
        let mut record = self.store.load(&sandbox)?;
        for delegate in &mut record.delegates {
            delegate.attachment.netns.clone_from(&sandbox.netns);
        }
        let primary_unknown = !record.found && !record.delegates.iter().any(|each| each.uses_ifname(&sandbox.ifname));
        let mut failures = Failures::default();
        failures.note(self.detach_all(&mut record, |_| true));
        if !record.is_empty() && record.identity.is_none() {
            record.identity = self.identity_of(&sandbox.netns);
        }
        failures.note(self.store.save(&call.container_id, &record));
        if let Some(primary) = primary_unknown.then(|| self.presumed_primary(&sandbox)).flatten() {
            failures.note(self.detach(&primary));
        }
        for element in &record.damaged {
            let [name, ifname] = ["Name", "ifnameRequest"].map(|key| element[key].as_str().unwrap_or("unknown"));
            let file = self.settings.cni_dir.join(&call.container_id);
            let message = format!(
                "the saved config of network {name} ({ifname}) is damaged; release it by hand, then remove {}",
                file.display()
            );
            failures.note(Err::<(), _>(Error::new(Code::DECODING, message)));
        }
        failures.finish().inspect_err(|error| self.warning_event(PodId::of_call(call).as_ref(), FAILED, error))
    }

    /// Removes the `chosen` networks in reverse order. Those that fail stay in `record`, and do not stop the others.
    /// Nor do those that hang: each but the last must leave some of the time.
    pub(super) fn detach_all(&self, record: &mut Record, chosen: impl Fn(&Delegate) -> bool) -> Result<()> {
        let (mut failures, deadline) = (Failures::default(), self.deadline.for_removal());
        let mut remaining = record.delegates.iter().filter(|delegate| chosen(delegate)).count();
        let mut is_removed = |delegate: &Delegate| {
            remaining -= 1;
            let share = if remaining > 0 { deadline.leaving_time_for_others() } else { deadline };
            failures.note(self.detach_by(share, delegate)).is_some()
        };
        record.delegates.reverse();
        record.delegates.retain(|delegate| !chosen(delegate) || !is_removed(delegate));
        record.delegates.reverse();
        failures.finish()
    }

    pub(super) fn detach(&self, delegate: &Delegate) -> Result<()> {
        self.detach_by(self.deadline.for_removal(), delegate)
    }

    fn detach_by(&self, deadline: Deadline, delegate: &Delegate) -> Result<()> {
        // First, since even a DEL that fails may release the addresses that a repair would put back.
        parent::set(&self.runtime.cache, delegate, None).unwrap_or_else(|error| tracing::warn!("{error}"));
        let removed = self.runtime_until(deadline).del(&delegate.network, &delegate.attachment);
        removed.and_then(|()| device::remove_info(self.host, delegate)).map_err(|error| delegate.add_context(error))?;
        tracing::info!(network = delegate.name, interface = delegate.ifname(), "removed");
        Ok(())
    }

    /// Undoes a list whose first `succeeded` plugins ran before `error`, and returns what could not be undone.
    ///
    /// A plugin that refuses its config refuses the DEL too, and would keep the pod from ever being deleted. So the one
    /// that failed is trusted to have cleaned up, unless it was killed or asks to be tried again.
    pub(super) fn undo_partial(&self, delegate: &Delegate, succeeded: usize, error: &Error) -> Option<Delegate> {
        let undo = |part: Option<Delegate>| {
            let outcome = self
                .runtime_until(self.deadline.for_removal().leaving_time_for_others())
                .del(&part?.network, &delegate.attachment);
            outcome
                .inspect_err(|error| tracing::warn!(network = delegate.name, "DEL after the failed ADD: {error}"))
                .err()
        };
        let failed_plugin_is_left = undo(delegate.with_plugins(succeeded..succeeded + 1))
            .is_some_and(|failure| [error.code, failure.code].contains(&Code::TRY_AGAIN));
        let earlier_plugins_are_left = undo(delegate.with_plugins(0..succeeded)).is_some();
        let start = if earlier_plugins_are_left { 0 } else { succeeded };
        let leftover = delegate.with_plugins(start..succeeded + usize::from(failed_plugin_is_left));
        if let Some(Err(error)) = leftover.is_none().then(|| device::remove_info(self.host, delegate)) {
            tracing::warn!("{error}");
        }
        leftover
    }

    pub(super) fn runtime_until(&self, deadline: Deadline) -> Runtime {
        let mut runtime = self.runtime.clone();
        runtime.executor.deadline = Some(deadline.instant());
        runtime
    }

    /// A sandbox with no record may have been given the primary directly, before Multus was in place.
    fn presumed_primary(&self, sandbox: &Attachment) -> Option<Delegate> {
        let remembered = || Network::new(FallbackConfig::load(&self.store)?.primary).ok().map(Into::into);
        let found = self.catalog().primary().or_else(|error| remembered().ok_or(error));
        let primary =
            found.and_then(|found| Delegate::new(found, Origin::Primary, sandbox.clone(), &Request::default(), None));
        primary
            .inspect_err(|error| tracing::warn!("the sandbox has no record, and there is no primary to ask: {error}"))
            .ok()
    }
}
