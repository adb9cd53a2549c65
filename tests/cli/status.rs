//! `status` and `version` on objects in a real API server, which stand in for what the controllers and kubelets write.

use braid_testkit::{ApiServer, items, text};
use serde_json::{Value, json};

use crate::output::Output;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const SETS: &str = "/apis/apps/v1/namespaces/kube-node-lease/daemonsets";
const NETWORK: &str = "/apis/k8s.cni.cncf.io/v1/namespaces/kube-node-lease/network-attachment-definitions/lan";

/// Leaves no DaemonSet behind.
pub fn follows_the_cluster(api: &ApiServer) {
    let run = |arguments: &str| Output::from_server(api, arguments);
    run("status").exits(1).says("Multus: not installed").says("error: Multus is not installed");
    daemon(api, "multus", 12);
    daemon(api, "whereabouts", 12);
    let ipam = json!({"type": "whereabouts", "range": "10.1.0.0/24"});
    api.create_network("kube-node-lease", "lan", &json!({"type": "macvlan", "master": "eth1", "ipam": ipam}));
    run("status")
        .exits(0)
        .says("Multus: 12/12 ready, 0.1.0")
        .says("Storage: auto: nodes write reservations and IPPools, because no controller has run")
        .says("Rollback: to upstream is safe now")
        .says("... and 4 more nodes")
        .says("10.1.0.0/24 kube-node-lease/lan 0 [....................] 0%");

    a_controller_must_hand_the_pools_back(api);
    a_service_needs_the_controller(api);

    let waiting = json!({"name": "multus", "image": "", "imageID": "", "ready": false, "restartCount": 3,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    let pod = "/api/v1/namespaces/kube-node-lease/pods/multus-11";
    replace(api, &format!("{pod}/status"), |pod| pod["status"] = json!({"containerStatuses": [waiting]}));
    replace(api, pod, |pod| pod["spec"]["containers"][0]["image"] = "braid/multus:0.0.9".into());
    run("status")
        .exits(1)
        .says("Multus: 11/12 ready, 0.0.9 (1), 0.1.0 (11)")
        .says("n11 0.0.9 CrashLoopBackOff 0.1.0 Ready")
        .says("error: Multus is not ready on n11 (CrashLoopBackOff)")
        .says("error: Multus is not yet at 0.1.0 on n11");
    let versions = run("version -o json").exits(0).json();
    assert_eq!(versions["components"][0]["versions"], json!({"0.0.9": 1, "0.1.0": 11}));

    let hint = json!({"pool": "10.1.0.0-24", "mirrored": true, "tooLarge": true}).to_string();
    let key = "whereabouts.braid/hint";
    api.must(
        "POST",
        LEASES,
        Some(&json!({"metadata": {"name": "hint", "labels": {key: ""}, "annotations": {key: hint}}})),
    );
    run("status").says("nodes write only reservations, because the IPPool is too large").says("is not safe yet");
    let ipam = json!({"type": "whereabouts", "range": "10.1.0.0/24", "storage": "per-address", "sticky": true});
    replace(api, NETWORK, |network| {
        network["spec"]["config"] = json!({"type": "bridge", "ipam": ipam}).to_string().into()
    });
    let report = run("status -o json").exits(1).json();
    let obstacles: Vec<_> = items(&report["rollback"]["obstacles"]).map(|each| text(&each["kind"])).collect();
    assert_eq!(obstacles, ["pool-too-large", "per-address", "braid-keys"]);
    assert_eq!(
        [&report["storage"][0]["mode"], &report["storage"][0]["reason"]],
        ["per-address", "the network sets it"]
    );
    a_stopped_machines_address_must_be_in_its_pool(api);
    api.must("DELETE", SETS, None);
}

fn a_stopped_machines_address_must_be_in_its_pool(api: &ApiServer) {
    let path = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-node-lease/overlappingrangeipreservations";
    let reservation = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "OverlappingRangeIPReservation",
        "metadata": {"name": "10.1.0.9"}, "spec": {"containerid": "ipamclaim:default/vm.lan:1", "podref": ""}});
    api.must("POST", path, Some(&reservation));
    api.must("DELETE", &format!("{LEASES}/hint"), None);
    Output::from_server(api, "status")
        .says("whose addresses the IPPools lack: default/vm.lan")
        .says("afterwards do not migrate the machines");
}

fn a_controller_must_hand_the_pools_back(api: &ApiServer) {
    let labels = json!({"app.kubernetes.io/part-of": "braid", "app.kubernetes.io/component": "controller"});
    let spec = json!({"containers": [{"name": "braid-controller", "image": "braid/whereabouts:0.1.0"}]});
    let deployments = SETS.replace("daemonsets", "deployments");
    let deployment = json!({"metadata": {"name": "controller", "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}});
    api.must("POST", &deployments, Some(&deployment));
    let status = || Output::from_server(api, "status");
    status().exits(1).says("error: Controller lacks 1 pod").says("first wait until a controller leads");

    let lease = format!("{LEASES}/braid-controller");
    let metadata = json!({"name": "braid-controller", "annotations": {"whereabouts.braid/reason": "it was told to"}});
    api.must("POST", LEASES, Some(&json!({"metadata": metadata})));
    braid_testkit::wait_until("a Lease that is still fresh when it is read", || {
        let now = api.host().sh("date -u +%FT%T.000000Z");
        replace(api, &lease, |lease| lease["spec"] = json!({"holderIdentity": "one", "renewTime": now.trim()}));
        let shown = status().out;
        shown.contains("is safe now") && shown.contains("because it was told to")
    });
    api.must("DELETE", &deployments, None);
}

fn a_service_needs_the_controller(api: &ApiServer) {
    let services = "/api/v1/namespaces/kube-node-lease/services";
    let annotations = json!({"k8s.v1.cni.cncf.io/service-network": "lan", "services.braid/selector": "app=db"});
    let service = json!({"metadata": {"name": "db", "annotations": annotations}, "spec": {"clusterIP": "None"}});
    api.must("POST", services, Some(&service));
    Output::from_server(api, "status")
        .exits(1)
        .says("error: no controller runs, and Service kube-node-lease/db needs it")
        .says("first move clients off these Services");
    api.must("DELETE", &format!("{services}/db"), None);
}

fn replace(api: &ApiServer, path: &str, change: impl FnOnce(&mut Value)) {
    let mut object = api.get(path).unwrap();
    change(&mut object);
    api.must("PUT", path, Some(&object));
}

fn daemon(api: &ApiServer, name: &str, nodes: usize) {
    let labels = json!({"app": name, "app.kubernetes.io/part-of": "braid"});
    let spec = json!({"containers": [{"name": name, "image": format!("braid/{name}:0.1.0")}]});
    let set = json!({"metadata": {"name": name, "labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}});
    api.must("POST", SETS, Some(&set));
    replace(api, &format!("{SETS}/{name}/status"), |set| set["status"]["desiredNumberScheduled"] = nodes.into());
    for n in 0..nodes {
        let (pods, name) = ("/api/v1/namespaces/kube-node-lease/pods", format!("{name}-{n}"));
        let mut pod = json!({"metadata": {"name": name, "labels": labels}, "spec": spec});
        pod["spec"]["nodeName"] = format!("n{n:02}").into();
        api.must("POST", pods, Some(&pod));
        let ready = json!([{"type": "Ready", "status": "True"}]);
        replace(api, &format!("{pods}/{name}/status"), |pod| pod["status"]["conditions"] = ready);
    }
}
