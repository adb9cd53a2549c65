//! What each replica keeps in the chart's ValidatingWebhookConfiguration: its certificate, and the secret path.
//!
//! The port is open to the node's network, and the API server shows no credentials to a webhook. Whoever could call it
//! could learn of any namespace's networks by asking about a made-up pod. So it answers only at a random path, which is
//! known to those who may read the configuration.

use std::cell::RefCell;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_cluster::{Change, Failure, request};
use braid_ipam::node::Fatal;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::core::ObjectMeta;
use kube::runtime::watcher::Config;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::Webhook;
use super::certificate::Certificate;

const CONFIGURATION: &str = "braid";
const SERVICE: &str = "braid-admission";
/// Past this many, the oldest certificate leaves the bundle. If its replica is still alive, that adds it again.
const MAX_CERTIFICATES: usize = 32;
const END_OF_CERTIFICATE: &str = "-----END CERTIFICATE-----\n";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// After each write, so that a tool that undoes them cannot start a storm.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Deserialize)]
struct Configuration {
    metadata: ObjectMeta,
    #[serde(default)]
    webhooks: Vec<Entry>,
}

braid_cluster::view_of!(Configuration, k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration);

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    client_config: ClientConfig,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientConfig {
    ca_bundle: String,
    service: ServiceReference,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct ServiceReference {
    path: Option<String>,
}

/// Runs for ever, unless no certificate can be made.
pub(super) async fn keep(webhook: &Webhook, namespace: &str, lifetime: Duration) -> Result<(), Fatal> {
    let api = Api::<Configuration>::all(webhook.controller.store.api.client.clone());
    let (stored, changed) = (RefCell::new(None), Notify::new());
    let by_name = Config::default().fields(&format!("metadata.name={CONFIGURATION}"));
    let watch = braid_cluster::watch(api.clone(), by_name, |change| {
        match change {
            Change::Applied(configuration) => {
                webhook.credentials().path = configuration.path().map(str::to_owned);
                stored.replace(Some(configuration));
            }
            Change::Reset | Change::Deleted(_) => _ = stored.take(),
            Change::Listed if stored.borrow().is_none() => {
                tracing::info!("admission waits for ValidatingWebhookConfiguration {CONFIGURATION}");
            }
            Change::Listed => {}
        }
        changed.notify_one();
    });
    let renew = async {
        let issue = || Certificate::new(&format!("{SERVICE}.{namespace}.svc"), lifetime);
        // The one in use, and from half its life on its successor, which the API servers get to know long before its turn.
        let (mut certificates, mut is_failing) = (vec![issue()?], false);
        loop {
            if certificates.len() == 1 && certificates[0].age() > lifetime / 2 {
                certificates.push(issue()?);
            }
            if certificates.len() > 1 && certificates[0].age() > lifetime * 3 / 4 {
                certificates.remove(0);
                tracing::info!("renewed the certificate for admission");
            }
            webhook.credentials().server = Some(certificates[0].server.clone());
            let (pems, new_path) = (Vec::from_iter(certificates.iter().map(|each| each.pem.as_str())), random_path()?);
            let patch = stored.borrow().as_ref().map(|configuration| configuration.patch(&pems, &new_path));
            webhook.controller.metrics.admission_registered.set((patch == Some(None)).into());
            let Some(patch) = patch.flatten() else {
                let _ = tokio::time::timeout(CHECK_INTERVAL.min(lifetime / 16), changed.notified()).await;
                continue;
            };
            let action = format!("add this replica's certificate to ValidatingWebhookConfiguration {CONFIGURATION}");
            let (options, patch) = (PatchParams::default(), Patch::Strategic(patch));
            let outcome = request(action, REQUEST_TIMEOUT, api.patch(CONFIGURATION, &options, &patch)).await;
            let error = outcome.err().filter(|error| !matches!(error.failure, Failure::Conflict | Failure::NotFound));
            if let Some(error) = error.as_ref().filter(|_| !is_failing) {
                webhook.controller.note_failure(error);
            }
            is_failing = error.is_some();
            tokio::time::sleep(if is_failing { CHECK_INTERVAL } else { WRITE_INTERVAL }).await;
        }
    };
    tokio::select! {
        () = watch => Ok(()),
        failure = renew => failure,
    }
}

fn random_path() -> Result<String, Fatal> {
    let mut bytes = [0; 16];
    let random = braid_cluster::cryptography::provider().secure_random;
    random.fill(&mut bytes).map_err(|_| "the kernel gives no random numbers")?;
    Ok(format!("/{:032x}", u128::from_ne_bytes(bytes)))
}

impl Configuration {
    fn path(&self) -> Option<&str> {
        self.webhooks.iter().find_map(|entry| entry.client_config.service.path.as_deref())
    }

    /// What adds the certificates and a path where they are missing. It fails if another replica has written meanwhile.
    fn patch(&self, certificates: &[&str], new_path: &str) -> Option<Value> {
        let path = self.path().unwrap_or(new_path);
        let bundle_of = |entry: &Entry| {
            let bytes = BASE64.decode(&entry.client_config.ca_bundle).unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            let blocks = text.split_inclusive(END_OF_CERTIFICATE).filter(|block| block.ends_with(END_OF_CERTIFICATE));
            blocks.map(str::to_owned).collect::<Vec<_>>()
        };
        // An entry that an upgrade has added gets the other replicas' certificates too.
        let mut bundle = self.webhooks.iter().map(bundle_of).max_by_key(Vec::len)?;
        for certificate in certificates {
            if !bundle.iter().any(|known| known == certificate) {
                bundle.push((*certificate).to_owned());
            }
        }
        let bundle = BASE64.encode(bundle[bundle.len().saturating_sub(MAX_CERTIFICATES)..].concat());
        let is_current = |ClientConfig { ca_bundle, service }: &ClientConfig| {
            *ca_bundle == bundle && service.path.as_deref() == Some(path)
        };
        if self.webhooks.iter().all(|entry| is_current(&entry.client_config)) {
            return None;
        }
        let client = json!({"caBundle": bundle, "service": {"path": path}});
        let webhooks: Value =
            self.webhooks.iter().map(|entry| json!({"name": entry.name, "clientConfig": client})).collect();
        Some(json!({"metadata": {"resourceVersion": self.metadata.resource_version}, "webhooks": webhooks}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_do_not_grow_the_bundle_past_its_limit_and_a_live_replica_returns_to_it() {
        let pem = |name: usize| format!("{name}\n{END_OF_CERTIFICATE}");
        let read = |object| serde_json::from_value::<Configuration>(object).unwrap();
        let mut stored = read(json!({"metadata": {}, "webhooks": [{"name": "a", "clientConfig": {}}]}));
        for restart in 1..100 {
            for replica in [restart, 0] {
                stored = stored.patch(&[&pem(replica)], &format!("/{restart}")).map_or(stored, read);
            }
            assert!([restart, 0].iter().all(|replica| stored.patch(&[&pem(*replica)], "/other").is_none()));
        }
        let bundle = String::from_utf8(BASE64.decode(&stored.webhooks[0].client_config.ca_bundle).unwrap()).unwrap();
        assert_eq!((bundle.matches(END_OF_CERTIFICATE).count(), stored.path()), (MAX_CERTIFICATES, Some("/1")));
    }
}
