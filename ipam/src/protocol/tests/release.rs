//! DEL, garbage collection, and the release of an IPAMClaim's address.

use Disposal::{Free, Park};
use Released::{Freed, NotHeld, Parked};

use super::*;

fn park(number: u8, mode: Mode) -> Exchange {
    written(Request::ParkReservation(version(number), mode))
}

#[test]
fn with_a_receipt_it_reads_only_if_the_mirror_has_stopped_or_a_write_is_refused() {
    let ours = |mode| read(reserved(us(), mode));
    for (claimed, now, disposal, exchanges, expected) in [
        (Mirrored, Mirrored, Free, vec![delete(1)], Freed),
        (Mirrored, Mirrored, Park, vec![park(1, Mirrored)], Parked),
        (Pool, Pool, Free, vec![swap(us(), None), delete(1)], Freed),
        (Pool, Mirrored, Free, vec![swap(us(), None), delete(1)], Freed),
        (Pool, Pool, Park, vec![swap(us(), us().parked()), park(1, Pool)], Parked),
        (PerAddress, PerAddress, Free, vec![delete(1)], Freed),
        (PoolOnly, PoolOnly, Free, vec![swap(us(), None)], Freed),
        (Mirrored, Pool, Free, vec![ours(Mirrored), read_entry(copy(us())), swap(us(), None), delete(1)], Freed),
        (Mirrored, Mirrored, Free, vec![refused(delete(1)), read(reserved(namesake(), Mirrored))], NotHeld),
        (Mirrored, Mirrored, Park, vec![refused(park(1, Mirrored)), read(None)], NotHeld),
        (PoolOnly, PoolOnly, Free, vec![refused(swap(us(), None)), read_entry(entry(namesake()))], NotHeld),
    ] {
        let (reservation, entry) = ((claimed != PoolOnly).then(|| version(1)), matches!(claimed, Pool | PoolOnly));
        let release = Release::new(&requester(now), Some(&Receipt { reservation, entry, mode: claimed }), disposal);
        assert_eq!(play(release, &requester(now), &exchanges), Break(expected), "{exchanges:?}");
    }
}

#[test]
fn with_no_receipt_it_finishes_what_it_finds_of_its_own_and_leaves_the_rest() {
    let left = |by: &str, to| upstreams(to).map(|found| ReservationState { left_by: Some(by.into()), ..found });
    let leave = written(Request::LeaveReservation(version(1), namesake()));
    let (remove, parked) = (|| swap(us(), None), || us().parked());
    for (reservation, found, disposal, rest, expected) in [
        (None, None, Free, vec![], NotHeld),
        (reserved(namesake(), Pool), entry(namesake()), Free, vec![], NotHeld),
        (reserved(parked(), Pool), entry(parked()), Free, vec![], NotHeld),
        (reserved(us(), Pool), entry(stranger()), Free, vec![delete(1)], Freed),
        (reserved(us(), Pool), copy(namesake()), Free, vec![delete(1)], Freed),
        // A killed DEL had begun to park it.
        (reserved(us(), Pool), entry(parked()), Park, vec![park(1, Pool)], Parked),
        (reserved(us(), Pool), entry(parked()), Free, vec![swap(parked(), None), delete(1)], Freed),
        (reserved(us(), Mirrored), copy(us()), Park, vec![take(Pool), swap(us(), parked()), park(2, Pool)], Parked),
        (upstreams(us()), entry(us()), Free, vec![take(Pool), remove(), delete(2)], Freed),
        (upstreams(stranger()), entry(us()), Free, vec![remove(), read(None), read_entry(None)], Freed),
        (reserved(namesake(), Pool), entry(us()), Free, vec![remove(), read(None), read_entry(None)], Freed),
        // Upstream has let a namesake inherit the entry.
        (reserved(us(), Pool), entry(namesake()), Free, vec![leave, read(None), read_entry(None)], NotHeld),
        (left("ours", namesake()), entry(namesake()), Free, vec![], NotHeld),
        (left("ours", namesake()), None, Free, vec![delete(1)], Freed),
        (left("another", namesake()), None, Free, vec![], NotHeld),
        (left("ours", stranger()), None, Free, vec![], NotHeld),
    ] {
        let exchanges = [vec![read(reservation), read_entry(found)], rest].concat();
        let release = Release::new(&requester(Pool), None, disposal);
        assert_eq!(play(release, &requester(Pool), &exchanges), Break(expected), "{exchanges:?}");
    }
}

#[test]
fn collection_removes_the_entry_first_and_stops_at_a_record_that_has_changed() {
    for (entry, reservation, exchanges, expected) in [
        (true, Some(1), vec![swap(us(), None), delete(1)], true),
        (true, None, vec![swap(us(), None)], true),
        (false, Some(1), vec![refused(delete(1))], false),
        (true, Some(1), vec![refused(swap(us(), None))], false),
    ] {
        assert_eq!(play(Collect::new(entry, reservation.map(version)), &requester(Pool), &exchanges), Break(expected));
    }
}

#[test]
fn an_ipam_claims_address_goes_with_its_last_attachment_unless_the_claim_lists_it() {
    let claim = || IpamClaimId { namespace: "shop".into(), name: "db".into(), uid: "one".into() }.holder();
    let shared_by = |attachments: &[Holder]| {
        read(reserved(claim(), Pool).map(|found| ReservationState { attachments: attachments.into(), ..found }))
    };
    let listed = |is_listed| (Request::ReadIpamClaim, Reply::Found(is_listed));
    let (detach, no_entry) = (|| written(Request::Detach(version(1))), || read_entry(None));
    let remove_entry = || vec![read_entry(entry(claim())), swap(claim(), None)];
    for (disposal, exchanges, expected) in [
        (Free, vec![shared_by(&[stranger()])], NotHeld),
        (Free, vec![shared_by(&[us(), stranger()]), detach()], Parked),
        (Free, vec![shared_by(&[us()]), detach(), read_entry(entry(stranger())), delete(2)], Freed),
        (Park, vec![shared_by(&[us()]), detach(), listed(true)], Parked),
        (Park, [vec![shared_by(&[]), listed(false)], remove_entry(), vec![delete(1)]].concat(), Freed),
        (
            Park,
            vec![shared_by(&[]), listed(false), no_entry(), refused(delete(1)), shared_by(&[]), listed(true)],
            NotHeld,
        ),
        (Park, vec![read(None), listed(true)], NotHeld),
        (Park, [vec![read(reserved(stranger(), Pool))], remove_entry()].concat(), NotHeld),
    ] {
        let requester = Requester { holder: claim(), attachment: Some(us()), ..requester(Pool) };
        assert_eq!(play(Detach::new(disposal), &requester, &exchanges), Break(expected), "{exchanges:?}");
    }
}
