//! The machine on a clock that only the test moves.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::client::{Checksum, ClientProfile, Sender};
use crate::seeded;

const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 9);
const OTHER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const OTHER_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const SUBNET: Ipv4Net = Ipv4Net::new_assert(ADDRESS, 24);
const TIMING: Timing =
    Timing { reply_timeout: seconds(10), longest_pause: seconds(62), acquisition_timeout: seconds(208) };

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn reply(kind: ReplyKind, address: Ipv4Addr, server: Ipv4Addr) -> Reply {
    let options = [(1, [255, 255, 255, 0]), (51, 800_u32.to_be_bytes()), (54, server.octets())];
    let options = BTreeMap::from(options.map(|(code, value)| (code, value.to_vec())));
    Reply { kind, xid: 0, address, relay: Ipv4Addr::UNSPECIFIED, options }
}

fn lease(start: u64) -> Lease {
    let [renew_at, rebind_at, expires_at] = [400, 700, 800].map(|offset| seconds(start + offset));
    Lease { server: server_at(SERVER, SERVER), renew_at, rebind_at, expires_at }
}

fn server_at(address: Ipv4Addr, via: Ipv4Addr) -> Server {
    Server::Dhcpv4 { address, via }
}

fn resume(seed: u64, now: Duration, address: Ipv4Net, state: LeaseState) -> StateMachine {
    let settings = reply(ReplyKind::Ack, address.addr(), SERVER).ip_settings().unwrap();
    StateMachine::resume(TIMING, seed, now, &settings, state).unwrap()
}

struct Run {
    machine: StateMachine,
    now: Duration,
    log: Vec<(Duration, Action)>,
    /// Whether another interface has whatever address is granted.
    in_use: bool,
}

impl Run {
    fn acquiring(seed: u64) -> Self {
        let mut run = Self {
            machine: StateMachine::acquire(TIMING, seed, seconds(0)),
            now: seconds(0),
            log: Vec::new(),
            in_use: false,
        };
        run.until(seconds(0));
        run
    }

    fn resumed(now: u64, state: LeaseState) -> Self {
        let now = seconds(now);
        let mut run = Self { machine: resume(1, now, SUBNET, state), now, log: Vec::new(), in_use: false };
        run.until(now);
        run
    }

    fn until(&mut self, end: Duration) {
        while self.machine.deadline() <= end {
            self.now = self.now.max(self.machine.deadline());
            self.log.extend(self.machine.on_time(self.now).into_iter().map(|action| (self.now, action)));
            assert!(self.machine.deadline() > self.now, "the machine would spin: {:?}", self.machine);
        }
        self.now = end;
    }

    fn wait(&mut self, count: u64) {
        self.until(self.now + seconds(count));
    }

    fn sent(&self) -> impl DoubleEndedIterator<Item = (Duration, Request)> {
        self.log
            .iter()
            .filter_map(|(at, action)| if let Action::Send(sent) = action { Some((*at, *sent)) } else { None })
    }

    fn last_sent(&self) -> Request {
        self.sent().next_back().unwrap().1
    }

    fn first(&self, name: &str) -> Duration {
        self.sent().find(|(_, request)| request.kind.name() == name).unwrap().0
    }

    fn answer_with(&mut self, reply: Reply) -> Vec<Action> {
        let mut actions = self.machine.on_reply(self.now, &Reply { xid: self.last_sent().xid, ..reply });
        if let [Action::Verify(ack)] = &actions[..] {
            let ack = ack.clone();
            actions =
                if self.in_use { self.machine.decline(self.now, &ack, None) } else { vec![self.machine.accept(ack)] };
        }
        self.log.extend(actions.iter().map(|action| (self.now, action.clone())));
        actions
    }

    fn answer(&mut self, kind: ReplyKind, address: Ipv4Addr) -> Vec<Action> {
        self.answer_with(reply(kind, address, SERVER))
    }

