//! What a Service on an extra network costs, with many pods behind it.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Daemon, items, text, wait_until};
use serde_json::{Value, json};

use crate::Bench;
use crate::report::{Figure, Row, Target};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const CHANGES: usize = 20;

fn pod(index: usize) -> Value {
    let address = format!("10.9.{}.{}", index / 250, index % 250 + 1);
    let status = json!([{"name": "default/storage", "interface": "net1", "ips": [address]}]).to_string();
    json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "default", "name": format!("db-{index}"), "uid": format!("uid-{index}"),
            "labels": {"app": "db"}, "annotations": {"k8s.v1.cni.cncf.io/network-status": status}},
        "spec": {"nodeName": "node1", "containers": [{"name": "main", "image": "none"}]}})
}

fn writes(api: &ApiServer) -> usize {
    let is_write = |request: &&String| {
        request.strip_suffix(" endpointslices").is_some_and(|verb| !["list", "watch"].contains(&verb))
    };
    api.controller_requests().iter().filter(is_write).count()
}

/// Makes the first pod of a slice that is not ready become so, and waits until the slice shows it.
fn time_a_change(api: &ApiServer, slice: &str) -> Duration {
    let endpoints = || api.must("GET", &format!("{SLICES}/{slice}"), None)["endpoints"].take();
    let before = endpoints();
    let index = items(&before).position(|endpoint| endpoint["conditions"]["ready"] == false).expect("a pod to change");
    let path = format!("/api/v1/namespaces/default/pods/{}/status", text(&before[index]["targetRef"]["name"]));
    let started = Instant::now();
    api.must("PATCH", &path, Some(&json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})));
    wait_until("the endpoint to be ready", || endpoints()[index]["conditions"]["ready"] == true);
    started.elapsed()
}

pub(crate) fn run(bench: &Bench) {
    let (api, pods) = (&ApiServer::start(), bench.scale(5000));
    let start = || {
        let mut command = api.host().command(bench.bin.join("braid-controller"));
        command.env("WHEREABOUTS_NAMESPACE", "kube-system").arg("--kubeconfig").arg(api.controller_kubeconfig());
        command.args(["--whereabouts=false", "--services", "--metrics-address="]);
        Daemon::start(command)
    };
    let mut controller = start();
    let ipam = json!({"type": "whereabouts", "range": "10.9.0.0/16"});
    api.create_network("default", "storage", &json!({"type": "macvlan", "master": "eth1", "ipam": ipam}));
    api.store("pods", (0..pods).map(pod));
    let last = format!("/api/v1/namespaces/default/pods/db-{}?resourceVersion=0", pods - 1);
    wait_until("the API server to know the pods", || api.get(&last).is_some());
    controller.wait_for_log("leading");

    let annotations = json!({"k8s.v1.cni.cncf.io/service-network": "storage", "services.braid/selector": "app=db"});
    let service = json!({"metadata": {"name": "db", "annotations": annotations}, "spec": {"clusterIP": "None"}});
    let started = Instant::now();
    api.must("POST", "/api/v1/namespaces/default/services", Some(&service));
    wait_until("the slices to be sent", || writes(api) >= pods.div_ceil(100));
    let published = |slices: &[Value]| slices.iter().flat_map(|slice| items(&slice["endpoints"])).count();
    let slices = braid_testkit::wait_for("the slices", || Some(api.list(SLICES)).filter(|all| published(all) == pods));
    Row::new(
        format!("A new Service on an extra network, until its {pods} pods are published"),
        (started.elapsed(), None),
    )
    .print();

    let (before, mut names) = (writes(api), slices.iter().map(|slice| text(&slice["metadata"]["name"])).cycle());
    let seen = Figure::median(names.by_ref().take(CHANGES).map(|slice| time_a_change(api, slice)));
    Row::new("… one pod's change, until its EndpointSlice shows it, back to back", (seen, None))
        .target(Target::AtMostMillis(1000.0))
        .print();
    Row::new("… writes for that change", (Figure::each(writes(api) - before, CHANGES), None))
        .target(Target::AtMost(1.0))
        .print();
    Row::new("… the controller's peak memory", (Figure::Mib(controller.peak_mib()), None)).print();

    // Any write of the restart's comes before that of a later change.
    controller.terminate();
    let (before, _controller) = (writes(api), start());
    wait_until("the watch of pods", || api.controller_requests().iter().filter(|it| *it == "watch pods").count() >= 2);
    time_a_change(api, names.next().expect("a slice"));
    Row::print_check("… writes for a restart of the controller", writes(api) - before - 1);
}
