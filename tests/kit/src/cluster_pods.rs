//! Networks and pods on a [`Cluster`].

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::json::{items, text};

/// An image on every node that has busybox and sleeps until it is stopped.
pub const BUSYBOX: &str = "lab.test/busybox:1";

impl Cluster {
    /// Creates a namespace, and waits until it can hold pods.
    pub fn create_namespace(&self, name: &str) {
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
        self.wait("the default service account", || {
            self.try_kubectl(&["get", "serviceaccount", "default", "-n", name]).ok()
        });
    }

    /// Creates or changes a NetworkAttachmentDefinition. The nodes' link to the secondary network is `eth1`.
    pub fn create_network(&self, namespace: &str, name: &str, config: &Value) {
        self.apply(&json!({
            "apiVersion": "k8s.cni.cncf.io/v1",
            "kind": "NetworkAttachmentDefinition",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"config": config.to_string()},
        }));
    }

    /// A busybox pod bound to `node`. `networks` is its annotation; if empty, it has none.
    pub fn pod_manifest(namespace: &str, name: &str, node: &str, networks: &str) -> Value {
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {
                "nodeName": node,
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "containers": [{"name": "main", "image": BUSYBOX}],
            },
        });
        if !networks.is_empty() {
            pod["metadata"]["annotations"] = json!({"k8s.v1.cni.cncf.io/networks": networks});
        }
        pod
    }

    /// Creates the pod of [`Self::pod_manifest`], without waiting for it.
    pub fn create_pod(&self, namespace: &str, name: &str, node: &str, networks: &str) -> ClusterPod<'_> {
        self.apply(&Self::pod_manifest(namespace, name, node, networks));
        self.pod(namespace, name)
    }

    /// A pod by its name, whoever creates it.
    pub fn pod(&self, namespace: &str, name: &str) -> ClusterPod<'_> {
        ClusterPod { cluster: self, namespace: namespace.to_owned(), name: name.to_owned() }
    }

    /// The pod that a DaemonSet in `kube-system` has on a node, once it has one that is not terminating.
    pub fn daemon_pod(&self, daemon_set: &str, node: &str) -> ClusterPod<'_> {
        self.wait(&format!("a pod of {daemon_set} on {node}"), || {
            let pods = self.get(&["pods", "-n", "kube-system", &format!("--field-selector=spec.nodeName={node}")]);
            let mut pods = pods["items"].as_array()?.iter().map(|pod| &pod["metadata"]);
            let pod =
                pods.find(|pod| pod["ownerReferences"][0]["name"] == daemon_set && pod["deletionTimestamp"].is_null())?;
            Some(self.pod("kube-system", pod["name"].as_str()?))
        })
    }
}

/// A pod on a [`Cluster`]. Dropping this leaves the pod alone.
pub struct ClusterPod<'a> {
    cluster: &'a Cluster,
    pub namespace: String,
    pub name: String,
}

impl ClusterPod<'_> {
    /// The pod as the API server has it, if it exists.
    pub fn object(&self) -> Option<Value> {
        let text =
            self.cluster.kubectl(&["get", "pod", &self.name, "-n", &self.namespace, "-ojson", "--ignore-not-found"]);
        (!text.is_empty()).then(|| serde_json::from_str(&text).expect("kubectl prints JSON"))
    }

    /// Waits until the pod exists and its first container runs.
    pub fn wait_running(&self) -> &Self {
        self.cluster.wait(&format!("pod {} to run", self.name), || {
            self.object()?["status"]["containerStatuses"][0]["state"].get("running").map(drop)
        });
        self
    }

    /// Runs a shell script in the pod. Panics if it fails.
    pub fn exec(&self, script: &str) -> String {
        self.try_exec(script).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`Self::exec`]; the error holds everything that the script printed.
    pub fn try_exec(&self, script: &str) -> Result<String, String> {
        self.cluster.try_kubectl(&["exec", "-n", &self.namespace, &self.name, "--", "sh", "-ec", script])
    }

    /// The addresses of global scope that the kernel has on an interface of the pod.
    pub fn addresses(&self, interface: &str) -> Vec<IpNet> {
        let lines = self.exec(&format!("ip -o address show dev {interface} scope global"));
        lines.lines().filter_map(|line| line.split_whitespace().nth(3)?.parse().ok()).collect()
    }

    /// Waits until `address` answers a ping through `interface`.
    pub fn ping(&self, interface: &str, address: impl std::fmt::Display) {
        let script = format!("ping -c1 -W2 -I {interface} {address}");
        self.cluster.wait(&format!("`{script}` in pod {}", self.name), || self.try_exec(&script).ok());
    }

    /// The network-status annotation; null if there is none.
    pub fn network_status(&self) -> Value {
        let pod = self.object().expect("the pod exists");
        let text = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/network-status"].as_str();
        text.map_or(Value::Null, |text| serde_json::from_str(text).expect("network-status is JSON"))
    }

    /// The events about the pod, each as `TYPE REASON: MESSAGE`.
    pub fn events(&self) -> Vec<String> {
        let selector = format!("--field-selector=involvedObject.name={}", self.name);
        let events = self.cluster.get(&["events", "-n", &self.namespace, &selector]);
        let line = |event: &Value| {
            let [kind, reason, message] = ["type", "reason", "message"].map(|key| text(&event[key]));
            format!("{kind} {reason}: {message}")
        };
        items(&events["items"]).map(line).collect()
    }

    /// Waits for an event that contains `text`, and returns it.
    pub fn wait_for_event(&self, text: &str) -> String {
        let what = format!("an event with {text:?} on pod {}", self.name);
        self.cluster.wait(&what, || self.events().into_iter().find(|event| event.contains(text)))
    }

    /// The output of all the pod's containers.
    pub fn logs(&self) -> String {
        self.cluster.kubectl(&["logs", "-n", &self.namespace, &self.name, "--all-containers"])
    }

    /// Deletes the pod, and waits until the kubelet has torn it down.
    pub fn delete(&self) {
        self.cluster.kubectl(&["delete", "pod", "-n", &self.namespace, &self.name, "--timeout=300s"]);
    }
}
