//! The machine on a clock that only the test moves.

use proptest::prelude::*;

use super::*;
use crate::client::Request as _;
use crate::client::ipv6::advertisement::tests::{AUTONOMOUS, ON_LINK, ROUTER, frame, prefix};
use crate::client::ipv6::reply::tests::ADDRESS;
use crate::client::ipv6::reply::{LeasedAddress, Status};
use crate::lease::Duid;
use crate::seeded;

const OTHER: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 10);
const MANAGED: u8 = 0x80;
const TIMING: Timing =
    Timing { reply_timeout: seconds(10), longest_pause: seconds(62), acquisition_timeout: seconds(208) };

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn server(id: u8) -> Dhcpv6Server {
    Dhcpv6Server { duid: Duid::new(&[0, 4, id]).unwrap(), address: ROUTER }
}

fn reply(kind: ReplyKind, addresses: &[(Ipv6Addr, u64)]) -> Reply {
    let leased = |&(address, valid)| LeasedAddress { address, preferred: seconds(valid), valid: seconds(valid) };
    Reply {
        kind,
        xid: 0,
        server: server(1),
        preference: 0,
        rapid_commit: false,
        failure: None,
        renew: Duration::ZERO,
        rebind: Duration::ZERO,
        addresses: addresses.iter().map(leased).collect(),
        solicit_max: None,
        nameservers: Vec::new(),
        search: Vec::new(),
    }
}

fn grant() -> Reply {
    reply(ReplyKind::Reply, &[(ADDRESS, 1000)])
}

fn refusal(code: u16) -> Reply {
    Reply { failure: Some(Status { code, explanation: "no".into() }), ..reply(ReplyKind::Reply, &[]) }
}

fn slaac(net: &str, valid: u32, preferred: u32) -> Vec<u8> {
    prefix(net, ON_LINK | AUTONOMOUS, valid, preferred)
}

struct Run {
    machine: StateMachine,
    now: Duration,
    sent: Vec<(Duration, Request)>,
    outcomes: Vec<(Duration, Action)>,
    /// An address that another host has.
    taken: Option<Ipv6Addr>,
}

impl Run {
    fn new() -> Self {
        let machine = StateMachine { identifier: Some(9), ..StateMachine::acquire(TIMING, 1, Duration::ZERO) };
        let mut run = Self { machine, now: Duration::ZERO, sent: Vec::new(), outcomes: Vec::new(), taken: None };
        run.wait(0);
        run
    }

    fn soliciting() -> Self {
        let mut run = Self::new();
        run.advertise(MANAGED, 30, &slaac("2001:db8::/64", 900, 600));
        run
    }

    /// T1 is 500 s, T2 800 s and the end 1,000 s.
    fn leased() -> Self {
        let mut run = Self::soliciting();
        run.answer(Reply { rapid_commit: true, ..grant() });
        assert!(matches!(run.outcomes.pop(), Some((_, Action::Acquired(..)))));
        run
    }

    fn autoconfigured(valid: u32, preferred: u32) -> Self {
        let mut run = Self::new();
        run.advertise(0, 30, &slaac("2001:db8::/64", valid, preferred));
        assert!(matches!(run.outcomes.pop(), Some((_, Action::Acquired(got, _))) if got.address.addr() == ADDRESS));
        run
    }

    fn perform(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::Send(request) => self.sent.push((self.now, request)),
                Action::Verify(grant) if self.taken.is_some_and(|taken| grant.address.addr() == taken) => {
                    let actions = self.machine.decline(self.now, &grant, None);
                    self.perform(actions);
                }
                Action::Verify(grant) => self.outcomes.push((self.now, self.machine.accept(grant))),
                other => self.outcomes.push((self.now, other)),
            }
        }
    }

    fn step(&mut self) {
        self.now = self.now.max(self.machine.deadline());
        let actions = self.machine.on_time(self.now);
        self.perform(actions);
        assert!(self.machine.deadline() > self.now, "the machine would spin: {:?}", self.machine);
    }

    fn wait(&mut self, count: u64) {
        let end = self.now + seconds(count);
        while self.machine.deadline() <= end {
            self.step();
        }
        self.now = end;
    }

    fn advertise(&mut self, flags: u8, lifetime: u8, options: &[u8]) {
        let advertisement = Advertisement::parse(&frame(ROUTER, flags, lifetime, options)).unwrap();
        let actions = self.machine.on_advertisement(self.now, advertisement);
        self.perform(actions);
        self.wait(0);
    }

    fn answer(&mut self, reply: Reply) {
        let actions = self.machine.on_reply(self.now, &Reply { xid: self.machine.xid, ..reply });
        self.perform(actions);
        self.wait(0);
    }

    fn last(&self) -> &Message {
        self.sent.last().unwrap().1.message().unwrap()
    }

    fn first(&self, name: &str) -> Duration {
        self.sent.iter().find(|(_, request)| request.name() == name).unwrap().0
    }

    fn failure(mut self) -> String {
        self.wait(208);
        let [(at, Action::Failed(failure))] = &self.outcomes[..] else { panic!("{:?}", self.outcomes) };
        assert_eq!(*at, seconds(208));
        failure.to_string()
    }
}

