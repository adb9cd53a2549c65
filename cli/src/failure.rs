//! The cause of a network failure, dug out of a pod's events.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use serde::Serialize;

/// The kubelet's reason for a failed ADD.
pub(crate) const SANDBOX_FAILED: &str = "FailedCreatePodSandBox";
/// Its reason when a DRA driver does not prepare a claim's devices, so that no ADD is made.
const CLAIM_FAILED: &str = "FailedPrepareDynamicResources";
/// Multus's reason for what lint finds at ADD.
pub(crate) const SUSPECT_CONFIG: &str = "SuspectNetworkConfig";
/// The kubelet's reasons that are about networks.
const KUBELET_REASONS: [&str; 4] = [SANDBOX_FAILED, CLAIM_FAILED, "FailedKillPod", "NetworkNotReady"];
/// Parts of the names under which the daemons, ours and upstream's, publish events.
const DAEMONS: [&str; 5] = ["multus", "ip-controlloop", "ip-reconciler", "dhcp", "pod-networks"];

/// A Warning event about a pod's networks.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Failure {
    pub(crate) time: Option<Timestamp>,
    pub(crate) reason: String,
    pub(crate) cause: String,
    /// The event's whole text.
    pub(crate) message: String,
    #[serde(skip)]
    pub(crate) pod_uid: String,
}

impl Failure {
    pub(crate) fn of(event: Event) -> Option<Self> {
        let (time, reason, message) = (time_of(&event), event.reason?, event.message?);
        let source = event.source.and_then(|source| source.component).or(event.reporting_component);
        let from_daemon = source.is_some_and(|source| DAEMONS.iter().any(|daemon| source.contains(daemon)));
        if event.type_.as_deref() != Some("Warning") || !(from_daemon || KUBELET_REASONS.contains(&reason.as_str())) {
            return None;
        }
        let pod_uid = event.involved_object.uid.unwrap_or_default();
        Some(Self { time, reason, cause: cause(&message), message, pod_uid })
    }

    /// Whether it left the pod without a sandbox.
    pub(crate) fn prevents_start(&self) -> bool {
        [SANDBOX_FAILED, CLAIM_FAILED].contains(&self.reason.as_str())
    }
}

/// When it last happened.
pub(crate) fn time_of(event: &Event) -> Option<Timestamp> {
    let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref()).map(|time| time.0);
    repeated.or(event.last_timestamp.as_ref().map(|time| time.0)).or(event.event_time.as_ref().map(|time| time.0))
}

/// Strips what the kubelet, the runtime and upstream's Multus put around a plugin's error.
fn cause(message: &str) -> String {
    let mut text = message;
    for lead in ["failed (add): ", "failed (delete): ", "ERRORED: ", "] networking: ", "getKubernetesDelegate: "] {
        text = text.split_once(lead).map_or(text, |(_, rest)| rest);
    }
    text = text.split_once("': StdinData: ").map_or(text, |(before, _)| before);
    text = text.strip_prefix("Multus: ").unwrap_or(text);
    if let Some((_pod, rest)) = text.strip_prefix('[').and_then(|text| text.split_once("]: ")) {
        text = rest;
    }
    // The kubelet quotes a failed DEL's error twice over.
    if message.starts_with("error killing pod: ") && text.len() < message.len() {
        return text.strip_suffix('"').unwrap_or(text).replace("\\\"", "\"");
    }
    text.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cause_is_left() {
        let kubelet = "Failed to create pod sandbox: rpc error: code = Unknown desc = failed to setup network for \
                       sandbox \"1a3e\": plugin type=\"multus-shim\" name=\"multus-cni-network\" failed (add): ";
        let upstream = "CmdAdd (shim): CNI request failed with status 400: 'ContainerID:\"1a3e\" Path:\"\" ERRORED: \
                        error configuring pod [a/b] networking: [a/b/76c9:lan]: error adding container to network \
                        \"lan\": Link not found\n': StdinData: {\"type\":\"multus-shim\"}";
        let deletion = r#"error killing pod: failed to "KillPodSandbox" for "76c9" with KillPodSandboxError: "rpc error: plugin type=\"multus-shim\" failed (delete): link \"x\" is busy""#;
        for (message, expected) in [
            (format!("{kubelet}range 10.0.0.0/30 is full"), "range 10.0.0.0/30 is full"),
            (format!("{kubelet}{upstream}"), "error adding container to network \"lan\": Link not found"),
            (deletion.to_owned(), "link \"x\" is busy"),
            ("[unusual".to_owned(), "[unusual"),
        ] {
            assert_eq!(cause(&message), expected);
        }
    }
}
