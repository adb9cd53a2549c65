//! Every reference plugin's config reader on damaged input.

use braid_cni::Severity;
use braid_fuzz::{check, json};
use serde_json::{Value, json};

fn configs() -> Vec<Value> {
    let mac = "02:00:00:00:00:01";
    let ranges = json!([[{"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.5", "rangeEnd": "10.0.0.9", "gateway": "10.0.0.1"},
        {"subnet": "10.0.1.0/30"}], [{"subnet": "fd00::/64"}]]);
    vec![
        json!({"type": "bandwidth", "ingressRate": 8000, "ingressBurst": 8000, "shapedSubnets": ["10.0.0.0/8"],
            "runtimeConfig": {"bandwidth": {"egressRate": 8000, "egressBurst": 8000}}}),
        json!({"type": "bond", "mode": "active-backup", "miimon": "100", "failOverMac": 1, "mtu": 1500,
            "linksInContainer": true, "links": [{"name": "net1"}, {"name": "net2"}]}),
        json!({"type": "bridge", "bridge": "br0", "mtu": 1500, "ipMasq": true, "args": {"cni": {"mac": mac}},
            "vlanTrunk": [{"id": 5}, {"minID": 10, "maxID": 20}], "ipMasqBackend": "nftables"}),
        json!({"type": "dummy", "ipam": {"type": "static"}}),
        json!({"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "ADMIN", "ingressPolicy": "same-bridge"}),
        json!({"type": "flannel", "subnetFile": "/run/a.env", "dataDir": "/var/lib/a", "runtimeConfig": {"mac": mac},
            "delegate": {"type": "bridge", "mtu": 1400}, "ipam": {"routes": [{"dst": "10.96.0.0/12"}]}}),
        json!({"type": "host-device", "device": "eth1", "runtimeConfig": {"deviceID": "0000:01:00.1"}}),
        json!({"ipam": {"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0", "gw": "10.0.0.1"}]}}),
        json!({"type": "ipvlan", "master": "eth1", "mode": "l3s", "mtu": 1500, "vlanId": 5, "nodeAccess": true}),
        json!({"type": "loopback"}),
        json!({"type": "macvlan", "master": "eth1", "mode": "vepa", "mac": mac, "runtimeConfig": {"mac": mac}}),
        json!({"type": "portmap", "markMasqBit": 13, "conditionsV4": ["-s", "10.0.0.0/8"], "runtimeConfig":
            {"portMappings": [{"hostPort": 80, "containerPort": 80, "protocol": "UDP", "hostIP": "10.0.0.9"}]}}),
        json!({"type": "ptp", "mtu": 1500, "ipam": {"type": "host-local", "subnet": "10.0.0.0/29"}}),
        json!({"type": "sbr", "table": 100}),
        json!({"ipam": {"type": "static", "addresses": [{"address": "10.0.0.2/24", "gateway": "10.0.0.1"}]}}),
        json!({"type": "tap", "mac": mac, "multiQueue": true, "owner": 1000, "group": 1000}),
        json!({"type": "tuning", "mtu": 1400, "args": {"cni": {"sysctl": {"net.ipv4.conf.IFNAME.arp_filter": "1"}}}}),
        json!({"type": "vlan", "master": "eth1", "vlanId": 5}),
        json!({"type": "vrf", "vrfname": "blue", "table": 100}),
    ]
}

#[test]
fn every_plugin_has_a_valid_sample() {
    for (name, config) in crate::reference_plugin_names().zip(configs()) {
        assert!(config["type"] == name || config["ipam"]["type"] == name, "{name}");
        assert!(crate::reference::lint(&config).iter().all(|finding| finding.severity != Severity::Error), "{name}");
    }
    assert_eq!(crate::reference_plugin_names().count(), configs().len());
}

#[test]
fn a_config_gets_findings_of_one_short_line_and_gives_out_only_runs_of_one_family() {
    let parse = |config: Value| {
        let findings = crate::reference::lint(&config);
        assert!(findings.iter().all(|found| found.message.chars().count() < 300 && !found.message.contains('\n')));
        for run in crate::issued_addresses(&config) {
            assert!(run.start() <= run.end() && run.start().is_ipv4() == run.end().is_ipv4(), "{run:?}");
        }
        findings.is_empty()
    };
    configs().chunks(7).for_each(|samples| check(json(samples.to_vec()), parse));
}
