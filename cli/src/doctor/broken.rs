//! Running pods whose interfaces have stopped working, wholly or in part, or soon will.

use super::view::View;
use super::{Check, Fault};
use crate::interface_faults::{InterfaceFault, Kind};
use crate::output::{Severity, listed};
use crate::pods::Pod;

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let pods = view.pods.iter().filter(|pod| view.covers(pod.namespace()) && pod.is_settled());
    pods.filter_map(|pod| fault(view, pod)).collect()
}

/// A lost parent comes first, and is the cause of whatever else befalls its interface.
fn fault(view: &View<'_>, pod: &Pod) -> Option<Fault> {
    let mut faults = view.events.interface_faults(pod);
    // The check of addresses sees both pods, and knows which should go.
    faults.retain(|fault| fault.kind != Kind::Duplicate);
    let InterfaceFault { kind, .. } = faults.iter().min_by_key(|fault| fault.kind)?;
    let remedy = match kind {
        Kind::ParentLost => {
            "Make the parent link again under its name, and set it up. If the message says that no repair follows, or \
             that one failed for good, start the pod again once the link is back:"
        }
        Kind::LeaseLost => {
            "Check the DHCP server: the pod gets its address back as soon as that grants it. Only if it will not, start \
             the pod again for another address:"
        }
        Kind::AddressLost => "The interface stays down. A pod that starts again gets another address:",
        Kind::Duplicate | Kind::ForeignHost => {
            "Move the other host to another address; this finding then ends with its event. If that host must keep the \
             address, take it out of the range or the DHCP pool, which with by_ordinal renumbers the later replicas. \
             Only then start the pod again:"
        }
        Kind::AddressStale => {
            "If the router is meant to have left that prefix, start the pod again for a current address:"
        }
        Kind::NodeAccessLost => {
            "Remove that cause on the node, and leave the pod running: Multus tries again every few seconds."
        }
        Kind::LeaseExpiring => {
            "Bring the DHCP server back before the lease ends, and leave the pod running until then."
        }
    };
    let (subject, causes) = (pod.qualified_name(), listed(faults.iter().map(|fault| &fault.cause), "; "));
    let delete = vec![view.delete_pod(pod.namespace(), pod.name())];
    let (check, severity, state, commands) = match kind {
        Kind::LeaseExpiring => (Check::ExpiringLease, Severity::Warning, "may lose an address", Vec::new()),
        Kind::NodeAccessLost => (Check::DegradedNetwork, Severity::Error, "is out of its node's reach", Vec::new()),
        _ if kind.cuts_off() => (Check::BrokenNetwork, Severity::Error, "is cut off", delete),
        _ => (Check::DegradedNetwork, Severity::Error, "may lose traffic", delete),
    };
    let message = format!("pod {subject} on {} {state}: {causes}", pod.node());
    Some(Fault { check, severity, subject, message, remedy: remedy.into(), commands })
}
