//! What must hold, and where.

use stateright::{Checker, HasDiscoveries, Model, Property};

use super::ipam_claim::Status;
use super::node::{Life, Start};
use super::reconciler::{Job, Task};
use super::restore::{Audit, Backup};
use super::server::Client;
use super::{Program, Scenario, World};
use crate::protocol::{Claim, Claimed, Detach, Disposal, Mode};

pub(super) const EXCLUSIVE: &str = "at most one live sandbox has the address, or only those of one IPAMClaim";
pub(super) const KEPT: &str = "an IPAMClaim keeps the address that an ADD wrote in its status";
pub(super) const RECORDED: &str = "a live sandbox's address is recorded as its own";
pub(super) const NO_LEAK: &str = "after the last DEL the address is parked, or free for the next ADD";
pub(super) const UNDISTURBED: &str = "a holder that had stopped before the restore takes no interface down";
pub(super) const SETTLES: &str = "audits end, and leave at most one live sandbox, which the records name";
const PROGRESS: &str = "the last sandbox can get the address in its own mode";

/// More claims than any scenario needs, unless two nodes take the address from each other for ever.
const MAX_CLAIMS: u8 = 16;

pub(super) fn of(scenario: &Scenario) -> Vec<Property<Scenario>> {
    let mut properties = vec![Property::sometimes(PROGRESS, |scenario: &Scenario, world: &World| {
        let last = world.nodes.len() - 1;
        let mode = world.nodes[last].receipt.as_ref().map_or(Mode::Pool, |receipt| receipt.mode);
        world.nodes[last].life == Life::Live && mode == scenario.sandboxes[last].storage
    })];
    if scenario.restore != Some(Audit::AtAnyTime) {
        properties.push(Property::always(EXCLUSIVE, Scenario::has_one_owner));
    }
    if scenario.restore.is_none() {
        properties.push(Property::always(KEPT, |_, world: &World| {
            let store = &world.server.store;
            store.ipam_claim.status != Status::Written || store.reserved_for() == store.listed_by().as_ref()
        }));
    }
    properties.extend(match scenario.restore {
        None => [Property::always(RECORDED, is_recorded), Property::always(NO_LEAK, has_no_leak)],
        Some(_) => [
            Property::always(UNDISTURBED, |_, world: &World| !world.yielded_to_dead_holder),
            Property::always(SETTLES, settles),
        ],
    });
    properties
}

/// Upstream can delete anybody's reservation. A late write, a repair's undo or a stale mirror can remove an entry,
/// and so can a release of an IPAMClaim's address that a pod then defeats. But a live sandbox never loses both.
fn is_recorded(scenario: &Scenario, world: &World) -> bool {
    world.live().all(|who| {
        let (sandbox, store) = (&scenario.sandboxes[who], &world.server.store);
        let (entry, reservation) =
            (store.pools[sandbox.pool].holder() == Some(sandbox.recorded()), store.shows(sandbox));
        let is_damaged = who == 0 && scenario.lost.is_some();
        let entry_due = matches!(sandbox.storage, Mode::Pool | Mode::PoolOnly)
            && !scenario.late_writes
            && sandbox.ipam_claim.is_none();
        let reservation_due = sandbox.storage != Mode::PoolOnly && !scenario.has_upstream();
        (entry || reservation) && (is_damaged || ((entry || !entry_due) && (reservation || !reservation_due)))
    })
}

fn has_no_leak(scenario: &Scenario, world: &World) -> bool {
    // A killed upstream DEL leaves its reservation whatever we do, and a late write is left to garbage collection.
    let is_excused = world.kills_left < scenario.kills && (scenario.has_upstream() || scenario.late_writes);
    // A collection leaves to the next one what was written after it looked.
    let is_excused = is_excused || (scenario.task == Some(Task::Collect) && world.job == Job::Finished);
    if is_excused || !world.nodes.iter().all(|node| node.life == Life::Deleted) || !world.is_idle() {
        return true;
    }
    // The controller's turn, if the IPAMClaim outlasted the last DEL.
    let mut server = (*world.server).clone();
    for who in (0..world.nodes.len()).filter(|who| scenario.sandboxes[*who].ipam_claim.is_some()) {
        let (client, mut detach) =
            (Client { program: Program::Reconciler, who, mode: Mode::Pool }, Detach::new(Disposal::Park));
        while server.serve(scenario, client, &mut detach).is_none() {}
    }
    let store = &server.store;
    let mut holders = store.pools.iter().filter_map(|pool| pool.holder()).chain(store.reserved_for());
    if store.reservation.is_some() {
        return holders.all(|holder| holder.is_parked() || store.listed_by().as_ref() == Some(holder));
    }
    let next_add_succeeds = |(who, mode)| {
        let (mut server, mut claim) = (server.clone(), Claim::of_free_address());
        let client = Client { program: Program::Current, who, mode };
        let outcome = std::iter::repeat_with(|| server.serve(scenario, client, &mut claim)).flatten().next();
        matches!(outcome, Some(Claimed::Held(_)))
    };
    let mut adds =
        (0..world.nodes.len()).flat_map(|who| [Mode::Mirrored, Mode::Pool, Mode::PerAddress].map(|mode| (who, mode)));
    holders.next().is_none() && adds.all(next_add_succeeds)
}

/// Audits may wait for a DEL or for a kubelet's report. From any state in which none is due, two rounds must do.
fn settles(scenario: &Scenario, world: &World) -> bool {
    let is_due = world
        .nodes
        .iter()
        .any(|node| node.restored_pod.is_some() || matches!(node.life, Life::Starting | Life::Stopped));
    if world.backup != Backup::Restored || is_due || !world.is_idle() {
        return world.server.clock < MAX_CLAIMS;
    }
    let is_whole = |world: &World, who: usize| scenario.is_whole(world, who, scenario.sandboxes[who].storage);
    let mut after = world.clone();
    for who in world.live().chain(world.live()) {
        // A reservation that no other node may take waits for its own node's sweep.
        for gone in
            (0..world.nodes.len()).filter(|gone| scenario.restricts_nodes && world.nodes[*gone].life == Life::Deleted)
        {
            scenario.run_alone(&mut after, gone, Start::Sweep);
        }
        if after.nodes[who].life == Life::Live && !is_whole(&after, who) {
            scenario.run_alone(&mut after, who, Start::Audit);
        }
        if after.nodes[who].life == Life::Stopped {
            scenario.run_alone(&mut after, who, Start::Del);
        }
    }
    scenario.has_one_owner(&after) && after.live().all(|who| is_whole(&after, who))
}

impl Scenario {
    #[track_caller]
    pub(super) fn assert_holds(self) {
        let checker = self.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
        let mut found = checker.discoveries();
        let progress = found.remove(PROGRESS);
        let traces: Vec<_> = found.into_iter().map(|(name, path)| (name, path.into_actions())).collect();
        assert!(traces.is_empty(), "{traces:?}");
        assert!(progress.is_some(), "{PROGRESS}");
    }

    pub(super) fn breaks(self, property: &'static str) -> bool {
        let checker = self.checker().finish_when(HasDiscoveries::AnyOf([property].into())).spawn_dfs().join();
        checker.discovery(property).is_some()
    }
}
