//! A model of a LAN stands in for the probes, so each case goes through planning, judging and diagnosis.

use std::net::IpAddr;

use braid_network_probe::{Interface, Measurement, Replies, Route, Target};
use ipnet::IpNet;

use super::*;
use crate::check::plan::{judge, plan};
use crate::check::report::CheckReport;
use crate::output::{Page, Report};

/// Hosts are numbered as the last byte of their addresses: nodes' pods from 1, and then these.
const GATEWAY: u8 = 254;
const NODE: u8 = 253;

/// What becomes of packets from one host to another.
#[derive(Clone, Copy)]
enum Wire {
    Fine,
    Cut,
    CutInIpv6,
    OnlyArp,
    Mtu(u32),
    Lossy,
    Stranger,
}

use Wire::{Cut, CutInIpv6, Fine, Lossy, Mtu, OnlyArp, Stranger};

fn host(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    }
}

fn addresses(host: u8) -> [IpNet; 2] {
    [format!("10.0.0.{host}/24"), format!("fd00::{host:x}/64")].map(|text| text.parse().unwrap())
}

fn probes(count: u8) -> Vec<Probe> {
    let probe = |host| {
        let routes = addresses(host).map(|net| Route { destination: net.trunc(), gateway: None }).into();
        let (mac, addresses) = (format!("mac{host}"), addresses(host).into());
        let interface = Interface { mac, mtu: 1500, carrier: true, addresses, routes, ..Interface::default() };
        Probe { node: format!("n{host}"), interface: Some(interface), ..Probe::default() }
    };
    (1..=count).map(probe).collect()
}

fn macvlan(has_gateway: bool) -> Network {
    let gateways = addresses(GATEWAY).iter().map(IpNet::addr).filter(|_| has_gateway).collect();
    Network { has_ipam: true, gateways, node_path: NodePath::Isolated, ..Network::default() }
}

fn measure(target: Target, mtu: u32, wire: Wire) -> Measurement {
    let mac = Some(format!("mac{}", host(target.destination)));
    let replies = |lost, size: u32| Some(Replies { round_trip_microseconds: 1, lost, largest_packet: size.min(mtu) });
    let (neighbour, replies) = match wire {
        Cut => (None, None),
        CutInIpv6 if target.destination.is_ipv6() => (None, None),
        Fine | CutInIpv6 => (mac, replies(0, mtu)),
        OnlyArp => (mac, None),
        Mtu(size) => (mac, replies(0, size)),
        Lossy => (mac, replies(4, 700)),
        Stranger => (Some("other".to_owned()), replies(0, mtu)),
    };
    Measurement { target, neighbour, replies }
}

fn run(network: &Network, mut probes: Vec<Probe>, wire: impl Fn(u8, u8) -> Wire) -> (Vec<Test>, Vec<Finding>) {
    let mut tests = plan(network, &probes, &[]);
    for probe in &mut probes {
        let targets = tests.iter().filter(|test| test.from == probe.node).filter_map(Test::target);
        let mtu = probe.mtu().unwrap_or_default();
        let measure = |target: Target| measure(target, mtu, wire(host(target.source), host(target.destination)));
        probe.measurements = Some(targets.map(measure).collect());
    }
    judge(&mut tests, &probes);
    let findings = diagnose(network, &probes, &tests);
    (tests, findings)
}

fn causes(network: &Network, probes: Vec<Probe>, wire: impl Fn(u8, u8) -> Wire) -> String {
    let brief = |finding: &Finding| format!("{} {}", <&str>::from(finding.cause), finding.nodes.join(","));
    listed(run(network, probes, wire).1.iter().map(brief), "; ")
}

fn when(applies: bool, wire: Wire) -> Wire {
    if applies { wire } else { Fine }
}

