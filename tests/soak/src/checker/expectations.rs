//! What a running pod must be like, given earlier scans and what the soak has done since.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::features::Lack;
use crate::Network;
use crate::kernel::{Interface, Sandbox};
use crate::networks::EditedRange;
use crate::pod::Tag;

/// Far more than a repair takes: it needs the API server, which another fault may have taken away.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Default)]
pub(crate) struct Expectations {
    /// By a pod's number and process, its interfaces when it was first seen whole.
    first_seen: HashMap<(u64, PathBuf), BTreeMap<String, Interface>>,
    /// By a replica's or an IPAMClaim's name, the addresses that its first pod had.
    kept: HashMap<String, Vec<IpAddr>>,
    /// Pods with lower numbers may have had addresses that a restore of etcd has lost.
    kept_from: u64,
    /// The numbers of the migrations' targets that need no longer be silent.
    pub(crate) arrived: HashSet<u64>,
    /// The definition of [`Network::Edited`], and the number of the first pod that must obey it.
    pub(crate) edited: Option<(EditedRange, u64)>,
    /// By node, the last deletion of its parent links.
    repairs: HashMap<&'static str, Repair>,
    pub(crate) scans: usize,
    /// How many pods were seen broken, and then whole again.
    pub(crate) repaired: usize,
    /// How many pods had the addresses of their predecessors.
    pub(crate) addresses_kept: usize,
}

#[derive(Default)]
struct Repair {
    /// When the parents came back, and the number of the first pod that was created after that.
    returned: Option<(Instant, u64)>,
    broken: HashSet<u64>,
    /// The pods that have been seen whole since the return.
    whole: HashSet<u64>,
    /// A repair that is killed in its last step starts over, and takes away an interface that looked whole.
    may_start_over: bool,
}

impl Repair {
    fn excuses(&self, serial: u64, scan_began: Instant) -> bool {
        let is_open = self.may_start_over || !self.whole.contains(&serial);
        self.returned
            .is_none_or(|(time, first_new_pod)| serial < first_new_pod && is_open && scan_began < time + REPAIR_TIMEOUT)
    }

    /// Says whether this ends a repair of the pod.
    fn note(&mut self, serial: u64, is_whole: bool, scan_began: Instant) -> bool {
        if !is_whole {
            self.broken.insert(serial);
        }
        let is_back = is_whole && self.returned.is_some_and(|(time, _)| time < scan_began);
        is_back && self.whole.insert(serial) && self.broken.remove(&serial)
    }
}

impl Expectations {
    pub(crate) fn parents_will_go(&mut self, node: &'static str) {
        self.repairs.insert(node, Repair::default());
    }

    pub(crate) fn parents_are_back(&mut self, node: &'static str, first_new_pod: u64) {
        self.repairs.entry(node).or_default().returned = Some((Instant::now(), first_new_pod));
    }

    pub(crate) fn repairs_may_be_killed(&mut self, node: &'static str) {
        self.repairs.entry(node).and_modify(|repair| repair.may_start_over = true);
    }

    pub(crate) fn awaits_repair(&self, sandbox: &Sandbox) -> bool {
        let repair = self.repairs.get(sandbox.node).zip(sandbox.pod.as_ref());
        repair.is_some_and(|(repair, (tag, _))| repair.excuses(tag.serial, Instant::now()))
    }

    /// Sticky and claimed addresses may change, until the pod with this number.
    pub(crate) fn forget_kept_addresses(&mut self, until: u64) {
        self.kept.clear();
        self.kept_from = until;
    }

    pub(super) fn begin_scan(&mut self, sandboxes: &[Sandbox]) {
        self.scans += 1;
        let running: HashSet<_> =
            sandboxes.iter().flat_map(|each| &each.pod).map(|(tag, process)| (tag.serial, process)).collect();
        self.first_seen.retain(|(serial, process), _| running.contains(&(*serial, process)));
    }

    /// Describes the lacks that no repair under way explains.
    pub(super) fn unexcused(&mut self, sandbox: &Sandbox, tag: &Tag, lacks: Vec<Lack>, began: Instant) -> Vec<String> {
        let repair = self.repairs.get_mut(sandbox.node).filter(|repair| repair.excuses(tag.serial, began));
        let is_excused = repair.is_some();
        self.repaired += usize::from(repair.is_some_and(|repair| repair.note(tag.serial, lacks.is_empty(), began)));
        lacks.into_iter().filter(|lack| !(is_excused && lack.goes_with_parent)).map(|lack| lack.text).collect()
    }

    pub(super) fn check(&mut self, sandbox: &Sandbox, tag: &Tag, is_whole: bool) -> Vec<String> {
        let mut broken = Vec::new();
        if tag.is_migration_target
            && !self.arrived.contains(&tag.serial)
            && let Some(frames @ 1..) = sandbox.frames_sent(Network::Claimed.name())
        {
            broken.push(format!("is a migration's target, and has sent {frames} frames"));
        }
        let Some((_, process)) = sandbox.pod.as_ref().filter(|_| is_whole) else { return broken };
        let key = (tag.serial, process.clone());
        let is_new = !self.first_seen.contains_key(&key);
        let first = self.first_seen.entry(key).or_insert_with(|| sandbox.interfaces.clone());
        for name in tag.networks.iter().map(|network| network.name()) {
            let (before, now) = (&first[name], &sandbox.interfaces[name]);
            if before != now {
                broken.push(format!("has had its interface {name} changed, from {before:?} to {now:?}"));
            }
        }
        let owner = tag.claim.map_or_else(|| tag.name.clone(), |claim| format!("vm-{claim}"));
        for network in [Network::Sticky, Network::Claimed] {
            if tag.networks.contains(&network) && tag.serial >= self.kept_from {
                let addresses = sandbox.addresses(network.name());
                self.addresses_kept += usize::from(is_new && self.kept.contains_key(&owner));
                let kept = self.kept.entry(owner.clone()).or_insert_with(|| addresses.to_vec());
                if kept != addresses {
                    broken.push(format!("has {addresses:?}, and not {kept:?}, which {owner} should have kept"));
                }
            }
        }
        if let Some((range, _)) = self.edited.filter(|(_, first_pod)| tag.serial >= *first_pod) {
            let refused = sandbox.addresses(Network::Edited.name()).iter().filter(|address| !range.issues(**address));
            broken.extend(refused.map(|address| format!("has {address}, which {} does not issue", range.ipam())));
        }
        broken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_parent_excuses_older_pods_until_they_are_whole_or_the_time_is_up() {
        let (start, mut repair) = (Instant::now(), Repair::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!repair.note(1, false, at(0)) && repair.excuses(1, at(1000)));
        repair.returned = Some((at(10), 3));
        // A scan that began before the return may have read the pod before the deletion.
        assert!(!repair.note(1, true, at(9)) && repair.excuses(1, at(11)));
        assert!(repair.note(1, true, at(11)) && !repair.excuses(1, at(12)));
        assert!(repair.excuses(2, at(12)) && !repair.excuses(2, at(10) + REPAIR_TIMEOUT));
        assert!(!repair.excuses(3, at(12)));
        repair.may_start_over = true;
        assert!(repair.excuses(1, at(13)) && !repair.excuses(1, at(10) + REPAIR_TIMEOUT) && !repair.excuses(3, at(13)));
    }
}
