//! Multus's parsers on damaged input: annotations, definitions, settings, the socket and the sandbox's record.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_cluster::NetworkStatus;
use braid_cni::runtime::Attachment;
use braid_cni::{Args, CniResult, Version, json::Object};
use braid_fuzz::{check, json, json_bytes, text};
use serde_json::{Value, json};

use crate::delegate::{self, Delegate, Origin};
use crate::record::Record;
use crate::settings::Settings;
use crate::{Selection, device, parse_definition, parse_networks, protocol, status};

fn annotation() -> Value {
    json!([{"name": "lan", "namespace": "shop", "interface": "data0", "ips": ["10.0.0.2/24", "fd00::2"],
        "mac": "02:00:00:00:00:01", "infiniband-guid": "02:00:00:00:00:00:00:01", "deviceID": "0000:01:00.1",
        "cni-args": {"mtu": 1400, "note": "text"}, "default-route": ["10.0.0.1"],
        "portMappings": [{"hostPort": 80, "containerPort": 8080, "protocol": "tcp", "hostIP": "10.0.0.9"}],
        "bandwidth": {"ingressRate": 8000, "ingressBurst": 8000}}])
}

fn definition() -> Value {
    json!({"cniVersion": "1.0.0", "plugins": [
        {"type": "bridge", "args": {"cni": {"mtu": 9000}}, "ipam": {"type": "static"}, "capabilities": {"ips": true}},
        {"type": "portmap", "capabilities": {"portMappings": true}}]})
}

fn sandbox() -> Attachment {
    let args = Args::parse("K8S_POD_NAME=web").unwrap();
    Attachment { container_id: "c".into(), ifname: "eth0".into(), args, ..Attachment::default() }
}

fn selections(annotation: &Value) -> Option<Vec<Selection>> {
    parse_networks(&annotation.to_string(), "home", &mut Vec::new()).ok()
}

fn planned(definition: &Value, selection: &Selection) -> Option<Delegate> {
    let network = parse_definition("lan", &definition.to_string()).ok()?;
    let attachment = Attachment { ifname: selection.interface.clone().unwrap_or("net1".into()), ..sandbox() };
    Delegate::new(network.into(), Origin::Annotation, attachment, &selection.request, None).ok()
}

/// DEL has only the record, so whatever is planned must come back from it.
fn assert_is_recorded_whole(delegate: Delegate) {
    let record = Record { delegates: vec![delegate], found: true, ..Record::default() };
    let stored = record.to_json();
    assert_eq!(Record::read(Some(stored.to_string().as_bytes()), Vec::new(), &sandbox()).to_json(), stored);
}

