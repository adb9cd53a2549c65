//! One pass over one namespace: release, repair, note who is absent, and report duplicates.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::time::Instant;

use braid_cluster::{EventKind, Events, Failure};
use braid_ipam::protocol::Released;
use futures::StreamExt;

use crate::{Duplicate, Error, Guard, Held, Inventory, Outcome, Reclaimer, Verdict};

/// Holders that are dealt with together share their writes to a pool.
const AT_ONCE: usize = 128;

/// What was being done when something failed. The values are upstream's exit codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Read = 2,
    Pool = 3,
    Reservation = 4,
}

pub(crate) struct Failed(pub(crate) Stage, pub(crate) Error);

/// Says in which stage a result came about.
pub(crate) trait During<T> {
    fn during(self, stage: Stage) -> Result<T, Failed>;
}

impl<T, E: Into<Error>> During<T> for Result<T, E> {
    fn during(self, stage: Stage) -> Result<T, Failed> {
        self.map_err(|error| Failed(stage, error.into()))
    }
}

/// What a pass has done, for its last line and its exit code.
pub(crate) struct Tally {
    dry_run: bool,
    started: Instant,
    held: usize,
    released: usize,
    repaired: usize,
    waiting: usize,
    duplicates: usize,
    failures: Vec<Stage>,
}

impl Tally {
    pub(crate) fn start(dry_run: bool) -> Self {
        let (held, released, repaired, waiting, duplicates, failures) = Default::default();
        Self { dry_run, started: Instant::now(), held, released, repaired, waiting, duplicates, failures }
    }

    pub(crate) fn fail(&mut self, stage: Stage, error: &dyn Display) {
        tracing::error!("{error}");
        self.failures.push(stage);
    }

    /// Logs the summary, and returns the exit code.
    pub(crate) fn finish(self) -> u8 {
        let Self { held, released, repaired, waiting, duplicates, .. } = self;
        tracing::info!(
            "{} in {:.1?}: {held} held, {released} released, {repaired} repaired, {waiting} waiting, \
             {duplicates} duplicated, {} failed",
            if self.dry_run { "dry run" } else { "pass" },
            self.started.elapsed(),
            self.failures.len()
        );
        self.failures.into_iter().min().map_or(0, |stage| stage as u8)
    }
}

struct Pass<'a> {
    reclaimer: &'a Reclaimer,
    inventory: Inventory,
    dry_run: bool,
    tally: RefCell<&'a mut Tally>,
    /// With no API server, each further holder would only wait for its own timeout.
    server_is_away: Cell<bool>,
}

pub(crate) async fn run(reclaimer: &Reclaimer, tally: &mut Tally) {
    let inventory = match reclaimer.inventory().await {
        Ok(inventory) => inventory,
        Err(error) => return tally.fail(Stage::Read, &format_args!("{error}; nothing is released")),
    };
    tally.held += inventory.held.len();
    let pass = Pass { reclaimer, inventory, dry_run: tally.dry_run, tally: tally.into(), server_is_away: false.into() };
    // Neighbours in the inventory are in the same pool.
    futures::stream::iter(&pass.inventory.held)
        .for_each_concurrent(AT_ONCE, |held| pass.attempt(pass.settle(held)))
        .await;
    if !pass.dry_run {
        for (pool, changes) in pass.inventory.pool_notes() {
            pass.attempt(async { reclaimer.store.annotate_pool(&pool, changes.into()).await.during(Stage::Pool) })
                .await;
        }
        // The controller removes these within seconds, if it is running.
        let remove = async |copy: &Held| {
            reclaimer.store.collect(&copy.bare_owner(), copy.address, true, None).await.map(drop).during(Stage::Pool)
        };
        futures::stream::iter(&pass.inventory.stale_copies)
            .for_each_concurrent(AT_ONCE, |copy| pass.attempt(remove(copy)))
            .await;
    }
    for duplicate in pass.inventory.duplicates() {
        pass.report(&duplicate).await;
    }
}

