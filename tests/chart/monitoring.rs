//! The alert rules, as the chart renders them.

use braid_testkit::{Cluster, items, text};
use serde_json::{Value, json};

use crate::project::{self, shell};
use crate::render::{everything, render};

fn rules_with(values: &Value) -> Value {
    let mut values = everything(values);
    values["monitoring"]["alerts"] = true.into();
    render(&values).find("PrometheusRule", "rke2-multus").unwrap()["spec"].clone()
}

fn rules() -> Value {
    rules_with(&json!({}))
}

fn alert_names(rules: &Value) -> Vec<&str> {
    items(&rules["groups"]).flat_map(|group| items(&group["rules"])).map(|rule| text(&rule["alert"])).collect()
}

const NOT_READY_TAINT: &str =
    r#"kube_node_spec_taint{node="a",key="node.kubernetes.io/not-ready",effect="NoSchedule"}"#;

/// The series that every case has, unless it gives other values for one. Pod `b` is a controller that does not lead.
const BACKGROUND: [(&str, &str); 6] = [
    (r#"braid_whereabouts_pool_size{pool="a"}"#, "100x90"),
    (NOT_READY_TAINT, "1x90"),
    (r#"braid_build_info{version="1"}"#, "1x90"),
    (r#"braid_controller_leader{pod="a"}"#, "1x90"),
    (r#"braid_controller_leader{pod="b"}"#, "0x90"),
    (r#"braid_controller_mirroring{pod="b"}"#, "0x90"),
];

/// For each alert: a series, its values each minute when all is well, and its values in trouble.
const CASES: [(&str, &str, &str, &str); 15] = [
    ("BraidDaemonDown", r#"up{braid_component="multus"}"#, "1x80 0x3", "0x90"),
    ("BraidCallsFailing", r#"braid_dhcp_call_duration_seconds_count{outcome="failure"}"#, "0x75 1x15", "0+1x90"),
    ("BraidPodMissingNetworks", "braid_multus_bypassed_pods", "0x90", "1x90"),
    ("BraidNetworkBroken", "braid_multus_broken_interfaces", "0x60 3x20 0 3x1", "0x80 3x10"),
    ("BraidNodeHeld", r#"kube_node_status_condition{node="a",condition="Ready",status="true"}"#, "0x90", "1x90"),
    ("BraidPoolNearlyFull", r#"braid_whereabouts_pool_used{pool="a"}"#, "89x90", "90x90"),
    ("BraidAddressLost", "braid_whereabouts_lost_addresses_total", "0 1x90", "0x70 1x20"),
    ("BraidSweepFailing", "braid_whereabouts_sweep_failures_total", "0x75 1x15", "0+1x90"),
    ("BraidLeaseNearExpiry", "braid_dhcp_leases_near_expiry", "0x90", "2x90"),
    ("BraidLeaseLost", "braid_dhcp_leases_lost_total", "0 1x90", "0x70 1x20"),
    ("BraidVersionSkew", r#"braid_build_info{version="2"}"#, "_x60 1x30", "1x90"),
    ("BraidControllerNoLeader", r#"braid_controller_leader{pod="a"}"#, "1x75 stale _x5 1x10", "1x60 stale"),
    ("BraidControllerNotMirroring", r#"braid_controller_mirroring{pod="a"}"#, "0x10 1x40 0x40", "0x90"),
    ("BraidPoolTooLarge", r#"braid_controller_pool_too_large{pool="a"}"#, "0x90", "1x90"),
    ("BraidAdmissionNotRegistered", "braid_controller_admission_registered", "1x75 0x15", "0x90"),
];

#[test]
fn each_alert_fires_in_trouble_and_only_then() {
    let rules = rules();
    assert_eq!(alert_names(&rules), CASES.map(|case| case.0));
    let scenario = |alert: &str, series: &str, values: &str, firing: u8| {
        let background = BACKGROUND.into_iter().filter(|(other, _)| *other != series);
        let input =
            background.chain([(series, values)]).map(|(series, values)| json!({"series": series, "values": values}));
        json!({
            "interval": "1m",
            "input_series": Vec::from_iter(input),
            "promql_expr_test": [{
                "expr": format!(r#"count(ALERTS{{alertstate="firing", alertname="{alert}"}}) or vector(0)"#),
                "eval_time": "83m",
                "exp_samples": [{"labels": "{}", "value": firing}],
            }],
        })
    };
    let tests: Vec<_> = CASES
        .iter()
        .flat_map(|(alert, series, well, trouble)| {
            [scenario(alert, series, well, 0), scenario(alert, series, trouble, 1)]
        })
        .collect();
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("rules.json"), rules.to_string()).unwrap();
    std::fs::write(dir.path().join("test.json"), json!({"rule_files": ["rules.json"], "tests": tests}).to_string())
        .unwrap();
    shell(&format!("cd {}; promtool check rules rules.json; promtool test rules test.json", dir.path().display()));
}

#[test]
fn a_release_without_the_controller_or_one_of_its_jobs_has_no_alert_about_it() {
    let rules = rules_with(&json!({"whereabouts": {"controller": {"enabled": false}}}));
    assert!(alert_names(&rules).contains(&"BraidDaemonDown") && !rules.to_string().contains("braid_controller"));
    let only_services = rules_with(&json!({"whereabouts": {"enabled": false}, "admission": {"enabled": false}}));
    assert_eq!(alert_names(&only_services), [alert_names(&rules), vec!["BraidControllerNoLeader"]].concat());
}

/// Scrapes as the PodMonitor would: at the port named `metrics` of each pod with Braid's label.
pub fn assert_alerts_use_served_metrics(cluster: &Cluster) {
    let pods =
        cluster.get(&["pods", "-A", "-lapp.kubernetes.io/part-of=braid", "--field-selector=status.phase=Running"]);
    let mut served = String::new();
    for pod in items(&pods["items"]) {
        for port in items(&pod["spec"]["containers"][0]["ports"]).filter(|port| port["name"] == "metrics") {
            let address = format!("{}:{}", text(&pod["status"]["podIP"]), port["containerPort"]);
            served += &cluster.on_fabric(&format!("curl -fsS http://{address}/metrics"));
        }
    }
    let grep = "grep -oE 'braid_(multus|whereabouts|controller|dhcp|build)_[a-z_]+'";
    let names = project::try_shell(grep, &rules().to_string()).unwrap();
    for name in names.lines() {
        // The line that declares a family has no suffix.
        let family = ["_count", "_total", "_info"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
        assert!(served.contains(&format!("# TYPE {family} ")), "no daemon serves {name}");
    }
}
