//! `lint -f`, which needs no cluster.

use std::process::Command;

use braid_testkit::{braid, items, project};
use serde_json::{Value, json};

use crate::output::Output;

const MISTAKES: &str = include_str!("fixtures/mistakes.yaml");

fn lint(arguments: &[&str], input: &[u8]) -> Output {
    let mut command = Command::new(braid("kubectl-braid"));
    Output::of(command.current_dir(project()).env("KUBECONFIG", "/nowhere").arg("lint").args(arguments), input)
}

/// Each finding without its place in the file.
fn findings(input: &[u8]) -> Vec<String> {
    let report = lint(&["-f", "-", "-o", "json"], input).exits(1).json();
    let mut all: Vec<_> =
        items(&report["findings"]).map(|each| format!("{} {}", each["object"], each["message"])).collect();
    all.sort();
    all
}

#[test]
fn the_examples_have_no_finding() {
    let count = braid_testkit::project().join("examples").read_dir().unwrap().count();
    assert_eq!(
        lint(&["-f", "examples"], b"").exits(0).out,
        format!("No findings in {count} networks and {count} pods.\n")
    );
}

#[test]
fn each_mistake_is_named_with_its_place() {
    assert_eq!(lint(&["-f", "-"], MISTAKES.as_bytes()).exits(1).out, include_str!("fixtures/mistakes.txt"));
}

#[test]
fn how_a_file_was_saved_changes_nothing() {
    let objects: Vec<Value> = serde_saphyr::from_multiple(MISTAKES).unwrap();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let windows = format!("\u{feff}{}", MISTAKES.replace('\n', "\r\n"));
    let expected = findings(MISTAKES.as_bytes());
    for (form, bytes) in [
        ("CRLF and a byte-order mark", windows.clone().into_bytes()),
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("a Latin-1 comment", [b"# caf\xe9\n", MISTAKES.as_bytes()].concat()),
        ("empty documents", format!("---\n{}---\n", MISTAKES.replace("---\n", "--- # a\n# b\n---\n\n")).into_bytes()),
        ("files joined with cat", MISTAKES.replace("---\n", "---\n\u{feff}").into_bytes()),
        ("a YAML List", serde_saphyr::to_string(&list).unwrap().into_bytes()),
        ("a JSON List", format!("\u{feff}{list:#}").replace("  \"", "\t\"").into_bytes()),
        ("a JSON array", json!(objects).to_string().into_bytes()),
        ("JSON objects in a row", objects.iter().flat_map(|object| format!("{object:#}\n").into_bytes()).collect()),
    ] {
        assert_eq!(findings(&bytes), expected, "{form}");
    }
}