impl Pass<'_> {
    async fn attempt(&self, work: impl Future<Output = Result<(), Failed>>) {
        if self.server_is_away.get() {
            return;
        }
        if let Err(Failed(stage, error)) = work.await {
            // A write that fails so may just be too much for the server. A read that does is not.
            let unavailable = matches!(&error, Error::Api(error) if error.failure == Failure::Unavailable);
            self.server_is_away.set(self.server_is_away.get() || (unavailable && stage == Stage::Read));
            self.tally.borrow_mut().fail(stage, &error);
        }
    }

    async fn settle(&self, held: &Held) -> Result<(), Failed> {
        let verdict = self.inventory.verdict(held);
        if verdict.may_go() {
            return self.release(held, &verdict).await;
        }
        self.detach_the_dead(held).await?;
        if matches!(
            verdict,
            Verdict::AwaitingNode { .. }
                | Verdict::NodeUnreachable { .. }
                | Verdict::MaybeOnUnreachableNode { .. }
                | Verdict::Absent { .. }
        ) {
            say(held, "keeping", &verdict);
            self.tally.borrow_mut().waiting += 1;
        }
        if let Some(gap) = self.inventory.repairable(held)
            && (self.dry_run || self.reclaimer.complete(held).await?)
        {
            say(held, if self.dry_run { "would repair" } else { "repaired" }, &gap);
            self.tally.borrow_mut().repaired += 1;
            return Ok(());
        }
        if self.dry_run { Ok(()) } else { self.reclaimer.note_reservation(held, &verdict, self.inventory.taken).await }
    }

    /// Removes those attachments of an IPAMClaim's address that may go.
    async fn detach_the_dead(&self, held: &Held) -> Result<(), Failed> {
        for attachment in held.attachments() {
            let verdict = self.inventory.verdict(attachment);
            if !verdict.may_go() {
                continue;
            }
            if self.dry_run {
                say(attachment, "would detach from", &verdict);
            } else if self.reclaimer.detach(&self.inventory, held, attachment).await? != Released::NotHeld {
                say(attachment, "detached from", &verdict);
            }
        }
        Ok(())
    }

    async fn release(&self, held: &Held, verdict: &Verdict) -> Result<(), Failed> {
        let done = if self.dry_run {
            "would release"
        } else {
            match self.reclaimer.release_in_stages(&self.inventory, held, Guard::Verdict).await? {
                Outcome::Freed => "released",
                Outcome::Parked => "parked",
                Outcome::Kept(fresh) => {
                    say(held, "keeping", &fresh);
                    return Ok(());
                }
                Outcome::Changed => {
                    say(held, "leaving", &"its records changed during the pass");
                    return Ok(());
                }
            }
        };
        say(held, done, verdict);
        self.tally.borrow_mut().released += 1;
        Ok(())
    }

    async fn report(&self, Duplicate { address, network_name, users }: &Duplicate) {
        let names: Vec<_> = users.iter().map(|user| format!("{}/{}", user.pod.namespace, user.pod.name)).collect();
        tracing::error!(network_name, "{address} is in use by more than one pod: {}", names.join(", "));
        self.tally.borrow_mut().duplicates += 1;
        if self.dry_run {
            return;
        }
        let events = Events::new(self.reclaimer.store.api.client.clone(), "ip-reconciler", None);
        for user in users {
            let Some((other, name)) = users.iter().zip(&names).find(|(other, _)| other.pod != user.pod) else {
                continue;
            };
            let remedy = match (user.recorded, other.recorded) {
                (true, false) => "that pod",
                (false, true) => "this pod",
                _ => "one of them",
            };
            let message = format!("{address} is also in use by pod {name} on node {}; delete {remedy}", other.node);
            events.publish(&user.pod, EventKind::Warning, "DuplicateAddress", &message).await;
        }
    }
}

fn say(held: &Held, done: &str, reason: &dyn Display) {
    let (pod, pool) = (&held.holder.podref, held.pool.as_ref().map(|pool| pool.name()));
    tracing::info!(pod, pool, sandbox = held.holder.id, "{done} {}: {reason}", held.address);
}
