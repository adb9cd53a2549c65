use serde_json::{Value, json};

use super::*;

const POD: &str = "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web.v2-0;K8S_POD_UID=u-1;stray";

fn config(ipam: &Value) -> Config {
    Config::parse(&json!({"ipam": ipam}), &mut Vec::new()).unwrap()
}

fn try_profile(ipam: &Value, container: &str, args: &str) -> Result<ClientProfile> {
    let key = AttachmentKey { container_id: container.into(), network: "lan".into(), ifname: "net1".into() };
    super::profile(&config(ipam), &key, &Args::parse_lenient(args))
}

fn profile(ipam: &Value) -> ClientProfile {
    try_profile(ipam, "c1", POD).unwrap()
}

#[test]
fn the_parameter_list_is_upstreams() {
    let cases: [(Value, &[u8]); 5] = [
        (json!({}), &[3, 1]),
        (json!({"request": [{"option": "121"}, {"option": "subnet-mask"}]}), &[121, 1, 3]),
        (json!({"request": [{"option": "subnet-mask"}, {"skipDefault": true}]}), &[1]),
        (json!({"request": [{"skipDefault": true}]}), &[1, 3, 15, 6]),
        (json!({"useDNS": true}), &[3, 1, 6, 15, 119]),
    ];
    for (ipam, codes) in cases {
        assert_eq!(profile(&ipam).options[&55], codes, "{ipam}");
    }
}

#[test]
fn client_ids_follow_the_configuration() {
    let provided = |kind: Value| json!({"provide": [{"option": "61", "fromArg": "K8S_POD_NAME", "type": kind}]});
    let cases = [
        (json!({}), "\0c1/lan/net1", false),
        (json!({"clientID": "pod-uid"}), "\0u-1/lan/net1", true),
        (json!({"clientID": "pod-name"}), "\0shop/web.v2-0/lan/net1", true),
        (provided(Value::Null), "web.v2-0", false),
        (provided(0.into()), "\0web.v2-0", false),
        (json!({"provide": [{"option": "61", "fromArg": "ABSENT", "type": 0}]}), "\0c1/lan/net1", false),
    ];
    for (ipam, id, outlives_sandbox) in cases {
        let profile = profile(&ipam);
        assert_eq!(
            (profile.client_id.as_slice(), profile.outlives_sandbox),
            (id.as_bytes(), outlives_sandbox),
            "{ipam}"
        );
    }
}

#[test]
fn a_long_sandbox_id_is_cut_as_upstream_cuts_it_and_long_pod_names_stay_distinct() {
    let long = "x".repeat(300);
    assert_eq!(try_profile(&json!({}), &long, "").unwrap().client_id, format!("\0{}", &long[..254]).as_bytes());
    let [first, second] = ["0", "1"].map(|end| {
        let args = format!("K8S_POD_NAMESPACE=shop;K8S_POD_NAME={long}{end}");
        try_profile(&json!({"clientID": "pod-name"}), "c1", &args).unwrap().client_id
    });
    assert!(first != second && first.len() == 255);
}

#[test]
fn an_argument_outranks_a_value_and_a_later_element_an_earlier_one() {
    let options = profile(&json!({"provide": [
        {"option": "host-name", "value": "fallback", "fromArg": "K8S_POD_NAMESPACE"},
        {"option": "user-class", "value": "first"},
        {"option": "77", "value": "second", "fromArg": "ABSENT"},
        {"option": "77", "value": ""},
        {"option": "60"},
    ], "sendHostname": true}))
    .options;
    assert_eq!(options, BTreeMap::from([(12, b"shop".to_vec()), (55, vec![3, 1]), (77, b"second".to_vec())]));
}

#[test]
fn a_pods_name_becomes_one_dns_label_and_only_on_request() {
    assert_eq!(profile(&json!({"sendHostname": true})).options[&12], b"web-v2-0");
    assert_eq!(host_name(&format!("{}.b", "A".repeat(62))), "a".repeat(62).as_bytes());
    assert!(!profile(&json!({})).options.contains_key(&12));
}

#[test]
fn what_cannot_be_sent_is_refused_by_name() {
    let long_arg = try_profile(&json!({"provide": [{"option": "12", "fromArg": "A"}]}), "c", &format!("A={:256}", 1));
    assert!(long_arg.unwrap_err().msg.starts_with("CNI_ARGS \"A\" is too long"));
    assert!(try_profile(&json!({"clientID": "pod-uid"}), "c", "").unwrap_err().msg.contains("K8S_POD_UID"));
    let many: Vec<_> = (200..205).map(|code| json!({"option": code.to_string(), "value": "x".repeat(255)})).collect();
    assert!(try_profile(&json!({"provide": many}), "c", "").unwrap_err().msg.contains("1200 fit"));
}

#[test]
fn a_duid_is_distinct_for_each_attachment_and_as_stable_as_the_client_id() {
    let duid = |ipam: Value, container: &str, network: &str, ifname: &str| {
        let key = AttachmentKey { container_id: container.into(), network: network.into(), ifname: ifname.into() };
        ipv6_profile(&config(&ipam), &key, &Args::parse_lenient(POD)).unwrap().client_id
    };
    let long = "n".repeat(255);
    let attachments = [("c1", "lan", "net1"), ("c2", "lan", "net1"), ("c1", &long, "net1"), ("c1", &long, "net2")];
    let duids = attachments.map(|(container, network, ifname)| duid(json!({}), container, network, ifname));
    assert_eq!(std::collections::BTreeSet::from_iter(&duids).len(), 4);
    assert_eq!(
        duids[0],
        [0, 4, 163, 16, 85, 181, 212, 47, 137, 38, 153, 150, 226, 171, 253, 123, 118, 254],
        "a release that changed this would lose every lease"
    );
    let [first, second] = ["c1", "c2"].map(|container| duid(json!({"clientID": "pod-name"}), container, "lan", "net1"));
    assert_eq!(first, second);
}