    fn outcomes(&self) -> Vec<(Duration, Action)> {
        self.log.iter().filter(|(_, action)| !matches!(action, Action::Send(_))).cloned().collect()
    }
}

#[test]
fn an_offer_is_requested_under_its_discovers_xid_and_secs_and_the_lease_counts_from_the_request() {
    let mut run = Run::acquiring(1);
    run.wait(5);
    let discover = run.last_sent();
    run.answer(ReplyKind::Offer, ADDRESS);
    let select = Request { kind: Kind::Select { address: ADDRESS, server: SERVER }, ..discover };
    assert_eq!(run.last_sent(), select);
    run.wait(2);
    assert_eq!(run.last_sent(), select);
    let actions = run.answer(ReplyKind::Ack, ADDRESS);
    assert!(
        matches!(&actions[..], [Action::Acquired(ip_settings, got)] if ip_settings.address == IpNet::V4(SUBNET) && *got == lease(5))
    );
}

#[test]
fn silence_backs_off_and_fails_exactly_at_the_limit() {
    let mut run = Run::acquiring(1);
    run.wait(1000);
    let times: Vec<_> = run.sent().map(|(at, _)| at).collect();
    for (pair, full) in times.windows(2).zip([1, 2, 4, 8, 16, 32, 62, 62, 62].map(seconds)) {
        assert!((full * 3 / 4..=full).contains(&(pair[1] - pair[0])), "{times:?}");
    }
    assert_eq!(run.outcomes(), [(seconds(208), Action::Failed(Failure::NoOffer { discovers: times.len() as u32 }))]);
}

#[test]
fn a_refused_request_starts_over_at_once_and_is_named_if_nothing_better_comes() {
    let mut run = Run::acquiring(1);
    run.answer(ReplyKind::Offer, ADDRESS);
    let mut nak = reply(ReplyKind::Nak, Ipv4Addr::UNSPECIFIED, SERVER);
    nak.options.insert(56, b"in\n use".to_vec());
    run.answer_with(nak);
    run.until(Duration::from_millis(10));
    assert_eq!(run.last_sent().kind, Kind::Discover { wanted: None });
    run.wait(300);
    let failure = Failure::Refused { server: SERVER, address: ADDRESS, explanation: "in use".into() };
    assert_eq!(run.outcomes(), [(seconds(208), Action::Failed(failure))]);
}

#[test]
fn an_ack_without_a_mask_fails_and_gives_the_address_back() {
    let mut run = Run::acquiring(1);
    run.answer(ReplyKind::Offer, ADDRESS);
    let mut ack = reply(ReplyKind::Ack, ADDRESS, SERVER);
    ack.options.remove(&1);
    let actions = run.answer_with(ack);
    assert_eq!(run.last_sent().kind, Kind::Release { address: ADDRESS, server: SERVER, via: None });
    assert_eq!(actions[1], Action::Failed(Failure::NoMask { server: SERVER, address: ADDRESS }));
}

#[test]
fn an_unanswered_lease_renews_at_t1_rebinds_at_t2_and_ends_on_time() {
    let mut run = Run::resumed(5, LeaseState::Held(lease(0)));
    run.wait(900);
    assert_eq!([run.first("renew"), run.first("rebind")], [seconds(400), seconds(700)]);
    assert_eq!(run.outcomes(), [(seconds(800), Action::Lost(LossReason::Expired))]);
    assert_eq!(run.last_sent().kind, Kind::Discover { wanted: Some(ADDRESS) });
    assert_eq!(run.machine.release(), None);
}

#[test]
fn a_lease_is_expiring_only_once_a_request_to_every_server_has_gone_unanswered() {
    for (state, safe_for) in [(LeaseState::Held(lease(0)), 700), (LeaseState::Adopted, 10)] {
        let mut run = Run::resumed(0, state);
        run.wait(safe_for);
        assert!(!run.machine.is_expiring(), "{state:?}");
        run.wait(2);
        assert!(run.machine.is_expiring(), "{state:?}");
        run.answer(ReplyKind::Offer, ADDRESS);
        run.answer(ReplyKind::Ack, ADDRESS);
        assert!(!run.machine.is_expiring(), "{state:?}");
    }
}

