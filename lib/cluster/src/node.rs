//! A node, trimmed while it is deserialized to its labels, taints and readiness.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::OUT_OF_SERVICE;
use crate::view::Condition;

/// A node. Its images, annotations and managed fields, which are most of the object, are skipped unread.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "NodeJson")]
pub struct Node {
    metadata: ObjectMeta,
    taints: Vec<Taint>,
    ready: Option<Condition>,
}

crate::view_of!(Node, k8s_openapi::api::core::v1::Node);

/// Whether a node's kubelet can be heard from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeState {
    /// It may be ready or not.
    Reporting,
    UnreachableSince(Timestamp),
    /// An operator has declared it dead.
    OutOfService,
}

/// An element of a node's `spec.taints`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub effect: String,
    pub time_added: Option<Timestamp>,
}

impl Node {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn taints(&self) -> &[Taint] {
        &self.taints
    }

    pub fn state(&self) -> NodeState {
        if self.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE) {
            return NodeState::OutOfService;
        }
        self.unreachable_since().map_or(NodeState::Reporting, NodeState::UnreachableSince)
    }

    /// When the control plane gave up waiting for its kubelet, whether or not it is also out of service.
    pub fn unreachable_since(&self) -> Option<Timestamp> {
        self.ready.as_ref().filter(|ready| ready.status == "Unknown")?.last_transition_time
    }

    pub fn is_ready(&self) -> bool {
        self.ready.as_ref().is_some_and(|ready| ready.status == "True")
    }

    /// When its Ready condition last changed.
    pub fn ready_changed(&self) -> Option<Timestamp> {
        self.ready.as_ref()?.last_transition_time
    }
}

/// `metadata` is required, so that a reply that is no object of the API's cannot pass for a node.
#[derive(Deserialize)]
struct NodeJson {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

impl From<NodeJson> for Node {
    fn from(NodeJson { metadata, spec, status }: NodeJson) -> Self {
        let Metadata { name, uid, resource_version, labels } = metadata;
        Self {
            metadata: ObjectMeta { name, uid, resource_version, labels, ..ObjectMeta::default() },
            taints: spec.taints,
            ready: status.conditions.into_iter().find(|condition| condition.r#type == "Ready"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_is_unreachable_only_while_its_readiness_is_unknown_and_the_taint_outranks_that() {
        let since = Timestamp::from_second(1_700_000_000).unwrap();
        let node = |ready, taint| -> Node {
            let conditions = json!([{"type": "DiskPressure", "status": "Unknown", "lastTransitionTime": null},
                {"type": "Ready", "status": ready, "lastTransitionTime": since}]);
            let node =
                json!({"metadata": {}, "spec": {"taints": [{"key": taint}]}, "status": {"conditions": conditions}});
            serde_json::from_value(node).unwrap()
        };
        assert_eq!(node("False", "other").state(), NodeState::Reporting);
        assert_eq!(node("Unknown", "other").state(), NodeState::UnreachableSince(since));
        assert_eq!(node("Unknown", OUT_OF_SERVICE).state(), NodeState::OutOfService);
        assert_eq!(node("True", "other").ready_changed(), Some(since));
    }
}
