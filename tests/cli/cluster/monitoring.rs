//! Events, metrics and logs.

use std::collections::BTreeSet;

use braid_testkit::{project, text};
use serde_json::{Value, json};

use super::Lab;

const DAEMONS: [(&str, u16); 3] =
    [("rke2-multus", 9631), ("rke2-multus-rke2-whereabouts", 9632), ("rke2-multus-dhcp-daemon", 9633)];

pub(super) fn is_as_documented(lab: &Lab) {
    let ipam = json!({"type": "whereabouts", "range": "10.50.0.0/24", "rangeStart": "10.50.0.9"});
    lab.create_network(
        "default",
        "slip",
        &json!({"cniVersion": "1.0.0", "type": "macvlan", "mastr": "eth1", "ipam": ipam}),
    );
    let pod = lab.create_pod("default", "misled", "node1", "slip,slip");
    pod.wait_running().wait_for_event("SuspectNetworkConfig");
    let report = lab.braid("lint -o json").exits(1).json();
    let [first, second] = [0, 1].map(|index| text(&report["findings"][index]["message"]));
    let warnings: Vec<_> = pod.events().into_iter().filter(|event| event.contains("Suspect")).collect();
    assert_eq!(
        warnings,
        [format!("Warning SuspectNetworkConfig: network default/slip: {first}; network default/slip: {second}")]
    );
    lab.braid("pod misled").exits(0).says(second);

    metrics(lab);
    logs(lab);
}

/// The manual's tables name each family that is served, and no other.
fn metrics(lab: &Lab) {
    let scrape = |(_, port)| {
        lab.on_fabric(&format!("curl -fsS http://10.10.0.11:{port}/metrics http://10.10.0.12:{port}/metrics"))
    };
    // The controller is on one of the two.
    let controller =
        lab.on_fabric("curl -fs http://10.10.0.11:9634/metrics || curl -fsS http://10.10.0.12:9634/metrics");
    let served = DAEMONS.map(scrape).concat() + &controller;
    let family = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        Some(
            name.to_owned()
                + [("counter", "_total"), ("info", "_info")].iter().find(|(k, _)| *k == kind).map_or("", |s| s.1),
        )
    };
    let manual = std::fs::read_to_string(project().join("docs/monitoring.md")).unwrap();
    let rows = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split(['`', '{']).next());
    let documented = rows.filter(|name| name.starts_with("braid_") || name.starts_with("multus_")).map(str::to_owned);
    assert_eq!(served.lines().filter_map(family).collect::<BTreeSet<_>>(), documented.collect());
    assert!(served.contains("braid_whereabouts_pool_used{pool=\"10.50.0.0-24\"} 2\n"), "{served}");
    assert!(!served.contains("misled"), "a pod's name is no bounded label");
}

fn logs(lab: &Lab) {
    let node = lab.pod("default", "office-client").object().unwrap()["spec"]["nodeName"].take();
    let subjects = [("node1", "default/misled"), ("node1", "default/misled"), (text(&node), "default/office-client")];
    for ((daemon, _), (node, pod)) in DAEMONS.into_iter().zip(subjects) {
        let log = lab.kubectl(&["logs", "-n", "kube-system", &lab.daemon_pod(daemon, node).name]);
        // Every service account's token starts so.
        assert!(!log.contains("eyJhbGci"), "{daemon} logs a token");
        let field = |line: &Value, key: &str| text(line.get(key).unwrap_or(&line["span"][key])).to_owned();
        let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        let is_whole = |line: &Value| ["network", "sandbox"].iter().all(|key| !field(line, key).is_empty());
        assert!(lines.iter().any(|line| field(line, "pod") == pod && is_whole(line)), "{daemon}: {log}");
    }
}