#[test]
fn each_fault_of_the_lan_gives_its_cause_and_its_nodes() {
    type Lan = fn(u8, u8) -> Wire;
    let cases: [(u8, bool, Lan, &str); 29] = [
        (3, true, |_, _| Fine, ""),
        (3, true, |_, to| when(to == GATEWAY, OnlyArp), ""),
        (3, true, |_, to| when(to == GATEWAY, Lossy), ""),
        (1, true, |_, _| Fine, ""),
        (1, false, |_, _| Fine, "nothing-tested "),
        (2, true, |from, to| when(from == 2 || to == 2, Cut), "port-lacks-network n2"),
        (3, false, |from, to| when(from == 2 || to == 2, Cut), "port-lacks-network n2"),
        (3, true, |from, to| when(from != 1 || to != GATEWAY, Cut), "port-lacks-network n2,n3"),
        (60, false, |from, to| when(from == 41 || to == 41, Cut), "port-lacks-network n41"),
        // Its frames get out and nothing comes back, so the others know its MAC address.
        (3, true, |from, to| if from == 2 { Cut } else { when(to == 2, OnlyArp) }, "port-lacks-network n2"),
        (2, false, |_, _| Cut, "no-path n1,n2"),
        (3, true, |_, _| Cut, "no-path n1,n2,n3"),
        (1, true, |_, _| Cut, "no-path n1"),
        (3, true, |_, to| when(to != GATEWAY, Cut), "port-isolation n1,n2,n3"),
        (4, false, |from, to| when((from > 2) != (to > 2), Cut), "partition n1,n2,n3,n4"),
        (4, true, |from, to| when((from > 2) != (to > 2), Cut), "partition n1,n2,n3,n4; gateway-path n1,n2"),
        (3, true, |from, to| when(from + u8::min(to, 9) == 3, Cut), "some-paths n1,n2"),
        (2, true, |_, to| when(to == GATEWAY, Cut), "dead-gateway n1,n2"),
        (
            3,
            true,
            |from, to| when(to == GATEWAY || from == 3 || to == 3, CutInIpv6),
            "one-family n1,n2,n3; dead-gateway n1,n2,n3",
        ),
        (2, true, |_, to| when(to != GATEWAY, OnlyArp), "filtered n1,n2"),
        (2, true, |_, to| when(to != GATEWAY, Lossy), "packet-loss n1,n2"),
        (2, true, |_, to| when(to == 2, Cut), "packet-loss n1,n2"),
        (3, true, |_, to| when(to == 2, Stranger), "duplicate-address n2; duplicate-address n2"),
        (2, true, |from, to| when(from == 2 || to == 2, Mtu(1400)), "port-mtu n2"),
        (3, false, |from, to| when(from == 2 || to == 2, Mtu(1400)), "port-mtu n2"),
        (2, false, |_, _| Mtu(1400), "path-mtu n1,n2"),
        (3, true, |_, _| Mtu(1400), "path-mtu n1,n2,n3"),
        (2, true, |_, to| when(to == GATEWAY, Mtu(1400)), "path-mtu n1,n2"),
        (
            4,
            true,
            |from, to| if from == 4 || to == 4 { Cut } else { when(from == 1 || to == 1, Mtu(1400)) },
            "port-lacks-network n4; port-mtu n1",
        ),
    ];
    let found = cases.map(|(count, has_gateway, lan, _)| causes(&macvlan(has_gateway), probes(count), lan));
    assert_eq!(found, cases.map(|(.., expected)| expected));
}

#[test]
fn each_fault_of_a_node_gives_its_cause_and_leaves_the_lan_unblamed() {
    fn interface(probe: &mut Probe) -> &mut Interface {
        probe.interface.as_mut().unwrap()
    }
    type Change = fn(&mut Probe);
    let cases: [(Change, &str); 8] = [
        (|probe| probe.fault = Some(Fault::NotAttached("no master".into())), "not-attached n3"),
        (|probe| probe.fault = Some(Fault::NoInterface), "not-attached n3"),
        (|probe| probe.fault = Some(Fault::NotRun("no image".into())), "probe-failed n3"),
        (|probe| interface(probe).carrier = false, "no-carrier n3"),
        (|probe| interface(probe).addresses.clear(), "no-address n3"),
        (|probe| interface(probe).duplicates.push("fd00::9".parse().unwrap()), "duplicate-address n3"),
        (|probe| interface(probe).addresses[0] = addresses(GATEWAY)[0], "duplicate-address n3"),
        (|probe| interface(probe).routes.clear(), "routing n1,n2,n3; routing n3"),
    ];
    for (change, expected) in cases {
        let mut probes = probes(3);
        change(&mut probes[2]);
        assert_eq!(causes(&macvlan(true), probes, |_, _| Fine), expected);
    }
    let mut unlike = probes(3);
    interface(&mut unlike[2]).mtu = 1400;
    assert_eq!(causes(&macvlan(true), unlike, |_, to| when(to == 3, Mtu(1404))), "mtu-mismatch n3");
}

