//! EndpointSlices, and what CoreDNS makes of them.

use braid_testkit::{items, text, tool, wait_for, wait_until};
use serde_json::{Value, json};

use crate::site::{ACCOUNT, API, OWN, Site, network};

const NETWORK: &str = "k8s.v1.cni.cncf.io/service-network";
const SELECTOR: &str = "services.braid/selector";
const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

impl Site {
    /// A headless Service of the pods with `app=db` on the network `lan`.
    fn publish(&self, name: &str, mut spec: Value) {
        spec["clusterIP"] = "None".into();
        self.create_service(name, &json!({NETWORK: "lan", SELECTOR: "app=db"}), &spec);
    }

    fn pod_manifest(&self, name: &str, port: u16) -> Value {
        let container = json!({"name": "main", "image": "none", "ports": [{"name": "sql", "containerPort": port}]});
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "node1", "containers": [container]},
            "metadata": {"name": name, "namespace": self.namespace, "labels": {"app": "db"}}})
    }

    fn start_pod(&self, name: &str, interfaces: &[&[&str]]) {
        API.must("POST", &self.path("pods", ""), Some(&self.pod_manifest(name, 5432)));
        self.attach(name, interfaces);
        self.set_ready(name, true);
    }

    fn network_status(&self, interfaces: &[&[&str]]) -> String {
        let primary = json!({"name": "cbr0", "interface": "eth0", "ips": ["10.42.0.9"], "default": true});
        let other = json!({"name": "elsewhere/lan", "interface": "other", "ips": ["10.1.0.250"]});
        let name = format!("{}/lan", self.namespace);
        let own =
            (1..).zip(interfaces).map(|(n, ips)| json!({"name": name, "interface": format!("net{n}"), "ips": ips}));
        Value::from_iter([primary, other].into_iter().chain(own)).to_string()
    }

    fn attach(&self, pod: &str, interfaces: &[&[&str]]) {
        self.annotate("pods", pod, json!({STATUS: self.network_status(interfaces)}));
    }

    fn annotate(&self, plural: &str, name: &str, annotations: Value) {
        API.must("PATCH", &self.path(plural, name), Some(&json!({"metadata": {"annotations": annotations}})));
    }

    fn set_ready(&self, pod: &str, is_ready: bool) {
        let condition = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let status = json!({"phase": "Running", "podIPs": [{"ip": "10.42.0.9"}], "conditions": [condition]});
        API.must("PATCH", &self.path("pods", &format!("{pod}/status")), Some(&json!({"status": status})));
    }

    fn slices_path(&self) -> String {
        format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", self.namespace)
    }

    fn slices(&self, service: &str) -> Vec<Value> {
        API.list(&format!("{}?labelSelector=kubernetes.io/service-name={service}", self.slices_path()))
    }

    /// Each endpoint as its address, its ports, and the conditions that hold.
    fn endpoints(&self, service: &str) -> Vec<String> {
        let mut all = Vec::new();
        for slice in self.slices(service) {
            let ports: String = items(&slice["ports"]).map(|port| format!(":{}", port["port"])).collect();
            all.extend(items(&slice["endpoints"]).map(|endpoint| {
                let holding = ["ready", "serving", "terminating"].into_iter();
                let holding = holding.filter(|name| endpoint["conditions"][name].as_bool().unwrap());
                holding.fold(format!("{}{ports}", text(&endpoint["addresses"][0])), |line, name| line + " " + name)
            }));
        }
        all.sort();
        all
    }

    #[track_caller]
    fn expect(&self, service: &str, expected: &[&str]) {
        wait_until(&format!("{service} to have {expected:?}"), || self.endpoints(service) == expected);
    }

    #[track_caller]
    fn expect_event(&self, service: &str, reason: &str, words: &str) {
        let uid = API.must("GET", &self.path("services", service), None)["metadata"]["uid"].take();
        let path =
            format!("{}?fieldSelector=involvedObject.uid={},reason={reason}", self.path("events", ""), text(&uid));
        wait_until(&format!("{reason} on {service}"), || {
            API.list(&path).iter().any(|it| text(&it["message"]).contains(words))
        });
    }
}