#[test]
fn each_thing_that_the_network_lacks_has_its_own_failure() {
    assert!(Run::new().failure().starts_with("no IPv6 router answered"));
    assert!(Run::soliciting().failure().starts_with("no DHCPv6 server answered"));
    let mut run = Run::new();
    run.advertise(0, 30, &[]);
    assert!(run.failure().contains("advertises neither"));
    let mut run = Run::soliciting();
    run.answer(Reply { kind: ReplyKind::Advertise, ..refusal(Status::NO_ADDRESSES) });
    assert!(run.failure().contains("has no free address"));
}

#[test]
fn a_router_that_is_no_gateway_leaves_time_for_one_that_is() {
    let mut run = Run::new();
    run.advertise(0, 0, &slaac("2001:db8::/64", 900, 600));
    assert_eq!(run.outcomes, []);
    run.advertise(0, 30, &[]);
    assert!(matches!(&run.outcomes[..], [(_, Action::Acquired(got, _))] if got.gateway == Some(ROUTER.into())));
}

#[test]
fn offers_are_collected_for_the_first_wait_unless_one_has_the_highest_preference() {
    let offer = |id, preference| Reply { kind: ReplyKind::Advertise, server: server(id), preference, ..grant() };
    let mut run = Run::soliciting();
    [offer(1, 3), offer(2, 7), offer(3, 7), offer(4, 0)].into_iter().for_each(|offer| run.answer(offer));
    run.wait(2);
    assert!(run.first("request") > seconds(1));
    assert_eq!(run.last().server, Some(server(2).duid));
    run.answer(grant());
    assert_eq!(run.outcomes, [], "only the chosen server's Reply counts");

    let mut run = Run::soliciting();
    run.answer(grant());
    assert_eq!(run.outcomes, [], "a Reply to a Solicit needs Rapid Commit");
    run.answer(offer(1, 255));
    assert_eq!(run.first("request"), Duration::ZERO);
}

#[test]
fn a_lease_is_renewed_rebound_and_lost_on_time_and_only_its_address_is_taken_again() {
    let mut run = Run::leased();
    run.wait(799);
    let renewal = run.last().clone();
    assert_eq!((renewal.elapsed > seconds(200), run.machine.is_expiring()), (true, false));
    assert!(run.sent.iter().filter_map(|(_, sent)| sent.message()).skip(1).all(|sent| sent.xid == renewal.xid));
    run.wait(100);
    assert!(run.machine.is_expiring());
    run.wait(102);
    assert_eq!((run.first("renew"), run.first("rebind")), (seconds(500), seconds(800)));
    assert_eq!(run.outcomes, [(seconds(1000), Action::Lost(LossReason::Expired))]);

    run.advertise(0, 30, &slaac("2001:db8::/64", 900, 600));
    run.answer(Reply { preference: 255, ..reply(ReplyKind::Advertise, &[(OTHER, 1000)]) });
    assert_eq!((run.last().kind, run.last().address, run.outcomes.len()), (Kind::Solicit, Some(ADDRESS), 1));
    run.answer(Reply { kind: ReplyKind::Advertise, preference: 255, ..grant() });
    run.answer(grant());
    assert!(matches!(run.outcomes[1], (_, Action::Extended(_))));
}

#[test]
fn a_renewal_that_leaves_the_address_out_changes_nothing_and_an_early_one_cannot_lose_it() {
    let mut run = Run::leased();
    let early = run.machine.extend_early(run.now);
    run.perform(early);
    run.answer(reply(ReplyKind::Reply, &[(ADDRESS, 0)]));
    run.wait(500);
    run.answer(reply(ReplyKind::Reply, &[(OTHER, 1000)]));
    run.answer(refusal(1));
    assert_eq!((run.last().kind, &run.outcomes[..]), (Kind::Renew, &[][..]));
}

#[test]
fn a_link_that_returns_is_confirmed_and_silence_keeps_the_lease() {
    let confirming = || {
        let mut run = Run::leased();
        run.machine.on_link_return(run.now);
        run.wait(0);
        assert_eq!((run.last().kind, run.last().server), (Kind::Confirm, None));
        run
    };
    let mut run = confirming();
    run.wait(11);
    assert_eq!((run.machine.deadline(), run.outcomes), (seconds(500), vec![]));
    let mut run = confirming();
    run.answer(refusal(Status::NOT_ON_LINK));
    assert_eq!(run.outcomes, [(Duration::ZERO, Action::Lost(LossReason::Refused))]);
}

