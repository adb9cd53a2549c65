//! `check` on real faults, and `status` on a healthy cluster. Each case has a switch of its own, so they run at once.

use braid_testkit::{BUSYBOX, NODES, items, text};
use serde_json::{Value, json};

use super::Lab;
use crate::output::Output;

const NAMESPACE: &str = "checks";
/// A user with just the rights that the manual calls necessary, and the right to create a Job.
const TENANT: &str = "--as tenant --node node1,node2";

pub(super) fn status_shows_a_healthy_cluster(lab: &Lab) {
    let status = lab.wait("the controller to mirror every pool", || {
        let status = lab.braid("status");
        eprint!("{}{}", status.out, status.err);
        status.out.contains("auto: nodes write only reservations, because the controller mirrors").then_some(status)
    });
    let version = env!("CARGO_PKG_VERSION");
    let status = status.exits(0).says(&format!("Multus: 2/2 ready, {version}")).says("to upstream is not safe yet");
    let status = status.says(&format!("node2 {version} Ready {version} Ready {version} Ready"));
    assert!(status.says("first upgrade with whereabouts.upstreamNodes=true").out.lines().count() <= 24);
    lab.braid("version").exits(0).says(&format!("Whereabouts: {version}"));
}

pub(super) fn finds_each_fault(lab: &Lab) {
    lab.create_namespace(NAMESPACE);
    lab.shell(&format!(
        "kubectl label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted
        create() {{ kubectl create -n {NAMESPACE} \"$@\"; }}
        create role pods --verb=create,list,patch,delete --resource=pods
        create role reads --verb=get --resource=pods/log,network-attachment-definitions.k8s.cni.cncf.io
        create role jobs --verb=create,delete --resource=jobs
        for role in pods reads jobs; do create rolebinding $role --role=$role --user=tenant; done"
    ))
    .exits(0);
    lab.in_parallel(&[
        &a_healthy_network_passes_in_both_families,
        &a_port_that_lacks_the_network,
        &a_port_with_a_small_mtu,
        &a_dead_gateway,
        &a_missing_parent_link,
        &networks_without_whereabouts,
        &ctrl_c_and_kill,
        &refusals_and_errors,
    ]);
    // Only the killed command's objects go after it has ended.
    lab.wait("the probes and their addresses to be gone", || {
        let reservations = lab.get(&["overlappingrangeipreservations", "-A"]).to_string();
        let objects = lab.kubectl(&["get", "pods,jobs", "-n", NAMESPACE, "-oname"]);
        (objects.is_empty() && !reservations.contains("braid-check")).then_some(())
    });
    lab.kubectl(&["delete", "net-attach-def", "-n", NAMESPACE, "--all"]);
}

/// Makes the switch `swN` with the router 10.90.N.1, and plugs `nodes` into it by their link `lanN`.
fn switch(lab: &Lab, n: u8, nodes: &[&str]) {
    lab.on_fabric(&format!(
        "ip link add sw{n} address 02:00:00:00:90:0{n} up type bridge
        ip address add 10.90.{n}.1/24 dev sw{n}; ip address add fd90:{n}::1/64 dev sw{n} nodad
        for node in {}; do
            ip link add $node-lan{n} master sw{n} up type veth peer name lan{n} netns lab-$node
            ip -n lab-$node link set lan{n} up
        done",
        nodes.join(" ")
    ));
}

fn macvlan(n: u8) -> Value {
    let ipam = json!({"type": "whereabouts", "range": format!("10.90.{n}.0/24"), "gateway": format!("10.90.{n}.1")});
    json!({"cniVersion": "1.0.0", "type": "macvlan", "master": format!("lan{n}"), "ipam": ipam})
}

fn check(lab: &Lab, name: &str, config: &Value, flags: &str) -> Output {
    lab.create_network(NAMESPACE, name, config);
    let output = lab.braid(&format!("check {name} -n {NAMESPACE} --timeout 10m {flags}"));
    eprint!("{}{}", output.err, output.out);
    output
}

fn causes(report: &Value) -> Value {
    items(&report["findings"]).map(|finding| json!([finding["cause"], finding["nodes"]])).collect()
}

fn a_healthy_network_passes_in_both_families(lab: &Lab) {
    switch(lab, 1, &NODES);
    let mut config = macvlan(1);
    config["nodeAccess"] = true.into();
    config["ipam"]["ipRanges"] = json!([{"range": "fd90:1::/64", "range_start": "fd90:1::10"}]);
    config["ipam"]["routes"] = json!([{"dst": "fd91::/64", "gw": "fd90:1::1"}]);
    let report = check(lab, "healthy", &config, &format!("{TENANT} -o json")).exits(0).json();
    let brief = |test: &Value| json!([test["family"], test["kind"], test["outcome"], test["largestPacket"]]);
    let expected = ["IPv4", "IPv6"].map(|family| {
        NODES.map(|_| ["pod", "gateway", "node"].map(|kind| json!([family, kind, "passed", 1500]))).concat()
    });
    assert_eq!(items(&report["tests"]).map(brief).collect::<Vec<_>>(), expected.concat());
    for probe in items(&report["probes"]) {
        assert_eq!(lab.pod(NAMESPACE, text(&probe["pod"])).object(), None);
    }
}

/// The kernel may lack 8021q, so a silent port that has its carrier and is in no bridge stands in for one without the VLAN.
fn a_port_that_lacks_the_network(lab: &Lab) {
    switch(lab, 2, &NODES);
    lab.on_fabric("ip link set node2-lan2 nomaster arp off");
    check(lab, "port", &macvlan(2), "")
        .exits(1)
        .says("FROM IPv4 MTU node1 node2 GATEWAY NODE")
        .says("1500 - FAILED ok n/a")
        .says("1500 FAILED - FAILED n/a")
        .says("n/a (not applicable): a node reaches its macvlan and ipvlan pods only with nodeAccess")
        .says("[port-lacks-network] pods on node2 reach nothing over lan2")
        .says("1 finding in 4 tests from 2 nodes.");
}

fn a_port_with_a_small_mtu(lab: &Lab) {
    switch(lab, 3, &NODES);
    lab.on_fabric("ip link set node1-lan3 mtu 1400; ip link set sw3 mtu 1500");
    let output = check(lab, "mtu", &macvlan(3), "-o wide").exits(1).says("node2 gateway 10.90.3.1 ok");
    // A veth leaves room for a VLAN tag, so the limit is 1400 to 1404.
    let output = output.says("1500 - MTU 140").says("[port-mtu] packets over 140").says("1 finding");
    output.says("bytes do not pass to or from node1, whose pods have an MTU of 1500");
}

fn a_dead_gateway(lab: &Lab) {
    switch(lab, 4, &NODES);
    lab.on_fabric("ip address flush dev sw4");
    let report = check(lab, "gateway", &macvlan(4), "-o json").exits(1).json();
    assert_eq!(causes(&report), json!([["dead-gateway", NODES]]));
}

fn a_missing_parent_link(lab: &Lab) {
    switch(lab, 5, &["node1"]);
    let report = check(lab, "parent", &macvlan(5), "-o json").exits(1).says(r#"master \"lan5\" does not exist"#).json();
    assert_eq!(causes(&report), json!([["not-attached", ["node2"]]]));
    assert_eq!([&report["tests"][0]["from"], &report["tests"][0]["outcome"]], ["node1", "passed"]);
}

fn networks_without_whereabouts(lab: &Lab) {
    switch(lab, 6, &NODES);
    let bare = json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "lan6"});
    let mut fixed = bare.clone();
    (fixed["ipam"], fixed["capabilities"]) = (json!({"type": "static"}), json!({"ips": true}));
    let local = json!({"cniVersion": "1.0.0", "type": "bridge", "bridge": "local6", "isGateway": true,
        "ipam": {"type": "host-local", "subnet": "10.91.0.0/24"}});
    lab.in_parallel(&[
        &|lab| _ = check(lab, "bare", &bare, "").exits(0).says("node1 fe80::").says("1500 - ok n/a n/a"),
        &|lab| _ = check(lab, "local", &local, "").exits(0).says("node2 10.91.0.2 1500 n/a - n/a ok"),
        &|lab| {
            check(lab, "fixed", &fixed, "").exits(2).says("its addresses are static");
            let flags = "--address 10.90.6.7/24,10.90.6.8/24 --gateway 10.90.6.1";
            check(lab, "fixed", &fixed, flags).exits(0).says("node2 10.90.6.8 1500 ok - ok n/a");
        },
    ]);
}

/// The tenant may not read events, so the command goes on waiting for the pod that node2 cannot attach.
fn ctrl_c_and_kill(lab: &Lab) {
    let stop = |n: u8, signal: &str| {
        switch(lab, n, &["node1"]);
        lab.create_network(NAMESPACE, &format!("stopped{n}"), &macvlan(n));
        let output = lab.shell(&format!(
            "kubectl-braid check stopped{n} -n {NAMESPACE} --timeout 10m {TENANT} &
            holder() {{ kubectl get overlappingrangeipreservations -n kube-system 10.90.{n}.2 -o 'jsonpath={{.spec.podref}}'; }}
            until holder 2>/dev/null; do kill -0 $!; sleep 1; done
            kill -{signal} $!; wait $!"
        ));
        let job = output.out.trim_start_matches("checks/").trim_end_matches("-0").to_owned();
        assert!(job.starts_with("braid-check-"), "{output:?}");
        (output, job)
    };
    let left = |job: &str| lab.kubectl(&["get", "pods,jobs", "-n", NAMESPACE, "-oname"]).matches(job).count();
    lab.in_parallel(&[
        &|_| {
            let (output, job) = stop(7, "INT");
            output.exits(130).says("Removing the probes");
            assert_eq!(left(&job), 0);
        },
        &|_| {
            let (_, job) = stop(8, "KILL");
            assert!(left(&job) >= 2);
            assert_eq!(lab.get(&["job", "-n", NAMESPACE, &job])["spec"]["activeDeadlineSeconds"], 615);
            // This stands in for waiting that long.
            lab.kubectl(&["patch", "job", "-n", NAMESPACE, &job, "-p", r#"{"spec": {"activeDeadlineSeconds": 1}}"#]);
        },
    ]);
}

fn refusals_and_errors(lab: &Lab) {
    let mut small = macvlan(9);
    small["ipam"]["range"] = "10.90.9.10-10.90.9.12/24".into();
    check(lab, "small", &small, "").exits(2).says("has 3 free, and 2 probes would take more than half");
    check(lab, "small", &small, "--node node3").exits(2).says("node node3 does not exist");
    lab.braid("check absent").exits(2).says("there is no network absent in namespace default");

    let no_probe = check(
        lab,
        "bridge",
        &json!({"cniVersion": "1.0.0", "type": "bridge", "bridge": "bare9"}),
        &format!("--image {BUSYBOX}"),
    );
    no_probe.exits(1).says("[probe-failed] on node1").says("/network-probe");

    // The quota refuses the second pod, and the first must go again.
    lab.create_namespace("one-pod");
    lab.kubectl(&["create", "quota", "one", "-n", "one-pod", "--hard=pods=1"]);
    lab.kubectl(&["wait", "quota/one", "-n", "one-pod", "--for=jsonpath={.status.used.pods}=0", "--timeout=300s"]);
    lab.braid(&format!("check {NAMESPACE}/small -n one-pod --force")).exits(2).says("exceeded quota");
    assert_eq!(lab.kubectl(&["get", "pods,jobs", "-n", "one-pod", "-oname"]), "");
}
