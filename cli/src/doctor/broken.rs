//! Pods whose interfaces went with a parent link, and are not repaired.

use super::view::View;
use super::{Check, Fault};
use crate::output::{Severity, listed};

const REMEDY: &str = "Make the parent link again under its name, and set it up. If the message says that no repair \
                      follows, or that one failed for good, start the pod again once the link is back:";

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let pods = view.pods.iter().filter(|pod| view.covers(pod.namespace()) && pod.is_settled());
    pods.filter_map(|pod| {
        let causes = Some(pod.broken_interfaces()).filter(|causes| !causes.is_empty())?;
        let subject = pod.qualified_name();
        Some(Fault {
            check: Check::BrokenNetwork,
            severity: Severity::Error,
            message: format!("pod {subject} on {} is cut off: {}", pod.node(), listed(causes.values(), "; ")),
            remedy: REMEDY.into(),
            commands: vec![view.delete_pod(pod.namespace(), pod.name())],
            subject,
        })
    })
    .collect()
}
