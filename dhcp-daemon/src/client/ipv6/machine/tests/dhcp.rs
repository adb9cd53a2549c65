//! A lease from a DHCPv6 server.

use super::*;

fn offer() -> Reply {
    Reply { kind: ReplyKind::Advertise, preference: 255, ..grant() }
}

impl Run {
    fn requesting() -> Self {
        let mut run = Self::soliciting();
        run.answer(offer());
        run
    }

    fn renewing() -> Self {
        let mut run = Self::leased();
        run.wait(500);
        run
    }

    /// Requesting the address that it holds, of a server that has no record of it.
    fn forgotten() -> Self {
        let mut run = Self::renewing();
        run.answer(refusal(Status::NO_BINDING));
        assert_eq!((run.last().kind, run.last().address), (Kind::Request, Some(ADDRESS)));
        run
    }

    /// Requires these pauses before the next messages, each cut by no more than a quarter.
    #[track_caller]
    fn assert_pauses(&mut self, expected: &[u64]) {
        for full in expected.iter().copied().map(seconds) {
            let before = self.now;
            self.step();
            assert!((full * 3 / 4..=full).contains(&(self.now - before)), "{:?}, not {full:?}", self.now - before);
        }
    }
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
    run.resume(2000);
    run.wait(10);
    assert_eq!(run.first("rebind"), seconds(2000));
    assert_eq!(run.outcomes, [(seconds(2010), Action::Lost(LossReason::Expired))]);
}

#[test]
fn after_the_first_wait_the_first_offer_is_taken() {
    let mut run = Run::soliciting();
    run.step();
    run.answer(Reply { preference: 0, ..offer() });
    assert_eq!(run.last().kind, Kind::Request);
}

#[test]
fn solicits_back_off_as_far_as_a_server_allows_and_renewals_by_the_time_that_is_left() {
    let mut run = Run::leased();
    run.wait(1000);
    (0..2).for_each(|_| run.step());
    run.assert_pauses(&[2, 4, 8, 16, 32, 62, 62]);
    run.answer(Reply { kind: ReplyKind::Advertise, solicit_max: Some(seconds(200)), ..refusal(Status::NO_ADDRESSES) });
    run.assert_pauses(&[62, 200, 200]);

    Run::renewing().assert_pauses(&[10, 20, 40]);
    let mut run = Run::requesting();
    run.answer(reply(ReplyKind::Reply, &[(ADDRESS, 24)]));
    run.wait(12);
    run.assert_pauses(&[3]);
}

#[test]
fn t1_and_t2_are_the_servers_if_they_are_in_order_and_otherwise_shares_of_the_preferred_lifetime() {
    for (named, preferred, expected) in [
        ([100, 200], 500, [100, 200]),
        ([0, 0], 500, [250, 400]),
        ([0, 0], 0, [500, 800]),
        ([100, 1000], 500, [100, 400]),
        ([0, 200], 500, [200, 200]),
        ([0, 0], 1, [1, 1]),
    ] {
        let ([renew, rebind], mut run) = (named.map(seconds), Run::requesting());
        let addresses = vec![LeasedAddress { address: ADDRESS, preferred: seconds(preferred), valid: seconds(1000) }];
        run.answer(Reply { renew, rebind, addresses, ..grant() });
        let lease = run.machine.lease().unwrap();
        assert_eq!([lease.renew_at, lease.rebind_at], expected.map(seconds), "{named:?} {preferred}");
    }
}

#[test]
fn a_renewal_takes_only_its_own_servers_reply_to_it_and_only_in_time() {
    let mut run = Run::renewing();
    let answer = Reply { xid: run.last().xid, ..grant() };
    for (now, wrong) in [
        (500, Reply { server: server(2), ..answer.clone() }),
        (500, Reply { xid: answer.xid ^ 1, ..answer.clone() }),
        (500, Reply { kind: ReplyKind::Advertise, ..answer.clone() }),
        (1000, answer.clone()),
    ] {
        assert_eq!(run.machine.on_reply(seconds(now), &wrong), [], "{now} {wrong:?}");
    }
    assert!(matches!(run.machine.on_reply(run.now, &answer)[..], [Action::Extended(_)]));
}

#[test]
fn a_lease_is_not_expiring_while_its_first_rebind_may_be_answered() {
    let mut run = Run::leased();
    run.wait(800);
    assert_eq!((run.last().kind, run.machine.is_expiring()), (Kind::Rebind, false));
}

