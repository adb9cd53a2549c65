//! What a pod's node has said to be wrong with its interfaces: in Multus's annotation, or in events.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use braid_cluster::ApiError;
use braid_multus::INTERFACE_BROKEN;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

use crate::error::{Result, permitted};
use crate::failure::{self, Failure};
use crate::pods::Pod;
use crate::session::Session;

/// How a message about `nodeAccess` begins, before the interface. Each of the others names an address.
const NODE_ACCESS: &str = "nodeAccess on ";
/// What comes before the other pod in a message about a duplicate.
const OTHER_POD: &str = " by pod ";
/// An event's reason, a part of its message, and what it means. The first that fits counts.
const WARNINGS: [(&str, &str, Kind); 9] = [
    ("DHCPLeaseLost", "", Kind::LeaseLost),
    ("DHCPLeaseExpiring", "", Kind::LeaseExpiring),
    ("DHCPAddressStale", "", Kind::AddressStale),
    ("DHCPAddressConflict", "stays off the interface", Kind::LeaseLost),
    ("DHCPAddressConflict", "", Kind::ForeignHost),
    ("AddressLost", "", Kind::AddressLost),
    ("DuplicateAddress", "answered too late", Kind::ForeignHost),
    ("DuplicateAddress", OTHER_POD, Kind::Duplicate),
    (INTERFACE_BROKEN, NODE_ACCESS, Kind::NodeAccessLost),
];
/// The Normal events that end them. A later sandbox of the pod may have been given the same address.
const RECOVERIES: [(&str, News); 3] = [
    ("DHCPLeaseRenewed", News::Renewed),
    ("AddedInterface", News::Added),
    ("NodeAccessRestored", News::AccessRestored),
];

/// The gravest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    ParentLost,
    LeaseLost,
    /// Whereabouts took the interface down, because its address is another pod's.
    AddressLost,
    /// Another running pod has the address too.
    Duplicate,
    /// A host outside the cluster has it too.
    ForeignHost,
    /// The routers have left the prefix of a SLAAC address.
    AddressStale,
    NodeAccessLost,
    /// The interface still works.
    LeaseExpiring,
}

#[derive(Clone, Copy)]
enum News {
    Fault(Kind),
    Renewed,
    Added,
    AccessRestored,
}

#[derive(PartialEq)]
pub(crate) struct InterfaceFault {
    pub(crate) interface: String,
    pub(crate) kind: Kind,
    pub(crate) cause: String,
}

struct InterfaceEvent {
    /// Times are in whole seconds, and a name ends with the nanosecond.
    order: (Option<Timestamp>, String),
    pod_uid: String,
    news: News,
    message: String,
}

/// The events that bear on pods' networks.
#[derive(Default)]
pub(crate) struct PodEvents {
    /// The Warnings that are not about one working interface, oldest first.
    pub(crate) failures: Vec<Failure>,
    /// By the pod's `namespace/name`.
    interfaces: HashMap<String, Vec<InterfaceEvent>>,
}

impl Kind {
    /// Whether the interface passes no traffic at all for the address.
    pub(crate) fn cuts_off(self) -> bool {
        matches!(self, Self::ParentLost | Self::LeaseLost | Self::AddressLost)
    }

    fn is_ended_by(self, later: News) -> bool {
        match later {
            News::Fault(Self::LeaseLost) | News::Renewed => {
                matches!(self, Self::LeaseLost | Self::LeaseExpiring | Self::AddressStale)
            }
            News::Fault(Self::LeaseExpiring) => matches!(self, Self::LeaseLost | Self::LeaseExpiring),
            News::Fault(kind) => kind == self,
            // The other holder outlasts a sandbox, and may be found before the ADD has ended.
            News::Added => !matches!(self, Self::Duplicate | Self::ForeignHost),
            News::AccessRestored => self == Self::NodeAccessLost,
        }
    }
}

impl PodEvents {
    /// Those of one pod, of one namespace, or else of all.
    pub(crate) async fn load(session: &Session, namespace: Option<&str>, pod: Option<&str>) -> Result<Self, ApiError> {
        let mut events = Self::default();
        let name = pod.map(|name| format!(",involvedObject.name={name}")).unwrap_or_default();
        let fields = |field: &str| format!("{field},involvedObject.kind=Pod{name}");
        session.list(namespace, &fields("type=Warning"), |event| events.note_warning(event)).await?;
        events.failures.sort_by_key(|failure| failure.time);
        if !events.interfaces.is_empty() {
            for (reason, news) in RECOVERIES {
                let fields = fields(&format!("reason={reason}"));
                session.list(namespace, &fields, |event| events.note_recovery(event, news)).await?;
            }
        }
        Ok(events)
    }

    /// No event ends a duplicate, so this looks at the other pod. One that the user may not see counts as running.
    pub(crate) async fn forget_ended_duplicates(&mut self, session: &Session) -> Result<()> {
        let others = self.interfaces.values().flatten().filter_map(InterfaceEvent::other_pod);
        let mut held = HashMap::new();
        for other in others.collect::<BTreeSet<_>>() {
            let Some((namespace, name)) = other.split_once('/') else { continue };
            let running = |pod: braid_cluster::Pod| Some(Pod::from(pod)).filter(Pod::has_sandbox);
            if let Some(pods) =
                permitted(session.list(Some(namespace), &format!("metadata.name={name}"), running).await)?
            {
                let addresses = pods.iter().flat_map(Pod::interfaces).flat_map(|entry| entry.ips.iter().copied());
                held.insert(other.to_owned(), Vec::from_iter(addresses));
            }
        }
        for events in self.interfaces.values_mut() {
            events.retain(|event| {
                let addresses = event.other_pod().and_then(|other| held.get(other));
                addresses.is_none_or(|addresses| addresses.iter().any(|address| event.names(*address)))
            });
        }
        Ok(())
    }

