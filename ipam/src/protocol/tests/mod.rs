//! The requests that each machine sends, one by one. The model shows that they are safe in any order; these tests show
//! that they are few, and that a machine does not give up where it could succeed.

mod claim;
mod mirror;
mod release;
mod repair;
mod succession;

use std::ops::ControlFlow::{self, Break, Continue};

use super::Mode::{Mirrored, PerAddress, Pool, PoolOnly};
use super::*;

/// The request that is expected, and the reply that it gets.
type Exchange = (Request, Reply);

fn sandbox(id: &str) -> Holder {
    Holder { id: id.into(), podref: "shop/db-0".into(), ifname: "net1".into() }
}

fn us() -> Holder {
    sandbox("ours")
}

fn namesake() -> Holder {
    sandbox("earlier")
}

fn stranger() -> Holder {
    Holder { podref: "shop/web".into(), ..sandbox("other") }
}

fn version(number: u8) -> Version {
    Version { uid: "reservation".into(), resource_version: number.to_string() }
}

fn requester(mode: Mode) -> Requester {
    Requester { holder: us(), pod_uid: "our-pod".into(), mode, attachment: None }
}

/// A reservation at version 1, made for our pod's UID.
fn reserved(holder: Holder, mode: Mode) -> Option<ReservationState> {
    Some(Requester { holder, ..requester(mode) }.reservation(version(1), mode))
}

/// Upstream's reservation for a pod of the holder's name.
fn upstreams(holder: Holder) -> Option<ReservationState> {
    reserved(Holder { id: String::new(), ..holder }, Pool).map(|found| ReservationState { pod_uid: None, ..found })
}

fn entry(holder: Holder) -> Option<Entry> {
    Some(Entry::of(holder))
}

fn copy(holder: Holder) -> Option<Entry> {
    Some(Entry { holder, is_copy: true })
}

fn read(reservation: Option<ReservationState>) -> Exchange {
    (Request::ReadReservation, Reply::Reservation(reservation))
}

fn read_entry(entry: Option<Entry>) -> Exchange {
    (Request::ReadEntry, Reply::Entry(entry))
}

/// A write that makes version 2.
fn written(request: Request) -> Exchange {
    (request, Reply::Written(version(2)))
}

fn take(mode: Mode) -> Exchange {
    written(Request::TakeReservation(version(1), mode))
}

fn swap(from: impl Into<Option<Holder>>, to: impl Into<Option<Holder>>) -> Exchange {
    (Request::SwapEntry { from: from.into(), to: to.into() }, Reply::Done)
}

fn delete(number: u8) -> Exchange {
    (Request::DeleteReservation(version(number)), Reply::Done)
}

fn refused((request, _): Exchange) -> Exchange {
    (request, Reply::Refused)
}

/// Requires just these requests, and returns what the machine does after them.
#[track_caller]
fn play<M: Machine>(mut machine: M, requester: &Requester, exchanges: &[Exchange]) -> ControlFlow<M::Outcome, Request> {
    for (index, (expected, reply)) in exchanges.iter().enumerate() {
        let Step::Send(request) = machine.step(requester) else { panic!("it ended at {index} of {exchanges:?}") };
        assert_eq!(request, *expected, "at {index} of {exchanges:?}");
        machine.absorb(requester, request, reply.clone());
    }
    match machine.step(requester) {
        Step::Send(request) => Continue(request),
        Step::Finish(outcome) => Break(outcome),
    }
}

#[test]
fn a_record_is_an_interfaces_by_its_sandbox_and_a_namesakes_by_its_pod() {
    let on = |ifname: &str| Holder { ifname: ifname.into(), ..us() };
    for (record, is, is_namesake) in [
        (us(), true, true),
        (on(""), true, true),
        (on("net2"), false, false),
        (namesake(), false, true),
        (us().parked(), false, true),
        (stranger(), false, false),
    ] {
        assert_eq!([record.is(&us()), us().is(&record)], [is; 2], "{record:?}");
        assert_eq!([record.is_namesake(&us()), us().is_namesake(&record)], [is_namesake; 2], "{record:?}");
    }
    assert!(!sandbox("").is(&sandbox("")), "upstream's reservations name no sandbox");
}
