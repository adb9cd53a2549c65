//! An exhaustive check of every writer of one address, on the decision code that ships.
//!
//! A few sandboxes compete for the address. Each runs ADD, lives, stops and runs DEL, in every interleaving of their
//! requests with those of the controller and the reconciler. A call may be killed before or after any request, which also
//! stands for a lost request or a lost reply, and may leave a write behind that reaches the server at any later time.

mod bugs;
mod controller;
mod ipam_claim;
mod node;
mod properties;
mod reconciler;
mod restore;
mod scenarios;
mod server;
mod upstream;

use std::sync::Arc;

use stateright::{Model, Property};

use self::bugs::Bug;
use self::controller::Controller;
use self::node::{Event, Node, Start};
use self::reconciler::{Job, Task};
use self::restore::{Audit, Backup};
use self::server::{Client, Server};
use super::{Disposal, Holder, Mode, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Program {
    Upstream,
    /// Commit a642671: the same machines, with no notion of copies or of mirrored reservations.
    LastRelease,
    Current,
    Reconciler,
}

#[derive(Clone)]
struct Sandbox {
    holder: Holder,
    pod_uid: String,
    pool: usize,
    /// `Mirrored` stands for `"storage": "auto"`.
    storage: Mode,
    added_by: Program,
    deleted_by: Program,
    /// The sandbox that must have stopped before this one starts. Its DEL may come at any time.
    after: Option<usize>,
    disposal: Disposal,
    /// Which incarnation of the IPAMClaim its ADD reads, and the holder that stands for that.
    ipam_claim: Option<(u8, Holder)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Record {
    Reservation,
    Entry,
}

#[derive(Clone, Default)]
struct Scenario {
    sandboxes: Vec<Sandbox>,
    existing_pools: [bool; 2],
    /// The first sandbox is live from the start, and has lost this record.
    lost: Option<Record>,
    kills: u8,
    /// Whether a killed call may leave a write on its way.
    late_writes: bool,
    sweep: bool,
    /// How often the controller may write from an old view of the reservation.
    stale_writes: u8,
    /// The reconciler does this once.
    task: Option<Task>,
    /// The store is restored from a snapshot once, and the nodes audit at this time.
    restore: Option<Audit>,
    /// Each sandbox is on a node of its own, which may not take another's reservation.
    restricts_nodes: bool,
    /// The IPAMClaim is never deleted.
    keeps_ipam_claim: bool,
    bug: Option<Bug>,
}

/// The large parts are shared between states, since a step changes few of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    server: Arc<Server>,
    /// One for each sandbox.
    nodes: Vec<Arc<Node>>,
    controller: Controller,
    job: Job,
    backup: Backup,
    late: Option<Arc<(Client, Request)>>,
    kills_left: u8,
    yielded_to_dead_holder: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Node(usize, Event),
    DeliverLateWrite,
    Mirror(controller::Write),
    Reconciler(reconciler::Event),
    Store(restore::Event),
    IpamClaim(ipam_claim::Event),
}

impl World {
    fn server(&mut self) -> &mut Server {
        Arc::make_mut(&mut self.server)
    }

    fn node(&mut self, who: usize) -> &mut Node {
        Arc::make_mut(&mut self.nodes[who])
    }

    fn live(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|who| self.nodes[*who].life == node::Life::Live)
    }

    /// Whether no request is under way.
    fn is_idle(&self) -> bool {
        matches!(self.job, Job::NotStarted | Job::Finished)
            && self.late.is_none()
            && self.nodes.iter().all(|node| node.call.is_none())
    }
}

impl Scenario {
    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    /// Whether all live sandboxes may have the address at once.
    fn has_one_owner(&self, world: &World) -> bool {
        let mut owners = world.live().map(|who| self.sandboxes[who].recorded());
        owners.next().is_none_or(|first| owners.all(|other| other == first))
    }

    fn has_upstream(&self) -> bool {
        self.sandboxes.iter().any(|sandbox| sandbox.added_by == Program::Upstream)
    }
}

impl Model for Scenario {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let mut world = World {
            server: Arc::new(Server::new(self)),
            nodes: vec![Arc::default(); self.sandboxes.len()],
            controller: Controller::new(self),
            job: Job::NotStarted,
            backup: Backup::NotTaken,
            late: None,
            kills_left: self.kills,
            yielded_to_dead_holder: false,
        };
        if let Some(record) = self.lost {
            self.run_alone(&mut world, 0, Start::Add { guess: true });
            match record {
                Record::Reservation => world.server().store.reservation = None,
                Record::Entry => world.server().store.pools[self.sandboxes[0].pool].entry = None,
            }
        }
        self.controller_observes(&mut world);
        vec![world]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        for who in 0..world.nodes.len() {
            self.node_events(world, who, &mut |event| actions.push(Action::Node(who, event)));
        }
        actions.extend(world.late.is_some().then_some(Action::DeliverLateWrite));
        self.mirror_writes(world, &mut |event| actions.push(Action::Mirror(event)));
        self.reconciler_events(world, &mut |event| actions.push(Action::Reconciler(event)));
        self.store_events(world, &mut |event| actions.push(Action::Store(event)));
        self.ipam_claim_events(world, &mut |event| actions.push(Action::IpamClaim(event)));
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Node(who, event) => self.node_step(&mut world, who, event)?,
            Action::DeliverLateWrite => {
                let (client, request) = &*world.late.take()?;
                world.server().answer(self, *client, request);
            }
            Action::Mirror(event) => self.mirror(&mut world, event)?,
            Action::Reconciler(event) => self.reconciler_step(&mut world, event)?,
            Action::Store(event) => self.store_step(&mut world, event),
            Action::IpamClaim(event) => self.ipam_claim_step(&mut world, event),
        }
        self.controller_observes(&mut world);
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        properties::of(self)
    }
}
