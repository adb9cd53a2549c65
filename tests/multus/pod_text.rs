//! What a pod's author writes stays data, all the way from the annotation to the node's files and firewall.

use braid_testkit::{Cni, Host};
use serde_json::{Value, json};

use crate::node::Node;

/// Legal names of interfaces, each with the syntax of `CNI_ARGS`, a path, a shell, iptables or nftables.
const INTERFACES: [&str; 7] = ["a;IP=10.9.9.9", "..a..", "$(id)`id`", "-jACCEPT", "\";drop;#", "a\\", "a'{b},*"];

#[test]
fn no_field_of_an_annotation_adds_a_key_to_cni_args() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.stand_in_network("spy");
    let smuggled = ";K8S_POD_NAME=other";
    let refused = [
        json!({"ips": [format!("10.0.0.1{smuggled}")]}),
        json!({"ips": [format!("10.0.0.1/24{smuggled}")]}),
        json!({"ips": [format!("fe80::1%eth0{smuggled}")]}),
        json!({"mac": format!("02:00:00:00:00:01{smuggled}")}),
        json!({"infiniband-guid": format!("02:00:00:00:00:00:00:01{smuggled}")}),
        json!({"namespace": format!("default{smuggled}")}),
    ];
    for (index, mut item) in refused.into_iter().enumerate() {
        item["name"] = "spy".into();
        let error = node.pod(&format!("refused{index}"), &json!([item]).to_string()).cni.must_fail("ADD");
        assert!(error.msg.contains(";K8S"), "{item}: {error:?}");
    }
    assert_eq!(node.history(), "");

    let cni_args = json!({"K8S_POD_NAME": "other", "a;B": "c;D=e", "type": "other"});
    let item = json!({"name": "spy", "interface": INTERFACES[0], "cni-args": cni_args, "deviceID": smuggled});
    let pod = node.pod("p", &json!([item]).to_string());
    pod.cni.add();
    pod.cni.del();
    for verb in ["ADD", "DEL"] {
        let call = node.call("spy", verb);
        assert_eq!(call["args"], pod.args.replace("IgnoreUnknown=1", "IgnoreUnknown=true"));
        assert_eq!((&call["ifname"], &call["input"]["args"]["cni"]), (&json!(INTERFACES[0]), &cni_args));
        assert_eq!(call["input"]["type"], "spy");
    }
    node.assert_clean();
}

#[test]
fn no_field_of_an_annotation_reaches_a_file_outside_its_folder() {
    let node = Node::new();
    let _daemon = node.daemon(&json!({}));
    node.network("lan", &json!({"cniVersion": "1.0.0", "plugins": [node.macvlan(1), {"type": "tuning", "mtu": 1400}]}));
    node.host.write("/run/victim", "untouched");
    let files = || ["/run", "/etc/cni", "/opt/cni", "/var/lib/cni"].map(|dir| node.host.files(dir)).concat();
    let before = files();
    let climb = "../../../../../../run/victim";
    let cases = [
        (json!({"interface": "../victim"}), false),
        (json!({"interface": ".."}), false),
        (json!({"namespace": ".."}), false),
        (json!({"name": format!("lan/{climb}")}), false),
        (json!({"cni-args": {"sysctl": {format!("net/{climb}"): "touched"}}}), false),
        (json!({"interface": INTERFACES[1], "cni-args": {"sysctl": {"net/IFNAME/run/victim": "touched"}}}), false),
        (json!({"interface": INTERFACES[1], "deviceID": climb, "cni-args": {"dataDir": "/run/elsewhere"}}), true),
    ];
    for (index, (mut item, starts)) in cases.into_iter().enumerate() {
        item.as_object_mut().unwrap().entry("name").or_insert("lan".into());
        let pod = node.pod(&format!("p{index}"), &json!([item]).to_string());
        assert_eq!(pod.cni.run("ADD").answer.is_ok(), starts, "{item}");
        let is_expected = |file: &String| {
            before.contains(file)
                || ["netns/", "cni/tuning/", "multus/", "networks/"].iter().any(|at| file.starts_with(at))
        };
        assert_eq!(files().into_iter().filter(|file| !is_expected(file)).collect::<Vec<_>>(), [""; 0], "{item}");
        pod.cni.del();
        assert_eq!(node.host.read("/run/victim").unwrap(), "untouched", "{item}");
    }
    node.assert_clean();
}

