//! The keys of `ipam`.

use braid_testkit::wait_for;
use serde_json::json;

use crate::lan::{Lan, address, routes};
use crate::server::{LONG_LEASE, Server, Software, with_each_server};

with_each_server!(a_pods_name_is_sent_as_its_host_name, a_pods_next_sandbox_inherits_its_address);

const CLASSLESS: &str = "--dhcp-option=121,198.51.100.0/24,0.0.0.0,10.16.0.0/12,192.0.2.5,0.0.0.0/0,192.0.2.6";

#[test]
fn routes_come_from_options_121_33_and_3_as_requested() {
    let lan = Lan::new();
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &[CLASSLESS, "--dhcp-option=33,172.16.0.0,192.0.2.4"]);
    let _daemon = lan.daemon(&[]);
    let (_, classful) = lan.pod("classful", json!({"request": [{"option": "33"}]}));
    let expected = json!([{"dst": "172.16.0.0/16", "gw": "192.0.2.4"}, {"dst": "0.0.0.0/0", "gw": "192.0.2.1"}]);
    assert_eq!(classful.add()["routes"], expected);

    let (pod, classless) =
        lan.pod("classless", json!({"request": [{"option": "33"}, {"option": "121"}], "priority": 9}));
    let result = classless.with("cniVersion", "1.1.0").add();
    assert_eq!(result["ips"][0]["gateway"], "192.0.2.1");
    let subnet = format!("192.0.2.0/24 proto kernel scope link src {}", address(&result));
    assert_eq!(
        routes(&pod),
        [
            "default via 192.0.2.6 metric 9",
            "10.16.0.0/12 via 192.0.2.5 metric 9",
            &subnet,
            "198.51.100.0/24 scope link metric 9"
        ]
    );
}

#[test]
fn suppressing_the_gateway_drops_default_routes_and_keeps_the_others() {
    let lan = Lan::new();
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &[CLASSLESS, "--dhcp-option-force=3,192.0.2.1"]);
    let _daemon = lan.daemon(&[]);
    for (name, request, kept) in
        [("unasked", json!({"skipDefault": true}), 0), ("classless", json!({"option": "121"}), 2)]
    {
        let (pod, call) = lan.pod(name, json!({"suppress": ["gateway"], "request": [request]}));
        let result = call.add();
        assert!(result["ips"][0].get("gateway").is_none(), "{result}");
        assert_eq!(result["routes"].as_array().map_or(0, Vec::len), kept, "{result}");
        assert_eq!(pod.sh("ip route show default"), "");
    }
}

#[test]
fn dns_settings_are_in_the_result_only_on_request() {
    let lan = Lan::new();
    let dns = ["6,192.0.2.53,192.0.2.54", "15,lan.test", "option:domain-search,a.lan.test,b.lan.test"];
    let flags = dns.map(|option| format!("--dhcp-option-force={option}"));
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &flags.each_ref().map(String::as_str));
    let _daemon = lan.daemon(&[]);
    assert_eq!(lan.pod("plain", json!({})).1.add().get("dns"), None);
    assert_eq!(
        lan.pod("asking", json!({"useDNS": true})).1.add()["dns"],
        json!({"nameservers": ["192.0.2.53", "192.0.2.54"], "domain": "lan.test", "search": ["a.lan.test", "b.lan.test"]})
    );
}

fn a_pods_name_is_sent_as_its_host_name(software: Software) {
    let lan = Lan::new();
    let (server, _daemon) = (Server::start(software, &lan.far, LONG_LEASE), lan.daemon(&[]));
    for (pod, send, name) in [("web.v2-0", true, "web-v2-0"), ("shy", false, "")] {
        let leased = address(&lan.pod(pod, json!({"sendHostname": send})).1.add());
        assert_eq!(server.lease(&leased).host_name, name);
    }
}

#[test]
fn a_provided_client_id_is_sent_verbatim_or_with_a_type_and_releases_its_lease() {
    let lan = Lan::new();
    let (server, _daemon) = (Server::start(Software::Kea, &lan.far, LONG_LEASE), lan.daemon(&[]));
    for (pod, kind, id) in [("bare", json!(null), "bare"), ("typed", json!(0), "\0typed")] {
        let provide = json!([{"option": "dhcp-client-identifier", "fromArg": "K8S_POD_NAME", "type": kind}]);
        let (_pod, call) = lan.pod(pod, json!({"provide": provide}));
        let leased = address(&call.add());
        assert_eq!(server.lease(&leased).client_id, id.as_bytes());
        call.del();
        server.wait_for_release(&leased);
    }
}

fn a_pods_next_sandbox_inherits_its_address(software: Software) {
    let lan = Lan::new();
    let (server, _daemon) = (Server::start(software, &lan.far, LONG_LEASE), lan.daemon(&[]));
    let sandbox = |name| lan.pod(name, json!({"clientID": "pod-uid"})).1.args("IgnoreUnknown=1;K8S_POD_UID=u1");
    let (first, second) = (sandbox("first"), sandbox("second"));
    let leased = address(&first.add());
    assert_eq!(server.lease(&leased).client_id, b"\0u1/lan/net1");

    let error = second.must_fail("ADD");
    assert!(error.msg.starts_with(&format!("{leased} is in use on net1 of sandbox first")), "{error:?}");
    first.del();
    assert_eq!(address(&second.add()), leased);
    assert_eq!(lan.sent("release"), 0);
}

#[test]
fn a_pod_of_the_same_name_inherits_the_address_of_a_sandbox_that_vanished_with_no_del() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let [(old, first), (_, second)] = ["first", "second"].map(|name| {
        let (pod, call) = lan.pod(name, json!({"clientID": "pod-name"}));
        (pod, call.args("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=db-0"))
    });
    let leased = address(&first.add());
    old.destroy();
    // The kernel ends a namespace some time after its name is gone. Until then ADD rightly says to try again.
    let inherited = wait_for("the old namespace to end", || match second.run("ADD").answer {
        Err(error) if error.code == 11 && error.msg.contains("of sandbox first") => None,
        outcome => Some(outcome.unwrap()),
    });
    assert_eq!(address(&inherited), leased);
    first.del();
    assert_eq!((lan.leases("bound"), lan.records().len(), lan.sent("release")), (1, 1, 0));
}
