//! A lease's routes: in the pod, and on the way to a server behind a relay.

use braid_testkit::{Daemon, Sandbox, go_plugins_dir, tool, wait_until};
use serde_json::{Value, json};

use crate::lan::{Lan, address, routes};
use crate::server::{LONG_LEASE, OFTEN_RENEWED, Server};

/// A namespace for a server at 198.51.100.2, and dnsmasq as its relay at 192.0.2.1, which is also the router.
fn relay(lan: &Lan) -> (Sandbox, Daemon) {
    let remote = lan.host.sandbox("remote");
    lan.far.sh("ip link add up0 up type veth peer name lan0 netns remote
        ip address add 198.51.100.1/24 dev up0
        echo 1 >/proc/sys/net/ipv4/ip_forward");
    remote.sh("ip address add 198.51.100.2/24 dev lan0; ip link set lan0 up; ip route add default via 198.51.100.1");
    let mut relay = lan.far.command(tool("dnsmasq"));
    relay.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--dhcp-relay=192.0.2.1,198.51.100.2"]);
    let relay = Daemon::start(relay);
    relay.wait_for_log("DHCP relay");
    (remote, relay)
}

fn renews_and_releases_without_the_relay(server_flags: &[&str], ipam: Value) {
    let lan = Lan::new();
    let (remote, mut relay) = relay(&lan);
    let (server, daemon) = (Server::dnsmasq(&remote, OFTEN_RENEWED, server_flags), lan.daemon(&[]));
    let (_pod, call) = lan.pod("web", ipam);
    let leased = address(&call.add());

    relay.kill();
    // The second renewal goes by what the first one's answer said, and that did not pass the relay.
    let extensions = || daemon.log().matches("the lease is extended").count();
    let before = extensions();
    wait_until("two renewals", || extensions() >= before + 2);
    call.del();
    server.wait_for_release(&leased);
}

#[test]
fn renewal_and_release_reach_a_remote_server_through_the_router() {
    renews_and_releases_without_the_relay(&[], json!({"suppress": ["gateway"]}));
}

#[test]
fn renewal_and_release_reach_a_remote_server_by_a_classless_route() {
    let flags = ["--dhcp-option=121,0.0.0.0/0,192.0.2.7,198.51.100.0/24,192.0.2.1"];
    let without_routers = json!([{"option": "subnet-mask", "skipDefault": true}, {"option": "121"}]);
    renews_and_releases_without_the_relay(&flags, json!({"request": without_routers}));
}

#[test]
fn renewal_and_release_reach_a_remote_server_through_the_relay_if_there_is_no_route() {
    renews_and_releases_without_the_relay(&[], json!({"request": [{"option": "subnet-mask", "skipDefault": true}]}));
}

#[test]
fn the_route_to_a_router_comes_before_the_routes_through_it() {
    let lan = Lan::new();
    let flags = ["--dhcp-option=121,10.0.0.0/8,203.0.113.1,203.0.113.0/24,0.0.0.0"];
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &flags);
    let ipam = json!({"request": [{"option": "121"}]});
    let expected = json!([
        {"dst": "203.0.113.0/24", "gw": "0.0.0.0", "scope": 253},
        {"dst": "10.0.0.0/8", "gw": "203.0.113.1"},
    ]);
    let mut go_daemon = lan.go_daemon();
    let (_pod, call) = lan.wired_pod("early", ipam.clone());
    assert_eq!(call.add()["routes"], expected);
    go_daemon.kill();

    let _daemon = lan.daemon(&[]);
    let (pod, call) = lan.pod("web", ipam.clone());
    assert_eq!(call.add()["routes"], expected);
    assert_eq!(routes(&pod)[0], "10.0.0.0/8 via 203.0.113.1");
    let by_go_plugin = lan.wired_pod("late", ipam).1.path(&[&go_plugins_dir()]).add();
    assert_eq!(by_go_plugin["routes"][0]["dst"], "203.0.113.0/24");
}

#[test]
fn a_lease_of_a_single_address_gets_a_route_to_its_router() {
    let lan = Lan::new();
    let server = Server::dnsmasq(&lan.far, OFTEN_RENEWED, &["--dhcp-option=1,255.255.255.255"]);
    let _daemon = lan.daemon(&[]);
    let (pod, call) = lan.pod("web", json!({}));
    let result = call.add();
    let leased = address(&result);
    assert_eq!(pod.addresses("net1"), [format!("{leased}/32")]);
    let on_link = json!({"dst": "192.0.2.1/32", "gw": "0.0.0.0", "scope": 253});
    assert_eq!(result["routes"], json!([on_link, {"dst": "0.0.0.0/0", "gw": "192.0.2.1"}]));
    assert_eq!(routes(&pod), ["default via 192.0.2.1", "192.0.2.1 scope link"]);
    call.clone().with("prevResult", result).must("CHECK");
    server.wait_for_extension(&leased);
    call.del();
    server.wait_for_release(&leased);

    assert_eq!(lan.pod("quiet", json!({"suppress": ["gateway"]})).1.add().get("routes"), None);
}
