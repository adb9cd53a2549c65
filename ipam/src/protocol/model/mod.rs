//! An exhaustive check of the machines beside a model of upstream's writer.
//!
//! A few sandboxes compete for one address. Each runs ADD, lives, dies and runs DEL, in every interleaving of
//! their requests. Any of them may be killed before or after any request, which also stands for a lost request or
//! a lost reply, and one of ours may leave a write behind that reaches the server at any later time.

mod server;
mod upstream;

use stateright::{Checker, HasDiscoveries, Model, Property};

use self::server::{Fault, Server};
use self::upstream::Upstream;
use super::{Claim, Claimed, Disposal, Holder, Machine, PARKED, Party, Receipt, Release, Request, Step, Storage};

#[derive(Clone)]
struct Sandbox {
    party: Party,
    pool: usize,
    upstream: bool,
    /// The sandbox that must be dead before this one starts. Its DEL may come at any time.
    after: Option<usize>,
    disposal: Disposal,
}

fn ours(id: &str, pod: &str, pool: usize, storage: Storage) -> Sandbox {
    let holder = Holder { id: id.into(), podref: pod.into(), ifname: "i".into() };
    let party = Party { holder, pod_uid: id.into(), storage };
    Sandbox { party, pool, upstream: false, after: None, disposal: Disposal::Free }
}