#[test]
fn a_list_of_names_is_safe_in_paths_or_gets_a_short_error() {
    check(
        text(&["lan", "shop/lan@data0, a.b ,c@d", r#"[{"name": "a.b", "interface": "c"}]"#, r#"["a/b"]"#]),
        |annotation| {
            let parsed = parse_networks(&annotation, "home", &mut Vec::new());
            let Ok(items) = parsed.inspect_err(|error| assert!(error.msg.chars().count() < 300)) else { return false };
            for item in items {
                assert!(!item.name.contains(['/', ';', '%']) && !item.qualified_name().contains(".."));
                assert!(item.interface.is_none_or(|name| !name.contains(['/', ' '])));
            }
            true
        },
    );
}

#[test]
fn an_annotation_adds_no_argument_changes_no_key_of_a_network_and_names_no_other_folder() {
    check(json(vec![annotation()]), |annotation| {
        let Some(selections) = selections(&annotation) else { return false };
        for selection in &selections {
            let delegate = planned(&definition(), selection).unwrap();
            let passed = Args::parse(&delegate.attachment_for_add().unwrap().args.to_string()).unwrap();
            assert!(passed.iter().all(|(key, _)| ["K8S_POD_NAME", "IP", "MAC"].contains(&key)), "{passed}");
            assert_eq!(passed.get("K8S_POD_NAME"), Some("web"));
            for (plugin, defined) in delegate.network.plugins.iter().zip(definition()["plugins"].as_array().unwrap()) {
                let mut keys = plugin.config.keys().chain(defined.as_object().unwrap().keys());
                assert!(keys.all(|key| key == "args" || defined.get(key) == plugin.config.get(key)));
            }
            let info = device::info_path(&selection.qualified_name(), "c", delegate.ifname());
            assert_eq!(info.parent(), device::info_path("lan", "c", "net1").parent());
            assert_is_recorded_whole(delegate);
        }
        true
    });
}

#[test]
fn a_definition_that_can_be_planned_can_be_recorded() {
    let selection = selections(&annotation()).unwrap().remove(0);
    check(json(vec![definition(), definition()["plugins"][0].clone()]), |definition| {
        planned(&definition, &selection).map(assert_is_recorded_whole).is_some()
    });
}

#[test]
fn a_damaged_record_loses_no_element_and_can_be_saved_again() {
    let delegate = planned(&definition(), &selections(&annotation()).unwrap()[0]).unwrap();
    let ours = Record { delegates: vec![delegate], ..Record::default() }.to_json();
    let plugin = BASE64.encode(r#"{"type": "ptp"}"#);
    let upstreams = json!([{"Name": "primary", "Bytes": BASE64.encode(r#"{"name": "primary", "type": "ptp"}"#)},
        {"Name": "shop/lan", "CNINetworkConfigList": {"Name": "lan", "CNIVersion": "0.4.0", "Plugins": [{"Bytes": plugin}]}}]);
    let size = |record: &Record| record.delegates.len() + record.damaged.len();
    check(json_bytes(vec![ours, upstreams]), |text| {
        let record = Record::read(Some(&text), Vec::new(), &sandbox());
        if let Ok(elements) = serde_json::from_slice::<Vec<Value>>(&text) {
            assert_eq!(size(&record), elements.len());
        }
        let again = Record::read(Some(record.to_json().to_string().as_bytes()), Vec::new(), &sandbox());
        assert_eq!(size(&again), size(&record));
        record.found && record.damaged.is_empty()
    });
}

#[test]
fn a_request_on_the_socket_reads_the_same_when_it_is_sent_again() {
    let config = json!({"cniVersion": "1.0.0", "name": "multus", "runtimeConfig": {"portMappings": [{"HostPort": 1}]}});
    let request = json!({"config": BASE64.encode(config.to_string()), "interfaceAttributes": annotation()[0],
        "env": {"CNI_COMMAND": "ADD", "CNI_CONTAINERID": "c", "CNI_NETNS": "/run/netns/c", "CNI_IFNAME": "eth0",
            "CNI_ARGS": "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"}});
    check(json_bytes(vec![request]), |body| {
        let Ok(protocol::ReceivedCall { call, .. }) = protocol::decode_call(&body) else { return false };
        let again = protocol::decode_call(protocol::encode_call(&call, None, Default::default()).as_bytes());
        let again = again.unwrap().call;
        assert_eq!(delegate::sandbox_of(&again), delegate::sandbox_of(&call));
        assert_eq!((again.verb, again.stdin), (call.verb, call.stdin));
        true
    });
}

#[test]
fn any_result_that_a_plugin_can_give_makes_a_status_that_can_be_read() {
    let result = json!({"Result": {"cniVersion": "1.1.0", "routes": [{"dst": "::/0", "gw": "fd00::1"}],
        "interfaces": [{"name": "veth0"}, {"name": "net1", "mac": "02:00:00:00:00:01", "sandbox": "/n", "mtu": 1500}],
        "ips": [{"address": "10.0.0.2/24", "gateway": "10.0.0.1", "interface": 1}], "dns": {"search": ["a"]}}});
    check(json_bytes(vec![result]), |reply| {
        let Ok(result): Result<CniResult, _> = protocol::decode_result(&reply) else { return false };
        let entries = status::entries("lan", true, &result, None);
        assert_eq!(NetworkStatus::parse(&NetworkStatus::render(&entries)), entries);
        result.to_json(Version::LATEST).unwrap();
        true
    });
}

#[test]
fn settings_mean_the_same_in_the_daemons_file_as_in_the_runtimes() {
    let settings = json!({"clusterNetwork": "calico", "defaultNetworks": ["a"], "systemNamespaces": ["kube-system"],
        "namespaceIsolation": true, "globalNamespaces": "a, b", "cniDir": "/var/lib/cni", "pluginTimeoutSeconds": 5,
        "daemonWaitSeconds": 5, "delegates": [definition()]});
    check(json(vec![settings]), |config| {
        let Ok(own) = Settings::new(&config, &Object::new()) else { return false };
        let laid_over = Settings::new(&json!({}), &config.as_object().cloned().unwrap_or_default()).unwrap();
        assert_eq!((own.daemon_wait(), &own.cni_dir), (laid_over.daemon_wait(), &laid_over.cni_dir));
        assert!(std::time::Instant::now().checked_add(own.plugin_timeout()).is_some());
        true
    });
}
