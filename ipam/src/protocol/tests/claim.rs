//! ADD, adoption and the audit.

use Claimed::{Contested, Taken};

use super::*;

fn create(mode: Mode) -> Exchange {
    written(Request::CreateReservation(mode))
}

fn find_overlap(found: bool) -> Exchange {
    (Request::FindOverlap, Reply::Found(found))
}

fn find_entry(own_pool: bool, found: bool) -> Exchange {
    (Request::FindEntry { own_pool }, Reply::Found(found))
}

fn read_lease(waiting_for: Option<&str>, term: Option<&str>) -> Exchange {
    (Request::ReadLease { waiting_for: waiting_for.map(Into::into) }, Reply::Lease(term.map(Into::into)))
}

/// Our reservation, as we wrote it.
fn read_back() -> Exchange {
    read(Some(requester(Pool).reservation(version(2), Pool)))
}

fn held(mode: Mode, entry: bool) -> ControlFlow<Claimed, Request> {
    Break(Claimed::Held(Receipt { reservation: (mode != PoolOnly).then(|| version(2)), entry, mode }))
}

#[test]
fn a_free_address_is_written_unread_and_a_wrong_guess_costs_one_request() {
    for (mode, exchanges, has_entry) in [
        (Mirrored, vec![create(Mirrored)], false),
        (Pool, vec![create(Pool), swap(None, us()), find_overlap(false)], true),
        (PerAddress, vec![create(PerAddress), find_entry(true, false)], false),
        (PoolOnly, vec![swap(None, us())], true),
    ] {
        assert_eq!(play(Claim::of_free_address(), &requester(mode), &exchanges), held(mode, has_entry));
        assert_eq!(play(Claim::of_free_address(), &requester(mode), &[refused(exchanges[0].clone())]), Break(Taken));
    }
}

#[test]
fn anothers_entry_contests_a_reservation_that_we_have_made() {
    for (mode, exchanges) in [
        (Pool, vec![create(Pool), refused(swap(None, us())), read_back(), read_entry(entry(stranger()))]),
        (PerAddress, vec![create(PerAddress), find_entry(true, true)]),
    ] {
        assert_eq!(play(Claim::of_free_address(), &requester(mode), &exchanges), Break(Contested));
    }
}

#[test]
fn after_a_refusal_even_our_own_reservation_is_written_again() {
    let exchanges = [create(Pool), refused(swap(None, us())), read_back(), read_entry(None)];
    let next = play(Claim::of_free_address(), &requester(Pool), &exchanges);
    assert_eq!(next, Continue(Request::TakeReservation(version(2), Pool)));
}

#[test]
fn beside_an_overlapping_pool_it_waits_out_one_term_of_upstreams_lease_before_each_look() {
    let (a, b) = (Some("a"), Some("b"));
    let start = [create(Pool), swap(None, us()), find_overlap(true)];
    let first_wait = [read_lease(None, a), read_lease(a, a), read_lease(a, b)];
    let no_entry = [find_entry(false, false), read_lease(None, b), read_lease(b, b), read_lease(b, None)];
    for (rest, expected) in [
        (vec![find_entry(false, true)], Break(Contested)),
        ([&no_entry[..], &[read_back()]].concat(), held(Pool, true)),
        ([&no_entry[..], &[read(None), read_entry(entry(us()))]].concat(), Continue(create(Pool).0)),
    ] {
        let exchanges = [&start[..], &first_wait, &rest].concat();
        assert_eq!(play(Claim::of_free_address(), &requester(Pool), &exchanges), expected);
    }
}

#[test]
fn a_reservation_that_was_upstreams_must_outlast_its_lease_even_with_no_overlap() {
    for (reservation, expected) in
        [(upstreams(us()), Continue(read_lease(None, None).0)), (reserved(namesake(), Pool), held(Pool, true))]
    {
        let exchanges =
            [read(reservation), read_entry(entry(namesake())), take(Pool), swap(namesake(), us()), find_overlap(false)];
        assert_eq!(play(Claim::inheriting(None), &requester(Pool), &exchanges), expected);
    }
}

