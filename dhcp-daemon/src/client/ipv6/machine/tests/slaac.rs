//! An address in a router's prefix.

use super::*;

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

#[test]
fn a_prefix_is_missed_only_by_its_own_router_or_by_one_that_offers_another() {
    let (neighbour, renumbered) = ("fe80::2".parse().unwrap(), slaac("2001:db8:1::/64", 900, 600));
    for (router, options, is_stale) in
        [(ROUTER, &[][..], true), (neighbour, &renumbered, true), (neighbour, &[], false)]
    {
        let mut run = Run::autoconfigured(86_400, 14_400);
        run.wait(300);
        run.machine.on_advertisement(run.now, Advertisement::parse(&frame(router, 0, 30, options)).unwrap());
        run.wait(4);
        assert_eq!(matches!(run.outcomes[..], [(_, Action::Stale(_))]), is_stale, "{router} {options:?}");
    }
}

#[test]
fn a_stale_address_is_deprecated_at_once_and_its_routers_are_left_in_peace() {
    let mut run = Run::autoconfigured(86_400, 14_400);
    run.wait(300);
    run.advertise(0, 30, &slaac("2001:db8::/64", 86_400, 0));
    assert!(matches!(run.outcomes[..], [(at, Action::Stale(lease))] if lease.rebind_at == at));
    assert!(!run.machine.expects_reply() && run.machine.deadline() >= seconds(525));
}

#[test]
fn routers_are_asked_after_half_of_the_preferred_lifetime_less_up_to_a_quarter_and_every_5_minutes() {
    for (preferred, expected) in [(2, 4..=4), (160, 60..=80), (14_400, 225..=300)] {
        let mut run = Run::autoconfigured(86_400, preferred);
        for _ in 0..8 {
            let before = run.now;
            run.step();
            assert!(expected.contains(&(run.now - before).as_secs()), "{preferred}: {:?}", run.now - before);
            run.advertise(0, 30, &slaac("2001:db8::/64", 86_400, preferred));
        }
    }
}

#[test]
fn an_address_is_expiring_once_a_solicitation_past_its_preferred_lifetime_has_been_repeated() {
    let mut run = Run::autoconfigured(900, 600);
    run.wait(599);
    assert!(!run.machine.is_expiring());
    run.resume(700);
    assert!(!run.machine.is_expiring());
    for _ in 0..2 {
        run.step();
        assert!(run.machine.is_expiring());
    }
}

#[test]
fn an_advertisement_after_the_valid_lifetime_extends_nothing() {
    let mut run = Run::autoconfigured(900, 600);
    run.wait(899);
    run.now = seconds(900);
    run.advertise(0, 30, &slaac("2001:db8::/64", 900, 600));
    assert_eq!(run.outcomes, [(seconds(900), Action::Lost(LossReason::Expired))]);
}

#[test]
fn an_advertisement_during_the_probe_of_a_taken_address_does_not_start_dhcpv6() {
    let mut run = Run { taken: Some(ADDRESS), ..Run::new() };
    let heard = Advertisement::parse(&frame(ROUTER, 0, 30, &slaac("2001:db8::/64", 900, 600))).unwrap();
    run.machine.on_advertisement(run.now, heard.clone());
    let verify = run.machine.on_time(run.now);
    run.machine.on_advertisement(run.now, heard);
    run.perform(verify);
    run.wait(1);
    assert_eq!(run.last_name(), "router-solicitation");
}
