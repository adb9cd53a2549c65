//! The scenarios, and the tests that they hold.

use Mode::{Mirrored as Auto, PerAddress, Pool, PoolOnly};

use super::reconciler::Task;
use super::restore::Audit;
use super::{Program, Record, Sandbox, Scenario};
use crate::protocol::{Disposal, Holder, Mode};

fn ours(id: &str, pod: &str, pool: usize, storage: Mode) -> Sandbox {
    let holder = Holder { id: id.into(), podref: pod.into(), ifname: "i".into() };
    let (added_by, deleted_by) = (Program::Current, Program::Current);
    Sandbox {
        holder,
        pod_uid: id.into(),
        pool,
        storage,
        added_by,
        deleted_by,
        after: None,
        disposal: Disposal::Free,
        ipam_claim: None,
    }
}

fn theirs(id: &str, pod: &str, pool: usize) -> Sandbox {
    ours(id, pod, pool, Pool).run_by(Program::Upstream, Program::Upstream)
}

impl Sandbox {
    fn run_by(self, added_by: Program, deleted_by: Program) -> Self {
        Self { added_by, deleted_by, ..self }
    }

    fn after(self, before: usize) -> Self {
        Self { after: Some(before), ..self }
    }
}

impl Scenario {
    fn of(kills: u8, sandboxes: impl Into<Vec<Sandbox>>) -> Self {
        Self { sandboxes: sandboxes.into(), kills, ..Self::default() }
    }

    fn with_late_writes(self) -> Self {
        Self { late_writes: true, ..self }
    }
}

pub(super) fn strangers<const N: usize>(kills: u8, storage: [Mode; N]) -> Scenario {
    Scenario::of(kills, std::array::from_fn::<_, N, _>(|n| ours(["a", "b", "c"][n], ["A", "B", "C"][n], 0, storage[n])))
}

pub(super) fn one_pool_with_upstream() -> Scenario {
    Scenario::of(1, [theirs("a", "A", 0), ours("b", "B", 0, Pool), ours("c", "C", 0, Pool)])
}

pub(super) fn overlapping_pools_with_upstream() -> Scenario {
    Scenario::of(1, [theirs("a", "A", 1), theirs("b", "B", 1), ours("c", "C", 0, Pool)])
}

pub(super) fn two_of_ours_overlapping_upstream() -> Scenario {
    Scenario::of(0, [theirs("a", "A", 1), ours("b", "B", 0, Pool), theirs("d", "D", 1), ours("c", "C", 0, Pool)])
}

/// A pod's second sandbox, and a stranger.
pub(super) fn restarted_pod(kills: u8, storage: Mode) -> Scenario {
    let second = Sandbox { pod_uid: "a".into(), ..ours("b", "A", 0, storage).after(0) };
    Scenario::of(kills, [ours("a", "A", 0, storage), ours("c", "C", 0, storage), second])
}

/// The first sandbox, a stranger's, only makes the third start by reading, as a successor does.
fn sticky(kills: u8, storage: Mode) -> Scenario {
    let sticky = |id| Sandbox { disposal: Disposal::Park, ..ours(id, "A", 0, storage) };
    Scenario::of(kills, [ours("c", "C", 0, storage), sticky("a"), sticky("b").after(0)])
}

pub(super) fn wrong_controller(kills: u8, neighbour: Mode) -> Scenario {
    Scenario { stale_writes: 1, ..strangers(kills, [neighbour, Auto]) }
}

/// Upstream runs before the promise, and again after it.
pub(super) fn swap_and_rollback(pool: usize) -> Scenario {
    Scenario::of(0, [theirs("a", "A", pool), ours("b", "B", 0, Auto), ours("c", "C", 0, Auto)])
}

pub(super) fn last_release(storage: Mode) -> Scenario {
    let old = ours("a", "A", 0, storage).run_by(Program::LastRelease, Program::LastRelease);
    let rolled_back = ours("b", "B", 0, Auto).run_by(Program::Current, Program::LastRelease);
    Scenario { stale_writes: 1, ..Scenario::of(1, [old, rolled_back]) }
}

pub(super) fn adoption(kills: u8, storage: Mode) -> Scenario {
    let adopted = ours("a", "A", 0, storage).run_by(Program::Upstream, Program::Current);
    Scenario { task: Some(Task::Collect), ..Scenario::of(kills, [adopted, ours("b", "B", 0, storage)]) }
}

pub(super) fn garbage_collection(storage: Mode) -> Scenario {
    Scenario { task: Some(Task::Collect), sweep: true, ..restarted_pod(0, storage) }
}

pub(super) fn repair(lost: Record, storage: Mode) -> Scenario {
    Scenario { lost: Some(lost), task: Some(Task::Repair), sweep: true, ..strangers(1, [storage; 2]) }
}

