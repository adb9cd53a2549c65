//! A live sandbox has an address that the records give to another holder: gathering the facts for the
//! [rule](crate::protocol::conflict), and telling both pods.

use std::cmp::Ordering;
use std::net::IpAddr;

use braid_cluster::{EventKind, Phase, Pod, Reservation};
use braid_host::sandbox::Liveness;
use jiff::Timestamp;

use super::interface;
use crate::names::PoolId;
use crate::node::Node;
use crate::node::record::{Holding, Record};
use crate::protocol::Holder;
use crate::protocol::conflict::{Conflict, PodState, Resolution};
use crate::store::ownership::{CLAIMED, Ownership, annotation, holder_in};
use crate::{Error, lock};

/// Whoever the records name in place of one of this node's sandboxes.
pub(super) struct OtherHolder {
    /// As the records name it.
    recorded: Holder,
    /// The same, or for an IPAMClaim the attachment that stands for it.
    holder: Holder,
    /// `None` in upstream's records.
    owner: Option<Ownership>,
    /// When its reservation was written. A time from the API server is rounded down to the second.
    claimed: Option<Timestamp>,
    /// Whether it has only an entry, and the reservation is this node's sandbox's.
    is_outranked: bool,
}

impl Node {
    /// Takes the interface down if it must give way. `None` if the records no longer name anybody else.
    pub(super) async fn resolve_conflict(
        &self,
        record: &Record,
        holding: &Holding,
        our_pod: PodState,
    ) -> Result<Option<(Resolution, Holder)>, Error> {
        let address = holding.address;
        let Some(other) = self.other_holder(record, &holding.pool, address).await? else { return Ok(None) };
        let uid = other.owner.as_ref().map_or("", |owner| &owner.pod_uid);
        let pod = self.pod(&other.holder.podref, uid).await?;
        // A record of release 0.1.0 has no time.
        let ours = holding.claimed.unwrap_or(Timestamp::MIN);
        let claimed = match other.claimed {
            Some(time) if time.subsec_nanosecond() == 0 => Some(time.as_second().cmp(&ours.as_second())),
            Some(time) => Some(time.cmp(&ours)),
            // Any node can write any entry, so one alone must not cost a pod the address that is reserved for it.
            None if other.is_outranked && our_pod != PodState::Gone => None,
            // An entry has no time, but is no older than its pod.
            None => pod
                .as_ref()
                .and_then(Pod::created)
                .filter(|time| time.as_second() >= ours.as_second())
                .map(|_| Ordering::Greater),
        };
        let its_pod = state_of(pod.as_ref(), address);
        // A pod has one sandbox at a time, so its own pod shows nothing for an earlier one.
        let is_earlier_sandbox = pod.as_ref().is_some_and(|pod| pod.has_uid(&record.pod_uid));
        let sandbox_is_alive = self.is_alive_here(&other, address)?.or(is_earlier_sandbox.then_some(false));
        let conflict = Conflict { sandbox_is_alive, claimed, its_pod, our_pod };
        let resolution = conflict.resolution();
        let is_reported = lock(&self.sweep.open_conflicts).contains(&(record.holder.id.clone(), address));
        match resolution {
            Resolution::TakeOver => {
                tracing::warn!(
                    "the records give {address} to pod {}, which shows no live sandbox",
                    other.holder.podref
                );
            }
            // A pod's new sandbox is meant to take its old one's address.
            Resolution::GiveUp if !uid.is_empty() && uid == record.pod_uid => _ = self.take_down(record, address),
            Resolution::GiveUp => self.report_duplicate(record, address, &other, self.take_down(record, address)).await,
            Resolution::Wait if !is_reported => self.report_duplicate(record, address, &other, false).await,
            Resolution::Wait => {}
        }
        Ok(Some((resolution, other.recorded)))
    }

    /// Another holder in the address's entry, or else in its reservation.
    pub(super) async fn other_holder(
        &self,
        record: &Record,
        pool: &PoolId,
        address: IpAddr,
    ) -> Result<Option<OtherHolder>, Error> {
        let reservation = match record.is_pool_only() {
            true => None,
            false => self.store.reservation(&pool.network_name, address).await?,
        };
        let (us, mut reserved) = (&record.recorded_holder(), None);
        if let Some(Reservation { metadata, spec }) = reservation {
            let (owner, created) = (Ownership::of(&metadata), metadata.creation_timestamp.as_ref());
            let claimed =
                annotation(&metadata, CLAIMED).and_then(|time| time.parse().ok()).or(created.map(|time| time.0));
            let recorded = owner.as_ref().map_or(holder_in(spec), |owner| owner.holder.clone());
            let attachments = owner.iter().zip(&metadata.annotations).flat_map(|(owner, all)| owner.attachments(all));
            let owner = self.likeliest_to_run(attachments.collect(), address).await?.or(owner);
            let holder = owner.as_ref().map_or(&recorded, |owner| &owner.holder).clone();
            reserved = Some(OtherHolder { recorded, holder, owner, claimed, is_outranked: false });
        }
        let entry = self.store.entries(pool).await?.remove(&address);
        let entry = entry.filter(|entry| (!entry.is_copy || record.is_pool_only()) && !entry.holder.is(us));
        Ok(match (entry.map(|entry| entry.holder), reserved) {
            (Some(holder), Some(reserved)) if reserved.holder.id.is_empty() && reserved.holder.is_namesake(&holder) => {
                Some(OtherHolder { recorded: holder.clone(), holder, ..reserved })
            }
            (Some(holder), reserved) if reserved.as_ref().is_none_or(|reserved| !reserved.recorded.is(&holder)) => {
                let is_outranked = reserved.is_some_and(|reserved| reserved.recorded.is(us));
                Some(OtherHolder { recorded: holder.clone(), holder, owner: None, claimed: None, is_outranked })
            }
            (_, reserved) => reserved.filter(|reserved| !reserved.recorded.is(us)),
        })
    }

