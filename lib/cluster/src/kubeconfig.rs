//! The kubeconfig that a pod leaves on its host, for a plugin that runs outside any pod.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_host::file::{self, FileError};
use serde_json::json;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const MAX_CREDENTIAL: usize = 1 << 20;

/// A kubeconfig with the pod's token and CA inline.
#[derive(Debug, Clone)]
pub struct HostKubeconfig {
    /// Where to write it, in this process's view.
    pub path: PathBuf,
    /// The user's name. The context is named after it.
    pub user: String,
    /// The context's namespace.
    pub namespace: Option<String>,
    /// The file's mode.
    pub mode: u32,
    /// The token to copy.
    pub token_file: PathBuf,
    /// The CA to copy, or `None` to skip verification.
    pub ca_file: Option<PathBuf>,
}

/// Why the kubeconfig could not be written. The previous one stays.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("{0} is not set, so the API server's address is unknown; run this in a pod")]
    NoServer(&'static str),
    #[error("{} is missing or empty; the pod needs its service account mounted", .0.display())]
    NoCredential(PathBuf),
    #[error(transparent)]
    File(#[from] FileError),
}

impl HostKubeconfig {
    /// A file for root alone, from the service account's token and CA.
    pub fn new(path: PathBuf, user: &str) -> Self {
        let account = Path::new(SERVICE_ACCOUNT);
        let (token_file, ca_file) = (account.join("token"), Some(account.join("ca.crt")));
        Self { path, user: user.to_owned(), namespace: None, mode: 0o600, token_file, ca_file }
    }

    /// Makes the file match the current token and CA, and says whether it had to change. Call it every second or so.
    pub fn refresh(&self) -> Result<bool, KubeconfigError> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let required = |name| variable(name).ok_or(KubeconfigError::NoServer(name));
        let scheme = variable("KUBERNETES_SERVICE_PROTOCOL").unwrap_or_else(|| "https".to_owned());
        let server = server_url(&scheme, &required("KUBERNETES_SERVICE_HOST")?, &required("KUBERNETES_SERVICE_PORT")?);
        Ok(file::write_if_changed(&self.path, self.render(&server)?.as_bytes(), self.mode)?)
    }

    /// JSON is YAML, and needs no thought about quoting.
    fn render(&self, server: &str) -> Result<String, KubeconfigError> {
        let cluster = match &self.ca_file {
            Some(ca) => json!({"server": server, "certificate-authority-data": BASE64.encode(credential(ca)?)}),
            None => json!({"server": server, "insecure-skip-tls-verify": true}),
        };
        let token = credential(&self.token_file)?;
        let context_name = format!("{}-context", self.user);
        let mut context = json!({"cluster": "local", "user": self.user});
        if let Some(namespace) = &self.namespace {
            context["namespace"] = namespace.as_str().into();
        }
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": self.user, "user": {"token": String::from_utf8_lossy(&token).trim()}}],
            "contexts": [{"name": context_name, "context": context}],
            "current-context": context_name,
        });
        Ok(format!("{config:#}\n"))
    }
}

fn credential(path: &Path) -> Result<Vec<u8>, KubeconfigError> {
    let content = file::read(path, MAX_CREDENTIAL)?.filter(|content| !content.is_empty());
    content.ok_or_else(|| KubeconfigError::NoCredential(path.to_owned()))
}

fn server_url(scheme: &str, host: &str, port: &str) -> String {
    if host.contains(':') { format!("{scheme}://[{host}]:{port}") } else { format!("{scheme}://{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_a_kubeconfig_with_the_token_and_namespace_and_never_without_a_token() {
        let dir = tempfile::tempdir().unwrap();
        let config = HostKubeconfig {
            namespace: Some("pools".into()),
            token_file: dir.path().join("token"),
            ca_file: None,
            ..HostKubeconfig::new(dir.path().join("out"), "whereabouts")
        };
        let server = server_url("https", "fd00::1", "443");
        assert!(matches!(config.render(&server), Err(KubeconfigError::NoCredential(_))));
        std::fs::write(&config.token_file, "secret\n").unwrap();
        let parsed = kube::config::Kubeconfig::from_yaml(&config.render(&server).unwrap()).unwrap();
        assert_eq!(parsed.clusters[0].cluster.as_ref().unwrap().server.as_deref(), Some("https://[fd00::1]:443"));
        assert_eq!(parsed.contexts[0].context.as_ref().unwrap().namespace.as_deref(), Some("pools"));
        assert_eq!(json!(parsed)["users"][0]["user"]["token"], "secret");
    }
}
