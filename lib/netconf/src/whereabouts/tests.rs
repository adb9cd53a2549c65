use braid_cni::{Args, Severity};
use serde_json::json;

use super::*;

fn config(mut ipam: Value) -> Value {
    ipam["type"] = "whereabouts".into();
    json!({"name": "net", "ipam": ipam})
}

fn keys(ipam: Value) -> Keys {
    Keys::of(&config(ipam), &mut Vec::new()).unwrap()
}

fn lowest(ipam: Value) -> Vec<String> {
    keys(ipam).network("net").unwrap().ranges.iter().map(|range| range.free(&[], 1)[0].to_string()).collect()
}

fn request(ipam: Value, args: &str) -> Result<Request> {
    let keys = keys(ipam.clone());
    Request::new(&keys, &keys.network("net")?, &config(ipam), &Args::parse(args)?)
}

#[test]
fn every_form_of_range_starts_where_upstreams_does() {
    for (ipam, expected) in [
        (json!({"range": "192.168.2.225/28"}), "192.168.2.225"),
        (json!({"range": "192.168.2.230/28"}), "192.168.2.225"),
        (json!({"RANGE": "010.001.1.0/024", "range_start": "010.1.1.020"}), "10.1.1.20"),
        (json!({"range": "10.0.0.5-10.0.0.9/24", "range_start": "10.0.0.7"}), "10.0.0.5"),
        (json!({"range": "10.0.0.0/24", "range_start": "junk", "leader_lease_duration": -1}), "10.0.0.1"),
        (json!({"range": "10.0.0.0/24", "exclude": ["10.0.0.3/30", "10.0.0.4"]}), "10.0.0.5"),
        (json!({"range": "10.0.0.0/23", "range_start": "10.0.0.255"}), "10.0.0.255"),
        (json!({"range": "10.0.0.0/24", "gateway": "10.0.0.01"}), "10.0.0.2"),
        (json!({"range": "00fd00:0000::/64"}), "fd00::1"),
    ] {
        assert_eq!(lowest(ipam.clone()), [expected], "{ipam}");
    }
    let listed = json!([{"range": "fd00::/64", "range_start": "fd00::10", "exclude": ["fd00::10"]}]);
    assert_eq!(lowest(json!({"range": "10.0.0.0/24", "ipRanges": listed})), ["10.0.0.1", "fd00::11"]);
}

#[test]
fn a_bad_value_is_an_error_that_names_its_key() {
    let good = "10.0.0.0/24";
    for (ipam, key) in [
        (json!({"range": "10.0.0.0/33"}), "ipam.range"),
        (json!({"range": "10.0.0.0/31"}), "ipam.range"),
        (json!({"range": "::ffff:10.0.0.0/120"}), "ipam.range"),
        (json!({"range": "10.0.1.1-10.0.0.9/24"}), "ipam.range"),
        (json!({"subnet": good}), "ipam.range is missing"),
        (json!({"range": 5}), "ipam.range"),
        (json!({"range": good, "exclude": ["010.0.0.1"]}), "ipam.exclude[0]"),
        (json!({"ipRanges": [{"range": good}, {}]}), "ipam.ipRanges[1].range"),
        (json!({"ipRanges": [{"range": good, "range_end": "x"}]}), "ipam.ipRanges[0].range_end"),
        (json!({"range": good, "exclude": ["10.0.0.0/16"]}), "ipam.exclude covers all of range 10.0.0.0/24"),
        (json!({"range": good, "ipRanges": [{"range": good, "exclude": [good]}]}), "ipam.ipRanges[0].exclude covers"),
        (json!({"range": "10.0.0.1-10.0.0.1/24", "gateway": "10.0.0.1"}), "ipam.gateway takes all"),
        (json!({"range": "10.0.0.0/30", "gateway": "10.0.0.1", "exclude": ["10.0.0.2"]}), "exclude and ipam.gateway"),
        (json!({"range": good, "gateway": "x"}), "ipam.gateway"),
        (json!({"range": good, "network_name": "Blue"}), "ipam.network_name"),
        (json!({"range": good, "storage": "etcd"}), "ipam.storage"),
        (json!({"range": good, "storage": "per-address", "enable_overlapping_ranges": false}), "ipam.storage"),
        (json!({"range": good, "sticky": true, "enable_overlapping_ranges": false}), "ipam.sticky"),
        (json!({"range": good, "node_slice_size": "/20"}), "ipam.node_slice_size"),
        (json!({"addresses": [{"address": "10.0.0.1"}]}), "ipam.addresses[0]"),
    ] {
        let findings = lint(&config(ipam.clone()));
        let error = findings.iter().find(|finding| finding.severity == Severity::Error);
        assert!(error.is_some_and(|error| error.message.contains(key)), "{ipam}: {findings:?}");
    }
}

