//! The writers that hold no sandbox's lock: the reconciler, `kubectl braid release` and the controller's backfill.
//!
//! A job may pause for any time after it has examined the records, which also stands for a kill and for a late write.

use super::node::Life;
use super::server::Client;
use super::{Bug, Program, Scenario, World};
use crate::protocol::{Collect, Detach, Disposal, Mode, Repair};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Task {
    Collect,
    Repair,
    /// The controller frees an IPAMClaim's address, on the word of watches that may be wrong.
    FreeUnclaimed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Job {
    NotStarted,
    Collect(usize, Collect),
    Repair(usize, Repair),
    Detach(usize, Box<Detach>),
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    Examine(usize),
    Request,
}

impl Scenario {
    pub(super) fn reconciler_events(&self, world: &World, offer: &mut impl FnMut(Event)) {
        match world.job {
            Job::NotStarted if self.task.is_some() => (0..world.nodes.len()).map(Event::Examine).for_each(offer),
            Job::Collect(who, _) if world.nodes[who].life >= Life::Stopped => offer(Event::Request),
            Job::Repair(..) | Job::Detach(..) => offer(Event::Request),
            _ => {}
        }
    }

    pub(super) fn reconciler_step(&self, world: &mut World, event: Event) -> Option<()> {
        if let Event::Examine(who) = event {
            world.job = self.examine(world, who)?;
            return Some(());
        }
        let client = |who| Client { program: Program::Reconciler, who, mode: Mode::Pool };
        let mut job = world.job.clone();
        let is_finished = match &mut job {
            Job::Repair(_, Repair::UndoReservation(_) | Repair::UndoEntry) if self.has(Bug::RepairNotUndone) => true,
            Job::Repair(who, repair) => world.server().serve(self, client(*who), repair).is_some(),
            Job::Collect(who, collect) => world.server().serve(self, client(*who), collect).is_some(),
            Job::Detach(who, detach) => world.server().serve(self, client(*who), &mut **detach).is_some(),
            Job::NotStarted | Job::Finished => return None,
        };
        world.job = if is_finished { Job::Finished } else { job };
        Some(())
    }

    fn examine(&self, world: &World, who: usize) -> Option<Job> {
        let (sandbox, store) = (&self.sandboxes[who], &world.server.store);
        if self.task == Some(Task::FreeUnclaimed) {
            return (who == 0).then(|| Job::Detach(who, Detach::new(Disposal::Park).into()));
        }
        let (us, pool) = (&sandbox.holder, &store.pools[sandbox.pool]);
        let entry = pool.read().filter(|entry| entry.holder == *us);
        // A reservation that an heir's entry relies on is left to a release.
        let reservation = store.reservation.as_ref().filter(|_| pool.holder().is_none_or(|holder| holder == us));
        let reservation = reservation
            .filter(|it| it.holder == *us || (it.holder.id.is_empty() && entry.is_some() && it.holder.is_namesake(us)));
        let version = reservation.map(|found| found.version.clone());
        Some(match (self.task?, entry, reservation) {
            (_, None, None) => return None,
            (Task::Collect, entry, _) => Job::Collect(who, Collect::new(entry.is_some(), version)),
            (_, Some(entry), _) if !store.covers(&entry) => Job::Repair(who, Repair::AddReservation),
            (_, None, Some(found)) if found.mode == Mode::Pool && world.nodes[who].life == Life::Live => {
                Job::Repair(who, Repair::ReadReservation(version?))
            }
            _ => return None,
        })
    }
}
