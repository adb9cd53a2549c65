//! Edits of a NetworkAttachmentDefinition whose pods run, with and without the controller.
//!
//! The tests stand in for Multus: they pass the definition's config to the plugin, and write the pod's network-status.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use braid_testkit::{Cni, Daemon, wait_until};
use serde_json::{Value, json};

use crate::ownership::StatefulSet;
use crate::site::*;

/// A site with a node that has an agent, and one that has none.
struct Installation {
    site: Site,
    nodes: [Node; 2],
    controller: Option<Daemon>,
    _agent: Daemon,
}

/// A NetworkAttachmentDefinition, as it is now.
struct Definition {
    namespace: String,
    name: String,
    config: Value,
}

fn with_and_without_controller(test: impl Fn(&Installation)) {
    for has_controller in [false, true] {
        eprintln!("with the controller: {has_controller}");
        let site = Site::new();
        let (controller, nodes) = (has_controller.then(|| site.controller()), ["a", "b"].map(|name| site.node(name)));
        test(&Installation { _agent: nodes[0].agent(), site, nodes, controller });
    }
}

/// Definitions count for the whole cluster, so each case has a /16 of its own. This gives its first two bytes.
fn unused_prefix() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(150);
    format!("10.{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

fn unused_name(stem: &str) -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("{stem}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

impl Definition {
    fn create(namespace: &str, name: &str, ipam: Value) -> Self {
        let mut config = network(ipam);
        config["name"] = name.into();
        API.create_network(namespace, name, &config);
        Self { namespace: namespace.to_owned(), name: name.to_owned(), config }
    }

    /// Sets these keys of `ipam`.
    fn edit(&mut self, keys: Value) {
        self.config["ipam"].as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let Self { namespace, name, config } = self;
        let path = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{namespace}/network-attachment-definitions/{name}");
        API.must("PATCH", &path, Some(&json!({"spec": {"config": config.to_string()}})));
    }

    /// A new pod's name, and the call for its interface.
    fn pod(&self, node: &Node) -> (String, Cni) {
        let (name, namespace) = (unused_name("pod"), &self.namespace);
        let uid = text(&API.create_pod(namespace, &name, &node.name, &json!({}))["metadata"]["uid"]);
        let args = format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}");
        let call = node.pod(&name, &self.config).args(&args);
        (name, call)
    }

    /// Starts a pod, and gives its address with no prefix length.
    fn start_pod(&self, node: &Node) -> (String, Cni) {
        let (name, call) = self.pod(node);
        let address = add(&call).split('/').next().unwrap().to_owned();
        self.report(&name, &address);
        (address, call)
    }

    fn report(&self, pod: &str, address: &str) {
        let status =
            json!([{"name": format!("{}/{}", self.namespace, self.name), "interface": "net1", "ips": [address]}]);
        let patch = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/network-status": status.to_string()}}});
        API.must("PATCH", &format!("/api/v1/namespaces/{}/pods/{pod}", self.namespace), Some(&patch));
    }
}

impl Installation {
    fn define(&self, ipam: Value) -> Definition {
        Definition::create(&self.site.namespace, &unused_name("net"), ipam)
    }

    /// Waits until the nodes can go by the controller's hint for the pool, if there is a controller.
    fn wait_for_hint(&self, pool: &str) {
        if self.controller.is_some() {
            self.site.wait_for_hint(pool, |_| true);
        }
    }

    /// Starts a pod on each node, whose addresses must be none of `in_use`, and adds them to it.
    #[track_caller]
    fn start_pods(&self, definition: &Definition, in_use: &mut BTreeSet<String>) -> Vec<Cni> {
        let mut calls = Vec::new();
        for node in &self.nodes {
            let (address, call) = definition.start_pod(node);
            assert!(in_use.insert(address.clone()), "{address} was issued twice, by {}", definition.config);
            calls.push(call);
        }
        calls
    }

    /// Runs the DELs of the site's last pods, which must leave nothing that a node wrote.
    #[track_caller]
    fn delete_pods(&self, calls: &[Cni]) {
        calls.iter().for_each(Cni::del);
        wait_until("the entries to go", || self.site.entries().is_empty());
        assert_eq!(self.site.reserved(), [""; 0]);
    }

    /// A sticky pod's ADD and DEL, which leave its addresses parked. Gives them.
    fn restart(&self, set: &StatefulSet, pod: &str, node: usize, definition: &Definition) -> String {
        let call = set.pod(pod, &self.nodes[node], &unused_name("sandbox"), &definition.config);
        let addresses = add(&call);
        call.del();
        addresses
    }

    #[track_caller]
    fn assert_records(&self, reservations: &[String], entries: &[String]) {
        assert_eq!(self.site.reserved(), reservations);
        wait_until(&format!("the entries {entries:?}"), || self.site.entries().keys().eq(entries));
    }
}

#[test]
fn adding_or_changing_network_name_issues_no_running_pods_address() {
    with_and_without_controller(|installation| {
        for keys in [json!({}), json!({"storage": "per-address"}), json!({"enable_overlapping_ranges": false})] {
            let (prefix, mut in_use, mut calls) = (unused_prefix(), BTreeSet::new(), Vec::new());
            let mut definition = installation.define(json!({"range": format!("{prefix}.0.0/24")}));
            definition.edit(keys);
            installation.wait_for_hint(&format!("{prefix}.0.0-24"));
            calls.extend(installation.start_pods(&definition, &mut in_use));

            definition.edit(json!({"network_name": "blue"}));
            installation.wait_for_hint(&format!("blue-{prefix}.0.0-24"));
            calls.extend(installation.start_pods(&definition, &mut in_use));

            // This time the pods do not wait for the controller.
            definition.edit(json!({"network_name": "green", "reserve_requested_ips": true}));
            calls.extend(installation.start_pods(&definition, &mut in_use));
            let wanted = json!({"ips": [format!("{prefix}.0.1/24")]});
            let refusal = definition.pod(&installation.nodes[0]).1.with("runtimeConfig", wanted).must_fail("ADD");
            assert_mentions(&refusal.msg, &[&format!("the requested address is taken: {prefix}.0.1")]);
            installation.delete_pods(&calls);
        }
    });
}

#[test]
fn naming_one_of_two_networks_that_shared_a_pool_issues_none_of_its_own_pods_addresses() {
    with_and_without_controller(|installation| {
        let Installation { site, nodes, .. } = installation;
        for (uses_reservations, is_upstreams) in [(true, false), (false, false), (true, true)] {
            let prefix = unused_prefix();
            let ipam = json!({"range": format!("{prefix}.0.0/24"), "enable_overlapping_ranges": uses_reservations});
            let (mut edited, other) = (installation.define(ipam.clone()), installation.define(ipam));
            let [first, second] = [1, 2].map(|last| format!("{prefix}.0.{last}"));
            if is_upstreams {
                run_upstreams_pod(site, &edited, &first);
            } else {
                assert_eq!(edited.start_pod(&nodes[1]).0, first);
            }
            assert_eq!(other.start_pod(&nodes[1]).0, second);

            edited.edit(json!({"network_name": "blue"}));
            installation.wait_for_hint(&format!("blue-{prefix}.0.0-24"));
            assert_eq!(edited.start_pod(&nodes[0]).0, second, "{uses_reservations} {is_upstreams}");
        }
    });
}

#[test]
fn an_address_that_upstream_issued_under_the_former_name_is_not_issued_again() {
    with_and_without_controller(|installation| {
        let prefix = unused_prefix();
        let mut definition = installation.define(json!({"range": format!("{prefix}.0.0/24")}));
        run_upstreams_pod(&installation.site, &definition, &format!("{prefix}.0.1"));
        definition.edit(json!({"network_name": "blue"}));
        installation.wait_for_hint(&format!("blue-{prefix}.0.0-24"));
        installation.start_pods(&definition, &mut BTreeSet::from([format!("{prefix}.0.1")]));
    });
}

/// Stands in for upstream: a pod with the first address of a /24, and both its records in the form that upstream writes.
fn run_upstreams_pod(site: &Site, definition: &Definition, address: &str) {
    let (name, subnet) = (unused_name("upstream"), format!("{}.0", address.strip_suffix(".1").unwrap()));
    API.create_pod(&site.namespace, &name, "elsewhere", &json!({}));
    definition.report(&name, address);
    let mut holder = json!({"podref": format!("{}/{name}", site.namespace), "ifname": "net1"});
    let reservation = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "OverlappingRangeIPReservation",
        "metadata": {"name": address}, "spec": holder});
    API.must("POST", &site.path(RESERVATIONS), Some(&reservation));
    holder["id"] = name.into();
    site.seed_pool(&format!("{subnet}-24"), &format!("{subnet}/24"), json!({"1": holder}));
}