fn theirs(id: &str, pod: &str, pool: usize) -> Sandbox {
    Sandbox { upstream: true, ..ours(id, pod, pool, Storage::Pool) }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Phase {
    New,
    Claiming(Claim),
    Withdrawing(Release),
    Upstream(Upstream),
    Live(Option<Receipt>),
    Dead(Option<Receipt>),
    Releasing(Release),
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    server: Server,
    phases: Vec<Phase>,
    kills_left: u8,
    late: Option<(usize, Request)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Advance(usize),
    Kill { sandbox: usize, repeat_add: bool, late: bool },
    Deliver,
}

#[derive(Clone)]
struct Scenario {
    sandboxes: Vec<Sandbox>,
    existing_pools: [bool; 2],
    kills: u8,
    /// Whether a killed process may leave a write on its way. Only the sweep or the reconciler frees what it adds.
    late_writes: bool,
    fault: Option<Fault>,
}

impl Scenario {
    fn of(sandboxes: Vec<Sandbox>) -> Self {
        Self { sandboxes, existing_pools: [false; 2], kills: 1, late_writes: false, fault: None }
    }

    fn run<M: Machine>(&self, server: &mut Server, who: usize, mut machine: M) -> Result<M::Outcome, M> {
        let sandbox = &self.sandboxes[who];
        if let Step::Send(request) = machine.step(&sandbox.party) {
            let reply = server.answer(sandbox, &request, self.fault);
            machine.absorb(&sandbox.party, request, reply);
        }
        match machine.step(&sandbox.party) {
            Step::Finish(outcome) => Ok(outcome),
            Step::Send(_) => Err(machine),
        }
    }

    /// The phases that a sandbox can reach with its next request.
    fn advance(&self, world: &mut World, who: usize) -> Option<Phase> {
        let (sandbox, server) = (&self.sandboxes[who], &mut world.server);
        let predecessor = sandbox.after.map(|before| self.sandboxes[before].party.holder.id.clone());
        Some(match world.phases[who].clone() {
            Phase::New if sandbox.after.is_some_and(|before| !is_dead(&world.phases[before])) => return None,
            Phase::New if sandbox.upstream => Phase::Upstream(Upstream::add(server, who)?),
            Phase::New if predecessor.is_some() => Phase::Claiming(Claim::after_reading(predecessor)),
            Phase::New => Phase::Claiming(Claim::of_free_address()),
            Phase::Claiming(claim) => match self.run(server, who, claim) {
                Ok(Claimed::Held(receipt)) => Phase::Live(Some(receipt)),
                Ok(Claimed::Taken) => Phase::Dead(None),
                Ok(Claimed::Contested) => Phase::Withdrawing(Release::new(&sandbox.party, None, Disposal::Free)),
                Err(claim) => Phase::Claiming(claim),
            },
            Phase::Withdrawing(release) => {
                self.run(server, who, release).map_or_else(Phase::Withdrawing, |_| Phase::Dead(None))
            }
            Phase::Upstream(writer) => writer.advance(server, sandbox),
            Phase::Live(receipt) => Phase::Dead(receipt),
            Phase::Dead(_) if sandbox.upstream => Phase::Upstream(Upstream::del(server, who)?),
            Phase::Dead(receipt) => {
                let release = Release::new(&sandbox.party, receipt.as_ref(), sandbox.disposal);
                self.run(server, who, release).map_or_else(Phase::Releasing, |_| Phase::Gone)
            }
            Phase::Releasing(release) => self.run(server, who, release).map_or_else(Phase::Releasing, |_| Phase::Gone),
            Phase::Gone => return None,
        })
    }

    fn kill(&self, world: &mut World, who: usize, repeat_add: bool, late: bool) -> Option<Phase> {
        fn pending<M: Machine>(machine: &M, party: &Party) -> Option<Request> {
            if let Step::Send(request) = machine.step(party) { Some(request) } else { None }
        }
        let (party, phase) = (&self.sandboxes[who].party, &world.phases[who]);
        let request = match phase {
            Phase::Claiming(claim) => pending(claim, party),
            Phase::Withdrawing(release) | Phase::Releasing(release) => pending(release, party),
            Phase::Upstream(_) => None,
            _ => return None,
        };
        world.kills_left = world.kills_left.checked_sub(1)?;
        world.server.expire_lease(who);
        if late {
            world.late = Some((who, request.filter(|_| self.late_writes && world.late.is_none())?));
        }
        match phase {
            Phase::Claiming(_) | Phase::Withdrawing(_) if repeat_add => {
                Some(Phase::Claiming(Claim::after_reading(None)))
            }
            _ if repeat_add => None,
            _ => Some(Phase::Dead(None)),
        }
    }

    /// The names of the properties that do not hold.
    fn violations(self) -> Vec<String> {
        let unsafe_early = HasDiscoveries::AnyOf([EXCLUSIVE].into());
        let checker = self.checker().finish_when(unsafe_early).spawn_dfs().join();
        let found = checker.discoveries();
        let mut violations: Vec<_> = [EXCLUSIVE, RECORDED, NO_LEAK]
            .into_iter()
            .filter_map(|name| Some(format!("{name}: {:?}", found.get(name)?.clone().into_actions())))
            .collect();
        if violations.is_empty() && !found.contains_key(PROGRESS) {
            violations.push(PROGRESS.to_owned());
        }
        violations
    }

    fn assert_holds(self) {
        assert_eq!(self.violations(), Vec::<String>::new());
    }
}

fn is_dead(phase: &Phase) -> bool {
    matches!(phase, Phase::Dead(_) | Phase::Releasing(_) | Phase::Gone)
        || matches!(phase, Phase::Upstream(writer) if writer.is_del())
}

fn live(world: &World) -> impl Iterator<Item = usize> {
    world.phases.iter().enumerate().filter(|(_, phase)| matches!(phase, Phase::Live(_))).map(|(who, _)| who)
}

const EXCLUSIVE: &str = "at most one live sandbox has the address";
const RECORDED: &str = "a live sandbox's address is recorded as its own";
const NO_LEAK: &str = "nothing is left after the last DEL";
const PROGRESS: &str = "the last sandbox can get the address";

impl Model for Scenario {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let phases = vec![Phase::New; self.sandboxes.len()];
        vec![World { server: Server::new(self.existing_pools), phases, kills_left: self.kills, late: None }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        for sandbox in 0..world.phases.len() {
            actions.push(Action::Advance(sandbox));
            if world.kills_left > 0 {
                let ways = [(false, false), (true, false), (false, true), (true, true)];
                let ways = ways.into_iter().filter(|(_, late)| self.late_writes || !late);
                actions.extend(ways.map(|(repeat_add, late)| Action::Kill { sandbox, repeat_add, late }));
            }
        }
        actions.extend(world.late.is_some().then_some(Action::Deliver));
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        let mut world = world.clone();
        match action {
            Action::Advance(who) => world.phases[who] = self.advance(&mut world, who)?,
            Action::Kill { sandbox, repeat_add, late } => {
                world.phases[sandbox] = self.kill(&mut world, sandbox, repeat_add, late)?;
            }
            Action::Deliver => {
                let (who, request) = world.late.take()?;
                world.server.answer(&self.sandboxes[who], &request, self.fault);
            }
        }
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(EXCLUSIVE, |_, world: &World| live(world).count() <= 1),
            Property::always(RECORDED, |scenario: &Self, world: &World| {
                let mixed = scenario.sandboxes.iter().any(|sandbox| sandbox.upstream);
                let (entry_due, reservation_due) = (!scenario.late_writes, !mixed);
                live(world).all(|who| world.server.records(&scenario.sandboxes[who], entry_due, reservation_due))
            }),
            Property::always(NO_LEAK, |scenario: &Self, world: &World| {
                // A killed upstream DEL leaves its reservation whatever we do.
                let upstream_killed =
                    scenario.sandboxes.iter().any(|s| s.upstream) && world.kills_left < scenario.kills;
                let finished = world.phases.iter().all(|phase| *phase == Phase::Gone);
                !finished || scenario.late_writes || upstream_killed || world.server.holders().all(|id| id == PARKED)
            }),
            Property::sometimes(PROGRESS, |_, world: &World| matches!(world.phases.last(), Some(Phase::Live(_)))),
        ]
    }
}

fn three_of_ours(storage: [Storage; 3], pools: [usize; 3]) -> Scenario {
    Scenario::of((0..3).map(|n| ours(["a", "b", "c"][n], ["A", "B", "C"][n], pools[n], storage[n])).collect())
}

