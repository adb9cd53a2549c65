//! The installer, and the upkeep of the kubeconfig that it leaves.

use std::os::unix::fs::PermissionsExt;

use braid_testkit::{ApiServer, braid, try_run, wait_until};
use serde_json::{Value, json};

use crate::site::*;

#[test]
fn what_the_installer_leaves_works_and_the_agent_follows_the_tokens_rotation() {
    let site = Site::new();
    let node = site.node("n");
    node.host.sh("rm -r /etc/cni/net.d/whereabouts.d");
    let mut variables = API.mount_service_account(&node.host, ApiServer::TOKEN).to_vec();
    variables.extend([("WHEREABOUTS_NAMESPACE", site.namespace.as_str()), ("NODENAME", "n")]);
    variables.extend([("CNI_CONF_DIR", "/etc/cni/net.d"), ("CNI_BIN_DIR", "/opt/cni/bin/")]);
    let install = |storage: &str| {
        let mut command = node.host.command(braid("install-whereabouts"));
        try_run(command.envs(variables.iter().copied()).env("WHEREABOUTS_STORAGE", storage), "")
    };
    assert_mentions(&install("etcd").unwrap_err(), &["WHEREABOUTS_STORAGE"]);
    install("per-address").unwrap();
    let flat: Value = serde_json::from_str(&node.host.read(FLAT_FILE).unwrap()).unwrap();
    assert_eq!((&flat["kubernetes"]["kubeconfig"], &flat["storage"]), (&json!(KUBECONFIG), &json!("per-address")));
    assert_eq!(node.host.path(KUBECONFIG).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let config = network(json!({"range": "10.0.0.0/24"}));
    assert_eq!(add(&node.pod("alone", &config).plugin("/opt/cni/bin/whereabouts")), "10.0.0.1/24");

    let account = "/api/v1/namespaces/kube-system/serviceaccounts";
    API.kubectl(&[
        "create",
        "clusterrolebinding",
        "rotated",
        "--clusterrole=cluster-admin",
        "--serviceaccount=kube-system:rotated",
    ]);
    let issue = || {
        API.request("DELETE", &format!("{account}/rotated"), None);
        API.must("POST", account, Some(&json!({"metadata": {"name": "rotated"}})));
        let token =
            text(&API.must("POST", &format!("{account}/rotated/token"), Some(&json!({"spec": {}})))["status"]["token"]);
        API.mount_service_account(&node.host, &token);
        token
    };
    issue();
    let agent = node.agent_with(&["-metrics-address="], &variables);
    // Making the account anew revokes the token with which the agent started.
    let token = issue();
    wait_until("the host's kubeconfig to have the new token", || node.host.read(KUBECONFIG).unwrap().contains(&token));
    assert_eq!(add(&node.pod("served", &config)), "10.0.0.2/24");
    agent.wait_for_log("allocated");
    assert!(!agent.log().contains(&token));
}