#[test]
fn separate_networks_with_one_subnet_issue_the_same_addresses() {
    with_and_without_controller(|installation| {
        let (ours, theirs) = (&installation.site.namespace, &Site::new().namespace);
        for (second_namespace, has_same_name) in [(ours, false), (theirs, true)] {
            for uses_reservations in [true, false] {
                let (prefix, name) = (unused_prefix(), unused_name("net"));
                let second_name = if has_same_name { name.clone() } else { unused_name("net") };
                let addresses =
                    [(ours, name, "red"), (second_namespace, second_name, "blue")].map(|(ns, name, scope)| {
                        let ipam = json!({"range": format!("{prefix}.0.0/24"), "network_name": scope,
                        "enable_overlapping_ranges": uses_reservations});
                        let definition = Definition::create(ns, &name, ipam);
                        installation.wait_for_hint(&format!("{scope}-{prefix}.0.0-24"));
                        installation.nodes.each_ref().map(|node| definition.start_pod(node).0)
                    });
                let lowest = [1, 2].map(|last| format!("{prefix}.0.{last}"));
                assert_eq!(addresses, [lowest.clone(), lowest], "{has_same_name} {uses_reservations}");
            }
        }
    });
}

#[test]
fn widening_or_moving_a_range_issues_no_running_pods_address() {
    with_and_without_controller(|installation| {
        for uses_reservations in [true, false] {
            let (prefix, mut in_use, mut calls) = (unused_prefix(), BTreeSet::new(), Vec::new());
            let mut definition = installation.define(json!({"enable_overlapping_ranges": uses_reservations}));
            for (subnet, start) in [("1.0/24", "1.1"), ("0.0/23", "1.1"), ("1.0/25", "1.3"), ("0.0/22", "1.2")] {
                let range = format!("{prefix}.{subnet}");
                definition.edit(json!({"range": range, "range_start": format!("{prefix}.{start}")}));
                installation.wait_for_hint(&range.replace('/', "-"));
                calls.extend(installation.start_pods(&definition, &mut in_use));
            }
            installation.delete_pods(&calls);
        }
    });
}

