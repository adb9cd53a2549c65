//! A site with Node and Pod objects, and a reconciler that has the chart's permissions and no more.
//!
//! The test stands in for the kubelet and the node controller: it writes the statuses that they would.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use braid_testkit::{ApiServer, Cni, Daemon, Sandbox, braid};
use serde_json::{Value, json};

use crate::site::*;

pub const ONE: &str = "10.0.0.1-10.0.0.1/24";
pub const POOL: &str = "10.0.0.0-24";
pub const RANGE: &str = "10.0.0.0/24";

pub struct Scene {
    site: Site,
    pub token: String,
}

/// A pod's object, its sandbox and the call for its interface.
pub struct Pod {
    pub path: String,
    pub sandbox: Sandbox,
    pub call: Cni,
}

/// What a run of the reconciler gave.
pub struct Run {
    pub code: i32,
    pub log: String,
}

impl Deref for Scene {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Scene {
    pub fn new() -> Self {
        let site = Site::new();
        Self { token: site.token_of("reconciler"), site }
    }

    /// A node with its object. Nodes belong to the whole cluster, so the name gets the namespace in front.
    pub fn node(&self, name: &str) -> Node {
        let node = self.site.node(&format!("{}-{name}", self.namespace));
        API.must("POST", "/api/v1/nodes", Some(&json!({"metadata": {"name": node.name}})));
        node
    }

    /// Creates a pending pod's object and gives its UID.
    pub fn pod_object(&self, name: &str, node: &Node) -> String {
        text(&API.create_pod(&self.namespace, name, &node.name, &json!({}))["metadata"]["uid"])
    }

    /// A pending pod with a sandbox, before its ADD.
    pub fn pod(&self, name: &str, node: &Node, config: &Value) -> Pod {
        self.with_sandbox(name, &self.pod_object(name, node), node, config)
    }

    pub fn with_sandbox(&self, name: &str, uid: &str, node: &Node, config: &Value) -> Pod {
        let sandbox = node.host.sandbox(&format!("{name}-{uid}"));
        let args =
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={name};K8S_POD_UID={uid}", self.namespace);
        Pod { path: self.pod_path(name), call: Cni::new(&sandbox, config).args(&args), sandbox }
    }

    /// A running pod, after its ADD.
    pub fn running(&self, name: &str, node: &Node, config: &Value) -> Pod {
        let pod = self.pod(name, node, config);
        pod.call.add();
        set_phase(&pod.path, "Running");
        pod
    }

    pub fn pod_path(&self, name: &str) -> String {
        format!("/api/v1/namespaces/{}/pods/{name}", self.namespace)
    }

    /// Writes a pod's network-status, for the network `net` of this namespace. Spaces separate the addresses.
    pub fn set_status(&self, name: &str, addresses: &str) {
        let ips: Vec<_> = addresses.split(' ').collect();
        let status = json!([{"name": format!("{}/net", self.namespace), "interface": "net1", "ips": ips}]);
        let patch = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/network-status": status.to_string()}}});
        API.must("PATCH", &self.pod_path(name), Some(&patch));
    }

    /// Defines the network `net`. Definitions count for the whole cluster, so give it a range that no other test has.
    pub fn define(&self, config: &Value) {
        API.create_network(&self.namespace, "net", config);
    }

    /// A pool entry as upstream writes it.
    pub fn entry(&self, id: &str, pod: &str) -> Value {
        json!({"id": id, "podref": format!("{}/{pod}", self.namespace), "ifname": "net1"})
    }