pub(super) fn restored(audit: Audit, kills: u8, storage: Mode) -> Scenario {
    Scenario { restore: Some(audit), ..strangers(kills, [storage; 2]) }
}

pub(super) fn restricted(scenario: Scenario) -> Scenario {
    Scenario { restricts_nodes: true, sweep: true, ..scenario }
}

/// The third sandbox is a later one of the first's pod, which may inherit the reservation or find the address free.
pub(super) fn restored_beside_a_third(storage: Mode) -> Scenario {
    let mut scenario = restricted(restored(Audit::BeforeNextAdd { on_one_node: false }, 0, storage));
    let again = Sandbox { after: Some(0), ..scenario.sandboxes[0].clone() };
    scenario.sandboxes.push(Sandbox { holder: Holder { id: "again".into(), ..again.holder.clone() }, ..again });
    scenario
}

/// Two pods on two nodes, which name one IPAMClaim.
pub(super) fn migration(kills: u8, storage: [Mode; 2]) -> Scenario {
    Scenario::of(
        kills,
        [ours("a", "A", 0, storage[0]).of_ipam_claim(0), ours("b", "B", 0, storage[1]).of_ipam_claim(0)],
    )
}

pub(super) fn migration_beside_a_stranger(storage: Mode) -> Scenario {
    let mut scenario = migration(0, [storage; 2]);
    scenario.sandboxes.push(ours("c", "C", 0, storage));
    scenario
}

/// The IPAMClaim is deleted and made again, and a pod of each one wants the address.
pub(super) fn recreated_ipam_claim(kills: u8, storage: Mode) -> Scenario {
    Scenario::of(kills, [ours("a", "A", 0, storage).of_ipam_claim(0), ours("b", "B", 0, storage).of_ipam_claim(1)])
}

pub(super) fn controller_frees(scenario: Scenario) -> Scenario {
    Scenario { task: Some(Task::FreeUnclaimed), ..scenario }
}

#[test]
fn the_pods_of_an_ipam_claim_share_its_address_and_no_stranger_gets_it() {
    migration_beside_a_stranger(PerAddress).assert_holds();
    migration(1, [Pool, Pool]).assert_holds();
    migration(0, [Pool, PerAddress]).assert_holds();
    migration(0, [Auto, Auto]).assert_holds();
    Scenario { sweep: true, ..migration(1, [PerAddress; 2]).with_late_writes() }.assert_holds();
}

#[test]
fn an_ipam_claims_address_is_freed_only_after_it_and_its_pods_and_does_not_pass_to_a_namesake() {
    controller_frees(migration(0, [Pool; 2])).assert_holds();
    controller_frees(recreated_ipam_claim(1, PerAddress)).assert_holds();
    recreated_ipam_claim(1, Pool).assert_holds();
    recreated_ipam_claim(0, Auto).assert_holds();
}

#[test]
fn a_restore_takes_down_no_pod_of_an_ipam_claim() {
    let restore = Some(Audit::BeforeNextAdd { on_one_node: false });
    Scenario { restore, keeps_ipam_claim: true, ..migration(0, [PerAddress; 2]) }.assert_holds();
    let beside_a_stranger = [ours("a", "A", 0, PerAddress).of_ipam_claim(0), ours("c", "C", 0, PerAddress)];
    Scenario { restore, ..Scenario::of(0, beside_a_stranger) }.assert_holds();
}

#[test]
fn our_writers_exclude_each_other_in_every_mix_of_storage() {
    for storage in [[Pool, Pool, PerAddress], [Pool, PerAddress, PerAddress], [Pool, Pool, PoolOnly], [PoolOnly; 3]] {
        strangers(1, storage).assert_holds();
    }
    Scenario::of(1, [ours("a", "A", 0, Pool), ours("b", "B", 1, Pool), ours("c", "C", 1, PerAddress)]).assert_holds();
}

#[test]
fn a_write_that_arrives_late_causes_no_duplicate() {
    strangers(1, [Pool, Pool, PerAddress]).with_late_writes().assert_holds();
    restarted_pod(1, PerAddress).with_late_writes().assert_holds();
}

#[test]
fn a_late_del_never_takes_the_address_from_the_pods_next_sandbox() {
    for storage in [Pool, PerAddress, PoolOnly] {
        restarted_pod(1, storage).assert_holds();
    }
    restarted_pod(0, Auto).assert_holds();
}

#[test]
fn a_sticky_address_passes_to_a_namesake_only_once_it_is_parked() {
    sticky(1, Pool).assert_holds();
    sticky(1, PerAddress).assert_holds();
    sticky(0, Auto).assert_holds();
}

#[test]
fn we_are_safe_beside_upstream_in_one_pool() {
    one_pool_with_upstream().assert_holds();
    one_pool_with_upstream().with_late_writes().assert_holds();
}