#[test]
fn what_is_silently_ignored_draws_a_warning() {
    for (ipam, word) in [
        (json!({"range": "192.0.2.0/27", "rangeStart": "192.0.2.3"}), "range_start"),
        (json!({"range": "192.0.2.0/27", "range_end": "192.0.2.99"}), "range_end"),
        (json!({"ipRanges": [{"range": "192.0.2.0/27", "range_start": "192.0.3.1"}]}), "[0].range_start"),
        (json!({"range": "192.0.2.0/27", "exclude": ["192.0.3.0/30"]}), "is outside the range 192.0.2.0/27"),
        (json!({"ipRanges": [{"range": "192.0.2.0/27"}], "exclude": ["192.0.2.1"]}), "exclude"),
    ] {
        let findings = lint(&config(ipam));
        assert!(
            matches!(&findings[..], [one] if one.severity == Severity::Warning && one.message.contains(word)),
            "{findings:?}"
        );
    }
    let inert =
        json!({"range": "192.0.2.0/27", "range_end": "192.0.2.31", "datastore": "kubernetes", "sleep_for_race": 1});
    assert_eq!(lint(&config(inert)), []);
}

#[test]
fn the_flat_file_fills_only_what_the_network_leaves_empty() {
    let file = json!({"range": "10.9.0.0/24", "gateway": "10.9.0.1", "dns": {"domain": "file", "search": ["a"]},
                      "enable_overlapping_ranges": false, "storage": "per-address", "sticky": true});
    let mut merged = keys(json!({"ipRanges": [{"range": "fd00::/64"}], "dns": {"domain": "own"}, "sticky": false}));
    merged.fill_from(keys(file.clone()));
    let network = merged.network("net").unwrap();
    assert_eq!((network.ranges.len(), network.storage, network.sticky), (2, Storage::PerAddress, false));
    assert_eq!((merged.dns.domain.as_str(), &merged.dns.search[..]), ("own", &["a".to_owned()][..]));

    let mut unreserved = keys(json!({"enable_overlapping_ranges": false}));
    unreserved.fill_from(keys(file));
    assert_eq!(unreserved.network("net").unwrap().storage, Storage::PoolOnly);
}

#[test]
fn the_result_has_allocated_then_fixed_addresses_and_a_gateway_of_the_right_family() {
    let ipam = json!({"range": "10.0.0.0/24", "gateway": "10.0.0.1", "addresses": [{"address": "10.1.0.5/24"}]});
    let request = request(ipam, "IP=10.2.0.5/24, 10.3.0.5/24;GATEWAY=10.2.0.1").unwrap();
    let result = request.result(&["10.0.0.2/24".parse().unwrap(), "fd00::1/64".parse().unwrap()]);
    let expected = json!([
        {"address": "10.0.0.2/24", "gateway": "10.0.0.1"}, {"address": "fd00::1/64"}, {"address": "10.1.0.5/24"},
        {"address": "10.2.0.5/24", "gateway": "10.2.0.1"}, {"address": "10.3.0.5/24"},
    ]);
    assert_eq!(json!(result.ips), expected);
    assert_eq!(request.check_fits_legacy_result().unwrap_err().code, braid_cni::Code::INCOMPATIBLE_VERSION);
}

#[test]
fn a_requested_address_must_be_one_that_a_range_would_issue() {
    let ipam = json!({"reserve_requested_ips": true, "gateway": "10.0.0.1",
                      "ipRanges": [{"range": "fd00::/64"}, {"range": "10.0.0.0/24"}]});
    assert_eq!(request(ipam.clone(), "IP=10.0.0.9/16,10.0.0.9").unwrap().wanted, [None, "10.0.0.9".parse().ok()]);
    for (ips, cause) in
        [("10.0.0.1", "the gateway"), ("10.1.0.1", "in no range"), ("10.0.0.8,10.0.0.9", "a second one")]
    {
        let error = request(ipam.clone(), &format!("IP={ips}")).unwrap_err();
        assert!(error.msg.contains(cause), "{error}");
    }
}

#[test]
fn a_plugin_list_yields_its_whereabouts_networks_under_its_own_name() {
    let list = json!({"name": "outer", "plugins": [{"type": "tuning"}, config(json!({"range": "10.0.0.0/24"}))]});
    let networks = Network::all_in(&list, "nad", None);
    assert!(matches!(&networks[..], [Ok(network)] if network.name == "outer"), "{networks:?}");
}
