//! Planted bugs, at least one for each writer, to show that the check notices.

use super::properties::{EXCLUSIVE, KEPT, NO_LEAK, RECORDED, SETTLES, UNDISTURBED};
use super::restore::Audit;
use super::scenarios::*;
use super::{Program, Record, Scenario};
use crate::protocol::Mode::{Mirrored as Auto, PerAddress, Pool, PoolOnly};

/// A guard that is taken out, or a wrong decision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    CreateOverwrites(Program),
    VersionIgnored(Program),
    EntryUnguarded(Program),
    OtherPoolsUnread,
    LeaseUnread,
    SurvivalAssumed,
    CopyHoldsAddress,
    PromiseBesideUpstream,
    PromiseRightAfterUpstream,
    PromiseOverUncoveredEntry,
    PromiseBesidePoolOnly,
    MirrorOverwrites,
    MirrorFlagsEveryEntry,
    MirrorUnguarded,
    SweepOfLiveSandbox,
    AdoptionOfStrangers,
    RepairNotUndone,
    AddBeforeAudit,
    RecordTrusted,
    NeverGivesUp,
    SuccessorIgnored,
    HolderNeverGivesWay,
    AttachUnguarded,
    AttachKeepsVersion,
    OtherAttachmentsIgnored,
    StatusIgnored,
    StatusTrusted,
    IpamClaimKnownByName,
}

fn assert_found<const N: usize>(cases: [(Bug, Scenario, &'static str); N]) {
    for (bug, scenario, property) in cases {
        assert!(Scenario { bug: Some(bug), ..scenario }.breaks(property), "{bug:?} does not break: {property}");
    }
}

#[test]
fn bugs_in_add_and_del_are_found() {
    assert_found([
        (Bug::CreateOverwrites(Program::Current), strangers(0, [Auto; 2]), EXCLUSIVE),
        (Bug::EntryUnguarded(Program::Current), one_pool_with_upstream(), EXCLUSIVE),
        (Bug::VersionIgnored(Program::Current), restarted_pod(1, PerAddress), EXCLUSIVE),
        (Bug::OtherPoolsUnread, overlapping_pools_with_upstream(), EXCLUSIVE),
        (Bug::LeaseUnread, overlapping_pools_with_upstream(), EXCLUSIVE),
        (Bug::SurvivalAssumed, two_of_ours_overlapping_upstream(), EXCLUSIVE),
        (Bug::CopyHoldsAddress, wrong_controller(0, Auto), NO_LEAK),
    ]);
}

#[test]
fn bugs_in_upstream_and_the_last_release_are_found() {
    assert_found([
        (Bug::EntryUnguarded(Program::Upstream), one_pool_with_upstream(), EXCLUSIVE),
        (Bug::CreateOverwrites(Program::LastRelease), last_release(Pool), EXCLUSIVE),
    ]);
}

#[test]
fn bugs_in_the_controller_are_found() {
    assert_found([
        (Bug::PromiseBesideUpstream, swap_and_rollback(0), EXCLUSIVE),
        (Bug::PromiseRightAfterUpstream, swap_and_rollback(0), EXCLUSIVE),
        (Bug::PromiseOverUncoveredEntry, repair(Record::Reservation, Auto), EXCLUSIVE),
        (Bug::PromiseBesidePoolOnly, strangers(0, [PoolOnly, Auto]), EXCLUSIVE),
        (Bug::MirrorFlagsEveryEntry, repair(Record::Reservation, Auto), EXCLUSIVE),
        (Bug::MirrorOverwrites, wrong_controller(0, Pool), RECORDED),
        (Bug::MirrorUnguarded, wrong_controller(0, Pool), RECORDED),
    ]);
}

#[test]
fn bugs_in_the_sweep_adoption_and_the_reconciler_are_found() {
    assert_found([
        (Bug::SweepOfLiveSandbox, garbage_collection(Pool), EXCLUSIVE),
        (Bug::AdoptionOfStrangers, adoption(0, Pool), RECORDED),
        (Bug::VersionIgnored(Program::Reconciler), garbage_collection(PerAddress), EXCLUSIVE),
        (Bug::EntryUnguarded(Program::Reconciler), garbage_collection(Pool), RECORDED),
        (Bug::RepairNotUndone, repair(Record::Reservation, Pool), NO_LEAK),
        (Bug::RepairNotUndone, repair(Record::Entry, Pool), NO_LEAK),
    ]);
}

#[test]
fn bugs_in_sharing_an_ipam_claims_address_are_found() {
    let migration = || migration(0, [PerAddress; 2]);
    assert_found([
        (Bug::AttachUnguarded, recreated_ipam_claim(0, PerAddress), EXCLUSIVE),
        (Bug::StatusTrusted, recreated_ipam_claim(0, PerAddress), EXCLUSIVE),
        (Bug::IpamClaimKnownByName, recreated_ipam_claim(0, PerAddress), NO_LEAK),
        (Bug::AttachKeepsVersion, controller_frees(migration()), RECORDED),
        (Bug::OtherAttachmentsIgnored, migration_beside_a_stranger(PerAddress), EXCLUSIVE),
        (Bug::StatusIgnored, migration(), KEPT),
        (Bug::VersionIgnored(Program::Reconciler), controller_frees(migration()), RECORDED),
    ]);
}

#[test]
fn bugs_in_the_audit_after_a_restore_are_found() {
    let audit_first = Audit::BeforeNextAdd { on_one_node: false };
    assert_found([
        (Bug::AddBeforeAudit, restored(audit_first, 0, Pool), EXCLUSIVE),
        (Bug::RecordTrusted, restored(audit_first, 0, Pool), UNDISTURBED),
        (Bug::NeverGivesUp, restored(Audit::AtAnyTime, 0, PerAddress), SETTLES),
        (Bug::SuccessorIgnored, restored_beside_a_third(PerAddress), EXCLUSIVE),
        (Bug::HolderNeverGivesWay, restricted(restored(Audit::AtAnyTime, 0, PerAddress)), SETTLES),
    ]);
}
