//! Faults of the API server, etcd and the daemons' credentials, and the reconciler's runs.

use braid_testkit::NODES;
use serde_json::json;

use super::Choices;
use crate::Soak;
use crate::api::name;

const ACCOUNTS: &str = "/api/v1/namespaces/kube-system/serviceaccounts";
const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
const BRAID_SELECTOR: &str = "?labelSelector=app.kubernetes.io/part-of%3Dbraid";
const PLUGINS_KUBECONFIG: &str = "etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";

impl Soak {
    pub(super) fn restart(&self, server: &str, choices: &Choices) {
        self.lab(&[&format!("stop-{server}")]);
        std::thread::sleep(choices.outage);
        self.lab(&[&format!("start-{server}")]);
    }

    /// Replacing a service account revokes its tokens. A new kubelet then gives the running daemons new ones.
    pub(super) fn rotate_tokens(&self) {
        let kubeconfig = |node| std::fs::read(self.cluster.node_path(node, PLUGINS_KUBECONFIG)).expect("a kubeconfig");
        let before = NODES.map(kubeconfig);
        for account in self.list(&format!("{ACCOUNTS}{BRAID_SELECTOR}")) {
            self.delete(ACCOUNTS, &account, None);
            self.create(
                ACCOUNTS,
                &json!({"metadata": {"name": name(&account), "labels": account["metadata"]["labels"]}}),
            );
        }
        NODES.iter().for_each(|node| self.lab(&["restart-kubelet", node]));
        for (node, before) in NODES.into_iter().zip(before) {
            self.wait(&format!("a new token for the plugin on {node}"), || (kubeconfig(node) != before).then_some(()));
        }
    }

    /// Runs the pod of the reconciler's CronJob on `node`, and again if the other lane's fault makes it fail.
    pub(crate) fn reconcile(&self, node: &str) {
        let schedules = self.list(&format!("/apis/batch/v1/namespaces/kube-system/cronjobs{BRAID_SELECTOR}"));
        let mut spec = schedules[0]["spec"]["jobTemplate"]["spec"]["template"]["spec"].clone();
        spec["nodeName"] = node.into();
        spec["tolerations"] = json!([{"operator": "Exists"}]);
        self.wait("the reconciler to succeed", || {
            let name = format!("reconciler-{}", self.next_serial());
            let pod = self.create(SYSTEM_PODS, &json!({"metadata": {"name": name}, "spec": spec}));
            let succeeded = self.wait("the reconciler to end", || {
                std::thread::sleep(std::time::Duration::from_millis(300));
                match self.get(&format!("{SYSTEM_PODS}/{name}"))?["status"]["phase"].as_str()? {
                    "Succeeded" => Some(true),
                    "Failed" => Some(false),
                    _ => None,
                }
            });
            // One that failed is kept for its log.
            succeeded.then(|| self.delete(SYSTEM_PODS, &pod, None))
        });
    }
}
