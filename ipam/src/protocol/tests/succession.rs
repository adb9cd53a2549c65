//! A reservation that a sandbox on another node waits for.

use super::*;
use crate::protocol::conflict::PodState;
use crate::protocol::succession::holder_gives_way;

fn awaited_by(successor: Holder, reservation: Option<ReservationState>) -> Option<ReservationState> {
    reservation.map(|found| ReservationState { successor: Some(successor.into()), ..found })
}

fn ipam_claim() -> Holder {
    IpamClaimId { namespace: "shop".into(), name: "db".into(), uid: "one".into() }.holder()
}

/// The IPAMClaim's reservation, which a stranger waits for.
fn shared_by(attachments: &[Holder]) -> Exchange {
    let found = reserved(ipam_claim(), Pool).map(|found| ReservationState { attachments: attachments.into(), ..found });
    read(awaited_by(stranger(), found))
}

fn attachment() -> Requester {
    Requester { holder: ipam_claim(), attachment: Some(us()), ..requester(Pool) }
}

fn hand_over(number: u8) -> Exchange {
    (Request::HandOver(version(number)), Reply::Written(version(number + 1)))
}

#[test]
fn a_sandbox_is_named_once_and_only_as_the_successor_of_the_holder_that_was_judged() {
    let (theirs, name) = (|| reserved(stranger(), Pool), || written(Request::NameSuccessor(version(1))));
    for (exchanges, is_named) in [
        (vec![read(theirs()), name()], true),
        (vec![read(theirs()), refused(name())], false),
        (vec![read(awaited_by(us(), theirs()))], true),
        (vec![read(awaited_by(namesake(), theirs())), name()], true),
        (vec![read(reserved(namesake(), Pool))], false),
        (vec![read(None)], false),
    ] {
        assert_eq!(
            play(NameSuccessor::Read(stranger()), &requester(Pool), &exchanges),
            Break(is_named),
            "{exchanges:?}"
        );
    }
}

#[test]
fn a_live_holder_gives_way_only_if_its_pod_has_ended() {
    let pods = [PodState::Starting, PodState::Running, PodState::Finished, PodState::Gone];
    assert_eq!(pods.map(holder_gives_way), [false, false, true, true]);
}

#[test]
fn only_an_interface_that_already_has_an_awaited_address_may_claim_it() {
    let of = |holder| read(awaited_by(stranger(), reserved(holder, Pool)));
    for (requester, found, expected) in [
        (requester(Pool), of(us()), Continue(take(Pool).0)),
        (requester(Pool), of(namesake()), Break(Claimed::Taken)),
        (attachment(), shared_by(&[us()]), Continue(take(Pool).0)),
        (attachment(), shared_by(&[namesake()]), Break(Claimed::Contested)),
    ] {
        let reads = [found, read_entry(None)];
        assert_eq!(play(Claim::inheriting(None), &requester, &reads), expected, "{reads:?}");
    }
}

#[test]
fn a_release_hands_an_awaited_address_over_even_if_it_is_sticky() {
    for disposal in [Disposal::Free, Disposal::Park] {
        let found = read(awaited_by(stranger(), reserved(us(), Pool)));
        let exchanges = [found, read_entry(entry(us())), swap(us(), None), hand_over(1)];
        let release = Release::new(&requester(Pool), None, disposal);
        assert_eq!(play(release, &requester(Pool), &exchanges), Break(Released::Freed), "{disposal:?}");
    }
}

#[test]
fn an_ipam_claims_awaited_address_is_handed_over_after_its_last_attachment_whatever_the_claim_lists() {
    let detach = || written(Request::Detach(version(1)));
    for (exchanges, expected) in [
        (vec![shared_by(&[us(), namesake()]), detach()], Released::Parked),
        (vec![shared_by(&[us()]), detach(), read_entry(None), hand_over(2)], Released::Freed),
        (
            vec![shared_by(&[]), read_entry(entry(ipam_claim())), swap(ipam_claim(), None), hand_over(1)],
            Released::Freed,
        ),
    ] {
        assert_eq!(play(Detach::new(Disposal::Park), &attachment(), &exchanges), Break(expected), "{exchanges:?}");
    }
}
