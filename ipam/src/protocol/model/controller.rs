//! The controller: its copies, and its promise that the pools are mirrored.
//!
//! A write that the pool's version guards does what a read and a write in one step would do. So a controller that pauses,
//! dies, is not the only leader or writes late is one that decides from an old view of the reservation, or does nothing.

use std::sync::Arc;

use super::server::Store;
use super::{Bug, Scenario, World};
use crate::protocol::{Entry, Holder, Mode, mirror};

/// A reservation's holder, mode and pool.
type View = Option<(Holder, Mode, usize)>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Controller {
    /// Whether a node may find the promise fresh. Any call may also find that it has lapsed.
    pub(super) promise: bool,
    /// Upstream runs, or a call that began beside it may still be under way.
    upstream_is_recent: bool,
    stale_writes_left: u8,
    /// The mirrored reservations that there have been, for stale writes to choose from.
    past: Arc<Vec<View>>,
}

impl Controller {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let past = Arc::new(vec![None; scenario.stale_writes.min(1).into()]);
        Self { promise: false, upstream_is_recent: false, stale_writes_left: scenario.stale_writes, past }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Write {
    pool: usize,
    past_view: Option<usize>,
}

impl Scenario {
    pub(super) fn mirror_writes(&self, world: &World, offer: &mut impl FnMut(Write)) {
        let is_mirrored =
            |pool: &usize| self.sandboxes.iter().any(|it| it.pool == *pool && it.storage == Mode::Mirrored);
        for pool in (0..2).filter(is_mirrored) {
            offer(Write { pool, past_view: None });
            (0..world.controller.past.len()).for_each(|view| offer(Write { pool, past_view: Some(view) }));
        }
    }

    pub(super) fn mirror(&self, world: &mut World, Write { pool, past_view }: Write) -> Option<()> {
        let store = &world.server.store;
        let mut wanted = self.wanted(store, pool, &self.view(store));
        if let Some(view) = past_view {
            wanted = Some(self.wanted(store, pool, &world.controller.past[view])).filter(|stale| *stale != wanted)?;
            world.controller.stale_writes_left -= 1;
            if world.controller.stale_writes_left == 0 {
                world.controller.past = Arc::default();
            }
        }
        let flagged = wanted.clone().filter(|entry| entry.is_copy).map(|entry| entry.holder);
        if wanted == store.pools[pool].read() && flagged == store.pools[pool].flagged {
            return None;
        }
        world.server().write_entry(pool, wanted.map(|entry| entry.holder));
        world.server().store.pools[pool].flagged = flagged;
        Some(())
    }

    fn view(&self, store: &Store) -> View {
        let found = store.reservation.as_ref()?;
        let sandbox = self.sandboxes.iter().find(|sandbox| sandbox.recorded().is_namesake(&found.holder))?;
        Some((found.holder.clone(), found.mode, sandbox.pool))
    }

    fn wanted(&self, store: &Store, pool: usize, view: &View) -> Option<Entry> {
        let reservation = view.as_ref().filter(|(.., its)| *its == pool).map(|(holder, mode, _)| (holder, *mode));
        let entry = store.pools[pool].read();
        let wanted = mirror::wanted_entry(reservation, entry.as_ref());
        match self.bug {
            Some(Bug::MirrorOverwrites) => mirror::wanted_entry(reservation, None).or(wanted),
            Some(Bug::MirrorFlagsEveryEntry) => wanted.map(|entry| Entry { is_copy: true, ..entry }),
            // It read the pool while that was empty.
            Some(Bug::MirrorUnguarded) => mirror::wanted_entry(reservation, None),
            _ => wanted,
        }
    }

    /// Makes the promise as early as it may be made, and keeps it until upstream starts. It is never made for a
    /// range whose entries some network writes with no reservation.
    pub(super) fn controller_observes(&self, world: &mut World) {
        let is_used = |mode| self.sandboxes.iter().any(|sandbox| sandbox.storage == mode);
        if !is_used(Mode::Mirrored) || (is_used(Mode::PoolOnly) && !self.has(Bug::PromiseBesidePoolOnly)) {
            return;
        }
        let (is_idle, store, controller) = (world.is_idle(), &world.server.store, &mut world.controller);
        let upstream_runs = world.server.lease.is_some() && !self.has(Bug::PromiseBesideUpstream);
        let calls_outlast_it = controller.upstream_is_recent && !is_idle && !self.has(Bug::PromiseRightAfterUpstream);
        controller.upstream_is_recent = upstream_runs || calls_outlast_it;
        let mut entries = store.pools.iter().filter_map(|pool| pool.read());
        let is_covered = entries.all(|entry| store.covers(&entry));
        controller.promise |= is_covered || self.has(Bug::PromiseOverUncoveredEntry);
        controller.promise &= !controller.upstream_is_recent;

        let view = self.view(store).filter(|(_, mode, _)| *mode == Mode::Mirrored);
        if controller.stale_writes_left > 0 && !controller.past.contains(&view) {
            Arc::make_mut(&mut controller.past).push(view);
        }
    }

    /// A rollback starts upstream only after the calls that relied on the promise have ended.
    pub(super) fn upstream_may_run(&self, world: &World) -> bool {
        let mut clients = world.nodes.iter().filter_map(|node| node.call.as_ref()).map(|(client, _)| client);
        clients.all(|client| client.mode != Mode::Mirrored) || self.has(Bug::PromiseBesideUpstream)
    }
}