#[test]
fn a_lease_that_ran_out_unwatched_is_asked_for_before_it_is_lost() {
    let mut run = Run::leased();
    let settings = Advertisement::parse(&frame(ROUTER, MANAGED, 30, &[])).unwrap().ip_settings(ADDRESS, &[], &[]);
    run.now = seconds(2000);
    run.machine = StateMachine::resume(TIMING, 1, run.now, &settings, run.machine.claim.unwrap().1).unwrap();
    run.wait(10);
    assert_eq!(run.first("rebind"), seconds(2000));
    assert_eq!(run.outcomes, [(seconds(2010), Action::Lost(LossReason::Expired))]);
}

#[test]
fn a_slaac_address_that_is_taken_gives_way_to_a_random_one() {
    let mut run = Run { taken: Some(ADDRESS), ..Run::new() };
    for _ in 0..2 {
        run.advertise(0, 30, &slaac("2001:db8::/64", 900, 600));
        run.wait(1);
    }
    let [(_, Action::Acquired(got, _))] = &run.outcomes[..] else { panic!("{:?}", run.outcomes) };
    assert!(got.address.addr() != ADDRESS && got.address.trunc().to_string() == "2001:db8::/64");
}

#[test]
fn a_withdrawn_prefix_is_stale_at_once_and_keeps_its_address_for_two_hours() {
    let mut run = Run::autoconfigured(86_400, 14_400);
    run.wait(300);
    run.advertise(0, 30, &slaac("2001:db8::/64", 0, 0));
    run.wait(8000);
    assert!(matches!(run.outcomes[0], (at, Action::Stale(_)) if at == seconds(300)));
    assert_eq!(run.outcomes[1..], [(seconds(7500), Action::Lost(LossReason::Expired))]);
    run.advertise(MANAGED, 30, &slaac("2001:db8::/64", 900, 600));
    assert!(matches!(run.outcomes[2], (_, Action::Extended(_))));
}

#[test]
fn a_lost_address_that_had_to_wait_does_not_return_on_an_old_advertisement() {
    let mut run = Run::autoconfigured(900, 600);
    run.wait(1000);
    let offered = Advertisement::parse(&frame(ROUTER, 0, 30, &slaac("2001:db8::/64", 900, 600))).unwrap();
    run.machine.on_advertisement(run.now, offered);
    // Neither accepted nor declined, as when another host has the address.
    assert!(run.machine.on_time(run.now).iter().any(|action| matches!(action, Action::Verify(_))));
    run.advertise(0, 30, &slaac("2001:db8:1::/64", 900, 600));
    assert_eq!(run.outcomes, [(seconds(900), Action::Lost(LossReason::Expired))]);
}

#[test]
fn a_prefix_that_is_left_out_is_stale_only_if_no_other_advertisement_has_it() {
    let mut run = Run::autoconfigured(86_400, 14_400);
    for rest in [slaac("2001:db8::/64", 86_400, 14_400), Vec::new()] {
        run.wait(300);
        run.advertise(0, 30, &slaac("2001:db8:1::/64", 900, 600));
        run.advertise(0, 30, &rest);
        run.wait(5);
    }
    assert!(matches!(run.outcomes[..], [(_, Action::Extended(_)), (_, Action::Stale(_))]), "{:?}", run.outcomes);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_sequence_of_answers_makes_it_spin_or_change_its_address(
        steps in prop::collection::vec((0..9_u8, any::<u8>(), prop::sample::select(vec![0, 1, 5, 900, u32::MAX])), 0..60),
    ) {
        let mut run = Run::new();
        for (step, choice, time) in steps {
            let (address, kind) = ([ADDRESS, OTHER][usize::from(choice & 1)], [ReplyKind::Reply, ReplyKind::Advertise][usize::from(choice >> 7)]);
            let granted = reply(kind, &[(address, time.into())]);
            match step {
                0 => run.advertise(choice & MANAGED, choice & 2, &slaac(["2001:db8::/64", "fd00::/64"][usize::from(choice & 1)], time, time / 2)),
                1 | 2 => run.answer(Reply { rapid_commit: true, preference: choice | 0xfe, ..granted }),
                3 => run.answer(Reply { renew: seconds(choice.into()), rebind: seconds(time.into()), ..granted }),
                4 => run.answer(refusal((choice % 6).into())),
                5 => run.machine.on_link_return(run.now),
                6 => run.taken = (choice > 127).then_some(address),
                _ => run.wait(time.min(choice.into()).into()),
            }
        }
        let firsts = run.outcomes.iter().filter(|(_, action)| matches!(action, Action::Acquired(..) | Action::Failed(_)));
        prop_assert!(firsts.count() <= 1);
        let acquired = run.outcomes.iter().find_map(|(_, action)| if let Action::Acquired(got, _) = action { Some(got.address) } else { None });
        prop_assert_eq!(run.machine.claim.map(|(address, _)| address), acquired);
    }
}
