//! `node_slice_size` and its controller.

use braid_testkit::{Daemon, braid, wait_for};
use serde_json::json;

use crate::site::*;

#[test]
fn nodes_allocate_from_their_own_slices_within_the_bounds_and_exclusions() {
    let (_turn, site) = (no_nodes(), Site::new());
    let add_node = |name: &str| drop(API.must("POST", "/api/v1/nodes", Some(&json!({"metadata": {"name": name}}))));
    ["a", "b"].into_iter().for_each(add_node);
    let ipam = json!({"range": "10.0.0.0/22", "node_slice_size": "24", "range_start": "10.0.1.5", "exclude": ["10.0.1.5", "10.0.2.0/30"]});
    let (config, a, b) = (network(ipam), site.node("a"), site.node("b"));
    let on_a = a.pod("p", &config);
    let early = on_a.must_fail("ADD");
    assert_eq!(early.code, 11);
    assert_mentions(
        &early.msg,
        &["node a has no usable slice", "NodeSlicePool net", "whereabouts.nodeSliceController.enabled"],
    );
    on_a.del();

    API.create_network(&site.namespace, "listed", &json!({"name": "net", "plugins": [{"type": "tuning"}, config]}));
    let mut six = network(json!({"range": "fd00::/48", "node_slice_size": "/112", "storage": "per-address"}));
    six["name"] = "six".into();
    API.create_network(&site.namespace, "six", &six);
    let kubeconfig = API.kubeconfig_with(&site.namespace, &site.token_of("controller"));
    let mut command = a.host.command(braid("node-slice-controller"));
    command
        .arg("-kubeconfig")
        .arg(kubeconfig)
        .args(["-v=2", "-logtostderr"])
        .env("WHEREABOUTS_NAMESPACE", &site.namespace);
    let mut controller = Daemon::start(command);
    let wait_for_slices = |pool: &str, expected: &[&str]| {
        wait_for(&format!("{pool} to be {expected:?}"), || {
            let pool = API.get(&format!("{}/{pool}", site.path("nodeslicepools")))?;
            let nodes: Vec<_> =
                pool["status"]["allocations"].as_array()?.iter().map(|slice| text(&slice["nodeName"])).collect();
            (nodes == expected).then_some(pool)
        })
    };
    let pool = wait_for_slices("net", &["", "a", "b", ""]);
    assert_eq!(
        (&pool["spec"]["range"], &pool["metadata"]["ownerReferences"][0]["name"]),
        (&json!("10.0.0.0/22"), &json!("listed"))
    );
    wait_for_slices("six", &["a", "b"]);

    let _agent = b.agent();
    let on_b = b.pod("q", &config);
    assert_eq!([add(&on_a), add(&on_b), add(&b.pod("r", &six))], ["10.0.1.6/22", "10.0.2.4/22", "fd00::1:1/48"]);
    assert_eq!(site.entries().into_keys().collect::<Vec<_>>(), ["a-10.0.1.0-24/6", "b-10.0.2.0-24/4"]);

    // Node b's slices still hold addresses, and node a's do not.
    a.host.sh(&format!("rm -r {STATE}"));
    on_a.del();
    for node in ["a", "b"] {
        API.must("DELETE", &format!("/api/v1/nodes/{node}"), None);
    }
    wait_for_slices("net", &["", "", "b", ""]);
    ["c", "d"].into_iter().for_each(add_node);
    wait_for_slices("net", &["", "c", "b", "d"]);
    wait_for_slices("six", &["c", "b", "d"]);
    assert!(controller.terminate().success());
}

#[test]
fn a_requested_address_outside_the_nodes_slice_is_refused_where_it_could_not_be_protected() {
    let refused: [&[&str]; 3] = [&["10.0.0.5"], &[], &["10.0.0.5", "10.0.2.5"]];
    for (mut config, refused) in each_storage("10.0.0.0/22").into_iter().zip(refused) {
        (config["ipam"]["node_slice_size"], config["ipam"]["reserve_requested_ips"]) = ("/24".into(), true.into());
        let site = Site::new();
        let node = site.node("n");
        let slices = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "NodeSlicePool",
            "metadata": {"name": "net"}, "spec": {"range": "10.0.0.0/22", "sliceSize": "/24"},
            "status": {"allocations": [{"nodeName": "n", "sliceRange": "10.0.1.0/24"}]}});
        API.must("POST", &site.path("nodeslicepools"), Some(&slices));
        let call = node.pod("p", &config);
        let asking = |address: &str| call.clone().with("runtimeConfig", json!({"ips": [address]}));
        for address in ["10.0.0.5", "10.0.1.5", "10.0.1.255", "10.0.2.5"] {
            if refused.contains(&address) {
                assert_mentions(&asking(address).must_fail("ADD").msg, &[address, "node n's slice 10.0.1.0/24"]);
            } else {
                assert_eq!(add(&asking(address)), format!("{address}/22"));
                asking(address).del();
            }
            site.assert_empty(&[&node]);
        }
    }
}
