//! Whereabouts' parsers on damaged input: its config, the node's records, the agent's socket and the cluster's objects.

use braid_cni::{Args, Severity};
use braid_fuzz::{check, json, json_bytes, text};
use braid_netconf::whereabouts::{Keys, Network, Range, Request, lint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::names;
use crate::node::agent::wire::Operation;
use crate::node::record::Record;
use crate::protocol::Mode;
use crate::store::hint::Hint;
use crate::store::ownership::{OWNER, Ownership};

fn configs() -> Vec<Value> {
    let ipams = [
        json!({"range": "10.0.0.5-10.0.0.99/24", "exclude": ["10.0.0.8/30", "10.0.0.20"], "gateway": "10.0.0.6",
            "network_name": "lan", "storage": "per-address", "sticky": true, "routes": [{"dst": "0.0.0.0/0"}]}),
        json!({"ipRanges": [{"range": "fd00::/64", "range_start": "fd00::5", "exclude": ["fd00::/120"]},
            {"range": "10.0.0.0/29", "range_end": "10.0.0.4"}], "reserve_requested_ips": true,
            "addresses": [{"address": "10.1.0.2/24", "gateway": "10.1.0.1"}]}),
        json!({"range": "010.0.0.0/16", "node_slice_size": "/24", "enable_overlapping_ranges": false}),
    ];
    let whole = |mut ipam: Value| {
        ipam["type"] = "whereabouts".into();
        json!({"ipam": ipam, "runtimeConfig": {"ips": ["10.0.0.3/29"]}})
    };
    ipams.map(whole).into()
}

fn network(config: &Value) -> Option<(Keys, Network)> {
    let keys = Keys::of(config, &mut Vec::new()).ok()?;
    keys.network("lan").ok().map(|network| (keys, network))
}

fn record() -> Value {
    let pool = json!({"networkName": "lan", "subnet": "10.0.0.0/24"});
    json!({"format": 1, "holder": {"id": "c", "podref": "shop/web", "ifname": "net1"}, "podUid": "u",
        "sandbox": {"bootId": "b", "netns": "/run/netns/c", "inode": 7, "directory": [1, 2]},
        "network": {"name": "lan", "networkName": "lan", "storage": "pool", "auto": true, "sliceLength": null, "sticky": true,
            "ranges": [{"subnet": "10.0.0.0/24", "first": "10.0.0.5", "last": "10.0.0.99", "excluded": ["10.0.0.8/30"]}]},
        "statefulSet": {"name": "web", "uid": "s"},
        "backend": {"kubeconfig": "/etc/kubeconfig", "server": "https://127.0.0.1", "namespace": "kube-system"},
        "holdings": [{"pool": pool, "address": "10.0.0.5", "claimed": "2026-01-01T00:00:00.5Z", "receipt": null,
            "mirrored": {"uid": "r", "resourceVersion": "7"}}], "complete": true, "queued": false})
}

fn assert_labels_are_valid(owner: &Ownership) {
    let is_valid = |value: &String| value.len() <= 63 && names::is_object_name(value);
    assert!(owner.labels().values().all(is_valid), "{:?}", owner.labels());
}

#[test]
fn a_network_that_is_accepted_issues_only_its_own_addresses_under_valid_names() {
    check(json(configs()), |config| {
        let findings = lint(&config);
        let Some((keys, network)) = network(&config) else {
            assert!(findings.iter().any(|finding| finding.severity == Severity::Error));
            return false;
        };
        for (range, pool) in network.ranges.iter().zip(network.pools("node")) {
            let free = range.free(&[], 3);
            assert_eq!(free.len() as u128, range.capacity().min(3));
            assert!(names::is_object_name(&pool.name()), "{}", pool.name());
            for address in free {
                assert!(range.issues(address) && range.subnet().contains(&address), "{address}");
                assert!(names::is_object_name(&names::reservation_name(&network.network_name, address)));
            }
        }
        Request::new(&keys, &network, &config, &Args::default()).is_ok()
    });
}

#[test]
fn a_pod_can_reserve_only_what_the_range_issues() {
    let config = json!({"ipam": configs()[1]["ipam"]});
    let (keys, network) = network(&config).unwrap();
    check(text(&["IP=10.0.0.3/29,fd00::1:1;GATEWAY=10.1.0.9", "IP=10.0.0.4"]), |args| {
        let Ok(request) = Request::new(&keys, &network, &config, &Args::parse_lenient(&args)) else { return false };
        let mut wanted = request.wanted.iter().zip(&network.ranges);
        assert!(wanted.all(|(wanted, range)| wanted.is_none_or(|address| range.issues(address))));
        true
    });
}

#[test]
fn a_record_on_the_disk_or_the_socket_is_kept_whole_and_gives_valid_labels() {
    let operations = vec![json!({"add": {"record": record(), "wanted": [null]}}), json!({"del": {"record": record()}})];
    check(json_bytes(operations), |line| {
        let record = match serde_json::from_slice(&line) {
            Ok(Operation::Add(add)) => add.record,
            Ok(Operation::Del(del)) => del.record,
            Err(_) => return false,
        };
        assert_eq!(serde_json::from_value::<Record>(json!(record)).unwrap(), record);
        for pool in record.network.pools("node").iter().chain(record.holdings.iter().map(|holding| &holding.pool)) {
            assert_labels_are_valid(&record.ownership("node", pool, Mode::Mirrored));
        }
        true
    });
}

#[test]
fn the_owner_of_a_reservation_give_valid_labels_whoever_edited_them() {
    let record: Record = serde_json::from_value(record()).unwrap();
    check(json(vec![json!(record.ownership("node", &record.holdings[0].pool, Mode::Mirrored))]), |owner| {
        let annotations = Some([(OWNER.to_owned(), owner.to_string())].into());
        Ownership::of(&ObjectMeta { annotations, ..ObjectMeta::default() }).inspect(assert_labels_are_valid).is_some()
    });
}

#[test]
fn the_key_of_a_pool_entry_names_one_address_or_none() {
    let subnets = ["10.0.0.0/24", "255.255.255.0/24", "fd00::/64", "::/0"].map(|subnet| subnet.parse().unwrap());
    check(text(&["7", "255", "18446744073709551615", "340282366920938463463374607431768211455"]), |key| {
        let read = subnets.map(|subnet| names::entry_address(subnet, &key).map(|address| (subnet, address)));
        for (subnet, address) in read.into_iter().flatten() {
            let written = names::entry_key(subnet, address).unwrap();
            assert_eq!(names::entry_address(subnet, &written), Some(address));
        }
        read.iter().any(Option::is_some)
    });
}

#[test]
fn a_hint_offers_only_addresses_of_the_range_whoever_edited_it() {
    let hint =
        json!({"pool": "p", "mirrored": true, "held": 3, "free": "1 5 340282366920938463463374607431768211455 9"});
    check(json(vec![hint]), |hint| {
        let Ok(hint) = serde_json::from_value::<Hint>(hint) else { return false };
        for range in ["10.0.0.0/24", "::/0", "ffff::/16"].map(|subnet| Range::whole(subnet.parse().unwrap()).unwrap()) {
            assert!(range.free(&[&hint.not_free(range.subnet())], 9).iter().all(|address| range.issues(*address)));
        }
        true
    });
}