#[test]
fn rebinding_moves_the_lease_to_the_server_that_answers() {
    let mut run = Run::resumed(700, LeaseState::Held(lease(0)));
    let moved = Lease { server: server_at(OTHER_SERVER, OTHER_SERVER), ..lease(700) };
    assert_eq!(run.answer_with(reply(ReplyKind::Ack, ADDRESS, OTHER_SERVER)), [Action::Extended(moved)]);
    let release = Kind::Release { address: ADDRESS, server: OTHER_SERVER, via: Some(OTHER_SERVER) };
    assert_eq!(run.machine.release().unwrap().kind, release);
}

#[test]
fn only_the_leases_own_server_can_refuse_a_renewal() {
    for (kind, address) in [(ReplyKind::Nak, Ipv4Addr::UNSPECIFIED), (ReplyKind::Ack, OTHER)] {
        let mut run = Run::resumed(400, LeaseState::Held(lease(0)));
        assert_eq!(run.answer_with(reply(kind, address, OTHER_SERVER)), []);
        assert_eq!(run.answer(kind, address), [Action::Lost(LossReason::Refused)]);
    }
}

#[test]
fn a_lost_lease_takes_its_own_address_back_and_no_other() {
    let mut run = Run::resumed(50, LeaseState::Lost);
    assert_eq!(run.answer(ReplyKind::Offer, OTHER), []);
    run.answer(ReplyKind::Offer, ADDRESS);
    assert_eq!(run.answer(ReplyKind::Ack, ADDRESS), [Action::Extended(lease(50))]);
}

#[test]
fn a_lease_that_ran_out_unwatched_gets_one_chance_to_be_confirmed() {
    let mut run = Run::resumed(900, LeaseState::Held(lease(0)));
    assert_eq!(run.last_sent().kind, Kind::Reboot { address: ADDRESS });
    assert_eq!(run.answer(ReplyKind::Ack, ADDRESS), [Action::Extended(lease(900))]);

    let mut run = Run::resumed(900, LeaseState::Held(lease(0)));
    run.wait(100);
    assert_eq!(run.outcomes(), [(seconds(910), Action::Lost(LossReason::Expired))]);
}

#[test]
fn an_adopted_address_outlasts_silence_but_not_an_offer_of_another() {
    let mut run = Run::resumed(0, LeaseState::Adopted);
    assert_eq!(run.last_sent().kind, Kind::Reboot { address: ADDRESS });
    run.wait(100_000);
    assert_eq!((run.outcomes(), run.last_sent().kind), (vec![], Kind::Discover { wanted: Some(ADDRESS) }));
    assert_eq!(run.answer(ReplyKind::Offer, OTHER), [Action::Lost(LossReason::Refused)]);
}

#[test]
fn an_ack_without_a_lease_time_has_the_offers_and_one_with_a_malformed_time_is_ignored() {
    let mut run = Run::acquiring(1);
    run.answer(ReplyKind::Offer, ADDRESS);
    let mut ack = reply(ReplyKind::Ack, ADDRESS, SERVER);
    for bad in [vec![0; 4], vec![0, 60], vec![]] {
        ack.options.insert(51, bad);
        assert_eq!(run.answer_with(ack.clone()), []);
    }
    assert_eq!(run.machine.last_failure, Some(Failure::BadLeaseTime { server: SERVER, address: ADDRESS }));
    ack.options.remove(&51);
    assert!(matches!(run.answer_with(ack)[..], [Action::Acquired(_, got)] if got == lease(0)));
}

#[test]
fn the_way_to_a_remote_server_outlasts_a_renewal_that_shows_none() {
    let server = Ipv4Addr::new(198, 51, 100, 2);
    let mut run = Run::resumed(400, LeaseState::Held(Lease { server: server_at(server, SERVER), ..lease(0) }));
    assert_eq!(
        run.answer_with(reply(ReplyKind::Ack, ADDRESS, server)),
        [Action::Extended(Lease { server: server_at(server, SERVER), ..lease(400) })]
    );
}

