//! Repair: making a pod's interface again after the kernel deleted it along with its parent link.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use braid_cni::runtime::{PluginConfig, Runtime};
use braid_cni::{CniResult, Code, Error, Failures, Interface, Mac, Result, Verb, quote};
use braid_host::root::HostRoot;
use braid_host::sandbox::{self, Liveness, SandboxIdentity};
use braid_netlink::{Link, LinkKind, Netlink, Route, SHARED_LINK_GROUP, Setting};
use nix::errno::Errno;

use super::Engine;
use crate::delegate::{Delegate, Origin};
use crate::parent::{self, ParentRecord, State};
use crate::pod::PodId;
use crate::record::Record;
use crate::replay::{self, Replay};

/// The reason of the Warning event for an interface that went with its parent link.
pub const INTERFACE_BROKEN: &str = "InterfaceBroken";
/// A sandbox that stays busy for longer is tried again later.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const RESTART_POD: &str = "delete the pod so that it starts again";

/// What is wrong with one sandbox.
#[derive(Debug, Clone, Default)]
pub(crate) struct Faults {
    pub(crate) pod: Option<PodId>,
    /// The cause for each broken interface, by its name.
    pub(crate) causes: BTreeMap<String, String>,
}

/// How a visit to a sandbox ended.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) repaired: u64,
    /// Whether a repair failed, and should be tried again.
    pub(crate) failed: bool,
}

/// Whether the link that a repair waits for is back. One that is down may not be configured yet.
pub(crate) fn is_master_up(node: &Netlink, parent: &ParentRecord) -> Result<bool> {
    Ok(node.find_link(&parent.master)?.is_some_and(|link| link.up))
}

