//! Reclaiming: one pass of the reconciler over a large cluster, and an agent that starts on a node full of leaks.
//!
//! The cluster's objects are copies of real ones, written straight into the etcd of a real API server. Upstream's
//! reconciler runs only on a schedule and in a pod, so there is no figure for it.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Cni, Sandbox, in_parallel, tool, try_run, wait_until};
use serde_json::{Value, json};

use crate::report::{Figure, Row, Target};
use crate::whereabouts::start_agent;
use crate::{Bench, Side};

const RECORDS: &str = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-system";
const RESERVATIONS: &str = "overlappingrangeipreservations";
const OWNER_ANNOTATION: &str = "whereabouts.braid/v1";
const PODS_PER_NODE: usize = 100;
const POOLS: usize = 4;

pub fn run(bench: &Bench) {
    let (api, side) = (&ApiServer::start(), bench.braid());
    leaky_node(api, side, bench.scale(110));
    large_cluster(api, side, bench.scale(50_000), bench.scale(20_000));
}

fn config(api: &ApiServer, range: &str) -> Value {
    json!({"cniVersion": "1.0.0", "name": "net", "type": "whereabouts",
        "ipam": {"type": "whereabouts", "range": range, "kubernetes": {"kubeconfig": api.kubeconfig()}}})
}

fn call(api: &ApiServer, side: Side<'_>, sandbox: &Sandbox) -> Cni {
    Cni::new(sandbox, &config(api, "10.255.0.0/16")).path(&[side.dir]).env("NODENAME", "node")
}

fn leaky_node(api: &ApiServer, side: Side<'_>, count: usize) {
    let host = api.host().sibling();
    in_parallel(&host.sandboxes("pod", count), 4, |sandbox| call(api, side, sandbox).add());
    host.sh("ip -all netns delete");
    let started = Instant::now();
    let _agent = start_agent(&host, side, "node", &api.kubeconfig());
    wait_until("the sweep", || api.list(&format!("{RECORDS}/{RESERVATIONS}?limit=1")).is_empty());
    let seconds = Figure::Count(started.elapsed().as_secs_f64());
    Row::new(format!("Agent's start until {count} lost pods are freed, seconds"), (seconds, None))
        .target(Target::AtMost(10.0))
        .print();
}

/// The first `addresses` pods have one each, and one node is gone with its pods.
fn large_cluster(api: &ApiServer, side: Side<'_>, pods: usize, addresses: usize) {
    in_parallel(&Vec::from_iter(1..pods / PODS_PER_NODE), 4, |node| {
        api.must("POST", "/api/v1/nodes", Some(&json!({"metadata": {"name": format!("node-{node}")}})))
    });
    hold(api, side, addresses);
    let model = model_pod(api);
    api.store("pods", (PODS_PER_NODE..pods).map(|n| pod(&model, n, n < addresses)));
    let last = format!("/api/v1/namespaces/default/pods/{}?resourceVersion=0", pod_name(pods - 1));
    wait_until("the API server's cache to have the pods", || api.get(&last).is_some());

    let (host, requests) = (api.host(), api.requests().len());
    let mut pass = host.command(tool("time"));
    pass.args(["--format=%M %U %S", "--output=/run/usage"]).arg(side.dir.join("ip-reconciler"));
    let started = Instant::now();
    try_run(pass.arg("--kubeconfig").arg(api.kubeconfig()), "").expect("the pass succeeds");
    let took = started.elapsed();
    let usage: Vec<f64> = host.read("/run/usage").expect("a report").split_whitespace().flat_map(str::parse).collect();
    let entries = |pool: &Value| pool["spec"]["allocations"].as_object().map_or(0, serde_json::Map::len);
    let left: usize = api.list(&format!("{RECORDS}/ippools")).iter().map(entries).sum();
    assert_eq!(left, addresses - PODS_PER_NODE, "the pass frees the dead node's addresses and no others");

    let work = format!("Reconciler's pass over {pods} pods and {addresses} addresses");
    Row::new(format!("{work}: peak memory"), (Figure::Mib(usage[0] / 1024.0), None))
        .target(Target::AtMost(50.0))
        .print();
    Row::new(format!("{work}: time"), (took, None)).print();
    Row::new(format!("{work}: its processor time"), (Duration::from_secs_f64(usage[1] + usage[2]), None)).print();
    Row::new(format!("{work}: requests"), (Figure::Count((api.requests().len() - requests) as f64), None)).print();
}

