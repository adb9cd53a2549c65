//! Configs and calls that are wrong.

use serde_json::json;

use crate::site::*;

#[test]
fn bad_input_gets_a_short_error_and_leaves_nothing_and_its_del_succeeds() {
    let site = Site::new();
    let node = site.node("n");
    let call = node.pod("p", &network(json!({"range": "10.0.0.0/24"})));
    let with = |ipam| call.clone().stdin(network(ipam));
    let host_local = json!({"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.5", "gateway": "10.0.0.1"});
    for (bad, code, words) in [
        (with(json!({"range": "10.0.0.0/33"})), 7, ["\"10.0.0.0/33\" is not a CIDR", "ipam.range"]),
        (with(json!({"range": "x".repeat(100_000)})), 7, ["is not a CIDR", "ipam.range"]),
        (with(json!({"range": "10.0.0.1/32"})), 7, ["has no address", "ipam.range"]),
        (with(json!({"range": ["10.0.0.0/24"]})), 6, ["ipam.range", "string"]),
        (with(host_local), 7, ["ipam.range is missing", "host-local"]),
        (with(json!({"range": "10.0.0.0/24", "exclude": ["nope"]})), 7, ["\"nope\"", "ipam.exclude[0]"]),
        (with(json!({"range": "10.0.0.0/24", "network_name": "../x"})), 7, ["ipam.network_name", "../x"]),
        (with(json!({"range": "10.0.0.0/24", "kubernetes": {"kubeconfig": "/no/file"}})), 7, ["/no/file", "not exist"]),
        (call.clone().with("ipam", json!(null)), 7, ["no \"ipam\"", "config"]),
        (call.clone().args(""), 4, ["K8S_POD_NAME", "CNI_ARGS"]),
        (call.clone().args("K8S_POD_NAME=p;IP=bad"), 4, ["\"bad\"", "IP in CNI_ARGS"]),
    ] {
        let error = bad.must_fail("ADD");
        assert_mentions(&error.msg, &words);
        assert_eq!(error.code, code, "{}", error.msg);
        site.assert_empty(&[&node]);
        bad.del();
    }
    assert_eq!(call.stdin("{\"name\":").must_fail("ADD").code, 6);
    site.assert_empty(&[&node]);
}

#[test]
fn a_broken_flat_file_is_named_and_does_not_stop_the_del_of_a_recorded_pod() {
    let site = Site::new();
    let (node, config) = (site.node("n"), network(json!({"range": "10.0.0.0/24"})));
    let running = node.pod("running", &config);
    running.add();
    node.host.write(FLAT_FILE, "{");
    assert_mentions(&node.pod("new", &config).must_fail("ADD").msg, &["flat file", FLAT_FILE]);
    running.del();
    site.assert_empty(&[&node]);
}

#[test]
fn odd_and_long_names_stay_data() {
    let site = Site::new();
    let (node, config) = (site.node(&"n".repeat(200)), network(json!({"range": "10.0.0.0/24", "sticky": true})));
    let pod = format!("../\"a,b=c\"?{}", "p".repeat(300));
    let call = node.sandbox_of("p", &pod, "../ü/uid", &config).env("CNI_CONTAINERID", &"c".repeat(300)).ifname("a\"b");
    assert_eq!(add(&call), "10.0.0.1/24");
    assert_eq!(site.reservation("10.0.0.1").unwrap()["spec"]["podref"], format!("default/{pod}"));
    call.del();
    site.assert_empty(&[&node]);
}

#[test]
fn a_record_that_is_damaged_or_lost_does_not_leak_its_address() {
    for config in each_storage("10.0.0.0/24") {
        let site = Site::new();
        let node = site.node("n");
        for damage in ["truncate -s 9", "rm"] {
            let call = node.pod(&damage[..2], &config);
            call.add();
            node.host.sh(&format!("{damage} {STATE}/records/*"));
            call.del();
            site.assert_empty(&[&node]);
        }
    }
}

/// This suite's API server never has the CRD.
#[test]
fn without_the_ipam_claim_crd_only_a_pod_that_names_a_claim_fails() {
    let (site, config) = (Site::new(), network(json!({"range": "10.0.0.0/24"})));
    let node = site.node("n");
    let error = node.pod("vm", &config).with("ipamClaim", json!({"name": "db.lan"})).must_fail("ADD");
    assert_mentions(&error.msg, &["IPAMClaim default/db.lan", "CRD is not installed", "ipamClaimCRD"]);
    site.assert_empty(&[&node]);
    assert_eq!(add(&node.pod("other", &config).with("ipamClaim", json!({}))), "10.0.0.1/24");
}
