//! A cluster that still runs upstream. The API server is real, and the objects stand in for what upstream and the
//! kubelets write, in the shapes that they write it.

use braid_testkit::{ApiServer, items, text};
use serde_json::{Value, json};

use crate::output::Output;

const RECORDS: &str = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-public";
const MULTUS_IMAGE: &str = "rancher/hardened-multus-cni:v4.2.1-build20250607";

#[test]
fn upstreams_records_are_shown_judged_and_released() {
    let api = ApiServer::start();
    let run = |arguments: &str| Output::from_server(&api, arguments);
    api.must("POST", "/api/v1/nodes", Some(&json!({"metadata": {"name": "node1"}})));
    daemon(&api, "rke2-multus", "kube-rke2-multus", MULTUS_IMAGE);
    daemon(&api, "rke2-whereabouts", "rke2-whereabouts", "rancher/hardened-whereabouts:v0.9.2-build20250612");
    network(&api, "lan", json!({"range": "10.1.0.0/24", "range_start": "10.1.0.10", "range_end": "10.1.0.19"}));
    network(&api, "blue", json!({"range": "10.1.0.0/24", "network_name": "blue", "exclude": ["10.1.0.0/29"]}));
    network(&api, "six", json!({"range": "fd00::/32"}));
    running(&api, "web", "lan", "10.1.0.10");
    pool(&api, "", "10.1.0.0/24", &[(10, "10.1.0.10", "web")]);
    run("doctor").exits(0).says("No findings in 1 node, 3 networks, 1 pod and 1 address.");

    pool(&api, "blue-", "10.1.0.0/24", &[(10, "10.1.0.10", "gone")]);
    pool(&api, "", "fd00::/32", &[(1, "fd00--1", "gone")]);
    pool(&api, "", "10.9.0.0/30", &[(1, "10.9.0.1", "gone")]);
    assert_eq!(
        run("pools").exits(0).out,
        "RANGE                      NETWORKS       USED   FREE     USAGE\n\
         10.1.0.0/24 (.10 to .19)   default/lan    1      9        [##..................]  10%\n\
         10.9.0.0/30                <none>         1      1        [##########..........]  50%\n\
         fd00::/32                  default/six    1      7.9e28   [#...................]   0%\n\
         10.1.0.0/24                default/blue   1      246      [#...................]   0%\n"
    );
    for format in ["json", "yaml"] {
        run(&format!("pools -o {format}")).exits(0).says(&((1u128 << 96) - 2).to_string());
    }
    run("pools -n kube-system").exits(0).says("No network has");
    let holders = run("who 10.1.0.10/24 -o json").exits(0).json()["holders"].take();
    let brief = |holder: &Value| ["pod", "node", "interface", "state"].map(|key| text(&holder[key])).join(" ");
    let holders: Vec<_> = items(&holders).map(brief).collect();
    assert_eq!(holders, ["default/web node1 net1 InUse", "default/gone  net1 Leaked"]);
    run("who FD00:0::1 -o wide").exits(0).says("Records: IPPool kube-public/fd00---32, OverlappingRangeIPReservation");
    run("who 10.1.0.11").exits(1).says("Nobody holds 10.1.0.11.");

    releasing(&api);
    daemons(&api);

    network(&api, "sliced", json!({"range": "10.3.0.0/24", "node_slice_size": "/30"}));
    pool(&api, "node1-", "10.3.0.4/30", &[]);
    run("pools").exits(0).says("10.3.0.0/24 (.5 to .6) on node1 default/sliced 0 2");
}