#[test]
fn an_address_in_use_is_declined_ever_more_slowly_and_named_at_the_limit() {
    let mut run = Run { in_use: true, ..Run::acquiring(1) };
    while run.outcomes().is_empty() {
        run.answer(ReplyKind::Offer, ADDRESS);
        run.answer(ReplyKind::Ack, ADDRESS);
        assert_eq!(run.last_sent().kind, Kind::Decline { address: ADDRESS, server: SERVER });
        run.until(run.machine.deadline());
    }
    assert!(run.sent().count() < 60);
    assert_eq!(run.outcomes(), [(seconds(208), Action::Failed(Failure::InUse { server: SERVER, address: ADDRESS }))]);
}

#[test]
fn an_early_rebind_can_extend_a_lease_and_cannot_end_it() {
    let rebind_early = || {
        let mut run = Run::resumed(100, LeaseState::Held(lease(0)));
        run.log.extend(run.machine.extend_early(run.now).into_iter().map(|action| (run.now, action)));
        assert_eq!(run.last_sent().kind, Kind::Rebind { address: ADDRESS });
        run
    };
    assert_eq!(rebind_early().answer(ReplyKind::Ack, ADDRESS), [Action::Extended(lease(100))]);
    let mut run = rebind_early();
    assert_eq!(run.answer(ReplyKind::Nak, Ipv4Addr::UNSPECIFIED), []);
    run.wait(300);
    assert_eq!((run.sent().count(), run.first("renew"), run.outcomes()), (2, seconds(400), vec![]));
}

#[test]
fn t1_and_t2_are_the_servers_if_they_are_in_order_and_otherwise_a_half_and_seven_eighths() {
    for (named, expected) in [
        ([100_u32, 200], [100, 200]),
        ([0, 0], [400, 700]),
        ([100, 800], [100, 700]),
        ([600, 600], [400, 600]),
        ([0, 300], [300, 300]),
    ] {
        let mut ack = reply(ReplyKind::Ack, ADDRESS, SERVER);
        ack.options.extend([58, 59].into_iter().zip(named.map(|time| time.to_be_bytes().to_vec())));
        let [renew_at, rebind_at] = expected.map(seconds);
        let actions = Run::resumed(0, LeaseState::Adopted).answer_with(ack);
        assert_eq!(actions, [Action::Extended(Lease { renew_at, rebind_at, ..lease(0) })], "{named:?}");
    }
}

#[test]
fn a_lease_for_which_no_server_has_named_a_time_lasts_an_hour() {
    let mut run = Run::acquiring(1);
    let [mut offer, mut ack] = [ReplyKind::Offer, ReplyKind::Ack].map(|kind| reply(kind, ADDRESS, SERVER));
    offer.options.insert(51, vec![0; 4]);
    ack.options.remove(&51);
    run.answer_with(offer);
    assert!(matches!(run.answer_with(ack)[..], [Action::Acquired(_, got)] if got.expires_at == seconds(3600)));
}

#[test]
fn only_the_chosen_server_can_answer_a_request_and_only_once() {
    let mut run = Run::acquiring(1);
    run.answer(ReplyKind::Offer, ADDRESS);
    for kind in [ReplyKind::Ack, ReplyKind::Nak] {
        assert_eq!(run.answer_with(reply(kind, ADDRESS, OTHER_SERVER)), []);
    }
    assert!(matches!(run.answer(ReplyKind::Ack, ADDRESS)[..], [Action::Acquired(..)]));
    assert_eq!([ReplyKind::Ack, ReplyKind::Nak].map(|kind| run.answer(kind, ADDRESS)), [[], []]);
}