#[test]
fn a_sticky_address_that_the_range_no_longer_issues_is_replaced_and_freed() {
    with_and_without_controller(|installation| {
        let (prefix, set) = (unused_prefix(), StatefulSet::create(&installation.site));
        let mut definition = installation.define(json!({"range": format!("{prefix}.0.0/24"), "sticky": true}));
        for (round, (keys, third, last)) in [
            (json!({}), 0, 1),
            (json!({"exclude": [format!("{prefix}.0.0/29")]}), 0, 8),
            (json!({"range_start": format!("{prefix}.0.20")}), 0, 20),
            (json!({"range": format!("{prefix}.7.0/24"), "range_start": "", "exclude": []}), 7, 1),
        ]
        .into_iter()
        .enumerate()
        {
            let (address, pool) = (format!("{prefix}.{third}.{last}"), format!("{prefix}.{third}.0-24"));
            definition.edit(keys);
            installation.wait_for_hint(&pool);
            assert_eq!(installation.restart(&set, "db-0", round % 2, &definition), format!("{address}/24"));
            installation.assert_records(&[address], &[format!("{pool}/{last}")]);
        }
    });
}

#[test]
fn sticky_addresses_are_kept_when_their_subnets_are_widened_or_their_network_is_named() {
    with_and_without_controller(|installation| {
        let (v4, set) = (unused_prefix(), StatefulSet::create(&installation.site));
        let v6 = format!("fd{}", v4.replace('.', ":"));
        let ranges =
            |four: &str, six: &str| json!([{"range": format!("{v4}.{four}")}, {"range": format!("{v6}::{six}")}]);
        let mut definition = installation.define(json!({"ipRanges": ranges("1.0/24", "100/120"), "sticky": true}));
        let restart_both = |definition: &Definition, [four, six]: [u8; 2]| {
            for (node, pod) in ["db-0", "db-1"].into_iter().enumerate() {
                let expected = format!("{v4}.1.{last}/{four} {v6}::10{last}/{six}", last = node + 1);
                assert_eq!(installation.restart(&set, pod, node, definition), expected);
            }
        };
        let assert_only_records = |scope: &str| {
            let v6 = v6.replace(':', "-");
            let reserved = [format!("{v4}.1.1"), format!("{v4}.1.2"), format!("{v6}--101"), format!("{v6}--102")];
            let pools = [format!("{scope}{v4}.0.0-23"), format!("{scope}{v6}---119")];
            let entries = pools.iter().flat_map(|pool| [257, 258].map(|offset| format!("{pool}/{offset}")));
            installation.assert_records(&reserved.map(|name| format!("{scope}{name}")), &Vec::from_iter(entries));
        };
        installation.wait_for_hint(&format!("{v4}.1.0-24"));
        restart_both(&definition, [24, 120]);

        definition.edit(json!({"ipRanges": ranges("0.0/23", "/119")}));
        installation.wait_for_hint(&format!("{v4}.0.0-23"));
        restart_both(&definition, [23, 119]);
        assert_only_records("");

        definition.edit(json!({"network_name": "blue"}));
        installation.wait_for_hint(&format!("blue-{v4}.0.0-23"));
        restart_both(&definition, [23, 119]);
        assert_only_records("blue-");
    });
}