fn pod_name(n: usize) -> String {
    format!("workload-7d9f8b6c5d-{n:05}")
}

fn node_name(n: usize) -> String {
    format!("node-{}", n / PODS_PER_NODE)
}

fn uid(kind: u8, n: usize) -> String {
    format!("00000000-0000-4000-800{kind}-{n:012}")
}

/// The pod's pool, its offset there, and so its address.
fn place(n: usize) -> (usize, usize, Ipv4Addr) {
    let (pool, offset) = (n % POOLS, n / POOLS + 1);
    (pool, offset, Ipv4Addr::from_bits(u32::try_from((10 << 24) + (pool << 16) + offset).expect("a small number")))
}

fn holder(n: usize) -> Value {
    json!({"id": format!("{n:064}"), "podref": format!("default/{}", pod_name(n)), "ifname": "net1"})
}

/// Stores the pools, and copies of the reservation that one real ADD made.
fn hold(api: &ApiServer, side: Side<'_>, addresses: usize) {
    let call = call(api, side, &api.host().sibling().sandbox("model"));
    call.add();
    let mut model = api.list(&format!("{RECORDS}/{RESERVATIONS}")).remove(0);
    call.del();
    model["metadata"].as_object_mut().expect("metadata").remove("resourceVersion");
    let marks: Value =
        serde_json::from_str(model["metadata"]["annotations"][OWNER_ANNOTATION].as_str().expect("marks"))
            .expect("JSON");
    let range = |pool: usize| format!("10.{pool}.0.0/16");
    let reservation = |n: usize| {
        let ((pool, _, address), mut copy, mut marks) = (place(n), model.clone(), marks.clone());
        (marks["holder"], marks["podUid"], marks["node"]) = (holder(n), uid(0, n).into(), node_name(n).into());
        marks["pool"]["subnet"] = range(pool).into();
        (copy["metadata"]["name"], copy["metadata"]["uid"]) = (address.to_string().into(), uid(1, n).into());
        copy["metadata"]["annotations"][OWNER_ANNOTATION] = marks.to_string().into();
        (copy["spec"]["containerid"], copy["spec"]["podref"]) = (holder(n)["id"].take(), holder(n)["podref"].take());
        copy
    };
    api.store(RESERVATIONS, (0..addresses).map(reservation));
    for pool in 0..POOLS {
        api.create_network("default", &format!("net{pool}"), &config(api, &range(pool)));
        let entries: Value = (pool..addresses).step_by(POOLS).map(|n| (place(n).1.to_string(), holder(n))).collect();
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "IPPool",
            "metadata": {"name": range(pool).replace('/', "-")}, "spec": {"range": range(pool), "allocations": entries}});
        api.must("POST", &format!("{RECORDS}/ippools"), Some(&object));
    }
}

/// A running pod, with the defaults and managed fields that the API server gives it.
fn model_pod(api: &ApiServer) -> Value {
    let path = "/api/v1/namespaces/default/pods";
    let env: Vec<_> = (0..16).map(|n| json!({"name": format!("SETTING_{n}"), "value": "x".repeat(40)})).collect();
    let pod = json!({"metadata": {"name": "model", "labels": {"app": "workload"}},
        "spec": {"containers": [{"name": "main", "image": "example.com/workload:1", "env": env}]}});
    api.must("POST", path, Some(&pod));
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2025-01-01T00:00:00Z"}));
    let status = json!({"status": {"phase": "Running", "conditions": conditions}});
    let mut model = api.must("PATCH", &format!("{path}/model/status"), Some(&status));
    model["metadata"].as_object_mut().expect("metadata").remove("resourceVersion");
    model
}

fn pod(model: &Value, n: usize, attached: bool) -> Value {
    let ((pool, _, address), mut pod) = (place(n), model.clone());
    let primary = json!({"name": "primary", "interface": "eth0", "ips": ["10.42.0.2"], "default": true});
    let extra = json!({"name": format!("default/net{pool}"), "interface": "net1", "ips": [address]});
    let status = if attached { json!([primary, extra]) } else { json!([primary]) };
    (pod["metadata"]["name"], pod["metadata"]["uid"]) = (pod_name(n).into(), uid(0, n).into());
    pod["metadata"]["annotations"] = json!({"k8s.v1.cni.cncf.io/network-status": format!("{status:#}")});
    pod["spec"]["nodeName"] = node_name(n).into();
    pod
}