#[test]
fn each_kind_of_claim_takes_only_the_records_that_it_has_a_right_to() {
    let of_pod =
        |holder, uid: &str| reserved(holder, Pool).map(|found| ReservationState { pod_uid: Some(uid.into()), ..found });
    let claims = [Claim::of_own_address(), Claim::adopting(), Claim::inheriting(None), Claim::displacing(stranger())];
    let [takes, creates, evicts] = &[take(Pool), create(Pool), swap(stranger(), None)].map(|write| Continue(write.0));
    let [taken, contested] = &[Taken, Contested].map(Break);
    let strangers_namesake = || Holder { id: "later".into(), ..stranger() };
    for (reservation, entry, expected) in [
        (reserved(us(), Pool), entry(us()), [takes; 4]),
        (None, copy(stranger()), [creates; 4]),
        (upstreams(us()), entry(us()), [takes; 4]),
        (upstreams(us()), None, [taken, takes, takes, taken]),
        (upstreams(us()), entry(namesake()), [taken, taken, takes, taken]),
        (reserved(namesake(), Pool), entry(namesake()), [taken, taken, takes, taken]),
        (reserved(namesake(), Pool), entry(us()), [contested, contested, takes, contested]),
        (reserved(namesake(), Pool), entry(sandbox("upstreams-heir")), [taken; 4]),
        (of_pod(namesake(), "earlier-pod"), entry(namesake()), [taken; 4]),
        (of_pod(us().parked(), ""), None, [taken, taken, takes, taken]),
        (reserved(stranger(), Pool), entry(stranger()), [taken, taken, taken, takes]),
        (upstreams(stranger()), None, [taken, taken, taken, takes]),
        (reserved(strangers_namesake(), Pool), None, [taken; 4]),
        (reserved(strangers_namesake(), Pool), entry(strangers_namesake()), [taken; 4]),
        (reserved(strangers_namesake(), Pool), entry(stranger()), [taken, taken, taken, evicts]),
        (reserved(us(), Pool), entry(stranger()), [contested, contested, contested, takes]),
    ] {
        let reads = [read(reservation), read_entry(entry)];
        assert_eq!(claims.clone().map(|claim| play(claim, &requester(Pool), &reads)).each_ref(), expected, "{reads:?}");
    }
}

#[test]
fn with_no_reservations_only_the_named_predecessors_entry_passes_on_and_a_copy_holds() {
    for (found, expected) in [
        (entry(namesake()), Continue(swap(namesake(), us()).0)),
        (entry(sandbox("another")), Break(Taken)),
        (copy(stranger()), Break(Taken)),
    ] {
        assert_eq!(play(Claim::inheriting(Some(namesake().id)), &requester(PoolOnly), &[read_entry(found)]), expected);
    }
}

#[test]
fn a_mirrored_claim_minds_the_entry_only_of_a_reservation_that_was_not_mirrored() {
    let claim = |exchanges: &[_]| play(Claim::inheriting(None), &requester(Mirrored), exchanges);
    assert_eq!(claim(&[read(None), create(Mirrored)]), held(Mirrored, false));
    assert_eq!(claim(&[read(reserved(namesake(), Mirrored)), take(Mirrored)]), held(Mirrored, false));
    let reads = [read(reserved(namesake(), Pool)), read_entry(entry(namesake()))];
    let writes = [take(Pool), swap(namesake(), us()), find_overlap(false)];
    assert_eq!(claim(&[&reads[..], &writes].concat()), held(Pool, true));
}

#[test]
fn a_per_address_claim_writes_an_entry_only_to_replace_its_predecessors() {
    let reads = [read(upstreams(us())), read_entry(entry(namesake()))];
    let writes = [take(PerAddress), swap(namesake(), us()), find_entry(false, false)];
    let exchanges = [&reads[..], &writes].concat();
    assert_eq!(play(Claim::inheriting(None), &requester(PerAddress), &exchanges), held(PerAddress, true));
}

#[test]
fn attaching_to_a_mirrored_address_is_one_write() {
    let attach = written(Request::Attach(Mirrored));
    assert_eq!(play(Claim::attaching(), &requester(Mirrored), &[refused(attach.clone())]), Break(Taken));
    assert_eq!(play(Claim::attaching(), &requester(Mirrored), &[attach]), held(Mirrored, false));
}
