//! The contract's parsers on damaged input.

use braid_fuzz::{check, json, json_bytes, text};
use serde_json::{Value, json};

use crate::runtime::{Attachment, Cache, Network};
use crate::{Call, CniResult, Mac, Version, ip};

fn is_one_name(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(['/', '\0'])
}

fn results() -> Vec<Value> {
    let dns = json!({"nameservers": ["10.0.0.53"], "domain": "test", "search": ["a"], "options": ["b"]});
    let route = json!({"dst": "0.0.0.0/0", "gw": "10.0.0.1", "mtu": 1400, "priority": 5, "table": 7, "scope": 0});
    vec![
        json!({"cniVersion": "1.1.0", "dns": dns, "routes": [route],
            "interfaces": [{"name": "net1", "mac": "02:00:00:00:00:01", "sandbox": "/run/netns/a", "mtu": 1500}],
            "ips": [{"address": "10.0.0.2/24", "gateway": "10.0.0.1", "interface": 0}, {"address": "fd00::2/64"}]}),
        json!({"cniVersion": "0.2.0", "ip4": {"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [route]},
            "ip6": {"ip": "fd00::2/64"}, "dns": dns}),
    ]
}

#[test]
fn a_result_that_is_read_can_be_written_in_every_version_and_read_again() {
    check(json(results()), |value| {
        let Ok(result) = CniResult::from_json(&value, Version::LATEST, "") else { return false };
        for version in [Version::V0_1_0, Version::V0_3_0, Version::V1_0_0, Version::LATEST] {
            // The oldest shape cannot express a result with no address.
            if version == Version::V0_1_0 && result.ips.is_empty() {
                continue;
            }
            let written = result.to_json(version).unwrap();
            assert_eq!(CniResult::from_json(&written, version, "").unwrap().to_json(version).unwrap(), written);
        }
        true
    });
}

#[test]
fn a_call_has_names_that_are_safe_in_paths_or_gets_a_short_error() {
    let config = json!({"cniVersion": "1.1.0", "name": "lan", "type": "macvlan", "prevResult": results()[0],
        "cni.dev/valid-attachments": [{"containerID": "c", "ifname": "net1"}]});
    check((json_bytes(vec![config]), text(&["abc123"]), text(&["net1"])), |(stdin, id, ifname)| {
        let variable = |name: &str| match name {
            "CNI_COMMAND" => Some("ADD".to_owned()),
            "CNI_CONTAINERID" => Some(id.clone()),
            "CNI_IFNAME" => Some(ifname.clone()),
            _ => Some("/any".to_owned()),
        };
        let read = Call::new(variable, stdin).and_then(|call| {
            assert!([&call.network, &call.container_id, &call.ifname].iter().all(|name| is_one_name(name)));
            call.prev_result().and(call.valid_attachments())
        });
        read.inspect_err(|error| assert!(error.msg.chars().count() < 300 && !error.msg.contains('\n'))).is_ok()
    });
}

#[test]
fn a_huge_number_leaves_room_for_its_key() {
    let error = CniResult::from_json(&json!({"cniVersion": 1e300}), Version::LATEST, "").unwrap_err();
    assert_eq!(error.msg, "expected a string, not floating point 1e300 (in \"cniVersion\")");
}

#[test]
fn a_network_has_a_name_that_is_safe_in_paths_and_plugins_with_types() {
    let plugin = json!({"type": "bridge", "capabilities": {"ips": true}, "ipam": {"type": "static"}});
    let list = json!({"name": "lan", "cniVersions": ["0.4.0", "1.1.0"], "disableCheck": "true", "plugins": [plugin]});
    check(json(vec![list, json!({"name": "lan", "cniVersion": "0.3.1", "type": "ptp"})]), |config| {
        let Ok(network) = Network::new(config) else { return false };
        assert!(is_one_name(&network.name) && !network.plugins.is_empty());
        assert!(network.plugins.iter().all(|plugin| !plugin.kind.is_empty()));
        true
    });
}

#[test]
fn a_damaged_cache_entry_never_hides_the_others_or_names_a_file_elsewhere() {
    let dir = tempfile::tempdir().unwrap();
    let (cache, entry) = (Cache::under(&dir.path().join("state")), dir.path().join("state/results/damaged"));
    let network = Network::new(json!({"name": "lan", "cniVersion": "1.0.0", "type": "ptp"})).unwrap();
    let sound = Attachment { container_id: "sound".into(), ifname: "net1".into(), ..Attachment::default() };
    cache.put(&network, &sound, &CniResult::default()).unwrap();
    check(json_bytes(vec![serde_json::from_str(include_str!("runtime/libcni-cache.json")).unwrap()]), |content| {
        std::fs::write(&entry, content).unwrap();
        let listed = cache.list(None).unwrap();
        assert_eq!(listed.last().unwrap().attachment, sound);
        for damaged in listed.iter().rev().skip(1) {
            let Attachment { container_id, ifname, .. } = &damaged.attachment;
            let removed = cache.remove(&damaged.network.name, &damaged.attachment);
            assert!(removed.is_err() || is_one_name(container_id) && is_one_name(ifname));
        }
        listed.len() == 2
    });
}

#[test]
fn an_address_that_is_accepted_holds_no_syntax_and_reads_the_same_when_printed() {
    let samples = ["10.0.0.1", "10.0.0.1/24", "fd00::1", "::ffff:10.0.0.1/120", "02:00:00:00:00:01", "0200.0000.0001"];
    check(text(&samples), |text| {
        let accepted = [
            ip::parse_addr(&text).map(|read| assert_eq!(ip::parse_addr(&read.to_string()), Ok(read))),
            ip::parse_cidr(&text).map(|read| assert_eq!(ip::parse_cidr(&read.to_string()), Ok(read))),
            text.parse::<Mac>().map(|read| assert_eq!(read.to_string().parse(), Ok(read))),
        ];
        let is_accepted = accepted.iter().any(Result::is_ok);
        assert!(!is_accepted || text.chars().all(|c| c.is_ascii_hexdigit() || ".:/-".contains(c)));
        is_accepted
    });
}
