//! Pods that lack a network which they asked for.

use braid_multus::Selection;

use super::view::View;
use super::{Check, Fault};
use crate::output::{Severity, listed};
use crate::pods::Pod;

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let pods = view.pods.iter().filter(|pod| view.covers(pod.namespace()));
    let pods = pods.filter(|pod| pod.asks_for_networks() && !pod.is_terminating());
    pods.filter_map(|pod| if pod.has_sandbox() { running_without(view, pod) } else { cannot_start(view, pod) })
        .collect()
}

fn running_without(view: &View<'_>, pod: &Pod) -> Option<Fault> {
    let attachments = pod.attachments();
    let lacking = attachments.iter().filter(|each| pod.lacks(each, &view.definitions)).filter_map(|each| each.asked);
    let lacking = listed(lacking.map(Selection::qualified_name), ", ");
    let (fault, remedy) = match &pod.asked {
        Err(error) => {
            (format!("has an annotation that cannot be read: {error}"), "Correct it, then start the pod again:")
        }
        Ok(_) if lacking.is_empty() => return None,
        Ok(_) if pod.is_host_network() => (
            format!("asks for {lacking}, but has hostNetwork"),
            "Remove the annotation or hostNetwork from its manifest, then start the pod again:",
        ),
        Ok(_) if pod.bypassed_multus() => (
            format!("was started without Multus, and lacks {lacking}"),
            "Once Multus is ready on its node, start the pod again:",
        ),
        Ok(_) => (format!("runs without {lacking}"), "A pod gets its networks when it starts, so start it again:"),
    };
    Some(fault_of(pod, &fault, remedy, vec![view.delete_pod(pod.namespace(), pod.name())]))
}

fn cannot_start(view: &View<'_>, pod: &Pod) -> Option<Fault> {
    let failure = view.failures.get(pod.uid()).or_else(|| view.failures.get(pod.static_uid()?))?;
    let lint = view.session.kubectl(&["braid", "lint", "-n", pod.namespace()]);
    let remedy =
        "Remove that cause, and the kubelet's next attempt starts the pod. This checks its annotation and networks:";
    Some(fault_of(pod, &format!("cannot start: {}", failure.cause), remedy, vec![lint]))
}

fn fault_of(pod: &Pod, fault: &str, remedy: &str, commands: Vec<String>) -> Fault {
    let subject = pod.qualified_name();
    let message = format!("pod {subject} on {} {fault}", pod.node());
    Fault { check: Check::MissingNetwork, severity: Severity::Error, subject, message, remedy: remedy.into(), commands }
}
