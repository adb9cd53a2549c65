//! A pod with its annotations parsed: the networks that it requested, and those that it got.

use std::collections::HashSet;
use std::ops::Deref;

use braid_cluster::{NetworkStatus, Phase};
use braid_cni::Version;
use braid_multus::Selection;

use crate::networks::{Definition, Definitions};

/// The field selector of pods that may have a sandbox.
pub(crate) const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

#[derive(Debug, Clone)]
pub(crate) struct Pod {
    object: braid_cluster::Pod,
    pub(crate) asked: braid_cni::Result<Vec<Selection>>,
    status: Vec<NetworkStatus>,
}

/// A network that the pod asked for, or got, or both.
pub(crate) struct Attachment<'a> {
    pub(crate) asked: Option<&'a Selection>,
    pub(crate) got: Option<&'a NetworkStatus>,
}

impl From<braid_cluster::Pod> for Pod {
    fn from(object: braid_cluster::Pod) -> Self {
        let networks = object.networks_annotation().unwrap_or_default();
        let asked = braid_multus::parse_networks(networks, object.namespace(), &mut Vec::new());
        Self { asked, status: object.network_status(), object }
    }
}

impl Deref for Pod {
    type Target = braid_cluster::Pod;

    fn deref(&self) -> &Self::Target {
        &self.object
    }
}

impl Pod {
    pub(crate) fn qualified_name(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    pub(crate) fn asks_for_networks(&self) -> bool {
        !self.asked.as_ref().is_ok_and(Vec::is_empty)
    }

    /// Whether it asks for one or has one, as the node's config may give every pod.
    pub(crate) fn has_to_do_with_extra_networks(&self) -> bool {
        self.asks_for_networks() || self.interfaces().len() > 1 || self.broken_interfaces_annotation().is_some()
    }

    /// Whether its interfaces can be taken to be up.
    pub(crate) fn is_settled(&self) -> bool {
        self.has_sandbox() && !self.is_terminating()
    }

    /// The UID of the virtual machine that it runs. While that migrates, two pods have its addresses and MACs.
    pub(crate) fn machine(&self) -> Option<&str> {
        self.controller().filter(|(kind, _)| *kind == "VirtualMachineInstance").map(|(_, uid)| uid)
    }

    /// Equal for the pods that are meant to share addresses: those of one virtual machine or of one IPAMClaim.
    pub(crate) fn workload(&self) -> (&str, &str) {
        let claim = || self.asked.iter().flatten().find_map(Selection::ipam_claim);
        (self.namespace(), self.machine().or_else(claim).unwrap_or(self.uid()))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.phase() == Phase::Finished
    }

    /// Whether the kubelet has made its sandbox, and it has not ended.
    pub(crate) fn has_sandbox(&self) -> bool {
        !self.pod_ips().is_empty() && !self.has_ended()
    }

    /// Whether it runs without Multus having made its sandbox. Its network-status may then be from before a reboot.
    pub(crate) fn bypassed_multus(&self) -> bool {
        let reported = self.status.iter().flat_map(|entry| &entry.ips).any(|ip| self.pod_ips().contains(ip));
        // A primary that reports no address leaves nothing to compare.
        let comparable =
            self.status.is_empty() || self.status.iter().any(|entry| entry.default && !entry.ips.is_empty());
        self.has_sandbox() && comparable && !reported
    }

    /// The interfaces of its present sandbox, or of its last if it has ended.
    pub(crate) fn interfaces(&self) -> &[NetworkStatus] {
        if self.bypassed_multus() { &[] } else { &self.status }
    }

    /// What it got, in order, then what it asked for and did not get.
    pub(crate) fn attachments(&self) -> Vec<Attachment<'_>> {
        let mut all: Vec<_> = self.interfaces().iter().map(|got| Attachment { asked: None, got: Some(got) }).collect();
        let mut asked: Vec<_> = self.asked.iter().flatten().collect();
        // One that names no interface is content with any, so it chooses last.
        asked.sort_by_key(|selection| selection.interface.is_none());
        for selection in asked {
            let suits = |got: &NetworkStatus| {
                // Old versions of Multus leave the namespace out.
                (got.name == selection.qualified_name() || (got.name == selection.name && !got.default))
                    && selection
                        .interface
                        .as_ref()
                        .is_none_or(|name| *name == got.interface || got.interface.is_empty())
            };
            match all.iter_mut().find(|each| each.asked.is_none() && each.got.is_some_and(suits)) {
                Some(found) => found.asked = Some(selection),
                None => all.push(Attachment { asked: Some(selection), got: None }),
            }
        }
        all
    }