impl Engine<'_> {
    /// Records the parent of an interface that its plugins have just made. If the interface has already gone with it,
    /// nothing is left to tell which link a repair should wait for, so the ADD fails.
    pub(super) fn record_new_parent(&self, pod: &Netlink, delegate: &Delegate, result: &CniResult) -> Result<()> {
        let listed = result.interfaces.iter().find(|it| it.name == delegate.ifname() && !it.sandbox.is_empty());
        let is_lost = |listed: &Interface| is_child(delegate) && has_gone(pod, listed).unwrap_or_default();
        if !self.record_parent(pod, delegate, None) && listed.is_some_and(is_lost) {
            let message = "the interface went during its ADD, as it does when its parent link is deleted";
            return Err(Error::new(Code::TRY_AGAIN, message));
        }
        Ok(())
    }

    /// Records the parent of an interface that exists, and says whether it did. No pod fails for want of that record.
    fn record_parent(&self, pod: &Netlink, delegate: &Delegate, sandbox: Option<SandboxIdentity>) -> bool {
        let save = |parent| self.save_parent(delegate, &ParentRecord { sandbox, ..parent });
        let recorded = find_parent(self.host, pod, delegate).and_then(|found| found.map(save).transpose());
        if let Err(error) = &recorded {
            tracing::warn!(
                "{}; it will not be repaired if its parent link is deleted",
                delegate.add_context(error.clone())
            );
        }
        matches!(recorded, Ok(Some(())))
    }

    /// Brings a sandbox's parent records up to date, and repairs the broken interfaces that are named in `ready`. With
    /// `None`, repair is turned off. `report` is told of the faults before any plugin runs, and after each repair.
    pub(crate) fn repair(
        &self,
        container_id: &str,
        ready: Option<&[String]>,
        earlier: &Faults,
        report: impl Fn(&Faults),
    ) -> Result<Outcome> {
        let _lock = self.store.lock(container_id, LOCK_TIMEOUT)?;
        let record = self.store.load_by_id(container_id)?;
        let pod = record.delegates.first().and_then(Delegate::pod);
        let shown = pod.as_ref().map(tracing::field::display);
        let _span = tracing::error_span!("repair", pod = shown, sandbox = container_id).entered();
        let node = Netlink::open()?;

        let (mut faults, mut repairable) = (Faults { pod, ..Faults::default() }, Vec::new());
        for (delegate, parent) in self.broken_attachments(&node, &record)? {
            let (remedy, can_repair) = match (parent.state, replay::chained_with_ipam(&delegate.network)) {
                (State::TakenOver, _) => (format!("it had been taken over inside the pod, so {RESTART_POD}"), false),
                _ if ready.is_none() => (format!("repair is turned off, so {RESTART_POD}"), false),
                (_, Some(PluginConfig { kind, .. })) => {
                    (format!("the chained plugin {} has an IPAM of its own, so {RESTART_POD}", quote(kind)), false)
                }
                _ => ("it is repaired once that link is back and up".to_owned(), is_master_up(&node, &parent)?),
            };
            let is_due = can_repair && ready.is_some_and(|ready| ready.contains(&parent.ifname));
            // Why the last try failed holds until this one has ended.
            let cause =
                earlier.causes.get(&parent.ifname).filter(|_| is_due && parent.state == State::Repairing).cloned();
            faults.causes.insert(parent.ifname.clone(), cause.unwrap_or_else(|| describe(delegate, &parent, &remedy)));
            if is_due {
                repairable.push((delegate, parent));
            }
        }
        report(&faults);

        let mut outcome = Outcome::default();
        for (delegate, parent) in repairable {
            match self.make_again(delegate, &parent, &record) {
                Ok(()) => {
                    tracing::info!(network = delegate.name, interface = delegate.ifname(), "repaired");
                    outcome.repaired += 1;
                    faults.causes.remove(&parent.ifname);
                    let message =
                        format!("{} of network {} is back on {}", parent.ifname, delegate.name, parent.master);
                    self.normal_event(faults.pod.as_ref(), "RepairedInterface", message);
                }
                Err(error) => {
                    outcome.failed = true;
                    let cause = describe(delegate, &parent, &format!("its repair failed: {error}"));
                    faults.causes.insert(parent.ifname, cause);
                }
            }
            report(&faults);
        }
        Ok(outcome)
    }

    /// In ADD order, since one may stand on another. Records the parents that an earlier release or upstream did not.
    fn broken_attachments<'r>(&self, node: &Netlink, record: &'r Record) -> Result<Vec<(&'r Delegate, ParentRecord)>> {
        let mut broken = Vec::new();
        for delegate in record.delegates.iter().filter(|each| is_child(each)) {
            let (netns, known) = (&delegate.attachment.netns, parent::get(&self.runtime.cache, delegate));
            let identity = record.identity.as_ref().or(known.as_ref().and_then(|parent| parent.sandbox.as_ref()));
            if !self.is_running(delegate, identity) {
                continue;
            }
            let pod = self.open_netns(netns)?;
            let Some(before) = &known else {
                self.record_parent(&pod, delegate, identity.is_none().then(|| self.identity_of(netns)).flatten());
                continue;
            };
            let Some((parent, is_broken)) = observe(node, &pod, delegate, before)? else {
                tracing::info!(interface = delegate.ifname(), "the interface was removed on purpose, and is left so");
                parent::set(&self.runtime.cache, delegate, None)?;
                continue;
            };
            self.save_parent(delegate, &parent)?;
            broken.extend(is_broken.then_some((delegate, parent)));
        }
        Ok(broken)
    }

    /// Whether the attachment's ADD ended, and its sandbox still exists.
    pub(super) fn is_running(&self, delegate: &Delegate, identity: Option<&SandboxIdentity>) -> bool {
        // The namespace's path may have passed to another since a reboot.
        self.result_of(delegate).is_some()
            && self.is_alive(&delegate.attachment.netns)
            && identity.is_none_or(|sandbox| sandbox.liveness(self.host) != Liveness::Gone)
    }

    fn save_parent(&self, delegate: &Delegate, parent: &ParentRecord) -> Result<()> {
        parent::set(&self.runtime.cache, delegate, Some(parent))
    }

    /// Every step can be repeated, so a repair that is cut short just starts over.
    fn make_again(&self, delegate: &Delegate, parent: &ParentRecord, record: &Record) -> Result<()> {
        let cached = self.runtime.cache.get(&delegate.network.name, &delegate.attachment);
        let cached = cached.ok_or_else(|| Error::other(format!("the result of its ADD is lost; {RESTART_POD}")))?;
        let replay = Replay::new(delegate, cached, parent)?;
        let pod = self.open_netns(&delegate.attachment.netns)?;
        let unfinished = pod.find_link(delegate.ifname())?;
        // The plugin's DEL deletes whatever has the name.
        if unfinished
            .as_ref()
            .is_some_and(|link| parent.state != State::Repairing || link.kind.name() != replay.link.0.kind)
        {
            return Err(Error::other(format!("another link in the pod has its name; {RESTART_POD}")));
        }
        self.save_parent(delegate, &ParentRecord { state: State::Repairing, ..parent.clone() })?;

        if let Err(error) = self.confirm_addresses(&replay) {
            match (replay.link_for_dhcp(), unfinished) {
                (Some(link), None) => _ = self.add_link(&replay, &link)?,
                (None, Some(_)) => remove(&self.runtime, &replay)?,
                _ => {}
            }
            return Err(error);
        }
        // What the plugins made outside the link, such as rules, is still there and would be in their way.
        remove(&self.runtime, &replay)?;
        let made = self
            .add_all(&pod, &replay, parent)
            .and_then(|()| self.finish_repair(&pod, delegate, replay.result.clone(), parent, record));
        if let Some(Err(error)) =
            made.is_err().then(|| remove(&self.runtime_until(self.deadline.for_removal()), &replay))
        {
            tracing::warn!(network = delegate.name, "DEL after the failed repair: {error}");
        }
        made
    }

    fn confirm_addresses(&self, replay: &Replay) -> Result<()> {
        let Some(ipam) = &replay.ipam else { return Ok(()) };
        let network = replay.network_for_check();
        self.runtime.run_plugin(Verb::Check, &network, ipam, &replay.attachment, Some(&replay.result)).map(drop)
    }

    fn add_link(&self, replay: &Replay, plugin: &PluginConfig) -> Result<Option<CniResult>> {
        self.runtime.run_plugin(Verb::Add, &replay.network, plugin, &replay.link.1, None)
    }

    fn add_all(&self, pod: &Netlink, replay: &Replay, parent: &ParentRecord) -> Result<()> {
        let mut result = self.add_link(replay, &replay.link.0)?;
        let link = pod.link(&parent.ifname)?;
        // A VLAN starts with its parent's MAC, which may be a new one.
        if matches!(link.kind, LinkKind::Vlan { .. }) && link.mac.to_string() != parent.mac {
            pod.set(&link, &[Setting::Mac(&parent.mac.parse::<Mac>()?)])?;
        }
        for plugin in &replay.chained {
            result =
                self.runtime.run_plugin(Verb::Add, &replay.network, plugin, &replay.attachment, result.as_ref())?;
        }
        for gateway in &replay.gateways {
            match pod.add_route(&Route::default_via(*gateway, link.index)) {
                Err(error) if error.errno() != Some(Errno::EEXIST) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn finish_repair(
        &self,
        pod: &Netlink,
        delegate: &Delegate,
        mut result: CniResult,
        before: &ParentRecord,
        record: &Record,
    ) -> Result<()> {
        let parent =
            find_parent(self.host, pod, delegate)?.ok_or_else(|| Error::other("the parent link went again"))?;
        // An ipvlan has no choice but its parent's MAC.
        if parent.mac != before.mac {
            let own =
                result.interfaces.iter_mut().filter(|link| link.name == parent.ifname && !link.sandbox.is_empty());
            own.for_each(|link| link.mac.clone_from(&parent.mac));
            if let Some(cached) = self.runtime.cache.get(&delegate.network.name, &delegate.attachment) {
                self.runtime.cache.put(&cached.network, &cached.attachment, &result)?;
            }
            self.store.mark_status_pending(&parent.container_id)?;
        }
        self.apply_cluster_routes(pod, &record.delegates)?;
        self.save_parent(delegate, &ParentRecord { sandbox: before.sandbox.clone(), ..parent })
    }
}

/// DEL in reverse order, past any failure. The result is passed in every version, as the only source of the addresses.
fn remove(runtime: &Runtime, replay: &Replay) -> Result<()> {
    let chained = replay.chained.iter().rev().map(|plugin| (plugin, &replay.attachment));
    let mut failures = Failures::default();
    for (plugin, attachment) in chained.chain([(&replay.link.0, &replay.link.1)]) {
        failures.note(runtime.run_plugin(Verb::Del, &replay.network, plugin, attachment, Some(&replay.result)));
    }
    failures.finish()
}

/// Whether its interface is of a kind that the kernel deletes along with a parent link.
fn is_child(delegate: &Delegate) -> bool {
    delegate.origin != Origin::Auxiliary && replay::child_plugins(&delegate.network).is_some()
}

/// Whether a result's interface is gone, or is about to follow its parent. A chained plugin may have renamed it.
fn has_gone(pod: &Netlink, listed: &Interface) -> Result<bool> {
    let Some(link) = pod.find_link(&listed.name)? else {
        return Ok(!pod.links()?.iter().any(|link| link.mac.to_string().eq_ignore_ascii_case(&listed.mac)));
    };
    let Some(parent_index) = pod.parent_on_node(&link)? else { return Ok(false) };
    Ok(master_of(&Netlink::open()?, parent_index)?.is_none())
}

fn find_parent(host: &HostRoot, pod: &Netlink, delegate: &Delegate) -> Result<Option<ParentRecord>> {
    if !is_child(delegate) {
        return Ok(None);
    }
    let Some(link) = pod.find_link(delegate.ifname())? else { return Ok(None) };
    let Some(parent_index) = pod.parent_on_node(&link)? else { return Ok(None) };
    let node = Netlink::open()?;
    let Some(master) = master_of(&node, parent_index)? else { return Ok(None) };
    Ok(Some(ParentRecord {
        container_id: delegate.attachment.container_id.clone(),
        ifname: delegate.ifname().to_owned(),
        nsid: sandbox::id_on_host(host, Path::new(&delegate.attachment.netns)),
        index: link.index,
        mac: link.mac.to_string(),
        parent_index,
        master: master.name,
        node_access: replay::has_node_access(&delegate.network),
        state: state_of(pod, &link, delegate)?,
        sandbox: None,
    }))
}

/// The link that has to return, or `None` if the parent is gone. The plugin makes its own VLAN again, but must not get
/// ahead of one that the node's owner makes.
fn master_of(node: &Netlink, parent_index: u32) -> Result<Option<Link>> {
    let Some(parent) = node.link_by_index(parent_index)? else { return Ok(None) };
    match parent.parent.filter(|_| parent.group == SHARED_LINK_GROUP) {
        Some(index) => Ok(node.link_by_index(index)?),
        None => Ok(Some(parent)),
    }
}

/// A VRF is the work of a chained plugin, which a repair repeats.
fn state_of(pod: &Netlink, link: &Link, delegate: &Delegate) -> Result<State> {
    let controller = link.controller.map(|index| pod.link_by_index(index)).transpose()?.flatten();
    let is_port = controller.is_some_and(|controller| !matches!(controller.kind, LinkKind::Vrf { .. }));
    Ok(if is_port || link.name != delegate.ifname() { State::TakenOver } else { State::Attached })
}

/// The record as things stand, and whether the interface is broken. `None` if it went although its parent did not.
fn observe(
    node: &Netlink,
    pod: &Netlink,
    delegate: &Delegate,
    before: &ParentRecord,
) -> Result<Option<(ParentRecord, bool)>> {
    if before.is_broken() {
        return Ok(Some((before.clone(), true)));
    }
    // In this order: the kernel unlists a parent before its children, so one that is still there took no child along.
    let link = pod.link_by_index(before.index)?;
    let master = master_of(node, before.parent_index)?;
    Ok(match (link, master) {
        (Some(link), master) => {
            let master = master.map_or_else(|| before.master.clone(), |master| master.name);
            Some((ParentRecord { state: state_of(pod, &link, delegate)?, master, ..before.clone() }, false))
        }
        (None, Some(_)) => None,
        (None, None) => {
            // A link that has the name now was put there by whoever took the real one.
            let is_taken = before.state == State::TakenOver || pod.find_link(delegate.ifname())?.is_some();
            Some((
                ParentRecord { state: if is_taken { State::TakenOver } else { State::Broken }, ..before.clone() },
                true,
            ))
        }
    })
}

/// The index tells one deletion from the next, whose event would otherwise be dropped as a repeat.
fn describe(delegate: &Delegate, parent: &ParentRecord, remedy: &str) -> String {
    let ParentRecord { ifname, master, parent_index, .. } = parent;
    format!(
        "{ifname} of network {} went with its parent link {} (index {parent_index}); {remedy}",
        delegate.name,
        quote(master)
    )
}