    /// Of an IPAMClaim's attachments, the one whose pod has come furthest.
    async fn likeliest_to_run(&self, attachments: Vec<Ownership>, address: IpAddr) -> Result<Option<Ownership>, Error> {
        let mut ranked = Vec::new();
        for each in attachments {
            let state = state_of(self.pod(&each.holder.podref, &each.pod_uid).await?.as_ref(), address);
            ranked.push(((state == PodState::Running, state == PodState::Starting), each));
        }
        Ok(ranked.into_iter().max_by_key(|(rank, _)| *rank).map(|(_, attachment)| attachment))
    }

    /// Whether the other holder's sandbox is alive, if this node can tell.
    fn is_alive_here(&self, other: &OtherHolder, address: IpAddr) -> Result<Option<bool>, Error> {
        let sandbox =
            other.owner.as_ref().filter(|owner| owner.node == self.name).and_then(|owner| owner.sandbox.as_ref());
        let is_set_aside = other.owner.as_ref().is_some_and(|owner| owner.set_aside.is_some());
        // An IPAMClaim with no attachment has no interface, like a parked address.
        let is_idle = other.holder.is_parked() || (other.holder.is_ipam_claim() && other.owner.is_some());
        if is_idle || is_set_aside || sandbox.is_some_and(|sandbox| sandbox.liveness(&self.host) == Liveness::Gone) {
            return Ok(Some(false));
        }
        let has_it =
            |record: &Record| record.holder.is(&other.holder) && record.holdings.iter().any(|it| it.address == address);
        let runs = |record: &Record| record.sandbox.as_ref().is_none_or(|it| it.liveness(&self.host) != Liveness::Gone);
        Ok(self.live_records()?.iter().find(|record| has_it(record)).map(runs))
    }

    pub(super) async fn pod_state(&self, record: &Record) -> Result<PodState, Error> {
        Ok(match self.pod(&record.holder.podref, &record.pod_uid).await?.map(|pod| pod.phase()) {
            Some(Phase::Running) => PodState::Running,
            Some(Phase::Starting) => PodState::Starting,
            Some(Phase::Finished) => PodState::Finished,
            None => PodState::Gone,
        })
    }

    /// The pod, unless one of another UID has its name.
    async fn pod(&self, podref: &str, uid: &str) -> Result<Option<Pod>, Error> {
        Ok(self.store.pod(podref).await?.filter(|pod| uid.is_empty() || pod.has_uid(uid)))
    }

    /// Says whether the interface had the address, and has it no longer.
    pub(super) fn take_down(&self, record: &Record, address: IpAddr) -> bool {
        let Some(sandbox) = record.sandbox.as_ref().filter(|sandbox| sandbox.liveness(&self.host) == Liveness::Alive)
        else {
            return false;
        };
        let down = interface::take_down(&self.host, sandbox, &record.holder.ifname, address);
        down.inspect_err(|error| tracing::error!("{error}; the interface keeps {address}")).unwrap_or(false)
    }

    /// Raises an event on both pods. `down` says whether the record's interface no longer has the address.
    pub(super) async fn report_duplicate(&self, record: &Record, address: IpAddr, other: &OtherHolder, down: bool) {
        let (Holder { podref, ifname, .. }, node, theirs) = (&record.holder, &self.name, &other.holder.podref);
        let (reason, to_ours, to_theirs) = if down {
            (
                "AddressLost",
                format!("{address} now belongs to pod {theirs}, so {ifname} was taken down; delete this pod"),
                format!("pod {podref} on node {node} also had {address}, and its interface was taken down"),
            )
        } else {
            (
                "DuplicateAddress",
                format!("{address} on {ifname} is also held by pod {theirs}; delete this pod"),
                format!("{address} is also in use by pod {podref} on node {node}; delete that pod"),
            )
        };
        self.sweep.metrics.lost.inc();
        tracing::error!("{to_ours}");
        self.publish(podref, &record.pod_uid, EventKind::Warning, reason, &to_ours).await;
        if !other.holder.is_parked() {
            // kubectl shows an event only with the UID that the API server knows.
            let uid = other.owner.as_ref().map_or("", |owner| &owner.pod_uid);
            let known = self.pod(theirs, uid).await.ok().flatten();
            let uid = known.as_ref().map_or(uid, Pod::uid);
            self.publish(theirs, uid, EventKind::Warning, "DuplicateAddress", &to_theirs).await;
        }
    }
}

/// A pod whose status gives every interface other addresses has moved on to another sandbox.
fn state_of(pod: Option<&Pod>, address: IpAddr) -> PodState {
    let Some(pod) = pod else { return PodState::Gone };
    let addresses: Vec<_> = pod.network_status().iter().map(braid_cluster::NetworkStatus::addresses).collect();
    let is_listed = addresses.iter().any(|each| each.contains(&address));
    match pod.phase() {
        Phase::Finished => PodState::Finished,
        _ if is_listed => PodState::Running,
        Phase::Starting => PodState::Starting,
        Phase::Running if addresses.is_empty() || addresses.iter().any(Vec::is_empty) => PodState::Running,
        Phase::Running => PodState::Gone,
    }
}