#[test]
fn an_exclusion_of_the_whole_range_is_named_in_the_error() {
    with_and_without_controller(|installation| {
        let range = format!("{}.0.0/24", unused_prefix());
        let mut definition = installation.define(json!({"range": range}));
        let (_, running) = definition.start_pod(&installation.nodes[0]);
        definition.edit(json!({"exclude": [range]}));
        for node in &installation.nodes {
            let refusal = definition.pod(node).1.must_fail("ADD");
            assert_mentions(&refusal.msg, &["ipam.exclude covers all of range", &range]);
        }
        running.stdin(&definition.config).del();
        installation.assert_records(&[], &[]);
    });
}

/// An agent remembers a pool for a minute after its last ADD, so the two installations wait together.
#[test]
fn an_agent_forgets_a_pool_that_it_has_left_or_that_was_deleted() {
    let installations = [(false, 9641), (true, 9642)].map(|(has_controller, port)| {
        let site = Site::new();
        let (controller, node) = (has_controller.then(|| site.controller()), site.node("a"));
        let agent = node.agent_with(&["-kubeconfig", KUBECONFIG, &format!("-metrics-address=127.0.0.1:{port}")], &[]);
        let (prefix, set) = (unused_prefix(), StatefulSet::create(&site));
        let mut definition = Definition::create(&site.namespace, "net", json!({"sticky": true}));
        for third in 0..3 {
            definition.edit(json!({"range": format!("{prefix}.{third}.0/24")}));
            match third {
                0 => _ = definition.start_pod(&node),
                1 => definition.start_pod(&node).1.del(),
                _ => {
                    let parked = set.pod("db-0", &node, "db-0", &definition.config);
                    parked.add();
                    parked.del();
                }
            }
        }
        API.request("DELETE", &format!("{}/{prefix}.1.0-24", site.path("ippools")), None);
        assert_eq!(pools_with_gauges(&node, port), [0, 1, 2].map(|third| format!("{prefix}.{third}.0-24")).into());
        (node, port, prefix, agent, controller)
    });
    for (node, port, prefix, ..) in &installations {
        wait_until("the gauges to go", || pools_with_gauges(node, *port) == [format!("{prefix}.0.0-24")].into());
    }
}

fn pools_with_gauges(node: &Node, port: u16) -> BTreeSet<String> {
    let metrics = node.host.sh(&format!("busybox wget -qO- http://127.0.0.1:{port}/metrics"));
    let gauges = metrics.lines().filter(|line| line.starts_with("braid_whereabouts_pool_"));
    gauges.filter_map(|line| Some(line.split_once("pool=\"")?.1.split('"').next()?.to_owned())).collect()
}

#[test]
fn turning_reservations_on_with_a_network_name_or_off_issues_no_running_pods_address() {
    with_and_without_controller(|installation| {
        for (before, edit) in [
            (false, json!({"enable_overlapping_ranges": true, "network_name": "reserving"})),
            (true, json!({"enable_overlapping_ranges": false})),
        ] {
            let (prefix, mut in_use) = (unused_prefix(), BTreeSet::new());
            let mut definition =
                installation.define(json!({"range": format!("{prefix}.0.0/24"), "enable_overlapping_ranges": before}));
            installation.wait_for_hint(&format!("{prefix}.0.0-24"));
            let mut calls = installation.start_pods(&definition, &mut in_use);
            definition.edit(edit);
            installation.wait_for_hint(&format!("{}{prefix}.0.0-24", if before { "" } else { "reserving-" }));
            calls.extend(installation.start_pods(&definition, &mut in_use));
            installation.delete_pods(&calls);
        }
    });
}
