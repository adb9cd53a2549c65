//! The library against the real kernel, in namespaces that end with each test.
#![cfg(test)]

use braid_netlink::{Error, Link, LinkKind, MAIN_TABLE, Namespace, Netlink, NewLink, Route, Setting};
use nix::errno::Errno;

fn namespace_with_veth() -> (Namespace, Netlink, Link) {
    let namespace = Namespace::create().unwrap();
    let netlink = namespace.netlink().unwrap();
    netlink
        .add_veth(&NewLink { name: "a", ..Default::default() }, &NewLink { name: "b", ..Default::default() })
        .unwrap();
    netlink.set_up(&netlink.link("b").unwrap()).unwrap();
    let link = netlink.link("a").unwrap();
    netlink.set_up(&link).unwrap();
    (namespace, netlink, link)
}

#[test]
fn settings_are_read_back_and_deleting_can_be_repeated() {
    let (_namespace, netlink, link) = namespace_with_veth();
    let mac = "02:00:00:00:00:07".parse().unwrap();
    netlink.set(&link, &[Setting::Mtu(1400), Setting::Mac(&mac), Setting::Alias("was eth9")]).unwrap();
    let read = netlink.link("a").unwrap();
    assert_eq!((read.mtu, read.mac, read.alias.as_str(), read.kind), (1400, mac, "was eth9", LinkKind::Veth));
    netlink.delete_link(&link).unwrap();
    netlink.delete_link(&link).unwrap();
    assert!(matches!(netlink.link("a"), Err(Error::NoSuchLink(_))));
    assert_eq!(netlink.links().unwrap().len(), 1);
}

#[test]
fn names_that_no_link_can_have_find_nothing() {
    let (_namespace, netlink, _) = namespace_with_veth();
    for name in ["", "a\0b", "longer-than-fifteen-bytes", &"x".repeat(70_000)] {
        assert_eq!(netlink.find_link(name).unwrap(), None);
    }
}

#[test]
fn two_default_routes_of_a_family_are_listed_and_deleted_one_by_one() {
    let (_namespace, netlink, link) = namespace_with_veth();
    for (address, gateways) in [("10.0.0.9/24", ["10.0.0.1", "10.0.0.2"]), ("fd00::9/64", ["fd00::1", "fd00::2"])] {
        netlink.add_address(&link, address.parse().unwrap()).unwrap();
        let routes = gateways.map(|gateway| Route::default_via(gateway.parse().unwrap(), link.index));
        routes.iter().for_each(|route| netlink.add_route(route).unwrap());
        let defaults = || netlink.routes(MAIN_TABLE).unwrap().into_iter().filter(Route::is_default).collect::<Vec<_>>();
        assert_eq!(defaults().len(), 2);
        netlink.delete_route(&routes[0]).unwrap();
        assert_eq!(defaults().iter().map(|route| route.gateway).collect::<Vec<_>>(), [routes[1].gateway]);
        netlink.delete_route(&defaults()[0]).unwrap();
        netlink.delete_route(&routes[1]).unwrap();
        assert_eq!(defaults(), []);
    }
    assert_eq!(netlink.routes(77).unwrap(), []);
}

#[test]
fn an_error_gives_the_kernels_reason_and_names_the_object() {
    let (_namespace, netlink, link) = namespace_with_veth();
    let address = "10.0.0.9/24".parse().unwrap();
    netlink.add_address(&link, address).unwrap();
    assert_eq!(netlink.add_address(&link, address).unwrap_err().errno(), Some(Errno::EEXIST));
    let error = netlink.add_route(&Route::default_via("192.0.2.1".parse().unwrap(), link.index)).unwrap_err();
    assert_eq!(error.to_string(), "Nexthop has invalid gateway while adding route 0.0.0.0/0 via 192.0.2.1");
}

#[test]
fn a_dump_of_many_datagrams_is_complete() {
    let (_namespace, netlink, link) = namespace_with_veth();
    for n in 0..1000 {
        netlink.add_address(&link, format!("10.1.{}.{}/32", n / 256, n % 256).parse().unwrap()).unwrap();
    }
    assert_eq!(netlink.addresses(&link).unwrap().iter().filter(|address| address.global).count(), 1000);
}

#[test]
fn work_runs_inside_the_namespace_and_the_caller_stays_outside() {
    let (namespace, _netlink, _) = namespace_with_veth();
    let here = || std::fs::read_link("/proc/thread-self/ns/net").unwrap();
    let before = here();
    assert_ne!(namespace.run(here).unwrap(), before);
    assert_eq!(here(), before);
}

#[test]
fn an_empty_absent_or_unmounted_path_is_a_namespace_that_is_gone() {
    for path in ["", "/proc/self/no-such-entry", env!("CARGO_MANIFEST_PATH")] {
        assert!(Namespace::find(path).unwrap().is_none(), "{path}");
    }
}
