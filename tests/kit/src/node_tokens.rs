//! The tokens that lie on nodes, and the chart's policies on them.

use serde_json::{Value, json};

use crate::{ApiServer, project, text, tool, try_run};

impl ApiServer {
    /// Creates the objects of some of the chart's templates, as a release in `namespace` would.
    pub fn apply_templates(&self, namespace: &str, templates: &[&str], values: &Value) {
        let mut helm = self.host().command(tool("helm"));
        helm.env("HOME", "/run/helm").args(["template", "braid", "--values=-", "--namespace", namespace]);
        helm.arg(project().join("charts/braid"));
        helm.args(templates.iter().map(|name| format!("--show-only=templates/{name}")));
        let objects = try_run(&mut helm, &values.to_string()).unwrap_or_else(|error| panic!("{error}"));
        self.host().write("/run/templates.yaml", objects);
        self.kubectl(&["create", "-f", "/run/templates.yaml"]);
    }

    /// The token that a kubelet would get for a new pod of the account on `node`, which needs no object.
    pub fn pod_token(&self, namespace: &str, account: &str, node: &str) -> String {
        let objects = format!("/api/v1/namespaces/{namespace}");
        let pod = json!({"metadata": {"generateName": format!("{account}-")}, "spec": {"nodeName": node,
            "serviceAccountName": account, "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]}});
        let name = self.must("POST", &format!("{objects}/pods"), Some(&pod))["metadata"]["name"].take();
        let request = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}});
        let reply = self.must("POST", &format!("{objects}/serviceaccounts/{account}/token"), Some(&request));
        text(&reply["status"]["token"]).to_owned()
    }

    /// Like [`Self::request`], with a token. Gives the server's message if it says no.
    pub fn request_as(&self, token: &str, method: &str, path: &str, body: &Value) -> Result<(), String> {
        let mut curl = self.host().command("curl");
        curl.args(["-sS", "--fail-with-body", "--data-binary", "@-", "-X", method, "--oauth2-bearer", token]);
        curl.arg("-H").arg(format!("Content-Type: {}", crate::api_server::content_type(method, Some(body))));
        curl.arg("--cacert").arg(self.ca_file()).arg(format!("{}{path}", Self::URL));
        try_run(&mut curl, &body.to_string()).map(drop)
    }
}