/// Waits until CoreDNS answers with just these records, each known by its end.
#[track_caller]
fn expect_dns(kind: &str, name: &str, expected: &[&str]) {
    let query = format!("{} nslookup -type={kind} {name} 127.0.0.1", tool("busybox").display());
    wait_until(&format!("{kind} of {name} to be {expected:?}"), || {
        let (Ok(reply) | Err(reply)) = API.host().try_sh(&query);
        let records: Vec<_> =
            reply.lines().filter(|line| line.starts_with("Address: ") || line.contains(" = ")).collect();
        let is_answer = !records.is_empty() || reply.contains("NXDOMAIN");
        let has = |end: &&str| records.iter().any(|record| record.ends_with(end));
        is_answer && records.len() == expected.len() && expected.iter().all(has)
    });
}

#[test]
fn a_stateful_sets_pods_are_found_by_name_in_both_families_and_the_slices_go_with_the_service() {
    let site = Site::new("dns");
    let controller = site.controller();
    let node = json!({"metadata": {"name": "node1", "labels": {"topology.kubernetes.io/zone": "east"}}});
    API.must("POST", "/api/v1/nodes", Some(&node));
    site.create_network("lan", &["10.1.0.0/24", "fd00:1::/64"]);
    site.create_service("db", &json!({}), &json!({"clusterIP": "None", "selector": {"app": "db"}}));
    site.publish("db-storage", json!({"ports": [{"name": "sql", "port": 1, "targetPort": "sql"}]}));
    site.publish("portless", json!({}));
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": site.pod_manifest("", 5432)["spec"]});
    let set = json!({"metadata": {"name": "db"}, "spec": {"serviceName": "db", "replicas": 2, "template": template,
        "selector": {"matchLabels": {"app": "db"}}, "podManagementPolicy": "Parallel"}});
    API.must("POST", "/apis/apps/v1/namespaces/dns/statefulsets", Some(&set));
    for (pod, addresses) in [("db-0", ["10.1.0.10", "fd00:1::10"]), ("db-1", ["10.1.0.11", "fd00:1:0:0:0:0:0:11"])] {
        wait_for("the StatefulSet's pod", || API.get(&site.path("pods", pod)));
        site.attach(pod, &[&addresses]);
        site.set_ready(pod, true);
    }

    let name = "db-storage.dns.svc.cluster.local";
    let [first, second] = ["db-0", "db-1"].map(|pod| format!("{pod}.{name}"));
    expect_dns("a", name, &["10.1.0.10", "10.1.0.11"]);
    expect_dns("aaaa", name, &["fd00:1::10", "fd00:1::11"]);
    expect_dns("a", &first, &["10.1.0.10"]);
    expect_dns("aaaa", &second, &["fd00:1::11"]);
    expect_dns("srv", &format!("_sql._tcp.{name}"), &[&format!("5432 {first}"), &format!("5432 {second}")]);
    expect_dns("a", "db-1.portless.dns.svc.cluster.local", &["10.1.0.11"]);
    expect_dns("a", "db-0.db.dns.svc.cluster.local", &["10.42.0.9"]);
    site.annotate("services", "portless", json!({NETWORK: null, SELECTOR: null}));
    expect_dns("ptr", "10.0.1.10.in-addr.arpa", &[&first]);
    expect_dns("ptr", "1.1.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.1.0.0.0.0.0.d.f.ip6.arpa", &[&second]);
    site.set_ready("db-0", false);
    expect_dns("a", name, &["10.1.0.11"]);
    expect_dns("a", &first, &[]);

    let slices = site.slices("db-storage");
    assert_eq!(slices.len(), 2);
    assert_eq!(slices[0]["metadata"]["labels"]["service.kubernetes.io/headless"], "");
    let endpoint = &slices[0]["endpoints"][0];
    assert_eq!([&endpoint["nodeName"], &endpoint["zone"], &endpoint["targetRef"]["kind"]], ["node1", "east", "Pod"]);
    controller.stop();
    API.must("DELETE", &site.path("services", "db-storage"), None);
    wait_until("the garbage collector", || site.slices("db-storage").is_empty());
}