    /// A reservation as upstream writes it.
    pub fn reserve(&self, name: &str, pod: &str) {
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "OverlappingRangeIPReservation",
            "metadata": {"name": name}, "spec": {"podref": format!("{}/{pod}", self.namespace), "ifname": "net1"}});
        API.must("POST", &self.path(RESERVATIONS), Some(&object));
    }

    pub fn unreserve(&self, name: &str) {
        API.must("DELETE", &format!("{}/{name}", self.path(RESERVATIONS)), None);
    }

    /// The pod that a reservation names, without its namespace.
    pub fn reserved_for(&self, name: &str) -> Option<String> {
        Some(text(&self.reservation(name)?["spec"]["podref"]).split_once('/')?.1.to_owned())
    }

    /// Every absence note, as the path of its object and its key.
    pub fn notes(&self) -> Vec<(String, String)> {
        let mut notes = Vec::new();
        for collection in ["ippools", RESERVATIONS].map(|plural| self.path(plural)) {
            for object in API.list(&collection) {
                let path = format!("{collection}/{}", text(&object["metadata"]["name"]));
                let keys = object["metadata"]["annotations"].as_object().into_iter().flat_map(|all| all.keys());
                notes.extend(keys.filter(|key| key.starts_with("absent.")).map(|key| (path.clone(), key.clone())));
            }
        }
        notes
    }

    /// Stands in for waiting out the grace period, by moving each note's time.
    pub fn date_notes(&self, time: &str) {
        for (path, key) in self.notes() {
            API.must("PATCH", &path, Some(&json!({"metadata": {"annotations": {key: time}}})));
        }
    }

    /// The events of the namespace, each as `POD REASON: MESSAGE`, sorted.
    pub fn events(&self) -> Vec<String> {
        let line = |event: &Value| {
            format!(
                "{} {}: {}",
                text(&event["involvedObject"]["name"]),
                text(&event["reason"]),
                text(&event["message"])
            )
        };
        let mut lines: Vec<_> =
            API.list(&format!("/api/v1/namespaces/{}/events", self.namespace)).iter().map(line).collect();
        lines.sort();
        lines
    }

    /// Every pool and reservation, as stored.
    pub fn objects(&self) -> [Vec<Value>; 2] {
        ["ippools", RESERVATIONS].map(|plural| API.list(&self.path(plural)))
    }

    pub fn kubeconfig(&self) -> PathBuf {
        API.kubeconfig_with(&self.namespace, &self.token)
    }

    pub fn command(&self, kubeconfig: &Path, flags: &[&str]) -> Command {
        let mut command = API.host().command(braid("ip-reconciler"));
        command.env("WHEREABOUTS_NAMESPACE", &self.namespace).arg("-kubeconfig").arg(kubeconfig);
        command.args(["-log-level=verbose", "-timeout", "100"]).args(flags);
        command
    }

    /// One pass, which must succeed. Gives its log.
    #[track_caller]
    pub fn reconcile(&self, flags: &[&str]) -> String {
        let Run { code, log } = run(self.command(&self.kubeconfig(), flags));
        assert_eq!(code, 0, "{log}");
        log
    }
}

impl Pod {
    /// Runs the ADD, and gives the sandbox an interface with the first address.
    pub fn attach(&self) -> String {
        let address = add(&self.call).split(' ').next().unwrap().to_owned();
        self.plug(&address);
        set_phase(&self.path, "Running");
        address
    }

    pub fn plug(&self, address: &str) {
        self.sandbox.sh(&format!(
            "ip link add net1 type veth peer peer1; ip address add {address} dev net1; ip link set net1 up"
        ));
    }

    /// Whether the interface is up, and its addresses.
    pub fn interface(&self) -> (bool, Vec<String>) {
        let up = self.sandbox.ip("link show net1")[0]["flags"].as_array().unwrap().contains(&"UP".into());
        (up, self.sandbox.addresses("net1"))
    }

    /// Removes the object and leaves the sandbox.
    pub fn force_delete(&self) {
        force_delete(&self.path);
    }
}

pub fn force_delete(path: &str) {
    API.must("DELETE", &format!("{path}?gracePeriodSeconds=0"), None);
}

pub fn set_phase(path: &str, phase: &str) {
    API.must("PATCH", &format!("{path}/status"), Some(&json!({"status": {"phase": phase}})));
}

pub fn node_path(node: &Node) -> String {
    format!("/api/v1/nodes/{}", node.name)
}

pub fn taint_out_of_service(node: &Node) {
    let taint = json!({"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"});
    API.must("PATCH", &node_path(node), Some(&json!({"spec": {"taints": [taint]}})));
}

pub fn run(command: Command) -> Run {
    let mut program = Daemon::start(command);
    Run { code: program.wait().code().unwrap(), log: program.log() }
}

pub fn plain() -> Value {
    network(json!({"range": RANGE}))
}

/// A kubeconfig for a server that speaks plain HTTP.
pub fn kubeconfig_for(dir: &Path, server: &str) -> PathBuf {
    let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": ApiServer::TOKEN}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]});
    std::fs::write(dir.join("kubeconfig"), config.to_string()).unwrap();
    dir.join("kubeconfig")
}
