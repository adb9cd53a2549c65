//! The API server's view of one address that two pools cover.

use super::ipam_claim::IpamClaim;
use super::{Bug, Program, Scenario};
use crate::protocol::{
    Entry, Holder, Machine, Mode, Reply, Request, Requester, ReservationState, Step, Version, mirror,
};

/// A program that sends requests on behalf of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Client {
    pub(super) program: Program,
    pub(super) who: usize,
    pub(super) mode: Mode,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Pool {
    pub(super) exists: bool,
    pub(super) entry: Option<Holder>,
    /// The holder that the controller last flagged as a copy. Nobody else rewrites this.
    pub(super) flagged: Option<Holder>,
}

impl Pool {
    pub(super) fn read(&self) -> Option<Entry> {
        Some(Entry { holder: self.entry.clone()?, is_copy: self.entry == self.flagged })
    }

    /// The holder of the entry, unless that is a copy.
    pub(super) fn holder(&self) -> Option<&Holder> {
        self.entry.as_ref().filter(|_| self.entry != self.flagged)
    }
}

/// What a snapshot holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Store {
    pub(super) pools: [Pool; 2],
    pub(super) reservation: Option<ReservationState>,
    /// The time that the last claim wrote on the reservation.
    pub(super) claimed_at: u8,
    pub(super) ipam_claim: IpamClaim,
}

impl Store {
    pub(super) fn reserved_for(&self) -> Option<&Holder> {
        self.reservation.as_ref().map(|found| &found.holder)
    }

    pub(super) fn successor(&self) -> Option<&Holder> {
        self.reservation.as_ref()?.successor.as_deref()
    }