fn releasing(api: &ApiServer) {
    let run = |arguments: &str| Output::from_server(api, arguments);
    run("release 10.1.0.10").exits(1).says(r#"pass --network-name with one of "", "blue""#);
    run("release 10.1.0.10 --network-name=").exits(1).says("is held by pod default/web: its pod is alive");
    run("release 10.1.0.10 --network-name= --force --dry-run").exits(0).says("Would release 10.1.0.10");
    run("release fd00::1 --dry-run").exits(0).says("Would release fd00::1 from pod default/gone");
    run("release fd00::1 -n elsewhere").exits(1).says("no record of fd00::1");
    let writes: Vec<_> =
        api.requests().into_iter().filter(|r| !r.starts_with("list ") && !r.starts_with("get ")).collect();
    assert_eq!(writes, [""; 0]);

    let report = run("doctor -o json --context test").exits(1).json();
    let commands: Vec<_> = items(&report["findings"]).flat_map(|each| items(&each["commands"])).map(text).collect();
    let expected = ["10.9.0.1", "fd00::1", "10.1.0.10 --network-name=blue"];
    assert_eq!(commands, expected.map(|what| format!("kubectl braid release {what} --context=test")));
    for command in commands {
        run(command.strip_prefix("kubectl braid ").unwrap()).exits(0).says("Released");
    }
    run("doctor").exits(0);
    let left = api.list(&format!("{RECORDS}/overlappingrangeipreservations"));
    assert_eq!(left.iter().map(|each| text(&each["spec"]["podref"])).collect::<Vec<_>>(), ["default/web"]);
}

fn daemons(api: &ApiServer) {
    let run = |arguments: &str| Output::from_server(api, arguments);
    let sets = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    let newer = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "multus:v4.2.2"}]);
    api.must("PATCH", &format!("{sets}/rke2-multus"), Some(&newer));
    let ours = json!({"app.kubernetes.io/part-of": "braid", "app.kubernetes.io/version": "0.9.2"});
    api.must("PATCH", &format!("{sets}/rke2-whereabouts"), Some(&json!({"metadata": {"labels": ours}})));
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    api.must("PATCH", "/api/v1/namespaces/kube-system/pods/rke2-whereabouts/status", Some(&unready));
    api.create_network("default", "office", &json!({"type": "macvlan", "ipam": {"type": "dhcp"}}));
    run("doctor")
        .exits(1)
        .says("[no-daemon] the Whereabouts daemon on node1 is not ready (pod kube-system/rke2-whereabouts)")
        .says("[no-daemon] no DaemonSet runs the DHCP daemon, which network default/office needs")
        .says("[version-skew] DaemonSet kube-system/rke2-multus is at v4.2.2, but node1 runs v4.2.1-build20250607")
        .says("[version-skew] the daemons come from different releases: Braid 0.9.2 (kube-system/rke2-whereabouts) and")
        .says("4 findings in");
}

fn network(api: &ApiServer, name: &str, mut ipam: Value) {
    ipam["type"] = "whereabouts".into();
    api.create_network(
        "default",
        name,
        &json!({"cniVersion": "0.3.1", "type": "macvlan", "master": name, "ipam": ipam}),
    );
}

fn daemon(api: &ApiServer, name: &str, container: &str, image: &str) {
    let spec = json!({"nodeName": "node1", "containers": [{"name": container, "image": image}]});
    let set = json!({"metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": spec}}});
    let set = api.must("POST", "/apis/apps/v1/namespaces/kube-system/daemonsets", Some(&set));
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": set["metadata"]["uid"]});
    let pods = "/api/v1/namespaces/kube-system/pods";
    api.must("POST", pods, Some(&json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec})));
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    api.must("PATCH", &format!("{pods}/{name}/status"), Some(&ready));
}

fn running(api: &ApiServer, name: &str, network: &str, address: &str) {
    let status = json!([{"name": "k8s-pod-network", "ips": ["10.42.0.5"], "default": true, "dns": {}},
        {"name": format!("default/{network}"), "interface": "net1", "ips": [address], "dns": {}}]);
    let annotations =
        json!({"k8s.v1.cni.cncf.io/networks": network, "k8s.v1.cni.cncf.io/network-status": status.to_string()});
    api.create_pod("default", name, "node1", &annotations);
    let started = json!({"status": {"phase": "Running", "podIP": "10.42.0.5", "podIPs": [{"ip": "10.42.0.5"}]}});
    api.must("PATCH", &format!("/api/v1/namespaces/default/pods/{name}/status"), Some(&started));
}

/// Each entry is an offset, the address as a reservation's name spells it, and a pod.
fn pool(api: &ApiServer, prefix: &str, range: &str, entries: &[(u8, &str, &str)]) {
    let create = |plural: &str, kind: &str, name: &str, spec: Value| {
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": kind,
            "metadata": {"name": format!("{prefix}{name}")}, "spec": spec});
        api.must("POST", &format!("{RECORDS}/{plural}"), Some(&object));
    };
    let mut allocations = json!({});
    for (offset, address, pod) in entries {
        let mut holder = json!({"ifname": "net1", "podref": format!("default/{pod}")});
        create("overlappingrangeipreservations", "OverlappingRangeIPReservation", address, holder.clone());
        holder["id"] = format!("sandbox-of-{pod}").into();
        allocations[offset.to_string()] = holder;
    }
    create("ippools", "IPPool", &range.replace([':', '/'], "-"), json!({"range": range, "allocations": allocations}));
}