    fn note_warning(&mut self, event: Event) -> Option<()> {
        let (reason, message) = (event.reason.as_deref()?, event.message.as_deref()?);
        match WARNINGS.iter().find(|(each, part, _)| *each == reason && message.contains(part)) {
            Some((_, _, kind)) => {
                self.interfaces
                    .entry(pod_of(&event)?)
                    .or_default()
                    .push(InterfaceEvent::new(event, News::Fault(*kind)));
            }
            None => self.failures.extend(Failure::of(event)),
        }
        Some(())
    }

    fn note_recovery(&mut self, event: Event, news: News) -> Option<()> {
        self.interfaces.get_mut(&pod_of(&event)?)?.push(InterfaceEvent::new(event, news));
        Some(())
    }

    /// What is wrong with the interfaces of the pod's present sandbox: each fault that no later event has ended.
    pub(crate) fn interface_faults(&self, pod: &Pod) -> Vec<InterfaceFault> {
        if !pod.has_sandbox() {
            return Vec::new();
        }
        let without_parent = |(interface, cause)| InterfaceFault { interface, kind: Kind::ParentLost, cause };
        let mut faults: Vec<_> = pod.broken_interfaces().into_iter().map(without_parent).collect();
        let events = self.interfaces.get(&pod.qualified_name()).into_iter().flatten();
        let mut events: Vec<_> =
            events.filter(|event| event.pod_uid.is_empty() || pod.has_uid(&event.pod_uid)).collect();
        events.sort_by_key(|event| &event.order);
        for (entry, address) in pod.interfaces().iter().flat_map(|entry| entry.ips.iter().map(move |ip| (entry, *ip))) {
            let mut open = Vec::<InterfaceFault>::new();
            for event in events.iter().filter(|event| event.concerns(&entry.interface, address)) {
                open.retain(|fault| !fault.kind.is_ended_by(event.news));
                if let News::Fault(kind) = event.news {
                    open.push(InterfaceFault {
                        interface: entry.interface.clone(),
                        kind,
                        cause: event.message.clone(),
                    });
                }
            }
            open.retain(|fault| !faults.contains(fault));
            faults.extend(open);
        }
        faults
    }
}

fn pod_of(event: &Event) -> Option<String> {
    let pod = &event.involved_object;
    Some(format!("{}/{}", pod.namespace.as_ref()?, pod.name.as_ref()?))
}

impl InterfaceEvent {
    fn new(event: Event, news: News) -> Self {
        Self {
            order: (failure::time_of(&event), event.metadata.name.unwrap_or_default()),
            pod_uid: event.involved_object.uid.unwrap_or_default(),
            news,
            message: event.message.unwrap_or_default(),
        }
    }

    fn concerns(&self, interface: &str, address: IpAddr) -> bool {
        match self.message.strip_prefix(NODE_ACCESS) {
            Some(rest) => rest.split(' ').next() == Some(interface),
            None => self.names(address),
        }
    }

    fn names(&self, address: IpAddr) -> bool {
        self.message.split([' ', '[', ']', '/', ',', ';']).any(|word| word.parse() == Ok(address))
    }

    /// That of a duplicate, as `namespace/name`.
    fn other_pod(&self) -> Option<&str> {
        let (_, rest) = self.message.split_once(OTHER_POD)?;
        rest.split([' ', ';']).next().filter(|_| matches!(self.news, News::Fault(Kind::Duplicate)))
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
        let added = ("AddedInterface", "u", "Add net1 [192.0.2.10/24 fd00::1/64] from ns/a");
        let access = ("InterfaceBroken", "u", "nodeAccess on net1 of network ns/a is not restored: no route");
        let late =
            ("DuplicateAddress", "u", "host 02:00:00:00:00:01 also has 192.0.2.10 of net1, and answered too late");
        let conflict = |message| ("DHCPAddressConflict", "u", message);
        let expiring = ("DHCPLeaseExpiring", "u", "the lease of 192.0.2.10 on net1 ends in 9s");
        for (history, expected) in [
            (vec![access, renewed], vec![Kind::NodeAccessLost]),
            (vec![access, ("NodeAccessRestored", "u", "nodeAccess on net1 of network ns/a is restored")], vec![]),
            (vec![access, added], vec![]),
            (vec![("InterfaceBroken", "u", "nodeAccess on net10 of network ns/b is not restored: 192.0.2.10")], vec![]),
            (vec![late, added], vec![Kind::ForeignHost]),
            (
                vec![conflict("192.0.2.10 on net1 is also used by 02:00:00:00:00:01"), expiring, renewed],
                vec![Kind::ForeignHost],
            ),
            (vec![conflict("192.0.2.10 on net1 stays off the interface"), renewed], vec![]),
            (
                vec![(
                    "DuplicateAddress",
                    "u",
                    "pod ns/q on node b also had 192.0.2.10, and its interface was taken down",
                )],
                vec![],
            ),
            (vec![("DHCPAddressStale", "u", "fd00::1 on net1 is stale")], vec![Kind::AddressStale]),
            (vec![expiring, lost], vec![Kind::LeaseLost]),
            (vec![lost], vec![Kind::LeaseLost]),
            (vec![lost, renewed], vec![]),
            (vec![lost, renewed, lost], vec![Kind::LeaseLost]),
            (vec![lost, added], vec![]),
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
                match RECOVERIES.iter().find(|(each, _)| each == reason) {
                    Some((_, news)) => events.note_recovery(event, *news),
                    None => events.note_warning(event),
                };
            }
            let found: Vec<_> = events.interface_faults(&pod).iter().map(|fault| fault.kind).collect();
            assert_eq!(found, expected, "{history:?}");
        }
    }
}
