//! Networks with `resourceName`: devices from claims and from device plugins, and too few of them.
//!
//! The API server is real. The kubelet's socket and the plugin that records its device are stand-ins, and the tests write
//! the slices and the allocations. `cluster` has a real kubelet's devices.

mod kubelet;
mod objects;

use braid_testkit::{Cluster, Relay, braid, project, text, tool, try_run, wait_until};
use serde_json::{Value, json};

use self::kubelet::{Kubelet, of_claim, of_plugin};
use self::objects::{VF, claiming, device, limited, set_status, vf, with};
use crate::api_server::daemon_behind;
use crate::hot_plug;
use crate::node::{API, Node};

const CONFIG: u64 = 7;
const TRY_AGAIN: u64 = 11;
const OTHER: u64 = 999;

fn node() -> Node {
    let node = Node::new();
    node.device_networks(VF, &["vf", "red", "blue"]);
    node
}

fn pool(name: &str, generation: u8, slices: u8) -> Value {
    json!({"pool": {"name": name, "generation": generation, "resourceSliceCount": slices}})
}

#[test]
fn the_example_gets_its_device_with_no_kubelet_and_del_needs_no_claim() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in("host-device");
    API.kubectl(&["create", "-n", &node.name, "-f", project().join("examples/dra.yaml").to_str().unwrap()]);
    let path = format!("/api/v1/namespaces/{}/pods/vf-client", node.name);
    let binding = json!({"metadata": {"name": "vf-client"}, "target": {"name": node.name}});
    API.must("POST", &format!("{path}/binding"), Some(&binding));
    let metadata = API.must("GET", &path, None)["metadata"].take();
    let pod = node.sandbox("vf-client", text(&metadata["uid"]), &metadata["annotations"]);
    node.refuses(&pod, TRY_AGAIN, &[r#"claim "fast" is not made yet"#, "example.com/vf"]);

    let slice = node.publish("a", &[device("a", "example.com/vf", "0000:03:00.1")], json!({}));
    let claim = node.claim("vf-client-fast-x7k2p", &[node.result("vf", "a")]);
    set_status(&claim, json!({"reservedFor": [{"resource": "pods", "name": "vf-client", "uid": metadata["uid"]}]}));
    set_status(
        &path,
        json!({"resourceClaimStatuses": [{"name": "fast", "resourceClaimName": "vf-client-fast-x7k2p"}]}),
    );
    assert_eq!(node.added(&pod), "net1=0000:03:00.1");

    [claim, slice].iter().for_each(|path| drop(API.must("DELETE", path, None)));
    pod.delete_object();
    pod.cni.del();
    assert_eq!(node.given(&pod, "DEL"), "net1=0000:03:00.1");
    node.assert_clean();
}

#[test]
fn a_device_goes_to_the_attachment_that_its_request_or_claim_names_and_else_in_the_claims_order() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    node.publish("a", &["a", "b", "c"].map(vf), json!({}));
    node.claim("plain", &[node.result("first", "c"), node.result("second", "a")]);
    node.claim("colours", &[node.result("blue", "a"), node.result("red/fast", "b"), node.result("spare", "c")]);
    for (claim, device) in [("red", "a"), ("data", "b"), ("other", "c")] {
        node.claim(claim, &[node.result("vf", device)]);
    }
    let cases: [(&str, &[&str], &str); 6] = [
        ("red,blue", &["plain"], "net1=id-c net2=id-a"),
        ("vf,red,blue", &["colours"], "net1=id-c net2=id-b net3=id-a"),
        ("red@spare,vf@fast", &["colours"], "spare=id-c fast=id-b"),
        ("blue,red", &["red", "other"], "net1=id-c net2=id-a"),
        ("vf,red", &["red", "other"], "net1=id-c net2=id-a"),
        ("vf,vf@data", &["data", "other"], "net1=id-c data=id-b"),
    ];
    for (number, (networks, claims, expected)) in cases.into_iter().enumerate() {
        let pod = node.pod_with(&format!("p{number}"), networks, claiming(claims));
        assert_eq!(node.added(&pod), expected, "{networks}");
    }
    assert_eq!(node.call("recorder", "ADD")["input"]["runtimeConfig"]["deviceID"], "id-b");

    let short = node.pod_with("short", "vf,red,blue", claiming(&["plain"]));
    node.refuses(&short, CONFIG, &[r#"too few devices of resource "lab.test/vf": the pod has 2"#, "interface net3"]);
    let twice = json!([{"name": "x", "resourceClaimName": "other"}, {"name": "y", "resourceClaimName": "other"}]);
    node.refuses(&node.pod_with("twice", "vf,vf", json!({"resourceClaims": twice})), CONFIG, &["the pod has 1"]);
}

#[test]
fn a_gpu_is_passed_over_even_while_its_driver_is_away_and_so_is_a_device_for_admin_access() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    let label = json!({"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}});
    API.must("PATCH", &format!("/api/v1/namespaces/{}", node.name), Some(&label));
    node.publish("a", &[vf("a"), vf("b"), json!({"name": "gpu"})], json!({}));
    let away = with(node.result("away", "gpu"), json!({"driver": "gpu.lab.test"}));
    let watched = with(node.result("watched", "a"), json!({"adminAccess": true}));
    node.claim("mixed", &[watched, node.result("gpu", "gpu"), node.result("nic", "b")]);
    node.claim("away", &[away]);
    assert_eq!(node.added(&node.pod_with("p", "vf", claiming(&["away", "mixed"]))), "net1=id-b");
    let remarks =
        ["the pod has 1", "Device a of claim mixed is for admin access", "no attribute k8s.cni.cncf.io/deviceID"];
    node.refuses(&node.pod_with("short", "vf,vf", claiming(&["mixed"])), CONFIG, &remarks);
}

#[test]
fn each_share_of_a_device_serves_one_attachment() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    node.publish("a", &[vf("a")], json!({}));
    node.claim("one", &[node.result("nic", "a")]);
    node.claim("two", &[node.result("nic", "a")]);
    assert_eq!(node.added(&node.pod_with("p", "vf,vf", claiming(&["one", "two"]))), "net1=id-a net2=id-a");
    node.refuses(&node.pod_with("short", "vf,vf,vf", claiming(&["one", "two"])), CONFIG, &["the pod has 2"]);
}

#[test]
fn a_claim_that_is_not_allocated_to_this_pod_gives_it_nothing() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    node.publish("a", &[vf("a")], json!({}));
    node.claim("pending", &[]);
    let taken = node.claim("taken", &[node.result("nic", "a")]);
    set_status(&taken, json!({"reservedFor": [{"resource": "pods", "name": "other", "uid": "other"}]}));
    for (claim, code, cause) in [
        ("pending", TRY_AGAIN, "is not allocated yet"),
        ("taken", TRY_AGAIN, "is reserved only for other pods"),
        ("absent", OTHER, "does not exist"),
    ] {
        node.refuses(&node.pod_with(claim, "vf", claiming(&[claim])), code, &[&format!("/{claim} {cause}"), VF]);
    }
}

#[test]
fn an_extended_resource_is_found_while_the_daemons_copy_of_the_pod_is_behind() {
    let (node, relay) = (node(), Relay::in_front_of(&API));
    let _daemon = daemon_behind(&relay, &node, json!({}));
    let unnamed = json!({"name": "b", "attributes": {"k8s.cni.cncf.io/deviceID": {"string": "id-b"}}});
    node.publish("a", &[vf("a"), unnamed, device("c", "lab.test/other", "id-c"), json!({"name": "gpu"})], json!({}));
    let start = |name: &str, networks: &str, devices: &[&str]| {
        let pod = node.pod_with(name, networks, limited(json!({VF: devices.len(), "lab.test/gpu": 1})));
        let results = devices.iter().map(|device| node.result("container-0-request-1", device));
        node.claim(name, &Vec::from_iter([node.result("container-0-request-0", "gpu")].into_iter().chain(results)));
        pod
    };
    let status = |claim: &str| {
        let mappings = ["lab.test/gpu", VF].into_iter().zip(0..).map(|(resource, number)| {
            json!({"containerName": "main", "resourceName": resource, "requestName": format!("container-0-request-{number}")})
        });
        json!({"extendedResourceClaimStatus": {"resourceClaimName": claim, "requestMappings": Value::from_iter(mappings)}})
    };
    let (good, bad) = (start("good", "vf,vf", &["a", "b"]), start("bad", "vf", &["c"]));
    // Only a GET shows this pod's status, and the watch does not.
    let object = with(API.must("GET", &good.path(), None), json!({"status": status("good")}));
    relay.answer(&format!("GET {} ", good.path()), object.to_string());
    assert_eq!(node.added(&good), "net1=id-a net2=id-b");
    set_status(&bad.path(), status("bad"));
    node.refuses(&bad, CONFIG, &["the pod has 0", r#"has "lab.test/other" in its attribute"#]);
}

#[test]
fn only_a_pools_highest_generation_counts_and_a_restarting_driver_means_try_again() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    node.claim("red", &[node.result("nic", "a")]);
    // The pod has a device to spare, which is not the one that it has named for the network.
    node.publish("spare", &[vf("spare")], pool("spares", 1, 1));
    node.claim("spare", &[with(node.result("nic", "spare"), json!({"pool": "spares"}))]);
    let pod = node.pod_with("p", "red", claiming(&["spare", "red"]));
    node.refuses(&pod, TRY_AGAIN, &["has published no ResourceSlice of pool main", VF]);

    ["a-stale", "z-stale"]
        .iter()
        .for_each(|name| _ = node.publish(name, &[device("a", VF, "stale")], pool("main", 1, 2)));
    node.publish("m", &[vf("b")], pool("main", 2, 2));
    node.refuses(&pod, TRY_AGAIN, &["has published 1 of the 2 ResourceSlices"]);
    node.publish("n", &[vf("a")], pool("main", 2, 2));
    assert_eq!(node.added(&pod), "net1=id-a");

    node.publish("o", &[vf("b")], pool("main", 3, 1));
    node.refuses(&node.pod_with("q", "red", claiming(&["red"])), OTHER, &["no longer has device a in pool main"]);
}

#[test]
fn slices_for_many_nodes_are_found_and_a_bare_attribute_is_in_its_drivers_domain() {
    let node = node();
    let _daemon = node.daemon(&json!({}));
    let term = json!({"matchExpressions": [{"key": "rack", "operator": "Exists"}]});
    let reaches = [
        ("all", json!({"allNodes": true})),
        ("selected", json!({"nodeSelector": {"nodeSelectorTerms": [term]}})),
        ("each", json!({"perDeviceNodeSelection": true})),
    ];
    let results = reaches.map(|(name, reach)| {
        let device = if name == "each" { with(vf(name), json!({"nodeName": node.name})) } else { vf(name) };
        node.publish(name, &[device], with(with(pool(name, 1, 1), json!({"nodeName": null})), reach));
        with(node.result(name, name), json!({"pool": name}))
    });
    node.claim("far", &results);
    assert_eq!(
        node.added(&node.pod_with("p", "vf,vf,vf", claiming(&["far"]))),
        "net1=id-all net2=id-selected net3=id-each"
    );

    let bare = [json!({"name": "a", "attributes": {"deviceID": {"string": "bare"}, "resourceName": {"string": VF}}})];
    let in_domain = json!({"driver": "k8s.cni.cncf.io"});
    node.publish("own", &bare, in_domain.clone());
    node.publish("foreign", &bare, json!({}));
    node.claim("own", &[with(node.result("nic", "a"), in_domain)]);
    node.claim("foreign", &[node.result("nic", "a")]);
    assert_eq!(node.added(&node.pod_with("own", "vf", claiming(&["own"]))), "net1=bare");
    node.refuses(&node.pod_with("foreign", "vf", claiming(&["foreign"])), CONFIG, &["has no attribute"]);
}

#[test]
fn a_device_plugin_and_a_claim_share_a_resource_and_only_the_first_needs_the_kubelet() {
    let node = node();
    let (_daemon, kubelet) = (node.daemon(&json!({})), Kubelet::start(&node));
    node.publish("a", &[vf("a")], json!({}));
    node.claim("red", &[node.result("nic", "a")]);
    let both = |name, networks| {
        kubelet.list(name, &[of_plugin(VF, &["z9", "z10"])]);
        node.pod_with(name, networks, with(claiming(&["red"]), limited(json!({VF: 2}))))
    };
    assert_eq!(node.added(&both("p", "vf,vf,vf")), "net1=z10 net2=z9 net3=id-a");
    assert_eq!(node.added(&both("q", "red,vf,vf")), "net1=id-a net2=z10 net3=z9");
    let late = both("late", "red,vf");
    drop(kubelet);
    node.refuses(&late, TRY_AGAIN, &["cannot get the pod's devices from the kubelet", VF]);
    assert_eq!(node.added(&node.pod_with("claims-only", "vf", claiming(&["red"]))), "net1=id-a");
}

#[test]
fn a_network_whose_resource_is_a_claims_name_gets_the_ids_of_its_cdi_devices() {
    let node = Node::new();
    node.device_networks("sf", &["sf", "red"]);
    let (_daemon, kubelet) = (node.daemon(&json!({})), Kubelet::start(&node));
    node.publish("a", &[json!({"name": "a"}), json!({"name": "b"}), device("c", "sf", "id-c")], json!({}));
    node.claim("sf", &[node.result("red", "b"), node.result("x", "a"), node.result("y", "c")]);
    let start = |name, networks| {
        kubelet.list(name, &[of_claim("sf", &node.driver(), "main", &["b", "a", "c"])]);
        node.pod_with(name, networks, claiming(&["sf"]))
    };
    assert_eq!(node.added(&start("p", "sf,sf,red")), "net1=cdi-a net2=id-c net3=cdi-b");
    node.refuses(&start("short", "sf,sf,sf,sf"), CONFIG, &["the pod has 3"]);
}

#[test]
fn without_the_api_only_a_pod_that_needs_attributes_fails_and_one_without_claims_asks_nothing() {
    let (node, relay) = (node(), Relay::in_front_of(&API));
    node.device_networks("sf", &["sf"]);
    let kubelet = Kubelet::start(&node);
    kubelet.list("plain", &[of_plugin(VF, &["1"])]);
    kubelet.list("gpu", &[of_plugin(VF, &["2"])]);
    kubelet.list("older", &[of_claim("sf", "", "", &["a"])]);
    let _daemon = daemon_behind(&relay, &node, json!({}));
    let plain = node.pod_with("plain", "vf", limited(json!({VF: 1})));
    assert_eq!(node.added(&plain), "net1=1");
    assert_eq!(relay.take_requests().iter().find(|line| line.contains("resource.k8s.io")), None);

    // The relay stands in for a server before 1.34.
    let without_api = |name, networks, claim| {
        node.claim(claim, &[node.result("nic", "a")]);
        relay.turn_away_once("/apis/resource.k8s.io/v1/", 404, 0);
        node.pod_with(name, networks, claiming(&[claim]))
    };
    assert_eq!(node.added(&without_api("gpu", "vf", "gpu")), "net1=2");
    assert_eq!(node.added(&without_api("older", "sf", "sf")), "net1=cdi-a");
    node.refuses(&without_api("newer", "vf", "vf"), OTHER, &["the cluster has no resource.k8s.io/v1", VF]);
}

#[test]
fn a_server_that_does_not_list_slices_is_named_within_the_adds_limit() {
    let (node, relay) = (node(), Relay::in_front_of(&API));
    let _daemon = daemon_behind(&relay, &node, json!({"addTimeoutSeconds": 12, "pluginTimeoutSeconds": 5}));
    node.claim("nic", &[node.result("nic", "a")]);
    relay.swallow("/resourceslices");
    node.refuses(&node.pod_with("p", "vf", claiming(&["nic"])), TRY_AGAIN, &["did not answer", "(trying to list", VF]);
}

#[test]
fn hot_plug_takes_a_free_device_and_leaves_the_one_in_use() {
    let node = node();
    let mut daemon = hot_plug::daemon(&node, &json!({}));
    node.publish("a", &["a", "b", "c"].map(vf), json!({}));
    node.claim("nics", &[node.result("x", "a"), node.result("blue", "b"), node.result("y", "c")]);
    let pod = node.pod_with("p", "vf", claiming(&["nics"]));
    pod.start();
    // Only the record can tell the next daemon which device is in use.
    daemon.kill();
    let _daemon = hot_plug::daemon(&node, &json!({}));
    hot_plug::edit(&pod, "vf,red,blue", "primary@eth0 vf@net1 red@net2 blue@net3");
    assert_eq!(node.given(&pod, "ADD"), "net1=id-a net2=id-c net3=id-b");

    pod.annotate(crate::node::NETWORKS, "vf,red,blue,red@more");
    pod.wait_for_event("FailedAddingInterface: too few devices");
    hot_plug::edit(&pod, "red,blue,red@more", "primary@eth0 red@net2 blue@net3 red@more");
    assert_eq!(node.given(&pod, "DEL"), "net1=id-a");
    assert_eq!(node.given(&pod, "ADD"), "net1=id-a net2=id-c net3=id-b more=id-a");
}

#[test]
fn thin_mode_reads_claims_under_the_charts_role_and_names_a_right_that_it_lacks() {
    let node = node();
    let mut helm = node.host.command(tool("helm"));
    helm.args(["template", "braid", "--show-only", "templates/multus-rbac.yaml"]).arg(Cluster::chart());
    let rendered: Vec<Value> = serde_saphyr::from_multiple(&try_run(&mut helm, "").unwrap()).unwrap();
    let rules = rendered.iter().find(|object| object["kind"] == "ClusterRole").unwrap()["rules"].as_array().unwrap();
    let (name, roles) = (node.name.as_str(), "/apis/rbac.authorization.k8s.io/v1/clusterroles");
    let fewer: Vec<_> = rules.iter().filter(|rule| rule["apiGroups"] != json!(["resource.k8s.io"])).collect();
    API.must("POST", roles, Some(&json!({"metadata": {"name": name}, "rules": fewer})));
    API.kubectl(&["create", "serviceaccount", "-n", name, "multus"]);
    API.kubectl(&[
        "create",
        "clusterrolebinding",
        name,
        "--clusterrole",
        name,
        &format!("--serviceaccount={name}:multus"),
    ]);
    let token = API.kubectl(&["create", "token", "-n", name, "multus"]);
    let _entrypoint = node.ready(crate::thin::entrypoint(&node, token.trim(), "--skip-multus-binary-copy"));

    node.publish("a", &[vf("a")], json!({}));
    node.claim("nic", &[node.result("nic", "a")]);
    let pod = node.pod_with("p", "vf", claiming(&["nic"]));
    node.refuses(&pod, OTHER, &[r#"cannot get resource "resourceclaims""#, VF]);
    API.must("PATCH", &format!("{roles}/{name}"), Some(&json!({"rules": rules})));
    wait_until("the role to apply", || pod.cni.run("ADD").answer.is_ok());
    assert_eq!(node.given(&pod, "ADD"), "net1=id-a");
}

#[test]
fn a_pool_of_large_slices_fits_in_the_daemons_usual_memory() {
    const SLICES: u8 = 24;
    let node = node();
    let daemon = node.daemon(&json!({"pluginTimeoutSeconds": 200}));
    node.host.sh(&format!("prlimit --pid {} --data={}", daemon.id(), 48 << 20));
    let padding = Value::from_iter((0..30).map(|index| (format!("padding{index}"), json!({"string": "x".repeat(64)}))));
    let padded =
        |name: String| json!({"name": name, "attributes": with(vf(&name)["attributes"].take(), padding.clone())});
    let paths: Vec<_> = (0..SLICES)
        .map(|slice| {
            let devices: Vec<_> = (0..128).map(|index| padded(format!("s{slice}-{index}"))).collect();
            node.publish(&format!("{slice:02}"), &devices, pool("main", 1, SLICES))
        })
        .collect();
    node.claim("nic", &[node.result("nic", "s23-127")]);
    let pod = node.pod_with("p", "vf", claiming(&["nic"]));
    assert_eq!(node.added(&pod), "net1=id-s23-127");
    paths.iter().for_each(|path| drop(API.must("DELETE", path, None)));
}

#[test]
fn a_missing_request_is_an_error_unless_the_network_can_do_without_a_device() {
    let node = node();
    node.host.install(&braid("host-device"));
    node.host.write("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", r#"{"Data": {}}"#);
    node.device_networks("bridge.network.kubevirt.io/br1", &["marked"]);
    node.device_networks("lab.test/rack", &["steered"]);
    node.network("needy", &json!({"cniVersion": "1.0.0", "type": "host-device"}));
    node.set_resource("needy", "lab.test/rack");
    let mut daemon = node.daemon(&json!({}));

    node.refuses(&node.pod("p", "vf"), CONFIG, &[r#"resource "lab.test/vf": the pod has 0"#, "resources.limits"]);
    let steered = || limited(json!({"lab.test/rack": 1}));
    let message = node.pod_with("needy", "needy", steered()).cni.must_fail("ADD").msg;
    assert!(message.starts_with(r#"the pod has no device of resource "lab.test/rack""#), "{message}");
    assert!(message.contains("no device is chosen"), "{message}");
    node.assert_clean();

    assert_eq!(node.added(&node.pod("marked", "marked")), "net1=none");
    assert_eq!(node.added(&node.pod_with("steered", "steered,steered", steered())), "net1=none net2=none");
    node.pod("own", r#"[{"name": "vf", "deviceID": "0000:03:00.1"}]"#).cni.add();
    assert_eq!(node.call("recorder", "ADD")["input"]["runtimeConfig"]["deviceID"], "0000:03:00.1");
    daemon.terminate();
    let keys = json!({"clusterNetwork": crate::node::PRIMARY, "multusNamespace": node.name, "defaultNetworks": ["vf"]});
    let _daemon = node.daemon(&keys);
    assert_eq!(node.added(&node.pod("everyone", "")), "net1=none");
}