#[test]
fn the_node_is_tested_only_where_it_has_a_path_to_its_pods() {
    let outcomes = |node_path, has_neighbour: bool, wire| {
        let mut probes = probes(1);
        let neighbours = addresses(NODE).iter().map(IpNet::addr).filter(|_| has_neighbour).collect();
        probes[0].interface.as_mut().unwrap().permanent_neighbours = neighbours;
        let (tests, findings) = run(&Network { node_path, ..macvlan(true) }, probes, |_, to| when(to == NODE, wire));
        let test = tests.into_iter().find(|test| test.kind == Kind::Node).unwrap();
        (test.outcome, test.address.map(host), findings.first().map(|finding| finding.cause))
    };
    assert_eq!(outcomes(NodePath::Isolated, false, Cut), (Outcome::NotApplicable, None, None));
    assert_eq!(outcomes(NodePath::Ordinary, false, Cut), (Outcome::NotApplicable, None, None));
    assert_eq!(outcomes(NodePath::Gateway, false, Cut), (Outcome::Passed, Some(GATEWAY), None));
    assert_eq!(outcomes(NodePath::NodeAccess, true, Fine), (Outcome::Passed, Some(NODE), None));
    assert_eq!(outcomes(NodePath::NodeAccess, true, Cut), (Outcome::Unreachable, Some(NODE), Some(Cause::NodeAccess)));
    assert_eq!(outcomes(NodePath::NodeAccess, false, Fine), (Outcome::NoRoute, None, Some(Cause::NodeAccess)));
}

#[test]
fn there_is_a_finding_exactly_when_a_test_has_failed() {
    let wires = [Fine, Fine, Fine, Fine, Cut, Cut, CutInIpv6, OnlyArp, Mtu(1400), Lossy, Stranger];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let choices = random.usize(4..=wires.len());
        let lan: [[Wire; 5]; 5] = std::array::from_fn(|_| std::array::from_fn(|_| wires[random.usize(..choices)]));
        let wire = |from: u8, to: u8| lan[usize::from(from)][usize::from(to % GATEWAY)];
        let (tests, findings) = run(&macvlan(random.bool()), probes(random.u8(2..=4)), wire);
        let has_failed = tests.iter().any(|test| test.outcome > Outcome::NotRun);
        assert_eq!(!findings.is_empty(), has_failed, "{tests:#?} {findings:#?}");
    }
}

#[test]
fn the_matrix_of_many_nodes_numbers_its_columns_and_then_counts_them() {
    let row_of_second = |count| {
        let (network, mut probes) = (macvlan(true), probes(count));
        probes.iter_mut().for_each(|probe| probe.node.push_str(".rack.example.test"));
        let (tests, findings) = run(&network, probes.clone(), |from, to| when(from == 1 || to == 1, Cut));
        let mut page = Page::default();
        CheckReport::new(String::new(), &network, &probes, tests, findings).write(&mut page);
        let text = page.without_colour();
        listed(text.lines().find(|line| line.contains("10.0.0.2 ")).unwrap().split_whitespace(), " ")
    };
    assert_eq!(row_of_second(3), "2 n2.rack.example.test 10.0.0.2 1500 FAILED - ok ok n/a");
    assert_eq!(row_of_second(41), "n2.rack.example.test 10.0.0.2 1500 15/16 ok ok n/a");
}
