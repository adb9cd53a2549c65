//! The machine on a clock that only the test moves.

mod dhcp;
mod slaac;

use proptest::prelude::*;

use super::*;
use crate::client::ipv6::advertisement::tests::{AUTONOMOUS, ON_LINK, ROUTER, frame, prefix};
use crate::client::ipv6::reply::tests::{ADDRESS, DUID, sample};
use crate::client::ipv6::reply::{LeasedAddress, Status};
use crate::client::{Checksum, ClientProfile, Request as _, Sender};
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

    /// Hands the lease to a new machine at `now`.
    fn resume(&mut self, now: u64) {
        let settings = Advertisement::parse(&frame(ROUTER, 0, 30, &[])).unwrap().ip_settings(ADDRESS, &[], &[]);
        let settings = IpSettings { autoconfigured: self.machine.autoconfigured, ..settings };
        self.now = seconds(now);
        self.machine = StateMachine::resume(TIMING, 1, self.now, &settings, self.machine.claim.unwrap().1).unwrap();
        self.wait(0);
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

    fn last_name(&self) -> &'static str {
        self.sent.last().unwrap().1.name()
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
fn a_router_that_answers_in_the_last_moment_is_blamed_only_for_what_it_lacks() {
    for (flags, options, expected) in [
        (0, Vec::new(), "advertises neither"),
        (0, slaac("2001:db8::/64", 900, 600), "answered too late"),
        (MANAGED, Vec::new(), "answered too late"),
    ] {
        let mut run = Run::new();
        run.wait(207);
        run.now += Duration::from_millis(900);
        run.advertise(flags, 0, &options);
        let failure = run.failure();
        assert!(failure.contains(expected), "{failure}");
    }
}

#[test]
fn a_lost_address_is_asked_for_by_its_own_protocol_for_ever_also_after_a_restart() {
    for (mut run, expected) in [(Run::leased(), "solicit"), (Run::autoconfigured(900, 600), "router-solicitation")] {
        run.wait(1000);
        run.resume(1000);
        run.wait(1000);
        assert_eq!((run.last_name(), run.outcomes.len()), (expected, 1));
        assert!(run.sent.last().unwrap().0 > seconds(1900));
    }
}

#[test]
fn a_link_that_returns_has_the_routers_asked_or_the_last_message_repeated() {
    for (mut run, expected) in [(Run::autoconfigured(900, 600), "router-solicitation"), (Run::soliciting(), "solicit")]
    {
        run.wait(20);
        run.machine.on_link_return(run.now);
        run.wait(0);
        assert_eq!((run.last_name(), run.sent.last().unwrap().0), (expected, seconds(20)));
    }
}

#[test]
fn frames_count_under_their_kind_and_a_slaac_address_ends_as_the_link_local_one() {
    let (mac, link_local) = ([2; 6], "fe80::a".parse().ok());
    let profile = &ClientProfile { client_id: DUID.into(), options: [].into(), outlives_sandbox: false };
    let client = Client { profile, sender: Sender { mac, address: None, link_local, broadcast: false } };
    let from_server = |kind: u8| {
        let (mut bytes, builder) = (Vec::new(), etherparse::PacketBuilder::ethernet2(mac, mac));
        let builder = builder.ipv6(ROUTER.octets(), ADDRESS.octets(), 1).udp(547, 546);
        builder.write_to_vec(&mut bytes, &[&[kind], &sample()[1..]].concat()).unwrap();
        bytes
    };
    let mut run = Run::new();
    run.machine.identifier = None;
    for (bytes, expected) in [
        (from_server(1), None),
        (from_server(2), Some("advertise")),
        (from_server(7), Some("reply")),
        (frame(ROUTER, 0, 30, &slaac("2001:db8::/64", 900, 600)), Some("router-advertisement")),
    ] {
        let heard = run.machine.on_frame(run.now, Frame { bytes: &bytes, checksum: Checksum::Unverified }, client);
        assert_eq!(heard.map(|(name, _)| name), expected);
    }
    run.wait(0);
    assert_eq!(run.machine.address(), Some(OTHER));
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