#[test]
fn a_link_that_returns_hastens_an_unanswered_request_and_not_a_lease_at_rest() {
    for (now, expected) in [(100, 400), (400, 400), (700, 700)] {
        let mut run = Run::resumed(now, LeaseState::Held(lease(0)));
        run.machine.on_link_return(run.now);
        assert_eq!(run.machine.deadline(), seconds(expected));
    }
}

#[test]
fn an_adopted_address_is_not_expiring_while_its_first_discover_may_be_answered() {
    let mut run = Run::resumed(0, LeaseState::Adopted);
    run.until(Duration::from_millis(10_500));
    assert_eq!((run.last_sent().kind.name(), run.machine.is_expiring()), ("discover", false));
}

#[test]
fn a_lease_of_another_protocol_is_not_resumed() {
    let settings = reply(ReplyKind::Ack, ADDRESS, SERVER).ip_settings().unwrap();
    let state = LeaseState::Held(Lease { server: Server::Router(std::net::Ipv6Addr::LOCALHOST), ..lease(0) });
    assert!(StateMachine::resume(TIMING, 1, seconds(0), &settings, state).is_none());
}

#[test]
fn a_lease_has_run_out_at_the_very_moment_of_its_end() {
    let run = Run::resumed(800, LeaseState::Held(lease(0)));
    assert_eq!((run.last_sent().kind, run.outcomes()), (Kind::Reboot { address: ADDRESS }, vec![]));
}

#[test]
fn a_frame_counts_under_its_kind_and_is_acted_on_if_it_has_the_clients_mac() {
    use dhcproto::Encodable;
    use dhcproto::v4::{DhcpOption, Message, MessageType, Opcode};

    let (mac, nobody) = ([2, 0, 0, 0, 0, 1], Ipv4Addr::UNSPECIFIED);
    let profile = &ClientProfile { client_id: b"id".into(), options: BTreeMap::new(), outlives_sandbox: false };
    let client = Client { profile, sender: Sender { mac, address: None, link_local: None, broadcast: false } };
    for (kind, to, expected) in [
        (MessageType::Offer, mac, Some(("offer", 1))),
        (MessageType::Ack, mac, Some(("ack", 0))),
        (MessageType::Nak, mac, Some(("nak", 0))),
        (MessageType::Offer, [2; 6], None),
    ] {
        let mut run = Run::acquiring(1);
        let mut message = Message::new_with_id(run.last_sent().xid, nobody, ADDRESS, nobody, nobody, &to);
        message.set_opcode(Opcode::BootReply).opts_mut().insert(DhcpOption::MessageType(kind));
        message.opts_mut().insert(DhcpOption::ServerIdentifier(SERVER));
        let (mut bytes, builder) = (Vec::new(), etherparse::PacketBuilder::ethernet2(mac, mac));
        let builder = builder.ipv4(SERVER.octets(), ADDRESS.octets(), 64).udp(67, 68);
        builder.write_to_vec(&mut bytes, &message.to_vec().unwrap()).unwrap();
        let heard = run.machine.on_frame(run.now, Frame { bytes: &bytes, checksum: Checksum::Unverified }, client);
        assert_eq!(heard.map(|(name, actions)| (name, actions.len())), expected);
    }
}

#[derive(Debug, Clone)]
enum Event {
    Conflict(Reply),
    RebindEarly,
    Wait(u64),
    Reply(Reply),
    OtherXid(Reply),
    Restart,
}

fn replies() -> impl Strategy<Value = Reply> {
    let kind = prop::sample::select(vec![ReplyKind::Offer, ReplyKind::Ack, ReplyKind::Ack, ReplyKind::Nak]);
    let address = prop::sample::select(vec![ADDRESS, ADDRESS, OTHER]);
    let server = prop::sample::select(vec![SERVER, SERVER, OTHER_SERVER]);
    let timer = || prop_oneof![4 => 0..300_u32, 1 => Just(u32::MAX)];
    (kind, address, server, [timer(), timer(), timer()]).prop_map(|(kind, address, server, timers)| {
        let mut reply = reply(kind, address, server);
        reply.options.extend([51, 58, 59].into_iter().zip(timers.map(|time| time.to_be_bytes().to_vec())));
        reply
    })
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        3 => prop_oneof![0..3_u64, 0..150_u64].prop_map(Event::Wait),
        8 => replies().prop_map(Event::Reply),
        1 => replies().prop_map(Event::OtherXid),
        1 => replies().prop_map(Event::Conflict),
        1 => Just(Event::RebindEarly),
        1 => Just(Event::Restart),
    ];
    prop::collection::vec(event, 1..120)
}

