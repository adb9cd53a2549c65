//! The state of a node and a pod as lines of text, without what differs from run to run.

use std::collections::BTreeSet;

use braid_testkit::Sandbox;
use serde_json::Value;

use crate::rig::Endpoint;

/// The start of the MAC addresses that tests choose. Others are random, and are masked.
pub const CHOSEN_MAC: &str = "02:00:00:00:00";

/// Attributes that are counters, timers or ids, or that follow the carrier after a delay.
const UNSTABLE: &str = "altnames ifindex link_index link_netnsid operstate tentative nodad valid_life_time preferred_life_time \
    bridge_id root_id designated_root designated_port id_port no state promiscuity allmulti inet6_addr_gen_mode \
    mii_status link_failure_count active_slave queue_id";

const KERNEL: &str = "ip -4 route show table all; ip -6 route show table all; ip -4 rule; ip -6 rule";

pub struct Snapshot(pub Vec<String>);

impl Snapshot {
    /// Links, addresses, routes, routing rules and VLANs of the node and the pod.
    pub fn of_links(pod: &Sandbox) -> Self {
        Self([namespace("node", &pod.host), namespace("pod", pod)].concat())
    }

    /// Also traffic control, firewall rules, forwarding and files. Upstream repeats a filter's action, to no effect.
    pub fn of_all(pod: &Sandbox) -> Self {
        let script = r#"
            tc qdisc show | grep -E 'tbf|ingress' | sed 's/refcnt [0-9]* //'
            for link in $(ls /sys/class/net); do tc filter show dev $link ingress | grep -vE 'index|order 2|^\s*$'; done || true
            for save in iptables-save ip6tables-save; do $save | sed -n "s/^\(-A\|:CNI\)/$save &/p" | nl; done
            nft list tables | grep -E 'cni_|bridge' | while read -r table; do
                nft list $table | awk -v table="$table" '/^\tchain/ {chain = $2} /^\t\t[^c]/ {print table, chain, $0}'
            done
            cd /proc/sys/net; grep . ipv4/ip_forward ipv6/conf/all/forwarding ipv4/conf/*/route_localnet | grep ':1$' || true
            grep -r . /var/lib/cni | sort | tr -d '\r'"#;
        let rest: Vec<_> = pod.host.sh(script).lines().map(|line| format!("node: {}", mask(line))).collect();
        Self([Self::of_links(pod).0, rest].concat())
    }

    /// Keeps the lines that hold none of `words`.
    pub fn without(mut self, words: &[&str]) -> Self {
        self.0.retain(|line| !words.iter().any(|word| line.contains(word)));
        self
    }

    #[track_caller]
    pub fn assert_same(&self, expected: &Self, what: &str) {
        let [found, expected] = [self, expected].map(|snapshot| {
            let numbered = |(at, line)| (line, snapshot.0[..at].iter().filter(|earlier| *earlier == line).count());
            snapshot.0.iter().enumerate().map(numbered).collect::<BTreeSet<_>>()
        });
        let extra = found.difference(&expected).map(|(line, _)| format!("+ {line}\n"));
        let missing = expected.difference(&found).map(|(line, _)| format!("- {line}\n"));
        let difference: String = extra.chain(missing).collect();
        assert!(difference.is_empty(), "{what}:\n{difference}");
    }
}

fn namespace(name: &str, place: &impl Endpoint) -> Vec<String> {
    let text = place.shell(&format!("ip -json -details address; bridge -json vlan; {KERNEL}")).unwrap();
    let mut text = text.lines();
    let mut lines = Vec::new();
    for kind in ["link", "vlans"] {
        for link in serde_json::from_str::<Vec<Value>>(text.next().unwrap()).unwrap() {
            flatten(&format!("{kind} {}", link["ifname"]), &link, &mut lines);
        }
    }
    // These come and go with the carrier and with duplicate address detection.
    let is_automatic = |line: &&str| line.contains("table local") || line.contains("fe80::") || line.contains("ff00::");
    let is_local = |line: &&str| ["local ", "broadcast ", "anycast "].iter().any(|kind| line.starts_with(kind));
    lines.extend(text.filter(|line| !is_automatic(line) && !is_local(line)).map(|line| line.replace(" linkdown", "")));
    lines.iter().map(|line| format!("{name}: {}", mask(line))).collect()
}

fn flatten(path: &str, value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::Object(object) if object.get("scope").is_some_and(|scope| scope == "link") => {}
        Value::Object(object) => {
            let is_port_id = |key: &str| key == "id" && path.contains("slave");
            for (key, value) in object.iter().filter(|(key, _)| !key.ends_with("timer") && !is_port_id(key)) {
                if !UNSTABLE.split_whitespace().any(|unstable| unstable == key) {
                    flatten(&format!("{path} {key}"), value, lines);
                }
            }
        }
        Value::Array(items) if items.iter().all(|item| item.get("vlan").is_some()) => {
            lines.extend(items.iter().map(|item| format!("{path} {item}")));
        }
        Value::Array(items) => items.iter().for_each(|item| flatten(path, item, lines)),
        Value::String(flag) if ["LOWER_UP", "NO-CARRIER", "M-DOWN"].contains(&flag.as_str()) => {}
        _ => lines.push(format!("{path} {value}")),
    }
}

/// Replaces random MAC addresses and veth names.
pub fn mask(line: &str) -> String {
    let is_boundary = |c: char| !c.is_ascii_alphanumeric() && c != ':';
    let mask_word = |piece: &str| {
        let word = piece.trim_end_matches(is_boundary);
        let is_mac = word.len() == 17 && word.matches(':').count() == 5 && !word.contains("::");
        match word {
            _ if is_mac && !word.starts_with(CHOSEN_MAC) => piece.replacen(word, "MAC", 1),
            _ if word.len() == 12 && word.starts_with("veth") => piece.replacen(word, "VETH", 1),
            _ => piece.to_owned(),
        }
    };
    line.trim().split_inclusive(is_boundary).map(mask_word).collect()
}
