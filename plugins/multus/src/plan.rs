//! Which networks a pod gets, in which order and under which interface names.

use braid_cni::runtime::Attachment;
use braid_cni::{Error, Finding, Result, quote};

use crate::catalog::{Catalog, RequestedBy, ResolvedNetwork};
use crate::cluster_routes::ranges;
use crate::delegate::{Delegate, Origin};
use crate::device::{AttachmentNames, Device, Need, PodDevices};
use crate::limits::Size;
use crate::pod::NetworkAnnotations;
use crate::selection::{self, Request, Selection};
use crate::{ipam_claim, lint};

/// Why a pod's networks cannot be worked out.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum PlanError {
    #[error(
        "cannot find a network-attachment-definition ({name}) in namespace ({namespace}): create it, or correct the pod's annotation"
    )]
    NoSuchNetwork { namespace: String, name: String },
    #[error(transparent)]
    Other(#[from] Error),
}

impl From<PlanError> for Error {
    fn from(failure: PlanError) -> Self {
        match failure {
            PlanError::NoSuchNetwork { .. } => Self::config(failure),
            PlanError::Other(error) => error,
        }
    }
}

pub(crate) struct Planner<'a, 'b> {
    catalog: Catalog<'a>,
    sandbox: &'a Attachment,
    namespace: &'a str,
    devices: &'a PodDevices<'b>,
    /// Whether the pod waits for a KubeVirt guest that still runs elsewhere.
    is_migration_target: bool,
    /// The size of the networks selected so far.
    selected: Size,
    /// What the pod's author should hear, although it does not stop the pod.
    pub(crate) findings: Vec<Finding>,
}

impl<'a, 'b> Planner<'a, 'b> {
    pub(crate) fn new(
        catalog: Catalog<'a>,
        sandbox: &'a Attachment,
        namespace: &'a str,
        devices: &'a PodDevices<'b>,
        is_migration_target: bool,
    ) -> Self {
        Self {
            catalog,
            sandbox,
            namespace,
            devices,
            is_migration_target,
            selected: Size::default(),
            findings: Vec::new(),
        }
    }

    /// All of a new sandbox's networks.
    pub(crate) fn plan(&mut self, annotations: &NetworkAnnotations) -> Result<Vec<Delegate>, PlanError> {
        let multus_namespace = &self.catalog.settings.multus_namespace;
        let own_primary = annotations.default_network.as_deref();
        let own_primary = own_primary
            .map(|text| selection::parse_default_network(text, multus_namespace, &mut self.findings))
            .transpose()?;
        let selections = selection::parse_networks(&annotations.networks, self.namespace, &mut self.findings)?;
        selection::check_gateways(own_primary.iter().chain(&selections))?;

        let defaults = self.catalog.defaults(self.namespace)?;
        let ifname_at =
            |(item, position): (&Selection, usize)| item.interface.clone().unwrap_or_else(|| numbered_ifname(position));
        let ifnames: Vec<_> = selections.iter().zip(defaults.len() + 1..).map(ifname_at).collect();
        let names: Vec<_> =
            selections.iter().zip(&ifnames).map(|(item, ifname)| AttachmentNames::new(&item.name, ifname)).collect();

        let ifname = self.sandbox.ifname.clone();
        let mut plan = vec![match &own_primary {
            Some(own) => self.selected(own, Origin::Primary, own.interface.clone().unwrap_or(ifname), &[], &names)?,
            None => self.configured(self.catalog.primary()?, Origin::Primary, ifname, &[], &names)?,
        }];
        for found in defaults {
            plan.push(self.configured(found, Origin::Default, numbered_ifname(plan.len()), &plan, &names)?);
        }
        for (position, (selection, ifname)) in selections.iter().zip(&ifnames).enumerate() {
            plan.push(self.selected(selection, Origin::Annotation, ifname.clone(), &plan, &names[position + 1..])?);
        }
        if let Some(found) = self.catalog.auxiliary()? {
            plan.push(self.configured(found, Origin::Auxiliary, numbered_ifname(plan.len()), &[], &[])?);
        }
        Ok(plan)
    }