    pub(super) fn covers(&self, entry: &Entry) -> bool {
        mirror::is_covered(self.reservation.as_ref().map(|found| (&found.holder, found.mode)), entry)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Server {
    pub(super) store: Store,
    /// The holder, and whether this term is for its DEL.
    pub(super) lease: Option<(usize, bool)>,
    /// The pool that upstream has read, until somebody writes it. This stands for the pool's version.
    pub(super) unchanged_pool: Option<usize>,
    /// It runs only where an audit reads it.
    pub(super) clock: u8,
    /// Versions are counted for each sandbox, so that the order of unrelated writes makes no new states.
    writes: [u8; 4],
}

impl Server {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let pools = scenario.existing_pools.map(|exists| Pool { exists, ..Pool::default() });
        Self { store: Store { pools, ..Store::default() }, ..Self::default() }
    }

    pub(super) fn write_entry(&mut self, pool: usize, entry: Option<Holder>) {
        self.unchanged_pool.take_if(|read| *read == pool);
        (self.store.pools[pool].exists, self.store.pools[pool].entry) = (true, entry);
    }

    fn write_reservation(&mut self, who: usize, reservation: impl FnOnce(Version) -> ReservationState) -> Reply {
        self.writes[who] += 1;
        let version = Version { uid: who.to_string(), resource_version: self.writes[who].to_string() };
        self.store.reservation = Some(reservation(version.clone()));
        Reply::Written(version)
    }

    /// Writes a reservation in upstream's form.
    pub(super) fn write_bare(&mut self, who: usize, holder: Holder, left_by: Option<String>) -> Reply {
        self.write_reservation(who, |version| ReservationState {
            version,
            holder,
            pod_uid: None,
            mode: Mode::Pool,
            left_by,
            attachments: Vec::new(),
            successor: None,
        })
    }

    /// Sends the machine's next request, and returns its outcome if that was the last.
    pub(super) fn serve<M: Machine>(&mut self, scenario: &Scenario, by: Client, machine: &mut M) -> Option<M::Outcome> {
        let requester = scenario.requester(by);
        if let Step::Send(request) = machine.step(&requester) {
            let reply = self.answer(scenario, by, &request);
            machine.absorb(&requester, request, reply);
        }
        if let Step::Finish(outcome) = machine.step(&requester) { Some(outcome) } else { None }
    }

    fn guard_holds(&self, scenario: &Scenario, by: Client, request: &Request) -> bool {
        let Store { pools, reservation, .. } = &self.store;
        let (holds, bug) = match request {
            Request::CreateReservation(_) | Request::CreateBareReservation => {
                (reservation.is_none(), Bug::CreateOverwrites(by.program))
            }
            Request::TakeReservation(version, _)
            | Request::TouchReservation(version)
            | Request::Detach(version)
            | Request::NameSuccessor(version)
            | Request::HandOver(version)
            | Request::LeaveReservation(version, _)
            | Request::ParkReservation(version, _)
            | Request::DeleteReservation(version) => {
                let Some(found) = reservation else { return false };
                (found.version == *version, Bug::VersionIgnored(by.program))
            }
            Request::Attach(mode) => {
                let Some(found) = reservation else { return false };
                let is_same = found.holder == *scenario.sandboxes[by.who].recorded() && found.mode == *mode;
                (is_same && found.successor.is_none(), Bug::AttachUnguarded)
            }
            Request::SwapEntry { from, .. } => {
                (pools[scenario.sandboxes[by.who].pool].entry == *from, Bug::EntryUnguarded(by.program))
            }
            _ => return true,
        };
        holds || scenario.has(bug)
    }

    fn reserve(&mut self, scenario: &Scenario, by: Client, mode: Mode) -> Reply {
        let sandbox = &scenario.sandboxes[by.who];
        self.clock += u8::from(scenario.restore.is_some());
        self.store.claimed_at = self.clock;
        let before = self.store.reservation.take().filter(|found| found.holder == *sandbox.recorded());
        self.write_reservation(by.who, |version| {
            let mut written = scenario.requester(by).reservation(version, mode);
            if let Some(before) = before {
                written.attachments.extend(before.attachments.into_iter().filter(|it| *it != sandbox.holder));
                written.attachments.sort_by(|a, b| a.id.cmp(&b.id));
                if scenario.has(Bug::AttachKeepsVersion) {
                    written.version = before.version;
                }
            }
            written
        })
    }

    pub(super) fn answer(&mut self, scenario: &Scenario, by: Client, request: &Request) -> Reply {
        if !self.guard_holds(scenario, by, request) {
            return Reply::Refused;
        }
        let (sandbox, who) = (&scenario.sandboxes[by.who], by.who);
        let (own, other) = (&self.store.pools[sandbox.pool], &self.store.pools[1 - sandbox.pool]);
        let knows_mirror = by.program != Program::LastRelease && !scenario.has(Bug::CopyHoldsAddress);
        let read = |pool: &Pool| if knows_mirror { pool.read() } else { pool.entry.clone().map(Entry::of) };
        let is_held = |pool| read(pool).is_some_and(|entry| !entry.is_copy);
        match request {
            Request::ReadReservation => Reply::Reservation(self.store.reservation.clone().map(|found| {
                let mut found = found;
                found.attachments.retain(|it| *it == sandbox.holder || !scenario.has(Bug::OtherAttachmentsIgnored));
                found.successor.take_if(|it| **it != *sandbox.recorded() && scenario.has(Bug::SuccessorIgnored));
                ReservationState { mode: if knows_mirror { found.mode } else { found.mode.unmirrored() }, ..found }
            })),
            Request::CreateReservation(mode) | Request::TakeReservation(_, mode) | Request::Attach(mode) => {
                self.reserve(scenario, by, *mode)
            }
            Request::Detach(_) => {
                let mut found = self.store.reservation.take().unwrap();
                found.attachments.retain(|it| *it != sandbox.holder);
                self.write_reservation(who, |version| ReservationState { version, ..found })
            }
            Request::NameSuccessor(_) => {
                let (found, successor) =
                    (self.store.reservation.take().unwrap(), Some(Box::new(sandbox.recorded().clone())));
                self.write_reservation(who, |version| ReservationState { version, successor, ..found })
            }
            Request::HandOver(_) => {
                let successor = self.store.reservation.take().unwrap().successor.unwrap();
                let who = scenario.sandboxes.iter().position(|it| *it.recorded() == *successor).unwrap();
                let mode = scenario.sandboxes[who].storage.unmirrored();
                self.reserve(scenario, Client { who, mode, ..by }, mode)
            }
            Request::ReadIpamClaim => Reply::Found(match (scenario.bug, self.store.listed_by()) {
                (Some(Bug::StatusIgnored), _) => false,
                (Some(Bug::IpamClaimKnownByName), by) => by.is_some(),
                (_, by) => by.as_ref() == Some(sandbox.recorded()),
            }),
            Request::CreateBareReservation => self.write_bare(who, sandbox.holder.clone(), None),
            Request::TouchReservation(_) => {
                let found = self.store.reservation.take().unwrap();
                self.write_reservation(who, |version| ReservationState { version, ..found })
            }
            Request::LeaveReservation(_, heir) => self.write_bare(who, heir.clone(), Some(sandbox.holder.id.clone())),
            Request::ParkReservation(_, mode) => {
                let parked = Requester {
                    holder: sandbox.holder.parked(),
                    pod_uid: String::new(),
                    mode: *mode,
                    attachment: None,
                };
                self.write_reservation(who, |version| parked.reservation(version, *mode))
            }
            Request::DeleteReservation(_) => {
                (self.store.reservation, self.store.claimed_at) = (None, 0);
                Reply::Done
            }
            Request::ReadEntry => Reply::Entry(read(own)),
            Request::SwapEntry { to, .. } => {
                self.write_entry(sandbox.pool, to.clone());
                Reply::Done
            }
            Request::FindOverlap => Reply::Found(other.exists),
            Request::FindEntry { own_pool } => {
                Reply::Found((is_held(other) && !scenario.has(Bug::OtherPoolsUnread)) || (*own_pool && is_held(own)))
            }
            Request::ReadLease { .. } => {
                Reply::Lease(self.lease.filter(|_| !scenario.has(Bug::LeaseUnread)).map(|term| format!("{term:?}")))
            }
        }
    }
}

impl Scenario {
    pub(super) fn requester(&self, Client { who, mode, program }: Client) -> Requester {
        let sandbox = &self.sandboxes[who];
        let holder = sandbox.recorded().clone();
        let Some(id) = holder.ipam_claim() else {
            return Requester { holder, pod_uid: sandbox.pod_uid.clone(), mode, attachment: None };
        };
        let attachment = (program == Program::Current).then(|| sandbox.holder.clone());
        Requester { holder, pod_uid: id.uid, mode, attachment }
    }
}
