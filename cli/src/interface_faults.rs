//! What a pod's node has said to be wrong with its interfaces: Multus in an annotation, the IPAM daemons in events.

use std::collections::HashMap;
use std::net::IpAddr;

use braid_cluster::ApiError;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

use crate::failure::{self, Failure};
use crate::pods::Pod;
use crate::session::Session;

/// The Warnings about one address. Each names it in its message.
const WARNINGS: [(&str, Kind); 3] = [
    ("DHCPLeaseLost", Kind::LeaseLost),
    ("DHCPLeaseExpiring", Kind::LeaseExpiring),
    ("AddressLost", Kind::AddressLost),
];
/// The Normal events that end them. A later sandbox of the pod may have been given the same address.
const RECOVERIES: [&str; 2] = ["DHCPLeaseRenewed", "AddedInterface"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    ParentLost,
    LeaseLost,
    /// Whereabouts took the interface down, because its address is another pod's.
    AddressLost,
    /// The interface still works.
    LeaseExpiring,
}

pub(crate) struct InterfaceFault {
    pub(crate) interface: String,
    pub(crate) kind: Kind,
    pub(crate) cause: String,
}

struct AddressEvent {
    /// Times are in whole seconds, and a name ends with the nanosecond.
    order: (Option<Timestamp>, String),
    pod_uid: String,
    /// `None` for a recovery.
    kind: Option<Kind>,
    message: String,
}

/// The events that bear on pods' networks.
#[derive(Default)]
pub(crate) struct PodEvents {
    /// The Warnings that are not about one address, oldest first.
    pub(crate) failures: Vec<Failure>,
    /// By the pod's `namespace/name`.
    addresses: HashMap<String, Vec<AddressEvent>>,
}

impl PodEvents {
    /// Those of one pod, or else of all.
    pub(crate) async fn load(session: &Session, pod: Option<&Pod>) -> Result<Self, ApiError> {
        let (mut events, namespace) = (Self::default(), pod.map(|pod| pod.namespace()));
        let name = pod.map(|pod| format!(",involvedObject.name={}", pod.name())).unwrap_or_default();
        let fields = |field: &str| format!("{field},involvedObject.kind=Pod{name}");
        session.list(namespace, &fields("type=Warning"), |event| events.note_warning(event)).await?;
        events.failures.sort_by_key(|failure| failure.time);
        if !events.addresses.is_empty() {
            for reason in RECOVERIES {
                let fields = fields(&format!("reason={reason}"));
                session.list(namespace, &fields, |event| events.note_recovery(event)).await?;
            }
        }
        Ok(events)
    }

    fn note_warning(&mut self, event: Event) -> Option<()> {
        match WARNINGS.iter().find(|(reason, _)| event.reason.as_deref() == Some(reason)) {
            Some((_, kind)) => {
                self.addresses.entry(pod_of(&event)?).or_default().push(AddressEvent::new(event, Some(*kind)));
            }
            None => self.failures.extend(Failure::of(event)),
        }
        Some(())
    }

    fn note_recovery(&mut self, event: Event) -> Option<()> {
        self.addresses.get_mut(&pod_of(&event)?)?.push(AddressEvent::new(event, None));
        Some(())
    }

    /// What is wrong with the interfaces of the pod's present sandbox. The newest event about an address decides.
    pub(crate) fn interface_faults(&self, pod: &Pod) -> Vec<InterfaceFault> {
        if !pod.has_sandbox() {
            return Vec::new();
        }
        let without_parent = |(interface, cause)| InterfaceFault { interface, kind: Kind::ParentLost, cause };
        let mut faults: Vec<_> = pod.broken_interfaces().into_iter().map(without_parent).collect();
        let events = self.addresses.get(&pod.qualified_name()).map_or(&[][..], Vec::as_slice);
        for entry in pod.interfaces() {
            faults.extend(entry.ips.iter().filter_map(|address| {
                let own = events.iter().filter(|event| event.pod_uid.is_empty() || pod.has_uid(&event.pod_uid));
                let newest = own.filter(|event| event.names(*address)).max_by_key(|event| &event.order)?;
                let (interface, cause) = (entry.interface.clone(), newest.message.clone());
                Some(InterfaceFault { interface, kind: newest.kind?, cause })
            }));
        }
        faults
    }
}

fn pod_of(event: &Event) -> Option<String> {
    let pod = &event.involved_object;
    Some(format!("{}/{}", pod.namespace.as_ref()?, pod.name.as_ref()?))
}

impl AddressEvent {
    fn new(event: Event, kind: Option<Kind>) -> Self {
        Self {
            order: (failure::time_of(&event), event.metadata.name.unwrap_or_default()),
            pod_uid: event.involved_object.uid.unwrap_or_default(),
            kind,
            message: event.message.unwrap_or_default(),
        }
    }

    fn names(&self, address: IpAddr) -> bool {
        self.message.split([' ', '[', ']', '/', ',', ';']).any(|word| word.parse() == Ok(address))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_loss_counts_until_a_newer_event_gives_that_pod_that_address() {
        let status = json!([{"name": "ns/a", "interface": "net1", "ips": ["192.0.2.10", "fd00::1"]}]);
        let annotations = json!({braid_cluster::NETWORK_STATUS: status.to_string()});
        let pod = json!({"metadata": {"namespace": "ns", "name": "p", "uid": "u", "annotations": annotations},
            "status": {"phase": "Running", "podIPs": [{"ip": "10.42.0.5"}]}});
        let pod = Pod::from(serde_json::from_value::<braid_cluster::Pod>(pod).unwrap());
        let lost = ("DHCPLeaseLost", "u", "the lease of 192.0.2.10 on net1 expired");
        let renewed = ("DHCPLeaseRenewed", "u", "the lease of 192.0.2.10 on net1 is granted again");
        for (history, expected) in [
            (vec![lost], vec![Kind::LeaseLost]),
            (vec![lost, renewed], vec![]),
            (vec![lost, renewed, lost], vec![Kind::LeaseLost]),
            (vec![lost, ("AddedInterface", "u", "Add net1 [192.0.2.10/24] from ns/a")], vec![]),
            (vec![lost, ("DHCPLeaseRenewed", "u", "the lease of fd00::1 is granted")], vec![Kind::LeaseLost]),
            (vec![("DHCPLeaseLost", "predecessor", lost.2)], vec![]),
            (vec![("DHCPLeaseLost", "u", "the lease of 192.0.2.100 on net1 expired")], vec![]),
            (vec![("AddressLost", "u", "fd00::1 now belongs to pod ns/q")], vec![Kind::AddressLost]),
        ] {
            let mut events = PodEvents::default();
            for (index, (reason, uid, message)) in history.iter().enumerate() {
                let event = json!({"metadata": {"name": format!("p.{index}")}, "reason": reason, "message": message,
                    "involvedObject": {"namespace": "ns", "name": "p", "uid": uid}});
                let event = serde_json::from_value(event).unwrap();
                if RECOVERIES.contains(reason) {
                    events.note_recovery(event)
                } else {
                    events.note_warning(event)
                };
            }
            let found: Vec<_> = events.interface_faults(&pod).iter().map(|fault| fault.kind).collect();
            assert_eq!(found, expected, "{history:?}");
        }
    }
}