fn one_pool_with_upstream() -> Scenario {
    Scenario::of(vec![theirs("a", "A", 0), ours("b", "B", 0, Storage::Pool), ours("c", "C", 0, Storage::Pool)])
}

fn overlapping_pools_with_upstream() -> Scenario {
    Scenario::of(vec![theirs("a", "A", 1), theirs("b", "B", 1), ours("c", "C", 0, Storage::Pool)])
}

fn two_of_ours_overlapping_upstream() -> Scenario {
    let (b, c) = (ours("b", "B", 0, Storage::Pool), ours("c", "C", 0, Storage::Pool));
    Scenario { kills: 0, ..Scenario::of(vec![theirs("a", "A", 1), b, theirs("d", "D", 1), c]) }
}

/// A pod's second sandbox, and a stranger.
fn restarted_pod(storage: Storage) -> Scenario {
    let mut second = Sandbox { after: Some(0), ..ours("b", "A", 0, storage) };
    second.party.pod_uid = "a".into();
    Scenario::of(vec![ours("a", "A", 0, storage), ours("c", "C", 0, storage), second])
}

#[test]
fn our_writers_exclude_each_other_in_every_mix_of_storage() {
    use Storage::{PerAddress, Pool, PoolOnly};
    for storage in [[Pool, Pool, PerAddress], [Pool, PerAddress, PerAddress], [Pool, Pool, PoolOnly], [PoolOnly; 3]] {
        three_of_ours(storage, [0; 3]).assert_holds();
    }
    three_of_ours([Pool, Pool, PerAddress], [0, 1, 1]).assert_holds();
}

#[test]
fn a_write_that_arrives_late_causes_no_duplicate() {
    Scenario { late_writes: true, ..three_of_ours([Storage::Pool, Storage::Pool, Storage::PerAddress], [0; 3]) }
        .assert_holds();
    Scenario { late_writes: true, ..restarted_pod(Storage::PerAddress) }.assert_holds();
}

#[test]
fn a_late_del_never_takes_the_address_from_the_pods_next_sandbox() {
    for storage in [Storage::Pool, Storage::PerAddress, Storage::PoolOnly] {
        restarted_pod(storage).assert_holds();
    }
}

#[test]
fn a_sticky_address_passes_to_a_namesake_only_once_it_is_parked() {
    for storage in [Storage::Pool, Storage::PerAddress] {
        let sticky = |id| Sandbox { disposal: Disposal::Park, ..ours(id, "A", 0, storage) };
        // The first sandbox, a stranger's, only makes the third start by reading, as a successor does.
        let sandboxes = vec![ours("c", "C", 0, storage), sticky("a"), Sandbox { after: Some(0), ..sticky("b") }];
        Scenario::of(sandboxes).assert_holds();
    }
}

#[test]
fn we_are_safe_beside_upstream_in_one_pool() {
    one_pool_with_upstream().assert_holds();
    Scenario { late_writes: true, ..one_pool_with_upstream() }.assert_holds();
}

#[test]
fn we_are_safe_beside_upstream_in_overlapping_pools() {
    overlapping_pools_with_upstream().assert_holds();
    two_of_ours_overlapping_upstream().assert_holds();
    let both = vec![theirs("a", "A", 0), theirs("b", "B", 1), ours("c", "C", 0, Storage::Pool)];
    Scenario { existing_pools: [true; 2], ..Scenario::of(both) }.assert_holds();
}

#[test]
fn a_namesake_inherits_safely_from_upstream_and_upstream_from_us() {
    let stranger = ours("c", "C", 0, Storage::Pool);
    let heir = Sandbox { after: Some(0), ..ours("b", "A", 0, Storage::Pool) };
    Scenario::of(vec![theirs("a", "A", 0), stranger.clone(), heir]).assert_holds();
    let heir = Sandbox { after: Some(0), ..theirs("b", "A", 0) };
    Scenario::of(vec![ours("a", "A", 0, Storage::Pool), stranger, heir]).assert_holds();
}

#[test]
fn taking_out_any_guard_yields_a_duplicate() {
    for (fault, scenario) in [
        (Fault::CreateOverwrites, three_of_ours([Storage::PerAddress; 3], [0; 3])),
        (Fault::EntryUnguarded, one_pool_with_upstream()),
        (Fault::VersionIgnored, restarted_pod(Storage::PerAddress)),
        (Fault::OtherPoolsUnread, overlapping_pools_with_upstream()),
        (Fault::LeaseUnread, overlapping_pools_with_upstream()),
        (Fault::SurvivalAssumed, two_of_ours_overlapping_upstream()),
    ] {
        let violations = Scenario { fault: Some(fault), ..scenario }.violations();
        assert!(violations.iter().any(|found| found.starts_with(EXCLUSIVE)), "{fault:?}: {violations:?}");
    }
}