fn network(config: &str) -> Value {
    json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": {"name": "lan"},
        "spec": {"config": format!(r#"{{"type": "macvlan", {config}}}"#)}})
}

fn workload(kind: &str, replicas: u8, networks: &str, limits: &str) -> Value {
    let resources: Value = serde_json::from_str(&format!(r#"{{"limits": {{{limits}}}}}"#)).unwrap();
    let template = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": networks}},
        "spec": {"containers": [{"name": "c", "resources": resources}]}});
    json!({"kind": kind, "metadata": {"name": "app"}, "spec": {"replicas": replicas, "template": template}})
}

#[test]
fn each_finding_goes_once_its_remedy_is_followed() {
    let with_ipam = |ipam: &str| network(&format!(r#""master": "eth1", "ipam": {{{ipam}}}"#));
    let shared = |more: &str| with_ipam(&format!(r#""type": "whereabouts", {more}"#));
    let (lan, fixed) = (network(r#""master": "eth1""#), network(r#""master": "eth1", "mac": "02:00:00:00:00:07""#));
    let mut with_device = lan.clone();
    with_device["metadata"]["annotations"] = json!({"k8s.v1.cni.cncf.io/resourceName": "example.com/vf"});
    let (deployment, mac) = (workload("Deployment", 2, "lan", ""), r#"[{"name": "lan", "mac": "02:00:00:00:00:07"}]"#);
    let before = shared(r#""range": "10.0.0.0/24""#);
    let by_ordinal = |last| shared(&format!(r#""range": "10.0.0.1-10.0.0.{last}/24", "by_ordinal": true"#));
    let (set, claim) = (workload("StatefulSet", 3, "lan", ""), r#"[{"name": "lan", "ipam-claim-reference": "vm"}]"#);
    let (mut other_set, with_ips) = (set.clone(), claim.replace('}', r#", "ips": ["10.0.1.1/24"]}"#));
    other_set["metadata"]["name"] = "other".into();
    let mut later_set = other_set.clone();
    later_set["spec"]["ordinals"] = json!({"start": 3});
    let persistent = network(
        r#""master": "eth1", "allowPersistentIPs": true, "ipam": {"type": "whereabouts", "range": "10.0.0.0/24"}"#,
    );
    for (faulty, finding, corrected) in [
        (json!([by_ordinal(2), set]), "has no address for ordinal 2", json!([by_ordinal(3), set])),
        (json!([by_ordinal(9), deployment]), "needs a StatefulSet's replica", json!([before, deployment])),
        (
            json!([by_ordinal(9), set, other_set]),
            "default/app the same addresses",
            json!([by_ordinal(9), set, later_set]),
        ),
        (
            json!([persistent, workload("StatefulSet", 1, &with_ips, "")]),
            "and ips both choose the addresses",
            json!([persistent, workload("StatefulSet", 1, claim, "")]),
        ),
        (
            json!([network(r#""mtu": 1400"#)]),
            "name the link, or its subnet",
            json!([network(r#""master": "10.0.0.0/24""#)]),
        ),
        (
            json!([shared(r#""range": "10.0.1.0/24", "gateway": "10.0.0.1""#)]),
            "gateway 10.0.0.1 is outside subnet 10.0.1.0/24",
            json!([shared(r#""range": "10.0.1.1-10.0.1.254/23", "gateway": "10.0.0.1""#)]),
        ),
        (
            json!([with_ipam(r#""type": "dhcp""#)]),
            r#"set ipam.suppress to ["gateway"]"#,
            json!([with_ipam(r#""type": "dhcp", "suppress": ["gateway"]"#)]),
        ),
        (
            json!([fixed, deployment]),
            "each of its pods has MAC 02:00:00:00:00:07",
            json!([network(r#""master": "eth1", "stableMac": true"#), deployment]),
        ),
        (
            json!([workload("DaemonSet", 0, mac, "")]),
            "each of its pods has MAC",
            json!([workload("StatefulSet", 1, mac, "")]),
        ),
        (
            json!([workload("Deployment", 1, mac, ""), workload("StatefulSet", 1, mac, "")]),
            "deployment default/app also has MAC",
            json!([workload("Deployment", 1, mac, ""), workload("StatefulSet", 1, &mac.replace("07", "08"), "")]),
        ),
        (
            json!([with_device, deployment]),
            r#"set "example.com/vf": 1 in a container's resources.limits"#,
            json!([with_device, workload("Deployment", 2, "lan", r#""example.com/vf": 1"#)]),
        ),
        (
            json!([before, shared(r#""range": "10.0.0.0/24", "network_name": "blue""#)]),
            r#"ipam.network_name changes from "" to "blue""#,
            json!([before, shared(r#""range": "10.0.0.0/23""#)]),
        ),
    ] {
        lint(&["-f", "-"], faulty.to_string().as_bytes()).exits(1).says(finding).says("1 finding in");
        lint(&["-f", "-"], corrected.to_string().as_bytes()).exits(0);
    }
}

#[test]
fn a_nodes_own_config_file_is_checked_too() {
    lint(&["-f", "-"], br#"{"plugins": [{"type": "bridge", "isGatway": true, "isDefaultGateway": true}]}"#)
        .exits(1)
        .says("1 finding in")
        .says(r#"<stdin>:1: warning: key "isGatway" is ignored; did you mean "isGateway"? (plugins[0])"#);
}

#[test]
fn a_file_that_cannot_be_parsed_is_a_finding_and_the_others_are_still_checked() {
    let bomb = (1..40).fold("a0: &a0 [x]\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    for (input, finding) in [
        ("kind: Pod\nmetadata:\n  name: a\n b: [\n", "<stdin>:4:2: error: invalid YAML"),
        ("{\"kind\": \"Pod\",\n \"a\" 1}", "<stdin>:2:6: error: invalid JSON"),
        ("just words", "<stdin>:1: error: this is not a Kubernetes object"),
        ("apiVersion: v1\nKind: Pod", "<stdin>:1: error: the object has no \"kind\""),
        ("apiVersion: v1\nkind: pod\nspec: {containers: []}", "kind \"pod\" is unknown; did you mean \"Pod\"?"),
        (&"[".repeat(50_000), "error: invalid JSON: recursion limit exceeded"),
        (&bomb, "error: invalid YAML"),
    ] {
        lint(&["-f", "-", "-f", "examples/dhcp.yaml"], input.as_bytes())
            .exits(1)
            .says(finding)
            .says("1 finding in 1 network");
    }
}

#[test]
fn no_input_is_an_error_and_not_a_pass() {
    lint(&["-f", "-"], b"# nothing\n").exits(2).says("error: <stdin> holds nothing to check");
    lint(&["-f", "absent.yaml"], b"").exits(2).says("error: cannot read absent.yaml: No such file");
    lint(&[], b"").exits(2).says("error: there is no kubeconfig");
}

#[test]
fn subfolders_are_read_only_on_request() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("inner")).unwrap();
    std::os::unix::fs::symlink("..", folder.path().join("inner/loop")).unwrap();
    for (name, content) in [("a.yml", "kind: Pod"), ("README.md", "["), ("inner/b.yaml", "[")] {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let path = folder.path().to_str().unwrap();
    lint(&["-f", path], b"").exits(0).says("No findings in 0 networks and 1 pod.");
    lint(&["-Rf", path], b"").exits(1).says("inner/b.yaml:1").says("1 finding in");
}