#[test]
fn we_are_safe_beside_upstream_in_overlapping_pools() {
    overlapping_pools_with_upstream().assert_holds();
    two_of_ours_overlapping_upstream().assert_holds();
    let both = [theirs("a", "A", 0), theirs("b", "B", 1), ours("c", "C", 0, Pool)];
    Scenario { existing_pools: [true; 2], ..Scenario::of(1, both) }.assert_holds();
}

#[test]
fn a_namesake_inherits_safely_from_upstream_and_upstream_from_us() {
    for (kills, storage) in [(1, Pool), (0, Auto)] {
        let stranger = || ours("c", "C", 0, storage);
        Scenario::of(kills, [theirs("a", "A", 0), stranger(), ours("b", "A", 0, storage).after(0)]).assert_holds();
        Scenario::of(kills, [ours("a", "A", 0, storage), stranger(), theirs("b", "A", 0).after(0)]).assert_holds();
    }
}

#[test]
fn a_wrong_or_dead_controller_causes_no_duplicate_and_blocks_no_add() {
    wrong_controller(1, Auto).with_late_writes().assert_holds();
    for neighbour in [Pool, PerAddress] {
        wrong_controller(1, neighbour).assert_holds();
    }
    Scenario { stale_writes: 1, ..Scenario::of(1, [ours("a", "A", 1, Auto), ours("b", "B", 0, Auto)]) }.assert_holds();
}

#[test]
fn mirrored_claims_are_safe_after_upstream_and_before_a_rollback() {
    swap_and_rollback(0).assert_holds();
    swap_and_rollback(1).assert_holds();
    let backfilled = Scenario::of(1, [theirs("a", "A", 0), ours("b", "B", 0, Auto)]);
    Scenario { stale_writes: 1, task: Some(Task::Repair), ..backfilled }.assert_holds();
}

#[test]
fn the_last_release_is_safe_beside_mirrored_claims_and_can_release_them() {
    for storage in [Pool, PerAddress] {
        last_release(storage).assert_holds();
        last_release(storage).with_late_writes().assert_holds();
    }
}

#[test]
fn adoption_takes_only_the_sandboxs_own_records() {
    adoption(1, Pool).assert_holds();
    adoption(0, Auto).assert_holds();
    let adopted = ours("a", "A", 0, Pool).run_by(Program::Upstream, Program::Current);
    Scenario::of(1, [adopted, ours("c", "C", 0, Pool), theirs("b", "A", 0).after(0)]).assert_holds();
}

#[test]
fn the_sweep_and_the_reconciler_free_only_what_a_stopped_sandbox_holds() {
    garbage_collection(Pool).assert_holds();
    garbage_collection(PerAddress).assert_holds();
    Scenario { task: Some(Task::Collect), sweep: true, ..strangers(0, [Auto; 2]) }.assert_holds();
}

#[test]
fn a_repair_that_races_the_del_leaves_nothing() {
    for lost in [Record::Reservation, Record::Entry] {
        repair(lost, Pool).assert_holds();
        repair(lost, Auto).assert_holds();
    }
}

#[test]
fn a_restore_causes_no_duplicate_if_the_audit_comes_before_the_next_add() {
    let audit = Audit::BeforeNextAdd { on_one_node: false };
    for storage in [Pool, PerAddress, PoolOnly] {
        restored(audit, 1, storage).assert_holds();
    }
    restored(audit, 0, Auto).assert_holds();
    restored(Audit::BeforeNextAdd { on_one_node: true }, 0, Pool).assert_holds();
    Scenario { restore: Some(audit), ..sticky(0, Pool) }.assert_holds();
}

#[test]
fn a_restore_settles_on_one_live_interface_in_any_order() {
    restored(Audit::AtAnyTime, 0, Pool).assert_holds();
    restored(Audit::AtAnyTime, 1, PerAddress).assert_holds();
    Scenario { restore: Some(Audit::AtAnyTime), ..strangers(0, [Pool, Auto]) }.assert_holds();
}

#[test]
fn a_handover_after_a_restore_never_leaves_the_address_to_another_sandbox() {
    let audit = Audit::BeforeNextAdd { on_one_node: false };
    restored_beside_a_third(PerAddress).assert_holds();
    restricted(restored(audit, 1, PerAddress)).assert_holds();
    restricted(restored(audit, 0, Pool)).assert_holds();
    let beside_a_stranger = [ours("a", "A", 0, PerAddress).of_ipam_claim(0), ours("c", "C", 0, PerAddress)];
    restricted(Scenario { restore: Some(audit), ..Scenario::of(0, beside_a_stranger) }).assert_holds();
}

#[test]
fn nodes_that_may_not_take_each_others_reservations_settle_on_one_live_interface() {
    for storage in [PerAddress, Pool] {
        restricted(restored(Audit::AtAnyTime, 0, storage)).assert_holds();
    }
}