#[test]
fn endpoints_follow_readiness_hot_plug_ports_labels_and_termination() {
    let site = Site::new("lifecycle");
    let controller = site.controller();
    site.create_network("lan", &["10.2.0.0/24"]);
    site.publish("db", json!({"ports": [{"port": 1, "targetPort": "sql"}]}));
    site.publish("peers", json!({"publishNotReadyAddresses": true}));
    site.start_pod("a", &[&["10.2.0.1"]]);
    API.must("POST", &site.path("pods", ""), Some(&site.pod_manifest("b", 6432)));
    site.attach("b", &[&["10.2.0.2"]]);
    site.expect("db", &["10.2.0.1:5432 ready serving", "10.2.0.2:6432"]);
    site.expect("peers", &["10.2.0.1 ready serving", "10.2.0.2 ready"]);

    API.must("PATCH", &site.path("pods", "b"), Some(&json!({"metadata": {"labels": {"app": "web"}}})));
    site.attach("a", &[&["10.2.0.1"], &["10.2.0.3"]]);
    site.expect("db", &["10.2.0.1:5432 ready serving", "10.2.0.3:5432 ready serving"]);
    site.annotate("pods", "a", json!({"multus.braid/broken-interfaces": r#"{"net2": "eth1 is gone"}"#}));
    site.expect("db", &["10.2.0.1:5432 ready serving", "10.2.0.3:5432"]);
    site.attach("a", &[]);
    site.expect("db", &[]);
    site.attach("a", &[&["10.2.0.4"]]);
    site.expect("db", &["10.2.0.4:5432 ready serving"]);

    let slice = format!("{}/{}", site.slices_path(), text(&site.slices("db")[0]["metadata"]["name"]));
    API.must(
        "PATCH",
        &slice,
        Some(&json!({"endpoints": [{"addresses": ["10.2.0.99"], "conditions":
        {"ready": true, "serving": true, "terminating": false}}]})),
    );
    site.expect("db", &["10.2.0.4:5432 ready serving"]);
    API.must("DELETE", &slice, None);
    site.expect("db", &["10.2.0.4:5432 ready serving"]);

    let mut copy = site.pod_manifest("unscheduled-copy", 5432);
    copy["spec"]["nodeName"].take();
    copy["metadata"]["annotations"] = json!({STATUS: site.network_status(&[&["10.2.0.5"]])});
    API.must("POST", &site.path("pods", ""), Some(&copy));
    let no_sandbox = json!({"status": {"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}});
    API.must("PATCH", &site.path("pods", "a/status"), Some(&no_sandbox));
    site.expect("peers", &[]);
    site.set_ready("a", true);
    site.expect("peers", &["10.2.0.4 ready serving"]);

    API.must("DELETE", &site.path("pods", "a"), None);
    site.expect("db", &["10.2.0.4:5432 serving terminating"]);
    API.must("PATCH", &site.path("pods", "a/status"), Some(&json!({"status": {"phase": "Succeeded"}})));
    ["db", "peers"].iter().for_each(|service| site.expect(service, &[]));
    controller.stop();
}

#[test]
fn an_address_that_the_network_cannot_have_given_is_left_out_but_an_edit_drops_no_running_pod() {
    let site = Site::new("ranges");
    let controller = site.controller();
    site.publish("db", json!({}));
    site.start_pod("honest", &[&["10.3.0.1"]]);
    site.expect_event("db", "NoNetworkFound", "network ranges/lan does not exist");
    assert_eq!(site.endpoints("db"), [""; 0]);
    site.create_network("lan", &["10.3.0.0/24"]);
    site.start_pod("stray", &[&["10.99.0.1", "127.0.0.1", "fe80::1"]]);
    site.expect_event("db", "AddressLeftOut", "address 10.99.0.1 of pod stray");
    site.expect("db", &["10.3.0.1 ready serving"]);

    let edit = |config: Value| {
        let path = "/apis/k8s.cni.cncf.io/v1/namespaces/ranges/network-attachment-definitions/lan";
        API.must("PATCH", path, Some(&json!({"spec": {"config": config.to_string()}})));
    };
    edit(network(&["10.3.1.0/24"]));
    site.start_pod("later", &[&["10.3.1.1"]]);
    site.expect("db", &["10.3.0.1 ready serving", "10.3.1.1 ready serving"]);
    edit(json!({"type": "macvlan", "ipam": {"type": "dhcp"}}));
    site.expect("db", &["10.3.0.1 ready serving", "10.3.1.1 ready serving", "10.99.0.1 ready serving"]);
    controller.stop();
}

#[test]
fn a_forged_status_reaches_no_primary_address_and_no_isolated_network_and_gives_few_endpoints() {
    let site = Site::new("forged");
    let controller = site.controller_with(9634, &["--namespace-isolation", "--global-namespaces=default, elsewhere"]);
    API.create_network("forged", "lan", &json!({"type": "macvlan", "ipam": {"type": "dhcp"}}));
    site.publish("db", json!({}));
    site.start_pod("a", &[&["10.6.0.1", "10.44.7.9", "fd00:44::9"]]);
    site.expect("db", &["10.44.7.9 ready serving", "10.6.0.1 ready serving", "fd00:44::9 ready serving"]);
    let node = json!({"metadata": {"name": "later"}, "spec": {"podCIDRs": ["10.44.7.0/24", "fd00:44::/64"]}});
    API.must("POST", "/api/v1/nodes", Some(&node));
    site.expect("db", &["10.6.0.1 ready serving"]);
    site.expect_event("db", "AddressLeftOut", "10.44.7.9 of pod a is left out: it is in a node's range");

    let many: Vec<_> = (1..=200).map(|host| format!("10.6.1.{host}")).collect();
    site.attach("a", &[&Vec::from_iter(many.iter().map(String::as_str))]);
    site.expect_event("db", "AddressLeftOut", "10.6.1.17 of pod a is left out: a Service takes only a pod's first 16");
    assert_eq!(site.endpoints("db").len(), 16);

    API.create_network(OWN, "private", &network(&["10.6.2.0/24"]));
    let headless = json!({"clusterIP": "None"});
    for name in ["private", "absent"] {
        site.create_service(name, &json!({NETWORK: format!("{OWN}/{name}"), SELECTOR: "app=db"}), &headless);
        site.expect_event(name, "InvalidServiceNetwork", "namespaceIsolation keeps a Service in forged from");
    }
    API.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": "elsewhere"}})));
    API.create_network("elsewhere", "lan", &network(&["10.1.0.0/24"]));
    site.create_service("global", &json!({NETWORK: "elsewhere/lan", SELECTOR: "app=db"}), &headless);
    site.expect("global", &["10.1.0.250 ready serving"]);
    site.annotate("services", "global", json!({SELECTOR: "!a,".repeat(50_000) + "app=db"}));
    site.expect_event("global", "InvalidServiceNetwork", "longer than 2048 bytes");
    controller.stop();
}

#[test]
fn each_mistake_is_one_event_on_the_service_and_correcting_it_publishes() {
    let site = Site::new("mistakes");
    let controller = site.controller();
    site.create_network("lan", &["10.4.0.0/24"]);
    site.start_pod("a", &[&["10.4.0.1"]]);
    let (right, headless) = (json!({NETWORK: "mistakes/lan", SELECTOR: "app in (db)"}), json!({"clusterIP": "None"}));
    let cases = [
        ("no-selector", json!({NETWORK: "lan"}), &headless, "services.braid/selector is missing"),
        ("no-network", json!({SELECTOR: "app=db"}), &headless, "service-network is missing"),
        ("two", json!({NETWORK: "lan,wan", SELECTOR: "app=db"}), &headless, "is not one network's"),
        ("yaml", json!({NETWORK: "lan", SELECTOR: "app: db"}), &headless, "\"app: db\" is not KEY=VALUE"),
        ("both", right.clone(), &json!({"clusterIP": "None", "selector": {"app": "none"}}), "spec.selector"),
        ("alias", right.clone(), &json!({"type": "ExternalName", "externalName": "db.test"}), "ExternalName"),
    ];
    for (name, annotations, spec, words) in &cases {
        site.create_service(name, annotations, spec);
        site.expect_event(name, "InvalidServiceNetwork", words);
        assert_eq!(site.endpoints(name), [""; 0]);
    }
    site.create_service("six", &right, &json!({"ipFamilies": ["IPv6"], "ports": [{"port": 80}]}));
    site.expect_event("six", "AddressLeftOut", "only IPv4 addresses");
    site.annotate("services", "two", json!({"unrelated": "edit"}));
    site.annotate("services", "yaml", right);
    site.expect("yaml", &["10.4.0.1 ready serving"]);
    controller.wait_for_metric("services_with_warnings", 6);
    assert_eq!(API.list(&format!("{}?fieldSelector=involvedObject.name=two", site.path("events", ""))).len(), 1);
    controller.stop();
}

#[test]
fn pods_are_watched_only_for_a_service_one_change_is_one_write_and_a_restart_writes_nothing() {
    let site = Site::new("scale");
    let requests = || API.requests_of(&format!("system:serviceaccount:{OWN}:{ACCOUNT}"));
    let before = requests().len();
    let count = |request: &str| requests()[before..].iter().filter(|each| *each == request).count();
    let writes = || ["create", "update", "delete"].map(|verb| count(&format!("{verb} endpointslices")));
    let controller = site.controller();
    let pods = (0..1001).map(|index| {
        let mut pod = site.pod_manifest(&format!("p{index}"), 5432);
        let address = format!("10.5.{}.{}", index / 250, index % 250 + 1);
        pod["metadata"]["uid"] = format!("uid-{index}").into();
        pod["metadata"]["annotations"] = json!({STATUS: site.network_status(&[&[&address]])});
        pod
    });
    API.store("pods", Vec::from_iter(pods).into_iter());
    site.create_network("lan", &["10.5.0.0/16"]);
    wait_until("the watch of Services", || count("watch services") > 0);
    let mut resources: Vec<_> =
        requests()[before..].iter().map(|it| it.split(' ').nth(1).unwrap().to_owned()).collect();
    resources.retain(|resource| resource == "pods" || resource.ends_with("pools"));
    assert_eq!((resources, count("watch nodes")), (vec![], 0));

    site.publish("db", json!({}));
    controller.wait_for_metric("service_endpoints", 1001);
    assert_eq!(writes(), [11, 0, 0]);
    let ready = || site.endpoints("db").iter().filter(|endpoint| endpoint.contains("ready")).count();
    site.annotate("pods", "p1", json!({"unrelated": "edit"}));
    site.set_ready("p500", true);
    wait_until("the ready pod", || ready() == 1);
    assert_eq!(writes(), [11, 1, 0]);

    // Any write of the restart's would come before that of the later change.
    controller.stop();
    let controller = site.controller();
    wait_until("the second watch of pods", || count("watch pods") == 2);
    site.set_ready("p7", true);
    wait_until("the second ready pod", || ready() == 2);
    assert_eq!(writes(), [11, 2, 0]);

    controller.stop();
    site.annotate("services", "db", json!({NETWORK: null, SELECTOR: null}));
    let controller = site.controller();
    site.expect("db", &[]);
    controller.stop();
}