    /// Whether the pod runs, and provably without this attachment.
    pub(crate) fn lacks(&self, attachment: &Attachment<'_>, definitions: &Definitions) -> bool {
        let (Some(asked), None) = (attachment.asked, attachment.got) else { return false };
        let would_show = definitions.get(&asked.qualified_name()).is_none_or(shows_in_status);
        self.has_sandbox() && (self.bypassed_multus() || would_show)
    }
}

/// Puts the oldest first, and drops repeats of a [workload](Pod::workload).
pub(crate) fn keep_one_of_each_workload(pods: &mut Vec<&Pod>) {
    pods.sort_by_key(|pod| (pod.created(), pod.qualified_name()));
    let mut seen = HashSet::new();
    pods.retain(|pod| seen.insert(pod.workload()));
}

/// A result gets an entry only if it lists an interface. Old versions cannot, and some plugins make none.
fn shows_in_status(definition: &Definition) -> bool {
    let is_ours = |kind: &str| braid_netconf::reference_plugin_names().any(|name| name == kind);
    definition.network.as_ref().is_some_and(|network| network.version >= Version::V0_3_0)
        && (definition.ipam_sections().next().is_some() || definition.plugins().iter().any(|each| is_ours(&each.kind)))
}

#[cfg(test)]
mod tests {
    use braid_cluster::NETWORK_STATUS;
    use braid_multus::NETWORKS;
    use serde_json::{Value, json};

    use super::*;

    fn running(networks: &str, status: &Value) -> Pod {
        let annotations = json!({NETWORKS: networks, NETWORK_STATUS: status.to_string()});
        let pod = json!({"metadata": {"namespace": "ns", "name": "p", "annotations": annotations},
            "status": {"phase": "Running", "podIPs": [{"ip": "10.42.0.5"}]}});
        serde_json::from_value::<braid_cluster::Pod>(pod).unwrap().into()
    }

    fn lacking(pod: &Pod) -> Vec<String> {
        let definitions = [("old", r#"{"type": "macvlan"}"#), ("mesh", "")]
            .map(|(name, config)| (format!("ns/{name}"), Definition::new("ns".into(), name.into(), config.into())));
        let (definitions, mut attachments) = (definitions.into(), pod.attachments());
        attachments.retain(|each| pod.lacks(each, &definitions));
        attachments.iter().filter_map(|each| each.asked).map(|asked| asked.name.clone()).collect()
    }

    #[test]
    fn each_entry_answers_one_request_and_networks_that_leave_no_entry_are_not_missed() {
        let status = json!([{"name": "primary", "ips": ["10.42.0.5"], "default": true},
            {"name": "ns/a", "interface": "x"}, {"name": "a", "interface": "net1"}]);
        assert_eq!(lacking(&running("a,a@x,old,mesh", &status)), [""; 0]);
        assert_eq!(lacking(&running("a,a,a,b", &status)), ["a", "b"]);
    }

    #[test]
    fn the_status_of_an_earlier_sandbox_counts_for_nothing() {
        let status = json!([{"name": "primary", "ips": ["10.42.0.4"], "default": true},
            {"name": "ns/a", "ips": ["192.0.2.1"]}]);
        assert_eq!(lacking(&running("a,mesh", &status)), ["a", "mesh"]);
        assert_eq!(lacking(&running("a", &json!([status[1]]))), [""; 0]);
    }
}