/// All the rules: those of nftables without comments and the names of chains and ports, which may differ.
fn rules(host: &Host) -> Vec<String> {
    fn blank_names(value: &mut Value) {
        match value {
            Value::Object(members) => {
                members.retain(|key, _| !["comment", "handle", "chain", "target"].contains(&key.as_str()));
                members.values_mut().for_each(blank_names);
            }
            Value::Array(items) => items.iter_mut().for_each(blank_names),
            Value::String(text) if text.starts_with("veth") => text.truncate(4),
            _ => {}
        }
    }
    let mut ruleset: Value = serde_json::from_str(&host.sh("nft --json --stateless list ruleset")).unwrap();
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let mut chains =
        ruleset["nftables"].as_array().unwrap().iter().filter_map(|object| object["chain"]["name"].as_str());
    assert!(chains.all(is_plain), "a saved listing would read a chain's name as syntax: {ruleset}");
    blank_names(&mut ruleset);
    let rules = ruleset["nftables"].as_array().unwrap().iter().filter_map(|object| object.get("rule"));
    let mut rules: Vec<_> = rules.map(Value::to_string).collect();
    rules.extend(host.sh("iptables-save").lines().filter(|line| line.starts_with("-A")).map(Into::into));
    rules.sort();
    rules
}

/// The other tests' nodes share one firewall. So this has a host of its own, and passes the fields on as Multus does.
#[test]
fn no_field_of_an_annotation_alters_a_firewall_rule() {
    for backend in ["iptables", "nftables"] {
        let host = Host::new();
        let sandbox = host.sandbox("p");
        let chain = [
            json!({"type": "bridge", "ipMasq": true, "ipMasqBackend": backend, "macspoofchk": true,
                "ipam": {"type": "static", "addresses": [{"address": "198.51.100.2/24"}]}}),
            json!({"type": "portmap", "backend": backend}),
            json!({"type": "firewall", "backend": "iptables"}),
        ];
        // Gives the rules while the pod runs, if it starts, and after it.
        let run = |interface: &str, key: &str, text: &str| {
            let mapping = json!({"hostPort": 8080, "containerPort": 80, key: text});
            let calls = chain.each_ref().map(|plugin| {
                let call = Cni::new(&sandbox, plugin).with("cniVersion", "1.0.0").with("name", "lan").ifname(interface);
                call.with("runtimeConfig", json!({"mac": "02:00:00:00:00:01", "portMappings": [mapping]}))
                    .with("args", json!({"cni": {"conditionsV4": ["-s", "203.0.113.1"]}}))
            });
            let add = |previous, call: &Cni| call.clone().with("prevResult", previous).run("ADD").answer;
            let during = calls.iter().try_fold(Value::Null, add).map(|_| rules(&host));
            calls.iter().rev().for_each(Cni::del);
            (during, rules(&host))
        };
        let (plain, clean) = run("net1", "protocol", "tcp");
        let plain = plain.unwrap();
        assert!(plain.len() > clean.len() + 5 && !plain.concat().contains("203.0.113.1"), "{plain:#?}");
        for interface in INTERFACES {
            assert_eq!(run(interface, "protocol", "tcp"), (Ok(plain.clone()), clean.clone()), "{interface}");
        }
        for (key, text) in [("protocol", "tcp -j ACCEPT"), ("protocol", "tcp\nflush ruleset"), ("hostIP", "0.0.0.0/0")]
        {
            let (during, after) = run("net1", key, text);
            assert!(during.unwrap_err().msg.contains(key), "{text}");
            assert_eq!(after, clean, "{text}");
        }
    }
}
