//! The label that says Multus has been ready on a node. The chart keeps pods off a new node until it has it.
//!
//! It is never removed: the runtime's config outlives this process, and keeps pods from starting without Multus.

use std::time::Duration;

use braid_cluster::{Change, ConnectError, Node};
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

/// The label's key. Multus sets it to `true`, and any value lets pods onto a new node.
pub const READY_LABEL: &str = "multus.braid/ready";

/// The node's name. The chart sets it only when it also grants the right to label the node.
const NODE_VARIABLE: &str = "MULTUS_LABEL_NODE";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const READINESS_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Labels the node once `is_ready`, and again whenever the label is lost, as when the kubelet registers the node anew.
///
/// `client` is awaited only if there is a node to label.
pub(crate) async fn maintain(client: impl Future<Output = Result<Client, ConnectError>>, is_ready: impl Fn() -> bool) {
    let Some(name) = std::env::var(NODE_VARIABLE).ok().filter(|name| !name.is_empty()) else { return };
    let client = match client.await {
        Ok(client) => client,
        Err(error) => {
            return tracing::error!("cannot label node {name} {READY_LABEL}, which a new node needs: {error}");
        }
    };
    // The metadata alone spares the node its own status, which is large and changes often.
    let nodes = Api::<PartialObjectMeta<Node>>::all(client);
    let own = watcher::Config::default().fields(&format!("metadata.name={name}")).any_semantic();
    let (sender, is_missing) = watch::channel(false);
    let watching = braid_cluster::watch(nodes.clone(), own, |change| match change {
        Change::Applied(node) => _ = sender.send_replace(node.labels().get(READY_LABEL).is_none_or(|it| it != "true")),
        Change::Reset | Change::Deleted(_) => _ = sender.send_replace(false),
        Change::Listed => {}
    });
    tokio::join!(watching, label_while_missing(&nodes, &name, is_missing, is_ready));
}

async fn label_while_missing(
    nodes: &Api<PartialObjectMeta<Node>>,
    name: &str,
    mut is_missing: watch::Receiver<bool>,
    is_ready: impl Fn() -> bool,
) {
    let (params, patch) =
        (PatchParams::default(), Patch::Merge(json!({"metadata": {"labels": {READY_LABEL: "true"}}})));
    while is_missing.changed().await.is_ok() {
        while *is_missing.borrow_and_update() {
            if !is_ready() {
                tokio::time::sleep(READINESS_INTERVAL).await;
                continue;
            }
            let patched = braid_cluster::request("label the node", REQUEST_TIMEOUT, nodes.patch(name, &params, &patch));
            let Err(error) = patched.await else {
                tracing::info!("labelled node {name} {READY_LABEL}=true");
                break;
            };
            tracing::warn!("cannot keep the label {READY_LABEL} on node {name}, which a new node needs: {error}");
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}