fn play(seed: u64, events: Vec<Event>) -> Run {
    let mut run = Run::acquiring(seed);
    for event in events {
        match event {
            Event::Wait(count) => run.wait(count),
            Event::Reply(reply) => drop(run.answer_with(reply)),
            Event::Conflict(reply) => {
                run.in_use = true;
                run.answer_with(reply);
                run.in_use = false;
            }
            Event::RebindEarly => {
                run.log.extend(run.machine.extend_early(run.now).into_iter().map(|action| (run.now, action)))
            }
            Event::OtherXid(reply) => {
                assert_eq!(run.machine.on_reply(run.now, &Reply { xid: !run.last_sent().xid, ..reply }), []);
            }
            Event::Restart => match run.machine.claim {
                Some((_, LeaseState::Held(lease))) if lease.expires_at <= run.now => {}
                Some((address, state)) => run.machine = resume(seed, run.now, address, state),
                None => {}
            },
        }
        run.wait(0);
    }
    run
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn whatever_servers_do_one_address_is_used_and_only_while_it_is_leased(seed: u64, events in events()) {
        let run = play(seed, events);
        let (mut address, mut valid_until) = (None, None::<Duration>);
        for (at, action) in &run.log {
            prop_assert!(valid_until.is_none_or(|end| *at <= end), "{action:?} at {at:?} after {valid_until:?}");
            match action {
                Action::Acquired(ip_settings, lease) => {
                    prop_assert_eq!(address.replace(ip_settings.address.addr()), None);
                    valid_until = Some(lease.expires_at.max(*at));
                }
                Action::Extended(lease) => {
                    prop_assert!(lease.renew_at <= lease.rebind_at && lease.rebind_at < lease.expires_at);
                    valid_until = Some(lease.expires_at.max(*at));
                }
                Action::Lost(_) => prop_assert!(valid_until.take().is_some()),
                Action::Failed(_) => prop_assert!(address.is_none() && *at <= TIMING.acquisition_timeout),
                Action::Send(Request { kind: Kind::Renew { address: used, .. } | Kind::Rebind { address: used }, .. }) => {
                    prop_assert!(address == Some(IpAddr::V4(*used)) && valid_until.is_some_and(|end| *at < end));
                }
                Action::Send(Request { kind: Kind::Select { address: asked, .. }, .. }) => {
                    prop_assert!(address.is_none_or(|own| own == *asked));
                }
                Action::Send(_) | Action::Verify(_) | Action::Stale(_) => {}
            }
        }
        prop_assert!(valid_until.is_none_or(|end| run.now < end));
    }

    #[test]
    fn whatever_came_before_a_willing_server_ends_up_leasing_the_address(seed: u64, events in events()) {
        let mut run = play(seed, events);
        let Some((address, _)) = run.machine.claim else {
            run.wait(208);
            prop_assert!(matches!(&run.outcomes()[..], [(_, Action::Failed(_))]));
            return Ok(());
        };
        for _ in 0..2 * TIMING.longest_pause.as_secs() {
            run.wait(1);
            let server = if let Phase::Requesting { server, .. } = run.machine.phase { server } else { SERVER };
            run.answer_with(reply(ReplyKind::Offer, address.addr(), server));
            run.answer_with(reply(ReplyKind::Ack, address.addr(), server));
        }
        prop_assert_eq!(run.machine.phase, Phase::Bound);
    }
}