#[test]
fn a_held_address_is_lost_only_to_a_reply_that_denies_it_and_a_replacement_is_released() {
    let replaced = reply(ReplyKind::Reply, &[(ADDRESS, 0), (OTHER, 1000)]);
    for (mut run, answer, is_lost, last_sent) in [
        (Run::renewing(), reply(ReplyKind::Reply, &[(ADDRESS, 0)]), true, (Kind::Renew, ADDRESS)),
        (Run::renewing(), replaced, true, (Kind::Release, OTHER)),
        (Run::renewing(), refusal(Status::NOT_ON_LINK), true, (Kind::Renew, ADDRESS)),
        (Run::renewing(), refusal(Status::NO_ADDRESSES), false, (Kind::Renew, ADDRESS)),
        (Run::forgotten(), refusal(Status::NO_ADDRESSES), true, (Kind::Request, ADDRESS)),
        (Run::forgotten(), reply(ReplyKind::Reply, &[(OTHER, 1000)]), true, (Kind::Release, OTHER)),
        (Run::forgotten(), refusal(Status::NO_BINDING), false, (Kind::Request, ADDRESS)),
    ] {
        run.answer(answer.clone());
        let lost = Vec::from_iter(is_lost.then_some((seconds(500), Action::Lost(LossReason::Refused))));
        assert_eq!((&run.outcomes, (run.last().kind, run.last().address.unwrap())), (&lost, last_sent), "{answer:?}");
    }
}

#[test]
fn a_request_that_comes_to_nothing_leads_to_a_solicit_or_with_a_lease_to_a_rebind() {
    for (mut run, expected) in [(Run::requesting(), Kind::Solicit), (Run::forgotten(), Kind::Rebind)] {
        run.wait(9);
        assert_eq!(run.last().kind, Kind::Request);
        run.wait(2);
        assert_eq!(run.last().kind, expected);
    }
    let mut run = Run::requesting();
    run.answer(refusal(1));
    run.wait(1);
    assert_eq!(run.last().kind, Kind::Solicit);
    assert!(run.failure().contains("refused with status 1"));
}

#[test]
fn an_address_in_use_is_declined_until_the_server_answers_and_at_most_twice() {
    for (is_answered, declines) in [(true, 1), (false, 2)] {
        let mut run = Run { taken: Some(ADDRESS), ..Run::requesting() };
        run.answer(grant());
        if is_answered {
            run.answer(reply(ReplyKind::Reply, &[]));
        }
        run.wait(2);
        assert_eq!(run.sent.iter().filter(|(_, sent)| sent.name() == "decline").count(), declines);
        assert_eq!(run.last().kind, Kind::Solicit);
    }
}

#[test]
fn only_success_ends_a_confirm_early() {
    for (answer, is_over) in [(reply(ReplyKind::Reply, &[]), true), (refusal(1), false)] {
        let mut run = Run::leased();
        run.machine.on_link_return(run.now);
        run.wait(0);
        run.answer(answer);
        assert_eq!((run.machine.deadline() == seconds(500), run.outcomes), (is_over, vec![]));
    }
}

#[test]
fn only_a_servers_lease_at_rest_is_renewed_early_and_silence_puts_it_to_rest_again() {
    for (mut run, now) in [(Run::leased(), 500), (Run::renewing(), 500), (Run::autoconfigured(900, 600), 0)] {
        assert_eq!(run.machine.extend_early(seconds(now)), []);
    }
    let mut run = Run::leased();
    let early = run.machine.extend_early(run.now);
    run.perform(early);
    run.wait(10);
    assert_eq!((run.last().kind, run.machine.deadline()), (Kind::Renew, seconds(500)));
}

#[test]
fn what_a_server_may_hold_is_released_and_nothing_else() {
    let released = Some((Kind::Release, Some(server(1).duid), Some(ADDRESS)));
    for (mut run, expected) in [
        (Run::soliciting(), None),
        (Run::requesting(), released),
        (Run::leased(), released),
        (Run::autoconfigured(900, 600), None),
    ] {
        let release = run.machine.release();
        assert_eq!(release.as_ref().and_then(Request::message).map(|it| (it.kind, it.server, it.address)), expected);
    }
}
