//! What the chart adds to Kubernetes' own roles.

use braid_testkit::{braid, try_run, wait_until};
use serde_json::{Value, json};

use crate::site::{API, Site, install};

#[test]
fn a_tenant_reads_and_lints_its_own_networks_and_writes_them_only_if_the_chart_says_so() {
    let site = Site::new("shop");
    site.create_network("lan", &["10.21.0.0/24"]);
    for role in ["view", "edit"] {
        API.kubectl(&["create", "serviceaccount", "-n", "shop", role]);
        let (cluster_role, account) = (format!("--clusterrole={role}"), format!("--serviceaccount=shop:{role}"));
        API.kubectl(&["create", "rolebinding", "-n", "shop", role, &cluster_role, &account]);
    }
    let may = |role: &str, verb: &str| {
        let question =
            format!("auth can-i {verb} network-attachment-definitions --as system:serviceaccount:shop:{role}");
        site.kubectl(&question, &Value::Null).is_ok()
    };
    wait_until("the roles to be aggregated", || may("view", "list") && may("edit", "list"));
    assert!(!may("edit", "create") && !may("edit", "list -n default"));
    let kubeconfig = API.kubeconfig_with("view", API.kubectl(&["create", "token", "-n", "shop", "view"]).trim());
    let mut lint = API.host().command(braid("kubectl-braid"));
    let report = try_run(lint.env("KUBECONFIG", kubeconfig).args(["lint", "-n", "shop"]), "").unwrap();
    assert!(report.contains("No findings in 1 network"), "{report}");

    install(&json!({"tenants": {"editNetworks": true}}));
    wait_until("edit to gain the right", || may("edit", "create"));
    assert!(!may("view", "create"));
    install(&json!({}));
}
