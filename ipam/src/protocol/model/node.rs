//! What a node does for one sandbox. The sandbox's lock lets one call run at a time.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use super::server::{Client, Server};
use super::upstream::Upstream;
use super::{Bug, Program, Sandbox, Scenario, World};
use crate::protocol::conflict::PodState;
use crate::protocol::{
    Claim, Claimed, Collect, Detach, Disposal, Machine, Mode, NameSuccessor, Receipt, Release, Request, Step,
    succession,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Life {
    #[default]
    New,
    Starting,
    /// Its interface has the address.
    Live,
    Stopped,
    Deleted,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Call {
    Upstream(Upstream),
    Add(Claim),
    Withdraw(Release),
    Adopt(Claim),
    Audit(Claim),
    /// The audit has found another holder.
    Resolve,
    NameSuccessor(NameSuccessor),
    Del(Release),
    RemoveCopy(Collect),
    /// The last step of an ADD with an IPAMClaim.
    WriteStatus,
    /// Stands for `Withdraw` and `Del` where there is an IPAMClaim.
    Detach(Detach),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub(super) life: Life,
    pub(super) call: Option<(Client, Call)>,
    pub(super) receipt: Option<Receipt>,
    /// When the node last wrote a claim.
    pub(super) claimed_at: u8,
    /// What a restored store says of the pod, until the kubelet reports again.
    pub(super) restored_pod: Option<PodState>,
    pub(super) stopped_before_restore: bool,
}

impl Node {
    fn note_release(&mut self) {
        if self.life != Life::Live {
            self.life = if self.life == Life::Starting { Life::Stopped } else { Life::Deleted };
            (self.receipt, self.claimed_at) = (None, 0);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Start {
    /// With `guess`, a hint has said that the address is free.
    Add {
        guess: bool,
    },
    Del,
    Sweep,
    Adopt,
    /// This also fills in the entry of a mirrored claim once the controller's promise has lapsed.
    Audit,
    RemoveCopy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Start(Start, Mode),
    Request,
    Kill { late: bool },
    Stop,
}

impl Scenario {
    pub(super) fn node_events(&self, world: &World, who: usize, offer: &mut impl FnMut(Event)) {
        let (node, storage) = (&world.nodes[who], self.sandboxes[who].storage);
        if node.life == Life::Live || (node.life == Life::Starting && node.call.is_none()) {
            offer(Event::Stop);
        }
        if node.call.is_none() {
            self.calls(world, who, storage.unmirrored(), offer);
            if storage == Mode::Mirrored && world.controller.promise {
                self.calls(world, who, storage, offer);
            }
            return;
        }
        offer(Event::Request);
        if world.kills_left > 0 {
            offer(Event::Kill { late: false });
            if self.late_writes && world.late.is_none() {
                offer(Event::Kill { late: true });
            }
        }
    }

    /// The calls that may start in this mode.
    fn calls(&self, world: &World, who: usize, mode: Mode, offer: &mut impl FnMut(Event)) {
        let (sandbox, node, store) = (&self.sandboxes[who], &world.nodes[who], &world.server.store);
        let mut offer_if = |condition: bool, start| condition.then(|| offer(Event::Start(start, mode)));
        let (is_auto, is_mirrored) = (sandbox.storage == Mode::Mirrored, mode == Mode::Mirrored);
        let (is_ours, receipt) = (sandbox.deleted_by == Program::Current, node.receipt.as_ref());
        let may_sweep = self.sweep && is_ours && !is_mirrored;
        match node.life {
            Life::New | Life::Starting => {
                let may_start = sandbox.after.is_none_or(|before| world.nodes[before].life >= Life::Stopped)
                    && (sandbox.added_by == Program::Current || !is_mirrored)
                    && !self.awaits_audit(world)
                    && store.admits(sandbox);
                let is_first = node.life == Life::New && sandbox.after.is_none();
                offer_if(may_start && (is_first || is_auto), Start::Add { guess: true });
                offer_if(may_start && (!is_first || sandbox.ipam_claim.is_some()), Start::Add { guess: false });
            }
            Life::Live => {
                let is_audited = is_ours && receipt.is_some() && (is_auto || self.restore.is_some());
                offer_if(is_audited && !self.is_whole(world, who, mode), Start::Audit);
                offer_if(is_ours && receipt.is_none(), Start::Adopt);
                offer_if(self.has(Bug::SweepOfLiveSandbox), Start::Sweep);
            }
            Life::Stopped => {
                offer_if(!is_mirrored || (is_ours && receipt.is_some_and(|it| it.mode == mode)), Start::Del);
                offer_if(may_sweep && receipt.is_some(), Start::Sweep);
            }
            Life::Deleted => {
                offer_if(may_sweep && store.shows(sandbox), Start::Sweep);
                let has_entry = store.pools[sandbox.pool].entry.as_ref() == Some(&sandbox.holder);
                offer_if(is_ours && is_auto && !is_mirrored && has_entry, Start::RemoveCopy);
            }
        }
    }

    pub(super) fn node_step(&self, world: &mut World, who: usize, event: Event) -> Option<()> {
        match event {
            Event::Start(start, mode) => world.node(who).call = Some(self.start(world, who, start, mode)?),
            Event::Request => self.request(world, who),
            Event::Kill { late } => self.kill(world, who, late)?,
            Event::Stop => world.node(who).life = Life::Stopped,
        }
        Some(())
    }

    /// Runs one call with no promise, while nothing else moves, until it ends or has shown that it never will.
    pub(super) fn run_alone(&self, world: &mut World, who: usize, start: Start) {
        self.node_step(world, who, Event::Start(start, self.sandboxes[who].storage.unmirrored()));
        for _ in 0..40 {
            if world.nodes[who].call.is_some() {
                self.request(world, who);
            }
        }
    }

    fn start(&self, world: &mut World, who: usize, start: Start, mode: Mode) -> Option<(Client, Call)> {
        let (sandbox, is_add) = (&self.sandboxes[who], matches!(start, Start::Add { .. }));
        let program = if is_add { sandbox.added_by } else { sandbox.deleted_by };
        if is_add {
            world.node(who).life = Life::Starting;
        }
        let receipt = world.nodes[who].receipt.as_ref().filter(|_| start == Start::Del && program == Program::Current);
        let client = Client { program, who, mode };
        let call = match start {
            _ if program == Program::Upstream => {
                if world.server.lease.is_some() || !self.upstream_may_run(world) {
                    return None;
                }
                world.server().lease = Some((who, !is_add));
                Call::Upstream(if is_add { Upstream::AddReadPool { reserved: false } } else { Upstream::DelReadPool })
            }
            Start::Add { guess } if sandbox.ipam_claim.is_some() => self.add_with_ipam_claim(world, guess),
            Start::Add { guess: true } => Call::Add(Claim::of_free_address()),
            Start::Add { .. } => {
                Call::Add(Claim::inheriting(sandbox.after.map(|before| self.sandboxes[before].holder.id.clone())))
            }
            Start::Adopt => Call::Adopt(Claim::adopting()),
            Start::Audit if self.gives_way_to_successor(world, who) => {
                (world.node(who).life, world.node(who).receipt) = (Life::Stopped, None);
                return self.start(world, who, Start::Del, mode.unmirrored());
            }
            Start::Audit => Call::Audit(Claim::of_own_address()),
            Start::RemoveCopy => Call::RemoveCopy(Collect::new(true, None)),
            _ if sandbox.ipam_claim.is_some() => Call::Detach(Detach::new(Disposal::Park)),
            _ => Call::Del(Release::new(&self.requester(client), receipt, sandbox.disposal)),
        };
        Some((client, call))
    }

    fn gives_way_to_successor(&self, world: &World, who: usize) -> bool {
        let store = &world.server.store;
        store.shows(&self.sandboxes[who])
            && store.successor().is_some()
            && succession::holder_gives_way(self.pod_state(world, who))
            && !self.has(Bug::HolderNeverGivesWay)
    }

    fn request(&self, world: &mut World, who: usize) {
        let (mut client, mut call) = world.node(who).call.take().unwrap();
        let (server, node) = (Arc::make_mut(&mut world.server), Arc::make_mut(&mut world.nodes[who]));
        let has_ipam_claim = self.sandboxes[who].ipam_claim.is_some();
        let next = match &mut call {
            Call::Audit(claim) if self.is_forbidden(server, client, claim) => {
                server.store.reserved_for().map(|other| Call::NameSuccessor(NameSuccessor::Read(other.clone())))
            }
            Call::NameSuccessor(naming) => server.serve(self, client, naming).is_none().then_some(call),
            Call::Upstream(writer) => match writer.next(self, server, who) {
                Continue(writer) => Some(Call::Upstream(writer)),
                Break(life) => {
                    (node.life, server.lease, server.unchanged_pool) = (life, None, None);
                    None
                }
            },
            Call::Add(claim) | Call::Adopt(claim) | Call::Audit(claim) => {
                match self.serve_claim(server, node, client, claim) {
                    None => Some(call),
                    Some(Claimed::Held(receipt)) if has_ipam_claim && node.life == Life::Starting => {
                        node.receipt = Some(receipt);
                        Some(Call::WriteStatus)
                    }
                    Some(Claimed::Held(receipt)) => {
                        (node.life, node.receipt) = (node.life.max(Life::Live), Some(receipt));
                        None
                    }
                    Some(Claimed::Taken) if node.life == Life::Starting => {
                        node.life = Life::Stopped;
                        None
                    }
                    Some(Claimed::Contested) if node.life == Life::Starting => {
                        client.mode = client.mode.unmirrored();
                        Some(match has_ipam_claim {
                            true => Call::Detach(Detach::new(Disposal::Park)),
                            false => Call::Withdraw(Release::new(&self.requester(client), None, Disposal::Free)),
                        })
                    }
                    Some(_) if self.has(Bug::AdoptionOfStrangers) && matches!(call, Call::Adopt(_)) => {
                        server.store.reserved_for().map(|other| Call::Audit(Claim::displacing(other.clone())))
                    }
                    Some(_) => self.restore.map(|_| Call::Resolve),
                }
            }
            Call::Withdraw(release) | Call::Del(release) => {
                server.serve(self, client, release).map(|_| node.note_release()).is_none().then_some(call)
            }
            Call::Detach(detach) => {
                server.serve(self, client, detach).map(|_| node.note_release()).is_none().then_some(call)
            }
            Call::WriteStatus => {
                self.write_status(world, client);
                None
            }
            Call::RemoveCopy(collect) => server.serve(self, client, collect).is_none().then_some(call),
            Call::Resolve => self.resolve(world, who),
        };
        world.node(who).call = next.map(|call| (client, call));
    }

    /// Whether the claim is about to take a reservation that a sandbox of another pod has.
    fn is_forbidden(&self, server: &Server, client: Client, claim: &Claim) -> bool {
        let (us, store) = (&self.sandboxes[client.who], &server.store);
        let is_anothers =
            |other: &Sandbox| other.pod_uid != us.pod_uid && other.recorded() != us.recorded() && store.shows(other);
        self.restricts_nodes
            && matches!(self.pending(client, claim), Some(Request::TakeReservation(..)))
            && self.sandboxes.iter().any(is_anothers)
    }

    fn serve_claim(&self, server: &mut Server, node: &mut Node, client: Client, claim: &mut Claim) -> Option<Claimed> {
        let skips_last_read =
            self.has(Bug::SurvivalAssumed) && matches!(self.pending(client, claim), Some(Request::ReadLease { .. }));
        let before = server.clock;
        let outcome = server.serve(self, client, claim);
        if server.clock != before {
            node.claimed_at = server.clock;
        }
        if skips_last_read && self.pending(client, claim) == Some(Request::ReadReservation) {
            return Some(Claimed::Held(Receipt { reservation: None, entry: true, mode: client.mode }));
        }
        outcome
    }

    fn pending(&self, client: Client, machine: &impl Machine) -> Option<Request> {
        if let Step::Send(request) = machine.step(&self.requester(client)) { Some(request) } else { None }
    }

    fn kill(&self, world: &mut World, who: usize, late: bool) -> Option<()> {
        let (client, call) = world.node(who).call.take()?;
        world.kills_left -= 1;
        if client.program == Program::Upstream {
            (world.node(who).life, world.server().lease, world.server().unchanged_pool) = (Life::Stopped, None, None);
        }
        if late {
            let request = match &call {
                Call::Add(claim) | Call::Adopt(claim) | Call::Audit(claim) => self.pending(client, claim)?,
                Call::Withdraw(release) | Call::Del(release) => self.pending(client, release)?,
                Call::RemoveCopy(collect) => self.pending(client, collect)?,
                Call::Detach(detach) => self.pending(client, detach)?,
                Call::NameSuccessor(naming) => self.pending(client, naming)?,
                Call::Upstream(_) | Call::Resolve | Call::WriteStatus => return None,
            };
            use Request::{FindEntry, FindOverlap, ReadEntry, ReadIpamClaim, ReadLease, ReadReservation};
            if matches!(
                request,
                ReadReservation | ReadEntry | ReadIpamClaim | FindOverlap | FindEntry { .. } | ReadLease { .. }
            ) {
                return None;
            }
            world.late = Some(Arc::new((client, request)));
        }
        Some(())
    }

    /// Whether the sandbox has every record that it should, and no entry contradicts them.
    pub(super) fn is_whole(&self, world: &World, who: usize, mode: Mode) -> bool {
        let (sandbox, store) = (&self.sandboxes[who], &world.server.store);
        let (us, pool) = (sandbox.recorded(), &store.pools[sandbox.pool]);
        match store.reservation.as_ref().filter(|_| store.shows(sandbox)).map(|found| found.mode) {
            _ if mode == Mode::PoolOnly => pool.holder() == Some(us),
            None => false,
            _ if store.successor().is_some() => false,
            Some(Mode::Mirrored) if mode == Mode::Mirrored => true,
            Some(Mode::PerAddress) => pool.holder().is_none_or(|holder| holder == us),
            Some(_) => pool.entry.as_ref() == Some(us),
        }
    }
}