    /// A network that the pod names, to join those `attached` ahead of those that come `later`. Every such network
    /// passes here, and so through isolation.
    pub(crate) fn selected(
        &mut self,
        selection: &Selection,
        origin: Origin,
        ifname: String,
        attached: &[Delegate],
        later: &[AttachmentNames<'_>],
    ) -> Result<Delegate, PlanError> {
        self.catalog.settings.check_isolation(selection, self.namespace)?;
        let Selection { namespace, name, request, .. } = selection;
        if self.catalog.definitions.is_none() {
            let name = selection.qualified_name();
            return Err(Error::config(format!("network {name} needs the API server; set \"kubeconfig\"")).into());
        }
        let found = self.catalog.defined(namespace, name, RequestedBy::Pod)?;
        let found =
            found.ok_or_else(|| PlanError::NoSuchNetwork { namespace: namespace.clone(), name: name.clone() })?;
        // Before the copies are made: every plugin gets the item's cni-args.
        self.selected.add(&found.network.config, 1)?;
        if !request.cni_args.is_empty() {
            self.selected.add(&request.cni_args, found.network.plugins.len())?;
        }
        let names_its_device = origin != Origin::Primary && !request.device_id.is_empty();
        let device = self.device(&found, &ifname, names_its_device, attached, later)?;
        let delegate = self.build(found, origin, ifname, request, device, attached)?;
        self.selected.add_bytes_of(&delegate.attachment.capability_args)?;
        let placed = |found: Finding| Finding { message: format!("network {}: {found}", delegate.name), ..found };
        let of_config = lint::lint_attached(&delegate.network, delegate.origin).into_iter().map(placed);
        let keeps_cluster_routes = braid_netconf::cluster_routes::is_requested(&delegate.network) == Ok(true);
        let of_ranges = keeps_cluster_routes.then(|| ranges::lint(self.catalog.settings)).flatten();
        for finding in of_config.chain(lint::lint_selection(selection, &delegate.network)).chain(of_ranges) {
            if !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
        Ok(delegate)
    }

    /// A network that the node's config gives to every pod, most of which have no device for it.
    fn configured(
        &self,
        found: ResolvedNetwork,
        origin: Origin,
        ifname: String,
        attached: &[Delegate],
        later: &[AttachmentNames<'_>],
    ) -> Result<Delegate> {
        let device = self.device(&found, &ifname, true, attached, later)?;
        self.build(found, origin, ifname, &Request::default(), device, attached)
    }

    fn device(
        &self,
        found: &ResolvedNetwork,
        ifname: &str,
        is_optional: bool,
        attached: &[Delegate],
        later: &[AttachmentNames<'_>],
    ) -> Result<Option<Device>> {
        let Some(resource) = &found.resource else { return Ok(None) };
        let need = Need { resource, names: AttachmentNames::new(&found.name, ifname), is_optional, attached, later };
        let chosen = self.devices.device_for(&need);
        chosen.map_err(|error| error.within(format_args!("network {}, interface {ifname}", found.name)))
    }

    fn build(
        &self,
        found: ResolvedNetwork,
        origin: Origin,
        ifname: String,
        request: &Request,
        device: Option<Device>,
        attached: &[Delegate],
    ) -> Result<Delegate> {
        if let Some(holder) = attached.iter().find(|other| other.uses_ifname(&ifname)) {
            let (ifname, first, second) = (quote(ifname), &holder.name, &found.name);
            return Err(Error::config(format!(
                "interface {ifname} is meant for both {first} and {second}; rename one"
            )));
        }
        Delegate::new(found, origin, Attachment { ifname, ..self.sandbox.clone() }, request, device)?.with_pod_identity(
            request,
            self.is_migration_target,
            attached,
        )
    }
}

fn numbered_ifname(position: usize) -> String {
    format!("net{position}")
}

/// What turns a running pod's attachments into those that its annotation lists.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Changes {
    /// Interfaces, the last attached first.
    pub(crate) remove: Vec<String>,
    pub(crate) add: Vec<(Selection, String)>,
}

/// An attachment is known by its network and interface; an item that names no interface is content with any, and
/// prefers the one that has its claim.
pub(crate) fn changes(attached: &[Delegate], wanted: &[Selection]) -> Changes {
    let mut spare: Vec<&Delegate> = attached.iter().filter(|each| each.origin == Origin::Annotation).collect();
    let mut missing: Vec<&Selection> = wanted.iter().collect();
    let is_named = |ifname: &str| wanted.iter().any(|item| item.interface.as_deref() == Some(ifname));
    missing.retain(|item| {
        let suits = |each: &&Delegate| {
            each.name == item.qualified_name()
                && item.interface.as_deref().map_or_else(|| !is_named(each.ifname()), |name| name == each.ifname())
        };
        let has_claim = |each: &&Delegate| ipam_claim::reference_of(&each.network).name == item.request.ipam_claim;
        let best = spare.iter().position(|each| suits(each) && has_claim(each));
        best.or_else(|| spare.iter().position(suits)).map(|at| spare.remove(at)).is_none()
    });
    let remove: Vec<String> = spare.iter().rev().map(|each| each.ifname().to_owned()).collect();
    let is_kept = |ifname: &String| attached.iter().any(|each| each.uses_ifname(ifname)) && !remove.contains(ifname);
    let mut free = (1..).map(numbered_ifname).filter(|ifname| !is_kept(ifname) && !is_named(ifname));
    let name = |item: &Selection| (item.clone(), item.interface.clone().or_else(|| free.next()).unwrap_or_default());
    let add = missing.into_iter().map(name).collect();
    Changes { remove, add }
}

#[cfg(test)]
mod tests {
    use braid_host::root::HostRoot;
    use serde_json::{Value, json};

    use super::*;
    use crate::catalog::Definition;
    use crate::device::{Claims, KubeletDevices};
    use crate::settings::Settings;

    fn plan(config: &Value, namespace: &str, annotations: &NetworkAnnotations) -> Result<Vec<Delegate>, PlanError> {
        let plain = Definition { config: r#"{"type":"t"}"#.into(), resource: None };
        let sriov = Definition { resource: Some("vf".into()), ..plain.clone() };
        let names = ["ns/a", "ns/b", "kube-system/main", "kube-system/all"];
        let definitions: Vec<_> =
            names.map(|name| (name, plain.clone())).into_iter().chain([("ns/vf", sriov)]).collect();
        let settings = Settings::new(config, &Default::default()).unwrap();
        let catalog = Catalog { settings: &settings, host: &HostRoot::default(), definitions: Some(&definitions) };
        let sandbox = Attachment { ifname: "eth0".into(), ..Attachment::default() };
        let ask_kubelet = || {
            let device = |(resource, id): (&str, &str)| Device { resource: resource.into(), id: id.into() };
            let of_plugins = [("vf", "9"), ("gpu", "0"), ("vf", "10"), ("vf", "9")].map(device).into();
            Ok(KubeletDevices { of_plugins, of_claims: Vec::new() })
        };
        let devices = PodDevices::new(false, ask_kubelet, || Ok(Claims::default()));
        Planner::new(catalog, &sandbox, namespace, &devices, false).plan(annotations)
    }

    fn asking(networks: &str) -> NetworkAnnotations {
        NetworkAnnotations { networks: networks.into(), ..NetworkAnnotations::default() }
    }

    fn outline(plan: &[Delegate]) -> String {
        plan.iter().map(|each| format!("{}@{}", each.name, each.ifname())).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn interfaces_are_numbered_by_their_place_in_the_whole_list() {
        let config = json!({"clusterNetwork": "main", "defaultNetworks": ["all"]});
        let planned = plan(&config, "ns", &asking("a@foo,b")).unwrap();
        assert_eq!(outline(&planned), "kube-system/main@eth0 kube-system/all@net1 ns/a@foo ns/b@net3");
        assert_eq!(outline(&plan(&config, "kube-system", &asking("")).unwrap()), "kube-system/main@eth0");
        let inline = json!({"delegates": [{"name": "x", "type": "t"}, {"name": "y", "type": "t"}]});
        assert_eq!(outline(&plan(&inline, "ns", &asking("a")).unwrap()), "x@eth0 y@net1 ns/a@net2");
    }

    #[test]
    fn one_interface_name_cannot_serve_two_networks() {
        for networks in ["a@eth0", "a@net2,b", "a@x,b@x"] {
            let failure = plan(&json!({"clusterNetwork": "main"}), "ns", &asking(networks)).unwrap_err();
            assert!(failure.to_string().contains("is meant for both"), "{networks}: {failure}");
        }
    }

    #[test]
    fn isolation_covers_the_default_network_annotation_and_spares_the_nodes_config() {
        let config = json!({"clusterNetwork": "main", "namespaceIsolation": true});
        let own =
            |name: &str| NetworkAnnotations { default_network: Some(name.into()), ..NetworkAnnotations::default() };
        assert_eq!(outline(&plan(&config, "ns", &own("ns/a")).unwrap()), "ns/a@eth0");
        for annotations in [own("all"), asking("kube-system/all")] {
            assert!(
                plan(&config, "ns", &annotations).unwrap_err().to_string().starts_with("namespace isolation enabled")
            );
        }
    }

    #[test]
    fn devices_go_out_once_each_in_string_order_and_running_out_is_an_error() {
        let config = json!({"clusterNetwork": "main"});
        let planned = plan(&config, "ns", &asking("vf,a,vf")).unwrap();
        let ids: Vec<_> = planned.iter().map(|each| each.network.config["pciBusID"].as_str()).collect();
        assert_eq!(ids, [None, Some("10"), None, Some("9")]);
        let failure = plan(&config, "ns", &asking("vf,vf,vf")).unwrap_err().to_string();
        assert!(failure.starts_with(r#"too few devices of resource "vf": the pod has 2"#), "{failure}");
    }

    #[test]
    fn an_edit_changes_only_what_it_must() {
        let config = json!({"clusterNetwork": "main", "defaultNetworks": ["all"]});
        let cases = [
            ("a,b", "a,b", ""),
            ("a,b", "b@net3,a", ""),
            ("a,b", "b", "-net2"),
            ("a,a", "a", "-net3"),
            ("a,b", "", "-net3 -net2"),
            ("a@x", "b@x", "-x +b@x"),
            ("a", "a,b,b@net3", "+b@net4 +b@net3"),
            ("a", "a,b@net2", "-net2 +a@net3 +b@net2"),
        ];
        for (before, after, expected) in cases {
            let attached = plan(&config, "ns", &asking(before)).unwrap();
            let edit = changes(&attached, &selection::parse_networks(after, "ns", &mut Vec::new()).unwrap());
            let removed = edit.remove.iter().map(|ifname| format!("-{ifname}"));
            let steps: Vec<_> =
                removed.chain(edit.add.iter().map(|(item, at)| format!("+{}@{at}", item.name))).collect();
            assert_eq!(steps.join(" "), expected, "{before} to {after}");
        }
    }
}
